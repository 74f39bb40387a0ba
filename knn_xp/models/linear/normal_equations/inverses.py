"""Every setting of every member from one batched inverse. A GPU needs few launches for that."""

from typing import cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.cupy_linalg import invert_cholesky_factors
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.ridge import CpuRidgeKernel
from knn_xp.models.base import Model
from knn_xp.models.linear.normal_equations.fit import InverseFit, NormalEquations, RowWeightsFit
from knn_xp.models.linear.normal_equations.rows import (
    LinearSettings,
    compute_products,
    has_varying_columns,
    subtract_column_means,
)
from knn_xp.models.protocol import Fit
from knn_xp.models.training import Training

# Thresholds on the growth, the largest A[i, i]·A⁻¹[i, i]. Up to the first an inverse has lost about
# five digits, and is accepted. Up to the second it is refined against the rows.
_MAX_ACCURATE_GROWTH = 1e4
_MAX_REFINED_GROWTH = 1e11
# The error that remains after a refinement is about the square of this relative correction.
_MAX_CORRECTION = 1e-5
_LIVE_ARRAYS = 5


def estimate_inverse_bytes(settings: LinearSettings, n: int, query_count: int) -> int:
    """Return one member's working memory, if it needs the weights of the rows."""
    p = settings.max_feature_count
    values_per_setting = n * max(p, query_count) + min(n, p) ** 2
    return 8 * (_LIVE_ARRAYS * len(settings.alphas) * values_per_setting + 2 * p * query_count)


@np.errstate(all="ignore")  # A result that overflows is rejected.
def train_by_inverses(
    model: Model, settings: LinearSettings, data: Training, ctx: Context, *, refines: bool
) -> Fit | None:
    """Return the fit to one unweighted target, or None if it would lose digits.

    If `refines`, a tall fit that is ill-conditioned gets weights of the rows, as a wide one does.
    Those give no standard errors.
    """
    X = settings.expand_features(data.X, ctx)
    y = data.y[:, :, 0]
    try:
        if not settings.find_wide_settings(X.shape[1]).any():
            equations = _solve_normal_equations(settings, X, y, ctx)
            if equations is not None:
                return InverseFit(model, data, settings, X, equations, ctx)
            if not refines:
                return None
        return _train_on_row_weights(model, settings, data, X, ctx)
    except np.linalg.LinAlgError:
        return None


def _solve_normal_equations(
    settings: LinearSettings, X: Array, y: Array, ctx: Context
) -> NormalEquations | None:
    """Return None unless the inverses of the centred X'X + penalty are accurate as they are."""
    xp = ctx.xp
    _, n, p = X.shape
    means, products = compute_products(X, y, settings.intercept, ctx)
    squares = xp.linalg.diagonal(products)
    matrices = products[:, None, :p, :p]
    penalties = None
    if settings.alphas.any():
        penalties = ctx.asarray(settings.alphas[None, :, None])
        if settings.is_standardised:
            penalties = penalties * (squares[:, None, :p] / n)
        matrices = matrices + penalties[..., None] * ctx.asarray(np.eye(p))

    factors = _invert_factors(matrices, ctx)
    used_factors = factors
    if len(settings.alphas) > factors.shape[1]:
        # The leading rows of an inverse Cholesky factor are those of the leading block.
        used_factors = factors * settings.create_feature_mask(ctx)[:, :, None]
    inverses = factors.mT @ used_factors
    is_accurate = xp.all(_compute_growth(matrices, inverses, ctx) <= _MAX_ACCURATE_GROWTH)
    if not bool(is_accurate & has_varying_columns(squares[:, :p], means[:, :p], n, ctx)):
        return None
    return NormalEquations(
        means=means[:, None, :p],
        levels=means[:, p],
        inverses=inverses,
        penalties=penalties,
        targets=products[:, p, :p],
        squares=squares,
    )


def _train_on_row_weights(
    model: Model, settings: LinearSettings, data: Training, X: Array, ctx: Context
) -> RowWeightsFit | None:
    xp = ctx.xp
    batch, n, p = X.shape
    rows = subtract_column_means(settings, X, data.y[:, :, 0], ctx)
    if not bool(rows.is_accurate):
        return None
    is_wide = settings.find_wide_settings(n)
    weights = ctx.zeros((batch, len(is_wide), p, n))
    start = 0
    for solve, mask in ((_solve_tall, ~is_wide), (_solve_wide, is_wide)):
        if not mask.any():
            continue
        part = solve(settings.select_settings(mask), rows.X[:, None, :, :], ctx)
        if part is None:
            return None
        stop = start + part.shape[1]
        weights[:, start:stop, : part.shape[2], :] = part
        start = stop

    order = np.argsort(np.argsort(is_wide, kind="stable"))
    if np.any(np.diff(order) < 0):
        weights = xp.take(weights, ctx.asarray(order), axis=1)
    if rows.inverse_deviations is not None:
        weights *= rows.inverse_deviations[..., None]
    return RowWeightsFit(model, data, settings, rows, weights, ctx)


def _solve_tall(settings: LinearSettings, X: Array, ctx: Context) -> Array | None:
    """Return (X'X + alpha·I)⁻¹X' `(batch, settings, used p, n)`, for `X` `(batch, 1, n, p)`."""
    p = max(1, settings.max_feature_count)
    columns = X[..., :p].mT
    is_used = np.arange(p)[:, None] < settings.feature_counts[:, None, None]
    if not is_used.all():
        columns = columns * ctx.asarray(is_used, ctx.xp.float64)
    # An unused column gets a row of the identity.
    diagonals = np.where(is_used, settings.alphas[:, None, None], 1.0)
    return _solve_refined(columns, columns @ columns.mT, ctx.asarray(diagonals * np.eye(p)), ctx)


def _solve_wide(settings: LinearSettings, X: Array, ctx: Context) -> Array | None:
    """`_solve_tall` as X'(XX' + alpha·I)⁻¹."""
    n = X.shape[2]
    X = X[..., : settings.max_feature_count]
    if settings.is_nested:
        X = X * settings.create_feature_mask(ctx)[:, None, :]
    gram = X @ X.mT
    addend = ctx.asarray(settings.alphas[:, None, None] * np.eye(n))
    if settings.intercept:  # Centring emptied one direction, which gets about the mean eigenvalue.
        addend = addend + gram[:, :, :1, :1] / n
    weights = _solve_refined(X, gram, addend, ctx)
    return None if weights is None else weights.mT


def _solve_refined(vectors: Array, gram: Array, addend: Array, ctx: Context) -> Array | None:
    """Return (`gram` + `addend`)⁻¹ `vectors`, for their Gram matrix; None if it is inaccurate."""
    xp = ctx.xp
    matrices = gram + addend
    factors = _invert_factors(matrices, ctx)
    inverses = factors.mT @ factors
    solutions = inverses @ vectors
    growth = float(xp.max(_compute_growth(matrices, inverses, ctx)))
    if growth <= _MAX_ACCURATE_GROWTH:
        return solutions
    if not growth <= _MAX_REFINED_GROWTH:  # NaN fails too.
        return None
    # The product in parentheses is the identity for exact solutions, and avoids the rounded `gram`.
    corrections = solutions - (solutions @ vectors.mT + inverses @ addend) @ solutions
    max_squares = _MAX_CORRECTION**2 * xp.sum(solutions * solutions, axis=3)
    is_refined = xp.all(xp.sum(corrections * corrections, axis=3) <= max_squares)
    return solutions + corrections if bool(is_refined) else None


def _compute_growth(matrices: Array, inverses: Array, ctx: Context) -> Array:
    """Return the variance inflation factors, which do not depend on the columns' units."""
    return ctx.xp.linalg.diagonal(matrices) * ctx.xp.linalg.diagonal(inverses)


def _invert_factors(matrices: Array, ctx: Context) -> Array:
    """Return the inverse Cholesky factors, from the lower triangles; or raise `LinAlgError`."""
    xp = ctx.xp
    flat_matrices = xp.reshape(matrices, (-1, *matrices.shape[2:]))
    kernel = kernels.find_kernel(registry.RIDGE, ctx) if kernels.get_family(ctx) == "cpu" else None
    if ctx.on_gpu:
        factors = invert_cholesky_factors(flat_matrices)
    elif kernel is not None:
        factors = cast(CpuRidgeKernel, kernel).invert_factors(flat_matrices)
    else:  # An upper triangle needs no row exchanges, so its inverse has exact zeros.
        factors = xp.linalg.inv(xp.linalg.cholesky(flat_matrices).mT).mT
    if factors is None:
        raise np.linalg.LinAlgError("A Gram matrix is not positive definite.")
    return xp.reshape(factors, matrices.shape)
