"""The order of a cross-validation's work: which rows are predicted, and by which fit.

A unit of work is one row of one stage. Units are indexed through all stages, held-out rows first.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import Literal, NamedTuple

import numpy as np

from knn_xp.backend.tiles import tiles
from knn_xp.models.validation.splits import Split, find_complement, find_overlap


class Stage(NamedTuple):
    """Rows that are predicted in one way. A "training" stage gives only the training error."""

    kind: Literal["split", "leave_one_out", "test", "training"]
    rows: np.ndarray
    with_full_fit: bool = False
    """Whether the fit to all rows predicts `rows` too, for their training error."""
    train: np.ndarray | None = None
    """A split's training rows; None if they are all the other rows, in increasing order."""

    @property
    def is_in_order(self) -> bool:
        """Whether the split's training rows are distinct and increasing."""
        return self.train is None or _is_increasing(self.train)

    def count_training_rows(self, n: int) -> int:
        return n - len(self.rows) if self.train is None else len(self.train)

    def get_training_rows(self, n: int) -> np.ndarray:
        return find_complement(self.rows, n) if self.train is None else self.train.astype(int)

    def get_excluded_rows(self, n: int) -> np.ndarray:
        """Return the rows that the split does not train on, whether or not it predicts them."""
        return self.rows if self.train is None else find_complement(self.train, n)


class Schedule:
    """The `held_out_stages`, and then a stage for the rows that still lack a training error."""

    def __init__(self, held_out_stages: list[Stage], n: int) -> None:
        self.held_out_stages = held_out_stages
        self.held_out_count = sum(len(stage.rows) for stage in held_out_stages)
        """The number of held-out predictions. A row counts each time that it is held out."""
        self.may_repeat_rows = any(
            stage.kind == "split" and not stage.with_full_fit for stage in held_out_stages
        )
        """False if no row is held out twice. A split `with_full_fit` holds out only new rows."""
        self.stages = list(held_out_stages)
        covered = [stage.rows for stage in held_out_stages if stage.with_full_fit]
        if sum(map(len, covered)) < n:
            remaining = find_complement(np.concatenate(covered), n) if covered else np.arange(n)
            self.stages.append(Stage("training", remaining))
        self._offsets = [0, *accumulate(len(stage.rows) for stage in self.stages)]
        self.unit_count = self._offsets[-1]

    def iterate_batches(
        self, span: range, get_max_batch_size: Callable[[Stage], int]
    ) -> Iterator[tuple[list[Stage], int]]:
        """Yield the stages that overlap `span` in batches, each with the index of its first unit.

        A batch is one stage, or consecutive splits of one shape that lie entirely within `span`.
        """
        start = bisect_right(self._offsets, span.start) - 1
        stop = bisect_left(self._offsets, span.stop)
        for _, group in groupby(range(start, stop), partial(self._get_batch_key, span)):
            indices = list(group)
            batch_size = get_max_batch_size(self.stages[indices[0]]) if len(indices) > 1 else 1
            for tile in tiles(len(indices), batch_size):
                stages = [self.stages[index] for index in indices[tile]]
                yield stages, self._offsets[indices[tile.start]]

    def find_stage(self, unit: int) -> tuple[Stage, int]:
        """Return the stage that contains `unit`, and the first unit after that stage."""
        next_index = bisect_right(self._offsets, unit)
        return self.stages[next_index - 1], self._offsets[next_index]

    def get_held_out_rows(self) -> np.ndarray:
        """Return the row index of each held-out unit."""
        return np.concatenate([stage.rows for stage in self.held_out_stages], dtype=np.int64)

    def get_split_indices(self) -> np.ndarray:
        """Return the stage index of each held-out unit."""
        sizes = [len(stage.rows) for stage in self.held_out_stages]
        return np.repeat(np.arange(len(sizes)), sizes)

    def count_distinct_rows(self) -> int:
        """Count the rows that are held out at least once."""
        if not self.may_repeat_rows:
            return self.held_out_count
        return int(np.count_nonzero(np.bincount(self.get_held_out_rows())))

    def count_splits(self) -> int:
        """Count the fits that hold out rows. Leave-one-out has one for each row."""
        if self.held_out_stages[0].kind == "leave_one_out":
            return self.held_out_count
        return len(self.held_out_stages)

    def _get_batch_key(self, span: range, index: int) -> Hashable:
        """Return a key that is equal for stages that can be batched, and unique for any other."""
        stage = self.stages[index]
        is_inside = self._offsets[index] in span and self._offsets[index + 1] - 1 in span
        if stage.kind != "split" or not is_inside:
            return index
        explicit_training_count = 0 if stage.train is None else len(stage.train)
        return len(stage.rows), explicit_training_count, stage.with_full_fit


def create_split_stages(splits: Iterable[Split], n: int, *, with_full_fit: bool) -> list[Stage]:
    """Create a stage for each split of `n` rows.

    If `with_full_fit`, a split also gives the training losses of its held-out rows, unless it or
    an earlier split would count one of them twice.
    """
    stages = []
    is_covered = np.zeros(n, bool)
    index_dtype = np.min_scalar_type(n)
    for train, test in splits:
        is_distinct = _is_increasing(test) or _is_increasing(np.sort(test))
        covers_rows = with_full_fit and is_distinct and not np.count_nonzero(is_covered[test])
        if covers_rows:
            is_covered[test] = True
        # Without their training rows, all folds together take the memory of one list of rows.
        is_complement = is_distinct and len(train) + len(test) == n and _is_increasing(train)
        stage = Stage(
            kind="split",
            rows=test.astype(index_dtype),
            with_full_fit=covers_rows,
            train=None if is_complement else train.astype(index_dtype),
        )
        stages.append(stage)
    if not stages:
        raise ValueError("cv gave no splits.")
    return stages


def has_group_leakage(stages: list[Stage], groups: np.ndarray | None) -> bool:
    """Return True if some split trains on a group that it also holds out."""
    if groups is None:
        return False
    n = len(groups)
    return any(
        len(find_overlap(groups[stage.get_training_rows(n)], groups[stage.rows], n)) > 0
        for stage in stages
        if stage.kind == "split"
    )


def _is_increasing(indices: np.ndarray) -> bool:
    return not np.count_nonzero(indices[1:] <= indices[:-1])
