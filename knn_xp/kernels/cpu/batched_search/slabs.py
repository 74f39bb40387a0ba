"""Slabs: runs of rows that are close in one column, from a sort that is cheap but approximate."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import nonallocating_kernel

SLAB_ROWS = 64
_BINS_PER_SLAB = 2
_SAMPLE_ROWS = 64


class Axis(NamedTuple):
    """The column to sort by, and a range that holds most of its values."""

    column: int
    low: float
    high: float


class Slabs(NamedTuple):
    """A batch of training sets in slabs of `SLAB_ROWS` rows."""

    X: Array  # float64 (batch, n, p), reordered
    row_indices: Array  # int32 (batch | 1, n): the original index of each row.
    ranges: Array  # (batch | 1, slabs, 2): each slab's minimum and maximum along the axis.


def choose_axis(X: Array) -> Axis | None:
    """Return the column with the largest interquartile range in a sample of the rows.

    `X` must have at least 64 rows. The result is None if most values of that column are equal.
    """
    sample = np.sort(X[:: len(X) // _SAMPLE_ROWS][:_SAMPLE_ROWS].astype(float), axis=0)
    column = int(np.argmax(sample[48] - sample[16]))
    values = sample[:, column].tolist()
    low, high = values[3], values[60]  # About the 5th and 95th percentiles.
    margin = (high - low) / 2
    return Axis(column, low - margin, high + margin) if margin > 1e-200 else None


def build_slabs(X: Array, axis: Axis) -> Slabs:
    """Sort each member of `X` `(batch, n, p)` approximately along `axis`."""
    batch, n, _ = X.shape
    slab_count = -(-n // SLAB_ROWS)
    sorted_rows = np.empty(X.shape)
    row_indices = np.empty((batch, n), np.int32)
    ranges = np.empty((batch, slab_count, 2))
    bins = np.empty(n, np.int32)
    bin_starts = np.zeros((batch, _BINS_PER_SLAB * slab_count), np.int32)
    _sort_into_slabs(X, axis, bins, bin_starts, sorted_rows, row_indices, ranges)
    sorted_rows.flags.writeable = X.flags.writeable  # So that one compiled scan accepts both.
    return Slabs(sorted_rows, row_indices, ranges)


@nonallocating_kernel
def _sort_into_slabs(
    X: Array,
    axis: Axis,
    bins: Array,
    bin_starts: Array,
    sorted_rows: Array,
    row_indices: Array,
    ranges: Array,
) -> None:
    """A counting sort into bins of equal width. A poor order costs time, but changes no result.

    Indices are unsigned, so that Numba does not test them for being negative.
    """
    batch, n, p = X.shape
    column = np.uint64(axis.column)
    last_bin = bin_starts.shape[1] - 2.0
    scale = last_bin / (axis.high - axis.low)
    for member in range(batch):
        for row in range(n):
            scaled_value = (X[member, row, column] - axis.low) * scale
            bins[row] = np.int64(min(max(scaled_value, 0.0), last_bin))
            bin_starts[member, np.uint64(bins[row] + 1)] += 1
        for i in range(1, bin_starts.shape[1]):
            bin_starts[member, i] += bin_starts[member, i - 1]
        for row in range(n):
            row_bin = np.uint32(bins[row])
            free_position = np.uint32(bin_starts[member, row_bin])
            bin_starts[member, row_bin] = free_position + 1
            row_indices[member, free_position] = row

        for slab in range(ranges.shape[1]):
            start = slab * SLAB_ROWS
            positions = range(np.uint64(start), np.uint64(min(n, start + SLAB_ROWS)))
            for j in range(p):
                for position in positions:
                    source_row = np.uint32(row_indices[member, position])
                    sorted_rows[member, position, j] = X[member, source_row, j]
            minimum = math.inf
            maximum = -math.inf
            for position in positions:
                value = sorted_rows[member, position, column]
                minimum = min(minimum, value)
                maximum = max(maximum, value)
            ranges[member, slab, 0] = minimum
            ranges[member, slab, 1] = maximum
