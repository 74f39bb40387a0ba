"""What a study keeps of a model's coefficients: moments and counts, which can be merged.

Their size does not depend on the number of replicates. Moments are central, so a large bias does
not cancel a small variance, and those above the second are standardised, so they do not overflow.
The order of the fields is part of the file format.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend import Array, namespace
from knn_xp.backend.archives import select_by_prefix
from knn_xp.backend.arrays import float64

CONFIDENCE_LEVEL = 0.95
"""Of the intervals whose coverage is counted. Tests reject at the complementary level."""

_SUMS_PREFIX = "coefficient_sums"
_TRUE_PREFIX = "true_coefficients"


class Moments(NamedTuple):
    """Of `value_count` values in each entry. A moment divides by that, and is 0 if undefined."""

    value_count: Array
    mean: Array
    variance: Array
    skewness: Array
    kurtosis: Array

    @classmethod
    def from_values(cls, values: Array, is_counted: Array = None) -> Self:
        """Summarise the first axis of `values`, or those that the mask `is_counted` selects."""
        xp = namespace(values)
        if is_counted is None:
            value_count = xp.full_like(values[0, ...], values.shape[0])
        else:
            value_count = xp.sum(float64(is_counted), axis=0)
            values = xp.where(is_counted, values, 0.0)
        divisor = xp.maximum(value_count, 1.0)

        def subtract_centre(centre: Array) -> Array:
            deviations = values - centre
            return deviations if is_counted is None else xp.where(is_counted, deviations, 0.0)

        # Counting from one of the values keeps a constant exact.
        first = values[0, ...]
        mean = first + xp.sum(subtract_centre(first), axis=0) / divisor
        deviations = subtract_centre(mean)
        variance = xp.sum(deviations * deviations, axis=0) / divisor
        deviations /= xp.sqrt(xp.where(variance > 0, variance, 1.0))
        squares = deviations * deviations
        skewness = xp.sum(squares * deviations, axis=0) / divisor
        kurtosis = xp.sum(squares * squares, axis=0) / divisor
        return cls(value_count, mean, variance, skewness, kurtosis)

    @classmethod
    def merge_parts(cls, parts: Sequence["Moments"]) -> Self:
        """Return the moments of the union of `parts`, whose arrays are on the host."""
        counts, means, variances, skewnesses, kurtoses = np.stack(parts, axis=1)
        value_count = counts.sum(axis=0)
        fractions = counts / np.maximum(value_count, 1)
        mean = means[0] + np.sum(fractions * (means - means[0]), axis=0)
        shifts = np.where(counts > 0, means - mean, 0)
        variance = np.sum(fractions * (variances + shifts**2), axis=0)

        # In units of the merged deviation, a part's values are d + s·z, with z standardised.
        deviation = np.sqrt(np.where(variance > 0, variance, 1))
        d = shifts / deviation
        s = np.sqrt(variances) / deviation
        d2 = d * d
        s2 = s * s
        third = skewnesses * s2 * s
        skewness = np.sum(fractions * (third + d * (3 * s2 + d2)), axis=0)
        fourth = kurtoses * s2 * s2 + 4 * d * third + d2 * (6 * s2 + d2)
        return cls(value_count, mean, variance, skewness, np.sum(fractions * fourth, axis=0))


class IntervalSums(NamedTuple):
    """Over the replicates in which the model states a finite standard error."""

    standard_errors: Moments
    covered_count: Array
    """How many confidence intervals hold the true coefficient."""
    rejected_count: Array
    """How many exclude 0."""


class CoefficientSums(NamedTuple):
    """One model's sums over some replicates. Each array is `(settings, terms)`."""

    estimates: Moments
    selected_count: Array
    """How many estimates are not 0."""
    intervals: IntervalSums | None = None
    """None if the model states no standard errors."""

    def to_array(self) -> Array:
        """Return all fields as `(fields, settings, terms)`."""
        fields = [*self.estimates, self.selected_count]
        if self.intervals is not None:
            standard_errors, covered_count, rejected_count = self.intervals
            fields += [*standard_errors, covered_count, rejected_count]
        return namespace(self.selected_count).stack(fields)

    @classmethod
    def from_array(cls, fields: np.ndarray) -> Self:
        """Invert `to_array`."""
        moment_count = len(Moments._fields)
        estimates = Moments(*fields[:moment_count])
        selected_count, *interval_fields = fields[moment_count:]
        if not interval_fields:
            return cls(estimates, selected_count)
        *error_fields, covered_count, rejected_count = interval_fields
        intervals = IntervalSums(Moments(*error_fields), covered_count, rejected_count)
        return cls(estimates, selected_count, intervals)

    @classmethod
    def merge_parts(cls, parts: Sequence["CoefficientSums"]) -> Self:
        """Return the sums over the replicates of all `parts`, whose arrays are on the host."""
        estimates = Moments.merge_parts([part.estimates for part in parts])
        selected_count = sum(part.selected_count for part in parts)
        interval_parts = [part.intervals for part in parts if part.intervals is not None]
        if not interval_parts:
            return cls(estimates, selected_count)
        intervals = IntervalSums(
            standard_errors=Moments.merge_parts([part.standard_errors for part in interval_parts]),
            covered_count=sum(part.covered_count for part in interval_parts),
            rejected_count=sum(part.rejected_count for part in interval_parts),
        )
        return cls(estimates, selected_count, intervals)


class TrueCoefficients(NamedTuple):
    """Those of the best linear predictor, `(settings, terms)`; NaN for a term a setting lacks."""

    values: np.ndarray
    se: np.ndarray
    reference_se: np.ndarray
    """The standard errors of the earlier estimate against which coverage was counted."""


def export_sums(sums_by_model: Mapping[int, CoefficientSums]) -> dict[str, np.ndarray]:
    """Return entries for `Result.state`. A model's key is the index of its first setting."""
    return {f"{_SUMS_PREFIX}.{key}": sums.to_array() for key, sums in sums_by_model.items()}


def restore_sums(state: Mapping[str, np.ndarray]) -> dict[int, CoefficientSums]:
    """Invert `export_sums`."""
    arrays = select_by_prefix(_SUMS_PREFIX, state)
    return {int(key): CoefficientSums.from_array(fields) for key, fields in arrays.items()}


def export_true_coefficients(by_model: Mapping[int, TrueCoefficients]) -> dict[str, np.ndarray]:
    """Return entries for `Result.state`, with the keys of `export_sums`."""
    return {f"{_TRUE_PREFIX}.{key}": np.stack(true) for key, true in by_model.items()}


def restore_true_coefficients(state: Mapping[str, np.ndarray]) -> dict[int, TrueCoefficients]:
    """Invert `export_true_coefficients`."""
    arrays = select_by_prefix(_TRUE_PREFIX, state)
    return {int(key): TrueCoefficients(*fields) for key, fields in arrays.items()}
