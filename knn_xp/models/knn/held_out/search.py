"""A training row's neighbours under the metric that the other rows would have given.

Leaving one row out seldom changes the metric much. So a few more neighbours than needed are found
under the full fit's metric and measured again. Only an influential row needs a longer list.
"""

from typing import Self, cast

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.models.knn.held_out.metrics import (
    HeldOutMahalanobis,
    HeldOutScaling,
    compute_held_out_deviations,
)
from knn_xp.search.reductions import (
    Nearest,
    Neighbors,
    find_kth_smallest,
    select_smallest,
    take_along_rows,
)
from knn_xp.search.storage import DenseStorage, Storage
from knn_xp.search.transforms import round_moments

# The relative rounding error that the distance bounds allow for.
_BOUND_TOLERANCE = 1e-10
# With more candidates, bounding the distances to all rows is faster than a longer search.
_MAX_CANDIDATE_COUNT = 256


def count_extra_candidates(k: int) -> int:
    """Return how many candidates beyond `k` suffice for nearly every row."""
    return 2 + k // 8


class HeldOutSearch:
    """Searches a `storage` that has one training set.

    If `storage` came from `select_rows`, then `row_indices` is that call's argument; else None.
    """

    def __init__(self, storage: DenseStorage, row_indices: Array) -> None:
        self._storage = storage
        self._metric: HeldOutMahalanobis | HeldOutScaling
        if storage.metric.name == "mahalanobis" and storage.metric.precision is None:
            self._metric = HeldOutMahalanobis(storage)
        else:
            self._metric = HeldOutScaling(storage, row_indices, storage.ctx)

    @classmethod
    def from_storage(cls, storage: Storage, row_indices: Array) -> Self | None:
        """Return None if the metric of `storage` does not depend on its rows."""
        return cls(cast(DenseStorage, storage), row_indices) if storage.is_data_dependent else None

    def find_nearest(
        self, queries: Array, k: int, ctx: Context, candidates: Neighbors | None = None
    ) -> Neighbors:
        """Search for `queries` `(1, m, p)` that are training rows. Each also finds itself.

        `candidates` may hold their `k + count_extra_candidates(k)` neighbours in the full fit.
        """
        if candidates is None:
            candidate_count = min(self._storage.row_count, k + count_extra_candidates(k))
            candidates = self._storage.find_nearest(queries, Nearest(candidate_count), ctx)
        distances, indices = self._rerank_candidates(queries[0, ...], candidates, k, ctx)
        return distances[None, ...], indices[None, ...]

    def _rerank_candidates(
        self, queries: Array, candidates: Neighbors, k: int, ctx: Context
    ) -> Neighbors:
        """Return the `k` nearest `(m, k)`. Queries whose candidates may miss one search again."""
        xp = ctx.xp
        m, p = queries.shape
        candidate_count = candidates[1].shape[2]

        def rerank_tile(_: slice, tile: slice) -> tuple[Array, ...]:
            full_distances, rows = (array[0, tile, :].T for array in candidates)
            compute_distances = self._metric.create_distance_function(queries[tile, :], ctx)
            held_out_distances, bounds = compute_distances(rows, full_distances)
            distances, indices = _sort_candidates(held_out_distances, rows, k, ctx)
            # Duplicates of the query are at distance 0 under any metric, and keep their order.
            farthest = distances[:, -1]
            is_uncertain = (farthest >= bounds * (1 - _BOUND_TOLERANCE)) & (farthest > 0)
            return distances[None, ...], indices[None, ...], is_uncertain[None, :]

        tile_size = ctx.per_thread().tile_bytes // (32 * candidate_count * (p + 2))
        results = fill_tiles(rerank_tile, 1, m, tile_size, ctx, threads=ctx.threads)
        distances, indices, is_uncertain = (result[0, ...] for result in results)
        if candidate_count < self._storage.row_count and bool(xp.any(is_uncertain)):
            uncertain_queries = take_rows(queries, xp.nonzero(is_uncertain)[0])
            distances[is_uncertain], indices[is_uncertain] = self._search_again(
                uncertain_queries, k, 4 * candidate_count, ctx
            )
        return distances, indices

    def _search_again(
        self, queries: Array, k: int, candidate_count: int, ctx: Context
    ) -> Neighbors:
        storage = self._storage
        should_scan = (
            candidate_count > _MAX_CANDIDATE_COUNT or 16 * candidate_count > storage.row_count
        )

        def search_tile(_: slice, tile: slice) -> tuple[Array, ...]:
            query_tile = queries[tile, :]
            if should_scan:
                distances, indices = self._scan_rows(query_tile, k, ctx)
            else:
                reduction = Nearest(candidate_count)
                candidates = storage.find_nearest(query_tile[None, ...], reduction, ctx)
                distances, indices = self._rerank_candidates(query_tile, candidates, k, ctx)
            return distances[None, ...], indices[None, ...]

        list_length = storage.row_count if should_scan else candidate_count
        tile_size = ctx.memory // (4 * storage.estimate_query_bytes(list_length))
        distances, indices = fill_tiles(search_tile, 1, queries.shape[0], tile_size, ctx)
        return distances[0, ...], indices[0, ...]

    def _scan_rows(self, queries: Array, k: int, ctx: Context) -> Neighbors:
        """Return the `k` nearest among all rows, measuring those that no bound rules out."""
        m, p = queries.shape
        candidates = self._find_candidates(queries, k, ctx)
        compute_distances = self._metric.create_distance_function(queries, ctx)
        blocks = tiles(candidates.shape[1], max(k, ctx.tile_bytes // (32 * m * p)))
        parts = [compute_distances(candidates[:, block].T, None)[0].T for block in blocks]
        distances, positions = select_smallest(ctx.xp.concat(parts, axis=1), k, ctx)
        return distances, gather(candidates, positions)

    @np.errstate(over="ignore", invalid="ignore")
    def _find_candidates(self, queries: Array, k: int, ctx: Context) -> Array:
        """Return increasing row indices `(m | 1, count)` that include each query's `k` nearest."""
        xp = ctx.xp
        m, p = queries.shape
        n = self._storage.row_count
        all_rows = ctx.arange(n)[None, :]
        estimate_squares = self._metric.create_approximation(queries, ctx)
        if estimate_squares is None:
            return all_rows

        lower = ctx.empty((m, n))
        upper = ctx.empty((m, n))
        for block in tiles(n, ctx.tile_bytes // (32 * (m + p))):
            squares, magnitudes = estimate_squares(self._storage.rows[0, block, :])
            lower[:, block] = squares - _BOUND_TOLERANCE * magnitudes
            upper[:, block] = squares + _BOUND_TOLERANCE * magnitudes
        if not bool(xp.all(xp.isfinite(upper))):
            return all_rows
        candidate_counts = xp.count_nonzero(lower <= find_kth_smallest(upper, k, ctx), axis=1)
        candidates = select_smallest(lower, int(xp.max(candidate_counts)), ctx)[1]
        return xp.sort(candidates, axis=1, stable=False)


def scan_batch(X: Array, rows: slice, k: int, ctx: Context) -> Neighbors | None:
    """Return the `k` nearest to each of `rows`, in each set of `X` standardised without that row.

    Distance is Euclidean, and a row finds itself. Every pair is measured, so the sets should be
    small. The result is None if that of `compute_held_out_deviations` is.
    """
    deviations = compute_held_out_deviations(X, rows, ctx)
    if deviations is None:
        return None
    xp = ctx.xp
    batch, n, p = X.shape
    factors = round_moments(deviations, deviations)[1]

    def scan_tile(batch_slice: slice, tile: slice) -> tuple[Array, ...]:
        sums = 0.0
        for j in range(p):
            column = xp.astype(X[batch_slice, :, j], xp.float64)  # a contiguous copy
            differences = column[:, rows][:, tile, None] - column[:, None, :]
            differences *= factors[batch_slice, tile, j, None]
            differences *= differences
            sums += differences
        return select_smallest(sums, k, ctx)

    tile_size = ctx.tile_bytes // (48 * n)
    sums, indices = fill_tiles(scan_tile, batch, deviations.shape[1], tile_size, ctx)
    return xp.sqrt(sums), indices


def _sort_candidates(distances: Array, rows: Array, k: int, ctx: Context) -> Neighbors:
    """Return the first `k` `(m, k)` of lists `(count, m)`, by distance and then row index.

    Most lists are already in that order, and are not sorted.
    """
    xp = ctx.xp
    previous = distances[:-1, :]
    following = distances[1:, :]
    is_inverted = (previous > following) | ((previous == following) & (rows[:-1, :] > rows[1:, :]))
    is_unsorted = xp.any(is_inverted, axis=0)
    nearest_distances = xp.asarray(distances[:k, :].T, copy=True)
    nearest_rows = xp.asarray(rows[:k, :].T, copy=True)
    if bool(xp.any(is_unsorted)):
        distances = distances.T[is_unsorted]
        rows = rows.T[is_unsorted]
        row_order = xp.argsort(rows, axis=1, stable=False)
        smallest, positions = select_smallest(take_along_rows(distances, row_order, ctx), k, ctx)
        positions = take_along_rows(row_order, positions, ctx)
        nearest_distances[is_unsorted] = smallest
        nearest_rows[is_unsorted] = take_along_rows(rows, positions, ctx)
    return nearest_distances, nearest_rows
