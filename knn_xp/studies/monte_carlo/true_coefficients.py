"""The coefficients of the best linear predictor, as precisely as a study needs them.

Unless they are exact, they are the mean of independent estimates, each from a bounded number of
points. A study adds estimates as it grows, so that their error falls with its own.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.models.fixed_basis import Terms, merge_terms
from knn_xp.problems import Problem
from knn_xp.results.coefficient_sums import Moments, TrueCoefficients
from knn_xp.studies.moments.best_coefficients import estimate_best_coefficients

# The reference has as many points as this many training sets have rows, so that its error is at
# most 1/16 of a fit's. That changes the coverage of an unbiased fit by less than 0.0005.
_REFERENCE_REPLICATES = 256
_MIN_POINT_COUNT = 2**14
_MAX_POINT_COUNT = 2**17
_MAX_ESTIMATE_COUNT = 1024
# Estimates are added once their error exceeds this fraction of that of the fits' mean.
_MAX_ERROR_RATIO = 0.5
# A smaller error is rounding noise: as a fraction of the values, or of the fits' deviation.
_NEGLIGIBLE_ERROR = 1e-10
# The seeds of successive estimates differ by this odd number, 2⁶⁴ over the golden ratio.
_SEED_INCREMENT = 0x9E3779B97F4A7C15


class _EstimateSums(NamedTuple):
    """Sums `(distinct terms, coefficients)` over the first `estimate_count` estimates."""

    estimate_count: int
    values: np.ndarray
    root_sum_of_variances: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.values / self.estimate_count

    @property
    def se(self) -> np.ndarray:
        return self.root_sum_of_variances / self.estimate_count


class TrueCoefficientEstimator:
    """For the settings whose terms are `terms_list`, in a study of `n` rows.

    Attributes
    ----------
    reference : (settings, terms)
        The values against which coverage is counted, which must be known before the study runs.
        A term that a setting does not have is NaN.
    """

    def __init__(
        self, problem: Problem, terms_list: list[Terms], n: int, seed: int, ctx: Context
    ) -> None:
        self._problem = problem
        self._terms_list = terms_list
        self._distinct_terms = list(dict.fromkeys(terms_list))
        self._n = n
        self._seed = seed
        reference_size = _REFERENCE_REPLICATES * n
        self._point_count = min(_MAX_POINT_COUNT, max(_MIN_POINT_COUNT, reference_size))

        zeros = np.zeros((len(self._distinct_terms), merge_terms(terms_list).coefficient_count))
        sums = self._add_estimates(_EstimateSums(0, zeros, zeros), 1, ctx)
        if np.any(sums.se > _NEGLIGIBLE_ERROR * np.abs(sums.mean).max()):
            sums = self._add_estimates(sums, reference_size / self._point_count, ctx)
        self._reference_sums = sums
        self._latest_sums = sums
        self.reference = self._expand_to_settings(sums.mean)

    def refine_values(self, estimates: Moments, ctx: Context) -> TrueCoefficients:
        """Return values whose error is small beside that of the mean of the fits' `estimates`."""
        reference_se = self._expand_to_settings(self._reference_sums.se)
        replicate_count = estimates.value_count.max()
        deviations = np.sqrt(estimates.variance)
        is_estimated = (deviations > 0) & (reference_se > _NEGLIGIBLE_ERROR * deviations)
        max_ratio = np.max(reference_se[is_estimated] / deviations[is_estimated], initial=0)
        growth = replicate_count * (max_ratio / _MAX_ERROR_RATIO) ** 2
        # More points than the study has rows would cost more than the study.
        affordable_count = replicate_count * self._n / self._point_count
        estimate_count = min(growth * self._reference_sums.estimate_count, affordable_count)

        # The result must not depend on which earlier checkpoints were written.
        sums = self._latest_sums
        if sums.estimate_count > _round_estimate_count(estimate_count):
            sums = self._reference_sums
        sums = self._latest_sums = self._add_estimates(sums, estimate_count, ctx)
        return TrueCoefficients(
            values=self._expand_to_settings(sums.mean),
            se=self._expand_to_settings(sums.se),
            reference_se=reference_se,
        )

    def _add_estimates(self, sums: _EstimateSums, total: float, ctx: Context) -> _EstimateSums:
        """Return `sums` with further estimates, until they hold at least about `total`."""
        for index in range(sums.estimate_count, _round_estimate_count(total)):
            seed = (self._seed + index * _SEED_INCREMENT) % 2**64
            best = estimate_best_coefficients(
                self._problem, self._distinct_terms, seed, ctx, point_count=self._point_count
            )
            root_sum = np.hypot(sums.root_sum_of_variances, best.se)
            sums = _EstimateSums(index + 1, sums.values + best.values, root_sum)
        return sums

    def _expand_to_settings(self, values: np.ndarray) -> np.ndarray:
        """From a row for each distinct set of terms, return one for each setting."""
        expanded = np.full((len(self._terms_list), values.shape[1]), np.nan)
        for setting, terms in enumerate(self._terms_list):
            used = terms.coefficient_slice
            expanded[setting, used] = values[self._distinct_terms.index(terms), used]
        return expanded


def _round_estimate_count(count: float) -> int:
    """Round up to a power of two, so that rounding errors in `count` hardly ever matter."""
    return min(_MAX_ESTIMATE_COUNT, 2 ** math.ceil(math.log2(max(count, 1))))
