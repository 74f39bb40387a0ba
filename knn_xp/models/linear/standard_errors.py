"""The standard errors that `lstsq` states, for every setting of a batch of least-squares fits.

Where the fits are of full rank, they follow from the factorisation that all settings share. Fits
that would lose digits that way are solved again by `lstsq`'s own solver, a setting at a time.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.tiles import tiles
from knn_xp.least_squares.high_leverage import MIN_HIGH_LEVERAGE
from knn_xp.least_squares.sandwich import estimate_row_variances
from knn_xp.least_squares.solver import BatchSolver, SolverOptions
from knn_xp.linalg.design_matrix import subtract_offset
from knn_xp.linalg.polynomials import PolynomialBasis
from knn_xp.models.fixed_basis import Terms, merge_terms
from knn_xp.models.linear.fit import PolynomialFit
from knn_xp.models.linear.normal_equations.fit import InverseFit
from knn_xp.models.linear.projection import Projection
from knn_xp.models.protocol import Fit
from knn_xp.models.training import Training

# A smaller fraction of the total sum of squares cannot be found accurately by subtraction.
_MIN_RESIDUAL_FRACTION = 1e-4
_BYTES_PER_TILE_VALUE = 64


class StandardErrors(NamedTuple):
    values: Array
    """`(batch, settings, terms)`, laid out as coefficients are; NaN where none is stated."""
    rank: Array
    """`(batch | 1, settings)`."""


def compute_standard_errors(
    fit: Fit, data: Training, terms_list: list[Terms], cov: str | None, ctx: Context
) -> StandardErrors:
    """Return the errors of `fit`, an unweighted least-squares fit to the one target of `data`.

    A setting with at least as many terms as rows states none.
    """
    xp = ctx.xp
    n = data.X.shape[1]
    merged_terms = merge_terms(terms_list)
    shape = (data.batch, len(terms_list), merged_terms.coefficient_count)
    values = xp.full(shape, math.nan, dtype=xp.float64, device=ctx.device)

    shared_errors = _compute_shared_errors(fit, data, cov, ctx) if merged_terms.size < n else None
    if shared_errors is not None:
        values[:, :, merged_terms.coefficient_slice] = shared_errors
        stops = np.array([[terms.coefficient_count] for terms in terms_list])
        if np.ptp(stops) > 0:
            values = xp.where(ctx.asarray(np.arange(shape[2]) < stops), values, xp.nan)
        return StandardErrors(values, ctx.asarray([[terms.size for terms in terms_list]]))

    rank = ctx.zeros(shape[:2], xp.int64)
    for setting, terms in enumerate(terms_list):
        if terms.size < n:
            options = SolverOptions(terms.degree, bool(terms.intercept), tol=0.0, cov=cov)
            X = data.X[:, :, : terms.feature_count]
            solution = BatchSolver(X, data.y, None, data.batch, options, ctx).solve()
            errors = solution.predictor.compute_standard_errors()
            values[:, setting, terms.coefficient_slice] = errors[..., 0]
            rank[:, setting] = solution.statistics.rank
    return StandardErrors(values, rank)


def _compute_shared_errors(fit: Fit, data: Training, cov: str | None, ctx: Context) -> Array | None:
    """Return the errors `(batch, settings, k)` from one factorisation, if that is accurate."""
    if isinstance(fit, InverseFit):
        return fit.compute_standard_errors(cov, ctx)
    if not isinstance(fit, PolynomialFit):
        return None
    (part,) = fit.parts
    errors = _compute_from_projection(part, data, cov, ctx)
    if errors is None:
        return None
    return ctx.xp.take(errors, ctx.asarray(np.argsort(part.settings)), axis=1)


def _compute_from_projection(
    part: Projection, data: Training, cov: str | None, ctx: Context
) -> Array | None:
    """Return the errors `(batch, the part's settings, k)`, or None if they would be inaccurate."""
    xp = ctx.xp
    if type(part) is not Projection or part.design.is_ill_conditioned:
        return None
    n = data.X.shape[1]
    basis = cast(PolynomialBasis, part.design.basis)
    # Row i holds the coefficients of the orthonormal function i on the scaled monomials.
    monomial_transform = basis.to_monomials(part.transform)
    df_residual = n - xp.sum(part.factors, axis=2, keepdims=True)

    if cov is None:
        centred = subtract_offset(data.y, part.offset, slice(None))
        total_squares = xp.vecdot(centred, centred)[:, :, None]
        residual_squares = total_squares - part.factors @ part.coordinates**2
        is_accurate = xp.all(residual_squares > _MIN_RESIDUAL_FRACTION * total_squares)
        variances = residual_squares / df_residual * (part.factors @ monomial_transform**2)
    else:
        variances, max_leverage = _sum_robust_variances(part, monomial_transform, data, cov, ctx)
        is_accurate = max_leverage < MIN_HIGH_LEVERAGE
        if cov == "HC1":
            variances *= n / df_residual

    is_full_rank = xp.all(xp.any(part.transform != 0, axis=2))
    if not bool(is_accurate & is_full_rank):
        return None
    return basis.to_raw_units(xp.sqrt(variances))


def _sum_robust_variances(
    part: Projection, monomial_transform: Array, data: Training, cov: str, ctx: Context
) -> tuple[Array, Array]:
    """Return the diagonal of each setting's sandwich `(batch, settings, k)`, and the top leverage.

    A coefficient is a weighted sum of y, so its variance is Σ weight² · the row's variance.
    """
    xp = ctx.xp
    n = data.X.shape[1]
    _, setting_count, k = part.factors.shape
    basis = cast(PolynomialBasis, part.design.basis)
    variances = ctx.zeros((data.batch, setting_count, k))
    max_leverage = ctx.zeros(())
    rows_per_tile = ctx.tile_bytes // (_BYTES_PER_TILE_VALUE * setting_count * k)

    for batch_slice in tiles(data.batch, rows_per_tile // n):
        member_basis = basis.select_members(batch_slice)
        X = members(part.design.X, batch_slice)
        y = members(data.y, batch_slice)
        offset = members(part.offset, batch_slice)
        transform = members(part.transform, batch_slice)
        coef = members(part.coef, batch_slice)
        factors = members(part.factors, batch_slice)
        to_weights = members(monomial_transform, batch_slice).mT[:, None, :, :]
        to_weights = to_weights * factors[:, :, None, :]
        for rows in tiles(n, rows_per_tile):
            columns = member_basis(X[:, rows, :])
            functions = transform @ columns
            residuals = subtract_offset(y, offset, rows) - coef @ columns
            weights = to_weights @ functions[:, None, :, :]
            weights *= weights
            functions *= functions
            leverage = factors @ functions
            row_variances = estimate_row_variances(cov, residuals, leverage)
            variances[batch_slice, ...] += (weights @ row_variances[..., None])[..., 0]
            max_leverage = xp.maximum(max_leverage, xp.max(leverage))
    return variances, max_leverage
