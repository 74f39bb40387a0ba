"""Summing replicates whose batches each have points of their own, beside the shared ones.

A finished batch is reduced at once to its estimate of each term. The batches are independent, in
training sets and points alike, so the variance between them gives the whole standard error.

A study's first schedule has short batches, for means. For a loss with a main prediction, a second
has long ones. Along the axis of points come the shared points, unless a block omits them; then the
short batch's; then the long's. If every model is averaged through moments and the noise is
constant, the batches have no points.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.studies.moments.averaging import (
    MomentSums,
    add_sums,
    format_coordinates_key,
    format_products_key,
)
from knn_xp.studies.moments.coordinates import CoordinateSums
from knn_xp.studies.monte_carlo.batch_points import BatchPoints
from knn_xp.studies.monte_carlo.batch_terms import (
    reduce_fragments,
    reduce_predictions,
    reduce_sums,
)
from knn_xp.studies.monte_carlo.groups import GroupSums
from knn_xp.studies.monte_carlo.partial_sums import SLOT_COUNT, BatchSums, PartialSums
from knn_xp.studies.monte_carlo.shared_spans import list_gaps
from knn_xp.studies.monte_carlo.study import PILOT_SPAN, Measurement, Study

_BLOCKS_PER_WORKER = 4
_MAX_CALLS_PER_BLOCK = 16
# Batches of several sizes share a block if it has at most this many rows, or this many cells.
_MAX_MIXED_ROWS = 64
_MAX_MIXED_CELLS = 2**17
_MAX_MIXED_CELLS_ON_GPU = 2**20
# Omitting the shared points from some replicates takes two more blocks for each worker. Kernels do
# about this much portable work in the time of their fixed costs.
_MIN_OMITTED_SECONDS = 0.03
_MIN_OMITTED_SECONDS_ON_GPU = 10
_MAX_INT8_CLASSES = np.iinfo(np.int8).max + 1
# The sums of a batch, its terms, and the copies of them that are held until the chunk ends.
_COPIES_OF_SUMS = 8
_COPIES_OF_PREDICTIONS = 4


class _BlockSums(NamedTuple):
    """The sums of consecutive short batches."""

    shared_sums: list[tuple[range, Array]]
    """Spans of replicates, each with its `(batches, channels, m, settings)` at shared points."""
    batch_sums: list[BatchSums]
    """One for each schedule."""
    coordinate_sums: list[tuple[int, CoordinateSums]]
    """Each with the index of its first batch, and with one row for each batch."""


class RenewalSums(GroupSums):
    """The running sums of a study that renews its points.

    Each row of a block is a short batch, or part of one. Long batches span several rows.
    """

    def __init__(self, study: Study, span: range, worker_count: int, ctx: Context) -> None:
        super().__init__(study, span, worker_count, ctx)
        self._batch_sums = tuple(BatchSums() for _ in study.schedules)
        self._short_batches = study.schedules[0]
        self._coordinate_sums: dict[str, Array] = {}
        self._moment_sums: MomentSums = {}
        self._pilot_sums: np.ndarray | None = None
        self._needs_predictions = study.keep_predictions or len(study.schedules) > 1
        # The models have half of the memory, and the block's sums and predictions the rest.
        self._model_ctx = ctx.divided(2)
        self._replicates_per_call = study.choose_block_size(self._model_ctx)
        self._max_batch_count = max(1, self._model_ctx.memory // (2 * study.point_bytes_per_batch))

    def iterate_chunks(self) -> Iterator[range]:
        for remaining in self._split_at_shared_spans():
            study = self.study.select_points(remaining)
            while remaining:
                block_count = _BLOCKS_PER_WORKER * self.worker_count
                chunk = remaining[: block_count * self._choose_block_size(study, remaining)]
                if chunk != remaining:  # A batch that is split would have its points drawn twice.
                    boundary = self._short_batches.get_batch_span(chunk.stop).start
                    if boundary > chunk.start:
                        chunk = range(chunk.start, boundary)
                yield chunk
                remaining = remaining[len(chunk) :]

    def add_chunk(self, chunk: range) -> None:
        blocks = self._split_chunk(chunk)
        for block in run_parallel(self._sum_block, blocks, self.worker_count):
            for span, shared_sums in block.shared_sums:
                self._add_shared_sums(span, shared_sums)
            self._batch_sums = tuple(map(BatchSums.merge, self._batch_sums, block.batch_sums))
            for first_batch, sums in block.coordinate_sums:
                self._add_coordinates(first_batch, sums)
        ctx = replace(self.ctx, threads=self.worker_count)
        self._batch_sums = reduce_fragments(self.study, self._batch_sums, ctx)
        if self.study.averaging:
            moment_sums = self.study.averaging.sum_moments(chunk, ctx)
            self._moment_sums = add_sums(self._moment_sums, moment_sums)

    def is_finite(self) -> bool:
        arrays = [array for sums in self._batch_sums for array in sums.list_arrays()]
        total = sum(map(np.sum, [*arrays, *self._moment_sums.values()]))
        total += sum(float(self.ctx.xp.sum(sums)) for sums in self._coordinate_sums.values())
        return super().is_finite() and math.isfinite(total)

    def get_partial_sums(self) -> PartialSums:
        moments = {key: to_host(sums) for key, sums in self._coordinate_sums.items()}
        moments |= self._moment_sums
        return replace(
            super().get_partial_sums(),
            batch_sums=self._batch_sums,
            moments=moments,
            pilot_sums=self._pilot_sums,
        )

    def _add_shared_sums(self, span: range, sums: Array) -> None:
        _add_cyclically(self.sums, self._short_batches.get_batch_index(span.start), sums, self.ctx)
        if span[: len(PILOT_SPAN)] == PILOT_SPAN:
            self._pilot_sums = to_host(sums[0, ...]).copy()

    def _add_coordinates(self, first_batch: int, sums: CoordinateSums) -> None:
        totals = self._coordinate_sums
        key = format_coordinates_key(sums.model_index)
        if key not in totals:
            totals[key] = self.ctx.zeros((SLOT_COUNT, *sums.by_row.shape[1:]))
        _add_cyclically(totals[key], first_batch, sums.by_row, self.ctx)
        if sums.products is not None:
            totals |= add_sums(totals, {format_products_key(sums.model_index): sums.products})

    def _split_at_shared_spans(self) -> list[range]:
        """Split `span` around each gap between shared spans that is worth blocks of its own.

        A block that covers a shorter gap measures it at the shared points, and discards the sums.
        """
        study = self.study
        gaps = list_gaps(self.span, study.list_shared_spans(self.span))
        seconds = study.shape[0] * sum(cost.seconds_per_query for cost in study.estimate_costs())
        min_seconds = _MIN_OMITTED_SECONDS_ON_GPU if self.ctx.on_gpu else _MIN_OMITTED_SECONDS
        bounds = {self.span.start, self.span.stop}
        for gap in gaps:
            if len(gap) * seconds >= min_seconds * self.worker_count:
                bounds |= {gap.start, gap.stop}
        return [range(start, stop) for start, stop in pairwise(sorted(bounds))]

    def _split_chunk(self, chunk: range) -> list[np.ndarray]:
        """A short chunk is mostly fixed costs, so there batches of all sizes share a block."""
        study = self.study.select_points(chunk)
        batches = self._short_batches
        size_per_worker = -(-len(chunk) // self.worker_count)
        row_size = batches.find_common_row_size(chunk)
        max_cell_count = _MAX_MIXED_CELLS_ON_GPU if self.ctx.on_gpu else _MAX_MIXED_CELLS
        cells_per_row = max(1, study.points_per_replicate) * study.shape[1]
        max_row_count = max(_MAX_MIXED_ROWS, max_cell_count // cells_per_row)
        max_mixed_size = min(
            row_size * min(max_row_count, self._max_batch_count),
            self._get_max_block_size(study, row_size),
        )
        if 2 <= row_size <= size_per_worker <= max_mixed_size:
            return batches.split_into_rows(chunk, row_size, self.worker_count)
        block_size = min(self._choose_block_size(study, chunk), size_per_worker)
        return list(batches.iterate_blocks(chunk, block_size, self.worker_count))

    def _choose_block_size(self, study: Study, span: range) -> int:
        batches = self._short_batches
        # The shortest batches are few, so a block of them may take some more memory.
        late_replicate = span[min(len(span) - 1, batches.stages[-1].first_replicate)]
        block_size = self._get_max_block_size(study, len(batches.get_batch_span(late_replicate)))
        return min(block_size, self._max_batch_count * len(batches.get_batch_span(span.start)))

    def _get_max_block_size(self, study: Study, row_size: int) -> int:
        """Return how many replicates fit in a block with `row_size` of them in each row.

        A block may span several calls of the models, to amortise the cost of its points.
        """
        if self._replicates_per_call < row_size:
            return self._replicates_per_call
        values_per_cell = _COPIES_OF_SUMS * study.decomposition.channels / row_size
        if self._needs_predictions:
            values_per_cell += _COPIES_OF_PREDICTIONS
        replicate_bytes = int(8 * values_per_cell * study.points_per_replicate * study.shape[1])
        available_bytes = min(self._model_ctx.memory, 4 * self._model_ctx.tile_bytes)
        if study.averaging:
            replicate_bytes += study.averaging.estimate_held_bytes(
                row_size, self._replicates_per_call
            )
        max_size = _MAX_CALLS_PER_BLOCK * self._replicates_per_call
        return max(1, min(available_bytes // max(1, replicate_bytes), max_size))

    def _sum_block(self, replicates: np.ndarray) -> _BlockSums:
        ctx = self._model_ctx
        batches = self._short_batches
        span = _get_span(replicates)
        study = self.study.select_points(span)
        m, setting_count = study.shape
        batch_points = [
            study.draw_batch_points(schedule, span, ctx)
            for schedule in study.schedules
            if schedule.points > 0
        ]
        sums, predictions, coordinate_sums = self._measure_rows(study, replicates, batch_points)
        self._store_predictions(replicates, predictions[:, :, :m, :], slice(None), slice(None))
        sums = self._sum_rows_by_batch(sums, span)

        shared_sums = []
        first_batch = batches.get_batch_index(span.start)
        for shared_span in study.list_shared_spans(span):
            first_row = batches.get_batch_index(shared_span.start) - first_batch
            last_row = batches.get_batch_index(shared_span[-1]) - first_batch
            shared_sums.append((shared_span, sums[first_row : last_row + 1, :, :m, :]))

        batch_sums = [BatchSums()]
        if batch_points:
            batch_sums = [reduce_sums(study, batch_points[0], span, sums[:, :, m:, :], ctx)]
        for long_points in batch_points[1:]:
            values = predictions[:, :, m + batches.points :, :]
            values = ctx.xp.reshape(values, (len(span), -1, setting_count))
            batch_sums.append(reduce_predictions(study, long_points, span, values, ctx))
        return _BlockSums(shared_sums, batch_sums, coordinate_sums)

    def _measure_rows(
        self, study: Study, replicates: np.ndarray, batch_points: list[BatchPoints]
    ) -> tuple[Array, Array, list[tuple[int, CoordinateSums]]]:
        """Run the models of `study` on `replicates` `(rows, count)`, and store their records.

        Return the sums `(rows, channels, shared and short points, settings)`; the predictions
        `(rows, count, all points, settings)`, whose `count` is 0 if they are not needed; and
        `_BlockSums.coordinate_sums`.
        """
        ctx = self._model_ctx
        xp = ctx.xp
        row_count, row_size = replicates.shape
        channel_count, m, setting_count = study.sums_shape
        summed_count = m + self._short_batches.points
        fits_int8 = study.loss.classifies and channel_count <= _MAX_INT8_CLASSES
        dtype = xp.int8 if fits_int8 else xp.float64
        kept_count = row_size if self._needs_predictions else 0
        shape = (row_count, kept_count, study.points_per_replicate, setting_count)
        predictions = ctx.empty(shape, dtype)

        call_sums = []
        coordinate_sums = []
        row_points = [points.select_replicates(replicates[:, 0], ctx) for points in batch_points]
        for rows in tiles(row_count, self._replicates_per_call // row_size):
            rows_study = study.append_batch_points(row_points, rows, ctx)
            sums_shape = (rows.stop - rows.start, channel_count, summed_count, setting_count)
            sums = None
            for part in rows_study.measure_block(replicates[rows], ctx):
                sums = _store_sums(sums, sums_shape, part, ctx)
                self._store_records(replicates[rows], part)
                if part.coordinates is not None:
                    span = _get_span(replicates[rows])
                    by_batch = self._sum_rows_by_batch(part.coordinates.by_row, span)
                    first_batch = self._short_batches.get_batch_index(span.start)
                    coordinates = part.coordinates._replace(by_row=by_batch)
                    coordinate_sums.append((first_batch, coordinates))
                if self._needs_predictions and part.predictions is not None:
                    converted = xp.astype(part.predictions, dtype, copy=False)
                    predictions[rows, :, part.points, part.settings] = converted
            call_sums.append(ctx.zeros(sums_shape) if sums is None else sums)
        sums = xp.concat(call_sums) if len(call_sums) > 1 else call_sums[0]
        return sums, predictions, coordinate_sums

    def _sum_rows_by_batch(self, values: Array, span: range) -> Array:
        """Sum the rows of `values`, which divide `span` equally, to one for each short batch."""
        xp = self.ctx.xp
        row_size = len(span) // values.shape[0]
        runs = list(self._short_batches.iterate_runs(span))
        if all(size == row_size for _, size in runs):
            return values
        parts = []
        for run, size in runs:
            rows = slice((run.start - span.start) // row_size, (run.stop - span.start) // row_size)
            part = values[rows, ...]
            if size > row_size:
                shape = (len(run) // size, size // row_size, *values.shape[1:])
                part = xp.sum(xp.reshape(part, shape), axis=1)
            parts.append(part)
        return xp.concat(parts) if len(parts) > 1 else parts[0]


def _store_sums(sums: Array, shape: tuple[int, ...], part: Measurement, ctx: Context) -> Array:
    """Return `sums` with those of `part` stored. They have `shape`, or are None so far."""
    if part.sums is None:
        return sums
    if part.sums.shape == shape:
        return part.sums
    if sums is None:
        sums = ctx.zeros(shape)
    points = slice(part.points.start, min(part.points.stop, shape[2]))
    sums[:, : part.sums.shape[1], points, part.settings] = part.sums
    return sums


def _get_span(replicates: np.ndarray) -> range:
    return range(int(replicates[0, 0]), int(replicates[-1, -1]) + 1)


def _add_cyclically(totals: Array, first_index: int, values: Array, ctx: Context) -> None:
    """Add `values[i]` to `totals[(first_index + i) % len(totals)]`."""
    xp = ctx.xp
    period = totals.shape[0]
    count = values.shape[0]
    start = first_index % period
    head_count = min(count, period - start)
    cycle_count, tail_count = divmod(count - head_count, period)
    tail_start = count - tail_count
    totals[start : start + head_count, ...] += values[:head_count, ...]
    if cycle_count > 0:
        cycles = xp.reshape(values[head_count:tail_start, ...], (-1, *totals.shape))
        totals += xp.sum(cycles, axis=0)
    if tail_count > 0:
        totals[:tail_count, ...] += values[tail_start:, ...]
