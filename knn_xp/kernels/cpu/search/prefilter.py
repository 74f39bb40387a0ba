"""The prefilter of a scan: approximate sums of float rows, read in place and in their own dtype.

In any order, fused or not, p non-negative terms add up to within a factor of exp((p + 2)·ε/2) of
their true sum. So if an approximate sum exceeds a bound by a factor of exp((p + 6)·ε), after an
allowance for underflow, then the exact sum exceeds the bound, even though that limit is rounded.

Rows are tested four at a time. A vector holds one column of several queries. If there are too few
queries to fill it, it holds several columns of one query, and its lanes are added up.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.search.panels import PANEL_ROWS, allocate_uninitialised, load4
from knn_xp.kernels.cpu.vectors.lanes import multiply_add, prefetch, sum_four_vectors
from knn_xp.kernels.cpu.vectors.simd import define_load_and_splat, pointer, store, to_bitmask

_VECTOR_BYTES = 64
_PREFETCH_DISTANCE = 256  # In elements, beyond the next four rows.
load, _ = define_load_and_splat(None)


class Prefilter(NamedTuple):
    """The state of one thread. Every array has the dtype of `X`."""

    X: np.ndarray
    queries: np.ndarray  # (packs, p * lanes) if `has_query_lanes`, else (m, p)
    has_query_lanes: bool
    limits: np.ndarray  # (m + lanes,): a row is kept if its approximate sum is within this.
    # (lanes,): for the vector of a row's last columns, 0 where it overlaps the one before, else 1.
    tail_weights: np.ndarray
    totals: (
        np.ndarray
    )  # (lanes,): all approximate sums so far, added up; see `has_moderate_values`.
    error_factor: float
    underflow_margin: float
    max_limit: float


def create_prefilter(X: np.ndarray, queries: np.ndarray, power: float) -> Prefilter | None:
    """Return None unless `X` suits vector loads in place, and its dtype holds `queries` exactly."""
    m, p = queries.shape
    lanes = _VECTOR_BYTES // X.itemsize
    if not (X.flags.c_contiguous and X.flags.aligned and X.dtype in ("f4", "f8")):
        return None
    if power not in (1, 2) or (p <= 2 and m <= 2):
        return None
    with np.errstate(over="ignore", under="ignore"):
        cast_queries = queries.astype(X.dtype)
    if not np.array_equal(cast_queries, queries):
        return None

    has_query_lanes = p < lanes or 4 * m > lanes
    if has_query_lanes:
        cast_queries = _pack_queries(cast_queries, lanes)
    read_only_rows = X.view()
    read_only_rows.flags.writeable = False  # So that one compiled version serves both kinds.
    dtype_info = np.finfo(X.dtype)
    return Prefilter(
        X=read_only_rows,
        queries=cast_queries,
        has_query_lanes=has_query_lanes,
        limits=np.full(m + lanes, -1, X.dtype),  # No row is within the limit of a padding lane.
        tail_weights=(np.arange(lanes) >= lanes - p % lanes).astype(X.dtype),
        totals=np.zeros(lanes, X.dtype),
        error_factor=math.exp((p + 6) * float(dtype_info.eps)),
        underflow_margin=p * float(dtype_info.tiny),
        max_limit=float(dtype_info.max) / 2,
    )


def has_moderate_values(prefilter: Prefilter) -> bool:
    """Return True if every value that was tested is finite, and within 2²⁰⁰ of the queries'."""
    return all(total < 2.0**200 for total in prefilter.totals.tolist())


def _pack_queries(queries: np.ndarray, lanes: int) -> np.ndarray:
    """Transpose each `lanes` queries, so that a column of them is a vector. The padding is 0."""
    m, p = queries.shape
    padded = np.zeros((m + -m % lanes, p), queries.dtype)
    padded[:m] = queries
    packs = allocate_uninitialised((len(padded) // lanes, p * lanes), queries.dtype)
    packs.reshape(-1, p, lanes)[...] = padded.reshape(-1, lanes, p).mT
    return packs


@inline
def _add_term(total: Any, difference: Any, is_euclidean: bool) -> Any:
    return multiply_add(difference, difference, total) if is_euclidean else total + abs(difference)


@inline
def _add_columns(
    totals: Any, rows: Any, start: int, query: Any, weights: Any, is_euclidean: bool
) -> Any:
    """Add a vector of columns, from column `start`, to the `totals` of the four `rows`."""
    values = load(query, start)
    return (
        _add_term(totals[0], (load(rows[0], start) - values) * weights, is_euclidean),
        _add_term(totals[1], (load(rows[1], start) - values) * weights, is_euclidean),
        _add_term(totals[2], (load(rows[2], start) - values) * weights, is_euclidean),
        _add_term(totals[3], (load(rows[3], start) - values) * weights, is_euclidean),
    )


@inline
def _filter_for_query(
    prefilter: Prefilter, rows: Any, slot: int, prefetch_start: Any, is_euclidean: bool
) -> int:
    """A bitmask of those of the four `rows` that may be within the limit of query `slot`."""
    p = prefilter.X.shape[1]
    lanes = len(prefilter.tail_weights)
    tail_weights = load(prefilter.tail_weights, 0)
    query = pointer(prefilter.queries, slot * p)
    zeros = tail_weights * 0
    totals = (zeros, zeros, zeros, zeros)
    for j in range(0, p - lanes + 1, lanes):
        for cache_line in range(4):
            prefetch(pointer(prefetch_start, 4 * j + cache_line * lanes))
        totals = _add_columns(totals, rows, j, query, 1, is_euclidean)
    if p & (lanes - 1):
        for cache_line in range(4):
            prefetch(pointer(prefetch_start, 4 * p - (4 - cache_line) * lanes))
        totals = _add_columns(totals, rows, p - lanes, query, tail_weights, is_euclidean)
    sums = sum_four_vectors(totals[0], totals[1], totals[2], totals[3])
    store(prefilter.totals, 0, load4(prefilter.totals, 0) + sums)
    # Negating `>` keeps a row whose sum is NaN, as it may be after an overflow.
    return ~to_bitmask(sums > pointer(prefilter.limits, slot)[0]) & 0b1111


@inline
def _filter_for_pack(
    prefilter: Prefilter, rows: Any, pack: int, prefetch_start: Any, is_euclidean: bool
) -> int:
    """A bitmask of those of the four `rows` that may be within the limit of any query of `pack`."""
    p = prefilter.X.shape[1]
    lanes = len(prefilter.tail_weights)
    queries = pointer(prefilter.queries, pack * p * lanes)
    sum0 = sum1 = sum2 = sum3 = load(prefilter.tail_weights, 0) * 0
    for j in range(p):
        prefetch(pointer(prefetch_start, 4 * j))
        values = load(queries, j * lanes)
        sum0 = _add_term(sum0, values - rows[0][j], is_euclidean)
        sum1 = _add_term(sum1, values - rows[1][j], is_euclidean)
        sum2 = _add_term(sum2, values - rows[2][j], is_euclidean)
        sum3 = _add_term(sum3, values - rows[3][j], is_euclidean)
    store(prefilter.totals, 0, load(prefilter.totals, 0) + ((sum0 + sum1) + (sum2 + sum3)))
    limits = load(prefilter.limits, pack * lanes)
    bitmask = 0
    if to_bitmask(min(min(sum0, sum1), min(sum2, sum3)) <= limits):
        for i, sums in enumerate((sum0, sum1, sum2, sum3)):
            bitmask |= int(to_bitmask(sums <= limits) != 0) << i
    return bitmask


@inline
def _filter_four_rows(
    prefilter: Prefilter, rows: Any, prefetch_start: Any, is_euclidean: bool
) -> int:
    bitmask = 0
    for i in range(len(prefilter.queries)):
        if prefilter.has_query_lanes:
            bitmask |= _filter_for_pack(prefilter, rows, i, prefetch_start, is_euclidean)
        else:
            bitmask |= _filter_for_query(prefilter, rows, i, prefetch_start, is_euclidean)
    return bitmask


@subroutine
def find_next_candidates(
    prefilter: Prefilter, start: int, stop: int, power: float, bounds: Any, row_indices: Any
) -> tuple[int, int]:
    """List in `row_indices` the next rows, at most 16, that may be within any query's bound.

    Returns the `start` of the next call, and the number of rows listed.
    """
    X = prefilter.X
    p = X.shape[1]
    for slot in range(len(prefilter.limits) - len(prefilter.tail_weights)):
        limit = (bounds[slot] + prefilter.underflow_margin) * prefilter.error_factor
        # A sum that overflows is known only to exceed `max_limit`.
        prefilter.limits[slot] = limit if limit < prefilter.max_limit else np.inf
    count = 0
    while start < stop and count + 4 <= PANEL_ROWS:
        rows = (
            pointer(X, p * start),
            pointer(X, p * min(start + 1, stop - 1)),
            pointer(X, p * min(start + 2, stop - 1)),
            pointer(X, p * min(start + 3, stop - 1)),
        )
        row_count = min(4, stop - start)
        prefetch_start = pointer(X, p * (start + 4) + _PREFETCH_DISTANCE)
        if power == 2:  # A constant argument compiles to a loop without branches.
            bitmask = _filter_four_rows(prefilter, rows, prefetch_start, is_euclidean=True)
        else:
            bitmask = _filter_four_rows(prefilter, rows, prefetch_start, is_euclidean=False)
        if bitmask:
            for i in range(row_count):
                row_indices[count] = start + i
                count += (bitmask >> i) & 1
        start += row_count
    return start, count
