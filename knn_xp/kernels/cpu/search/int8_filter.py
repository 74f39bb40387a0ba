"""The first stage of the Euclidean filter: products of 8-bit codes, twice as fast as 16-bit ones.

Take a query q and a row x relative to the leaf's centre, scale each, and round it to integers:
Q = s·q + e and X = t·x + f. The norms |e| and |f| of the rounding *errors* are computed. By the
Cauchy-Schwarz inequality,

    s·t·q·x = Q·X − e·(t·x) − Q·f ≤ Q·X + |e|·t|x| + (s|q| + |e|)·|f| = Q·X + E.

So a row whose sum |q|² + |x|² − 2q·x is within a bound has

    Q·X ≥ s·t·(|q|² − bound + |x|²) / 2 − E.

The rows of a panel have nearly the same length, and share one scale t. Its shortest row and its
largest E then give one integer *threshold* for all 16 rows.

On x86, products are accumulated in int16, for a *chunk* of 64 columns at a time, in two *halves*
that take pairs of columns alternately. The scales keep the length of each half within 181, so its
product is within 181² < 2¹⁵, and a partial sum may wrap around harmlessly. Q·X is within 2³⁰ for up
to 10⁶ columns.

A *word* holds the codes of four columns: an int32 here, and an int64 for the 16-bit codes.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    allocate_uninitialised,
    load4,
    load16,
    splat4,
    splat16,
)
from knn_xp.kernels.cpu.vectors.byte_products import accumulate_byte_products, read_accumulator
from knn_xp.kernels.cpu.vectors.lanes import (
    convert,
    lane_max,
    lane_sum,
    multiply_add,
    multiply_add_int16_pairs,
    prefetch,
    scatter,
)
from knn_xp.kernels.cpu.vectors.simd import (
    count_trailing_zeros,
    pointer,
    store,
    to_bitmask,
    view,
)

_CHUNK_COLUMNS = 64
_CHUNK_WORDS = _CHUNK_COLUMNS // 4
# One factor of a byte product must be unsigned, so this is also the bias that is added to a query's
# codes. The sum of two products still fits in int16.
_MAX_CODE = 90
_MAX_HALF_LENGTH = 178  # Rounding the 32 columns of a half adds less than 3 to this.
_PANEL_TERMS_DTYPE = np.dtype(
    [
        ("scale", "f8"),  # t
        ("min_squared_length", "f8"),  # |x|², or slightly less
        ("max_scaled_length", "f8"),  # t|x|
        ("max_error", "f8"),  # |f|
    ]
)


def count_words(p: int) -> int:
    """The words in a row of codes, which is padded with zeros to a multiple of 16 columns."""
    return -(-p // 16) * 4


class Int8Panels(NamedTuple):
    """The 8-bit codes of the rows, and the terms of the thresholds, for each panel."""

    codes: np.ndarray  # (panels, words * 16): a vector holds one word of each of the 16 rows.
    # (panels, chunks * 16): each chunk's accumulators start at these, to cancel the queries' bias.
    initial_sums: np.ndarray
    terms: np.ndarray

    @classmethod
    def allocate(cls, panel_count: int, p: int) -> Self:
        chunk_count = -(-p // _CHUNK_COLUMNS)
        return cls(
            codes=allocate_uninitialised((panel_count, count_words(p) * PANEL_ROWS), np.int32),
            initial_sums=allocate_uninitialised((panel_count, chunk_count * PANEL_ROWS), np.int32),
            terms=np.empty(panel_count, _PANEL_TERMS_DTYPE),
        )


class Int8Queries(NamedTuple):
    """The queries that visit a leaf, relative to its centre. They are processed four at a time."""

    codes: np.ndarray  # Biased. The words of each four queries are interleaved.
    scales: np.ndarray  # s
    bound_terms: np.ndarray  # |q|² − bound, or slightly less
    code_lengths: np.ndarray  # s|q| + |e|, which is at least |Q|
    errors: np.ndarray  # |e|
    # Written by `filter_panel`.
    negated_thresholds: np.ndarray
    hits: np.ndarray

    @classmethod
    def allocate(cls, group_size: int, p: int) -> Self:
        padded_size = group_size + 3
        scales, bound_terms, code_lengths, errors = np.ones((4, padded_size))
        return cls(
            codes=np.zeros((padded_size, count_words(p)), np.int32),
            scales=scales,
            bound_terms=bound_terms,
            code_lengths=code_lengths,
            errors=errors,
            negated_thresholds=np.empty(padded_size, np.int32),
            hits=np.empty(padded_size * PANEL_ROWS, np.int32),
        )


@inline
def compute_max_ratio(int16_codes: Any, word_count: int) -> float:
    """The largest factor on a row of 16-bit codes that gives valid 8-bit codes; at most 1."""
    max_magnitudes = view(splat4(0), np.int16)
    max_half_square = 0
    even_lanes = view(splat4(0xFFFFFFFF), np.int32)
    for chunk_start in range(0, word_count, _CHUNK_WORDS):
        squares = view(splat4(0), np.int32)
        for word in range(chunk_start, min(chunk_start + _CHUNK_WORDS, word_count), 4):
            values = view(load4(int16_codes, word), np.int16)
            max_magnitudes = max(max_magnitudes, max(values, 0 - values))
            pairs = view(values, np.int32)
            squares += multiply_add_int16_pairs(pairs, pairs)
        even_square = lane_sum(squares & even_lanes)
        odd_square = lane_sum(squares) - even_square
        max_half_square = max(max_half_square, even_square, odd_square)
    code_excess = lane_max(max_magnitudes) * (1 / _MAX_CODE)
    length_excess = np.sqrt(max_half_square) * (1 / _MAX_HALF_LENGTH)
    return 1 / max(1.0, code_excess, length_excess)


@inline
def requantise_row(
    int16_codes: Any, word_count: int, ratio: float, bias: int, int8_codes: Any, stride: int
) -> float:
    """Round `ratio` times a row of 16-bit codes to 8 bits, and add `bias`.

    Word i is written to `int8_codes[i * stride]`. Returns an upper bound on the error's norm.
    """
    squared_errors = splat16(np.float32(0))
    for word in range(0, word_count, 4):
        scaled = convert(view(load4(int16_codes, word), np.int16), np.float32) * ratio
        rounded = convert(scaled, np.int32)
        errors = scaled - convert(rounded, np.float32)
        squared_errors = multiply_add(errors, errors, squared_errors)
        words = view(convert(rounded + bias, np.int8), np.int32)
        scatter(pointer(int8_codes, word * stride), stride, words)
    # The factor covers float32's rounding of the sum, and the term its rounding of the scaled row.
    return np.sqrt(lane_sum(squared_errors)) * (1 + 2.0**-7) + ratio * 2.0**-6


@inline
def requantise_query(queries: Int8Queries, index: int, int16_codes: Any, ratio: float) -> float:
    """`requantise_row` into the interleaved codes of query `index`."""
    word_count = queries.codes.shape[1]
    int8_codes = pointer(queries.codes, (index & -4) * word_count + (index & 3))
    return requantise_row(int16_codes, word_count, ratio, _MAX_CODE, int8_codes, stride=4)


@inline
def compute_initial_sums(panels: Int8Panels, panel_index: int) -> None:
    """For each chunk, store minus the product of the panel's codes with the queries' bias."""
    codes = panels.codes[panel_index]
    bias = splat16(np.int32(_MAX_CODE * 0x01010101))
    chunk_size = _CHUNK_WORDS * PANEL_ROWS
    for chunk_start in range(0, len(codes), chunk_size):
        sums = splat16(np.int32(0))
        for offset in range(chunk_start, min(chunk_start + chunk_size, len(codes)), PANEL_ROWS):
            negated_codes = 0 - view(load16(codes, offset), np.int8)
            sums = accumulate_byte_products(sums, bias, view(negated_codes, np.int32))
        store(panels.initial_sums[panel_index], chunk_start // _CHUNK_WORDS, sums)


@inline
def prefetch_int16_codes(leaf_codes: Any, position: int, word_count: int) -> None:
    """Prefetch row `position` of a leaf's 16-bit codes."""
    for word in range(0, word_count, 8):
        prefetch(pointer(leaf_codes, position * word_count + word))


@inline
def _compute_thresholds(terms: Any, queries: Int8Queries, query_count: int) -> None:
    """Store each query's negated threshold for the panel that has these `terms`.

    Rounding is covered by the margins in `bound_terms` and `min_squared_length`, and by the 1 here.
    """
    panel_factor = terms.scale / -2
    min_squared_length = terms.min_squared_length
    max_scaled_length = terms.max_scaled_length
    max_error = terms.max_error
    for i in range(0, query_count, 4):
        error_bound = multiply_add(load4(queries.errors, i), max_scaled_length, 1.0)
        error_bound = multiply_add(load4(queries.code_lengths, i), max_error, error_bound)
        factor = load4(queries.scales, i) * panel_factor
        squares = load4(queries.bound_terms, i) + min_squared_length
        negated = multiply_add(factor, squares, error_bound)
        clamped = min(max(negated, -(2.0**30)), 2.0**30)
        store(queries.negated_thresholds, i, convert(clamped, np.int32))


@inline
def _multiply_chunk(
    panel_codes: Any, initial_sums: Any, query_codes: Any, start: int, stop: int
) -> Any:
    """The part of Q·X in the columns `start` to `stop` of one chunk, for a panel and four queries.

    Returns an int32 vector for each query, with a lane for each row.
    """
    sum0 = sum1 = sum2 = sum3 = load16(initial_sums, start >> 2)
    panel_codes = pointer(panel_codes, 4 * start)
    query_codes = pointer(query_codes, start)
    j = 0
    while True:  # A chunk is never empty, so the test comes last.
        row_words = load16(panel_codes, 4 * j)
        sum0 = accumulate_byte_products(sum0, splat16(query_codes[j]), row_words)
        sum1 = accumulate_byte_products(sum1, splat16(query_codes[j + 1]), row_words)
        sum2 = accumulate_byte_products(sum2, splat16(query_codes[j + 2]), row_words)
        sum3 = accumulate_byte_products(sum3, splat16(query_codes[j + 3]), row_words)
        j += 4
        if j >= stop - start:
            return (
                read_accumulator(sum0),
                read_accumulator(sum1),
                read_accumulator(sum2),
                read_accumulator(sum3),
            )


@inline
def _find_hits(
    panel_codes: Any,
    initial_sums: Any,
    p: int,
    last_chunk_start: int,
    queries: Int8Queries,
    query_count: int,
    leaf_codes: Any,
    positions: Any,
) -> int:
    """The loop of `filter_panel`. The last chunk, which may be short, is multiplied first."""
    word_count = queries.codes.shape[1]
    query_codes = pointer(queries.codes, 0)
    hits = pointer(queries.hits, 0)
    hit_count = 0
    for i in range(0, query_count, 4):
        sum0, sum1, sum2, sum3 = _multiply_chunk(
            panel_codes, initial_sums, query_codes, last_chunk_start, p
        )
        # Each of the first 16 iterations prefetches one sixteenth of the next panel.
        next_codes = pointer(panel_codes, (PANEL_ROWS + min(i >> 2, PANEL_ROWS - 1)) * word_count)
        for start in range(0, last_chunk_start, _CHUNK_COLUMNS):
            prefetch(pointer(next_codes, start >> 2))
            chunk_sums = _multiply_chunk(
                panel_codes, initial_sums, query_codes, start, start + _CHUNK_COLUMNS
            )
            sum0 += chunk_sums[0]
            sum1 += chunk_sums[1]
            sum2 += chunk_sums[2]
            sum3 += chunk_sums[3]
        query_codes = pointer(query_codes, 4 * word_count)

        negated_thresholds = pointer(queries.negated_thresholds, i)
        sum0 += negated_thresholds[0]
        sum1 += negated_thresholds[1]
        sum2 += negated_thresholds[2]
        sum3 += negated_thresholds[3]
        # A pair passes if its sum is >= 0. The AND is negative only where all four sums are.
        if to_bitmask((sum0 & sum1 & sum2 & sum3) >= 0):
            bitmask = to_bitmask(sum0 >= 0)
            bitmask |= to_bitmask(sum1 >= 0) << 16
            bitmask |= to_bitmask(sum2 >= 0) << 32
            bitmask |= to_bitmask(sum3 >= 0) << 48
            while bitmask:
                bit = count_trailing_zeros(bitmask)
                bitmask &= bitmask - 1
                hits[hit_count] = PANEL_ROWS * i + bit
                hit_count += 1
                prefetch_int16_codes(leaf_codes, positions[bit & 15], word_count)
    return hit_count


@inline
def filter_panel(
    panels: Int8Panels,
    panel_index: int,
    p: int,
    queries: Int8Queries,
    query_count: int,
    leaf_codes: Any,
    positions: Any,
) -> int:
    """List the pairs that pass in `queries.hits`, as 16·query + lane, and return their number.

    For each hit, row `positions[lane]` of `leaf_codes`, the leaf's 16-bit codes, is prefetched.
    """
    codes = pointer(panels.codes, panel_index * panels.codes.shape[1])
    initial_sums = pointer(panels.initial_sums, panel_index * panels.initial_sums.shape[1])
    _compute_thresholds(panels.terms[panel_index], queries, query_count)
    if p <= _CHUNK_COLUMNS:  # The constant 0 compiles to a loop that keeps its state in registers.
        return _find_hits(codes, initial_sums, p, 0, queries, query_count, leaf_codes, positions)
    last_chunk_start = (p - 1) & -_CHUNK_COLUMNS
    return _find_hits(
        codes, initial_sums, p, last_chunk_start, queries, query_count, leaf_codes, positions
    )
