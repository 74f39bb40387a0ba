"""The predictions that a study kept at one point, as box plots around the truth."""

import math
import numbers

import numpy as np

from knn_xp.backend.scalars import whole_number
from knn_xp.drawing import legends, scales, style
from knn_xp.drawing.style import Axes
from knn_xp.results.estimates import Estimates
from knn_xp.results.plots.listing import compute_model_positions
from knn_xp.results.plots.terms import group_rows_by_model
from knn_xp.results.statistics import PointAverage

_MAX_NAMES = 15


def predictions(
    result: Estimates, ax: Axes = None, *, point: int = 0, truth: float | None = None
) -> Axes:
    """Draw a box plot of each setting's predictions at one point.

    A box's offset from the truth shows the bias, and its height shows the variance.

    Parameters
    ----------
    result : Result
        A regression result of `simulate` or `resample`, run with `keep_predictions=True`.
    ax : Matplotlib axes, optional
        The axes to draw on. By default a new figure is created.
    point : int, default 0
        The index of the point in `result.points`.
    truth : float, optional
        The true value, drawn as a line. By default it is taken from a squared-loss simulation.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_xp import KNN, problems, simulate
    >>> from matplotlib.figure import Figure
    >>> study = simulate(problems.cosine_cubic(), KNN([1, 9]), 80, at=[0.3], keep_predictions=True)
    >>> predictions(study, Figure().subplots()).get_ylabel()
    'Prediction at x = 0.3'
    """
    if not (isinstance(result, Estimates) and result.about.get("keeps_predictions")):
        raise ValueError(
            "No predictions were kept; simulate or resample with keep_predictions=True."
        )
    if result.points is None:
        raise ValueError("Cross-validation has no repeated predictions to box; use resample.")
    if result.about.get("classes") is not None:
        raise ValueError(
            "These predictions are classes, which have no box plot; see plots.regions."
        )
    points = result.state["points"]
    settings = result.settings
    point = whole_number("point", point, 0)
    if point >= len(points):
        raise ValueError(f"point={point} must be a row of result.points, 0 to {len(points) - 1}.")
    if truth is not None and not (isinstance(truth, numbers.Real) and math.isfinite(truth)):
        raise ValueError(f"truth={truth!r} must be a finite number: the truth at that point.")
    fit_predictions = result.predictions[:, :, point]
    if truth is None and "bias2" in result.statistics:
        bias = result.statistics["bias"]
        assert isinstance(bias, PointAverage)
        stablest_row = np.argmin(np.ptp(fit_predictions, axis=0))
        truth = fit_predictions[:, stablest_row].mean() - bias.points[stablest_row, point]

    is_one_grid = len({s.model for s in settings}) == 1 and settings[0].has_value
    location = f"x = {points[point, 0]:g}" if points.shape[1] == 1 else f"point {point}"
    ax = style.axes(
        ax, settings[0].parameter if is_one_grid else "Setting", f"Prediction at {location}"
    )
    positions = np.arange(len(settings))
    widths = np.ones(len(settings))
    names = [s.value_text if is_one_grid else str(s) for s in settings]
    if len(settings) > _MAX_NAMES and not is_one_grid:
        positions, widths = compute_model_positions(result)
        names = list(group_rows_by_model(result))
        ax.set_xlabel("Model, with its settings in order")
    artists = ax.boxplot(
        fit_predictions,
        positions=positions,
        widths=0.55 * widths,
        manage_ticks=False,
        patch_artist=True,
        showmeans=True,
        boxprops={"facecolor": "#CFE5F3", "edgecolor": style.BLUE},
        medianprops={"color": style.BLUE, "linewidth": 2},
        meanprops={
            "marker": "D",
            "markersize": 4 if len(settings) <= 40 else 2,
            "color": style.INK,
            "mfc": style.INK,
            "mec": "none",
        },
        flierprops={"marker": ".", "markersize": 4, "mfc": style.GREY, "mec": "none"},
    )
    handles = artists["means"][:1]
    handles[0].set_label("Mean")
    if truth is not None:
        label = f"Truth = {truth:.4g}"
        handles.append(ax.axhline(truth, color=style.RED, linestyle=style.DASHES[1], label=label))
    _limit_y_axis(ax, fit_predictions, truth)
    ticks = range(0, len(names), math.ceil(len(names) / _MAX_NAMES))
    rotation = {} if is_one_grid else {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(
        ticks, [style.shortened(names[i], 30) for i in ticks], **rotation, **style.LITERAL
    )
    prefix = f"{style.shortened(settings[0].model)}: " if is_one_grid else ""
    ax.set_title(f"{prefix}{len(fit_predictions):,} fits to {result.n:,} rows", **style.LITERAL)
    legends.legend(ax, handles)
    return ax


def _limit_y_axis(ax: Axes, fit_predictions: np.ndarray, truth: float | None) -> None:
    """Keep the axis near the truth and the boxes that are neither very tall nor very far."""
    low, middle, high = np.quantile(fit_predictions, [0.05, 0.5, 0.95], axis=0)
    centre = np.median(middle) if truth is None else truth
    distances = np.maximum(abs(low - centre), abs(high - centre))
    reference_distance = np.quantile(distances, 0.25, method="lower")
    is_typical = (high - low <= 10 * reference_distance) & (distances <= 1000 * reference_distance)
    visible_values = np.r_[low[is_typical], high[is_typical], centre]
    if np.ptp(visible_values) > 1e-8 * abs(centre):
        scales.keep_near(ax, visible_values, 0.5)
    scales.mark_beyond(ax, "y")
