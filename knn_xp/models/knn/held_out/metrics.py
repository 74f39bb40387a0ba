"""Distances from a training row under the metric that the other rows would have given.

Standardising and Mahalanobis distance are estimated from the training rows. Leaving one row out
changes those estimates by a closed form.
"""

import math
from collections.abc import Callable
from typing import cast

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.rounding import find_varying_columns
from knn_xp.search.storage import DenseStorage, extremes
from knn_xp.search.storage.weighted import WeightedStorage
from knn_xp.search.sums import sum_powers
from knn_xp.search.transforms import (
    as_column_major,
    compute_column_moments,
    compute_column_ranges,
    round_moments,
)
from knn_xp.search.unit_vectors import ORTHOGONAL_SUM

# If one row has more than this fraction of a column's variance, the closed form loses its digits.
_DOMINANT_FRACTION = 0.9
# A row that alone spans some direction is infinitely far from the others. This keeps it finite.
_MIN_ONE_MINUS_LEVERAGE = 1e-14

type DistanceFunction = Callable[[Array, Array], tuple[Array, Array]]
"""For fixed queries: the distances `(count, m)` to rows `(count, m | 1)`, and a bound `(m,)`.

The second argument is None, or those rows' sorted distances under the full fit's metric; no other
row is then nearer than the bound. Ranks are the first axis, so each step runs along the queries.
"""

type ApproximationFunction = Callable[[Array], tuple[Array, Array]]
"""For fixed queries: the squared distances `(m, count)` to transformed rows `(count, p)`.

They come from matrix products, and are correct up to a factor for each query. The second result is
the magnitude of the terms that cancel in them.
"""


class HeldOutMahalanobis:
    """Mahalanobis distance under the covariance of the other rows.

    Without the whitened row z, the covariance is (n − 1)/(n − 2) · (I − c zzᵀ) for c = n/(n − 1)².
    Its inverse (Sherman and Morrison) gives a difference g the squared length
    (n − 2)/(n − 1) · (|g|² + c (z·g)² / (1 − c|z|²)), whose first term is a lower bound.
    """

    def __init__(self, storage: DenseStorage) -> None:
        self._storage = storage

    def create_approximation(self, queries: Array, ctx: Context) -> ApproximationFunction:
        xp = ctx.xp
        z, update = self._whiten_queries(queries, ctx)
        query_squares = xp.vecdot(z, z)[:, None]
        update_squares = xp.vecdot(update, update)[:, None]

        def estimate_squares(rows: Array) -> tuple[Array, Array]:
            squares = query_squares + xp.vecdot(rows, rows)
            projections = update @ rows.T - xp.vecdot(update, z)[:, None]
            estimates = squares - 2 * (z @ rows.T) + projections * projections
            return estimates, squares * (1 + update_squares)

        return estimate_squares

    def create_distance_function(self, queries: Array, ctx: Context) -> DistanceFunction:
        xp = ctx.xp
        n = self._storage.X.shape[1]
        z, update = self._whiten_queries(queries, ctx)
        scale = math.sqrt(max(n - 2, 1) / (n - 1))

        def compute_distances(rows: Array, full_distances: Array) -> tuple[Array, Array]:
            differences = take_rows(self._storage.rows[0, ...], rows) - z
            projections = (differences * update) @ xp.ones_like(z[0, :])
            if full_distances is None:
                return scale * xp.sqrt(projections * projections + sum_powers(differences, 2)), None
            distances = scale * xp.sqrt(projections * projections + full_distances * full_distances)
            return distances, scale * full_distances[-1, :]

        return compute_distances

    def _whiten_queries(self, queries: Array, ctx: Context) -> tuple[Array, Array]:
        """Return z and the rank-one update z·√(c / (1 − c|z|²)), both `(m, p)`."""
        xp = ctx.xp
        n = self._storage.X.shape[1]
        z = self._storage.transform.apply(queries[None, ...], ctx, slice(0, 1))[0, ...]
        c = n / (n - 1) ** 2
        one_minus_leverage = xp.maximum(1 - c * xp.vecdot(z, z), _MIN_ONE_MINUS_LEVERAGE)
        return z, z * xp.sqrt(c / one_minus_leverage)[:, None]


class HeldOutScaling:
    """Any metric, on columns that are standardised by the other rows.

    Without a row that has the fraction h of its variance, a column keeps (1 − h) · n/(n − 1) of it.
    `row_indices` maps the rows of `storage` to those of `storage.X`, or is None for the identity.
    """

    def __init__(self, storage: DenseStorage, row_indices: Array, ctx: Context) -> None:
        xp = ctx.xp
        X = storage.X
        self._storage = storage
        self._row_indices = row_indices
        ranges = compute_column_ranges(X)
        means, deviations = compute_column_moments(X, ctx, ranges)
        self._means = means[0, ...]
        self._deviations = deviations[0, ...]
        self._is_varying = find_varying_columns(X, *ranges, ctx)[0, ...]

        # A column has at most one dominant row. The moments without it are computed directly.
        self._means_without_dominant = xp.asarray(self._means, copy=True)
        self._deviations_without_dominant = xp.asarray(self._deviations, copy=True)
        extreme_fractions = self._compute_fractions(xp.concat(ranges, axis=1)[0, ...])
        has_dominant_row = xp.any(extreme_fractions > _DOMINANT_FRACTION, axis=0)
        for j in map(int, xp.nonzero(has_dominant_row)[0]):
            column = X[:, :, j : j + 1]
            row = int(xp.argmax(xp.abs(float64(column) - self._means[0, j])))
            others = xp.concat([column[:, :row, :], column[:, row + 1 :, :]], axis=1)
            mean, deviation = compute_column_moments(others, ctx)
            self._means_without_dominant[0, j] = mean[0, 0, 0]
            self._deviations_without_dominant[0, j] = deviation[0, 0, 0]

    def create_approximation(self, queries: Array, ctx: Context) -> ApproximationFunction | None:
        """Return None unless the distance is Euclidean."""
        metric = self._storage.metric
        transform = self._storage.transform
        if not (metric.name == "euclidean" and metric.is_minkowski):
            return None
        denoised = transform.remove_rounding_noise(queries[None, ...])[0, ...]
        means, deviations = self._compute_moments(denoised, ctx)
        full_factors = cast(Array, transform.column_factors)[0, ...]
        weights = (round_moments(means, deviations)[1] / full_factors) ** 2
        z = transform.apply(queries[None, ...], ctx, slice(0, 1))[0, ...]
        query_squares = ctx.xp.vecdot(weights * z, z)[:, None]

        def estimate_squares(rows: Array) -> tuple[Array, Array]:
            squares = query_squares + weights @ (rows * rows).T
            return squares - (2 * weights * z) @ rows.T, squares

        return estimate_squares

    def create_distance_function(self, queries: Array, ctx: Context) -> DistanceFunction:
        storage = self._storage
        queries = storage.transform.remove_rounding_noise(queries[None, ...])[0, ...]
        means, deviations = self._compute_moments(queries, ctx)
        factors = round_moments(means, deviations)[1]

        def compute_distances(rows: Array, full_distances: Array) -> tuple[Array, Array]:
            if self._row_indices is not None:
                rows = take_rows(self._row_indices, rows)
            neighbors = storage.transform.remove_rounding_noise(take_rows(storage.X[0, ...], rows))
            if storage.metric.name == "cosine":
                distances = self._compute_cosine_distances(neighbors, queries, means, factors, ctx)
            else:
                distances = self._compute_scaled_distances(neighbors, queries, factors, ctx)
            if full_distances is None:
                return distances, None
            return distances, self._bound_other_rows(distances, full_distances, deviations, ctx)

        return compute_distances

    def _compute_cosine_distances(
        self, neighbors: Array, queries: Array, means: Array, factors: Array, ctx: Context
    ) -> Array:
        xp = ctx.xp
        neighbors = _normalize_rows((neighbors - means) * factors, ctx)
        queries = _normalize_rows((queries - means) * factors, ctx)
        has_zero_row = ~(xp.any(neighbors != 0, axis=-1) & xp.any(queries != 0, axis=-1))
        sums = xp.where(has_zero_row, ORTHOGONAL_SUM, sum_powers(neighbors - queries, 2))
        return self._storage.metric.to_distances(sums)

    def _compute_scaled_distances(
        self, neighbors: Array, queries: Array, factors: Array, ctx: Context
    ) -> Array:
        storage = self._storage
        differences = neighbors - queries
        differences *= factors
        if isinstance(storage, WeightedStorage):
            return storage.compute_norms(differences, storage.X.shape[1] - 1, ctx)
        if storage.metric.precision is not None:
            differences = differences @ storage.transform.whitening
        return extremes.compute_norms(differences, storage.metric.power, ctx)

    def _bound_other_rows(
        self, distances: Array, full_distances: Array, deviations: Array, ctx: Context
    ) -> Array:
        """Return a lower bound `(m,)` on the distance of any row that is not in the lists."""
        xp = ctx.xp
        metric = self._storage.metric
        if metric.name in ("cosine", "mahalanobis"):
            # These mix columns and have no tight bound, so it is estimated from the listed rows.
            changes = distances - full_distances
            min_change = xp.min(changes, axis=0)
            max_change = xp.max(changes, axis=0)
            return full_distances[-1, :] + min_change - 2 * (max_change - min_change)
        min_ratio = xp.min(self._deviations / deviations, axis=1)
        if metric.is_weighted:  # its distances may be squared, or corrected for the bias in n
            n = self._storage.X.shape[1]
            min_ratio = xp.minimum(min_ratio, min_ratio * min_ratio) * (1 - 1 / max(1, n - 1) ** 2)
        return full_distances[-1, :] * min_ratio

    def _compute_fractions(self, rows: Array) -> Array:
        """Return each row's fraction of each column's variance, or 0 in a constant column."""
        rows = self._storage.ctx.xp.where(self._is_varying, float64(rows), self._means)
        n = self._storage.X.shape[1]
        return _compute_variance_fractions(rows, self._means, self._deviations, n)

    def _compute_moments(self, rows: Array, ctx: Context) -> tuple[Array, Array]:
        """Return the column means and standard deviations `(m, p)` without each of `rows`."""
        xp = ctx.xp
        n = self._storage.X.shape[1]
        fractions = self._compute_fractions(rows)
        means = self._means - (float64(rows) - self._means) / (n - 1)
        deviations = _downdate_deviations(self._deviations, fractions, n, ctx)
        deviations = xp.where(self._is_varying, deviations, self._deviations)
        is_dominant = fractions > _DOMINANT_FRACTION
        means = xp.where(is_dominant, self._means_without_dominant, means)
        deviations = xp.where(is_dominant, self._deviations_without_dominant, deviations)
        return means, deviations


def compute_held_out_deviations(X: Array, rows: slice, ctx: Context) -> Array:
    """Return the standard deviations `(batch, rows, p)` of the columns without each of `rows`.

    The result is None if a column is constant or has a dominant row. `HeldOutScaling` handles both.
    """
    X = as_column_major(X)
    n = X.shape[1]
    ranges = compute_column_ranges(X)
    means, deviations = compute_column_moments(X, ctx, ranges)
    fractions = _compute_variance_fractions(X[:, rows, :], means, deviations, n)
    has_closed_form = find_varying_columns(X, *ranges, ctx) & (fractions <= _DOMINANT_FRACTION)
    if not bool(ctx.xp.all(has_closed_form)):
        return None
    return _downdate_deviations(deviations, fractions, n, ctx)


def _compute_variance_fractions(rows: Array, means: Array, deviations: Array, n: int) -> Array:
    z = (float64(rows) - means) / deviations
    return z * z / (n - 1)


def _downdate_deviations(deviations: Array, fractions: Array, n: int, ctx: Context) -> Array:
    return deviations * ctx.xp.sqrt(ctx.xp.maximum(1 - fractions, 0.0) * (n / (n - 1)))


def _normalize_rows(rows: Array, ctx: Context) -> Array:
    """Return unit vectors. A row at the mean of the others has no direction, and stays zero."""
    norms = extremes.compute_norms(ctx.xp.asarray(rows, copy=True), 2, ctx)
    return rows / ctx.xp.where(norms > 0, norms, 1.0)[..., None]
