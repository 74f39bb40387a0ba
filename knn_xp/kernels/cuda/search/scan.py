"""Search by a float32 filter over every row: for small problems, and where pruning fails."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.kernels.cuda import occupancy
from knn_xp.kernels.cuda.launch import MAX_OPERATIONS, as_float64, launch_kernel, round_up
from knn_xp.kernels.cuda.occupancy import WARP_SIZE
from knn_xp.kernels.cuda.search import neighbor_lists

_ROWS_PER_STEP = 128  # The rows that a warp filters at once.


def estimate_row_bytes(n: int, p: int) -> int:
    """Return the memory for one set of rows, in float64 and in float32."""
    return 12 * p * round_up(n, _ROWS_PER_STEP)


def estimate_operations(n: int, p: int, k: int) -> int:
    """Return the approximate work of one query, including the sorting of its list."""
    return n * (p + 2) + k * (k + 256)


def prepare_scan_inputs(X: Array, queries: Array, ctx: Context) -> tuple[tuple[Array, ...], int]:
    """Return the four arrays that `scan.cuh` takes, and the stride of the second.

    They are the rows `(..., n, p)` in float64, those rows centred and transposed in float32, the
    queries in float64, and the queries centred in float32.
    """
    *batch_shape, n, p = X.shape
    X = as_float64(X, ctx)
    queries = as_float64(queries, ctx)
    centre = X.reshape(-1, p)[n // 2]  # Any centre is correct. One among the rows filters best.
    stride = round_up(n, _ROWS_PER_STEP)
    columns = ctx.empty((*batch_shape, p, stride), np.float32)
    with np.errstate(over="ignore", under="ignore"):
        ctx.xp.subtract(X.swapaxes(-1, -2), centre[:, None], out=columns[..., :n])
        rounded_queries = (queries - centre).astype(np.float32)
    return (X, columns, queries, rounded_queries), stride


def find_nearest(
    X: Array, queries: Array, k: int, power: float, ctx: Context
) -> tuple[Array, Array]:
    """Return sums and indices `(batch, m, k)`, for `(batch, n, p)` and `(batch | 1, m, p)`."""
    batch, n, p = X.shape
    m = queries.shape[1]
    available_bytes = ctx.memory // 2
    # A launch takes fewer rows, rather than too few queries to keep the GPU busy.
    min_tile_rows = min(n, max(2 * k, 2**18 // p))
    max_query_count = min(
        m * max(1, available_bytes // estimate_row_bytes(n, p)),
        available_bytes // (16 * k + 20 * p),
        MAX_OPERATIONS // estimate_operations(min_tile_rows, p, k),
    )

    def search_tile(batch_slice: slice, query_slice: slice) -> tuple[Array, Array]:
        query_tile = members(queries, batch_slice)[:, query_slice]
        return _scan_rows(X[batch_slice], query_tile, k, power, ctx)

    sums, indices = fill_tiles(search_tile, batch, m, max_query_count, ctx)
    return sums, indices


def _scan_rows(X: Array, queries: Array, k: int, power: float, ctx: Context) -> tuple[Array, Array]:
    """Search one tile of members and queries, with one launch for each tile of rows."""
    batch, n, p = X.shape
    m = queries.shape[1]
    shares_queries = queries.shape[0] == 1
    max_rows = min(ctx.memory // 2 // (12 * p * batch), MAX_OPERATIONS // (batch * m * (p + 2)))
    row_tiles = tiles(n, max(2 * k, _ROWS_PER_STEP, max_rows))
    part_count = neighbor_lists.count_parts(row_tiles[0].stop, batch * m, k, ctx)
    if shares_queries and len(row_tiles) == 1:
        run_count = occupancy.count_runs(batch, m * part_count)
    else:
        run_count = batch

    sums, indices = neighbor_lists.allocate_lists((part_count, batch, m, k), ctx)
    for rows in row_tiles:
        row_count = rows.stop - rows.start
        inputs, stride = prepare_scan_inputs(X[:, rows], queries, ctx)
        launch_kernel(
            "scan",
            WARP_SIZE * m * part_count * run_count,
            *(*inputs, sums, indices),
            *(batch, row_count, p, stride, rows.start),
            *(m, shares_queries, k, run_count, part_count),
            ctx=ctx,
            operation_count=batch * m * estimate_operations(row_count, p, k),
            POWER=power,
            SLOTS=neighbor_lists.count_slots(k),
        )
        del inputs  # Free them before the next tile's are allocated.
    return neighbor_lists.merge_parts(sums, indices, ctx)
