"""Fits that project y on an orthonormal basis and multiply each coordinate by a factor.

With ψ(x) the basis and u the coordinates, a setting predicts Σ f·u·ψ(x). Least squares has
factors f of 0 or 1, and a penalty gives factors in between. One factorisation serves every setting.

In shapes, `k` is the number of functions ψ and `outputs` the number of targets or classes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64
from knn_xp.backend.tiles import fill_tiles
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.rows import compute_weighted_mean
from knn_xp.models.base import Model
from knn_xp.models.plan import Footprint, record_plan
from knn_xp.models.protocol import Estimate, Fit, refit_without_each_row
from knn_xp.models.training import Training

LEVERAGE_PLAN = "linear.leave_one_out.leverage"

# Dividing by a smaller 1 − leverage would cost a leave-one-out error more than six digits.
_MIN_ONE_MINUS_LEVERAGE = 1e-6
_MIN_QUERIES_PER_TILE = 256


@dataclass(frozen=True, kw_only=True)
class Projection:
    """The settings of a model that share one factorisation."""

    settings: Sequence[int]
    """Their indices in the model's grid."""
    design: DesignMatrix
    variances: Array | float | None
    """The noise variances, as in `Training`."""
    offset: Array
    """`(batch, 1, outputs)`: what was subtracted from y before projecting it."""
    transform: Array
    """`(batch, k, terms)`: takes the design's basis to ψ."""
    coordinates: Array
    """`(batch, k, outputs)`: u."""
    factors: Array
    """`(batch | 1, settings, k)`: f."""
    squared_norms: Array | float | None = 1.0
    """Σ w ψ² over the rows: 1.0 without a penalty, and otherwise `(batch, 1, k)`, or None if the ψ
    are not orthogonal on the rows."""
    is_full_rank: bool = False
    """Whether no direction is known to be dropped. `squared_norms` counts dropped ones too."""

    @property
    def shrunk_coordinates(self) -> Array:
        """f·u, `(batch, settings * outputs, k)`."""
        products = self.factors[:, :, None, :] * self.coordinates.mT[:, None, :, :]
        return self.design.ctx.xp.reshape(products, (products.shape[0], -1, products.shape[3]))

    @cached_property
    def coef(self) -> Array:
        """`(batch, settings * outputs, terms)` on the design's basis, without the offset."""
        return self.shrunk_coordinates @ self.transform

    @cached_property
    def covariance(self) -> Array:
        """The covariance of the coordinates, Σ w²σ²ψψ', `(batch, k, k)`."""
        design = self.design
        if isinstance(self.variances, float):
            return self.variances * design.compute_gram(self.transform, design.weights)
        if design.weights is None:
            return design.compute_gram(self.transform, self.variances)
        return design.compute_gram(self.transform, self.variances * design.weights)

    @property
    def uncorrelated_variances(self) -> Array | float | None:
        """The variances of the coordinates if constant noise leaves them uncorrelated, or None."""
        if self.design.weights is not None or self.squared_norms is None:
            return None
        return self.variances * self.squared_norms if isinstance(self.variances, float) else None

    def select_setting(self, position: int) -> "Projection":
        """Return the projection for `settings[position]` alone."""
        return Projection(
            settings=[self.settings[position]],
            design=self.design,
            variances=self.variances,
            offset=self.offset,
            transform=self.transform,
            coordinates=self.coordinates,
            factors=self.factors[:, position : position + 1, :],
            squared_norms=self.squared_norms,
        )

    def select_features(self, queries: Array) -> Array:
        """Return the leading features of `queries` `(batch | 1, m, p)` that the design uses."""
        return queries[:, :, : self.design.X.shape[2]]

    def compute_columns(self, queries: Array) -> Array:
        """Return the design's basis at `queries`, `(batch, terms, m)`."""
        return self.design.basis(self.select_features(queries))

    def compute_values(self, columns: Array) -> Array:
        """Return the predictions `(batch, m, settings, outputs)` from the basis at the queries."""
        xp = self.design.ctx.xp
        values = self.coef @ columns
        batch, _, m = values.shape
        values = xp.reshape(values, (batch, len(self.settings), -1, m))
        values += self.offset[..., None]
        return xp.permute_dims(values, (0, 3, 1, 2))

    def compute_variance(self, columns: Array) -> Array:
        """Return the variance that noise gives the predictions, `(batch, m, settings)`."""
        variances = self.uncorrelated_variances
        if variances is None:
            return self._propagate_variance(self.transform @ columns, self.factors)
        variance_factors = variances * self.factors**2
        return self.design.sum_scaled_squares(variance_factors, self.transform, columns).mT

    def iterate_covariance_sums(self, columns: Array) -> Iterator[Array]:
        """Yield each setting's covariance `(m, m)` of the predictions, summed over the batch."""
        xp = self.design.ctx.xp
        psi = self.transform @ columns
        variances = self.uncorrelated_variances
        for position in range(len(self.settings)):
            shrunk_psi = self.factors[:, position, :, None] * psi
            if variances is None:
                weighted_psi = self.covariance @ shrunk_psi
            else:
                weighted_psi = (variances * xp.ones_like(self.factors[:1, :1, :])).mT * shrunk_psi
            shape = (-1, psi.shape[2])
            yield xp.reshape(shrunk_psi, shape).T @ xp.reshape(weighted_psi, shape)

    def compute_one_minus_leverage(self, columns: Array, rows: slice) -> Array:
        """Return 1 − leverage `(batch, rows, settings)`, or NaN where too few digits are left.

        A row's leverage is its weight in its own prediction. `columns` is the basis at `rows`.
        """
        xp = self.design.ctx.xp
        one_minus_leverage = 1 - self._compute_leverage(columns, rows)
        minimum = self._min_one_minus_leverage
        if xp is np and one_minus_leverage.min() >= minimum.max():  # The usual case.
            return one_minus_leverage
        return xp.where(one_minus_leverage < minimum, xp.nan, one_minus_leverage)

    def compute_traces(self, ctx: Context) -> Array:
        """Return the trace of the first member's smoother matrix, `(settings,)`."""
        if isinstance(self.squared_norms, float):  # Each function has a norm of 1, or is zero.
            squared_norms = float64(ctx.xp.any(self.transform != 0, axis=2))
        elif self.is_full_rank and self.squared_norms is not None:
            squared_norms = self.squared_norms[:, 0, :]
        else:
            squared_norms = ctx.xp.linalg.diagonal(self.design.compute_gram(self.transform))
        return (self.factors @ squared_norms[:, :, None])[0, :, 0]

    def _propagate_variance(self, psi: Array, factors: Array) -> Array:
        """`compute_variance` from ψ `(batch, k, m)`, for the settings with these `factors`."""
        xp = self.design.ctx.xp
        variances = self.uncorrelated_variances
        if variances is not None:
            return ((variances * factors**2) @ (psi * psi)).mT
        variance_by_setting = []
        for position in range(factors.shape[1]):
            shrunk_psi = factors[:, position, :, None] * psi
            variance_by_setting.append(xp.sum(shrunk_psi * (self.covariance @ shrunk_psi), axis=1))
        return xp.stack(variance_by_setting, axis=2)

    def _compute_leverage(self, columns: Array, rows: slice) -> Array:
        leverage = self.design.sum_scaled_squares(self.factors, self.transform, columns)
        if self.design.weights is not None:
            leverage = leverage * self.design.weights[:, None, rows]
        return leverage.mT

    @cached_property
    def _min_one_minus_leverage(self) -> Array:
        """A million times a leverage's rounding error, which grows with the condition number."""
        xp = self.design.ctx.xp
        conditions = self.factors * self.design.estimate_conditions(self.transform)[:, None, :]
        max_conditions = xp.max(conditions, axis=2)[:, None, :]
        return xp.clip(1e-10 * max_conditions, _MIN_ONE_MINUS_LEVERAGE, 0.1)


type PartEvaluator = Callable[[Projection, Array], list[Array]]
"""From a part and its basis at the queries, some arrays `(batch, m, its settings, ...)`."""


class ProjectionFit(Fit):
    """A trained model whose settings are divided among `parts`."""

    def __init__(self, model: Model, data: Training, parts: list[Projection]) -> None:
        super().__init__(model, data)
        self.parts = parts

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        return Estimate(*self._evaluate_in_tiles(self._estimate_part, queries, ctx))

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        """Leaving a row out divides its residual by 1 − leverage."""
        record_plan(LEVERAGE_PLAN, ctx)
        y = self.data.y[:, rows, None, :]
        if self.data.classes is not None:
            y = float64(y == ctx.arange(self.data.width))
        results = [self._leave_out_rows(part, rows, y, ctx) for part in self.parts]
        held_out, fitted = self._join_parts([arrays for arrays, _ in results], ctx)
        if any(has_nan for _, has_nan in results):
            self._refit_nan_rows(held_out, rows, ctx)
        return Estimate(held_out), Estimate(fitted)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        traces = np.empty(len(self.model.values))
        for part in self.parts:
            traces[part.settings] = to_host(part.compute_traces(ctx))
        return traces.round(9)  # The trace of a projection is its rank, a whole number.

    def _estimate_part(self, part: Projection, columns: Array) -> list[Array]:
        if self.data.variances is None:
            return [part.compute_values(columns)]
        return [part.compute_values(columns), part.compute_variance(columns)]

    def _leave_out_rows(
        self, part: Projection, rows: slice, y: Array, ctx: Context
    ) -> tuple[list[Array], bool]:
        """Return a part's held-out and fitted values, and whether the leverages left any NaN."""
        columns = part.design.evaluate_basis(part.select_features(self.data.X[:, rows, :]))
        fitted = part.compute_values(columns)
        errors = y - fitted
        errors /= part.compute_one_minus_leverage(columns, rows)[..., None]
        has_nan = bool(ctx.xp.isnan(ctx.xp.max(errors)))
        if has_nan:
            errors = self._fill_nan_errors(part, errors, rows, y)
        return [y - errors, fitted], has_nan

    def _fill_nan_errors(self, part: Projection, errors: Array, rows: slice, y: Array) -> Array:
        """Return a part's held-out `errors`, with any NaN that needs no refit filled in."""
        return errors

    def _refit_nan_rows(self, held_out: Array, rows: slice, ctx: Context) -> None:
        """Overwrite each NaN in `held_out` with the value from a refit without its row."""
        xp = ctx.xp
        is_nan = xp.isnan(held_out)
        indices = np.flatnonzero(to_host(xp.any(is_nan, axis=(0, 2, 3))))
        if len(indices) == 0:
            return
        refits = refit_without_each_row(self, rows.start + indices, ctx).values
        for position, row in enumerate(indices.tolist()):
            refit = refits[:, position, ...]
            held_out[:, row, ...] = xp.where(is_nan[:, row, ...], refit, held_out[:, row, ...])

    def _evaluate_in_tiles(
        self, evaluate: PartEvaluator, queries: Array, ctx: Context
    ) -> Sequence[Array]:
        """`_evaluate_parts`, on as many queries at a time as fit in the cache."""
        if max(self.data.batch, queries.shape[0]) > 1:  # Callers have tiled a batch already.
            return self._evaluate_parts(evaluate, queries, ctx)

        def evaluate_tile(_: slice, tile: slice) -> tuple[Array, ...]:
            return tuple(self._evaluate_parts(evaluate, queries[:, tile, :], ctx))

        term_count = max(part.design.basis.size for part in self.parts)
        tile_size = max(_MIN_QUERIES_PER_TILE, ctx.per_thread().tile_bytes // (32 * term_count))
        return fill_tiles(evaluate_tile, 1, queries.shape[1], tile_size, ctx, threads=ctx.threads)

    def _evaluate_parts(self, evaluate: PartEvaluator, queries: Array, ctx: Context) -> list[Array]:
        arrays_by_part = [
            evaluate(part, part.design.evaluate_basis(part.select_features(queries)))
            for part in self.parts
        ]
        return self._join_parts(arrays_by_part, ctx)

    def _join_parts(self, arrays_by_part: list[list[Array]], ctx: Context) -> list[Array]:
        """Concatenate the parts' arrays `(batch, m, settings, ...)` in the order of the grid."""
        settings = [setting for part in self.parts for setting in part.settings]
        if len(arrays_by_part) == 1 and settings == sorted(settings):
            return arrays_by_part[0]
        order = ctx.asarray(np.argsort(settings))
        return [
            ctx.xp.take(ctx.xp.concat(arrays, axis=2), order, axis=2)
            for arrays in zip(*arrays_by_part, strict=True)
        ]


def compute_offset(data: Training, y: Array, ctx: Context) -> Array:
    """Return the mean of `y`, `(batch, 1, outputs)`. Subtracting it first preserves digits."""
    return compute_weighted_mean(y, data.weights, ctx)[:, None, :]


def estimate_projection_cost(
    n: int, term_count: int, setting_count: int, output_count: int
) -> Footprint:
    """Return the cost of a `ProjectionFit`, whose training holds one tile of rows at a time."""
    k = min(term_count, max(n + 1, 128))
    tile_bytes = 32 * min(n, 2**15) * (term_count + output_count)
    target_bytes = 8 * n * output_count
    factorisation_bytes = 80 * k * term_count
    coef_bytes = 16 * setting_count * output_count * term_count
    seconds_per_row = term_count * (2e-9 + 1e-10 * k)
    return Footprint(
        fixed=tile_bytes + target_bytes + factorisation_bytes + coef_bytes,
        per_query=32 * (term_count + setting_count * (output_count + 1)),
        fixed_seconds=n * seconds_per_row,
        seconds_per_query=seconds_per_row + 2e-9 * setting_count * output_count,
    )
