"""The `weights` option: its window functions, their cost, and custom functions."""

import math
from collections.abc import Callable

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.callbacks import call_on_rows
from knn_xp.backend.weights import (
    COMPACT_WINDOWS,
)

KERNELS = ("gaussian", *COMPACT_WINDOWS)


def averaging_seconds(ks: tuple[int, ...], weights: object, adaptive: bool) -> float:
    """Return the approximate time that portable code takes to aggregate one query for all `ks`."""
    if adaptive or callable(weights):
        return 1.5e-8 * sum(ks)
    return (5e-9 if weights == "uniform" else 1.5e-8) * max(ks)


def compute_custom_weights(
    function: Callable[[Array], Array], distances: Array, ctx: Context
) -> Array:
    """Return the validated weights that a user's `function` gives to `distances` `(..., k)`."""
    xp = ctx.xp
    matrix = xp.reshape(distances, (-1, distances.shape[-1]))
    weights = call_on_rows(function, matrix, "weights", ctx)
    if weights.shape != matrix.shape:
        raise ValueError(
            f"weights(distances) returned shape {weights.shape} for distances of shape "
            f"{matrix.shape}; it must keep the shape."
        )
    if not float(xp.min(weights)) >= 0:
        raise ValueError("weights(distances) returned NaN or a negative weight.")
    # As with 1 / distance at zero, infinite weights split the whole weight equally. A GPU skips the
    # check, which would synchronise.
    if ctx.on_gpu or float(xp.max(weights)) == math.inf:
        is_infinite = xp.isinf(weights)
        has_infinite = xp.any(is_infinite, axis=-1, keepdims=True)
        weights = xp.where(has_infinite, float64(is_infinite), weights)
    return xp.reshape(weights, distances.shape)
