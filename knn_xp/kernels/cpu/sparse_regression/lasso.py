"""The lasso's path, one problem at a time. `models/sparse_regression/lasso_path.py` derives it.

Unlike that code, it updates the lines when a column joins, and keeps coefficients only for the
active columns, each in a *slot*. The lines are recomputed when a column leaves, since subtracting
its part would leave rounding errors as large as that part.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.sparse_regression import (
    KNOT_TOLERANCE,
    TIE_TOLERANCE,
    ZERO_TOLERANCE,
    Regressions,
)
from knn_xp.kernels.cpu.arrays import fill_zeros, get_member, pad_length
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.sparse_regression.products import (
    add_multiple,
    combine_rows,
    compute_dot,
    orthogonalise_row,
)
from knn_xp.kernels.cpu.vectors.lanes import lane_max
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store, where

# A column that keeps less of its squared norm than this is orthogonalised a second time.
_MIN_SINGLE_PASS_NORM = 0.1
# The rows of `_Workspace.by_slot`. The first two are b and d, and the third is sign times weight.
_SLOT_ROWS = 5
_LEAST_SQUARES, _DIRECTION, _SIGNED_WEIGHT, _NORMAL, _SLOT_SCRATCH = range(_SLOT_ROWS)
# The rows of `_Workspace.by_column`. The first two are c and a.
_COLUMN_ROWS = 6
_CORRELATION, _RATE, _WEIGHT, _STATUS, _KNOTS, _COLUMN_SCRATCH = range(_COLUMN_ROWS)
# The values of `_STATUS`.
_FREE, _ACTIVE, _BLOCKED = 0.0, 1.0, 2.0


class _Workspace(NamedTuple):
    """Rows are padded to whole vectors, with zeros."""

    X: Array
    basis: Array
    """`(capacity, k)`: orthonormal vectors that span the active columns."""
    transform: Array
    """`(capacity, slots)`: the coefficients of each of those vectors."""
    columns: Array
    """`(capacity,)`: the column in each slot."""
    by_slot: Array
    by_column: Array
    y: Array
    residuals: Array
    """`(2, k)`: scratch for the residual and its derivative by alpha."""


def solve_lasso(
    problems: Regressions,
    penalty_weights: Array,
    alphas: Array,
    relaxations: Array,
    max_steps: int,
    ctx: Context,
) -> Array:
    """See `LassoKernel.solve_lasso`."""
    _, k, p = problems.X.shape
    capacity = min(k, p)
    padded_k, padded_p, padded_capacity = (-(-size // LANES) * LANES for size in (k, p, capacity))
    workspace = _Workspace(
        X=allocate_aligned((k, padded_p)),
        basis=allocate_aligned((capacity, padded_k)),
        transform=allocate_aligned((capacity, padded_capacity)),
        columns=np.zeros(capacity, np.int64),
        by_slot=allocate_aligned((_SLOT_ROWS, padded_capacity)),
        by_column=allocate_aligned((_COLUMN_ROWS, padded_p)),
        y=allocate_aligned((padded_k,)),
        residuals=allocate_aligned((2, padded_k)),
    )
    out = np.zeros((*alphas.shape, p))
    inputs = (*problems[:3], penalty_weights, alphas, relaxations)
    arrays = map(as_readonly_float64, inputs)
    _solve_batch(*arrays, problems.is_triangular, max_steps, workspace, out)
    return out


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1))
    solve_lasso(Regressions(ones[None], ones, ones, False), ones, ones, ones[0], 1, ctx)


@nonallocating_kernel
def _solve_batch(
    matrices: Array,
    y: Array,
    tolerances: Array,
    penalty_weights: Array,
    alphas: Array,
    relaxations: Array,
    is_triangular: bool,
    max_steps: int,
    workspace: _Workspace,
    out: Array,
) -> None:
    _, setting_count, p = out.shape
    by_column = workspace.by_column
    for problem in range(len(out)):
        if problem < len(matrices):
            _copy_rows(matrices[problem], workspace.X)
        _reset_workspace(y[problem], get_member(penalty_weights, problem), workspace)
        _compute_lines(is_triangular, 0, workspace)
        problem_tolerances = get_member(tolerances, problem)
        active_count = 0
        dense_count = 0  # A column that leaves fills the upper triangle of the transform.
        setting = 0
        knot = np.inf
        for _ in range(max_steps):
            column, knot = _find_knot(knot, active_count, workspace)
            min_alpha = knot * (1 - KNOT_TOLERANCE)
            while setting < setting_count and alphas[problem, setting] >= min_alpha:
                shrinkage = alphas[problem, setting] * (1 - relaxations[setting])
                _write_coefficients(shrinkage, active_count, workspace, out[problem, setting])
                setting += 1
            if setting == setting_count:
                break
            if by_column[_STATUS, column] == _ACTIVE:
                _drop_column(column, active_count, workspace)
                active_count -= 1
                dense_count = active_count
                _compute_lines(is_triangular, active_count, workspace)
            elif _add_column(
                is_triangular, problem_tolerances, column, active_count, dense_count, workspace
            ):
                active_count += 1
            else:
                by_column[_STATUS, column] = _BLOCKED
        for unreached in range(setting, setting_count):
            for j in range(p):
                out[problem, unreached, j] = np.nan


@inline
def _copy_rows(source: Array, target: Array) -> None:
    for i in range(len(source)):
        source_row = pointer(source[i], 0)
        target_row = pointer(target[i], 0)
        for j in range(source.shape[1]):
            target_row[j] = source_row[j]


@inline
def _reset_workspace(y: Array, penalty_weights: Array, workspace: _Workspace) -> None:
    fill_zeros(workspace.by_slot)
    fill_zeros(workspace.by_column)
    for i in range(len(y)):
        workspace.y[i] = y[i]
    for j in range(len(penalty_weights)):
        workspace.by_column[_WEIGHT, j] = penalty_weights[j]


@inline
def _write_coefficients(
    shrinkage: float, active_count: int, workspace: _Workspace, out: Array
) -> None:
    by_slot = workspace.by_slot
    for slot in range(active_count):
        value = by_slot[_LEAST_SQUARES, slot] - shrinkage * by_slot[_DIRECTION, slot]
        out[workspace.columns[slot]] = value


@subroutine
def _compute_lines(is_triangular: bool, active_count: int, workspace: _Workspace) -> None:
    """Compute b, d, c and a from the basis."""
    X = workspace.X
    residuals = workspace.residuals
    padded_k = len(workspace.y)
    fill_zeros(workspace.by_slot[_LEAST_SQUARES])
    fill_zeros(workspace.by_slot[_DIRECTION])
    fill_zeros(residuals)
    add_multiple(residuals[0], workspace.y, 1.0, padded_k)
    for row in range(active_count):
        coordinate, rate = _accumulate_row(row, active_count, workspace)
        add_multiple(residuals[0], workspace.basis[row], -coordinate, padded_k)
        add_multiple(residuals[1], workspace.basis[row], rate, padded_k)
    combine_rows(residuals[0], X, 0, is_triangular, workspace.by_column[_CORRELATION])
    if active_count > 0:
        combine_rows(residuals[1], X, 0, is_triangular, workspace.by_column[_RATE])
    else:
        fill_zeros(workspace.by_column[_RATE])


@inline
def _accumulate_row(row: int, active_count: int, workspace: _Workspace) -> tuple[float, float]:
    """Add a row of the basis to b and d. Return the coordinates of Xb and Xd on it."""
    by_slot = workspace.by_slot
    length = pad_length(active_count)
    coefficients = workspace.transform[row]
    coordinate = compute_dot(workspace.basis[row], workspace.y, len(workspace.y))
    rate = compute_dot(coefficients, by_slot[_SIGNED_WEIGHT], length)
    add_multiple(by_slot[_LEAST_SQUARES], coefficients, coordinate, length)
    add_multiple(by_slot[_DIRECTION], coefficients, rate, length)
    return coordinate, rate


@subroutine
def _find_knot(previous_knot: float, active_count: int, workspace: _Workspace) -> tuple[int, float]:
    """Return the first column whose optimality condition fails at the next knot, and that knot."""
    by_column = workspace.by_column
    by_slot = workspace.by_slot
    knots = by_column[_KNOTS]
    max_knots = splat(0.0)
    for offset in range(0, len(knots), LANES):
        correlations = load(by_column[_CORRELATION], offset)
        rates = load(by_column[_RATE], offset)
        weights = load(by_column[_WEIGHT], offset)
        slopes = where(correlations > 0.0, weights - rates, weights + rates)
        values = min(where(slopes > 0.0, abs(correlations) / slopes, np.inf), previous_knot)
        values = where(abs(correlations) > ZERO_TOLERANCE, values, 0.0)
        values = where(load(by_column[_STATUS], offset) == _FREE, values, 0.0)
        store(knots, offset, values)
        max_knots = max(max_knots, values)
    knot = lane_max(max_knots)
    for slot in range(active_count):
        sign = math.copysign(1.0, by_slot[_SIGNED_WEIGHT, slot])
        violation = -sign * by_slot[_LEAST_SQUARES, slot]
        if violation > ZERO_TOLERANCE:
            slope = -sign * by_slot[_DIRECTION, slot]
            value = min(violation / slope, previous_knot) if slope > 0 else previous_knot
            knots[workspace.columns[slot]] = value
            knot = max(knot, value)
    column = 0
    while knots[column] < knot * (1 - TIE_TOLERANCE):
        column += 1
    return column, knot


@subroutine
def _add_column(
    is_triangular: bool,
    tolerances: Array,
    column: int,
    slot: int,
    dense_count: int,
    workspace: _Workspace,
) -> bool:
    """Put `column` in the first free `slot`. Return False if it depends on the active columns."""
    X, basis, transform, columns, by_slot, by_column, y, _ = workspace
    if slot == len(columns):
        return False
    vector = basis[slot]
    coefficients = transform[slot]
    for i in range(len(X)):
        vector[i] = X[i, column]
    fill_zeros(coefficients)
    coefficients[slot] = 1.0
    columns[slot] = column
    squared_norm = 0.0
    for _ in range(2):
        orthogonalise_row(basis, transform, slot, dense_count)
        squared_norm = compute_dot(vector, vector, len(y))
        if squared_norm >= _MIN_SINGLE_PASS_NORM:
            break

    squared_error = 0.0
    for other in range(slot + 1):
        squared_error += (coefficients[other] * tolerances[columns[other]]) ** 2
    sign = math.copysign(1.0, by_column[_CORRELATION, column])
    if not (squared_norm > squared_error and sign * compute_dot(vector, y, len(y)) > 0):
        return False
    _scale_vector(vector, 1 / math.sqrt(squared_norm))
    _scale_vector(coefficients, 1 / math.sqrt(squared_norm))

    by_column[_STATUS, column] = _ACTIVE
    by_slot[_SIGNED_WEIGHT, slot] = sign * by_column[_WEIGHT, column]
    coordinate, rate = _accumulate_row(slot, slot + 1, workspace)
    overlaps = by_column[_COLUMN_SCRATCH]
    combine_rows(vector, X, 0, is_triangular, overlaps)
    add_multiple(by_column[_CORRELATION], overlaps, -coordinate, len(overlaps))
    add_multiple(by_column[_RATE], overlaps, rate, len(overlaps))
    return True


@subroutine
def _drop_column(column: int, active_count: int, workspace: _Workspace) -> None:
    """Reflect the basis so that only its last row involves `column`, and free the last slot."""
    _, basis, transform, columns, by_slot, by_column, _, residuals = workspace
    last = active_count - 1
    slot = 0
    while columns[slot] != column:
        slot += 1
    normal = by_slot[_NORMAL]
    fill_zeros(normal)
    for row in range(active_count):
        normal[row] = transform[row, slot]
    _scale_vector(normal, 1 / math.sqrt(compute_dot(normal, normal, len(normal))))
    normal[last] += math.copysign(1.0, normal[last])
    _reflect_rows(normal, active_count, basis, basis.shape[1], residuals[0])
    _reflect_rows(normal, active_count, transform, pad_length(active_count), by_slot[_SLOT_SCRATCH])

    for row in range(last):
        transform[row, slot] = transform[row, last]
        transform[row, last] = 0.0
    columns[slot] = columns[last]
    by_slot[_SIGNED_WEIGHT, slot] = by_slot[_SIGNED_WEIGHT, last]
    by_slot[_SIGNED_WEIGHT, last] = 0.0
    fill_zeros(by_column[_STATUS])  # A blocked column may now be independent.
    for other in range(last):
        by_column[_STATUS, columns[other]] = _ACTIVE


@subroutine
def _reflect_rows(normal: Array, row_count: int, rows: Array, length: int, scratch: Array) -> None:
    """Apply to `rows` the reflection in `normal`, whose squared norm is twice its last entry."""
    fill_zeros(scratch)
    for row in range(row_count):
        add_multiple(scratch, rows[row], normal[row], length)
    scale = -1 / abs(normal[row_count - 1])
    for row in range(row_count):
        add_multiple(rows[row], scratch, scale * normal[row], length)


@inline
def _scale_vector(vector: Array, factor: float) -> None:
    for offset in range(0, len(vector), LANES):
        store(vector, offset, load(vector, offset) * factor)
