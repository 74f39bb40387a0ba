"""Least squares on a subset of the columns, chosen greedily or exactly."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.scalars import grid, whole_number
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.sparse_regression import Regressions, Selection, SubsetKernel
from knn_xp.kernels.registry import KernelSpec
from knn_xp.models.losses import Loss
from knn_xp.models.sparse_regression import forward, subset_enumeration, subset_search
from knn_xp.models.sparse_regression.base import SparseRegression
from knn_xp.models.sparse_regression.fit import ProblemTile, SolverCost

MAX_COLUMNS = 30
"""`BestSubset` takes any sizes on this many columns, if there are more rows than columns."""
MAX_SUBSETS = 2**22
"""Otherwise the bounds may rule out little, so it takes only as many subsets as it can try."""
MAX_MASK_COLUMNS = 60
"""A subset is a bit mask in an int64."""
# The cost of the first column, relative to the norm of y. It is above the rounding of a residual.
_TIE_BREAKING_COST = 1e-12
# Array code tries every subset, in place of branch and bound, up to this many subsets in all: those
# of one problem on a GPU, where launches and waits cost most, and of the whole batch on a CPU.
_MAX_ENUMERATED_SUBSETS = 2**12


@dataclass(frozen=True)
class SubsetRegression(SparseRegression):
    """A model whose settings are numbers of columns."""

    size: Any

    parameter: ClassVar[str] = "size"

    _kernel_spec: ClassVar[KernelSpec[Any]] = registry.SUBSETS

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", grid("size", self.size, partial(whole_number, least=0)))

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        if max(self.size) > p:
            raise ValueError(
                f"size={max(self.size)} exceeds the {p} columns of X; use size <= {p}."
            )

    def _list_complexities(self) -> list[tuple[float, ...]]:
        return [(size,) for size in self.size]


@dataclass(frozen=True)
class ForwardStepwise(SubsetRegression):
    """Least squares on columns that are selected one at a time.

    Each step adds the column that most reduces the residual sum of squares, or the first of several
    that tie. Selection ends early if no column reduces it.

    Parameters
    ----------
    size : int or sequence of int
        The number of columns, not counting the intercept, which is always included. Each value is
        one setting.

    Examples
    --------
    >>> X, y = [[-1, 1], [-1, -1], [1, 1], [1, -1]], [4.5, 0.5, 5.5, 1.5]
    >>> ForwardStepwise(size=range(3)).predict(X, y, [[1, 1]]).round(4)
    array([[3. ],
           [5. ],
           [5.5]])
    """

    _pickle_kind = "ForwardStepwise"

    def _solve_tile(self, kernel: SubsetKernel | None, tile: ProblemTile, ctx: Context) -> Array:
        _, k, p = tile.problems.X.shape
        step_count = _count_steps(self.size, k)
        selection = _select_forward(kernel, tile.problems, step_count, ctx)
        steps = ctx.asarray(np.minimum(self.size, step_count))
        coef = ctx.xp.take(selection.coef, steps, axis=1)
        return coef @ _create_permutation(selection.order, p, ctx)

    def _estimate_solver_cost(self, n: int, p: int) -> SolverCost:
        k = min(n, p + 1)
        cost = _estimate_selection_cost(k, p, _count_steps(self.size, k))
        return cost._replace(bytes_per_problem=cost.bytes_per_problem + 16 * len(self.size) * p)


@dataclass(frozen=True)
class BestSubset(SubsetRegression):
    """Least squares on the columns that give the least residual sum of squares, found exactly.

    Of subsets that fit equally well, the one with fewer and earlier columns is chosen.

    `X` may have up to 30 columns if it has more rows than columns. Otherwise it may have up to 60,
    if they have at most 2²² subsets up to the largest `size`; that allows any size on 22 columns.

    Parameters
    ----------
    size : int or sequence of int
        The largest number of columns, not counting the intercept, which is always included. Each
        value is one setting.

    Examples
    --------
    The last column fits best alone, but is not in the best pair.

    >>> X, y = [[1, 0, 1], [0, 1, 1], [0, 0, 0], [1, 1, 2], [2, 0, 3]], [1.0, 1.0, 0.0, 2.0, 2.0]
    >>> BestSubset(size=[1, 2]).predict(X, y, [[3, 3, 0]]).round(4)
    array([[0.2308],
           [6.    ]])
    """

    _pickle_kind = "BestSubset"

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        super().check(n, p, loss, others=others)
        row_count = n - 1 if others else n
        if p <= MAX_COLUMNS and p < row_count:
            return
        alternatives = "ForwardStepwise or Lasso"
        if p > MAX_MASK_COLUMNS:
            raise ValueError(
                f"X has {p:,} columns, and BestSubset takes at most {MAX_COLUMNS}, or "
                f"{MAX_MASK_COLUMNS} with a small size; use fewer columns, {alternatives}."
            )
        if _count_subsets(p, min(max(self.size), row_count - 1)) > MAX_SUBSETS:
            max_size = max(size for size in range(p) if _count_subsets(p, size) <= MAX_SUBSETS)
            raise ValueError(
                f"size={max(self.size)} on {row_count:,} rows and {p} columns gives more than "
                f"{MAX_SUBSETS:,} subsets, which BestSubset takes only with at most {MAX_COLUMNS} "
                f"columns and more rows than columns; use size <= {max_size}, fewer columns, "
                f"{alternatives}."
            )

    def _solve_tile(self, kernel: SubsetKernel | None, tile: ProblemTile, ctx: Context) -> Array:
        sizes, size_indices = np.unique(self.size, return_inverse=True)
        is_selected = _find_best_subsets(kernel, tile.problems, sizes, ctx)
        step_count = _count_steps(self.size, tile.problems.X.shape[1])
        coef = _fit_subsets(kernel, tile.problems, is_selected, step_count, ctx)
        return ctx.xp.take(coef, ctx.asarray(size_indices), axis=1)

    def _estimate_solver_cost(self, n: int, p: int) -> SolverCost:
        k = min(n, p + 1)
        ordering = _estimate_selection_cost(k, p, p)
        fit_count = len(set(self.size)) + 1
        # The bounds typically leave about 1.4ᵖ nodes, each with p² values.
        node_count = min(_count_subsets(p, max(self.size)), (1.4 if n > p else 2) ** p)
        fit_bytes = fit_count * (ordering.bytes_per_problem + 8 * k * p)
        stack_bytes = ordering.bytes_per_problem + 8 * p * p * (p + 1)  # A factor for each depth.
        return SolverCost(
            bytes_per_problem=max(fit_bytes, stack_bytes),
            seconds_per_problem=fit_count * ordering.seconds_per_problem
            + 1e-8 * p * p * node_count,
            call_seconds=2 * ordering.call_seconds + 2e-5 * p * p,
        )


def _find_best_subsets(
    kernel: SubsetKernel | None, problems: Regressions, sizes: np.ndarray, ctx: Context
) -> Array:
    """Return whether each column is in the best subset of each size, `(batch, sizes, p)`."""
    xp = ctx.xp
    p = problems.X.shape[2]
    # The search prunes most if it decides on the most useful columns first.
    order, factor, _, noise_level = _select_forward(kernel, problems, p, ctx)
    permutation = _create_permutation(order, p, ctx)
    factor = xp.concat([xp.triu(factor[:, :, :p] @ permutation.mT), factor[:, :, p:]], axis=2)
    # The exponent keeps different sets of columns from having equal costs.
    costs = _TIE_BREAKING_COST * float64(order + 1) ** 1.1
    subset_count = 2**p if ctx.on_gpu else 2**p * factor.shape[0]
    array_solver = subset_enumeration if subset_count <= _MAX_ENUMERATED_SUBSETS else subset_search
    masks = (kernel or array_solver).search_subsets(factor, costs, noise_level, sizes, ctx)
    return float64((masks[:, :, None] >> ctx.arange(p)) & 1) @ permutation > 0


def _fit_subsets(
    kernel: SubsetKernel | None,
    problems: Regressions,
    is_selected: Array,
    step_count: int,
    ctx: Context,
) -> Array:
    """Return least squares on each subset of at most `step_count` columns, as `is_selected`."""
    xp = ctx.xp
    batch, size_count, p = is_selected.shape

    def repeat_rows(array: Array) -> Array:
        repeated = xp.broadcast_to(array[:, None, :], (batch, size_count, array.shape[1]))
        return xp.reshape(repeated, (batch * size_count, -1))

    # Forward selection ignores a column of zeros.
    X = xp.where(is_selected[:, :, None, :], problems.X[:, None, :, :], 0.0)
    subset_problems = problems._replace(
        X=xp.reshape(X, (batch * size_count, -1, p)),
        y=repeat_rows(problems.y),
        tolerances=repeat_rows(problems.tolerances),
    )
    selection = _select_forward(kernel, subset_problems, step_count, ctx)
    coef = selection.coef[:, -1:, :] @ _create_permutation(selection.order, p, ctx)
    return xp.reshape(coef, is_selected.shape)


def _select_forward(
    kernel: SubsetKernel | None, problems: Regressions, step_count: int, ctx: Context
) -> Selection:
    return (kernel or forward).select_forward(problems, step_count, ctx)


def _create_permutation(order: Array, p: int, ctx: Context) -> Array:
    """Return the 0/1 matrices `(batch, steps, p)` that map each step to its column."""
    return float64(order[:, :, None] == ctx.arange(p))


def _count_steps(sizes: tuple[int, ...], row_count: int) -> int:
    """Return the steps of forward selection that `sizes` need; at least one."""
    return max(1, min(max(sizes), row_count))


def _count_subsets(p: int, max_size: int) -> int:
    return sum(math.comb(p, size) for size in range(max_size + 1))


def _estimate_selection_cost(k: int, p: int, step_count: int) -> SolverCost:
    cell_count = (k + step_count) * (p + 1)
    return SolverCost(
        bytes_per_problem=8 * (3 * cell_count + 16 * p),
        seconds_per_problem=step_count * (1e-6 + 4e-9 * cell_count),
        call_seconds=2e-4 * step_count,
    )
