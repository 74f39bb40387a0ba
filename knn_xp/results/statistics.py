"""An estimate for each setting, with what is needed for the error of it or of a difference.

The names of the fields are keys in saved files, so they cannot change.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from knn_xp.backend.tiles import tiles

_BLOCK_VALUES = 2**14


@dataclass(frozen=True)
class PointAverage:
    """A Monte Carlo estimate at each point, averaged over the points."""

    points: np.ndarray
    """`(settings, m)`."""
    points_se: np.ndarray
    deviations: np.ndarray
    """`(subsets, settings)`: their squares add up to the variance that replicates leave."""
    half_gap: np.ndarray
    """`(settings, m)`: half the difference between two halves of the replicates."""
    drawn: np.ndarray
    """A number: 1 if the points are a random sample, 0 if given, between for part of a design."""

    @classmethod
    def create_zeros(cls, setting_count: int, m: int, subset_count: int, drawn: float) -> Self:
        points, points_se, half_gap = np.zeros((3, setting_count, m))
        deviations = np.zeros((subset_count, setting_count))
        return cls(points, points_se, deviations, half_gap, np.array(drawn))

    @property
    def value(self) -> np.ndarray:
        return self.points.mean(axis=1)

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(sum(self.compute_variances()))

    def compute_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance of `value` due to the replicates, and to the draw of the points."""
        replicate_variance = np.sum(self.deviations**2, axis=0)
        m = self.points.shape[1]
        if not self.drawn:
            return replicate_variance, np.zeros_like(replicate_variance)
        if m == 1:
            return replicate_variance, np.full_like(replicate_variance, np.nan)
        observed_variance = (self.points - self.points[:, :1]).var(axis=1, ddof=1)
        # The points' estimates also differ by Monte Carlo noise, which `half_gap` measures.
        noise_variance = self.half_gap.var(axis=1, ddof=1)
        point_variance = np.maximum(observed_variance - noise_variance, 0)
        return replicate_variance, self.drawn * point_variance / m

    def compute_difference_se(self, a: int, b: int) -> float:
        """Return the standard error of setting `a` less setting `b`."""
        point_differences = self.points[[a]] - self.points[[b]]
        difference = PointAverage(
            points=point_differences,
            points_se=point_differences,  # `se` does not read this field
            deviations=self.deviations[:, [a]] - self.deviations[:, [b]],
            half_gap=self.half_gap[[a]] - self.half_gap[[b]],
            drawn=self.drawn,
        )
        return float(difference.se[0])


@dataclass(frozen=True)
class BatchAverage(PointAverage):
    """An average over every batch's own points, beside the estimates at the shared points.

    `deviations` are those of the batches, and so hold the error of their points too.
    """

    estimate: np.ndarray

    @property
    def value(self) -> np.ndarray:
        return self.estimate


@dataclass(frozen=True)
class RowAverage:
    """The mean loss over rows of data."""

    value: np.ndarray
    se: np.ndarray
    covariance: np.ndarray
    """`(settings, settings)` of the means; empty where it was not kept."""

    def compute_difference_se(self, a: int, b: int) -> float:
        """Return the standard error of setting `a` less setting `b`."""
        if not self.covariance.size:
            raise ValueError(
                "Paired errors are kept for the held-out error of up to 2,048 settings; "
                "cross-validate these two settings by themselves."
            )
        variance = self.covariance[a, a] + self.covariance[b, b] - 2 * self.covariance[a, b]
        return float(np.sqrt(max(0, variance)))

    def split_excess(self, excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a factor for each setting's own deviations, and a deviation that is added.

        Half of the `excess` variance follows the settings' own correlations. The other half is
        common to all settings, and so cancels in the difference of two similar ones.
        """
        return np.sqrt(1 + excess / 2), self.se * np.sqrt(excess / 2)

    def scale_variances(self, excess: np.ndarray) -> Self:
        """Multiply each variance by 1 + `excess`. The covariances are overwritten."""
        covariance = self.covariance
        if covariance.size:
            scales, common = self.split_excess(excess)
            covariance *= scales
            covariance *= scales[:, None]
            for rows in tiles(len(common), _BLOCK_VALUES // len(common)):
                covariance[rows] += common[rows, None] * common
        return type(self)(self.value, self.se * np.sqrt(1 + excess), covariance)


Statistic = PointAverage | RowAverage


def compute_skewness(deviations: np.ndarray) -> np.ndarray:
    """Estimate the skewness of a sum of independent terms from `deviations` `(terms, settings)`."""
    with np.errstate(divide="ignore", invalid="ignore", under="ignore"):
        scaled = deviations / np.abs(deviations).max(axis=0)
        squares = scaled * scaled
        return np.sum(squares * scaled, axis=0) / np.sum(squares, axis=0) ** 1.5
