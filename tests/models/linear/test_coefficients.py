"""`fit.coef` and `fit.intercept`, against scikit-learn and exact polynomials."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.preprocessing import PolynomialFeatures

import knn_xp as kx


def create_data(shape=(), n=25, p=3, target_shape=()):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 2, size=(*shape, n, p))
    return X, rng.normal(size=(*shape, n, *target_shape))


def expand_features(X, degree):
    return PolynomialFeatures(degree, include_bias=False).fit_transform(X)


# Each model with the reference estimator and the columns of every setting.
CASES = {
    "linear": (kx.Linear(), [(LinearRegression(), lambda X: X)]),
    "no intercept": (
        kx.Linear(intercept=False),
        [(LinearRegression(fit_intercept=False), lambda X: X)],
    ),
    "columns": (
        kx.Linear(columns=[3, 1]),
        [(LinearRegression(), lambda X: X), (LinearRegression(), lambda X: X[:, :1])],
    ),
    "polynomial": (
        kx.Polynomial([1, 2], cov="HC3"),
        [(LinearRegression(), lambda X: X), (LinearRegression(), lambda X: expand_features(X, 2))],
    ),
    "one alpha": (kx.Ridge(2.0), [(Ridge(2.0), lambda X: X)]),
    "ridge": (
        kx.Ridge([5.0, 0.0], degree=2),
        [
            (Ridge(5.0), lambda X: expand_features(X, 2)),
            (LinearRegression(), lambda X: expand_features(X, 2)),
        ],
    ),
}


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("shape", "target_shape"), [((), ()), ((2, 1), (2,))])
def test_coefficients_match_scikit_learn(be, case, shape, target_shape):
    model, references = CASES[case]
    X, y = create_data(shape, target_shape=target_shape)
    fit = model.fit(be.array(X), be.array(y), engine=be.engine)
    coef = be.host(fit.coef)
    intercept = be.host(fit.intercept)
    assert intercept.shape == (*shape, len(references), *target_shape)
    for member in np.ndindex(shape):
        for setting, (estimator, select_columns) in enumerate(references):
            estimator.fit(select_columns(X[member]), y[member])
            used, unused = np.split(coef[member][setting], [estimator.coef_.shape[-1]])
            assert_allclose(used, estimator.coef_.T, atol=1e-10)
            assert_array_equal(unused, 0)
            assert_allclose(intercept[member][setting], estimator.intercept_, atol=1e-10)


def test_a_tuned_batch_has_the_coefficients_of_each_choice_under_any_budget():
    X, y = kx.problems.sparse_linear(4, 2).sample(15, replicate=range(12))
    alphas = [0.1, 3.0, 30.0]
    fit = kx.Tuned(kx.Ridge(alphas)).fit(X, y, memory_mb=0.1)
    assert fit.coef.shape == (12, 1, 4)
    assert len(set(fit.chosen)) > 1
    for member, alpha in enumerate(fit.chosen):
        expected = Ridge(alpha).fit(X[member], y[member])
        assert_allclose(fit.coef[member, 0], expected.coef_)
        assert_allclose(fit.intercept[member, 0], expected.intercept_)


def test_sparse_models_have_exact_zeros():
    X, y = kx.problems.sparse_linear(5, 2, snr=4).sample(30, replicate=range(2))
    fit = kx.Lasso(0.3).fit(X, y)
    expected = Lasso(0.3, tol=1e-12).fit(X[1], y[1])
    assert_allclose(fit.coef[1, 0], expected.coef_, rtol=1e-6)
    assert_allclose(fit.intercept[1, 0], expected.intercept_, rtol=1e-6)
    for model in (kx.ForwardStepwise(size=[0, 2]), kx.BestSubset(size=[0, 2])):
        assert_array_equal(np.count_nonzero(model.fit(X, y).coef, axis=-1), [[0, 2], [0, 2]])


def test_classes_get_a_last_axis():
    X, y = create_data()
    fit = kx.Linear().fit(X, np.where(y > 0, "yes", "no"))
    assert_allclose(fit.intercept[0] + X @ fit.coef[0], fit.predict_proba(X)[0], atol=1e-12)


def test_weights_float32_and_pickles():
    X, y = create_data()
    weights = np.arange(25.0)
    fit = kx.Linear().fit(X.astype(np.float32), y.astype(np.float32), sample_weight=weights)
    expected = LinearRegression().fit(X, y, sample_weight=weights)
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        assert each.coef.dtype == np.float32
        assert_allclose(each.coef[0], expected.coef_, atol=1e-6)


def test_integers_beyond_float64_keep_their_origin():
    origin = 2**60
    steps = np.array([0, 1, 2, 5, 7])
    fit = kx.Polynomial([1, 2]).fit(origin + steps, 3.0 * steps**2)
    slope, intercept = np.polyfit(steps, 3.0 * steps**2, 1)
    assert_allclose(fit.coef, [[slope, 0], [-6.0 * origin, 3]])
    assert_allclose(fit.intercept, [intercept - slope * origin, 3.0 * origin**2])


@pytest.mark.parametrize("model", [kx.KNN(2), kx.Tuned(kx.KNN([1, 2])), kx.Spline()])
def test_other_models_have_no_coefficients(model):
    fit = model.fit(*create_data(p=1))
    assert not hasattr(fit, "intercept")
    with pytest.raises(AttributeError, match="has no coef or intercept; use Linear"):
        _ = fit.coef


def test_cov_is_checked_and_named():
    assert kx.Linear(cov="HC3").label == "Linear(cov='HC3')"
    assert kx.Linear().signature == "Linear degree=[1]"
    assert pickle.loads(pickle.dumps(kx.Polynomial(2, cov="HC1"))).cov == "HC1"
    with pytest.raises(ValueError, match="cov='robust' must be one of 'HC0'"):
        kx.Linear(cov="robust")
