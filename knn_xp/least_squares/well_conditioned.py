"""Unweighted linear fits that need none of the general solver's safeguards.

If no column is nearly constant, of extreme scale or nearly collinear, and no row has a leverage
near 1, the centred rows can be multiplied as they are. That spares the search for each column's
range, a transposed copy in each pass, and half of the array operations.
"""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.rounding import get_tolerances, is_single_precision
from knn_xp.least_squares.high_leverage import MIN_HIGH_LEVERAGE
from knn_xp.linalg.design_matrix import RowOutputs
from knn_xp.linalg.orthogonal import MAX_ACCURATE_GROWTH, invert_factor
from knn_xp.linalg.polynomials import PolynomialBasis
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows, subtract_centre
from knn_xp.linalg.standardisation import has_plain_moments

# Up to this squared condition number, rounding noise in the features cannot affect a fit, and nor
# can a `tol` up to the next limit.
_MAX_GROWTH = 1e5
_MAX_TOL = 1e-5
# The rounding error of a mean is ignored, so it must be far below the standard deviation.
_MIN_RELATIVE_DEVIATION = 1e-3
# Columns that reproduce this fraction of a constant's squared norm may hold an implicit intercept.
_MAX_CONSTANT_FRACTION = 1 - 1e-6
# With more tiles of rows than this, a sample of the rows is tried first.
_MAX_UNSAMPLED_TILES = 8


class WellConditionedFit(NamedTuple):
    basis: PolynomialBasis
    transform: Array
    """`(batch | 1, terms, terms)`."""
    effects: Array
    """`(batch, terms, targets)`: the coordinates of the centred y on the orthonormal functions."""
    coef: Array
    """`(batch, targets, terms)`, on `basis`."""
    residual_squares: Array
    """`(batch, targets)`."""


class _Factors(NamedTuple):
    """With an intercept, norms and products are those of the centred columns."""

    norms: Array
    """`(batch | 1, 1, p)`."""
    transform: Array
    """`(batch | 1, p, p)`: it makes the centred columns orthonormal, in their own units."""
    moments: Array
    """`(batch, p, targets)`: X'y."""
    needs_second_pass: bool


def can_be_well_conditioned(X: Array, tol: float) -> bool:
    """Return False if the shape, the type or `tol` already rules out `fit_well_conditioned`."""
    _, n, p = X.shape
    return n > p + 1 and tol <= _MAX_TOL and not is_single_precision(X)


@np.errstate(all="ignore")  # Sums that overflow fail the checks.
def fit_well_conditioned(
    X: Array, y: Array, intercept: bool, out: RowOutputs, ctx: Context
) -> WellConditionedFit | None:
    """Fit `y` `(batch | 1, n, targets)` to `X` `(batch | 1, n, p)`, and fill `out`.

    Returns None if any member needs the general solver.
    """
    xp = ctx.xp
    batch, n, target_count = out.fitted.shape
    p = X.shape[2]
    row_tiles = split_rows(batch, n, p + target_count, ctx)
    if len(row_tiles) > _MAX_UNSAMPLED_TILES:
        sample = slice(None, None, min(len(row_tiles), max(1, n // (8 * p))))
        sample_tiles = split_rows(batch, y[:, sample, :].shape[1], p + target_count, ctx)
        sample_rows = _CentredRows(X[:, sample, :], y[:, sample, :], intercept, sample_tiles, ctx)
        if sample_rows.factorise() is None:
            return None

    rows = _CentredRows(X, y, intercept, row_tiles, ctx)
    factors = rows.factorise()
    if factors is None:
        return None
    transform = factors.transform
    if factors.needs_second_pass:
        transform = invert_factor(rows.compute_gram(transform), ctx)[0] @ transform
    effects = transform @ factors.moments
    slopes = effects.mT @ transform
    correction, residual_sums, residual_squares = rows.write_outputs(transform, slopes, out)
    if not bool(xp.max(out.leverage) <= MIN_HIGH_LEVERAGE):
        return None

    scale = factors.norms / n**0.5
    coef = (slopes + correction) * scale
    transform = transform * scale
    centre = rows.x_mean if intercept else xp.zeros_like(scale)
    resolution = (abs(centre) / scale + 1) * get_tolerances(X).representation
    if intercept:
        coef = xp.concat([rows.y_mean.mT + residual_sums[:, :, None] / n, coef], axis=2)
        effects = xp.concat([ctx.zeros((batch, 1, target_count)), effects], axis=1)
        slope_transform = transform
        transform = ctx.zeros((scale.shape[0], p + 1, p + 1))
        transform[:, 0, 0] = n**-0.5
        transform[:, 1:, 1:] = slope_transform
    basis = PolynomialBasis(
        degree=1,
        has_intercept=intercept,
        is_chebyshev=False,
        centre=centre[:, 0, :],
        scale=scale[:, 0, :],
        resolution=resolution[:, 0, :],
        ctx=ctx,
    )
    return WellConditionedFit(basis, transform, effects, coef, residual_squares)


class _CentredRows:
    """Tiled passes over X and y, less their means if there is an `intercept`."""

    def __init__(
        self, X: Array, y: Array, intercept: bool, row_tiles: list[slice], ctx: Context
    ) -> None:
        self._X = X
        self._y = y
        self._intercept = intercept
        self._tiles = row_tiles
        self._ctx = ctx
        self._cached_tile: ArrayTuple | None = None
        self.x_mean, self.y_mean = map_reduce(self._average_tile, row_tiles, ctx)

    def factorise(self) -> _Factors | None:
        """Make one pass of Cholesky QR, or return None if the columns fail a check."""
        ctx = self._ctx
        xp = ctx.xp
        n = self._X.shape[1]
        gram, moments, y_squares = map_reduce(self._multiply_tile, self._tiles, ctx)
        norms = xp.sqrt(xp.linalg.diagonal(gram))[:, None, :]
        means = xp.concat([self.x_mean, self.y_mean], axis=None)
        deviations = xp.concat([norms, xp.sqrt(y_squares)], axis=None) / n**0.5
        min_ratio = _MIN_RELATIVE_DEVIATION if self._intercept else 0.0
        if not has_plain_moments(means, deviations, min_ratio, ctx):
            return None

        inverse, is_accepted = invert_factor(gram / (norms.mT * norms), ctx)
        growth = float(xp.max(xp.where(is_accepted, xp.vecdot(inverse, inverse), xp.inf)))
        if not growth <= _MAX_GROWTH:
            return None
        transform = inverse / norms
        if not self._intercept:
            constant = self.x_mean @ transform.mT
            if n * float(xp.max(xp.vecdot(constant, constant))) > _MAX_CONSTANT_FRACTION:
                return None
        return _Factors(norms, transform, moments, growth > MAX_ACCURATE_GROWTH)

    def compute_gram(self, transform: Array) -> Array:
        """Return the Gram matrix of the columns after `transform`."""

        def compute_tile(rows: slice) -> ArrayTuple:
            functions = self._get_tile(rows)[0] @ transform.mT
            return (functions.mT @ functions,)

        return map_reduce(compute_tile, self._tiles, self._ctx)[0]

    def write_outputs(self, transform: Array, slopes: Array, out: RowOutputs) -> ArrayTuple:
        """Fill `out`. Return the residuals' own slopes, their sums and their sums of squares."""
        xp = self._ctx.xp
        constant_leverage = 1 / self._X.shape[1] if self._intercept else 0.0

        def write_tile(rows: slice) -> ArrayTuple:
            X, y = self._get_tile(rows)
            fitted = slopes @ X.mT
            residuals = y.mT - fitted
            functions = transform @ X.mT
            coordinates = residuals @ functions.mT
            functions *= functions
            out.leverage[:, rows] = xp.sum(functions, axis=1) + constant_leverage
            out.fitted[:, rows, :] = fitted.mT + self.y_mean if self._intercept else fitted.mT
            out.residuals[:, rows, :] = residuals.mT
            return coordinates, xp.sum(residuals, axis=2), xp.vecdot(residuals, residuals)

        coordinates, sums, squares = map_reduce(write_tile, self._tiles, self._ctx)
        return coordinates @ transform, sums, squares

    def _average_tile(self, rows: slice) -> ArrayTuple:
        ctx = self._ctx
        shape = (1, 1, rows.stop - rows.start)
        fractions = ctx.xp.full(
            shape, 1 / self._X.shape[1], dtype=ctx.xp.float64, device=ctx.device
        )
        return fractions @ float64(self._X[:, rows, :]), fractions @ float64(self._y[:, rows, :])

    def _multiply_tile(self, rows: slice) -> ArrayTuple:
        X, y = self._get_tile(rows)
        return X.mT @ X, X.mT @ y, self._ctx.xp.vecdot(y.mT, y.mT)

    def _get_tile(self, rows: slice) -> ArrayTuple:
        if self._cached_tile is not None:
            return self._cached_tile
        X = float64(self._X[:, rows, :])
        y = float64(self._y[:, rows, :])
        if self._intercept:
            X = subtract_centre(X, self.x_mean, self._ctx)
            y = y - self.y_mean
        if len(self._tiles) == 1:
            self._cached_tile = (X, y)
        return X, y
