"""The filters for Manhattan distance, against the naive definition bit for bit."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.kernels.cpu.search.level_scan import LevelScan
from knn_xp.search.algorithms.filtered import build_quantized_search
from knn_xp.search.algorithms.quantized_manhattan import QuantizedManhattanFilter
from tests.oracles import KINDS, awkward_rows, naive_neighbors


def assert_matches_definition(X, queries, k, **options):
    """Return whether the kernel, which may decline, searched too."""
    ctx = Context.of(threads=2, **options)
    expected = naive_neighbors(X, queries, k, 1)
    assert_array_equal(build_quantized_search(X, 1, 0, ctx).query(queries, k, ctx), expected)
    kernel_result = LevelScan(X, 1, 0, ctx).query(queries, k, ctx)
    if kernel_result is not None:
        assert_array_equal(kernel_result, expected)
    return kernel_result is not None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "p", "k"), [(1500, 5, 1), (900, 130, 7), (40, 64, 40)])
def test_every_kind_of_data(kind, n, p, k):
    assert_matches_definition(
        *np.split(awkward_rows(kind, np.random.default_rng(p), n + 20, p), [n]), k
    )


@pytest.mark.parametrize("scale", [2.0**-1070, 1e-200, 1, 2.0**380])
@pytest.mark.parametrize("far", [0, 3, 1e5])
def test_any_scale_and_queries_beyond_the_rows(scale, far):
    rng = np.random.default_rng(0)
    assert_matches_definition(scale * rng.random((700, 70)), scale * (far + rng.random((9, 70))), 4)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u8"])
def test_narrow_types_whose_levels_fill_a_chunk(dtype):
    X = 100 * np.random.default_rng(0).integers(0, 2, (600, 128)).astype(dtype)
    X[::50] = 100
    assert_matches_definition(X, X[:7], 3)


def test_rows_that_share_their_levels_are_ranked_exactly():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (60, 9))[rng.integers(0, 60, 2000)] + 1e-4 * rng.normal(size=(2000, 9))
    assert_matches_definition(X, X[:30] + 1e-4, 3)


@pytest.mark.parametrize(("n", "m", "p"), [(31, 1, 3), (2001, 5, 65), (1500, 135, 20)])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_the_kernel_searches_typical_rows_in_any_layout(n, m, p, dtype):
    rng = np.random.default_rng(n)
    X = (100 * rng.normal(size=(p, n + m))).astype(dtype).T
    assert assert_matches_definition(X[:n], X[n:], 5)


def test_another_algorithm_takes_over_where_the_kernel_declines():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 60))
    assert not assert_matches_definition(X, X[:3] + 100, 10)  # Clipping hides the distances.
    _, indices = kx.neighbors(X, X[:300] + 100, 10, metric="manhattan", engine="tuned")
    assert_array_equal(indices[:3], naive_neighbors(X, X[:3] + 100, 10, 1)[1])


@pytest.mark.exhaustive
def test_it_resolves_typical_queries_within_a_small_budget():
    rng = np.random.default_rng(0)
    ctx = Context.of(memory_mb=2, threads=2)
    X = rng.normal(size=(8000, 100))
    queries = rng.normal(size=(20, 100))
    levels = QuantizedManhattanFilter(X, 1, ctx)
    tracemalloc.start()
    is_unresolved = levels.find_nearest(queries, 5, ctx).is_unresolved
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ctx.memory
    assert not is_unresolved.any()
    assert_matches_definition(X, queries, 5, memory_mb=0.3)
