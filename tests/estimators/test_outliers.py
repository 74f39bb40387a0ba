"""`LocalOutlierFactor`, against scikit-learn's and against its definition."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors

from knn_xp.estimators import KNeighborsTransformer, LocalOutlierFactor

_rng = np.random.default_rng(0)
X = _rng.standard_t(3, (80, 3))
QUERIES = _rng.standard_t(3, (25, 3))
TIED_X = np.round(2 * X)
TIED_QUERIES = np.round(2 * QUERIES)


def compute_tied_weights(distances, k):
    kth_distances = np.sort(distances)[:, k - 1 : k]
    is_nearer = distances < kth_distances
    is_tied = distances == kth_distances
    tied_weights = (k - is_nearer.sum(axis=1)) / is_tied.sum(axis=1)
    return (is_nearer + is_tied * tied_weights[:, None]) / k


def score_by_definition(rows, queries, k):
    """Return the scores of the training rows, and of the queries."""
    distances = cdist(rows, rows)
    np.fill_diagonal(distances, 1e300)
    k_distances = np.sort(distances)[:, k - 1]
    matrices = [distances, cdist(queries, rows)]
    weights = [compute_tied_weights(matrix, k) for matrix in matrices]
    densities = [
        1 / (np.sum(weight * np.maximum(matrix, k_distances), axis=1) + 1e-10)
        for weight, matrix in zip(weights, matrices, strict=True)
    ]
    return [
        -(weight @ densities[0]) / density
        for weight, density in zip(weights, densities, strict=True)
    ]


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"n_neighbors": 1, "contamination": 0.2},
        {"n_neighbors": 79, "p": 1},
        {"metric": "cosine", "contamination": 0.5},
        {"metric": "canberra", "algorithm": "brute"},
        {"metric": "seuclidean", "metric_params": {"V": np.array([1.0, 4, 9])}},
    ],
    ids=lambda parameters: "-".join(parameters),
)
def test_answers_and_attributes_match_scikit_learn(parameters):
    actual = LocalOutlierFactor(**parameters, novelty=True).fit(X)
    expected = neighbors.LocalOutlierFactor(**parameters, novelty=True).fit(X)
    for name in ("negative_outlier_factor_", "offset_", "n_neighbors_", "n_samples_fit_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)
    for name in ("score_samples", "decision_function", "predict"):
        assert_allclose(getattr(actual, name)(QUERIES), getattr(expected, name)(QUERIES), atol=1e-8)
    assert actual.effective_metric_ == expected.effective_metric_
    labels = LocalOutlierFactor(**parameters).fit_predict(X)
    expected_labels = neighbors.LocalOutlierFactor(**parameters).fit_predict(X)
    assert_array_equal(labels, expected_labels, strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_tied_rows_share_their_weight_on_every_back_end(be, dtype):
    detector = LocalOutlierFactor(6, novelty=True, engine=be.engine).fit(be.array(TIED_X, dtype))
    expected_training, expected = score_by_definition(TIED_X, TIED_QUERIES, 6)
    queries = be.array(TIED_QUERIES, dtype)
    scores = be.host(detector.score_samples(queries))
    tolerance = 10 * np.finfo(dtype).eps
    assert scores.dtype == dtype
    assert_allclose(scores, expected, rtol=tolerance)
    assert_allclose(be.host(detector.negative_outlier_factor_), expected_training, rtol=tolerance)
    assert_allclose(be.host(detector.decision_function(queries)), scores + 1.5)
    assert_array_equal(be.host(detector.predict(queries)), np.where(scores < -1.5, -1, 1))


@pytest.mark.parametrize("storage", ["reversed", "small memory", "sparse", "precomputed", "graph"])
def test_the_form_of_the_input_changes_no_score(storage):
    rows = TIED_X
    parameters = {}
    if storage == "reversed":
        rows = TIED_X[::-1]
    elif storage == "small memory":
        parameters = {"memory_mb": 0.02}
    elif storage == "sparse":
        rows = sparse.csr_array(TIED_X)
    else:
        parameters = {"metric": "precomputed"}
        rows = cdist(TIED_X, TIED_X)
        if storage == "graph":
            rows = KNeighborsTransformer(n_neighbors=40).fit_transform(TIED_X)
    scores = LocalOutlierFactor(6, **parameters).fit(rows).negative_outlier_factor_
    expected, _ = score_by_definition(TIED_X, TIED_QUERIES, 6)
    assert_allclose(scores[::-1] if storage == "reversed" else scores, expected, rtol=1e-12)


def test_a_graph_needs_only_k_neighbours():
    graph = KNeighborsTransformer(n_neighbors=6).fit_transform(X)
    scores = LocalOutlierFactor(6, metric="precomputed").fit(graph).negative_outlier_factor_
    assert_allclose(scores, score_by_definition(X, QUERIES, 6)[0], rtol=1e-12)


def test_novelty_decides_which_methods_exist():
    names = ("fit_predict", "predict", "decision_function", "score_samples")
    for novelty, expected in ((False, names[:1]), (True, names[1:])):
        detector = LocalOutlierFactor(novelty=novelty)
        assert tuple(name for name in names if hasattr(detector, name)) == expected


def test_too_few_rows_and_many_duplicates_are_reported():
    with pytest.warns(UserWarning, match="greater than the total number"):
        assert LocalOutlierFactor().fit(X[:5]).n_neighbors_ == 4
    with pytest.raises(ValueError, match="n_samples_fit = 1"):
        LocalOutlierFactor(1).fit(X[:1])
    with pytest.warns(UserWarning, match="Duplicate values"):
        LocalOutlierFactor(3).fit([[0]] * 5 + [[1]])


def test_a_pickle_names_no_internals():
    detector = LocalOutlierFactor(novelty=True).fit(X)
    pickled = pickle.dumps(detector)
    assert b"knn_xp." not in pickled
    assert_array_equal(pickle.loads(pickled).predict(QUERIES), detector.predict(QUERIES))
