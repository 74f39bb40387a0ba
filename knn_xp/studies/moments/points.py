"""Independent sets of weighted points from a distribution, with the truth at each point."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws, Purpose
from knn_xp.problems.laws import Law, Sampled
from knn_xp.studies.decompositions.known_truth import evaluate_truth

MIN_SET_SIZE = 128
"""The size at which every study calls a user's sampler, which may not support a larger one."""


class PointSets(NamedTuple):
    points: Array
    """`(sets, m, p)`."""
    weights: Array
    """`(sets, m)`."""
    truth: Array
    """`(sets, m)`."""


@dataclass(frozen=True)
class PointSource:
    """Set i is a randomly shifted lattice, or a sampler's draws. It depends on (seed, i) alone."""

    problem: Problem
    distribution: Law
    p: int
    reaches_tails: bool
    seed: int

    @property
    def is_sampler(self) -> bool:
        return isinstance(self.distribution, Sampled)

    def draw_sets(
        self, indices: range, size: int, purpose: Purpose, ctx: Context, study_ctx: Context
    ) -> PointSets:
        """Return arrays in `ctx`. The user's functions get arrays of `study_ctx`."""
        if study_ctx.xp is np:  # Its kernel draws the same uniforms as portable code, but faster.
            ctx = study_ctx
        draws = Draws(self.seed, np.arange(indices.start, indices.stop), ctx, purpose)
        points, weights = self.distribution.cover(draws, size, 1.0 if self.reaches_tails else 0.0)
        if points.shape[2] != self.p:
            raise ValueError(f"A sampler gave {points.shape[2]} columns, and {self.p} before.")
        truth = compute_mean_response(self.problem, study_ctx.asarray(points), study_ctx)
        return PointSets(points, weights, ctx.asarray(truth))


def compute_mean_response(problem: Problem, X: Array, ctx: Context) -> Array:
    """Return the mean of y `(sets, m)` at `X` `(sets, m, p)`. For classes, y is 0 or 1."""
    if problem.classifies:
        return problem.class_probabilities(X, ctx)[..., 1]
    truth, _ = evaluate_truth(problem, ctx.xp.reshape(X, (1, -1, X.shape[2])), ctx)
    return ctx.xp.reshape(truth, X.shape[:2])
