"""Counter-based random numbers that are the same on every back end.

The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Its key is the seed, and
its counter is (pair, stream, low and high half of the replicate), so any replicate can be drawn
alone. Each counter gives two doubles.
"""

import math
from typing import NamedTuple

from knn_xp.backend.arrays import Array
from knn_xp.backend.context import Context
from knn_xp.backend.tiles import fill_tiles

LOW = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
_BYTES_PER_PAIR = 128


def philox(counter: tuple[Array, ...], key: tuple[int, int]) -> tuple[Array, ...]:
    """Four random 32-bit words from four counter words, each held in uint64."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        left, right = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ b ^ k0, right & LOW, (left >> 32) ^ d ^ k1, left & LOW
        k0, k1 = (k0 + KEY_STEPS[0]) & LOW, (k1 + KEY_STEPS[1]) & LOW
    return a, b, c, d


class Request(NamedTuple):
    """`shift + scale * draws`, `(len(replicates), size)`: uniform on (0, 1), or standard normal."""

    seed: int  # below 2**64
    stream: int
    replicates: Array  # 1-D int64
    size: int
    normal: bool
    shift: float
    scale: float


def fill(request: Request, ctx: Context) -> Array:
    seed, stream, replicates, size, normal, shift, scale = request
    xp = ctx.xp
    numbers = xp.astype(replicates, xp.uint64)[:, None]

    def unit(high: Array, low: Array) -> Array:
        return (xp.astype((high << 20) | (low >> 12), xp.float64) + 0.5) * 2.0**-52

    def draw(some: slice, pairs: slice) -> tuple[Array]:
        pair = ctx.arange(pairs.start, pairs.stop, dtype=xp.uint64)[None, :]
        own = numbers[some, :]
        a, b, c, d = philox((pair, stream, own & LOW, own >> 32), (seed & LOW, seed >> 32))
        first, second = unit(a, b), unit(c, d)
        if normal:  # Box-Muller
            radius, angle = xp.sqrt(-2 * xp.log(first)), 2 * math.pi * second
            first, second = radius * xp.cos(angle), radius * xp.sin(angle)
        return (shift + scale * xp.stack([first, second], axis=-1),)

    count, pairs = replicates.shape[0], (size + 1) // 2
    (values,) = fill_tiles(draw, count, pairs, ctx.tile_bytes // _BYTES_PER_PAIR, ctx)
    return xp.reshape(values, (count, 2 * pairs))[:, :size]
