"""`NadarayaWatson` and `LocalLinear` against statsmodels, and in sparse windows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.nonparametric.kernel_regression import KernelReg

import knn_xp as kx
from tests.models.smoother_helpers import draw_sample, predict


@pytest.mark.parametrize("p", [1, 3])
@pytest.mark.parametrize(("model", "kind"), [(kx.NadarayaWatson, "lc"), (kx.LocalLinear, "ll")])
def test_kernel_smoothers(be, model, kind, p):
    X, y, queries = draw_sample(80, p)
    actual = predict(be, model([0.4, 0.15]), X + 1e6, y, queries + 1e6, memory_mb=0.1)
    expected = [KernelReg(y, X, "c" * p, kind, [h] * p, rng=0).fit(queries)[0] for h in (0.4, 0.15)]
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_local_linear_in_sparse_windows_is_the_minimum_norm_fit(be, seed):
    X, y, queries = draw_sample(25, 2, seed)
    actual = predict(be, kx.LocalLinear(0.2, kernel="epanechnikov"), X, y, queries)[0]
    for query, value in zip(queries, actual, strict=True):
        distances = np.linalg.norm(X - query, axis=1)
        weights = np.maximum(1 - (distances / 0.2) ** 2, 0)
        weights = weights if weights.any() else 1.0 * (distances == distances.min())
        centre, mean = np.average(X, axis=0, weights=weights), np.average(y, weights=weights)
        A = np.sqrt(weights)[:, None] * (X - centre)
        slopes = np.linalg.pinv(A * (abs(A) > 1e-12), rtol=1e-9) @ (np.sqrt(weights) * (y - mean))
        assert value == pytest.approx(mean + (query - centre) @ slopes)


@pytest.mark.parametrize("kernel", ["gaussian", "tricube"])
@pytest.mark.parametrize("model", [kx.NadarayaWatson, kx.LocalLinear])
@pytest.mark.parametrize("unit", [1, 1e200, 1e-200])
def test_weights_that_underflow_go_to_the_nearest_row(be, model, kernel, unit):
    X = np.array([[50.0, 0], [60, 0], [70, 0]]) * unit
    assert predict(be, model(unit, kernel=kernel), X, [1.0, 2, 3], [[0.0, 0]]) == 1


def test_local_linear_keeps_a_constant_under_very_unequal_weights(be):
    actual = predict(be, kx.LocalLinear(0.2), [0.0, 1, 2], [5.0] * 3, np.linspace(-1, 3, 200))
    assert_allclose(actual, 5, rtol=1e-12)


def test_the_trace_of_a_large_kernel_smoother_comes_from_a_sample(monkeypatch):
    x = np.sort(np.random.default_rng(0).random(1000))
    weights = np.exp(-(((x[:, None] - x) / 0.05) ** 2) / 2)
    monkeypatch.setattr("knn_xp.models.local_polynomial.model._MAX_TRACE_PAIRS", 1)
    actual = kx.NadarayaWatson(0.05).effective_parameters(x, memory_mb=1)
    assert_allclose(actual, np.sum(1 / weights.sum(axis=1)), rtol=0.01)
