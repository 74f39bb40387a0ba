"""What a loss needs to know of the noise at each point: in closed form, or from a user's draws."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.inputs import check_finite
from knn_xp.backend.tiles import tiles
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws

# The shared points divide _SHARED_DRAWS among them, within these limits for each point.
_SHARED_DRAWS = 2**21
_MIN_DRAWS = 256
_MAX_DRAWS = 2**16
_TILE_VALUES = 2**18
_NORMAL_NODE_COUNT = 2**14 + 1
_SAMPLED_NODE_COUNT = 257
# Noise is refused if its mean is this many standard errors from zero.
_MAX_Z_SCORE = 7.5


@functools.cache
def tabulate_normal_excess() -> np.ndarray:
    """Return E|z − ε| − |z| for standard normal ε, at the nodes z of `Absolute.excess`."""
    z = np.abs(_create_nodes(_NORMAL_NODE_COUNT))
    tail = np.array([math.erfc(value) for value in (z / math.sqrt(2)).tolist()])
    return math.sqrt(2 / math.pi) * np.exp(-np.minimum(z * z, 1000) / 2) - z * tail


@dataclass
class SampledNoise:
    """Estimates from a problem's `noise(rng, X)`, as arrays with a row for each point.

    The points are the study's shared ones, `(m, p)`, or else `(batches, m, p)` for the batches
    that `draws` indexes, which get `draw_count` draws at each point.
    """

    problem: Problem
    draws: Draws
    draw_count: int = 0
    # The sums of the squared and the cubed deviations of all the losses so far.
    _moments: np.ndarray = field(default_factory=lambda: np.zeros(2))

    @property
    def skewness(self) -> float:
        """That of the average loss over the draws so far. It is near 1 if one draw dominates."""
        squares, cubes = self._moments.tolist()
        denominator = squares**1.5
        return cubes / denominator if denominator else 0.0

    def estimate_variance(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the noise's variance at each point, and its standard error."""
        tile_estimates = map(self._estimate_tile_variance, self._draw_tiles(points))
        variance, se, scaled_means = _concatenate_fields(tile_estimates)
        if points.ndim == 2:
            _check_zero_mean(scaled_means, variance)
        return variance, se

    def estimate_absolute_risks(self, points: np.ndarray) -> list[np.ndarray]:
        """Return the fields of `Absolute`, in order, for the noise alone."""
        return _concatenate_fields(map(self._estimate_tile_risks, self._draw_tiles(points)))

    def _draw_tiles(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the noise `(points, draws)`, in tiles that no option changes."""
        host_ctx = Context.of(threads=1)
        m, p = points.shape[-2:]
        draw_count = self.draw_count or min(_MAX_DRAWS, max(_MIN_DRAWS, _SHARED_DRAWS // m))
        batch_indices = self.draws.replicates.tolist()
        for batch, batch_points in zip(batch_indices, points.reshape(-1, m, p), strict=True):
            for tile_index, tile in enumerate(tiles(m, _TILE_VALUES // (draw_count * p))):
                X = np.repeat(batch_points[tile], draw_count, axis=0)[None]
                stream = batch * m + tile_index
                draws = Draws.single(self.draws.seed, host_ctx, self.draws.purpose, stream)
                noise = np.reshape(self.problem.draw_noise(draws, X), (-1, 1))
                check_finite(noise, "The result of noise(rng, X)", host_ctx)
                yield noise.reshape(-1, draw_count)

    def _average_losses(self, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's mean and its standard error, and add to the moments."""
        mean = losses.mean(axis=1)
        deviations = losses - mean[:, None]
        squares = np.vecdot(deviations, deviations)
        with np.errstate(over="ignore"):
            self._moments += (squares.sum(), np.vecdot(deviations * deviations, deviations).sum())
        return mean, np.sqrt(squares) / losses.shape[1]

    def _estimate_tile_variance(self, noise: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the variance, its standard error, and the mean times √draws."""
        variance, se = self._average_losses(noise * noise)
        return variance, se, noise.sum(axis=1) / math.sqrt(noise.shape[1])

    def _estimate_tile_risks(self, noise: np.ndarray) -> tuple[np.ndarray, ...]:
        count = noise.shape[1]
        halves = np.sort(noise[:, : count // 2 * 2].reshape(len(noise), 2, -1))
        noise = np.sort(noise)
        median = _get_sorted_median(noise)
        distances = np.abs(noise - median)
        bayes_risk, bayes_se = self._average_losses(distances)
        # Half of the draws have twice the optimism, so the difference estimates it.
        optimism = bayes_risk - np.abs(halves - _get_sorted_median(halves)).mean(axis=(1, 2))
        scale = _get_sorted_median(np.sort(distances))[:, 0]
        scale = np.where(scale > 0, scale, bayes_risk)

        # The mean of |z − ε| follows from the count and the sum of the draws ε below each node z.
        z = _create_nodes(_SAMPLED_NODE_COUNT)
        standardised = (noise - median) / np.where(scale > 0, scale, 1)[:, None]
        counts_below = np.array([row.searchsorted(z) for row in standardised])
        cumulative_sums = np.cumulative_sum(standardised, axis=1, include_initial=True)
        sums_below = np.take_along_axis(cumulative_sums, counts_below, axis=1)
        excess = z * (2 * counts_below / count - 1 - np.sign(z))
        excess += (cumulative_sums[:, -1:] - 2 * sums_below) / count
        return median[:, 0], scale, excess, bayes_se, optimism


def _concatenate_fields(tile_estimates: Iterable[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*tile_estimates, strict=True)]


def _check_zero_mean(scaled_means: np.ndarray, variance: np.ndarray) -> None:
    # Where a rare event was not drawn, a point's own variance is far too small to judge it by.
    point_limits = _MAX_Z_SCORE * np.sqrt(np.maximum(variance, variance.mean()))
    total_limit = _MAX_Z_SCORE * math.sqrt(variance.sum())
    if np.any(np.abs(scaled_means) > point_limits) or abs(scaled_means.sum()) > total_limit:
        raise ValueError(
            "noise(rng, X) does not have mean zero, so truth is not the mean of y and squared "
            "error does not split; subtract the noise's mean, and add it to truth."
        )


def _get_sorted_median(ordered: np.ndarray) -> np.ndarray:
    """Return the median along a sorted last axis, which is kept."""
    count = ordered.shape[-1]
    return ordered[..., (count - 1) // 2, None] / 2 + ordered[..., count // 2, None] / 2


def _create_nodes(count: int) -> np.ndarray:
    """Return the z at which z / (1 + |z|) is evenly spaced; the infinite ends are merely large."""
    grid = np.linspace(-1, 1, count)
    return grid / np.maximum(1 - np.abs(grid), 1e-9)
