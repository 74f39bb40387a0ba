"""Refusing a row that sums other rows, and would pass for data."""

import math
import re
from typing import NamedTuple

import numpy as np

from knn_xp.cli.files.table import Column, Table, quote_list, quote_text

_SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_MAX_COINCIDENCE_PROBABILITY = 1e-4
# A value over this many times every other is seldom data, and is no term of a doubling series.
_OUTLIER_RATIO, _OUTLIER_PROBABILITY = 3, 0.01
# Rows of means or counts may follow the sums.
_TRAILING_ROW_COUNT = 3
_REMEDY = "delete the row, or pass --keep-sums if it is data"


class Candidate(NamedTuple):
    """The row at `row_index` may hold `fraction` of the sum of the other rows before `stop`."""

    row_index: int
    stop: int
    fraction: float = 1


def check_totals(table: Table, values: dict[Column, np.ndarray], target: str) -> None:
    """Raise if a row is the sum of others. `values` has the numeric columns that are used."""
    row_count = len(table.row_numbers)
    if not values or row_count < 3:
        return
    values = {column: _fill_non_finite(x) for column, x in values.items()}
    _check_labelled_row(table, values, target)
    first_trailing = max(2, row_count - _TRAILING_ROW_COUNT)
    candidates = [Candidate(index, stop=index) for index in range(first_trailing, row_count)]
    # A grand total is half the sum of the rows and subtotals above it.
    candidates.append(Candidate(row_count - 1, stop=row_count - 1, fraction=0.5))
    # Sorting moves a total anywhere, but it is the largest value of its columns.
    largest_index = np.bincount([np.abs(x).argmax() for x in values.values()]).argmax()
    candidates.append(Candidate(int(largest_index), stop=row_count))
    for candidate in candidates:
        probabilities = {c.name: _estimate_coincidence(x, candidate) for c, x in values.items()}
        if _combine_probabilities(list(probabilities.values())) < _MAX_COINCIDENCE_PROBABILITY:
            names = [name for name, probability in probabilities.items() if probability < 1]
            row_number = table.row_numbers[candidate.row_index]
            raise ValueError(
                f"{table.source}, row {row_number} is a row of totals: it "
                f"holds the sum of other rows in {quote_list(names)}; {_REMEDY}."
            )


def _fill_non_finite(values: np.ndarray) -> np.ndarray:
    """`values` with 0 for each missing value or word, which a spreadsheet's sum ignores."""
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.where(is_finite, values, 0)


def _check_labelled_row(table: Table, values: dict[Column, np.ndarray], target: str) -> None:
    """Under a label such as Total, one sum, mean or outlier in the last row is enough."""
    for column in table.columns:
        label = (column.written[-1].as_py() or "").strip()
        if column.name == target or not _SUMMARY_LABEL.fullmatch(label):
            continue
        if label in column.text[:-1].unique().to_pylist():
            continue
        for x in values.values():
            is_outlier = abs(x[-1]) > _OUTLIER_RATIO * np.abs(x[:-1]).max()
            is_summary = np.isclose(x[-1], [x[:-1].sum(), x[:-1].mean()], rtol=0.01).any()
            if x[-1] != 0 and (is_outlier or is_summary):
                raise table.create_cell_error(
                    column, -1, f"{quote_text(label)} marks a row of totals; {_REMEDY}."
                )


def _estimate_coincidence(values: np.ndarray, candidate: Candidate) -> float:
    """Roughly the probability that data come this near to the sum, or 1 if they are not near."""
    value, terms = float(values[candidate.row_index]), values[: candidate.stop]
    total = float(terms.sum()) - (value if candidate.row_index < candidate.stop else 0)
    difference = abs(value - candidate.fraction * total)
    if value == 0 or not difference < 0.05 * abs(value):
        return 1
    if candidate.row_index < candidate.stop:
        terms = np.delete(terms, candidate.row_index)
    # Each term of 1, 1, 2, 4, 8 is the sum of those before it.
    if np.count_nonzero(terms) < 2 or value == 2 * terms.max():
        return 1
    resolution = get_resolution(np.append(terms, value))
    is_outlier = abs(value) > _OUTLIER_RATIO * np.abs(terms).max()
    if candidate.fraction < 1:  # the subtotals are nearly as large as a grand total
        is_outlier = abs(value) > max(np.abs(terms).max(), 10 * np.median(np.abs(terms)))
    # A spreadsheet exports rounded terms, but sums them before rounding.
    tolerance = resolution * (0.5 + math.sqrt(len(terms)) if is_outlier else 0.5)
    if difference > tolerance:
        return 1
    # On a coarse grid, such as multiples of 100, sums often equal other values.
    value_range = max(terms.max(), value) - min(terms.min(), value)
    step = np.diff(np.unique(np.append(terms, value))).min(initial=value_range)
    probability = (2 * difference + max(resolution, 0 if is_outlier else step)) / value_range
    return min(1, probability * (_OUTLIER_PROBABILITY if is_outlier else 1))


def _combine_probabilities(probabilities: list[float]) -> float:
    """The least, over k, of a union bound on k such coincidences among this many columns."""
    bound = smallest_bound = 1.0
    for k, probability in enumerate(sorted(probabilities), start=1):
        if probability == 1:
            break
        bound *= probability * (len(probabilities) - k + 1) / k
        smallest_bound = min(smallest_bound, bound)
    return smallest_bound


def get_resolution(values: np.ndarray) -> float:
    """The largest power of ten, up to 1, that divides the `values`; at least their rounding."""
    rounding = 1e-12 * float(np.abs(values).max())
    for decimals in range(12):
        if np.abs(values - values.round(decimals)).max() <= rounding:
            return max(10.0**-decimals, rounding)
    return rounding
