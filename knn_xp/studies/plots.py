"""Pictures of studies and fits. All but `explore` take an `ax`, or make one, and return it."""

from knn_xp.results.plots import (
    coefficients,
    feature_weights,
    fits,
    predictions,
    regions,
    result,
    sweep,
    training_sets,
)
from knn_xp.studies.explorer import explore

__all__ = [
    "coefficients",
    "explore",
    "feature_weights",
    "fits",
    "predictions",
    "regions",
    "result",
    "sweep",
    "training_sets",
]
