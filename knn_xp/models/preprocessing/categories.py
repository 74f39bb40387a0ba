"""Which categories of a column get an indicator, for each training set of a batch.

A column with `label_count` labels has `label_count + 1` categories: the last is the missing value.
"""

import numpy as np

MAX_UNPOOLED_COUNT = 100
"""With more categories than this in the training rows, the rare ones share an indicator."""
MAX_FREQUENT_COUNT = 250
"""A category is rare if it has one row, or less than the reciprocal of this of all rows."""
# A column of names or identifiers may have few categories only because there are few rows.
_MIN_IDENTIFIER_COUNT = 20

NO_INDICATOR = -1
POOLED = -2


def count_categories(codes: np.ndarray, label_count: int) -> np.ndarray:
    """Count the rows `(batch, categories)` with each category, from `codes` `(batch, n)`."""
    batch = len(codes)
    category_count = label_count + 1
    indices = np.where(np.isnan(codes), label_count, codes).astype(np.int64)
    indices += category_count * np.arange(batch)[:, None]
    counts = np.bincount(indices.ravel(), minlength=batch * category_count)
    return counts.reshape(batch, category_count)


def assign_indicators(counts: np.ndarray) -> np.ndarray:
    """Assign to each category an indicator's index, `POOLED` or `NO_INDICATOR`, like `counts`.

    Every training row gets exactly one indicator, so a query with none is equally far from all.
    If that would be the same indicator for every row, there is none.
    """
    is_present = counts > 0
    is_frequent = counts >= _choose_min_counts(counts)
    is_pooled = is_present & ~is_frequent
    assignments = np.where(is_frequent, np.cumsum(is_frequent, axis=1) - 1, NO_INDICATOR)
    assignments[is_pooled] = POOLED
    indicator_counts = np.count_nonzero(is_frequent, axis=1) + is_pooled.any(axis=1)
    assignments[indicator_counts < 2] = NO_INDICATOR
    return assignments.astype(np.int16)


def _choose_min_counts(counts: np.ndarray) -> np.ndarray:
    """Choose the number of rows `(batch, 1)` that a category needs for its own indicator."""
    n = int(counts[0].sum())
    category_counts = np.count_nonzero(counts, axis=1, keepdims=True)
    unique_counts = np.count_nonzero(counts == 1, axis=1, keepdims=True)
    value_counts = n - counts[:, -1:]
    holds_identifiers = (unique_counts >= _MIN_IDENTIFIER_COUNT) & (
        2 * unique_counts > value_counts
    )
    pools_rare = (category_counts > MAX_UNPOOLED_COUNT) | holds_identifiers
    return np.where(pools_rare, max(2, -(-n // MAX_FREQUENT_COUNT)), 1)
