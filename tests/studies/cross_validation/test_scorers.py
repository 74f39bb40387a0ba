"""Ranking scores, the positive class, and scikit-learn's scorer objects."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import (
    LeaveOneOut,
    RepeatedStratifiedKFold,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import knn_xp as kx

X, Y = kx.problems.friedman1(5).sample(90)
DIAGNOSES = np.where(Y > 16, "cancer", "healthy")
THREE_CLASSES = np.array(list("abc"))[np.digitize(Y, [12, 16])]
FOLDS = StratifiedKFold(4, shuffle=True, random_state=0)
PEER = KNeighborsClassifier(7)


def run_validation(y, scores, **options):
    return kx.cross_validate(X, y, kx.KNN(7), scores=scores, **{"cv": FOLDS} | options)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    "cv", [FOLDS, RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)]
)
@pytest.mark.parametrize(
    ("y", "score"),
    [
        (Y > 16, "roc_auc"),
        (Y > 16, "average_precision"),
        (THREE_CLASSES, "roc_auc_ovr"),
        (THREE_CLASSES, "roc_auc_ovo_weighted"),
        (Y > 16, metrics.get_scorer("roc_auc")),
        (Y > 16, metrics.make_scorer(metrics.roc_auc_score, response_method="predict_proba")),
    ],
)
def test_a_ranking_score_is_the_mean_over_the_folds(y, score, cv):
    table = run_validation(y, {"area": score}, cv=cv).table()
    assert_allclose(table.area, cross_val_score(PEER, X, y, cv=cv, scoring=score).mean())
    assert 0.005 < table.area_se[0] < 0.15


@pytest.mark.parametrize("model", [kx.Polynomial(0), DummyClassifier()], ids=repr)
def test_a_constant_model_has_an_auc_of_one_half(model):
    assert kx.cross_validate(X, DIAGNOSES, model, scores="roc_auc").table().roc_auc[0] == 0.5


@pytest.mark.parametrize("score", ["roc_auc", "average_precision"])
@pytest.mark.parametrize(
    "options",
    [{"cv": "loo"}, {"cv": LeaveOneOut()}, {"cv": 90}, {"cv": "loo", "groups": np.arange(90)}],
)
def test_splits_of_one_row_cannot_be_ranked(score, options):
    with pytest.raises(ValueError, match=f"'{score}' ranks rows.*give a number of folds"):
        run_validation(DIAGNOSES, score, **options)


def test_a_fold_without_both_classes_is_omitted_and_counted():
    y = np.sort(Y)[-3] <= Y
    result = run_validation(y, "roc_auc", cv=5)
    assert 0.5 < result.table().roc_auc[0] <= 1
    assert any("the mean of 3 of the 5 splits" in sentence for sentence in result.cautions)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    ("y", "positive_class", "expected_class"),
    [
        (DIAGNOSES, None, "healthy"),
        (DIAGNOSES, "cancer", "cancer"),
        ((Y > 16).astype(int), 0, 0),
        (Y > 16, False, False),
        (THREE_CLASSES, "b", "b"),
    ],
)
def test_the_positive_class_is_used_and_named(y, positive_class, expected_class, tmp_path):
    scores = ["recall", "precision", "f1", "jaccard", metrics.make_scorer(metrics.recall_score)]
    result = run_validation(y, [*scores, "roc_auc"], positive_class=positive_class)
    predicted = cross_val_predict(PEER, X, y, cv=FOLDS) == expected_class
    table, is_positive = result.table(), y == expected_class
    for name in scores[:4]:
        assert_allclose(table[name], getattr(metrics, f"{name}_score")(is_positive, predicted))
    assert_allclose(table.recall_score, table.recall)
    probabilities = cross_val_predict(PEER, X, y, cv=FOLDS, method="predict_proba")
    positive = probabilities[:, np.unique(y).tolist().index(expected_class)]
    areas = [metrics.roc_auc_score(is_positive[i], positive[i]) for _, i in FOLDS.split(X, y)]
    assert_allclose(table.roc_auc, np.mean(areas))
    result.save(tmp_path / "result")
    assert f"The positive class is {expected_class!r}" in repr(kx.load(tmp_path / "result"))


def test_scorer_objects_get_the_labels_as_given():
    def count_missed(y, predicted):
        return np.mean((y == "cancer") & (predicted == "healthy"))

    scores = [
        metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label="cancer"),
        metrics.make_scorer(metrics.fbeta_score, beta=0.5, pos_label="healthy"),
        metrics.make_scorer(count_missed, greater_is_better=False),
        metrics.get_scorer("accuracy"),
    ]
    result, predicted = (
        run_validation(DIAGNOSES, scores),
        cross_val_predict(PEER, X, DIAGNOSES, cv=FOLDS),
    )
    expected = {
        "fbeta_score": metrics.fbeta_score(DIAGNOSES, predicted, beta=2, pos_label="cancer"),
        "fbeta_score_2": metrics.fbeta_score(DIAGNOSES, predicted, beta=0.5, pos_label="healthy"),
        "neg_count_missed": -count_missed(DIAGNOSES, predicted),
        "accuracy": np.mean(predicted == DIAGNOSES),
    }
    assert_allclose(result.table()[list(expected)].iloc[0], list(expected.values()))
    assert "The positive class is 'cancer', for fbeta_score." in repr(result)


def test_a_scorer_of_numbers_gets_flat_targets():
    scorer = metrics.make_scorer(lambda y, predicted: np.corrcoef(y, predicted)[0, 1])
    table = run_validation(Y, {"correlation": scorer}, cv="loo").table()
    predicted = cross_val_predict(KNeighborsRegressor(7), X, Y, cv=LeaveOneOut())
    assert_allclose(table.correlation, np.corrcoef(Y, predicted)[0, 1])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (DIAGNOSES, {"positive_class": "Cancer"}, "'Cancer' is not a class.*'cancer', 'healthy'"),
        (DIAGNOSES, {"positive_class": ["cancer"]}, "is not a class"),
        (Y.round(), {"positive_class": 9, "loss": "squared", "scores": None}, "needs classes"),
        (DIAGNOSES, {"scores": {"error": "recall"}}, "names a column 'error'"),
        (DIAGNOSES, {"scores": metrics.recall_score}, "a scorer from make_scorer"),
    ],
)
def test_bad_options_name_their_remedy(y, options, message):
    with pytest.raises(ValueError, match=message):
        run_validation(y, **{"scores": "recall"} | options)
