"""The table of a coefficient study: each performance measure, with its Monte Carlo error.

The measures are those of Morris, White and Crowther (2019). The errors of the two standard
deviations use the observed fourth moments, so they hold for estimates that are not normal.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from knn_xp.results.coefficient_sums import (
    CONFIDENCE_LEVEL,
    CoefficientSums,
    IntervalSums,
    Moments,
    TrueCoefficients,
    restore_sums,
    restore_true_coefficients,
)
from knn_xp.results.settings import Setting, describe_settings

ESTIMATE_NAMES = (
    *("bias", "empirical_sd", "model_sd"),
    *("coverage", "rejection_rate", "selection_rate"),
)
# Replicates divided by kurtosis is about how many of them make up the variance.
_MIN_CONTRIBUTING_REPLICATES = 7
_MAX_ORDINARY_KURTOSIS = 9
# A value below this fraction of those that it was computed from is rounding noise.
_ROUNDING_ERROR = 1e-12

type Estimate = tuple[np.ndarray, np.ndarray]
"""Values and their standard errors, each `(settings, terms)`."""


def build_coefficient_columns(
    metadata: dict[str, Any], state: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return each row's setting index, and the columns from `term` on."""
    if "coefficient_terms" not in metadata:
        raise ValueError(
            "No coefficients were measured; that takes simulate(measures=['coef']) with a linear "
            "model."
        )
    true_by_model = restore_true_coefficients(state)
    setting_indices = []
    model_columns = []
    for first_setting, sums in sorted(restore_sums(state).items()):
        true = _remove_rounding_noise(true_by_model[first_setting], sums.estimates)
        has_term = ~np.isnan(true.values)
        settings, terms = np.nonzero(has_term)
        term_names = np.array(metadata["coefficient_terms"][str(first_setting)], object)
        columns = {"term": term_names[terms], "true": true.values[has_term]}
        for name, (values, se) in zip(ESTIMATE_NAMES, _compute_estimates(sums, true), strict=True):
            columns[name] = values[has_term]
            columns[f"{name}_se"] = se[has_term]
        setting_indices.append(first_setting + settings)
        model_columns.append(columns)
    joined = {name: np.concatenate([each[name] for each in model_columns]) for name in columns}
    return np.concatenate(setting_indices), joined


def list_coefficient_cautions(
    settings: tuple[Setting, ...], state: dict[str, np.ndarray]
) -> list[str]:
    """Return sentences on the rows of the table that cannot be trusted."""
    is_dominated = np.zeros(len(settings), bool)
    lacks_errors = np.zeros(len(settings), bool)
    for first_setting, (estimates, _, intervals) in restore_sums(state).items():
        rows = slice(first_setting, first_setting + len(estimates.mean))
        max_kurtosis = estimates.value_count / _MIN_CONTRIBUTING_REPLICATES
        is_heavy_tailed = estimates.kurtosis > np.maximum(max_kurtosis, _MAX_ORDINARY_KURTOSIS)
        is_varying = np.sqrt(estimates.variance) > _ROUNDING_ERROR * np.abs(estimates.mean).max()
        is_dominated[rows] = np.any(is_heavy_tailed & is_varying, axis=1)
        if intervals is not None:
            stated_counts = intervals.standard_errors.value_count
            is_partial = (stated_counts > 0) & (stated_counts < estimates.value_count)
            lacks_errors[rows] = is_partial.any(axis=1)

    cautions = []
    if is_dominated.any():
        cautions.append(
            f"A few draws dominate a coefficient of {describe_settings(settings, is_dominated)}, "
            "so its empirical_sd and its standard errors may be too small."
        )
    if lacks_errors.any():
        cautions.append(
            f"In some replicates a coefficient of {describe_settings(settings, lacks_errors)} has "
            "no standard error, because a row has leverage 1; its model_sd, coverage and "
            "rejection_rate describe the other replicates."
        )
    return cautions


def _remove_rounding_noise(true: TrueCoefficients, estimates: Moments) -> TrueCoefficients:
    """Return `true` with an exact 0 where it is negligible beside the estimates' variation."""
    deviations = np.sqrt(estimates.variance).max(axis=0)
    is_zero = np.abs(true.values) < _ROUNDING_ERROR * deviations
    return true._replace(values=np.where(is_zero, 0.0, true.values))


@np.errstate(divide="ignore", invalid="ignore")  # A count of 0 gives NaN.
def _compute_estimates(sums: CoefficientSums, true: TrueCoefficients) -> list[Estimate]:
    """Return the estimates in the order of `ESTIMATE_NAMES`."""
    estimates = sums.estimates
    count = estimates.value_count
    sd = np.sqrt(estimates.variance * count / (count - 1))
    # The variance of a sample variance, relative to its square.
    relative_variance = np.maximum(estimates.kurtosis - (count - 3) / (count - 1), 0) / count
    sd_se = sd * np.sqrt(relative_variance) / 2
    bias = estimates.mean - true.values
    bias_se = np.hypot(sd / np.sqrt(count), true.se)

    missing = np.full_like(sd, np.nan)
    interval_estimates = [(missing, missing)] * 3
    if sums.intervals is not None:
        interval_estimates = _compute_interval_estimates(sums.intervals, bias, sd, true)
    selection_rate = _compute_rate(sums.selected_count, count)
    return [(bias, bias_se), (sd, sd_se), *interval_estimates, selection_rate]


def _compute_interval_estimates(
    intervals: IntervalSums, bias: np.ndarray, sd: np.ndarray, true: TrueCoefficients
) -> list[Estimate]:
    """Return model_sd, coverage and rejection_rate."""
    count = intervals.standard_errors.value_count
    model_sd, model_sd_se = _compute_root_mean_square(intervals.standard_errors)
    coverage, coverage_se = _compute_rate(intervals.covered_count, count)

    # An error in the true value moves both limits across the estimates' density, taken as normal.
    half_width = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2) * model_sd
    upper, lower = (np.exp(-(((half_width + shift) / sd) ** 2) / 2) for shift in (bias, -bias))
    slope = (upper - lower) / (math.sqrt(2 * math.pi) * sd)
    coverage_se = np.hypot(coverage_se, np.nan_to_num(slope) * true.reference_se)
    rejection_rate = _compute_rate(intervals.rejected_count, count)

    # The intervals of a fit without residuals are rounding noise, and so are their rates.
    max_coefficient = np.nan_to_num(np.abs(true.values)).max(axis=1, keepdims=True)
    is_exact = ~np.any(model_sd > _ROUNDING_ERROR * max_coefficient, axis=1, keepdims=True)
    rates = np.where(is_exact, np.nan, [(coverage, coverage_se), rejection_rate])
    return [(model_sd, model_sd_se), *rates]


def _compute_root_mean_square(moments: Moments) -> Estimate:
    count, mean, variance, skewness, kurtosis = moments
    sd = np.sqrt(variance)
    root_mean_square = np.where(count > 0, np.hypot(mean, sd), np.nan)
    # In units of the result, a value is m + s·z with z standardised; this is its square's variance.
    unit = np.where(root_mean_square > 0, root_mean_square, 1)
    m = mean / unit
    s = sd / unit
    square_variance = s * s * (4 * m * m + 4 * m * s * skewness + s * s * (kurtosis - 1))
    relative_se = np.sqrt(np.maximum(square_variance, 0) / (count - 1)) / 2
    return root_mean_square, root_mean_square * relative_se


def _compute_rate(event_count: np.ndarray, count: np.ndarray) -> Estimate:
    rate = event_count / count
    return rate, np.sqrt(rate * (1 - rate) / count)
