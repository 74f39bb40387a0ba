"""Whether a problem's functions can be evaluated far out in the tails of a distribution."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.threads import serial_blas
from knn_xp.backend.tiles import tiles
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws, Purpose
from knn_xp.problems.laws import Law
from knn_xp.studies.decompositions.known_truth import evaluate_truth

MAX_PROBE_VALUES = 2**18
"""The size of a sample of features on which a problem's functions are tried at once."""

_PROBE_BATCHES = 16
_PROBE_POINTS = 128
_GPU_TILE_FACTOR = 64


def scale_host_tile(size: int, ctx: Context) -> int:
    """Return the size of a tile of points that the host makes and a user's function gets in `ctx`.

    A few points are less work for the host than launches for a GPU. Each tile still costs the
    launches of the function, so there the tiles are larger, as far as the memory allows.
    """
    if not ctx.on_gpu:
        return size
    return max(size, min(_GPU_TILE_FACTOR * size, ctx.memory // 256))


@serial_blas()  # Threads only slow down the products of small tiles.
def is_defined_in_the_tails(problem: Problem, law: Law, seed: int, ctx: Context) -> bool:
    """Return True if the problem's functions are finite as far out as `law.cover` can reach.

    A logarithm of Normal(5, 1) features, say, serves every training set but fails out there.
    """
    max_values = scale_host_tile(MAX_PROBE_VALUES, ctx)
    batches_per_tile = max_values // (_PROBE_POINTS * law.get_feature_count())
    point_ctx = ctx.on_host() if ctx.on_gpu else ctx
    for batches in tiles(_PROBE_BATCHES, batches_per_tile):
        draws = Draws(seed, np.arange(batches.start, batches.stop), point_ctx, Purpose.PROBE)
        points, _ = law.cover(draws, _PROBE_POINTS, spread=1e4)
        if not _is_defined_at(problem, ctx.asarray(points), seed, ctx):
            return False
        del points  # The next tile needs its memory.
    return True


def _is_defined_at(problem: Problem, points: Array, seed: int, ctx: Context) -> bool:
    X = ctx.xp.reshape(points, (1, -1, points.shape[2]))
    try:
        with np.errstate(all="ignore"):
            if problem.classifies:
                problem.class_probabilities(X, ctx)
                return True
            truth, _ = evaluate_truth(problem, X, ctx)
            y = truth + problem.draw_noise(Draws.single(seed, ctx, Purpose.PROBE), X)
            return bool(ctx.xp.all(ctx.xp.isfinite(y**4)))  # errors need squares of squares
    except Exception:
        return False
