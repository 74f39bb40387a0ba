"""The CPU implementation of `CpuPolynomialKernel`. It allocates the arrays that each pass needs."""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.polynomial import BasisArrays, FitData
from knn_xp.kernels.cpu.jit import allocate_aligned, as_readonly_float64
from knn_xp.kernels.cpu.polynomial import passes, predictions
from knn_xp.kernels.cpu.polynomial.chunks import CHUNK_ROWS
from knn_xp.kernels.cpu.polynomial.gram import PADDING
from knn_xp.kernels.cpu.vectors.simd import LANES

_NO_WEIGHTS = np.empty((1, 0))
_NO_FACTORS = np.empty((1, 0, 0))


def supports_arrays(arrays: tuple[Array, ...], column_count: int, ctx: Context) -> bool:
    copied_size = sum(
        array.size for array in arrays if array.dtype != np.float64 or not array.flags.c_contiguous
    )
    return 8 * (copied_size + LANES * column_count**2) <= ctx.memory // 4


def prepare_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Return `arrays` in the one type that the kernels take. None stands for no weights."""
    return tuple(as_readonly_float64(_NO_WEIGHTS if array is None else array) for array in arrays)


def compute_extent(X: Array, weights: Array | None, mean_factor: Array, ctx: Context) -> Array:
    p = X.shape[2]
    extents = np.empty((3, max(len(X), len(mean_factor)), p))
    columns = allocate_aligned((p + 1, CHUNK_ROWS))
    lanes = allocate_aligned((3, p * LANES))
    passes.fill_extents(*prepare_arrays(X, weights, mean_factor), columns, lanes, extents)
    return extents


def factorise_design(
    data: FitData, basis: BasisArrays, tolerance: Array, ctx: Context, penalty: Array = None
) -> tuple[Array, Array] | None:
    _, y, _, y_offset = data
    _, _, recipe = basis
    batch = max(len(tolerance), len(y), len(y_offset))
    term_count = len(recipe)
    target_count = y.shape[2]
    if penalty is None:
        penalty = np.empty((1, term_count, 0))

    padded_column_count = term_count + target_count + PADDING
    stride = _round_up_to_lanes(padded_column_count)
    columns = allocate_aligned((padded_column_count, CHUNK_ROWS))
    gram = allocate_aligned((term_count + PADDING, stride))
    inverse = allocate_aligned((term_count, stride))
    transforms = np.empty((batch, term_count, term_count))
    coordinates = np.empty((batch, term_count, target_count))
    is_accepted = passes.factorise_batch(
        prepare_arrays(*data),
        _prepare_basis(basis),
        as_readonly_float64(tolerance),
        as_readonly_float64(penalty),
        (columns, gram, inverse),
        (transforms, coordinates),
    )
    return (transforms, coordinates) if is_accepted else None


def compute_residuals(
    data: FitData,
    basis: BasisArrays,
    solution: tuple[Array, ...],
    rows: slice,
    out: tuple[Array, ...],
    ctx: Context,
) -> tuple[Array, Array]:
    _, y, _, _ = data
    _, _, recipe = basis
    batch = len(out[0])
    term_count = len(recipe)
    target_count = y.shape[2]
    corrections = np.zeros((batch, target_count, term_count))
    squared_errors = np.empty((batch, target_count))
    columns = allocate_aligned((term_count + target_count + 3, CHUNK_ROWS))
    lane_sums = np.empty((target_count, term_count + 1, LANES))
    passes.fill_residuals(
        prepare_arrays(*data),
        _prepare_basis(basis),
        prepare_arrays(*solution),
        (rows.start, rows.stop),
        (columns, lane_sums),
        (*out, corrections, squared_errors),
    )
    return corrections, squared_errors


def evaluate_combinations(
    points: Array, basis: BasisArrays, coef: Array, factors: Array = None
) -> Array:
    centres, _, _ = basis
    m = points.shape[1]
    _, combination_count, term_count = coef.shape
    outer_matrix = coef if factors is None else factors
    batch = max(len(points), len(centres), len(coef), len(outer_matrix))
    out = np.empty((batch, outer_matrix.shape[1], _round_up_to_lanes(m)))
    columns = allocate_aligned((term_count, CHUNK_ROWS))
    squares = allocate_aligned((0 if factors is None else combination_count, CHUNK_ROWS))
    matrices = prepare_arrays(coef, _NO_FACTORS if factors is None else factors)
    predictions.fill_combinations(
        as_readonly_float64(points), _prepare_basis(basis), matrices, (columns, squares), out
    )
    return out[:, :, :m]


def compute_sums(
    points: Array,
    basis: BasisArrays,
    solution: tuple[Array, ...],
    term_counts: np.ndarray,
    centre: Array,
    group_count: int,
    with_variance: bool,
    ctx: Context,
) -> Array:
    _, _, recipe = basis
    is_used = np.arange(len(recipe)) < term_counts[None, :, None]
    return compute_shrunk_sums(
        points,
        basis,
        solution,
        shrinkage=is_used,
        variance_factors=is_used if with_variance else None,
        centre=centre,
        group_count=group_count,
    )


def compute_shrunk_sums(
    points: Array,
    basis: BasisArrays,
    solution: tuple[Array, ...],
    shrinkage: Array,
    variance_factors: Array,
    centre: Array,
    group_count: int,
) -> Array:
    m = points.shape[1]
    padded_m = _round_up_to_lanes(m)
    _, setting_count, term_count = shrinkage.shape
    centres = np.zeros((len(centre), setting_count, padded_m))
    centres[:, :, :m] = centre.mT
    channel_count = 2 if variance_factors is None else 3
    if variance_factors is None:
        variance_factors = _NO_FACTORS

    columns = allocate_aligned((term_count + 2, CHUNK_ROWS))
    squared_psi = allocate_aligned((term_count, CHUNK_ROWS))
    coef = allocate_aligned((setting_count, _round_up_to_lanes(term_count)))
    totals = np.zeros((group_count, channel_count, setting_count, padded_m))
    predictions.accumulate_sums(
        as_readonly_float64(points),
        _prepare_basis(basis),
        prepare_arrays(*solution),
        (*prepare_arrays(shrinkage, variance_factors), centres),
        (columns, squared_psi, coef),
        totals,
    )
    return totals[..., :m].mT


def warm_up(ctx: Context) -> None:
    ones, data, basis = _make_warm_up_inputs()
    compute_extent(ones, None, np.ones(1), ctx)
    factorise_design(data, basis, ones[0], ctx)
    evaluate_combinations(ones, basis, ones)
    compute_sums(
        ones,
        basis,
        solution=(ones, ones, ones),
        term_counts=np.ones(1, np.int64),
        centre=ones,
        group_count=1,
        with_variance=True,
        ctx=ctx,
    )


def warm_up_residuals(ctx: Context) -> None:
    ones, data, basis = _make_warm_up_inputs()
    for dtype in (np.float64, np.float32):
        out = np.ones((1, 1, 1), dtype)
        compute_residuals(data, basis, (ones, ones, ones[0]), slice(0, 1), (out[0], out, out), ctx)


def _make_warm_up_inputs() -> tuple[Array, FitData, BasisArrays]:
    """Return ones `(1, 1, 1)`, and the data and basis for fitting a constant to one row."""
    ones = np.ones((1, 1, 1))
    return ones, (ones, ones, None, ones), (ones[0], ones[0], np.zeros((1, 3), np.int64))


def _round_up_to_lanes(count: int) -> int:
    return -(-count // LANES) * LANES


def _prepare_basis(basis: BasisArrays) -> BasisArrays:
    centres, scales, recipe = basis
    return as_readonly_float64(centres), as_readonly_float64(scales), recipe
