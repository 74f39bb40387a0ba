"""Weighted means, standard deviations and medians over the last axis."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from knn_xp.backend import Array, Context, namespace
from knn_xp.backend.arrays import float64, gather
from knn_xp.models.knn.aggregation.cutoffs import SharedTieCutoff

# A cumulative weight this close to 1/2 counts as 1/2, so that rounding cannot select the median.
_HALF_TOLERANCE = 1e-12
# On a GPU, an insertion sort of up to this many lists spends most of its time on launches.
_MAX_LAUNCH_BOUND_LISTS = 2**14
_BYTES_PER_MASK_CELL = 20

MEDIAN_OFFSETS = {
    "median": (-_HALF_TOLERANCE, _HALF_TOLERANCE),
    "lower median": (-_HALF_TOLERANCE,),
    "upper median": (_HALF_TOLERANCE,),
}
"""A median is the mean of the first values whose cumulative weight reaches 1/2 plus each offset.

Every value from the lower median to the upper minimises the absolute error.
"""


def compute_running_medians(values: Array, ks: tuple[int, ...], ctx: Context) -> Array:
    """Return the median of the first k `values` on the last axis, for each k."""
    xp = ctx.xp
    max_k = max(ks)
    list_count = math.prod(values.shape[:-1])
    mask_bytes = _BYTES_PER_MASK_CELL * list_count * len(ks) * max_k
    is_launch_bound = ctx.on_gpu and len(ks) > 1 and list_count <= _MAX_LAUNCH_BOUND_LISTS
    if is_launch_bound and mask_bytes <= ctx.memory // 4:
        return _select_running_medians(values[..., :max_k], ks, ctx)

    medians = {}
    if 8 * len(ks) < max_k or len(ks) == 1:
        for k in ks:
            ordered = xp.sort(values[..., :k], axis=-1, stable=False)
            medians[k] = ordered[..., (k - 1) // 2] / 2 + ordered[..., k // 2] / 2
    else:
        # An insertion sort of all queries at once: each new value is clipped into every interval.
        # Only the ranks from `first` to `last` can still become a median.
        halves = xp.stack([values[..., rank] for rank in range(max_k)]) / 2
        max_rank = max_k // 2 + 1
        ordered = xp.full(
            (max_rank + 1, *halves.shape[1:]), xp.inf, dtype=halves.dtype, device=ctx.device
        )
        ordered[0, ...] = -xp.inf
        for k in range(1, max_k + 1):
            first = max(1, k - max_k // 2)
            last = min(k, max_rank)
            clipped = xp.maximum(ordered[first - 1 : last, ...], halves[k - 1, ...])
            ordered[first : last + 1, ...] = xp.minimum(ordered[first : last + 1, ...], clipped)
            if k in ks:
                medians[k] = ordered[(k + 1) // 2, ...] + ordered[k // 2 + 1, ...]
    return xp.stack([medians[k] for k in ks], axis=-1)


def _select_running_medians(values: Array, ks: tuple[int, ...], ctx: Context) -> Array:
    """Sort once, and count each k's values in that order. The launches do not grow with k."""
    xp = ctx.xp
    *leading_shape, max_k = values.shape
    values = xp.reshape(values, (-1, max_k))
    order = xp.argsort(values, axis=1, stable=False)
    k_array = np.array(ks)[:, None]
    is_included = float64(order[:, None, :] < ctx.asarray(k_array))
    # One product is faster than a cumulative sum along a short axis.
    counts = xp.reshape(is_included, (-1, max_k)) @ ctx.asarray(np.tri(max_k).T.copy())
    counts = xp.reshape(counts, (-1, 1, len(ks), max_k))
    middle_ranks = ctx.asarray(np.stack([(k_array - 1) // 2, k_array // 2]), xp.float64)
    positions = xp.count_nonzero(counts <= middle_ranks, axis=3)
    middle_values = gather(values, gather(order, positions)) / 2
    medians = middle_values[:, 0, :] + middle_values[:, 1, :]
    return xp.reshape(medians, (*leading_shape, len(ks)))


def compute_shared_tie_medians(
    values: Array,
    weights: Array,
    totals: Array,
    cutoff: SharedTieCutoff,
    offsets: tuple[float, ...],
) -> Array:
    """Return weighted medians `(batch, targets, m, ks)`, from one sort for every k.

    `totals` `(batch, m, ks)` sums the `weights` `(batch, m, length)` that each k includes.
    `offsets` is a value of `MEDIAN_OFFSETS`.
    """
    xp = namespace(values)
    entry_count = max(cutoff.count_entries())
    order = xp.argsort(values[..., :entry_count], axis=-1, stable=False)
    nearer_counts, tie_sizes, weights = (
        xp.take_along_axis(array[:, None, :, :entry_count], order, axis=-1)
        for array in (*cutoff.entry_ties, weights)
    )
    weights = weights / xp.maximum(tie_sizes, 1.0)

    positions = []
    for k_index, k in enumerate(cutoff.ks):
        cumulative_weights = xp.cumulative_sum(
            xp.minimum(xp.maximum(k - nearer_counts, 0.0), tie_sizes) * weights, axis=-1
        )
        for offset in offsets:
            has_reached = cumulative_weights >= totals[:, None, :, k_index, None] * (0.5 + offset)
            positions.append(xp.argmax(xp.astype(has_reached, xp.int8), axis=-1))

    indices = xp.take_along_axis(order, xp.stack(positions, axis=-1), axis=-1)
    terms = xp.take_along_axis(values, indices, axis=-1) / len(offsets)
    return sum(terms[..., i :: len(offsets)] for i in range(len(offsets)))


def _compute_mean(values: Array, weights: Array) -> Array:
    xp = namespace(values)
    if xp is np:  # one pass, for any memory layout
        return np.einsum("...k,...k->...", values, weights)
    return xp.sum(values * weights, axis=-1)


def _compute_std(values: Array, weights: Array) -> Array:
    means = _compute_mean(values, weights)[..., None]
    return namespace(values).sqrt(_compute_mean((values - means) ** 2, weights))


def _compute_median(values: Array, weights: Array, offsets: tuple[float, ...]) -> Array:
    xp = namespace(values)
    values, weights = xp.broadcast_arrays(values, weights)
    order = xp.argsort(values, axis=-1, stable=False)
    cumulative_weights = xp.cumulative_sum(xp.take_along_axis(weights, order, axis=-1), axis=-1)
    positions = [xp.count_nonzero(cumulative_weights < 0.5 + offset, axis=-1) for offset in offsets]
    indices = xp.take_along_axis(order, xp.stack(positions, axis=-1), axis=-1)
    return xp.sum(xp.take_along_axis(values, indices, axis=-1) / len(offsets), axis=-1)


STATISTICS: dict[str, Callable[[Array, Array], Array]] = {
    "mean": _compute_mean,
    "std": _compute_std,
    **{name: partial(_compute_median, offsets=offsets) for name, offsets in MEDIAN_OFFSETS.items()},
}
"""Functions of values, and of weights that sum to 1."""
