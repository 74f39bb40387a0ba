"""Exact best subsets by branch and bound, with all nodes of one depth in a single array.

A node has decided which of the first columns are in the subset. It holds the triangular factor of
the other columns and y, after projecting out the included ones. Including the next column deletes
the factor's first row and column; excluding it rotates that row into the others. No subset below a
node fits better than all of its undecided columns together, which is the bound.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.tiles import tiles


class _Nodes(NamedTuple):
    """Nodes with r undecided columns. The last axis of each array runs over the nodes."""

    factor: Array
    """`(r, r + 1, nodes)`, with y as the last column. Entries below the diagonal are not read."""
    squared_bound: Array
    """The residual sum of squares if all undecided columns are included."""
    problem: Array
    """The index in the batch."""
    size: Array
    """The number of included columns. The next two fields are their total cost and bit mask."""
    cost: Array
    mask: Array


def search_subsets(
    factor: Array, costs: Array, noise_level: Array, sizes: np.ndarray, ctx: Context
) -> Array:
    """See `SubsetKernel.search_subsets`."""
    xp = ctx.xp
    batch = factor.shape[0]
    search = _Search(factor, costs, noise_level, ctx.asarray(sizes), ctx)
    roots = _Nodes(
        factor=xp.permute_dims(factor, (1, 2, 0)),
        squared_bound=ctx.zeros(batch),
        problem=ctx.arange(batch),
        size=ctx.zeros(batch, xp.int64),
        cost=ctx.zeros(batch),
        mask=ctx.zeros(batch, xp.int64),
    )
    search.offer_prefixes(roots)
    search.explore_nodes(roots)
    return search.get_best_masks()


class _Search:
    """The best subset so far, for each problem and each of `sizes`.

    A subset is recorded under the least size that admits it, and competes for the larger ones too.
    """

    def __init__(
        self, factor: Array, costs: Array, noise_level: Array, sizes: Array, ctx: Context
    ) -> None:
        xp = ctx.xp
        batch, p, _ = factor.shape
        self._ctx = ctx
        self._p = p
        self._costs = costs
        self._noise_level = noise_level
        self._size_count = sizes.shape[0]
        # For each number of columns, the index of the least size that admits it; or `_size_count`.
        self._size_indices = xp.count_nonzero(sizes < ctx.arange(p + 2)[:, None], axis=1)
        size_indices = ctx.arange(self._size_count)
        self._is_admitted = size_indices <= size_indices[:, None]
        empty_objective = xp.sqrt(xp.vecdot(factor[:, :, p], factor[:, :, p]))
        self._objectives = empty_objective[:, None] + ctx.zeros((batch, self._size_count))
        self._masks = ctx.zeros((batch, self._size_count), xp.int64)
        self._update_limits()

    def explore_nodes(self, nodes: _Nodes) -> None:
        """Search below `nodes`, depth first among as many tiles as the memory budget requires."""
        r = nodes.factor.shape[0]
        if r == 1:
            return
        # Each of up to p depths holds the children of one tile, and a tile's work takes four times
        # as much.
        node_bytes = 16 * (r * (r + 1) + 8)
        max_bytes = min(self._ctx.memory // (self._p + 4), self._ctx.tile_bytes)
        for tile in tiles(nodes.size.shape[0], max_bytes // node_bytes):
            children = self._create_children(_Nodes(*(array[..., tile] for array in nodes)))
            self.explore_nodes(children)

    def offer_prefixes(self, nodes: _Nodes) -> None:
        """Try each node's included columns with each prefix of its undecided ones."""
        ctx = self._ctx
        xp = ctx.xp
        r = nodes.factor.shape[0]
        first = self._p - r
        pivots = xp.linalg.diagonal(xp.permute_dims(nodes.factor[:, :r, :], (2, 0, 1))).mT
        is_dependent = abs(pivots) <= take_rows(self._noise_level, nodes.problem)
        costs = take_rows(self._costs[:, first:], nodes.problem).mT
        costs = nodes.cost + xp.cumulative_sum(xp.where(is_dependent, xp.inf, costs), axis=0)
        reversed_y = xp.flip(nodes.factor[1:, r, :], axis=0)
        unfitted = xp.cumulative_sum(reversed_y * reversed_y, axis=0, include_initial=True)
        objectives = xp.sqrt(nodes.squared_bound + xp.flip(unfitted, axis=0)) + costs
        keys = self._get_keys(nodes.problem, nodes.size + ctx.arange(1, r + 1)[:, None])
        last_offsets, node_indices = xp.nonzero(objectives < take_rows(self._limits, keys))
        if node_indices.shape[0] == 0:
            return
        flat_indices = last_offsets * nodes.size.shape[0] + node_indices
        prefix_masks = ((2 << last_offsets) - 1) << first
        self._record_subsets(
            keys=xp.take(xp.reshape(keys, (-1,)), flat_indices),
            objectives=xp.take(xp.reshape(objectives, (-1,)), flat_indices),
            masks=xp.take(nodes.mask, node_indices) | prefix_masks,
        )

    def get_best_masks(self) -> Array:
        xp = self._ctx.xp
        best_indices = xp.argmin(self._mask_objectives(), axis=2)
        return xp.take_along_axis(self._masks, best_indices, axis=1)

    def _create_children(self, nodes: _Nodes) -> _Nodes:
        """Decide on the next column. Return the children that may still hold a best subset."""
        xp = self._ctx.xp
        column = self._p - nodes.factor.shape[0]
        excluding = _exclude_first_column(nodes, self._ctx)
        # The prefixes of an including child are among those of its parent.
        self.offer_prefixes(excluding)
        is_dependent = abs(nodes.factor[0, 0, :]) <= take_rows(self._noise_level, nodes.problem)
        column_cost = xp.where(is_dependent, xp.inf, xp.take(self._costs[:, column], nodes.problem))
        including = nodes._replace(
            factor=nodes.factor[1:, 1:, :],
            size=nodes.size + 1,
            cost=nodes.cost + column_cost,
            mask=nodes.mask | (1 << column),
        )
        children = _Nodes(
            *(xp.concat(pair, axis=-1) for pair in zip(including, excluding, strict=True))
        )
        limits = take_rows(self._limits, self._get_keys(children.problem, children.size + 1))
        (indices,) = xp.nonzero(xp.sqrt(children.squared_bound) + children.cost < limits)
        return _Nodes(*(xp.take(array, indices, axis=array.ndim - 1) for array in children))

    def _record_subsets(self, *, keys: Array, objectives: Array, masks: Array) -> None:
        """Keep the least of the `objectives` under each key. All of them are improvements."""
        ctx = self._ctx
        xp = ctx.xp
        order = xp.argsort(objectives)
        order = xp.take(order, xp.argsort(xp.take(keys, order), stable=True))
        sorted_keys = xp.take(keys, order)
        batch, size_count = self._masks.shape
        all_keys = (size_count + 1) * ctx.arange(batch)[:, None] + ctx.arange(size_count)
        positions = xp.minimum(xp.searchsorted(sorted_keys, all_keys), keys.shape[0] - 1)
        is_improved = take_rows(sorted_keys, positions) == all_keys
        best = take_rows(order, positions)
        self._objectives = xp.where(is_improved, take_rows(objectives, best), self._objectives)
        self._masks = xp.where(is_improved, take_rows(masks, best), self._masks)
        self._update_limits()

    def _get_keys(self, problems: Array, column_counts: Array) -> Array:
        """Return the indices in `_limits` for subsets with these numbers of columns."""
        return (self._size_count + 1) * problems + take_rows(self._size_indices, column_counts)

    def _update_limits(self) -> None:
        """Store the objective that a subset must beat, which is -inf beyond the largest size."""
        ctx = self._ctx
        xp = ctx.xp
        limits = xp.min(self._mask_objectives(), axis=2)
        unreachable = ctx.zeros((limits.shape[0], 1)) - math.inf
        self._limits = xp.reshape(xp.concat([limits, unreachable], axis=1), (-1,))

    def _mask_objectives(self) -> Array:
        """Return `(batch, sizes, sizes)`: for each size, the objectives that compete for it."""
        return self._ctx.xp.where(self._is_admitted, self._objectives[:, None, :], math.inf)


def _exclude_first_column(nodes: _Nodes, ctx: Context) -> _Nodes:
    """Return the children without the next column. Givens rotations absorb the first row."""
    xp = ctx.xp
    r, _, node_count = nodes.factor.shape
    factor = ctx.zeros((r - 1, r, node_count))
    remainder = nodes.factor[0, 1:, :]
    for i in range(r - 1):
        row = nodes.factor[i + 1, i + 1 :, :]
        norm = xp.sqrt(row[0, :] ** 2 + remainder[0, :] ** 2)
        is_zero = xp.astype(norm == 0, xp.float64)  # Then the rotation is the identity.
        cosine = (row[0, :] + is_zero) / (norm + is_zero)
        sine = remainder[0, :] / (norm + is_zero)
        factor[i, i:, :] = cosine * row + sine * remainder
        remainder = cosine * remainder[1:, :] - sine * row[1:, :]
    return nodes._replace(factor=factor, squared_bound=nodes.squared_bound + remainder[0, :] ** 2)
