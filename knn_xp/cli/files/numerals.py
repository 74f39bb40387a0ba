"""Numbers from cells, with a point or a comma for decimals, and never by a guess."""

import re
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_xp.cli.files.table import Column, Table, may_contain, quote_text

MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "?", "-", ".")
BOOLEANS = ("false", "true")
MARKS = {"point": ".", "comma": ","}
_OTHER = {".": ",", ",": "."}
_CURRENCY = "[$€£¥₹]"
_GAP = "[ '’\u00a0\u2009\u202f]"
# Cells in which a mark can only be grouping thousands, such as 1,234.5, 1,234,567 or $1,234.
_GROUPING = {",": r",\d{3}[.,]|[$£]\d+,\d{3}\b", ".": r"\.\d{3}[.,]"}


def _number(mark: str, currency: str = _CURRENCY) -> str:
    before = f"[+−-]?({currency}{_GAP}?)?|{currency}{_GAP}?[+−-]"
    plain = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][+−-]?\d+)?"
    grouped = rf"[1-9]\d{{0,2}}(([{_OTHER[mark]}]|{_GAP})\d{{3}})+([{mark}]\d*)?"
    return f"^({before})({plain}|{grouped})({_GAP}?({currency}|%))?$"


NUMBER = f"{_number('.')}|{_number(',')}"
_NUMBER_PATTERN = re.compile(NUMBER)


def is_number(cell: str) -> bool:
    """Whether `cell` is a number under either decimal mark."""
    return _NUMBER_PATTERN.match(cell) is not None


def parse_numbers(column: Column, mark: str) -> np.ndarray:
    """The nearest doubles. A missing value is NaN, and a cell that is no number is infinite."""

    def parsed(text: pa.ChunkedArray) -> np.ndarray:
        text = text if mark == "." else pc.replace_substring(text, ",", ".")
        used = [cells for cells in (text, column.numbers) if cells.null_count < len(cells)]
        return pc.coalesce(*(x.cast(pa.float64(), safe=False) for x in used or [text])).to_numpy()

    if mark == "." or not may_contain(column.written, "."):
        for tidy in (pa.chunked_array, _tidied):  # most columns need little, and each step is slow
            with suppress(pa.ArrowInvalid):
                return parsed(tidy(column.written))
    text = _tidied(column.written)
    signs = pc.extract_regex(text, f"(?P<sign>{_CURRENCY})").flatten()[0].drop_null()
    form = _number(mark, f"[{signs[0]}]" if len(signs) else _CURRENCY)  # one currency in a column
    text = pc.if_else(pc.match_substring_regex(text, form), text, "inf")
    text = pc.replace_substring_regex(text, f"[{_OTHER[mark]}]|{_CURRENCY}|{_GAP}|%", "")
    return parsed(pc.replace_substring(text, "−", "-"))


def has_percent_signs(table: Table, column: Column, values: np.ndarray) -> bool:
    """Whether the finite `values` of `column` are percentages. Then all but zeros must be."""
    if not may_contain(column.written, "%"):
        return False
    has_sign = pc.ends_with(column.text, "%").fill_null(False).to_numpy()
    lacks_sign = ~has_sign & np.isfinite(values) & (values != 0)
    if has_sign.any() and lacks_sign.any():
        index = int(lacks_sign.argmax())
        problem = f"{quote_text(column.text[index].as_py())} is ambiguous among percentages"
        raise table.create_cell_error(
            column, index, f"{problem}; write every value with %, or none."
        )
    return bool(has_sign.any())


def parse_valid_numbers(table: Table, column: Column, mark: str, remedy: str) -> np.ndarray:
    """The `parse_numbers` of a column in which every cell must be a finite number, or missing."""
    if not len(bad := np.flatnonzero(np.isinf(values := parse_numbers(column, mark)))):
        return values
    problem = f"{quote_text(cell := column.text[int(bad[0])].as_py())} is not a number"
    if re.match(NUMBER, cell) and not re.match(_number(mark), cell):
        problem += f" with {mark!r} as its decimal mark"
        remedy = "use one mark in a column, and pass it as --decimal point or comma"
    elif re.match(NUMBER, cell) and re.search(_CURRENCY, cell):
        problem += " in the column's first currency"
    raise table.create_cell_error(column, bad[0], f"{problem}; {remedy}.")


def find_decimal_marks(table: Table, columns: list[Column]) -> dict[Column, str]:
    """The mark that each column shows or, failing that, that the others do, where it matters."""
    if table.default_mark == "." and not any(
        may_contain(column.written, ",") for column in columns
    ):
        return {}
    found = {
        c: _shown(c) for c in columns if may_contain(c.written, ".") or may_contain(c.written, ",")
    }
    elsewhere = set(found.values()) - {""} or set(table.default_mark)
    groups = cache(lambda mark: any(_first(column, _GROUPING[mark]) >= 0 for column in found))
    for column, own in found.items():
        marks = set(own) or elsewhere
        for name, other in [("point", "comma"), ("comma", "point")]:
            if marks == {mark := MARKS[name]} or not may_contain(column.written, mark):
                continue
            # That decimals have the other mark is not enough: a stray 1,234 may be from abroad.
            index = _first(column, rf"^[^\d.,]*[1-9]\d{{0,2}}[{mark}]\d{{3}}[^\d.,]*$")
            if index >= 0 and not (marks == {_OTHER[mark]} and groups(mark)):
                cell = column.text[index].as_py()
                readings = f"{cell.replace(',', '.')}, or --decimal {other} for"
                problem = f"{cell!r} is ambiguous; pass --decimal {name} to read it as {readings}"
                raise table.create_cell_error(column, index, f"{problem} {cell.replace(mark, '')}.")
        found[column] = max(marks, default=".")
    return found


def _first(column: Column, pattern: str) -> int:
    return pc.index(pc.match_substring_regex(column.written, pattern), True).as_py()


def _shown(column: Column) -> str:
    """The mark that makes more cells numbers, if either does. The first chunk usually tells."""
    for text in map(_tidied, column.written.chunks):
        points, commas = (pc.match_substring_regex(text, _number(m)).true_count for m in ".,")
        if points != commas:
            return "." if points > commas else ","
    return ""


def _tidied(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed, with 0 and 1 for false and true, and with null for a missing value."""
    text = pc.utf8_trim_whitespace(cells)
    word = pc.index_in(pc.ascii_lower(text), pa.array([*BOOLEANS, "", *MISSING]))
    meanings = pa.array(["0", "1", None, *(None for _ in MISSING)])
    return pc.if_else(word.is_valid(), meanings.take(word), text)
