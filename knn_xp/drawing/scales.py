"""The scale and limits of an axis, and marks for what lies beyond them."""

__lazy_modules__ = ["matplotlib.lines", "matplotlib.ticker"]

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from knn_xp.drawing.style import GREY, Axes

OFF_SCALE = "Off the scale"


def scale_x(ax: Axes, x: np.ndarray) -> None:
    """A log scale for values that crowd at the low end, and whole ticks for whole values."""
    x, positive = np.unique(x), x[x > 0]
    if len(positive) and x[-1] >= 10 * positive.min() and np.median(x) < 0.4 * x[-1]:
        logarithmic(ax, "x", x, positive.min())
    elif np.all(x % 1 == 0):
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def logarithmic(ax: Axes, axis: str, values: np.ndarray, least: float) -> None:
    """A log scale, which is linear around zero if any of `values` is below `least`."""
    set_scale, ticks = getattr(ax, f"set_{axis}scale"), getattr(ax, f"{axis}axis")
    if values.min() < least:
        set_scale("symlog", linthresh=10 ** np.floor(np.log10(least)), linscale=0.5)
    else:
        set_scale("log")
        ticks.set_minor_formatter(NullFormatter())
        if (ratio := values.max() / values.min()) < 1000:
            ticks.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio <= 100 else (1, 3)))
    ticks.set_major_formatter(StrMethodFormatter("{x:g}"))


def show(ax: Axes, axis: str, low: float, high: float, every_line: bool) -> None:
    """Set the limits around `low` to `high`, and if asked around `every_line` on `ax` too.

    Limits that were set before, as by another study on shared axes, only grow.
    """
    along, shown = "xy".index(axis), [low, high]
    level = ax.get_yaxis_transform() if axis == "y" else ax.get_xaxis_transform()
    for line in ax.lines if every_line else ():
        if any(line.get_transform() is each for each in (ax.transData, level)):
            shown += [x for x in line.get_xydata()[:, along] if np.isfinite(x)]
    span = np.ptp(shown) or 1.0
    low, high = min(shown) - 0.02 * span, max(shown) + 0.05 * span
    if not getattr(ax, f"get_autoscale{axis}_on")():
        before = getattr(ax, f"get_{axis}lim")()
        low, high = min(low, *before), max(high, *before)
    getattr(ax, f"set_{axis}lim")(low, high)


def keep_near(ax: Axes, usual: np.ndarray, margin: float) -> None:
    """Let the y axis pass the range of the `usual` values by at most `margin` times that range."""
    (low, high), reach = ax.get_ylim(), margin * np.ptp(usual)
    least, most = usual.min() - reach, usual.max() + reach
    if reach > 0 and (low < least or high > most):
        ax.set_ylim(max(low, least), min(high, most))


def mark_beyond(ax: Axes, axis: str) -> None:
    """Put an arrowhead at the end of `axis` for each point of a line that lies past that end."""
    along, (low, high) = "xy".index(axis), getattr(ax, f"get_{axis}lim")()
    edge = ax.get_xaxis_transform() if axis == "y" else ax.get_yaxis_transform()
    look: dict[str, Any] = {"linestyle": "none", "clip_on": False, "in_layout": False}
    heads, missed = ("<>", "v^")[along], []
    for line in list(ax.lines):
        if axis == "y" and line.get_transform() is ax.get_yaxis_transform():
            points, transform = line.get_xydata()[1:], ax.transAxes  # a level line
        elif line.get_transform() is ax.transData:
            points, transform = line.get_xydata(), edge
        else:
            continue
        for end, beyond in enumerate([points[:, along] < low, points[:, along] > high]):
            if len(marks := points[beyond]):
                missed += marks[:, along].tolist()
                marks[:, along] = end
                pen: dict[str, Any] = look | {"color": line.get_color(), "marker": heads[end]}
                pen |= {"markerfacecolor": line.get_markerfacecolor(), "zorder": line.zorder}
                # `plot` would take the marks for data, and widen the other axis.
                ax.add_artist(Line2D(marks[:, 0], marks[:, 1], transform=transform, **pen))
    if missed:
        farthest = max(missed, key=abs)
        label = f"{OFF_SCALE}, as far as {farthest:.3g}"
        ax.plot([], [], color=GREY, marker=heads[int(farthest > high)], label=label, **look)
