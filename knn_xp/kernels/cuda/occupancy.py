"""How work is divided so that it keeps a GPU busy.

A *run* is every r-th member of a batch, which one warp or team processes in sequence. Each run has
totals of its own, which are added afterwards, so results do not depend on timing.
"""

from knn_xp.backend import Array

WARP_SIZE = 32
# Enough warps to keep the largest GPUs busy.
BUSY_WARPS = 8192


def count_runs(max_runs: int, warps_per_run: int) -> int:
    """Return how many runs to divide a batch into.

    In a long run, earlier members give a good estimate of the k-th distance. With many runs, the
    GPU stays busy to the end.
    """
    return max(1, min(max_runs, 2 * BUSY_WARPS // warps_per_run))


def sum_runs(totals: Array) -> Array:
    """Sum `totals` `(groups, runs, ...)` over the runs, with no launch if there is only one."""
    return totals[:, 0] if totals.shape[1] == 1 else totals.sum(axis=1)
