"""Approximate Euclidean sums from float32 products, which take a sixth of the instructions.

Relative to the first training row, a sum is |q|² + |x|² − 2q·x. The coordinates are rounded to
float32, whose unit roundoff is u = 2⁻²⁴. That changes each of the three terms by at most 2u of its
magnitude, and so the sum by at most 4u(|q|² + |x|²). An accumulator adds a *chunk* of 32 products,
and a *block* of 8 chunks is added up before it is moved to float64, so 2q·x is within
40u · 2|q||x|. In all,

    |approximate sum − sum| ≤ E = 46u(|q|² + max |x|²),

which leaves 2u for float64's rounding, for underflow and for the tolerance of a tie. Two rows whose
approximate sums differ by more than 2E are therefore in the right order, and do not tie. Only the
others need exact sums.

A float32 vector holds one column of two packs of queries. The rows are stored in *tiles* of 6 rows
and `LANES` columns, so that the inner loop reads them at constant offsets from one pointer.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from knn_xp.backend import Array
from knn_xp.kernels.cpu.arrays import pad_length
from knn_xp.kernels.cpu.batched_search.packs import allocate_vectors
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.order import add_term, precedes
from knn_xp.kernels.cpu.vectors.lanes import lane_max, lane_sum, multiply_add
from knn_xp.kernels.cpu.vectors.simd import (
    LANES,
    Vector,
    count_trailing_zeros,
    define_load_and_splat,
    intrinsic,
    load,
    pointer,
    splat,
    store,
    to_bitmask,
)

EXTRA_NEIGHBORS = 4
"""How many rows beyond the k-th are listed, to show that no other can be among the first k."""
MAX_TIE_TOLERANCE = 1e-8
"""The largest relative tolerance of a tie that E allows for."""

_QUERY_LANES = 2 * LANES
_TILE_ROWS = 6  # Six accumulators fill AVX2's registers.
_CHUNK_COLUMNS = 32
_BLOCK_COLUMNS = 8 * _CHUNK_COLUMNS
_ERROR_FACTOR = 46 * 2.0**-24
# While |q|² + max |x|² is in this range, nothing overflows and underflow is negligible.
_MIN_MAGNITUDE = 2.0**-80
_MAX_MAGNITUDE = 2.0**100

_load_two_packs, _splat_two_packs = define_load_and_splat(_QUERY_LANES)


class Products(NamedTuple):
    """One member's rows and two packs of queries in float32, their sums, and one pack's list."""

    tiles: Array
    row_squares: Array  # |x|² for each row of the tiles, and then their maximum.
    queries: Array
    query_squares: Array
    block_products: Array  # q·x over one block, for the rows of one tile.
    sums: Array  # The first half is for the first pack, as `compute_sums` would write it.
    # The neighbours by approximate sum, packed, and the offsets of those that need an exact sum.
    listed_sums: Array
    listed_rows: Array
    ambiguous_offsets: Array


@inline
def allocate_products(n: int, p: int, k: int) -> Products:
    row_count = n + -n % _TILE_ROWS
    column_count = pad_length(p)
    list_size = (k + EXTRA_NEIGHBORS) * LANES
    return Products(
        tiles=allocate_vectors(row_count * column_count, np.float32),
        row_squares=allocate_vectors(row_count + 1, np.float64),
        queries=allocate_vectors(column_count * _QUERY_LANES, np.float32),
        query_squares=allocate_vectors(_QUERY_LANES, np.float64),
        block_products=allocate_vectors(_TILE_ROWS * _QUERY_LANES, np.float32),
        sums=allocate_vectors(row_count * _QUERY_LANES, np.float64),
        listed_sums=allocate_vectors(list_size, np.float64),
        listed_rows=allocate_vectors(list_size, np.int32),
        ambiguous_offsets=allocate_vectors(list_size, np.int32),
    )


@intrinsic
def _cast_floats(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Convert a vector from float64 to float32, or the reverse."""
    result_type = Vector(dtype.instance_type, vector.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.fptrunc if vector.dtype == types.float64 else builder.fpext
        return cast(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@subroutine
def round_rows(X: Array, products: Products) -> None:
    """Store the rows of `X` `(n, p)` relative to the first, and their squared lengths.

    The last tiles are padded with copies of the last row, and with columns of zeros.
    """
    n, p = X.shape
    row_count = len(products.row_squares) - 1
    vector_columns = p - p % LANES
    max_square = 0.0
    for row in range(row_count):
        values = pointer(X, min(row, n - 1) * p)
        tile_row = row % _TILE_ROWS
        rounded = pointer(products.tiles, (row - tile_row) * pad_length(p) + tile_row * LANES)
        squares = splat(0.0)
        for j in range(0, vector_columns, LANES):
            differences = load(values, j) - load(X, j)
            squares = multiply_add(differences, differences, squares)
            store(rounded, j * _TILE_ROWS, _cast_floats(differences, np.float32))
        square = lane_sum(squares)
        if vector_columns < p:
            store(rounded, vector_columns * _TILE_ROWS, splat(np.float32(0)))
        for lane in range(LANES - 1):  # A constant bound keeps LLVM from vectorising this.
            j = vector_columns + lane
            if j < p:
                difference = values[j] - pointer(X, 0)[j]
                square += difference * difference
                rounded[vector_columns * _TILE_ROWS + lane] = difference
        products.row_squares[row] = square
        max_square = max(max_square, square)
    products.row_squares[row_count] = max_square


@subroutine
def round_queries(X: Array, queries: Array, half: int, products: Products) -> bool:
    """Store `queries` `(p, LANES)` as pack `half`, 0 or 1. Return False if E would not hold."""
    p = X.shape[1]
    squares = splat(0.0)
    for j in range(pad_length(p)):
        differences = load(queries, j * LANES) - X[0, j] if j < p else splat(0.0)
        squares = multiply_add(differences, differences, squares)
        store(products.queries, (2 * j + half) * LANES, _cast_floats(differences, np.float32))
    store(products.query_squares, half * LANES, squares)
    max_row_square = products.row_squares[-1]
    return max_row_square >= _MIN_MAGNITUDE and max_row_square + lane_max(squares) <= _MAX_MAGNITUDE


@subroutine
def compute_approximate_sums(products: Products) -> None:
    """Fill `products.sums` from the rounded rows and queries."""
    row_count = len(products.row_squares) - 1
    column_count = len(products.queries) // _QUERY_LANES
    for first_row in range(0, row_count, _TILE_ROWS):
        tiles = pointer(products.tiles, first_row * column_count)
        for block_start in range(0, column_count, _BLOCK_COLUMNS):
            for row in range(_TILE_ROWS):
                store(products.block_products, row * _QUERY_LANES, _splat_two_packs(np.float32(0)))
            block_stop = min(block_start + _BLOCK_COLUMNS, column_count)
            for start in range(block_start, block_stop, _CHUNK_COLUMNS):
                _multiply_chunk(tiles, start, min(start + _CHUNK_COLUMNS, block_stop), products)
            _subtract_block(first_row, block_start == 0, products)


@inline
def _multiply_chunk(tiles: Any, start: int, stop: int, products: Products) -> None:
    """Add the products over the columns `start` to `stop` to `products.block_products`."""
    total0 = total1 = total2 = total3 = total4 = total5 = _splat_two_packs(np.float32(0))
    tile = pointer(tiles, start * _TILE_ROWS)
    tile_queries = pointer(products.queries, start * _QUERY_LANES)
    for _ in range((stop - start) // LANES):
        for j in range(LANES):
            queries = _load_two_packs(tile_queries, j * _QUERY_LANES)
            total0 = multiply_add(queries, tile[j], total0)
            total1 = multiply_add(queries, tile[j + LANES], total1)
            total2 = multiply_add(queries, tile[j + 2 * LANES], total2)
            total3 = multiply_add(queries, tile[j + 3 * LANES], total3)
            total4 = multiply_add(queries, tile[j + 4 * LANES], total4)
            total5 = multiply_add(queries, tile[j + 5 * LANES], total5)
        tile = pointer(tile, _TILE_ROWS * LANES)
        tile_queries = pointer(tile_queries, LANES * _QUERY_LANES)
    totals = (total0, total1, total2, total3, total4, total5)
    for row in range(_TILE_ROWS):
        previous = _load_two_packs(products.block_products, row * _QUERY_LANES)
        store(products.block_products, row * _QUERY_LANES, previous + totals[row])


@inline
def _subtract_block(first_row: int, is_first_block: bool, products: Products) -> None:
    """Subtract twice the `block_products` from the sums, which start as |q|² + |x|².

    Candidates are ordered by their bit patterns, so no sum may be negative. The exact value is not
    negative after any block, so raising a sum to 0 only reduces its error.
    """
    row_squares = pointer(products.row_squares, first_row)
    for half in range(2):
        sums = pointer(products.sums, half * (len(products.sums) >> 1) + first_row * LANES)
        query_squares = load(products.query_squares, half * LANES)
        for row in range(_TILE_ROWS):
            total = query_squares + row_squares[row] if is_first_block else load(sums, row * LANES)
            block_product = load(products.block_products, (2 * row + half) * LANES)
            total = multiply_add(_cast_floats(block_product, np.float64), -2.0, total)
            store(sums, row * LANES, max(total, 0.0))


@subroutine
def refine_list(
    X: Array, queries: Array, half: int, k: int, needs_sums: bool, products: Products
) -> bool:
    """Put the first `k` listed neighbours of pack `half` in their exact order.

    The sums are then exact if `needs_sums`, and otherwise wherever rows may tie. Return False if a
    row that is not listed may be among the first `k`.
    """
    sums = products.listed_sums
    slot_count = k + EXTRA_NEIGHBORS
    magnitudes = load(products.query_squares, half * LANES) + products.row_squares[-1]
    margins = magnitudes * (2 * _ERROR_FACTOR)
    if to_bitmask(load(sums, (slot_count - 1) * LANES) <= load(sums, (k - 1) * LANES) + margins):
        return False

    # A search for ties beyond the list starts from one of its last two sums, in every lane.
    first_exact_slot = 0
    if not needs_sums:
        first_exact_slot = k
        for slot in range(max(0, k - 3), k - 1):
            if _find_close_lanes(sums, slot, margins):
                first_exact_slot = k - 2

    offsets = products.ambiguous_offsets
    offset_count = 0
    close_to_previous = 0
    for slot in range(slot_count):
        close_to_next = _find_close_lanes(sums, slot, margins) if slot + 1 < slot_count else 0
        bitmask = close_to_previous | close_to_next
        if first_exact_slot <= slot < k:
            bitmask = 2**LANES - 1
        close_to_previous = close_to_next
        while bitmask:
            offsets[offset_count] = slot * LANES + count_trailing_zeros(bitmask)
            offset_count += 1
            bitmask &= bitmask - 1

    _compute_exact_sums(X, queries, offsets[:offset_count], products)
    for offset in offsets[:offset_count]:
        _move_into_order(sums, products.listed_rows, np.int64(offset))
    return True


@inline
def _find_close_lanes(sums: Array, slot: int, margins: Any) -> int:
    """The bitmask of the lanes in which the next slot's sum is within `margins` of this one's."""
    return to_bitmask(load(sums, (slot + 1) * LANES) <= load(sums, slot * LANES) + margins)


@inline
def _compute_exact_sums(X: Array, queries: Array, offsets: Array, products: Products) -> None:
    """Replace the listed sums at `offsets`. Four at a time hide the latency of an addition."""
    p = X.shape[1]
    last = len(offsets) - 1
    for i in range(0, len(offsets), 4):
        group = (
            offsets[i],
            offsets[min(i + 1, last)],
            offsets[min(i + 2, last)],
            offsets[min(i + 3, last)],
        )
        row0, query0 = _locate_pair(X, queries, products, group[0])
        row1, query1 = _locate_pair(X, queries, products, group[1])
        row2, query2 = _locate_pair(X, queries, products, group[2])
        row3, query3 = _locate_pair(X, queries, products, group[3])
        sum0 = sum1 = sum2 = sum3 = 0.0
        for j in range(p):
            sum0 = add_term(sum0, query0[j * LANES] - row0[j], 2.0)
            sum1 = add_term(sum1, query1[j * LANES] - row1[j], 2.0)
            sum2 = add_term(sum2, query2[j * LANES] - row2[j], 2.0)
            sum3 = add_term(sum3, query3[j * LANES] - row3[j], 2.0)
        products.listed_sums[group[0]] = sum0
        products.listed_sums[group[1]] = sum1
        products.listed_sums[group[2]] = sum2
        products.listed_sums[group[3]] = sum3


@inline
def _locate_pair(X: Array, queries: Array, products: Products, offset: int) -> Any:
    """Pointers to the row that is listed at `offset`, and to its query's first column."""
    row_start = np.int64(products.listed_rows[offset]) * X.shape[1]
    return pointer(X, row_start), pointer(queries, offset % LANES)


@inline
def _move_into_order(sums: Array, rows: Array, offset: int) -> None:
    """One step of an insertion sort, in the lane of `offset`."""
    total = sums[offset]
    row = rows[offset]
    while offset >= LANES and precedes(total, row, sums[offset - LANES], rows[offset - LANES]):
        sums[offset] = sums[offset - LANES]
        rows[offset] = rows[offset - LANES]
        offset -= LANES
    sums[offset] = total
    rows[offset] = row
