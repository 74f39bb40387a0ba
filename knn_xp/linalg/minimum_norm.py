"""Choosing, among equally good fits, the one whose raw coefficients have the minimum norm."""

import math
from typing import NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.backend.tiles import reuse_memory
from knn_xp.linalg.design_matrix import COLLINEARITY_TOLERANCE, DesignMatrix
from knn_xp.linalg.elimination import subtract_combination
from knn_xp.linalg.orthogonal import multiply_lower_triangular, orthonormalize_rows
from knn_xp.linalg.polynomials import PolynomialBasis, is_wide

# Bounds on the logarithm of a ratio of units. A column that is 1e5 times as large as the others
# adds only (1 / 1e5)² to the norm, so a larger ratio changes nothing. The lower bound keeps squares
# from underflowing.
_MAX_LOG_RATIO = math.log(1e5)
_MIN_LOG_RATIO = math.log(1e-100)
# In a wide fit, a column of this relative magnitude is far above the collinearity tolerance.
_MIN_VISIBLE_MAGNITUDE = 1e-4
_ROUNDING_ERROR = 1e-15
# The relative error of a null vector's entries; and that after `conditioning.py` has refined it,
# which it does on a Chebyshev basis. Removing a true entry changes the fit by about as much.
_ENTRY_ERROR = 1000 * COLLINEARITY_TOLERANCE
_REFINED_ENTRY_ERROR = 10 * COLLINEARITY_TOLERANCE
# A step loses about the square of the factor by which its direction cancels.
_MAX_CANCELLATION = 1e3
# Elimination has no matrix products, and takes about a second at this many operations.
_MAX_ELIMINATION_OPERATIONS = 2**27


def remove_rounding_entries(
    null_vectors: Array, basis: PolynomialBasis, entry_error: float = _ENTRY_ERROR
) -> Array:
    """Return `null_vectors` `(batch, k, terms)` with zeros for entries that are rounding error.

    In raw units such an entry could be the largest, and the fit would be moved along it.
    """
    xp = basis.ctx.xp
    magnitudes = abs(null_vectors)
    term_errors = 10 * basis.estimate_rounding_errors() + entry_error
    noise = magnitudes @ term_errors[:, :, None]
    threshold = xp.minimum(noise, 1e-3 * xp.max(magnitudes, axis=2, keepdims=True))
    return xp.where(magnitudes > threshold, null_vectors, 0.0)


class NormReduction(NamedTuple):
    """Subtracting `steps @ directions` from a transform minimises its rows' norms in raw units.

    Each direction belongs to one collinear term, and uses no later term. The directions are
    orthonormal in raw units, so the first few minimise the norm of a fit on the first few terms.
    """

    term_indices: Array
    """`(count,)`: the collinear term of each direction."""
    steps: Array
    """`(batch, k, count)`."""
    directions: Array
    """`(batch, count, terms)`."""

    def apply(self, transform: Array, direction_count: int | None = None) -> Array:
        """Return `transform` moved along the first `direction_count` directions, or along all."""
        used = slice(0, direction_count)
        return transform - self.steps[:, :, used] @ self.directions[:, used, :]


def reduce_to_minimum_norm(transform: Array, null_vectors: Array, basis: PolynomialBasis) -> Array:
    """Move `transform` along `null_vectors` to the minimum raw norm. The intercept is free."""
    reduction = find_norm_reduction(transform, null_vectors, basis)
    return transform if reduction is None else reduction.apply(transform)


def find_norm_reduction(
    transform: Array, null_vectors: Array, basis: PolynomialBasis
) -> NormReduction | None:
    """Return the steps of `reduce_to_minimum_norm`, or None if `null_vectors` is all zeros."""
    xp = basis.ctx.xp
    term_indices = xp.nonzero(xp.any(null_vectors != 0, axis=(0, 2)))[0]
    if term_indices.shape[0] == 0:
        return None
    is_refined = type(basis) is PolynomialBasis and basis.is_chebyshev
    entry_error = _REFINED_ENTRY_ERROR if is_refined else _ENTRY_ERROR
    null_vectors = xp.take(null_vectors, term_indices, axis=1)
    null_vectors = remove_rounding_entries(null_vectors, basis, entry_error)
    # Raw coefficients are proportional to those of the scaled monomials times `unit_factors`.
    log_units = basis.compute_log_units()[:, None, basis.intercept_count :]
    log_ratios = xp.min(log_units, axis=2, keepdims=True) - log_units
    unit_factors = xp.exp(xp.maximum(log_ratios, _MIN_LOG_RATIO))

    with np.errstate(over="ignore", invalid="ignore"):  # Monomials of a high degree can overflow.
        combinations, directions, raw_directions = _orthonormalize_in_raw_units(
            null_vectors, unit_factors, basis
        )
        steps = _to_raw_coefficients(transform, unit_factors, basis) @ raw_directions.mT
        # A null vector vanishes only up to rounding, so a very long step would spoil the fit.
        term_errors = (basis.estimate_rounding_errors() + _ROUNDING_ERROR)[:, :, None]
        direction_errors = abs(combinations) @ (abs(null_vectors) @ term_errors)
        step_errors = xp.max(abs(steps), axis=1, keepdims=True) * direction_errors.mT
        max_error = xp.max(abs(transform) @ (100 * term_errors + 1e-9), axis=1, keepdims=True)
    return NormReduction(term_indices, xp.where(step_errors <= max_error, steps, 0.0), directions)


def _to_raw_coefficients(coef: Array, unit_factors: Array, basis: PolynomialBasis) -> Array:
    """Return the raw slopes of `coef` `(batch, k, terms)`, up to a common factor."""
    return basis.to_monomials(coef)[:, :, basis.intercept_count :] * unit_factors


def _orthonormalize_in_raw_units(
    null_vectors: Array, unit_factors: Array, basis: PolynomialBasis
) -> tuple[Array, Array, Array]:
    """Orthonormalise `null_vectors` `(batch, count, terms)` under the norm of raw coefficients.

    Returns the lower triangle that combines them, the resulting directions on `basis`, and those
    directions in raw units.
    """
    ctx = basis.ctx
    xp = ctx.xp
    _, count, term_count = null_vectors.shape
    raw_vectors = _to_raw_coefficients(null_vectors, unit_factors, basis)
    is_finite = xp.isfinite(xp.linalg.vector_norm(raw_vectors, axis=2))
    raw_vectors = xp.where(is_finite[:, :, None], raw_vectors, 0.0)
    norms = xp.linalg.vector_norm(raw_vectors, axis=2)
    combinations, is_kept, _ = orthonormalize_rows(raw_vectors, COLLINEARITY_TOLERANCE * norms, ctx)
    directions = combinations @ null_vectors
    raw_directions = combinations @ raw_vectors

    has_cancellation = (abs(combinations) @ norms[:, :, None])[:, :, 0] > _MAX_CANCELLATION
    is_lost = ~is_kept & (norms > 0)
    if not bool(xp.any(has_cancellation | is_lost)):
        return combinations, directions, raw_directions

    if basis.is_diagonal:
        # Under very different units, the rounded directions are not quite orthonormal.
        raw_directions = directions[:, :, basis.intercept_count :] * unit_factors
        tolerance = ctx.zeros((1, count)) + 1e-3
        correction = orthonormalize_rows(raw_directions, tolerance, ctx).transform
        directions = correction @ directions
        raw_directions = correction @ raw_directions
    elif count**2 * term_count <= _MAX_ELIMINATION_OPERATIONS:
        combinations, raw_directions = _orthonormalize_graded(raw_vectors, ctx)
        directions = combinations @ null_vectors
    return combinations, directions, raw_directions


def _orthonormalize_graded(rows: Array, ctx: Context) -> tuple[Array, Array]:
    """Return a lower triangle L and the orthonormal `L @ rows`, for columns of very unequal scale.

    In raw units the lowest degrees dominate every row, and the higher ones show only after those
    have cancelled. Gaussian elimination leaves exact zeros there, where a projection would leave
    rounding errors that are larger than the higher degrees.
    """
    xp = ctx.xp
    batch, count, _ = rows.shape
    rows = xp.asarray(rows, copy=True)
    elimination = ctx.zeros((batch, 1, 1)) + xp.eye(count, dtype=xp.float64, device=ctx.device)
    for i in range(count):
        current = slice(i, i + 1)
        pivot_column = gather(rows.mT, xp.argmax(abs(rows[:, current, :]), axis=2)).mT
        pivot = pivot_column[:, current, :]
        pivot = xp.where(pivot != 0, pivot, xp.inf)
        rows[:, current, :] /= pivot
        elimination[:, current, :] /= pivot
        if i + 1 < count:
            later = slice(i + 1, count)
            multipliers = pivot_column[:, later, :]
            rows[:, later, :] = subtract_combination(
                rows[:, later, :], multipliers, rows[:, current, :], ctx
            )
            elimination[:, later, :] -= multipliers * elimination[:, current, :]
    tolerance = ctx.zeros((1, count)) + COLLINEARITY_TOLERANCE
    transform = orthonormalize_rows(rows, tolerance, ctx).transform
    return transform @ elimination, transform @ rows


def compute_row_space(design: DesignMatrix) -> Array | None:
    """Return about n combinations of the terms that span the minimum-norm fits of a wide `design`.

    Those fits lie in the span of the rows in raw units or, with an intercept, of their differences.
    The result is `(batch, n or n + 1, terms)`, or None unless the design `is_wide`.
    """
    ctx = design.ctx
    xp = ctx.xp
    basis = cast(PolynomialBasis, design.basis)
    if not is_wide(design.X.shape[1], basis.size):
        return None
    reuse_memory(ctx)
    rows = _compute_spanning_rows(design, basis)
    batch, row_count, _ = rows.shape
    span = ctx.zeros((batch, basis.intercept_count + row_count, basis.size))
    span[:, : basis.intercept_count, 0] = 1.0
    if row_count == 0:
        return span

    max_abs = xp.maximum(xp.max(rows, axis=1), -xp.min(rows, axis=1))
    unit_factors = _compute_unit_factors(max_abs, row_count, basis)
    span[:, -row_count:, :], ranks = _compute_row_basis(rows, unit_factors, ctx)
    if ranks is None or not basis.is_diagonal:
        return span

    # Columns in tiny units may have a rank that raw units hide. The fitted values take priority
    # over the norm, so such columns are enlarged wherever that raises the rank.
    is_tiny = (unit_factors > 0) & (unit_factors * max_abs < _MIN_VISIBLE_MAGNITUDE)
    if bool(xp.any(is_tiny)):
        enlarged_factors = _MIN_VISIBLE_MAGNITUDE / xp.where(is_tiny, max_abs, 1.0)
        unit_factors = xp.where(is_tiny, enlarged_factors, unit_factors)
        rows = _compute_spanning_rows(design, basis)
        enlarged_span, enlarged_ranks = _compute_row_basis(rows, unit_factors, ctx)
        is_raised = ranks < (row_count if enlarged_ranks is None else enlarged_ranks)
        raw_span = span[:, -row_count:, :]
        span[:, -row_count:, :] = xp.where(is_raised[:, None, None], enlarged_span, raw_span)
    return span


def _compute_row_basis(
    rows: Array, unit_factors: Array, ctx: Context
) -> tuple[Array, Array | None]:
    """Orthonormalise `rows` `(batch, count, terms)` in the units of `unit_factors`.

    Returns them as coefficients on the basis, and the ranks `(batch,)`, or None if every member has
    full rank. `rows` is overwritten.
    """
    xp = ctx.xp
    rows *= unit_factors[:, None, :]  # to raw units
    max_norm = xp.sqrt(xp.max(xp.vecdot(rows, rows), axis=1, keepdims=True))
    tolerance = COLLINEARITY_TOLERANCE * max_norm + ctx.zeros(rows.shape[1])
    transform, is_kept, null_vectors = orthonormalize_rows(rows, tolerance, ctx)
    rows *= unit_factors[:, None, :]  # from raw coefficients to coefficients on the basis
    ranks = None if null_vectors is None else xp.count_nonzero(is_kept, axis=1)
    return multiply_lower_triangular(transform, rows, ctx), ranks


def _compute_spanning_rows(design: DesignMatrix, basis: PolynomialBasis) -> Array:
    """Return a new array `(batch, n or n - 1, terms)` of the rows, or of their differences."""
    xp = design.ctx.xp
    weights = design.weights
    # The design's cached columns must not be overwritten, so they serve only for differences.
    if basis.has_intercept and len(design.tiles) == 1:
        rows = design.get_columns(design.tiles[0]).mT
    else:
        rows = basis(design.X).mT
    if weights is None:
        return rows[:, 1:, :] - rows[:, :1, :] if basis.has_intercept else rows
    if basis.has_intercept:
        rows = rows - gather(rows, xp.argmax(weights, axis=1, keepdims=True))
    return xp.where(weights[:, :, None] > 0, rows, 0.0)


def _compute_unit_factors(max_abs: Array, row_count: int, basis: PolynomialBasis) -> Array:
    """Return the factors that take columns of magnitude `max_abs` `(batch, terms)` to raw units.

    They are normalised so that the `row_count`-th largest column has a magnitude of 1.
    """
    xp = basis.ctx.xp
    is_varying = max_abs > basis.estimate_rounding_errors() + COLLINEARITY_TOLERANCE
    max_abs = xp.where(is_varying, max_abs, 1.0)
    log_sizes = xp.where(is_varying, basis.compute_log_units() + xp.log(max_abs), -xp.inf)
    largest = xp.sort(log_sizes, axis=1, stable=False)[:, -row_count:]
    reference = xp.min(xp.where(xp.isfinite(largest), largest, xp.inf), axis=1, keepdims=True)
    return xp.exp(xp.minimum(log_sizes - reference, _MAX_LOG_RATIO)) / max_abs
