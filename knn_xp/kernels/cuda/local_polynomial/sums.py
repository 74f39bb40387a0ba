"""The CUDA implementation of `LocalPolynomialKernel`."""

from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.tiles import tiles
from knn_xp.backend.weights import compute_window_weights
from knn_xp.kernels.contracts.local_polynomial import (
    MAX_DISTANCE_RATIO,
    MIN_PIVOT,
    MIN_RELATIVE_PIVOT,
    MIN_RELATIVE_SPREAD,
    LocalPolynomialRequest,
    list_monomial_factors,
)
from knn_xp.kernels.contracts.weights import WINDOW_FUNCTIONS
from knn_xp.kernels.cuda import first_use, occupancy
from knn_xp.kernels.cuda.launch import (
    MAX_OPERATIONS,
    append_batch_strides,
    format_initializer,
    get_speed_factor,
    launch_kernel,
)
from knn_xp.kernels.cuda.occupancy import WARP_SIZE

# A thread holds about columns² / 2 sums. With more columns, they spill from its registers.
_MAX_COLUMNS = 24
# At most one warp reads the rows of a fit.
_MAX_ROWS = 2**22
_BLOCK_SIZE = 128
# A run writes totals of its own, which fewer replicates would not amortise.
_MIN_RUN_LENGTH = 16


def supports_request(request: LocalPolynomialRequest, ctx: Context) -> bool:
    if request.term_count + request.target_count > _MAX_COLUMNS or request.X.shape[1] > _MAX_ROWS:
        return False
    weight_function = request.weight_function
    return first_use.verify_once("kernel smoothers", _check_kernel, weight_function, ctx=ctx)


def get_max_operations(ctx: Context) -> int:
    return MAX_OPERATIONS * get_speed_factor(ctx)


def compute_sums(request: LocalPolynomialRequest, ctx: Context) -> tuple[Array, Array]:
    _, n, p = request.X.shape
    m = request.points.shape[1]
    group_count = request.group_count
    replicate_count = request.replicate_count
    setting_count = len(request.bandwidths)
    cell_count = group_count * m * setting_count
    run_count, team_size = _choose_runs_and_team(request, cell_count, ctx)

    totals = ctx.zeros((group_count, run_count, m, setting_count, request.channel_count))
    declined = ctx.empty((group_count * replicate_count, m, setting_count), np.int32)
    ones = ctx.xp.ones((1, n))  # It stands in for each array that is absent.
    arrays = (
        request.X,
        request.y,
        request.weights,
        request.variances,
        request.points,
        request.centre,
    )
    inputs = append_batch_strides(*(ones if array is None else array for array in arrays), ctx=ctx)
    if request.point_rows is None:
        point_rows = ctx.xp.full(m, -1, dtype=np.int32)
    else:
        point_rows = request.point_rows[0].astype(np.int32)
    bandwidths = ctx.asarray(np.array(request.bandwidths) / request.distance_unit)
    flags = (request.centre is not None, request.with_leverage, request.variances is not None)

    operations_per_replicate = group_count * m * request.operations_per_point
    max_tile_size = max(run_count, get_max_operations(ctx) // operations_per_replicate)
    for tile in tiles(replicate_count, max_tile_size):
        operation_count = operations_per_replicate * (tile.stop - tile.start)
        launch_kernel(
            "local",
            cell_count * run_count * team_size,
            *inputs,
            *(point_rows, bandwidths, totals, declined),
            *(group_count, replicate_count, tile.start, tile.stop, run_count),
            *(n, p, m, setting_count),
            *flags,
            1 / request.distance_unit,
            team_size,
            ctx=ctx,
            operation_count=operation_count // get_speed_factor(ctx),
            **build_macros(p, request.degree, request.target_count, request.weight_function),
        )
    return occupancy.sum_runs(totals), declined


def build_macros(p: int, degree: int, target_count: int, weight_function: str) -> dict[str, Any]:
    factors = list_monomial_factors(p, degree)
    return {
        "TERMS": len(factors),
        "LINEAR": p if degree > 0 else 0,
        "TARGETS": target_count,
        "FLAT": MIN_RELATIVE_SPREAD,
        "CANCELLED": MIN_RELATIVE_PIVOT,
        "LEAST_PIVOT": MIN_PIVOT,
        "RANGE": MAX_DISTANCE_RATIO,
        "FACTORS": format_initializer(factors),
        "SHAPE": WINDOW_FUNCTIONS.index(weight_function),
        "BLOCK": _BLOCK_SIZE,
    }


def _choose_runs_and_team(
    request: LocalPolynomialRequest, cell_count: int, ctx: Context
) -> tuple[int, int]:
    """Return the runs for each group, and the threads (a power of two) that share one fit."""
    target_thread_count = 2 * WARP_SIZE * occupancy.BUSY_WARPS
    run_count = min(
        request.replicate_count // _MIN_RUN_LENGTH,
        target_thread_count // cell_count,
        ctx.memory // (32 * cell_count * request.channel_count),
    )
    run_count = max(1, run_count)
    useful_threads = min(request.X.shape[1] // 32, target_thread_count // (cell_count * run_count))
    return run_count, min(WARP_SIZE, 1 << (useful_threads // 2).bit_length())


def _check_kernel(weight_function: str, ctx: Context) -> None:
    """Fit lines to two training sets, and compare with NumPy's pseudo-inverse."""
    rng = np.random.default_rng(0)
    X = rng.random((2, 70, 1))
    y = rng.random((2, 70, 1))
    points = rng.random((1, 3, 1))
    bandwidth = 0.4

    differences = X[:, None] - points[0, :, None]
    distances = abs(differences)
    nearest = distances.min(axis=2, keepdims=True)
    roots = np.sqrt(compute_window_weights(weight_function, distances, nearest, bandwidth))
    terms = (differences / bandwidth) ** np.arange(2)
    row_weights = (np.linalg.pinv(roots * terms) * roots.mT)[:, :, 0]
    errors = (row_weights @ y)[..., 0] - 0.5
    variances = 0.5 * (row_weights * row_weights).sum(axis=2)
    expected = np.stack([errors, errors * errors, variances], axis=2).sum(axis=0)

    halves = ctx.asarray(np.full((1, 70), 0.5))
    request = LocalPolynomialRequest(
        X=ctx.asarray(X),
        y=ctx.asarray(y),
        weights=None,
        variances=halves,
        points=ctx.asarray(points),
        point_rows=None,
        centre=halves[:, :3, None],
        bandwidths=(bandwidth,),
        weight_function=weight_function,
        degree=1,
        group_count=1,
        replicate_count=2,
    )
    totals, _ = compute_sums(request, ctx)
    np.testing.assert_allclose(to_host(totals)[0, :, 0], expected, rtol=0, atol=1e-11)
