"""The sums of `search.sums` for sparse rows, equal to them in every bit.

A column that is zero in both rows adds nothing, so only the others are visited, from left to
right. NumPy reorders a sum, but neither a subtraction nor `ufunc.at`.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from knn_xp.backend.sparse import by_row
from knn_xp.search.storage.extremes import choose_units
from knn_xp.search.storage.sparse.inverted_index import PostingLists
from knn_xp.search.sums import sum_powers


@np.errstate(over="ignore")
def compute_row_sums(differences: Any, power: float) -> np.ndarray:
    """Return Σ|difference|^power along each row of a `csr_array`, which is overwritten."""
    terms = _compute_terms(differences.data, power)
    indptr = differences.indptr
    if power == math.inf:
        return by_row(np.maximum, terms, indptr)
    # a + b + c is computed as −(−a − b − c).
    first_entries = indptr[:-1][np.diff(indptr) > 0]
    terms[first_entries] *= -1
    return 0 - by_row(np.subtract, terms, indptr)


@np.errstate(over="ignore", under="ignore")
def compute_scaled_norms(differences: Any, power: float) -> np.ndarray:
    """Return the norm of each row of a `csr_array`, summed in units of its largest value."""
    if power in (1, math.inf):
        return compute_row_sums(differences, power)
    max_differences = by_row(np.maximum, np.abs(differences.data), differences.indptr)
    units = choose_units(max_differences, power)
    differences.data /= np.repeat(units, np.diff(differences.indptr))
    return units * compute_row_sums(differences, power) ** (1 / power)


class RowScanner:
    """Computes the sums from one query to every row, accumulated column by column."""

    def __init__(self, postings: PostingLists, power: float) -> None:
        self.postings = postings
        self.power = power

    @np.errstate(over="ignore")
    def compute_sums(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the sums `(n,)` for the query that stores `values` in `columns`."""
        matrix = self.postings.matrix
        entry_rows, entry_terms = self._entries
        combine = np.maximum if self.power == math.inf else np.add
        preceding_counts, list_indices = self.postings.find_lists(columns)
        starts = matrix.indptr[preceding_counts]
        stops = starts + matrix.indptr[list_indices + 1] - matrix.indptr[list_indices]
        query_terms = _compute_terms(values.copy(), self.power)

        sums = np.zeros(matrix.shape[1])
        next_entry = 0
        for start, stop, value, query_term in zip(starts, stops, values, query_terms, strict=True):
            # The earlier columns, in which the query is zero.
            combine.at(sums, entry_rows[next_entry:start], entry_terms[next_entry:start])
            # This column: the rows in its list get a difference, and the others the query's term.
            listed_rows = entry_rows[start:stop]
            listed_terms = _compute_terms(matrix.data[start:stop] - value, self.power)
            listed_sums = combine(sums[listed_rows], listed_terms)
            combine(sums, query_term, out=sums)
            sums[listed_rows] = listed_sums
            next_entry = stop
        combine.at(sums, entry_rows[next_entry:], entry_terms[next_entry:])
        return sums

    @cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row of each stored value, and its term for a query that is zero in its column."""
        matrix = self.postings.matrix
        return matrix.indices.astype(np.intp), _compute_terms(matrix.data.copy(), self.power)


def _compute_terms(differences: np.ndarray, power: float) -> np.ndarray:
    """Return |differences|^power. The input may be overwritten."""
    return sum_powers(differences[:, None], power)
