"""Quasi-random points. Each alone has its law, and together they cover it evenly."""

__lazy_modules__ = ["statistics"]

import functools
import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.problems.draws import Draws, Stream

# A lattice has no good generators for more coordinates than its points over this.
_POINTS_PER_COORDINATE = 8
_CANDIDATES_PER_BLOCK = 32
_WORKING_BYTES_PER_COORDINATE = 64  # The temporaries of `normal`.
_QUANTILE_NODES, _LEAST_TAIL = 2048, 2.0**-53
# Points take these in turn. Squared normal lengths average p, and p + 2d where a polynomial of
# degree d has its squared error, so the variances 1 + excess / p suit degrees 0, 2 and 8.
_EXCESS = np.array([0, 4, 0, 16])
# A normal length exceeds √p by this much with a probability below exp(−8² / 2), or 1e-14.
_REACH = 8


def map_points(
    transform: Callable[[Array, slice], tuple[Array, Array]], draws: Draws, m: int, p: int
) -> tuple[Array, Array]:
    """The points and weights that `transform(u, rows)` gives, for a lattice in the unit cube.

    `u` is a tile `(replicates, rows, p)` of a randomly shifted rank-1 lattice of `m` points,
    which `transform` may overwrite. Further coordinates repeat the first ones with the points
    shuffled (Latin supercube sampling).
    """
    ctx, xp = draws.ctx, draws.ctx.xp
    lattice = ctx.asarray(_build_lattice(m, min(p, m // _POINTS_PER_COORDINATE))[None])
    copy_count = (p - 1) // lattice.shape[2]
    if copy_count:
        order = xp.argsort(draws.uniform(Stream.MIXING, (copy_count, m)), axis=-1)
    shift = draws.uniform(Stream.FEATURES, (1, p))

    def map_tile(replicates: slice, rows: slice) -> tuple[Array, Array]:
        coordinates = lattice[:, rows, :]
        if copy_count:
            shuffled = gather(lattice, order[replicates, :, rows].mT)
            shuffled = xp.reshape(shuffled, (*shuffled.shape[:2], -1))
            first = xp.broadcast_to(coordinates, (shuffled.shape[0], *coordinates.shape[1:]))
            coordinates = xp.concat([first, shuffled], axis=2)
        shifted = coordinates[..., :p] + shift[replicates, ...]
        # Folding the cube makes any function periodic, which is where lattices do best. The fold
        # is twice the distance to the nearest integer.
        shifted -= xp.round(shifted)
        folded = xp.abs(shifted)
        folded *= 2
        return transform(folded, rows)

    points_per_tile = ctx.tile_bytes // (_WORKING_BYTES_PER_COORDINATE * p)
    points, weights = fill_tiles(map_tile, len(draws.replicates), m, points_per_tile, ctx)
    return points, weights


def normal(u: Array, ctx: Context) -> Array:
    """The standard normal quantiles of `u`, to within 1e-6."""
    xp = ctx.xp
    step, intercepts, slopes = _build_quantile_table()
    tail = xp.maximum(xp.minimum(u, 1 - u), _LEAST_TAIL)
    position = xp.log(tail)
    position *= -2 / step**2
    position = xp.sqrt(position)
    position -= math.sqrt(2 * math.log(2)) / step
    indices = xp.astype(position, xp.int64)
    position *= take_rows(ctx.asarray(slopes), indices)
    position += take_rows(ctx.asarray(intercepts), indices)
    return xp.copysign(position, u - 0.5)


def widened(z: Array, rows: slice, spread: float, ctx: Context) -> tuple[Array, Array]:
    """Standard normal `z` `(replicates, rows, p)` with half of the points moved out, and weights.

    A weight is the normal density over that of the mixture which the points now follow, so it is
    at most 2 and weighted means are unbiased. `spread` scales how far they move.
    """
    xp = ctx.xp
    p = z.shape[2]
    variances = 1 + spread * _EXCESS / p
    row_variances = ctx.asarray(variances[np.arange(rows.start, rows.stop) % len(variances)])
    squares = xp.vecdot(z, z) * row_variances
    max_square = (math.sqrt(p) + _REACH) ** 2  # Users' functions need not work farther out.
    clipped_squares = xp.minimum(squares, max_square)
    wide_variances = [variance for variance in variances.tolist() if variance != 1]
    ratio_sum: Array = float(len(variances) - len(wide_variances))
    for variance in wide_variances:
        log_ratio = clipped_squares * ((1 - 1 / variance) / 2) - p * math.log(variance) / 2
        ratio_sum = ratio_sum + xp.exp(log_ratio)
    weights = xp.astype(squares < max_square, xp.float64) * (len(variances) / ratio_sum)
    scales = xp.sqrt(row_variances * max_square / xp.maximum(squares, max_square))
    return z * scales[..., None], weights


@functools.cache
def _build_lattice(m: int, coordinate_count: int) -> np.ndarray:
    """Each coordinate's generator in turn minimises the worst-case error (Sloan and Reztsov)."""
    steps = np.arange(1, m // 2 if coordinate_count > 1 else 2, 2)  # The first is always 1.
    indices = np.arange(m)
    # With weights this small, pairs of coordinates count for more than larger sets do.
    values = indices / m
    point_factors = 1 + 2 * (values * values - values + 1 / 6)
    blocks = [
        point_factors[np.outer(steps[block], indices) % m]
        for block in tiles(len(steps), _CANDIDATES_PER_BLOCK)
    ]
    product, generators = np.ones(m), []
    for _ in range(coordinate_count):
        errors = np.concatenate([(factors * product).sum(axis=1) for factors in blocks])
        generators.append(steps[np.argmin(errors.round(9))])  # so that rounding breaks no tie
        product *= point_factors[generators[-1] * indices % m]
    return np.outer(indices, generators) % m / m


@functools.cache
def _build_quantile_table() -> tuple[float, np.ndarray, np.ndarray]:
    """Return the step of √(−2 log tail), and each step's line through the upper quantiles.

    A line's intercept and slope apply to the number of steps from the median.
    """
    first, last = (math.sqrt(-2 * math.log(tail)) for tail in (0.5, _LEAST_TAIL))
    step = (last - first) / _QUANTILE_NODES
    tails = np.exp(-((first + step * np.arange(_QUANTILE_NODES + 2)) ** 2) / 2)
    quantiles = -np.array(list(map(NormalDist().inv_cdf, tails.tolist())))
    slopes = np.diff(quantiles)
    return step, quantiles[:-1] - np.arange(len(slopes)) * slopes, slopes
