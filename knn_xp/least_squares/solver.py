"""The fits of one `lstsq` call, computed a few members of the batch at a time.

Each tile of the batch takes two passes over its rows: one factorises the design matrix, and the
other writes the leverages, fitted values and residuals. Without a kernel, a linear fit first tries
the shorter method of `well_conditioned.py`.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather, members, result_float
from knn_xp.backend.rounding import get_tolerances
from knn_xp.backend.tiles import fill_tiles
from knn_xp.least_squares.high_leverage import HighLeverageRows, measure_high_leverage
from knn_xp.least_squares.implicit_intercept import compute_centred_r2, find_implicit_intercept
from knn_xp.least_squares.predictor import Predictor, build_estimability_matrix
from knn_xp.least_squares.sandwich import Sandwich, compute_sandwich
from knn_xp.least_squares.well_conditioned import can_be_well_conditioned, fit_well_conditioned
from knn_xp.linalg.compiled import create_polynomial_design, find_polynomial_kernel
from knn_xp.linalg.conditioning import apply_rank_tolerance, factorise_stably
from knn_xp.linalg.design_matrix import DesignMatrix, Factorisation, RowOutputs, Solution
from knn_xp.linalg.minimum_norm import reduce_to_minimum_norm, remove_rounding_entries
from knn_xp.linalg.polynomials import PolynomialBasis, count_terms, is_wide
from knn_xp.linalg.rows import ArrayTuple, compute_extent, map_reduce, split_rows

# Threads are started only for a batch with more working memory than this.
_MIN_THREADED_BYTES = 2**22
# Up to this size, a fit takes longer to prepare for a kernel than `fit_well_conditioned` takes.
_MAX_SMALL_FIT_VALUES = 2**13

type _TileArrays = list[tuple[slice, Array]]
"""An array for each of some tiles, with the tile's slice of the batch."""


class SolverOptions(NamedTuple):
    """The checked arguments of `fit_dense`."""

    degree: int
    intercept: bool
    tol: float
    cov: str | None


class FitStatistics(NamedTuple):
    """What a result holds besides its `Predictor`."""

    r2: Array
    """`(batch, targets)`."""
    is_centred: Array
    """`(batch,)`: whether `r2` is about the mean rather than about zero."""
    rank: Array
    """`(batch,)`."""
    effects: Array
    """`(batch, k, targets)`: the fit's coordinates on the orthonormal functions."""
    implicit_intercept: Array
    """`(batch, k)`: the result of `find_implicit_intercept`, or zeros with an intercept."""
    rows: RowOutputs
    weights: Array
    """`(batch | 1, n)`, or None."""
    leverage_complements: Array
    """`(batch, n)`: an accurate 1 − leverage, or NaN where subtraction will do; or None."""
    y_error: float
    """The relative rounding error of the float type of y."""


class BatchFit(NamedTuple):
    predictor: Predictor
    statistics: FitStatistics
    collinear_terms: dict[int, np.ndarray]
    """A mask of the collinear terms, for the first rank-deficient member of each tile."""


class _MemberArrays(NamedTuple):
    """The fields of `Predictor` and `FitStatistics` that every tile computes for its members."""

    transform: Array
    solution: Array
    sigma: Array
    df_residual: Array
    r2: Array
    is_centred: Array
    rank: Array
    effects: Array
    implicit_intercept: Array


@dataclass
class _OptionalOutputs:
    """The outputs that only some tiles have."""

    collinear_terms: dict[int, np.ndarray] = field(default_factory=dict)
    estimability_matrices: _TileArrays = field(default_factory=list)
    """For the tiles that are rank-deficient or wide."""
    sandwich_outliers: _TileArrays = field(default_factory=list)
    leverage_complements: _TileArrays = field(default_factory=list)
    """For the tiles that have a leverage near 1."""


class BatchSolver:
    """Fits `y` `(batch | 1, n, targets)` to `X` `(batch | 1, n, p)`.

    `weights` is `(batch | 1, n)`, or None.
    """

    def __init__(
        self, X: Array, y: Array, weights: Array, batch: int, options: SolverOptions, ctx: Context
    ) -> None:
        _, n, p = X.shape
        target_count = y.shape[2]
        self.X = X
        self.y = y
        self.weights = weights
        self.batch = batch
        self.options = options
        self.ctx = ctx
        self.term_count = count_terms(p, options.degree, options.intercept)
        self.is_wide = is_wide(n, self.term_count)
        self.function_count = self.term_count
        """The number k of orthonormal functions."""
        if self.is_wide:
            self.function_count = n + 1 if options.intercept else n
        self.sandwich_size = (target_count + 1) * self.function_count**2 if options.cov else 0
        self._check_memory()

        is_plain_linear = options.degree == 1 and weights is None and options.cov is None
        self.may_be_well_conditioned = is_plain_linear and can_be_well_conditioned(X, options.tol)
        self.kernel = None
        if not (self.may_be_well_conditioned and batch == 1 and n * p <= _MAX_SMALL_FIT_VALUES):
            self.kernel = find_polynomial_kernel(
                X, y, options.degree, options.intercept, ctx, needs_residuals=True
            )
        self.dtype = result_float(X, y)
        self.rows = RowOutputs(
            leverage=ctx.empty((batch, n), self.dtype),
            fitted=ctx.empty((batch, n, target_count), self.dtype),
            residuals=ctx.empty((batch, n, target_count), self.dtype),
        )
        self.optional = _OptionalOutputs()

    def solve(self, force_newton: bool = False) -> BatchFit:
        """Fit every member. `force_newton` skips the fixed basis wherever a Newton one applies."""
        ctx = self.ctx
        thread_count, tile_size, tile_ctx = self._choose_tiling()
        bases_by_type: dict[type, PolynomialBasis] = {}

        def compute_tile(batch_slice: slice, _: slice) -> ArrayTuple:
            basis, member_arrays, sandwich = self._fit_tile(batch_slice, tile_ctx, force_newton)
            bases_by_type[type(basis)] = basis
            arrays = list(member_arrays)
            if sandwich is not None:
                arrays += [sandwich.meat, sandwich.unknown]
            arrays += [getattr(basis, name) for name in basis.batched_fields]
            member_count = batch_slice.stop - batch_slice.start
            # `fill_tiles` expects an axis of rows after the batch axis.
            return tuple(_broadcast_batch(x, member_count, ctx)[:, None, ...] for x in arrays)

        outputs = fill_tiles(compute_tile, self.batch, 1, tile_size, ctx, threads=thread_count)
        if len(bases_by_type) > 1:
            # A result holds one type of basis for the whole batch.
            self.optional = _OptionalOutputs()
            return self.solve(force_newton=True)
        (basis,) = bases_by_type.values()
        return self._assemble_fit(basis, [output[:, 0, ...] for output in outputs])

    def _check_memory(self) -> None:
        _, n, target_count = self.y.shape
        transform_values = self.function_count * self.term_count * (self.batch + 8)
        member_values = self.sandwich_size + n * (1 + 2 * target_count)
        self.ctx.require_room(
            8 * (transform_values + self.batch * member_values),
            f"{self.batch:,} fits of {self.term_count:,} terms to {n:,} rows",
            "fit fewer at a time",
        )

    def _choose_tiling(self) -> tuple[int, int, Context]:
        """Return the number of threads, the members in a tile, and the context of one tile."""
        ctx = self.ctx
        _, n, target_count = self.y.shape
        design_values = (n + 2 * self.function_count) * (self.term_count + target_count)
        member_bytes = 32 * (design_values + self.sandwich_size)
        is_threaded = self.batch >= ctx.threads and self.batch * member_bytes > _MIN_THREADED_BYTES
        thread_count = ctx.threads if is_threaded else 1
        tile_ctx = ctx.per_thread() if thread_count > 1 else ctx
        # Tiles are larger than usual, to amortise the many short steps on small matrices.
        tile_bytes = ctx.tile_bytes * (2 if self.kernel is None else 12)
        max_tile_size = max(1, min(tile_bytes, tile_ctx.memory) // member_bytes)
        tiles_per_thread = math.ceil(self.batch / (thread_count * max_tile_size))
        tile_size = math.ceil(self.batch / (thread_count * tiles_per_thread))
        return thread_count, tile_size, tile_ctx

    def _fit_tile(
        self, batch_slice: slice, ctx: Context, force_newton: bool
    ) -> tuple[PolynomialBasis, _MemberArrays, Sandwich | None]:
        """Fit the members in `batch_slice`, and write their `rows` and `optional` outputs."""
        if self.may_be_well_conditioned and self.kernel is None and not force_newton:
            result = self._fit_well_conditioned_tile(batch_slice, ctx)
            if result is not None:
                return *result, None

        xp = ctx.xp
        options = self.options
        y = members(self.y, batch_slice)
        y_low, y_high, y_mean = compute_extent(
            y, members(self.weights, batch_slice), ctx, self.kernel
        )
        offset = (y_mean if options.intercept else xp.zeros_like(y_mean))[:, None, :]
        y_scale = xp.maximum(xp.maximum(-y_low, y_high), 1e-300)

        design, factorisation = self._factorise_tile(batch_slice, offset, ctx, force_newton)
        basis = cast(PolynomialBasis, design.basis)
        transform, rank = self._resolve_rank(batch_slice, design, factorisation)
        effects = factorisation.coordinates

        solution = Solution(transform, coef=effects.mT @ transform, target_scale=y_scale)
        rows = RowOutputs(*(array[batch_slice, ...] for array in self.rows))
        correction, residual_squares = design.compute_residuals(y, offset, solution, rows)
        coef = solution.coef + correction

        # Both sums of squares are in units of `y_scale`.
        df_residual = design.count_rows() - rank
        scaled_effects = effects[:, basis.intercept_count :, :] / y_scale[:, None, :]
        explained_squares = xp.vecdot(scaled_effects, scaled_effects, axis=-2)
        with np.errstate(invalid="ignore"):
            divisors = xp.where(df_residual > 0, float64(df_residual), xp.nan)
            sigma = y_scale * xp.sqrt(residual_squares / divisors[:, None])
            r2 = explained_squares / (explained_squares + residual_squares)

        implicit_intercept = None
        if not options.intercept:
            implicit_intercept = find_implicit_intercept(design, transform, rows.residuals, y_scale)
        if implicit_intercept is None:
            implicit_intercept = ctx.zeros((1, transform.shape[1]))
            is_centred = xp.full(1, options.intercept, dtype=xp.bool, device=ctx.device)
        else:
            is_centred = xp.any(implicit_intercept != 0, axis=1)
            centred_r2 = compute_centred_r2(design, y, y_mean, y_scale, residual_squares)
            r2 = xp.where(is_centred[:, None], centred_r2, r2)

        # A fit with a term for each row has leverages of exactly 1, which need no refinement.
        is_interpolation = self.term_count >= self.X.shape[1] and not bool(xp.any(df_residual > 0))
        high_leverage = None
        if not is_interpolation:
            high_leverage = self._refine_high_leverage(batch_slice, design, transform)

        sandwich = None
        if options.cov:
            sandwich = compute_sandwich(
                options.cov,
                design,
                y=y,
                offset=offset,
                transform=transform,
                coef=coef,
                sigma=sigma,
                rank=rank,
                df_residual=df_residual,
                high_leverage=high_leverage,
            )
            if sandwich.outliers is not None:
                self.optional.sandwich_outliers.append((batch_slice, sandwich.outliers))

        coef[:, :, : basis.intercept_count] += offset.mT
        member_arrays = _MemberArrays(
            transform=transform,
            solution=coef,
            sigma=sigma,
            df_residual=df_residual,
            r2=r2,
            is_centred=is_centred,
            rank=rank,
            effects=effects,
            implicit_intercept=implicit_intercept,
        )
        return basis, member_arrays, sandwich

    def _fit_well_conditioned_tile(
        self, batch_slice: slice, ctx: Context
    ) -> tuple[PolynomialBasis, _MemberArrays] | None:
        """`_fit_tile` by `fit_well_conditioned`, or None if that declines."""
        xp = ctx.xp
        intercept = self.options.intercept
        rows = RowOutputs(*(array[batch_slice, ...] for array in self.rows))
        X = members(self.X, batch_slice)
        fit = fit_well_conditioned(X, members(self.y, batch_slice), intercept, rows, ctx)
        if fit is None:
            return None
        df_residual = X.shape[1] - self.term_count
        explained_squares = xp.vecdot(fit.effects.mT, fit.effects.mT)
        return fit.basis, _MemberArrays(
            transform=fit.transform,
            solution=fit.coef,
            sigma=xp.sqrt(fit.residual_squares / df_residual),
            df_residual=xp.full(1, df_residual, dtype=xp.int64, device=ctx.device),
            r2=explained_squares / (explained_squares + fit.residual_squares),
            is_centred=xp.full(1, intercept, dtype=xp.bool, device=ctx.device),
            rank=xp.full(1, self.term_count, dtype=xp.int64, device=ctx.device),
            effects=fit.effects,
            implicit_intercept=ctx.zeros((1, self.term_count)),
        )

    def _factorise_tile(
        self, batch_slice: slice, offset: Array, ctx: Context, force_newton: bool
    ) -> tuple[DesignMatrix, Factorisation]:
        y = members(self.y, batch_slice)
        design = create_polynomial_design(
            members(self.X, batch_slice),
            members(self.weights, batch_slice),
            target_count=y.shape[2],
            degree=self.options.degree,
            intercept=self.options.intercept,
            kernel=self.kernel,
            ctx=ctx,
        )
        design, factorisation = factorise_stably(design, y, offset, force_newton)
        if self.options.tol:
            return apply_rank_tolerance(design, factorisation, y, offset, self.options.tol)
        return design, factorisation

    def _resolve_rank(
        self, batch_slice: slice, design: DesignMatrix, factorisation: Factorisation
    ) -> tuple[Array, Array]:
        """Return the minimum-norm transform and the rank, and record what is undetermined."""
        ctx = design.ctx
        basis = cast(PolynomialBasis, design.basis)
        transform, is_kept, null_vectors, _ = factorisation
        if null_vectors is None:
            rank = ctx.zeros(1, ctx.xp.int64) + is_kept.shape[1]
        else:
            rank = ctx.xp.count_nonzero(is_kept, axis=1)
            self._record_collinear_terms(batch_slice, rank, null_vectors, basis)
            transform = reduce_to_minimum_norm(transform, null_vectors, basis)
        if null_vectors is not None or self.is_wide:
            matrix = build_estimability_matrix(design, null_vectors)
            self.optional.estimability_matrices.append((batch_slice, matrix))
        return transform, rank

    def _record_collinear_terms(
        self, batch_slice: slice, rank: Array, null_vectors: Array, basis: PolynomialBasis
    ) -> None:
        """Record the collinear monomials of a tile's first rank-deficient member."""
        deficient_members = np.flatnonzero(to_host(rank) < self.term_count)
        if deficient_members.size == 0 or self.is_wide:
            return
        index = int(deficient_members[0])
        member = slice(index, index + 1)
        basis = basis.select_members(member)
        with np.errstate(invalid="ignore", over="ignore"):
            relations = remove_rounding_entries(null_vectors[member, ...], basis)
            relations = remove_rounding_entries(basis.to_monomials(relations), basis)
        is_collinear = to_host(basis.ctx.xp.any(relations != 0, axis=(0, 1)))
        self.optional.collinear_terms[batch_slice.start + index] = is_collinear

    def _refine_high_leverage(
        self, batch_slice: slice, design: DesignMatrix, transform: Array
    ) -> HighLeverageRows | None:
        """Store accurate residuals and 1 − leverage for the rows whose leverage is near 1."""
        ctx = design.ctx
        xp = ctx.xp
        leverage = self.rows.leverage[batch_slice, ...]
        residuals = self.rows.residuals[batch_slice, ...]
        high = measure_high_leverage(design, transform, leverage, residuals)
        if high is None:
            return None
        refined_residuals = high.residuals
        if design.weights is not None:
            weights = xp.where(high.is_high, gather(design.weights, high.indices), 1.0)
            refined_residuals = refined_residuals / xp.sqrt(weights)[:, :, None]
        refined_residuals = xp.astype(refined_residuals, self.dtype)

        complements = 1 - float64(leverage)
        for rows in design.tiles:
            indices = ctx.arange(rows.start, rows.stop)
            self.rows.residuals[batch_slice, rows, :] = high.scatter_values(
                refined_residuals, default=residuals[:, rows, :], row_indices=indices
            )
            complements[:, rows] = high.scatter_values(
                high.complements[..., None], default=complements[:, rows, None], row_indices=indices
            )[..., 0]
        self.optional.leverage_complements.append((batch_slice, complements))
        return high

    def _assemble_fit(self, basis: PolynomialBasis, outputs: list[Array]) -> BatchFit:
        """Unpack the whole batch's `outputs`, which are in the order of `solve`.

        `basis` is that of any one tile.
        """
        member_arrays = _MemberArrays(*outputs[: len(_MemberArrays._fields)])
        outputs = outputs[len(_MemberArrays._fields) :]
        sandwich = None
        if self.options.cov:
            meat, unknown, *outputs = outputs
            sandwich = Sandwich(meat, unknown, self._join_tiles(self.optional.sandwich_outliers))
        basis_arrays = dict(zip(basis.batched_fields, outputs, strict=True))

        predictor = Predictor(
            basis=replace(basis, **basis_arrays, ctx=self.ctx),
            transform=member_arrays.transform,
            solution=member_arrays.solution,
            sigma=member_arrays.sigma,
            df_residual=member_arrays.df_residual,
            dtype=self.dtype,
            estimability_matrix=self._join_tiles(self.optional.estimability_matrices),
            is_wide=self.is_wide,
            sandwich=sandwich,
            new_row_variance=self._average_inverse_weights(),
        )
        statistics = FitStatistics(
            r2=member_arrays.r2,
            is_centred=member_arrays.is_centred,
            rank=member_arrays.rank,
            effects=member_arrays.effects,
            implicit_intercept=member_arrays.implicit_intercept,
            rows=self.rows,
            weights=self.weights,
            leverage_complements=self._join_tiles(self.optional.leverage_complements, math.nan),
            y_error=get_tolerances(self.y).representation,
        )
        return BatchFit(predictor, statistics, self.optional.collinear_terms)

    def _join_tiles(self, tile_arrays: _TileArrays, fill_value: float = 0.0) -> Array:
        """Return one array for the batch, padded with `fill_value`; None if no tile has one."""
        if not tile_arrays:
            return None
        _, first = tile_arrays[0]
        if first.shape[0] == self.batch:
            return first
        shape = np.max([array.shape[1:] for _, array in tile_arrays], axis=0).tolist()
        joined = self.ctx.zeros((self.batch, *shape)) + fill_value
        for batch_slice, array in tile_arrays:
            joined[batch_slice, *(slice(0, size) for size in array.shape[1:])] = array
        return joined

    def _average_inverse_weights(self) -> Array:
        """Return the mean of 1 / w over the rows with w > 0, `(batch,)`; None without weights."""
        weights = self.weights
        if weights is None:
            return None
        xp = self.ctx.xp

        def sum_tile(rows: slice) -> ArrayTuple:
            is_counted = weights[:, rows] > 0
            with np.errstate(over="ignore"):
                inverses = 1 / xp.where(is_counted, weights[:, rows], xp.inf)
                return xp.sum(inverses, axis=1), float64(xp.count_nonzero(is_counted, axis=1))

        batch, n = weights.shape
        total, count = map_reduce(sum_tile, split_rows(batch, n, 1, self.ctx), self.ctx)
        return _broadcast_batch(total / count, self.batch, self.ctx)


def _broadcast_batch(array: Array, batch: int, ctx: Context) -> Array:
    if array.shape[0] == batch:
        return array
    return ctx.xp.broadcast_to(array, (batch, *array.shape[1:]))
