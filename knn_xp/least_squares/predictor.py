"""What a batch of least-squares fits stores, and all that follows from it without the data."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import members
from knn_xp.backend.origins import Origin
from knn_xp.backend.tiles import fill_tiles
from knn_xp.least_squares.sandwich import Sandwich
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.plane import Plane
from knn_xp.linalg.polynomials import PolynomialBasis, is_wide
from knn_xp.linalg.rows import ArrayTuple

# A query is in the span of the training rows if it leaves it by less than this fraction of their
# range.
_SPAN_TOLERANCE = 1e-8
# Columns within this many ranges of zero lose at most three digits if they are not centred. The
# rounding of the queries themselves has already cost as much.
_MAX_UNCENTRED_OFFSET = 1000
# Slopes in raw units stay in range for scales between this and its inverse.
_MIN_SCALE = 1e-100


def build_estimability_matrix(design: DesignMatrix, null_vectors: Array) -> Array:
    """Return what tests whether the rows determine a query's prediction, `(batch, any, terms)`.

    It holds the `null_vectors`, scaled so that rounding leaves them below 1 on the rows. A wide fit
    has too many of those, so it holds its weighted rows instead.
    """
    xp = design.ctx.xp
    n = design.X.shape[1]
    if is_wide(n, design.basis.size):
        blocks = [design.apply_weights(design.get_columns(rows), rows) for rows in design.tiles]
        return xp.concat(blocks, axis=2).mT
    term_errors = 2 * n**0.5 * design.basis.estimate_rounding_errors() + _SPAN_TOLERANCE
    noise = abs(null_vectors) @ term_errors[:, :, None]
    return null_vectors / xp.where(noise > 0, noise, 1.0)


@dataclass(frozen=True)
class Predictor:
    """A batch of fits, in float64 on the well-conditioned `basis`. Predictions are in `dtype`."""

    basis: PolynomialBasis
    transform: Array
    """`(batch, k, terms)`: the classical covariance of `solution` is σ² transform' transform."""
    solution: Array
    """`(batch, targets, terms)`: the coefficients on `basis`."""
    sigma: Array
    """`(batch, targets)`."""
    df_residual: Array
    """`(batch,)`: the residual degrees of freedom."""
    dtype: Any
    estimability_matrix: Array = None
    """The result of `build_estimability_matrix`, or None if every member has full rank."""
    is_wide: bool = False
    origin: Origin = None
    """What was subtracted from the rows, and must be subtracted from the queries."""
    sandwich: Sandwich | None = None
    """The matrix between transform' and transform in a robust covariance."""
    new_row_variance: Array = None
    """`(batch,)`: the variance / σ² of a new row whose weight is not given. None stands for 1."""

    def compute_coefficients(self) -> Array:
        """Return the coefficients of the raw monomials, `(batch, terms, targets)`."""
        return self._compute_in_raw_units(Predictor._convert_solution, extra_row_count=0)

    def compute_standard_errors(self) -> Array:
        """Return the standard errors of `compute_coefficients`."""
        extra_row_count = self.transform.shape[1] + self._sandwich_row_count
        return self._compute_in_raw_units(Predictor._convert_standard_errors, extra_row_count)

    def compute_singular_values(self, rank: int) -> Array:
        """Return the first `rank` for a linear fit's weighted columns, centred by any intercept."""
        xp = self.basis.ctx.xp
        pseudo_inverse = self.basis.to_raw_slopes(self.transform)[0, ...]
        return xp.flip(1 / xp.linalg.svdvals(pseudo_inverse)[:rank])

    def predict(
        self, queries: Array, interval: str | None, level: float, weights: Array = None
    ) -> ArrayTuple:
        """Return the predictions or the fields of `Interval`, each `(batch, m, targets)`.

        `weights` `(batch | 1, m, 1)` are those of the new rows, for a prediction interval.
        """
        ctx = self.basis.ctx
        if not interval and self._plane:
            return (self._predict_with_plane(self._plane, queries),)
        if interval:
            quantiles = stdtrit(to_host(self.df_residual), (1 + level) / 2)
            t_quantiles = ctx.asarray(quantiles)[:, None, None]

        def predict_tile(batch_slice: slice, rows: slice) -> ArrayTuple:
            tile = self.select_members(batch_slice)
            columns = tile.basis(members(queries, batch_slice)[:, rows, :])
            predictions = (tile.solution @ columns).mT
            outputs = [predictions]
            if interval:
                noise_variances = None
                if interval == "prediction":
                    noise_variances = tile._get_noise_variances(members(weights, batch_slice), rows)
                half_widths, stderr = tile._compute_intervals(
                    columns, members(t_quantiles, batch_slice), noise_variances
                )
                outputs += [predictions - half_widths, predictions + half_widths, stderr]
            return tuple(ctx.xp.astype(output, self.dtype, copy=False) for output in outputs)

        batch, target_count, term_count = self.solution.shape
        batch = max(batch, queries.shape[0])
        query_bytes = 32 * (term_count + 2 * target_count + self._sandwich_row_count)
        tile_size = ctx.per_thread().tile_bytes // query_bytes
        m = queries.shape[1]
        return fill_tiles(predict_tile, batch, m, tile_size, ctx, threads=ctx.threads)

    @property
    def propagates_nonfinite(self) -> bool:
        """True if a query that is not finite is certain to get a prediction that is not finite."""
        plane = self._plane
        # BLAS may skip a column whose slope is zero.
        return plane is not None and self.basis.ctx.xp is np and bool(plane.slopes.all())

    def with_context(self, ctx: Context) -> "Predictor":
        """Return the same fits under the memory and thread limits of `ctx`."""
        if ctx is self.basis.ctx:
            return self
        return replace(self, basis=replace(self.basis, ctx=ctx))

    def with_coefficients(self, coef: Array, intercept: Array) -> "Predictor":
        """Return a linear fit that predicts from the raw `coef` `(targets, p)` and `intercept`."""
        ctx = self.basis.ctx
        zeros = 0 * self.basis.scale
        basis = PolynomialBasis(
            degree=1,
            has_intercept=True,
            is_chebyshev=False,
            centre=zeros,
            scale=zeros + 1,
            resolution=self.basis.resolution,
            ctx=ctx,
        )
        intercepts = ctx.zeros(coef.shape[0]) + intercept
        solution = ctx.xp.concat([intercepts[:, None], coef], axis=1)
        return replace(self, basis=basis, solution=solution[None, :, :], origin=None)

    def select_members(self, batch_slice: slice) -> "Predictor":
        return self.map_arrays(lambda array: members(array, batch_slice))

    def map_arrays(self, function: Callable[[Array], Array]) -> "Predictor":
        """Return a copy with `function` applied to every array that has a batch axis."""
        matrix = self.estimability_matrix
        variance = self.new_row_variance
        return Predictor(
            basis=self.basis.map_arrays(function),
            transform=function(self.transform),
            solution=function(self.solution),
            sigma=function(self.sigma),
            df_residual=function(self.df_residual),
            dtype=self.dtype,
            estimability_matrix=None if matrix is None else function(matrix),
            is_wide=self.is_wide,
            origin=self.origin,
            sandwich=None if self.sandwich is None else self.sandwich.map_arrays(function),
            new_row_variance=None if variance is None else function(variance),
        )

    @cached_property
    @np.errstate(all="ignore")
    def _plane(self) -> Plane | None:
        """A single linear fit in the features' own units, which saves a copy of the queries."""
        basis = self.basis
        xp = basis.ctx.xp
        if not basis.is_diagonal or self.solution.shape[0] > 1 or basis.ctx.on_gpu:
            return None
        if not xp.all((basis.scale > _MIN_SCALE) & (basis.scale < 1 / _MIN_SCALE)):
            return None
        slopes = (self.solution[0, :, basis.intercept_count :] / basis.scale).T
        level = xp.sum(self.solution[0, :, : basis.intercept_count], axis=1)
        centre = basis.centre[0, :]
        if xp.all(abs(basis.centre) <= _MAX_UNCENTRED_OFFSET * basis.scale):
            level = level - centre @ slopes
            centre = None
        return Plane(level, centre, slopes) if xp.all(xp.isfinite(level + slopes)) else None

    @np.errstate(invalid="ignore")
    def _predict_with_plane(self, plane: Plane, queries: Array) -> Array:
        ctx = self.basis.ctx
        batch, m, p = queries.shape

        def predict_tile(batch_slice: slice, rows: slice) -> ArrayTuple:
            predictions = plane.evaluate(queries[batch_slice, rows, :], ctx)
            return (ctx.xp.astype(predictions, self.dtype, copy=False),)

        tile_size = ctx.per_thread().tile_bytes // (16 * (p + 2 * plane.slopes.shape[1]))
        return fill_tiles(predict_tile, batch, m, tile_size, ctx, threads=ctx.threads)[0]

    def _compute_intervals(
        self, columns: Array, t_quantiles: Array, noise_variances: Array | float | None
    ) -> tuple[Array, Array]:
        """Return the half widths and standard errors at queries with the basis values `columns`.

        `noise_variances` is the variance / σ² of a new y, or None for a confidence interval.
        """
        xp = self.basis.ctx.xp
        sigma = self.sigma[:, None, :]
        mean_variances = self._compute_variances(self.transform @ columns).mT
        variances = mean_variances if noise_variances is None else mean_variances + noise_variances
        half_widths = t_quantiles * sigma * xp.sqrt(variances)
        stderr = sigma * xp.sqrt(mean_variances)
        if self.estimability_matrix is not None:
            is_undetermined = self._find_undetermined_queries(columns)[:, :, None]
            half_widths = xp.where(is_undetermined, xp.inf, half_widths)
            stderr = xp.where(is_undetermined, xp.inf, stderr)
        return half_widths, stderr

    def _get_noise_variances(self, weights: Array, rows: slice) -> Array | float:
        """Return the variance / σ² of new `rows`, from `weights` `(batch | 1, m, 1)` or None."""
        if weights is not None:
            with np.errstate(divide="ignore", over="ignore"):
                return 1 / weights[:, rows, :]
        return 1.0 if self.new_row_variance is None else self.new_row_variance[:, None, None]

    def _compute_variances(self, combinations: Array) -> Array:
        """Return variances / σ², `(batch, targets | 1, m)`, of `combinations` `(batch, k, m)`."""
        if self.sandwich is not None:
            return self.sandwich.compute_variances(combinations)
        return self.basis.ctx.xp.vecdot(combinations, combinations, axis=-2)[:, None, :]

    @property
    def _sandwich_row_count(self) -> int:
        """The extra values that `_compute_variances` holds for each combination."""
        if self.sandwich is None:
            return 0
        return (self.solution.shape[1] + 1) * self.transform.shape[1]

    def _find_undetermined_queries(self, columns: Array) -> Array:
        """Return a mask `(batch, m)` of the queries at which equally good fits differ."""
        xp = self.basis.ctx.xp
        matrix = self.estimability_matrix
        magnitudes = xp.maximum(xp.max(abs(columns), axis=1), 1.0)
        if not self.is_wide:
            return xp.max(abs(matrix @ columns), axis=1) > magnitudes
        # A query's smoother weights reconstruct it from the rows, if it is in their span.
        smoother_weights = matrix @ (self.transform.mT @ (self.transform @ columns))
        remainder = columns - matrix.mT @ smoother_weights
        max_error = xp.max(self.basis.estimate_rounding_errors(), axis=1, keepdims=True)
        tolerance = 100 * (max_error + _SPAN_TOLERANCE)
        return xp.max(abs(remainder), axis=1) > tolerance * magnitudes

    def _convert_solution(self) -> Array:
        """Return the coefficients of the scaled monomials, `(batch, targets, terms)`."""
        return self.basis.to_monomials(self.solution)

    def _convert_standard_errors(self) -> Array:
        """Return the standard errors of `_convert_solution`."""
        variances = self._compute_variances(self.basis.to_monomials(self.transform))
        return self.sigma[:, :, None] * self.basis.ctx.xp.sqrt(variances)

    def _compute_in_raw_units(
        self, convert: Callable[["Predictor"], Array], extra_row_count: int
    ) -> Array:
        """Apply `convert` to tiles of the batch, and return raw units, `(batch, terms, targets)`.

        For each member, `convert` holds a row of terms for each target and `extra_row_count` more.
        """
        ctx = self.basis.ctx
        batch, target_count, term_count = self.solution.shape

        def compute_tile(batch_slice: slice, _: slice) -> ArrayTuple:
            tile = self.select_members(batch_slice)
            if self.origin:
                origin = ctx.asarray([list(map(float, self.origin))])
                tile = replace(tile, basis=tile.basis.shift_origin(origin))
            # Raw coefficients of a high degree can overflow.
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                return (tile.basis.to_raw_units(convert(tile)).mT[:, None, :, :],)

        row_count = target_count + extra_row_count
        if not self.basis.is_diagonal:
            row_count += term_count  # the expansion of the basis in monomials
        tile_size = ctx.per_thread().tile_bytes // (24 * row_count * term_count)
        with ctx.active():
            (values,) = fill_tiles(compute_tile, batch, 1, tile_size, ctx, threads=ctx.threads)
            return values[:, 0, :, :]
