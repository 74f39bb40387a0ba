"""An average over test rows that were sampled in groups."""

from dataclasses import dataclass, replace

import numpy as np

from knn_xp.models.scoring.standard_errors import compute_jackknife
from knn_xp.results.statistics import PointAverage


def compute_t_ratio(part_count: float) -> float:
    """Student's t over the normal quantile of 2, so that few parts still cover 95%."""
    degrees_of_freedom = max(part_count - 1, 1)
    return 1 + 1.25 / degrees_of_freedom + 1.53 / degrees_of_freedom**2


@dataclass(frozen=True)
class ClusteredAverage(PointAverage):
    """A `PointAverage` whose independent units are groups of points."""

    groups: np.ndarray
    """`(m,)`: the group index of each point, from 0."""

    def compute_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """The variance of `value` that is due to the replicates, and to the draw of the groups."""
        replicate_variance = np.sum(self.deviations**2, axis=0)
        if self.groups.max() == 0:
            return replicate_variance, np.full_like(replicate_variance, np.nan)
        # The groups' means also differ by Monte Carlo noise, which `half_gap` measures.
        noise_variance = self._compute_group_variance(self.half_gap)
        group_variance = self._compute_group_variance(self.points) - noise_variance
        t_ratio = compute_t_ratio(float(self.groups.max() + 1))
        return replicate_variance, t_ratio**2 * np.maximum(group_variance, 0)

    def compute_difference_se(self, a: int, b: int) -> float:
        difference = replace(
            self,
            points=self.points[[a]] - self.points[[b]],
            half_gap=self.half_gap[[a]] - self.half_gap[[b]],
            deviations=self.deviations[:, [a]] - self.deviations[:, [b]],
        )
        return float(difference.se[0])

    def _compute_group_variance(self, values: np.ndarray) -> np.ndarray:
        """The delete-one-group variance of the mean of `values` `(settings, m)`."""
        group_sizes = np.bincount(self.groups)
        totals = np.array([np.bincount(self.groups, weights=row) for row in values])
        _, deviations = compute_jackknife(totals.T, group_sizes)
        return np.sum(deviations**2, axis=0)
