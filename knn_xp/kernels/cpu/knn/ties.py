"""Shared ties, implemented as a change to the values in a pack's neighbour list.

Rows at one distance have one weight. So if each row takes the mean value of all the rows that tie
with it, the first k of the list give the estimate in which tied rows share the remaining ranks.
"""

from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.arrays import accumulate_vector
from knn_xp.kernels.cpu.batched_search.scan import compute_sums
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.order import precedes
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, sqrt, store, to_bitmask, view, where

SCAN_ROWS = 256  # The rows that `add_unlisted_ties` measures at a time.
_DISTINCT_SQRT_RATIO = 1 + 2.0**-49  # Sums in a greater ratio have different square roots.


class TieOptions(NamedTuple):
    is_shared: bool
    matters_at_every_rank: bool  # Whether a tie matters even if no k splits it.
    power: float
    max_ratio: float  # Distances are tied if their ratio is at most this.


@inline
def convert_to_distance(sums: Any, power: float) -> Any:
    return sqrt(sums) if power == 2 else sums


@inline
def has_possible_tie(sums: Array, ks: Array, n: int, ties: TieOptions) -> bool:
    """Return True if a tie may matter in any lane. `sums` lists the nearest of `n` rows."""
    is_close = splat(0.0) > 0
    max_k = ks[len(ks) - 1]
    for i in range(max_k if ties.matters_at_every_rank else len(ks)):
        k = i + 1 if ties.matters_at_every_rank else ks[i]
        if k * LANES < len(sums):
            is_close |= _is_close_to_previous(sums, k * LANES, ties)
    # If the list ends at the largest k, the next row is unknown and may tie.
    return to_bitmask(is_close) != 0 or len(sums) == max_k * LANES < n * LANES


@inline
def can_tie_beyond_list(sums: Array, k: int, ties: TieOptions) -> bool:
    """Return True if a tie that matters to `k` may include rows that are not in the list."""
    if len(sums) == k * LANES:
        return True
    return to_bitmask(_is_close_to_previous(sums, len(sums) - LANES, ties)) != 0


@inline
def _is_close_to_previous(sums: Array, offset: int, ties: TieOptions) -> Any:
    max_sum_ratio = ties.max_ratio * ties.max_ratio * _DISTINCT_SQRT_RATIO
    return load(sums, offset) <= load(sums, offset - LANES) * max_sum_ratio


@subroutine
def add_unlisted_ties(
    list_end: Any, data: Any, queries: Any, ties: TieOptions, totals: Any, scratch: Any
) -> None:
    """Add to `totals` the rows that follow the last listed neighbour but tie with it.

    `list_end` holds that neighbour's sum and row, and the row that is left out. `data` holds X, y,
    the variances and the number of classes. The first vector of `totals` counts the rows. The
    others count each class or, for regression, sum y and the variances.
    """
    last_sum, last_row, left_out_row = list_end
    X, y, variances, class_count = data
    max_distance = convert_to_distance(last_sum, ties.power) * ties.max_ratio
    max_sum = max_distance
    if ties.power == 2:  # At most three doubles have the same square root.
        max_sum = max_distance * max_distance
        first_candidate = view(max(max_sum, last_sum), np.int64)
        for ulps in range(4):
            candidate = view(first_candidate + ulps, np.float64)
            max_sum = where(sqrt(candidate) <= max_distance, candidate, max_sum)

    for start in range(0, len(X), SCAN_ROWS):
        compute_sums(X[start : start + SCAN_ROWS], queries, ties.power, scratch)
        for row in range(start, min(start + SCAN_ROWS, len(X))):
            row_sum = load(scratch, (row - start) * LANES)
            row_index = splat(np.int32(row))
            is_tied = precedes(last_sum, last_row, row_sum, row_index) & (row_sum <= max_sum)
            if to_bitmask(is_tied):
                count = where(row_index == left_out_row, 0, where(is_tied, splat(1.0), 0))
                accumulate_vector(totals, 0, count)
                if class_count:
                    accumulate_vector(totals, (1 + int(y[row])) * LANES, count)
                else:
                    accumulate_vector(totals, LANES, count * y[row])
                    accumulate_vector(totals, 2 * LANES, count * variances[row])


@subroutine
def average_tied_values(
    sums: Any, values: Any, has_variances: bool, ties: TieOptions, unlisted: Any, scratch: Any
) -> None:
    """Replace each entry of `values` `(channels, ranks)` by the mean over its run of tied rows.

    `unlisted` holds the totals from `add_unlisted_ties`, which belong to the last run. If
    `has_variances`, channel 1 is a variance. The first t of s tied rows stand for a variance of
    t²Σσ²/s², so the t-th adds (2t − 1)Σσ²/s².
    """
    last_offset = len(sums) - LANES
    continues_run = scratch[0]  # 1 where a row ties with the previous one, and otherwise 0.
    mean_factors = scratch[1]
    variance_factors = scratch[2]

    previous_distance = splat(-1.0)
    for offset in range(0, len(sums), LANES):
        distance = convert_to_distance(load(sums, offset), ties.power)
        is_tied = distance <= previous_distance * ties.max_ratio
        store(continues_run, offset, where(is_tied, splat(1.0), 0))
        previous_distance = distance

    # Count backwards, so that each run's first entry gets its length.
    later_count = load(unlisted, 0)
    for offset in range(last_offset, -1, -LANES):
        store(mean_factors, offset, later_count + 1)
        later_count = (later_count + 1) * load(continues_run, offset)
    factor = splat(0.0)
    rank_in_run = splat(0.0)
    for offset in range(0, len(sums), LANES):
        factor = where(load(continues_run, offset) > 0, factor, 1 / load(mean_factors, offset))
        rank_in_run = rank_in_run * load(continues_run, offset) + 1
        store(mean_factors, offset, factor)
        store(variance_factors, offset, (2 * rank_in_run - 1) * factor * factor)

    # Likewise sum backwards, and then copy each run's total forwards.
    for channel in range(len(values)):
        channel_values = values[channel]
        total = load(unlisted, (1 + channel) * LANES)
        for offset in range(last_offset, -1, -LANES):
            total += load(channel_values, offset)
            store(channel_values, offset, total)
            total *= load(continues_run, offset)
        factors = variance_factors if has_variances and channel > 0 else mean_factors
        for offset in range(0, len(sums), LANES):
            total = where(load(continues_run, offset) > 0, total, load(channel_values, offset))
            store(channel_values, offset, total * load(factors, offset))
