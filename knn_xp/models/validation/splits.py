"""Splits of a training set into rows to fit and rows to hold out.

A unit is what a fold holds out as a whole: a row, or a group of rows if there are groups.
"""

import copy
import numbers
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from knn_xp.backend import to_host
from knn_xp.backend.arrays import is_device_array
from knn_xp.backend.scalars import whole_number
from knn_xp.backend.sparse import is_sparse
from knn_xp.models.estimator_conventions import splits_by_groups
from knn_xp.models.training import Training
from knn_xp.models.validation.row_order import (
    iterate_columns,
    iterate_distance_keys,
    rank_groups,
    rank_rows,
)

MAX_DEFAULT_FOLDS = 10
# scikit-learn's splitters whose splits depend only on the number of rows.
_DATA_INDEPENDENT_SPLITTERS = (
    "KFold",
    "RepeatedKFold",
    "ShuffleSplit",
    "TimeSeriesSplit",
    "LeaveOneOut",
    "LeavePOut",
)

type Split = tuple[np.ndarray, np.ndarray]
"""The indices of the training rows, and of the held-out rows."""


def is_leave_one_out(cv: Any) -> bool:
    return isinstance(cv, str) and cv.lower() == "loo"


def check_cv(cv: Any) -> None:
    """Raise an error if `cv` is invalid whatever the data."""
    if cv is None or is_leave_one_out(cv):
        return
    if isinstance(cv, numbers.Real):
        whole_number("cv", cv, 2)
    elif isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise ValueError(f"cv={cv!r} must be 'loo', a number of folds, a splitter or index pairs.")


def iterate_splits(
    cv: Any,
    data: Training,
    groups: np.ndarray | None,
    splitter_arguments: tuple[Any, ...],
    seed: int,
) -> Iterator[Split]:
    """Yield the splits of one training set, for "loo", a fold count, a splitter or index pairs.

    `splitter_arguments` are X, y and groups as the user passed them.
    """
    check_cv(cv)
    if isinstance(cv, numbers.Real) or is_leave_one_out(cv):
        for train, test in _make_folds(cv, data, groups, seed):
            yield train[0], test[0]
        return
    pairs = cv
    if hasattr(cv, "split"):
        host_arguments = [
            to_host(argument) if is_device_array(argument) else argument
            for argument in splitter_arguments
            if argument is not None
        ]
        pairs = cv.split(*host_arguments)
    all_rows = np.arange(data.X.shape[1])
    for pair in pairs:
        yield _parse_split(pair, all_rows)


def iterate_batch_splits(cv: Any, data: Training, seed: int) -> Iterator[tuple[slice, Split]]:
    """Yield the splits of every member: a slice of the batch, and `(members | 1, count)` arrays."""
    full_batch = slice(0, data.batch)
    if isinstance(cv, numbers.Real) and data.groups is None:
        for split in _make_folds(cv, data, None, seed):
            yield full_batch, split
        return
    iterators = _create_member_iterators(cv, data, seed)
    while True:
        next_splits = [next(iterator, None) for iterator in iterators]
        splits = {index: split for index, split in enumerate(next_splits) if split is not None}
        if not splits:
            return
        sizes = {(len(train), len(test)) for train, test in splits.values()}
        if len(splits) == len(iterators) and len(sizes) == 1:
            trains, tests = zip(*splits.values(), strict=True)
            yield full_batch, (np.stack(trains), np.stack(tests))
        else:
            for index, (train, test) in splits.items():
                yield slice(index, index + 1), (train[None], test[None])


def make_default_folds(
    data: Training, groups: np.ndarray | None, table: Any, seed: int, *, is_pairwise: bool
) -> Iterator[Split]:
    """Make up to 10 folds of one training set, which do not depend on the order of its rows.

    `table` holds the rows' features, or their distances to each other if `is_pairwise`. Units
    with equal values are interchangeable, so it does not matter which fold gets which.
    """
    n = data.X.shape[1]
    if n < 2:
        raise ValueError("Cross-validation needs at least 2 rows, but X has 1 sample.")
    sort_keys = rank_training_rows(data, table, is_pairwise=is_pairwise)
    if groups is not None:
        sort_keys = rank_groups(sort_keys, groups)
    fold_count = _count_default_folds(data, np.arange(n) if groups is None else groups)
    folds = _make_folds(fold_count, data, groups, seed, sort_keys)
    return ((train[0], test[0]) for train, test in folds)


def rank_training_rows(data: Training, table: Any, *, is_pairwise: bool) -> np.ndarray:
    """Rank the rows of one training set by their values. `table` is as in `make_default_folds`."""
    columns = chain(
        iterate_columns(data.y[0, ...]),
        iterate_distance_keys(table) if is_pairwise else iterate_columns(table),
        [] if data.weights is None else iterate_columns(data.weights.T),
    )
    return rank_rows(columns, data.X.shape[1])


def shuffle_units(
    data: Training, seed: int, groups: np.ndarray | None = None, sort_keys: np.ndarray | None = None
) -> np.ndarray:
    """Return the unit indices `(batch | 1, units)`, sorted by class and otherwise in random order.

    Evenly spaced entries are therefore stratified. A group is sorted by its mean class index.
    The order depends on `sort_keys` `(units,)`, if given, and otherwise on the units' indices.
    """
    unit_count = data.X.shape[1] if groups is None else int(groups.max()) + 1
    order = np.random.default_rng(seed).permutation(unit_count)
    if sort_keys is not None:
        order = np.argsort(sort_keys, kind="stable")[order]
    if data.classes is None:
        return order[None]
    unit_classes = to_host(data.y)[:, :, 0]
    if groups is not None:
        unit_classes = (np.bincount(groups, unit_classes[0]) / np.bincount(groups))[None]
    return order[np.argsort(unit_classes[:, order], kind="stable")]


def get_group_indices(data: Training) -> np.ndarray | None:
    """Return the group of each row of the first member, as consecutive indices from 0."""
    if data.groups is None:
        return None
    return np.unique(to_host(data.groups)[0], return_inverse=True)[1]


def find_overlap(train: np.ndarray, test: np.ndarray, n: int) -> np.ndarray:
    """Return the indices in `test` that are also in `train`. All are less than `n`."""
    return test[_to_mask(train, n)[test]]


def find_complement(rows: np.ndarray, n: int) -> np.ndarray:
    """Return the indices in `range(n)` that are not in `rows`, in increasing order."""
    return (~_to_mask(rows, n)).nonzero()[0]


def _to_mask(indices: np.ndarray, n: int) -> np.ndarray:
    mask = np.zeros(n, bool)
    mask[indices] = True
    return mask


def _parse_split(pair: Any, all_rows: np.ndarray) -> Split:
    """Convert a user's pair of indices or masks to a `Split` of `all_rows`, and validate it."""
    n = len(all_rows)
    try:
        train, test = (all_rows[np.asarray(rows)] for rows in pair)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"cv must give (train, test) pairs of the numbers of some of the {n} rows: {error}."
        ) from None
    if len(train) == 0 or len(test) == 0:
        raise ValueError("cv gave a split with no training rows or no held-out rows.")
    overlap = find_overlap(train, test, n)
    if len(overlap) > 0:
        raise ValueError(
            f"cv gave a split with {len(overlap):,} of its held-out rows among its training rows, "
            f"such as row {overlap[0]}; the two must not overlap. For the error on the training "
            "rows, read train_error."
        )
    return train, test


def _create_member_iterators(cv: Any, data: Training, seed: int) -> list[Iterator[Split]]:
    """Create an iterator of splits for each member, or only one if all members split alike."""
    X = [member.matrix() for member in data.X] if is_sparse(data.X) else to_host(data.X)
    y = to_host(data.y)
    if y.shape[2] == 1:
        y = y[..., 0]
    iterators = []
    for index in range(1 if _is_data_independent(cv) else data.batch):
        member = data.members(slice(index, index + 1))
        groups = get_group_indices(member)
        splitter_groups = groups if splits_by_groups(cv) else None
        arguments = (X[index % len(X)], y[index % len(y)], splitter_groups)
        splitter = _copy_with_seed(cv, seed)
        iterators.append(iterate_splits(splitter, member, groups, arguments, seed))
    return iterators


def _is_data_independent(cv: Any) -> bool:
    if isinstance(cv, tuple):
        return True
    is_from_sklearn = type(cv).__module__.startswith("sklearn.")
    return is_from_sklearn and type(cv).__name__ in _DATA_INDEPENDENT_SPLITTERS


def _copy_with_seed(cv: Any, seed: int) -> Any:
    """Copy a splitter that has a `random_state`, so that every copy gives the same splits."""
    if not hasattr(cv, "random_state"):
        return cv
    splitter = copy.deepcopy(cv)
    if splitter.random_state is None:
        splitter.random_state = seed % 2**32
    return splitter


def _count_default_folds(data: Training, units: np.ndarray) -> int:
    """Count the folds that can each get a unit, and a unit with each class.

    `units` `(n,)` is each row's unit index. A class within a single unit cannot be in two folds,
    so it does not limit the count.
    """
    limits = [MAX_DEFAULT_FOLDS, int(units.max()) + 1]
    if data.classes is not None:
        class_count = data.width
        unit_class_pairs = np.unique(units * class_count + to_host(data.y)[0, :, 0])
        units_per_class = np.bincount(unit_class_pairs % class_count)
        limits += units_per_class[units_per_class > 1].tolist()
    return max(2, min(limits))


def _make_folds(
    cv: Any,
    data: Training,
    groups: np.ndarray | None,
    seed: int,
    sort_keys: np.ndarray | None = None,
) -> Iterator[Split]:
    """Assign the shuffled units to `cv` folds round-robin. The arrays are `(batch | 1, count)`."""
    order = shuffle_units(data, seed, groups, sort_keys)
    unit_count = order.shape[1]
    if unit_count == 1 and groups is not None:
        raise ValueError("groups holds only 1 group; holding one out needs at least 2.")
    fold_count = unit_count if is_leave_one_out(cv) else whole_number("cv", cv, 2)
    if fold_count > unit_count:
        unit_name = "rows" if groups is None else "groups"
        raise ValueError(
            f"cv={fold_count} folds exceed the {unit_count} {unit_name}; use cv <= {unit_count}."
        )
    fold_indices = np.empty_like(order)
    np.put_along_axis(fold_indices, order, np.arange(unit_count) % fold_count, axis=1)
    if groups is not None:
        fold_indices = fold_indices[:, groups]
    member_count, n = fold_indices.shape
    member_offsets = n * np.arange(member_count)[:, None]

    def to_indices(mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask).reshape(member_count, -1) - member_offsets

    return (
        (to_indices(fold_indices != fold), to_indices(fold_indices == fold))
        for fold in range(fold_count)
    )
