"""Top-k selection with a reservoir: an unsorted buffer that holds somewhat more than k rows.

A row is appended if its sum may be within the query's *bound*. From time to time the reservoir is
shrunk: the bound is lowered to about the k-th sum, and the rows beyond it are dropped. That is
cheaper than a heap, because it is vectorised and has few branches.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.backend import Context
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.order import precedes
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    hash_to_range,
    load4,
    load16,
    make_low_bitmask,
    splat4,
    splat16,
)
from knn_xp.kernels.cpu.vectors.lanes import lane_max, lane_min, lane_sum
from knn_xp.kernels.cpu.vectors.simd import (
    count_trailing_zeros,
    pointer,
    store,
    to_bitmask,
    view,
    where,
)

# At most this many rows are appended between two checks of the size: the bits of a bitmask.
BLOCK_ROWS = 64
_MIN_TERMS_PER_THREAD = 100_000  # Less work than this does not amortise starting a thread.
_MAX_RANK_SORT_SIZE = 2 * PANEL_ROWS

# The layout of the int64 scratch array of `sort_smallest`. The ranks come first.
SORT_SCRATCH_SIZE = 256
_SCRATCH_SUMS = _MAX_RANK_SORT_SIZE
_SCRATCH_INDICES = 2 * _MAX_RANK_SORT_SIZE
_SCRATCH_STACK = 128


class ReservoirArrays(NamedTuple):
    """The storage of one reservoir for each query of a group. `Reservoir` describes the fields."""

    lower_sums: np.ndarray  # (group, capacity)
    upper_sums: np.ndarray  # (group, capacity)
    indices: np.ndarray  # (group, capacity)
    bounds: np.ndarray  # Padded, because it is read in whole vectors.
    sizes: np.ndarray  # (group, 2): `size` and `shrink_size`.
    scratch: np.ndarray
    k: int

    @classmethod
    def allocate(cls, group_size: int, k: int, *, is_exact: bool) -> Self:
        """If `is_exact`, the sums are known exactly, so `lower_sums` is `upper_sums`."""
        upper_sums = np.empty((group_size, _compute_capacity(k)))
        return cls(
            lower_sums=upper_sums if is_exact else np.empty_like(upper_sums),
            upper_sums=upper_sums,
            indices=np.empty(upper_sums.shape, np.int64),
            bounds=np.empty(group_size + PANEL_ROWS),
            sizes=np.empty((group_size, 2), np.int64),
            scratch=np.empty(SORT_SCRATCH_SIZE, np.int64),
            k=k,
        )


class Reservoir(NamedTuple):
    """Pointers to the reservoir of one query. Those to a single value are dereferenced by `[0]`."""

    # The sum of row `indices[i]` is between `lower_sums[i]` and `upper_sums[i]`.
    lower_sums: Any
    upper_sums: Any
    indices: Any
    bound: Any  # A row whose sum exceeds this is not a neighbour.
    size: Any
    shrink_size: Any  # The size at which the caller must shrink the reservoir.
    scratch: Any
    k: int


def _compute_capacity(k: int) -> int:
    """Up to 2k + 32 rows remain after shrinking, and k + 4 more trigger the next."""
    return 3 * k + 36 + 2 * BLOCK_ROWS


def compute_reservoir_bytes(k: int) -> int:
    return 24 * _compute_capacity(k)


def choose_thread_count(term_count: int, k: int, p: int, ctx: Context) -> int:
    """The threads to use for `term_count` terms of work; 0 if one query exceeds `ctx.memory`."""
    bytes_per_thread = 2 * (compute_reservoir_bytes(k) + 8 * BLOCK_ROWS * p)
    useful_threads = max(1, term_count // _MIN_TERMS_PER_THREAD)
    return min(ctx.threads, useful_threads, ctx.memory // bytes_per_thread)


@inline
def get_reservoir(reservoirs: ReservoirArrays, slot: int) -> Reservoir:
    offset = slot * reservoirs.indices.shape[1]
    sizes = pointer(reservoirs.sizes, 2 * slot)
    return Reservoir(
        lower_sums=pointer(reservoirs.lower_sums, offset),
        upper_sums=pointer(reservoirs.upper_sums, offset),
        indices=pointer(reservoirs.indices, offset),
        bound=pointer(reservoirs.bounds, slot),
        size=sizes,
        shrink_size=pointer(sizes, 1),
        scratch=pointer(reservoirs.scratch, 0),
        k=reservoirs.k,
    )


@inline
def is_overfull(reservoir: Reservoir) -> bool:
    """Return True if shrinking left too many rows, because their sums tie or overlap."""
    return reservoir.size[0] > 2 * reservoir.k + 32


@inline
def reset_reservoir(reservoir: Reservoir) -> None:
    reservoir.size[0] = 0
    reservoir.shrink_size[0] = reservoir.k
    reservoir.bound[0] = np.inf


@subroutine
def shrink_reservoir(reservoir: Reservoir) -> None:
    """Lower the bound to the k-th upper sum or slightly above, and drop the rows beyond it."""
    lower_sums = reservoir.lower_sums
    upper_sums = reservoir.upper_sums
    indices = reservoir.indices
    size = reservoir.size[0]
    bound = min(reservoir.bound[0], _estimate_kth_value(upper_sums, size, reservoir.k))
    new_size = 0
    for start in range(0, size, BLOCK_ROWS):
        bitmask = 0
        for lane in range(0, min(BLOCK_ROWS, size - start), PANEL_ROWS):
            bitmask |= to_bitmask(load16(lower_sums, start + lane) <= bound) << lane
        bitmask &= make_low_bitmask(size - start)
        while bitmask:
            i = start + count_trailing_zeros(bitmask)
            lower_sum = lower_sums[i]
            upper_sum = upper_sums[i]
            index = indices[i]
            lower_sums[new_size] = lower_sum
            upper_sums[new_size] = upper_sum
            indices[new_size] = index
            new_size += 1
            bitmask &= bitmask - 1
    reservoir.size[0] = new_size
    reservoir.shrink_size[0] = new_size + reservoir.k + 4
    reservoir.bound[0] = bound


@inline
def _estimate_kth_value(values: Any, size: int, k: int) -> float:
    """Return a value that at least k of `values[:size]` do not exceed, nor many more unless tied.

    It narrows a bracket `[low, high]`; `low_count` and `high_count` values are at most its ends.
    """
    store(values, size, splat16(np.nan))  # Padding, for which every comparison is false.
    minima = maxima = splat4(values[0])
    for i in range(0, size, 4):
        minima = min(load4(values, i), minima)
        maxima = max(load4(values, i), maxima)
    low = lane_min(minima)
    high = lane_max(maxima)
    low_count = 1
    high_count = size
    max_count = k + k // 8 + 3
    for attempt in range(12):
        if high_count <= max_count or low == high:
            break
        if attempt < 4:  # Linear interpolation.
            fraction = ((k + max_count) / 2 - low_count) / (high_count - low_count)
            guess = low + (high - low) * fraction
        else:  # The values span many orders of magnitude, so take the geometric mean.
            guess = np.sqrt(max(low, high * 2.0**-32)) * np.sqrt(high)
        lane_counts = splat16(0)
        for i in range(0, size, PANEL_ROWS):
            lane_counts -= where(load16(values, i) <= guess, splat16(-1), 0)
        count = lane_sum(lane_counts)
        is_too_low = count < k
        low = guess if is_too_low else low
        low_count = count if is_too_low else low_count
        high = high if is_too_low else guess
        high_count = high_count if is_too_low else count
    return high


@inline
def sort_reservoir(reservoir: Reservoir) -> None:
    """Sort the best k rows, and drop the others. `upper_sums` must be the exact sums."""
    k = reservoir.k
    sort_smallest(reservoir.upper_sums, reservoir.indices, reservoir.size[0], k, reservoir.scratch)
    kth_sum = reservoir.upper_sums[k - 1]
    reservoir.size[0] = k
    reservoir.shrink_size[0] = 2 * k + 4
    reservoir.bound[0] = kth_sum


@subroutine
def sort_smallest(sums: Any, indices: Any, size: int, k: int, scratch: Any) -> None:
    """Move the `k` smallest of `size` (sum, index) pairs to the front, sorted: a partial quicksort.

    The arguments are pointers, and `scratch` has `SORT_SCRATCH_SIZE` int64 elements.
    """
    stack = pointer(scratch, _SCRATCH_STACK)  # The start and the stop of each pending range.
    stack_size = 0
    start = 0
    stop = size
    while True:
        if stop - start <= _MAX_RANK_SORT_SIZE:
            _sort_by_ranks(pointer(sums, start), pointer(indices, start), stop - start, scratch)
            if stack_size == 0:
                break
            stack_size -= 2
            start = stack[stack_size]
            stop = stack[stack_size + 1]
            continue
        middle = _partition_pairs(sums, indices, start, stop)
        if middle + 1 >= k:
            stop = middle
        elif 2 * middle < start + stop:  # Pushing the longer side keeps the stack logarithmic.
            stack[stack_size] = middle + 1
            stack[stack_size + 1] = stop
            stack_size += 2
            stop = middle
        else:
            stack[stack_size] = start
            stack[stack_size + 1] = middle
            stack_size += 2
            start = middle + 1


@inline
def _choose_pivot(sums: Any, indices: Any, start: int, stop: int) -> int:
    """The position of the median of three pairs: one from each third, at a pseudo-random offset."""
    third = (stop - start) // 3
    a = start + hash_to_range(start + stop, third)
    b = a + third
    c = a + 2 * third
    a_before_b = precedes(sums[a], indices[a], sums[b], indices[b])
    b_before_c = precedes(sums[b], indices[b], sums[c], indices[c])
    a_before_c = precedes(sums[a], indices[a], sums[c], indices[c])
    if a_before_b == b_before_c:
        return b
    return c if a_before_b == a_before_c else a


@inline
def _partition_pairs(sums: Any, indices: Any, start: int, stop: int) -> int:
    """Move the pairs that precede a pivot in front of it, and return the pivot's position."""
    last = stop - 1
    pivot = _choose_pivot(sums, indices, start, stop)
    pivot_sum = sums[pivot]
    pivot_index = indices[pivot]
    _copy_pair(sums, indices, source=last, target=pivot)
    middle = start
    for block_start in range(start, last, BLOCK_ROWS):
        bitmask = 0
        for lane in range(0, min(BLOCK_ROWS, last - block_start), 4):
            offset = block_start + lane
            is_before = precedes(
                load4(sums, offset), load4(indices, offset), pivot_sum, pivot_index
            )
            bitmask |= to_bitmask(is_before) << lane
        bitmask &= make_low_bitmask(last - block_start)
        while bitmask:
            i = block_start + count_trailing_zeros(bitmask)
            sums[i], sums[middle] = sums[middle], sums[i]
            indices[i], indices[middle] = indices[middle], indices[i]
            middle += 1
            bitmask &= bitmask - 1
    _copy_pair(sums, indices, source=middle, target=last)
    sums[middle] = pivot_sum
    indices[middle] = pivot_index
    return middle


@inline
def _copy_pair(sums: Any, indices: Any, source: int, target: int) -> None:
    index = indices[source]
    sums[target] = sums[source]
    indices[target] = index


@inline
def _sort_by_ranks(sums: Any, indices: Any, size: int, scratch: Any) -> None:
    """Sort up to `_MAX_RANK_SORT_SIZE` pairs, by counting the pairs that precede each.

    The first pass compares only the sums. A second compares the indices too, if any sums tie.
    """
    for compare_indices in (False, True):
        for start in range(0, size, PANEL_ROWS):
            lane_sums = load16(sums, start)
            lane_indices = load16(indices, start)
            ranks = splat16(0)
            for i in range(size):
                if compare_indices:
                    is_before = precedes(sums[i], indices[i], lane_sums, lane_indices)
                else:
                    is_before = sums[i] < lane_sums
                ranks -= where(is_before, splat16(-1), 0)
            store(scratch, start, ranks)
            store(scratch, _SCRATCH_SUMS + start, view(lane_sums, np.int64))
            store(scratch, _SCRATCH_INDICES + start, lane_indices)
        used_ranks = 0
        for i in range(size):
            used_ranks |= 1 << scratch[i]
        if used_ranks == make_low_bitmask(size):  # The ranks are distinct.
            break
    for i in range(size):
        rank = scratch[i]
        index = scratch[_SCRATCH_INDICES + i]
        sums[rank] = np.int64(scratch[_SCRATCH_SUMS + i]).view(np.float64)
        indices[rank] = index
