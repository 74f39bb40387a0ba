"""Means and votes over all rows within a radius of each query."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.sparse import by_row
from knn_xp.backend.tiles import tiles
from knn_xp.backend.weights import compute_inverse_distance_weights
from knn_xp.kernels.contracts.search import ListOrder
from knn_xp.models.losses import Loss
from knn_xp.models.weighting import compute_custom_weights
from knn_xp.search import Index
from knn_xp.search.reductions import RaggedNeighbors


@dataclass(frozen=True)
class WeightedNeighbors:
    """The (query, row) pairs of a tile of queries, with their weights."""

    pairs: RaggedNeighbors
    weights: Array
    """One for each pair, or None if all are 1."""
    totals: Array
    """The sum of each query's weights, or 1 where `is_empty`."""
    is_empty: Array
    """Whether a query has no row of positive weight."""


@dataclass(frozen=True)
class RadiusAggregator:
    """Predicts at `m` `queries` or, if they are None, at each training row from the others.

    Each method takes `y` as `(outputs, n)`. Its second result is a mask `(m,)` of the queries that
    have no neighbour of positive weight. Their means and probabilities are 0.
    """

    index: Index
    radius: Any
    weights: str | Callable[[Array], Array]
    queries: Any
    m: int
    ctx: Context

    def compute_means(self, y: Array) -> tuple[Array, Array]:
        """Return the means, `(m, outputs)`."""
        means = self._allocate_estimates(y.shape[0])
        is_empty = self.ctx.empty(self.m, self.ctx.xp.bool)
        for rows, neighbors in self._iterate_tiles(column_count=1):
            for output in range(y.shape[0]):
                means[rows, output] = self._average_targets(y[output, :], neighbors)
            is_empty[rows] = neighbors.is_empty
        return means, is_empty

    def compute_probabilities(self, y: Array, class_counts: list[int]) -> tuple[list[Array], Array]:
        """Return for each output every class's fraction of the vote, `(m, classes)`."""
        probabilities = [self._allocate_estimates(count) for count in class_counts]
        is_empty = self.ctx.empty(self.m, self.ctx.xp.bool)
        for rows, neighbors in self._iterate_tiles(max(class_counts)):
            for output, count in enumerate(class_counts):
                probabilities[output][rows, :] = self._count_votes(y[output, :], count, neighbors)
            is_empty[rows] = neighbors.is_empty
        return probabilities, is_empty

    def predict_classes(self, y: Array, class_counts: list[int]) -> tuple[list[Array], Array]:
        """Return for each output the winning class's index, `(m,)`. A tie goes to the first."""
        ctx = self.ctx
        loss = Loss("zero_one")
        winners = [ctx.empty(self.m, ctx.xp.int64) for _ in class_counts]
        is_empty = ctx.empty(self.m, ctx.xp.bool)
        for rows, neighbors in self._iterate_tiles(max(class_counts)):
            for output, count in enumerate(class_counts):
                labels = y[output, :]
                winners[output][rows] = loss.decide(
                    self._count_votes(labels, count, neighbors), ctx
                )
            is_empty[rows] = neighbors.is_empty
        return winners, is_empty

    def _allocate_estimates(self, column_count: int) -> Array:
        shape = (self.m, column_count)
        description = f"Estimates of shape {shape}"
        self.ctx.require_room(8 * self.m * column_count, description, "ask for fewer at a time")
        return self.ctx.empty(shape)

    def _average_targets(self, targets: Array, neighbors: WeightedNeighbors) -> Array:
        values = take_rows(targets, neighbors.pairs.indices)
        if neighbors.weights is not None:
            values = values * neighbors.weights
        return sum_by_query(values, neighbors.pairs, self.ctx) / neighbors.totals

    def _count_votes(self, labels: Array, class_count: int, neighbors: WeightedNeighbors) -> Array:
        """Return each class's fraction of the weight, `(queries, classes)`."""
        m = neighbors.totals.shape[0]
        bins = take_rows(labels, neighbors.pairs.indices)
        bins += neighbors.pairs.get_query_indices(self.ctx) * class_count
        votes = _sum_by_bin(neighbors.weights, bins, m * class_count, self.ctx)
        return self.ctx.xp.reshape(votes, (m, class_count)) / neighbors.totals[:, None]

    def _iterate_tiles(self, column_count: int) -> Iterator[tuple[slice, WeightedNeighbors]]:
        """Yield the search's chunks, split so that `column_count` values a query fit in a tile."""
        tile_size = self.ctx.divided(4).tile_bytes // (32 * column_count)
        search = self.index.create_radius_search(self.queries, self.radius, self.ctx)
        # Uniform weights need no sort, which would change a mean only by rounding.
        order = ListOrder.ANY if self.weights == "uniform" else ListOrder.DISTANCE
        for rows, chunk in search.iter_chunks(order=order):
            for tile in tiles(rows.stop - rows.start, tile_size):
                offsets = chunk.offsets[tile.start : tile.stop + 1]
                start = int(offsets[0])
                stop = int(offsets[-1])
                pairs = RaggedNeighbors(
                    chunk.values[start:stop], chunk.indices[start:stop], offsets - start
                )
                tile_rows = slice(rows.start + tile.start, rows.start + tile.stop)
                yield tile_rows, self._weight_pairs(pairs)

    def _weight_pairs(self, pairs: RaggedNeighbors) -> WeightedNeighbors:
        ctx = self.ctx
        xp = ctx.xp
        counts = pairs.offsets[1:] - pairs.offsets[:-1]
        weights = None
        if callable(self.weights):
            weights = _compute_ragged_weights(self.weights, pairs, counts, ctx)
        elif self.weights == "distance":
            nearest = xp.take(pairs.values, xp.take(pairs.offsets, pairs.get_query_indices(ctx)))
            weights = compute_inverse_distance_weights(pairs.values, nearest)
        totals = counts if weights is None else sum_by_query(weights, pairs, ctx)
        is_empty = totals == 0
        return WeightedNeighbors(pairs, weights, xp.where(is_empty, 1.0, float64(totals)), is_empty)


def _compute_ragged_weights(
    function: Callable[[Array], Array], pairs: RaggedNeighbors, counts: Array, ctx: Context
) -> Array:
    """A custom `function` takes a matrix, so queries with equal `counts` are passed together."""
    xp = ctx.xp
    host_counts = to_host(counts)
    order = np.argsort(host_counts, kind="stable")
    sorted_counts = host_counts[order]
    pair_starts = take_rows(pairs.offsets, ctx.asarray(order))
    groups = np.unique(sorted_counts, return_index=True, return_counts=True)
    parts = [ctx.zeros(0)]
    for pair_count, first, query_count in zip(*(array.tolist() for array in groups), strict=True):
        if pair_count == 0:
            continue
        positions = pair_starts[first : first + query_count, None] + ctx.arange(pair_count)
        weights = compute_custom_weights(function, take_rows(pairs.values, positions), ctx)
        max_weights = xp.max(weights, axis=1, keepdims=True)  # scaling keeps the sums finite
        parts.append(xp.reshape(weights / xp.where(max_weights > 0, max_weights, 1.0), (-1,)))

    # Restore the order of the pairs.
    part_starts = np.empty_like(host_counts)
    part_starts[order] = np.cumsum(sorted_counts) - sorted_counts
    shifts = xp.take(ctx.asarray(part_starts) - pairs.offsets[:-1], pairs.get_query_indices(ctx))
    return xp.take(xp.concat(parts), shifts + ctx.arange(pairs.pair_count))


def sum_by_query(values: Array, pairs: RaggedNeighbors, ctx: Context) -> Array:
    if ctx.xp is np:
        return by_row(np.add, values, pairs.offsets)
    return _sum_by_bin(values, pairs.get_query_indices(ctx), pairs.offsets.shape[0] - 1, ctx)


def _sum_by_bin(values: Array, bins: Array, bin_count: int, ctx: Context) -> Array:
    """Return the float64 sum of `values` in each bin, or each bin's size if `values` is None."""
    xp = ctx.xp
    if xp is np:
        return float64(np.bincount(bins, values, bin_count))
    order = xp.argsort(bins, stable=True)
    bins = xp.take(bins, order)
    edges = xp.searchsorted(bins, ctx.arange(bin_count + 1))
    bin_sizes = edges[1:] - edges[:-1]
    if values is None:
        return float64(bin_sizes)

    # A segmented scan. Each pass doubles the span that an element sums, until the first element of
    # each bin holds the bin's sum.
    sums = xp.concat([xp.take(values, order), ctx.zeros(1)])
    max_size = int(xp.max(bin_sizes))
    stride = 1
    while stride < max_size:
        sums[: -stride - 1] += xp.where(bins[:-stride] == bins[stride:], sums[stride:-1], 0.0)
        stride *= 2
    return xp.where(bin_sizes > 0, xp.take(sums, edges[:-1]), 0.0)
