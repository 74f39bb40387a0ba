"""Portable imputation, from one list of each query's nearest rows for all of its missing cells.

A cell is resolved once that list is known to hold every row as near as its k-th donor. The other
cells retry with longer lists, and finally with all the rows.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.models.imputation.rule import ImputationRule
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import partition_indices, take_along_rows
from knn_xp.search.storage.external import ExternalMetricStorage
from knn_xp.search.storage.nan_euclidean import NanEuclideanStorage
from knn_xp.search.storage.nan_euclidean_bounds import compute_max_bounds
from knn_xp.search.storage.pairwise import PairwiseStorage

_FIRST_SET = slice(0, 1)
_LIST_GROWTH = 4
# Columns share one search if their donor counts are within this factor.
_MAX_DONOR_COUNT_RATIO = 4
# With fewer (query, row, column) terms, computing every distance is faster than a search.
_MIN_SEARCH_TERMS = 2**15
# The working memory for one entry of a list.
_ENTRY_BYTES = 96
# The working memory for one distance, and for each of its columns.
_PAIR_BYTES = 48
_TERM_BYTES = 32


def impute_from_lists(
    X: Array, queries: Array, is_imputed: Array, rule: ImputationRule, ctx: Context
) -> Array:
    """Return `(m, p)`, with the mean of the donors, or else NaN, wherever `is_imputed`."""
    xp = ctx.xp
    is_donor = ~rule.find_missing_cells(X, ctx)
    donor_counts = to_host(xp.count_nonzero(is_donor, axis=0))
    means = ctx.zeros(queries.shape)
    for columns in _group_columns(donor_counts, to_host(xp.any(is_imputed, axis=0))):
        is_in_group = ctx.asarray(columns)
        is_useful = xp.any(is_donor & is_in_group, axis=1)
        rows = X if bool(xp.all(is_useful)) else X[is_useful]
        imputer = _ListImputer(rows, donor_counts[columns], rule, ctx)
        imputer.fill_cells(queries, is_imputed & is_in_group, means)
    return means


def _group_columns(donor_counts: np.ndarray, is_imputed: np.ndarray) -> list[np.ndarray]:
    """Partition the columns of the mask `is_imputed` into masks, by their number of donors.

    A column with few donors would otherwise need long lists of rows that are no use to it.
    """
    groups = []
    is_remaining = is_imputed
    while is_remaining.any():
        max_count = donor_counts[is_remaining].max()
        is_in_group = is_remaining & (_MAX_DONOR_COUNT_RATIO * donor_counts > max_count)
        groups.append(is_in_group)
        is_remaining = is_remaining & ~is_in_group
    return groups


class _Lists(NamedTuple):
    """Some training rows for each query."""

    distances: Array
    """`(m, length)`. An undefined distance is infinite."""
    indices: Array = None
    """`(m, length)`, or None if every list holds all the rows in order."""
    min_unlisted_squares: Array = None
    """`(m,)`: a lower bound on the squared distance of any other row, if there are any."""


class _ListImputer:
    """Imputes some columns, which have `donor_counts` donors among the `rows` `(n, p)`."""

    storage: PairwiseStorage

    def __init__(
        self, rows: Array, donor_counts: np.ndarray, rule: ImputationRule, ctx: Context
    ) -> None:
        self.rule = rule
        self.ctx = ctx
        self.row_count = rows.shape[0]
        self.donor_counts = donor_counts
        nan_rows = rule.convert_missing_to_nan(rows, ctx)
        self.flat_values = ctx.xp.reshape(nan_rows, (-1,))
        if callable(rule.metric):
            keywords = {"missing_values": rule.missing_value}
            metric = Metric.from_arguments(rule.metric, metric_params=keywords)
            self.storage = ExternalMetricStorage(rows[None, ...], metric, ctx)
        else:
            metric = Metric.from_arguments(rule.metric)
            self.storage = NanEuclideanStorage(nan_rows[None, ...], metric, ctx)

    def fill_cells(self, queries: Array, is_pending: Array, means: Array) -> None:
        """Set `means[is_pending]`. All three arrays are `(m, p)`."""
        ctx = self.ctx
        xp = ctx.xp
        if not callable(self.rule.metric):
            queries = self.rule.convert_missing_to_nan(queries, ctx)
        length = self._estimate_list_length()
        while True:
            query_indices = np.flatnonzero(to_host(xp.any(is_pending, axis=1)))
            if len(query_indices) == 0:
                return
            if not self._should_search(len(query_indices), length):
                length = self.row_count
            results = []
            query_bytes = _ENTRY_BYTES * (length + queries.shape[1])
            for tile in tiles(len(query_indices), ctx.memory // 2 // query_bytes):
                tile_indices = ctx.asarray(query_indices[tile])
                lists = self._list_rows(take_rows(queries, tile_indices)[None, ...], length)
                results.append(self._impute_cells(lists, take_rows(is_pending, tile_indices)))
            cell_means, is_resolved = map(xp.concat, zip(*results, strict=True))
            means[is_pending] = cell_means
            is_unresolved = xp.zeros_like(is_pending)
            is_unresolved[is_pending] = ~is_resolved
            is_pending = is_unresolved
            length *= _LIST_GROWTH

    def _estimate_list_length(self) -> int:
        """Allow three standard deviations, and a margin since near rows miss more values."""
        k = self.rule.k
        donor_fraction = int(self.donor_counts.min()) / self.row_count
        standard_deviation = math.sqrt(k * (1 - donor_fraction))
        return math.ceil(1.25 * (k + 3 * standard_deviation + 2) / donor_fraction)

    def _should_search(self, query_count: int, length: int) -> bool:
        """Whether to list `length` candidates, and not to compute every distance."""
        term_count = query_count * self.flat_values.shape[0]
        # With every distance, a cell ranks only its donors, and not a whole list.
        is_large = term_count >= _MIN_SEARCH_TERMS and 2 * length <= self.donor_counts.max()
        return bool(is_large) and not callable(self.rule.metric)

    def _list_rows(self, queries: Array, length: int) -> _Lists:
        """List `length` rows for each of `queries` `(1, m, p)`."""
        storage = self.storage
        ctx = self.ctx.divided(2)
        if length == self.row_count:
            return _Lists(self._compute_all_distances(queries, ctx))

        assert isinstance(storage, NanEuclideanStorage)
        embeddings = storage.embed_rows(queries, _FIRST_SET, ctx)
        bounds, indices = storage.find_candidates(embeddings, length, _FIRST_SET, ctx)

        def compute_listed(query_slice: slice, entries: slice) -> Array:
            rows = gather(storage.rows, indices[:, query_slice, entries])
            query_tile = queries[:, query_slice, None, :]
            return storage.compute_distances(query_tile, rows, _FIRST_SET, ctx)

        shape = (queries.shape[1], length)
        distances = self._fill_distances(compute_listed, shape, storage.bytes_per_pair, ctx)
        return _Lists(distances, indices[0, ...], bounds[0, :, -1])

    def _compute_all_distances(self, queries: Array, ctx: Context) -> Array:
        """Return the distances `(m, n)` from `queries` `(1, m, p)` to every row."""
        xp = ctx.xp
        storage = self.storage
        _, m, p = queries.shape
        shape = (m, self.row_count)

        def compute_block(query_slice: slice, row_slice: slice) -> Array:
            rows = storage.rows[:, row_slice, :]
            return storage.compute_block(queries[:, query_slice, :], rows, _FIRST_SET, ctx)

        if not isinstance(storage, NanEuclideanStorage):
            return self._fill_distances(compute_block, shape, storage.bytes_per_pair, ctx)

        # Each query's present columns come first, in order, so a tile can omit the trailing ones.
        is_missing = xp.isnan(queries[0, ...])
        column_order = xp.argsort(xp.astype(is_missing, xp.int8), axis=1, stable=True)
        query_values = take_along_rows(queries[0, ...], column_order, ctx)
        column_counts = np.maximum(1, p - to_host(xp.count_nonzero(is_missing, axis=1)))
        columns = self._columns

        def compute_present(query_slice: slice, row_slice: slice) -> Array:
            column_count = int(column_counts[query_slice].max())
            rows = take_rows(columns[:, row_slice], column_order[query_slice, :column_count]).mT
            query_tile = query_values[query_slice, :column_count][:, None, :]
            return storage.compute_distances(query_tile, rows, _FIRST_SET, ctx)[None, ...]

        bytes_per_pair = _PAIR_BYTES + _TERM_BYTES * int(column_counts.max())
        return self._fill_distances(compute_present, shape, bytes_per_pair, ctx)

    def _fill_distances(
        self,
        compute: Callable[[slice, slice], Array],
        shape: tuple[int, int],
        bytes_per_pair: int,
        ctx: Context,
    ) -> Array:
        """Assemble `shape` from `compute(query_slice, entries)`, with infinity for NaN."""

        def compute_tile(query_slice: slice, entries: slice) -> tuple[Array]:
            distances = compute(query_slice, entries)[0, ...]
            return (ctx.xp.where(ctx.xp.isnan(distances), math.inf, distances),)

        tile_size = ctx.per_thread().tile_bytes // bytes_per_pair
        threads = self.storage.get_thread_count(ctx)
        return fill_tiles(compute_tile, *shape, tile_size, ctx, threads=threads)[0]

    def _impute_cells(self, lists: _Lists, is_pending: Array) -> tuple[Array, Array]:
        """Return the mean of each pending cell's listed donors, and whether it is resolved."""
        ctx = self.ctx.divided(2)
        xp = ctx.xp
        query_indices, column_indices = xp.nonzero(is_pending)

        def impute_tile(_: slice, cells: slice) -> tuple[Array, Array]:
            distances, values = self._select_donors(
                lists, query_indices[cells], column_indices[cells]
            )
            means = self.rule.average_donors(distances, values, ctx)
            return means[None, :], distances[None, :, -1]

        cell_count = query_indices.shape[0]
        length = int(self.donor_counts.max()) if lists.indices is None else lists.indices.shape[1]
        tile_size = ctx.per_thread().tile_bytes // (_ENTRY_BYTES * length)
        threads = 1 if callable(self.rule.weights) else ctx.threads
        means, kth_distances = fill_tiles(
            impute_tile, 1, cell_count, tile_size, ctx, threads=threads
        )
        if lists.indices is None:
            return means[0, :], ~ctx.zeros(cell_count, xp.bool)
        min_unlisted = xp.take(lists.min_unlisted_squares, query_indices)
        max_listed = compute_max_bounds(kth_distances[0, :], is_pending.shape[1])
        return means[0, :], (max_listed < min_unlisted) | (min_unlisted == math.inf)

    def _select_donors(
        self, lists: _Lists, query_indices: Array, column_indices: Array
    ) -> tuple[Array, Array]:
        """Return the distances and values `(cells, k)` of the nearest donors, the k-th last.

        Tied donors share the last weights, so each entry at the k-th distance has their mean.
        """
        ctx = self.ctx
        xp = ctx.xp
        if lists.indices is None:
            row_indices = take_rows(self._donor_indices, column_indices)
            flat_indices = self.row_count * query_indices[:, None] + row_indices
            distances = take_rows(xp.reshape(lists.distances, (-1,)), flat_indices)
        else:
            row_indices = take_rows(lists.indices, query_indices)
            distances = take_rows(lists.distances, query_indices)
        p = self.storage.rows.shape[2]
        values = take_rows(self.flat_values, p * row_indices + column_indices[:, None])
        distances = xp.where(xp.isnan(values), math.inf, distances)

        k = min(self.rule.k, distances.shape[1])
        nearest = partition_indices(distances, k, ctx)
        nearest_distances = take_along_rows(distances, nearest, ctx)
        kth_distances = nearest_distances[:, k - 1 :]
        is_tied = distances == kth_distances
        tied_counts = float64(xp.count_nonzero(is_tied, axis=1, keepdims=True))
        tied_means = xp.sum(xp.where(is_tied, values, 0.0), axis=1, keepdims=True) / tied_counts
        nearest_values = take_along_rows(values, nearest, ctx)
        nearest_values = xp.where(nearest_distances == kth_distances, tied_means, nearest_values)
        return nearest_distances, nearest_values

    @cached_property
    def _columns(self) -> Array:
        """`(p, n)`: the transposed rows, with contiguous columns if a copy fits in the budget."""
        xp = self.ctx.xp
        columns = self.storage.rows[0, ...].T
        if 8 * math.prod(columns.shape) > self.ctx.memory // 4:
            return columns
        flat_columns = xp.reshape(columns, (-1,))  # Flattening makes the copy.
        return xp.reshape(flat_columns, columns.shape)

    @cached_property
    def _donor_indices(self) -> Array:
        """`(p, max donor count)`: each column's donors, followed by other rows as padding."""
        xp = self.ctx.xp
        is_missing = xp.isnan(xp.reshape(self.flat_values, (self.row_count, -1))).T
        order = xp.argsort(xp.astype(is_missing, xp.int8), axis=1, stable=True)
        return order[:, : int(self.donor_counts.max())]
