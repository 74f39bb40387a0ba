"""Problems with a known truth: feature laws, `Problem`, the catalogue, and closed-form theory."""

from knn_xp.problems.catalogue import (
    CATALOGUE,
    bump,
    cosine_cubic,
    cubic,
    friedman1,
    linear,
    mixture,
    sparse_linear,
    step,
)
from knn_xp.problems.laws import Ball, GaussianMixture, Normal, Uniform
from knn_xp.problems.problem import Problem

__all__ = [
    "CATALOGUE",
    "Ball",
    "GaussianMixture",
    "Normal",
    "Problem",
    "Uniform",
    "bump",
    "cosine_cubic",
    "cubic",
    "friedman1",
    "linear",
    "mixture",
    "sparse_linear",
    "step",
]
