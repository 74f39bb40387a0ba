"""The trace of kNN's smoother matrix: the sum of each row's weight in its own prediction.

Duplicate rows get one prediction, so together they add the weight that it puts at distance 0.
"""

from dataclasses import replace

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.models.knn.interfaces import NeighborSearcher
from knn_xp.models.plan import choose_tile_size

# If the trace needs a search, rows are sampled until it has this relative standard error.
_RELATIVE_ERROR = 1e-3
_MIN_SAMPLED_ROWS = 4096


def compute_trace(fit: NeighborSearcher, ctx: Context) -> np.ndarray:
    """Return the trace for each k. `fit` must have one training set."""
    weights = fit.model.weights
    if weights in ("uniform", "distance") and fit.weighted_data.weights is None:
        return _compute_from_duplicates(fit)
    try:
        with np.errstate(all="ignore"):
            return _estimate_by_search(fit, ctx)
    except ValueError:
        if not callable(weights):
            raise
        return np.full(len(fit.model.k), np.nan)  # custom weights may be undefined at distance 0


def _compute_from_duplicates(fit: NeighborSearcher) -> np.ndarray:
    """A row that occurs c times has weight 1/c by inverse distance, and 1/max(k, c) if uniform."""
    n = fit.data.X.shape[1]
    ks = np.array(fit.model.k)
    histogram = np.bincount(fit.storage.count_duplicates())
    multiplicities = np.flatnonzero(histogram)
    row_counts = histogram[multiplicities]
    if fit.model.weights == "distance":
        return np.full(len(ks), np.sum(row_counts / multiplicities))
    return (n - np.maximum(1 - ks[:, None] / multiplicities, 0) @ row_counts) / ks


def _estimate_by_search(fit: NeighborSearcher, ctx: Context) -> np.ndarray:
    multiplicities = fit.storage.count_duplicates()
    rule = replace(
        fit.rule,
        statistic="mean",
        class_count=None,
        prefer_nearest_class=False,
        measures_self_weight=True,
    )
    n = len(multiplicities)
    order = np.random.default_rng(0).permutation(n)
    sampled_count = 0
    total = 0.0
    sum_of_squares = 0.0
    while sampled_count < n:
        max_tile_size = choose_tile_size(fit.model, fit.data, ctx)
        tile_size = min(max(_MIN_SAMPLED_ROWS, sampled_count // 2), max_tile_size)
        rows = order[sampled_count : sampled_count + tile_size]
        queries = fit.storage.get_rows_as_queries(ctx.asarray(rows))
        estimate = fit.aggregate(fit.find_neighbors(queries, ctx), ctx, rule)
        self_weights = to_host(estimate.values)[0, :, :, 0] / multiplicities[rows, None]

        sampled_count += len(rows)
        total = total + self_weights.sum(axis=0)
        sum_of_squares = sum_of_squares + (self_weights**2).sum(axis=0)
        # The variance of `total`, for sampling without replacement.
        variance = (sum_of_squares - total**2 / sampled_count) * (1 - sampled_count / n)
        if sampled_count >= _MIN_SAMPLED_ROWS and np.all(
            variance <= (_RELATIVE_ERROR * total) ** 2
        ):
            break
    return np.asarray(total * (n / sampled_count))
