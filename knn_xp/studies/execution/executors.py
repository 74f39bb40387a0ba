"""Running a task on a Dask cluster or a `concurrent.futures` executor, which schedules it."""

__lazy_modules__ = ["cloudpickle"]

import ctypes
import math
import os
import platform
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import cloudpickle

from knn_xp.backend import Context
from knn_xp.backend.context import MB
from knn_xp.backend.machine import available_threads
from knn_xp.backend.progress import Tick
from knn_xp.backend.threads import ProcessSetting, serial_blas
from knn_xp.studies.execution.chunk_sizer import ChunkSizer
from knn_xp.studies.execution.task import Task

_PENDING_CHUNKS_PER_WORKER = 2
# A cluster may grow or shrink, so its workers are counted again at this interval.
_WORKER_POLL_SECONDS = 5
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

# The latest task that this worker process received, by its token.
_task_cache: dict[str, Task[Any]] = {}


class _PendingChunk(NamedTuple):
    span: range
    future: Any


class _ChunkOutput(NamedTuple):
    """What a worker returns for one chunk."""

    sums: Any
    seconds: float
    kernels_used: set[str]
    plans_used: set[tuple[int, str]]


class RemoteDispatcher:
    """Submits the chunks of one task, a bounded number at a time, and yields the sums in order."""

    def __init__(
        self,
        executor: Any,
        task: Task[Any],
        sizer: ChunkSizer,
        ctx: Context,
        worker_options: dict[str, Any],
    ) -> None:
        """`ctx` is the client's, and records the kernels and plans that the workers run.

        `worker_options` are the arguments of `Context.named` in a worker.
        """
        self._executor = executor
        self._task = task
        self._sizer = sizer
        self._ctx = ctx
        self._worker_options = worker_options
        self._remaining_per_worker = 0
        self._token = uuid.uuid4().hex
        self._payload = cloudpickle.dumps(task)
        self._is_dask = hasattr(executor, "scheduler_info")
        if self._is_dask:
            # A submitted value, unlike a scattered one, is rebuilt if the workers that hold it die.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self._payload = executor.submit(bytes, self._payload, key=f"study-{self._token}")

    def iterate_sums(self, span: range, tick: Tick) -> Generator[Any]:
        """Yield the sums of consecutive chunks that cover `span`."""
        remaining = span
        pending: deque[_PendingChunk] = deque()
        last_poll_time = -math.inf
        try:
            while remaining or pending:
                if time.monotonic() > last_poll_time + _WORKER_POLL_SECONDS:
                    worker_count = self._count_workers()
                    last_poll_time = time.monotonic()
                while remaining and len(pending) < _PENDING_CHUNKS_PER_WORKER * worker_count:
                    proposed = self._sizer.choose_chunk(remaining, worker_count)
                    chunk = self._task.adjust_chunk(proposed, remaining, self._ctx, is_remote=True)
                    remaining = remaining[len(chunk) :]
                    self._remaining_per_worker = len(remaining) // worker_count
                    pending.append(self._submit_chunk(chunk, sends_task=self._is_dask))

                output = pending[0].future.result()
                if output is None:
                    self._resubmit_with_task(pending)
                    continue
                chunk = pending.popleft().span
                self._sizer.record_duration(chunk, output.seconds, worker_count)
                self._ctx.kernels_used.update(output.kernels_used)
                self._ctx.plans_used.update(output.plans_used)
                tick(len(chunk))
                yield output.sums
        finally:
            for _, future in pending:
                future.cancel()

    def _resubmit_with_task(self, pending: deque[_PendingChunk]) -> None:
        """Plain executors cannot store data, so the task goes only to workers that lack it."""
        for index, (chunk, future) in enumerate(list(pending)):
            if future.done() and not future.exception() and future.result() is None:
                pending[index] = self._submit_chunk(chunk, sends_task=True)

    def _submit_chunk(self, chunk: range, *, sends_task: bool) -> _PendingChunk:
        payload = self._payload if sends_task else None
        arguments = (self._token, payload, chunk, self._remaining_per_worker, self._worker_options)
        options = {"key": f"{self._task.unit}-{self._token}-{chunk.start}"} if self._is_dask else {}
        return _PendingChunk(chunk, self._executor.submit(_run_chunk, *arguments, **options))

    def _count_workers(self) -> int:
        if self._is_dask:
            return max(1, sum(self._executor.nthreads().values()))
        return getattr(self._executor, "_max_workers", None) or available_threads()


def _run_chunk(
    token: str, payload: bytes | None, chunk: range, future_count: int, options: dict[str, Any]
) -> _ChunkOutput | None:
    """Run in a worker. Return None if the task is neither cached nor in `payload`."""
    task = _task_cache.get(token)
    if task is None:
        if payload is None:
            return None
        task = cloudpickle.loads(payload)
        _task_cache.clear()
        _task_cache[token] = task
    ctx = task.select_engine(len(chunk), future_count, Context.named(**options))
    start = time.perf_counter()
    with serial_blas(), _retain_freed_memory():
        sums = task.compute_sums(chunk, ctx, lambda count: None)
    return _ChunkOutput(sums, time.perf_counter() - start, ctx.kernels_used, ctx.plans_used)


def _raise_malloc_thresholds() -> Callable[[], None]:
    """Dask has glibc return every freed array to the system, which slows a study up to 5 times.

    Set the thresholds that glibc reaches by default, and return a function that restores Dask's.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    mmap = os.environ.get("MALLOC_MMAP_THRESHOLD_", str(MB // 8))
    if not (trim.isdigit() and mmap.isdigit() and platform.libc_ver()[0] == "glibc"):
        return lambda: None
    _set_malloc_thresholds(64 * MB, 32 * MB)
    return lambda: _set_malloc_thresholds(int(trim), int(mmap))


def _set_malloc_thresholds(trim_bytes: int, mmap_bytes: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, trim_bytes)
    mallopt(_M_MMAP_THRESHOLD, mmap_bytes)


_retain_freed_memory = ProcessSetting(_raise_malloc_thresholds).held
