"""Array namespaces, and the few array operations that the standard lacks."""

import math
from typing import Any

import array_api_compat as compat
import numpy as np

from knn_xp.backend.cupy_namespace import cupy_namespace
from knn_xp.backend.libraries import admitted

type Array = Any
type Namespace = Any

_HOST_TYPES = (np.ndarray, np.generic)


def is_device_array(x: object) -> bool:
    """Whether `x` belongs to an array library other than NumPy."""
    return not isinstance(x, _HOST_TYPES) and compat.is_array_api_obj(x)


def namespace(x: object) -> Namespace:
    """The array API namespace of `x`. Lists and data frames count as NumPy."""
    if not is_device_array(x):
        return np
    return cupy_namespace() if compat.is_cupy_array(x) else compat.array_namespace(x)


def to_host(x: Array) -> np.ndarray:
    """`x` as a NumPy array. This waits for the device."""
    if type(x) is np.ndarray:
        return x
    if compat.is_cupy_array(x := admitted(x)):
        with x.device:
            return x.get()
    return np.from_dlpack(x, device="cpu") if is_device_array(x) else np.asarray(x)


def float64(x: Array) -> Array:
    """`x` in float64, copied only if it has another type."""
    if type(x) is np.ndarray:
        return x.astype(np.float64, copy=False)
    xp = namespace(x)
    return xp.astype(x, xp.float64, copy=False)


def result_float(*arrays: Array) -> Any:
    """The type that results come back in: float32 if no input is wider, else float64."""
    xp = namespace(arrays[0])
    is_float32 = all(itemsize(x) <= 4 and xp.isdtype(x.dtype, "real floating") for x in arrays)
    return xp.float32 if is_float32 else xp.float64


def itemsize(x: Array) -> int:
    """Bytes in one element of `x`."""
    if isinstance(x.dtype, np.dtype):  # CuPy's too
        return x.dtype.itemsize
    xp = namespace(x)
    if xp.isdtype(x.dtype, "bool"):
        return 1
    return (xp.finfo if xp.isdtype(x.dtype, "real floating") else xp.iinfo)(x.dtype).bits // 8


def as_batch(x: Array, leading: tuple[int, ...]) -> Array:
    """`(..., a, b)` as `(batch, a, b)`, or as `(1, a, b)` if the whole batch shares it."""
    xp = namespace(x)
    if math.prod(x.shape[:-2]) == 1:
        return xp.reshape(x, (1, *x.shape[-2:]))
    shape = (math.prod(leading), *x.shape[-2:])
    return xp.reshape(xp.broadcast_to(x, (*leading, *x.shape[-2:])), shape)


def members(x: Array, chosen: slice) -> Array:
    """Part of a batch. A batch of one is shared by every member."""
    return x if x is None or x.shape[0] == 1 else x[chosen, ...]


def take_rows(x: Array, indices: Array) -> Array:
    """`x[indices]` for integer `indices` of any shape."""
    if isinstance(x, np.ndarray):  # NumPy's take is the faster, but it copies a strided x whole
        return x.take(indices, axis=0) if x.flags.c_contiguous else x[indices]
    xp = namespace(x)
    rows = xp.take(x, xp.reshape(indices, (-1,)), axis=0)
    return xp.reshape(rows, (*indices.shape, *x.shape[1:]))


def gather(values: Array, indices: Array) -> Array:
    """Rows of `values` `(batch | 1, n, ...)` at `indices` `(batch | 1, *shape)`.

    Returns `(batch, *shape, ...)`.
    """
    xp = namespace(values)
    batch, n, *rest = values.shape
    if batch == 1:
        picked = take_rows(values[0, ...], indices)
    elif indices.shape[0] == 1:
        picked = xp.take(values, xp.reshape(indices, (-1,)), axis=1)
    else:
        starts = n * xp.arange(batch, device=compat.device(values))
        flat = xp.reshape(xp.reshape(indices, (batch, -1)) + starts[:, None], (-1,))
        picked = xp.take(xp.reshape(values, (batch * n, *rest)), flat, axis=0)
    return xp.reshape(picked, (max(batch, indices.shape[0]), *indices.shape[1:], *rest))


def put_rows(x: Array, mask: Array, rows: Array) -> Array:
    """`x` with the rows where the 1-D `mask` holds replaced, in order, by `rows`."""
    xp = namespace(x)
    source = xp.cumulative_sum(xp.astype(mask, xp.int64)) - 1
    spread = xp.take(rows, xp.where(mask, source, 0), axis=0)
    return xp.where(xp.reshape(mask, (-1,) + (1,) * (x.ndim - 1)), spread, x)
