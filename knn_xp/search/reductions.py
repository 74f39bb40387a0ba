"""What a search keeps of each query's distances: the k `Nearest` rows, or those `Within` a radius.

Both reductions work block by block. `reduce_block` takes the values for one block of training
rows, and `merge_blocks` combines the results of successive blocks. A value is a distance, or a sum
that has the same order.
"""

__lazy_modules__ = ["scipy.sparse"]

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import array_api_extra as xpx
import numpy as np
from scipy.sparse import csr_array

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members, take_rows
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.search import ListOrder, PairCounter, PairLimitError, RadiusRequest
from knn_xp.search.metrics import Metric

BYTES_PER_PAIR = 96
"""Working memory for one (query, row) pair, from when it is found until it is sorted."""
BYTES_PER_SORTED_PAIR = 48
"""Working memory for one pair after that. `Within.max_pairs` counts pairs of this size."""
# From this mean length on, a few NumPy calls for each list are faster than one sort by SciPy.
_MIN_LONG_LIST = 200

Neighbors = tuple[Array, Array]
"""Distances or sums, and the indices of their rows. Each has shape `(..., m, k)`."""


class Nearest(NamedTuple):
    """Keeps the `k` smallest values in ascending order, with ties ordered by row index."""

    k: int
    allows_any_farthest: bool = False
    """Whether rows at `Storage.get_max_distance` are interchangeable despite rounding errors."""

    def reduce_block(self, values: Array, ctx: Context) -> Neighbors:
        """Select from the `values` `(..., m, rows)` of one block of rows."""
        return select_smallest(values, min(self.k, values.shape[-1]), ctx)

    def reduce_unordered(self, values: Array, indices: Array, ctx: Context) -> Neighbors:
        """Select from the `values` of distinct rows `indices`, which may come in any order."""
        xp = ctx.xp
        row_order = xp.argsort(indices, axis=-1, stable=False)
        values, order = self.reduce_block(xp.take_along_axis(values, row_order, axis=-1), ctx)
        order = xp.take_along_axis(row_order, order, axis=-1)
        return values, xp.take_along_axis(indices, order, axis=-1)

    def merge_blocks(self, blocks: Iterable[tuple[Array, Array, int]], ctx: Context) -> Neighbors:
        """Merge `(values, indices within the block, first row)` of blocks in ascending order."""
        xp = ctx.xp
        best_values = best_indices = None
        for values, indices, first_row in blocks:
            if first_row:
                indices = indices + first_row
            if best_values is not None:
                values, order = self.reduce_block(xp.concat([best_values, values], axis=-1), ctx)
                indices = xp.concat([best_indices, indices], axis=-1)
                indices = xp.take_along_axis(indices, order, axis=-1)
            best_values = values
            best_indices = indices
        return best_values, best_indices


def select_smallest(values: Array, k: int, ctx: Context) -> tuple[Array, Array]:
    """Return the `k` smallest values along the last axis and their indices, ties by index."""
    xp = ctx.xp
    if ctx.on_gpu:  # a selection before the sort would wait for the device
        order = xp.argsort(values, axis=-1, stable=True)[..., :k]
        return xp.take_along_axis(values, order, axis=-1), order
    if k == 1:
        order = xp.argmin(values, axis=-1, keepdims=True)
        return xp.take_along_axis(values, order, axis=-1), order

    *leading_shape, column_count = values.shape
    row_count = math.prod(leading_shape)
    flat_values = xp.reshape(values, (-1,))
    values = xp.reshape(flat_values, (row_count, column_count))
    if 2 * k >= column_count:
        smallest, indices = _sort_first_k(values, k, ctx)
    else:
        flat_indices = xp.nonzero(xp.reshape(_mask_smallest(values, k, ctx), (-1,)))[0]
        selected = xp.reshape(xp.take(flat_values, flat_indices), (row_count, k))
        smallest, order = _sort_first_k(selected, k, ctx)
        row_starts = column_count * ctx.arange(row_count)[:, None]
        indices = take_along_rows(xp.reshape(flat_indices, (row_count, k)), order, ctx) - row_starts
    return xp.reshape(smallest, (*leading_shape, k)), xp.reshape(indices, (*leading_shape, k))


def find_kth_smallest(values: Array, k: int, ctx: Context) -> Array:
    """Return the `k`-th smallest value `(m, 1)` of each row of a matrix."""
    if k == 1:
        return ctx.xp.min(values, axis=-1, keepdims=True)
    if ctx.xp is np and values.dtype in (np.uint8, np.uint16):
        # NumPy's partition is vectorised for 32 bits, and much slower for these types.
        return find_kth_smallest(values.astype(np.int32), k, ctx).astype(values.dtype)
    return xpx.partition(values, k - 1, axis=-1, xp=ctx.xp)[:, k - 1 : k]


def partition_indices(values: Array, k: int, ctx: Context) -> Array:
    """Return the indices of any `k` smallest values in each row of a matrix, the k-th last."""
    if ctx.on_gpu:  # as in `select_smallest`, a sort needs no wait for the device
        return ctx.xp.argsort(values, axis=-1, stable=False)[:, :k]
    return xpx.argpartition(values, k - 1, axis=-1, xp=ctx.xp)[:, :k]


def take_along_rows(values: Array, indices: Array, ctx: Context) -> Array:
    """Return `take_along_axis(values, indices, axis=1)` for a matrix, at twice NumPy's speed."""
    row_count, column_count = values.shape
    row_starts = column_count * ctx.arange(row_count)[:, None]
    return take_rows(ctx.xp.reshape(values, (-1,)), indices + row_starts)


def _mask_smallest(values: Array, k: int, ctx: Context) -> Array:
    """Return a mask of exactly the `k` smallest values in each row of a matrix, ties by index."""
    xp = ctx.xp
    kth_values = find_kth_smallest(values, k, ctx)
    mask = values <= kth_values
    if int(xp.count_nonzero(mask)) == k * values.shape[0]:
        return mask
    is_below = values < kth_values
    is_tied = values == kth_values
    open_slots = k - xp.count_nonzero(is_below, axis=-1, keepdims=True)
    gets_slot = xp.cumulative_sum(xp.astype(is_tied, xp.int64), axis=-1) <= open_slots
    return is_below | (is_tied & gets_slot)


def _sort_first_k(values: Array, k: int, ctx: Context) -> tuple[Array, Array]:
    """Return the first `k` sorted values of each row of a matrix, and their indices."""
    xp = ctx.xp
    # A stable sort takes three times as long, so it runs only if the first k + 1 values have a tie.
    order = xp.argsort(values, axis=-1, stable=False)[:, : min(k + 1, values.shape[1])]
    smallest = take_along_rows(values, order, ctx)
    if bool(xp.any(smallest[:, 1:] == smallest[:, :-1])):
        order = xp.argsort(values, axis=-1, stable=True)
    return smallest[:, :k], order[:, :k]


def exclude_self(distances: Array, indices: Array, rows: slice, ctx: Context) -> Neighbors:
    """Drop each of the training `rows` from its own list, or the last neighbour if it is absent."""
    xp = ctx.xp
    self_indices = ctx.arange(rows.start, rows.stop)[:, None]
    if bool(xp.all(indices[..., :1] == self_indices)):
        return distances[..., 1:], indices[..., 1:]
    is_self = xp.astype(indices[..., :-1] == self_indices, xp.int8)
    is_shifted = xp.cumulative_sum(is_self, axis=-1, dtype=xp.int8) > 0
    return (
        xp.where(is_shifted, distances[..., 1:], distances[..., :-1]),
        xp.where(is_shifted, indices[..., 1:], indices[..., :-1]),
    )


def validate_k(k: int, row_count: int, *, excludes_self: bool = False) -> None:
    """Raise `ValueError` if `k` exceeds the number of training rows that a query can have."""
    max_k = row_count - 1 if excludes_self else row_count
    if k > max_k:
        description = "other training rows" if excludes_self else "training rows"
        raise ValueError(f"k={k} exceeds the {max_k} {description}; use k <= {max_k}.")


class RaggedNeighbors(NamedTuple):
    """Neighbour lists of unequal lengths, laid out as in a CSR matrix.

    Query i has the values and row indices in `offsets[i]:offsets[i + 1]`.
    """

    values: Array
    indices: Array
    offsets: Array

    @classmethod
    def sort_pairs(
        cls, values: Array, query_indices: Array, row_indices: Array, m: int, ctx: Context
    ) -> Self:
        """Build `m` lists ordered by (value, row index), from pairs in any order."""
        xp = ctx.xp
        if values.shape[0] < 2 or (not ctx.on_gpu and _is_sorted(values, query_indices, ctx)):
            return cls(values, row_indices, xp.searchsorted(query_indices, ctx.arange(m + 1)))
        order = xp.argsort(values, stable=False)
        order = xp.take(order, _sort_by_query(xp.take(query_indices, order), m, ctx))
        values = xp.take(values, order)
        query_indices = xp.take(query_indices, order)
        row_indices = xp.take(row_indices, order)
        starts_run = (values[1:] != values[:-1]) | (query_indices[1:] != query_indices[:-1])
        if ctx.on_gpu or not bool(xp.all(starts_run)):
            # One sort of the keys (run number, row index) orders the rows in every run of ties.
            run_numbers = xp.cumulative_sum(xp.astype(starts_run, xp.int64), include_initial=True)
            run_keys = run_numbers * (xp.max(row_indices) + 1)
            row_indices = xp.sort(run_keys + row_indices, stable=False) - run_keys
        return cls(values, row_indices, xp.searchsorted(query_indices, ctx.arange(m + 1)))

    @classmethod
    def group_pairs(
        cls, values: Array, query_indices: Array, row_indices: Array, m: int, ctx: Context
    ) -> Self:
        """Build `m` lists in which each query's pairs keep their input order."""
        xp = ctx.xp
        needs_sort = query_indices.shape[0] > 1 and (
            ctx.on_gpu or bool(xp.any(query_indices[1:] < query_indices[:-1]))
        )
        if needs_sort:
            order = _sort_by_query(query_indices, m, ctx)
            values = xp.take(values, order)
            query_indices = xp.take(query_indices, order)
            row_indices = xp.take(row_indices, order)
        return cls(values, row_indices, xp.searchsorted(query_indices, ctx.arange(m + 1)))

    @classmethod
    def concatenate_tiles(cls, parts: Sequence[Self], ctx: Context) -> Self:
        """Join the lists of successive tiles of queries."""
        if len(parts) == 1:
            return parts[0]
        starts = itertools.accumulate((part.pair_count for part in parts), initial=0)
        list_ends = [part.offsets[1:] + start for part, start in zip(parts, starts, strict=False)]
        return cls(
            values=ctx.xp.concat([ctx.zeros(0), *(part.values for part in parts)]),
            indices=ctx.xp.concat([ctx.arange(0), *(part.indices for part in parts)]),
            offsets=ctx.xp.concat([ctx.arange(1), *list_ends]),
        )

    @property
    def pair_count(self) -> int:
        return int(self.indices.shape[0])

    def get_query_indices(self, ctx: Context) -> Array:
        """Return the index of the query of each pair."""
        return expand_offsets(self.offsets, self.pair_count, ctx)

    def reorder_queries(self, order: np.ndarray) -> Self:
        """Return the lists of the queries `order`. The arrays must be on the host."""
        lengths = np.diff(self.offsets)[order]
        offsets = np.cumulative_sum(lengths, include_initial=True)
        sources = np.repeat(self.offsets[order] - offsets[:-1], lengths)
        sources += np.arange(len(sources))
        return type(self)(self.values.take(sources), self.indices.take(sources), offsets)

    def sort_by_row(self, n: int, ctx: Context) -> Self:
        """Return each list by ascending row index, which is below `n`. `self` is overwritten."""
        xp = ctx.xp
        if xp is not np:
            order = xp.argsort(self.get_query_indices(ctx) * n + self.indices, stable=False)
            return type(self)(
                xp.take(self.values, order), xp.take(self.indices, order), self.offsets
            )

        is_descent = np.zeros(self.pair_count + 1, bool)
        np.less(self.indices[1:], self.indices[:-1], out=is_descent[1:-1])
        is_descent[self.offsets] = False
        if not is_descent.any():
            return self
        m = len(self.offsets) - 1
        if self.pair_count > _MIN_LONG_LIST * m:
            self._sort_long_lists(n)
            return self
        graph = csr_array(tuple(self), (m, n))
        graph.sort_indices()
        return type(self)(graph.data, graph.indices.astype(np.int64, copy=False), self.offsets)

    def _sort_long_lists(self, n: int) -> None:
        """NumPy vectorises a sort of integers, so each key packs a row index and a position."""
        position_bits = int(np.diff(self.offsets).max()).bit_length()
        dtype = np.int32 if n << position_bits < 2**31 else np.int64
        positions = np.arange(2**position_bits, dtype=dtype)
        for start, stop in itertools.pairwise(self.offsets.tolist()):
            keys = self.indices[start:stop].astype(dtype) << position_bits
            keys |= positions[: stop - start]
            keys.sort()
            self.indices[start:stop] = keys >> position_bits
            self.values[start:stop] = self.values[start:stop].take(keys & positions[-1])

    def drop_pairs(self, is_dropped: Array, ctx: Context) -> Self:
        """Return the lists without the pairs where the mask `is_dropped` is True."""
        dropped = ctx.xp.nonzero(is_dropped)[0]
        if dropped.shape[0] == 0:
            return self
        is_kept = ~is_dropped
        offsets = self.offsets - ctx.xp.searchsorted(dropped, self.offsets)
        return type(self)(self.values[is_kept], self.indices[is_kept], offsets)


class PairIndices(NamedTuple):
    """The query and the row of each of some pairs, in a tile of `query_count` queries."""

    query_indices: Array
    row_indices: Array
    query_count: int


class Within(RadiusRequest):
    """Keeps the values that are at most `limits`."""

    __slots__ = ()

    def reduce_block(self, values: Array, ctx: Context) -> tuple[Array, PairIndices]:
        """Select from the `values` `(m, rows)` or `(1, m, rows)` of one block of rows."""
        xp = ctx.xp
        m, row_count = values.shape[-2:]
        flat_indices = xp.nonzero(xp.reshape(values <= self.limits[:, None], (-1,)))[0]
        query_indices = flat_indices // row_count
        selected = xp.take(xp.reshape(values, (-1,)), flat_indices)
        return selected, PairIndices(query_indices, flat_indices - query_indices * row_count, m)

    def merge_blocks(
        self, blocks: Iterable[tuple[Array, PairIndices, int]], ctx: Context
    ) -> RaggedNeighbors:
        """Merge `(values, pairs within the block, first row)` of at least one block."""
        parts = []
        pair_count = 0
        for values, pairs, first_row in blocks:
            pair_count += values.shape[0]
            self.check_unsorted_pair_count(pair_count)
            query_indices, row_indices, m = pairs
            if first_row:
                row_indices = row_indices + first_row
            parts.append((values, query_indices, row_indices))
        del pairs
        if len(parts) > 1:
            values, query_indices, row_indices = map(ctx.xp.concat, zip(*parts, strict=True))
        del parts
        if self.order == ListOrder.DISTANCE:
            return RaggedNeighbors.sort_pairs(values, query_indices, row_indices, m, ctx)
        return RaggedNeighbors.group_pairs(values, query_indices, row_indices, m, ctx)

    def search_tiles(
        self,
        search: Callable[[slice, Self], RaggedNeighbors],
        m: int,
        tile_size: int,
        ctx: Context,
        threads: int = 1,
    ) -> RaggedNeighbors:
        """Join `search(query_slice, reduction)` over tiles of the `m` queries.

        Each tile's reduction has its queries' limits, and a fraction of the remaining pairs.
        """
        counter = PairCounter(m, self.max_pairs)
        query_tiles = tiles(m, tile_size)
        threads = min(threads, len(query_tiles))

        def search_tile(query_slice: slice) -> Any:
            reduction = self._replace(
                limits=members(self.limits, query_slice),
                max_pairs=counter.remaining_pairs / threads,
            )
            neighbors = None
            if reduction.max_pairs >= 0:
                with suppress(PairLimitError):  # the counter raises it after the last tile
                    neighbors = search(query_slice, reduction)
            pair_count = math.inf if neighbors is None else neighbors.pair_count
            counter.add_pairs(query_slice.stop - query_slice.start, pair_count)
            return neighbors

        parts = run_parallel(search_tile, query_tiles, threads)
        counter.check_limit()
        return RaggedNeighbors.concatenate_tiles(parts, ctx)

    def iter_pairs_from_nearest(
        self,
        find_nearest: Callable[[Array, int], Neighbors],
        ctx: Context,
        *,
        m: int,
        n: int,
        initial_k: int,
        estimate_query_bytes: Callable[[int], int],
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the values, query indices and row indices within the limits, from kNN searches.

        `find_nearest(query_indices, k)` searches `n` rows for some of the `m` queries, and takes
        `estimate_query_bytes(k)` for each. A query whose k-th neighbour is still within its limit
        is searched again with four times the k.
        """
        xp = ctx.xp
        limits = xp.broadcast_to(self.limits, (m,))
        pending = ctx.arange(m)
        pair_count = 0
        k = initial_k
        while pending.shape[0]:
            k = min(k, n)
            incomplete = []
            for tile in tiles(pending.shape[0], ctx.memory // 2 // estimate_query_bytes(k)):
                query_indices = pending[tile]
                values, row_indices = find_nearest(query_indices, k)
                is_within = values <= take_rows(limits, query_indices[:, None])
                is_incomplete = is_within[:, -1] & (k < n)
                selected = xp.nonzero(xp.reshape(is_within & ~is_incomplete[:, None], (-1,)))[0]
                incomplete.append(query_indices[is_incomplete])
                pair_count += selected.shape[0]
                incomplete_count = sum(part.shape[0] for part in incomplete)
                self.check_unsorted_pair_count(pair_count + k * incomplete_count)
                values = xp.take(xp.reshape(values, (-1,)), selected)
                row_indices = xp.take(xp.reshape(row_indices, (-1,)), selected)
                yield values, xp.take(query_indices, selected // k), row_indices
            pending = xp.concat(incomplete)
            k *= 4

    @np.errstate(over="ignore", under="ignore")
    def to_sum_limits(self, metric: Metric) -> Self:
        """Convert the limits from distances to the sums of `metric`, with a margin for rounding."""
        is_cosine = metric.name == "cosine"
        factor = 2 if is_cosine else 1
        power = 1 if is_cosine or metric.power == math.inf else metric.power
        limits = (self.limits * (factor * (1 + 1e-12))) ** power + 1e-290
        return type(self)(limits, *self[1:])

    def check_pair_count(self, pair_count: float) -> None:
        """Raise `PairLimitError` if `pair_count` sorted pairs exceed the budget."""
        if pair_count > self.max_pairs:
            raise PairLimitError

    def check_unsorted_pair_count(self, pair_count: float) -> None:
        """Raise `PairLimitError` if sorting `pair_count` pairs would exceed the budget."""
        self.check_pair_count(pair_count * BYTES_PER_PAIR / BYTES_PER_SORTED_PAIR)


Reduction = Nearest | Within


def expand_offsets(offsets: Array, size: int, ctx: Context) -> Array:
    """Return the list number of each of the `size` elements that `offsets` divide into lists."""
    if ctx.xp is np:
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return ctx.xp.searchsorted(offsets, ctx.arange(size), side="right") - 1


def _sort_by_query(query_indices: Array, m: int, ctx: Context) -> Array:
    """Return the stable sorting order of `query_indices`, which are below `m`."""
    if ctx.xp is np and m <= 2**15:  # NumPy has a radix sort for 16-bit integers
        query_indices = query_indices.astype(np.int16)
    return ctx.xp.argsort(query_indices, stable=True)


def _is_sorted(values: Array, query_indices: Array, ctx: Context) -> bool:
    """Whether the pairs increase strictly in (query index, value)."""
    is_same_query = query_indices[1:] == query_indices[:-1]
    is_later_query = query_indices[1:] > query_indices[:-1]
    return bool(ctx.xp.all(is_later_query | (is_same_query & (values[1:] > values[:-1]))))
