"""The columns of a table of mixed types: their kinds, and their values as numbers or labels.

Every column becomes a NumPy or pandas array first, so all frame libraries follow the same rules.
"""

__lazy_modules__ = ["pandas"]

import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from knn_xp.backend.arrays import is_device_array, to_host
from knn_xp.backend.column_types import column_names
from knn_xp.backend.inputs import check_not_masked
from knn_xp.backend.sparse import is_sparse

type ColumnValues = Any
"""A 1-D NumPy array, or one of pandas' extension arrays."""

type ColumnKind = Literal["number", "boolean", "time", "category", "empty"]
"""An "empty" column has only missing values, so its dtype says nothing about its meaning."""

_KINDS_BY_DTYPE_KIND: dict[str, ColumnKind] = {
    "b": "boolean",
    "i": "number",
    "u": "number",
    "f": "number",
    "m": "time",
    "M": "time",
}
# The keys are results of `pandas.api.types.infer_dtype`.
_KINDS_BY_INFERRED_TYPE: dict[str, ColumnKind] = {
    "boolean": "boolean",
    "integer": "number",
    "floating": "number",
    "mixed-integer-float": "number",
    "decimal": "number",
    "date": "time",
    "datetime": "time",
    "datetime64": "time",
    "period": "time",
    "time": "time",
    "timedelta": "time",
    "timedelta64": "time",
}
_DAY = np.timedelta64(1, "D")


def is_numeric_array(X: Any) -> bool:
    """Return True if `X` holds only numbers, and has neither column names nor column dtypes."""
    if is_device_array(X) or is_sparse(X):
        return True
    if hasattr(X, "columns") or hasattr(X, "to_numpy") or isinstance(X, Mapping):
        return False
    if isinstance(X, list | tuple) and X and isinstance(X[0], str):
        return False  # NumPy would pad every string to the length of the longest.
    try:
        return np.asarray(X).dtype.kind in "biufc"
    except ValueError:  # The checks of numeric input report rows of different lengths.
        return True


def split_columns(table: Any, name: str) -> tuple[tuple[Any, ...] | None, list[Any]]:
    """Return the column names of `table`, or None if it has none, and its columns.

    The columns are not converted yet, since a caller may need only some. See `to_values`.
    """
    if isinstance(table, pd.DataFrame):  # Its columns are attributes, so it is recognised first.
        return tuple(table.columns), [column for _, column in table.items()]
    if isinstance(table, pd.Series):
        return None, [table]
    if hasattr(table, "collect"):
        raise TypeError(f"{name} is a lazy frame; pass {name}.collect().")
    if hasattr(table, "schema"):
        columns = table.get_columns() if hasattr(table, "get_columns") else table.columns
        return column_names(table), list(columns)
    if hasattr(table, "to_arrow") or hasattr(table, "to_pylist"):  # A series, or an Arrow array.
        return None, [table]

    check_not_masked(table, name)
    if is_sparse(table):
        table = table.toarray()
    elif is_device_array(table):
        table = to_host(table)
    try:
        frame = pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be one table, with rows and columns: {error}.") from None
    names, columns = split_columns(frame, name)
    return None if isinstance(frame.columns, pd.RangeIndex) else names, columns


def to_values(column: Any) -> ColumnValues:
    """Convert a column from `split_columns`. Numbers that NumPy can hold are not copied."""
    if not isinstance(column, pd.Series):
        is_polars = hasattr(column, "to_arrow")
        type_name = str(column.dtype if is_polars else column.type).lower()
        if type_name in ("int64", "uint64"):  # With a missing value, NumPy would round them.
            return pd.arrays.ArrowExtensionArray(column.to_arrow() if is_polars else column)
        if type_name.startswith(("float", "double", "int", "uint")):
            return np.asarray(column)
        column = column.to_pandas(date_as_object=False)
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def infer_kind(values: ColumnValues) -> ColumnKind:
    """Infer the kind of a column from its dtype or, if that is `object`, from its values."""
    dtype = values.dtype
    is_missing = pd.isna(values)
    if is_missing.all():
        return "empty"
    if dtype.kind in _KINDS_BY_DTYPE_KIND:
        return _KINDS_BY_DTYPE_KIND[dtype.kind]
    if _is_text(values) or _is_categorical(values):
        return "category"
    objects = np.asarray(values[~is_missing], dtype=object)
    kind = _KINDS_BY_INFERRED_TYPE.get(pd.api.types.infer_dtype(objects))
    if kind is not None:
        return kind
    return "number" if all(isinstance(value, numbers.Number) for value in objects) else "category"


def remove_categorical_dtype(values: ColumnValues) -> ColumnValues:
    """Return a categorical column as plain values, and any other unchanged."""
    return np.asarray(values, dtype=object) if _is_categorical(values) else values


def read_numbers(values: ColumnValues) -> np.ndarray:
    """Read a column of numbers or Booleans as float64, with NaN for a missing value."""
    if values.dtype.kind == "c":
        raise TypeError("complex numbers are not supported")
    if isinstance(values, np.ndarray) and values.dtype.kind != "O":
        return values.astype(float, copy=False)
    return convert_present_values(values, lambda present: np.asarray(present, dtype=float))


def read_days(values: ColumnValues) -> np.ndarray:
    """Read a column of times as days: since 1970 in UTC, since midnight, or of a duration."""
    return convert_present_values(values, _convert_to_days)


def convert_present_values(
    values: ColumnValues, convert: Callable[[ColumnValues], np.ndarray]
) -> np.ndarray:
    """Return `convert` of the values that are present, with NaN for the missing ones."""
    is_present = ~pd.isna(values)
    converted = np.full(len(values), np.nan)
    converted[is_present] = convert(values[is_present])
    return converted


def factorize_labels(values: ColumnValues) -> tuple[np.ndarray, ColumnValues]:
    """Return each row's index into the distinct labels, or -1 if it is missing, and those labels.

    Labels are text, so that a category is the same in every dtype and library.
    """
    if _is_text(values):
        return values.factorize()
    value_indices, distinct_values = pd.factorize(values)
    spellings = pd.array([_format_label(value) for value in distinct_values.tolist()], dtype="str")
    label_indices, labels = spellings.factorize()
    return np.append(label_indices, -1)[value_indices], labels


def _is_text(values: ColumnValues) -> bool:
    return not isinstance(values, np.ndarray) and values.dtype.type is str


def _is_categorical(values: ColumnValues) -> bool:
    if isinstance(values, np.ndarray):
        return False
    return values.dtype.name.startswith(("category", "dictionary"))


def _convert_to_days(times: ColumnValues) -> np.ndarray:
    if times.dtype.kind not in "mM":
        times = _convert_time_objects(np.asarray(times, dtype=object))
    if times.dtype.kind == "M":
        return np.asarray(times, dtype="datetime64[us]").view("timedelta64[us]") / _DAY
    return np.asarray(times) / _DAY


def _convert_time_objects(times: np.ndarray) -> "pd.Index":
    """Convert dates, periods, durations or times of day to a dtype of instants or durations."""
    match pd.api.types.infer_dtype(times):
        case "period":
            return pd.PeriodIndex(times).to_timestamp()
        case "time":
            return pd.to_timedelta([time.strftime("%H:%M:%S.%f") for time in times])
        case "timedelta" | "timedelta64":
            return pd.to_timedelta(times)
        case _:
            return pd.to_datetime(times, utc=True)


def _format_label(value: Any) -> str:
    """A missing value turns a column of integers into floats, so 1.0 is the same label as 1."""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return str(value)
