"""The forms in which training rows are held. The caller has already checked the user's input."""

from typing import Any

from knn_xp.backend.sparse import Graph, SparseArray
from knn_xp.search.metrics import Metric
from knn_xp.search.storage.base import Storage
from knn_xp.search.storage.cosine import CosineStorage
from knn_xp.search.storage.dense import DenseStorage
from knn_xp.search.storage.external import ExternalMetricStorage
from knn_xp.search.storage.hamming_jaccard import HammingJaccardStorage
from knn_xp.search.storage.haversine import HaversineStorage
from knn_xp.search.storage.nan_euclidean import NanEuclideanStorage
from knn_xp.search.storage.precomputed import PrecomputedStorage
from knn_xp.search.storage.sparse import SparseStorage
from knn_xp.search.storage.weighted import WeightedStorage

__all__ = ["DenseStorage", "Storage", "select_storage_class"]

_STORAGE_BY_METRIC: dict[str, type[Storage]] = {
    "precomputed": PrecomputedStorage,
    "cosine": CosineStorage,
    "haversine": HaversineStorage,
    "nan_euclidean": NanEuclideanStorage,
}


def select_storage_class(metric: Metric, X: Any = None) -> type[Storage]:
    """Return the storage for `metric` and the rows `X`, which are taken to be dense if omitted."""
    if isinstance(X, SparseArray) and not isinstance(X, Graph):
        return ExternalMetricStorage if metric.name == "pyfunc" else SparseStorage
    if metric.name in _STORAGE_BY_METRIC:
        return _STORAGE_BY_METRIC[metric.name]
    if metric.name in ("hamming", "jaccard") and not metric.parameters:
        return HammingJaccardStorage
    if metric.is_minkowski:
        return DenseStorage
    if metric.is_weighted:
        return WeightedStorage
    return ExternalMetricStorage
