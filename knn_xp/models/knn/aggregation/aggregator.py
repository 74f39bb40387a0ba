"""From sorted neighbours to an estimate for every k."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, namespace
from knn_xp.backend.arrays import float64, gather
from knn_xp.backend.weights import compute_inverse_distance_weights, compute_window_weights
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.knn import AggregationRule, CpuKNNKernel
from knn_xp.kernels.contracts.shared_ties import EntryLists
from knn_xp.models.knn.aggregation.cutoffs import (
    Cutoff,
    RankCutoff,
    SharedTieCutoff,
    is_tied_with_next,
)
from knn_xp.models.knn.aggregation.neighborhoods import Neighborhoods
from knn_xp.models.knn.aggregation.statistics import (
    MEDIAN_OFFSETS,
    STATISTICS,
    compute_running_medians,
    compute_shared_tie_medians,
)
from knn_xp.models.knn.aggregation.votes import LazyVotes, index_present_classes
from knn_xp.models.losses import Loss
from knn_xp.models.protocol import Estimate
from knn_xp.models.weighting import KERNELS, averaging_seconds, compute_custom_weights

# The CPU kernel recomputes the weights for each target, so it is slower with more targets.
_MAX_KERNEL_TARGETS = 8
# One call of the kernel costs as much as aggregating this many values in portable code.
_MIN_KERNEL_CELLS = 1024
# Portable code shares ties in passes over the entries: these many, and more for each median.
_PASSES_PER_MEAN = 10
_SECONDS_PER_PASS = 4e-9
# Products of values and weights below this magnitude cannot leave the range of float64.
_SAFE_MAGNITUDE = 1e20


@dataclass(frozen=True)
class Aggregator:
    """How neighbours are weighted and reduced to an estimate.

    In the private methods, `values` are `(batch, targets, m, neighbor_count)` and results are
    `(batch, targets, m, ks)`. Targets precede queries so that the long axes are the inner loops.
    """

    ks: tuple[int, ...]
    weights: str | Callable[[Array], Array]
    bandwidth: float | None
    statistic: str
    """A key of `STATISTICS`."""
    class_count: int | None
    prefer_nearest_class: bool
    """Whether a tied vote goes to the class that has the nearest neighbour."""
    tie_tolerance: float
    """Distances whose relative difference is at most this are tied."""
    measures_self_weight: bool = False
    """Whether to average, in place of y, the indicator that a neighbour is at distance 0."""
    held_out_gains: Array = None
    """`(1, classes)`: the factor on the weight of a held-out row's class, or None."""
    winners_only: bool = False
    """Whether an estimate's values are just the index of the class with the most votes."""

    @property
    def has_adaptive_bandwidth(self) -> bool:
        """Whether the bandwidth is the distance of neighbour k + 1."""
        return self.weights in KERNELS and self.bandwidth is None

    @property
    def required_row_count(self) -> int:
        """The number of rows that an estimate depends on, if none is tied."""
        return max(self.ks) + (1 if self.has_adaptive_bandwidth else 0)

    @property
    def pools_targets(self) -> bool:
        """Whether tied rows affect an estimate only through the mean of their y."""
        return self.statistic == "mean" and self.class_count is None

    def rebalance_classes(self, neighbors: Neighborhoods, held_out_classes: Array) -> Neighborhoods:
        """Reweight `neighbors` for a fit without one row of `held_out_classes` `(1, m, 1)`."""
        if self.held_out_gains is None:
            return neighbors
        xp = namespace(held_out_classes)
        is_same_class = neighbors.y[..., 0] == held_out_classes
        gains = xp.where(is_same_class, gather(self.held_out_gains, held_out_classes), 1.0)
        return replace(neighbors, weights=neighbors.weights * gains)

    def estimate_query_bytes(self, neighbor_count: int, target_count: int, ctx: Context) -> int:
        """Return the working memory that `aggregate` needs for one query."""
        if self.winners_only:
            present_count = min(target_count, neighbor_count)
            voting = self._with_class_count(present_count)
            voting_bytes = voting.estimate_query_bytes(neighbor_count, present_count, ctx)
            return 48 * neighbor_count + voting_bytes
        if self._should_bin_votes(ctx):
            return 16 * (3 * neighbor_count + len(self.ks) * target_count)
        return 16 * neighbor_count * target_count

    def create_estimate(
        self, compute: Callable[["Aggregator"], Estimate], loss: Loss, ctx: Context
    ) -> Estimate:
        """Return `compute(self)`, with lazy probabilities if most classes can get no vote."""
        if self._should_bin_votes(ctx) and len(self.ks) == 1:
            max_eager_classes = 8 * self.required_row_count
        else:
            max_eager_classes = self.required_row_count + 8
        if (self.class_count or 0) <= max_eager_classes or loss.costs is not None:
            return compute(self)
        winners = compute(replace(self, winners_only=True)).values
        return LazyVotes(winners, lambda: compute(self))

    def find_tied_queries(self, distances: Array, ctx: Context) -> Array:
        """Return a mask `(batch, m)` of the queries that depend on the order of ties, or None."""
        xp = ctx.xp
        every_rank_matters = self.prefer_nearest_class or callable(self.weights)
        first = 0 if every_rank_matters else min(self.ks) - 1
        last = min(max(self.ks), distances.shape[-1] - 1)
        is_tied = is_tied_with_next(distances[..., first : last + 1], self.tie_tolerance)
        if not bool(xp.any(is_tied)):  # much faster than a reduction for each query
            return None
        if not every_rank_matters:
            cutoff_indices = [k - 1 - first for k in self.ks if k <= last]
            is_tied = xp.take(is_tied, ctx.asarray(cutoff_indices, xp.int64), axis=-1)
        return xp.any(is_tied, axis=-1)

    def aggregate(self, neighbors: Neighborhoods, ctx: Context) -> Estimate:
        """Return the estimate at each query, for every k."""
        if self.winners_only:
            return self._find_winners(neighbors, ctx)
        if self._should_bin_votes(ctx) and neighbors.variances is None:
            return self._bin_votes(neighbors, self._create_cutoff(neighbors, ctx), ctx)

        values = self._arrange_values(neighbors, ctx)
        if neighbors.counts is None:
            result = self._reduce_by_kernel(neighbors, values, ctx)
        else:
            result = self._reduce_shared_ties_by_kernel(neighbors, values, ctx)
        variance = None
        if result is None:
            cutoff = self._create_cutoff(neighbors, ctx)
            result, variance = self._reduce_portably(neighbors, values, cutoff, ctx)
        preference = None
        if self.prefer_nearest_class:
            preference = self._rank_classes(neighbors, values, result, ctx)
        return Estimate(ctx.xp.permute_dims(result, (0, 2, 3, 1)), variance, preference)

    def _create_cutoff(self, neighbors: Neighborhoods, ctx: Context) -> Cutoff:
        if neighbors.counts is None:
            return RankCutoff(self.ks, ctx)
        return SharedTieCutoff(
            self.ks, neighbors.distances, neighbors.counts, self.tie_tolerance, ctx
        )

    def _arrange_values(self, neighbors: Neighborhoods, ctx: Context) -> Array:
        """Return the values to reduce: targets, or Boolean indicators."""
        if self.measures_self_weight:
            return neighbors.distances[:, None, ...] == 0
        values = ctx.xp.permute_dims(neighbors.y, (0, 3, 1, 2))
        if self.class_count is None:
            return values
        return values == ctx.arange(self.class_count)[:, None, None]

    # Means, medians and deviations

    def _reduce_by_kernel(self, neighbors: Neighborhoods, values: Array, ctx: Context) -> Array:
        """Return None unless a CPU has several k that each need their own weights or sort."""
        has_only_targets = neighbors.weights is None and neighbors.variances is None
        is_supported = isinstance(self.weights, str) and self.statistic in ("mean", "median")
        if not (has_only_targets and is_supported and len(self.ks) > 1):
            return None
        if kernels.get_family(ctx) != "cpu":
            return None

        rule = AggregationRule(
            weights=str(self.weights),
            bandwidth=self.bandwidth,
            statistic=self.statistic,
            tie_tolerance=self.tie_tolerance,
        )
        _, target_count, m, neighbor_count = values.shape
        cell_count = max(values.size, neighbors.distances.size)
        if rule.is_unweighted_mean or target_count > _MAX_KERNEL_TARGETS:
            return None
        if not _MIN_KERNEL_CELLS <= cell_count < 2**31:
            return None

        seconds_per_list = averaging_seconds(self.ks, rule.weights, self.has_adaptive_bandwidth)
        seconds_saved = cell_count // neighbor_count * seconds_per_list
        kernel = cast(
            CpuKNNKernel | None,
            kernels.find_kernel(registry.KNN_RULES, ctx, seconds_saved=seconds_saved),
        )
        if kernel is None or not kernel.supports_aggregation(self.ks, rule):
            return None
        values, distances = np.broadcast_arrays(values, neighbors.distances[:, None, ...])
        values = values.swapaxes(0, 1).reshape(target_count, -1, neighbor_count)
        result = kernel.aggregate_neighbors(distances[:, 0], values, self.ks, rule)
        return result.reshape(target_count, -1, m, len(self.ks)).swapaxes(0, 1)

    def _reduce_shared_ties_by_kernel(
        self, neighbors: Neighborhoods, values: Array, ctx: Context
    ) -> Array:
        """Return None unless a CPU has means or medians whose weights do not depend on k."""
        is_supported = self.statistic != "std" and neighbors.variances is None
        if not is_supported or self._has_weights_for_each_k or self.measures_self_weight:
            return None
        _, target_count, m, length = values.shape
        median_offsets = MEDIAN_OFFSETS.get(self.statistic, ())
        pass_count = _PASSES_PER_MEAN + len(median_offsets) * len(self.ks)
        cell_count = max(values.size, neighbors.counts.size * target_count)
        seconds_saved = cell_count * pass_count * _SECONDS_PER_PASS
        kernel = kernels.find_kernel(registry.SHARED_TIES, ctx, seconds_saved=seconds_saved)
        if kernel is None:
            return None

        weights = self._compute_weights(neighbors, length, self.bandwidth, ctx)
        *arrays, _ = np.broadcast_arrays(
            neighbors.distances, neighbors.counts, weights, values[:, 0]
        )
        values = np.broadcast_to(values.swapaxes(0, 1), (target_count, *arrays[0].shape))
        result, totals = kernel.aggregate_entries(
            EntryLists._make(array.reshape(-1, length) for array in arrays),
            values.reshape(target_count, -1, length),
            self.ks,
            tie_tolerance=self.tie_tolerance,
            median_offsets=median_offsets,
        )
        self._validate_totals(totals, neighbors, ctx)
        return result.reshape(target_count, -1, m, len(self.ks)).swapaxes(0, 1)

    def _reduce_portably(
        self, neighbors: Neighborhoods, values: Array, cutoff: Cutoff, ctx: Context
    ) -> tuple[Array, Array]:
        """Return the statistic for each k, and its variance due to noise or None."""
        if self._has_weights_for_each_k:
            return self._reduce_each_k(neighbors, float64(values), cutoff, ctx)
        if self.statistic == "mean":
            if self._has_equal_weights(neighbors):
                return self._compute_unweighted_means(neighbors, values, cutoff, ctx)
            return self._compute_weighted_means(neighbors, values, cutoff, ctx)
        if self.statistic == "median" and self._has_equal_weights(neighbors):
            return compute_running_medians(values, self.ks, ctx), None
        if self.statistic in MEDIAN_OFFSETS and isinstance(cutoff, SharedTieCutoff):
            weights, totals = self._compute_running_weights(neighbors, cutoff, ctx)
            offsets = MEDIAN_OFFSETS[self.statistic]
            return compute_shared_tie_medians(values, weights, totals, cutoff, offsets), None
        return self._reduce_each_k(neighbors, float64(values), cutoff, ctx)

    def _compute_unweighted_means(
        self, neighbors: Neighborhoods, values: Array, cutoff: Cutoff, ctx: Context
    ) -> tuple[Array, Array]:
        totals = ctx.asarray(self.ks, ctx.xp.float64)
        variance_sums = None
        if isinstance(neighbors.variances, float):
            variance_sums = neighbors.variances * totals + ctx.zeros((1, values.shape[2], 1))
        elif neighbors.variances is not None:
            variance_sums = cutoff.compute_sums(neighbors.variances)

        if self.class_count == values.shape[1] == 2:  # the first class has the remaining votes
            second_votes = cutoff.compute_sums(values[:, 1:, ...])
            means = ctx.xp.concat([totals - second_votes, second_votes], axis=1)
        else:
            means = cutoff.compute_sums(values)
        means /= totals
        return means, None if variance_sums is None else variance_sums / (totals * totals)

    def _compute_weighted_means(
        self, neighbors: Neighborhoods, values: Array, cutoff: Cutoff, ctx: Context
    ) -> tuple[Array, Array]:
        weights, totals = self._compute_running_weights(neighbors, cutoff, ctx)
        variance_sums = None
        if neighbors.variances is not None:
            variance_sums = cutoff.compute_sums(weights * weights * neighbors.variances, power=2)
        weighted_values = float64(values) * weights[:, None, ...]
        means = cutoff.compute_sums(weighted_values) / totals[:, None, ...]
        return means, None if variance_sums is None else variance_sums / (totals * totals)

    def _reduce_each_k(
        self, neighbors: Neighborhoods, values: Array, cutoff: Cutoff, ctx: Context
    ) -> tuple[Array, Array]:
        xp = ctx.xp
        compute_statistic = STATISTICS[self.statistic]
        has_several_means = len(self.ks) > 1 and self.statistic == "mean"
        if has_several_means and neighbors.counts is None:
            neighbors = replace(neighbors, distances=_as_rank_major(neighbors.distances))
            values = _as_rank_major(values)
        # Dividing the sums instead of the weights saves a pass, if no product can leave the range.
        may_divide_sums = (
            has_several_means
            and neighbors.variances is None
            and xp is np
            and float(np.abs(values).max()) < _SAFE_MAGNITUDE
        )

        results = []
        variances = []
        for weights, totals in self._iterate_weights(neighbors, cutoff, ctx):
            count = weights.shape[-1]
            if may_divide_sums and _has_safe_magnitude(totals):
                sums = compute_statistic(values[..., :count], weights[:, None, ...])
                results.append(sums / totals[:, None, :, 0])
                continue
            weights = weights / totals
            results.append(compute_statistic(values[..., :count], weights[:, None, ...]))
            noise = neighbors.variances
            if noise is not None:
                noise = noise if isinstance(noise, float) else noise[..., :count]
                variances.append(xp.sum(weights * weights * noise, axis=-1))
        return xp.stack(results, axis=-1), xp.stack(variances, axis=-1) if variances else None

    # Votes

    def _should_bin_votes(self, ctx: Context) -> bool:
        """Return whether a `bincount` for each k beats a pass for each class."""
        if ctx.xp is not np or self.prefer_nearest_class:
            return False
        return (self.class_count or 0) > 4 * len(self.ks)

    def _bin_votes(self, neighbors: Neighborhoods, cutoff: Cutoff, ctx: Context) -> Estimate:
        class_count = self.class_count or 0
        probabilities = []
        for weights, totals in self._iterate_weights(neighbors, cutoff, ctx):
            labels = neighbors.y[..., : weights.shape[-1], 0]
            labels, fractions = np.broadcast_arrays(labels, weights / totals)
            batch, m, _ = labels.shape
            bins = labels + class_count * np.arange(batch * m).reshape(batch, m, 1)
            votes = np.bincount(bins.ravel(), fractions.ravel(), batch * m * class_count)
            probabilities.append(votes.reshape(batch, m, 1, class_count))
        if len(probabilities) == 1:
            return Estimate(probabilities[0])
        return Estimate(np.concat(probabilities, axis=2))

    def _find_winners(self, neighbors: Neighborhoods, ctx: Context) -> Estimate:
        """Vote among only the classes that occur in each query's list."""
        xp = ctx.xp
        local_labels, classes = index_present_classes(
            neighbors.y[..., 0], self.class_count or 0, ctx
        )
        present_count = classes.shape[2]
        relabelled = replace(neighbors, y=local_labels[..., None])
        votes = self._with_class_count(present_count).aggregate(relabelled, ctx)
        winners = Loss("zero_one").decide(votes.values, ctx, votes.preference)
        classes = xp.broadcast_to(classes, (*winners.shape[:2], present_count))
        return Estimate(xp.take_along_axis(classes, winners, axis=-1)[..., None])

    def _with_class_count(self, class_count: int) -> Self:
        return replace(self, class_count=class_count, winners_only=False)

    def _rank_classes(
        self, neighbors: Neighborhoods, is_member: Array, probabilities: Array, ctx: Context
    ) -> Array:
        """Return the rank of each class's nearest member, `(batch, m, ks, classes)`."""
        xp = ctx.xp
        max_float = xp.finfo(xp.float64).max
        if neighbors.counts is None:
            ranks = ctx.arange(is_member.shape[-1], dtype=xp.float64)
        else:
            distances = neighbors.distances[:, None, ...]
            counts = neighbors.counts[:, None, ...]
            is_member = is_member & (counts > 0)
            nearest = xp.min(xp.where(is_member, distances, max_float), axis=-1, keepdims=True)
            is_nearer = distances < nearest * (1 - self.tie_tolerance)
            ranks = xp.sum(float64(is_nearer) * counts, axis=-1, keepdims=True)
        best_ranks = xp.min(xp.where(is_member, ranks, max_float), axis=-1, keepdims=True)
        return xp.permute_dims(xp.where(probabilities > 0, best_ranks, max_float), (0, 2, 3, 1))

    # Weights

    @property
    def _has_weights_for_each_k(self) -> bool:
        return self.has_adaptive_bandwidth or callable(self.weights)

    def _has_equal_weights(self, neighbors: Neighborhoods) -> bool:
        return self.weights == "uniform" and neighbors.weights is None

    def _compute_running_weights(
        self, neighbors: Neighborhoods, cutoff: Cutoff, ctx: Context
    ) -> tuple[Array, Array]:
        """Return weights that do not depend on k, and their totals `(batch, m, ks)`."""
        neighbor_count = neighbors.distances.shape[-1]
        weights = self._compute_weights(neighbors, neighbor_count, self.bandwidth, ctx)
        return weights, self._validate_totals(cutoff.compute_sums(weights), neighbors, ctx)

    def _iterate_weights(
        self, neighbors: Neighborhoods, cutoff: Cutoff, ctx: Context
    ) -> Iterator[tuple[Array, Array]]:
        """For each k, yield the weights of the neighbours within its cutoff, and their totals."""
        for k, count in zip(self.ks, cutoff.count_entries(), strict=True):
            bandwidth = self._find_bandwidth(neighbors, cutoff, k, ctx)
            if isinstance(cutoff, RankCutoff):
                weights = self._compute_weights(neighbors, count, bandwidth, ctx)
            elif callable(self.weights):  # it gets exactly k distances, even if more rows tie
                rank_weights = compute_custom_weights(
                    self.weights, cutoff.get_distances(range(1, k + 1)), ctx
                )
                weights = (
                    cutoff.distribute_weights(rank_weights, count) * neighbors.weights[..., :count]
                )
            else:
                weights = self._compute_weights(neighbors, count, bandwidth, ctx)
                weights = weights * cutoff.compute_fractions(k, count)
            totals = ctx.xp.sum(weights, axis=-1, keepdims=True)
            yield weights, self._validate_totals(totals, neighbors, ctx)

    def _find_bandwidth(
        self, neighbors: Neighborhoods, cutoff: Cutoff, k: int, ctx: Context
    ) -> Array | float | None:
        if not self.has_adaptive_bandwidth:
            return self.bandwidth
        if isinstance(cutoff, SharedTieCutoff):
            bandwidth = cutoff.get_distances([k + 1])
        else:
            next_index = min(k, neighbors.distances.shape[-1] - 1)
            bandwidth = neighbors.distances[..., next_index, None]
        return ctx.xp.where(bandwidth > 0, bandwidth, 1.0)

    def _compute_weights(
        self, neighbors: Neighborhoods, count: int, bandwidth: Array, ctx: Context
    ) -> Array:
        """Return the weights of the first `count` neighbours, up to a factor for each query."""
        xp = ctx.xp
        distances = neighbors.distances[..., :count]
        row_weights = None if neighbors.weights is None else neighbors.weights[..., :count]
        if self.weights == "uniform":
            return xp.ones_like(distances) if row_weights is None else row_weights
        nearest = distances[..., :1]
        if row_weights is not None and self.weights in ("distance", *KERNELS):
            # Weights are relative to the nearest row, so that must not be a row of weight zero.
            distances = xp.where(row_weights > 0, distances, distances[..., -1:])
            nearest = xp.min(distances, axis=-1, keepdims=True)
        if self.tie_tolerance and self.weights in KERNELS:
            # Rounding error must not give a row weight in an otherwise empty window.
            is_nearest = distances <= nearest * (1 + self.tie_tolerance)
            distances = xp.where(is_nearest, nearest, distances)

        if callable(self.weights):
            weights = compute_custom_weights(self.weights, distances, ctx)
        elif self.weights == "distance":
            weights = compute_inverse_distance_weights(distances, nearest)
        else:
            weights = compute_window_weights(self.weights, distances, nearest, bandwidth)
        return weights if row_weights is None else weights * row_weights

    def _validate_totals(self, totals: Array, neighbors: Neighborhoods, ctx: Context) -> Array:
        """Return total weights that are safe to divide by, or raise ValueError."""
        if self.measures_self_weight:  # a row with no prediction has no weight in it
            return ctx.xp.where(totals > 0, totals, 1.0)
        can_be_zero = callable(self.weights) or neighbors.weights is not None
        if can_be_zero and bool(ctx.xp.any(totals == 0)):
            raise ValueError(
                "Every neighbour of some query has weight zero, so its prediction is undefined; "
                "use a larger k, or drop the rows that have no weight."
            )
        return totals


def _has_safe_magnitude(totals: np.ndarray) -> bool:
    return bool(1 / _SAFE_MAGNITUDE < totals.min() <= totals.max() < _SAFE_MAGNITUDE)


def _as_rank_major(array: Array) -> Array:
    """Return `array` with its last axis outermost in memory, so the first k are contiguous."""
    xp = namespace(array)
    transposed = xp.moveaxis(array, -1, 0)
    contiguous = xp.reshape(xp.reshape(transposed, (-1,)), transposed.shape)
    return xp.moveaxis(contiguous, 0, -1)
