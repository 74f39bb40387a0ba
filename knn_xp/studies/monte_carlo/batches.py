"""Which replicates share their points. That depends only on a replicate's index."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend.tiles import tiles


class Stage(NamedTuple):
    """Consecutive batches of one size."""

    first_replicate: int
    first_batch: int
    batch_size: int


@dataclass(frozen=True)
class Batches:
    """A schedule of batches of consecutive replicates. Changing a size changes every stored study.

    The first batches are short, so that a short study has enough of them for a standard error.
    """

    stages: tuple[Stage, ...]
    points: int
    """The number of points that each batch draws."""
    for_main_prediction: bool

    @classmethod
    def for_means(cls, size: int, points: int) -> Self:
        """Any batch of two or more replicates estimates a mean or a variance without bias."""
        stages = _create_stages({0: 2, 32: min(8, size), 8 * size: size})
        return cls(stages, points, for_main_prediction=False)

    @classmethod
    def for_main_predictions(cls, points: int) -> Self:
        """A mode or median is biased unless its batch is long, so at replicate r the size is ~√r.

        Each batch is made of whole batches of `for_means(size=16)`.
        """
        sizes = {0: 2, 8: 8, 128: 32, 256: 64} | {1024 * 4**i: 128 * 2**i for i in range(22)}
        return cls(_create_stages(sizes), points, for_main_prediction=True)

    def get_batch_index(self, replicate: int) -> int:
        """Return the index of the batch that holds `replicate`."""
        stage = self._find_stage(replicate)
        return stage.first_batch + (replicate - stage.first_replicate) // stage.batch_size

    def get_batch_indices(self, replicates: np.ndarray) -> np.ndarray:
        """Return `get_batch_index` of each of `replicates`."""
        first_replicates, first_batches, batch_sizes = self._stage_table
        stage_indices = np.searchsorted(first_replicates, replicates, side="right") - 1
        offsets = replicates - first_replicates[stage_indices]
        return first_batches[stage_indices] + offsets // batch_sizes[stage_indices]

    def get_batch_span(self, replicate: int) -> range:
        """Return the replicates of the batch that holds `replicate`."""
        stage = self._find_stage(replicate)
        start = replicate - (replicate - stage.first_replicate) % stage.batch_size
        return range(start, start + stage.batch_size)

    def list_batch_starts(self, span: range) -> np.ndarray:
        """Return the first replicate in `span` of each batch that it touches."""
        runs = self.iterate_runs(span)
        return np.concatenate([np.arange(run.start, run.stop, size) for run, size in runs])

    def iterate_runs(self, span: range) -> Iterator[tuple[range, int]]:
        """Split `span` into runs, and yield each with a size.

        A run is either whole batches, with their size, or part of one batch, with its own length.
        """
        stage_starts = [stage.first_replicate for stage in self.stages]
        while span:
            batch = self.get_batch_span(span.start)
            stop = min([span.stop, *(start for start in stage_starts if start > span.start)])
            if batch.start == span.start and batch.stop <= stop:
                size = len(batch)
                run = range(span.start, stop - (stop - span.start) % size)
            else:
                run = range(span.start, min(batch.stop, stop))
                size = len(run)
            yield run, size
            span = span[len(run) :]

    def iterate_blocks(self, span: range, max_size: int, worker_count: int) -> Iterator[np.ndarray]:
        """Cover `span` with indices `(consecutive batches, count)`, at most `max_size` in each."""
        for run, batch_size in self.iterate_runs(span):
            replicates = np.arange(run.start, run.stop).reshape(-1, batch_size)
            if batch_size > max_size:
                for batch in replicates:
                    for tile in tiles(batch_size, max_size):
                        yield batch[None, tile]
                continue
            batch_count = len(replicates)
            block_count = -(-batch_count // (max_size // batch_size))
            if 2 * len(run) > max_size:  # Threads finish together if each gets as many blocks.
                block_count += -block_count % worker_count
            for tile in tiles(batch_count, -(-batch_count // block_count)):
                yield replicates[tile]

    def find_common_row_size(self, span: range) -> int:
        """Return the size of equal rows that cover `span`, but for an odd last replicate.

        No row crosses the boundary of a batch, since sizes are powers of two and never decrease.
        """
        even_stop = span.stop - span.stop % 2
        return math.gcd(span.start, even_stop, len(self.get_batch_span(span.start)))

    def split_into_rows(self, span: range, row_size: int, worker_count: int) -> list[np.ndarray]:
        """Return indices `(rows, row_size)` for each worker, whatever the sizes of the batches.

        `row_size` is from `find_common_row_size`. An odd last replicate is a block alone.
        """
        covered = span[: len(span) // row_size * row_size]
        starts = {
            max(span.start, self.get_batch_span(covered[tile.start]).start)
            for tile in tiles(len(covered), -(-len(covered) // worker_count))
        }
        bounds = pairwise([*sorted(starts), covered.stop])
        blocks = [np.arange(start, stop).reshape(-1, row_size) for start, stop in bounds]
        if covered != span:
            blocks.append(np.array([[span[-1]]]))
        return blocks

    @cached_property
    def _stage_table(self) -> np.ndarray:
        return np.array(self.stages).T.copy()

    def _find_stage(self, replicate: int) -> Stage:
        index = bisect_right(self.stages, replicate, key=attrgetter("first_replicate")) - 1
        return self.stages[index]


def _create_stages(sizes: dict[int, int]) -> tuple[Stage, ...]:
    """`sizes` maps a replicate index to the size of the batches that start there or later."""
    stages = [Stage(first_replicate=0, first_batch=0, batch_size=sizes[0])]
    for start, size in list(sizes.items())[1:]:
        previous = stages[-1]
        if size != previous.batch_size:
            batch_count = (start - previous.first_replicate) // previous.batch_size
            stages.append(Stage(start, previous.first_batch + batch_count, size))
    return tuple(stages)
