"""Parsing and checks of the arguments that define a metric, which follow scikit-learn's."""

__lazy_modules__ = ["sklearn.metrics"]

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.metrics import DistanceMetric

from knn_xp.backend import Context
from knn_xp.backend.inputs import as_numbers, as_rows
from knn_xp.backend.scalars import one_of

BOOLEAN_METRICS = ("jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")
_PARAMETER_NAMES = {
    "euclidean": ("w",),
    "manhattan": ("w",),
    "chebyshev": ("w",),
    "minkowski": ("p", "w"),
    "cosine": (),
    "mahalanobis": ("VI", "V"),
    "precomputed": (),
    "sqeuclidean": ("w",),
    "seuclidean": ("V",),
    "haversine": (),
    "nan_euclidean": ("missing_values", "squared"),
    "braycurtis": (),
    "canberra": ("w",),
    "correlation": ("w",),
    "hamming": ("w",),
    **dict.fromkeys(BOOLEAN_METRICS, ("w",)),
}
METRIC_NAMES = tuple(_PARAMETER_NAMES)
_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "p": "minkowski",
    "infinity": "chebyshev",
    "sokalmichener": "rogerstanimoto",
}
# The parameters that hold one value for each column: weights and variances.
_VECTOR_PARAMETERS = ("w", "V")


class MetricParameters(dict[str, Any]):
    """A metric's keywords. They may be arrays, yet models must compare and have a short `repr`."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping) or self.keys() != other.keys():
            return False
        return all(np.array_equal(value, other[key]) for key, value in self.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = None

    def __repr__(self) -> str:
        items = (f"{key!r}: {_format_value(value)}" for key, value in sorted(self.items()))
        return "{" + ", ".join(items) + "}"


def _format_value(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple) and len(repr(value)) > 30:
        return "[...]"
    return getattr(value, "__name__", None) or repr(value)


def parse_metric(metric: Any, p: Any, VI: Any, metric_params: Any) -> tuple[str, MetricParameters]:
    """Return the metric's canonical name and all its checked parameters, `p` and `VI` included.

    A function has the name "pyfunc" and is the parameter "func".
    """
    name, parameters = _unpack_metric(metric, metric_params)
    if name != "pyfunc":
        name = one_of("metric", _ALIASES.get(name, name), METRIC_NAMES)
    if p is not None and name != "minkowski":
        raise ValueError(f"p={p} is the power of metric='minkowski', not of {name!r}.")
    if VI is not None and name != "mahalanobis":
        raise ValueError(f"VI is the matrix of metric='mahalanobis', not of {name!r}.")
    if name == "pyfunc":
        if not callable(parameters.get("func")):
            raise ValueError("metric='pyfunc' needs a function; pass it as metric= instead.")
        return name, parameters

    keywords = _drop_none_values(parameters)
    arguments = _drop_none_values({"p": p, "VI": VI})
    unknown_keys = sorted(keywords.keys() - set(_PARAMETER_NAMES[name]))
    if unknown_keys:
        allowed = " and ".join(map(repr, _PARAMETER_NAMES[name])) or "none"
        raise ValueError(
            f"metric_params holds {unknown_keys}, but metric={name!r} takes {allowed}."
        )
    repeated_keys = sorted(keywords.keys() & arguments.keys())
    if repeated_keys:
        raise ValueError(
            f"{repeated_keys[0]} is given both by itself and in metric_params; give it once."
        )
    return name, _convert_values(name, keywords | arguments)


def check_feature_count(parameters: Mapping[str, Any], p: int) -> None:
    """Raise `ValueError` unless any weights or variances have one value for each of `p` columns."""
    if "func" in parameters:  # a function's keywords mean whatever it makes of them
        return
    for key in _VECTOR_PARAMETERS:
        if key in parameters and len(parameters[key]) != p:
            raise ValueError(
                f"metric_params[{key!r}] has {len(parameters[key])} values but X has {p} columns; "
                "give one for each."
            )


def _drop_none_values(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _unpack_metric(metric: Any, metric_params: Any) -> tuple[str, MetricParameters]:
    """Return a name and keywords, from a name, a function or scikit-learn's `DistanceMetric`."""
    if not isinstance(metric_params, Mapping | None):
        raise ValueError(f"metric_params={metric_params!r} must be a dictionary, or None.")
    keywords = MetricParameters(metric_params or {})
    if callable(metric):
        return "pyfunc", MetricParameters(keywords, func=metric)
    # Testing for a string first avoids importing scikit-learn.
    if isinstance(metric, str) or not isinstance(metric, DistanceMetric):
        return str(metric).lower(), keywords
    name = type(metric).__name__.partition("Distance")[0].lower()
    return name, MetricParameters(_read_object_parameters(name, metric), **keywords)


def _read_object_parameters(name: str, metric: Any) -> dict[str, Any]:
    """Return the parameters of a `DistanceMetric`, which only its pickled state exposes."""
    power, vector, matrix, *rest = metric.__getstate__()
    match name:
        case "minkowski":
            return {"p": power, "w": vector if len(vector) else None}
        case "seuclidean":
            return {"V": vector}
        case "mahalanobis":
            return {"VI": matrix}
        case "pyfunc" if rest:
            function, keywords = rest
            return {"func": function, **keywords}
    return {}


def _convert_values(name: str, values: dict[str, Any]) -> MetricParameters:
    """Check the parameters' values, and convert each vector or matrix to a float64 array."""
    parameters = MetricParameters(values)
    if not parameters:
        return parameters
    ctx = Context.of(threads=1)
    power = parameters.get("p", 2)
    if not (isinstance(power, numbers.Real) and float(power) > 0):
        raise ValueError(f"p={power!r} must be a number above 0, or infinity.")
    if name == "mahalanobis" and "V" in parameters:
        covariance = as_rows(parameters.pop("V"), "V", ctx).astype(float)
        try:
            parameters.setdefault("VI", np.linalg.inv(covariance))
        except np.linalg.LinAlgError:
            raise ValueError("V must be a covariance matrix with an inverse; pass VI.") from None
    if "VI" in parameters:
        parameters["VI"] = as_rows(parameters["VI"], "VI", ctx).astype(float)
    for key in _VECTOR_PARAMETERS:
        if key in parameters:
            parameters[key] = _convert_vector(key, parameters[key], ctx)
    return parameters


def _convert_vector(key: str, vector: Any, ctx: Context) -> np.ndarray:
    """Return the weights "w" or the variances "V" as a checked float64 vector."""
    values = as_numbers(vector, f"metric_params[{key!r}]", ctx).astype(float)
    if values.ndim == 2 and len(values) == 1:  # such as a polars frame's `var()`
        values = values[0]
    if key == "V":
        rule = "above 0"
        is_in_range = values > 1e-308
    else:
        rule = "of at least 0, not all 0"
        is_in_range = values >= 0
    if values.ndim != 1 or not np.all(np.isfinite(values) & is_in_range) or not values.any():
        text = np.array2string(values, threshold=8)
        raise ValueError(
            f"metric_params[{key!r}]={text} must be finite numbers {rule}, one a column."
        )
    return values
