"""The coefficients of the best predictor within a basis, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.studies.moments.best_coefficients import estimate_best_coefficients


def estimate(problem, model, p, ctx, **options):
    return estimate_best_coefficients(problem, model.list_terms(p), 0, ctx, **options)


def test_a_truth_in_the_basis_is_found_exactly(be):
    problem = kx.Problem(lambda X: 3 + X[:, 0] - 2 * X[:, 1], kx.Normal([50, 0], [1, 1e-3]))
    best = estimate(problem, kx.Ridge([1, 2]), 2, be.context())
    assert_allclose(best.values, [[3, 1, -2]] * 2, rtol=1e-9)
    assert best.se.max() < 1e-9


@pytest.mark.parametrize(
    ("features", "max_se"), [(kx.Uniform(), 1e-5), (lambda rng, n: rng.random(n), 1e-2)]
)
def test_the_best_constant_and_line_for_a_square(be, features, max_se):
    problem = kx.Problem(lambda X: X[:, 0] ** 2, features)
    best = estimate(problem, kx.Polynomial([1, 0]), 1, be.context(), point_count=2**14)
    assert np.all(np.abs(best.values - [[-1 / 6, 1], [1 / 3, 0]]) <= 4 * best.se)
    assert best.se.max() < max_se


def test_a_fixed_design_is_least_squares_on_its_rows(be):
    x = np.linspace(0, 1, 7)
    best = estimate(kx.Problem(lambda X: X[:, 0] ** 3, x), kx.Linear(), 1, be.context())
    assert_allclose(best.values[0], np.polyfit(x, x**3, 1)[::-1])
    assert not best.se.any()
