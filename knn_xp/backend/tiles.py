"""Cutting work into tiles that fit a memory budget."""

import itertools
from collections.abc import Callable

import numpy as np

from knn_xp.backend.arrays import Array
from knn_xp.backend.context import MB, Context
from knn_xp.backend.threads import run_parallel


def tiles(total: int, most: int) -> list[slice]:
    """Slices of nearly equal length, at most `most` (but at least 1), that cover `total`."""
    count = -(-total // max(1, most))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def runs(costs: np.ndarray, most: float) -> list[slice]:
    """Slices that cover `costs`, each of which costs at most `most` or holds one item."""
    totals, ends = np.cumulative_sum(costs, dtype=float, include_initial=True), [0]
    while (start := ends[-1]) < len(costs):
        ends.append(max(start + 1, int(totals.searchsorted(totals[start] + most, "right")) - 1))
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def reuse_memory(ctx: Context) -> None:
    """Once glibc has freed an array, of up to 32 MB, it keeps smaller ones for reuse.

    Otherwise each tile would return its memory to the system, and the next would fault it in again.
    """
    np.empty(min(ctx.memory // 2, 30 * MB), np.uint8)


def fill_tiles(
    compute: Callable[[slice, slice], tuple[Array, ...]],
    batch: int,
    rows: int,
    cells: int,
    ctx: Context,
    *,
    threads: int = 1,
) -> tuple[Array, ...]:
    """Assemble arrays `(batch, rows, ...)` from `compute(members, rows)`, `cells` rows at a time.

    A tile holds part of one batch member or several whole ones.
    """
    cells = max(1, cells)
    if batch * rows <= cells:
        return compute(slice(0, batch), slice(0, rows))
    outputs: dict[int, Array] = {}

    def fill(tile: tuple[slice, slice]) -> None:
        for i, part in enumerate(compute(*tile)):
            if i not in outputs:  # setdefault lets only one thread's allocation stand
                outputs.setdefault(i, ctx.empty((batch, rows, *part.shape[2:]), part.dtype))
            outputs[i][(*tile, ...)] = part

    cuts = [(some, part) for some in tiles(batch, cells // rows) for part in tiles(rows, cells)]
    run_parallel(fill, cuts, threads)
    return tuple(outputs[i] for i in range(len(outputs)))
