"""The CPU implementation of `LocalPolynomialKernel`, by packs of points and chunks of rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.local_polynomial import MAX_DISTANCE_RATIO, LocalPolynomialRequest
from knn_xp.kernels.contracts.weights import WEIGHT_FUNCTIONS
from knn_xp.kernels.cpu.arrays import accumulate_vector, fill_zeros
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.local_polynomial.moments import (
    BANDWIDTH_BLOCK,
    CHUNK_ROWS,
    MomentLayout,
    accumulate_moments,
    build_moment_layout,
    compute_variance,
    fill_columns,
    solve_normal_equations,
)
from knn_xp.kernels.cpu.local_polynomial.weights import (
    fill_distances,
    fill_weights,
    prepare_distances,
)
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store, where

# With more terms and targets than this, the matrix products of portable code are faster.
_MAX_COLUMNS = 64
# The most bandwidths in one call of the kernel, so that their moments and weights stay in cache.
_MAX_BANDWIDTHS = 8 * BANDWIDTH_BLOCK


class _Inputs(NamedTuple):
    """The arrays of a request. An array that is absent has no columns."""

    X: Array
    y: Array
    sample_weights: Array
    variances: Array
    points: Array
    point_rows: Array  # (m,), in float64; −1 if the points are not rows
    centre: Array


class _Options(NamedTuple):
    """What all the fits of a request share."""

    weight_function: int
    bandwidths: Array  # Multiplied by `scale`.
    scale: float  # The factor on every difference.
    layout: MomentLayout
    with_leverage: bool


class _Workspace(NamedTuple):
    """The working memory for one pack. Each array has a further last axis, of `LANES`."""

    points: Array  # (p + 1,): the features, and then the row to leave out
    origin: Array  # (p + targets,): the nearest row
    point_terms: Array  # (terms,): the monomials of point − origin
    distances: Array  # (CHUNK_ROWS,)
    columns: Array  # (terms + targets, CHUNK_ROWS)
    weights: Array  # (bandwidths in whole blocks, CHUNK_ROWS)
    moments: Array  # (bandwidths in whole blocks, moments)
    scratch: Array  # (terms, 2 + terms + targets)
    solutions: Array  # (bandwidths, targets + terms + 1): the values, the coefficients and Σw²σ²


def supports_request(request: LocalPolynomialRequest, ctx: Context) -> bool:
    if request.term_count + request.target_count > _MAX_COLUMNS:
        return False
    vector_count = sum(map(math.prod, _get_workspace_shapes(request)))
    return 8 * LANES * vector_count <= ctx.memory // 2


def get_max_operations(ctx: Context) -> int:
    return 2**32


def compute_sums(request: LocalPolynomialRequest, ctx: Context) -> tuple[Array, Array]:
    if len(request.bandwidths) <= _MAX_BANDWIDTHS:
        return _compute_tile_sums(request)
    results = []
    for tile in tiles(len(request.bandwidths), _MAX_BANDWIDTHS):
        centre = None if request.centre is None else request.centre[..., tile]
        tile_request = request._replace(bandwidths=request.bandwidths[tile], centre=centre)
        results.append(_compute_tile_sums(tile_request))
    totals, declined = zip(*results, strict=True)
    return np.concat(totals, axis=2), np.concat(declined, axis=2)


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1, 1))
    request = LocalPolynomialRequest(
        X=ones,
        y=ones,
        weights=None,
        variances=None,
        points=ones,
        point_rows=None,
        centre=None,
        bandwidths=(1.0,),
        weight_function="tricube",
        degree=1,
        group_count=1,
    )
    compute_sums(request, ctx)


def _compute_tile_sums(request: LocalPolynomialRequest) -> tuple[Array, Array]:
    """`compute_sums` for at most `_MAX_BANDWIDTHS` bandwidths."""
    _, m, p = request.points.shape
    absent = np.empty((1, 0))
    point_rows = np.full(m, -1) if request.point_rows is None else request.point_rows[0]
    inputs = _Inputs(
        X=as_readonly_float64(request.X),
        y=as_readonly_float64(request.y),
        sample_weights=as_readonly_float64(absent if request.weights is None else request.weights),
        variances=as_readonly_float64(absent if request.variances is None else request.variances),
        points=as_readonly_float64(request.points),
        point_rows=as_readonly_float64(point_rows),
        centre=as_readonly_float64(absent[..., None] if request.centre is None else request.centre),
    )
    unit = request.distance_unit
    options = _Options(
        weight_function=WEIGHT_FUNCTIONS.index(request.weight_function),
        bandwidths=np.array(request.bandwidths) / unit,
        scale=1 / unit,
        layout=build_moment_layout(p, request.degree, request.target_count),
        with_leverage=request.with_leverage,
    )
    shapes = _get_workspace_shapes(request)
    workspace = _Workspace._make(allocate_aligned((*shape, LANES)) for shape in shapes)
    workspace.columns[0] = 1  # The constant term.

    bandwidth_count = len(request.bandwidths)
    batch = request.group_count * request.replicate_count
    totals = np.zeros((request.group_count, m, bandwidth_count, request.channel_count))
    declined = np.zeros((batch, m, bandwidth_count), bool)
    _accumulate_fits(inputs, options, workspace, totals, declined)
    return totals, declined


def _get_workspace_shapes(request: LocalPolynomialRequest) -> _Workspace:
    """Return the shape of each array in the workspace, in vectors."""
    p = request.X.shape[2]
    term_count = request.term_count
    column_count = term_count + request.target_count
    bandwidth_count = min(len(request.bandwidths), _MAX_BANDWIDTHS)
    padded_bandwidth_count = bandwidth_count + -bandwidth_count % BANDWIDTH_BLOCK
    layout = build_moment_layout(p, request.degree, request.target_count)
    return _Workspace(
        points=(p + 1,),
        origin=(p + request.target_count,),
        point_terms=(term_count,),
        distances=(CHUNK_ROWS,),
        columns=(column_count, CHUNK_ROWS),
        weights=(padded_bandwidth_count, CHUNK_ROWS),
        moments=(padded_bandwidth_count, len(layout.column_pairs)),
        scratch=(term_count, 2 + column_count),
        solutions=(bandwidth_count, column_count + 1),
    )


@nonallocating_kernel
def _accumulate_fits(
    inputs: _Inputs, options: _Options, workspace: _Workspace, totals: Array, declined: Array
) -> None:
    batch, m, bandwidth_count = declined.shape
    p = inputs.points.shape[2]
    for member in range(batch):
        group = member // (batch // len(totals))
        X = inputs.X[member % len(inputs.X)]
        y = inputs.y[member % len(inputs.y)]
        sample_weights = inputs.sample_weights[member % len(inputs.sample_weights)]
        variances = inputs.variances[member % len(inputs.variances)]
        points = inputs.points[group % len(inputs.points)]
        centre = inputs.centre[group % len(inputs.centre)]
        has_centre = len(centre) > 0
        channel_flags = (has_centre, options.with_leverage, len(variances) > 0)

        for first_point in range(0, m, LANES):
            for lane in range(LANES):
                point = min(first_point + lane, m - 1)
                for j in range(p):
                    workspace.points[j, lane] = points[point, j]
                left_out_row = -1 if options.with_leverage else inputs.point_rows[point]
                workspace.points[p, lane] = left_out_row

            nearest, is_in_range = _set_origin(X, y, sample_weights, options, workspace)
            _scan_rows((X, y, sample_weights, variances[:0]), nearest, options, workspace)
            for setting in range(bandwidth_count):
                solution = pointer(workspace.solutions[setting], 0)
                is_accurate = is_in_range & solve_normal_equations(
                    pointer(workspace.moments[setting], 0),
                    pointer(workspace.point_terms, 0),
                    options.layout,
                    p,
                    pointer(workspace.scratch, 0),
                    solution,
                )
                # The sum for the variance starts here. A NaN in it marks a cell to decline.
                initial_variance = where(is_accurate, splat(0.0), np.nan)
                store(solution, len(workspace.columns) * LANES, initial_variance)
            if len(variances):
                _scan_rows((X, y, sample_weights, variances), nearest, options, workspace)

            for point in range(first_point, min(first_point + LANES, m)):
                row_weight = 1.0
                if options.with_leverage and len(sample_weights):
                    row_weight = sample_weights[int(inputs.point_rows[point])]
                point_centre = pointer(centre, point * bandwidth_count if has_centre else 0)
                out = (pointer(totals[group, point], 0), declined[member, point])
                lane = point - first_point
                _add_channels(workspace, lane, channel_flags, point_centre, row_weight, out)


@inline
def _add_channels(
    workspace: _Workspace, lane: int, channel_flags: Any, centre: Any, row_weight: float, out: Any
) -> None:
    """Add the channels of the point in `lane`, whose own row has the sample weight `row_weight`."""
    has_centre, with_leverage, has_variances = channel_flags
    totals, declined = out
    column_count = len(workspace.columns)
    target_count = column_count - len(workspace.point_terms)
    leverage_channel = target_count + (1 if has_centre else 0)
    variance_channel = leverage_channel + (1 if with_leverage else 0)
    channel_count = variance_channel + (1 if has_variances else 0)
    origin_y = pointer(workspace.origin, (len(workspace.origin) - target_count) * LANES + lane)
    for setting in range(len(declined)):
        solution = pointer(workspace.solutions, setting * (column_count + 1) * LANES + lane)
        channels = pointer(totals, setting * channel_count)
        if not solution[column_count * LANES] < np.inf:
            declined[setting] = True
            continue
        if has_centre:
            error = origin_y[0] - centre[setting] + solution[0]
            channels[0] += error
            channels[1] += error * error
        else:
            for target in range(target_count):
                channels[target] += origin_y[target * LANES] + solution[target * LANES]
        if with_leverage:
            channels[leverage_channel] += solution[target_count * LANES] * row_weight
        if has_variances:
            channels[variance_channel] += solution[column_count * LANES]


@subroutine
def _set_origin(
    X: Array, y: Array, sample_weights: Array, options: _Options, workspace: _Workspace
) -> Any:
    """Make each point's nearest row its origin, and fill `workspace.point_terms`.

    Returns the distance of that row, and the mask of the lanes within `MAX_DISTANCE_RATIO`.
    """
    n, p = X.shape
    nearest = splat(np.inf)
    farthest = splat(0.0)
    nearest_row = splat(0.0)
    for start in range(0, n, CHUNK_ROWS):
        farthest = max(_measure_chunk(X, sample_weights, start, options.scale, workspace), farthest)
        for row in range(min(CHUNK_ROWS, n - start)):
            distance = load(workspace.distances, row * LANES)
            nearest_row = where(distance < nearest, start + row, nearest_row)
            nearest = min(distance, nearest)

    store(workspace.scratch, 0, nearest_row)
    for lane in range(LANES):
        row = int(workspace.scratch[0, 0, lane])
        for j in range(p):
            workspace.origin[j, lane] = X[row, j]
        for target in range(y.shape[1]):  # A row with a small sample weight may be an outlier.
            workspace.origin[p + target, lane] = 0 if len(sample_weights) else y[row, target]

    factors = options.layout.factors
    store(workspace.point_terms, 0, splat(1.0))
    for term in range(1, len(factors)):
        offset = factors[term, 1] * LANES
        difference = load(workspace.points, offset) - load(workspace.origin, offset)
        earlier_term = load(workspace.point_terms, factors[term, 0] * LANES)
        store(workspace.point_terms, term * LANES, earlier_term * (difference * options.scale))

    is_bounded = (nearest < MAX_DISTANCE_RATIO) & (farthest < MAX_DISTANCE_RATIO)
    return nearest, is_bounded & (farthest > 1 / MAX_DISTANCE_RATIO)


@subroutine
def _scan_rows(rows: Any, nearest: Any, options: _Options, workspace: _Workspace) -> None:
    """Sum each bandwidth's moments or, if `rows` has variances, the variance of its solved fit."""
    X, y, sample_weights, variances = rows
    weight_function, bandwidths, scale, layout, _ = options
    distances = pointer(workspace.distances, 0)
    columns = pointer(workspace.columns, 0)
    variance_offset = len(workspace.columns) * LANES
    term_count = len(workspace.point_terms)
    is_variance_pass = len(variances) > 0
    # With a single chunk, the distances, columns and weights of the previous pass are still valid.
    has_several_chunks = len(X) > CHUNK_ROWS
    needs_weights = has_several_chunks or not is_variance_pass

    fill_zeros(workspace.moments)
    for start in range(0, len(X), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        row_count = min(CHUNK_ROWS, len(X) - start)
        if has_several_chunks:
            _measure_chunk(X, sample_weights, start, scale, workspace)
        if needs_weights:
            prepare_distances(weight_function, distances, nearest, row_count)
            origin = pointer(workspace.origin, 0)
            fill_columns(X[chunk], y[chunk], origin, scale, layout.factors, columns)

        for first_setting in range(0, len(bandwidths), BANDWIDTH_BLOCK):
            block_size = min(BANDWIDTH_BLOCK, len(bandwidths) - first_setting)
            # Weights that will not be reused all go to the first block, which stays in cache.
            block_weights = workspace.weights[0 if has_several_chunks else first_setting :]
            for i in range(block_size):
                weights = pointer(block_weights[i], 0)
                solution = workspace.solutions[first_setting + i]
                if needs_weights:
                    fill_weights(
                        weight_function,
                        bandwidths[first_setting + i],
                        distances,
                        nearest,
                        row_count,
                        sample_weights[chunk],
                        weights,
                    )
                if is_variance_pass:
                    coef = pointer(solution, y.shape[1] * LANES)
                    total = compute_variance(weights, columns, variances[chunk], term_count, coef)
                    accumulate_vector(solution, variance_offset, total)
            if not is_variance_pass:
                moments = pointer(workspace.moments[first_setting], 0)
                accumulate_moments(
                    pointer(block_weights, 0), block_size, columns, row_count, layout, moments
                )


@inline
def _measure_chunk(
    X: Array, sample_weights: Array, start: int, scale: float, workspace: _Workspace
) -> Any:
    """Fill `workspace.distances` for the chunk from row `start`, and return the greatest."""
    chunk = slice(start, start + CHUNK_ROWS)
    left_out_rows = load(workspace.points, X.shape[1] * LANES) - start
    points = pointer(workspace.points, 0)
    distances = pointer(workspace.distances, 0)
    return fill_distances(X[chunk], sample_weights[chunk], points, left_out_rows, scale, distances)
