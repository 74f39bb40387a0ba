"""Dense rows under cosine distance, where a row of zeros is at distance 1 from every row."""

import copy
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import members, take_rows
from knn_xp.search.reductions import Nearest, Neighbors, RaggedNeighbors, Within
from knn_xp.search.storage.dense import DenseStorage
from knn_xp.search.unit_vectors import find_zero_rows


class _SplitSet(NamedTuple):
    """One training set, split into its nonzero rows and its rows of zeros."""

    nonzero_storage: DenseStorage
    nonzero_indices: Array
    zero_indices: Array


class CosineStorage(DenseStorage):
    """Searches unit vectors.

    No point is equally far from all unit vectors, so rows and queries of zeros are handled here
    and never reach an algorithm.
    """

    is_zero_row: Array
    """A mask `(batch, n)`, or None if there is no row of zeros."""

    def _set_rows(self, rows: Array) -> None:
        super()._set_rows(rows)
        self.is_zero_row = find_zero_rows(rows)
        self._split_sets: dict[int, _SplitSet] = {}

    def count_duplicates(self) -> np.ndarray:
        counts = super().count_duplicates()
        if self.is_zero_row is not None:  # every row is as near to a row of zeros as that row is
            counts[to_host(self.is_zero_row[0, :])] = self.row_count
        return counts

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        may_have_zeros = (
            self.is_zero_row is not None
            or self.transform.centre is not None  # centring can make a query zero
            or find_zero_rows(queries) is not None
        )
        if may_have_zeros:
            return self._find_within_by_knn(queries, reduction, ctx, max_abs)
        return super().find_within(queries, reduction, ctx, max_abs=max_abs)

    def _search_transformed(
        self, queries: Array, reduction: Nearest, batch_slice: slice, max_abs: float, ctx: Context
    ) -> Neighbors:
        xp = ctx.xp
        is_zero_query = find_zero_rows(queries)
        if is_zero_query is not None:  # any unit vector will do, as its result is overwritten below
            placeholder = xp.astype(ctx.arange(queries.shape[2]) == 0, xp.float64)
            queries = xp.where(is_zero_query[..., None], placeholder, queries)

        if self.is_zero_row is None:
            neighbors = super()._search_transformed(queries, reduction, batch_slice, max_abs, ctx)
        else:
            neighbors = self._search_split_sets(queries, reduction, batch_slice, ctx)

        if is_zero_query is None:
            return neighbors
        distances, indices = neighbors
        first_indices = ctx.arange(reduction.k)
        return (
            xp.where(is_zero_query[..., None], 1.0, distances),
            xp.where(is_zero_query[..., None], first_indices, indices),
        )

    def _search_split_sets(
        self, queries: Array, reduction: Nearest, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        if self.rows.shape[0] == 1:
            return self._search_split_set(0, queries, reduction, ctx)
        results = [
            self._search_split_set(set_index, members(queries, slice(i, i + 1)), reduction, ctx)
            for i, set_index in enumerate(range(batch_slice.start, batch_slice.stop))
        ]
        distances, indices = zip(*results, strict=True)
        return ctx.xp.concat(distances), ctx.xp.concat(indices)

    def _search_split_set(
        self, set_index: int, queries: Array, reduction: Nearest, ctx: Context
    ) -> Neighbors:
        """Merge the nearest nonzero rows of one set with its first `k` rows of zeros."""
        xp = ctx.xp
        k = reduction.k
        storage, nonzero_indices, zero_indices = self._get_split_set(set_index, ctx)
        zero_indices = zero_indices[: min(k, zero_indices.shape[0])]
        zero_indices = zero_indices + ctx.zeros((*queries.shape[:2], 1), xp.int64)
        zero_distances = xp.ones_like(zero_indices, dtype=xp.float64)
        if nonzero_indices.shape[0] == 0:
            return zero_distances, zero_indices

        distances, indices = storage._search_transformed(
            queries, Nearest(min(k, storage.row_count)), slice(0, 1), max_abs=1.0, ctx=ctx
        )
        indices = take_rows(nonzero_indices, indices)
        if storage.row_count >= k and bool(xp.all(distances[..., -1] < 1)):
            return distances, indices
        distances = xp.concat([distances, zero_distances], axis=2)
        indices = xp.concat([indices, zero_indices], axis=2)
        return reduction.reduce_unordered(distances, indices, ctx)

    def _get_split_set(self, set_index: int, ctx: Context) -> _SplitSet:
        if set_index not in self._split_sets:
            is_zero = self.is_zero_row[set_index, :]
            nonzero_indices = ctx.xp.nonzero(~is_zero)[0]
            zero_indices = ctx.xp.nonzero(is_zero)[0]
            storage = copy.copy(self)
            if nonzero_indices.shape[0]:
                storage._set_rows(take_rows(self.rows[set_index, ...], nonzero_indices[None, :]))
            self._split_sets[set_index] = _SplitSet(storage, nonzero_indices, zero_indices)
        return self._split_sets[set_index]
