"""`NadarayaWatson`, `LocalLinear` and `LocalPolynomial`, and the fit that they share."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.rounding import remove_noise
from knn_xp.backend.scalars import grid, one_of, real_number, whole_number
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.local_polynomial import LocalPolynomialKernel, LocalPolynomialRequest
from knn_xp.models.base import BuiltinModel
from knn_xp.models.local_polynomial.sums import (
    compute_window_sums,
    count_columns,
    estimate_point_bytes,
    estimate_point_seconds,
    find_local_kernel,
    run_request,
)
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint, Plan, Workload, create_placeholder, record_plan
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.smoother_plans import select_kernel_plan
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training
from knn_xp.models.weighting import KERNELS

STUDY_SUMS_PLAN = "local_polynomial.study_sums.kernel"
LEVERAGE_PLAN = "local_polynomial.leave_one_out.leverage"
MASKED_ROW_PLAN = "local_polynomial.leave_one_out.masked_row"

# Above this degree, powers on one side of a query are too nearly collinear to separate.
MAX_DEGREE = 6
MAX_TERMS = 1_000
# The trace needs a weight for every pair of rows. Above this many pairs it is estimated from a
# sample, of at least `_MIN_TRACE_ROWS` rows.
_MAX_TRACE_PAIRS = 2**26
_MIN_TRACE_ROWS = 256
# With at most this many targets, the trace's fitted values are cached for leave-one-out.
_MAX_CACHED_TARGETS = 8
# Above this leverage, dividing by 1 − leverage would lose more than two digits.
_MAX_LEVERAGE = 0.99


@dataclass(frozen=True)
class KernelSmoother(BuiltinModel):
    """Weights each row by `kernel` of its Euclidean distance from the query over `bandwidth`."""

    bandwidth: Any = 1.0
    _: KW_ONLY
    kernel: str = "gaussian"

    parameter: ClassVar[str] = "bandwidth"
    takes_weights: ClassVar[bool] = True
    ignores_origin: ClassVar[bool] = True
    degree: ClassVar[int]

    def __post_init__(self) -> None:
        bandwidths = grid("bandwidth", self.bandwidth, partial(real_number, positive=True))
        object.__setattr__(self, "bandwidth", bandwidths)
        one_of("kernel", self.kernel, KERNELS)

    @cached_property
    def tags(self) -> ModelTags:
        return replace(super().tags, has_leave_one_out_shortcut=True)

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if others and n < 2:
            raise ValueError("Leaving out the only row leaves none; give at least 2 rows.")

    def is_linear(self, loss: Loss) -> bool:
        return True

    def train(self, data: Training, ctx: Context) -> "LocalPolynomialFit":
        return LocalPolynomialFit(self, data, ctx)

    def select_settings(self, settings: list[int]) -> Self:
        return self._replace(bandwidth=tuple(self.bandwidth[setting] for setting in settings))

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        setting_count = len(self.bandwidth)
        return Footprint(
            fixed=estimate_point_bytes(n, p, self.degree) + 8 * n * width + 128 * setting_count,
            per_query=32 * setting_count * (width + 1),
            seconds_per_query=estimate_point_seconds(n, p, self.degree, setting_count),
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        return select_kernel_plan(
            self,
            workload,
            name=STUDY_SUMS_PLAN,
            kernel_name=registry.LOCAL_POLYNOMIAL.name,
            find_kernel=lambda: find_local_kernel(self._create_placeholder_request(workload), ctx),
            run_kernel=_compute_study_sums,
            # Each replicate may be its own group, with three sums and a copy of them.
            bytes_per_query=48 * len(self.bandwidth),
        )

    def _create_placeholder_request(self, workload: Workload) -> LocalPolynomialRequest:
        """Return a request with the shapes of `workload`, and no data."""
        row_values = create_placeholder(1, workload.n)
        return LocalPolynomialRequest(
            X=create_placeholder(workload.x_batch, workload.n, workload.p),
            y=create_placeholder(workload.batch, workload.n, 1),
            weights=None if workload.data.weights is None else row_values,
            variances=None if workload.data.variances is None else row_values,
            points=create_placeholder(1, workload.query_count, workload.p),
            point_rows=None,
            centre=None,
            bandwidths=self.bandwidth,
            weight_function=self.kernel,
            degree=self.degree,
            group_count=workload.batch,
        )


def _compute_study_sums(
    request: LocalPolynomialRequest, kernel: LocalPolynomialKernel, ctx: Context
) -> Array:
    return ctx.xp.moveaxis(compute_window_sums(request, kernel, ctx), 3, 1)


@dataclass(frozen=True)
class NadarayaWatson(KernelSmoother):
    """The kernel-weighted mean of y: Σ K(d / bandwidth)·y / Σ K(d / bandwidth).

    Here d is each training row's Euclidean distance from the query. If all the weights are 0, the
    prediction is the mean over the nearest rows.

    Parameters
    ----------
    bandwidth : float or sequence of float, default 1.0
        The width of the kernel, in the units of `X`. Each value is one setting.
    kernel : "gaussian", "epanechnikov", "tricube" or "triangular", default "gaussian"
        The function K. For "gaussian", the bandwidth is its standard deviation. The others are 0
        beyond a distance of one bandwidth.

    Examples
    --------
    >>> NadarayaWatson(bandwidth=[1, 1000]).predict([50, 60, 70], [1.0, 2.0, 3.0], [0]).round(2)
    array([[1.],
           [2.]])
    """

    degree: ClassVar[int] = 0

    _pickle_kind = "NadarayaWatson"


@dataclass(frozen=True)
class LocalLinear(KernelSmoother):
    """A line or plane fitted around each query, with the weights of `NadarayaWatson`.

    The slope is 0 in any direction in which the weighted rows do not vary. So if only one row has
    any weight, the prediction is that row's y.

    Parameters
    ----------
    bandwidth : float or sequence of float, default 1.0
        The width of the kernel, in the units of `X`. Each value is one setting.
    kernel : "gaussian", "epanechnikov", "tricube" or "triangular", default "gaussian"
        The function K. For "gaussian", the bandwidth is its standard deviation. The others are 0
        beyond a distance of one bandwidth.

    Examples
    --------
    >>> LocalLinear(bandwidth=1).predict([0, 1, 2], [0.0, 2.0, 4.0], [3]).round(4)
    array([[6.]])
    """

    degree: ClassVar[int] = 1

    _pickle_kind = "LocalLinear"


@dataclass(frozen=True)
class LocalPolynomial(KernelSmoother):
    """A polynomial fitted around each query, with the weights of `NadarayaWatson`.

    The prediction at x is g(x), for the g that minimises Σ K(‖xᵢ − x‖ / bandwidth)·(yᵢ − g(xᵢ))².
    If the weighted rows do not determine g, the terms of highest degree are dropped first, so two
    rows give the line through them.

    Parameters
    ----------
    bandwidth : float or sequence of float, default 1.0
        The width of the kernel, in the units of `X`. Each value is one setting.
    degree : int, default 2
        The total degree, from 0 to 6. Degree 0 is `NadarayaWatson` and degree 1 is `LocalLinear`.
    kernel : "gaussian", "epanechnikov", "tricube" or "triangular", default "gaussian"
        The function K. For "gaussian", the bandwidth is its standard deviation. The others are 0
        beyond a distance of one bandwidth.

    Examples
    --------
    >>> LocalPolynomial(bandwidth=1, degree=2).predict([0, 1, 2], [0.0, 1.0, 4.0], [3]).round(4)
    array([[9.]])
    """

    degree: int = 2  # type: ignore[misc]

    _pickle_kind = "LocalPolynomial"

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.degree):
            raise ValueError(
                f"degree={self.degree!r} must be one number, since the grid is of bandwidths; "
                "use a LocalPolynomial for each degree."
            )
        object.__setattr__(self, "degree", whole_number("degree", self.degree, 0))
        if self.degree > MAX_DEGREE:
            raise ValueError(f"degree={self.degree} exceeds the limit; use degree <= {MAX_DEGREE}.")

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        super().check(n, p, loss, others=others)
        term_count = count_columns(p, self.degree) + 1
        if self.degree > 1 and term_count > MAX_TERMS:
            raise ValueError(
                f"degree={self.degree} in {p} features gives {term_count:,} monomials, and the "
                f"limit of a local fit is {MAX_TERMS:,}; use a lower degree or fewer features."
            )


class LocalPolynomialFit(Fit):
    """Stores the rows. All fitting is done around the queries."""

    model: KernelSmoother

    def __init__(self, model: KernelSmoother, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        self.y = data.targets(ctx)
        self.variances = data.row_variances(ctx)
        # The rows without rounding noise. As queries they keep it, as they would in a refit.
        denoised = remove_noise(data.X, ctx)
        self.X = denoised.X if denoised else data.X
        # Every row's fitted values and leverage, once `effective_parameters` has computed them.
        self._fitted_and_leverage: Array = None

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        return self._compute_estimate(self.create_request(queries, ctx), ctx)

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        """Leaving a row out divides its residual by 1 − leverage."""
        xp = ctx.xp
        request = self._create_held_out_request(ctx.arange(rows.start, rows.stop), ctx)
        if self.variances is not None:  # Leverages do not give the held-out variances.
            record_plan(MASKED_ROW_PLAN, ctx)
            estimate = self._compute_estimate(request, ctx)
            return estimate, self._compute_estimate(request._replace(point_rows=None), ctx)

        record_plan(LEVERAGE_PLAN, ctx)
        if self._fitted_and_leverage is None:
            channels = run_request(request._replace(with_leverage=True), ctx)
        else:
            channels = self._fitted_and_leverage[:, rows, ...]
        fitted = channels[..., :-1]
        leverage = channels[..., -1:]
        y = self.y[:, rows, None, :]
        is_inaccurate = leverage > _MAX_LEVERAGE
        held_out = fitted + (fitted - y) * (leverage / xp.where(is_inaccurate, 1.0, 1 - leverage))
        needs_refit = to_host(xp.any(is_inaccurate, axis=(0, 3)))
        if needs_refit.any():
            refits = self._refit_windows(rows.start, needs_refit, ctx)
            held_out = xp.where(is_inaccurate, refits, held_out)
        return Estimate(held_out), Estimate(fitted)

    def compute_leave_one_out_losses(self, rows: slice, ctx: Context) -> Array:
        record_plan(MASKED_ROW_PLAN, ctx)
        request = self._create_held_out_request(ctx.arange(rows.start, rows.stop), ctx)
        held_out = self._compute_estimate(request, ctx)
        return held_out.compute_losses(self.data, self.data.y[:, rows, :], ctx)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        n = self.data.X.shape[1]
        stride = max(1, n // max(_MAX_TRACE_PAIRS // n, _MIN_TRACE_ROWS))
        request = self._create_held_out_request(ctx.arange(0, n, stride), ctx)
        request = request.select_tile(groups=slice(0, 1), points=slice(None))
        covers_all_rows = stride == 1 and self.data.batch == 1
        should_cache = covers_all_rows and request.target_count <= _MAX_CACHED_TARGETS
        y = request.y if should_cache else request.y[:, :, :1]
        channels = run_request(request._replace(y=y, variances=None, with_leverage=True), ctx)
        self._fitted_and_leverage = channels if should_cache else None
        return n * to_host(ctx.xp.mean(channels[0, :, :, -1], axis=0))

    def create_request(self, queries: Array, ctx: Context) -> LocalPolynomialRequest:
        """Return the request for estimates at `queries` `(batch | 1, m, p)`."""
        weights = self.data.weights
        if weights is not None:
            weights = weights / ctx.xp.max(weights, axis=1, keepdims=True)
        return LocalPolynomialRequest(
            X=self.X,
            y=self.y,
            weights=weights,
            variances=self.variances,
            points=queries,
            point_rows=None,
            centre=None,
            bandwidths=self.model.bandwidth,
            weight_function=self.model.kernel,
            degree=self.model.degree,
            group_count=max(self.data.batch, queries.shape[0]),
        )

    def _create_held_out_request(self, row_indices: Array, ctx: Context) -> LocalPolynomialRequest:
        """Return the request for estimates at these training rows, each without itself."""
        queries = ctx.xp.take(self.data.X, row_indices, axis=1)
        return self.create_request(queries, ctx)._replace(point_rows=row_indices[None, :])

    def _refit_windows(self, first_row: int, needs_refit: np.ndarray, ctx: Context) -> Array:
        """Return held-out values `(batch, rows, settings, outputs)`, from `first_row` on.

        They are valid only where the mask `needs_refit` `(rows, settings)` is True.
        """
        rows = np.flatnonzero(needs_refit.any(axis=1))
        settings = np.flatnonzero(needs_refit.any(axis=0))
        request = self._create_held_out_request(ctx.asarray(first_row + rows), ctx)
        bandwidths = tuple(request.bandwidths[setting] for setting in settings)
        values = self._compute_estimate(request._replace(bandwidths=bandwidths), ctx).values
        # Expand to the mask's shape. Entries that were not computed repeat an adjacent one.
        row_count, setting_count = needs_refit.shape
        row_positions = np.searchsorted(rows[:-1], np.arange(row_count))
        values = ctx.xp.take(values, ctx.asarray(row_positions), axis=1)
        setting_positions = np.searchsorted(settings[:-1], np.arange(setting_count))
        return ctx.xp.take(values, ctx.asarray(setting_positions), axis=2)

    def _compute_estimate(self, request: LocalPolynomialRequest, ctx: Context) -> Estimate:
        xp = ctx.xp
        batch, n, output_count = self.y.shape
        # Members that differ only in y have the same weights, so they become targets of one fit.
        shares_weights = batch > 1 and all(
            array is None or array.shape[0] == 1
            for array in (request.X, request.weights, request.variances, request.points)
        )
        if shares_weights:
            targets = xp.reshape(xp.moveaxis(self.y, 0, 1), (1, n, -1))
            request = request._replace(y=targets, group_count=1)
        channels = run_request(request, ctx)
        values = channels[..., : request.target_count]
        if shares_weights:
            values = xp.reshape(values, (*channels.shape[1:3], batch, output_count))
            values = xp.moveaxis(values, 2, 0)
        return Estimate(values, None if self.variances is None else channels[..., -1])
