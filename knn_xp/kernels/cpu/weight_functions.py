"""The weight functions of `backend.weights`, for vectors. kNN and local polynomials share them.

A weight function is identified by its index in `WEIGHT_FUNCTIONS`.
"""

import math
from typing import Any

from knn_xp.kernels.contracts.weights import WEIGHT_FUNCTIONS
from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.vectors.simd import where

UNIFORM = WEIGHT_FUNCTIONS.index("uniform")
DISTANCE = WEIGHT_FUNCTIONS.index("distance")
GAUSSIAN = WEIGHT_FUNCTIONS.index("gaussian")
EPANECHNIKOV = WEIGHT_FUNCTIONS.index("epanechnikov")
TRICUBE = WEIGHT_FUNCTIONS.index("tricube")

HALF_LOG2_E = 0.5 / math.log(2)
"""The Gaussian weight exp(−u²/2) is 2**(−HALF_LOG2_E·u²), which callers compute with `exp2`."""


@inline
def compute_inverse_distance_weight(distance: Any, nearest_distance: Any) -> Any:
    """Return 1 / `distance` up to a factor. Rows at distance zero, if any, take all the weight."""
    return where(distance == 0, 1.0, nearest_distance / distance)


@inline
def compute_compact_weight(weight_function: int, u: Any) -> Any:
    """Return the Epanechnikov, tricube or triangular weight at u = min(distance / bandwidth, 1)."""
    if weight_function == EPANECHNIKOV:
        return 1 - u * u
    if weight_function == TRICUBE:
        cube_root = 1 - u * u * u
        return cube_root * cube_root * cube_root
    return 1 - u
