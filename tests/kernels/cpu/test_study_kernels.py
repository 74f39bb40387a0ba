"""The CPU kernels of studies against the definition, at sizes that take each code path."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knn_xp.backend import Context, philox
from knn_xp.kernels.contracts.knn import KNNRequest
from knn_xp.kernels.cpu import random
from knn_xp.kernels.cpu.batched_search import algorithms
from knn_xp.kernels.cpu.knn import fused
from tests.kernels.test_conformance import compute_naive_sums
from tests.oracles import KINDS, awkward_rows, naive_neighbors

CTX = Context.of(threads=2, engine="tuned")
# n, p, m, k
SHAPES_BY_LAYOUT = {
    "line": [(5, 1, 3, 5), (80, 1, 141, 30), (700, 1, 13, 700)],
    "lanes": [
        (9, 2, 1, 1),
        (80, 20, 17, 50),
        (999, 10, 9, 100),
        (4500, 7, 9, 3),
        (2500, 3, 9, 600),
    ],
    "slabs": [
        (4097, 1, 25, 2),
        (9000, 2, 27, 40),
        (3000, 3, 41, 1),
        (9000, 2, 24, 700),
        (1500, 2, 1, 1100),
    ],
}
SHAPES = [(layout, *shape) for layout, shapes in SHAPES_BY_LAYOUT.items() for shape in shapes]


def draw_rows(kind, rng, count, n, p):
    if kind == "rounded":  # distances that are equal but for their last bits
        return rng.normal(size=(count, n, p)).round(1)
    if kind == "inflated":
        return rng.normal(size=(count, n, p)) * (rng.random((count, n, 1)) < 0.7)
    return np.stack([awkward_rows(kind, rng, n, p) for _ in range(count)])


def check_nearest(layout, X, queries, k, power=2, ctx=CTX):
    neighbors = getattr(algorithms, f"search_by_{layout}")(X, queries, k, power, ctx)
    if neighbors is None:  # only values that are nearly equal make a line decline
        differences = np.diff(np.sort(X[..., 0]))
        assert layout == "line"
        assert differences[differences > 0].min() <= max(
            2e-15 * np.ptp(np.append(X, queries)), 1e-147
        )
        return
    sums, indices = neighbors
    for i, rows in enumerate(X):
        expected = naive_neighbors(rows, queries[i % len(queries)], k, power)
        assert_array_equal(indices[i], expected[1])
        assert_array_equal(sums[i], expected[0])


@pytest.mark.default_cases(75)
@pytest.mark.parametrize("kind", [*KINDS, "rounded", "inflated"])
@pytest.mark.parametrize(("layout", "n", "p", "m", "k"), SHAPES)
def test_every_layout_matches_the_definition(kind, layout, n, p, m, k):
    rng = np.random.default_rng(n)
    check_nearest(layout, draw_rows(kind, rng, 2, n, p), draw_rows(kind, rng, 1, m, p), k)


@pytest.mark.default_cases(15)
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_with_unlike_members(seed):
    rng = np.random.default_rng(seed)
    n, m = int(2 ** rng.uniform(0, 12.5)), rng.integers(1, 40)
    p, k = rng.choice([1, 1, 2, 3, 9]), int(n ** rng.random())
    kinds = rng.choice([*KINDS, "rounded", "inflated"], 3)
    X = np.concatenate([draw_rows(kind, rng, 1, n, p) for kind in ["normal", *kinds]])
    queries = X[:, rng.integers(n, size=m)] if seed % 2 else draw_rows(kinds[0], rng, 1, m, p)
    for layout in ["lanes"] + ["line"] * (X.shape[2] == 1) + ["slabs"] * (n > 256):
        check_nearest(layout, X, queries, k, [1, 2, np.inf][seed % 3], Context.of(threads=1))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
@pytest.mark.parametrize(("n", "p"), [(60, 1), (2000, 2)])
def test_any_type_and_strides(dtype, n, p):
    X = np.asfortranarray(np.random.default_rng(0).uniform(0, 255, (3, n, p)).astype(dtype))
    check_nearest("line" if p == 1 else "slabs", X[:, ::-1], X[:1, :60:2], 7)


@pytest.mark.parametrize(
    ("values", "query"), [(1e-20, 1.0), (1e-170, 0.0), (5e-324, 0.0), (2.0**390, 2.0**399)]
)
@pytest.mark.parametrize(("n", "m"), [(20, 9), (2000, 24)])
def test_distinct_values_whose_sums_round_together(values, query, n, m):
    X = values * np.random.default_rng(0).integers(-500, 500, (2, n, 1))
    for layout in ["line", "lanes"] + ["slabs"] * (n > 256):
        check_nearest(layout, X, np.full((1, m, 1), query), 5)


@pytest.mark.default_cases(7)
@pytest.mark.parametrize(("layout", "n", "p", "m", "k"), SHAPES)
@pytest.mark.parametrize("memory_mb", [None, 2])
@pytest.mark.parametrize(("kind", "sets"), [("normal", 1), ("rounded", 2)])
def test_knn_sums_in_every_layout(layout, n, p, m, k, memory_mb, kind, sets):
    rng, ks = np.random.default_rng(m), (k, 1, (k + 1) // 2, k)
    X, points = draw_rows(kind, rng, 4, n, p).reshape(2, 2, n, p), draw_rows(kind, rng, sets, m, p)
    y, variances = rng.normal(size=(2, 2, n)), rng.random((2, 2, n))
    arguments = (X, y, variances, points, ks, True, rng.random((sets, m, 4)))
    sums = fused.compute_sums(KNNRequest(*arguments, layout), Context.of(memory_mb=memory_mb))
    assert_allclose(sums, compute_naive_sums(*arguments), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("groups", "replicates"), [(50, 1), (7, 6), (2, 45)])
def test_tiles_of_whole_groups_and_of_parts_of_one(groups, replicates):
    rng = np.random.default_rng(groups)
    X, y = rng.normal(size=(groups, replicates, 9, 1)).round(1), rng.random((groups, replicates, 9))
    arguments = (
        X,
        y,
        2.0,
        rng.normal(size=(groups, 3, 1)),
        (2, 5),
        True,
        rng.random((groups, 3, 1)),
    )
    sums = fused.compute_sums(KNNRequest(*arguments, "line"), Context.of(memory_mb=0.1))
    assert_allclose(sums, compute_naive_sums(*arguments), rtol=1e-12, atol=1e-12)


def test_many_queries_are_tiled_within_the_budget():
    rng, ctx = np.random.default_rng(0), Context.of(memory_mb=1, threads=2)
    X, queries = rng.normal(size=(3, 200, 2)), rng.normal(size=(1, 5000, 2))
    expected = algorithms.search_by_lanes(X, queries, 40, 2, CTX)
    tracemalloc.start()
    sums, indices = algorithms.search_by_lanes(X, queries, 40, 2, ctx)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= ctx.memory + sums.nbytes + indices.nbytes
    assert_array_equal(indices, expected[1])
    assert_array_equal(indices[2, ::97], naive_neighbors(X[2], queries[0, ::97], 40)[1])
    assert not algorithms.search_by_lanes(np.zeros((2, 10**5, 2)), queries, 40, 2, ctx)


@pytest.mark.parametrize("size", [1, 15, 63, 64, 65, 100_001])
def test_uniforms_are_identical_and_normals_differ_by_rounding(size):
    arguments = (2**64 - 1, 35, np.array([2**53 - 1, 0, 7]), size)
    for normal in (False, True):
        values = random.fill(philox.Request(*arguments, normal, 0, 1), CTX)
        expected = philox.fill(philox.Request(*arguments, normal, 0, 1), CTX)
        assert_allclose(values, expected, rtol=0, atol=5e-15 * normal)
