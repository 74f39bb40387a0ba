"""Splitting gives the lasso's exact solution, or leaves the problem to the path."""

import math

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models.sparse_regression import lasso, lasso_path, lasso_splitting
from tests.models.sparse_regression.reference import (
    fit_coefficients,
    make_data,
    measure_kkt_violation,
)

ALPHAS = [0.3, 1e308, 1, 1e-9, 0.01, 0, 0.1]


@pytest.fixture
def force_splitting(monkeypatch):
    monkeypatch.setattr(lasso, "_MIN_COLUMNS_TO_SPLIT", 0)
    monkeypatch.setattr(
        lasso_splitting._CostModel, "estimate_path_seconds", lambda *_, **__: math.inf
    )


@pytest.mark.default_cases(5)
@pytest.mark.parametrize("kind", ["plain", "integers", "noiseless", "units"])
def test_it_meets_the_optimality_conditions(be, kind, force_splitting, monkeypatch):
    X, y = make_data(kind, n=200, p=35)
    expected = kx.Lasso(ALPHAS, relaxation=[0, 1]).fit(X, y, engine="portable").coef[::2]
    monkeypatch.delattr(lasso_path, "solve_lasso")
    coef = fit_coefficients(kx.Lasso(ALPHAS), X, y, be.context())
    assert measure_kkt_violation(X, y, coef[2:], ALPHAS[2:]) < 1e-13
    np.testing.assert_array_equal(coef == 0, expected == 0)
    np.testing.assert_allclose((coef - expected) * X.std(axis=0), 0, atol=1e-11)


def test_the_path_takes_over_from_an_unfinished_iteration(force_splitting, monkeypatch):
    monkeypatch.setattr(lasso_splitting, "_MAX_ROUNDS", 2)
    X, y = make_data("plain")
    coef = fit_coefficients(kx.Lasso([0.1, 0]), X, y, Context.of(engine="portable"))
    assert measure_kkt_violation(X, y, coef, [0.1, 0]) < 1e-13


@pytest.mark.parametrize("shares_rows", [False, True])
def test_tiles_of_a_batch_are_solved_separately(force_splitting, monkeypatch, shares_rows):
    monkeypatch.setattr(lasso_splitting, "_CACHE_BYTES", 1)
    X, y = kx.problems.sparse_linear(p=6).sample(40, replicate=range(3))
    X = X[:1] if shares_rows else X
    expected = kx.Lasso([0.3, 0.01], relaxation=[0, 1]).predict(X, y, X[0])[:, ::2]
    predictions = kx.Lasso([0.3, 0.01]).predict(X, y, X[0], engine="portable")
    np.testing.assert_allclose(predictions, expected, atol=1e-12)


@pytest.mark.parametrize(("alpha", "unused_solver"), [(1e-3, "path"), (5, "splitting")])
def test_only_a_long_path_is_replaced(monkeypatch, alpha, unused_solver):
    X, y = kx.problems.sparse_linear(p=40).sample(200)
    if unused_solver == "path":
        monkeypatch.delattr(lasso_path, "solve_lasso")
    else:
        monkeypatch.delattr(lasso_splitting, "_solve_by_splitting")
    coef = kx.Lasso(alpha).fit(X, y, engine="portable").coef
    assert measure_kkt_violation(X, y, coef, [alpha]) < 1e-13
