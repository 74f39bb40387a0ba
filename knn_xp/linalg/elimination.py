"""The step of Gaussian elimination that the Newton, graded and minimum-norm code share."""

from knn_xp.backend import Array, Context

# A difference that cancels to this fraction of its operands' magnitude is rounding error.
_ZERO_TOLERANCE = 1e-13


def subtract_combination(values: Array, multipliers: Array, rows: Array, ctx: Context) -> Array:
    """Return `values - multipliers @ rows`, with exact zeros where only rounding error is left."""
    return subtract_with_magnitudes(values, multipliers, rows, ctx)[0]


def subtract_with_magnitudes(
    values: Array, multipliers: Array, rows: Array, ctx: Context
) -> tuple[Array, Array]:
    """Return `subtract_combination`, and the sum of the absolute values of its operands."""
    remainder = values - multipliers @ rows
    magnitudes = abs(values) + abs(multipliers) @ abs(rows)
    is_rounding = abs(remainder) <= _ZERO_TOLERANCE * magnitudes
    return ctx.xp.where(is_rounding, 0.0, remainder), magnitudes
