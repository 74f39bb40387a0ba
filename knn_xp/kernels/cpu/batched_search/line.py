"""Nearest neighbours in one column: sort the rows, and grow a window around each query.

Three arrays describe n sorted values:

- `line`, of length n + 2: the values in ascending order, between the sentinels −∞ and +∞.
- `row_indices`, of length 2n + 4. Equal values must be reached in row order from either side, so
  position i of `line` has two rows: `row_indices[2i]` for a window that grows upward through it,
  and `row_indices[2i + 1]` for one that grows downward.
- `run_scratch` `(3, n)`: scratch space for the runs of equal values.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.batched_search.packs import PackedNeighbors
from knn_xp.kernels.cpu.jit import inline, kernel, subroutine
from knn_xp.kernels.cpu.order import compute_term, precedes
from knn_xp.kernels.cpu.vectors.lanes import lane_max, lane_min
from knn_xp.kernels.cpu.vectors.simd import (
    LANES,
    gather,
    load,
    pointer,
    splat,
    store,
    to_bitmask,
    where,
)

# This many packs advance in turn, which hides the latency of each pack's chain of comparisons.
INTERLEAVED_PACKS = 16


class _Windows(NamedTuple):
    """The sorted rows, and for each query the position in `line` just below its window."""

    line: Array
    row_indices: Array
    lower_edges: Array


def allocate_line(n: int) -> tuple[Array, Array, Array]:
    """Return `line`, with its sentinels set, `row_indices` and `run_scratch` for `n` values."""
    line = np.empty(n + 2)
    line[0] = -math.inf
    line[n + 1] = math.inf
    return line, np.empty(2 * n + 4, np.int32), np.empty((3, n), np.int32)


_allocate_line_inline = inline(allocate_line)


@kernel
def search_batch(
    X: Array,
    row_order: Array,
    query_packs: Array,
    power: float,
    tie_tolerance: float,
    neighbors: PackedNeighbors,
) -> bool:
    """Fill `neighbors` for `X` `(batch, n, 1)`, given the `row_order` `(batch, n)` that sorts it.

    If `tie_tolerance` >= 0, a member gets sums only if the relative difference of two distances may
    be at most that. Returns False if distinct values are so close that their sums could be equal.
    """
    sums, indices, has_sums = neighbors
    batch, n, _ = X.shape
    line, row_indices, run_scratch = _allocate_line_inline(n)
    windows = _Windows(line, row_indices, np.empty(indices.shape[1] * LANES, np.int32))
    for member in range(batch):
        queries = query_packs[member if len(query_packs) > 1 else 0]
        min_spacing, has_duplicates = _fill_line(
            X[member], row_order[member], line, row_indices, run_scratch
        )
        span = _compute_span(line, queries)
        if _can_round_to_tie(min_spacing, span):
            return False
        tie_distance = 2 * max(tie_tolerance, 0) * span
        if tie_tolerance >= 0 and min_spacing > tie_distance and not has_duplicates:
            # Only rows on opposite sides of a query can tie, so try without sums first.
            no_sums = sums[member, :0]
            has_sums[member] = _grow_windows(
                windows, queries, power, tie_distance, no_sums, indices[member]
            )
            if not has_sums[member]:
                continue
        _grow_windows(windows, queries, power, 0.0, sums[member], indices[member])
    return True


@kernel
def build_line(
    X: Array, row_order: Array, line: Array, row_indices: Array, run_scratch: Array
) -> float:
    """Prepare `X` `(n, 1)` for `search_line`. Returns the minimum spacing of distinct values."""
    min_spacing, _ = _fill_line(X, row_order, line, row_indices, run_scratch)
    return min_spacing


@kernel
def search_line(
    line: Array,
    row_indices: Array,
    query_packs: Array,
    power: float,
    min_spacing: float,
    sums: Array,
    indices: Array,
) -> bool:
    """`search_batch` for one training set. Fills `sums` and `indices` `(m, k)`, unpacked.

    The results of each chunk of packs are unpacked while they are still in cache.
    """
    if _can_round_to_tie(min_spacing, _compute_span(line, query_packs)):
        return False
    m, k = sums.shape
    chunk_size = min(INTERLEAVED_PACKS, len(query_packs))
    windows = _Windows(line, row_indices, np.empty(chunk_size * LANES, np.int32))
    packed_sums = np.empty((chunk_size, k * LANES))
    packed_indices = np.empty((chunk_size, k * LANES), np.int32)
    for first_pack in range(0, len(query_packs), chunk_size):
        chunk = query_packs[first_pack : first_pack + chunk_size]
        _grow_windows(
            windows, chunk, power, 0.0, packed_sums[: len(chunk)], packed_indices[: len(chunk)]
        )
        for i in range(min(chunk_size * LANES, m - first_pack * LANES)):
            source = i // LANES * k * LANES + i % LANES
            target = (first_pack * LANES + i) * k
            for rank in range(k):
                pointer(sums, target)[rank] = pointer(packed_sums, source)[rank * LANES]
                pointer(indices, target)[rank] = pointer(packed_indices, source)[rank * LANES]
    return True


@inline
def _can_round_to_tie(min_spacing: float, span: float) -> bool:
    """Return True if two values that are `min_spacing` apart could have the same sum.

    Each computed difference is within 2⁻⁵³ × `span` of its true value, and the squares of distinct
    doubles are distinct unless they underflow.
    """
    return min_spacing <= max(2.0**-49 * span, 2.0**-490)


@inline
def _fill_line(
    X: Array, row_order: Array, line: Array, row_indices: Array, run_scratch: Array
) -> tuple[float, bool]:
    """Fill `line` and `row_indices`.

    Returns the minimum spacing of distinct values, and whether any value is duplicated.
    """
    min_spacing = math.inf
    has_duplicates = False
    for i in range(len(X)):
        line[i + 1] = X[row_order[i], 0]
        row_indices[2 * i + 2] = row_indices[2 * i + 3] = row_order[i]
        spacing = line[i + 1] - line[i]
        min_spacing = min(min_spacing, spacing if spacing else math.inf)
        has_duplicates |= spacing == 0
    if has_duplicates:
        _order_duplicates(row_order, line, row_indices, run_scratch)
    return min_spacing, has_duplicates


@inline
def _order_duplicates(
    row_order: Array, line: Array, row_indices: Array, run_scratch: Array
) -> None:
    """Put each run of equal values in row order from both of its ends, by a counting sort.

    A run is identified by its first position. `run_scratch[0]` maps each row to its run, and
    `run_scratch[1]` and `[2]` hold each run's next free position from its lower and its upper end.
    """
    n = len(row_order)
    run = 0
    for i in range(n):
        run = run if line[i + 1] == line[i] else i
        run_scratch[0, row_order[i]] = run
        run_scratch[1, run] = run
        run_scratch[2, run] = i
    for row in range(n):
        row_run = run_scratch[0, row]
        lower_position = run_scratch[1, row_run]
        upper_position = run_scratch[2, row_run]
        row_indices[2 * lower_position + 2] = row
        row_indices[2 * upper_position + 3] = row
        run_scratch[1, row_run] = lower_position + 1
        run_scratch[2, row_run] = upper_position - 1


@inline
def _compute_span(line: Array, query_packs: Array) -> float:
    """The maximum minus the minimum of the rows and the queries together."""
    minima = splat(line[1])
    maxima = splat(line[len(line) - 2])
    for pack in range(len(query_packs)):
        queries = load(query_packs, pack * LANES)
        minima = min(minima, queries)
        maxima = max(maxima, queries)
    return lane_max(maxima) - lane_min(minima)


@subroutine
def _grow_windows(
    windows: _Windows,
    query_packs: Array,
    power: float,
    tie_distance: float,
    sums: Array,
    indices: Array,
) -> bool:
    """Grow each query's window to k rows, one at a time on the nearer side.

    Fills `indices` `(packs, k * LANES)`, and `sums` unless it is empty. Returns True if at any step
    the distances on the two sides differed by at most `tie_distance`.
    """
    line, row_indices, lower_edges = windows
    k = indices.shape[1] // LANES
    has_tie = False
    for first_pack in range(0, len(indices), INTERLEAVED_PACKS):
        stop_pack = min(first_pack + INTERLEAVED_PACKS, len(indices))
        for pack in range(first_pack, stop_pack):
            store(
                lower_edges, pack * LANES, _find_last_below(line, load(query_packs, pack * LANES))
            )
        for rank in range(k):
            upper_line = line[rank + 1 :]  # At `edge`, this is the value just above the window.
            for pack in range(first_pack, stop_pack):
                queries = load(query_packs, pack * LANES)
                edge = load(lower_edges, pack * LANES)
                lower_distance = queries - gather(line, edge)
                upper_distance = gather(upper_line, edge) - queries
                # Offsets in `row_indices`: odd for a step downward, even for a step upward.
                lower_offset = 2 * edge + 1
                upper_offset = 2 * (edge + rank + 1)
                next_offset = where(lower_distance < upper_distance, lower_offset, upper_offset)
                if to_bitmask(abs(lower_distance - upper_distance) <= tie_distance):
                    lower_row = gather(row_indices, lower_offset)
                    upper_row = gather(row_indices, upper_offset)
                    is_lower_first = precedes(lower_distance, lower_row, upper_distance, upper_row)
                    next_offset = where(is_lower_first, lower_offset, upper_offset)
                    has_tie = True
                store(lower_edges, pack * LANES, edge - (next_offset & 1))
                store(indices, (pack * k + rank) * LANES, next_offset)
                if sums.size:
                    distance = min(lower_distance, upper_distance)
                    store(sums, (pack * k + rank) * LANES, compute_term(distance, power))
        # Replace the offsets in `indices` by their rows.
        for offset in range(first_pack * k * LANES, stop_pack * k * LANES, LANES):
            store(indices, offset, gather(row_indices, load(indices, offset)))
    return has_tie


@inline
def _find_last_below(line: Array, queries: Any) -> Any:
    """Binary search, in each lane, for the last position in `line` that is below the query."""
    position = splat(np.int32(0))
    size = len(line) - 1
    while size > 1:
        half = size >> 1
        position = where(gather(line, position + half) < queries, position + half, position)
        size -= half
    return position
