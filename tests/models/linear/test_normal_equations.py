"""The plans that solve a study's normal equations, against fits one replicate at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import knn_xp as kx
from knn_xp.models import force_plan
from knn_xp.models.linear.normal_equations import tridiagonal
from knn_xp.models.linear.normal_equations.plans import INVERSES_PLAN, TRIDIAGONAL_PLAN
from tests.kernels.test_ridge import tuned  # noqa: F401

# A model, with its n and p.
CASES = {
    "tall": (kx.Linear(), 70, 5),
    "one feature": (kx.Linear(intercept=False), 4, 1),
    "ridgeless": (kx.Linear(intercept=False), 6, 13),
    "wide": (kx.Linear(), 7, 12),
    "ridge": (kx.Ridge([0, 0.1, 1e6]), 20, 9),
    "wide ridge": (kx.Ridge([1e-3, 50]), 8, 8),
    "scaled ridge": (kx.Ridge([0.1, 5], scale=True), 19, 4),
    "wide scaled ridge": (kx.Ridge([0, 5], scale=True), 9, 14),
    "first columns": (kx.Linear(columns=2), 9, 4),
}
INVERSE_CASES = CASES | {
    "nested": (kx.Linear(columns=[11, 0, 8, 7, 2]), 8, 11),
    "nested and tall": (kx.Linear(columns=[3, 0, 1]), 12, 4),
    "polynomials": (kx.Polynomial([3, 0, 1]), 40, 2),
    "wide polynomials": (kx.Polynomial([1, 2]), 7, 3),
    "polynomial ridge": (kx.Ridge([0.1, 3], degree=2), 20, 3),
}


def create_problem(features, noise_sd=0.5):
    return kx.Problem(lambda X: X[:, 0] ** 2 + X[:, -1], features, noise_sd)


def assert_matches_default_plan(run, plan, **options):
    with force_plan("default"):
        expected = run(engine="portable")
    with force_plan(plan):
        actual = run(**options)
    for per_point in (False, True):
        assert_frame_equal(actual.table(per_point), expected.table(per_point), rtol=1e-9, atol=1e-9)
    return actual


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("method", ["auto", "sample"])
@pytest.mark.parametrize("case", CASES)
def test_the_tridiagonal_kernel(tuned, case, method):  # noqa: F811
    model, n, p = CASES[case]
    problem = create_problem(kx.Normal(3, np.linspace(1, 3, p)))
    run = partial(kx.simulate, problem, model, n, 45, method=method)
    result = assert_matches_default_plan(run, TRIDIAGONAL_PLAN, **tuned.study)
    assert result.plans == {model.label: TRIDIAGONAL_PLAN}


@pytest.mark.parametrize(
    "model",
    [kx.Linear(), kx.Linear(columns=9, intercept=False), kx.Ridge([0, 0.1, 3, 50, 1e6])],
    ids=repr,
)
def test_a_trace_replaces_the_nodes_of_isotropic_features(model, monkeypatch):
    monkeypatch.setattr(tridiagonal, "sum_by_tridiagonal_form", lambda *_: None)
    run = partial(kx.simulate, create_problem(kx.Uniform(-1, 4, 13)), model, 7, 150)
    result = assert_matches_default_plan(run, TRIDIAGONAL_PLAN, engine="tuned")
    assert result.plans == {model.label: TRIDIAGONAL_PLAN}


@pytest.mark.default_cases(4)
@pytest.mark.parametrize("case", INVERSE_CASES)
def test_the_batched_inverses(be, case):
    model, n, p = INVERSE_CASES[case]
    run = partial(kx.simulate, create_problem(kx.Uniform(-1, 2, p)), model, n, 9)
    result = assert_matches_default_plan(run, INVERSES_PLAN, **be.study)
    assert result.plans == {model.label: INVERSES_PLAN}


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("noise_sd", [0.5, lambda X: 1 + X[:, 0] ** 2], ids=["equal", "unequal"])
@pytest.mark.parametrize("case", INVERSE_CASES)
def test_inverses_give_the_covariances_for_estimated_moments(case, noise_sd):
    model, n, p = INVERSE_CASES[case]
    problem = create_problem(lambda rng, n: rng.uniform(-1, 2, (n, p)), noise_sd)
    result = assert_matches_default_plan(partial(kx.simulate, problem, model, n, 9), INVERSES_PLAN)
    assert result.plans == {model.label: INVERSES_PLAN}


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    "model",
    [
        kx.Linear(),
        kx.Linear(cov="HC1", intercept=False),
        kx.Linear(columns=[3, 0, 1], cov="HC3"),
        kx.Polynomial([2, 1]),
        kx.Ridge([0, 2], scale=True),
    ],
    ids=repr,
)
def test_inverses_give_the_coefficients_of_a_factorisation(be, model):
    problem = create_problem(kx.Normal(1, [1, 2, 3]), lambda X: 1 + X[:, 0] ** 2)
    run = partial(kx.simulate, problem, model, 25, 11, measures=["coef"], at=2)
    with force_plan("default"):
        expected = run(engine="portable")
    with force_plan(INVERSES_PLAN):
        actual = run(**be.study)
    assert actual.plans == {model.label: INVERSES_PLAN}
    tables = (result.table(per_coefficient=True) for result in (actual, expected))
    assert_frame_equal(*tables, rtol=1e-9, atol=1e-9)


def test_ill_conditioned_inverses_are_refined(be):
    features = kx.Normal(cov=np.full((3, 3), 1 - 1e-8) + 1e-8 * np.eye(3))
    points = np.eye(3)
    run = partial(kx.simulate, create_problem(features), kx.Linear(), 20, 5, at=points)
    result = assert_matches_default_plan(run, INVERSES_PLAN, **be.study)
    assert result.plans == {"Linear": INVERSES_PLAN}


@pytest.mark.parametrize("plan", [TRIDIAGONAL_PLAN, INVERSES_PLAN])
@pytest.mark.parametrize("n", [4, 12])
def test_points_that_each_batch_has_for_itself(plan, n, monkeypatch):
    monkeypatch.setattr("knn_xp.studies.moments.averaging.MAX_TERMS", 0)
    run = partial(kx.simulate, create_problem(kx.Normal(p=5)), kx.Ridge([1, 2]), n, 51)
    assert_matches_default_plan(run, plan, engine="tuned")


def draw_collinear(rng, n):
    X = rng.normal(size=(n, 3))
    X[:, 2] = X[:, 0] + X[:, 1]
    return X


def draw_noisy_constant(rng, n):
    return np.column_stack([rng.normal(size=n), 0.3 + 2**-54 * rng.integers(3, size=n)])


def draw_repeated_rows(rng, n):
    return np.tile(rng.normal(size=(n // 2, 20)), (2, 1))


DECLINED = {
    "collinear": create_problem(draw_collinear),
    "rounding noise": create_problem(draw_noisy_constant),
    "repeated rows": create_problem(draw_repeated_rows),
    "far origin": kx.Problem(lambda X: X[:, 0] - 1e7, kx.Uniform(1e7, 1e7 + 1), 1),
}


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("plan", [TRIDIAGONAL_PLAN, INVERSES_PLAN])
@pytest.mark.parametrize("case", DECLINED)
def test_data_that_would_lose_digits_get_a_factorisation(case, plan):
    problem = DECLINED[case]
    points = problem.sample(10, seed=1)[0] + 0.25
    run = partial(kx.simulate, problem, kx.Linear(), 10, 20, at=points)
    with force_plan(plan):
        actual = run(engine="tuned")
    assert f"{plan}.declined" in actual.plans["Linear"]
    assert_allclose(actual.table().mse, run(engine="portable").table().mse, rtol=1e-7)


@pytest.mark.parametrize("model", [kx.Linear(), kx.Ridge([1, 30], scale=True)], ids=repr)
def test_the_units_of_the_features_do_not_matter(model):
    def compute_mse(units):
        problem = kx.Problem(lambda X: np.sin(X @ (1 / units)), kx.Normal(0, units), 1)
        return kx.simulate(problem, model, 20, 16, engine="tuned").table().mse

    assert_allclose(compute_mse(np.array([1e-40, 1, 1e60])), compute_mse(np.ones(3)), rtol=1e-9)


class ZeroLinear(kx.Linear):
    def train(self, data, ctx):
        return super().train(replace(data, y=0 * data.y), ctx)


def test_a_subclass_keeps_its_own_training():
    problem = kx.Problem(lambda X: 0 * X[:, 0] + 3, kx.Uniform(p=2), 1)
    study = kx.simulate(problem, ZeroLinear(), 10, 4, engine="tuned")
    assert_allclose(study.table().bias2, 9)
