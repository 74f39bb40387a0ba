"""Every metric against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import knn_xp as kx

MIX = np.random.default_rng(1).normal(size=(4, 4))
VI = MIX @ MIX.T
METRICS = [
    ("euclidean", {}),
    ("cityblock", {}),
    ("chebyshev", {}),
    ("cosine", {}),
    ("minkowski", {}),
    ("minkowski", {"p": 1}),
    ("minkowski", {"p": 3}),
    ("minkowski", {"p": 0.5}),
    ("minkowski", {"p": np.inf}),
    ("mahalanobis", {"VI": VI}),
    ("mahalanobis", {}),
]


def compute_scipy_distances(X, queries, metric, options):
    if metric == "mahalanobis" and not options:
        options = {"VI": np.linalg.inv(np.cov(X.T))}
    return cdist(queries, X, metric, **options)


def assert_matches_matrix(be, actual, matrix, k):
    assert_array_equal(be.host(actual[1]), np.argsort(matrix, stable=True)[:, :k])
    assert_allclose(be.host(actual[0]), np.sort(matrix)[:, :k], rtol=1e-9)


@pytest.mark.parametrize(("metric", "options"), METRICS, ids=lambda value: str(value)[:12])
class TestAgainstSciPy:
    def test_queries(self, be, metric, options):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(1200, 4)) @ MIX
        queries = rng.normal(size=(60, 4))
        actual = kx.neighbors(
            be.array(X), be.array(queries), 6, metric=metric, engine=be.engine, **options
        )
        assert_matches_matrix(be, actual, compute_scipy_distances(X, queries, metric, options), 6)

    @pytest.mark.default_cases(23)
    def test_each_batch_member_without_self(self, be, metric, options):
        X = np.random.default_rng(0).normal(size=(3, 40, 4)) @ MIX
        distances, indices = kx.neighbors(
            be.array(X), k=5, metric=metric, engine=be.engine, memory_mb=0.02, **options
        )
        for i, rows in enumerate(X):
            matrix = compute_scipy_distances(rows, rows, metric, options)
            np.fill_diagonal(matrix, np.inf)
            assert_matches_matrix(be, (distances[i, ...], indices[i, ...]), matrix, 5)


def test_precomputed(be):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (50, 2))
    queries = rng.integers(0, 4, (9, 2))
    row_distances = cdist(X, X)
    query_distances = cdist(queries, X)
    index = kx.Index(be.array(row_distances), metric="precomputed", engine=be.engine)
    assert_matches_matrix(be, index.query(be.array(query_distances), 7), query_distances, 7)
    np.fill_diagonal(row_distances, np.inf)
    assert_matches_matrix(be, index.query(k=7), row_distances, 7)


@pytest.mark.parametrize("metric", ["cosine", "mahalanobis"])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_metrics_without_units_ignore_scale(be, metric, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4)) @ MIX
    queries = rng.normal(size=(9, 4))
    units = scale * (np.array([1, 1e-9, 1e9, 3]) if metric == "mahalanobis" else 1)
    actual = kx.neighbors(
        be.array(X * units), be.array(queries * units), 4, metric=metric, engine=be.engine
    )
    assert_matches_matrix(be, actual, compute_scipy_distances(X, queries, metric, {}), 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "hemming"}, "metric='hemming' must be one of 'euclidean'"),
        ({"p": 3}, "p=3 is the power of metric='minkowski'"),
        ({"metric": "minkowski", "p": 0}, "p=0 must be a number above 0"),
        ({"metric": "minkowski", "p": np.nan}, "p=nan must be a number above 0"),
        ({"VI": np.eye(2)}, "VI is the matrix of metric='mahalanobis'"),
        ({"metric": "mahalanobis", "VI": np.eye(3)}, r"VI has shape \(3, 3\)"),
        ({"metric": "mahalanobis", "VI": -np.eye(2)}, "positive semi-definite"),
        ({"metric": "mahalanobis"}, "covariance of X is singular"),
        ({"metric": "precomputed"}, "needs the square matrix"),
    ],
)
def test_bad_metrics(options, message):
    with pytest.raises(ValueError, match=message):
        kx.neighbors([[0, 0], [1, 2], [2, 4]], **options)


def test_precomputed_distances_are_not_negative():
    with pytest.raises(ValueError, match="queries holds -1"):
        kx.neighbors([[0, 1], [1, 0]], [[1, -1]], metric="precomputed")
