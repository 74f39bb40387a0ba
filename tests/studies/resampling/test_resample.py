"""The terms of `resample`, against their definitions and against refits."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeCV, SGDRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressorCV
from knn_xp.models import force_plan
from knn_xp.models.knn.resampling import shared_order
from tests.studies.helpers import Constant, assert_same

CURVE = kx.problems.cosine_cubic()
X, Y = CURVE.sample(61)
TEST = CURVE.sample(15, seed=1)


def run_resampling(be, X, y, *arguments, **options):
    return kx.resample(be.array(X), be.array(y), *arguments, engine=be.engine, **options)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_the_shared_order_equals_refitting(be, scheme, weights):
    options = {"scheme": scheme, "keep_predictions": True}
    models = [kx.KNN([4, 30], weights=weights), KNeighborsRegressor(4, weights=weights)]
    fits = run_resampling(be, X, Y, models, 9, test=TEST, **options).predictions
    assert_allclose(fits[:, 0], fits[:, 2])
    labels = np.where(Y > -1.5, "high", "low")
    models = [kx.KNN(3, weights=weights), KNeighborsClassifier(3, weights=weights)]
    fits = kx.resample(be.array(X), labels, models, 9, engine=be.engine, **options).predictions
    assert_array_equal(fits[:, 0], fits[:, 1])
    assert set(fits.ravel()) == {"high", "low"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
def test_a_short_order_is_extended_and_tiles_change_nothing(be, scheme, monkeypatch):
    study = (X.round(1), Y, [kx.KNN([1, 9]), kx.KNN(2, scale=True), kx.Linear()], 20)
    expected = kx.resample(*study, scheme=scheme, memory_mb=0.001)
    monkeypatch.setattr(shared_order, "_estimate_list_length", lambda k, size, n: k)
    assert_same(run_resampling(be, *study, scheme=scheme), expected)


@pytest.mark.default_cases(7)
@pytest.mark.parametrize("memory_mb", [None, 0.3])
@pytest.mark.parametrize(
    ("classes", "weighted"), [(0, False), (0, True), (20, False), (3, True), (None, False)]
)
@pytest.mark.parametrize(("p", "levels"), [(1, 9), (8, 2), (40, 0)])
def test_long_ties_are_shared_as_in_a_refit(be, p, levels, classes, weighted, memory_mb):
    rng, n = np.random.default_rng(p), 1100 if levels == 2 else 200
    rows = rng.integers(levels, size=(n, p)) if levels else np.eye(p)[rng.integers(p, size=n)]
    y = rng.integers(classes, size=n) if classes else rng.normal(size=n)
    options = {
        "loss": {0: None, None: "absolute"}.get(classes, "zero_one"),
        "keep_predictions": True,
    }
    options |= {"sample_weight": rng.random(n) if weighted else None, "scheme": "bootstrap"}
    study = partial(kx.resample, rows, y, kx.KNN([9, 1]), 3, test=(rows[:7], y[:7]), **options)
    actual = study(memory_mb=memory_mb, **be.study).predictions
    with force_plan("resample.refit"):
        assert_allclose(actual, study(engine="portable").predictions, atol=1e-12)


def test_terms_match_their_definitions(be):
    def run_study(y=Y, test=TEST, **options):
        result = run_resampling(
            be, X, y, kx.KNN([1, 5]), 21, test=test, keep_predictions=True, **options
        )
        return result.table(), result.predictions, test[1]

    table, fits, y = run_study()
    a, b = fits[0::2], fits[1::2]
    assert_allclose(table.variance, ((a - b) ** 2).mean(axis=(0, 2)) / 2)
    assert_allclose(table.bias2_plus_noise, ((a - y) * (b - y)).mean(axis=(0, 2)))
    assert_allclose(table.error, ((fits - y) ** 2).mean(axis=(0, 2)))
    table, fits, y = run_study(scheme="bootstrap")
    assert_allclose(table.variance, fits.var(axis=0, ddof=1).mean(axis=1))
    assert_allclose(table.error, ((fits - y) ** 2).mean(axis=(0, 2)))
    table, fits, y = run_study(loss="absolute")
    assert_allclose(table.bias_plus_noise, np.abs(np.median(fits, axis=0) - y).mean(axis=1))
    assert_allclose(table.error, np.abs(fits - y).mean(axis=(0, 2)))
    table, fits, y = run_study(Y > -1.5, (TEST[0], TEST[1] > -1.5), scheme="bootstrap")
    assert_allclose(table.bias_plus_noise, (stats.mode(fits.astype(int)).mode != y).mean(axis=1))
    assert_allclose(table.bias_plus_noise + table.net_variance, (fits != y).mean(axis=(0, 2)))


def test_terms_of_many_classes(be):
    y, held_out = np.arange(61) % 12, (TEST[0], np.arange(15) % 12)
    result = run_resampling(
        be, X, y, kx.KNN([1, 3]), 9, test=held_out, loss="zero_one", keep_predictions=True
    )
    table, fits = result.table(), result.predictions
    assert_allclose(table.bias_plus_noise, (stats.mode(fits).mode != held_out[1]).mean(axis=1))
    assert_allclose(table.error, (fits != held_out[1]).mean(axis=(0, 2)))


@pytest.mark.exhaustive
def test_halves_are_unbiased_where_the_bootstrap_adds_bias():
    flat = kx.Problem(lambda X: 0 * X[:, 0], noise_sd=1)
    study = {"models": kx.KNN(1), "replicates": 30, "test": flat.sample(4000, seed=1)}
    halves = kx.resample(*flat.sample(6000), **study)
    assert halves.n == 3000
    assert_allclose(halves.table()[["bias2_plus_noise", "variance"]], [[1, 1]], atol=0.08)
    bootstrap = kx.resample(*flat.sample(6000), scheme="bootstrap", **study).table()
    assert_allclose(bootstrap[["bias2_plus_noise", "variance"]], [[1.46, 0.54]], atol=0.1)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    "tuned",
    [
        KNeighborsRegressorCV(),
        GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 5]}, cv=2),
        RidgeCV(),
        SGDRegressor(early_stopping=True, tol=1),
        GradientBoostingRegressor(n_iter_no_change=1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_the_bootstrap_refuses_an_estimator_that_holds_out_rows(tuned):
    inside = make_pipeline(StandardScaler(), tuned)
    for estimator in (tuned, inside, TransformedTargetRegressor(inside)):
        with pytest.raises(ValueError, match=f"^{type(tuned).__name__} .* both sides.*'halves'"):
            kx.resample(X, Y, [kx.KNN(), estimator], scheme="bootstrap")
    assert kx.resample(X, Y, inside, 2).replicates == 2


def test_the_bootstrap_takes_estimators_that_hold_out_nothing():
    frozen = FrozenEstimator(RidgeCV().fit(*TEST))
    models = [SGDRegressor(tol=1), HistGradientBoostingRegressor(max_iter=2), frozen]
    assert kx.resample(X, Y, [*models, make_pipeline(frozen)], 2, scheme="bootstrap").n == 46


def test_tuning_on_halves_finds_that_noise_cannot_be_fitted():
    flat = kx.Problem(lambda X: 0 * X[:, 0], noise_sd=1)
    result = kx.resample(
        *flat.sample(400), KNeighborsRegressorCV(), 10, test=flat.sample(2000, seed=1)
    )
    assert result.best.error == pytest.approx(1.1, abs=0.12)


def test_held_out_rows_are_never_trained_on():
    rows = np.arange(40.0)
    training_targets = []
    result = kx.resample(
        rows, rows, Constant(lambda X, y: training_targets.extend(y) or 0), 20, threads=1
    )
    assert (len(result.points), result.n) == (10, 15)
    assert sorted({*training_targets}) == sorted({*rows} - {*result.points[:, 0]})
    assert "conditional on the 30 training rows" in repr(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": kx.KNN(30)}, "gets 23 of the 46 training rows: k=30 exceeds"),
        ({"scheme": "thirds"}, "scheme='thirds'"),
        ({"test": 1.5}, "share between 0 and 1"),
        ({"y": np.stack([Y, Y], axis=1)}, "2 targets"),
        ({"models": KNeighborsClassifier()}, "is a classifier"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        kx.resample(**{"X": X, "y": Y, "models": kx.KNN(1)} | changes)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
@pytest.mark.parametrize("held_out", [False, True])
def test_precomputed_distances_follow_each_resample(be, scheme, held_out):
    def compute_errors(rows, queries, **metric):
        models = [kx.KNN(3, ties=ties, **metric) for ties in ("index", "share")]
        models = [Constant(lambda X, y: y.mean()), *models, KNeighborsRegressor(1, **metric)]
        test = None if held_out else (queries, TEST[1])
        return run_resampling(be, rows, Y, models, 4, test=test, scheme=scheme).table().error

    actual = compute_errors(abs(X - X.T), abs(TEST[0] - X.T), metric="precomputed")
    assert_allclose(actual, compute_errors(X, TEST[0]))


def test_precomputed_distances_must_be_square():
    with pytest.raises(ValueError, match=r"square X.*\(61, 1\)"):
        kx.resample(X, Y, kx.KNN(metric="precomputed"))


def test_the_result_keeps_its_own_points():
    queries = TEST[0].copy()
    result = kx.resample(X, Y, kx.KNN(), 2, test=(queries, TEST[1]))
    queries[:] = 0
    assert_array_equal(result.points, TEST[0])


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(("scheme", "max_size"), [("halves", 22), ("bootstrap", 45)])
def test_a_learning_curve_equals_refits_and_ends_at_the_default_study(be, scheme, max_size):
    rows, y = kx.problems.friedman1(5).sample(60)
    models, options = [kx.KNN(3), KNeighborsRegressor(3)], {"scheme": scheme, **be.study}
    curve = kx.resample(rows, y, models, 6, n=[4, 11, max_size], **options)
    table = curve.table()
    assert table[["n", "p"]].to_numpy().tolist() == [
        [n, 5] for n in (4, 11, max_size) for _ in models
    ]
    assert_allclose(table.error[::2], table.error[1::2])
    assert_same(curve.results[max_size, 5], kx.resample(rows, y, models, 6, **options))


@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
def test_smaller_fits_lie_within_larger_ones(scheme):
    """With y = 8 ** row, the digits of a fit's total say how often it holds each row."""
    x = np.arange(15)
    options = {"test": ([0], [0]), "scheme": scheme, "keep_predictions": True}
    curve = kx.resample(x, 8.0**x, kx.Polynomial(0), 10, n=[2, 5, 7], **options)
    totals = [np.round(n * result.predictions[:, 0]) for (n, _), result in curve.results.items()]
    row_counts = np.array(totals).astype(np.int64) // 8**x % 8
    assert np.all(row_counts.sum(axis=2).T == [2, 5, 7])
    assert np.all(np.diff(row_counts, axis=0) >= 0)
    assert scheme == "bootstrap" or (row_counts[:, ::2] + row_counts[:, 1::2]).max() == 1


def test_the_variance_of_a_mean_falls_as_one_over_n(tmp_path):
    y = np.random.default_rng(0).normal(size=200)
    study = partial(kx.resample, y, y, kx.Polynomial(0), n=[5, 20, 100], test=([0, 1], [0, 1]))
    study(50, checkpoint=tmp_path / "curve")
    table = study(2000, checkpoint=tmp_path / "curve").table()
    assert np.all(abs(table.variance - y.var(ddof=1) / table.n) < 3 * table.variance_se)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n": [5, 16]}, "n=16 exceeds half of the 30 training rows.*n <= 15, or scheme"),
        ({"n": 31, "scheme": "bootstrap"}, "n=31 exceeds the 30 training rows"),
        ({"n": [5, 2]}, "Each fit gets 2 of the 30 training rows: k=3"),
        ({"n": [0.5]}, "n=0.5 must be a whole number"),
    ],
)
def test_a_size_that_cannot_work_is_refused_at_once(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kx.resample(range(40), range(40), kx.KNN(3), checkpoint=tmp_path / "a", **changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_a_learning_curve_of_tuned_models_equals_a_grid_search():
    grid, inner = {"n_neighbors": [1, 4]}, KFold(2)
    models = {
        "own": kx.Tuned(kx.KNN([1, 4]), cv=inner),
        "grid": kx.Tuned(kx.Grid(KNeighborsRegressor(), **grid), cv=inner),
        "search": GridSearchCV(
            KNeighborsRegressor(), grid, cv=inner, scoring="neg_mean_squared_error"
        ),
    }
    errors = kx.resample(X, Y, models, 3, n=[8, 20]).table().pivot(columns="model", index="n").error
    assert_allclose(errors[["own", "grid"]], errors[["search"] * 2])


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", ["squared", "absolute", "zero_one"])
def test_long_ties_keep_within_the_budget(loss):
    rng = np.random.default_rng(0)
    rows, y = rng.integers(2, size=(20_100, 12), dtype=np.int8), rng.integers(20, size=20_100)
    options = {"test": (rows[:100], y[:100]), "loss": loss, "threads": 1, "engine": "portable"}
    study = partial(kx.resample, rows[100:], y[100:], kx.KNN([5, 30]), memory_mb=16, **options)
    study(2)
    tracemalloc.start()
    study(40)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20
