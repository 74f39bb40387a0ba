"""The mean in each point's cell of several grids; see `PartitionRequest`.

Each grid has a table with one slot in each row. A small grid has a slot for every cell, and a large
one is a hash table. A table's last slot holds the sums over all rows, for points in empty cells.
"""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.partition import PartitionRequest
from knn_xp.kernels.cpu.jit import as_readonly_float64, inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.vectors.lanes import convert, floor
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, store, view, where

_CHUNK_ROWS = 256
# A grid with at most this many cells has a slot for each, however few rows there are.
_SMALL_GRID_CELLS = 256
# 2**64 divided by the golden ratio, for Fibonacci hashing.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# The columns of a table: the cell's row count, its key if the table is hashed, and then the sums of
# the targets and of the variances.
_COUNT, _KEY, _FIRST_SUM = range(3)


def supports_request(request: PartitionRequest, ctx: Context) -> bool:
    """A cell's key must be an exact integer in float64, and a slot's index must fit in int32."""
    p = request.X.shape[2]
    table_bytes = 8 * sum(_count_slots(request)) * (request.y.shape[2] + 3)
    required_bytes = table_bytes + 16 * _CHUNK_ROWS * p
    return max(request.bins) ** p <= 2**53 and required_bytes <= min(ctx.memory // 2, 2**35)


def compute_means(request: PartitionRequest, ctx: Context) -> Array:
    totals, _ = _compute_totals_and_tables(request)
    return totals.mT


def build_tables(request: PartitionRequest, ctx: Context) -> Array:
    without_points = request._replace(points=request.points[:1, :0], group_count=1)
    _, tables = _compute_totals_and_tables(without_points)
    return tables


def count_occupied_cells(request: PartitionRequest, ctx: Context) -> np.ndarray:
    bounds = pairwise(_compute_table_starts(request))
    counts = [np.count_nonzero(request.tables[start : stop - 1, _COUNT]) for start, stop in bounds]
    return np.array(counts, float)


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1, 1))
    request = PartitionRequest(
        X=ones,
        y=ones,
        variances=None,
        lower_bounds=ones[0],
        spans=ones[0],
        points=ones,
        centre=None,
        bins=(1,),
        edge_tolerance=0.0,
        group_count=1,
    )
    compute_means(request, ctx)


def _compute_totals_and_tables(request: PartitionRequest) -> tuple[Array, Array]:
    """Return the totals `(groups, channels, settings, m)`, and the last member's tables."""
    _, m, p = request.points.shape
    has_variances = request.variances is not None
    has_centre = request.centre is not None
    sum_count = request.y.shape[2] + (1 if has_variances else 0)
    channel_count = sum_count + (1 if has_centre else 0)
    setting_count = len(request.bins) * (2 if request.with_fitted_means else 1)

    table_starts = np.array(_compute_table_starts(request))
    if request.tables is None:
        tables = np.empty((table_starts[-1], _FIRST_SUM + sum_count))
        X = request.X
    else:
        tables = request.tables
        X = request.X[:, :0]
    # An array that is absent has no columns. These are plain tuples, because Numba takes
    # microseconds longer to dispatch on named ones.
    variances = request.variances if has_variances else np.empty((1, 0))
    centre = request.centre.mT if has_centre else np.empty((1, 0, 0))
    arrays = (X, request.y, variances, request.lower_bounds, request.spans, request.points, centre)
    inputs = tuple(map(as_readonly_float64, arrays))
    grids = (np.array(request.bins, float), table_starts, request.edge_tolerance, tables)
    scratch = (np.zeros((p, _CHUNK_ROWS)), np.empty(_CHUNK_ROWS), np.empty(_CHUNK_ROWS, np.uint32))
    totals = np.zeros((request.group_count, channel_count, setting_count, m))
    _accumulate_means(
        inputs, grids, request.replicate_count, request.first_left_out_row, scratch, totals
    )
    return totals, tables


def _compute_table_starts(request: PartitionRequest) -> list[int]:
    """Return the first row of each table in their concatenation, and then the total row count."""
    return [0, *accumulate(slot_count + 1 for slot_count in _count_slots(request))]


def _count_slots(request: PartitionRequest) -> list[int]:
    """Return each grid's cell count, or a power of two above 2n if the grid is to be hashed."""
    _, n, p = request.X.shape
    hash_table_size = 2 << n.bit_length()
    max_dense_size = max(hash_table_size, _SMALL_GRID_CELLS)
    cell_counts = (bin_count ** min(p, 64) for bin_count in request.bins)
    return [count if count <= max_dense_size else hash_table_size for count in cell_counts]


@nonallocating_kernel
def _accumulate_means(
    inputs: Any,
    grids: Any,
    replicate_count: int,
    first_left_out_row: int,
    scratch: Any,
    totals: Array,
) -> None:
    """If X has no rows, the tables are already filled."""
    all_X, all_y, all_variances, all_lower_bounds, all_spans, all_points, all_centres = inputs
    bins, table_starts, tolerance, tables = grids
    fractions, keys, slots = scratch
    grid_count = len(bins)
    for member in range(len(totals) * replicate_count):
        group = member // replicate_count
        X = all_X[member % len(all_X)]
        y = all_y[member % len(all_y)]
        variances = all_variances[member % len(all_variances)]
        lower_bounds = all_lower_bounds[member % len(all_lower_bounds)]
        spans = all_spans[member % len(all_spans)]
        points = all_points[group % len(all_points)]
        centre = all_centres[group % len(all_centres)]

        if len(X):
            tables[:] = 0
            for start in range(0, len(X), _CHUNK_ROWS):
                chunk = slice(start, start + _CHUNK_ROWS)
                count = _scale_rows(X[chunk], lower_bounds, spans, fractions)
                for grid in range(grid_count):
                    table = tables[table_starts[grid] : table_starts[grid + 1]]
                    _find_slots(fractions, count, bins[grid], tolerance, keys, table, slots, True)
                    _add_rows(y[chunk], variances[chunk], slots, table)
            for grid in range(grid_count):
                table = tables[table_starts[grid] : table_starts[grid + 1]]
                _fill_last_slot(table, tables[table_starts[1] - 1], grid == 0)

        for start in range(0, len(points), _CHUNK_ROWS):
            count = _scale_rows(points[start : start + _CHUNK_ROWS], lower_bounds, spans, fractions)
            for grid in range(grid_count):
                table = tables[table_starts[grid] : table_starts[grid + 1]]
                _find_slots(fractions, count, bins[grid], tolerance, keys, table, slots, False)
                # Leaving a row out may redirect its slot to the last one, so it follows the fitted
                # means, which are the later settings.
                for setting in range(totals.shape[2] - grid_count + grid, -1, -grid_count):
                    leaves_out = first_left_out_row >= 0 and setting == grid
                    left_out = slice(first_left_out_row + start, len(y) if leaves_out else 0)
                    tile = (setting, start, count)
                    _add_cell_means(
                        table, slots, y[left_out], variances[left_out], centre, tile, totals[group]
                    )


@subroutine
def _scale_rows(X: Array, lower_bounds: Array, spans: Array, fractions: Array) -> int:
    """Fill `fractions` `(p, rows)` with `X` scaled and clipped to [0, 1]. Return the row count."""
    for j in range(X.shape[1]):
        column = fractions[j]
        lower_bound = lower_bounds[j]
        span = spans[j]
        for i in range(len(X)):
            column[i] = X[i, j]
        for offset in range(0, len(X), LANES):
            fraction = (load(column, offset) - lower_bound) / span
            store(column, offset, where(fraction > 0, min(fraction, 1.0), 0.0))
    return len(X)


@subroutine
def _find_slots(
    fractions: Array,
    row_count: int,
    bin_count: float,
    tolerance: float,
    keys: Array,
    table: Array,
    slots: Array,
    insert: bool,
) -> None:
    """Fill `slots` with the slot of each row's cell. If `insert`, new cells occupy their slots."""
    slot_count = len(table) - 1
    is_dense = bin_count ** len(fractions) <= slot_count
    for offset in range(0, row_count, LANES):
        cell = splat(0.0)
        for j in range(len(fractions)):
            interval = floor(load(fractions, j * _CHUNK_ROWS + offset) * bin_count + tolerance)
            cell = cell * bin_count + min(interval, bin_count - 1)
        if is_dense:
            store(slots, offset, view(convert(cell, np.int32), np.uint32))
        else:
            store(keys, offset, cell)
    if is_dense:
        return

    mask = np.uint64(slot_count - 1)
    for i in range(row_count):
        slot = ((np.uint64(np.int64(keys[i])) * _HASH_MULTIPLIER) >> np.uint64(32)) & mask
        key = keys[i] + 1  # Zero marks a free slot.
        while table[slot, _KEY] != key and table[slot, _KEY] != 0:  # Linear probing.
            slot = (slot + np.uint64(1)) & mask
        if insert:
            table[slot, _KEY] = key
        slots[i] = slot


@subroutine
def _add_rows(y: Array, variances: Array, slots: Array, table: Array) -> None:
    for i in range(len(y)):
        table[slots[i], _COUNT] += 1
        table[slots[i], _FIRST_SUM] += y[i, 0]
    for target in range(1, y.shape[1]):
        for i in range(len(y)):
            table[slots[i], np.uint64(_FIRST_SUM + target)] += y[i, target]
    for i in range(len(variances)):
        table[slots[i], np.uint64(_FIRST_SUM + y.shape[1])] += variances[i]


@inline
def _fill_last_slot(table: Array, overall_sums: Array, is_first_table: bool) -> None:
    """Copy `overall_sums` to the last slot of `table`. The first table computes them."""
    for column in range(table.shape[1]):
        if is_first_table:
            for slot in range(len(table) - 1):
                overall_sums[column] += table[slot, column]
        table[-1, column] = overall_sums[column]


@subroutine
def _add_cell_means(
    table: Array,
    slots: Array,
    left_out_y: Array,
    left_out_variances: Array,
    centre: Array,
    tile: Any,
    totals: Array,
) -> None:
    """Add the means in `slots` to `totals`, without each point's own row if `left_out_y` has rows.

    `tile` holds the setting, the first point and the number of points.
    """
    setting, start, point_count = tile
    target_count = left_out_y.shape[1]
    left_out_count = min(len(left_out_y), 1)
    last_slot = np.uint32(len(table) - 1)
    for i in range(point_count):
        slots[i] = slots[i] if table[slots[i], _COUNT] > left_out_count else last_slot

    if len(centre):
        centre_values = centre[setting % len(centre), start:]
        error_sums = totals[0, setting, start:]
        squared_error_sums = totals[1, setting, start:]
        for i in range(point_count):
            error = table[slots[i], _FIRST_SUM] / table[slots[i], _COUNT] - centre_values[i]
            error_sums[i] += error
            squared_error_sums[i] += error * error
    else:
        for target in range(target_count):
            out = totals[target, setting, start:]
            for i in range(point_count):
                left_out_value = left_out_y[i, target] if left_out_count else 0.0
                total = table[slots[i], np.uint64(_FIRST_SUM + target)] - left_out_value
                out[i] += total / (table[slots[i], _COUNT] - left_out_count)

    has_variances = table.shape[1] > _FIRST_SUM + target_count
    if has_variances:
        out = totals[-1, setting, start:]
        for i in range(point_count):
            left_out_value = left_out_variances[i] if left_out_count else 0.0
            total = table[slots[i], np.uint64(_FIRST_SUM + target_count)] - left_out_value
            out[i] += total / (table[slots[i], _COUNT] - left_out_count) ** 2
