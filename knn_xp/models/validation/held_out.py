"""The held-out predictions of one model, collected on the host for each member of a batch."""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.files import scratch_array
from knn_xp.models.protocol import Estimate
from knn_xp.models.training import Training


class HeldOutTile(NamedTuple):
    """Some held-out rows of some members of the batch."""

    batch_slice: slice
    rows: np.ndarray
    """`(members | 1, count)`."""
    split_indices: np.ndarray | int
    """The index of the split that holds out `rows`; `(count,)` if each row has its own."""
    split_count: float
    """The number of splits that `rows` make up. It is a fraction if a split has several tiles."""


class MemberPredictions(NamedTuple):
    """The m held-out predictions of one member. A row appears each time that it is held out."""

    rows: np.ndarray
    """`(m,)`."""
    split_indices: np.ndarray
    """`(m,)`, consecutive from 0."""
    predictions: np.ndarray
    """`(settings, m, targets)`: the values, or class indices."""
    probabilities: np.ndarray | None
    """`(settings, m, classes)`, if `Training.asks` for them."""


class PredictionCollector:
    """Collects tiles of estimates. Arrays beyond an eighth of the memory budget go to a file."""

    def __init__(self, data: Training, setting_count: int, ctx: Context) -> None:
        self._data = data
        self._ctx = ctx
        self._counts = np.zeros(data.batch, int)
        # The widths of the predictions and the probabilities.
        self._widths = (data.y.shape[2], data.width if data.asks else 0)
        n = data.X.shape[1]
        # Both have the held-out rows on axis 2. `_indices` holds the row and the split.
        self._indices = np.zeros((data.batch, 2, n), np.int64)
        self._outputs = self._allocate_outputs(setting_count, n)

    def add_estimate(self, tile: HeldOutTile, estimate: Estimate) -> None:
        """Append the `estimate` at the rows of `tile`."""
        outputs = to_host(estimate.compute_predictions(self._data, self._ctx))
        if self._data.asks:
            probabilities = estimate.values if estimate.scores is None else estimate.scores
            outputs = np.concatenate([outputs, to_host(probabilities)], axis=3)
        member_indices = np.arange(self._data.batch)[tile.batch_slice, None]
        positions = self._counts[member_indices] + np.arange(tile.rows.shape[1])
        self._reserve_rows(int(positions.max()) + 1)
        self._indices[member_indices, 0, positions] = tile.rows
        self._indices[member_indices, 1, positions] = tile.split_indices
        self._outputs[member_indices, :, positions] = outputs
        self._counts[tile.batch_slice] += tile.rows.shape[1]

    def get_member(self, member_index: int) -> MemberPredictions:
        """Return views of the predictions of one member."""
        count = self._counts[member_index]
        rows, split_indices = self._indices[member_index, :, :count]
        outputs = self._outputs[member_index, :, :count]
        target_count = self._widths[0]
        starts_split = split_indices[1:] != split_indices[:-1]  # Splits are added in order.
        return MemberPredictions(
            rows=rows,
            split_indices=np.cumulative_sum(starts_split, include_initial=True),
            predictions=outputs[..., :target_count],
            probabilities=outputs[..., target_count:] if self._data.asks else None,
        )

    def _allocate_outputs(self, setting_count: int, capacity: int) -> np.ndarray:
        shape = (self._data.batch, setting_count, capacity, sum(self._widths))
        return scratch_array(shape, self._ctx.memory // 8)

    def _reserve_rows(self, row_count: int) -> None:
        """Grow the arrays to at least `row_count`, which repeated splits take beyond n."""
        _, setting_count, capacity, _ = self._outputs.shape
        if row_count <= capacity:
            return
        new_capacity = max(row_count, 2 * capacity)
        outputs = self._allocate_outputs(setting_count, new_capacity)
        outputs[:, :, :capacity] = self._outputs
        self._outputs = outputs
        self._indices = np.pad(self._indices, [(0, 0), (0, 0), (0, new_capacity - capacity)])
