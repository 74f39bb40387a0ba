"""`KNeighborsRegressor` and `KNeighborsClassifier`, on the model `KNN`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

from sklearn import neighbors

from knn_xp.backend import Array, Context
from knn_xp.backend.inputs import Columns, check_finite, column_names, training_rows
from knn_xp.backend.origins import Origin
from knn_xp.backend.pickles import State
from knn_xp.estimators.base import validate_targets, validate_weights
from knn_xp.estimators.options import MetricOptions
from knn_xp.estimators.searching import KNeighborsQueries
from knn_xp.estimators.targets import NeighborsClassifier, NeighborsRegressor
from knn_xp.models.knn import KNN
from knn_xp.models.knn.outputs import MultiOutputFit
from knn_xp.models.losses import Loss
from knn_xp.models.training import Training
from knn_xp.search import Index


@dataclass(repr=False, eq=False)
class SupervisedKNeighbors(KNeighborsQueries):
    n_neighbors: Any = 5
    _: KW_ONLY
    weights: str | Callable[[Array], Array] | None = "uniform"
    bandwidth: float | None = None
    scale: bool = False
    ties: str = "share"
    seed: int = 0

    _has_extended_options = True
    __metadata_request__fit = {"sample_weight": None}  # noqa: RUF012

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        """Store a copy of the training data, and return the estimator.

        Parameters
        ----------
        X : (n, p)
            The training rows.
        y : (n,) or (n, outputs)
            The targets or labels.
        **params
            Only `sample_weight` `(n,)`, which multiplies each row's weight as a neighbour. It is
            not in the signature, because bagging and boosting would then use it for row counts.
        """
        weights = params.pop("sample_weight", None)
        if params:
            raise TypeError(f"fit takes sample_weight and no other option, but got {list(params)}.")
        X, options = self._validate_rows_and_metric(X, y)
        self._train_model(X, validate_targets(y, X), validate_weights(weights, X), options)
        return self

    def _train_model(self, X: Any, y: Any, weights: Any, options: MetricOptions) -> None:
        model = self._create_model(self._get_neighbor_count(), options)
        ctx = Context.of(X, y, **self._get_resource_options())
        columns = column_names(X) if model.tags.has_feature_columns else None
        with ctx.active():
            rows, max_abs, origin = training_rows(
                X,
                ctx,
                movable=model.tags.ignores_origin,
                sparse=True,
                allow_nan=model.tags.takes_nan,
                allow_categories=model.distance.allows_categories,
                copy=True,
            )
            outputs = self._create_outputs(rows, max_abs, y, weights, ctx)
            ctx.run(partial(self._build_outputs, model, outputs, columns, origin))

    def _build_outputs(
        self, model: KNN, outputs: list[Training], columns: Columns, origin: Origin, ctx: Context
    ) -> None:
        shared = [replace(data, X=outputs[0].X, weights=outputs[0].weights) for data in outputs]
        self._outputs = MultiOutputFit(model, shared, columns, origin, ctx)
        self._set_index(Index.from_storage(self._outputs.first_fit.storage, columns, origin))

    def _get_user_attributes(self) -> dict[str, Any]:
        attributes = super()._get_user_attributes()
        attributes.pop("_outputs", None)
        return attributes

    def _get_state(self) -> State:
        state = super()._get_state()
        if "_outputs" not in vars(self):
            return state | {"training": None}
        del state["index"]  # It shares the training rows, and is built again from them.
        outputs = self._outputs
        state["training"] = {
            "model": outputs.model,
            "X": outputs.outputs[0].X,
            "weights": outputs.outputs[0].weights,
            "outputs": [(data.y, data.classes) for data in outputs.outputs],
            "columns": outputs.columns,
            "origin": outputs.origin,
            "legacy_feature_checks": outputs.ctx.legacy_feature_checks,
        }
        return state

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        training = state["training"]
        if training is None:
            return
        model = training["model"]
        X = training["X"]
        ctx = Context.of(X, **self._get_resource_options())
        ctx = replace(ctx, legacy_feature_checks=training["legacy_feature_checks"])
        with ctx.active():
            max_abs = check_finite(X, "X", ctx, None, model.tags.takes_nan)
            outputs = []
            for y, classes in training["outputs"]:
                loss = Loss.checked(None, labelled=classes is not None)
                outputs.append(Training(X, y, loss, classes, training["weights"], size=max_abs))
            self._build_outputs(model, outputs, training["columns"], training["origin"], ctx)

    def _create_model(self, k: Any, metric: MetricOptions) -> KNN:
        names = ("bandwidth", "scale", "ties", "seed", "statistic", "vote_ties", "class_weight")
        options = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return KNN(k, weights=self._get_weight_rule(), **options, **metric)

    def _get_weight_rule(self) -> str | Callable[[Array], Array]:
        return "uniform" if self.weights is None else self.weights

    def _compute_predictions(
        self, X: Any, predict: Callable[[MultiOutputFit, Any], list[Array]]
    ) -> list[Array]:
        X = self._validate_queries(X)
        outputs = self._outputs
        k = self._get_neighbor_count()
        weights = self._get_weight_rule()
        with outputs.ctx.active():
            # As in scikit-learn, these two may be changed without fitting again.
            if (outputs.model.k, outputs.model.weights) != ((k,), weights):
                model = replace(outputs.model, k=k, weights=weights)
                outputs = MultiOutputFit(
                    model,
                    outputs.outputs,
                    outputs.columns,
                    outputs.origin,
                    outputs.ctx,
                    outputs.first_fit,
                )
            self._check_neighbor_count(X, outputs.first_fit.rule.required_row_count)
            return predict(outputs, X)


@dataclass(repr=False, eq=False, kw_only=True)
class KNeighborsRegressor(NeighborsRegressor, SupervisedKNeighbors, neighbors.KNeighborsRegressor):
    """Predicts the weighted mean or median of y over the exact nearest neighbours.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of neighbours, k.
    weights : str or function, default "uniform"
        "uniform", "distance", the name of a kernel, or a function of the distances, as in `KNN`.
    statistic : "mean" or "median", default "mean"
        How the neighbours' y values are combined.
    bandwidth, scale, ties, seed : optional
        As in `KNN`.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Examples
    --------
    >>> KNeighborsRegressor(2).fit([[0], [1], [3]], [0, 2, 6]).predict([[0.9], [2.5]])
    array([1., 4.])
    """

    statistic: str = "mean"

    _pickle_kind = "KNeighborsRegressor"

    def predict(self, X: Any) -> Array:
        """Return the predictions, `(m,)` or `(m, outputs)`.

        Parameters
        ----------
        X : (m, p) or None
            The queries. With None, each training row is predicted from the other rows.
        """
        (values,) = self._compute_predictions(X, MultiOutputFit.compute_estimates)
        return self._format_predictions(values, self._ctx)


@dataclass(repr=False, eq=False, kw_only=True)
class KNeighborsClassifier(
    NeighborsClassifier, SupervisedKNeighbors, neighbors.KNeighborsClassifier
):
    """Predicts the weighted vote of the exact nearest neighbours, for labels of any type.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of neighbours, k.
    weights : str or function, default "uniform"
        "uniform", "distance", the name of a kernel, or a function of the distances, as in `KNN`.
    bandwidth, scale, ties, seed, vote_ties, class_weight : optional
        As in `KNN`.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Attributes
    ----------
    classes_ : (classes,), or a list with one array for each output
        The sorted labels, as a NumPy array.

    Examples
    --------
    >>> model = KNeighborsClassifier(2).fit([[0], [1], [3]], ["ant", "ant", "bee"])
    >>> model.predict([[0.5]]).tolist(), model.predict_proba([[2.5]])
    (['ant'], array([[0.5, 0.5]]))
    """

    vote_ties: str = "first"
    class_weight: str | Mapping[Any, float] | None = None

    _pickle_kind = "KNeighborsClassifier"

    def predict(self, X: Any) -> Array:
        """Return the predicted labels, `(m,)` or `(m, outputs)`.

        Parameters
        ----------
        X : (m, p) or None
            The queries. With None, each training row is predicted from the other rows.
        """
        codes = self._compute_predictions(X, MultiOutputFit.predict_classes)
        return self._format_predictions(codes, self._get_classes_by_output(), self._ctx)

    def predict_proba(self, X: Any) -> Array | list[Array]:
        """Return each class's fraction of the vote, `(m, classes)`; a list for several outputs.

        Parameters
        ----------
        X : (m, p) or None
            The queries. With None, each training row is predicted from the other rows.
        """
        probabilities = self._compute_predictions(X, MultiOutputFit.compute_estimates)
        return probabilities if self.outputs_2d_ else probabilities[0]
