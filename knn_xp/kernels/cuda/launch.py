"""The only place where CUDA kernels are compiled and launched.

A kernel is the `.cu` file of its name, and a *variant* is a kernel with a set of macros.
`cupy.RawKernel` checks no argument, so each is checked here against the kernel's signature.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context

COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")
# The threads in a block, unless a variant defines the macro BLOCK.
DEFAULT_BLOCK_SIZE = 256
# Kernels index rows with 32-bit integers, and step a little past the last row.
MAX_ROWS = 2**31 - 2**25
# The most operations (terms of a distance) in one launch. That is 0.3 s on a T4 in float64, so a
# display's watchdog does not end the launch.
MAX_OPERATIONS = 2**33
_MAX_QUEUED_OPERATIONS = 16 * MAX_OPERATIONS
_CUBLAS_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_DTYPES_BY_C_TYPE = {
    "Half": np.float16,
    "float": np.float32,
    "double": np.float64,
    "signed char": np.int8,
    "short": np.int16,
    "int": np.int32,
    "unsigned": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
}
_C_TYPES_BY_DTYPE = {np.dtype(dtype): c_type for c_type, dtype in _DTYPES_BY_C_TYPE.items()}
_PARAMETER_PATTERN = re.compile(r"(?:const )?(\w[\w ]*?)(\*?) (\w+)(?:,|$)")
_queued_operations: Counter[str] = Counter()  # For each device, since its last wait.


class _Parameter(NamedTuple):
    description: str
    dtype: np.dtype
    is_array: bool


def launch_kernel(
    name: str,
    thread_count: int,
    *arguments: Any,
    ctx: Context,
    operation_count: int = 0,
    **macros: Any,
) -> None:
    """Launch at least `thread_count` threads, on the current stream of the context's device.

    `arguments` follow the kernel's signature. Ctrl-C cannot stop queued work, so this waits for the
    device whenever the launches' `operation_count` adds up to more than a few seconds.
    """
    macros = {"BLOCK": DEFAULT_BLOCK_SIZE, **macros}
    kernel, parameters = _get_variant(name, tuple(macros.items()))
    if len(arguments) != len(parameters):
        raise TypeError(f"Kernel {name} takes {len(parameters)} arguments, not {len(arguments)}.")
    converted = [
        _convert_argument(value, parameter, ctx)
        for value, parameter in zip(arguments, parameters, strict=True)
    ]
    block_size = macros["BLOCK"]
    block_count = -(-thread_count // block_size)
    device = str(ctx.device)
    with ctx.active():
        kernel((block_count,), (block_size,), tuple(converted))
        _queued_operations[device] += operation_count
        if ctx.on_gpu and _queued_operations[device] > _MAX_QUEUED_OPERATIONS:
            del _queued_operations[device]
            ctx.zeros(1).get()


def get_speed_factor(ctx: Context) -> int:
    """Return a lower bound on how many times faster than a T4 the device computes distances."""
    return _read_speed_factor(ctx.device.id) if ctx.on_gpu else 1


@functools.cache
def _read_speed_factor(device_id: int) -> int:
    import cupy

    attributes = cupy.cuda.Device(device_id).attributes
    float64_factor = 8 if attributes["SingleToDoublePrecisionPerfRatio"] <= 4 else 1
    return max(1, attributes["MultiProcessorCount"] // 40) * float64_factor


@functools.cache
def find_source_files() -> dict[str, Traversable]:
    """Return every `.cu` and `.cuh` file by name. Names are unique across the subpackages."""
    root = resources.files(__package__)
    directories = [root, *(entry for entry in root.iterdir() if entry.is_dir())]
    return {
        file.name: file
        for directory in directories
        for file in directory.iterdir()
        if file.name.endswith((".cu", ".cuh"))
    }


def build_source(name: str, macros: dict[str, Any]) -> str:
    """Return a variant's whole text. Headers are inlined, because CuPy's cache ignores them."""
    defines = "".join(f"#define {key} {_format_macro(value)}\n" for key, value in macros.items())
    return defines + _expand_includes(f"{name}.cu", included=set())


def compile_source(source: str, name: str) -> Any:
    import cupy

    return cupy.RawKernel(source, name, options=COMPILE_OPTIONS)


@contextmanager
def require_float32_accumulation() -> Iterator[None]:
    """Forbid cuBLAS to add the partial sums of a float16 product in float16."""
    import cupy

    cublas = cupy.cuda.cublas
    handle = cupy.cuda.device.get_cublas_handle()
    mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, mode | _CUBLAS_DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        yield
    finally:
        cublas.setMathMode(handle, mode)


def as_exact_float(rows: Array, ctx: Context) -> Array:
    """Return `rows` in C order: in float32 if that holds them exactly, and otherwise in float64."""
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    return ctx.xp.ascontiguousarray(rows, dtype=dtype)


def as_float64(values: Array, ctx: Context) -> Array:
    """Return `values` as C-contiguous float64."""
    return ctx.xp.ascontiguousarray(values, dtype=np.float64)


def append_batch_strides(*arrays: Array, ctx: Context) -> list[Any]:
    """Return each array in float64, followed by its batch stride: 0 if the batch shares it."""
    arguments = []
    for array in arrays:
        stride = array.size // len(array) if len(array) > 1 else 0
        arguments += [as_float64(array, ctx), stride]
    return arguments


def format_initializer(table: np.ndarray) -> str:
    """Return an array of integers as a C initializer list, for the value of a macro."""
    return str(table.tolist()).replace("[", "{").replace("]", "}")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _expand_includes(file_name: str, included: set[str]) -> str:
    if file_name in included:
        return ""
    included.add(file_name)
    text = find_source_files()[file_name].read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda match: _expand_includes(match[1], included), text)


def _format_macro(value: Any) -> str:
    return _C_TYPES_BY_DTYPE[value] if isinstance(value, np.dtype) else str(value).upper()


@functools.cache
def _get_variant(
    name: str, macro_items: tuple[tuple[str, Any], ...]
) -> tuple[Any, list[_Parameter]]:
    """Return the compiled variant, and the parameters in its signature."""
    macros = dict(macro_items)
    source = build_source(name, macros)
    (signature,) = re.findall(rf"^{name}\(([^)]*)\)", source, re.MULTILINE)
    parameters = []
    for c_type, asterisk, parameter_name in _PARAMETER_PATTERN.findall(signature):
        dtype = np.dtype(_DTYPES_BY_C_TYPE.get(c_type) or macros[c_type])
        description = f"{parameter_name} of kernel {name}"
        parameters.append(_Parameter(description, dtype, is_array=asterisk == "*"))
    return compile_source(source, name), parameters


def _convert_argument(value: Any, parameter: _Parameter, ctx: Context) -> Any:
    """Return `value` as the kernel takes it, or raise TypeError or OverflowError."""
    description, dtype, is_array = parameter
    if not is_array:
        is_integer = dtype.kind in "iu"
        if not isinstance(value, int | np.integer if is_integer else int | float):
            raise TypeError(f"{description} must be a number of type {dtype}, not {value!r}.")
        return dtype.type(int(value) if is_integer else value)
    if not (isinstance(value, ctx.xp.ndarray) and value.device == ctx.device):
        raise TypeError(f"{description} must be an array on {ctx.device}.")
    if value.dtype != dtype or not value.flags.c_contiguous:
        raise TypeError(
            f"{description} must be C-contiguous {dtype}, not {value.dtype} {value.strides}."
        )
    return value
