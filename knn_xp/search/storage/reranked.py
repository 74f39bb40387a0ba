"""The base of storages that search an embedding of the rows, and rerank the candidates.

The metric is nearly a distance between the embeddings, which is fast to search. Their rounding
errors would break ties and blur tiny distances, so that search only proposes candidates. The
metric's own formula then ranks them.
"""

import math
from abc import abstractmethod
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, members, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.kernels.contracts.search import ListOrder
from knn_xp.search.algorithms.filtered import find_first_duplicates
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import Nearest, Neighbors, RaggedNeighbors, Within
from knn_xp.search.storage.base import Storage, overwrite_queries
from knn_xp.search.storage.dense import DenseStorage
from knn_xp.search.storage.pairwise import PairwiseStorage
from knn_xp.search.transforms import compose_slices


class _Deduplicated(NamedTuple):
    """The rows with fewer than `k` earlier duplicates, and their storage.

    Both are None if too few rows would be dropped.
    """

    k: int
    indices: Array
    storage: "RerankedStorage | None"


class RerankedStorage(PairwiseStorage):
    """A subclass implements `embed_rows`, `compute_distances` and `bound_embedded_distances`."""

    _deduplicated: _Deduplicated | None = None

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        super()._prepare_storage(scale, max_abs)
        self.bytes_per_pair = 48 + 32 * self.X.shape[2]
        embeddings = self._embed_in_tiles(self.rows, slice(0, self.X.shape[0]), self.ctx)
        self.embedded_storage = self.create_embedded_storage(embeddings)

    @abstractmethod
    def embed_rows(self, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        """Return float64 embeddings `(batch, n, any)` of prepared `rows` in `batch_slice`."""

    @abstractmethod
    def compute_distances(
        self, queries: Array, rows: Array, batch_slice: slice, ctx: Context
    ) -> Array:
        """Return exact distances for `queries` `(batch, m, 1, p)` and `(batch, m | 1, any, p)`."""

    @abstractmethod
    def bound_embedded_distances(
        self, distances: Array, queries: Array, embeddings: Array, ctx: Context
    ) -> Array:
        """Return a bound `(batch, m)` on the embedded distance of any row within `distances`.

        `embeddings` are those of the `queries`.
        """

    def create_embedded_storage(self, embeddings: Array) -> Storage:
        return DenseStorage(embeddings, Metric("minkowski", self.metric.power), self.ctx)

    def find_candidates(
        self, embeddings: Array, count: int, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        """Return the embedded distances and the indices of each query's `count` nearest rows."""
        return self.embedded_storage.find_nearest(
            embeddings, Nearest(count), ctx, batch_slice=batch_slice
        )

    def select_relevant_columns(self, rows: Array) -> Array:
        """Return the columns of `rows` `(n, p)` that can change a distance."""
        return rows

    @property
    def has_sublinear_search(self) -> bool:
        return self.embedded_storage.has_sublinear_search

    def estimate_query_bytes(self, k: int) -> int:
        return 2 * super().estimate_query_bytes(k + 1)

    def compute_block(self, queries: Array, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        return self.compute_distances(queries[:, :, None, :], rows[:, None, :, :], batch_slice, ctx)

    def select_rows(self, indices: Array) -> Self:
        subset = super().select_rows(indices)
        subset.embedded_storage = self.embedded_storage.select_rows(indices)
        subset._deduplicated = None
        return subset

    def count_duplicates(self) -> np.ndarray:
        return self.embedded_storage.count_duplicates()

    def search_prepared(
        self, queries: Array, k: int, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        return self._search_with_retries(queries, k, k + 1, batch_slice, ctx)

    def _search_with_retries(
        self, queries: Array, k: int, candidate_count: int, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        """Rerank `candidate_count` rows, then four times as many for the unresolved queries."""
        xp = ctx.xp
        m = queries.shape[1]
        is_retry = candidate_count > k + 1
        if is_retry and m * candidate_count > self.row_count:
            self._deduplicate_rows(k, candidate_count, ctx)
        deduplicated = self._deduplicated
        if deduplicated and deduplicated.k == k and deduplicated.storage:
            distances, indices = deduplicated.storage.search_prepared(queries, k, batch_slice, ctx)
            return distances, take_rows(deduplicated.indices, indices)
        if 4 * candidate_count > self.row_count:  # computing every distance is faster
            return super().search_prepared(queries, k, batch_slice, ctx)

        def search_tile(set_slice: slice, query_slice: slice) -> tuple[Array, ...]:
            query_tile = members(queries, set_slice)[:, query_slice, :]
            sets = compose_slices(batch_slice, set_slice)
            return self._rerank_candidates(query_tile, k, candidate_count, sets, ctx)

        batch = max(members(self.rows, batch_slice).shape[0], queries.shape[0])
        tile_size = ctx.memory // self.estimate_query_bytes(candidate_count - 1)
        distances, indices, is_unresolved = fill_tiles(search_tile, batch, m, tile_size, ctx)
        is_unresolved = xp.any(is_unresolved, axis=0)
        if bool(xp.any(is_unresolved)):
            unresolved = xp.take(queries, xp.nonzero(is_unresolved)[0], axis=1)
            retried = self._search_with_retries(
                unresolved, k, 4 * candidate_count, batch_slice, ctx
            )
            overwrite_queries((distances, indices), is_unresolved, retried, ctx)
        return distances, indices

    def _rerank_candidates(
        self, queries: Array, k: int, candidate_count: int, batch_slice: slice, ctx: Context
    ) -> tuple[Array, ...]:
        """Return the best `k` candidates, and a mask of the queries that may have nearer rows."""
        xp = ctx.xp
        embeddings = self._embed_in_tiles(queries, batch_slice, ctx)
        embedded_distances, candidates = self.find_candidates(
            embeddings, candidate_count, batch_slice, ctx
        )

        def rerank_tile(set_slice: slice, query_slice: slice) -> tuple[Array, ...]:
            query_tile = members(queries, set_slice)[:, query_slice, :]
            embedding_tile = members(embeddings, set_slice)[:, query_slice, :]
            indices = candidates[set_slice, query_slice, :]
            sets = compose_slices(batch_slice, set_slice)
            rows = gather(members(self.rows, sets), indices)
            distances = self.compute_distances(query_tile[:, :, None, :], rows, sets, ctx)
            distances = xp.where(xp.isnan(distances), xp.inf, distances)
            if bool(xp.any(_find_inversions(distances, indices))):
                distances, indices = Nearest(k).reduce_unordered(distances, indices, ctx)
            kth_distances = distances[..., k - 1]
            bounds = self.bound_embedded_distances(kth_distances, query_tile, embedding_tile, ctx)
            is_resolved = bounds < embedded_distances[set_slice, query_slice, -1]
            return distances[..., :k], indices[..., :k], ~is_resolved

        batch, m, _ = candidates.shape
        tile_size = ctx.per_thread().tile_bytes // (candidate_count * self.bytes_per_pair)
        return fill_tiles(rerank_tile, batch, m, tile_size, ctx, threads=ctx.threads)

    def _deduplicate_rows(self, k: int, candidate_count: int, ctx: Context) -> None:
        """Without this, a list would have to grow until it held every duplicate of its last row."""
        if self.rows.shape[0] != 1 or (self._deduplicated and self._deduplicated.k == k):
            return
        rows = self.select_relevant_columns(self.rows[0, ...])
        indices = find_first_duplicates(
            rows, k, ctx, min_dropped_fraction=candidate_count / self.row_count
        )
        storage = None if indices is None else self.select_rows(indices)
        self._deduplicated = _Deduplicated(k, indices, storage)

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        xp = ctx.xp
        first_set = slice(0, 1)
        queries = self.prepare_rows(queries, ctx)
        embeddings = self._embed_in_tiles(queries, first_set, ctx)
        bounds = self.bound_embedded_distances(reduction.limits[None, :], queries, embeddings, ctx)
        embedded_reduction = reduction._replace(limits=bounds[0, :])
        lists = self.embedded_storage.find_within(embeddings, embedded_reduction, ctx)

        query_indices = lists.get_query_indices(ctx)
        distances = ctx.empty(lists.pair_count)
        for tile in tiles(lists.pair_count, ctx.tile_bytes // (2 * self.bytes_per_pair)):
            query_tile = gather(queries, query_indices[None, tile, None])
            row_tile = gather(self.rows, lists.indices[None, tile, None])
            distances[tile] = self.compute_distances(query_tile, row_tile, first_set, ctx)[0, :, 0]
        lists = lists._replace(values=distances)
        del distances
        if self.may_be_undefined:
            lists = lists.drop_pairs(xp.isnan(lists.values), ctx)
            query_indices = lists.get_query_indices(ctx)

        if reduction.order != ListOrder.DISTANCE:
            return lists
        is_same_query = query_indices[1:] == query_indices[:-1]
        if not bool(xp.any(_find_inversions(lists.values, lists.indices) & is_same_query)):
            return lists
        m = queries.shape[1]
        return RaggedNeighbors.sort_pairs(lists.values, query_indices, lists.indices, m, ctx)

    def _embed_in_tiles(self, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        def embed_tile(set_slice: slice, row_slice: slice) -> tuple[Array]:
            row_tile = members(rows, set_slice)[:, row_slice, :]
            return (self.embed_rows(row_tile, compose_slices(batch_slice, set_slice), ctx),)

        batch = max(rows.shape[0], members(self.X, batch_slice).shape[0])
        tile_size = ctx.per_thread().tile_bytes // self.bytes_per_pair
        return fill_tiles(embed_tile, batch, rows.shape[1], tile_size, ctx, threads=ctx.threads)[0]


def find_out_of_range(sums: Array) -> Array:
    """Return a mask of the `sums` that may have lost terms to overflow or underflow."""
    return ~((sums >= 2.0**-900) & (sums < math.inf))


def _find_inversions(distances: Array, indices: Array) -> Array:
    """Return a mask of the adjacent entries that are not ordered by (distance, row index)."""
    first = distances[..., :-1]
    second = distances[..., 1:]
    return (first > second) | ((first == second) & (indices[..., :-1] > indices[..., 1:]))
