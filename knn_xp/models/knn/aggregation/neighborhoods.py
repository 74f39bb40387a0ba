"""The training data of each query's neighbours."""

from dataclasses import dataclass, replace
from typing import Self

from knn_xp.backend import Array, namespace
from knn_xp.backend.arrays import gather
from knn_xp.models.training import Training


@dataclass(frozen=True)
class Neighborhoods:
    """Each query's neighbours, nearest first. Arrays are `(batch | 1, m, neighbor_count)`."""

    distances: Array
    y: Array
    """Has an additional last axis of targets."""
    weights: Array = None
    variances: Array | float | None = None
    counts: Array = None
    """If set, each entry represents this many rows, and ties at the k-th distance are shared."""

    @classmethod
    def from_indices(cls, data: Training, distances: Array, indices: Array) -> Self:
        """Gather the rows of `data` at `indices`."""
        return cls(
            distances=distances,
            y=gather(data.y, indices),
            weights=_gather_if_array(data.weights, indices),
            variances=_gather_if_array(data.variances, indices),
        )

    def mask_queries(self, is_ignored: Array) -> Self:
        """Give unit weights and counts to the queries in `is_ignored` `(batch | 1, m)`.

        The caller replaces their estimates, so they must not raise the error for zero weight.
        """
        xp = namespace(is_ignored)
        mask = is_ignored[..., None]
        weights = None if self.weights is None else xp.where(mask, 1.0, self.weights)
        counts = None if self.counts is None else xp.where(mask, 1.0, self.counts)
        return replace(self, weights=weights, counts=counts)


def _gather_if_array(values: Array | float | None, indices: Array) -> Array | float | None:
    return gather(values, indices) if hasattr(values, "shape") else values
