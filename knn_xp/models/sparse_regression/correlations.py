"""The portable implementation of `CorrelationKernel`, in a fixed number of array operations."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.kernels.contracts.sparse_regression import MAX_GROWTH, Correlations
from knn_xp.linalg.cholesky import compute_cholesky_factors
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows
from knn_xp.linalg.standardisation import compute_row_fractions


def compute_correlations(X: Array, y: Array, weights: Array | None, ctx: Context) -> Correlations:
    """See `CorrelationKernel.compute_correlations`. `X` may have a batch of 1."""
    xp = ctx.xp
    batch, n, target_count = y.shape
    p = X.shape[2]
    X = xp.broadcast_to(X, (batch, n, p))
    fractions = compute_row_fractions(weights, n, ctx)
    row_tiles = split_rows(batch, n, p + target_count, ctx)

    def sum_tile(rows: slice) -> ArrayTuple:
        tile_fractions = fractions[:, None, rows]
        return tile_fractions @ float64(X[:, rows, :]), tile_fractions @ float64(y[:, rows, :])

    def multiply_tile(rows: slice) -> ArrayTuple:
        features = float64(X[:, rows, :]) - feature_mean
        targets = float64(y[:, rows, :]) - target_mean
        if weights is not None:
            root_fractions = xp.sqrt(fractions[:, rows, None])
            features *= root_fractions
            targets *= root_fractions
        return features.mT @ features, features.mT @ targets, xp.sum(targets * targets, axis=1)

    with np.errstate(all="ignore"):
        feature_mean, target_mean = map_reduce(sum_tile, row_tiles, ctx)
        gram, moments, target_squares = map_reduce(multiply_tile, row_tiles, ctx)
        norms = xp.sqrt(xp.concat([xp.linalg.diagonal(gram), target_squares], axis=1))
        matrix = xp.concat([gram, moments], axis=2)
        matrix /= norms[:, :p, None]
        matrix /= norms[:, None, :]
    mean = xp.concat([feature_mean, target_mean], axis=2)[:, 0, :]
    return Correlations(mean, norms / n**0.5 if weights is None else norms, matrix)


def factorise_correlations(matrix: Array, ctx: Context) -> Array | None:
    """See `CorrelationKernel.factorise_correlations`."""
    xp = ctx.xp
    p = matrix.shape[1]
    gram = matrix[:, :, :p]
    # This factor exists only if the least eigenvalue is above the shift.
    shift = xp.eye(p, dtype=xp.float64, device=ctx.device) / MAX_GROWTH
    if compute_cholesky_factors(gram - shift, ctx) is None:
        return None
    lower = xp.linalg.cholesky(gram)
    return xp.concat([lower.mT, xp.linalg.solve(lower, matrix[:, :, p:])], axis=2)
