"""When a CPU kernel is loaded, and which process compiles it. Portable code runs in the meantime.

A stored kernel is loaded once the time lost without it reaches the cost of loading. At that point
a missing kernel is compiled by a child process. If runs keep exiting before their child finishes,
one of them waits for it at exit, up to a timeout.
"""

import atexit
import os
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, suppress

from knn_xp.backend.child import Child
from knn_xp.backend.progress import is_watched
from knn_xp.backend.threads import at_fork, in_background
from knn_xp.kernels import cache
from knn_xp.kernels.errors import KernelWarning
from knn_xp.kernels.registry import CPU_KERNELS

# The costs of loading, as `python -m bench.costs kernels` prints them. The first imports Numba.
FIRST_LOAD_SECONDS = 0.25
NEXT_LOAD_SECONDS = 0.02
# While another thread loads a kernel, a call waits this long, or as long as the kernel would save
# it. Loading releases the GIL thousands of times, so beside a loop of calls that never waited it
# would take many times as long.
_YIELD_SECONDS = 0.01
# A wait for another process allows for its start-up, and for a machine that is this many times
# slower than the registry's `compile_seconds`.
_TIMEOUT_BASE_SECONDS = 15
_TIMEOUT_FACTOR = 3

_loaded: set[str] = set()
_unusable: set[str] = set()
_awaiting_compilation: set[str] = set()  # Kernels that were worth loading, but were not stored.
_lost_seconds: defaultdict[str, float] = defaultdict(float)
_load_lock = threading.Lock()
_child = Child("knn_xp.kernels.cpu.compilation")


def warm_up() -> bool:
    """Compile, cache and load every CPU kernel now, so that later calls use them at once.

    Call it when building a container image or starting a service. With an empty cache it takes
    minutes. Processes that call it at the same time divide the compilation among them.

    Returns
    -------
    is_ready : bool
        Whether all kernels were loaded.

    Examples
    --------
    >>> warm_up()  # doctest: +SKIP
    True
    """
    locked_elsewhere = []
    for name in CPU_KERNELS:
        if not _load_with_file_lock(name, timeout=0):
            locked_elsewhere.append(name)
    for name in locked_elsewhere:
        if not _load_with_file_lock(name, timeout=_compute_timeout([name])):
            load_kernels([name])  # The holder of the lock may be suspended, or starved of CPU time.
    return _loaded.issuperset(CPU_KERNELS)


def request_cpu_kernels(
    names: Collection[str], seconds_saved: float, future_seconds_saved: float
) -> bool:
    """Return True if every kernel in `names` is loaded, for `engine="auto"`.

    Otherwise add `seconds_saved` to the time lost without them. Once that and
    `future_seconds_saved` reach the cost of loading, start to load or compile them.
    """
    missing = [name for name in names if name not in _loaded]
    if not missing:
        return True
    if _unusable.intersection(missing):
        return False

    add_lost_seconds(missing, seconds_saved)
    lost_seconds = future_seconds_saved + sum(_lost_seconds[name] for name in missing)
    load_seconds = NEXT_LOAD_SECONDS if _loaded else FIRST_LOAD_SECONDS
    if lost_seconds < load_seconds and not _can_share_first_load(missing, lost_seconds):
        return False

    job_seconds = seconds_saved + future_seconds_saved
    unstored = [name for name in missing if not cache.is_stored(name)]
    if not unstored:
        return _request_stored_kernels(missing, job_seconds=job_seconds, load_seconds=load_seconds)

    _awaiting_compilation.update(unstored)
    is_worth_compiling = lost_seconds >= _sum_compile_seconds(unstored)
    if _start_child(unstored, urgent=is_worth_compiling):
        return False
    # No child can compile them, so only a long job compiles them in this process.
    if is_worth_compiling and job_seconds >= FIRST_LOAD_SECONDS:
        return load_kernels(missing)
    return False


def add_lost_seconds(names: Collection[str], seconds: float) -> None:
    """Divide `seconds` among the kernels `names`, as time lost without them."""
    for name in names:
        _lost_seconds[name] += seconds / len(names)


def get_lost_seconds() -> float:
    """Return the time that this process has lost, in total, without kernels that it requested."""
    return sum(_lost_seconds.values())


def load_kernels(names: Collection[str], *, may_compile: bool = True) -> bool:
    """Load the kernels in `names` in this thread. Return True if they are all loaded."""
    for name in names:
        if name in _loaded:
            continue
        with _load_lock:
            if name not in _loaded and name not in _unusable:
                _load_kernel(name, may_compile=may_compile)
    return _loaded.issuperset(names)


def _can_share_first_load(names: list[str], lost_seconds: float) -> bool:
    """Whether all stored kernels together, `names` included, have lost the cost of the first load.

    That cost is mostly Numba's import, which is paid once for all of them.
    """
    if lost_seconds < NEXT_LOAD_SECONDS:
        return False
    losses = _lost_seconds.copy()  # Other threads may add to it.
    if sum(losses.values()) < FIRST_LOAD_SECONDS or not all(map(cache.is_stored, names)):
        return False
    stored_losses = (seconds for name, seconds in losses.items() if cache.is_stored(name))
    return sum(stored_losses) >= FIRST_LOAD_SECONDS


def _request_stored_kernels(names: list[str], *, job_seconds: float, load_seconds: float) -> bool:
    """Load stored kernels, in this thread only if they save this job at least `load_seconds`."""
    if job_seconds < load_seconds:
        in_background(lambda: load_kernels(names, may_compile=False))
        if _load_lock.acquire(timeout=max(_YIELD_SECONDS, job_seconds)):
            _load_lock.release()
        return False
    if load_kernels(names, may_compile=False):
        return True
    if all(map(cache.is_stored, names)):
        return False
    # A damaged file has removed a kernel's marker, so request it again as a missing kernel.
    return request_cpu_kernels(names, 0, job_seconds)


def _load_with_file_lock(name: str, *, timeout: float) -> bool:
    """Load or compile a kernel. Return False if another process holds its lock past `timeout`."""
    with ExitStack() as stack:
        if name not in _loaded and not cache.is_stored(name):
            import filelock

            try:
                stack.enter_context(filelock.FileLock(cache.get_lock_path(name), timeout=timeout))
            except filelock.Timeout:
                return False
            except (OSError, NotImplementedError):
                pass  # The directory is read-only or has no locks, so each process compiles.
        load_kernels([name])
    return True


def _load_kernel(name: str, *, may_compile: bool) -> None:
    """Add `name` to `_loaded` or `_unusable`, or to neither if it would have to be compiled."""
    if may_compile and not cache.is_stored(name) and is_watched():
        print(f"knn_xp: compiling the {name} kernel for this machine...", file=sys.stderr)
    try:
        from knn_xp.kernels.cpu import compilation

        if compilation.run_warm_up(name, may_compile=may_compile):
            _loaded.add(name)
    except Exception as error:
        _unusable.add(name)
        if may_compile and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0":
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            message = f"The {name} kernel failed ({cause}), so slower portable code is used."
            warnings.warn(message, KernelWarning, stacklevel=2)


def _sum_compile_seconds(names: list[str]) -> float:
    return sum(CPU_KERNELS[name].compile_seconds for name in names)


def _compute_timeout(names: list[str]) -> float:
    """Return how long to wait for another process to compile the kernels in `names`."""
    return _TIMEOUT_BASE_SECONDS + _TIMEOUT_FACTOR * _sum_compile_seconds(names)


def _start_child(names: list[str], *, urgent: bool) -> bool:
    """Return True if a child process is running, and can store what it compiles."""
    directory = cache.get_directory()
    if not os.access(directory, os.W_OK):
        return False
    return _child.start(names, {"NUMBA_CACHE_DIR": str(directory.parent)}, urgent=urgent)


@atexit.register
def _handle_exit() -> None:
    """Record the time lost. If earlier runs lost more than compiling costs, wait for the child."""
    pending = _awaiting_compilation - _loaded - _unusable
    names = sorted(name for name in pending if not cache.is_stored(name))
    is_worth_waiting = _record_lost_seconds(names) > _sum_compile_seconds(names)
    has_uncaught_exception = hasattr(sys, "last_exc")
    with suppress(KeyboardInterrupt, OSError, ValueError):  # The streams may be closed.
        if is_worth_waiting and not has_uncaught_exception and _start_child(names, urgent=True):
            _wait_for_child(names)
    _child.stop()


def _record_lost_seconds(names: list[str]) -> float:
    """Add this run's lost seconds to each `.lost` file. Return the total of the earlier runs."""
    earlier_total = 0.0
    for name in names:
        earlier_seconds = float(cache.read_file(f"{name}.lost") or 0)
        cache.write_file(f"{name}.lost", str(earlier_seconds + _lost_seconds[name]).encode())
        earlier_total += earlier_seconds
    return earlier_total


def _wait_for_child(names: list[str]) -> None:
    for name in names:  # If compiling fails, later runs must not all wait too.
        cache.remove_file(f"{name}.lost")
    print(end="", flush=True)
    seconds = _sum_compile_seconds(names)
    print(
        f"knn_xp: compiling kernels, once, to speed up later runs (about {seconds:.0f} s)...",
        file=sys.stderr,
    )
    timeout = _compute_timeout(names)
    if not _child.wait(timeout=timeout):
        print(
            f"knn_xp: compiling timed out after {timeout:.0f} s. Results are not affected; "
            "run knn-xp warm-up to finish it.",
            file=sys.stderr,
        )


def _reset_after_fork() -> None:
    global _load_lock
    if _load_lock.locked():  # Numba is half imported, or its compiler lock will never be released.
        _unusable.update(CPU_KERNELS)
    _load_lock = threading.Lock()
    _awaiting_compilation.clear()


at_fork(_reset_after_fork)
