"""Intervals under collinearity, the rank of whole numbers, and R² with an implicit intercept."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

import knn_xp as kx

pytestmark = pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")


def find_unbounded_intervals(be, fit, queries, kind="confidence"):
    interval = fit.predict(be.array(queries), kind)
    is_unbounded = np.isposinf(be.host(interval.stderr))
    assert (is_unbounded == np.isneginf(be.host(interval.lower))).all()
    assert (is_unbounded == np.isposinf(be.host(interval.upper))).all()
    assert np.isfinite(be.host(interval.fit)).all()
    return is_unbounded


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("n", "p", "rank", "degree"),
    [(20, 2, 1, 1), (60, 9, 4, 1), (20, 200, 7, 1), (130, 130, 7, 1), (40, 3, 2, 1), (40, 3, 2, 2)],
)
def test_intervals_are_unbounded_off_the_span(be, n, p, rank, degree, intercept, weighted, dtype):
    rng = np.random.default_rng(n)
    loadings = rng.integers(1, 9, (rank, p)) * 10.0 ** rng.integers(-2, 2, p)
    X, inside = rng.normal(size=(n, rank)) @ loadings, 30 * rng.normal(size=(4, rank)) @ loadings
    outside = X[:3] + np.eye(3, p, k=-1) * X.std(axis=0) + np.eye(3, p) * X.std(axis=0) * 3.3
    w = be.array(1e6 * rng.random(n)) if weighted else None
    y = be.array(rng.normal(size=n))
    fit = kx.lstsq(be.array(X, dtype), y, degree, intercept, w, engine=be.engine)
    if degree == 1 or dtype == np.float64:  # squares of float32 are not judged collinear
        assert not find_unbounded_intervals(be, fit, np.r_[X, inside].astype(dtype)).any()
        assert find_unbounded_intervals(be, fit, outside, "prediction").all()


def test_only_the_members_and_queries_that_are_undetermined(be):
    x = np.array([[0, 1, 2, 0, 1, 2.0], [0, 1, 2, 3, 4, 5]] * 3)[:, :, None]
    y = np.random.default_rng(0).normal(size=(6, 6, 2))
    fit = kx.lstsq(be.array(x), be.array(y), 3, memory_mb=0.001, engine=be.engine)
    is_unbounded = find_unbounded_intervals(be, fit, [[1], [1.5]])
    assert is_unbounded[:, :, 0].tolist() == [[False, True], [False, False]] * 3


def test_a_level_that_no_row_has_and_more_terms_than_rows(be):
    X, y = np.eye(3)[[0, 0, 1, 1]], be.array([1.0, 2, 3, 5])
    assert find_unbounded_intervals(be, kx.lstsq(be.array(X), y), np.eye(3)).tolist() == [
        False,
        False,
        True,
    ]
    X = np.random.default_rng(0).normal(size=(5, 300))
    assert find_unbounded_intervals(be, kx.lstsq(be.array(X[:4]), y), X).tolist() == [False] * 4 + [
        True
    ]


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize(
    ("start", "dtype"),
    [(20240101, np.float32), (16_000_000, np.float32), (-(2**23), np.float32), (2**52, np.int64)],
)
def test_whole_numbers_are_exact(be, start, dtype, degree):
    rng = np.random.default_rng(0)
    X = (start + rng.integers(0, 8, (30, 2))).astype(dtype)
    y, steps = rng.normal(size=30), X.astype(float) - start
    actual = kx.Polynomial(degree).predict(*map(be.array, (X, y, X)), engine=be.engine)
    assert_allclose(be.host(actual), kx.Polynomial(degree).predict(steps, y, steps), atol=1e-9)


def test_large_rounded_float32_sums_are_still_collinear():
    X = (1e9 * np.random.default_rng(0).random((50, 2))).astype(np.float32)
    assert kx.lstsq(np.c_[X, X.sum(axis=1)], X[:, 0]).rank == 3


def test_a_constant_column_is_an_implicit_intercept(be):
    X, y = be.array(np.c_[np.ones(4), np.arange(4)]), be.array([101.0, 103, 102, 104])
    fit = kx.lstsq(X, y, intercept=False, engine=be.engine)
    assert be.host(fit.r2) == pytest.approx(0.64)
    assert "R² 0.64;" in fit.summary()
    assert "R² about zero 0.6" in kx.lstsq(X[:, 1:], y, intercept=False).summary()


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_r2_is_about_the_mean_where_the_columns_make_a_constant(be, weighted, degree):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(5, 40, 3)), rng.normal(50, 1, (5, 40, 2))
    X[0, :, 1], X[1], X[2] = -3.7, np.eye(3)[np.arange(40) % 3], rng.dirichlet([1, 1, 1], 40)
    X[3, :, 0] = 1e3 + X[3, :, 0]  # nearly constant is not constant
    w = rng.uniform(0.5, 2, 40) if weighted else np.ones(40)
    fit = kx.lstsq(be.array(X), be.array(y), degree, False, be.array(w) if weighted else None)
    fitted, r2 = be.host(fit.fitted), be.host(fit.r2)
    for i in range(3):
        expected = r2_score(y[i], fitted[i], sample_weight=w, multioutput="raw_values")
        assert_allclose(r2[i], expected, atol=1e-9)
    assert_allclose(r2[3:], 1 - w @ (y - fitted)[3:] ** 2 / (w @ y[3:] ** 2))
