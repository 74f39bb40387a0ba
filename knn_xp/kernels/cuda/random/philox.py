"""The CUDA implementation of `RandomKernel`, for the stream that `backend.philox` defines."""

import numpy as np

from knn_xp.backend import Array, Context, philox, to_host
from knn_xp.kernels.cuda import first_use
from knn_xp.kernels.cuda.launch import launch_kernel


def fill(request: philox.Request, ctx: Context) -> Array:
    if first_use.verify_once("random numbers", _check_kernel, ctx=ctx):
        return _draw_values(request, ctx)
    return philox.fill(request, ctx)


def _draw_values(request: philox.Request, ctx: Context) -> Array:
    seed, stream, replicates, size, normal, shift, scale = request
    row_count = replicates.shape[0]
    values = ctx.empty((row_count, size))
    if values.size:
        pair_count = row_count * ((size + 1) // 2)
        arrays = (ctx.xp.ascontiguousarray(replicates), values)
        key = (seed & philox.LOW, seed >> 32, stream)
        distribution = (normal, float(shift), float(scale))
        launch_kernel("draw", pair_count, *arrays, row_count, size, *key, *distribution, ctx=ctx)
    return values


def _check_kernel(ctx: Context) -> None:
    replicates = np.array([0, 2**33 + 1])
    for normal in (False, True):
        request = philox.Request(2**40 + 1, 1, replicates, 301, normal, shift=1.0, scale=2.0)
        actual = _draw_values(request._replace(replicates=ctx.asarray(replicates)), ctx)
        expected = philox.fill(request, Context.of(threads=1))
        np.testing.assert_allclose(to_host(actual), expected, rtol=0, atol=1e-12)
