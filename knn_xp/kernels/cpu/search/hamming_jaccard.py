"""The nearest Boolean rows by Hamming or Jaccard distance, with bit-sliced counting.

`search.storage.hamming_jaccard` is the portable equivalent.

Two rows that have a and b ones, c of them shared, differ in a + b − 2c columns. A *block* stores
each column of 512 rows as one vector of bits. Adding up the columns in which a query has ones, with
one vector for each binary digit of the count, gives c for the whole block in about five operations
per column. The rows are sorted by b, so one minimum for c rules out nearly all of a block at once.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.order import precedes
from knn_xp.kernels.cpu.sample_data import make_sample_rows
from knn_xp.kernels.cpu.search.panels import allocate_uninitialised, make_low_bitmask
from knn_xp.kernels.cpu.search.reservoirs import (
    Reservoir,
    ReservoirArrays,
    compute_reservoir_bytes,
    get_reservoir,
    reset_reservoir,
    sort_reservoir,
)
from knn_xp.kernels.cpu.vectors.simd import (
    LANES,
    count_trailing_zeros,
    load,
    pointer,
    splat,
    store,
    to_bitmask,
)

_WORD_BITS = 64
_BLOCK_ROWS = _WORD_BITS * LANES
_COLUMNS_PER_STEP = 16
_MAX_GROUP_SIZE = 128  # This many queries share a block while it is in cache.
_MIN_PAIRS_PER_THREAD = 10**6  # Less work than this does not amortise starting a thread.
_INVERSE_GOLDEN_RATIO = 0.6180339887


class BitmapIndex(NamedTuple):
    """Boolean rows `(n, p)`, sorted by their number of ones."""

    # int64 (blocks, more than p, LANES). Column p is all zeros, and pads a query's list of columns.
    columns: np.ndarray
    row_indices: np.ndarray  # The original index of each sorted row.
    popcounts: np.ndarray  # The number of ones in each sorted row.
    min_row_indices: np.ndarray  # The minimum index in each word of 64 rows, then in each block.
    # A quasi-random order to visit the blocks. In sorted order, each might improve on the last.
    block_order: np.ndarray

    @classmethod
    def from_rows(cls, X: np.ndarray, ctx: Context) -> Self:
        n, p = X.shape
        block_count = -(-n // _BLOCK_ROWS)
        word_count = -(-p // _WORD_BITS)
        packed_rows = np.zeros((n, word_count), np.uint64)
        popcounts = np.empty(n, np.min_scalar_type(p))

        def pack_tile(tile: slice) -> None:
            packed_bytes = np.packbits(X[tile], axis=1, bitorder="little")
            packed_rows.view(np.uint8)[tile, : packed_bytes.shape[1]] = packed_bytes
            word_popcounts = np.bitwise_count(packed_rows[tile])
            popcounts[tile] = np.einsum("ij->i", word_popcounts, dtype=popcounts.dtype)

        run_parallel(pack_tile, tiles(n, ctx.per_thread().tile_bytes // (p + 8)), ctx.threads)
        row_indices = np.argsort(popcounts, stable=True)
        columns = allocate_uninitialised(
            (block_count, _WORD_BITS * word_count + 1, LANES), np.int64
        )
        _transpose_bits(packed_rows.view(np.int64), row_indices, columns)
        word_minima = np.minimum.reduceat(row_indices, range(0, n, _WORD_BITS))
        block_minima = np.minimum.reduceat(row_indices, range(0, n, _BLOCK_ROWS))
        return cls(
            columns=columns,
            row_indices=row_indices,
            popcounts=popcounts[row_indices].astype(np.int64),
            min_row_indices=np.concatenate([word_minima, block_minima]),
            block_order=np.argsort(np.arange(block_count) * _INVERSE_GOLDEN_RATIO % 1),
        )

    def find_nearest(
        self, queries: np.ndarray, k: int, is_jaccard: bool, ctx: Context
    ) -> tuple[Any, Any]:
        """Return the distances and indices `(m, k)`. A Hamming distance is a fraction of p."""
        m, p = queries.shape
        n = len(self.row_indices)
        distances = np.empty((m, k))
        indices = np.empty((m, k), np.int64)

        def search_group(group: slice) -> None:
            group_queries = np.array(queries[group], np.uint8, order="C")
            reservoirs = ReservoirArrays.allocate(len(group_queries), k, is_exact=True)
            column_lists = np.empty((len(group_queries), 1 + p + _COLUMNS_PER_STEP), np.int32)
            digits = allocate_uninitialised((_WORD_BITS * LANES,), np.int64)
            _search_blocks(self, group_queries, is_jaccard, reservoirs, column_lists, digits)
            distances[group] = reservoirs.upper_sums[:, :k]
            indices[group] = reservoirs.indices[:, :k]

        threads = min(ctx.threads, 1 + m * n // _MIN_PAIRS_PER_THREAD)
        bytes_per_query = compute_reservoir_bytes(k) + 5 * p + 4 * _COLUMNS_PER_STEP
        group_size = min(
            _MAX_GROUP_SIZE, ctx.memory // threads // bytes_per_query, -(-m // threads)
        )
        run_parallel(search_group, tiles(m, group_size), threads)
        return distances, indices


def warm_up(ctx: Context) -> None:
    X = make_sample_rows() > 0
    BitmapIndex.from_rows(X, ctx).find_nearest(X[:1], k=1, is_jaccard=True, ctx=ctx)


@nonallocating_kernel
def _transpose_bits(packed_rows: np.ndarray, row_indices: np.ndarray, columns: np.ndarray) -> None:
    """Fill `BitmapIndex.columns` from the rows `row_indices` of `packed_rows` `(n, words)`."""
    word_count = packed_rows.shape[1]
    vectors_per_block = columns.shape[1]
    for block in range(len(columns)):
        for i in range(_BLOCK_ROWS):  # The last row is repeated to fill the last block.
            row = row_indices[min(block * _BLOCK_ROWS + i, len(row_indices) - 1)]
            for word in range(word_count):
                vector = word * _WORD_BITS + i % _WORD_BITS
                columns[block, vector, i // _WORD_BITS] = packed_rows[row, word]
        for word in range(word_count):
            _transpose_64x64(
                pointer(columns, (block * vectors_per_block + word * _WORD_BITS) * LANES)
            )
        store(columns, ((block + 1) * vectors_per_block - 1) * LANES, splat(0))


@inline
def _transpose_64x64(matrices: Any) -> None:
    """Transpose the 64 × 64 bit matrix in each lane of 64 vectors, in place.

    Each round swaps the off-diagonal quarters of submatrices half as wide as in the round before.
    """
    half = _WORD_BITS // 2
    low_columns = 2**32 - 1
    while half:
        for i in range(_WORD_BITS):
            if not i & half:
                upper = load(matrices, i * LANES)
                lower = load(matrices, (i + half) * LANES)
                swap_bits = ((upper >> half) ^ lower) & low_columns
                store(matrices, i * LANES, upper ^ (swap_bits << half))
                store(matrices, (i + half) * LANES, lower ^ swap_bits)
        half //= 2
        low_columns ^= low_columns << half


@nonallocating_kernel
def _search_blocks(
    index: BitmapIndex,
    queries: np.ndarray,
    is_jaccard: bool,
    reservoirs: ReservoirArrays,
    column_lists: np.ndarray,
    digits: np.ndarray,
) -> None:
    """Leave each query's k nearest rows in its reservoir. The last two arguments are scratch."""
    m, p = queries.shape
    n = len(index.row_indices)
    for slot in range(m):
        column_list = pointer(column_lists, slot * column_lists.shape[1])
        _list_columns(pointer(queries, slot * p), p, column_list)
        reset_reservoir(get_reservoir(reservoirs, slot))

    for block in index.block_order:
        columns = pointer(index.columns, block * index.columns.shape[1] * LANES)
        block_start = block * _BLOCK_ROWS
        min_popcount = index.popcounts[block_start]
        max_popcount = index.popcounts[min(n, block_start + _BLOCK_ROWS) - 1]
        min_row_index = index.min_row_indices[-(-n // _WORD_BITS) + block]
        for slot in range(m):
            reservoir = get_reservoir(reservoirs, slot)
            column_list = pointer(column_lists, slot * column_lists.shape[1])
            query_popcount = column_list[0]
            min_shared = _compute_min_shared(
                query_popcount + min_popcount, min_row_index, reservoir, p, is_jaccard
            )
            if min_shared > min(query_popcount, max_popcount):
                continue
            digit_count = _count_shared_ones(columns, column_list, digits)
            candidates = splat(-1)
            for digit in range(digit_count):
                count_digit = load(digits, digit * LANES)
                candidates = _compare_digit(candidates, count_digit, min_shared >> digit)
            candidate_words = to_bitmask(candidates == 0) ^ make_low_bitmask(LANES)
            if candidate_words:
                _append_candidates(
                    index=index,
                    block_start=block_start,
                    candidate_words=candidate_words,
                    digits=pointer(digits, 0),
                    digit_count=digit_count,
                    query_popcount=query_popcount,
                    p=p,
                    is_jaccard=is_jaccard,
                    reservoir=reservoir,
                )

    for slot in range(m):
        sort_reservoir(get_reservoir(reservoirs, slot))


@inline
def _list_columns(query: Any, p: int, column_list: Any) -> None:
    """Write the query's number of ones, and then the offsets of their columns within a block.

    The list is padded with the zero column, for whole steps of `_COLUMNS_PER_STEP`.
    """
    popcount = 0
    for j in range(p):
        column_list[1 + popcount] = j * LANES
        popcount += query[j]
    for i in range(_COLUMNS_PER_STEP):
        column_list[1 + popcount + i] = p * LANES
    column_list[0] = popcount


@inline
def _compute_min_shared(
    min_total: int, min_row_index: int, reservoir: Reservoir, p: int, is_jaccard: bool
) -> int:
    """The minimum c for a row to be a neighbour, if a + b and its index have these minima."""
    bound = reservoir.bound[0]
    if bound == np.inf or (min_total == 0 and bound > 0):
        return 0
    # The c at which the distance equals the bound: a fraction with a denominator of at most 2p.
    if is_jaccard:
        shared_at_bound = min_total * (1 - bound) / (2 - bound)
    else:
        shared_at_bound = (min_total - bound * p) / 2
    margin = 0.25 / p
    if min_row_index > reservoir.indices[reservoir.k - 1]:  # The row would lose a tie.
        return max(0, math.floor(shared_at_bound + margin) + 1)
    return max(0, math.ceil(shared_at_bound - margin))


@inline
def _add_bits(digit: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """A carry-save adder: the sum bit and the carry of three bits, in every bit position."""
    a_xor_b = a ^ b
    return digit ^ a_xor_b, (a & b) | (digit & a_xor_b)


@inline
def _add_four_columns(ones: Any, twos: Any, columns: Any, offsets: Any) -> tuple[Any, Any, Any]:
    """Return the new digits `ones` and `twos`, and the carry into the fours."""
    ones, first_carry = _add_bits(ones, load(columns, offsets[0]), load(columns, offsets[1]))
    ones, second_carry = _add_bits(ones, load(columns, offsets[2]), load(columns, offsets[3]))
    twos, carry = _add_bits(twos, first_carry, second_carry)
    return ones, twos, carry


@inline
def _add_eight_columns(
    ones: Any, twos: Any, fours: Any, columns: Any, offsets: Any
) -> tuple[Any, Any, Any, Any]:
    """Return the new digits `ones`, `twos` and `fours`, and the carry into the eights."""
    ones, twos, first_carry = _add_four_columns(ones, twos, columns, offsets)
    ones, twos, second_carry = _add_four_columns(ones, twos, columns, pointer(offsets, 4))
    fours, carry = _add_bits(fours, first_carry, second_carry)
    return ones, twos, fours, carry


@inline
def _count_shared_ones(columns: Any, column_list: Any, digits: Any) -> int:
    """Store the binary `digits` of c for a block, lowest first, and return their number.

    This is the Harley-Seal algorithm. The four lowest digits stay in registers.
    """
    ones = twos = fours = eights = splat(0)
    digit_count = 4
    for i in range(0, column_list[0], _COLUMNS_PER_STEP):
        first_offsets = pointer(column_list, 1 + i)
        second_offsets = pointer(column_list, 9 + i)
        ones, twos, fours, first_carry = _add_eight_columns(
            ones, twos, fours, columns, first_offsets
        )
        ones, twos, fours, second_carry = _add_eight_columns(
            ones, twos, fours, columns, second_offsets
        )
        eights, carry = _add_bits(eights, first_carry, second_carry)
        for digit in range(4, digit_count):
            old_digit = load(digits, digit * LANES)
            store(digits, digit * LANES, old_digit ^ carry)
            carry &= old_digit
        if (i + _COLUMNS_PER_STEP) >> digit_count:  # The count may need another digit.
            store(digits, digit_count * LANES, carry)
            digit_count += 1
    store(digits, 0, ones)
    store(digits, LANES, twos)
    store(digits, 2 * LANES, fours)
    store(digits, 3 * LANES, eights)
    return digit_count


@inline
def _compare_digit(is_at_least: Any, count_digit: Any, shifted_minimum: int) -> Any:
    """One step of the bit-sliced comparison `count >= minimum`, from the lowest digit up.

    `is_at_least` is the result for the lower digits, and the minimum's digit is the lowest bit of
    `shifted_minimum`. If that is 1, both inputs must be set; if it is 0, either is enough.
    """
    ones_if_digit_is_zero = (shifted_minimum & 1) - 1
    return (is_at_least & count_digit) | ((is_at_least | count_digit) & ones_if_digit_is_zero)


@subroutine
def _append_candidates(
    index: BitmapIndex,
    block_start: int,
    candidate_words: int,
    digits: Any,
    digit_count: int,
    query_popcount: int,
    p: int,
    is_jaccard: bool,
    reservoir: Reservoir,
) -> None:
    """Append the rows of a block that precede the k-th neighbour.

    `candidate_words` is a bitmask of the words to examine. Each word of 64 rows is first filtered
    again, by its own minimum for c.
    """
    n = len(index.row_indices)
    while candidate_words:
        word = count_trailing_zeros(candidate_words)
        candidate_words &= candidate_words - 1
        start = block_start + word * _WORD_BITS
        if start >= n:
            break
        word_digits = pointer(digits, word)
        min_total = query_popcount + index.popcounts[start]
        min_row_index = index.min_row_indices[start // _WORD_BITS]
        min_shared = _compute_min_shared(min_total, min_row_index, reservoir, p, is_jaccard)
        candidates = 0
        if min_shared <= query_popcount:
            candidates = -1
            for digit in range(digit_count):
                count_digit = word_digits[digit * LANES]
                candidates = _compare_digit(candidates, count_digit, min_shared >> digit)
        candidates &= make_low_bitmask(n - start)

        size = reservoir.size[0]
        bound = reservoir.bound[0]
        kth_row = reservoir.indices[reservoir.k - 1]
        while candidates:
            bit = count_trailing_zeros(candidates)
            candidates &= candidates - 1
            shared = 0
            for digit in range(digit_count):
                shared |= ((word_digits[digit * LANES] >> bit) & 1) << digit
            union = query_popcount + index.popcounts[start + bit] - shared
            row = index.row_indices[start + bit]
            distance = (union - shared) / (max(1, union) if is_jaccard else p)
            # The row is always written, and counted only if it passes, which avoids a branch.
            reservoir.upper_sums[size] = distance
            reservoir.indices[size] = row
            size += int(precedes(distance, row, bound, kth_row))
        reservoir.size[0] = size
        if size >= reservoir.shrink_size[0]:
            sort_reservoir(reservoir)
