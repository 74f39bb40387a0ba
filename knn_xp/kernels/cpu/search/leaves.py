"""Storing the rows of a tree's leaves, and computing the bounding boxes of its nodes."""

from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel
from knn_xp.kernels.cpu.search.int16_filter import (
    QuantisedRows,
    compute_centre,
    encode_leaf_as_int8,
    encode_panel,
    sort_leaf,
)
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    StridedRows,
    load4,
    pack_panel,
    pad_column_count,
)
from knn_xp.kernels.cpu.search.reservoirs import SORT_SCRATCH_SIZE
from knn_xp.kernels.cpu.vectors.lanes import lane_max, lane_min
from knn_xp.kernels.cpu.vectors.simd import pointer, store


class TreeLayout(NamedTuple):
    nodes: np.ndarray  # Of `splitting.NODE_DTYPE`.
    row_order: np.ndarray  # (n,)
    boxes: np.ndarray  # (nodes, 2, p): the minima and the maxima of each node's rows.
    first_panels: np.ndarray  # (nodes,): the index of each leaf's first panel.


class LeafScratch(NamedTuple):
    """Scratch space for one thread of `fill_leaves`."""

    panel: np.ndarray  # Its padding columns stay 0.
    extrema: np.ndarray  # The running minima of the p columns and then the maxima, 4 lanes each.
    integers: np.ndarray  # The indices of a sample, and then scratch space for sorting.

    @classmethod
    def allocate(cls, p: int) -> Self:
        return cls(
            panel=np.zeros(pad_column_count(p) * PANEL_ROWS),
            extrema=np.empty(8 * p),
            integers=np.empty(SORT_SCRATCH_SIZE, np.int64),
        )


@nonallocating_kernel
def fill_leaves(
    rows: StridedRows,
    layout: TreeLayout,
    panels: np.ndarray | None,
    quantised: QuantisedRows | None,
    leaves: np.ndarray,
    scratch: LeafScratch,
) -> None:
    """Compute the boxes of `leaves`, and store their rows in `panels` or in `quantised`.

    The other of the two is None. Numba removes the branches on an argument that is None.
    """
    p = rows.p
    scratch_panel, extrema, integers = scratch
    for leaf in leaves:
        node = layout.nodes[leaf]
        first_panel = layout.first_panels[leaf]
        row_indices = pointer(layout.row_order, node.start)
        size = node.stop - node.start
        panel = pointer(scratch_panel, 0)
        if quantised is not None:
            for lane in range(PANEL_ROWS):
                integers[lane] = row_indices[lane * size // PANEL_ROWS]
            pack_panel(rows, pointer(integers, 0), PANEL_ROWS, panel)
            compute_centre(quantised, leaf, panel, p)

        extrema[: 4 * p] = np.inf
        extrema[4 * p :] = -np.inf
        for start in range(0, size, PANEL_ROWS):
            if panels is not None:
                panel = pointer(panels, (first_panel * PANEL_ROWS + start) * p)
            pack_panel(rows, pointer(row_indices, start), size - start, panel)
            _update_extrema(extrema, panel, p)
            if quantised is not None:
                encode_panel(quantised, leaf, first_panel + start // PANEL_ROWS, panel)
        for j in range(p):
            layout.boxes[leaf, 0, j] = lane_min(load4(extrema, 4 * j))
            layout.boxes[leaf, 1, j] = lane_max(load4(extrema, 4 * (p + j)))

        if quantised is not None:
            sort_leaf(quantised, first_panel, rows, row_indices, size, pointer(integers, 0))
            encode_leaf_as_int8(quantised, first_panel, size, p)


@inline
def _update_extrema(extrema: Any, panel: Any, p: int) -> None:
    for j in range(p):
        a = load4(panel, j * PANEL_ROWS)
        b = load4(panel, j * PANEL_ROWS + 4)
        c = load4(panel, j * PANEL_ROWS + 8)
        d = load4(panel, j * PANEL_ROWS + 12)
        # Adding zero stops LLVM from turning these into masked stores, which are slow on AMD CPUs.
        minima = min(load4(extrema, 4 * j), min(min(a, b), min(c, d)))
        store(extrema, 4 * j, minima + 0.0)
        maxima = max(load4(extrema, 4 * (p + j)), max(max(a, b), max(c, d)))
        store(extrema, 4 * (p + j), maxima + 0.0)


@nonallocating_kernel
def merge_boxes(nodes: np.ndarray, boxes: np.ndarray) -> None:
    """Set each inner node's box to enclose those of its children, which have higher indices."""
    for parent in range(len(nodes) - 1, -1, -1):
        left = nodes[parent].left_child
        if left == 0:
            continue
        for j in range(boxes.shape[2]):
            boxes[parent, 0, j] = min(boxes[left, 0, j], boxes[left + 1, 0, j])
            boxes[parent, 1, j] = max(boxes[left, 1, j], boxes[left + 1, 1, j])
