"""The study plan of the smoothers whose kernels sum over the replicates themselves."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from knn_xp.backend import Array, Context
from knn_xp.models.linear.study_sums import add_group_axis
from knn_xp.models.plan import Plan, Workload, create_default_plan, should_use
from knn_xp.models.training import Training


def select_kernel_plan[Kernel](
    model: Any,
    workload: Workload,
    *,
    name: str,
    kernel_name: str,
    find_kernel: Callable[[], Kernel | None],
    run_kernel: Callable[[Any, Kernel, Context], Array],
    bytes_per_query: int,
) -> Plan:
    """Return the plan `name` if `find_kernel` has a kernel for the study, or else the default one.

    The model's fit must have `create_request(points, ctx)`. `run_kernel` takes that request, and
    returns the sums `(groups, channels, m, settings)`.
    """
    plan = create_default_plan(model, workload, kernel_names=(kernel_name,))
    if not (workload.is_regression_study and should_use(name)):
        return plan
    kernel = find_kernel()
    if kernel is None:
        return plan

    def compute_sums(
        data: Training, group_count: int, points: Array, centre: Array, ctx: Context
    ) -> Array:
        points, centre = add_group_axis(points, centre, len(model.values), ctx)
        request = model.train(data, ctx).create_request(points, ctx)
        request = request._replace(
            centre=centre, group_count=group_count, replicate_count=data.batch // group_count
        )
        return run_kernel(request, kernel, ctx)

    cost = replace(plan.cost, per_query=bytes_per_query)
    return replace(plan, name=name, cost=cost, compute_sums=compute_sums)
