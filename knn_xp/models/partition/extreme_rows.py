"""Leave-one-out for the rows that hold a feature's minimum or maximum.

Without `limits`, removing such a row moves the grid. Sorting the rows again for each would be slow.
Instead a cell is identified by a hash: a random linear combination of its interval indices, modulo
2⁶⁴, in which one feature's term can be replaced. Two cells collide with probability at most 2⁻⁴⁴.
"""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64
from knn_xp.models.partition.cells import compute_spans, find_intervals, scale_to_unit_range


class _Extremes(NamedTuple):
    """The minima, or the maxima, of the features. Each field is `(batch, p)`."""

    rows: Array
    values: Array
    runner_up_values: Array

    def exclude_row(self, row: Array, ctx: Context) -> Array:
        """Return the extreme values `(batch, 1, p)` without `row` `(batch, 1)`."""
        return ctx.xp.where(self.rows == row, self.runner_up_values, self.values)[:, None, :]


def sum_cells_without_extreme_rows(
    X: Array,
    row_values: Array,
    bin_counts: tuple[int, ...],
    *,
    lower_bounds: Array,
    spans: Array,
    ctx: Context,
) -> tuple[Array, Array]:
    """Return the extreme rows `(batch | 1, 2p)`, and the sums in their cells without them.

    The sums of `row_values` `(batch, n, channels)` are `(batch, 2p, settings, channels)`.
    `lower_bounds` and `spans` `(batch | 1, 1, p)` give the grid on all the rows of `X`.
    """
    xp = ctx.xp
    _, n, p = X.shape
    row_indices = ctx.arange(n)
    minima, maxima = _find_extremes(X, ctx)
    extreme_rows = xp.concat([minima.rows, maxima.rows], axis=1)
    scaled = scale_to_unit_range(X, lower_bounds, spans, ctx)
    multipliers = np.random.default_rng(0).integers(-(2**63), 2**63, p).tolist()
    full_hashes = [_hash_cells(scaled, bins, multipliers, ctx) for bins in bin_counts]

    batch, _, channel_count = row_values.shape
    sums = ctx.empty((batch, 2 * p, len(bin_counts), channel_count))
    for position in range(2 * p):
        row = extreme_rows[:, position : position + 1]
        new_bounds = minima.exclude_row(row, ctx)
        new_spans = compute_spans(new_bounds, maxima.exclude_row(row, ctx), ctx)
        has_moved = to_host(xp.any((minima.rows == row) | (maxima.rows == row), axis=0))
        hashes = list(full_hashes)
        for feature in np.flatnonzero(has_moved).tolist():
            column = (..., slice(feature, feature + 1))
            rescaled = scale_to_unit_range(X[column], new_bounds[column], new_spans[column], ctx)
            for setting, bins in enumerate(bin_counts):
                shifts = find_intervals(rescaled[:, 0, :], bins, ctx)
                shifts = shifts - find_intervals(scaled[:, feature, :], bins, ctx)
                hashes[setting] = hashes[setting] + multipliers[feature] * shifts
        for setting, cell_hashes in enumerate(hashes):
            in_cell = cell_hashes == xp.take_along_axis(cell_hashes, row, axis=1)
            in_cell = in_cell & (row_indices != row)
            sums[:, position : position + 1, setting, :] = float64(in_cell)[:, None, :] @ row_values
    return extreme_rows, sums


def _hash_cells(scaled: Array, bins: int, multipliers: list[int], ctx: Context) -> Array:
    """Return the hash `(batch, n)` of each row's cell."""
    return sum(
        multiplier * find_intervals(scaled[:, feature, :], bins, ctx)
        for feature, multiplier in enumerate(multipliers)
    )


def _find_extremes(X: Array, ctx: Context) -> tuple[_Extremes, _Extremes]:
    """Return the minima and the maxima of the features."""
    xp = ctx.xp
    row_indices = ctx.arange(X.shape[1])
    minima = []
    maxima = []
    for feature in range(X.shape[2]):
        x = xp.astype(X[:, :, feature], xp.float64)
        row = xp.argmin(x, axis=1)
        runner_up = xp.min(xp.where(row_indices == row[:, None], xp.inf, x), axis=1)
        minima.append((row, xp.min(x, axis=1), runner_up))
        row = xp.argmax(x, axis=1)
        runner_up = xp.max(xp.where(row_indices == row[:, None], -xp.inf, x), axis=1)
        maxima.append((row, xp.max(x, axis=1), runner_up))
    return _stack_features(minima, ctx), _stack_features(maxima, ctx)


def _stack_features(extremes: list[tuple[Array, Array, Array]], ctx: Context) -> _Extremes:
    return _Extremes(*(ctx.xp.stack(field, axis=1) for field in zip(*extremes, strict=True)))
