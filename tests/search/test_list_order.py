"""Long radius lists in each order, and single radius queries, against a naive loop."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.backend import context
from knn_xp.estimators import NearestNeighbors
from knn_xp.search.algorithms import force_algorithm
from tests.oracles import awkward_rows, naive_sums


def assert_lists_match(X, queries, radii, distances, indices, *, sort_results):
    assert len(distances) == len(indices) == len(queries)
    for query, radius, actual_distances, actual_indices in zip(
        queries, radii, distances, indices, strict=True
    ):
        sums = naive_sums(X, query, 2)
        rows = np.argsort(sums, stable=True) if sort_results else np.arange(len(X))
        rows = rows[np.sqrt(sums[rows]) <= radius]
        assert_array_equal(actual_indices, rows)
        assert_array_equal(actual_distances, np.sqrt(sums[rows]))


@pytest.mark.parametrize("sort_results", [False, True])
@pytest.mark.parametrize("kind", ["normal", "heavy", "duplicated"])
def test_the_kernel_sorts_lists_of_every_length(kind, sort_results):
    rng = np.random.default_rng(0)
    X = awkward_rows(kind, rng, 60_000, 2)
    lengths = [1, 20, 63, 64, 65, 100, 117, 119, 600, 5000]
    queries = X[: len(lengths)]
    radii = [
        np.sqrt(np.partition(naive_sums(X, query, 2), length - 1)[length - 1])
        for query, length in zip(queries, lengths, strict=True)
    ]
    with force_algorithm("cpu tree"):
        lists = NearestNeighbors().fit(X).radius_neighbors(queries, radii, True, sort_results)
    assert_lists_match(X, queries, radii, *lists, sort_results=sort_results)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("sort_results", [False, True])
@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize("p", [1, 3, 12])
def test_long_lists_are_returned_in_chunks(p, engine, sort_results):
    rng = np.random.default_rng(p)
    X = rng.random((1500, p))
    queries = rng.random((150, p))
    radii = np.sqrt(p) * rng.uniform(0.25, 0.5, len(queries))
    model = NearestNeighbors(engine=engine, memory_mb=4, n_jobs=2).fit(X)
    lists = model.radius_neighbors(queries, radii, sort_results=sort_results)
    assert_lists_match(X, queries, radii, *lists, sort_results=sort_results)


@pytest.mark.exhaustive
def test_chunks_that_the_sample_misses_are_still_refused(monkeypatch):
    monkeypatch.setattr(context, "free_memory", lambda: 2**20)
    monkeypatch.setattr(context, "MB", 2**12)  # so that a result of 1 MB is checked
    radii = np.where(np.arange(20_000) % 2000 == 7, np.inf, 0)
    model = NearestNeighbors(memory_mb=500).fit(np.arange(20_000)[:, None])
    with pytest.raises(MemoryError, match="within the radius would need"):
        model.radius_neighbors(radius=radii)


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_single_queries_alternate_with_nearest_neighbor_queries(engine):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 30, (3000, 2)).astype(float)
    index = kx.Index(X, engine=engine)
    index.query(X, 1)
    for row, radius in enumerate([0, 1, np.nextafter(2, 0), 2.0, 12.5, 100] * 3):
        query = X[row : row + 1]
        distances, indices, offsets = index.within(query, radius)
        assert offsets.tolist() == [0, len(indices)]
        assert_lists_match(X, query, [radius], [distances], [indices], sort_results=True)
        assert index.query(query, 1)[1].item() == indices[0]
