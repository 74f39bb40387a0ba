"""Byte products on this CPU, with each instruction that it has, and cross-compiled for Arm."""

import subprocess
import sys

import pytest
from llvmlite import binding, ir

from knn_xp.kernels.cpu.vectors.byte_products import Target, emit_accumulation

# This compiles new code, so it runs in a subprocess.
SCRIPT = """
import numba
import numpy as np
from knn_xp.kernels.cpu.search.panels import load16, splat16
from knn_xp.kernels.cpu.vectors import byte_products
from knn_xp.kernels.cpu.vectors.byte_products import accumulate_byte_products, read_accumulator
from knn_xp.kernels.cpu.vectors.simd import store

def multiply_bytes(biased, signed, negated, output):
    zeros = splat16(np.int32(0))
    sums = accumulate_byte_products(zeros, splat16(np.int32(90 * 0x01010101)), load16(negated, 0))
    sums = accumulate_byte_products(sums, load16(biased, 0), load16(signed, 0))
    store(output, 0, read_accumulator(sums))

rng = np.random.default_rng(0)
biased = rng.integers(0, 181, 64, np.uint8)
signed = rng.integers(-90, 91, 64, np.int8)
biased[:16] = [180] * 8 + [0] * 8
signed[:16] = ([90] * 4 + [-90] * 4) * 2
expected = ((biased.astype(int) - 90) * signed).reshape(16, 4).sum(axis=1)

instructions = byte_products._X86_INSTRUCTIONS
for skip_count in range(len(instructions) + 1):
    byte_products._X86_INSTRUCTIONS = instructions[skip_count:]
    actual = np.empty(16, np.int32)
    words = [array.view(np.int32) for array in (biased, signed, -signed)]
    numba.njit(multiply_bytes)(*words, actual)
    np.testing.assert_array_equal(actual, expected)
"""


@pytest.mark.exhaustive
def test_byte_products_match_numpy_with_every_instruction():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def list_opcodes(target):
    """Return the instructions that multiply 64 bytes by one repeated word, on `target`."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    int32 = ir.IntType(32)
    vector = ir.VectorType(int32, 16)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(vector, [vector, int32, vector]), "multiply")
    builder = ir.IRBuilder(function.append_basic_block())
    sums, word, signed = function.args
    first_lane = builder.insert_element(vector(ir.Undefined), word, int32(0))
    unsigned = builder.shuffle_vector(first_lane, first_lane, vector(None))
    builder.ret(emit_accumulation(builder, target, sums, unsigned, signed))

    machine = binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu_name, features=target.cpu_features
    )
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    statements = [line.split()[0] for line in assembly.splitlines() if line.startswith("\t")]
    return [word.split(".")[0] for word in statements if not word.startswith((".", ";", "//"))]


@pytest.mark.parametrize(
    "target",
    [
        Target("arm64-apple-darwin", "apple-m1", ""),
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Target("aarch64-pc-windows-msvc", "generic", "+dotprod"),
    ],
    ids=lambda target: target.triple,
)
def test_arm_multiplies_64_bytes_in_four_dot_products(target):
    opcodes = list_opcodes(target)
    assert opcodes.count("sdot") == 4
    assert len(opcodes) <= 10


def test_an_arm_processor_without_dot_products_gets_portable_code():
    opcodes = list_opcodes(Target("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"))
    assert "sdot" not in opcodes
    assert "smull" in opcodes
