"""Least squares on sparse rows, which stay sparse.

A few columns are solved directly, from their Gram matrix. Many are solved by conjugate gradients,
which need only products with the rows.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.arrays import result_float
from knn_xp.backend.inputs import as_targets, as_weights
from knn_xp.backend.threads import run_parallel
from knn_xp.least_squares.coefficients import Coefficients
from knn_xp.least_squares.sparse_columns import SparseColumns
from knn_xp.linalg.minimum_norm import reduce_to_minimum_norm
from knn_xp.linalg.polynomials import PolynomialBasis, check_intercept

_EPS = np.finfo(float).eps

# Up to this many columns the direct solver is faster, unless each target has many entries, both in
# all and for each row. Even then it costs no more than a short trial of the iterative solver.
_MAX_DIRECT_COLUMNS = 200
_MAX_DIRECT_ENTRIES = 100_000
_MAX_DIRECT_ENTRIES_PER_ROW = 2
_TRIAL_ITERATIONS = 30
_DIRECT_BYTES_PER_COLUMN_PAIR = 48

# The iteration limit, and the limit for each column if the Gram matrix would not fit in memory.
_MAX_ITERATIONS = 2000
_MAX_ITERATIONS_PER_COLUMN = 10
# On so few entries, this many iterations take milliseconds, so they aim for twice the digits.
_MAX_SMALL_PROBLEM_ENTRIES = 25_000
_HIGH_PRECISION_ITERATIONS = 100
# A column with this multiple of the median norm adds only (1 / 1e3)² to the norm of the slopes, so
# a larger ratio changes nothing.
_MAX_NORM_RATIO = 1e3

# Up to this squared condition number, the direct solution is too accurate to need refinement.
_MAX_UNREFINED_CONDITION = 1e3
_MAX_REFINEMENTS = 4


def fit_sparse(
    X: Any, y: Any, weights: Any, ctx: Context, *, intercept: bool, tol: float
) -> tuple[Coefficients, bool]:
    """Fit `y` `(n,)` or `(n, targets)` to finite CSR rows. Also return whether that converged."""
    check_intercept(intercept, 1)
    intercept = bool(intercept)
    y = as_targets(y, X, ctx)[0]
    p = X.shape[1]
    target_count = y.shape[1]
    dtype = result_float(X.data, y)
    weights = np.ones(len(y)) if weights is None else as_weights(weights, X, ctx)
    is_counted = weights > 0
    if not is_counted.all():
        X = X[is_counted]
        y = y[is_counted]
        weights = weights[is_counted]
    weights = weights / weights.max()
    weights /= weights.sum()

    columns = SparseColumns(X, weights, intercept, ctx)
    y_offset = weights @ y if intercept else np.zeros(target_count)
    targets = np.subtract(y.T, y_offset[:, None], order="C")
    y_scale = np.maximum(abs(targets).max(axis=1), 1e-300)
    targets /= y_scale[:, None]
    if len(columns.indices):
        slopes, has_converged = _solve_slopes(columns, targets, tol, ctx)
    else:
        slopes = np.zeros((target_count, 0))
        has_converged = True

    # Column 0 of the solution is the intercept.
    solution = np.zeros((target_count, 1 + p))
    solution[:, 0] = y_offset
    solution[:, 1 + columns.indices] = slopes * y_scale[:, None]
    solution[:, 0] -= solution[:, 1 + columns.indices] @ columns.means
    scale = np.ones(p)
    scale[columns.indices] = columns.norms
    basis = PolynomialBasis(
        degree=1,
        has_intercept=intercept,
        is_chebyshev=False,
        centre=columns.centre[None],
        scale=scale[None],
        resolution=np.zeros((1, p)),
        ctx=ctx,
    )
    fit = Coefficients.from_solution(basis, solution[:, basis.first_monomial :], dtype)
    return fit, has_converged


def _solve_slopes(
    columns: SparseColumns, targets: np.ndarray, tol: float, ctx: Context
) -> tuple[np.ndarray, bool]:
    """Choose a solver. Return the slopes `(targets, columns)`, and whether they converged."""
    n = len(columns.weights)
    column_count = len(columns.indices)
    has_few_columns = column_count <= _MAX_DIRECT_COLUMNS
    max_direct_entries = max(_MAX_DIRECT_ENTRIES, _MAX_DIRECT_ENTRIES_PER_ROW * n) * len(targets)
    if has_few_columns and columns.entry_count <= max_direct_entries:
        return _solve_directly(columns, targets, tol, ctx), True

    direct_bytes = _DIRECT_BYTES_PER_COLUMN_PAIR * column_count**2
    can_solve_directly = has_few_columns or direct_bytes <= ctx.memory
    if has_few_columns:
        max_iterations = _TRIAL_ITERATIONS
    elif can_solve_directly:
        max_iterations = _MAX_ITERATIONS
    else:
        max_iterations = max(_MAX_ITERATIONS, _MAX_ITERATIONS_PER_COLUMN * min(n, column_count))

    def solve_target(target: np.ndarray) -> _IterativeSolution:
        return _solve_iteratively(columns, target, tol, max_iterations, is_trial=has_few_columns)

    solutions = run_parallel(solve_target, list(targets), ctx.threads // len(columns.blocks))
    has_converged = all(solution.has_converged for solution in solutions)
    is_minimum_norm = all(solution.is_minimum_norm for solution in solutions)
    if (has_converged and is_minimum_norm) or not can_solve_directly:
        return np.array([solution.slopes for solution in solutions]), has_converged
    return _solve_directly(columns, targets, tol, ctx), True


class _IterativeSolution(NamedTuple):
    slopes: np.ndarray
    has_converged: bool
    is_minimum_norm: bool


def _solve_iteratively(
    columns: SparseColumns, target: np.ndarray, tol: float, max_iterations: int, *, is_trial: bool
) -> _IterativeSolution:
    """Run conjugate gradients in raw units, and then continue on standardised columns.

    The method finds the minimum-norm slopes in the units that it is given, so raw units come first.
    There it may overlook a column of small norm, which the second run corrects. A trial stops at
    its first failure, because the direct solver then takes over.
    """
    solver = _ConjugateGradients(columns, target, tol)
    norm_ratios = np.minimum(columns.norms / np.median(columns.norms), _MAX_NORM_RATIO)
    is_minimum_norm = solver.run_iterations(norm_ratios**2, min(max_iterations, _MAX_ITERATIONS))
    if is_trial and not is_minimum_norm:
        return _IterativeSolution(solver.slopes, has_converged=False, is_minimum_norm=False)
    has_converged = solver.run_iterations(1.0, max_iterations)
    return _IterativeSolution(solver.slopes, has_converged, is_minimum_norm)


class _ConjugateGradients:
    """Preconditioned conjugate gradients on the normal equations of one target."""

    def __init__(self, columns: SparseColumns, target: np.ndarray, tol: float) -> None:
        self.columns = columns
        self.tol = tol
        self.slopes = np.zeros(len(columns.indices))
        self.residual_moments = columns.compute_moments(target)
        """The weighted products of the columns with the residuals: the negative gradient."""
        self.total_squares = columns.weights @ target**2
        self.residual_squares = self.total_squares
        self.relative_error = 256 * _EPS + columns.relative_error
        max_squares = max(self.total_squares, self.residual_moments @ self.residual_moments)
        self.gradient_noise = self.relative_error**2 * max_squares

    def run_iterations(self, preconditioner: np.ndarray | float, max_iterations: int) -> bool:
        """Continue from `slopes` with a diagonal `preconditioner`. Return True on convergence."""
        is_small_problem = self.columns.entry_count <= _MAX_SMALL_PROBLEM_ENTRIES
        noise = self.gradient_noise * np.max(preconditioner)
        direction = np.zeros_like(self.slopes)
        descent = np.empty_like(self.slopes)  # Reused, since wide rows make it large.
        previous_squares = np.inf
        for iteration in range(max_iterations):
            np.multiply(preconditioner, self.residual_moments, out=descent)
            gradient_squares = self.residual_moments @ descent
            is_high_precision = is_small_problem and iteration < _HIGH_PRECISION_ITERATIONS
            tolerance = self.tol ** (4 if is_high_precision else 2)
            # The residuals must be small, or orthogonal to every column. `residual_squares` is
            # updated by subtraction, so it cannot show less than its rounding error.
            known_squares = max(self.residual_squares, self.relative_error * self.total_squares)
            is_small = known_squares < tolerance * self.total_squares
            is_orthogonal = gradient_squares <= max(tolerance * self.residual_squares, noise)
            if is_small or is_orthogonal:
                return True

            direction *= gradient_squares / previous_squares
            direction += descent
            gram_product = self.columns.multiply_gram(direction)
            step = gradient_squares / (direction @ gram_product)
            self.slopes += np.multiply(step, direction, out=descent)
            gram_product *= step
            self.residual_moments -= gram_product
            self.residual_squares -= step * gradient_squares
            previous_squares = gradient_squares
        return False


def _solve_directly(
    columns: SparseColumns, targets: np.ndarray, tol: float, ctx: Context
) -> np.ndarray:
    """Solve with the eigenvectors of the Gram matrix. Iterative refinement restores lost digits."""
    eigenvalues, eigenvectors = np.linalg.eigh(columns.compute_gram())
    # The rounding of the Gram matrix hides any smaller eigenvalue.
    threshold = max(tol**2, columns.relative_error + 16 * _EPS * eigenvalues[-1])
    is_kept = eigenvalues > threshold
    min_eigenvalue = eigenvalues[is_kept].min(initial=1.0)
    transform = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])

    def fit_vectors(vectors: Iterable[np.ndarray]) -> np.ndarray:
        moments = np.array([columns.compute_moments(vector) for vector in vectors])
        return moments @ transform @ transform.T

    slopes = fit_vectors(targets)
    if eigenvalues[-1] > _MAX_UNREFINED_CONDITION * min_eigenvalue:
        for _ in range(_MAX_REFINEMENTS):
            correction = fit_vectors(
                target - columns.multiply_vector(target_slopes)
                for target, target_slopes in zip(targets, slopes, strict=True)
            )
            slopes += correction
            if (abs(correction).max(axis=1) <= 1e-9 * abs(slopes).max(axis=1)).all():
                break
    if is_kept.all():
        return slopes

    # The fitted values of a random combination of the null vectors measure their error.
    null_vectors = eigenvectors.T[~is_kept]
    probe = np.random.default_rng(0).normal(size=len(null_vectors)) @ null_vectors
    probe_norm = np.linalg.norm(columns.weights**0.5 * columns.multiply_vector(probe))
    null_error = min(probe_norm / min_eigenvalue**0.5, threshold**0.5)
    scale = columns.norms[None]
    basis = PolynomialBasis(
        degree=1,
        has_intercept=False,
        is_chebyshev=False,
        centre=np.zeros_like(scale),
        scale=scale,
        resolution=np.full_like(scale, null_error),
        ctx=ctx,
    )
    return reduce_to_minimum_norm(slopes[None], null_vectors[None], basis)[0]
