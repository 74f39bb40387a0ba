"""Robust errors and diagnostics at a leverage near 1 and in perfect fits; weighted intervals."""

from fractions import Fraction

import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import knn_xp as kx
from tests.linalg.exact_arithmetic import to_fractions

DIAGNOSTICS = ["studentized_internal", "studentized_external", "cooks_distance"]


def invert_exactly(matrix):
    size = len(matrix)
    system = np.c_[matrix, np.eye(size, dtype=object)]
    for i in range(size):
        pivot_row = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot_row)
        system[i] = pivot_row
    return system[:, size:]


def compute_exact_statistics(X, y, weights, cov):
    """The slopes' standard errors, F and Cook's distances, in rational arithmetic."""
    A, y, w = to_fractions(np.c_[np.ones(len(y)), X]), to_fractions(y), to_fractions(weights)
    (n, k), inverse = A.shape, invert_exactly((A.T * w) @ A)
    smoother = inverse @ (A.T * w)
    coef, leverage = smoother @ y, (A * smoother.T).sum(axis=1)
    squares = (y - A @ coef) ** 2
    factors = {"HC1": Fraction(n, n - k), "HC2": 1 / (1 - leverage), "HC3": 1 / (1 - leverage) ** 2}
    covariance = ((smoother * squares * factors[cov]) @ smoother.T)[1:, 1:]
    f_statistic = coef[1:] @ invert_exactly(covariance) @ coef[1:] / (k - 1)
    cooks = w * squares * leverage / (1 - leverage) ** 2 / (k * (w @ squares) / (n - k))
    return np.sqrt(covariance.diagonal().astype(float)), float(f_statistic), cooks.astype(float)


@pytest.mark.parametrize("cov", ["HC1", "HC2", "HC3"])
@pytest.mark.parametrize("outlier", [1e3, 1e7, -1e9])
@pytest.mark.parametrize("weighted", [False, True])
def test_outlier_has_finite_robust_errors(be, weighted, outlier, cov):
    rng = np.random.default_rng(0)
    X = rng.integers(-999, 999, (30, 2)) / 512
    y = X.sum(axis=1) + rng.integers(-99, 99, 30) / 64
    weights = rng.integers(1, 5, 30) / 2 if weighted else np.ones(30)
    X[7, 0] = outlier
    stderr, f_statistic, cooks = compute_exact_statistics(X, y, weights, cov)
    argument = be.array(weights) if weighted else None
    fit = kx.lstsq(be.array(X), be.array(y), weights=argument, cov=cov, engine=be.engine)
    assert_allclose(be.host(fit.stderr), stderr, rtol=1e-5)
    assert_allclose(be.host(fit.cooks_distance), cooks, rtol=1e-4)
    assert_allclose(be.host(fit.f_statistic), f_statistic, rtol=1e-4)


def test_members_with_different_numbers_of_outliers(be):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4, 200, 2)), rng.normal(size=(4, 200, 2))
    X[1, 150, 0] = X[3, 5, 0] = X[3, 199, 1] = 1e7
    batch = kx.lstsq(be.array(X), be.array(y), cov="HC3", memory_mb=0.02, engine=be.engine)
    for member in range(4):
        single = kx.lstsq(X[member], y[member], cov="HC3")
        for name in ["stderr", "f_statistic", *DIAGNOSTICS]:
            assert np.isfinite(getattr(single, name)).all()
            assert_allclose(be.host(getattr(batch, name))[member], getattr(single, name), 1e-5)


@pytest.mark.parametrize(
    ("x", "y", "degree"),
    [
        (np.arange(1.0, 7), np.arange(1, 7) / 10, 1),
        (np.arange(1.0, 7), np.full(6, 0.1), 1),
        (np.arange(1.0, 50), 1e9 + np.arange(1, 50) / 10, 1),
        (1.7e9 + np.arange(20) / 10, np.arange(20) / 10, 1),
        (np.arange(1.0, 30), (np.arange(1, 30) / 7) ** 3, 5),
        (np.arange(1.0, 7), np.float32(np.arange(1, 7) / 10), 1),
    ],
)
def test_perfect_fit_has_no_outliers(be, x, y, degree):
    fit = kx.lstsq(be.array(x), be.array(y), degree, engine=be.engine)
    for name in DIAGNOSTICS:
        assert np.isnan(be.host(getattr(fit, name))).all()


def test_perfect_fit_can_be_plotted():
    axes = kx.lstsq(np.arange(1.0, 7), np.arange(1, 7) / 10).plot(Figure().subplots(2, 2))
    assert axes[0, 1].get_title() == "Normal Q-Q"


def test_tiny_real_noise_keeps_its_diagnostics(be):
    x, noise = np.arange(20.0), np.random.default_rng(0).normal(size=20)
    y = np.c_[x / 10 + 1e-10 * noise, x / 10]
    actual = be.host(kx.lstsq(be.array(x), be.array(y), engine=be.engine).cooks_distance)
    expected = sm.OLS(noise, sm.add_constant(x)).fit().get_influence().cooks_distance[0]
    assert_allclose(actual[:, 0], expected, rtol=1e-2)
    assert np.isnan(actual[:, 1]).all()


def test_only_outlier_of_a_perfect_fit_is_infinitely_extreme(be):
    x = np.arange(1.0, 9)
    y = x / 10 + (x == 3)
    studentized = be.host(kx.lstsq(be.array(x), be.array(y)).studentized_external)
    assert studentized[2] == np.inf
    assert np.isfinite(np.delete(studentized, 2)).all()


@pytest.mark.parametrize("weight", [100, 1e-6])
def test_equal_weights_change_no_prediction_interval(be, weight):
    rng = np.random.default_rng(0)
    x = rng.random(200)
    y = x + rng.normal(0, 0.1, 200)
    fit = kx.lstsq(be.array(x), be.array(y), weights=be.array(np.full(200, weight)))
    expected = sm.OLS(y, sm.add_constant(x)).fit().get_prediction([1, 0.5]).conf_int(obs=True)
    for options in ({}, {"weights": weight}):
        interval = fit.predict(be.array([0.5]), "prediction", **options)
        assert_allclose(np.c_[be.host(interval.lower), be.host(interval.upper)], expected)


def test_prediction_intervals_follow_the_new_rows_weights(be):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, 40, 2)), rng.normal(size=(3, 40))
    weights, new_weights = rng.uniform(10, 90, (3, 40)), rng.uniform(10, 90, (3, 5))
    weights[:, 0], queries = 0, rng.normal(size=(5, 2))
    fit = kx.lstsq(be.array(X), be.array(y), weights=be.array(weights), memory_mb=0.002)
    mean_variances = np.mean(1 / weights[:, 1:], axis=1, keepdims=True)
    for argument, expected_weights in [
        (be.array(new_weights), new_weights),
        (new_weights[0].tolist(), new_weights[:1]),
        (None, 1 / mean_variances),
    ]:
        upper = be.host(fit.predict(be.array(queries), "prediction", weights=argument).upper)
        for i, member_weights in enumerate(np.broadcast_to(expected_weights, (3, 5))):
            reference = sm.WLS(y[i, 1:], sm.add_constant(X[i, 1:]), weights[i, 1:]).fit()
            expected = reference.get_prediction(sm.add_constant(queries), weights=member_weights)
            assert_allclose(upper[i], expected.conf_int(obs=True)[:, 1])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-1, "weights=-1"),
        ([1, -2], "weights holds -2"),
        ([1, np.nan], "NaN"),
        ([1, 2, 3], "each of the 2 queries"),
        ([[1, 2], [3, 4]], "each of the 2 queries"),
    ],
)
def test_bad_query_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        kx.lstsq([0, 1, 2, 3], [1, 3, 2, 4]).predict([1, 2], "prediction", weights=weights)
