"""Time and categorical columns, which NumPy would convert to numbers without an error."""

from typing import Any

import numpy as np

NUMPY_TIME_TYPES = (np.datetime64, np.timedelta64)
# The lower-case type names of NumPy, pandas, polars and pyarrow start with these.
_TIME_PREFIXES = ("date", "time", "duration", "period")
_CATEGORICAL_PREFIXES = ("categor", "enum", "dictionary")


def column_names(x: Any) -> tuple[Any, ...] | None:
    """The columns of a data frame, or None for anything else."""
    names = getattr(x, "column_names", getattr(x, "columns", None))  # pyarrow has both
    return None if names is None else tuple(names)


def check_no_time_columns(table: Any, name: str) -> None:
    """Raise `ValueError` if a data frame has a column of dates, times or durations.

    Such a column converts to ticks whose unit depends on its type, so the same instant would be a
    different number in a Date and in a Datetime.
    """
    indices = _find_columns(table, _TIME_PREFIXES)
    columns = column_names(table)
    if not indices or columns is None or len(table) == 0:
        return
    index = indices[0]
    value = table.iloc[0, index] if hasattr(table, "iloc") else table[columns[index]][0]
    raise ValueError(
        f"{name} holds the time {value} at row 0, column {columns[index]!r}; convert it to "
        "numbers first, such as the days since a fixed date."
    )


def check_no_categorical_columns(features: Any, name: str) -> None:
    """Raise `ValueError` if a data frame has a categorical column, or a series is categorical."""
    indices = _find_columns(features, _CATEGORICAL_PREFIXES)
    if not indices:
        return
    columns = column_names(features) or (getattr(features, "name", None) or 0,)
    raise ValueError(
        f"{name} holds categories in column {columns[indices[0]]!r}, and categories have no "
        "numeric scale. Encode the column as indicators, with pandas.get_dummies or "
        "OneHotEncoder, or cast it to float if its values are quantities."
    )


def convert_times_to_ticks(rows: Any) -> Any:
    """`rows` with times beside numbers replaced by their ticks; any other input is unchanged.

    Version 0.4 trained on such ticks, so the fits that it pickled need their queries in this form.
    """
    if hasattr(rows, "with_columns"):
        indices = _find_columns(rows, _TIME_PREFIXES)
        if indices and np.asarray(rows.head(1)).dtype.kind in "iuf":
            return rows.with_columns(rows.to_series(index).to_physical() for index in indices)
    elif isinstance(rows, list | tuple) or (type(rows) is np.ndarray and rows.dtype == object):
        values = np.array(rows, dtype=object)
        has_times = any(isinstance(value, NUMPY_TIME_TYPES) for value in values.flat)
        if has_times and np.asarray(rows).dtype == object:
            return values.astype(float)
    return rows


def _find_columns(x: Any, prefixes: tuple[str, ...]) -> list[int]:
    """The indices of the columns whose type name starts with one of `prefixes`."""
    types = _get_column_types(x)
    # Formatting a type is slow, and a wide frame has few distinct types.
    matching = {dtype for dtype in set(types) if str(dtype).lower().startswith(prefixes)}
    if not matching:
        return []
    return [index for index, dtype in enumerate(types) if dtype in matching]


def _get_column_types(x: Any) -> list[Any]:
    """The type of each column of a data frame, or of a series. Arrays and lists have none."""
    if isinstance(x, np.ndarray):
        return []
    if hasattr(x, "column_names"):
        return list(x.schema.types)
    if hasattr(x, "columns"):
        return list(getattr(x, "dtypes", ()))
    if hasattr(x, "to_pylist"):
        return [x.type]
    return [x.dtype] if hasattr(x, "to_numpy") and hasattr(x, "dtype") else []
