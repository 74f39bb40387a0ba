"""Under cosine distance a dense row of zeros is at distance 1 from every row, in any search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx


def compute_cosine_matrix(queries, X):
    a, b = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300) for x in (queries, X))
    return 1 - a @ b.T


@pytest.mark.parametrize("zeros", ["rows", "queries", "both"])
@pytest.mark.parametrize("radius", [0.7, 1, 1.4])
def test_a_radius_of_1_reaches_them(be, radius, zeros):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4))
    queries = rng.normal(size=(7, 4))
    X[::9] *= zeros == "queries"
    queries[3] *= zeros == "rows"
    actual = kx.within(be.array(X), be.array(queries), radius, metric="cosine", engine=be.engine)
    distances, indices, offsets = map(be.host, actual)
    for i, row in enumerate(compute_cosine_matrix(queries, X)):
        expected_indices = np.argsort(row, stable=True)[: np.count_nonzero(row <= radius)]
        assert_array_equal(indices[offsets[i] : offsets[i + 1]], expected_indices)
        assert_allclose(distances[offsets[i] : offsets[i + 1]], row[expected_indices], atol=1e-14)


def test_single_queries_on_a_built_index(be):
    X = np.random.default_rng(1).normal(size=(30, 3))
    X[[4, 20]] = 0
    for rows in (X, X[5:20]):
        index = kx.Index(be.array(rows), metric="cosine", engine=be.engine)
        for query in X[[0, 4, 1, 4], None]:
            expected = np.argsort(compute_cosine_matrix(query, rows), stable=True)
            assert_array_equal(be.host(index.query(be.array(query), len(rows))[1]), expected)


def test_standardising_makes_the_mean_such_a_row(be):
    X = np.array([[0.0, 0], [2, 0], [0, 2], [2, 2], [1, 1]])
    y = np.array([0.0, 1, 2, 3, 9])
    model = kx.KNN(k=2, metric="cosine", scale=True)
    actual = model.predict(*map(be.array, (X, y, [[1.0, 1], [3, 3]])), engine=be.engine)
    assert_allclose(be.host(actual), [[y.mean(), (3 + (1 + 2 + 9) / 3) / 2]])
