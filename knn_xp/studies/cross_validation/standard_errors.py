"""Corrections to the standard errors that treat the held-out losses as an independent sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.models import Training
from knn_xp.models.knn.class_weights import count_class_rows
from knn_xp.models.losses import Loss
from knn_xp.models.scoring.scorers import Score
from knn_xp.models.scoring.standard_errors import compute_overlap
from knn_xp.models.selection.dependence import estimate_excess_variance, scale_for_ranking
from knn_xp.results.statistics import RowAverage
from knn_xp.studies.cross_validation.stages import Schedule

# The variance of a difference is at least that of this many rows on which two classifiers disagree.
_MIN_DISCORDANT_ROW_COUNT = 2


class ErrorColumns(NamedTuple):
    """The names of a held-out and a training error column, and the loss of each."""

    held_out_name: str
    held_out_loss: Loss
    training_name: str
    training_loss: Loss


def estimate_column_excess(
    statistics: dict[str, RowAverage],
    error_columns: Sequence[ErrorColumns],
    scores: Sequence[Score],
    schedule: Schedule,
    data: Training,
    groups: np.ndarray | None,
    host_ctx: Context,
) -> dict[str, np.ndarray]:
    """Estimate the relative variance added by rows that train each other's predictions.

    The result has `(settings,)` for each held-out column. Class labels must be on the host.
    """
    group_count = None if groups is None else int(groups.max()) + 1
    excess_by_column = {}
    for columns in error_columns:
        error = statistics[columns.held_out_name].value
        # An unfinished run may have no training error yet, and gets the largest correction.
        training = statistics.get(columns.training_name)
        train_error = np.zeros_like(error) if training is None else training.value
        mistake_costs = columns.training_loss.mistakes
        costs = None if mistake_costs is None else np.array([mistake_costs])
        (excess,) = estimate_excess_variance(
            error[None], train_error[None], data, costs, group_count, host_ctx
        )
        excess_by_column[columns.held_out_name] = excess
    for score in scores:
        excess = excess_by_column["error"]
        excess_by_column[score.column] = scale_for_ranking(excess) if score.is_ranking else excess

    overlap = compute_overlap(
        held_out_count=schedule.count_distinct_rows(),
        mean_split_size=schedule.held_out_count / schedule.count_splits(),
        row_count=data.X.shape[1],
    )
    return {column: overlap * excess for column, excess in excess_by_column.items()}


def widen_standard_errors(
    statistics: dict[str, RowAverage],
    error_covariances: dict[str, np.ndarray],
    excess_by_column: dict[str, np.ndarray],
) -> None:
    """Add the excess variance to `statistics`, and to the scores' `error_covariances`, in place."""
    for column, covariance in error_covariances.items():
        error_scales, error_common = statistics["error"].split_excess(excess_by_column["error"])
        scales, common = statistics[column].split_excess(excess_by_column[column])
        covariance *= scales
        covariance *= error_scales[:, None]
        covariance -= error_common[:, None] * common  # A score falls as the error rises.
    for column, excess in excess_by_column.items():
        statistics[column] = statistics[column].scale_variances(excess)


def compute_min_difference_errors(
    statistics: dict[str, RowAverage],
    error_columns: Sequence[ErrorColumns],
    scores: Sequence[Score],
    held_out_data: Training,
    row_count: int,
    host_ctx: Context,
) -> dict[str, float]:
    """Compute a lower bound on the standard error of a difference of two classifiers, by column.

    Only the rows on which they disagree contribute to its sample variance. If those are rare, the
    `row_count` held-out rows often include none, and would give a standard error of 0. A score of
    probabilities has no such steps, and needs no bound.
    """
    frequencies = count_class_rows(held_out_data, host_ctx)[0] / held_out_data.X.shape[1]
    bounds = {}
    for columns in error_columns:
        loss = columns.held_out_loss
        # By true class, the largest change in the loss that another prediction can cause.
        steps = np.asarray(loss.mistakes or 1) if loss.costs is None else np.ptp(loss.costs, axis=1)
        variance = _MIN_DISCORDANT_ROW_COUNT * np.sum(frequencies * steps**2)
        bounds[columns.held_out_name] = float(np.sqrt(variance) / row_count)
    for score in scores:
        se = statistics[score.column].se
        is_known = np.isfinite(se)
        error_se_total = statistics["error"].se[is_known].sum()
        if not score.required_output and error_se_total > 0:
            # The ratio of the standard errors converts the error's units to the score's.
            bounds[score.column] = bounds["error"] * float(se[is_known].sum() / error_se_total)
    return bounds
