"""From training rows to standardised least-squares problems with at most p + 1 rows.

A solver reads the rows only through inner products, which an orthogonal transformation preserves.
So tall rows are replaced by their coordinates on an orthonormal basis of the columns. Unlike a Gram
matrix, those do not square the condition number.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.rounding import estimate_representation_error
from knn_xp.backend.tiles import fill_tiles
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.sparse_regression import CorrelationKernel, Regressions
from knn_xp.linalg.orthogonal import multiply_lower_triangular, orthonormalize
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows
from knn_xp.linalg.standardisation import (
    ColumnMoments,
    compute_column_moments,
    compute_row_fractions,
    has_plain_moments,
    subtract_mean,
)
from knn_xp.models.sparse_regression import correlations
from knn_xp.models.training import Training

# The rounding error of a standardised column that the arithmetic of a fit may accumulate.
_MIN_TOLERANCE = 1e-12
# Plain sums give a column's standard deviation if it is above this fraction of the mean.
_MIN_RELATIVE_DEVIATION = 1e-4
# A basis that is a product with the columns has rounding errors of its largest coefficient times
# eps. They affect all coefficients of a fit, even those that the rows determine well.
_MAX_TRANSFORM_ENTRY = 1e4
# With more columns, BLAS is as fast as the kernel.
_MAX_KERNEL_COLUMNS = 640


class Compression(NamedTuple):
    problems: Regressions
    """One for each target of each member, with the targets varying fastest. `X` and `tolerances`
    have one entry for each member, or a single one."""
    features: ColumnMoments
    targets: ColumnMoments
    is_well_conditioned: bool = False
    """Whether each X is a Cholesky factor within `MAX_GROWTH`."""


def compress_training(data: Training, ctx: Context) -> Compression:
    """Centre the columns of X and y, scale them to unit weighted variance, and drop spare rows."""
    _, n, p = data.X.shape
    y = data.targets(ctx)
    compression = _compress_correlations(data, y, ctx) if is_tall(n, p) else None
    if compression is not None:
        return compression

    # Only features are searched for rounding noise.
    targets = compute_column_moments(y, data.weights, replace(ctx, continuous_features=True))
    rows = _WeightedRows(data, y, targets, ctx)
    features = compute_column_moments(data.X, data.weights, ctx)
    tolerances = _estimate_tolerances(data, features, ctx)
    if is_tall(n, p):
        gram, moments = rows.compute_products(features)
        problems = rows.project_columns(features, gram, moments, tolerances)
    else:
        problems = rows.standardise_all(features, tolerances)
    return Compression(problems, features, targets)


def is_tall(n: int, p: int) -> bool:
    """Return whether `n` rows of `p` features are replaced by `p` rows."""
    return n > p + 1


def _compress_correlations(data: Training, y: Array, ctx: Context) -> Compression | None:
    """Compress tall rows from plain sums, or return None if those cannot give the moments."""
    _, _, p = data.X.shape
    columns = _arrange_targets(y, _count_designs(data), ctx)
    kernel = _find_correlation_kernel(data.X, columns, ctx) or correlations
    mean, deviation, matrix = kernel.compute_correlations(data.X, columns, data.weights, ctx)
    if not has_plain_moments(mean, deviation, _MIN_RELATIVE_DEVIATION, ctx):
        return None
    features = ColumnMoments(mean[:, :p], ctx.zeros((1, p)), deviation[:, :p])
    targets = ColumnMoments(
        mean=ctx.xp.reshape(mean[:, p:], (-1, data.width)),
        mean_correction=ctx.zeros((1, data.width)),
        standard_deviation=ctx.xp.reshape(deviation[:, p:], (-1, data.width)),
    )
    tolerances = _estimate_tolerances(data, features, ctx)
    factor = kernel.factorise_correlations(matrix, ctx)
    if factor is None:
        rows = _WeightedRows(data, y, targets, ctx)
        problems = rows.project_columns(features, matrix[:, :, :p], matrix[:, :, p:], tolerances)
        return Compression(problems, features, targets)
    problems = _create_problems(
        factor[:, :, :p], factor[:, :, p:], tolerances, ctx, is_triangular=True
    )
    return Compression(problems, features, targets, is_well_conditioned=True)


def _find_correlation_kernel(X: Array, y: Array, ctx: Context) -> CorrelationKernel | None:
    batch, n, p = X.shape
    if p + y.shape[2] > _MAX_KERNEL_COLUMNS or batch != y.shape[0]:
        return None
    # The kernel reads contiguous float64, and any other X would be copied whole.
    is_readable = ctx.xp is np and X.dtype == np.float64 and X.flags.c_contiguous
    if not is_readable and 8 * batch * n * p > ctx.memory // 2:
        return None
    seconds_saved = 2e-4 + batch * p * (2e-9 * n + 3e-8 * p)
    return kernels.find_kernel(registry.CORRELATIONS, ctx, seconds_saved=seconds_saved)


def _count_designs(data: Training) -> int:
    """Return the size of the batch of weighted features: 1 if all members share them."""
    return data.X.shape[0] if data.weights is None else max(data.X.shape[0], data.weights.shape[0])


def _arrange_targets(y: Array, design_count: int, ctx: Context) -> Array:
    """Return `y` as `(design_count, n, any)`. Members that share a design become its targets."""
    xp = ctx.xp
    if design_count > 1:
        return xp.broadcast_to(y, (design_count, *y.shape[1:]))
    return xp.reshape(xp.permute_dims(y, (1, 0, 2)), (1, y.shape[1], -1))


def _create_problems(
    X: Array, y: Array, tolerances: Array, ctx: Context, *, is_triangular: bool = False
) -> Regressions:
    """Return a problem for each column of `y` `(x_batch, k, any)`."""
    return Regressions(X, ctx.xp.reshape(y.mT, (-1, X.shape[1])), tolerances, is_triangular)


def _estimate_tolerances(data: Training, features: ColumnMoments, ctx: Context) -> Array:
    """Return `Regressions.tolerances`."""
    deviation = features.standard_deviation
    magnitude = abs(features.mean) + deviation
    error = estimate_representation_error(data.X, data.weights, magnitude, deviation, ctx)
    # A column that varies is never mistaken for its own rounding error.
    relative_error = ctx.xp.minimum(error * features.compute_inverse_deviations(ctx), 0.1)
    return relative_error + _MIN_TOLERANCE


class _WeightedRows:
    """Tiled passes over the rows, each multiplied by the root of its fraction of the weight.

    If all members share one X, their targets are treated as the targets of a single member.
    """

    def __init__(self, data: Training, y: Array, targets: ColumnMoments, ctx: Context) -> None:
        _, n, p = data.X.shape
        self._data = data
        self._y = y
        self._targets = targets
        self._ctx = ctx
        self._fractions = compute_row_fractions(data.weights, n, ctx)
        self._x_batch = _count_designs(data)
        column_count = p + data.width * data.batch // self._x_batch
        self._tiles = split_rows(self._x_batch, n, column_count, ctx)

    def standardise_all(self, features: ColumnMoments, tolerances: Array) -> Regressions:
        """Return the problems on the standardised rows themselves."""
        n = self._data.X.shape[1]

        def standardise_tile(_: slice, rows: slice) -> tuple[Array]:
            return (self._standardise_rows(self._data.X, features, rows),)

        max_rows = self._tiles[-1].stop - self._tiles[-1].start if self._x_batch == 1 else n
        cell_count = self._x_batch * max_rows
        (X,) = fill_tiles(standardise_tile, self._x_batch, n, cell_count, self._ctx)
        return _create_problems(X, self._standardise_targets(slice(0, n)), tolerances, self._ctx)

    def compute_products(self, features: ColumnMoments) -> ArrayTuple:
        """Return the standardised X'X and X'y."""

        def multiply_tile(rows: slice) -> ArrayTuple:
            X = self._standardise_rows(self._data.X, features, rows)
            return X.mT @ X, X.mT @ self._standardise_targets(rows)

        return map_reduce(multiply_tile, self._tiles, self._ctx)

    def project_columns(
        self, features: ColumnMoments, gram: Array, moments: Array, tolerances: Array
    ) -> Regressions:
        """Return the problems on the coordinates of the features and of the targets."""
        ctx = self._ctx
        extra_pass_count = 0

        def compute_gram(transform: Array | None) -> Array:
            nonlocal extra_pass_count
            if transform is None:
                return gram
            extra_pass_count += 1
            multiply_tile = partial(self._multiply_basis, features, transform)
            return map_reduce(multiply_tile, self._tiles, ctx)[0]

        transform = orthonormalize(compute_gram, tolerances, ctx).transform
        if extra_pass_count == 0:  # The columns are well conditioned, so their products suffice.
            factor = ctx.xp.triu(multiply_lower_triangular(transform, gram, ctx))
            return _create_problems(
                factor, transform @ moments, tolerances, ctx, is_triangular=True
            )
        if float(ctx.xp.max(abs(transform))) > _MAX_TRANSFORM_ENTRY:
            return self._project_by_reflections(features, tolerances)
        project_tile = partial(self._project_tile, features, transform)
        factor, coordinates = map_reduce(project_tile, self._tiles, ctx)
        return _create_problems(factor, coordinates, tolerances, ctx)

    def _project_by_reflections(self, features: ColumnMoments, tolerances: Array) -> Regressions:
        """`project_columns` by Householder QR: slower, but accurate at any condition number."""
        xp = self._ctx.xp

        def triangularise_rows(X: Array, y: Array) -> ArrayTuple:
            basis, factor = xp.linalg.qr(X)
            return factor, basis.mT @ y

        def triangularise_tile(rows: slice) -> ArrayTuple:
            X = self._standardise_rows(self._data.X, features, rows)
            return triangularise_rows(X, self._standardise_targets(rows))

        def merge_factors(left: ArrayTuple, right: ArrayTuple) -> ArrayTuple:
            X, y = (xp.concat(pair, axis=1) for pair in zip(left, right, strict=True))
            return triangularise_rows(X, y)

        factor, coordinates = map_reduce(triangularise_tile, self._tiles, self._ctx, merge_factors)
        return _create_problems(factor, coordinates, tolerances, self._ctx, is_triangular=True)

    def _multiply_basis(self, features: ColumnMoments, transform: Array, rows: slice) -> ArrayTuple:
        X = self._standardise_rows(self._data.X, features, rows)
        basis = multiply_lower_triangular(transform, X.mT, self._ctx)
        return (basis @ basis.mT,)

    def _project_tile(self, features: ColumnMoments, transform: Array, rows: slice) -> ArrayTuple:
        X = self._standardise_rows(self._data.X, features, rows)
        basis = multiply_lower_triangular(transform, X.mT, self._ctx)
        return basis @ X, basis @ self._standardise_targets(rows)

    def _standardise_targets(self, rows: slice) -> Array:
        y = self._standardise_rows(self._y, self._targets, rows)
        return _arrange_targets(y, self._x_batch, self._ctx)

    def _standardise_rows(self, values: Array, moments: ColumnMoments, rows: slice) -> Array:
        weights = self._data.weights
        tile_weights = None if weights is None else weights[:, rows]
        tile = subtract_mean(values[:, rows, :], moments.mean, tile_weights)
        tile -= moments.mean_correction[:, None, :]
        factors = moments.compute_inverse_deviations(self._ctx)[:, None, :]
        if weights is None:
            tile *= factors / values.shape[1] ** 0.5
        else:
            tile *= factors
            tile *= self._ctx.xp.sqrt(self._fractions[:, rows, None])
        return tile
