"""`nan_euclidean`: the distance over the columns that both rows have, scaled up to all columns."""

import math

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.search.storage.extremes import compute_scaled_norms
from knn_xp.search.storage.nan_euclidean_bounds import NanEuclideanBounds, compute_max_bounds
from knn_xp.search.storage.reranked import RerankedStorage, find_out_of_range
from knn_xp.search.sums import sum_powers

_CENTRE_SAMPLE_ROWS = 64


class NanEuclideanStorage(RerankedStorage):
    """The embeddings are the centred rows, among which lower bounds select the candidates."""

    may_be_undefined = True

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        stride = self.row_count // _CENTRE_SAMPLE_ROWS + 1
        sample = self.prepare_rows(self.X[0, ::stride, :], self.ctx)
        self._centre = _compute_medians(sample, self.ctx)
        super()._prepare_storage(scale, max_abs)

    def prepare_rows(self, rows: Array, ctx: Context) -> Array:
        rows = float64(rows)
        missing_value = self.metric.get_parameter("missing_values")
        if missing_value is None:
            return rows
        return ctx.xp.where(rows == missing_value, ctx.xp.nan, rows)

    @np.errstate(over="ignore")
    def embed_rows(self, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        return rows - self._centre

    def create_embedded_storage(self, embeddings: Array) -> NanEuclideanBounds:
        return NanEuclideanBounds(embeddings, self.metric, self.ctx)

    @np.errstate(all="ignore")
    def compute_distances(
        self, queries: Array, rows: Array, batch_slice: slice, ctx: Context
    ) -> Array:
        """The last axis may omit columns that the query lacks, which add nothing to a sum."""
        xp = ctx.xp
        differences = rows - queries
        is_present = ~xp.isnan(differences)
        differences = xp.where(is_present, differences, 0.0)
        p = self.X.shape[2]
        present_counts = float64(xp.count_nonzero(is_present, axis=-1))
        sums = sum_powers(differences * differences, 1) * p / present_counts
        if self.metric.get_parameter("squared"):
            return sums
        distances = xp.sqrt(sums)
        is_invalid = find_out_of_range(sums) & (present_counts > 0)
        if bool(xp.any(is_invalid)):
            norms = compute_scaled_norms(differences[is_invalid], 2, ctx)
            distances[is_invalid] = norms * xp.sqrt(p / present_counts[is_invalid])
        return distances

    def bound_embedded_distances(
        self, distances: Array, queries: Array, embeddings: Array, ctx: Context
    ) -> Array:
        is_squared = bool(self.metric.get_parameter("squared"))
        return compute_max_bounds(distances, queries.shape[2], is_squared=is_squared)


def _compute_medians(rows: Array, ctx: Context) -> Array:
    """Return the upper median of each column's present values, or 0 if it has none."""
    xp = ctx.xp
    is_present = ~xp.isnan(rows)
    sorted_rows = xp.sort(xp.where(is_present, rows, math.inf), axis=0, stable=False)
    middle_ranks = xp.count_nonzero(is_present, axis=0, keepdims=True) // 2
    medians = xp.take_along_axis(sorted_rows, middle_ranks, axis=0)[0, :]
    return xp.where(medians < math.inf, medians, 0.0)
