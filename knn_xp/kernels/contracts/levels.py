"""Rows quantised to 16-bit levels, which bound their Manhattan distances from below.

Each value x becomes the level s·(x − low), clipped to its column's typical range and rounded to an
integer. Clipping increases no difference, and rounding adds at most 1 to it. So the distance
between the levels of a query and a row is at most s times their exact sum, plus p.

That distance is Σa + Σb − 2Σmin(a, b), where the minima and their sums need only 16 bits.
"""

import math
from typing import NamedTuple, Self

from knn_xp.backend import Array, Context

COLUMNS_PER_CHUNK = 64
"""A row's levels add up to less than 2¹⁶ in each successive chunk of this many columns."""
_MAX_CHUNK_SUM = 65_000  # Before rounding.
_SAMPLE_SIZE = 512


class LevelScale(NamedTuple):
    """The map from values to levels."""

    lower_bounds: Array
    """`(p,)`: the value of each column that has the level 0."""
    max_levels: Array
    """`(p,)`"""
    factor: float
    """s"""

    @classmethod
    def from_rows(cls, X: Array, ctx: Context) -> Self:
        """A column's typical range omits the most extreme 0.5% of a sample at each end."""
        xp = ctx.xp
        n, p = X.shape
        sample_size = max(2, min(_SAMPLE_SIZE, ctx.memory // (32 * p)))
        sample = xp.astype(X[:: math.ceil(n / sample_size), :], xp.float64)
        sample = xp.sort(sample, axis=0, stable=False)
        outlier_count = sample.shape[0] // 200
        lower_bounds = xp.asarray(sample[outlier_count, :], copy=True)
        ranges = sample[-1 - outlier_count, :] - lower_bounds
        max_chunk_range = max(float(xp.sum(ranges[chunk])) for chunk in split_columns(p))
        factor = _MAX_CHUNK_SUM / max(max_chunk_range, 2.0**-500)
        return cls(lower_bounds, ranges * factor, factor)


def split_columns(p: int) -> list[slice]:
    """Return the chunks of `p` columns."""
    starts = range(0, p, COLUMNS_PER_CHUNK)
    return [slice(start, min(start + COLUMNS_PER_CHUNK, p)) for start in starts]
