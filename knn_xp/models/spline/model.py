"""`Spline` and its fit."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import gather
from knn_xp.backend.rounding import has_noise
from knn_xp.backend.scalars import grid, real_number, whole_number
from knn_xp.backend.tiles import tiles
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.spline import SplineKernel
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.fill_codes import report_column_names
from knn_xp.models.features import ModelWithColumnNames, denoise_training
from knn_xp.models.linear.penalties import fit_penalised
from knn_xp.models.linear.projection import (
    Projection,
    ProjectionFit,
    compute_offset,
    estimate_projection_cost,
)
from knn_xp.models.losses import Loss
from knn_xp.models.plan import (
    Footprint,
    Plan,
    Workload,
    choose_tile_size,
    create_default_plan,
    record_fallback,
    record_plan,
    should_use,
)
from knn_xp.models.protocol import Estimate, Fit, refit_without_each_row
from knn_xp.models.spline.basis import NaturalSplineBasis
from knn_xp.models.spline.leave_one_out import LeaveOneOutPredictor
from knn_xp.models.spline.normal_equations import SplineSolution, solve_splines
from knn_xp.models.spline.outliers import check_outliers
from knn_xp.models.spline.pieces import (
    PiecewiseCubics,
    SplineData,
    evaluate_pieces,
    fit_pieces,
    group_bases,
)
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training

NORMAL_EQUATIONS_PLAN = "spline.fit.normal_equations"
LEVERAGE_PLAN = "spline.leave_one_out.leverage"
SWEEPS_PLAN = "spline.leave_one_out.sweeps"

MAX_KNOTS = 2_000
_DEFAULT_DF = 5
_DEFAULT_SMOOTHING_KNOTS = 200
# Below this leverage, dividing by 1 − leverage costs at most four digits.
_MAX_LEVERAGE = 1 - 1e-4
# The kernel refits a batch of small training sets faster than the sweeps go through its members.
_MAX_REFIT_ROWS = 120
_MAX_REFIT_ROWS_PER_MEMBER = 8
# Knots at distinct x make the terms independent, so only rounding can make them collinear. Beside
# an outlier, they differ by far less than `DesignMatrix` tolerates for other bases.
_TOLERANCE_FACTOR = 2e-3


@dataclass(frozen=True)
class Spline(ModelWithColumnNames):
    """A natural cubic spline in one feature: cubic between knots, and linear beyond the data.

    Parameters
    ----------
    df : int or sequence of int, optional
        Without `penalty`: the number of knots of a least-squares spline, by default 5. Each value
        is one setting. The knots are at evenly spaced quantiles of the distinct x, both ends
        included. `df` is also the number of parameters, so 2 gives a line.
        With `penalty`: one number, the largest number of knots, by default 200.
    penalty : float or sequence of float, optional
        Fit a smoothing spline, which minimises Σ w r² + penalty·∫ f''(x)² dx for residuals r and
        sample weights w. Each value is one setting. Each distinct x is a knot, up to `df` of them.

    Examples
    --------
    >>> Spline(df=[2, 3]).predict([0, 1, 2], [0.0, 3.0, 0.0], [1]).round(4)
    array([[1.],
           [3.]])
    >>> Spline(penalty=[1 / 9]).predict([0, 1, 2], [0.0, 3.0, 0.0], [1]).round(4)
    array([[2.]])
    """

    df: Any = None
    penalty: Any = None

    takes_weights: ClassVar[bool] = True
    ignores_origin: ClassVar[bool] = True

    _pickle_kind = "Spline"

    def __post_init__(self) -> None:
        if self.penalty is None:
            df = _DEFAULT_DF if self.df is None else self.df
            object.__setattr__(self, "df", grid("df", df, _check_df))
            return
        penalties = grid("penalty", self.penalty, partial(real_number, positive=True))
        object.__setattr__(self, "penalty", penalties)
        if self.df is not None:
            knot_counts = grid("df", self.df, _check_df)
            if len(knot_counts) > 1:
                raise ValueError("With penalty=, df is the number of knots; give a single df.")
            object.__setattr__(self, "df", knot_counts[0])

    @property
    def parameter(self) -> str:  # type: ignore[override]
        return "df" if self.penalty is None else "penalty"

    @cached_property
    def tags(self) -> ModelTags:
        return replace(super().tags, has_leave_one_out_shortcut=True)

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if p != 1:
            raise ValueError(f"Spline takes one feature, but X has {p}; pass a single column.")

    def is_linear(self, loss: Loss) -> bool:
        return True

    def list_knot_counts(self, n: int) -> list[int]:
        """Return the maximum number of knots of each basis, on `n` rows."""
        counts = self.df if self.penalty is None else [self.df or _DEFAULT_SMOOTHING_KNOTS]
        return [max(2, min(count, n)) for count in counts]

    def train(self, data: Training, ctx: Context) -> "SplineFit":
        sorted_x = _sort_feature(data, ctx)
        if has_noise(sorted_x, ctx):  # With a knot at each noisy value, a spline could jump there.
            data = denoise_training(data, ctx)
            sorted_x = _sort_feature(data, ctx)
        knot_counts = self.list_knot_counts(sorted_x.shape[1])
        bases = NaturalSplineBasis.from_quantiles(sorted_x, knot_counts, ctx)
        with report_column_names(self.column_names):
            check_outliers(data, sorted_x, bases, self.penalty, ctx)
        return SplineFit(self, data, bases, ctx)

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        knot_counts = self.list_knot_counts(n)
        term_count = sum(knot_counts) + max(knot_counts)
        cost = estimate_projection_cost(n, term_count, len(self.values), width)
        return replace(cost, kernel_share=min(1.0, 8 / sum(knot_counts) + 1 / 32))

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        return create_default_plan(self, workload, kernel_names=(registry.SPLINE.name,))


class SplineFit(ProjectionFit):
    """Projections on the dense bases define the splines.

    A CPU kernel fits them as `pieces`, and a GPU as `solutions`, unless that would lose digits. The
    projections in `parts` are then computed only if they are needed.
    """

    model: Spline

    def __init__(
        self, model: Spline, data: Training, bases: list[NaturalSplineBasis], ctx: Context
    ) -> None:
        Fit.__init__(self, model, data)
        self.bases = bases
        self.ctx = ctx
        self.penalties = model.penalty or (0.0,)
        self.pieces = self._fit_pieces(data.row_variances(ctx), with_leverages=False)
        self.solutions = self._solve_normal_equations() if self.pieces is None else None
        if self.pieces is None and self.solutions is None:
            self.parts = self._fit_projections()

    @cached_property
    def parts(self) -> list[Projection]:  # type: ignore[override]
        return self._fit_projections()

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        if self.pieces is not None:
            kernel = self._find_kernel(queries.shape[1], ctx)
            if kernel is not None:
                return Estimate(*evaluate_pieces(self.pieces, queries, kernel))
        if self.solutions is None:
            return super().estimate(queries, ctx)
        first, *others = (solution.estimate(queries, ctx) for solution in self.solutions)
        if not others:
            return first
        return first.combine(lambda *arrays: ctx.xp.concat(arrays, axis=2), *others)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        if self.pieces is not None and self.model.penalty is None:  # One for each distinct knot.
            interval_counts = [np.count_nonzero(basis.interval_lengths[0]) for basis in self.bases]
            return 1.0 + np.array(interval_counts)
        kernel = self._find_leverage_kernel(0, ctx)
        if kernel is None:
            return super().effective_parameters(ctx)
        sums = []
        for rows in tiles(self.data.X.shape[1], choose_tile_size(self.model, self.data, ctx)):
            _, leverages = self._compute_leverages(rows, kernel)
            sums.append(leverages[0].sum(axis=0))
        return np.sum(sums, axis=0).round(9)

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        """Each held-out fit places its own knots, as a refit would."""
        n = self.data.X.shape[1]
        knot_counts = self.model.list_knot_counts(n)
        if max(knot_counts) == 2:  # A line is the same on any knots.
            return super().leave_one_out(rows, ctx)
        # With a knot at every x, a smoothing spline is the optimum among all functions. So the
        # removed row's knot changes nothing, and the formula for fixed knots is exact.
        if self.model.penalty is not None and knot_counts == [n]:
            estimates = self._leave_out_by_leverage(rows, ctx)
            if estimates is not None:
                record_plan(LEVERAGE_PLAN, ctx)
                return estimates
        max_refit_rows = min(_MAX_REFIT_ROWS, self.data.batch * _MAX_REFIT_ROWS_PER_MEMBER)
        if self.pieces is not None and n <= max_refit_rows:
            return Fit.leave_one_out(self, rows, ctx)
        record_plan(SWEEPS_PLAN, ctx)
        return self._leave_out_by_sweeps(rows, ctx), self.estimate(self.data.X[:, rows, :], ctx)

    def _leave_out_by_leverage(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate] | None:
        """Return `leave_one_out` on fixed knots; None without the kernel or at a high leverage."""
        kernel = self._find_leverage_kernel(self.data.X.shape[1], ctx)
        if kernel is None:
            return None
        fitted, leverages = self._compute_leverages(rows, kernel)
        if not leverages.max() < _MAX_LEVERAGE:
            return None
        y = self.data.targets(ctx)[:, rows, None, :]
        return Estimate(y - (y - fitted) / (1 - leverages[..., None])), Estimate(fitted)

    def _leave_out_by_sweeps(self, rows: slice, ctx: Context) -> Estimate:
        with np.errstate(all="ignore"):  # Whatever is not finite is refitted.
            held_out = np.stack([member.predict_rows(rows) for member in self._member_predictors])
        refit_rows = np.flatnonzero(~np.isfinite(held_out).all(axis=(0, 2, 3)))
        if len(refit_rows) > 0:
            refits = refit_without_each_row(self, rows.start + refit_rows, ctx)
            held_out[:, refit_rows] = to_host(refits.values)
        return Estimate(ctx.asarray(held_out))

    @cached_property
    def _member_predictors(self) -> list[LeaveOneOutPredictor]:
        knot_counts = self.model.list_knot_counts(self.data.X.shape[1])
        return [
            LeaveOneOutPredictor(
                self.data.members(slice(member, member + 1)), knot_counts, self.penalties, self.ctx
            )
            for member in range(self.data.batch)
        ]

    def _solve_normal_equations(self) -> list[SplineSolution] | None:
        ctx = self.ctx
        if self.data.weights is not None or not should_use(NORMAL_EQUATIONS_PLAN, ctx.on_gpu):
            return None
        solutions = solve_splines(self.data, self.bases, self.model.penalty, ctx)
        (record_fallback if solutions is None else record_plan)(NORMAL_EQUATIONS_PLAN, ctx)
        return solutions

    def _fit_projections(self) -> list[Projection]:
        data = self.data
        ctx = self.ctx
        designs = [
            DesignMatrix(basis, data.X, data.weights, data.width + 2 * basis.size, ctx)
            for basis in self.bases
        ]
        for design in designs:
            design.tolerance = _TOLERANCE_FACTOR * design.tolerance
        if self.model.penalty is not None:
            strengths = dict(enumerate(self.model.penalty))
            return fit_penalised(data, designs[0], self.bases[0].compute_roughness_root, strengths)
        y = data.targets(ctx)
        offset = compute_offset(data, y, ctx)
        parts = []
        for setting, design in enumerate(designs):
            transform, _, _, coordinates = design.factorise(y, offset)
            part = Projection(
                settings=[setting],
                design=design,
                variances=data.variances,
                offset=offset,
                transform=transform,
                coordinates=coordinates,
                factors=ctx.zeros((1, 1, design.basis.size)) + 1,
            )
            parts.append(part)
        return parts

    def _find_kernel(self, row_count: int, ctx: Context) -> SplineKernel | None:
        """Return the kernel, if it is worth loading for `row_count` rows of each member."""
        cost = self.model.footprint(self.data.X.shape[1], 1, self.data.width)
        seconds = self.data.batch * row_count * cost.seconds_per_query
        return kernels.find_kernel(registry.SPLINE, ctx, seconds_saved=seconds)

    def _fit_pieces(
        self, variances: Array, *, with_leverages: bool
    ) -> list[PiecewiseCubics] | None:
        data = self.data
        kernel = self._find_kernel(data.X.shape[1], self.ctx)
        if kernel is None:
            return None
        y = data.targets(self.ctx)
        offset = compute_offset(data, y, self.ctx)
        spline_data = SplineData(data.X, y, offset, data.weights, variances)
        splines = [
            fit_pieces(bases, spline_data, self.penalties, kernel, with_leverages=with_leverages)
            for bases in group_bases(self.bases)
        ]
        if any(spline is None for spline in splines):
            return None
        return cast(list[PiecewiseCubics], splines)

    @cached_property
    def _leverage_pieces(self) -> list[PiecewiseCubics] | None:
        return self._fit_pieces(variances=None, with_leverages=True)

    def _find_leverage_kernel(self, row_count: int, ctx: Context) -> SplineKernel | None:
        """Return the kernel for `_compute_leverages`, or None if it cannot give them."""
        if self.pieces is None or self._leverage_pieces is None:
            return None
        return self._find_kernel(row_count, ctx)

    def _compute_leverages(self, rows: slice, kernel: SplineKernel) -> tuple[Array, Array]:
        """Return the fitted values at these training `rows`, and their leverages."""
        splines = cast(list[PiecewiseCubics], self._leverage_pieces)
        fitted, leverages = evaluate_pieces(splines, self.data.X[:, rows], kernel)
        weights = self.data.weights
        if weights is None:
            return fitted, leverages
        relative_weights = weights[:, rows] / weights.max(axis=1, keepdims=True)
        return fitted, leverages * relative_weights[..., None]


def _sort_feature(data: Training, ctx: Context) -> Array:
    """Return the sorted x `(batch, n)`. Rows of weight zero take the x of the heaviest row."""
    xp = ctx.xp
    x = data.X[:, :, 0]
    if data.weights is not None:
        heaviest_rows = xp.argmax(data.weights, axis=1)[:, None]
        x = xp.where(data.weights > 0, x, gather(x, heaviest_rows))
    return xp.sort(x, axis=1, stable=False)


def _check_df(name: str, value: Any) -> int:
    df = whole_number(name, value, 2)
    if df > MAX_KNOTS:
        raise ValueError(f"{name}={df} exceeds the limit; use {name} <= {MAX_KNOTS:,}.")
    return df
