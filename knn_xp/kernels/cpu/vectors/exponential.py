"""Powers of two for float64 vectors, with a relative error below 1e-15."""

from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import view, where

_MANTISSA_BITS = 52
# Adding this rounds a float to an integer, and leaves that integer in the low bits of the mantissa.
_ROUNDING_OFFSET = 1.5 * 2**_MANTISSA_BITS
# The polynomial that interpolates (2**f − 1) / f at ten Chebyshev points of [−1/2, 1/2], from the
# constant term up.
_COEFFICIENTS = (
    0.6931471805599462,
    0.24022650695910075,
    0.05550410866465167,
    0.009618129107618665,
    0.0013333558200794592,
    0.00015403530424776529,
    1.5252672924850737e-05,
    1.3215451633221434e-06,
    1.0205905413765595e-07,
    7.070977866508139e-09,
)


@inline
def exp2(x: Any, min_exponent: float) -> Any:
    """2**x for x < 1023, or 0 where x is NaN or x <= `min_exponent`, which must be >= −1021."""
    rounded = x + _ROUNDING_OFFSET
    fraction = x - (rounded - _ROUNDING_OFFSET)
    # Horner's rule for the even and the odd powers: two independent chains, which the CPU overlaps.
    square = fraction * fraction
    even = multiply_add(square, _COEFFICIENTS[8], _COEFFICIENTS[6])
    odd = multiply_add(square, _COEFFICIENTS[9], _COEFFICIENTS[7])
    even = multiply_add(square, even, _COEFFICIENTS[4])
    odd = multiply_add(square, odd, _COEFFICIENTS[5])
    even = multiply_add(square, even, _COEFFICIENTS[2])
    odd = multiply_add(square, odd, _COEFFICIENTS[3])
    even = multiply_add(square, even, _COEFFICIENTS[0])
    odd = multiply_add(square, odd, _COEFFICIENTS[1])
    exp2_fraction = multiply_add(fraction, multiply_add(fraction, odd, even), 1.0)
    # Add the integer part of x to the exponent field.
    result_bits = view(exp2_fraction, np.int64) + (view(rounded, np.int64) << _MANTISSA_BITS)
    return where(x > min_exponent, view(result_bits, np.float64), 0.0)
