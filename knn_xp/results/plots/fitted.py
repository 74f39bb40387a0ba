"""Fitted curves of one feature, over the data and the truth."""

__lazy_modules__ = ["matplotlib"]

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps

from knn_xp.backend import Context, to_host
from knn_xp.backend.inputs import as_targets
from knn_xp.backend.libraries import aligned
from knn_xp.backend.scalars import whole_number
from knn_xp.drawing import legends, scales, style
from knn_xp.drawing.style import Axes
from knn_xp.models import Model
from knn_xp.models.external.estimator import as_models
from knn_xp.problems import Problem
from knn_xp.results.plots import rows

_POINT_COUNT = 800
_LABELLED_SHADE_COUNT = 7
_MAX_THIN_LINES = 400


def fits(
    X: Any, y: Any, models: Any, ax: Axes = None, *, truth: Any = None, **options: Any
) -> Axes:
    """Draw the training rows of one feature, the fit of every setting, and the truth.

    Parameters
    ----------
    X, y : (n,) or (n, 1), and (n,)
        The training data.
    models : model, list of models, or dict of models by name
        A scikit-learn style estimator also counts as a model. More than ten settings get a colour
        gradient or, if there are more than two models, one colour for each model.
    ax : Matplotlib axes, optional
        The axes to draw on. By default a new figure is created.
    truth : Problem or function, optional
        The true curve. A function maps `(rows, 1)` to `(rows,)`.
    **options
        The keywords of `Model.fit`, such as `loss="absolute"`.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> from matplotlib.figure import Figure
    >>> problem = problems.cosine_cubic()
    >>> ax = fits(*problem.sample(80), KNN(k=[1, 10]), Figure().subplots(), truth=problem)
    >>> ax.get_legend_handles_labels()[1]
    ['Truth', 'KNN k=1', 'KNN k=10']
    """
    X, y = aligned(X=X, y=y)
    ctx = Context.of(X, y)
    models = as_models(models)
    x, (label,) = rows.convert_features(X, 1, "fits")
    observed, has_several_targets = as_targets(y, x, ctx)
    if has_several_targets or observed.ndim > 2:
        raise ValueError(f"y has shape {observed.shape}; plots.fits needs one target, (rows,).")
    grid = rows.make_grid(x, 0, _POINT_COUNT)
    curves = predict_curves(models, X, y, ctx.asarray(grid[:, None]), False, **options)
    true_values = None if truth is None else evaluate_truth(truth, ctx.asarray(grid[:, None]))

    ax = style.axes(ax, label, rows.get_column_name(y, "y"))
    data = x, to_host(observed)
    legends.legend(
        ax, draw_fits(ax, grid, true_values, curves[None, ...], choose_line_styles(models), data)
    )
    return ax


def training_sets(
    problem: Problem,
    models: Any,
    n: int | None = None,
    ax: Axes = None,
    *,
    replicates: int = 20,
    seed: int = 0,
    **options: Any,
) -> Axes:
    """Draw the fits to several training sets, their mean, and the truth.

    The spread of the thin lines shows the variance. The distance of their mean from the truth
    shows the bias.

    Parameters
    ----------
    problem : Problem
        A problem with one feature. For classes, the fits estimate P(class 1).
    models : model, list of models, or dict of models by name
        As in `fits`.
    n : int, optional
        The number of rows in each training set. Omit it only for a fixed design.
    ax : Matplotlib axes, optional
        The axes to draw on. By default a new figure is created.
    replicates : int, default 20
        The number of training sets.
    seed : int, default 0
        The training sets are those of `simulate` with the same `n` and `seed`.
    **options
        The keywords of `Model.fit`.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> from matplotlib.figure import Figure
    >>> training_sets(problems.cosine_cubic(), KNN(k=10), 80, Figure().subplots()).get_title()
    'Fits to 20 training sets of 80 rows, and their mean'
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, not {type(problem).__name__}.")
    models = as_models(models)
    replicates = whole_number("replicates", replicates, 1)
    X, y = sample_training_sets(problem, n, seed, range(replicates))
    if X.shape[2] != 1:
        raise ValueError(f"problem has {X.shape[2]} features, but plots.training_sets needs one.")
    grid = rows.make_grid(X, 0, _POINT_COUNT)
    true_values = evaluate_truth(problem, grid[:, None])
    curves = predict_curves(models, X, y, grid[:, None], problem.classifies, **options)

    ax = style.axes(ax, "x", "P(class 1)" if problem.classifies else "y")
    n = X.shape[1]
    if replicates > 1:
        ax.set_title(f"Fits to {replicates:,} training sets of {n:,} rows, and their mean")
    else:
        ax.set_title(f"Fits to 1 training set of {n:,} rows")
    legends.legend(ax, draw_fits(ax, grid, true_values, curves, choose_line_styles(models)))
    return ax


def sample_training_sets(
    problem: Problem, n: int | None, seed: int, replicates: range
) -> tuple[Any, Any]:
    """Training sets as one batch: `X` `(sets, n, p)`, and y or whether it is class 1."""
    X, y = zip(*(problem.sample(n, seed=seed, replicate=r) for r in replicates), strict=True)
    return np.stack(X), 1 * (np.stack(y) == 1) if problem.classifies else np.stack(y)


def predict_curves(
    models: Sequence[Model], X: Any, y: Any, queries: Any, classifies: bool, **options: Any
) -> np.ndarray:
    """`(..., settings, m)` on the host: estimates of y, or of P(class 1) from labels of 0 and 1."""

    def predict_with(model: Model) -> np.ndarray:
        if classifies and y.any() and not y.all():
            # Under a cost matrix, another library's classifier is asked for its probabilities.
            fit_options = {"loss": [[0, 1], [1, 0]]} | options
            return to_host(model.predict_proba(X, y, queries, **fit_options))[..., 1]
        return to_host(model.predict(X, y, queries, **{"loss": "squared"} | options))

    return np.concatenate([predict_with(model) for model in models], axis=-2)


def evaluate_truth(truth: Any, points: Any) -> np.ndarray:
    """The mean of y, or P(class 1), at `points` `(m, p)` under a problem or a function."""
    ctx = Context.of(points)
    problem = truth if isinstance(truth, Problem) else Problem(truth)
    if not problem.classifies:
        return to_host(problem.mean(points[None, ...], ctx))[0]
    return to_host(problem.class_probabilities(points[None, ...], ctx))[0, :, 1]


def choose_line_styles(models: Sequence[Model]) -> list[dict[str, Any]]:
    """How each setting is drawn. Those that the legend names have a label."""

    def get_line_style(index: int) -> dict[str, Any]:
        return {name: style.look(index)[name] for name in ("color", "linestyle")}

    names = [style.shortened(name) for model in models for name in rows.list_setting_names(model)]
    line_styles: list[dict[str, Any]] = []
    if len(names) <= len(style.COLOURS):
        line_styles = [get_line_style(index) | {"label": name} for index, name in enumerate(names)]
    elif len(models) > 2:
        for index, model in enumerate(models):
            line_styles.append(get_line_style(index) | {"label": style.shortened(model.label)})
            line_styles += [get_line_style(index) for _ in model.values[1:]]
    else:
        labelled_indices = np.linspace(0, len(names) - 1, _LABELLED_SHADE_COUNT).round()
        for index, name in enumerate(names):
            shade = {"color": colormaps["viridis"](0.9 * index / (len(names) - 1))}
            line_styles.append(shade | ({"label": name} if index in labelled_indices else {}))
    return line_styles


def draw_fits(
    ax: Axes,
    grid: np.ndarray,
    truth: np.ndarray | None,
    curves: np.ndarray,
    line_styles: list[dict[str, Any]],
    data: tuple[np.ndarray, np.ndarray] | None = None,
) -> list[Any]:
    """Draw `curves` `(sets, settings, m)` and their mean over the sets; return the handles."""
    set_count = len(curves)
    handles = []
    typical_values = []
    if data is not None:
        ax.scatter(*data, color="#9A9A9A", linewidths=0, **style.dots(len(data[0])))
        typical_values.append(data[1].ravel())
    if truth is not None:
        handles += ax.plot(grid, truth, color=style.INK, linewidth=2.2, label="Truth", zorder=2.1)
        typical_values.append(truth)
    width = 1.9 if len(line_styles) <= _LABELLED_SHADE_COUNT else 1.1
    for line_style, setting_curves in zip(line_styles, curves.swapaxes(0, 1), strict=True):
        if set_count > 1:
            thin_curves = setting_curves[: max(1, _MAX_THIN_LINES // len(line_styles))]
            alpha = float(np.clip(1.4 / (len(thin_curves) * len(line_styles)) ** 0.5, 0.08, 0.6))
            ax.plot(
                grid,
                thin_curves.T,
                color=line_style["color"],
                linewidth=0.8,
                alpha=alpha,
                zorder=1.5,
            )
        (line,) = ax.plot(grid, setting_curves.mean(axis=0), linewidth=width, **line_style)
        if "label" in line_style:
            handles.append(line)
    if data is None and truth is not None:  # without rows, the closest fits show the range of y
        margin = 2 * np.quantile(abs(curves - truth), 0.8, axis=(0, 2)).min()
        typical_values += [truth - margin, truth + margin]
    scales.keep_near(ax, np.concatenate(typical_values), 0.5)
    low, high = ax.get_ylim()
    for line in handles:
        if line.get_ydata().min() > high or line.get_ydata().max() < low:
            line.set_label(f"{line.get_label()} (off the scale)")
    return handles
