"""The distances from a pack of points to a chunk of rows, and the rows' weights."""

from typing import Any

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.contracts.local_polynomial import MIN_WEIGHT_EXPONENT
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.vectors.exponential import exp2
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, sqrt, store, to_bitmask, where
from knn_xp.kernels.cpu.weight_functions import GAUSSIAN, HALF_LOG2_E, compute_compact_weight


@subroutine
def fill_distances(
    X: Array, sample_weights: Array, points: Any, left_out_rows: Any, scale: float, out: Any
) -> Any:
    """Fill `out` with the distances times `scale`, and return the greatest.

    Rows of zero weight and each lane's left-out row get infinity in `out`, but not in the maximum.
    """
    p = X.shape[1]
    max_distance = splat(0.0)
    for row in range(len(X)):
        distance = abs((X[row, 0] - load(points, 0)) * scale)
        if p > 1:
            total = distance * distance
            for j in range(1, p):
                difference = (X[row, np.uint64(j)] - load(points, j * LANES)) * scale
                total += difference * difference
            distance = sqrt(total)
        max_distance = max(distance, max_distance)
        if len(sample_weights) and sample_weights[row] == 0:
            distance = splat(np.inf)
        store(out, row * LANES, where(left_out_rows == row, np.inf, distance))
    return max_distance


@inline
def prepare_distances(weight_function: int, distances: Any, nearest: Any, row_count: int) -> None:
    """For Gaussian weights, replace each distance d by d² − `nearest`², for all bandwidths."""
    if weight_function == GAUSSIAN:
        for offset in range(0, row_count * LANES, LANES):
            distance = load(distances, offset)
            store(distances, offset, (distance - nearest) * (distance + nearest))


@subroutine
def fill_weights(
    weight_function: int,
    bandwidth: float,
    distances: Any,
    nearest: Any,
    row_count: int,
    sample_weights: Array,
    out: Any,
) -> None:
    """Fill `out` with the weights at the prepared `distances`, times any `sample_weights`."""
    offsets = range(0, row_count * LANES, LANES)
    inverse_bandwidth = 1 / bandwidth
    if weight_function == GAUSSIAN:
        factor = -HALF_LOG2_E * inverse_bandwidth * inverse_bandwidth
        for offset in offsets:
            store(out, offset, exp2(load(distances, offset) * factor, MIN_WEIGHT_EXPONENT))
    else:
        for offset in offsets:
            u = _scale_distance(load(distances, offset), bandwidth, inverse_bandwidth)
            store(out, offset, compute_compact_weight(weight_function, u))
        is_empty_window = nearest >= bandwidth
        if to_bitmask(is_empty_window):  # The nearest rows then take all the weight.
            for offset in offsets:
                takes_weight = is_empty_window & (load(distances, offset) == nearest)
                store(out, offset, where(takes_weight, 1.0, load(out, offset)))
    for row in range(len(sample_weights)):
        store(out, row * LANES, load(out, row * LANES) * sample_weights[row])


@inline
def _scale_distance(distance: Any, bandwidth: float, inverse_bandwidth: float) -> Any:
    """Return min(`distance` / `bandwidth`, 1).

    Near a window's edge the last bit of the quotient decides the weight. One Newton step gives the
    correctly rounded quotient faster than a division. Infinity becomes NaN, and `min` gives 1.
    """
    quotient = distance * inverse_bandwidth
    remainder = multiply_add(quotient, -bandwidth, distance)
    return min(multiply_add(remainder, inverse_bandwidth, quotient), 1.0)
