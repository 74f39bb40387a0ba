"""The branch and bound of `models/sparse_regression/subset_search.py`, depth first.

The depth of a node is its number of excluded columns, and each depth has a factor of its own. Rows
and columns keep their original indices in it, so including a column only advances a position.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.sparse_regression import Regressions, list_admitting_sizes
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.sparse_regression.forward import select_forward
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, store


class _Stack(NamedTuple):
    """The current node at each depth."""

    factors: Array
    """`(depths, p, padded p + 1)`. Entries below the diagonal are not read."""
    squared_bounds: Array
    positions: Array
    """The index of the first undecided column."""
    costs: Array
    """The total cost of the included columns, or infinity if one of them is dependent."""
    masks: Array
    remainder: Array
    """Scratch for the row that an exclusion rotates into the others."""


class _Incumbents(NamedTuple):
    """The best subset so far with at most each number of columns, from 0 to p + 1."""

    objectives: Array
    masks: Array
    admitting_sizes: Array
    """The least requested size that admits each number of columns, or p + 1 if none does. The
    objective at p + 1 is -inf."""


def search_subsets(
    factor: Array, costs: Array, noise_level: Array, sizes: np.ndarray, ctx: Context
) -> Array:
    """See `SubsetKernel.search_subsets`."""
    batch, p, _ = factor.shape
    row_length = (p // LANES + 1) * LANES
    stack = _Stack(
        factors=allocate_aligned((p, p, row_length)),
        squared_bounds=np.zeros(p),
        positions=np.zeros(p, np.int64),
        costs=np.zeros(p),
        masks=np.zeros(p, np.int64),
        remainder=allocate_aligned((row_length,)),
    )
    incumbents = _Incumbents(
        objectives=np.full(p + 2, -np.inf),
        masks=np.zeros(p + 2, np.int64),
        admitting_sizes=list_admitting_sizes(sizes, p).astype(np.int64),
    )
    out = np.zeros((batch, p + 1), np.int64)
    _search_batch(*map(as_readonly_float64, (factor, costs, noise_level)), stack, incumbents, out)
    return out[:, sizes]


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1))
    selection = select_forward(Regressions(ones[None], ones, ones, False), 1, ctx)
    search_subsets(selection.factor, ones, selection.noise_level, np.arange(2), ctx)


@nonallocating_kernel
def _search_batch(
    factors: Array,
    costs: Array,
    noise_levels: Array,
    stack: _Stack,
    incumbents: _Incumbents,
    out: Array,
) -> None:
    p = factors.shape[1]
    for problem in range(len(out)):
        total = 0.0
        for i in range(p):
            for j in range(p + 1):
                stack.factors[0, i, j] = factors[problem, i, j]
            total += factors[problem, i, p] ** 2
        for size in range(p + 1):
            incumbents.objectives[size] = math.sqrt(total)
            incumbents.masks[size] = 0
        _search_tree(costs[problem], noise_levels[problem], stack, incumbents)
        for size in range(p + 1):
            out[problem, size] = incumbents.masks[size]


@subroutine
def _search_tree(costs: Array, noise_level: float, stack: _Stack, incumbents: _Incumbents) -> None:
    p = len(costs)
    stack.positions[0] = 0
    stack.costs[0] = 0.0
    stack.masks[0] = 0
    depth = 0
    _offer_prefixes(depth, costs, noise_level, stack, incumbents)
    while depth >= 0:
        column = stack.positions[depth]
        limit = incumbents.objectives[incumbents.admitting_sizes[column - depth + 1]]
        if column >= p - 1 or math.sqrt(stack.squared_bounds[depth]) + stack.costs[depth] >= limit:
            depth -= 1
            continue
        _exclude_column(depth, column, stack)
        # When the search returns to this depth, it continues with the column included.
        is_dependent = abs(stack.factors[depth, column, column]) <= noise_level
        stack.positions[depth] = column + 1
        stack.costs[depth] += np.inf if is_dependent else costs[column]
        stack.masks[depth] |= 1 << column
        depth += 1
        _offer_prefixes(depth, costs, noise_level, stack, incumbents)


@inline
def _exclude_column(depth: int, column: int, stack: _Stack) -> None:
    """Write the child without `column` at the next depth."""
    _, p, row_length = stack.factors.shape
    remainder = pointer(stack.remainder, 0)
    parent = pointer(stack.factors[depth], 0)
    child = pointer(stack.factors[depth + 1], 0)
    for offset in range(0, row_length, LANES):
        store(remainder, offset, load(parent, column * row_length + offset))
    for i in range(column + 1, p):
        start = i * row_length
        norm = math.sqrt(parent[start + i] ** 2 + remainder[i] ** 2)
        cosine = parent[start + i] / norm if norm > 0 else 1.0
        sine = remainder[i] / norm if norm > 0 else 0.0
        for offset in range(i - i % LANES, row_length, LANES):
            row = load(parent, start + offset)
            other = load(remainder, offset)
            store(child, start + offset, multiply_add(row, cosine, other * sine))
            store(remainder, offset, multiply_add(row, -sine, other * cosine))
    stack.squared_bounds[depth + 1] = stack.squared_bounds[depth] + remainder[p] ** 2
    stack.positions[depth + 1] = column + 1
    stack.costs[depth + 1] = stack.costs[depth]
    stack.masks[depth + 1] = stack.masks[depth]


@subroutine
def _offer_prefixes(
    depth: int, costs: Array, noise_level: float, stack: _Stack, incumbents: _Incumbents
) -> None:
    """Try a node's included columns with each prefix of its undecided ones."""
    p = len(costs)
    factor = stack.factors[depth]
    first = stack.positions[depth]
    # `remainder` takes the residual sum of squares of each prefix, by its last column.
    squares = stack.remainder
    total = stack.squared_bounds[depth]
    for column in range(p - 1, first - 1, -1):
        squares[column] = total
        total += factor[column, p] ** 2
    cost = stack.costs[depth]
    mask = stack.masks[depth]
    for column in range(first, p):
        size = incumbents.admitting_sizes[column - depth + 1]
        if size > p or abs(factor[column, column]) <= noise_level:
            return
        cost += costs[column]
        mask |= 1 << column
        objective = math.sqrt(squares[column]) + cost
        while objective < incumbents.objectives[size]:
            incumbents.objectives[size] = objective
            incumbents.masks[size] = mask
            size += 1
