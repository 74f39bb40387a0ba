"""The results of a `LocalPolynomialRequest`: by a compiled kernel, or from every row's weight."""

import math
from collections.abc import Iterable
from typing import Any

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.tiles import fill_tiles, reuse_memory
from knn_xp.backend.weights import compute_window_weights
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.local_polynomial import LocalPolynomialKernel, LocalPolynomialRequest
from knn_xp.models.local_polynomial.weights import compute_monomials, compute_smoother_weights
from knn_xp.search.sums import sum_powers

# A cell that a kernel declines needs its index, its channels, and copies of both.
_BYTES_PER_DECLINED_CELL = 64
_MIN_OPERATIONS_PER_THREAD = 2**23
# Tiles hold a multiple of this many points, which keeps a kernel's SIMD vectors full.
_POINTS_PER_PACK = 8


def count_columns(p: int, degree: int) -> int:
    """Return how many functions of `p` features portable code stores for each row and point."""
    return math.comb(p + max(1, degree), p) - 1


def estimate_point_bytes(n: int, p: int, degree: int) -> int:
    """Return the working memory of portable code for the weights at one point."""
    column_count = count_columns(p, degree)
    matrix_values = 8 * column_count * column_count if degree > 0 else 0
    return 8 * (n * (3 * column_count + 6) + matrix_values)


def estimate_point_seconds(n: int, p: int, degree: int, bandwidth_count: int) -> float:
    """Return the time of portable code at one point."""
    return 1e-8 * n * (count_columns(p, degree) + bandwidth_count * max(1, degree))


def find_local_kernel(
    request: LocalPolynomialRequest, ctx: Context
) -> LocalPolynomialKernel | None:
    """Return the compiled kernel that supports `request`, or None."""
    _, n, p = request.X.shape
    point_count = request.group_count * request.replicate_count * request.points.shape[1]
    seconds = point_count * estimate_point_seconds(n, p, request.degree, len(request.bandwidths))
    kernel = kernels.find_kernel(registry.LOCAL_POLYNOMIAL, ctx, seconds_saved=seconds)
    if kernel is None or not kernel.supports_request(request, ctx.per_thread()):
        return None
    return kernel


def run_request(request: LocalPolynomialRequest, ctx: Context) -> Array:
    """Return `compute_window_sums`, by a kernel if one is ready."""
    return compute_window_sums(request, find_local_kernel(request, ctx), ctx)


def compute_window_sums(
    request: LocalPolynomialRequest, kernel: LocalPolynomialKernel | None, ctx: Context
) -> Array:
    """Return the sums over each group's members, `(groups, m, bandwidths, channels)`.

    Without a `kernel`, each group must have one member.
    """
    _, n, p = request.X.shape
    tile_ctx = ctx.divided(2).per_thread()
    if kernel is None:
        # A tile has a fixed cost of a hundred calls, which outweighs exceeding the cache.
        tile_bytes = min(tile_ctx.memory, 3 * tile_ctx.tile_bytes)
        tile_size = tile_bytes // estimate_point_bytes(n, p, request.degree)
    else:
        tile_size = _choose_kernel_tile_size(request, kernel, tile_ctx.memory, ctx)
    reuse_memory(tile_ctx)

    def compute_tile(groups: slice, points: slice) -> tuple[Array]:
        tile = request.select_tile(groups, points)
        if kernel is None:
            return (_compute_portably(tile, tile.bandwidths, tile_ctx),)
        return (_compute_with_kernel(tile, kernel, tile_ctx),)

    m = request.points.shape[1]
    return fill_tiles(compute_tile, request.group_count, m, tile_size, ctx, threads=ctx.threads)[0]


def _choose_kernel_tile_size(
    request: LocalPolynomialRequest, kernel: LocalPolynomialKernel, max_bytes: int, ctx: Context
) -> int:
    """Return the number of (group, point) pairs for one call of `kernel`."""
    operations_per_point = request.replicate_count * request.operations_per_point
    points_per_thread = -(-request.group_count * request.points.shape[1] // ctx.threads)
    point_count = max(_MIN_OPERATIONS_PER_THREAD // operations_per_point, points_per_thread)
    point_count = min(point_count, kernel.get_max_operations(ctx) // operations_per_point)
    point_count = _POINTS_PER_PACK * (1 + point_count // _POINTS_PER_PACK)
    cells_per_point = request.replicate_count * len(request.bandwidths)
    bytes_per_cell = _BYTES_PER_DECLINED_CELL + 24 * request.channel_count
    return min(point_count, max_bytes // (2 * cells_per_point * bytes_per_cell))


def _compute_portably(
    request: LocalPolynomialRequest, bandwidths: Iterable[Any], ctx: Context
) -> Array:
    """The kernels' reference, for groups of one. A bandwidth may be an array `(batch, 1, 1)`."""
    xp = ctx.xp
    _, n, p = request.X.shape
    unit = request.distance_unit
    differences = float64(request.X).mT[:, None, :, :] - float64(request.points)[:, :, :, None]
    differences /= unit  # So that squares neither overflow nor underflow.
    if p == 1:
        distances = abs(differences[:, :, 0, :])
    else:  # `sum_powers` overwrites its argument, so it gets a copy.
        distances = xp.sqrt(sum_powers(1 * differences.mT, 2))
    is_point_row = None
    if request.point_rows is not None:
        is_point_row = request.point_rows[:, :, None] == ctx.arange(n)
        if not request.with_leverage:
            distances = xp.where(is_point_row, xp.inf, distances)
    if request.weights is not None:
        distances = xp.where(request.weights[:, None, :] > 0, distances, xp.inf)
    terms = compute_monomials(differences, request.degree, ctx)
    min_distances = xp.min(distances, axis=2, keepdims=True)

    m = request.points.shape[1]
    sums = ctx.empty((request.group_count, m, len(request.bandwidths), request.channel_count))
    leverage_channel = -1 if request.variances is None else -2
    for setting, bandwidth in enumerate(bandwidths):
        window_weights = compute_window_weights(
            request.weight_function, distances, min_distances, bandwidth / unit
        )
        if request.weights is not None:
            window_weights *= request.weights[:, None, :]
        window_weights /= xp.sum(window_weights, axis=2, keepdims=True)
        weights = compute_smoother_weights(window_weights, terms, p, request.degree, ctx)
        sums[:, :, setting, : request.target_count] = weights @ request.y
        if request.with_leverage:
            sums[:, :, setting, leverage_channel] = xp.vecdot(weights, float64(is_point_row))
        if request.variances is not None:
            sums[:, :, setting, -1:] = (weights * weights) @ request.variances[:, :, None]
    if request.centre is not None:
        sums[..., 0] -= request.centre
        sums[..., 1] = sums[..., 0] ** 2
    return sums


def _compute_with_kernel(
    request: LocalPolynomialRequest, kernel: LocalPolynomialKernel, ctx: Context
) -> Array:
    """Return the kernel's sums, plus portable results for the cells that it declines."""
    xp = ctx.xp
    sums, is_declined = kernel.compute_sums(request, ctx)
    if not xp.any(is_declined):
        return sums
    (cell_indices,) = xp.nonzero(xp.reshape(is_declined, (-1,)))

    def compute_tile(tile: slice, _: slice) -> tuple[Array]:
        return (_compute_cells(request, cell_indices[tile], ctx),)

    _, n, p = request.X.shape
    bytes_per_cell = estimate_point_bytes(n, p, request.degree)
    bytes_per_cell += 8 * n * (p + request.target_count + 2)
    tile_size = ctx.divided(2).tile_bytes // bytes_per_cell
    (channels,) = fill_tiles(compute_tile, cell_indices.size, 1, tile_size, ctx)

    # Add each cell's channels to the sums of its member's group.
    cells_per_member = is_declined[0].size
    groups = cell_indices // (cells_per_member * request.replicate_count)
    group_cells = groups * cells_per_member + cell_indices % cells_per_member
    flat_indices = group_cells[:, None] * request.channel_count + ctx.arange(request.channel_count)
    return sums + xp.bincount(flat_indices.ravel(), channels.ravel(), sums.size).reshape(sums.shape)


def _compute_cells(request: LocalPolynomialRequest, cell_indices: Array, ctx: Context) -> Array:
    """Return the channels of some cells, as a batch whose members have one point and bandwidth."""
    m = request.points.shape[1]
    bandwidth_count = len(request.bandwidths)
    members = cell_indices // (m * bandwidth_count)
    points = cell_indices // bandwidth_count % m
    settings = cell_indices % bandwidth_count
    groups = members // request.replicate_count
    centre = _take_points(request.centre, groups, points)
    if centre is not None:
        centre = ctx.xp.take_along_axis(centre, settings[:, None, None], axis=2)
    cell_request = request._replace(
        X=_take_members(request.X, members),
        y=_take_members(request.y, members),
        weights=_take_members(request.weights, members),
        variances=_take_members(request.variances, members),
        points=_take_points(request.points, groups, points),
        point_rows=_take_points(request.point_rows, groups, points),
        centre=centre,
        bandwidths=(max(request.bandwidths),),  # This keeps `distance_unit` the same.
        group_count=cell_indices.size,
        replicate_count=1,
    )
    cell_bandwidths = ctx.asarray(request.bandwidths)[settings][:, None, None]
    return _compute_portably(cell_request, [cell_bandwidths], ctx)


def _take_members(array: Array, members: Array) -> Array:
    """Index the batch axis, unless `array` is None or shared by all members."""
    return array if array is None or len(array) == 1 else take_rows(array, members)


def _take_points(array: Array, groups: Array, points: Array) -> Array:
    """Take entries of `array` `(groups | 1, m, ...)` as `(cells, 1, ...)`, unless it is None."""
    return None if array is None else array[groups % len(array), points][:, None]
