"""Integers beyond 2⁵³, such as times in nanoseconds, whose differences float64 would lose.

Each such column is counted from an origin among its values, before anything becomes a float.
"""

import numbers
from typing import Any

import numpy as np

from knn_xp.backend.arrays import is_device_array, to_host

type Origin = tuple[int, ...] | None
"""What to subtract from each column; None if no column needs it."""

EXACT_INTEGERS = 2**53


def origin_of(X: Any) -> Origin:
    """For the rows `X` as the user gave them. Each origin is a float64 too, for float queries."""
    columns = _columns(X)
    origin = tuple(
        int(float(np.median(column))) if _is_beyond_floats(column) else 0 for column in columns
    )
    return origin if any(map(_is_beyond_floats, columns)) else None


def counted_from(X: Any, origin: tuple[int, ...]) -> np.ndarray:
    """`X − origin` as float64 `(..., n, p)`, rounded only after the subtraction."""
    pairs = zip(_columns(X), origin, strict=True)
    return np.stack([_difference(column, start) for column, start in pairs], axis=-1)


def check_distinct(X: Any, rows: np.ndarray, name: str) -> None:
    """Refuse integers in `X` that are equal as the floats in `rows`, though they differ."""
    for j, column in enumerate(_columns(X)):
        rounded = rows[..., j]
        if not (_is_beyond_floats(column) and np.abs(rounded).max() > EXACT_INTEGERS):
            continue
        if len(np.unique(rounded)) < len(np.unique(column)):
            raise ValueError(
                f"Column {j} of {name} holds integers from {column.min()} to {column.max()}, some "
                "of which float64 cannot tell apart. Use a coarser unit, or convert it to floats "
                "if such differences do not matter."
            )


def check_exact(values: np.ndarray, name: str) -> None:
    """Refuse integers that float64 would round, where an origin would fill in the zeros."""
    if _is_beyond_floats(values):
        large = values[np.abs(values.astype(float)) >= EXACT_INTEGERS].tolist()
        if rounded := next((value for value in large if float(value) != value), None):
            raise ValueError(
                f"{name} is sparse and holds the integer {rounded}, which float64 would round. "
                "Count such a column from a nearer origin, or convert it to floats."
            )


def _columns(X: Any) -> list[np.ndarray]:
    """Each column `(..., n)` in its own type."""
    if hasattr(X, "iloc") and X.ndim == 2:
        return [np.asarray(column) for _, column in X.items()]
    if hasattr(X, "schema"):
        return [np.asarray(X[name]) for name in getattr(X, "column_names", X.columns)]
    values = to_host(X) if is_device_array(X) or hasattr(X, "dtype") else np.array(X, object)
    columns = np.moveaxis(values, -1, 0) if values.ndim > 1 else [values.reshape(-1)]
    return [_narrowed(column) if column.dtype == object else column for column in columns]


def _narrowed(column: np.ndarray) -> np.ndarray:
    if all(isinstance(value, numbers.Integral) for value in column.flat):
        return np.array(column.tolist(), np.uint64 if column.min() >= 0 else np.int64)
    return column.astype(float)


def _is_beyond_floats(column: np.ndarray) -> bool:
    return column.dtype.kind in "iu" and max(-int(column.min()), int(column.max())) > EXACT_INTEGERS


def _difference(column: np.ndarray, start: int) -> np.ndarray:
    if column.dtype.kind not in "iu":
        return column.astype(float) - start
    # Each half of the 64 bits subtracts exactly, whatever the signs.
    wide = column.astype(np.uint64 if column.dtype.kind == "u" else np.int64)
    high, low = (wide >> 32).astype(float), (wide & 0xFFFFFFFF).astype(float)
    return (high - (start >> 32)) * 2.0**32 + (low - (start & 0xFFFFFFFF))
