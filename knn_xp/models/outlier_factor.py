"""The local outlier factor: the mean density of a row's k neighbours, divided by its own.

A row's *k-distance* is the distance to its k-th neighbour. The reachability of a neighbour is the
larger of its distance and its own k-distance, and density is 1 / the mean reachability. In each
mean, rows that tie at the k-distance share the remaining weight, so row order does not matter.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, result_float, take_rows
from knn_xp.backend.sparse import Graph
from knn_xp.backend.tiles import fill_tiles
from knn_xp.kernels.contracts.search import ListOrder
from knn_xp.models.radius import sum_by_query
from knn_xp.search.index import Index, search_in_tiles
from knn_xp.search.radius import RadiusSearch
from knn_xp.search.reductions import Neighbors, RaggedNeighbors

type PairFunction = Callable[[Array, Array], Array]
"""From the distances and the indices of neighbours, a value for each."""

# scikit-learn's constant, which keeps the density finite among more than k duplicates.
_REACHABILITY_OFFSET = 1e-10
_AUTO_THRESHOLD = -1.5
_WEIGHTED_PAIR_BYTES = 24


class _TiedLists(NamedTuple):
    """All the rows within the k-distance of some queries."""

    neighbors: RaggedNeighbors
    weights: Array
    """One for each pair. A query's add up to 1."""


class Neighborhoods:
    """The `k` nearest rows of each query, or of each training row if `queries` is None."""

    def __init__(self, index: Index, queries: Any, k: int, ctx: Context) -> None:
        self._storage = index._storage
        self._k = k
        self._ctx = ctx
        self._excludes_self = queries is None
        X, self._queries, self._max_abs = index._convert_queries(queries, ctx)
        self._result_dtype = result_float(X, self._queries)
        max_k = self._storage.row_count - (1 if self._excludes_self else 0)
        # One more neighbour shows which lists end in a tie. A graph may not list one more.
        is_graph = isinstance(self._queries, Graph)
        distances, indices = ctx.run(
            partial(self._find_nearest_rows, k if is_graph else min(k + 1, max_k))
        )
        self.k_distances = ctx.xp.asarray(distances[:, k - 1], copy=True)
        self._distances = distances[:, :k]
        self._indices = indices[:, :k]
        # Rows that tie at distance 0 are duplicates, and so interchangeable.
        self._is_tied = (self.k_distances > 0) & (self.k_distances < math.inf)
        self._is_tied &= (distances[:, -1] == distances[:, k - 1]) & (k < max_k)
        self._cached_lists: list[_TiedLists] | None = None

    def compute_densities(self, training_k_distances: Array) -> Array:
        """Return each query's density `(m,)`."""

        def compute_reachability(distances: Array, indices: Array) -> Array:
            return self._ctx.xp.maximum(distances, take_rows(training_k_distances, indices))

        return 1 / (self._average_over_neighbors(compute_reachability) + _REACHABILITY_OFFSET)

    def compute_scores(self, densities: Array, training_densities: Array) -> Array:
        """Return the negated outlier factors `(m,)`, in the float type of the input."""
        neighbor_densities = self._average_over_neighbors(
            lambda _, indices: take_rows(training_densities, indices)
        )
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            # An undefined distance counts as infinite, and gives a density of 0.
            scores = self._ctx.xp.where(densities > 0, -neighbor_densities / densities, -math.inf)
            return self._ctx.xp.astype(scores, self._result_dtype, copy=False)

    def _find_nearest_rows(self, k: int, ctx: Context) -> Neighbors:
        """Return float64 distances whatever the input, since float32 would add false ties."""
        m = self._queries.shape[0]
        ctx.require_room(16 * m * k, f"{k} neighbours of {m:,} rows", "use a smaller n_neighbors")
        distances, indices = search_in_tiles(
            self._storage,
            self._queries[None, ...],
            k,
            ctx,
            excludes_self=self._excludes_self,
            dtype=ctx.xp.float64,
            max_abs=self._max_abs,
        )
        return distances[0, ...], indices[0, ...]

    def _average_over_neighbors(self, function: PairFunction) -> Array:
        """Return the mean `(m,)` of `function` over each query's neighbours."""
        ctx = self._ctx
        xp = ctx.xp

        def average_tile(_: slice, rows: slice) -> tuple[Array]:
            values = function(self._distances[rows, :], self._indices[rows, :])
            return (xp.mean(values, axis=1)[None, :],)

        m = self._distances.shape[0]
        means = fill_tiles(average_tile, 1, m, ctx.tile_bytes // (32 * self._k), ctx)[0][0, :]
        tied_means = [
            sum_by_query(weights * function(neighbors.values, neighbors.indices), neighbors, ctx)
            for neighbors, weights in self._iterate_tied_lists()
        ]
        if tied_means:
            means[self._is_tied] = xp.concat(tied_means)
        return means

    def _iterate_tied_lists(self) -> Iterator[_TiedLists]:
        """Yield chunks of the tied queries' lists. They are searched once, if memory allows."""
        if self._cached_lists is not None:
            yield from self._cached_lists
            return
        chunks = []
        available_bytes = self._ctx.memory // 4
        for chunk in self._search_tied_lists():
            available_bytes -= _WEIGHTED_PAIR_BYTES * chunk.neighbors.pair_count
            if available_bytes >= 0:
                chunks.append(chunk)
            yield chunk
        if available_bytes >= 0:
            self._cached_lists = chunks

    def _search_tied_lists(self) -> Iterator[_TiedLists]:
        ctx = self._ctx
        xp = ctx.xp
        tied_indices = xp.nonzero(self._is_tied)[0]
        if tied_indices.shape[0] == 0:
            return
        radii = xp.take(self.k_distances, tied_indices)
        search = RadiusSearch(
            self._storage,
            xp.take(self._queries, tied_indices, axis=0)[None, ...],
            radii,
            ctx.divided(2),
            excludes_self=False,
            dtype=xp.float64,
            max_abs=self._max_abs,
        )
        for query_slice, neighbors in search.iter_chunks(order=ListOrder.ANY):
            if self._excludes_self:
                self_indices = xp.take(tied_indices[query_slice], neighbors.get_query_indices(ctx))
                neighbors = neighbors.drop_pairs(neighbors.indices == self_indices, ctx)
            yield _TiedLists(neighbors, self._compute_pair_weights(neighbors, radii[query_slice]))

    def _compute_pair_weights(self, neighbors: RaggedNeighbors, radii: Array) -> Array:
        """Give 1 / k to each row inside its radius, and split the rest among those on it."""
        ctx = self._ctx
        xp = ctx.xp
        query_indices = neighbors.get_query_indices(ctx)
        is_inside = neighbors.values < xp.take(radii, query_indices)
        inside_counts = sum_by_query(float64(is_inside), neighbors, ctx)
        tied_counts = float64(neighbors.offsets[1:] - neighbors.offsets[:-1]) - inside_counts
        tied_weights = (1 - inside_counts / self._k) / tied_counts
        return xp.where(is_inside, 1 / self._k, xp.take(tied_weights, query_indices))


def compute_threshold(scores: Array, contamination: str | float) -> float:
    """Return the score below which a row is an outlier, for this fraction of outliers."""
    if isinstance(contamination, str):
        return _AUTO_THRESHOLD
    host_scores = to_host(scores)
    finite_scores = np.maximum(host_scores, np.finfo(host_scores.dtype).min)
    return float(np.percentile(finite_scores, 100 * contamination))
