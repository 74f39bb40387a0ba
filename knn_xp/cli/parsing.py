"""From a file's cells to a pandas frame of numbers, dates and categories."""

from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from knn_xp.backend.threads import run_parallel
from knn_xp.cli import options
from knn_xp.cli.dates import parse_dates
from knn_xp.cli.files.categories import Categories
from knn_xp.cli.files.numerals import (
    MARKS,
    find_decimal_marks,
    has_percent_signs,
    parse_numbers,
    parse_valid_numbers,
)
from knn_xp.cli.files.reader import read_table
from knn_xp.cli.files.table import Column, Table, join_entries, quote_list, quote_text
from knn_xp.cli.labels import check_punctuation, describe_merged_spellings
from knn_xp.cli.schema import Schema
from knn_xp.cli.totals import check_totals

_FEATURE_REMEDY = "correct or empty it, or train with the column in --categorical or --exclude"
_TARGET_REMEDY = "correct it, or pass --loss zero_one if the values are classes"


class Queries(NamedTuple):
    """The rows to predict."""

    X: pd.DataFrame
    """The features of the rows that get a prediction, indexed by their numbers in the file."""
    table: Table


class TableParser:
    """Parses tables under one `schema`, and appends a line to `notes` for each step that it takes.

    Frames are indexed by the rows' numbers in their file.
    """

    def __init__(self, schema: Schema, args: Namespace, notes: list[str]) -> None:
        self.schema = schema
        self._args = args
        self._notes = notes
        self._thread_count = options.create_context(args).threads
        pa.set_cpu_count(self._thread_count)

    def read_queries(self, source: str) -> Queries:
        table = self.read_matching_table(source, self.schema.features)
        table.check_computed(table.columns)  # every column is copied to the output
        frame = self.drop_incomplete_rows(table, self.parse_columns(table, self.schema.features))
        self.report_unknown_values(table, frame)
        return Queries(frame, table)

    def read_matching_table(self, source: str, names: list[str]) -> Table:
        """Read a file with the columns `names`. What it leaves open is as in the training file."""
        schema = self.schema
        has_header = not schema.numbered_columns if self._args.header is None else self._args.header
        reader_args = Namespace(**vars(self._args) | {"header": has_header})
        table = read_table(source, names, reader_args, self._notes)
        if schema.decimal_mark and (len(table.columns) == 1 or not table.default_mark):
            table.default_mark = schema.decimal_mark
        if has_header or len(schema.numbered_columns) in (len(table.columns), count_columns(table)):
            return table
        return self._renumber_without_target(table)

    def parse_columns(self, table: Table, names: list[str]) -> pd.DataFrame:
        """Parse the columns `names`. A cell that does not suit its column is an error."""
        schema = self.schema
        columns = {name: table.get_column(name) for name in names}
        if len(set(columns.values())) < len(columns):
            raise ValueError(f"{table.source} must have a column for each of {quote_list(names)}.")
        table.check_computed(list(columns.values()))
        numeric_columns = {
            name: column
            for name, column in columns.items()
            if name not in schema.categories and name not in schema.date_formats
        }
        # Totals are checked first, since their label is neither a number nor a date.
        values: dict[str, Any] = self._parse_numeric_columns(table, numeric_columns)
        for name, column in columns.items():
            if name in schema.categories:
                self.check_labels(table, column, schema.categories[name])
                values[name] = schema.categories[name].encode_column(column)
            elif name in schema.date_formats:
                date_format = self._args.date_format or schema.date_formats[name]
                values[name] = parse_dates(table, column, date_format, _FEATURE_REMEDY)
        empty_rows = table.empty_row_numbers
        if len(empty_rows):
            self._notes.append(
                f"Empty rows in {table.source}: {len(empty_rows):,}, such as row {empty_rows[0]}. "
                "They are not used."
            )
        return pd.DataFrame({name: values[name] for name in names}, table.row_numbers, copy=False)

    def check_labels(self, table: Table, column: Column, categories: Categories) -> None:
        """Refuse a label that may be a typing error, and note the spellings that are merged."""
        check_punctuation(table, column, categories)
        self._notes += describe_merged_spellings(table, column, categories)

    def drop_incomplete_rows(self, table: Table, frame: pd.DataFrame) -> pd.DataFrame:
        """Drop the rows without a target and, under --drop-missing, those that lack any value."""
        drops_any = self._args.drop_missing
        is_missing = frame[
            [name for name in frame if drops_any or name == self.schema.target]
        ].isna()
        is_dropped = is_missing.any(axis=1)
        if not is_dropped.any():
            return frame
        counts = is_missing.sum().sort_values(ascending=False, kind="stable")
        names = quote_list(list(counts.index[counts > 0]))
        if is_dropped.all():
            raise ValueError(f"Every row of {table.source} lacks a value in one of {names}.")
        self._notes.append(
            f"{'Dropped' if drops_any else 'Set aside'} {is_dropped.sum():,} of the {len(frame):,} "
            f"rows of {table.source} for a missing value in {names}, such as row "
            f"{is_dropped.idxmax()}."
        )
        return frame[~is_dropped]

    def report_unknown_values(self, table: Table, frame: pd.DataFrame) -> None:
        """Count the features' missing values, and the categories that training lacked."""
        filled_counts: dict[str, int] = {}
        missing_category_counts: dict[str, int] = {}
        for name in self.schema.features:
            categories = self.schema.categories.get(name)
            missing_count = int(frame[name].isna().sum())
            if missing_count:
                counts = filled_counts if categories is None else missing_category_counts
                counts[name] = missing_count
            if categories is None:
                continue
            unknown = frame[name][frame[name].cat.codes >= len(categories.names)]
            if len(unknown):
                self._notes.append(
                    f"Categories of {quote_text(name)} in {table.source} that training lacked: "
                    f"{quote_list(sorted(unknown.unique()))}, in {len(unknown):,} of its rows, "
                    f"such as row {unknown.index.min()}."
                )
        if filled_counts:
            self._notes.append(
                f"Filled missing values in {table.source} with the training rows' median: "
                f"{format_counts(filled_counts)}."
            )
        if missing_category_counts:
            self._notes.append(
                f"Took missing values in {table.source} as a category of their own: "
                f"{format_counts(missing_category_counts)}."
            )

    def _renumber_without_target(self, table: Table) -> Table:
        """Give a table with no header and no target the numbers of the training file's columns."""
        all_names = self.schema.numbered_columns
        if not all_names:
            raise ValueError(
                f"--no-header numbers the columns of {table.source}, but those of "
                f"{self.schema.source} have names; add a header row with those names."
            )
        names = [name for name in all_names if name != self.schema.target]
        if count_columns(table) != len(names):
            raise ValueError(
                f"{table.source} has {len(table.columns)} columns. Under --no-header it must "
                f"have the training file's {len(all_names)}, or all but the target."
            )
        columns = [replace(c, name=name) for c, name in zip(table.columns, names, strict=False)]
        renamed = Table(table.source, columns, table.row_numbers, table.default_mark)
        renamed.empty_row_numbers = np.union1d(table.empty_row_numbers, renamed.empty_row_numbers)
        return renamed

    def _parse_numeric_columns(
        self, table: Table, columns: dict[str, Column]
    ) -> dict[str, np.ndarray]:
        schema = self.schema
        if self._args.decimal is None:
            marks = find_decimal_marks(table, list(columns.values()))
        else:
            marks = dict.fromkeys(columns.values(), MARKS[self._args.decimal])
        schema.decimal_mark = schema.decimal_mark or min(marks.values(), default="")

        def parse_column(column: Column) -> np.ndarray:
            return parse_numbers(column, marks.get(column, "."))

        arrays = run_parallel(parse_column, list(columns.values()), self._thread_count)
        values = dict(zip(columns, arrays, strict=True))
        if not self._args.keep_sums:
            check_totals(table, dict(zip(columns.values(), arrays, strict=True)), schema.target)
        for name, column in columns.items():
            if np.isinf(values[name]).any():
                remedy = _TARGET_REMEDY if name == schema.target else _FEATURE_REMEDY
                parse_valid_numbers(table, column, marks.get(column, "."), remedy)
            self._check_percentages(table, name, values[name])
        return values

    def _check_percentages(self, table: Table, name: str, values: np.ndarray) -> None:
        """5% is read as 5, so a column must have the sign in every file or in none."""
        schema = self.schema
        is_percent = has_percent_signs(table, table.get_column(name), values)
        if name not in schema.has_percent_signs:
            schema.has_percent_signs[name] = is_percent
            if is_percent:
                self._notes.append(f"{quote_text(name)} is in percent: 5% is read as 5.")
        elif is_percent != schema.has_percent_signs[name] and np.nan_to_num(values).any():
            raise ValueError(
                f"{quote_text(name)} has % signs in only one of {schema.source} and "
                f"{table.source}, so 5% could be 5 or 0.05; write it in the same way in both."
            )


def count_columns(table: Table) -> int:
    """Count the columns, less the empty one that a delimiter at the end of each row makes."""
    is_last_empty = table.columns[-1].text.null_count == len(table.row_numbers)
    return len(table.columns) - 1 if is_last_empty else len(table.columns)


def format_counts(counts: dict[str, int]) -> str:
    """Format a count for each column name, as in 'size' (3), 'age' (12)."""
    return join_entries([f"{quote_text(name)} ({count:,})" for name, count in counts.items()])
