"""A file's cells by column, with the row numbers that a spreadsheet would show."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_CELL_COUNT = 500_000_000


@dataclass(frozen=True, eq=False)
class Column:
    """Each cell is text as it was `written`, or one of the `numbers` that the file stores."""

    name: str
    written: pa.ChunkedArray
    numbers: pa.ChunkedArray
    role: str = ""  # "category" or "index", if the file declares it
    uncomputed_cell: str = ""  # the address of a workbook's formula that has no stored result

    @classmethod
    def of(cls, name: str, cells: pa.ChunkedArray, role: str = "") -> Column:
        """From cells that are all text, or all numbers."""
        none = pa.chunked_array([pa.nulls(len(cells), pa.string())])
        return cls(name, *((cells, none) if cells.type == pa.string() else (none, cells)), role)

    @classmethod
    def from_values(cls, name: str, cells: Sequence[Any], role: str = "") -> Column:
        """From Python objects of any mix of types."""
        numbers = [cell if type(cell) in (int, float) else None for cell in cells]
        text = [None if type(cell) in (int, float) else format_cell(cell) for cell in cells]
        return cls(name, pa.chunked_array([text], "str"), pa.chunked_array([numbers], "f8"), role)

    @cached_property
    def verbatim(self) -> pa.ChunkedArray:
        """Each cell's text as it was written, or its stored number with every digit."""
        number_text = self.numbers.cast(pa.string())
        if pa.types.is_floating(self.numbers.type):  # Arrow gives 11 or more digits an exponent
            numbers = self.numbers.cast(pa.float64())
            is_small = pc.less(pc.abs(numbers), 2.0**53)
            is_whole = pc.and_(is_small, pc.equal(pc.floor(numbers), numbers))
            integers = pc.if_else(is_whole, numbers, None).cast(pa.int64())
            number_text = pc.coalesce(integers.cast(pa.string()), number_text)
        return pc.coalesce(number_text, self.written)

    @cached_property
    def text(self) -> pa.ChunkedArray:
        """Each cell as text without the spaces around it, and null if that leaves nothing."""
        text = pc.utf8_trim_whitespace(self.verbatim)
        return pc.if_else(pc.equal(text, ""), None, text)

    def take(self, rows: np.ndarray) -> Column:
        return replace(self, written=self.written.take(rows), numbers=self.numbers.take(rows))


class Table:
    """The `columns` of a file, less its empty rows. Rows are numbered as in the file, from 1."""

    def __init__(self, source: str, columns: list[Column], rows: np.ndarray, mark: str) -> None:
        columns = [c for c in columns if c.name or c.text.null_count < len(rows)]
        empty = np.arange(len(rows))
        for column in columns:  # each column is asked only about rows that are empty so far
            empty = empty[column.numbers.take(empty).is_null()] if len(empty) else empty
            empty = empty[column.take(empty).text.is_null()] if len(empty) else empty
        if not len(keep := np.delete(np.arange(len(rows)), empty)):
            raise ValueError(f"{source} has no rows of data.")
        self.source, self.row_numbers, self.empty_row_numbers = source, rows[keep], rows[empty]
        self.columns = [column.take(keep) for column in columns] if len(empty) else columns
        self.default_mark = mark  # the decimal mark of this kind of file, unless it shows another
        self._by_key = defaultdict(list)
        for column in self.columns:
            self._by_key[normalize_name(column.name)].append(column)

    def has_column(self, name: str) -> bool:
        return bool(self._by_key[normalize_name(name)])

    def get_column(self, name: str) -> Column:
        """The column with exactly this name, or else with it in another case or spacing."""
        alike = self._by_key[normalize_name(name)]
        found = [column for column in alike if column.name == name.strip()] or alike
        if len(found) > 1:
            raise ValueError(f"{self.source} has {len(found)} columns named {name!r}; rename one.")
        if not found:
            raise create_missing_column_error(
                self.source, name, [column.name for column in self.columns]
            )
        return found[0]

    def create_cell_error(self, column: Column, index: int, problem: str) -> ValueError:
        """An error about one cell."""
        location = f"{self.source}, row {self.row_numbers[index]}, column {column.name!r}"
        return ValueError(f"{location}: {problem}")

    def check_computed(self, columns: Sequence[Column]) -> None:
        for column in columns:
            if column.uncomputed_cell:
                raise ValueError(
                    f"{self.source}, column {column.name!r}: the formula in "
                    f"{column.uncomputed_cell} has no stored value; open the file in Excel and "
                    "save it, which computes the formulas."
                )


def format_cell(cell: Any) -> str:
    """A stored value as a spreadsheet would export it."""
    text = "" if cell is None else str(getattr(cell, "value", cell))
    return {bool: text.upper(), float: text.removesuffix(".0")}.get(type(cell), text)


def may_contain(cells: pa.ChunkedArray, character: str) -> bool:
    """A quick search of the buffers behind text `cells`, which may hold other cells too."""
    return any(character.encode() in bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks)


def normalize_name(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def create_missing_column_error(source: str, name: str, names: Sequence[str]) -> ValueError:
    names = list(filter(None, names))
    close = difflib.get_close_matches(name, names[:1000], 1)
    hint = f"; did you mean {close[0]!r}?" if close else "."
    if len(names) == 1 and normalize_name(name) in normalize_name(names[0]):
        hint += " If that is several names, pass the --delimiter between them."
    return ValueError(f"{source} has no column {name!r}. Its columns are {quote_list(names)}{hint}")


def quote_list(texts: Sequence[str]) -> str:
    return join_entries(list(map(quote_text, texts)))


def join_entries(entries: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` entries with commas, and count the others."""
    rest = f" and {len(entries) - max_count:,} more" if len(entries) > max_count else ""
    return ", ".join(entries[:max_count]) + rest


def quote_text(text: str) -> str:
    """A user's text, short and with no control characters, for a message."""
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def check_size(what: str, rows: int, columns: int, remedy: str = "use fewer") -> None:
    if rows * columns > MAX_CELL_COUNT:
        size = f"{rows:,} rows and {columns:,} columns"
        raise ValueError(
            f"{what} has {size}, past the limit of {MAX_CELL_COUNT:,} cells; {remedy}."
        )
