"""Exact sums between queries and panels of rows, and lower bounds on the sums to a box."""

from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.order import add_term
from knn_xp.kernels.cpu.search.panels import PANEL_ROWS, load16, make_low_bitmask, splat16
from knn_xp.kernels.cpu.search.reservoirs import (
    BLOCK_ROWS,
    ReservoirArrays,
    get_reservoir,
    is_overfull,
    shrink_reservoir,
    sort_reservoir,
)
from knn_xp.kernels.cpu.vectors.lanes import convert
from knn_xp.kernels.cpu.vectors.simd import (
    count_trailing_zeros,
    pointer,
    store,
    to_bitmask,
    view,
    where,
)

_HIGH_BITS_OF_ONE = 1023.0 * 2**20  # The upper 32 bits of the float64 1.0, read as an integer.


@inline
def _is_vectorised_power(power: float) -> bool:
    """Return True if vectors compute exact sums for `power`. For others they give lower bounds."""
    return power == 2 or power == 1 or power == np.inf


@inline
def _bound_power_from_below(base: Any, power: float) -> Any:
    """A cheap lower bound on `base**power`, for a vector `base` >= 0.

    The bits of a float x, read as an integer, are L(x) in fixed point, where
    log₂x − 0.087 ≤ L(x) ≤ log₂x. So the float y with L(y) = power·L(base) − 0.09 has
    log₂y < power·log₂base. Only the upper 32 bits are used, and a subnormal `base` gives 0.
    """
    high_bits = convert(view(base, np.int64) >> 32, np.int32)
    logarithm = convert(high_bits, np.float64) - _HIGH_BITS_OF_ONE
    result_bits = logarithm * power + (_HIGH_BITS_OF_ONE - 0.09 * 2**20)
    clamped_bits = min(max(result_bits, 0.0), 2 * _HIGH_BITS_OF_ONE)
    result = view(convert(convert(clamped_bits, np.int32), np.int64) << 32, np.float64)
    return where(base >= 2.0**-1022, result, 0.0)


@inline
def _add_term_or_bound(total: Any, difference: Any, power: float) -> Any:
    if _is_vectorised_power(power):
        return add_term(total, difference, power)
    return total + _bound_power_from_below(abs(difference), power)


@inline
def compute_box_sums(box: Any, query_panel: Any, p: int, power: float) -> Any:
    """For each query of a panel, a lower bound on its sum to any row in a box.

    `box` points to p minima and then p maxima. Rounding is monotonic, so no term exceeds the row's,
    and nor does their sum in the same order.
    """
    total = splat16(0.0)
    for j in range(p):
        values = load16(query_panel, j * PANEL_ROWS)
        nearest_values = min(max(values, box[j]), box[p + j])
        total = _add_term_or_bound(total, values - nearest_values, power)
    return total


@inline
def compute_panel_sums(panel: Any, query: Any, p: int, power: float) -> Any:
    """The sums to the rows of a panel: exact if `power` is 1, 2 or infinite, else lower bounds."""
    total = splat16(0.0)
    for j in range(p):
        total = _add_term_or_bound(total, load16(panel, j * PANEL_ROWS) - query[j], power)
    return total


@inline
def _compute_block_sums(
    panels: Any, row_count: int, query: Any, p: int, power: float, bound: float, sums: Any
) -> int:
    """Fill `sums` by `compute_panel_sums`, and return a bitmask of those within `bound`."""
    bitmask = 0
    for start in range(0, row_count, PANEL_ROWS):
        panel_sums = compute_panel_sums(pointer(panels, start * p), query, p, power)
        store(sums, start, panel_sums)
        bitmask |= to_bitmask(panel_sums <= bound) << start
    return bitmask & make_low_bitmask(row_count)


@subroutine
def _compute_minkowski_sums(
    panels: Any, bitmask: int, query: Any, p: int, power: float, sums: Any
) -> None:
    """Replace the lower bounds in `sums` by exact sums, for the rows in `bitmask`."""
    while bitmask:
        row = count_trailing_zeros(bitmask)
        bitmask &= bitmask - 1
        values = pointer(panels, (row & -PANEL_ROWS) * p + row % PANEL_ROWS)
        total = 0.0
        for j in range(p):
            total += abs(values[j * PANEL_ROWS] - query[j]) ** power
        sums[row] = total


@inline
def choose_block_size(p: int) -> int:
    """The rows to pass to `scan_block`: few enough to stay in the L1 cache for the next query."""
    return BLOCK_ROWS if p <= 48 else PANEL_ROWS


@subroutine
def scan_block(
    panels: Any,
    row_indices: Any,
    row_count: int,
    p: int,
    power: float,
    queries: Any,
    active_slots: Any,
    reservoirs: ReservoirArrays,
) -> None:
    """For each query in `active_slots`, append to its reservoir the rows within its bound.

    `panels` points to `row_count` <= `BLOCK_ROWS` packed rows, and `row_indices` to their indices.
    """
    for slot in active_slots:
        query = pointer(queries, slot * queries.shape[1])
        reservoir = get_reservoir(reservoirs, slot)
        size = reservoir.size[0]
        bound = reservoir.bound[0]
        sums = pointer(reservoir.upper_sums, size)  # The free space after the reservoir's rows.
        if power == 2:  # A constant power compiles to a loop without branches.
            bitmask = _compute_block_sums(panels, row_count, query, p, 2.0, bound, sums)
        elif power == 1:
            bitmask = _compute_block_sums(panels, row_count, query, p, 1.0, bound, sums)
        else:
            bitmask = _compute_block_sums(panels, row_count, query, p, power, bound, sums)
            if not _is_vectorised_power(power):
                _compute_minkowski_sums(panels, bitmask, query, p, power, sums)

        if bitmask == make_low_bitmask(row_count):  # All are kept, so no sum needs to move.
            for row in range(row_count):
                reservoir.indices[size + row] = row_indices[row]
            size += row_count
            bitmask = 0
        while bitmask:
            row = count_trailing_zeros(bitmask)
            row_index = row_indices[row]
            reservoir.upper_sums[size] = sums[row]
            reservoir.indices[size] = row_index
            size += 1
            bitmask &= bitmask - 1
        reservoir.size[0] = size

        if size >= reservoir.shrink_size[0]:
            shrink_reservoir(reservoir)
            if is_overfull(reservoir):
                sort_reservoir(reservoir)
