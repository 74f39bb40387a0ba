"""Rows scaled to length 1, for cosine distance. A row of zeros is left unchanged.

The squared length is summed exactly, so it depends neither on the order of the terms nor on the
zeros among them. Every back end, dense or sparse, therefore gets the same unit vectors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, namespace
from knn_xp.backend.sparse import by_row, with_values
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import runs

ORTHOGONAL_SUM = 2.0
"""|u − v|² for orthogonal unit vectors. It is also the sum of a row of zeros with any row."""


def normalize_dense_rows(rows: Array) -> Array:
    """Return the unit vectors of float64 `rows` `(..., p)`."""
    xp = namespace(rows)
    max_abs = xp.max(xp.abs(rows), axis=-1, keepdims=True)
    rows = rows / xp.where(max_abs > 0, max_abs, 1.0)
    first_row_index = (0,) * (rows.ndim - 1)
    ones = xp.ones_like(rows[(*first_row_index, ...)])
    rows /= _compute_lengths(rows, lambda terms: terms @ ones)[..., None]
    return rows


def normalize_sparse_rows(rows: Any, ctx: Context) -> Any:
    """Return the unit vectors of a float64 `csr_array` that stores no explicit zero."""
    normalized = np.empty(rows.nnz)

    def normalize_tile(tile: slice) -> None:
        indptr = rows.indptr[tile.start : tile.stop + 1]
        source = rows.data[indptr[0] : indptr[-1]]
        target = normalized[indptr[0] : indptr[-1]]
        indptr = indptr - indptr[0]
        value_counts = np.diff(indptr)
        max_abs = by_row(np.maximum, np.abs(source), indptr)
        np.divide(source, np.repeat(max_abs, value_counts), out=target)
        lengths = _compute_lengths(target, partial(by_row, np.add, ends=indptr))
        target /= np.repeat(lengths, value_counts)

    row_tiles = runs(np.diff(rows.indptr), ctx.per_thread().tile_bytes // 64)
    run_parallel(normalize_tile, row_tiles, ctx.threads)
    return with_values(rows, normalized)


def find_zero_rows(rows: Array) -> Array:
    """Return a mask `(batch, n)` of the dense `rows` that are all zeros, or None if none is."""
    xp = namespace(rows)
    if not bool(xp.any(rows[..., 0] == 0)):
        return None
    is_zero = ~xp.any(rows, axis=-1)
    return is_zero if bool(xp.any(is_zero)) else None


@np.errstate(under="ignore")
def _compute_lengths(values: Array, sum_rows: Callable[[Array], Array]) -> Array:
    """Return the lengths of rows whose largest absolute value is 1, and 1 for a row of zeros.

    Each square is rounded to 53 binary places and split into two integers of at most 2²⁶, which
    `sum_rows` adds without rounding in a row of up to 2²⁷ values.
    """
    xp = namespace(values)
    squares = values * values
    squares *= 2.0**26
    high_parts = xp.round(squares)
    squares -= high_parts
    squares *= 2.0**27
    squared_lengths = (sum_rows(high_parts) + sum_rows(xp.round(squares)) / 2.0**27) / 2.0**26
    return xp.sqrt(xp.maximum(squared_lengths, 1.0))
