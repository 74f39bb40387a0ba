"""What is drawn is read back from the axes, and compared with tables and naive fits."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import knn_xp as kx
from knn_xp import plots

PROBLEM = kx.problems.cosine_cubic()
X, Y = PROBLEM.sample(60)
HOSTILE = r"_cost in $ \oops{ or $"


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def simulate(models, problem=PROBLEM, **options):
    return kx.simulate(problem, models, 40, 12, **({"at": 10} | options))


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def has_line(ax, x, y):
    wanted = np.column_stack([x, y])
    lines = (line.get_xydata() for line in ax.lines)
    return any(xy.shape == wanted.shape and np.allclose(xy, wanted) for xy in lines)


def rendered(ax):
    """The picture as SVG, in which plain text stays in one piece and a formula does not."""
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file := io.StringIO(), format="svg")
    return file.getvalue()


class Named(kx.KNN):
    label = HOSTILE


def test_the_decomposition_has_bands_of_two_standard_errors(ax):
    study = simulate(kx.KNN([9, 1, 4]))
    assert study.plot(ax) is ax
    table = study.table().sort_values("value")
    for name, band in zip(["epe", "bias2", "variance", "noise"], ax.collections, strict=True):
        assert has_line(ax, table.value, table[name])
        edges = np.concatenate([table[name] + sign * 2 * table[f"{name}_se"] for sign in (-1, 1)])
        np.testing.assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1]), np.unique(edges))
    assert legend(ax) == ["Prediction error", "Bias²", "Variance", "Noise", f"Best: {study.best}"]
    assert has_line(ax, [study.best.value], [table.epe.min()])
    assert (ax.get_xlabel(), ax.get_yscale()) == ("k", "linear")


@pytest.mark.parametrize(
    ("x", "label", "places"),
    [
        ("value", "k", [2, 5, 20]),
        ("inverse", "1 / k", [0.5, 0.2, 0.05]),
        ("effective_parameters", "Effective parameters", [30, 12, 3]),
    ],
)
def test_training_and_test_error_on_each_axis(ax, x, label, places):
    result = kx.cross_validate(X, Y, kx.KNN([2, 5, 20]))
    assert result.plot(ax, x=x).get_xlabel() == label
    table = result.table().assign(x=places).sort_values("x")
    assert has_line(ax, table.x, table.error)
    assert has_line(ax, table.x, table.train_error)


def test_unlike_parameters_share_effective_parameters(ax):
    study = simulate([kx.KNN([20, 10, 1]), kx.Polynomial([0, 2])])
    table = study.table()
    assert study.plot(ax).get_xlabel() == "Effective parameters"
    assert has_line(ax, [2, 4, 40], table.variance[:3])
    assert has_line(ax, [1, 3], table.variance[3:])
    assert {"KNN, k = 20, 10, 1", "Polynomial, degree = 0, 2"} < set(legend(ax))
    with pytest.raises(ValueError, match="use x='effective_parameters' or x='setting'"):
        study.plot(ax, x="value")


def test_a_foreign_estimator_is_a_level_line(ax):
    study = simulate([kx.KNN([1, 5]), DecisionTreeRegressor()])
    study.plot(ax, x="effective_parameters")
    assert has_line(ax, [0, 1], [study.table().epe[2]] * 2)
    assert "DecisionTreeRegressor() (prediction error)" in legend(ax)


def test_single_settings_get_a_row_each(ax):
    study = simulate([kx.KNN(3), kx.Polynomial(2), DecisionTreeRegressor()])
    names = [label.get_text() for label in study.plot(ax).get_yticklabels()]
    assert names == ["KNN k=3", "Polynomial degree=2", "DecisionTreeRegressor()"]
    assert has_line(ax, study.table().bias2, [0, 1, 2])


def test_many_models_show_their_totals_in_distinct_looks(ax):
    simulate([kx.KNN([1, 5]), kx.KNN([1, 5], scale=True), kx.Polynomial([1, 2])]).plot(ax)
    assert "Variance" not in legend(ax)
    curves = [line for line in ax.lines if len(line.get_xdata()) == 2]
    assert len({line.get_marker() for line in curves}) == len(curves) == 3


STUDIES = {
    "absolute": lambda models: simulate(models, loss="absolute"),
    "classes": lambda models: simulate(models, kx.problems.mixture()),
    "costs": lambda models: simulate(models, kx.problems.mixture(), loss=[[0, 1], [5, 0]]),
    "no error": lambda models: simulate(models, kx.Problem(lambda X: 0 * X[:, 0])),
    "halves": lambda models: kx.resample(X, Y, models, 6),
    "labels": lambda models: kx.resample(X, Y > -1.5, models, 6, scheme="bootstrap"),
    "one test row": lambda models: kx.cross_validate(X, Y, models, test=(X[:1], Y[:1])),
}


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("options", [{}, {"log": True}, {"x": "setting"}], ids=str)
@pytest.mark.parametrize("kind", STUDIES)
def test_every_kind_of_study_draws_all_of_its_error(ax, kind, options):
    study = STUDIES[kind]([kx.KNN([1, 3, 9]), kx.Linear()])
    study.plot(ax, **options).figure.draw_without_rendering()
    low, high = ax.get_xlim() if "x" in options else ax.get_ylim()
    errors = study.table()["epe" if "epe" in study.table() else "error"]
    assert errors.between(low, high).all()
    assert all([ax.get_xlabel(), ax.get_ylabel(), ax.get_title(), legend(ax)])


def test_wide_ranges_get_log_scales_that_keep_zero(ax):
    simulate(kx.Polynomial(range(16)), at=[0.0, 0.5]).plot(ax)
    assert (ax.get_xscale(), ax.get_yscale()) == ("linear", "symlog")
    ax = kx.cross_validate(X, Y, kx.Ridge([0, 0.01, 1, 100])).plot(Figure().subplots())
    assert ax.get_xscale() == "symlog"
    assert ax.get_xlim()[0] <= 0


def test_without_axes_a_figure_is_made_and_a_loaded_result_draws(tmp_path):
    simulate(kx.KNN([1, 2])).save(tmp_path / "study.npz")
    ax = kx.load(tmp_path / "study.npz").plot(terms=["epe", "mse"])
    plt.close(ax.figure)
    assert legend(ax)[:2] == ["Prediction error", "Bias² + variance"]


def test_a_sweep_over_p_splits_the_error(ax):
    swept = kx.sweep(kx.problems.bump, kx.KNN(1), 30, [3, 1, 2], replicates=8, at=5)
    assert swept.plot(ax) is ax
    table = swept.table().sort_values("p")
    assert ax.get_xlabel() == "Features, p"
    assert all(has_line(ax, table.p, table[name]) for name in ("mse", "bias2", "variance"))


def test_a_sweep_follows_the_best_setting_or_each(ax):
    swept = kx.sweep(PROBLEM, kx.KNN(range(1, 9)), [10, 30, 200], replicates=8, at=5)
    table = swept.table()
    assert has_line(swept.plot(ax), [10, 30, 200], table.groupby("n").mse.min())
    assert (ax.get_xscale(), ax.get_yscale() != "linear") == ("log", True)
    each = swept.plot(Figure().subplots(), best=False)
    assert has_line(each, [10, 30, 200], table.mse[table.value == 7])
    assert len(legend(each)) == 8


def test_a_sweep_over_both_has_a_curve_for_each_p(ax):
    swept = kx.sweep(kx.problems.cubic, lambda n: kx.KNN(n // 5), [10, 20], [1, 2], replicates=8)
    table = swept.table()
    assert legend(swept.plot(ax, terms="epe")) == ["KNN, p = 1", "KNN, p = 2"]
    assert has_line(ax, [10, 20], table.epe[table.p == 2])


def test_fits_are_drawn_over_the_rows_and_the_truth(be, ax):
    models = [kx.KNN(3), kx.Polynomial(2)]
    assert plots.fits(be.array(X), be.array(Y), models, ax, truth=PROBLEM, engine=be.engine) is ax
    x = ax.lines[0].get_xdata()
    nearest = np.argsort(np.abs(x[:, None] - X[:, 0]), axis=1)[:, :3]
    assert has_line(ax, x, np.cos(10 * x) + 4 * x**3 - 5 * x)
    assert has_line(ax, x, Y[nearest].mean(axis=1))
    assert has_line(ax, x, np.polyval(np.polyfit(X[:, 0], Y, 2), x))
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), np.column_stack([X, Y]))


def test_many_fits_are_all_drawn_and_some_named(ax):
    plots.fits(X, Y, [kx.KNN(range(1, 31)), DecisionTreeRegressor()], ax, truth=lambda X: X[:, 0])
    assert len(ax.lines) == 32
    assert (len(legend(ax)), legend(ax)[-1]) == (8, "DecisionTreeRegressor()")


def test_fits_to_several_training_sets_are_those_of_a_study(ax):
    assert plots.training_sets(PROBLEM, kx.Polynomial([0, 2]), 30, ax, replicates=3, seed=5) is ax
    x, sets = ax.lines[0].get_xdata(), [PROBLEM.sample(30, seed=5, replicate=r) for r in range(3)]
    fits = [np.polyval(np.polyfit(X[:, 0], y, 2), x) for X, y in sets]
    assert all(has_line(ax, x, y) for y in [*fits, np.mean(fits, 0), PROBLEM.truth(x[:, None])])
    assert legend(ax) == ["Truth", "Polynomial degree=0", "Polynomial degree=2"]


def test_a_classifier_is_drawn_by_its_probabilities(ax):
    problem = kx.Problem(probabilities=lambda X: X[:, 0])
    x = (
        plots.training_sets(problem, LogisticRegression(), 40, ax, replicates=2)
        .lines[0]
        .get_xdata()
    )
    fit = LogisticRegression().fit(*problem.sample(40, replicate=1))
    assert has_line(ax, x, fit.predict_proba(x[:, None])[:, 1])


def test_measures_are_drawn_and_named(ax):
    models = {"grid": kx.KNN([1, 5]), "tuned": kx.Tuned(kx.KNN([1, 5, 9]))}
    study = simulate(models, measures=["train_error", "optimism", "cv_error", "chosen"])
    table = study.table()
    assert has_line(study.plot(ax, mark=0), [1, 5], table.cv_error[:2])
    assert {"tuned (prediction error)", "Training error", "Marked: grid k=1"} < set(legend(ax))
    assert has_line(study.plot(Figure().gca(), terms="optimism"), [1, 5], table.optimism[:2])
    ax = study.plot(Figure().gca(), terms="chosen")
    np.testing.assert_allclose(ax.lines[0].get_xdata(), table.chosen)
    assert ax.get_xlabel().startswith("Chosen setting")
    assert "Training error" not in legend(study.plot(Figure().gca(), x="point"))


def test_the_terms_against_x_are_those_at_each_point(ax):
    study = simulate(kx.KNN([1, 5, 30]))
    table = study.table(per_point=True).assign(x=np.tile(study.points[:, 0], 3)).sort_values("x")
    best, last = table[table.value == study.best.value], table[table.value == 30]
    assert study.plot(ax, x="point") is ax
    assert all(has_line(ax, best.x, best[name]) for name in ("epe", "bias2", "variance", "noise"))
    assert legend(ax) == [str(study.best), "Prediction error", "Bias²", "Variance", "Noise"]
    ax = study.plot(Figure().subplots(), x="point", settings=[0, 1, ("KNN", 30)], terms="bias")
    assert has_line(ax, last.x, last.bias)
    assert legend(ax) == ["KNN k=1", "KNN k=5", "KNN k=30"]
    assert ax.get_ylim()[0] < table.bias.min() < 0


def test_boxes_show_the_kept_predictions_around_the_truth(ax):
    study = simulate(kx.Polynomial([0, 6]), at=[0.1, 0.3], keep_predictions=True)
    assert plots.predictions(study, ax, point=1) is ax
    assert has_line(ax, [0, 1], [-2.3819925] * 2)
    for box, kept in zip(ax.patches, study.predictions[:, :, 1].T, strict=True):
        heights = np.unique(box.get_path().vertices[:, 1])
        np.testing.assert_allclose(heights, np.quantile(kept, [0.25, 0.75]))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "6"]


def test_boxes_of_real_data_have_a_truth_only_if_given(ax):
    study = kx.resample(X, Y, [kx.KNN(1), kx.Linear()], 6, keep_predictions=True)
    assert legend(plots.predictions(study, ax)) == ["Mean"]
    assert legend(plots.predictions(study, Figure().subplots(), truth=2)) == ["Mean", "Truth = 2"]


def bayes_boundary(ax):
    lines = [c for c in ax.collections if isinstance(c, ContourSet) and c.levels[0] == 0]
    return np.concatenate([path.vertices for line in lines for path in line.get_paths()])


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(("loss", "edge"), [("zero_one", 0.5), ([[0, 5], [7, 0]], 0.25)])
def test_the_bayes_boundary_moves_with_the_costs(be, ax, loss, edge):
    problem = kx.Problem(features=kx.Uniform(p=2), probabilities=lambda X: (X[:, 0] + 1) / 3)
    rows = map(be.array, problem.sample(30))
    assert plots.regions(*rows, kx.Linear(), ax, truth=problem, loss=loss, engine=be.engine) is ax
    np.testing.assert_allclose(bayes_boundary(ax)[:, 0], edge)


def test_three_classes_have_three_boundaries(ax):
    law = kx.GaussianMixture([[0, 1], [1, -1], [-1, -1]])
    problem = kx.Problem(features=law, probabilities=law.posterior)
    plots.regions(*problem.sample(50), DecisionTreeClassifier(), ax, truth=problem)
    chances = law.posterior(bayes_boundary(ax))
    second, first = np.sort(chances)[:, 1:].T
    np.testing.assert_allclose(second, first, atol=0.01)
    assert set(chances.argmin(axis=1)) == {0, 1, 2}


def test_regions_take_the_tint_of_the_predicted_class(ax):
    rows = np.array([[0.0, 0.0], [4.0, 1.0], [1.0, 9.0]])
    plots.regions(rows, ["c", "a", "b"], kx.KNN(1), ax)
    (image,) = ax.images
    (left, right, low, high), tints = image.get_extent(), image.get_array()
    across, up = np.linspace(left, right, tints.shape[1]), np.linspace(low, high, len(tints))
    centres = np.stack(np.meshgrid(across, up), axis=-1)
    assert image.origin == "lower"
    nearest = np.linalg.norm(centres[:, :, None] - rows, axis=3).argmin(axis=2)
    dots = {each.get_label(): each for each in ax.collections}
    for row, label in enumerate("cab"):
        np.testing.assert_array_equal(dots[label].get_offsets(), rows[[row]])
        depth = (1 - tints[nearest == row]).mean(axis=0)
        np.testing.assert_allclose(5 * depth, 1 - np.array(to_rgb(dots[label].get_edgecolor())))


FRAME = pd.DataFrame({HOSTILE: X[:, 0], "b": Y})
HOSTILE_PLOTS = {
    "curves": lambda ax: simulate([Named([1, 2]), kx.KNN([1, 2])]).plot(ax),
    "level": lambda ax: simulate([Named(1), kx.Polynomial([1, 2])]).plot(ax, terms="mse"),
    "rows": lambda ax: simulate(Named(1)).plot(ax),
    "title": lambda ax: simulate(kx.KNN(1), kx.Problem(PROBLEM.truth, name=HOSTILE)).plot(ax),
    "sweep": lambda ax: kx.sweep(PROBLEM, [Named(1), kx.KNN(1)], [5, 9], replicates=4).plot(ax),
    "boxes": lambda ax: plots.predictions(
        simulate([Named(1), kx.KNN(1)], keep_predictions=True), ax
    ),
    "name": lambda ax: simulate({HOSTILE: kx.KNN([1, 2, 3])}).plot(ax, x="point"),
    "sets": lambda ax: plots.training_sets(PROBLEM, {HOSTILE: kx.KNN(1)}, 9, ax),
    "model": lambda ax: plots.fits(X, Y, Named(1), ax),
    "column": lambda ax: plots.fits(FRAME[[HOSTILE]], Y, kx.KNN(1), ax),
    "target": lambda ax: plots.fits(Y, FRAME[HOSTILE], kx.KNN(1), ax),
    "columns": lambda ax: plots.regions(FRAME, Y > -1, kx.Linear(), ax),
    "class": lambda ax: plots.regions(
        FRAME.values, np.where(Y > -1, HOSTILE, "b"), kx.Linear(), ax
    ),
}


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("place", HOSTILE_PLOTS)
def test_users_text_stays_text(ax, place):
    picture = rendered(HOSTILE_PLOTS[place](ax))
    assert f"{'of ' if place == 'title' else '>'}{HOSTILE}" in picture


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: simulate(kx.KNN(1)).plot(x="k²"), "x='k²' must be one of"),
        (lambda: simulate(kx.KNN(1)).plot(terms="error"), "terms='error' must be one of 'epe'"),
        (lambda: simulate(kx.KNN(1)).plot(settings=0), "settings= is for x='point'"),
        (lambda: simulate(kx.KNN(1)).plot(x="point", settings=[]), "settings is empty"),
        (lambda: simulate(kx.KNN(1)).plot(mark=3), "3 matches 0 of the 1 settings"),
        (lambda: simulate(kx.KNN(1), kx.problems.bump(2)).plot(x="point"), "study has 2"),
        (lambda: kx.cross_validate(X, Y, kx.KNN(1)).plot(x="point"), "has no points"),
        (lambda: plots.training_sets(X, kx.KNN(1), 9), "must be a Problem"),
        (lambda: plots.training_sets(PROBLEM, kx.KNN(1)), "Give n"),
        (lambda: plots.training_sets(kx.problems.bump(2), kx.KNN(1), 9), "has 2 features"),
        (lambda: plots.explore(X, kx.KNN(1)), "must be a Problem"),
        (lambda: plots.explore(PROBLEM, kx.KNN(90)), "k=90"),
        (
            lambda: plots.predictions(kx.cross_validate(X, Y, kx.KNN(1), keep_predictions=True)),
            "use resample",
        ),
        (lambda: plots.result(FRAME), "what a study returns, not DataFrame"),
        (lambda: plots.sweep(simulate(kx.KNN(1))), "what knn_xp.sweep returns, not Result"),
        (lambda: plots.fits(FRAME, Y, kx.KNN(1)), r"needs \(rows, 1\)"),
        (lambda: plots.fits(X, FRAME, kx.KNN(1)), "needs one target"),
        (lambda: plots.predictions(simulate(kx.KNN(1))), "keep_predictions=True"),
        (
            lambda: plots.predictions(simulate(kx.KNN(1), keep_predictions=True), point=10),
            "point=10 must be a row of result.points, 0 to 9",
        ),
        (
            lambda: plots.predictions(kx.resample(X, Y > -1, kx.KNN(1), 4, keep_predictions=True)),
            "are classes",
        ),
        (lambda: plots.regions(X, Y > -1, kx.KNN(1)), r"needs \(rows, 2\)"),
        (lambda: plots.regions(FRAME, Y > -1, kx.KNN([1, 2])), "has 2 settings"),
        (lambda: plots.regions(FRAME, Y, kx.KNN(1), loss="squared"), "has no regions"),
        (lambda: plots.regions(FRAME, Y > -1, kx.KNN(1), truth=PROBLEM), "with probabilities="),
        (lambda: plots.regions(FRAME, range(60), kx.KNN(1)), "at most 56 classes"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_made(draw, message):
    figures = plt.get_fignums()
    with pytest.raises((ValueError, TypeError), match=message):
        draw()
    assert plt.get_fignums() == figures
