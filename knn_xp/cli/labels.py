"""Checks on columns of labels, and the options that name a class."""

from argparse import Namespace

import pandas as pd
import pyarrow.compute as pc

from knn_xp.cli.files.categories import Categories, get_label_key
from knn_xp.cli.files.table import Column, Table, quote_list, quote_text

_TRAILING_PUNCTUATION = ".,;: "
_MAX_LISTED_MERGES = 5


def describe_merged_spellings(table: Table, column: Column, categories: Categories) -> list[str]:
    """A line for the report, if `column` spells some label in another way than `categories`."""
    variants = categories.find_variants(column)
    merges = [f"{quote_list(others)} as {quote_text(name)}" for name, others in variants.items()]
    if not merges:
        return []
    text = "; ".join(merges[:_MAX_LISTED_MERGES])
    if len(merges) > _MAX_LISTED_MERGES:
        text += f"; and {len(merges) - _MAX_LISTED_MERGES:,} more"
    return [f"Merged spellings in {quote_text(column.name)} of {table.source}: read {text}."]


def check_punctuation(table: Table, column: Column, categories: Categories) -> None:
    """Refuse a label that differs from one of `categories` only by trailing punctuation."""
    names_by_key: dict[str, str] = {}
    for label in sorted(categories.names, key=len):
        names_by_key.setdefault(_get_unpunctuated_key(label), label)
    for cell in pc.unique(column.text).drop_null().to_pylist():
        name = names_by_key.get(_get_unpunctuated_key(cell))
        if name is not None and categories.get_name(cell) not in (name, ""):
            problem = f"{quote_text(cell)} differs from the label {quote_text(name)}"
            index = pc.index(column.text, cell).as_py()
            raise table.create_cell_error(
                column, index, f"{problem} only by punctuation; spell them alike."
            )


def _get_unpunctuated_key(label: str) -> str:
    return get_label_key(label.rstrip(_TRAILING_PUNCTUATION) or label)


def check_test_labels(table: Table, labels: pd.Series, classes: Categories) -> None:
    """Refuse a test file if none of the `labels` of its usable rows is a training class."""
    if not labels.isin(classes.names).any():
        raise ValueError(
            f"{table.source}: no label of {quote_text(str(labels.name))} is a training class. It "
            f"has {quote_list(sorted(labels.unique()))}, and the classes are "
            f"{quote_list(classes.names)}; spell them alike."
        )


def find_positive_class(args: Namespace, classes: Categories | None) -> int | None:
    """The index of the scores' positive class. Of two, the default is 1, or else the second."""
    label = args.positive_class
    if label is not None:
        return _find_class("--positive-class", label, classes)
    if classes is None or len(classes.names) != 2:
        return None
    return 0 if classes.names[0] == "1" else 1


def encode_class_weight(
    args: Namespace, classes: Categories | None
) -> str | dict[int, float] | None:
    """--class-weight, with class indices in place of labels."""
    option = "--class-weight"
    if isinstance(args.class_weight, dict):
        return {_find_class(option, label, classes): x for label, x in args.class_weight.items()}
    if args.class_weight is not None:
        _require_classes(option, classes)
    return args.class_weight


def _find_class(option: str, label: str, classes: Categories | None) -> int:
    classes = _require_classes(option, classes)
    name = classes.get_name(label.strip())
    if name not in classes.names:
        raise ValueError(
            f"{option} names {quote_text(label)}, which is not a class of the target; give one of "
            f"{quote_list(classes.names)}."
        )
    return classes.names.index(name)


def _require_classes(option: str, classes: Categories | None) -> Categories:
    if classes is None:
        raise ValueError(f"{option} needs classes, and --loss predicts numbers; leave one out.")
    return classes
