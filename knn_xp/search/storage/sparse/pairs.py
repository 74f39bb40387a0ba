"""Pairs of a sparse query and a row: their exact sums, and those that a reduction keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.tiles import runs
from knn_xp.search.reductions import Nearest, RaggedNeighbors, Reduction, Within

BYTES_PER_VALUE = 64
"""Working memory for each stored value of a query, or of a pair that is being measured."""


class Pairs(NamedTuple):
    values: np.ndarray
    """Sums or distances."""
    query_indices: np.ndarray
    row_indices: np.ndarray


def measure_pairs(
    measure: Callable[[Any, float], np.ndarray],
    power: float,
    ctx: Context,
    *,
    queries: Any,
    query_indices: np.ndarray,
    X: Any,
    row_indices: np.ndarray,
) -> np.ndarray:
    """Return `measure(queries[query_indices] - X[row_indices], power)`, computed in tiles."""
    query_lengths = np.diff(queries.indptr)[query_indices]
    value_counts = 2 + query_lengths + X.indptr[row_indices + 1] - X.indptr[row_indices]
    del query_lengths
    # Each tile builds three SciPy matrices, whose fixed cost outweighs cache misses.
    max_values = min(ctx.memory // 4, 8 * ctx.tile_bytes) // BYTES_PER_VALUE
    parts = [
        measure(queries[query_indices[tile]] - X[row_indices[tile]], power)
        for tile in runs(value_counts, max_values)
    ]
    return np.concat([np.empty(0), *parts])


def select_queries(reduction: Reduction, query_indices: np.ndarray) -> Reduction:
    """Return the reduction for a subset of its queries."""
    if isinstance(reduction, Nearest) or len(reduction.limits) == 1:
        return reduction
    return reduction._replace(limits=reduction.limits[query_indices])


def reduce_query(values: np.ndarray, query_index: int, reduction: Reduction, ctx: Context) -> Pairs:
    """Return the pairs that `reduction` keeps for one query, from its `values` for every row."""
    if isinstance(reduction, Within):
        limit = reduction.limits[query_index % len(reduction.limits)]
        row_indices = np.flatnonzero(values <= limit)
        values = values[row_indices]
    elif reduction.k == len(values):  # `reduce_pairs` will sort them
        row_indices = np.arange(len(values))
    else:
        values, row_indices = reduction.reduce_block(values, ctx)
    return Pairs(values, np.full(len(row_indices), query_index), row_indices)


def concatenate_pairs(parts: list[Pairs]) -> Pairs:
    return Pairs(*map(np.concat, zip(*parts, strict=True)))


def reduce_pairs(parts: list[Pairs], m: int, reduction: Reduction, ctx: Context) -> RaggedNeighbors:
    """Return the `m` sorted lists that `reduction` keeps. Tied rows must be in order."""
    values, query_indices, row_indices = concatenate_pairs(parts)
    lists = RaggedNeighbors.sort_pairs(values, query_indices, row_indices, m, ctx)
    query_indices = lists.get_query_indices(ctx)
    if isinstance(reduction, Within):
        is_dropped = lists.values > np.broadcast_to(reduction.limits, m)[query_indices]
    else:
        is_dropped = np.arange(lists.pair_count) >= lists.offsets[query_indices] + reduction.k
    return lists.drop_pairs(is_dropped, ctx)
