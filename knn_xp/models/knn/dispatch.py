"""Every choice of code path for kNN. Each operation has one chain of predicates.

A predicate says either that a plan gives the right answer, or that it is faster. Those of the
second kind go through `should_use`, so that `force_plan` can override them. The first plan of each
operation below is the portable one, which defines the answer.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.copies import comparable, number_copies
from knn_xp.backend.sparse import Graph
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.knn import AggregationRule, KNNKernel, KNNRequest
from knn_xp.models.knn.aggregation.cutoffs import is_tied_with_next
from knn_xp.models.knn.fused import FusedKNNKernel
from knn_xp.models.knn.interfaces import KNNOptions, NeighborSearcher
from knn_xp.models.losses import Loss
from knn_xp.models.plan import (
    TYPICAL_QUERY_COUNT,
    Plan,
    Workload,
    create_default_plan,
    create_placeholder,
    should_use,
)
from knn_xp.models.training import Training
from knn_xp.search.algorithms import CostEstimate, SearchAlgorithm, SearchShape, estimate_costs

PREDICT_SEARCH = "knn.predict.search"
"""Find each query's neighbours, then aggregate them."""
PREDICT_DISTINCT_ROWS = "knn.predict.distinct_rows"
"""Search only the distinct rows, and share every tie."""
PREDICT_KERNEL = "knn.predict.kernel"
"""Search and aggregate in the fused kernel."""
PREDICT_BINARY_MEANS = "knn.predict.binary_means"
"""For two classes with random votes: predict the mean of y, which the kernel can give."""

STUDY_SUMS_KERNEL = "knn.study_sums.kernel"
"""Add up the replicates' predictions in the fused kernel too."""

LEAVE_ONE_OUT_SEARCH = "knn.leave_one_out.search"
"""Find one more neighbour of each training row, and drop the row itself."""
LEAVE_ONE_OUT_BY_MEMBER = "knn.leave_one_out.by_member"
"""Select a plan for each member of a batch in turn."""
LEAVE_ONE_OUT_BATCH_SCAN = "knn.leave_one_out.batch_scan"
"""Measure every pair of rows in a batch of small standardised sets."""
LEAVE_ONE_OUT_DISTINCT_ROWS = "knn.leave_one_out.distinct_rows"
"""Search only the distinct rows, and share every tie."""
LEAVE_ONE_OUT_KERNEL = "knn.leave_one_out.kernel"
"""For the losses alone: the fused kernel skips each point's own row."""
LEAVE_ONE_OUT_RESCALED_KERNEL = "knn.leave_one_out.rescaled_kernel"
"""The same, with the columns standardised anew for each left-out row."""

FOLDS_FILTERED_SEARCH = "knn.folds.filtered_search"
"""Search all rows for more neighbours, and drop those in the fold. The alternative is to refit."""

RESAMPLE_SHARED_ORDER = "knn.resample.shared_order"
"""Search all rows once, and take each resample's neighbours from that order, in place of refits."""
RESAMPLE_POOLED_TIES = "knn.resample.pooled_ties"
"""The same for means and votes, where tied queries would otherwise be searched again."""
RESAMPLE_MEDIAN_TIES = "knn.resample.median_ties"
"""The same for unweighted medians."""

TYPICAL_BATCH = 16
"""The number of training sets in a typical block of a study."""

# Seconds to take one neighbour of a resample from a shared order.
_SECONDS_PER_RESAMPLED_NEIGHBOR = 2e-8
# Seconds for each column of a neighbour that `HeldOutSearch` measures again.
_SECONDS_PER_REMEASURED_VALUE = 1.2e-8
# Up to this n·p, measuring every pair in a whole batch beats searching its members one by one.
_MAX_BATCH_SCAN_VALUES = 2048
# A filtered search beats a refit if the fold has at most this fraction of the rows.
_MAX_FILTERED_FRACTION = 0.4
# The fused kernel counts the votes for each class, so with more classes it refits too slowly.
_MAX_REFIT_CLASSES = 8
# With more classes, pooling a vote for each costs more than searching tied queries again. The
# first limit holds if few neighbours are tied, and the second if all are.
_MAX_POOLED_CLASSES_FEW_TIES = 32
_MAX_POOLED_CLASSES = 128
# Searching again for a median costs about this many times as much, for each distinct tied query.
_MEDIAN_SEARCH_COST_RATIO = 10


# Prediction and study sums


def select_feature_weights_plan(model: KNNOptions, workload: Workload) -> Plan:
    """With learned weights, every operation trains and estimates. Each search selects its plan."""
    return create_default_plan(model, workload, _list_kernel_names(model, workload))


def select_predict_plan(model: KNNOptions, workload: Workload, ctx: Context) -> Plan:
    """Return the plan that a fit is expected to use. It selects again for each tile of queries."""
    cost = model.footprint(workload.n, workload.p, workload.data.width)
    kernel_names = _list_kernel_names(model, workload)
    if _find_kernel(PREDICT_KERNEL, model, workload, ctx) is None:
        return Plan(name=PREDICT_SEARCH, cost=cost, kernel_names=kernel_names)
    per_query = _estimate_point_bytes(model, workload.p) + 24 * len(model.k)
    cost = replace(cost, per_query=per_query)
    return Plan(name=PREDICT_KERNEL, cost=cost, kernel_names=kernel_names)


def select_study_plan(model: KNNOptions, workload: Workload, ctx: Context) -> Plan:
    predict_workload = replace(workload, operation="predict", query_count=TYPICAL_QUERY_COUNT)
    plan = select_predict_plan(model, predict_workload, ctx)
    plan = replace(plan, kernel_names=_list_kernel_names(model, workload))
    kernel = _find_kernel(STUDY_SUMS_KERNEL, model, workload, ctx)
    if kernel is None or kernel.template.rule.statistic == "median":  # it has none at a shared tie
        return plan

    cost = plan.cost
    if model.distance.name != "cosine":  # there, a row of zeros falls back to predictions
        copies_points = model.has_data_dependent_metric
        per_query = _estimate_point_bytes(model, workload.p) if copies_points else 0
        cost = replace(cost, per_query=per_query)
    compute_sums = partial(_compute_study_sums, model, kernel)
    return replace(plan, name=STUDY_SUMS_KERNEL, cost=cost, compute_sums=compute_sums)


def should_predict_binary_means(fit: NeighborSearcher) -> bool:
    """For a fit with random votes."""
    data = fit.data
    is_supported = data.in_range and data.width == 2 and fit.weighted_data.weights is None
    return is_supported and should_use(PREDICT_BINARY_MEANS)


def should_predict_from_distinct_rows(fit: NeighborSearcher, queries: Array, ctx: Context) -> bool:
    """If most queries have a tie, a first search in index order would be wasted."""
    if fit.model.ties != "share" or isinstance(queries, Graph):
        return False
    return should_use(PREDICT_DISTINCT_ROWS, fit.has_frequent_ties(queries, ctx))


def find_predict_kernel(
    fit: NeighborSearcher, queries: Array, ctx: Context, *, selects_k: bool = False
) -> FusedKNNKernel | None:
    """Return the kernel for these `queries`, or None for `PREDICT_SEARCH`.

    With `selects_k`, each member predicts for only one k.
    """
    if not fit.data.in_range or queries.shape[0] > fit.data.batch:  # as for a user's own data
        return None
    workload = Workload.from_data("predict", fit.data, queries.shape[1])
    seconds_saved = workload.batch * workload.query_count * fit.model.averaging_seconds
    return _find_kernel(
        PREDICT_KERNEL, fit.model, workload, ctx, selects_k=selects_k, seconds_saved=seconds_saved
    )


def _compute_study_sums(
    model: KNNOptions,
    kernel: FusedKNNKernel,
    data: Training,
    group_count: int,
    points: Array,
    centre: Array,
    ctx: Context,
) -> Array:
    points = ctx.xp.reshape(points, (-1, *points.shape[-2:]))
    centre = ctx.xp.reshape(centre, (-1, *centre.shape[-2:]))
    fit = cast(NeighborSearcher, model.train(data, ctx))
    return kernel.compute(fit, group_count, points, ctx, centre=centre)


def _estimate_point_bytes(model: KNNOptions, p: int) -> int:
    """Return the memory for the kernel's copies of one point, for one replicate."""
    return (80 if model.has_data_dependent_metric else 32) * p


# Leave-one-out and folds


def select_leave_one_out_plan(fit: NeighborSearcher) -> str:
    model = fit.model
    _, n, p = fit.data.X.shape
    # What a fit learns from its rows is corrected for one training set at a time.
    learns_from_rows = fit.storage.is_data_dependent or model.class_weight == "balanced"
    if fit.data.batch > 1 and learns_from_rows:
        is_small = n * p <= _MAX_BATCH_SCAN_VALUES
        can_scan = fit.data.X.shape[0] > 1 and _can_rescale_each_row(model)
        if can_scan and should_use(LEAVE_ONE_OUT_BATCH_SCAN, is_small):
            return LEAVE_ONE_OUT_BATCH_SCAN
        return LEAVE_ONE_OUT_BY_MEMBER
    # If nearly every row has a tie, a first search in index order would be wasted.
    if model.ties == "share" and should_use(LEAVE_ONE_OUT_DISTINCT_ROWS, fit.has_mostly_tied_rows):
        return LEAVE_ONE_OUT_DISTINCT_ROWS
    return LEAVE_ONE_OUT_SEARCH


def find_leave_one_out_kernel(
    fit: NeighborSearcher, row_count: int, ctx: Context
) -> FusedKNNKernel | None:
    """Return the kernel for the held-out losses of `row_count` rows, or None for a plan above."""
    if not fit.data.in_range:
        return None
    workload = Workload.from_data("predict", fit.data, row_count)
    is_invariant = _is_invariant_to_one_row(fit.model, workload.p)
    plan_name = LEAVE_ONE_OUT_KERNEL if is_invariant else LEAVE_ONE_OUT_RESCALED_KERNEL
    seconds_saved = workload.batch * row_count * fit.model.averaging_seconds
    return _find_kernel(plan_name, fit.model, workload, ctx, seconds_saved=seconds_saved)


def should_filter_search(fit: NeighborSearcher, excluded_rows: np.ndarray) -> bool:
    """Return whether to use `FOLDS_FILTERED_SEARCH` for `excluded_rows` `(splits, count)`."""
    is_supported = len(excluded_rows) == 1 and fit.model.has_stable_order
    is_small = excluded_rows.size <= _MAX_FILTERED_FRACTION * fit.data.X.shape[1]
    return is_supported and should_use(FOLDS_FILTERED_SEARCH, is_small)


def _is_invariant_to_one_row(model: KNNOptions, p: int) -> bool:
    """Return whether a fit without one row gives the others the same order and weights."""
    if model.ties == "random" or model.class_weight == "balanced":
        return False
    if not model.has_data_dependent_metric:
        return True
    # Standardising one column multiplies all distances by one factor, up to rounding, which only
    # shared ties tolerate.
    is_one_factor = p == 1 and model.bandwidth is None and not model.mixes_columns
    return is_one_factor and model.ties == "share"


def _can_rescale_each_row(model: KNNOptions) -> bool:
    """Return whether a scan may use the column scales of the fit without each row."""
    is_euclidean = model.distance.name == "euclidean"
    return is_euclidean and model.ties == "share" and model.class_weight != "balanced"


# Resampling


def select_resample_plan(
    model: KNNOptions,
    workload: Workload,
    ctx: Context,
    share_search: Callable[[Training, Array, Context], Any],
) -> Plan:
    """Choose between refits and a shared search, whose variant `select_order_plan` chooses."""
    cost = model.footprint(workload.n, workload.p, _count_voted_classes(model, workload.data))
    if model.has_stable_order:
        is_faster = not _is_refit_faster(model, workload, ctx)
        variants = (RESAMPLE_SHARED_ORDER, RESAMPLE_POOLED_TIES, RESAMPLE_MEDIAN_TIES)
        if any(should_use(name, is_faster) for name in variants):
            return Plan(name=RESAMPLE_SHARED_ORDER, cost=cost, share_search=share_search)
    kernel_names = _list_kernel_names(model, workload) if workload.data.in_range else ()
    return Plan(name="resample.refit", cost=cost, kernel_names=kernel_names)


def can_store_order(queries: Array, list_length: int, ctx: Context) -> bool:
    """Return whether a shared order can hold `list_length` neighbours of each query."""
    if isinstance(queries, Graph):  # only a refit detects a list with too few rows of the resample
        return False
    return 16 * queries.shape[1] * list_length <= ctx.memory // 4


def select_order_plan(fit: NeighborSearcher, queries: Array, distances: Array) -> str:
    """Choose the variant of a shared order whose `distances` `(m, count)` have a tie to share."""
    rule = fit.rule
    data = fit.data
    is_tied = to_host(is_tied_with_next(distances, rule.tie_tolerance))
    if rule.statistic == "mean" and not rule.prefer_nearest_class:
        max_classes = max(_MAX_POOLED_CLASSES_FEW_TIES, _MAX_POOLED_CLASSES * is_tied.mean())
        if should_use(RESAMPLE_POOLED_TIES, data.width <= max_classes):
            return RESAMPLE_POOLED_TIES
    is_unweighted = rule.weights == "uniform" and data.weights is None
    if rule.statistic != "mean" and is_unweighted and data.width == 1:
        tied_queries = comparable(queries)[:, is_tied.any(axis=1)]
        distinct_count = number_copies(tied_queries)[0].size
        is_faster = _MEDIAN_SEARCH_COST_RATIO * distinct_count > len(is_tied)
        if should_use(RESAMPLE_MEDIAN_TIES, is_faster):
            return RESAMPLE_MEDIAN_TIES
    return RESAMPLE_SHARED_ORDER


def _is_refit_faster(model: KNNOptions, workload: Workload, ctx: Context) -> bool:
    """Return whether the CPU kernel searches each resample faster than a shared order serves it."""
    data = workload.data
    row_count = data.X.shape[1]
    if kernels.get_family(ctx) != "cpu" or not data.in_range or data.weights is not None:
        return False
    # Larger resamples repeat rows, and ties slow the kernel.
    if 2 * workload.n > row_count or data.width > _MAX_REFIT_CLASSES:
        return False
    if _create_kernel_rule(model, data.loss, data.width) is None:
        return False
    scan, beats_index = _estimate_scan(model, workload, "cpu")
    neighbor_count = TYPICAL_BATCH * workload.query_count * max(model.k)
    if scan is None or not beats_index:
        return False
    if scan.total_seconds >= neighbor_count * _SECONDS_PER_RESAMPLED_NEIGHBOR:
        return False
    if model.get_statistic(data.loss) == "median":  # the kernel has no median at a shared tie
        return len(np.unique(to_host(data.X[0, :, 0]))) == row_count
    return True


def _count_voted_classes(model: KNNOptions, data: Training) -> int:
    """Return the `width` of the footprint, if the caller needs predictions and no probabilities.

    Among many classes, only those of the neighbours get a vote; see `Aggregator.create_estimate`.
    """
    neighbor_count = max(model.k) + 1
    break_even_count = 8 * neighbor_count if len(model.k) == 1 else neighbor_count + 8
    has_many_classes = data.width > max(_MAX_POOLED_CLASSES, break_even_count)
    if has_many_classes and data.loss.name == "zero_one" and model.vote_ties != "random":
        return neighbor_count
    return data.width


# The fused kernel


def _find_kernel(
    plan_name: str,
    model: KNNOptions,
    workload: Workload,
    ctx: Context,
    *,
    selects_k: bool = False,
    seconds_saved: float = 0,
) -> FusedKNNKernel | None:
    """Return the kernel for the plan `plan_name`, if it is supported, faster and loaded."""
    data = workload.data
    family = kernels.get_family(ctx)
    if family is None or not _supports_data(workload):
        return None
    rule = _create_kernel_rule(model, data.loss, data.width)
    if rule is None:
        return None

    if plan_name == LEAVE_ONE_OUT_RESCALED_KERNEL:
        if family != "cpu" or not _can_rescale_each_row(model):
            return None
        rule = rule._replace(has_point_scales=True)
        scan, is_faster = _estimate_rescaled_scan(model, workload)
    else:
        scan, is_faster = _estimate_scan(model, workload, family)
    if scan is None or not should_use(plan_name, is_faster):
        return None

    module = kernels.find_kernel(
        _get_kernel_spec(rule),
        ctx,
        seconds_saved=seconds_saved,
        also_required=[scan.algorithm.kernel_name],
    )
    if module is None:
        return None
    template = _create_template(model, workload, rule, scan.algorithm)
    if plan_name in (LEAVE_ONE_OUT_KERNEL, LEAVE_ONE_OUT_RESCALED_KERNEL):
        template = template._replace(first_left_out_row=0)
    if selects_k:
        template = template._replace(k_indices=create_placeholder(1, 1))
    if not module.supports_request(template, ctx):
        return None
    return FusedKNNKernel(plan_name, module, template)


def _supports_data(workload: Workload) -> bool:
    data = workload.data
    has_one_output = data.classes is not None or data.width == 1
    # The kernel gives the variance due to noise only as a sum.
    supports_variances = data.variances is None or workload.operation == "study_sums"
    return data.in_range and data.weights is None and has_one_output and supports_variances


def _create_kernel_rule(model: KNNOptions, loss: Loss, class_count: int) -> AggregationRule | None:
    """Return the model's options as the kernel takes them, or None if it does not support them."""
    metric = model.distance
    is_cosine = metric.name == "cosine"
    if not (model.tags.has_feature_columns and metric.is_exact and isinstance(model.weights, str)):
        return None
    if is_cosine and model.weights != "uniform":
        return None
    rule = AggregationRule(
        weights=str(model.weights),
        bandwidth=model.bandwidth,
        statistic=model.get_statistic(loss),
        power=metric.power,
        # A cosine distance is half of a squared length, and the kernel compares the lengths.
        tie_tolerance=model.tie_tolerance / 2 if is_cosine else model.tie_tolerance,
    )
    if not loss.classifies:
        return rule
    has_zero_weight = isinstance(model.class_weight, Mapping) and 0 in model.class_weight.values()
    if model.vote_ties == "random" or has_zero_weight:
        return None
    return rule._replace(
        class_count=class_count,
        costs=loss.costs,
        cost_tolerance=loss.slack,
        prefer_nearest_class=model.vote_ties == "nearest",
    )


def _create_template(
    model: KNNOptions, workload: Workload, rule: AggregationRule, algorithm: SearchAlgorithm
) -> KNNRequest:
    """Return a request with the shapes and options of `workload`, and no data."""
    n = workload.n
    p = workload.p
    m = workload.query_count
    is_summed = workload.operation == "study_sums"
    has_replicate_points = is_summed and model.has_data_dependent_metric and workload.x_batch > 1
    point_axes = (1, workload.batch) if has_replicate_points else (1,)
    has_factors = model.class_weight is not None
    return KNNRequest(
        X=create_placeholder(1, workload.x_batch, n, p),
        y=create_placeholder(1, workload.batch, n),
        variances=None,
        points=create_placeholder(*point_axes, m, p),
        ks=model.k,
        share_ties=model.ties == "share",
        centre=create_placeholder(1, m, 1) if is_summed else None,
        layout=algorithm.layout,
        rule=rule,
        class_factors=create_placeholder(1, 1, workload.data.width) if has_factors else None,
    )


def _get_kernel_spec(rule: AggregationRule) -> registry.KernelSpec[KNNKernel]:
    """Unweighted means have a CPU kernel of their own, which compiles faster."""
    return registry.KNN_MEANS if rule.is_unweighted_mean else registry.KNN_RULES


def _list_kernel_names(model: KNNOptions, workload: Workload) -> tuple[str, ...]:
    """Return the fused CPU kernel with its scan or, where that would not run, the best search."""
    # Random votes reach the kernel only through `PREDICT_BINARY_MEANS`.
    loss = Loss("squared") if model.vote_ties == "random" else workload.data.loss
    rule = _create_kernel_rule(model, loss, class_count=2)
    scan, beats_index = _estimate_scan(model, workload, "cpu")
    if rule is not None and scan is not None and beats_index:
        return scan.algorithm.kernel_name, _get_kernel_spec(rule).name
    best, *_ = estimate_search_costs(model, workload.n, workload.p, workload.query_count, "cpu")
    return (best.algorithm.kernel_name,)


# Costs


def estimate_search_costs(
    model: KNNOptions, n: int, p: int, m: int, family: str | None
) -> tuple[CostEstimate, ...]:
    """Return the cost of each search algorithm on a typical block of a study, fastest first."""
    k = min(n, max(model.k))
    shape = SearchShape(batch=TYPICAL_BATCH, n=n, p=p, m=m, k=k, power=model.distance.power)
    return estimate_costs(shape, family)


def _estimate_scan(
    model: KNNOptions, workload: Workload, family: str
) -> tuple[CostEstimate | None, bool]:
    """Return the fastest algorithm that builds no index, and whether it beats all that do.

    The fused kernel builds no index, so an index must also pay for portable aggregation.
    """
    m = workload.query_count
    aggregation_seconds = TYPICAL_BATCH * m * model.averaging_seconds
    costs = estimate_search_costs(model, workload.n, workload.p, m, family)
    scan = next((cost for cost in costs if not cost.algorithm.builds_index), None)
    indexed = next((cost for cost in costs if cost.algorithm.builds_index), None)
    if scan is None or indexed is None:
        return scan, scan is not None
    return scan, scan.total_seconds <= indexed.total_seconds + aggregation_seconds


def _estimate_rescaled_scan(
    model: KNNOptions, workload: Workload
) -> tuple[CostEstimate | None, bool]:
    """Return the CPU scan with each point's own scales, and whether it beats `HeldOutSearch`."""
    n = workload.n
    p = workload.p
    costs = estimate_search_costs(model, n, p, n, "cpu")
    scan = next(cost for cost in costs if cost.algorithm.name == "cpu lanes")
    remeasure_seconds = max(model.k) * (p + 2) * _SECONDS_PER_REMEASURED_VALUE
    portable_seconds = TYPICAL_BATCH * n * (remeasure_seconds + model.averaging_seconds)
    return scan, scan.query_seconds < costs[0].total_seconds + portable_seconds
