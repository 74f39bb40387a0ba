"""Radius searches, against a naive loop and against the distances that `neighbors` reports."""

import pickle
import tracemalloc

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.backend import context
from knn_xp.kernels.contracts.search import ListOrder
from knn_xp.search.algorithms import ALGORITHMS, SearchShape, force_algorithm
from knn_xp.search.radius import RadiusSearch
from tests.oracles import KINDS, awkward_rows, naive_sums

RADIUS_SHAPE = SearchShape(batch=1, n=1, p=1, m=1, k=1, power=2, is_radius=True)
RADIUS_ALGORITHMS = [
    algorithm
    for algorithm in ALGORITHMS
    if algorithm.family != "cuda" and algorithm.supports(RADIUS_SHAPE)
]


def find_within_naively(X, queries, radius, power=2):
    query_rows = X if queries is None else queries
    distances = []
    indices = []
    offsets = [0]
    for row, (query, limit) in enumerate(
        zip(query_rows, np.resize(radius, len(query_rows)), strict=True)
    ):
        sums = naive_sums(X, query, power)
        row_distances = (
            np.sqrt(sums) if power == 2 else sums if power == np.inf else sums ** (1 / power)
        )
        order = np.argsort(sums, kind="stable")
        order = order[(row_distances[order] <= limit) & ((order != row) | (queries is not None))]
        distances.extend(row_distances[order])
        indices.extend(order)
        offsets.append(len(indices))
    return np.array(distances), np.array(indices, int), np.array(offsets)


def run_search(be, X, queries, radius, **options):
    query_rows = None if queries is None else be.array(queries)
    actual = kx.within(be.array(X), query_rows, radius, engine=be.engine, **options)
    return [be.host(x) for x in actual]


def assert_same(actual, expected):
    for actual_part, expected_part in zip(actual[::-1], expected[::-1], strict=True):
        np.testing.assert_array_equal(actual_part, expected_part)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_rows_matches_a_naive_loop(be, kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for p, power in [(1, 2), (3, 2), (20, 2), (2, 1), (4, np.inf)]:
        X = awkward_rows(kind, rng, rng.integers(1, 400), p)
        queries = None if rng.random() < 0.3 else awkward_rows(kind, rng, rng.integers(1, 60), p)
        # A radius that some pair has exactly puts rows on the boundary.
        radius = rng.choice(find_within_naively(X, X[:1], np.inf, power)[0][:60])
        options = {"metric": "minkowski", "p": power, "memory_mb": rng.choice([0.3, 100])}
        assert_same(
            run_search(be, X, queries, radius, **options),
            find_within_naively(X, queries, radius, power),
        )


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("algorithm", RADIUS_ALGORITHMS, ids=lambda algorithm: algorithm.name)
def test_every_algorithm_matches_the_definition(algorithm, seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(600, 1500)
    m = 40
    p = [1, 2, 11][seed % 3]
    power = [2, 1, np.inf][seed // 3]
    if not algorithm.supports(SearchShape(1, n, p, m, 1, power)):
        p = 1 if algorithm.name == "window" else p
        power = 2
    X, queries = (awkward_rows(KINDS[seed], rng, size, p) for size in (n, m))
    # Most lists are short, and a few outgrow any first guess.
    all_distances = find_within_naively(X, queries, np.inf, power)[0].reshape(m, n)
    radii = all_distances[np.arange(m), (n * rng.random(m) ** 6).astype(int)]
    for radius in (radii, radii.min(), np.inf):
        with force_algorithm(algorithm.name, allow_fallback=True):
            actual = kx.within(X, queries, radius, metric="minkowski", p=power, threads=2)
        assert_same(actual, find_within_naively(X, queries, radius, power))


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_many_queries_come_back_in_their_own_order(engine):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 50, (20_000, 3))
    radii = 4 * rng.random(20_000)
    index = pickle.loads(pickle.dumps(kx.Index(X, engine=engine, threads=2)))
    distances, indices, offsets = index.within(radius=radii)
    for row in range(0, len(X), 499):
        row_distances, rows, _ = find_within_naively(X, X[row : row + 1], radii[row])
        span = slice(offsets[row], offsets[row + 1])
        assert_same(
            (distances[span], indices[span]), (row_distances[rows != row], rows[rows != row])
        )


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("power", [1, 2, 3, 30, np.inf])
@pytest.mark.parametrize("size", [1, 1e15])
def test_near_queries_with_long_lists_share_scipys_tree(power, size):
    rng = np.random.default_rng(0)
    X = size * rng.random((2000, 2))
    queries = size * rng.random((200, 2))
    radii = size * rng.uniform(0.15, 0.25, 200)
    with force_algorithm("scipy tree"):
        actual = kx.within(X, queries, radii, metric="minkowski", p=power)
    assert_same(actual[1:], find_within_naively(X / size, queries / size, radii / size, power)[1:])


def test_chunks_that_need_no_order_hold_the_same_rows(be):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 12, (3000, 2))
    query_count = 0
    radius_search = kx.Index(be.array(X), engine=be.engine, memory_mb=2).create_radius_search(
        be.array(X[:150]), 3
    )
    distances, indices, offsets = find_within_naively(X, X[:150], 3)
    for rows, chunk in radius_search.iter_chunks(order=ListOrder.ANY):
        values, chunk_indices, chunk_offsets = map(be.host, chunk)
        order = np.lexsort(
            (
                chunk_indices,
                values,
                np.repeat(np.arange(len(chunk_offsets) - 1), np.diff(chunk_offsets)),
            )
        )
        span = slice(offsets[query_count], offsets[rows.stop])
        query_count = rows.stop
        assert_same((values[order], chunk_indices[order]), (distances[span], indices[span]))
    assert query_count == 150


@pytest.mark.default_cases(11)
@pytest.mark.parametrize("power", [1, 2, 3, 40])
@pytest.mark.parametrize(
    "sizes",
    [(1e-300, 1e-300), (1e300, 1e300), (1, 1e-200), (1, 1e-12), (1, 1e200), (1e200, 1), (1e12, 1)],
)
def test_extreme_values_agree_with_the_nearest_rows(be, sizes, power):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2)) * np.where(np.arange(60) < 48, *sizes)[:, None]
    index = kx.Index(be.array(X), metric="minkowski", p=power, engine=be.engine)
    queries = be.array(np.r_[X[44:52], [[0, 0]], [[1e250, 0]]])
    distances, indices = (be.host(x) for x in index.query(queries, 60))
    for radii in (np.zeros(10), 1.001 * distances[:, 5], 1.001 * distances[:, 55]):
        actual = [be.host(x) for x in index.within(queries, radii)]
        is_within = distances <= radii[:, None]
        np.testing.assert_array_equal(np.diff(actual[2]), is_within.sum(axis=1))
        np.testing.assert_array_equal(actual[1], indices[is_within])
        np.testing.assert_allclose(actual[0], distances[is_within], rtol=1e-14)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize(
    ("kind", "n", "p", "m", "rank", "metric"),
    [
        ("normal", 5000, 1, 5000, 100, "euclidean"),
        ("heavy", 5000, 3, 2000, 100, "euclidean"),
        ("normal", 3000, 2, 200, 2999, "manhattan"),
        ("normal", 2000, 40, 150, 900, "euclidean"),
        ("clustered", 1000, 16, 300, 100, "euclidean"),
        ("duplicated", 3000, 8, 500, 0, "chebyshev"),
        ("normal", 1000, 30, 2000, 100, "cosine"),
    ],
)
def test_the_budget_holds_when_the_answer_is_larger(engine, kind, n, p, m, rank, metric):
    rng = np.random.default_rng(0)
    options = {"metric": metric, "engine": engine, "threads": 2}
    X, queries = (awkward_rows(kind, rng, size, p) for size in (n, m))
    radius = np.median(kx.neighbors(X, queries[:9], rank + 1, metric=metric)[0][:, -1])
    expected = kx.within(X, queries, radius, **options)
    kx.within(X, queries[:50], radius, memory_mb=0.2, **options)  # this loads what it needs
    tracemalloc.start()
    try:
        actual = kx.within(X, queries, radius, memory_mb=3, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(actual, expected)
    assert peak - sum(x.nbytes for x in actual) - X.nbytes < 3 * 2**20


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_an_answer_beyond_the_memory_is_refused_from_a_sample(engine, monkeypatch):
    monkeypatch.setattr(context, "free_memory", lambda: 2**33)
    monkeypatch.delattr(RadiusSearch, "iter_chunks")
    X = np.random.default_rng(0).random((200_000, 2))
    with pytest.raises(MemoryError, match=r"within the radius would need .* use a smaller radius"):
        kx.within(X, radius=0.3, memory_mb=50, engine=engine)


def test_what_the_sample_misses_is_refused_by_the_count(monkeypatch):
    monkeypatch.setattr(context, "free_memory", lambda: 2**20)
    monkeypatch.setattr(context, "MB", 2**12)  # so that an answer of 1 MB is checked
    radii = np.where(np.arange(20_000) % 2000 == 7, np.inf, 0)
    with pytest.raises(MemoryError, match="within the radius would need"):
        kx.within(np.arange(20_000), radius=radii, memory_mb=500)


def test_a_float32_radius_is_rounded_as_the_distances_are(be):
    X = np.float32([0, 0.1, 0.7, 0.71])
    assert run_search(be, X, X[:1], 0.1)[1].tolist() == [0, 1]  # float32's 0.1 is above float64's
    assert run_search(be, X, X[:1], 0.7)[1].tolist() == [0, 1, 2]
    assert run_search(be, X, X[:1], 1e300)[1].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "metric", ["euclidean", "manhattan", "minkowski", "cosine", "mahalanobis", "precomputed"]
)
def test_the_distance_of_a_neighbour_is_a_radius_that_just_holds_it(be, metric, dtype):
    rng = np.random.default_rng(0)
    X, queries = (rng.random((n, 200 if metric == "precomputed" else 3)) for n in (200, 50))
    options = {"metric": metric, "p": 3 if metric == "minkowski" else None, "engine": be.engine}
    index = kx.Index(be.array(X, dtype), **options)
    queries = be.array(queries, dtype)
    distances, indices = (be.host(x) for x in index.query(queries, 40))
    for radii, k in [(distances[:, -1], 40), (np.nextafter(distances[:, -1], 0), 39)]:
        actual = [be.host(x) for x in index.within(queries, radii)]
        assert actual[0].dtype == dtype
        assert_same(actual, (distances[:, :k].ravel(), indices[:, :k].ravel(), k * np.arange(51)))


def test_radii_of_zero_and_infinity_and_empty_answers(be):
    X = np.random.default_rng(0).integers(0, 4, (70, 2))
    for queries, radius in [(None, 0), (None, np.inf), (X + 0.5, 0.1), (X[:0], 1)]:
        assert_same(run_search(be, X, queries, radius), find_within_naively(X, queries, radius))
    assert_same(run_search(be, X[:1], None, 1), ([], [], [0, 0]))


@pytest.mark.parametrize(
    ("X", "radius", "message"),
    [
        ([1, 2], -1, "radius=-1.0 must be a number of at least 0"),
        ([1, 2], [1, np.nan], "radius=nan must be"),
        ([1, 2], [1, 2, 3], "one for each of the 2 queries"),
        ([1, 2], "far", "radius holds"),
        (np.ones((2, 3, 1)), 1, "search the members one by one"),
    ],
)
def test_bad_input_is_explained(X, radius, message):
    with pytest.raises(ValueError, match=message):
        kx.within(X, radius=radius)


def test_a_huge_value_moves_no_other_rows_boundary(be):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    queries = rng.normal(size=(30, 5))
    X[7, 0] = 1e150
    actual = kx.neighbors(be.array(X), be.array(queries), 200, engine=be.engine)
    radii = be.host(actual[0])[:, 9]
    assert_same(run_search(be, X, queries, radii), find_within_naively(X, queries, radii))
    assert np.diff(find_within_naively(X, queries, radii)[2]).tolist() == [10] * 30
