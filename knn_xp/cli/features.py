"""Which of a training file's columns are features, and why the others are not."""

import re
from argparse import Namespace
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from knn_xp.cli.column_kinds import (
    MAX_CATEGORY_COUNT,
    MIN_INFORMATIVE_ROW_COUNT,
    Kind,
    infer_feature_kind,
    sample_numbers,
)
from knn_xp.cli.dates import describe_ambiguity, find_date_formats
from knn_xp.cli.files.categories import count_cells
from knn_xp.cli.files.numerals import parse_numbers
from knn_xp.cli.files.table import Column, Table, quote_list, quote_text

# What pandas and readr call a column that came without a name.
_UNNAMED = re.compile(r"(unnamed: \d+(\.\d+)*|__index_level_\d+__|\.\.\.\d+)?", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid)|row[\W_]?(names?|number)?|index)|.*[a-z]I[dD]")
# Under these names, a column that holds 1 to n is no measurement.
_ROW_NUMBER = re.compile(
    r"#|(.*[\W_])?(no|nr|num)\.?|number|idx|s/?n|serial|obs(ervation)?|instant|record|entry|case"
    r"|sample|subject|patient|participant",
    re.IGNORECASE,
)
_COUNTER_REASON = "row numbers (--features can name them)"
_REASONS_BY_KIND = {
    Kind.EMPTY: "empty",
    Kind.CONSTANT: "the same text in every row",
    Kind.TEXT: "text with too many different values to be categories",
}


class FeatureSelection(NamedTuple):
    kinds: dict[Column, Kind]
    """The features, in the file's order. Each is a number, a date or a category."""
    notes: list[str]
    """A line for each reason for which other columns were left out."""
    counters: list[Column]
    """Columns that were left out for holding 1 to n, and whose names do not explain that."""


def select_features(table: Table, target: Column, args: Namespace) -> FeatureSelection:
    """Apply --features, --exclude and --categorical, and infer what they leave open."""
    reasons = _find_excluded_columns(table, target, args)
    candidates = [c for c in table.columns if c not in reasons and c is not target]
    categorical = set(map(table.get_column, args.categorical))
    row_names = set(takewhile(lambda column: _UNNAMED.fullmatch(column.name), table.columns))
    kinds = {}
    counters = []
    for column in candidates:
        is_requested = bool(args.features) or column in categorical
        reason = "" if is_requested else _explain_unnamed(table, column, row_names)
        if not reason:
            table.check_computed([column])
            sample = sample_numbers(column)
            kind = infer_feature_kind(column, sample, args.date_format)
            if column in categorical or (is_requested and kind in (Kind.TEXT, Kind.CONSTANT)):
                _check_category_count(table, column)
                kind = Kind.CATEGORY
            if not is_requested:
                reason = _explain_uninformative(column, kind, sample, args.date_format)
        if reason:
            reasons[column] = reason
            continue
        kinds[table.get_column(column.name)] = kind  # refuses a name that two columns share
        if not is_requested and kind is Kind.NUMBER and _is_row_counter(column, sample):
            counters.append(column)

    if len(counters) == len(kinds):  # With no other feature, a counter is the x of a curve.
        counters = []
    reasons |= dict.fromkeys(counters, _COUNTER_REASON)
    kinds = {column: kind for column, kind in kinds.items() if column not in reasons}
    notes = _describe_reasons(reasons)
    unused_names = sorted(column.name for column in categorical - {*kinds, target})
    if unused_names:
        raise ValueError(f"--categorical names {quote_list(unused_names)}, which is not a feature.")
    if not kinds:
        problem = f"{table.source} has no column to predict {target.name!r} from."
        raise ValueError(" ".join([problem, *notes]))
    unexplained_counters = [c for c in counters if not _ROW_NUMBER.fullmatch(c.name)]
    return FeatureSelection(kinds, notes, unexplained_counters)


def _find_excluded_columns(table: Table, target: Column, args: Namespace) -> dict[Column, str]:
    """Find the columns that the options leave out, with the reason for each."""
    reasons = {}
    if args.features:
        requested = set(map(table.get_column, args.features))
        if target in requested:
            raise ValueError(f"--features names the target, {target.name!r}; leave it out.")
        others = [c for c in table.columns if c not in requested and c is not target]
        reasons = dict.fromkeys(others, "not in --features")
    reasons |= dict.fromkeys(map(table.get_column, args.exclude), "by --exclude")
    if args.groups is not None:
        groups = table.get_column(args.groups)
        if groups is target:
            raise ValueError(f"--groups names the target, {target.name!r}; name another column.")
        reasons[groups] = "the groups"
    return reasons


def _explain_unnamed(table: Table, column: Column, row_names: set[Column]) -> str:
    """Return the reason to leave out a column that has no name of its own, or else ""."""
    if column in row_names or column.role == "index":
        return "row names"
    if not column.name:
        problem = "this value's column has no name; name it, or list the --features."
        raise table.create_cell_error(column, int(np.argmax(column.text.is_valid())), problem)
    return "no name" if _UNNAMED.fullmatch(column.name) else ""


def _explain_uninformative(
    column: Column, kind: Kind, sample: np.ndarray, date_format: str | None
) -> str:
    """Return the reason why `column` cannot help to predict a new row, or else ""."""
    has_fractions = np.any(sample[np.isfinite(sample)] % 1)
    is_named_as_identifier = _IDENTIFIER.fullmatch(column.name) and not has_fractions
    if is_named_as_identifier and 2 * pc.count_distinct(column.text).as_py() > len(column.written):
        return "identifiers (--features can name them)"
    if kind is Kind.DATE:
        formats = find_date_formats(list(count_cells(column)), date_format)
        return describe_ambiguity(formats) if len(formats) > 1 else ""
    return _REASONS_BY_KIND.get(kind, "")


def _is_row_counter(column: Column, sample: np.ndarray) -> bool:
    """Return True if `column` holds 1 to n, or 0 to n − 1, in any order."""
    min_distinct_count = max(len(sample), MIN_INFORMATIVE_ROW_COUNT)
    if np.any(sample != np.round(sample)) or len(np.unique(sample)) < min_distinct_count:
        return False
    values = np.sort(parse_numbers(column, "."))
    return values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))


def _check_category_count(table: Table, column: Column) -> None:
    category_count = pc.count_distinct(column.text).as_py()
    row_count = len(table.row_numbers)
    if category_count > min(MAX_CATEGORY_COUNT, max(100, 0.9 * row_count)):
        raise ValueError(
            f"{table.source}: {quote_text(column.name)} has {category_count:,} categories in "
            f"{row_count:,} rows, past the limit of {MAX_CATEGORY_COUNT:,}, or of nine for every "
            "ten rows; --exclude it."
        )


def _describe_reasons(reasons: dict[Column, str]) -> list[str]:
    names_by_reason = defaultdict(list)
    for column, reason in reasons.items():
        names_by_reason[reason].append(column.name)
    return [
        f"Left out {quote_list(names) if any(names) else 'an unnamed column'}: {reason}."
        for reason, names in names_by_reason.items()
    ]
