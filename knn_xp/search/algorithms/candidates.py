"""Filters, and the exact ranking of the (query, row) pairs that they keep as candidates."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.search.algorithms.direct import compute_pair_sums
from knn_xp.search.reductions import Neighbors, Within, select_smallest, take_along_rows

BYTES_PER_CANDIDATE = 128

Candidates = tuple[Array, Array]
"""The query index and the row index of each of some pairs."""


class FilterResult(NamedTuple):
    sums: Array
    """`(m, k)`"""
    indices: Array
    """`(m, k)`"""
    is_unresolved: Array
    """`(m,)`: the queries that the filter gave up on, whose sums and indices are meaningless."""


class Filter(Protocol):
    """Rules out most rows of one set by a proven bound, and ranks the others by exact sums."""

    def find_nearest(self, queries: Array, k: int, ctx: Context) -> FilterResult:
        """Search for the `k` nearest rows of `queries` `(m, p)`."""


class RadiusFilter(Filter, Protocol):
    """A filter that also serves radius searches."""

    def supports_radius(self, queries: Array, limits: Array, ctx: Context) -> bool:
        """Whether `iter_candidates` can serve these queries and limits on their sums."""

    def iter_candidates(
        self, queries: Array, reduction: Within, ctx: Context
    ) -> Iterator[Candidates]:
        """Yield chunks of pairs that include every pair whose sum is within the limits."""


def find_nonzero_pairs(mask: Array, ctx: Context) -> Candidates:
    """Return `nonzero(mask)` for a matrix. NumPy's is several times faster on a flat array."""
    flat_indices = ctx.xp.nonzero(ctx.xp.reshape(mask, (-1,)))[0]
    first_indices = flat_indices // mask.shape[1]
    return first_indices, flat_indices - first_indices * mask.shape[1]


def rank_candidates(
    X: Array, queries: Array, candidates: Candidates, k: int, power: float, ctx: Context
) -> Neighbors:
    """Return the exact best `k` of each query's `candidates`, which are sorted by query and row.

    A query with fewer than `k` candidates is padded with infinite sums.
    """
    xp = ctx.xp
    query_indices, row_indices = candidates
    sums = compute_pair_sums(X, queries, query_indices, row_indices, power, ctx)

    # Build a table with one row for each query, padded with the index of a sentinel pair.
    sentinel_index = row_indices.shape[0]
    sums = xp.concat([sums, ctx.zeros(1) + xp.inf])
    row_indices = xp.concat([row_indices, ctx.arange(1)])
    offsets = xp.searchsorted(query_indices, ctx.arange(queries.shape[0] + 1))[:, None]
    starts = offsets[:-1, :]
    stops = offsets[1:, :]
    pair_indices = starts + ctx.arange(max(k, int(xp.max(stops - starts))))
    pair_indices = xp.where(pair_indices < stops, pair_indices, sentinel_index)

    best_sums, order = select_smallest(take_rows(sums, pair_indices), k, ctx)
    return best_sums, take_rows(row_indices, take_along_rows(pair_indices, order, ctx))
