"""Correct distances where their sums would overflow or underflow.

Data that are huge or tiny as a whole are rescaled by a power of two, which changes no order.
The rare query whose sums still leave the range of float64 is searched again, with each pair of
rows scaled by its own largest difference.
"""

import math

import numpy as np

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.arrays import float64, gather, itemsize, members, put_rows
from knn_xp.backend.inputs import MAX_DOWNLOADED_VALUES
from knn_xp.backend.tiles import tiles
from knn_xp.search.reductions import Neighbors, select_smallest
from knn_xp.search.sums import sum_powers

MAX_VALUE = 2.0**400
"""The largest absolute value that an algorithm is given."""
TINY_SUM = 2.0**-960
"""A sum below this may have lost terms to underflow."""
_MAX_UNSCALED_VALUE = 2.0**200
# Values that are 0 or above this differ by 0 or by more than the root of TINY_SUM.
_TINY_VALUE = 2.0**-420


def is_in_range(max_abs: float) -> bool:
    """Whether data whose largest absolute value is `max_abs` need no rescaling."""
    return max_abs == 0 or 1 / _MAX_UNSCALED_VALUE <= max_abs <= _MAX_UNSCALED_VALUE


def choose_scale_factor(max_abs: float) -> float:
    """Return the power of two by which to multiply data whose largest absolute value is this."""
    if is_in_range(max_abs):
        return 1.0
    _, exponent = math.frexp(max_abs)
    return 2.0 ** max(-1000, min(1000, -exponent))


def has_tiny_values(rows: Array, ctx: Context) -> bool:
    """Whether a squared difference of `rows` `(batch, n, p)` could underflow."""
    xp = ctx.xp
    if xp is np and rows.size <= 64:  # for a single query, a loop is faster than array calls
        return any(0 < abs(value) < _TINY_VALUE for value in rows.ravel().tolist())
    if itemsize(rows) < 8 or not xp.isdtype(rows.dtype, "real floating"):
        return False
    batch, n, p = rows.shape
    for tile in tiles(n, ctx.tile_bytes // (12 * p * batch)):
        magnitudes = xp.abs(rows[:, tile, :])
        if bool(xp.any((magnitudes < _TINY_VALUE) & (magnitudes > 0))):
            return True
    return False


def has_tiny_sums(sums: Array, ctx: Context) -> bool:
    """Whether any of `sums`, which ascend along the last axis, is below `TINY_SUM`."""
    if ctx.xp is not np:
        if not ctx.on_gpu or sums.size > MAX_DOWNLOADED_VALUES:
            return float(ctx.xp.min(sums[..., 0])) < TINY_SUM
        sums = to_host(sums)
    first_sums = sums[..., 0]
    return first_sums.item(first_sums.argmin()) < TINY_SUM  # argmin has the least overhead


def find_underflows(X: Array, queries: Array, sums: Array, indices: Array, ctx: Context) -> Array:
    """Return a mask `(batch, m)` of the queries with a tiny sum to a row that differs from them."""
    xp = ctx.xp
    has_underflow = ctx.zeros(sums.shape[:-1], xp.bool)
    for rank in range(sums.shape[-1]):
        is_tiny = sums[..., rank] < TINY_SUM
        if not bool(xp.any(is_tiny)):
            break
        differs = float64(gather(X, indices[..., rank])) != float64(queries)
        has_underflow = has_underflow | (is_tiny & xp.any(differs, axis=-1))
    return has_underflow


def recompute_neighbors(
    X: Array, queries: Array, is_invalid: Array, neighbors: Neighbors, power: float, ctx: Context
) -> Neighbors:
    """Return `neighbors` with the queries in the mask `is_invalid` `(batch, m)` searched again."""
    xp = ctx.xp
    distances, indices = neighbors
    batch, m, k = indices.shape
    is_invalid = xp.reshape(is_invalid, (-1,))
    results = []
    for flat_index in xp.nonzero(is_invalid)[0]:
        set_index, query_index = divmod(int(flat_index), m)
        set_slice = slice(set_index, set_index + 1)
        rows = members(X, set_slice)[0, ...]
        query = members(queries, set_slice)[0, query_index, :]
        results.append(select_smallest(_scan_rows(rows, query, power, ctx), k, ctx))

    def replace_invalid(old: Array, new: tuple[Array, ...]) -> Array:
        replaced = put_rows(xp.reshape(old, (-1, k)), is_invalid, xp.stack(new))
        return xp.reshape(replaced, (batch, m, k))

    new_distances, new_indices = zip(*results, strict=True)
    return replace_invalid(distances, new_distances), replace_invalid(indices, new_indices)


@np.errstate(over="ignore")
def _scan_rows(rows: Array, query: Array, power: float, ctx: Context) -> Array:
    """Return the distances `(n,)` from one `query` to all `rows`."""
    n, p = rows.shape
    parts = [
        compute_scaled_norms(float64(rows[tile, :]) - float64(query), power, ctx)
        for tile in tiles(n, ctx.tile_bytes // (32 * p))
    ]
    return ctx.xp.concat(parts)


def compute_norms(differences: Array, power: float, ctx: Context) -> Array:
    """Return the Minkowski norms of standardised `differences`, which may be overwritten."""
    xp = ctx.xp
    if power == 2 and max(float(xp.max(differences)), -float(xp.min(differences))) < MAX_VALUE:
        return xp.sqrt(sum_powers(differences, 2))
    return compute_scaled_norms(differences, power, ctx)


@np.errstate(over="ignore", under="ignore")
def compute_scaled_norms(differences: Array, power: float, ctx: Context) -> Array:
    """Return Minkowski norms over the last axis, each summed in units of its largest term."""
    xp = ctx.xp
    if power in (1, math.inf):
        return sum_powers(differences, power)
    units = choose_units(xp.max(xp.abs(differences), axis=-1), power)
    sums = sum_powers(differences / units[..., None], power)
    return units * (xp.sqrt(sums) if power == 2 else sums ** (1 / power))


def choose_units(max_differences: Array, power: float) -> Array:
    """Return the divisor for each pair of rows, given its largest absolute difference.

    For `power` 2 it is a power of two, which changes no digit. The norm then equals that of the
    unscaled sum whenever that sum is in range.
    """
    xp = namespace(max_differences)
    is_usable = (max_differences > 0) & (max_differences < math.inf)
    units = xp.where(is_usable, max_differences, 1.0)
    if power != 2:
        return units
    return 2.0 ** xp.clip(xp.floor(xp.log2(units)), max=1023.0)
