"""A problem's functions as users call them: at rows, at a flat array or at one number."""

from collections.abc import Callable
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, is_device_array
from knn_xp.backend.inputs import as_numbers
from knn_xp.backend.pickles import State, Storable, store_function
from knn_xp.problems.laws import Law


class RowFunction(Storable):
    """`function`, which needs an array `(rows, p)`, for any way of writing rows of `law`.

    A number gives one value. A flat array is a column if p is 1, and otherwise a single row.
    """

    _pickle_kind = "RowFunction"
    __wrapped__: Callable[[Array], Any]
    _name: str
    _law: Law

    def __init__(self, function: Callable[[Array], Any], name: str, law: Law) -> None:
        self.__wrapped__ = unwrap_function(function)
        self._name = name
        self._law = law

    def __call__(self, X: Any) -> Any:
        if np.ndim(X) >= 2 and (isinstance(X, np.ndarray) or is_device_array(X)):
            return self.__wrapped__(X)
        ctx = Context.of(X, threads=1)
        xp, inputs = ctx.xp, float64(as_numbers(X, "X", ctx))
        rows = inputs if inputs.ndim >= 2 else xp.reshape(inputs, self._find_row_shape(inputs))
        values = ctx.asarray(self.__wrapped__(xp.asarray(rows, copy=True)))
        if values.ndim == 0:  # `noise_sd` may return one number for all rows.
            values = xp.full(rows.shape[0], float(values), device=ctx.device)
        if values.shape == (rows.shape[0], 1):
            values = values[:, 0]
        if inputs.ndim > 0:
            return values
        return float(values[0]) if values.ndim == 1 else values[0, ...]

    def _find_row_shape(self, flat: Array) -> tuple[int, int]:
        feature_count = self._law.get_feature_count()
        if feature_count == 1:
            return flat.size, 1
        if flat.size != feature_count:
            raise ValueError(
                f"{self._name}(X) got X of shape {flat.shape}, but the problem has {feature_count} "
                f"features; pass one row of {feature_count} numbers, or rows of shape "
                f"(rows, {feature_count})."
            )
        return 1, feature_count

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__" or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)  # Pickling and copying must not use the function's hooks.
        return getattr(self.__wrapped__, name)

    def _get_state(self) -> State:
        function = store_function(self.__wrapped__)
        return {"function": function, "name": self._name, "distribution": self._law}

    def _set_state(self, state: State) -> None:
        RowFunction.__init__(self, state["function"], state["name"], state["distribution"])

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unwrap_function(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def unwrap_function(function: Any) -> Any:
    """The user's own function, if `function` is a `RowFunction`; otherwise `function`."""
    return function.__wrapped__ if isinstance(function, RowFunction) else function
