"""Reading what a simulation recorded of each replicate."""

from typing import Any

import numpy as np

from knn_xp.models.external.grid import to_value_array
from knn_xp.results.statistics import RowAverage

# The covariance of more settings than this is not kept.
_MAX_PAIRED_SETTINGS = 2048


def get_measure(name: str, metadata: dict[str, Any], records: np.ndarray) -> np.ndarray:
    """Return one measure `(replicates, settings)` of `records` `(replicates, measures, settings)`.

    The measure "chosen" is recorded as an index into the model's grid, and returned as the value
    there, which may be text or None. It is NaN for a model that is not tuned.
    """
    values = records[:, metadata["recorded"].index(name)]
    if name != "chosen":
        return values
    grids = {row: grid for row, grid in enumerate(metadata["choices"]) if grid}
    has_objects = any(to_value_array(grid).dtype == object for grid in grids.values())
    chosen = np.full(values.shape, np.nan, object if has_objects else float)
    for row, grid in grids.items():
        grid_indices = values[:, row].astype(int)
        chosen[:, row] = np.array(grid, chosen.dtype)[grid_indices]
    return chosen


def get_numeric_measure(name: str, metadata: dict[str, Any], records: np.ndarray) -> np.ndarray:
    """`get_measure`, with NaN for the choices from a grid that is not all finite numbers."""
    grids = [grid if grid and _is_finite_grid(grid) else None for grid in metadata["choices"]]
    values = get_measure(name, metadata | {"choices": grids}, records)
    return values.astype(float, copy=False)


def _is_finite_grid(grid: list[Any]) -> bool:
    return all(isinstance(value, int | float) and np.isfinite(value) for value in grid)


def average_replicates(
    values: np.ndarray, unit_indices: np.ndarray
) -> tuple[RowAverage, np.ndarray]:
    """Return the mean of `values` `(replicates, settings)`, and each unit's influence on it.

    A unit is an independent run of replicates. `unit_indices` gives each replicate's, in
    increasing order.
    """
    replicate_count, setting_count = values.shape
    mean = values[0] + np.mean(values - values[0], axis=0)  # a constant stays exact
    unit_starts = np.flatnonzero(np.diff(unit_indices, prepend=-1))
    unit_fractions = np.diff(unit_starts, append=replicate_count)[:, None] / replicate_count
    influences = np.add.reduceat(values - mean, unit_starts) / replicate_count
    # A unit is part of the mean, which shrinks its squared deviation by its own fraction.
    influences /= np.sqrt(1 - unit_fractions)
    if setting_count <= _MAX_PAIRED_SETTINGS:
        covariance = influences.T @ influences
    else:
        covariance = np.empty((0, 0))
    return RowAverage(mean, np.linalg.norm(influences, axis=0), covariance), influences
