"""One study: curves where its settings share an axis, and otherwise another kind of plot."""

from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend.scalars import one_of
from knn_xp.drawing import legends, style
from knn_xp.drawing.style import LITERAL, Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.plots import curves, listing, pointwise
from knn_xp.results.plots.terms import (
    BAND_STANDARD_ERRORS,
    FLOORS,
    format_axis_label,
    format_title,
    get_estimates,
    group_rows_by_model,
    keep_totals,
    select_terms,
)
from knn_xp.results.settings import Setting

_AXES = ("auto", "value", "inverse", "effective_parameters", "setting", "point")
_MAX_DECOMPOSED_MODELS = 4


def result(
    result: Estimates,
    ax: Axes = None,
    *,
    x: str = "auto",
    terms: Any = None,
    settings: Any = None,
    mark: Any = None,
    log: bool | None = None,
) -> Axes:
    """Draw a study's error and its terms, with bands of two standard errors.

    Parameters
    ----------
    result : Result
        The study to draw.
    ax : Matplotlib axes, optional
        The axes to draw on. By default a new figure is created.
    x : "auto", "value", "inverse", "effective_parameters", "setting" or "point", default "auto"
        The axis: the parameter's value (k), its inverse (1/k), the trace of the smoother matrix
        (n/k), one line of the plot for each setting, or the only feature, at `result.points`.
        "auto" is the first of "value", "effective_parameters" and "setting" that suits all models.
        A single setting with no position on the axis, such as a random forest, is drawn as a
        horizontal line.
    terms : str or list of str, optional
        The columns of `result.table()` to draw, which may be measures or scores. By default the
        error and its terms, or only the error if there are more than two models.
    settings : setting or list of settings, optional
        With `x="point"`, the settings to draw, given as in `Result.difference`. By default all of
        them if there are at most two, and otherwise each model's best.
    mark : setting, optional
        A setting to highlight with a dot. It cannot be combined with `x="point"`.
    log : bool, optional
        Whether the error axis is logarithmic. By default it is if the largest error is far above
        the median, and extreme outliers are marked at the end of the axis instead of drawn.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_xp import KNN, cross_validate
    >>> from matplotlib.figure import Figure
    >>> study = cross_validate([0, 1, 3, 7], [0, 2, 4, 10], KNN(k=[1, 2]))
    >>> result(study, Figure().subplots(), x="inverse").get_xlabel()
    '1 / k'
    """
    if not isinstance(result, Estimates):
        raise TypeError(f"result must be what a study returns, not {type(result).__name__}.")
    one_of("x", x, _AXES)
    unsuitable_option = mark if x == "point" else settings
    if unsuitable_option is not None:
        raise ValueError(f"With x={x!r}: settings= is for x='point', and mark= for other axes.")
    marked_row = None if mark is None else result._find_row(mark)

    if x == "point":
        ax = pointwise.draw_pointwise(ax, result, settings, terms, log)
    else:
        models = _find_measured_models(result, terms)
        axis = None if x == "setting" else _choose_axis(result, models, x)
        if axis is None:
            ax = listing.draw_listing(ax, result, terms, marked_row, log)
        else:
            ax = _draw_on_axis(ax, result, models, axis, terms, marked_row=marked_row, log=log)

    ax.set_title(format_title(result), **LITERAL)
    return ax


class _Axis(NamedTuple):
    label: str
    positions: np.ndarray
    """Each setting's position, or NaN if it has none."""

    def has_positions(self, rows: list[int]) -> bool:
        return bool(np.isfinite(self.positions[rows]).all())


def _find_measured_models(result: Estimates, requested_terms: Any) -> dict[str, list[int]]:
    """Return the rows of each model that has the first term. Only a tuned one has "chosen"."""
    first_term = next(iter(select_terms(result, requested_terms)))
    values = result.statistics[first_term].value
    models = group_rows_by_model(result)
    measured = {name: rows for name, rows in models.items() if np.isfinite(values[rows]).any()}
    return measured or models


def _choose_axis(result: Estimates, models: dict[str, list[int]], x: str) -> _Axis | None:
    """Return the axis `x`, which must suit every grid. For "auto", that may be None."""
    grid_rows = [row for rows in models.values() if len(rows) > 1 for row in rows]
    first_rows = grid_rows or next(iter(models.values()))
    parameter = result.settings[first_rows[0]].parameter
    values = np.full(len(result.settings), np.nan)
    for row, setting in enumerate(result.settings):
        if setting.parameter == parameter and isinstance(setting.value, int | float):
            values[row] = setting.value
    traces = np.array([setting.effective_parameters for setting in result.settings])
    with np.errstate(divide="ignore"):
        axes = {
            "value": _Axis(parameter, values),
            "effective_parameters": _Axis("Effective parameters", traces),
            "inverse": _Axis(f"1 / {parameter}", 1 / values),
        }
    suitable_axes = {
        name: axis
        for name, axis in axes.items()
        if axis.has_positions(grid_rows) and any(map(axis.has_positions, models.values()))
    }
    if x == "auto":
        return next(iter(suitable_axes.values()), None) if grid_rows else None
    if x not in suitable_axes:
        remedies = " or ".join(f"x={name!r}" for name in [*suitable_axes, "setting"])
        raise ValueError(f"x={x!r} has no finite place for some of these settings; use {remedies}.")
    return suitable_axes[x]


def _draw_on_axis(
    ax: Axes,
    result: Estimates,
    models: dict[str, list[int]],
    axis: _Axis,
    requested_terms: Any,
    *,
    marked_row: int | None,
    log: bool | None,
) -> Axes:
    """Draw a curve for each model with positions on `axis`, and a horizontal line for others."""
    terms = select_terms(result, requested_terms, excluded=["mse"])
    curve_count = sum(map(axis.has_positions, models.values()))
    is_crowded = curve_count > curves.MAX_DECOMPOSED_CURVES or len(models) > _MAX_DECOMPOSED_MODELS
    if requested_terms is None and is_crowded:
        terms = keep_totals(terms)
    first_term = next(iter(terms))

    model_curves = []
    horizontal_lines = []
    for rows in models.values():
        rows = sorted(rows, key=lambda row: axis.positions[row])
        label = _format_curve_label([result.settings[row] for row in rows], axis.label)
        curve = curves.Curve(label, axis.positions[rows], get_estimates(result, terms, rows))
        if axis.has_positions(rows):
            model_curves.append(curve)
        else:
            horizontal_lines.append(curve)

    ax = style.axes(ax, axis.label, format_axis_label(result, terms))
    handles = curves.draw_curves(ax, model_curves, terms)
    is_styled_by_term = len(terms.keys() - FLOORS) > 1
    first_style_index = 2 if is_styled_by_term else len(model_curves)
    for style_index, line in enumerate(horizontal_lines, first_style_index):
        label = line.label
        if is_styled_by_term:
            label += f" ({terms[first_term].label.lower()})"
        handles.append(_draw_horizontal_line(ax, line.estimates[first_term], label, style_index))
    values = result.statistics[first_term].value
    handles += curves.draw_highlights(ax, result, first_term, axis.positions, values, marked_row)

    drawn_estimates = [curve.estimates for curve in model_curves]
    drawn_estimates += [{first_term: line.estimates[first_term]} for line in horizontal_lines]
    curves.scale_errors(ax, "y", drawn_estimates, log)
    legends.legend(ax, handles)
    return ax


def _draw_horizontal_line(ax: Axes, estimate: np.ndarray, label: str, style_index: int) -> Any:
    (value,), (se,) = estimate
    half_width = BAND_STANDARD_ERRORS * se
    line_style = style.look(style_index)
    colour = line_style["color"]
    ax.axhspan(value - half_width, value + half_width, color=colour, alpha=0.1, linewidth=0)
    return ax.axhline(value, color=colour, linestyle=line_style["linestyle"], label=label)


def _format_curve_label(settings: list[Setting], axis_label: str) -> str:
    """Return a model's name and, unless the axis shows them, its values from left to right."""
    first = settings[0]
    if len(settings) == 1:
        return style.shortened(str(first))
    if axis_label.endswith(first.parameter):
        return style.shortened(first.model)
    texts = [setting.value_text for setting in settings]
    values = ", ".join(texts) if len(texts) <= 5 else f"{texts[0]} to {texts[-1]}"
    return f"{style.shortened(first.model)}, {first.parameter} = {values}"
