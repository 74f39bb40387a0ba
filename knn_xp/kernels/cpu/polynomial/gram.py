"""The Gram matrix of a chunk's columns, and its Cholesky factor.

`gram` holds the upper triangle for the terms, with the targets as further columns. It has `PADDING`
extra rows and columns, and the chunk has `PADDING` extra columns, so that every block is whole.
Values in the padding are never used.
"""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.polynomial.chunks import CHUNK_ROWS
from knn_xp.kernels.cpu.vectors.lanes import multiply_add, sum_four_vectors
from knn_xp.kernels.cpu.vectors.simd import define_load_and_splat, pointer, store

# With four lanes, a block of 3 by 4 sums and their operands fills the registers of AVX2.
_LANES = 4
PADDING = 8
_load, _splat = define_load_and_splat(_LANES)
_load_wide, _ = define_load_and_splat(PADDING)


@subroutine
def accumulate_gram(
    columns: Array, term_count: int, column_count: int, length: int, gram: Array
) -> None:
    """Add Σ columns[j]·columns[k] to `gram`, for j < `term_count` and j <= k < `column_count`."""
    zeros = (_splat(0.0), _splat(0.0), _splat(0.0))
    stride = gram.shape[1]
    for j in range(0, term_count, 3):
        for k in range(j, column_count, 4):
            left = pointer(columns, j * CHUNK_ROWS)
            right = pointer(columns, k * CHUNK_ROWS)
            sums0 = sums1 = sums2 = sums3 = zeros  # One for each column of the block.
            for offset in range(0, length, _LANES):
                left_values = (
                    _load(left, offset),
                    _load(left, offset + CHUNK_ROWS),
                    _load(left, offset + 2 * CHUNK_ROWS),
                )
                sums0 = _add_products(sums0, left_values, _load(right, offset))
                sums1 = _add_products(sums1, left_values, _load(right, offset + CHUNK_ROWS))
                sums2 = _add_products(sums2, left_values, _load(right, offset + 2 * CHUNK_ROWS))
                sums3 = _add_products(sums3, left_values, _load(right, offset + 3 * CHUNK_ROWS))
            block = pointer(gram, j * stride + k)
            row0 = sum_four_vectors(sums0[0], sums1[0], sums2[0], sums3[0])
            store(block, 0, _load(block, 0) + row0)
            row1 = sum_four_vectors(sums0[1], sums1[1], sums2[1], sums3[1])
            store(block, stride, _load(block, stride) + row1)
            row2 = sum_four_vectors(sums0[2], sums1[2], sums2[2], sums3[2])
            store(block, 2 * stride, _load(block, 2 * stride) + row2)


@inline
def _add_products(sums: Any, values: Any, factor: Any) -> Any:
    return (
        multiply_add(values[0], factor, sums[0]),
        multiply_add(values[1], factor, sums[1]),
        multiply_add(values[2], factor, sums[2]),
    )


@inline
def add_multiple(row: Array, other: Array, factor: float, start: int, stop: int) -> None:
    """Add `factor * other` to `row`, from index `start` to `stop`."""
    vector_end = stop - (stop - start) % _LANES
    for offset in range(start, vector_end, _LANES):
        store(row, offset, multiply_add(_load(other, offset), factor, _load(row, offset)))
    for offset in range(vector_end, stop):
        row[np.uint64(offset)] += factor * other[np.uint64(offset)]


@subroutine
def add_penalty(
    penalty: Array, transform: Array, is_second_pass: bool, row: Array, gram: Array
) -> None:
    """Add each column of `penalty` `(terms, any)` to `gram`, as a row whose targets are zero.

    On the second pass it is first multiplied by `transform`. `row` is scratch.
    """
    term_count = len(penalty)
    for column in range(penalty.shape[1]):
        for k in range(term_count):
            if is_second_pass:
                row[k] = 0.0
                for j in range(k + 1):
                    row[k] += transform[k, j] * penalty[j, column]
            else:
                row[k] = penalty[k, column]
        for k in range(term_count):
            if row[k] != 0:
                add_multiple(gram[k], row, row[k], k, term_count)


@subroutine
def factorise_gram(
    gram: Array, column_count: int, inverse: Array, is_second_pass: bool, max_growth: float
) -> float:
    """Compute the Cholesky factor in place, which turns the targets' columns into coordinates.

    The first pass sets `inverse`, which is also padded, to the inverse of the factor, and the
    second multiplies it by that. Returns infinity if a pivot is below 1 / `max_growth` of its
    diagonal entry. Otherwise a first pass returns the *growth*, which estimates the squared
    condition number.
    """
    growth = 0.0
    for k in range(len(inverse)):
        row = gram[k]
        inverse_row = inverse[k]
        diagonal = row[k]
        if not is_second_pass:
            inverse_row[:] = 0.0
            inverse_row[k] = 1.0
        for offset in range(k, column_count, PADDING):
            _eliminate_rows(gram, k, offset, 0, gram)
        for offset in range(0, k, PADDING):
            _eliminate_rows(inverse, k, offset, offset, gram)
        if not row[k] * max_growth > diagonal:
            return np.inf

        scale = 1 / math.sqrt(row[k])
        for offset in range(k + 1, column_count, PADDING):
            store(row, offset, _load_wide(row, offset) * scale)
        row[k] = diagonal
        row_growth = 0.0
        for j in range(k + 1):
            inverse_row[j] *= scale
            row_growth += inverse_row[j] ** 2 * gram[j, j]
        growth = max(growth, row_growth)
    return growth


@inline
def _eliminate_rows(matrix: Array, k: int, offset: int, first_row: int, factor: Array) -> None:
    """From one vector of row k, subtract factor[j, k] times row j, for `first_row` <= j < k."""
    values = _load_wide(matrix[k], offset)
    factor_column = pointer(factor, k)
    for j in range(first_row, k):
        earlier_values = _load_wide(matrix, j * matrix.shape[1] + offset)
        values = multiply_add(earlier_values, -factor_column[j * factor.shape[1]], values)
    store(matrix[k], offset, values)
