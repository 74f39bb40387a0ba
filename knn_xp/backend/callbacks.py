"""Calling users' functions on device arrays."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from knn_xp.backend.arrays import Array, float64, to_host
from knn_xp.backend.context import Context
from knn_xp.backend.inputs import as_numbers


def reads_only[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that neither edits its rows nor returns a view of them: it needs no copy."""
    function.reads_only = True  # type: ignore[attr-defined]
    return function


def call_on_rows(function: Callable[[Array], Any], rows: Array, name: str, ctx: Context) -> Array:
    """`function(rows)` as float64 on the device; by way of the host if it needs NumPy arrays."""
    may_edit = getattr(function, "reads_only", None) is not True
    return call_with_host_fallback(
        lambda: function(ctx.xp.asarray(rows, copy=True) if may_edit else rows),
        lambda: function(to_host(rows).copy()),
        name,
        ctx,
    )


def call_with_host_fallback(
    call_on_device: Callable[[], Any], call_on_host: Callable[[], Any], name: str, ctx: Context
) -> Array:
    """Return the result of the user's function `name`, as float64 on the device."""
    try:
        result = call_on_device()
    except Exception as error:
        if ctx.xp is np:
            raise
        result = call_on_host()
        if ctx.on_gpu:
            warnings.warn(
                f"{name} does not accept CuPy arrays ({type(error).__name__}), so it runs on the "
                "host, which is slow; write it with operators and NumPy ufuncs only.",
                stacklevel=3,
            )
    return float64(as_numbers(result, f"The result of {name}", ctx))
