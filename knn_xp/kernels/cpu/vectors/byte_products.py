"""Dot products of bytes. LLVM has no portable intrinsic for them, so each processor gets its own.

An *accumulator* is a vector of 16 int32 lanes, whose format depends on the processor. x86 keeps two
int16 sums in each lane, and multiplies an unsigned byte by a signed one. The other forms keep one
int32 sum, and multiply two signed bytes, so they first subtract 128 from the unsigned one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir

from knn_xp.kernels.cpu.vectors.lanes import emit_pair_sums
from knn_xp.kernels.cpu.vectors.simd import LLVM_INT32, emit_call, emit_shuffle, intrinsic

_BYTES = ir.VectorType(ir.IntType(8), 64)
_HALVES = ir.VectorType(ir.IntType(16), 32)
_ACCUMULATOR = ir.VectorType(LLVM_INT32, 16)
_NEON_BYTES = 16

# LLVM compiles this to `sdot` if the processor has that instruction.
_DOT_PRODUCT_PROBE = """
define i32 @probe(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


class Target(NamedTuple):
    """The processor that code is generated for, as Numba's `magic_tuple` describes it."""

    triple: str
    cpu_name: str
    cpu_features: str


class _X86Instruction(NamedTuple):
    cpu_feature: str
    operand_bytes: int
    llvm_name: str


# The variants of `pmaddubsw`, widest first.
_X86_INSTRUCTIONS = [
    _X86Instruction("+avx512bw", 64, "llvm.x86.avx512.pmaddubs.w.512"),
    _X86Instruction("+avx2", 32, "llvm.x86.avx2.pmadd.ub.sw"),
    _X86Instruction("+ssse3", 16, "llvm.x86.ssse3.pmadd.ub.sw.128"),
]


@intrinsic
def accumulate_byte_products(typing_context: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add Σ (uᵢ − c)·sᵢ over each lane's four bytes to the accumulator `sums`.

    The constant c is 0 or 128, so a caller must subtract a product that cancels it. The signed
    bytes must be within ±90 and the unsigned ones at most 180, or x86 would saturate.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_accumulation(builder, Target(*context.codegen().magic_tuple()), *args)

    return sums(sums, sums, sums), generate_code


@intrinsic
def read_accumulator(typing_context: Any, sums: Any) -> Any:
    """The int32 total of each lane. The sums of its two pairs of bytes must each fit in int16."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _find_x86_instruction(Target(*context.codegen().magic_tuple())) is None:
            return args[0]
        return _emit_widening_sums(builder, builder.bitcast(args[0], _HALVES))

    return sums(sums), generate_code


def emit_accumulation(builder: Any, target: Target, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Generate `accumulate_byte_products` for `target`."""
    unsigned = builder.bitcast(unsigned, _BYTES)
    signed = builder.bitcast(signed, _BYTES)
    instruction = _find_x86_instruction(target)
    if instruction is not None:
        pair_type = ir.VectorType(ir.IntType(16), instruction.operand_bytes // 2)
        pair_sums = _emit_in_parts(
            builder,
            lambda parts: emit_call(builder, instruction.llvm_name, pair_type, parts),
            [unsigned, signed],
            part_count=_BYTES.count // instruction.operand_bytes,
        )
        return builder.bitcast(builder.add(builder.bitcast(sums, _HALVES), pair_sums), _ACCUMULATOR)

    shifted = builder.xor(unsigned, _BYTES([-128] * _BYTES.count))
    if _has_sdot(target):
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return _emit_in_parts(
            builder,
            lambda parts: emit_call(builder, name, parts[0].type, parts),
            [sums, shifted, signed],
            part_count=_BYTES.count // _NEON_BYTES,
        )

    int16_type = ir.VectorType(ir.IntType(16), _BYTES.count)
    products = builder.mul(builder.sext(shifted, int16_type), builder.sext(signed, int16_type))
    return builder.add(sums, _emit_widening_sums(builder, emit_pair_sums(builder, products)))


def _emit_widening_sums(builder: Any, halves: Any) -> Any:
    """Add each pair of adjacent int16 lanes into an int32 lane."""
    return emit_pair_sums(builder, builder.sext(halves, ir.VectorType(LLVM_INT32, _HALVES.count)))


def _emit_in_parts(
    builder: Any, emit_part: Callable[[list[Any]], Any], operands: list[Any], *, part_count: int
) -> Any:
    """Cut `operands` into `part_count` parts, a power of two, and join what `emit_part` gives."""
    if part_count == 1:
        return emit_part(operands)
    results = []
    for half_index in range(2):
        halves = []
        for operand in operands:
            half_size = operand.type.count // 2
            lanes = range(half_index * half_size, (half_index + 1) * half_size)
            halves.append(emit_shuffle(builder, operand, operand, lanes))
        results.append(_emit_in_parts(builder, emit_part, halves, part_count=part_count // 2))
    return emit_shuffle(builder, results[0], results[1], range(2 * results[0].type.count))


def _find_x86_instruction(target: Target) -> _X86Instruction | None:
    for instruction in _X86_INSTRUCTIONS:
        if instruction.cpu_feature in target.cpu_features.split(","):
            return instruction
    return None


@functools.cache
def _has_sdot(target: Target) -> bool:
    """Ask the code generator, since an Arm processor's name implies unlisted features."""
    if not target.triple.startswith(("aarch64", "arm64")):
        return False
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu_name, features=target.cpu_features
    )
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT_PROBE))
