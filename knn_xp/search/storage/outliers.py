"""Clipping, which keeps a few huge values, such as a code for "missing", from slowing a search.

Rescaling and low-precision filters both work in units of the largest value, in which the other
rows would be indistinguishable. So the search first runs on clipped values. Clipping increases no
difference, so a result is correct if it changed none between the query and its neighbours.
"""

import math

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather
from knn_xp.backend.tiles import tiles

# The clip limit, as a multiple of a typical row's largest absolute value.
_LIMIT_FACTOR = 2.0**32
_SAMPLE_SIZE = 15


def find_clip_limit(rows: Array, max_abs: float) -> float | None:
    """Return where to clip `rows` `(batch, n, p)`, or None if `max_abs` is no outlier."""
    sample = to_host(rows[0, :: math.ceil(rows.shape[1] / _SAMPLE_SIZE), :])
    row_maxima = np.abs(sample, dtype=float).max(axis=1).tolist()
    nonzero_maxima = sorted(value for value in row_maxima if value != 0)
    if not nonzero_maxima:
        return None
    median = nonzero_maxima[(len(nonzero_maxima) - 1) // 2]
    limit = _LIMIT_FACTOR * median
    return limit if max_abs > limit else None


def clip_rows(rows: Array, limit: float, ctx: Context) -> Array:
    return ctx.xp.clip(float64(rows), -limit, limit)


@np.errstate(over="ignore")
def find_affected_queries(
    rows: Array, queries: Array, indices: Array, limit: float, ctx: Context
) -> Array:
    """Return a mask `(batch, m)` of the queries whose differences clipping has changed.

    Only the differences from their neighbours `indices` `(batch, m, k)` count.
    """
    xp = ctx.xp
    batch, m, k = indices.shape
    queries = float64(queries)[:, :, None, :]
    clipped_queries = clip_rows(queries, limit, ctx)
    is_affected = ctx.zeros((batch, m), xp.bool)
    for ranks in tiles(k, ctx.tile_bytes // (48 * batch * m * rows.shape[2])):
        neighbors = float64(gather(rows, indices[..., ranks]))
        is_changed = neighbors - queries != clip_rows(neighbors, limit, ctx) - clipped_queries
        is_affected |= xp.any(is_changed, axis=(2, 3))
    return is_affected
