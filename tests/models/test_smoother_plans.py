"""The plans of the linear models and smoothers: which one runs, and that it changes no result."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models import Training, Workload, force_plan
from knn_xp.models.plan import record_plan
from tests.models.smoother_helpers import draw_sample

STUDY_PLANS = {
    "linear.study_sums.kernel": kx.Polynomial([1, 3]),
    "ridge.study_sums.kernel": kx.Ridge([0, 1], degree=2),
    "partition.study_sums.kernel": kx.Partition([2, 5]),
    "local_polynomial.study_sums.kernel": kx.LocalLinear([0.1, 0.3]),
}
LEAVE_ONE_OUT_PLANS = [
    ("linear.leave_one_out.leverage", kx.Ridge([0, 1])),
    ("spline.leave_one_out.leverage", kx.Spline(penalty=[0.1, 1])),
    ("spline.leave_one_out.sweeps", kx.Spline([3, 5])),
    ("thin_plate.leave_one_out.leverage", kx.ThinPlate()),
    ("partition.leave_one_out.downdate", kx.Partition([2, 5])),
    ("local_polynomial.leave_one_out.leverage", kx.LocalLinear(0.3)),
]


@pytest.mark.parametrize("name", STUDY_PLANS)
def test_a_study_kernel_agrees_with_the_default_plan(name):
    model = STUDY_PLANS[name]
    problem = kx.problems.cosine_cubic()
    options = {"n": 30, "replicates": 12, "at": 9, "engine": "tuned"}
    with force_plan(name):  # Raises unless that plan runs.
        actual = kx.simulate(problem, model, **options)
    with force_plan("default"):
        expected = kx.simulate(problem, model, **options)
    columns = ["bias2", "variance"]
    assert_allclose(actual.table()[columns], expected.table()[columns], rtol=1e-9)


@pytest.mark.parametrize("name", STUDY_PLANS)
def test_a_study_selects_the_kernel_only_for_a_random_design(name):
    model = STUDY_PLANS[name]
    ctx = Context.of(engine="tuned")
    data = Training(np.zeros((2, 30, 1)), np.zeros((2, 30, 1)))
    workload = Workload.from_data("study_sums", data)
    assert model.select_plan(workload, ctx).name == name
    assert model.select_plan(replace(workload, x_batch=1), ctx).name == "default"


FIT_PLANS = [
    ("spline.fit.normal_equations", kx.Spline([2, 9, 4]), 1),
    ("spline.fit.normal_equations", kx.Spline(penalty=[1e-5, 1e-2, 1e6]), 1),
    ("thin_plate.fit.bordered", kx.ThinPlate([0, 1e-2, 1e9]), 2),
    ("thin_plate.fit.bordered", kx.ThinPlate(), 5),
]


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("noise_sd", [0.5, lambda X: 1 + X[:, 0]], ids=["constant", "varying"])
@pytest.mark.parametrize("memory_mb", [None, 2])
@pytest.mark.parametrize(("name", "model", "p"), FIT_PLANS, ids=str)
def test_a_direct_solver_agrees_with_the_default_plan(name, model, p, memory_mb, noise_sd):
    problem = kx.Problem(lambda X: X[:, 0] ** 3, kx.Uniform(p=p), noise_sd)
    options = {"n": 30, "replicates": 12, "engine": "portable"}
    with force_plan(name):
        actual = kx.simulate(problem, model, memory_mb=memory_mb, **options)
    with force_plan("default"):
        expected = kx.simulate(problem, model, **options)
    assert actual.plans == {model.label: name}
    columns = ["bias2", "variance"]
    assert_allclose(actual.table()[columns], expected.table()[columns], rtol=1e-9, atol=1e-12)


@pytest.mark.default_cases(12)
@pytest.mark.parametrize("rows", ["continuous", "few values", "clustered", "constant"])
@pytest.mark.parametrize(("name", "model", "p"), FIT_PLANS[:3], ids=str)
def test_a_direct_solver_is_accurate_or_declines(be, name, model, p, rows):
    X, y, queries = draw_sample(24, p)
    X = {
        "continuous": X,
        "few values": (2 * X).round(),
        "clustered": np.r_[1e-2 * X[2:], X[:2]],
        "constant": 0 * X,
    }[rows]
    with force_plan():
        expected = model.predict(X, np.c_[y, y**2], queries, engine="portable")
    with force_plan(name):
        arrays = map(be.array, (X, np.c_[y, y**2], queries))
        actual = be.host(model.predict(*arrays, engine="portable"))
        if rows != "continuous":  # These rows may rule the plan out.
            record_plan(name, be.context())
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("name", "model"), LEAVE_ONE_OUT_PLANS, ids=str)
def test_the_leave_one_out_formula_is_recorded(name, model):
    X, y, _ = draw_sample(40)
    assert kx.cross_validate(X, y, model, cv="loo", engine="tuned").plans == {model.label: name}


def test_downdated_folds_agree_with_refits():
    X, y, _ = draw_sample(2000, 3)
    model = kx.Ridge([0, 1])
    with force_plan("linear.folds.downdate"):
        actual = kx.cross_validate(X, y, model, cv=10)
    with force_plan("folds.refit"):
        expected = kx.cross_validate(X, y, model, cv=10)
    assert actual.plans == {"Ridge": "linear.folds.downdate"}
    assert_allclose(actual.table().error, expected.table().error, rtol=1e-9)


def test_a_fold_that_holds_most_of_y_is_refitted():
    X, y, _ = draw_sample(2000, 3)
    y[np.argmax(y)] = 1e13
    names = kx.cross_validate(X, y, kx.Linear(), cv=10).plans["Linear"].split(" + ")
    assert {"linear.folds.downdate.declined", "folds.refit"} <= set(names)
