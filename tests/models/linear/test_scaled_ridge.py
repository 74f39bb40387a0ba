"""`Ridge(scale=True)`, against scikit-learn's pipeline."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import knn_xp as kx


def create_data(n, p=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 5, p))
    y = X[:n, 0] - X[:n, 1] ** 2 + rng.normal(size=n)
    X = (X + 5) * 10.0 ** np.resize([-3, 0, 4], p)
    return X[:n], y, X[n:]


def fit_pipeline(X, y, alpha, degree=1, weights=None):
    monomials = PolynomialFeatures(degree, include_bias=False)
    pipeline = make_pipeline(StandardScaler(), monomials, Ridge(alpha))
    return pipeline.fit(X, y, standardscaler__sample_weight=weights, ridge__sample_weight=weights)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n", "p", "degree"), [(30, 4, 1), (30, 3, 2), (8, 150, 1)])
def test_predictions_are_those_of_a_pipeline(be, n, p, degree, is_weighted):
    X, y, queries = create_data(n, p)
    weights = np.arange(n) % 3.0 if is_weighted else None
    options = {"sample_weight": be.array(weights)} if is_weighted else {}
    model = kx.Ridge([0.1, 20], degree=degree, scale=True)
    actual = model.predict(*map(be.array, (X, y, queries)), engine=be.engine, **options)
    expected = [fit_pipeline(X, y, alpha, degree, weights).predict(queries) for alpha in (0.1, 20)]
    assert_allclose(be.host(actual), expected, rtol=1e-8)


@pytest.mark.parametrize("degree", [1, 2])
def test_coefficients_are_in_the_original_units(degree):
    X, y, queries = create_data(30)
    X[:, 3] = 2.0
    fit = pickle.loads(pickle.dumps(kx.Ridge(3, degree=degree, scale=True).fit(X, y)))
    monomials = PolynomialFeatures(degree, include_bias=False).fit_transform(queries)
    assert_allclose(fit.intercept + monomials @ fit.coef[0], fit.predict(queries)[0], rtol=1e-9)
    assert abs(fit.coef[0, 3]) < 1e-12


def test_a_held_out_row_is_left_out_of_the_scales():
    X, y, _ = create_data(12)
    errors = [
        y[row] - fit_pipeline(np.delete(X, row, 0), np.delete(y, row), 4).predict(X[[row]])
        for row in range(12)
    ]
    result = kx.cross_validate(X, y, kx.Ridge(4, scale=True), cv="loo")
    assert_allclose(result.table().error, np.mean(np.square(errors)))


def test_the_option_is_checked_and_named_only_when_set():
    assert kx.Ridge(2).signature == "Ridge alpha=[2.0]"
    assert kx.Ridge(2, scale=True).label == "Ridge(scale=True)"
    with pytest.raises(ValueError, match="scale='yes' must be True or False"):
        kx.Ridge(scale="yes")
