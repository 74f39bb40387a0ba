"""The one place where a search algorithm is chosen.

`Dispatcher.rank_algorithms` lists the available algorithms, fastest first, and the first that does
not decline runs. `force_algorithm` overrides that list, for tests and benchmarks.
"""

import functools
import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.context import TooLargeError
from knn_xp.backend.threads import in_background, run_parallel
from knn_xp.kernels.dispatch import PORTABLE_OVERHEAD_SECONDS
from knn_xp.kernels.loading import FIRST_LOAD_SECONDS, add_lost_seconds
from knn_xp.search.algorithms import direct
from knn_xp.search.algorithms.costs import CostEstimate, estimate_costs
from knn_xp.search.algorithms.dimension import (
    can_estimate_dimension,
    estimate_dimension,
    has_dominant_columns,
)
from knn_xp.search.algorithms.registry import (
    DIRECT,
    SearchAlgorithm,
    Searcher,
    SearchShape,
    get_algorithm,
    load_entry_point,
)
from knn_xp.search.reductions import Nearest, Neighbors, RaggedNeighbors, Within
from knn_xp.search.sums import compute_pairwise_sums, compute_sums

MAX_FOREGROUND_BUILD_SECONDS = 0.05
"""How long a call may spend building an index that only later calls profit from."""
# The cost of a radius search is estimated at this k, unless a sample shows longer lists.
_MIN_RADIUS_K = 32
# That sample has this many queries, and its sums read at most this many values.
_SAMPLED_QUERIES = 16
_MAX_SAMPLED_VALUES = 2**17
# A caller that returns is likely to return often, so each later call counts as this many more
# queries. The first counts as four more, which is what reading the rows costs.
_QUERIES_PER_LATER_CALL = 256
_QUERIES_PER_FIRST_CALL = 4
# A real build touches fresh memory, so it is slower than the repeated timings in the cost table.
_BUILD_COST_FACTOR = 1.3
# A smaller predicted speed-up may be an error of the cost model.
_MIN_SPEEDUP = 1.5
_MAX_CACHED_CHOICES = 64
# Beyond both of these, the screen's smaller copy of the rows wins unless there are many queries.
_MAX_EUCLIDEAN_TREE_COLUMNS = 28
_MAX_CACHED_VALUES = 2**20
# The cost of `estimate_dimension` on few columns.
_DIMENSION_SECONDS = 1e-4

_forced_algorithms: tuple[SearchAlgorithm, ...] = ()


@contextmanager
def force_algorithm(name: str, *, allow_fallback: bool = False) -> Iterator[None]:
    """Make every dense search in this process, in any thread, use the algorithm `name`.

    Its `supports` and the engine are not consulted, so the caller must choose data that it can
    search. If it declines, "direct" runs if `allow_fallback`, and else `RuntimeError` is raised.

    >>> from knn_xp import neighbors
    >>> with force_algorithm("scipy tree"):
    ...     neighbors([0.0, 1.0, 3.0], [2.5])
    (array([[0.5]]), array([[2]]))
    """
    global _forced_algorithms
    previous = _forced_algorithms
    algorithm = get_algorithm(name)
    _forced_algorithms = (algorithm, DIRECT) if allow_fallback else (algorithm,)
    try:
        yield
    finally:
        _forced_algorithms = previous


class Dispatcher:
    """Searches `X` `(batch, n, p)` for the smallest sums of `power`.

    For a single set of rows, it keeps each index that an algorithm builds in `searchers`. The time
    that an index would have saved so far is deducted from its build cost, so that many small calls
    eventually get a tree.
    """

    def __init__(self, X: Array, power: float) -> None:
        self.X = X
        self.power = power
        self.searchers: dict[str, Searcher] = {}
        self._total_query_count = 0
        self._seconds_lost: defaultdict[str, float] = defaultdict(float)
        """For each algorithm's name, the time lost so far by not having its index."""
        self._declined_names: set[str] = set()
        """The built indexes that have declined a search, so that time is lost without another."""
        self._build_locks: dict[int, threading.Lock] = {}
        self._cached_choices: dict[Any, Searcher] = {}
        """The searcher for each recent kind of call; see `_create_cache_key`."""

    def find_nearest(
        self, queries: Array, reduction: Nearest, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        """Return sums and indices for `queries` `(batch | 1, m, p)` in `X[batch_slice]`."""
        set_count, m, p = queries.shape
        if self.X.shape[0] != 1:
            return self._run_fastest(self.X[batch_slice, ...], queries, reduction, None, ctx)

        # All the sets of queries search the same rows, so they are joined into one.
        xp = ctx.xp
        if set_count != 1:
            queries = xp.reshape(queries, (1, set_count * m, p))
        self._count_queries(set_count * m)

        cache_key = self._create_cache_key(m, reduction.k, ctx) if set_count == 1 else None
        searcher = self._cached_choices.get(cache_key)
        if searcher is not None:
            neighbors = searcher.query(queries[0, ...], reduction.k, ctx)
            if neighbors is not None:
                ctx.kernels_used.add("cuda" if ctx.on_gpu else "cpu")
                return neighbors[0][None], neighbors[1][None]

        sums, indices = self._run_fastest(self.X, queries, reduction, cache_key, ctx)
        return xp.reshape(sums, (set_count, m, -1)), xp.reshape(indices, (set_count, m, -1))

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> RaggedNeighbors | None:
        """Return lists of sums for `queries` `(1, m, p)`, or None if kNN searches are faster."""
        m = queries.shape[1]
        self._count_queries(m)
        if m >= _SAMPLED_QUERIES and not ctx.on_gpu:
            length = self._estimate_list_length(queries, reduction.limits, ctx)
            reduction.check_pair_count(m * length)
            reduction = reduction._replace(expected_length=length)
        k = min(max(_MIN_RADIUS_K, reduction.expected_length), self.X.shape[1])

        cache_key = self._create_cache_key(m, -k, ctx)
        searcher = self._cached_choices.get(cache_key)
        if searcher is not None:
            neighbors = searcher.within(queries[0, ...], reduction, ctx)
            if neighbors is not None:
                ctx.kernels_used.add("cpu")
                return RaggedNeighbors(*neighbors)

        shape = self._describe_search(self.X, queries, k, ctx)._replace(is_radius=True)
        for estimate in self.rank_algorithms(shape, ctx):
            algorithm = estimate.algorithm
            if algorithm.family == "cuda":
                return None
            start_time = time.perf_counter()
            if algorithm is DIRECT:
                neighbors = direct.search_batch(self.X, queries, reduction, self.power, ctx)
            else:
                searcher = self._get_searcher(estimate, shape, ctx)
                if searcher is None:
                    continue
                neighbors = searcher.within(queries[0, ...], reduction, ctx)
            if neighbors is not None:
                self._record_use(estimate, shape, time.perf_counter() - start_time, ctx)
                self._cache_final_choice(cache_key, estimate, shape)
                return RaggedNeighbors(*neighbors)
            if algorithm.family is None:  # in a kNN search, a portable filter has a second pass
                return None
        raise _create_declined_error(shape)

    def rank_algorithms(self, shape: SearchShape, ctx: Context) -> Iterator[CostEstimate]:
        """Yield the algorithms to try for `shape`: the available kernels, then portable code.

        Each group comes fastest first. The iterator is lazy, since requesting a kernel may load it.
        """
        if _forced_algorithms:
            for algorithm in _forced_algorithms:
                yield CostEstimate(algorithm, build_seconds=0, query_seconds=0)
            return

        portable_seconds = self._predict_seconds(self._rank_portable(shape, ctx)[0])
        yield from self._iter_available_kernels(shape, portable_seconds, ctx)
        is_long_search = portable_seconds > FIRST_LOAD_SECONDS
        if is_long_search and shape.p > 3 and can_estimate_dimension(shape.n, shape.p, ctx):
            shape = shape._replace(intrinsic_dimension=self._intrinsic_dimension)
        yield from self._rank_portable(shape, ctx)

    def _rank_portable(self, shape: SearchShape, ctx: Context) -> list[CostEstimate]:
        estimates = [
            estimate
            for estimate in estimate_costs(shape, None)
            if ctx.xp is np or not estimate.algorithm.requires_numpy
        ]
        return sorted(estimates, key=self._predict_seconds)

    def _iter_available_kernels(
        self, shape: SearchShape, portable_seconds: float, ctx: Context
    ) -> Iterator[CostEstimate]:
        family = kernels.get_family(ctx)
        if family is None:
            return
        must_beat_portable = family == "cpu" and ctx.engine == "auto"
        estimates = sorted(estimate_costs(shape, family), key=self._predict_seconds)
        is_fastest = True  # among those that have not declined
        for estimate in estimates:
            seconds = self._predict_seconds(estimate)
            if must_beat_portable and seconds > portable_seconds + PORTABLE_OVERHEAD_SECONDS:
                return
            # Only the fastest kernel is worth loading, but the others may be loaded already.
            seconds_saved = max(0, portable_seconds - seconds) / ctx.threads if is_fastest else 0
            kernel_names = [estimate.algorithm.kernel_name]
            # `_record_portable_time` counts the loss, once it has been measured.
            if kernels.request_kernels(
                kernel_names, ctx, seconds_saved=0, future_seconds_saved=seconds_saved
            ):
                yield estimate
            else:
                is_fastest = False

    def _predict_seconds(self, estimate: CostEstimate) -> float:
        """Return the cost of `estimate` now, given what is already imported, built or amortised."""
        algorithm = estimate.algorithm
        if algorithm.requires_scipy and "scipy.spatial" not in sys.modules:
            # Importing SciPy takes as long as loading the first kernel.
            return FIRST_LOAD_SECONDS + estimate.build_seconds + estimate.query_seconds
        if algorithm.name in self.searchers:
            return estimate.query_seconds
        build_seconds = _BUILD_COST_FACTOR * estimate.build_seconds
        return estimate.query_seconds + max(0, build_seconds - self._seconds_lost[algorithm.name])

    def _run_fastest(
        self, X: Array, queries: Array, reduction: Nearest, cache_key: Any, ctx: Context
    ) -> Neighbors:
        """Run the first algorithm that does not decline, and cache it if that choice is final."""
        shape = self._describe_search(X, queries, reduction.k, ctx)
        for estimate in self.rank_algorithms(shape, ctx):
            start_time = time.perf_counter()
            neighbors = self._run_algorithm(estimate, shape, X, queries, ctx)
            if neighbors is None:
                if estimate.algorithm.name in self.searchers:
                    self._declined_names.add(estimate.algorithm.name)
                continue
            self._record_use(estimate, shape, time.perf_counter() - start_time, ctx)
            self._cache_final_choice(cache_key, estimate, shape)
            return neighbors
        raise _create_declined_error(shape)

    def _run_algorithm(
        self, estimate: CostEstimate, shape: SearchShape, X: Array, queries: Array, ctx: Context
    ) -> Neighbors | None:
        """Return sums and indices, or None if the algorithm declines or is still building."""
        algorithm = estimate.algorithm
        if not algorithm.builds_index:
            return load_entry_point(algorithm)(X, queries, shape.k, shape.power, ctx)
        if self.X.shape[0] != 1:
            return _search_each_set(algorithm, shape, X, queries, ctx)
        searcher = self._get_searcher(estimate, shape, ctx)
        return None if searcher is None else searcher.query(queries[0, ...], shape.k, ctx)

    def _estimate_list_length(self, queries: Array, limits: Array, ctx: Context) -> int:
        """Estimate the mean number of rows within `limits`, or return 0 if a sample has too few."""
        _, n, p = self.X.shape
        m = queries.shape[1]
        # The sample must cost little beside the search, which is fastest for a built tree.
        max_values = min(_MAX_SAMPLED_VALUES, ctx.memory // 64)
        row_count = min(m, max_values // (_SAMPLED_QUERIES * p))
        if row_count == 0:
            return 0
        query_slice = slice(m // _SAMPLED_QUERIES // 2, None, m // _SAMPLED_QUERIES)
        rows = self.X[:, :: math.ceil(n / row_count), :]
        if p <= 8:
            sums = compute_pairwise_sums(rows, queries[:, query_slice, :], self.power)
        else:
            sums = compute_sums(rows[:, None, ...], queries[:, query_slice, None, :], self.power)
        hit_count = int(ctx.xp.count_nonzero(sums <= members(limits, query_slice)[:, None]))
        # A few hits may be chance, or queries that are themselves rows.
        return n * hit_count // math.prod(sums.shape) if hit_count > 4 else 0

    def _create_cache_key(self, m: int, k: int, ctx: Context) -> Any:
        """Describe a call, or return None if its choice must not be cached.

        A small call takes less time than choosing its algorithm. `k` is negated for a radius.
        """
        if _forced_algorithms:
            return None
        return m, k, self._total_query_count.bit_length(), ctx.engine

    def _count_queries(self, query_count: int) -> None:
        overhead = _QUERIES_PER_LATER_CALL if self._total_query_count else _QUERIES_PER_FIRST_CALL
        self._total_query_count += query_count + overhead

    def _describe_search(self, X: Array, queries: Array, k: int, ctx: Context) -> SearchShape:
        batch, n, p = X.shape
        # Rounding down to a power of two lets successive calls share their cached estimates.
        total_query_count = (1 << self._total_query_count.bit_length()) >> 1
        scans_in_place = isinstance(X, np.ndarray) and X.flags.c_contiguous and self.power in (1, 2)
        shape = SearchShape(
            batch=batch,
            n=n,
            p=p,
            m=queries.shape[1],
            k=k,
            power=self.power,
            total_query_count=total_query_count,
            is_float32=scans_in_place and X.dtype == queries.dtype == np.float32,
        )
        if self._should_estimate_dimension(shape, ctx) and 2 * self._intrinsic_dimension <= p:
            return shape._replace(intrinsic_dimension=self._intrinsic_dimension)
        return shape

    def _should_estimate_dimension(self, shape: SearchShape, ctx: Context) -> bool:
        """Whether the searches so far justify estimating the dimension, for the CPU's tree."""
        if shape.p <= 4 or shape.batch > 1 or not can_estimate_dimension(shape.n, shape.p, ctx):
            return False
        has_few_queries = 8 * max(shape.m, shape.total_query_count) < shape.n
        is_wide = shape.p > _MAX_EUCLIDEAN_TREE_COLUMNS and self.X.size > _MAX_CACHED_VALUES
        if shape.power == 2 and is_wide and has_few_queries:
            return False
        call_count = max(1, shape.total_query_count / (shape.m + _QUERIES_PER_LATER_CALL))
        seconds = call_count * estimate_costs(shape, "cpu")[0].query_seconds
        cost_ratio = seconds / (_DIMENSION_SECONDS * (1 + shape.p / 100))
        return cost_ratio > 20 or (cost_ratio > 1.5 and self._has_dominant_columns)

    def _record_use(
        self, estimate: CostEstimate, shape: SearchShape, seconds: float, ctx: Context
    ) -> None:
        """Note the kernel family that ran, and what others would have saved of its `seconds`."""
        if estimate.algorithm.family is not None:
            ctx.kernels_used.add(estimate.algorithm.family)
        elif ctx.engine == "auto" and kernels.get_family(ctx) == "cpu" and not _forced_algorithms:
            self._record_portable_time(shape, seconds, ctx)
        if self.X.shape[0] == 1:
            self._credit_faster_indexes(estimate, shape)

    def _credit_faster_indexes(self, estimate: CostEstimate, shape: SearchShape) -> None:
        """Count what each faster index of the same family would have saved over `estimate`."""
        for other in _find_faster_queries(estimate, shape):
            self._seconds_lost[other.algorithm.name] += estimate.query_seconds - other.query_seconds

    def _record_portable_time(self, shape: SearchShape, seconds: float, ctx: Context) -> None:
        """Count what the kernels would have saved of the `seconds` that portable code took.

        The cost model would not do here: it omits overheads, and is for one machine.
        """
        fastest = min(
            estimate_costs(shape, "cpu"),
            key=lambda estimate: (
                estimate.algorithm.name in self._declined_names,
                self._predict_seconds(estimate),
            ),
        )
        seconds_lost = seconds - self._predict_seconds(fastest) / ctx.threads
        add_lost_seconds([fastest.algorithm.kernel_name], max(0, seconds_lost))
        if self.X.shape[0] != 1:
            return
        self._seconds_lost[fastest.algorithm.name] += max(0, seconds - fastest.query_seconds)
        # Another index repays its build only against the kernel that would run otherwise.
        self._credit_faster_indexes(fastest, shape)

    def _cache_final_choice(self, key: Any, estimate: CostEstimate, shape: SearchShape) -> None:
        """Cache `estimate` if it is a kernel's built index that no other will replace."""
        algorithm = estimate.algorithm
        if key is None or algorithm.family is None or not algorithm.builds_index:
            return
        searcher = self.searchers[algorithm.name]
        if _needs_build(searcher, shape) or _find_faster_queries(estimate, shape):
            return
        if len(self._cached_choices) >= _MAX_CACHED_CHOICES:
            self._cached_choices.clear()
        self._cached_choices[key] = searcher

    def _get_searcher(
        self, estimate: CostEstimate, shape: SearchShape, ctx: Context
    ) -> Searcher | None:
        """Return the algorithm's index, building it if necessary.

        A long build runs in the background. Until it ends, the result is the old index or None.
        """
        algorithm = estimate.algorithm
        current = self.searchers.get(algorithm.name)
        if _needs_build(current, shape):
            fastest = estimate_costs(shape, algorithm.family)[0]
            max_seconds = max(MAX_FOREGROUND_BUILD_SECONDS, fastest.total_seconds)
            build = functools.partial(self._build_searcher, algorithm, current, shape, ctx)
            if ctx.on_gpu or estimate.build_seconds <= max_seconds:
                build()
            else:
                in_background(build)
        return self.searchers.get(algorithm.name)

    def _build_searcher(
        self, algorithm: SearchAlgorithm, old: Searcher | None, shape: SearchShape, ctx: Context
    ) -> None:
        """Replace the index `old`, unless another thread has done so or memory is too short."""
        # Each process has its own lock: a forked child must not wait for its parent's thread.
        lock = self._build_locks.setdefault(os.getpid(), threading.Lock())
        with lock, suppress(TooLargeError):
            if self.searchers.get(algorithm.name) is old:
                build = load_entry_point(algorithm)
                searcher = build(self.X[0, ...], shape.power, shape.leaf_size, ctx)
                self.searchers[algorithm.name] = searcher
                self._cached_choices.clear()

    @functools.cached_property
    def _has_dominant_columns(self) -> bool:
        return has_dominant_columns(self.X[0, ...])

    @functools.cached_property
    def _intrinsic_dimension(self) -> int:
        return estimate_dimension(self.X[0, ...])


def _search_each_set(
    algorithm: SearchAlgorithm, shape: SearchShape, X: Array, queries: Array, ctx: Context
) -> Neighbors | None:
    """Build and query a temporary index for each set of a batch. Return None if any declines."""
    build = load_entry_point(algorithm)
    threads = ctx.threads if shape.batch >= 2 * ctx.threads else 1
    set_ctx = ctx.per_thread() if threads > 1 else ctx

    def search_set(set_index: int) -> Any:
        searcher = build(X[set_index, ...], shape.power, shape.leaf_size, set_ctx)
        return searcher.query(queries[set_index % queries.shape[0], ...], shape.k, set_ctx)

    results = run_parallel(search_set, range(shape.batch), threads)
    if any(result is None for result in results):
        return None
    sums, indices = zip(*results, strict=True)
    return ctx.xp.stack(sums), ctx.xp.stack(indices)


def _find_faster_queries(estimate: CostEstimate, shape: SearchShape) -> list[CostEstimate]:
    """Return the algorithms of the same family that would query clearly faster, once built."""
    return [
        other
        for other in estimate_costs(shape, estimate.algorithm.family)
        if _MIN_SPEEDUP * other.query_seconds < estimate.query_seconds
    ]


def _needs_build(searcher: Searcher | None, shape: SearchShape) -> bool:
    """Whether there is no index, or it is a tree whose leaves should by now be far smaller."""
    if searcher is None:
        return True
    new_leaf_size = max(shape.leaf_size, getattr(searcher, "min_leaf_size", 0))
    return getattr(searcher, "leaf_size", 0) > 4 * new_leaf_size


def _create_declined_error(shape: SearchShape) -> RuntimeError:
    """Only a forced algorithm can be the last to decline, since "direct" never does."""
    return RuntimeError(
        f"The forced algorithm declined {shape}; pass allow_fallback=True to force_algorithm."
    )
