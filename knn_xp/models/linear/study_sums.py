"""The sums of a squared-loss study from a polynomial fit, by a kernel where it supports the fit."""

from collections.abc import Callable, Sequence

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.tiles import tiles
from knn_xp.linalg.compiled import CompiledDesignMatrix
from knn_xp.models.linear.projection import Projection, ProjectionFit
from knn_xp.models.plan import choose_tile_size
from knn_xp.models.protocol import Fit

type SettingIndex = slice | Sequence[int]
type PartSummer = Callable[[Projection, SettingIndex, Array, Array], Array]
"""From a part, its settings, the points and their centres: Σe, Σe² and perhaps Σ variance."""


def add_group_axis(
    points: Array, centre: Array, setting_count: int, ctx: Context
) -> tuple[Array, Array]:
    """Return `points` as `(groups | 1, m, p)` and `centre` as `(groups | 1, m, settings)`."""
    if points.ndim == 2:
        points = points[None, ...]
    if centre.ndim == 2:
        centre = centre[None, ...]
    return points, ctx.xp.broadcast_to(centre, (centre.shape[0], points.shape[1], setting_count))


def compute_study_sums(
    fit: ProjectionFit,
    sum_part: PartSummer,
    group_count: int,
    points: Array,
    centre: Array,
    ctx: Context,
) -> Array:
    """Return the sums `(groups, 2 | 3, m, settings)`, for the results of `add_group_axis`."""
    if all(map(_has_kernel_basis, fit.parts)):
        sums = _allocate_sums(fit, group_count, centre, ctx)
        _, channel_count, _, setting_count = sums.shape
        has_all_channels = True
        for part in fit.parts:
            # Indexing by a list would make a GPU gather and scatter every sum.
            has_all_settings = part.settings == list(range(setting_count))
            settings = slice(None) if has_all_settings else part.settings
            part_sums = sum_part(
                part, settings, part.select_features(points), centre[..., settings]
            )
            if has_all_settings and part_sums.shape == sums.shape:
                return part_sums
            sums[:, : part_sums.shape[1], :, settings] = part_sums
            # The kernel sums variances only if the noise is the same in every row.
            has_all_channels &= part_sums.shape[1] == channel_count
        if has_all_channels:
            return sums
    return sum_estimates(fit, group_count, points, centre, ctx)


def _has_kernel_basis(part: Projection) -> bool:
    return isinstance(part.design, CompiledDesignMatrix) and type(part) is Projection


def sum_estimates(fit: Fit, group_count: int, points: Array, centre: Array, ctx: Context) -> Array:
    """`compute_study_sums` from `fit.estimate`, one tile of points at a time."""
    xp = ctx.xp
    data = fit.data
    sums = _allocate_sums(fit, group_count, centre, ctx)
    group_indices = ctx.arange(data.batch if points.shape[0] > 1 else 1) * group_count // data.batch
    for tile in tiles(centre.shape[1], choose_tile_size(fit.model, data, ctx)):
        estimate = fit.estimate(take_rows(points[:, tile, :], group_indices), ctx)
        grouped_shape = (group_count, -1, *estimate.values.shape[1:3])
        errors = xp.reshape(estimate.values, grouped_shape) - centre[:, None, tile, :]
        sums[:, 0, tile, :] = xp.sum(errors, axis=1)
        sums[:, 1, tile, :] = xp.sum(errors * errors, axis=1)
        if data.variances is not None:
            sums[:, 2, tile, :] = xp.sum(xp.reshape(estimate.variance, grouped_shape), axis=1)
    return sums


def _allocate_sums(fit: Fit, group_count: int, centre: Array, ctx: Context) -> Array:
    channel_count = 2 if fit.data.variances is None else 3
    return ctx.zeros((group_count, channel_count, *centre.shape[1:]))
