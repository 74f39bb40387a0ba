"""Votes among many classes, of which only a few occur among each query's neighbours."""

from collections.abc import Callable
from functools import cached_property

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.models.protocol import Estimate
from knn_xp.models.training import Training


class LazyVotes(Estimate):
    """An estimate that holds the winning classes, and computes probabilities on first use."""

    winners: Array
    """`(batch, m, settings, 1)`."""

    def __init__(self, winners: Array, compute_full_estimate: Callable[[], Estimate]) -> None:
        # `Estimate` is frozen, so ordinary assignment would raise.
        vars(self).update(winners=winners, _compute_full_estimate=compute_full_estimate)

    @cached_property
    def full_estimate(self) -> Estimate:
        return vars(self)["_compute_full_estimate"]()

    @property
    def values(self) -> Array:
        return self.full_estimate.values

    @property
    def preference(self) -> Array:
        return self.full_estimate.preference

    @property
    def cells_per_query(self) -> int:
        return self.winners.shape[2]

    def select_queries(self, rows: slice) -> "LazyVotes":
        winners = self.winners[:, rows, ...]
        return LazyVotes(winners, lambda: self.full_estimate.select_queries(rows))

    def combine(self, function: Callable[..., Array], *others: Estimate) -> Estimate:
        other_winners = [other.winners for other in others if isinstance(other, LazyVotes)]
        if len(other_winners) < len(others):
            return self.full_estimate.combine(function, *others)
        winners = function(self.winners, *other_winners)
        return LazyVotes(winners, lambda: self.full_estimate.combine(function, *others))

    def compute_predictions(self, data: Training, ctx: Context) -> Array:
        return self.winners


def index_present_classes(labels: Array, class_count: int, ctx: Context) -> tuple[Array, Array]:
    """Renumber the classes in each list of `labels` `(batch, m, length)` from 0, in sorted order.

    Returns the new labels, and the original class of each new label, `(batch, m, max_present)`.
    Lists with fewer classes are padded with arbitrary values.
    """
    xp = ctx.xp
    batch, m, _ = labels.shape
    # Each list gets its own range of keys, so that one binary search serves all lists.
    offsets = class_count * xp.reshape(ctx.arange(batch * m), (batch, m, 1))
    keys = xp.reshape(xp.sort(labels, axis=-1, stable=False) + offsets, (-1,))
    unique_keys = keys[xp.concat([~ctx.zeros(1, xp.bool), keys[1:] != keys[:-1]])]
    key_indices, list_starts = (
        xp.reshape(xp.searchsorted(unique_keys, xp.reshape(targets, (-1,))), targets.shape)
        for targets in (labels + offsets, offsets)
    )
    local_labels = key_indices - list_starts
    max_present = int(xp.max(local_labels)) + 1
    present_indices = xp.minimum(list_starts + ctx.arange(max_present), unique_keys.shape[0] - 1)
    return local_labels, take_rows(unique_keys, present_indices) - offsets
