"""Hamming and Jaccard distances. They are ratios of exact counts, so rounding breaks no ties."""

from typing import Any, Self

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.tiles import tiles
from knn_xp.kernels import registry
from knn_xp.search.reductions import Neighbors, RaggedNeighbors, Within
from knn_xp.search.storage.pairwise import PairwiseStorage

# Fewer rows would leave most of the kernel's vectors empty.
_MIN_KERNEL_ROWS = 256
# The time that the kernel saves for each pair, and for each column of a pair.
_SECONDS_PER_PAIR = 4e-9
_SECONDS_PER_COLUMN = 3e-11
# The 64-bit words of this many pairs stay in cache between the XOR and the popcount.
_POPCOUNT_TILE_PAIRS = 2**16
# NumPy copies broadcast rows that are much shorter than its buffer, which triples an XOR's time.
_UFUNC_BUFFER_SIZE = 1024
# Stands for a size of 0. It is rounded away when it is added to any positive count.
_MIN_QUERY_SIZE = 2.0**-100


class HammingJaccardStorage(PairwiseStorage):
    """Rows of 0s and 1s are held as Booleans, which are compared by popcounts or a product."""

    _bitmap_index: Any = None
    """The kernel's copy of Boolean rows, built on first use."""

    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        super()._prepare_storage(scale, max_abs)
        bytes_per_bit = 1 if self.ctx.xp is np else 12
        self.bytes_per_value = bytes_per_bit if self.rows.dtype == self.ctx.xp.bool else 0
        self.bytes_per_pair = 16 if self.metric.name == "hamming" else 32

    def prepare_rows(self, rows: Array, ctx: Context) -> Array:
        if self.metric.name == "hamming":
            return _cast_to_smallest_dtype(rows, ctx)
        return ctx.xp.astype(rows, ctx.xp.bool)

    def select_rows(self, indices: Array) -> Self:
        subset = super().select_rows(indices)
        subset._bitmap_index = None
        return subset

    def search_prepared(
        self, queries: Array, k: int, batch_slice: slice, ctx: Context
    ) -> Neighbors:
        set_count, m, p = queries.shape
        if queries.dtype != ctx.xp.bool or not self._request_kernel(set_count * m, ctx):
            return super().search_prepared(queries, k, batch_slice, ctx)
        is_jaccard = self.metric.name == "jaccard"
        distances, indices = self._bitmap_index.find_nearest(
            queries.reshape(-1, p), k, is_jaccard, ctx
        )
        return distances.reshape(set_count, m, k), indices.reshape(set_count, m, k)

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        # Several kNN searches by the kernel are still faster than one portable pass.
        if self._request_kernel(queries.shape[1], ctx):
            return self._find_within_by_knn(queries, reduction, ctx)
        return super().find_within(queries, reduction, ctx)

    def _request_kernel(self, query_count: int, ctx: Context) -> bool:
        """Return whether the kernel should search, and if so make sure that its index is built."""
        batch, n, p = self.rows.shape
        if batch != 1 or n < _MIN_KERNEL_ROWS or self.rows.dtype != ctx.xp.bool:
            return False
        pair_seconds = _SECONDS_PER_PAIR + p * _SECONDS_PER_COLUMN
        seconds_saved = (query_count + 16) * n * pair_seconds / ctx.threads
        kernel = kernels.find_kernel(registry.HAMMING_JACCARD, ctx, seconds_saved=seconds_saved)
        if kernel is None:
            return False
        if self._bitmap_index is None:
            self._bitmap_index = kernel.BitmapIndex.from_rows(self.rows[0], ctx)
        return True

    def compute_block(self, queries: Array, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        """Return Jaccard distances, or for Hamming the number of columns that differ."""
        xp = ctx.xp
        if queries.dtype != xp.bool or rows.dtype != xp.bool:
            return _count_mismatches(queries, rows, ctx)
        count_differing_bits = _count_by_popcount if xp is np else _count_by_product
        mismatch_counts = count_differing_bits(queries, rows, ctx)
        if self.metric.name == "hamming":
            return mismatch_counts
        zero_row = xp.zeros_like(rows[:1, :1, :])
        query_sizes = float64(count_differing_bits(queries, zero_row, ctx))
        row_sizes = float64(count_differing_bits(zero_row, rows, ctx))
        distances = float64(mismatch_counts)
        # The union has (|q| + |x| + mismatches) / 2 columns. The maximum only prevents 0 / 0.
        union_sizes = distances + xp.maximum(query_sizes, _MIN_QUERY_SIZE)
        union_sizes += row_sizes
        union_sizes *= 0.5
        distances /= union_sizes
        return distances

    def to_distances(self, values: Array) -> Array:
        return float64(values) / self.X.shape[2] if self.metric.name == "hamming" else values


def _cast_to_smallest_dtype(rows: Array, ctx: Context) -> Array:
    """Return `rows` in the smallest type that holds them exactly, which compares fastest."""
    xp = ctx.xp
    if 0 in rows.shape:
        return rows
    minimum = float(xp.min(rows))
    maximum = float(xp.max(rows))
    for dtype in (xp.uint8, xp.int16, xp.int32, xp.uint32):
        if xp.iinfo(dtype).min <= minimum and maximum <= xp.iinfo(dtype).max:
            break
    else:
        return rows
    if minimum >= 0 and maximum <= 1:
        dtype = xp.bool
    if xp is np and rows.itemsize == 1:
        return rows.view(dtype) if minimum >= 0 else rows
    return xp.astype(rows, dtype) if _has_only_integers(rows, ctx) else rows


def _has_only_integers(rows: Array, ctx: Context) -> bool:
    xp = ctx.xp
    if xp.isdtype(rows.dtype, "integral"):
        return True
    batch, n, p = rows.shape
    row_tiles = (rows[:, tile, :] for tile in tiles(n, ctx.tile_bytes // (16 * batch * p)))
    return all(bool(xp.all(xp.round(row_tile) == row_tile)) for row_tile in row_tiles)


def _count_by_product(queries: Array, rows: Array, ctx: Context) -> Array:
    """Return the number of bits `(batch, m, n)` that differ, as |q| + |x| − 2 q·x."""
    xp = ctx.xp
    exact_dtype = xp.float32 if rows.shape[2] < 2**23 else xp.float64
    queries = xp.astype(queries, exact_dtype)
    counts = (1 - 2 * queries) @ xp.astype(rows, exact_dtype).mT
    counts += xp.sum(queries, axis=2, keepdims=True)
    return counts


@np.errstate()  # restores the buffer size on return
def _count_by_popcount(queries: np.ndarray, rows: np.ndarray, ctx: Context) -> np.ndarray:
    """Return the number of bits `(batch, m, n)` that differ, from the XOR of 64-bit words."""
    _, n, p = rows.shape
    m = queries.shape[1]
    batch = max(queries.shape[0], rows.shape[0])
    query_words = _pack_words(queries)[:, :, :, None]
    row_words = _pack_words(rows)[:, :, None, :]
    np.setbufsize(_UFUNC_BUFFER_SIZE)
    counts = np.zeros((batch, m, n), np.min_scalar_type(p))
    for tile in tiles(m, _POPCOUNT_TILE_PAIRS // (batch * n)):
        tile_counts = counts[:, tile, :]
        differing_bits = np.empty(tile_counts.shape, np.uint64)
        for query_word, row_word in zip(query_words[:, :, tile], row_words, strict=True):
            np.bitwise_xor(query_word, row_word, out=differing_bits)
            tile_counts += np.bitwise_count(differing_bits)
    return counts


def _pack_words(rows: np.ndarray) -> np.ndarray:
    """Return Boolean `rows` `(batch, n, p)` as zero-padded uint64 words `(words, batch, n)`."""
    batch, n, p = rows.shape
    words = np.zeros((batch, n, -(-p // 64)), np.uint64)
    packed_bytes = np.packbits(rows, axis=2)
    words.view(np.uint8)[:, :, : packed_bytes.shape[2]] = packed_bytes
    return np.ascontiguousarray(words.transpose(2, 0, 1))


def _find_common_dtype(queries: Array, rows: Array, ctx: Context) -> Any:
    xp = ctx.xp
    if queries.dtype == rows.dtype:
        return rows.dtype
    dtypes = (queries.dtype, rows.dtype)
    if any(xp.isdtype(dtype, "real floating") for dtype in dtypes):
        return xp.float64
    if xp.uint64 in dtypes:  # no type holds both these and negative numbers, so those wrap around
        return xp.uint64
    return xp.result_type(*(xp.uint8 if dtype == xp.bool else dtype for dtype in dtypes))


def _count_mismatches(queries: Array, rows: Array, ctx: Context) -> Array:
    """Return the number of columns `(batch, m, n)` in which each query and row differ."""
    xp = ctx.xp
    _, n, p = rows.shape
    batch = max(queries.shape[0], rows.shape[0])
    dtype = _find_common_dtype(queries, rows, ctx)
    counts = ctx.zeros((batch, queries.shape[1], n), xp.uint8 if p < 2**8 else xp.int32)
    for column in range(p):
        query_values = xp.astype(queries[:, :, None, column], dtype)
        row_values = xp.astype(rows[:, None, :, column], dtype)
        differs = query_values != row_values
        counts += differs.view(np.uint8) if xp is np else xp.astype(differs, xp.uint8)
    return counts
