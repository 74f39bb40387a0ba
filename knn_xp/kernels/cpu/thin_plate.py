"""(A + s·I)⁻¹ y for many shifts s, from one reduction of A to a tridiagonal matrix.

That reduction is the first step of an eigendecomposition, and about a fifth of its work.

Householder reflections I − v v' eliminate the rows from the last to the first. Only the lower
triangle is updated, but in whole vectors, so each row extends to the end of its diagonal block.
"""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.cpu.arrays import fill_zeros, pad_length
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.vectors.lanes import lane_sum, multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store

# A row with a smaller squared norm has lost digits to underflow, and is treated as zero.
_MIN_SQUARED_NORM = 1e-290
# The rows of the scratch array.
_SCRATCH_ROWS = 6
_DIAGONAL, _SUBDIAGONAL, _V, _W, _PRODUCT, _INVERSE_PIVOTS = range(_SCRATCH_ROWS)


def solve_shifted(matrices: Array, y: Array, shifts: Array) -> Array:
    """See `ThinPlateKernel.solve_shifted`."""
    batch, n, target_count = y.shape
    padded_n = -(-n // LANES) * LANES
    out = allocate_aligned((batch, shifts.shape[1], target_count, padded_n))
    out[:, 0, :, :n] = y.mT
    rows = allocate_aligned((n, padded_n))
    scratch = allocate_aligned((_SCRATCH_ROWS, padded_n))
    _solve_batch(as_readonly_float64(matrices), as_readonly_float64(shifts), rows, scratch, out)
    return out.reshape(batch, -1, padded_n)[:, :, :n].mT


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1, 1))
    solve_shifted(ones, ones, ones[0])


@nonallocating_kernel
def _solve_batch(matrices: Array, shifts: Array, rows: Array, scratch: Array, out: Array) -> None:
    """Fill `out` `(batch, shifts, targets, padded n)`, which holds y in its first shift."""
    n = len(rows)
    for member in range(len(out)):
        for i in range(n):
            source = pointer(matrices[member, i], 0)
            row = pointer(rows[i], 0)
            for j in range(min(n, pad_length(i + 1))):
                row[j] = source[j]
        _reduce_to_tridiagonal(rows, scratch)
        for target in range(out.shape[2]):
            y = out[member, 0, target]
            for i in range(n - 1, 0, -1):
                _apply_reflection(rows[i], i, y)
            for shift in range(out.shape[1] - 1, -1, -1):  # Shift 0 overwrites y, so it is last.
                _solve_tridiagonal(scratch, n, shifts[member, shift], y, out[member, shift, target])
            for i in range(1, n):
                for shift in range(out.shape[1]):
                    _apply_reflection(rows[i], i, out[member, shift, target])


@subroutine
def _reduce_to_tridiagonal(rows: Array, scratch: Array) -> None:
    """Store each reflection's v in the row that it eliminated, and the diagonals in `scratch`.

    A reflection subtracts v w' + w v' from the matrix. That update is deferred to the pass that
    multiplies the matrix by the next v, so that each step reads the matrix once.
    """
    fill_zeros(scratch)
    diagonal = scratch[_DIAGONAL]
    subdiagonal = scratch[_SUBDIAGONAL]
    v = scratch[_V]
    w = scratch[_W]
    product = scratch[_PRODUCT]
    for i in range(len(rows) - 1, -1, -1):
        row = rows[i]
        length = pad_length(i + 1)
        for offset in range(0, length, LANES):
            store(row, offset, _load_updated(row, offset, v, w, -v[i], -w[i]))
        diagonal[i] = row[i]
        row[i:length] = 0.0

        # Turn the rest of the row into the next v.
        squared_norm = _compute_dot(row, row, length)
        if squared_norm > _MIN_SQUARED_NORM:
            subdiagonal[i] = -math.copysign(math.sqrt(squared_norm), row[i - 1])
            scale = 1 / math.sqrt(squared_norm - subdiagonal[i] * row[i - 1])
            row[i - 1] -= subdiagonal[i]
        else:
            scale = 0.0
        for offset in range(0, length, LANES):
            store(row, offset, load(row, offset) * scale)

        # The next w is A v − (v' A v / 2) v.
        fill_zeros(product[:length])
        for k in range(i):
            _update_and_multiply(rows[k], k, v, w, row, product)
        half_dot = _compute_dot(row, product, length) / 2
        for offset in range(0, length, LANES):
            store(v, offset, load(row, offset))
            store(w, offset, load(product, offset) - half_dot * load(row, offset))


@inline
def _update_and_multiply(row: Array, k: int, v: Array, w: Array, x: Array, product: Array) -> None:
    """Apply the deferred update to row k, and add its part of A x to `product`.

    By symmetry, the row also stands for column k.
    """
    diagonal_block = k // LANES * LANES
    total = splat(0.0)
    minus_v_k = -v[k]
    minus_w_k = -w[k]
    x_k = x[k]
    for offset in range(0, diagonal_block, LANES):
        values = _load_updated(row, offset, v, w, minus_v_k, minus_w_k)
        store(row, offset, values)
        total = multiply_add(values, load(x, offset), total)
        store(product, offset, multiply_add(values, x_k, load(product, offset)))
    values = _load_updated(row, diagonal_block, v, w, minus_v_k, minus_w_k)
    store(row, diagonal_block, values)
    product[k] = lane_sum(multiply_add(values, load(x, diagonal_block), total))


@inline
def _load_updated(
    row: Array, offset: int, v: Array, w: Array, minus_v_k: float, minus_w_k: float
) -> Any:
    """Return one vector of row k of A − v w' − w v'."""
    values = multiply_add(load(w, offset), minus_v_k, load(row, offset))
    return multiply_add(load(v, offset), minus_w_k, values)


@inline
def _compute_dot(left: Array, right: Array, length: int) -> float:
    total = splat(0.0)
    for offset in range(0, length, LANES):
        total = multiply_add(load(left, offset), load(right, offset), total)
    return lane_sum(total)


@inline
def _apply_reflection(v: Array, length: int, x: Array) -> None:
    """Replace `x` by (I − v v') x."""
    coefficient = -_compute_dot(v, x, length)
    for offset in range(0, length, LANES):
        store(x, offset, multiply_add(load(v, offset), coefficient, load(x, offset)))


@inline
def _solve_tridiagonal(scratch: Array, n: int, shift: float, y: Array, x: Array) -> None:
    """Solve the shifted system for `x`. It is positive definite, so it needs no pivoting."""
    diagonal = scratch[_DIAGONAL]
    subdiagonal = scratch[_SUBDIAGONAL]
    inverse_pivots = scratch[_INVERSE_PIVOTS]
    inverse_pivot = 0.0
    value = 0.0
    for i in range(n):
        factor = subdiagonal[i] * inverse_pivot
        inverse_pivot = 1 / (diagonal[i] + shift - factor * subdiagonal[i])
        value = y[i] - factor * value
        inverse_pivots[i] = inverse_pivot
        x[i] = value
    next_term = 0.0
    for i in range(n - 1, -1, -1):
        x[i] = (x[i] - next_term) * inverse_pivots[i]
        next_term = subdiagonal[i] * x[i]
