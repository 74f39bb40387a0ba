"""The occupied cells of a grid and the sums in them, in portable code."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members, take_rows
from knn_xp.backend.tiles import fill_tiles, tiles

# A value this many cell widths from an edge is on it, so rounding and units do not pick the cell.
EDGE_TOLERANCE = 1e-9
# A table of all cells is faster than sorting: in NumPy up to this many cells for each row, and by a
# matrix product up to this many in each grid.
_MAX_CELLS_PER_ROW = 4
_MAX_MULTIPLIED_CELLS = 32

type CellTransform = Callable[[Array], Array]
"""Maps the sums of each cell `(batch, a, b, channels)` to values `(batch, a, b, any)`."""


def compute_spans(lower_bounds: Array, upper_bounds: Array, ctx: Context) -> Array:
    """Return the length of each range: infinity for a constant feature, which has one interval."""
    return ctx.xp.where(upper_bounds > lower_bounds, upper_bounds - lower_bounds, ctx.xp.inf)


def scale_to_unit_range(X: Array, lower_bounds: Array, spans: Array, ctx: Context) -> Array:
    """Return (X − `lower_bounds`) / `spans`, clipped to [0, 1].

    `X` is `(batch, n, p)` and the others are `(batch | 1, 1, p)`. The result is `(batch, p, n)`,
    since NumPy is faster along a long last axis.
    """
    xp = ctx.xp
    batch, n, p = X.shape
    batch = max(batch, lower_bounds.shape[0])
    scaled = ctx.empty((batch, p, n))
    for tile in tiles(n, ctx.tile_bytes // (32 * batch * p)):
        fractions = scaled[:, :, tile]
        fractions[...] = float64(X[:, tile, :]).mT
        with np.errstate(over="ignore", invalid="ignore"):
            fractions -= lower_bounds.mT
            fractions /= spans.mT
        if xp is np:  # `fmax` replaces NaN too.
            np.minimum(np.fmax(fractions, 0.0, out=fractions), 1.0, out=fractions)
        else:
            fractions[...] = xp.where(fractions > 0, xp.minimum(fractions, 1.0), 0.0)
    return scaled


def find_intervals(scaled: Array, bins: int | Array, ctx: Context) -> Array:
    """Return the index of the interval that holds each result of `scale_to_unit_range`."""
    positions = scaled * bins
    positions += EDGE_TOLERANCE
    return ctx.xp.astype(ctx.xp.minimum(positions, bins - 1.0), ctx.xp.int64)


class CellSums(Protocol):
    """The sums of some channels over the rows in each cell of several grids."""

    def lookup_cells(self, scaled_queries: Array, transform: CellTransform, ctx: Context) -> Array:
        """Return `transform` of the sums `(batch, m, grids, channels)` in the queries' cells."""

    def count_occupied_cells(self) -> np.ndarray:
        """Return the count for each grid of one training set. Channel 0 must count the rows."""


def sum_cells(
    scaled_rows: Array, values: Array, bin_counts: tuple[int, ...], ctx: Context
) -> list[CellSums]:
    """Sum `values` `(batch, n, channels)` for consecutive grids, as many at once as fit a tile."""
    batch, n, _ = values.shape
    p = scaled_rows.shape[1]
    max_cell_count = _MAX_CELLS_PER_ROW * n if ctx.xp is np else _MAX_MULTIPLIED_CELLS
    results: list[CellSums] = []
    for tile in tiles(len(bin_counts), ctx.tile_bytes // (64 * batch * n)):
        bins = bin_counts[tile]
        is_dense = sum(bin_count ** min(p, 64) for bin_count in bins) <= max_cell_count * len(bins)
        results.append((_DenseCells if is_dense else _SortedCells)(scaled_rows, values, bins, ctx))
    return results


class _DenseCells:
    """A table `(batch, cells, channels)` with every cell of each grid."""

    def __init__(
        self, scaled_rows: Array, values: Array, bin_counts: tuple[int, ...], ctx: Context
    ) -> None:
        xp = ctx.xp
        batch, n, channel_count = values.shape
        self.bin_counts = bin_counts
        cell_counts = np.array(bin_counts) ** scaled_rows.shape[1]
        self.grid_starts = np.cumsum(cell_counts) - cell_counts
        cell_count = int(cell_counts.sum())
        self.first_slots = cell_count * ctx.arange(batch)[:, None] + ctx.asarray(self.grid_starts)
        slots = _compute_keys(self.first_slots[:, :, None], scaled_rows, bin_counts, ctx)
        if xp is np:
            channels = np.broadcast_to(
                values.mT[:, :, None], (batch, channel_count, *slots.shape[1:])
            )
            sums = [
                np.bincount(slots.ravel(), channel.ravel(), batch * cell_count)
                for channel in channels.swapaxes(0, 1)
            ]
            self.table = np.stack(sums).T.reshape(batch, cell_count, channel_count)
            return
        # Unlike a GPU's `bincount`, a product adds in a fixed order.
        grid_indices = ctx.asarray(np.repeat(np.arange(len(bin_counts)), cell_counts))
        all_slots = xp.reshape(ctx.arange(batch * cell_count), (batch, cell_count, 1))
        self.table = ctx.zeros((batch, cell_count, channel_count))
        for rows in tiles(n, ctx.tile_bytes // (40 * batch * cell_count)):
            is_in_cell = xp.take(slots[:, :, rows], grid_indices, axis=1) == all_slots
            self.table += float64(is_in_cell) @ values[:, rows, :]

    def lookup_cells(self, scaled_queries: Array, transform: CellTransform, ctx: Context) -> Array:
        slots = _compute_keys(self.first_slots[:, :, None], scaled_queries, self.bin_counts, ctx)
        _, grid_count, m = slots.shape
        if self.table.shape[1] > grid_count * m:
            return transform(_gather_slots(self.table, slots, ctx))
        return _gather_slots(transform(self.table[:, :, None, :])[:, :, 0, :], slots, ctx)

    def count_occupied_cells(self) -> np.ndarray:
        is_occupied = to_host(self.table)[0, :, 0] > 0
        return np.add.reduceat(is_occupied, self.grid_starts, dtype=float)


class _SortedCells:
    """The occupied cells alone, from the rows sorted by a key for (member, grid, cell).

    To keep the key within 64 bits, it takes in one block of features at a time, and is replaced
    after each block by its last position in the sorted keys.
    """

    def __init__(
        self, scaled_rows: Array, values: Array, bin_counts: tuple[int, ...], ctx: Context
    ) -> None:
        xp = ctx.xp
        batch, n, channel_count = values.shape
        p = scaled_rows.shape[1]
        grid_count = len(bin_counts)
        self.bin_counts = bin_counts
        self.grid_indices = xp.reshape(ctx.arange(batch * grid_count), (batch, grid_count, 1))
        self.sorted_keys: list[Array] = []
        available_bits = 63 - (batch * grid_count * n).bit_length()
        self.feature_blocks = tiles(p, available_bits // max(bin_counts).bit_length())
        prefixes = self.grid_indices
        for block in self.feature_blocks:
            keys = self._extend_keys(prefixes, scaled_rows[:, block, :], ctx)
            order = xp.argsort(xp.reshape(keys, (-1,)), stable=False)
            self.sorted_keys.append(xp.take(xp.reshape(keys, (-1,)), order))
            if block.stop < p:
                prefixes = _find_last_positions(self.sorted_keys[-1], keys, ctx)
        shape = (channel_count, batch, grid_count, n)
        channels = xp.broadcast_to(xp.permute_dims(values, (2, 0, 1))[:, :, None, :], shape)
        sorted_values = xp.take(xp.reshape(channels, (channel_count, -1)), order, axis=1)
        self.sums = _sum_runs(sorted_values, self.sorted_keys[-1], n, ctx)

    def lookup_cells(self, scaled_queries: Array, transform: CellTransform, ctx: Context) -> Array:
        xp = ctx.xp
        positions = self.grid_indices
        is_occupied: Array = True
        for block, sorted_keys in zip(self.feature_blocks, self.sorted_keys, strict=True):
            keys = self._extend_keys(positions, scaled_queries[:, block, :], ctx)
            positions = _find_last_positions(sorted_keys, keys, ctx)
            is_occupied = (take_rows(sorted_keys, positions) == keys) & is_occupied
        sums = _gather_slots(self.sums.mT[None, :, :], positions, ctx)
        return transform(xp.where(is_occupied.mT[..., None], sums, 0.0))

    def count_occupied_cells(self) -> np.ndarray:
        keys = to_host(self.sorted_keys[-1]).reshape(len(self.bin_counts), -1)
        return 1.0 + np.count_nonzero(np.diff(keys), axis=1)

    def _extend_keys(self, prefixes: Array, scaled: Array, ctx: Context) -> Array:
        """Append to `prefixes` the index of the cell in these features."""
        max_cell_count = max(self.bin_counts) ** scaled.shape[1]
        return _compute_keys(prefixes * max_cell_count, scaled, self.bin_counts, ctx)


def _compute_keys(
    offsets: Array, scaled: Array, bin_counts: tuple[int, ...], ctx: Context
) -> Array:
    """Return `offsets` `(batch | 1, grids, n | 1)` plus the index of each row's cell in each grid.

    `scaled` is `(batch | 1, p, n)`. A row's intervals are the digits of that index.
    """
    xp = ctx.xp
    _, p, n = scaled.shape
    batch = max(offsets.shape[0], scaled.shape[0])
    bins = np.array(bin_counts)[:, None, None]
    bins_on_device = ctx.asarray(bins, xp.float64)
    place_values = ctx.asarray(bins ** np.arange(p)[:, None])

    def compute_tile(batch_slice: slice, rows: slice) -> tuple[Array]:
        tile = members(scaled, batch_slice)[:, None, :, rows]
        intervals = find_intervals(tile, bins_on_device, ctx)
        cells = intervals[:, :, 0, :] if p == 1 else xp.sum(intervals * place_values, axis=2)
        tile_offsets = members(offsets, batch_slice)
        if offsets.shape[2] > 1:
            tile_offsets = tile_offsets[:, :, rows]
        return ((tile_offsets + cells).mT,)

    tile_size = ctx.tile_bytes // (64 * len(bin_counts) * p)
    return fill_tiles(compute_tile, batch, n, tile_size, ctx)[0].mT


def _gather_slots(table: Array, slots: Array, ctx: Context) -> Array:
    """Return `(batch, m, grids, channels)` at `slots` `(batch, grids, m)` of a flattened `table`.

    Each channel of the result is contiguous, which makes later operations on it faster.
    """
    xp = ctx.xp
    channel_count = table.shape[2]
    channels = xp.reshape(xp.permute_dims(table, (2, 0, 1)), (channel_count, -1))
    values = xp.take(channels, xp.reshape(slots, (-1,)), axis=1)
    return xp.permute_dims(xp.reshape(values, (channel_count, *slots.shape)), (1, 3, 2, 0))


def _find_last_positions(sorted_keys: Array, keys: Array, ctx: Context) -> Array:
    """Return the last position in `sorted_keys` of a value at most each of `keys`, or 0."""
    xp = ctx.xp
    stops = xp.searchsorted(sorted_keys, xp.reshape(keys, (-1,)), side="right")
    return xp.reshape(xp.maximum(stops - 1, 0), keys.shape)


def _sum_runs(values: Array, keys: Array, max_run_length: int, ctx: Context) -> Array:
    """Overwrite the last entry of each run of equal `keys` in `values` with the run's sum.

    `values` is `(channels, rows)`. Differences of one cumulative sum would be simpler, but would
    carry one cell's rounding errors into another.
    """
    xp = ctx.xp
    if xp is np:
        last_indices = np.append(np.flatnonzero(keys[1:] != keys[:-1]), len(keys) - 1)
        first_indices = np.append(0, last_indices[:-1] + 1)
        values[:, last_indices] = np.add.reduceat(values, first_indices, axis=1)
        return values
    # A segmented prefix sum, in which the step doubles.
    for exponent in range((max_run_length - 1).bit_length()):
        step = 2**exponent
        later_values = values[:, step:]
        later_values += xp.where(keys[step:] == keys[:-step], values[:, :-step], 0.0)
    return values
