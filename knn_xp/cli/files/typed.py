"""Formats that declare their columns' types: Parquet and Stata."""

import io
import re

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy from pyarrow.parquet import ParquetFile

from knn_xp.cli.files.table import Column, Table, check_size


def parse_parquet(source: str, data: bytes) -> Table:
    file = ParquetFile(pa.BufferReader(data))
    check_size(source, file.metadata.num_rows, file.metadata.num_columns)
    return _convert_arrow_table(source, file.read())


def parse_stata(source: str, data: bytes) -> Table:
    """Variables with a label for each value are categories."""
    frame = pd.read_stata(io.BytesIO(data))
    check_size(source, *frame.shape)
    for name in frame.select_dtypes("category"):
        # Labels for only some values, such as 99 = "refused", do not make a variable categorical.
        if not pd.api.types.is_string_dtype(frame[name].cat.categories):
            frame[name] = frame[name].astype("string")
    return _convert_arrow_table(source, pa.Table.from_pandas(frame, preserve_index=False))


def _convert_arrow_table(source: str, table: pa.Table) -> Table:
    metadata = table.schema.pandas_metadata or {"columns": [], "index_columns": []}
    categorical_names = {
        column["field_name"]
        for column in metadata["columns"]
        if column["pandas_type"] == "categorical"
    }
    columns = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        role = ""
        if name in metadata["index_columns"]:
            role = "index"
        elif name in categorical_names or pa.types.is_dictionary(cells.type):
            role = "category"
        if re.match("u?int|float|double", str(cells.type)):
            columns.append(Column.of(name.strip(), cells, role))
        elif re.search("binary|extension|list|struct|map", str(cells.type)):  # no cast to text
            columns.append(Column.from_values(name.strip(), cells.to_pylist(), role))
        else:
            columns.append(Column.of(name.strip(), cells.cast(pa.string()), role))
    return Table(source, columns, np.arange(len(table)) + 1, ".")
