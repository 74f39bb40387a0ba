"""Memory, threads and processes change nothing but the time that a search takes."""

import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

import knn_xp as kx
from tests.oracles import awkward_rows, naive_neighbors

MB = 2**20


@pytest.fixture(params=["portable", "tuned"])
def engine(request):
    return request.param


def draw_data(kind, n, p, m):
    rng = np.random.default_rng(p)
    return awkward_rows(kind, rng, n, p), awkward_rows(kind, rng, m, p)


def measure_working_memory(X, queries, k, **options):
    """The peak in megabytes, beyond the outputs, once the kernels are loaded."""
    kx.neighbors(X, queries, k, **options | {"memory_mb": None})
    tracemalloc.start()
    try:
        outputs = kx.neighbors(X, queries, k, **options)
        return (tracemalloc.get_traced_memory()[1] - sum(x.nbytes for x in outputs)) / MB
    finally:
        tracemalloc.stop()


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "mahalanobis"])
@pytest.mark.parametrize(("kind", "p"), [("discrete", 6), ("offset", 20)])
def test_tiles_threads_and_query_batches_change_no_digit(engine, metric, kind, p):
    X, queries = draw_data(kind, 2000, p, 150)
    X = X + 0.1
    queries = queries + 0.1
    expected = kx.neighbors(X, queries, 5, metric=metric, engine="portable", threads=1)
    for options in [{"threads": 3}, {"memory_mb": 1, "threads": 2}, {"memory_mb": 0.2}]:
        index = kx.Index(X, metric=metric, engine=engine, **options)
        for part in [slice(0, 1), slice(None), slice(7, 12), slice(100, 140)]:
            for actual_part, expected_part in zip(
                index.query(queries[part], 5), expected, strict=True
            ):
                assert_array_equal(actual_part, expected_part[part])


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("kind", "n", "p", "m", "k", "metric"),
    [
        ("normal", 20_000, 1, 4000, 10, "euclidean"),
        ("normal", 20_000, 3, 200, 10, "euclidean"),
        ("normal", 5000, 60, 100, 10, "euclidean"),
        ("normal", 5000, 60, 3, 10, "euclidean"),
        ("normal", 3000, 8, 100, 1000, "euclidean"),
        ("sorted", 8000, 8, 200, 10, "euclidean"),
        ("clustered", 4000, 16, 100, 10, "euclidean"),
        ("duplicated", 8000, 16, 300, 10, "euclidean"),
        ("discrete", 4000, 10, 300, 10, "manhattan"),
        ("normal", 1000, 30, 2000, 2, "cosine"),
    ],
)
def test_the_budget_holds(engine, kind, n, p, m, k, metric):
    X, queries = draw_data(kind, n, p, m)
    prepared = 0 if engine == "portable" and metric != "cosine" else X.nbytes / MB
    assert (
        measure_working_memory(X, queries, k, metric=metric, engine=engine, memory_mb=2)
        < 2 + prepared
    )


def test_the_budget_holds_for_a_batch_and_without_queries(engine):
    X = np.random.default_rng(0).normal(size=(100, 100, 3))
    assert measure_working_memory(X, None, 10, engine=engine, memory_mb=1) < 1 + X.nbytes / MB


@pytest.mark.exhaustive
def test_narrow_queries_are_never_cast_whole(engine):
    queries = np.random.default_rng(0).integers(0, 256, (4000, 1000), dtype=np.uint8)
    assert (
        measure_working_memory(queries[:10], queries, 1, engine=engine, memory_mb=1, threads=1) < 1
    )


def test_a_read_only_memory_map_stays_on_disk(engine, tmp_path):
    X, queries = draw_data("normal", 20_000, 20, 30)
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    try:
        index = kx.Index(mapped, engine=engine, memory_mb=1)
        assert tracemalloc.get_traced_memory()[1] < MB
    finally:
        tracemalloc.stop()
    assert_array_equal(index.query(queries, 3)[1], naive_neighbors(X, queries, 3)[1])


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "mahalanobis"])
def test_an_index_pickles(be, metric):
    X, queries = map(be.array, draw_data("normal", 1500, 5, 50))
    index = kx.Index(X, metric=metric, engine=be.engine)
    expected = index.query(queries, 3)
    for actual_part, expected_part in zip(
        pickle.loads(pickle.dumps(index)).query(queries, 3), expected, strict=True
    ):
        assert_array_equal(be.host(actual_part), be.host(expected_part))


def test_a_pickled_index_holds_its_rows_once():
    X, _ = draw_data("normal", 5000, 10, 1)
    assert len(pickle.dumps(kx.Index(X))) < 1.1 * X.nbytes


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("p", [1, 3, 30])
def test_threads_share_an_index(engine, p):
    X, queries = draw_data("normal", 4000, p, 200)
    index = kx.Index(X, engine=engine, memory_mb=4)
    pools = threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda k: index.query(queries, k)[1], range(1, 13)))
    _, expected = naive_neighbors(X, queries, 12)
    for indices in actual:
        assert_array_equal(indices, expected[:, : indices.shape[1]])
    assert threadpool_info()[: len(pools)] == pools


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_search(engine):
    X, queries = draw_data("normal", 10_000, 20, 1000)
    options = {"k": 3, "engine": engine, "threads": 2}
    _, expected = kx.neighbors(X, queries, **options)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        _, indices = pool.apply_async(kx.neighbors, (X, queries), options).get(timeout=60)
    assert_array_equal(indices, expected)


@pytest.mark.exhaustive
def test_a_small_search_does_not_load_the_compiler():
    script = (
        "import sys, numpy, knn_xp\n"
        "for p in (1, 3, 100):\n"
        "    X = numpy.random.default_rng(0).normal(size=(2000, p))\n"
        "    knn_xp.neighbors(X, X[:500], 5)\n"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
