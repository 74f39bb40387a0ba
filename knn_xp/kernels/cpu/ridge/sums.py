"""The CPU implementation of `CpuRidgeKernel`."""

from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.ridge import RidgeSolutions, RidgeSystems
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.ridge.cholesky import (
    compute_inverse_trace,
    factorise_matrix,
    fill_inverse_factors,
    multiply_by_target,
    substitute_forward,
)
from knn_xp.kernels.cpu.ridge.members import (
    add_multiples,
    add_products,
    create_four_zeros,
    is_within,
    list_members,
    read_vector,
    scale_four,
    write_vector,
)
from knn_xp.kernels.cpu.ridge.products import BLOCK_COLUMNS, CHUNK_ROWS, fill_products
from knn_xp.kernels.cpu.ridge.tridiagonal import (
    compute_sandwich_trace,
    factorise_shifted,
    reduce_matrix,
    reflect_right_sides,
    reverse_reflections,
    solve_shifted,
    solve_target,
)
from knn_xp.kernels.cpu.vectors.lanes import convert, floor, scatter, sum_four_vectors
from knn_xp.kernels.cpu.vectors.simd import (
    LANES,
    define_load_and_splat,
    gather,
    pointer,
    splat,
    store,
    where,
)

# The kernel works on eight members at once. For fewer than this, BLAS multiplies the rows faster.
_MIN_PRODUCTS_BATCH = 3
_load_four, _ = define_load_and_splat(4)


def compute_products(
    X: Array, y: Array, is_centred: bool, ctx: Context
) -> tuple[Array, Array] | None:
    batch, _, p = X.shape
    if batch < _MIN_PRODUCTS_BATCH:
        return None
    padded_count = -(-(p + 1) // BLOCK_COLUMNS) * BLOCK_COLUMNS
    shapes = [(padded_count, CHUNK_ROWS), (padded_count,) * 2, (p + 1,), (p + 1,), (LANES,)]
    padded_batch = -(-batch // LANES) * LANES
    means = np.empty((padded_batch, p + 1))
    products = np.empty((padded_batch, p + 1, p + 1))
    data = map(as_readonly_float64, (X, y))
    fill_products(*data, bool(is_centred), _allocate_vectors(shapes), (means, products))
    return means[:batch], products[:batch]


def compute_sums(
    systems: RidgeSystems, centre: Array, group_count: int, max_growth: float, ctx: Context
) -> Array | None:
    result = _run_systems(systems, centre, group_count, max_growth, with_solutions=False)
    return None if result is None else result.sums


def solve_systems(
    systems: RidgeSystems, centre: Array, group_count: int, max_growth: float
) -> RidgeSolutions | None:
    return _run_systems(systems, centre, group_count, max_growth, with_solutions=True)


def invert_factors(matrices: Array) -> Array | None:
    batch, k, _ = matrices.shape
    factors = np.zeros((-(-batch // LANES) * LANES, k, k))
    workspace = _allocate_vectors([(k, k), (k, 4)])
    is_definite = fill_inverse_factors(as_readonly_float64(matrices), workspace, factors)
    return factors[:batch] if is_definite else None


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 1, 1))
    row = ones[0]
    X = np.ones((_MIN_PRODUCTS_BATCH, 1, 1))
    compute_products(X, X[:, 0], is_centred=True, ctx=ctx)
    invert_factors(ones)
    systems = RidgeSystems(ones, row, row, row[0], ones, row, row, row, 1.0, 1.0)
    compute_sums(systems, ones, group_count=1, max_growth=1.0, ctx=ctx)


def _run_systems(
    systems: RidgeSystems, centre: Array, group_count: int, max_growth: float, with_solutions: bool
) -> RidgeSolutions | None:
    fields: dict[str, Any] = {
        name: as_readonly_float64(value) if np.ndim(value) else float(value)
        for name, value in systems._asdict().items()
    }
    _, k, m = systems.queries.shape
    batch, setting_count = systems.penalties.shape
    padded_m = -(-m // 4) * 4
    centres = np.zeros((len(centre), setting_count, padded_m))
    centres[:, :, :m] = centre.mT
    system_shapes = [(k, k), (k,), (k, 2), (k, 4), (setting_count, k, 2), (setting_count,)]
    totals = np.zeros((group_count, 3, setting_count, padded_m))
    solution_count = -(-batch // LANES) * LANES if with_solutions else 0
    solutions = np.empty((solution_count, setting_count, k))
    traces = np.empty((solution_count, setting_count))
    uses_cholesky = not (with_solutions or systems.penalties.any() or systems.square_factors.any())
    is_accepted = _accumulate_sums(
        RidgeSystems(**fields),
        uses_cholesky,
        float(max_growth),
        _allocate_vectors(system_shapes),
        _allocate_vectors([(k, 4), (k, 4)]),
        (centres, totals),
        (solutions, traces),
    )
    if not is_accepted:
        return None
    return RidgeSolutions(totals[..., :m].mT, solutions[:batch], traces[:batch])


def _allocate_vectors(shapes: list[tuple[int, ...]]) -> tuple[np.ndarray, ...]:
    return tuple(allocate_aligned((*shape, LANES)) for shape in shapes)


@nonallocating_kernel
def _accumulate_sums(
    systems: RidgeSystems,
    uses_cholesky: bool,
    max_growth: float,
    reduced: Any,
    workspace: Any,
    out: Any,
    solution_out: Any,
) -> bool:
    matrix, subdiagonal, scaling, target, factors, square_factors = reduced
    _, scratch = workspace
    batch, setting_count = systems.penalties.shape
    for first_member in range(0, batch, LANES):
        members = list_members(first_member, batch)
        _read_system(systems, members, matrix, scaling, target)
        if uses_cholesky:
            trace = factorise_matrix(matrix)
            growth = trace * compute_inverse_trace(matrix, scratch) * (1 / len(matrix))
            if not is_within(growth, max_growth):
                return False
            substitute_forward(matrix, target, np.int64(0))
        else:
            reduce_matrix(matrix, subdiagonal, scratch)
            reflect_right_sides(matrix, target)
            for setting in range(setting_count):
                offsets = members * setting_count + setting
                write_vector(square_factors, setting, gather(systems.square_factors, offsets))
                penalty = gather(systems.penalties, offsets)
                growth = factorise_shifted(matrix, subdiagonal, penalty, factors[setting])
                if not is_within(growth, max_growth):
                    return False
        _accumulate_members(systems, uses_cholesky, first_member, reduced, workspace, out)
        if len(solution_out[0]) > 0:
            _write_solutions(systems, first_member, reduced, scratch, solution_out)
    return True


@subroutine
def _write_solutions(
    systems: RidgeSystems, first_member: int, reduced: Any, scratch: Array, out: Any
) -> None:
    """Fill in the solutions and traces of one vector of members, four settings at a time."""
    matrix, _, _, target, factors, _ = reduced
    solutions, traces = out
    _, setting_count, k = solutions.shape
    penalty_offsets = list_members(first_member, len(systems.levels)) * setting_count
    for start in range(0, setting_count, 4):
        stop = min(start + 4, setting_count)
        for setting in range(start, stop):
            solve_target(factors[setting], target, scratch, setting - start)
        reverse_reflections(matrix, scratch)
        for setting in range(start, stop):
            index = first_member * setting_count + setting
            penalty = gather(systems.penalties, penalty_offsets + setting)
            trace = compute_sandwich_trace(factors[setting], penalty)
            scatter(pointer(traces, index), setting_count, trace)
            for i in range(k):
                entries = read_vector(scratch, 4 * i + setting - start)
                scatter(pointer(solutions, index * k + i), setting_count * k, entries)


@subroutine
def _read_system(
    systems: RidgeSystems, members: Any, matrix: Array, scaling: Array, target: Array
) -> None:
    """`scaling` gets each scale and shift. The target is the first of four right sides."""
    k = len(matrix)
    for i in range(k):
        row = members * k + i
        scale = gather(systems.scales, row)
        write_vector(scaling, 2 * i, scale)
        write_vector(scaling, 2 * i + 1, gather(systems.shifts, row))
        write_vector(target, 4 * i, gather(systems.targets, row) * scale)
        for j in range(i + 1):
            entry = gather(systems.matrices, row * k + j)
            write_vector(matrix, i * k + j, entry * scale * read_vector(scaling, 2 * j))


@subroutine
def _accumulate_members(
    systems: RidgeSystems,
    uses_cholesky: bool,
    first_member: int,
    reduced: Any,
    workspace: Any,
    out: Any,
) -> None:
    """Add one vector of members to the totals of their groups, four queries at a time."""
    matrix, _, scaling, target, factors, square_factors = reduced
    right_sides, scratch = workspace
    centres, totals = out
    batch = len(systems.levels)
    query_set_count, k, m = systems.queries.shape
    _, _, setting_count, padded_m = totals.shape
    channel_size = setting_count * padded_m
    members = list_members(first_member, batch)
    level = gather(systems.levels, members)
    constant = splat(systems.variance_constant)
    query_offsets = _find_runs(members, batch // query_set_count) * (m * k)
    group_size = batch // len(totals)
    lane_groups = _find_runs(list_members(first_member, first_member + LANES), group_size)
    first_group = first_member // group_size
    last_group = (min(first_member + LANES, batch) - 1) // group_size

    for start in range(0, m, 4):
        _read_queries(systems.queries, query_offsets, start, scaling, right_sides)
        deviations = products = squares = create_four_zeros()
        if uses_cholesky:
            products = substitute_forward(matrix, right_sides, np.int64(0))
            deviations = multiply_by_target(right_sides, target)
        else:
            reflect_right_sides(matrix, right_sides)
        for setting in range(setting_count):
            if not uses_cholesky:
                setting_factors = pointer(factors, 2 * LANES * k * setting)
                deviations, products, squares = solve_shifted(
                    setting_factors, right_sides, target, scratch
                )
            variances = (constant, constant, constant, constant)
            variances = add_multiples(variances, products, splat(systems.product_factor))
            variances = add_multiples(variances, squares, read_vector(square_factors, setting))
            cell = setting * padded_m + start
            for group in range(first_group, last_group + 1):
                is_in_group = where(lane_groups == group, splat(1.0), 0.0)
                centre = pointer(centres, min(group, len(centres) - 1) * channel_size + cell)
                errors = scale_four(_subtract_centres(deviations, level, centre), is_in_group)
                group_totals = pointer(totals, 3 * group * channel_size + cell)
                _add_lanes(group_totals, 0, errors)
                squared_errors = add_products(create_four_zeros(), errors, errors)
                _add_lanes(group_totals, channel_size, squared_errors)
                _add_lanes(group_totals, 2 * channel_size, scale_four(variances, is_in_group))


@inline
def _find_runs(members: Any, run_length: int) -> Any:
    """Return `members // run_length`, which vectors of integers lack."""
    return convert(floor((convert(members, np.float64) + 0.5) / run_length), np.int64)


@inline
def _read_queries(
    queries: Array, offsets: Any, start: int, scaling: Array, right_sides: Array
) -> None:
    """Read four queries from `start`. The last query is repeated to fill the last four."""
    count, k, m = queries.shape
    for i in range(k):
        scale = read_vector(scaling, 2 * i)
        shift = read_vector(scaling, 2 * i + 1)
        for position in range(4):
            offset = i * m + min(start + position, m - 1)
            if count == 1:
                value = splat(pointer(queries, offset)[0])
            else:
                value = gather(queries, offsets + offset)
            write_vector(right_sides, 4 * i + position, (value - shift) * scale)


@inline
def _subtract_centres(deviations: Any, level: Any, centre: Any) -> Any:
    return (
        deviations[0] + (level - centre[0]),
        deviations[1] + (level - centre[1]),
        deviations[2] + (level - centre[2]),
        deviations[3] + (level - centre[3]),
    )


@inline
def _add_lanes(totals: Any, offset: int, values: Any) -> None:
    """Add the sum over the lanes of each of four `values` to four consecutive totals."""
    sums = sum_four_vectors(values[0], values[1], values[2], values[3])
    store(totals, offset, _load_four(totals, offset) + sums)
