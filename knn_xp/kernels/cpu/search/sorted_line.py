"""One training set with one column, sorted once for all threads and all later queries."""

from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cpu.batched_search import line
from knn_xp.kernels.cpu.batched_search.searcher import supports_shape
from knn_xp.kernels.cpu.jit import as_readonly_float64
from knn_xp.kernels.cpu.sample_data import make_sample_rows
from knn_xp.kernels.cpu.vectors.simd import LANES

# The work of one query is counted as k + 8.
_MIN_WORK_PER_THREAD = 2**15  # Less does not amortise starting a thread.
_MAX_WORK_PER_TILE = 2**20  # Small enough to balance the threads, and to respond to an interrupt.


class SortedLine:
    """Searches `X` `(n, 1)`. `leaf_size` is unused, but every searcher takes it."""

    def __init__(self, X: np.ndarray, power: float, leaf_size: int, ctx: Context) -> None:
        self.power = float(power)
        self.min_spacing = 0.0  # It stays 0 if `X` is too large for `ctx.memory`.
        if supports_shape(len(X), p=1, k=1, ctx=ctx):
            self.line, self.row_indices, run_scratch = line.allocate_line(len(X))
            X = as_readonly_float64(X)
            self.min_spacing = line.build_line(
                X, np.argsort(X[:, 0]), self.line, self.row_indices, run_scratch
            )

    def query(self, queries: np.ndarray, k: int, ctx: Context) -> tuple[Any, Any] | None:
        """Return the sums and indices `(m, k)`.

        The result is None if `ctx.memory` is too small, or if distinct values could round to a tie.
        """
        m = len(queries)
        work_per_query = k + 8
        bytes_per_thread = 32 * k * LANES * line.INTERLEAVED_PACKS
        useful_threads = 1 + m * work_per_query // _MIN_WORK_PER_THREAD
        threads = min(ctx.threads, useful_threads, ctx.memory // bytes_per_thread)
        if self.min_spacing == 0 or threads == 0:
            return None
        sums = np.empty((m, k))
        indices = np.empty((m, k), np.int64)

        def search_tile(tile: slice) -> bool:
            count = tile.stop - tile.start
            padded_queries = np.empty(count + -count % LANES)
            padded_queries[:count] = queries[tile, 0]
            padded_queries[count:] = queries[tile.start, 0]
            return line.search_line(
                self.line,
                self.row_indices,
                as_readonly_float64(padded_queries.reshape(-1, 1, LANES)),
                self.power,
                self.min_spacing,
                sums[tile],
                indices[tile],
            )

        tile_size = min(
            _MAX_WORK_PER_TILE // work_per_query, ctx.memory // (16 * threads), -(-m // threads)
        )
        if not all(run_parallel(search_tile, tiles(m, tile_size), threads)):
            return None
        return sums, indices


def warm_up(ctx: Context) -> None:
    X = make_sample_rows()[:, :1].round()
    SortedLine(X, 2, 64, ctx).query(X, 1, ctx)
