"""The base of the neighbours estimators: a metric, an index, and scikit-learn's query methods.

Each public class has scikit-learn's class of the same name as its last base, so that other
libraries recognise it. That class provides the tags, but none of the search code.
"""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import sklearn
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.neighbors import BallTree
from sklearn.neighbors import NearestNeighbors as SklearnNearestNeighbors

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import itemsize
from knn_xp.backend.inputs import column_names
from knn_xp.backend.libraries import admitted
from knn_xp.backend.scalars import one_of, whole_number
from knn_xp.backend.sparse import Graph, is_sparse
from knn_xp.estimators.base import Estimator
from knn_xp.estimators.options import (
    MetricOptions,
    as_graph,
    create_search_options,
    extract_rows_and_metric,
    get_effective_metric,
    is_row_container,
)
from knn_xp.kernels.contracts.search import ListOrder
from knn_xp.search import Index
from knn_xp.search.feature_options import align_metric_options
from knn_xp.search.metric_arguments import BOOLEAN_METRICS, parse_metric
from knn_xp.search.radius import RadiusSearch
from knn_xp.search.reductions import RaggedNeighbors

_MAX_TREE_FEATURES = 15
_TREE_ALGORITHMS = ("ball_tree", "kd_tree")
_UNRESTRICTED_METRICS = (
    "euclidean",
    "manhattan",
    "chebyshev",
    "minkowski",
    "cosine",
    "mahalanobis",
    "precomputed",
)


@dataclass(repr=False, eq=False, kw_only=True)
class NeighborsEstimator(Estimator):
    algorithm: str = "auto"
    leaf_size: int = 30
    metric: Any = "minkowski"
    p: float | None = 2
    metric_params: dict[str, Any] | None = None

    _has_extended_options: ClassVar[bool] = False
    """Whether it accepts options that scikit-learn's class lacks, and the `_UNRESTRICTED_METRICS`
    with any `algorithm` and `p`, without a warning."""

    def __sklearn_is_fitted__(self) -> bool:
        return "_index" in vars(self)

    def __getattr__(self, name: str) -> Any:
        # scikit-learn's own estimators, when they are fitted on a fitted one, take over its tree.
        if name in ("_tree", "_fit_method") and self.__sklearn_is_fitted__():
            rows = self._fit_X
            reference = self._create_reference_estimator(self._align_metric_params(self))
            return getattr(reference.fit(rows if is_sparse(rows) else to_host(rows)), name)
        return object.__getattribute__(self, name)

    @property
    def _fit_X(self) -> Any:
        """The training rows, by the name that scikit-learn and other libraries read."""
        rows = self._index._storage.X[0, ...]
        origin = self._index._origin
        if is_sparse(rows):
            return rows.matrix()
        if origin is None:
            return rows
        columns = zip(to_host(rows).T, origin, strict=True)
        to_integers = np.frompyfunc(int, 1, 1)
        return np.stack(
            [to_integers(column) + start if start else column for column, start in columns], axis=1
        )

    @property
    def _ctx(self) -> Context:
        return self._index._storage.ctx

    def _validate_rows_and_metric(self, X: Any, y: Any = None) -> tuple[Any, MetricOptions]:
        """Return the training rows in `X` and the metric, and set the attributes for both."""
        if not self._has_extended_options:
            self._validate_params()
        one_of("algorithm", self.algorithm, ("auto", "brute", *_TREE_ALGORITHMS))
        whole_number("leaf_size", self.leaf_size, 1)
        X = admitted(X)
        metric_params = self._align_metric_params(X)
        X, metric, params = extract_rows_and_metric(
            X, *get_effective_metric(self.metric, self.p, metric_params)
        )
        X = self._validate_training_rows(X, y)
        options = create_search_options(metric, params)
        self._run_sklearn_checks(X, options, metric_params)
        self.effective_metric_ = metric
        self.effective_metric_params_ = params
        return as_graph(X) if is_sparse(X) and metric == "precomputed" else X, options

    def _align_metric_params(self, X: Any) -> Any:
        """Return `metric_params` in the column order of `X`, which may be a fitted estimator."""
        columns = column_names(X)
        if is_row_container(X) and hasattr(X, "feature_names_in_"):
            columns = tuple(X.feature_names_in_)
        return align_metric_options(self.metric, None, self.metric_params, columns)[1]

    def _run_sklearn_checks(self, X: Any, options: MetricOptions, metric_params: Any) -> None:
        """Fit scikit-learn's estimator to one row, for its warnings and errors about the metric."""
        has_default_power = options["p"] is None and "p" not in (self.metric_params or {})
        if has_default_power and self.algorithm == "auto" and not is_sparse(X):
            return
        name, parameters = parse_metric(**options)
        row = np.ones((1, 1 if name == "precomputed" else X.shape[1]))
        if is_sparse(X) and (
            self.algorithm in _TREE_ALGORITHMS or name not in _UNRESTRICTED_METRICS
        ):
            self._create_reference_estimator(metric_params).fit(sparse.csr_array(row))
        elif not (
            self._has_extended_options
            and name in _UNRESTRICTED_METRICS
            and parameters.keys() <= {"p", "VI"}
        ):
            self._create_reference_estimator(metric_params).fit(row)

    def _create_reference_estimator(self, metric_params: Any) -> SklearnNearestNeighbors:
        return SklearnNearestNeighbors(
            n_neighbors=self._get_optional_neighbor_count(),
            algorithm=self.algorithm,
            leaf_size=int(self.leaf_size),
            metric=self.metric,
            p=self.p,
            metric_params=metric_params,
        )

    def _get_optional_neighbor_count(self) -> int | None:
        k = getattr(self, "n_neighbors_", self.n_neighbors)
        return int(k) if isinstance(k, int | float | np.integer) else None

    def _create_index(self, X: Any, options: MetricOptions) -> Index:
        return Index(X, **options, **self._get_resource_options())

    def _set_index(self, index: Index) -> None:
        self._index = index
        self.n_samples_fit_ = index._storage.row_count

    def _validate_queries(self, X: Any) -> Any:
        is_fitted = self.__sklearn_is_fitted__()
        if is_fitted and self.effective_metric_ in BOOLEAN_METRICS:
            self._warn_about_boolean_conversion()
        # scikit-learn's check of feature names takes as long as a query, and an array has none.
        is_unnamed_array = type(X) is np.ndarray and "feature_names_in_" not in vars(self)
        if is_fitted and is_unnamed_array and X.size and X.shape[1:] == (self.n_features_in_,):
            return X
        X = super()._validate_queries(X)
        if not is_sparse(X):
            return X
        if not self._index._storage.has_features:
            return as_graph(X)
        if self.algorithm in _TREE_ALGORITHMS and not is_sparse(self._index._storage.X):
            raise ValueError(
                f"algorithm={self.algorithm!r} does not work with sparse matrices; leave it out."
            )
        return X

    def _warn_about_boolean_conversion(self) -> None:
        """scikit-learn warns that it converts numbers to Booleans, unless it builds a tree."""
        metric = self.effective_metric_
        supports_tree = (
            self.n_features_in_ <= _MAX_TREE_FEATURES and metric in BallTree.valid_metrics
        )
        is_brute = self.algorithm == "brute" or (self.algorithm == "auto" and not supports_tree)
        if is_brute and itemsize(self._index._storage.X) > 1:
            warnings.warn(
                f"Data was converted to boolean for metric {metric}; pass X != 0 to say so.",
                DataConversionWarning,
                stacklevel=4,
            )

    def _create_graph(self, distances: Array, indices: Array, offsets: Array, mode: str) -> Any:
        """Return a CSR matrix of the `distances`, or of ones, on their device."""
        ctx = Context.of(indices)
        shape = (offsets.shape[0] - 1, self.n_samples_fit_)
        with ctx.active():
            if mode != "distance":
                distances = ctx.xp.ones(indices.shape, dtype=ctx.xp.float64, device=ctx.device)
            parts = [ctx.xp.reshape(x, (-1,)) for x in (distances, indices, offsets)]
            if ctx.on_gpu:
                from cupyx.scipy.sparse import csr_matrix

                return csr_matrix(tuple(parts), shape=shape)
        uses_arrays = sklearn.get_config().get("sparse_interface") == "sparray"
        csr_class = sparse.csr_array if uses_arrays else sparse.csr_matrix
        return csr_class(tuple(map(to_host, parts)), shape)


class KNeighborsQueries(NeighborsEstimator):
    radius: Any = None

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Find the nearest training rows of each query, nearest first, ties by row index.

        Parameters
        ----------
        X : (m, p), optional
            The queries. By default they are the training rows, and no row is its own neighbour.
        n_neighbors : int, optional
            The number of neighbours; by default the estimator's.
        return_distance : bool, default True
            If False, return only the indices.

        Returns
        -------
        distances, indices : (m, n_neighbors)
        """
        X = self._validate_queries(X)
        k = (
            self._get_neighbor_count()
            if n_neighbors is None
            else whole_number("n_neighbors", n_neighbors, 1)
        )
        self._check_neighbor_count(X, k)
        distances, indices = self._index.query(X, k)
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Return the result of `kneighbors` as a CSR matrix `(m, n)`.

        Parameters
        ----------
        X : (m, p), optional
            The queries. By default they are the training rows, and no row is its own neighbour.
        n_neighbors : int, optional
            The number of neighbours; by default the estimator's.
        mode : "connectivity" or "distance", default "connectivity"
            Whether the stored entries are ones or distances.
        """
        _check_mode(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        ctx = Context.of(indices)
        m, k = indices.shape
        with ctx.active():
            return self._create_graph(distances, indices, k * ctx.arange(m + 1), mode)

    def _check_neighbor_count(self, X: Any, k: int) -> None:
        """A graph must list `k` neighbours of each query, and the row itself if `X` is None."""
        graph, k = (self._index._storage.X, k + 1) if X is None else (X, k)
        if not isinstance(graph, Graph):
            return
        min_length = graph.lengths().min()
        if min_length < k:
            raise ValueError(
                f"{k} neighbors per samples are required, but some samples have only {min_length} "
                "in the precomputed graph; ask for fewer, or build the graph with more."
            )

    def _get_neighbor_count(self) -> int:
        return whole_number("n_neighbors", self.n_neighbors, 1)


class RadiusQueries(NeighborsEstimator):
    n_neighbors: Any = None

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Find the training rows within a radius of each query.

        Parameters
        ----------
        X : (m, p), optional
            The queries. By default they are the training rows, and no row is its own neighbour.
        radius : float or (m,), optional
            The largest distance, inclusive; by default the estimator's.
        return_distance : bool, default True
            If False, return only the indices.
        sort_results : bool, default False
            Order each query's neighbours by distance instead of by row index. It requires
            `return_distance=True`.

        Returns
        -------
        distances, indices : (m,)
            Object arrays that hold one array for each query.
        """
        if sort_results and not return_distance:
            raise ValueError("With sort_results=True, return_distance must be True as well.")
        order = ListOrder.DISTANCE if sort_results else ListOrder.ROW

        def split_lists(chunk: RaggedNeighbors) -> list[np.ndarray]:
            offsets = to_host(chunk.offsets).tolist()
            arrays = (chunk.values, chunk.indices) if return_distance else (chunk.indices,)
            return [_split_array(array, offsets) for array in arrays]

        chunks = self._run_radius_search(
            X, radius, lambda search: search.map_chunks(split_lists, order)
        )
        results = [np.concat(parts) for parts in zip(*chunks, strict=True)]
        return (results[0], results[1]) if return_distance else results[0]

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Return the result of `radius_neighbors` as a CSR matrix `(m, n)`.

        Parameters
        ----------
        X : (m, p), optional
            The queries. By default they are the training rows, and no row is its own neighbour.
        radius : float or (m,), optional
            The largest distance, inclusive; by default the estimator's.
        mode : "connectivity" or "distance", default "connectivity"
            Whether the stored entries are ones or distances.
        sort_results : bool, default False
            Ignored: each row's entries are always stored nearest first.
        """
        _check_mode(mode)
        return self._create_graph(*self._run_radius_search(X, radius, RadiusSearch.find_all), mode)

    def _run_radius_search[T](self, X: Any, radius: Any, run: Callable[[RadiusSearch], T]) -> T:
        queries = self._validate_queries(X)
        radius = self.radius if radius is None else radius
        return self._ctx.run(
            lambda ctx: run(self._index.create_radius_search(queries, radius, ctx))
        )


def _check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):  # programs match scikit-learn's wording
        raise ValueError(
            'Unsupported mode, must be one of "connectivity", or "distance" '
            f'but got "{mode}" instead.'
        )


def _split_array(array: Array, offsets: list[int]) -> np.ndarray:
    """Return an object array of the views of `array` between successive `offsets`."""
    views = map(array.__getitem__, itertools.starmap(slice, itertools.pairwise(offsets)))
    return np.fromiter(views, object, len(offsets) - 1)
