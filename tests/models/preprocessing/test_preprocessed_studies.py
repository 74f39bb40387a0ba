"""`Preprocessed` in studies and in `Tuned`: every training set is encoded by its own rows alone."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from tests.models.preprocessing.tables import (
    make_table,
    make_transformer,
    predict_by_pipeline,
    predict_held_out,
)

TABLE, Y = make_table()
SPLITS = list(KFold(4, shuffle=True, random_state=1).split(TABLE))
TREE = DecisionTreeRegressor(max_depth=3, max_features=2, random_state=0)


@pytest.fixture(scope="module")
def expected_errors():
    """Those of kNN with k = 3 and of ridge with alpha = 2, on `SPLITS`."""
    estimators = (KNeighborsRegressor(3), Ridge(2))
    return [np.mean((predict_held_out(each, TABLE, Y, SPLITS) - Y) ** 2) for each in estimators]


def test_cross_validation_equals_a_pipeline_for_each_fold(be, expected_errors):
    models = [kx.Preprocessed(kx.KNN(3)), kx.Preprocessed(kx.Ridge(2))]
    result = kx.cross_validate(TABLE, be.array(Y), models, cv=SPLITS, engine=be.engine)
    assert_allclose(result.table().error, expected_errors, rtol=1e-9)


@pytest.mark.exhaustive
def test_defaults_transformers_and_pipelines_share_a_study(expected_errors):
    models = {
        "default": kx.Preprocessed(kx.KNN(3)),
        "transformer": kx.Preprocessed(kx.Ridge(2), make_transformer()),
        "grid": kx.Preprocessed(kx.Grid(TREE, max_depth=[3])),
        "pipeline": make_pipeline(make_transformer(), TREE),
    }
    errors = kx.cross_validate(TABLE, Y, models, cv=SPLITS).table().error
    assert_allclose(errors, [*expected_errors, errors[3], errors[3]], rtol=1e-9)


@pytest.mark.exhaustive
def test_bare_models_beside_it_do_not_standardise_its_booleans():
    table = TABLE[["age", "has_garden"]]
    model = kx.Preprocessed(kx.KNN(3))
    expected = kx.cross_validate(table, Y, model, cv=SPLITS).best.error
    result = kx.cross_validate(table, Y, [model, kx.Linear(), Ridge()], cv=SPLITS)
    assert_allclose(result.table().error[0], expected)
    assert_allclose(kx.Tuned([model, kx.KNN(30)], cv=SPLITS).fit(table, Y).cv_error, expected)


def test_leave_one_out_learns_without_the_row():
    table, y = make_table(12)
    errors = [
        kx.Preprocessed(kx.Ridge(2)).predict(table.drop(row), np.delete(y, row), table[row:][:1])
        - y[row]
        for row in range(len(y))
    ]
    result = kx.cross_validate(table, y, kx.Preprocessed(kx.Ridge(2)), cv="loo")
    assert_allclose(result.best.error, np.mean(np.square(errors)))


def test_a_test_set_may_have_new_categories_and_another_library():
    test_table, test_y = make_table(20, seed=1)
    test_frame = pl.from_pandas(test_table[test_table.columns[::-1]])
    models = [kx.Preprocessed(kx.Ridge(2)), kx.Preprocessed(kx.Ridge(2), make_transformer())]
    result = kx.cross_validate(TABLE, Y, models, test=(test_frame, test_y))
    expected = np.mean((predict_by_pipeline(Ridge(2), TABLE, Y, test_table) - test_y) ** 2)
    assert_allclose(result.table().error, expected)


def test_a_study_notes_a_column_of_ignored_text():
    table = TABLE.assign(price=TABLE.age.astype(str))
    (note,) = kx.cross_validate(table, Y, kx.Preprocessed(kx.KNN(3)), cv=2).about["notes"]
    assert "ignores the values in the columns ['price']" in note


def test_default_folds_ignore_row_order_and_library():
    labels = np.where(np.median(Y) < Y, "dear", "cheap")
    order = np.random.default_rng(0).permutation(len(Y))
    model = kx.Preprocessed(kx.KNN([1, 5]))
    expected = kx.cross_validate(TABLE, labels, model, scores="roc_auc").table()
    shuffled = pl.from_pandas(TABLE.iloc[order])
    result = kx.cross_validate(shuffled, labels[order], model, scores="roc_auc").table()
    assert_allclose(result[["error", "roc_auc"]], expected[["error", "roc_auc"]])


@pytest.mark.default_cases(1)
def test_tuned_chooses_among_several_models(be, expected_errors):
    models = [kx.Preprocessed(kx.KNN(3)), kx.Preprocessed(kx.Ridge([1e6, 2]))]
    fit = kx.Tuned(models, cv=SPLITS).fit(TABLE, be.array(Y), engine=be.engine)
    assert (fit.chosen_model, fit.chosen) == ("Preprocessed(Ridge)", 2)
    assert_allclose(fit.cv_error, expected_errors[1])
    assert_allclose(be.host(fit.predict(TABLE))[0], predict_by_pipeline(Ridge(2), TABLE, Y, TABLE))
    assert fit.preprocessing[0].fill_value == TABLE.area.median()


def test_tuned_mixes_the_default_with_a_transformer(expected_errors):
    models = [kx.Preprocessed(kx.KNN(3), make_transformer()), kx.Preprocessed(kx.Ridge(2))]
    fit = kx.Tuned(models, cv=SPLITS).fit(TABLE, Y)
    queries, _ = make_table(6, seed=1)
    assert_allclose(fit.cv_error, expected_errors[1])
    assert_allclose(fit.predict(queries)[0], predict_by_pipeline(Ridge(2), TABLE, Y, queries))


def test_a_grid_keeps_its_values_and_a_model_its_class_weights():
    grid = kx.Preprocessed(kx.Grid(Ridge(), alpha=[1e6, 2], fit_intercept=[True]))
    assert kx.Tuned(grid, cv=2).fit(TABLE, Y).chosen == (2, True)
    model = kx.Preprocessed(kx.KNN([1, 5], class_weight="balanced"))
    assert "weighted_error" in kx.cross_validate(TABLE, Y > 4, model, loss="zero_one", cv=2).table()


def test_either_nesting_order_is_the_same_model():
    scaler = StandardScaler()
    models = {"near": kx.KNN([1, 3]), "flat": kx.Ridge([1, 2])}
    outer = kx.Preprocessed(kx.Tuned(models, cv=3, rule="1se"), transformer=scaler)
    wrapped_models = {name: kx.Preprocessed(model, scaler) for name, model in models.items()}
    expected = kx.Tuned(wrapped_models, cv=3, rule="1se")
    assert (outer.label, outer.signature) == (expected.label, expected.signature)


def test_selecting_features_on_pure_noise_reports_no_skill():
    """Selecting them on all the rows first would report about half of the true error."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 1000))
    y = rng.normal(size=60)
    selector = SelectKBest(f_regression, k=10)
    leaky = kx.cross_validate(selector.fit_transform(X, y), y, kx.Ridge(10), cv=4)
    honest = kx.cross_validate(X, y, kx.Preprocessed(kx.Ridge(10), selector), cv=4)
    tuned = kx.Preprocessed(kx.Tuned(kx.Ridge([1, 10]), cv=4), selector).fit(X, y)
    assert leaky.best.error < 0.6 * y.var()
    assert min(honest.best.error, tuned.cv_error) > y.var()


@pytest.mark.exhaustive
def test_the_error_on_a_noise_target_is_not_below_the_truth():
    """No prediction of a target with unit variance has a true error below 1."""
    models = [kx.Preprocessed(kx.KNN([5, 20])), kx.Preprocessed(kx.Ridge([1, 100]))]
    differences = []
    for seed in range(20):
        table, _ = make_table(80, seed)
        rng = np.random.default_rng(seed)
        table["name"] = rng.integers(60, size=80).astype(str)
        y = rng.normal(size=80)
        result = kx.cross_validate(table, y, kx.Tuned(models, cv=3), cv=4)
        differences.append(result.best.error - np.mean(y**2))
    assert np.mean(differences) > 0


@pytest.mark.default_cases(1)
def test_resampling_equals_a_pipeline_for_each_resample(be):
    models = {
        "ours": kx.Preprocessed(kx.Ridge(2)),
        "pipeline": make_pipeline(make_transformer(), Ridge(2)),
    }
    table = kx.resample(TABLE, Y, models, replicates=2, **be.study).table()
    terms = table[["bias2_plus_noise", "variance"]].to_numpy()
    assert_allclose(terms[0], terms[1], rtol=1e-9)


def test_simulation_equals_knn_with_its_own_scaling(be):
    models = [kx.Preprocessed(kx.KNN([1, 4])), kx.KNN([1, 4], scale=True)]
    problem = kx.problems.friedman1(5)
    table = kx.simulate(problem, models, n=20, replicates=8, **be.study).table()
    terms = table[["bias2", "variance"]].to_numpy()
    assert_allclose(terms[:2], terms[2:], rtol=1e-9)


def test_simulation_of_a_transformer_equals_the_default():
    models = [kx.Preprocessed(kx.KNN(2)), kx.Preprocessed(kx.KNN(2), StandardScaler())]
    problem = kx.problems.friedman1(5)
    mse = kx.simulate(problem, models, n=20, replicates=4, method="sample").table().mse
    assert_allclose(mse[0], mse[1], rtol=1e-9)


@pytest.mark.exhaustive
def test_a_study_of_coefficients_equals_that_of_the_bare_model():
    models = [kx.Preprocessed(kx.Linear()), kx.Linear()]
    problem = kx.problems.friedman1(5)
    result = kx.simulate(problem, models, n=20, replicates=16, measures=["coef"])
    table = result.table(per_coefficient=True)[["true", "bias", "empirical_sd", "model_sd"]]
    assert_allclose(table[:6], table[6:], rtol=1e-7)
    assert_allclose(result.table().mse[0], result.table().mse[1], rtol=1e-9)


@pytest.mark.exhaustive
def test_memory_and_threads_change_only_rounding():
    model = kx.Preprocessed(kx.KNN([1, 4]))
    expected = kx.resample(TABLE, Y, model, replicates=6).table().error
    result = kx.resample(TABLE, Y, model, replicates=6, memory_mb=0.01, threads=2)
    assert_allclose(result.table().error, expected, rtol=1e-9)


@pytest.mark.exhaustive
def test_a_checkpoint_tells_tables_apart(tmp_path):
    options = {"cv": 3, "checkpoint": tmp_path / "study.npz"}
    model = kx.Preprocessed(kx.KNN(3))
    expected = kx.cross_validate(TABLE, Y, model, **options).table()
    pd.testing.assert_frame_equal(kx.cross_validate(TABLE, Y, model, **options).table(), expected)
    with pytest.raises(ValueError, match="digest of the data"):
        kx.cross_validate(TABLE.assign(town=TABLE.town[::-1].to_numpy()), Y, model, **options)
