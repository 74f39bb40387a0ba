"""Searches in a sparse graph of precomputed distances, which lists each query's neighbours."""

__lazy_modules__ = ["scipy.sparse"]

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.inputs import measured_rows
from knn_xp.backend.sparse import Graph, is_sparse
from knn_xp.search.reductions import Neighbors, RaggedNeighbors, Within

# The distance that pads a short list. Infinity would give NaN in the tests for ties.
_UNLISTED = 1e300


def convert_to_graph(distances: Any, name: str, *, is_training: bool = False) -> Any:
    """Return a sparse matrix of precomputed distances as a `Graph`, and other input unchanged.

    If `is_training`, each row is listed at distance 0 from itself, as in a dense matrix.
    """
    if not is_sparse(distances) or isinstance(distances, Graph):
        return distances
    if distances.format not in ("csr", "csc", "coo", "lil") or distances.ndim != 2:
        raise TypeError(
            f"{name} is a sparse array of format {distances.format!r} and shape {distances.shape}; "
            "a graph of precomputed distances must be 2-D, in a format that keeps explicit zeros: "
            "CSR, CSC, COO or LIL."
        )
    ctx = Context.of()
    matrix = measured_rows(distances, name, ctx, allow_empty=True, sparse=True)[0].matrix()
    if matrix.nnz:
        check_not_negative(matrix.data, name, ctx)
    if is_training and matrix.shape[0] == matrix.shape[1]:
        matrix = _set_zero_diagonal(matrix)
    # Sorting once spares every later search its own sort.
    lists = _get_sorted_lists(Graph.of(matrix), None, ctx)
    return Graph.of(csr_array((lists.values, lists.indices, lists.offsets), shape=matrix.shape))


def check_not_negative(distances: Array, name: str, ctx: Context) -> None:
    minimum = float(ctx.xp.min(distances))
    if minimum < 0:
        raise ValueError(
            f"Negative values in data: {name} holds {minimum}, which is not a precomputed distance."
        )


def check_neighbor_count(distances: np.ndarray, k: int) -> None:
    """Raise `ValueError` unless the first `k` of each query's sorted `distances` were listed."""
    is_listed = distances[..., :k] < _UNLISTED
    if not is_listed.all():
        raise ValueError(
            f"{is_listed.shape[-1]} neighbours of each row are required, but the precomputed graph "
            f"lists only {is_listed.sum(axis=-1).min()} for some row, not counting held-out rows; "
            "use a smaller k, or build the graph with a larger n_neighbors."
        )


def find_nearest(queries: Graph, selected_rows: Array, k: int, ctx: Context) -> Neighbors:
    """Return the first `k` of each list. `check_neighbor_count` detects a padded short list."""
    values, indices, offsets = _get_sorted_lists(queries, selected_rows, ctx)
    if len(values) == 0:  # `take` needs an element to clip to
        values = np.zeros(1)
        indices = np.zeros(1, np.int64)
    pair_indices = offsets[:-1, None] + np.arange(k)
    distances = float64(values.take(pair_indices, mode="clip"))
    if np.diff(offsets).min() < k:
        distances[pair_indices >= offsets[1:, None]] = _UNLISTED
    row_indices = indices.take(pair_indices, mode="clip").astype(np.int64, copy=False)
    shape = (*queries.shape[:-1], k)
    return distances.reshape(shape), row_indices.reshape(shape)


def find_within(
    queries: Graph, selected_rows: Array, reduction: Within, ctx: Context
) -> RaggedNeighbors:
    """Return the listed rows that are within the limits."""
    reduction.check_pair_count(queries.lengths().sum())
    values, indices, offsets = _get_sorted_lists(queries, selected_rows, ctx)
    lists = RaggedNeighbors(
        values.astype(float), indices.astype(np.int64), offsets.astype(np.int64)
    )
    limits = reduction.limits
    if len(limits) != 1:
        limits = limits[lists.get_query_indices(ctx)]
    return lists.drop_pairs(lists.values > limits, ctx)


def is_in_order(matrix: Any) -> bool:
    """Whether each row of a CSR matrix is stored nearest first, ties by index."""
    values = matrix.data
    indices = matrix.indices
    starts_row = np.zeros(len(values) + 1, bool)
    starts_row[matrix.indptr] = True
    # The entries whose successor in the same row is no farther.
    suspects = np.flatnonzero((values[1:] <= values[:-1]) & ~starts_row[1:-1])
    is_nearer = values[suspects + 1] < values[suspects]
    return not np.any(is_nearer | (indices[suspects + 1] < indices[suspects]))


def _set_zero_diagonal(matrix: Any) -> Any:
    """Return a copy of the square CSR `matrix` with an explicit zero at every diagonal entry."""
    pairs = matrix.tocoo()
    diagonal = np.arange(matrix.shape[0])
    is_off_diagonal = pairs.row != pairs.col
    values = np.concat([pairs.data[is_off_diagonal], np.zeros(len(diagonal), matrix.dtype)])
    rows = np.concat([pairs.row[is_off_diagonal], diagonal])
    columns = np.concat([pairs.col[is_off_diagonal], diagonal])
    return csr_array((values, (rows, columns)), shape=matrix.shape)


def _get_sorted_lists(queries: Graph, selected_rows: Array, ctx: Context) -> RaggedNeighbors:
    """Return each query's sorted list, in the graph's types, among `selected_rows` or all rows."""
    matrix = queries.matrix()
    if selected_rows is not None:
        matrix = matrix[:, selected_rows]
    lists = RaggedNeighbors(matrix.data, matrix.indices, matrix.indptr)
    if is_in_order(matrix):
        return lists
    order = np.lexsort((lists.indices, lists.values, lists.get_query_indices(ctx)))
    return RaggedNeighbors(lists.values[order], lists.indices[order], lists.offsets)
