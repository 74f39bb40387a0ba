"""Polynomials with more terms than rows, in large units, against rational arithmetic."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from tests.linalg.exact_arithmetic import to_fractions
from tests.models.linear.test_least_squares import predict_held_out
from tests.models.linear.test_wide_fits import compute_smoother_matrix
from tests.models.smoother_helpers import predict


def predict_exactly(X, y, queries, degree):
    """By the fit with minimum-norm raw coefficients."""
    monomials = [
        list(features)
        for total in range(1, degree + 1)
        for features in itertools.combinations_with_replacement(range(X.shape[1]), total)
    ]
    columns, query_columns = (
        np.stack([to_fractions(rows)[:, features].prod(axis=1) for features in monomials], axis=1)
        for rows in (X, queries)
    )
    return compute_smoother_matrix(columns, query_columns, 0) @ y


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("units", [[1e5], [1e6, 1e2, 1], [1e-4]], ids=str)
@pytest.mark.parametrize(("n", "p", "degree"), [(15, 3, 3), (8, 2, 4), (6, 1, 8)])
def test_leave_one_out_equals_exact_refits(be, n, p, degree, units):
    rng = np.random.default_rng(n)
    X = np.float32(rng.uniform(1, 5, (n, p)) * np.resize(units, p)).astype(float)
    y = rng.normal(0, 30, n)
    model = kx.Polynomial([degree, degree - 1])
    actual = predict_held_out(be, model, X, y)
    for i in (0, n - 1):
        others = np.arange(n) != i
        expected = predict_exactly(X[others], y[others], X[~others], degree)[0]
        refit = predict(be, model, X[others], y[others], X[~others])[:, 0]
        assert_allclose(refit[0], expected, rtol=1e-8)
        assert_allclose(actual[i], refit, rtol=1e-5)


def test_default_cross_validation_in_prices():
    rng = np.random.default_rng(0)
    X, y = rng.integers(100_000, 500_000, (15, 3)).astype(float), rng.normal(300, 30, 15)
    masks = ~np.eye(15, dtype=bool)
    expected = np.concat([predict_exactly(X[mask], y[mask], X[~mask], 3) for mask in masks])
    error = kx.cross_validate(X, y, kx.Polynomial(3)).best.error
    assert error == pytest.approx(np.mean((expected - y) ** 2), rel=1e-6)
