"""A caution for a best setting beyond which the grid could go on."""

from collections.abc import Sequence

import numpy as np

from knn_xp.results.settings import Setting

# With fewer values, every setting is at an edge.
_MIN_VALUE_COUNT = 3
_MIN_VALUES = dict.fromkeys(("k", "n_neighbors", "bins", "max_depth", "min_samples_leaf"), 1)
_MIN_VALUES |= dict.fromkeys(("df", "min_samples_split", "max_leaf_nodes"), 2)


def describe_grid_edge(
    settings: Sequence[Setting], errors: np.ndarray, best_row: int, n: int
) -> list[str]:
    """Return one caution if the best of a model's numeric settings ends its grid, or else none."""
    best = settings[best_row]
    rows = [row for row, setting in enumerate(settings) if setting.model == best.model]
    values = [settings[row].value for row in rows]
    if any(type(value) not in (int, float) for value in values):
        return []
    is_tied = np.count_nonzero(errors[rows] <= errors[best_row]) > 1
    if len(set(values)) < _MIN_VALUE_COUNT or is_tied:
        return []
    parameter = best.parameter.rpartition("__")[2]
    max_value = n - 1 if parameter in ("k", "n_neighbors") else np.inf
    if best.value == min(values) and best.value not in (0, _MIN_VALUES.get(parameter)):
        direction = "smaller"
    elif best.value == max(values) and best.value < max_value and parameter != "columns":
        direction = "larger"
    else:
        return []
    return [
        f"The best setting, {best}, is at the edge of its grid; a {direction} {best.parameter} "
        "may do better."
    ]
