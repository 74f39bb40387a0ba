"""What a simulation records of each replicate, against loops and closed forms."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.stats import foldnorm
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from tests.studies.helpers import assert_same

ALL = ["train_error", "optimism", "cv_error", "chosen"]
CURVE, MIXTURE = kx.problems.cosine_cubic(), kx.problems.mixture()
FIXED = kx.Problem(CURVE.truth, np.linspace(0, 1, 20) ** 2, 0.5)
SKEWED = kx.Problem(CURVE.truth, noise=lambda rng, X: rng.exponential(0.5, len(X)) - 0.5)
MODELS = {"knn": kx.KNN([1, 4]), "tuned": kx.Tuned(kx.KNN([1, 3, 6])), "line": kx.Linear()}


def same(a, b):
    assert_same(a, b)
    assert_frame_equal(a.table(per_replicate=True), b.table(per_replicate=True), rtol=1e-9)


def risk(problem, loss, X, predictions):
    """The expected loss, averaged over the rows of X."""
    if loss == "zero_one":
        chance = problem.probabilities(X).reshape(len(X), -1)[:, -1]
        return np.where(predictions, 1 - chance, chance).mean(axis=-1)
    gaps = predictions - problem.truth(X)
    each = gaps**2 + 0.25 if loss == "squared" else foldnorm.mean(2 * abs(gaps), scale=0.5)
    return each.mean(axis=-1)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("problem", "loss"),
    [(CURVE, "squared"), (FIXED, "squared"), (CURVE, "absolute"), (MIXTURE, "zero_one")],
)
def test_each_replicate_equals_a_loop(be, problem, loss):
    points = problem.sample(20, seed=5)[0][:7]
    study = kx.simulate(problem, MODELS, 20, 5, at=points, loss=loss, measures=ALL, **be.study)
    table, rows = study.table(per_replicate=True), []
    for r in range(5):
        X, y = problem.sample(20, replicate=r)
        for name, model in MODELS.items():
            fit = model.fit(X, y, loss=loss)
            gaps = fit.predict(X) - y
            train = np.mean(gaps**2 if loss == "squared" else abs(gaps), axis=1)
            optimism = risk(problem, loss, X, fit.predict(X)) - train
            cv = kx.cross_validate(X, y, getattr(model, "model", model), loss=loss)
            cv = [(cv.best.error, cv.best.value)] if name == "tuned" else cv.table().error
            cv = cv if name == "tuned" else [(error, np.nan) for error in cv]
            test = risk(problem, loss, points, fit.predict(points))
            rows += np.column_stack([test, train, optimism, cv]).tolist()
    assert list(table) == ["replicate", "model", "parameter", "value", "test_error", *ALL]
    assert table.replicate.tolist() == np.repeat(range(5), 4).tolist()
    assert_allclose(table[["test_error", *ALL]], rows, atol=1e-7)
    by_setting = np.reshape(rows, (5, 4, 5))[..., 1:]
    assert_allclose(study.table()[ALL], by_setting.mean(axis=0), atol=1e-7)
    errors = by_setting.std(axis=0, ddof=1) / np.sqrt(5)
    assert_allclose(study.table()[[f"{name}_se" for name in ALL]], errors, atol=1e-7)
    gaps = by_setting[:, 0, 2] - by_setting[:, 3, 2]
    assert_allclose(study.difference(0, "line", "cv_error").se, gaps.std(ddof=1) / np.sqrt(5))


@pytest.mark.parametrize("problem", [CURVE, FIXED, SKEWED], ids=["random", "fixed", "skewed"])
def test_optimism_is_twice_the_trace(problem):
    models = [kx.KNN([1, 5]), kx.Polynomial([0, 4])]
    table = kx.simulate(problem, models, 20, 600, at=[0.5], measures="optimism").table()
    expected = 2 * 0.25 * np.array([20, 4, 1, 5]) / 20
    assert np.all(abs(table.optimism - expected) <= 3 * table.optimism_se + 1e-12)
    assert np.all(table.optimism_se < 0.02)


@pytest.mark.parametrize("problem", [CURVE, FIXED, MIXTURE], ids=["random", "fixed", "classes"])
def test_measures_leave_the_other_columns_alone(problem):
    models = [kx.KNN([1, 4]), kx.Linear()]
    plain, measured = (kx.simulate(problem, models, 20, 30, measures=x) for x in (None, ALL))
    assert_frame_equal(measured.table()[list(plain.table())], plain.table(), rtol=1e-9)
    assert_frame_equal(measured.table(per_point=True), plain.table(per_point=True), rtol=1e-9)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("problem", "loss"),
    [
        (CURVE, "squared"),
        (kx.problems.friedman1(10, noise_sd=0.5), "squared"),
        (kx.Problem(lambda X: np.sin(X[:, 0]), kx.Normal(p=3), 0.5), "squared"),
        (MIXTURE, "zero_one"),
    ],
    ids=["curve", "friedman", "normal", "classes"],
)
def test_default_points_resolve_the_error_of_one_fit(problem, loss):
    models, new = [kx.KNN(5), kx.Linear()], problem.sample(20_000, seed=7)[0]
    study = kx.simulate(problem, models, 30, 48, measures="test_error")
    found = study.table(per_replicate=True).test_error.to_numpy().reshape(48, 2)
    sets = [problem.sample(30, replicate=r) for r in range(48)]
    exact = np.array(
        [
            [risk(problem, loss, new, m.predict(*one, new, loss=loss)[0]) for m in models]
            for one in sets
        ]
    )
    assert np.all(np.std(found - exact, axis=0) < np.std(exact, axis=0) / 3)
    assert_allclose(study.table().test_error, exact.mean(axis=0), rtol=0.02)


def test_folds_and_nested_cross_validation():
    theirs = [KNeighborsRegressor(3), Ridge(0.1)]
    models = [kx.KNN(3), kx.Grid(Ridge(), alpha=[0.1]), MODELS["tuned"]]
    for cv in (KFold(3), 4):
        study = kx.simulate(CURVE, models, 17, 3, at=[0.5], measures="cv_error", cv=cv, seed=2)
        for r, found in study.table(per_replicate=True).groupby("replicate").cv_error:
            X, y = CURVE.sample(17, seed=2, replicate=r)
            assert_allclose(found, kx.cross_validate(X, y, models, cv=cv, seed=2).table().error)
            if cv != 4:
                errors = [np.mean((cross_val_predict(x, X, y, cv=cv) - y) ** 2) for x in theirs]
                assert_allclose(found[:2], errors)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("problem", "loss"), [(CURVE, None), (MIXTURE, [[0, 1], [2, 0]]), (SKEWED, "squared")]
)
def test_one_seed_gives_one_study(be, problem, loss):
    def run(**options):
        return kx.simulate(
            problem, MODELS, 15, 12, loss=loss, measures=["test_error", *ALL], **options
        )

    same(run(memory_mb=4, **be.study), run(engine="portable", threads=1))


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("at", [None, 6])
def test_checkpoints_executors_and_files(tmp_path, at):
    def run(replicates, measures=ALL, **options):
        return kx.simulate(CURVE, MODELS, 15, replicates, at=at, measures=measures, **options)

    path, whole = tmp_path / "study", run(45)
    run(11, checkpoint=path)
    with ThreadPoolExecutor(2) as pool:
        same(run(45, checkpoint=path, executor=pool), whole)
    same(kx.load(path), whole)
    assert repr(kx.load(path)).splitlines()[1:] == repr(whole).splitlines()[1:]
    for other in ({"measures": None}, {"measures": ALL[:2]}, {"cv": 3}):
        with pytest.raises(ValueError, match="another study"):
            run(50, checkpoint=path, **other)


def test_choices_that_are_not_numbers(tmp_path):
    tree = kx.Tuned(kx.Grid(DecisionTreeRegressor(), max_depth=[1, None]), cv=2)
    kx.simulate(CURVE, [tree, *MODELS.values()], 30, 4, at=5, measures="chosen").save(
        tmp_path / "s"
    )
    study = kx.load(tmp_path / "s")
    expected = [tree.fit(*CURVE.sample(30, replicate=r)).chosen for r in range(4)]
    assert study.table(per_replicate=True).chosen[::5].tolist() == expected
    assert None in expected
    assert study.table().chosen.isna().tolist() == [True, True, True, False, True]
    assert "nan" not in repr(study)


def test_a_measure_that_a_few_draws_dominate_is_flagged():
    study = kx.simulate(CURVE, kx.Polynomial([1, 7]), 12, 200, at=[0.5], measures=ALL)
    assert any("cv_error of Polynomial degree=7" in line for line in study.cautions)
    assert not kx.simulate(CURVE, kx.Linear(), 40, 200, at=[0.5], measures=ALL).cautions


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("cv", [None, 3])
def test_the_memory_budget_holds(cv):
    models = [kx.KNN(range(1, 31)), kx.Tuned(kx.KNN(range(1, 31))), kx.Tuned(kx.Ridge([1, 2, 3]))]

    def run(replicates):
        problem = kx.problems.friedman1(6)
        kx.simulate(problem, models, 300, replicates, measures=ALL, cv=cv, memory_mb=8)

    run(2)
    tracemalloc.start()
    run(24)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 2**20  # the sums and estimates at the shared points take the rest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": ["bias"]}, "must be one of"),
        ({"measures": True}, "must be one of"),
        ({"cv": 5}, "add that to measures"),
        ({"measures": "cv_error", "cv": 2}, "k=6 exceeds the 5"),
        ({"measures": "cv_error", "n": 6}, "k=6 exceeds the 5 other"),
        ({"measures": "train_error", "replicates": 10**12}, "GB"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        kx.simulate(CURVE, kx.KNN(6), **{"n": 10} | options)


def test_a_table_that_was_not_recorded():
    with pytest.raises(ValueError, match="measures="):
        kx.simulate(CURVE, kx.KNN(), 10, 4).table(per_replicate=True)
    with pytest.raises(ValueError, match="not both"):
        kx.simulate(CURVE, kx.KNN(), 10, 4, measures=ALL).table(True, True)
