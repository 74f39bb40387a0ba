"""The rows of a table: one model at one value of its parameter."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import InitVar, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from knn_xp.backend.pickles import State, Storable
from knn_xp.models import Grid, Model
from knn_xp.models.tags import unwrap_model


@dataclass(frozen=True)
class Setting(Storable):
    model: str
    parameter: str
    value: Any
    """None for a model without a parameter, or where a `Grid` was given None."""
    effective_parameters: float
    literal: str | None = field(default=None, kw_only=True, repr=False)
    """The value as Python writes it, in a `Grid` whose values differ in type, as 1 and 1.0 do."""

    _pickle_kind = "Setting"

    def __str__(self) -> str:
        return f"{self.model} {self.parameter}={self.value_text}" if self.has_value else self.model

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that a file holds. An unset `literal` is left out."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(Setting)}
        if self.literal is None:
            del values["literal"]
        return values

    @property
    def has_value(self) -> bool:
        return self.value is not None or self.literal is not None

    @property
    def complexity(self) -> tuple[float, float]:
        """A sort key, simplest first. Distance weights give every k one trace, so k breaks ties."""
        is_k = self.parameter == "k" and isinstance(self.value, int)
        return round(self.effective_parameters, 6), -self.value if is_k else 0

    @property
    def value_text(self) -> str:
        if self.literal is not None:
            return self.literal
        if self.value is None:
            return ""
        return f"{self.value:.6g}" if isinstance(self.value, float) else str(self.value)

    def _get_state(self) -> State:
        return self.to_dict()

    def _set_state(self, state: State) -> None:
        Setting.__init__(
            self,
            model=state["model"],
            parameter=state["parameter"],
            value=state["value"],
            effective_parameters=state["effective_parameters"],
            literal=state.get("literal"),
        )


@dataclass(frozen=True)
class Choice(Setting):
    """A setting and its error, as `Result.best`, `best_1se` and `find_best` return it.

    Attributes
    ----------
    model : str
        The model's label.
    parameter : str
        The name of the model's parameter, such as "k".
    value
        The parameter's value, or None if the model has no parameter.
    effective_parameters : float
        The trace of the smoother matrix, or NaN if it is unknown.
    row : int
        The setting's row in `table()`.
    error, error_se : float
        The error (`mse` in a squared-loss simulation) and its standard error.
    corrected_error, corrected_error_se : float
        The error corrected for the bias of selecting the best setting, and its standard error.
        They are NaN except for the best setting of a cross-validation.
    """

    row: int
    error: float
    error_se: float
    correct: InitVar[Callable[[], tuple[float, float]] | None] = None
    """Computes `corrected_error` and its standard error, when they are first read."""

    _pickle_kind = "Choice"

    def __post_init__(self, correct: Callable[[], tuple[float, float]] | None) -> None:
        vars(self)["correct"] = correct

    @property
    def corrected_error(self) -> float:
        """The error without the optimism of choosing; NaN but for a cross-validation's best."""
        return self._correction[0]

    @property
    def corrected_error_se(self) -> float:
        return self._correction[1]

    @cached_property
    def _correction(self) -> tuple[float, float]:
        correct = vars(self).get("correct")
        return (math.nan, math.nan) if correct is None else correct()

    def _get_state(self) -> State:
        return super()._get_state() | {
            "row": self.row,
            "error": self.error,
            "error_se": self.error_se,
            "corrected_error": self.corrected_error,
            "corrected_error_se": self.corrected_error_se,
        }

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self).update(
            row=state["row"],
            error=state["error"],
            error_se=state["error_se"],
            _correction=(state["corrected_error"], state["corrected_error_se"]),
        )


@dataclass(frozen=True)
class Difference(Storable):
    """The paired difference between two estimates, as `difference` returns it.

    Attributes
    ----------
    estimate : float
        The first estimate minus the second.
    se : float
        The standard error of that difference.
    """

    estimate: float
    se: float

    _pickle_kind = "Difference"

    def _get_state(self) -> State:
        return {"estimate": self.estimate, "se": self.se}

    def _set_state(self, state: State) -> None:
        vars(self).update(estimate=state["estimate"], se=state["se"])


def list_settings(models: Sequence[Model], traces: Sequence[np.ndarray]) -> tuple[Setting, ...]:
    """List every setting of every model, with its effective parameters from `traces`."""
    settings = []
    for model, model_traces in zip(models, traces, strict=True):
        label = model.label
        parameter = model.parameter
        literals = _list_literals(unwrap_model(model))
        for value, literal, trace in zip(model.values, literals, model_traces, strict=True):
            setting = Setting(label, parameter, to_json_value(value), float(trace), literal=literal)
            settings.append(setting)
    return tuple(settings)


def _list_literals(model: Model) -> list[str | None]:
    values = model.values
    if isinstance(model, Grid) and (None in values or len(set(map(type, values))) > 1):
        return list(map(str, values))
    return [None] * len(values)


def get_engine_name(kernels_used: Collection[str]) -> str:
    """Return the engine that a result reports, if these families of kernels did some work."""
    if "cuda" in kernels_used:
        return "cuda"
    return "numba" if kernels_used else "portable"


def to_json_value(value: Any) -> Any:
    """Return `value` as a number, text or None, which JSON preserves. NaN becomes None."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or value != value:
        return None
    return value if isinstance(value, int | float) else str(value)


def describe_settings(settings: Sequence[Setting], mask: np.ndarray) -> str:
    """Name the first of the settings that `mask` selects, and count the others."""
    first = settings[int(np.argmax(mask))]
    other_count = int(mask.sum()) - 1
    if other_count == 0:
        return str(first)
    noun = "settings" if other_count > 1 else "setting"
    return f"{first} and {other_count:,} more {noun}"
