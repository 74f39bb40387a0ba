"""A chunk of rows in cache, with one column for each polynomial term, target or weight.

The `row_count` rows of a chunk are padded to `length`, a whole number of vectors, with rows of zero
weight.
"""

from knn_xp.backend import Array
from knn_xp.kernels.contracts.polynomial import NO_CONSTANT, BasisArrays
from knn_xp.kernels.cpu.arrays import get_member, pad_length
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store

CHUNK_ROWS = 15 * LANES  # Not a power of two, so that the columns do not compete for cache sets.


@inline
def read_columns(rows: Array, start: int, row_count: int, columns: Array) -> None:
    """Transpose `row_count` rows from `start` into `columns`, padded with copies of the first."""
    p = rows.shape[1]
    for j in range(p):
        column = pointer(columns, j * CHUNK_ROWS)
        source = pointer(rows, start * p + j)
        store(column, pad_length(row_count) - LANES, splat(source[0]))
        vector_end = row_count - row_count % LANES
        for i in range(0, vector_end, LANES):
            if p == 1:
                store(column, i, load(source, i))
            else:
                for lane in range(LANES):
                    column[i + lane] = source[(i + lane) * p]
        for i in range(vector_end, row_count):
            column[i] = source[i * p]


@inline
def read_weights(weights: Array, start: int, row_count: int, column: Array) -> None:
    """Copy `row_count` weights from `start` to `column`, or ones if `weights` is empty."""
    store(column, pad_length(row_count) - LANES, splat(0.0))
    if len(weights):
        source = weights[start : start + row_count]
        for i in range(row_count):
            column[i] = source[i]
    else:
        column[:row_count] = 1.0


@subroutine
def evaluate_basis(
    rows: Array, start: int, row_count: int, basis: BasisArrays, member: int, columns: Array
) -> None:
    """Fill `columns` with the terms of a member's basis at `row_count` rows from `start`."""
    all_centres, all_scales, recipe = basis
    centres = get_member(all_centres, member)
    scales = get_member(all_scales, member)
    length = pad_length(row_count)
    for offset in range(0, length, LANES):
        store(columns, offset, splat(1.0))
    first = 0 if recipe[0, 0] == NO_CONSTANT else 1  # The index of the first linear term.
    if len(recipe) == first:
        return

    # Each term of a Newton basis is the previous term times the one feature, shifted and scaled.
    # That feature is kept in the last term's column. Otherwise each feature is scaled in place.
    is_newton = len(centres) > rows.shape[1]
    read_columns(rows, start, row_count, columns[len(centres) if is_newton else first :])
    for j in range(len(centres)):
        feature = columns[len(centres) if is_newton else first + j]
        column = columns[first + j]
        centre = centres[j]
        scale = scales[j]
        for offset in range(0, length, LANES):
            values = (load(feature, offset) - centre) / scale
            if is_newton:
                values *= load(columns[j], offset)
            store(column, offset, values)

    for term in range(1 + len(centres), len(recipe)):
        column = columns[term]
        left = columns[recipe[term, 0]]
        right = columns[recipe[term, 1]]
        if recipe[term, 2] < 0:
            for offset in range(0, length, LANES):
                store(column, offset, load(left, offset) * load(right, offset))
        else:  # The Chebyshev recurrence.
            earlier = columns[recipe[term, 2]]
            for offset in range(0, length, LANES):
                twice_product = 2.0 * load(left, offset) * load(right, offset)
                store(column, offset, twice_product - load(earlier, offset))


@inline
def combine_columns(coef: Array, columns: Array, length: int, out: Array) -> None:
    """Set `out`, which may be one of the columns, to Σ coef[j]·columns[j]."""
    used_count = len(coef)
    while used_count and coef[used_count - 1] == 0:  # Most transforms are triangular.
        used_count -= 1
    for offset in range(0, length, LANES):
        total = splat(0.0)
        for j in range(used_count):
            total = multiply_add(load(columns, j * CHUNK_ROWS + offset), coef[j], total)
        store(out, offset, total)


@inline
def accumulate_dot(left: Array, right: Array, length: int, lane_sums: Array) -> None:
    """Add Σ left·right to a sum that is kept as one vector of partial sums."""
    total = load(lane_sums, 0)
    for offset in range(0, length, LANES):
        total += load(left, offset) * load(right, offset)
    store(lane_sums, 0, total)
