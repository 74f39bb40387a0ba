"""Penalised least squares for natural cubic splines, by a forward and a backward sweep.

A piece's equations are kept as a *triangle* `(4, 4 + targets)`. Its diagonal holds each equation's
weight in place of a coefficient of 1, so Givens rotations need no square root (Gentleman's method).

Several sets of knots share one pass over the rows. That pass uses the union of their knots. Each
spline is a cubic on each of those *fine* pieces, so a fine piece's triangle stands for its rows.
"""

from typing import Any, NamedTuple

from knn_xp.backend import Array
from knn_xp.kernels.cpu.arrays import get_member
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.spline.covariances import fill_covariances, transform_symmetric
from knn_xp.kernels.cpu.spline.pieces import (
    compute_dot,
    compute_start_terms,
    compute_value_terms,
    describe_piece,
    fill_refinements,
    find_piece,
)
from knn_xp.kernels.cpu.vectors.simd import define_load_and_splat, store, to_bitmask, where

LANES = 4
load, splat = define_load_and_splat(LANES)


class Workspace(NamedTuple):
    """The working memory for one member. The pieces are the fine ones."""

    row_triangles: Array  # (pieces / LANES, 4, 4 + targets, LANES), with a piece in each lane
    noise_products: Array  # (pieces, 4, 4): Σ w²σ² terms terms'
    triangles: Array  # (pieces, 4, 4 + targets, LANES), with a penalty in each lane
    equation: Array  # (4 + targets, LANES)
    lane_values: Array  # (LANES,)
    matrices: Array  # (4, 4, 4): scratch
    list_heads: Array  # With `next_rows`, a linked list of the rows in each piece.
    next_rows: Array


class CoarseWorkspace(NamedTuple):
    """The working memory for one of several knot sets. With a single set, every array is empty."""

    refinements: Array  # (pieces, 4, 4), from `fill_refinements`
    parents: Array  # (pieces,)
    noise_products: Array  # These three are for the set's own pieces.
    coef: Array
    covariances: Array


@nonallocating_kernel
def fit_batch(
    data: Any,
    knot_arrays: Any,
    penalties: Array,
    workspace: Workspace,
    coarse: CoarseWorkspace,
    out: Any,
) -> float:
    """Fill `out` with the coefficients and, unless that array is empty, their covariances.

    `knot_arrays` holds the fine knots, the concatenated sets, and the start of each set. Returns
    the largest factor by which the covariances magnify rounding errors.
    """
    all_fine_knots, all_set_knots, set_starts = knot_arrays
    coef, covariances = out
    _, _, _, variances = data
    has_variances = variances.size > 0
    is_single_set = len(set_starts) == 2
    penalty_count = penalties.shape[1]
    scratch = workspace.matrices[3]
    max_growth = 0.0
    for member in range(len(coef)):
        fine_knots = get_member(all_fine_knots, member)
        _read_rows(data, member, fine_knots, workspace)
        for knot_set in range(len(set_starts) - 1):
            set_slice = slice(set_starts[knot_set], set_starts[knot_set + 1])
            knots = get_member(all_set_knots, member)[set_slice]
            triangles = workspace.triangles[: len(knots) + 1]
            if not is_single_set:
                fill_refinements(fine_knots, knots, coarse.refinements, coarse.parents)
                coarse.noise_products[:] = 0.0
                if has_variances:
                    _merge_noise_products(workspace.noise_products, coarse, scratch)

            for first in range(0, penalty_count, LANES):
                for lane in range(LANES):
                    penalty = min(first + lane, penalty_count - 1)
                    workspace.lane_values[lane] = get_member(penalties, member)[penalty]
                _sweep_forward(knots, load(workspace.lane_values, 0), workspace, coarse, triangles)

                for penalty in range(first, min(first + LANES, penalty_count)):
                    lane_triangles = triangles[:, :, :, penalty - first]
                    if is_single_set:
                        set_coef = coef[member]
                        coef_index = penalty
                        noise_products = workspace.noise_products
                    else:
                        set_coef = coarse.coef
                        coef_index = 0
                        noise_products = coarse.noise_products
                    _substitute_backward(knots, lane_triangles, set_coef, coef_index)
                    if covariances.size:
                        system = (knots, lane_triangles, noise_products, workspace.matrices)
                        set_covariances = (
                            covariances[member, penalty] if is_single_set else coarse.covariances
                        )
                        growth = fill_covariances(system, has_variances, set_covariances)
                        max_growth = max(max_growth, growth)
                    setting = knot_set * penalty_count + penalty
                    _refine_solution(coarse, scratch, coef[member], covariances[member], setting)
    return max_growth


@nonallocating_kernel
def evaluate_batch(x: Array, all_knots: Array, fitted: Any, out: Any) -> None:
    """Fill `out` with the splines' values at `x` and, unless that array is empty, the variances."""
    all_coef, covariances = fitted
    values, variances = out
    for member in range(len(values)):
        points = get_member(x, member)
        knots = get_member(all_knots, member)
        member_coef = get_member(all_coef, member)
        for i in range(len(points)):
            piece = find_piece(knots, points[i])
            terms = compute_value_terms(knots, piece, points[i])
            coef = member_coef[piece]
            for k in range(values.shape[2]):
                curved_part = terms[0] * coef[0, k] + terms[1] * coef[1, k]
                values[member, i, k] = curved_part + terms[2] * coef[2, k] + coef[3, k]
            for setting in range(variances.shape[2]):
                covariance = get_member(covariances, member)[setting, piece]
                total = 0.0
                for k in range(4):
                    total += terms[k] * compute_dot(covariance[k], terms)
                variances[member, i, setting] = total


@inline
def _add_equation(triangle: Array, equation: Array, weight: Any) -> None:
    """In each lane, rotate `equation` into `triangle`. This overwrites `equation`."""
    for i in range(4):
        x = load(equation[i], 0)
        old_weight = load(triangle[i, i], 0)
        added_weight = weight * x * x
        is_active = added_weight > 0.0
        if to_bitmask(is_active):
            inverse_weight = where(is_active, 1.0 / (old_weight + added_weight), 0.0)
            old_factor = where(is_active, old_weight * inverse_weight, 1.0)
            new_factor = weight * x * inverse_weight
            store(triangle[i, i], 0, old_weight + added_weight)
            for k in range(i + 1, len(equation)):
                old_entry = load(triangle[i, k], 0)
                new_entry = load(equation[k], 0)
                store(triangle[i, k], 0, old_factor * old_entry + new_factor * new_entry)
                store(equation[k], 0, new_entry - x * old_entry)
            weight *= old_factor


@subroutine
def _read_rows(data: Any, member: int, knots: Array, workspace: Workspace) -> None:
    """Fill `workspace.row_triangles` and `workspace.noise_products` from a member's rows."""
    all_x, all_y, all_weights, all_variances = data
    x = get_member(all_x, member)
    y = get_member(all_y, member)
    weights = get_member(all_weights, member)
    variances = get_member(all_variances, member)
    row_triangles = workspace.row_triangles
    noise_products = workspace.noise_products
    equation = workspace.equation
    lane_weights = workspace.lane_values
    list_heads = workspace.list_heads
    next_rows = workspace.next_rows
    row_triangles[:] = 0.0
    noise_products[:] = 0.0
    equation[:] = 0.0
    list_heads[:] = -1

    for start in range(0, len(x), len(next_rows)):
        for row in range(start, min(start + len(next_rows), len(x))):
            if len(weights) == 0 or weights[row] > 0:
                piece = find_piece(knots, x[row])
                next_rows[row - start] = list_heads[piece]
                list_heads[piece] = row

        # Take one row from each of `LANES` lists at a time, until they are all empty.
        for block in range(len(row_triangles)):
            while to_bitmask(load(list_heads, block * LANES) >= 0):
                for lane in range(LANES):
                    piece = block * LANES + lane
                    row = list_heads[piece]
                    lane_weights[lane] = 0.0
                    if row < 0:
                        continue
                    terms = compute_value_terms(knots, piece, x[row])
                    weight = weights[row] if len(weights) else 1.0
                    list_heads[piece] = next_rows[row - start]
                    lane_weights[lane] = weight
                    for k in range(4):
                        equation[k, lane] = terms[k]
                        if len(variances):
                            for i in range(4):
                                product = weight**2 * variances[row] * terms[k] * terms[i]
                                noise_products[piece, k, i] += product
                    for target in range(y.shape[1]):
                        equation[4 + target, lane] = y[row, target]
                _add_equation(row_triangles[block], equation, load(lane_weights, 0))


@inline
def _merge_noise_products(fine_products: Array, coarse: CoarseWorkspace, scratch: Array) -> None:
    """Add each fine piece's noise products to those of its parent."""
    for piece in range(len(coarse.refinements)):
        out = coarse.noise_products[coarse.parents[piece]]
        transform_symmetric(coarse.refinements[piece].T, fine_products[piece], scratch, out, 1.0)


@subroutine
def _refine_solution(
    coarse: CoarseWorkspace, scratch: Array, coef: Array, covariances: Array, setting: int
) -> None:
    """Transform a knot set's solution to the fine pieces. With a single set, this does nothing."""
    refinements = coarse.refinements
    target_count = coarse.coef.shape[2]
    for piece in range(len(refinements)):
        parent = coarse.parents[piece]
        for target in range(target_count):
            for i in range(4):
                value = compute_dot(refinements[piece, i], coarse.coef[parent, :, target])
                coef[piece, i, setting * target_count + target] = value
        if len(covariances):
            out = covariances[setting, piece]
            transform_symmetric(refinements[piece], coarse.covariances[parent], scratch, out, 0.0)


@inline
def _add_fine_piece(
    row_triangles: Array, piece: int, refinement: Array, triangle: Array, equation: Array
) -> None:
    """Add the equations of the fine `piece` to its parent's `triangle`, in every lane."""
    for i in range(4):
        fine_equation = row_triangles[piece // LANES, i, :, piece % LANES]
        if fine_equation[i] > 0:
            for k in range(4):
                total = refinement[i, k]
                for j in range(i + 1, 4):
                    total += fine_equation[j] * refinement[j, k]
                store(equation[k], 0, splat(total))
            for k in range(4, len(equation)):
                store(equation[k], 0, splat(fine_equation[k]))
            _add_equation(triangle, equation, splat(fine_equation[i]))


@subroutine
def _sweep_forward(
    knots: Array, penalties: Any, workspace: Workspace, coarse: CoarseWorkspace, triangles: Array
) -> None:
    """Fill each piece's triangle from its rows, its roughness, and all the earlier pieces.

    Each lane has one of the `penalties`.
    """
    row_triangles = workspace.row_triangles
    equation = workspace.equation
    refinements = coarse.refinements
    zero = splat(0.0)
    one = splat(1.0)
    fine_piece = 0
    for piece in range(len(triangles)):
        triangle = triangles[piece]
        previous = triangles[piece - 1]
        h, start_factor, end_factor = describe_piece(knots, piece)
        curvature, slope, value = compute_start_terms(knots, piece)

        # The rows: a copy of the fine triangle, or else the sum of several.
        block = piece // LANES
        lane = piece % LANES
        for i in range(4):
            for k in range(len(equation)):
                entry = 0.0 if len(refinements) else row_triangles[block, i, k, lane]
                store(triangle[i, k], 0, splat(entry))
        while fine_piece < len(refinements) and coarse.parents[fine_piece] == piece:
            _add_fine_piece(row_triangles, fine_piece, refinements[fine_piece], triangle, equation)
            fine_piece += 1

        # Curvature that is linear from a to b over a length h has ∫ f''² = h(a + b/2)²/3 + hb²/4.
        roughness_terms = ((start_factor, end_factor / 2, h / 3), (0.0, end_factor, h / 4))
        for a_factor, b_factor, weight in roughness_terms:
            for k in range(len(equation)):
                entry = a_factor if k == 0 else b_factor if k == 1 else 0.0
                store(equation[k], 0, splat(entry))
            _add_equation(triangle, equation, penalties * weight)

        # The previous piece's last three equations. Its first only determines its own start.
        if piece == 0:
            continue
        for i in range(1, 4):
            curvature_factor = one if i == 1 else zero
            slope_factor = load(previous[1, 2], 0) if i == 1 else one if i == 2 else zero
            value_factor = load(previous[i, 3], 0) if i < 3 else one
            for k in range(4):
                derivative_part = curvature_factor * curvature[k] + slope_factor * slope[k]
                store(equation[k], 0, derivative_part + value_factor * value[k])
            for k in range(4, len(equation)):
                store(equation[k], 0, load(previous[i, k], 0))
            _add_equation(triangle, equation, load(previous[i, i], 0))


@subroutine
def _substitute_backward(knots: Array, triangles: Array, coef: Array, setting: int) -> None:
    """Solve one lane's `triangles` for the columns of `coef` that belong to `setting`."""
    target_count = triangles.shape[2] - 4
    for target in range(target_count):
        right_side = 4 + target
        last_triangle = triangles[-1]
        curvature = 0.0
        slope = last_triangle[2, right_side] - last_triangle[2, 3] * last_triangle[3, right_side]
        value = last_triangle[3, right_side]
        for piece in range(len(triangles) - 1, -1, -1):
            first_equation = triangles[piece, 0]
            _, start_slope_terms, start_value_terms = compute_start_terms(knots, piece)
            known_part = compute_dot(first_equation, (0.0, curvature, slope, value))
            start_curvature = first_equation[right_side] - known_part
            piece_coef = (start_curvature, curvature, slope, value)
            for i in range(4):
                coef[piece, i, setting * target_count + target] = piece_coef[i]
            # The start of this piece is the end of the previous one.
            curvature = start_curvature
            slope = compute_dot(start_slope_terms, piece_coef)
            value = compute_dot(start_value_terms, piece_coef)
