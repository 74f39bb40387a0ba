"""The CUDA implementation of `ResampleRanksKernel`, by `subsets.cu`."""

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cuda import first_use
from knn_xp.kernels.cuda.launch import MAX_OPERATIONS, MAX_ROWS, launch_kernel


def supports_row_count(n: int, ctx: Context) -> bool:
    return n <= MAX_ROWS and first_use.verify_once("resamples", _check_kernel, ctx=ctx)


def find_ranks(counts: Array, order: Array, k: int, ctx: Context) -> Array:
    m, list_length = order.shape
    batch = counts.shape[1]
    counts = ctx.xp.ascontiguousarray(counts)
    order = ctx.xp.ascontiguousarray(order)
    ranks = ctx.empty((k, m, batch), np.int32)
    operations_per_query = 4 * batch * (list_length + k)
    for tile in tiles(m, MAX_OPERATIONS // operations_per_query):
        query_count = tile.stop - tile.start
        launch_kernel(
            "subsets",
            query_count * batch,
            *(counts, order, ranks),
            *(tile.start, tile.stop, m, batch, list_length, k),
            ctx=ctx,
            operation_count=query_count * operations_per_query,
            COUNT=counts.dtype,
        )
    return ranks


def _check_kernel(ctx: Context) -> None:
    """Check lists of which about half are too short to hold k neighbours."""
    rng = np.random.default_rng(0)
    k = 40
    counts = rng.integers(0, 3, (90, 70))
    order = rng.integers(0, 90, (5, k))
    expected = (counts[order].cumsum(axis=1) <= np.arange(k)[:, None, None, None]).sum(axis=2)
    for dtype in (np.int16, np.int32):
        actual = find_ranks(ctx.asarray(counts.astype(dtype)), ctx.asarray(order), k, ctx)
        np.testing.assert_array_equal(to_host(actual), expected)
