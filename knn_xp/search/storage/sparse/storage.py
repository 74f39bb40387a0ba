"""Sparse rows, which give the same distances and order as their dense equivalent."""

import copy
from functools import cached_property
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, members
from knn_xp.backend.copies import comparable
from knn_xp.backend.sparse import row_size
from knn_xp.search.reductions import Nearest, Neighbors, RaggedNeighbors, Within
from knn_xp.search.storage.base import Storage
from knn_xp.search.storage.sparse.searcher import SparseSearcher

_SUPPORTED_METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski", "cosine")


class SparseStorage(Storage):
    has_long_ties = True

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        if self.metric.name not in _SUPPORTED_METRICS or not self.metric.is_minkowski:
            qualifier = "" if self.metric.get_parameter("w") is None else " with weights"
            raise TypeError(
                f"metric={self.metric.name!r}{qualifier} needs dense rows, and X is sparse; pass "
                f"X.toarray(), or use one of {', '.join(_SUPPORTED_METRICS)}."
            )
        if scale:
            raise TypeError(
                "scale=True centres the columns, which would make sparse X dense; scale it first "
                "with scikit-learn's StandardScaler(with_mean=False) or MaxAbsScaler."
            )
        self.rows = self.X
        self._searchers: dict[int, SparseSearcher] = {}

    def find_nearest(
        self,
        queries: Array,
        reduction: Nearest,
        ctx: Context,
        *,
        batch_slice: slice = slice(None),
        max_abs: float | None = None,
    ) -> Neighbors:
        set_indices = members(np.arange(self.rows.shape[0]), batch_slice)
        query_sets = [queries]
        if len(set_indices) > 1:
            query_sets = [queries[i % queries.shape[0]] for i in range(len(set_indices))]
        if reduction.allows_any_farthest and self.get_max_distance(queries) is None:
            reduction = Nearest(reduction.k)
        results = [
            self._get_searcher(int(set_index), ctx).search(query_set.matrix(), reduction, ctx)
            for set_index, query_set in zip(set_indices, query_sets, strict=True)
        ]
        lists = RaggedNeighbors.concatenate_tiles(results, ctx)
        shape = (-1, queries.shape[1], reduction.k)
        return lists.values.reshape(shape), lists.indices.reshape(shape)

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        return self._get_searcher(0, ctx).search(queries.matrix(), reduction, ctx)

    def _get_searcher(self, set_index: int, ctx: Context) -> SparseSearcher:
        if set_index not in self._searchers:
            matrix = self.rows[set_index].matrix()
            self._searchers[set_index] = SparseSearcher(matrix, self.metric, ctx)
        return self._searchers[set_index]

    def select_rows(self, indices: Array) -> Self:
        subset = copy.copy(self)
        subset.rows = gather(self.rows, indices.reshape(-1, indices.shape[-1]))
        subset.row_count = indices.shape[-1]
        subset._searchers = {}
        return subset

    def get_duplicate_keys(self) -> np.ndarray:
        return comparable(self.X)

    def count_duplicates(self) -> np.ndarray:
        searcher = self._get_searcher(0, self.ctx)
        group_ids = comparable(self.X.of(searcher.rows))[:, 0]
        counts = np.bincount(group_ids)[group_ids]
        if searcher.is_cosine:  # every row is as near to a row of zeros as that row is
            counts[searcher.is_empty_row] = self.row_count
        return counts

    def get_max_distance(self, queries: Array) -> float | None:
        """Without negative values, no cosine distance exceeds that of rows that share no column."""
        return 1.0 if self._is_nonnegative_cosine and _is_nonnegative(queries) else None

    @cached_property
    def _is_nonnegative_cosine(self) -> bool:
        return self.metric.name == "cosine" and _is_nonnegative(self.X)

    def choose_next_k(self, k: int, last_distances: Array) -> int:
        """Each search is a pass over the rows. In text, a tie at distance 1 holds most of them."""
        if self.metric.name == "cosine":
            is_orthogonal = np.isclose(last_distances, 1, rtol=1e-12, atol=0)
            if np.mean(is_orthogonal) > 0.5:
                return self.row_count
        return 8 * k

    def estimate_query_bytes(self, k: int) -> int:
        return 112 * k + 24 * row_size(self.X)


def _is_nonnegative(rows: Array) -> bool:
    return bool(rows.matrix().data.min(initial=0) >= 0)
