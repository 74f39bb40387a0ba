"""The float32 scores of sparse queries against the rows, as `bounds` defines them.

In text, a few *common* columns make up most of the product. Those go through BLAS as a dense
matrix, and the *rare* ones through their posting lists.
"""

__lazy_modules__ = ["scipy.sparse"]

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from knn_xp.backend.sparse import by_row, with_values
from knn_xp.search.storage.sparse.bounds import DenseBounds, OverlapBounds, compute_relative_errors
from knn_xp.search.storage.sparse.inverted_index import PostingLists

# BLAS is faster on a column that more than this fraction of the rows use.
_COMMON_FRACTION = 1 / 10
# Above this fraction, a column is centred on its median, lest a large offset loosen the bounds.
_CENTRED_FRACTION = 3 / 4
_MEDIAN_SAMPLE_SIZE = 64
# The largest embedded value is scaled to about this.
_MAX_EMBEDDED_VALUE = 2.0**30
# A query beyond either of these could overflow or has a useless bound, so it rules out no row.
_MAX_NORM = 2.0**100
_MAX_RELATIVE_ERROR = 1 / 16
# The number of stored query values from which the use of common columns is estimated.
_QUERY_SAMPLE_SIZE = 4096


class QueryTerms(NamedTuple):
    """What `m` queries contribute to their scores."""

    preceding_list_counts: np.ndarray
    """For each stored value, the number of posting lists before its column."""
    list_indices: np.ndarray
    """For each stored value, the posting list of its column."""
    weights: np.ndarray
    """For each stored value, −2 times its embedding; 0 if `common_weights` covers it."""
    common_weights: np.ndarray
    """`(m, common + 1)`: the left factor of `Scorer.common_columns`. It may be empty."""
    norms: np.ndarray
    relative_errors: np.ndarray
    min_unscored: np.ndarray
    """A lower bound on the scores that are not computed; −inf if no score is usable."""
    is_exact: bool
    """Whether no score is rounded."""


class Scorer:
    """Scores queries against the rows in `postings`, whose largest absolute value is `max_abs`.

    A value is first *embedded*: raised to `power` / 2 and multiplied by `value_scale`. If
    `is_cosine`, a row of zeros counts as a unit vector that is orthogonal to all others.
    """

    common_columns: np.ndarray
    """Float32 `(common + 1, n)`: the embedded common columns, and last the norms of the rows."""
    common_slots: np.ndarray
    """For each posting list, its index in `common_columns`, or −1 if its column is rare."""
    common_centres: np.ndarray
    """The value that is subtracted from each common column."""

    def __init__(
        self, postings: PostingLists, max_abs: float, power: float, *, is_cosine: bool
    ) -> None:
        matrix = postings.matrix
        n = matrix.shape[1]
        self.postings = postings
        self.power = power
        self.is_cosine = is_cosine
        _, exponent = math.frexp(max_abs ** (power / 2))
        self.value_scale = _MAX_EMBEDDED_VALUE / 2.0**exponent
        self.score_scale = self.value_scale**2
        self.list_lengths = np.diff(matrix.indptr)

        embedded = self._embed_values(matrix.data)
        self.embedded_lists = with_values(matrix, embedded.astype(np.float32))
        common_lists = self._extract_common_columns()
        norms = self._center_full_columns(common_lists, embedded)
        with np.errstate(under="ignore"):
            embedded *= embedded
        norms += np.ones(matrix.shape[0]) @ with_values(matrix, embedded)
        if is_cosine:
            is_empty_row = np.bincount(matrix.indices, minlength=n) == 0
            norms[is_empty_row] += self.score_scale
        self.common_columns[-1] = norms
        self.min_norm = norms.min()
        self.is_exact = not is_cosine and self._has_exact_scores(matrix.data, norms)

    def _extract_common_columns(self) -> np.ndarray:
        """Copy the common columns into a dense matrix, and return the indices of their lists."""
        list_count, n = self.embedded_lists.shape
        common_lists = np.flatnonzero(self.list_lengths > _COMMON_FRACTION * n)
        # The dense matrix may take no more memory than the stored values do.
        max_count = 2 * self.embedded_lists.nnz // n
        common_lists = common_lists[np.argsort(-self.list_lengths[common_lists])[:max_count]]
        self.common_columns = np.empty((len(common_lists) + 1, n), np.float32)
        self.embedded_lists[common_lists].toarray(out=self.common_columns[:-1])
        self.common_centres = np.zeros(len(common_lists))
        self.common_slots = np.full(list_count, -1, np.int32)
        self.common_slots[common_lists] = np.arange(len(common_lists))
        return common_lists

    def _center_full_columns(self, common_lists: np.ndarray, embedded: np.ndarray) -> np.ndarray:
        """Centre the nearly full columns, and return their contribution to the rows' norms.

        Their entries in `embedded` are set to 0, so that they are not counted twice.
        """
        matrix = self.postings.matrix
        n = matrix.shape[1]
        norms = np.zeros(n)
        for slot in np.flatnonzero(self.list_lengths[common_lists] > _CENTRED_FRACTION * n):
            list_index = common_lists[slot]
            entries = slice(matrix.indptr[list_index], matrix.indptr[list_index + 1])
            column = np.zeros(n)
            column[matrix.indices[entries]] = matrix.data[entries]
            embedded[entries] = 0
            sample = np.sort(column[:: 1 + n // _MEDIAN_SAMPLE_SIZE])
            self.common_centres[slot] = sample[len(sample) // 2]
            column = self._embed_values(column - self.common_centres[slot])
            self.common_columns[slot] = column
            norms += column * column
        return norms

    @property
    def common_count(self) -> int:
        return len(self.common_centres)

    @property
    def supports_overlaps(self) -> bool:
        """Whether the rows that share no column with a query can be left without a score."""
        return self.power == 2 and not self.common_centres.any()

    def count_postings(self, queries: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the total length of each query's posting lists: the rare ones, and all."""
        _, list_indices = self.postings.find_lists(queries.indices)
        lengths = self.list_lengths[list_indices].astype(float)
        rare_lengths = np.where(self.common_slots[list_indices] < 0, lengths, 0)
        return by_row(np.add, rare_lengths, queries.indptr), by_row(np.add, lengths, queries.indptr)

    def should_use_blas(self, queries: Any) -> bool:
        """Whether `queries` use so many common columns that multiplying by all is faster."""
        m = queries.shape[0]
        _, list_indices = self.postings.find_lists(queries.indices[:_QUERY_SAMPLE_SIZE])
        sampled_count = np.count_nonzero(self.common_slots[list_indices] >= 0)
        count_per_query = sampled_count * max(1, queries.nnz / _QUERY_SAMPLE_SIZE) / max(1, m)
        return m > 8 and bool(count_per_query > 10 + self.common_count / 6)

    def score_all_rows(self, queries: Any) -> DenseBounds:
        terms = self.compute_split_terms(queries)
        scores = np.dot(terms.common_weights, self.common_columns)

        # Each rare value contributes its weighted posting list. Joining a query's lists into one
        # row of a CSR matrix lets `toarray` add them up.
        is_rare = terms.weights != 0
        lists = self.embedded_lists[terms.list_indices[is_rare]]
        lists.data *= np.repeat(terms.weights[is_rare], np.diff(lists.indptr))
        query_indices = _get_query_indices(queries)[is_rare]
        indptr = lists.indptr[np.searchsorted(query_indices, np.arange(len(scores) + 1))]
        scores += csr_array((lists.data, lists.indices, indptr), shape=scores.shape).toarray()

        is_unusable = terms.min_unscored == -np.inf  # with zeros, these queries rule out no row
        scores[is_unusable] = 0
        terms.norms[is_unusable] = 0
        terms.relative_errors[is_unusable] = 0
        return DenseBounds(
            scores=scores,
            norms=terms.norms,
            relative_errors=terms.relative_errors,
            score_scale=self.score_scale,
            is_exact=terms.is_exact,
        )

    def score_overlaps(self, queries: Any, filler_count: int) -> OverlapBounds:
        terms = self.compute_overlap_terms(queries, unscored_rows_tie=filler_count > 0)
        dtype = self.embedded_lists.indices.dtype
        weights = csr_array(
            (terms.weights, terms.list_indices.astype(dtype), queries.indptr.astype(dtype)),
            shape=(queries.shape[0], self.embedded_lists.shape[0]),
        )
        products = weights @ self.embedded_lists
        row_norms = self.common_columns[-1]
        norm_weight = np.float32(1 - terms.relative_errors[0])
        return OverlapBounds(
            scores=row_norms[products.indices] * norm_weight + products.data,
            norms=terms.norms,
            relative_errors=terms.relative_errors,
            score_scale=self.score_scale,
            products=products,
            min_unscored=terms.min_unscored,
            filler_count=filler_count,
        )

    def compute_split_terms(self, queries: Any) -> QueryTerms:
        """Return the terms for scoring every row, with the common columns apart from the rare."""
        m = queries.shape[0]
        value_counts = np.diff(queries.indptr)
        query_indices = _get_query_indices(queries)
        preceding_list_counts, list_indices = self.postings.find_lists(queries.indices)
        slots = self.common_slots[list_indices]
        common_values = np.zeros((m, self.common_count + 1))
        common_values[query_indices, slots] = queries.data  # slot −1 is a scratch column
        common_values = self._embed_values(common_values[:, :-1] - self.common_centres)
        rare_values = np.where(slots < 0, self._embed_values(queries.data), 0)

        rare_norms = np.bincount(query_indices, rare_values * rare_values, m)
        norms = np.vecdot(common_values, common_values) + rare_norms
        if self.is_cosine:
            norms[value_counts == 0] += self.score_scale
        is_exact = self.is_exact and self._has_exact_scores(queries.data, norms)
        if is_exact:
            relative_errors = np.zeros(m)
        else:
            centred_count = np.count_nonzero(self.common_centres)
            relative_errors = compute_relative_errors(value_counts + centred_count)
        common_weights = np.column_stack([-2 * common_values, 1 - relative_errors])
        return QueryTerms(
            preceding_list_counts=preceding_list_counts,
            list_indices=list_indices,
            weights=(-2 * rare_values).astype(np.float32),
            common_weights=common_weights.astype(np.float32),
            norms=norms,
            relative_errors=relative_errors,
            min_unscored=_mark_unusable(np.inf, norms, relative_errors),
            is_exact=is_exact,
        )

    def compute_overlap_terms(self, queries: Any, unscored_rows_tie: bool) -> QueryTerms:
        """Return the terms for scoring only the rows that share a column, all by posting lists.

        If `unscored_rows_tie`, any of the other rows can stand for them, so they need no bound.
        """
        values = self._embed_values(queries.data)
        value_counts = np.diff(queries.indptr)
        norms = by_row(np.add, values * values, queries.indptr)
        if self.is_cosine:
            norms[value_counts == 0] += self.score_scale
        relative_errors = np.full(len(norms), compute_relative_errors(value_counts.max()))
        min_unscored = np.inf if unscored_rows_tie else (1 - relative_errors) * self.min_norm
        preceding_list_counts, list_indices = self.postings.find_lists(queries.indices)
        return QueryTerms(
            preceding_list_counts=preceding_list_counts,
            list_indices=list_indices,
            weights=(-2 * values).astype(np.float32),
            common_weights=np.empty((0, 0)),
            norms=norms,
            relative_errors=relative_errors,
            min_unscored=_mark_unusable(min_unscored, norms, relative_errors),
            is_exact=False,
        )

    def _has_exact_scores(self, values: np.ndarray, norms: np.ndarray) -> bool:
        """Whether rows with these `values` and `norms` are small counts, exact in float32.

        Under a power below 2, a bound equals the sum only for zeros and ones.
        """
        if not (norms.max() <= 2.0**21 * self.score_scale and self.value_scale >= 2.0**-20):
            return False
        return bool(np.all(values == (np.rint(values) if self.power == 2 else 1)))

    @np.errstate(under="ignore")
    def _embed_values(self, values: np.ndarray) -> np.ndarray:
        if self.power == 2:
            return self.value_scale * values
        return self.value_scale * np.abs(values) ** (self.power / 2)


def _get_query_indices(queries: Any) -> np.ndarray:
    """Return the row of each stored value of a `csr_array`."""
    return np.repeat(np.arange(queries.shape[0]), np.diff(queries.indptr))


def _mark_unusable(min_unscored: Any, norms: np.ndarray, relative_errors: np.ndarray) -> np.ndarray:
    """Return `min_unscored` for each query, with −inf where its scores bound nothing."""
    is_usable = (norms < _MAX_NORM) & (relative_errors <= _MAX_RELATIVE_ERROR)
    return np.where(is_usable, min_unscored, -np.inf)
