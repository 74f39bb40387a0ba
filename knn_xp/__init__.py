"""Exact k-nearest neighbours, least squares and bias-variance studies on NumPy or CuPy."""

from knn_xp import migrations, problems
from knn_xp.backend.pickles import _restore  # noqa: F401 (pickles call it)
from knn_xp.kernels.loading import warm_up
from knn_xp.least_squares import CollinearityWarning, lstsq
from knn_xp.models import (
    KNN,
    BestSubset,
    ForwardStepwise,
    Grid,
    Lasso,
    Linear,
    LocalLinear,
    LocalPolynomial,
    NadarayaWatson,
    Partition,
    Polynomial,
    Preprocessed,
    Ridge,
    Spline,
    ThinPlate,
    Tuned,
)
from knn_xp.problems import Ball, GaussianMixture, Normal, Problem, Uniform, theory
from knn_xp.search import Index, neighbors, within
from knn_xp.studies import (
    ReplicateError,
    Result,
    cross_validate,
    load,
    plots,
    resample,
    simulate,
    sweep,
)

migrations.install_old_names()

__version__ = "0.7.0"

__all__ = [
    "KNN",
    "Ball",
    "BestSubset",
    "CollinearityWarning",
    "ForwardStepwise",
    "GaussianMixture",
    "Grid",
    "Index",
    "Lasso",
    "Linear",
    "LocalLinear",
    "LocalPolynomial",
    "NadarayaWatson",
    "Normal",
    "Partition",
    "Polynomial",
    "Preprocessed",
    "Problem",
    "ReplicateError",
    "Result",
    "Ridge",
    "Spline",
    "ThinPlate",
    "Tuned",
    "Uniform",
    "cross_validate",
    "load",
    "lstsq",
    "neighbors",
    "plots",
    "problems",
    "resample",
    "simulate",
    "sweep",
    "theory",
    "warm_up",
    "within",
]
