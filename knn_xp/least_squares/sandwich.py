"""Heteroskedasticity-consistent covariances, HC0 to HC3.

With q a row's weighted orthonormal functions, r its weighted residual and h = q'q its leverage,
the coordinates of the fit on those functions have the covariance Σ ω r² q q'. The weight ω is 1
for HC0, n / (n − rank) for HC1, 1 / (1 − h) for HC2 and 1 / (1 − h)² for HC3.
"""

from collections.abc import Callable
from typing import NamedTuple

from knn_xp.backend import Array, namespace
from knn_xp.backend.arrays import float64
from knn_xp.backend.tiles import tiles
from knn_xp.least_squares.high_leverage import HighLeverageRows
from knn_xp.linalg.design_matrix import DesignMatrix, subtract_offset
from knn_xp.linalg.rows import ArrayTuple, map_reduce

LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
"""For each value of `cov`, the power of 1 − h that it divides by."""

NEGLIGIBLE_FRACTION = 1e-10
"""A fraction of a variance below this is rounding error."""


class Sandwich(NamedTuple):
    """The covariance of a fit's coordinates on the orthonormal functions, divided by σ²."""

    meat: Array
    """`(batch, targets, k, k)`. The classical covariance would have the identity here."""
    unknown: Array
    """`(batch, k, k)`: Σ q q' over the rows whose ω r² is 0 / 0, since their leverage is 1."""
    outliers: Array = None
    """`(batch, targets, count, k)`: √ω r q / σ for the other rows of leverage near 1, or None.

    They are not in `meat`, whose other terms would be lost in the rounding of their huge products.
    """

    def map_arrays(self, function: Callable[[Array], Array]) -> "Sandwich":
        return Sandwich(*(None if array is None else function(array) for array in self))

    def compute_variances(self, combinations: Array) -> Array:
        """Return the variances / σ², `(batch, targets, m)`, of `combinations` `(batch, k, m)`.

        A combination of coordinates that depends on a row of unknown variance gets NaN.
        """
        xp = namespace(combinations)
        vectors = combinations[:, None, :, :]
        variances = xp.maximum(xp.vecdot(vectors, self.meat @ vectors, axis=-2), 0.0)
        if self.outliers is not None:
            variances = variances + xp.sum((self.outliers @ vectors) ** 2, axis=-2)
        unknown_part = xp.vecdot(vectors, self.unknown[:, None, :, :] @ vectors, axis=-2)
        is_unknown = unknown_part > NEGLIGIBLE_FRACTION * xp.vecdot(vectors, vectors, axis=-2)
        return xp.where(is_unknown, xp.nan, variances)


def estimate_row_variances(cov: str, residuals: Array, leverage: Array) -> Array:
    """Return ω r², without the factor that HC1 has in common to all rows."""
    complements = namespace(leverage).maximum(1 - leverage, NEGLIGIBLE_FRACTION)
    return residuals * residuals / complements ** LEVERAGE_POWERS[cov]


def compute_sandwich(
    cov: str,
    design: DesignMatrix,
    *,
    y: Array,
    offset: Array,
    transform: Array,
    coef: Array,
    sigma: Array,
    rank: Array,
    df_residual: Array,
    high_leverage: HighLeverageRows | None,
) -> Sandwich:
    """Return the covariance `cov` of the fit `coef` `(batch, targets, terms)` to `y - offset`."""
    ctx = design.ctx
    xp = ctx.xp
    power = LEVERAGE_POWERS[cov]
    residual_scale = xp.where(sigma > 0, sigma, xp.inf)[:, :, None]

    def compute_tile(rows: slice) -> ArrayTuple:
        columns = design.get_columns(rows)
        q = design.apply_weights(transform @ columns, rows)
        r = subtract_offset(y, offset, rows) - coef @ columns
        r = design.apply_weights(r, rows) / residual_scale
        row_factors = estimate_row_variances(cov, r, leverage=xp.sum(q * q, axis=1, keepdims=True))
        if high_leverage is not None:
            row_factors = high_leverage.scatter_values(
                xp.zeros_like(high_leverage.residuals),
                default=row_factors.mT,
                row_indices=ctx.arange(rows.start, rows.stop),
            ).mT

        batch, target_count, row_count = row_factors.shape
        target_bytes = 8 * batch * q.shape[1] * row_count
        target_tiles = tiles(target_count, ctx.per_thread().tile_bytes // (4 * target_bytes))
        q = q[:, None, :, :]
        blocks = [(q * row_factors[:, targets, None, :]) @ q.mT for targets in target_tiles]
        return (xp.concat(blocks, axis=1),)

    (meat,) = map_reduce(compute_tile, design.tiles, ctx)
    unknown = xp.zeros_like(meat[:, 0, :, :])
    outliers = None
    if high_leverage is not None:
        functions = high_leverage.functions
        is_known = high_leverage.is_high & (high_leverage.complements > 0)
        if power > 0:
            is_unknown = high_leverage.is_high & ~is_known
            unknown = xp.where(is_unknown[:, :, None], functions, 0.0).mT @ functions
        divisors = xp.where(is_known, high_leverage.complements, 1.0) ** (power / 2)
        factors = high_leverage.residuals.mT / residual_scale / divisors[:, None, :]
        factors = xp.where(is_known[:, None, :], factors, 0.0)
        outliers = factors[..., None] * functions[:, None, :, :]

    if cov == "HC1":
        inflation = 1 + float64(rank) / xp.maximum(float64(df_residual), 1.0)
        inflation = inflation[:, None, None, None]
        meat *= inflation
        if outliers is not None:
            outliers = outliers * xp.sqrt(inflation)
    return Sandwich(meat, unknown, outliers)
