"""The Euclidean filter: integer products rule out most rows of a leaf, by proven bounds.

The first stage, `int8_filter`, leaves a few rows. The 16-bit codes here then bound their sums
tightly from both sides, so that few more than k rows need an exact sum.

Take a query q and a row x relative to the leaf's centre, scale each to length N, and round it to
integers: Q = N·q/|q| + e and X = N·x/|x| + f, where |e|, |f| ≤ h = √p / 2. Then

    |Q·X − N²·cos θ| ≤ 2Nh + h² = E,

so the sum |q|² + |x|² − 2|q||x|·cos θ is within 2|q||x|·E/N² of |q|² + |x|² − 2|q||x|·Q·X/N², where
Q·X is exact in int32.

The error is proportional to each row's own distance from its leaf's centre, so offsets, distant
clusters and outliers do not increase it for other rows. The remaining rounding errors get margins
where they occur.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.search.exact_sums import compute_panel_sums
from knn_xp.kernels.cpu.search.int8_filter import (
    Int8Panels,
    Int8Queries,
    compute_initial_sums,
    compute_max_ratio,
    count_words,
    filter_panel,
    prefetch_int16_codes,
    requantise_query,
    requantise_row,
)
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    StridedRows,
    allocate_uninitialised,
    load4,
    load16,
    pack_panel,
    pad_column_count,
    prefetch_row,
    read_value,
    splat4,
    splat16,
)
from knn_xp.kernels.cpu.search.reservoirs import (
    Reservoir,
    ReservoirArrays,
    get_reservoir,
    is_overfull,
    shrink_reservoir,
    sort_reservoir,
    sort_smallest,
)
from knn_xp.kernels.cpu.vectors.lanes import (
    convert,
    lane_sum,
    multiply_add,
    multiply_add_int16_pairs,
    scatter,
)
from knn_xp.kernels.cpu.vectors.simd import interleave, pointer, sqrt, store, view

_CODE_LENGTH = 32_000.0  # N
# Lengths are raised to this minimum, which changes a squared length by under `_ABSOLUTE_MARGIN`.
_MIN_LENGTH = 2.0**-460
_ABSOLUTE_MARGIN = 2.0**-900
# This bounds the relative error of a sum or a squared length, from float64 rounding in up to 10⁶
# columns and from the hashes of `encode_panel`.
_RELATIVE_MARGIN = 2.0**-28
_HASH_MULTIPLIER = 0x2545F491


class QuantisedRows(NamedTuple):
    """The rows of a tree's leaves. Those of each leaf start at its first panel.

    `codes` follows the tree's row order. `lengths`, `positions`, `duplicate_counts` and `int8`
    are sorted by length within each leaf.
    """

    codes: np.ndarray  # int64 (panels * 16, words): each word holds four int16 columns.
    centres: np.ndarray  # (nodes, padded p)
    lengths: np.ndarray  # |x|
    positions: np.ndarray  # The row's position in its leaf, in the tree's row order.
    duplicate_counts: np.ndarray  # How many rows directly before this one are equal to it.
    int8: Int8Panels

    @classmethod
    def allocate(cls, panel_count: int, node_count: int, p: int) -> Self:
        padded_size = (panel_count + 1) * PANEL_ROWS  # Sorting reads whole vectors.
        positions, duplicate_counts = np.empty((2, padded_size), np.int64)
        return cls(
            codes=allocate_uninitialised((panel_count * PANEL_ROWS, count_words(p)), np.int64),
            centres=np.zeros((node_count, pad_column_count(p))),
            lengths=np.empty(padded_size),
            positions=positions,
            duplicate_counts=duplicate_counts,
            int8=Int8Panels.allocate(panel_count, p),
        )


class QuantisedQueries(NamedTuple):
    """The queries that visit a leaf, relative to its centre, in the order of `active_slots`."""

    codes: np.ndarray
    lengths: np.ndarray  # |q|
    int8: Int8Queries

    @classmethod
    def allocate(cls, group_size: int, p: int) -> Self:
        codes = allocate_uninitialised((group_size, count_words(p)), np.int64)
        codes[:, -4:] = 0  # The padding, which encoding does not write.
        return cls(codes, np.empty(group_size), Int8Queries.allocate(group_size, p))


# Building the leaves.


@inline
def _compute_median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@inline
def compute_centre(quantised: QuantisedRows, leaf: int, sample: Any, p: int) -> None:
    """Store a centre that is robust to outliers: a median of medians of the panel `sample`."""
    for j in range(p):
        values = pointer(sample, j * PANEL_ROWS)
        quantised.centres[leaf, j] = _compute_median(
            _compute_median(values[0], values[5], values[10]),
            _compute_median(values[2], values[7], values[12]),
            _compute_median(values[4], values[9], values[14]),
        )


@inline
def encode_panel(quantised: QuantisedRows, leaf: int, panel_index: int, panel: Any) -> None:
    """Store the 16-bit codes and the lengths of `panel`, whose columns are padded with zeros."""
    centre = quantised.centres[leaf]
    word_count = quantised.codes.shape[1]
    squares = splat16(0.0)
    for j in range(len(centre)):
        values = load16(panel, j * PANEL_ROWS) - centre[j]
        squares = multiply_add(values, values, squares)
    lengths = max(sqrt(squares), _MIN_LENGTH)

    scales = _CODE_LENGTH / lengths
    codes = pointer(quantised.codes, panel_index * PANEL_ROWS * word_count)
    hashes = splat16(np.int32(0))
    for j in range(0, len(centre), 4):
        low_pairs = _encode_column_pair(panel, centre, j, scales)
        high_pairs = _encode_column_pair(panel, centre, j + 2, scales)
        words = view(interleave(low_pairs, high_pairs), np.int64)
        scatter(pointer(codes, j // 4), word_count, words)
        hashes = (hashes + low_pairs) * _HASH_MULTIPLIER + high_pairs
    for word in range(len(centre) // 4, word_count):
        scatter(pointer(codes, word), word_count, splat16(0))

    # Perturb each length by a hash of the codes, so that sorting makes equal rows adjacent.
    perturbations = convert(hashes * _HASH_MULTIPLIER, np.float64) * 2.0**-63
    store(
        quantised.lengths, panel_index * PANEL_ROWS, multiply_add(lengths, perturbations, lengths)
    )


@inline
def _encode_column_pair(panel: Any, centre: Any, j: int, scales: Any) -> Any:
    """The int16 codes of columns j and j + 1, in one int32 lane for each row."""
    low = convert((load16(panel, j * PANEL_ROWS) - centre[j]) * scales, np.int32)
    high = convert((load16(panel, (j + 1) * PANEL_ROWS) - centre[j + 1]) * scales, np.int32)
    return (low & 0xFFFF) | (high << 16)


@inline
def sort_leaf(
    quantised: QuantisedRows,
    first_panel: int,
    rows: StridedRows,
    row_indices: Any,
    row_count: int,
    scratch: Any,
) -> None:
    """Sort a leaf's `lengths` stably, and fill its `positions` and `duplicate_counts`."""
    offset = first_panel * PANEL_ROWS
    lengths = pointer(quantised.lengths, offset)
    positions = pointer(quantised.positions, offset)
    duplicate_counts = pointer(quantised.duplicate_counts, offset)
    for i in range(row_count):
        positions[i] = i
        duplicate_counts[i] = 0
    sort_smallest(lengths, positions, row_count, row_count, scratch)
    for rank in range(1, row_count):
        if lengths[rank] == lengths[rank - 1]:
            previous_row = row_indices[positions[rank - 1]]
            row = row_indices[positions[rank]]
            j = 0
            while j < rows.p and read_value(rows, previous_row, j) == read_value(rows, row, j):
                j += 1
            duplicate_counts[rank] = duplicate_counts[rank - 1] + 1 if j == rows.p else 0


@inline
def encode_leaf_as_int8(quantised: QuantisedRows, first_panel: int, row_count: int, p: int) -> None:
    """Fill `quantised.int8` for a sorted leaf, from its 16-bit codes."""
    offset = first_panel * PANEL_ROWS
    word_count = quantised.codes.shape[1]
    int16_error = np.sqrt(p) / 2  # h
    lengths = pointer(quantised.lengths, offset)
    positions = pointer(quantised.positions, offset)
    leaf_codes = pointer(quantised.codes, offset * word_count)
    for start in range(0, row_count, PANEL_ROWS):
        stop = min(start + PANEL_ROWS, row_count)
        panel_index = first_panel + start // PANEL_ROWS

        scale = np.inf  # The largest that is valid for every row of the panel.
        for rank in range(start, stop):
            prefetch_int16_codes(leaf_codes, positions[min(rank + 4, row_count - 1)], word_count)
            ratio = compute_max_ratio(pointer(leaf_codes, positions[rank] * word_count), word_count)
            scale = min(scale, ratio * _CODE_LENGTH / lengths[rank])

        max_error = 0.0
        for lane in range(PANEL_ROWS):
            rank = min(start + lane, stop - 1)  # The last row is repeated in the remaining lanes.
            ratio = scale / _CODE_LENGTH * lengths[rank]
            int8_error = requantise_row(
                int16_codes=pointer(leaf_codes, positions[rank] * word_count),
                word_count=word_count,
                ratio=ratio,
                bias=0,
                int8_codes=pointer(quantised.int8.codes[panel_index], lane),
                stride=PANEL_ROWS,
            )
            max_error = max(max_error, int8_error + ratio * int16_error)
        compute_initial_sums(quantised.int8, panel_index)

        terms = quantised.int8.terms[panel_index]
        terms.scale = scale
        terms.min_squared_length = (1 - _RELATIVE_MARGIN) * lengths[start] ** 2
        terms.max_scaled_length = scale * lengths[stop - 1]
        terms.max_error = max_error


# Searching the leaves.


@inline
def _encode_query(query: Any, padded_p: int, centre: Any, codes: Any) -> float:
    """Write the 16-bit `codes` of `query`, and return its distance from `centre`."""
    squares = splat4(0.0)
    for j in range(0, padded_p, 4):
        values = load4(query, j) - load4(centre, j)
        squares = multiply_add(values, values, squares)
    length = max(np.sqrt(lane_sum(squares)), _MIN_LENGTH)
    scale = _CODE_LENGTH / length
    for j in range(0, padded_p, 4):
        rounded = convert((load4(query, j) - load4(centre, j)) * scale, np.int32)
        store(codes, j // 4, view(convert(rounded, np.int16), np.int64))
    return length


@inline
def _encode_queries(
    centre: Any, p: int, queries: Any, active_slots: Any, bounds: Any, encoded: QuantisedQueries
) -> None:
    """Fill `encoded` for the active queries.

    Each stage is a separate loop, so that the CPU overlaps the work of consecutive queries.
    """
    padded_p = queries.shape[1]
    word_count = encoded.codes.shape[1]
    query_count = len(active_slots)
    lengths = pointer(encoded.lengths, 0)
    scales = pointer(encoded.int8.scales, 0)
    bound_terms = pointer(encoded.int8.bound_terms, 0)
    for i, slot in enumerate(active_slots):
        query = pointer(queries, slot * padded_p)
        lengths[i] = _encode_query(query, padded_p, centre, pointer(encoded.codes, i * word_count))
        bound_terms[i] = _compute_bound_term(lengths[i], pointer(bounds, slot)[0])

    ratios = scales  # Each scale overwrites the ratio that it is computed from.
    for i in range(query_count):
        ratios[i] = compute_max_ratio(pointer(encoded.codes, i * word_count), word_count)
    for i in range(query_count):
        int16_codes = pointer(encoded.codes, i * word_count)
        int8_error = requantise_query(encoded.int8, i, int16_codes, ratios[i])
        error = int8_error + ratios[i] * np.sqrt(p) / 2
        scaled_length = ratios[i] * _CODE_LENGTH
        pointer(encoded.int8.errors, 0)[i] = error
        pointer(encoded.int8.code_lengths, 0)[i] = scaled_length + error
        scales[i] = scaled_length / lengths[i]

    for i in range(query_count, query_count + 3):  # No row passes for the padding queries.
        bound_terms[i] = np.inf


@inline
def _compute_bound_term(length: float, bound: float) -> float:
    """A lower bound on |q|² − `bound`."""
    squared_length = (1 - _RELATIVE_MARGIN) * length * length
    return squared_length - (1 + _RELATIVE_MARGIN) * bound - _ABSOLUTE_MARGIN


@inline
def _multiply_codes(row_codes: Any, query_codes: Any, word_count: int) -> int:
    """Q·X, for 16-bit codes."""
    total = view(splat4(0), np.int32)
    for word in range(0, word_count, 4):
        row_pairs = view(load4(row_codes, word), np.int32)
        query_pairs = view(load4(query_codes, word), np.int32)
        total += multiply_add_int16_pairs(row_pairs, query_pairs)
    return lane_sum(total)


@subroutine
def compute_exact_sums(
    rows: StridedRows, query: Any, reservoir: Reservoir, scratch_panel: Any
) -> None:
    """Replace the `upper_sums` of `reservoir` by exact sums."""
    size = reservoir.size[0]
    for i in range(min(size, PANEL_ROWS)):  # `pack_panel` prefetches the later panels.
        prefetch_row(rows, reservoir.indices[i])
    for start in range(0, size, PANEL_ROWS):
        pack_panel(rows, pointer(reservoir.indices, start), size - start, scratch_panel)
        store(reservoir.upper_sums, start, compute_panel_sums(scratch_panel, query, rows.p, 2.0))


@inline
def _append_if_within_bound(
    reservoir: Reservoir,
    row: int,
    query_length: float,
    row_length: float,
    product: int,
    product_error: float,
) -> None:
    """Append `row` if its sum may be within the bound, given |q|, |x|, Q·X and E."""
    squares = query_length * query_length + row_length * row_length
    product_scale = 2 / _CODE_LENGTH**2 * query_length * row_length
    estimate = squares - product_scale * product
    margin = product_scale * product_error + _RELATIVE_MARGIN * squares + _ABSOLUTE_MARGIN
    size = reservoir.size[0]
    # The row is always written, and counted only if it passes: a branch would be mispredicted.
    reservoir.lower_sums[size] = estimate - margin
    reservoir.upper_sums[size] = estimate + margin
    reservoir.indices[size] = row
    reservoir.size[0] = size + int(estimate - margin <= reservoir.bound[0])


@subroutine
def _prune_reservoir(
    rows: StridedRows, query: Any, reservoir: Reservoir, scratch_panel: Any
) -> None:
    """Shrink `reservoir`. If too many intervals overlap for that, select by exact sums."""
    shrink_reservoir(reservoir)
    if is_overfull(reservoir):
        compute_exact_sums(rows, query, reservoir, scratch_panel)
        sort_reservoir(reservoir)
        for i in range(reservoir.k):
            reservoir.lower_sums[i] = reservoir.upper_sums[i]


@subroutine
def filter_leaf(
    rows: StridedRows,
    quantised: QuantisedRows,
    leaf: int,
    first_panel: int,
    row_indices: Any,
    row_count: int,
    queries: Any,
    active_slots: Any,
    reservoirs: ReservoirArrays,
    quantised_queries: QuantisedQueries,
    scratch_panel: Any,
) -> None:
    """For each query in `active_slots`, append the rows of `leaf` that may be within its bound."""
    p = rows.p
    k = reservoirs.k
    padded_p = queries.shape[1]
    word_count = quantised.codes.shape[1]
    offset = first_panel * PANEL_ROWS
    product_error = _CODE_LENGTH * np.sqrt(p) + p / 4 + 1  # E, with a margin.
    leaf_codes = pointer(quantised.codes, offset * word_count)
    slots = pointer(active_slots, 0)
    int8_queries = quantised_queries.int8
    hits = pointer(int8_queries.hits, 0)
    centre = pointer(quantised.centres, leaf * padded_p)
    _encode_queries(centre, p, queries, active_slots, reservoirs.bounds, quantised_queries)

    for start in range(0, row_count, PANEL_ROWS):
        panel_index = first_panel + start // PANEL_ROWS
        panel_size = min(PANEL_ROWS, row_count - start)
        lengths = pointer(quantised.lengths, offset + start)
        positions = pointer(quantised.positions, offset + start)
        # Of equal rows, only the first k can be neighbours.
        duplicate_counts = pointer(quantised.duplicate_counts, offset + start)
        if duplicate_counts[panel_size - 1] >= k + panel_size - 1:
            continue

        hit_count = filter_panel(
            quantised.int8, panel_index, p, int8_queries, len(active_slots), leaf_codes, positions
        )
        for hit in range(hit_count):
            query_index = hits[hit] >> 4
            lane = hits[hit] & 15
            if lane >= panel_size or duplicate_counts[lane] >= k:
                continue
            reservoir = get_reservoir(reservoirs, slots[query_index])
            query_length = pointer(quantised_queries.lengths, query_index)[0]
            query_codes = pointer(quantised_queries.codes, query_index * word_count)
            row_codes = pointer(leaf_codes, positions[lane] * word_count)
            product = _multiply_codes(row_codes, query_codes, word_count)
            row = row_indices[positions[lane]]
            _append_if_within_bound(
                reservoir, row, query_length, lengths[lane], product, product_error
            )
            if reservoir.size[0] >= reservoir.shrink_size[0]:
                query = pointer(queries, slots[query_index] * padded_p)
                _prune_reservoir(rows, query, reservoir, scratch_panel)
                bound_term = _compute_bound_term(query_length, reservoir.bound[0])
                pointer(int8_queries.bound_terms, query_index)[0] = bound_term
