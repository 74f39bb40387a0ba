"""Forward selection, one problem at a time, as `models/sparse_regression/forward.py` defines it.

The tableau is stored in *panels* of one vector of columns, so that a step reads each panel from
memory once. A panel has k rows of residuals, and then a row of coefficients for each step.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.sparse_regression import (
    TIE_TOLERANCE,
    ZERO_TOLERANCE,
    Regressions,
    Selection,
)
from knn_xp.kernels.cpu.arrays import fill_zeros, get_member
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.vectors.lanes import lane_max, multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, sqrt, store, where

# The rows of `_Workspace.by_column`.
_COLUMN_ROWS = 6
_TOLERANCE, _IS_AVAILABLE, _COORDINATE, _NORM, _ERROR, _GAIN = range(_COLUMN_ROWS)
# Dependent columns come after all independent ones, and chosen ones never come again.
_DEPENDENT_GAIN, _UNAVAILABLE_GAIN = -1.0, -2.0


class _Workspace(NamedTuple):
    panels: Array
    """`(panels, k + steps, LANES)`."""
    y: Array
    """`(k + steps,)`: the column of the tableau for y."""
    pivot: Array
    """`(k + steps,)`: the new unit vector, and then minus its coefficients."""
    chosen_tolerances: Array
    by_column: Array


def select_forward(problems: Regressions, step_count: int, ctx: Context) -> Selection:
    """See `SubsetKernel.select_forward`."""
    batch, k = problems.y.shape
    p = problems.X.shape[2]
    panel_count = -(-p // LANES)
    workspace = _Workspace(
        panels=allocate_aligned((panel_count, k + step_count, LANES)),
        y=np.zeros(k + step_count),
        pivot=np.zeros(k + step_count),
        chosen_tolerances=np.zeros(step_count),
        by_column=allocate_aligned((_COLUMN_ROWS, panel_count * LANES)),
    )
    out = Selection(
        order=np.zeros((batch, step_count), np.int64),
        factor=np.zeros((batch, step_count, p + 1)),
        coef=np.zeros((batch, step_count + 1, step_count)),
        noise_level=np.zeros(batch),
    )
    _select_batch(*map(as_readonly_float64, problems[:3]), workspace, out)
    return out


@nonallocating_kernel
def _select_batch(
    matrices: Array, y: Array, tolerances: Array, workspace: _Workspace, out: Selection
) -> None:
    _, k, p = matrices.shape
    by_column = workspace.by_column
    for problem in range(len(y)):
        problem_tolerances = get_member(tolerances, problem)
        X = get_member(matrices, problem)
        noise_level = _load_problem(X, y[problem], problem_tolerances, workspace)
        _update_tableau(k, 0, workspace)
        for step in range(out.order.shape[1]):
            column = _choose_column(by_column[_GAIN])
            out.order[problem, step] = column
            by_column[_IS_AVAILABLE, column] = 0.0
            workspace.chosen_tolerances[step] = problem_tolerances[column]
            if by_column[_GAIN, column] == _DEPENDENT_GAIN:  # So are all the remaining columns.
                noise_level = max(noise_level, by_column[_ERROR, column])
                by_column[_GAIN, column] = _UNAVAILABLE_GAIN
            else:
                out.factor[problem, step, p] = _load_pivot(column, k, step, workspace)
                _update_tableau(k, step + 1, workspace)
                for j in range(p):
                    out.factor[problem, step, j] = by_column[_COORDINATE, j]
            for earlier in range(step + 1):
                out.coef[problem, step + 1, earlier] = workspace.y[k + earlier]
        out.noise_level[problem] = noise_level


@subroutine
def _load_problem(X: Array, y: Array, tolerances: Array, workspace: _Workspace) -> float:
    """Reset the workspace. Return the least of the `tolerances`."""
    k, p = X.shape
    fill_zeros(workspace.panels)
    for i in range(len(workspace.y)):
        workspace.y[i] = y[i] if i < k else 0.0
        workspace.pivot[i] = 0.0
    min_tolerance = np.inf
    for j in range(p):
        target = pointer(workspace.panels[j // LANES], j % LANES)
        source = pointer(X, j)
        for i in range(k):
            target[i * LANES] = source[i * p]
        workspace.by_column[_TOLERANCE, j] = tolerances[j]
        workspace.by_column[_IS_AVAILABLE, j] = 1.0
        min_tolerance = min(min_tolerance, tolerances[j])
    return min_tolerance


@inline
def _choose_column(gains: Array) -> int:
    max_gains = splat(_UNAVAILABLE_GAIN)
    for offset in range(0, len(gains), LANES):
        max_gains = max(max_gains, load(gains, offset))
    max_gain = lane_max(max_gains)
    threshold = max_gain - TIE_TOLERANCE * math.fabs(max_gain) - ZERO_TOLERANCE
    column = 0
    while gains[column] < threshold:
        column += 1
    return column


@subroutine
def _load_pivot(column: int, k: int, step: int, workspace: _Workspace) -> float:
    """Make `column` the pivot, and project it out of y. Return the coordinate of y on it."""
    pivot = pointer(workspace.pivot, 0)
    y = pointer(workspace.y, 0)
    source = pointer(workspace.panels[column // LANES], column % LANES)
    inverse_norm = 1 / workspace.by_column[_NORM, column]
    for i in range(k + step):
        pivot[i] = source[i * LANES] * inverse_norm
    pivot[k + step] = -inverse_norm
    if workspace.by_column[_GAIN, column] <= ZERO_TOLERANCE:
        return 0.0
    coordinate = 0.0
    for i in range(k):
        coordinate += pivot[i] * y[i]
    for i in range(k + step + 1):
        y[i] -= coordinate * pivot[i]
    return coordinate


@subroutine
def _update_tableau(k: int, chosen_count: int, workspace: _Workspace) -> None:
    """Project the pivot out of every column, and compute the columns' new gains."""
    by_column = workspace.by_column
    pivot = pointer(workspace.pivot, 0)
    y = pointer(workspace.y, 0)
    chosen_tolerances = pointer(workspace.chosen_tolerances, 0)
    for panel_index in range(len(workspace.panels)):
        panel = pointer(workspace.panels[panel_index], 0)
        offset = panel_index * LANES
        coordinates = splat(0.0)
        for i in range(k):
            coordinates = multiply_add(load(panel, i * LANES), pivot[i], coordinates)
        squared_norms = splat(0.0)
        products = splat(0.0)
        for i in range(k):
            values = multiply_add(coordinates, -pivot[i], load(panel, i * LANES))
            store(panel, i * LANES, values)
            squared_norms = multiply_add(values, values, squared_norms)
            products = multiply_add(values, y[i], products)
        tolerances = load(by_column[_TOLERANCE], offset)
        squared_errors = tolerances * tolerances
        for i in range(k, k + chosen_count):
            values = multiply_add(coordinates, -pivot[i], load(panel, i * LANES))
            store(panel, i * LANES, values)
            inherited_errors = values * chosen_tolerances[i - k]
            squared_errors = multiply_add(inherited_errors, inherited_errors, squared_errors)

        norms = sqrt(squared_norms)
        errors = sqrt(squared_errors)
        gains = where(norms > errors, abs(products) / norms, _DEPENDENT_GAIN)
        is_available = load(by_column[_IS_AVAILABLE], offset) > 0.0
        store(by_column[_COORDINATE], offset, coordinates)
        store(by_column[_NORM], offset, norms)
        store(by_column[_ERROR], offset, errors)
        store(by_column[_GAIN], offset, where(is_available, gains, _UNAVAILABLE_GAIN))
