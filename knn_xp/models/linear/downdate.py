"""Least squares and ridge without a fold of the rows, by downdating the fit to all of them.

On a `Projection`'s basis ψ, a setting with factors f solves diag(1 / f)·c = u. Leaving rows out
subtracts their Gram matrix G = Σ w ψψ' on the left, and their moments v = Σ w ψy from u. With
S = diag(√f), the coordinates become c = S (I − SGS)⁻¹ S (u − v).

So each fold reads only its own rows. Since ψ is orthonormal, offsets and units are already gone,
and the subtractions lose digits only if a fold holds nearly all of some function, or of y.
"""

from dataclasses import dataclass
from functools import partial

from knn_xp.backend import Array, Context
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows
from knn_xp.models.linear.projection import Projection
from knn_xp.models.training import Training

# A fold with at most this fraction of every sum of squares costs at most one digit.
_MAX_FOLD_FRACTION = 0.9
# Products of the design's columns magnify rounding errors by the square of their condition number.
_MAX_CONDITION_NUMBER = 1e3


@dataclass(frozen=True, kw_only=True)
class DowndatedProjection(Projection):
    """The fits without each fold's rows, as a batch. Only `compute_values` is meaningful."""

    fold_coordinates: Array
    """`(folds, settings * outputs, k)`: c."""

    @property
    def shrunk_coordinates(self) -> Array:
        return self.fold_coordinates


def can_downdate(part: Projection) -> bool:
    """Return True if `downdate_projection` is accurate on `part`, and cheaper than a refit."""
    if type(part) is not Projection:
        return False
    _, setting_count, k = part.factors.shape
    n = part.design.X.shape[1]
    is_cheaper = setting_count * k <= max(n // 4, 128)
    fits_in_memory = 64 * setting_count * k * k <= part.design.ctx.memory
    if not (is_cheaper and fits_in_memory):
        return False
    return part.design.estimate_condition_number(part.transform) <= _MAX_CONDITION_NUMBER


def sum_target_squares(part: Projection, data: Training) -> Array:
    """Return Σ w (y − offset)² over all rows, `(1, outputs)`."""
    ctx = part.design.ctx
    y = part.design.apply_weights((data.targets(ctx) - part.offset).mT, slice(None))
    return ctx.xp.vecdot(y, y)


def downdate_projection(
    part: Projection, data: Training, fold_rows: Array, target_squares: Array, ctx: Context
) -> DowndatedProjection | None:
    """Return `part` without `fold_rows` `(folds, count)`, or None if that would lose digits.

    `target_squares` is the result of `sum_target_squares`.
    """
    xp = ctx.xp
    transform = part.transform
    fold_count, row_count = fold_rows.shape
    _, k, term_count = transform.shape
    row_tiles = split_rows(fold_count, row_count, term_count + data.width, ctx)
    sum_tile = partial(_sum_fold_products, part, data, fold_rows, ctx)
    gram, moments, fold_squares = map_reduce(sum_tile, row_tiles, ctx)
    gram = transform @ gram @ transform.mT
    root_factors = xp.sqrt(part.factors)[..., None]

    # A fold holds its largest fraction in the setting with the largest factors.
    max_root_factors = xp.max(root_factors, axis=1)
    fold_fractions = xp.linalg.eigh(max_root_factors * gram * max_root_factors.mT)[0]
    keeps_functions = xp.all(fold_fractions <= _MAX_FOLD_FRACTION)
    keeps_targets = xp.all(fold_squares <= _MAX_FOLD_FRACTION * target_squares)
    if not bool(keeps_functions & keeps_targets):
        return None

    identity = xp.eye(k, dtype=xp.float64, device=ctx.device)
    remaining_moments = (part.coordinates - transform @ moments)[:, None, ...]
    coordinates = root_factors * xp.linalg.solve(
        identity - root_factors * gram[:, None, ...] * root_factors.mT,
        root_factors * remaining_moments,
    )
    return DowndatedProjection(
        settings=part.settings,
        design=part.design,
        variances=None,
        offset=part.offset,
        transform=transform,
        coordinates=part.coordinates,
        factors=part.factors,
        fold_coordinates=xp.reshape(coordinates.mT, (fold_count, -1, k)),
    )


def _sum_fold_products(
    part: Projection, data: Training, fold_rows: Array, ctx: Context, tile: slice
) -> ArrayTuple:
    """Return the weighted Gram matrix, moments and Σ y² of a tile of each fold's rows."""
    xp = ctx.xp
    fold_data = data.rows(fold_rows[:, tile])
    columns = part.compute_columns(fold_data.X)
    y = (fold_data.targets(ctx) - part.offset).mT
    if fold_data.weights is not None:
        root_weights = xp.sqrt(fold_data.weights[:, None, :])
        columns = columns * root_weights
        y = y * root_weights
    return columns @ columns.mT, columns @ y.mT, xp.vecdot(y, y)
