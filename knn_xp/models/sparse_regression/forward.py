"""Forward selection by modified Gram-Schmidt, for a whole batch of problems in step."""

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, take_rows
from knn_xp.kernels.contracts.sparse_regression import (
    TIE_TOLERANCE,
    ZERO_TOLERANCE,
    Regressions,
    Selection,
)
from knn_xp.models.sparse_regression.indexing import find_first

# Dependent columns come after all independent ones, and chosen ones never come again.
_DEPENDENT_GAIN, _CHOSEN_GAIN = -1.0, -2.0


def select_forward(problems: Regressions, step_count: int, ctx: Context) -> Selection:
    """See `SubsetKernel.select_forward`."""
    xp = ctx.xp
    batch, k = problems.y.shape
    p = problems.X.shape[2]
    # For each column, and last for y: its residual, then its coefficients on the chosen columns.
    tableau = ctx.zeros((batch, p + 1, k + step_count))
    tableau[:, :p, :k] = problems.X.mT
    tableau[:, p, :k] = problems.y
    residuals = tableau[:, :, :k]
    squared_tolerances = ctx.zeros((batch, p + 1))
    squared_tolerances[:, :p] = problems.tolerances**2
    is_available = ctx.arange(p + 1) < ctx.zeros((batch, 1), xp.int64) + p
    column_indices = ctx.arange(p + 1)
    first_indices = ctx.arange(0, batch * (p + 1), p + 1)

    chosen_tolerances = ctx.zeros((batch, step_count, 1))  # squared
    chosen_gains = ctx.zeros((batch, step_count))
    order = ctx.zeros((batch, step_count), xp.int64)
    factor = ctx.zeros((batch, step_count, p + 1))
    coef = ctx.zeros((batch, step_count + 1, step_count))

    def take_entries(values: Array, flat_indices: Array) -> Array:
        return take_rows(xp.reshape(values, (batch * (p + 1), *values.shape[2:])), flat_indices)

    for step in range(step_count):
        used = tableau[:, :, : k + step + 1]
        inherited_errors = used[:, :, k:] ** 2 @ chosen_tolerances[:, : step + 1, :]
        squared_errors = squared_tolerances + inherited_errors[:, :, 0]
        gains, inverse_norms = _compute_gains(residuals, squared_errors, is_available, ctx)
        max_gain = xp.max(gains, axis=1, keepdims=True)
        column = find_first(gains >= max_gain - TIE_TOLERANCE * abs(max_gain) - ZERO_TOLERANCE, ctx)
        flat_indices = first_indices + column
        gain = take_entries(gains, flat_indices)
        is_available &= column_indices != column[:, None]
        order[:, step] = column
        chosen_gains[:, step] = gain
        chosen_tolerances[:, step, 0] = take_entries(squared_tolerances, flat_indices)

        # The new unit vector, and then minus its coefficients on the chosen columns.
        pivot = take_entries(tableau, flat_indices)[:, None, : k + step + 1]
        pivot[:, :, -1] = -1.0
        pivot *= take_entries(inverse_norms, flat_indices)[:, None, None]
        coordinates = residuals @ pivot[:, :, :k].mT
        coordinates[:, p, 0] = xp.where(gain > ZERO_TOLERANCE, coordinates[:, p, 0], 0.0)
        used -= coordinates * pivot
        factor[:, step, :] = coordinates[:, :, 0]
        coef[:, step + 1, :] = tableau[:, p, k:]

    # A step that chooses a dependent column changes no error, and nor does any later step.
    noise = xp.where(chosen_gains == _DEPENDENT_GAIN, gather(squared_errors, order), 0.0)
    noise_level = xp.maximum(xp.sqrt(xp.max(noise, axis=1)), xp.min(problems.tolerances, axis=1))
    return Selection(order, factor, coef, noise_level)


def _compute_gains(
    residuals: Array, squared_errors: Array, is_available: Array, ctx: Context
) -> tuple[Array, Array]:
    """Return each column's gain, and 1 / its residual norm, which is 0 if it cannot be added.

    A column's gain is the norm of the change that it would make to the fit.
    """
    xp = ctx.xp
    squared_norms = xp.vecdot(residuals, residuals)
    is_independent = (squared_norms > squared_errors) & is_available
    inverse_norms = 1 / xp.sqrt(xp.where(is_independent, squared_norms, xp.inf))
    gains = abs((residuals @ residuals[:, -1, :, None])[:, :, 0]) * inverse_norms
    gains = xp.where(is_independent, gains, _DEPENDENT_GAIN)
    return xp.where(is_available, gains, _CHOSEN_GAIN), inverse_norms
