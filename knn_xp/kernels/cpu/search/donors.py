"""The nearest donors of missing cells; see `DonorKernel`.

A query's squared distances to all rows are computed once, and serve each of its missing cells. The
rows are stored in panels `(panels, p, PANEL_ROWS)`, padded with rows that miss every value.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.search.panels import PANEL_ROWS, load16, splat16
from knn_xp.kernels.cpu.search.reservoirs import BLOCK_ROWS, SORT_SCRATCH_SIZE, sort_smallest
from knn_xp.kernels.cpu.vectors.simd import count_trailing_zeros, pointer, store, to_bitmask, where

# Between these magnitudes, a sum of squared differences neither underflows nor overflows.
_MIN_MAGNITUDE = 2.0**-200
_MAX_MAGNITUDE = 2.0**400
_RANGE_CHECK_VALUES = 2**14
_MAX_FLOAT = sys.float_info.max
# Squares within this factor may have equal square roots.
_TIE_FACTOR = 1 + 2.0**-50
# This many queries read each chunk of the rows while it is in the first-level cache.
_GROUP_QUERIES = 8
_CHUNK_VALUES = 2048
# A thread takes this many (query, row, column) terms at a time, which is tens of milliseconds.
_TERMS_PER_TILE = 2**25


class _Scratch(NamedTuple):
    squares: np.ndarray  # (group, padded rows): squared distances, or NaN if undefined.
    present_columns: np.ndarray  # (group, p)
    present_counts: np.ndarray  # (group,)
    candidate_squares: np.ndarray  # This and the next are padded for `sort_smallest`.
    candidate_indices: np.ndarray
    sort_scratch: np.ndarray


def supports_rows(X: Array, queries: Array, ctx: Context) -> bool:
    if _compute_scratch_bytes(X) > ctx.memory // 2:
        return False
    return _is_in_range(X) and _is_in_range(queries)


def find_donors(
    X: Array, queries: Array, is_imputed: Array, k: int, ctx: Context
) -> tuple[Array, Array]:
    panels = _pack_panels(X)
    queries = as_readonly_float64(queries)
    is_imputed = np.array(is_imputed, order="C")
    offsets = np.cumulative_sum(np.count_nonzero(is_imputed, axis=1), include_initial=True)
    distances = np.full((offsets[-1], k), math.inf)
    values = np.zeros((offsets[-1], k))

    def search_tile(tile: slice) -> None:
        cells = slice(offsets[tile.start], offsets[tile.stop])
        scratch = _allocate_scratch(panels, tile.stop - tile.start)
        _search_cells(
            panels, queries[tile], is_imputed[tile], scratch, distances[cells], values[cells]
        )

    tile_size = max(2 * _GROUP_QUERIES, _TERMS_PER_TILE // X.size)
    threads = min(ctx.threads, ctx.memory // 2 // _compute_scratch_bytes(X))
    run_parallel(search_tile, tiles(len(queries), tile_size), threads)
    return distances, values


def warm_up(ctx: Context) -> None:
    find_donors(np.ones((1, 1)), np.full((1, 1), np.nan), np.ones((1, 1), bool), 1, ctx)


def _is_in_range(rows: np.ndarray) -> bool:
    for tile in tiles(len(rows), _RANGE_CHECK_VALUES // rows.shape[1]):
        magnitudes = np.abs(rows[tile])
        is_tiny = (magnitudes < _MIN_MAGNITUDE) & (magnitudes > 0)
        if np.any(is_tiny | (magnitudes > _MAX_MAGNITUDE)):
            return False
    return True


def _pack_panels(X: np.ndarray) -> np.ndarray:
    full_count, remainder = divmod(len(X), PANEL_ROWS)
    p = X.shape[1]
    panels = allocate_aligned((full_count + 1, p, PANEL_ROWS))
    panels[:-1] = X[: len(X) - remainder].reshape(full_count, PANEL_ROWS, p).mT
    panels[-1] = np.nan
    panels[-1, :, :remainder] = X[len(X) - remainder :].T
    return panels


def _compute_scratch_bytes(X: np.ndarray) -> int:
    return 8 * (_GROUP_QUERIES + 2) * (sum(X.shape) + BLOCK_ROWS)


def _allocate_scratch(panels: np.ndarray, query_count: int) -> _Scratch:
    group_size = min(_GROUP_QUERIES, query_count)
    row_count = len(panels) * PANEL_ROWS
    return _Scratch(
        squares=allocate_aligned((group_size, row_count)),
        present_columns=np.empty((group_size, panels.shape[1]), np.int64),
        present_counts=np.empty(group_size, np.int64),
        candidate_squares=allocate_aligned((row_count + BLOCK_ROWS,)),
        candidate_indices=np.zeros(row_count + BLOCK_ROWS, np.int64),
        sort_scratch=np.empty(SORT_SCRATCH_SIZE, np.int64),
    )


@nonallocating_kernel
def _search_cells(
    panels: Array,
    queries: Array,
    is_imputed: Array,
    scratch: _Scratch,
    distances: Array,
    values: Array,
) -> None:
    k = distances.shape[1]
    cell = 0
    for start in range(0, len(queries), _GROUP_QUERIES):
        group = queries[start : start + _GROUP_QUERIES]
        _compute_squares(panels, group, scratch)
        for slot in range(len(group)):
            squares = pointer(scratch.squares, slot * scratch.squares.shape[1])
            for column in range(queries.shape[1]):
                if is_imputed[start + slot, column]:
                    bound = _bound_kth_square(panels, squares, column, k, scratch)
                    count = _collect_candidates(panels, squares, column, bound, scratch)
                    _write_donors(panels, column, count, scratch, distances[cell], values[cell])
                    cell += 1


@subroutine
def _compute_squares(panels: Array, queries: Array, scratch: _Scratch) -> None:
    """Fill a row of `scratch.squares` for each query."""
    panel_count, p, _ = panels.shape
    for slot in range(len(queries)):
        present_count = 0
        for column in range(p):
            scratch.present_columns[slot, present_count] = column
            present_count += not math.isnan(queries[slot, column])
        scratch.present_counts[slot] = present_count

    chunk_panels = max(1, _CHUNK_VALUES // (p * PANEL_ROWS))
    for first_panel in range(0, panel_count, chunk_panels):
        for slot in range(len(queries)):
            query = pointer(queries, slot * p)
            columns = pointer(scratch.present_columns, slot * p)
            squares = pointer(scratch.squares, slot * panel_count * PANEL_ROWS)
            present_count = scratch.present_counts[slot]
            for panel_index in range(first_panel, min(first_panel + chunk_panels, panel_count)):
                panel = pointer(panels, panel_index * p * PANEL_ROWS)
                sums = splat16(0.0)
                counts = splat16(0.0)
                for i in range(present_count):
                    differences = load16(panel, columns[i] * PANEL_ROWS) - query[columns[i]]
                    is_present = differences == differences
                    sums = where(is_present, sums + differences * differences, sums)
                    counts = where(is_present, counts + 1.0, counts)
                store(squares, panel_index * PANEL_ROWS, sums * float(p) / counts)


@inline
def _load_donor_squares(panels: Array, squares: Any, column: int, panel_index: int) -> Any:
    """Return a panel's squared distances, with NaN for the rows that lack `column`."""
    values = load16(panels, (panel_index * panels.shape[1] + column) * PANEL_ROWS)
    return where(values == values, load16(squares, panel_index * PANEL_ROWS), values)


@subroutine
def _bound_kth_square(panels: Array, squares: Any, column: int, k: int, scratch: _Scratch) -> float:
    """Return a finite bound that is seldom much above the k-th donor's squared distance.

    It is the k-th smallest of the minima of at least 2k disjoint sets of rows.
    """
    vector_count = 1 + 2 * k // PANEL_ROWS
    if vector_count > len(panels):
        return _MAX_FLOAT
    minima = pointer(scratch.candidate_squares, 0)
    indices = pointer(scratch.candidate_indices, 0)
    for vector in range(vector_count):
        lane_minima = splat16(math.inf)
        for panel_index in range(vector, len(panels), vector_count):
            donor_squares = _load_donor_squares(panels, squares, column, panel_index)
            lane_minima = min(donor_squares, lane_minima)  # NaN gives the second operand.
        store(minima, vector * PANEL_ROWS, lane_minima)
    size = vector_count * PANEL_ROWS
    for i in range(size):
        indices[i] = i
    sort_smallest(minima, indices, size, k, pointer(scratch.sort_scratch, 0))
    return min(minima[k - 1] * _TIE_FACTOR, _MAX_FLOAT)


@subroutine
def _collect_candidates(
    panels: Array, squares: Any, column: int, bound: float, scratch: _Scratch
) -> int:
    """List the donors whose squared distance is at most `bound`, and return their number."""
    candidate_squares = pointer(scratch.candidate_squares, 0)
    candidate_indices = pointer(scratch.candidate_indices, 0)
    count = 0
    for panel_index in range(len(panels)):
        bitmask = to_bitmask(_load_donor_squares(panels, squares, column, panel_index) <= bound)
        while bitmask:
            row = panel_index * PANEL_ROWS + count_trailing_zeros(bitmask)
            candidate_squares[count] = squares[row]
            candidate_indices[count] = row
            count += 1
            bitmask &= bitmask - 1
    return count


@subroutine
def _write_donors(
    panels: Array, column: int, count: int, scratch: _Scratch, distances: Array, values: Array
) -> None:
    """Write one cell's result, from its `count` candidates."""
    if count == 0:
        return
    k = min(len(distances), count)
    squares = pointer(scratch.candidate_squares, 0)
    indices = pointer(scratch.candidate_indices, 0)
    sort_smallest(squares, indices, count, k, pointer(scratch.sort_scratch, 0))
    kth_distance = math.sqrt(squares[k - 1])
    tied_sum = 0.0
    tied_count = 0
    for i in range(count):
        distance = math.sqrt(squares[i])
        value = panels[indices[i] // PANEL_ROWS, column, indices[i] % PANEL_ROWS]
        if i < k:
            distances[i] = distance
            values[i] = value
        if distance == kth_distance:
            tied_sum += value
            tied_count += 1
    for i in range(k):
        if distances[i] == kth_distance:
            values[i] = tied_sum / tied_count
