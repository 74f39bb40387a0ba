"""Recompute the estimate at some queries by a slower method, and merge the results."""

from collections.abc import Callable

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.models.protocol import Estimate

type QuerySelector = Callable[[Array], Array]
"""Maps an array `(batch | 1, m, ...)` to its entries for the selected queries, and None to None."""


def recompute_masked(
    mask: Array,
    compute_all: Callable[[], Estimate],
    compute_selected: Callable[[QuerySelector], Estimate],
    ctx: Context,
) -> Estimate:
    """Return `compute_all()`, with `compute_selected` at the queries in `mask` `(batch | 1, m)`.

    `mask` may be None. `compute_selected` must be correct for any query: the selection is padded
    to equal length for all members, and covers every query if more than 3/4 are masked.
    """
    xp = ctx.xp
    if mask is None or not bool(xp.any(mask)):
        return compute_all()
    masked_counts = xp.count_nonzero(mask, axis=1, keepdims=True)
    max_count = int(xp.max(masked_counts))
    if 4 * max_count > 3 * mask.shape[1]:
        return compute_selected(lambda array: array)
    query_indices = xp.argsort(xp.astype(~mask, xp.int8), axis=1, stable=True)[:, :max_count]
    is_masked = ctx.arange(max_count) < masked_counts

    def select_queries(array: Array) -> Array:
        return None if array is None else gather(array, query_indices)

    def merge_arrays(target: Array, source: Array) -> Array:
        batch = max(target.shape[0], source.shape[0], mask.shape[0])
        if target.shape[0] < batch:
            target = xp.asarray(xp.broadcast_to(target, (batch, *target.shape[1:])), copy=True)
        source = xp.broadcast_to(source, (batch, *source.shape[1:]))
        replacements = source[xp.broadcast_to(is_masked, source.shape[:2])]
        target[xp.broadcast_to(mask, target.shape[:2])] = replacements
        return target

    return compute_all().combine(merge_arrays, compute_selected(select_queries))
