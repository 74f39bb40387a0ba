"""The learned feature weights of a fit, as a bar for each column."""

from typing import Any

import numpy as np

from knn_xp.backend.scalars import whole_number
from knn_xp.drawing import style
from knn_xp.drawing.style import LITERAL, Axes
from knn_xp.models.fitted import FittedModel

_MAX_LABEL_LENGTH = 36


def feature_weights(fit: Any, ax: Axes = None, *, max_columns: int = 30) -> Axes:
    """Draw the learned weight of each column as a bar, largest first.

    Parameters
    ----------
    fit : FittedModel
        A fit of `KNN(feature_weights="learn")` to one training set. The model may be wrapped in
        `Preprocessed` or `Tuned`.
    ax : Matplotlib axes, optional
        The axes to draw on. By default a new figure is created.
    max_columns : int, default 30
        The largest number of bars. The axis label states how many columns are omitted.

    Returns
    -------
    ax : Matplotlib axes

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> from matplotlib.figure import Figure
    >>> fit = KNN(feature_weights="learn").fit(*problems.cubic(3).sample(60))
    >>> feature_weights(fit, Figure().subplots()).get_yticklabels()[0].get_text()
    '0'
    """
    max_columns = whole_number("max_columns", max_columns, 1)
    weights = _read_weights(fit).sort_values(ascending=False, kind="stable")
    drawn = weights.iloc[:max_columns]
    omitted = weights.iloc[max_columns:]

    xlabel = "Weight of the standardised column"
    if len(omitted):
        xlabel += f"\nNot shown: {len(omitted):,} more, with weights up to {omitted.max():.2f}"
    ax = style.axes(ax, xlabel, "Column", grid="x", height=1.4 + 0.26 * len(drawn))
    positions = np.arange(len(drawn))
    bars = ax.barh(positions, drawn.to_numpy(), color=style.BLUE, height=0.7)
    ax.bar_label(bars, [f"{weight:.2g}" for weight in drawn], padding=3, color=style.INK)
    names = [style.shortened(str(name), _MAX_LABEL_LENGTH) for name in drawn.index]
    ax.set_yticks(positions, names, **LITERAL)
    ax.set_ylim(len(drawn) - 0.4, -0.6)
    ax.set_xlim(0, 1.08)
    return ax


def _read_weights(fit: Any) -> Any:
    """Return the Series of weights, or raise an error that says why `fit` has none."""
    if not isinstance(fit, FittedModel):
        raise TypeError(f"fit must be what model.fit(X, y) returns, not {type(fit).__name__}.")
    if fit.batch_shape:
        raise ValueError(
            f"fit has a batch of training sets of shape {fit.batch_shape}; "
            "plots.feature_weights needs a fit to one."
        )
    weights = fit.feature_weights
    if weights is None:
        label = getattr(fit, "chosen_model", fit.model.label)
        raise ValueError(
            f"{label} has no feature weights; fit KNN(feature_weights='learn') to get them."
        )
    return weights
