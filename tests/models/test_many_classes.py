"""With many classes only the neighbours vote, and labels that are no classes are refused."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

import knn_xp as kx
from knn_xp.estimators import (
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    KNeighborsRegressorCV,
)
from tests.models.naive_knn import naive_knn
from tests.models.test_knn import WEIGHTINGS, predict
from tests.models.test_shared_ties import tied_rows

CLASSES = 70


def labelled(kind, n=210):
    rng = np.random.default_rng(0)
    X = tied_rows(kind, rng, n)
    # Classes follow the first column, so that votes repeat.
    return X, np.argsort(np.argsort(X[:, 0] + 0.2 * rng.normal(size=n))) * CLASSES // n


def naive_shares(X, y, queries, ks, **options):
    return naive_knn(X, np.eye(CLASSES)[y], queries, ks, **options)


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("kind", ["none", "duplicated", "rounded", "binary"])
@pytest.mark.parametrize("ks", [[4], [3, 1, 8], range(1, 21)])
@pytest.mark.parametrize("ties", ["share", "index"])
@pytest.mark.parametrize("weighting", WEIGHTINGS[:3])
def test_the_winner_and_the_shares_match_the_definition(be, kind, ks, ties, weighting):
    (X, y), model = labelled(kind), kx.KNN(ks, ties=ties, **weighting)
    queries = np.vstack([X[:8], X[8:16] + 0.25])
    shares = naive_shares(X, y, queries, ks, ties=ties, **weighting)
    assert_allclose(predict(be, model, X, y, queries, "predict_proba"), shares, atol=1e-12)
    got = predict(be, model, X, y, queries, loss="zero_one")
    assert_array_equal(got, shares.round(10).argmax(axis=-1))


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("kind", ["none", "duplicated", "rounded", "binary"])
@pytest.mark.parametrize("folds", [3, 210])
def test_cross_validation_matches_the_definition(be, kind, folds):
    (X, y), ks, wrong = labelled(kind), [3, 1, 8], 0
    X[:70] += 9  # a fold that is a cluster of its own
    for train, rest in KFold(folds).split(X):
        shares = naive_shares(X[train], y[train], X[rest], ks, ties="share")
        wrong += (shares.round(10).argmax(axis=-1) != y[rest]).sum(axis=1)
    options = {"cv": KFold(3) if folds == 3 else "loo", "loss": "zero_one", "engine": be.engine}
    result = kx.cross_validate(be.array(X), be.array(y), kx.KNN(ks), **options)
    assert_allclose(result.table()["error"], wrong / 210)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("kind", ["none", "rounded"])
@pytest.mark.parametrize("rule", ["first", "nearest"])
def test_resamples_and_batches_agree_with_a_cost_matrix(be, kind, rule):
    (X, y), model = labelled(kind), kx.KNN([2, 5], vote_ties=rule)
    losses, batch = ["zero_one", 1 - np.eye(CLASSES)], np.stack([y, y[::-1]])[..., None]
    assert_array_equal(*(predict(be, model, X[None], batch, X[:9], loss=loss) for loss in losses))
    studies = (kx.resample(X, y, model, 4, loss=loss, **be.study) for loss in losses)
    assert_allclose(*(study.table()["error"] for study in studies))


@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
def test_resampling_splits_the_error_around_the_first_mode(be, scheme):
    (X, y), options = labelled("rounded"), {"scheme": scheme, "keep_predictions": True} | be.study
    test = X[::7] + 0.01, y[::7]
    result = kx.resample(X, y, kx.KNN([1, 6]), 40, test=test, loss="zero_one", **options)
    modes = np.apply_along_axis(lambda x: np.bincount(x).argmax(), 0, result.predictions)
    assert_allclose(result.table().error, np.mean(result.predictions != test[1], axis=(0, 2)))
    assert_allclose(result.table().bias_plus_noise, np.mean(modes != test[1], axis=1))


@pytest.mark.parametrize("most_counted", [64, 1000])
def test_a_checkpoint_goes_on_whether_or_not_it_counted_every_class(
    most_counted, monkeypatch, tmp_path
):
    run = partial(kx.resample, *labelled("none"), kx.KNN([1, 6]), loss="zero_one")
    with monkeypatch.context() as patched:
        patched.setattr(
            sys.modules["knn_xp.studies.resampling.study"], "MAX_COUNTED_CLASSES", most_counted
        )
        run(10, checkpoint=tmp_path / "saved")
    resumed, whole = (run(64, checkpoint=path).table() for path in (tmp_path / "saved", None))
    assert_allclose(resumed.select_dtypes(float), whole.select_dtypes(float), atol=2e-3)
    assert_allclose(resumed.error, whole.error)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    "call",
    [
        lambda X, y: kx.KNN(range(1, 31)).predict(X, y, X, loss="zero_one"),
        lambda X, y: kx.cross_validate(X, y, kx.KNN(range(1, 31)), loss="zero_one"),
        lambda X, y: kx.resample(X, y, kx.KNN(range(1, 9)), 8, loss="zero_one", memory_mb=8),
        lambda X, y: KNeighborsClassifierCV(cv=3, class_weight="balanced").fit(X, y).predict(X),
    ],
)
def test_no_array_has_a_column_for_every_class(call, monkeypatch):
    # That allocation is never touched, but tracemalloc would count it.
    monkeypatch.setattr("knn_xp.studies.cross_validation.task.reuse_memory", lambda _: None)
    X, y = np.random.default_rng(0).normal(size=(3000, 2)), np.arange(3000) % 1000
    call(X, y)  # this loads whatever is needed
    tracemalloc.start()
    call(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("kind", [int, float, str, object])
def test_an_id_is_refused_as_the_class(kind):
    X, ids = np.arange(10_000.0)[:, None], np.arange(10_000).astype(kind)
    for call in (
        lambda: kx.KNN().fit(X, ids, loss="zero_one"),
        lambda: kx.cross_validate(X, ids, kx.Linear(), loss="zero_one"),
        lambda: kx.resample(X, ids, kx.KNN(), loss="zero_one"),
        lambda: KNeighborsClassifier().fit(X, ids),
        lambda: KNeighborsClassifierCV(class_weight="balanced").fit(X, ids),
    ):
        with pytest.raises(ValueError, match=r"10,000 classes in 10,000 rows.*more than 8,000"):
            call()


@pytest.mark.parametrize(("rows", "each"), [(8000, 1), (60_000, 2)])
def test_a_gallery_of_many_classes_is_accepted(rows, each):
    X, y = np.arange(rows)[:, None], np.arange(rows) // each
    assert_array_equal(KNeighborsClassifier(1).fit(X, y).predict(X[::97]), y[::97])


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: np.ma.masked_equal(y, 2),
        lambda y: np.ma.masked_equal(y, 2)[:, None],
        lambda y: list(np.ma.masked_equal(y, 2)),
        lambda y: list(np.ma.masked_equal(np.c_[y, y], 2)),
    ],
    ids=["array", "column", "list", "list of rows"],
)
@pytest.mark.parametrize(
    "estimator",
    [KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV],
)
def test_masked_targets_are_refused(hide, estimator):
    X, y = np.arange(12.0)[:, None], np.arange(12) % 3
    fitted = estimator().fit(X, np.ma.masked_equal(y, 9))  # a mask that hides nothing is harmless
    for call in (fitted.fit, fitted.score, lambda *data: kx.KNN().fit(*data, loss="zero_one")):
        with pytest.raises(ValueError, match="y has masked values"):
            call(X, hide(y))


def test_a_missing_label_in_a_list_of_text_is_refused():
    with pytest.raises(ValueError, match="missing label"):
        KNeighborsClassifier(1).fit([[0], [1]], ["a", np.nan])
