"""Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
lazy from xml.etree import ElementTree

import numpy as np
lazy from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from knn_xp.cli.files.header import HEAD_ROWS, find_header
from knn_xp.cli.files.table import Column, Table, format_cell, quote_list

# A cell with a formula: its column, row, other attributes and stored value, if it has one.
_FORMULA_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)>\s*<f\b[^>]*(?:/>|>[^<]*</f>)\s*(?:<v>([^<]*))?'
)


def get_unpacked_size(data: bytes) -> int:
    if not data.startswith(b"PK"):
        return len(data)
    return sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())


def parse_workbook(
    source: str, data: bytes, required_columns: Sequence[str], args: Namespace, notes: list[str]
) -> Table:
    """The first visible sheet that has the `required_columns`. Later ones are never loaded."""
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    errors = []
    for title in [args.sheet] if args.sheet else visible:
        location = f"{source}, sheet {title!r}"
        try:
            sheet = book.get_sheet_by_name(title, load_merged_cells=False)
            head = sheet.to_python(skip_empty_area=False, nrows=HEAD_ROWS)
            head_text = [[format_cell(cell).strip() for cell in row] for row in head]
            header_row, names = find_header(
                location, head_text, required_columns, args.header, notes
            )
        except (ValueError, CalamineError) as error:
            errors.append(str(error) if location in str(error) else f"{location}: {error}.")
            continue
        notes.append(f"Read {location}.")
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        uncomputed = _find_uncomputed_formulas(data, title, header_row)
        return _build_table(location, names, rows[header_row:], header_row, uncomputed)
    raise ValueError(" ".join([*errors[:5], f"--sheet takes {quote_list(book.sheet_names)}."]))


def _build_table(
    location: str, names: list[str], rows: list[Any], header_row: int, uncomputed: dict[int, str]
) -> Table:
    row_numbers = np.arange(len(rows)) + header_row + 1
    is_filled = np.array([row.count(None) < len(row) for row in rows], bool)
    filled_rows = [rows[index] for index in np.flatnonzero(is_filled)]
    columns = []
    for index, cells in enumerate(zip(*filled_rows, strict=True)):
        if names[index] or cells.count(None) < len(cells):
            column = Column.from_values(names[index], cells)
            columns.append(replace(column, uncomputed_cell=uncomputed.get(index, "")))
    table = Table(location, columns, row_numbers[is_filled], "")
    table.empty_row_numbers = np.union1d(table.empty_row_numbers, row_numbers[~is_filled])
    return table


def _find_uncomputed_formulas(data: bytes, title: str, header_row: int) -> dict[int, str]:
    """By column index, the address of a formula below `header_row` that has no stored result.

    calamine reads only stored results. openpyxl stores none, and XlsxWriter stores 0 and asks
    Excel to recalculate on loading.
    """
    archive = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
    if archive is None or "xl/workbook.xml" not in archive.namelist():
        return {}
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    needs_recalculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    formulas = defaultdict(list)
    sheet_xml = archive.read(_get_sheet_path(archive, workbook, title))
    for letters, row, attributes, value in _FORMULA_CELL.findall(sheet_xml):
        is_empty_string = not value and b't="str"' in attributes
        if int(row) > header_row and not is_empty_string:
            formulas[letters.decode()].append((int(row), value))
    addresses = {}
    for letters, cells in formulas.items():
        has_placeholders = needs_recalculation and all(value == b"0" for _, value in cells)
        uncomputed_rows = [row for row, value in cells if has_placeholders or not value]
        if uncomputed_rows:
            addresses[_get_column_index(letters)] = f"{letters}{uncomputed_rows[0]}"
    return addresses


def _get_sheet_path(archive: zipfile.ZipFile, workbook: Any, title: str) -> str:
    sheet = next(x for x in workbook.iterfind(".//{*}sheet") if x.get("name") == title)
    relation_id = next(value for name, value in sheet.items() if name.endswith("}id"))
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(x.attrib["Target"] for x in relations if x.get("Id") == relation_id)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _get_column_index(letters: str) -> int:
    """0 for column A, and 26 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
