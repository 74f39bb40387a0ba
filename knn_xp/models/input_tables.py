"""A study's data in the user's own types, for other libraries' estimators and transformers."""

__lazy_modules__ = ["sklearn.utils"]

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from knn_xp.backend import to_host
from knn_xp.backend.arrays import is_device_array
from knn_xp.backend.tiles import tiles
from knn_xp.models.formatting import strip_addresses

_NUMERIC_KINDS = "biuf"
_HASHED_BYTES_PER_TILE = 2**20


@dataclass(frozen=True)
class InputTables:
    """Tables of any type, on the host. The row indices of `X_test` continue those of `X`."""

    X: Any
    y: Any
    groups: Any = None
    X_test: Any = None

    @property
    def values_per_row(self) -> int:
        """The approximate number of stored values in a row of `X`."""
        n, *row_shape = get_table_shape(self.X)
        if hasattr(self.X, "nnz"):
            return 1 + self.X.nnz // n
        return math.prod(row_shape)

    def take_features(self, row_indices: np.ndarray, queries: Any = None) -> Any:
        """Copy the rows at `row_indices`, which are either all in `X` or all in `X_test`.

        `queries`, if given, is a table in place of `X_test`.
        """
        n = get_table_shape(self.X)[0]
        if row_indices[0] < n:
            return take_table_rows(self.X, row_indices)
        return take_table_rows(self.X_test if queries is None else queries, row_indices - n)

    def compute_digest(self) -> bytes:
        """Hash the values, names and types. The digest is the same in every process."""
        digest = hashlib.sha256()
        for chunk in _serialize_value([self.X, self.y, self.groups, self.X_test]):
            digest.update(chunk)
        return digest.digest()


def as_table(X: Any) -> Any:
    """Convert `X` only as far as estimators and row indexing require.

    Device arrays move to the host, sparse matrices become CSR, lists of numbers become arrays, and
    a flat sequence of numbers becomes one feature.
    """
    if hasattr(X, "tocsr"):
        return X.tocsr()
    if is_device_array(X):
        X = to_host(X)
    elif not hasattr(X, "shape"):
        X = _convert_sequence(X)
    if len(getattr(X, "shape", ())) == 1:
        values = np.asanyarray(X)
        if values.dtype.kind in _NUMERIC_KINDS:
            return values[:, None]
    return X


def as_values(y: Any) -> Any:
    """Convert targets or groups to a host array or series. A single column is flattened."""
    if is_device_array(y) or not hasattr(y, "shape"):
        y = to_host(y)
    if y.shape[1:] != (1,):
        return y
    return y.iloc[:, 0] if hasattr(y, "iloc") else np.asarray(y)[:, 0]


def get_table_shape(table: Any) -> tuple[int, ...]:
    """Return the shape of `table`. A list has one axis, whatever its rows hold."""
    return tuple(table.shape) if hasattr(table, "shape") else (len(table),)


def take_table_rows(table: Any, row_indices: np.ndarray) -> Any:
    """Copy the rows at `row_indices` into a table of the same type."""
    if isinstance(table, np.ndarray):
        return table[row_indices]
    return _safe_indexing(table, row_indices)


def _convert_sequence(X: Any) -> Any:
    """Convert a sequence of rows to a numeric array if possible, and otherwise to a list."""
    if isinstance(X, str | Mapping) or not hasattr(X, "__len__"):
        raise TypeError(f"X must be a table or a sequence of rows, not {type(X).__name__}.")
    rows = list(X)
    if rows and isinstance(rows[0], str | bytes):
        return rows  # NumPy would pad every document to the length of the longest.
    with suppress(ValueError):  # The rows differ in length.
        values = np.asarray(rows)
        if values.dtype.kind in _NUMERIC_KINDS:
            return values
    return rows


def _serialize_value(value: Any) -> Iterator[bytes]:
    """Yield bytes that identify `value`, whatever its memory layout. Checkpoints depend on them."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        yield f"{value!r},".encode()
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
        yield f"{value.dtype}{value.shape}".encode()
        rows = np.atleast_1d(value)
        for tile in tiles(len(rows), _HASHED_BYTES_PER_TILE * len(rows) // max(1, rows.nbytes)):
            yield rows[tile].tobytes()
    else:
        yield b"["
        for component in _list_components(value):
            yield from _serialize_value(component)
        yield b"]"


def _list_components(value: Any) -> Sequence[Any]:
    """List the simpler values that together identify a container, a table or another object."""
    if isinstance(value, np.ndarray):
        return [value.shape, *value.flat]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Set):
        return sorted(map(repr, value))
    if hasattr(value, "tocsr"):
        csr = value.tocsr().sorted_indices()
        return [csr.shape, csr.indptr.astype(np.int64), csr.indices.astype(np.int64), csr.data]
    if isinstance(value, Mapping) or (hasattr(value, "iloc") and value.ndim == 2):
        return list(value.items())
    if hasattr(value, "schema"):
        # `columns` holds the names in polars, and the columns themselves in pyarrow.
        columns = [value[column] if isinstance(column, str) else column for column in value.columns]
        return [str(value.schema), *columns]
    if hasattr(value, "__array__"):
        dtype: Any = getattr(value, "dtype", None)
        categories = [list(dtype.categories), dtype.ordered] if hasattr(dtype, "ordered") else None
        return [str(dtype), categories, np.asarray(value)]
    return [strip_addresses(repr(value))]
