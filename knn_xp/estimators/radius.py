"""`RadiusNeighborsRegressor` and `RadiusNeighborsClassifier`."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn import neighbors
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.scalars import one_of
from knn_xp.estimators.base import convert_to_host, validate_targets
from knn_xp.estimators.searching import RadiusQueries
from knn_xp.estimators.targets import NeighborsClassifier, NeighborsRegressor
from knn_xp.models.radius import RadiusAggregator


@dataclass(repr=False, eq=False)
class SupervisedRadiusNeighbors(RadiusQueries):
    radius: float = 1.0
    _: KW_ONLY
    weights: str | Callable[[Array], Array] | None = "uniform"

    def fit(self, X: Any, y: Any) -> Self:
        """Store a copy of the training data, and return the estimator.

        Parameters
        ----------
        X : (n, p)
            The training rows.
        y : (n,) or (n, outputs)
            The targets or labels.
        """
        X, options = self._validate_rows_and_metric(X, y)
        y = validate_targets(y, X)
        index = self._create_index(X, options)
        ctx = index._storage.ctx
        with ctx.active():
            outputs = self._create_outputs(index._storage.X[0, ...], 0.0, y, None, ctx)
            self._target_columns = ctx.xp.stack(
                [data.y[0, :, j] for data in outputs for j in range(data.y.shape[2])]
            )
        self._set_index(index)
        return self

    def _get_weight_rule(self) -> str | Callable[[Array], Array]:
        if callable(self.weights):
            return self.weights
        return one_of(
            "weights", "uniform" if self.weights is None else self.weights, ("uniform", "distance")
        )

    def _compute_predictions[T](self, X: Any, predict: Callable[[RadiusAggregator, Array], T]) -> T:
        X = self._validate_queries(X)
        weights = self._get_weight_rule()
        m = self.n_samples_fit_ if X is None else X.shape[0]

        def compute(ctx: Context) -> T:
            aggregator = RadiusAggregator(self._index, self.radius, weights, X, m, ctx)
            return predict(aggregator, ctx.asarray(self._target_columns))

        return self._ctx.run(compute)


@dataclass(repr=False, eq=False, kw_only=True)
class RadiusNeighborsRegressor(
    NeighborsRegressor, SupervisedRadiusNeighbors, neighbors.RadiusNeighborsRegressor
):
    """Predicts the weighted mean of y over the training rows within a radius.

    Parameters
    ----------
    radius : float, default 1.0
        The largest distance, inclusive.
    weights : "uniform", "distance" or function, default "uniform"
        "distance" weights each row by 1 / distance. A function maps distances `(queries, rows)` to
        weights of that shape. Each call has queries with the same number of neighbours.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Examples
    --------
    >>> RadiusNeighborsRegressor(1.5).fit([[0], [1], [3]], [0, 2, 6]).predict([[0], [2]])
    array([1., 4.])
    """

    _pickle_kind = "RadiusNeighborsRegressor"

    def predict(self, X: Any) -> Array:
        """Return the predictions, `(m,)` or `(m, outputs)`.

        A query with no training row within the radius gets NaN, with a warning.

        Parameters
        ----------
        X : (m, p) or None
            The queries. With None, each training row is predicted from the other rows.
        """
        means, is_empty = self._compute_predictions(X, RadiusAggregator.compute_means)
        ctx = self._ctx
        with ctx.active():
            if bool(ctx.xp.any(is_empty)):
                # Programs filter this warning by scikit-learn's wording.
                warnings.warn(
                    "One or more samples have no neighbors within specified radius; predicting "
                    f"NaN. {_describe_empty_queries(is_empty, self.radius)}; use a larger radius.",
                    stacklevel=2,
                )
                means = ctx.xp.where(is_empty[:, None], ctx.xp.nan, means)
        return self._format_predictions(means, ctx)


@dataclass(repr=False, eq=False, kw_only=True)
class RadiusNeighborsClassifier(
    NeighborsClassifier, SupervisedRadiusNeighbors, neighbors.RadiusNeighborsClassifier
):
    """Predicts the weighted vote of the training rows within a radius.

    Parameters
    ----------
    radius : float, default 1.0
        The largest distance, inclusive.
    weights : "uniform", "distance" or function, default "uniform"
        As in `RadiusNeighborsRegressor`.
    outlier_label : label, list with a label for each output, or "most_frequent", optional
        The prediction for a query with no training row within the radius. By default such a query
        raises `ValueError`.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Attributes
    ----------
    classes_ : (classes,), or a list with one array for each output
        The sorted labels.
    outlier_label_ : list or None
        The outlier label of each output.

    Examples
    --------
    >>> model = RadiusNeighborsClassifier(1, outlier_label="most_frequent")
    >>> model.fit([[0], [1], [3]], ["ant", "ant", "bee"]).predict([[2.5], [9]]).tolist()
    ['bee', 'ant']
    """

    outlier_label: Any = None

    _pickle_kind = "RadiusNeighborsClassifier"

    def predict(self, X: Any) -> Array:
        """Return the predicted labels, `(m,)` or `(m, outputs)`.

        Parameters
        ----------
        X : (m, p) or None
            The queries. With None, each training row is predicted from the other rows.
        """
        codes, is_empty = self._compute_predictions(
            X, lambda aggregator, y: aggregator.predict_classes(y, self._get_class_counts())
        )
        classes = self._get_classes_by_output()
        ctx = self._ctx
        with ctx.active():
            class_indices = self._get_outlier_class_indices(is_empty)
            if class_indices:
                codes = [
                    ctx.xp.where(is_empty, *pair) for pair in zip(class_indices, codes, strict=True)
                ]
                classes = list(map(np.append, classes, self.outlier_label_))
        return self._format_predictions(codes, classes, ctx)

    def predict_proba(self, X: Any) -> Array | list[Array]:
        """Return each class's fraction of the vote, `(m, classes)`; a list for several outputs.

        Parameters
        ----------
        X : (m, p) or None
            The queries. With None, each training row is predicted from the other rows.
        """
        probabilities, is_empty = self._compute_predictions(
            X, lambda aggregator, y: aggregator.compute_probabilities(y, self._get_class_counts())
        )
        ctx = self._ctx
        with ctx.active():
            class_indices = self._get_outlier_class_indices(is_empty)
            for output, index in zip(probabilities, class_indices, strict=False):
                if index < output.shape[1]:
                    output[:, index] = ctx.xp.where(is_empty, 1.0, output[:, index])
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _create_outputs(self, X: Array, max_abs: float, y: Any, weights: Any, ctx: Context) -> Any:
        if tuple(y.shape[1:]) == (1,):
            y = column_or_1d(convert_to_host(y), warn=True)
        outputs = super()._create_outputs(X, max_abs, y, weights, ctx)
        for classes in self._get_classes_by_output():
            # A few labels suffice to check their type. scikit-learn warns if most are distinct.
            is_mostly_distinct = 2 * len(classes) > y.shape[0]
            labels = np.resize(classes, y.shape[0]) if is_mostly_distinct else classes[:20]
            check_classification_targets(labels)
        self.outlier_label_ = self._validate_outlier_labels([data.y for data in outputs])
        return outputs

    def _get_class_counts(self) -> list[int]:
        return list(map(len, self._get_classes_by_output()))

    def _validate_outlier_labels(self, codes: list[Array]) -> Any:
        outlier_label = self.outlier_label
        classes_by_output = self._get_classes_by_output()
        output_count = len(classes_by_output)
        if outlier_label is None:
            return None
        if isinstance(outlier_label, str) and outlier_label == "most_frequent":
            modes = (np.bincount(to_host(output_codes).ravel()).argmax() for output_codes in codes)
            return [classes[mode] for classes, mode in zip(classes_by_output, modes, strict=True)]
        is_sequence = np.iterable(outlier_label) and not isinstance(outlier_label, str)
        labels = list(outlier_label) if is_sequence else [outlier_label] * output_count
        if len(labels) != output_count:
            raise ValueError(
                f"outlier_label={outlier_label!r} has {len(labels)} labels, but y has "
                f"{output_count} outputs; give one label, or one for each output."
            )
        for classes, label in zip(classes_by_output, labels, strict=True):
            if np.ndim(label) or np.append(classes, label).dtype != classes.dtype:
                raise TypeError(
                    f"outlier_label={label!r} must be one value of the type of y, {classes.dtype}; "
                    "convert y, or choose another label."
                )
        return labels

    def _get_outlier_class_indices(self, is_empty: Array) -> list[int]:
        """Return the index of each output's outlier label, or no index if no query `is_empty`.

        A label that is not among an output's classes gets the index after the last.
        """
        if not bool(self._ctx.xp.any(is_empty)):
            return []
        if self.outlier_label_ is None:
            raise ValueError(
                "No neighbors found for test samples: "
                f"{_describe_empty_queries(is_empty, self.radius)}; use a "
                "larger radius, or pass outlier_label."
            )
        class_indices = []
        for classes, label in zip(self._get_classes_by_output(), self.outlier_label_, strict=True):
            class_indices.append([*classes.tolist(), label].index(label))
            if class_indices[-1] == len(classes):
                warnings.warn(
                    f"Outlier label {label} is not in training classes, so the probabilities of a "
                    "query with no neighbours are all 0.",
                    stacklevel=3,
                )
        return class_indices


def _describe_empty_queries(is_empty: Array, radius: Any) -> str:
    rows = np.flatnonzero(to_host(is_empty))
    return (
        f"{len(rows)} of the {is_empty.shape[0]} queries, first row {rows[0]}, have no training "
        f"row of any weight within radius={radius}"
    )
