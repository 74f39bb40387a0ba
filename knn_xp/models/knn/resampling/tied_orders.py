"""Shared orders for data in which most queries have a tie.

A plain `SharedOrder` searches each tied query again. These share the ties within the lists.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.copies import totals
from knn_xp.backend.tiles import tiles
from knn_xp.models.knn.aggregation.cutoffs import is_tied_with_next
from knn_xp.models.knn.aggregation.neighborhoods import Neighborhoods
from knn_xp.models.knn.aggregation.statistics import MEDIAN_OFFSETS
from knn_xp.models.knn.resampling.shared_order import (
    SharedLists,
    SharedOrder,
    convert_to_positions,
    take_distances,
    take_positions,
    transpose_counts,
)
from knn_xp.models.knn.resampling.tie_groups import TieGroups
from knn_xp.models.protocol import Estimate


class TiedOrder(SharedOrder):
    """An order whose lists hold complete ties."""

    def _find_required_length(self, lists: SharedLists, last_ranks: Array, ctx: Context) -> int:
        """The lists must hold each last neighbour's whole tie, and one entry beyond it."""
        xp = ctx.xp
        distances = lists.distances
        max_ranks = xp.astype(xp.max(last_ranks, axis=1), xp.int64)[None, :, None]
        max_ranks = xp.minimum(max_ranks, distances.shape[2] - 1)
        last_distances = xp.take_along_axis(distances, max_ranks, axis=-1)
        limits = last_distances * (1 + 3 * self.fit.rule.tie_tolerance)
        return int(xp.max(xp.count_nonzero(distances <= limits, axis=-1))) + 1

    def _group_ties(self, lists: SharedLists, ranks: Array, ctx: Context) -> TieGroups:
        is_tied = is_tied_with_next(lists.distances[0, ...], self.fit.rule.tie_tolerance)
        max_ranks = ctx.xp.max(ranks[-1, ...], axis=1)
        return TieGroups(to_host(lists.indices[0, ...]), to_host(is_tied), to_host(max_ranks))


class PooledOrder(TiedOrder):
    """For means and votes: each neighbour contributes the mean y and mean weight of its tie."""

    def __init__(self, base: SharedOrder, size: int, ctx: Context) -> None:
        fit = base.fit
        data = fit.weighted_data
        rows = fit.get_distinct_rows(fit.rule.pools_targets)
        lists = None if rows.is_merged else base.lists
        super().__init__(fit, rows.storage, base.queries, size, ctx, lists)
        self._rows = rows

        # A row's terms are 1, its weight if it has one, and its weighted targets unless it votes.
        terms = [np.ones((data.X.shape[1], 1))]
        if data.weights is not None:
            terms.append(to_host(data.weights).T)
        self._labels = None
        if data.classes is None:
            terms.append(to_host(data.y[0, ...]) * terms[-1])
        else:
            self._labels = take_rows(data.y[0, :, 0], ctx.asarray(rows.first_rows[0]))
        self._terms = np.concat(terms, axis=1)

    def __call__(
        self, counts: Array, seeds: np.ndarray, ctx: Context
    ) -> Callable[[slice], Estimate]:
        xp = ctx.xp
        entry_sums = self._sum_entries(counts, ctx)
        count_dtype = xp.int32 if self._rows.is_merged else counts.dtype
        entry_counts = xp.astype(entry_sums[:, 0, :], count_dtype)

        def aggregate_ranks(_: slice, lists: SharedLists, ranks: Array) -> Estimate:
            return self._aggregate_ties(entry_sums, lists, ranks, ctx)

        return lambda tile: self._estimate_tile(aggregate_ranks, entry_counts, tile, ctx)

    def _aggregate_ties(
        self, entry_sums: Array, lists: SharedLists, ranks: Array, ctx: Context
    ) -> Estimate:
        rule = self.fit.rule
        _, m, batch = ranks.shape
        ties = self._group_ties(lists, ranks, ctx)
        bytes_per_tie = 24 * (rule.class_count or 1) * entry_sums.shape[1] * batch
        if m > 1 and len(ties.starts) * bytes_per_tie > ctx.memory // 4:
            parts = [
                self._aggregate_ties(entry_sums, lists.select_queries(half), ranks[:, half, :], ctx)
                for half in tiles(m, (m + 1) // 2)
            ]
            return Estimate.concatenate(parts, ctx)

        positions = convert_to_positions(ranks, lists, ctx)
        # Indices into the flattened axes `(ties, batch)`.
        mean_indices = take_rows(ctx.asarray(ties.tie_indices * batch), positions)
        mean_indices += ctx.arange(batch)
        y, weights = (
            None if means is None else take_positions(means[None, ...], mean_indices, ctx)
            for means in self._compute_tie_means(ties, entry_sums, ctx)
        )
        distances = take_distances(rule, lists.distances, positions, ctx)
        return replace(rule, class_count=None).aggregate(Neighborhoods(distances, y, weights), ctx)

    def _sum_entries(self, counts: Array, ctx: Context) -> Array:
        """Return the terms summed over each entry's rows, `(entries, terms, batch)`."""
        if not self._rows.is_merged:
            row_counts = float64(transpose_counts(counts, ctx))
            return ctx.asarray(self._terms[..., None]) * row_counts[:, None, :]
        host_counts = to_host(counts)
        sums = [
            totals(self._rows.row_entries, host_counts * term, self.storage.row_count).T
            for term in self._terms.T
        ]
        return ctx.asarray(np.ascontiguousarray(np.stack(sums, axis=1)))

    def _compute_tie_means(
        self, ties: TieGroups, entry_sums: Array, ctx: Context
    ) -> tuple[Array, Array]:
        """Return each tie's mean targets `(ties, batch, width)`, and its mean weight or None."""
        xp = ctx.xp
        _, term_count, batch = entry_sums.shape
        class_count = self.fit.rule.class_count or 1
        has_weights = self.fit.weighted_data.weights is not None
        weight_term = 1 if has_weights else 0

        sums = ties.sum_terms(
            xp.reshape(entry_sums, (-1, term_count * batch)), self._labels, class_count, ctx
        )
        sums = xp.reshape(sums, (-1, class_count, term_count, batch))
        if self._labels is None:
            target_sums = sums[:, 0, weight_term + 1 :, :]
            sums = sums[:, 0, ...]
        else:
            target_sums = sums[:, :, weight_term, :]
            sums = xp.sum(sums, axis=1)
        weight_sums = sums[:, weight_term, :]
        means = (target_sums / xp.where(weight_sums > 0, weight_sums, 1.0)[:, None, :]).mT
        if not has_weights:
            return means, None
        return means, weight_sums / xp.maximum(sums[:, 0, :], 1.0)


class MedianOrder(TiedOrder):
    """For unweighted medians: each list is sorted by y once, for all resamples."""

    def __init__(self, base: SharedOrder, size: int, ctx: Context) -> None:
        super().__init__(base.fit, base.storage, base.queries, size, ctx, base.lists)
        self._y = to_host(self.fit.data.y[0, :, 0])

    def __call__(
        self, counts: Array, seeds: np.ndarray, ctx: Context
    ) -> Callable[[slice], Estimate]:
        row_counts = transpose_counts(counts, ctx)
        float_counts = float64(row_counts)

        def aggregate_ranks(_: slice, lists: SharedLists, ranks: Array) -> Estimate:
            return self._aggregate_ties(float_counts, lists, ranks, ctx)

        return lambda tile: self._estimate_tile(aggregate_ranks, row_counts, tile, ctx)

    def _aggregate_ties(
        self, row_counts: Array, lists: SharedLists, ranks: Array, ctx: Context
    ) -> Estimate:
        xp = ctx.xp
        batch = row_counts.shape[1]
        ties = self._group_ties(lists, ranks, ctx)
        cutoffs = self._find_cutoffs(ties, convert_to_positions(ranks, lists, ctx), row_counts, ctx)

        # Queries with lists of similar length are grouped, in tiles that fit the cache.
        query_order = np.argsort(-ties.list_lengths)
        parts = []
        start = 0
        while start < len(query_order):
            length = ties.list_lengths[query_order[start]]
            tile_size = 1 + ctx.tile_bytes // (128 * length * batch)
            tile = query_order[start : start + tile_size]
            rows = ties.indices[tile, :length]
            levels = ties.levels[tile, :length]
            tile_cutoffs = [take_rows(cutoff, ctx.asarray(tile)) for cutoff in cutoffs]
            parts.append(self._compute_medians(rows, levels, row_counts, tile_cutoffs, ctx))
            start += len(tile)
        medians = take_rows(xp.concat(parts), ctx.asarray(np.argsort(query_order)))
        return Estimate(xp.permute_dims(medians, (2, 0, 1))[..., None])

    def _find_cutoffs(
        self, ties: TieGroups, positions: Array, row_counts: Array, ctx: Context
    ) -> list[Array]:
        """Return for each k `(m, 2, batch)`: the last tie's level, and its included fraction."""
        xp = ctx.xp
        batch = row_counts.shape[1]
        tie_sizes = xp.reshape(ties.sum_terms(row_counts, None, 1, ctx), (-1,))
        levels = take_rows(ctx.asarray(ties.levels.ravel()), positions)
        cutoffs = []
        for k in self.fit.rule.ks:
            last_levels = levels[k - 1, ...]
            last_ties = take_rows(ctx.asarray(ties.tie_indices), positions[k - 1, ...])
            included_counts = float64(xp.count_nonzero(levels[:k, ...] == last_levels, axis=0))
            last_sizes = take_rows(tie_sizes, last_ties * batch + ctx.arange(batch))
            cutoffs.append(xp.stack([last_levels, included_counts / last_sizes], axis=1))
        return cutoffs

    def _compute_medians(
        self,
        rows: np.ndarray,
        levels: np.ndarray,
        row_counts: Array,
        cutoffs: list[Array],
        ctx: Context,
    ) -> Array:
        """Return `(m, ks, batch)`, from lists of `rows` `(m, length)` and their tie `levels`."""
        xp = ctx.xp
        y_order = np.argsort(self._y[rows], axis=1)
        rows = np.take_along_axis(rows, y_order, axis=1)
        y = ctx.asarray(self._y[rows])
        levels = ctx.asarray(np.take_along_axis(levels, y_order, axis=1))
        counts = take_rows(row_counts, ctx.asarray(rows))
        medians = []
        for k, cutoff in zip(self.fit.rule.ks, cutoffs, strict=True):
            # Clipped to [0, 1], this is 1 before the last tie, its fraction in it, and 0 after it.
            fractions = cutoff[:, :1, :] - levels[..., None]
            fractions += cutoff[:, 1:, :]
            cumulative_counts = xp.cumulative_sum(xp.clip(fractions, 0.0, 1.0) * counts, axis=1)
            middle_indices = [
                xp.count_nonzero(cumulative_counts < k * (0.5 + offset), axis=1)
                for offset in MEDIAN_OFFSETS["median"]
            ]
            medians.append(sum(xp.take_along_axis(y, i, axis=1) / 2 for i in middle_indices))
        return xp.stack(medians, axis=1)
