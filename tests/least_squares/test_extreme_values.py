"""Ranks, minimum norms and diagnostics where values or units differ by twelve digits or more."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from tests.linalg.exact_arithmetic import fit_in_fractions
from tests.models.linear.test_underdetermined_polynomials import predict_exactly


def make_flagged_rows(n=40):
    """Two features, an indicator of row 0, and a noisy target."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(n, 2)), np.arange(n) == 0])
    return X, X[:, 0] + 2 * X[:, 1] + 0.1 * rng.normal(size=n)


def test_a_huge_target_of_leverage_one_does_not_make_the_fit_perfect(be):
    X, y = make_flagged_rows()
    y[0] = 1e12
    fit = kx.lstsq(be.array(X), be.array(y), engine=be.engine)
    Q = np.linalg.qr(np.column_stack([np.ones(39), X[1:, :2]])).Q
    residuals = y[1:] - Q @ (Q.T @ y[1:])
    sigma = np.sqrt(residuals @ residuals / 36)
    expected = residuals / sigma / np.sqrt(1 - np.sum(Q * Q, axis=1))
    assert_allclose(be.host(fit.studentized_internal), [np.nan, *expected], atol=0.01)


@pytest.mark.parametrize("target", [3, 1e6, 1e12])
def test_a_perfect_fit_stays_perfect_beside_a_row_of_leverage_one(target):
    X, _ = make_flagged_rows()
    y = np.where(X[:, 2], target, X[:, 0] / 3)
    assert np.isnan(kx.lstsq(X, y).studentized_internal).all()


@pytest.mark.parametrize("outlier", [1e13, -1e20])
def test_one_flagged_outlier_keeps_its_feature(be, outlier):
    X, y = make_flagged_rows()
    X[0, 0] = outlier
    expected, rank, _ = fit_in_fractions(X, y, 1, X[1:])
    fit = kx.lstsq(be.array(X), be.array(y), engine=be.engine)
    assert int(fit.rank) == rank == 4
    assert_allclose(be.host(fit.predict(be.array(X[1:]))), expected, atol=1e-8)


@pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")
@pytest.mark.parametrize("unit", [1e-13, 1e-60])
def test_tiny_columns_count_towards_the_rank_of_a_wide_fit(be, unit):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(20, 15))
    X = np.hstack([factors[:, :5] @ rng.normal(size=(5, 130)), unit * factors[:, 5:]])
    y = rng.normal(size=20)
    Q = np.linalg.qr(np.column_stack([np.ones(20), factors])).Q
    fit = kx.lstsq(be.array(X), be.array(y), engine=be.engine)
    assert int(fit.rank) == 16
    assert_allclose(be.host(fit.predict(be.array(X))), Q @ (Q.T @ y), atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_a_polynomial_with_more_terms_than_rows_has_eleven_digits(be, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((15, 3))
    y = rng.normal(size=15)
    queries = rng.random((5, 3))
    predictions = kx.Polynomial(3).predict(*map(be.array, (X, y, queries)), engine=be.engine)
    expected = predict_exactly(X, y, queries, 3)
    assert_allclose(be.host(predictions)[0], expected, rtol=0, atol=1e-11 * abs(expected).max())
