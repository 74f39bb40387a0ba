"""The user's columns, each of which may be several encoded ones, in units of equal variance."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, namespace
from knn_xp.models.training import Training
from knn_xp.search.metrics import Metric
from knn_xp.search.transforms import Transform, compute_column_ranges


class ColumnSources:
    """Which of the user's columns each of the p columns of `data.X` comes from."""

    def __init__(self, data: Training, ctx: Context) -> None:
        self.count = data.X.shape[2]
        indices = np.arange(self.count)
        if data.layout is not None:
            self.count = len(data.layout.column_names)
            indices = np.array(data.layout.source_indices, dtype=np.int64)
        self.is_identity = np.array_equal(indices, np.arange(self.count))
        if not self.is_identity:
            self._indices = ctx.asarray(indices)
            self._membership = float64(self._indices[:, None] == ctx.arange(self.count))

    def sum_encoded(self, values: Array) -> Array:
        """Return `values` `(..., p)` summed over each source, `(..., count)`."""
        return values if self.is_identity else values @ self._membership

    def expand_sources(self, values: Array) -> Array:
        """Return the entry of `values` `(..., count)` for each encoded column, `(..., p)`."""
        if self.is_identity:
            return values
        return namespace(values).take(values, self._indices, axis=-1)


def fit_standardisation(X: Array, sources: ColumnSources, ctx: Context) -> Transform:
    """Return the transform that gives each source a total variance of 1, or 0 if it is constant.

    The indicators of one source share a factor, so that its categories stay equally far apart.
    """
    xp = ctx.xp
    transform = Transform(Metric.from_arguments("euclidean"), X, standardise=True, ctx=ctx)
    minima, maxima = compute_column_ranges(X)
    is_varying = minima < transform.remove_rounding_noise(maxima, slice(0, X.shape[0]))
    factors = xp.where(is_varying, transform.column_factors, 0.0)
    if not sources.is_identity:
        variances = xp.where(is_varying, transform.column_factors**-2, 0.0)
        totals = sources.expand_sources(sources.sum_encoded(variances))
        factors = float64(is_varying) / xp.sqrt(xp.where(is_varying, totals, 1.0))
    transform.column_factors = factors
    return transform
