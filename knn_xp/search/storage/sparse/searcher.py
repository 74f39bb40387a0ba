"""The search of one sparse matrix, in stages and one tile of queries at a time."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Context
from knn_xp.backend.sparse import with_values
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import reuse_memory, runs
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.sparse_search import InvertedIndex, InvertedIndexKernel
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import BYTES_PER_PAIR, Nearest, RaggedNeighbors, Reduction, Within
from knn_xp.search.storage import extremes
from knn_xp.search.storage.sparse.bounds import Bounds, DenseBounds
from knn_xp.search.storage.sparse.inverted_index import PostingLists
from knn_xp.search.storage.sparse.kernel_search import build_kernel_index, search_with_kernel
from knn_xp.search.storage.sparse.pairs import (
    BYTES_PER_VALUE,
    Pairs,
    concatenate_pairs,
    measure_pairs,
    reduce_pairs,
    reduce_query,
    select_queries,
)
from knn_xp.search.storage.sparse.scoring import QueryTerms, Scorer
from knn_xp.search.storage.sparse.sums import RowScanner, compute_row_sums, compute_scaled_norms
from knn_xp.search.unit_vectors import ORTHOGONAL_SUM, normalize_sparse_rows

# For one query and one row: a score and its two parts, or the index of a candidate.
_BYTES_PER_ROW = 16
# A query with fewer postings than this fraction of the rows scores only the rows that it overlaps.
_MAX_OVERLAP_FRACTION = 1 / 6
# BLAS reads all the common columns for each tile, which takes this many queries to amortise.
_QUERIES_PER_TILE = 48
# The time that the kernel saves for each query, and for each of its postings.
_SECONDS_PER_QUERY = 2e-5
_SECONDS_PER_POSTING = 4e-9

_TileResult = tuple[RaggedNeighbors, np.ndarray]
"""The lists of a tile of queries, and a mask of the queries that are resolved."""


class _Stage(NamedTuple):
    """One method of search. The queries that it leaves unresolved go on to the next stage."""

    search: Callable[[Any, Reduction, Context], _TileResult]
    """Finds the sums for scaled queries."""
    query_bytes: np.ndarray
    """The worst-case working memory of each query."""
    tile_bytes: float
    is_eligible: np.ndarray | bool = True
    """The queries that it should try."""


class _Workload(NamedTuple):
    """What the choice of stages depends on. Each array has one value for each query."""

    scorer: Scorer
    k: int
    """0 for a radius search."""
    unscored_rows_tie: bool
    query_bytes: np.ndarray
    rare_postings: np.ndarray
    all_postings: np.ndarray
    cache_bytes: int

    def get_blas_tile_bytes(self, query_bytes: np.ndarray) -> float:
        return max(3 * self.cache_bytes, _QUERIES_PER_TILE * query_bytes.mean())


class SparseSearcher:
    """Searches the `csr_array` `X`. Extreme values are handled as `storage.extremes` describes."""

    def __init__(self, X: Any, metric: Metric, ctx: Context) -> None:
        self.metric = metric
        self.is_cosine = metric.name == "cosine"
        self.row_count = X.shape[0]
        self.rows = self._prepare_rows(X, ctx)
        self.is_empty_row = np.diff(self.rows.indptr) == 0

        values = self.rows.data
        max_abs = max(-values.min(initial=0), values.max(initial=0))
        # The median decides, so that a few huge values do not push the other sums out of range.
        sample = np.sort(np.abs(values[:: 1 + len(values) // 15]))
        is_in_range = len(sample) == 0 or extremes.is_in_range(sample[len(sample) // 2])
        self.scale_factor = 1.0 if is_in_range else extremes.choose_scale_factor(max_abs)
        self.scaled_rows = self._scale_rows(self.rows)
        self.scaled_max_abs = max_abs * self.scale_factor

    def _prepare_rows(self, rows: Any, ctx: Context) -> Any:
        """Return `rows` in float64, without explicit zeros, and for cosine as unit vectors."""
        rows = with_values(rows, rows.data.astype(float, copy=False))
        if not rows.data.all():
            rows = rows.copy()
            rows.eliminate_zeros()
        return normalize_sparse_rows(rows, ctx) if self.is_cosine else rows

    @np.errstate(over="ignore", under="ignore")
    def _scale_rows(self, rows: Any) -> Any:
        return rows if self.scale_factor == 1 else with_values(rows, rows.data * self.scale_factor)

    @cached_property
    def _scanner(self) -> RowScanner:
        return RowScanner(PostingLists(self.scaled_rows), self.metric.power)

    @cached_property
    def _scorer(self) -> Scorer | None:
        """None if scores cannot bound the sums."""
        postings = self._scanner.postings
        if self.metric.power > 2 or not extremes.is_in_range(self.scaled_max_abs):
            return None
        return Scorer(postings, self.scaled_max_abs, self.metric.power, is_cosine=self.is_cosine)

    @cached_property
    def _kernel_index(self) -> InvertedIndex:
        assert self._scorer is not None
        return build_kernel_index(self.scaled_rows, self._scorer)

    def search(self, queries: Any, reduction: Reduction, ctx: Context) -> RaggedNeighbors:
        """Return the distances and rows that `reduction` keeps; for a radius, maybe a few more."""
        m = queries.shape[0]
        queries = self._prepare_rows(queries, ctx)
        thread_ctx = ctx.per_thread()
        is_pending = np.ones(m, bool)
        pair_counts = []  # threads can append to a list without a lock
        reuse_memory(ctx)

        def search_tile(stage: _Stage, query_indices: np.ndarray) -> Pairs:
            tile_reduction = select_queries(reduction, query_indices)
            lists, is_resolved = self._run_stage(
                stage, queries[query_indices], tile_reduction, thread_ctx
            )
            is_pending[query_indices[is_resolved]] = False
            if isinstance(reduction, Within):
                pair_counts.append(lists.pair_count)
                reduction.check_pair_count(sum(pair_counts))
            return Pairs(lists.values, query_indices[lists.get_query_indices(ctx)], lists.indices)

        parts = [Pairs(np.empty(0), np.arange(0), np.arange(0))]
        for stage in self._select_stages(queries, reduction, ctx):
            selected = np.flatnonzero(is_pending & stage.is_eligible)
            tile_bytes = min(stage.tile_bytes, thread_ctx.memory // 2)
            query_tiles = [selected[tile] for tile in runs(stage.query_bytes[selected], tile_bytes)]
            parts += run_parallel(partial(search_tile, stage), query_tiles, ctx.threads)
        distances, query_indices, row_indices = concatenate_pairs(parts)
        del parts
        order = np.argsort(query_indices, stable=True)
        offsets = np.searchsorted(query_indices[order], np.arange(m + 1))
        return RaggedNeighbors(distances[order], row_indices[order], offsets)

    # The choice of stages

    def _select_stages(self, queries: Any, reduction: Reduction, ctx: Context) -> list[_Stage]:
        """Return the stages to run. The last one resolves every query."""
        k = reduction.k if isinstance(reduction, Nearest) else 0
        query_bytes = BYTES_PER_VALUE * (np.diff(queries.indptr) + 2.0)
        scorer = self._scorer
        if scorer is None:
            query_bytes += _BYTES_PER_ROW * self.row_count + 48 * k
            tile_bytes = _QUERIES_PER_TILE * query_bytes.mean()
            return [_Stage(self._search_unbounded, query_bytes, tile_bytes)]

        rare_postings, all_postings = scorer.count_postings(queries)
        workload = _Workload(
            scorer=scorer,
            k=k,
            unscored_rows_tie=isinstance(reduction, Nearest) and reduction.allows_any_farthest,
            query_bytes=query_bytes,
            rare_postings=rare_postings,
            all_postings=all_postings,
            cache_bytes=ctx.per_thread().tile_bytes,
        )
        kernel = self._find_kernel(all_postings, ctx)
        if kernel is None:
            return self._create_portable_stages(workload)
        return self._create_kernel_stages(workload, kernel, scorer.should_use_blas(queries), ctx)

    def _find_kernel(self, all_postings: np.ndarray, ctx: Context) -> InvertedIndexKernel | None:
        """Return the kernel, or None if portable code is to search queries with these postings."""
        fits_int32 = max(*self.rows.shape, self.rows.nnz) < 2**31 - 1
        if not fits_int32 or self.metric.power not in (1, 2):
            return None
        posting_count = np.minimum(all_postings, self.row_count).sum()
        seconds = _SECONDS_PER_QUERY * len(all_postings) + _SECONDS_PER_POSTING * posting_count
        return kernels.find_kernel(
            registry.INVERTED_INDEX, ctx, seconds_saved=seconds / ctx.threads
        )

    def _create_portable_stages(self, workload: _Workload) -> list[_Stage]:
        scorer = workload.scorer
        k = workload.k
        stages = []
        if scorer.supports_overlaps:
            has_few = workload.all_postings < _MAX_OVERLAP_FRACTION * self.row_count
            can_fill_list = workload.unscored_rows_tie | (workload.all_postings >= k)
            filler_count = k if workload.unscored_rows_tie else 0
            score = partial(scorer.score_overlaps, filler_count=filler_count)
            stage = _Stage(
                search=partial(self._search_bounded, score),
                query_bytes=workload.query_bytes + BYTES_PER_PAIR * (workload.all_postings + 2 * k),
                tile_bytes=4 * workload.cache_bytes,
                is_eligible=has_few & can_fill_list,
            )
            stages.append(stage)
        score_bytes = 16 * workload.rare_postings + _BYTES_PER_ROW * self.row_count + 48 * k
        query_bytes = workload.query_bytes + score_bytes
        search = partial(self._search_bounded, scorer.score_all_rows)
        stages.append(_Stage(search, query_bytes, workload.get_blas_tile_bytes(query_bytes)))
        return stages

    def _create_kernel_stages(
        self, workload: _Workload, kernel: InvertedIndexKernel, use_blas: bool, ctx: Context
    ) -> list[_Stage]:
        scorer = workload.scorer
        search = partial(_run_kernel, kernel, self._kernel_index)
        query_bytes = workload.query_bytes + (64 * workload.k + 32 * scorer.common_count)
        # Several threads get about four tiles each.
        tile_bytes = min(4 * workload.cache_bytes, query_bytes.sum() / (4 * ctx.threads - 3))
        stages = []
        if scorer.supports_overlaps:
            max_fraction = _MAX_OVERLAP_FRACTION * (1 + scorer.common_count / 64)
            if scorer.is_exact:  # exact scores for every row save measuring the ties
                max_fraction /= 8
            compute_terms = partial(
                scorer.compute_overlap_terms, unscored_rows_tie=workload.unscored_rows_tie
            )
            stage = _Stage(
                search=partial(search, compute_terms, use_blas=False),
                query_bytes=query_bytes,
                tile_bytes=tile_bytes,
                is_eligible=workload.all_postings < self.row_count * max_fraction,
            )
            stages.append(stage)
        if use_blas:
            query_bytes = query_bytes + 4 * self.row_count
            tile_bytes = workload.get_blas_tile_bytes(query_bytes)
        search_all_rows = partial(search, scorer.compute_split_terms, use_blas=use_blas)
        stages.append(_Stage(search_all_rows, query_bytes, tile_bytes))
        return stages

    # One tile, with extreme values

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def _run_stage(
        self, stage: _Stage, queries: Any, reduction: Reduction, ctx: Context
    ) -> _TileResult:
        """Return lists of distances. A query whose sums left float64's range is searched again."""
        m = queries.shape[0]
        sum_reduction = reduction
        if isinstance(reduction, Within):
            scaled_limits = np.broadcast_to(reduction.limits * self.scale_factor, m)
            sum_reduction = reduction._replace(limits=scaled_limits).to_sum_limits(self.metric)
        lists, is_resolved = stage.search(self._scale_rows(queries), sum_reduction, ctx)
        distances = self.metric.to_distances(lists.values) / self.scale_factor
        invalid_queries = self._find_invalid_queries(queries, lists, ctx)
        if len(invalid_queries) == 0:
            return lists._replace(values=distances), is_resolved

        query_indices = lists.get_query_indices(ctx)
        is_valid = ~np.isin(query_indices, invalid_queries)
        parts = [Pairs(distances[is_valid], query_indices[is_valid], lists.indices[is_valid])]
        for query_index in invalid_queries:
            norms = measure_pairs(
                compute_scaled_norms,
                self.metric.power,
                ctx,
                queries=queries,
                query_indices=np.full(self.row_count, query_index),
                X=self.rows,
                row_indices=np.arange(self.row_count),
            )
            parts.append(reduce_query(norms, query_index, reduction, ctx))
        return reduce_pairs(parts, m, reduction, ctx), is_resolved

    def _find_invalid_queries(
        self, queries: Any, lists: RaggedNeighbors, ctx: Context
    ) -> np.ndarray:
        """Return the queries with an infinite sum, or a tiny sum to a row unequal to them."""
        if self.is_cosine:
            return np.arange(0)
        query_indices = lists.get_query_indices(ctx)
        is_invalid = np.isinf(lists.values)
        tiny_pairs = np.flatnonzero(lists.values < extremes.TINY_SUM)
        max_differences = measure_pairs(
            compute_row_sums,
            math.inf,
            ctx,
            queries=queries,
            query_indices=query_indices[tiny_pairs],
            X=self.rows,
            row_indices=lists.indices[tiny_pairs],
        )
        is_invalid[tiny_pairs] = max_differences > 0
        return np.unique(query_indices[is_invalid])

    # The portable search

    def _search_unbounded(self, queries: Any, reduction: Reduction, ctx: Context) -> _TileResult:
        m = queries.shape[0]
        candidates = np.arange(m * self.row_count)
        return self._rank_candidates(queries, candidates, None, reduction, ctx), np.ones(m, bool)

    def _search_bounded(
        self, score: Callable[[Any], Bounds], queries: Any, reduction: Reduction, ctx: Context
    ) -> _TileResult:
        bounds = score(queries)
        if isinstance(reduction, Within):
            limits = reduction.limits
        else:
            limits = self._bound_kth_sums(queries, bounds, reduction.k, ctx)
        thresholds = bounds.to_thresholds(limits)
        candidates = bounds.find_candidates(thresholds)
        exact_bounds = bounds if isinstance(bounds, DenseBounds) and bounds.is_exact else None
        lists = self._rank_candidates(queries, candidates, exact_bounds, reduction, ctx)
        return lists, bounds.find_resolved(thresholds)

    def _bound_kth_sums(self, queries: Any, bounds: Bounds, k: int, ctx: Context) -> np.ndarray:
        """Return an upper bound on each query's `k`-th smallest sum."""
        kth_scores = bounds.bound_kth_score(k)
        if self.metric.power == 2:
            return bounds.to_max_sums(kth_scores)
        # For other powers a score gives no upper bound, so k promising rows are measured.
        m = queries.shape[0]
        candidates = bounds.find_candidates(kth_scores)
        first_k = np.searchsorted(candidates, self.row_count * np.arange(m))[:, None] + np.arange(k)
        query_indices, row_indices = np.divmod(candidates[first_k.ravel()], self.row_count)
        sums = self._compute_pair_sums(queries, query_indices, row_indices, ctx)
        return sums.reshape(m, -1).max(axis=1)

    def _rank_candidates(
        self,
        queries: Any,
        candidates: np.ndarray,
        exact_bounds: DenseBounds | None,
        reduction: Reduction,
        ctx: Context,
    ) -> RaggedNeighbors:
        """Return the sums that `reduction` keeps among `candidates`, flat indices in `(m, n)`.

        A query with many candidates scans every row instead. With `exact_bounds`, the sums are read
        from the scores.
        """
        m = queries.shape[0]
        n = self.row_count
        offsets = np.searchsorted(candidates, n * np.arange(m + 1))
        counts = np.diff(offsets)
        get_pair_sums: Callable[[np.ndarray, np.ndarray], np.ndarray]
        get_all_sums: Callable[[int], np.ndarray]
        if exact_bounds is None:
            get_pair_sums = partial(self._compute_pair_sums, queries, ctx=ctx)
            get_all_sums = partial(self._scan_rows, queries)
            should_scan = self._is_scan_faster(counts, np.diff(queries.indptr))
        else:
            get_pair_sums = get_all_sums = exact_bounds.get_exact_sums
            should_scan = counts > 256 + n // 16

        results = []
        for tile in runs(counts, ctx.memory // 4 // BYTES_PER_PAIR):
            tile_candidates = candidates[offsets[tile.start] : offsets[tile.stop]]
            is_measured = np.repeat(~should_scan[tile], counts[tile])
            query_indices, row_indices = np.divmod(tile_candidates[is_measured], n)
            scanned = [
                reduce_query(get_all_sums(query_index), query_index, reduction, ctx)
                for query_index in range(tile.start, tile.stop)
                if should_scan[query_index]
            ]
            measured = Pairs(get_pair_sums(query_indices, row_indices), query_indices, row_indices)
            results.append(reduce_pairs([measured, *scanned], m, reduction, ctx))
            if isinstance(reduction, Within):
                reduction.check_pair_count(sum(result.pair_count for result in results))
        # Each result has offsets for all m queries, with empty lists outside its tile.
        sums, indices, tile_offsets = zip(*results, strict=True)
        return RaggedNeighbors(np.concat(sums), np.concat(indices), sum(tile_offsets))

    def _is_scan_faster(self, pair_counts: np.ndarray, value_counts: np.ndarray) -> np.ndarray:
        """For each query, whether a scan of every row beats measuring its candidates."""
        n = self.row_count
        nnz = self.rows.nnz
        value_counts = value_counts.astype(float)
        pairwise_nanoseconds = pair_counts * (200 + 12 * (value_counts + nnz / n))
        scan_nanoseconds = 50_000 + 2 * nnz + 5 * n + value_counts * (8000 + 0.3 * n)
        return pairwise_nanoseconds > scan_nanoseconds

    def _compute_pair_sums(
        self, queries: Any, query_indices: np.ndarray, row_indices: np.ndarray, ctx: Context
    ) -> np.ndarray:
        sums = measure_pairs(
            compute_row_sums,
            self.metric.power,
            ctx,
            queries=queries,
            query_indices=query_indices,
            X=self.scaled_rows,
            row_indices=row_indices,
        )
        if self.is_cosine:
            is_empty_query = np.diff(queries.indptr) == 0
            sums[self.is_empty_row[row_indices] | is_empty_query[query_indices]] = ORTHOGONAL_SUM
        return sums

    def _scan_rows(self, queries: Any, query_index: int) -> np.ndarray:
        """Return the sums from one query to every row."""
        start, stop = queries.indptr[query_index : query_index + 2]
        if self.is_cosine and start == stop:
            return np.full(self.row_count, ORTHOGONAL_SUM)
        sums = self._scanner.compute_sums(queries.indices[start:stop], queries.data[start:stop])
        if self.is_cosine:
            sums[self.is_empty_row] = ORTHOGONAL_SUM
        return sums


def _run_kernel(
    kernel: InvertedIndexKernel,
    index: InvertedIndex,
    compute_terms: Callable[[Any], QueryTerms],
    queries: Any,
    reduction: Reduction,
    ctx: Context,
    *,
    use_blas: bool,
) -> _TileResult:
    terms = compute_terms(queries)
    return search_with_kernel(kernel, index, queries, terms, reduction, use_blas=use_blas)
