"""Filters that propose a few rows for each query, with a lower bound on the sums of all others.

A query is resolved if that bound exceeds the k-th smallest exact sum in its shortlist.
"""

__lazy_modules__ = ["scipy.spatial", "scipy.spatial.distance"]

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, put_rows, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.algorithms.candidates import Candidates, FilterResult
from knn_xp.search.reductions import (
    BYTES_PER_PAIR,
    Neighbors,
    Within,
    expand_offsets,
    select_smallest,
    take_along_rows,
)
from knn_xp.search.sums import compute_sums

# In a radius search, this many queries share one traversal of the tree.
_QUERIES_PER_GROUP = 64


class ShortlistFilter(ABC):
    """A `RadiusFilter` for rows `X` `(n, p)`.

    With `extends_lists`, it lengthens a list until it holds every row that ties with the k-th.
    """

    def __init__(
        self, X: Array, power: float, ctx: Context, *, extends_lists: bool = False
    ) -> None:
        self.X = X
        self.power = power
        self.extends_lists = extends_lists
        self._build_index(ctx)

    @abstractmethod
    def _build_index(self, ctx: Context) -> None:
        """Prepare whatever `propose_rows` needs."""

    @abstractmethod
    def propose_rows(self, queries: Array, count: int, ctx: Context) -> tuple[Array, Array]:
        """Return row indices `(m, >= count)` that include the nearest, and the bounds `(m,)`."""

    @abstractmethod
    def iter_candidates(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> Iterator[Candidates]:
        """Yield chunks of pairs that include every pair whose sum is within the limits."""

    def supports_radius(self, queries: Array, limits: Array, ctx: Context) -> bool:
        return True

    def find_nearest(
        self, queries: Array, k: int, ctx: Context, length_factor: int = 1
    ) -> FilterResult:
        """Search with shortlists of `length_factor * k` rows."""
        xp = ctx.xp
        n, p = self.X.shape
        m = queries.shape[0]
        list_length = length_factor * k

        def search_tile(_: slice, query_slice: slice) -> tuple[Array, ...]:
            query_tile = float64(queries[query_slice, :])
            proposed, lower_bounds = self.propose_rows(query_tile, min(n, list_length), ctx)
            proposed = xp.sort(proposed, axis=1, stable=False)  # so that ties go by row index
            sums = compute_sums(take_rows(self.X, proposed), query_tile[:, None, :], self.power)
            sums, order = select_smallest(sums, k, ctx)
            indices = take_along_rows(proposed, order, ctx)
            return sums[None, ...], indices[None, ...], lower_bounds[None, :] <= sums[:, -1]

        tile_size = min(
            ctx.per_thread().tile_bytes // (list_length * (168 + 24 * p)),
            max(4096 // p**2, 256, m // (4 * ctx.threads)),  # several tiles for each thread
        )
        arrays = fill_tiles(search_tile, 1, m, tile_size, ctx, threads=ctx.threads)
        result = FilterResult(*(array[0, ...] for array in arrays))

        is_unresolved = result.is_unresolved
        if not (self.extends_lists and 32 * list_length < n and bool(xp.any(is_unresolved))):
            return result
        unresolved = take_rows(queries, xp.nonzero(is_unresolved)[0])
        retried = self.find_nearest(unresolved, k, ctx, 4 * length_factor)
        return FilterResult(
            *(put_rows(old, is_unresolved, new) for old, new in zip(result, retried, strict=True))
        )

    def _to_radii(self, limits: Array) -> Array:
        """Return distances beyond which no sum is within `limits`, however it is rounded."""
        power = 1 if self.power == math.inf else self.power
        with np.errstate(over="ignore", under="ignore"):
            return (limits * (1 + 1e-9)) ** (1 / power) * (1 + 1e-9) + 1e-300


class WindowFilter(ShortlistFilter):
    """With one feature, a query's neighbours lie in a window of the sorted rows."""

    def _build_index(self, ctx: Context) -> None:
        xp = ctx.xp
        values = float64(self.X[:, 0])
        sentinel = ctx.zeros(1) + math.inf
        self.order = xp.argsort(values, stable=False)
        self.padded_values = xp.concat([-sentinel, xp.take(values, self.order), sentinel])

    def propose_rows(self, queries: Array, count: int, ctx: Context) -> tuple[Array, Array]:
        xp = ctx.xp
        n = self.X.shape[0]
        window_size = min(n, 2 * count)
        starts = xp.searchsorted(self.padded_values, queries) - 1 - window_size // 2
        starts = xp.clip(starts, 0, n - window_size)
        # Sums never decrease away from the query, so the two rows beside the window give the bound.
        adjacent = take_rows(self.padded_values, starts + (window_size + 1) * ctx.arange(2))
        sums = compute_sums(adjacent[:, :, None], queries[:, :, None], self.power)
        proposed = take_rows(self.order, starts + ctx.arange(window_size))
        return proposed, xp.minimum(sums[:, 0], sums[:, 1])

    def iter_candidates(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> Iterator[Candidates]:
        xp = ctx.xp
        radii = self._to_radii(reduction.limits)
        values = self.padded_values[1:-1]
        starts = xp.searchsorted(values, queries[:, 0] - radii)
        counts = xp.searchsorted(values, queries[:, 0] + radii, side="right") - starts
        offsets = xp.cumulative_sum(counts, include_initial=True)
        pair_count = int(offsets[-1])
        reduction.check_unsorted_pair_count(pair_count)
        query_indices = expand_offsets(offsets, pair_count, ctx)
        shifts = starts - offsets[:-1]
        yield (
            query_indices,
            xp.take(self.order, ctx.arange(pair_count) + xp.take(shifts, query_indices)),
        )


class SciPyScanFilter(ShortlistFilter):
    """SciPy measures every row, and the nearest row that is not needed gives the bound."""

    def _build_index(self, ctx: Context) -> None:
        self.X = np.ascontiguousarray(self.X, float)

    def query_scipy(self, queries: Array, count: int, ctx: Context) -> Neighbors:
        """Return SciPy's `count` smallest distances `(m, count)`, and their row indices."""

        def search_tile(_: slice, query_slice: slice) -> Neighbors:
            distances = cdist(queries[query_slice], self.X, "minkowski", p=self.power)
            return select_smallest(distances[None], count, ctx)

        tile_size = ctx.tile_bytes // (24 * len(self.X))
        distances, indices = fill_tiles(search_tile, 1, len(queries), tile_size, ctx)
        return distances[0], indices[0]

    def propose_rows(self, queries: Array, count: int, ctx: Context) -> tuple[Array, Array]:
        n = len(self.X)
        distances, indices = self.query_scipy(queries, min(count + 1, n), ctx.per_thread())
        with np.errstate(over="ignore", under="ignore"):
            last_sums = distances[:, -1] ** (1 if self.power == math.inf else self.power)
        # SciPy adds in another order, which changes a sum by far less than these margins. Where a
        # sum overflows, its tree returns an infinite distance and the index n.
        lower_bounds = np.where(np.isfinite(last_sums), last_sums * (1 - 1e-9) - 1e-290, -1)
        return np.minimum(indices, n - 1), lower_bounds

    def iter_candidates(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> Iterator[Candidates]:
        radii = self._to_radii(reduction.limits)
        return self._scan_rows(np.arange(len(self.X)), queries, radii, first_query=0, ctx=ctx)

    def _scan_rows(
        self, row_indices: Array, queries: Array, radii: Array, first_query: int, ctx: Context
    ) -> Iterator[Candidates]:
        """Yield one or more chunks of pairs within `radii`. Queries count from `first_query`."""
        bytes_per_row = BYTES_PER_PAIR * len(queries) + 8 * self.X.shape[1]
        block_size = min(2 * ctx.tile_bytes, ctx.memory) // bytes_per_row
        for block in tiles(len(row_indices), block_size) or [slice(0)]:
            distances = cdist(queries, self.X[row_indices[block]], "minkowski", p=self.power)
            pairs = Within(radii).reduce_block(distances, ctx)[1]
            yield pairs.query_indices + first_query, row_indices[block].take(pairs.row_indices)


class SciPyTreeFilter(SciPyScanFilter):
    """SciPy's k-d tree replaces the scan."""

    def _build_index(self, ctx: Context) -> None:
        super()._build_index(ctx)
        self.tree = KDTree(self.X, leafsize=16 + 2 * self.X.shape[1], balanced_tree=False)

    def query_scipy(self, queries: Array, count: int, ctx: Context) -> Neighbors:
        return self.tree.query(queries, range(1, count + 1), p=self.power)

    def supports_radius(self, queries: Array, limits: Array, ctx: Context) -> bool:
        """SciPy refuses to count rows where a sum could overflow."""
        extremes = np.hstack([self.tree.mins, self.tree.maxes, queries.min(), queries.max()])
        span = 2 * float(np.max(np.abs(extremes)))
        return self.power == math.inf or np.isfinite(queries.shape[1] * np.power(span, self.power))

    def order_queries(self, queries: Array) -> Array:
        """Return an order that keeps nearby queries together, and so their leaves in cache."""
        return KDTree(queries, leafsize=_QUERIES_PER_GROUP // 2, compact_nodes=False).indices

    def iter_candidates(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> Iterator[Candidates]:
        """SciPy's own radius search makes a Python object of each pair, and has no budget.

        So long lists come from one ball query for each group of queries, and short lists from kNN
        queries.
        """
        m, p = queries.shape
        reduction = reduction._replace(limits=self._to_radii(reduction.limits))
        radii = np.broadcast_to(reduction.limits, m)
        list_lengths = self._count_rows(queries[::_QUERIES_PER_GROUP], radii[::_QUERIES_PER_GROUP])

        if list_lengths.mean() > _QUERIES_PER_GROUP:  # nearby queries then share most of their rows
            groups = tiles(m, _QUERIES_PER_GROUP)
            balls = [self._find_enclosing_ball(queries[group], radii[group]) for group in groups]
            centres, ball_radii = map(np.array, zip(*balls, strict=True))
            ball_sizes = self._count_rows(centres, ball_radii)
            # Finding a row in the tree takes as long as 200 terms of a scan.
            is_scan_faster = ball_sizes.mean() * (p + 4) < 200 * list_lengths.mean()
            if is_scan_faster and 64 * ball_sizes.max() < ctx.memory:
                for group, (centre, radius) in zip(groups, balls, strict=True):
                    rows = np.array(self.tree.query_ball_point(centre, radius, self.power), int)
                    rows.sort()  # so that each list is in row order
                    yield from self._scan_rows(rows, queries[group], radii[group], group.start, ctx)
                return

        def find_nearest(query_indices: Array, k: int) -> Neighbors:
            distances, indices = self.tree.query(
                queries[query_indices], k, p=self.power, distance_upper_bound=radii.max()
            )
            return distances.reshape(-1, k), indices.reshape(-1, k)

        chunks = reduction.iter_pairs_from_nearest(
            find_nearest,
            ctx,
            m=m,
            n=len(self.X),
            initial_k=int(1.5 * list_lengths.max()) + 12,
            estimate_query_bytes=lambda k: 64 * k,
        )
        for _, query_indices, row_indices in chunks:
            yield query_indices, row_indices

    def _count_rows(self, centres: Array, radii: Array) -> Array:
        return self.tree.query_ball_point(centres, radii, p=self.power, return_length=True)

    def _find_enclosing_ball(self, queries: Array, radii: Array) -> tuple[Array, float]:
        """Return the centre and radius of a ball that contains the balls of all `queries`."""
        centre = (queries.min(axis=0) + queries.max(axis=0)) / 2
        distances = cdist(queries, centre[None], "minkowski", p=self.power)[:, 0]
        return centre, np.max(distances + radii) * (1 + 1e-9) + self._to_radii(1e-290)
