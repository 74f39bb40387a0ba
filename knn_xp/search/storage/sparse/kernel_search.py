"""The call of the CPU kernel, which does the work of `bounds` and `sums` in one loop."""

from typing import Any

import numpy as np

from knn_xp.kernels.contracts.sparse_search import (
    CSRMatrix,
    InvertedIndex,
    InvertedIndexKernel,
    SparseQueries,
    as_read_only,
)
from knn_xp.search.reductions import RaggedNeighbors, Reduction, Within
from knn_xp.search.storage.sparse.bounds import compute_lower_shifts, compute_upper_shifts
from knn_xp.search.storage.sparse.scoring import QueryTerms, Scorer
from knn_xp.search.unit_vectors import ORTHOGONAL_SUM


def build_kernel_index(rows: Any, scorer: Scorer) -> InvertedIndex:
    """Return the `csr_array` `rows` and their `scorer` in the kernel's types."""
    # Under cosine distance, an empty row has the same sum with every query.
    empty_rows = np.flatnonzero(scorer.is_cosine & (np.diff(rows.indptr) == 0))
    return InvertedIndex(
        rows=CSRMatrix.from_csr_array(rows),
        postings=CSRMatrix.from_csr_array(scorer.postings.matrix),
        score_values=as_read_only(scorer.embedded_lists.data, np.float32),
        common_columns=as_read_only(scorer.common_columns, np.float32),
        min_norm=float(scorer.min_norm),
        score_scale=scorer.score_scale,
        power=float(scorer.power),
        empty_sum=ORTHOGONAL_SUM if scorer.is_cosine else 0.0,
        empty_rows=as_read_only(empty_rows, np.int32),
    )


def search_with_kernel(
    kernel: InvertedIndexKernel,
    index: InvertedIndex,
    queries: Any,
    terms: QueryTerms,
    reduction: Reduction,
    *,
    use_blas: bool,
) -> tuple[RaggedNeighbors, np.ndarray]:
    """Return the sums that `reduction` keeps, and a mask of the queries that are resolved."""
    common_scores = np.dot(terms.common_weights, index.common_columns) if use_blas else None
    if isinstance(reduction, Within):
        k = 0
        limits = as_read_only(reduction.limits, float)
    else:
        k = reduction.k
        limits = as_read_only([], float)

    chunks = []
    pair_count = 0
    packed_queries = _pack_queries(queries, terms)
    for chunk in kernel.find_neighbors(index, packed_queries, common_scores, k, limits):
        chunks.append(chunk)
        if isinstance(reduction, Within):
            pair_count += len(chunk[0])
            reduction.check_pair_count(pair_count)
    # The kernel marks an unresolved query with a negative length.
    sums, row_indices, list_lengths = map(np.concat, zip(*chunks, strict=True))
    offsets = np.cumulative_sum(np.maximum(list_lengths, 0), include_initial=True)
    return RaggedNeighbors(sums, row_indices, offsets), list_lengths >= 0


def _pack_queries(queries: Any, terms: QueryTerms) -> SparseQueries:
    lower_shifts = compute_lower_shifts(terms.norms, terms.relative_errors)
    upper_shifts = compute_upper_shifts(terms.norms, terms.relative_errors)
    return SparseQueries(
        rows=CSRMatrix.from_csr_array(queries),
        preceding_list_counts=as_read_only(terms.preceding_list_counts, np.int32),
        list_indices=as_read_only(terms.list_indices, np.int32),
        weights=as_read_only(terms.weights, np.float32),
        common_weights=as_read_only(terms.common_weights, np.float32),
        norms=as_read_only(terms.norms, float),
        relative_errors=as_read_only(terms.relative_errors, float),
        lower_shifts=as_read_only(lower_shifts, float),
        upper_shifts=as_read_only(upper_shifts, float),
        min_unscored=as_read_only(terms.min_unscored, float),
        is_exact=terms.is_exact,
    )
