"""The options of an imputation, and the step from a cell's nearest donors to its value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.weights import compute_inverse_distance_weights
from knn_xp.models.weighting import compute_custom_weights

type Weights = str | Callable[[Array], Any] | None


@dataclass(frozen=True, kw_only=True)
class ImputationRule:
    """The options of `KNNImputer` that decide a cell's value."""

    k: int
    weights: Weights
    metric: str | Callable[..., float]
    missing_value: float

    def find_missing_cells(self, rows: Array, ctx: Context) -> Array:
        if math.isnan(self.missing_value):
            return ctx.xp.isnan(rows)
        return rows == self.missing_value

    def convert_missing_to_nan(self, rows: Array, ctx: Context) -> Array:
        """Return `rows` in float64, with NaN for each missing value. It may be `rows` itself."""
        if math.isnan(self.missing_value):
            return float64(rows)
        return ctx.xp.where(self.find_missing_cells(rows, ctx), math.nan, float64(rows))

    def average_donors(self, distances: Array, values: Array, ctx: Context) -> Array:
        """Return the weighted means of `values` `(cells, k)`, or NaN where no donor has weight."""
        xp = ctx.xp
        weights = self._compute_weights(distances, ctx)
        total_weights = xp.sum(weights, axis=1)
        sums = xp.sum(weights * xp.where(weights > 0, values, 0.0), axis=1)
        return sums / xp.where(total_weights > 0, total_weights, math.nan)

    def _compute_weights(self, distances: Array, ctx: Context) -> Array:
        """Return weights that are 0 at an infinite distance, which stands for an undefined one."""
        xp = ctx.xp
        is_defined = distances < math.inf
        if self.weights is None or self.weights == "uniform":
            return float64(is_defined)
        nearest = xp.min(distances, axis=1, keepdims=True)
        nearest = xp.where(nearest < math.inf, nearest, 1.0)
        # A finite substitute keeps a weight function from spreading NaN along its row.
        distances = xp.where(is_defined, distances, nearest)
        if callable(self.weights):
            weights = compute_custom_weights(self._call_weights, distances, ctx)
        else:
            weights = compute_inverse_distance_weights(distances, nearest)
        return xp.where(is_defined, weights, 0.0)

    def _call_weights(self, distances: Array) -> Array:
        """As in scikit-learn, the function may return None for equal weights."""
        assert callable(self.weights)
        weights = self.weights(distances)
        return 1 + 0 * distances if weights is None else weights
