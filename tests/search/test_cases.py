"""Small inputs that other libraries get wrong, and extremes of scale."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from tests.oracles import naive_neighbors


def run_search(be, X, queries, k, dtype=None, **options):
    queries = None if queries is None else be.array(queries, dtype)
    actual = kx.neighbors(be.array(X, dtype), queries, k, engine=be.engine, **options)
    return tuple(map(be.host, actual))


@pytest.mark.parametrize("p", [1, 16, 200])
def test_large_offset(be, p):
    X = np.ones((3, p))
    query = np.ones((1, p))
    X[:, 0] = 1.7e9 + np.array([9, 4, 1])
    query[:, 0] = 1.7e9
    distances, indices = run_search(be, X, query, 3)
    assert indices.tolist() == [[2, 1, 0]]
    assert distances.tolist() == [[1, 4, 9]]


@pytest.mark.parametrize(
    ("X", "queries", "expected"),
    [
        pytest.param([0, 1, 1e9 + 3, 1e9 + 1], [1e9], [[3, 2]], id="far clusters"),
        pytest.param([1 + 2e-9, 1 + 1e-9], [1.0], [[1]], id="finer than float32"),
        pytest.param([1.0, -1, 1, -1], [0.0], [[0, 1, 2]], id="tied rows"),
        pytest.param([4.0, 4, 4, 9], None, [[1], [0], [0], [0]], id="duplicates without self"),
        pytest.param([7.0] * 1200, [0.0] * 50, [[0, 1, 2]] * 50, id="all rows tied"),
        pytest.param(np.arange(3000.0), [-1.0], [list(range(3000))], id="large k"),
    ],
)
def test_order(be, X, queries, expected):
    assert run_search(be, X, queries, len(expected[0]))[1].tolist() == expected


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "mahalanobis"])
@pytest.mark.parametrize("p", [2, 40])
def test_a_row_is_exactly_zero_from_its_copy(be, metric, p):
    X = 1e3 + 37 * np.random.default_rng(p).normal(size=(300, p))
    distances, indices = run_search(be, X, X[::-1].copy(), 1, metric=metric)
    assert not distances.any()
    assert_array_equal(indices[:, 0], np.arange(300)[::-1])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (1e200, float),
        (1e-200, float),
        (5e307, float),
        (2.0**-1070, float),
        (1e20, np.float32),
        (1e-25, np.float32),
    ],
)
def test_overflow_and_underflow(be, metric, scale, dtype):
    X = np.array([3, 2, 1], dtype) * scale
    distances, indices = run_search(be, X, [0], 3, dtype, metric=metric)
    assert indices.tolist() == [[2, 1, 0]]
    assert distances.dtype == dtype
    assert_array_equal(distances[0], X[::-1])


@pytest.mark.parametrize("power", [1, 2, 40])
@pytest.mark.parametrize(
    "scales",
    [(1e200, 1e-200), (1e300, 1), (1, 1e-300), (1e-170, 1e-300), (1e10, 1e-10), (1e250, 1e90)],
    ids=str,
)
@pytest.mark.parametrize("mixed", ["rows", "queries", "both"])
def test_mixed_scales_match_exact_arithmetic(be, power, scales, mixed):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 2)) * scales[1]
    queries = rng.normal(size=(4, 2)) * scales[1]
    if mixed != "queries":
        X[::2] = rng.normal(size=(6, 2)) * scales[0]
    if mixed != "rows":
        queries[::2] = rng.normal(size=(2, 2)) * scales[0]
    distances, indices = run_search(be, X, queries, 8, metric="minkowski", p=power)

    def distance(row, query):
        differences = [abs(Fraction(a) - Fraction(b)) for a, b in zip(row, query, strict=True)]
        return float(max(differences)) * float(
            sum((difference / max(differences)) ** power for difference in differences)
        ) ** (1 / power)

    exact = np.array([[distance(row, query) for row in X] for query in queries])
    assert_allclose(distances, np.sort(exact)[:, :8], rtol=1e-13)
    assert_allclose(np.take_along_axis(exact, indices, axis=1), distances, rtol=1e-13)


@pytest.mark.parametrize("shift", [-900, -300, 300, 900])
@pytest.mark.parametrize("p", [1, 3, 24])
def test_a_power_of_two_changes_no_digit(be, shift, p):
    rng = np.random.default_rng(p)
    X = rng.normal(size=(1500, p))
    queries = rng.normal(size=(40, p))
    sums, expected = naive_neighbors(X, queries, 5)
    distances, indices = run_search(be, np.ldexp(X, shift), np.ldexp(queries, shift), 5)
    assert_array_equal(indices, expected)
    assert_array_equal(distances, np.ldexp(np.sqrt(sums), shift))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_distance_past_the_largest_float_is_infinite_and_last(be, metric):
    distances, indices = run_search(be, [1.7e308, 1e308, -1e308], [-1.5e308], 3, metric=metric)
    assert indices.tolist() == [[2, 1, 0]]
    assert distances.tolist() == [[5e307, math.inf, math.inf]]
    distances, indices = run_search(be, [3e38, -3e38], [-3e38], 2, np.float32, metric=metric)
    assert (distances.tolist(), indices.tolist()) == ([[0, math.inf]], [[1, 0]])


def test_integers_do_not_wrap(be):
    distances, indices = run_search(be, [250, 30], [5], 2, np.uint8)
    assert (distances.tolist(), indices.tolist()) == ([[25, 245]], [[1, 0]])
    assert distances.dtype == np.float64
    distances, _ = run_search(be, [-(2**63), 2**62], [2**62], 2, np.int64)
    assert distances.tolist() == [[0, 1.5 * 2**63]]


def test_cosine_resolves_small_angles(be):
    distances, indices = run_search(
        be, [[1, 3e-4], [1, 1e-4]], [[1, 0]], 2, np.float32, metric="cosine"
    )
    assert indices.tolist() == [[1, 0]]
    assert_allclose(distances, [[5e-9, 4.5e-8]], rtol=1e-6)


@pytest.mark.parametrize("k", [1, 12, 40])
def test_a_row_of_zeros_is_at_cosine_distance_1_from_every_row(be, k):
    rng = np.random.default_rng(k)
    X = rng.normal(size=(4, 40, 3))
    queries = rng.normal(size=(4, 9, 3))
    X[0, ::4] = 0
    X[1] = 0
    X[2, 3:] = 0
    queries[:, 2] = 0
    units = [x / np.maximum(np.linalg.norm(x, axis=2, keepdims=True), 1e-9) for x in (queries, X)]
    table = 1 - units[0] @ units[1].mT
    for selection in (slice(None), 0, 1, 3):
        distances, indices = run_search(
            be, X[selection], queries[selection], k, metric="cosine", memory_mb=0.1
        )
        expected = np.sort(table[selection])[..., :k]
        assert np.array_equal(indices, np.argsort(table[selection], stable=True)[..., :k])
        assert np.array_equal(distances == 1, expected == 1)
        assert_allclose(distances, expected, atol=1e-14)
