"""A grid of panels: its axes, their scales, and the labels that they share."""

__lazy_modules__ = ["matplotlib.pyplot"]

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from knn_xp.drawing import legends, scales, style
from knn_xp.drawing.style import LITERAL, Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.levels import format_level, is_numeric
from knn_xp.results.plots import curves

_MAX_PANELS = 144
_DOMINANT_RATIO = 20


def has_dominant_cell(studies: set[Estimates]) -> bool:
    """Whether even the best setting of some cell is surely far worse than that of most cells.

    That error is then no outlier, so the cell must stay on the scale.
    """
    errors, se = np.array([(study.best.error, study.best.error_se) for study in studies]).T
    median = np.quantile(errors, 0.5, method="lower")
    return bool(np.any((errors > _DOMINANT_RATIO * median) & (se < errors / 4)))


def share_scale(
    panels: np.ndarray, estimates: list[Any], log: bool | None, shows_rate: bool
) -> list[Any]:
    """Give a row of panels one scale, and return the legend handles of what lies beyond it."""
    for panel in panels:
        curves.scale_errors(panel, "y", estimates, log)
    lines = (line for panel in panels for line in panel.lines)
    off_scale_lines = [line for line in lines if line.get_label().startswith(scales.OFF_SCALE)]
    if log is None and shows_rate and not off_scale_lines:
        return share_scale(panels, estimates, log=True, shows_rate=False)
    return off_scale_lines


def make_panels(ax: Axes, rows: int, columns: int) -> np.ndarray:
    """The axes `(rows, columns)`: those that were given, or those of a new figure."""
    if ax is not None:
        if np.size(ax) != rows * columns:
            raise ValueError(
                f"The plot has {rows} by {columns} panels, but ax holds {np.size(ax)} axes; give "
                "an array of as many, or none."
            )
        return np.reshape(ax, (rows, columns))
    if rows * columns == 1:
        return np.array([[style.axes(None, "", "")]])
    if rows * columns > _MAX_PANELS:
        raise ValueError(
            f"{rows} by {columns} panels exceed the limit of {_MAX_PANELS}; put the factor with "
            "many levels on the x axis."
        )
    size = max(6.4, 0.8 + 3.1 * columns), 1.6 + 2.5 * rows
    axis_options: dict[str, Any] = {"sharex": True, "sharey": "row", "squeeze": False}
    return plt.subplots(rows, columns, figsize=size, layout="constrained", **axis_options)[1]


def label_levels(ax: Axes, levels: list[Any]) -> None:
    """Put the levels along the x axis, unless they are numbers that would overlap."""
    names = [style.shortened(format_level(level), 20) for level in levels]
    if is_numeric(levels):
        spacings = np.diff(ax.xaxis.get_transform().transform(np.array(levels, float)))
        if np.all(spacings > 0.035 * max(map(len, names)) * spacings.sum()) and len(levels) <= 10:
            ax.set_xticks(levels, names)
    else:
        rotation = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 24 else {}
        ax.set_xticks(range(len(names)), names, **LITERAL, **rotation)
        ax.set_xlim(-0.3, len(names) - 0.7)


def label_outer_panels(panels: np.ndarray, handles: list[Any], title: str | None) -> None:
    """Label the outer edge of the grid. With a `title`, the whole figure is the grid's."""
    figure = panels[0, 0].figure
    label = panels[0, 0].get_ylabel()
    for (i, j), panel in np.ndenumerate(panels):
        panel.xaxis.label.set_visible(i == len(panels) - 1)
        panel.yaxis.label.set_visible(j == 0 and title is None)
    if title is None:
        legends.legend(panels[-1, 0], handles)
        return
    figure.suptitle(style.shortened(title, 70), **LITERAL)
    figure.supylabel(label, fontsize="medium", **LITERAL)
    legends.shared(figure, handles)
