"""The lasso on well-conditioned columns, for all alphas at once, by Peaceman-Rachford splitting.

Let G = X'X, c = X'y, ρ > 0, and t = alpha·w / ρ for penalty weights w. Any u splits into
s = clip(u, ±t) and β = u − s, and β is optimal if the *residual* c − Gβ − ρs is zero. The iteration

    u ← u + 2A·residual = M(u − 2s) + 2Ac,    A = (G + ρI)⁻¹,    M = 2ρA − I

finds such a u. The map to u − 2s never increases a distance, and M has the eigenvalue
(ρ − λ) / (ρ + λ) for each eigenvalue λ of G. So the iteration contracts, by (√κ − 1) / (√κ + 1) at
the best ρ for a condition number κ.

As in iterative refinement, each *round* computes the residual in float64, and iterates on the
correction to u in float32. The last residual is rounding error, so the result is that of the exact
path. An iteration is one matrix product, where the path takes several matrix-vector products for
each active column.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.sparse_regression import Regressions
from knn_xp.linalg.cholesky import invert_positive_definite

# The violation of the optimality conditions that is accepted, as a correlation.
_MAX_RESIDUAL = 1e-14
_DIGITS = -math.log10(_MAX_RESIDUAL)
_MAX_DIGITS_PER_ROUND = 5.5  # What float32 can hold.
_MAX_ROUNDS = 9
# The iterations for each digit, per unit of √κ. It is ln(10) / 2 in theory.
_ITERATIONS_PER_DIGIT = 1.25
# On a CPU, the arrays of a tile stay in the second-level cache.
_CACHE_BYTES = 2**19
# The cost of arithmetic relative to that of calls is about this much lower on a GPU.
_GPU_ARITHMETIC_FACTOR = 2e-3


@np.errstate(over="ignore", under="ignore")
def solve_if_faster(
    problems: Regressions, penalty_weights: Array, alphas: Array, ctx: Context, *, has_kernel: bool
) -> Array | None:
    """`LassoKernel.solve_lasso` without relaxation, for problems whose X is a Cholesky factor.

    Returns None if following the path, by a CPU kernel if `has_kernel`, is expected to be faster.
    """
    xp = ctx.xp
    p = problems.X.shape[2]
    moments = problems.y[:, None, :] @ problems.X
    may_join = abs(moments[:, 0, :]) > alphas[:, -1:] * penalty_weights
    step_count = int(xp.max(xp.count_nonzero(may_join, axis=1)))
    batch, setting_count = alphas.shape
    costs = _CostModel(batch, setting_count, p, _GPU_ARITHMETIC_FACTOR if ctx.on_gpu else 1.0)
    path_seconds = costs.estimate_path_seconds(step_count, has_kernel=has_kernel)
    if costs.estimate_splitting_seconds(root_condition=2) > path_seconds:
        return None

    # The best ρ is the geometric mean of the extreme eigenvalues. The largest is about twice the
    # largest diagonal entry of G², and the least about half the least pivot. Errors cost only time.
    gram = problems.X.mT @ problems.X
    max_diagonal = xp.max(xp.sum(gram * gram, axis=2), axis=1)
    min_pivot = xp.min(xp.linalg.diagonal(problems.X), axis=1) ** 2
    root_condition = 2 * math.sqrt(float(xp.max(max_diagonal / min_pivot)))
    if costs.estimate_splitting_seconds(root_condition) > path_seconds:
        return None
    rho = xp.sqrt(max_diagonal * min_pivot)[:, None, None]
    return _solve_by_splitting(gram, moments, rho, penalty_weights, alphas, root_condition, ctx)


class _CostModel(NamedTuple):
    """The seconds of either solver on a CPU, as the cost of its calls plus that of arithmetic."""

    batch: int
    setting_count: int
    p: int
    arithmetic_factor: float

    def estimate_path_seconds(self, step_count: int, *, has_kernel: bool) -> float:
        step_values = self.p * (step_count + self.p)
        if has_kernel:
            return step_count * self.batch * 3e-10 * step_values
        arithmetic_seconds = self.batch * (1e-5 + 3e-9 * step_values)
        return step_count * (3e-4 + self.arithmetic_factor * arithmetic_seconds)

    def estimate_splitting_seconds(self, root_condition: float) -> float:
        p = self.p
        iteration_count = _ITERATIONS_PER_DIGIT * _DIGITS * root_condition
        iteration_seconds = self.setting_count * p * (4e-9 + 4e-11 * p)
        inversion_seconds = p * p * (3e-8 + 1e-10 * p)
        arithmetic_seconds = self.batch * (inversion_seconds + iteration_count * iteration_seconds)
        return 1.5e-5 * iteration_count + self.arithmetic_factor * arithmetic_seconds


def _solve_by_splitting(
    gram: Array,
    moments: Array,
    rho: Array,
    penalty_weights: Array,
    alphas: Array,
    root_condition: float,
    ctx: Context,
) -> Array | None:
    """Return β for G `(batch | 1, p, p)`, c `(batch, 1, p)` and ρ `(batch | 1, 1, 1)`.

    Returns None if that takes far more iterations than √κ = `root_condition` implies.
    """
    xp = ctx.xp
    batch, setting_count = alphas.shape
    p = gram.shape[2]
    identity = xp.eye(p, dtype=xp.float32, device=ctx.device)
    rho32 = xp.astype(rho, xp.float32)
    twice_inverse = invert_positive_definite(xp.astype(gram, xp.float32) + rho32 * identity, ctx)
    twice_inverse *= 2
    reflection = rho32 * twice_inverse - identity
    scaled_weights = penalty_weights[:, None, :] / rho

    def solve_tile(tile: slice) -> Array | None:
        bounds = alphas[tile, :, None] * members(scaled_weights, tile)
        iterate = ctx.zeros(bounds.shape)
        for _ in range(_MAX_ROUNDS):
            clipped = xp.minimum(xp.maximum(iterate, -bounds), bounds)
            coef = iterate - clipped
            residual = moments[tile, ...] - coef @ members(gram, tile)
            residual -= members(rho, tile) * clipped
            max_residual = float(xp.max(abs(residual)))
            if max_residual <= _MAX_RESIDUAL:
                return coef
            digits = min(_MAX_DIGITS_PER_ROUND, 0.5 + math.log10(max_residual / _MAX_RESIDUAL))
            correction = _iterate_correction(
                members(reflection, tile),
                first_step=xp.astype(residual, xp.float32) @ members(twice_inverse, tile),
                coef=xp.astype(coef, xp.float32),
                min_change=xp.astype(-bounds - clipped, xp.float32),
                max_change=xp.astype(bounds - clipped, xp.float32),
                iteration_count=int(_ITERATIONS_PER_DIGIT * digits * root_condition),
                ctx=ctx,
            )
            iterate += xp.astype(correction, xp.float64)
        return None

    tile_size = batch if ctx.on_gpu else _CACHE_BYTES // (4 * p * (p + 8 * setting_count))
    coef = ctx.empty((batch, setting_count, p))
    for tile in tiles(batch, tile_size):
        tile_coef = solve_tile(tile)
        if tile_coef is None:
            return None
        coef[tile, ...] = tile_coef
    return coef


def _iterate_correction(
    reflection: Array,
    *,
    first_step: Array,
    coef: Array,
    min_change: Array,
    max_change: Array,
    iteration_count: int,
    ctx: Context,
) -> Array:
    """Return the change in u after `first_step` and `iteration_count` more, given M.

    `coef` is β before them, and the change in s lies between `min_change` and `max_change`.
    """
    xp = ctx.xp
    correction = first_step
    for _ in range(iteration_count):
        change = xp.minimum(xp.maximum(correction + coef, min_change), max_change)
        change *= -2
        change += correction
        correction = change @ reflection
        correction += first_step
    return correction
