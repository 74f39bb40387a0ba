"""Whether a study's standard errors can be trusted, and whether they meet `rtol`."""

from functools import cached_property

import numpy as np

from knn_xp.results.settings import describe_settings
from knn_xp.results.statistics import compute_skewness
from knn_xp.studies.monte_carlo.standard_errors import Summary
from knn_xp.studies.monte_carlo.study import Study

_MIN_INDEPENDENT_PARTS = 7
_MIN_MAIN_PREDICTION_REPLICATES = 500
# Limits on the skewness of an estimate. At 0.4, one part of the draws gives half of its variance.
_MAX_REPLICATE_SKEWNESS = 0.4
_MAX_POINT_SKEWNESS = 0.45
_MAX_NOISE_SKEWNESS = 0.15
# Where replicates vary by over 3 times their mean, a tenth of them hold most of the error. A tail
# that heavy is often undersampled while the estimate still looks nearly symmetric.
_HEAVY_TAIL_VARIATION = 3
_MAX_HEAVY_TAIL_SKEWNESS = 0.12
# A constant error is accepted once replicates × rtol reaches this. An event with a probability of
# 0.3% of rtol would then have occurred.
_MIN_CONSTANT_EVIDENCE = 1000


class Diagnosis:
    """Checks on the `summary` of a study's first `replicates`. Masks are over the settings."""

    def __init__(self, study: Study, summary: Summary, replicates: int, rtol: float | None) -> None:
        self.summary = summary
        self._study = study
        self._replicates = replicates
        self._rtol = rtol
        self._total = summary.statistics[study.decomposition.total]
        self._replicate_variance, self._point_variance = self._total.compute_variances()
        self._rounding_variance = (1e-12 * self._total.value) ** 2
        self._is_varying = self._replicate_variance > self._rounding_variance

    @property
    def can_stop(self) -> bool:
        """Whether `rtol` is met, or as nearly as more replicates could bring it."""
        if self._rtol is None:
            return False
        max_variance = (self._rtol * self._total.value) ** 2
        # Replicates cannot shrink the error of points that were drawn once. Where that alone
        # (nearly) fills the tolerance, only the replicates' part is held to it.
        is_reachable = self._point_variance < 0.8 * max_variance
        variance = self._replicate_variance + np.where(is_reachable, self._point_variance, 0)
        may_miss_events = self._replicates * self._rtol < _MIN_CONSTANT_EVIDENCE
        is_unreliable = self._is_dominated | (self._is_constant & may_miss_events)
        return bool(np.all((variance <= max_variance) & ~is_unreliable))

    @property
    def rtol_met(self) -> bool | None:
        return None if self._rtol is None else not self._find_unmet_settings(self._rtol).any()

    def list_cautions(self) -> list[str]:
        """Return whole sentences, for the reader of the result."""
        cautions = self._list_sample_size_cautions() + self._list_skewness_cautions()
        if self._is_constant.any():
            settings = describe_settings(self._study.settings, self._is_constant)
            cautions.append(
                f"Every replicate gave the same {self._study.decomposition.total} for {settings}; "
                f"an event that is rarer than 3 in {self._replicates:,} may have been missed."
            )
        if self._rtol is not None and not self.rtol_met:
            cautions.append(self._describe_unmet_rtol(self._rtol))
        return cautions

    @cached_property
    def _has_too_few_replicates(self) -> bool:
        return self._study.is_random and self.summary.effective_count < _MIN_INDEPENDENT_PARTS

    @cached_property
    def _is_constant(self) -> np.ndarray:
        """Marks the settings that are random, but gave the same error in every replicate so far."""
        return ~(self._is_varying | self._study.exact_settings | self._has_too_few_replicates)

    @property
    def _max_skewness(self) -> float:
        """Among few parts, chance alone makes one an outlier, so the limit is higher."""
        return _MAX_REPLICATE_SKEWNESS + 2 / self.summary.effective_count

    @cached_property
    def _is_dominated(self) -> np.ndarray:
        """Marks the settings whose error comes mostly from a few replicates."""
        heavy_tail_variance = (_HEAVY_TAIL_VARIATION * self._total.value) ** 2
        has_heavy_tail = self._replicate_variance * self._replicates > heavy_tail_variance
        max_skewness = np.where(has_heavy_tail, _MAX_HEAVY_TAIL_SKEWNESS, self._max_skewness)
        is_skewed = compute_skewness(self.summary.deviations) > max_skewness
        return self._is_varying & is_skewed & (not self._has_too_few_replicates)

    def _list_sample_size_cautions(self) -> list[str]:
        cautions = []
        has_long_batches = len(self._study.schedules) > 1
        if self._has_too_few_replicates:
            cautions.append("There are too few replicates for standard errors that can be trusted.")
        elif has_long_batches and self._replicates < _MIN_MAIN_PREDICTION_REPLICATES:
            cautions.append(
                f"Under {_MIN_MAIN_PREDICTION_REPLICATES} replicates, each main prediction comes "
                "from few fits, so bias and net_variance may be off by more than their errors."
            )
        point_groups = self._study.point_groups
        if point_groups is not None and point_groups.max() + 1 < _MIN_INDEPENDENT_PARTS:
            cautions.append(
                "There are too few test groups for standard errors that can be trusted."
            )
        return cautions

    def _list_skewness_cautions(self) -> list[str]:
        cautions = []
        if self._study.noise_skewness > _MAX_NOISE_SKEWNESS:
            cautions.append(
                "A few draws dominate the noise, whose mean loss may be infinite; then no "
                "standard error here can be trusted."
            )
        total_name = self._study.decomposition.total
        checks = [("draws", total_name, self._is_dominated)]
        if not self._has_too_few_replicates:
            for name, skewness in self.summary.measure_skewness:
                checks.append(("draws", name, skewness > self._max_skewness))
        checks.append(("of the points", total_name, self._find_point_dominated_settings()))
        for source, name, is_dominated in checks:
            if is_dominated.any():
                settings = describe_settings(self._study.settings, is_dominated)
                cautions.append(
                    f"A few {source} dominate the {name} of {settings}, so it and its standard "
                    "error may be too small."
                )
        return cautions

    def _find_point_dominated_settings(self) -> np.ndarray:
        """Mark the settings whose error comes mostly from a few of the points drawn once."""
        other_variance = np.maximum(self._replicate_variance, self._rounding_variance)
        is_limited_by_points = self._point_variance > other_variance
        if not is_limited_by_points.any():
            return is_limited_by_points
        deviations = (self._total.points - self._total.value[:, None]).T
        return is_limited_by_points & (compute_skewness(deviations) > _MAX_POINT_SKEWNESS)

    def _find_unmet_settings(self, rtol: float) -> np.ndarray:
        is_precise = self._total.se <= rtol * np.abs(self._total.value)
        return ~is_precise | self._is_dominated | self._is_constant | self._has_too_few_replicates

    def _describe_unmet_rtol(self, rtol: float) -> str:
        is_unmet = self._find_unmet_settings(rtol)
        magnitude = np.abs(self._total.value)
        magnitude = np.where(magnitude > 0, magnitude, np.inf)
        relative_se = np.max(self._total.se[is_unmet] / magnitude[is_unmet])
        cause = "its standard error cannot be trusted"
        if relative_se > rtol:
            cause = f"the standard error is up to {relative_se:.2g} of the estimate"
        remedy = "more points" if self.can_stop and relative_se > rtol else "more replicates"
        return (
            f"rtol={rtol:g} was not met in {self._replicates:,} replicates for "
            f"{describe_settings(self._study.settings, is_unmet)}: {cause}. That takes {remedy}."
        )
