"""Neighbour lists that are lengthened until they hold every row tied at the k-th distance.

Duplicate rows are first merged into one *entry*, so that a million cost no more than one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather
from knn_xp.backend.copies import comparable, number_copies, totals
from knn_xp.backend.sparse import is_sparse
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import reuse_memory, tiles
from knn_xp.models.knn.aggregation.aggregator import Aggregator
from knn_xp.models.knn.aggregation.neighborhoods import Neighborhoods
from knn_xp.models.knn.held_out.search import HeldOutSearch
from knn_xp.models.knn.recompute import QuerySelector, recompute_masked
from knn_xp.models.knn.ties.probes import select_probe_queries
from knn_xp.models.knn.ties.remainder import TieRemainder
from knn_xp.models.protocol import Estimate
from knn_xp.models.training import Training
from knn_xp.search.reductions import Nearest, Neighbors
from knn_xp.search.storage import Storage

# Finding this many extra neighbours costs less than merging duplicates and preparing a new search.
_MAX_UNMERGED_DUPLICATES = 8
# A probe searches for this many times the default number of entries. The other queries then get
# lists that would be complete for this fraction of the probe's. Those that are not complete get a
# multiple of the probe's longest.
_PROBE_LENGTH_FACTOR = 4
_COMPLETE_FRACTION = 0.9
_RETRY_FACTOR = 1.5
# A search is fastest on many queries, so a tile may exceed the cache by this factor.
_TILE_FACTOR = 8


class DistinctRows:
    """The training rows as entries, each of which represents the duplicates of one row.

    With `pools_targets`, rows merge even if their y differ, and an entry holds the mean of y.
    """

    has_duplicates: bool
    """Whether some row of X has enough duplicates to be worth merging."""
    is_merged: bool
    """If False, each row is its own entry."""
    first_rows: np.ndarray
    """`(batch | 1, entries)`: the first row of each entry."""
    row_entries: np.ndarray
    """`(batch | 1, n)`: the entry of each row."""

    def __init__(self, data: Training, storage: Storage, pools_targets: bool, ctx: Context) -> None:
        self.data = data
        self.storage = storage
        self.pools_targets = pools_targets
        self.ctx = ctx
        keys = storage.get_duplicate_keys()
        duplicates = _group_duplicates(keys)
        self.has_duplicates = duplicates is not None
        if self.has_duplicates and not pools_targets:
            duplicates = _group_duplicates(keys, to_host(data.y))
        self.is_merged = duplicates is not None
        if duplicates is None:
            self.first_rows = self.row_entries = np.arange(data.X.shape[1])[None]
        else:
            self.first_rows, self.row_entries = duplicates
            self.storage = storage.select_rows(ctx.asarray(self.first_rows))

    @cached_property
    def full_entries(self) -> "WeightedEntries":
        """The entries of training sets that hold each row once."""
        return WeightedEntries(self, np.ones((1, self.row_entries.shape[1])), self.ctx)

    def find_nearest(self, queries: Array, count: int, ctx: Context) -> Neighbors:
        """Return the distances and indices of the `count` nearest entries."""
        return self.storage.find_nearest(queries, Nearest(count, allows_any_farthest=True), ctx)

    def find_nearest_held_out(self, queries: Array, count: int, ctx: Context) -> Neighbors:
        """As `find_nearest`, for training rows, each under the metric of a fit without it."""
        xp = ctx.xp
        searcher = self._held_out_search or self
        if not self.has_duplicates:
            return searcher.find_nearest(queries, count, ctx)
        # Each run of equal queries is searched once.
        keys = comparable(queries) if is_sparse(queries) else queries
        starts_run = xp.any(keys[:, 1:, :] != keys[:, :-1, :], axis=(0, 2))
        runs = xp.cumulative_sum(xp.astype(starts_run, xp.int64), include_initial=True)[None, :]
        run_starts = xp.concat([ctx.zeros(1, xp.int64), xp.nonzero(starts_run)[0] + 1])[None, :]
        distances, entries = searcher.find_nearest(gather(queries, run_starts), count, ctx)
        return gather(distances, runs), gather(entries, runs)

    @cached_property
    def _held_out_search(self) -> HeldOutSearch | None:
        row_indices = self.ctx.asarray(self.first_rows[0]) if self.is_merged else None
        return HeldOutSearch.from_storage(self.storage, row_indices)


class WeightedEntries:
    """Training sets that hold each row of `rows` as often as `row_counts` `(batch | 1, n)` says."""

    def __init__(self, rows: DistinctRows, row_counts: np.ndarray, ctx: Context) -> None:
        data = rows.data
        entry_count = rows.first_rows.shape[1]
        self._rows = rows
        self._row_entries = ctx.asarray(rows.row_entries)
        self._rows_per_entry = float(row_counts[0].sum()) / entry_count
        sample_weights = np.ones((1, 1)) if data.weights is None else to_host(data.weights)
        row_weights = row_counts * sample_weights
        self._has_zero_weights = not row_weights.all()
        if rows.is_merged:
            self._entry_data = self._merge_rows(row_weights, ctx)
            entry_sizes = totals(rows.row_entries, row_counts, entry_count)
        else:
            self._entry_data = replace(data, weights=ctx.asarray(row_weights))
            entry_sizes = row_counts
        self._entry_sizes = ctx.asarray(entry_sizes, ctx.xp.float64)
        self._remainders: dict[int | None, TieRemainder] = {}

    def _merge_rows(self, row_weights: np.ndarray, ctx: Context) -> Training:
        """Return the training data with one y, weight and noise variance for each entry."""
        rows = self._rows
        data = rows.data
        entry_count = rows.first_rows.shape[1]
        entry_weights = totals(rows.row_entries, row_weights, entry_count)
        y = gather(data.y, ctx.asarray(rows.first_rows))
        divisors = np.where(entry_weights > 0, entry_weights, 1)
        fractions = row_weights / gather(divisors, rows.row_entries)
        if rows.pools_targets and data.classes is None:
            # Means are taken relative to each entry's first y.
            differences = to_host(data.y - gather(y, self._row_entries)) * fractions[..., None]
            shifts = [
                totals(rows.row_entries, column, entry_count)
                for column in np.moveaxis(differences, 2, 0)
            ]
            y = y + ctx.asarray(np.stack(shifts, axis=2))
        variances = None
        if data.variances is not None:  # only `simulate` sets these, and it holds each row once
            row_variances = fractions**2 * to_host(data.row_variances(ctx))
            variances = ctx.asarray(totals(rows.row_entries, row_variances, entry_count))
        return replace(data, y=y, weights=ctx.asarray(entry_weights), variances=variances)

    def estimate(
        self, queries: Array, held_out_rows: Array, rule: Aggregator, ctx: Context
    ) -> Estimate:
        """Estimate at `queries` `(batch | 1, m, p)`, each without its entry of `held_out_rows`.

        `held_out_rows` is `(1, m)`, or None.
        """
        if not self._rows.has_duplicates:
            return self._estimate_in_tiles(queries, held_out_rows, rule, ctx)

        # If rows have many duplicates then so do queries, and each group needs only one estimate.
        data = self._rows.data
        keys = [queries]
        if held_out_rows is not None and rule.class_count:
            # Held-out rows are interchangeable if their classes and weights are equal too.
            keys.append(gather(data.y, held_out_rows))
            if data.weights is not None:
                keys.append(gather(data.weights[..., None], held_out_rows))
        first_queries, groups = number_copies(*map(comparable, keys))
        if held_out_rows is None or rule.class_count:
            return self._estimate_subset(queries, held_out_rows, first_queries, groups, rule, ctx)

        is_simple_median = rule.statistic == "median" and data.width == 1 and data.weights is None
        if is_simple_median and data.batch == 1 and 4 * first_queries.size < groups.size:
            return self._estimate_held_out_medians(queries, held_out_rows, groups[0], rule, ctx)
        order = np.argsort(groups, axis=1)  # adjacent duplicates share a search
        inverse = np.argsort(order, axis=1)
        return self._estimate_subset(queries, held_out_rows, order, inverse, rule, ctx)

    def _estimate_subset(
        self,
        queries: Array,
        held_out_rows: Array,
        subset: np.ndarray,
        inverse: np.ndarray,
        rule: Aggregator,
        ctx: Context,
    ) -> Estimate:
        """Estimate at the query indices `subset`; query i gets the result at `inverse[i]`."""
        subset = ctx.asarray(subset)
        inverse = ctx.asarray(inverse)
        if held_out_rows is not None:
            held_out_rows = gather(held_out_rows, subset)
        estimate = self._estimate_in_tiles(gather(queries, subset), held_out_rows, rule, ctx)
        return estimate.combine(lambda array: gather(array, inverse))

    def _estimate_held_out_medians(
        self,
        queries: Array,
        held_out_rows: Array,
        groups: np.ndarray,
        rule: Aggregator,
        ctx: Context,
    ) -> Estimate:
        """Leaving a row out moves a median to one of two values, by which side its y is on.

        In each of the `groups` of equal rows, those with the least and greatest y give both values.
        """
        y = gather(self._rows.data.y, held_out_rows)[:, :, None, :]
        order = np.lexsort([to_host(y).ravel(), groups])
        group_ends = np.cumsum(np.bincount(groups))
        least_rows = order[None, np.r_[0, group_ends[:-1]]]
        greatest_rows = order[None, group_ends - 1]
        medians = 0
        for statistic in ("lower median", "upper median"):
            one_sided = replace(rule, statistic=statistic)
            high, low = (
                self._estimate_subset(queries, held_out_rows, subset, groups[None], one_sided, ctx)
                for subset in (least_rows, greatest_rows)
            )
            medians += ctx.xp.where(low.values < y, low.values, high.values) / 2
        return Estimate(medians)

    def _estimate_in_tiles(
        self,
        queries: Array,
        held_out_rows: Array,
        rule: Aggregator,
        ctx: Context,
        list_lengths: Sequence[int] = (),
    ) -> Estimate:
        """Search for each of `list_lengths` in turn; by default, for those that usually suffice."""
        entry_count = self._entry_sizes.shape[1]
        list_length, *next_lengths = list_lengths or self._choose_list_lengths(queries, rule, ctx)
        list_length = min(entry_count, list_length)
        remainder = self._get_remainder(rule, entry_count - list_length)

        stored_length = list_length if remainder is None else list_length + (rule.class_count or 1)
        bytes_per_query = (
            100 * stored_length
            + rule.estimate_query_bytes(stored_length, self._entry_data.width, ctx)
            + self._rows.storage.estimate_query_bytes(list_length)
        )
        batch = max(self._entry_data.batch, queries.shape[0])
        thread_ctx = ctx.per_thread()
        tile_bytes = min(thread_ctx.memory, _TILE_FACTOR * thread_ctx.tile_bytes)
        query_tiles = tiles(queries.shape[1], tile_bytes // (batch * bytes_per_query))
        thread_count = min(ctx.threads, len(query_tiles))
        reuse_memory(thread_ctx)
        if thread_count > 1:
            ctx = thread_ctx

        def estimate_tile(tile: slice) -> Estimate:
            tile_rows = None if held_out_rows is None else held_out_rows[:, tile]
            return self._estimate_from_lists(
                queries[:, tile, :], tile_rows, rule, ctx, [list_length, *next_lengths], remainder
            )

        return Estimate.concatenate(run_parallel(estimate_tile, query_tiles, thread_count), ctx)

    def _estimate_from_lists(
        self,
        queries: Array,
        held_out_rows: Array,
        rule: Aggregator,
        ctx: Context,
        list_lengths: Sequence[int],
        remainder: TieRemainder | None,
    ) -> Estimate:
        """Search for the first of `list_lengths`, and for more where a list may end in a tie."""
        list_length, *next_lengths = list_lengths
        neighbors = self._find_neighborhoods(queries, held_out_rows, list_length, ctx)
        is_incomplete: Array = None
        if list_length < self._entry_sizes.shape[1]:
            is_incomplete = _find_incomplete_lists(neighbors, rule, ctx)
        is_search_shared = neighbors.distances.shape[0] == 1

        if remainder is not None and is_incomplete.any():
            is_needed = is_incomplete
            if is_search_shared:
                is_needed = is_incomplete.any(axis=0, keepdims=True)
            tie_totals, is_known = remainder.sum_through_ties(
                queries, neighbors.distances[..., -1], is_needed, rule.tie_tolerance, ctx
            )
            neighbors = remainder.append_entries(
                neighbors, tie_totals, is_known, self._rows.data, held_out_rows
            )
            is_incomplete &= ~is_known | (neighbors.counts.sum(axis=-1) < rule.required_row_count)
        if held_out_rows is not None:
            neighbors = rule.rebalance_classes(neighbors, gather(self._rows.data.y, held_out_rows))
        if is_incomplete is None:
            return rule.aggregate(neighbors, ctx)
        if is_search_shared:  # resamples continue to share one search and one sort
            is_incomplete = ctx.xp.any(is_incomplete, axis=0, keepdims=True)

        def aggregate_lists() -> Estimate:
            masked = neighbors.mask_queries(is_incomplete) if self._has_zero_weights else neighbors
            return rule.aggregate(masked, ctx)

        def search_again(select: QuerySelector) -> Estimate:
            last_distances = select(neighbors.distances[..., -1])
            next_length = self._rows.storage.choose_next_k(list_length, last_distances)
            return self._estimate_in_tiles(
                select(queries), select(held_out_rows), rule, ctx, next_lengths or [next_length]
            )

        return recompute_masked(is_incomplete, aggregate_lists, search_again, ctx)

    def _get_remainder(self, rule: Aggregator, unlisted_count: int) -> TieRemainder | None:
        """Return None unless rows are sparse, and tied rows matter only through their totals."""
        storage = self._rows.storage
        class_count = rule.class_count
        can_pool = (class_count or rule.pools_targets) and self._entry_data.variances is None
        if not (storage.has_long_ties and can_pool and unlisted_count > (class_count or 1)):
            return None
        if class_count not in self._remainders:
            self._remainders[class_count] = TieRemainder(
                storage, self._entry_data, self._entry_sizes, class_count
            )
        return self._remainders[class_count]

    def _choose_list_lengths(self, queries: Array, rule: Aggregator, ctx: Context) -> list[int]:
        """Return increasing numbers of entries that usually hold k rows and their last tie."""
        k = rule.required_row_count
        length = (k + 3 * math.sqrt(k)) / self._rows_per_entry
        if self._rows_per_entry >= 1:
            length = min(k, length)
        length = _MAX_UNMERGED_DUPLICATES + math.ceil(length)
        probe_queries = select_probe_queries(queries, ctx)
        entry_count = self._entry_sizes.shape[1]
        if probe_queries is None or length >= entry_count:
            return [length]

        probe_length = min(entry_count, _PROBE_LENGTH_FACTOR * length)
        neighbors = self._find_neighborhoods(probe_queries, None, probe_length, ctx)
        distances = np.broadcast_to(neighbors.distances, neighbors.counts.shape)
        kth_indices = np.argmax(np.cumsum(neighbors.counts, axis=-1) >= k, axis=-1, keepdims=True)
        limits = np.take_along_axis(distances, kth_indices, axis=-1) * (1 + rule.tie_tolerance)
        tie_stops = np.sort(np.count_nonzero(distances <= limits, axis=-1), axis=None)
        # One more entry shows where the tie ends, and another may be a held-out row.
        usual_length = int(tie_stops[int(_COMPLETE_FRACTION * len(tie_stops))]) + 2
        return [usual_length, int(_RETRY_FACTOR * tie_stops[-1]) + 3]

    def _find_neighborhoods(
        self, queries: Array, held_out_rows: Array, list_length: int, ctx: Context
    ) -> Neighborhoods:
        xp = ctx.xp
        rows = self._rows
        search = rows.find_nearest if held_out_rows is None else rows.find_nearest_held_out
        distances, entries = search(queries, list_length, ctx)
        neighbors = Neighborhoods.from_indices(self._entry_data, distances, entries)
        counts = neighbors.weights  # Without sample weights, each row weighs 1.
        if rows.data.weights is not None:
            counts = gather(self._entry_sizes, entries)
        if held_out_rows is None:
            return replace(neighbors, counts=counts)

        # Subtract each held-out row from its entry: first its count, then its weight and its y.
        removed = float64(entries == gather(self._row_entries, held_out_rows)[..., None])
        counts = counts - removed
        if rows.data.weights is not None:
            removed = removed * gather(rows.data.weights, held_out_rows)[..., None]
        weights = xp.where(counts > 0, neighbors.weights - removed, 0.0)
        y = neighbors.y
        if rows.pools_targets and rows.is_merged:
            ratios = removed / xp.where(weights > 0, weights, xp.inf)
            y = y + ratios[..., None] * (y - gather(rows.data.y, held_out_rows)[:, :, None, :])
        return replace(neighbors, y=y, weights=weights, counts=counts)


def _find_incomplete_lists(neighbors: Neighborhoods, rule: Aggregator, ctx: Context) -> Array:
    """A list is certain to hold only those rows that are strictly nearer than its last entry."""
    limits = neighbors.distances[..., -1:] * (1 - 3 * rule.tie_tolerance)
    certain_counts = ctx.xp.vecdot(float64(neighbors.distances < limits), neighbors.counts)
    return certain_counts < rule.required_row_count


def _group_duplicates(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `number_copies(*keys)`, or None if no row has enough duplicates to merge."""
    first_rows, row_entries = number_copies(*keys)
    max_size = totals(row_entries, np.ones(1), first_rows.shape[1]).max()
    return (first_rows, row_entries) if max_size > _MAX_UNMERGED_DUPLICATES else None
