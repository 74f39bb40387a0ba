"""A classifier's regions in the plane, with the Bayes boundary."""

__lazy_modules__ = ["matplotlib.colors"]

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb

from knn_xp.backend import to_host
from knn_xp.backend.libraries import aligned
from knn_xp.drawing import legends, style
from knn_xp.drawing.style import Axes
from knn_xp.models.external.estimator import as_models
from knn_xp.models.fitted import FittedModel
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.results.plots import rows

_GRID_SIZE = 300
_MAX_CLASSES = 56


def regions(
    X: Any,
    y: Any,
    model: Any,
    ax: Axes = None,
    *,
    truth: Problem | None = None,
    loss: Any = "zero_one",
    **options: Any,
) -> Axes:
    """Draw the training rows over the decision regions of a classifier with two features.

    Parameters
    ----------
    X, y : (n, 2) and (n,)
        The training rows and their class labels.
    model : model or scikit-learn style classifier
        It must have exactly one setting.
    ax : Matplotlib axes, optional
        The axes to draw on. By default a new figure is created.
    truth : Problem, optional
        A problem with `probabilities`, whose Bayes boundary under `loss` is drawn.
    loss : "zero_one" or (classes, classes), default "zero_one"
        A matrix holds costs, with a row for each true class.
    **options
        The other keywords of `Model.fit`.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> from matplotlib.figure import Figure
    >>> problem = problems.mixture()
    >>> ax = regions(*problem.sample(200), KNN(k=15), Figure().subplots(), truth=problem)
    >>> ax.get_legend_handles_labels()[1]
    ['Class 0', 'Class 1', 'Bayes boundary']
    """
    X, y = aligned(X=X, y=y)
    rule = Loss.checked(loss, labelled=True)
    models = as_models(model)
    x, labels = rows.convert_features(X, 2, "regions")
    names = [name for entry in models for name in rows.list_setting_names(entry)]
    if len(names) > 1:
        raise ValueError(f"model has {len(names)} settings; plots.regions draws one on each ax.")
    if not rule.classifies:
        raise ValueError(f"loss={loss!r} has no regions; use 'zero_one' or a cost matrix.")
    if truth is not None and not (isinstance(truth, Problem) and truth.classifies):
        raise ValueError("truth must be a Problem with probabilities=, such as problems.mixture().")
    fitted = models[0].fit(X, y, loss=loss, **options)
    classes = fitted.classes
    if classes is None or fitted.data.y.shape[::2] != (1, 1) or len(classes) > _MAX_CLASSES:
        raise ValueError(f"plots.regions needs y as one column of at most {_MAX_CLASSES} classes.")
    grid = make_plane_grid(x, _GRID_SIZE)
    (class_indices,) = predict_class_indices(fitted, grid)
    ax = draw_labelled_rows(ax, x, labels, fitted, grid, truth)
    shade_regions(ax, grid, class_indices)
    ax.set_title(style.shortened(names[0]), **style.LITERAL)
    return ax


class PlaneGrid(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    points: np.ndarray
    """`(len(y) * len(x), 2)`: every combination, with x varying fastest."""


def make_plane_grid(x: np.ndarray, size: int) -> PlaneGrid:
    """Make a grid of `size` by `size` points that covers the rows `x` `(n, 2)`."""
    x_grid, y_grid = (rows.make_grid(column, 0.05, size) for column in x.T)
    return PlaneGrid(x_grid, y_grid, np.stack(np.meshgrid(x_grid, y_grid), axis=-1).reshape(-1, 2))


def predict_class_indices(fitted: FittedModel, grid: PlaneGrid) -> np.ndarray:
    """Return the index of the predicted class, `(settings, len(grid.y), len(grid.x))`."""
    assert fitted.classes is not None
    labels = to_host(fitted.predict(fitted.ctx.asarray(grid.points)))
    return np.searchsorted(fitted.classes, labels).reshape(-1, len(grid.y), len(grid.x))


def shade_regions(ax: Axes, grid: PlaneGrid, class_indices: np.ndarray) -> list[Any]:
    """Tint and outline the regions of one setting's `class_indices`; return the artists."""
    colours = [to_rgb(style.look(index)["color"]) for index in range(class_indices.max() + 1)]
    tints = 1 - 0.2 * (1 - np.array(colours))
    extent = (*grid.x[[0, -1]], *grid.y[[0, -1]])
    image = ax.imshow(
        tints[class_indices], origin="lower", extent=extent, aspect="auto", interpolation="nearest"
    )
    artists = [image]
    # The outlines lie below the Bayes boundary.
    line_style = {"colors": style.GREY, "linewidths": 0.7, "zorder": 1.9}
    for index in np.unique(class_indices):
        indicator = (class_indices == index).astype(float)
        if np.ptp(indicator):
            artists.append(ax.contour(grid.x, grid.y, indicator, [0.5], **line_style))
    return artists


def draw_labelled_rows(
    ax: Axes,
    x: np.ndarray,
    labels: list[str],
    fitted: FittedModel,
    grid: PlaneGrid,
    truth: Problem | None,
) -> Axes:
    """Draw the training rows `x` of `fitted` by class, the Bayes boundary and the legend."""
    ctx = fitted.ctx
    rule = fitted.data.loss
    classes = fitted.classes
    assert classes is not None

    ax = style.axes(ax, labels[0], labels[1], grid=None)
    handles = []
    observed = to_host(fitted.data.y).ravel()
    for index, label in enumerate(classes.tolist()):
        class_style = style.look(index)
        name = style.shortened(label) if isinstance(label, str) else f"Class {label}"
        fill = "white" if index % 2 else class_style["color"]
        marker_style = {
            "marker": class_style["marker"],
            "edgecolors": class_style["color"],
            "facecolors": fill,
        }
        handles.append(
            ax.scatter(*x[observed == index].T, label=name, **marker_style, **style.dots(len(x)))
        )
    if truth is not None:
        probabilities = truth.class_probabilities(ctx.asarray(grid.points[None]), ctx)
        rule.check_classes(probabilities.shape[-1])
        probabilities = ctx.xp.reshape(probabilities, (len(grid.y), len(grid.x), -1))
        risks = to_host(rule.risks(probabilities, ctx))
        bayes_classes = to_host(rule.decide(probabilities, ctx))
        handles += _draw_bayes_boundary(ax, grid.x, grid.y, risks, bayes_classes)
    marker_scale = (style.dots(1)["s"] / style.dots(len(x))["s"]) ** 0.5
    legends.legend(
        ax, handles, stretch=None, markerscale=marker_scale, handlelength=1.6, handletextpad=0.3
    )
    return ax


def _draw_bayes_boundary(
    ax: Axes, x_grid: np.ndarray, y_grid: np.ndarray, risks: np.ndarray, bayes_classes: np.ndarray
) -> list[Any]:
    """Where the two cheapest classes cost the same. Taking pairs draws each line only once."""
    for a, b in combinations(np.unique(bayes_classes), 2):
        risk_difference = np.ma.masked_where(
            (bayes_classes != a) & (bayes_classes != b), risks[..., a] - risks[..., b]
        )
        ax.contour(
            x_grid, y_grid, risk_difference, [0], colors=style.INK, linewidths=1.8, linestyles="--"
        )
    return ax.plot([], [], "--", color=style.INK, linewidth=1.8, label="Bayes boundary")
