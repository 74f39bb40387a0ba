"""The random stream of `backend.philox`, computed for one vector of counters at a time."""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.philox import KEY_STEPS, LOW, MULTIPLIERS, ROUNDS, Request
from knn_xp.kernels.cpu.jit import inline, kernel
from knn_xp.kernels.cpu.vectors.simd import (
    LANES,
    define_load_and_splat,
    interleave,
    sqrt,
    store,
    view,
    where,
)

# A draw is a long chain of dependent operations. Several registers hide each other's latency.
_PAIR_COUNT = 4 * LANES
load, splat = define_load_and_splat(_PAIR_COUNT)

_LANE_INDICES = np.arange(_PAIR_COUNT, dtype=np.uint64)
_BITS_OF_ONE = np.float64(1).view(np.uint64).item()
_BITS_OF_SQRT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64).item()
_BITS_OF_TWO_TO_52 = np.float64(2.0**52).view(np.uint64).item()
# Taylor series in x², highest term first. Each stops where the next term is below 2**-53 of the
# sum: for atanh(x) / x where |x| <= 3 − 2√2, and for sin(x) / x and cos(x) where |x| <= π / 4.
_ATANH_SERIES = tuple(1 / (2 * i + 1) for i in reversed(range(10)))
_SINE_SERIES = tuple((-1) ** i / math.factorial(2 * i + 1) for i in reversed(range(8)))
_COSINE_SERIES = tuple((-1) ** i / math.factorial(2 * i) for i in reversed(range(9)))


def fill(request: Request, ctx: Context) -> Array:
    """Return the draws `(len(request.replicates), request.size)`."""
    seed, stream, replicates, size, normal, shift, scale = request
    row_count = len(replicates)
    key = (seed & LOW, seed >> 32, int(stream))
    # Each row's last vector overruns into the next rows, and past the last into this padding.
    values = np.empty(row_count * size + 2 * _PAIR_COUNT)
    replicate_indices = np.array(replicates, dtype=np.int64)
    _draw_values(key, replicate_indices, size, normal, float(shift), float(scale), values)
    return values[: row_count * size].reshape(row_count, size)


def warm_up(ctx: Context) -> None:
    request = Request(
        seed=0, stream=0, replicates=np.arange(1), size=1, normal=True, shift=0, scale=1
    )
    fill(request, ctx)


@kernel
def _draw_values(
    key: Any, replicates: Array, size: int, normal: bool, shift: float, scale: float, out: Array
) -> None:
    low_key, high_key, stream = key
    for row in range(len(replicates)):
        for start in range(0, size, 2 * _PAIR_COUNT):
            pair_indices = load(_LANE_INDICES, 0) + (start >> 1)
            first, second = _draw_uniforms(pair_indices, stream, replicates[row], low_key, high_key)
            if normal:  # The Box-Muller transform.
                radius = sqrt(-2 * _compute_log(first))
                cosine, sine = _compute_cosine_and_sine(second)
                first = radius * cosine
                second = radius * sine
            store(out, row * size + start, shift + scale * interleave(first, second))


@inline
def _draw_uniforms(
    pair_indices: Any, stream: int, replicate: int, low_key: int, high_key: int
) -> Any:
    """Return two uniforms for each counter, by Philox4x32.

    The counter's four 32-bit words are held in 64-bit lanes, whose high halves are masked only
    where they would affect the result.
    """
    zero = splat(np.uint64(0))
    word0 = pair_indices
    word1 = zero + stream
    word2 = zero + replicate
    word3 = zero + (replicate >> 32)
    for _ in range(ROUNDS):
        product0 = (word0 & LOW) * MULTIPLIERS[0]
        product2 = (word2 & LOW) * MULTIPLIERS[1]
        word0 = (product2 >> 32) ^ (word1 ^ low_key)
        word1 = product2
        word2 = (product0 >> 32) ^ (word3 ^ high_key)
        word3 = product0
        low_key = low_key + KEY_STEPS[0]
        high_key = high_key + KEY_STEPS[1]
    return _convert_to_uniform(word0, word1), _convert_to_uniform(word2, word3)


@inline
def _convert_to_uniform(high_word: Any, low_word: Any) -> Any:
    """Return (top 52 bits + 1/2) / 2**52 exactly, via the double in [1, 2) with that mantissa."""
    mantissa = ((high_word << 32) | (low_word & LOW)) >> 12
    return view(mantissa | _BITS_OF_ONE, np.float64) - (1 - 2.0**-53)


@inline
def _evaluate_series(coefficients: Any, x: Any) -> Any:
    total = splat(coefficients[0])
    for i in range(1, len(coefficients)):
        total = total * x + coefficients[i]
    return total


@inline
def _compute_log(x: Any) -> Any:
    """With x = 2^e f and √½ <= f < √2, log x = e log 2 + 2 atanh((f − 1) / (f + 1))."""
    word = view(x, np.uint64) + (_BITS_OF_ONE - _BITS_OF_SQRT_HALF)
    exponent = view((word >> 52) | _BITS_OF_TWO_TO_52, np.float64) - (2.0**52 + 1023)
    fraction = view((word & (2**52 - 1)) + _BITS_OF_SQRT_HALF, np.float64)
    ratio = (fraction - 1) / (fraction + 1)
    return exponent * math.log(2) + (ratio + ratio) * _evaluate_series(_ATANH_SERIES, ratio * ratio)


@inline
def _compute_cosine_and_sine(turns: Any) -> Any:
    """Return the cosine and sine of 2π `turns`, after reducing it by whole quarter turns."""
    rounded = 4 * turns + 2.0**52  # The number of quarter turns is now in the lowest bits.
    angle = (4 * turns - (rounded - 2.0**52)) * (math.pi / 2)
    cosine = _evaluate_series(_COSINE_SERIES, angle * angle)
    sine = angle * _evaluate_series(_SINE_SERIES, angle * angle)
    quarter_turns = view(rounded, np.uint64)
    is_even = (quarter_turns & 1) == 0
    sign = view(((quarter_turns >> 1) << 63) | _BITS_OF_ONE, np.float64)
    return sign * where(is_even, cosine, 0 - sine), sign * where(is_even, sine, cosine)
