"""Metric options that hold a value for each feature, matched to the columns of `X` by name."""

import numbers
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.column_types import column_names
from knn_xp.backend.inputs import Columns, as_rows

_PER_FEATURE_KEYS = ("w", "V", "VI")


class LabelledMatrix(tuple[tuple[float, ...], ...]):
    """A hashable square matrix whose rows and columns both belong to the features `columns`."""

    columns: Columns = None


def freeze_matrix(matrix: Any) -> tuple[tuple[float, ...], ...]:
    """Return the matrix `VI` as nested tuples, which keep the feature names of a data frame."""
    columns = column_names(matrix)
    values = as_rows(_align_option(matrix, columns, "VI"), "VI", Context.of(threads=1))
    rows = tuple(map(tuple, values.astype(float).tolist()))
    if columns is None:
        return rows
    labelled = LabelledMatrix(rows)
    labelled.columns = columns
    return labelled


def align_metric_options(
    metric: Any, VI: Any, metric_params: Any, columns: Columns
) -> tuple[Any, Any]:
    """Return `VI` and `metric_params`, with each series or data frame in the order of `columns`.

    An option that needs no reordering is returned as it is. So are the keywords of a function.
    """
    if columns is None or not isinstance(metric, str) or metric == "pyfunc":
        return VI, metric_params
    if isinstance(metric_params, Mapping):
        metric_params = {
            key: _align_option(value, columns, f"metric_params[{key!r}]")
            if key in _PER_FEATURE_KEYS
            else value
            for key, value in metric_params.items()
        }
    return _align_option(VI, columns, "VI"), metric_params


def _align_option(option: Any, columns: Columns, name: str) -> Any:
    """Return a series, a one-row frame or a square frame with its labels in `columns` order."""
    is_pandas = hasattr(option, "iloc")
    is_series = is_pandas and option.ndim == 1
    labels = tuple(option.index) if is_series else column_names(option)
    if labels is None or columns is None:
        return option
    order = _match_labels(labels, columns, name)
    row_order = order
    if is_series or len(option) != len(labels):
        row_order = None
    elif is_pandas and len(labels) > 1 and not _is_default_index(tuple(option.index), labels):
        row_order = _match_labels(tuple(option.index), columns, f"The index of {name}")
    if order is None and row_order is None:
        return option
    values = np.asarray(option)
    if order is not None:
        values = values[..., order]
    return values if row_order is None else values[row_order]


def _match_labels(labels: tuple[Any, ...], columns: tuple[Any, ...], name: str) -> list[int] | None:
    """Return the index in `labels` of each of `columns`, or None if they match by position."""
    if labels == columns or _is_default_index(labels, columns):
        return None
    if Counter(labels) != Counter(columns) or len(set(labels)) < len(labels):
        raise ValueError(
            f"{name} has the labels {list(labels)} but X has the columns {list(columns)}; the "
            "names must match. To match them by position, pass an array."
        )
    indices = {label: index for index, label in enumerate(labels)}
    return [indices[column] for column in columns]


def _is_default_index(labels: tuple[Any, ...], columns: tuple[Any, ...]) -> bool:
    """Whether `labels` are row numbers, such as pandas assigns, and not the names `columns`."""
    are_integers = all(isinstance(label, numbers.Integral) for label in labels)
    return are_integers and set(labels) != set(columns)
