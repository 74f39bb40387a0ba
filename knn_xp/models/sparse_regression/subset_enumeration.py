"""Exact best subsets of a few columns, by trying them all with modified Gram-Schmidt.

Unlike branch and bound, this takes a fixed number of array operations for each column, and never
waits for a device.
"""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import tiles


def search_subsets(
    factor: Array, costs: Array, noise_level: Array, sizes: np.ndarray, ctx: Context
) -> Array:
    """See `SubsetKernel.search_subsets`."""
    xp = ctx.xp
    batch, p, _ = factor.shape
    column_counts = np.bitwise_count(np.arange(2**p))
    size_penalties = ctx.asarray(np.where(column_counts <= sizes[:, None], 0, np.inf))
    bytes_per_problem = 8 * 2**p * (4 * p + len(sizes))
    masks = []
    for tile in tiles(batch, ctx.memory // (2 * bytes_per_problem)):
        objectives = _compute_objectives(factor[tile, ...], costs[tile, :], noise_level[tile], ctx)
        masks.append(xp.argmin(objectives[:, None, :] + size_penalties, axis=2))
    return xp.concat(masks)


def _compute_objectives(factor: Array, costs: Array, noise_level: Array, ctx: Context) -> Array:
    """Return the objective of every subset, `(batch, 2ᵖ)`, indexed by its bit mask."""
    xp = ctx.xp
    batch, p, _ = factor.shape
    # `(batch, subsets, columns, p)`: the undecided columns and y, less their fit by each subset.
    residuals = factor.mT[:, None, :, :]
    subset_costs = ctx.zeros((batch, 1))
    for column_index in range(p):
        column = residuals[:, :, :1, :]
        excluding = residuals[:, :, 1:, :]
        norms = xp.sqrt(xp.vecdot(column, column)[:, :, 0])
        is_dependent = norms <= noise_level[:, None]
        unit_vectors = column / xp.where(is_dependent, xp.inf, norms)[:, :, None, None]
        including = excluding - xp.vecdot(excluding, unit_vectors)[..., None] * unit_vectors
        residuals = xp.concat([excluding, including], axis=1)
        column_costs = xp.where(is_dependent, xp.inf, costs[:, column_index, None])
        subset_costs = xp.concat([subset_costs, subset_costs + column_costs], axis=1)
    return xp.sqrt(xp.vecdot(residuals, residuals)[:, :, 0]) + subset_costs
