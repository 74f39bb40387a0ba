"""Graphs of neighbours: made by transformers and functions, and taken by other estimators."""

import pickle

import numpy as np
import pytest
import sklearn
import sklearn.neighbors as theirs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.cluster import DBSCAN, SpectralClustering
from sklearn.exceptions import EfficiencyWarning
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline

from knn_xp import estimators as ours

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(80, 3)), RNG.normal(size=(25, 3))
MODES = ["connectivity", "distance"]
SIZES = {"kneighbors_graph": 3, "radius_neighbors_graph": 0.9}


def assert_same_graph(mine, other):
    assert (type(mine), mine.dtype, mine.nnz) == (type(other), other.dtype, other.nnz)
    assert_allclose(mine.toarray(), other.toarray())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize("name", SIZES)
def test_functions_match(name, include_self, mode):
    options = {"mode": mode, "include_self": include_self, "p": 1}
    expected = getattr(theirs, name)(X, SIZES[name], **options)
    fitted = [library.NearestNeighbors(p=1).fit(X) for library in (ours, theirs)]
    for given in (X, *fitted):
        assert_same_graph(getattr(ours, name)(given, SIZES[name], **options), expected)
    assert_same_graph(getattr(theirs, name)(fitted[0], SIZES[name], **options), expected)


@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["KNeighborsTransformer", "RadiusNeighborsTransformer"])
def test_transformers_match(name, mode, interface):
    mine, other = (getattr(library, name)(mode=mode) for library in (ours, theirs))
    with sklearn.config_context(sparse_interface=interface):
        assert_same_graph(mine.fit_transform(X), other.fit_transform(X))
        mine = pickle.loads(pickle.dumps(mine))
        assert_same_graph(mine.transform(QUERIES), other.transform(QUERIES))
    assert_array_equal(mine.get_feature_names_out(), other.get_feature_names_out())


@pytest.mark.parametrize("name", SIZES)
def test_a_graph_of_device_arrays(be, name):
    graph = getattr(ours, name)(be.array(X), SIZES[name], engine=be.engine)
    assert graph.nnz == getattr(theirs, name)(X, SIZES[name]).nnz


def test_very_large_integers_keep_their_digits_in_a_fitted_estimator():
    fitted = ours.NearestNeighbors().fit(np.c_[2**60 + np.array([0, 1, 3]), [1, 1, 1]])
    graph = ours.kneighbors_graph(fitted, 2, mode="distance", include_self=True)
    assert graph.data.tolist() == [0, 1, 0, 1, 0, 2]


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    ("name", "params", "model"),
    [("KNeighborsTransformer", {"n_neighbors": 8},
      Isomap(n_neighbors=8, metric="precomputed", eigen_solver="dense")),
     ("RadiusNeighborsTransformer", {"radius": 2.5},
      Isomap(n_neighbors=None, radius=2.5, metric="precomputed", eigen_solver="dense")),
     ("KNeighborsTransformer", {"n_neighbors": 16},
      TSNE(perplexity=5, metric="precomputed", init="random", max_iter=250, random_state=0)),
     ("RadiusNeighborsTransformer", {"radius": 0.7},
      DBSCAN(0.7, min_samples=3, metric="precomputed")),
     ("KNeighborsTransformer", {"n_neighbors": 10},
      SpectralClustering(3, affinity="precomputed_nearest_neighbors", random_state=0)),
     ("KNeighborsTransformer", {"n_neighbors": 20},
      theirs.LocalOutlierFactor(metric="precomputed"))],
    ids=["Isomap", "Isomap by radius", "TSNE", "DBSCAN", "SpectralClustering", "outliers"],
)  # fmt: skip
def test_scikit_learn_takes_our_graphs(name, params, model):
    def result(library):
        pipeline = make_pipeline(getattr(library, name)(**params), clone(model))
        return (pipeline.fit_predict if hasattr(model, "fit_predict") else pipeline.fit_transform)(
            X
        )

    assert_allclose(result(ours), result(theirs), atol=1e-6)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("memory_mb", [None, 0.01])
@pytest.mark.parametrize("kind", ["csr", "lil"])
@pytest.mark.parametrize(
    ("name", "params"),
    [("KNeighborsRegressor", {"weights": "distance"}), ("KNeighborsRegressor", {"ties": "random"}),
     ("KNeighborsRegressor", {"weights": "gaussian", "statistic": "median"}),
     ("KNeighborsClassifier", {"vote_ties": "nearest"}),
     ("KNeighborsClassifier", {"ties": "index"}),
     ("RadiusNeighborsRegressor", {"radius": 2, "weights": "distance"})],
    ids=str,
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.EfficiencyWarning")
def test_a_graph_stands_for_the_rows(name, params, kind, memory_mb):
    rows, queries, y = X.round(), QUERIES.round().clip(-2, 2), np.arange(80) % 3  # ties and zeros
    transformer = ours.RadiusNeighborsTransformer(radius=2.9).fit(rows)
    model = getattr(ours, name)(memory_mb=memory_mb, **params).fit(rows, y)
    graphs = [transformer.transform(x).asformat(kind) for x in (rows, queries)]
    for given in (graphs[0], cdist(rows, rows)):
        fitted = clone(model).set_params(metric="precomputed").fit(given, y)
        fitted = pickle.loads(pickle.dumps(fitted))
        assert_allclose(fitted.predict(None), model.predict(None))
        for asked in (graphs[1], cdist(queries, rows)):
            assert_allclose(fitted.predict(asked), model.predict(queries))


def test_a_graph_needs_only_the_neighbours_that_count():
    rows, model = X.round(), ours.KNeighborsRegressor(4, metric="precomputed", weights="distance")
    graph = ours.kneighbors_graph(rows, 4, mode="distance", include_self=True)
    expected = ours.KNeighborsRegressor(4, ties="index", weights="distance").fit(rows, X[:, 0])
    assert_allclose(model.fit(graph, X[:, 0]).predict(graph), expected.predict(rows))
    assert_array_equal(model.kneighbors(graph), expected.kneighbors(rows))
    for refused in (lambda: model.predict(None), lambda: model.kneighbors(graph, 5)):
        with pytest.raises(ValueError, match="5 neighbors per samples are required"):
            refused()


def test_bad_graphs():
    graph = ours.kneighbors_graph(X, 4, mode="distance")
    model = ours.NearestNeighbors(2, metric="precomputed")
    for factor, message in [(-1, "Negative values"), (np.nan, "NaN")]:
        bad = graph.copy()
        bad.data[0] *= factor
        with pytest.raises(ValueError, match=message):
            model.fit(bad)
    with pytest.raises(ValueError, match="square"):
        model.fit(ours.KNeighborsTransformer().fit(X).transform(QUERIES))
    with pytest.raises(TypeError, match="explicit zeros"):
        model.fit(graph.todok())
    with pytest.raises(ValueError, match="larger n_neighbors"):
        ours.KNeighborsRegressorCV(metric="precomputed").fit(graph, X[:, 0])
    with pytest.warns(EfficiencyWarning):
        model.fit(graph.tocsc())


def test_bad_arguments():
    with pytest.raises(ValueError, match="include_self='yes' must be"):
        ours.kneighbors_graph(X, 3, include_self="yes")
    with pytest.raises(ValueError, match="Unsupported mode"):
        ours.NearestNeighbors().fit(X).radius_neighbors_graph(mode="weights")
    with pytest.warns(UserWarning, match="not distance metrics"):
        ours.kneighbors_graph(X, 3, p=0.5)
    with pytest.raises(ValueError, match="'n_neighbors' parameter"):
        ours.KNeighborsTransformer(n_neighbors=0).fit(X)
    with pytest.raises(ValueError, match="'radius' parameter"):
        ours.radius_neighbors_graph(X, -1)
    with pytest.raises(ValueError, match="measures distance in another way"):
        ours.kneighbors_graph(ours.NearestNeighbors(p=1).fit(X), 3)
