"""An external estimator with several settings."""

__lazy_modules__ = ["sklearn.base"]

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from knn_xp.backend.pickles import State
from knn_xp.backend.scalars import MAX_SETTINGS, grid
from knn_xp.models.base import Model
from knn_xp.models.complexity import rank_complexity
from knn_xp.models.estimator_conventions import VALIDATION_PARAMETERS, find_inner_validator
from knn_xp.models.external.estimator import ExternalEstimator, as_model
from knn_xp.models.formatting import format_option, strip_addresses


class Grid(ExternalEstimator):
    """A scikit-learn style estimator with a grid of values for its parameters.

    Each setting is a clone of the estimator, which is fitted on the CPU.

    Parameters
    ----------
    estimator
        An object with `fit` and `predict`, such as a scikit-learn estimator or pipeline.
    **values : sequence
        The values of each parameter, by the name that `set_params` takes. With several parameters
        the settings are all combinations, and the last parameter varies fastest.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> trees = Grid(DecisionTreeRegressor(), max_depth=[1, 2])
    >>> trees.predict([0, 1, 2, 3], [0.0, 1.0, 6.0, 8.0], [0, 3])
    array([[0.5, 7. ],
           [0. , 8. ]])
    """

    parameter_names: tuple[str, ...]
    combinations: tuple[tuple[Any, ...], ...]
    """For each setting, a value for each of `parameter_names`."""

    _pickle_kind = "Grid"

    def __init__(self, estimator: Any, /, **values: Any) -> None:
        if isinstance(estimator, Model):
            raise TypeError(
                f"Grid is for other libraries' estimators, and {estimator.label} takes its values "
                "itself, as in KNN(k=[1, 5])."
            )
        as_model(estimator)  # Raises TypeError unless it is an estimator.
        if not values:
            raise ValueError("Grid needs a parameter, as in Grid(tree, max_depth=[1, 2, 3]).")
        axes = [_parse_values(name, axis) for name, axis in values.items()]
        setting_count = math.prod(map(len, axes))
        if setting_count > MAX_SETTINGS:
            raise ValueError(
                f"The grid has {setting_count:,} settings; use at most {MAX_SETTINGS:,}."
            )
        super().__init__(estimator)
        combinations = tuple(itertools.product(*axes))
        vars(self).update(parameter_names=tuple(values), combinations=combinations)
        self._clone_setting(combinations[0])  # Raises ValueError for an unknown parameter name.

    @property
    def parameter(self) -> str:  # type: ignore[override]
        return ", ".join(self.parameter_names)

    @property
    def values(self) -> tuple[Any, ...]:
        """Numbers, strings and None unchanged; NaN, other objects and combinations as strings."""
        if len(self.parameter_names) > 1:
            return tuple(
                f"({', '.join(map(format_option, combination))})"
                for combination in self.combinations
            )
        return tuple(
            value if _is_plain_scalar(value) else format_option(value)
            for value in self.given_values
        )

    @property
    def given_values(self) -> tuple[Any, ...]:
        """Each setting's value as the user passed it, or a tuple of them for several parameters."""
        if len(self.parameter_names) > 1:
            return self.combinations
        return tuple(value for (value,) in self.combinations)

    @property
    def complexity_ranks(self) -> np.ndarray:
        """The settings' complexity, as far as the parameter names tell; see `rank_complexity`."""
        return rank_complexity(self.parameter_names, self.combinations)

    @property
    def signature(self) -> str:
        return f"{super().signature} {self.parameter}={strip_addresses(repr(self.combinations))}"

    def select_settings(self, indices: list[int]) -> Self:
        return self._replace(combinations=tuple(self.combinations[index] for index in indices))

    def clone_estimators(self) -> list[Any]:
        return [self._clone_setting(combination) for combination in self.combinations]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.signature == other.signature

    def __hash__(self) -> int:
        return hash(self.signature)

    def __repr__(self) -> str:
        return f"Grid({self._format_label()}, {self.parameter}={list(self.values)})"

    def _find_inner_validator(self) -> Any:
        """Clone the settings only if one of them could have a validator, since cloning is slow."""
        sets_validation = any(
            name.rpartition("__")[2] in VALIDATION_PARAMETERS for name in self.parameter_names
        )
        has_objects = not all(map(_is_plain_scalar, itertools.chain(*self.combinations)))
        if sets_validation or has_objects or super()._find_inner_validator() is not None:
            return find_inner_validator(self.clone_estimators())
        return None

    def _clone_setting(self, combination: tuple[Any, ...]) -> Any:
        estimator = clone(self.estimator, safe=False)
        # A value may itself be an estimator, which fitting would modify.
        parameters = {
            name: clone(value, safe=False) if hasattr(value, "fit") else value
            for name, value in zip(self.parameter_names, combination, strict=True)
        }
        if hasattr(estimator, "set_params"):
            estimator.set_params(**parameters)
            return estimator
        for name in parameters:
            if not hasattr(estimator, name):
                raise ValueError(
                    f"{self._format_label()} has no set_params and no attribute {name!r}; name one "
                    "of its attributes."
                )
        vars(estimator).update(parameters)
        return estimator

    def _get_state(self) -> State:
        grid_state = {"parameter_names": self.parameter_names, "combinations": self.combinations}
        return super()._get_state() | grid_state

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self)["parameter_names"] = state["parameter_names"]
        vars(self)["combinations"] = state["combinations"]


def to_value_array(values: Sequence[Any]) -> np.ndarray:
    """Convert settings to a 1-D array, of objects unless they are all numbers of one type."""
    if {type(value) for value in values} in ({int}, {float}, {bool}):
        return np.array(values)
    return np.fromiter(values, dtype=object, count=len(values))


def _is_plain_scalar(value: Any) -> bool:
    """Return True for None, a string or a number other than NaN."""
    return isinstance(value, int | float | str | None) and value == value


def _parse_values(name: str, values: Any) -> tuple[Any, ...]:
    """Convert the values of the parameter `name` to a tuple. A dict or a pipeline is one value."""
    if isinstance(values, set | frozenset):  # Its iteration order differs between processes.
        raise TypeError(f"{name} is a set, which has no order; give a list.")
    if isinstance(values, dict) or hasattr(values, "fit"):
        values = [values]
    return grid(name, values, _to_python_scalar)


def _to_python_scalar(name: str, value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
