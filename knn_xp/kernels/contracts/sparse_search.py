"""The input of the sparse search kernel, `cpu.sparse_search.inverted_index.find_neighbors`.

A *score* is a float32 product from which `search.storage.sparse.bounds` derives bounds on a sum:

    score_scale · sum ≥ score + lower_shift
    score_scale · sum ≤ (score + upper_shift) / (1 − 5 · relative_error), if `power` is 2.

Every array is contiguous and read-only, so that the kernel is compiled for one signature.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np


def as_read_only(array: Any, dtype: Any) -> np.ndarray:
    """Return `array` as a contiguous, read-only array of `dtype`. It is copied only if needed."""
    array = np.ascontiguousarray(array, dtype).view()
    array.flags.writeable = False
    return array


class CSRMatrix(NamedTuple):
    """The arrays of a `csr_array` whose shape and number of stored values are below 2³¹."""

    indptr: np.ndarray  # int32
    indices: np.ndarray  # int32
    data: np.ndarray  # float64

    @classmethod
    def from_csr_array(cls, matrix: Any) -> Self:
        return cls(
            indptr=as_read_only(matrix.indptr, np.int32),
            indices=as_read_only(matrix.indices, np.int32),
            data=as_read_only(matrix.data, float),
        )


class InvertedIndex(NamedTuple):
    """n sparse rows, and for each column a *posting list* of the rows that store a value in it."""

    rows: CSRMatrix
    postings: CSRMatrix  # One row for each posting list.
    score_values: np.ndarray  # float32: `postings.data`, as it enters a score.
    common_columns: np.ndarray  # float32 (c + 1, n): c common columns, dense, then the rows' norms.
    min_norm: float
    score_scale: float  # The score that corresponds to a sum of 1.
    power: float  # 1 or 2
    empty_sum: float  # Unless 0, the sum of every pair whose row or query stores no value.
    empty_rows: np.ndarray  # int32: the rows to which `empty_sum` applies.


class SparseQueries(NamedTuple):
    """m sparse queries, and their terms in the scores and the bounds."""

    rows: CSRMatrix

    # One element for each stored value.
    preceding_list_counts: np.ndarray  # int32: how many posting lists precede the value's column.
    list_indices: np.ndarray  # int32: the posting list of the value's column.
    weights: np.ndarray  # float32: that list's factor in a score, or 0 if the column is common.

    # float32 (m, c + 1): the factors of `InvertedIndex.common_columns`. If it is empty, only rows
    # that share a column with a query are scored.
    common_weights: np.ndarray

    # One float64 for each query.
    norms: np.ndarray
    relative_errors: np.ndarray
    lower_shifts: np.ndarray
    upper_shifts: np.ndarray
    min_unscored: np.ndarray  # A lower bound on scores that are not computed; −∞ if none is valid.

    is_exact: bool  # Whether score + norm equals score_scale · sum, with no rounding error.


class InvertedIndexKernel(Protocol):
    def find_neighbors(
        self,
        index: InvertedIndex,
        queries: SparseQueries,
        common_scores: np.ndarray | None,
        k: int,
        limits: np.ndarray,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield sums, rows and counts: of the `k` nearest or, if `k` is 0, of those in `limits`."""
