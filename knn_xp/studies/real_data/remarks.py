"""Remarks on a data set that is valid, but may not be what the user meant."""

from collections.abc import Collection, Iterator
from itertools import chain

import numpy as np

from knn_xp.backend import to_host
from knn_xp.models.preprocessing.categories import assign_indicators, count_categories
from knn_xp.models.validation.row_order import iterate_columns, rank_rows
from knn_xp.studies.real_data.datasets import Dataset, get_feature_table

# More distinct integers than this are seldom class labels.
_MAX_LABEL_COUNT = 12
_PREVIEW_ROWS = 32
# Test rows may repeat training rows by chance if few training rows, or few test rows, are distinct.
_MIN_DISTINCT_FRACTION = 0.9
_MIN_DISTINCT_TEST_ROWS = 10


def describe_regressed_labels(dataset: Dataset) -> list[str]:
    """Return a note if the regression target holds only a few integers, or else none."""
    data = dataset.training
    if data.classes is not None or data.width > 1:
        return []
    y = data.y[0, :, 0]
    row_count = y.shape[0]
    # The first rows rule out most targets without a sort of them all.
    if not _is_label_set(set(to_host(y[: min(_PREVIEW_ROWS, row_count)]).tolist())):
        return []
    values = np.unique_values(to_host(y))[: _MAX_LABEL_COUNT + 1].tolist()
    if not (_is_label_set(values) and 1 < len(values) < row_count):
        return []
    return [
        f"y holds only {len(values)} distinct integers and is regressed; to classify instead, "
        "pass loss='zero_one'."
    ]


def describe_ignored_text(dataset: Dataset) -> list[str]:
    """Return a note if `Preprocessed` ignores columns for having only rare categories."""
    schema = dataset.schema
    if schema is None:
        return []
    names = []
    for index, labels in enumerate(schema.labels):
        if labels is None or len(labels) < 2:
            continue
        counts = count_categories(to_host(dataset.training.X[:, :, index]), len(labels))
        if assign_indicators(counts)[0, :-1].max() < 0:
            names.append(index if schema.names is None else schema.names[index])
    if not names:
        return []
    return [
        f"Preprocessed ignores the values in the columns {names}, since none is frequent enough to "
        "be a category; if they are numbers or dates written as text, convert them."
    ]


def describe_test_overlap(dataset: Dataset) -> list[str]:
    """Return a caution if every test row, with its target, is a training row, or else none."""
    if dataset.test is None or not _is_first_test_row_in_training(dataset):
        return []
    n = dataset.training.X.shape[1]
    m = dataset.test.X.shape[1]
    ranks = rank_rows(map(np.concatenate, _iterate_column_pairs(dataset)), n + m)
    training_ranks = np.sort(ranks[:n])
    test_ranks = np.sort(ranks[n:])
    is_subset = np.isin(test_ranks, training_ranks).all()
    is_distinct = len(np.unique(training_ranks)) >= _MIN_DISTINCT_FRACTION * n
    is_long = len(np.unique(test_ranks)) >= _MIN_DISTINCT_TEST_ROWS
    is_same_set = np.array_equal(training_ranks, test_ranks)
    if not (is_same_set or (is_subset and is_distinct and is_long)):
        return []
    return [
        "Every row of test= is also in the training set, so error is a training error and too "
        "low; give test rows that the models were not fitted to."
    ]


def _is_label_set(values: Collection[float]) -> bool:
    return len(values) <= _MAX_LABEL_COUNT and all(value.is_integer() for value in values)


def _is_first_test_row_in_training(dataset: Dataset) -> bool:
    candidates = np.arange(dataset.training.X.shape[1])
    for training_column, test_column in _iterate_column_pairs(dataset):
        values = training_column[candidates]
        first = test_column[0]
        is_missing = (values != values) & (first != first)
        candidates = candidates[(values == first) | is_missing]
        if len(candidates) == 0:
            return False
    return True


def _iterate_column_pairs(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    assert dataset.test is not None
    training_columns = chain(
        iterate_columns(dataset.training.y[0, ...]), iterate_columns(get_feature_table(dataset))
    )
    test_columns = chain(
        iterate_columns(dataset.test.y[0, ...]),
        iterate_columns(get_feature_table(dataset, of_test=True)),
    )
    return zip(training_columns, test_columns, strict=False)
