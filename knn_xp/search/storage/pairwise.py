"""The base of storages whose metric is computed for every pair, one block at a time."""

import copy
import math
import warnings
from abc import abstractmethod
from typing import ClassVar, Self, cast

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import members, take_rows
from knn_xp.backend.copies import comparable
from knn_xp.backend.sparse import row_size
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.metric_arguments import check_feature_count
from knn_xp.search.reductions import Nearest, Neighbors, PairIndices, RaggedNeighbors, Within
from knn_xp.search.storage.base import Storage, count_equal_rows, gather_rows, resolve_batch_slice
from knn_xp.search.transforms import compose_slices

# This many queries amortise the work that a block does on its rows alone.
_QUERIES_PER_BLOCK = 128
_MIN_BLOCK_ROWS = 256
_UNDEFINED_CAUSES = {
    "correlation": "a constant row has no correlation",
    "nan_euclidean": "two rows need a column that neither lacks",
}


class PairwiseStorage(Storage):
    """A subclass implements `compute_block`, in which NaN stands for an undefined distance."""

    may_be_undefined: ClassVar[bool] = False
    bytes_per_pair = 24
    """The working memory of `compute_block` for each pair."""
    bytes_per_value = 16
    """The working memory of `compute_block` for each value of its rows and queries."""

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        check_feature_count(self.metric.parameters or {}, self.X.shape[2])
        self.rows = self.prepare_rows(self.X, self.ctx)

    def prepare_rows(self, rows: Array, ctx: Context) -> Array:
        """Return training rows or queries `(batch, n, p)` as `compute_block` takes them."""
        return rows

    @abstractmethod
    def compute_block(self, queries: Array, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        """Return values `(batch, m, n)` that order the rows of the sets `batch_slice`."""

    def to_distances(self, values: Array) -> Array:
        """Return the float64 distances for `values` from `compute_block`."""
        return values

    def get_thread_count(self, ctx: Context) -> int:
        return ctx.threads

    def select_rows(self, indices: Array) -> Self:
        subset = copy.copy(self)
        subset.rows = gather_rows(self.rows, indices, self.ctx)
        subset.row_count = indices.shape[-1]
        return subset

    def get_duplicate_keys(self) -> np.ndarray:
        return comparable(self.X)

    def count_duplicates(self) -> np.ndarray:
        return count_equal_rows(self.rows)

    def find_nearest(
        self,
        queries: Array,
        reduction: Nearest,
        ctx: Context,
        *,
        batch_slice: slice = slice(None),
        max_abs: float | None = None,
    ) -> Neighbors:
        batch_slice = resolve_batch_slice(batch_slice, self.X, self.rows)
        queries = self.prepare_rows(queries, ctx)
        distances, indices = self.search_prepared(queries, reduction.k, batch_slice, ctx)
        if self.may_be_undefined and bool(ctx.xp.any(distances[..., -1] == math.inf)):
            self._report_undefined(to_host(distances[..., 0]))
        return distances, indices

    def search_prepared(
        self, queries: Array, k: int, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        """Return the distances and indices for `queries` from `prepare_rows`."""
        X = members(self.rows, batch_slice)
        m = queries.shape[1]
        tile_size, max_block_rows = self._choose_block_shape(m, k, ctx)

        def search_tile(set_slice: slice, query_slice: slice) -> Neighbors:
            query_tile = members(queries, set_slice)[:, query_slice, :]
            rows = members(X, set_slice)
            sets = compose_slices(batch_slice, set_slice)
            best = None
            start = 0
            while start < self.row_count:
                # Short blocks come first. Their k-th values rule out most rows of the long ones.
                block_rows = min(max_block_rows, max(_MIN_BLOCK_ROWS, 8 * k, 4 * start))
                stop = min(self.row_count, start + block_rows)
                block = self.compute_block(query_tile, rows[:, start:stop, :], sets, ctx)
                best = self._merge_block(best, block, start, k, ctx)
                start = stop
            return cast(Neighbors, best)

        batch = max(X.shape[0], queries.shape[0])
        threads = self.get_thread_count(ctx)
        values, indices = fill_tiles(search_tile, batch, m, tile_size, ctx, threads=threads)
        return self.to_distances(values), indices

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        m = queries.shape[1]
        tile_size, block_rows = self._choose_block_shape(m, 1, ctx)

        def search_tile(query_slice: slice, tile_reduction: Within) -> RaggedNeighbors:
            query_tile = self.prepare_rows(queries[:, query_slice, :], ctx)

            def reduce_block(row_slice: slice) -> tuple[Array, PairIndices, int]:
                block = self.compute_block(query_tile, self.rows[:, row_slice, :], slice(0, 1), ctx)
                distances, pairs = tile_reduction.reduce_block(self.to_distances(block), ctx)
                return distances, pairs, row_slice.start

            blocks = map(reduce_block, tiles(self.row_count, block_rows))
            return tile_reduction.merge_blocks(blocks, ctx)

        return reduction.search_tiles(search_tile, m, tile_size, ctx, self.get_thread_count(ctx))

    def _choose_block_shape(self, m: int, k: int, ctx: Context) -> tuple[int, int]:
        """Return the number of queries and the number of rows in a block."""
        thread_ctx = ctx.per_thread()
        block_bytes = min(thread_ctx.memory, 2 * thread_ctx.tile_bytes, 2**28)
        row_bytes = self.bytes_per_value * row_size(self.X)
        row_count = block_bytes // (self.bytes_per_pair * min(m, _QUERIES_PER_BLOCK) + row_bytes)
        row_count = min(self.row_count, max(4 * k, row_count))
        query_count = max(1, block_bytes // (self.bytes_per_pair * row_count + row_bytes))
        return query_count, row_count

    def _merge_block(
        self, best: Neighbors | None, block: Array, first_row: int, k: int, ctx: Context
    ) -> Neighbors:
        """Return the `best` neighbours so far, updated with a `block` of later rows."""
        xp = ctx.xp
        blocks = []
        if best is not None:
            best_values, best_indices = best
            is_nearer = xp.reshape(block < best_values[..., -1:], (-1,))
            if 16 * int(xp.count_nonzero(is_nearer)) < is_nearer.shape[0]:
                return _insert_values(best, block, xp.nonzero(is_nearer)[0], first_row, ctx)
            blocks.append((best_values, best_indices, 0))
        if self.may_be_undefined:
            block = xp.where(xp.isnan(block), math.inf, block)
        values, indices = Nearest(k).reduce_block(block, ctx)
        blocks.append((values, indices, first_row))
        return Nearest(k).merge_blocks(blocks, ctx)

    def _report_undefined(self, nearest_distances: np.ndarray) -> None:
        """Raise if a query has no defined distance at all, and otherwise warn."""
        metric = "your function" if self.metric.name == "pyfunc" else f"metric={self.metric.name!r}"
        cause = _UNDEFINED_CAUSES.get(self.metric.name, "it gave NaN or infinity")
        if np.isinf(nearest_distances).any():
            raise ValueError(
                f"A query has no distance to any training row under {metric}: {cause}. Drop such "
                "rows, or use another metric."
            )
        warnings.warn(
            f"Some of the rows found have no distance to their query under {metric}: {cause}. "
            "They count as infinitely far.",
            RuntimeWarning,
            stacklevel=2,
        )


def _insert_values(
    best: Neighbors, block: Array, flat_indices: Array, first_row: int, ctx: Context
) -> Neighbors:
    """Return `best` updated with the few values of `block` at `flat_indices`."""
    xp = ctx.xp
    best_values, best_indices = best
    batch, m, k = best_values.shape
    block_rows = block.shape[2]
    new_values = take_rows(xp.reshape(block, (-1,)), flat_indices)
    values = xp.concat([best_values, new_values], axis=None)
    row_indices = xp.concat([best_indices, first_row + flat_indices % block_rows], axis=None)
    query_indices = xp.concat([ctx.arange(batch * m * k) // k, flat_indices // block_rows])
    lists = RaggedNeighbors.sort_pairs(values, query_indices, row_indices, batch * m, ctx)
    first_k = xp.reshape(lists.offsets[:-1], (batch, m, 1)) + ctx.arange(k)
    return take_rows(lists.values, first_k), take_rows(lists.indices, first_k)
