"""Orthonormalisation by repeated Cholesky factorisation of the Gram matrix (CholeskyQR).

One pass loses about `growth * eps` of accuracy, where growth is the squared condition number. So
the columns that a pass gives are multiplied out and factorised again, until the growth is small.
That is as accurate as Householder QR, and needs only matrix products, which sum over tiles of rows
and are batched on a GPU. Columns keep their order, so the first j span what they did before.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.cupy_linalg import invert_cholesky_factors
from knn_xp.backend.tiles import tiles

# A column that keeps less than this fraction of its squared norm is deferred to the next pass.
_MIN_PIVOT = 1e-6
# Thresholds on the growth of one pass. Up to the first, three digits are lost and the result is
# accepted. Above the second, thirteen are lost and the column may be numerically dependent.
MAX_ACCURATE_GROWTH = 1e3
_MAX_RELIABLE_GROWTH = 1e13
# Added to a unit diagonal, this exceeds the rounding of a Gram matrix and of its factorisation.
_SHIFT_PER_COLUMN = 1e-15
# Up to this size, elimination skips pivots in about as many launches as cuSOLVER, and never waits.
_MAX_ELIMINATED_SIZE = 12
# The recursive factorisation ends at matrices of this size.
_LEAF_SIZE = 24
_MIN_BLOCK_SIZE = 64
_CACHED_VALUE_COUNT = 2**15


class Orthonormalisation(NamedTuple):
    transform: Array
    """`(batch, k, terms)`: `transform @ columns` has orthonormal rows, or zeros if not kept."""
    is_kept: Array
    """`(batch, k)`: false for a column that depends on earlier ones."""
    null_vectors: Array | None
    """`(batch, k, terms)`: for each column that is not kept, a combination of the columns that
    vanishes; zeros for the others. It is None if every column is kept."""


def orthonormalize(
    compute_gram: Callable[[Array | None], Array],
    tolerance: Array,
    ctx: Context,
    start: Array | None = None,
) -> Orthonormalisation:
    """Orthonormalise `start @ columns`, or the columns themselves, in order.

    `compute_gram(T)` returns `A @ A.mT`, `(batch, k, k)`, for `A = T @ columns`. A `T` of None is
    the identity. `tolerance` `(batch | 1, terms)` bounds the norm of each column's error. A
    combination of columns that is no longer than the same combination of errors counts as zero.

    Well-conditioned columns take one pass, and one synchronisation with the device.
    """
    xp = ctx.xp
    size = tolerance.shape[1] if start is None else start.shape[1]
    identity = xp.eye(size, dtype=xp.float64, device=ctx.device)
    transform = start
    is_kept = ctx.zeros((1, size), xp.bool)
    is_null = ctx.zeros((1, size), xp.bool)

    for _ in range(2 * size + 8):  # Every two passes decide at least one column.
        gram = _store_batch_axis_last(compute_gram(transform), ctx)
        norms = xp.sqrt(xp.linalg.diagonal(gram))
        # The factors of 2 are hysteresis: they keep a borderline column from alternating for ever.
        biased_norms = xp.where(is_kept, 2 * norms, norms / 2)
        is_null = is_null | (biased_norms <= _propagate_errors(transform, tolerance, ctx))

        # Factorise with a unit diagonal, and then move that scaling into the inverse factor.
        scales = 1 / xp.where(is_null, xp.inf, norms)
        step, is_accepted = invert_factor(gram * (scales[:, :, None] * scales[:, None, :]), ctx)
        growth = xp.sum(step * step, axis=2)
        step *= xp.where(is_null, 1.0, scales)[:, None, :]
        proposal = step if transform is None else multiply_lower_triangular(step, transform, ctx)

        is_within_error = _propagate_errors(proposal, tolerance, ctx) > 1
        is_unreliable = is_accepted & ((growth > _MAX_RELIABLE_GROWTH) | is_within_error)
        is_kept = is_accepted & ~is_unreliable
        is_accurate = growth <= MAX_ACCURATE_GROWTH
        if bool(xp.all(is_kept & is_accurate)):
            return Orthonormalisation(proposal, is_kept, null_vectors=None)

        # Columns after an unreliable one were projected on what may be noise, so they are reset.
        unreliable_counts = xp.astype(is_unreliable, xp.int64)
        needs_reset = xp.cumulative_sum(unreliable_counts, axis=1) > unreliable_counts
        previous = identity if transform is None else transform
        transform = xp.where(needs_reset[:, :, None], previous, proposal)
        is_kept = is_kept & ~needs_reset
        if bool(xp.all(is_null | (is_kept & is_accurate))):
            break

    kept_rows = is_kept[:, :, None]
    return Orthonormalisation(
        transform=xp.where(kept_rows, transform, 0.0),
        is_kept=is_kept,
        null_vectors=xp.where(kept_rows, 0.0, transform),
    )


def orthonormalize_rows(rows: Array, tolerance: Array, ctx: Context) -> Orthonormalisation:
    """Apply `orthonormalize` to `rows` `(batch, k, n)`, which are held in memory."""

    def compute_gram(transform: Array | None) -> Array:
        transformed = rows if transform is None else multiply_lower_triangular(transform, rows, ctx)
        return transformed @ transformed.mT

    return orthonormalize(compute_gram, tolerance, ctx)


def multiply_lower_triangular(lower: Array, matrix: Array, ctx: Context) -> Array:
    """Return `lower @ matrix`, skipping most zeros of the lower triangle `(batch, k, k)`."""
    size = lower.shape[1]
    if ctx.xp is not np or size < 2 * _MIN_BLOCK_SIZE:
        return lower @ matrix
    product = np.empty((max(len(lower), len(matrix)), size, matrix.shape[2]))
    for block in tiles(size, max(_MIN_BLOCK_SIZE, size // 6)):
        np.matmul(lower[:, block, : block.stop], matrix[:, : block.stop], out=product[:, block])
    return product


def _propagate_errors(transform: Array | None, tolerance: Array, ctx: Context) -> Array:
    """Bound the error norm of each row of `transform @ columns`, `(batch, k)`."""
    if transform is None:
        return tolerance
    batch, k, term_count = transform.shape
    block_size = k if batch > 1 or ctx.on_gpu else _CACHED_VALUE_COUNT // term_count
    blocks = [abs(transform[:, rows, :]) @ tolerance[:, :, None] for rows in tiles(k, block_size)]
    errors = blocks[0] if len(blocks) == 1 else ctx.xp.concat(blocks, axis=1)
    return errors[:, :, 0]


def invert_factor(gram: Array, ctx: Context) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor of `gram` `(batch, k, k)`, and its accepted pivots.

    The diagonal holds ones, or zeros for columns that are known to vanish. A column whose pivot is
    too small is projected off the earlier ones, but is neither normalised nor used on later ones.
    """
    result = _invert_factor_with_cusolver(gram, ctx) if ctx.on_gpu else None
    return result or _invert_factor_recursively(gram, ctx)


def _invert_factor_with_cusolver(gram: Array, ctx: Context) -> tuple[Array, Array] | None:
    """`invert_factor` in a fixed number of launches, or None if `eliminate` should do it.

    cuSOLVER cannot skip a pivot. So if one is too small, a factorisation with a shifted diagonal
    finds those to skip, and a last one has rows of the identity instead of them.
    """
    xp = ctx.xp
    size = gram.shape[1]
    inverse = _invert_if_accepted(gram, ctx)
    if inverse is not None:
        return inverse, xp.ones(gram.shape[:2], dtype=xp.bool, device=ctx.device)

    if size <= _MAX_ELIMINATED_SIZE:
        return None

    identity = xp.eye(size, dtype=xp.float64, device=ctx.device)
    shift = _SHIFT_PER_COLUMN * size
    inverse = invert_cholesky_factors(gram + shift * identity)
    if inverse is None:
        return None
    # Under the shifted matrix each row of `inverse` has a squared norm of 1. This is the fraction
    # of that norm that comes from the shift.
    shift_fractions = shift * xp.sum(inverse * inverse, axis=2)
    is_accepted = 1 - shift_fractions > _MIN_PIVOT * xp.linalg.diagonal(inverse) ** 2

    accepted_rows = is_accepted[:, :, None]
    masked_gram = xp.where(accepted_rows & is_accepted[:, None, :], gram, identity)
    inverse = _invert_if_accepted(masked_gram, ctx)
    if inverse is None:
        return None
    orthonormal = xp.where(accepted_rows, inverse, 0.0)
    overlaps = xp.tril(gram @ orthonormal.mT, k=-1)
    return xp.where(accepted_rows, inverse, identity - overlaps @ orthonormal), is_accepted


def _invert_if_accepted(gram: Array, ctx: Context) -> Array | None:
    """Return cuSOLVER's inverse Cholesky factors, or None if a pivot is too small."""
    inverse = invert_cholesky_factors(gram)
    if inverse is None:
        return None
    # The comparison is false for NaN.
    is_accepted = ctx.xp.linalg.diagonal(inverse) < _MIN_PIVOT**-0.5
    return inverse if bool(ctx.xp.all(is_accepted)) else None


def _invert_factor_recursively(gram: Array, ctx: Context) -> tuple[Array, Array]:
    """`invert_factor` in array code: the leading half, and then its Schur complement."""
    xp = ctx.xp
    batch, size, _ = gram.shape
    if size <= _LEAF_SIZE:
        result = _invert_factor_with_lapack(gram) if xp is np and batch == 1 else None
        return result or _invert_factor_by_elimination(gram, ctx)

    half = size // 2
    leading, leading_accepted = _invert_factor_recursively(gram[:, :half, :half], ctx)
    orthonormal = xp.where(leading_accepted[:, :, None], leading, 0.0)
    overlaps = gram[:, half:, :half] @ orthonormal.mT
    trailing, trailing_accepted = _invert_factor_recursively(
        gram[:, half:, half:] - overlaps @ overlaps.mT, ctx
    )
    inverse = ctx.zeros((batch, size, size))
    inverse[:, :half, :half] = leading
    inverse[:, half:, :half] = -(trailing @ (overlaps @ orthonormal))
    inverse[:, half:, half:] = trailing
    return inverse, xp.concat([leading_accepted, trailing_accepted], axis=1)


def _invert_factor_with_lapack(gram: np.ndarray) -> tuple[Array, Array] | None:
    """`invert_factor` in two calls, or None unless every pivot is accepted."""
    try:
        upper = np.linalg.cholesky(gram, upper=True)
    except np.linalg.LinAlgError:
        return None
    is_accepted = np.linalg.diagonal(upper) ** 2 > _MIN_PIVOT
    if not is_accepted.all():
        return None
    # An upper triangle needs no row exchanges, so its inverse has exact zeros.
    return np.linalg.inv(upper).mT, is_accepted


def _invert_factor_by_elimination(gram: Array, ctx: Context) -> tuple[Array, Array]:
    """`invert_factor` by Gaussian elimination on `[gram | identity]`, for the whole batch."""
    xp = ctx.xp
    batch, size, _ = gram.shape
    augmented = ctx.empty((size, 2 * size, batch))
    augmented[:, :size, :] = xp.permute_dims(gram, (1, 2, 0))
    augmented[:, size:, :] = xp.eye(size, dtype=xp.float64, device=ctx.device)[:, :, None]
    for j in range(size - 1):
        pivot = augmented[j, j, :]
        multipliers = augmented[j, j + 1 : size, :] / xp.where(pivot > _MIN_PIVOT, pivot, xp.inf)
        active = slice(j + 1, size + j + 1)
        augmented[j + 1 :, active, :] -= multipliers[:, None, :] * augmented[j, active, :]

    augmented = xp.permute_dims(augmented, (2, 0, 1))
    pivots = xp.linalg.diagonal(augmented[:, :, :size])
    is_accepted = pivots > _MIN_PIVOT
    divisors = xp.sqrt(xp.where(is_accepted, pivots, 1.0))
    return augmented[:, :, size:] / divisors[:, :, None], is_accepted


def _store_batch_axis_last(matrices: Array, ctx: Context) -> Array:
    """Store many small `matrices` so that NumPy's inner loops run along the batch."""
    batch, size, _ = matrices.shape
    if batch <= size or size > _LEAF_SIZE:
        return matrices
    stored = ctx.xp.permute_dims(ctx.empty((size, size, batch)), (2, 0, 1))
    stored[...] = matrices
    return stored
