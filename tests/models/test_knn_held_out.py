"""kNN's leave-one-out equals refits, for the options that learn from the rows too."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

import knn_xp as kx
from knn_xp.estimators import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor

KS = [3, 1, 7]
KINDS = ["normal", "skewed", "heavy", "outlier", "lone", "discrete", "clump", "constant"]
OPTIONS = [
    {"scale": True},
    {"scale": True, "ties": "index"},
    {"scale": True, "metric": "manhattan", "weights": "distance"},
    {"scale": True, "metric": "minkowski", "p": 3, "statistic": "median"},
    {"scale": True, "weights": "gaussian", "bandwidth": 0.5},
    {"scale": True, "metric": "cosine"},
    {"scale": True, "metric": "mahalanobis", "VI": np.eye(3) + 2},
    {"metric": "mahalanobis"},
    {"metric": "mahalanobis", "weights": "gaussian", "bandwidth": 0.5},
]


def rows(kind, rng, n):
    X = rng.normal(size=(n, 3))
    match kind:
        case "skewed":
            X = np.exp(X * [1, 2, 3])
        case "heavy":
            X = rng.standard_cauchy((n, 3))
        case "outlier":
            X[0, 0], X[1, 1] = 1e6, -40
        case "lone":
            X[:, 0] = 5 + 2 * (np.arange(n) == 3)
        case "discrete":
            X = 1.0 * rng.integers(0, 3, (n, 3))
        case "clump":
            X[::3] = X[0]
        case "constant":
            X[:, 0] = 7
    return X


def refits(model, X, y, method="predict", **options):
    """Each row's prediction `(settings, n, ...)` by a fit of its own to the others."""
    rest = np.nonzero(~np.eye(len(X), dtype=bool))[1].reshape(len(X), -1)
    found = getattr(model, method)(X[rest], y[rest][..., None], X[:, None], **options)
    return found[:, :, 0].swapaxes(0, 1)


def check(be, X, y, options):
    model = kx.KNN(KS, **options)
    result = kx.cross_validate(be.array(X), be.array(y), model, engine=be.engine)
    assert_allclose(result.table()["error"], ((refits(model, X, y) - y) ** 2).mean(axis=1), 1e-6)


@pytest.mark.default_cases(19)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("n", [10, 33, 250])
def test_the_error_is_that_of_refits(be, kind, options, n):
    if "scale" not in options and kind in ("lone", "constant"):  # no refit has a covariance
        kind = "normal"
    rng = np.random.default_rng(n)
    X = rows(kind, rng, n)
    check(be, X, np.tanh(X[:, 1]) + rng.normal(size=n), options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[-2]])
def test_many_heavy_tailed_rows(options):
    rng = np.random.default_rng(0)
    X, y = rows("heavy", rng, 2000), rng.normal(size=2000)
    got = KNeighborsRegressor(**options).fit(X, y).predict(None)
    assert_allclose(got, refits(kx.KNN(**options), X, y)[0], atol=1e-9)


@pytest.mark.parametrize("kind", ["normal", "outlier", "discrete", "clump"])
@pytest.mark.parametrize("classes", [2, 5, 40])
@pytest.mark.parametrize("options", [{}, {"scale": True, "weights": "distance"}, {"ties": "index"}])
def test_balanced_weights_leave_the_row_out(be, kind, classes, options):
    rng = np.random.default_rng(classes)
    X, y = rows(kind, rng, 100), np.r_[np.arange(80) % classes, np.zeros(20, int)]
    options = options | {"class_weight": "balanced"}
    fitted = KNeighborsClassifier(4, engine=be.engine, **options).fit(be.array(X), be.array(y))
    shares = refits(kx.KNN(4, **options), X, y, "predict_proba")[0]
    assert_allclose(be.host(fitted.predict_proba(None)), shares, atol=1e-9)
    labels = refits(kx.KNN([4, 9], **options), X, y, loss="zero_one")
    assert_array_equal(be.host(fitted.predict(None)), labels[0])
    result = kx.cross_validate(X, y, kx.KNN([4, 9], **options), loss="zero_one")
    assert_allclose(result.table()["error"], (labels != y).mean(axis=1))


def test_choosing_k_under_balanced_weights_scores_refits():
    rng = np.random.default_rng(0)
    X, y = rows("normal", rng, 60), np.r_[np.arange(48) % 3, np.zeros(12, int)]
    wrong = refits(kx.KNN([2, 6], class_weight="balanced"), X, y, loss="zero_one") != y
    chosen = KNeighborsClassifierCV([2, 6], class_weight="balanced").fit(X, y)
    expected = np.mean([wrong[:, y == label].mean(axis=1) for label in range(3)], axis=0)
    assert_allclose(chosen.result_.table()["error"], expected)


def test_a_row_with_a_direction_to_itself_has_a_finite_error():
    rng = np.random.default_rng(0)
    X, y = rows("lone", rng, 50), rng.normal(size=50)
    assert np.isfinite(kx.cross_validate(X, y, kx.KNN(metric="mahalanobis")).best.error)


@pytest.mark.parametrize("huge", [1e30, 1e200])
def test_a_huge_cell_leaves_the_other_rows_their_predictions(huge):
    rng = np.random.default_rng(0)
    X, y = rows("normal", rng, 40), rng.normal(size=40)
    X[0, 0] = huge
    got = KNeighborsRegressor(scale=True, weights="distance").fit(X, y).predict(None)
    assert_allclose(got, refits(kx.KNN(scale=True, weights="distance"), X, y)[0], atol=1e-9)


def test_rare_dummies_in_many_columns():
    rng = np.random.default_rng(0)
    levels = np.minimum(rng.zipf(1.9, 700), 20) - 1
    X, y = np.c_[rows("skewed", rng, 700), np.eye(20)[levels]], rng.normal(size=700)
    error = kx.cross_validate(X, y, kx.KNN(scale=True)).best.error
    assert_allclose(error, np.mean((refits(kx.KNN(scale=True), X, y) - y) ** 2), rtol=1e-9)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    "options", [{"scale": True}, {"scale": True, "metric": "manhattan"}, {"metric": "mahalanobis"}]
)
def test_influential_rows_of_large_data_get_exact_neighbors(options):
    """A column gains weight without its outlier, which reorders that row's neighbors."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4400, 128)), rng.normal(size=4400)
    X[range(4), range(4)] = 1e4
    estimator = KNeighborsRegressor(**options)
    actual = estimator.fit(X, y).predict(None)[:4]
    expected = [
        estimator.fit(np.delete(X, i, axis=0), np.delete(y, i)).predict(X[i : i + 1])[0]
        for i in range(4)
    ]
    assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("class_weight", ["balanced", {1: 3}])
@pytest.mark.parametrize("folds", [2, 5])
def test_folds_apply_class_weights_once(class_weight, folds):
    rng = np.random.default_rng(0)
    X, y = rows("normal", rng, 200), 1 * (rng.random(200) < 0.2)
    X[:40] += 9  # a fold that is a cluster of its own
    model, splits = kx.KNN(9, class_weight=class_weight), list(KFold(folds).split(X))
    labels = np.hstack([model.predict(X[a], y[a], X[b], loss="zero_one") for a, b in splits])
    error = kx.cross_validate(X, y, model, cv=splits, loss="zero_one").best.error
    assert error == pytest.approx(np.mean(labels != y))
