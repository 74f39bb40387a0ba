"""The mean loss over rows and its standard error, accumulated tile by tile.

The standard error counts independent units: the rows, or else the groups that they belong to.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.models import Estimate, Training
from knn_xp.models.scoring.standard_errors import compute_jackknife, count_effective_units
from knn_xp.results.statistics import RowAverage, compute_skewness

MAX_COVARIANCE_SETTINGS = 2048
"""With more settings than this, only variances are kept, and no covariance matrix."""
# The matrix of products is updated in place, in blocks of this many values.
_PRODUCT_BLOCK_SIZE = 2**14
_ORIGIN_ROW_COUNT = 8

type Rows = np.ndarray | slice
"""Row indices. A slice saves a pass or two over them."""

type LossSums = dict[str, np.ndarray]
"""An accumulator's state, on the host. Checkpoints store it under these keys."""

type _LossFunction = Callable[[slice], Array]
"""From a tile of the rows that are being added, their losses `(tile, settings)`."""


class LossSummary(NamedTuple):
    """The mean losses, and the diagnostics of their standard errors."""

    estimate: RowAverage
    skewness: np.ndarray
    """Σd³ / (Σd²)^1.5, over the units' deviations d."""
    unit_name: str
    unit_count: int
    effective_unit_count: float
    """The number of equally weighted units that would give as precise a mean."""


class _Moments(NamedTuple):
    """For each setting. `covariance` is that of the means, or only its diagonal."""

    mean: np.ndarray
    covariance: np.ndarray
    skewness: np.ndarray


class LossAccumulator(ABC):
    """The losses of every setting. Only held-out losses get covariances and a skewness."""

    unit_name: str

    def __init__(self, unit_count: int, setting_count: int, *, is_held_out: bool) -> None:
        self._is_held_out = is_held_out
        self._has_covariance = is_held_out and setting_count <= MAX_COVARIANCE_SETTINGS
        self._setting_count = setting_count
        self._product_shape: tuple[int, ...] = (setting_count,)
        if self._has_covariance:
            self._product_shape = (setting_count, setting_count)
        self._counts = np.zeros(unit_count, np.int64)
        """The number of losses of each unit."""

    @np.errstate(over="ignore", invalid="ignore")  # `compute_summary` reports these.
    def add_estimates(
        self, estimates: list[Estimate], data: Training, rows: Rows, ctx: Context
    ) -> None:
        """Add the losses at `rows` of `data`, given each model's estimate at those rows."""
        y = data.y[0, ...]
        y = y[rows, :] if isinstance(rows, slice) else take_rows(y, ctx.asarray(rows))

        row_count = y.shape[0]

        def compute_losses(tile: slice) -> Array:
            is_whole = tile.stop - tile.start == row_count
            losses = []
            for estimate in estimates:
                tile_estimate = estimate if is_whole else estimate.select_queries(tile)
                losses.append(tile_estimate.compute_losses(data, y[None, tile, :], ctx)[0, ...])
            return losses[0] if len(losses) == 1 else ctx.xp.concat(losses, axis=1)

        row_bytes = 32 * sum(estimate.cells_per_query for estimate in estimates)
        row_tiles = tiles(row_count, ctx.per_thread().tile_bytes // row_bytes)
        self._add_losses(compute_losses, rows, row_tiles, ctx)

    @np.errstate(all="ignore")
    def compute_summary(self) -> LossSummary:
        """Compute the mean losses. Call it only once: the covariances overwrite the sums."""
        loss_count = int(self._counts.sum())
        unit_count, effective_unit_count = self._count_units()
        mean, covariance, skew = self._compute_moments(loss_count, effective_unit_count)
        if not math.isfinite(self._get_diagonal(covariance).max()):
            raise ValueError("The losses are too large for float64, or NaN; rescale y.")
        if unit_count < 2:
            covariance *= np.nan
        se = np.sqrt(np.maximum(self._get_diagonal(covariance), 0))
        estimate = RowAverage(mean, se, covariance if self._has_covariance else np.empty((0, 0)))
        return LossSummary(estimate, skew, self.unit_name, unit_count, effective_unit_count)

    @abstractmethod
    def get_sums(self) -> LossSums:
        """Return what has been added so far."""

    @abstractmethod
    def set_sums(self, sums: LossSums) -> None:
        """Replace what has been added by `sums`, which must hold at least one loss."""

    def merge_sums(self, earlier: LossSums, later: LossSums) -> LossSums:
        """Return the sums over both sets of rows. This overwrites the arrays of `later`."""
        return {name: np.add(later[name], earlier[name], out=later[name]) for name in earlier}

    @abstractmethod
    def _add_losses(
        self, compute_losses: _LossFunction, rows: Rows, row_tiles: list[slice], ctx: Context
    ) -> None:
        """Add the losses of `rows`, computing them for one of `row_tiles` at a time."""

    @abstractmethod
    def _compute_moments(self, loss_count: float, effective_unit_count: float) -> _Moments:
        """Compute the moments of the means of `loss_count` losses."""

    def _count_units(self) -> tuple[int, float]:
        """Count the units that have a loss, and the equally weighted units that they equal."""
        effective_unit_count = count_effective_units(self._counts.astype(float))
        return int(np.count_nonzero(self._counts)), float(effective_unit_count)

    def _add_products(self, products: Array, left: Array, right: Array) -> None:
        """Add `left.T @ right`, or only its diagonal, to `products`. Both are `(any, settings)`."""
        setting_count = self._setting_count
        if not self._has_covariance:
            products += namespace(left).vecdot(left, right, axis=-2)
        elif setting_count**2 <= _PRODUCT_BLOCK_SIZE or not isinstance(left, np.ndarray):
            products += left.T @ right
        else:
            for block in tiles(setting_count, _PRODUCT_BLOCK_SIZE // setting_count):
                products[block] += left[:, block].T @ right

    def _get_diagonal(self, products: np.ndarray) -> np.ndarray:
        return products.diagonal() if self._has_covariance else products


@dataclass(slots=True)
class _PowerSums:
    """The sum of the losses, and the sums of products and cubes of (loss − origin)."""

    total: Array
    products: Array
    cubes: Array


class RowLossAccumulator(LossAccumulator):
    """Running moments of the rows' losses.

    They are taken about an origin near the mean loss, which avoids cancellation.
    """

    unit_name = "row"

    def __init__(
        self, row_count: int, setting_count: int, *, is_held_out: bool, has_repeats: bool
    ) -> None:
        """Without `has_repeats`, no row has two losses, and one total replaces the rows' counts."""
        super().__init__(row_count if has_repeats else 1, setting_count, is_held_out=is_held_out)
        self._has_repeats = has_repeats
        # Both are created with the first losses, on their device.
        self._origin: Array = None
        self._sums: _PowerSums | None = None

    def get_sums(self) -> LossSums:
        arrays = {"counts": self._counts}
        if self._sums is not None:
            arrays["origin"] = self._origin
            arrays["total"] = self._sums.total
            arrays["products"] = self._sums.products
            arrays["cubes"] = self._sums.cubes
        return {name: _to_writable_host_array(array) for name, array in arrays.items()}

    def set_sums(self, sums: LossSums) -> None:
        self._counts = sums["counts"]
        self._origin = sums["origin"]
        self._sums = _PowerSums(sums["total"], sums["products"], sums["cubes"])

    @np.errstate(over="ignore", invalid="ignore")  # `compute_summary` reports these.
    def merge_sums(self, earlier: LossSums, later: LossSums) -> LossSums:
        """Move `later` to the origin of `earlier`, and add them.

        Each deviation d of `later` becomes d + s, where s is the shift between the origins:

            Σ(d + s)³ = Σd³ + s (3Σd² + s (3Σd + s·count))
            Σ(d + s)(d + s)ᵀ = Σddᵀ + s uᵀ + u sᵀ,  where u = Σd + s·count / 2
        """
        if "origin" not in earlier:
            return later
        if "origin" not in later:
            return earlier
        if not self._has_repeats:  # A checkpoint of release 0.6 has a count for each row.
            earlier = earlier | {"counts": earlier["counts"].sum(keepdims=True)}
        shift = later["origin"] - earlier["origin"]
        count = later["counts"].sum()
        deviation_sum = later["total"] - count * later["origin"]
        square_sum = self._get_diagonal(later["products"])
        cube_change = shift * (3 * square_sum + shift * (3 * deviation_sum + shift * count))
        later["cubes"] = later["cubes"] + cube_change
        factors = np.array([shift, deviation_sum + count * shift / 2])
        self._add_products(later["products"], factors, factors[::-1])
        return super().merge_sums(earlier, later) | {"origin": earlier["origin"]}

    def _add_losses(
        self, compute_losses: _LossFunction, rows: Rows, row_tiles: list[slice], ctx: Context
    ) -> None:
        if self._sums is None:
            self._sums = self._create_sums(ctx)
        # Each additional thread needs its own sums.
        max_thread_count = 1 + ctx.memory // (32 * math.prod(self._product_shape))
        thread_count = min(ctx.threads, len(row_tiles), max_thread_count)
        if thread_count > 1:
            self._add_in_parallel(compute_losses, row_tiles, thread_count, ctx)
        else:
            for tile in row_tiles:
                self._add_tile(compute_losses(tile), self._sums, ctx)
        if not self._has_repeats:
            self._counts[0] += row_tiles[-1].stop
        elif isinstance(rows, slice):
            self._counts[rows] += 1
        else:
            np.add.at(self._counts, rows, 1)

    def _add_in_parallel(
        self, compute_losses: _LossFunction, row_tiles: list[slice], thread_count: int, ctx: Context
    ) -> None:
        assert self._sums is not None
        tiles_per_thread = -(-len(row_tiles) // thread_count)
        tile_lists = [row_tiles[indices] for indices in tiles(len(row_tiles), tiles_per_thread)]
        extra_sums = [self._create_sums(ctx) for _ in tile_lists[1:]]
        if self._origin is None:  # The threads must share one origin.
            first_rows = slice(0, min(row_tiles[-1].stop, _ORIGIN_ROW_COUNT))
            self._origin = _choose_origin(compute_losses(first_rows), ctx)

        def run_job(job: tuple[list[slice], _PowerSums]) -> None:
            thread_tiles, sums = job
            for tile in thread_tiles:
                self._add_tile(compute_losses(tile), sums, ctx)

        jobs = list(zip(tile_lists, [self._sums, *extra_sums], strict=True))
        run_parallel(run_job, jobs, thread_count)
        for sums in extra_sums:
            self._sums.total += sums.total
            self._sums.products += sums.products
            self._sums.cubes += sums.cubes

    def _count_units(self) -> tuple[int, float]:
        if self._has_repeats:
            return super()._count_units()
        row_count = int(self._counts.sum())
        return row_count, row_count

    def _add_tile(self, losses: Array, sums: _PowerSums, ctx: Context) -> None:
        """Add `losses` `(rows, settings)` to `sums`. This overwrites `losses`."""
        if self._origin is None:
            self._origin = _choose_origin(losses, ctx)
        sums.total += _sum_rows(losses, ctx)
        deviations = losses
        deviations -= self._origin
        self._add_products(sums.products, deviations, deviations)
        if self._is_held_out:
            sums.cubes += ctx.xp.vecdot(deviations * deviations, deviations, axis=-2)

    def _create_sums(self, ctx: Context) -> _PowerSums:
        return _PowerSums(
            total=ctx.zeros(self._setting_count),
            products=ctx.zeros(self._product_shape),
            cubes=ctx.zeros(self._setting_count),
        )

    def _compute_moments(self, loss_count: float, effective_unit_count: float) -> _Moments:
        sums = self._sums
        assert sums is not None
        mean = sums.total / loss_count
        offset = mean - self._origin
        covariance = sums.products
        covariance /= loss_count
        self._add_products(covariance, -offset[None], offset[None])
        variance = self._get_diagonal(covariance)
        third_moment = sums.cubes / loss_count - offset * (3 * variance + offset * offset)
        skew = third_moment / variance**1.5 / effective_unit_count**0.5
        degrees_of_freedom = effective_unit_count - 1
        covariance /= degrees_of_freedom or 1
        return _Moments(mean, covariance, skew)


class GroupLossAccumulator(LossAccumulator):
    """Each group's total loss. The losses within a group may be correlated in any way."""

    unit_name = "group"

    def __init__(self, groups: np.ndarray, setting_count: int, *, is_held_out: bool) -> None:
        group_count = int(groups.max()) + 1
        super().__init__(group_count, setting_count, is_held_out=is_held_out)
        self._groups = groups
        self._totals = np.zeros((group_count, setting_count))

    def get_sums(self) -> LossSums:
        return {"counts": self._counts, "totals": self._totals}

    def set_sums(self, sums: LossSums) -> None:
        self._counts = sums["counts"]
        self._totals = sums["totals"]

    def _add_losses(
        self, compute_losses: _LossFunction, rows: Rows, row_tiles: list[slice], ctx: Context
    ) -> None:
        groups = self._groups[rows]
        for tile in row_tiles:
            np.add.at(self._totals, groups[tile], to_host(compute_losses(tile)))
        np.add.at(self._counts, groups, 1)

    def _compute_moments(self, loss_count: float, effective_unit_count: float) -> _Moments:
        """Use the jackknife, which allows for the leverage of a large group."""
        mean, deviations = compute_jackknife(self._totals, self._counts)
        covariance = np.zeros(self._product_shape)
        self._add_products(covariance, deviations, deviations)
        return _Moments(mean, covariance, compute_skewness(deviations))


def _to_writable_host_array(array: Array) -> np.ndarray:
    array = to_host(array)
    return array if array.flags.writeable else array.copy()


def _choose_origin(losses: Array, ctx: Context) -> Array:
    """Return the mean `(settings,)` of the first few rows of `losses`."""
    row_count = min(losses.shape[0], _ORIGIN_ROW_COUNT)
    return _sum_rows(losses[:row_count, :], ctx) / row_count


def _sum_rows(values: Array, ctx: Context) -> Array:
    """Sum over axis 0 by a product with ones, which is faster than `sum` in either layout."""
    return ctx.xp.ones(values.shape[0], dtype=values.dtype, device=ctx.device) @ values
