"""The sums of a squared-loss study from linear coefficients, without storing any prediction."""

from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.cpu.arrays import accumulate_vector, get_member
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
)
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer

# A block of predictions has this many points, and one vector of settings.
_BLOCK_POINTS = 4


def sum_prediction_errors(
    points: Array, slopes: Array, intercepts: Array, centre: Array, group_count: int
) -> Array:
    """See `PredictionSumsKernel.sum_prediction_errors`."""
    _, m, p = points.shape
    setting_count = slopes.shape[1]
    padded_m = -(-m // _BLOCK_POINTS) * _BLOCK_POINTS
    padded_count = -(-setting_count // LANES) * LANES
    padded_points = np.zeros((len(points), padded_m, p))
    padded_points[:, :m] = points
    padded_centre = allocate_aligned((len(centre), padded_m, padded_count))
    padded_centre[:, :m, :setting_count] = centre
    coef = allocate_aligned((p + 1, padded_count))
    out = allocate_aligned((group_count, 2, padded_m, padded_count))
    arrays = map(as_readonly_float64, (slopes, intercepts))
    _sum_batch(*arrays, padded_points, padded_centre, coef, out)
    return out[:, :, :m, :setting_count]


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1, 1))
    sum_prediction_errors(ones, ones, ones[0], ones, 1)


@nonallocating_kernel
def _sum_batch(
    slopes: Array, intercepts: Array, points: Array, centres: Array, coef: Array, out: Array
) -> None:
    """`coef` is scratch for one member's transposed slopes, and then its intercepts."""
    batch, setting_count, p = slopes.shape
    group_count, _, m, stride = out.shape
    for member in range(batch):
        for setting in range(setting_count):
            source = pointer(slopes[member, setting], 0)
            target = pointer(coef, setting)
            for j in range(p):
                target[j * stride] = source[j]
            target[p * stride] = intercepts[member, setting]
        group = member * group_count // batch
        centre = get_member(centres, group)
        sums = out[group]
        for i in range(0, m, _BLOCK_POINTS):
            block = pointer(get_member(points, group), i * p)
            for offset in range(0, stride, LANES):
                values0 = values1 = values2 = values3 = load(coef, p * stride + offset)
                for j in range(p):
                    column = load(coef, j * stride + offset)
                    values0 = multiply_add(column, block[j], values0)
                    values1 = multiply_add(column, block[p + j], values1)
                    values2 = multiply_add(column, block[2 * p + j], values2)
                    values3 = multiply_add(column, block[3 * p + j], values3)
                start = i * stride + offset
                _accumulate_errors(values0, centre, start, sums)
                _accumulate_errors(values1, centre, start + stride, sums)
                _accumulate_errors(values2, centre, start + 2 * stride, sums)
                _accumulate_errors(values3, centre, start + 3 * stride, sums)


@inline
def _accumulate_errors(predictions: Any, centre: Array, offset: int, sums: Array) -> None:
    errors = predictions - load(centre, offset)
    accumulate_vector(sums, offset, errors)
    accumulate_vector(sums, centre.size + offset, errors * errors)
