"""The choice between a kernel and portable code."""

import functools
import importlib
from collections.abc import Collection
from typing import Any, Literal

import numpy as np

from knn_xp.backend import Context
from knn_xp.kernels import loading
from knn_xp.kernels.registry import KernelSpec

PORTABLE_OVERHEAD_SECONDS = 2e-4
"""The fixed cost of the array operations that one call to a kernel replaces."""


def get_family(ctx: Context) -> Literal["cpu", "cuda"] | None:
    """Return the family of kernels that can run in `ctx`, or None if only portable code can."""
    if ctx.engine == "portable":
        return None
    if ctx.on_gpu:
        return "cuda"
    return "cpu" if ctx.xp is np else None


def request_kernels(
    names: Collection[str], ctx: Context, *, seconds_saved: float, future_seconds_saved: float = 0
) -> bool:
    """Return True if the kernels in `names` should be used now.

    They would save `seconds_saved` on the current call, and `future_seconds_saved` on the rest of
    the caller's job. With `engine="auto"` these decide whether a CPU kernel is worth loading.
    """
    family = get_family(ctx)
    if family != "cpu":
        return family is not None
    if ctx.engine == "tuned":
        return loading.load_kernels(names)
    return loading.request_cpu_kernels(names, seconds_saved, future_seconds_saved)


def find_kernel[T](
    spec: KernelSpec[T],
    ctx: Context,
    *,
    seconds_saved: float = 0,
    also_required: Collection[str] = (),
) -> T | None:
    """Return the module that implements `spec` in `ctx`, or None if portable code should run.

    `also_required` names other kernels that the call will need. Together they would save
    `seconds_saved`, and the overhead of portable code. A caller that only plans leaves it at 0.
    """
    family = get_family(ctx)
    if family is None:
        return None
    module_name = spec.get_module_name(family)
    if module_name is None:
        return None
    if seconds_saved > 0:
        seconds_saved += PORTABLE_OVERHEAD_SECONDS
    if not request_kernels([spec.name, *also_required], ctx, seconds_saved=seconds_saved):
        return None
    ctx.kernels_used.add(family)
    return _import_module(module_name)


@functools.cache
def _import_module(name: str) -> Any:
    return importlib.import_module(name)
