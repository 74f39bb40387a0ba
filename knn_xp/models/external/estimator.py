"""Any scikit-learn style estimator as a model. The user's object is cloned, never modified."""

__lazy_modules__ = ["pandas", "sklearn", "sklearn.base", "sklearn.dummy"]

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.global_random import GlobalRandomGuard, RandomStream
from knn_xp.backend.inputs import Columns
from knn_xp.backend.pickles import State, Storable
from knn_xp.models.base import BuiltinModel, Model
from knn_xp.models.estimator_conventions import (
    find_fit_keywords,
    find_inner_validator,
    get_estimator_type,
    is_pairwise,
    is_seeded_by_parameters,
    set_default_seeds,
)
from knn_xp.models.formatting import strip_addresses
from knn_xp.models.input_tables import InputTables, take_table_rows
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training


@dataclass(frozen=True)
class ExternalEstimator(BuiltinModel):
    """A model of one setting: an object with `fit(X, y)` and `predict(X)`, run on the host."""

    estimator: Any
    columns: Columns = None
    """The column names if the data were a frame. The estimator then gets a frame too."""
    tables: InputTables | None = field(default=None, repr=False)
    """If set, training rows and queries have one column, which holds row indices into these."""
    sklearn_config: dict[str, Any] = field(default_factory=lambda: sklearn.get_config(), repr=False)
    """scikit-learn's configuration is thread-local, so it is carried to threads and workers."""

    takes_weights: ClassVar[bool] = True

    _pickle_kind = "ExternalEstimator"

    def train(self, data: Training, ctx: Context) -> Fit:
        return _ExternalFit(self, data, ctx)

    @property
    def values(self) -> tuple[Any, ...]:
        return (np.nan,)

    @cached_property
    def tags(self) -> ModelTags:
        return replace(
            super().tags,
            is_external=True,
            needs_seeds=True,
            has_feature_columns=not is_pairwise(self.estimator),
            takes_row_indices=self.tables is not None,
            inner_validator=self._find_inner_validator(),
        )

    @property
    def signature(self) -> str:
        return f"{self._format_label()} {describe_parameters(self.estimator)}"

    @cached_property
    def random_guards(self) -> dict[str, GlobalRandomGuard]:
        """The guards for "fit" and "predict". Code that `random_state` seeds needs no checks."""
        is_seeded = all(map(is_seeded_by_parameters, self.clone_estimators()))
        uses_generators = False if is_seeded else None
        return {step: GlobalRandomGuard(uses_generators) for step in ("fit", "predict")}

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if get_estimator_type(self.estimator) == "classifier" and not loss.classifies:
            raise ValueError(
                f"{self.label} is a classifier; pass loss='zero_one' or a cost matrix."
            )

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        if self.tables is not None:
            p = self.tables.values_per_row
        setting_count = len(self.values)
        return Footprint(
            fixed=2**20 + 64 * n * p * setting_count, per_query=64 * (p + width * setting_count)
        )

    def bind_inputs(self, **source: Any) -> Self:
        inputs = {name: source[name] for name in ("columns", "tables") if name in source}
        return self._replace(sklearn_config=sklearn.get_config(), **inputs)

    def clone_estimators(self) -> list[Any]:
        """Return an unfitted estimator for each setting."""
        return [clone(self.estimator, safe=False)]

    def copy_features(self, X: np.ndarray, training_X: np.ndarray) -> Any:
        """Convert `X` to the input of an estimator fitted to `training_X`, which may modify it."""
        has_feature_columns = self.tags.has_feature_columns
        if self.tables is None:
            if self.columns is None or not has_feature_columns:
                return X.copy()
            return pd.DataFrame(X, columns=list(self.columns), copy=True)
        features = self.tables.take_features(X[:, 0])
        if has_feature_columns:
            return features
        # A pairwise estimator takes only the columns of its training rows.
        if not hasattr(features, "tocsr"):
            features = np.asarray(features)
        return features[:, training_X[:, 0]]

    def _find_inner_validator(self) -> Any:
        return find_inner_validator([self.estimator])

    def _format_label(self, **defaults: Any) -> str:
        return describe_estimator(self.estimator)

    def _get_state(self) -> State:
        tables = self.tables
        return {
            "estimator": self.estimator,
            "columns": self.columns,
            "tables": tables and (tables.X, tables.y, tables.groups, tables.X_test),
            "sklearn_config": self.sklearn_config,
            "name": self._name,
        }

    def _set_state(self, state: State) -> None:
        ExternalEstimator.__init__(
            self,
            estimator=state["estimator"],
            columns=state["columns"],
            tables=None if state["tables"] is None else InputTables(*state["tables"]),
            sklearn_config=state["sklearn_config"] or sklearn.get_config(),
        )
        vars(self)["_name"] = state["name"]


class _ExternalFit(Storable, Fit):
    """A fitted clone for each member and setting.

    Calls to the clones have the flat index `member * setting_count + setting`.
    """

    _pickle_kind = "ExternalFit"
    model: ExternalEstimator
    data: Training
    _host_X: np.ndarray
    _fits_indicators: bool
    _estimators: list[list[Any]]
    """By member, then by setting."""
    _random_streams: dict[int, RandomStream]
    """The stream of the global random generators for each clone, by flat index."""

    def __init__(self, model: ExternalEstimator, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        self._fits_indicators = _needs_indicators(model, data)
        self._host_X = to_host(data.X)
        self._random_streams = {}
        y = self._convert_targets(ctx)
        weights = [None] if data.weights is None else to_host(data.weights)
        setting_count = len(model.values)
        member_clones: list[Any] = []

        def fit_clone(flat_index: int) -> Any:
            member, setting = divmod(flat_index, setting_count)
            if setting == 0:  # The guard may start again, and must then get new clones.
                member_clones[:] = model.clone_estimators()
            return self._fit_estimator(
                set_default_seeds(member_clones[setting], self._get_seed(member)),
                X=_get_member(self._host_X, member),
                y=_get_member(y, member),
                weights=_get_member(weights, member),
            )

        guard = model.random_guards["fit"]
        with sklearn.config_context(**model.sklearn_config):
            fitted = guard.map_calls(fit_clone, data.batch * setting_count, self._get_stream)
        self._estimators = [list(estimators) for estimators in batched(fitted, setting_count)]

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        host_queries = to_host(queries)
        with sklearn.config_context(**self.model.sklearn_config):
            values = self._map_estimators(self._predict_values, host_queries, ctx)
            scores = None
            if ctx.optional_scores and self._is_classifier:
                predict = partial(self._predict_available_scores, ctx.optional_scores)
                scores = self._map_estimators(predict, host_queries, ctx)
            elif self.data.asks and self._is_classifier:
                scores = self._map_estimators(
                    partial(self._predict_scores, self.data.asks), host_queries, ctx
                )
        return Estimate(values, scores=scores)

    @property
    def _is_classifier(self) -> bool:
        return self.data.classes is not None and not self._fits_indicators

    def _convert_targets(self, ctx: Context) -> np.ndarray:
        """Return each member's y as the estimator takes it: numbers, labels or class indicators."""
        data = self.data
        if self._fits_indicators:
            y = to_host(data.targets(ctx))
            if data.width == 2:
                y = y[..., 1:]
        elif data.classes is not None:
            y = data.classes[to_host(data.y)]
        else:
            y = to_host(data.y)
        return y[..., 0] if y.shape[-1] == 1 else y

    def _get_seed(self, member: int) -> int:
        return 0 if self.data.seeds is None else int(_get_member(self.data.seeds, member))

    def _get_stream(self, flat_index: int) -> RandomStream:
        """Predictions continue the stream of their fit, as they would in a sequential loop."""
        setting_count = len(self.model.values)
        member, setting = divmod(flat_index, setting_count)
        member %= self.data.batch  # A batch of queries may share one fit.
        new_stream = RandomStream(self._get_seed(member))
        return self._random_streams.setdefault(member * setting_count + setting, new_stream)

    def _fit_estimator(
        self, estimator: Any, *, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None
    ) -> Any:
        """Fit `estimator` to copies of one member's arrays, and return it or its substitute."""
        tables = self.model.tables
        if tables is None or self._fits_indicators:
            y = y.copy()
        else:
            y = take_table_rows(tables.y, X[:, 0])
        fit_options = self._build_fit_options(estimator, X, weights)
        try:
            estimator.fit(self.model.copy_features(X, X), y, **fit_options)
        except ValueError:
            if not self._is_classifier or self.data.width == 1 or len(np.unique(y)) > 1:
                raise
            # Many classifiers reject a sample of one class, whose only prediction is that class.
            return DummyClassifier().fit(X, y)
        return estimator

    def _build_fit_options(
        self, estimator: Any, X: np.ndarray, weights: np.ndarray | None
    ) -> dict[str, Any]:
        """Build the keyword arguments that pass groups and sample weights to `estimator.fit`."""
        tables = self.model.tables
        fit_options = {}
        if tables is not None and tables.groups is not None:
            for keyword in find_fit_keywords(estimator, "groups"):
                fit_options[keyword] = take_table_rows(tables.groups, X[:, 0])
        if weights is not None:
            keywords = find_fit_keywords(estimator, "sample_weight")
            if not keywords:
                raise ValueError(
                    f"{self.model.label} takes no sample_weight. Under metadata routing, ask for "
                    "it with set_fit_request(sample_weight=True)."
                )
            for keyword in keywords:
                fit_options[keyword] = weights.copy()
        return fit_options

    def _map_estimators(
        self, predict: Callable[[Any, Any, int], np.ndarray], queries: np.ndarray, ctx: Context
    ) -> Array:
        """Collect `predict(estimator, features, m)` per clone, `(batch, m, settings, width)`."""
        member_count = max(self.data.batch, len(queries))
        query_count = queries.shape[1]
        setting_count = len(self._estimators[0])
        outputs = np.empty((member_count, query_count, setting_count, self.data.width))

        def fill_output(flat_index: int) -> None:
            member, setting = divmod(flat_index, setting_count)
            estimator = _get_member(self._estimators, member)[setting]
            features = self.model.copy_features(
                _get_member(queries, member), _get_member(self._host_X, member)
            )
            outputs[member, :, setting] = predict(estimator, features, query_count)

        guard = self.model.random_guards["predict"]
        guard.map_calls(fill_output, member_count * setting_count, self._get_stream)
        return ctx.asarray(outputs)

    def _predict_values(self, estimator: Any, features: Any, query_count: int) -> np.ndarray:
        """Return one estimator's part `(query_count, width)` of `Estimate.values`."""
        data = self.data
        if not self._is_classifier:
            values = np.asarray(estimator.predict(features), float).reshape(query_count, -1)
            if self._fits_indicators and data.width == 2:
                values = np.hstack([1 - values, values])
        elif data.loss.costs is not None and hasattr(estimator, "predict_proba"):
            values = self._expand_class_columns(estimator, estimator.predict_proba(features), 0.0)
        else:
            labels = np.asarray(estimator.predict(features)).reshape(-1, 1)
            values = (labels == data.classes).astype(float)
            if not values.any(axis=1).all():
                raise ValueError(f"{self.model.label} predicted a label that is not a class.")

        expected_shape = (query_count, data.width)
        if values.shape != expected_shape:
            defect = f"shape {values.shape}"
        elif not np.isfinite(values).all():
            defect = "NaN or infinity"
        else:
            return values
        raise ValueError(
            f"{self.model.label} must predict a finite array of shape {expected_shape}, but gave "
            f"{defect}."
        )

    def _predict_available_scores(
        self, kind: str, estimator: Any, features: Any, query_count: int
    ) -> np.ndarray:
        """Return `_predict_scores` or, if the classifier has none, `_predict_values`."""
        if _has_scores(estimator, kind):
            return self._predict_scores(kind, estimator, features, query_count)
        return self._predict_values(estimator, features, query_count)

    def _predict_scores(
        self, kind: str, estimator: Any, features: Any, query_count: int
    ) -> np.ndarray:
        """Return one classifier's part `(query_count, classes)` of `Estimate.scores`."""
        if hasattr(estimator, "predict_proba"):
            return self._expand_class_columns(estimator, estimator.predict_proba(features), 0.0)
        if not _has_scores(estimator, kind):
            raise ValueError(
                f"{self.model.label} has no predict_proba, which this score needs; choose a score "
                "of predicted classes, or wrap it in CalibratedClassifierCV."
            )
        margins = np.asarray(estimator.decision_function(features), float)
        if margins.ndim == 1:
            margins = np.stack([-margins, margins], axis=1)
        return self._expand_class_columns(estimator, margins, float(np.finfo(float).min))

    def _expand_class_columns(
        self, estimator: Any, columns: np.ndarray, fill_value: float
    ) -> np.ndarray:
        """Insert a column of `fill_value` for each class absent from `estimator.classes_`."""
        assert self.data.classes is not None
        values = np.full((len(columns), self.data.width), fill_value)
        values[:, np.searchsorted(self.data.classes, estimator.classes_)] = columns
        return values

    def _get_state(self) -> State:
        return {
            "model": self.model,
            "data": self.data,
            "estimators": self._estimators,
            "random_streams": self._random_streams,
        }

    def _set_state(self, state: State) -> None:
        self.model = state["model"]
        self.data = state["data"]
        self._host_X = to_host(self.data.X)
        self._fits_indicators = _needs_indicators(self.model, self.data)
        self._estimators = state["estimators"]
        self._random_streams = state["random_streams"]


def as_model(model: Any) -> Model:
    """Return one of this library's models unchanged, and wrap another library's estimator."""
    if isinstance(model, type):
        raise TypeError(f"models holds the class {model.__name__}; call it: {model.__name__}().")
    if not (hasattr(model, "fit") and hasattr(model, "predict")):
        raise TypeError(f"{model!r} is neither a model nor an estimator with fit and predict.")
    return model if isinstance(model, Model) else ExternalEstimator(model)


def as_models(models: Any, columns: Columns = None) -> tuple[Model, ...]:
    """Convert one model or estimator, a list of them, or a dict of them by name, to a tuple."""
    if hasattr(models, "fit") or not isinstance(models, Iterable) or isinstance(models, str):
        converted = [as_model(models)]
    elif isinstance(models, Mapping):
        names = [str(name) for name in models]
        if "" in names or len(set(names)) < len(names):
            raise ValueError(f"The models' names are {names}; they must differ, and not be empty.")
        converted = [as_model(model).named(str(name)) for name, model in models.items()]
    else:
        converted = [as_model(model) for model in models]
    if not converted:
        raise ValueError("models is empty; give at least one, such as KNN(k=5).")
    return tuple(model.bind_inputs(columns=columns) for model in converted)


def describe_estimator(estimator: Any) -> str:
    """Return its `repr` on one line, in the same text in every process."""
    if type(estimator).__repr__ is object.__repr__:
        return type(estimator).__name__
    return " ".join(strip_addresses(repr(estimator)).split())


def describe_parameters(estimator: Any) -> str:
    """Return all its parameters, in the same text in every process."""
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else vars(estimator)
    return strip_addresses(repr(parameters))


def _needs_indicators(model: ExternalEstimator, data: Training) -> bool:
    """Return True if a regressor is to classify, and so must be fitted to class indicators."""
    return data.classes is not None and get_estimator_type(model.estimator) == "regressor"


def _has_scores(estimator: Any, kind: str) -> bool:
    """Return True if a fitted classifier gives the scores that `Training.asks` calls `kind`."""
    has_ranks = kind == "ranks" and hasattr(estimator, "decision_function")
    return has_ranks or hasattr(estimator, "predict_proba")


def _get_member(batch: Any, index: int) -> Any:
    """Return `batch[index]`. A batch of length 1 is shared by every member."""
    return batch[index % len(batch)]
