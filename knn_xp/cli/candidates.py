"""The models that a data command compares, and the fit of the one that it chooses."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from knn_xp.cli import options
from knn_xp.cli.dataset import Dataset
from knn_xp.cli.option_values import MODEL_NAMES
from knn_xp.models import KNN, Lasso, Linear, Model, Preprocessed, Ridge
from knn_xp.models.fitted import FittedModel
from knn_xp.search.metrics import Metric

LABELS = dict(zip(MODEL_NAMES, ("KNN", "WeightedKNN", "Linear", "Ridge", "Lasso"), strict=True))
KNN_NAMES = ("knn", "weighted-knn")
_WEIGHTED_METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski")
_MIN_WEIGHTED_ROW_COUNT = 30
# Least squares overfits with fewer rows for each of many columns, so ridge is tried beside it.
_MIN_ROWS_PER_COLUMN = 10
_MIN_RIDGE_COLUMN_COUNT = 10
_RIDGE_ALPHAS = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 100_000)
_RELATIVE_LASSO_ALPHAS = np.geomspace(0.001, 1, 19)
# Choosing lowers an interval's coverage by about a point at 100 rows, and less with more.
_MAX_ROWS_FOR_SELECTION_BIAS = 1000


def is_scaled(args: Namespace) -> bool:
    return args.scale and Metric.from_arguments(args.metric, args.power).allows_scaling


def select_model_names(args: Namespace, dataset: Dataset) -> list[str]:
    """Select the models of --model, or else those that suit the command and the table."""
    names = set(args.model or _list_default_names(args, dataset))
    if names.isdisjoint(KNN_NAMES):
        for option, value in [("--k", args.k), ("--class-weight", args.class_weight)]:
            if value is not None:
                raise ValueError(f"{option} applies only to kNN; add knn to --model, or omit it.")
    if "weighted-knn" in names and not _can_learn_weights(args):
        raise ValueError(
            "--model weighted-knn rescales the features, so it takes neither --no-scale nor a "
            f"--metric other than {', '.join(_WEIGHTED_METRICS)}; use --model knn."
        )
    return [name for name in MODEL_NAMES if name in names]


def _list_default_names(args: Namespace, dataset: Dataset) -> list[str]:
    if args.command == "predict" and args.k is not None and len(args.k) == 1:
        return ["knn"]
    names = ["knn", "linear"]
    if args.command == "resample":
        return names
    row_count, feature_count = dataset.rows.X.shape
    has_enough_data = feature_count > 1 and row_count >= _MIN_WEIGHTED_ROW_COUNT
    if has_enough_data and _can_learn_weights(args):
        if args.cv == "loo":
            dataset.notes.append("Skipped weighted kNN: --cv loo would learn weights for each row.")
        else:
            names.append("weighted-knn")
    min_column_count = max(_MIN_RIDGE_COLUMN_COUNT, row_count / _MIN_ROWS_PER_COLUMN)
    if dataset.encoded_column_count >= min_column_count and args.cv != "loo":
        names.append("ridge")
    return names


def _can_learn_weights(args: Namespace) -> bool:
    return args.scale and args.metric in _WEIGHTED_METRICS


def create_model(
    name: str, args: Namespace, dataset: Dataset, *, max_k: int, is_preprocessed: bool
) -> Model:
    """Create the model `name` with its whole grid. Classes are given to it by index."""
    model = _create_bare_model(name, args, dataset, max_k)
    return _add_preprocessing(model, args, is_preprocessed=is_preprocessed).named(LABELS[name])


def fit_model(name: str, value: Any, args: Namespace, dataset: Dataset) -> FittedModel:
    """Fit one setting to all training rows. The fit takes frames, and predicts the labels."""
    X, y, groups = dataset.rows
    if dataset.classes is not None:
        y = dataset.classes.to_array()[y]
    model: Any = _create_bare_model(name, args, dataset, max_k=1)
    if len(model.values) > 1 or isinstance(model, KNN):
        model = replace(model, **{model.parameter: value})
    device_array = options.create_context(args).asarray(np.zeros(1))
    fit_options = options.get_limits(args) | {"loss": dataset.loss, "queries": device_array}
    model = _prepare_for_labels(model, args, dataset).named(LABELS[name])
    return model.fit(X, y, groups=groups, **fit_options)


def calibrate_winner(fit: FittedModel, names: list[str], args: Namespace, dataset: Dataset) -> None:
    """Calibrate `fit` for its choice among the models `names`, if the rows are few.

    Otherwise, or if the folds are too small for --k, `fit` is calibrated alone when it is used.
    """
    row_count = len(dataset.rows.y)
    if row_count > _MAX_ROWS_FOR_SELECTION_BIAS or dataset.test_rows is not None:
        return
    models = [_create_bare_model(name, args, dataset, max_k=row_count // 2) for name in names]
    with suppress(ValueError):
        fit.calibrate([_prepare_for_labels(model, args, dataset) for model in models])


def _prepare_for_labels(model: Model, args: Namespace, dataset: Dataset) -> Model:
    """Return `model` for a frame, and for classes that are given by label."""
    if isinstance(model, KNN) and isinstance(dataset.class_weight, dict):
        assert dataset.classes is not None
        labels = dataset.classes.to_array().tolist()
        weights = {labels[index]: weight for index, weight in dataset.class_weight.items()}
        model = replace(model, class_weight=weights)
    # New rows may have missing values, even if the training rows have none.
    return _add_preprocessing(model, args, is_preprocessed=True)


def _create_bare_model(name: str, args: Namespace, dataset: Dataset, max_k: int) -> Model:
    if name == "linear":
        return Linear()
    if name == "ridge":
        return Ridge(_RIDGE_ALPHAS)
    if name == "lasso":
        # Above the target's deviation, the penalty leaves no standardised feature in the fit.
        deviation = (dataset.rows.y.std() if dataset.classes is None else 0.5) or 1
        return Lasso([float(f"{x:.2g}") for x in deviation * _RELATIVE_LASSO_ALPHAS])
    feature_weights = "learn" if name == "weighted-knn" else None
    return options.create_knn(
        args, max_k, class_weight=dataset.class_weight, feature_weights=feature_weights
    )


def _add_preprocessing(model: Model, args: Namespace, *, is_preprocessed: bool) -> Model:
    """Without `Preprocessed`, kNN and least squares keep their shortcuts for leave-one-out."""
    if is_preprocessed or isinstance(model, Ridge | Lasso):
        return Preprocessed(model, scale=is_scaled(args))
    return replace(model, scale=is_scaled(args)) if isinstance(model, KNN) else model
