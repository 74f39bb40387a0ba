"""The explorer's panels. Each is drawn once, and returns a function that shows one setting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from knn_xp.drawing import legends, scales, style
from knn_xp.drawing.style import Axes
from knn_xp.models import Model
from knn_xp.problems import Problem
from knn_xp.results import Result
from knn_xp.results.plots import curves, decisions, fitted, rows

type ShowSetting = Callable[[int], None]
"""Updates a panel's artists for the setting with this row index in the study's table."""

_POINT_COUNT = 400
_GRID_SIZE = 120
_OTHER_DRAWS = 10


def draw_study_panel(ax: Axes, study: Result) -> ShowSetting:
    """Draw the study's errors. The first line of `ax` is a marker that follows the setting."""
    if len(study.settings) == 1:
        study.plot(ax)
        return lambda row: None
    (marker,) = ax.plot([], [], "o", label="Shown on the left", zorder=3, **curves.MARKED_MARKER)
    marker.set(clip_on=False, in_layout=False)
    study.plot(ax)
    x, y = curves.get_setting_positions(ax)
    # A setting that is off the scale, or is drawn as a horizontal line, is marked at the edge.
    x_limits = sorted(ax.get_xlim())
    x = np.clip(np.nan_to_num(x, nan=x_limits[1]), *x_limits)
    y = np.clip(y, *sorted(ax.get_ylim()))
    return lambda row: marker.set_data([x[row]], [y[row]])


def draw_fit_panel(
    ax: Axes, problem: Problem, models: Sequence[Model], n: int, *, seed: int, replicate: int
) -> ShowSetting:
    """Draw a curve for one feature, regions for classes in two, and otherwise fit against truth."""
    X, y = problem.sample(n, seed=seed, replicate=replicate)
    if problem.classifies and X.shape[1] == 2:
        return _draw_regions(ax, problem, models, X, y)
    draws = range(replicate, replicate + 1 + _OTHER_DRAWS)
    X, y = fitted.sample_training_sets(problem, n, seed, draws)
    draw_panel = _draw_curves if X.shape[2] == 1 else _draw_fit_against_truth
    return draw_panel(ax, problem, models, X, y)


def _draw_regions(
    ax: Axes, problem: Problem, models: Sequence[Model], X: np.ndarray, y: np.ndarray
) -> ShowSetting:
    grid = decisions.make_plane_grid(X, _GRID_SIZE)
    fits = [model.fit(X, y, loss="zero_one") for model in models]
    class_indices = np.concatenate([decisions.predict_class_indices(fit, grid) for fit in fits])
    decisions.draw_labelled_rows(ax, X, ["x₁", "x₂"], fits[0], grid, problem)
    artists: list[Any] = []

    def show_setting(row: int) -> None:
        for artist in artists:
            artist.remove()
        artists[:] = decisions.shade_regions(ax, grid, class_indices[row])

    return show_setting


def _draw_curves(
    ax: Axes, problem: Problem, models: Sequence[Model], X: np.ndarray, y: np.ndarray
) -> ShowSetting:
    """Draw the first of the training sets `X` and `y`, its fit, and thin lines for the others."""
    grid = rows.make_grid(X, 0, _POINT_COUNT)
    predictions = fitted.predict_curves(models, X, y, grid[:, None], problem.classifies)
    truth = fitted.evaluate_truth(problem, grid[:, None])

    # The lines start at the truth, so that the axis limits do not depend on the setting.
    style.axes(ax, "x", "P(class 1)" if problem.classifies else "y")
    initial_curves = np.tile(truth[:, None], _OTHER_DRAWS)
    other_lines = ax.plot(grid, initial_curves, color=style.BLUE, linewidth=0.8, alpha=0.2)
    other_lines[0].set_label("Fits to other draws")
    line_style = {"color": style.BLUE, "label": "Fit"}
    truth_line, fit_line = fitted.draw_fits(
        ax, grid, truth, truth[None, None], [line_style], (X[0], y[0])
    )
    # Below the axes, the legend does not move with the sliders.
    legends.legend(ax, [truth_line, fit_line, other_lines[0]], stretch=None)

    def show_setting(row: int) -> None:
        for line, values in zip([fit_line, *other_lines], predictions[:, row], strict=True):
            line.set_ydata(values)

    return show_setting


def _draw_fit_against_truth(
    ax: Axes, problem: Problem, models: Sequence[Model], X: np.ndarray, y: np.ndarray
) -> ShowSetting:
    """Fit the first of the training sets `X` and `y`, and predict rows of the others."""
    new_rows = X[1:].reshape(-1, X.shape[2])[:_POINT_COUNT]
    truth = fitted.evaluate_truth(problem, new_rows)
    predictions = fitted.predict_curves(models, X[0], y[0], new_rows, problem.classifies)

    style.axes(ax, "True P(class 1)" if problem.classifies else "True mean of y", "Fit")
    ax.update_datalim([(truth[0], predictions.min()), (truth[0], predictions.max())])
    marker_style = {"color": style.BLUE, "label": "New rows"} | style.dots(len(new_rows))
    markers = ax.scatter(truth, truth, **marker_style)
    ends = [truth.min(), truth.max()]
    (diagonal,) = ax.plot(ends, ends, color=style.INK, label="A perfect fit")
    scales.keep_near(ax, np.r_[truth, y[0]], 0.6)
    legends.legend(ax, [markers, diagonal], stretch=None)
    return lambda row: markers.set_offsets(np.column_stack([truth, predictions[row]]))
