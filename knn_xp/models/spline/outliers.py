"""Refusing splines that would depend on differences of x that float64 cannot represent.

A *cluster* is at least half of the distinct x, within a tiny fraction of their range. It is
harmless if the spline is constant over it, as a smoothing spline is over tiny p-values.
"""

from collections.abc import Sequence

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.fill_codes import Outliers
from knn_xp.models.spline.basis import NaturalSplineBasis
from knn_xp.models.training import Training

# If outliers make the range this many times the other values', fewer than three digits may remain.
_MAX_OUTLIER_RATIO = 1e11
# With fewer distinct values, the others are only a pair of near duplicates.
_MIN_CLUSTER_SIZE = 3
# A smoothing spline is constant over a cluster if it fits at most this fraction of its slope.
_MAX_SLOPE_FRACTION = 1e-6


def check_outliers(
    data: Training,
    sorted_x: Array,
    bases: list[NaturalSplineBasis],
    penalties: Sequence[float] | None,
    ctx: Context,
) -> None:
    """Raise `FillCodeError` if a spline would vary over a cluster in `sorted_x` `(batch, n)`."""
    if ctx.continuous_features or ctx.legacy_feature_checks:
        return
    is_line = max(basis.size for basis in bases) <= 2  # A line keeps its digits.
    if is_line or sorted_x.shape[1] <= _MIN_CLUSTER_SIZE:
        return
    sorted_x = float64(sorted_x) / 2  # So that no difference overflows.
    max_radii = (sorted_x[:, -1:] - sorted_x[:, :1]) / _MAX_OUTLIER_RATIO
    steps = sorted_x[:, 1:] - sorted_x[:, :-1]
    is_new = steps > 0
    if not bool(ctx.xp.any(is_new & (steps <= max_radii))):
        return

    x = to_host(sorted_x)
    outliers = Outliers.from_rows(2 * x[:, :, None], None)
    distances = abs(x - outliers.centres / 2)
    is_distinct = np.insert(to_host(is_new), 0, True, axis=1)
    distinct_counts = is_distinct.sum(axis=1)
    is_in_cluster = is_distinct & (distances <= to_host(max_radii))
    is_harmful = is_in_cluster.sum(axis=1) >= np.maximum(distinct_counts / 2, _MIN_CLUSTER_SIZE)
    if not is_harmful.any():
        return

    if penalties is None:
        is_harmful &= _find_collinear_members(data, bases, distinct_counts, ctx)
    else:
        radii = 2 * np.max(distances * is_in_cluster, axis=1)
        fractions = _estimate_slope_fractions(data, bases[0], radii, min(penalties), ctx)
        is_harmful &= ~(fractions <= _MAX_SLOPE_FRACTION)
    if is_harmful.any():
        raise outliers.create_error("Spline", int(is_harmful.argmax()), np.array([True]))


@np.errstate(all="ignore")  # Terms that overflow count as collinear.
def _find_collinear_members(
    data: Training, bases: list[NaturalSplineBasis], distinct_counts: np.ndarray, ctx: Context
) -> np.ndarray:
    """Return `(batch,)`: whether the terms of any basis are collinear to within rounding."""
    zeros = ctx.zeros((1, data.X.shape[1], 1))
    is_collinear = np.zeros(len(distinct_counts), dtype=bool)
    for basis in bases:
        design = DesignMatrix(basis, data.X, data.weights, 1 + 2 * basis.size, ctx)
        ranks = to_host(design.factorise(zeros, zeros[:, :1, :]).is_kept).sum(axis=1)
        is_collinear |= ranks < np.minimum(basis.size, distinct_counts)
    return is_collinear


@np.errstate(all="ignore")
def _estimate_slope_fractions(
    data: Training, basis: NaturalSplineBasis, radii: np.ndarray, penalty: float, ctx: Context
) -> np.ndarray:
    """Return a bound `(batch,)` on the fraction of a cluster's own slope that the spline fits.

    Changing that slope by s costs at least `penalty`·s² / span, and the cluster's rows weigh it by
    at most their total weight times `radii`².
    """
    weights = data.weights
    total_weights = data.X.shape[1] if weights is None else to_host(ctx.xp.sum(weights, axis=1))
    return total_weights * radii**2 * to_host(basis.span)[:, 0] / penalty
