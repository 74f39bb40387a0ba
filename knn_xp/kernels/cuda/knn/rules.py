"""kNN with weights, classes, left-out rows, or points that differ between replicates.

`weighted_path.cu` and `weighted_window.cu` work only on the listed ks, in increasing order, and
always on exact distances.
"""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.knn import AggregationRule, KNNRequest
from knn_xp.kernels.contracts.weights import WINDOW_FUNCTIONS
from knn_xp.kernels.cuda import first_use, occupancy
from knn_xp.kernels.cuda.knn import reference, sizing
from knn_xp.kernels.cuda.launch import (
    MAX_OPERATIONS,
    as_float64,
    get_speed_factor,
    launch_kernel,
    round_up,
)
from knn_xp.kernels.cuda.occupancy import WARP_SIZE
from knn_xp.kernels.cuda.search import scan

# A thread's registers hold a vote for each class, and a count for each class and k.
_MAX_CLASSES = 16
_MAX_COUNTS_PER_THREAD = 64
_OPERATIONS_PER_WEIGHT = 16
# The fields of `AggregationRule` that these kernels implement. The others must have their defaults.
_SUPPORTED_RULE_FIELDS = (
    "weights",
    "bandwidth",
    "power",
    "tie_tolerance",
    "class_count",
    "costs",
    "cost_tolerance",
)
# The fields of `KNNRequest` whose first two axes are the groups and the replicates.
_REPLICATE_FIELDS = ("X", "y", "variances", "points", "k_indices", "class_factors")


def supports_request(request: KNNRequest, ctx: Context) -> bool:
    rule = request.rule
    supported_part = {name: getattr(rule, name) for name in _SUPPORTED_RULE_FIELDS}
    if rule != AggregationRule(**supported_part) or rule.class_count > _MAX_CLASSES:
        return False
    m = request.points.shape[-2]
    setting_count = len(request.ks)
    result_bytes = 32 * max(3, rule.class_count) * m * setting_count
    required_bytes = _estimate_bytes(request) + result_bytes
    if max(*request.ks, setting_count) > sizing.MAX_K or 2 * required_bytes > ctx.memory:
        return False
    if _estimate_operations(request) > MAX_OPERATIONS * get_speed_factor(ctx):
        return False
    variant = (_uses_window(request), tuple(_build_macros(request).items()))
    return first_use.verify_once("studies", _check_kernel, *variant, ctx=ctx)


def compute_sums(request: KNNRequest, ctx: Context) -> Array:
    group_count, replicate_count, _ = request.y.shape
    if request.points.ndim == 3:
        request = request._replace(points=request.points[:, None])
    max_members = min(
        MAX_OPERATIONS * get_speed_factor(ctx) // _estimate_operations(request),
        ctx.memory // 2 // _estimate_bytes(request),
    )
    max_members = max(1, max_members)
    if group_count * replicate_count <= max_members:
        return _launch_tile(request, ctx)
    if group_count > max_members:
        group_tiles = tiles(group_count, max_members)
        return ctx.xp.concat(
            [compute_sums(_select_tile(request, tile, axis=0), ctx) for tile in group_tiles]
        )

    replicate_tiles = tiles(replicate_count, max_members // group_count)
    results = (_launch_tile(_select_tile(request, tile, axis=1), ctx) for tile in replicate_tiles)
    if request.centre is None:
        return ctx.xp.concat(list(results), axis=1)
    return sum(results, start=next(results))


def _select_tile(request: KNNRequest, tile: slice, *, axis: int) -> KNNRequest:
    """Return the request for a slice of the groups (`axis` 0) or of the replicates (`axis` 1)."""
    names = (*_REPLICATE_FIELDS, "centre") if axis == 0 else _REPLICATE_FIELDS
    index = (slice(None),) * axis + (tile,)
    sliced = {}
    for name in names:
        value = getattr(request, name)
        if hasattr(value, "shape") and value.shape[axis] > 1:
            sliced[name] = value[index]
    return request._replace(**sliced)


def _uses_window(request: KNNRequest) -> bool:
    return sizing.can_use_window(*request.X.shape[2:]) and request.share_ties


def _build_macros(request: KNNRequest) -> dict[str, Any]:
    rule = request.rule
    is_adaptive = rule.weights in WINDOW_FUNCTIONS and rule.bandwidth is None
    macros = {"WEIGHTS": rule.weights, "ADAPTIVE": int(is_adaptive), "CLASSES": rule.class_count}
    if _uses_window(request):
        ks_per_thread = _MAX_COUNTS_PER_THREAD // max(4, rule.class_count)
        return macros | {"POWER": 1, "RANKS": ks_per_thread, "BLOCK": sizing.WINDOW_BLOCK_SIZE}
    # The lists of a block must fit in the 48 KB of shared memory that every GPU has.
    slot_count = sizing.count_slots(max(*request.ks, len(request.ks)))
    block_size = 128 if slot_count <= 4 else 64
    return macros | {"POWER": rule.power, "SLOTS": slot_count, "BLOCK": block_size}


def _estimate_bytes(request: KNNRequest) -> int:
    """Return the working memory for one replicate."""
    n, p = request.X.shape[2:]
    m = request.points.shape[-2]
    byte_count = scan.estimate_row_bytes(n, p + 2)
    if request.points.ndim == 4 and request.points.shape[1] > 1:  # It has its own points.
        byte_count += 20 * m * p
    if request.centre is None:  # Its predictions are returned.
        byte_count += 16 * m * len(request.ks)
    return byte_count


def _estimate_operations(request: KNNRequest) -> int:
    """Return the work of one replicate, if every k meets a tie and recomputes its weights."""
    n, p = request.X.shape[2:]
    m = request.points.shape[-2]
    k = max(request.ks)
    setting_count = len(request.ks)
    if _uses_window(request):
        return setting_count * n * (n + _OPERATIONS_PER_WEIGHT * m) // 4
    weight_count = round_up(setting_count, WARP_SIZE) * k
    return m * (2 * scan.estimate_operations(n, p, k) + _OPERATIONS_PER_WEIGHT * weight_count)


def _launch_tile(request: KNNRequest, ctx: Context) -> Array:
    """Compute the result of `request`, whose points have four axes, in one launch."""
    xp = ctx.xp
    rule = request.rule
    group_count, replicate_count, n = request.y.shape
    m = request.points.shape[2]
    setting_count = len(request.ks) if request.k_indices is None else 1
    macros = _build_macros(request)
    if _uses_window(request):
        kernel_name = "weighted_window"
        threads_per_point = -(-setting_count // macros["RANKS"])
        threads_per_run = round_up(m, sizing.WINDOW_BLOCK_SIZE) * threads_per_point
    else:
        kernel_name = "weighted_path"
        threads_per_run = WARP_SIZE * m

    is_summed = request.centre is not None
    channel_count = 0  # This tells the kernel to write predictions.
    if is_summed:
        channel_count = rule.class_count or (2 if request.variances is None else 3)
    run_count = sizing.count_runs(
        request,
        totals_per_run=channel_count * m * setting_count,
        warps_per_run=threads_per_run // WARP_SIZE,
        ctx=ctx,
    )
    middle_axes = (run_count, channel_count) if is_summed else (replicate_count,)
    shape = (group_count, *middle_axes, m, setting_count)
    returns_classes = rule.class_count > 0 and not is_summed
    results = ctx.empty(1 if returns_classes else shape)
    predicted_classes = ctx.empty(shape if returns_classes else 1, xp.int8)

    inputs, input_strides = _build_rule_arguments(request, setting_count, ctx)
    first_left_out_row = -1 if request.first_left_out_row is None else request.first_left_out_row
    operation_count = group_count * replicate_count * _estimate_operations(request)
    launch_kernel(
        kernel_name,
        threads_per_run * group_count * run_count,
        *_build_search_arguments(request, ctx),
        *inputs,
        *(results, predicted_classes),
        *input_strides,
        rule.costs is not None,
        *(group_count, replicate_count, n, m, setting_count, run_count, channel_count),
        first_left_out_row,
        *(rule.bandwidth or 1.0, 1 + rule.tie_tolerance, rule.cost_tolerance),
        ctx=ctx,
        operation_count=operation_count // get_speed_factor(ctx),
        **macros,
    )
    if is_summed:
        return occupancy.sum_runs(results)
    return predicted_classes if returns_classes else results


def _build_search_arguments(request: KNNRequest, ctx: Context) -> tuple[Any, ...]:
    """Return the first arguments, which are the only ones that differ between the two kernels."""
    if _uses_window(request):
        return as_float64(request.X, ctx), as_float64(request.points, ctx)
    inputs, stride = scan.prepare_scan_inputs(request.X, request.points, ctx)
    return (*inputs, request.points.shape[3], stride, max(request.ks), request.share_ties)


def _build_rule_arguments(
    request: KNNRequest, setting_count: int, ctx: Context
) -> tuple[tuple[Array, ...], tuple[int, ...]]:
    """Return the kernels' remaining input arrays, and the strides of all their inputs."""
    xp = ctx.xp
    rule = request.rule
    n, p = request.X.shape[2:]
    m = request.points.shape[2]
    # One upload holds the constant variance, a factor of 1 for each class, and the costs. An input
    # that the request lacks points into it too, with a stride of 0.
    constant_variance = request.variances if isinstance(request.variances, float) else 0.0
    constants = np.r_[constant_variance, np.ones(rule.class_count), np.ravel(rule.costs or 0.0)]
    constants = ctx.asarray(constants)
    costs = constants[1 + rule.class_count :]

    has_row_variances = hasattr(request.variances, "shape")
    variances = as_float64(request.variances, ctx) if has_row_variances else constants
    has_factors = request.class_factors is not None
    class_factors = as_float64(request.class_factors, ctx) if has_factors else constants[1:]
    if request.centre is not None and not rule.class_count:
        centre_shape = (len(request.centre), m, setting_count)
        centre = as_float64(xp.broadcast_to(request.centre, centre_shape), ctx)
    else:
        centre = constants[None, :1]

    has_own_ks = request.k_indices is not None
    k_order = np.arange(len(request.ks)) if has_own_ks else np.argsort(request.ks)
    ks, columns = ctx.asarray(np.array([np.array(request.ks)[k_order], k_order], np.int32))
    if has_own_ks:
        ks = xp.ascontiguousarray(ks[request.k_indices])

    arrays = (as_float64(request.y, ctx), variances, centre, ks, columns, costs, class_factors)
    strides = (
        1 if request.X.size > n * p else 0,  # X, in training sets
        _get_stride(request.points, axis=0),
        _get_stride(request.points, axis=1),
        1 if has_row_variances else 0,
        _get_stride(centre, axis=0),
        1 if has_own_ks else 0,
        rule.class_count if has_factors else 0,
    )
    return arrays, strides


def _get_stride(array: Array, *, axis: int) -> int:
    """Return the stride of `axis` in elements, in C order, or 0 if its length is 1."""
    return math.prod(array.shape[axis + 1 :]) if array.shape[axis] > 1 else 0


def _check_kernel(
    uses_window: bool, macro_items: tuple[tuple[str, Any], ...], ctx: Context
) -> None:
    """Check the variant's largest k, with and without ties: summed, and with rows left out."""
    rng = np.random.default_rng(0)
    macros = dict(macro_items)
    class_count = macros["CLASSES"]
    ks = (WARP_SIZE * macros.get("SLOTS", 4), *range(1, 20))
    n, p = (sizing.MAX_WINDOW_ROWS, 1) if uses_window else (2 * sizing.MAX_K + 5, 3)
    X = rng.normal(size=(2, 3, n, p))
    X[:, 0] = X[:, 0].round()
    y = rng.random((2, 3, n))
    if class_count:
        y = np.floor(class_count * y)
    costs = tuple(map(tuple, rng.random((class_count, class_count)).tolist())) or None
    has_fixed_bandwidth = macros["WEIGHTS"] in WINDOW_FUNCTIONS and not macros["ADAPTIVE"]
    rule = AggregationRule(
        weights=macros["WEIGHTS"],
        bandwidth=0.7 if has_fixed_bandwidth else None,
        power=macros["POWER"],
        class_count=class_count,
        cost_tolerance=1e-12,
    )
    summed = KNNRequest(
        X=X,
        y=y,
        variances=None if class_count else y,
        points=X[:, 0, 5:8] + 0.5,
        ks=ks,
        share_ties=True,
        centre=rng.random((2, 3, len(ks))),
        rule=rule,
    )
    reference.check_sums(compute_sums, summed, ctx)
    held_out = summed._replace(
        variances=None,
        points=X[:, :, 5:8],
        centre=None,
        first_left_out_row=5,
        rule=rule._replace(costs=costs),
    )
    reference.check_sums(compute_sums, held_out, ctx)
