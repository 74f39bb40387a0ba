"""The errors of `cross_validate`, against R, scikit-learn and naive refits."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    ShuffleSplit,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeRegressor

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models.validation.splits import iterate_splits
from knn_xp.results.statistics import RowAverage
from knn_xp.studies.real_data.datasets import prepare_dataset
from tests.models.naive_knn import naive_knn
from tests.oracles import read
from tests.studies.cross_validation.excess_variance import compute_difference_se
from tests.studies.cross_validation.helpers import run_cross_validation

KS = [1, 7, 3]
X, Y = kx.problems.friedman1(5).sample(60)


@pytest.mark.parametrize("memory_mb", [None, 0.05])
def test_matches_r(be, memory_mb):
    train, test, mse = (read(f"workshop/{name}.csv") for name in ("train", "test", "knn_mse"))
    model = kx.KNN(range(1, 31))
    loo = run_cross_validation(be, train.x, train.y, model, memory_mb=memory_mb)
    assert_allclose(
        loo.table()[["error", "train_error"]], mse[["loo_mse", "train_mse"]], atol=1e-10
    )
    losses = (read("workshop/knn_loo_pred.csv").to_numpy().T - train.y.to_numpy()) ** 2
    excess = 1 - mse.train_mse / mse.loo_mse
    assert_allclose(loo.table().error_se, np.sqrt(losses.var(axis=1, ddof=1) / 80 * (1 + excess)))
    covariance = np.cov(losses[[0, 5]]) / 80
    assert_allclose(loo.difference(0, 5).se, compute_difference_se(covariance, excess[[0, 5]]))
    held_out = run_cross_validation(
        be, train.x, train.y, model, test=(test.x, test.y), memory_mb=memory_mb
    )
    assert_allclose(held_out.table().error, mse.test_mse, atol=1e-10)
    assert (loo.best.value, held_out.best.value, f"{held_out.best.error:.7f}") == (
        6,
        10,
        "0.3252452",
    )


def test_leave_one_out_case(be):
    assert_allclose(
        run_cross_validation(be, [0, 1, 3, 7], [0, 2, 4, 10], kx.KNN([1, 2])).table().error,
        [12, 16.75],
    )


@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "gaussian"])
@pytest.mark.parametrize("ties", ["index", "share"])
@pytest.mark.parametrize("levels", [2, 4])
def test_leave_one_out_removes_that_row_and_no_other(be, levels, ties, weights, statistic):
    rows = np.round(X[:, :2] * levels)
    options = {"ties": ties, "weights": weights, "statistic": statistic}
    ks = [*KS, 59]
    table = run_cross_validation(be, rows, Y, kx.KNN(ks, **options)).table()
    held_out = np.hstack(
        [
            naive_knn(np.delete(rows, i, 0), np.delete(Y, i), rows[[i]], ks, **options)
            for i in range(60)
        ]
    )
    assert_allclose(table.error, ((held_out - Y) ** 2).mean(axis=1))
    fitted = naive_knn(rows, Y, rows, ks, **options)
    assert_allclose(table.train_error, ((fitted - Y) ** 2).mean(axis=1), atol=1e-12)


def test_scaling_is_refitted_in_each_fold(be):
    rows, cv = X ** [1, 9, 1, 30, 2], KFold(4, shuffle=True, random_state=0)
    table = run_cross_validation(be, rows, Y, kx.KNN(KS, scale=True), cv=cv).table()
    for k, error in zip(KS, table.error, strict=True):
        pipeline = make_pipeline(StandardScaler(), KNeighborsRegressor(k))
        assert error == pytest.approx(
            np.mean((cross_val_predict(pipeline, rows, Y, cv=cv) - Y) ** 2)
        )


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("weights", ["uniform", "gaussian"])
@pytest.mark.parametrize(
    "cv",
    [KFold(4), KFold(5, shuffle=True, random_state=1), ShuffleSplit(3, random_state=0)],
    ids=["clustered", "shuffled", "overlapping"],
)
def test_folds_from_one_search_equal_refits(be, cv, weights):
    rows, y = kx.problems.cosine_cubic().sample(200)
    rows = np.sort(rows, axis=0)
    table = run_cross_validation(
        be, rows, y, kx.KNN(KS, weights=weights), cv=cv, memory_mb=0.1
    ).table()
    losses = [
        (naive_knn(rows[train], y[train], rows[test], KS, weights=weights) - y[test]) ** 2
        for train, test in cv.split(rows)
    ]
    assert_allclose(table.error, np.hstack(losses).mean(axis=1))
    fitted = naive_knn(rows, y, rows, KS, weights=weights)
    assert_allclose(table.train_error, ((fitted - y) ** 2).mean(axis=1), atol=1e-12)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("cv", ["loo", 3])
def test_estimators_and_precomputed_distances_get_the_same_rows(be, cv):
    models = [kx.KNN(3), kx.Linear(), KNeighborsRegressor(3), LinearRegression()]
    table = run_cross_validation(be, X, Y, models, cv=cv).table()
    assert_allclose(*table.iloc[:, 3:].to_numpy().reshape(2, -1))
    distances = np.linalg.norm(X[:, None] - X, axis=-1)
    result = run_cross_validation(be, distances, Y, kx.KNN(3, metric="precomputed"), cv=cv)
    assert result.best.error == pytest.approx(table.error[0])


def test_an_estimator_may_select_a_frames_columns_by_name():
    frame = pd.DataFrame(X, columns=list("abcde"))
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["d"])), LinearRegression())
    expected = kx.cross_validate(X[:, 3], Y, kx.Linear(), cv=3).best.error
    assert kx.cross_validate(frame, Y, pipeline, cv=3).best.error == pytest.approx(expected)


def test_folds_are_seeded_even_and_stratified():
    data = prepare_dataset(X, ["a"] * 50 + ["b"] * 10, (kx.KNN(),), Context.of())
    held_out = [test for _, test in iterate_splits(5, data.training, None, (), seed=0)]
    assert sorted(np.concatenate(held_out)) == list(range(60))
    assert {(len(test), np.sum(test >= 50)) for test in held_out} == {(12, 2)}
    assert not np.array_equal(
        held_out[0], next(iterate_splits(5, data.training, None, (), seed=1))[1]
    )


def test_splitters_with_groups_or_repeats():
    groups = np.arange(120) % 60
    duplicated = np.vstack([X, X]), np.tile(Y, 2), kx.KNN(1)
    assert kx.cross_validate(*duplicated, cv=GroupKFold(3), groups=groups).best.error > 0
    assert kx.cross_validate(*duplicated).best.error == 0
    once, repeated = (
        kx.cross_validate(X, Y, kx.KNN(3), cv=RepeatedKFold(n_repeats=r, random_state=0))
        for r in (1, 9)
    )
    assert repeated.best.error_se == pytest.approx(once.best.error_se, rel=0.25)


def test_a_test_set_may_have_other_classes_and_column_order():
    frame = pd.DataFrame({"a": [0, 1, 10], "b": [0, 0, 0]})
    test = pd.DataFrame({"b": [0, 0], "a": [9, 0]}), ["dog", "ant"]
    costs = [[0, 5, 7], [1, 0, 1], [1, 1, 0]]
    for loss, error in [(None, 0.5), (costs, 2.5)]:
        result = kx.cross_validate(frame, ["cat", "cat", "dog"], kx.KNN(1), test=test, loss=loss)
        assert result.best.error == error


def test_one_standard_error_rule():
    result = kx.cross_validate(X, Y, kx.KNN([1, 5, 9]))
    errors = RowAverage(np.array([3, 2, 2.1]), np.full(3, 0.2), np.empty(0))
    result = replace(result, statistics={"error": errors})
    assert (result.best.value, result.best_1se.value) == (5, 9)
    line = kx.problems.linear().sample(200)
    assert kx.cross_validate(*line, kx.Polynomial([3, 0, 1, 2])).best_1se.value == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("cv", ["loo", 3])
def test_memory_stays_within_the_budget(cv):
    rows, y = kx.problems.cosine_cubic().sample(20_000)
    kx.cross_validate(rows, y, kx.KNN(range(1, 101)), cv=cv, memory_mb=4, engine="tuned")
    tracemalloc.start()
    kx.cross_validate(rows, y, kx.KNN(range(1, 101)), cv=cv, memory_mb=4, engine="tuned")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20


def test_paired_errors_take_no_memory_beyond_the_covariances_in_the_result():
    (rows, y), alphas = kx.problems.cosine_cubic().sample(60), np.geomspace(0.01, 100, 1000)
    options = {"memory_mb": 1, "threads": 2, "engine": "portable"}
    tracemalloc.start()
    result = kx.cross_validate(rows, y, kx.Ridge(alphas), **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(alphas) ** 2 + 2**20
    pair = kx.cross_validate(rows, y, kx.Ridge(alphas[[3, 900]]))
    assert result.difference(3, 900).se == pytest.approx(pair.difference(0, 1).se)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": kx.KNN(60)}, "k=60 exceeds the 59 other training rows"),
        ({"models": kx.KNN(50), "cv": 2}, "k=50 exceeds the 30 training rows"),
        ({"y": 1e200 * Y}, "too large"),
        ({"X": pd.DataFrame({"x": Y, "day": pd.Timestamp(0)})}, "row 0, column 'day'"),
        ({"cv": 61}, "exceed the 60 rows"),
        ({"cv": "all"}, "cv='all'"),
        ({"cv": 3, "test": (X, Y)}, "not both"),
        ({"cv": [([0, 1], [99])]}, "60 rows"),
        ({"cv": [(range(8), range(4))]}, "4 of its held-out rows among its training rows"),
        ({"cv": [([0, -1], [59])]}, "such as row 59"),
        ({"sample_weight": -Y}, "must not be negative"),
        ({"sample_weight": Y, "models": kx.Partition()}, "Partition takes no sample_weight"),
        ({"groups": Y[1:]}, r"groups has shape \(59,\)"),
        ({"groups": [np.nan, *Y[1:]]}, "groups holds NaN at row 0"),
        ({"groups": ["a", None] * 30}, "groups has a missing label"),
        ({"groups": [7] * 60}, "only 1 group"),
        ({"groups": [0, 1] * 30, "cv": 3}, "exceed the 2 groups"),
        ({"test": (X, Y[1:])}, "test set: y has shape"),
        ({"test": (X[:, 1:], Y)}, "X_test has 4 columns"),
        ({"loss": "zero_one"}, "looks continuous"),
        ({"X": np.stack([X, X])}, "one data set"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        kx.cross_validate(**{"X": X, "y": Y, "models": kx.KNN(1)} | changes)


@pytest.mark.parametrize("cv", ["loo", 3])
def test_an_estimator_of_precomputed_distances_gets_its_own_columns(cv):
    x, y = np.random.default_rng(0).random((2, 15))
    estimator = KNeighborsRegressor(2, metric="precomputed")
    actual = kx.cross_validate(pd.DataFrame(abs(x[:, None] - x)), y, estimator, cv=cv)
    assert_allclose(actual.best.error, kx.cross_validate(x, y, kx.KNN(2), cv=cv).best.error)


def test_ties_follow_the_order_in_which_a_splitter_gives_the_rows():
    split, model = ([3, 2, 1, 0], [4]), kx.KNN(1, ties="index")
    assert kx.cross_validate([0] * 5, [0, 1, 2, 3, 0], model, cv=[split]).best.error == 9


def test_an_estimator_follows_the_seed():
    X, y, queries = np.random.default_rng(0).random((3, 30, 1))

    def compute_error(estimator, seed):
        return kx.cross_validate(X, y, estimator, test=(queries, y), seed=seed).best.error

    assert compute_error(ExtraTreeRegressor(), 5) == compute_error(
        ExtraTreeRegressor(random_state=5), 0
    )
    assert compute_error(ExtraTreeRegressor(), 5) != compute_error(ExtraTreeRegressor(), 0)


def test_the_targets_of_a_test_set_are_matched_by_name():
    x, y = [0, 1, 2], pd.DataFrame({"a": [1, 2, 3], "b": [7, 8, 9]})
    assert kx.cross_validate(x, y, kx.KNN(1), test=(x, y[["b", "a"]])).best.error == 0
    with pytest.raises(ValueError, match=r"y_test has columns \['a', 'c'\] but y has"):
        kx.cross_validate(x, y, kx.KNN(1), test=(x, y.rename(columns={"b": "c"})))


def test_a_bare_pair_of_rows_is_rejected():
    with pytest.raises(ValueError, match=r"\(train, test\) pairs"):
        kx.cross_validate(range(5), range(5), kx.KNN(1), cv=([0, 1, 2], [3, 4]))


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "cv", [KFold(7), LeaveOneOut(), RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)]
)
def test_splits_that_share_a_batch_predict_as_each_would_alone(be, cv):
    rng = np.random.default_rng(5)
    X, y = rng.integers(0, 9, (31, 1)) * 1.0, rng.normal(size=31)
    models = [kx.KNN([1, 4]), kx.Ridge([0.1, 9]), kx.Spline(4), kx.Tuned(kx.KNN([1, 3]), cv=3)]
    actual = kx.cross_validate(be.array(X), be.array(y), models, cv=cv, engine=be.engine)
    losses = [
        (np.vstack([model.predict(X[train], y[train], X[test]) for model in models]) - y[test]) ** 2
        for train, test in cv.split(X)
    ]
    np.testing.assert_allclose(actual.table().error, np.hstack(losses).mean(axis=1), rtol=1e-9)


def test_the_result_names_the_plan_of_each_model():
    models = {"estimator": LinearRegression(), "tuned": kx.Tuned(kx.KNN(KS))}
    result = kx.cross_validate(X, Y, models, cv=3, engine="portable")
    assert list(result.plans) == ["estimator", "tuned"]
    assert result.plans["estimator"] == "folds.refit"
    assert "folds.refit" in result.plans["tuned"]
