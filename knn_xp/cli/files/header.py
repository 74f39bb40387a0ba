"""Which of a file's first rows is the header."""

from collections.abc import Sequence

import numpy as np

from knn_xp.cli.files.numerals import is_number
from knn_xp.cli.files.table import create_missing_column_error, normalize_name

HEAD_ROWS = 100


def find_header(
    source: str,
    head: list[list[str]],
    required_columns: Sequence[str],
    has_header: bool | None,
    notes: list[str],
) -> tuple[int, list[str]]:
    """The header's row number, or 0 if `has_header` is False, and the column names."""
    if not any(map(any, head)):
        raise ValueError(f"{source} is empty.")
    if has_header is False:
        first_row = next(filter(any, head))
        return 0, [str(j + 1) for j in range(len(first_row))]
    index, _ = match_header(head, required_columns)
    names, has_title = head[index], any(map(any, head[:index]))
    below = {cell for row in head[index + 1 :] if row != names for cell in enumerate(row)}
    like_data = {
        normalize_name(x): is_number(x) or (j, x) in below for j, x in enumerate(names) if x
    }
    # Numbers may name the features, as wavelengths do. pandas names every column so, from 0.
    is_named = not like_data.get(normalize_name(required_columns[0]), True)
    by_pandas = not has_title and list(like_data)[:3] == ["0", "1", "2"]
    if 2 * sum(like_data.values()) > len(like_data) and not (has_header or is_named or by_pandas):
        raise ValueError(
            f"{source} seems to have no header, as row {index + 1} looks like data. Pass "
            "--no-header and name the columns by number from 1, or else pass --header."
        )
    for name in required_columns:
        if normalize_name(name) not in like_data:
            raise create_missing_column_error(source, name, names)
    if has_title:
        notes.append(f"Skipped what is above the header, row {index + 1} of {source}.")
    return index + 1, names


def match_header(head: list[list[str]], required_columns: Sequence[str]) -> tuple[int, int]:
    """The index of the first row with the most `required_columns`, and their count.

    A row with half as many cells as another such row is a title.
    """
    keys = set(map(normalize_name, required_columns))
    match_counts = np.array([len(keys.intersection(map(normalize_name, row))) for row in head])
    cell_counts = np.array([sum(map(bool, row)) for row in head])
    cell_counts[match_counts < match_counts.max()] = 0
    return int(np.argmax(2 * cell_counts > cell_counts.max())), int(match_counts.max())
