"""Crowded plots: the legend covers no data, and one exploding setting flattens no axis."""

import functools

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.dummy import DummyRegressor

import knn_xp as kx
from knn_xp import plots

PROBLEM = kx.problems.cosine_cubic()
X, Y = PROBLEM.sample(60)
WILD = DummyRegressor(strategy="constant", constant=1e6)
MODELS = {
    "forty settings": kx.KNN(range(1, 41)),
    "forty degrees": kx.Polynomial(range(40)),
    "ten grids": {f"The method numbered {i}": kx.KNN([i + 1, i + 5, 3 * i + 9]) for i in range(10)},
    "one wild method": {f"Method {i}": kx.KNN(3 * i + 1) for i in range(9)} | {"wild": WILD},
}


@functools.cache
def study(name):
    at = np.linspace(0.05, 0.95, 12)
    return kx.simulate(PROBLEM, MODELS[name], 60, 8, at=at, keep_predictions=True)


PLOTS = {
    "result": lambda name, ax: study(name).plot(ax),
    "settings": lambda name, ax: study(name).plot(ax, x="setting"),
    "points": lambda name, ax: study(name).plot(ax, x="point"),
    "boxes": lambda name, ax: plots.predictions(study(name), ax),
    "fits": lambda name, ax: plots.fits(X, Y, MODELS[name], ax, truth=PROBLEM),
    "sets": lambda name, ax: plots.training_sets(PROBLEM, MODELS[name], 60, ax, replicates=3),
}


def assert_the_legend_hides_nothing(ax):
    """Without the legend, no pixel in its place is dark or coloured."""
    canvas = FigureCanvasAgg(ax.figure)
    ax.figure.draw_without_rendering()
    box, whole = ax.get_legend().get_window_extent(), ax.figure.bbox.padded(1)
    assert whole.contains(*box.min) and whole.contains(*box.max)
    assert ax.bbox.height > 0.4 * whole.height
    ax.figure.set_layout_engine("none")
    ax.get_legend().set_visible(False)
    canvas.draw()
    x0, y0, x1, y1 = box.extents.round().astype(int)
    behind = np.asarray(canvas.buffer_rgba())[::-1, :, :3][max(y0, 0) : y1, x0:x1]
    assert behind.min() >= 0xE6 and np.ptp(behind, axis=2).max() == 0


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("plot", "models"), list(zip([*PLOTS] * 2, sorted([*MODELS] * 3), strict=True))
)
def test_the_legend_covers_no_data(plot, models):
    ax = Figure(figsize=(7, 4.8), dpi=60, layout="constrained").subplots()
    assert_the_legend_hides_nothing(PLOTS[plot](models, ax))


def test_a_figure_with_no_layout_makes_room_too():
    assert_the_legend_hides_nothing(study("ten grids").plot(Figure().subplots()))
    problem = kx.problems.mixture()
    assert_the_legend_hides_nothing(plots.regions(*problem.sample(50), kx.Linear(), Figure().gca()))


def test_ten_methods_have_ten_colours_and_all_their_names():
    ax = study("ten grids").plot(Figure().subplots())
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert set(MODELS["ten grids"]) < set(names)
    assert len({line.get_color() for line in ax.lines if len(line.get_xdata()) == 3}) == 10
    ax = study("ten grids").plot(Figure().subplots(), x="setting")
    assert [x.get_text().split(",")[0] for x in ax.get_yticklabels()] == list(MODELS["ten grids"])


def share(ax, values, axis=1):
    """How much of an axis these values span."""
    places = (ax.transData + ax.transAxes.inverted()).transform(np.c_[values, values])[:, axis]
    assert 0 <= places.min() <= places.max() <= 1
    return np.ptp(places)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    "models",
    [[kx.KNN(range(1, 41)), WILD], kx.Polynomial([0, 1, 2, 3, 5, 30]), kx.Polynomial(range(40))],
)
@pytest.mark.parametrize("kind", ["simulate", "cross_validate"])
def test_exploded_errors_are_left_off_the_axis_and_marked(kind, models):
    given = (PROBLEM, models, 60, 16) if kind == "simulate" else (X, Y, models)
    result = getattr(kx, kind)(*given)
    errors, ax = result.table()["epe" if kind == "simulate" else "error"], Figure().subplots()
    assert share(result.plot(ax), errors[errors < 1.5]) > 0.1
    assert ax.get_legend().get_texts()[-1].get_text().endswith(f"as far as {errors.max():.3g}")
    assert share(result.plot(Figure().subplots(), log=True), errors) > 0.3


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("plot", ["settings", "points", "boxes", "fits", "sets"])
def test_one_wild_method_flattens_nothing(plot):
    ax, result = PLOTS[plot]("one wild method", Figure().subplots()), study("one wild method")
    tame = {
        "settings": result.table().epe[:9],
        "points": result.table(per_point=True).query("model != 'wild'").epe,
        "boxes": np.median(result.predictions[:, :9, 0], axis=0),
    }.get(plot, PROBLEM.truth(X))
    assert share(ax, tame, axis=int(plot != "settings")) > 0.2


@pytest.mark.parametrize("truth", [lambda X: X[:, 0], lambda X: np.sin(3 * X[:, 0])])
def test_errors_that_fall_steeply_are_all_shown(truth):
    result = kx.simulate(kx.Problem(truth), kx.Polynomial(range(9)), 200, 20, at=[0.2, 0.6])
    assert result.plot(Figure().subplots()).get_ylim()[1] > result.table().epe.max()


def test_shared_axes_hold_both_studies_and_a_line_drawn_before():
    left, right = Figure().subplots(1, 2, sharey=True)
    small, large = (kx.cross_validate(X, unit * Y, kx.KNN([1, 5])) for unit in (1, 3))
    left.axhline(2)
    assert small.plot(left).get_ylim()[1] > 2
    large.plot(right)
    assert small.plot(left).get_ylim()[1] > large.table().error.max() > 2.5


@pytest.mark.parametrize("terms", ["r2", ["error", "r2"]], ids=str)
def test_a_score_that_explodes_downward_flattens_nothing(terms):
    result = kx.cross_validate(X, Y, kx.Polynomial(range(25)), cv=5, scores=["r2"])
    ax, r2 = result.plot(Figure().subplots(), terms=terms), result.table().r2
    assert share(ax, r2[r2 > -0.5]) > 0.1
    assert "r2" in ax.get_ylabel()
