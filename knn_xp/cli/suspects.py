"""Columns that are valid numbers, but may not be what the user takes them for."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from knn_xp.cli.files.table import quote_list, quote_text
from knn_xp.cli.schema import Schema
from knn_xp.cli.totals import get_resolution

_SAMPLE_ROW_COUNT = 1000
_MAX_FITTED_COLUMNS = 200
_MAX_TARGET_RANGE = 1e150  # its square must not overflow
_NINES = re.compile(r"-9+|9{2,}")
_MIN_DISTINCT_COUNT = 5
# A normal deviate that a row number exceeds by chance in about 1% of files, over the four tests.
_DEPENDENCE_THRESHOLD = 3


def describe_suspect_columns(X: pd.DataFrame, y: np.ndarray, schema: Schema) -> Iterator[str]:
    """Yield a line for each likely fill code, and one if the features give the target away."""
    for name, values in X.select_dtypes("number").items():
        yield from _describe_fill_codes(str(name), values.dropna().to_numpy())
    if schema.classes is None:
        yield from _describe_fill_codes(schema.target, y)
    yield from _describe_leak(X, y, schema.target)


def _describe_fill_codes(name: str, values: np.ndarray) -> Iterator[str]:
    """Yield a line for each extreme of `values` that looks like a code for a missing value."""
    if len(values) == 0:
        return
    for code in sorted({float(values.min()), float(values.max())}):
        is_code = values == code
        count = np.count_nonzero(is_code)
        is_nines = _NINES.fullmatch(f"{code:g}") is not None
        if not (is_nines or count >= max(3, len(values) / 1000)) or count == len(values):
            continue
        others = values[~is_code]
        low, high = float(others.min()), float(others.max())
        distance = max(low - code, code - high)
        is_distant = distance > 2 * (high - low)
        is_only_negative = code <= -1 and code.is_integer() and low >= 0 and is_nines
        if (is_distant or is_only_negative) and len(np.unique(others)) >= _MIN_DISTINCT_COUNT:
            yield (
                f"{quote_text(name)} is {code:g} in {count:,} of {len(values):,} rows, and "
                f"otherwise lies in {low:g} to {high:g}. If {code:g} marks a missing value, empty "
                "those cells."
            )


def _describe_leak(frame: pd.DataFrame, y: np.ndarray, target: str) -> Iterator[str]:
    """Yield a line if `y` is a linear function of the features, to within its own rounding."""
    sample = _sample_indices(len(y))
    X, column_names = _build_design(frame.iloc[sample])
    y = y[sample]
    if not _can_fit(X) or not 0 < np.ptp(y) < _MAX_TARGET_RANGE:
        return
    coefficients, residuals = _fit_standardized(X, y)
    rounding = max(get_resolution(y), 1e-9 * y.std())
    if residuals.std() > min(0.7 * rounding, 0.03 * y.std()):
        return
    is_used = np.abs(coefficients) > max(residuals.std(), 1e-6 * y.std())
    names = list(dict.fromkeys(np.array(column_names)[is_used].tolist()))
    yield (
        f"{quote_text(target)} is a sum or other exact linear function of {quote_list(names)}. "
        "If those are derived from it, or unknown for new rows, --exclude them."
    )


def is_predictive(counter: np.ndarray, frame: pd.DataFrame, y: np.ndarray) -> bool:
    """Return True if `y`, or its residuals from a linear fit, trend or drift along `counter`."""
    sample = np.argsort(counter)[_sample_indices(len(y))]
    X, _ = _build_design(frame.iloc[sample])
    y = y[sample]
    series = [y, _fit_standardized(X, y)[1]] if _can_fit(X) else [y]
    for values in series:
        if len(values) < 4 or np.ptp(values) <= 1e-9 * np.ptp(y):
            continue
        ranks = np.searchsorted(np.sort(values), values).astype(float)
        ranks = (ranks - ranks.mean()) / ranks.std()
        trend = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
        autocorrelation = 1 - np.mean(np.diff(ranks) ** 2) / 2
        limit = np.tanh(_DEPENDENCE_THRESHOLD / np.sqrt(len(ranks) - 3))  # Fisher's transform
        if abs(trend) > limit or autocorrelation > limit:
            return True
    return False


def _sample_indices(row_count: int) -> np.ndarray:
    return np.linspace(0, row_count - 1, min(row_count, _SAMPLE_ROW_COUNT)).astype(np.int64)


def _build_design(frame: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Return columns for a linear fit to the numbers and categories, and each one's feature."""
    blocks = [np.empty((len(frame), 0))]
    names: list[str] = []
    for name, values in frame.select_dtypes(["number", "category"]).items():
        if len(names) > _MAX_FITTED_COLUMNS:
            break
        is_number = values.dtype == np.float64
        block = values.fillna(values.median()).fillna(0) if is_number else pd.get_dummies(values)
        blocks.append(block.to_numpy(float).reshape(len(frame), -1))
        names += [str(name)] * blocks[-1].shape[1]
    return np.hstack(blocks), names


def _can_fit(X: np.ndarray) -> bool:
    """Whether a linear fit to `X` is quick, and has too few terms to be exact by chance."""
    n, p = X.shape
    return 0 < p <= _MAX_FITTED_COLUMNS and n >= 2 * p + 10


def _fit_standardized(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares coefficients of the standardised columns, and the residuals."""
    X = X / np.abs(X).max(axis=0).clip(min=np.finfo(float).tiny)  # squares must not overflow
    deviations = X.std(axis=0)
    X = (X - X.mean(axis=0)) / np.where(deviations > 0, deviations, 1)
    coefficients = np.linalg.lstsq(X, y - y.mean(), rcond=1e-10)[0]
    return coefficients, y - y.mean() - X @ coefficients
