"""Distances that the user has computed. A query is its distances to the training rows."""

import copy
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members
from knn_xp.backend.sparse import Graph, by_row, row_size
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.reductions import BYTES_PER_PAIR, Nearest, Neighbors, RaggedNeighbors, Within
from knn_xp.search.storage import graph
from knn_xp.search.storage.base import Storage


class PrecomputedStorage(Storage):
    """`X` and the queries are each a dense matrix or a sparse `Graph`."""

    has_features = False
    _selected_rows: Array = None
    """The training rows that `select_rows` has kept, or None for all."""

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        if self.X.shape[-2] != self.X.shape[-1]:
            raise ValueError(
                f"metric='precomputed' needs the square matrix of distances between the training "
                f"rows, not shape {self.X.shape[-2:]}."
            )
        if scale:
            raise ValueError("Precomputed distances cannot be standardised; use scale=False.")
        if not isinstance(self.X, Graph):  # a graph is checked when it is created
            graph.check_not_negative(self.X, "X", self.ctx)

    def find_nearest(
        self,
        queries: Array,
        reduction: Nearest,
        ctx: Context,
        *,
        batch_slice: slice = slice(None),
        max_abs: float | None = None,
    ) -> Neighbors:
        if isinstance(queries, Graph):
            return graph.find_nearest(queries, self._selected_rows, reduction.k, ctx)

        def search_tile(set_slice: slice, query_slice: slice) -> Neighbors:
            distances = self._get_distances(members(queries, set_slice)[:, query_slice, :], ctx)
            return reduction.reduce_block(distances, ctx)

        # The caller sized its tile by `X`, which may be a graph with far shorter rows.
        batch, m, n = queries.shape
        return fill_tiles(search_tile, batch, m, ctx.memory // (48 * n), ctx)

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        if isinstance(queries, Graph):
            return graph.find_within(queries, self._selected_rows, reduction, ctx)

        def search_tile(query_slice: slice, tile_reduction: Within) -> RaggedNeighbors:
            distances = self._get_distances(queries[:, query_slice, :], ctx)
            distances, pairs = tile_reduction.reduce_block(distances, ctx)
            return tile_reduction.merge_blocks([(distances, pairs, 0)], ctx)

        _, m, n = queries.shape
        return reduction.search_tiles(search_tile, m, ctx.tile_bytes // (BYTES_PER_PAIR * n), ctx)

    def _get_distances(self, queries: Array, ctx: Context) -> Array:
        """Check dense `queries`, and return their float64 distances to the selected rows."""
        graph.check_not_negative(queries, "queries", ctx)
        if self._selected_rows is not None:
            queries = ctx.xp.take(queries, self._selected_rows, axis=2)
        return float64(queries)

    def select_rows(self, indices: Array) -> Self:
        subset = copy.copy(self)
        subset._selected_rows = indices
        subset.row_count = indices.shape[0]
        return subset

    def get_duplicate_keys(self) -> np.ndarray:
        return np.arange(self.X.shape[1])[None, :, None]  # a new query may distinguish any two rows

    def count_duplicates(self) -> np.ndarray:
        if isinstance(self.X, Graph):
            matrix = self.X[0].matrix()
            zero_counts = by_row(np.add, (matrix.data == 0).astype(int), matrix.indptr)
        else:
            n = self.X.shape[1]
            parts = [
                to_host(self.ctx.xp.count_nonzero(self.X[0, tile, :] == 0, axis=1))
                for tile in tiles(n, self.ctx.tile_bytes // n)
            ]
            zero_counts = np.concat(parts)
        return np.maximum(zero_counts, 1)

    def get_rows_as_queries(self, indices: Array) -> Array:
        queries = super().get_rows_as_queries(indices)
        if isinstance(self.X, Graph):
            return queries
        # Rounding may have left the diagonal above 0.
        is_diagonal = self.ctx.arange(self.X.shape[2]) == indices[:, None]
        return self.ctx.xp.where(is_diagonal, 0, queries)

    def estimate_query_bytes(self, k: int) -> int:
        return 48 * (k + row_size(self.X))
