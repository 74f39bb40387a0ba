"""Nearest neighbours by a scan of the rows, for one pack of queries at a time.

The first limits come from a *seed*: a run of at least k rows. If the rows are in `slabs`, the seed
lies around the queries, which are then close along the axis, and the scan skips every slab that is
beyond their limits. Wide Euclidean rows are first ranked by approximate sums, from `products`.

Row indices are cast to unsigned in inner loops, so that Numba does not test for negative ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.contracts.batched_scan import should_use_products
from knn_xp.kernels.cpu.batched_search.candidates import (
    BLOCK_ROWS,
    Candidates,
    add_candidates,
    allocate_candidates,
    reset_candidates,
    select_nearest,
    tighten_limits,
)
from knn_xp.kernels.cpu.batched_search.packs import PackedNeighbors, allocate_vectors
from knn_xp.kernels.cpu.batched_search.products import (
    EXTRA_NEIGHBORS,
    Products,
    allocate_products,
    compute_approximate_sums,
    refine_list,
    round_queries,
    round_rows,
)
from knn_xp.kernels.cpu.batched_search.slabs import SLAB_ROWS, Axis, Slabs, build_slabs
from knn_xp.kernels.cpu.jit import inline, kernel, subroutine
from knn_xp.kernels.cpu.order import add_term, compute_term
from knn_xp.kernels.cpu.vectors.simd import (
    LANE_INDICES,
    LANES,
    load,
    pointer,
    splat,
    store,
    to_bitmask,
)

_MAX_SEED_ROWS = 2048  # Their sums stay in cache while the first limits are found.
# Products are given up once they have failed for this many more packs than they have served.
_MAX_NET_FAILURES = 2


class _ScanInput(NamedTuple):
    """The fields of `Slabs`, for a batch or for one member, and the parameters of the scan."""

    X: Array
    row_indices: Array
    slab_ranges: Array  # It has no slabs if the rows are in their original order.
    axis_column: int
    seed_size: int  # At least k: a multiple of `SLAB_ROWS`, or all n rows.


def estimate_working_bytes(n: int, k: int) -> int:
    max_seed_size = min(n, max(_MAX_SEED_ROWS, 4 * k))
    return 16 * LANES * (max_seed_size + 2 * (k + SLAB_ROWS + BLOCK_ROWS))


def search_batch(
    X: Array,
    axis: Axis | None,
    query_packs: Array,
    power: float,
    neighbors: PackedNeighbors,
    *,
    needs_sums: bool,
) -> None:
    """Fill `neighbors.indices`, and `neighbors.sums` unless it is empty, for `X` `(batch, n, p)`.

    `query_packs` is `(batch | 1, packs, p, LANES)`. With an `axis` the rows are put in slabs, and
    the search is fastest if the queries are sorted along it. Unless `needs_sums`, a sum may be
    approximate where no other row ties with it.
    """
    _, n, p = X.shape
    k = neighbors.indices.shape[2] // LANES
    if axis is None:
        slabs = Slabs(X, np.arange(n, dtype=np.int32)[None], np.empty((1, 0, 2)))
        axis_column = 0
        seed_size = _MAX_SEED_ROWS
    else:
        slabs = build_slabs(X, axis)
        axis_column = axis.column
        # The rows whose values along the axis span about the width of a neighbourhood.
        neighborhood_rows = int(n * (k / n) ** (1 / p))
        seed_size = min(_MAX_SEED_ROWS, max(2 * SLAB_ROWS, neighborhood_rows))
    seed_slabs = -(-max(seed_size, 4 * k) // SLAB_ROWS)
    scan_input = _ScanInput(*slabs, axis_column, min(n, seed_slabs * SLAB_ROWS))
    _, pack_count, query_column_count, _ = query_packs.shape
    is_plain_euclidean = power == 2 and query_column_count == p and axis is None
    uses_products = is_plain_euclidean and should_use_products(
        n, p, pack_count * LANES, k, needs_sums=needs_sums
    )
    _scan_batch(
        scan_input, query_packs, power, uses_products, needs_sums, neighbors.sums, neighbors.indices
    )


@kernel
def _scan_batch(
    batch_input: _ScanInput,
    query_packs: Array,
    power: float,
    uses_products: bool,
    needs_sums: bool,
    sums: Array,
    indices: Array,
) -> None:
    X, row_indices, slab_ranges, axis_column, seed_size = batch_input
    batch, n, p = X.shape
    pack_count = indices.shape[1]
    k = indices.shape[2] // LANES
    max_candidates = 2 * k + 40
    candidates = allocate_candidates(min(n, max_candidates) + BLOCK_ROWS, k + EXTRA_NEIGHBORS)
    sum_buffer = allocate_vectors((seed_size + 2 * SLAB_ROWS) * LANES, np.float64)
    products = allocate_products(n if uses_products else 0, p, k)
    allowed_failures = _MAX_NET_FAILURES if uses_products else 0
    for member in range(batch):
        order_index = min(member, len(row_indices) - 1)
        member_input = _ScanInput(
            X[member], row_indices[order_index], slab_ranges[order_index], axis_column, seed_size
        )
        if allowed_failures:
            round_rows(member_input.X, products)
        member_packs = query_packs[min(member, len(query_packs) - 1)]
        has_products = False
        for pack in range(pack_count):
            queries = member_packs[pack]
            if allowed_failures:
                half = pack % 2
                if half == 0:
                    has_products = _multiply_two_packs(member_input.X, member_packs, pack, products)
                if has_products and _rank_by_products(
                    member_input, queries, half, k, needs_sums, candidates, products
                ):
                    _copy_list(products, sums[member, pack], indices[member, pack])
                    allowed_failures += 1
                    continue
                allowed_failures -= 1
            if n <= max_candidates:
                _add_all_rows(member_input.X, member_input.row_indices, queries, power, candidates)
            else:
                has_sums = np.bool_(False)  # A literal would compile another copy of the function.
                _scan_member(member_input, queries, power, k, candidates, sum_buffer, has_sums)
            select_nearest(candidates, k, sums[member, pack], indices[member, pack])


@inline
def _multiply_two_packs(X: Array, packs: Array, first_pack: int, products: Products) -> bool:
    """Approximate the sums of `first_pack` and the next. Return False if their bound would fail."""
    for half in range(2):
        if not round_queries(X, packs[min(first_pack + half, len(packs) - 1)], half, products):
            return False
    compute_approximate_sums(products)
    return True


@inline
def _rank_by_products(
    member_input: _ScanInput,
    queries: Array,
    half: int,
    k: int,
    needs_sums: bool,
    candidates: Candidates,
    products: Products,
) -> bool:
    """List the neighbours of pack `half` in `products`. Return False if an exact scan must."""
    sums = products.sums[half * len(products.sums) // 2 :]
    slot_count = k + EXTRA_NEIGHBORS
    has_sums = np.bool_(True)
    _scan_member(member_input, queries, 2.0, slot_count, candidates, sums, has_sums)
    select_nearest(candidates, slot_count, products.listed_sums, products.listed_rows)
    return refine_list(member_input.X, queries, half, k, needs_sums, products)


@inline
def _copy_list(products: Products, sums: Array, indices: Array) -> None:
    for offset in range(0, len(indices), LANES):
        store(indices, offset, load(products.listed_rows, offset))
        if sums.size:
            store(sums, offset, load(products.listed_sums, offset))


@subroutine
def _add_all_rows(
    X: Array, row_indices: Array, queries: Array, power: float, candidates: Candidates
) -> None:
    compute_sums(X, queries, power, candidates.sums)
    for row in range(len(X)):
        store(candidates.rows, row * LANES, splat(row_indices[row]))
    store(candidates.next_offsets, 0, load(LANE_INDICES, 0) + len(X) * LANES)


@subroutine
def _scan_member(
    member_input: _ScanInput,
    queries: Array,
    power: float,
    k: int,
    candidates: Candidates,
    sum_buffer: Array,
    has_sums: bool,
) -> None:
    """Collect the `candidates` of one pack of `queries` `(p, LANES)` in one member.

    If `has_sums`, there are no slabs, and `sum_buffer` already holds the sums of all the rows.
    """
    X, row_indices, slab_ranges, axis_column, seed_size = member_input
    n = len(X)
    reset_candidates(candidates)

    # Each query needs a seed around it, but consecutive queries can share one.
    seed_start = 0
    seed_stop = 0
    slab = 0
    for lane in range(LANES):
        while slab < len(slab_ranges) - 1 and slab_ranges[slab, 1] < queries[axis_column, lane]:
            slab += 1
        if lane == 0 or (slab * SLAB_ROWS > seed_stop - seed_size // 4 and seed_stop < n):
            first_slab = min(slab - seed_size // (3 * SLAB_ROWS), (n - seed_size) // SLAB_ROWS)
            seed_start = max(0, first_slab) * SLAB_ROWS
            seed_stop = n if seed_start + seed_size + SLAB_ROWS > n else seed_start + seed_size
            if not has_sums:
                compute_sums(X[seed_start:seed_stop], queries, power, sum_buffer)
            seed_rows = seed_stop - seed_start
            tighten_limits(sum_buffer, seed_rows, k, candidates.limits, candidates.minima)

    # The first iteration adds the last seed, whose sums are still in `sum_buffer`. It shares this
    # loop so that `add_candidates` is inlined only once.
    for start in range(-SLAB_ROWS, n, SLAB_ROWS):
        row_slice = slice(seed_start, seed_stop) if start < 0 else slice(start, start + SLAB_ROWS)
        if start >= 0:
            axis_values = load(queries, axis_column * LANES)
            if seed_start <= start < seed_stop:
                continue
            if _can_skip_slab(
                slab_ranges, start // SLAB_ROWS, axis_values, power, candidates.limits
            ):
                continue
            if not has_sums:
                compute_sums(X[row_slice], queries, power, sum_buffer)
        sums = pointer(sum_buffer, row_slice.start * LANES if has_sums else 0)
        is_in_row_order = len(slab_ranges) == 0
        add_candidates(candidates, k, sums, row_indices[row_slice], is_in_row_order)


@inline
def _can_skip_slab(
    slab_ranges: Array, slab: int, axis_values: Any, power: float, limits: Array
) -> bool:
    """Return True if every row of `slab` is beyond the limit of every lane.

    Rounding is monotonic, so no row's sum is less than the term for the slab's nearer boundary.
    """
    if len(slab_ranges) == 0:
        return False
    nearest_values = min(max(axis_values, slab_ranges[slab, 0]), slab_ranges[slab, 1])
    return to_bitmask(compute_term(axis_values - nearest_values, power) <= load(limits, 0)) == 0


@subroutine
def compute_sums(X: Array, queries: Array, power: float, sums: Array) -> None:
    """Write the sum between each row of `X` `(n, p)` and each query to `sums[row * LANES + lane]`.

    `queries` is `(p, LANES)`. If it is `(2p, LANES)`, its second half scales the differences, and
    the power is 2.
    """
    if len(queries) > X.shape[1]:
        _compute_scaled_sums(X, queries, sums)
    elif power == 2:  # A constant power compiles to a loop without branches.
        _compute_unscaled_sums(X, queries, 2.0, sums)
    elif power == 1:
        _compute_unscaled_sums(X, queries, 1.0, sums)
    else:
        _compute_unscaled_sums(X, queries, math.inf, sums)


@inline
def _compute_scaled_sums(X: Array, queries: Array, sums: Array) -> None:
    n, p = X.shape
    for row in range(0, n, 2):  # Two independent sums hide the latency of an addition.
        row0 = np.uint64(row)
        row1 = np.uint64(min(row + 1, n - 1))
        sum0 = splat(0.0)
        sum1 = splat(0.0)
        for j in range(p):
            column = load(queries, j * LANES)
            scale = load(queries, (p + j) * LANES)
            difference0 = (column - X[row0, j]) * scale
            difference1 = (column - X[row1, j]) * scale
            sum0 += difference0 * difference0
            sum1 += difference1 * difference1
        store(sums, row * LANES, sum0)
        store(sums, np.int64(row1) * LANES, sum1)


@inline
def _compute_unscaled_sums(X: Array, queries: Array, power: float, sums: Array) -> None:
    n, p = X.shape
    for row in range(0, n - 3, 4):  # Four independent sums hide the latency of an addition.
        row0 = np.uint64(row)
        row1 = np.uint64(row + 1)
        row2 = np.uint64(row + 2)
        row3 = np.uint64(row + 3)
        column = load(queries, 0)
        sum0 = compute_term(column - X[row0, 0], power)
        sum1 = compute_term(column - X[row1, 0], power)
        sum2 = compute_term(column - X[row2, 0], power)
        sum3 = compute_term(column - X[row3, 0], power)
        for j in range(1, p):
            column = load(queries, j * LANES)
            sum0 = add_term(sum0, column - X[row0, j], power)
            sum1 = add_term(sum1, column - X[row1, j], power)
            sum2 = add_term(sum2, column - X[row2, j], power)
            sum3 = add_term(sum3, column - X[row3, j], power)
        store(sums, row * LANES, sum0)
        store(sums, (row + 1) * LANES, sum1)
        store(sums, (row + 2) * LANES, sum2)
        store(sums, (row + 3) * LANES, sum3)
    for row in range(n - n % 4, n):
        total = splat(0.0)
        for j in range(p):
            total = add_term(total, load(queries, j * LANES) - X[row, j], power)
        store(sums, row * LANES, total)
