"""What a whole default study of a linear model may ask of the device."""

import pytest
from pandas.testing import assert_frame_equal

import knn_xp as kx
from knn_xp.kernels.cuda import first_use
from tests import mock_gpu
from tests.mock_gpu.trace import recording


def create_problem(p, noise_sd=1):
    return kx.Problem(lambda X: X[:, 0], kx.Normal(p=p), noise_sd)


ALPHAS = [0.1, 1, 10]
# A problem, a model, n and the measures.
CASES = {
    "linear, 20": (create_problem(20), kx.Linear(), 40, None),
    "linear, 200": (create_problem(200), kx.Linear(), 20, None),
    "ridge, 20": (create_problem(20), kx.Ridge(ALPHAS), 100, None),
    "ridge, 200": (create_problem(200), kx.Ridge(ALPHAS, scale=True), 20, None),
    "nested": (create_problem(60), kx.Linear(columns=range(1, 61)), 40, None),
    "polynomials": (create_problem(5), kx.Polynomial([1, 2, 3]), 100, None),
    "polynomial ridge": (create_problem(4), kx.Ridge(ALPHAS, degree=2), 40, None),
    "unequal noise": (create_problem(20, lambda X: 1 + X[:, 0] ** 2), kx.Ridge(ALPHAS), 50, None),
    "coefficients": (create_problem(5), kx.Linear(columns=[1, 3, 5]), 30, ["coef"]),
    "robust intervals": (create_problem(20), kx.Linear(cov="HC3"), 80, ["coef"]),
    "ridge coefficients": (create_problem(20), kx.Ridge(ALPHAS), 50, ["coef"]),
}


@pytest.mark.parametrize("backend", ["cupy"] * mock_gpu.installed)
@pytest.mark.parametrize(("problem", "model", "n", "measures"), CASES.values(), ids=CASES)
def test_a_default_study_takes_few_launches(backend, problem, model, n, measures, monkeypatch):
    monkeypatch.setattr(first_use, "verify_once", lambda *_, ctx: True)  # It launches kernels.
    with recording() as trace:
        actual = kx.simulate(problem, model, n, 32, measures=measures, backend=backend)
    assert len(trace.of("launch")) <= 300
    assert len(trace.of("wait")) <= 40
    assert "declined" not in actual.plans[model.label]
    expected = kx.simulate(problem, model, n, 32, measures=measures, engine="portable")
    assert_frame_equal(actual.table(), expected.table(), rtol=1e-9, atol=1e-9)
