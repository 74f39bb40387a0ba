"""kNN on a fold's training rows and on all rows, from one longer search of all rows."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, take_rows
from knn_xp.backend.tiles import fill_tiles
from knn_xp.models.knn.interfaces import NeighborSearcher
from knn_xp.models.knn.neighbor_lists import NeighborLists
from knn_xp.models.knn.recompute import QuerySelector, recompute_masked
from knn_xp.models.knn.ties.entries import WeightedEntries
from knn_xp.models.protocol import Estimate, train_on_rows


class FilteredFoldSearch:
    """A `FoldEstimator` that searches all rows, and drops `excluded_rows` from the lists."""

    def __init__(
        self, fit: NeighborSearcher, excluded_rows: np.ndarray, with_full_fit: bool, ctx: Context
    ) -> None:
        n = fit.data.X.shape[1]
        training_size = n - len(excluded_rows)
        self._fit = fit
        self._with_full_fit = with_full_fit
        self._row_counts = 1 - np.bincount(excluded_rows, minlength=n)[None]
        self._is_included = ctx.asarray(self._row_counts[0] > 0)
        self._k = min(fit.neighbor_count, training_size)
        # The number of included rows in a list is approximately binomial.
        fraction = training_size / n
        standard_deviation = math.sqrt(self._k * (1 - fraction))
        self._list_length = math.ceil((self._k + 4 * standard_deviation + 2) / fraction)
        self._refit: Callable[[Array], Estimate] | None = None

    def __call__(self, queries: Array, ctx: Context) -> tuple[Estimate, Estimate | None]:
        fit = self._fit
        lists = fit.find_neighbors(queries, ctx, self._list_length)

        def filter_tile(_: slice, tile: slice) -> tuple[Array, ...]:
            return self._filter_lists(lists.distances[0, tile, :], lists.indices[0, tile, :], ctx)

        tile_size = ctx.per_thread().tile_bytes // (48 * self._list_length)
        distances, indices, is_incomplete = fill_tiles(
            filter_tile, 1, queries.shape[1], tile_size, ctx, threads=ctx.threads
        )

        full_estimate = None
        if self._with_full_fit:
            full_lists = NeighborLists(
                queries,
                lists.distances[..., : fit.neighbor_count],
                lists.indices[..., : fit.neighbor_count],
            )
            full_estimate = fit.aggregate(full_lists, ctx)
        fold_estimate = recompute_masked(
            is_incomplete,
            partial(self._aggregate_lists, queries, distances, indices, is_incomplete, ctx),
            partial(self._estimate_by_refit, queries, ctx),
            ctx,
        )
        return fold_estimate, full_estimate

    def _filter_lists(self, distances: Array, indices: Array, ctx: Context) -> tuple[Array, ...]:
        """Return the first k included rows `(1, m, k)`, and a mask `(1, m)` of lists with fewer."""
        xp = ctx.xp
        is_kept = take_rows(self._is_included, indices)
        cumulative_counts = xp.cumulative_sum(xp.astype(is_kept, xp.int32), axis=1, dtype=xp.int32)
        is_incomplete = cumulative_counts[:, -1:] < self._k
        is_kept = is_kept & (cumulative_counts <= self._k)
        if bool(xp.any(is_incomplete)):  # any k rows suffice, since those queries are recomputed
            is_kept = xp.where(is_incomplete, ctx.arange(is_kept.shape[1]) < self._k, is_kept)
        positions = xp.reshape(xp.nonzero(xp.reshape(is_kept, (-1,)))[0], (1, -1, self._k))
        distances = take_rows(xp.reshape(distances, (-1,)), positions)
        indices = take_rows(xp.reshape(indices, (-1,)), positions)
        return distances, indices, is_incomplete.T

    def _aggregate_lists(
        self, queries: Array, distances: Array, indices: Array, is_incomplete: Array, ctx: Context
    ) -> Estimate:
        xp = ctx.xp
        if bool(xp.any(is_incomplete)):
            # A complete list replaces the incomplete ones, which could raise a spurious error.
            first_complete = xp.argmin(xp.astype(is_incomplete, xp.int8))
            sources = xp.where(is_incomplete, first_complete, ctx.arange(queries.shape[1]))
            queries = gather(queries, sources)
            distances = gather(distances, sources)
            indices = gather(indices, sources)
        get_entries = partial(self._create_entries, ctx)
        lists = NeighborLists(queries, distances, indices, get_entries=get_entries)
        return self._fit.aggregate(lists, ctx)

    def _create_entries(self, ctx: Context) -> WeightedEntries:
        distinct_rows = self._fit.get_distinct_rows(self._fit.rule.pools_targets)
        return WeightedEntries(distinct_rows, self._row_counts, ctx)

    def _estimate_by_refit(
        self, queries: Array, ctx: Context, select_queries: QuerySelector
    ) -> Estimate:
        """Lists are incomplete if, for example, the fold is a separate cluster."""
        if self._refit is None:
            rows = ctx.asarray(np.flatnonzero(self._row_counts)[None])
            self._refit = train_on_rows(self._fit.model, self._fit.data, rows, ctx)
        return self._refit(select_queries(queries))
