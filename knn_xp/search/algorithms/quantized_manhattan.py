"""A filter for Manhattan distance, on the levels that `kernels.contracts.levels` defines."""

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import fill_tiles, reuse_memory, tiles
from knn_xp.kernels.contracts.levels import COLUMNS_PER_CHUNK, LevelScale, split_columns
from knn_xp.search.algorithms.candidates import (
    BYTES_PER_CANDIDATE,
    FilterResult,
    find_nonzero_pairs,
    rank_candidates,
)
from knn_xp.search.reductions import Neighbors, find_kth_smallest

_MIN_QUERIES_PER_TILE = 4


class QuantizedManhattanFilter:
    """A `Filter` for rows `X` `(n, p)` and `power` 1.

    A query with too many candidates is left unresolved.
    """

    def __init__(self, X: Array, power: float, ctx: Context) -> None:
        xp = ctx.xp
        n, p = X.shape
        self.X = X
        self.scale = LevelScale.from_rows(X, ctx)
        self.levels = ctx.empty((p, n), xp.uint16)
        self.level_sums = ctx.empty(n, xp.int32)

        def fill_tile(row_slice: slice) -> None:
            levels, level_sums = self._quantize_rows(X[row_slice, :], ctx)
            self.level_sums[row_slice] = level_sums
            self.levels[:, row_slice] = levels

        reuse_memory(ctx)
        run_parallel(fill_tile, tiles(n, ctx.per_thread().tile_bytes // (64 * p)), ctx.threads)

    def find_nearest(self, queries: Array, k: int, ctx: Context) -> FilterResult:
        n, p = self.X.shape
        tile_ctx = ctx.per_thread().divided(3)
        tile_size = min(
            tile_ctx.memory // (12 * n + 32 * p),
            max(_MIN_QUERIES_PER_TILE, tile_ctx.tile_bytes // (12 * n)),
        )
        max_candidates = min(
            2 * k + 16 + n // 12,
            tile_ctx.memory // (max(1, tile_size) * BYTES_PER_CANDIDATE),
        )

        def search_tile(_: slice, query_slice: slice) -> tuple[Array, ...]:
            sums, indices = self._search_tile(queries[query_slice, :], k, max_candidates, tile_ctx)
            return sums[None, ...], indices[None, ...], ctx.xp.isinf(sums[None, :, -1])

        arrays = fill_tiles(search_tile, 1, queries.shape[0], tile_size, ctx, threads=ctx.threads)
        return FilterResult(*(array[0, ...] for array in arrays))

    def _search_tile(self, queries: Array, k: int, max_candidates: int, ctx: Context) -> Neighbors:
        """Return sums and indices. A query with over `max_candidates` gets infinite sums."""
        xp = ctx.xp
        p = self.X.shape[1]
        level_distances = self._compute_level_distances(queries, ctx)

        def rank_rows_within(limits: Array) -> Neighbors:
            is_candidate = level_distances <= limits
            # Counting for each query is far slower, so the total is checked first.
            if int(xp.count_nonzero(is_candidate)) > max_candidates:
                is_candidate &= (
                    xp.count_nonzero(is_candidate, axis=1, keepdims=True) <= max_candidates
                )
            candidates = find_nonzero_pairs(is_candidate, ctx)
            return rank_candidates(self.X, queries, candidates, k, power=1, ctx=ctx)

        # The exact sums of any k rows bound the k-th smallest sum.
        sum_bounds = rank_rows_within(_bound_kth_smallest(level_distances, k, ctx))[0][:, -1:]
        limits = xp.minimum(sum_bounds * (self.scale.factor * (1 + 1e-9)) + (p + 2), 2.0**31 - 1)
        return rank_rows_within(xp.astype(limits, xp.int32))

    def _quantize_rows(self, rows: Array, ctx: Context) -> tuple[Array, Array]:
        """Return the levels `(p, rows)`, and the sum of each row's levels."""
        xp = ctx.xp
        scaled = xp.maximum((float64(rows) - self.scale.lower_bounds) * self.scale.factor, 0.0)
        scaled = xp.minimum(scaled, self.scale.max_levels)
        levels = xp.astype(scaled, xp.uint16)
        return levels.T, xp.sum(levels, axis=1, dtype=xp.int32)

    def _compute_level_distances(self, queries: Array, ctx: Context) -> Array:
        """Return the Manhattan distances `(m, n)` between the levels of queries and rows."""
        xp = ctx.xp
        n, p = self.X.shape
        m = queries.shape[0]
        query_levels, query_sums = self._quantize_rows(queries, ctx)
        distances = self.level_sums + query_sums[:, None]
        row_blocks = tiles(n, ctx.tile_bytes // 3 // (2 * m * min(p, COLUMNS_PER_CHUNK)))
        max_block_size = max(block.stop - block.start for block in row_blocks)
        for chunk in split_columns(p):
            # NumPy's minimum takes three times as long if one side is broadcast along the rows.
            repeated = xp.repeat(query_levels[chunk, :].T[:, :, None], max_block_size, axis=2)
            for block in row_blocks:
                block_size = block.stop - block.start
                minima = xp.minimum(repeated[:, :, :block_size], self.levels[chunk, block])
                minima_sums = xp.sum(minima, axis=1, dtype=xp.uint16)
                distances[:, block] -= 2 * xp.astype(minima_sums, xp.int32)
        return distances


def _bound_kth_smallest(values: Array, k: int, ctx: Context) -> Array:
    """Return a tight upper bound `(m, 1)` on each row's k-th smallest value, from group minima."""
    xp = ctx.xp
    m, n = values.shape
    group_size = max(1, min(32, n // (32 * k)))
    minima = xp.min(xp.reshape(values[:, : n - n % group_size], (m, group_size, -1)), axis=1)
    return find_kth_smallest(minima, k, ctx)
