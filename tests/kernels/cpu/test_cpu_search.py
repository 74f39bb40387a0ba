"""The CPU scan and trees against a naive search: bit for bit, except for Minkowski sums."""

import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from knn_xp.backend import Context
from knn_xp.kernels.cpu.search import reservoirs, scan
from knn_xp.kernels.cpu.search.prefilter import create_prefilter
from knn_xp.kernels.cpu.search.scan import Scan
from knn_xp.kernels.cpu.search.splitting import MAX_DEPTH
from knn_xp.kernels.cpu.search.tree import ScreenedTree, Tree
from tests.oracles import KINDS, awkward_rows, naive_neighbors

# The (n, p, m) that exercise each algorithm.
SHAPES = {
    "scan": (3000, 5, 7),
    "prefiltered scan": (3001, 19, 7),
    "tree": (4000, 3, 90),
    "screen": (4000, 9, 90),
}
SEARCHERS = {"scan": Scan, "prefiltered scan": Scan, "tree": Tree, "screen": ScreenedTree}


def assert_matches_oracle(X, queries, k, power=2, algorithm=None, searcher=None, **options):
    """Query `searcher`, or a new searcher of `algorithm`, and return it."""
    ctx = Context.of(**{"threads": 2} | options)
    searcher = searcher or SEARCHERS[algorithm](X, power, 64, ctx)
    sums, indices = searcher.query(queries, k, ctx)
    expected_sums, expected_indices = naive_neighbors(X, queries, k, power)
    np.testing.assert_array_equal(indices, expected_indices, strict=True)
    np.testing.assert_allclose(sums, expected_sums, rtol=0 if power in (1, 2, np.inf) else 1e-14)
    return searcher


def draw_data(algorithm, kind="normal", seed=0):
    """Return the training rows and the queries."""
    n, p, m = SHAPES[algorithm]
    return np.split(awkward_rows(kind, np.random.default_rng(seed), n + m, p), [n])


@pytest.fixture(autouse=True)
def use_threads_on_small_inputs(monkeypatch):
    monkeypatch.setattr(reservoirs, "_MIN_TERMS_PER_THREAD", 1)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", SHAPES)
def test_every_kind_of_data(algorithm, kind):
    for k in (1, 10, 300):
        assert_matches_oracle(*draw_data(algorithm, kind, seed=k), k, algorithm=algorithm)


@pytest.mark.default_cases(13)
@pytest.mark.parametrize("power", [1, np.inf, 0.5, 1.5, 3, 40])
@pytest.mark.parametrize("algorithm", ["scan", "prefiltered scan", "tree"])
def test_other_powers(algorithm, power):
    for kind in ("normal", "heavy", "duplicated"):
        assert_matches_oracle(*draw_data(algorithm, kind), 7, power, algorithm)


@pytest.mark.default_cases(29)
@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("algorithm", SHAPES)
def test_every_dtype_over_its_full_range(algorithm, dtype):
    rng = np.random.default_rng(0)
    n, p, m = SHAPES[algorithm]
    values = rng.integers(0, 256, (n + m, p * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    values[~np.isfinite(values)] = 0
    assert_matches_oracle(values[:n], values[n:], 4, algorithm=algorithm)


@pytest.mark.parametrize("algorithm", SHAPES)
def test_any_strides(algorithm):
    X, queries = draw_data(algorithm)
    unaligned = np.ndarray(X.shape, float, b"." + X.tobytes(), 1)
    repeated = np.broadcast_to(X[:, :1], X.shape)
    for rows in (np.asfortranarray(X), X[::-1, ::-1], X[::2], unaligned, repeated):
        assert_matches_oracle(rows, np.asfortranarray(queries)[::-1], 3, algorithm=algorithm)


@pytest.mark.default_cases(7)
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    n, p, m = (int(np.exp(rng.uniform(0, np.log(limit)))) for limit in (3000, 150, 600))
    k = int(rng.choice([1, n, rng.integers(1, n + 1), min(n, 17)]))
    X, queries = np.split(awkward_rows(rng.choice(KINDS), rng, n + m, p), [n])
    power = rng.choice([1, 2, 2, np.inf])
    options = {"threads": int(rng.integers(1, 5)), "memory_mb": rng.choice([1, 100])}
    algorithms = ["scan", "tree", "screen"] if power == 2 else ["scan", "tree"]
    for algorithm in algorithms:
        assert_matches_oracle(X, queries, k, power, algorithm, **options)


@pytest.mark.default_cases(15)
@pytest.mark.parametrize("algorithm", SHAPES)
@pytest.mark.parametrize("scales", ["rows", "columns", "far queries", "tiny", "one outlier"])
def test_bounds_hold_at_any_scale(algorithm, scales):
    rng = np.random.default_rng(0)
    X, queries = draw_data(algorithm)
    match scales:
        case "rows":
            X, queries = (x * 2.0 ** rng.integers(-600, 390, (len(x), 1)) for x in (X, queries))
        case "columns":
            X, queries = (x * np.logspace(-30, 30, X.shape[1]) for x in (X, queries))
        case "far queries":
            queries *= np.logspace(0, 25, len(queries))[:, None]
        case "tiny":
            X, queries = X * 2.0**-535, queries * 2.0**-535
        case "one outlier":
            X[5] = 1e100
    with np.errstate(under="ignore"):
        searcher = assert_matches_oracle(X, queries, 5, algorithm=algorithm)
    assert "scan" in algorithm or searcher.layout.nodes["depth"].max() < MAX_DEPTH


@pytest.mark.parametrize("thickness", [1e-3, 1e-5, 1e-7, 1e-15])
@pytest.mark.parametrize("p", [7, 64])
def test_the_screen_keeps_rows_whose_bounds_overlap(p, thickness):
    rng = np.random.default_rng(p)
    shell = rng.normal(size=(2000, p))
    shell *= (1 + thickness * rng.random((2000, 1))) / np.linalg.norm(shell, axis=1, keepdims=True)
    assert_matches_oracle(shell, thickness * rng.normal(size=(40, p)), 6, algorithm="screen")


@pytest.mark.default_cases(9)
@pytest.mark.parametrize("p", [2, 15, 63, 64, 65, 130, 1000])
@pytest.mark.parametrize("shape", ["flat", "spikes", "one half", "one chunk"])
def test_the_screen_does_not_overflow_on_extreme_codes(p, shape):
    """Rows and queries that are parallel or antiparallel have the largest products."""
    rng = np.random.default_rng(p)
    columns = np.arange(p)
    masks = {"spikes": columns < 2, "one half": columns % 4 < 2, "one chunk": columns >= p - 64}
    directions = np.vstack([np.ones(p), rng.choice([-1, 1], (3, p))]) * masks.get(shape, 1)
    X = directions[rng.integers(0, 4, 440)] * rng.normal(size=(440, 1))
    X += 1e-3 * rng.normal(size=X.shape)
    assert_matches_oracle(X[:400], X[400:], 3, algorithm="screen")


@pytest.mark.parametrize("p", [4, 16, 100])
def test_the_screen_bounds_correlated_rounding_errors(p):
    rng = np.random.default_rng(p)
    # Next to a maximum code of 90, the small values round to zero, yet they decide the order.
    X = rng.uniform(0.4, 0.499, (300, p)) * rng.choice([-1, 1], (300, 1))
    X[:, 0] = 90 * rng.choice([-1, 1], 300)
    X = np.vstack([X, np.zeros((700, p))])[rng.permutation(1000)]
    queries = np.c_[np.full(20, 60), 30 * rng.choice([-1, 1], (20, 1)) + rng.random((20, p - 1))]
    assert_matches_oracle(X, queries, 5, algorithm="screen")


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("scale", [1, 1e-22, 1e-44, 3e18, 6e37])
def test_the_prefilter_bounds_float32_rounding_errors(scale, power):
    rng = np.random.default_rng(0)
    row = rng.uniform(-5, 5, 37)
    # Permutations of one row are equally far from zero, except for rounding.
    X = (scale * rng.permuted(np.tile(row, (2000, 1)), axis=1)).astype(np.float32)
    queries = np.vstack([np.zeros_like(X[:1]), X[:3], -X[:3]])
    assert create_prefilter(X, queries.astype(float), power) is not None
    assert_matches_oracle(X, queries, 5, power, "scan")
    assert_matches_oracle(X, queries[:2], 5, power, "scan")


@pytest.mark.parametrize("m", [1, 2, 3, 5, 8, 16, 17, 33])
@pytest.mark.parametrize("p", [3, 16, 41])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_prefilter_with_any_number_of_queries(dtype, p, m, monkeypatch):
    monkeypatch.setattr(scan, "_MIN_PREFILTER_TERMS", 0)
    rows = np.random.default_rng(m).normal(1000, size=(1203 + m, p)).round(1).astype(dtype)
    assert_matches_oracle(rows[m:], rows[:m], k=2, power=1 + m % 2, algorithm="scan")


def test_the_screen_distinguishes_duplicates_from_rows_with_equal_codes():
    rng = np.random.default_rng(0)
    X = rng.choice([-1.0, 1.0], (3, 20))[rng.integers(0, 3, 380)]
    X[200::7, 0] *= 1 + 2.0**-52
    for k in (1, 4, 40, 150):
        assert_matches_oracle(X, np.vstack([X[-30:], 2 * X[:3]]), k, algorithm="screen")


def test_equal_rows_make_one_leaf():
    searcher = assert_matches_oracle(np.ones((50_000, 3)), np.zeros((50, 3)), 4, algorithm="tree")
    assert len(searcher.layout.nodes) == 1


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("algorithm", ["tree", "screen"])
def test_threads_share_a_searcher(algorithm):
    X, queries = draw_data(algorithm, "discrete")
    searcher = SEARCHERS[algorithm](X, 2, 64, Context.of())
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda k: assert_matches_oracle(X, queries, k, searcher=searcher), range(1, 9))
        )


@pytest.mark.parametrize("m", [10, 300])
def test_working_memory_stays_within_the_budget(m):
    rng = np.random.default_rng(0)
    ctx = Context.of(memory_mb=1, threads=2)
    X, queries = rng.integers(0, 256, (2, 2000, 500), np.uint8)
    searcher_class = Scan if m == 10 else ScreenedTree
    searcher_class(X, 2, 64, ctx).query(queries[:m], 200, ctx)
    tracemalloc.start()
    searcher_class(X, 2, 64, ctx).query(queries[:m], 200, ctx)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    index_bytes = 0 if searcher_class is Scan else 3.2 * X.size
    output_bytes = 16 * 200 * m
    assert peak_bytes < ctx.memory + index_bytes + output_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="needs lazily committed memory")
@pytest.mark.parametrize("algorithm", SHAPES)
def test_byte_offsets_beyond_int32(algorithm):
    n, p, m = SHAPES[algorithm]
    values = np.random.default_rng(0).integers(0, 256, (n, p), np.uint8)
    X = np.ndarray((n, 2**32 // n + 1), np.uint8, mmap.mmap(-1, 2**32 + n))[:, :p]
    X[:] = values
    assert_matches_oracle(X, X[-m:], 3, algorithm=algorithm)
