"""The opening of a report: the task, and what was done to the files."""

from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from knn_xp.cli.candidates import KNN_NAMES, is_scaled
from knn_xp.cli.dataset import Dataset, find_duplicate_rows
from knn_xp.cli.files.categories import MISSING_LABELS
from knn_xp.cli.files.table import quote_list, quote_text
from knn_xp.studies import Result

# An integer target with more values than this seldom holds classes.
_MAX_SUGGESTED_CLASS_COUNT = 12


def prepend_notes(result: Result, lines: list[str], dataset: Dataset) -> Result:
    """Return `result` with `lines` before its own notes."""
    notes = result.about["notes"]
    if dataset.classes is not None and dataset.positive_class is not None:
        # The library was given the classes' indices, and names the positive one by its index.
        label = quote_text(dataset.classes.names[dataset.positive_class])
        phrase = "positive class is {},".format
        notes = [note.replace(phrase(dataset.positive_class), phrase(label)) for note in notes]
    return replace(result, about=result.about | {"notes": [*lines, *notes]})


def describe_data(args: Namespace, dataset: Dataset, model_names: Collection[str]) -> list[str]:
    """Describe the task, what was done to the files, and how kNN is set up."""
    target = quote_text(dataset.schema.target)
    task = f"Regressing {target}"
    if dataset.classes is not None:
        task = f"Classifying {target} (classes {quote_list(dataset.classes.names)})"
    row_count, feature_count = dataset.rows.X.shape
    features = "1 feature" if feature_count == 1 else f"{feature_count:,} features"
    names = quote_list(dataset.features_in_file_order)
    lines = [
        f"{task} from {row_count:,} rows and {features}: {names}.",
        *_describe_ambiguities(args, dataset),
        *dataset.notes,
        *_describe_duplicates(dataset),
    ]
    if any(name in KNN_NAMES for name in model_names):
        lines.append(_describe_knn(args))
    return lines


def _describe_knn(args: Namespace) -> str:
    power = "" if args.power is None else f" ({args.power:g})"
    facts = [
        "standardised features" if is_scaled(args) else "raw features",
        f"{args.metric.capitalize()}{power} distance",
        f"{args.weights} weights",
    ]
    if args.class_weight is not None:
        facts.append(f"class weights {args.class_weight}")
    return f"kNN: {', '.join(facts)}, ties shared."


def _describe_ambiguities(args: Namespace, dataset: Dataset) -> Iterator[str]:
    """Yield a line wherever the user may have meant something else."""
    y = dataset.rows.y
    if dataset.classes is None and args.loss is None and np.all(y == np.round(y)):
        count = len(np.unique(y))
        if count <= _MAX_SUGGESTED_CLASS_COUNT:
            yield f"The target has only {count} values; to classify instead, pass --loss zero_one."
    for name, categories in dataset.schema.categories.items():
        markers = [label for label in categories.names if label.lower() in MISSING_LABELS]
        if markers:
            yield (
                f"{quote_text(name)} has {quote_list(markers)} among its labels; if that marks a "
                "missing value, pass --drop-missing."
            )
        key_counts = Counter(map(str.casefold, categories.names))
        codes = [label for label in categories.names if key_counts[label.casefold()] > 1]
        if codes:
            yield (
                f"{quote_text(name)} has codes that differ only in case, kept apart: "
                f"{quote_list(codes)}."
            )


def _describe_duplicates(dataset: Dataset) -> Iterator[str]:
    rows = dataset.rows
    indices = find_duplicate_rows(rows)
    if len(indices) == 0:
        return
    row_numbers = rows.X.index
    first = indices[row_numbers[indices].argmin()]
    line = (
        f"Duplicate rows: {len(indices):,} ({len(indices) / len(rows.y):.0%}), such as rows "
        f"{row_numbers[first]} and {row_numbers[first + 1]}."
    )
    if rows.groups is None:
        line += " Copies of one subject flatter a small k; --groups holds them out together."
    yield line
