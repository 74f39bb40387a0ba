"""The fill values and scales of numeric columns, for each training set of a batch."""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.rounding import find_varying_columns, is_single_precision
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.search.transforms import compute_column_moments


class NumberStatistics(NamedTuple):
    """Arrays `(batch, 1, columns)`. The moments are those of the filled column."""

    fill_values: Array
    means: Array
    standard_deviations: Array


def compute_number_statistics(
    X: Array, columns: np.ndarray, is_scaled: np.ndarray, ctx: Context
) -> tuple[NumberStatistics, Array, Array]:
    """Summarise at least one of the `columns` of `X` `(batch, n, p)`, in which NaN is missing.

    Returns the statistics, whether each column has a value, and whether it has several. Those that
    are not `is_scaled` `(columns,)` are only filled.
    """
    xp = ctx.xp
    batch, n, _ = X.shape
    column_bytes = 32 * batch * n
    parts = run_parallel(
        lambda tile: _summarise_columns(transpose_columns(X, ctx.asarray(columns[tile]), ctx), ctx),
        tiles(len(columns), ctx.per_thread().tile_bytes // column_bytes),
        max(1, min(ctx.threads, ctx.memory // column_bytes)),
    )
    medians, means, deviations, has_values, is_varying = (
        xp.concat(arrays, axis=2) for arrays in zip(*parts, strict=True)
    )
    if not is_scaled.all():
        mask = ctx.asarray(is_scaled)
        means = xp.where(mask, means, 0.0)
        deviations = xp.where(mask, deviations, 1.0)
    return NumberStatistics(medians, means, deviations), has_values, is_varying


def transpose_columns(X: Array, columns: Array, ctx: Context) -> Array:
    """Return the `columns` of `X` `(batch, n, p)`, as `(batch, columns, n)`."""
    if isinstance(X, np.ndarray):  # `take` would first copy all of a strided X.
        return np.ascontiguousarray(X.mT[:, columns, :])
    return ctx.xp.take(X.mT, columns, axis=1)


def _summarise_columns(columns: Array, ctx: Context) -> tuple[Array, ...]:
    """From `(batch, count, n)`: the medians, the moments after filling, and two masks.

    Each is `(batch, 1, count)`. Sums run over the sorted values, so row order changes no digit.
    """
    xp = ctx.xp
    if not is_single_precision(columns):  # The rule for rounding noise depends on the dtype.
        columns = float64(columns)
    n = columns.shape[2]
    is_missing = xp.isnan(columns)
    value_counts = n - xp.count_nonzero(is_missing, axis=2, keepdims=True)
    has_values = value_counts > 0
    ordered = xp.sort(xp.where(is_missing, xp.inf, columns), axis=2, stable=False)

    last = xp.maximum(value_counts - 1, 0)
    positions = xp.concat([xp.zeros_like(last), last // 2, value_counts // 2, last], axis=2)
    quantiles = xp.where(has_values, float64(xp.take_along_axis(ordered, positions, axis=2)), 0.0)
    minima, lower_medians, upper_medians, maxima = (quantiles[:, None, :, i] for i in range(4))
    medians = lower_medians / 2 + upper_medians / 2

    fill_values = xp.astype(medians.mT, ordered.dtype, copy=False)
    filled = xp.where(xp.isinf(ordered), fill_values, ordered).mT
    means, deviations = compute_column_moments(filled, ctx, (minima, maxima))
    is_varying = find_varying_columns(filled, minima, maxima, ctx)
    return medians, means, deviations, has_values.mT, is_varying
