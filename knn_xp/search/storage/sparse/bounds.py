"""Lower bounds on the sums between sparse rows, from float32 products.

For the power 2, a sum is |a − b|² = |a|² + |b|² − 2 a·b, where a is the row and b the query. For a
lower power they hold each |value|^(power/2) instead, and |a − b|² is then at most the sum, since
| |x|^s − |y|^s | ≤ |x − y|^s for s ≤ 1.

The error. A query with t values gives a score of t + 1 products of rounded numbers, which is off
by at most (t + 3) · 2⁻²⁴ · (|a|² + 2|a||b|), to first order. The relative error
e = 3 (t + 4) · 2⁻²⁴, times |a|² + |b|², covers that and the rounding of the float64 sum. So with L
the computed value of (1 − e)(|a|² + |b|²) − 2 a·b, the sum S is at least L. For the power 2 it is
also at most L + 2e (|a|² + |b|²), and |a|² ≤ 2S + 2|b|² makes that (L + 6e|b|²) / (1 − 5e).

Below, a *score* is (1 − e)|a|² − 2 a·b, and a *norm* is a squared length.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.backend.sparse import by_row

# More than the total that float32 can flush to zero in one score.
_UNDERFLOW = 2.0**-70
_MAX_GROUP_SIZE = 16


def compute_relative_errors(value_counts: np.ndarray) -> np.ndarray:
    """Return e for queries with `value_counts` stored values."""
    return 3 * (value_counts + 4) * 2.0**-24


def compute_lower_shifts(norms: np.ndarray, relative_errors: np.ndarray) -> np.ndarray:
    """Return what each query adds to a score in the lower bound."""
    return (1 - relative_errors) * norms - _UNDERFLOW


def compute_upper_shifts(norms: np.ndarray, relative_errors: np.ndarray) -> np.ndarray:
    """Return what each query adds to a score in the numerator of the upper bound."""
    return (1 + 5 * relative_errors) * norms + 3 * _UNDERFLOW


@dataclass
class Bounds(ABC):
    """The `scores` of a tile of `m` queries, with each query's norm and relative error."""

    scores: np.ndarray
    norms: np.ndarray
    relative_errors: np.ndarray
    score_scale: float
    """The factor by which scores and norms exceed the units of the sums."""

    @abstractmethod
    def bound_kth_score(self, k: int) -> np.ndarray:
        """Return a score for each query that `k` rows, or a few more, do not exceed."""

    @abstractmethod
    def find_candidates(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the sorted flat indices in `(m, n)` of the scores up to each query's threshold."""

    def find_resolved(self, thresholds: np.ndarray) -> np.ndarray:
        """Return a mask of the queries for which `find_candidates` misses no row."""
        return np.ones(len(thresholds), bool)

    def to_max_sums(self, scores: np.ndarray) -> np.ndarray:
        """Return upper bounds on the sums of rows with these `scores`, for the power 2."""
        shifted = scores + compute_upper_shifts(self.norms, self.relative_errors)
        return shifted / (1 - 5 * self.relative_errors) / self.score_scale

    def to_thresholds(self, limits: np.ndarray) -> np.ndarray:
        """Return the largest scores whose sums may be within `limits`."""
        shifts = compute_lower_shifts(self.norms, self.relative_errors)
        thresholds = limits * self.score_scale - shifts
        return np.nextafter(thresholds.astype(np.float32), np.float32(np.inf))


@dataclass
class DenseBounds(Bounds):
    """Every row has a score, so `scores` is `(m, n)`."""

    is_exact: bool
    """Whether nothing was rounded, as with counts, so that the bounds equal the sums."""

    def bound_kth_score(self, k: int) -> np.ndarray:
        m, n = self.scores.shape
        group_size = max(1, min(_MAX_GROUP_SIZE, n // (32 * k)))
        minima = self.scores[:, : n - n % group_size].reshape(m, group_size, -1).min(axis=1)
        minima.partition(k - 1, axis=1)
        return minima[:, k - 1]

    def find_candidates(self, thresholds: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.scores <= thresholds[:, None])

    def get_exact_sums(self, query_indices: Any, row_indices: Any = slice(None)) -> np.ndarray:
        """Return the sums of these pairs. This requires `is_exact`."""
        scores = self.scores[query_indices, row_indices]
        return (scores + self.norms[query_indices]) / self.score_scale


@dataclass
class OverlapBounds(Bounds):
    """Only the pairs that share a column have a score, in the order of `products.data`."""

    products: Any
    """A `csr_array` `(m, n)`."""
    min_unscored: np.ndarray
    """A lower bound on the scores of the other rows. A threshold that reaches it is unresolved."""
    filler_count: int
    """The first so many rows are always candidates, and stand for the rows that have no score."""

    def bound_kth_score(self, k: int) -> np.ndarray:
        indptr = self.products.indptr
        group_count = 4 * k
        offsets = np.diff(indptr)[:, None] * np.arange(group_count) // group_count
        group_indptr = np.append(indptr[:-1, None] + offsets, indptr[-1])
        minima = by_row(np.minimum, self.scores, group_indptr)
        minima = np.where(np.diff(group_indptr) > 0, minima, np.inf)
        return np.partition(minima.reshape(-1, group_count), k - 1, axis=1)[:, k - 1]

    def find_candidates(self, thresholds: np.ndarray) -> np.ndarray:
        m, n = self.products.shape
        indptr = self.products.indptr
        row_indices = self.products.indices
        thresholds = np.where(self.find_resolved(thresholds), thresholds, np.nan)
        entries = np.flatnonzero(self.scores <= np.repeat(thresholds, np.diff(indptr)))
        entries = entries[row_indices[entries] >= self.filler_count]
        scored = (np.searchsorted(indptr, entries, side="right") - 1) * n + row_indices[entries]
        fillers = n * np.arange(m)[:, None] + np.arange(self.filler_count)
        return np.sort(np.append(scored, fillers))

    def find_resolved(self, thresholds: np.ndarray) -> np.ndarray:
        return (thresholds < self.min_unscored) | (self.min_unscored == np.inf)
