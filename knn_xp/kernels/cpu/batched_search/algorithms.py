"""The entry points of the batched search, one for each layout of `BatchSearcher`.

Each takes `X` `(batch, n, p)`, `queries` `(batch | 1, m, p)`, `k`, `power` and `ctx`. It returns
the sums and indices `(batch, m, k)`, or None if the shape is unsupported or the search declines.
"""

import itertools
from functools import partial

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.threads import run_parallel
from knn_xp.kernels.cpu.batched_search.searcher import (
    BatchSearcher,
    estimate_working_bytes,
    split_into_tiles,
    supports_shape,
)
from knn_xp.kernels.cpu.jit import as_readonly_float64, nonallocating_kernel
from knn_xp.kernels.cpu.sample_data import make_sample_rows
from knn_xp.kernels.cpu.vectors.simd import LANES

_MIN_TERMS_PER_THREAD = 2**21  # Less work than this does not amortise starting a thread.


def _search_batch(
    layout: str, X: Array, queries: Array, k: int, power: float, ctx: Context
) -> tuple[Array, Array] | None:
    batch, n, p = X.shape
    m = queries.shape[1]
    if not supports_shape(n, p, k, ctx):
        return None
    sums = np.empty((batch, m, k))
    indices = np.empty((batch, m, k), np.int64)

    def search_tile(tile: tuple[slice, slice]) -> bool:
        member_slice, query_slice = tile
        tile_queries = members(queries, member_slice)[:, query_slice]
        searcher = BatchSearcher(layout, X[member_slice.start], tile_queries, power)
        neighbors = searcher.find_neighbors(as_readonly_float64(X[member_slice]), k, with_sums=True)
        if neighbors is None:
            return False
        query_indices = np.ascontiguousarray(searcher.query_order + query_slice.start)
        _unpack_neighbors(
            neighbors.sums,
            neighbors.indices,
            query_indices,
            sums[member_slice],
            indices[member_slice],
        )
        return True

    threads = _choose_thread_count(layout, X.shape, m, k, ctx)
    member_slices, query_slices = split_into_tiles(
        batch, n, p, m, k, memory=ctx.memory // threads, threads=threads
    )
    all_tiles = list(itertools.product(member_slices, query_slices))
    if not all(run_parallel(search_tile, all_tiles, threads)):
        return None
    return sums, indices


search_by_line = partial(_search_batch, "line")
search_by_slabs = partial(_search_batch, "slabs")
search_by_lanes = partial(_search_batch, "lanes")


def warm_up_line(ctx: Context) -> None:
    X = make_sample_rows()[None, :, :1].round()
    search_by_line(X, X, 1, 2, ctx)


def warm_up_scan(ctx: Context) -> None:
    X = make_sample_rows()[None, :, :1].round()
    search_by_lanes(X, X, 1, 2, ctx)
    search_by_slabs(X, X, 1, 2, ctx)


def _choose_thread_count(layout: str, shape: tuple[int, ...], m: int, k: int, ctx: Context) -> int:
    batch, n, p = shape
    scan_terms = 0 if layout == "line" else n * p
    query_terms = batch * m * (64 * k + scan_terms)
    # Every thread sorts at least one member, so the first sort does not run in parallel.
    sort_terms = (batch - 1) * 64 * n
    useful_threads = 1 + (query_terms + sort_terms) // _MIN_TERMS_PER_THREAD
    return min(ctx.threads, useful_threads, ctx.memory // estimate_working_bytes(n, p, k))


@nonallocating_kernel
def _unpack_neighbors(
    packed_sums: Array, packed_indices: Array, query_indices: Array, sums: Array, indices: Array
) -> None:
    """Copy the results of packed query i to row `query_indices[member, i]` of the outputs.

    `query_indices` has a row for each member, or one row for all.
    """
    for member in range(len(packed_sums)):
        for i in range(query_indices.shape[1]):
            query = query_indices[min(member, len(query_indices) - 1), i]
            pack = i // LANES
            lane = i % LANES
            for rank in range(sums.shape[2]):
                offset = np.uint64(rank * LANES + lane)  # Unsigned: no test for a negative index.
                sums[member, query, rank] = packed_sums[member, pack, offset]
                indices[member, query, rank] = packed_indices[member, pack, offset]
