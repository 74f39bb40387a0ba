"""The CPU implementation of `SharedTieKernel`. A list takes about one pass for all k together."""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.shared_ties import EntryLists
from knn_xp.kernels.cpu.jit import as_readonly_float64, inline, nonallocating_kernel


class Cutoffs(NamedTuple):
    """For each k in increasing order, the entries of one list that tie with its k-th row."""

    starts: Array
    stops: Array
    fractions: Array  # The part of each tied entry's weight that k includes.
    totals: Array  # The weight that k includes.


class Workspace(NamedTuple):
    """Arrays with one element for each entry of a list, and one more."""

    cumulative_sums: Array
    value_ranks: Array
    nearer_weights: Array  # By value rank: the weight of each entry before the tie, or 0.
    tied_weights: Array  # Likewise for the entries in the tie.


def aggregate_entries(
    lists: EntryLists,
    values: np.ndarray,
    ks: tuple[int, ...],
    *,
    tie_tolerance: float,
    median_offsets: tuple[float, ...],
) -> tuple[np.ndarray, np.ndarray]:
    target_count, m, length = values.shape
    values = as_readonly_float64(values)
    value_order = np.argsort(values) if median_offsets else np.empty((0, 0, 0), np.intp)
    columns = np.argsort(ks)
    k_count = len(ks)
    cutoffs = Cutoffs(
        starts=np.empty(k_count, np.intp),
        stops=np.empty(k_count, np.intp),
        fractions=np.empty(k_count),
        totals=np.empty(k_count),
    )
    workspace = Workspace(
        cumulative_sums=np.zeros(length + 1),
        value_ranks=np.empty(length + 1, np.intp),
        nearer_weights=np.empty(length + 1),
        tied_weights=np.empty(length + 1),
    )
    estimates = np.empty((target_count, m, k_count))
    min_totals = np.empty(m)
    _aggregate_lists(
        EntryLists._make(map(as_readonly_float64, lists)),
        (values, value_order),
        (np.array(ks, float)[columns], columns),
        (1.0 + tie_tolerance, 0.5 + np.array(median_offsets, float)),
        (cutoffs, workspace),
        (estimates, min_totals),
    )
    return estimates, min_totals


@nonallocating_kernel
def _aggregate_lists(
    lists: EntryLists, targets: Array, settings: Array, rule: Array, scratch: Array, outputs: Array
) -> None:
    values, value_order = targets
    ks, columns = settings
    max_ratio, quantiles = rule
    cutoffs, workspace = scratch
    estimates, min_totals = outputs
    for query in range(len(min_totals)):
        weights = lists.weights[query]
        _find_cutoffs(lists.distances[query], lists.counts[query], weights, ks, max_ratio, cutoffs)
        min_totals[query] = cutoffs.totals[0]
        for target in range(len(values)):
            entries = (values[target, query], weights)
            out = estimates[target, query]
            if len(quantiles):
                order = value_order[target, query]
                _compute_medians(entries, order, cutoffs, quantiles, workspace, columns, out)
            else:
                _compute_means(entries, cutoffs, workspace.cumulative_sums, columns, out)


@inline
def _find_cutoffs(
    distances: Array, counts: Array, weights: Array, ks: Array, max_ratio: float, cutoffs: Cutoffs
) -> None:
    """A k beyond the rows of the list includes all of them."""
    length = len(distances)
    start = stop = 0
    nearer_count = tied_count = 0.0
    nearer_weight = cumulative_weight = 0.0
    for j in range(len(ks)):
        while stop < length and nearer_count + tied_count < ks[j]:
            start = stop
            nearer_count += tied_count
            nearer_weight = cumulative_weight
            tied_count = 0.0
            while stop == start or (
                stop < length and distances[stop] <= distances[stop - 1] * max_ratio
            ):
                tied_count += counts[stop]
                cumulative_weight += weights[stop]
                stop += 1
        fraction = min(1.0, (ks[j] - nearer_count) / tied_count)
        cutoffs.starts[j] = start
        cutoffs.stops[j] = stop
        cutoffs.fractions[j] = fraction
        cutoffs.totals[j] = nearer_weight + fraction * (cumulative_weight - nearer_weight)


@inline
def _compute_means(
    entries: Array, cutoffs: Cutoffs, cumulative_sums: Array, columns: Array, out: Array
) -> None:
    values, weights = entries
    running_sum = 0.0
    for entry in range(cutoffs.stops[len(columns) - 1]):
        running_sum += values[entry] * weights[entry]
        cumulative_sums[entry + 1] = running_sum
    for j in range(len(columns)):
        nearer_sum = cumulative_sums[cutoffs.starts[j]]
        tied_sum = cumulative_sums[cutoffs.stops[j]] - nearer_sum
        out[columns[j]] = (nearer_sum + cutoffs.fractions[j] * tied_sum) / cutoffs.totals[j]


@inline
def _compute_medians(
    entries: Array,
    order: Array,
    cutoffs: Cutoffs,
    quantiles: Array,
    workspace: Workspace,
    columns: Array,
    out: Array,
) -> None:
    """Move a cursor through the values in `order`, from each k's median to that of the next."""
    values, weights = entries
    nearer_weights = workspace.nearer_weights
    tied_weights = workspace.tied_weights
    for rank in range(len(order)):
        workspace.value_ranks[order[rank]] = rank
        nearer_weights[rank] = 0.0
        tied_weights[rank] = 0.0

    cursor = 0
    nearer_below = tied_below = 0.0  # The sums of those two arrays before the cursor.
    nearer_stop = tied_stop = 0
    for j in range(len(columns)):
        if cutoffs.stops[j] > tied_stop:
            tied_stop = cutoffs.stops[j]
            tied_below = 0.0
            for entry in range(nearer_stop, tied_stop):
                rank = workspace.value_ranks[entry]
                is_nearer = entry < cutoffs.starts[j]
                nearer_weights[rank] = weights[entry] * is_nearer
                tied_weights[rank] = weights[entry] - nearer_weights[rank]
                nearer_below += nearer_weights[rank] * (rank < cursor)
                tied_below += tied_weights[rank] * (rank < cursor)
            nearer_stop = cutoffs.starts[j]

        fraction = cutoffs.fractions[j]
        median = 0.0
        for quantile in quantiles:
            threshold = cutoffs.totals[j] * quantile
            while cursor < len(order) and nearer_below + fraction * tied_below < threshold:
                nearer_below += nearer_weights[cursor]
                tied_below += tied_weights[cursor]
                cursor += 1
            # Now retreat to the first value at which the threshold is reached.
            while cursor > 1:
                previous_nearer = nearer_below - nearer_weights[cursor - 1]
                previous_tied = tied_below - tied_weights[cursor - 1]
                if previous_nearer + fraction * previous_tied < threshold:
                    break
                nearer_below = previous_nearer
                tied_below = previous_tied
                cursor -= 1
            median += values[order[max(cursor - 1, 0)]] / len(quantiles)
        out[columns[j]] = median


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1))
    lists = EntryLists(distances=ones, counts=ones, weights=ones)
    aggregate_entries(lists, ones[None], (1,), tie_tolerance=0.0, median_offsets=())
