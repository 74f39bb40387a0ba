"""The choice of an algorithm follows the cost model, and never changes a result."""

import csv
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.search import algorithms
from knn_xp.search.algorithms import ALGORITHMS, Dispatcher, SearchShape, costs, force_algorithm
from knn_xp.search.reductions import Nearest
from tests.oracles import KINDS, awkward_rows, naive_neighbors

HOST_ALGORITHMS = [algorithm for algorithm in ALGORITHMS if algorithm.family != "cuda"]


def assert_matches_definition(sums, indices, X, queries, k, power=2):
    expected_sums, expected_indices = naive_neighbors(X, queries, k, power)
    assert_array_equal(sums, expected_sums)
    assert_array_equal(indices, expected_indices)


def get_leaf_sizes(dispatcher):
    searchers = dispatcher.searchers.values()
    return [searcher.leaf_size for searcher in searchers if hasattr(searcher, "leaf_size")]


def test_the_cost_table_has_every_algorithm_and_every_term():
    header, *rows = csv.reader(costs.COSTS_PATH.read_text("utf-8").splitlines())
    shape = SearchShape(batch=1, n=9, p=1, m=1, k=1, power=2)
    assert header[2:] == list(costs.count_operations(shape))
    names = {name for name, phase, *_ in rows if phase == "query"}
    assert names == {algorithm.name for algorithm in ALGORITHMS}


@pytest.mark.default_cases(40)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("algorithm", HOST_ALGORITHMS, ids=lambda algorithm: algorithm.name)
def test_every_algorithm_matches_the_definition(algorithm, seed):
    rng = np.random.default_rng(seed)
    batch = rng.choice([1, 5])
    n = rng.integers(257, 900)
    m = rng.integers(1, 70)
    k = 1 + seed**2
    p = int(rng.choice([1, 2, 11]))
    power = rng.choice([1, 2, np.inf])
    if not algorithm.supports(SearchShape(batch, n, p, m, k, power)):
        p, power = (p, 1) if "levels" in algorithm.name else (1, 2)
    kind = KINDS[seed % len(KINDS)]
    X = awkward_rows(kind, rng, batch * n, p).reshape(batch, n, p)
    queries = awkward_rows(kind, rng, m, p)
    with force_algorithm(algorithm.name, allow_fallback=True):
        sums, indices = Dispatcher(X, power).find_nearest(
            queries[None], Nearest(k), slice(None), Context.of(threads=2)
        )
    for i, rows in enumerate(X):
        assert_matches_definition(sums[i], indices[i], rows, queries, k, power)


def test_a_forced_algorithm_overrides_a_cached_choice_until_the_block_ends():
    X = np.random.default_rng(0).normal(size=(3000, 2))
    index = kx.Index(X, engine="tuned")
    searchers = index._storage.dispatcher.searchers
    index.query(X, 3)
    expected = [index.query(X[:1], 3) for _ in range(3)][-1]
    with force_algorithm("scipy tree"):
        assert_array_equal(index.query(X[:1], 3), expected)
    assert searchers.pop("scipy tree")
    index.query(X[:1], 3)
    assert "scipy tree" not in searchers


def test_a_forced_algorithm_that_declines_raises_unless_it_may_fall_back():
    X = np.random.default_rng(0).normal(size=(20_000, 1))
    X[1::2] = np.nextafter(X[::2], 9)  # the kernel cannot order these values
    with force_algorithm("cpu line"), pytest.raises(RuntimeError, match="allow_fallback=True"):
        kx.neighbors(X, X[:9], 4)
    with force_algorithm("cpu line", allow_fallback=True):
        assert_array_equal(kx.neighbors(X, X[:9], 4)[1], naive_neighbors(X, X[:9], 4)[1])


def test_an_unknown_algorithm_is_rejected_with_the_valid_names():
    with pytest.raises(ValueError, match=r"'octree'; use one of .*'cpu tree'"):
        algorithms.get_algorithm("octree")


def test_small_calls_amortise_a_tree_and_then_a_finer_one(monkeypatch):
    monkeypatch.setattr(algorithms.dispatcher, "MAX_FOREGROUND_BUILD_SECONDS", np.inf)
    X = np.random.default_rng(0).normal(size=(1, 500_000, 3))
    ctx = Context.of(engine="tuned")
    dispatcher = Dispatcher(X, 2)
    leaf_sizes = []
    for row in range(600):
        sums, indices = dispatcher.find_nearest(X[:, row : row + 1], Nearest(3), slice(None), ctx)
        leaf_sizes += get_leaf_sizes(dispatcher)
    assert_matches_definition(sums[0], indices[0], X[0], X[0, 599:600], 3)
    assert 400 < len(leaf_sizes) < 600
    assert leaf_sizes[0] > 10 * leaf_sizes[-1]
    assert len(set(leaf_sizes)) < 4


@pytest.mark.parametrize(("p", "metric"), [(3, "euclidean"), (13, "euclidean"), (40, "manhattan")])
def test_calls_of_mixed_sizes_build_each_index_only_a_few_times(p, metric, monkeypatch):
    built_names = []
    build_searcher = Dispatcher._build_searcher

    def record_build(self, algorithm, *arguments):
        built_names.append(algorithm.name)
        build_searcher(self, algorithm, *arguments)

    monkeypatch.setattr(Dispatcher, "_build_searcher", record_build)
    X = np.random.default_rng(0).normal(size=(6000, p))
    index = kx.Index(X, metric=metric, engine="tuned", threads=1)
    for query_count in [1, 2000, *[1, 1, 1, 7, 40] * 12]:
        index.query(X[:query_count], 9)
        index.within(X[:1], 0.5)
    assert max(map(built_names.count, built_names)) <= 3


def test_a_long_build_runs_in_the_background(monkeypatch):
    builds = []
    monkeypatch.setattr(algorithms.dispatcher, "MAX_FOREGROUND_BUILD_SECONDS", 0)
    monkeypatch.setattr(algorithms.dispatcher, "in_background", builds.append)
    X = np.random.default_rng(0).normal(size=(200_000, 3))
    index = kx.Index(X)
    earlier_results = [index.query(X[:1], 3) for _ in range(200)]
    assert not get_leaf_sizes(index._storage.dispatcher)
    builder = threading.Thread(target=builds[-1])
    builder.start()
    builder.join()
    assert get_leaf_sizes(index._storage.dispatcher)
    assert_array_equal(index.query(X[:1], 3), earlier_results[-1])


@pytest.mark.parametrize(("dimension", "expected"), [(3, "scipy tree"), (24, "screen")])
def test_portable_code_chooses_a_tree_for_a_low_intrinsic_dimension(dimension, expected):
    rng = np.random.default_rng(0)
    coordinates = rng.normal(size=(100_000, dimension))
    basis = np.linalg.qr(rng.normal(size=(24, 24)))[0][:dimension]
    dispatcher = Dispatcher((coordinates @ basis)[None], 2)
    shape = SearchShape(batch=1, n=100_000, p=24, m=50_000, k=5, power=2)
    fastest = next(dispatcher.rank_algorithms(shape, Context.of(engine="portable")))
    assert fastest.algorithm.name == expected


def test_a_line_that_cannot_order_its_values_falls_back():
    X = np.random.default_rng(0).normal(size=(20_000, 1))
    X[1::2] = np.nextafter(X[::2], 9)
    assert_array_equal(kx.neighbors(X, X + 9, 4)[1][:99], naive_neighbors(X, X[:99] + 9, 4)[1])


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("power", [1, 2])
def test_a_sorted_line_serves_rounded_values_and_later_calls(power):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 1)).round(2)
    queries = rng.normal(size=(9001, 1)).round(3)
    index = kx.Index(X, metric="minkowski", p=power, engine="tuned", threads=2)
    for subset, k in [(queries, 10), (queries[:1], 1), (queries[:131].astype("f4"), 300)]:
        indices = index.query(subset, k)[1]
        assert_array_equal(indices[::65], naive_neighbors(X, subset[::65], k, power)[1])
    assert list(index._storage.dispatcher.searchers) == ["cpu sorted"]
