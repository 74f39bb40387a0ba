"""Pictures of studies and fits. Each function takes an `ax`, or makes one, and returns it."""

from knn_xp.results.plots.boxes import predictions
from knn_xp.results.plots.coefficient_panels import coefficients
from knn_xp.results.plots.decisions import regions
from knn_xp.results.plots.errors import result
from knn_xp.results.plots.fitted import fits, training_sets
from knn_xp.results.plots.sweeps import sweep
from knn_xp.results.plots.weight_bars import feature_weights

__all__ = [
    "coefficients",
    "feature_weights",
    "fits",
    "predictions",
    "regions",
    "result",
    "sweep",
    "training_sets",
]
