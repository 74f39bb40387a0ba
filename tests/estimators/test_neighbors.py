"""The neighbours estimators beside scikit-learn's, on data without ties, and where it errs."""

import inspect
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import sklearn.neighbors as theirs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_xp as kx
from knn_xp import estimators as ours
from knn_xp.estimators import (
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    KNeighborsRegressorCV,
    NearestNeighbors,
)

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(120, 3)), RNG.normal(size=(25, 3))
Y = X[:, 0] + RNG.normal(size=120)
LABELS = np.array(["ant", "bee", "cat"])[np.digitize(Y, [-0.7, 0.7])]
NAMES = ["NearestNeighbors", "KNeighborsRegressor", "KNeighborsClassifier"]
NEWER = [name for name in ours.__all__ if name.startswith("Radius") or "Transformer" in name]


def both(name, y, **params):
    return (getattr(library, name)(**params).fit(X, y) for library in (ours, theirs))


@pytest.mark.parametrize("name", NAMES + NEWER)
def test_arguments_defaults_and_attributes_are_scikit_learns(name):
    mine, other = both(name, Y > 0)
    assert mine.get_params().items() >= other.get_params().items()
    public = {name for name in dir(other) if not name.startswith("_")}
    assert public <= set(dir(mine))
    assert isinstance(mine, type(other))
    for method in filter(lambda name: "neighbors" in name or name == "score", public):
        if not callable(getattr(other, method)):
            continue
        arguments = (list(inspect.signature(getattr(x, method)).parameters) for x in (mine, other))
        assert next(arguments) == next(arguments)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "params",
    [{}, {"p": 1}, {"p": 3}, {"p": np.inf}, {"metric": "l1", "algorithm": "ball_tree"},
     {"metric": "infinity", "leaf_size": 3}, {"metric": "cosine", "n_jobs": -1},
     {"metric": "mahalanobis", "metric_params": {"VI": np.diag([1.0, 2, 3])}}],
    ids=lambda params: str(params)[:30],
)  # fmt: skip
def test_searches_match(name, params):
    mine, other = both(name, Y > 0, n_neighbors=4, **params)
    assert (mine.effective_metric_, mine.n_samples_fit_) == (other.effective_metric_, 120)
    assert mine.effective_metric_params_.keys() == other.effective_metric_params_.keys()
    for asked in [(QUERIES,), (), (QUERIES, 9)]:
        assert_allclose(mine.kneighbors(*asked), other.kneighbors(*asked), rtol=1e-9)
    assert_array_equal(mine.kneighbors(X, 1, False), np.arange(120)[:, None])


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("queries", [None, QUERIES], ids=["self", "queries"])
def test_graphs_match(mode, queries):
    mine, other = (x.kneighbors_graph(queries, 3, mode) for x in both("NearestNeighbors", None))
    assert type(mine) is type(other)
    assert_allclose(mine.toarray(), other.toarray())


@pytest.mark.parametrize("weights", ["uniform", None, "distance", lambda d: np.exp(-d)])
@pytest.mark.parametrize("y", [Y, Y[:, None], np.c_[Y, Y**2], Y.astype(int)], ids=list("1cmi"))
def test_regression_matches(weights, y):
    mine, other = both("KNeighborsRegressor", y, weights=weights)
    for queries in (QUERIES, None):
        assert_allclose(mine.predict(queries), other.predict(queries), atol=1e-14, strict=True)
    assert mine.score(None, y, Y**2) == pytest.approx(other.score(None, y, Y**2))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("k", [1, 2, 6])
@pytest.mark.parametrize(
    "y",
    [LABELS, Y > 0, -np.digitize(Y, [0, 1]), pd.Series(LABELS, dtype="category"),
     np.arange(120) % 9, np.arange(120) % 55, (X > 0).astype(int), np.c_[LABELS, LABELS[::-1]]],
    ids=["text", "bool", "negative", "category", "9", "55", "multi-label", "multi-output"],
)  # fmt: skip
def test_classification_matches(weights, k, y):
    mine, other = both("KNeighborsClassifier", y, n_neighbors=k, weights=weights)
    assert_array_equal(mine.classes_, other.classes_)
    assert mine.outputs_2d_ == other.outputs_2d_
    for queries in (QUERIES, None):
        assert_array_equal(mine.predict(queries), other.predict(queries), strict=True)
        assert_allclose(mine.predict_proba(queries), other.predict_proba(queries), strict=True)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize(
    "options",
    [{"ties": "share"}, {"ties": "random", "seed": 3}, {"scale": True}, {"vote_ties": "nearest"},
     {"class_weight": "balanced"}, {"weights": "tricube"}, {"weights": "gaussian", "bandwidth": 1}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("classes", [3, 50])
def test_further_options_are_those_of_the_model(be, options, classes):
    rows, y, queries = map(be.array, (X.round(), np.arange(120) % classes, QUERIES.round()))
    fit = {"sample_weight": be.array(1 + np.arange(120) % 2)}
    mine = KNeighborsClassifier(4, engine=be.engine, memory_mb=0.05, **options).fit(rows, y, **fit)
    model = kx.KNN(4, **options).fit(rows, y, loss="zero_one", **fit)
    assert_array_equal(be.host(mine.predict(queries)), be.host(model.predict(queries))[0])
    assert_allclose(be.host(mine.predict_proba(queries)), be.host(model.predict_proba(queries))[0])


@pytest.mark.parametrize("name", [x for x in ours.__all__ if x[0] in "KLN"])
def test_device_arrays_stay_on_their_device_through_a_pickle(be, name):
    y = np.digitize(Y, [0, 1])
    plain = getattr(ours, name)().fit(X, y)
    fitted = getattr(ours, name)(engine=be.engine).fit(be.array(X), be.array(y))
    fitted, queries = pickle.loads(pickle.dumps(fitted)), be.array(QUERIES)
    if hasattr(plain, "predict"):
        assert_allclose(be.host(fitted.predict(queries)), plain.predict(QUERIES))
        assert fitted.score(be.array(X), be.array(y)) == pytest.approx(plain.score(X, y))
    if hasattr(plain, "kneighbors"):
        assert_array_equal(be.host(fitted.kneighbors(queries)[1]), plain.kneighbors(QUERIES)[1])


def test_a_graph_of_device_arrays(be):
    fitted = NearestNeighbors(engine=be.engine).fit(be.array(X))
    assert fitted.kneighbors_graph(be.array(QUERIES), 2).nnz == 50


def test_cases_that_scikit_learn_gets_wrong_or_lacks():
    def column(values):
        return np.array(values, float)[:, None]

    offset = np.hstack([1.7e9 + column([9, 4, 1, 0]), np.ones((4, 15))])
    distances, indices = NearestNeighbors(3).fit(offset[:3]).kneighbors(offset[3:])
    assert (distances.tolist(), indices.tolist()) == ([[1, 4, 9]], [[2, 1, 0]])
    for ties, expected in [("index", 1), ("share", 599.5)]:
        model = KNeighborsRegressor(3, ties=ties).fit(np.ones((1200, 1)), np.arange(1200))
        assert model.predict([[0]]) == pytest.approx([expected])
    for rule, expected in [("first", "ant"), ("nearest", "zebra")]:
        model = KNeighborsClassifier(2, vote_ties=rule).fit(column([1, 5]), ["zebra", "ant"])
        assert model.predict([[0]]).tolist() == [expected]
    model = KNeighborsClassifier(3).fit(column([1, 2, 3]), list("aab"), sample_weight=[1, 1, 4])
    assert_allclose(model.predict_proba([[0]]), [[1 / 3, 2 / 3]])
    model = KNeighborsRegressor(3, statistic="median").fit(column([1, 2, 3]), [1, 2, 100])
    assert model.predict([[0]]).tolist() == [2]


def test_predictions_keep_the_precision_of_y():
    narrow = X.astype(np.float32)
    model = KNeighborsRegressor(1)
    assert_array_equal(model.fit(narrow, 1.7e9 + Y).predict(narrow), 1.7e9 + Y)
    assert model.fit(X, Y.astype(np.float32)).predict(X).dtype == np.float32


def test_editing_the_input_after_fit_changes_nothing():
    rows, y, weights = X.copy(), Y.copy(), 1 + Y**2
    model = KNeighborsRegressor().fit(rows, y, sample_weight=weights)
    before = model.predict(QUERIES)
    rows[:], y[:], weights[:60] = 0, 0, 9
    assert_array_equal(model.predict(QUERIES), before)


def test_k_and_weights_may_change_after_fit():
    mine, other = both("KNeighborsRegressor", Y, n_neighbors=500)
    with pytest.raises(ValueError, match="k=500 exceeds the 120 training rows"):
        mine.predict(QUERIES)
    for model in (mine, other):
        model.set_params(n_neighbors=7, weights="distance")
    assert_allclose(mine.predict(QUERIES), other.predict(QUERIES))


def test_a_pickle_holds_the_rows_once():
    rows = RNG.normal(size=(2000, 50))
    model = KNeighborsClassifier().fit(rows, rows[:, :3] > 0)
    model.predict(rows[:50])
    assert len(pickle.dumps(model)) < 1.2 * rows.nbytes


def test_frames_of_mixed_types_and_their_names():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": pd.array(np.arange(120) % 3)})
    model = KNeighborsRegressor().fit(frame, pd.Series(Y))
    plain = frame.to_numpy(float)
    assert_array_equal(model.predict(frame), KNeighborsRegressor().fit(plain, Y).predict(plain))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["b", "a", "c"]])
    frame.loc[7, "c"] = pd.NA
    with pytest.raises(ValueError, match="X holds NaN at row 7, column 'c'"):
        model.predict(frame)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precomputed", [False, True])
def test_pipelines_and_grid_searches_match(precomputed):
    def search(library):
        if precomputed:
            model, rows = library.KNeighborsClassifier(metric="precomputed"), cdist(X, X)
            return GridSearchCV(model, {"n_neighbors": [1, 5, 9]}).fit(rows, LABELS)
        pipeline = make_pipeline(StandardScaler(), library.KNeighborsClassifier())
        grid = {"kneighborsclassifier__n_neighbors": [1, 5, 9], "kneighborsclassifier__p": [1, 2]}
        return GridSearchCV(pipeline, grid, scoring="roc_auc_ovr").fit(X, LABELS)

    assert_allclose(*(search(x).cv_results_["mean_test_score"] for x in (ours, theirs)))


def test_bagging_resamples_rows_as_it_does_for_scikit_learn():
    bags = (BaggingClassifier(x.KNeighborsClassifier(), random_state=0) for x in (ours, theirs))
    assert_allclose(*(bag.fit(X, LABELS).predict_proba(QUERIES) for bag in bags))


def test_sample_weights_can_be_routed():
    with sklearn.config_context(enable_metadata_routing=True):
        model = KNeighborsRegressor().set_fit_request(sample_weight=True)
        routed = make_pipeline(model).fit(X, Y, sample_weight=Y**2).predict(QUERIES)
    assert_array_equal(routed, KNeighborsRegressor().fit(X, Y, sample_weight=Y**2).predict(QUERIES))


@pytest.mark.exhaustive
@pytest.mark.parametrize("cv", [LeaveOneOut(), KFold(4), GroupKFold(3)], ids=repr)
@pytest.mark.parametrize("classify", [False, True])
def test_the_chosen_k_is_that_of_a_grid_search(cv, classify):
    ks, name = [1, 3, 7, 15], "KNeighborsClassifier" if classify else "KNeighborsRegressor"
    rows, y = X[:24], (LABELS if classify else Y)[:24]
    groups = np.arange(24) % 3 if isinstance(cv, GroupKFold) else None
    scoring = "accuracy" if classify else "neg_mean_squared_error"
    grid = GridSearchCV(getattr(theirs, name)(), {"n_neighbors": ks}, cv=cv, scoring=scoring)
    grid.fit(rows, y, groups=groups)
    mine = getattr(ours, name + "CV")(ks, cv="loo" if isinstance(cv, LeaveOneOut) else cv)
    mine.fit(rows, y, groups=groups)
    assert_allclose(mine.result_.table()["error"], classify - grid.cv_results_["mean_test_score"])
    assert mine.n_neighbors_ == grid.best_params_["n_neighbors"]
    assert mine.score(X, LABELS if classify else Y) == pytest.approx(
        grid.best_estimator_.score(X, LABELS if classify else Y)
    )


def test_class_weights_count_in_the_choice_of_k():
    weights = {"ant": 3.1, "bee": 1, "cat": 0.47}
    model = KNeighborsClassifierCV([1, 5, 9], class_weight=weights).fit(X, LABELS)
    costs = np.array([weights[label] for label in LABELS])
    for k, error in zip([1, 5, 9], model.result_.table()["error"], strict=True):
        held_out = KNeighborsClassifier(k, class_weight=weights).fit(X, LABELS).predict(None)
        assert error == pytest.approx(np.mean(costs * (held_out != LABELS)))


def test_the_one_standard_error_rule_takes_the_largest_k_in_reach():
    model = KNeighborsRegressorCV(rule="1se").fit(X, Y)
    table = model.result_.table()
    best = table.loc[table["error"].idxmin()]
    in_reach = table["value"][table["error"] <= best["error"] + best["error_se"]]
    assert model.n_neighbors_ == in_reach.max() > best["value"]
    assert model.kneighbors(QUERIES)[1].shape == (25, model.n_neighbors_)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"metric": "taxi"}, "metric='taxi' must be"),
        ({"metric_params": [1]}, r"metric_params=\[1\] must be a dict"),
        ({"algorithm": "annoy"}, "algorithm='annoy' must be one of"),
        ({"n_neighbors": 0}, "n_neighbors=0 must be a whole number"),
        ({"n_jobs": 0}, "n_jobs=0 must be a number of threads"),
        ({"weights": "inverse"}, "weights='inverse' must be one of"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor(**params).fit(X, Y)


def test_what_is_unsupported_says_so():
    with pytest.raises(TypeError, match="y is sparse, which is not supported"):
        KNeighborsClassifier().fit(X, scipy.sparse.csr_array(X > 0))
    with pytest.raises(TypeError, match=r"no other option, but got \['weight'\]"):
        KNeighborsRegressor().fit(X, Y, weight=Y)
    with pytest.raises(ValueError, match="1d array"):
        KNeighborsClassifierCV().fit(X, X > 0)
    with pytest.raises(ValueError, match=r"y has shape \(2, 120\); X has 120 rows"):
        KNeighborsRegressor().fit(X, [Y, Y])
    with pytest.raises(ValueError, match="continuous"):
        KNeighborsClassifier().fit(X, Y)


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("classes", [3, 400])
def test_the_memory_budget_holds(method, classes):
    rows, queries = np.split(np.random.default_rng(0).normal(size=(2000, 1)), [400])
    model = KNeighborsClassifier(20, memory_mb=2, engine="portable", n_jobs=1)
    answer = getattr(model.fit(rows, np.arange(400) % classes), method)
    answer(queries[:50])
    tracemalloc.start()
    try:
        output = answer(queries)
        assert tracemalloc.get_traced_memory()[1] - output.nbytes < 2 * 2**20
    finally:
        tracemalloc.stop()
