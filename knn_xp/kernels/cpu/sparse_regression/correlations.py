"""Means, standard deviations and correlations in one pass over the rows; and a Cholesky factor.

The pass sums the products of `[X, y, 1]`, after subtracting the mean of a few rows from X and y.
That is near enough to the true mean for the sums to be centred afterwards.
"""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.sparse_regression import MAX_GROWTH, Correlations
from knn_xp.kernels.cpu.arrays import accumulate_vector, get_member
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.sparse_regression.products import combine_rows
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store

_CHUNK_ROWS = 32
_SHIFT_ROWS = 16
# A block of sums has four rows of two vectors.
_BLOCK_COLUMNS = 2 * LANES
_MIN_PRODUCTS_PER_THREAD = 2**23
# Centring may cancel this much of a sum of squares.
_MAX_CANCELLATION = 1e2


def compute_correlations(X: Array, y: Array, weights: Array | None, ctx: Context) -> Correlations:
    """See `CorrelationKernel.compute_correlations`."""
    batch, n, p = X.shape
    column_count = p + y.shape[2]
    size = (column_count // _BLOCK_COLUMNS + 1) * _BLOCK_COLUMNS
    arrays = [X, y, np.empty((1, 0)) if weights is None else weights]
    arrays = [as_readonly_float64(array) for array in arrays]

    def sum_rows(rows: slice) -> tuple[Array, Array]:
        shifts = np.zeros((batch, column_count))
        sums = allocate_aligned((batch, size, size))
        chunk = allocate_aligned((_CHUNK_ROWS, size))
        _sum_products(*arrays, rows.start, rows.stop, chunk, shifts, sums)
        return shifts, sums

    min_rows = _MIN_PRODUCTS_PER_THREAD // (size * size)
    row_tiles = tiles(n, max(min_rows, -(-n // ctx.threads)) if batch == 1 else n)
    (shifts, sums), *others = run_parallel(sum_rows, row_tiles, ctx.threads)
    for _, other_sums in others:
        sums += other_sums
    out = Correlations(shifts, np.empty_like(shifts), np.empty((batch, p, column_count)))
    _standardise_sums(sums, out)
    return out


def factorise_correlations(matrix: Array, ctx: Context) -> Array | None:
    """See `CorrelationKernel.factorise_correlations`."""
    factor = np.zeros(matrix.shape)
    scratch = allocate_aligned((2, matrix.shape[2] + LANES))
    return factor if _factorise_batch(as_readonly_float64(matrix), scratch, factor) else None


def warm_up(ctx: Context) -> None:
    values = np.arange(2.0).reshape(1, 2, 1)
    factorise_correlations(compute_correlations(values, values, None, ctx).matrix, ctx)


@nonallocating_kernel
def _sum_products(
    X: Array,
    y: Array,
    weights: Array,
    start: int,
    stop: int,
    chunk: Array,
    shifts: Array,
    sums: Array,
) -> None:
    """Fill `shifts`, and the upper triangles of `sums` for the rows from `start` to `stop`."""
    batch, n, p = X.shape
    target_count = y.shape[2]
    for member in range(batch):
        member_weights = get_member(weights, member)
        feature_shifts = pointer(shifts[member], 0)
        target_shifts = pointer(shifts[member], p)
        _average_few_rows(X[member], feature_shifts)
        _average_few_rows(y[member], target_shifts)
        for first in range(start, stop, _CHUNK_ROWS):
            row_count = min(_CHUNK_ROWS, stop - first)
            for i in range(row_count):
                row = member * n + first + i
                scale = math.sqrt(member_weights[first + i]) if len(member_weights) else 1.0
                _shift_row(pointer(X, row * p), feature_shifts, scale, p, pointer(chunk[i], 0))
                targets = pointer(y, row * target_count)
                _shift_row(targets, target_shifts, scale, target_count, pointer(chunk[i], p))
                chunk[i, p + target_count] = scale
            _accumulate_chunk(chunk, row_count, p + target_count + 1, sums[member])


@subroutine
def _average_few_rows(rows: Array, out: Any) -> None:
    n, length = rows.shape
    for sample in range(_SHIFT_ROWS):
        row = pointer(rows[sample * n // _SHIFT_ROWS], 0)
        for j in range(length):
            out[j] += row[j] / _SHIFT_ROWS


@inline
def _shift_row(row: Any, shifts: Any, scale: float, length: int, out: Any) -> None:
    j = 0
    while j + LANES <= length:
        store(out, j, (load(row, j) - load(shifts, j)) * scale)
        j += LANES
    while j < length:
        out[j] = (row[j] - shifts[j]) * scale
        j += 1


@subroutine
def _accumulate_chunk(chunk: Array, row_count: int, column_count: int, sums: Array) -> None:
    size = len(sums)
    zeros = (splat(0.0), splat(0.0))
    for j in range(0, column_count, 4):
        for offset in range(j - j % _BLOCK_COLUMNS, column_count, _BLOCK_COLUMNS):
            sums0 = sums1 = sums2 = sums3 = zeros
            for i in range(row_count):
                row = pointer(chunk, i * size)
                values = (load(row, offset), load(row, offset + LANES))
                sums0 = _add_products(sums0, values, row[j])
                sums1 = _add_products(sums1, values, row[j + 1])
                sums2 = _add_products(sums2, values, row[j + 2])
                sums3 = _add_products(sums3, values, row[j + 3])
            _accumulate_pair(sums[j], offset, sums0)
            _accumulate_pair(sums[j + 1], offset, sums1)
            _accumulate_pair(sums[j + 2], offset, sums2)
            _accumulate_pair(sums[j + 3], offset, sums3)


@inline
def _add_products(sums: Any, values: Any, factor: float) -> Any:
    return multiply_add(values[0], factor, sums[0]), multiply_add(values[1], factor, sums[1])


@inline
def _accumulate_pair(row: Array, offset: int, values: Any) -> None:
    accumulate_vector(row, offset, values[0])
    accumulate_vector(row, offset + LANES, values[1])


@nonallocating_kernel
def _standardise_sums(sums: Array, out: Correlations) -> None:
    """Fill `out`, whose `mean` holds the shifts. The lower triangles of `sums` are scratch."""
    batch, p, column_count = out.matrix.shape
    for member in range(batch):
        products = sums[member]
        inverse_total = 1 / products[column_count, column_count]
        means = pointer(products[column_count], 0)  # Those of the shifted columns.
        for j in range(column_count):
            means[j] = products[j, column_count] * inverse_total
            mean_square = products[j, j] * inverse_total
            variance = mean_square - means[j] ** 2
            is_accurate = variance * _MAX_CANCELLATION > mean_square
            out.mean[member, j] += means[j]
            out.standard_deviation[member, j] = math.sqrt(variance) if is_accurate else np.nan
        deviations = pointer(out.standard_deviation[member], 0)
        for i in range(p):
            source = pointer(products[i], 0)
            row = pointer(out.matrix[member, i], 0)
            for j in range(i, column_count):
                covariance = source[j] * inverse_total - means[i] * means[j]
                row[j] = covariance / (deviations[i] * deviations[j])
            column = pointer(out.matrix[member], i)
            for j in range(i):
                row[j] = column[j * column_count]


@nonallocating_kernel
def _factorise_batch(matrices: Array, scratch: Array, out: Array) -> bool:
    _, p, column_count = matrices.shape
    multipliers = scratch[0]
    projection = scratch[1]
    for member in range(len(out)):
        factor = out[member]
        for i in range(p):
            for earlier in range(i):
                multipliers[earlier] = factor[earlier, i]
            combine_rows(multipliers, factor[:i], i, False, projection)
            pivot = matrices[member, i, i] - projection[i]
            if not pivot * MAX_GROWTH > 1:
                return False
            scale = 1 / math.sqrt(pivot)
            source = pointer(matrices[member, i], 0)
            row = pointer(factor[i], 0)
            projected = pointer(projection, 0)
            for j in range(i, column_count):
                row[j] = (source[j] - projected[j]) * scale
        if not _estimate_growth(factor, multipliers) < MAX_GROWTH:
            return False
    return True


@subroutine
def _estimate_growth(factor: Array, scratch: Array) -> float:
    """Estimate ‖R⁻¹‖² from below, as LINPACK does.

    It solves R'z = ±1 with the signs that make z grow, and then Rv = z, and returns ‖v‖² / ‖z‖².
    """
    p = len(factor)
    values = pointer(scratch, 0)
    for i in range(p):
        values[i] = 0.0
    z_squares = 0.0
    for i in range(p):
        row = pointer(factor[i], 0)
        z = (values[i] + math.copysign(1.0, values[i])) / row[i]
        values[i] = z
        z_squares += z * z
        for j in range(i + 1, p):
            values[j] -= z * row[j]
    v_squares = 0.0
    for i in range(p - 1, -1, -1):
        column = pointer(factor, i)
        v = values[i] / factor[i, i]
        v_squares += v * v
        for j in range(i):
            values[j] -= v * column[j * factor.shape[1]]
    return v_squares / z_squares
