"""The transforms that turn standardised, cosine and Mahalanobis distances into Minkowski ones."""

import numpy as np

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.arrays import float64, members
from knn_xp.backend.rounding import find_varying_columns, may_have_noise
from knn_xp.backend.tiles import fill_tiles, tiles
from knn_xp.search.metrics import Metric
from knn_xp.search.unit_vectors import normalize_dense_rows

# Up to this many columns, NumPy reduces each column faster in a column-major copy.
_MAX_TRANSPOSED_COLUMNS = 32


class Transform:
    """What `metric` does to rows before they are compared, as fitted to `X` `(batch, n, p)`.

    The steps are the attributes below, in order, and last the normalisation for cosine distance.
    A step that is None is skipped. Each row is transformed on its own, with a fixed order of
    operations, so that duplicate rows stay equal.
    """

    noise_ranges: tuple[Array, Array] | None = None
    """The minimum and maximum of each column that is constant up to rounding; 0 for the others."""
    centre: Array = None
    """`(batch, 1, p)`, subtracted from each row."""
    column_factors: Array = None
    """`(batch, 1, p)`, the reciprocals of the standard deviations."""
    whitening: Array = None
    """W `(batch | 1, p, p)`, such that W Wᵀ is the precision matrix."""

    def __init__(self, metric: Metric, X: Array, standardise: bool, ctx: Context) -> None:
        self.normalizes = metric.name == "cosine"
        if standardise or metric.name == "mahalanobis":
            self._fit_columns(metric, X, standardise, ctx)
        if metric.name == "mahalanobis":
            if metric.precision is None:
                whitening = self._estimate_whitening(X, ctx)
            else:
                whitening = _factorise_precision(metric.precision, X.shape[2])
            self.whitening = ctx.asarray(whitening)

    def _fit_columns(self, metric: Metric, X: Array, standardise: bool, ctx: Context) -> None:
        xp = ctx.xp
        columns = as_column_major(X)
        minima, maxima = compute_column_ranges(columns)
        self.centre, deviations = compute_column_moments(columns, ctx, (minima, maxima))
        del columns  # this copy must be freed before the transformed one is made

        if standardise and may_have_noise(X, ctx):
            is_noise = (maxima > minima) & ~find_varying_columns(X, minima, maxima, ctx)
            if bool(xp.any(is_noise)):
                self.noise_ranges = xp.where(is_noise, minima, 0.0), xp.where(is_noise, maxima, 0.0)
        if metric.name not in ("cosine", "mahalanobis"):  # those need the unrounded mean
            self.centre, self.column_factors = round_moments(self.centre, deviations)
        elif standardise or metric.precision is None:
            self.column_factors = 1 / deviations

    def _estimate_whitening(self, X: Array, ctx: Context) -> np.ndarray:
        """Return W for the covariance of `X` after the earlier steps."""
        batch, n, p = X.shape
        gram = ctx.zeros((batch, p, p))
        for tile in _split_for_summation(n, p, ctx, min_size=p):
            rows = self._transform_tile(X[:, tile, :], slice(0, batch))
            gram += rows.mT @ rows
        eigenvalues, eigenvectors = np.linalg.eigh(to_host(gram) / max(1, n - 1))
        if np.any(eigenvalues[:, 0] <= 1e-13 * eigenvalues[:, -1]):
            raise ValueError(
                "The covariance of X is singular (a constant or collinear column, or too few "
                "rows), so the Mahalanobis distance is undefined; drop the column or pass VI=."
            )
        return eigenvectors / np.sqrt(eigenvalues)[:, None, :]

    @property
    def is_identity(self) -> bool:
        return self.centre is None and not self.normalizes

    def apply(self, rows: Array, ctx: Context, batch_slice: slice) -> Array:
        """Return `rows` `(batch | 1, m, p)` as transformed for the training sets `batch_slice`."""
        if self.is_identity:
            return rows
        return self._transform_in_tiles(rows, ctx, batch_slice)

    def _transform_in_tiles(self, rows: Array, ctx: Context, batch_slice: slice) -> Array:
        def transform_tile(set_slice: slice, row_slice: slice) -> tuple[Array]:
            row_tile = members(rows, set_slice)[:, row_slice, :]
            return (self._transform_tile(row_tile, compose_slices(batch_slice, set_slice)),)

        is_shared = self.centre is None or self.centre.shape[0] == 1
        batch = rows.shape[0] if is_shared else batch_slice.stop - batch_slice.start
        tile_size = ctx.per_thread().tile_bytes // (32 * rows.shape[-1])
        m = rows.shape[1]
        return fill_tiles(transform_tile, batch, m, tile_size, ctx, threads=ctx.threads)[0]

    def remove_rounding_noise(self, rows: Array, batch_slice: slice = slice(0, 1)) -> Array:
        """Return `rows` in float64, with each value in a noise range replaced by its minimum."""
        rows = float64(rows)
        if self.noise_ranges is None:
            return rows
        minima, maxima = (members(bounds, batch_slice) for bounds in self.noise_ranges)
        return namespace(rows).where((rows >= minima) & (rows <= maxima), minima, rows)

    def _transform_tile(self, rows: Array, batch_slice: slice) -> Array:
        rows = self.remove_rounding_noise(rows, batch_slice)
        if self.centre is not None:
            rows = rows - members(self.centre, batch_slice)
        if self.column_factors is not None:
            rows = rows * members(self.column_factors, batch_slice)
        if self.whitening is not None:
            # The rounding of BLAS depends on a row's index in the tile; that of this loop does not.
            matrix = members(self.whitening, batch_slice)
            rows = sum(rows[..., j, None] * matrix[:, None, j, :] for j in range(rows.shape[-1]))
        return normalize_dense_rows(rows) if self.normalizes else rows


def _factorise_precision(precision: np.ndarray, p: int) -> np.ndarray:
    """Check the user's matrix `VI`, and return W `(1, p, p)` such that W Wᵀ equals it."""
    if precision.shape != (p, p):
        raise ValueError(f"VI has shape {precision.shape}; {p} features need {(p, p)}.")
    symmetric = (precision + precision.T) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric)
    if eigenvalues[0] < -1e-12 * abs(eigenvalues[-1]):
        raise ValueError("VI must be positive semi-definite, as an inverse covariance is.")
    # Cholesky keeps its accuracy under mixed units, but needs full rank.
    try:
        return np.linalg.cholesky(symmetric)[None]
    except np.linalg.LinAlgError:
        return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))[None]


def compose_slices(outer: slice, inner: slice) -> slice:
    """Return the slice of a batch that selects `batch[outer][inner]`. All bounds are explicit."""
    return slice(outer.start + inner.start, outer.start + inner.stop)


def as_column_major(X: Array) -> Array:
    """Return `X` `(batch, n, p)` with contiguous columns, if a short last axis would slow NumPy."""
    if isinstance(X, np.ndarray) and X.shape[2] <= _MAX_TRANSPOSED_COLUMNS:
        return np.ascontiguousarray(X.mT).mT
    return X


def compute_column_ranges(X: Array) -> tuple[Array, Array]:
    """Return the float64 minimum and maximum `(batch, 1, p)` of each column."""
    xp = namespace(X)
    return float64(xp.min(X, axis=1, keepdims=True)), float64(xp.max(X, axis=1, keepdims=True))


def compute_column_moments(
    X: Array, ctx: Context, ranges: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation `(batch, 1, p)`, which is 1 if constant.

    `ranges` is the result of `compute_column_ranges`, if the caller has it.
    """
    xp = ctx.xp
    _, n, p = X.shape
    minima, maxima = ranges or compute_column_ranges(X)
    is_varying = find_varying_columns(X, minima, maxima, ctx)
    # In units of half the range, the squares neither overflow nor underflow.
    half_ranges = maxima / 2 - minima / 2
    units = xp.where(half_ranges > 0, half_ranges, 1.0)
    row_tiles = _split_for_summation(n, p, ctx)

    def compute_moment(origins: Array, order: int) -> Array:
        total: Array = None
        for tile in row_tiles:
            terms = float64(X[:, tile, :]) - origins
            terms /= units
            if order == 2:
                terms *= terms
            tile_sums = xp.sum(terms, axis=1, keepdims=True)
            total = tile_sums if total is None else total + tile_sums
        return total / n

    means = xp.where(is_varying, minima + units * compute_moment(minima, 1), minima)
    return means, xp.where(is_varying, units * xp.sqrt(compute_moment(means, 2)), 1.0)


def round_moments(means: Array, deviations: Array) -> tuple[Array, Array]:
    """Return centres near `means`, and 1 / `deviations` rounded to 40 bits.

    With so few digits, small integers standardise exactly. Their ties are then preserved, whatever
    the order in which the moments were summed.
    """
    xp = namespace(means)
    units = 2.0 ** xp.floor(xp.log2(deviations))
    centres = xp.round(means / units) * units
    return centres, xp.round(2.0**40 * (units / deviations)) / 2.0**40 / units


def _split_for_summation(n: int, p: int, ctx: Context, *, min_size: int = 1) -> list[slice]:
    """Return tiles of rows that ignore the memory budget, so that it cannot change a rounding."""
    values_per_tile = 2**22 if ctx.on_gpu else 2**14
    return tiles(n, max(min_size, values_per_tile // p))
