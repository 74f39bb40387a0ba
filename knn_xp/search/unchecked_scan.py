"""A few queries on many unchecked rows, where the check would take longer than the search.

The CPU scan reads every value, so its sums also show whether all are finite and in range. If they
are not, the general search runs, which raises an error or rescales the rows.
"""

from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.arrays import result_float
from knn_xp.search.algorithms import Dispatcher, SearchShape
from knn_xp.search.algorithms.registry import load_entry_point
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import Neighbors
from knn_xp.search.storage import extremes

_MIN_VALUES = 2**17
_MAX_QUERIES = 32
_MAX_QUERY_VALUE = 1e18


def try_unchecked_scan(
    X: Any, queries: Any, k: Any, metric: Metric, ctx: Context
) -> Neighbors | None:
    """Return the result of `neighbors`, or None if the general search must run."""
    if not _supports_arguments(X, queries, k, metric):
        return None
    n, p = X.shape
    is_float32 = X.dtype == queries.dtype == np.float32
    shape = SearchShape(1, n, p, len(queries), k, metric.power, is_float32=is_float32)
    algorithm = next(Dispatcher(X[None], metric.power).rank_algorithms(shape, ctx)).algorithm
    if algorithm.name != "cpu scan":
        return None
    scan = load_entry_point(algorithm)(X, metric.power, shape.leaf_size, ctx)
    neighbors = scan.query(queries, k, ctx.divided(2), checks_rows=True)
    if neighbors is None:
        return None

    sums, indices = neighbors
    if extremes.has_tiny_sums(sums, ctx):
        has_underflow = extremes.find_underflows(
            X[None], queries[None], sums[None], indices[None], ctx
        )
        if has_underflow.any():
            return None
    with np.errstate(over="ignore"):
        return metric.to_distances(sums).astype(result_float(X, queries), copy=False), indices


def _supports_arguments(X: Any, queries: Any, k: Any, metric: Metric) -> bool:
    if not (_is_float_matrix(X) and X.size >= _MIN_VALUES and _is_float_matrix(queries)):
        return False
    if metric.name not in ("euclidean", "manhattan") or not metric.is_minkowski:
        return False
    m, p = queries.shape
    has_valid_shapes = type(k) is int and 0 < k <= len(X) and p == X.shape[1]
    if not (has_valid_shapes and 0 < m <= _MAX_QUERIES):
        return False
    return bool(np.abs(queries).max() < _MAX_QUERY_VALUE)  # It is False for NaN.


def _is_float_matrix(x: Any) -> bool:
    return type(x) is np.ndarray and x.ndim == 2 and x.dtype in (np.float32, np.float64)
