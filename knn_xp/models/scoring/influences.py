"""The influence of each held-out row on a score: its first-order effect, plus the score itself.

Each function of `INFLUENCES` takes y `(m, ...)`, and the predictions and probabilities
`(settings, m, ...)`, in the form that `ScoreEvaluator` passes to scikit-learn. It returns
`(settings, m)`. The mean of a row is the score, or NaN where that divides by zero, and its variance
gives the standard error. In a binary score, 1 is positive.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from knn_xp.backend.copies import totals


def compute_mean_auc(
    y: np.ndarray, scores: np.ndarray, subsets: list[np.ndarray], *, with_influence: bool
) -> tuple[np.ndarray, Any]:
    """Compute the mean ROC AUC of `scores` `(settings, m)` over `subsets` of the rows.

    The second result is each row's influence on it, or None unless `with_influence`. A row's
    placement (DeLong) is the fraction of the other class in its subset that it is correctly
    ranked against. The placements' dispersion in a small subset misses most of its variance, so the
    subset's own deviation is added, split between the classes as the variance 1/n₀ + 1/n₁ is.
    """
    subset_count = len(subsets)
    rows = np.concatenate(subsets)
    subset_sizes = np.array([len(indices) for indices in subsets])
    subset_indices = np.repeat(np.arange(subset_count), subset_sizes)
    is_positive = y[rows] == 1
    # A stratum is one class of one subset. Its index is odd for the positive class.
    strata = 2 * subset_indices + is_positive
    stratum_sizes = np.bincount(strata, minlength=2 * subset_count)
    counts_below = _count_other_class_below(scores[:, rows], strata, stratum_sizes)
    fractions_below = counts_below / stratum_sizes[strata ^ 1]
    areas = totals(strata[None], fractions_below, 2 * subset_count)[:, 1::2] / stratum_sizes[1::2]
    mean_area = areas.mean(axis=1)
    if not with_influence:
        return mean_area, None

    sizes = stratum_sizes[strata]
    row_areas = areas[:, subset_indices]
    variance_fractions = 1 - sizes / subset_sizes[subset_indices]
    deviations = np.where(is_positive, fractions_below, 1 - fractions_below) - row_areas
    if subset_count > 1:
        # Centring costs a degree of freedom; the subset's deviation returns only a part.
        deviations *= np.sqrt(1 + (1 - variance_fractions) / np.maximum(1, sizes - 1))
    deviations += variance_fractions * (row_areas - mean_area[:, None])
    influence = np.zeros(scores.shape)
    influence[:, rows] = deviations * (len(y) / subset_count / sizes)
    return mean_area, influence


def _count_other_class_below(
    scores: np.ndarray, strata: np.ndarray, stratum_sizes: np.ndarray
) -> np.ndarray:
    """Count the rows of its subset's other class below each score. A tie counts as half.

    `scores` is `(settings, m)`, and its columns are sorted by subset.
    """
    setting_count, m = scores.shape
    subset_indices = strata // 2
    # The second sort is stable, and a radix sort for such small integers.
    order = np.argsort(scores, axis=1)
    subset_keys = subset_indices.astype(np.min_scalar_type(subset_indices[-1]))[order]
    offsets = m * np.arange(setting_count)[:, None]
    order = order.take(np.argsort(subset_keys, axis=1, stable=True) + offsets)
    flat_order = (order + offsets).ravel()
    sorted_scores = scores.take(flat_order)
    is_positive = (strata % 2).take(order).ravel()

    # A tie is a run of equal scores within one subset of one setting.
    is_first = np.tile(np.diff(subset_indices, prepend=-1) > 0, setting_count)
    is_first[1:] |= sorted_scores[1:] != sorted_scores[:-1]
    tie_indices = np.cumsum(is_first) - 1
    keys = 2 * tie_indices + is_positive
    tie_sizes = np.bincount(keys, minlength=2 * tie_indices[-1] + 2).reshape(-1, 2)
    midranks = np.cumsum(tie_sizes, axis=0) - tie_sizes / 2
    counts = np.empty(scores.size)
    counts[flat_order] = midranks.take(keys ^ 1)

    # The midranks also count the rows of all earlier subsets and settings.
    sizes = np.tile(stratum_sizes.reshape(-1, 2), (setting_count, 1))
    earlier_counts = (np.cumsum(sizes, axis=0) - sizes).reshape(setting_count, -1)
    return counts.reshape(scores.shape) - earlier_counts[:, strata ^ 1]


def _compute_ratio_influence(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Compute the influence on mean(numerator) / mean(denominator), with means over axis 1."""
    scale = denominator.mean(axis=1, keepdims=True)
    ratio = numerator.mean(axis=1, keepdims=True) / scale
    return ratio + (numerator - ratio * denominator) / np.where(scale > 0, scale, np.nan)


def _compute_mse_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    return -_average_targets((y - predictions) ** 2)


def _compute_rmse_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    squared_errors = (y - predictions) ** 2
    rmse = np.sqrt(squared_errors.mean(axis=1, keepdims=True))
    return -_average_targets(rmse / 2 + squared_errors / np.where(rmse > 0, 2 * rmse, 1))


def _compute_mae_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    return -_average_targets(abs(y - predictions))


def _compute_r2_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    squared_deviations = (y - y.mean(axis=0))[None] ** 2
    influence = _compute_ratio_influence((y - predictions) ** 2, squared_deviations)
    return 1 - _average_targets(influence)


def _compute_accuracy_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    return (y == predictions).astype(float)


def _compute_balanced_accuracy_influence(
    y: np.ndarray, predictions: np.ndarray, _: Any
) -> np.ndarray:
    class_indices = np.unique(y, return_inverse=True)[1]
    class_sizes = np.bincount(class_indices)
    is_correct = (y == predictions).astype(float)
    recalls = totals(class_indices[None], is_correct, len(class_sizes)) / class_sizes
    row_weights = len(y) / class_sizes[class_indices] / len(class_sizes)
    deviations = is_correct - recalls[:, class_indices]
    return recalls.mean(axis=1, keepdims=True) + deviations * row_weights


def _compute_precision_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    return _compute_ratio_influence(_mark_true_positives(y, predictions), predictions == 1)


def _compute_recall_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    return _compute_ratio_influence(_mark_true_positives(y, predictions), y[None] == 1)


def _compute_f1_influence(y: np.ndarray, predictions: np.ndarray, _: Any) -> np.ndarray:
    positive_counts = (y == 1).astype(float) + (predictions == 1).astype(float)
    return _compute_ratio_influence(2 * _mark_true_positives(y, predictions), positive_counts)


def _compute_brier_influence(y: np.ndarray, _: Any, probabilities: np.ndarray) -> np.ndarray:
    squares = np.vecdot(probabilities, probabilities) - 2 * _take_true_class(y, probabilities) + 1
    # scikit-learn halves the score of two classes.
    return -squares / 2 if probabilities.shape[2] == 2 else -squares


def _compute_log_loss_influence(y: np.ndarray, _: Any, probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(_take_true_class(y, probabilities), np.finfo(float).eps))


def _mark_true_positives(y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return ((y == 1) & (predictions == 1)).astype(float)


def _take_true_class(y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return probabilities[:, np.arange(len(y)), y]


def _average_targets(values: np.ndarray) -> np.ndarray:
    return values[..., 0] if values.shape[2] == 1 else values.mean(axis=2)


INFLUENCES: dict[str, Callable[[np.ndarray, np.ndarray, Any], np.ndarray]] = {
    "neg_mean_squared_error": _compute_mse_influence,
    "neg_root_mean_squared_error": _compute_rmse_influence,
    "neg_mean_absolute_error": _compute_mae_influence,
    "r2": _compute_r2_influence,
    "accuracy": _compute_accuracy_influence,
    "balanced_accuracy": _compute_balanced_accuracy_influence,
    "precision": _compute_precision_influence,
    "recall": _compute_recall_influence,
    "f1": _compute_f1_influence,
    "neg_brier_score": _compute_brier_influence,
    "neg_log_loss": _compute_log_loss_influence,
}
