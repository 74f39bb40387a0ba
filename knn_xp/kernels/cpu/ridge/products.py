"""The centred Gram matrix of `[X, y]`, from one pass over the rows.

The first row is subtracted from all of them, so the correction for the means loses few digits.
"""

from typing import Any

from knn_xp.backend import Array
from knn_xp.kernels.cpu.arrays import fill_zeros
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.ridge.members import (
    add_multiples,
    read_four,
    read_vector,
    write_four,
    write_vector,
)
from knn_xp.kernels.cpu.vectors.lanes import prefetch, scatter
from knn_xp.kernels.cpu.vectors.simd import LANES, interleave, load, pointer, splat, store

CHUNK_ROWS = 33  # Not a power of two, so that the columns do not compete for cache sets.
BLOCK_COLUMNS = 4
"""The workspace has a multiple of this many columns."""
_PREFETCH_DISTANCE = 16 * LANES


@nonallocating_kernel
def fill_products(X: Array, y: Array, is_centred: bool, workspace: Any, out: Any) -> None:
    """`workspace` has a vector for each value of a chunk, of the Gram matrix and of two rows.

    Its last array has `LANES` vectors. The batch of `out` is padded to a multiple of `LANES`.
    """
    chunk, gram, origins, sums, tile = workspace
    means, products = out
    batch, n, p = X.shape
    x_columns = pointer(chunk, 0)
    y_column = pointer(chunk, LANES * CHUNK_ROWS * p)
    for first_member in range(0, batch, LANES):
        last_lane = min(LANES, batch - first_member) - 1
        fill_zeros(gram)
        fill_zeros(sums)
        for start in range(0, n, CHUNK_ROWS):
            row_count = min(CHUNK_ROWS, n - start)
            row = first_member * n + start
            _read_columns(pointer(X, row * p), p, n * p, last_lane, row_count, tile, x_columns)
            _read_columns(pointer(y, row), 1, n, last_lane, row_count, tile, y_column)
            if is_centred and start == 0:
                for j in range(p + 1):
                    write_vector(origins, j, read_vector(chunk, j * CHUNK_ROWS))
            _shift_chunk(chunk, row_count, origins, sums)
            _accumulate_chunk(chunk, p + 1, row_count, gram)

        mean_factor = 1 / n if is_centred else 0.0
        for i in range(p + 1):
            shifted_mean = mean_factor * read_vector(sums, i)
            mean_index = first_member * (p + 1) + i
            scatter(pointer(means, mean_index), p + 1, read_vector(origins, i) + shifted_mean)
            for j in range(i + 1):
                product = read_vector(gram, j * len(gram) + i) - shifted_mean * read_vector(sums, j)
                scatter(pointer(products, mean_index * (p + 1) + j), (p + 1) ** 2, product)


@subroutine
def _read_columns(
    values: Any, p: int, lane_stride: int, last_lane: int, row_count: int, tile: Array, chunk: Any
) -> None:
    """Transpose rows of `p` values, which start `lane_stride` apart in consecutive members."""
    value_count = row_count * p
    row = 0
    column = 0
    for start in range(0, value_count, LANES):
        tile_size = min(LANES, value_count - start)
        _read_tile(pointer(values, start), lane_stride, last_lane, tile_size, tile)
        for position in range(tile_size):
            write_vector(chunk, column * CHUNK_ROWS + row, read_vector(tile, position))
            column += 1
            if column == p:
                row += 1
                column = 0


@inline
def _read_tile(values: Any, lane_stride: int, last_lane: int, tile_size: int, tile: Array) -> None:
    """Transpose `tile_size` consecutive values of each member into as many vectors."""
    if tile_size < LANES or last_lane < LANES - 1:
        for position in range(tile_size):
            for lane in range(LANES):
                tile[position, lane] = values[min(lane, last_lane) * lane_stride + position]
        return
    for lane in range(LANES):
        prefetch(pointer(values, lane * lane_stride + _PREFETCH_DISTANCE))
    even_lanes = _interleave_four(values, 2 * lane_stride)
    odd_lanes = _interleave_four(pointer(values, lane_stride), 2 * lane_stride)
    store(tile, 0, interleave(even_lanes, odd_lanes))


@inline
def _interleave_four(values: Any, stride: int) -> Any:
    """Interleave the four vectors that start `stride` apart."""
    even = interleave(load(values, 0), load(values, 2 * stride))
    odd = interleave(load(values, stride), load(values, 3 * stride))
    return interleave(even, odd)


@subroutine
def _shift_chunk(chunk: Array, row_count: int, origins: Array, sums: Array) -> None:
    """Subtract each column's origin, and add to its sum."""
    for j in range(len(origins)):
        origin = read_vector(origins, j)
        total = splat(0.0)
        for index in range(j * CHUNK_ROWS, j * CHUNK_ROWS + row_count):
            shifted = read_vector(chunk, index) - origin
            write_vector(chunk, index, shifted)
            total += shifted
        write_vector(sums, j, read_vector(sums, j) + total)


@subroutine
def _accumulate_chunk(chunk: Array, column_count: int, row_count: int, gram: Array) -> None:
    """Add to the blocks of 2 by 4 that cover the upper triangle of `gram`."""
    stride = len(gram)
    for first_column in range(0, column_count, BLOCK_COLUMNS):
        for row in range(0, min(first_column + BLOCK_COLUMNS, column_count), 2):
            index = row * stride + first_column
            upper = read_four(gram, index, 1)
            lower = read_four(gram, index + stride, 1)
            for i in range(row_count):
                values = read_four(chunk, first_column * CHUNK_ROWS + i, CHUNK_ROWS)
                upper = add_multiples(upper, values, read_vector(chunk, row * CHUNK_ROWS + i))
                lower = add_multiples(lower, values, read_vector(chunk, (row + 1) * CHUNK_ROWS + i))
            write_four(gram, index, upper)
            write_four(gram, index + stride, lower)
