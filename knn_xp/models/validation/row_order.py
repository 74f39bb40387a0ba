"""An order of a table's rows that depends on their values and not on their indices.

Rows are sorted rather than hashed, so a change of units or of rounding leaves the order as it is.
"""

__lazy_modules__ = ["sklearn.utils"]

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from knn_xp.backend import to_host
from knn_xp.backend.arrays import is_device_array
from knn_xp.backend.copies import hashes
from knn_xp.backend.sparse import SparseArray, by_row
from knn_xp.backend.tiles import tiles
from knn_xp.models.formatting import strip_addresses

_HASHED_VALUES_PER_TILE = 2**14


def rank_rows(columns: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Count the rows that precede each row in lexicographic order. Equal rows get equal ranks.

    `columns` is consumed only until all rows differ.
    """
    ranks = np.zeros(row_count, np.int64)
    tied_rows = np.arange(row_count)
    for column in columns:
        codes = np.unique(column[tied_rows], return_inverse=True)[1]
        prefixes = ranks[tied_rows] * row_count
        keys, key_indices, key_counts = np.unique(
            prefixes + codes, return_inverse=True, return_counts=True
        )
        key_starts = np.cumsum(key_counts) - key_counts
        prefix_starts = key_starts[np.searchsorted(keys, keys - keys % row_count)]
        ranks[tied_rows] += (key_starts - prefix_starts)[key_indices]
        tied_rows = tied_rows[key_counts[key_indices] > 1]
        if len(tied_rows) == 0:
            break
    return ranks


def rank_groups(row_ranks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Make a sort key for each group from the ranks of its rows, whatever its label."""
    keys = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(keys, groups, _hash_values(row_ranks))
    return keys


def iterate_columns(table: Any) -> Iterator[np.ndarray]:
    """Yield sortable host columns of an array, frame, sparse matrix or list."""
    if isinstance(table, SparseArray):
        table = table.matrix()
    if hasattr(table, "tocsr"):
        yield from _iterate_sparse_keys(table)
    elif is_device_array(table):
        for index in range(table.shape[1]):
            yield to_host(table[:, index])
    elif isinstance(table, np.ndarray):
        yield from map(_to_sortable, table.reshape(len(table), -1).T)
    elif len(getattr(table, "shape", ())) == 2:
        for index in range(table.shape[1]):
            yield _to_sortable(np.asarray(_safe_indexing(table, index, axis=1)))
    else:
        yield _to_text(table)


def iterate_distance_keys(distances: Any) -> Iterator[np.ndarray]:
    """Like `iterate_columns`, for a square matrix whose columns are permuted with its rows."""
    if isinstance(distances, SparseArray):
        distances = distances.matrix()
    if hasattr(distances, "tocsr"):
        yield by_row(np.add, _hash_values(distances.data), distances.indptr)
        return
    if not is_device_array(distances):
        distances = np.asarray(distances)
    row_count, column_count = distances.shape
    keys = np.empty(row_count, np.uint64)
    for rows in tiles(row_count, _HASHED_VALUES_PER_TILE // column_count):
        keys[rows] = _hash_values(to_host(distances[rows, :])).sum(axis=1)
    yield keys


def _iterate_sparse_keys(matrix: Any) -> Iterator[np.ndarray]:
    """Yield two keys for each row's first nonzero, two for its second, and so on.

    They order the rows as the dense columns would: an earlier nonzero outweighs all later ones.
    """
    matrix = matrix.tocsr(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    row_count, column_count = matrix.shape
    lengths = np.diff(matrix.indptr)
    for position in range(lengths.max()):
        rows = np.flatnonzero(lengths > position)
        entries = matrix.indptr[rows] + position
        values = np.zeros(row_count)
        significances = np.zeros(row_count)
        values[rows] = matrix.data[entries]
        significances[rows] = np.sign(values[rows]) * (column_count - matrix.indices[entries])
        yield significances
        yield values


def _hash_values(values: np.ndarray) -> np.ndarray:
    """Hash each value non-linearly, so that a sum of hashes identifies a multiset."""
    keys = hashes([np.atleast_2d(values)]).reshape(values.shape)
    return keys ^ (keys >> np.uint64(29))


def _to_sortable(column: np.ndarray) -> np.ndarray:
    return _to_text(column) if column.dtype.kind in "OT" else column


def _to_text(values: Iterable[Any]) -> np.ndarray:
    return np.array([strip_addresses(repr(value)) for value in values], dtype=object)
