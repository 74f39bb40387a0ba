"""What a column of the training file holds: numbers, dates, categories or nothing of use."""

import re
from collections.abc import Collection
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_xp.cli.dates import find_date_formats
from knn_xp.cli.files.categories import MISSING_LABELS, Categories, count_cells
from knn_xp.cli.files.numerals import BOOLEANS, MISSING, NUMBER, is_number, parse_numbers
from knn_xp.cli.files.table import Column

MAX_CATEGORY_COUNT = 5000
# Fewer values than this may all differ, or take only two values, by chance.
MIN_INFORMATIVE_ROW_COUNT = 10
_SAMPLE_SIZE = 10_000
# A feature with up to this many values, such as 1, 2 and 3+, or 5 mg and 10 mg, is categorical.
_MAX_LEVEL_COUNT = 12
# A target with up to this many values in one unit, such as 36 months and 60 months, has classes.
_MAX_QUANTITY_CLASS_COUNT = 3
_QUANTITY = re.compile(r"[+−-]?\d+(?:[.,]\d+)*\s*(?P<unit>[^\d\s.,+−-]\D*)")
_OPEN_RANGE = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|(or )?more)")
_TWO_LETTER_CODE = re.compile(r"[A-Z]{2}")


class Kind(Enum):
    NUMBER = auto()
    """Numbers, perhaps with a stray word, which parsing then reports."""
    DATE = auto()
    CATEGORY = auto()
    TEXT = auto()
    """Text with too many distinct values to be categories, such as names or comments."""
    CONSTANT = auto()
    EMPTY = auto()


def sample_numbers(column: Column) -> np.ndarray:
    """Parse evenly spaced cells. One that is a number under neither decimal mark is infinite."""
    sample = _sample_cells(column)
    values = parse_numbers(sample, ".")
    if np.isinf(values).any():
        return np.where(np.isinf(values), parse_numbers(sample, ","), values)
    return values


def infer_feature_kind(column: Column, sample: np.ndarray, date_format: str | None) -> Kind:
    """Infer the kind of a feature. `sample`, from `sample_numbers`, settles most columns."""
    is_declared = column.role == "category"
    if not is_declared and np.isfinite(sample).any() and not np.isinf(sample).any():
        return Kind.NUMBER
    cell_counts = count_cells(column)
    counts = {cell: count for cell, count in cell_counts.items() if cell.lower() not in MISSING}
    if not is_declared:
        if not counts and cell_counts.keys() != {"-"}:
            return Kind.EMPTY
        if _contains_numbers(counts):
            return Kind.NUMBER
        if find_date_formats(list(counts), date_format):
            return Kind.DATE

    filled_count = sum(counts.values())
    if len(cell_counts) <= 1 and not column.text.null_count:
        return Kind.CONSTANT
    is_mostly_distinct = len(counts) > max(_MAX_LEVEL_COUNT, filled_count / 2)
    is_all_distinct = len(counts) == filled_count >= MIN_INFORMATIVE_ROW_COUNT
    if is_mostly_distinct or is_all_distinct or len(counts) > MAX_CATEGORY_COUNT:
        return Kind.TEXT
    return Kind.CATEGORY


def _contains_numbers(counts: dict[str, int]) -> bool:
    """Return True for numbers, also if some or all of them have a fault such as a word or unit."""
    numbers = set(filter(is_number, counts))
    words = counts.keys() - numbers
    if all(word.lower() in BOOLEANS for word in words):
        return bool(counts)
    has_few_levels = len(counts) <= _MAX_LEVEL_COUNT
    if has_few_levels and all(map(_OPEN_RANGE.fullmatch, words)):
        return False
    if not has_few_levels and _has_single_unit(words):
        return True
    if len(words) > max(_MAX_LEVEL_COUNT, len(counts) / 10):  # codes, of which some are digits
        return False
    number_row_count = sum(counts[cell] for cell in numbers)
    return 2 * number_row_count > sum(counts.values()) or len(numbers) > _MAX_LEVEL_COUNT


def has_text_classes(target: Column) -> bool:
    """Return True if `target` is text, rather than numbers with a stray word or a unit."""
    sample = _sample_cells(target)
    text = sample.text.drop_null()
    text = text.filter(pc.invert(pc.is_in(pc.ascii_lower(text), pa.array(MISSING))))

    def compute_match_fraction(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0

    if compute_match_fraction(NUMBER) > 0.5:  # only zero-padded codes, such as 007
        return compute_match_fraction(r"^0\d") > 0 and compute_match_fraction(r"^\d+$") == 1
    cells = text.unique().to_pylist()
    if len(cells) > _MAX_QUANTITY_CLASS_COUNT and _has_single_unit(cells):
        return False
    return len(cells) <= max(10, len(text) / 2) or compute_match_fraction(r"\d") <= 0.5


def has_two_numeric_classes(target: Column) -> bool:
    """Return True if `target` holds 0 and 1, or two other integers in enough rows."""
    sample = sample_numbers(target)
    if len(np.unique(sample[np.isfinite(sample)])) > 2:
        return False
    classes = Categories.from_column(target, keep_markers=False)
    if len(classes.names) != 2 or classes.to_array().dtype.kind != "i":
        return False
    return classes.names == ["0", "1"] or len(target.written) >= MIN_INFORMATIVE_ROW_COUNT


def has_marker_label(column: Column, *, is_target: bool) -> bool:
    """Return True if a marker such as NA seems to be a label in `column`, not a missing value.

    It does among two-letter codes, where it may be North America. In a target it also does if it
    is about as frequent as a class, so that a real class is not set aside.
    """
    cell_counts = count_cells(column)
    counts = {cell: n for cell, n in cell_counts.items() if cell.lower() not in MISSING_LABELS}
    marker_counts = [cell_counts[cell] for cell in cell_counts.keys() - counts.keys()]
    if not marker_counts or not counts:
        return False
    if "NA" in cell_counts and all(map(_TWO_LETTER_CODE.fullmatch, counts)):
        return True
    return is_target and max(marker_counts) >= 0.75 * sum(counts.values()) / len(counts)


def _has_single_unit(cells: Collection[str]) -> bool:
    """Return True if every cell is a number followed by the same unit."""
    units = set()
    for cell in cells:
        match = _QUANTITY.fullmatch(cell)
        if match is None:
            return False
        units.add(match["unit"])
    return len(units) == 1


def _sample_cells(column: Column) -> Column:
    row_count = len(column.written)
    return column.take(np.arange(0, row_count, 1 + row_count // _SAMPLE_SIZE))
