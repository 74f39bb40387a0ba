"""Threads that end with their work, so that nothing is left to hang after a fork."""

__lazy_modules__ = ["threadpoolctl"]

import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from threadpoolctl import ThreadpoolController

_BACKGROUND = "knn_xp background"


def run_parallel[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """`[work(item) for item in items]`, on up to `threads` threads, with BLAS held to one.

    After an error or Ctrl-C no further item starts, and the earliest item's error is raised.
    """
    if min(threads, len(items)) <= 1:
        return [work(item) for item in items]
    queue = enumerate(items)
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    def drain() -> None:
        position = -1
        try:
            for position, item in queue:
                results[position] = work(item)
                if errors:
                    return
        except BaseException as error:
            errors[position if isinstance(error, Exception) else -1] = error

    def drain_in_helper() -> None:
        _limit_blas(thread_local=True)  # The limit ends with the thread.
        drain()

    # Each helper inherits the caller's context, which holds NumPy's error state.
    helpers = [
        threading.Thread(
            target=contextvars.copy_context().run, args=(drain_in_helper,), daemon=True
        )
        for _ in range(min(threads, len(items)) - 1)
    ]
    with serial_blas():
        for helper in helpers:
            helper.start()
        drain()
        if -1 not in errors:
            for helper in helpers:
                helper.join()
    if errors:
        raise errors[min(errors)]
    return results


def in_background(work: Callable[[], object]) -> None:
    """Start `work` on a thread that outlives the call, unless earlier work is still running.

    Python waits for the thread before it exits, and starts none while it is exiting.
    """
    if all(thread.name != _BACKGROUND for thread in threading.enumerate()):
        with suppress(RuntimeError):
            threading.Thread(target=work, name=_BACKGROUND, daemon=False).start()


def at_fork(reset: Callable[[], object]) -> None:
    """Run `reset` in each forked child, which inherits locks but not the threads that hold them."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)


class ProcessSetting:
    """A setting of the whole process: the first caller in changes it, and the last restores it.

    `change()` returns the function that restores it. A forked child gets the original setting.
    """

    def __init__(self, change: Callable[[], Callable[[], object]]) -> None:
        self._change, self._lock = change, threading.Lock()
        self._callers: set[object] = set()
        at_fork(self._after_fork)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                self._restore = self._change()
            self._callers.add(caller := object())
        try:
            yield
        finally:
            with self._lock:
                if self._callers == {caller}:
                    self._restore()
                self._callers.discard(caller)

    def _after_fork(self) -> None:
        if self._callers:
            self._restore()
        self._lock, self._callers = threading.Lock(), set()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread. Calls may nest, and may overlap on several threads."""
    with _process_wide_blas_limit.held():
        restore = _limit_blas(thread_local=True)
        try:
            yield
        finally:
            restore()


def _limit_blas(*, thread_local: bool) -> Callable[[], None]:
    """Limit the libraries whose thread count is `thread_local`, or else those where it is not.

    threadpoolctl's own `limit` describes every library first, which a small call would feel.
    """
    original_counts = {}
    for library in _find_blas_libraries(thread_local, "scipy.linalg" in sys.modules):
        thread_count = library.num_threads
        if thread_count != 1:
            original_counts[library] = thread_count
            _set_thread_count(library, 1)

    def restore_counts() -> None:
        for library, thread_count in original_counts.items():
            if library.num_threads == 1:  # Any other count was set by the user in the meantime.
                _set_thread_count(library, thread_count)

    return restore_counts


def _set_thread_count(library: Any, thread_count: int) -> None:
    """Set the count from any thread, and leave threadpoolctl's controlling thread as it is.

    For OpenBLAS, `set_num_threads` makes its first caller the controlling thread and ignores all
    others. That would disable the user's later limits, and a restore by an overlapping call.
    Clearing the controlling thread instead would take it from a user's `threadpool_limits` block.
    """
    setter = getattr(library, "_real_set_num_threads", library.set_num_threads)
    setter(thread_count)


@functools.cache
def _find_blas_libraries(thread_local: bool, scipy_loaded: bool) -> list[Any]:
    libraries = _scan_blas_libraries(scipy_loaded)
    return [library for library in libraries if _is_thread_local(library) == thread_local]


@functools.cache
def _scan_blas_libraries(scipy_loaded: bool) -> list[Any]:
    # Finding the libraries takes milliseconds. SciPy brings a BLAS of its own, hence the key.
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _is_thread_local(library: Any) -> bool:
    """MKL, and OpenBLAS built on OpenMP, keep a thread count for each calling thread."""
    if library.internal_api == "openblas":
        return library.threading_layer == "openmp"
    return library.internal_api == "mkl"


_process_wide_blas_limit = ProcessSetting(functools.partial(_limit_blas, thread_local=False))
