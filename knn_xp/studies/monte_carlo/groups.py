"""Summing replicates that are all measured at the same points."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.studies.monte_carlo.coefficient_accumulator import CoefficientAccumulator
from knn_xp.studies.monte_carlo.partial_sums import PartialSums, select_group_members
from knn_xp.studies.monte_carlo.study import Measurement, Study


class GroupSums:
    """The running sums of `span`, by group of replicates. `study` is a working copy."""

    def __init__(
        self,
        study: Study,
        span: range,
        worker_count: int,
        ctx: Context,
        group_count: int | None = None,
    ) -> None:
        """`group_count` may omit the last groups, if `span` has no replicate in them."""
        self.study = study
        self.span = span
        self.worker_count = worker_count
        self.ctx = ctx
        sums_shape = study.select_points(span).sums_shape
        self.sums = ctx.zeros((group_count or study.group_count, *sums_shape))
        self._predictions = study.allocate_predictions(span)
        self._records = study.allocate_records(len(span))
        self.coefficients = CoefficientAccumulator(max_pending_bytes=ctx.memory // 16)

    def create_empty(self, span: range) -> Self:
        """Return an accumulator with the same options, for `span`."""
        return type(self)(self.study, span, self.worker_count, self.ctx)

    def iterate_chunks(self) -> Iterator[range]:
        """Yield the ranges of replicates to pass to `add_chunk`, in order.

        A chunk gives each group one block, so threads never add to the same sums, and the order
        of additions is the same in every run.
        """
        chunk_size = self.study.group_count * self.study.choose_block_size(self.ctx)
        for start in range(0, len(self.span), chunk_size):
            yield self.span[start : start + chunk_size]

    def add_chunk(self, chunk: range) -> None:
        size_per_worker = -(-len(chunk) // self.worker_count)
        block_size = min(self.study.choose_block_size(self.ctx), size_per_worker)
        blocks = _split_by_group(chunk, self.study.group_count, block_size)
        run_parallel(self._add_block, blocks, self.worker_count)

    def is_finite(self) -> bool:
        return math.isfinite(float(self.ctx.xp.sum(self.sums)))

    def get_partial_sums(self) -> PartialSums:
        return PartialSums(
            span=self.span,
            sums=to_host(self.sums),
            predictions=(self._predictions,),
            records=(self._records,) if self.study.recorded_measures else (),
            coefficients=self.coefficients.merge_pending(),
        )

    def _add_block(self, replicates: np.ndarray) -> None:
        first_group = int(replicates[0, 0]) % self.study.group_count
        groups = slice(first_group, first_group + len(replicates))
        for measurement in self.study.measure_block(replicates, self.ctx):
            points = measurement.points
            settings = measurement.settings
            channels = slice(0, measurement.sums.shape[1])
            self.sums[groups, channels, points, settings] += measurement.sums
            self._store_predictions(replicates, measurement.predictions, points, settings)
            self._store_records(replicates, measurement)

    def _store_records(self, replicates: np.ndarray, measurement: Measurement) -> None:
        if measurement.records is None:
            return
        values, coefficients = measurement.records
        if coefficients is not None:
            self.coefficients.add_block(
                measurement.settings.start, int(replicates[0, 0]), coefficients
            )
        if values is None:
            return
        records = to_host(values)
        is_finite = np.isfinite(records).all(axis=(0, 2))
        if not is_finite.all():
            name = self.study.recorded_measures[int(np.argmin(is_finite))]
            raise FloatingPointError(f"its measure {name!r} is NaN or infinity, or overflows")
        self._records[replicates.ravel() - self.span.start, :, measurement.settings] = records

    def _store_predictions(
        self, replicates: np.ndarray, predictions: Array, points: slice, settings: slice
    ) -> None:
        """Copy to the host the `predictions` of those `replicates` that the study keeps."""
        offsets = replicates.ravel() - self.span.start
        is_kept = offsets < len(self._predictions)
        if not is_kept.any():
            return
        shape = (-1, self.study.fits_per_replicate, *predictions.shape[2:])
        values = self.ctx.xp.reshape(predictions, shape)
        if not is_kept.all():
            values = take_rows(values, self.ctx.asarray(np.flatnonzero(is_kept)))
        self._predictions[offsets[is_kept], :, settings, points] = to_host(values.mT)


def _split_by_group(chunk: range, group_count: int, block_size: int) -> list[np.ndarray]:
    """Cover `chunk` with indices `(consecutive groups, count)`, about `block_size` in each."""
    members = (select_group_members(chunk, group, group_count) for group in range(group_count))
    blocks = []
    for count, equal_groups in groupby(members, key=len):
        if count == 0:
            continue
        starts = np.array([group.start for group in equal_groups])
        replicates = starts[:, None] + group_count * np.arange(count)
        # A power of two gives a number of blocks that threads can divide evenly.
        groups_per_block = 2 ** (block_size // count).bit_length() // 2
        blocks += [replicates[tile] for tile in tiles(len(replicates), groups_per_block)]
    return blocks
