"""A user's rows and models, converted for drawing."""

from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.inputs import as_rows, column_names
from knn_xp.models import Model
from knn_xp.results.settings import Setting


def convert_features(X: Any, p: int, plot: str) -> tuple[np.ndarray, list[str]]:
    """`X` as `(n, p)` on the host, and the names of its columns."""
    rows = as_rows(X, "X", Context.of()).astype(float)
    if rows.shape[1:] != (p,):
        raise ValueError(f"X has shape {rows.shape}, but plots.{plot} needs (rows, {p}).")
    names = column_names(X) or ([get_column_name(X, "x")] if p == 1 else ["x₁", "x₂"])
    return rows, list(map(str, names))


def get_column_name(column: Any, default: str) -> str:
    """The name of a series, or of a frame's first column."""
    (name, *_) = column_names(column) or [getattr(column, "name", None)]
    return default if name is None else str(name)


def make_grid(values: np.ndarray, margin: float, count: int) -> np.ndarray:
    """`count` even steps over the range of `values`, widened by the fraction `margin`."""
    low = values.min()
    high = values.max()
    padding = margin * (high - low) if high > low else max(0.5, abs(high) / 20)
    return np.linspace(low - padding, high + padding, count)


def list_setting_names(model: Model) -> list[str]:
    """Each setting's name, as a study's report gives it."""
    values = (None if value != value else value for value in model.values)
    return [str(Setting(model.label, model.parameter, value, np.nan)) for value in values]
