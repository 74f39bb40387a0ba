"""A sparse neighbour graph under metric="precomputed" gives the answers of the rows behind it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors as sklearn_neighbors
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_predict

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressorCV

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(80, 3)), RNG.normal(size=(12, 3))
Y = X[:, 0] + RNG.normal(size=80)


def build_graphs(neighbor_count, rows=X):
    transformer = sklearn_neighbors.KNeighborsTransformer(n_neighbors=neighbor_count).fit(rows)
    return transformer.transform(rows), transformer.transform(QUERIES)


def assert_same_table(actual, expected):
    actual, expected = (result.table().select_dtypes("number") for result in (actual, expected))
    assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil"])
def test_searches_match_scikit_learn(sparse_format):
    graph, query_graph = (graph.asformat(sparse_format) for graph in build_graphs(6))
    reference = sklearn_neighbors.NearestNeighbors(n_neighbors=6).fit(X)
    index = pickle.loads(pickle.dumps(kx.Index(graph, metric="precomputed")))
    for queries, rows in [(None, None), (query_graph, QUERIES), (cdist(QUERIES, X), QUERIES)]:
        expected = reference.kneighbors(rows)
        assert_allclose(kx.neighbors(graph, queries, 6, metric="precomputed"), expected)
        assert_allclose(index.query(queries, 6), expected)


def test_a_graph_of_queries_is_not_made_dense_beside_a_dense_matrix():
    _, query_graph = build_graphs(3)
    indices = kx.neighbors(cdist(X, X), query_graph, 3, metric="precomputed")[1]
    assert_array_equal(indices, np.argsort(cdist(QUERIES, X), axis=1)[:, :3])
    predictions = kx.KNN(3, metric="precomputed").predict(cdist(X, X), Y, query_graph)
    assert_allclose(predictions[0], Y[indices].mean(axis=1))


def test_an_absent_pair_is_within_no_radius():
    graph = sklearn_neighbors.radius_neighbors_graph(X, 0.8, mode="distance")
    _, indices, offsets = kx.within(graph, radius=np.inf, metric="precomputed")
    for row, distances in enumerate(cdist(X, X)):
        expected = np.argsort(distances)[1 : np.count_nonzero(distances <= 0.8)]
        assert_array_equal(indices[offsets[row] : offsets[row + 1]], expected)


@pytest.mark.parametrize("lists_self", [True, False])
@pytest.mark.parametrize("cv", ["loo", KFold(5), KFold(2)], ids=["loo", "5 folds", "2 folds"])
def test_cross_validate_matches_scikit_learn(cv, lists_self):
    graph = sklearn_neighbors.kneighbors_graph(X, 30, mode="distance", include_self=lists_self)
    best = kx.cross_validate(graph, Y, kx.KNN(4, metric="precomputed"), cv=cv).table().iloc[0]
    reference = sklearn_neighbors.KNeighborsRegressor(4)
    held_out = cross_val_predict(reference, X, Y, cv=LeaveOneOut() if cv == "loo" else cv)
    assert_allclose(best.error, np.mean((held_out - Y) ** 2))
    assert_allclose(best.train_error, np.mean((reference.fit(X, Y).predict(X) - Y) ** 2))


OPTIONS = [{}, {"weights": "distance"}, {"weights": "gaussian"}, {"ties": "random"}]


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("rows", [X, X.round()], ids=["distinct", "tied"])
def test_studies_match_the_dense_matrix(rows, options):
    graph, query_graph = build_graphs(60, rows)
    dense, dense_queries = cdist(rows, rows), cdist(QUERIES, rows)
    model = kx.KNN([1, 3], metric="precomputed", **options)
    models = [model, kx.Tuned(model), kx.Tuned(model, cv=KFold(3))]
    for y in (Y, np.where(Y > 0, "high", "low")):
        for settings in ({}, {"cv": KFold(4)}, {"groups": np.arange(80) % 5}):
            assert_same_table(*(kx.cross_validate(x, y, model, **settings) for x in (graph, dense)))
    assert_same_table(*(kx.cross_validate(x, Y, models, cv=KFold(4)) for x in (graph, dense)))
    for scheme in ("halves", "bootstrap"):
        assert_same_table(*(kx.resample(x, Y, model, 6, scheme=scheme) for x in (graph, dense)))
    for study in (kx.cross_validate, kx.resample):
        settings = {"replicates": 6} if study is kx.resample else {}
        expected = study(dense, Y, model, test=(dense_queries, Y[:12]), **settings)
        for training, test in [(graph, query_graph), (dense, query_graph), (graph, dense_queries)]:
            assert_same_table(study(training, Y, model, test=(test, Y[:12]), **settings), expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_fit_matches_the_fit_to_the_rows(options):
    graph, query_graph = build_graphs(5)
    expected = kx.KNN([2, 4], **options).fit(X, Y)
    fit = pickle.loads(pickle.dumps(kx.KNN([2, 4], metric="precomputed", **options).fit(graph, Y)))
    assert_allclose(fit.predict(query_graph), expected.predict(QUERIES))
    assert_allclose(fit.effective_parameters(), expected.effective_parameters())


def test_the_estimators_choose_k_from_a_graph():
    graph, query_graph = build_graphs(10)
    expected = KNeighborsRegressorCV(range(1, 11)).fit(X, Y)
    estimator = KNeighborsRegressorCV(range(1, 11), metric="precomputed").fit(graph, Y)
    assert_allclose(estimator.predict(query_graph), expected.predict(QUERIES))


def test_too_few_listed_neighbors_are_refused():
    graph, query_graph = build_graphs(4)
    model = kx.KNN(4, metric="precomputed")
    for call in (
        lambda: kx.neighbors(graph, k=5, metric="precomputed"),
        lambda: kx.neighbors(graph, query_graph, 6, metric="precomputed"),
        lambda: kx.neighbors(graph, sparse.csr_array((2, 80)), metric="precomputed"),
        lambda: kx.KNN(6, metric="precomputed").predict(graph, Y, query_graph),
        lambda: kx.cross_validate(graph, Y, kx.KNN(5, metric="precomputed")),
        lambda: kx.cross_validate(graph, Y, model, cv=5),
        lambda: kx.cross_validate(graph, Y, model, cv=2),
        lambda: kx.resample(graph, Y, model, 4),
    ):
        with pytest.raises(ValueError, match="build the graph with a larger n_neighbors"):
            call()


def test_invalid_graphs_are_refused():
    graph, query_graph = build_graphs(4)
    for matrix, error, message in [
        (-graph, ValueError, "Negative values"),
        (graph * np.nan, ValueError, "NaN"),
        (query_graph, ValueError, "square"),
        (graph.tobsr(), TypeError, "explicit zeros"),
    ]:
        with pytest.raises(error, match=message):
            kx.neighbors(matrix, metric="precomputed")


def test_another_librarys_estimator_never_gets_a_densified_graph():
    graph, query_graph = build_graphs(30)
    estimator = sklearn_neighbors.KNeighborsRegressor(metric="precomputed")
    model = kx.Grid(estimator, n_neighbors=[3])
    for training, queries in [(graph, query_graph), (cdist(X, X), query_graph)]:
        with pytest.raises(TypeError, match="every pair in a dense matrix"):
            model.predict(training, Y, queries)


def test_the_graph_is_not_modified():
    graph, _ = build_graphs(4)
    original = graph.copy()
    kx.cross_validate(graph, Y, kx.KNN(2, metric="precomputed"))
    assert_array_equal(graph.indices, original.indices)
    assert_array_equal(graph.data, original.data)
