"""An inverted index: for each column, the posting list of the rows that store a value in it."""

__lazy_modules__ = ["scipy.sparse"]

from typing import Any

import numpy as np
from scipy.sparse import csr_array, get_index_dtype


class PostingLists:
    """`matrix` is the transpose of the `csr_array` `rows`, with one more list that is empty.

    If most columns are empty, they get no list, so that its size follows the stored values.
    """

    def __init__(self, rows: Any) -> None:
        n, list_count = rows.shape
        list_indices = rows.indices
        self._used_columns = None
        if list_count > 2 * rows.nnz:
            self._used_columns, list_indices = _compact_columns(rows.indices, rows.shape[1])
            list_count = len(self._used_columns)
        dtype = get_index_dtype(maxval=max(n, list_count + 1, rows.nnz))
        list_indices = list_indices.astype(dtype, copy=False)
        indptr = rows.indptr.astype(dtype, copy=False)
        compacted = csr_array((rows.data, list_indices, indptr), shape=(n, list_count + 1))
        self.matrix = compacted.tocsc().T

    def find_lists(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of lists before each of `columns`, and the index of its own list.

        A column without a list gets the last, empty one.
        """
        used = self._used_columns
        if used is None:
            return columns, columns
        preceding_counts = np.searchsorted(used, columns)
        has_list = len(used) > 0 and used.take(preceding_counts, mode="clip") == columns
        return preceding_counts, np.where(has_list, preceding_counts, len(used))


def _compact_columns(columns: np.ndarray, p: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `columns`, and the index of each of `columns` among them."""
    if p > 8 * len(columns):
        return np.unique(columns, return_inverse=True)
    # A lookup table is faster than a sort.
    is_used = np.zeros(p, bool)
    is_used[columns] = True
    used = np.flatnonzero(is_used)
    new_indices = np.empty(p, columns.dtype)
    new_indices[used] = np.arange(len(used))
    return used.astype(columns.dtype), new_indices.take(columns)
