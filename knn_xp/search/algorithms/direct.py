"""The definition of a search: every sum from direct differences, one tile at a time."""

from functools import partial
from typing import Any, NamedTuple

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, members, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.reductions import Nearest, Neighbors, Reduction, Within
from knn_xp.search.sums import compute_pairwise_sums, compute_sums, sum_powers

_BYTES_PER_PAIR = 48
# With fewer pairs than this, a pass over one column takes less time than its call overhead.
_MIN_COLUMNWISE_PAIRS = 2048


class _Tiling(NamedTuple):
    queries_per_tile: int
    rows_per_block: int
    is_columnwise: bool
    """Whether sums accumulate column by column, or come from whole rows of differences."""
    rows_per_difference: int
    """If not `is_columnwise`, the number of rows whose differences are in memory at once."""


def find_nearest(X: Array, queries: Array, k: int, power: float, ctx: Context) -> Neighbors:
    """Return the `k` smallest sums `(batch, m, k)` and their row indices."""
    return search_batch(X, queries, Nearest(k), power, ctx)


def search_batch(X: Array, queries: Array, reduction: Reduction, power: float, ctx: Context) -> Any:
    """Reduce the sums between `X` `(batch | 1, n, p)` and `queries` `(batch | 1, m, p)`."""
    _, n, p = X.shape
    m = queries.shape[1]
    batch = max(X.shape[0], queries.shape[0])
    k = reduction.k if isinstance(reduction, Nearest) else 1
    tiling = _choose_tiling(batch, n, p, m, k, ctx)

    def search_tile(batch_slice: slice, query_slice: slice, reduction: Any = reduction) -> Any:
        rows = members(X, batch_slice)
        query_tile = members(queries, batch_slice)[:, query_slice, :]

        def reduce_block(row_slice: slice) -> tuple[Array, Any, int]:
            sums = _compute_block_sums(rows[:, row_slice, :], query_tile, power, tiling, ctx)
            return *reduction.reduce_block(sums, ctx), row_slice.start

        return reduction.merge_blocks(map(reduce_block, tiles(n, tiling.rows_per_block)), ctx)

    tile_size = tiling.queries_per_tile
    if isinstance(reduction, Within):
        search_first_set = partial(search_tile, slice(0, 1))
        return reduction.search_tiles(search_first_set, m, tile_size, ctx, ctx.threads)
    return fill_tiles(search_tile, batch, m, tile_size, ctx, threads=ctx.threads)


def _choose_tiling(batch: int, n: int, p: int, m: int, k: int, ctx: Context) -> _Tiling:
    tile_bytes = ctx.per_thread().tile_bytes
    max_pairs = tile_bytes // _BYTES_PER_PAIR
    row_count = min(n, max(4 * k, max_pairs // min(m, 16)))
    query_count = max(1, min(batch * m, max_pairs // row_count))
    # Column passes are faster once enough pairs share each call and each strided read.
    has_many_pairs = min(m, n) >= 4 and query_count * row_count >= _MIN_COLUMNWISE_PAIRS
    is_columnwise = p <= 8 or has_many_pairs
    if not is_columnwise:
        query_count = max(1, min(query_count, tile_bytes // (32 * p * min(row_count, 16))))
    return _Tiling(
        queries_per_tile=query_count,
        rows_per_block=row_count,
        is_columnwise=is_columnwise,
        rows_per_difference=0 if is_columnwise else tile_bytes // (32 * p * query_count),
    )


def _compute_block_sums(
    rows: Array, queries: Array, power: float, tiling: _Tiling, ctx: Context
) -> Array:
    if tiling.is_columnwise:
        return compute_pairwise_sums(rows, queries, power)
    parts = [
        compute_sums(queries[:, :, None, :], rows[:, None, row_slice, :], power)
        for row_slice in tiles(rows.shape[1], tiling.rows_per_difference)
    ]
    return ctx.xp.concat(parts, axis=-1)


def compute_pair_sums(
    X: Array, queries: Array, query_indices: Array, row_indices: Array, power: float, ctx: Context
) -> Array:
    """Return the sums between `queries[query_indices]` and `X[row_indices]`."""
    pair_count = row_indices.shape[0]
    sums = ctx.empty(pair_count)
    for tile in tiles(pair_count, get_gather_bytes(ctx) // (32 * X.shape[1])):
        differences = float64(take_rows(X, row_indices[tile]))
        differences -= float64(take_rows(queries, query_indices[tile]))
        sums[tile] = sum_powers(differences, power)
    return sums


def get_gather_bytes(ctx: Context) -> int:
    """Return the tile size for gathered rows, which on a CPU should stay in the core's cache."""
    return ctx.tile_bytes if ctx.on_gpu else min(ctx.tile_bytes, 2**20)
