"""The packed layout of queries and results: query i is in lane i % LANES of pack i // LANES."""

from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.vectors.simd import LANES

_CACHE_LINE_BYTES = 64


class PackedNeighbors(NamedTuple):
    """Neighbour `rank` of the query in `lane` is at `[member, pack, rank * LANES + lane]`."""

    sums: Array  # float64 (batch, packs, k * LANES); the last axis is empty if none are requested.
    indices: Array  # int32 (batch, packs, k * LANES)
    has_sums: Array  # bool (batch,): the members whose `sums` were written.


def view_as_packs(rows: Array) -> Array:
    """View `rows` of shape `(..., packs * LANES, p)` as `(..., packs, p, LANES)`."""
    return rows.reshape(*rows.shape[:-2], -1, LANES, rows.shape[-1]).mT


@inline
def allocate_vectors(size: int, dtype: Any) -> Array:
    """`np.empty` for a kernel, aligned so that no vector straddles two cache lines."""
    buffer = np.empty(size + _CACHE_LINE_BYTES, dtype)
    start = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size]
