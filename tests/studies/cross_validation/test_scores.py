"""Scores and kept predictions of a cross-validation, against scikit-learn's own loop."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import knn_xp as kx
from knn_xp.models.scoring.influences import INFLUENCES

X, Y = kx.problems.friedman1(5).sample(90)
X2, CLASSES = kx.problems.mixture().sample(90)
FOLDS = KFold(4, shuffle=True, random_state=0)
REGRESSION_SCORES = {
    "r2": metrics.r2_score,
    "explained_variance": metrics.explained_variance_score,
    "neg_mean_squared_error": lambda y, f: -metrics.mean_squared_error(y, f),
    "neg_root_mean_squared_error": lambda y, f: -metrics.root_mean_squared_error(y, f),
    "neg_mean_absolute_error": lambda y, f: -metrics.mean_absolute_error(y, f),
}
CLASS_SCORES = {
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "f1": metrics.f1_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
    "matthews_corrcoef": metrics.matthews_corrcoef,
}
PROBABILITY_SCORES = {
    "roc_auc": metrics.roc_auc_score,
    "neg_brier_score": lambda y, p: -metrics.brier_score_loss(y, p),
    "neg_log_loss": lambda y, p: -metrics.log_loss(y, p),
}


def average_over_folds(score, y, responses, cv=FOLDS):
    return np.mean([score(y[rows], responses[rows]) for _, rows in cv.split(y)])


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("y", [Y, np.column_stack([Y, X[:, 0]])], ids=["one", "two"])
def test_scores_of_numbers(be, y):
    models, options = [kx.KNN([2, 7]), kx.Linear()], {"cv": FOLDS, "engine": be.engine}
    result = kx.cross_validate(
        be.array(X),
        be.array(y),
        models,
        scores=list(REGRESSION_SCORES),
        keep_predictions=True,
        **options,
    )
    table, estimators = result.table(), [*map(KNeighborsRegressor, (2, 7)), LinearRegression()]
    predictions = [cross_val_predict(estimator, X, y, cv=FOLDS) for estimator in estimators]
    assert_allclose(result.predictions, predictions, rtol=1e-9, atol=1e-12)
    for name, score in REGRESSION_SCORES.items():
        assert_allclose(table[name], [score(y, values) for values in predictions], rtol=1e-9)
    assert_allclose(table.neg_mean_squared_error_se, table.error_se)
    assert_allclose(
        result.difference(0, 2, "neg_mean_squared_error").se, result.difference(0, 2).se
    )


@pytest.fixture(scope="module", params=[FOLDS, "loo"], ids=["folds", "loo"])
def classified(request):
    """Rows, folds, models, and scikit-learn's classes and probabilities for each setting."""
    rows, y = (X2[:30], CLASSES[:30]) if request.param == "loo" else (X2, CLASSES)
    # Its classes are not those with the highest probability.
    thresholded = FixedThresholdClassifier(KNeighborsClassifier(5), threshold=0.7)
    estimators = [KNeighborsClassifier(7), KNeighborsClassifier(5, weights="distance"), thresholded]
    cv = LeaveOneOut() if request.param == "loo" else FOLDS
    outputs = [
        [cross_val_predict(estimator, rows, y, cv=cv, method=method) for estimator in estimators]
        for method in ("predict", "predict_proba")
    ]
    return rows, y, request.param, [kx.KNN(7), kx.KNN(5, weights="distance"), thresholded], *outputs


@pytest.mark.default_cases(1)
def test_scores_of_classes(be, classified):
    rows, y, cv, models, classes, probabilities = classified
    pooled = {name: score for name, score in PROBABILITY_SCORES.items() if name != "roc_auc"}
    ranking = [] if cv == "loo" else ["roc_auc"]
    options = {"scores": [*CLASS_SCORES, *pooled, *ranking], "keep_predictions": True}
    result = kx.cross_validate(
        be.array(rows), be.array(y), models, cv=cv, engine=be.engine, **options
    )
    assert_array_equal(result.predictions, classes)
    assert_allclose(result.probabilities, probabilities, atol=1e-12)
    table = result.table()
    assert_allclose(table.error, 1 - table.accuracy)
    for name, score in CLASS_SCORES.items():
        assert_allclose(table[name], [score(y, values) for values in classes], rtol=1e-9)
    for name, score in pooled.items():
        assert_allclose(
            table[name], [score(y, values[:, 1]) for values in probabilities], rtol=1e-9
        )
    for name in ranking:
        expected = [average_over_folds(PROBABILITY_SCORES[name], y, x[:, 1]) for x in probabilities]
        assert_allclose(table[name], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("labels", "positive"), [([1, 2], 1), ([-1, 1], 1), (["no", "yes"], "yes")]
)
def test_the_positive_class_is_1_or_the_second(labels, positive):
    y, scores = pd.Series(np.array(labels)[CLASSES]), ["f1", "average_precision", "roc_auc"]
    row = kx.cross_validate(X2, y, kx.KNN(7), cv=FOLDS, scores=scores).table().iloc[0]
    predict = partial(cross_val_predict, KNeighborsClassifier(7), X2, y, cv=FOLDS)
    probability = predict(method="predict_proba")[:, labels.index(positive)]
    assert_allclose(row.f1, metrics.f1_score(y == positive, predict() == positive))
    for name in ("average_precision", "roc_auc"):
        score = getattr(metrics, f"{name}_score")
        assert_allclose(row[name], average_over_folds(score, y == positive, probability))


def test_three_classes_and_a_test_set():
    y, scores = np.array(list("abc"))[np.digitize(Y, [12, 16])], ["roc_auc_ovr", "f1_macro"]
    estimators = [KNeighborsClassifier(5), LogisticRegression()]
    options = {"test": (X[60:], y[60:]), "scores": [*scores, "neg_brier_score", "neg_log_loss"]}
    table = kx.cross_validate(X[:60], y[:60], [kx.KNN(5), estimators[1]], **options).table()
    for name in options["scores"]:
        scorer = metrics.get_scorer(name)
        assert_allclose(
            table[name], [scorer(x.fit(X[:60], y[:60]), X[60:], y[60:]) for x in estimators]
        )


@pytest.mark.default_cases(1)
def test_nested_cross_validation_of_tuned_models(be):
    grid, inner = {"n_neighbors": [3, 9, 21]}, KFold(3)  # the folds are of equal size
    search = GridSearchCV(KNeighborsClassifier(), grid, cv=inner)
    areas = cross_val_score(search, X2, CLASSES, cv=KFold(2), scoring="roc_auc")
    models = {"own": kx.KNN([3, 9, 21]), "other": kx.Grid(KNeighborsClassifier(), **grid)}
    models = {name: kx.Tuned(model, cv=inner) for name, model in models.items()}
    options = {"cv": KFold(2), "scores": "roc_auc", "engine": be.engine}
    table = kx.cross_validate(be.array(X2), CLASSES, models, **options).table()
    assert list(table.model) == ["own", "other"]
    assert_allclose(table.roc_auc, areas.mean())


def test_scores_without_probabilities():
    """Least squares on 0 and 1 is clipped for a Brier score, and ranks as RidgeClassifier does."""
    validate = partial(kx.cross_validate, X2, CLASSES, cv=FOLDS)
    margins = cross_val_predict(
        RidgeClassifier(), X2, CLASSES, cv=FOLDS, method="decision_function"
    )
    table = validate([kx.Ridge(1), RidgeClassifier()], scores="roc_auc").table()
    assert_allclose(table.roc_auc, average_over_folds(metrics.roc_auc_score, CLASSES, margins))
    assert abs(margins).max() > 1
    brier = validate(kx.Ridge(1), scores="neg_brier_score").table().neg_brier_score
    assert_allclose(-brier, np.mean((np.clip((margins + 1) / 2, 0, 1) - CLASSES) ** 2))
    with pytest.raises(ValueError, match="has no predict_proba"):
        validate(RidgeClassifier(), scores="neg_brier_score")


@pytest.mark.default_cases(7)
@pytest.mark.parametrize("name", [*INFLUENCES, "roc_auc"])
def test_a_standard_error_is_the_jackknife_over_groups(name):
    """There is one split, so no held-out row trains a prediction."""
    problem = kx.problems.cosine_cubic() if name in REGRESSION_SCORES else kx.problems.mixture()
    (rows, y), groups = problem.sample(720), np.arange(400) % 25
    options = {"cv": [(range(400, 720), range(400))], "groups": [*groups, *[25] * 320]}
    result = kx.cross_validate(rows, y, kx.KNN(25), scores=name, keep_predictions=True, **options)
    responses = (
        result.probabilities[0, :, 1] if name in PROBABILITY_SCORES else result.predictions[0]
    )
    score = (REGRESSION_SCORES | CLASS_SCORES | PROBABILITY_SCORES)[name]
    values = [score(y[:400][groups != group], responses[groups != group]) for group in range(25)]
    assert_allclose(result.table()[f"{name}_se"], np.std(values) * np.sqrt(24), rtol=0.04)


@pytest.mark.exhaustive
def test_error_bars_match_the_standard_deviation_over_test_sets():
    scores, problem = ["roc_auc", "f1", "average_precision"], kx.problems.mixture()
    tables = [
        kx.cross_validate(X2, CLASSES, kx.KNN(9), test=problem.sample(200, seed=s), scores=scores)
        for s in range(1, 41)
    ]
    table = pd.concat(result.table() for result in tables)
    for name in scores:
        assert 0.75 < table[f"{name}_se"].mean() / table[name].std() < 1.33


def test_repeated_folds_keep_every_prediction_in_the_order_of_the_rows(tmp_path):
    cv = RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)
    kx.cross_validate(X, Y, kx.KNN(3), cv=cv, scores="r2", keep_predictions=True).save(
        tmp_path / "a"
    )
    result, splits = kx.load(tmp_path / "a"), list(cv.split(X))
    values = [
        cross_val_predict(KNeighborsRegressor(3), X, Y, cv=x) for x in (splits[:3], splits[3:])
    ]
    assert_array_equal(result.rows, np.repeat(range(90), 2))
    assert_allclose(result.predictions[0], np.column_stack(values).ravel())
    assert_allclose(result.table().r2, metrics.r2_score(np.tile(Y, 2), np.concatenate(values)))
    without_predictions = kx.cross_validate(X, Y, kx.KNN(3), scores="r2")
    assert not any(
        hasattr(without_predictions, name) for name in ("predictions", "rows", "probabilities")
    )


def test_a_score_that_fails_for_one_setting_is_computed_for_the_others():
    x, y = np.arange(12), np.array([9, 5, 2, 1, 1, 0, 0, 0, 1, 0, 0, 1])
    result = kx.cross_validate(x, y, kx.Polynomial([0, 1]), scores="neg_mean_poisson_deviance")
    assert np.isnan(result.table().neg_mean_poisson_deviance).tolist() == [False, True]
    assert any("deviance of Polynomial degree=1: There is none" in x for x in result.cautions)
    rare = kx.cross_validate(X, np.arange(90) < 2, kx.KNN(9), scores="precision")
    assert any("Precision is ill-defined" in caution for caution in rare.cautions)


def test_one_row_supports_no_standard_error():
    result = kx.cross_validate(
        X, Y, kx.KNN(3), test=(X[:1], Y[:1]), scores="neg_mean_squared_error"
    )
    assert np.isnan(result.table().neg_mean_squared_error_se[0])
    assert [caution[:10] for caution in result.cautions] == ["Only 1 row"]


def test_scores_stay_within_the_budget():
    rows, y = kx.problems.mixture().sample(10_000)
    options = {"cv": 3, "scores": "neg_brier_score", "engine": "tuned"}
    unlimited = kx.cross_validate(rows, y, kx.KNN(range(1, 41)), **options)
    tracemalloc.start()
    limited = kx.cross_validate(rows, y, kx.KNN(range(1, 41)), memory_mb=4, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20
    pd.testing.assert_frame_equal(limited.table(), unlimited.table(), rtol=1e-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": "rocauc"}, "'rocauc', which is not among.*such as 'roc_auc'"),
        ({"scores": [metrics.r2_score]}, "give a name"),
        ({"scores": {"r2": "accuracy"}}, "give a list"),
        ({"scores": "accuracy"}, "looks continuous"),
        ({"scores": "roc_auc", "y": CLASSES, "loss": "squared"}, "'roc_auc' judges classes"),
        ({"scores": "f1", "y": np.arange(90) % 3}, "'f1' does not suit this y.*multiclass"),
        ({"scores": "r2", "y": ["a", "b"] * 45}, "y holds labels"),
    ],
)
def test_a_score_that_cannot_work_is_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kx.cross_validate(**{"X": X, "y": Y, "models": kx.KNN(1)} | changes)
