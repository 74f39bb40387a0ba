"""Weka's ARFF files, dense or sparse.

SciPy's reader is not used: it refuses string attributes, sparse rows and non-ASCII labels, and
silently drops a row's extra fields.
"""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from knn_xp.cli.files.table import Column, Table, check_size


class Attribute(NamedTuple):
    name: str
    is_nominal: bool
    sparse_default: str
    """The value of the attribute in a sparse row that omits it."""


def parse_arff(source: str, text: str) -> Table:
    attributes: list[Attribute] = []
    rows, is_in_data = [], False
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for line_number, line in enumerate(map(str.strip, lines), start=1):
        try:
            if not line or line.startswith("%"):
                continue
            if is_in_data:
                rows.append(_parse_row(line, attributes))
                check_size("The table", len(rows), len(attributes))
            elif line.lower().startswith("@attribute"):
                attributes.append(_parse_attribute(line))
            else:
                is_in_data = line.lower().startswith("@data")
        except ValueError as error:
            raise ValueError(f"{source}, line {line_number}: {str(error).rstrip('.')}.") from None
    columns = []
    for index, attribute in enumerate(attributes):
        cells = [None if row[index] == "?" else row[index] for row in rows]
        role = "category" if attribute.is_nominal else ""
        columns.append(Column.of(attribute.name, pa.chunked_array([cells], pa.string()), role))
    return Table(source, columns, np.arange(len(rows)) + 1, ".")


def _split_tokens(line: str, separators: str) -> Iterator[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace = separators
    lexer.whitespace_split = True
    lexer.commenters = "%"
    lexer.escapedquotes = lexer.quotes
    return map(str.strip, lexer)


def _parse_attribute(line: str) -> Attribute:
    tokens = list(_split_tokens(line, " \t{"))
    if len(tokens) < 3:
        raise ValueError("an @attribute needs a name and a type")
    name = tokens[1]
    if len(list(_split_tokens(line, "{"))) > 1:
        _, first_label, *_ = _split_tokens(line, "{,}")
        return Attribute(name, is_nominal=True, sparse_default=first_label)
    if tokens[2].lower() not in ("numeric", "real", "integer", "string", "date"):
        raise ValueError(f"attribute {name!r} has the unsupported type {tokens[2]!r}")
    return Attribute(name, is_nominal=False, sparse_default="0")


def _parse_row(line: str, attributes: list[Attribute]) -> list[str]:
    if not line.startswith("{"):
        row = list(_split_tokens(line, ","))
        if len(row) != len(attributes):
            raise ValueError(f"the row has {len(row)} values for {len(attributes)} attributes")
        return row
    row = [attribute.sparse_default for attribute in attributes]
    for entry in filter(None, _split_tokens(line, "{,}")):
        index, *value = entry.split(maxsplit=1)
        if not (value and index.isdecimal() and int(index) < len(row)):
            raise ValueError(f"{entry!r} must be an index below {len(row)} and a value")
        row[int(index)] = value[0]
    return row
