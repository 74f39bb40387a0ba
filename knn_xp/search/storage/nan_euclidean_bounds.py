"""Lower bounds on squared `nan_euclidean` distances, from two matrix products.

Let a and b be centred rows with zeros for their missing values, and α and β their 0/1 masks of
present values. Over the columns that both have, Σ(a − b)² = a²·β + α·b² − 2 a·b, and the number of
those columns is α·β.

Let u = 2⁻⁵³ and S = a²·β + α·b². Rounding in the centring changes the sum by at most 4u S. The 3p
products have absolute values that total at most 2S, so their dot product errs by at most 6pu S,
and the squares and scaling by a few u S more. Multiplying the squares by 1 − 8(p + 4)u therefore
gives a lower bound. Its slack depends only on the pair, so an outlier loosens no other row's bound.
"""

import math
from functools import partial

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.reductions import Nearest, Neighbors, partition_indices, take_along_rows
from knn_xp.search.storage.pairwise import PairwiseStorage

# A lower bound may exceed its squared distance by this much.
_UNDERFLOW_TOLERANCE = 1e-300
# This is added to each sum, so that a pair with no common column gives infinity and not 0 / 0.
_SUM_OFFSET = 2.0**-1020
# Clipping prevents overflow, and can only reduce a difference.
_MAX_MAGNITUDE = 2.0**480
# The rows of a block on a CPU. More would push the bounds of a few dozen queries out of cache.
_MAX_CPU_BLOCK_ROWS = 8192


class NanEuclideanBounds(PairwiseStorage):
    """Searches centred rows by a lower bound, which is infinite only for an undefined distance."""

    bytes_per_value = 80

    def compute_block(self, queries: Array, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        return _compute_bounds(queries, _expand_rows(rows, ctx), ctx)

    def search_prepared(
        self, queries: Array, k: int, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        """Unlike a metric's search, this keeps any of the rows that tie at the k-th bound."""
        rows = members(self.rows, batch_slice)
        batch = max(rows.shape[0], queries.shape[0])
        _, m, p = queries.shape
        max_block_rows = ctx.memory // (2 * self.bytes_per_value * rows.shape[0] * p)
        if not ctx.on_gpu:
            max_block_rows = min(max_block_rows, _MAX_CPU_BLOCK_ROWS)

        def search_block(row_slice: slice) -> tuple[Array, Array, int]:
            expanded_rows = _expand_rows(rows[:, row_slice, :], ctx)
            block_rows = expanded_rows.shape[1]
            query_bytes = 16 * block_rows + self.bytes_per_value * p
            thread_ctx = ctx.per_thread()
            # A product reads all of `expanded_rows`, which about 2p queries amortise.
            tile_size = max(thread_ctx.tile_bytes // query_bytes, min(2 * p, 128))
            tile_size = min(tile_size, thread_ctx.memory // (4 * query_bytes))
            search = partial(_search_tile, queries, expanded_rows, min(k, block_rows), ctx)
            bounds, indices = fill_tiles(search, batch, m, tile_size, ctx, threads=ctx.threads)
            return bounds, indices, row_slice.start

        blocks = map(search_block, tiles(self.row_count, max_block_rows))
        return Nearest(k).merge_blocks(blocks, ctx)

    def count_duplicates(self) -> np.ndarray:
        """Rows that differ are at distance 0 if they agree in their common columns."""
        ctx = self.ctx
        rows = self.rows[:1, ...]
        tile_size, block_rows = self._choose_block_shape(self.row_count, 1, ctx)
        counts = ctx.zeros(self.row_count, ctx.xp.int64)
        for row_slice in tiles(self.row_count, block_rows):
            expanded_rows = _expand_rows(rows[:, row_slice, :], ctx)
            for tile in tiles(self.row_count, tile_size):
                bounds = _compute_bounds(rows[:, tile, :], expanded_rows, ctx)[0, ...]
                counts[tile] += ctx.xp.count_nonzero(bounds <= _UNDERFLOW_TOLERANCE, axis=1)
        # Only a row with no values has a count of 0. It is equally far from every row.
        return to_host(ctx.xp.where(counts == 0, self.row_count, counts))


@np.errstate(over="ignore", under="ignore")
def compute_max_bounds(distances: Array, p: int, *, is_squared: bool = False) -> Array:
    """Return the largest lower bound that a row within each of `distances` can have.

    The factor covers the rounding in a distance, and in the scaling of a bound.
    """
    squares = distances if is_squared else distances * distances
    return squares * (1 + (p + 4) * 2.0**-50) + _UNDERFLOW_TOLERANCE


@np.errstate(under="ignore")
def _split_terms(rows: Array, ctx: Context) -> tuple[Array, Array, Array]:
    """Return the mask of present values, the values with zeros for NaN, and reduced squares."""
    xp = ctx.xp
    is_present = ~xp.isnan(rows)
    values = xp.clip(xp.where(is_present, rows, 0.0), -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    shrinkage = 1 - (rows.shape[-1] + 4) * 2.0**-50
    return float64(is_present), values, shrinkage * values * values


def _expand_rows(rows: Array, ctx: Context) -> Array:
    """Return (β, b, b², 1) for each row b, `(batch, n, 3p + 1)`."""
    ones = 1 + ctx.zeros((*rows.shape[:2], 1))
    return ctx.xp.concat([*_split_terms(rows, ctx), ones], axis=2)


@np.errstate(divide="ignore", under="ignore")
def _compute_bounds(queries: Array, expanded_rows: Array, ctx: Context) -> Array:
    """Return the bounds `(batch, m, n)`, which may be slightly negative."""
    p = queries.shape[2]
    mask, values, squares = _split_terms(queries, ctx)
    offsets = _SUM_OFFSET + ctx.zeros((*queries.shape[:2], 1))
    bounds = ctx.xp.concat([squares, -2 * values, mask, offsets], axis=2) @ expanded_rows.mT
    bounds /= (mask / p) @ expanded_rows[:, :, :p].mT
    return bounds


def _search_tile(
    queries: Array, expanded_rows: Array, k: int, ctx: Context, set_slice: slice, query_slice: slice
) -> Neighbors:
    query_tile = members(queries, set_slice)[:, query_slice, :]
    bounds = _compute_bounds(query_tile, members(expanded_rows, set_slice), ctx)
    batch, m, n = bounds.shape
    smallest, indices = _select_by_group_minima(ctx.xp.reshape(bounds, (-1, n)), k, ctx)
    return ctx.xp.reshape(smallest, (batch, m, k)), ctx.xp.reshape(indices, (batch, m, k))


def _select_by_group_minima(values: Array, k: int, ctx: Context) -> Neighbors:
    """Return the `k` smallest `values` of each row in ascending order, and their indices.

    They lie in the `k` groups of columns with the smallest minima. So one vectorised pass leaves
    two selections from about √(nk) values each, in place of one from n.
    """
    xp = ctx.xp
    m, n = values.shape
    group_size = math.isqrt(n // k)
    if group_size < 2:
        return Nearest(k).reduce_block(values, ctx)
    group_count = n // group_size
    grouped_count = group_size * group_count
    grouped = xp.reshape(values[:, :grouped_count], (m, group_size, group_count))
    groups = partition_indices(xp.min(grouped, axis=1), k, ctx)
    group_columns = groups[:, None, :] + group_count * ctx.arange(group_size)[:, None]
    ungrouped_columns = xp.broadcast_to(ctx.arange(grouped_count, n), (m, n - grouped_count))
    columns = xp.concat([xp.reshape(group_columns, (m, -1)), ungrouped_columns], axis=1)
    smallest, positions = Nearest(k).reduce_block(take_along_rows(values, columns, ctx), ctx)
    return smallest, take_along_rows(columns, positions, ctx)
