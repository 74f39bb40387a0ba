"""Tiled passes over weighted rows."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.polynomial import PolynomialKernel

type ArrayTuple = tuple[Array, ...]

_MIN_VALUES_PER_THREAD = 2**18


class Extent(NamedTuple):
    """Each column's minimum, maximum and weighted mean, `(batch, p)`."""

    low: Array
    high: Array
    mean: Array


def split_rows(batch: int, n: int, column_count: int, ctx: Context) -> list[slice]:
    """Split `n` rows into tiles, for a few `(batch, column_count, rows)` arrays on each thread."""
    row_bytes = 32 * batch * column_count
    # Products of many columns run at full speed only on tiles that are too long for the cache.
    fastest_size = max(ctx.tile_bytes // row_bytes, 8 * column_count)
    max_size = ctx.memory // ctx.threads // row_bytes
    return tiles(n, min(fastest_size, max_size))


def split_rows_by_thread(X: Array, ctx: Context) -> list[slice]:
    """Split the rows of a single fit among the threads that call a kernel. A batch is not split."""
    batch, n, p = X.shape
    if batch > 1:
        return tiles(n, n)
    return tiles(n, max(_MIN_VALUES_PER_THREAD // p, math.ceil(n / ctx.threads)))


def _add_tuples(left: ArrayTuple, right: ArrayTuple) -> ArrayTuple:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def map_reduce(
    compute_tile: Callable[[slice], ArrayTuple],
    tile_slices: list[slice],
    ctx: Context,
    merge: Callable[[ArrayTuple, ArrayTuple], ArrayTuple] = _add_tuples,
) -> ArrayTuple:
    """Call `compute_tile` on every tile, in threads, and `merge` the results: by default, sum."""
    if len(tile_slices) == 1:
        return compute_tile(tile_slices[0])

    def reduce_group(group: slice) -> ArrayTuple:
        return functools.reduce(merge, map(compute_tile, tile_slices[group]))

    groups = tiles(len(tile_slices), math.ceil(len(tile_slices) / ctx.threads))
    return functools.reduce(merge, run_parallel(reduce_group, groups, ctx.threads))


def compute_extent(
    X: Array, weights: Array | None, ctx: Context, kernel: PolynomialKernel | None = None
) -> Extent:
    """Return the extent of `X` `(batch | 1, n, p)` over the rows with positive `weights`.

    `weights` is `(batch | 1, n)`, or None for equal weights.
    """
    xp = ctx.xp
    batch, n, p = X.shape
    total_weight = n if weights is None else xp.sum(weights, axis=1)[:, None, None]
    if weights is not None:
        batch = max(batch, weights.shape[0])

    def measure_tile(rows: slice) -> ArrayTuple:
        tile = _store_long_axis_last(X[:, rows, :], ctx)
        if weights is None:
            fractions = ctx.zeros((1, 1, tile.shape[1])) + 1 / total_weight
            low = xp.min(tile, axis=1)
            high = xp.max(tile, axis=1)
        else:
            fractions = weights[:, None, rows] / total_weight
            is_counted = fractions.mT > 0
            low = xp.min(xp.where(is_counted, tile, xp.inf), axis=1)
            high = xp.max(xp.where(is_counted, tile, -xp.inf), axis=1)
        partial_mean = (fractions @ float64(X[:, rows, :]))[:, 0, :]
        return low, high, partial_mean

    def measure_tile_with_kernel(rows: slice) -> ArrayTuple:
        assert kernel is not None
        tile_weights = None if weights is None else weights[:, rows]
        mean_factor = xp.reshape(1 / xp.asarray(total_weight), (-1,))
        return kernel.compute_extent(X[:, rows, :], tile_weights, mean_factor, ctx)

    def merge_extents(left: ArrayTuple, right: ArrayTuple) -> ArrayTuple:
        return xp.minimum(left[0], right[0]), xp.maximum(left[1], right[1]), left[2] + right[2]

    if kernel is None:
        row_tiles = split_rows(batch, n, p, ctx)
        low, high, mean = map_reduce(measure_tile, row_tiles, ctx, merge_extents)
    else:
        row_tiles = split_rows_by_thread(X, ctx)
        low, high, mean = map_reduce(measure_tile_with_kernel, row_tiles, ctx, merge_extents)
    # Rounding can put the mean of a constant column outside its range.
    return Extent(low, high, xp.minimum(xp.maximum(mean, low), high))


def compute_weighted_mean(y: Array, weights: Array | None, ctx: Context) -> Array:
    """Return the mean over the rows of float64 `y` `(batch | 1, n, targets)`."""
    if weights is None:
        n = y.shape[1]
        return (ctx.zeros(n) + 1 / n) @ y
    return (weights[:, None, :] @ y)[:, 0, :] / ctx.xp.sum(weights, axis=1, keepdims=True)


def subtract_centre(rows: Array, centre: Array, ctx: Context) -> Array:
    """Return `rows - centre`. NumPy is slow along short rows, so they are joined into groups."""
    *_, n, p = rows.shape
    group_size = 256 // p
    is_one_matrix = ctx.xp is np and rows.flags.c_contiguous and rows.size == n * p
    if not is_one_matrix or n < 1024 or group_size < 2:
        return rows - centre
    centred = np.empty(rows.shape)
    end = n - n % group_size
    shape = (-1, group_size * p)
    centres = np.tile(centre.ravel(), group_size)
    np.subtract(rows[..., :end, :].reshape(shape), centres, centred[..., :end, :].reshape(shape))
    centred[..., end:, :] = rows[..., end:, :] - centre
    return centred


def _store_long_axis_last(tile: Array, ctx: Context) -> Array:
    """Return `tile` `(batch, n, p)` in float64, stored so that NumPy's inner loops are long."""
    batch, n, p = tile.shape
    if p >= 64 or batch * n * p <= 512:
        return float64(tile)
    if batch > n:
        stored = ctx.xp.permute_dims(ctx.empty((n, p, batch)), (2, 0, 1))
    else:
        stored = ctx.empty((batch, p, n)).mT
    stored[...] = float64(tile)
    return stored
