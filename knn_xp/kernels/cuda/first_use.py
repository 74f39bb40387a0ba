"""A CUDA kernel is used only after it has solved a small problem correctly in this process."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from knn_xp.backend import Context
from knn_xp.kernels.errors import KernelWarning

_CHECK_MEMORY_BYTES = 2**26
_results: dict[tuple[Any, ...], bool] = {}


def verify_once(operation: str, check: Callable[..., None], *variant: Any, ctx: Context) -> bool:
    """Return True if `check(*variant, ctx)` raises nothing. It runs once for each device."""
    key = (check, variant, str(ctx.device))
    if key not in _results:
        try:
            check(*variant, replace(ctx, memory=_CHECK_MEMORY_BYTES))
            _results[key] = True
        except MemoryError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            warnings.warn(
                f"The CUDA kernel for {operation} failed its first-use check "
                f"({type(error).__name__}: {reason}), so slower portable code is used instead. "
                "Run knn-xp doctor to see what works on this GPU.",
                KernelWarning,
                stacklevel=2,
            )
            _results[key] = False
    return _results[key]
