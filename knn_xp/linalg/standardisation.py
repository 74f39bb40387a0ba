"""The weighted mean and standard deviation of each column, at any origin and in any units."""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.rounding import find_varying_columns
from knn_xp.linalg.rows import ArrayTuple, compute_extent, map_reduce, split_rows

_MAX_PLAIN_DEVIATION = 1e100


class ColumnMoments(NamedTuple):
    """Each field is `(batch | 1, p)`."""

    mean: Array
    mean_correction: Array
    """The rounding error of `mean`, which matters if a column is far from the origin."""
    standard_deviation: Array
    """That of the population. It is 0 for a column that is constant but for rounding noise."""

    def compute_inverse_deviations(self, ctx: Context) -> Array:
        """Return 1 / `standard_deviation`, or 0 for a constant column."""
        is_varying = self.standard_deviation > 0
        return 1 / ctx.xp.where(is_varying, self.standard_deviation, ctx.xp.inf)


def compute_column_moments(X: Array, weights: Array | None, ctx: Context) -> ColumnMoments:
    """Return the moments of `X` `(batch | 1, n, p)`, with `weights` `(batch | 1, n)` or None."""
    xp = ctx.xp
    _, n, p = X.shape
    low, high, mean = compute_extent(X, weights, ctx)
    is_varying = find_varying_columns(X, low[:, None, :], high[:, None, :], ctx)[:, 0, :]
    is_varying = is_varying & (high > low)
    # Dividing by the range keeps the squares from overflow and underflow.
    radius = xp.where(is_varying, xp.maximum(high - mean, mean - low), 1.0)
    fractions = compute_row_fractions(weights, n, ctx)

    def sum_powers(rows: slice) -> ArrayTuple:
        values = subtract_mean(X[:, rows, :], mean, None if weights is None else weights[:, rows])
        values /= radius[:, None, :]
        tile_fractions = fractions[:, None, rows]
        return (tile_fractions @ values)[:, 0, :], (tile_fractions @ (values * values))[:, 0, :]

    with np.errstate(over="ignore", under="ignore"):
        first, second = map_reduce(sum_powers, split_rows(mean.shape[0], n, p, ctx), ctx)
        deviation = radius * xp.sqrt(xp.maximum(second - first * first, 0.0))
    return ColumnMoments(mean, radius * first, xp.where(is_varying, deviation, 0.0))


def has_plain_moments(mean: Array, deviation: Array, min_ratio: float, ctx: Context) -> bool:
    """Return whether plain sums of squares are accurate, and neither overflow nor underflow.

    Each standard `deviation` must be above `min_ratio` times its `mean`.
    """
    lower_limit = ctx.xp.maximum(min_ratio * abs(mean), 1 / _MAX_PLAIN_DEVIATION)
    return bool(ctx.xp.all((deviation > lower_limit) & (deviation < _MAX_PLAIN_DEVIATION)))


def compute_row_fractions(weights: Array | None, n: int, ctx: Context) -> Array:
    """Return each row's fraction of the total weight, `(batch | 1, n)`."""
    if weights is None:
        return ctx.xp.full((1, n), 1 / n, dtype=ctx.xp.float64, device=ctx.device)
    return weights / ctx.xp.sum(weights, axis=1, keepdims=True)


def subtract_mean(X: Array, mean: Array, weights: Array | None) -> Array:
    """Return a new float64 array. Rows of zero weight become zeros, which cannot overflow."""
    centred = float64(X) - mean[:, None, :]
    if weights is not None:
        centred *= float64(weights > 0)[:, :, None]
    return centred
