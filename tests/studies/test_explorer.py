"""The explorer is driven as a user would drive it, and its panels are read back."""

import gc
import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.backend_bases import FigureManagerBase, MouseEvent
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from tests.studies.test_plots import has_line

PROBLEM = kx.problems.cosine_cubic()


@pytest.fixture(autouse=True)
def closed_afterwards():
    yield
    plt.close("all")


def click(ax, share=0.5):
    canvas = ax.figure.canvas
    for name in ("button_press_event", "button_release_event"):
        event = MouseEvent(name, canvas, *ax.transAxes.transform((share, 0.5)), button=1)
        canvas.callbacks.process(name, event)


@pytest.mark.exhaustive
def test_the_widgets_change_both_panels():
    explorer = kx.plots.explore(PROBLEM, kx.KNN([1, 4, 9]), n=30, replicates=8, seed=3)
    for name, value in {"setting": 2, "n": 50, "noise": 0.2}.items():
        explorer.sliders[name].set_val(value)
    click(explorer.button.ax)
    (left, right), problem = explorer.axes, kx.problems.cosine_cubic(noise_sd=0.2)
    X, y = problem.sample(50, seed=3, replicate=1)
    x = left.lines[0].get_xdata()
    assert_allclose(left.collections[0].get_offsets(), np.c_[X, y])
    assert has_line(left, x, y[np.argsort(abs(x[:, None] - X[:, 0]))[:, :4]].mean(axis=1))
    table = kx.simulate(problem, kx.KNN([1, 4, 9]), 50, 8, seed=3).table()
    assert has_line(right, table.value, table.variance)
    assert has_line(right, [4], table.epe[[1]])
    assert left.get_title() == "KNN k=4, draw 2"


@pytest.mark.exhaustive
def test_the_mouse_works_though_the_result_is_dropped_and_n_stays_possible():
    kx.plots.explore(PROBLEM, kx.KNN([1, 25]), n=40, replicates=4)
    gc.collect()
    left, _, setting, n, _, _ = plt.gcf().axes
    click(setting, 0.99)
    click(n, 0.001)
    assert left.get_title() == "KNN k=25, draw 1"
    assert len(left.collections[0].get_offsets()) == 25


LAW = kx.GaussianMixture([[0.0], [1.0], [3.0]])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("problem", "floor"),
    [
        (kx.problems.mixture(), 0.5),
        (kx.Problem(features=LAW, probabilities=LAW.posterior), 2 / 3),
        (kx.problems.friedman1(5), 9),
        (kx.Problem(lambda X: X[:, 0], [0.0, 0, 2, 2]), 1),
        (kx.Problem(PROBLEM.truth, noise_sd=lambda X: 0 * X[:, 0] + 2), 36),
        (kx.Problem(PROBLEM.truth, noise=lambda rng, X: rng.choice([-1, 1], len(X))), 9),
    ],
)
def test_every_kind_of_problem_has_a_noise_slider(problem, floor):
    explorer = kx.plots.explore(problem, kx.KNN(3), replicates=4)
    assert list(explorer.sliders) == ["n", "noise"][problem.is_fixed :]
    explorer.sliders["noise"].set_val(explorer.sliders["noise"].valmax)
    found = explorer.study.table()["bayes_error" if problem.classifies else "noise"]
    assert_allclose(found, floor, rtol=0.02)


@pytest.mark.exhaustive
def test_random_labels_reach_the_rows_that_are_drawn():
    problem = kx.problems.mixture()
    explorer = kx.plots.explore(problem, kx.Linear(), n=400, replicates=4)
    explorer.sliders["noise"].set_val(1)
    (ones,) = [x for x in explorer.axes[0].collections if x.get_label() == "Class 1"]
    assert 0.35 < problem.bayes_rule(np.array(ones.get_offsets())).mean() < 0.65


@pytest.mark.parametrize(
    "problem",
    [
        PROBLEM,
        pytest.param(kx.problems.mixture(), marks=pytest.mark.exhaustive),
        pytest.param(kx.problems.friedman1(5), marks=pytest.mark.exhaustive),
    ],
)
def test_the_setting_slider_shows_the_full_picture_without_a_full_draw(problem, caplog):
    explorer = kx.plots.explore(problem, [kx.KNN([1, 9]), kx.Linear()], n=30, replicates=4)
    assert "pip install ipympl" in caplog.text
    canvas = explorer.figure.canvas
    draw_events = []
    canvas.mpl_connect("draw_event", draw_events.append)
    frames = []
    for setting in (1, 3):
        explorer.sliders["setting"].set_val(setting)
        frames.append(np.array(canvas.buffer_rgba()))
    assert draw_events == []
    assert not np.array_equal(*frames)
    assert explorer.axes[0].get_title() == "Linear degree=1, draw 1"
    error = explorer.study.table()["error" if problem.classifies else "epe"][2]
    assert_allclose(explorer.axes[1].lines[0].get_ydata(), [error])
    canvas.draw()
    assert_array_equal(frames[1], canvas.buffer_rgba())


@pytest.mark.exhaustive
@pytest.mark.parametrize("problem", [kx.problems.mixture(), kx.problems.friedman1(5)])
def test_the_setting_slider_shows_that_settings_predictions(problem):
    explorer = kx.plots.explore(problem, [kx.Linear(), kx.KNN([1, 7])], n=30, replicates=4)
    explorer.sliders["setting"].set_val(2)
    left = explorer.axes[0]
    X, y = problem.sample(30)
    if problem.classifies:
        (image,) = left.images
        x_grid, y_grid = (
            np.linspace(*ends, 120) for ends in np.reshape(image.get_extent(), (2, 2))
        )
        queries = np.stack(np.meshgrid(x_grid, y_grid), axis=-1).reshape(-1, 2)
        actual = np.ravel(image.get_array()[..., 0] > image.get_array()[..., 2])  # Class 1 is red.
    else:
        queries = problem.sample(30, replicate=1)[0]
        actual = left.collections[0].get_offsets()[:30, 1]
    nearest = ((queries[:, None] - X) ** 2).sum(axis=2).argmin(axis=1)
    assert_allclose(np.asarray(actual, float), y[nearest])


@pytest.mark.exhaustive
def test_a_saved_figure_has_the_fit_and_the_slider_still_works():
    explorer = kx.plots.explore(PROBLEM, kx.KNN([1, 9]), n=30, replicates=4)
    explorer.sliders["setting"].set_val(1)
    picture = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        explorer.figure.savefig(picture, format="svg")
    assert picture.getvalue().count("KNN k=1, draw 1") == 1
    explorer.sliders["setting"].set_val(2)
    frame = np.array(explorer.figure.canvas.buffer_rgba())
    explorer.figure.canvas.draw()
    assert_array_equal(frame, explorer.figure.canvas.buffer_rgba())


@pytest.mark.exhaustive
def test_an_interactive_back_end_gets_no_installation_advice(monkeypatch, caplog):
    class WindowManager(FigureManagerBase):
        pass

    monkeypatch.setattr(FigureCanvasAgg, "manager_class", WindowManager)
    kx.plots.explore(PROBLEM, kx.KNN(3), n=30, replicates=4)
    assert "ipympl" not in caplog.text
