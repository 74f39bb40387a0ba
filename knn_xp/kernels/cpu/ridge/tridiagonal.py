"""Householder's reduction of a symmetric matrix to a tridiagonal T, and solving with T + αI.

After the reduction a penalty costs O(k) for each right side, with no eigenvectors. Right sides come
four at a time, interleaved, so that their recurrences hide each other's latency.
"""

from typing import Any

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.ridge.members import (
    add_multiples,
    add_products,
    create_four_zeros,
    read_four,
    read_vector,
    scale_four,
    write_four,
    write_vector,
)
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import splat, sqrt, where


@subroutine
def reduce_matrix(matrix: Array, subdiagonal: Array, scratch: Array) -> None:
    """Reduce the lower triangle of `matrix`, from its last row up.

    Its diagonal becomes that of T, and row i holds the v of the reflection I − vv' before that.
    Entry i of `subdiagonal` couples rows i and i − 1 of T.
    """
    k = len(matrix)
    for i in range(k - 1, 0, -1):
        row = i * k
        squared_norm = splat(0.0)
        for j in range(i):
            squared_norm = multiply_add(
                read_vector(matrix, row + j), read_vector(matrix, row + j), squared_norm
            )
        last = read_vector(matrix, row + i - 1)
        norm = sqrt(squared_norm)
        reflected = where(last > 0, 0 - norm, norm)
        write_vector(subdiagonal, i, reflected)
        write_vector(matrix, row + i - 1, last - reflected)
        half_square = squared_norm - reflected * last
        normaliser = where(half_square > 0, 1 / sqrt(half_square), 0.0)
        for j in range(i):
            write_vector(matrix, row + j, read_vector(matrix, row + j) * normaliser)
        _reflect_leading_block(matrix, i, scratch)


@inline
def _reflect_leading_block(matrix: Array, size: int, w: Array) -> None:
    """Subtract vw' + wv' from the block A, where w = Av − (v'Av / 2)·v and v is row `size`."""
    k = len(matrix)
    v = size * k
    for i in range(size):
        v_i = read_vector(matrix, v + i)
        total = read_vector(matrix, i * k + i) * v_i
        for j in range(i):
            entry = read_vector(matrix, i * k + j)
            total = multiply_add(entry, read_vector(matrix, v + j), total)
            write_vector(w, j, multiply_add(entry, v_i, read_vector(w, j)))
        write_vector(w, i, total)

    product = splat(0.0)
    for i in range(size):
        product = multiply_add(read_vector(matrix, v + i), read_vector(w, i), product)
    for i in range(size):
        write_vector(
            w, i, multiply_add(read_vector(matrix, v + i), -0.5 * product, read_vector(w, i))
        )

    for i in range(size):
        minus_v_i = 0 - read_vector(matrix, v + i)
        minus_w_i = 0 - read_vector(w, i)
        for j in range(i + 1):
            entry = multiply_add(read_vector(w, j), minus_v_i, read_vector(matrix, i * k + j))
            write_vector(
                matrix, i * k + j, multiply_add(read_vector(matrix, v + j), minus_w_i, entry)
            )


@subroutine
def reflect_right_sides(matrix: Array, right_sides: Array) -> None:
    """Take four `right_sides` to the coordinates of T.

    The pass that applies one reflection also sums the products with the v of the next.
    """
    k = len(matrix)
    products = create_four_zeros()
    for j in range(k - 1):
        values = read_four(right_sides, 4 * j, 1)
        products = add_multiples(products, values, read_vector(matrix, (k - 1) * k + j))
    for i in range(k - 1, 0, -1):
        factors = scale_four(products, splat(-1.0))
        products = create_four_zeros()
        for j in range(i):
            values = read_four(right_sides, 4 * j, 1)
            values = add_multiples(values, factors, read_vector(matrix, i * k + j))
            write_four(right_sides, 4 * j, values)
            if j < i - 1:
                products = add_multiples(products, values, read_vector(matrix, (i - 1) * k + j))


@subroutine
def factorise_shifted(matrix: Array, subdiagonal: Array, penalty: Any, factors: Array) -> Any:
    """Factorise B = T + `penalty`·I as LDL'. Return trace(B)·trace(B⁻¹) / k, or infinity.

    Row i of `factors` gets −L[i, i − 1] and 1 / D[i]. The derivative of log det B with respect to
    the penalty is trace(B⁻¹), which is infinite here unless every pivot is positive.
    """
    k = len(matrix)
    inverse_pivot = splat(0.0)
    pivot_derivative = splat(0.0)
    trace = splat(0.0)
    inverse_trace = splat(0.0)
    for i in range(k):
        diagonal = read_vector(matrix, i * k + i) + penalty
        multiplier = read_vector(subdiagonal, i) * inverse_pivot
        pivot = diagonal - multiplier * read_vector(subdiagonal, i)
        inverse_pivot = where(pivot > 0, 1 / pivot, np.inf)
        pivot_derivative = 1 + multiplier * multiplier * pivot_derivative
        trace += diagonal
        inverse_trace += pivot_derivative * inverse_pivot
        write_vector(factors, 2 * i, 0 - multiplier)
        write_vector(factors, 2 * i + 1, inverse_pivot)
    return trace * inverse_trace * (1 / k)


@inline
def solve_shifted(factors: Any, right_sides: Array, target: Array, scratch: Array) -> Any:
    """For z = B⁻¹q and each of four right sides q, return target'z, q'z and z'z."""
    k = len(right_sides)
    forward = create_four_zeros()
    products = create_four_zeros()
    for i in range(k):
        forward = add_multiples(
            read_four(right_sides, 4 * i, 1), forward, read_vector(factors, 2 * i)
        )
        divided = scale_four(forward, read_vector(factors, 2 * i + 1))
        products = add_products(products, forward, divided)
        write_four(scratch, 4 * i, divided)

    solution = create_four_zeros()
    predictions = create_four_zeros()
    squares = create_four_zeros()
    multiplier = splat(0.0)
    for i in range(k - 1, -1, -1):
        solution = add_multiples(read_four(scratch, 4 * i, 1), solution, multiplier)
        predictions = add_multiples(predictions, solution, read_vector(target, 4 * i))
        squares = add_products(squares, solution, solution)
        multiplier = read_vector(factors, 2 * i)
    return predictions, products, squares


@subroutine
def reverse_reflections(matrix: Array, vectors: Array) -> None:
    """Undo `reflect_right_sides`."""
    k = len(matrix)
    for i in range(1, k):
        products = create_four_zeros()
        for j in range(i):
            values = read_four(vectors, 4 * j, 1)
            products = add_multiples(products, values, read_vector(matrix, i * k + j))
        factors = scale_four(products, splat(-1.0))
        for j in range(i):
            values = read_four(vectors, 4 * j, 1)
            write_four(
                vectors, 4 * j, add_multiples(values, factors, read_vector(matrix, i * k + j))
            )


@subroutine
def solve_target(factors: Array, target: Array, solutions: Array, position: int) -> None:
    """Write B⁻¹ times the first of four vectors in `target`, at `position` of four `solutions`."""
    k = len(factors)
    value = splat(0.0)
    for i in range(k):
        value = multiply_add(value, read_vector(factors, 2 * i), read_vector(target, 4 * i))
        write_vector(solutions, 4 * i + position, value * read_vector(factors, 2 * i + 1))
    multiplier = splat(0.0)
    for i in range(k - 1, -1, -1):
        value = multiply_add(value, multiplier, read_vector(solutions, 4 * i + position))
        write_vector(solutions, 4 * i + position, value)
        multiplier = read_vector(factors, 2 * i)


@subroutine
def compute_sandwich_trace(factors: Array, penalty: Any) -> Any:
    """Return trace(B⁻¹TB⁻¹) = trace(B⁻¹) − `penalty`·trace(B⁻²).

    Those are the first derivative of log det B = Σ log D[i], and the negative of its second.
    """
    derivative = splat(0.0)
    log_derivative = splat(0.0)
    concavity = splat(0.0)  # The negative of the pivot's second derivative.
    trace = splat(0.0)
    for i in range(len(factors)):
        squared_multiplier = read_vector(factors, 2 * i) * read_vector(factors, 2 * i)
        inverse_pivot = read_vector(factors, 2 * i + 1)
        concavity = squared_multiplier * (concavity + 2 * derivative * log_derivative)
        derivative = 1 + squared_multiplier * derivative
        log_derivative = derivative * inverse_pivot
        second_order = log_derivative * log_derivative + concavity * inverse_pivot
        trace += log_derivative - penalty * second_order
    return trace
