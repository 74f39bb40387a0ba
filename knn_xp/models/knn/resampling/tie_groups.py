"""Sums over the ties in neighbour lists, for many resamples at once."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.tiles import tiles


class TieGroups:
    """The ties in the lists `indices` `(m, length)`, up to the tie at each of `max_ranks` `(m,)`.

    `is_tied` `(m, length - 1)` says whether an entry ties with the next. An entry that ties with no
    other is a tie of length 1. These arrays are small, and on the host.
    """

    starts: np.ndarray
    """The position of each tie in the flattened lists."""
    lengths: np.ndarray
    """The number of entries in each tie, in increasing order."""
    tie_indices: np.ndarray
    """The tie at each position of the flattened lists."""
    levels: np.ndarray
    """`(m, length)`: the 1-based number of each entry's tie within its list."""
    list_lengths: np.ndarray
    """`(m,)`: the number of entries of each list that are in these ties."""

    def __init__(self, indices: np.ndarray, is_tied: np.ndarray, max_ranks: np.ndarray) -> None:
        m, length = indices.shape
        self.indices = indices
        self._flat_indices = indices.ravel()
        is_start = np.concat([np.ones((m, 1), bool), ~is_tied], axis=1)
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=indices.size)

        # Ties are sorted by length, so that `sum_terms` can batch those of similar length.
        required = np.flatnonzero(starts % length <= max_ranks[starts // length])
        required = required[np.argsort(lengths[required], stable=True)]
        singletons, longer = np.split(required, [np.searchsorted(lengths[required], 2)])

        # A singleton has the same sums in every list, so one occurrence represents all.
        singleton_entries = self._flat_indices[starts[singletons]]
        representatives = np.full(indices.max() + 1, -1)
        representatives[singleton_entries] = singletons
        kept = np.concat([representatives[representatives >= 0], longer])
        new_indices = np.zeros_like(starts)
        new_indices[kept] = np.arange(len(kept))
        new_indices[singletons] = new_indices[representatives[singleton_entries]]

        self.starts = starts[kept]
        self.lengths = lengths[kept]
        self.tie_indices = np.repeat(new_indices, lengths)
        self.levels = np.cumsum(is_start, axis=1, dtype=float)
        last_levels = np.take_along_axis(self.levels, max_ranks[:, None], axis=1)
        self.list_lengths = np.count_nonzero(self.levels <= last_levels, axis=1)

    def sum_terms(self, terms: Array, labels: Array, class_count: int, ctx: Context) -> Array:
        """Return `terms` `(entries, columns)` summed over each tie, `(ties, classes, columns)`.

        Each entry counts for its class in `labels`. If `labels` is None, there is one class.
        """
        tie_count = len(self.starts)
        column_count = terms.shape[1]
        sums = ctx.empty((tie_count, class_count, column_count))
        start = 0
        while start < tie_count:
            # Each product takes ties of similar length, so that little of it is padding.
            stop = int(np.searchsorted(self.lengths, 3 * self.lengths[start] // 2, side="right"))
            offsets = np.arange(self.lengths[stop - 1])
            bytes_per_tie = 16 * (len(offsets) + class_count) * (column_count + class_count)
            for tile in tiles(stop - start, ctx.tile_bytes // 4 // bytes_per_tie):
                ties = slice(start + tile.start, start + tile.stop)
                is_in_tie = offsets < self.lengths[ties, None]
                positions = self.starts[ties, None] + offsets * is_in_tie
                entries = ctx.asarray(self._flat_indices[positions])
                is_counted = ctx.asarray(is_in_tie[:, None, :])
                tie_terms = take_rows(terms, entries)
                if labels is not None:
                    entry_labels = take_rows(labels, entries)[:, None, :]
                    is_counted = is_counted & (entry_labels == ctx.arange(class_count)[:, None])
                if len(offsets) > 1:
                    tie_terms = float64(is_counted) @ tie_terms
                elif labels is not None:
                    tie_terms = float64(is_counted) * tie_terms
                sums[ties, ...] = tie_terms
            start = stop
        return sums
