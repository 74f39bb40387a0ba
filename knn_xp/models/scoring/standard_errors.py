"""The standard error of a mean held-out loss. `Tuned` and `cross_validate` share these formulas."""

import numpy as np

from knn_xp.backend import Array


def count_effective_units(counts: np.ndarray) -> np.ndarray:
    """Count the equally weighted units that would give as precise a mean: (Σc)² / Σc².

    `counts` `(..., units)` holds the number of losses of each row or group, as floats. A row that
    is held out again is no new evidence, so the result is at most the number of distinct units.
    """
    return counts.sum(axis=-1) ** 2 / np.vecdot(counts, counts)


def compute_jackknife(totals: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute a mean over groups of values, and its delete-one-group jackknife deviations.

    `totals` `(groups, settings)` and `counts` `(groups,)` are each group's sum and size. The mean
    is `(settings,)`. A deviation `(groups, settings)` is the decrease of the mean without that
    group, scaled so that the squares sum to the variance of the mean.
    """
    total_count = counts.sum()
    group_count = np.count_nonzero(counts)
    counts = counts[:, None]
    mean = totals.sum(axis=0) / total_count
    deviations = (totals - counts * mean) / np.maximum(total_count - counts, 1)
    return mean, deviations * np.sqrt((group_count - 1) / group_count)


def compute_overlap(held_out_count: Array, mean_split_size: Array, row_count: int) -> Array:
    """Compute the fraction of a split's other rows that are among the `held_out_count` rows.

    It scales the excess variance: 1 for folds, and 0 for one split, where no scored row trains
    another.
    """
    return (held_out_count - mean_split_size) / (row_count - mean_split_size)
