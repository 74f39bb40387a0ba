"""Least squares with no negative slope, by SciPy's `nnls` on a triangular factor of the rows."""

from typing import Any, cast

import numpy as np
from scipy.optimize import nnls

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, result_float
from knn_xp.backend.inputs import as_targets, as_weights, column_names, training_rows
from knn_xp.least_squares.coefficients import Coefficients
from knn_xp.linalg.compiled import create_polynomial_design
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.polynomials import PolynomialBasis, check_intercept
from knn_xp.linalg.rows import ArrayTuple, compute_extent, map_reduce

# SciPy's default of 3 iterations for each column is too few for some ill-conditioned problems.
_MAX_ITERATIONS_PER_COLUMN = 100
# A working set takes this many new columns for each row.
_CANDIDATES_PER_ROW = 3


def fit_nonnegative(X: Any, y: Any, weights: Any, ctx: Context, *, intercept: bool) -> Coefficients:
    """Fit `y` `(n,)` or `(n, targets)` to `X` `(n, p)`. The intercept may be negative."""
    check_intercept(intercept, 1)
    xp = ctx.xp
    intercept = bool(intercept)
    with ctx.active():
        rows, _, origin = training_rows(X, ctx, movable=intercept)
        y = as_targets(y, rows, ctx)[0][None, ...]
        if weights is not None:
            weights = as_weights(weights, rows, ctx)[None, :]
        target_count = y.shape[2]
        # Centring and scaling a column change neither the fit nor the sign of its slope.
        design = create_polynomial_design(
            rows[None, ...],
            weights,
            target_count,
            degree=1,
            intercept=intercept,
            kernel=None,
            ctx=ctx,
        )
        basis = cast(PolynomialBasis, design.basis)
        y_low, y_high, y_mean = compute_extent(y, weights, ctx)
        y_offset = y_mean if intercept else xp.zeros_like(y_mean)
        y_scale = xp.maximum(xp.maximum(y_high - y_offset, y_offset - y_low), 1e-300)
        factor = _compute_triangular_factor(design, y, y_offset, y_scale)

        # The intercept is unconstrained, so it is projected out of every other column. Without an
        # intercept, `constant_column` and `means` are empty.
        constant_column, factor = np.split(factor, [basis.intercept_count], axis=1)
        means = constant_column.T @ factor / np.sum(constant_column**2, axis=0)[:, None]
        if intercept:
            factor -= constant_column * means
        columns, targets = np.split(factor, [rows.shape[1]], axis=1)
        tolerance = to_host(design.tolerance)[0, basis.intercept_count :]
        slopes = _solve_slopes(columns, targets, tolerance)

        intercepts = means @ np.vstack([-slopes, np.eye(target_count)])
        solution = np.vstack([intercepts, slopes]) * to_host(y_scale)
        solution[: basis.intercept_count] += to_host(y_offset)
        dtype = result_float(rows, y)
        return Coefficients.from_solution(basis, solution.T, dtype, column_names(X), origin)


def _compute_triangular_factor(
    design: DesignMatrix, y: Array, y_offset: Array, y_scale: Array
) -> np.ndarray:
    """Return the R factor, on the host, of the weighted columns beside the standardised targets."""
    xp = design.ctx.xp

    def factorise_tile(rows: slice) -> ArrayTuple:
        targets = ((float64(y[:, rows, :]) - y_offset) / y_scale).mT
        columns = design.apply_weights(xp.concat([design.get_columns(rows), targets], axis=1), rows)
        return (_compress_rows(to_host(columns)[0].T),)

    def merge_factors(left: ArrayTuple, right: ArrayTuple) -> ArrayTuple:
        return (_compress_rows(np.vstack([left[0], right[0]])),)

    return map_reduce(factorise_tile, design.tiles, design.ctx, merge_factors)[0]


def _compress_rows(rows: np.ndarray) -> np.ndarray:
    """Return an equivalent least-squares problem that has no more rows than columns."""
    n, column_count = rows.shape
    return np.linalg.qr(rows, mode="r") if n > column_count else rows


def _solve_slopes(columns: np.ndarray, targets: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return the slopes `(p, targets)`. A column whose norm is within its `tolerance` gets zero."""
    norms = np.linalg.norm(columns, axis=0)
    slopes = np.zeros((len(tolerance), targets.shape[1]))
    is_used = norms > tolerance
    if not is_used.any():
        return slopes
    unit_columns = (columns if is_used.all() else columns[:, is_used]) / norms[is_used]
    max_norm = norms.max()
    solutions = [_solve_with_working_sets(unit_columns, target / max_norm) for target in targets.T]
    slopes[is_used] = (np.array(solutions) * (max_norm / norms[is_used])).T
    return slopes


def _solve_with_working_sets(unit_columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Run `nnls` on the active columns and the most promising others, until no other would help.

    On its own, `nnls` reads all p columns in each iteration, though at most n of them are active.
    """
    n, p = unit_columns.shape
    max_iterations = _MAX_ITERATIONS_PER_COLUMN * p
    candidate_count = _CANDIDATES_PER_ROW * n
    if p <= candidate_count + n // 2:
        return nnls(unit_columns, target, maxiter=max_iterations)[0]

    slopes = np.zeros(p)
    correlations = target @ unit_columns
    noise = np.finfo(float).eps * n * np.linalg.norm(target)
    previous_norm = np.inf
    while True:
        candidates = np.argpartition(correlations, -candidate_count)[-candidate_count:]
        working_set = np.union1d(np.flatnonzero(slopes), candidates)
        slopes[working_set], residual_norm = nnls(
            unit_columns[:, working_set], target, maxiter=max_iterations
        )
        correlations = (target - unit_columns @ slopes) @ unit_columns
        if residual_norm >= previous_norm or correlations.max() <= noise:
            return slopes
        previous_norm = residual_norm
