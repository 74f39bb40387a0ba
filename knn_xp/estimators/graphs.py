"""The sparse graph of each row's neighbours, from transformers and from functions."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn import neighbors

from knn_xp.estimators.options import is_row_container
from knn_xp.estimators.searching import KNeighborsQueries, NeighborsEstimator, RadiusQueries


@dataclass(repr=False, eq=False, kw_only=True)
class Transformer(NeighborsEstimator):
    """It inherits scikit-learn's `transform` and `fit_transform`, which call our graph methods."""

    mode: str = "distance"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store a copy of the training rows, and return the transformer.

        Parameters
        ----------
        X : (n, p)
            The training rows.
        y : optional
            Ignored; it is accepted for use in pipelines.
        """
        self._set_index(self._create_index(*self._validate_rows_and_metric(X)))
        self._n_features_out = self.n_samples_fit_
        return self


@dataclass(repr=False, eq=False, kw_only=True)
class KNeighborsTransformer(Transformer, KNeighborsQueries, neighbors.KNeighborsTransformer):
    """Transforms rows into a sparse graph of their nearest training rows.

    `transform(X)` and `fit_transform(X)` return a CSR matrix `(m, n)`, which estimators with
    `metric="precomputed"` accept.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of neighbours. With `mode="distance"` each row gets one more, because a training
        row counts as its own neighbour.
    mode : "distance" or "connectivity", default "distance"
        Whether the stored entries are distances, nearest first, or ones.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Examples
    --------
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [3]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """

    n_neighbors: int = 5

    _pickle_kind = "KNeighborsTransformer"


@dataclass(repr=False, eq=False, kw_only=True)
class RadiusNeighborsTransformer(Transformer, RadiusQueries, neighbors.RadiusNeighborsTransformer):
    """Transforms rows into a sparse graph of the training rows within a radius.

    `transform(X)` and `fit_transform(X)` return a CSR matrix `(m, n)`, which estimators with
    `metric="precomputed"` accept.

    Parameters
    ----------
    radius : float, default 1.0
        The largest distance, inclusive.
    mode : "distance" or "connectivity", default "distance"
        Whether the stored entries are distances, nearest first, or ones.
    metric, p, metric_params, algorithm, leaf_size, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Examples
    --------
    >>> RadiusNeighborsTransformer(radius=2).fit([[0], [1], [3]]).transform([[2.5]]).toarray()
    array([[0. , 1.5, 0.5]])
    """

    radius: float = 1.0

    _pickle_kind = "RadiusNeighborsTransformer"


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    memory_mb: float | None = None,
    engine: str = "auto",
) -> Any:
    """Return the graph of each row's nearest rows, as a CSR matrix `(n, n)`.

    Parameters
    ----------
    X : (n, p) or estimator
        The rows, or a neighbours estimator that was fitted to them with the same metric.
    n_neighbors : int
        The number of neighbours.
    mode : "connectivity" or "distance", default "connectivity"
        Whether the stored entries are ones or distances.
    include_self : bool or "auto", default False
        Whether a row counts as its own neighbour. "auto" means True if `mode="connectivity"`.
    metric, p, metric_params, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Examples
    --------
    >>> kneighbors_graph([[0], [1], [3]], 1).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 1., 0.]])
    """
    search = KNeighborsTransformer(
        n_neighbors=n_neighbors,
        mode=mode,
        metric=metric,
        p=p,
        metric_params=metric_params,
        n_jobs=n_jobs,
        memory_mb=memory_mb,
        engine=engine,
    )
    return search.kneighbors_graph(_fit_and_get_queries(search, X, include_self), n_neighbors, mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    memory_mb: float | None = None,
    engine: str = "auto",
) -> Any:
    """Return the graph of the rows within `radius` of each row, as a CSR matrix `(n, n)`.

    Parameters
    ----------
    X : (n, p) or estimator
        The rows, or a neighbours estimator that was fitted to them with the same metric.
    radius : float
        The largest distance, inclusive.
    mode : "connectivity" or "distance", default "connectivity"
        Whether the stored entries are ones or distances.
    include_self : bool or "auto", default False
        Whether a row counts as its own neighbour. "auto" means True if `mode="connectivity"`.
    metric, p, metric_params, n_jobs, memory_mb, engine : optional
        As in `NearestNeighbors`.

    Examples
    --------
    >>> radius_neighbors_graph([[0], [1], [3]], 2, mode="distance").toarray()
    array([[0., 1., 0.],
           [1., 0., 2.],
           [0., 2., 0.]])
    """
    search = RadiusNeighborsTransformer(
        radius=radius,
        mode=mode,
        metric=metric,
        p=p,
        metric_params=metric_params,
        n_jobs=n_jobs,
        memory_mb=memory_mb,
        engine=engine,
    )
    return search.radius_neighbors_graph(
        _fit_and_get_queries(search, X, include_self), radius, mode
    )


def _fit_and_get_queries(search: Transformer, X: Any, include_self: bool | str) -> Any:
    """Fit `search`, and return the queries that include or exclude each row itself."""
    if include_self not in (True, False, "auto"):
        raise ValueError(f"include_self={include_self!r} must be True, False or 'auto'.")
    search.fit(X)
    if not (search.mode == "connectivity" if include_self == "auto" else include_self):
        return None
    return search._fit_X if is_row_container(X) else X
