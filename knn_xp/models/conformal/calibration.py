"""The held-out conformity scores of one fit, and the intervals and sets that follow from them.

A conformity score measures how far a target is from its prediction: the absolute residual over its
local scale, or the negated probability of the class. A new row's interval or set holds every target
whose score is at most a quantile of the held-out scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.pickles import State, Storable
from knn_xp.models.conformal.features import FeatureReader, Features
from knn_xp.models.conformal.held_out import BLOCK_COUNT, HeldOutSample
from knn_xp.models.conformal.local_scale import FOLD_COUNT, LocalScale, ScaleLearner
from knn_xp.models.losses import Loss

# kNN's probabilities take few values, so a quantile of them would cover far more than its level.
# Adding this multiple of a row's pseudo-random number breaks the ties, and changes no other order.
_TIE_BREAK = 1e-9
# Probabilities and errors that agree to this tolerance differ only by the order of a sum.
_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class Calibration(Storable):
    """The calibration of one training set. Its outputs are the targets of each setting in turn."""

    scores: np.ndarray
    """`(outputs, m)`: the held-out conformity scores, sorted."""
    unit_counts: np.ndarray
    """`(outputs,)`: the number of independent scores that are as informative."""
    scale: LocalScale | None
    """None for classes, and if no row was held out."""
    reader: FeatureReader

    _pickle_kind = "Calibration"

    def compute_thresholds(self, level: float) -> np.ndarray:
        """Return each output's conformal quantile `(outputs,)`; infinity for too few rows.

        A new score is equally likely to take each rank among n held-out ones and itself, so it is
        at most the ⌈level · (n + 1)⌉-th with a probability of at least `level`.
        """
        output_count, m = self.scores.shape
        if m == 0:
            return np.full(output_count, np.inf)
        fractions = level * (self.unit_counts + 1) / self.unit_counts
        ranks = np.ceil(m * fractions * (1 - _ROUNDING)).astype(int)
        quantiles = self.scores[np.arange(output_count), np.minimum(ranks, m) - 1]
        return np.where(ranks > m, np.inf, quantiles)

    def compute_half_widths(
        self, features: Features, predictions: np.ndarray, level: float
    ) -> np.ndarray:
        """Return the intervals' half-widths, shaped as `predictions` `(m, settings, targets)`."""
        flat_predictions = predictions.reshape(len(predictions), -1)
        scales = np.ones(flat_predictions.shape)
        if self.scale is not None:
            rows = np.arange(len(predictions))
            scales = self.scale.compute_scales(features, rows, flat_predictions)
        return (scales * self.compute_thresholds(level)).reshape(predictions.shape)

    def compute_margins(
        self, features: Features, probabilities: np.ndarray, level: float
    ) -> np.ndarray:
        """Return `(m, settings, classes)`: at least 0 for the classes that are in the sets."""
        scores = _score_classes(probabilities, features.draw_uniforms()[:, None, None])
        return self.compute_thresholds(level)[:, None] + _ROUNDING - scores

    def _get_state(self) -> State:
        return {
            "scores": self.scores,
            "unit_counts": self.unit_counts,
            "scale": self.scale,
            "reader": self.reader,
        }

    def _set_state(self, state: State) -> None:
        Calibration.__init__(self, **state)


def create_calibration(
    sample: HeldOutSample, features: Features, reader: FeatureReader, loss: Loss
) -> Calibration:
    """Calibrate every setting of `sample` or, for a `Tuned`, only the one that it chose.

    `features` are those of all the training rows.
    """
    chosen = sample.chosen
    settings = list(range(sample.setting_count)) if chosen is None else [chosen]
    m, target_count = sample.y.shape
    if m == 0:
        output_count = len(settings) * target_count
        return Calibration(np.empty((output_count, 0)), np.zeros(output_count), None, reader)

    scale = None
    if loss.classifies:
        uniforms = features.draw_uniforms()[sample.rows, None]
        score_setting = partial(_score_true_classes, sample, uniforms)
        scores = np.hstack([score_setting(setting) for setting in settings])
    else:
        predictions = np.hstack([sample.get_predictions(setting) for setting in settings])
        residuals = np.abs(np.tile(sample.y, len(settings)) - predictions)
        learner = ScaleLearner(features, sample.rows, sample.blocks % FOLD_COUNT)
        scale, held_out_scales = learner.learn_scale(predictions, residuals)
        score_setting = partial(_score_residuals, sample, held_out_scales)
        scores = residuals / held_out_scales
    if chosen is not None:
        scores = _remove_selection_bias(
            scores, _repeat_selection(sample, loss), sample, score_setting
        )
    unit_counts = np.array([_count_effective_units(column, sample) for column in scores.T])
    return Calibration(np.sort(scores.T, axis=1), unit_counts, scale, reader)


def _score_classes(probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    # Dropping a class of probability 1 at random would only hide a certain prediction.
    is_certain = np.abs(probabilities - 1) <= _TIE_BREAK
    return np.where(is_certain, -1.0, _TIE_BREAK * uniforms - probabilities)


def _score_true_classes(sample: HeldOutSample, uniforms: np.ndarray, setting: int) -> np.ndarray:
    """Return one setting's conformity scores `(m, 1)`."""
    probabilities = np.take_along_axis(sample.get_probabilities(setting), sample.y, axis=1)
    return _score_classes(probabilities, uniforms)


def _score_residuals(sample: HeldOutSample, scales: np.ndarray, setting: int) -> np.ndarray:
    """Return one setting's conformity scores `(m, targets)`."""
    return np.abs(sample.y - sample.get_predictions(setting)) / scales


def _repeat_selection(sample: HeldOutSample, loss: Loss) -> np.ndarray:
    """Return, for each block, the setting with the least loss in all the other blocks."""
    host_ctx = Context.of(threads=1)
    block_losses = np.empty((BLOCK_COUNT, sample.setting_count))
    for setting in range(sample.setting_count):
        predictions = sample.get_predictions(setting).astype(sample.y.dtype)
        losses = loss.incurred(sample.y, predictions, host_ctx).mean(axis=1)
        block_losses[:, setting] = np.bincount(sample.blocks, losses, BLOCK_COUNT)
    other_losses = (1 - np.eye(BLOCK_COUNT)) @ block_losses
    minima = other_losses.min(axis=1, keepdims=True)
    return np.argmax(other_losses <= minima + _ROUNDING * np.abs(minima), axis=1)


def _remove_selection_bias(
    scores: np.ndarray,
    block_settings: np.ndarray,
    sample: HeldOutSample,
    score_setting: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Return the chosen setting's `scores` `(m, outputs)`, without the optimism of choosing it.

    A block's rows were not used to select its entry of `block_settings`. So their ranks among that
    setting's scores are distributed as a new row's rank among `scores` is: slightly higher than
    uniform. Each row gets the value of that rank in `scores`. Unlike the scores themselves, ranks
    are comparable between settings, and between models.
    """
    sorted_scores = np.sort(scores, axis=0)
    corrected = np.empty_like(scores)
    row_settings = block_settings[sample.blocks]
    for setting in np.unique(row_settings):
        is_selected = row_settings == setting
        ranks = _rank_scores(score_setting(setting))[is_selected]
        corrected[is_selected] = np.take_along_axis(sorted_scores, ranks, axis=0)
    return corrected


def _rank_scores(scores: np.ndarray) -> np.ndarray:
    """Rank `scores` along axis 0. Those that differ only by rounding keep their random order."""
    order = np.argsort(scores, axis=0)
    sorted_scores = np.take_along_axis(scores, order, axis=0)
    gaps = np.diff(sorted_scores, axis=0, prepend=sorted_scores[:1])
    tie_indices = np.empty_like(order)
    is_distinct = gaps > _ROUNDING * np.abs(sorted_scores)
    np.put_along_axis(tie_indices, order, np.cumsum(is_distinct, axis=0), axis=0)
    return np.argsort(np.argsort(tie_indices, axis=0, kind="stable"), axis=0)


def _count_effective_units(scores: np.ndarray, sample: HeldOutSample) -> float:
    """Count the independent scores that would be as informative as `scores` `(m,)`.

    The count lies between those of the groups and of the distinct rows. It is m over the design
    effect of the scores' ranks, which is 1 if the rows of a group are no more alike than others.
    """
    unit_count = int(sample.units.max()) + 1
    row_count = np.count_nonzero(np.bincount(sample.rows))
    if unit_count in (1, row_count):
        return unit_count
    m = len(scores)
    deviations = _rank_scores(scores) - (m - 1) / 2
    unit_totals = np.bincount(sample.units, deviations)
    clustered_variance = unit_totals @ unit_totals * unit_count / (unit_count - 1)
    design_effect = max(clustered_variance / (deviations @ deviations), m / row_count)
    return max(m / design_effect, unit_count)
