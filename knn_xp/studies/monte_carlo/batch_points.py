"""The test points that each batch of a simulation draws for itself."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.models.losses import Loss
from knn_xp.problems.draws import Draws, Purpose
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.known_truth import create_decomposition
from knn_xp.studies.decompositions.noise import SampledNoise
from knn_xp.studies.moments.points import PointSource
from knn_xp.studies.monte_carlo.batches import Batches

# Draws of the noise at each new point. A sampled median has a bias of order 1 / draws².
_NOISE_DRAWS = 64
_NOISE_DRAWS_FOR_MEDIAN = 512
# The host transforms this many coordinates of a lattice faster than it can launch that on a GPU.
_MAX_HOST_VALUES = 2**13


class BatchPoints(NamedTuple):
    """The points `(count, m, p)` and weights of consecutive `batches`, from `first_batch` on."""

    batches: Batches
    first_batch: int
    points: Array
    weights: Array
    decomposition: Decomposition

    def select_replicates(self, replicates: np.ndarray, ctx: Context) -> "BatchPoints":
        """Return one row for each of these increasing `replicates`: that of its batch."""
        batch_indices = self.batches.get_batch_indices(replicates)
        if np.array_equal(batch_indices, self.first_batch + np.arange(self.points.shape[0])):
            return self
        rows = ctx.asarray(batch_indices - self.first_batch)
        return BatchPoints(
            batches=self.batches,
            first_batch=int(batch_indices[0]),
            points=take_rows(self.points, rows),
            weights=take_rows(self.weights, rows),
            decomposition=self.decomposition.select_batches(rows),
        )


def draw_batch_points(
    source: PointSource,
    batches: Batches,
    span: range,
    loss: Loss,
    integrates_noise: bool,
    ctx: Context,
) -> BatchPoints:
    """Return the points of the batches that `span` touches, with the decomposition of `loss`."""
    first_batch = batches.get_batch_index(span[0])
    last_batch = batches.get_batch_index(span[-1])
    purpose = Purpose.LONG_BATCHES if batches.for_main_prediction else Purpose.SHORT_BATCHES
    draws = Draws(source.seed, np.arange(first_batch, last_batch + 1), ctx, purpose)
    if ctx.on_gpu and len(draws.replicates) * batches.points * source.p <= _MAX_HOST_VALUES:
        draws = replace(draws, ctx=ctx.on_host(), generator_ctx=ctx)
    spread = 1.0 if source.reaches_tails else 0.0
    points, weights = map(ctx.asarray, source.distribution.cover(draws, batches.points, spread))
    if points.shape[2] != source.p:
        raise ValueError(f"A sampler gave {points.shape[2]} columns, and {source.p} before.")
    draw_count = _NOISE_DRAWS_FOR_MEDIAN if loss.name == "absolute" else _NOISE_DRAWS
    noise = SampledNoise(source.problem, draws, draw_count)
    decomposition = create_decomposition(source.problem, loss, points, integrates_noise, noise, ctx)
    return BatchPoints(batches, first_batch, points, weights, decomposition)
