"""`ThinPlate` and its fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather, members
from knn_xp.backend.context import MB
from knn_xp.backend.scalars import grid, real_number
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.kernels import registry
from knn_xp.linalg.fill_codes import MIN_OUTLIER_RATIO, Outliers, report_column_names
from knn_xp.linalg.rows import compute_extent
from knn_xp.models.features import ModelWithColumnNames, denoise_training
from knn_xp.models.fixed_basis import Terms
from knn_xp.models.linear.nested import fit_nested
from knn_xp.models.linear.projection import compute_offset, estimate_projection_cost
from knn_xp.models.losses import Loss
from knn_xp.models.plan import (
    Footprint,
    Plan,
    Workload,
    create_default_plan,
    record_fallback,
    record_plan,
    should_use,
)
from knn_xp.models.protocol import Estimate, Fit, refit_without_each_row
from knn_xp.models.tags import ModelTags
from knn_xp.models.thin_plate.bordered import BorderedSystem
from knn_xp.models.thin_plate.system import (
    ProjectedSystem,
    Spectrum,
    build_radial_matrix,
    compute_squared_distances,
    evaluate_radial_basis,
)
from knn_xp.models.training import Training

BORDERED_PLAN = "thin_plate.fit.bordered"
LEVERAGE_PLAN = "thin_plate.leave_one_out.leverage"

MAX_ROWS = 5_000
_BYTES_PER_PAIR = 42
# Matrices of this size are allowed under any memory budget.
_ALWAYS_ALLOWED_BYTES = 32 * MB
_MAX_STRENGTH = 1e100
# Above this size, CuPy solves a batch of systems one by one, and a CPU is faster by Cholesky.
_MAX_BORDERED_SIZE = 256
# Above this many penalties on a GPU, or one on a CPU, a shared decomposition is faster.
_MAX_BORDERED_GPU_PENALTIES = 16
# For each value of a bordered system or of its right sides, with the solver's copies.
_BYTES_PER_BORDERED_VALUE = 40
# Where a row's leverage in the plane is this near 1, the leave-one-out formula is 0 / 0.
_MIN_ONE_MINUS_LEVERAGE = 1e-9
# A row with this fraction in directions that the spline leaves unfitted acts as a duplicate.
_MIN_DUPLICATE_FRACTION = 1e-6
# Beside outliers, strength + curvature must exceed `ProjectedSystem.min_strength` by this factor.
_MIN_ROUNDING_MARGIN = 10.0
# The bulk's weakest bending modes have a curvature of about this fraction of its squared radius.
_MIN_RELATIVE_CURVATURE = 1e-3
# With fewer distinct values in every feature, the bulk is only some rows that act as duplicates.
_MIN_BULK_SIZE = 3


@dataclass(frozen=True)
class ThinPlate(ModelWithColumnNames):
    """A thin-plate smoothing spline, for up to 5,000 rows in any number of features.

    It is f(x) = b₀ + b'x + Σ aᵢ φ(‖x − xᵢ‖) with φ(r) = r² log r, and minimises
    Σ w (y − f)² + penalty·Σ aᵢ aⱼ φ(‖xᵢ − xⱼ‖). In two features that last sum is the bending
    energy ∫ (f₁₁² + 2 f₁₂² + f₂₂²) divided by 8π.

    It equals SciPy's `RBFInterpolator(X, y, smoothing=penalty)`, or with sample weights w,
    `smoothing=penalty / w`. Unlike SciPy's, it accepts collinear features, and repeated rows at a
    penalty of 0.

    Parameters
    ----------
    penalty : float or sequence of float, default 0.01
        The strength of the smoothing. Each value is one setting. A penalty of 0 interpolates, and
        a large one approaches `Linear()`.

    Examples
    --------
    >>> corners, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0.0, 0.0, 0.0, 4.0]
    >>> ThinPlate(penalty=[0, 1e9]).predict(corners, y, [[1, 1]]).round(4)
    array([[4.],
           [3.]])
    """

    penalty: Any = 0.01

    parameter: ClassVar[str] = "penalty"
    takes_weights: ClassVar[bool] = True
    ignores_origin: ClassVar[bool] = True

    _pickle_kind = "ThinPlate"

    def __post_init__(self) -> None:
        object.__setattr__(self, "penalty", grid("penalty", self.penalty, real_number))

    @cached_property
    def tags(self) -> ModelTags:
        return replace(super().tags, has_leave_one_out_shortcut=True)

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if n > MAX_ROWS:
            raise ValueError(
                f"ThinPlate takes at most {MAX_ROWS:,} rows, as its time grows with their cube, "
                f"but there are {n:,}; fit a sample of them, or use LocalPolynomial or Spline."
            )

    def is_linear(self, loss: Loss) -> bool:
        return True

    def train(self, data: Training, ctx: Context) -> Fit:
        _check_memory(data.X.shape[1], ctx)
        data = denoise_training(data, ctx)
        if _should_use_bordered_system(data, len(self.penalty), ctx):
            return BorderedFit(self, data, ctx)
        return _fit_projected_system(self, data, ctx)

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        plane_cost = estimate_projection_cost(n, p + 1, setting_count=1, output_count=width)
        setting_count = len(self.penalty)
        return Footprint(
            fixed=plane_cost.fixed + _BYTES_PER_PAIR * n * (n + p + setting_count * width),
            per_query=plane_cost.per_query + 40 * (n + setting_count * (width + 1)),
            fixed_seconds=n * n * (1e-7 + 2e-9 * p + 2e-10 * n),
            seconds_per_query=n * (1e-8 + 2e-9 * p + 1e-10 * n),
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        return create_default_plan(self, workload, kernel_names=(registry.THIN_PLATE.name,))


class BorderedFit(Fit):
    """Predictions from a `BorderedSystem`, where it is accurate. A `ThinPlateFit` does the rest."""

    model: ThinPlate

    def __init__(self, model: ThinPlate, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        self.ctx = ctx
        y = data.targets(ctx)
        self.offset = compute_offset(data, y, ctx)
        self.y = y - self.offset
        self.coef: Array = None
        with np.errstate(all="ignore"):
            self.system = BorderedSystem.from_rows(data.X, model.penalty, ctx)
            if data.variances is None:  # A variance needs the weights of the rows instead.
                self.coef = self._solve_coefficients(ctx)
                if self.coef is None:  # Training must raise any error about outliers.
                    self.projected_fit = self._train_fallback(ctx)

    @cached_property
    def projected_fit(self) -> "ThinPlateFit":
        return _fit_projected_system(self.model, self.data, self.ctx)

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        if self.coef is not None:
            return Estimate(self._evaluate_spline(queries, ctx))
        if "projected_fit" not in vars(self) and queries.shape[0] <= self.data.batch:
            estimate = self._estimate_by_row_weights(queries, ctx)
            if estimate is not None:
                return estimate
            self.projected_fit = self._train_fallback(ctx)
        return self.projected_fit.estimate(queries, ctx)

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        return self.projected_fit.leave_one_out(rows, ctx)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        return self.projected_fit.effective_parameters(ctx)

    def _train_fallback(self, ctx: Context) -> "ThinPlateFit":
        record_fallback(BORDERED_PLAN, ctx)
        return self.projected_fit

    def _split_batch(self, right_side_count: int, ctx: Context) -> list[slice]:
        """Return tiles of the batch, since each member has a matrix for every penalty."""
        size = self.system.size
        value_count = len(self.model.penalty) * size * (size + right_side_count)
        return tiles(self.data.batch, ctx.tile_bytes // (_BYTES_PER_BORDERED_VALUE * value_count))

    def _solve_coefficients(self, ctx: Context) -> Array | None:
        """Return the coefficients `(batch, size, settings * outputs)`."""
        parts = []
        for tile in self._split_batch(self.data.width, ctx):
            coef = self.system.select_members(tile).solve_coefficients(members(self.y, tile), ctx)
            if coef is None:
                return None
            parts.append(coef)
        record_plan(BORDERED_PLAN, ctx)
        return ctx.xp.reshape(ctx.xp.concat(parts), (self.data.batch, -1, self.system.size)).mT

    def _evaluate_spline(self, queries: Array, ctx: Context) -> Array:
        def evaluate_tile(batch_slice: slice, tile: slice) -> tuple[Array]:
            system = self.system.select_members(batch_slice)
            basis = system.evaluate_basis(members(queries, batch_slice)[:, tile, :], ctx)
            return (basis @ members(self.coef, batch_slice),)

        batch = max(self.data.batch, queries.shape[0])
        m = queries.shape[1]
        tile_size = ctx.per_thread().tile_bytes // (40 * self.system.size)
        (values,) = fill_tiles(evaluate_tile, batch, m, tile_size, ctx, threads=ctx.threads)
        values = ctx.xp.reshape(values, (batch, m, len(self.model.penalty), self.data.width))
        return values + self.offset[:, :, None, :]

    @np.errstate(all="ignore")
    def _estimate_by_row_weights(self, queries: Array, ctx: Context) -> Estimate | None:
        xp = ctx.xp
        m = queries.shape[1]
        variances = self.data.row_variances(ctx)[:, None, :, None]
        values = ctx.empty((self.data.batch, len(self.model.penalty), m, self.data.width))
        variance = ctx.empty(values.shape[:3])
        bytes_per_query = _BYTES_PER_BORDERED_VALUE * len(self.model.penalty) * self.system.size
        query_tiles = tiles(m, max(self.system.size, ctx.tile_bytes // bytes_per_query))
        for points in query_tiles:
            for tile in self._split_batch(points.stop - points.start, ctx):
                system = self.system.select_members(tile)
                weights = system.solve_row_weights(members(queries, tile)[:, points, :], ctx)
                if weights is None:
                    return None
                values[tile, :, points, :] = weights @ members(self.y, tile)[:, None, :, :]
                variance[tile, :, points] = ((weights * weights) @ members(variances, tile))[..., 0]
        record_plan(BORDERED_PLAN, ctx)
        return Estimate(xp.moveaxis(values, 1, 2) + self.offset[:, :, None, :], variance.mT)


class ThinPlateFit(Fit):
    """The least-squares plane, plus the radial basis functions. `system` defines K, Q and a.

    The first of a set of duplicate rows represents them all, with their total weight and mean y.
    The rows of the linear system are multiplied by `root_weights`, the square roots of those
    totals, which are zero for the other duplicates.
    """

    model: ThinPlate

    def __init__(self, model: ThinPlate, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        xp = ctx.xp
        _, n, p = data.X.shape
        self.ctx = ctx
        (self.plane,) = fit_nested(data, {0: Terms(p, degree=1, intercept=True)}, ctx)
        self.weights = ctx.zeros((1, n)) + 1 if data.weights is None else data.weights

        # Dividing the features by s divides the penalty by s². A power of two does so exactly.
        minima, maxima, _ = compute_extent(data.X, data.weights, ctx)
        max_range = xp.max(maxima - minima, axis=1, keepdims=True)
        self.scale = 2.0 ** xp.floor(xp.log2(xp.where(max_range > 0, max_range, 1.0)))
        self.scaled_rows = float64(data.X) / self.scale[:, :, None]
        with np.errstate(over="ignore"):
            strengths = ctx.asarray(model.penalty, xp.float64) / self.scale / self.scale
        self.strengths = xp.minimum(strengths, _MAX_STRENGTH)

        matrix, self.first_duplicates = build_radial_matrix(self.scaled_rows, self.weights > 0, ctx)
        self.root_weights, y, self.variances = self._merge_duplicates()
        self.plane_basis = self.plane.transform @ self.plane.compute_columns(data.X)
        self.plane_basis = self.plane_basis * self.root_weights[:, None, :]
        system, self.plane_products = self._project_matrix(matrix)
        self._check_outliers(system)

        self.coef: Array = None
        if self.variances is None:  # The variance would need the eigenvectors anyway.
            self.coef = system.solve_directly(y, self.strengths, ctx)
        if self.coef is None:
            self.spectrum = Spectrum.from_system(system, ctx)
            self.coef = self.spectrum.solve_system(y, self.strengths, ctx)

    @cached_property
    def spectrum(self) -> Spectrum:
        matrix, _ = build_radial_matrix(self.scaled_rows, self.weights > 0, self.ctx)
        system, _ = self._project_matrix(matrix)
        return Spectrum.from_system(system, self.ctx)

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        if max(self.data.batch, queries.shape[0]) > 1:  # Callers have tiled a batch already.
            return Estimate(*self._evaluate_spline(queries, ctx))

        def evaluate_tile(_: slice, tile: slice) -> tuple[Array, ...]:
            return self._evaluate_spline(queries[:, tile, :], ctx)

        m = queries.shape[1]
        tile_size = ctx.per_thread().tile_bytes // (40 * self.scaled_rows.shape[1])
        return Estimate(*fill_tiles(evaluate_tile, 1, m, tile_size, ctx, threads=ctx.threads))

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        """Leaving a row out divides its residual by 1 − leverage.

        For a row with no duplicate, both are proportional to the penalty. It is cancelled there,
        so that the formula holds for interpolation too.
        """
        record_plan(LEVERAGE_PLAN, ctx)
        xp = ctx.xp
        first_duplicates = self.first_duplicates[:, rows]
        fitted = self.estimate(self.data.X[:, rows, :], ctx).values
        y = self.data.targets(ctx)[:, rows, None, :]
        root_weights = gather(self.root_weights, first_duplicates)
        root_weights = xp.where(root_weights > 0, root_weights, 1.0)[:, :, None]
        weight_fraction = self.weights[:, rows, None] / root_weights**2

        squared_components = gather(self.spectrum.eigenvectors, first_duplicates) ** 2
        inverses = self.spectrum.invert_eigenvalues(self.strengths).mT
        inverse_diagonal = squared_components @ inverses
        unfitted_fraction = squared_components @ float64(inverses == 0)
        # That of the merged row, and then that of this row among its duplicates.
        one_minus_leverage = unfitted_fraction + self.strengths[:, None, :] * inverse_diagonal
        one_minus_leverage = (1 - weight_fraction) + weight_fraction * one_minus_leverage

        has_all_weight = weight_fraction > 1 - _MIN_ONE_MINUS_LEVERAGE
        is_unique = has_all_weight & (unfitted_fraction < _MIN_DUPLICATE_FRACTION)
        coef = xp.reshape(gather(self.coef, first_duplicates), fitted.shape)
        numerators = xp.where(is_unique[..., None], coef, y - fitted)
        denominators = xp.where(is_unique, root_weights * inverse_diagonal, one_minus_leverage)
        held_out = y - numerators / xp.where(denominators > 0, denominators, 1.0)[..., None]

        determines_plane = xp.sum(squared_components, axis=2) < _MIN_ONE_MINUS_LEVERAGE
        needs_refit = to_host(xp.any(is_unique[:, :, 0] & determines_plane, axis=0))
        refit_rows = np.flatnonzero(needs_refit)
        if len(refit_rows) > 0:
            refits = refit_without_each_row(self, rows.start + refit_rows, ctx).values
            for position, row in enumerate(refit_rows.tolist()):
                held_out[:, row, ...] = refits[:, position, ...]
        return Estimate(held_out), Estimate(fitted)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        xp = ctx.xp
        eigenvectors, eigenvalues, _ = self.spectrum
        factors = eigenvalues * self.spectrum.invert_eigenvalues(self.strengths)
        squared_norms = xp.vecdot(eigenvectors, eigenvectors, axis=-2)
        radial_traces = xp.sum(factors * squared_norms[:, None, :], axis=2)
        plane_trace = float(xp.sum(self.plane_basis[0, ...] ** 2))
        return (to_host(radial_traces)[0] + plane_trace).round(9)

    def _merge_duplicates(self) -> tuple[Array, Array, Array]:
        """Return `root_weights`, the weighted y `(batch, n, outputs)`, and its noise variances.

        The variances are None, one number or `(batch, n, 1)`.
        """
        ctx = self.ctx
        xp = ctx.xp
        data = self.data
        weights = self.weights[:, :, None]
        row_indices = ctx.arange(weights.shape[1])
        batch_zeros = ctx.zeros((self.first_duplicates.shape[0], 1, 1))
        membership = None
        if not bool(xp.all((self.first_duplicates == row_indices) | (self.weights == 0))):
            membership = float64(self.first_duplicates[:, None, :] == row_indices[:, None])

        def sum_duplicates(values: Array) -> Array:
            return values + batch_zeros if membership is None else membership @ values

        total_weights = sum_duplicates(weights)
        root_weights = xp.sqrt(total_weights[:, :, 0])
        total_weights = xp.where(total_weights > 0, total_weights, 1.0)
        variances = data.variances
        is_constant = isinstance(variances, float) and data.weights is None
        if variances is not None and not is_constant:
            row_variances = data.row_variances(ctx)[:, :, None]
            variances = sum_duplicates(weights * weights * row_variances) / total_weights
        y_sums = sum_duplicates(weights * (data.targets(ctx) - self.plane.offset))
        return root_weights, y_sums / xp.sqrt(total_weights), variances

    def _project_matrix(self, matrix: Array) -> tuple[ProjectedSystem, Array]:
        """Weight and project K, which is overwritten. Return the system, and Q K."""
        if not bool(self.ctx.xp.all(self.root_weights == 1)):
            matrix *= self.root_weights[:, :, None]
            matrix *= self.root_weights[:, None, :]
        plane_products = self.plane_basis @ matrix
        system = ProjectedSystem.from_matrix(
            matrix, self.plane_basis, plane_products, is_used=self.root_weights > 0, ctx=self.ctx
        )
        return system, plane_products

    def _check_outliers(self, system: ProjectedSystem) -> None:
        """Raise if outliers give K rounding errors that exceed the other rows' curvature."""
        if self.ctx.continuous_features or self.ctx.legacy_feature_checks:
            return
        data = self.data
        weakest_strength = self.ctx.xp.min(self.strengths, axis=1, keepdims=True)
        min_curvatures = to_host(_MIN_ROUNDING_MARGIN * system.min_strength - weakest_strength)
        if not (min_curvatures > 0).any():
            return
        weights = None if data.weights is None else to_host(data.weights)
        outliers = Outliers.from_rows(to_host(data.X), weights)
        bulk_radii = outliers.bulk_radii.max(axis=1, keepdims=True)
        curvatures = _MIN_RELATIVE_CURVATURE * (bulk_radii / to_host(self.scale)) ** 2
        has_outliers = outliers.full_radii / MIN_OUTLIER_RATIO > bulk_radii
        has_bulk = outliers.bulk_sizes.max(axis=1, keepdims=True) >= _MIN_BULK_SIZE
        is_harmful = (curvatures < min_curvatures) & has_outliers & has_bulk
        if is_harmful.any():
            member = int(is_harmful.any(axis=1).argmax())
            raise outliers.create_error("ThinPlate", member, is_harmful[member])

    def _evaluate_spline(self, queries: Array, ctx: Context) -> tuple[Array, ...]:
        """Return the values at `queries`, followed by their variance if the noise is given."""
        columns = self.plane.compute_columns(queries)
        psi = (self.plane.transform @ columns).mT
        scaled_queries = float64(queries) / self.scale[..., None]
        radial_values = evaluate_radial_basis(
            compute_squared_distances(scaled_queries, self.scaled_rows), ctx
        )
        radial_values *= self.root_weights[:, None, :]
        # Subtract from each radial function its own least-squares plane.
        radial_values -= psi @ self.plane_products
        radial_part = radial_values @ self.coef
        shape = (*radial_part.shape[:2], len(self.model.penalty), self.data.width)
        values = self.plane.compute_values(columns) + ctx.xp.reshape(radial_part, shape)
        if self.variances is None:
            return (values,)
        return values, self._compute_variance(psi, radial_values)

    def _compute_variance(self, psi: Array, radial_values: Array) -> Array:
        """Return the variance that noise gives the predictions, `(batch, m, settings)`."""
        xp = self.ctx.xp
        eigenvectors = self.spectrum.eigenvectors
        components = radial_values @ eigenvectors
        inverses = self.spectrum.invert_eigenvalues(self.strengths)
        if isinstance(self.variances, float):
            components *= components
            plane_squares = xp.vecdot(psi, psi)[:, :, None]
            return self.variances * (plane_squares + components @ (inverses**2).mT)
        plane_weights = psi @ self.plane_basis
        variances = []
        for setting in range(inverses.shape[1]):
            weights = plane_weights + (components * inverses[:, setting, None, :]) @ eigenvectors.mT
            variances.append((weights * weights) @ self.variances)
        return xp.concat(variances, axis=2)


def _should_use_bordered_system(data: Training, penalty_count: int, ctx: Context) -> bool:
    x_batch, n, p = data.X.shape
    if data.weights is not None or x_batch < data.batch or n <= p:
        return False
    size = n + 1 + p
    if _BYTES_PER_BORDERED_VALUE * penalty_count * size * size > ctx.memory:
        return False
    max_penalty_count = _MAX_BORDERED_GPU_PENALTIES if ctx.on_gpu else 1
    is_faster = size <= _MAX_BORDERED_SIZE and penalty_count <= max_penalty_count
    return should_use(BORDERED_PLAN, is_faster)


def _fit_projected_system(model: ThinPlate, data: Training, ctx: Context) -> ThinPlateFit:
    with report_column_names(model.column_names):
        return ThinPlateFit(model, data, ctx)


def _check_memory(n: int, ctx: Context) -> None:
    """Raise if the n × n matrices exceed the user's budget or the available memory."""
    required_bytes = _BYTES_PER_PAIR * n * n
    description = f"ThinPlate on {n:,} rows"
    # Callers pass half of the budget, but use their own half only after training.
    if "memory_mb" in ctx.chosen and required_bytes > max(_ALWAYS_ALLOWED_BYTES, 2 * ctx.memory):
        raise ValueError(
            f"{description} needs {-(-required_bytes // MB):,} MB for matrices that cannot be cut "
            "into tiles, which is more than its share of the budget; raise memory_mb."
        )
    ctx.require_room(required_bytes, description, "fit a sample of them")
