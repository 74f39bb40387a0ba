"""One study as a list of its settings, for those that share no axis."""

import math
from typing import Any

import numpy as np

from knn_xp.drawing import legends, style
from knn_xp.drawing.style import Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.plots import curves
from knn_xp.results.plots.terms import (
    BAND_STANDARD_ERRORS,
    FLOORS,
    Term,
    find_best_rows,
    format_axis_label,
    get_estimates,
    group_rows_by_model,
    keep_totals,
    select_terms,
)

_INCHES_PER_NAME = 0.19
_MAX_NAMES = 40


def compute_model_positions(result: Estimates) -> np.ndarray:
    """Return each setting's position and width, `(2, settings)`, with model i's around i."""
    layout = np.empty((2, len(result.settings)))
    for index, rows in enumerate(group_rows_by_model(result).values()):
        fractions = (np.arange(len(rows)) + 0.5) / len(rows)
        layout[0, rows] = index + 0.8 * (fractions - 0.5)
        layout[1, rows] = 0.8 / len(rows)
    return layout


def draw_listing(
    ax: Axes, result: Estimates, requested_terms: Any, marked_row: int | None, log: bool | None
) -> Axes:
    """Draw a line for each setting or, if their names do not fit, for each model's settings."""
    setting_count = len(result.settings)
    max_names = _MAX_NAMES
    if ax is not None:
        max_names = max(2, int(ax.bbox.height / ax.figure.dpi / _INCHES_PER_NAME))
    terms = select_terms(result, requested_terms, excluded=["mse"])
    if requested_terms is None and setting_count > max_names:
        terms = keep_totals(terms)

    is_grouped = setting_count > max_names and len(group_rows_by_model(result)) > 1
    if is_grouped:
        positions = compute_model_positions(result)[0]
        names = _list_model_names(result)
        y_label = "Model, with its settings in order"
    else:
        positions = np.arange(setting_count, dtype=float)
        names = [str(setting) for setting in result.settings]
        y_label = "Setting"
    height = max(4.8, 1.6 + 1.1 * _INCHES_PER_NAME * min(len(names), max_names))
    ax = style.axes(ax, format_axis_label(result, terms), y_label, grid="x", height=height)

    estimates = get_estimates(result, terms, slice(None))
    model_term_names = [name for name in terms if name not in FLOORS]
    term_count = len(model_term_names)
    offset_step = 0 if is_grouped else min(0.18, 0.7 / max(term_count, 1))
    offsets = offset_step * (np.arange(term_count) - (term_count - 1) / 2)
    handles = []
    for index, name in enumerate(model_term_names):
        y = positions + offsets[index]
        handles += draw_intervals(ax, estimates[name], y, terms[name], index)
    for name in terms.keys() & FLOORS:
        label, colour, dash = terms[name]
        handles.append(ax.axvline(estimates[name][0, 0], color=colour, linestyle=dash, label=label))
    if model_term_names and setting_count > 1:
        name = model_term_names[0]
        y = positions + offsets[0]
        handles += curves.draw_highlights(ax, result, name, estimates[name][0], y, marked_row)

    label_lines(ax, names, max_names)
    curves.scale_errors(ax, "x", [estimates], log)
    legends.legend(ax, handles, stretch="x")
    return ax


def _list_model_names(result: Estimates) -> list[str]:
    """Name each model, with its best setting if it has several."""
    names = []
    rows_by_model = group_rows_by_model(result)
    for best_row, rows in zip(find_best_rows(result), rows_by_model.values(), strict=True):
        best = result.settings[best_row]
        if len(rows) > 1:
            names.append(f"{best.model}, best at {best.parameter}={best.value_text}")
        else:
            names.append(str(best))
    return names


def draw_intervals(
    ax: Axes, estimate: np.ndarray, y: np.ndarray, term: Term, style_index: int
) -> list[Any]:
    """Draw a marker and a bar for each of `estimate` `(2, count)`; return the legend's handle."""
    values, se = estimate
    half_widths = BAND_STANDARD_ERRORS * se
    ax.hlines(y, values - half_widths, values + half_widths, color=term.colour, linewidth=1)
    marker = style.look(style_index)["marker"]
    marker_size = 6 if len(y) <= 16 else 3.5
    return ax.plot(values, y, marker, label=term.label, color=term.colour, markersize=marker_size)


def label_lines(ax: Axes, names: list[str], max_names: int) -> None:
    """Shade alternate lines, and label as many as fit."""
    if len(names) <= 4 * max_names:
        for line in range(1, len(names), 2):
            ax.axhspan(line - 0.5, line + 0.5, color="#F4F4F4", linewidth=0, zorder=0)
    ticks = range(0, len(names), math.ceil(len(names) / max_names))
    ax.set_yticks(ticks, [style.shortened(names[line], 40) for line in ticks], **style.LITERAL)
    ax.set_ylim(len(names) - 0.5, -0.5)
