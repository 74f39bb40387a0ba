"""The held-out predictions that a cross-validation keeps, for its scores or for the user."""

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.files import scratch_array
from knn_xp.models import Estimate, Training

# Saved results and checkpoints use these keys.
PREDICTIONS_KEY = "kept"
PROBABILITIES_KEY = "probabilities"

type PredictionArrays = dict[str, np.ndarray]
"""For each key that is kept, an array `(settings, held-out rows, width)`."""


class PredictionStore:
    """The predictions of all held-out units, sorted by row index."""

    def __init__(self, unit_rows: np.ndarray) -> None:
        """`unit_rows` is the row index of each held-out unit, in the order of the work."""
        order = np.argsort(unit_rows, kind="stable")
        self.rows = unit_rows[order]
        """The row index at each position of `arrays`."""
        self.unit_positions = np.argsort(order)
        """The position in `arrays` of each unit."""
        self.arrays: PredictionArrays = {}

    def allocate_arrays(
        self, widths: dict[str, int], setting_count: int, ctx: Context, *, is_output: bool
    ) -> None:
        """Allocate `arrays`: in memory if the result will hold them, and otherwise as scratch."""
        row_count = len(self.rows)
        if not is_output:
            self.arrays = allocate_scratch_arrays(widths, setting_count, row_count, ctx)
            return
        ctx.on_host().require_room(
            8 * setting_count * row_count * sum(widths.values()),
            f"The predictions of {setting_count:,} settings at {row_count:,} rows",
            "use fewer settings, or keep no predictions",
        )
        self.arrays = {
            key: np.zeros((setting_count, row_count, width)) for key, width in widths.items()
        }

    def insert_chunk(self, span: range, chunk: PredictionArrays) -> None:
        """Store the predictions of the held-out units in `span`."""
        for key, values in chunk.items():
            self.arrays[key][:, self.unit_positions[span.start : span.stop]] = values

    def restore_state(self, state: dict[str, np.ndarray]) -> None:
        """Fill `arrays` from what `export_state` returned."""
        for key, values in self.arrays.items():
            values[:] = state[key].reshape(values.shape)

    def export_state(self) -> dict[str, np.ndarray]:
        """Return views for `Result.state`, where predictions are `(1, settings, m[, targets])`."""
        predictions = self.arrays[PREDICTIONS_KEY]
        if predictions.shape[2] == 1:
            predictions = predictions[..., 0]
        return self.arrays | {PREDICTIONS_KEY: predictions[None], "rows": self.rows}


def allocate_scratch_arrays(
    widths: dict[str, int], setting_count: int, row_count: int, ctx: Context
) -> PredictionArrays:
    """Allocate arrays that are backed by a file if they exceed an eighth of the memory budget."""
    return {
        key: scratch_array((setting_count, row_count, width), ctx.memory // 8)
        for key, width in widths.items()
    }


def copy_predictions(
    arrays: PredictionArrays,
    first_row: int,
    estimates: list[Estimate],
    data: Training,
    ctx: Context,
) -> None:
    """Copy each model's predictions, and any probabilities, into `arrays` from `first_row` on."""
    first_setting = 0
    for estimate in estimates:
        outputs = {PREDICTIONS_KEY: estimate.compute_predictions(data, ctx)}
        if PROBABILITIES_KEY in arrays:
            scores = estimate.scores
            outputs[PROBABILITIES_KEY] = estimate.values if scores is None else scores
        _, row_count, setting_count, _ = outputs[PREDICTIONS_KEY].shape
        settings = slice(first_setting, first_setting + setting_count)
        rows = slice(first_row, first_row + row_count)
        for key, values in outputs.items():
            arrays[key][settings, rows] = to_host(values)[0].swapaxes(0, 1)
        first_setting += setting_count
