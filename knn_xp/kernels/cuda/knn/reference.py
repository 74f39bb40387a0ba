"""The expected result of a first-use check. This layer cannot import `models`.

It covers only the checks' own requests: shared ties with no tolerance, every k, and no medians.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.weights import compute_inverse_distance_weights, compute_window_weights
from knn_xp.kernels.contracts.knn import AggregationRule, KNNRequest
from knn_xp.kernels.cuda.search.reference import find_nearest


def check_sums(
    compute_sums: Callable[[KNNRequest, Context], Any], request: KNNRequest, ctx: Context
) -> None:
    """Raise AssertionError unless `compute_sums` is right for a `request` of NumPy arrays."""
    fields = (ctx.asarray(field) if isinstance(field, np.ndarray) else field for field in request)
    actual = to_host(compute_sums(KNNRequest._make(fields), ctx))
    np.testing.assert_allclose(actual, _compute_expected_sums(request), rtol=0, atol=1e-11)


def _compute_expected_sums(request: KNNRequest) -> np.ndarray:
    # The axes are (groups, replicates, points, ranks, ks).
    rule = request.rule
    distances, order = _sort_rows(request)
    weights = _compute_weights(distances[..., None], np.array(request.ks), rule)
    y = np.take_along_axis(request.y[:, :, None], order, axis=3)[..., None]
    if rule.class_count:
        votes = weights.mT @ (y == np.arange(rule.class_count))
        risks = votes @ (rule.costs or 1 - np.eye(rule.class_count))
        is_cheapest = risks <= risks.min(axis=4, keepdims=True) + rule.cost_tolerance
        predictions = np.argmax(is_cheapest, axis=4)
    else:
        predictions = (weights * y).sum(axis=3)
    if request.centre is None:
        return predictions

    if rule.class_count:
        channels = [predictions == label for label in range(rule.class_count)]
    else:
        errors = predictions - request.centre[:, None]
        channels = [errors, errors**2]
    if request.variances is not None:
        variances = np.broadcast_to(request.variances, request.y.shape)[:, :, None]
        variances = np.take_along_axis(variances, order, axis=3)[..., None]
        channels.append((weights**2 * variances).sum(axis=3))
    return np.stack(channels, axis=1).sum(axis=2)


def _sort_rows(request: KNNRequest) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's distances and rows in order, without the row that it leaves out."""
    n = request.X.shape[2]
    points = request.points if request.points.ndim == 4 else request.points[:, None]
    sums, order = find_nearest(request.X, points, n, request.rule.power)
    if request.first_left_out_row is not None:
        left_out_rows = request.first_left_out_row + np.arange(order.shape[2])
        is_kept = order != left_out_rows[:, None]
        shape = (*order.shape[:3], n - 1)
        sums = sums[is_kept].reshape(shape)
        order = order[is_kept].reshape(shape)
    return (np.sqrt(sums) if request.rule.power == 2 else sums), order


def _compute_weights(distances: np.ndarray, ks: np.ndarray, rule: AggregationRule) -> np.ndarray:
    """Return normalised weights `(..., ranks, ks)`, from sorted `distances` `(..., ranks, 1)`."""
    kth_distances = distances[..., ks - 1, :].mT
    is_nearer = distances < kth_distances
    is_tied = distances == kth_distances
    free_ranks = ks - is_nearer.sum(axis=3, keepdims=True)
    weights = is_nearer + is_tied * free_ranks / is_tied.sum(axis=3, keepdims=True)

    nearest = distances[..., :1, :]
    if rule.weights == "distance":
        weights *= compute_inverse_distance_weights(distances, nearest)
    elif rule.weights != "uniform":
        next_distances = distances[..., np.minimum(ks, distances.shape[3] - 1), :].mT
        bandwidth = rule.bandwidth or np.where(next_distances > 0, next_distances, 1)
        weights *= compute_window_weights(rule.weights, distances, nearest, bandwidth)
    return weights / weights.sum(axis=3, keepdims=True)
