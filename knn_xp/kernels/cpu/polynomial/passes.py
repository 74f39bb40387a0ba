"""The three passes of a fit over its rows: column extents, factorisation, and residuals."""

from typing import Any

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.contracts.polynomial import BasisArrays, FitData
from knn_xp.kernels.cpu.arrays import fill_zeros, get_member, pad_length
from knn_xp.kernels.cpu.jit import inline, nonallocating_kernel, subroutine
from knn_xp.kernels.cpu.polynomial.chunks import (
    CHUNK_ROWS,
    accumulate_dot,
    combine_columns,
    evaluate_basis,
    read_columns,
    read_weights,
)
from knn_xp.kernels.cpu.polynomial.gram import accumulate_gram, add_penalty, factorise_gram
from knn_xp.kernels.cpu.vectors.lanes import lane_max, lane_min, lane_sum
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, sqrt, store, where

# Thresholds on the growth (the squared condition number) of one Cholesky pass, as in `linalg`. Up
# to the first, the result is accepted. Above the second, the fit is left to portable code.
_MAX_SINGLE_PASS_GROWTH = 1e3
_MAX_GROWTH = 1e10
# The statistics of a column.
_MIN, _MAX, _MEAN = range(3)


@nonallocating_kernel
def fill_extents(
    X: Array, weights: Array, mean_factors: Array, columns: Array, lanes: Array, out: Array
) -> None:
    """Fill `out` `(3, batch, p)` with each column's minimum, maximum and Σ mean_factor·w·x."""
    _, n, p = X.shape
    for member in range(out.shape[1]):
        rows = get_member(X, member)
        mean_factor = get_member(mean_factors, member)
        row_weights = get_member(weights, member)
        extents = out[:, member]
        for j in range(p):
            extents[_MIN, j] = np.inf
            extents[_MAX, j] = -np.inf
            extents[_MEAN, j] = 0.0

        in_place_count = 0
        if len(row_weights) == 0 and n >= CHUNK_ROWS:
            in_place_count = n - n % LANES
            _scan_unweighted_rows(rows, in_place_count, mean_factor, lanes, extents)

        for start in range(in_place_count, n, CHUNK_ROWS):
            row_count = min(CHUNK_ROWS, n - start)
            read_columns(rows, start, row_count, columns)
            read_weights(row_weights, start, row_count, columns[p])
            for j in range(p):
                low = splat(np.inf)
                high = splat(-np.inf)
                mean = splat(0.0)
                for offset in range(0, pad_length(row_count), LANES):
                    x = load(columns[j], offset)
                    weight = load(columns[p], offset)
                    low = min(low, where(weight > 0.0, x, low))
                    high = max(high, where(weight > 0.0, x, high))
                    mean += x * (weight * mean_factor)
                _update_extent(extents, j, lane_min(low), lane_max(high), lane_sum(mean))


@inline
def _scan_unweighted_rows(
    rows: Array, row_count: int, mean_factor: float, lanes: Array, extents: Array
) -> None:
    """Update `extents` from the first `row_count` rows, without transposing them.

    p consecutive vectors hold `LANES` whole rows, so each of their lanes stays in one column.
    """
    p = rows.shape[1]
    for j in range(p):
        store(lanes[_MIN], j * LANES, splat(np.inf))
        store(lanes[_MAX], j * LANES, splat(-np.inf))
        store(lanes[_MEAN], j * LANES, splat(0.0))
    for start in range(0, row_count, CHUNK_ROWS):
        for offset in range(0, p * LANES, LANES):
            low = load(lanes[_MIN], offset)
            high = load(lanes[_MAX], offset)
            mean = load(lanes[_MEAN], offset)
            for i in range(start, min(start + CHUNK_ROWS, row_count), LANES):
                x = load(rows, i * p + offset)
                low = min(low, x)
                high = max(high, x)
                mean += x * mean_factor
            store(lanes[_MIN], offset, low)
            store(lanes[_MAX], offset, high)
            store(lanes[_MEAN], offset, mean)
    for i in range(LANES):
        for j in range(p):
            index = i * p + j
            _update_extent(extents, j, lanes[_MIN, index], lanes[_MAX, index], lanes[_MEAN, index])


@inline
def _update_extent(extents: Array, j: int, low: float, high: float, mean: float) -> None:
    extents[_MIN, j] = min(extents[_MIN, j], low)
    extents[_MAX, j] = max(extents[_MAX, j], high)
    extents[_MEAN, j] += mean


@nonallocating_kernel
def factorise_batch(
    data: FitData, basis: BasisArrays, tolerance: Array, penalty: Array, workspace: Any, out: Any
) -> bool:
    """Run one or two passes of Cholesky QR for each member. Return False if any is declined."""
    transforms, coordinates = out
    columns, gram, inverse = workspace
    _, term_count, target_count = coordinates.shape
    column_count = term_count + target_count
    for member in range(len(transforms)):
        transform = transforms[member]
        for pass_index in range(2):
            is_second_pass = pass_index > 0
            _compute_gram(data, basis, member, transform, is_second_pass, workspace)
            add_penalty(get_member(penalty, member), transform, is_second_pass, columns[-1], gram)
            growth = factorise_gram(gram, column_count, inverse, is_second_pass, _MAX_GROWTH)
            for k in range(term_count):
                for j in range(term_count):
                    transform[k, j] = inverse[k, j]
            if growth <= _MAX_SINGLE_PASS_GROWTH or (is_second_pass and growth < np.inf):
                break
            if not growth <= _MAX_GROWTH:
                return False

        # Decline if an orthonormal function could consist largely of the terms' rounding errors.
        term_errors = get_member(tolerance, member)
        for k in range(term_count):
            error = 0.0
            for j in range(k + 1):
                error += abs(transform[k, j]) * term_errors[j]
            if not error < 0.1:
                return False
            for target in range(target_count):
                coordinates[member, k, target] = gram[k, term_count + target]
    return True


@subroutine
def _compute_gram(
    data: FitData,
    basis: BasisArrays,
    member: int,
    transform: Array,
    is_second_pass: bool,
    workspace: Any,
) -> None:
    """Fill the weighted Gram matrix. On the second pass, `transform` is applied to the terms."""
    columns, gram, _ = workspace
    all_X, all_y, all_weights, all_y_offsets = data
    X = get_member(all_X, member)
    y = get_member(all_y, member)
    weights = get_member(all_weights, member)
    y_offsets = get_member(all_y_offsets, member)[0]
    weight_column = columns[-1]
    term_count = len(transform)
    column_count = term_count + y.shape[1]

    fill_zeros(gram)
    for start in range(0, len(X), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(X) - start)
        length = pad_length(row_count)
        evaluate_basis(X, start, row_count, basis, member, columns)
        read_columns(y, start, row_count, columns[term_count:])
        read_weights(weights, start, row_count, weight_column)
        if is_second_pass:
            for k in range(term_count - 1, -1, -1):  # Backwards, because it works in place.
                combine_columns(transform[k], columns, length, columns[k])
        for target in range(y.shape[1]):
            column = columns[term_count + target]
            for offset in range(0, length, LANES):
                store(column, offset, load(column, offset) - y_offsets[target])
        # Without weights, only the last vector needs scaling, to zero its padding.
        first_offset = 0 if len(weights) else row_count // LANES * LANES
        for offset in range(first_offset, length, LANES):
            sqrt_weight = sqrt(load(weight_column, offset))
            for k in range(column_count):
                store(columns[k], offset, load(columns[k], offset) * sqrt_weight)
        accumulate_gram(columns, term_count, column_count, length, gram)


@nonallocating_kernel
def fill_residuals(
    data: FitData, basis: BasisArrays, solution: Any, row_range: Any, workspace: Any, out: Any
) -> None:
    """See `PolynomialKernel.compute_residuals`. `out` also holds the two arrays that it returns."""
    X, y, weights, all_y_offsets = data
    transforms, coefficients, all_y_scales = solution
    first_row, stop_row = row_range
    # For each target, `lane_sums` holds Σ w r ψ for each function ψ, and then Σ w r².
    columns, lane_sums = workspace
    leverages, fitted_values, residuals, corrections, squared_errors = out
    _, target_count, term_count = corrections.shape
    weight_column = columns[-1]
    values = columns[-2]
    squared_norms = columns[-3]

    for member in range(len(leverages)):
        transform = get_member(transforms, member)
        coef = get_member(coefficients, member)
        y_scales = get_member(all_y_scales, member)
        y_offsets = get_member(all_y_offsets, member)[0]
        fill_zeros(lane_sums)
        for start in range(first_row, stop_row, CHUNK_ROWS):
            row_count = min(CHUNK_ROWS, stop_row - start)
            length = pad_length(row_count)
            chunk = slice(start, start + row_count)
            evaluate_basis(get_member(X, member), start, row_count, basis, member, columns)
            read_columns(get_member(y, member), start, row_count, columns[term_count:])
            read_weights(get_member(weights, member), start, row_count, weight_column)

            # Replace each target's column by w r, where r is the residual over the scale of y.
            for target in range(target_count):
                column = columns[term_count + target]
                y_offset = y_offsets[target]
                inverse_scale = 1 / y_scales[target]
                combine_columns(coef[target], columns, length, values)
                chunk_fitted = fitted_values[member, chunk]
                chunk_residuals = residuals[member, chunk]
                for i in range(row_count):
                    fitted_value = values[i] + y_offset
                    residual = column[i] - y_offset - values[i]
                    chunk_fitted[i, target] = fitted_value
                    chunk_residuals[i, target] = residual
                for offset in range(0, length, LANES):
                    error = (load(column, offset) - y_offset - load(values, offset)) * inverse_scale
                    store(values, offset, error)
                    store(column, offset, error * load(weight_column, offset))
                accumulate_dot(column, values, length, lane_sums[target, term_count])

            # A row's leverage is w‖ψ‖².
            fill_zeros(squared_norms[:length])
            for k in range(term_count):
                combine_columns(transform[k], columns, length, values)
                for offset in range(0, length, LANES):
                    psi = load(values, offset)
                    store(squared_norms, offset, load(squared_norms, offset) + psi * psi)
                for target in range(target_count):
                    column = columns[term_count + target]
                    accumulate_dot(values, column, length, lane_sums[target, k])
            chunk_leverages = leverages[member, chunk]
            for i in range(row_count):
                chunk_leverages[i] = squared_norms[i] * weight_column[i]

        # The correction is the least-squares fit of the residuals.
        for target in range(target_count):
            squared_errors[member, target] = lane_sum(load(lane_sums[target, term_count], 0))
            for k in range(term_count):
                coordinate = lane_sum(load(lane_sums[target, k], 0)) * y_scales[target]
                for j in range(term_count):
                    corrections[member, target, j] += coordinate * transform[k, j]
