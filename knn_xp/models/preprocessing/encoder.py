"""The default preprocessing: fill and standardise numbers, and encode categories as indicators.

Its input is the matrix of `backend.table_schema`, or an array of numbers.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, members, take_rows
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.table_schema import UNKNOWN_CODE, TableSchema
from knn_xp.backend.tiles import fill_tiles
from knn_xp.models.preprocessing.categories import (
    NO_INDICATOR,
    POOLED,
    assign_indicators,
    count_categories,
)
from knn_xp.models.preprocessing.numbers import (
    NumberStatistics,
    compute_number_statistics,
    transpose_columns,
)
from knn_xp.models.training import FeatureLayout

_MISSING_LABEL = "(missing)"
_POOLED_LABEL = "(rare)"


class _Indices(NamedTuple):
    """Arrays on the device, by which `Encoder` expands all columns at once."""

    number_columns: Array
    category_columns: Array
    missing_codes: Array
    """`(category columns, 1)`: the index of the category of missing values."""
    offsets: Array
    """`(category columns, 1)`: the index in `targets` of the column's code 0."""
    targets: Array
    """For each code of each category column, the encoded column that is 1, or `NO_INDICATOR`."""
    sources: Array
    """For each encoded column, its index among the number columns and then the category columns."""
    is_category: Array
    """`(encoded columns, 1)`."""


class Encoder(Storable):
    """What was learned from training sets that have the same encoded columns."""

    _pickle_kind = "Encoder"

    layout: FeatureLayout
    number_columns: np.ndarray
    """The indices of the columns of numbers, Booleans and times that are not ignored."""
    statistics: NumberStatistics
    """For each training set and each of `number_columns`."""
    assignments: dict[int, np.ndarray]
    """By the index of a category column that is not ignored, its row of `assign_indicators`."""
    _indices: _Indices | None = None

    def __init__(
        self,
        schema: TableSchema,
        number_columns: np.ndarray,
        statistics: NumberStatistics,
        assignments: dict[int, np.ndarray],
    ) -> None:
        self.number_columns = number_columns
        self.statistics = statistics
        self.assignments = assignments
        self.layout = _build_layout(schema, number_columns, assignments)

    def encode_rows(self, rows: Array, ctx: Context) -> Array:
        """Encode `rows` `(batch | 1, m, p)` as float64 `(batch, m, encoded columns)`."""
        row_batch, m, p = rows.shape
        batch = max(row_batch, self.statistics.means.shape[0])
        width = len(self.layout.source_indices)
        if len(self.number_columns) == 0 and not self.assignments:
            return ctx.zeros((batch, m, width))
        ctx.require_room(
            8 * batch * m * width,
            f"The {width:,} encoded columns of {m:,} rows",
            "drop columns with many categories, or use fewer rows",
        )
        if self._indices is None:
            self._indices = self._build_indices(ctx)
        indices = self._indices

        def encode_tile(batch_slice: slice, row_slice: slice) -> tuple[Array]:
            # The steps work on transposed rows, since NumPy is slow along a short last axis.
            tile = members(rows, batch_slice)[:, row_slice, :]
            encoded = self._scale_numbers(tile, batch_slice, indices, ctx)
            if self.assignments:
                encoded = _add_indicators(encoded, tile, indices, ctx)
            return (encoded.mT,)

        tile_size = ctx.per_thread().tile_bytes // (32 * max(p, width))
        (encoded,) = fill_tiles(encode_tile, batch, m, tile_size, ctx, threads=ctx.threads)
        # Kernels read whole rows. In the array API, flattening is what makes them contiguous.
        return ctx.xp.reshape(ctx.xp.reshape(encoded, (-1,)), encoded.shape)

    def _scale_numbers(
        self, rows: Array, batch_slice: slice, indices: _Indices, ctx: Context
    ) -> Array:
        """Return the number columns of `rows`, filled and scaled, as `(batch, columns, m)`."""
        xp = ctx.xp
        fill_values, means, deviations = (
            members(array, batch_slice).mT for array in self.statistics
        )
        numbers = float64(transpose_columns(rows, indices.number_columns, ctx))
        numbers = xp.where(xp.isnan(numbers), fill_values, numbers)
        numbers -= means
        numbers /= deviations
        return numbers

    def _build_indices(self, ctx: Context) -> _Indices:
        source_indices = np.array(self.layout.source_indices)
        category_columns = np.array(list(self.assignments), np.int64)
        targets = [np.empty(0)]
        offsets = []
        for column, assignment in self.assignments.items():
            encoded_columns = np.flatnonzero(source_indices == column)
            column_targets = encoded_columns[np.where(assignment == POOLED, -1, assignment)]
            column_targets[assignment == NO_INDICATOR] = NO_INDICATOR
            offsets.append(sum(map(len, targets)) - UNKNOWN_CODE)
            targets.append(np.append(NO_INDICATOR, column_targets))  # The first is for that code.

        missing_codes = [len(assignment) - 1 for assignment in self.assignments.values()]
        used_columns = np.concatenate([self.number_columns, category_columns])
        order = np.argsort(used_columns)
        arrays = _Indices(
            number_columns=self.number_columns,
            category_columns=category_columns,
            missing_codes=np.array(missing_codes, float)[:, None],
            offsets=np.array(offsets, np.int64)[:, None],
            targets=np.concatenate(targets),
            sources=order[np.searchsorted(used_columns[order], source_indices)],
            is_category=np.isin(source_indices, category_columns)[:, None],
        )
        return _Indices(*map(ctx.asarray, arrays))

    def _get_state(self) -> State:
        return {
            "layout": self.layout,
            "number_columns": self.number_columns,
            "statistics": self.statistics._asdict(),
            "assignments": self.assignments,
        }

    def _set_state(self, state: State) -> None:
        self.layout = state["layout"]
        self.number_columns = state["number_columns"]
        self.statistics = NumberStatistics(**state["statistics"])
        self.assignments = state["assignments"]


def fit_encoders(
    X: Array, schema: TableSchema, ctx: Context, *, scale: bool
) -> list[tuple[np.ndarray, Encoder]]:
    """Learn from each member of `X` `(batch, n, p)`, and group those with the same columns.

    Returns each group's member indices and encoder. So a member is encoded as it would be alone,
    whatever categories the others have.
    """
    kinds = np.array(schema.kinds)
    number_columns = np.flatnonzero((kinds != "category") & (kinds != "empty"))
    is_scaled = scale & (kinds[number_columns] != "boolean")
    statistics, is_used = _learn_numbers(X, number_columns, is_scaled, ctx, scale=scale)
    assignments = _learn_categories(X, schema, ctx)

    encoders = []
    for member_indices in _group_equal_rows([is_used, *assignments.values()]):
        first = member_indices[0]
        used_positions = np.flatnonzero(is_used[first])
        group_statistics = statistics
        if len(member_indices) < len(is_used) or len(used_positions) < len(number_columns):
            group_statistics = _select_statistics(statistics, member_indices, used_positions, ctx)
        group_assignments = {
            column: rows[first].copy()
            for column, rows in assignments.items()
            if rows[first].max() >= 0
        }
        encoder = Encoder(
            schema, number_columns[used_positions], group_statistics, group_assignments
        )
        encoders.append((member_indices, encoder))
    return encoders


def list_category_labels(labels: np.ndarray, assignment: np.ndarray) -> list[str | None]:
    """List the categories with an indicator of their own, in order. None is the missing value."""
    codes = np.flatnonzero(assignment >= 0)
    return [labels[code] if code < len(labels) else None for code in codes]


def _learn_numbers(
    X: Array, columns: np.ndarray, is_scaled: np.ndarray, ctx: Context, *, scale: bool
) -> tuple[NumberStatistics, np.ndarray]:
    """Return the statistics of `columns`, and whether each is used, `(batch, columns)`."""
    batch = X.shape[0]
    is_used = np.ones((batch, len(columns)), bool)
    if len(columns) == 0:
        return NumberStatistics(*[ctx.zeros((batch, 1, 0))] * 3), is_used
    statistics, has_values, is_varying = compute_number_statistics(X, columns, is_scaled, ctx)
    if not ctx.continuous_features:  # Such columns all vary, which saves a wait for the device.
        is_used = to_host(is_varying if scale else has_values)[:, 0, :]
    return statistics, is_used


def _learn_categories(X: Array, schema: TableSchema, ctx: Context) -> dict[int, np.ndarray]:
    """Return `assign_indicators` of each category column, by its index."""
    label_counts = {
        column: len(labels) for column, labels in enumerate(schema.labels) if labels is not None
    }
    if not label_counts:
        return {}
    host_X = to_host(X)
    return {
        column: assign_indicators(count_categories(host_X[:, :, column], label_count))
        for column, label_count in label_counts.items()
    }


def _group_equal_rows(matrices: list[np.ndarray]) -> list[np.ndarray]:
    """Group the indices of the rows that are equal in all `matrices`. Row 0 is in the first."""
    keys = np.concatenate(matrices, axis=1)
    if (keys == keys[0]).all():
        return [np.arange(len(keys))]
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key.tobytes()].append(index)
    return [np.array(indices) for indices in groups.values()]


def _select_statistics(
    statistics: NumberStatistics, member_indices: np.ndarray, positions: np.ndarray, ctx: Context
) -> NumberStatistics:
    xp = ctx.xp
    stacked = take_rows(xp.concat(list(statistics), axis=1), ctx.asarray(member_indices))
    selected = xp.take(stacked, ctx.asarray(positions), axis=2)
    return NumberStatistics(*(selected[:, i : i + 1, :] for i in range(len(statistics))))


def _add_indicators(numbers: Array, rows: Array, indices: _Indices, ctx: Context) -> Array:
    """Return all encoded columns `(batch, columns, m)`, from `numbers` and the codes in `rows`."""
    xp = ctx.xp
    codes = transpose_columns(rows, indices.category_columns, ctx)
    codes = xp.astype(xp.where(xp.isnan(codes), indices.missing_codes, codes), xp.int64)
    targets = take_rows(indices.targets, codes + indices.offsets)
    targets = xp.broadcast_to(targets, (numbers.shape[0], *targets.shape[1:]))
    expanded = xp.take(xp.concat([numbers, targets], axis=1), indices.sources, axis=1)
    is_target = expanded == ctx.arange(expanded.shape[1], dtype=xp.float64)[:, None]
    return xp.where(indices.is_category, float64(is_target), expanded)


def _build_layout(
    schema: TableSchema, number_columns: np.ndarray, assignments: dict[int, np.ndarray]
) -> FeatureLayout:
    """A model needs a column, so if all are ignored, the first is kept as zeros."""
    names = schema.names or tuple(range(len(schema.kinds)))
    used_columns = sorted([*number_columns.tolist(), *assignments]) or [0]
    source_indices: list[int] = []
    encoded_names: list[Any] = []
    for column in used_columns:
        column_names = [names[column]]
        labels = schema.labels[column]
        if labels is not None and column in assignments:
            column_names = _name_indicators(names[column], labels, assignments[column])
        encoded_names += column_names
        source_indices += [column] * len(column_names)
    return FeatureLayout(
        column_names=names,
        source_indices=tuple(source_indices),
        encoded_names=tuple(encoded_names),
        is_indicator=tuple(
            schema.kinds[column] in ("boolean", "category") for column in source_indices
        ),
    )


def _name_indicators(name: Any, labels: np.ndarray, assignment: np.ndarray) -> list[str]:
    suffixes = [
        _MISSING_LABEL if label is None else label
        for label in list_category_labels(labels, assignment)
    ]
    if POOLED in assignment:
        suffixes.append(_POOLED_LABEL)
    return [f"{name}={suffix}" for suffix in suffixes]
