"""The settings of a linear model, and its centred training rows."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.kernels import registry
from knn_xp.linalg.monomials import build_factor_indices

# A column that varies by less than this fraction of its mean loses digits to the mean's rounding.
_MIN_RELATIVE_DEVIATION = 1e-5
_MIN_COLUMN_SQUARES = 1e-200


class LinearSettings(NamedTuple):
    """Setting s minimises Σ r² + `alphas[s]`·‖slopes‖² on the first `feature_counts[s]` columns.

    Those are the monomials up to `degree` other than the constant. Settings differ in their alphas
    or in their counts, and not in both.
    """

    alphas: np.ndarray
    feature_counts: np.ndarray
    intercept: bool
    is_standardised: bool = False
    degree: int = 1

    @property
    def max_feature_count(self) -> int:
        return int(self.feature_counts.max())

    @property
    def is_nested(self) -> bool:
        return bool(np.ptp(self.feature_counts))

    def find_wide_settings(self, n: int) -> np.ndarray:
        """Mark the settings with more terms than rows. They solve an n × n system."""
        return self.feature_counts + self.intercept > n

    def select_settings(self, mask: np.ndarray) -> "LinearSettings":
        return self._replace(alphas=self.alphas[mask], feature_counts=self.feature_counts[mask])

    def create_feature_mask(self, ctx: Context) -> Array:
        """Return `(settings, columns)`: 1.0 where a setting uses a column, and otherwise 0.0."""
        is_used = np.arange(self.max_feature_count) < self.feature_counts[:, None]
        return ctx.asarray(is_used.astype(float))

    def expand_features(self, X: Array, ctx: Context) -> Array:
        """Return the columns `(batch, m, max_feature_count)` at the rows `X`."""
        xp = ctx.xp
        if self.degree == 1:
            return float64(X[:, :, : self.max_feature_count])
        X = float64(X)
        powers = [xp.ones_like(X[:, :, :1]), X]
        for _ in range(1, self.degree):
            powers.append(powers[-1] * X)
        table = xp.concat(powers, axis=2)
        factor_indices = build_factor_indices(X.shape[2], self.degree)[:, 1:]
        factors = (xp.take(table, ctx.asarray(indices), axis=2) for indices in factor_indices)
        return functools.reduce(operator.mul, factors)


class CentredRows(NamedTuple):
    """Without an intercept, nothing is subtracted. If the settings say so, X is standardised."""

    X: Array
    """`(batch, n, p)`."""
    y: Array
    """`(batch, n)`."""
    levels: Array
    """`(batch,)`: what was subtracted from y."""
    means: Array
    """`(batch, 1, p)`: what was subtracted from X."""
    inverse_deviations: Array | None
    """`(batch, 1, p)`: what multiplied it then."""
    is_accurate: Array
    """The result of `has_varying_columns`."""


def subtract_column_means(
    settings: LinearSettings, X: Array, y: Array, ctx: Context
) -> CentredRows:
    """Centre the monomials `X` `(batch, n, p)` and the targets `y` `(batch, n)`."""
    xp = ctx.xp
    n = X.shape[1]
    mean_weights = xp.full((1, n), settings.intercept / n, dtype=xp.float64, device=ctx.device)
    means = mean_weights @ X
    levels = y @ mean_weights.T
    X = X - means
    squares = xp.ones_like(mean_weights) @ (X * X)
    inverse_deviations = None
    if settings.is_standardised:
        inverse_deviations = xp.sqrt(n / squares)
        X *= inverse_deviations
    is_accurate = has_varying_columns(squares, means, n, ctx)
    return CentredRows(X, y - levels, levels[:, 0], means, inverse_deviations, is_accurate)


def has_varying_columns(squares: Array, means: Array, n: int, ctx: Context) -> Array:
    """Return a 0-d array: whether every centred column's sum of `squares` is beyond rounding."""
    min_squares = n * _MIN_RELATIVE_DEVIATION**2 * means * means + _MIN_COLUMN_SQUARES
    return ctx.xp.all(squares > min_squares)


def compute_products(X: Array, y: Array, is_centred: bool, ctx: Context) -> tuple[Array, Array]:
    """`RidgeKernel.compute_products`, in array code unless the kernel is loaded and faster."""
    xp = ctx.xp
    kernel = kernels.find_kernel(registry.RIDGE, ctx)
    result = None if kernel is None else kernel.compute_products(X, y, is_centred, ctx)
    if result is not None:
        return result
    columns = xp.concat([X, y[:, :, None]], axis=2)
    n = columns.shape[1]
    means = xp.full((1, n), is_centred / n, dtype=xp.float64, device=ctx.device) @ columns
    columns -= means
    return means[:, 0, :], columns.mT @ columns
