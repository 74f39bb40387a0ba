"""More intrinsics for `simd` vectors: conversions, operations across lanes and fused arithmetic."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from knn_xp.kernels.cpu.vectors.simd import (
    LLVM_INT32,
    Vector,
    emit_broadcast,
    emit_call,
    emit_float_intrinsic,
    emit_shuffle,
    intrinsic,
)

# The operands of `llvm.prefetch`: for reading, with moderate temporal locality, to the data cache.
_PREFETCH_OPTIONS = (LLVM_INT32(0), LLVM_INT32(2), LLVM_INT32(1))


@intrinsic
def convert(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane to the signed `dtype`. A float is rounded to the nearest integer."""
    old_dtype = vector.dtype
    new_dtype = dtype.instance_type
    result_type = Vector(new_dtype, vector.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        llvm_type = context.get_value_type(result_type)
        if isinstance(new_dtype, types.Float):
            return builder.sitofp(args[0], llvm_type)
        if isinstance(old_dtype, types.Float):
            return builder.fptosi(emit_float_intrinsic(builder, "rint", args[0]), llvm_type)
        if new_dtype.bitwidth > old_dtype.bitwidth:
            return builder.sext(args[0], llvm_type)
        return builder.trunc(args[0], llvm_type)

    return result_type(vector, dtype), generate_code


@intrinsic
def floor(typing_context: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_float_intrinsic(builder, "floor", args[0])

    return vector(vector), generate_code


def _define_reduction(function: Any) -> Any:
    """Return an intrinsic that reduces the lanes of a vector to a scalar with `function`.

    Each step combines the lower half of the remaining lanes with the upper half.
    """

    @intrinsic
    def reduce_lanes(typing_context: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            emit_operation = context.get_function(function, vector(vector, vector))
            result = args[0]
            half = vector.lanes // 2
            while half:
                upper_lanes = [half + lane % half for lane in range(vector.lanes)]
                upper_half = emit_shuffle(builder, result, result, upper_lanes)
                result = emit_operation(builder, (result, upper_half))
                half //= 2
            return builder.extract_element(result, LLVM_INT32(0))

        return vector.dtype(vector), generate_code

    return reduce_lanes


lane_sum = _define_reduction(operator.add)
lane_min = _define_reduction(min)
lane_max = _define_reduction(max)


def _emit_half_sums(builder: Any, first: Any, second: Any, lane_count: int, run_length: int) -> Any:
    """Add the two halves of each run of `run_length` lanes.

    The runs are the first `lane_count` lanes of the concatenation of `first` and `second`.
    """
    half = run_length // 2
    lower_lanes = [lane for lane in range(lane_count) if lane % run_length < half]
    lower_halves = emit_shuffle(builder, first, second, lower_lanes)
    upper_halves = emit_shuffle(builder, first, second, [lane + half for lane in lower_lanes])
    return builder.fadd(lower_halves, upper_halves)


@intrinsic
def sum_four_vectors(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The `lane_sum` of each of four float vectors, as one vector of four lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = a.lanes
        sums_ab = _emit_half_sums(builder, args[0], args[1], 2 * lanes, run_length=lanes)
        sums_cd = _emit_half_sums(builder, args[2], args[3], 2 * lanes, run_length=lanes)
        sums = _emit_half_sums(builder, sums_ab, sums_cd, 2 * lanes, run_length=lanes // 2)
        while lanes > 4:
            sums = _emit_half_sums(builder, sums, sums, lanes, run_length=lanes // 4)
            lanes //= 2
        return sums

    return Vector(a.dtype, 4)(a, a, a, a), generate_code


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, for a vector `a`; `b` and `c` may be scalars.

    It is fused if the CPU supports that, so its rounding depends on the machine. Use it for bounds,
    never for an exact sum.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [
            emit_broadcast(context, builder, value, value_type, vector_type=a)
            for value, value_type in zip(args, signature.args, strict=True)
        ]
        return emit_float_intrinsic(builder, "fmuladd", *operands)

    return a(a, b, c), generate_code


def emit_pair_sums(builder: Any, vector: Any) -> Any:
    """The integer vector `vector[0] + vector[1], vector[2] + vector[3], ...`."""
    lane_count = vector.type.count
    even_lanes = emit_shuffle(builder, vector, vector, range(0, lane_count, 2))
    odd_lanes = emit_shuffle(builder, vector, vector, range(1, lane_count, 2))
    return builder.add(even_lanes, odd_lanes)


@intrinsic
def multiply_add_int16_pairs(typing_context: Any, a: Any, b: Any) -> Any:
    """a₀b₀ + a₁b₁ in each int32 lane, which is read as two int16. On x86 this is `pmaddwd`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int16_type = ir.VectorType(ir.IntType(16), 2 * a.lanes)
        int32_type = ir.VectorType(LLVM_INT32, 2 * a.lanes)
        left = builder.sext(builder.bitcast(args[0], int16_type), int32_type)
        right = builder.sext(builder.bitcast(args[1], int16_type), int32_type)
        return emit_pair_sums(builder, builder.mul(left, right))

    return a(a, b), generate_code


@intrinsic
def scatter(typing_context: Any, target: Any, stride: Any, vector: Any) -> Any:
    """Store lane i of `vector` at `target[i * stride]`. `target` must be a `pointer`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target_value, stride_value, vector_value = args
        for lane in range(vector.lanes):
            offset = builder.mul(stride_value, stride_value.type(lane))
            address = builder.gep(target_value, [offset])
            builder.store(builder.extract_element(vector_value, LLVM_INT32(lane)), address)

    return types.void(target, types.intp, vector), generate_code


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Prefetch the cache line at `address`: an integer or a `pointer`, which need not be valid."""
    is_pointer = isinstance(address, types.CPointer)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cast = builder.bitcast if is_pointer else builder.inttoptr
        void_pointer = cast(args[0], cgutils.voidptr_t)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [void_pointer, *_PREFETCH_OPTIONS])

    return types.void(address if is_pointer else types.intp), generate_code
