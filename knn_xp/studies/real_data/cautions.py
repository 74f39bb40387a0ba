"""Cautions for when the held-out rows cannot support a standard error."""

from collections.abc import Sequence

import numpy as np

from knn_xp.backend import Context
from knn_xp.models import Training
from knn_xp.models.knn.class_weights import count_class_rows
from knn_xp.results.settings import Setting, describe_settings
from knn_xp.results.statistics import RowAverage
from knn_xp.studies.real_data.row_losses import LossSummary

_MIN_UNIT_COUNT = 10
# One dominant unit gives a skewness near 1, and m misclassified rows give at most 1 / √m.
# Squared normal noise exceeds this limit in 4% of samples of 80 rows, and hardly ever in 200;
# squared Student's t with 2 degrees of freedom exceeds it in 80% of samples of any size.
_MAX_SKEWNESS = 0.45
# A standard error below this fraction of its estimate is rounding error.
_MIN_RELATIVE_SE = 1e-12
# A fit with fewer effective parameters than this is close to a constant, which has 1.
_MIN_EFFECTIVE_PARAMETERS = 1.5
# The best constant prediction is uncertain if it leads the next by fewer standard errors.
_MIN_LEAD = 3.0


def describe_error_cautions(summary: LossSummary, settings: Sequence[Setting]) -> list[str]:
    """Return the cautions about the standard error of the held-out error."""
    unit_name = summary.unit_name
    unit_count = summary.unit_count
    if unit_count < _MIN_UNIT_COUNT:
        subject = f"1 {unit_name} was" if unit_count == 1 else f"{unit_count} {unit_name}s were"
        return [f"Only {subject} held out, which is too few to support a standard error."]
    effective_count = round(summary.effective_unit_count)
    if effective_count < _MIN_UNIT_COUNT:
        return [
            f"The {unit_count:,} held-out {unit_name}s weigh so unequally that they count as "
            f"{effective_count}, which is too few to support a standard error."
        ]
    return describe_unreliable_errors(
        "error", summary.estimate, summary.skewness, unit_name=unit_name, settings=settings
    )


def describe_unreliable_errors(
    column: str,
    estimate: RowAverage,
    skewness: np.ndarray,
    *,
    unit_name: str,
    settings: Sequence[Setting],
) -> list[str]:
    """Return cautions for settings whose units contribute constant or skewed values to `column`."""
    is_constant = estimate.se <= _MIN_RELATIVE_SE * abs(estimate.value)
    is_skewed = ~is_constant & (abs(skewness) > _MAX_SKEWNESS)
    masks_by_prefix = {
        f"Every held-out {unit_name} has the same {column} under": is_constant,
        f"A few {unit_name}s dominate the {column} of": is_skewed,
    }
    return [
        f"{prefix} {describe_settings(settings, mask)}, so its standard error may be too small."
        for prefix, mask in masks_by_prefix.items()
        if np.count_nonzero(mask)
    ]


def describe_constant_classifiers(
    data: Training, train_error: np.ndarray, settings: Sequence[Setting], host_ctx: Context
) -> list[str]:
    """Return a caution for nearly constant classifiers under leave-one-out, if classes nearly tie.

    At a tie, leaving out any row makes its class lose, so every prediction is wrong. Such data sets
    dominate the variance of the error, and the losses of any other data set do not reveal them.
    """
    n = data.X.shape[1]
    frequencies = count_class_rows(data, host_ctx)[0] / n
    risks = data.loss.risks(frequencies, host_ctx)
    traces = np.array([setting.effective_parameters for setting in settings])
    has_constant_error = np.abs(train_error - risks.min()) <= data.loss.slack
    is_constant = np.where(np.isnan(traces), has_constant_error, traces < _MIN_EFFECTIVE_PARAMETERS)
    if data.width < 2 or not is_constant.any():
        return []
    best_classes = np.argsort(risks)[:2, None]
    best_losses, next_losses = data.loss.incurred(np.arange(data.width), best_classes, host_ctx)
    differences = next_losses - best_losses
    lead = frequencies @ differences
    lead_variance = frequencies @ (differences - lead) ** 2 / n
    if lead > _MIN_LEAD * np.sqrt(lead_variance):
        return []
    return [
        f"The fit of {describe_settings(settings, is_constant)} is nearly constant, and leaving "
        "out one row can reverse which class it predicts, so its error may be too high and its "
        "standard errors too small; pass cv=10, whose folds keep the class frequencies."
    ]
