"""The fit of a sparse regression: coefficients for every setting, in the features' units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members, take_rows
from knn_xp.backend.tiles import fill_tiles
from knn_xp.kernels.contracts.sparse_regression import (
    ZERO_TOLERANCE,
    PredictionSumsKernel,
    Regressions,
)
from knn_xp.models.base import Model
from knn_xp.models.linear.study_sums import add_group_axis
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.sparse_regression.compression import Compression, compress_training
from knn_xp.models.training import Training

# Less work than this, in seconds of portable code, does not repay starting a thread.
_MIN_SECONDS_PER_THREAD = 0.01


class ProblemTile(NamedTuple):
    """Some of a fit's standardised problems, with the scales that were divided out."""

    problems: Regressions
    feature_deviations: Array
    """`(batch | 1, p)`."""
    target_deviations: Array
    """`(batch,)`."""
    is_well_conditioned: bool


type TileSolver = Callable[[ProblemTile, Context], Array]
"""Returns the standardised coefficients `(batch, settings, p)` of a tile."""


class SolverCost(NamedTuple):
    """The cost of a `TileSolver` in portable code."""

    bytes_per_problem: int
    seconds_per_problem: float
    call_seconds: float
    """The overhead of its array operations, whatever the size of the tile."""


class SparseFit(Fit):
    """Each target, or the indicator of each class, has a selection of columns of its own."""

    def __init__(
        self, model: Model, data: Training, solve: TileSolver, cost: SolverCost, ctx: Context
    ) -> None:
        super().__init__(model, data)
        xp = ctx.xp
        compression = compress_training(data, ctx)
        _, features, targets, _ = compression
        p = data.X.shape[2]
        coef = _solve_in_tiles(solve, cost, compression, data.width, ctx)
        coef = xp.where(abs(coef) <= ZERO_TOLERANCE, 0.0, coef)
        coef = xp.reshape(coef, (data.batch, data.width, -1, p))
        coef *= targets.standard_deviation[:, :, None, None]
        coef *= features.compute_inverse_deviations(ctx)[:, None, None, :]
        # `(batch, p, settings, outputs)`, on the centred features.
        self._slopes = xp.permute_dims(coef, (0, 3, 2, 1))
        self._matrix = xp.reshape(self._slopes, (data.batch, p, -1))
        self._centre = features.mean[:, None, :]
        # The predictions at `_centre`, `(batch, 1, settings, outputs)`.
        target_mean = (targets.mean + targets.mean_correction)[:, None, None, :]
        self._offset = target_mean - self._multiply_slopes(
            features.mean_correction[:, None, :], ctx
        )

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        def evaluate_tile(_: slice, tile: slice) -> tuple[Array]:
            return (self._predict_rows(queries[:, tile, :], ctx),)

        batch, m, p = queries.shape
        if max(self.data.batch, batch) > 1:  # Callers have tiled a batch already.
            return Estimate(self._predict_rows(queries, ctx))
        tile_size = ctx.per_thread().tile_bytes // (16 * (p + self._matrix.shape[2]))
        return Estimate(*fill_tiles(evaluate_tile, 1, m, tile_size, ctx, threads=ctx.threads))

    def compute_coefficients(self, ctx: Context) -> Array:
        """See `CoefficientFit`."""
        xp = ctx.xp
        intercept = self._offset - self._multiply_slopes(self._centre, ctx)
        return xp.permute_dims(xp.concat([intercept, self._slopes], axis=1), (0, 2, 1, 3))

    def compute_study_sums(
        self,
        kernel: PredictionSumsKernel,
        group_count: int,
        points: Array,
        centre: Array,
        ctx: Context,
    ) -> Array:
        """See `SumsFunction`. The fit has one target."""
        points, centre = add_group_axis(points, centre, self._matrix.shape[2], ctx)
        origin = self._centre[:1, ...]  # An origin among the rows keeps the intercepts accurate.
        intercepts = self._predict_rows(origin, ctx)[:, 0, :, 0]
        return kernel.sum_prediction_errors(
            points - origin, self._matrix.mT, intercepts, centre, group_count
        )

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        """Return 1 plus the number of selected columns, averaged over the targets or classes."""
        counts = to_host(ctx.xp.count_nonzero(self._slopes[0, ...], axis=0))
        return 1 + counts.mean(axis=1)

    def _predict_rows(self, queries: Array, ctx: Context) -> Array:
        values = self._multiply_slopes(float64(queries) - self._centre, ctx)
        values += self._offset
        class_count = 0 if self.data.classes is None else self.data.width
        if class_count > 2:  # Fits on different columns need not sum to 1. Two classes always do.
            values += (1 - ctx.xp.sum(values, axis=3, keepdims=True)) / class_count
        return values

    def _multiply_slopes(self, rows: Array, ctx: Context) -> Array:
        """Return `rows` `(batch | 1, m, p)` times the slopes, `(batch, m, settings, outputs)`."""
        products = rows @ self._matrix
        return ctx.xp.reshape(products, (*products.shape[:2], *self._slopes.shape[2:]))


def _solve_in_tiles(
    solve: TileSolver, cost: SolverCost, compression: Compression, width: int, ctx: Context
) -> Array:
    """Return the standardised coefficients `(problems, settings, p)`."""
    problems, features, targets, is_well_conditioned = compression
    problem_count = problems.y.shape[0]
    xp = ctx.xp
    target_shape = (problem_count // width, width)
    target_deviations = xp.reshape(xp.broadcast_to(targets.standard_deviation, target_shape), (-1,))
    thread_count = min(
        ctx.threads,
        int(problem_count * cost.seconds_per_problem / _MIN_SECONDS_PER_THREAD),
        ctx.memory // (2 * cost.bytes_per_problem),
    )
    thread_count = max(thread_count, 1)
    thread_ctx = ctx.divided(2 * thread_count)

    def select_members(array: Array, tile: slice) -> Array:
        if width == 1 or array.shape[0] == 1:
            return members(array, tile)
        return take_rows(array, ctx.arange(tile.start, tile.stop) // width)

    def solve_tile(_: slice, tile: slice) -> tuple[Array]:
        tile_problems = problems._replace(
            X=select_members(problems.X, tile),
            y=problems.y[tile, :],
            tolerances=select_members(problems.tolerances, tile),
        )
        feature_deviations = select_members(features.standard_deviation, tile)
        problem_tile = ProblemTile(
            tile_problems, feature_deviations, target_deviations[tile], is_well_conditioned
        )
        return (solve(problem_tile, thread_ctx)[None, ...],)

    max_bytes = min(thread_ctx.memory, 8 * ctx.tile_bytes)
    tile_size = min(max_bytes // cost.bytes_per_problem, -(-problem_count // thread_count))
    (coef,) = fill_tiles(solve_tile, 1, problem_count, tile_size, ctx, threads=thread_count)
    return coef[0, ...]
