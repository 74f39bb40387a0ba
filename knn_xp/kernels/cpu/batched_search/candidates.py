"""The candidate neighbours of a pack of queries: adding rows, and keeping the best k.

The arrays are flat, with slot s of lane l at offset `s * LANES + l`. A row is added if its sum is
below the limit of its lane. When a lane is nearly full, every lane keeps its best k, and the k-th
becomes its limit.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.batched_search.packs import allocate_vectors
from knn_xp.kernels.cpu.batched_search.sorting_network import rank_candidates
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.order import precedes
from knn_xp.kernels.cpu.vectors.lanes import convert
from knn_xp.kernels.cpu.vectors.simd import (
    LANE_INDICES,
    LANES,
    count_trailing_zeros,
    gather,
    load,
    splat,
    store,
    to_bitmask,
    view,
    where,
)

BLOCK_ROWS = 64  # The comparisons of this many rows with one limit fill an int64 bitmask.
_ALL_LANES = 2**LANES - 1
_MAX_BISECTIONS = 20


class Candidates(NamedTuple):
    sums: Array
    rows: Array
    # One element for each lane.
    limits: Array
    limit_rows: Array  # A sum that equals the limit is added if its row is below this.
    next_offsets: Array  # The offset of the first free slot.
    # Scratch space.
    sort_keys: Array
    bitmasks: Array
    scratch_sums: Array
    minima: Array


@inline
def allocate_candidates(slot_count: int, max_k: int) -> Candidates:
    return Candidates(
        sums=allocate_vectors(slot_count * LANES, np.float64),
        rows=allocate_vectors(slot_count * LANES, np.int32),
        limits=allocate_vectors(LANES, np.float64),
        limit_rows=allocate_vectors(LANES, np.int32),
        next_offsets=allocate_vectors(LANES, np.int32),
        sort_keys=allocate_vectors(slot_count * LANES, np.int32),
        bitmasks=np.empty(LANES, np.int64),
        scratch_sums=allocate_vectors(max_k * LANES, np.float64),
        minima=allocate_vectors(_count_groups(max_k) * LANES, np.int32),
    )


@inline
def _count_groups(k: int) -> int:
    return 3 * k + 16


@inline
def reset_candidates(candidates: Candidates) -> None:
    store(candidates.next_offsets, 0, load(LANE_INDICES, 0))
    store(candidates.limits, 0, splat(math.inf))
    store(candidates.limit_rows, 0, splat(np.int32(0)))


@subroutine
def tighten_limits(sums: Array, row_count: int, k: int, limits: Array, minima: Array) -> None:
    """Lower each limit so that k of its lane's `row_count` sums are below it, and seldom many more.

    The rows are split into groups, whose minima go into the scratch array `minima`. If k minima are
    below a limit, so are k sums, so only the minima are searched. The search bisects the high 32
    bits of the doubles, which are ordered as their values are.
    """
    group_count = min(row_count, _count_groups(k))
    lower = splat(np.int32(2**31 - 1))
    upper = splat(np.int32(0))
    for group in range(group_count):
        minimum = load(sums, group * LANES)
        row = group + group_count
        while row < row_count:
            minimum = min(minimum, load(sums, row * LANES))
            row += group_count
        high_bits = convert(view(minimum, np.int64) >> 32, np.int32)
        store(minima, group * LANES, high_bits)
        lower = min(lower, high_bits)
        upper = max(upper, high_bits + 1)

    # Invariant: fewer than k minima are below `lower`, and `upper_count` >= k are below `upper`.
    upper_count = splat(np.int32(group_count))
    for _ in range(_MAX_BISECTIONS):
        if to_bitmask(upper_count > k + k // 16 + 1) == 0:
            break
        middle = lower + ((upper - lower) >> 1)
        count = splat(np.int32(0))
        for group in range(group_count):
            count += where(load(minima, group * LANES) < middle, splat(np.int32(1)), 0)
        is_too_low = count < k
        lower = where(is_too_low, middle, lower)
        upper = where(is_too_low, upper, middle)
        upper_count = where(is_too_low, upper_count, count)
    store(limits, 0, min(load(limits, 0), view(convert(upper, np.int64) << 32, np.float64)))


@inline
def add_candidates(
    candidates: Candidates, k: int, sums: Any, rows: Array, is_in_row_order: bool
) -> None:
    """Add those of `rows` whose `sums` are within the limits.

    `sums` is a `pointer`. If `is_in_row_order`, every row follows the rows already added, and so
    loses every tie.
    """
    for start in range(0, len(rows), BLOCK_ROWS):
        limits = load(candidates.limits, 0)
        limit_rows = load(candidates.limit_rows, 0)
        # Each step shifts the bitmasks left by doubling them, so bit i stands for row `start + i`.
        bitmasks = splat(0)
        reversed_block = range(min(start + BLOCK_ROWS, len(rows)) - 1, start - 1, -1)
        if is_in_row_order or to_bitmask(limit_rows > 0) == 0:
            for i in reversed_block:
                bitmasks += bitmasks + where(load(sums, i * LANES) < limits, splat(1), 0)
        else:
            for i in reversed_block:
                is_within = precedes(load(sums, i * LANES), rows[np.uint64(i)], limits, limit_rows)
                bitmasks += bitmasks + where(is_within, splat(1), 0)
        if to_bitmask(bitmasks == 0) == _ALL_LANES:
            continue

        store(candidates.bitmasks, 0, bitmasks)
        is_nearly_full = False
        for lane in range(LANES):
            bitmask = candidates.bitmasks[lane]
            offset = np.uint64(candidates.next_offsets[lane])
            while bitmask:
                i = start + count_trailing_zeros(bitmask)
                candidates.sums[offset] = sums[i * LANES + lane]
                candidates.rows[offset] = rows[np.uint64(i)]
                bitmask &= bitmask - 1
                offset += np.uint64(LANES)
            candidates.next_offsets[lane] = offset
            max_offset = len(candidates.rows) - BLOCK_ROWS * LANES
            is_nearly_full |= candidates.next_offsets[lane] >= max_offset
        if is_nearly_full:
            _prune_candidates(candidates, k)


@subroutine
def _prune_candidates(candidates: Candidates, k: int) -> None:
    """Keep the best `k` candidates of each lane, and make the k-th its limit."""
    select_nearest(candidates, k, candidates.scratch_sums, candidates.sort_keys)
    for offset in range(0, k * LANES, LANES):
        store(candidates.sums, offset, load(candidates.scratch_sums, offset))
        store(candidates.rows, offset, load(candidates.sort_keys, offset))
    offsets_after_k = load(LANE_INDICES, 0) + k * LANES
    store(candidates.next_offsets, 0, min(load(candidates.next_offsets, 0), offsets_after_k))

    kth_sums = load(candidates.sums, (k - 1) * LANES)
    kth_rows = load(candidates.rows, (k - 1) * LANES)
    has_k_rows = kth_sums < math.inf
    store(candidates.limits, 0, where(has_k_rows, kth_sums, load(candidates.limits, 0)))
    store(candidates.limit_rows, 0, where(has_k_rows, kth_rows, 0))


@subroutine
def select_nearest(candidates: Candidates, k: int, sums: Array, rows: Array) -> None:
    """Write the best `k` of each lane in order to `rows`, and to `sums` unless it is empty."""
    end_offsets = load(candidates.next_offsets, 0) - load(LANE_INDICES, 0)
    slot_count = k
    for lane in range(LANES):
        slot_count = max(slot_count, candidates.next_offsets[lane] // LANES)
    for offset in range(0, slot_count * LANES, LANES):
        is_unused = end_offsets <= offset
        if to_bitmask(is_unused):
            padding = where(is_unused, splat(math.inf), 0)
            store(candidates.sums, offset, max(load(candidates.sums, offset), padding))

    rank_candidates(candidates.sums, candidates.rows, candidates.sort_keys, slot_count, k)
    for offset in range(0, k * LANES, LANES):
        if sums.size:
            store(sums, offset, gather(candidates.sums, load(candidates.sort_keys, offset)))
        store(rows, offset, gather(candidates.rows, load(candidates.sort_keys, offset)))
