"""The sorted neighbour lists of `select.cuh`. Each warp keeps one.

The rows may be split into *parts*, each with its own warp and list, which are merged at the end.
"""

from knn_xp.backend import Array, Context
from knn_xp.kernels.cuda import occupancy
from knn_xp.kernels.cuda.launch import launch_kernel
from knn_xp.kernels.cuda.occupancy import WARP_SIZE

_MIN_PART_ROWS = 4096


def count_slots(k: int) -> int:
    """Return how many neighbours each lane holds while its warp sorts."""
    return 1 if k <= WARP_SIZE else 4


def allocate_lists(shape: tuple[int, ...], ctx: Context) -> tuple[Array, Array]:
    """Return uninitialised sums and indices."""
    return ctx.empty(shape), ctx.empty(shape, ctx.xp.int64)


def count_parts(row_count: int, query_count: int, k: int, ctx: Context) -> int:
    """Return how many warps should share each query's rows. Each gets at least `k` rows."""
    part_count = min(
        occupancy.BUSY_WARPS // query_count,
        row_count // max(_MIN_PART_ROWS, 4 * k),
        ctx.memory // (64 * query_count * k),
    )
    return max(1, part_count)


def merge_parts(sums: Array, indices: Array, ctx: Context) -> tuple[Array, Array]:
    """Merge lists `(parts, ..., k)` into lists `(..., k)`, which overwrite the first part."""
    part_count = sums.shape[0]
    k = sums.shape[-1]
    if part_count > 1:
        list_count = sums[0].size // k
        launch_kernel(
            "merge",
            WARP_SIZE * list_count,
            *(sums, indices, part_count, list_count, k),
            ctx=ctx,
            POWER=2,
            SLOTS=count_slots(k),
        )
    return sums[0], indices[0]
