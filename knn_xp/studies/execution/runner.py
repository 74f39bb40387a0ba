"""Running a task to its end: on which backend and executor, and with which checkpoints."""

import os
import time
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from knn_xp.backend import Context, Namespace
from knn_xp.backend.context import backend_name
from knn_xp.backend.progress import Tick, progress_bar
from knn_xp.backend.scalars import real_number
from knn_xp.results import Result
from knn_xp.results.settings import get_engine_name
from knn_xp.studies.execution.checkpoint_writer import CheckpointWriter
from knn_xp.studies.execution.checkpoints import lock_checkpoint
from knn_xp.studies.execution.chunk_sizer import ChunkSizer
from knn_xp.studies.execution.executors import RemoteDispatcher
from knn_xp.studies.execution.task import Task

_MAX_CHUNK_SECONDS = 0.5


@dataclass
class Runner:
    """The options that every kind of study shares. None changes the sums of a unit of work."""

    backend: str | Namespace
    device: Any
    memory_mb: float | None
    threads: int | None
    engine: str
    executor: Any
    checkpoint: str | os.PathLike[str] | None
    checkpoint_seconds: float
    progress: bool | Tick | None

    def __post_init__(self) -> None:
        real_number("checkpoint_seconds", self.checkpoint_seconds)
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise TypeError(
                f"executor={self.executor!r} must be a Dask Client or a standard Executor."
            )
        # The client of a GPU cluster needs no GPU of its own.
        has_remote_gpu = self.executor is not None and backend_name(self.backend) == "cupy"
        self.ctx = Context.named(
            "numpy" if has_remote_gpu else self.backend,
            None if has_remote_gpu else self.device,
            memory_mb=self.memory_mb,
            threads=self.threads,
            engine=self.engine,
        )
        self._worker_backend = "cupy" if has_remote_gpu else self.ctx.backend

    def run_task(self, task: Task[Any]) -> Result:
        """Run `task` to its end, from its checkpoint if it has one."""
        path = None if self.checkpoint is None else Path(self.checkpoint).expanduser()
        with lock_checkpoint(path) if path else nullcontext():
            return self._run_chunks(task, path)

    def _run_chunks(self, task: Task[Any], path: Path | None) -> Result:
        ctx = self.ctx
        sums = task.start(path, ctx, is_remote=self.executor is not None)
        completed_count = len(sums.span) if sums else 0
        writer = CheckpointWriter(path, self.checkpoint_seconds) if path else None
        sizer = ChunkSizer(_choose_chunk_seconds(writer))
        dispatcher = self._create_dispatcher(task, sizer)
        saved_sums = sums
        result = None
        try:
            with progress_bar(task.size, task.unit, self.progress, completed_count) as tick:
                for stop in task.iterate_stop_counts(completed_count):
                    span = range(completed_count, stop)
                    with closing(dispatcher.iterate_sums(span, tick)) as chunks:
                        for chunk_sums in chunks:
                            sums = task.merge_sums(sums, chunk_sums, ctx)
                            if writer and writer.is_due() and len(sums.span) < task.size:
                                if writer.write(partial(self._build_result, task, sums)):
                                    saved_sums = sums
                                sizer.target_seconds = _choose_chunk_seconds(writer)
                    completed_count = stop
                    if completed_count < task.size and task.can_stop(sums, ctx):
                        break
        finally:  # after Ctrl-C or a failure too
            if writer and sums is not saved_sums:
                result = self._build_result(task, sums)
                writer.write(lambda: result)
        return result or self._build_result(task, sums)

    def _build_result(self, task: Task[Any], sums: Any) -> Result:
        engine = get_engine_name(self.ctx.kernels_used)
        return task.build_result(
            sums, {"backend": self._worker_backend, "engine": engine}, self.ctx
        )

    def _create_dispatcher(
        self, task: Task[Any], sizer: ChunkSizer
    ) -> "RemoteDispatcher | _LocalDispatcher":
        if self.executor is None or not task.is_divisible:
            is_timed = bool(self.checkpoint) and task.is_divisible
            return _LocalDispatcher(task, sizer, self.ctx, is_timed)
        worker_options = {
            "backend": self._worker_backend,
            "device": getattr(self.device, "id", self.device),  # a GPU is sent as its index
            "memory_mb": self.memory_mb,
            "threads": self.threads or 1,
            "engine": self.ctx.engine,
        }
        return RemoteDispatcher(self.executor, task, sizer, self.ctx, worker_options)


@dataclass
class _LocalDispatcher:
    """Computes the chunks of one task in this process."""

    task: Task[Any]
    sizer: ChunkSizer
    ctx: Context
    is_timed: bool
    """Whether the `sizer` limits the duration of a chunk, which only checkpoints need."""

    def iterate_sums(self, span: range, tick: Tick) -> Generator[Any]:
        """Yield the sums of consecutive chunks that cover `span`."""
        remaining = span
        while remaining:
            proposed = self.sizer.choose_chunk(remaining) if self.is_timed else remaining
            chunk = self.task.adjust_chunk(proposed, remaining, self.ctx, is_remote=False)
            remaining = remaining[len(chunk) :]
            chunk_ctx = self.task.select_engine(len(chunk), len(remaining), self.ctx)
            start = time.perf_counter()
            sums = self.task.compute_sums(chunk, chunk_ctx, tick)
            seconds = time.perf_counter() - start
            self.sizer.record_duration(chunk, seconds)
            if chunk_ctx.engine != self.ctx.engine:
                self.task.record_portable_run(len(chunk), seconds, self.ctx)
            yield sums


def _choose_chunk_seconds(writer: CheckpointWriter | None) -> float:
    """A checkpoint holds whole chunks, so they are no longer than its interval."""
    return min(_MAX_CHUNK_SECONDS, writer.interval_seconds) if writer else _MAX_CHUNK_SECONDS
