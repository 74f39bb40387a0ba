"""What scikit-learn and other libraries rely on, beyond the answers."""

import warnings

import numpy as np
import pytest
import scipy.sparse
import sklearn.neighbors as theirs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import DistanceMetric

from knn_xp import estimators as ours

RNG = np.random.default_rng(0)
X, QUERIES = RNG.random((60, 2)), RNG.random((15, 2))
Y = np.arange(60) % 3.0


def distance_by_columns(a, b, first=1.0):
    return first * abs(a[0] - b[0]) + abs(a[1] - b[1])


@pytest.mark.parametrize("name", ["KNeighborsClassifier", "RadiusNeighborsRegressor"])
@pytest.mark.parametrize(
    "params",
    [{"metric": "haversine"}, {"metric": "canberra"}, {"metric": "correlation"},
     {"metric": "seuclidean", "metric_params": {"V": np.array([1.0, 4])}},
     {"p": 3, "metric_params": {"w": np.array([1.0, 4])}}, {"p": None, "metric_params": {"p": 1}},
     {"metric": distance_by_columns, "metric_params": {"first": 3}}],
    ids=lambda params: str(params)[:30],
)  # fmt: skip
def test_metrics_match(name, params):
    rows, queries = (
        np.c_[x, x**2] if params.get("metric") == "correlation" else x for x in (X, QUERIES)
    )
    mine, other = (
        getattr(x, name)(weights="distance", **params).fit(rows, Y) for x in (ours, theirs)
    )
    assert mine.effective_metric_ == other.effective_metric_
    assert mine.effective_metric_params_ == other.effective_metric_params_
    assert_allclose(mine.predict(queries), other.predict(queries))


def test_a_metric_object():
    metric = DistanceMetric.get_metric("chebyshev")
    mine, other = (x.KNeighborsRegressor(metric=metric).fit(X, Y) for x in (ours, theirs))
    assert_allclose(mine.kneighbors(QUERIES), other.kneighbors(QUERIES))


@pytest.mark.parametrize("name", ["KNeighborsRegressor", "RadiusNeighborsClassifier"])
def test_missing_values_under_nan_euclidean(name):
    rows = np.where(np.arange(120).reshape(60, 2) % 14 == 0, np.nan, X)
    mine, other = (getattr(x, name)(metric="nan_euclidean").fit(rows, Y) for x in (ours, theirs))
    assert_allclose(mine.predict(rows[:20]), other.predict(rows[:20]))


@pytest.mark.parametrize("name", ["KNeighborsRegressor", "RadiusNeighborsClassifier"])
@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array", "lil_array"])
def test_sparse_rows_give_the_dense_answers(name, kind):
    sparse, rows = getattr(scipy.sparse, kind), X * (X > 0.3)
    expected = getattr(ours, name)().fit(rows, Y).predict(QUERIES)
    for train, test in [(sparse, sparse), (sparse, np.asarray), (np.asarray, sparse)]:
        assert_allclose(getattr(ours, name)().fit(train(rows), Y).predict(test(QUERIES)), expected)


@pytest.mark.parametrize("name", ["NearestNeighbors", "KNeighborsClassifier"])
def test_fitting_on_a_tree_or_an_estimator(name):
    lenders = [theirs.KDTree(X), theirs.BallTree(X, metric="haversine")]
    lenders += [library.RadiusNeighborsRegressor().fit(X, Y) for library in (ours, theirs)]
    for lender in lenders:
        mine, other = (getattr(x, name)().fit(lender, Y) for x in (ours, theirs))
        assert_allclose(mine.kneighbors(QUERIES), other.kneighbors(QUERIES))
    with pytest.raises(NotFittedError):
        getattr(ours, name)().fit(ours.NearestNeighbors(), Y)
    with pytest.raises(ValueError, match="no scale"):
        getattr(ours, name)().fit(ours.KNeighborsRegressor(scale=True).fit(X, Y), Y)


@pytest.mark.parametrize("metric", ["manhattan", "cosine"])
def test_scikit_learn_takes_over_a_fitted_estimator(metric):
    fitted = ours.NearestNeighbors(metric=metric).fit(X)
    taker = theirs.NearestNeighbors(metric=metric).fit(fitted)
    assert_allclose(taker.kneighbors(QUERIES), fitted.kneighbors(QUERIES), atol=1e-14)


@pytest.mark.parametrize("name", ["NearestNeighbors", "KNeighborsClassifier"])
def test_what_imbalanced_learn_does_with_an_estimator(name):
    given = getattr(ours, name)(n_neighbors=4)
    assert isinstance(given, getattr(theirs, name))
    model = clone(given).set_params(n_jobs=None)
    for rows in (X[:30], X):  # it fits one estimator again and again
        found = model.fit(rows, Y[: len(rows)]).kneighbors(rows, return_distance=False)
        assert_array_equal(found, theirs.KDTree(rows).query(rows, model.n_neighbors)[1])


def outcome(model, rows):
    """The kinds of error or warning that a fit and a prediction give."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(rows, Y).predict(rows)
        except ValueError:
            return ValueError
    return {warning.category for warning in caught}


@pytest.mark.parametrize(
    ("params", "always_allowed"),
    [({"p": 0.5}, True), ({"p": 0.5, "algorithm": "kd_tree"}, True),
     ({"metric": "cosine", "algorithm": "ball_tree"}, True), ({"metric_params": {"p": 3}}, True),
     ({"metric": "haversine", "algorithm": "kd_tree"}, False),
     ({"metric": distance_by_columns, "algorithm": "kd_tree"}, False),
     ({"metric_params": {"w": [1, 2]}, "algorithm": "kd_tree"}, False),
     ({"metric": "jaccard", "algorithm": "brute"}, False), ({"weights": ""}, False)],
)  # fmt: skip
def test_scikit_learns_warnings_and_errors(params, always_allowed):
    expected = outcome(theirs.KNeighborsRegressor(**params), X)
    assert expected
    assert outcome(ours.RadiusNeighborsRegressor(**params), X) == expected
    assert outcome(ours.KNeighborsRegressor(**params), X) == (set() if always_allowed else expected)


def test_booleans_need_no_conversion():
    assert not outcome(ours.KNeighborsRegressor(metric="yule"), X > 0.5)
    assert not outcome(ours.KNeighborsRegressor(metric="jaccard"), X)


def test_trees_and_sparse_rows():
    model, sparse = ours.KNeighborsRegressor(algorithm="kd_tree"), scipy.sparse.csr_array(X)
    assert outcome(model, sparse) == {UserWarning}
    assert_array_equal(model.predict(sparse), model.fit(X, Y).predict(X))
    with pytest.raises(ValueError, match="does not work with sparse"):
        model.predict(sparse)
    with pytest.raises(ValueError, match="not valid for sparse input"):
        ours.NearestNeighbors(metric="haversine").fit(sparse)
