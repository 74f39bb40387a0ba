"""A few queries on many rows skip the check of the rows, with the same results and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.search.metrics import Metric
from knn_xp.search.unchecked_scan import try_unchecked_scan
from tests.oracles import naive_neighbors

SHAPES = [(50_001, 3, 1), (3001, 45, 1), (3001, 45, 6)]


def create_rows(n, p, dtype):
    return np.random.default_rng(0).normal(size=(n, p)).astype(dtype)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize(("metric", "power"), [("euclidean", 2), ("manhattan", 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "p", "m"), SHAPES)
def test_the_scan_matches_the_definition(n, p, m, dtype, metric, power):
    X = create_rows(n, p, dtype)
    ctx = Context.of(engine="tuned", threads=2)
    distances, indices = try_unchecked_scan(X, X[-m:], 4, Metric.from_arguments(metric), ctx)
    expected_sums, expected_indices = naive_neighbors(X, X[-m:], 4, power)
    assert_array_equal(indices, expected_indices)
    assert_array_equal(distances, (expected_sums ** (1 / power)).astype(dtype), strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "p", "m"), SHAPES)
def test_a_value_that_is_not_finite_is_refused_wherever_it_is(n, p, m, dtype, value):
    X = create_rows(n, p, dtype)
    queries = X[5 : 5 + m].copy()
    for row, column in [(0, 0), (n // 2 + 1, 1), (n - 1, p - 1)]:
        X[row, column] = value
        with pytest.raises(ValueError, match=f"at row {row}, column {column}"):
            kx.neighbors(X, queries, 3, engine="tuned", threads=2)
        X[row, column] = 0


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_sums_beyond_float64_are_left_to_the_general_search(scale):
    X = create_rows(3001, 45, np.float64)
    origin = np.zeros((1, 45))
    distances, indices = kx.neighbors(scale * X, origin, 3, engine="tuned")
    expected_sums, expected_indices = naive_neighbors(X, origin, 3)
    assert_array_equal(indices, expected_indices)
    assert_allclose(distances, scale * np.sqrt(expected_sums), rtol=1e-15)
