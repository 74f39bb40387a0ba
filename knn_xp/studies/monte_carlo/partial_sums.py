"""Sums over a range of replicates, which can be merged with those of the next range."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.results.coefficient_sums import CoefficientSums
from knn_xp.studies.moments.averaging import MomentSums, add_sums

WEIGHT_KEY = "weight"
SLOT_COUNT = 128
"""Batch b is added to slot b mod this, so that the sums do not grow with the replicates."""


class Records(NamedTuple):
    """What the measures keep of one model on one block of replicates."""

    values: Array = None
    """`(replicates, recorded measures, settings)`, if any measure is recorded."""
    coefficients: CoefficientSums | None = None


@dataclass(frozen=True)
class BatchFragment:
    """Consecutive replicates of one batch, measured at that batch's points."""

    span: range
    values: np.ndarray
    """Their sums `(channels, m, settings)` or, for a main prediction, `(fits, m, settings)`."""


@dataclass(frozen=True)
class BatchSums:
    """The sums of one schedule of batches, at the batches' own points."""

    terms: dict[str, np.ndarray] = field(default_factory=dict)
    """Weighted sums `(slots, settings)` of the finished batches' terms, and their `WEIGHT_KEY`."""
    fragments: tuple[BatchFragment, ...] = ()
    """The computed parts of the unfinished batches, in order."""

    def merge(self, later: "BatchSums") -> "BatchSums":
        if self.terms and later.terms:
            terms = {name: values + later.terms[name] for name, values in self.terms.items()}
        else:
            terms = self.terms or later.terms
        return BatchSums(terms, self.fragments + later.fragments)

    def list_arrays(self) -> list[np.ndarray]:
        return [*self.terms.values(), *(fragment.values for fragment in self.fragments)]


@dataclass(frozen=True)
class PartialSums:
    """All that a study keeps of the replicates in `span`."""

    span: range
    sums: np.ndarray
    """`(groups, channels, m, settings)`, at the shared points. `m` is 0 if `span` omits them."""
    predictions: tuple[np.ndarray, ...]
    """The kept predictions of consecutive chunks, each `(replicates, fits, settings, m)`."""
    batch_sums: tuple[BatchSums, ...] = ()
    """One for each of the study's `schedules`."""
    records: tuple[np.ndarray, ...] = ()
    """The recorded measures of consecutive chunks, each `(replicates, measures, settings)`."""
    coefficients: dict[int, CoefficientSums] = field(default_factory=dict)
    """The sums of each model whose coefficients are measured, by the index of its first setting."""
    moments: MomentSums = field(default_factory=dict)
    """The sums of the models that are averaged through moments."""
    pilot_sums: np.ndarray | None = None
    """`(channels, m, settings)` of `PILOT_SPAN` at the shared points, if one block had them."""

    def merge(self, later: "PartialSums") -> "PartialSums":
        """Return the sums of both ranges. `later.sums` is overwritten with the total."""
        assert self.span.stop == later.span.start
        sums = self.sums
        if later.sums.size > 0:
            sums = np.add(later.sums, sums, out=later.sums) if sums.size > 0 else later.sums
        return PartialSums(
            span=range(self.span.start, later.span.stop),
            sums=sums,
            predictions=self.predictions + tuple(part for part in later.predictions if len(part)),
            batch_sums=tuple(map(BatchSums.merge, self.batch_sums, later.batch_sums)),
            records=self.records + later.records,
            moments=add_sums(self.moments, later.moments),
            pilot_sums=self.pilot_sums,
            coefficients={
                key: CoefficientSums.merge_parts([sums, later.coefficients[key]])
                for key, sums in self.coefficients.items()
            },
        )

    def concatenate_predictions(self) -> np.ndarray:
        if len(self.predictions) == 1:
            return self.predictions[0]
        return np.concatenate(self.predictions)


def select_group_members(span: range, group: int, group_count: int) -> range:
    """Return the indices in `span` that are equal to `group` modulo `group_count`."""
    return span[(group - span.start) % group_count :: group_count]


def count_by_group(span: range, group_count: int) -> np.ndarray:
    """Return how many indices of `span` each group has, as floats."""
    cycle_count, remainder = divmod(len(span), group_count)
    offsets = (np.arange(group_count) - span.start % group_count) % group_count
    return (cycle_count + (offsets < remainder)).astype(float)
