"""Traversing a tree with a group of nearby queries, which share the cost of visiting each node.

A query's position in its group is its *slot*. Each query first searches the subtree of its *start
node* (see `splitting.find_start_nodes`), which gives it a tight bound. The whole group then
traverses the tree from the root, and each query skips its start node.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.search.exact_sums import choose_block_size, compute_box_sums, scan_block
from knn_xp.kernels.cpu.search.int16_filter import (
    QuantisedQueries,
    QuantisedRows,
    compute_exact_sums,
    filter_leaf,
)
from knn_xp.kernels.cpu.search.leaves import TreeLayout
from knn_xp.kernels.cpu.search.panels import (
    CACHE_LINE_BYTES,
    PANEL_ROWS,
    StridedRows,
    allocate_uninitialised,
    load16,
    make_low_bitmask,
    pack_panel,
    pad_column_count,
)
from knn_xp.kernels.cpu.search.reservoirs import (
    ReservoirArrays,
    get_reservoir,
    reset_reservoir,
    shrink_reservoir,
    sort_reservoir,
)
from knn_xp.kernels.cpu.search.splitting import ALL_ROWS_EQUAL, MAX_DEPTH
from knn_xp.kernels.cpu.vectors.lanes import prefetch
from knn_xp.kernels.cpu.vectors.simd import count_trailing_zeros, pointer, to_bitmask

_WORD_BITS = 64
_PANEL_BITMASK = 2**PANEL_ROWS - 1
_NO_NODE = -1


class QueryGroup(NamedTuple):
    """The queries of a group, and the state of their traversal."""

    queries: np.ndarray  # (size, padded p), by row
    query_panels: np.ndarray  # The same queries, in panels.
    # (depths, words): `bitmasks[d]` has a bit for each query that entered the parent of the current
    # node at depth d.
    bitmasks: np.ndarray
    active_slots: np.ndarray  # The queries that visit the current leaf.
    stack: np.ndarray  # The nodes still to visit.
    scratch_panel: np.ndarray

    @classmethod
    def allocate(cls, size: int, p: int) -> Self:
        return cls(
            queries=np.zeros((size, pad_column_count(p))),
            query_panels=allocate_uninitialised((-(-size // PANEL_ROWS), p * PANEL_ROWS)),
            bitmasks=np.empty((MAX_DEPTH + 1, -(-size // _WORD_BITS)), np.int64),
            active_slots=np.empty(size, np.int64),
            stack=np.empty(MAX_DEPTH + 1, np.int64),
            scratch_panel=np.empty(p * PANEL_ROWS),
        )


class Workspace(NamedTuple):
    """All the memory that one thread needs to search a group of queries."""

    group: QueryGroup
    reservoirs: ReservoirArrays
    quantised_queries: QuantisedQueries | None


class SearchOutput(NamedTuple):
    """Where the results go.

    In a kNN search, `counts` is empty, and `sums` and `indices` have a row for each query.

    In a radius search, the lists are concatenated in the flattened `sums` and `indices`, and their
    lengths go in `counts`, in the order of the task's queries. A query with k rows or more
    overflows its reservoir: its count is k, and it has no list.
    """

    sums: np.ndarray
    indices: np.ndarray
    counts: np.ndarray
    is_sorted: bool  # Whether each list is ordered by (sum, index).


class SearchTask(NamedTuple):
    """A search for the rows `query_indices` of `queries`."""

    rows: StridedRows
    power: float
    queries: StridedRows
    query_indices: np.ndarray
    start_nodes: np.ndarray  # For each of `query_indices`, sorted. Padded for whole vector loads.
    limits: np.ndarray  # The maximum sum for each row of `queries`, or one for all.
    workspace: Workspace
    output: SearchOutput


@nonallocating_kernel
def search_groups(
    layout: TreeLayout, panels: np.ndarray | None, quantised: QuantisedRows | None, task: SearchTask
) -> int:
    """Run `task`, one group at a time. The leaves' rows are in `panels` or in `quantised`.

    The other of the two is None. They are separate arguments here and below, because Numba removes
    the branches on an argument that is None.

    Returns the number of queries searched, which is fewer than all if the output might overflow.
    """
    group, reservoirs, _ = task.workspace
    sums, indices, counts, is_sorted = task.output
    query_indices = task.query_indices
    k = reservoirs.k
    is_radius_search = len(counts) > 0
    total_count = 0  # The sum of `counts` so far.
    next_list_offset = 0
    for first in range(0, len(query_indices), len(group.active_slots)):
        size = min(len(group.active_slots), len(query_indices) - first)
        if total_count + size * k > sums.size:
            return first
        _load_queries(task.queries, pointer(query_indices, first), size, group, reservoirs)
        for slot in range(size):
            limit_index = min(query_indices[first + slot], len(task.limits) - 1)
            reservoirs.bounds[slot] = task.limits[limit_index]
        _traverse_tree(layout, panels, quantised, task, pointer(task.start_nodes, first), size)

        for slot in range(size):
            reservoir = get_reservoir(reservoirs, slot)
            count = min(reservoir.size[0], k)
            if is_radius_search:
                counts[first + slot] = count
                total_count += count
                if count == k:
                    continue
                offset = next_list_offset
                next_list_offset += count
            else:
                offset = query_indices[first + slot] * k
                _prefetch_output(sums, indices, query_indices[first + min(slot + 4, size - 1)])
                if quantised is not None or reservoir.size[0] > PANEL_ROWS:
                    shrink_reservoir(reservoir)
            if quantised is not None:
                query = pointer(group.queries[slot], 0)
                compute_exact_sums(task.rows, query, reservoir, pointer(group.scratch_panel, 0))
            if is_sorted:
                sort_reservoir(reservoir)
            for rank in range(count):
                pointer(sums, offset)[rank] = reservoir.upper_sums[rank]
                pointer(indices, offset)[rank] = reservoir.indices[rank]
    return len(query_indices)


@inline
def _load_queries(
    queries: StridedRows,
    query_indices: Any,
    size: int,
    group: QueryGroup,
    reservoirs: ReservoirArrays,
) -> None:
    """Copy `size` queries into `group`, and reset their reservoirs."""
    for start in range(0, size, PANEL_ROWS):
        panel = pointer(group.query_panels, start * queries.p)
        pack_panel(queries, pointer(query_indices, start), size - start, panel)
        for slot in range(start, min(start + PANEL_ROWS, size)):
            query = pointer(group.queries, slot * group.queries.shape[1])
            for j in range(queries.p):
                query[j] = panel[j * PANEL_ROWS + slot - start]
            reset_reservoir(get_reservoir(reservoirs, slot))


@inline
def _prefetch_output(sums: Any, indices: Any, row: int) -> None:
    """Prefetch up to 256 bytes of a `row` of the output, which may start inside a cache line."""
    row_bytes = sums.strides[0]
    start = row * row_bytes
    for offset in range(start, start + min(row_bytes + 56, 256), CACHE_LINE_BYTES):
        prefetch(sums.ctypes.data + offset)
        prefetch(indices.ctypes.data + offset)


@inline
def _traverse_tree(
    layout: TreeLayout, panels: Any, quantised: Any, task: SearchTask, start_nodes: Any, size: int
) -> None:
    """Fill the reservoirs of the `size` loaded queries.

    There is a traversal for each run of queries with the same start node, and a last one, when
    `run_start` equals `size`, for all queries from the root.
    """
    group, reservoirs, _ = task.workspace
    is_radius_search = len(task.output.counts) > 0
    run_start = 0
    while run_start <= size:
        start_node, run_stop = _start_traversal(layout.nodes, start_nodes, run_start, size, group)
        run_start = max(run_stop, run_start + 1)
        stack_size = 1
        while stack_size:
            leaf, active_count, stack_size = _find_next_leaf(
                layout, task.power, group, reservoirs.bounds, start_nodes, start_node, stack_size
            )
            if active_count:
                _visit_leaf(layout, panels, quantised, task, leaf, active_count)
            if is_radius_search:
                for slot in group.active_slots[:active_count]:
                    if reservoirs.sizes[slot, 0] >= reservoirs.k:
                        # The query has overflowed. With this bound it enters no more nodes.
                        reservoirs.bounds[slot] = -1


@inline
def _start_traversal(
    nodes: Any, start_nodes: Any, run_start: int, size: int, group: QueryGroup
) -> tuple[int, int]:
    """Push the start node of the run of queries at `run_start`, and activate those queries.

    If `run_start` equals `size`, push the root and activate every query. Returns the start node, or
    `_NO_NODE` in that case, and the end of the run.
    """
    is_last_traversal = run_start >= size
    start_node = _NO_NODE if is_last_traversal else start_nodes[run_start]
    run_stop = run_start
    while run_stop < size and start_nodes[run_stop] == start_node:
        run_stop += 1
    first_slot = 0 if is_last_traversal else run_start
    group.stack[0] = 0 if is_last_traversal else start_node

    bitmasks = group.bitmasks[nodes[group.stack[0]].depth]
    for word in range(len(bitmasks)):
        before_stop = make_low_bitmask(max(0, run_stop - _WORD_BITS * word))
        before_first = make_low_bitmask(max(0, first_slot - _WORD_BITS * word))
        bitmasks[word] = before_stop & ~before_first
    return start_node, run_stop


@subroutine
def _find_next_leaf(
    layout: TreeLayout,
    power: float,
    group: QueryGroup,
    bounds: Any,
    start_nodes: Any,
    start_node: int,
    stack_size: int,
) -> tuple[int, int, int]:
    """Advance to the next leaf that some queries must visit, and list them in `active_slots`.

    A query skips its own start node, unless that is the `start_node` of this traversal. Returns the
    leaf, the number of queries (0 at the end of the traversal) and the new `stack_size`.
    """
    stack = pointer(group.stack, 0)
    word_count = group.bitmasks.shape[1]
    p = layout.boxes.shape[2]
    while stack_size:
        stack_size -= 1
        node_index = stack[stack_size]
        node = layout.nodes[node_index]
        box = pointer(layout.boxes, 2 * node_index * p)
        # The bitmasks for this depth, followed by those for the node's children.
        bitmasks = pointer(group.bitmasks, node.depth * word_count)
        active_count = 0
        sample_slot = -1  # One of the queries that enter the node.
        for word in range(word_count):
            bitmask = untested = bitmasks[word]
            while untested and node_index != start_node:
                # Test the box against the next panel that has an active query.
                shift = count_trailing_zeros(untested) & -PANEL_ROWS
                untested &= ~(_PANEL_BITMASK << shift)
                first_slot = _WORD_BITS * word + shift
                query_panel = pointer(group.query_panels, first_slot * p)
                is_too_far = compute_box_sums(box, query_panel, p, power) > load16(
                    bounds, first_slot
                )
                is_searched = load16(start_nodes, first_slot) == node_index
                bitmask &= ~(to_bitmask(is_too_far | is_searched) << shift)
            bitmasks[word_count + word] = bitmask
            if bitmask:
                sample_slot = _WORD_BITS * word + count_trailing_zeros(bitmask)
            while bitmask and node.left_child == 0:
                slot = _WORD_BITS * word + count_trailing_zeros(bitmask)
                pointer(group.active_slots, 0)[active_count] = slot
                active_count += 1
                bitmask &= bitmask - 1
        if active_count:
            return node_index, active_count, stack_size
        if sample_slot >= 0:  # Push the children, with the one nearer to that query on top.
            query = pointer(group.queries, sample_slot * group.queries.shape[1])
            nearer_side = int(query[node.column] > node.threshold)
            left_child = node.left_child
            stack[stack_size] = left_child + 1 - nearer_side
            stack[stack_size + 1] = left_child + nearer_side
            stack_size += 2
    return 0, 0, 0


@inline
def _visit_leaf(
    layout: TreeLayout, panels: Any, quantised: Any, task: SearchTask, leaf: int, active_count: int
) -> None:
    """Add the rows of `leaf` to the reservoirs of the first `active_count` active queries."""
    group, reservoirs, quantised_queries = task.workspace
    active_slots = group.active_slots[:active_count]
    node = layout.nodes[leaf]
    first_panel = layout.first_panels[leaf]
    row_indices = pointer(layout.row_order, node.start)
    row_count = node.stop - node.start
    if node.column == ALL_ROWS_EQUAL:  # Of equal rows, only the first k can be neighbours.
        row_count = min(row_count, reservoirs.k)

    if quantised is not None:
        filter_leaf(
            rows=task.rows,
            quantised=quantised,
            leaf=leaf,
            first_panel=first_panel,
            row_indices=row_indices,
            row_count=row_count,
            queries=group.queries,
            active_slots=active_slots,
            reservoirs=reservoirs,
            quantised_queries=quantised_queries,
            scratch_panel=pointer(group.scratch_panel, 0),
        )
    if panels is not None:
        p = task.rows.p
        block_size = choose_block_size(p)
        for start in range(0, row_count, block_size):
            scan_block(
                panels=pointer(panels, (first_panel * PANEL_ROWS + start) * p),
                row_indices=pointer(row_indices, start),
                row_count=min(block_size, row_count - start),
                p=p,
                power=task.power,
                queries=group.queries,
                active_slots=active_slots,
                reservoirs=reservoirs,
            )
