"""CuPy's array API namespace, with reductions that keep a whole card busy.

CuPy gives each result of a reduction at most one thread block, unless the array is contiguous and
reduced whole. So the minimum of a strided array, or the means of a few long columns, would run on
a handful of a card's processors. Here such a reduction first makes many partial results.
"""

import functools
import importlib
import math
import types
from collections.abc import Callable
from typing import Any

_LONG, _PARTIAL_RESULTS = 2**18, 2**15


@functools.cache
def cupy_namespace() -> Any:
    plain = importlib.import_module("array_api_compat.cupy")
    xp: Any = types.ModuleType(plain.__name__)
    vars(xp).update(vars(plain))
    for name in ("all", "any", "max", "min", "sum"):
        setattr(xp, name, _in_stages(name, xp))

    def count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
        return xp.sum(x if x.dtype == xp.bool else x != 0, axis=axis, keepdims=keepdims)

    def mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
        total = xp.sum(x, axis=axis, keepdims=keepdims)
        return total / (x.size // max(1, total.size))

    xp.count_nonzero, xp.mean = count_nonzero, mean
    return xp


def _in_stages(name: str, xp: Any) -> Callable[..., Any]:
    reduce = getattr(xp, name)

    def staged(x: Any, /, *, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        listed = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
        axes = tuple(sorted(one % max(1, x.ndim) for one in listed))
        if x.size < _LONG or not axes:
            return reduce(x, axis=axis, keepdims=keepdims, **options)
        results = x.size // math.prod(x.shape[one] for one in axes)
        if results == 1 and x.flags.c_contiguous and name in ("max", "min", "sum"):
            return reduce(x, **options).reshape((1,) * (x.ndim - len(axes) * (not keepdims)))
        if 4 * results >= _PARTIAL_RESULTS:
            return reduce(x, axis=axis, keepdims=keepdims, **options)
        # The longest axis is cut into runs of equal length, and a shorter one at its end.
        long = max(axes, key=x.shape.__getitem__)
        length = -(-x.shape[long] * results // _PARTIAL_RESULTS)
        runs, before = x.shape[long] // length, (slice(None),) * long
        head, tail = x[(*before, slice(runs * length))], x[(*before, slice(runs * length, None))]
        head = head.reshape(*x.shape[:long], runs, length, *x.shape[long + 1 :])
        within = tuple(one + (one >= long) for one in axes)
        parts = reduce(head, axis=within, keepdims=True, **options).squeeze(long + 1)
        if tail.size:
            parts = xp.concat([parts, staged(tail, axis=axes, keepdims=True, **options)], axis=long)
        return reduce(parts, axis=axes, keepdims=keepdims, **options)

    return staged
