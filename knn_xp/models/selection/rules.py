"""The rules by which `Tuned` selects a setting from the cross-validated errors."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.models.base import Model
from knn_xp.models.complexity import IS_LARGER_SIMPLER, mask_simplest
from knn_xp.models.training import Training

# Two errors are tied if they agree to this relative tolerance, plus the loss of a residual of
# `_TARGET_ROUNDING * max|y|`.
_TIE_TOLERANCE = 1e-12
_TARGET_ROUNDING = 1e-13


def select_best(error: Array, tolerance: Array | float, ctx: Context) -> Array:
    """Return the index `(batch,)` of the minimum `error` `(batch, settings)`; the first if tied.

    Errors within the absolute `tolerance` `(batch | 1, 1)` are tied.
    """
    return _find_first_minimum(_replace_nan(error, ctx), tolerance, ctx)


def select_simplest(
    model: Model,
    ctx: Context,
    *,
    error: Array,
    se: Array,
    train_error: Array,
    tolerance: Array | float,
    grid_ranks: np.ndarray | None,
) -> Array:
    """Return the index `(batch,)` of the simplest setting within one standard error of the best.

    `error`, `se` and `train_error` are `(batch, settings)`. The best setting wins a tie in
    complexity. `grid_ranks`, if given, is from `rank_complexity`.
    """
    xp = ctx.xp
    best = select_best(error, tolerance, ctx)
    error = _replace_nan(error, ctx)
    threshold = gather(error + se, best[:, None])
    is_candidate = _is_at_most(error, threshold, tolerance, ctx)
    if grid_ranks is not None:
        best_error = gather(error, best[:, None])
        is_simplest = mask_simplest(is_candidate, grid_ranks, train_error, best_error, ctx)
        complexity = xp.astype(~is_simplest, xp.float64)
    elif model.tags.is_external or model.parameter not in IS_LARGER_SIMPLER:
        complexity = -train_error
    else:
        ranks = np.unique(model.values, return_inverse=True)[1]
        if IS_LARGER_SIMPLER[model.parameter]:
            ranks = -ranks
        complexity = ctx.asarray(ranks, xp.float64)
    complexity = xp.where(is_candidate, complexity, xp.inf)
    simplest = _find_first_minimum(complexity, 0.0, ctx)
    min_complexity = gather(complexity, simplest[:, None])[:, 0]
    best_complexity = gather(complexity, best[:, None])[:, 0]
    is_tied = best_complexity <= min_complexity + _TIE_TOLERANCE * xp.abs(min_complexity)
    return xp.where(is_tied, best, simplest)


def _replace_nan(error: Array, ctx: Context) -> Array:
    """Replace NaN by infinity, so that a setting without an error is never selected."""
    return ctx.xp.where(ctx.xp.isnan(error), ctx.xp.inf, error)


def compute_rounding_error(data: Training, ctx: Context) -> Array | float:
    """Compute the error `(batch | 1, 1)` that the rounding of y accounts for."""
    if data.classes is not None:
        return 0.0
    max_abs_y = ctx.xp.max(ctx.xp.abs(data.y), axis=(1, 2))[:, None]
    return data.loss.incurred(_TARGET_ROUNDING * max_abs_y, 0.0, ctx)


def _is_at_most(values: Array, limit: Array, absolute_tolerance: Array, ctx: Context) -> Array:
    return values <= limit + _TIE_TOLERANCE * ctx.xp.abs(limit) + absolute_tolerance


def _find_first_minimum(values: Array, absolute_tolerance: Array, ctx: Context) -> Array:
    """Find the index `(batch,)` of the first value in each row that ties with the row's minimum."""
    xp = ctx.xp
    minimum = xp.min(values, axis=1, keepdims=True)
    is_tied = _is_at_most(values, minimum, absolute_tolerance, ctx)
    return xp.argmax(xp.astype(is_tied, xp.int8), axis=1)
