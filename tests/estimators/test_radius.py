"""The radius estimators, beside a naive loop and beside scikit-learn's."""

import pickle
import tracemalloc

import numpy as np
import pytest
import sklearn.neighbors as theirs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import DataConversionWarning

from knn_xp import estimators as ours
from knn_xp.estimators import NearestNeighbors, RadiusNeighborsClassifier, RadiusNeighborsRegressor

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(120, 3)), RNG.normal(size=(25, 3))
Y = X[:, 0] + RNG.normal(size=120)
LABELS = np.array(["ant", "bee", "cat"])[np.digitize(Y, [-0.7, 0.7])]


def cauchy(d):
    return 1 / (1 + d * d)


WEIGHTS = {"uniform": "uniform", "distance": "distance", "function": cauchy}


def naive_means(rows, values, queries, radius, weights):
    """The weighted mean of `values` `(n, width)` for each query; NaN if it has no rows."""
    means = np.full((len(rows if queries is None else queries), values.shape[1]), np.nan)
    for i, query in enumerate(rows if queries is None else queries):
        distances = np.sqrt(((rows - query) ** 2).sum(axis=1))
        near = (distances <= radius) & ((queries is not None) | (np.arange(len(rows)) != i))
        if len(d := distances[near]):
            w = weights(d) if callable(weights) else np.ones(len(d))
            if weights == "distance":
                w = d == 0 if min(d) == 0 else 1 / d
            means[i] = np.average(values[near], axis=0, weights=w)
    return means


@pytest.mark.default_cases(5)
@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize(("radius", "memory_mb"), [(0, None), (1, 0.02), (2, None), (np.inf, 0.2)])
def test_ties_copies_offsets_and_empty_lists(be, weights, radius, memory_mb):
    rows, queries = 1.7e9 + X[:70].round(), 1.7e9 + (2 * QUERIES).round()
    y, codes = np.c_[Y, Y**2][:70], np.arange(70) % 4
    options = {"weights": weights, "engine": be.engine, "memory_mb": memory_mb}
    regressor = RadiusNeighborsRegressor(radius, **options).fit(be.array(rows), be.array(y))
    classifier = RadiusNeighborsClassifier(radius, outlier_label=2, **options)
    classifier.fit(be.array(rows), be.array(codes))
    regressor, classifier = pickle.loads(pickle.dumps((regressor, classifier)))
    for asked in (queries, None):
        given = None if asked is None else be.array(asked)
        means = naive_means(rows, y, asked, radius, weights)
        assert_allclose(be.host(regressor.predict(given)), means, atol=1e-13)
        shares = naive_means(rows, np.eye(4)[codes], asked, radius, weights)
        shares = np.where(np.isnan(shares), np.eye(4)[2], shares)
        assert_allclose(be.host(classifier.predict_proba(given)), shares, atol=1e-13)
        assert_array_equal(be.host(classifier.predict(given)), shares.round(10).argmax(axis=1))


@pytest.mark.parametrize("weights", [None, "distance", cauchy])
@pytest.mark.parametrize("y", [Y, Y[:, None], np.c_[Y, Y**2], Y.astype("f4")], ids=list("1cmf"))
def test_regression_matches(weights, y):
    mine, other = (
        x.RadiusNeighborsRegressor(2.5, weights=weights).fit(X, y) for x in (ours, theirs)
    )
    for queries in (QUERIES, None):
        assert_allclose(mine.predict(queries), other.predict(queries), atol=1e-6)
    assert mine.predict(QUERIES).dtype == y.dtype


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(
    ("y", "outlier"),
    [(LABELS, "most_frequent"), (LABELS, "cat"), (Y > 0, True), (np.arange(120) % 55, 7),
     ((X > 0).astype(int), [0, 1, 0]), (np.c_[LABELS, LABELS[::-1]], "most_frequent")],
    ids=["frequent", "text", "bool", "55", "multi-label", "multi-output"],
)  # fmt: skip
def test_classification_matches(weights, y, outlier):
    options = {"weights": weights, "outlier_label": outlier}
    mine, other = (x.RadiusNeighborsClassifier(0.7, **options).fit(X, y) for x in (ours, theirs))
    assert mine.outlier_label_ == other.outlier_label_
    for queries in (QUERIES, None):
        assert_array_equal(mine.predict(queries), other.predict(queries), strict=True)
        assert_allclose(mine.predict_proba(queries), other.predict_proba(queries), strict=True)


def test_a_query_with_no_rows():
    rows, far = [[0], [1]], [[0.5], [9]]
    with pytest.warns(UserWarning, match="1 of the 2 queries, first row 1, have no training row"):
        assert_array_equal(RadiusNeighborsRegressor().fit(rows, [1, 2]).predict(far), [1.5, np.nan])
    with pytest.raises(ValueError, match="pass outlier_label"):
        RadiusNeighborsClassifier().fit(rows, [1, 2]).predict(far)
    model = RadiusNeighborsClassifier(outlier_label=-1).fit(rows, [1, 2])
    with pytest.warns(UserWarning, match="Outlier label -1 is not in training classes"):
        assert model.predict(far).tolist() == [1, -1]
    with pytest.warns(UserWarning, match="Outlier label -1"):
        assert model.predict_proba(far).tolist() == [[0.5, 0.5], [0, 0]]
    model.set_params(weights=lambda d: 0 * d, outlier_label=2)
    assert model.fit(rows, [1, 2]).predict(far).tolist() == [2, 2]


def test_weights_that_are_huge_infinite_or_computed_row_by_row():
    def predict(weights, rows=(0, 1, 3)):
        model = RadiusNeighborsRegressor(5, weights=weights).fit(np.c_[list(rows)], [0, 3, 9])
        return model.predict([[0]])[0]

    assert predict(lambda d: 1e308 + d) == 4
    assert predict(lambda d: np.where(d > 0, np.inf, 1)) == 6
    assert predict(lambda d: np.array([np.exp2(row) for row in d], object)) == pytest.approx(
        78 / 11
    )
    assert predict("distance", rows=(2.0**-1030, 2.0**-1029, 1)) == pytest.approx(1)


@pytest.mark.parametrize("queries", [None, QUERIES], ids=["self", "queries"])
def test_radius_neighbors_match(be, queries):
    mine = NearestNeighbors(radius=0.8, engine=be.engine).fit(be.array(X))
    other = theirs.NearestNeighbors(radius=0.8, algorithm="brute").fit(X)
    asked = None if queries is None else be.array(queries)
    for options in ({}, {"sort_results": True, "radius": 0.5}):
        found = mine.radius_neighbors(asked, **options)
        for own, expected in zip(found, other.radius_neighbors(queries, **options), strict=True):
            assert (own.dtype, own.shape) == (object, expected.shape)
            for part, wanted in zip(own, expected, strict=True):
                assert_allclose(be.host(part), wanted, strict=True)


def test_long_lists_come_in_row_order(be):
    rows = np.random.default_rng(0).normal(size=(3000, 3))
    model = NearestNeighbors(radius=2, engine=be.engine).fit(be.array(rows))
    queries = np.r_[QUERIES[:8], [[9, 9, 9]]]
    for query, *found in zip(queries, *model.radius_neighbors(be.array(queries)), strict=True):
        distances = np.linalg.norm(rows - query, axis=1)
        assert_allclose(be.host(found[0]), distances[distances <= 2])
        assert_array_equal(be.host(found[1]), np.flatnonzero(distances <= 2))


def test_lists_of_equal_length_stay_an_array_of_arrays():
    found = NearestNeighbors().fit([[0], [3]]).radius_neighbors([[0], [3]], [1, 2], False)
    assert found.shape == (2,)
    assert [part.tolist() for part in found] == [[0], [1]]


def test_editing_the_input_after_fit_changes_nothing():
    rows, y = X.copy(), Y.copy()
    model = RadiusNeighborsRegressor(3).fit(rows, y)
    before = model.predict(QUERIES)
    rows[:], y[:] = 0, 0
    assert_array_equal(model.predict(QUERIES), before)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"radius": -1}, ValueError, "'radius' parameter"),
        ({"radius": np.nan}, ValueError, "'radius' parameter"),
        ({"weights": "gaussian"}, ValueError, "'weights' parameter"),
        ({"outlier_label": [0, 1]}, ValueError, "has 2 labels, but y has 1"),
        ({"outlier_label": "none"}, TypeError, "one value of the type of y, int64"),
        ({"outlier_label": [[1]]}, TypeError, "one value of the type of y"),
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        RadiusNeighborsClassifier(**params).fit(X, np.arange(120) % 2)


def test_labels_are_checked_as_scikit_learn_checks_them():
    with pytest.warns(DataConversionWarning):
        RadiusNeighborsClassifier().fit(X, LABELS[:, None])
    with pytest.warns(UserWarning, match="number of unique classes"):
        RadiusNeighborsClassifier().fit(X, np.arange(120))
    with pytest.raises(ValueError, match="continuous"):
        RadiusNeighborsClassifier().fit(X, (Y > 0) + 0.5)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize(("radius", "classes"), [(9, 3), (0.01, 200)])
def test_the_memory_budget_holds(weights, radius, classes):
    rows, queries = np.split(np.random.default_rng(0).normal(size=(2000, 1)), [400])
    model = RadiusNeighborsClassifier(
        radius, weights=weights, outlier_label=0, memory_mb=2, engine="portable", n_jobs=1
    )
    model.fit(rows, np.arange(400) % classes).predict(queries[:50])
    tracemalloc.start()
    try:
        output = model.predict(queries)
        assert tracemalloc.get_traced_memory()[1] - output.nbytes < 2 * 2**20
    finally:
        tracemalloc.stop()
