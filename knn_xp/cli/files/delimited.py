"""Text whose fields are separated by a delimiter. Every cell is read as text."""

import csv
import io
import re
from argparse import Namespace
from collections.abc import Sequence
from itertools import islice
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from knn_xp.cli.files.header import HEAD_ROWS, find_header, match_header
from knn_xp.cli.files.numerals import is_number
from knn_xp.cli.files.table import Column, Table, check_size, may_contain, quote_text

_DELIMITERS = "\t;|, "
_ROW_BYTES = 2**22
_LINE_BREAK = r"\r\n|\r|\n"
_QUOTE_REMEDY = 'delete the stray ", or enclose its cell in quotes and double the one inside'


def parse_delimited(
    source: str, data: bytes, required_columns: Sequence[str], args: Namespace, notes: list[str]
) -> Table:
    """The table in the UTF-8 `data`."""
    csv.field_size_limit(_ROW_BYTES)
    start = b"".join(islice(io.BytesIO(data[:_ROW_BYTES]), HEAD_ROWS))

    def rank_header(delimiter: str) -> tuple[int, bool, int]:
        """The header splits into the required names; without one, the first row into numbers."""
        head = _parse_head(start, delimiter) or [[]]
        index, match_count = match_header(head, [] if args.header is False else required_columns)
        number_count = 0 if match_count else sum(map(is_number, head[index]))
        return match_count, len(head[index]) > 1, number_count

    delimiter = args.delimiter or max(_DELIMITERS, key=rank_header)
    head = _parse_head(start, delimiter)
    header_row, names = find_header(source, head, required_columns, args.header, notes)
    if len(names) == 1 and not args.delimiter:
        delimiter = "\t"  # a comma in a lone column is a decimal mark
    body = list(filter(any, _parse_head(start, delimiter)[header_row:])) or [names]
    may_have_row_names = header_row > 0 and (delimiter != "," or b'\n"' in start)
    names = _align_names(names, body, may_have_row_names=may_have_row_names)

    data = _remove_padding(data, delimiter)
    if not data.endswith((b"\n", b"\r")):
        data += b"\n"
    fields, row_numbers, skipped = _parse_fields(source, data, delimiter, len(names), header_row)
    line_breaks = _count_line_breaks(fields)
    for index in np.flatnonzero(line_breaks):
        cells = [field[int(index)].as_py() for field in fields]
        if _has_absorbed_rows(cells, delimiter):
            raise ValueError(
                f"{source}, row {row_numbers[index]}: a quote opens and absorbs the rows after "
                f"it into one cell; {_QUOTE_REMEDY}."
            )
    if line_breaks.any():
        notes.append(
            f"{source} has line breaks inside quotes, in {np.sum(line_breaks > 0):,} rows."
        )
    columns = list(map(Column.of, names, fields, strict=True))
    table = Table(source, columns, row_numbers, "." if delimiter == "," or len(names) == 1 else "")
    if len(table.empty_row_numbers) or len(skipped):
        line_counts = np.ones(len(row_numbers) + len(skipped), np.int64)
        line_counts[row_numbers - header_row - 1] += line_breaks
        table.empty_row_numbers = _find_empty_records(table, data, line_counts, header_row)
    return table


def _parse_head(start: bytes, delimiter: str) -> list[list[str]]:
    lines = io.StringIO(_remove_padding(start, delimiter).decode(errors="ignore"), newline="")
    records = islice(csv.reader(lines, delimiter=delimiter), HEAD_ROWS)
    return [[cell.strip() for cell in record] for record in records]


def _align_names(names: list[str], body: list[list[str]], *, may_have_row_names: bool) -> list[str]:
    """A name for each field of the `body`, whose rows may be longer or shorter than the header."""
    field_count = mode(map(len, body))
    common_count = min(field_count, len(names))
    if not any(any(row[common_count:]) for row in [names, *body]):
        return (names + [""] * field_count)[:field_count]  # they differ by trailing delimiters
    # R gives its row names no field in the header. But 2,5 would also be a field too many.
    first_cells = [row[0] for row in body]
    is_numbered = first_cells == [str(i + 1) for i in range(len(body))]
    is_unique = len(set(first_cells)) == len(body)
    if field_count == len(names) + 1 and is_unique and (may_have_row_names or is_numbered):
        return ["", *names]
    return names


def _remove_padding(data: bytes, delimiter: str) -> bytes:
    """Without the spaces that would make empty fields, or hide a field's opening quote."""
    padding = rb'(?<=%b) +(?=")' % re.escape(delimiter.encode())
    is_padded = re.search(padding, data[: 2**16]) is not None
    if delimiter == " ":
        padding, data = rb"(?<![^\r\n]) +| +(?![^ \r\n])", data.replace(b"\t", b" ")
        is_padded = any(x in b"\n%b\n" % data for x in (b"  ", b"\n ", b"\r ", b" \n", b" \r"))
    return re.sub(rb'("[^"\r\n]*")|' + padding, rb"\1", data) if is_padded else data


def _parse_fields(
    source: str, data: bytes, delimiter: str, field_count: int, header_row: int
) -> tuple[list[pa.ChunkedArray], np.ndarray, list[int]]:
    """The fields below `header_row`, their row numbers, and those of empty rows of other widths."""
    check_size(source, data.count(b"\n") or data.count(b"\r"), field_count)
    skipped = []
    problem = f" has a row of over {_ROW_BYTES >> 20} MiB, or an unclosed quote."

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        nonlocal problem
        if row.number is None:
            return "error"
        if not row.text.replace(delimiter, "").strip():
            skipped.append(row.number)
            return "skip"
        remedy = (
            f"Mend or delete the row; quote any value that holds a {delimiter!r}, or pass the "
            "right --delimiter (space, for aligned columns)."
        )
        if re.search(_LINE_BREAK, row.text.strip()):
            remedy = f"It spans lines: if a quote opens by mistake, {_QUOTE_REMEDY}."
        problem = (
            f", row {row.number}: {quote_text(row.text)} has {row.actual_columns} fields, "
            f"not {field_count}. {remedy}"
        )
        return "error"

    names = list(map(str, range(field_count)))

    def read_table(*, use_threads: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=use_threads,
                column_names=names,
                skip_rows_after_names=header_row,
                block_size=_ROW_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )

    try:
        table = read_table(use_threads=True)
    except pa.ArrowInvalid:
        try:
            table = read_table(use_threads=False)  # threads do not number the invalid rows
        except pa.ArrowInvalid:
            raise ValueError(source + problem) from None
    row_numbers = np.arange(len(table) + len(skipped)) + header_row + 1
    return table.columns, row_numbers[~np.isin(row_numbers, skipped)], skipped


def _count_line_breaks(fields: list[pa.ChunkedArray]) -> np.ndarray:
    """The number of line breaks inside the cells of each row."""
    counts = np.zeros(len(fields[0]), np.int64)
    for field in fields:
        if may_contain(field, "\n") or may_contain(field, "\r"):
            counts += pc.count_substring_regex(field, _LINE_BREAK).to_numpy()
    return counts


def _has_absorbed_rows(cells: list[str], delimiter: str) -> bool:
    """Whether the lines of a multi-line record are rows of their own.

    They are if the first line and a later one each have a full row's fields, and the later one
    has numbers in at least half of the fields in which the first has them.
    """
    # Delimiters inside other quoted cells separate nothing.
    masked = [x if re.search(_LINE_BREAK, x) else x.replace(delimiter, "_") for x in cells]
    lines = re.split(_LINE_BREAK, delimiter.join(masked))
    first, *others = ([x.strip() for x in line.split(delimiter)] for line in lines)
    if len(first) < len(cells):
        return False
    numeric_indices = [j for j, cell in enumerate(first[: len(cells)]) if is_number(cell)]
    if not numeric_indices and any(is_number(cell.strip()) for cell in cells):
        return False  # the first line is text where a row has numbers
    for row in others:
        if len(row) >= len(cells) and any(row):
            number_count = sum(is_number(row[j]) for j in numeric_indices)
            if 2 * number_count >= len(numeric_indices):
                return True
    return False


def _find_empty_records(
    table: Table, data: bytes, line_counts: np.ndarray, header_row: int
) -> np.ndarray:
    """The numbers of the rows of empty cells. `line_counts` has each row's number of lines.

    A blank line is no row, except between the rows of a file of one column.
    """
    lines = data.splitlines()
    first_lines = len(lines) - np.cumsum(line_counts[::-1])[::-1]
    row_numbers = np.arange(len(line_counts)) + header_row + 1
    is_empty = ~np.isin(row_numbers, table.row_numbers)
    is_record = np.array([bool(lines[i].strip(b" ")) for i in first_lines[is_empty]], bool)
    if len(table.columns) == 1:
        is_record |= row_numbers[is_empty] < table.row_numbers[-1]
    return row_numbers[is_empty][is_record]
