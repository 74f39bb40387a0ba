"""Named models, and grids of other libraries' estimators."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import knn_xp as kx
from tests.studies.helpers import Constant

PROBLEM = kx.problems.friedman1(5)
X, y = PROBLEM.sample(40)
STUDIES = {
    "simulate": lambda models: kx.simulate(PROBLEM, models, 30, 6, at=5),
    "resample": lambda models: kx.resample(X, y, models, 4),
    "cross_validate": lambda models: kx.cross_validate(X, y, models, cv=3),
    "sweep": lambda models: kx.sweep(PROBLEM, models, n=[20, 30], replicates=4, at=5),
}


def numbers(result):
    return result.table().drop(columns=["model", "parameter", "value"]).to_numpy(float)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_names_change_only_the_labels(study):
    models = {"near": kx.KNN([1, 3]), "$line$": kx.Linear(), 3: Ridge()}
    named = study(models)
    assert named.table().model[:4].tolist() == ["near", "near", "$line$", "3"]
    assert_allclose(numbers(named), numbers(study(list(models.values()))))
    assert models["near"].label == "KNN"


def test_names_are_saved_and_a_checkpoint_ignores_them(tmp_path):
    def run(models, replicates):
        return kx.simulate(PROBLEM, models, 30, replicates, at=5, checkpoint=tmp_path / "c")

    run({"a": kx.Ridge(), "b": Ridge(1e6)}, 4)
    assert kx.load(tmp_path / "c").best.model == "a"
    assert run({"c": kx.Ridge(), "d": Ridge(1e6)}, 6).difference("c", "d").estimate < 0
    with pytest.raises(ValueError, match="another study"):
        run({"c": kx.Ridge(degree=2), "d": Ridge(1e6)}, 8)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({}, "empty"),
        ({1: kx.KNN(), "1": kx.KNN()}, "must differ"),
        ({"": kx.KNN()}, "not be empty"),
        ({"a": [kx.KNN()]}, "neither a model"),
        ({"a": kx.KNN}, "call it"),
    ],
)
def test_bad_dicts(models, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kx.cross_validate(X, y, models)


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_grid_equals_its_estimators(study):
    depths = [1, 3, None]
    found = study(kx.Grid(DecisionTreeRegressor(), max_depth=depths))
    assert found.table().value[:3].tolist() == [1, 3, None]
    assert set(found.table().parameter) == {"max_depth"}
    apart = study([DecisionTreeRegressor(max_depth=depth) for depth in depths])
    assert_allclose(numbers(found), numbers(apart))


def test_a_grid_on_every_back_end(be):
    def run(model):
        return numbers(kx.simulate(PROBLEM, model, 20, 4, at=5, method="sample", **be.study))

    assert_allclose(run(kx.Grid(Ridge(), alpha=np.array([0.1, 3]))), run(kx.Ridge([0.1, 3])), 1e-8)


@pytest.mark.exhaustive
def test_combinations_and_a_pipeline_that_reads_a_frame(tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0.5, "a", "b")})

    def pipeline(**options):
        encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
        return make_pipeline(encode, LogisticRegression(**options))

    labels = np.where(y > np.median(y), "high", "low")
    grid = kx.Grid(
        pipeline(), logisticregression__alpha=[0.01, 9], logisticregression__tol=[1e-4, 1]
    )
    found = kx.cross_validate(frame, labels, {"logit": grid}, cv=3)
    apart = [pipeline(alpha=alpha, tol=tol) for alpha in (0.01, 9) for tol in (1e-4, 1)]
    assert_allclose(numbers(found), numbers(kx.cross_validate(frame, labels, apart, cv=3)))
    found.save(tmp_path / "r")
    assert kx.load(tmp_path / "r").difference(("logit", (9, 1)), 0) == found.difference(3, 0)


def test_values_that_are_estimators_are_not_changed():
    scaler = StandardScaler()
    grid = kx.Grid(make_pipeline(StandardScaler(), Ridge()), standardscaler=[scaler, "passthrough"])
    assert_allclose(grid.predict(X, y, X[:3])[1], Ridge().fit(X, y).predict(X[:3]))
    assert grid.values == ("StandardScaler()", "passthrough")
    assert not hasattr(scaler, "mean_")


def test_an_estimator_without_set_params():
    grid = kx.Grid(Constant(None), rule=[lambda X, y: y.min(), lambda X, y: y.max()])
    assert_allclose(grid.predict(X, y, X[:1]), [[y.min()], [y.max()]])


@pytest.mark.parametrize("order", [1, -1])
def test_the_simplest_setting_of_a_grid_does_not_depend_on_its_order(order):
    result = kx.cross_validate(X, y, kx.Grid(Lasso(), alpha=[0.001, 0.1, 0.2, 9][::order]), cv=4)
    table = result.table()
    within = table.value[table.error <= result.best.error + result.best.error_se]
    assert result.best_1se.value == within.max() > result.best.value


@pytest.mark.parametrize(
    ("estimator", "values", "message"),
    [
        (Ridge(), {}, "needs a parameter"),
        (Ridge(), {"depth": [1]}, "depth"),
        (Ridge(), {"alpha": []}, "between 1 and"),
        (Ridge(), {"alpha": {1, 2}}, "no order"),
        (Ridge(), {"alpha": range(2000), "tol": range(2000)}, "4,000,000 settings"),
        (Ridge, {"alpha": [1]}, "call it"),
        (kx.KNN(), {"k": [1]}, "takes its values itself"),
        (Constant(None), {"depth": [1]}, "no attribute 'depth'"),
    ],
)
def test_bad_grids(estimator, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kx.Grid(estimator, **values)
