"""SciPy's sparse rows, behind the little of an array's interface that moves rows about."""

__lazy_modules__ = ["scipy.sparse"]

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array, vstack

from knn_xp.backend.arrays import Array
from knn_xp.backend.pickles import State, Storable

_CELLS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class SparseArray(Storable):
    """The rows `numbers` `(..., n)` of `source`, as an array `(..., n, p)` on the host.

    Indexing, `np.take`, `np.reshape` and `np.broadcast_to` act on the numbers, and copy no row. So
    tiles, folds and batches are made as for dense rows. They must leave the last axis as it is.
    """

    source: Any
    """A `csr_array` of finite values, with sorted indices and no duplicates. It may store zeros."""
    numbers: np.ndarray
    device: ClassVar[str] = "cpu"

    _pickle_kind = "SparseArray"

    @classmethod
    def of(cls, matrix: Any) -> Self:
        return cls(matrix, np.arange(matrix.shape[0]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.numbers.shape, self.source.shape[1])

    @property
    def ndim(self) -> int:
        return self.numbers.ndim + 1

    @property
    def dtype(self) -> Any:
        return self.source.dtype

    def matrix(self) -> Any:
        """The rows, end to end, as a `csr_array` that may share its memory with the user's."""
        numbers = self.numbers.ravel()
        whole = len(numbers) == self.source.shape[0] and np.all(np.diff(numbers) == 1)
        return self.source if whole else self.source[numbers]

    def lengths(self) -> np.ndarray:
        """How many values each row stores."""
        ends = self.source.indptr
        return (ends[self.numbers + 1] - ends[self.numbers]).astype(np.int64)

    def __getitem__(self, key: Any) -> Self:
        key = key if isinstance(key, tuple) else (key,)
        spans = any(part is Ellipsis for part in key[:-1])
        if spans or sum(x is not None and x is not Ellipsis for x in key) == self.ndim:
            if key[-1] != slice(None):
                raise _would_be_dense()
            key = key[:-1]
        return replace(self, numbers=self.numbers[key])

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.reshape, np.broadcast_to):
            return replace(self, numbers=function(self.numbers, args[1][:-1]))
        if function is np.take and 0 <= options["axis"] < self.numbers.ndim:
            return replace(self, numbers=np.take(self.numbers, args[1], **options))
        raise _would_be_dense()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise _would_be_dense()

    def _get_state(self) -> State:
        return {"matrix": self.source, "row_indices": self.numbers}

    def _set_state(self, state: State) -> None:
        SparseArray.__init__(self, state["matrix"], state["row_indices"])


class Graph(SparseArray):
    """Precomputed distances, in any order. One that is not stored is unknown, and is not zero.

    Its columns stand for training rows, so unlike features they can be selected.
    """

    _pickle_kind = "Graph"

    def __getitem__(self, key: Any) -> Self:
        if isinstance(key, tuple) and len(key) == self.ndim:
            *row_key, column_key = key
            if not isinstance(column_key, slice) or column_key != slice(None):
                return replace(self, source=self.source[:, column_key])[tuple(row_key)]
        return super().__getitem__(key)

    def take_columns(self, columns: np.ndarray) -> Self:
        """Each member of this `(batch | 1, m, n)` graph at its `columns` `(batch | 1, count)`."""
        batch_size, row_count = max(self.shape[0], len(columns)), self.shape[1]
        matrices = [
            self[member % self.shape[0]].matrix()[:, columns[member % len(columns)]]
            for member in range(batch_size)
        ]
        numbers = np.arange(batch_size * row_count).reshape(batch_size, row_count)
        return type(self)(vstack(matrices, "csr"), numbers)


def is_sparse(x: Any) -> bool:
    """Whether `x` is sparse, as a user gave it or as it was checked. This imports nothing."""
    return isinstance(x, SparseArray) or hasattr(x, "tocsr")


def row_size(X: Array) -> int:
    """About how many numbers a row of `X` takes in memory."""
    if isinstance(X, SparseArray):
        return 1 + 2 * X.source.nnz // max(1, X.source.shape[0])
    return X.shape[-1]


def stored_like(rows: Array, X: Array) -> Array:
    """`rows` as sparse or dense as `X` is. Make only a tile of them dense at a time."""
    if isinstance(rows, SparseArray) == isinstance(X, SparseArray):
        return rows
    if isinstance(rows, Graph) or isinstance(X, Graph):  # zeros and gaps differ there
        return rows
    if isinstance(rows, SparseArray):
        return rows.matrix().toarray().reshape(rows.shape)
    *leading, p = rows.shape
    flat, dtype = rows.reshape(-1, p), np.promote_types(rows.dtype, np.float32)
    parts = np.array_split(flat, 1 + flat.size // max(p, _CELLS_AT_ONCE))
    matrix = vstack([csr_array(part.astype(dtype)) for part in parts], "csr")
    if rows.dtype.kind != "f":  # whole numbers give float64 results
        matrix = matrix.astype(float)
    return SparseArray(matrix, np.arange(math.prod(leading)).reshape(leading))


def canonical(x: Any) -> Any:
    """A 2-D sparse array of any format as a `SparseArray.source`. `x` is left as it was."""
    if x.format == "csr" and x.has_canonical_format:
        return csr_array(x)
    matrix = csr_array(x.tocsr(copy=True))
    matrix.sum_duplicates()
    if x.format in ("coo", "csr", "csc") and matrix.nnz < x.nnz and x.dtype.kind == "f":
        # SciPy's sort is not stable, and `toarray` adds duplicates in the order that they came.
        given = x.tocoo()
        order = np.lexsort((given.col, given.row))
        rows, columns = given.row[order], given.col[order]
        places = np.cumsum((np.diff(rows, prepend=-1) != 0) | (np.diff(columns, prepend=-1) != 0))
        matrix.data[:] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(matrix.data, places - 1, given.data[order])
    return matrix


def with_values(matrix: Any, values: np.ndarray) -> Any:
    """A `csr_array` with other `values` in the places that `matrix` stores."""
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def by_row(combine: np.ufunc, values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`combine.reduce` of each row's `values`, or 0. `ends` is an `indptr`."""
    found, filled = np.zeros(len(ends) - 1, values.dtype), np.flatnonzero(np.diff(ends))
    found[filled] = combine.reduceat(values, ends[filled])
    return found


def _would_be_dense() -> TypeError:
    return TypeError("This needs dense rows, and they are sparse; pass X.toarray().")
