"""Euclidean search in many dimensions: a cuBLAS product excludes most rows, by a proven bound.

Centre and scale a query and a row. Let a and b be their norms, and g the cosine between them, so
that their scaled sum is a² + b² − 2abg. The product gives g with an error δ, which changes that by
2abδ ≤ δ(a² + b²). Every other rounding error is a multiple of a² + b² too, so with a relative error
bound ε, a row is excluded if

    (1 − ε)(a² + b²) − 2abg > the scaled sum of the k-th nearest row so far.

In float16 (u = 2⁻¹¹), rounding the two directions and the product costs 3u, accumulating in float32
p·2⁻²², flushed entries √p·2⁻²⁰, and the test in float32 under 2⁻²⁰: ε = 4u + p·2⁻²¹ covers all.
In float64 (u = 2⁻⁵³), the product costs pu, the squared norms pu, the exact sum's own rounding
2pu, and the remaining steps under 64u. The kernel adds 2⁻⁶⁰ for norms that were taken as zero,
and 2⁻¹⁰⁰⁰ for sums that underflow.
"""

from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.kernels.cuda import launch, occupancy
from knn_xp.kernels.cuda.launch import (
    MAX_OPERATIONS,
    as_exact_float,
    as_float64,
    launch_kernel,
    round_up,
)
from knn_xp.kernels.cuda.occupancy import WARP_SIZE
from knn_xp.kernels.cuda.search import neighbor_lists, scan

# The second is for queries that the first cannot resolve, such as those inside tight clusters.
PRECISIONS = (np.dtype(np.float16), np.dtype(np.float64))
# With more columns, the error bound of float16 excludes nothing.
_MAX_COLUMNS = 2**18
_ROWS_PER_STEP = 1024  # The rows that a warp screens at once.
_SAMPLE_ROWS = 256


def compute_error_bound(precision: np.dtype, p: int) -> float:
    """Return ε, as derived above."""
    return 2.0**-9 + p * 2.0**-21 if precision == np.float16 else (p + 16) * 2.0**-51


def compute_candidate_limit(row_count: int, k: int) -> int:
    """Return how many rows a query may measure exactly before a finer screen would be faster."""
    return min(row_count, 512 + 32 * k + row_count // 64)


def supports_shape(p: int, k: int, ctx: Context) -> bool:
    """Return True if `ctx.memory` holds tiles that are large enough to be worth a product."""
    return p <= _MAX_COLUMNS and ctx.memory >= 64 * max(_ROWS_PER_STEP, k) * (p + 64)


class CublasScreen:
    def __init__(self, X: Array, ctx: Context) -> None:
        # Any centre and scale are correct. These keep most norms small, and within float32.
        sample = as_float64(X[:: -(-X.shape[0] // _SAMPLE_ROWS)], ctx)
        self.X = X
        self.centre = as_float64(ctx.xp.sort(sample, axis=0)[sample.shape[0] // 2], ctx)
        max_deviation = float(abs(sample - self.centre).max())
        self.scale = 1 / max(max_deviation or 1.0, 2.0**-400)

    def query(self, queries: Array, k: int, precision: np.dtype, ctx: Context) -> tuple[Array, ...]:
        """Return sums and indices `(m, k)`, and a mask of the queries that were abandoned."""
        m, p = queries.shape
        max_query_count = min(
            2 * occupancy.BUSY_WARPS,
            ctx.memory // (64 * (max(_ROWS_PER_STEP, k) + p)),
            MAX_OPERATIONS // scan.estimate_operations(max(_ROWS_PER_STEP, 32 * k), p, k),
        )

        def search_tile(_: slice, query_slice: slice) -> tuple[Array, ...]:
            results = self._screen_rows(as_float64(queries[query_slice], ctx), k, precision, ctx)
            return tuple(array[None] for array in results)

        return tuple(array[0] for array in fill_tiles(search_tile, 1, m, max_query_count, ctx))

    def _screen_rows(
        self, queries: Array, k: int, precision: np.dtype, ctx: Context
    ) -> tuple[Array, ...]:
        m, p = queries.shape
        n = self.X.shape[0]
        query_norms, query_directions = self._convert_to_polar(queries, m, precision, ctx)
        bytes_per_row = precision.itemsize * (m + p + 16) + 8 * p
        speedup = 16 if precision == np.float16 else 1  # Of the product, over exact sums.
        max_rows = min(ctx.memory // 2 // bytes_per_row, speedup * MAX_OPERATIONS // (m * (p + 2)))
        max_rows -= max_rows % _ROWS_PER_STEP
        row_tiles = tiles(n, max(2 * k, _ROWS_PER_STEP, max_rows))
        part_count = neighbor_lists.count_parts(row_tiles[0].stop, m, k, ctx)

        sums, indices = neighbor_lists.allocate_lists((part_count, m, k), ctx)
        abandoned = ctx.zeros(m, ctx.xp.int32)
        for rows in row_tiles:
            X = as_exact_float(self.X[rows], ctx)
            row_count = X.shape[0]
            stride = round_up(row_count, _ROWS_PER_STEP)
            norms, directions = self._convert_to_polar(X, stride, precision, ctx)
            with launch.require_float32_accumulation():
                products = query_directions.dot(directions.T)
            launch_kernel(
                "screen",
                WARP_SIZE * m * part_count,
                *(products, norms, query_norms, X, queries, sums, indices, abandoned),
                *(row_count, p, stride, rows.start, m, k, part_count),
                compute_candidate_limit(row_count // part_count + _ROWS_PER_STEP, k),
                self.scale,
                compute_error_bound(precision, p),
                ctx=ctx,
                operation_count=m * row_count * p // speedup,
                POWER=2,
                SLOTS=neighbor_lists.count_slots(k),
                **_build_type_macros(X, precision),
            )
            del X, directions, products  # Free them before the next tile's are allocated.
            # Reading the mask waits for the GPU, so it is done only after the first tile.
            if rows.start == 0 and rows.stop < n and bool(abandoned.all()):
                break
        return *neighbor_lists.merge_parts(sums, indices, ctx), abandoned != 0

    def _convert_to_polar(
        self, rows: Array, padded_count: int, precision: np.dtype, ctx: Context
    ) -> tuple[Array, Array]:
        """Return the norms and directions of the centred, scaled `rows`, padded with zero rows."""
        n, p = rows.shape
        macros = _build_type_macros(rows, precision)
        padded_p = round_up(p, 8)  # Tensor cores need rows of whole 16-byte words.
        norms = ctx.empty(padded_count, macros["RADIUS"])
        directions = ctx.empty((padded_count, padded_p), precision)
        launch_kernel(
            "polar",
            WARP_SIZE * padded_count,
            *(rows, self.centre, norms, directions),
            *(n, padded_count, p, padded_p, self.scale),
            ctx=ctx,
            **macros,
        )
        return norms, directions


def _build_type_macros(rows: Array, precision: np.dtype) -> dict[str, Any]:
    return {"REAL": rows.dtype, "PRODUCT": precision, "RADIUS": np.promote_types(precision, "f4")}
