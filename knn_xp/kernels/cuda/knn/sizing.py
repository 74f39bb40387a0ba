"""The limits and launch sizes that the kNN kernels share."""

from knn_xp.backend import Context
from knn_xp.kernels.contracts.knn import KNNRequest
from knn_xp.kernels.cuda import occupancy
from knn_xp.kernels.cuda.occupancy import WARP_SIZE

MAX_K = 256
# With one feature and few rows, a block sorts the rows, and each thread grows a window around its
# point. Otherwise a warp scans the rows for each point.
MAX_WINDOW_ROWS = 256
WINDOW_BLOCK_SIZE = 128
# A run writes more totals than a small replicate has values, so it should take several replicates.
_MIN_RUN_LENGTH = 8


def can_use_window(n: int, p: int) -> bool:
    return p == 1 and n <= MAX_WINDOW_ROWS


def count_slots(k: int) -> int:
    """Return the values in each lane, a power of two, that let one warp hold every k at once."""
    return 1 << ((k - 1) // WARP_SIZE).bit_length()


def count_runs(
    request: KNNRequest, *, totals_per_run: int, warps_per_run: int, ctx: Context
) -> int:
    """Return how many runs to divide each group's replicates into."""
    group_count, replicate_count, n = request.y.shape
    p = request.X.shape[3]
    min_run_length = min(_MIN_RUN_LENGTH, 1 + totals_per_run // (n * p))
    max_runs = min(
        replicate_count // min_run_length,
        ctx.memory // (32 * group_count * max(1, totals_per_run)),
    )
    return occupancy.count_runs(max_runs, group_count * warps_per_run)
