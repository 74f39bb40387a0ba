"""Every k's prediction from packed neighbours, either stored or added to the sums of a study."""

from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.arrays import accumulate_vector
from knn_xp.kernels.cpu.batched_search.packs import PackedNeighbors
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.knn.aggregation import apply_rule, compute_uniform_means
from knn_xp.kernels.cpu.knn.ties import (
    SCAN_ROWS,
    TieOptions,
    add_unlisted_ties,
    average_tied_values,
    can_tie_beyond_list,
    has_possible_tie,
)
from knn_xp.kernels.cpu.vectors.simd import LANES, gather, load, splat, store, where

# The columns of `MemberTile.index_table`.
SEARCH_INDEX, QUERY_SET_INDEX, GROUP_INDEX, K_INDEX = range(4)


class MemberTile(NamedTuple):
    """Consecutive members of the batch. Members with the same rows and points share a search."""

    index_table: Array  # (members, 4). A K_INDEX of −1 stands for every k.
    X: Array  # (searches, n, p)
    y: Array  # (members, n)
    variances: Array  # (members | 1 | 0, n)
    class_factors: Array  # (members | 1, classes)
    queries: Array  # (query sets, packs, p, LANES)
    point_indices: Array  # (query sets | 1, packs * LANES): the point in each lane
    first_left_out_row: int  # Or −1.


class Settings(NamedTuple):
    """The values of k."""

    ks: Array  # In increasing order.
    inverse_ks: Array
    columns: Array  # The index of each k in the result.
    # Each k's Σw²σ² if nothing ties, or empty if that is not constant. The running sums start with
    # it, so only the difference that a tie makes is added.
    untied_variances: Array


class Outputs(NamedTuple):
    """Predictions are stored if `predictions` has members, and otherwise added to the sums."""

    centres: Array  # (groups | 1, packs, len(ks) | 1, LANES)
    running_sums: Array  # (groups, packs, channels * len(ks) * LANES)
    predictions: Array  # (members, m, len(ks))


class Workspace(NamedTuple):
    """The working memory for one pack."""

    values: Array  # (channels, ranks): y and the variances, or the class indicators
    means: Array  # (channels, settings)
    scratch: Array
    sums: Array  # With `rows`, the neighbour list without the row that is left out.
    rows: Array
    unlisted_totals: Array
    scanned_sums: Array


def allocate_workspace(*, channel_count: int, neighbor_count: int, setting_count: int) -> Workspace:
    return Workspace(
        values=np.empty((channel_count, neighbor_count * LANES)),
        means=np.empty((channel_count, setting_count * LANES)),
        scratch=np.empty((3, max(neighbor_count, channel_count) * LANES)),
        sums=np.empty(neighbor_count * LANES),
        rows=np.empty(neighbor_count * LANES, np.int32),
        unlisted_totals=np.empty((channel_count + 2) * LANES),
        scanned_sums=np.empty(SCAN_ROWS * LANES),
    )


@nonallocating_kernel
def predict_tile(
    neighbors: PackedNeighbors,
    tile: MemberTile,
    settings: Settings,
    ties: TieOptions,
    rule: Any,
    outputs: Outputs,
    workspace: Workspace,
) -> bool:
    """Predict for every member and pack. Return False if a median meets a shared tie.

    `rule` is an `EncodedRule`, or None for unweighted means. With None, Numba prunes the branches
    for the other rules, which are most of the compile time.
    """
    leaves_out = tile.first_left_out_row >= 0
    n = tile.y.shape[1] - 1 if leaves_out else tile.y.shape[1]
    stores_predictions = len(outputs.predictions) > 0
    class_count = 0
    if rule is not None:
        class_count = rule.class_count

    for pack in range(neighbors.indices.shape[1]):
        for member in range(len(tile.y)):
            search, query_set, group, k_index = tile.index_table[member]
            k_slice = slice(0, len(settings.ks)) if k_index < 0 else slice(k_index, k_index + 1)
            ks = settings.ks[k_slice]
            inverse_ks = settings.inverse_ks[k_slice]
            y = tile.y[member]

            # Read the neighbour list.
            sums = neighbors.sums[search, pack]
            rows = neighbors.indices[search, pack]
            points = tile.point_indices[min(query_set, len(tile.point_indices) - 1), pack * LANES :]
            left_out_rows = splat(np.int32(-1))
            if leaves_out:
                left_out_rows = load(points, 0) + tile.first_left_out_row
                sums, rows = _remove_row(sums, rows, left_out_rows, workspace.sums, workspace.rows)
            has_tie = (
                ties.is_shared
                and neighbors.has_sums[search]
                and has_possible_tie(sums, ks, n, ties)
            )
            has_variances = len(tile.variances) > 0 and (
                has_tie or len(settings.untied_variances) == 0
            )
            variances = (
                tile.variances[min(member, len(tile.variances) - 1)] if has_variances else y[:0]
            )

            if rule is None and not (has_tie or stores_predictions):
                centre = outputs.centres[min(group, len(outputs.centres) - 1), pack]
                running_sums = outputs.running_sums[group, pack]
                _add_untied_means(rows, (y, variances), ks, inverse_ks, centre, running_sums)
                continue

            # Gather the neighbours' values, and share them among ties.
            values = workspace.values[: class_count or (2 if has_variances else 1)]
            max_k = ks[len(ks) - 1]
            used_rows = rows if has_tie else rows[: max_k * LANES]
            _gather_values(used_rows, y, variances, class_count, values)
            if has_tie:
                unlisted = workspace.unlisted_totals
                for offset in range(0, len(unlisted), LANES):
                    store(unlisted, offset, splat(0.0))
                if can_tie_beyond_list(sums, max_k, ties):
                    last_offset = len(sums) - LANES
                    list_end = (load(sums, last_offset), load(rows, last_offset), left_out_rows)
                    data = (tile.X[search], y, variances if has_variances else y, class_count)
                    queries = tile.queries[query_set, pack]
                    add_unlisted_ties(
                        list_end, data, queries, ties, unlisted, workspace.scanned_sums
                    )
                average_tied_values(sums, values, has_variances, ties, unlisted, workspace.scratch)

            # Aggregate them.
            means = workspace.means
            if rule is None:
                compute_uniform_means(values, has_variances, ks, inverse_ks, means)
            elif has_tie and rule.is_median:
                return False
            else:
                class_factors = tile.class_factors[min(member, len(tile.class_factors) - 1)]
                neighbor_data = (sums, values, has_variances, class_factors)
                apply_rule(neighbor_data, (ks, inverse_ks), ties, rule, workspace.scratch, means)

            # Store or sum the predictions.
            if stores_predictions:
                columns = settings.columns[: len(ks)]
                _scatter_pack(means[0], points, columns, outputs.predictions[member])
            elif class_count:
                _count_classes(means[0], class_count, outputs.running_sums[group, pack])
            else:
                centre = outputs.centres[min(group, len(outputs.centres) - 1), pack]
                running_sums = outputs.running_sums[group, pack]
                _add_errors(means, has_variances, centre, settings.untied_variances, running_sums)
    return True


@nonallocating_kernel
def unpack_sums(running_sums: Array, point_indices: Array, columns: Array, out: Array) -> None:
    """Copy the packed `running_sums` to `out` `(groups, channels, m, len(ks))`."""
    for group in range(len(out)):
        for pack in range(running_sums.shape[1]):
            points = point_indices[min(group, len(point_indices) - 1), pack * LANES :]
            for channel in range(out.shape[1]):
                sums = running_sums[group, pack, channel * len(columns) * LANES :]
                _scatter_pack(sums, points, columns, out[group, channel])


@subroutine
def _remove_row(sums: Any, rows: Any, left_out_rows: Any, new_sums: Any, new_rows: Any) -> Any:
    """Return the list without each lane's left-out row or, if that is absent, without its last."""
    is_past_row = left_out_rows < 0
    length = len(rows) - LANES
    for offset in range(0, length, LANES):
        next_offset = offset + LANES
        is_past_row |= load(rows, offset) == left_out_rows
        store(new_rows, offset, where(is_past_row, load(rows, next_offset), load(rows, offset)))
        if len(sums):
            store(new_sums, offset, where(is_past_row, load(sums, next_offset), load(sums, offset)))
    return new_sums[:length], new_rows[:length]


@inline
def _gather_values(rows: Array, y: Array, variances: Array, class_count: int, out: Array) -> None:
    """Fill the channels of `out` with y and any variances, or with each class's indicator."""
    for channel in range(1 if class_count else len(out)):
        source = y if channel == 0 else variances
        values = out[channel]
        for offset in range(0, len(rows), LANES):
            store(values, offset, gather(source, load(rows, offset)))
    for label in range(class_count - 1, -1, -1):  # Class 0 overwrites the labels, so it is last.
        labels = out[0]
        indicators = out[label]
        for offset in range(0, len(rows), LANES):
            store(indicators, offset, where(load(labels, offset) == label, splat(1.0), 0))


@inline
def _add_untied_means(
    rows: Any, data: Any, ks: Any, inverse_ks: Any, centre: Any, running_sums: Any
) -> None:
    """Gather, average and sum in one pass, which saves a fifth of the time in the usual case."""
    y, variances = data
    channel_stride = len(ks) * LANES
    centre_step = 1 if len(centre) > 1 else 0
    for channel in range(2 if len(variances) else 1):
        values = y if channel == 0 else variances
        rank = 0
        total = splat(0.0)
        for j in range(len(ks)):
            while rank < ks[j]:
                total += gather(values, load(rows, rank * LANES))
                rank += 1
            offset = j * LANES
            mean = total * inverse_ks[j]
            if channel == 0:
                error = mean - load(centre, offset * centre_step)
                accumulate_vector(running_sums, offset, error)
                accumulate_vector(running_sums, offset + channel_stride, error * error)
            else:
                accumulate_vector(running_sums, offset + 2 * channel_stride, mean * inverse_ks[j])


@inline
def _add_errors(
    means: Array, has_variances: bool, centre: Array, untied_variances: Array, running_sums: Array
) -> None:
    """Add e = mean − `centre`, e² and any variances to their channels of `running_sums`."""
    channel_stride = means.shape[1]
    centre_step = 1 if len(centre) > 1 else 0
    for offset in range(0, channel_stride, LANES):
        error = load(means, offset) - load(centre, offset * centre_step)
        accumulate_vector(running_sums, offset, error)
        accumulate_vector(running_sums, offset + channel_stride, error * error)
    if has_variances:
        for j in range(channel_stride // LANES):
            already_added = untied_variances[j] if len(untied_variances) else 0.0
            variance = load(means, channel_stride + j * LANES) - already_added
            accumulate_vector(running_sums, 2 * channel_stride + j * LANES, variance)


@inline
def _count_classes(predictions: Array, class_count: int, running_sums: Array) -> None:
    for label in range(class_count):
        for offset in range(0, len(predictions), LANES):
            count = where(load(predictions, offset) == label, splat(1.0), 0)
            accumulate_vector(running_sums, label * len(predictions) + offset, count)


@inline
def _scatter_pack(packed: Array, points: Array, columns: Array, out: Array) -> None:
    """Copy one pack's values to the rows `points` and the `columns` of `out`."""
    for lane in range(LANES):
        row = out[np.uint32(points[lane])]
        for j in range(len(columns)):
            row[columns[j]] = packed[np.uint64(j * LANES + lane)]
