"""How a fit reports the feature weights that it learned, also through the fits that wrap it."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from knn_xp.backend.inputs import Columns
from knn_xp.models.protocol import Fit


class FeatureWeights(NamedTuple):
    """The weights that one training set gave."""

    values: np.ndarray
    """`(columns,)`, on the host."""
    column_names: Columns
    """None if the columns are those of the user's `X`."""


@runtime_checkable
class FeatureWeightSource(Protocol):
    """A `Fit` that learns feature weights, or wraps a fit that may."""

    def get_feature_weights(self) -> FeatureWeights | None:
        """Return the weights of a fit to one training set, or None if it has none."""


def find_feature_weights(fit: Fit) -> FeatureWeights | None:
    """Return the weights of any `fit` to one training set, or None if it has none."""
    return fit.get_feature_weights() if isinstance(fit, FeatureWeightSource) else None


def collect_feature_weights(
    member_fits: Iterable[Fit], batch_shape: tuple[int, ...], columns: Columns
) -> Any:
    """Return the value of `FittedModel.feature_weights`, from a fit to each member in turn."""
    member_weights = [find_feature_weights(fit) for fit in member_fits]
    example = next((weights for weights in member_weights if weights is not None), None)
    if example is None:
        return None
    if not batch_shape:
        names = example.column_names or columns
        index = None if names is None else pd.Index(list(names), tupleize_cols=False)
        return pd.Series(example.values, index=index, name="weight", copy=True)
    missing = np.full_like(example.values, np.nan)
    rows = [missing if weights is None else weights.values for weights in member_weights]
    return np.reshape(rows, (*batch_shape, -1))
