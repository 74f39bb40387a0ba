"""A study's fits from the normal equations. Each predicts level + (x − means)'slopes.

In shapes, `p` is the number of monomials other than the constant.
"""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import tiles
from knn_xp.least_squares.high_leverage import MIN_HIGH_LEVERAGE
from knn_xp.least_squares.sandwich import estimate_row_variances
from knn_xp.models.base import Model
from knn_xp.models.linear.normal_equations.rows import CentredRows, LinearSettings
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.training import Training

# Subtraction loses a residual sum of squares below this fraction of the terms that cancel in it.
_MIN_RESIDUAL_FRACTION = 1e-5
_BYTES_PER_TILE_VALUE = 64


class NormalEquations(NamedTuple):
    """Of the centred rows X and targets y."""

    means: Array
    """`(batch, 1, p)`: what was subtracted from X."""
    levels: Array
    """`(batch,)`: what was subtracted from y."""
    inverses: Array
    """`(batch, settings, p, p)`: those of X'X + diag(penalties), with zeros for unused columns."""
    penalties: Array | None
    """`(batch | 1, settings, p | 1)`, or None for zero."""
    targets: Array
    """`(batch, p)`: X'y."""
    squares: Array
    """`(batch, p + 1)`: the sum of squares of each column of X, and then of y."""


class _CentredFit(Fit):
    """A `CoefficientFit` and a `SmootherFit`, from `slopes` `(batch, settings, p)`.

    A *combination* of predictions has a `total` weight, and weighs the slopes by its `offsets`.
    """

    def __init__(
        self,
        model: Model,
        data: Training,
        settings: LinearSettings,
        centre: CentredRows | NormalEquations,
        slopes: Array,
    ) -> None:
        super().__init__(model, data)
        self._settings = settings
        self._means = centre.means
        self._levels = centre.levels[:, None, None]
        self._slopes = slopes
        self._mean_weight = settings.intercept / data.X.shape[1]

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        offsets = self._compute_offsets(queries, ctx)
        values = (self._levels + offsets @ self._slopes.mT)[..., None]
        if self.data.variances is None:
            return Estimate(values)
        return Estimate(values, self._compute_variance(1.0, offsets, ctx))

    def compute_coefficients(self, ctx: Context) -> Array:
        """See `CoefficientFit`."""
        return ctx.xp.concat([self._intercepts, self._slopes], axis=2)[..., None]

    def compute_combination_variance(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """See `SmootherFit`."""
        totals = ctx.xp.sum(weights, axis=1, keepdims=True)
        return self._compute_variance(totals, weights @ self._compute_offsets(queries, ctx), ctx)

    def sum_combination_covariances(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """See `SmootherFit`."""
        xp = ctx.xp
        totals = xp.sum(weights, axis=1, keepdims=True)
        offsets = weights @ self._compute_offsets(queries, ctx)
        left, right, level_variance = self._compute_covariance_factors(totals, offsets, ctx)
        right = xp.broadcast_to(right, left.shape)
        shape = (left.shape[1], left.shape[2], -1)
        left, right = (xp.reshape(xp.moveaxis(factor, 0, 2), shape) for factor in (left, right))
        return left @ right.mT + self.data.batch * level_variance * (totals * totals.T)

    @cached_property
    def _intercepts(self) -> Array:
        """`(batch, settings, 1)`."""
        return self._levels - self._slopes @ self._means.mT

    def _compute_offsets(self, queries: Array, ctx: Context) -> Array:
        return self._settings.expand_features(queries, ctx) - self._means

    def _compute_variance(self, totals: Array | float, offsets: Array, ctx: Context) -> Array:
        left, right, level_variance = self._compute_covariance_factors(totals, offsets, ctx)
        return ctx.xp.sum(left * right, axis=3).mT + level_variance * totals * totals

    @abstractmethod
    def _compute_covariance_factors(
        self, totals: Array | float, offsets: Array, ctx: Context
    ) -> tuple[Array, Array, float]:
        """Return L and R `(batch, settings, m, any)` and v, for the covariance LR' + v·tt'.

        That is of the combinations with `totals` t `(m, 1)` and `offsets` `(batch, m, p)`.
        """

    def _compute_row_factors(self, row_weights: Array) -> tuple[Array, Array, float]:
        """`_compute_covariance_factors`, from each row's weight `(batch, settings, m, n)`."""
        variances = self.data.variances
        if variances is not None and not isinstance(variances, float):
            variances = variances[:, None, None, :]
        return row_weights, row_weights * variances, 0.0


class RowWeightsFit(_CentredFit):
    """A fit whose slopes are `weights` `(batch, settings, p, n)` times y."""

    def __init__(
        self,
        model: Model,
        data: Training,
        settings: LinearSettings,
        rows: CentredRows,
        weights: Array,
        ctx: Context,
    ) -> None:
        batch, setting_count, p, n = weights.shape
        slopes = ctx.xp.reshape(weights, (batch, -1, n)) @ rows.y[:, :, None]
        slopes = ctx.xp.reshape(slopes, (batch, setting_count, p))
        super().__init__(model, data, settings, rows, slopes)
        self._weights = weights

    def _compute_covariance_factors(
        self, totals: Array | float, offsets: Array, ctx: Context
    ) -> tuple[Array, Array, float]:
        row_weights = offsets[:, None, :, :] @ self._weights
        row_weights += self._mean_weight * totals
        return self._compute_row_factors(row_weights)


class InverseFit(_CentredFit):
    """A fit from well-conditioned `equations`, for the rows' monomials `X` `(batch, n, p)`."""

    def __init__(
        self,
        model: Model,
        data: Training,
        settings: LinearSettings,
        X: Array,
        equations: NormalEquations,
        ctx: Context,
    ) -> None:
        batch, setting_count, p, _ = equations.inverses.shape
        slopes = ctx.xp.reshape(equations.inverses, (batch, -1, p)) @ equations.targets[:, :, None]
        slopes = ctx.xp.reshape(slopes, (batch, setting_count, p))
        super().__init__(model, data, settings, equations, slopes)
        self._X = X
        self._equations = equations

    def compute_standard_errors(self, cov: str | None, ctx: Context) -> Array | None:
        """Return those of least squares `(batch, settings, terms)`, or None if they are inaccurate.

        The intercept's comes first, if there is one.
        """
        settings = self._settings
        n = self._X.shape[1]
        df_residual = n - settings.intercept - settings.feature_counts[:, None]
        if cov is None:
            variances, is_accurate = self._compute_classical_variances(ctx)
            variances /= ctx.asarray(df_residual, ctx.xp.float64)
        else:
            variances, is_accurate = self._compute_robust_variances(cov, ctx)
            if cov == "HC1":
                variances *= ctx.asarray(n / df_residual)
        if not bool(is_accurate):
            return None
        return ctx.xp.sqrt(variances[:, :, 0 if settings.intercept else 1 :])

    def _compute_classical_variances(self, ctx: Context) -> tuple[Array, Array]:
        """Return the variances times the residual degrees of freedom, and a 0-d check."""
        xp = ctx.xp
        means, _, inverses, _, targets, squares = self._equations
        slopes = self._slopes
        total_squares = squares[:, None, -1:]
        residual_squares = total_squares - slopes @ targets[:, :, None]
        cancelled_squares = total_squares + (slopes * slopes) @ squares[:, :-1, None]
        is_accurate = xp.all(residual_squares > _MIN_RESIDUAL_FRACTION * cancelled_squares)
        mean_solutions = (inverses @ means[..., None])[..., 0]
        intercept_factors = self._mean_weight + mean_solutions @ means.mT
        factors = xp.concat([intercept_factors, xp.linalg.diagonal(inverses)], axis=2)
        return residual_squares * factors, is_accurate

    def _compute_robust_variances(self, cov: str, ctx: Context) -> tuple[Array, Array]:
        """A coefficient is a weighted sum of y, so its variance is Σ weight² · a row's variance."""
        xp = ctx.xp
        batch, n, p = self._X.shape
        setting_count = self._slopes.shape[1]
        variances = ctx.empty((batch, setting_count, 1 + p))
        max_leverages = []
        ones = ctx.asarray(np.ones(p))
        member_bytes = _BYTES_PER_TILE_VALUE * setting_count * (1 + p) * n
        for members in tiles(batch, ctx.tile_bytes // member_bytes):
            means = self._means[members, None, :, :]
            # BLAS multiplies small matrices much faster if neither is transposed.
            columns = ctx.empty((means.shape[0], 1, p, n))
            columns[:, 0, :, :] = self._X[members, ...].mT
            columns -= means.mT
            fitted = self._levels[members, ...] + self._slopes[members, ...] @ columns[:, 0, :, :]
            residuals = self.data.y[members, ...].mT - fitted
            weights = self._equations.inverses[members, ...] @ columns
            intercept_weights = self._mean_weight - (means @ weights)[:, :, 0, :]
            leverage = self._mean_weight + ones @ (weights * columns)
            row_variances = estimate_row_variances(cov, residuals, leverage)
            weights *= weights
            variances[members, :, 0] = xp.vecdot(intercept_weights**2, row_variances)
            variances[members, :, 1:] = (weights @ row_variances[..., None])[..., 0]
            max_leverages.append(xp.max(leverage))
        return variances, xp.all(xp.stack(max_leverages) < MIN_HIGH_LEVERAGE)

    def _compute_covariance_factors(
        self, totals: Array | float, offsets: Array, ctx: Context
    ) -> tuple[Array, Array, float]:
        """With z = (X'X + penalty)⁻¹x, constant noise gives z'X'Xz = z'(x − penalty·z)."""
        variances = self.data.variances
        penalties = self._equations.penalties
        offsets = offsets[:, None, :, :]
        z = offsets @ self._equations.inverses
        if not isinstance(variances, float):
            row_weights = z @ (self._X - self._means).mT[:, None, :, :]
            row_weights += self._mean_weight * totals
            return self._compute_row_factors(row_weights)
        right = variances * offsets
        if penalties is not None:
            right = right - (variances * penalties[:, :, None, :]) * z
        return z, right, variances * self._mean_weight
