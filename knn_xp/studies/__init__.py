"""Studies: simulation, cross-validation and resampling, with their results and plots."""

from knn_xp.results import Result, Sweep, load
from knn_xp.studies import plots
from knn_xp.studies.cross_validate import cross_validate
from knn_xp.studies.monte_carlo.blocks import ReplicateError
from knn_xp.studies.resample import resample
from knn_xp.studies.simulate import simulate
from knn_xp.studies.sweep import sweep

__all__ = [
    "ReplicateError",
    "Result",
    "Sweep",
    "cross_validate",
    "load",
    "plots",
    "resample",
    "simulate",
    "sweep",
]
