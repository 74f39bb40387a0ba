"""Sums of unweighted kNN means, by `path.cu` or `window.cu`. No distances are stored.

These kernels work on every k up to the largest, and on k times the error, which saves them a
division.
"""

from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.knn import KNNRequest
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

_WINDOW_KS_PER_THREAD = 32


def supports_request(request: KNNRequest, ctx: Context) -> bool:
    n, p = request.X.shape[2:]
    m = request.points.shape[-2]
    k = max(request.ks)
    required_bytes = scan.estimate_row_bytes(n, p) + 96 * m * k
    if k > sizing.MAX_K or 2 * required_bytes > ctx.memory:
        return False
    if m * scan.estimate_operations(n, p, k) > MAX_OPERATIONS:
        return False
    variant = (sizing.can_use_window(n, p), sizing.count_slots(k))
    return first_use.verify_once("studies", _check_kernel, *variant, ctx=ctx)


def compute_sums(request: KNNRequest, ctx: Context) -> Array:
    xp = ctx.xp
    ks = request.ks
    group_count, replicate_count, n, p = request.X.shape
    m = request.points.shape[1]
    max_k = max(ks)
    max_launch_members = max(1, MAX_OPERATIONS // _estimate_operations(n, p, m, max_k, ctx))
    if group_count > max_launch_members:
        parts = [_select_groups(request, tile) for tile in tiles(group_count, max_launch_members)]
        return xp.concat([compute_sums(part, ctx) for part in parts])

    # The kernels take k times the centre, for every k from 1 to the largest.
    set_count = max(len(request.points), len(request.centre))
    points = as_float64(xp.broadcast_to(request.points, (set_count, m, p)), ctx)
    device_ks = ctx.asarray(np.array(ks, dtype=np.int64))
    has_every_k = ks == tuple(range(1, max_k + 1))
    centres = as_float64(xp.broadcast_to(request.centre * device_ks, (set_count, m, len(ks))), ctx)
    if not has_every_k:
        listed_centres = centres
        centres = ctx.zeros((set_count, m, max_k))
        centres[..., device_ks - 1] = listed_centres

    totals = _sum_replicates(
        request._replace(points=points, centre=centres), max_launch_members, ctx
    )
    if not has_every_k:
        totals = totals[..., device_ks - 1]

    # Divide the three channels by k, k² and k².
    factors = np.array([ks, np.square(ks), np.square(ks)], float)[: totals.shape[1], None] ** -1
    if isinstance(request.variances, float):
        # The kernels assume a variance of 1, and give only the difference that shared ties make.
        totals[:, 2] += replicate_count * device_ks
        factors[2] *= request.variances
    totals *= ctx.asarray(factors)

    if len(set(ks)) < len(ks):  # A k that is listed twice may have two centres, but used only one.
        shift = centres[..., device_ks - 1] / device_ks - request.centre
        totals[:, 1] += shift * (2 * totals[:, 0] + replicate_count * shift)
        totals[:, 0] += replicate_count * shift
    return totals


def _select_groups(request: KNNRequest, groups: slice) -> KNNRequest:
    fields = (members(field, groups) if hasattr(field, "shape") else field for field in request)
    return KNNRequest._make(fields)


def _estimate_operations(n: int, p: int, m: int, k: int, ctx: Context) -> int:
    """Return the approximate work of one replicate, in the operations of a T4."""
    if sizing.can_use_window(n, p):
        operation_count = n * n + m * k * (4 + n // 4)
    else:
        operation_count = m * scan.estimate_operations(n, p, k)
    return 1 + operation_count // get_speed_factor(ctx)


def _sum_replicates(request: KNNRequest, max_launch_members: int, ctx: Context) -> Array:
    """Return the kernels' totals `(groups, channels, m, k)`, one tile of replicates at a time."""
    group_count, replicate_count, n, p = request.X.shape
    launch_tile = _launch_window if sizing.can_use_window(n, p) else _launch_scan
    max_members = min(max_launch_members, ctx.memory // 2 // scan.estimate_row_bytes(n, p + 2))
    variances: Any = request.variances
    totals: Array = None
    for replicates in tiles(replicate_count, max_members // group_count):
        tile = request._replace(
            X=request.X[:, replicates], y=as_float64(request.y[:, replicates], ctx)
        )
        if _has_row_variances(request):
            tile = tile._replace(variances=as_float64(variances[:, replicates], ctx))
        tile_totals = occupancy.sum_runs(launch_tile(tile, ctx))
        totals = tile_totals if totals is None else totals + tile_totals
    return totals


def _launch_scan(tile: KNNRequest, ctx: Context) -> Array:
    group_count, replicate_count, n, p = tile.X.shape
    set_count, m, k = tile.centre.shape
    totals = _allocate_totals(tile, warps_per_run=m, ctx=ctx)
    _, run_count, channel_count, _, _ = totals.shape
    inputs, stride = scan.prepare_scan_inputs(tile.X, tile.points, ctx)
    slot_count = sizing.count_slots(k)
    has_row_variances = _has_row_variances(tile)
    launch_kernel(
        "path",
        WARP_SIZE * m * group_count * run_count,
        *inputs,
        *(tile.y, tile.variances if has_row_variances else tile.y, tile.centre, totals),
        *(group_count, replicate_count, n, p, stride, m, k),
        *(run_count, set_count, channel_count, tile.share_ties),
        ctx=ctx,
        operation_count=group_count * replicate_count * _estimate_operations(n, p, m, k, ctx),
        POWER=2,
        SLOTS=slot_count,
        TOTALS=3 if has_row_variances else 2,
        BLOCK=256 if slot_count <= 4 else 128,  # Within the 48 KB of shared memory of every GPU.
    )
    return totals


def _launch_window(tile: KNNRequest, ctx: Context) -> Array:
    group_count, replicate_count, n, p = tile.X.shape
    set_count, m, k = tile.centre.shape
    threads_per_run = round_up(m, sizing.WINDOW_BLOCK_SIZE) * -(-k // _WINDOW_KS_PER_THREAD)
    totals = _allocate_totals(tile, warps_per_run=threads_per_run // WARP_SIZE, ctx=ctx)
    _, run_count, channel_count, _, _ = totals.shape
    has_row_variances = _has_row_variances(tile)
    launch_kernel(
        "window",
        threads_per_run * group_count * run_count,
        *(as_float64(tile.X, ctx), tile.y, tile.variances if has_row_variances else tile.y),
        *(tile.points, tile.centre, totals),
        *(replicate_count, n, m, k),
        *(run_count, set_count, channel_count, tile.share_ties),
        ctx=ctx,
        operation_count=group_count * replicate_count * _estimate_operations(n, p, m, k, ctx),
        POWER=2,
        TOTALS=3 if has_row_variances else 2,
        BLOCK=sizing.WINDOW_BLOCK_SIZE,
    )
    return totals


def _has_row_variances(request: KNNRequest) -> bool:
    return request.variances is not None and not isinstance(request.variances, float)


def _allocate_totals(tile: KNNRequest, *, warps_per_run: int, ctx: Context) -> Array:
    """Return zeros `(groups, runs, channels, m, k)`."""
    _, m, k = tile.centre.shape
    channel_count = 2 if tile.variances is None else 3
    run_count = sizing.count_runs(
        tile, totals_per_run=3 * m * k, warps_per_run=warps_per_run, ctx=ctx
    )
    return ctx.zeros((len(tile.X), run_count, channel_count, m, k))


def _check_kernel(uses_window: bool, slot_count: int, ctx: Context) -> None:
    """Check the variant's largest k, on replicates with ties, with an offset, and with neither."""
    rng = np.random.default_rng(0)
    n, p = (sizing.MAX_WINDOW_ROWS, 1) if uses_window else (2 * sizing.MAX_K + 5, 7)
    X = rng.normal(size=(2, 3, n, p))
    y = rng.random((2, 3, n))
    points = rng.normal(size=(2, 3, p))
    centre = rng.random((2, 3, 2))
    X[:, 0] = X[:, 0].round()
    points[0] = points[0].round()
    X[1] += 1e7
    points[1] += 1e7
    ks = (1, WARP_SIZE * slot_count)
    for variances in (0.5, y):
        request = KNNRequest(X, y, variances, points, ks, share_ties=True, centre=centre)
        reference.check_sums(compute_sums, request, ctx)
