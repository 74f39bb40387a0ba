"""The public search: `neighbors`, `within` and `Index`."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import as_batch, itemsize, members, result_float
from knn_xp.backend.column_types import convert_times_to_ticks
from knn_xp.backend.inputs import (
    Columns,
    as_numbers,
    batch_shape,
    column_names,
    measured_queries,
    training_rows,
)
from knn_xp.backend.libraries import admitted, library_of, returned
from knn_xp.backend.origins import Origin
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.scalars import whole_number
from knn_xp.backend.sparse import Graph, stored_like
from knn_xp.backend.tiles import fill_tiles
from knn_xp.search.feature_options import align_metric_options
from knn_xp.search.metrics import Metric
from knn_xp.search.radius import RadiusSearch
from knn_xp.search.reductions import (
    Nearest,
    Neighbors,
    RaggedNeighbors,
    Within,
    exclude_self,
    validate_k,
)
from knn_xp.search.storage import Storage, select_storage_class
from knn_xp.search.storage.graph import check_neighbor_count, convert_to_graph
from knn_xp.search.unchecked_scan import try_unchecked_scan

# A call whose queries and results hold at most this many values may skip the general checks.
_MAX_SMALL_QUERY_VALUES = 4096
_MAX_SMALL_QUERY_NORM = 1e18


class Index(Storable):
    """Training rows that are prepared once for many exact searches.

    An index can be pickled, and shared by threads.

    Parameters
    ----------
    X : (..., n, p)
        The training rows. A 1-D `X` is one feature, and leading axes are a batch.
    metric, p, VI, metric_params : optional
        The distance, as in `neighbors`. By default it is Euclidean.
    copy : bool, default True
        Whether to copy `X`. If False, do not modify `X` afterwards. A read-only memory map is
        never copied.
    memory_mb, threads, engine : optional
        Working memory, CPU threads and kernel use. See "Shared options" in the API overview.

    Examples
    --------
    >>> Index([0.0, 1.0, 3.0]).query([2.5], k=2)
    (array([[0.5, 1.5]]), array([[2, 1]]))
    """

    _pickle_kind = "Index"
    _storage: Storage
    _shape: tuple[int, ...]
    """The shape `(..., n, p)` of the rows, whose leading axes the storage flattens into one."""
    _columns: Columns
    _origin: Origin
    _library: str | None
    """The array library to return results in, if it is not that of the storage."""
    _reads_times_as_ticks = False
    """True if version 0.4 pickled it, which may have taken times for numbers."""

    def __init__(
        self,
        X: Any,
        *,
        metric: Any = "euclidean",
        p: float | None = None,
        VI: Any = None,
        metric_params: dict[str, Any] | None = None,
        copy: bool = True,
        memory_mb: float | None = None,
        threads: int | None = None,
        engine: str = "auto",
    ) -> None:
        self._library = library_of(X)
        X = admitted(X)
        ctx = Context.of(X, memory_mb=memory_mb, threads=threads, engine=engine)
        self._build_storage(X, _create_metric(X, metric, p, VI, metric_params), ctx, copy=copy)

    @classmethod
    def from_storage(cls, storage: Storage, columns: Columns, origin: Origin) -> Self:
        """Return an index that shares `storage`, which holds a single set of rows."""
        index = cls.__new__(cls)
        index._storage = storage
        index._shape = storage.X.shape[1:]
        index._columns = columns
        index._origin = origin
        index._library = None
        return index

    @classmethod
    def _borrow_rows(cls, X: Any, metric: Metric, library: str | None, ctx: Context) -> Self:
        """Return an index for a single call, which needs no copy of `X`."""
        index = cls.__new__(cls)
        index._library = library
        index._build_storage(X, metric, ctx, copy=False)
        return index

    def _build_storage(self, X: Any, metric: Metric, ctx: Context, *, copy: bool) -> None:
        """Check `X`, and set `_storage`, `_shape`, `_columns` and `_origin`."""
        if metric.name == "precomputed":
            X = convert_to_graph(X, "X", is_training=True)
        with ctx.active():
            rows, max_abs, self._origin = training_rows(
                X,
                ctx,
                movable=metric.is_translation_invariant,
                sparse=True,
                allow_nan=metric.allows_nan,
                allow_categories=metric.allows_categories,
                copy=copy,
            )
            self._shape = rows.shape
            rows = as_batch(rows, rows.shape[:-2])
            storage_class = select_storage_class(metric, rows)
            self._storage = ctx.run(partial(storage_class, rows, metric, max_abs=max_abs))
            self._columns = column_names(X) if self._storage.has_features else None

    def _get_state(self) -> State:
        ctx = self._storage.ctx
        metric = self._storage.metric
        name, p, VI, *parameters = metric.arguments
        metric_params = parameters[0] if parameters else None
        return {
            "X": ctx.xp.reshape(self._storage.X, self._shape),
            "metric": {"name": name, "p": p, "VI": VI, "metric_params": metric_params},
            "columns": self._columns,
            "origin": self._origin,
            "library": self._library,
            "limits": ctx.limits,
            "checks_radians": metric.checks_radians,
            "legacy_feature_checks": ctx.legacy_feature_checks,
            "reads_times_as_ticks": self._reads_times_as_ticks,
        }

    def _set_state(self, state: State) -> None:
        options = state["metric"]
        metric = Metric.from_arguments(
            options["name"], options["p"], options["VI"], options["metric_params"]
        )
        metric = replace(metric, checks_radians=state["checks_radians"])
        ctx = Context.of(state["X"], **state["limits"])
        ctx = replace(ctx, legacy_feature_checks=state["legacy_feature_checks"])
        self._build_storage(state["X"], metric, ctx, copy=False)
        self._columns = state["columns"]
        self._origin = self._origin or state["origin"]
        self._library = state["library"]
        self._reads_times_as_ticks = state["reads_times_as_ticks"]

    def __repr__(self) -> str:
        return f"Index(shape={self._shape}, metric={self._storage.metric.name!r})"

    def query(self, queries: Any = None, k: int = 1) -> tuple[Array, Array]:
        """Find the `k` nearest training rows of each query, as `neighbors` does.

        Parameters
        ----------
        queries : (..., m, p), optional
            By default the training rows, and no row is its own neighbour.
        k : int, default 1
            The number of neighbours.

        Returns
        -------
        distances, indices : (..., m, k)
        """
        return self._try_small_query(queries, k) or self._run_general_query(queries, k)

    def _run_general_query(self, queries: Any, k: int) -> Neighbors:
        storage = self._storage
        ctx = storage.ctx
        excludes_self = queries is None
        k = whole_number("k", k, 1)
        validate_k(k, self._shape[-2], excludes_self=excludes_self)
        with ctx.active():
            X, query_rows, max_abs = self._convert_queries(queries, ctx)
            leading_shape = batch_shape(X=X, queries=query_rows)
            dtype = result_float(X, query_rows)
            m = query_rows.shape[-2]
            output_shape = (*leading_shape, m, k)
            ctx.require_room(
                math.prod(output_shape) * (8 + itemsize(ctx.empty(0, dtype))),
                f"Distances and indices of shape {output_shape}",
                "ask for fewer neighbours, or for fewer queries at a time",
            )
            if storage.X.shape[0] not in (1, math.prod(leading_shape)):  # X is partly broadcast
                storage = type(storage)(as_batch(X, leading_shape), storage.metric, ctx)

            if m == 0:
                distances = ctx.empty(0, dtype)
                indices = ctx.empty(0, ctx.xp.int64)
            else:
                search = partial(
                    search_in_tiles,
                    storage,
                    as_batch(query_rows, leading_shape),
                    k,
                    excludes_self=excludes_self,
                    dtype=dtype,
                    max_abs=max_abs,
                )
                distances, indices = ctx.run(search)
            library = library_of(queries) or self._library
            return (
                returned(ctx.xp.reshape(distances, output_shape), library),
                returned(ctx.xp.reshape(indices, output_shape), library),
            )

    def _try_small_query(self, queries: Any, k: int) -> Neighbors | None:
        """Return the result for small, valid arguments, and None for any others."""
        if type(k) is not int or not 0 < k <= self._shape[-2]:
            return None
        small = self._convert_small_queries(queries, k)
        if small is None:
            return None
        queries, dtype, max_abs = small
        storage = self._storage
        ctx = storage.ctx
        distances, indices = storage.find_nearest(queries, Nearest(k), ctx, max_abs=max_abs)
        return _cast_distances(distances[0], dtype, ctx), indices[0]

    def _try_single_radius_query(self, queries: Any, radius: Any) -> RaggedNeighbors | None:
        """Return the float64 list of one valid query, which needs no budget for its length."""
        if not (isinstance(radius, float | int) and 0 <= radius < _MAX_SMALL_QUERY_NORM):
            return None
        small = self._convert_small_queries(queries, k=0)
        if small is None:
            return None
        queries, dtype, max_abs = small
        if queries.shape[1] != 1 or dtype is not np.float64:
            return None
        ctx = self._storage.ctx
        reduction = Within(np.array([float(radius)]))
        neighbors = self._storage.find_within(queries, reduction, ctx.divided(2), max_abs=max_abs)
        if neighbors.pair_count and neighbors.values.item(-1) > radius:
            return neighbors.drop_pairs(neighbors.values > radius, ctx)
        return neighbors

    def _convert_small_queries(self, queries: Any, k: int) -> tuple[np.ndarray, Any, float] | None:
        """Return the queries `(1, m, p)`, the type of their distances, and their `max_abs`.

        The result is None unless they are a small, valid NumPy matrix of floats. For such a call,
        the general checks and conversions take far longer than the search.
        """
        if not self._allows_small_queries:
            return None
        if type(queries) is list and len(queries) <= _MAX_SMALL_QUERY_VALUES:
            if self._columns or self._reads_times_as_ticks:
                return None
            queries = as_numbers(queries, "queries", self._storage.ctx)
        if type(queries) is not np.ndarray or queries.ndim != 2:
            return None

        m, p = queries.shape
        if p != self._shape[1] or not 0 < m * (k + p) <= _MAX_SMALL_QUERY_VALUES:
            return None
        dtype = self._result_dtypes.get(queries.dtype)
        if dtype is None:
            return None
        # The norm bounds every value. If one is NaN or infinite, the comparison is False.
        max_abs = math.sqrt(np.vdot(queries, queries)) + 1
        if not max_abs < _MAX_SMALL_QUERY_NORM:
            return None
        return queries[None], dtype, max_abs

    @cached_property
    def _allows_small_queries(self) -> bool:
        """Whether the rows are one NumPy matrix, for which no input or output is converted."""
        needs_conversion = self._origin is not None or self._library is not None
        is_matrix = len(self._shape) == 2 and type(self._storage.X) is np.ndarray
        return is_matrix and not needs_conversion

    @cached_property
    def _result_dtypes(self) -> dict[np.dtype, Any]:
        """The type of the distances, for each type of a small query."""
        return {
            np.dtype(dtype): result_float(self._storage.X, np.empty(0, dtype))
            for dtype in (np.float32, np.float64)
        }

    def within(self, queries: Any = None, radius: Any = 1.0) -> tuple[Array, Array, Array]:
        """Find the training rows within `radius` of each query, as `within` does.

        Parameters
        ----------
        queries : (m, p), optional
            By default the training rows, and no row is its own neighbour.
        radius : float or (m,), default 1.0
            The largest distance, inclusive.

        Returns
        -------
        distances, indices : (pairs,)
        offsets : (m + 1,)
        """
        lists = self._try_single_radius_query(queries, radius)
        if lists is not None:
            return lists.values, lists.indices, lists.offsets
        lists = self._storage.ctx.run(
            lambda ctx: self.create_radius_search(queries, radius, ctx).find_all()
        )
        library = library_of(queries) or self._library
        distances, indices, offsets = (returned(array, library) for array in lists)
        return distances, indices, offsets

    def create_radius_search(
        self, queries: Any, radius: Any, ctx: Context | None = None
    ) -> RadiusSearch:
        """Return the search that `within` runs, for callers that consume its result in chunks."""
        ctx = ctx or self._storage.ctx
        X, query_rows, max_abs = self._convert_queries(queries, ctx)
        leading_shape = batch_shape(X=X, queries=query_rows)
        if leading_shape:
            raise ValueError(
                f"X and queries form a batch of shape {leading_shape}, but a radius search takes "
                "one table of each; search the members one by one."
            )
        return RadiusSearch(
            self._storage,
            as_batch(query_rows, ()),
            radius,
            ctx,
            excludes_self=queries is None,
            dtype=result_float(X, query_rows),
            max_abs=max_abs,
        )

    def _convert_queries(self, queries: Any, ctx: Context) -> tuple[Array, Array, float | None]:
        """Return the rows in their original shape, the checked queries, and their `max_abs`.

        If `queries` is None, the rows are the queries, and their `max_abs` is unknown.
        """
        storage = self._storage
        X = ctx.xp.reshape(storage.X, self._shape)
        if queries is None:
            return X, X, None
        if self._reads_times_as_ticks:
            queries = convert_times_to_ticks(queries)
        if not storage.has_features:
            queries = convert_to_graph(queries, "queries")
        query_rows, max_abs = measured_queries(
            queries,
            storage.X,
            self._columns,
            ctx,
            origin=self._origin,
            sparse=True,
            allow_nan=storage.metric.allows_nan,
        )
        return X, query_rows, max_abs


def _create_metric(X: Any, metric: Any, p: float | None, VI: Any, metric_params: Any) -> Metric:
    """Return the checked metric, with its per-feature options in the order of `X`'s columns."""
    if type(metric) is str and p is None and VI is None and metric_params is None:
        return _create_plain_metric(metric)
    VI, metric_params = align_metric_options(metric, VI, metric_params, column_names(X))
    return Metric.from_arguments(metric, p, VI, metric_params)


@lru_cache(64)
def _create_plain_metric(name: str) -> Metric:
    """A metric without parameters is immutable, and checking its name would slow a small call."""
    return Metric.from_arguments(name)


def search_in_tiles(
    storage: Storage,
    queries: Array,
    k: int,
    ctx: Context,
    *,
    excludes_self: bool,
    dtype: Any,
    max_abs: float | None,
) -> Any:
    """Return distances in `dtype` and indices `(batch, m, k)`, within the memory budget.

    If `excludes_self`, the queries are the training rows, and each is omitted from its own list.
    """
    ctx = ctx.divided(2)
    reduction = Nearest(k + 1 if excludes_self else k)

    def search_tile(batch_slice: slice, query_slice: slice) -> Neighbors:
        query_tile = stored_like(members(queries, batch_slice)[:, query_slice, :], storage.X)
        distances, indices = storage.find_nearest(
            query_tile, reduction, ctx, batch_slice=batch_slice, max_abs=max_abs
        )
        if excludes_self:
            distances, indices = exclude_self(distances, indices, query_slice, ctx)
        if isinstance(query_tile, Graph):
            check_neighbor_count(distances, k)
        return _cast_distances(distances, dtype, ctx), indices

    batch = max(storage.X.shape[0], queries.shape[0])
    tile_size = ctx.memory // storage.estimate_query_bytes(k)
    return fill_tiles(search_tile, batch, queries.shape[1], tile_size, ctx)


def _cast_distances(distances: Array, dtype: Any, ctx: Context) -> Array:
    if dtype is ctx.xp.float64:
        return distances
    with np.errstate(over="ignore"):
        return ctx.xp.astype(distances, dtype, copy=False)


def neighbors(
    X: Any,
    queries: Any = None,
    k: int = 1,
    *,
    metric: Any = "euclidean",
    p: float | None = None,
    VI: Any = None,
    metric_params: dict[str, Any] | None = None,
    memory_mb: float | None = None,
    threads: int | None = None,
    engine: str = "auto",
) -> tuple[Array, Array]:
    """Find the exact `k` nearest rows of `X` to each query, nearest first, ties by row index.

    Parameters
    ----------
    X : (..., n, p)
        The training rows. A 1-D `X` is one feature, and leading axes are a batch.
    queries : (..., m, p), optional
        By default the rows of `X`, and no row is its own neighbour.
    k : int, default 1
        The number of neighbours.
    metric : str or function, default "euclidean"
        "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis", "haversine",
        "hamming", "jaccard", any other metric of `sklearn.neighbors`, or a function of two rows.
        With "precomputed", `X` `(n, n)` and `queries` `(m, n)` are distances, either dense or a
        sparse graph of each row's neighbours.
    p : float, optional
        The power of the "minkowski" metric; by default 2.
    VI : (p, p), optional
        The inverse covariance matrix of the "mahalanobis" metric; by default that of `X`.
    metric_params : dict, optional
        Further arguments of the metric, such as the column weights "w" or variances "V". A Series
        or data frame is matched to the columns of `X` by name.
    memory_mb, threads, engine : optional
        Working memory, CPU threads and kernel use. See "Shared options" in the API overview.

    Returns
    -------
    distances, indices : (..., m, k)
        The distances are float32 if the inputs are, and otherwise float64.

    Examples
    --------
    >>> neighbors([1.7e9 + 9, 1.7e9 + 4, 1.7e9 + 1], [1.7e9], k=2)
    (array([[1., 4.]]), array([[2, 1]]))
    """
    library = library_of(X, queries)
    X = admitted(X)
    queries = admitted(queries)
    checked_metric = _create_metric(X, metric, p, VI, metric_params)
    ctx = Context.of(X, queries, memory_mb=memory_mb, threads=threads, engine=engine)
    scanned = None if library else try_unchecked_scan(X, queries, k, checked_metric, ctx)
    if scanned is not None:
        return scanned
    index = Index._borrow_rows(X, checked_metric, library, ctx)
    return index.query(queries, k)


def within(
    X: Any,
    queries: Any = None,
    radius: Any = 1.0,
    *,
    metric: Any = "euclidean",
    p: float | None = None,
    VI: Any = None,
    metric_params: dict[str, Any] | None = None,
    memory_mb: float | None = None,
    threads: int | None = None,
    engine: str = "auto",
) -> tuple[Array, Array, Array]:
    """Find every row of `X` within `radius` of each query, nearest first, ties by row index.

    Parameters
    ----------
    X : (n, p)
        The training rows. A 1-D `X` is one feature.
    queries : (m, p), optional
        By default the rows of `X`, and no row is its own neighbour.
    radius : float or (m,), default 1.0
        The largest distance, inclusive, from 0 to infinity. It is rounded to float32 if the
        distances are float32.
    metric, p, VI, metric_params : optional
        The distance, as in `neighbors`. By default it is Euclidean.
    memory_mb, threads, engine : optional
        Working memory, CPU threads and kernel use. See "Shared options" in the API overview.

    Returns
    -------
    distances, indices : (pairs,)
        The neighbours of all queries, concatenated.
    offsets : (m + 1,)
        The neighbours of query i are `indices[offsets[i]:offsets[i + 1]]`.

    Examples
    --------
    >>> within([0, 1, 3], [1, 9, 2], radius=1)
    (array([0., 1., 1., 1.]), array([1, 0, 1, 2]), array([0, 2, 2, 4]))
    """
    library = library_of(X, queries)
    X = admitted(X)
    queries = admitted(queries)
    checked_metric = _create_metric(X, metric, p, VI, metric_params)
    ctx = Context.of(X, queries, memory_mb=memory_mb, threads=threads, engine=engine)
    index = Index._borrow_rows(X, checked_metric, library, ctx)
    return index.within(queries, radius)
