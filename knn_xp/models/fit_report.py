"""The report of a `FittedModel`: its data, and what it chose, preprocessed and learned."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_xp.backend import to_host
from knn_xp.backend.sparse import row_size
from knn_xp.drawing.reports import Report, Table, select_indices
from knn_xp.drawing.style import shortened
from knn_xp.models.column_summary import ColumnSummary
from knn_xp.models.tags import ModelTags

_MAX_LISTED_VALUES = 6
_MAX_LABEL_LENGTH = 200
_MAX_NAME_LENGTH = 40


def build_fit_report(fit: Any, choice_lines: Sequence[str] = ()) -> Report:
    """Describe `fit`, a `FittedModel`. The `choice_lines` say what tuning selected."""
    lines = [shortened(fit.model.label, _MAX_LABEL_LENGTH), _describe_training_data(fit)]
    if fit.classes is not None:
        lines.append(f"Classes: {_format_values(fit.classes)}")
    values = fit.model.values
    if fit.model.parameter and not _is_placeholder(values[0]):
        count = f" ({len(values):,} settings)" if len(values) > _MAX_LISTED_VALUES else ""
        lines.append(f"{fit.model.parameter} = {_format_values(values)}{count}")
    lines += choice_lines
    if fit.calibrations is not None:
        method = "predict_interval" if fit.classes is None else "predict_set"
        lines.append(f"Calibrated for {method}")
    if fit.batch_shape:  # A batch is trained on demand, which displaying it must not trigger.
        return [lines]
    tables = [_build_column_table(fit), _build_coefficient_table(fit)]
    return [lines, *filter(None, tables)]


def _describe_training_data(fit: Any) -> str:
    data = fit.data
    tags: ModelTags = fit.model.tags
    sizes = [_format_count(data.X.shape[1], "row" if data.weights is None else "weighted row")]
    if fit.columns is not None:
        sizes.append(_format_count(len(fit.columns), "column"))
    elif tags.has_feature_columns and not tags.needs_tables:
        sizes.append(_format_count(row_size(data.X), "column"))
    if data.y.shape[-1] > 1:
        sizes.append(_format_count(data.y.shape[-1], "target"))
    text = ", ".join(sizes)
    if fit.batch_shape:
        text = f"{_format_count(math.prod(fit.batch_shape), 'training set')} of {text}"
    return f"Fitted to {text}; {data.loss.name.replace('_', '-')} loss"


def _build_column_table(fit: Any) -> Table | None:
    """Return a row for each column, if the fit preprocessed the columns or learned weights."""
    summaries = fit.preprocessing
    weights = fit.feature_weights
    columns: dict[str, Sequence[Any]]
    if summaries is not None:
        columns = {
            "column": [_format_value(summary.name) for summary in summaries],
            "kind": [summary.kind for summary in summaries],
            "preprocessing": [_describe_preprocessing(summary) for summary in summaries],
            "missing": [f"{summary.missing_count:,}" for summary in summaries],
        }
    elif weights is not None:
        columns = {"column": [_format_value(name) for name in weights.index]}
    else:
        return None
    if weights is not None:
        columns["learned weight"] = [f"{weight:.2f}" for weight in weights]
    rows = list(zip(*columns.values(), strict=True))
    return Table(list(columns), rows, text_column_count=1 if summaries is None else 3)


def _describe_preprocessing(summary: ColumnSummary) -> str:
    if summary.ignored_reason is not None:
        return f"ignored: {summary.ignored_reason}"
    if summary.kind != "category":
        unit = " days" if summary.kind == "time" else ""
        return f"fill value {summary.fill_value:z.6g}{unit}"
    labels = ["(missing)" if label is None else label for label in summary.categories]
    text = f"{_format_count(len(labels), 'indicator')}: {_format_values(labels)}"
    if summary.pooled_count:
        text += f"; 1 shared by {summary.pooled_count:,} rare values"
    return text


def _build_coefficient_table(fit: Any) -> Table | None:
    """Return a row for each term, and a column for each of a few settings and outputs."""
    try:
        intercept = to_host(fit.intercept)
        coef = to_host(fit.coef)
    except (AttributeError, MemoryError):  # The model is not linear, or they exceed memory_mb.
        return None
    values = fit.model.values
    coefficients = np.concatenate([intercept[:, None], coef], axis=1).astype(float)
    coefficients = coefficients.reshape(len(values), -1, fit.data.width)

    term_names = ["intercept", *fit.coef_names]
    header = ["term"]
    columns: list[Sequence[Any]] = [[_format_value(name) for name in term_names]]
    for index in select_indices(len(values) * fit.data.width, _MAX_LISTED_VALUES):
        if index is None:
            header.append("...")
            columns.append(["..."] * len(term_names))
            continue
        setting, output = divmod(index, fit.data.width)
        header.append(_format_coefficient_header(fit, setting, output))
        columns.append(coefficients[setting, :, output].tolist())
    return Table(header, list(zip(*columns, strict=True)), text_column_count=1)


def _format_coefficient_header(fit: Any, setting: int, output: int) -> str:
    parts = []
    if len(fit.model.values) > 1:
        parts.append(f"{fit.model.parameter}={_format_value(fit.model.values[setting])}")
    if fit.classes is not None:
        parts.append(f"class {_format_value(fit.classes[output])}")
    elif fit.data.width > 1:
        parts.append(f"target {output}")
    return ", ".join(parts) or "coef"


def _is_placeholder(value: Any) -> bool:
    """Return True for the NaN that a model without a grid has as its only value."""
    return isinstance(value, float) and math.isnan(value)


def _format_values(values: Any) -> str:
    indices = select_indices(len(values), _MAX_LISTED_VALUES)
    return ", ".join("..." if index is None else _format_value(values[index]) for index in indices)


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({_format_values(value)})"
    return f"{value:z.6g}" if isinstance(value, float) else shortened(str(value), _MAX_NAME_LENGTH)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
