"""When a study of a linear model uses the normal equations, and what runs if they decline."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.ridge import CpuRidgeKernel
from knn_xp.models.base import Model
from knn_xp.models.linear.normal_equations import tridiagonal
from knn_xp.models.linear.normal_equations.inverses import estimate_inverse_bytes, train_by_inverses
from knn_xp.models.linear.normal_equations.rows import LinearSettings
from knn_xp.models.linear.study_sums import add_group_axis, sum_estimates
from knn_xp.models.plan import (
    DEFAULT_PLAN,
    Plan,
    SumsFunction,
    Workload,
    record_fallback,
    record_plan,
    should_use,
)
from knn_xp.models.protocol import Fit
from knn_xp.models.training import Training

TRIDIAGONAL_PLAN = "linear.study_sums.tridiagonal_kernel"
INVERSES_PLAN = "linear.study_sums.inverses"

# A matrix for each setting repays its fewer launches only while a replicate needs less than this.
_MAX_INVERSE_BYTES = 2**28
# Above this degree, raw monomials are seldom conditioned well enough for the normal equations.
_MAX_DEGREE = 4
# The tridiagonal kernel needs little more than the rows, which are this part of a fit's memory.
_KERNEL_MEMORY_FRACTION = 0.25


def select_linear_plan(
    model: Model, settings: LinearSettings, fallback: Plan, workload: Workload, ctx: Context
) -> Plan:
    """Return a plan that solves the normal equations of `settings`, or else `fallback`."""
    if workload.operation == "resample" or workload.has_shared_rows or workload.batch == 1:
        return fallback
    is_trivial = settings.max_feature_count == 0 or workload.n == 1
    if workload.data.loss.classifies or is_trivial or settings.degree > _MAX_DEGREE:
        return fallback
    plan = _add_tridiagonal_sums(model, settings, fallback, workload, ctx)
    return _add_inverses(model, settings, plan, workload, ctx)


def _add_tridiagonal_sums(
    model: Model, settings: LinearSettings, plan: Plan, workload: Workload, ctx: Context
) -> Plan:
    n = workload.n
    is_supported = (
        workload.is_regression_study
        and not (workload.has_unequal_noise or settings.is_nested)
        and settings.degree == 1
        and min(n, settings.max_feature_count) <= tridiagonal.MAX_SIZE
    )
    if not (is_supported and should_use(TRIDIAGONAL_PLAN)):
        return plan
    fallback = replace(plan, kernel_names=(registry.RIDGE.name,))
    has_memory = tridiagonal.estimate_workspace_bytes(settings, n) <= ctx.memory // 8
    kernel = kernels.find_kernel(registry.RIDGE, ctx) if has_memory else None
    if kernel is None:
        return fallback
    sum_unit_noise = partial(tridiagonal.sum_by_tridiagonal_form, kernel, settings)
    is_wide = settings.find_wide_settings(n).any()
    node_variance = None if settings.is_standardised else workload.node_variance
    if is_wide and node_variance is not None and kernels.get_family(ctx) == "cpu":
        cpu_kernel = cast(CpuRidgeKernel, kernel)
        sum_unit_noise = partial(tridiagonal.sum_by_traces, cpu_kernel, settings, node_variance)
    per_query = tridiagonal.estimate_query_bytes(settings, n, ctx) + 48 * len(settings.alphas)
    return replace(
        fallback,
        name=TRIDIAGONAL_PLAN,
        cost=replace(fallback.cost, per_query=per_query, kernel_share=_KERNEL_MEMORY_FRACTION),
        compute_sums=partial(_compute_sums, sum_unit_noise, model, fallback),
    )


def _add_inverses(
    model: Model, settings: LinearSettings, plan: Plan, workload: Workload, ctx: Context
) -> Plan:
    # The polynomial kernel sums variances only if the noise is the same in every row.
    has_sums = plan.compute_sums is not None and not workload.has_unequal_noise
    if has_sums and not workload.needs_coefficients:
        return plan
    # On a CPU, the kernel that serves the sums makes one inverse faster than a factorisation.
    is_one_tall_fit = settings.find_wide_settings(workload.n).tolist() == [False]
    is_faster = ctx.on_gpu or (plan.name == TRIDIAGONAL_PLAN and is_one_tall_fit)
    query_count = 0 if has_sums else workload.query_count
    member_bytes = estimate_inverse_bytes(settings, workload.n, query_count)
    has_memory = member_bytes <= min(ctx.memory // 4, _MAX_INVERSE_BYTES)
    if not (has_memory and should_use(INVERSES_PLAN, is_faster)):
        return plan
    if not has_sums:
        plan = replace(plan, name=DEFAULT_PLAN, compute_sums=None)
    return replace(
        plan,
        train=partial(_train_model, model, settings, workload.needs_coefficients),
        extra_train_bytes=max(0, member_bytes - plan.cost.fixed),
    )


def _train_model(
    model: Model, settings: LinearSettings, needs_coefficients: bool, data: Training, ctx: Context
) -> Fit:
    record_plan(INVERSES_PLAN, ctx)
    needs_errors = needs_coefficients and data.variances is None
    fit = train_by_inverses(model, settings, data, ctx, refines=not needs_errors)
    if fit is None:
        record_fallback(INVERSES_PLAN, ctx)
        return model.train(data, ctx)
    return fit


def _compute_sums(
    sum_unit_noise: SumsFunction,
    model: Model,
    fallback: Plan,
    data: Training,
    group_count: int,
    points: Array,
    centre: Array,
    ctx: Context,
) -> Array:
    grouped = add_group_axis(points, centre, len(model.values), ctx)
    sums = None
    if data.weights is None and (data.variances is None or isinstance(data.variances, float)):
        with np.errstate(all="ignore"):  # A result that overflows is rejected.
            sums = sum_unit_noise(data, group_count, *grouped, ctx)
    if sums is None:
        record_fallback(TRIDIAGONAL_PLAN, ctx)
        if fallback.compute_sums is not None:
            return fallback.compute_sums(data, group_count, points, centre, ctx)
        return sum_estimates(model.train(data, ctx), group_count, *grouped, ctx)
    if data.variances is None:
        return sums[:, :2, ...]
    sums[:, 2, ...] *= data.variances
    return sums
