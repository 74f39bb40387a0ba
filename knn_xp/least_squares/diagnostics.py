"""Regression diagnostics: studentised residuals, Cook's distance, the likelihood and the F test."""

__lazy_modules__ = ["scipy.special"]

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.least_squares.predictor import Predictor
from knn_xp.least_squares.sandwich import NEGLIGIBLE_FRACTION, Sandwich
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows

# A float32 leverage that is within this of 1 counts as 1.
_FLOAT32_LEVERAGE_TOLERANCE = 1e-6
# A covariance is singular if an eigenvalue is below this fraction of the largest.
_MIN_EIGENVALUE_RATIO = 1e-13
# Solving and evaluating the fit can err by this fraction of its coefficients.
_SOLUTION_ERROR = 2e-13
_MIN_SOLUTION_ERROR = 2e-15
# Removing a row that has all but this fraction of the residual sum of squares leaves a perfect fit.
_NEGLIGIBLE_SQUARES = 1e-13


class _RowTile(NamedTuple):
    """The inputs of a formula for some rows of the members in `batch_slice`."""

    batch_slice: slice
    studentized: Array
    """`(members, rows, targets)`: the internally studentised residuals."""
    leverage: Array
    """`(members, rows, 1)`."""
    complements: Array
    """`(members, rows, 1)`: 1 − leverage, or NaN for a leverage of 1."""


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """Computes the attributes that `LeastSquares` documents, for a batch of fits.

    Each result is `(batch, targets)` or `(batch, n, targets)`. The fields without a docstring are
    those of `FitStatistics`.
    """

    ctx: Context
    predictor: Predictor
    rank: Array
    df_model: Array
    """`(batch,)`: the rank, less one if the columns span a constant."""
    fitted: Array
    """`(batch, n, targets)`."""
    residuals: Array
    """`(batch, n, targets)`."""
    leverage: Array
    """`(batch, n, 1)`."""
    weights: Array
    """`(batch | 1, n, 1)`, or None."""
    effects: Array
    implicit_intercept: Array
    leverage_complements: Array
    y_error: float

    def compute_studentized_internal(self) -> Array:
        return self._map_rows(lambda tile: tile.studentized)

    def compute_studentized_external(self) -> Array:
        return self._map_rows(self._apply_external_formula)

    def compute_cooks_distance(self) -> Array:
        return self._map_rows(self._apply_cooks_formula, zero_weight_value=0.0)

    def compute_log_likelihood(self) -> Array:
        xp = self.ctx.xp
        n = self._count_rows()
        with np.errstate(divide="ignore"):
            # The maximum-likelihood variance is σ² times this fraction.
            df_fraction = float64(self.predictor.df_residual)[:, None] / n
            log_variance = 2 * xp.log(self.predictor.sigma) + xp.log(df_fraction)
        log_likelihood = -n / 2 * (log_variance + math.log(2 * math.pi) + 1)
        if self.weights is None:
            return log_likelihood

        def sum_log_weights(rows: slice) -> ArrayTuple:
            weights = self.weights[:, rows, :]
            return (xp.sum(xp.log(xp.where(weights > 0, weights, 1.0)), axis=1),)

        batch, row_count, _ = self.weights.shape
        row_tiles = split_rows(batch, row_count, 1, self.ctx)
        (log_weights,) = map_reduce(sum_log_weights, row_tiles, self.ctx)
        return log_likelihood + log_weights / 2

    def compute_aic(self) -> Array:
        return 2 * float64(self.rank)[:, None] - 2 * self.compute_log_likelihood()

    def compute_bic(self) -> Array:
        penalty = self.ctx.xp.log(self._count_rows()) * float64(self.rank)[:, None]
        return penalty - 2 * self.compute_log_likelihood()

    def compute_f_statistic(self) -> Array:
        """Return Wald's statistic / `df_model`, the usual F under a classical covariance."""
        batch, k, target_count = self.effects.shape
        member_bytes = 48 * (target_count + 1) * k
        if self.predictor.sandwich is not None:
            member_bytes *= k
        batch_tiles = tiles(batch, self.ctx.tile_bytes // member_bytes)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = [self._compute_f_on_host(batch_slice) for batch_slice in batch_tiles]
        return self.ctx.asarray(np.concatenate(statistics))

    def compute_f_pvalue(self) -> Array:
        df_model = to_host(self.df_model)[:, None]
        df_residual = to_host(self.predictor.df_residual)[:, None]
        return self.ctx.asarray(fdtrc(df_model, df_residual, to_host(self.compute_f_statistic())))

    def _count_rows(self) -> Array:
        """Count the rows of positive weight, as float64 `(batch, 1)`."""
        return float64(self.rank + self.predictor.df_residual)[:, None]

    def _apply_external_formula(self, tile: _RowTile) -> Array:
        xp = self.ctx.xp
        r = tile.studentized
        df = float64(self.predictor.df_residual[tile.batch_slice])[:, None, None]
        # The degrees of freedom, and the residual sum of squares / σ², without the row.
        remaining_df = xp.where(df > 1, df - 1, xp.nan)
        remaining_squares = df - r * r
        is_positive = remaining_squares > _NEGLIGIBLE_SQUARES * df
        remaining_squares = xp.where(is_positive, remaining_squares, 0.0)
        return r * xp.sqrt(remaining_df / remaining_squares)

    def _apply_cooks_formula(self, tile: _RowTile) -> Array:
        rank = float64(self.rank[tile.batch_slice])[:, None, None]
        return tile.studentized * tile.studentized * tile.leverage / (tile.complements * rank)

    def _map_rows(
        self, formula: Callable[[_RowTile], Array], zero_weight_value: float = math.nan
    ) -> Array:
        """Evaluate `formula` on every row. A row of weight zero gets `zero_weight_value`."""
        ctx = self.ctx
        xp = ctx.xp
        sigma = xp.where(self._is_perfect_fit(), xp.nan, self.predictor.sigma)

        def compute_tile(batch_slice: slice, rows: slice) -> ArrayTuple:
            residuals = float64(self.residuals[batch_slice, rows, :])
            leverage = float64(self.leverage[batch_slice, rows, :])
            weights = None
            if self.weights is not None:
                weights = members(self.weights, batch_slice)[:, rows, :]
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                complements = self._compute_complements(leverage, batch_slice, rows)
                residuals = residuals / sigma[batch_slice, None, :] / xp.sqrt(complements)
                if weights is not None:
                    residuals = residuals * xp.sqrt(weights)
                values = formula(_RowTile(batch_slice, residuals, leverage, complements))
            if weights is not None:
                values = xp.where(weights > 0, values, zero_weight_value)
            return (xp.astype(values, self.predictor.dtype, copy=False),)

        batch, n, target_count = self.residuals.shape
        tile_size = ctx.tile_bytes // (64 * (target_count + 1))
        return fill_tiles(compute_tile, batch, n, tile_size, ctx)[0]

    def _compute_complements(self, leverage: Array, batch_slice: slice, rows: slice) -> Array:
        """Return 1 − `leverage` `(members, rows, 1)`, or NaN for a leverage of 1."""
        xp = self.ctx.xp
        is_float32 = self.predictor.dtype == xp.float32
        tolerance = _FLOAT32_LEVERAGE_TOLERANCE if is_float32 else NEGLIGIBLE_FRACTION
        complements = xp.where(1 - leverage < tolerance, xp.nan, 1 - leverage)
        if self.leverage_complements is None:
            return complements
        stored = self.leverage_complements[batch_slice, rows, None]
        return xp.where(xp.isnan(stored), complements, xp.where(stored > 0, stored, xp.nan))

    def _is_perfect_fit(self) -> Array:
        """Return whether the residuals are no larger than rounding errors, `(batch, targets)`."""
        xp = self.ctx.xp
        predictor = self.predictor
        # No term exceeds 1 on the rows, so the coefficients bound the magnitude of y.
        magnitudes = abs(predictor.solution)
        term_errors = predictor.basis.estimate_rounding_errors()[:, None, :] + self.y_error
        errors = xp.sum(magnitudes * term_errors, axis=2)
        slope_magnitudes = magnitudes[:, :, predictor.basis.intercept_count :]
        errors += self._estimate_solution_error() * xp.sum(slope_magnitudes, axis=2)
        total_weight = self._count_rows() if self.weights is None else xp.sum(self.weights, axis=1)
        residual_norms = predictor.sigma * xp.sqrt(float64(predictor.df_residual))[:, None]
        return residual_norms <= errors * xp.sqrt(total_weight)

    def _estimate_solution_error(self) -> Array | float:
        """Return the relative error of solving and evaluating the fit, `(batch, targets)`.

        A huge target in a row of leverage 1 inflates the coefficients, but leaves the residuals as
        they were. The allowance for conditioning therefore follows the other rows' fitted values.
        """
        if self.leverage_complements is None:
            return _SOLUTION_ERROR
        xp = self.ctx.xp
        magnitudes = abs(self.fitted)
        is_isolated = self.leverage_complements[:, :, None] == 0
        largest = float64(xp.max(magnitudes, axis=1))
        largest_other = float64(xp.max(xp.where(is_isolated, 0.0, magnitudes), axis=1))
        fraction = largest_other / xp.where(largest > 0, largest, 1.0)
        return xp.maximum(_SOLUTION_ERROR * fraction, _MIN_SOLUTION_ERROR)

    def _compute_f_on_host(self, batch_slice: slice) -> np.ndarray:
        """Return the F statistics `(members, targets)` of one tile of the batch."""

        def copy_tile(array: Array) -> np.ndarray:
            return to_host(array[batch_slice, ...])

        # An explicit intercept is the first orthonormal function. An implicit one is projected out.
        tested = slice(self.predictor.basis.intercept_count, None)
        constant = copy_tile(self.implicit_intercept)[:, tested, None]
        df_model = copy_tile(self.df_model)
        effects = copy_tile(self.effects)[:, tested]
        sigma = copy_tile(self.predictor.sigma)
        z = (effects - constant @ (constant.mT @ effects)).mT / sigma[:, :, None]
        divisors = np.where(df_model > 0, df_model, np.nan)[:, None]
        classical = np.where(np.isinf(z).any(axis=2), np.inf, np.vecdot(z, z)) / divisors
        if self.predictor.sandwich is None or z.size == 0:
            return classical

        meat, unknown, outliers = self.predictor.sandwich.map_arrays(copy_tile)
        sandwich = Sandwich(
            meat=meat[..., tested, tested],
            unknown=unknown[..., tested, tested],
            outliers=None if outliers is None else outliers[..., tested],
        )
        projector = np.eye(z.shape[2]) - constant @ constant.mT
        robust = _compute_wald_statistic(z, sandwich, projector, df_model) / divisors
        # An exact fit has no variance under any covariance.
        return np.where(sandwich.meat.any(axis=(2, 3)), robust, classical)


def _compute_wald_statistic(
    z: np.ndarray, sandwich: Sandwich, projector: np.ndarray, df_model: np.ndarray
) -> np.ndarray:
    """Return z' V⁺ z for `z` `(members, targets, k)`, or NaN if V is singular or unknown.

    V is `sandwich` on the `df_model` directions that `projector` `(members, k, k)` selects.
    """
    target_projector = projector[:, None]
    variances, directions = np.linalg.eigh(target_projector @ sandwich.meat @ target_projector)
    min_variance = _MIN_EIGENVALUE_RATIO * variances[..., -1:]
    if sandwich.outliers is not None:
        # Their squares would hide the other variances, so square roots are factorised instead.
        outliers = sandwich.outliers @ target_projector
        meat_root = np.sqrt(np.maximum(variances, 0))[..., None] * directions.mT
        stacked = np.concat([outliers, meat_root], axis=2)
        _, singular_values, right_vectors = np.linalg.svd(stacked, full_matrices=False)
        variances = singular_values[..., ::-1] ** 2
        directions = right_vectors.mT[..., ::-1]
    # The largest variances belong to the tested directions, and none of those may vanish.
    is_tested = np.arange(z.shape[2])[::-1] < df_model[:, None, None]
    variances = np.where(variances > min_variance, variances, np.nan)
    statistics = np.sum(np.vecmat(z, directions) ** 2 / variances, axis=2, where=is_tested)
    is_known = np.trace(projector @ sandwich.unknown, axis1=1, axis2=2) <= NEGLIGIBLE_FRACTION
    return np.where(is_known[:, None], statistics, np.nan)
