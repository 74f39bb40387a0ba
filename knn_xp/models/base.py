"""The base class of every model: the methods that users call, and the hooks that studies call."""

import copy
import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.pickles import State, Storable
from knn_xp.models.fitted import FittedModel
from knn_xp.models.formatting import format_option
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint, Plan, Workload, create_default_plan
from knn_xp.models.protocol import Fit
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training


def require_training_data[F: Callable[..., Any]](method: F) -> F:
    """Make a model's `method` explain a call in scikit-learn's style, which omits `X` and `y`."""
    _, *required_names = (
        name
        for name, parameter in inspect.signature(method).parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    )

    @functools.wraps(method)
    def call_method(model: Any, *arguments: Any, **options: Any) -> Any:
        if all(name in options for name in required_names[len(arguments) :]):
            return method(model, *arguments, **options)
        name = method.__name__
        queries = "queries" if "queries" in required_names else ""
        raise TypeError(
            f"{type(model).__name__}.{name} takes ({', '.join(required_names)}), because a model "
            "stores no training data, even after fit. To train once, use what fit returns: "
            f"fit = model.fit(X, y); fit.{name}({queries})."
        )

    return call_method  # type: ignore[return-value]


class Model(ABC):
    """The base class of all models. A model is a method with a grid of settings, and no data.

    Results have an axis of settings, even if there is only one. Leading axes `...` of the data are
    a batch of separate training sets. To write a model, subclass this as a frozen dataclass, name
    the field that holds its grid in `parameter`, and implement `train`.

    Examples
    --------
    >>> from knn_xp import KNN
    >>> model = KNN(k=[1, 3]).named("nearest")
    >>> model.label, model.values
    ('nearest', (1, 3))
    >>> model.fit([0, 1, 3], [0.0, 3.0, 6.0]).predict([2.5])
    array([[6.],
           [3.]])
    >>> model.predict_proba([0, 1, 3], ["a", "a", "b"], [2.5]).round(2).tolist()
    [[[0.0, 1.0]], [[0.67, 0.33]]]
    >>> model.effective_parameters([0, 1, 3])
    array([3., 1.])
    """

    parameter: ClassVar[str] = ""

    # A subclass sets these flags, which `ModelTags` describes. Callers read them from `tags`.
    takes_weights: ClassVar[bool] = False
    takes_sparse: ClassVar[bool] = False
    takes_nan: ClassVar[bool] = False
    ignores_origin: ClassVar[bool] = False

    _name: str | None = None

    # Methods for users

    def fit(self, X: Any, y: Any, **options: Any) -> FittedModel:
        """Train every setting, and return a `FittedModel` with its own copy of the data.

        Parameters
        ----------
        X : (..., n, p)
            The training rows. A 1-D `X` is one feature.
        y : (..., n) or (..., n, targets)
            The targets or class labels.
        **options
            Any of the following keywords.
        loss : "squared", "absolute", "zero_one" or (classes, classes), optional
            The loss that predictions minimise. A matrix holds costs, with a row for each true
            class. By default "zero_one" for text, Boolean or categorical `y`, otherwise "squared".
        sample_weight : (..., n), optional
            The weight of each row.
        groups : (n,), optional
            A label for each row. Tuning and calibration hold out rows with one label together.
        memory_mb, threads, engine : optional
            Working memory, CPU threads and kernel use. See "Shared options" in the API overview.
        """
        return FittedModel(self, X, y, **options)

    @require_training_data
    def predict(self, X: Any, y: Any, queries: Any, **options: Any) -> Array:
        """Train and predict in one call, and return `(..., settings, m)`.

        Several targets add a last axis. If the loss classifies, the predictions are class labels.

        Parameters
        ----------
        X, y : (..., n, p) and (..., n)
            The training data, as in `fit`.
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        **options
            The keywords of `fit`.
        """
        return self._fit_once(X, y, queries, options).predict(queries)

    @require_training_data
    def predict_proba(self, X: Any, y: Any, queries: Any, **options: Any) -> Array:
        """Train, and return class probabilities `(..., settings, m, classes)`, classes sorted.

        Parameters
        ----------
        X, y : (..., n, p) and (..., n)
            The training rows and their class labels.
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        **options
            The keywords of `fit`. The default `loss` is "zero_one".
        """
        return self._fit_once(X, y, queries, {"loss": "zero_one"} | options).predict_proba(queries)

    @require_training_data
    def effective_parameters(self, X: Any, **options: Any) -> np.ndarray:
        """Return the trace of each setting's smoother matrix, `(settings,)`; NaN if unknown.

        For `Lasso`, `ForwardStepwise` and `BestSubset` it depends on y, so call it on a fit.

        Parameters
        ----------
        X : (n, p)
            The training rows.
        **options
            The keywords of `fit`.
        """
        y = np.zeros(np.shape(X)[0])
        return self._fit_once(X, y, None, options).effective_parameters()

    @property
    def values(self) -> tuple[Any, ...]:
        """The parameter's value in each setting."""
        values = getattr(self, self.parameter)
        is_sequence = isinstance(values, tuple) or np.ndim(values) > 0
        return tuple(values) if is_sequence else (values,)

    @property
    def label(self) -> str:
        """The name in tables and legends; by default the class name and non-default options."""
        return self._name or self._format_label()

    def named(self, name: str | None) -> Self:
        """Return a copy with another `label`. A renamed model still resumes its checkpoints.

        Parameters
        ----------
        name : str or None
            The new label. None restores the default.
        """
        return self._replace(_name=name)

    # Hooks for subclasses

    @abstractmethod
    def train(self, data: Training, ctx: Context) -> Fit:
        """Fit every setting to every member of the batch."""

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:  # noqa: B027
        """Raise `ValueError` if a setting cannot be fitted to `n` rows (less one, if `others`)."""

    def is_linear(self, loss: Loss) -> bool:
        """Return whether estimates are linear in y, and have `Estimate.variance` on request."""
        return False

    @property
    def tags(self) -> ModelTags:
        """The model's capabilities. A subclass may override this with a `cached_property`."""
        return ModelTags(
            takes_weights=self.takes_weights,
            takes_sparse=self.takes_sparse,
            takes_nan=self.takes_nan,
            ignores_origin=self.ignores_origin,
            # This flag is optional, so it is not a member of every model.
            has_leave_one_out_shortcut=getattr(self, "has_leave_one_out_shortcut", False),
        )

    @property
    def signature(self) -> str:
        """The model's identity in a checkpoint. It must be the same in every process."""
        return f"{self.named(None).label} {self.parameter}={list(self.values)}"

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        """Estimate the cost of training, and of each query. Tiles are sized from it."""
        per_query = 32 * (n + p + len(self.values) * width)
        return Footprint(
            fixed=32 * n * (p + width), per_query=per_query, seconds_per_query=1e-9 * per_query
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        """Return the fastest way to run `workload` in `ctx`."""
        return create_default_plan(self, workload)

    def select_settings(self, indices: list[int]) -> Self | None:
        """Return the model with only these settings, or None if retraining would not pay off."""
        return None

    def bind_inputs(self, **source: Any) -> Self:
        """Return the model for data with these `columns`, or held in these `tables`."""
        return self

    def _fit_once(self, X: Any, y: Any, queries: Any, options: dict[str, Any]) -> FittedModel:
        return FittedModel(self, X, y, copy=False, queries=queries, **options)

    def _replace(self, **attributes: Any) -> Self:
        """Return a copy with these attributes. Unlike `dataclasses.replace`, it keeps the name."""
        duplicate = copy.copy(self)
        if isinstance(type(self).tags, functools.cached_property):
            vars(duplicate).pop("tags", None)
        vars(duplicate).update(attributes)
        return duplicate

    def _format_label(self, **defaults: Any) -> str:
        """Return the class name, with the options that differ from theirs or these `defaults`."""
        fields: tuple[Any, ...] = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        options = []
        for field in fields:
            if not field.init or field.name == self.parameter:
                continue
            value = getattr(self, field.name)
            default = defaults.get(field.name, field.default)
            if value is not default and format_option(value) != format_option(default):
                options.append(f"{field.name}={format_option(value)}")
        class_name = type(self).__name__
        return f"{class_name}({', '.join(options)})" if options else class_name


class BuiltinModel(Storable, Model):
    """A model of this package. It pickles as its options, which are its documented arguments."""

    def _get_state(self) -> State:
        fields = dataclasses.fields(self._get_library_class())
        options = {field.name: getattr(self, field.name) for field in fields if field.init}
        return {"options": options, "name": self._name}

    def _set_state(self, state: State) -> None:
        vars(self).update(state["options"], _name=state["name"])
        # A user's subclass has its own attributes back already, so its method must not run again.
        self._get_library_class().__post_init__(self)
