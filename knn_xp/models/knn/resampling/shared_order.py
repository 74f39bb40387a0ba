"""One search of the full data set, from which each resample takes its neighbours.

A *rank* is an index into one query's list. A *position* is an index into all the lists, flattened.
"""

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.knn import ResampleRanksKernel
from knn_xp.models.knn.aggregation.aggregator import Aggregator
from knn_xp.models.knn.aggregation.cutoffs import is_tied_with_next
from knn_xp.models.knn.aggregation.neighborhoods import Neighborhoods
from knn_xp.models.knn.interfaces import KNNOptions, NeighborSearcher
from knn_xp.models.knn.neighbor_lists import NeighborLists
from knn_xp.models.knn.ties.entries import WeightedEntries
from knn_xp.models.protocol import Estimate
from knn_xp.models.training import Training
from knn_xp.search.reductions import Nearest
from knn_xp.search.storage import Storage

# Within these limits, a GPU sorts all rows for all queries in about the time of a synchronisation.
_MAX_FULL_SORT_ROWS = 2**10
_MAX_FULL_SORT_CELLS = 2**20
# Lists that are too short grow by this factor.
_GROWTH_FACTOR = 4


class SharedLists(NamedTuple):
    """Each query's nearest rows in the full data set, `(1, m, length)`."""

    distances: Array
    indices: Array
    has_tie: bool
    """Whether any list has a tie to share."""

    def select_queries(self, queries: slice, length: int | None = None) -> "SharedLists":
        """Return the lists of `queries`, truncated to `length` if that is given."""
        distances = self.distances[:, queries, :length]
        indices = self.indices[:, queries, :length]
        return SharedLists(distances, indices, self.has_tie)


type RankAggregator = Callable[[slice, SharedLists, Array], Estimate]
"""Takes a tile of queries, their lists, and the ranks `(k, m, batch)` of each resample's rows."""


@dataclass(frozen=True)
class ResampledLists(NeighborLists):
    """One list `(1, m, length)` for each query, from which each resample takes its `positions`."""

    positions: Array = None
    has_tie: bool = True

    def find_tied_queries(self, rule: Aggregator, ctx: Context) -> Array:
        if not self.has_tie:
            return None
        is_tied = ctx.xp.any(is_tied_with_next(self.distances, rule.tie_tolerance), axis=-1)
        return is_tied if bool(ctx.xp.any(is_tied)) else None

    def estimate_in_order(
        self, data: Training, ignored_queries: Array, rule: Aggregator, ctx: Context
    ) -> Estimate:
        shared = Neighborhoods.from_indices(data, self.distances, self.indices)
        if ignored_queries is not None:
            shared = shared.mask_queries(ignored_queries)
        y = take_positions(shared.y, self.positions, ctx)
        weights = None
        if shared.weights is not None:
            weights = take_positions(shared.weights, self.positions, ctx)
        distances = take_distances(rule, self.distances, self.positions, ctx)
        return rule.aggregate(Neighborhoods(distances, y, weights), ctx)


def choose_list_length(model: KNNOptions, size: int, n: int) -> int:
    """Return the initial length of the lists, for resamples of `size` out of `n` rows."""
    return _estimate_list_length(max(model.k) + 1, size, n)


class SharedOrder:
    """A `ResampleEstimator`. A resample's neighbours are the first listed rows that it contains.

    `size` is the number of rows in a resample. `lists` may hold an earlier search of `storage`.
    """

    def __init__(
        self,
        fit: NeighborSearcher,
        storage: Storage,
        queries: Array,
        size: int,
        ctx: Context,
        lists: SharedLists | None = None,
    ) -> None:
        self.fit = fit
        self.storage = storage
        self.queries = queries
        self._list_ctx = ctx.divided(4)
        self._k = min(fit.rule.required_row_count, size)
        self._kernel = _find_rank_kernel(storage.row_count, ctx)
        self._lock = threading.Lock()
        if lists is None:
            all_queries = slice(0, queries.shape[1])
            lists = self._search(all_queries, self._choose_initial_length(size), self._list_ctx)
        self.lists = lists

    def __call__(
        self, counts: Array, seeds: np.ndarray, ctx: Context
    ) -> Callable[[slice], Estimate]:
        fit = self.fit
        row_counts = transpose_counts(counts, ctx)

        @functools.cache
        def get_entries() -> WeightedEntries:
            distinct_rows = fit.get_distinct_rows(fit.rule.pools_targets)
            return WeightedEntries(distinct_rows, to_host(counts), ctx)

        def aggregate_ranks(tile: slice, lists: SharedLists, ranks: Array) -> Estimate:
            resampled_lists = ResampledLists(
                queries=self.queries[:, tile, :],
                distances=lists.distances,
                indices=lists.indices,
                get_entries=get_entries,
                positions=convert_to_positions(ranks, lists, ctx),
                has_tie=lists.has_tie,
            )
            return fit.aggregate(resampled_lists, ctx)

        return lambda tile: self._estimate_tile(aggregate_ranks, row_counts, tile, ctx)

    def _choose_initial_length(self, size: int) -> int:
        row_count = self.storage.row_count
        cell_count = self.queries.shape[1] * row_count
        max_cells = min(_MAX_FULL_SORT_CELLS, self._list_ctx.memory // 16)
        if self._kernel and row_count <= _MAX_FULL_SORT_ROWS and cell_count <= max_cells:
            return row_count  # full lists are never too short, so no block synchronises to check
        return _estimate_list_length(self._k, size, self.fit.data.X.shape[1])

    def _search(self, query_slice: slice, length: int, ctx: Context) -> SharedLists:
        queries = self.queries[:, query_slice, :]
        reduction = Nearest(min(length, self.storage.row_count))
        max_abs = self.fit.data.size

        def search_tile(_: slice, tile: slice) -> tuple[Array, Array]:
            return self.storage.find_nearest(queries[:, tile, :], reduction, ctx, max_abs=max_abs)

        tile_size = ctx.memory // self.storage.estimate_query_bytes(reduction.k)
        distances, indices = fill_tiles(search_tile, 1, queries.shape[1], tile_size, ctx)
        has_tie = False
        if self.fit.model.ties == "share":
            has_tie = bool(ctx.xp.any(is_tied_with_next(distances, self.fit.rule.tie_tolerance)))
        return SharedLists(distances, indices, has_tie)

    def _estimate_tile(
        self, aggregate_ranks: RankAggregator, row_counts: Array, tile: slice, ctx: Context
    ) -> Estimate:
        """Call `aggregate_ranks` once the lists are long enough for `row_counts` `(n, batch)`."""
        n = self.storage.row_count
        m = tile.stop - tile.start
        find_ranks = self._kernel.find_ranks if self._kernel else _find_ranks
        lists = self.lists.select_queries(tile)
        while True:
            length = lists.indices.shape[2]
            ranks = find_ranks(row_counts, lists.indices[0, ...], self._k, ctx)
            if self._kernel and length == n and not lists.has_tie:
                return aggregate_ranks(tile, lists, ranks)
            if ranks is not None:
                required_length = min(self._find_required_length(lists, ranks[-1, ...], ctx), n)
                if required_length <= length:
                    lists = lists.select_queries(slice(None), required_length)
                    return aggregate_ranks(tile, lists, ranks)

            length = min(_GROWTH_FACTOR * length, n)
            if m > 1 and 64 * m * length > ctx.memory // 4:
                parts = [
                    self._estimate_tile(aggregate_ranks, row_counts, half, ctx)
                    for half in _split_in_half(tile)
                ]
                return Estimate.concatenate(parts, ctx)
            lists = self._lengthen_lists(tile, length, ctx)

    def _lengthen_lists(self, tile: slice, length: int, ctx: Context) -> SharedLists:
        """With long ties most blocks need longer lists, so all are replaced if memory allows."""
        query_count = self.queries.shape[1]
        if 16 * query_count * length > self._list_ctx.memory:
            return self._search(tile, length, ctx)
        with self._lock:
            if self.lists.indices.shape[2] < length:
                self.lists = self._search(slice(0, query_count), length, ctx.divided(4))
        return self.lists.select_queries(tile)

    def _find_required_length(self, lists: SharedLists, last_ranks: Array, ctx: Context) -> int:
        """`last_ranks` `(m, batch)` holds the rank of each resample's k-th neighbour."""
        length = int(ctx.xp.max(last_ranks)) + 1
        return length + 1 if self.fit.model.ties == "share" else length  # one more reveals a tie


def convert_to_positions(ranks: Array, lists: SharedLists, ctx: Context) -> Array:
    """Return `ranks` `(k, m, batch)` as positions in the flattened `lists`."""
    _, m, length = lists.indices.shape
    return ranks + ctx.arange(0, m * length, length)[:, None]


def take_positions(values: Array, positions: Array, ctx: Context) -> Array:
    """Take `positions` `(k, m, batch)` of `values` `(1, m, length, ...)`: `(batch, m, k, ...)`."""
    xp = ctx.xp
    selected = take_rows(xp.reshape(values, (-1, *values.shape[3:])), positions)
    return xp.permute_dims(selected, (2, 1, 0, *range(3, selected.ndim)))


def take_distances(rule: Aggregator, distances: Array, positions: Array, ctx: Context) -> Array:
    """As `take_positions`, except that uniform weights get a placeholder of the right shape."""
    if rule.weights == "uniform":
        return ctx.xp.broadcast_to(distances[..., :1], (1, distances.shape[1], positions.shape[0]))
    return take_positions(distances, positions, ctx)


def transpose_counts(counts: Array, ctx: Context) -> Array:
    """Return `counts` `(batch, n)` as contiguous `(n, batch)`, so steps run along replicates."""
    return ctx.xp.reshape(ctx.xp.reshape(counts.T, (-1,)), counts.shape[::-1])


def _find_rank_kernel(n: int, ctx: Context) -> ResampleRanksKernel | None:
    """Only a GPU has this kernel, because there `_find_ranks` would synchronise at every rank."""
    kernel = kernels.find_kernel(registry.RESAMPLE_RANKS, ctx, seconds_saved=0)
    return kernel if kernel is not None and kernel.supports_row_count(n, ctx) else None


def _find_ranks(row_counts: Array, indices: Array, k: int, ctx: Context) -> Array:
    """Return the ranks `(k, m, batch)` in `indices` of each resample's neighbours.

    The rank of neighbour j is the number of ranks at which the cumulative count is at most j. The
    result is None if the lists are too short.
    """
    xp = ctx.xp
    m, length = indices.shape
    batch = row_counts.shape[1]
    dtype = xp.int16 if length < 2**13 and row_counts.dtype == xp.int16 else xp.int32
    cumulative_counts = ctx.zeros((m, batch), dtype)
    ranks = ctx.zeros((k, m, batch), dtype)
    neighbor_numbers = ctx.arange(k, dtype=dtype)[:, None, None]
    previous_max = 0
    for rank in range(length):
        cumulative_counts += take_rows(row_counts, indices[:, rank])
        min_count = int(xp.min(cumulative_counts))
        max_count = min(k, int(xp.max(cumulative_counts)))
        ranks[previous_max:max_count, ...] = rank
        if min_count >= k:
            return ranks
        # Only neighbours that some resamples have reached, and others have not, need an update.
        active = slice(min_count, max_count)
        ranks[active, ...] += xp.astype(cumulative_counts <= neighbor_numbers[active, ...], dtype)
        previous_max = max_count
    return None


def _split_in_half(tile: slice) -> list[slice]:
    m = tile.stop - tile.start
    halves = tiles(m, (m + 1) // 2)
    return [slice(tile.start + half.start, tile.start + half.stop) for half in halves]


def _estimate_list_length(k: int, size: int, n: int) -> int:
    """Return a list length that almost surely includes `k` of a resample's `size` rows."""
    return min(n, math.ceil((k + 6 * math.sqrt(k) + 14) * n / size))
