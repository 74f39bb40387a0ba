"""Panels: 16 rows in float64, stored by column, read from an array of any dtype and strides.

Column j of a panel starts at offset `j * PANEL_ROWS`, and is one vector. Kernels receive the source
array as an address and a dtype code, so one compiled version serves every input.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.vectors.lanes import prefetch
from knn_xp.kernels.cpu.vectors.simd import (
    LLVM_INT32,
    Vector,
    define_load_and_splat,
    emit_shuffle,
    intrinsic,
    pointer,
    store,
)

PANEL_ROWS = 16
CACHE_LINE_BYTES = 64
load16, splat16 = define_load_and_splat(PANEL_ROWS)
load4, splat4 = define_load_and_splat(4)

# The code of a dtype is its index here.
_DTYPES = [
    np.dtype(name) for name in ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"]
]
_FLOAT64_CODE = 0
_FLOAT32_CODE = 1
_MAX_PREFETCH_BYTES = 1024
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class StridedRows(NamedTuple):
    """An `(n, p)` array, with strides in bytes. The caller must keep the array alive."""

    address: int
    row_stride: int
    column_stride: int
    p: int
    dtype_code: int

    @classmethod
    def from_array(cls, X: np.ndarray) -> Self:
        row_stride, column_stride = X.strides
        return cls(X.ctypes.data, row_stride, column_stride, X.shape[1], _DTYPES.index(X.dtype))


def pad_column_count(p: int) -> int:
    """Round `p` up to a multiple of 4. Copies of rows are padded with zeros to whole vectors."""
    return -(-p // 4) * 4


def allocate_uninitialised(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """`np.empty`, aligned to a cache line so that no vector load spans two lines."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer.data, -buffer.ctypes.data % CACHE_LINE_BYTES)


@inline
def make_low_bitmask(count: int) -> int:
    """An int64 whose lowest `count` bits are set; all of them if `count` >= 64."""
    return ~(-1 << count) if count < 64 else -1


@inline
def hash_to_range(seed: int, size: int) -> int:
    """A pseudo-random integer in `range(size)`, for sampling regardless of patterns in the data."""
    mixed = seed * _HASH_MULTIPLIER
    mixed = (mixed ^ (mixed >> 29)) * _HASH_MULTIPLIER
    return int(((mixed >> 32) & 0xFFFFFFFF) * 2.0**-32 * size)


def _emit_load_as_float64(context: Any, builder: Any, address: Any, dtype: np.dtype) -> Any:
    stored_type = types.int16 if dtype == np.float16 else from_dtype(dtype)
    value_pointer = builder.inttoptr(address, context.get_value_type(stored_type).as_pointer())
    value = builder.load(value_pointer, align=1)
    if dtype != np.float16:
        return context.cast(builder, value, stored_type, types.float64)
    # Not every CPU converts float16. Move the sign and the other 15 bits to their positions in a
    # float64, and multiply by 2**(1023 − 15) to correct the bias of the exponent.
    int64 = ir.IntType(64)
    shifted = builder.shl(builder.sext(value, int64), int64(42))
    masked = builder.and_(shifted, int64(-(1 << 63) | (0x7FFF << 42)))
    return builder.fmul(builder.bitcast(masked, ir.DoubleType()), ir.DoubleType()(2.0**1008))


@intrinsic
def _read_as_float64(typing_context: Any, dtype_code: Any, addresses: Any) -> Any:
    """The values at a tuple of `addresses`: a float64 vector, or a scalar if there is only one."""
    lanes = len(addresses)
    result_type = Vector(types.float64, lanes) if lanes > 1 else types.float64

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        case_blocks = [builder.append_basic_block() for _ in _DTYPES]
        end_block = builder.append_basic_block()
        switch = builder.switch(args[0], case_blocks[-1])
        with builder.goto_block(end_block):
            result = builder.phi(context.get_value_type(result_type))
        for code, (dtype, block) in enumerate(zip(_DTYPES, case_blocks, strict=True)):
            switch.add_case(code, block)
            builder.position_at_end(block)
            values = result.type(ir.Undefined)
            for lane in range(lanes):
                address = builder.extract_value(args[1], lane)
                value = _emit_load_as_float64(context, builder, address, dtype)
                values = (
                    builder.insert_element(values, value, LLVM_INT32(lane)) if lanes > 1 else value
                )
            result.add_incoming(values, builder.block)
            builder.branch(end_block)
        # Branch weights: the default case, float64, float32 and the rest.
        switch.set_weights([1, 1000, 100] + [1] * (len(_DTYPES) - 2))
        builder.position_at_end(end_block)
        return result

    return result_type(types.intp, addresses), generate_code


@intrinsic
def _transpose_4x4(typing_context: Any, target: Any, addresses: Any, dtype: Any) -> Any:
    """Copy four adjacent floats of `dtype` from each of four `addresses` into a panel.

    `target` points to the first of the four lanes, in the first of the four columns.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source_type = ir.VectorType(context.get_value_type(dtype.instance_type), 4)
        target_type = ir.VectorType(ir.DoubleType(), 4)
        vectors = []
        for row in range(4):
            address = builder.extract_value(args[1], row)
            source_pointer = builder.inttoptr(address, source_type.as_pointer())
            vectors.append(builder.load(source_pointer, align=1))
        for _ in range(2):  # Two rounds of interleaving transpose a 4 × 4 matrix.
            vectors = [
                emit_shuffle(builder, vectors[i], vectors[i + 2], lane_indices)
                for i in range(2)
                for lane_indices in ([0, 4, 1, 5], [2, 6, 3, 7])
            ]
        for j, column in enumerate(vectors):
            target_pointer = builder.gep(args[0], [ir.IntType(64)(j * PANEL_ROWS)])
            if source_type != target_type:
                column = builder.fpext(column, target_type)
            builder.store(
                column, builder.bitcast(target_pointer, target_type.as_pointer()), align=1
            )

    return types.void(target, addresses, dtype), generate_code


@inline
def read_value(rows: StridedRows, row: int, column: int) -> float:
    address = rows.address + row * rows.row_stride + column * rows.column_stride
    return _read_as_float64(rows.dtype_code, (address,))


@inline
def prefetch_row(rows: StridedRows, row: int) -> None:
    """Prefetch a row, or enough of a long one to start the hardware prefetcher."""
    address = rows.address + row * rows.row_stride
    byte_count = min(rows.p * rows.column_stride, _MAX_PREFETCH_BYTES)
    for offset in range(0, byte_count, CACHE_LINE_BYTES):
        prefetch(address + offset)


@subroutine
def pack_panel(rows: StridedRows, row_indices: Any, count: int, panel: Any) -> None:
    """Fill `panel` with the first 16 of `count` `row_indices`, and prefetch the next 16.

    If `count` < 16, the last row is repeated in the remaining lanes.
    """
    for lane in range(0, PANEL_ROWS, 4):
        for i in range(lane + PANEL_ROWS, min(lane + PANEL_ROWS + 4, count)):
            prefetch_row(rows, row_indices[i])
        row0 = rows.address + rows.row_stride * row_indices[min(lane, count - 1)]
        row1 = rows.address + rows.row_stride * row_indices[min(lane + 1, count - 1)]
        row2 = rows.address + rows.row_stride * row_indices[min(lane + 2, count - 1)]
        row3 = rows.address + rows.row_stride * row_indices[min(lane + 3, count - 1)]

        # The usual case, contiguous float64 or float32, is read four columns at a time. The item
        # size of those two dtypes is `8 >> dtype_code`.
        vectorised_columns = 0
        if rows.dtype_code <= _FLOAT32_CODE and rows.column_stride == 8 >> rows.dtype_code:
            vectorised_columns = rows.p & -4
        for column in range(0, vectorised_columns, 4):
            offset = column * rows.column_stride
            addresses = (row0 + offset, row1 + offset, row2 + offset, row3 + offset)
            target = pointer(panel, column * PANEL_ROWS + lane)
            if rows.dtype_code == _FLOAT64_CODE:
                _transpose_4x4(target, addresses, np.float64)
            else:
                _transpose_4x4(target, addresses, np.float32)
        for column in range(vectorised_columns, rows.p):
            offset = column * rows.column_stride
            addresses = (row0 + offset, row1 + offset, row2 + offset, row3 + offset)
            store(panel, column * PANEL_ROWS + lane, _read_as_float64(rows.dtype_code, addresses))
