"""Dates from text, in a format that the column's own values determine."""

from datetime import datetime
from itertools import product

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from knn_xp.cli.files.numerals import MISSING
from knn_xp.cli.files.table import Column, Table, quote_text

ISO_FORMAT = "ISO8601"
_DAY_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d.%m.%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_FORMATS = tuple(day + time for day, time in product(_DAY_FORMATS, _TIME_FORMATS))
# Formats are first tried on this many values, so that a column of other text is quickly rejected.
_PROBE_COUNT = 5
# A column of dates may hold a stray word, which is then an error.
_MIN_DATE_FRACTION = 0.9


def find_date_formats(cells: list[str], preferred_format: str | None = None) -> list[str]:
    """Find the formats that read the most of the distinct `cells`, if that is nearly all.

    Several formats are returned only if they give different dates, as for 01/02/2024 alone, and
    `preferred_format` is not among them.
    """
    cells = sorted(cell for cell in cells if cell.lower() not in MISSING)
    probes = cells[:: 1 + len(cells) // _PROBE_COUNT]
    formats = [ISO_FORMAT] if _parse_cells(probes, ISO_FORMAT).notna().any() else []
    for date_format in filter(None, (preferred_format, *_FORMATS)):
        if any(_has_format(cell, date_format) for cell in probes):
            formats.append(date_format)

    dates_by_format = {date_format: _parse_cells(cells, date_format) for date_format in formats}
    counts = {date_format: dates.notna().sum() for date_format, dates in dates_by_format.items()}
    min_count = max([*counts.values(), _MIN_DATE_FRACTION * len(cells)])
    best_formats = [date_format for date_format, count in counts.items() if count >= min_count]
    if preferred_format in best_formats:
        return [preferred_format]
    if all(dates_by_format[x].equals(dates_by_format[best_formats[0]]) for x in best_formats):
        return best_formats[:1]
    return best_formats


def describe_ambiguity(formats: list[str]) -> str:
    options = " or ".join(f"--date-format '{date_format}'" for date_format in formats)
    return f"dates that may have the day or the month first (pass {options})"


def parse_dates(table: Table, column: Column, preferred_format: str, remedy: str) -> np.ndarray:
    """Parse `column` as datetime64, with NaT for a missing value. Any other cell is an error."""
    distinct_cells = pc.unique(column.text)
    cells = distinct_cells.fill_null("NA").to_pylist()
    formats = find_date_formats(cells, preferred_format) or [preferred_format]
    if len(formats) > 1:
        problem = f"{quote_text(column.name)} has {describe_ambiguity(formats)}"
        raise ValueError(f"{table.source}: {problem}.")

    dates = _parse_cells(cells, formats[0])
    cell_indices = pc.index_in(column.text, distinct_cells).to_numpy()
    is_invalid = dates.isna() & [cell.lower() not in MISSING for cell in cells]
    if is_invalid.any():
        index = int(is_invalid[cell_indices].argmax())
        problem = f"{quote_text(column.text[index].as_py())} is not a date in the format"
        raise table.create_cell_error(column, index, f"{problem} {formats[0]}; {remedy}.")
    return dates.to_numpy()[cell_indices]


def _parse_cells(cells: list[str], date_format: str) -> pd.DatetimeIndex:
    """Parse `cells`, with NaT for those in another format. Time zones are converted to UTC."""
    # pandas would read "now" and "today" as the current time.
    dated_cells = [None if cell.isalpha() else cell for cell in cells]
    dates = pd.to_datetime(dated_cells, format=date_format, errors="coerce", utc=True)
    return dates.tz_localize(None).as_unit("us")


def _has_format(cell: str, date_format: str) -> bool:
    try:
        datetime.strptime(cell, date_format)
    except ValueError:
        return False
    return True
