"""A sweep: each model's error against one factor, in a panel for each level of two others."""

__lazy_modules__ = ["matplotlib.colors"]

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb

from knn_xp.backend.scalars import one_of
from knn_xp.drawing import legends, scales, style
from knn_xp.drawing.style import LITERAL, Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.levels import describe_cell, is_numeric
from knn_xp.results.plots import curves, facets
from knn_xp.results.plots.terms import (
    FLOORS,
    TOTALS,
    Term,
    find_best_rows,
    format_axis_label,
    group_rows_by_model,
    keep_totals,
    select_terms,
)

_LABELS = {"n": "Training rows, n", "p": "Features, p"}
_MAX_CURVES = 6
# Without `row` or `col`, a factor gets panels only if it has at most this many levels.
_MAX_DEFAULT_PANELS = 6
_MAX_SHADED_LABELS = 20
# Marks a floor that differs among the curves, and so is drawn like any other term.
_VARYING = "varying "


class _Layout(NamedTuple):
    """The role of each factor in the figure."""

    levels: dict[str, list[Any]]
    x: str
    row: str | None
    col: str | None
    curve_factors: list[str]
    """The other factors with several levels, each of which gets a curve."""
    fixed_factors: list[str]


class _Point(NamedTuple):
    """A row of one cell's table, and where it is drawn."""

    model: str
    curve: str
    panel: tuple[int, int]
    x: float
    study: Estimates
    row: int


def sweep(
    sweep: Any,
    ax: Axes = None,
    *,
    x: str = "auto",
    row: str | None = None,
    col: str | None = None,
    terms: Any = None,
    best: bool | None = None,
    log: bool | None = None,
) -> Axes:
    """Draw a sweep's error against a factor, with bands of two standard errors.

    Parameters
    ----------
    sweep : Sweep
        The sweep to draw.
    ax : Matplotlib axes, or an array of them with one for each panel, optional
        By default a new figure is created.
    x : str, default "auto"
        "n" or the name of another factor. "auto" is the factor with the most levels.
    row, col : str, optional
        A factor whose levels each get a row, or a column, of panels. A row shares its y axis. If
        none of `row`, `col` and `ax` is given, factors other than n and p get panels. Any remaining
        factor has a curve for each level.
    terms : str or list of str, optional
        The columns of `sweep.table()` to draw. By default the error and its terms, or only the
        error if there are more than two curves. Under squared loss that error is `mse`, because
        the noise would hide its rate of decrease.
    best : bool, optional
        Draw only each model's best setting in each cell, instead of a curve for each setting. By
        default True if there would be more than six curves.
    log : bool, optional
        Whether the error axis is logarithmic. By default True for `mse` against a wide range of n.

    Returns
    -------
    ax : Matplotlib axes, or an array `(rows, columns)` of them if there are panels

    Examples
    --------
    >>> import knn_xp as kx
    >>> from matplotlib.figure import Figure
    >>> swept = kx.sweep(kx.problems.bump, kx.KNN(k=1), n=20, p=[1, 2], replicates=20)
    >>> sweep(swept, Figure().subplots(), x="p").get_xlabel()
    'Features, p'
    """
    if not isinstance(getattr(sweep, "results", None), dict):
        raise TypeError(f"sweep must be what knn_xp.sweep returns, not {type(sweep).__name__}.")
    layout = _choose_layout(sweep, x=x, row=row, col=col, may_add_panels=ax is None)
    first, *others = sweep.results.values()
    if any(study.about["loss"] != first.about["loss"] for study in others):
        raise ValueError("The cells have different losses, so no axis suits them all; use table().")
    if best is None:
        best = _should_draw_best_only(first, others, layout)

    points = _list_points(sweep, layout, best_only=best)
    models_by_curve = {point.curve: point.model for point in points}
    drawn_terms = _select_sweep_terms(first, terms, len(models_by_curve), layout)
    shape = [len(layout.levels[name]) if name else 1 for name in (layout.row, layout.col)]
    panels = facets.make_panels(ax, *shape)
    handles = _draw_panels(panels, points, layout, drawn_terms, log)

    title = _format_title(first, others, list(models_by_curve), layout)
    if not (layout.row or layout.col):
        legends.legend(panels[0, 0], handles)
        panels[0, 0].set_title(style.shortened(title, 80), **LITERAL)
        return panels[0, 0]
    _set_panel_titles(panels, layout)
    facets.label_outer_panels(panels, handles, title if ax is None else None)
    return panels


def _choose_layout(
    sweep: Any, *, x: str, row: str | None, col: str | None, may_add_panels: bool
) -> _Layout:
    levels = {
        name: _sort_levels([cell[index] for cell in sweep.results])
        for index, name in enumerate(sweep.factors)
    }
    roles = {"x": None if x == "auto" else x, "row": row, "col": col}
    assigned = [one_of(role, name, levels) for role, name in roles.items() if name is not None]
    unassigned = [name for name in levels if name not in assigned]
    if len(set(assigned)) < len(assigned) or (x == "auto" and not unassigned):
        raise ValueError(f"x={x!r}, row={row!r} and col={col!r} must be different factors.")
    if x == "auto":
        x = max(unassigned, key=lambda name: len(levels[name]))
        unassigned.remove(x)
    if may_add_panels and not (row or col):
        panel_factors = [
            name
            for name in unassigned
            if name not in _LABELS and 1 < len(levels[name]) <= _MAX_DEFAULT_PANELS
        ]
        if len(panel_factors) == 1:
            col = panel_factors[0]
        elif panel_factors:
            row, col = panel_factors[:2]
    remaining = [name for name in unassigned if name not in (row, col)]
    curve_factors = [name for name in remaining if len(levels[name]) > 1]
    fixed_factors = [name for name in remaining if len(levels[name]) == 1]
    return _Layout(levels, x, row, col, curve_factors, fixed_factors)


def _sort_levels(column: Sequence[Any]) -> list[Any]:
    """Return the distinct levels: numbers by size, and others in their given order."""
    return sorted(set(column)) if is_numeric(column) else list(dict.fromkeys(column))


def _should_draw_best_only(first: Estimates, others: list[Estimates], layout: _Layout) -> bool:
    """Return True if a curve for each setting gives too many, or the cells' settings differ."""
    level_counts = [len(layout.levels[name]) for name in layout.curve_factors]
    if len(first.settings) * math.prod(level_counts) > _MAX_CURVES:
        return True
    first_rows = _get_curve_rows(first, best_only=False)
    return any(_get_curve_rows(study, best_only=False) != first_rows for study in others)


def _list_points(sweep: Any, layout: _Layout, *, best_only: bool) -> list[_Point]:
    """List every point, model by model. Levels that are not numbers lie at x = 0, 1, 2, ..."""
    level_indices = {
        name: {level: index for index, level in enumerate(levels)}
        for name, levels in layout.levels.items()
    }
    is_x_numeric = is_numeric(layout.levels[layout.x])
    model_order: dict[str, int] = {}
    keyed_points = []
    for key, study in sweep.results.items():
        cell = dict(zip(sweep.factors, key, strict=True))
        indices = {name: level_indices[name][level] for name, level in cell.items()}
        suffix = describe_cell(layout.curve_factors, [cell[name] for name in layout.curve_factors])
        curve_indices = [indices[name] for name in layout.curve_factors]
        panel_row = indices[layout.row] if layout.row else 0
        panel_column = indices[layout.col] if layout.col else 0
        for name, row in _get_curve_rows(study, best_only=best_only).items():
            point = _Point(
                model=study.settings[row].model,
                curve=", ".join(filter(None, [name, suffix])),
                panel=(panel_row, panel_column),
                x=cell[layout.x] if is_x_numeric else indices[layout.x],
                study=study,
                row=row,
            )
            model_index = model_order.setdefault(point.model, len(model_order))
            keyed_points.append(((model_index, curve_indices), point))
    keyed_points.sort(key=lambda pair: pair[0])
    return [point for _, point in keyed_points]


def _get_curve_rows(study: Estimates, *, best_only: bool) -> dict[str, int]:
    """Return the rows of a study's table to draw, by the name of their curve."""
    if not best_only:
        return {str(setting): row for row, setting in enumerate(study.settings)}
    curve_rows = {}
    rows_by_model = group_rows_by_model(study)
    for (model, rows), best_row in zip(rows_by_model.items(), find_best_rows(study), strict=True):
        parameter = study.settings[best_row].parameter
        name = f"{model} at its best {parameter}" if len(rows) > 1 else model
        curve_rows[name] = best_row
    return curve_rows


def _select_sweep_terms(
    study: Estimates, requested_terms: Any, curve_count: int, layout: _Layout
) -> dict[str, Term]:
    varying_floors = FLOORS if layout.curve_factors else ()
    terms = select_terms(study, requested_terms, excluded=["epe", "noise", *varying_floors])
    if requested_terms is None and curve_count > curves.MAX_DECOMPOSED_CURVES:
        return keep_totals(terms)
    return {
        _VARYING + name if name in varying_floors else name: term for name, term in terms.items()
    }


def _draw_panels(
    panels: np.ndarray,
    points: list[_Point],
    layout: _Layout,
    terms: dict[str, Term],
    log: bool | None,
) -> list[Any]:
    """Draw every panel, give each row of them one scale, and return the legend's handles."""
    models_by_curve = {point.curve: point.model for point in points}
    points_by_curve = defaultdict(list)
    for point in points:
        points_by_curve[point.panel, point.curve].append(point)
    x_label = _LABELS.get(layout.x, layout.x)
    y_label = format_axis_label(points[0].study, terms)

    handles_by_label = {}
    off_scale_lines = []
    for row, row_panels in enumerate(panels):
        estimates = []
        for column, panel in enumerate(row_panels):
            # A curve that a panel lacks is empty there, so that the others keep their colours.
            panel_curves = [
                _build_curve(name, points_by_curve[(row, column), name], terms)
                for name in models_by_curve
            ]
            style.axes(panel, x_label, y_label)
            for handle in _draw_panel_curves(panel, panel_curves, models_by_curve, terms):
                handles_by_label[handle.get_label()] = handle
            facets.label_levels(panel, layout.levels[layout.x])
            estimates += [curve.estimates for curve in panel_curves]
        shows_rate = layout.x == "n" and "mse" in terms and row_panels[0].get_xscale() == "log"
        studies = {point.study for point in points if point.panel[0] == row}
        shows_total = next(iter(terms)) in TOTALS
        needs_log = log is None and shows_total and facets.has_dominant_cell(studies)
        off_scale_lines += facets.share_scale(row_panels, estimates, needs_log or log, shows_rate)

    if off_scale_lines:
        handles_by_label[scales.OFF_SCALE] = off_scale_lines[0]
        if len({line.get_label() for line in off_scale_lines}) > 1:
            off_scale_lines[0].set_label(scales.OFF_SCALE)
    return list(handles_by_label.values())


def _build_curve(name: str, points: list[_Point], terms: dict[str, Term]) -> curves.Curve:
    points = sorted(points, key=lambda point: point.x)
    estimates = {}
    for term in terms:
        estimates[term] = np.empty((2, len(points)))
        for index, point in enumerate(points):
            statistic = point.study.statistics[term.removeprefix(_VARYING)]
            estimates[term][:, index] = statistic.value[point.row], statistic.se[point.row]
    return curves.Curve(name, np.array([point.x for point in points]), estimates)


def _draw_panel_curves(
    ax: Axes,
    panel_curves: list[curves.Curve],
    models_by_curve: dict[str, str],
    terms: dict[str, Term],
) -> list[Any]:
    """Draw the curves of one panel, and return the legend's handles.

    With more curves than colours, each model has one colour, in shades from light to dark. The
    legend then names a few of its curves, and the bands, which would hide each other, are omitted.
    """
    if len(panel_curves) <= len(style.COLOURS):
        shortened = [replace(curve, label=style.shortened(curve.label)) for curve in panel_curves]
        return curves.draw_curves(ax, shortened, terms)

    groups = groupby(panel_curves, lambda curve: models_by_curve[curve.label])
    curves_by_model = [list(model_curves) for _, model_curves in groups]
    model_terms = {name: term for name, term in terms.items() if name not in FLOORS}
    floor_terms = {name: term for name, term in terms.items() if name in FLOORS}
    label_count = min(5, max(2, _MAX_SHADED_LABELS // len(curves_by_model)))
    handles = []
    for model_index, model_curves in enumerate(curves_by_model):
        handles += _draw_shaded_curves(ax, model_curves, model_terms, model_index, label_count)
    if len(model_terms) > 1:
        for term in model_terms.values():
            handles += ax.plot([], [], label=term.label, color=style.INK, linestyle=term.dash)
    if floor_terms:
        handles += curves.draw_curves(ax, panel_curves[:1], floor_terms)[:1]
    scales.scale_x(ax, np.concatenate([curve.x for curve in panel_curves]))
    ax.set_ylabel(ax.get_ylabel().partition(" (±")[0], **LITERAL)
    return handles


def _draw_shaded_curves(
    ax: Axes,
    model_curves: list[curves.Curve],
    terms: dict[str, Term],
    style_index: int,
    label_count: int,
) -> list[Any]:
    """Draw one model's curves in shades of its colour, and label `label_count` of them."""
    base_style = style.look(style_index)
    colour = np.array(to_rgb(base_style["color"]))
    last_index = len(model_curves) - 1
    labelled_indices = np.linspace(0, last_index, label_count).round()
    handles = []
    for index, curve in enumerate(model_curves):
        lightness = 0.7 - 1.2 * index / last_index if last_index else 0
        is_labelled = index in labelled_indices
        line_style = base_style | {
            "color": colour + lightness * (1 - colour if lightness > 0 else colour),
            "linewidth": 1.5 if is_labelled else 0.6,
            "markersize": 4 if is_labelled else 0,
            "linestyle": "-",
        }
        for name, term in terms.items():
            term_style = {"linestyle": term.dash} if len(terms) > 1 else {}
            ax.plot(curve.x, curve.estimates[name][0], **line_style | term_style)
        if is_labelled:
            handles += ax.plot([], [], label=style.shortened(curve.label), **line_style)
    return handles


def _format_title(
    first: Estimates, others: list[Estimates], curve_names: list[str], layout: _Layout
) -> str:
    has_one_title = all(study.about["title"] == first.about["title"] for study in others)
    parts = [first.about["title"] if has_one_title else "Simulation"]
    if len(curve_names) == 1:
        parts += curve_names
    fixed_levels = [layout.levels[name][0] for name in layout.fixed_factors]
    parts.append(describe_cell(layout.fixed_factors, fixed_levels))
    return ", ".join(filter(None, parts))


def _set_panel_titles(panels: np.ndarray, layout: _Layout) -> None:
    factors = [name for name in (layout.row, layout.col) if name]
    cells = product(*(layout.levels[name] for name in factors))
    for panel, cell in zip(panels.flat, cells, strict=True):
        parts = [
            style.shortened(describe_cell([name], [level]), 30)
            for name, level in zip(factors, cell, strict=True)
        ]
        separator = ", " if sum(map(len, parts)) <= 32 else "\n"
        panel.set_title(separator.join(parts), fontsize="medium", **LITERAL)
