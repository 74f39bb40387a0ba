"""Exact search among sparse rows through an inverted index.

`search.storage.sparse.searcher` is the portable equivalent.

A query's scores give lower bounds on its sums; see `contracts.sparse_search`. The k rows with the
lowest scores get exact sums. The largest of those is a limit, and the other rows get exact sums
only if their scores allow them to be within it.

Either every row is scored, or only the rows that share a column with the query. A *position* is an
index into the scores, and in the first case it is also the row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.backend import Context
from knn_xp.kernels.contracts.sparse_search import (
    CSRMatrix,
    InvertedIndex,
    SparseQueries,
    as_read_only,
)
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.order import precedes
from knn_xp.kernels.cpu.search.panels import PANEL_ROWS, load16
from knn_xp.kernels.cpu.search.reservoirs import (
    BLOCK_ROWS,
    Reservoir,
    ReservoirArrays,
    get_reservoir,
    reset_reservoir,
    shrink_reservoir,
    sort_reservoir,
    sort_smallest,
)
from knn_xp.kernels.cpu.sparse_search.exact_sums import (
    compute_all_sums,
    compute_row_sums,
    count_stored_values,
)
from knn_xp.kernels.cpu.vectors.simd import count_trailing_zeros, pointer, to_bitmask

_SCORE_TILE_ROWS = 2048  # The scores of this many rows stay in cache.
_RADIUS_BUFFER_PAIRS = 8192  # The output buffer holds this many pairs more than one query can have.
_MERGE_STEP_COST = 3  # Relative to the time that `compute_all_sums` takes for one stored value.
_NEEDS_ALL_ROWS = -1  # In place of a count: the scores cannot rule out the other rows.


class _Workspace(NamedTuple):
    products: np.ndarray  # One for each row, and 0 between queries. Empty if all rows are scored.
    scores: np.ndarray
    scored_rows: np.ndarray  # The row at each position. Unused if all rows are scored.
    candidates: np.ndarray
    candidate_sums: np.ndarray
    all_sums: np.ndarray  # One for each row. Empty unless all rows are scored.
    reservoirs: ReservoirArrays

    @classmethod
    def allocate(cls, n: int, k: int, *, scores_all_rows: bool) -> Self:
        overlap_size = 0 if scores_all_rows else n
        return cls(
            products=np.zeros(overlap_size, np.float32),
            scores=np.empty(n + 1, np.float32),
            scored_rows=np.empty(overlap_size + 1, np.int32),
            candidates=np.empty(n, np.int64),
            candidate_sums=np.empty(n),
            all_sums=np.empty(n if scores_all_rows else 0),
            reservoirs=ReservoirArrays.allocate(1, k, is_exact=True),
        )


class _Output(NamedTuple):
    """The concatenated lists of a run of queries, and the length of every query's list."""

    sums: np.ndarray
    rows: np.ndarray
    counts: np.ndarray


def find_neighbors(
    index: InvertedIndex,
    queries: SparseQueries,
    common_scores: np.ndarray | None,
    k: int,
    limits: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the sums, rows and counts for consecutive runs of `queries`.

    Each query gets its `k` nearest rows or, if `k` is 0, the rows whose sums are within its limit.

    `common_scores` `(m, n)`, if given, is `queries.common_weights @ index.common_columns`, and is
    overwritten. If `queries.common_weights` is empty, a row that shares no column with a query is
    not scored, and a query whose result may include such a row gets the count −1.
    """
    n = index.common_columns.shape[1]
    m = len(queries.norms)
    workspace = _Workspace.allocate(n, k, scores_all_rows=len(queries.common_weights) > 0)
    if common_scores is None:
        common_scores = np.empty((0, 0), np.float32)
    capacity = (m * k or n + _RADIUS_BUFFER_PAIRS) + BLOCK_ROWS
    output = _Output(np.empty(capacity), np.empty(capacity, np.int64), np.empty(m, np.int64))
    start = 0
    while start < m:
        stop, size = _search_queries(
            index, queries, common_scores, limits, start, workspace, output
        )
        yield output.sums[:size].copy(), output.rows[:size].copy(), output.counts[start:stop]
        start = stop


def warm_up(ctx: Context) -> None:
    """Search a matrix that has one stored value."""
    zero_index = as_read_only([0], np.int32)
    float32_one = as_read_only([1], np.float32)
    one = as_read_only([1], np.float64)
    matrix = CSRMatrix(indptr=as_read_only([0, 1], np.int32), indices=zero_index, data=one)
    index = InvertedIndex(
        rows=matrix,
        postings=matrix,
        score_values=float32_one,
        common_columns=float32_one[None],
        min_norm=1.0,
        score_scale=1.0,
        power=2.0,
        empty_sum=0.0,
        empty_rows=zero_index[:0],
    )
    queries = SparseQueries(
        rows=matrix,
        preceding_list_counts=zero_index,
        list_indices=zero_index,
        weights=float32_one,
        common_weights=float32_one[None],
        norms=one,
        relative_errors=one,
        lower_shifts=one,
        upper_shifts=one,
        min_unscored=one,
        is_exact=False,
    )
    list(find_neighbors(index, queries, common_scores=None, k=1, limits=one))


@nonallocating_kernel
def _search_queries(
    index: InvertedIndex,
    queries: SparseQueries,
    common_scores: np.ndarray,
    limits: np.ndarray,
    start: int,
    workspace: _Workspace,
    output: _Output,
) -> tuple[int, int]:
    """Search from query `start` until `output` might overflow.

    Returns the next query, and the number of pairs written.
    """
    n = index.common_columns.shape[1]
    k = workspace.reservoirs.k
    reservoir = get_reservoir(workspace.reservoirs, 0)
    has_common_scores = len(common_scores) > 0
    size = 0
    for query in range(start, len(queries.norms)):
        if size + (k or n) + BLOCK_ROWS > len(output.sums):
            return query, size

        if has_common_scores:
            scores = pointer(common_scores, query * n)
        else:
            scores = pointer(workspace.scores, 0)
        if _is_scoring_all_rows(workspace):
            score_count = n
            if not has_common_scores:
                _score_common_columns(index.common_columns, queries.common_weights[query], scores)
            _accumulate_postings(index, queries, query, scores)
        else:
            limit = np.inf if k else limits[query]
            score_count = _score_overlapping_rows(
                index, queries, query, limit, reservoir, workspace
            )

        sums = pointer(output.sums, size)
        rows = pointer(output.rows, size)
        if k:
            count = _NEEDS_ALL_ROWS
            if _find_nearest(index, queries, query, scores, score_count, reservoir, workspace):
                count = k
                for rank in range(k):
                    sums[rank] = reservoir.upper_sums[rank]
                    rows[rank] = reservoir.indices[rank]
        else:
            count = _find_within_limit(
                index, queries, query, scores, score_count, limits[query], sums, rows, workspace
            )
            if _is_scoring_all_rows(workspace):
                # The rows are in row order, so those tied at the largest sum need no sorting.
                unsorted_count = _move_largest_to_end(sums, rows, count)
            else:
                unsorted_count = max(count, 0)
            sort_smallest(sums, rows, unsorted_count, unsorted_count, reservoir.scratch)
        output.counts[query] = count
        size += max(count, 0)
    return len(queries.norms), size


@inline
def _is_scoring_all_rows(workspace: _Workspace) -> bool:
    return len(workspace.all_sums) > 0


@inline
def _get_scored_row(position: int, workspace: _Workspace) -> int:
    if _is_scoring_all_rows(workspace):
        return position
    return pointer(workspace.scored_rows, 0)[position]


@subroutine
def _score_common_columns(columns: np.ndarray, weights: np.ndarray, scores: Any) -> None:
    """Set `scores` to `weights @ columns`, skipping the weights that are 0."""
    n = columns.shape[1]
    for start in range(0, n, _SCORE_TILE_ROWS):
        tile_scores = pointer(scores, start)
        tile_size = min(_SCORE_TILE_ROWS, n - start)
        for row in range(tile_size):
            tile_scores[row] = 0
        for j, weight in enumerate(weights):
            if weight != 0:
                column = pointer(columns, j * n + start)
                for row in range(tile_size):
                    tile_scores[row] += weight * column[row]


@subroutine
def _accumulate_postings(
    index: InvertedIndex, queries: SparseQueries, query: int, scores: Any
) -> None:
    """Add to `scores[row]` the products in the query's columns, other than the common ones."""
    rows = pointer(index.postings.indices, 0)
    values = pointer(index.score_values, 0)
    list_starts = index.postings.indptr
    for entry in range(queries.rows.indptr[query], queries.rows.indptr[query + 1]):
        weight = queries.weights[entry]
        list_index = queries.list_indices[entry]
        if weight != 0:
            for i in range(list_starts[list_index], list_starts[list_index + 1]):
                scores[rows[i]] += weight * values[i]


@subroutine
def _score_overlapping_rows(
    index: InvertedIndex,
    queries: SparseQueries,
    query: int,
    limit: float,
    reservoir: Reservoir,
    workspace: _Workspace,
) -> int:
    """Score the first k rows, and those that share a column with `query` and may be neighbours.

    Fills `workspace.scores` and `workspace.scored_rows`, and returns the number of scores.
    """
    k = reservoir.k
    products = pointer(workspace.products, 0)
    scores = pointer(workspace.scores, 0)
    scored_rows = pointer(workspace.scored_rows, 0)
    posting_rows = pointer(index.postings.indices, 0)
    list_starts = index.postings.indptr
    norms = pointer(index.common_columns[-1], 0)
    norm_factor = np.float32(1 - queries.relative_errors[query])

    _accumulate_postings(index, queries, query, products)
    for row in range(k):
        scores[row] = norm_factor * norms[row] + products[row]
        scored_rows[row] = row
        products[row] = 0
    count = k

    reset_reservoir(reservoir)
    min_norm_term = norm_factor * np.float32(index.min_norm)
    max_score = np.float32(limit * index.score_scale - queries.lower_shifts[query])
    entries = slice(queries.rows.indptr[query], queries.rows.indptr[query + 1])
    for list_index in queries.list_indices[entries]:
        for i in range(list_starts[list_index], list_starts[list_index + 1]):
            row = posting_rows[i]
            product = products[row]
            products[row] = 0  # So a row in several lists is scored only once.
            if min_norm_term + product > max_score:
                continue
            score = norm_factor * norms[row] + product
            if score <= max_score and product != 0:
                scores[count] = score
                scored_rows[count] = row
                count += 1
                # A score also bounds its sum from above, so any k rows put a limit on the rest.
                if k and score + queries.upper_shifts[query] < reservoir.bound[0]:
                    _append_to_reservoir(reservoir, score + queries.upper_shifts[query], count)
                    max_sum = reservoir.bound[0] / (1 - 5 * queries.relative_errors[query])
                    max_score = np.float32(max_sum - queries.lower_shifts[query])
    return count


@subroutine
def _find_nearest(
    index: InvertedIndex,
    queries: SparseQueries,
    query: int,
    scores: Any,
    score_count: int,
    reservoir: Reservoir,
    workspace: _Workspace,
) -> bool:
    """Leave the k nearest rows in `reservoir`, or return False if unscored rows may be nearer."""
    k = reservoir.k
    sums = reservoir.upper_sums
    rows = reservoir.indices
    limit = 0.0
    if queries.min_unscored[query] > -np.inf:  # The scores are valid.
        _select_smallest(scores, score_count, queries.norms[query], reservoir)
        if queries.is_exact:
            for rank in range(k):
                sums[rank] /= index.score_scale
            return True
        for rank in range(k):
            position = rows[rank]
            rows[rank] = _get_scored_row(position, workspace)
            scores[position] = np.nan  # So that it is not a candidate again.
        compute_row_sums(index, queries.rows, query, rows, k, sums)
        for rank in range(k):
            limit = max(limit, sums[rank])

    count = _list_candidates(index, queries, query, scores, score_count, limit, workspace)
    if count >= 0:
        candidates = pointer(workspace.candidates, 0)
        candidate_sums = pointer(workspace.candidate_sums, 0)
        compute_row_sums(index, queries.rows, query, candidates, count, candidate_sums)
        sort_reservoir(reservoir)
        for i in range(count):
            if precedes(candidate_sums[i], candidates[i], sums[k - 1], rows[k - 1]):
                size = reservoir.size[0]
                sums[size] = candidate_sums[i]
                rows[size] = candidates[i]
                reservoir.size[0] = size + 1
                if size >= reservoir.shrink_size[0]:
                    sort_reservoir(reservoir)
    elif _is_scoring_all_rows(workspace):
        all_sums = compute_all_sums(
            index, queries, query, workspace.all_sums, scratch=workspace.candidate_sums
        )
        _select_smallest(all_sums, len(workspace.all_sums), 0.0, reservoir)
    else:
        return False
    sort_reservoir(reservoir)
    return True


@subroutine
def _find_within_limit(
    index: InvertedIndex,
    queries: SparseQueries,
    query: int,
    scores: Any,
    score_count: int,
    limit: float,
    sums: Any,
    rows: Any,
    workspace: _Workspace,
) -> int:
    """Write the `sums` and `rows` within `limit`, unsorted, and return their number.

    Returns `_NEEDS_ALL_ROWS` if unscored rows may be within it.
    """
    candidates = pointer(workspace.candidates, 0)
    candidate_sums = pointer(workspace.candidate_sums, 0)
    count = _list_candidates(index, queries, query, scores, score_count, limit, workspace)
    if count < 0:
        if not _is_scoring_all_rows(workspace):
            return _NEEDS_ALL_ROWS
        count = len(workspace.all_sums)
        candidate_sums = compute_all_sums(
            index, queries, query, workspace.all_sums, scratch=workspace.candidate_sums
        )
        for row in range(count):
            candidates[row] = row
    elif queries.is_exact:
        for i in range(count):
            candidate_sums[i] = (scores[candidates[i]] + queries.norms[query]) / index.score_scale
    else:
        compute_row_sums(index, queries.rows, query, candidates, count, candidate_sums)

    size = 0
    for i in range(count):  # A row is always written, and counted only if it passes: no branch.
        total = candidate_sums[i]
        row = candidates[i]
        sums[size] = total
        rows[size] = row
        size += int(total <= limit)
    return size


@inline
def _move_largest_to_end(sums: Any, rows: Any, count: int) -> int:
    """Move the pairs with the largest sum to the end, in order. Returns the number of others."""
    largest = 0.0
    for i in range(count):
        largest = max(largest, sums[i])
    remaining = count
    for i in range(count - 1, -1, -1):
        if sums[i] == largest:
            remaining -= 1
            sums[i] = sums[remaining]
            sums[remaining] = largest
            rows[i], rows[remaining] = rows[remaining], rows[i]
    return remaining


@subroutine
def _list_candidates(
    index: InvertedIndex,
    queries: SparseQueries,
    query: int,
    scores: Any,
    score_count: int,
    limit: float,
    workspace: _Workspace,
) -> int:
    """List in `workspace.candidates` the rows that may be within `limit`, and return their number.

    Returns `_NEEDS_ALL_ROWS` if unscored rows may be within it, or if there are so many candidates
    that `compute_all_sums` is faster.
    """
    max_score = np.float32(limit * index.score_scale - queries.lower_shifts[query])
    if not max_score < queries.min_unscored[query]:  # Also if it is NaN.
        return _NEEDS_ALL_ROWS
    candidates = pointer(workspace.candidates, 0)
    threshold = np.nextafter(max_score, np.float32(np.inf))
    count = 0
    for start in range(0, score_count, BLOCK_ROWS):
        bitmask = _find_below_threshold(scores, start, score_count, threshold)
        while bitmask:
            candidates[count] = _get_scored_row(start + count_trailing_zeros(bitmask), workspace)
            count += 1
            bitmask &= bitmask - 1

    n = index.common_columns.shape[1]
    stored_count = len(index.score_values)
    query_length = count_stored_values(queries.rows, query)
    merge_cost = _MERGE_STEP_COST * count * (4 + query_length + stored_count / n)
    scan_cost = stored_count + n * (1 + query_length / 4)
    if merge_cost > scan_cost and _is_scoring_all_rows(workspace) and not queries.is_exact:
        return _NEEDS_ALL_ROWS
    return count


@subroutine
def _select_smallest(values: Any, count: int, shift: float, reservoir: Reservoir) -> None:
    """Leave in `reservoir` the k smallest `values` plus `shift`, and their positions, sorted.

    Of equal values, the earlier is preferred.
    """
    reset_reservoir(reservoir)
    for position in range(reservoir.k):
        _append_to_reservoir(reservoir, values[position] + shift, position)
    for start in range(reservoir.k, count, BLOCK_ROWS):
        bitmask = _find_below_threshold(values, start, count, reservoir.bound[0] - shift)
        while bitmask:
            position = start + count_trailing_zeros(bitmask)
            bitmask &= bitmask - 1
            if values[position] + shift < reservoir.bound[0]:
                _append_to_reservoir(reservoir, values[position] + shift, position)
    sort_reservoir(reservoir)


@inline
def _append_to_reservoir(reservoir: Reservoir, value: float, position: int) -> None:
    size = reservoir.size[0]
    reservoir.upper_sums[size] = value
    reservoir.indices[size] = position
    reservoir.size[0] = size + 1
    if size + 1 >= reservoir.shrink_size[0]:
        _prune_reservoir(reservoir)


@subroutine
def _prune_reservoir(reservoir: Reservoir) -> None:
    shrink_reservoir(reservoir)
    # Shrinking keeps every tied value. Sorting breaks the ties by position.
    if reservoir.size[0] > reservoir.k + reservoir.k // 4 + 8:
        sort_reservoir(reservoir)


@inline
def _find_below_threshold(values: Any, start: int, stop: int, threshold: Any) -> int:
    """A bitmask of the `values` below `threshold`, among the 64 from `start` and before `stop`."""
    bitmask = 0
    if start + BLOCK_ROWS <= stop:
        for lane in range(0, BLOCK_ROWS, PANEL_ROWS):
            bitmask |= to_bitmask(load16(values, start + lane) < threshold) << lane
    else:
        for lane in range(stop - start):
            bitmask |= int(values[start + lane] < threshold) << lane
    return bitmask
