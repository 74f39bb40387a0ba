"""Loads or compiles a kernel, by running the warm-up function that its registry row names."""

__lazy_modules__ = ["filelock"]

import importlib
import sys

import filelock
import numpy as np

from knn_xp.backend import Context
from knn_xp.kernels import cache, registry
from knn_xp.kernels.cpu import jit

_WARM_UP_CONTEXT = Context(np, "cpu", 2**26, 1, "tuned")


def run_warm_up(name: str, *, may_compile: bool) -> bool:
    """Return True if the kernel `name` is now loaded, and update its marker in the cache."""
    spec = registry.CPU_KERNELS[name]
    module = importlib.import_module(f"{__package__}.{spec.cpu_module}")
    warm_up = getattr(module, spec.warm_up_function)
    try:
        with jit.set_compile_permission(may_compile):
            warm_up(_WARM_UP_CONTEXT)
        is_loaded = True
    except jit.CacheMissError:
        is_loaded = False

    if not (is_loaded and jit.FunctionCache.all_writes_succeeded):
        cache.remove_file(cache.get_marker_name(name))
    elif not cache.is_stored(name):
        cache.write_file(cache.get_marker_name(name), b"")
    return is_loaded


def main(names: list[str]) -> None:
    """Compile `names` in a child process. The lock stops several children repeating the work."""
    for name in names:
        with filelock.FileLock(cache.get_lock_path(name)):
            run_warm_up(name, may_compile=True)
    sys.exit(0 if all(map(cache.is_stored, names)) else 1)
