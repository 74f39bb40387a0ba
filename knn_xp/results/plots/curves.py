"""Estimates as curves with error bands. A study and a sweep are both drawn here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from knn_xp.drawing import scales, style
from knn_xp.drawing.style import Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.plots.terms import BAND_STANDARD_ERRORS, ERRORS, FLOORS, TOTALS, Term

MAX_DECOMPOSED_CURVES = 2
"""With more curves than this, only their totals are drawn by default."""
_MAX_MARKERS = 40
_BEST_MARKER = {"color": style.INK, "markersize": 13, "markerfacecolor": "none"}
MARKED_MARKER = {"color": style.INK, "markersize": 9, "markerfacecolor": "#F0E442"}
# An error this many times the median one dominates a linear axis.
_DOMINANT_RATIO = 20
# If the least error is the rounding of an exact fit, no other counts as an outlier.
_ROUNDING_ERROR = 1e-16

_SETTING_POSITIONS: WeakKeyDictionary[Axes, tuple[np.ndarray, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Curve:
    label: str
    x: np.ndarray
    estimates: dict[str, np.ndarray]
    """For each term, `(2, len(x))`: the values and their standard errors."""


def draw_curves(
    ax: Axes, curves: Sequence[Curve], terms: dict[str, Term], scale: bool = True
) -> list[Any]:
    """Draw every term of every curve, and return the legend's handles.

    Colour and dash identify the term, and the marker the curve. With one term, all three identify
    the curve. With `scale`, the x axis gets the scale that suits a grid of settings.
    """
    floor_names = [name for name in terms if name in FLOORS]
    model_term_names = [name for name in terms if name not in FLOORS]
    is_styled_by_term = len(model_term_names) > 1
    handles = []
    if is_styled_by_term:
        for name in model_term_names:
            handles.append(_add_legend_entry(ax, terms[name].label, _get_line_style(terms[name])))
    floor_position = len(handles)

    for index, curve in enumerate(curves):
        curve_style = style.look(index) | {"markerfacecolor": "white" if index % 2 else None}
        for name in model_term_names:
            term_style = _get_line_style(terms[name]) if is_styled_by_term else {}
            _draw_band(ax, curve.x, curve.estimates[name], curve_style | term_style)
        if is_styled_by_term:
            curve_style |= {"color": style.INK, "linestyle": "none"}
        if model_term_names and (len(curves) > 1 or not is_styled_by_term):
            handles.append(_add_legend_entry(ax, curve.label, curve_style))

    for name in floor_names:
        all_x = np.concatenate([curve.x for curve in curves])
        distinct_x, first_indices = np.unique(all_x, return_index=True)
        floor = np.hstack([curve.estimates[name] for curve in curves])[:, first_indices]
        line_style = _get_line_style(terms[name])
        _draw_band(ax, distinct_x, floor, line_style | {"zorder": 1.5})
        handles.insert(floor_position, _add_legend_entry(ax, terms[name].label, line_style))
    if scale:
        scales.scale_x(ax, np.concatenate([curve.x for curve in curves]))
    return handles


def draw_highlights(
    ax: Axes, result: Estimates, term: str, x: np.ndarray, y: np.ndarray, marked_row: int | None
) -> list[Any]:
    """Draw a ring at the best setting and a dot at `marked_row`, where `term` is at `x`, `y`."""
    _SETTING_POSITIONS[ax] = (x, y)
    best_row = result.best.row if term in TOTALS else None
    highlights = [("Best", best_row, _BEST_MARKER), ("Marked", marked_row, MARKED_MARKER)]
    handles: list[Any] = []
    for name, row, marker_style in highlights:
        if row is not None and np.isfinite([x[row], y[row]]).all():
            label = f"{name}: {style.shortened(str(result.settings[row]))}"
            handles += ax.plot([x[row]], [y[row]], "o", label=label, zorder=3, **marker_style)
    return handles


def get_setting_positions(ax: Axes) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of each setting in the study of several that was last drawn on `ax`."""
    return _SETTING_POSITIONS[ax]


def scale_errors(
    ax: Axes, axis: str, estimates: Sequence[dict[str, np.ndarray]], log: bool | None
) -> None:
    """Choose the scale and limits of `axis`, and mark the points that lie beyond them.

    The scale is logarithmic if `log` is True or some errors dominate the others, and otherwise
    includes zero. Unless `log` is given, the limits exclude outlying errors.
    """
    if not set(estimates[0]) <= set(ERRORS):
        _scale_scores(ax, axis, estimates, log)
        return
    values = _collect_finite_values(estimates)
    totals, se = np.hstack([_find_largest_term(curve) for curve in estimates])
    is_positive = np.isfinite(totals) & (totals > 0)
    totals = totals[is_positive]
    se = se[is_positive]

    is_clipped = False
    if log is None:
        is_inlier = _mask_inliers(totals, se)
        is_clipped = not is_inlier.all()
        if is_clipped:
            totals = totals[is_inlier]
            se = se[is_inlier]
            values = values[abs(values) <= totals.max()]
        log = len(totals) > 0 and totals.max() > _DOMINANT_RATIO * _compute_low_median(totals)

    if log and len(totals):
        _set_log_scale(ax, axis, values, totals)
    else:
        _set_linear_scale(ax, axis, values, totals, se, is_clipped=is_clipped)
    if is_clipped:
        scales.mark_beyond(ax, axis)


def _set_log_scale(ax: Axes, axis: str, values: np.ndarray, totals: np.ndarray) -> None:
    # Far below the least total, a term no longer matters and is mostly Monte Carlo error.
    threshold = max(totals.min() / 100, totals.max() / 1e12)
    scales.logarithmic(ax, axis, values, threshold)
    min_value = values.min()
    lower_limit = min_value / 1.5 if min_value >= threshold else min(0, 1.5 * min_value)
    getattr(ax, f"set_{axis}lim")(lower_limit, 2 * values.max())


def _set_linear_scale(
    ax: Axes, axis: str, values: np.ndarray, totals: np.ndarray, se: np.ndarray, *, is_clipped: bool
) -> None:
    min_value = values.min(initial=0)
    max_value = values.max(initial=0)
    band_top = np.fmax(totals + BAND_STANDARD_ERRORS * se, totals).max(initial=0)
    # The limit makes space for the bands, but a wide one must not flatten the curves.
    upper_limit = 1.25 * max_value if is_clipped else min(band_top, 1.6 * max_value)
    if min_value < -0.01 * upper_limit:
        draw_line = ax.axhline if axis == "y" else ax.axvline
        draw_line(0, color=style.GREY, linewidth=0.8, zorder=1)
    scales.show(ax, axis, 1.25 * min_value, upper_limit, every_line=not is_clipped)


def _scale_scores(
    ax: Axes, axis: str, estimates: Sequence[dict[str, np.ndarray]], log: bool | None
) -> None:
    """Scale scores or chosen settings, which need not include zero and may have low outliers."""
    values = _collect_finite_values(estimates)
    if log and (values > 0).any():
        scales.logarithmic(ax, axis, values, values[values > 0].min())
    elif log is None and len(values) and "chosen" not in estimates[0]:
        deviations = abs(values - np.median(values))
        typical_size = max(_compute_low_median(deviations), _compute_low_median(abs(values)))
        inliers = values[deviations <= _DOMINANT_RATIO / 4 * typical_size]
        if 0 < len(inliers) < len(values) and np.ptp(inliers) > 0:
            margin = np.ptp(inliers) / 5
            getattr(ax, f"set_{axis}lim")(inliers.min() - margin, inliers.max() + margin)
            scales.mark_beyond(ax, axis)


def _collect_finite_values(estimates: Sequence[dict[str, np.ndarray]]) -> np.ndarray:
    values = np.concatenate([term[0] for curve in estimates for term in curve.values()])
    return values[np.isfinite(values)]


def _find_largest_term(estimates: dict[str, np.ndarray]) -> np.ndarray:
    """Return the value and standard error of the largest term at each x, `(2, len(x))`."""
    terms = np.array(list(estimates.values()))
    term_indices = np.nan_to_num(terms[:, 0], nan=-np.inf).argmax(axis=0)
    return terms[term_indices, :, np.arange(terms.shape[2])].T


def _compute_low_median(values: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, method="lower"))


def _mask_inliers(errors: np.ndarray, se: np.ndarray) -> np.ndarray:
    """Mark the errors that an axis can include without flattening the rest."""
    ordered = np.sort(errors)
    if len(errors) < 3 or ordered[0] < _ROUNDING_ERROR:
        return np.full(len(errors), True)

    # On a log scale, neither one jump nor the upper half may span far more than the rest.
    middle = (len(errors) - 1) // 2
    ratios_to_min = ordered / ordered[0]
    step_ratios = ordered[middle + 1 :] / ordered[middle:-1]
    is_jump = step_ratios > np.maximum(_DOMINANT_RATIO, ratios_to_min[middle:-1])
    ceiling = ordered[middle] * max(_DOMINANT_RATIO, ratios_to_min[middle]) ** 2
    if is_jump.any():
        ceiling = min(ceiling, ordered[middle + is_jump.argmax()])

    # An error that comes from a few extreme fits has a huge standard error, and a lower ceiling.
    precise_errors = errors[(errors <= ceiling) & ~(se > errors / 4)]
    if len(precise_errors):
        median = _compute_low_median(precise_errors)
        is_dominant = (errors > _DOMINANT_RATIO * median) & (errors <= ceiling)
        if np.count_nonzero(is_dominant) >= 3:  # a gradual rise suits a log scale
            limit = 5 * _DOMINANT_RATIO * median
        else:
            limit = 2 * max(precise_errors.max(), ordered[middle])
        ceiling = min(ceiling, max(limit, precise_errors.max()))
    return errors <= ceiling


def _draw_band(ax: Axes, x: np.ndarray, estimate: np.ndarray, line_style: dict[str, Any]) -> None:
    values, se = estimate
    lower = values - BAND_STANDARD_ERRORS * se
    upper = values + BAND_STANDARD_ERRORS * se
    colour = line_style["color"]
    if len(x) > 1:
        ax.fill_between(x, lower, upper, color=colour, alpha=0.13, linewidth=0)
    else:
        ax.vlines(x, lower, upper, color=colour, linewidth=1.2)
        line_style = {"marker": "_"} | line_style
    marker_size = 5.5 if len(x) <= 12 else 3.5
    marker_step = math.ceil(len(x) / _MAX_MARKERS)
    ax.plot(x, values, linewidth=1.7, markersize=marker_size, markevery=marker_step, **line_style)


def _add_legend_entry(ax: Axes, label: str, line_style: dict[str, Any]) -> Any:
    """Add an empty line, which represents several in the legend."""
    return ax.plot([], [], label=label, linewidth=1.7, markersize=5.5, **line_style)[0]


def _get_line_style(term: Term) -> dict[str, Any]:
    return {"color": term.colour, "linestyle": term.dash}
