"""A radius search within the memory budget, although its output size is unknown beforehand."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import itemsize, members
from knn_xp.backend.context import TooLargeError
from knn_xp.backend.inputs import as_numbers
from knn_xp.backend.sparse import stored_like
from knn_xp.backend.tiles import reuse_memory, tiles
from knn_xp.kernels.contracts.search import ListOrder, PairLimitError
from knn_xp.search.reductions import BYTES_PER_SORTED_PAIR, RaggedNeighbors, Within
from knn_xp.search.storage import Storage

# The size of the sample from which the number of pairs is estimated.
_SAMPLED_QUERIES = 256
# A cached pair takes 16 bytes. The rest is left for the chunks that are being searched.
_CACHED_PAIR_BYTES = 24
_SAMPLED_ROWS = 2048
_MIN_SAMPLED_ROWS = 64
# With fewer (query, row) pairs than this, reading the free memory would slow the search.
_MIN_PRESAMPLED_PAIRS = 2**25
# From this many pairs on, the full sample costs a negligible fraction of the search.
_FULLY_PRESAMPLED_PAIRS = 2**37
# Up to this mean length of a list, one pass over all queries is faster than chunks.
_MAX_SINGLE_PASS_LENGTH = 200


class RadiusSearch:
    """The rows of `storage` within `radius` of each of `queries` `(1, m, p)`.

    Most results are found in a single pass. One that exceeds the budget is first estimated from a
    sample, then counted, and only then built. If filling the budget would take long, a small sample
    is searched before the single pass.

    Parameters
    ----------
    excludes_self
        Whether the queries are the training rows, each of which is omitted from its own list.
    dtype
        The float type in which distances are reported and compared with `radius`.
    max_abs
        A bound on the absolute values in `queries`, if one is known.
    """

    def __init__(
        self,
        storage: Storage,
        queries: Array,
        radius: Any,
        ctx: Context,
        *,
        excludes_self: bool,
        dtype: Any,
        max_abs: float | None,
    ) -> None:
        self.storage = storage
        self.queries = queries
        self.query_count = queries.shape[1]
        self.excludes_self = excludes_self
        self.dtype = dtype
        self.max_abs = max_abs
        is_float32 = dtype == ctx.xp.float32
        self.radii = ctx.asarray(_convert_radii(radius, self.query_count, is_float32, ctx))
        # Half of the memory is for the search, and half for the pairs that it finds.
        self.ctx = ctx.divided(2)
        self.max_pairs = ctx.memory // 2 // BYTES_PER_SORTED_PAIR
        self.max_tile_size = max(1, self.ctx.memory // storage.estimate_query_bytes(1))

    def find_all(self) -> RaggedNeighbors:
        """Return the lists of all queries, nearest first, with distances in `dtype`."""
        order = ListOrder.DISTANCE
        return self._try_single_pass(order, self.max_pairs) or self._count_then_fill(order)

    def map_chunks[T](self, convert: Callable[[RaggedNeighbors], T], order: ListOrder) -> list[T]:
        """Return `convert(lists)` for successive chunks of the queries, with distances in `dtype`.

        Long lists are neither counted first nor copied into one array, unless memory is short.
        """
        max_pairs = max(self._chunk_pairs, _MAX_SINGLE_PASS_LENGTH * self.query_count)
        neighbors = self._try_single_pass(order, min(self.max_pairs, max_pairs))
        if neighbors is not None:
            return [convert(neighbors)]
        return self._try_chunks(convert, order) or [convert(self._count_then_fill(order))]

    def iter_chunks(
        self, first_query: int = 0, chunk_size: int = 512, *, order: ListOrder = ListOrder.DISTANCE
    ) -> Iterator[tuple[slice, RaggedNeighbors]]:
        """Yield slices of the queries from `first_query` on, with their lists in float64.

        The first chunk has at most `chunk_size` queries, and later ones adapt to the lengths of
        the lists.
        """
        reuse_memory(self.ctx)
        while first_query < self.query_count:
            chunk_size = max(1, min(chunk_size, self.max_tile_size, self.query_count - first_query))
            query_slice = slice(first_query, first_query + chunk_size)
            max_pairs = self.max_pairs if chunk_size > 1 else math.inf
            try:
                neighbors = self._search_tile(query_slice, max_pairs, order)
            except PairLimitError:
                chunk_size //= 8
                continue
            yield query_slice, neighbors
            first_query = query_slice.stop
            chunk_size = min(
                4 * chunk_size, chunk_size * self._chunk_pairs // (neighbors.pair_count + 1)
            )

    @property
    def _chunk_pairs(self) -> int:
        """A larger chunk would get fresh pages, whose faults cost as much as the search."""
        return min(self.max_pairs // 4, self.ctx.threads * self.ctx.tile_bytes // 8)

    def _is_predicted_to_overflow(self) -> bool:
        """Whether a small sample, taken only if memory could run out, exceeds the budget."""
        pair_count = self.query_count * self.storage.row_count
        if pair_count < _MIN_PRESAMPLED_PAIRS or self.storage.has_sublinear_search:
            return False
        if self._can_allocate(pair_count):
            return False
        row_count = _SAMPLED_ROWS * pair_count // _FULLY_PRESAMPLED_PAIRS
        row_count = min(_SAMPLED_ROWS, max(_MIN_SAMPLED_ROWS, row_count))
        _, expected_pairs = self._estimate_pairs(_SAMPLED_QUERIES, row_count)
        return expected_pairs > self.max_pairs

    def _try_single_pass(self, order: ListOrder, max_pairs: int) -> RaggedNeighbors | None:
        """Return the lists, or None if they hold more than `max_pairs` pairs."""
        if self._is_predicted_to_overflow():
            return None
        parts = []
        try:
            for query_slice in tiles(self.query_count, self.max_tile_size):
                parts.append(self._search_tile(query_slice, max_pairs, order))
                max_pairs -= parts[-1].pair_count
        except PairLimitError:
            return None
        return self._round_distances(RaggedNeighbors.concatenate_tiles(parts, self.ctx))

    def _try_chunks[T](
        self, convert: Callable[[RaggedNeighbors], T], order: ListOrder
    ) -> list[T] | None:
        """Return the converted chunks, or None if they may take over half of the free memory."""
        always_fits = self._can_allocate(2 * self.query_count * self.storage.row_count)
        if not (always_fits or self._can_allocate(2 * self._check_sampled_size())):
            return None
        results = []
        pair_count = 0
        for _, chunk in self.iter_chunks(0, 64 * self.ctx.threads, order=order):
            pair_count += chunk.pair_count
            if not (always_fits or self._can_allocate(pair_count)):
                return None
            results.append(convert(self._round_distances(chunk)))
        return results

    def _count_then_fill(self, order: ListOrder) -> RaggedNeighbors:
        """Count the pairs in one pass, allocate the output, and fill it in a second pass."""
        ctx = self.ctx
        expected_pairs = max(self._check_sampled_size(), self.max_pairs)
        chunk_size = int(self.query_count * self.max_pairs / (4 * expected_pairs + 1))
        offsets = ctx.zeros(self.query_count + 1, ctx.xp.int64)
        pair_count = 0

        # The first chunks are cached while they fit in the budget, to be searched only once.
        cached_chunks = []
        cached_query_count = 0
        for query_slice, chunk in self.iter_chunks(0, chunk_size, order=order):
            if _CACHED_PAIR_BYTES * (pair_count + chunk.pair_count) > ctx.memory:
                break
            pair_count = self._append_offsets(offsets, query_slice, chunk, pair_count)
            cached_chunks.append((query_slice, chunk))
            cached_query_count = query_slice.stop
        # The others are only counted, which needs no sorting.
        for query_slice, chunk in self.iter_chunks(
            cached_query_count, chunk_size, order=ListOrder.ANY
        ):
            pair_count = self._append_offsets(offsets, query_slice, chunk, pair_count)

        distances = ctx.empty(pair_count, self.dtype)
        indices = ctx.empty(pair_count, ctx.xp.int64)
        uncached_chunks = self.iter_chunks(cached_query_count, chunk_size, order=order)
        start = 0
        for _, chunk in itertools.chain(cached_chunks, uncached_chunks):
            stop = start + chunk.pair_count
            distances[start:stop] = self._round_distances(chunk).values
            indices[start:stop] = chunk.indices
            start = stop
        return RaggedNeighbors(distances, indices, offsets)

    def _append_offsets(
        self, offsets: Array, query_slice: slice, chunk: RaggedNeighbors, pair_count: int
    ) -> int:
        """Write the offsets of a `chunk` that follows `pair_count` pairs; return the new count."""
        offsets[query_slice.start + 1 : query_slice.stop + 1] = chunk.offsets[1:] + pair_count
        pair_count += chunk.pair_count
        self._require_memory(pair_count)
        return pair_count

    def _search_tile(
        self, query_slice: slice, max_pairs: float, order: ListOrder
    ) -> RaggedNeighbors:
        reduction = Within(members(self.radii, query_slice), max_pairs, order)
        first_self_index = query_slice.start if self.excludes_self else None
        queries = self.queries[:, query_slice, :]
        neighbors = self._search_and_trim(self.storage, queries, reduction, first_self_index)
        if order == ListOrder.ROW:
            return neighbors.sort_by_row(self.storage.row_count, self.ctx)
        return neighbors

    def _search_and_trim(
        self, storage: Storage, queries: Array, reduction: Within, first_self_index: int | None
    ) -> RaggedNeighbors:
        """Search `storage`, and drop the extra rows that it may return just beyond the radii.

        If `first_self_index` is not None, query i also loses row `first_self_index + i`.
        """
        ctx = self.ctx
        queries = stored_like(queries, storage.X)
        neighbors = storage.find_within(queries, reduction, ctx, max_abs=self.max_abs)
        radii = reduction.limits
        has_shared_radius = radii.shape[0] == 1
        if has_shared_radius and first_self_index is None:
            return neighbors.drop_pairs(neighbors.values > radii, ctx)
        query_indices = neighbors.get_query_indices(ctx)
        is_dropped = neighbors.values > (
            radii if has_shared_radius else ctx.xp.take(radii, query_indices)
        )
        if first_self_index is not None:
            is_dropped |= neighbors.indices == query_indices + first_self_index
        return neighbors.drop_pairs(is_dropped, ctx)

    def _round_distances(self, neighbors: RaggedNeighbors) -> RaggedNeighbors:
        if neighbors.values.dtype == self.dtype:
            return neighbors
        with np.errstate(over="ignore", under="ignore"):
            return neighbors._replace(values=self.ctx.xp.astype(neighbors.values, self.dtype))

    def _check_sampled_size(self) -> float:
        """Return the expected number of pairs. Raise if they almost surely exceed free memory."""
        min_pairs, expected_pairs = self._estimate_pairs(_SAMPLED_QUERIES, _SAMPLED_ROWS)
        self._require_memory(min_pairs)
        if not self._can_allocate(expected_pairs):  # a tighter bound costs far less than the count
            min_pairs, expected_pairs = self._estimate_pairs(16 * _SAMPLED_QUERIES, _SAMPLED_ROWS)
            self._require_memory(min_pairs)
        return expected_pairs

    def _estimate_pairs(self, query_count: int, row_count: int) -> tuple[float, float]:
        """Return a lower bound (five standard errors) and an estimate of the number of pairs.

        The sample has at most `query_count` queries and `row_count` rows.
        """
        ctx = self.ctx
        m = self.query_count
        n = self.storage.row_count
        query_count = min(m, self.max_tile_size, query_count)
        row_count = min(n, row_count)
        rng = np.random.default_rng(0)
        sampled_rows = np.sort(rng.choice(n, row_count, replace=False))
        sampled_queries = rng.choice(m, query_count, replace=False)
        storage = self.storage.select_rows(ctx.asarray(sampled_rows))

        pairs_per_query = np.zeros(query_count)
        pairs_per_row = np.zeros(row_count)
        for tile in tiles(query_count, self.max_pairs // (2 * row_count)):
            query_indices = ctx.asarray(sampled_queries[tile])
            radii = self.radii
            if radii.shape[0] != 1:
                radii = ctx.xp.take(radii, query_indices)
            queries = ctx.xp.take(self.queries, query_indices, axis=1)
            reduction = Within(radii, order=ListOrder.ANY)
            neighbors = self._search_and_trim(storage, queries, reduction, first_self_index=None)
            pairs_per_query[tile] = np.diff(to_host(neighbors.offsets))
            pairs_per_row += np.bincount(to_host(neighbors.indices), minlength=row_count)

        sampled_pairs = pairs_per_row.sum()
        variance = query_count * np.var(pairs_per_query) + row_count * np.var(pairs_per_row)
        scale = m * n / (query_count * row_count)
        return scale * (sampled_pairs - 5 * math.sqrt(variance)), scale * sampled_pairs

    def _can_allocate(self, pair_count: float) -> bool:
        try:
            self._require_memory(pair_count)
        except TooLargeError:
            return False
        return True

    def _require_memory(self, pair_count: float) -> None:
        """Raise `TooLargeError` if an output of `pair_count` pairs exceeds the free memory."""
        self.ctx.require_room(
            int(pair_count) * (8 + itemsize(self.ctx.empty(0, self.dtype))),
            f"Distances and indices of at least {int(pair_count):,} rows within the radius",
            "use a smaller radius, or ask for fewer queries at a time",
        )


def _convert_radii(radius: Any, m: int, is_float32: bool, ctx: Context) -> np.ndarray:
    """Check `radius`, and return the largest float64 distances, `(1,)` or `(m,)`, within it.

    If distances are reported in float32, they are also compared with the radius in float32.
    """
    if type(radius) is float and radius >= 0 and not is_float32:
        return np.array([radius])
    radii = as_numbers(radius, "radius", ctx.on_host()).astype(float)
    if radii.shape not in ((), (1,), (m,)):
        raise ValueError(
            f"radius has shape {radii.shape}; give one number, or one for each of the {m} queries."
        )
    radii = radii.reshape(-1)
    is_valid = radii >= 0
    if not is_valid.all():
        raise ValueError(f"radius={radii[~is_valid][0]} must be a number of at least 0.")
    if not is_float32:
        return radii
    # The largest float64 that rounds down to a float32 is at, or just below, the midpoint between
    # that float32 and the next.
    with np.errstate(over="ignore", under="ignore"):
        rounded = radii.astype(np.float32)
        midpoints = rounded / np.float64(2) + np.nextafter(rounded, np.inf) / np.float64(2)
        rounds_up = midpoints.astype(np.float32) > rounded
        limits = np.where(rounds_up, np.nextafter(midpoints, 0), midpoints)
    return np.where(np.isfinite(midpoints), limits, radii)
