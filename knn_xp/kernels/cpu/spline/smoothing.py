"""The CPU implementation of `SplineKernel`. It allocates the arrays that the sweeps need."""

from itertools import accumulate

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.cpu.jit import as_readonly_float64
from knn_xp.kernels.cpu.spline import sweeps
from knn_xp.kernels.cpu.spline.sweeps import LANES, CoarseWorkspace, Workspace

_ABSENT = np.empty((1, 0))
# Rows are read in runs that give each piece about this many, which keeps the lanes evenly used.
_ROWS_PER_PIECE = 128


def fit_splines(
    data: tuple[Array, ...],
    knots: Array,
    knot_sets: list[Array],
    penalties: Array,
    with_covariances: bool,
) -> tuple[Array, Array, float]:
    data = tuple(as_readonly_float64(_ABSENT if array is None else array) for array in data)
    _, y, _, _ = data
    batch = max(map(len, (*data, knots, penalties)))
    piece_count = knots.shape[1] + 1
    setting_count = len(knot_sets) * penalties.shape[1]
    target_count = y.shape[2]
    coef = np.empty((batch, piece_count, 4, setting_count * target_count))
    covariances = np.zeros((batch, setting_count if with_covariances else 0, piece_count, 4, 4))

    set_starts = np.array([0, *accumulate(knot_set.shape[1] for knot_set in knot_sets)])
    set_knots = as_readonly_float64(np.concat(knot_sets, axis=1))
    max_growth = sweeps.fit_batch(
        data,
        (as_readonly_float64(knots), set_knots, set_starts),
        as_readonly_float64(penalties),
        _allocate_workspace(piece_count, target_count),
        _allocate_coarse_workspace(piece_count if len(knot_sets) > 1 else 0, target_count),
        (coef, covariances),
    )
    return coef, covariances, max_growth


def evaluate_splines(
    x: Array, knots: Array, coef: Array, covariances: Array
) -> tuple[Array, Array]:
    batch = max(len(x), len(coef))
    m = x.shape[1]
    values = np.empty((batch, m, coef.shape[3]))
    variances = np.empty((batch, m, covariances.shape[1]))
    fitted = (as_readonly_float64(coef), as_readonly_float64(covariances))
    sweeps.evaluate_batch(
        as_readonly_float64(x), as_readonly_float64(knots), fitted, (values, variances)
    )
    return values, variances


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1, 1))
    knots = np.arange(3.0)[None]
    data = (ones[0], ones, None, None)
    coef, covariances, _ = fit_splines(data, knots, [knots], ones[0], with_covariances=True)
    evaluate_splines(knots, knots, coef, covariances)


def _allocate_workspace(piece_count: int, target_count: int) -> Workspace:
    block_count = -(-piece_count // LANES)
    equation_shape = (4 + target_count, LANES)
    return Workspace(
        row_triangles=np.empty((block_count, 4, *equation_shape)),
        noise_products=np.empty((piece_count, 4, 4)),
        triangles=np.empty((piece_count, 4, *equation_shape)),
        equation=np.empty(equation_shape),
        lane_values=np.empty(LANES),
        matrices=np.empty((4, 4, 4)),
        list_heads=np.empty(block_count * LANES, np.int64),
        next_rows=np.empty(_ROWS_PER_PIECE * piece_count, np.int64),
    )


def _allocate_coarse_workspace(piece_count: int, target_count: int) -> CoarseWorkspace:
    return CoarseWorkspace(
        refinements=np.empty((piece_count, 4, 4)),
        parents=np.empty(piece_count, np.int64),
        noise_products=np.empty((piece_count, 4, 4)),
        coef=np.empty((piece_count, 4, target_count)),
        covariances=np.zeros((piece_count, 4, 4)),
    )
