"""`Tuned` among several models and by a score, against scikit-learn and `cross_validate`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import fbeta_score, get_scorer, make_scorer, recall_score
from sklearn.model_selection import GridSearchCV, KFold, RepeatedKFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from knn_xp.estimators import KNeighborsClassifierCV, KNeighborsRegressorCV
from knn_xp.models.scoring.influences import INFLUENCES
from knn_xp.models.scoring.scorers import select_class_scores
from tests.studies.helpers import assert_same

CURVE = kx.problems.cosine_cubic()
MIXTURE = kx.problems.mixture()
KS = [1, 3, 5, 9]
ALPHAS = [0.01, 3.0]
REGRESSORS = {"knn": kx.KNN(KS), "poly": kx.Polynomial([1, 5]), "cells": kx.Partition([3, 6])}
CLASSIFIERS = {"knn": kx.KNN([2, 4, 8], vote_ties="nearest"), "ridge": kx.Ridge(ALPHAS)}


def choose_by_cross_validate(tuned, X, y, **options):
    result = kx.cross_validate(
        X,
        y,
        tuned.models,
        cv=tuned.cv,
        scores=tuned.score,
        positive_class=tuned.positive_class,
        seed=tuned.seed,
        **options,
    )
    if tuned.score is not None:
        result = result.choose_by(result.about["scores"][0])
    return result, result.best if tuned.rule == "best" else result.best_1se


def predict_all_settings(models, X, y, queries, **options):
    return np.vstack([model.predict(X, y, queries, **options) for model in models])


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("score", [None, "neg_mean_absolute_error"])
def test_several_models_equal_grid_search(be, score):
    X, y = kx.problems.friedman1(5).sample(32, replicate=range(5))
    cv = KFold(4, shuffle=True, random_state=1)
    fit = kx.Tuned([kx.KNN(KS), kx.Ridge([1.5, 9.0])], cv, score=score).fit(
        be.array(X), be.array(y), engine=be.engine
    )
    grids = [
        {"model": [KNeighborsRegressor()], "model__n_neighbors": KS},
        {"model": [Ridge()], "model__alpha": [1.5, 9.0]},
    ]
    pipeline = Pipeline([("model", Ridge())])
    search = GridSearchCV(pipeline, grids, cv=cv, scoring=score or "neg_mean_squared_error")
    actual = be.host(fit.predict(be.array(X[0])))
    labels = fit.chosen_model
    best_scores = -fit.cv_error if score is None else fit.cv_score
    assert set(labels) == {"KNN", "Ridge"}
    for label in ("KNN", "Ridge"):
        member = list(labels).index(label)
        search.fit(X[member], y[member])
        assert_allclose(actual[member, 0], search.predict(X[0]))
        assert_allclose(best_scores[member], search.best_score_)
        assert fit.chosen[member] == list(search.best_params_.values())[1]


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("rule", ["best", "1se"])
@pytest.mark.parametrize("cv", [None, RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)])
@pytest.mark.parametrize(
    "score", [None, "r2", pytest.param("neg_median_absolute_error", marks=pytest.mark.exhaustive)]
)
def test_a_regression_chooses_as_cross_validate_does(score, cv, rule):
    X, y = CURVE.sample(30, replicate=range(3))
    tuned = kx.Tuned(REGRESSORS, cv, rule, score=score)
    fit = tuned.fit(X, y)
    predictions = fit.predict(X)
    for member, (label, error) in enumerate(zip(fit.chosen_model, fit.cv_error, strict=True)):
        pair = (X[member], y[member])
        _, choice = choose_by_cross_validate(tuned, *pair)
        assert (label, error) == (choice.model, pytest.approx(choice.error))
        expected = predict_all_settings(tuned.models, *pair, X[member])[choice.row]
        assert_allclose(predictions[member, 0], expected, atol=1e-9)


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("rule", ["best", "1se"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score": "roc_auc"},
        pytest.param({"score": "average_precision", "cv": 3}, marks=pytest.mark.exhaustive),
        {"score": "neg_brier_score"},
        {"score": "recall", "positive_class": 0},
        pytest.param({"score": make_scorer(fbeta_score, beta=2)}, marks=pytest.mark.exhaustive),
    ],
    ids=["loss", "auc", "precision", "brier", "recall", "scorer"],
)
def test_a_classification_chooses_as_cross_validate_does(options, rule):
    X, y = MIXTURE.sample(40, replicate=range(2))
    tuned = kx.Tuned(CLASSIFIERS, rule=rule, seed=2, **options)
    loss = None if options else "zero_one"
    fit = tuned.fit(X, y, loss=loss)
    predictions = fit.predict(X[0])
    scores = fit.cv_score
    for member in range(2):
        pair = (X[member], y[member])
        result, choice = choose_by_cross_validate(tuned, *pair, loss=loss)
        expected = predict_all_settings(tuned.models, *pair, X[0], loss="zero_one")[choice.row]
        assert_array_equal(predictions[member, 0], expected)
        if options:
            assert_allclose(scores[member], -result.get_criterion().value[choice.row])


@pytest.mark.parametrize("score", INFLUENCES)
def test_a_score_in_closed_form_equals_scikit_learns(score):
    X, y = MIXTURE.sample(30)
    estimator = KNeighborsClassifier(5)
    if not select_class_scores([score]):
        y = np.column_stack([y, X[:, 0] ** 2])
        estimator = KNeighborsRegressor(5)
    elif score not in ("precision", "recall", "f1"):
        y[::4] = 2
    train, test = np.arange(13), np.arange(13, 30)
    expected = get_scorer(score)(estimator.fit(X[train], y[train]), X[test], y[test])
    assert_allclose(kx.Tuned(kx.KNN(5), [(train, test)], score=score).fit(X, y).cv_score, expected)


def test_a_ranking_score_compares_only_the_rows_of_one_fit():
    X, y = MIXTURE.sample(60)
    assert kx.Tuned(kx.Polynomial([0]), score="roc_auc").fit(X, y).cv_score == 0.5
    cv = StratifiedKFold(3)
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": KS}, cv=cv, scoring="roc_auc")
    search.fit(X, y)
    for model in (kx.KNN(KS), kx.Grid(KNeighborsClassifier(), n_neighbors=KS)):
        fit = kx.Tuned(model, cv, score="roc_auc").fit(X, y)
        assert fit.chosen == search.best_params_["n_neighbors"]
        assert_allclose(fit.cv_score, search.best_score_)
    estimator = KNeighborsClassifierCV(KS, cv=cv, scoring="roc_auc").fit(X, y)
    assert estimator.n_neighbors_ == search.best_params_["n_neighbors"]


def test_the_score_changes_the_choice():
    X, y = CURVE.sample(60, seed=3)
    y[::30] += 10
    cv = KFold(3)
    choices = set()
    for score in ("neg_mean_squared_error", "neg_mean_absolute_error"):
        grid = {"n_neighbors": [1, 2, 25]}
        search = GridSearchCV(KNeighborsRegressor(), grid, cv=cv, scoring=score).fit(X, y)
        estimator = KNeighborsRegressorCV([1, 2, 25], cv=cv, scoring=score).fit(X, y)
        assert estimator.n_neighbors_ == search.best_params_["n_neighbors"]
        assert f"k={estimator.n_neighbors_}, {score} " in str(estimator.result_)
        assert estimator.result_.best.corrected_error >= estimator.result_.best.error
        choices.add(estimator.n_neighbors_)
    assert len(choices) == 2


@pytest.mark.default_cases(1)
def test_each_replicate_chooses_its_own_model(be):
    tuned = kx.Tuned(REGRESSORS, score="neg_mean_absolute_error")
    options = {"at": CURVE.sample(4, seed=9)[0], "keep_predictions": True, "measures": ["chosen"]}
    study = kx.simulate(CURVE, tuned, 20, 6, **options, **be.study)
    fits = [tuned.fit(*CURVE.sample(20, replicate=replicate)) for replicate in range(6)]
    assert_allclose(study.predictions, [fit.predict(options["at"]) for fit in fits], atol=1e-9)
    chosen = study.table(per_replicate=True).chosen
    assert [text.split()[0] for text in chosen] == [fit.chosen_model for fit in fits]
    assert len({fit.chosen_model for fit in fits}) > 1
    assert_same(kx.simulate(CURVE, tuned, 20, 6, memory_mb=1, **options), study)


def test_estimators_beside_this_librarys_models_in_real_data_studies():
    X, y = CURVE.sample(24)
    tree = DecisionTreeRegressor(max_depth=2)
    tuned = kx.Tuned([kx.KNN([1, 7]), tree], 2)
    cv = KFold(3)
    residuals = [
        tuned.predict(X[train], y[train], X[test])[0] - y[test] for train, test in cv.split(X)
    ]
    table = kx.cross_validate(X, y, [tuned, tree], cv=cv).table()
    assert_allclose(table.error[0], np.mean(np.square(residuals)))
    both = [kx.Tuned([kx.Linear(), model], 2) for model in (kx.KNN(2), KNeighborsRegressor(2))]
    errors = kx.resample(X, y, both, 2).table().error
    assert_allclose(errors[0], errors[1])


def test_a_class_score_makes_a_study_classify():
    X, y = MIXTURE.sample(30)
    tuned = kx.Tuned([kx.KNN([1, 5]), LogisticRegression()], 2, score="roc_auc")
    result = kx.cross_validate(X, y, tuned, cv=2, scores="neg_log_loss")
    assert np.isfinite(result.table().neg_log_loss).all()
    assert kx.cross_validate(X, y, tuned, cv=2).about["loss"] == "zero_one"


def test_pickles_labels_and_signatures():
    X, y = MIXTURE.sample(30)
    scorer = make_scorer(recall_score, pos_label=0)
    fit = kx.Tuned(CLASSIFIERS, score=scorer).fit(X, y)
    loaded = pickle.loads(pickle.dumps(fit))
    for name in ("chosen_model", "chosen", "cv_score"):
        assert getattr(loaded, name) == getattr(fit, name)
    assert_array_equal(loaded.predict(X), fit.predict(X))
    assert kx.Tuned([kx.KNN(KS)]) == kx.Tuned(kx.KNN(KS))
    assert kx.Tuned(CLASSIFIERS, score="f1").label == "Tuned([knn, ridge], score='f1')"
    variants = [{}, {"score": "recall"}, {"score": scorer}, {"score": "f1", "positive_class": 0}]
    assert len({kx.Tuned(CLASSIFIERS, **options).signature for options in variants}) == 4


@pytest.mark.parametrize(
    ("options", "loss", "message"),
    [
        ({"score": "roc_auc", "cv": "loo"}, None, "ranks rows"),
        ({"score": "roc_auc", "cv": 20}, None, "no split of cv"),
        ({"score": "f1"}, "squared", "judges classes"),
        ({"score": "f1", "positive_class": 2}, None, "not a class"),
        ({"score": "f1_samples"}, None, "does not suit this y"),
    ],
)
def test_unsuitable_scores_are_refused(options, loss, message):
    with pytest.raises(ValueError, match=message):
        kx.Tuned(kx.KNN(KS), **options).fit(*MIXTURE.sample(20), loss=loss)


def test_a_binary_score_of_three_classes_needs_a_positive_class():
    X, y = MIXTURE.sample(30)
    y[::4] = 2
    with pytest.raises(ValueError, match="does not suit this y"):
        kx.Tuned(kx.KNN(KS), score="f1").fit(X, y)
    assert 0 <= kx.Tuned(kx.KNN(KS), score="f1", positive_class=2).fit(X, y).cv_score <= 1


def test_a_result_chooses_only_by_its_scores():
    X, y = CURVE.sample(20)
    with pytest.raises(ValueError, match="pass scores='r2'"):
        kx.cross_validate(X, y, kx.KNN(KS)).choose_by("r2")
    with pytest.raises(ValueError, match="must be one of 'r2'"):
        kx.cross_validate(X, y, kx.KNN(KS), scores="r2").choose_by("error")
