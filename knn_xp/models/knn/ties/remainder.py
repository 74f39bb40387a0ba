"""The unlisted part of the tie in which a neighbour list ends, pooled into a few entries.

Sparse rows tie in thousands. The remainder's totals are those of all rows up to the end of the
tie, minus those of the list. This module runs on the host.
"""

from dataclasses import replace

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.backend.copies import totals
from knn_xp.backend.tiles import tiles
from knn_xp.models.knn.aggregation.neighborhoods import Neighborhoods
from knn_xp.models.training import Training
from knn_xp.search.reductions import BYTES_PER_PAIR, Within
from knn_xp.search.storage import Storage


class TieRemainder:
    """Remainders among the entries of `storage` and `data`, which represent `counts` rows each.

    A remainder has one pool for each class or, if `class_count` is None, one with the mean of y.
    *Totals* are `(batch | 1, m | 1, pools, columns)`. The columns are the row count, the weight
    and, without classes, the weighted sum of each target.
    """

    def __init__(
        self, storage: Storage, data: Training, counts: np.ndarray, class_count: int | None
    ) -> None:
        self._storage = storage
        self._data = data
        self._counts = counts
        self._class_count = class_count
        if not class_count:  # centring keeps an offset in y from causing cancellation
            self._centre = np.median(data.y, axis=1)[:, None, None, :]
        self._full_totals = self._sum_lists(data.y[:, None], data.weights[:, None], counts[:, None])

    def sum_through_ties(
        self,
        queries: Array,
        last_distances: np.ndarray,
        is_needed: np.ndarray,
        tolerance: float,
        ctx: Context,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the totals up to the end of the ties at `last_distances` `(batch | 1, m)`.

        The second result marks the queries, among those in `is_needed`, whose totals are valid.
        """
        max_distance = self._storage.get_max_distance(queries) or np.inf
        is_known = is_needed & (last_distances >= max_distance * (1 - tolerance / 2))
        if len(self._full_totals) > 1 or len(last_distances) > 1:
            return self._full_totals, is_known

        tie_totals = np.repeat(self._full_totals, last_distances.shape[1], axis=1)
        pending = np.flatnonzero(is_needed & ~is_known)
        bytes_per_query = self._storage.row_count * (BYTES_PER_PAIR + 24 * self._data.y.shape[2])
        for tile in tiles(len(pending), ctx.memory // 2 // bytes_per_query):
            query_indices = pending[tile]
            # A tie may continue in small steps, so it ends only if no row is close to the radius.
            radii = last_distances[0, query_indices] * (1 + 2 * tolerance)
            tie_limits = last_distances[0, query_indices] * (1 + tolerance / 2)
            pairs = self._storage.find_within(queries[:, query_indices, :], Within(radii), ctx)
            pairs = pairs.drop_pairs(pairs.values > np.repeat(radii, np.diff(pairs.offsets)), ctx)
            is_known[0, query_indices] = pairs.values[pairs.offsets[1:] - 1] <= tie_limits
            tie_totals[0, query_indices] = self._sum_pairs(
                pairs.indices, pairs.get_query_indices(ctx), len(query_indices)
            )
        return tie_totals, is_known

    def append_entries(
        self,
        neighbors: Neighborhoods,
        tie_totals: np.ndarray,
        is_known: np.ndarray,
        row_data: Training,
        held_out_rows: np.ndarray | None,
    ) -> Neighborhoods:
        """Return `neighbors` with the remainder's pools, which are empty unless `is_known`.

        `held_out_rows`, if given, holds the row of `row_data` that each query leaves out.
        """
        unlisted = tie_totals - self._sum_lists(neighbors.y, neighbors.weights, neighbors.counts)
        if held_out_rows is not None:
            indices = held_out_rows[..., None]
            ones = np.ones((1, 1, 1))
            row_weights = ones if row_data.weights is None else gather(row_data.weights, indices)
            unlisted = unlisted - self._sum_lists(gather(row_data.y, indices), row_weights, ones)

        counts = unlisted[..., 0] * is_known[..., None]
        weights = np.where(counts > 0, np.maximum(unlisted[..., 1], 0), 0.0)
        if self._class_count:
            y = np.arange(self._class_count)[None, None, :, None]
        else:
            y = self._centre + unlisted[..., 2:] / np.where(weights > 0, weights, np.inf)[..., None]
        distances = np.repeat(neighbors.distances[..., -1:], counts.shape[2], axis=2)
        return replace(
            neighbors,
            distances=_concatenate_entries(neighbors.distances, distances),
            y=_concatenate_entries(neighbors.y, y),
            weights=_concatenate_entries(neighbors.weights, weights),
            counts=_concatenate_entries(neighbors.counts, counts),
        )

    def _sum_lists(self, y: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the totals of lists `(batch | 1, m, length)`."""
        labels, weights, counts = np.broadcast_arrays(y[..., 0], weights, counts)
        if self._class_count:
            batch, m, length = labels.shape
            labels = labels.reshape(-1, length)
            columns = [
                totals(labels, column.reshape(-1, length), self._class_count)
                for column in (counts, weights)
            ]
            return np.stack(columns, axis=-1).reshape(batch, m, self._class_count, 2)
        target_sums = weights[:, :, None, :] @ (y - self._centre)
        count_sums = counts.sum(axis=2)[..., None, None]
        weight_sums = weights.sum(axis=2)[..., None, None]
        return np.concat([count_sums, weight_sums, target_sums], axis=3)

    def _sum_pairs(self, entries: np.ndarray, query_indices: np.ndarray, m: int) -> np.ndarray:
        """Return the totals `(m, pools, columns)` of (query, entry) pairs in one training set."""
        y = self._data.y[0][entries]
        weights = self._data.weights[0][entries]
        columns = [self._counts[0][entries], weights]
        if self._class_count:
            bins = query_indices * self._class_count + y[:, 0]
        else:
            bins = query_indices
            columns.extend(weights * (y - self._centre[0, 0]).T)
        bin_count = m * (self._class_count or 1)
        sums = [np.bincount(bins, column, bin_count) for column in columns]
        return np.stack(sums, axis=1).reshape(m, -1, len(columns))


def _concatenate_entries(listed: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    leading_shape = np.broadcast_shapes(listed.shape[:2], pooled.shape[:2])
    parts = [np.broadcast_to(part, leading_shape + part.shape[2:]) for part in (listed, pooled)]
    return np.concat(parts, axis=2)
