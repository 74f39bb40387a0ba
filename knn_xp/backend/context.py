"""Where a computation runs, and what it may use."""

import functools
import importlib
import math
import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import array_api_compat as compat
import numpy as np

from knn_xp.backend.arrays import Array, Namespace, is_device_array, namespace, to_host
from knn_xp.backend.cupy_namespace import cupy_namespace
from knn_xp.backend.libraries import admitted
from knn_xp.backend.machine import available_threads, free_memory, memory_limit
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.scalars import one_of, whole_number
from knn_xp.backend.sparse import SparseArray

ENGINES = ("auto", "portable", "tuned")
MB = 2**20
HOST_MEMORY_MB = 1024
DEVICE_MEMORY_MB = 16 * 1024
_BACKENDS = ("numpy", "cupy", "array_api_strict")
_CACHE_BYTES = 4 * MB


class TooLargeError(MemoryError, ValueError):
    """The outputs of a request cannot fit in this machine's memory."""


@dataclass(frozen=True)
class Context(Storable):
    """A namespace and device, with the working memory (bytes), threads and engine to use."""

    xp: Namespace
    device: Any
    memory: int
    threads: int
    engine: str
    chosen: tuple[str, ...] = ()
    """Which of `memory_mb` and `threads` the user gave. The others follow the machine."""
    kernels_used: set[str] = field(default_factory=set, compare=False, repr=False)
    """The families of kernels that have run, under this context or one made from it."""
    continuous_features: bool = False
    """Whether the rows are drawn from a continuous distribution of ours. Fits then skip the checks
    for rounding noise and fill codes, which cost a sort and a wait for the device."""
    model_index: int | None = None
    """The index, in a study, of the model that is running; or None if plans are not recorded."""
    plans_used: set[tuple[int, str]] = field(default_factory=set, compare=False, repr=False)
    """The model index and name of each plan that has run. It is shared as `kernels_used` is."""
    legacy_feature_checks: bool = False
    """Whether this belongs to a fit that version 0.4 pickled, which must answer as it did. That
    version left rounding noise in the features, and took fill codes for data."""
    query_table: Any = field(default=None, compare=False, repr=False)
    """While a fitted model predicts row indices, the user's table that they refer to."""
    optional_scores: str = ""
    """As `Training.asks`, for a trained fit. A classifier without such scores marks its class."""

    _pickle_kind = "Context"

    @classmethod
    def of(
        cls,
        *inputs: object,
        memory_mb: float | None = None,
        threads: int | None = None,
        engine: str = "auto",
    ) -> Self:
        """The context of the first input that lives on a device, or else NumPy's."""
        lead = next((x for x in map(admitted, inputs) if is_device_array(x)), None)
        device = "cpu" if lead is None else compat.device(lead)
        return cls._checked(namespace(lead), device, memory_mb, threads, engine)

    @classmethod
    def named(
        cls,
        backend: str | Namespace,
        device: Any = None,
        *,
        memory_mb: float | None = None,
        threads: int | None = None,
        engine: str = "auto",
    ) -> Self:
        """The context of a back end given by name or as a namespace."""
        if (name := backend_name(backend)) == "cupy":
            gpu = _checked_gpu(device)
            return cls._checked(cupy_namespace(), gpu, memory_mb, threads, engine)
        library = importlib.import_module(name) if isinstance(backend, str) else backend
        probe = admitted(library.empty(0))
        xp = namespace(probe)
        device = compat.device(probe if device is None else xp.empty(0, device=device))
        return cls._checked(xp, device, memory_mb, threads, engine)

    @classmethod
    def _checked(
        cls, xp: Namespace, device: Any, memory_mb: float | None, threads: int | None, engine: str
    ) -> Self:
        one_of("engine", engine, ENGINES)
        chosen = ("memory_mb",) * (memory_mb is not None) + ("threads",) * (threads is not None)
        threads = available_threads() if threads is None else whole_number("threads", threads, 1)
        if memory_mb is None:
            memory_mb = min(HOST_MEMORY_MB, memory_limit() / 4 / MB)
            if compat.is_cupy_namespace(xp):
                memory_mb = min(DEVICE_MEMORY_MB, _free_on_gpu(device) / 2 / MB)
        elif not (isinstance(memory_mb, numbers.Real) and 0 < float(memory_mb) < math.inf):
            raise ValueError(f"memory_mb={memory_mb!r} must be a positive number of megabytes.")
        return cls(xp, device, int(memory_mb * MB), threads if xp is np else 1, engine, chosen)

    def _get_state(self) -> State:
        # A GPU belongs to its process: the receiver uses its own.
        device = None if self.on_gpu else self.device
        return {
            "backend": self.backend,
            "device": device,
            "limits": self.limits,
            "legacy_feature_checks": self.legacy_feature_checks,
        }

    def _set_state(self, state: State) -> None:
        ctx = Context.named(state["backend"], state["device"], **state["limits"])
        vars(self).update(vars(ctx), legacy_feature_checks=state["legacy_feature_checks"])

    @property
    def limits(self) -> dict[str, Any]:
        """The options that make a context like this one, on any machine."""
        return {
            "memory_mb": self.memory / MB if "memory_mb" in self.chosen else None,
            "threads": self.threads if "threads" in self.chosen else None,
            "engine": self.engine,
        }

    @property
    def backend(self) -> str:
        """The array library's name."""
        return backend_name(self.xp)

    @property
    def on_gpu(self) -> bool:
        return self.xp is not np and compat.is_cupy_namespace(self.xp)

    @property
    def tile_bytes(self) -> int:
        """Bytes for one tile of array code: on a CPU, little enough to stay in cache."""
        return self.memory if self.on_gpu else min(self.memory, _CACHE_BYTES)

    def divided(self, parts: float) -> Self:
        """This context with `1 / parts` of its memory."""
        return self._copy_with_limits(int(self.memory / parts), self.threads)

    def per_thread(self) -> Self:
        """What each of this context's threads may use."""
        return self._copy_with_limits(self.memory // self.threads, threads=1)

    def _copy_with_limits(self, memory: int, threads: int) -> Self:
        """`dataclasses.replace` takes ten times as long, which a small call would feel."""
        ctx = object.__new__(type(self))
        vars(ctx).update(vars(self), memory=memory, threads=threads)
        return ctx

    def on_host(self) -> "Context":
        """Portable NumPy code within this context's memory and threads."""
        return Context(np, "cpu", self.memory, self.threads, "portable")

    def active(self) -> AbstractContextManager[Any]:
        """Make the device current, as CuPy needs."""
        # A CuPy Device keeps a stack of its own, so threads must not share one.
        return type(self.device)(self.device.id) if self.on_gpu else nullcontext()

    def run[T](self, work: Callable[[Self], T]) -> T:
        """`work(ctx)` on this device. If a GPU runs out of memory, it starts again with half."""
        ctx = self
        while True:
            try:
                with ctx.active():
                    return work(ctx)
            except MemoryError as error:
                if not ctx.on_gpu or isinstance(error, TooLargeError) or ctx.memory < MB // 8:
                    raise
            ctx = ctx.divided(2)

    def asarray(self, x: object, dtype: Any = None) -> Array:
        """`x` on this device, copied only if it is elsewhere or has another type."""
        if isinstance(x, SparseArray):
            if self.xp is not np:
                raise TypeError(
                    f"Sparse rows run on NumPy alone, not on {self.backend}; keep the other inputs "
                    "on the host too, or make the rows dense with .toarray()."
                )
            return x
        if is_device_array(x) and namespace(x := admitted(x)) is not self.xp:
            x = to_host(x)
        return self.xp.asarray(x, dtype=dtype, device=self.device)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return self.xp.zeros(shape, dtype=dtype or self.xp.float64, device=self.device)

    def empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return self.xp.empty(shape, dtype=dtype or self.xp.float64, device=self.device)

    def arange(self, *bounds: int, dtype: Any = None) -> Array:
        return self.xp.arange(*bounds, dtype=dtype or self.xp.int64, device=self.device)

    def require_room(self, size: int, what: str, remedy: str) -> None:
        """Refuse at once an output of `size` bytes that this machine cannot hold."""
        if size <= 256 * MB:
            return
        room = _free_on_gpu(self.device) if self.on_gpu else free_memory()
        if size > room:
            raise TooLargeError(
                f"{what} would need {size / 1e9:,.1f} GB, and {room / 1e9:,.1f} GB of memory is "
                f"free; {remedy}."
            )


def backend_name(backend: str | Namespace) -> str:
    """That of a back end given by name, which is checked, or as a namespace."""
    if isinstance(backend, str):
        return one_of("backend", backend.lower(), _BACKENDS)
    return backend.__name__.removeprefix("array_api_compat.")


def _checked_gpu(device: Any) -> Any:
    """CuPy's device for a number or a device; by default the current one."""
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
        number = cupy.cuda.Device().id if device is None else getattr(device, "id", device)
        if whole_number("device", number, 0) >= count:
            raise ValueError(f"device={number} does not exist; the GPUs are 0 to {count - 1}.")
        return _tried(int(number))
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"backend='cupy' needs an NVIDIA GPU, its driver, CuPy and CUDA's libraries ({error}). "
            'On a machine with a GPU, run pip install ".[cuda13]" (or ".[cuda12]") in the knn_xp '
            "folder; elsewhere use backend='numpy'."
        ) from None


@functools.cache
def _tried(number: int) -> Any:
    """CuPy imports with only a driver, so a small product shows whether the rest is there."""
    import cupy

    with cupy.cuda.Device(number):
        cupy.ones((2, 2)) @ cupy.ones((2, 2))
    return cupy.cuda.Device(number)


def _free_on_gpu(device: Any) -> int:
    """What the card has free or CuPy's pool holds in reserve, within the pool's limit."""
    import cupy

    with cupy.cuda.Device(device.id) as current:
        pool = cupy.get_default_memory_pool()
        allowed = (pool.get_limit() or math.inf) - pool.used_bytes()
        return int(max(0, min(current.mem_info[0] + pool.free_bytes(), allowed)))
