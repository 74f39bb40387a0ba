"""A coefficient study: a line for each term, and a panel for each performance measure."""

__lazy_modules__ = ["matplotlib.pyplot"]

from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from knn_xp.backend.scalars import grid, one_of
from knn_xp.drawing import legends, style
from knn_xp.drawing.style import LITERAL, Axes
from knn_xp.results.coefficient_sums import CONFIDENCE_LEVEL
from knn_xp.results.coefficients import ESTIMATE_NAMES, build_coefficient_columns
from knn_xp.results.estimates import Estimates
from knn_xp.results.plots import facets, listing
from knn_xp.results.plots.terms import (
    BAND_STANDARD_ERRORS,
    Term,
    format_title,
    group_rows_by_model,
    select_settings,
)

_MAX_DEFAULT_SETTINGS = 4
_MAX_NAMES = 40
_MAX_INCHES = 10
_LABELS = {
    "bias": "Bias",
    "empirical_sd": "Standard deviation of the estimates",
    "model_sd": "Stated standard error",
    "coverage": f"Coverage of {CONFIDENCE_LEVEL:.0%} intervals",
    "rejection_rate": f"Rejection rate at the {1 - CONFIDENCE_LEVEL:.0%} level",
    "selection_rate": "Selection rate",
}
_NOMINAL_VALUES = {"bias": 0.0, "coverage": CONFIDENCE_LEVEL}


def coefficients(
    result: Estimates, ax: Axes = None, *, columns: Any = None, settings: Any = None
) -> np.ndarray:
    """Draw each coefficient's bias and coverage, with bars of two standard errors.

    Parameters
    ----------
    result : Result
        A simulation with `measures=["coef"]`.
    ax : array of Matplotlib axes, optional
        One for each panel. By default a new figure is created.
    columns : str or list of str, optional
        The estimates in `result.table(per_coefficient=True)` to draw, one in each panel. By default
        "bias" and "coverage"; "selection_rate" replaces "coverage" if no drawn setting has
        standard errors.
    settings : setting or list of settings, optional
        The settings to draw, given as in `Result.difference`. By default all of them if there are
        at most four, and otherwise each model's best.

    Returns
    -------
    axes : (panels,) array of Matplotlib axes

    Examples
    --------
    >>> from knn_xp import Linear, problems, simulate
    >>> from matplotlib.figure import Figure
    >>> study = simulate(problems.linear(), Linear(), 20, 50, measures=["coef"])
    >>> [panel.get_xlabel() for panel in coefficients(study, Figure().subplots(1, 2))]
    ['Bias', 'Coverage of 95% intervals']
    """
    if not isinstance(result, Estimates):
        raise TypeError(f"result must be what simulate returns, not {type(result).__name__}.")
    setting_indices, table = build_coefficient_columns(result.about, result.state)
    rows = _select_rows(result, settings, set(setting_indices.tolist()))
    is_drawn = np.isin(setting_indices, rows)
    if columns is None:
        has_coverage = np.isfinite(table["coverage"][is_drawn]).any()
        columns = ["bias", "coverage" if has_coverage else "selection_rate"]
    columns = grid("columns", columns, partial(one_of, choices=ESTIMATE_NAMES))

    term_names = list(dict.fromkeys(table["term"][is_drawn]))
    term_names.sort(key=lambda name: name != "intercept")
    line_indices = {name: index for index, name in enumerate(term_names)}
    is_new_figure = ax is None
    if is_new_figure:
        height = min(_MAX_INCHES, 2.2 + len(term_names) * (0.14 + 0.1 * len(rows)))
        size = (1.4 + 3.4 * len(columns), height)
        ax = plt.subplots(1, len(columns), figsize=size, sharey=True, layout="constrained")[1]
    panels = facets.make_panels(ax, 1, len(columns))[0]

    offsets = min(0.25, 0.8 / len(rows)) * (np.arange(len(rows)) - (len(rows) - 1) / 2)
    for panel, column in zip(panels, columns, strict=True):
        style.axes(panel, _LABELS[column], "Term" if panel is panels[0] else "", grid="x")
        if column in _NOMINAL_VALUES:
            panel.axvline(_NOMINAL_VALUES[column], color=style.GREY, linewidth=1)
        handles = []
        for index, row in enumerate(rows):
            mask = setting_indices == row
            y = np.array([line_indices[name] for name in table["term"][mask]]) + offsets[index]
            estimate = np.array([table[column][mask], table[f"{column}_se"][mask]])
            series = Term(_format_label(result, row), style.look(index)["color"], dash=None)
            handles += listing.draw_intervals(panel, estimate, y, series, index)
        listing.label_lines(panel, term_names, _MAX_NAMES)

    if is_new_figure:
        figure = panels[0].figure
        title = f"{format_title(result)} (± {BAND_STANDARD_ERRORS} standard errors)"
        figure.suptitle(title, fontsize="medium", wrap=True, **LITERAL)
        legends.shared(figure, handles)
    else:
        legends.legend(panels[0], handles, stretch=None)
    return panels


def _select_rows(result: Estimates, settings: Any, measured_rows: set[int]) -> list[int]:
    """Return the settings to draw, as rows of `result.table()`. All have coefficients."""
    if settings is None and len(measured_rows) <= _MAX_DEFAULT_SETTINGS:
        return sorted(measured_rows)
    rows = select_settings(result, settings)
    for row in rows:
        if settings is not None and row not in measured_rows:
            raise ValueError(
                f"settings includes {result.settings[row]}, which has no coefficients; omit it."
            )
    return [row for row in rows if row in measured_rows]


def _format_label(result: Estimates, row: int) -> str:
    """Name a setting by its model alone, if that has no other."""
    setting = result.settings[row]
    is_only_setting = len(group_rows_by_model(result)[setting.model]) == 1
    return style.shortened(setting.model if is_only_setting else str(setting))
