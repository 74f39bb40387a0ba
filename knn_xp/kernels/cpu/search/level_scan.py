"""A Manhattan scan behind a filter of 16-bit levels; `contracts.levels` derives its bound.

A *block* is two panels of rows. For each column it has one vector of int32, whose low halves hold
the levels of the first panel and whose high halves hold those of the second.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.levels import COLUMNS_PER_CHUNK, LevelScale
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.sample_data import make_sample_rows
from knn_xp.kernels.cpu.search.exact_sums import scan_block
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    StridedRows,
    allocate_uninitialised,
    load16,
    make_low_bitmask,
    pack_panel,
    splat16,
)
from knn_xp.kernels.cpu.search.reservoirs import (
    ReservoirArrays,
    choose_thread_count,
    compute_reservoir_bytes,
    get_reservoir,
    reset_reservoir,
    sort_reservoir,
)
from knn_xp.kernels.cpu.vectors.lanes import convert
from knn_xp.kernels.cpu.vectors.simd import count_trailing_zeros, pointer, store, to_bitmask, view

_BLOCK_ROWS = 2 * PANEL_ROWS
_QUERIES_PER_PACK = 4
_MAX_GROUP_SIZE = 128
# A query's candidates get exact sums once they fill a panel, which one block may overshoot.
_MAX_PENDING_ROWS = PANEL_ROWS + _BLOCK_ROWS
# If more than this fraction of the rows pass the filter, a scan without it is faster.
_MAX_CANDIDATE_FRACTION = 1 / 4


class _Levels(NamedTuple):
    blocks: np.ndarray  # int32 (blocks, p, 16)
    sums: np.ndarray  # int32 (blocks * 32,): the sum of each row's levels.


class _QueryGroup(NamedTuple):
    """Queries that share one pass over the rows. A query's position here is its *slot*."""

    values: np.ndarray  # float64 (size, p)
    levels: np.ndarray  # int32 (padded size, p): the level in both halves.
    level_sums: np.ndarray
    thresholds: np.ndarray  # A row passes if its Σa − 2Σmin(a, b) is at most this.
    pending_rows: np.ndarray  # (size, _MAX_PENDING_ROWS): the candidates with no exact sum yet.
    pending_counts: np.ndarray
    slots: np.ndarray
    panels: np.ndarray  # Scratch space for one query's pending rows.

    @classmethod
    def from_queries(cls, queries: np.ndarray, levels: _Levels) -> Self:
        size, p = queries.shape
        halves = levels.blocks.view(np.uint16).reshape(-1, p, PANEL_ROWS, 2)
        by_query = halves.transpose(0, 3, 2, 1).reshape(-1, p).astype(np.uint32)
        return cls(
            values=np.array(queries, np.float64, order="C"),
            levels=np.ascontiguousarray(by_query * 0x10001).view(np.int32),
            level_sums=levels.sums,
            thresholds=np.full(size, 2**30, np.int32),
            pending_rows=np.empty((size, _MAX_PENDING_ROWS), np.int64),
            pending_counts=np.zeros(size, np.int64),
            slots=np.arange(size),
            panels=allocate_uninitialised((_MAX_PENDING_ROWS * p,)),
        )


class LevelScan:
    """Searches `X` `(n, p)` for `power` 1. `leaf_size` is unused, but every searcher takes it."""

    def __init__(self, X: np.ndarray, power: float, leaf_size: int, ctx: Context) -> None:
        ctx.require_room(2 * X.size, "A table of levels", "scan the rows")
        self.X = X
        self.scale = LevelScale.from_rows(X, ctx)
        threads = choose_thread_count(X.size, k=1, p=X.shape[1], ctx=ctx) or 1
        self.levels = self._quantise_rows(X, threads)
        self._declined_ks: set[int] = set()

    def query(self, queries: np.ndarray, k: int, ctx: Context) -> tuple[Any, Any] | None:
        """Return the sums and indices `(m, k)`.

        The result is None if `ctx.memory` is too small, or if outliers or ties defeat the filter.
        """
        m, p = queries.shape
        # Half of the memory is for each thread's scratch space, and half for its queries.
        threads = choose_thread_count(m * self.X.size // 16, k, p, ctx.divided(2))
        if not threads or k in self._declined_ks:
            return None
        bytes_per_query = compute_reservoir_bytes(k) + 24 * p + 8 * _MAX_PENDING_ROWS
        group_size = min(_MAX_GROUP_SIZE, ctx.memory // (2 * threads * bytes_per_query))
        groups_per_thread = -(-m // (threads * max(1, group_size)))
        sums = np.empty((m, k))
        indices = np.empty((m, k), np.int64)

        def search_group(query_slice: slice) -> None:
            if k in self._declined_ks:
                return
            group_queries = queries[query_slice]
            group = _QueryGroup.from_queries(group_queries, self._quantise_rows(group_queries, 1))
            reservoirs = ReservoirArrays.allocate(len(group_queries), k, is_exact=True)
            rows = StridedRows.from_array(self.X)
            if _scan_blocks(rows, len(self.X), self.levels, self.scale.factor, group, reservoirs):
                sums[query_slice] = reservoirs.upper_sums[:, :k]
                indices[query_slice] = reservoirs.indices[:, :k]
            else:
                self._declined_ks.add(k)

        run_parallel(search_group, tiles(m, -(-m // (threads * groups_per_thread))), threads)
        return None if k in self._declined_ks else (sums, indices)

    def _quantise_rows(self, X: np.ndarray, threads: int) -> _Levels:
        n, p = X.shape
        block_count = -(-n // _BLOCK_ROWS)
        levels = _Levels(
            blocks=allocate_uninitialised((block_count, p, PANEL_ROWS), np.int32),
            sums=np.empty(block_count * _BLOCK_ROWS, np.int32),
        )

        def quantise_tile(tile: slice) -> None:
            _quantise_blocks(
                rows=StridedRows.from_array(X),
                n=n,
                scale=self.scale,
                levels=levels,
                start=tile.start,
                stop=tile.stop,
                row_indices=np.empty(_BLOCK_ROWS, np.int64),
                panels=allocate_uninitialised((_BLOCK_ROWS * p,)),
            )

        run_parallel(quantise_tile, tiles(block_count, -(-block_count // threads)), threads)
        return levels


def warm_up(ctx: Context) -> None:
    X = make_sample_rows()
    LevelScan(X, 1, 64, ctx).query(X[:1], 1, ctx)


@nonallocating_kernel
def _quantise_blocks(
    rows: StridedRows,
    n: int,
    scale: LevelScale,
    levels: _Levels,
    start: int,
    stop: int,
    row_indices: np.ndarray,
    panels: np.ndarray,
) -> None:
    """Fill blocks `start` to `stop` of `levels`. The last of the `n` rows pads the last block."""
    p = rows.p
    first_panel = pointer(panels, 0)
    second_panel = pointer(panels, PANEL_ROWS * p)
    for block in range(start, stop):
        for lane in range(_BLOCK_ROWS):
            row_indices[lane] = min(block * _BLOCK_ROWS + lane, n - 1)
        pack_panel(rows, pointer(row_indices, 0), _BLOCK_ROWS, first_panel)
        pack_panel(rows, pointer(row_indices, PANEL_ROWS), PANEL_ROWS, second_panel)
        low_sums = high_sums = splat16(np.int32(0))
        for j in range(p):
            low_levels = _quantise_column(first_panel, j, scale)
            high_levels = _quantise_column(second_panel, j, scale)
            store(levels.blocks, (block * p + j) * PANEL_ROWS, low_levels | (high_levels << 16))
            low_sums += low_levels
            high_sums += high_levels
        store(levels.sums, block * _BLOCK_ROWS, low_sums)
        store(levels.sums, block * _BLOCK_ROWS + PANEL_ROWS, high_sums)


@inline
def _quantise_column(panel: Any, j: int, scale: LevelScale) -> Any:
    scaled = (load16(panel, j * PANEL_ROWS) - scale.lower_bounds[j]) * scale.factor
    return convert(min(max(scaled, 0.0), scale.max_levels[j]), np.int32)


@nonallocating_kernel
def _scan_blocks(
    rows: StridedRows,
    n: int,
    levels: _Levels,
    factor: float,
    group: _QueryGroup,
    reservoirs: ReservoirArrays,
) -> bool:
    """Leave each query's k nearest rows in its reservoir, or return False if too many rows pass."""
    p = rows.p
    size = len(group.slots)
    remaining_candidates = size * (_MAX_CANDIDATE_FRACTION * n + 2 * reservoirs.k + 64)
    for slot in range(size):
        reset_reservoir(get_reservoir(reservoirs, slot))

    for first_row in range(0, n, _BLOCK_ROWS):
        block = pointer(levels.blocks, first_row // 2 * p)
        row_sums = pointer(levels.sums, first_row)
        valid_rows = make_low_bitmask(n - first_row)
        for first_slot in range(0, size, _QUERIES_PER_PACK):
            minima = _sum_minima(block, pointer(group.levels, first_slot * p), p)
            for i in range(min(_QUERIES_PER_PACK, size - first_slot)):
                slot = first_slot + i
                bitmask = _filter_block(row_sums, minima[i], pointer(group.thresholds, slot)[0])
                if bitmask & valid_rows:
                    _append_pending_rows(group, slot, first_row, bitmask & valid_rows)
                    if group.pending_counts[slot] >= PANEL_ROWS:
                        remaining_candidates -= group.pending_counts[slot]
                        _measure_pending_rows(rows, factor, group, slot, reservoirs)
        if remaining_candidates < 0:
            return False

    for slot in range(size):
        _measure_pending_rows(rows, factor, group, slot, reservoirs)
        sort_reservoir(get_reservoir(reservoirs, slot))
    return True


@inline
def _sum_minima(block: Any, query_levels: Any, p: int) -> Any:
    """Σmin(a, b) for each of four queries: a pair of int32 vectors, one for each panel."""
    zeros = splat16(np.int32(0))
    total0 = total1 = total2 = total3 = (zeros, zeros)
    for start in range(0, p, COLUMNS_PER_CHUNK):
        sum0 = sum1 = sum2 = sum3 = view(zeros, np.uint16)
        for j in range(start, min(start + COLUMNS_PER_CHUNK, p)):
            row_levels = view(load16(block, j * PANEL_ROWS), np.uint16)
            sum0 += min(row_levels, view(splat16(query_levels[j]), np.uint16))
            sum1 += min(row_levels, view(splat16(query_levels[p + j]), np.uint16))
            sum2 += min(row_levels, view(splat16(query_levels[2 * p + j]), np.uint16))
            sum3 += min(row_levels, view(splat16(query_levels[3 * p + j]), np.uint16))
        total0 = _add_halves(total0, sum0)
        total1 = _add_halves(total1, sum1)
        total2 = _add_halves(total2, sum2)
        total3 = _add_halves(total3, sum3)
    return total0, total1, total2, total3


@inline
def _add_halves(totals: Any, sums: Any) -> Any:
    words = view(sums, np.int32)
    return totals[0] + (words & 0xFFFF), totals[1] + ((words >> 16) & 0xFFFF)


@inline
def _filter_block(row_sums: Any, minima: Any, threshold: int) -> int:
    """A bitmask of the rows of a block that pass for one query."""
    low_bits = to_bitmask(load16(row_sums, 0) - (minima[0] << 1) <= threshold)
    high_bits = to_bitmask(load16(row_sums, PANEL_ROWS) - (minima[1] << 1) <= threshold)
    return low_bits | (high_bits << PANEL_ROWS)


@inline
def _append_pending_rows(group: _QueryGroup, slot: int, first_row: int, bitmask: int) -> None:
    pending_rows = pointer(group.pending_rows, slot * _MAX_PENDING_ROWS)
    count = group.pending_counts[slot]
    while bitmask:
        pending_rows[count] = first_row + count_trailing_zeros(bitmask)
        count += 1
        bitmask &= bitmask - 1
    group.pending_counts[slot] = count


@subroutine
def _measure_pending_rows(
    rows: StridedRows, factor: float, group: _QueryGroup, slot: int, reservoirs: ReservoirArrays
) -> None:
    """Offer a query's pending rows to its reservoir, and derive its threshold from the bound."""
    p = rows.p
    count = group.pending_counts[slot]
    row_indices = pointer(group.pending_rows, slot * _MAX_PENDING_ROWS)
    for start in range(0, count, PANEL_ROWS):
        panel = pointer(group.panels, start * p)
        pack_panel(rows, pointer(row_indices, start), count - start, panel)
    panels = pointer(group.panels, 0)
    scan_block(
        panels, row_indices, count, p, 1.0, group.values, group.slots[slot : slot + 1], reservoirs
    )
    group.pending_counts[slot] = 0
    max_distance = min(reservoirs.bounds[slot] * factor * (1 + 1e-9) + (p + 2), 2.0**30)
    group.thresholds[slot] = int(max_distance) - group.level_sums[slot]
