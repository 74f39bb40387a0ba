"""Fast paths for one linear fit: prediction in raw units, and ridge from a single linear system."""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.linalg.cholesky import set_diagonal, solve_positive_definite
from knn_xp.linalg.polynomials import is_wide
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows, subtract_centre

# Solving for a few random right sides of about unit size estimates how much a system amplifies
# rounding errors. Above the maximum growth, the solution is rejected.
_PROBE_COUNT = 3
_MAX_GROWTH = 1e4
# A column that varies by less than this fraction of its mean loses digits to the mean's rounding.
_MIN_RELATIVE_DEVIATION = 1e-4
_MIN_ALPHA = 1e-200
# Centring the Gram matrix instead of the rows loses a digit if the mean makes up this fraction.
_MAX_MEAN_FRACTION = 0.9
# The size of the buffer for centred queries.
_BUFFER_VALUE_COUNT = 2**14
_MIN_BUFFER_ROWS = 16


class Plane(NamedTuple):
    """The affine function `level + (x - centre) @ slopes`."""

    level: Array
    """`(targets,)`."""
    centre: Array
    """`(p,)`, or None for zero."""
    slopes: Array
    """`(p, targets)`."""

    def evaluate(self, queries: Array, ctx: Context) -> Array:
        """Return the values `(batch, m, targets)` at `queries` `(batch, m, p)`."""
        batch, m, p = queries.shape
        rows = float64(ctx.xp.reshape(queries, (-1, p)))
        if self.centre is None:
            values = rows @ self.slopes
        elif ctx.xp is np and rows.flags.c_contiguous and rows.size > _BUFFER_VALUE_COUNT:
            values = _multiply_centred_rows(rows, self.centre, self.slopes)
        else:
            values = subtract_centre(rows, self.centre, ctx) @ self.slopes
        values += self.level
        return ctx.xp.reshape(values, (batch, m, values.shape[1]))


@np.errstate(all="ignore")  # A result that overflows is rejected.
def fit_ridge_plane(X: Array, y: Array, weights: Array, alpha: float, ctx: Context) -> Plane | None:
    """Minimise Σ w r² + `alpha`·‖slopes‖², for `X` `(n, p)` and `y` `(n, targets)`.

    Returns None if the normal equations would lose too many digits.
    """
    if alpha < _MIN_ALPHA:
        return None
    xp = ctx.xp
    n, p = X.shape
    problem = _CentredProblem(X, y, weights, ctx)
    min_squares = problem.total_weight * (_MIN_RELATIVE_DEVIATION * problem.centre) ** 2

    if not is_wide(n, p + 1):
        slopes, column_squares = problem.solve_primal(alpha)
    elif (
        weights is None and xp.all(alpha > min_squares) and _is_near_origin(X, problem.centre, ctx)
    ):
        slopes = _solve_dual_without_copy(X, y - problem.level, alpha, ctx)
        return None if slopes is None else Plane(problem.level, problem.centre, slopes)
    else:
        slopes, column_squares = problem.solve_dual(alpha)

    if not bool(xp.all(column_squares + alpha > min_squares)) or slopes is None:
        return None
    return Plane(problem.level, problem.centre, slopes)


class _CentredProblem:
    """A ridge problem with the weighted means `centre` of X and `level` of y removed.

    Each solver returns the slopes or None, and each centred column's weighted sum of squares.
    """

    def __init__(self, X: Array, y: Array, weights: Array, ctx: Context) -> None:
        n, p = X.shape
        self.X = X
        self.y = y
        self.ctx = ctx
        self.is_weighted = weights is not None
        self.weights = ctx.zeros(n) + 1 if weights is None else weights
        self.total_weight = ctx.xp.sum(self.weights)
        self.tiles = split_rows(1, n, p + y.shape[1], ctx)
        (column_sums,) = map_reduce(self._sum_columns, self.tiles, ctx)
        self.centre = column_sums / self.total_weight
        self.level = self.weights @ y / self.total_weight

    def solve_primal(self, alpha: float) -> tuple[Array | None, Array]:
        """Solve the p × p normal equations."""
        xp = self.ctx.xp
        gram, moments = map_reduce(self._compute_products, self.tiles, self.ctx)
        column_squares = xp.asarray(xp.linalg.diagonal(gram), copy=True)
        return _solve_shifted(gram, moments, alpha, self.ctx), column_squares

    def solve_dual(self, alpha: float) -> tuple[Array | None, Array]:
        """Solve the n × n system for the coefficients of the rows."""
        xp = self.ctx.xp
        n = self.X.shape[0]
        rows, targets = self._compute_centred_rows(slice(0, n))
        column_squares = xp.vecdot(rows, rows, axis=-2)
        root_weights = xp.sqrt(self.weights)
        gram = rows @ rows.T
        # Centring removed the direction `root_weights` from the rows and from y, so its eigenvalue
        # is arbitrary. It gets the mean eigenvalue.
        multiplier = xp.sum(column_squares) / n / self.total_weight
        gram += (root_weights * multiplier)[:, None] * root_weights
        dual_coef = _solve_shifted(gram, targets, alpha, self.ctx)
        slopes = None if dual_coef is None else (dual_coef.T @ rows).T
        return slopes, column_squares

    def _sum_columns(self, rows: slice) -> ArrayTuple:
        return (self.weights[rows] @ float64(self.X[rows, :]),)

    def _compute_centred_rows(self, rows: slice) -> ArrayTuple:
        """Return `rows` of X and of y, centred and multiplied by the root of their weights."""
        X = subtract_centre(float64(self.X[rows, :]), self.centre, self.ctx)
        y = self.y[rows, :] - self.level
        if not self.is_weighted:
            return X, y
        root_weights = self.ctx.xp.sqrt(self.weights[rows, None])
        return X * root_weights, y * root_weights

    def _compute_products(self, rows: slice) -> ArrayTuple:
        X, y = self._compute_centred_rows(rows)
        return X.T @ X, (y.T @ X).T


def _is_near_origin(X: Array, centre: Array, ctx: Context) -> bool:
    """Return True if the Gram matrix of the uncentred rows `X` is accurate enough to centre."""
    xp = ctx.xp
    if X.dtype != xp.float64:
        return False
    return bool(centre @ centre < _MAX_MEAN_FRACTION * xp.mean(xp.vecdot(X, X)))


def _solve_dual_without_copy(X: Array, y: Array, alpha: float, ctx: Context) -> Array | None:
    """Return the slopes of an unweighted fit to centred `y`, by centring the Gram matrix."""
    xp = ctx.xp
    n = X.shape[0]
    gram = X @ X.T
    row_means = xp.mean(gram, axis=1)
    # The direction that centring removes gets about the mean eigenvalue.
    mean_eigenvalue = xp.mean(xp.linalg.diagonal(gram) - row_means)
    shifts = row_means - xp.mean(row_means) / 2 - mean_eigenvalue / (2 * n)
    gram -= shifts
    gram -= shifts[:, None]
    dual_coef = _solve_shifted(gram, y, alpha, ctx)
    if dual_coef is None:
        return None
    return ((dual_coef - xp.mean(dual_coef, axis=0)).T @ X).T


def _solve_shifted(gram: Array, right_sides: Array, alpha: float, ctx: Context) -> Array | None:
    """Return (`gram` + `alpha`·I)⁻¹ `right_sides`, or None if that is ill-conditioned.

    `gram` is overwritten.
    """
    xp = ctx.xp
    scales = (xp.linalg.diagonal(gram) + alpha)[:, None] ** -0.5
    gram *= scales
    gram *= scales.T
    set_diagonal(gram, 1.0, ctx)
    probes = ctx.asarray(np.random.default_rng(0).normal(size=(gram.shape[0], _PROBE_COUNT)))
    stacked = xp.concat([probes, right_sides * scales], axis=1)
    try:
        stacked = solve_positive_definite(gram, stacked, ctx)
    except np.linalg.LinAlgError:
        return None
    growth = xp.linalg.vector_norm(stacked[:, :_PROBE_COUNT]) / _PROBE_COUNT**0.5
    solution = stacked[:, _PROBE_COUNT:] * scales
    return solution if growth <= _MAX_GROWTH and xp.all(xp.isfinite(solution)) else None


def _multiply_centred_rows(rows: np.ndarray, centre: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return `(rows - centre) @ slopes`, through one buffer that stays in the cache."""
    n, p = rows.shape
    block_size = min(n, max(_MIN_BUFFER_ROWS, _BUFFER_VALUE_COUNT // p))
    centres = np.tile(centre, (block_size, 1))
    values = np.empty((n, slopes.shape[1]))
    buffer = np.empty_like(centres)
    last_start = n - block_size  # The last block may overlap the one before it.
    for start in [*range(0, last_start, block_size), last_start]:
        block = slice(start, start + block_size)
        np.subtract(rows[block], centres, buffer)
        np.dot(buffer, slopes, values[block])
    return values
