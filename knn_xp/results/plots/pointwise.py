"""A study of one feature: the error and its parts at each point."""

from typing import Any

import numpy as np

from knn_xp.drawing import legends, style
from knn_xp.drawing.style import Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.plots import curves
from knn_xp.results.plots.terms import format_axis_label, keep_totals, select_settings, select_terms
from knn_xp.results.statistics import PointAverage


def draw_pointwise(
    ax: Axes, result: Estimates, settings: Any, requested_terms: Any, log: bool | None
) -> Axes:
    points = result.points
    if points is None:
        raise ValueError("x='point' needs a simulation or a resampling; this study has no points.")
    if points.shape[1] != 1:
        raise ValueError(
            f"x='point' needs one feature, and this study has {points.shape[1]}; see "
            "table(per_point=True) for the terms at each point."
        )
    if settings is None and len(result.settings) <= curves.MAX_DECOMPOSED_CURVES:
        rows = list(range(len(result.settings)))
    else:
        rows = select_settings(result, settings)
    point_statistics = {
        name: x for name, x in result.statistics.items() if isinstance(x, PointAverage)
    }
    # Beside bias², the bias is signed and not in the units of the error.
    excluded = ["mse", "bias"] if "bias2" in point_statistics else ["mse"]
    terms = select_terms(result, requested_terms, excluded=excluded, candidates=point_statistics)
    if requested_terms is None and len(rows) > curves.MAX_DECOMPOSED_CURVES:
        terms = keep_totals(terms)

    order = np.argsort(points[:, 0])
    setting_curves = []
    for row in rows:
        estimates = {}
        for name in terms:
            statistic = point_statistics[name]
            estimates[name] = np.array([statistic.points[row], statistic.points_se[row]])[:, order]
        label = style.shortened(str(result.settings[row]))
        setting_curves.append(curves.Curve(label, points[order, 0], estimates))
    is_signed_bias = list(terms) == ["bias"] and "bias2" in point_statistics
    ax = style.axes(ax, "x", format_axis_label(result, ["Bias"] if is_signed_bias else terms))
    handles = curves.draw_curves(ax, setting_curves, terms, scale=False)
    if len(rows) == 1 and setting_curves[0].label not in [handle.get_label() for handle in handles]:
        handles[:0] = ax.plot([], [], " ", label=setting_curves[0].label)
    curves.scale_errors(
        ax, "y", [curve.estimates for curve in setting_curves], False if is_signed_bias else log
    )
    legends.legend(ax, handles)
    return ax
