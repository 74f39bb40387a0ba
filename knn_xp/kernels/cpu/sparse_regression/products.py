"""Products of vectors and matrices. Vectors are contiguous arrays or pointers.

Four rows of a matrix share each pass over a vector. Beyond the last row, that row is repeated with
a factor of zero.
"""

from typing import Any

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.vectors.lanes import lane_sum, multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store


@inline
def compute_dot(left: Any, right: Any, padded_length: int) -> float:
    """Return the inner product over a whole number of vectors."""
    total = splat(0.0)
    for offset in range(0, padded_length, LANES):
        total = multiply_add(load(left, offset), load(right, offset), total)
    return lane_sum(total)


@inline
def add_multiple(target: Any, source: Any, factor: float, padded_length: int) -> None:
    """Add `factor * source` to `target`, over a whole number of vectors."""
    for offset in range(0, padded_length, LANES):
        store(target, offset, multiply_add(load(source, offset), factor, load(target, offset)))


@subroutine
def combine_rows(
    factors: Array, matrix: Array, first_column: int, is_triangular: bool, out: Array
) -> None:
    """Set `out` to `factors @ matrix`, from `first_column` on. The rows need no padding."""
    row_count, p = matrix.shape
    vector_end = p - p % LANES
    result = pointer(out, 0)
    for j in range(p):
        result[j] = 0.0
    for i in range(0, row_count, 4):
        rows = _get_four_rows(matrix, i, row_count)
        multipliers = (
            factors[i],
            factors[i + 1] if i + 1 < row_count else 0.0,
            factors[i + 2] if i + 2 < row_count else 0.0,
            factors[i + 3] if i + 3 < row_count else 0.0,
        )
        start = max(first_column, i) if is_triangular else first_column
        _add_four_rows(result, rows, multipliers, start - start % LANES, vector_end)
        j = vector_end
        while j < p:
            result[j] += rows[0][j] * multipliers[0] + rows[1][j] * multipliers[1]
            result[j] += rows[2][j] * multipliers[2] + rows[3][j] * multipliers[3]
            j += 1


@subroutine
def orthogonalise_row(basis: Array, transform: Array, row_count: int, dense_count: int) -> None:
    """Project the first `row_count` orthonormal rows of `basis` out of its next row.

    `transform` undergoes the same row operations. It is lower triangular beyond its first
    `dense_count` columns. The rows of both matrices are padded.
    """
    length = basis.shape[1]
    vector = pointer(basis[row_count], 0)
    coefficients = pointer(transform[row_count], 0)
    for i in range(0, row_count, 4):
        rows = _get_four_rows(basis, i, row_count)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for offset in range(0, length, LANES):
            values = load(vector, offset)
            sum0 = multiply_add(load(rows[0], offset), values, sum0)
            sum1 = multiply_add(load(rows[1], offset), values, sum1)
            sum2 = multiply_add(load(rows[2], offset), values, sum2)
            sum3 = multiply_add(load(rows[3], offset), values, sum3)
        multipliers = (
            -lane_sum(sum0),
            -lane_sum(sum1) if i + 1 < row_count else 0.0,
            -lane_sum(sum2) if i + 2 < row_count else 0.0,
            -lane_sum(sum3) if i + 3 < row_count else 0.0,
        )
        _add_four_rows(vector, rows, multipliers, 0, length)
        transform_rows = _get_four_rows(transform, i, row_count)
        _add_four_rows(coefficients, transform_rows, multipliers, 0, max(dense_count, i + 4))


@inline
def _get_four_rows(matrix: Array, first: int, row_count: int) -> tuple[Any, Any, Any, Any]:
    stride = matrix.shape[1]
    last = row_count - 1
    return (
        pointer(matrix, first * stride),
        pointer(matrix, min(first + 1, last) * stride),
        pointer(matrix, min(first + 2, last) * stride),
        pointer(matrix, min(first + 3, last) * stride),
    )


@inline
def _add_four_rows(target: Any, rows: Any, factors: Any, start: int, stop: int) -> None:
    for offset in range(start, stop, LANES):
        total = multiply_add(load(rows[0], offset), factors[0], load(target, offset))
        total = multiply_add(load(rows[1], offset), factors[1], total)
        total = multiply_add(load(rows[2], offset), factors[2], total)
        store(target, offset, multiply_add(load(rows[3], offset), factors[3], total))
