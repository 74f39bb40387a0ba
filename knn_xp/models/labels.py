"""Class labels of any type, encoded as indices from 0 in sorted order."""

import math
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.arrays import is_device_array
from knn_xp.backend.inputs import check_finite, check_not_masked

# More classes than this are rejected as ids, unless they have two rows each on average.
_MAX_SPARSE_CLASSES = 8000


def are_labels(y: Any) -> bool:
    """Return whether `y` can only be classes: text, booleans or a categorical."""
    if type(y) is np.ndarray and y.dtype.kind in "iuf":
        return False
    if is_device_array(y):
        return namespace(y).isdtype(y.dtype, "bool")
    if hasattr(y, "iloc") and y.ndim == 2 and y.shape[1] == 1:
        y = y.iloc[:, 0]
    if str(getattr(y, "dtype", "")) == "category" or "dictionary" in str(getattr(y, "type", "")):
        return True
    check_not_masked(y)
    values = np.asarray(y)
    if values.dtype.kind == "O" and values.size:
        return all(isinstance(value, str | bool) for value in values.flat[:100])
    return values.dtype.kind in "bSTU"


def encode(y: Any, ctx: Context, name: str = "y") -> tuple[np.ndarray, Array]:
    """Return the sorted classes, on the host, and each label's index, on the device of `ctx`."""
    check_not_masked(y, name)
    classes, codes = _encode_on_device(y) if is_device_array(y) else _encode_on_host(y, name)
    if classes.dtype.kind in "Mm" and np.isnat(classes).any():
        raise ValueError(f"{name} has a missing label (NaT); drop or fill it first.")
    if classes.dtype.kind == "f":
        _check_float_classes(classes, y, name)
    _check_not_ids(len(classes), math.prod(codes.shape), name)
    return classes, ctx.asarray(codes, ctx.xp.int64)


def decode(classes: np.ndarray, codes: Array, ctx: Context) -> Array:
    """Return the labels at `codes`. Non-numeric labels stay on the host."""
    if classes.dtype.kind not in "biuf":
        return classes[to_host(codes)]
    xp = ctx.xp
    return xp.reshape(xp.take(ctx.asarray(classes), xp.reshape(codes, (-1,))), codes.shape)


def _check_not_ids(class_count: int, row_count: int, name: str) -> None:
    if class_count > max(_MAX_SPARSE_CLASSES, row_count / 2):
        raise ValueError(
            f"{name} has {class_count:,} classes in {row_count:,} rows, so it looks like an id; "
            f"more than {_MAX_SPARSE_CLASSES:,} classes need two rows each on average. Choose "
            "another target, or find the nearest rows with neighbors() and look up their ids."
        )


def _encode_on_device(y: Array) -> tuple[np.ndarray, Array]:
    xp = namespace(y)
    values = xp.astype(y, xp.int8) if xp.isdtype(y.dtype, "bool") else y
    unique_values = xp.sort(xp.unique_values(values))
    classes = to_host(xp.astype(unique_values, y.dtype))
    codes = xp.searchsorted(unique_values, xp.reshape(values, (-1,)))
    return classes, xp.reshape(codes, y.shape)


def _encode_on_host(y: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    labels = np.asarray(y)
    if labels.dtype.kind == "O":
        return _encode_objects(labels, name)
    if labels.dtype.kind == "U" and isinstance(y, list | tuple):  # NumPy converted any NaN to text
        classes, codes = _encode_objects(np.array(y, object), name)
        return classes.astype(str), codes
    return np.unique(labels, return_inverse=True)


def _encode_objects(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    distinct = set(labels.flat)
    _check_not_ids(len(distinct), labels.size, name)  # before the slow steps
    if any(map(_is_missing, distinct)):
        row = next(i for i, label in enumerate(labels.flat) if _is_missing(label))
        raise ValueError(f"{name} has a missing label (NaN) at row {row}; drop or fill it first.")
    try:
        classes = sorted(distinct)
    except TypeError:
        type_names = " and ".join(sorted({type(label).__name__ for label in distinct}))
        raise ValueError(f"{name} mixes labels of type {type_names}; use one type.") from None
    class_indices = {label: i for i, label in enumerate(classes)}
    codes = np.fromiter(map(class_indices.__getitem__, labels.flat), np.int64, labels.size)
    return np.fromiter(classes, object, len(classes)), codes.reshape(labels.shape)


def _is_missing(label: Any) -> bool:
    # NaN differs from itself, and a comparison with pandas' NA gives NA.
    return label is None or str(label == label) != "True"


def _check_float_classes(classes: np.ndarray, y: Any, name: str) -> None:
    if np.all(np.isfinite(classes)) and (len(classes) <= 20 or np.all(classes % 1 == 0)):
        return
    labels = to_host(y).ravel()
    invalid_rows = np.flatnonzero(~np.isfinite(labels))
    if len(invalid_rows):
        row = invalid_rows[0]
        value_name = "NaN" if np.isnan(labels[row]) else "infinity"
        raise ValueError(f"{name} holds {value_name} at row {row}; drop or fill it first.")
    if 2 * len(classes) > len(labels):
        raise ValueError(
            f"{name} looks continuous ({len(classes)} distinct values in {len(labels)} rows), "
            "but this loss needs classes; use loss='squared' or 'absolute'."
        )


def encode_groups(groups: Any, n: int) -> np.ndarray:
    """Convert the group labels of `n` rows to consecutive indices `(n,)` from 0."""
    check_not_masked(groups, "groups")
    labels = to_host(groups)
    if labels.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"groups has shape {labels.shape} but X has {n} rows; give one group for each row."
        )
    if labels.dtype.kind == "f":
        check_finite(labels.reshape(n, 1), "groups", Context.of())
        _, indices = np.unique(labels, return_inverse=True)
    else:
        _, indices = encode(labels if is_device_array(groups) else groups, Context.of(), "groups")
    return indices.ravel()
