"""Splitting a batch of training sets into tiles, packing their queries and searching a tile."""

import copy
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.cpu.batched_search import line, products, scan, slabs
from knn_xp.kernels.cpu.batched_search.packs import PackedNeighbors, view_as_packs
from knn_xp.kernels.cpu.jit import as_readonly_float64
from knn_xp.kernels.cpu.vectors.simd import LANES

_MAX_TILE_BYTES = 2**21  # A tile's rows and results should stay in cache.
_MIN_TILE_MEMBERS = 4  # Large members share the fixed cost of a tile, even if their rows exceed it.
_ROW_LIMIT = 2**27  # Offsets up to `LANES` times the row count must fit in int32.


def estimate_working_bytes(n: int, p: int, k: int) -> int:
    """The memory that a thread needs for one member, doubled to allow for its tile of queries."""
    return 2 * (scan.estimate_working_bytes(n, k) + 16 * n * (p + 2))


def supports_shape(n: int, p: int, k: int, ctx: Context) -> bool:
    """Return True if a member of shape `(n, p)` can be searched within `ctx.memory`."""
    return n < _ROW_LIMIT and estimate_working_bytes(n, p, k) <= ctx.memory


def split_into_tiles(
    batch: int, n: int, p: int, m: int, k: int, memory: int, threads: int = 1
) -> tuple[list[slice], list[slice]]:
    """Return slices of the members and slices of the queries. A tile is one of each.

    `memory` is the budget of one thread, in bytes.
    """
    tile_bytes = min(_MAX_TILE_BYTES, memory // 8)
    bytes_per_query = 8 * (k + p)
    result_bytes = (m + LANES) * bytes_per_query
    bytes_per_member = 8 * n * (p + 1) + result_bytes
    min_members = min(
        _MIN_TILE_MEMBERS, tile_bytes // result_bytes, memory // 8 // bytes_per_member
    )
    members_per_tile = min(max(min_members, tile_bytes // bytes_per_member), -(-batch // threads))

    # Each tile of queries prepares the rows again, so it must be large enough to amortise that.
    query_bytes = min(max(tile_bytes, 64 * n * (p + 3)), memory // 8)
    queries_per_tile = min(query_bytes // bytes_per_query, -(-m * batch // threads))
    return tiles(batch, members_per_tile), tiles(m, max(LANES, queries_per_tile))


class BatchSearcher:
    """Packs `queries` `(batch | 1, m, p)` once, to search for them in many training sets.

    `layout` is one of:

    - "line": sort the only column, and grow a window around each query.
    - "slabs": sort roughly along one column, and skip slabs of rows that are too far.
    - "lanes": scan every row.

    `sample_rows` `(n, p)` is a typical training set, from which the column of the slabs is chosen.
    Each run of `sets_per_order` consecutive sets of queries is packed in the same order.

    Query `query_order[..., i]` is in lane i % LANES of pack i // LANES of `query_packs`, and of the
    results. The last query is repeated to fill its pack.
    """

    def __init__(
        self, layout: str, sample_rows: Array, queries: Array, power: float, sets_per_order: int = 1
    ) -> None:
        m = queries.shape[1]
        self.power = float(power)
        self._uses_line = layout == "line"
        self._axis = slabs.choose_axis(sample_rows) if layout == "slabs" else None

        padded_order = np.minimum(np.arange(m + -m % LANES), m - 1)
        if self._axis is not None:
            sort_keys = queries[::sets_per_order, :, self._axis.column]
            sorted_order = np.argsort(sort_keys)[:, padded_order]
            self.query_order = np.repeat(sorted_order, sets_per_order, axis=0)
            queries = queries[np.arange(len(queries))[:, None], self.query_order]
        else:
            self.query_order = padded_order[None]
            if m % LANES:
                queries = queries.take(padded_order, axis=1)
        self.query_packs = as_readonly_float64(view_as_packs(queries))

    def find_neighbors(
        self,
        X: Array,
        k: int,
        with_sums: bool,
        query_set_indices: Array = None,
        tie_tolerance: float = -1.0,
    ) -> PackedNeighbors | None:
        """Return the `k` nearest rows in each member of `X`, which is read-only `(batch, n, p)`.

        The result is None if the "line" layout cannot order the values; see `copy_as_scan`.

        Member i uses set `query_set_indices[i]` of the queries, by default set i. The indices must
        not decrease. A `tie_tolerance` of 0 or more says that sums are needed only to detect
        distances whose relative difference is at most that. The "line" layout detects those itself,
        and omits the sums of members that have none. The other layouts return one more neighbour,
        so that the caller can, and their other sums may be approximate.
        """
        query_packs = self.query_packs
        if query_set_indices is not None and len(query_packs) > 1:
            first_index = query_set_indices[0]
            if first_index == query_set_indices[-1]:  # A view saves a copy for each member.
                query_packs = query_packs[first_index : first_index + 1]
            else:
                query_packs = as_readonly_float64(query_packs[query_set_indices])
        if tie_tolerance >= 0 and not self._uses_line:
            k += 1
        batch, n, _ = X.shape
        pack_count = query_packs.shape[1]
        slot_count = min(n, k) * LANES
        indices = np.empty((batch, pack_count, slot_count), np.int32)
        sums = np.empty((batch, pack_count, slot_count if with_sums else 0))
        neighbors = PackedNeighbors(sums, indices, np.full(batch, with_sums))

        if self._uses_line:
            row_order = np.argsort(X[:, :, 0])
            if not line.search_batch(
                X, row_order, query_packs, self.power, tie_tolerance, neighbors
            ):
                return None
        else:
            needs_sums = with_sums and not 0 <= tie_tolerance <= products.MAX_TIE_TOLERANCE
            scan.search_batch(
                X, self._axis, query_packs, self.power, neighbors, needs_sums=needs_sums
            )
        return neighbors

    def copy_as_scan(self) -> Self:
        """Return a searcher for the same packed queries that scans instead of using a line."""
        searcher = copy.copy(self)
        searcher._uses_line = False
        return searcher
