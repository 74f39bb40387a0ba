"""Intervals and sets: their definition, their shapes, and what they must not depend on."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import KFold, RepeatedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import OneHotEncoder

import knn_xp as kx
from knn_xp.models.conformal import held_out, local_scale
from knn_xp.models.validation.validator import CrossValidator

MIXTURE = kx.problems.mixture()


def sample_heteroscedastic(n, p=2, seed=0):
    """The mean follows the first feature, and the noise the last."""
    rng = np.random.default_rng(seed)
    X = rng.random((n, p))
    return X, np.sin(4 * X[:, 0]) + (0.1 + 2 * X[:, -1]) * rng.normal(size=n)


def sample_table(n, seed=0):
    X, y = sample_heteroscedastic(n, seed=seed)
    frame = pd.DataFrame({"x": X[:, 0], "site": np.where(X[:, 1] > 0.5, "noisy", "quiet")})
    return frame, y


@pytest.fixture
def constant_scale(monkeypatch):
    """Give every row the same scale, so that a half-width is a quantile of the residuals."""
    monkeypatch.setattr(local_scale, "_MAX_STEP_COUNT", 0)


def sample_noise(n):
    rng = np.random.default_rng(3)
    return rng.random((n, 1)), rng.normal(size=n)


@pytest.mark.parametrize(("level", "rank"), [(0.9, 36), (0.5, 20), (0.97, 39)])
@pytest.mark.usefixtures("constant_scale")
def test_the_half_width_is_a_quantile_of_the_leave_one_out_residuals(be, level, rank):
    X, y = sample_noise(39)
    fit = kx.KNN([3, 6]).fit(be.array(X), be.array(y), engine=be.engine)
    lower, upper = map(be.host, fit.predict_interval(be.array(X[:4] + 0.01), level=level))
    for index, k in enumerate([3, 6]):
        estimator = KNeighborsRegressor(k).fit(X, y)
        half_width = np.sort(abs(y - estimator.predict(None)))[rank - 1]
        assert_allclose(lower[index], estimator.predict(X[:4] + 0.01) - half_width)
        assert_allclose(upper[index], estimator.predict(X[:4] + 0.01) + half_width)


@pytest.mark.usefixtures("constant_scale")
def test_the_cv_of_a_tuned_model_gives_the_residuals():
    X, y = sample_noise(39)
    residuals = abs(y - cross_val_predict(KNeighborsRegressor(4), X, y, cv=KFold(2)))
    for model in (kx.KNN(4), KNeighborsRegressor(4)):
        lower, upper = kx.Tuned(model, KFold(2)).fit(X, y).predict_interval(X[:3])
        assert_allclose(upper - lower, 2 * np.sort(residuals)[35])


def test_rows_that_are_held_out_again_add_no_coverage():
    X, y = sample_noise(8)
    fit = kx.Tuned(kx.KNN([1, 2]), RepeatedKFold(n_splits=2, n_repeats=5)).fit(X, y)
    assert np.isinf(fit.predict_interval(X, level=0.9)).all()
    assert np.isfinite(fit.predict_interval(X, level=0.8)).all()


def test_a_set_holds_the_classes_above_a_held_out_probability(be):
    X, y = MIXTURE.sample(59)
    queries = MIXTURE.sample(40, seed=1)[0]
    model = kx.NadarayaWatson(0.8)
    probabilities = [
        model.predict_proba(np.delete(X, i, 0), np.delete(y, i), X[[i]])[0, 0, y[i]]
        for i in range(59)
    ]
    expected = model.predict_proba(X, y, queries) >= np.sort(probabilities)[5]
    fit = model.fit(be.array(X), be.array(y), loss="zero_one", engine=be.engine)
    actual = be.host(fit.predict_set(be.array(queries)))
    assert actual.dtype == bool
    assert_array_equal(actual, expected)


def test_empty_sets_can_be_replaced_by_the_prediction():
    X, y = MIXTURE.sample(80)
    fit = kx.KNN(25).fit(X, np.array(["a", "b"])[y])
    sets = fit.predict_set(X, level=0.5)[0]
    is_empty = ~sets.any(axis=1)
    assert is_empty.any()
    sets[is_empty] = fit.predict(X)[0, is_empty, None] == fit.classes
    assert_array_equal(fit.predict_set(X, level=0.5, allow_empty=False)[0], sets)


def test_a_unanimous_vote_is_never_dropped_at_random():
    X = np.r_[0:30, 100:130]
    fit = kx.KNN(3).fit(X, X > 50, loss="zero_one")
    assert_array_equal(fit.predict_set(X + 0.5), fit.predict_proba(X + 0.5) > 0.5)


def test_too_few_rows_give_infinite_bounds_and_every_class():
    X, y = sample_noise(9)
    assert np.isfinite(kx.KNN(2).fit(X, y).predict_interval(X)).all()
    lower, upper = kx.KNN(2).fit(X[:8], y[:8]).predict_interval(X)
    assert (lower == -np.inf).all()
    assert (upper == np.inf).all()
    assert kx.KNN(2).fit(X[:8], y[:8] > 0, loss="zero_one").predict_set(X).all()
    for model, n in [(kx.KNN(9), 9), (kx.KNN(1), 1), (kx.Linear(), 1)]:
        with pytest.raises(ValueError, match="calibrated by cross-validation"):
            model.fit(X[:n], y[:n]).predict_interval(X)


@pytest.mark.parametrize("level", [0, 1, 90, -0.1, np.nan, "0.9", [0.9]])
def test_bad_levels(level):
    with pytest.raises((TypeError, ValueError), match="level="):
        kx.KNN(2).fit(*sample_noise(9)).predict_interval([0.5], level=level)


def test_each_method_names_the_other_for_the_wrong_kind_of_target():
    X, y = MIXTURE.sample(20)
    with pytest.raises(ValueError, match="use predict_set"):
        kx.KNN(2).fit(X, y, loss="zero_one").predict_interval(X)
    with pytest.raises(ValueError, match="use predict_interval"):
        kx.KNN(2).fit(X, y).predict_set(X)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "model", [kx.KNN([3, 9]), kx.Tuned([kx.KNN([3, 9]), kx.Linear()], 3)], ids=["knn", "tuned"]
)
def test_batches_and_targets_equal_a_loop(be, model):
    X, y = map(np.stack, zip(*(sample_heteroscedastic(60, seed=s) for s in (0, 1)), strict=True))
    y = np.stack([y, 100 * y[:, ::-1]], axis=2)
    queries = np.random.default_rng(2).random((3, 1, 5, 2))
    fit = model.fit(be.array(X), be.array(y), engine=be.engine, memory_mb=1)
    bounds = np.stack([be.host(bound) for bound in fit.predict_interval(be.array(queries))])
    assert bounds.shape == (2, 3, 2, len(model.values), 5, 2)
    for member in range(2):
        expected = model.fit(X[member], y[member]).predict_interval(queries[:, 0])
        assert_allclose(bounds[:, :, member], expected, atol=1e-7)


def test_a_setting_does_not_depend_on_the_others():
    X, y = sample_heteroscedastic(150)
    bounds = np.array(kx.KNN([3, 9]).fit(X, y).predict_interval(X[:9]))
    assert_allclose(bounds[:, 1:], kx.KNN(9).fit(X, y).predict_interval(X[:9]))


def test_dtypes_and_no_queries():
    X, y = (array.astype(np.float32) for array in sample_heteroscedastic(30))
    fit = kx.KNN([2, 3]).fit(X, y)
    assert fit.predict_interval(X)[0].dtype == np.float32
    assert fit.predict_interval(X[:0])[1].shape == (2, 0)
    sets = kx.KNN([2, 3]).fit(X, y > 0, loss="zero_one").predict_set(X[:0])
    assert (sets.shape, sets.dtype) == ((2, 0, 2), bool)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize(
    "model",
    [kx.KNN([1, 4]), kx.Tuned([kx.KNN(range(1, 9)), kx.Linear()]), kx.Preprocessed(kx.KNN(4))],
    ids=["knn", "tuned", "preprocessed"],
)
def test_the_order_of_rows_and_queries_does_not_matter(model, has_groups):
    X, y = sample_heteroscedastic(120)
    X = X.round(1)
    y = y.round()
    groups = np.arange(120) // 3 if has_groups else None
    order = np.random.default_rng(1).permutation(120)
    shuffled_groups = -groups[order] if has_groups else None
    fit = model.fit(X, y, groups=groups)
    shuffled = model.fit(X[order], y[order], groups=shuffled_groups)
    expected = np.array(fit.predict_interval(X))[..., order]
    assert_allclose(shuffled.predict_interval(X[order]), expected, atol=1e-9)
    labels = np.where(y > 0, "high", "low")
    fit = model.fit(X, labels, groups=groups)
    shuffled = model.fit(X[order], labels[order], groups=shuffled_groups)
    assert_array_equal(shuffled.predict_set(X[order]), fit.predict_set(X)[:, order])


def test_units_do_not_matter():
    X, y = sample_heteroscedastic(200)
    expected = np.array(kx.Linear().fit(X, y).predict_interval(X[:20]))
    rescaled = X * [1e-30, 1e6] + [0, 1e9]
    actual = kx.Linear().fit(rescaled, 1e100 * y).predict_interval(rescaled[:20])
    assert_allclose(actual, 1e100 * expected, rtol=1e-6)


def test_an_exact_fit_has_intervals_of_no_width():
    X = np.arange(30.0)
    assert_allclose(kx.Linear().fit(X, 2 * X).predict_interval([40]), 80)
    assert_array_equal(kx.KNN(2).fit(X, np.ones(30)).predict_interval([40]), 1)


@pytest.mark.usefixtures("constant_scale")
def test_rows_of_weight_zero_do_not_widen_the_intervals():
    X, y = sample_noise(60)
    y[40:] += 100
    fit = kx.Linear().fit(X, y, sample_weight=np.arange(60) < 40)
    assert_allclose(fit.predict_interval(X), kx.Linear().fit(X[:40], y[:40]).predict_interval(X))


def test_groups_are_held_out_whole():
    X, y = (np.repeat(array, 4, axis=0) for array in sample_noise(40))
    for model in (kx.KNN(1), kx.Tuned(kx.KNN([1, 2]))):
        assert_allclose(*model.fit(X, y).predict_interval([0.5]))
        fit = model.fit(X, y, groups=np.arange(160) // 4)
        lower, upper = fit.predict_interval([0.5])
        assert upper - lower > 3
        # The 160 rows are only as informative as their 40 groups.
        assert np.isinf(fit.predict_interval([0.5], level=0.98)).all()


def test_sparse_rows():
    X, y = sample_heteroscedastic(150)
    expected = kx.KNN(5).fit(X, y).predict_interval(X[:9])
    rows = sparse.csr_array(X)
    assert_allclose(kx.KNN(5).fit(rows, y).predict_interval(rows[:9]), expected)
    assert kx.KNN(5).fit(rows, y > 0, loss="zero_one").predict_set(rows[:9]).shape == (1, 9, 2)


@pytest.mark.usefixtures("constant_scale")
def test_precomputed_distances():
    X, y = sample_noise(39)
    fit = kx.KNN(6, metric="precomputed").fit(cdist(X, X), y)
    expected = kx.KNN(6).fit(X, y).predict_interval(X[:4])
    assert_allclose(fit.predict_interval(cdist(X[:4], X)), expected)


@pytest.mark.parametrize("has_transformer", [False, True])
def test_a_category_of_a_table_can_set_the_width(has_transformer):
    frame, y = sample_table(200)
    encoder = OneHotEncoder(handle_unknown="ignore")
    transformer = make_column_transformer((encoder, ["site"]), remainder="passthrough")
    model = kx.Preprocessed(kx.Linear(), transformer=transformer if has_transformer else None)
    queries = pd.DataFrame({"site": ["quiet", "noisy", "new"], "x": 0.5})
    lower, upper = kx.Tuned(model, 3).fit(frame, y).predict_interval(queries)
    quiet, noisy, unseen = (upper - lower)[0]
    assert noisy > 1.5 * quiet
    assert 0 < unseen < np.inf


def test_another_librarys_classifier_gives_its_own_probabilities():
    X, y = MIXTURE.sample(59)
    held_out_probabilities = cross_val_predict(
        LogisticRegression(), X, y, cv=KFold(2), method="predict_proba"
    )
    threshold = np.sort(held_out_probabilities[np.arange(59), y])[5]
    probabilities = LogisticRegression().fit(X, y).predict_proba(X)
    fit = kx.Tuned(LogisticRegression(), KFold(2)).fit(X, y, loss="zero_one")
    assert_allclose(fit.predict_proba(X)[0], probabilities)
    assert_array_equal(fit.predict_set(X)[0], probabilities >= threshold)

    fit = kx.Tuned(RidgeClassifier(), KFold(2), score="roc_auc").fit(X, y)
    assert set(fit.predict_proba(X).ravel()) == {0, 1}
    margins = RidgeClassifier().fit(X, y).decision_function(X)
    assert (np.diff(fit.predict_set(X)[0, np.argsort(margins), 1].astype(int)) >= 0).all()


def test_calibration_runs_once_and_is_stored(tmp_path, monkeypatch):
    frame, y = sample_table(80)
    tuned = kx.Tuned([kx.Preprocessed(kx.KNN([3, 9])), kx.Preprocessed(kx.Linear())], 3)
    regression = tuned.fit(frame, y)
    assert regression.calibrations is None
    bounds = regression.predict_interval(frame)
    classification = tuned.fit(frame, y > 0, loss="zero_one").calibrate()

    monkeypatch.delattr(CrossValidator, "compare_models")
    sets = classification.predict_set(frame)
    regression.save(tmp_path / "regression.npz")
    classification.save(tmp_path / "classification.npz")
    for fit in (pickle.loads(pickle.dumps(regression)), kx.load(tmp_path / "regression.npz")):
        assert_array_equal(fit.predict_interval(frame), bounds)
    assert_array_equal(kx.load(tmp_path / "classification.npz").predict_set(frame), sets)


def test_a_large_table_holds_out_only_some_folds(monkeypatch):
    monkeypatch.setattr(held_out, "_SUFFICIENT_UNIT_COUNT", 200)
    X, y = sample_heteroscedastic(1000)
    fit = kx.KNN(9).fit(X, y)
    lower, upper = fit.predict_interval(X[:9])
    assert fit.calibrations[0].scores.shape == (1, 200)
    assert_allclose(kx.KNN(9).fit(X[::-1], y[::-1]).predict_interval(X[:9]), (lower, upper))


def test_a_study_can_measure_the_width():
    def compute_width(fit, X, y):
        lower, upper = fit.predict_interval(X[:, :1])
        return (upper - lower)[..., 0]

    problem = kx.problems.cosine_cubic()
    tuned = kx.Tuned(kx.KNN([2, 5]))
    study = kx.simulate(problem, tuned, 30, 4, measures={"width": compute_width})
    X, y = problem.sample(30, replicate=range(4))
    expected = compute_width(tuned.fit(X, y), X, y)[:, 0]
    assert_allclose(study.table(per_replicate=True).width, expected)
