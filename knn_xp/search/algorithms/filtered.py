"""The portable algorithms: a filter rules out most rows, and the others are ranked exactly.

A fast first pass resolves most queries. The rest get a second pass, with redundant duplicate rows
removed and a more precise filter. The direct search takes any that remain.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, put_rows, take_rows
from knn_xp.backend.copies import may_have_copies, number_copies
from knn_xp.backend.threads import serial_blas
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.algorithms import direct
from knn_xp.search.algorithms.candidates import Candidates, Filter, RadiusFilter
from knn_xp.search.algorithms.matrix_product import ProductFilter
from knn_xp.search.algorithms.quantized_manhattan import QuantizedManhattanFilter
from knn_xp.search.algorithms.shortlists import SciPyScanFilter, SciPyTreeFilter, WindowFilter
from knn_xp.search.reductions import Nearest, Neighbors, PairIndices, RaggedNeighbors, Within

# Fewer unresolved queries than this do not amortise the filter of a second pass.
_MIN_SECOND_PASS_QUERIES = 16
_QUERIES_PER_TILE = 384
# The number of rows sampled to detect whether most rows are duplicates.
_DUPLICATE_SAMPLE_SIZE = 1024

FilterFactory = Callable[[Array, float, Context], Filter]
"""Builds a filter from `(X, power, ctx)`."""


class FilterSpec(NamedTuple):
    """The filters of one algorithm."""

    first_pass: FilterFactory
    second_pass: FilterFactory
    bytes_per_value: int = 4
    """The size of one value in the first filter's copy of the rows. The second's takes 8."""
    is_slow_on_duplicates: bool = False
    """Whether each query scans all duplicates of a row, as in a tree that cannot split them."""


class FilteredSearch:
    """A `Searcher` for rows `X` `(n, p)`, behind the filters in `spec`.

    The filter's copy of the rows may take half of the memory. If it needs more, the rows are split
    into blocks, whose filters are rebuilt for each tile of queries. `leaf_size` is unused.
    """

    def __init__(
        self,
        spec: FilterSpec,
        X: Array,
        power: float,
        leaf_size: int,
        ctx: Context,
        *,
        is_second_pass: bool = False,
    ) -> None:
        self.spec = spec
        self.X = X
        self.power = power
        self.is_second_pass = is_second_pass
        self._build_filter = spec.second_pass if is_second_pass else spec.first_pass
        bytes_per_value = 8 if is_second_pass else spec.bytes_per_value
        bytes_per_row = bytes_per_value * X.shape[1] + 64
        self.row_blocks = tiles(X.shape[0], ctx.memory // 2 // bytes_per_row)
        self.filter: Filter | None = None
        if len(self.row_blocks) <= 1:
            self.filter = self._build_filter(X, power, ctx.divided(4))

    def query(self, queries: Array, k: int, ctx: Context) -> Neighbors:
        """Return the sums and indices `(m, k)` for `queries` `(m, p)`."""
        if self.row_blocks[0].stop < k:
            return self._search_directly(self.X, queries, k, ctx)
        ctx = ctx.divided(4)

        def search_tile(_: slice, query_slice: slice) -> Neighbors:
            query_tile = queries[query_slice, :]
            blocks = (
                (*self._search_block(self.X[block, :], query_tile, k, ctx), block.start)
                for block in self.row_blocks
            )
            sums, indices = Nearest(k).merge_blocks(blocks, ctx)
            return sums[None, ...], indices[None, ...]

        m, p = queries.shape
        sums, indices = fill_tiles(search_tile, 1, m, ctx.memory // (128 * k + 8 * p), ctx)
        return sums[0, ...], indices[0, ...]

    def _search_block(self, rows: Array, queries: Array, k: int, ctx: Context) -> Neighbors:
        if self._should_skip_first_pass(rows, queries.shape[0], ctx):
            return self._run_second_pass(rows, queries, k, ctx)
        row_filter = self.filter or self._build_filter(rows, self.power, ctx)
        sums, indices, is_unresolved = row_filter.find_nearest(queries, k, ctx)
        del row_filter  # free a block's filter before the next pass builds its own

        unresolved = take_rows(queries, ctx.xp.nonzero(is_unresolved)[0])
        if unresolved.shape[0] == 0:
            return sums, indices
        if self.is_second_pass or unresolved.shape[0] < _MIN_SECOND_PASS_QUERIES:
            new_sums, new_indices = self._search_directly(rows, unresolved, k, ctx)
        else:
            new_sums, new_indices = self._run_second_pass(rows, unresolved, k, ctx)
        sums = put_rows(sums, is_unresolved, new_sums)
        return sums, put_rows(indices, is_unresolved, new_indices)

    def _should_skip_first_pass(self, rows: Array, query_count: int, ctx: Context) -> bool:
        """Whether duplicates would slow the first pass, as judged from a sample of the `rows`."""
        if self.is_second_pass or not self.spec.is_slow_on_duplicates:
            return False
        if query_count < _DUPLICATE_SAMPLE_SIZE:
            return False
        sample = rows[:: 1 + rows.shape[0] // _DUPLICATE_SAMPLE_SIZE]
        return find_first_duplicates(sample, 1, ctx) is not None

    def _run_second_pass(self, rows: Array, queries: Array, k: int, ctx: Context) -> Neighbors:
        kept_indices = find_first_duplicates(rows, k, ctx)
        if kept_indices is not None:
            rows = take_rows(rows, kept_indices)
        searcher = FilteredSearch(self.spec, rows, self.power, 0, ctx, is_second_pass=True)
        sums, indices = searcher.query(queries, k, ctx)
        return sums, indices if kept_indices is None else take_rows(kept_indices, indices)

    def _search_directly(self, rows: Array, queries: Array, k: int, ctx: Context) -> Neighbors:
        sums, indices = direct.find_nearest(rows[None, ...], queries[None, ...], k, self.power, ctx)
        return sums[0, ...], indices[0, ...]

    def within(self, queries: Array, reduction: Within, ctx: Context) -> RaggedNeighbors | None:
        """Return every pair that the filter keeps, with its exact sum, or None to decline."""
        row_filter = cast(RadiusFilter | None, self.filter)
        limits = reduction.limits
        ctx = ctx.divided(2)
        with np.errstate(all="ignore"):
            if row_filter is None or not row_filter.supports_radius(queries, limits, ctx):
                return None

        m, p = queries.shape
        query_order = None
        if isinstance(row_filter, SciPyTreeFilter) and 128 < m < ctx.memory // (32 * p):
            query_order = row_filter.order_queries(queries)
            queries = queries[query_order]
            if len(limits) > 1:
                reduction = reduction._replace(limits=limits[query_order])

        thread_ctx = ctx.per_thread()

        def search_tile(query_slice: slice, reduction: Within) -> RaggedNeighbors:
            query_tile = float64(queries[query_slice, :])
            chunks = row_filter.iter_candidates(query_tile, reduction, thread_ctx)
            blocks = (self._measure_candidates(query_tile, chunk, thread_ctx) for chunk in chunks)
            return reduction.merge_blocks(blocks, thread_ctx)

        tile_size = min(
            max(_QUERIES_PER_TILE, m if ctx.on_gpu else 2048 // p),
            thread_ctx.memory // (64 * p + 256),
            max(64, math.ceil(m / ctx.threads)),
        )
        with serial_blas(), np.errstate(all="ignore"):
            neighbors = reduction.search_tiles(search_tile, m, tile_size, ctx, ctx.threads)
        if query_order is None:
            return neighbors
        return neighbors.reorder_queries(np.argsort(query_order))

    def _measure_candidates(
        self, queries: Array, candidates: Candidates, ctx: Context
    ) -> tuple[Array, PairIndices, int]:
        """Return the exact sums of `candidates`, as a block for `Within.merge_blocks`."""
        query_indices, row_indices = candidates
        sums = direct.compute_pair_sums(
            self.X, queries, query_indices, row_indices, self.power, ctx
        )
        return sums, PairIndices(query_indices, row_indices, queries.shape[0]), 0


def find_first_duplicates(
    X: Array, k: int, ctx: Context, min_dropped_fraction: float = 1 / 2
) -> Array | None:
    """Return the indices of the rows with fewer than `k` earlier duplicates.

    No other row can be among a query's `k` nearest. The result is None if it would drop less than
    `min_dropped_fraction` of the rows.
    """
    if not may_have_copies(X, min_dropped_fraction, ctx):
        return None
    group_ids = number_copies(to_host(X)[None])[1][0]
    order = np.argsort(group_ids, stable=True)
    # In this order, a row is among the first k of its group if the row k before it is in another.
    is_among_first = group_ids[order[k:]] != group_ids[order[:-k]]
    kept_indices = np.sort(np.concat([order[:k], order[k:][is_among_first]]))
    if len(kept_indices) > (1 - min_dropped_fraction) * len(group_ids):
        return None
    return ctx.asarray(kept_indices)


_WINDOW = FilterSpec(
    first_pass=WindowFilter,
    second_pass=partial(WindowFilter, extends_lists=True),
)
_SCIPY_SCAN = FilterSpec(
    first_pass=SciPyScanFilter,
    second_pass=partial(SciPyScanFilter, extends_lists=True),
    bytes_per_value=8,
)
_SCIPY_TREE = FilterSpec(
    first_pass=SciPyTreeFilter,
    second_pass=partial(SciPyTreeFilter, extends_lists=True),
    bytes_per_value=8,
    is_slow_on_duplicates=True,
)
_QUANTIZED = FilterSpec(
    first_pass=QuantizedManhattanFilter,
    second_pass=_SCIPY_SCAN.second_pass,
)
_PRODUCT = FilterSpec(
    first_pass=ProductFilter,
    second_pass=partial(ProductFilter, use_float64=True),
)
_IN_PLACE_PRODUCT = _PRODUCT._replace(first_pass=partial(ProductFilter, in_place=True))

# The entry points in `registry.ALGORITHMS`. Each takes `(X, power, leaf_size, ctx)`.
build_window_search = partial(FilteredSearch, _WINDOW)
build_scipy_scan_search = partial(FilteredSearch, _SCIPY_SCAN)
build_scipy_tree_search = partial(FilteredSearch, _SCIPY_TREE)
build_quantized_search = partial(FilteredSearch, _QUANTIZED)
build_product_search = partial(FilteredSearch, _PRODUCT)
build_in_place_product_search = partial(FilteredSearch, _IN_PLACE_PRODUCT)
