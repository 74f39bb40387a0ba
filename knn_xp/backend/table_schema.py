"""A table of mixed types as one float64 matrix, so that rows can be split, tiled and stored.

The conversion computes no statistic of the rows, so one conversion serves every training set that
is drawn from them. In the matrix, NaN is a missing value, a Boolean is 0 or 1, a time is a number
of days, and a category is its index among the column's sorted labels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from knn_xp.backend.inputs import Columns
from knn_xp.backend.origins import counted_from, origin_of
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.table_columns import (
    ColumnKind,
    ColumnValues,
    convert_present_values,
    factorize_labels,
    infer_kind,
    read_days,
    read_numbers,
    remove_categorical_dtype,
    split_columns,
    to_values,
)

UNKNOWN_CODE = -1
"""The code of a category that is not among the column's labels."""

_PLURALS = {"number": "numbers", "boolean": "Booleans", "time": "times", "category": "text"}


@dataclass(frozen=True, eq=False)
class TableSchema(Storable):
    """How each column of a table is converted. All fields but `names` have one entry a column."""

    names: Columns
    kinds: tuple[ColumnKind, ...]
    labels: tuple[np.ndarray | None, ...]
    """For a column of categories, the sorted labels, as an object array of strings."""
    origins: tuple[int, ...]
    """What is subtracted from integers that float64 would round; otherwise 0."""

    _pickle_kind = "TableSchema"

    @classmethod
    def from_numbers(cls, names: Columns, p: int) -> Self:
        """Return the schema of an array with `p` columns."""
        kind: ColumnKind = "number"
        return cls(names, kinds=(kind,) * p, labels=(None,) * p, origins=(0,) * p)

    @property
    def keeps_numbers(self) -> bool:
        """Whether the matrix holds the table's own values."""
        return not ("category" in self.kinds or "time" in self.kinds or any(self.origins))

    def convert_rows(self, table: Any, name: str) -> np.ndarray:
        """Convert further rows to `(m, p)`. Named columns are matched, and others are skipped."""
        names, columns = split_columns(table, name)
        indices = find_column_indices(names, len(columns), self.names, len(self.kinds), name)
        matrix = _allocate_matrix(len(columns[0]), len(indices))
        for index, source_index in enumerate(indices):
            with _name_column_in_errors(name, names, source_index):
                matrix[:, index] = self._convert_column(to_values(columns[source_index]), index)
        return matrix

    def _convert_column(self, values: ColumnValues, index: int) -> np.ndarray | float:
        expected_kind = self.kinds[index]
        if expected_kind == "empty":
            return np.nan
        if expected_kind == "category":
            label_indices, labels = factorize_labels(values)
            codes_by_label = self._codes_by_label[index]
            codes = [codes_by_label.get(label, UNKNOWN_CODE) for label in labels.tolist()]
            return _look_up_codes(label_indices, np.array(codes))

        values = remove_categorical_dtype(values)
        kind = infer_kind(values)
        if kind == "empty":
            return np.nan
        if kind != expected_kind and {kind, expected_kind} != {"number", "boolean"}:
            raise ValueError(
                f"it holds {_PLURALS[kind]}, but the training rows held "
                f"{_PLURALS[expected_kind]}; convert it to the same type"
            )
        if kind == "time":
            return read_days(values)
        return _read_finite_numbers(values, self.origins[index])

    @cached_property
    def _codes_by_label(self) -> dict[int, dict[str, int]]:
        """By the index of each category column."""
        return {
            index: {label: code for code, label in enumerate(labels)}
            for index, labels in enumerate(self.labels)
            if labels is not None
        }

    def _get_state(self) -> State:
        return {
            "names": self.names,
            "kinds": self.kinds,
            "labels": self.labels,
            "origins": self.origins,
        }

    def _set_state(self, state: State) -> None:
        TableSchema.__init__(self, **state)


def convert_table(table: Any, name: str = "X") -> tuple[TableSchema, np.ndarray]:
    """Infer the schema of `table`, and return it with the rows as `(n, p)`."""
    names, columns = split_columns(table, name)
    matrix = _allocate_matrix(len(columns[0]) if columns else 0, len(columns))
    kinds = []
    labels: list[np.ndarray | None] = [None] * len(columns)
    origins = [0] * len(columns)
    for index, column in enumerate(columns):
        with _name_column_in_errors(name, names, index):
            values = to_values(column)
            kind = infer_kind(values)
            if kind == "empty":
                matrix[:, index] = np.nan
            elif kind == "category":
                matrix[:, index], labels[index] = _encode_categories(values)
            elif kind == "time":
                matrix[:, index] = read_days(values)
            else:
                origins[index] = _choose_origin(values)
                matrix[:, index] = _read_finite_numbers(values, origins[index])
        kinds.append(kind)
    return TableSchema(names, tuple(kinds), tuple(labels), tuple(origins)), matrix


def find_column_indices(
    names: Columns, column_count: int, expected_names: Columns, expected_count: int, name: str
) -> list[int]:
    """Find each training column in the table `name`: by name if both have names, else by index."""
    if names is None or expected_names is None or names == expected_names:
        if column_count != expected_count:
            hint = " For a single row, pass [row]." if column_count == 1 else ""
            raise ValueError(
                f"{name} has {column_count} columns but X has {expected_count}; they must have the "
                f"same features.{hint}"
            )
        return list(range(column_count))

    indices_by_name = {column: index for index, column in enumerate(names)}
    absent_names = [column for column in expected_names if column not in indices_by_name]
    if absent_names:
        raise ValueError(
            f"{name} lacks the columns {absent_names} of X; the names must match. If the values "
            "are unknown, add each as a column of missing values."
        )
    if len(indices_by_name) < column_count or len(set(expected_names)) < expected_count:
        raise ValueError(
            f"{name} has columns {list(names)} and X has {list(expected_names)}; repeated names "
            "cannot be matched, so rename them or keep the same order."
        )
    return [indices_by_name[column] for column in expected_names]


@contextmanager
def _name_column_in_errors(name: str, names: Columns, index: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
        column = index if names is None else names[index]
        raise ValueError(f"Column {column!r} of {name} cannot be used: {error}.") from None


def _allocate_matrix(row_count: int, column_count: int) -> np.ndarray:
    """Columns are contiguous, since they are written and summarised one at a time."""
    return np.empty((row_count, column_count), order="F")


def _encode_categories(values: ColumnValues) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and the labels. They are sorted, so that row order changes no code."""
    label_indices, labels = factorize_labels(values)
    order = labels.argsort()
    codes = np.empty_like(order)
    codes[order] = np.arange(len(order))
    return _look_up_codes(label_indices, codes), labels[order].to_numpy(dtype=object)


def _look_up_codes(label_indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The label index -1, of a missing value, selects the NaN that is appended."""
    return np.append(codes, np.nan)[label_indices]


def _choose_origin(values: ColumnValues) -> int:
    if values.dtype.kind not in "iu":
        return 0
    origin = origin_of(values if isinstance(values, np.ndarray) else np.asarray(values.dropna()))
    return 0 if origin is None else origin[0]


def _read_finite_numbers(values: ColumnValues, origin: int) -> np.ndarray:
    """Return `values − origin` as float64. Integers are rounded only after the subtraction."""
    if origin == 0:
        numbers = read_numbers(values)
    else:
        numbers = convert_present_values(
            values, lambda present: counted_from(np.asarray(present), (origin,))[:, 0]
        )
    is_infinite = np.isinf(numbers)
    if is_infinite.any():
        row = np.argmax(is_infinite)
        raise ValueError(
            f"it holds {numbers[row]} (infinity) at row {row}; replace that by a number or by NaN"
        )
    return numbers
