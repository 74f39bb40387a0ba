"""The short method for linear fits agrees with Householder QR, and declines what it cannot fit."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.least_squares import solver
from knn_xp.least_squares.well_conditioned import fit_well_conditioned
from knn_xp.linalg.design_matrix import RowOutputs


def make_data(n=300, p=4, shared_factor=0.0):
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(2, n, p)) + shared_factor * rng.normal(size=(2, n, 1))
    y = X[:, :, :2] + rng.normal(size=(2, n, 2))
    return X * np.geomspace(1e-6, 1e6, p), y


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shared_factor", [0, 200])
@pytest.mark.parametrize(("x_batch", "memory_mb"), [(2, None), (1, None), (2, 0.008)])
def test_it_agrees_with_householder_qr(
    be, monkeypatch, intercept, shared_factor, x_batch, memory_mb
):
    X, y = make_data(shared_factor=shared_factor)
    X = X[:x_batch]
    monkeypatch.delattr(solver, "factorise_stably")
    fit = kx.lstsq(
        be.array(X), be.array(y), intercept=intercept, engine="portable", memory_mb=memory_mb
    )

    design = np.concat([np.ones((x_batch, 300, 1)), X], axis=2) if intercept else X
    Q, R = np.linalg.qr(design)
    residuals = y - Q @ (Q.mT @ y)
    residual_squares = np.sum(residuals**2, axis=1)
    sigma = np.sqrt(residual_squares / (300 - design.shape[2]))
    stderr = np.linalg.norm(np.linalg.inv(R), axis=2)[:, :, None] * sigma[:, None, :]
    coef = np.linalg.solve(R, Q.mT @ y)
    total_squares = np.sum((y - intercept * y.mean(axis=1, keepdims=True)) ** 2, axis=1)
    assert_allclose(be.host(fit.coef), coef[:, -4:], rtol=1e-9)
    assert_allclose(be.host(fit.intercept), intercept * coef[:, 0], rtol=1e-9)
    assert_allclose(be.host(fit.stderr), stderr[:, -4:], rtol=1e-11)
    assert_allclose(be.host(fit.residuals), residuals, atol=1e-10)
    assert_allclose(be.host(fit.fitted), y - residuals, atol=1e-10)
    assert_allclose(be.host(fit.leverage) - np.sum(Q * Q, axis=2), 0, atol=1e-13)
    assert_allclose(be.host(fit.r2), 1 - residual_squares / total_squares, rtol=1e-11)


HAZARDS = {
    "constant": lambda X: np.full(len(X), 0.1),
    "far from the origin": lambda X: X[:, 0] + 1e9,
    "overflow": lambda X: 1e160 * X[:, 0],
    "underflow": lambda X: 1e-160 * X[:, 0],
    "collinear": lambda X: X[:, 1] + 1e-5 * X[:, 0],
    "leverage 1": lambda X: np.arange(len(X)) == 0,
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_hazardous_column_is_left_to_the_general_solver(hazard):
    X, y = np.split(np.random.default_rng(0).normal(size=(1, 50, 4)), [3], axis=2)
    X[0, :, 0] = HAZARDS[hazard](X[0])
    out = RowOutputs(np.empty((1, 50)), np.empty((1, 50, 1)), np.empty((1, 50, 1)))
    with warnings.catch_warnings(action="error"):
        assert fit_well_conditioned(X, y, True, out, Context.of()) is None


def test_members_that_need_different_solvers_share_a_result():
    X, y = make_data()
    X[1, :, 0] = 0.5  # Without an intercept, this is an implicit one.
    fits = kx.lstsq(X, y, intercept=False, engine="portable", memory_mb=0.05)
    first = kx.lstsq(X[0], y[0], intercept=False, weights=np.ones(300))
    second = kx.lstsq(X[1, :, 1:], y[1])
    assert_allclose(fits.r2, [first.r2, second.r2])
    assert_allclose(fits.predict(X), [first.fitted, second.fitted])
