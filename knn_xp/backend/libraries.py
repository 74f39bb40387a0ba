"""The door for other libraries' arrays: they come in as NumPy or CuPy, and results go back out.

So the kernels and the float64 definitions serve them all. Only array-api-strict, which exists to
test the portable code, is left as it is.
"""

__lazy_modules__ = ["pandas"]

import functools
import importlib
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np
import pandas as pd

_LIBRARIES = {
    "torch": compat.is_torch_array,
    "jax.numpy": compat.is_jax_array,
    "dask.array": compat.is_dask_array,
}
_DLPACK_CUDA = 2


def library_of(*inputs: Any) -> str | None:
    """The module that should make the results of these inputs; None for NumPy and CuPy."""
    arrays = (x for x in inputs if not isinstance(x, np.ndarray) and compat.is_array_api_obj(x))
    return next((name for x in arrays for name, holds in _LIBRARIES.items() if holds(x)), None)


def admitted(x: Any) -> Any:
    """Another library's array as NumPy or CuPy, sharing its memory where that is possible.

    Tables keep their names for later. A list of labelled rows becomes a table.
    """
    if isinstance(x, np.ndarray) or x is None:
        return x
    if isinstance(x, list | tuple):
        return _admitted_rows(x)
    if (library := library_of(x)) is None:
        return x
    if library == "dask.array":
        return x.compute()
    if library == "torch":
        if hasattr(x, "get_mask") or "strided" not in str(x.layout):
            raise TypeError("Sparse and masked tensors are not supported; pass a plain one.")
        x = x.detach()
    if x.dtype.itemsize <= 2 and "float" in str(x.dtype):  # NumPy lacks most such types
        x = x.float() if library == "torch" else x.astype("float32")
    if x.is_cuda if library == "torch" else x.__dlpack_device__()[0] == _DLPACK_CUDA:
        return importlib.import_module("cupy").from_dlpack(x)
    return x.numpy(force=True) if library == "torch" else np.asarray(x)


def returned(x: Any, library: str | None) -> Any:
    """A result as an array of `library`. Text stays with NumPy, since no other holds it."""
    if library is None or x.dtype.kind not in "biuf":
        return x
    module = importlib.import_module(library)
    if compat.is_cupy_array(x) and library != "dask.array":
        return module.from_dlpack(x.copy())  # a view's strides may be beyond DLPack
    if isinstance(x, np.ndarray | np.generic):
        x = np.require(x, requirements=["C", "W"])
    return module.asarray(x)


def for_any_library[F: Callable[..., Any]](function: F) -> F:
    """A function of arrays, made to take and give those of any library."""

    @functools.wraps(function)
    def through_the_door(*arguments: Any, **options: Any) -> Any:
        library = library_of(*arguments, *options.values())
        named = {name: admitted(x) for name, x in options.items()}
        return returned(function(*map(admitted, arguments), **named), library)

    return through_the_door  # type: ignore[return-value]


def aligned(**inputs: Any) -> list[Any]:
    """The inputs, `admitted`, unless their row labels say that they are in different orders."""
    found = {name: admitted(x) for name, x in inputs.items()}
    labelled = [(name, x.index) for name, x in found.items() if hasattr(x, "iloc")]
    for name, labels in labelled[1:]:
        first, expected = labelled[0]
        alike = len(labels) == len(expected) and not labels.equals(expected)
        if alike and labels.isin(expected).all() and expected.isin(labels).all():
            raise ValueError(
                f"{first} and {name} have the same row labels in another order, so their rows do "
                f"not match by position. Pass {name}.loc[{first}.index] to match them by label, "
                f"or {name}.to_numpy() if the positions are right."
            )
    return list(found.values())


def _admitted_rows(rows: Any) -> Any:
    first: Any = rows[0] if rows else None
    if hasattr(first, "iloc") and first.ndim == 1 and not isinstance(first.index, pd.RangeIndex):
        return pd.DataFrame(list(rows)).reset_index(drop=True)
    return [admitted(row) for row in rows] if library_of(first) else rows
