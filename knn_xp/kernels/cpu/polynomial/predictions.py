"""A polynomial fit at its points: linear combinations of the terms, and the sums of a study."""

from typing import Any

from knn_xp.backend import Array
from knn_xp.kernels.contracts.polynomial import BasisArrays
from knn_xp.kernels.cpu.arrays import accumulate_vector, fill_zeros, get_member, pad_length
from knn_xp.kernels.cpu.jit import nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.polynomial.chunks import CHUNK_ROWS, combine_columns, evaluate_basis
from knn_xp.kernels.cpu.polynomial.gram import add_multiple
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store


@nonallocating_kernel
def fill_combinations(
    points: Array, basis: BasisArrays, matrices: Any, workspace: Any, out: Array
) -> None:
    """Fill `out` with `coef @ terms` or, if `factors` is not empty, `factors @ (coef @ terms)²`."""
    coef, factors = matrices
    columns, squares = workspace
    stride = out.shape[2]
    for member in range(len(out)):
        for start in range(0, points.shape[1], CHUNK_ROWS):
            point_count = min(CHUNK_ROWS, points.shape[1] - start)
            length = pad_length(point_count)
            chunk_out = pointer(out[member], start)
            evaluate_basis(get_member(points, member), start, point_count, basis, member, columns)
            member_coef = get_member(coef, member)
            if factors.size:
                member_factors = get_member(factors, member)
                squares_out = pointer(squares, 0)
                _multiply_matrix(member_coef, columns, length, True, squares_out, CHUNK_ROWS)
                _multiply_matrix(member_factors, squares, length, False, chunk_out, stride)
            else:
                _multiply_matrix(member_coef, columns, length, False, chunk_out, stride)


@subroutine
def _multiply_matrix(
    matrix: Array, columns: Array, length: int, is_squared: bool, out: Any, stride: int
) -> None:
    """Store `matrix @ columns`, or its squares, in rows of `out` that are `stride` apart.

    It takes five rows of `matrix` at a time, and repeats the last row to fill the last block.
    """
    last_row = len(matrix) - 1
    for row0 in range(0, last_row + 1, 5):
        row1 = min(row0 + 1, last_row)
        row2 = min(row0 + 2, last_row)
        row3 = min(row0 + 3, last_row)
        row4 = min(row0 + 4, last_row)
        coef0 = pointer(matrix[row0], 0)
        coef1 = pointer(matrix[row1], 0)
        coef2 = pointer(matrix[row2], 0)
        coef3 = pointer(matrix[row3], 0)
        coef4 = pointer(matrix[row4], 0)
        for offset in range(0, length, LANES):
            sum0 = sum1 = sum2 = sum3 = sum4 = splat(0.0)
            for j in range(matrix.shape[1]):
                x = load(columns, j * CHUNK_ROWS + offset)
                sum0 = multiply_add(x, coef0[j], sum0)
                sum1 = multiply_add(x, coef1[j], sum1)
                sum2 = multiply_add(x, coef2[j], sum2)
                sum3 = multiply_add(x, coef3[j], sum3)
                sum4 = multiply_add(x, coef4[j], sum4)
            if is_squared:
                sum0 = sum0 * sum0
                sum1 = sum1 * sum1
                sum2 = sum2 * sum2
                sum3 = sum3 * sum3
                sum4 = sum4 * sum4
            store(out, row0 * stride + offset, sum0)
            store(out, row1 * stride + offset, sum1)
            store(out, row2 * stride + offset, sum2)
            store(out, row3 * stride + offset, sum3)
            store(out, row4 * stride + offset, sum4)


@nonallocating_kernel
def accumulate_sums(
    points: Array, basis: BasisArrays, solution: Any, settings: Any, workspace: Any, out: Array
) -> None:
    """Add each member's e, e² and any variance to `out` `(groups, channels, settings, m)`."""
    transforms, coordinates, y_offsets = solution
    shrinkage, variance_factors, centres = settings
    columns, squared_psi, coef = workspace
    batch, term_count, _ = coordinates.shape
    predictions = columns[-1]
    variances = columns[-2]
    for member in range(batch):
        group = member // (batch // len(out))
        totals = out[group]
        transform = get_member(transforms, member)
        y_offset = get_member(y_offsets, member)[0, 0]

        fill_zeros(coef)
        for setting in range(len(coef)):
            for k in range(term_count):
                coordinate = get_member(shrinkage, member)[setting, k] * coordinates[member, k, 0]
                if coordinate != 0:
                    add_multiple(coef[setting], transform[k], coordinate, 0, term_count)

        for start in range(0, points.shape[1], CHUNK_ROWS):
            point_count = min(CHUNK_ROWS, points.shape[1] - start)
            length = pad_length(point_count)
            evaluate_basis(get_member(points, group), start, point_count, basis, member, columns)
            if variance_factors.size:
                squares_out = pointer(squared_psi, 0)
                _multiply_matrix(transform, columns, length, True, squares_out, CHUNK_ROWS)
            for setting in range(len(coef)):
                centre = get_member(centres, group)[setting, start:]
                error_sums = totals[0, setting, start:]
                squared_error_sums = totals[1, setting, start:]
                combine_columns(coef[setting, :term_count], columns, length, predictions)
                for offset in range(0, length, LANES):
                    error = load(predictions, offset) + (y_offset - load(centre, offset))
                    accumulate_vector(error_sums, offset, error)
                    accumulate_vector(squared_error_sums, offset, error * error)
                if variance_factors.size:
                    factors = get_member(variance_factors, member)[setting]
                    combine_columns(factors, squared_psi, length, variances)
                    add_multiple(totals[2, setting, start:], variances, 1.0, 0, length)
