"""`Partition` and its fit."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.backend.rounding import may_have_noise, remove_noise
from knn_xp.backend.scalars import grid, whole_number
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.partition import PartitionKernel, PartitionRequest
from knn_xp.linalg.rows import compute_extent
from knn_xp.models.base import BuiltinModel
from knn_xp.models.features import denoise_training
from knn_xp.models.losses import Loss
from knn_xp.models.partition.cells import (
    EDGE_TOLERANCE,
    CellSums,
    compute_spans,
    scale_to_unit_range,
    sum_cells,
)
from knn_xp.models.partition.extreme_rows import sum_cells_without_extreme_rows
from knn_xp.models.plan import Footprint, Plan, Workload, create_placeholder, record_plan
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.smoother_plans import select_kernel_plan
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training

STUDY_SUMS_PLAN = "partition.study_sums.kernel"
LEAVE_ONE_OUT_PLAN = "partition.leave_one_out.downdate"

MAX_BINS = 10**6
# The time of portable code for each row or query, feature and setting.
_SECONDS_PER_VALUE = 8e-9
_NOISE_SAMPLE_ROWS = 1024


@dataclass(frozen=True)
class Partition(BuiltinModel):
    """The mean of y in the query's cell, with each feature cut into equal intervals.

    An interval includes its left end, and the outer two are unbounded. An empty cell predicts the
    mean of all rows. Only occupied cells are stored, so there may be any number of features.

    Parameters
    ----------
    bins : int or sequence of int, default 5
        The number of intervals for each feature. Each value is one setting.
    limits : (low, high), optional
        The range to divide, for every feature. By default each feature's training range.

    Examples
    --------
    >>> Partition(bins=[1, 2]).predict([0, 1, 3, 4], [1.0, 3.0, 5.0, 7.0], [0.5, 9])
    array([[4., 4.],
           [2., 6.]])
    """

    bins: Any = 5
    _: KW_ONLY
    limits: tuple[float, float] | None = None

    parameter: ClassVar[str] = "bins"

    _pickle_kind = "Partition"

    def __post_init__(self) -> None:
        object.__setattr__(self, "bins", grid("bins", self.bins, partial(whole_number, least=1)))
        if max(self.bins) > MAX_BINS:
            raise ValueError(f"bins={max(self.bins)} exceeds the limit; use bins <= {MAX_BINS:,}.")
        if self.limits is not None:
            limits = grid("limits", self.limits, lambda _, limit: float(limit))
            if not (len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf):
                raise ValueError(f"limits={self.limits!r} must be finite (low, high), low < high.")
            object.__setattr__(self, "limits", limits)

    @cached_property
    def tags(self) -> ModelTags:
        return replace(super().tags, has_leave_one_out_shortcut=True)

    @property
    def ignores_origin(self) -> bool:  # type: ignore[override]
        return self.limits is None

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if others and n < 2:
            raise ValueError("Leaving out the only row leaves none; give at least 2 rows.")

    def is_linear(self, loss: Loss) -> bool:
        return True

    def train(self, data: Training, ctx: Context) -> "PartitionFit":
        if _should_search_for_noise(data.X, ctx):
            data = denoise_training(data, ctx)
        return PartitionFit(self, data, ctx)

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        setting_count = len(self.bins)
        seconds_per_row = _SECONDS_PER_VALUE * (p + 2) * setting_count
        return Footprint(
            fixed=8 * n * (setting_count + 4) * (p + width + 2),
            per_query=32 * setting_count * (width + 2) + 32 * p,
            fixed_seconds=seconds_per_row * n,
            seconds_per_query=seconds_per_row,
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        def find_kernel() -> PartitionKernel | None:
            request = self._create_placeholder_request(workload)
            return _find_kernel(request, ctx, has_cell_sums=False)

        return select_kernel_plan(
            self,
            workload,
            name=STUDY_SUMS_PLAN,
            kernel_name=registry.PARTITION.name,
            find_kernel=find_kernel,
            run_kernel=lambda request, kernel, ctx: kernel.compute_means(request, ctx),
            # Each replicate may be its own group, with three sums.
            bytes_per_query=24 * len(self.bins),
        )

    def _create_placeholder_request(self, workload: Workload) -> PartitionRequest:
        """Return a request with the shapes of `workload`, and no data."""
        has_variances = workload.data.variances is not None
        return PartitionRequest(
            X=create_placeholder(workload.x_batch, workload.n, workload.p),
            y=create_placeholder(workload.batch, workload.n, 1),
            variances=create_placeholder(1, workload.n) if has_variances else None,
            lower_bounds=create_placeholder(workload.x_batch, workload.p),
            spans=create_placeholder(workload.x_batch, workload.p),
            points=create_placeholder(1, workload.query_count, workload.p),
            centre=None,
            bins=self.bins,
            edge_tolerance=EDGE_TOLERANCE,
            group_count=workload.batch,
        )


class PartitionFit(Fit):
    """The bounds of the grid. A kernel and portable code each sum the rows on their first use.

    Portable code sums these *channels*: 1, each target and, if it is given, the noise variance.
    """

    model: Partition

    def __init__(self, model: Partition, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        # Both are `(batch | 1, 1, p)`.
        self._lower_bounds: Array
        self._spans: Array
        if model.limits is None:
            minima, maxima, _ = compute_extent(data.X, None, ctx)
            self._lower_bounds = minima[:, None, :]
            self._spans = compute_spans(self._lower_bounds, maxima[:, None, :], ctx)
        else:
            lower_bound, upper_bound = model.limits
            zeros = ctx.zeros((1, 1, data.X.shape[2]))
            self._lower_bounds = zeros + lower_bound
            self._spans = zeros + (upper_bound - lower_bound)
        self._base_request: PartitionRequest | None = None
        self._kernel_tables: Array = None
        self._row_channels: Array = None
        self._channel_totals: Array = None
        self._cell_sums: list[CellSums] | None = None
        self._extreme_row_estimates: tuple[Array, Estimate] | None = None

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        request = self.create_request(queries, ctx)
        kernel = self._find_kernel(request, ctx)
        if kernel is not None:
            return self._estimate_with_kernel(request, kernel, ctx)
        means = self._lookup_cells(
            queries, lambda sums: self._divide_sums(sums, self._channel_totals, ctx), ctx
        )
        return self._create_estimate(means)

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        record_plan(LEAVE_ONE_OUT_PLAN, ctx)
        request = self._create_held_out_request(rows, ctx)._replace(with_fitted_means=True)
        kernel = self._find_kernel(request, ctx)
        if kernel is None:
            sums = self._lookup_sums(request.points, ctx)
            held_out = self._compute_held_out_means(sums, rows, ctx)
            fitted = self._compute_means(sums, self._channel_totals, ctx)
        else:
            both = self._estimate_with_kernel(request, kernel, ctx)
            setting_count = len(self.model.bins)
            held_out = both.combine(lambda array: array[:, :, :setting_count])
            fitted = both.combine(lambda array: array[:, :, setting_count:])
        return self._correct_extreme_rows(held_out, rows, ctx), fitted

    def compute_leave_one_out_losses(self, rows: slice, ctx: Context) -> Array:
        record_plan(LEAVE_ONE_OUT_PLAN, ctx)
        request = self._create_held_out_request(rows, ctx)
        kernel = self._find_kernel(request, ctx)
        if kernel is None:
            held_out = self._compute_held_out_means(
                self._lookup_sums(request.points, ctx), rows, ctx
            )
        else:
            held_out = self._estimate_with_kernel(request, kernel, ctx)
        held_out = self._correct_extreme_rows(held_out, rows, ctx)
        return held_out.compute_losses(self.data, self.data.y[:, rows, :], ctx)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        """Return the number of occupied cells."""
        if self.data.batch > 1:
            return self.model.train(self.data.members(slice(0, 1)), ctx).effective_parameters(ctx)
        request = self.create_request(self.data.X[:, :0, :], ctx)
        kernel = self._find_kernel(request, ctx)
        if kernel is not None:
            return kernel.count_occupied_cells(self._attach_tables(request, kernel, ctx), ctx)
        return np.concat([sums.count_occupied_cells() for sums in self._get_cell_sums(ctx)])

    def create_request(self, queries: Array, ctx: Context) -> PartitionRequest:
        """Return a kernel's request for estimates at `queries` `(batch | 1, m, p)`."""
        data = self.data
        if self._base_request is None:
            self._base_request = PartitionRequest(
                X=data.X,
                y=data.targets(ctx),
                variances=data.row_variances(ctx),
                lower_bounds=self._lower_bounds[:, 0, :],
                spans=self._spans[:, 0, :],
                points=None,
                centre=None,
                bins=self.model.bins,
                edge_tolerance=EDGE_TOLERANCE,
                group_count=1,
            )
        group_count = max(data.batch, queries.shape[0])
        return self._base_request._replace(points=queries, group_count=group_count)

    def _create_held_out_request(self, rows: slice, ctx: Context) -> PartitionRequest:
        request = self.create_request(self.data.X[:, rows, :], ctx)
        return request._replace(first_left_out_row=rows.start)

    # The compiled path.

    def _find_kernel(self, request: PartitionRequest, ctx: Context) -> PartitionKernel | None:
        return _find_kernel(request, ctx, has_cell_sums=self._cell_sums is not None)

    def _estimate_with_kernel(
        self, request: PartitionRequest, kernel: PartitionKernel, ctx: Context
    ) -> Estimate:
        channels = kernel.compute_means(self._attach_tables(request, kernel, ctx), ctx)
        variance = None if request.variances is None else channels[:, -1]
        return Estimate(channels[:, : self.data.width].transpose(0, 2, 3, 1), variance)

    def _attach_tables(
        self, request: PartitionRequest, kernel: PartitionKernel, ctx: Context
    ) -> PartitionRequest:
        """Add the cell sums of a single training set, so that its rows are read only once."""
        if self._kernel_tables is None and self.data.batch == 1:
            has_one_noise_level = request.variances is None or len(request.variances) == 1
            if has_one_noise_level:
                self._kernel_tables = kernel.build_tables(request, ctx)
        return request._replace(tables=self._kernel_tables)

    # The portable path.

    def _get_row_channels(self, ctx: Context) -> Array:
        """Return the channels `(batch, n, channels)`, and set `_channel_totals` to their sums."""
        if self._row_channels is not None:
            return self._row_channels
        xp = ctx.xp
        data = self.data
        variances = data.row_variances(ctx)
        channel_count = 1 + data.width + (0 if variances is None else 1)
        channels = ctx.empty((channel_count, data.batch, data.X.shape[1]))
        channels[0, ...] = 1.0
        channels[1 : 1 + data.width, ...] = xp.permute_dims(data.targets(ctx), (2, 0, 1))
        if variances is not None:
            channels[-1, ...] = variances
        channels = xp.permute_dims(channels, (1, 2, 0))
        # The totals come first, since another thread may read them once the channels are set.
        self._channel_totals = xp.sum(channels, axis=1, keepdims=True)
        self._row_channels = channels
        return channels

    def _get_cell_sums(self, ctx: Context) -> list[CellSums]:
        if self._cell_sums is None:
            scaled_rows = scale_to_unit_range(self.data.X, self._lower_bounds, self._spans, ctx)
            channels = self._get_row_channels(ctx)
            self._cell_sums = sum_cells(scaled_rows, channels, self.model.bins, ctx)
        return self._cell_sums

    def _lookup_sums(self, queries: Array, ctx: Context) -> Array:
        """Return the sums `(batch, m, settings, channels)` in the cells of `queries`."""
        return self._lookup_cells(queries, lambda sums: sums, ctx)

    def _lookup_cells(
        self, queries: Array, transform: Callable[[Array], Array], ctx: Context
    ) -> Array:
        """Return `CellSums.lookup_cells` for all settings."""
        scaled_queries = scale_to_unit_range(queries, self._lower_bounds, self._spans, ctx)
        parts = [
            cells.lookup_cells(scaled_queries, transform, ctx) for cells in self._get_cell_sums(ctx)
        ]
        return parts[0] if len(parts) == 1 else ctx.xp.concat(parts, axis=2)

    def _divide_sums(self, sums: Array, totals: Array, ctx: Context) -> Array:
        """Return the mean of each target, and then any variance of those means.

        `sums` is `(batch, m, settings, channels)`. Empty cells use `totals`, which has no settings.
        """
        sums = ctx.xp.where(sums[..., :1] > 0, sums, totals[:, :, None, :])
        means = sums[..., 1:] / sums[..., :1]
        if self.data.variances is not None:
            means[..., -1] /= sums[..., 0]
        return means

    def _create_estimate(self, means: Array) -> Estimate:
        variance = None if self.data.variances is None else means[..., -1]
        return Estimate(means[..., : self.data.width], variance)

    def _compute_means(self, sums: Array, totals: Array, ctx: Context) -> Estimate:
        return self._create_estimate(self._divide_sums(sums, totals, ctx))

    def _compute_held_out_means(self, sums: Array, rows: slice, ctx: Context) -> Estimate:
        """Return the means at training `rows` after subtracting each from its cell's `sums`."""
        channels = self._get_row_channels(ctx)[:, rows, :]
        return self._compute_means(
            sums - channels[:, :, None, :], self._channel_totals - channels, ctx
        )

    # Rows whose removal moves the grid, on either path.

    def _correct_extreme_rows(self, held_out: Estimate, rows: slice, ctx: Context) -> Estimate:
        """Return `held_out` with the moved grid's estimate at each feature's extreme rows."""
        if self.model.limits is not None:
            return held_out
        xp = ctx.xp
        if self._extreme_row_estimates is None:
            self._extreme_row_estimates = self._estimate_extreme_rows(ctx)
        extreme_rows, corrected = self._extreme_row_estimates
        is_match = ctx.arange(rows.start, rows.stop)[:, None] == extreme_rows[:, None, :]
        positions = xp.argmax(xp.astype(is_match, xp.int8), axis=2)
        is_extreme = xp.any(is_match, axis=2)[..., None]
        values = xp.where(
            is_extreme[..., None], gather(corrected.values, positions), held_out.values
        )
        if held_out.variance is None:
            return Estimate(values)
        variance = xp.where(is_extreme, gather(corrected.variance, positions), held_out.variance)
        return Estimate(values, variance)

    def _estimate_extreme_rows(self, ctx: Context) -> tuple[Array, Estimate]:
        """Return the extreme rows `(batch | 1, 2p)`, and the estimate at each without it."""
        channels = self._get_row_channels(ctx)
        extreme_rows, sums = sum_cells_without_extreme_rows(
            self.data.X,
            channels,
            self.model.bins,
            lower_bounds=self._lower_bounds,
            spans=self._spans,
            ctx=ctx,
        )
        totals = self._channel_totals - gather(channels, extreme_rows)
        return extreme_rows, self._compute_means(sums, totals, ctx)


def _find_kernel(
    request: PartitionRequest, ctx: Context, *, has_cell_sums: bool
) -> PartitionKernel | None:
    """Return the kernel for `request`, or None. With `has_cell_sums` it would save only lookups."""
    _, n, p = request.X.shape
    m = request.points.shape[1]
    row_count = request.group_count * (m if has_cell_sums else n + m)
    seconds = _SECONDS_PER_VALUE * row_count * (p + 2) * len(request.bins)
    kernel = kernels.find_kernel(registry.PARTITION, ctx, seconds_saved=seconds)
    if kernel is None or not kernel.supports_request(request, ctx):
        return None
    return kernel


def _should_search_for_noise(X: Array, ctx: Context) -> bool:
    """Return False if a sample shows no rounding noise; a full search outlasts a large fit.

    Noise changes the cells if it is a column's whole range, or spreads a level across an edge.
    """
    stride = X.shape[1] // _NOISE_SAMPLE_ROWS
    if stride < 2 or not may_have_noise(X, ctx):
        return True
    sample = X[:, ::stride, :]
    is_constant = ctx.xp.all(sample == sample[:, :1, :], axis=1)
    return bool(ctx.xp.any(is_constant)) or remove_noise(sample, ctx) is not None
