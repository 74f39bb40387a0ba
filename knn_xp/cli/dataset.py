"""The training rows of a command, and its test rows."""

from argparse import Namespace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knn_xp.cli import suspects
from knn_xp.cli.column_kinds import (
    Kind,
    has_marker_label,
    has_text_classes,
    has_two_numeric_classes,
)
from knn_xp.cli.dates import ISO_FORMAT, find_date_formats
from knn_xp.cli.features import FeatureSelection, select_features
from knn_xp.cli.files.categories import Categories, count_cells
from knn_xp.cli.files.numerals import parse_numbers
from knn_xp.cli.files.reader import read_table
from knn_xp.cli.files.table import (
    Column,
    Table,
    check_size,
    normalize_name,
    quote_list,
    quote_text,
)
from knn_xp.cli.labels import check_test_labels, encode_class_weight, find_positive_class
from knn_xp.cli.parsing import TableParser, count_columns, format_counts
from knn_xp.cli.schema import Schema
from knn_xp.models.losses import Loss
from knn_xp.models.preprocessing.categories import MAX_FREQUENT_COUNT, MAX_UNPOOLED_COUNT
from knn_xp.models.scoring.scorers import select_class_scores, validate_score_names

# A target with more values than this, most of which occur once, cannot be classes.
_MAX_SPARSE_CLASS_COUNT = 20


class Rows(NamedTuple):
    X: pd.DataFrame
    """The features, indexed by the rows' numbers in their file."""
    y: np.ndarray
    """Numbers, or indices into the classes."""
    groups: np.ndarray | None

    def select_rows(self, mask: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[mask]
        return self._replace(X=self.X[mask], y=self.y[mask], groups=groups)


class Dataset:
    """The training file's `rows`, the `test_rows` if there is a --test file, and their `schema`.

    Rows and columns are sorted, so that their order in the file changes neither the folds, the
    resamples nor the rounding. `notes` say what was done to the files.
    """

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.scores = validate_score_names(args.score)
        self.notes: list[str] = []
        table = read_table(args.data, [args.target, *args.features], args, self.notes)
        target = table.get_column(args.target)
        table.check_computed([target])
        selection = select_features(table, target, args)
        self.notes += selection.notes
        self.features_in_file_order = [column.name for column in selection.kinds]
        self.loss = args.loss or self._infer_loss(table, target)
        self.schema = self._build_schema(table, target, selection)
        self.parser = TableParser(self.schema, args, self.notes)

        self.rows = self._parse_training_rows(table)
        size = (len(self.rows.y), self.encoded_column_count)
        check_size(f"Encoded, {table.source}", *size, "use fewer categories")
        self._check_classes(table)
        self._check_counters(table, selection.counters)
        self.positive_class = find_positive_class(args, self.classes)
        self.class_weight = encode_class_weight(args, self.classes)
        self.notes += suspects.describe_suspect_columns(self.rows.X, self.rows.y, self.schema)
        self.test_rows = None if args.test is None else self._read_test_rows(args.test)

    @property
    def classes(self) -> Categories | None:
        return self.schema.classes

    @property
    def encoded_column_count(self) -> int:
        """About how many columns the models get, with an indicator for each frequent category."""
        categories = self.schema.categories
        return sum(
            min(len(categories[name].names), MAX_FREQUENT_COUNT) if name in categories else 1
            for name in self.schema.features
        )

    @property
    def needs_preprocessing(self) -> bool:
        """Whether the training or test rows have a category, a date or a missing value."""
        frames = [rows.X for rows in (self.rows, self.test_rows) if rows is not None]
        has_only_numbers = (self.rows.X.dtypes == np.float64).all()
        return not has_only_numbers or any(frame.isna().any(axis=None) for frame in frames)

    def _infer_loss(self, table: Table, target: Column) -> str:
        args = self._args
        is_declared = _is_declared_categorical(table, target, args)
        needs_classes = select_class_scores(self.scores) or args.positive_class or args.class_weight
        if is_declared or needs_classes or has_text_classes(target):
            return "zero_one"
        if self.scores or not has_two_numeric_classes(target):
            return "squared"
        self.notes.append("The target has two values; to regress instead, pass --loss squared.")
        return "zero_one"

    def _build_schema(self, table: Table, target: Column, selection: FeatureSelection) -> Schema:
        args = self._args
        features = sorted(self.features_in_file_order, key=normalize_name)
        schema = Schema(args.data, features, target.name)
        if args.header is False:
            schema.numbered_columns = [c.name for c in table.columns[: count_columns(table)]]
        label_columns = [target] if Loss.checked(self.loss).classifies else []
        for column, kind in selection.kinds.items():
            if kind is Kind.CATEGORY:
                label_columns.append(column)
            elif kind is Kind.DATE:
                formats = find_date_formats(list(count_cells(column)), args.date_format)
                # Parsing refuses an ambiguous column, since ISO dates are never ambiguous.
                schema.date_formats[column.name] = formats[0] if len(formats) == 1 else ISO_FORMAT
        for column in label_columns:
            keep_markers = not args.drop_missing and (
                _is_declared_categorical(table, column, args)
                or has_marker_label(column, is_target=column is target)
            )
            schema.categories[column.name] = Categories.from_column(
                column, keep_markers=keep_markers
            )
        return schema

    def _parse_training_rows(self, table: Table) -> Rows:
        schema = self.schema
        frame = self._parse_frame(table)
        for name in schema.categories:  # A label that is only in dropped rows is no category.
            schema.categories[name] = Categories(frame[name].dropna().unique())
            frame[name] = frame[name].cat.set_categories(schema.categories[name].names)
        if self._args.groups is not None:
            self._check_groups(table, frame)

        category_counts = {
            name: len(schema.categories[name].names)
            for name in self.features_in_file_order
            if name in schema.categories
        }
        if category_counts:
            self.notes.append(
                f"Encoded categories as indicators: {format_counts(category_counts)}."
            )
        if max(category_counts.values(), default=0) > MAX_UNPOOLED_COUNT:
            self.notes.append(
                f"Among over {MAX_UNPOOLED_COUNT} categories, rare ones share an indicator."
            )
        if schema.date_formats:
            self.notes.append(f"Encoded dates as days: {quote_list(list(schema.date_formats))}.")
        self.parser.report_unknown_values(table, frame)
        return self._build_rows(frame)

    def _read_test_rows(self, source: str) -> Rows:
        schema = self.schema
        table = self.parser.read_matching_table(source, [*schema.features, schema.target])
        frame = self._parse_frame(table)
        self.parser.report_unknown_values(table, frame)
        rows = self._build_rows(frame)
        if self.classes is not None:
            check_test_labels(table, frame[schema.target], self.classes)
            unknown_count = np.count_nonzero(rows.y >= len(self.classes.names))
            if unknown_count:
                self.notes.append(f"{source} has {unknown_count:,} rows of classes not trained on.")
        return rows

    def _parse_frame(self, table: Table) -> pd.DataFrame:
        """Parse the usable rows' features, target and, if `table` has that column, groups."""
        args = self._args
        frame = self.parser.parse_columns(table, [*self.schema.features, self.schema.target])
        if args.groups is not None and table.has_column(args.groups):
            column = table.get_column(args.groups)
            groups = Categories.from_column(column, keep_markers=not args.drop_missing)
            self.parser.check_labels(table, column, groups)
            frame[column.name] = groups.encode_column(column)
        return self.parser.drop_incomplete_rows(table, frame)

    def _build_rows(self, frame: pd.DataFrame) -> Rows:
        frame = frame.take(_sort_rows([_get_sort_keys(frame[name]) for name in frame]))
        feature_count = len(self.schema.features)
        target = frame[self.schema.target]
        y = target.to_numpy() if self.classes is None else target.cat.codes.to_numpy(np.int64)
        groups = None
        if frame.shape[1] > feature_count + 1:  # Test rows without a group form one group.
            groups = np.unique(frame.iloc[:, -1].cat.codes, return_inverse=True)[1]
        return Rows(frame.iloc[:, :feature_count], y, groups)

    def _check_groups(self, table: Table, frame: pd.DataFrame) -> None:
        column = table.get_column(self._args.groups)
        is_missing = frame[column.name].isna()
        if is_missing.any():
            index = int(np.searchsorted(table.row_numbers, is_missing.idxmax()))
            problem = "the group is missing; fill it in, or pass --drop-missing."
            raise table.create_cell_error(column, index, problem)

    def _check_counters(self, table: Table, counters: list[Column]) -> None:
        X, y, _ = self.rows
        for column in counters:
            counter = parse_numbers(column, ".")[np.searchsorted(table.row_numbers, X.index)]
            if suspects.is_predictive(counter, X, y):
                raise ValueError(
                    f"{table.source}: {quote_text(column.name)} counts the rows, yet "
                    f"{quote_text(self.schema.target)} changes with it. If it is a feature, such "
                    "as a day, list it in --features with the others; if it only numbers rows "
                    "that are sorted, name it in --exclude."
                )

    def _check_classes(self, table: Table) -> None:
        if self.classes is None:
            return
        names = self.classes.names
        target = quote_text(self.schema.target)
        row_count = len(self.rows.y)
        if len(names) == 1:
            raise ValueError(
                f"{table.source}: {target} is {quote_list(names)} in every row, so there is "
                "nothing to predict; choose another --target."
            )
        if len(names) > max(_MAX_SPARSE_CLASS_COUNT, row_count / 2):
            raise ValueError(
                f"{table.source}: {target} has {len(names):,} different values in {row_count:,} "
                "rows, too many to be classes; choose another --target or --loss."
            )
        check_size(f"One for each class, {target}", row_count, len(names), "use fewer classes")
        numeric_scores = [name for name in self.scores if not select_class_scores([name])]
        if numeric_scores:
            raise ValueError(
                f"--score {numeric_scores[0]} measures numbers, and {target} is taken as classes; "
                "choose another score, or pass --loss squared."
            )


def _is_declared_categorical(table: Table, column: Column, args: Namespace) -> bool:
    return column.role == "category" or column in map(table.get_column, args.categorical)


def find_duplicate_rows(rows: Rows) -> np.ndarray:
    """Find the indices of the rows that equal the next one. Sorting has made them adjacent."""
    indices = np.flatnonzero(rows.y[1:] == rows.y[:-1])
    for name in rows.X:
        keys = _get_sort_keys(rows.X[name])
        indices = indices[keys[indices] == keys[indices + 1]]
    return indices


def _get_sort_keys(values: pd.Series) -> np.ndarray:
    """Return an array in which missing values are equal to each other."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.codes.to_numpy()
    if values.dtype.kind == "M":
        return values.to_numpy().view(np.int64)
    return values.fillna(np.inf).to_numpy() if values.hasnans else values.to_numpy()


def _sort_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Return the row indices, sorted by each of the `columns` in turn and then by index."""
    # Sorting by one column is far quicker, and leaves few rows tied if it is a measurement.
    order = np.argsort(columns[0])
    sorted_keys = columns[0][order]
    equals_next = sorted_keys[:-1] == sorted_keys[1:]
    tied_positions = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
    tied_rows = np.sort(order[tied_positions])
    keys = pa.table({str(index): column[tied_rows] for index, column in enumerate(columns)})
    directions = [(name, "ascending") for name in keys.column_names]
    order[tied_positions] = tied_rows[pc.sort_indices(keys, directions)]
    return order
