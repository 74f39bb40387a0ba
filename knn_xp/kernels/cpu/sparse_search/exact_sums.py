"""Exact sums between sparse rows, accumulated from the first column to the last.

`search.storage.sparse.sums` is the portable equivalent.
"""

from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.contracts.sparse_search import CSRMatrix, InvertedIndex, SparseQueries
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.order import add_term, compute_term
from knn_xp.kernels.cpu.vectors.simd import pointer

# A lookup table from 0 or 1 to a float. LLVM would compile arithmetic on a flag to a branch.
_FLAG_FACTORS = np.array([0.0, 1.0])


class _Merge(NamedTuple):
    """The state of a merge of a query's stored values with a row's, in column order."""

    query_offset: Any
    row_offset: Any
    total: float


@inline
def count_stored_values(matrix: CSRMatrix, row: int) -> int:
    return matrix.indptr[row + 1] - matrix.indptr[row]


@subroutine
def compute_row_sums(
    index: InvertedIndex, queries: CSRMatrix, query: int, rows: Any, row_count: int, sums: Any
) -> None:
    """Write the `sums` between `query` and the first `row_count` of `rows`.

    Each step of a merge depends on the one before, so two rows are merged at once to hide latency.
    """
    X = index.rows
    power = index.power
    query_start = np.int64(queries.indptr[query])
    query_stop = np.int64(queries.indptr[query + 1])
    for i in range(0, row_count, 2):
        j = min(i + 1, row_count - 1)
        first = _Merge(query_start, np.int64(X.indptr[rows[i]]), 0.0)
        first_stop = X.indptr[rows[i] + 1]
        second = _Merge(query_start, np.int64(X.indptr[rows[j]]), 0.0)
        second_stop = X.indptr[rows[j] + 1]
        while True:
            # Neither merge can run out of values within this many steps.
            step_count = min(
                query_stop - max(first.query_offset, second.query_offset),
                first_stop - first.row_offset,
                second_stop - second.row_offset,
            )
            if step_count == 0:
                break
            for _ in range(step_count):
                first = _advance_merge(first, queries, X, power)
                second = _advance_merge(second, queries, X, power)
        sums[i] = _finalize_merge(first, query_stop, first_stop, queries, X, power)
        sums[j] = _finalize_merge(second, query_stop, second_stop, queries, X, power)

    if index.empty_sum:
        for i in range(row_count):
            if query_start == query_stop or count_stored_values(X, rows[i]) == 0:
                sums[i] = index.empty_sum


@inline
def _advance_merge(merge: _Merge, queries: CSRMatrix, X: CSRMatrix, power: float) -> _Merge:
    """Add the next column. Which side stores it is unpredictable, so there is no branch."""
    query_offset, row_offset, total = merge
    query_column = pointer(queries.indices, 0)[query_offset]
    row_column = pointer(X.indices, 0)[row_offset]
    query_step = np.int64(query_column <= row_column)
    row_step = np.int64(row_column <= query_column)
    difference = _FLAG_FACTORS[query_step] * pointer(queries.data, 0)[query_offset]
    difference -= _FLAG_FACTORS[row_step] * pointer(X.data, 0)[row_offset]
    total = add_term(total, difference, power)
    return _Merge(query_offset + query_step, row_offset + row_step, total)


@inline
def _finalize_merge(
    merge: _Merge, query_stop: int, row_stop: int, queries: CSRMatrix, X: CSRMatrix, power: float
) -> float:
    """Add all the remaining columns, and return the sum."""
    while merge.query_offset < query_stop and merge.row_offset < row_stop:
        merge = _advance_merge(merge, queries, X, power)
    query_offset, row_offset, total = merge
    for value in queries.data[query_offset:query_stop]:
        total = add_term(total, value, power)
    for value in X.data[row_offset:row_stop]:
        total = add_term(total, value, power)
    return total


@subroutine
def compute_all_sums(
    index: InvertedIndex, queries: SparseQueries, query: int, output: Any, scratch: Any
) -> Any:
    """Write the sums between `query` and all n rows to `output`, and return a pointer to it.

    It reads the posting lists in column order. `output` and `scratch` have n elements.
    """
    postings = index.postings
    power = index.power
    n = len(output)
    posting_rows = pointer(postings.indices, 0)
    posting_values = pointer(postings.data, 0)
    sums = pointer(output, 0)
    updated_sums = pointer(scratch, 0)
    if index.empty_sum and count_stored_values(queries.rows, query) == 0:
        output[:] = index.empty_sum
        return sums

    output[:] = 0
    next_posting = 0
    for entry in range(queries.rows.indptr[query], queries.rows.indptr[query + 1]):
        value = queries.rows.data[entry]
        list_start = postings.indptr[queries.preceding_list_counts[entry]]
        list_size = count_stored_values(postings, queries.list_indices[entry])
        unmatched_term = compute_term(value, power)
        _add_unmatched_postings(index, next_posting, list_start, sums)
        # Add the term of a row that stores nothing in this column to all rows, in a vectorised
        # loop, and then overwrite the sums of the rows in the posting list.
        for i in range(list_size):
            difference = posting_values[list_start + i] - value
            updated_sums[i] = add_term(sums[posting_rows[list_start + i]], difference, power)
        for row in range(n):
            sums[row] += unmatched_term
        for i in range(list_size):
            sums[posting_rows[list_start + i]] = updated_sums[i]
        next_posting = list_start + list_size
    _add_unmatched_postings(index, next_posting, len(postings.data), sums)

    for row in index.empty_rows:
        sums[row] = index.empty_sum
    return sums


@inline
def _add_unmatched_postings(index: InvertedIndex, start: int, stop: int, sums: Any) -> None:
    """Add the terms of postings `start` to `stop`, in whose columns the query stores nothing."""
    rows = pointer(index.postings.indices, 0)
    values = pointer(index.postings.data, 0)
    for i in range(start, stop):
        sums[rows[i]] = add_term(sums[rows[i]], values[i], index.power)
