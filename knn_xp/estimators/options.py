"""scikit-learn's ways to give a metric and rows, as the arguments of `neighbors`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import DistanceMetric
from sklearn.neighbors import BallTree, KDTree, sort_graph_by_row_values
from sklearn.utils.validation import check_is_fitted, check_non_negative

from knn_xp.backend import Context
from knn_xp.backend.inputs import as_numbers
from knn_xp.backend.sparse import Graph, with_values
from knn_xp.search.metric_arguments import parse_metric
from knn_xp.search.storage.graph import is_in_order

type MetricOptions = dict[str, Any]
"""The `metric`, `p`, `VI` and `metric_params` of `neighbors`."""

_MINKOWSKI_NAMES = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


def get_effective_metric(metric: Any, p: Any, metric_params: Any) -> tuple[Any, dict[str, Any]]:
    """Return `effective_metric_` and `effective_metric_params_`."""
    if not isinstance(metric_params, Mapping | None):
        raise ValueError(f"metric_params={metric_params!r} must be a dict or None.")
    params = dict(metric_params or {})
    if metric not in ("minkowski", "p"):
        return metric, params
    power = params.pop("p", None)
    weights = params.pop("w", None)
    power = next(x for x in (power, p, 2) if x is not None)
    if weights is None and isinstance(power, numbers.Real) and float(power) in _MINKOWSKI_NAMES:
        return _MINKOWSKI_NAMES[float(power)], params
    return "minkowski", params | {"p": power, "w": weights}


def create_search_options(metric: Any, params: dict[str, Any]) -> MetricOptions:
    """Convert the result of `get_effective_metric`. A function's parameters are unchanged."""
    if not isinstance(metric, str):
        return {"metric": metric, "p": None, "VI": None, "metric_params": params or None}
    params = {key: x for key, x in params.items() if x is not None}
    power = params.pop("p", None)
    precision = params.pop("VI", None)
    power = power if metric == "minkowski" else None
    return {"metric": metric, "p": power, "VI": precision, "metric_params": params or None}


def extract_rows_and_metric(
    X: Any, metric: Any, params: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """Return the rows and the metric to search by. `X` may be a tree or a fitted estimator."""
    if isinstance(X, KDTree | BallTree):  # a tree's metric takes precedence, as in scikit-learn
        tree_metric = next(part for part in X.__getstate__() if isinstance(part, DistanceMetric))
        return np.asarray(X.data), tree_metric, {}
    if not (isinstance(X, BaseEstimator) and hasattr(X, "metric_params")):
        return X, metric, params
    check_is_fitted(X)
    fitted_metric = parse_metric(
        **create_search_options(X.effective_metric_, X.effective_metric_params_)
    )
    requested_metric = parse_metric(**create_search_options(metric, params))
    if getattr(X, "scale", False) or fitted_metric != requested_metric:
        raise ValueError(
            f"X is a fitted {X!r}, which measures distance in another way than metric={metric!r}; "
            "give both the same metric, p and metric_params, and no scale."
        )
    return X._fit_X, metric, params


def is_row_container(X: Any) -> bool:
    """Whether `X` is a tree or an estimator, and not the rows themselves."""
    return isinstance(X, KDTree | BallTree | BaseEstimator)


def as_graph(matrix: Any) -> Graph:
    """Convert a sparse matrix of precomputed distances, with scikit-learn's errors and warnings."""
    matrix = matrix.tocsr() if matrix.format in ("coo", "csc", "lil") else matrix
    is_csr = matrix.format == "csr"
    if is_csr:
        check_non_negative(matrix, "precomputed distance matrix")
    if not (is_csr and is_in_order(matrix)):
        matrix = sort_graph_by_row_values(matrix, copy=True, warn_when_not_sorted=is_csr)
    return Graph.of(with_values(matrix, as_numbers(matrix.data, "X", Context.of())))
