"""R² without an intercept, where the user's columns may span one, as a full set of dummies does."""

from knn_xp.backend import Array
from knn_xp.backend.arrays import float64
from knn_xp.backend.rounding import get_tolerances
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.rows import ArrayTuple, compute_weighted_mean, map_reduce

# Residuals whose mean exceeds this fraction of the scale of y always rule out an intercept.
_MAX_MEAN_RESIDUAL = 1e-5


def find_implicit_intercept(
    design: DesignMatrix, transform: Array, residuals: Array, y_scale: Array
) -> Array | None:
    """Return the constant function as a unit vector `(batch, k)` on the orthonormal functions.

    A member whose columns span no constant gets zeros, and the result is None if no member's do.
    `residuals` `(batch, n, targets)` are those of a fit to
    targets of magnitude `y_scale` `(batch | 1, targets)`.
    """
    ctx = design.ctx
    xp = ctx.xp
    weights = ctx.zeros((1, design.X.shape[1])) + 1 if design.weights is None else design.weights
    # With an intercept the residuals have mean zero, to within the errors of the orthonormal
    # functions. That rules out even a large batch of fits without reading X.
    mean_residual = compute_weighted_mean(float64(residuals[:, :, :1]), design.weights, ctx)[:, 0]
    function_errors = xp.sum(abs(transform) * design.tolerance[:, None, :], axis=(1, 2))
    max_mean = function_errors + get_tolerances(residuals).few_ulps
    is_candidate = abs(mean_residual) <= xp.minimum(max_mean, _MAX_MEAN_RESIDUAL) * y_scale[:, 0]
    if not bool(xp.any(is_candidate)):
        return None

    # Fit a column of ones, and test whether its residuals are within the columns' errors.
    def sum_columns(rows: slice) -> ArrayTuple:
        return (weights[:, None, rows] @ design.get_columns(rows).mT,)

    (column_sums,) = map_reduce(sum_columns, design.tiles, ctx)
    coordinates = column_sums @ transform.mT
    coef = coordinates @ transform

    def sum_squared_misfit(rows: slice) -> ArrayTuple:
        misfit = design.apply_weights(1 - coef @ design.get_columns(rows), rows)
        return (xp.vecdot(misfit, misfit),)

    (squared_misfit,) = map_reduce(sum_squared_misfit, design.tiles, ctx)
    max_misfit = xp.vecdot(abs(coef), design.tolerance[:, None, :])
    has_intercept = is_candidate[:, None] & (xp.sqrt(squared_misfit) <= max_misfit)
    if not bool(xp.any(has_intercept)):
        return None
    return xp.where(has_intercept, coordinates[:, 0, :] / design.compute_ones_norm(), 0.0)


def compute_centred_r2(
    design: DesignMatrix, y: Array, y_mean: Array, y_scale: Array, residual_squares: Array
) -> Array:
    """Return 1 − `residual_squares` / Σ w ((y − `y_mean`) / `y_scale`)², `(batch, targets)`.

    It is NaN where y is constant.
    """
    xp = design.ctx.xp

    def sum_squares(rows: slice) -> ArrayTuple:
        deviations = ((float64(y[:, rows, :]) - y_mean[:, None, :]) / y_scale[:, None, :]).mT
        deviations = design.apply_weights(deviations, rows)
        return (xp.vecdot(deviations, deviations),)

    (total_squares,) = map_reduce(sum_squares, design.tiles, design.ctx)
    return 1 - residual_squares / xp.where(total_squares > 0, total_squares, xp.nan)
