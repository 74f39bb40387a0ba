"""Dense rows under a Minkowski distance, possibly after a transform.

The search itself is in `search.algorithms`. This storage applies the transform, and keeps the sums
within the range of float64 as `extremes` and `outliers` describe.
"""

import copy
import math
from functools import cached_property
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members, take_rows
from knn_xp.backend.copies import may_have_copies
from knn_xp.backend.inputs import check_finite
from knn_xp.backend.tiles import tiles
from knn_xp.search.algorithms import Dispatcher
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import Nearest, Neighbors, RaggedNeighbors, Within
from knn_xp.search.storage import extremes, outliers
from knn_xp.search.storage.base import (
    Storage,
    count_equal_rows,
    gather_rows,
    overwrite_queries,
    resolve_batch_slice,
)
from knn_xp.search.transforms import Transform

_MAX_TREE_FEATURES = 8


class DenseStorage(Storage):
    rows: Array
    """The transformed rows `(batch, n, p)`."""
    scale_factor: float
    """The power of two by which rows and queries are multiplied before a search."""
    clip_limit: float | None = None
    """Where the first search clips the rows, if a few of their values far exceed the rest."""
    _underflow_check_count = 0
    """How many sums have been checked for underflow individually."""

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        self.transform = Transform(self.metric, self.X, scale, self.ctx)
        self.is_data_dependent = self.transform.column_factors is not None
        # Unit vectors need no checks of their range either.
        self._is_bounded = self.in_range or self.metric.name == "cosine"
        rows = self.transform.apply(self.X, self.ctx, slice(0, self.X.shape[0]))
        max_abs = self._get_max_abs(rows, max_abs, "X")
        self.scale_factor = extremes.choose_scale_factor(max_abs)
        if not self._is_bounded:
            self.clip_limit = outliers.find_clip_limit(rows, max_abs)
        self._set_rows(rows)

    def _set_rows(self, rows: Array) -> None:
        # Rescaling can flush tiny values, which a second search needs, so `rows` stays unscaled.
        self.rows = rows
        self.row_count = rows.shape[1]
        scaled_rows = rows if self.scale_factor == 1 else rows * self.scale_factor
        self.dispatcher = Dispatcher(scaled_rows, self.metric.power)
        if self.clip_limit:
            self._clipped_storage = DenseStorage(
                outliers.clip_rows(rows, self.clip_limit, self.ctx),
                Metric("minkowski", self.metric.power),
                self.ctx,
                max_abs=self.clip_limit,
            )

    def _get_max_abs(self, rows: Array, untransformed_max_abs: float | None, name: str) -> float:
        """Return a bound on transformed `rows`. If it must be computed, they must be finite."""
        if self._is_bounded:
            return 1.0
        if untransformed_max_abs is not None and self.transform.is_identity:
            return untransformed_max_abs
        return check_finite(rows, name, self.ctx)

    @property
    def has_sublinear_search(self) -> bool:
        return self.X.shape[2] <= _MAX_TREE_FEATURES

    def select_rows(self, indices: Array) -> Self:
        subset = copy.copy(self)
        subset._set_rows(gather_rows(self.rows, indices, self.ctx))
        return subset

    def get_duplicate_keys(self) -> np.ndarray:
        return to_host(self.X)

    def count_duplicates(self) -> np.ndarray:
        if not may_have_copies(self.rows[0, ...], 0, self.ctx):
            return np.ones(self.row_count, int)
        return count_equal_rows(self.rows)

    def find_nearest(
        self,
        queries: Array,
        reduction: Nearest,
        ctx: Context,
        *,
        batch_slice: slice = slice(None),
        max_abs: float | None = None,
    ) -> Neighbors:
        batch_slice = resolve_batch_slice(batch_slice, self.X, self.rows)
        queries = self.transform.apply(queries, ctx, batch_slice)
        max_abs = self._get_max_abs(queries, max_abs, "queries")
        search = self._search_clipped if self.clip_limit else self._search_transformed
        return search(queries, reduction, batch_slice, max_abs, ctx)

    def _search_transformed(
        self, queries: Array, reduction: Nearest, batch_slice: slice, max_abs: float, ctx: Context
    ) -> Neighbors:
        """Search for transformed `queries`, and again for those whose sums left float64's range."""
        xp = ctx.xp
        limit = extremes.MAX_VALUE
        has_huge_queries = max_abs * self.scale_factor > limit
        scaled_queries = queries
        if has_huge_queries or self.scale_factor != 1:
            with np.errstate(over="ignore", under="ignore"):
                scaled_queries = xp.clip(float64(queries) * self.scale_factor, -limit, limit)
        sums, indices = self.dispatcher.find_nearest(scaled_queries, reduction, batch_slice, ctx)
        rows = members(self.rows, batch_slice)

        invalid_masks = []
        if has_huge_queries:  # the queries that were clipped
            invalid_masks.append(xp.max(xp.abs(scaled_queries), axis=-1) == limit)
        if not self.metric.is_exact:  # other powers may overflow below `limit`
            invalid_masks.append(xp.isinf(sums[..., -1]))
        if self._needs_underflow_check(scaled_queries, sums, ctx):
            invalid_masks.append(extremes.find_underflows(rows, queries, sums, indices, ctx))

        distances = self.metric.to_distances(sums, overwrite=True)
        if self.scale_factor != 1:
            with np.errstate(over="ignore"):
                distances = distances / self.scale_factor
        neighbors = distances, indices
        for is_invalid in invalid_masks:
            if bool(xp.any(is_invalid)):
                is_invalid = xp.broadcast_to(is_invalid, indices.shape[:-1])
                neighbors = extremes.recompute_neighbors(
                    rows, queries, is_invalid, neighbors, self.metric.power, ctx
                )
        return neighbors

    def _search_clipped(
        self, queries: Array, reduction: Nearest, batch_slice: slice, max_abs: float, ctx: Context
    ) -> Neighbors:
        """Search the clipped rows, and the original rows for the queries that clipping affected."""
        xp = ctx.xp
        limit = self.clip_limit or math.inf
        clipped_queries = outliers.clip_rows(queries, limit, ctx)
        distances, indices = self._clipped_storage.find_nearest(
            clipped_queries, reduction, ctx, batch_slice=batch_slice, max_abs=min(max_abs, limit)
        )

        # Only a query that is large, or has a distant neighbour, can involve a clipped value.
        extents = xp.max(xp.abs(clipped_queries), axis=-1) + distances[..., -1]
        is_suspect = xp.any(extents >= limit / 2, axis=0)
        is_invalid = ctx.zeros(clipped_queries.shape[1], xp.bool)
        if bool(xp.any(is_suspect)):
            suspects = xp.nonzero(is_suspect)[0]
            is_affected = outliers.find_affected_queries(
                rows=members(self.rows, batch_slice),
                queries=xp.take(queries, suspects, axis=1),
                indices=xp.take(indices, suspects, axis=1),
                limit=limit,
                ctx=ctx,
            )
            is_invalid[is_suspect] = xp.any(is_affected, axis=0)
        if bool(xp.any(is_invalid)):
            queries = xp.take(queries, xp.nonzero(is_invalid)[0], axis=1)
            replacements = self._search_transformed(queries, reduction, batch_slice, max_abs, ctx)
            overwrite_queries((distances, indices), is_invalid, replacements, ctx)
        return distances, indices

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        neighbors = self._try_radius_algorithms(queries, reduction, max_abs, ctx)
        if neighbors is None:
            return self._find_within_by_knn(queries, reduction, ctx, max_abs)
        return neighbors

    def _try_radius_algorithms(
        self, queries: Array, reduction: Within, max_abs: float | None, ctx: Context
    ) -> RaggedNeighbors | None:
        """Return the lists, or None if kNN searches are faster or the sums may be out of range."""
        xp = ctx.xp
        queries = self.transform.apply(queries, ctx, slice(0, 1))
        max_abs = self._get_max_abs(queries, max_abs, "queries")
        if self.clip_limit:
            if max_abs + float(xp.max(reduction.limits)) < self.clip_limit / 2:
                # No clipped row can be within the radius.
                return self._clipped_storage.find_within(queries, reduction, ctx, max_abs=max_abs)
            return None
        if self.scale_factor != 1 or max_abs > extremes.MAX_VALUE:
            return None
        sum_reduction = reduction.to_sum_limits(self.metric)
        if not self.metric.is_exact and float(xp.max(sum_reduction.limits)) == math.inf:
            return None

        neighbors = self.dispatcher.find_within(queries, sum_reduction, ctx)
        if neighbors is None or self._has_underflow(queries, neighbors, ctx):
            return None
        return neighbors._replace(values=self.metric.to_distances(neighbors.values, overwrite=True))

    def _has_underflow(self, queries: Array, neighbors: RaggedNeighbors, ctx: Context) -> bool:
        """Whether any tiny sum in `neighbors` belongs to a row that differs from its query."""
        if neighbors.pair_count == 0:
            return False
        if not self._needs_underflow_check(queries, neighbors.values[:, None], ctx):
            return False
        xp = ctx.xp
        tiny_pairs = xp.nonzero(neighbors.values < extremes.TINY_SUM)[0]
        query_indices = xp.searchsorted(neighbors.offsets, tiny_pairs, side="right") - 1
        row_indices = xp.take(neighbors.indices, tiny_pairs)
        for tile in tiles(tiny_pairs.shape[0], ctx.tile_bytes // (32 * queries.shape[2])):
            row_tile = take_rows(self.rows[0, ...], row_indices[tile])
            query_tile = take_rows(queries[0, ...], query_indices[tile])
            if bool(xp.any(float64(row_tile) != float64(query_tile))):
                return True
        return False

    def _needs_underflow_check(self, queries: Array, sums: Array, ctx: Context) -> bool:
        """Whether the neighbours with these `sums` must be checked for underflow individually."""
        power = self.metric.power
        if self.scale_factor < 1:
            return extremes.has_tiny_sums(sums, ctx)
        if self._is_bounded or power in (1, math.inf):
            return False
        if not extremes.has_tiny_sums(sums, ctx):
            return False
        # One pass over all rows may rule underflow out, but a few individual checks cost less.
        self._underflow_check_count += math.prod(sums.shape) + 100
        if power != 2 or 16 * self._underflow_check_count < self.row_count:
            return True
        return self._has_tiny_rows or extremes.has_tiny_values(queries, ctx)

    @cached_property
    def _has_tiny_rows(self) -> bool:
        return extremes.has_tiny_values(self.dispatcher.X, self.ctx)
