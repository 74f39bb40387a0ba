"""How much the variance of a cross-validated error exceeds that of independent losses.

A held-out row also trains the predictions of other rows, so the losses are correlated. The
correlation grows with the weight that a fit gives to a single row, and so does the optimism,
which is the held-out error L less the training error T. Both are known for every model at no
further cost, so the excess is estimated from them.

Numeric losses
    The excess is q = (L − T) / L. For a linear smoother with small leverages h, q ≈ 2h, and a
    row's squared noise enters the total with weight 1 + h, which gives the variance a factor
    (1 + h)² ≈ 1 + q. For one neighbour q = 1, where the exact excess is 0.96 in two features.

Classification
    A decision is a step function, so an unstable one is correlated with the training labels
    however small h is: without signal, the excess tends to 2/π. The fraction of unstable
    decisions grows as √R, where R = (L − T) / (γ − T) is Efron and Tibshirani's relative
    overfitting rate and γ the error of guessing. The excess is c · max(q, √R, R). The constant c
    rises with class imbalance, since the class frequencies then move every prediction together.

The constants were fitted in simulations, and are checked by
tests/studies/cross_validation/test_held_out_calibration.py.
"""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.models.knn.class_weights import count_class_rows
from knn_xp.models.training import Training

_BALANCED_EXCESS = 0.7
_MAX_IMBALANCE = 0.5
# R exceeds 1 where holding out a row reverses the majority, and is infinite if T reaches γ.
_MAX_OVERFITTING_RATE = 9.0
# Rows of one group enter their neighbours' losses together, which adds up to this multiple of q.
_GROUP_EXCESS = 0.5
# Second-order terms, times the group count, of the variance that ±2 errors need for 95% coverage:
# that of Student's t, and that for totals as skewed as squared normal noise.
_STUDENT_TERM = 2.5
_SKEWED_TERM = 10.0
# Without signal, the excess of a ranking score tends to 1 where that of a decision tends to 2/π.
_RANKING_FACTOR = np.pi / 2
_TINY = float(np.finfo(float).tiny)


def estimate_excess_variance(
    error: Array,
    train_error: Array,
    data: Training,
    mistake_costs: Array,
    group_count: int | None,
    ctx: Context,
) -> Array:
    """Estimate the excess `(batch, settings)` as a multiple of the variance under independence.

    The errors are `(batch, settings)`. `mistake_costs` `(batch | 1, classes)` weighted them, unless
    it is None.
    """
    xp = ctx.xp
    optimism = xp.maximum(error - train_error, 0.0)
    if data.classes is None:
        excess = optimism / xp.maximum(error, _TINY)
    else:
        excess = _estimate_class_excess(optimism, train_error, data, mistake_costs, ctx)
    if group_count is None:
        return excess
    clustering = 1 - group_count / data.X.shape[1]
    small_sample_term = _SKEWED_TERM if data.loss.name == "squared" else _STUDENT_TERM
    shared_excess = _GROUP_EXCESS * excess if data.classes is None else 0.0
    return excess + clustering * (shared_excess + small_sample_term / group_count)


def scale_for_ranking(excess: np.ndarray) -> np.ndarray:
    """Convert the `excess` of an error rate to that of a ranking score, such as the ROC AUC."""
    return np.maximum(excess, np.minimum(_RANKING_FACTOR * excess, 1.0))


def _estimate_class_excess(
    optimism: Array, train_error: Array, data: Training, mistake_costs: Array, ctx: Context
) -> Array:
    xp = ctx.xp
    frequencies = count_class_rows(data, ctx) / data.X.shape[1]
    weighted_frequencies = frequencies if mistake_costs is None else frequencies * mistake_costs
    if data.loss.costs is None:
        min_error = 0.0
        guessing_costs = 1 - frequencies
    else:
        costs = ctx.asarray(data.loss.costs, xp.float64)
        min_error = xp.sum(frequencies * xp.min(costs, axis=1), axis=1, keepdims=True)
        guessing_costs = frequencies @ costs.T
    guessing_error = xp.sum(weighted_frequencies * guessing_costs, axis=1, keepdims=True)
    relative_optimism = optimism / xp.maximum(optimism + train_error - min_error, _TINY)
    gain = xp.maximum(guessing_error - train_error, optimism / _MAX_OVERFITTING_RATE)
    overfitting_rate = optimism / xp.maximum(gain, _TINY)
    imbalance = xp.max(frequencies, axis=1) - xp.min(frequencies, axis=1)
    scale = _BALANCED_EXCESS + xp.minimum(imbalance, _MAX_IMBALANCE)
    instability = xp.maximum(xp.sqrt(overfitting_rate), overfitting_rate)
    return scale[:, None] * xp.maximum(relative_optimism, instability)
