"""The score columns of a cross-validation's table, and the cautions about them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.files import scratch_array
from knn_xp.models.losses import Loss
from knn_xp.models.scoring.evaluator import Partition, ScoreEvaluator
from knn_xp.models.scoring.scorers import Score
from knn_xp.results.settings import Setting, describe_settings
from knn_xp.results.statistics import RowAverage, compute_skewness
from knn_xp.studies.cross_validation.predictions import (
    PREDICTIONS_KEY,
    PROBABILITIES_KEY,
    PredictionArrays,
)
from knn_xp.studies.real_data.cautions import describe_unreliable_errors
from knn_xp.studies.real_data.row_losses import MAX_COVARIANCE_SETTINGS


class ScoreColumn(NamedTuple):
    """One score of every setting."""

    estimate: RowAverage
    error_covariance: np.ndarray | None
    """`(settings, settings)`: of each setting's error (row) with each one's score (column)."""
    cautions: list[str]


def compute_score_column(
    evaluator: ScoreEvaluator,
    score: Score,
    arrays: PredictionArrays,
    settings: Sequence[Setting],
    loss: Loss,
    ctx: Context,
) -> ScoreColumn:
    """Compute `score` from the held-out predictions in `arrays`, whose error is under `loss`."""
    setting_count = len(settings)
    partition = evaluator.partition_predictions(score)
    deviation_count = evaluator.count_deviations(score, partition)
    deviations = scratch_array((setting_count, deviation_count), ctx.memory // 8)
    values = np.zeros(setting_count)
    skew = np.zeros(setting_count)
    masks_by_warning: dict[str, np.ndarray] = {}
    predictions = arrays[PREDICTIONS_KEY]
    probabilities = arrays.get(PROBABILITIES_KEY)
    for tile in evaluator.score_settings(score, partition, predictions, probabilities):
        values[tile.settings] = tile.values
        deviations[tile.settings] = tile.deviations
        skew[tile.settings] = compute_skewness(tile.deviations.T)
        for index, warning in tile.warnings.items():
            masks_by_warning.setdefault(warning, np.zeros(setting_count, bool))[index] = True

    has_covariance = setting_count <= MAX_COVARIANCE_SETTINGS
    covariance = deviations @ deviations.T if has_covariance else np.empty((0, 0))
    statistic = RowAverage(values, np.sqrt(np.vecdot(deviations, deviations)), covariance)
    error_covariance = None
    if has_covariance and setting_count > 1:
        error_covariance = _compute_error_covariance(
            evaluator, score, partition, predictions, deviations, loss, ctx.on_host()
        )

    cautions = _describe_omitted_splits(evaluator, score, len(partition.subsets))
    for warning, mask in masks_by_warning.items():
        names = describe_settings(settings, mask)
        cautions.append(f"For the {score.column} of {names}: {warning}")
    cautions += describe_unreliable_errors(
        score.column, statistic, skew, unit_name=evaluator.unit_name, settings=settings
    )
    return ScoreColumn(statistic, error_covariance, cautions)


def _compute_error_covariance(
    evaluator: ScoreEvaluator,
    score: Score,
    partition: Partition,
    predictions: np.ndarray,
    score_deviations: np.ndarray,
    loss: Loss,
    host_ctx: Context,
) -> np.ndarray:
    """Pair the deviations of the errors with `score_deviations`, over the same units or blocks."""
    covariance = np.empty((len(predictions), len(predictions)))
    dtype = np.int64 if loss.classifies else np.float64
    for tile in evaluator.split_settings(predictions):
        losses = loss.incurred(evaluator.y, predictions[tile].astype(dtype, copy=False), host_ctx)
        error_deviations = evaluator.compute_mean_deviations(score, partition, losses.mean(axis=2))
        covariance[tile] = error_deviations @ score_deviations.T
    return covariance


def _describe_omitted_splits(
    evaluator: ScoreEvaluator, score: Score, subset_count: int
) -> list[str]:
    split_count = int(evaluator.split_indices.max()) + 1
    if not score.is_ranking or subset_count == split_count:
        return []
    return [
        f"The {score.column} is the mean of {subset_count:,} of the {split_count:,} splits, "
        "since the others hold out no row of some class."
    ]
