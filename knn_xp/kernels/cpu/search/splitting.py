"""Splitting rows among the nodes of a k-d tree, and finding the node in which a query falls.

A split only groups rows. The search prunes by bounding boxes, so no choice here changes a result.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend.threads import run_parallel
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    StridedRows,
    hash_to_range,
    load16,
    pack_panel,
    read_value,
    splat16,
)
from knn_xp.kernels.cpu.vectors.lanes import lane_sum
from knn_xp.kernels.cpu.vectors.simd import pointer, to_bitmask, where

# A node holds the rows `row_order[start:stop]`. In a leaf, `left_child` is 0. Otherwise the right
# child is node `left_child + 1`, and has the rows whose value in `column` exceeds `threshold`.
NODE_DTYPE = np.dtype(
    [
        ("start", "i8"),
        ("stop", "i8"),
        ("left_child", "i8"),
        ("column", "i8"),
        ("depth", "i8"),
        ("threshold", "f8"),
    ]
)
# The `column` of a leaf whose rows are all equal. It may have any size, and is in row order.
ALL_ROWS_EQUAL = -1
# The `column` of a leaf that is not worth splitting; see `_is_diffuse`.
_DIFFUSE = -2
# From this depth on, nodes are halved regardless of their values, which bounds the depth.
_HALVING_DEPTH = 64
MAX_DEPTH = 2 * _HALVING_DEPTH


class _SplitScratch(NamedTuple):
    right_rows: np.ndarray  # (n,), shared by the threads, which use disjoint ranges.
    sample: np.ndarray  # A panel of rows from the current node.
    sample_rows: np.ndarray  # Their indices.
    stack: np.ndarray


def split_rows(
    rows: StridedRows, n: int, leaf_size: int, max_leaf_size: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes of a tree, of `NODE_DTYPE`, and its `row_order`.

    A node of more than `max_leaf_size` rows is split unless they are equal. One of more than
    `leaf_size` rows is split if that makes it much narrower.
    """
    row_order = np.arange(n)
    right_rows = np.empty(n, np.int64)
    nodes = np.array([(0, n, 0, 0, 0, 0.0)], NODE_DTYPE)

    def build_subtree(target_size: int, root: Any) -> np.ndarray:
        subtree = np.empty(8 * (root["stop"] - root["start"]) // target_size + 8, NODE_DTYPE)
        subtree[0] = root
        scratch = _SplitScratch(
            right_rows=right_rows,
            sample=np.empty(rows.p * PANEL_ROWS),
            sample_rows=np.empty(PANEL_ROWS, np.int64),
            stack=np.empty(MAX_DEPTH, np.int64),
        )
        node_count = _split_subtree(rows, row_order, subtree, target_size, max_leaf_size, scratch)
        return subtree[:node_count]

    while True:
        sizes = nodes["stop"] - nodes["start"]
        is_splittable = (sizes > leaf_size) & (nodes["left_child"] == 0) & (nodes["column"] >= 0)
        roots = np.flatnonzero(is_splittable)
        if len(roots) == 0:
            return nodes, row_order
        target_size = leaf_size
        if threads > 1 and len(roots) < 3 * threads:
            # The first rounds only make enough subtrees to keep the threads busy.
            target_size = max(leaf_size, int(0.8 * sizes[roots].max() / len(roots)))
        subtrees = run_parallel(partial(build_subtree, target_size), list(nodes[roots]), threads)
        nodes = _attach_subtrees(nodes, roots, subtrees)


def _attach_subtrees(nodes: np.ndarray, roots: np.ndarray, subtrees: list[Any]) -> np.ndarray:
    """Replace each of `nodes[roots]` by the first node of its subtree, and append the others."""
    node_count = len(nodes)
    for root, subtree in zip(roots, subtrees, strict=True):
        left_children = subtree["left_child"]
        left_children[left_children > 0] += node_count - 1
        nodes[root] = subtree[0]
        node_count += len(subtree) - 1
    return np.concatenate([nodes, *(subtree[1:] for subtree in subtrees)])


@nonallocating_kernel
def _split_subtree(
    rows: StridedRows,
    row_order: np.ndarray,
    nodes: np.ndarray,
    leaf_size: int,
    max_leaf_size: int,
    scratch: _SplitScratch,
) -> int:
    """Split `nodes[0]` depth first, until the leaves are small or `nodes` is full.

    Returns the number of nodes used.
    """
    right_rows, sample, sample_rows, stack = scratch
    node_count = 1
    stack[0] = 0
    stack_size = 1
    while stack_size and node_count + 2 <= len(nodes):
        stack_size -= 1
        node = nodes[stack[stack_size]]
        size = node.stop - node.start
        if size <= leaf_size:
            continue
        node.column = _choose_column(rows, row_order, node.start, node.stop, sample, sample_rows)
        if node.column == ALL_ROWS_EQUAL:
            continue
        node.threshold = _compute_robust_mean(load16(sample, node.column * PANEL_ROWS))
        if size <= max_leaf_size and _is_diffuse(sample, rows.p, node.column, node.threshold):
            node.column = _DIFFUSE
            continue

        middle = node.stop
        if node.depth < _HALVING_DEPTH:
            middle = _partition_rows(rows, row_order, right_rows, node)
        if middle == node.start or middle == node.stop:
            middle = (node.start + node.stop) // 2
        node.left_child = node_count
        _init_leaf(nodes[node_count], node.start, middle, node.depth + 1)
        _init_leaf(nodes[node_count + 1], middle, node.stop, node.depth + 1)
        stack[stack_size] = node_count + 1
        stack[stack_size + 1] = node_count  # The left child is split first.
        stack_size += 2
        node_count += 2
    return node_count


@inline
def _init_leaf(node: Any, start: int, stop: int, depth: int) -> None:
    node.start = start
    node.stop = stop
    node.left_child = 0
    node.column = 0
    node.depth = depth
    node.threshold = 0.0


@inline
def _choose_column(
    rows: StridedRows, row_order: Any, start: int, stop: int, sample: Any, sample_rows: Any
) -> int:
    """Return the column with the largest mean absolute deviation in a sample, or `ALL_ROWS_EQUAL`.

    The sample is stratified over `row_order[start:stop]`, and is left in the panel `sample`.
    """
    size = stop - start
    for lane in range(PANEL_ROWS):
        jitter = hash_to_range(start + stop + lane, size)
        sample_rows[lane] = row_order[start + (lane * size + jitter) // PANEL_ROWS]
    next_position = start
    while True:
        pack_panel(rows, pointer(sample_rows, 0), PANEL_ROWS, pointer(sample, 0))
        best_column = ALL_ROWS_EQUAL
        max_deviation = 0.0
        for column in range(rows.p):
            values = load16(sample, column * PANEL_ROWS)
            deviation = lane_sum(abs(values - lane_sum(values) / PANEL_ROWS))
            if deviation > max_deviation:
                best_column = column
                max_deviation = deviation
        if best_column != ALL_ROWS_EQUAL or next_position >= stop:
            return best_column
        # The sample is constant. Keep its first row, and compare it with every row in turn.
        for lane in range(1, PANEL_ROWS):
            sample_rows[lane] = row_order[min(next_position, stop - 1)]
            next_position += 1


@inline
def _compute_robust_mean(values: Any) -> float:
    """The mean of 16 `values`. Unlike the median, it tends to fall between clusters.

    While fewer than three values lie on one side of it, those are clipped to it, up to three times.
    """
    mean = lane_sum(values) / PANEL_ROWS
    for _ in range(3):
        count_below = lane_sum(where(values <= mean, splat16(1.0), 0.0))
        if 3 <= count_below <= PANEL_ROWS - 3:
            break
        values = max(values, mean) if count_below < 3 else min(values, mean)
        mean = lane_sum(values) / PANEL_ROWS
    return mean


@inline
def _is_diffuse(sample: Any, p: int, column: int, threshold: float) -> bool:
    """Return True if the split explains under 1/5 of the sample's variance, and it has no clusters.

    A random split explains 1/15. With many clusters no single split explains much, but they show as
    a pair of rows that are close together.
    """
    is_left = where(load16(sample, column * PANEL_ROWS) <= threshold, splat16(1.0), 0.0)
    squared_left_sums = 0.0
    total_squares = 0.0
    for j in range(p):
        values = load16(sample, j * PANEL_ROWS)
        values -= lane_sum(values) / PANEL_ROWS
        squared_left_sums += lane_sum(values * is_left) ** 2
        total_squares += lane_sum(values * values)
    # The sum of squares between the sides is 16 · squared_left_sums / (left count · right count).
    left_count = lane_sum(is_left)
    right_count = lane_sum(1 - is_left)
    if 5 * PANEL_ROWS * squared_left_sums >= total_squares * left_count * right_count:
        return False
    return not _has_close_pair(sample, p)


@inline
def _has_close_pair(sample: Any, p: int) -> bool:
    """Return True if a row is much closer to another row than to the centre of the panel.

    Each row is judged by its own distance from the centre, so outliers make no other pair close.
    """
    centre_sums = splat16(0.0)
    for j in range(p):
        values = load16(sample, j * PANEL_ROWS)
        deviations = values - _compute_robust_mean(values)
        centre_sums += deviations * deviations
    close_rows = 0
    for lane in range(PANEL_ROWS):
        pair_sums = splat16(0.0)
        for j in range(p):
            differences = load16(sample, j * PANEL_ROWS) - sample[j * PANEL_ROWS + lane]
            pair_sums += differences * differences
        close_rows |= to_bitmask(pair_sums <= 0.3 * centre_sums) & ~(1 << lane)
    return close_rows != 0


@inline
def _partition_rows(rows: StridedRows, row_order: Any, right_rows: Any, node: Any) -> int:
    """Move the rows at or below the node's threshold to its front: a stable, branchless partition.

    Returns the position in `row_order` of the first of the other rows.
    """
    size = node.stop - node.start
    column = node.column
    threshold = node.threshold
    node_rows = pointer(row_order, node.start)
    node_right_rows = pointer(right_rows, node.start)
    left_count = 0
    for start in range(0, size, 64):
        stop = min(start + 64, size)
        # Compare in one loop and move in another, so that no load has to wait for a store.
        bitmask = 0
        for i in range(start, stop):
            bitmask |= int(read_value(rows, node_rows[i], column) <= threshold) << (i - start)
        for i in range(start, stop):
            row = node_rows[i]
            node_rows[left_count] = row
            node_right_rows[i - left_count] = row
            left_count += bitmask & 1
            bitmask >>= 1
    for i in range(size - left_count):
        node_rows[left_count + i] = node_right_rows[i]
    return node.start + left_count


@nonallocating_kernel
def find_start_nodes(
    nodes: np.ndarray, queries: StridedRows, k: int, start_nodes: np.ndarray, start: int, stop: int
) -> None:
    """For queries `start` to `stop`, find the deepest node on their path that has >= `k` rows.

    A block of 64 queries descends one level at a time without branches, which hides load latency.
    """
    for block_start in range(start, stop, 64):
        block_stop = min(block_start + 64, stop)
        start_nodes[block_start:block_stop] = 0
        has_descended = True
        while has_descended:
            has_descended = False
            for query in range(block_start, block_stop):
                node_index = start_nodes[query]
                node = nodes[node_index]
                value = read_value(queries, query, max(node.column, 0))
                child_index = node.left_child + int(value > node.threshold)
                has_children = node.left_child > 0
                child = nodes[child_index * int(has_children)]  # For a leaf, the root is read.
                descends = has_children & (child.stop - child.start >= k)
                start_nodes[query] = child_index if descends else node_index
                has_descended |= descends


@nonallocating_kernel
def sort_by_start_node(
    start_nodes: np.ndarray, offsets: np.ndarray, query_order: np.ndarray, sorted_nodes: np.ndarray
) -> None:
    """A counting sort, which fills `query_order` and `sorted_nodes = start_nodes[query_order]`.

    `offsets` is scratch space: a zero for each node of the tree, and one more.
    """
    for node in start_nodes:
        offsets[node + 1] += 1
    for node in range(1, len(offsets)):
        offsets[node] += offsets[node - 1]
    for query, node in enumerate(start_nodes):
        position = offsets[node]
        query_order[position] = query
        sorted_nodes[position] = node
        offsets[node] = position + 1
