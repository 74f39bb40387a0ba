"""Finding the rows that are copies of each other. They are numbered on the host."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.sparse import SparseArray, by_row, is_sparse

_ODD = np.uint64(0x9E3779B97F4A7C15)


def number_copies(*tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of each member of `tables` `(batch | 1, n, any)`, side by side.

    Returns one row for each number, `(batch, most)`, and each row's number, `(batch, n)`. A member
    with fewer numbers than `most` repeats its rows to fill up. In the rare case that different
    rows hash alike, copies among them may get several numbers.
    """
    batch, n = max(len(table) for table in tables), tables[0].shape[1]
    tables = tuple(np.broadcast_to(table, (batch, *table.shape[1:])) for table in tables)
    columns = [table[..., j] for table in tables for j in range(table.shape[2])]
    keys = hashes(columns)
    order = np.argsort(keys, axis=1)
    keys = np.take_along_axis(keys, order, axis=1)
    starts = np.ones((batch, n), bool)
    starts[:, 1:] = keys[:, 1:] != keys[:, :-1]
    member, place = np.nonzero(~starts)
    row, before = order[member, place], order[member, place - 1]
    differs = np.zeros(len(row), bool)
    for column in columns:
        differs |= column[member, row] != column[member, before]
    starts[member, place] = differs
    numbers, counts = np.empty_like(order), starts.sum(axis=1, keepdims=True)
    np.put_along_axis(numbers, order, starts.cumsum(axis=1) - 1, axis=1)
    offsets = counts.cumsum(axis=0) - counts
    return order[starts][offsets + np.arange(counts.max()) % counts], numbers


def comparable(X: Array) -> np.ndarray:
    """Rows `(..., n, p)` as `number_copies` takes them. A sparse row becomes one number."""
    if not isinstance(X, SparseArray):
        return to_host(X)
    used, places = np.unique(X.numbers, return_inverse=True)
    rows = SparseArray(X.source, used).matrix()
    _, first, groups = np.unique(sparse_hashes(rows), return_index=True, return_inverse=True)
    keys = first[groups]
    later = np.flatnonzero(keys != np.arange(len(keys)))
    differing = later[np.diff((rows[later] != rows[keys[later]]).indptr) > 0]
    keys[differing] = differing
    return keys[places].reshape(*X.shape[:-1], 1)


def may_have_copies(X: Array, share: float, ctx: Context) -> bool:
    """False if the first column of `X` `(n, p)` shows that at most `share` of its rows repeat."""
    column = ctx.xp.sort(comparable(X)[:, 0] if is_sparse(X) else X[:, 0], stable=False)
    return int(ctx.xp.count_nonzero(column[1:] == column[:-1])) > share * X.shape[0]


def totals(numbers: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum `(batch, count)` of `values` for each of `numbers`; both are `(batch | 1, n)`."""
    numbers, values = np.broadcast_arrays(numbers, values)
    bins = numbers + count * np.arange(len(numbers))[:, None]
    return np.bincount(bins.ravel(), values.ravel(), len(bins) * count).reshape(-1, count)


def hashes(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A 64-bit number for each row, from its values in `columns`, which are `(batch, n)` each."""
    keys = np.zeros((1, 1), np.uint64)
    for column in columns:
        bits = np.add(column, 0.0, dtype=float).view(np.uint64)  # adding 0 makes −0 into 0
        bits ^= keys
        keys = (bits ^ (bits >> np.uint64(32))) * _ODD
    return keys


def sparse_hashes(rows: Any) -> np.ndarray:
    """`hashes` for the rows of a `csr_array`. Stored zeros do not count."""
    keys = hashes([rows.indices[None], rows.data[None]])[0]
    keys ^= keys >> np.uint64(29)
    keys *= rows.data != 0
    return by_row(np.add, keys, rows.indptr)
