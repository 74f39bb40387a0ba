"""The palette, labelled axes, and text that is never markup."""

__lazy_modules__ = ["matplotlib.pyplot"]

from typing import Any
from weakref import WeakSet

import matplotlib.pyplot as plt
import numpy as np

Axes = Any

# Okabe and Ito's colours, then three of Paul Tol's, which the colour-blind can tell apart. A
# marker or a dash always repeats what a colour says.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C7A00"),
    *("#332288", "#882255", "#555555"),
)
BLUE, RED, GREEN, PINK, ORANGE = COLOURS[:5]
INK, GREY = "#1A1A1A", "#767676"
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*", "p")
DASHES = ("-", (0, (5, 2)), (0, (4, 1.2, 1, 1.2)), (0, (1, 1.2)))

# Matplotlib would read what lies between two dollar signs as a formula.
LITERAL = {"parse_math": False, "usetex": False}

OWN_FIGURES: WeakSet[Any] = WeakSet()
"""Those that `axes` made, whose size is ours to change."""

_MOST_DOTS = 5000


def look(number: int) -> dict[str, Any]:
    """The colour, marker and dash of the series with this number."""
    choices: dict[str, Any] = {"color": COLOURS, "marker": MARKERS, "linestyle": DASHES}
    return {name: each[number % len(each)] for name, each in choices.items()}


def dots(n: int) -> dict[str, Any]:
    """Scatter options under which `n` rows leave the rest of the picture in sight."""
    return {"s": float(np.clip(4000 / n, 2, 26)), "rasterized": n > _MOST_DOTS}


def axes(ax: Axes, xlabel: str, ylabel: str, grid: str | None = "y", height: float = 4.8) -> Axes:
    """`ax`, or the axes of a new figure of this `height` in inches, labelled."""
    if ax is None:
        ax = plt.subplots(figsize=(7.6, height), layout="constrained")[1]
        OWN_FIGURES.add(ax.figure)
    ax.set_xlabel(xlabel, **LITERAL)
    ax.set_ylabel(ylabel, **LITERAL)
    if grid:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis=grid, color="#E6E6E6", linewidth=0.8)
        ax.set_axisbelow(True)
    return ax


def shortened(label: str, most: int = 56) -> str:
    """`label` on one line. The middle goes, since estimators differ at either end."""
    label = " ".join(label.split())
    return label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"
