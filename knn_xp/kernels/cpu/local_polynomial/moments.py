"""The normal equations of a weighted polynomial: adding rows to them, and solving them.

A chunk's columns `(columns, CHUNK_ROWS, LANES)` are its rows' terms and then their targets. A
*moment* is the weighted sum of the product of two columns. Several entries of the normal equations
may be the same moment.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.contracts.local_polynomial import (
    MIN_PIVOT,
    MIN_RELATIVE_PIVOT,
    MIN_RELATIVE_SPREAD,
    list_monomial_factors,
)
from knn_xp.kernels.cpu.arrays import accumulate_vector
from knn_xp.kernels.cpu.jit import inline, subroutine
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, sqrt, store, where

# Eight more than a power of two, so that the columns do not compete for the same cache sets.
CHUNK_ROWS = 136
_COLUMN_STRIDE = CHUNK_ROWS * LANES
# The registers hold one moment for a block of bandwidths, or a block of moments for one bandwidth.
BANDWIDTH_BLOCK = 5
_MOMENT_BLOCK = 3
# The weights of a block of bandwidths for this many rows fit in the L1 cache.
_L1_ROWS = 48


class MomentLayout(NamedTuple):
    """Which moments a fit needs, and where each enters the normal equations."""

    factors: Array  # (terms, 2), from `list_monomial_factors`
    column_pairs: Array  # (moments, padded to whole blocks, 2): the two columns of each moment
    moment_count: int
    moment_indices: Array  # (terms, columns): the moment of each term and column


@functools.lru_cache(maxsize=8)
def build_moment_layout(p: int, degree: int, target_count: int) -> MomentLayout:
    factors = list_monomial_factors(p, degree)
    # A column is identified by the variables whose product it is: features, or one target.
    columns: list[tuple[int, ...]] = [()]
    for earlier_term, feature in factors[1:].tolist():
        columns.append((*columns[earlier_term], feature))
    columns += [(p + target,) for target in range(target_count)]

    index_by_variables: dict[tuple[int, ...], int] = {}
    column_pairs: list[tuple[int, int]] = []
    moment_indices = np.empty((len(factors), len(columns)), np.int64)
    for term, column in np.ndindex(moment_indices.shape):
        variables = tuple(sorted(columns[term] + columns[column]))
        if variables not in index_by_variables:
            index_by_variables[variables] = len(column_pairs)
            column_pairs.append((term, column))
        moment_indices[term, column] = index_by_variables[variables]
    padding = [(0, 0)] * (-len(column_pairs) % _MOMENT_BLOCK)
    return MomentLayout(
        factors=factors,
        column_pairs=np.array(column_pairs + padding),
        moment_count=len(column_pairs),
        moment_indices=moment_indices,
    )


@subroutine
def fill_columns(X: Array, y: Array, origin: Any, scale: float, factors: Array, out: Any) -> None:
    """Fill the columns after the constant: monomials of X − `origin`, and then y − `origin`."""
    term_count = len(factors)
    p = X.shape[1]
    for j in range(min(term_count - 1, p)):
        column = pointer(out, (1 + j) * _COLUMN_STRIDE)
        origin_value = load(origin, j * LANES)
        for row in range(len(X)):
            store(column, row * LANES, (X[row, np.uint64(j)] - origin_value) * scale)
    for term in range(1 + p, term_count):
        earlier_start = factors[term, 0] * _COLUMN_STRIDE
        linear_start = (1 + factors[term, 1]) * _COLUMN_STRIDE
        for offset in range(0, len(X) * LANES, LANES):
            product = load(out, earlier_start + offset) * load(out, linear_start + offset)
            store(out, term * _COLUMN_STRIDE + offset, product)
    for target in range(y.shape[1]):
        column = pointer(out, (term_count + target) * _COLUMN_STRIDE)
        origin_value = load(origin, (p + target) * LANES)
        for row in range(len(X)):
            store(column, row * LANES, y[row, np.uint64(target)] - origin_value)


@subroutine
def accumulate_moments(
    weights: Any,
    bandwidth_count: int,
    columns: Any,
    row_count: int,
    layout: MomentLayout,
    moments: Any,
) -> None:
    """Add a chunk's rows to the `moments` of each bandwidth, which has one column of `weights`.

    `weights` and `moments` have space for `BANDWIDTH_BLOCK` bandwidths, even if fewer are used.
    """
    pairs = layout.column_pairs
    run_count = -(-row_count // _L1_ROWS)
    for run in range(run_count):
        span = (row_count * run // run_count * LANES, row_count * (run + 1) // run_count * LANES)
        if bandwidth_count > 2:
            for i in range(layout.moment_count):
                pair = _get_column_pair(columns, pairs, i)
                _add_bandwidth_block(weights, pair, span, pointer(moments, i * LANES), len(pairs))
        else:
            for bandwidth in range(bandwidth_count):
                for i in range(0, len(pairs), _MOMENT_BLOCK):
                    block = (
                        _get_column_pair(columns, pairs, i),
                        _get_column_pair(columns, pairs, i + 1),
                        _get_column_pair(columns, pairs, i + 2),
                    )
                    out = pointer(moments, (bandwidth * len(pairs) + i) * LANES)
                    _add_moment_block(
                        pointer(weights, bandwidth * _COLUMN_STRIDE), block, span, out
                    )


@inline
def _add_bandwidth_block(weights: Any, pair: Any, span: Any, out: Any, stride: int) -> None:
    """Add to one moment of five bandwidths, which are `stride` vectors apart in `out`."""
    sum0 = sum1 = sum2 = sum3 = sum4 = splat(0.0)
    for offset in range(span[0], span[1], LANES):
        product = _load_product(pair, offset)
        sum0 = multiply_add(product, load(weights, offset), sum0)
        sum1 = multiply_add(product, load(weights, offset + _COLUMN_STRIDE), sum1)
        sum2 = multiply_add(product, load(weights, offset + 2 * _COLUMN_STRIDE), sum2)
        sum3 = multiply_add(product, load(weights, offset + 3 * _COLUMN_STRIDE), sum3)
        sum4 = multiply_add(product, load(weights, offset + 4 * _COLUMN_STRIDE), sum4)
    accumulate_vector(out, 0, sum0)
    accumulate_vector(out, stride * LANES, sum1)
    accumulate_vector(out, 2 * stride * LANES, sum2)
    accumulate_vector(out, 3 * stride * LANES, sum3)
    accumulate_vector(out, 4 * stride * LANES, sum4)


@inline
def _add_moment_block(weights: Any, pairs: Any, span: Any, out: Any) -> None:
    """Add to three consecutive moments of one bandwidth."""
    sum0 = sum1 = sum2 = splat(0.0)
    for offset in range(span[0], span[1], LANES):
        weight = load(weights, offset)
        sum0 = multiply_add(weight, _load_product(pairs[0], offset), sum0)
        sum1 = multiply_add(weight, _load_product(pairs[1], offset), sum1)
        sum2 = multiply_add(weight, _load_product(pairs[2], offset), sum2)
    accumulate_vector(out, 0, sum0)
    accumulate_vector(out, LANES, sum1)
    accumulate_vector(out, 2 * LANES, sum2)


@inline
def _get_column_pair(columns: Any, pairs: Array, moment: int) -> Any:
    left = pointer(columns, pairs[moment, 0] * _COLUMN_STRIDE)
    right = pointer(columns, pairs[moment, 1] * _COLUMN_STRIDE)
    return left, right


@inline
def _load_product(pair: Any, offset: int) -> Any:
    return load(pair[0], offset) * load(pair[1], offset)


@subroutine
def solve_normal_equations(
    moments: Any, point_terms: Any, layout: MomentLayout, p: int, scratch: Any, out: Any
) -> Any:
    """Fill `out` with each target's fitted value at `point_terms`, and then with coefficients c.

    Row i has the weight wᵢ c·tᵢ in each fitted value, where tᵢ are its terms. Returns the mask of
    the lanes whose solution is accurate.
    """
    term_count, column_count = layout.moment_indices.shape
    target_count = column_count - term_count
    pivot_bounds = scratch
    inverse_pivots = pointer(scratch, term_count * LANES)
    matrix = pointer(scratch, 2 * term_count * LANES)  # The upper triangle, and right-hand sides.
    for j in range(term_count):
        for k in range(j, column_count):
            moment = load(moments, layout.moment_indices[j, k] * LANES)
            store(matrix, (j * column_count + k) * LANES, moment)
    is_constant = _fill_pivot_bounds(
        matrix, column_count, point_terms, layout.factors, p, pivot_bounds
    )

    coef = pointer(out, target_count * LANES)
    for k in range(column_count):
        store(out, k * LANES, splat(0.0))
    for k in range(term_count):
        store(coef, k * LANES, load(point_terms, k * LANES))

    # Gaussian elimination. The bounds grow with the magnitudes that each step subtracts.
    is_accurate = splat(0.0) == 0
    for j in range(term_count):
        row = pointer(matrix, j * column_count * LANES)
        bound = load(pivot_bounds, j * LANES)
        pivot = load(row, j * LANES)
        is_skipped = is_constant & (splat(j) > 0)
        is_accurate &= is_skipped | (pivot > max(bound * bound, MIN_PIVOT))
        inverse_pivot = where(is_skipped, 0.0, 1 / pivot)
        store(inverse_pivots, j * LANES, inverse_pivot)
        for k in range(j + 1, term_count):
            factor = load(row, k * LANES) * inverse_pivot
            for i in range(k, column_count):
                update = 0 - factor * load(row, i * LANES)
                accumulate_vector(matrix, (k * column_count + i) * LANES, update)
            accumulate_vector(coef, k * LANES, 0 - factor * load(coef, j * LANES))
            accumulate_vector(pivot_bounds, k * LANES, abs(factor) * bound)
        for target in range(target_count):
            right_side = load(row, (term_count + target) * LANES)
            contribution = load(coef, j * LANES) * inverse_pivot * right_side
            accumulate_vector(out, target * LANES, contribution)

    # Back substitution.
    for j in range(term_count - 1, -1, -1):
        remainder = load(coef, j * LANES)
        for k in range(j + 1, term_count):
            remainder -= load(matrix, (j * column_count + k) * LANES) * load(coef, k * LANES)
        store(coef, j * LANES, remainder * load(inverse_pivots, j * LANES))
    for k in range(column_count):
        is_accurate &= abs(load(out, k * LANES)) < np.inf
    return is_accurate


@inline
def _fill_pivot_bounds(
    matrix: Any, column_count: int, point_terms: Any, factors: Array, p: int, bounds: Any
) -> Any:
    """Fill `bounds` with the square root of the smallest acceptable pivot of each term.

    Returns the mask of the lanes in whose window no term varies.
    """
    term_count = len(factors)
    weight_sum = load(matrix, 0)
    is_constant = splat(0.0) == 0
    # A distant row of little weight may make a higher power vary where the first power does not.
    # So above degree 1, only a window with no spread at all counts as constant.
    tolerance = MIN_RELATIVE_SPREAD * MIN_RELATIVE_SPREAD if term_count == 1 + p else 0.0
    # Portable code compares each term's spread with its root sum of squares about the point.
    for k in range(1, min(term_count, 1 + p)):
        first_moment = load(matrix, k * LANES)
        second_moment = load(matrix, (k * column_count + k) * LANES)
        shift = load(point_terms, k * LANES)
        point_moment = max(second_moment + shift * (shift * weight_sum - 2 * first_moment), 0.0)
        store(bounds, k * LANES, MIN_RELATIVE_SPREAD * sqrt(point_moment))
        central_moment = second_moment * (1 + 1e-12) - first_moment * first_moment / weight_sum
        is_constant &= central_moment <= point_moment * tolerance
    for k in range(1 + p, term_count):  # Moving the origin to the point is at most a factor of 4.
        linear_bound = load(bounds, (1 + factors[k, 1]) * LANES)
        growth = linear_bound * (4 / MIN_RELATIVE_SPREAD) / sqrt(weight_sum)
        store(bounds, k * LANES, load(bounds, factors[k, 0] * LANES) * growth)
    store(bounds, 0, splat(0.0))
    for k in range(1, term_count):
        rounding_bound = MIN_RELATIVE_PIVOT * sqrt(load(matrix, (k * column_count + k) * LANES))
        store(bounds, k * LANES, max(rounding_bound, load(bounds, k * LANES)))
    return is_constant


@subroutine
def compute_variance(
    weights: Any, columns: Any, variances: Array, term_count: int, coef: Any
) -> Any:
    """Return a chunk's contribution to the variance of the fitted value, Σ (w c·t)² σ²."""
    total = splat(0.0)
    for row in range(len(variances)):
        weight = load(coef, 0)
        for k in range(1, term_count):
            term = load(columns, k * _COLUMN_STRIDE + row * LANES)
            weight = multiply_add(term, load(coef, k * LANES), weight)
        weight *= load(weights, row * LANES)
        total += weight * weight * variances[row]
    return total
