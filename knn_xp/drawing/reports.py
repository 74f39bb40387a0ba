"""A report of paragraphs and tables, as text for a terminal and as HTML for a notebook."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from knn_xp.drawing.style import shortened

MAX_HTML_ROWS = 60
_MAX_TEXT_ROWS = 120
_MAX_HTML_COLUMNS = 20
_MAX_HTML_CELL_LENGTH = 120
_ELLIPSIS = "..."

# Inline styles take precedence over a notebook's own. They set no text colour, and their other
# colours are translucent, so they suit light and dark themes.
_REPORT_STYLE = "font-size:0.8rem"
_TABLE_STYLE = "border-collapse:collapse;table-layout:auto;margin:0.5em 0;font-size:inherit"
_HEADER_STYLE = "border-bottom:1px solid rgba(128,128,128,0.6)"
_HIGHLIGHT_STYLE = "background:rgba(86,180,233,0.25)"
_TEXT_STYLE = "padding:0.2em 0.6em;text-align:left"
# `align_decimals` pads with spaces, which needs a fixed-width font.
_NUMBER_STYLE = "padding:0.2em 0.6em;text-align:right;white-space:pre;font-family:monospace"


@dataclass(frozen=True)
class Table:
    """A table whose long dimensions are truncated when it is formatted."""

    header: Sequence[str]
    rows: Any
    """A sequence of rows. Floats are formatted to five digits, and other cells by `str`."""
    text_column_count: int
    """How many leading columns are aligned left. The others hold numbers."""
    highlighted_rows: Collection[int] = ()
    """Indices of rows that HTML emphasises. They are never truncated."""


type Report = Sequence[Sequence[str] | Table]
"""Tables and paragraphs, in order. A paragraph is a sequence of lines, and may be empty."""


def format_text(report: Report) -> str:
    blocks = [
        _format_text_table(block) if isinstance(block, Table) else "\n".join(block)
        for block in report
    ]
    return "\n\n".join(filter(None, blocks))


def format_html(report: Report) -> str:
    """Format `report` as an HTML fragment, in which no text is read as markup or mathematics."""
    blocks = []
    for block in report:
        if isinstance(block, Table):
            blocks.append(_format_html_table(block))
        elif block:
            blocks.append(f"<p>{'<br>'.join(map(_escape_text, block))}</p>")
    classes = "knn-xp tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{_REPORT_STYLE}">{"".join(blocks)}</div>'


def align_decimals(numbers: Sequence[str]) -> list[str]:
    """Pad `numbers` with spaces to one length, with their decimal points at one index."""
    integer_parts = [number.partition(".")[0] for number in numbers]
    fractions = [number[len(part) :] for number, part in zip(numbers, integer_parts, strict=True)]
    integer_width = max(map(len, integer_parts))
    fraction_width = max(map(len, fractions))
    return [
        integer_part.rjust(integer_width) + fraction.ljust(fraction_width)
        for integer_part, fraction in zip(integer_parts, fractions, strict=True)
    ]


def select_indices(count: int, max_count: int, required: Collection[int] = ()) -> list[int | None]:
    """Select the first and last of `count` indices, and `required`. None stands for each gap."""
    if count <= max_count:
        return list(range(count))
    end_count = max(1, max_count // 2)
    selected: list[int | None] = []
    previous = -1
    for index in sorted({*range(end_count), *range(count - end_count, count), *required}):
        if index > previous + 1:
            selected.append(None)
        selected.append(index)
        previous = index
    return selected


def _format_cells(
    table: Table, row_indices: Sequence[int | None], column_indices: Sequence[int | None]
) -> list[tuple[str, ...]]:
    """Return the text of the header and of the selected rows, in the selected columns."""
    columns = []
    for column in column_indices:
        if column is None:
            columns.append([_ELLIPSIS] * (1 + len(row_indices)))
            continue
        values = [table.rows[row][column] for row in row_indices if row is not None]
        if values and all(isinstance(value, float) for value in values):
            texts = iter(align_decimals([f"{value:z.5g}" for value in values]))
        else:
            texts = iter([str(value) for value in values])
        cells = [_ELLIPSIS if row is None else next(texts) for row in row_indices]
        columns.append([table.header[column], *cells])
    return list(zip(*columns, strict=True))


def _format_text_table(table: Table) -> str:
    row_indices = select_indices(len(table.rows), _MAX_TEXT_ROWS, table.highlighted_rows)
    rows = _format_cells(table, row_indices, range(len(table.header)))
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded_cells = [
            cell.ljust(width) if index < table.text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, column_widths, strict=True))
        ]
        lines.append("  ".join(padded_cells).rstrip())
    return "\n".join(lines)


def _format_html_table(table: Table) -> str:
    row_indices = select_indices(len(table.rows), MAX_HTML_ROWS, table.highlighted_rows)
    column_indices = select_indices(len(table.header), _MAX_HTML_COLUMNS)
    header, *rows = _format_cells(table, row_indices, column_indices)
    is_text = [column is not None and column < table.text_column_count for column in column_indices]

    body = []
    for index, cells in zip(row_indices, rows, strict=True):
        is_highlighted = index in table.highlighted_rows
        elements = _format_html_cells(cells, is_text, "td", is_strong=is_highlighted)
        attribute = f' style="{_HIGHLIGHT_STYLE}"' if is_highlighted else ""
        body.append(f"<tr{attribute}>{elements}</tr>")
    header_elements = _format_html_cells(header, is_text, "th", is_strong=False)
    return (
        f'<div style="overflow-x:auto"><table style="{_TABLE_STYLE}">'
        f'<thead><tr style="{_HEADER_STYLE}">{header_elements}</tr></thead>'
        f"<tbody>{''.join(body)}</tbody></table></div>"
    )


def _format_html_cells(
    cells: Sequence[str], is_text: Sequence[bool], tag: str, *, is_strong: bool
) -> str:
    elements = []
    for cell, is_text_cell in zip(cells, is_text, strict=True):
        is_long = len(cell) > _MAX_HTML_CELL_LENGTH
        content = _escape_text(shortened(cell, _MAX_HTML_CELL_LENGTH) if is_long else cell)
        if is_strong:
            content = f"<strong>{content}</strong>"
        cell_style = _TEXT_STYLE if is_text_cell else _NUMBER_STYLE
        elements.append(f'<{tag} style="{cell_style}">{content}</{tag}>')
    return "".join(elements)


def _escape_text(text: str) -> str:
    """Escape HTML, and isolate dollar signs: MathJax pairs no delimiters across elements."""
    return escape(text).replace("$", "<span>&#36;</span>")
