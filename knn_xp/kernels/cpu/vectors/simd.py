"""A SIMD vector type for Numba, so that a kernel states which operations run in parallel.

A vector lives in registers. It supports Python's arithmetic, bitwise and comparison operators, and
`min`, `max` and `abs`. The other operand is a vector of the same type, or a scalar, which is
broadcast. A comparison gives a *mask*: a vector of Booleans. Everything compiles to
target-independent LLVM vector code, and no operation is fused or reordered.

An `offset` counts elements from the start of an array or a `pointer`, and is not bounds-checked.

The functions that kernels call are Numba intrinsics. Each receives the *types* of its arguments and
returns a signature and a function that generates code. They take positional arguments only, and
are named like the instructions or NumPy functions that they correspond to.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 8
LANE_INDICES = np.arange(LANES, dtype=np.int32)
LLVM_INT32 = ir.IntType(32)
_FULL_VECTOR_BITS = 512
# Typed as Any because callers omit `typing_context`, which mypy would report.
intrinsic: Any = extending.intrinsic

BinaryEmitter = Callable[[Any, Any, Any, Any], Any]
"""`(builder, dtype, left, right)` -> the LLVM value of an operation on two vectors."""


class Vector(types.Type):
    """The Numba type of `lanes` elements of type `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lanes))


def emit_broadcast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: Vector
) -> Any:
    """Return `value` if it is a vector; otherwise cast it and copy it to every lane."""
    if isinstance(value_type, Vector):
        return value
    undefined = context.get_value_type(vector_type)(ir.Undefined)
    element = context.cast(builder, value, value_type, vector_type.dtype)
    in_first_lane = builder.insert_element(undefined, element, LLVM_INT32(0))
    zero_indices = ir.VectorType(LLVM_INT32, vector_type.lanes)(None)
    return builder.shuffle_vector(in_first_lane, undefined, zero_indices)


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: Iterable[int]) -> Any:
    """Select `lane_indices` from the concatenation of the vectors `first` and `second`."""
    indices = list(lane_indices)
    return builder.shuffle_vector(first, second, ir.VectorType(LLVM_INT32, len(indices))(indices))


def emit_call(builder: Any, name: str, return_type: Any, operands: list[Any]) -> Any:
    """Call the LLVM function `name`, and declare it if necessary."""
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands)


def emit_float_intrinsic(builder: Any, name: str, *operands: Any) -> Any:
    """Call `llvm.<name>`, whose operands and result are float vectors of one type."""
    llvm_type = operands[0].type
    full_name = f"llvm.{name}.v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return emit_call(builder, full_name, llvm_type, list(operands))


def _emit_element_pointer(context: Any, builder: Any, array_type: Any, args: Any) -> Any:
    """The address of an element. `args` begin with an array or a pointer, and an offset."""
    data, offset = args[:2]
    if isinstance(array_type, types.Array):
        data = context.make_array(array_type)(context, builder, data).data
    return builder.gep(data, [offset], inbounds=True)


def _emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, args: Any, vector_type: Vector
) -> Any:
    element_pointer = _emit_element_pointer(context, builder, array_type, args)
    return builder.bitcast(element_pointer, context.get_value_type(vector_type).as_pointer())


@intrinsic
def pointer(typing_context: Any, array: Any, offset: Any) -> Any:
    """A raw pointer to element `offset`: no reference count, bounds check or negative indexing."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_element_pointer(context, builder, array, args)

    return types.CPointer(array.dtype)(array, types.intp), generate_code


def define_load_and_splat(lanes: int | None) -> tuple[Any, Any]:
    """Return `load` and `splat` for vectors of `lanes` elements, or of 64 bytes if it is None."""

    @intrinsic
    def load(typing_context: Any, array: Any, offset: Any) -> Any:
        """The consecutive elements that start at `offset`, which need not be aligned."""
        vector_type = Vector(array.dtype, lanes or _FULL_VECTOR_BITS // array.dtype.bitwidth)

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _emit_vector_pointer(context, builder, array, args, vector_type)
            return builder.load(address, align=1)

        return vector_type(array, types.intp), generate_code

    @intrinsic
    def splat(typing_context: Any, value: Any) -> Any:
        """A vector with the scalar `value` in every lane."""
        vector_type = Vector(value, lanes or _FULL_VECTOR_BITS // value.bitwidth)

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit_broadcast(context, builder, args[0], value, vector_type)

        return vector_type(value), generate_code

    return load, splat


load, splat = define_load_and_splat(LANES)


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to the elements that start at `offset`. The dtypes must match."""
    if array.dtype != vector.dtype:
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_vector_pointer(context, builder, array, args, vector)
        builder.store(args[2], address, align=1)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def gather(typing_context: Any, array: Any, offsets: Any) -> Any:
    """The elements of a contiguous `array` at a vector of `offsets`."""
    vector_type = Vector(array.dtype, offsets.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        result = context.get_value_type(vector_type)(ir.Undefined)
        for lane in range(vector_type.lanes):
            offset = builder.extract_element(args[1], LLVM_INT32(lane))
            element = builder.load(builder.gep(data, [offset], inbounds=True))
            result = builder.insert_element(result, element, LLVM_INT32(lane))
        return result

    return vector_type(array, offsets), generate_code


@intrinsic
def where(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lane by lane, as `np.where` does. One of the two alternatives may be a scalar."""
    vector_type = if_true if isinstance(if_true, Vector) else if_false

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        true_values = emit_broadcast(context, builder, args[1], if_true, vector_type)
        false_values = emit_broadcast(context, builder, args[2], if_false, vector_type)
        return builder.select(args[0], true_values, false_values)

    return vector_type(mask, if_true, if_false), generate_code


@intrinsic
def to_bitmask(typing_context: Any, mask: Any) -> Any:
    """An int64 whose bit i is set if lane i of `mask` is true. It is 0 if no lane is."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed_bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.zext(packed_bits, ir.IntType(64))

    return types.int64(mask), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, bitmask: Any) -> Any:
    """The position of the lowest set bit of an int64, or 64 if it is 0.

    Kernels iterate over the set bits with this and `bitmask &= bitmask - 1`, which clears that bit.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic
def view(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Reinterpret the bits of `vector` as `dtype`. The lane count changes with the element size."""
    new_dtype = dtype.instance_type
    result_type = Vector(new_dtype, vector.lanes * vector.dtype.bitwidth // new_dtype.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@intrinsic
def interleave(typing_context: Any, even: Any, odd: Any) -> Any:
    """The vector `even[0], odd[0], even[1], odd[1], ...`, of twice the length."""
    lane_indices = [lane + start for lane in range(even.lanes) for start in (0, even.lanes)]

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_shuffle(builder, args[0], args[1], lane_indices)

    return Vector(even.dtype, len(lane_indices))(even, even), generate_code


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_float_intrinsic(builder, "sqrt", args[0])

    return vector(vector), generate_code


@infer_global(abs)
class _AbsTemplate(AbstractTemplate):
    def generic(self, argument_types: Any, keywords: Any) -> Any:
        if not isinstance(argument_types[0], Vector):
            return None
        return argument_types[0](*argument_types)


@lower_builtin(abs, Vector)
def _generate_abs(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return emit_float_intrinsic(builder, "fabs", args[0])


def _register_binary_function(function: Any, emit: BinaryEmitter, *, returns_mask: bool) -> None:
    """Define `function(left, right)` for two vectors of one type, or for a vector and a scalar."""

    @infer_global(function)
    class BinaryTemplate(AbstractTemplate):
        def generic(self, argument_types: Any, keywords: Any) -> Any:
            vector_types = {type_ for type_ in argument_types if isinstance(type_, Vector)}
            if len(vector_types) != 1 or len(argument_types) != 2:
                return None
            result_type = vector_types.pop()
            if returns_mask:
                result_type = Vector(types.boolean, result_type.lanes)
            return result_type(*argument_types)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left_type, right_type = signature.args
        vector_type = left_type if isinstance(left_type, Vector) else right_type
        left = emit_broadcast(context, builder, args[0], left_type, vector_type)
        right = emit_broadcast(context, builder, args[1], right_type, vector_type)
        return emit(builder, vector_type.dtype, left, right)

    for operand_types in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *operand_types)(generate_code)


def _register_arithmetic(
    name: str, *, floating: str = "", signed: str = "", unsigned: str = ""
) -> None:
    """Define the operator `name` and its in-place form, by an LLVM instruction for each dtype."""

    def emit_instruction(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            instruction = floating
        elif getattr(dtype, "signed", False):
            instruction = signed
        else:
            instruction = unsigned
        return getattr(builder, instruction)(left, right)

    for method_name in (f"__{name}__", f"__i{name}__"):
        function = getattr(operator, method_name)
        _register_binary_function(function, emit_instruction, returns_mask=False)


def _register_comparison(function: Any, symbol: str, *, returns_mask: bool = True) -> None:
    """Define `function` as the mask `left <symbol> right`, which is false for a NaN.

    Without `returns_mask`, it is `left` where that mask is true and `right` elsewhere.
    """

    def emit_comparison(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            mask = builder.fcmp_ordered(symbol, left, right)
        elif getattr(dtype, "signed", False):
            mask = builder.icmp_signed(symbol, left, right)
        else:
            mask = builder.icmp_unsigned(symbol, left, right)
        return mask if returns_mask else builder.select(mask, left, right)

    _register_binary_function(function, emit_comparison, returns_mask=returns_mask)


_register_arithmetic("add", floating="fadd", signed="add", unsigned="add")
_register_arithmetic("sub", floating="fsub", signed="sub", unsigned="sub")
_register_arithmetic("mul", floating="fmul", signed="mul", unsigned="mul")
_register_arithmetic("truediv", floating="fdiv")
_register_arithmetic("and", signed="and_", unsigned="and_")
_register_arithmetic("or", signed="or_", unsigned="or_")
_register_arithmetic("xor", signed="xor", unsigned="xor")
_register_arithmetic("lshift", signed="shl", unsigned="shl")
_register_arithmetic("rshift", signed="ashr", unsigned="lshr")
_register_comparison(operator.lt, "<")
_register_comparison(operator.le, "<=")
_register_comparison(operator.eq, "==")
_register_comparison(operator.ge, ">=")
_register_comparison(operator.gt, ">")
_register_comparison(min, "<", returns_mask=False)
_register_comparison(max, ">", returns_mask=False)
