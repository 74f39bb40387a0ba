"""Search in few dimensions: rows in k-d order, in leaves of 32, under a 32-way tree of boxes."""

import math
from collections.abc import Callable

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cuda.launch import (
    MAX_OPERATIONS,
    as_exact_float,
    as_float64,
    launch_kernel,
    round_up,
)
from knn_xp.kernels.cuda.occupancy import WARP_SIZE
from knn_xp.kernels.cuda.search import neighbor_lists, scan

_FANOUT = WARP_SIZE  # A node has one child, or a leaf one row, for each lane.
_NO_ROW = 2**31 - 1


class Tree:
    def __init__(self, X: Array, ctx: Context) -> None:
        xp = ctx.xp
        n, p = X.shape
        self.X = X
        X = as_exact_float(X, ctx)
        # Copies of the last row fill the last leaf, without changing its box.
        self.order = _compute_kd_order(X, ctx)[xp.minimum(ctx.arange(round_up(n, _FANOUT)), n - 1)]
        self.columns = ctx.empty((p, self.order.size))
        for column in range(p):
            self.columns[column] = X[:, column][self.order]

        self.level_starts = [0]  # The first node of each level.
        while _FANOUT ** (len(self.level_starts) + 1) < n:
            self.level_starts.append(_FANOUT * (self.level_starts[-1] + 1))
        self.lower_bounds = self._reduce_nodes(self.columns, xp.min, math.inf, ctx)
        self.upper_bounds = self._reduce_nodes(self.columns, xp.max, -math.inf, ctx)
        self.min_rows = self._reduce_nodes(self.order[None, :], xp.min, _NO_ROW, ctx)

    def query(self, queries: Array, k: int, power: float, ctx: Context) -> tuple[Array, Array]:
        """Return sums and indices `(m, k)`. A query that visits too many nodes is scanned."""
        n = self.X.shape[0]
        m, p = queries.shape
        queries = as_float64(queries, ctx)
        sums, indices = neighbor_lists.allocate_lists((m, k), ctx)
        abandoned = ctx.empty(m, ctx.xp.int32)
        node_limit = min(
            n // 16 + 1, (256 + 2 * k) << min(p, 20), MAX_OPERATIONS // (2**11 * p) + 1
        )
        operations_per_query = scan.estimate_operations(_FANOUT * node_limit, p, k)
        for tile in tiles(m, MAX_OPERATIONS // operations_per_query):
            query_count = tile.stop - tile.start
            launch_kernel(
                "tree",
                WARP_SIZE * query_count,
                *(self.columns, self.order, self.lower_bounds, self.upper_bounds, self.min_rows),
                *(queries[tile], sums[tile], indices[tile], abandoned[tile]),
                *(n, p, self.order.size, self.min_rows.size, self.level_starts[-1]),
                *(query_count, k, node_limit),
                ctx=ctx,
                operation_count=query_count * operations_per_query,
                POWER=power,
                SLOTS=neighbor_lists.count_slots(k),
            )

        # On the device, this would take several launches.
        remaining = np.flatnonzero(to_host(abandoned))
        if remaining.size:
            remaining = ctx.asarray(remaining)
            scan_sums, scan_indices = scan.find_nearest(
                self.X[None], queries[remaining][None], k, power, ctx
            )
            sums[remaining] = scan_sums[0]
            indices[remaining] = scan_indices[0]
        return sums, indices

    def _reduce_nodes(
        self, values: Array, reduce: Callable[..., Array], identity: float, ctx: Context
    ) -> Array:
        """Reduce `values` `(columns, rows)` over the rows of each node, to `(columns, nodes)`."""
        node_count = self.level_starts[-1] + round_up(values.shape[1] // _FANOUT, _FANOUT)
        nodes = ctx.xp.full((values.shape[0], node_count), identity, dtype=values.dtype)
        for start in reversed(self.level_starts):
            count = values.shape[1] // _FANOUT
            nodes[:, start : start + count] = reduce(values.reshape(-1, count, _FANOUT), axis=-1)
            values = nodes[:, start : start + round_up(count, _FANOUT)]
        return nodes


def _compute_kd_order(X: Array, ctx: Context) -> Array:
    """Return the row order after ever smaller segments are each sorted by their widest column."""
    xp = ctx.xp
    n, p = X.shape
    # Splitting in four takes half as many sorts, but with many columns leaves too many unsplit.
    split_count = 4 if p <= 4 else 2
    segment_sizes = [_FANOUT * split_count]
    while segment_sizes[-1] < n:
        segment_sizes.append(segment_sizes[-1] * split_count)
    order = ctx.arange(n, dtype=xp.int32)
    keys = ctx.empty(n, xp.uint64)
    for segment_size in reversed(segment_sizes):
        launch_kernel("split", n, X, order, keys, n, p, segment_size, ctx=ctx, REAL=X.dtype)
        order = order[xp.argsort(keys, stable=True)]
    return order
