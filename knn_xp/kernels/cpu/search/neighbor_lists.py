"""Merging the results of a radius search, which threads produce in any order of the queries.

Each list is sorted as it is copied to the output, by a method that is linear in its length.
"""

from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend.threads import run_parallel
from knn_xp.kernels.contracts.search import ListOrder
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.search.panels import PANEL_ROWS, load16, splat16
from knn_xp.kernels.cpu.search.reservoirs import SORT_SCRATCH_SIZE, sort_smallest
from knn_xp.kernels.cpu.vectors.lanes import lane_max, lane_min
from knn_xp.kernels.cpu.vectors.simd import intrinsic, pointer

_BY_DISTANCE = int(ListOrder.DISTANCE)
_BY_ROW = int(ListOrder.ROW)
_MIN_BUCKETED_PAIRS = 64
_PAIRS_PER_BUCKET = 8
# A bitmap of all rows is faster than a sort for a list that has this fraction of them.
_MIN_BITMAP_FRACTION = 1 / 512


class NeighborLists(NamedTuple):
    """The concatenated lists of some queries. Query `query_indices[i]` has `counts[i]` rows."""

    query_indices: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    indices: np.ndarray


class _Pairs(NamedTuple):
    """Pointers to one list."""

    sums: Any
    indices: Any


def merge_lists(
    parts: list[NeighborLists], m: int, n: int, order: ListOrder, threads: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sums, the indices and the offsets `(m + 1,)` of all queries, in query order.

    The indices are below `n`. Each list is put in `order`, and `parts` is overwritten.
    """
    offsets = np.zeros(m + 1, np.int64)
    for part in parts:
        offsets[part.query_indices + 1] = part.counts
    offsets.cumsum(out=offsets)
    pair_count = offsets[-1]
    sums = np.empty(pair_count + PANEL_ROWS)  # Sorting reads whole vectors.
    indices = np.empty(pair_count + PANEL_ROWS, np.int64)

    def copy_part(part: NeighborLists) -> None:
        max_count = part.counts.max(initial=0)
        counter_count = max_count // _PAIRS_PER_BUCKET
        if order == ListOrder.ROW and max_count >= _MIN_BITMAP_FRACTION * n:
            counter_count = max(counter_count, 2 * (n // 64 + 1))
        scratch = np.empty(SORT_SCRATCH_SIZE + counter_count + 1, np.int64)
        _copy_lists(part, offsets, sums, indices, n, int(order), scratch)

    run_parallel(copy_part, parts, threads)
    return sums[:pair_count], indices[:pair_count], offsets


@nonallocating_kernel
def _copy_lists(
    part: NeighborLists,
    offsets: np.ndarray,
    sums: np.ndarray,
    indices: np.ndarray,
    n: int,
    order: int,
    scratch: np.ndarray,
) -> None:
    counters = pointer(scratch, SORT_SCRATCH_SIZE)
    start = 0
    for i, query in enumerate(part.query_indices):
        count = part.counts[i]
        source = _Pairs(pointer(part.sums, start), pointer(part.indices, start))
        target = _Pairs(pointer(sums, offsets[query]), pointer(indices, offsets[query]))
        start += count
        if order == _BY_DISTANCE:
            _sort_pairs(source, target, count, counters, pointer(scratch, 0))
        elif order != _BY_ROW:
            _copy_pairs(source, target, count)
        elif count >= _MIN_BITMAP_FRACTION * n:
            _sort_by_bitmap(source, target, count, n, counters)
        else:
            _sort_by_row(source, target, count, counters, pointer(scratch, 0))


@inline
def _copy_pairs(source: _Pairs, target: _Pairs, count: int) -> None:
    for i in range(count):
        target.sums[i] = source.sums[i]
    for i in range(count):
        target.indices[i] = source.indices[i]


@subroutine
def _sort_pairs(source: _Pairs, target: _Pairs, count: int, counters: Any, scratch: Any) -> None:
    """Write `count` pairs to `target` in the order of (sum, index): a bucket sort.

    The buckets divide the range of the sums equally. `counters` needs one element for each.
    """
    bucket_count = count // _PAIRS_PER_BUCKET
    low = scale = 0.0
    if count >= _MIN_BUCKETED_PAIRS:
        low, high = _find_range(source.sums, count)
        scale = (bucket_count - 1) / (high - low)
    if not 0 < scale < np.inf:
        _copy_pairs(source, target, count)
        sort_smallest(target.sums, target.indices, count, count, scratch)
        return

    for bucket in range(bucket_count + 1):
        counters[bucket] = 0
    for i in range(count):
        counters[int((source.sums[i] - low) * scale) + 1] += 1
    for bucket in range(bucket_count):
        counters[bucket + 1] += counters[bucket]
    for i in range(count):  # Each counter advances from its bucket's start to its stop.
        total = source.sums[i]
        index = source.indices[i]
        bucket = int((total - low) * scale)
        position = counters[bucket]
        counters[bucket] = position + 1
        target.sums[position] = total
        target.indices[position] = index

    # Successive buckets are sorted together, as long as they fit in one vector.
    start = 0
    for bucket in range(bucket_count):
        stop = counters[bucket]
        if bucket == bucket_count - 1 or counters[bucket + 1] - start > PANEL_ROWS:
            size = stop - start
            sums = pointer(target.sums, start)
            sort_smallest(sums, pointer(target.indices, start), size, size, scratch)
            start = stop


@inline
def _find_range(values: Any, count: int) -> tuple[float, float]:
    """Return the minimum and the maximum of `count` >= 16 `values`."""
    minima = maxima = splat16(values[0])
    for start in range(0, count, PANEL_ROWS):
        vector = load16(values, min(start, count - PANEL_ROWS))
        minima = min(vector, minima)
        maxima = max(vector, maxima)
    return lane_min(minima), lane_max(maxima)


@inline
def _sort_by_row(source: _Pairs, target: _Pairs, count: int, counters: Any, scratch: Any) -> None:
    """`_sort_pairs` by index alone: each index acts as the sum, and the sum's bits as the index."""
    for i in range(count):
        sum_bits = np.float64(source.sums[i]).view(np.int64)
        source.sums[i] = source.indices[i]
        source.indices[i] = sum_bits
    _sort_pairs(source, target, count, counters, scratch)
    for i in range(count):
        index = int(target.sums[i])
        target.sums[i] = np.int64(target.indices[i]).view(np.float64)
        target.indices[i] = index


@inline
def _sort_by_bitmap(source: _Pairs, target: _Pairs, count: int, n: int, counters: Any) -> None:
    """Write `count` pairs to `target` by index. A pair's rank is the number of lower bits set."""
    word_count = n // 64 + 1
    bitmap = counters
    preceding_counts = pointer(counters, word_count)
    for word in range(word_count):
        bitmap[word] = 0
    for i in range(count):
        index = source.indices[i]
        bitmap[index >> 6] |= 1 << (index & 63)
    total = 0
    for word in range(word_count):
        preceding_counts[word] = total
        total += _count_set_bits(bitmap[word])
    for i in range(count):
        index = source.indices[i]
        lower_bits = bitmap[index >> 6] & ~(-1 << (index & 63))
        rank = preceding_counts[index >> 6] + _count_set_bits(lower_bits)
        target.sums[rank] = source.sums[i]
        target.indices[rank] = index


@intrinsic
def _count_set_bits(typing_context: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return word(word), generate_code
