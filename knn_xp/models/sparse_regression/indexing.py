"""Choosing and reading one column for each problem of a batch."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows


def find_first(mask: Array, ctx: Context) -> Array:
    """Return the index `(batch,)` of the first true entry in each row of `mask`, or 0."""
    return ctx.xp.argmax(ctx.xp.astype(mask, ctx.xp.int8), axis=1)


def take_entries(values: Array, indices: Array, ctx: Context) -> Array:
    """Return `values[i, indices[i]]`, `(batch,)`."""
    return take_columns(values[:, None, :], indices, ctx)[:, 0]


def take_columns(matrices: Array, indices: Array, ctx: Context) -> Array:
    """Return `matrices[i, :, indices[i]]`, `(batch, rows)`. All may share one matrix."""
    matrix_count, row_count, column_count = matrices.shape
    if ctx.xp is np:
        return matrices[np.arange(matrix_count), :, indices]
    # On a GPU, indexing with several arrays takes three times as many launches.
    row_starts = ctx.arange(0, matrix_count * row_count * column_count, column_count)
    flat_indices = ctx.xp.reshape(row_starts, (matrix_count, row_count)) + indices[:, None]
    return take_rows(ctx.xp.reshape(matrices, (-1,)), flat_indices)
