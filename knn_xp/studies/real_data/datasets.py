"""A user's data set, validated and converted for the models that will read it.

Lists of tables here hold `X`, and then `X_test` if there is a test set.
"""

__lazy_modules__ = ["pandas"]

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.column_types import convert_times_to_ticks
from knn_xp.backend.inputs import (
    check_not_masked,
    column_names,
    match_columns,
    measured_queries,
    training_rows,
)
from knn_xp.backend.libraries import aligned
from knn_xp.backend.origins import EXACT_INTEGERS, Origin, check_distinct
from knn_xp.backend.sparse import is_sparse
from knn_xp.backend.table_columns import is_numeric_array
from knn_xp.backend.table_schema import TableSchema, convert_table
from knn_xp.models import Model, Training
from knn_xp.models.input_tables import InputTables, as_table, as_values, get_table_shape
from knn_xp.models.labels import are_labels, encode_groups
from knn_xp.models.losses import Loss
from knn_xp.models.table_features import match_table, suggest_preprocessing
from knn_xp.models.tags import check_storage
from knn_xp.models.training import checked_training
from knn_xp.search.storage.graph import convert_to_graph

_TABLE_NAMES = ("X", "X_test")


class Dataset(NamedTuple):
    """Validated data, and the models that will be fitted to them."""

    models: tuple[Model, ...]
    training: Training
    test: Training | None
    groups: np.ndarray | None
    """The group index of each training row, from 0."""
    tables: InputTables | None
    """What other libraries' estimators and transformers read, if there are any."""
    is_numeric: bool
    """False if only external estimators read the rows, and those are not finite numbers. Then `X`
    in `training` and `test` holds row indices."""
    origin: Origin
    """What was subtracted from the rows in `training` and `test`."""
    schema: TableSchema | None = None
    """If set, `X` in `training` and `test` is this schema's matrix."""


class _Features(NamedTuple):
    """A table as an array, and its largest absolute value."""

    X: Array
    max_abs: float


def prepare_dataset(
    X: Any,
    y: Any,
    models: tuple[Model, ...],
    ctx: Context,
    *,
    test: Any = None,
    loss: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
) -> Dataset:
    """Validate and convert a study's arguments, whose rows match by position.

    The training and test sets share one list of classes.
    """
    X, y, groups, sample_weight = aligned(X=X, y=y, groups=groups, sample_weight=sample_weight)
    needs_classes = any(model.tags.needs_classes for model in models)
    loss = Loss.checked(loss, labelled=loss is None and (needs_classes or are_labels(y)))
    pairwise_model = find_pairwise_model(models)
    tables = [X]
    targets = [y]
    if test is not None:
        X_test, y_test = _align_test_set(test, X, y, models)
        tables.append(X_test)
        targets.append(y_test)
    _check_capabilities(models, X, sample_weight)

    native_models = [model for model in models if not _needs_row_indices(model)]
    features = None
    origin = None
    schema = None
    if native_models:
        schema, converted_tables = _convert_mixed_columns(tables, native_models)
        with suggest_preprocessing(X, native_models):
            features, origin = _convert_for_native_models(converted_tables, native_models, ctx)
    needs_tables = len(native_models) < len(models)
    if needs_tables:
        for table, name in zip(tables, _TABLE_NAMES, strict=False):
            check_not_masked(table, name)  # An estimator would use the masked values.
        tables = [as_table(table) for table in tables]
        features = features or _try_convert_to_numbers(tables, ctx)
    features_or_indices = features or _create_index_features(tables, ctx)
    if pairwise_model is not None:
        _check_square(
            pairwise_model, features[0].X.shape if features else get_table_shape(tables[0])
        )

    training, test_data = _build_sets(features_or_indices, targets, sample_weight, loss, ctx)
    n = training.X.shape[1]
    group_indices = None
    if groups is not None:
        group_indices = encode_groups(groups, n)
        training = replace(training, groups=ctx.asarray(group_indices[None]))

    input_tables = None
    if needs_tables:
        input_tables = _build_input_tables(tables, y, groups, None if schema else features)
        training = _attach_row_indices(training, 0, ctx)
        if test_data is not None:
            test_data = _attach_row_indices(test_data, n, ctx)
    columns = column_names(X) if schema is None else schema.names
    inputs = {"columns": columns, "schema": schema, "frame": X}
    table_inputs = inputs | {"tables": input_tables}
    return Dataset(
        models=tuple(
            model.bind_inputs(**(table_inputs if _needs_row_indices(model) else inputs))
            for model in models
        ),
        training=training,
        test=test_data,
        groups=group_indices,
        tables=input_tables,
        is_numeric=features is not None,
        origin=origin,
        schema=schema,
    )


def get_model_view(model: Model, data: Training) -> Training:
    """Return `data` as `model` takes it. Other libraries' code takes indices into the tables."""
    return replace(data, X=data.numbers, size=None) if model.tags.takes_row_indices else data


def get_feature_table(dataset: Dataset, *, of_test: bool = False) -> Any:
    """Get the training or test features: as an array if numeric, and otherwise as passed in."""
    if dataset.tables is not None and not dataset.is_numeric:
        return dataset.tables.X_test if of_test else dataset.tables.X
    data = dataset.test if of_test else dataset.training
    assert data is not None
    return data.X[0, ...]


def find_pairwise_model(models: tuple[Model, ...]) -> Model | None:
    """Find the first model that takes precomputed distances. If there is one, `X` holds those."""
    return next((model for model in models if not model.tags.has_feature_columns), None)


def _needs_row_indices(model: Model) -> bool:
    """Return True if another library's estimator or transformer reads the rows as given."""
    tags = model.tags
    return tags.needs_tables if tags.takes_tables else tags.is_external


def _align_test_set(test: Any, X: Any, y: Any, models: tuple[Model, ...]) -> tuple[Any, Any]:
    """Return `X_test` and `y_test`, with any named columns in the order of those of `X` and `y`."""
    if not (isinstance(test, tuple | list) and len(test) == 2):
        raise TypeError("test must be a pair, (X_test, y_test).")
    X_test, y_test = aligned(X_test=test[0], y_test=test[1])
    if any(model.tags.takes_tables for model in models) and column_names(X) is not None:
        X_test = match_table(X_test, X, "X_test")
    elif find_pairwise_model(models) is None:
        X_test = match_columns(X_test, column_names(X), "X_test")
    target_names = column_names(y) or ()
    y_test = match_columns(y_test, target_names if len(target_names) > 1 else None, "y_test", "y")
    return X_test, y_test


def _check_capabilities(models: tuple[Model, ...], X: Any, sample_weight: Any) -> None:
    for model in models:
        if not _needs_row_indices(model):
            check_storage(model, X)
        if sample_weight is not None and not model.tags.takes_weights:
            raise ValueError(f"{model.label} takes no sample_weight.")


def _check_square(pairwise_model: Model, shape: tuple[int, ...]) -> None:
    if shape[-2:] != (shape[-1], shape[-1]):
        raise ValueError(
            f"{pairwise_model.label} needs a square X, with a column for each row, not shape "
            f"{shape}."
        )


def _convert_mixed_columns(
    tables: list[Any], models: list[Model]
) -> tuple[TableSchema | None, list[Any]]:
    """Convert `tables` to the matrices of a schema, if they need one and all `models` take it."""
    if not all(model.tags.takes_tables for model in models) or is_numeric_array(tables[0]):
        return None, tables
    schema, matrix = convert_table(tables[0])
    return schema, [matrix, *(schema.convert_rows(table, "X_test") for table in tables[1:])]


def _convert_for_native_models(
    tables: list[Any], models: list[Model], ctx: Context
) -> tuple[list[_Features], Origin]:
    """Convert `tables` to numbers, allowing only what all of this library's `models` allow."""
    X = tables[0]
    model_tags = [model.tags for model in models]
    if any(tags.takes_graph for tags in model_tags):
        training_graph = convert_to_graph(X, "X", is_training=True)
        tables = [training_graph, *(convert_to_graph(table, "X_test") for table in tables[1:])]
    ignores_origin = [tags.ignores_origin for tags in model_tags]
    features, origin = _convert_to_numbers(
        tables,
        ctx,
        can_shift_origin=all(ignores_origin),
        allow_categories=all(tags.takes_categories for tags in model_tags),
        allow_sparse=True,
        allow_nan=all(tags.takes_nan for tags in model_tags),
    )
    # One model that depends on the origin prevents the shift that keeps large integers distinct.
    is_shift_prevented = any(ignores_origin) and not all(ignores_origin)
    if is_shift_prevented and features[0].max_abs >= EXACT_INTEGERS and not is_sparse(X):
        check_distinct(X, to_host(features[0].X).astype(float), "X")
    return features, origin


def _try_convert_to_numbers(tables: list[Any], ctx: Context) -> list[_Features] | None:
    """Convert `tables` to dense, finite numbers, or return None if that is impossible.

    External estimators still get the original rows. The numbers identify those in a checkpoint.
    """
    if any(isinstance(table, list) for table in tables):
        return None
    with suppress(TypeError, ValueError):
        features, _ = _convert_to_numbers(
            [convert_times_to_ticks(table) for table in tables],
            ctx,
            can_shift_origin=False,
            allow_categories=True,
            allow_sparse=False,
            allow_nan=False,
        )
        if features[0].X.ndim == 2:
            return features
    return None


def _convert_to_numbers(
    tables: list[Any],
    ctx: Context,
    *,
    can_shift_origin: bool,
    allow_categories: bool,
    allow_sparse: bool,
    allow_nan: bool,
) -> tuple[list[_Features], Origin]:
    X, max_abs, origin = training_rows(
        tables[0],
        ctx,
        movable=can_shift_origin,
        allow_categories=allow_categories,
        sparse=allow_sparse,
        allow_nan=allow_nan,
    )
    features = [_Features(X, max_abs)]
    for table in tables[1:]:
        X_test, test_max_abs = measured_queries(
            table, X, None, ctx, "X_test", origin, sparse=allow_sparse, allow_nan=allow_nan
        )
        features.append(_Features(X_test, test_max_abs))
    return features, origin


def _create_index_features(tables: list[Any], ctx: Context) -> list[_Features]:
    """Create a column of row indices for each table, whose values then go unchecked."""
    shapes = [get_table_shape(table) for table in tables]
    for shape, name in zip(shapes, _TABLE_NAMES, strict=False):
        if shape[0] == 0:
            raise ValueError(f"{name} has no rows (shape {shape}); give at least one.")
    have_columns = all(len(shape) > 1 for shape in shapes)
    if have_columns and shapes[0][1:] != shapes[-1][1:]:
        raise ValueError(
            f"X_test has shape {shapes[-1]} but X has {shapes[0]}; their features must match."
        )
    return [_Features(ctx.arange(shape[0])[:, None], max_abs=0.0) for shape in shapes]


def _attach_row_indices(data: Training, first_index: int, ctx: Context) -> Training:
    indices = first_index + ctx.arange(data.X.shape[1])
    return replace(data, numbers=indices[None, :, None])


def _build_sets(
    features: list[_Features], targets: list[Any], sample_weight: Any, loss: Loss, ctx: Context
) -> tuple[Training, Training | None]:
    """Build the training set, and the test set if there is one."""
    # A cost matrix can be checked only against the classes of both sets together.
    loss_name = "zero_one" if loss.classifies else loss.name
    training, batch_shape = checked_training(
        *features[0], targets[0], loss_name, sample_weight, ctx
    )
    sets = [training]
    if len(features) > 1:
        try:
            test, test_batch_shape = checked_training(
                *features[1], targets[1], loss_name, None, ctx
            )
        except ValueError as error:
            raise ValueError(f"In the test set: {error}") from None
        sets.append(test)
        batch_shape = batch_shape or test_batch_shape
    if batch_shape:
        raise ValueError("A study takes one data set: X of shape (n, p) and y with n rows.")
    if sets[-1].y.shape[2] != training.y.shape[2]:
        raise ValueError(f"y has {training.width} targets but y_test has {sets[-1].width}.")
    sets = [data.replace_fields(loss=loss) for data in sets]
    if loss.classifies:
        if len(sets) > 1:
            sets = _merge_classes(sets, ctx)
        loss.check_classes(sets[0].width)
    return sets[0], (sets[1] if len(sets) > 1 else None)


def _merge_classes(sets: list[Training], ctx: Context) -> list[Training]:
    """Encode the y of each of `sets` again, against the union of their classes."""
    labels_by_set = [np.asarray(data.classes) for data in sets]
    if len({isinstance(labels[0], str) for labels in labels_by_set}) > 1:
        raise ValueError("y and y_test must both be text, or both be numbers.")
    classes = np.unique(np.concatenate(labels_by_set))
    merged_sets = []
    for data, labels in zip(sets, labels_by_set, strict=True):
        class_indices = ctx.asarray(np.searchsorted(classes, labels))
        y = ctx.xp.take(class_indices, data.y[0, :, 0])
        merged_sets.append(replace(data, y=y[None, :, None], classes=classes))
    return merged_sets


def _build_input_tables(
    tables: list[Any], y: Any, groups: Any, features: list[_Features] | None
) -> InputTables:
    X = tables[0]
    X_test = tables[1] if len(tables) > 1 else None
    if X_test is not None and features and not (is_sparse(X) or is_sparse(X_test)):
        # An estimator that was fitted with column names requires them again, and vice versa.
        columns = column_names(X)
        if (columns is None) != (column_names(X_test) is None):
            X_test = to_host(features[1].X)
            if columns is not None:
                X_test = pd.DataFrame(X_test, columns=list(columns))
    return InputTables(
        X=X, y=as_values(y), groups=None if groups is None else as_values(groups), X_test=X_test
    )
