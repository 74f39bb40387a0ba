"""How every CPU kernel is compiled and stored. Check it against each new release of Numba."""

import hashlib
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize, types
from numba.core.runtime import rtsys

from knn_xp.kernels import cache, sources

_may_compile = ContextVar("may_compile", default=True)
# Only compiled code calls subroutines and inline functions, so they need no Python or C wrappers.
_INTERNAL_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_FLOATS_PER_CACHE_LINE = 8


class CacheMissError(Exception):
    """A function is not in the cache, and `set_compile_permission` forbids compiling it."""


class FunctionCache(caching.NullCache):
    """One file for each signature of a function.

    It replaces Numba's cache, whose index file two processes can corrupt.
    """

    all_writes_succeeded = True

    def __init__(self, function: Callable[..., Any]) -> None:
        module_name = function.__module__.removeprefix(f"{__package__}.")
        self.name = f"{module_name}.{function.__name__}"
        self.source_file = Path(function.__code__.co_filename)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        content = cache.read_file(self._get_file_name(sig, target_context.codegen()))
        if content:
            rtsys.initialize(target_context)  # Numba's cache would load the whole compiler too.
            return compiler.CompileResult._rebuild(target_context, *pickle.loads(content))
        if not _may_compile.get():
            raise CacheMissError
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not sources.match_imported_code(sources.find_dependencies(self.source_file)):
            FunctionCache.all_writes_succeeded = False
            return
        content = serialize.dumps(cres._reduce())
        if not cache.write_file(self._get_file_name(sig, cres.codegen), content):
            FunctionCache.all_writes_succeeded = False

    def _get_file_name(self, sig: Any, codegen: Any) -> str:
        key = (
            sources.compute_checksum(sources.find_dependencies(self.source_file)),
            sig,
            _list_field_names(sig),
            codegen.magic_tuple(),
            numba.__version__,
            llvmlite.__version__,
        )
        return f"{self.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"


def _list_field_names(argument_types: Iterable[Any]) -> list[str]:
    """Return the fields of the named tuples among `argument_types`, which their `repr` omits.

    A function's code depends on the order of the fields even if its module does not import them.
    """
    names: list[str] = []
    for argument_type in argument_types:
        # Numba declares `fields` and `types` only on the subclasses of its tuple types.
        tuple_type: Any = argument_type
        if isinstance(argument_type, types.BaseNamedTuple):
            names.extend(tuple_type.fields)
        if isinstance(argument_type, types.BaseTuple):
            names.extend(_list_field_names(tuple_type.types))
    return names


@contextmanager
def set_compile_permission(may_compile: bool) -> Iterator[None]:
    """Unless `may_compile`, a call that would compile raises `CacheMissError` in this block."""
    token = _may_compile.set(may_compile)
    try:
        yield
    finally:
        _may_compile.reset(token)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Decorate a function that Python calls. It releases the GIL, and is cached on disk."""
    options["no_cfunc_wrapper"] = True
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy", **options)
    if compiled is function:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    compiled._cache = FunctionCache(function)
    return compiled


def nonallocating_kernel(function: Callable[..., Any]) -> Any:
    """Decorate a kernel that allocates no arrays, and so needs no reference counting."""
    return kernel(function, _nrt=False)


def subroutine(function: Callable[..., Any]) -> Any:
    """Decorate a part of a nonallocating kernel that is too long to inline at each call."""
    options: dict[str, Any] = {"_nrt": False}
    return numba.njit(function, **options, **_INTERNAL_OPTIONS)


def inline(function: Callable[..., Any]) -> Any:
    """Decorate a small function that is inlined into each caller."""
    return numba.njit(function, forceinline=True, **_INTERNAL_OPTIONS)


def allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return float64 zeros that start on a cache line, so that no vector straddles two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + _FLOATS_PER_CACHE_LINE)
    start = -buffer.ctypes.data // buffer.itemsize % _FLOATS_PER_CACHE_LINE
    return buffer[start : start + size].reshape(shape)


def as_readonly_float64(array: np.ndarray) -> np.ndarray:
    """Return `array` as contiguous, read-only float64, so that a kernel has one signature."""
    array = np.ascontiguousarray(array, np.float64).view()
    array.flags.writeable = False
    return array


def compile_variant(compiled: Any, *arguments: Any) -> Callable[..., Any]:
    """Return a kernel's entry point for the types of `arguments`, and for no others.

    Calling it saves the microseconds in which Numba would infer the type of each argument.
    """
    return compiled.compile(tuple(map(numba.typeof, arguments)))
