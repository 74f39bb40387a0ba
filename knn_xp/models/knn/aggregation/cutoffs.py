"""Which entries of a sorted neighbour list each k includes, and sums over those entries."""

from collections.abc import Sequence
from functools import cached_property

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, take_rows

# Up to this max(ks)·len(ks), a matrix product counts votes faster than a cumulative sum.
_MAX_PRODUCT_SIZE = 32 * 32


def is_tied_with_next(distances: Array, tolerance: float) -> Array:
    """Return whether each of the sorted `distances`, except the last, ties with its successor."""
    previous = distances[..., :-1]
    return distances[..., 1:] <= (previous * (1 + tolerance) if tolerance else previous)


class RankCutoff:
    """Includes the first k entries in full, and no others."""

    def __init__(self, ks: tuple[int, ...], ctx: Context) -> None:
        self.ks = ks
        self.ctx = ctx

    def compute_sums(self, values: Array, power: int = 1) -> Array:
        """Return the sum of the first k `values` on the last axis, for each k.

        Every included fraction is 1, so `power` has no effect.
        """
        ctx = self.ctx
        xp = ctx.xp
        ks = self.ks
        max_k = max(ks)
        values = values[..., :max_k]
        if len(ks) == 1:
            return xp.sum(float64(values), axis=-1, keepdims=True)
        if values.dtype == xp.bool and max_k * len(ks) <= _MAX_PRODUCT_SIZE:
            # Integers add exactly in any order, so the product loses nothing.
            is_included = ctx.arange(max_k)[:, None] < ctx.asarray(ks)
            sums = xp.reshape(float64(values), (-1, max_k)) @ float64(is_included)
            return xp.reshape(sums, (*values.shape[:-1], len(ks)))
        if values.dtype == xp.bool:  # votes add several times faster as integers
            values = xp.astype(values, xp.int32)
        sums = xp.cumulative_sum(values, axis=-1, dtype=values.dtype)
        if ks == tuple(range(ks[0], ks[-1] + 1)):
            return float64(sums[..., ks[0] - 1 :])
        return float64(xp.take(sums, ctx.asarray(ks) - 1, axis=-1))

    def count_entries(self) -> Sequence[int]:
        """Return the number of included entries, for each k."""
        return self.ks


class SharedTieCutoff:
    """Includes entries nearer than the k-th row in full, and a fraction of those tied with it.

    `distances` and `counts`, the rows that each entry represents, are `(batch | 1, m, length)`.
    The lists are concatenated, each with one extra position before its first entry, so that one
    binary search of the cumulative count finds any row of any query. A *boundary* is a position
    that splits no tie.
    """

    def __init__(
        self, ks: tuple[int, ...], distances: Array, counts: Array, tolerance: float, ctx: Context
    ) -> None:
        xp = ctx.xp
        self.ks = ks
        self.ctx = ctx
        self._distances, counts = xp.broadcast_arrays(distances, counts)

        list_ends = xp.ones_like(counts[..., :1], dtype=xp.bool)
        increases = xp.broadcast_to(~is_tied_with_next(distances, tolerance), counts[..., 1:].shape)
        self._is_boundary = xp.concat([list_ends, increases, list_ends], axis=-1)
        self._boundaries = xp.nonzero(xp.reshape(self._is_boundary, (-1,)))[0]

        counts = xp.concat([xp.zeros_like(counts[..., :1]), counts], axis=-1)
        cumulative_counts = xp.cumulative_sum(xp.reshape(counts, (-1,)))
        self._boundary_counts = take_rows(cumulative_counts, self._boundaries)
        cumulative_counts = xp.reshape(cumulative_counts, counts.shape)
        self._start_counts = cumulative_counts[..., :1]
        self._end_counts = cumulative_counts[..., -1:]

    def compute_sums(self, values: Array, power: int = 1) -> Array:
        """Return Σ fraction^power · value over the last axis, for each k."""
        xp = self.ctx.xp
        tie_starts, tie_ends, fractions = self._cutoff_ties
        batch = tie_starts.shape[0]
        cumulative = xp.cumulative_sum(float64(values), axis=-1, include_initial=True)
        if batch > 1:  # positions run through the batch, so its axis is flattened with the lists
            cumulative = xp.broadcast_to(cumulative, (batch, *cumulative.shape[1:]))
            cumulative = xp.moveaxis(cumulative, 0, -3)
        leading_shape = cumulative.shape[: -3 if batch > 1 else -2]
        flat = xp.reshape(cumulative, (*leading_shape, -1))

        before_tie = xp.take(flat, xp.reshape(tie_starts, (-1,)), axis=-1)
        after_tie = xp.take(flat, xp.reshape(tie_ends, (-1,)), axis=-1)
        factors = xp.reshape(fractions if power == 1 else fractions**power, (-1,))
        sums = before_tie + factors * (after_tie - before_tie)
        sums = xp.reshape(sums, (*cumulative.shape[:-1], len(self.ks)))
        return xp.moveaxis(sums, -3, 0) if batch > 1 else sums

    def count_entries(self) -> Sequence[int]:
        """Return the largest number of included entries in any list, for each k."""
        _, tie_ends, _ = self._cutoff_ties
        lengths = tie_ends % self._is_boundary.shape[-1]
        return to_host(self.ctx.xp.max(lengths, axis=(0, 1))).tolist()

    def compute_fractions(self, k: int, entry_count: int) -> Array:
        """Return the fraction that `k` includes of each of the first `entry_count` entries."""
        xp = self.ctx.xp
        nearer_counts, tie_sizes = (array[..., :entry_count] for array in self.entry_ties)
        included_counts = xp.minimum(xp.maximum(k - nearer_counts, 0.0), tie_sizes)
        included_counts /= xp.maximum(tie_sizes, 1.0)
        return included_counts

    def distribute_weights(self, rank_weights: Array, entry_count: int) -> Array:
        """Split `rank_weights` `(batch, m, k)` equally among the rows that tie for those ranks."""
        xp = self.ctx.xp
        k = rank_weights.shape[-1]
        nearer_counts, tie_sizes = (array[..., :entry_count] for array in self.entry_ties)
        cumulative = xp.cumulative_sum(rank_weights, axis=-1, include_initial=True)
        before_tie, after_tie = (
            xp.take_along_axis(cumulative, xp.minimum(xp.astype(ranks, xp.int64), k), axis=-1)
            for ranks in (nearer_counts, nearer_counts + tie_sizes)
        )
        return (after_tie - before_tie) / xp.maximum(tie_sizes, 1.0)

    def get_distances(self, ranks: Sequence[int]) -> Array:
        """Return the distance of the row at each 1-based rank, or of the last row if too few."""
        _, boundary_indices = self._find_next_boundaries(ranks)
        positions = take_rows(self._boundaries, boundary_indices - 1) % self._is_boundary.shape[-1]
        return self.ctx.xp.take_along_axis(self._distances, positions, axis=-1)

    @cached_property
    def entry_ties(self) -> tuple[Array, Array]:
        """For each entry, the number of nearer rows and the number of rows in its tie."""
        xp = self.ctx.xp
        next_indices = xp.cumulative_sum(xp.astype(xp.reshape(self._is_boundary, (-1,)), xp.int64))
        next_indices = xp.reshape(next_indices, self._is_boundary.shape)[..., :-1]
        counts_before = take_rows(self._boundary_counts, next_indices - 1)
        nearer_counts = counts_before - self._start_counts
        tie_sizes = take_rows(self._boundary_counts, next_indices) - counts_before
        return nearer_counts, tie_sizes

    @cached_property
    def _cutoff_ties(self) -> tuple[Array, Array, Array]:
        """For each k, the start and end positions of the k-th row's tie, and its fraction."""
        target_counts, next_indices = self._find_next_boundaries(self.ks)
        previous_indices = next_indices - 1
        counts_before = take_rows(self._boundary_counts, previous_indices)
        tie_sizes = take_rows(self._boundary_counts, next_indices) - counts_before
        fractions = (target_counts - counts_before) / tie_sizes
        tie_starts = take_rows(self._boundaries, previous_indices)
        tie_ends = take_rows(self._boundaries, next_indices)
        return tie_starts, tie_ends, fractions

    def _find_next_boundaries(self, ranks: Sequence[int]) -> tuple[Array, Array]:
        """Return the cumulative count at each rank, and the index of the boundary after it."""
        xp = self.ctx.xp
        target_counts = self._start_counts + self.ctx.asarray(ranks, xp.float64)
        target_counts = xp.minimum(target_counts, self._end_counts)
        indices = xp.searchsorted(self._boundary_counts, xp.reshape(target_counts, (-1,)))
        return target_counts, xp.reshape(indices, target_counts.shape)


type Cutoff = RankCutoff | SharedTieCutoff
