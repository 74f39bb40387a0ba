"""Products with sparse columns as if they were centred and scaled, which leave them sparse."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array

from knn_xp.backend import Context
from knn_xp.backend.rounding import remove_noise_if_narrow
from knn_xp.backend.tiles import tiles
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows

_EPS = np.finfo(float).eps
# A block of this many entries is worth a thread, and is still in the cache for a second product.
_BLOCK_ENTRIES = 150_000
# Above this density, BLAS multiplies a dense copy of the rows faster.
_MAX_SPARSE_DENSITY = 0.08
# Squares between this and its inverse can be weighted and summed.
_MAX_SQUARE = 1e100
# A column is far from zero if its mean makes up this fraction of its mean square.
_MAX_MEAN_FRACTION = 0.9


class RowBlock(NamedTuple):
    """The rows in `row_slice` of a CSR array, and their transpose. Both share its entries."""

    row_slice: slice
    matrix: Any
    transpose: Any

    @classmethod
    def from_rows(cls, X: Any, row_slice: slice) -> "RowBlock":
        indptr = X.indptr[row_slice.start : row_slice.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        indptr = indptr - indptr[0]
        row_count = len(indptr) - 1
        # SciPy's slices and constructors would copy the entries.
        matrix = csr_array((row_count, X.shape[1]))
        transpose = csc_array((X.shape[1], row_count))
        for view in (matrix, transpose):
            view.data = X.data[entries]
            view.indices = X.indices[entries]
            view.indptr = indptr
        return cls(row_slice, matrix, transpose)


class SparseColumns:
    """The columns of the CSR array `X` that vary, centred if `intercept`, and of unit norm.

    Attributes
    ----------
    weights : (n,)
        The rows' weights, which sum to 1.
    indices : (columns,)
        The indices in `X` of the columns that vary.
    centre : (p,)
        What was subtracted from every row. It is nonzero only for columns that are far from zero.
    means : (columns,)
        The remaining means in units of `norms`. They are subtracted from each product instead.
    norms : (columns,)
        The weighted norms of the centred columns, in raw units.
    blocks : list of RowBlock
    entry_count : int
    relative_error : float
        A bound on the rounding error of a sum over the rows.
    """

    def __init__(self, X: Any, weights: np.ndarray, intercept: bool, ctx: Context) -> None:
        n, p = X.shape
        self.weights = weights
        self.ctx = ctx
        if X.dtype != float or not X.has_canonical_format:
            X = csr_array(X, dtype=float, copy=True)
            X.sum_duplicates()
        self._set_matrix(X)
        means, squares = self._compute_column_moments()

        units = np.ones(p)
        if not _is_in_range(X, squares):
            units = _compute_column_units(X)
            X = csr_array((X.data / units[X.indices], X.indices, X.indptr), X.shape)
            self._set_matrix(X)
            means, squares = self._compute_column_moments()

        noise = (4 * _EPS) ** 2 * squares
        self.centre = np.zeros(p)
        if intercept:
            is_far = means**2 > _MAX_MEAN_FRACTION * squares
            if is_far.any():
                # Such columns have few zeros, and an implicit centring would lose their digits.
                far_indices = np.flatnonzero(is_far)
                noise[is_far] = np.maximum(noise[is_far], _measure_noise(X, far_indices, ctx))
                shifts = np.where(is_far, means, 0.0)
                self.centre = shifts * units
                X = X - csr_array(np.ones((n, 1))) @ csr_array(shifts[None])
                self._set_matrix(X)
                means, squares = self._compute_column_moments()
        else:
            means = np.zeros(p)

        variances = squares - means**2
        self.indices = np.flatnonzero(variances > np.maximum(noise, _EPS**0.5 * squares))
        if len(self.indices) < p:
            self._set_matrix(X[:, self.indices])
        self._multipliers = 1 / np.sqrt(variances[self.indices])
        self.means = means[self.indices] * self._multipliers
        self.norms = units[self.indices] / self._multipliers

    def multiply_vector(self, slopes: np.ndarray) -> np.ndarray:
        """Return the fitted values `(n,)` of `slopes` `(columns,)`."""
        return self._matrix @ (slopes * self._multipliers) - self.means @ slopes

    def compute_moments(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted product of each column with `values` `(n,)`."""
        weighted = self.weights * values
        sums = self._sum_over_blocks(lambda block: block.transpose @ weighted[block.row_slice])
        return sums * self._multipliers - self.means * weighted.sum()

    def multiply_gram(self, slopes: np.ndarray) -> np.ndarray:
        """Return `compute_moments(multiply_vector(slopes))`, in one pass over the rows."""
        raw_slopes = slopes * self._multipliers

        def multiply_block(block: RowBlock) -> np.ndarray:
            fitted = block.matrix @ raw_slopes
            fitted *= self.weights[block.row_slice]
            return block.transpose @ fitted

        sums = self._sum_over_blocks(multiply_block)
        sums *= self._multipliers
        sums -= np.multiply(self.means, self.means @ slopes, out=raw_slopes)
        return sums

    def compute_gram(self) -> np.ndarray:
        """Return the weighted product of every pair of columns."""
        gram = self._sum_over_blocks(self._compute_block_gram)
        gram *= np.outer(self._multipliers, self._multipliers)
        gram -= np.outer(self.means, self.means)
        return gram

    def _compute_block_gram(self, block: RowBlock) -> np.ndarray:
        n, p = block.matrix.shape
        weights = self.weights[block.row_slice]
        if block.matrix.nnz <= _MAX_SPARSE_DENSITY * n * p:
            weighted = block.transpose.tocsr()
            weighted.data *= weights[weighted.indices]
            return (weighted @ block.matrix).toarray()
        gram = np.zeros((p, p))
        for rows in split_rows(1, n, p, self.ctx):
            tile = RowBlock.from_rows(block.matrix, rows).matrix.toarray()
            tile *= np.sqrt(weights[rows, None])
            gram += tile.T @ tile
        return gram

    def _set_matrix(self, X: Any) -> None:
        """Store `X`, in `blocks` that each have far more entries than columns."""
        n, p = X.shape
        block_count = max(1, X.nnz // max(_BLOCK_ENTRIES, 8 * p))
        inner_edges = np.searchsorted(X.indptr, np.arange(1, block_count) * X.nnz // block_count)
        edges = np.unique([0, *inner_edges, n]).tolist()
        self._matrix = X
        self.entry_count = X.nnz
        self.blocks = [RowBlock.from_rows(X, slice(start, stop)) for start, stop in pairwise(edges)]
        # Equal terms, such as an indicator's, round alike, so a sum's error grows linearly.
        self.relative_error = _EPS * (16 + np.diff(edges).max() / 4)

    def _compute_column_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean and mean square of each stored column."""

        def sum_block(block: RowBlock) -> np.ndarray:
            weights = self.weights[block.row_slice]
            squared = copy.copy(block.transpose)
            squared.data = squared.data**2
            return np.array([block.transpose @ weights, squared @ weights])

        with np.errstate(over="ignore"):
            means, squares = self._sum_over_blocks(sum_block)
        return means, squares

    def _sum_over_blocks(self, compute_block: Callable[[RowBlock], np.ndarray]) -> np.ndarray:
        if len(self.blocks) == 1:
            return compute_block(self.blocks[0])

        def compute_tile(block_slice: slice) -> ArrayTuple:
            return (compute_block(self.blocks[block_slice.start]),)

        return map_reduce(compute_tile, tiles(len(self.blocks), 1), self.ctx)[0]


def _is_in_range(X: Any, mean_squares: np.ndarray) -> bool:
    """Return True if no column's squares are close to overflow or underflow."""
    # An empty column has a tiny mean square too, so the entries are checked as well.
    if mean_squares.min() < 1 / _MAX_SQUARE and abs(X.data).min(initial=1) < _MAX_SQUARE**-0.25:
        return False
    return bool(mean_squares.max() < _MAX_SQUARE)


def _compute_column_units(X: Any) -> np.ndarray:
    """Round each column's largest magnitude down to a power of two, which divides exactly."""
    max_abs = np.full(X.shape[1], np.finfo(float).tiny)
    np.maximum.at(max_abs, X.indices, abs(X.data))
    _, exponents = np.frexp(max_abs)
    return np.ldexp(0.5, exponents)


def _measure_noise(X: Any, column_indices: np.ndarray, ctx: Context) -> np.ndarray:
    """Return the squared width of the rounding noise in some columns that have few zeros."""
    dense = X[:, column_indices].toarray()[None]
    denoised = remove_noise_if_narrow(dense, dense.min(axis=1), dense.max(axis=1), ctx)
    return denoised.noise_widths[0] ** 2 if denoised else np.zeros(len(column_indices))
