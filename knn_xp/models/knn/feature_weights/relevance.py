"""Initial weights, from least-squares fits. On few rows these vary far less than kNN's loss."""

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.models.knn.feature_weights.columns import ColumnSources
from knn_xp.models.knn.feature_weights.sample import Sample

# The squared weight of a column is relevance ** _EXPONENT + _MIN_SQUARED_WEIGHT, for a relevance
# from 0 to 1. The minimum lets the descent find columns that matter only in an interaction.
_EXPONENT = 1.25
_MIN_SQUARED_WEIGHT = 0.04
# Only the first rows of a large sample are used, to bound the time and memory of wide tables.
_MAX_VALUE_COUNT = 2**20
_MIN_ROW_LIMIT = 1024
# The ridge penalty is this plus p / n, on the scale of a correlation matrix.
_MIN_RIDGE_PENALTY = 0.05
# The multiples of its expectation under independence that are subtracted from a squared
# correlation, for a column and for its square.
_LINEAR_NULL_MULTIPLE = 1
_QUADRATIC_NULL_MULTIPLE = 4
# Columns are clipped at this many standard deviations before they are squared.
_QUADRATIC_CLIP = 3.0
# Added to a variance, so that a column which is constant up to rounding has no correlation.
_VARIANCE_OFFSET = 1e-9


def estimate_squared_weights(sample: Sample, sources: ColumnSources, ctx: Context) -> Array:
    """Return positive squared weights `(batch, sources)`.

    Relevance is the mean of two effect sizes: that of a source alone, which keeps correlated
    columns, and that in a ridge regression on all, which finds columns that others mask.
    """
    xp = ctx.xp
    _, n, p = sample.X.shape
    n = min(n, max(_MIN_ROW_LIMIT, _MAX_VALUE_COUNT // p))
    sample = sample.slice_rows(slice(0, n))
    row_count = sample.count_effective_rows(ctx)
    # With these factors, a product of two columns is their weighted covariance.
    row_factors = xp.sqrt(sample.weights / n)
    targets = row_factors * sample.targets
    X = row_factors * _centre_columns(sample.X, sample, ctx)
    variances = xp.sum(X * X, axis=1) + _VARIANCE_OFFSET

    squares = xp.minimum(sample.X**2, _QUADRATIC_CLIP**2)
    squares = row_factors * _centre_columns(squares, sample, ctx)
    squares = squares - X * (xp.sum(squares * X, axis=1) / variances)[:, None, :]

    marginal = 0.0
    for columns, null_multiple in ((X, _LINEAR_NULL_MULTIPLE), (squares, _QUADRATIC_NULL_MULTIPLE)):
        column_variances = xp.sum(columns * columns, axis=1)
        explained = xp.sum((columns.mT @ targets) ** 2, axis=2)
        explained = explained / (column_variances + _VARIANCE_OFFSET)
        null_level = float64(column_variances > _VARIANCE_OFFSET) * null_multiple / row_count
        marginal = marginal + xp.maximum(sources.sum_encoded(explained - null_level), 0.0)

    column_count = xp.sum(float64(variances > 2 * _VARIANCE_OFFSET), axis=1, keepdims=True)
    penalty = _MIN_RIDGE_PENALTY + column_count / row_count
    coefficients = _solve_ridge(X, targets, penalty[..., None], ctx)
    conditional = sources.sum_encoded(variances * xp.sum(coefficients**2, axis=2))

    # An effect of about one standard error is noise, and so leaves the weights nearly equal.
    standard_error = row_count**-0.5
    relevance = 0.0
    for squared_effects in (marginal, conditional):
        effects = xp.sqrt(squared_effects)
        relevance = relevance + effects / (xp.max(effects, axis=1, keepdims=True) + standard_error)
    return (relevance / 2) ** _EXPONENT + _MIN_SQUARED_WEIGHT


def _centre_columns(columns: Array, sample: Sample, ctx: Context) -> Array:
    totals = ctx.xp.sum(sample.weights, axis=1, keepdims=True)
    return columns - sample.weights.mT @ columns / ctx.xp.where(totals > 0, totals, 1.0)


def _solve_ridge(X: Array, targets: Array, penalty: Array, ctx: Context) -> Array:
    """Return the coefficients `(batch, p, width)`, through the smaller of XᵀX and XXᵀ."""
    xp = ctx.xp
    _, n, p = X.shape
    is_wide = p > n
    gram = X @ X.mT if is_wide else X.mT @ X
    gram = gram + penalty * xp.eye(min(n, p), dtype=xp.float64, device=ctx.device)
    right_side = targets if is_wide else X.mT @ targets
    batch = max(gram.shape[0], right_side.shape[0])
    solution = xp.linalg.solve(
        xp.broadcast_to(gram, (batch, *gram.shape[1:])),
        xp.broadcast_to(right_side, (batch, *right_side.shape[1:])),
    )
    return X.mT @ solution if is_wide else solution
