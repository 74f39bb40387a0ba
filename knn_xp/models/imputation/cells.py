"""Imputing the cells of a table, a tile of rows at a time, by a kernel or by portable code."""

import math

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.copies import number_copies
from knn_xp.backend.tiles import runs, tiles
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.donors import DonorKernel
from knn_xp.models.imputation.lists import impute_from_lists
from knn_xp.models.imputation.rule import ImputationRule

_MIN_DEDUPLICATED_QUERIES = 64
# The time that the kernel saves: on each call, each (query, row) pair, and each cell's k donors.
_SAVED_SECONDS_PER_CALL = 1e-3
_SAVED_SECONDS_PER_PAIR = 1.5e-8
_SAVED_SECONDS_PER_DONOR = 3e-7
# A tile is about this long in portable code, so a kernel that has been compiled soon takes over.
_MAX_TILE_SECONDS = 2


def impute_cells(
    X: Array, queries: Array, is_imputed: Array, rule: ImputationRule, ctx: Context
) -> Array:
    """Return float64 values for `queries[is_imputed]`, from the training rows `X` `(n, p)`.

    `is_imputed` `(m, p)` marks the missing cells of `queries` in the columns that have a donor.
    """
    xp = ctx.xp
    n, p = X.shape
    query_indices = xp.nonzero(xp.any(is_imputed, axis=1))[0]
    cell_counts = to_host(xp.take(xp.count_nonzero(is_imputed, axis=1), query_indices))
    donor_counts = cell_counts * min(rule.k, n)
    saved_seconds = _SAVED_SECONDS_PER_PAIR * n + _SAVED_SECONDS_PER_DONOR * donor_counts
    tile_fractions = (16 * donor_counts + 64 * p) / (ctx.memory / 4)
    if kernels.get_family(ctx) == "cpu":
        tile_fractions = np.maximum(tile_fractions, saved_seconds / _MAX_TILE_SECONDS)

    nan_rows = rule.convert_missing_to_nan(X, ctx)
    column_means = _compute_column_means(nan_rows, ctx)
    parts = []
    for tile in runs(tile_fractions, 1):
        query_tile = take_rows(queries, query_indices[tile])
        is_tile_imputed = take_rows(is_imputed, query_indices[tile])
        unique_indices, inverse_indices = _find_unique_rows(query_tile, ctx)
        unique_queries = take_rows(query_tile, unique_indices)
        is_unique_imputed = take_rows(is_tile_imputed, unique_indices)

        nan_queries = rule.convert_missing_to_nan(unique_queries, ctx)
        kernel = _find_kernel(rule, saved_seconds[tile].sum(), ctx)
        if kernel is not None and kernel.supports_rows(nan_rows, nan_queries, ctx):
            means = _impute_by_kernel(kernel, nan_rows, nan_queries, is_unique_imputed, rule, ctx)
        else:
            means = impute_from_lists(X, unique_queries, is_unique_imputed, rule, ctx.divided(2))
        means = xp.where(xp.isnan(means), column_means, means)
        parts.append(take_rows(means, inverse_indices)[is_tile_imputed])
    return xp.concat(parts)


def _find_kernel(rule: ImputationRule, saved_seconds: float, ctx: Context) -> DonorKernel | None:
    if callable(rule.metric):
        return None
    seconds_saved = _SAVED_SECONDS_PER_CALL + float(saved_seconds)
    return kernels.find_kernel(registry.DONORS, ctx, seconds_saved=seconds_saved)


def _impute_by_kernel(
    kernel: DonorKernel,
    X: Array,
    queries: Array,
    is_imputed: Array,
    rule: ImputationRule,
    ctx: Context,
) -> Array:
    """Return what `impute_from_lists` does, for rows whose missing values are NaN."""
    k = min(rule.k, X.shape[0])
    distances, values = kernel.find_donors(X, queries, is_imputed, k, ctx)
    cell_tiles = tiles(len(values), ctx.divided(4).tile_bytes // (48 * k))
    means = np.zeros(queries.shape)
    means[is_imputed] = np.concat(
        [rule.average_donors(distances[tile], values[tile], ctx) for tile in cell_tiles]
    )
    return means


def _compute_column_means(X: Array, ctx: Context) -> Array:
    """Return the mean `(p,)` of each column's values other than NaN, or 0 if it has none."""
    xp = ctx.xp
    sums = ctx.zeros(X.shape[1])
    counts = ctx.zeros(X.shape[1])
    for tile in tiles(X.shape[0], ctx.divided(4).tile_bytes // (16 * X.shape[1])):
        is_present = ~xp.isnan(X[tile, :])
        sums += xp.sum(xp.where(is_present, X[tile, :], 0.0), axis=0)
        counts += float64(xp.count_nonzero(is_present, axis=0))
    return sums / xp.where(counts > 0, counts, 1.0)


def _find_unique_rows(rows: Array, ctx: Context) -> tuple[Array, Array]:
    """Return the indices of distinct rows, and each row's position among them.

    Discrete rows have long ties, which are slow, but few of them are distinct.
    """
    m = rows.shape[0]
    if m < _MIN_DEDUPLICATED_QUERIES:
        return ctx.arange(m), ctx.arange(m)
    host_rows = to_host(rows)
    keys = np.where(np.isnan(host_rows), math.inf, host_rows)  # NaN would differ from itself.
    unique_indices, inverse_indices = number_copies(keys[None])
    return ctx.asarray(unique_indices[0]), ctx.asarray(inverse_indices[0])
