"""Create and read today's objects through the stored format of version 3, as a pickle does."""

import importlib
from typing import Any

type State = dict[str, Any]

_BACKENDS = ("numpy", "cupy", "array_api_strict")
_BYTES_PER_MB = 2**20


def restore_kind(kind: str) -> Any:
    """Return an empty object of this `kind`, or the function that it names."""
    return importlib.import_module("knn_xp")._restore(kind)


def create_object(kind: str, state: State) -> Any:
    restored = restore_kind(kind)
    restored.__setstate__({"knn_xp_version": 3, "knn_xp_state": state})
    return restored


def read_state(restored: Any) -> State:
    """Return the state of a part that pickle has already restored as one of today's objects."""
    return restored._get_state()


def create_context(backend: str, device: Any, limits: dict[str, Any]) -> Any:
    state = {"backend": backend, "device": device, "limits": limits, "legacy_feature_checks": True}
    return create_object("Context", state)


def create_version_1_context(
    backend: str, device: Any, memory: int, threads: int, engine: str
) -> Any:
    """`threads` were the writing machine's, and so was `memory` on a GPU, so they are dropped."""
    if backend not in _BACKENDS:  # PyTorch and JAX arrays are now converted to NumPy.
        backend = "numpy"
        device = None
    memory_mb = None if backend == "cupy" else memory / _BYTES_PER_MB
    limits = {"memory_mb": memory_mb, "threads": None, "engine": engine}
    return create_context(backend, device, limits)
