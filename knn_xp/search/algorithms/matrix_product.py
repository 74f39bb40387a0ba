"""A filter for Euclidean distance, which estimates all sums with one matrix product.

For a row x and a query q, both less a common centre, the product estimates d = |x − q|² as
a = |x|² − 2 x·q + |q|². With unit roundoff u, rounding the inputs and summing in any order give

    |a − d| ≤ u ((2p + 5) |x|² + (p + 5) 2|x||q| + (p + 4) |q|²),

and the sum s that defines the order is within (p + 2) u d of d. As |x| ≤ |q| + √d, we have
|x|² ≤ 2|q|² + 2d and 2|x||q| ≤ 3|q|² + d. With a margin for the terms in u²,

    |a − s| ≤ ε (|q|² + s),  ε = (9p + 48) u.

So if k rows have a ≤ A, the k-th sum is at most S = (A + ε|q|²) / (1 − ε), and every neighbour
has a ≤ S + ε (|q|² + S). An outlying row does not loosen this bound. Each operation that
underflows errs by less than the smallest normal number t, which adding t / u to |q|² covers.

Below, a *score* is |x|² − 2 x·q, which is a − |q|², and a *norm* is a squared length.
"""

import math
import os
from collections.abc import Iterator

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, members, take_rows
from knn_xp.backend.threads import run_parallel, serial_blas
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.algorithms.candidates import (
    BYTES_PER_CANDIDATE,
    Candidates,
    FilterResult,
    find_nonzero_pairs,
    rank_candidates,
)
from knn_xp.search.algorithms.direct import get_gather_bytes
from knn_xp.search.reductions import Within, find_kth_smallest

_MAX_GROUP_SIZE = 64
_QUERIES_PER_TILE = 384
_PAIRS_PER_TILE = 2**19
# The number of multiply-adds that amortises the start of a thread.
_OPERATIONS_PER_THREAD = 10**8


class ProductFilter:
    """A `RadiusFilter` for rows `X` `(n, p)` and `power` 2.

    It keeps an *augmented* copy of the rows: centred, in float32 unless `use_float64`, and with
    |x|² as one more column. With `in_place`, float32 or float64 rows are used without a copy.
    """

    rows: Array

    def __init__(
        self,
        X: Array,
        power: float,
        ctx: Context,
        *,
        use_float64: bool = False,
        in_place: bool = False,
    ) -> None:
        xp = ctx.xp
        n, p = X.shape
        self.X = X
        self.is_augmented = not (in_place and X.dtype in (xp.float32, xp.float64))
        with np.errstate(all="ignore"):
            if self.is_augmented:
                self._build_augmented_rows(xp.float64 if use_float64 else xp.float32, ctx)
                self.row_norms = self.rows[:n, p]
            else:
                self.rows = X
                self.row_norms = xp.vecdot(X, X)
        self.finfo = xp.finfo(self.rows.dtype)
        self.epsilon = _compute_epsilon(p, self.finfo, ctx)
        # No product overflows while |x|² and |q|² are below this.
        self.max_norm = float(self.finfo.max) / 1024
        self.is_usable = self.epsilon < 0.25 and float(xp.max(self.row_norms)) < self.max_norm
        if self.is_augmented and self.rows.shape[0] > n:
            # The last group is padded with rows whose scores exceed every limit.
            self.rows[n:, :] = 0
            self.rows[n:, p] = 512 * self.max_norm

    def _build_augmented_rows(self, dtype: object, ctx: Context) -> None:
        """Set `centre` to the column medians of a sample, and `rows` to the augmented copy."""
        xp = ctx.xp
        n, p = self.X.shape
        sample = self.X[:: max(1, n // 32), :]
        self.centre = float64(xp.sort(sample, axis=0, stable=False)[sample.shape[0] // 2, :])
        padded_row_count = n + -n % _MAX_GROUP_SIZE
        self.rows = ctx.empty((padded_row_count, p + 1), dtype)

        def fill_tile(row_slice: slice) -> None:
            centred = xp.astype(float64(self.X[row_slice, :]) - self.centre, dtype, copy=False)
            self.rows[row_slice, :-1] = centred
            self.rows[row_slice, -1] = xp.vecdot(centred, centred)

        run_parallel(fill_tile, tiles(n, ctx.per_thread().tile_bytes // (32 * p)), ctx.threads)

    def find_nearest(self, queries: Array, k: int, ctx: Context) -> FilterResult:
        xp = ctx.xp
        n, p = self.X.shape
        m = queries.shape[0]
        if not self.is_usable:
            return FilterResult(
                sums=ctx.zeros((m, k)),
                indices=ctx.zeros((m, k), xp.int64),
                is_unresolved=~ctx.zeros(m, xp.bool),
            )
        operation_count = m * (n + 100 * k) * (p + 30)
        threads = max(1, min(ctx.threads, operation_count // _OPERATIONS_PER_THREAD))
        tile_ctx = ctx.per_thread().divided(4)
        group_size = self._choose_group_size(m, k)
        bytes_per_query = self.finfo.bits // 2 * (n // group_size + 1) + 32 * p + 32 * k
        tile_size = tile_ctx.memory // bytes_per_query
        if not ctx.on_gpu:  # each thread gets the same number of equal tiles
            tiles_per_thread = math.ceil(m / threads / max(_QUERIES_PER_TILE, _PAIRS_PER_TILE // n))
            tile_size = min(tile_size, math.ceil(m / threads / tiles_per_thread))

        def search_tile(_: slice, query_slice: slice) -> tuple[Array, ...]:
            return self._search_tile(queries[query_slice, :], k, group_size, tile_ctx)

        with serial_blas(), np.errstate(all="ignore"):
            arrays = fill_tiles(search_tile, 1, m, tile_size, ctx, threads=threads)
        return FilterResult(*(array[0, ...] for array in arrays))

    def _choose_group_size(self, m: int, k: int) -> int:
        """Return how many consecutive rows are represented by their minimum score.

        Larger groups leave fewer minima to select from, but more rows to score again.
        """
        n, p = self.X.shape
        best_size = math.sqrt(3 * n / (k * (0.4 * p + 12)))
        if not self.is_augmented or m < 16 or best_size < 4:
            return 1
        return min(_MAX_GROUP_SIZE, 2 ** round(math.log2(best_size)))

    def _search_tile(
        self, queries: Array, k: int, group_size: int, ctx: Context
    ) -> tuple[Array, ...]:
        """Return the fields of a `FilterResult`, each with a leading axis of length 1."""
        xp = ctx.xp
        factors, query_norms = self._prepare_queries(queries, ctx)
        if xp is np and self.X.shape[0] * factors.size > _OPERATIONS_PER_THREAD:
            _touch_blas_buffer(factors.dtype)
        minima = self._compute_group_minima(factors, group_size, ctx)
        limits = self._compute_score_limits(find_kth_smallest(minima, k, ctx), query_norms, ctx)
        is_candidate = minima <= limits
        group_counts = xp.count_nonzero(is_candidate, axis=1)
        is_resolved = (
            (group_counts <= self._get_max_group_count(k, group_size, ctx))
            & (limits[:, 0] < self.max_norm)
            & (query_norms[:, 0] < self.max_norm)
        )
        is_candidate &= is_resolved[:, None]

        def rank_tile(_: slice, query_slice: slice) -> tuple[Array, ...]:
            candidates = find_nonzero_pairs(is_candidate[query_slice, :], ctx)
            if group_size > 1:
                candidates = self._expand_groups(
                    candidates, factors[query_slice, :], limits[query_slice, :], group_size, ctx
                )
            query_tile = queries[query_slice, :]
            sums, indices = rank_candidates(self.X, query_tile, candidates, k, power=2, ctx=ctx)
            return sums[None, ...], indices[None, ...]

        max_candidates = group_size * max(k, int(xp.max(xp.where(is_resolved, group_counts, 0))))
        tile_size = ctx.memory // (max_candidates * BYTES_PER_CANDIDATE)
        sums, indices = fill_tiles(rank_tile, 1, queries.shape[0], tile_size, ctx)
        return sums, indices, ~is_resolved[None, :]

    def _get_max_group_count(self, k: int, group_size: int, ctx: Context) -> int:
        """Return the number of candidate groups beyond which the next pass is faster."""
        is_last_filter = self.is_augmented and self.finfo.bits == 64
        factor = 8 if is_last_filter else 1
        break_even = 2 * k + 16 + self.X.shape[0] // (group_size + 10) * factor // 4
        return min(break_even, ctx.memory // (group_size * BYTES_PER_CANDIDATE))

    def _prepare_queries(self, queries: Array, ctx: Context) -> tuple[Array, Array]:
        """Return the queries' factors in the product, −2q or (−2q, 1), and their norms `(m, 1)`."""
        xp = ctx.xp
        dtype = self.rows.dtype
        factors = xp.astype(float64(queries) - self.centre if self.is_augmented else queries, dtype)
        norms = float64(xp.vecdot(factors, factors))[:, None]
        factors *= -2
        if self.is_augmented:
            factors = xp.concat([factors, ctx.zeros(norms.shape, dtype) + 1], axis=1)
        return factors, norms

    def _compute_group_minima(self, factors: Array, group_size: int, ctx: Context) -> Array:
        """Return each query's minimum score in each group of rows, `(m, groups)`."""
        xp = ctx.xp
        m = factors.shape[0]
        n = self.X.shape[0]
        if group_size == 1:
            product = factors @ self.rows[:n, :].T
            return product if self.is_augmented else product + self.row_norms
        group_count = math.ceil(n / group_size)
        minima = ctx.empty((m, group_count), factors.dtype)
        bytes_per_group = self.finfo.bits // 4 * m * group_size
        for groups in tiles(group_count, ctx.tile_bytes // bytes_per_group):
            scores = self.rows[groups.start * group_size : groups.stop * group_size, :] @ factors.T
            minima[:, groups] = xp.min(xp.reshape(scores, (-1, group_size, m)), axis=1).T
        return minima

    def _compute_score_limits(self, kth_scores: Array, query_norms: Array, ctx: Context) -> Array:
        """Return the largest score that a neighbour can have, by the module's bound."""
        margins = self._compute_margins(query_norms)
        kth_bounds = float64(kth_scores) + query_norms + margins
        limits = kth_bounds * (1 + self.epsilon) / (1 - self.epsilon) + margins - query_norms
        return ctx.xp.astype(limits, self.rows.dtype, copy=False)

    def _compute_margins(self, query_norms: Array) -> Array:
        """Return ε |q|², plus the allowance for underflow."""
        underflow = 2 * float(self.finfo.smallest_normal) / float(self.finfo.eps)
        return self.epsilon * (query_norms + underflow)

    def _expand_groups(
        self, group_pairs: Candidates, factors: Array, limits: Array, group_size: int, ctx: Context
    ) -> Candidates:
        """Return the (query, row) pairs within `limits`, from the (query, group) pairs that are."""
        xp = ctx.xp
        query_indices, group_indices = group_pairs
        pair_count = query_indices.shape[0]
        column_count = factors.shape[1]
        groups = xp.reshape(self.rows, (-1, group_size, column_count))
        is_within = ctx.empty((pair_count, group_size), xp.bool)
        bytes_per_pair = self.finfo.bits // 3 * group_size * column_count
        for tile in tiles(pair_count, get_gather_bytes(ctx) // bytes_per_pair):
            rows = take_rows(groups, group_indices[tile])
            tile_factors = take_rows(factors, query_indices[tile])
            scores = (rows @ tile_factors[:, :, None])[:, :, 0]
            is_within[tile, :] = scores <= take_rows(limits, query_indices[tile])
        pair_indices, offsets = find_nonzero_pairs(is_within, ctx)
        row_indices = group_size * xp.take(group_indices, pair_indices) + offsets
        return xp.take(query_indices, pair_indices), row_indices

    def supports_radius(self, queries: Array, limits: Array, ctx: Context) -> bool:
        """Whether nothing overflows, and the error bound is small beside most queries' limits."""
        xp = ctx.xp
        m, p = queries.shape
        imprecise_count = 0
        for tile in tiles(m, ctx.tile_bytes // (32 * p)):
            norms = self._prepare_queries(queries[tile, :], ctx)[1][:, 0]
            if not (self.is_usable and float(xp.max(norms)) < self.max_norm):
                return False
            is_imprecise = 16 * self._compute_margins(norms) > members(limits, tile)
            imprecise_count += int(xp.count_nonzero(is_imprecise))
        return 16 * imprecise_count <= m

    def iter_candidates(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> Iterator[Candidates]:
        """By the module's bound, a pair whose sum is within S has a ≤ S + ε (|q|² + S)."""
        xp = ctx.xp
        factors, norms = self._prepare_queries(queries, ctx)
        margins = self._compute_margins(norms)
        limits = reduction.limits[:, None] * (1 + self.epsilon) + margins - norms
        limits = xp.astype(xp.clip(limits, max=8 * self.max_norm), factors.dtype)
        # Blocks are small, since their candidates take more memory than their scores.
        block_bytes = min(ctx.tile_bytes // 4, ctx.memory // 16)
        for block in tiles(self.X.shape[0], block_bytes // (4 * factors.shape[0])):
            scores = factors @ self.rows[block, :].T
            if not self.is_augmented:
                scores += self.row_norms[block]
            query_indices, row_indices = find_nonzero_pairs(scores <= limits, ctx)
            yield query_indices, row_indices + block.start


def _compute_epsilon(p: int, finfo: np.finfo, ctx: Context) -> float:
    """Return ε of the module's bound, for products in the type that `finfo` describes."""
    epsilon = (9 * p + 48) * float(finfo.eps) / 2
    if ctx.on_gpu and finfo.bits == 32 and os.environ.get("CUPY_TF32", "0") != "0":
        # Tensor cores truncate their sums, and cut each factor to 10 bits, which adds at most
        # 2⁻¹⁰ (3|x|² + 4|x||q| + 2|q|²) ≤ 2⁻¹⁰ (14|q|² + 8d), as the norms are products too.
        return 2 * epsilon + 15 * 2.0**-10
    return epsilon


def _touch_blas_buffer(dtype: np.dtype) -> None:
    """Run a wide product, so that the pages of OpenBLAS's buffer are mapped.

    Its AVX2 code prefetches past the part of the buffer that a narrow product uses, and runs at a
    third of its speed while those pages are untouched.
    """
    np.ones((64, 256), dtype) @ np.ones((256, 400), dtype)
