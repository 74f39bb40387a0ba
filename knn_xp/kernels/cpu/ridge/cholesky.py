"""Cholesky's factorisation A = LL', which serves a system without a penalty.

With u = L⁻¹q, target'A⁻¹q = (L⁻¹target)'u and q'A⁻¹q = u'u, so nothing is substituted backward.
"""

from typing import Any

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.ridge.members import (
    add_multiples,
    add_products,
    create_four_zeros,
    is_within,
    list_members,
    read_four,
    read_vector,
    scale_four,
    write_four,
    write_vector,
)
from knn_xp.kernels.cpu.vectors.lanes import multiply_add, scatter
from knn_xp.kernels.cpu.vectors.simd import LANES, gather, pointer, splat, sqrt, where

_MAX_FLOAT = np.finfo(np.float64).max


@subroutine
def factorise_matrix(matrix: Array) -> Any:
    """Factorise the lower triangle of `matrix`. Return its trace.

    Row i gets −L[i, :i], then 1 / L[i, i]. That is infinite unless the pivot is positive.
    """
    k = len(matrix)
    trace = splat(0.0)
    for j in range(k):
        trace += read_vector(matrix, j * k + j)
        pivot = _compute_remainder(matrix, j, j)
        inverse_diagonal = where(pivot < 0, 1 / sqrt(0 - pivot), np.inf)
        write_vector(matrix, j * k + j, inverse_diagonal)
        for i in range(j + 1, k):
            write_vector(matrix, i * k + j, _compute_remainder(matrix, i, j) * inverse_diagonal)
    return trace


@subroutine
def substitute_forward(matrix: Array, right_sides: Array, start: int) -> Any:
    """Replace four `right_sides`, which are zero before row `start`, by u. Return each u'u."""
    k = len(matrix)
    squares = create_four_zeros()
    for i in range(start, k):
        values = read_four(right_sides, 4 * i, 1)
        for j in range(start, i):
            solved = read_four(right_sides, 4 * j, 1)
            values = add_multiples(values, solved, read_vector(matrix, i * k + j))
        values = scale_four(values, read_vector(matrix, i * k + i))
        write_four(right_sides, 4 * i, values)
        squares = add_products(squares, values, values)
    return squares


@inline
def multiply_by_target(right_sides: Array, target: Array) -> Any:
    """Return the dot product of the first of four vectors in `target` with four `right_sides`."""
    products = create_four_zeros()
    for i in range(len(right_sides)):
        values = read_four(right_sides, 4 * i, 1)
        products = add_multiples(products, values, read_vector(target, 4 * i))
    return products


@inline
def _compute_remainder(matrix: Array, i: int, j: int) -> Any:
    """Return L[i, :j]'L[j, :j] − A[i, j]."""
    k = len(matrix)
    remainder = 0 - read_vector(matrix, i * k + j)
    for column in range(j):
        remainder = multiply_add(
            read_vector(matrix, i * k + column), read_vector(matrix, j * k + column), remainder
        )
    return remainder


@subroutine
def compute_inverse_trace(matrix: Array, scratch: Array) -> Any:
    """Return the sum of the squares of L⁻¹, from four columns of the identity at a time."""
    k = len(matrix)
    total = splat(0.0)
    for start in range(0, k, 4):
        total += _invert_four_columns(matrix, scratch, start)
    return total


@nonallocating_kernel
def fill_inverse_factors(matrices: Array, workspace: Any, out: Array) -> bool:
    """Write the lower triangles of L⁻¹, and return whether all are finite.

    The batch of `out` is padded to a multiple of `LANES`.
    """
    matrix, scratch = workspace
    batch, k, _ = matrices.shape
    for first_member in range(0, batch, LANES):
        offsets = list_members(first_member, batch) * (k * k)
        for i in range(k):
            for j in range(i + 1):
                write_vector(matrix, i * k + j, gather(matrices, offsets + (i * k + j)))
        factorise_matrix(matrix)
        for start in range(0, k, 4):
            if not is_within(_invert_four_columns(matrix, scratch, start), _MAX_FLOAT):
                return False
            for i in range(start, k):
                for j in range(start, min(start + 4, i + 1)):
                    entries = read_vector(scratch, 4 * i + j - start)
                    scatter(pointer(out, (first_member * k + i) * k + j), k * k, entries)
    return True


@inline
def _invert_four_columns(matrix: Array, columns: Array, start: int) -> Any:
    """Write four `columns` of L⁻¹ from `start`, and return the sum of their squares."""
    for i in range(start, len(matrix)):
        write_four(columns, 4 * i, create_four_zeros())
        if i - start < 4:
            write_vector(columns, 4 * i + i - start, splat(1.0))
    squares = substitute_forward(matrix, columns, start)
    return squares[0] + squares[1] + squares[2] + squares[3]
