"""Positive definite systems. The array API has the Cholesky factor, but no solver that uses it."""

import numpy as np

from knn_xp.backend import Array, Context, cupy_linalg
from knn_xp.backend.tiles import tiles

# Up to this size, one call of the general solver is faster than blocked substitution.
_MAX_UNBLOCKED_SIZE = 128
_BLOCK_SIZE = 32


def compute_cholesky_factors(matrices: Array, ctx: Context) -> Array | None:
    """Return the lower Cholesky factors, or None unless all `matrices` are positive definite."""
    if ctx.on_gpu:
        return cupy_linalg.compute_cholesky_factors(matrices)
    try:
        return ctx.xp.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return None


def solve_positive_definite(matrix: Array, right_sides: Array, ctx: Context) -> Array:
    """Return `matrix`⁻¹ `right_sides`, `(..., n, count)`, for half the work of `linalg.solve`."""
    xp = ctx.xp
    n = matrix.shape[-1]
    # LAPACK is column-major. A symmetric matrix equals its transpose, which needs no reordering.
    if n <= _MAX_UNBLOCKED_SIZE or ctx.on_gpu:
        return xp.linalg.solve(matrix.mT, right_sides)
    lower = xp.linalg.cholesky(matrix.mT)
    blocks = tiles(n, _BLOCK_SIZE)
    solution = xp.asarray(right_sides, copy=True)

    for block in blocks:  # forward substitution
        earlier = slice(0, block.start)
        remainder = solution[..., block, :] - lower[..., block, earlier] @ solution[..., earlier, :]
        solution[..., block, :] = xp.linalg.solve(lower[..., block, block], remainder)

    for block in reversed(blocks):  # back substitution
        earlier = slice(0, block.start)
        upper = lower[..., block, block].mT
        solution[..., block, :] = xp.linalg.solve(upper, solution[..., block, :])
        solution[..., earlier, :] -= lower[..., block, earlier].mT @ solution[..., block, :]
    return solution


def invert_positive_definite(matrices: Array, ctx: Context) -> Array:
    """Return the inverses of well-conditioned `matrices` `(batch, n, n)`, in their own float type.

    Halving them by Schur complements takes a fraction of the time of LAPACK's general inverse.
    """
    xp = ctx.xp
    n = matrices.shape[-1]
    if n <= _BLOCK_SIZE or ctx.on_gpu:
        return xp.linalg.inv(matrices)
    head = slice(0, n // 2)
    tail = slice(n // 2, n)
    head_inverse = invert_positive_definite(matrices[:, head, head], ctx)
    multipliers = matrices[:, tail, head] @ head_inverse
    complement = matrices[:, tail, tail] - multipliers @ matrices[:, head, tail]
    tail_inverse = invert_positive_definite(complement, ctx)
    corner = -tail_inverse @ multipliers
    inverse = xp.empty_like(matrices)
    inverse[:, head, head] = head_inverse - multipliers.mT @ corner
    inverse[:, head, tail] = corner.mT
    inverse[:, tail, head] = corner
    inverse[:, tail, tail] = tail_inverse
    return inverse


def set_diagonal(matrix: Array, values: Array | float, ctx: Context) -> None:
    """Overwrite the diagonal of the contiguous `matrix` `(..., n, n)` with `values`."""
    n = matrix.shape[-1]
    flat_view = ctx.xp.reshape(matrix, (*matrix.shape[:-2], n * n), copy=False)
    flat_view[..., :: n + 1] = values
