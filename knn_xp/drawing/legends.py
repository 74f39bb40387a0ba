"""Legends that cover no data: inside the axes where there is room, and otherwise below them."""

__lazy_modules__ = ["matplotlib.collections", "matplotlib.transforms"]

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.transforms import offset_copy

from knn_xp.drawing.scales import OFF_SCALE
from knn_xp.drawing.style import LITERAL, OWN_FIGURES, Axes

_PLACES = (
    *("upper right", "upper left", "upper center", "lower right", "lower left"),
    *("center right", "center left", "lower center"),
)
_MOST_INSIDE = 8
# Laying a figure out for each legend would take time as the square of its panels.
_MOST_PANELS_LAID_OUT = 2
# The axis grows by a tenth at a time.
_MOST_STRETCHES = 3
# Points kept clear around a legend: enough for a marker, and for the layout to move the axes.
_CLEARANCE = 7


def legend(ax: Axes, handles: Sequence[Any], stretch: str | None = "y", **options: Any) -> None:
    """A legend of `handles`, after whatever else on `ax` has a label.

    The axis named by `stretch` grows a little to make room. With None, the legend goes below.
    """
    own = {handle.get_label() for handle in handles}
    earlier = zip(*ax.get_legend_handles_labels(), strict=True)
    handles = [*{label: h for h, label in earlier if label not in own}.values(), *handles]
    handles.sort(key=lambda handle: handle.get_label().startswith(OFF_SCALE))
    if not handles:
        return
    figure = ax.get_figure(root=True)
    panels = [each for each in figure.axes if each.get_subplotspec()]
    if (layout := figure.get_layout_engine()) and len(panels) <= _MOST_PANELS_LAID_OUT:
        layout.execute(figure)  # long names on an axis take room from the data
    if stretch and len(handles) <= _MOST_INSIDE:
        box = _made(ax.legend, handles, **options)
        box.set_in_layout(False)
        if _find_room(ax, box, stretch):
            return
    _below(ax, handles, **options)


def shared(figure: Any, handles: Sequence[Any]) -> None:
    """One legend under all the panels of a `figure` whose layout is constrained."""
    _in_columns(figure.legend, handles, 0.96 * figure.bbox.width, loc="outside lower center")


def _made(make: Callable[..., Any], handles: Sequence[Any], **options: Any) -> Any:
    look = {"fontsize": "small", "edgecolor": "none", "handlelength": 2.6, "columnspacing": 1.2}
    # Labels that are passed by name are kept even if they start with an underscore.
    box = make(handles, [handle.get_label() for handle in handles], **look | options)
    for text in box.get_texts():
        text.set(**LITERAL)
    return box


def _in_columns(
    make: Callable[..., Any], handles: Sequence[Any], width: float, **options: Any
) -> Any:
    """A legend of as many columns as fit in `width` pixels."""
    box = _made(make, handles, **options)
    columns = min(len(handles), int(width / box.get_window_extent().width) + 2)
    while True:
        box.remove()
        box = _made(make, handles, ncols=columns, **options)
        if columns == 1 or box.get_window_extent().width <= width:
            return box
        columns -= 1


def _find_room(ax: Axes, box: Any, stretch: str) -> bool:
    """Move `box` to a free place. If there is none, leave the limits as they were."""
    ax.autoscale_view()
    limits, set_limits = getattr(ax, f"get_{stretch}lim")(), getattr(ax, f"set_{stretch}lim")
    scale = getattr(ax, f"{stretch}axis").get_transform()
    low, high = scale.transform(np.array(limits))
    places = {}
    for place in _PLACES:
        box.set_loc(place)
        places[place] = box.get_window_extent().padded(_CLEARANCE * ax.figure.dpi / 72)
    if box.get_window_extent().width > ax.bbox.width:
        return False
    # A larger range would leave the marks of points that are off the scale in the wrong place.
    cut = any(text.get_text().startswith(OFF_SCALE) for text in box.get_texts())
    for step in range(1 if cut else 1 + _MOST_STRETCHES):
        if step:
            set_limits(
                *scale.inverted().transform(np.array([low, high + step * (high - low) / 10]))
            )
        for place, covered in places.items():
            if not _holds_data(ax, covered):
                box.set_loc(place)
                return True
    set_limits(*limits)
    return False


def _holds_data(ax: Axes, area: Any) -> bool:
    """Whether any line, dot, band or box lies in this `area` of pixels."""

    def crosses(path: Any, artist: Any, filled: bool) -> bool:
        path = artist.get_transform().transform_path(path)
        return len(path) > 0 and path.intersects_bbox(area, filled=filled)

    for line in ax.lines:
        if line.get_linestyle() != "None" and crosses(line.get_path(), line, False):
            return True
        if area.count_contains(line.get_transform().transform(line.get_xydata())):
            return True
    for each in ax.collections:
        if isinstance(each, PathCollection):
            if area.count_contains(each.get_offset_transform().transform(each.get_offsets())):
                return True
        elif any(crosses(x, each, isinstance(each, PolyCollection)) for x in each.get_paths()):
            return True
    # What lies at the very back is only shading.
    return any(crosses(patch.get_path(), patch, True) for patch in ax.patches if patch.zorder > 0)


def _below(ax: Axes, handles: Sequence[Any], **options: Any) -> None:
    figure, labels = ax.get_figure(root=True), ax.xaxis.get_tightbbox()
    drop = (ax.bbox.y0 - labels.y0 if labels else 0) / figure.dpi
    anchor = offset_copy(ax.transAxes, figure, y=-drop)
    options |= {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": anchor}
    height = _in_columns(ax.legend, handles, ax.bbox.width, **options).get_window_extent().height
    if figure in OWN_FIGURES:
        OWN_FIGURES.discard(figure)  # a later legend only replaces this one
        figure.set_figheight(figure.get_figheight() + height / figure.dpi)
    elif figure.get_layout_engine() is None and (cell := ax.get_subplotspec()):
        # Nothing else will make room, so the axes give up their lowest part.
        whole = cell.get_position(ax.figure)
        taken = min(height / ax.figure.bbox.height, whole.height / 2)
        ax.set_position([whole.x0, whole.y0 + taken, whole.width, whole.height - taken])
        ax.set_in_layout(True)
