"""From a pack's neighbour list to the mean, median or predicted class for every k."""

import math
from typing import Any, NamedTuple

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.knn.ties import TieOptions, convert_to_distance
from knn_xp.kernels.cpu.vectors.exponential import exp2
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, store, where
from knn_xp.kernels.cpu.weight_functions import (
    DISTANCE,
    GAUSSIAN,
    HALF_LOG2_E,
    UNIFORM,
    compute_compact_weight,
    compute_inverse_distance_weight,
)

_SQRT_HALF_LOG2_E = math.sqrt(HALF_LOG2_E)
# Weights below 2**this are negligible, and their squares would be subnormal and therefore slow.
_MIN_WEIGHT_EXPONENT = -400.0
# A cumulative weight within this fraction of one half counts as one half, as in portable code.
_MEDIAN_TOLERANCE = 1e-12


class EncodedRule(NamedTuple):
    """An `AggregationRule`, in types that Numba can take."""

    weight_function: int  # An index into `WEIGHT_FUNCTIONS`.
    bandwidth: float  # 0 if it adapts to k.
    is_median: bool
    class_count: int
    costs: Array  # Empty for 0-1 loss.
    cost_tolerance: float
    prefer_nearest_class: bool


@inline
def compute_uniform_means(
    values: Array, has_variances: bool, ks: Array, inverse_ks: Array, out: Array
) -> None:
    """Average each channel of `values`. If `has_variances`, channel 1 is a variance."""
    for channel in range(len(values)):
        channel_values = values[channel]
        means = out[channel]
        is_variance = has_variances and channel > 0
        rank = 0
        total = splat(0.0)
        for j in range(len(ks)):
            while rank < ks[j]:
                total += load(channel_values, rank * LANES)
                rank += 1
            store(means, j * LANES, total * (inverse_ks[j] ** 2 if is_variance else inverse_ks[j]))


@inline
def apply_rule(
    neighbors: Any, settings: Any, ties: TieOptions, rule: EncodedRule, scratch: Any, out: Any
) -> None:
    """Store the predictions in `out[0]` and, if there are variances, theirs in `out[1]`."""
    sums, values, has_variances, class_factors = neighbors
    ks, inverse_ks = settings
    distances = scratch[0, : len(sums)]
    weights = scratch[1]
    weighting = (rule.weight_function, rule.bandwidth)
    if rule.weight_function != UNIFORM:
        _fill_distances(sums, ties, distances)
    if rule.is_median:
        _compute_medians(distances, values[0], ks, weighting, weights, out[0])
    elif rule.weight_function == UNIFORM:
        compute_uniform_means(values, has_variances, ks, inverse_ks, out)
    else:
        _compute_weighted_means(distances, values, has_variances, ks, weighting, weights, out)
    if rule.class_count:
        _select_classes(out, values, ks, class_factors, rule, scratch)


@subroutine
def _fill_distances(sums: Array, ties: TieOptions, distances: Array) -> None:
    """Convert `sums` to `distances`. Those that tie with the nearest become equal to it."""
    nearest = convert_to_distance(load(sums, 0), ties.power)
    for offset in range(0, len(sums), LANES):
        distance = convert_to_distance(load(sums, offset), ties.power)
        store(distances, offset, where(distance <= nearest * ties.max_ratio, nearest, distance))


@inline
def _select_bandwidth(distances: Array, k: int, fixed_bandwidth: float) -> Any:
    """Return `fixed_bandwidth` or, if that is 0, the distance of neighbour k + 1 (or the last)."""
    if fixed_bandwidth:
        return splat(fixed_bandwidth)
    next_distance = load(distances, min(k * LANES, len(distances) - LANES))
    return where(next_distance > 0, next_distance, 1.0)


@subroutine
def _fill_weights(
    distances: Array, k: int, nearest: Any, bandwidth: Any, weight_function: int, weights: Array
) -> Any:
    """Fill the first `k` of `weights`, and return their total."""
    total = splat(0.0)
    if weight_function == GAUSSIAN:
        scale = _SQRT_HALF_LOG2_E / bandwidth
        for offset in range(0, k * LANES, LANES):
            distance = load(distances, offset)
            # Each factor is scaled first, because the squares could overflow.
            exponent = (nearest - distance) * scale * ((nearest + distance) * scale)
            weight = exp2(where(distance == nearest, 0, exponent), _MIN_WEIGHT_EXPONENT)
            store(weights, offset, weight)
            total += weight
        return total
    for offset in range(0, k * LANES, LANES):
        distance = load(distances, offset)
        if weight_function == DISTANCE:
            weight = compute_inverse_distance_weight(distance, nearest)
        else:
            weight = compute_compact_weight(weight_function, min(distance / bandwidth, 1.0))
            empty_window_weight = where(distance == nearest, splat(1.0), 0)
            weight = where(nearest < bandwidth, weight, empty_window_weight)
        store(weights, offset, weight)
        total += weight
    return total


@subroutine
def _compute_weighted_means(
    distances: Any,
    values: Any,
    has_variances: bool,
    ks: Any,
    weighting: Any,
    weights: Any,
    out: Any,
) -> None:
    """Store Σwy / Σw for each channel, or Σw²σ² / (Σw)² for a channel of variances."""
    weight_function, fixed_bandwidth = weighting
    nearest = load(distances, 0)
    if weight_function == DISTANCE or fixed_bandwidth:  # The same weights serve every k.
        max_k = ks[len(ks) - 1]
        _fill_weights(distances, max_k, nearest, splat(fixed_bandwidth), weight_function, weights)
        for channel in range(len(values)):
            channel_values = values[channel]
            means = out[channel]
            is_variance = has_variances and channel > 0
            rank = 0
            total = splat(0.0)
            weight_sum = splat(0.0)
            for j in range(len(ks)):
                while rank < ks[j]:
                    weight = load(weights, rank * LANES)
                    factor = weight * weight if is_variance else weight
                    total += factor * load(channel_values, rank * LANES)
                    weight_sum += weight
                    rank += 1
                divisor = weight_sum * weight_sum if is_variance else weight_sum
                store(means, j * LANES, total / divisor)
        return

    for j in range(len(ks)):
        bandwidth = _select_bandwidth(distances, ks[j], 0.0)
        scale = 1 / _fill_weights(distances, ks[j], nearest, bandwidth, weight_function, weights)
        for channel in range(len(values)):
            channel_values = values[channel]
            is_variance = has_variances and channel > 0
            total = splat(0.0)
            for offset in range(0, ks[j] * LANES, LANES):
                weight = load(weights, offset)
                total += (weight * weight if is_variance else weight) * load(channel_values, offset)
            store(out[channel], j * LANES, total * (scale * scale if is_variance else scale))


@subroutine
def _compute_medians(
    distances: Any, y: Any, ks: Any, weighting: Any, weights: Any, out: Any
) -> None:
    """Store the weighted median for each k. It sorts `y` in place, up to one k at a time."""
    weight_function, fixed_bandwidth = weighting
    is_weighted = weight_function != UNIFORM
    nearest = load(distances, 0)
    last_bandwidth = splat(0.0)
    if is_weighted:  # Read it now, because the sort may move the last row.
        last_bandwidth = _select_bandwidth(distances, len(distances), fixed_bandwidth)

    sorted_count = 1
    for j in range(len(ks)):
        k = ks[j]
        for end in range(sorted_count * LANES, k * LANES, LANES):
            _insert_sorted(y, distances, end, is_weighted)
        sorted_count = k

        lower = load(y, (k - 1) // 2 * LANES)
        upper = load(y, k // 2 * LANES)
        if is_weighted:
            bandwidth = last_bandwidth
            if k * LANES < len(distances):
                bandwidth = _select_bandwidth(distances, k, fixed_bandwidth)
            total = _fill_weights(distances, k, nearest, bandwidth, weight_function, weights)
            cumulative = splat(0.0)
            lower = load(y, 0)
            upper = lower
            for offset in range(LANES, k * LANES, LANES):
                cumulative += load(weights, offset - LANES)
                value = load(y, offset)
                lower = where(cumulative < total * (0.5 - _MEDIAN_TOLERANCE), value, lower)
                upper = where(cumulative < total * (0.5 + _MEDIAN_TOLERANCE), value, upper)
        store(out, j * LANES, lower * 0.5 + upper * 0.5)


@inline
def _insert_sorted(y: Any, distances: Any, end: int, moves_distances: bool) -> None:
    """Insert the vector of `y` at offset `end` among the sorted vectors before it."""
    value = load(y, end)
    distance = load(distances, end)
    for offset in range(0, end, LANES):
        other_value = load(y, offset)
        if moves_distances:
            is_smaller = value < other_value
            other_distance = load(distances, offset)
            store(distances, offset, where(is_smaller, distance, other_distance))
            distance = where(is_smaller, other_distance, distance)
        store(y, offset, min(value, other_value))
        value = max(value, other_value)
    store(y, end, value)
    store(distances, end, distance)


@subroutine
def _select_classes(
    votes: Any, indicators: Any, ks: Any, class_factors: Any, rule: EncodedRule, scratch: Any
) -> None:
    """Overwrite `votes[0]` with the class of least expected cost, for each k."""
    class_count = rule.class_count
    risks = scratch[0]
    nearest_ranks = scratch[1]
    if rule.prefer_nearest_class:
        for label in range(class_count):
            nearest_rank = splat(math.inf)
            for rank in range(ks[len(ks) - 1] - 1, -1, -1):
                has_label = load(indicators[label], rank * LANES) > 0
                nearest_rank = where(has_label, float(rank), nearest_rank)
            store(nearest_ranks, label * LANES, nearest_rank)

    for offset in range(0, len(ks) * LANES, LANES):
        total_vote = splat(0.0)
        min_risk = splat(math.inf)
        for label in range(class_count):
            vote = load(votes[label], offset) * class_factors[label]
            total_vote += vote
            risk = 0 - vote  # Under 0-1 loss, this is the expected cost up to a constant.
            if len(rule.costs):
                risk = splat(0.0)
                for true_label in range(class_count):
                    cost = class_factors[true_label] * rule.costs[true_label, label]
                    risk += load(votes[true_label], offset) * cost
            store(risks, label * LANES, risk)
            min_risk = min(min_risk, risk)

        max_accepted_risk = min_risk + rule.cost_tolerance * total_vote
        winner = splat(0.0)
        winner_rank = splat(math.inf)
        for label in range(class_count - 1, -1, -1):  # Backwards, so that the first class wins.
            wins = load(risks, label * LANES) <= max_accepted_risk
            if rule.prefer_nearest_class:
                has_votes = load(votes[label], offset) > 0
                label_rank = where(has_votes, load(nearest_ranks, label * LANES), math.inf)
                wins &= label_rank <= winner_rank
                winner_rank = where(wins, label_rank, winner_rank)
            winner = where(wins, float(label), winner)
        store(votes[0], offset, winner)
