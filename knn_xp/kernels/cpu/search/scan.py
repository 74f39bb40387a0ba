"""A linear scan, for too few queries to amortise a tree. It copies one block of rows at a time."""

from functools import partial
from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel
from knn_xp.kernels.cpu.sample_data import make_sample_rows
from knn_xp.kernels.cpu.search.exact_sums import choose_block_size, scan_block
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    StridedRows,
    allocate_uninitialised,
    pack_panel,
)
from knn_xp.kernels.cpu.search.prefilter import (
    Prefilter,
    create_prefilter,
    find_next_candidates,
    has_moderate_values,
)
from knn_xp.kernels.cpu.search.reservoirs import (
    BLOCK_ROWS,
    ReservoirArrays,
    choose_thread_count,
    compute_reservoir_bytes,
    get_reservoir,
    reset_reservoir,
    sort_reservoir,
)
from knn_xp.kernels.cpu.vectors.simd import pointer

_MIN_PREFILTER_TERMS = 100_000  # Less work than this does not amortise creating a prefilter.


class Scan:
    """Searches `X` `(n, p)` with no index. `leaf_size` is unused, but every searcher takes it."""

    def __init__(self, X: np.ndarray, power: float, leaf_size: int, ctx: Context) -> None:
        self.X = X
        self.power = float(power)

    def query(
        self, queries: np.ndarray, k: int, ctx: Context, *, checks_rows: bool = False
    ) -> tuple[Any, Any] | None:
        """Return the sums and indices `(m, k)`, or None if one query exceeds `ctx.memory`.

        Each thread scans a slice of the rows, and their results are merged. If `checks_rows`, the
        result is also None unless the prefilter shows that `X` has only finite, moderate values.
        """
        n, p = self.X.shape
        m = len(queries)
        threads = choose_thread_count(n * p, k, p, ctx)
        if not threads:
            return None
        sums = np.empty((m, k))
        indices = np.empty((m, k), np.int64)
        # A row that passes for one query gets exact sums for all, so most rows must pass for none.
        use_prefilter = n * p * m > _MIN_PREFILTER_TERMS and 16 * m * k < n
        row_slices = tiles(n, max(2 * k, -(-n // threads)))  # Each has at least k rows.
        group_size = ctx.memory // (2 * threads * (compute_reservoir_bytes(k) + 32 * p))

        for group in tiles(m, group_size):
            group_queries = np.array(queries[group], np.float64, order="C")
            search = partial(self._search_slice, group_queries, k, use_prefilter, checks_rows)
            results = run_parallel(search, row_slices, threads)
            if None in results:
                return None
            sums[group], indices[group] = _merge_slices(results, k)
        return sums, indices

    def _search_slice(
        self, queries: np.ndarray, k: int, use_prefilter: bool, checks_rows: bool, row_slice: slice
    ) -> tuple[np.ndarray, np.ndarray] | None:
        prefilter = create_prefilter(self.X, queries, self.power) if use_prefilter else None
        if checks_rows and prefilter is None:
            return None
        reservoirs = ReservoirArrays.allocate(len(queries), k, is_exact=True)
        _scan_rows(
            rows=StridedRows.from_array(self.X),
            prefilter=prefilter,
            start=row_slice.start,
            stop=row_slice.stop,
            power=self.power,
            queries=queries,
            reservoirs=reservoirs,
            slots=np.arange(len(queries)),
            panel_buffer=allocate_uninitialised((BLOCK_ROWS * self.X.shape[1],)),
            index_buffer=np.empty(BLOCK_ROWS, np.int64),
        )
        if checks_rows and prefilter is not None and not has_moderate_values(prefilter):
            return None
        return reservoirs.upper_sums[:, :k], reservoirs.indices[:, :k]


def _merge_slices(results: list[Any], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` best of the sums and indices from successive slices of the rows."""
    if len(results) == 1:
        return results[0]
    sums, indices = (np.concat(arrays, axis=1) for arrays in zip(*results, strict=True))
    # The slices are in row order, so a stable sort breaks ties by index.
    nearest = sums.argsort(stable=True)[:, :k]
    slots = np.arange(len(sums))[:, None]
    return sums[slots, nearest], indices[slots, nearest]


def warm_up(ctx: Context) -> None:
    rows = make_sample_rows()
    for X in (rows.T, rows, rows.astype(np.float32)):
        Scan(X, 2, 64, ctx).query(X[:20], 1, ctx)


@nonallocating_kernel
def _scan_rows(
    rows: StridedRows,
    prefilter: Prefilter | None,
    start: int,
    stop: int,
    power: float,
    queries: np.ndarray,
    reservoirs: ReservoirArrays,
    slots: np.ndarray,
    panel_buffer: np.ndarray,
    index_buffer: np.ndarray,
) -> None:
    """Leave in each reservoir the k nearest of rows `start` to `stop`, sorted."""
    panels = pointer(panel_buffer, 0)
    row_indices = pointer(index_buffer, 0)
    block_size = choose_block_size(rows.p)
    for slot in slots:
        reset_reservoir(get_reservoir(reservoirs, slot))
    while start < stop:
        if prefilter is None:
            start, count = _list_next_rows(start, stop, block_size, row_indices)
        else:
            start, count = find_next_candidates(
                prefilter, start, stop, power, reservoirs.bounds, row_indices
            )
        for i in range(0, count, PANEL_ROWS):
            panel = pointer(panels, i * rows.p)
            pack_panel(rows, pointer(row_indices, i), min(PANEL_ROWS, count - i), panel)
        scan_block(panels, row_indices, count, rows.p, power, queries, slots, reservoirs)
    for slot in slots:
        sort_reservoir(get_reservoir(reservoirs, slot))


@inline
def _list_next_rows(start: int, stop: int, max_count: int, row_indices: Any) -> tuple[int, int]:
    """`find_next_candidates` with no filter."""
    count = min(max_count, stop - start)
    for i in range(count):
        row_indices[i] = start + i
    return start + count, count
