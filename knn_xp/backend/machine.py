"""The cores and memory that this process may use, within a container's limits."""

__lazy_modules__ = ["psutil"]

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The names of a cgroup's limit, its use, and the part of that use which is file cache that the
# system can take back: in version 2, then in version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_threads() -> int:
    """The cores that this process may run on, capped by its CPU quota and `OMP_NUM_THREADS`.

    joblib and Dask set that variable in their workers, to prevent oversubscription.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cap = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, math.ceil(min(cores, _cpu_quota(), int(cap) if cap.isdigit() else cores)))


def free_memory() -> int:
    """Bytes that can be allocated now."""
    rooms = [limit - used for limit, used in _memory_limits()]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


@functools.cache
def memory_limit() -> float:
    """The most bytes that a container allows this process, or infinity."""
    return min((limit for limit, _ in _memory_limits()), default=math.inf)


@functools.cache
def _cpu_quota() -> float:
    quotas = []
    for group in _groups("cpu"):
        words = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no limit
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=math.inf)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit that binds this process, and how many bytes count against it."""
    for group in _groups("memory"):
        for limit, use, cache in _MEMORY_FILES:
            words = _words(group, limit, use)
            if len(words) == 2 and words[0].isdigit():
                stats = _words(group, "memory.stat")
                reclaimable = int(stats[stats.index(cache) + 1]) if cache in stats else 0
                yield int(words[0]), int(words[1]) - reclaimable


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all apply."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = _CGROUPS / controllers, Path(name.lstrip("/"))
            yield from (root / part for part in (own, *own.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(folder / name).split()]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
