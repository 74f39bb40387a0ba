"""Distances from Σ w |u − v|^power: weighted Minkowski, and standardised or squared Euclidean."""

import math
from fractions import Fraction

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, members
from knn_xp.search.metric_arguments import check_feature_count
from knn_xp.search.metrics import Metric
from knn_xp.search.storage.extremes import compute_scaled_norms
from knn_xp.search.storage.reranked import RerankedStorage, find_out_of_range
from knn_xp.search.sums import sum_powers
from knn_xp.search.transforms import Transform

_MAX_EMBEDDED_VALUE = 2.0**1022


class WeightedStorage(RerankedStorage):
    """In the embeddings, each column is centred and multiplied by its weight^(1/power)."""

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        metric = self.metric
        ctx = self.ctx
        p = self.X.shape[2]
        check_feature_count(metric.parameters or {}, p)
        self.transform = Transform(metric, self.X, scale or metric.is_data_dependent, ctx)
        self.is_data_dependent = self.transform.column_factors is not None

        high, low = _split_weights(metric, p)
        self._weight_parts = [ctx.asarray(part) for part in (high, low) if part.any()]
        self._weight_roots = ctx.asarray(np.where(high > 0, (high + low) ** (1 / metric.power), 0))
        sample = ctx.xp.sort(self.X[:, :: self.row_count // 32 + 1, :], axis=1, stable=False)
        self._centre = float64(sample[:, sample.shape[1] // 2, :])[:, None, :]
        super()._prepare_storage(scale, max_abs)

    @np.errstate(over="ignore", under="ignore")
    def embed_rows(self, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        """Clipping keeps the embeddings finite, and increases no difference."""
        rows = self.transform.remove_rounding_noise(rows, batch_slice)
        rows = rows - members(self._centre, batch_slice)
        if self.is_data_dependent:
            rows *= members(self.transform.column_factors, batch_slice)
        rows = ctx.xp.clip(rows, -_MAX_EMBEDDED_VALUE, _MAX_EMBEDDED_VALUE) * self._weight_roots
        return ctx.xp.clip(rows, -_MAX_EMBEDDED_VALUE, _MAX_EMBEDDED_VALUE)

    def select_relevant_columns(self, rows: Array) -> Array:
        xp = self.ctx.xp
        return xp.take(rows, xp.nonzero(self._weight_parts[0])[0], axis=1)

    @np.errstate(over="ignore", under="ignore")
    def compute_distances(
        self, queries: Array, rows: Array, batch_slice: slice, ctx: Context
    ) -> Array:
        n = self.X.shape[1]
        if not self.is_data_dependent:
            return self.compute_norms(float64(rows) - float64(queries), n, ctx)

        def remove_noise(values: Array) -> Array:
            flat = ctx.xp.reshape(values, (values.shape[0], -1, values.shape[3]))
            flat = self.transform.remove_rounding_noise(flat, batch_slice)
            return ctx.xp.reshape(flat, (-1, *values.shape[1:]))

        factors = members(self.transform.column_factors, batch_slice)[:, None, :, :]
        return self.compute_norms((remove_noise(rows) - remove_noise(queries)) * factors, n, ctx)

    @np.errstate(all="ignore")
    def compute_norms(self, differences: Array, n: int, ctx: Context) -> Array:
        """Return the distances for `differences` `(..., p)`.

        If the storage is data dependent, they must already be standardised, by `n` training rows.
        """
        xp = ctx.xp
        power = self.metric.power
        if power == math.inf:
            return sum_powers(xp.where(self._weight_roots > 0, differences, 0.0), power)
        terms = differences * differences if power == 2 else xp.abs(differences) ** power
        sums: Array = sum(_sum_weighted_terms(terms, weights) for weights in self._weight_parts)
        is_squared = self.metric.name == "sqeuclidean"
        distances = sums if is_squared else self.metric.to_distances(sums)

        is_invalid = find_out_of_range(sums)
        if bool(xp.any(is_invalid)):
            roots = self._weight_roots
            weighted = xp.where(roots > 0, differences[is_invalid] * roots, 0.0)
            norms = compute_scaled_norms(weighted, power, ctx)
            distances[is_invalid] = norms * norms if is_squared else norms
        if self.metric.is_data_dependent:
            # SciPy's variances divide by n − 1, and those of the transform by n.
            return distances * math.sqrt(max(1, n - 1) / n)
        return distances

    @np.errstate(over="ignore", under="ignore")
    def bound_embedded_distances(
        self, distances: Array, queries: Array, embeddings: Array, ctx: Context
    ) -> Array:
        """Rounding moves an embedded value z by under ε|z|, and a difference d by ε(2|z| + |d|).

        Norms add under the triangle inequality, or their powers do if the power is below 1.
        """
        xp = ctx.xp
        n = self.X.shape[1]
        power = self.metric.power
        if self.metric.name == "sqeuclidean":
            distances = xp.sqrt(distances + 1e-300)
        if self.metric.is_data_dependent:
            distances = distances * math.sqrt(n / max(1, n - 1))
        epsilon = 2.0**-51
        exponent = min(1, power)
        max_norm_ratio = float(np.power(embeddings.shape[2], 1 / power))
        norm_bounds = xp.max(xp.abs(embeddings), axis=-1) * max_norm_ratio
        margins = (2 * epsilon * norm_bounds + 1e-300) ** exponent
        return (distances**exponent * (1 + epsilon**exponent + 1e-11) + margins) ** (1 / exponent)


def _sum_weighted_terms(terms: Array, weights: Array) -> Array:
    """Sum over the last axis, in an order that is the same for every pair of rows."""
    if isinstance(terms, np.ndarray) and terms.shape[-1] > 8:  # this takes a third of the time
        return np.vecdot(np.ascontiguousarray(terms), weights)
    return sum_powers(terms * weights, 1)


def _split_weights(metric: Metric, p: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading 26 bits of each weight, and the remainder.

    Both parts multiply small integers exactly. So a sum over a grid is rounded only once, at the
    end, which preserves its ties.
    """
    variances = metric.get_parameter("V")
    weights = metric.get_parameter("w", np.ones(p)) if variances is None else 1 / variances
    if metric.power == math.inf:  # the limit of weight^(1/power)
        weights = np.sign(weights)
    mantissas, exponents = np.frexp(weights)
    high = np.ldexp(np.floor(mantissas * 2**26), exponents - 26)
    if variances is None:
        return high, weights - high
    remainders = [
        1 / Fraction(variance) - Fraction(leading)
        for variance, leading in zip(variances, high, strict=True)
    ]
    return high, np.abs(np.array(remainders, float))
