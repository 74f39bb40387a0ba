"""Least squares with a penalty on the norm of the coefficients."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.scalars import grid, real_number
from knn_xp.backend.tiles import fill_tiles
from knn_xp.kernels.contracts.polynomial import CpuPolynomialKernel
from knn_xp.linalg.compiled import create_penalised_design
from knn_xp.linalg.conditioning import factorise_stably, has_hidden_steps
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.fill_codes import report_column_names
from knn_xp.linalg.graded import GradedBasis, has_raw_cancellation
from knn_xp.linalg.minimum_norm import compute_row_space
from knn_xp.linalg.plane import Plane, fit_ridge_plane
from knn_xp.linalg.polynomials import PolynomialBasis, check_degree, count_terms, is_wide
from knn_xp.models.features import ModelWithColumnNames
from knn_xp.models.fixed_basis import Terms, list_basis_terms
from knn_xp.models.linear.fit import PolynomialFit
from knn_xp.models.linear.nested import fit_nested
from knn_xp.models.linear.normal_equations.plans import select_linear_plan
from knn_xp.models.linear.normal_equations.rows import LinearSettings
from knn_xp.models.linear.penalties import fit_penalised
from knn_xp.models.linear.polynomial import (
    estimate_polynomial_cost,
    find_study_kernel,
    list_kernel_names,
)
from knn_xp.models.linear.projection import Projection, ProjectionFit
from knn_xp.models.linear.standardised import StandardisedFit
from knn_xp.models.linear.study_sums import SettingIndex, add_group_axis, compute_study_sums
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint, Plan, Workload, create_default_plan, should_use
from knn_xp.models.protocol import Estimate
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training

STUDY_SUMS_PLAN = "ridge.study_sums.kernel"


@dataclass(frozen=True)
class Ridge(ModelWithColumnNames):
    """Ridge regression: least squares with an L2 penalty.

    It minimises Σ w r² + alpha·‖coef‖², for residuals r and sample weights w. As in scikit-learn,
    the intercept is not penalised.

    Parameters
    ----------
    alpha : float or sequence of float, default 1.0
        The strength of the penalty. Each value is one setting.
    degree : int, default 1
        The terms are all monomials of the features up to this total degree.
    scale : bool, default False
        Standardise the features with the training rows' mean and standard deviation first, so that
        their units do not matter. Monomials are then those of the standardised features.
        Coefficients are still reported in the original units.

    Examples
    --------
    >>> Ridge(alpha=[0, 2]).predict([-1, 0, 1], [0.0, 1.0, 2.0], [2]).round(4)
    array([[3.],
           [2.]])
    """

    alpha: Any = 1.0
    _: KW_ONLY
    degree: int = 1
    scale: bool = False

    parameter: ClassVar[str] = "alpha"
    takes_weights: ClassVar[bool] = True

    _pickle_kind = "Ridge"

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", grid("alpha", self.alpha, real_number))
        object.__setattr__(self, "degree", check_degree("degree", self.degree))
        if not isinstance(self.scale, bool | np.bool_):
            raise ValueError(f"scale={self.scale!r} must be True or False.")

    @cached_property
    def tags(self) -> ModelTags:
        # Leaving a row out changes the standard deviations, and with them the penalty.
        return replace(super().tags, has_leave_one_out_shortcut=not self.scale)

    @property
    def ignores_origin(self) -> bool:  # type: ignore[override]
        return self.degree <= 1 or bool(self.scale)

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        count_terms(p, self.degree)  # Raises if there are too many.

    def is_linear(self, loss: Loss) -> bool:
        return True

    def get_terms(self, p: int) -> Terms:
        """Return the terms of every setting, on rows of `p` features."""
        return Terms(p, self.degree, intercept=True)

    def list_terms(self, p: int) -> list[Terms]:
        return [self.get_terms(p)] * len(self.alpha)

    def train(self, data: Training, ctx: Context) -> PolynomialFit | StandardisedFit:
        if self.scale:
            return StandardisedFit(self, data, self._train_in_given_units, ctx)
        return self._train_in_given_units(data, ctx)

    def _train_in_given_units(self, data: Training, ctx: Context) -> PolynomialFit:
        is_single_fit = len(self.alpha) == 1 and data.batch == 1
        if self.degree == 1 and is_single_fit and data.variances is None:
            weights = None if data.weights is None else data.weights[0, :]
            y = data.targets(ctx)[0, ...]
            plane = fit_ridge_plane(data.X[0, ...], y, weights, self.alpha[0], ctx)
            if plane is not None:
                return PlaneFit(self, data, plane, ctx)
        terms_list = self.list_terms(data.X.shape[2])
        return PolynomialFit(self, data, self.fit_projections(data, ctx), terms_list)

    def fit_projections(self, data: Training, ctx: Context) -> list[Projection]:
        """Fit every alpha. An alpha of 0 gives minimum-norm least squares."""
        terms = self.get_terms(data.X.shape[2])
        unpenalised = {setting: terms for setting, alpha in enumerate(self.alpha) if alpha == 0}
        strengths = {setting: alpha for setting, alpha in enumerate(self.alpha) if alpha > 0}
        parts = []
        with report_column_names(self.column_names):
            if unpenalised:
                parts += fit_nested(data, unpenalised, ctx)
            if strengths:
                parts += self._fit_positive_alphas(data, strengths, ctx)
        return parts

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        cost = estimate_polynomial_cost(n, self.get_terms(p), len(self.alpha), width)
        if not self.scale:
            return cost
        return replace(cost, fixed=cost.fixed + 16 * n * p, per_query=cost.per_query + 8 * p)

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        if list_basis_terms(self, workload.p) is None:  # A subclass trains in its own way.
            return super().select_plan(workload, ctx)
        plan = self._select_factorising_plan(workload, ctx)
        if self.scale and self.degree > 1:  # Each member has monomials of its own.
            return plan
        settings = LinearSettings(
            alphas=np.array(self.alpha),
            feature_counts=np.full(len(self.alpha), self.get_terms(workload.p).size - 1),
            intercept=True,
            is_standardised=bool(self.scale),
            degree=self.degree,
        )
        return select_linear_plan(self, settings, plan, workload, ctx)

    def _select_factorising_plan(self, workload: Workload, ctx: Context) -> Plan:
        terms = self.get_terms(workload.p)
        plan = create_default_plan(self, workload, kernel_names=list_kernel_names(terms))
        is_supported = workload.is_regression_study and kernels.get_family(ctx) == "cpu"
        if self.scale or not (is_supported and should_use(STUDY_SUMS_PLAN)):
            return plan
        kernel = find_study_kernel(workload, terms, ctx)
        if kernel is None:
            return plan
        return replace(
            plan,
            name=STUDY_SUMS_PLAN,
            # The kernel keeps sums for every alpha, and each replicate may be its own group.
            cost=replace(plan.cost, per_query=48 * len(self.alpha)),
            compute_sums=partial(self._compute_sums, cast(CpuPolynomialKernel, kernel)),
        )

    def _fit_positive_alphas(
        self, data: Training, strengths: dict[int, float], ctx: Context
    ) -> list[Projection]:
        design = create_penalised_design(data.X, data.targets(ctx), data.weights, self.degree, ctx)
        if self.degree == 0 or is_wide(data.X.shape[1], design.basis.size):
            return _fit_ridge(data, design, strengths)
        if self.degree == 1:
            parts = _fit_ridge(data, design, strengths)
            is_full_rank = all(part.is_full_rank for part in parts)
            may_be_inaccurate = design.is_ill_conditioned or not is_full_rank
            if not (may_be_inaccurate and has_hidden_steps(design)):
                return parts
        return _fit_ridge(data, _improve_conditioning(design, data), strengths)

    def _compute_sums(
        self,
        kernel: CpuPolynomialKernel,
        data: Training,
        group_count: int,
        points: Array,
        centre: Array,
        ctx: Context,
    ) -> Array:
        fit = ProjectionFit(self, data, self.fit_projections(data, ctx))
        points, centre = add_group_axis(points, centre, len(self.alpha), ctx)
        sum_part = partial(_sum_part, kernel, group_count)
        return compute_study_sums(fit, sum_part, group_count, points, centre, ctx)


class PlaneFit(PolynomialFit):
    """One alpha at degree 1 on one training set. Predictions need no `parts`, so they are lazy."""

    model: Ridge

    def __init__(self, model: Ridge, data: Training, plane: Plane, ctx: Context) -> None:
        super().__init__(model, data, parts=[], terms=[model.get_terms(data.X.shape[2])])
        del self.parts  # Exposes the cached property.
        self.plane = plane
        self.ctx = ctx

    @cached_property
    def parts(self) -> list[Projection]:  # type: ignore[override]
        return self.model.fit_projections(self.data, self.ctx)

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        def evaluate_tile(batch_slice: slice, tile: slice) -> tuple[Array]:
            return (self.plane.evaluate(queries[batch_slice, tile, :], ctx)[:, :, None, :],)

        batch, m, p = queries.shape
        tile_size = ctx.per_thread().tile_bytes // (32 * (p + self.data.width))
        return Estimate(*fill_tiles(evaluate_tile, batch, m, tile_size, ctx, threads=ctx.threads))


def _fit_ridge(
    data: Training, design: DesignMatrix, strengths: dict[int, float]
) -> list[Projection]:
    """Fit on `design`, with the penalty on the coefficients in the features' raw units."""
    basis = cast(PolynomialBasis | GradedBasis, design.basis)
    return fit_penalised(data, design, basis.to_raw_slopes, strengths, compute_row_space(design))


def _improve_conditioning(design: DesignMatrix, data: Training) -> DesignMatrix:
    """Return a design whose basis is well conditioned both on the rows and under the penalty."""
    # A penalty hides how many digits the rows lose, so that is judged without it.
    y = data.targets(design.ctx)[:, :, :1]
    zero_offset = 0 * y[:, :1, :]
    design, _ = factorise_stably(design, y, zero_offset)
    basis = cast(PolynomialBasis, design.basis)
    if not has_raw_cancellation(basis):
        return design
    graded_basis = GradedBasis.from_basis(basis)
    return DesignMatrix(graded_basis, design.X, data.weights, data.width, design.ctx)


def _sum_part(
    kernel: CpuPolynomialKernel,
    group_count: int,
    part: Projection,
    settings: SettingIndex,
    points: Array,
    centre: Array,
) -> Array:
    variances = part.uncorrelated_variances
    return kernel.compute_shrunk_sums(
        points,
        cast(PolynomialBasis, part.design.basis).kernel_arrays,
        (part.transform, part.coordinates, part.offset),
        shrinkage=part.factors,
        variance_factors=None if variances is None else variances * part.factors**2,
        centre=centre,
        group_count=group_count,
    )
