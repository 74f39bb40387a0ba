"""The CUDA implementation of `CudaPolynomialKernel`. A *team* of threads fits each member.

Launches cost more than arithmetic here, so `fit_unweighted` goes from a study's rows to its fits
with no array operations in between.
"""

from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.kernels.contracts.polynomial import BasisArrays, FitData
from knn_xp.kernels.cuda import first_use, occupancy
from knn_xp.kernels.cuda.launch import (
    MAX_OPERATIONS,
    append_batch_strides,
    as_float64,
    format_initializer,
    get_speed_factor,
    launch_kernel,
)
from knn_xp.kernels.cuda.occupancy import WARP_SIZE

# With more terms and targets than this, a thread runs out of registers.
_MAX_COLUMNS = 12
# At most one warp reads each member, so long fits keep the GPU busy only in a large batch.
_LARGE_BATCH = 256
_MAX_ROWS_IN_LARGE_BATCH = 2**18
_MAX_ROWS_IN_SMALL_BATCH = 2**12
_BLOCK_SIZE = 128
# A replicate takes so little work that a shorter run would mostly write its totals.
_MIN_RUN_LENGTH = 32


def supports_arrays(arrays: tuple[Array, ...], column_count: int, ctx: Context) -> bool:
    batch, n, p = arrays[0].shape
    max_rows = _MAX_ROWS_IN_LARGE_BATCH if batch >= _LARGE_BATCH else _MAX_ROWS_IN_SMALL_BATCH
    copied_size = sum(
        array.size for array in arrays if array.dtype != np.float64 or not array.flags.c_contiguous
    )
    return (
        max(column_count, p) <= _MAX_COLUMNS
        and n <= max_rows
        and 32 * copied_size <= ctx.memory
        and batch * n * column_count**2 <= MAX_OPERATIONS * get_speed_factor(ctx)
        and first_use.verify_once("polynomials", _check_kernels, ctx=ctx)
    )


def prepare_arrays(*arrays: Array) -> tuple[Array, ...]:
    """One launch takes all the rows, so there is nothing to convert in advance."""
    return arrays


def compute_extent(X: Array, weights: Array | None, mean_factor: Array, ctx: Context) -> Array:
    _, n, p = X.shape
    batch = max(len(X), len(mean_factor))
    team_size = _choose_team_size(n)
    extents = ctx.empty((3, batch, p))
    launch_kernel(
        "extent",
        batch * p * team_size,
        *append_batch_strides(X, _get_weights(weights, X, ctx), ctx=ctx),
        *_broadcast_to_batch(batch, mean_factor, ctx=ctx),
        extents,
        *(batch, n, p, team_size),
        ctx=ctx,
    )
    return extents


def fit_unweighted(
    X: Array, y: Array, degree: int, recipe: np.ndarray, ctx: Context
) -> tuple[BasisArrays, tuple[Array, ...]] | None:
    batch, n, p = X.shape
    term_count = len(recipe)
    team_size = _choose_team_size(n)
    X = as_float64(X, ctx)
    y = as_float64(y, ctx)
    centres, scales = ctx.empty((2, batch, p))
    y_offset = ctx.empty((batch, 1, 1))
    tolerance = ctx.empty((batch, term_count))
    launch_kernel(
        "basis",
        batch * team_size,
        *(X, y, centres, scales, y_offset, tolerance),
        *(batch, n, p, degree, term_count, team_size),
        ctx=ctx,
    )
    basis = (centres, scales, recipe)
    factors = factorise_design((X, y, None, y_offset), basis, tolerance, ctx)
    return None if factors is None else (basis, (*factors, y_offset))


def factorise_design(
    data: FitData, basis: BasisArrays, tolerance: Array, ctx: Context, penalty: Array = None
) -> tuple[Array, Array] | None:
    X, y, _, y_offset = data
    _, _, recipe = basis
    _, n, target_count = y.shape
    batch = max(len(tolerance), len(y), len(y_offset))
    term_count = len(recipe)
    team_size = _choose_team_size(n)
    transforms = ctx.empty((batch, term_count, term_count))
    coordinates = ctx.empty((batch, term_count, target_count))
    declined = ctx.zeros(1, np.int32)
    (tolerance,) = _broadcast_to_batch(batch, tolerance, ctx=ctx)
    if penalty is None:
        penalty = tolerance  # A placeholder, which is never read.
        penalty_row_count = 0
    else:
        (penalty,) = _broadcast_to_batch(batch, penalty, ctx=ctx)
        penalty_row_count = penalty.shape[2]
    launch_kernel(
        "factorise",
        batch * team_size,
        *_build_data_arguments(batch, data, basis, ctx),
        *(tolerance, penalty, transforms, coordinates, declined),
        *(batch, n, penalty_row_count, team_size),
        ctx=ctx,
        PENALISED=1 if penalty_row_count > 0 else 0,
        TARGETS=target_count,
        **build_basis_macros(X.shape[2], basis),
    )
    return None if to_host(declined)[0] else (transforms, coordinates)


def compute_residuals(
    data: FitData,
    basis: BasisArrays,
    solution: tuple[Array, ...],
    rows: slice,
    out: tuple[Array, ...],
    ctx: Context,
) -> tuple[Array, Array]:
    X, _, _, _ = data
    _, _, recipe = basis
    leverages, fitted_values, _ = out
    batch, n, target_count = fitted_values.shape
    team_size = _choose_team_size(n)
    corrections = ctx.empty((batch, target_count, len(recipe)))
    squared_errors = ctx.empty((batch, target_count))
    launch_kernel(
        "residuals",
        batch * team_size,
        *_build_data_arguments(batch, data, basis, ctx),
        *_broadcast_to_batch(batch, *solution, ctx=ctx),
        *(*out, corrections, squared_errors),
        *(batch, n, rows.start, rows.stop, team_size),
        ctx=ctx,
        TARGETS=target_count,
        REAL=leverages.dtype,
        **build_basis_macros(X.shape[2], basis),
    )
    return corrections, squared_errors


def compute_sums(
    points: Array,
    basis: BasisArrays,
    solution: tuple[Array, ...],
    term_counts: np.ndarray,
    centre: Array,
    group_count: int,
    with_variance: bool,
    ctx: Context,
    variance: float = 1.0,
) -> Array:
    centres, scales, recipe = basis
    _, coordinates, _ = solution
    batch = len(coordinates)
    _, m, p = points.shape
    setting_count = len(term_counts)
    operation_count = batch * m * setting_count * len(recipe) ** 2 // 4

    launch_count = min(m, -(-operation_count // (MAX_OPERATIONS * get_speed_factor(ctx))))
    if launch_count > 1:
        point_tiles = ctx.xp.array_split(points, launch_count, axis=1)
        centre_tiles = ctx.xp.array_split(centre, launch_count, axis=1)
        options = (group_count, with_variance, ctx, variance)
        tile_sums = [
            compute_sums(point_tile, basis, solution, term_counts, centre_tile, *options)
            for point_tile, centre_tile in zip(point_tiles, centre_tiles, strict=True)
        ]
        return ctx.xp.concat(tile_sums, axis=2)

    replicate_count = batch // group_count
    channel_count = 3 if with_variance else 2
    warps_per_run = -(-group_count * m * setting_count // WARP_SIZE)
    max_runs = min(replicate_count // _MIN_RUN_LENGTH, ctx.memory // (4096 * warps_per_run))
    run_count = occupancy.count_runs(max_runs, warps_per_run)
    totals = ctx.empty((group_count, run_count, channel_count, m, setting_count))
    launch_kernel(
        "predictions",
        group_count * run_count * m * setting_count,
        *append_batch_strides(points, centre, ctx=ctx),
        *_broadcast_to_batch(batch, centres, scales, *solution, ctx=ctx),
        ctx.asarray(term_counts.astype(np.int32)),
        totals,
        *(group_count, replicate_count, run_count, channel_count, m, setting_count),
        variance,
        ctx=ctx,
        operation_count=operation_count // get_speed_factor(ctx),
        **build_basis_macros(p, basis),
    )
    return occupancy.sum_runs(totals)


def build_basis_macros(p: int, basis: BasisArrays) -> dict[str, Any]:
    centres, _, recipe = basis
    return {
        "FEATURES": p,
        "CENTRES": centres.shape[1],
        "TERMS": len(recipe),
        "RECIPE": format_initializer(recipe),
        "BLOCK": _BLOCK_SIZE,
    }


def _choose_team_size(n: int) -> int:
    """Return the threads for each member: few enough that reading rows outweighs factorising."""
    return min(WARP_SIZE, 1 << (n // 32).bit_length())


def _build_data_arguments(batch: int, data: FitData, basis: BasisArrays, ctx: Context) -> list[Any]:
    """Return the first arguments of the `factorise` and `residuals` kernels."""
    X, y, weights, y_offset = data
    centres, scales, _ = basis
    row_arguments = append_batch_strides(X, y, _get_weights(weights, X, ctx), ctx=ctx)
    return row_arguments + _broadcast_to_batch(batch, y_offset, centres, scales, ctx=ctx)


def _get_weights(weights: Array | None, X: Array, ctx: Context) -> Array:
    return ctx.xp.ones((1, X.shape[1])) if weights is None else weights


def _broadcast_to_batch(batch: int, *arrays: Array, ctx: Context) -> list[Array]:
    return [
        as_float64(ctx.xp.broadcast_to(array, (batch, *array.shape[1:])), ctx) for array in arrays
    ]


def _check_kernels(ctx: Context) -> None:
    """Fit 1, u, v, 2u² − 1 and uv to two weighted training sets, and compare with NumPy's QR."""
    rng = np.random.default_rng(0)
    X = rng.random((2, 70, 2))
    y = rng.random((2, 70, 1))
    weights = rng.random((2, 70))
    u, v = np.moveaxis((X - 0.5) / 0.5, 2, 0)
    columns = np.stack([u**0, u, v, 2 * u * u - 1, u * v], axis=2)
    roots = weights[..., None] ** 0.5
    Q, R = np.linalg.qr(columns * roots)
    coef = np.linalg.solve(R, Q.mT @ (y * roots))

    halves = ctx.asarray(np.full((1, 2), 0.5))
    recipe = np.array([[-1, -1, -1]] * 3 + [[1, 1, 0], [1, 2, -1]])
    basis = (halves, halves, recipe)
    device_X, device_y, device_weights = map(ctx.asarray, (X, y, weights))
    y_offset = ctx.zeros((1, 1, 1))
    data = (device_X, device_y, device_weights, y_offset)
    tolerance = ctx.zeros((1, 5))
    one = ctx.zeros((1, 1)) + 1

    extents = compute_extent(device_X, device_weights, one[0], ctx)
    _assert_close(extents[1], X.max(axis=1))

    factors = factorise_design(data, basis, tolerance, ctx)
    assert factors is not None
    leverages = ctx.empty((2, 70))
    residuals = ctx.empty((2, 70, 1))
    out = (leverages, ctx.empty((2, 70, 1)), residuals)
    compute_residuals(data, basis, (factors[0], ctx.asarray(coef.mT), one), slice(0, 70), out, ctx)
    _assert_close(leverages, (Q * Q).sum(axis=2))

    # With the residuals as the centre, the error is fitted − (y − fitted).
    solution = (*factors, y_offset)
    sums = compute_sums(device_X, basis, solution, np.array([5]), residuals, 2, False, ctx)
    _assert_close(sums[:, 0], 2 * columns @ coef - y)

    # A penalty of three of the rows is the same as including them again with y = 0.
    penalty = columns[:, :3].mT
    ridge_factors = factorise_design(data, basis, tolerance, ctx, ctx.asarray(penalty))
    assert ridge_factors is not None
    transform, coordinates = ridge_factors
    ridge_coef = np.linalg.solve(R.mT @ R + penalty @ penalty.mT, R.mT @ R @ coef)
    _assert_close(transform.mT @ coordinates, ridge_coef)

    unweighted = fit_unweighted(device_X, device_y, 2, recipe, ctx)
    assert unweighted is not None
    sums = compute_sums(device_X, *unweighted, np.array([3]), ctx.zeros((1, 70, 1)), 2, False, ctx)
    linear_columns = columns[..., :3]
    _assert_close(sums[:, 0], linear_columns @ np.linalg.pinv(linear_columns) @ y)


def _assert_close(actual: Array, expected: np.ndarray) -> None:
    np.testing.assert_allclose(to_host(actual), expected, rtol=0, atol=1e-11)
