"""What cross-validation and tuning do without `cv=`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressorCV
from knn_xp.models import Model
from knn_xp.models.validation.row_order import iterate_columns, rank_rows
from tests.studies.helpers import Constant

X, Y = kx.problems.friedman1(5).sample(60)
CLASSES = np.where(np.median(Y) < Y, "high", "low")
GROUPS = np.arange(60) // 3
ORDER = np.random.default_rng(0).permutation(60)
KNN = kx.KNN([1, 3, 7])
RIDGES = kx.Grid(Ridge(), alpha=[0.01, 0.3, 3.0])


@pytest.mark.default_cases(11)
@pytest.mark.parametrize(
    ("changes", "expected_cv", "title"),
    [
        ({}, "loo", "Leave-one-out cross-validation"),
        ({"models": [KNN, kx.Ridge(), kx.LocalLinear(1), kx.Partition(2)]}, "loo", "Leave-one"),
        ({"y": CLASSES, "scores": ["f1", "neg_log_loss"]}, "loo", "Leave-one-out"),
        ({"y": CLASSES, "scores": "roc_auc"}, 10, "Cross-validation on 10 folds"),
        ({"models": [KNN, LinearRegression()]}, 10, "on 10 folds"),
        ({"models": kx.Tuned(KNN)}, 10, "on 10 folds"),
        ({"groups": GROUPS}, 10, "on 10 folds of 20 groups"),
        ({"groups": GROUPS % 4}, 4, "on 4 folds of 4 groups"),
        ({"X": X[:7], "y": Y[:7], "models": Ridge()}, 7, "on 7 folds"),
        ({"y": np.arange(60) < 4, "scores": "roc_auc"}, 4, "on 4 folds"),
        ({"y": np.arange(60) < 9, "groups": GROUPS}, 3, "on 3 folds of 20 groups"),
        ({"y": ["rare", *CLASSES[1:]], "models": LogisticRegression()}, 10, "on 10 folds"),
    ],
)
def test_the_result_says_what_was_used(changes, expected_cv, title):
    result = kx.cross_validate(**{"X": X, "y": Y, "models": KNN} | changes)
    assert result.about["cv"] == expected_cv
    assert title in repr(result).splitlines()[0]


def make_inputs(kind, order):
    """Return the arguments of a study that defaults to folds, with its rows in `order`."""
    rounded, y = (2 * X[order, :2]).round(), Y[order]
    has_classes = {"y": CLASSES[order], "models": KNN, "scores": "roc_auc"}
    if kind == "duplicates":
        return {"X": rounded} | has_classes
    if kind == "weights":
        return {"X": rounded, "sample_weight": X[order, 4]} | has_classes
    if kind == "sparse":
        return {"X": sparse.csr_array(rounded)} | has_classes
    if kind == "precomputed":
        model = kx.KNN(3, metric="precomputed")
        return has_classes | {"X": cdist(X[order], X[order]), "models": model}
    if kind == "groups":  # the labels are in order of first appearance
        return {"X": rounded, "groups": pd.factorize(GROUPS[order])[0]} | has_classes
    if kind == "nested":
        models = [kx.Tuned(KNN), kx.Tuned(RIDGES)]
        return {"X": X[order], "y": y, "models": models, "groups": GROUPS[order] % 4}
    if kind == "frame":
        frame = pd.DataFrame({"kind": CLASSES[ORDER][order], "x": X[order, 0]})
        encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
        return {"X": frame, "y": (y / 9).round(), "models": make_pipeline(encoder, Ridge())}
    documents = [f"word{a:.0f} term{b:.0f}" for a, b in rounded]
    return {"X": documents, "y": y.round(), "models": make_pipeline(CountVectorizer(), Ridge())}


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "kind",
    ["duplicates", "weights", "sparse", "precomputed", "groups", "nested", "frame", "documents"],
)
def test_the_order_of_the_rows_does_not_matter(kind):
    expected = kx.cross_validate(**make_inputs(kind, np.arange(60)))
    shuffled = kx.cross_validate(**make_inputs(kind, ORDER))
    assert_frame_equal(shuffled.table(), expected.table(), rtol=1e-6)
    if kind != "nested":  # there each of the 4 groups is a fold
        reseeded = kx.cross_validate(**make_inputs(kind, ORDER), seed=1)
        assert not reseeded.table().equals(shuffled.table())


def test_a_number_of_folds_gives_every_feature_set_the_same_splits():
    constant = kx.Polynomial(0)
    first, second = (
        kx.cross_validate(features, Y.round(-1), constant, cv=10, keep_predictions=True).predictions
        for features in (X, -X[:, :2])
    )
    assert len(np.unique(first)) > 2
    assert_allclose(first, second)


def test_a_class_attribute_makes_leave_one_out_the_default():
    class WithShortcut(Model):
        has_leave_one_out_shortcut = True
        values = (0,)

        def train(self, data, ctx):
            return kx.Polynomial(0).train(data, ctx)

    class WithoutShortcut(WithShortcut):
        has_leave_one_out_shortcut = False

    assert kx.cross_validate(X, Y, WithShortcut()).about["cv"] == "loo"
    assert kx.cross_validate(X, Y, WithoutShortcut()).about["cv"] == 10


def test_units_and_back_end_do_not_change_the_folds(be):
    options = {"y": CLASSES, "models": kx.Linear(), "scores": "roc_auc"}
    rescaled = kx.cross_validate(be.array(X * 1000 + 5), engine=be.engine, **options)
    assert_frame_equal(rescaled.table(), kx.cross_validate(X, **options).table())


def test_ranks_equal_a_sort_of_the_rows():
    rows = np.random.default_rng(0).integers(-2, 3, size=(200, 4)).tolist()
    expected = [sum(other < row for other in rows) for row in rows]
    for table in (np.array(rows), sparse.csr_array(rows), pd.DataFrame(rows)):
        assert_array_equal(rank_rows(iterate_columns(table), len(rows)), expected)


def test_each_fold_holds_out_whole_groups():
    training_sets = []

    def record_rows(X, y):
        training_sets.append(X[:, 0].astype(int))
        return y.mean()

    kx.cross_validate(np.arange(60), Y, Constant(record_rows), groups=GROUPS)
    held_out = [np.setdiff1d(range(60), rows) for rows in training_sets if len(rows) < 60]
    assert sorted(np.concatenate(held_out)) == list(range(60))
    assert [np.unique_counts(GROUPS[rows]).counts.tolist() for rows in held_out] == [[3, 3]] * 10


def test_tuning_has_the_same_default():
    assert kx.Tuned(KNN).fit(X, Y).cv == "loo"
    expected = kx.cross_validate(X, Y, RIDGES).best
    fit = kx.Tuned(RIDGES).fit(np.stack([X, X[ORDER]]), np.stack([Y, Y[ORDER]]))
    assert_array_equal(fit.cv, [10, 10])
    assert_array_equal(fit.chosen, [expected.value] * 2)
    assert_allclose(fit.cv_error, expected.error)
    estimator = KNeighborsRegressorCV().fit(X, Y, groups=GROUPS)
    assert estimator.result_.about["cv"] == 10


@pytest.mark.parametrize("group_count", [25, 100])
def test_nested_groups_take_a_fixed_number_of_fits(group_count):
    fit_sizes = []

    def record_size(X, y):
        fit_sizes.append(len(y))
        return y.mean()

    rows, y = kx.problems.cosine_cubic().sample(2 * group_count)
    kx.cross_validate(rows, y, kx.Tuned(Constant(record_size)), groups=np.arange(len(y)) // 2)
    assert len(fit_sizes) == 11 * 11  # ten folds and all the rows, at both levels
