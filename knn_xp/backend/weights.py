"""The definitions of the weight functions, which every compiled kernel must reproduce."""

from collections.abc import Callable

import numpy as np

from knn_xp.backend.arrays import Array, float64, namespace

# Functions of u = distance / bandwidth on 0 <= u <= 1. They are zero beyond that.
COMPACT_WINDOWS: dict[str, Callable[[Array], Array]] = {
    "epanechnikov": lambda u: 1 - u * u,
    "tricube": lambda u: (1 - u * u * u) ** 3,
    "triangular": lambda u: 1 - u,
}


def compute_window_weights(name: str, distances: Array, nearest: Array, bandwidth: Array) -> Array:
    """Return Gaussian, exp(−u²/2), or compact weights, up to a factor for each query.

    `nearest` is each query's least distance, with the axis of the rows kept. The weights never all
    vanish: in an empty window the nearest rows take the weight, which is the limit as the window
    shrinks towards them.
    """
    xp = namespace(distances)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if name == "gaussian":
            exponent = (nearest - distances) / bandwidth
            exponent *= (distances + nearest) / (2 * bandwidth)
            return xp.where(distances == nearest, 1.0, xp.exp(exponent))
        weights = COMPACT_WINDOWS[name](xp.minimum(distances / bandwidth, 1.0))
    return xp.where(nearest < bandwidth, weights, float64(distances == nearest))


def compute_inverse_distance_weights(distances: Array, nearest: Array) -> Array:
    """Return 1 / distance up to a factor. Rows at distance zero, if any, share all the weight."""
    xp = namespace(distances)
    with np.errstate(invalid="ignore", under="ignore"):
        return xp.where(distances == 0, 1.0, nearest / distances)
