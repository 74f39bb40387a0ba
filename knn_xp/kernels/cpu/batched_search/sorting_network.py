"""Ranking the candidates of a pack of queries with a sorting network.

The candidates are flat arrays `sums` and `rows`, with slot s of lane l at offset `s * LANES + l`. A
network's comparisons do not depend on the data, so it has no branch to mispredict.

It sorts int32 keys, which is three times as fast as sorting the candidates. The high bits of a key
hold a *level*, which is the sum in fixed point, and the low `slot_bits` hold the slot.
"""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.order import precedes
from knn_xp.kernels.cpu.vectors.lanes import convert
from knn_xp.kernels.cpu.vectors.simd import (
    LANE_INDICES,
    LANES,
    gather,
    load,
    pointer,
    splat,
    store,
    to_bitmask,
    where,
)

_KEY_BITS = 30
_MAX_SLOT_BITS = 13
_MAX_BUBBLE_PASSES = 4


@inline
def rank_candidates(sums: Any, rows: Any, keys: Any, slot_count: int, k: int) -> None:
    """Rank `slot_count` slots, of which the unused must have an infinite sum.

    Afterwards the i-th nearest of a lane is at offset `keys[i * LANES + lane]`, for i < k. The
    candidates themselves are sorted only if there are too many slots, or many keys share a level.
    """
    slot_bits = 0
    while slot_count > 1 << slot_bits:
        slot_bits += 1
    needs_full_sort = slot_bits > _MAX_SLOT_BITS
    if not needs_full_sort:
        _make_keys(sums, keys, slot_count, slot_bits)
        _run_network(sums, rows, keys, slot_count, sort_candidates=False)
        needs_full_sort = not _resolve_equal_levels(sums, rows, keys, slot_count, slot_bits, k)
    if needs_full_sort:
        _run_network(sums, rows, keys, slot_count, sort_candidates=True)
    for offset in range(0, k * LANES, LANES):
        if needs_full_sort:
            candidate_offsets = load(LANE_INDICES, 0) + offset
        else:
            candidate_offsets = _decode_offsets(load(keys, offset), slot_bits)
        store(keys, offset, candidate_offsets)


@inline
def _make_keys(sums: Any, keys: Any, slot_count: int, slot_bits: int) -> None:
    """A level is monotonic in the sum, so keys with different levels are in their true order."""
    level_count = 1 << (_KEY_BITS - slot_bits)
    max_sum = splat(1e-290)  # Positive, so that `scale` is finite.
    for slot in range(slot_count):
        total = load(sums, slot * LANES)
        max_sum = max(max_sum, where(total < math.inf, total, 0))
    scale = (level_count - 1) / max_sum
    for slot in range(slot_count):
        level = convert(min(load(sums, slot * LANES) * scale, level_count), np.int32)
        store(keys, slot * LANES, (level << slot_bits) | slot)


@inline
def _decode_offsets(keys: Any, slot_bits: int) -> Any:
    """The offsets of the candidates that a vector of keys stands for."""
    slots = keys & ((1 << slot_bits) - 1)
    return slots * LANES + load(LANE_INDICES, 0)


@inline
def _resolve_equal_levels(
    sums: Any, rows: Any, keys: Any, slot_count: int, slot_bits: int, k: int
) -> bool:
    """Bubble-sort the keys that share a level into their true order, up to the k-th key's level.

    Returns False if that takes too many passes or swaps, which leaves the order incomplete.
    """
    max_key = min(load(keys, (k - 1) * LANES) | ((1 << slot_bits) - 1), 2**_KEY_BITS - 1)
    for _ in range(_MAX_BUBBLE_PASSES):
        swap_count = 0
        # The step at `cached_offset` finds its left candidates already gathered by the step before.
        cached_offset = 0
        left_sums = splat(0.0)
        left_rows = splat(np.int32(0))
        for offset in range(LANES, slot_count * LANES, LANES):
            left_keys = load(keys, offset - LANES)
            right_keys = load(keys, offset)
            is_tied = ((left_keys ^ right_keys) < 1 << slot_bits) & (right_keys <= max_key)
            if to_bitmask(is_tied) == 0:
                continue
            if cached_offset != offset:
                left_offsets = _decode_offsets(left_keys, slot_bits)
                left_sums = gather(sums, left_offsets)
                left_rows = gather(rows, left_offsets)
            right_offsets = _decode_offsets(right_keys, slot_bits)
            right_sums = gather(sums, right_offsets)
            right_rows = gather(rows, right_offsets)
            should_swap = is_tied & precedes(right_sums, right_rows, left_sums, left_rows)
            if to_bitmask(should_swap):
                store(keys, offset - LANES, where(should_swap, right_keys, left_keys))
                store(keys, offset, where(should_swap, left_keys, right_keys))
                right_sums = where(should_swap, left_sums, right_sums)
                right_rows = where(should_swap, left_rows, right_rows)
                swap_count += 1
            left_sums = right_sums
            left_rows = right_rows
            cached_offset = offset + LANES
        if swap_count == 0 or 3 * swap_count > k + 8:
            break
    return swap_count == 0


@inline
def _run_network(sums: Any, rows: Any, keys: Any, slot_count: int, sort_candidates: bool) -> None:
    """Sort `keys`, or `sums` and `rows` if `sort_candidates`, by Batcher's merge exchange.

    This is Knuth's Algorithm 5.2.2 M, with offsets that are `LANES` times his indices. His p, q, r
    and d are `bit`, `merge_size`, `bit_value` and `distance`.
    """
    end = slot_count * LANES
    top_bit = LANES
    while 2 * top_bit < end:
        top_bit *= 2
    bit = top_bit
    while bit >= LANES:
        merge_size = top_bit
        bit_value = 0
        distance = bit
        while merge_size >= bit:
            shifted_keys = pointer(keys, distance)  # LLVM does not always hoist this addition.
            # `left` takes every value for which `left & bit == bit_value`.
            counter = 0
            left = bit_value
            while left < end - distance:
                if sort_candidates:
                    _order_candidate_pair(sums, rows, left, left + distance)
                else:
                    _order_key_pair(keys, shifted_keys, left)
                counter += LANES
                left = (counter + (counter & -bit)) | bit_value
            distance = merge_size - bit
            merge_size >>= 1
            bit_value = bit
        bit >>= 1


@inline
def _order_key_pair(keys: Any, shifted_keys: Any, offset: int) -> None:
    left_keys = load(keys, offset)
    right_keys = load(shifted_keys, offset)
    store(keys, offset, min(left_keys, right_keys))
    store(shifted_keys, offset, max(left_keys, right_keys))


@inline
def _order_candidate_pair(sums: Any, rows: Any, left: int, right: int) -> None:
    left_sums = load(sums, left)
    right_sums = load(sums, right)
    left_rows = load(rows, left)
    right_rows = load(rows, right)
    should_swap = precedes(right_sums, right_rows, left_sums, left_rows)
    swap_bits = where(should_swap, left_rows ^ right_rows, 0)
    store(sums, left, min(left_sums, right_sums))
    store(sums, right, max(left_sums, right_sums))
    store(rows, left, left_rows ^ swap_bits)
    store(rows, right, right_rows ^ swap_bits)
