"""The four diagnostic panels of one least-squares fit."""

__lazy_modules__ = ["matplotlib.pyplot", "scipy.special"]

import math
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import ndtri

from knn_xp.drawing import legends, style
from knn_xp.drawing.style import Axes

_LABELLED_ROW_COUNT = 3
_COOKS_CONTOUR_STYLES = {0.5: style.DASHES[1], 1: style.DASHES[3]}
# The trend is a local line through the nearest two thirds of the rows, as in lowess.
_TREND_SPAN = 2 / 3
_TREND_POINT_COUNT = 40
_MIN_TREND_ROWS = 8
_MAX_TREND_ROWS = 20_000
_STUDENTIZED_LABEL = "Studentised residual"


class PlotRows(NamedTuple):
    """The values to draw, with one entry for each row."""

    indices: np.ndarray
    fitted: np.ndarray
    weighted_residuals: np.ndarray
    """The residuals times the square root of the weights."""
    studentized: np.ndarray
    leverage: np.ndarray
    cooks_distance: np.ndarray

    def select_rows(self, selection: np.ndarray) -> "PlotRows":
        """Index every field with `selection`, a mask or an array of positions."""
        return PlotRows(*(values[selection] for values in self))


def draw_panels(
    rows: PlotRows, axes: Any, *, rank: int, is_weighted: bool, title: str
) -> np.ndarray:
    """Draw on four `axes`, or on those of a new figure with this `title`, and return them."""
    if axes is None:
        figure, axes = plt.subplots(2, 2, figsize=(10, 7.6), layout="constrained")
        figure.suptitle(title, **style.LITERAL)
    axes = np.asarray(axes)
    if axes.size != 4:
        raise ValueError(f"ax holds {axes.size} axes; give four, as from plt.subplots(2, 2).")
    residual_ax, quantile_ax, scale_ax, leverage_ax = axes.flat
    _draw_residuals(residual_ax, rows, is_weighted)

    is_defined = np.isfinite(rows.studentized)
    unit_leverage_count = int(np.sum(~is_defined & (rows.leverage > 0.999)))
    rows = rows.select_rows(is_defined)
    _draw_normal_quantiles(quantile_ax, rows)
    _draw_scale_location(scale_ax, rows)
    _draw_leverage(leverage_ax, rows, rank, unit_leverage_count)
    for ax in (residual_ax, leverage_ax):
        ax.axhline(0, color=style.GREY, linewidth=0.8, zorder=0.9)
    return axes


def _draw_residuals(ax: Axes, rows: PlotRows, is_weighted: bool) -> None:
    y_label = "Residual × √weight" if is_weighted else "Residual"
    style.axes(ax, "Fitted value", y_label).set_title("Residuals against fitted values")
    residuals = rows.weighted_residuals
    _draw_points(ax, rows.fitted, residuals, labels=rows.indices, priorities=abs(residuals))
    _draw_trend(ax, rows.fitted, residuals)


def _draw_normal_quantiles(ax: Axes, rows: PlotRows) -> None:
    rows = rows.select_rows(np.argsort(rows.studentized))
    n = len(rows.indices)
    quantiles = ndtri((np.arange(n) + 0.5) / n)
    style.axes(ax, "Normal quantile", _STUDENTIZED_LABEL).set_title("Normal Q-Q")
    residuals = rows.studentized
    _draw_points(ax, quantiles, residuals, labels=rows.indices, priorities=abs(residuals))
    ax.axline((0, 0), slope=1, color=style.GREY, linewidth=0.8, zorder=0.9)


def _draw_scale_location(ax: Axes, rows: PlotRows) -> None:
    style.axes(ax, "Fitted value", f"√|{_STUDENTIZED_LABEL}|").set_title("Scale and location")
    magnitudes = abs(rows.studentized)
    roots = np.sqrt(magnitudes)
    _draw_points(ax, rows.fitted, roots, labels=rows.indices, priorities=magnitudes)
    _draw_trend(ax, rows.fitted, roots)
    ax.set_ylim(bottom=0)


def _draw_leverage(ax: Axes, rows: PlotRows, rank: int, unit_leverage_count: int) -> None:
    x_label = "Leverage"
    if unit_leverage_count:
        noun = "row" if unit_leverage_count == 1 else "rows"
        x_label += f" ({unit_leverage_count:,} {noun} of leverage 1 not shown)"
    style.axes(ax, x_label, _STUDENTIZED_LABEL).set_title("Residuals against leverage")
    _draw_points(
        ax, rows.leverage, rows.studentized, labels=rows.indices, priorities=rows.cooks_distance
    )
    x_max = min(1.05, 1.1 * rows.leverage.max(initial=0) or 1)
    y_max = 1.15 * abs(rows.studentized).max(initial=2)
    ax.set_xlim(0, x_max)
    ax.set_ylim(-y_max, y_max)

    leverages = np.linspace(0, min(x_max, 1), 200)[1:]
    handles = []
    for distance, linestyle in _COOKS_CONTOUR_STYLES.items():
        residuals = np.sqrt(distance * rank * (1 - leverages) / leverages)
        is_visible = residuals[-1] < 0.9 * y_max
        if is_visible:
            # NaN separates the upper and lower branches of one line.
            handles += ax.plot(
                np.r_[leverages, np.nan, leverages],
                np.r_[residuals, np.nan, -residuals],
                linewidth=1.2,
                color=style.RED,
                linestyle=linestyle,
                label=f"Cook's distance {distance}",
            )
    legends.legend(ax, handles, stretch=None)


def _draw_points(
    ax: Axes, x: np.ndarray, y: np.ndarray, *, labels: np.ndarray, priorities: np.ndarray
) -> None:
    """Draw a scatter plot, with the `labels` of the points that have the highest `priorities`."""
    ax.scatter(x, y, color=style.BLUE, alpha=0.7, linewidths=0, **style.dots(max(len(x), 1)))
    ax.margins(0.07)
    labelled = np.argsort(priorities)[-_LABELLED_ROW_COUNT:]
    # In order of height, labels alternate between right and left so that they do not overlap.
    for position, index in enumerate(labelled[np.argsort(y[labelled])]):
        is_on_left = position % 2 == 1
        ax.annotate(
            str(labels[index]),
            (x[index], y[index]),
            xytext=(-4 if is_on_left else 4, 0),
            textcoords="offset points",
            ha="right" if is_on_left else "left",
            va="center",
            fontsize="x-small",
        )


def _draw_trend(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw a local linear regression of `y` on `x`, with tricube weights."""
    if len(x) < _MIN_TREND_ROWS or np.ptp(x) <= 1e-12 * abs(x).max():
        return
    sample = np.argsort(x)[:: math.ceil(len(x) / _MAX_TREND_ROWS)]
    x = x[sample]
    y = y[sample]
    points = np.unique(x[np.linspace(0, len(x) - 1, _TREND_POINT_COUNT).astype(int)])

    offsets = (x - points[:, None]) / np.ptp(x)
    bandwidths = np.maximum(np.quantile(abs(offsets), _TREND_SPAN, axis=1, keepdims=True), 1e-9)
    weights = np.maximum(1 - abs(offsets / bandwidths) ** 3, 0) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    mean_offsets = np.vecdot(weights, offsets)
    offsets -= mean_offsets[:, None]
    regularised_variances = np.vecdot(weights, offsets**2) + 1e-6 * bandwidths[:, 0] ** 2
    slopes = (weights * offsets) @ y / regularised_variances
    ax.plot(points, weights @ y - slopes * mean_offsets, color=style.RED, linewidth=1.7)
