"""1 − leverage and the residual of rows whose leverage is so near 1 that subtraction loses them.

The hat matrix H is a projection, so H² = H and H r = 0. For a row i with leverage h that gives
h (1 − h) = Σ Hᵢⱼ² and h rᵢ = −Σ Hᵢⱼ rⱼ, both summed over the other rows j. Neither sum cancels.
"""

from typing import NamedTuple

from knn_xp.backend import Array, namespace
from knn_xp.backend.arrays import float64, gather
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.linalg.rows import ArrayTuple, map_reduce

MIN_HIGH_LEVERAGE = 1 - 1e-4
# Relative errors: the cap on that of a column, and that of a product for each unit of condition.
_MAX_COLUMN_ERROR = 1e-10
_PRODUCT_ERROR = 1e-14


class HighLeverageRows(NamedTuple):
    """The rows of each fit in a batch. A member with fewer than `count` is padded with others."""

    indices: Array
    """`(batch, count)`."""
    is_high: Array
    """`(batch, count)`: false for the padding."""
    functions: Array
    """`(batch, count, k)`: the weighted orthonormal functions at the rows."""
    complements: Array
    """`(batch, count)`: 1 − leverage. It is 0 for a row that alone determines a coefficient."""
    residuals: Array
    """`(batch, count, targets)`, weighted."""

    def scatter_values(self, values: Array, default: Array, row_indices: Array) -> Array:
        """Return `default` with the entries of the high-leverage rows replaced by their `values`.

        `values` is `(batch, count, any)`, and `default` `(batch, m, any)` is for `row_indices`.
        """
        xp = namespace(values)
        matches = (self.indices[:, None, :] == row_indices[:, None]) & self.is_high[:, None, :]
        positions = xp.argmax(xp.astype(matches, xp.int8), axis=2)
        return xp.where(xp.any(matches, axis=2, keepdims=True), gather(values, positions), default)


def measure_high_leverage(
    design: DesignMatrix, transform: Array, leverage: Array, residuals: Array
) -> HighLeverageRows | None:
    """Recompute the rows whose `leverage` `(batch, n)` is near 1, or return None if none is.

    `residuals` is `(batch, n, targets)`.
    """
    ctx = design.ctx
    xp = ctx.xp
    if not bool(xp.max(leverage) > MIN_HIGH_LEVERAGE):
        return None
    count = int(xp.max(xp.count_nonzero(leverage > MIN_HIGH_LEVERAGE, axis=1)))
    indices = xp.argsort(-leverage, axis=1)[:, :count]
    is_high = gather(leverage, indices) > MIN_HIGH_LEVERAGE
    functions = (transform @ design.basis(gather(design.X, indices))).mT
    if design.weights is not None:
        functions = functions * xp.sqrt(gather(design.weights, indices))[:, :, None]
    hat_coef = functions @ transform

    def sum_other_rows(rows: slice) -> ArrayTuple:
        hat = design.apply_weights(hat_coef @ design.get_columns(rows), rows)
        hat = xp.where(indices[:, :, None] == ctx.arange(rows.start, rows.stop), 0.0, hat)
        weighted_residuals = design.apply_weights(float64(residuals[:, rows, :]).mT, rows)
        return xp.vecdot(hat, hat), hat @ weighted_residuals.mT

    squares, products = map_reduce(sum_other_rows, design.tiles, ctx)
    # A row has leverage 1 if its column of H is zero elsewhere, to within the basis's errors.
    ones_norm = design.compute_ones_norm()
    column_errors = xp.minimum(design.tolerance / ones_norm, _MAX_COLUMN_ERROR) * ones_norm
    max_condition = xp.max(design.estimate_conditions(transform), axis=1, keepdims=True)
    errors = xp.vecdot(abs(hat_coef), column_errors[:, None, :]) + _PRODUCT_ERROR * max_condition
    leverages = xp.where(is_high, xp.vecdot(functions, functions), 1.0)
    return HighLeverageRows(
        indices=indices,
        is_high=is_high,
        functions=functions,
        complements=xp.where(squares > errors * errors, squares / leverages, 0.0),
        residuals=-products / leverages[:, :, None],
    )
