"""The CPU implementation of `SurrogateKernel`.

A *pack* is `LANES` queries, one in each lane of a vector. A packed array holds one vector for each
candidate or column, so all the passes over a pack's pairs stay in cache.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.feature_weights import (
    EXCLUDED_DISTANCE,
    KERNEL_POWER,
    MIN_KERNEL_SUM,
    PairSums,
    PairTerms,
)
from knn_xp.kernels.cpu.arrays import accumulate_vector, fill_zeros, get_member
from knn_xp.kernels.cpu.jit import (
    allocate_aligned,
    as_readonly_float64,
    inline,
    nonallocating_kernel,
    subroutine,
)
from knn_xp.kernels.cpu.vectors.lanes import lane_sum, multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, pointer, splat, store, where

_SQUARING_COUNT = KERNEL_POWER.bit_length() - 1


class Workspace(NamedTuple):
    """Packed arrays. Each is long enough for a vector of every candidate, or of every column."""

    distances: Array  # D, and later S / D
    kernel: Array  # P
    derivatives: Array  # B, and later F
    candidate_sums: Array
    inputs: Array  # The values of the queries that a step reads.
    outputs: Array


def sum_pairs(terms: PairTerms, *, with_gradient: bool) -> PairSums:
    batch, query_count, factor_count = terms.query_factors.shape
    _, n, width = terms.targets.shape
    groups = np.arange(n)[None, :, None] if terms.groups is None else terms.groups
    sums = PairSums(
        residuals=np.empty((batch, query_count, width)),
        mean_derivatives=np.empty((batch, query_count, 1)),
        query_sums=np.empty((batch, query_count, factor_count)),
        candidate_sums=np.empty((batch, 1, n)),
    )
    transposes = (terms.candidate_factors.mT, terms.weighted_targets.mT)
    # The extra vector keeps the arrays from mapping to the same cache sets.
    vector_count = max(n, factor_count, width + 1) + 1
    _sum_members(
        terms._replace(
            query_factors=as_readonly_float64(terms.query_factors),
            candidate_factors=as_readonly_float64(terms.candidate_factors),
            targets=as_readonly_float64(terms.targets),
            weighted_targets=as_readonly_float64(terms.weighted_targets),
            groups=as_readonly_float64(groups),
            k=np.array(terms.k, np.int64, order="C"),
        ),
        tuple(map(as_readonly_float64, transposes)),
        with_gradient,
        Workspace._make(allocate_aligned((len(Workspace._fields), vector_count * LANES))),
        sums,
    )
    return sums if with_gradient else PairSums(sums.residuals)


def warm_up(ctx: Context) -> None:
    ones = np.ones((1, 2, 2))
    terms = PairTerms(ones, ones, ones[..., :1], ones, None, np.zeros((1, 1), int), 2)
    sum_pairs(terms, with_gradient=True)


@nonallocating_kernel
def _sum_members(
    terms: PairTerms, transposes: Any, with_gradient: bool, space: Workspace, sums: PairSums
) -> None:
    transposed_factors, transposed_targets = transposes
    batch, query_count, width = sums.residuals.shape
    n = terms.targets.shape[1]
    for member in range(batch):
        groups = get_member(terms.groups, member)
        weighted_targets = get_member(terms.weighted_targets, member)
        fill_zeros(space.candidate_sums)
        for first in range(0, query_count, LANES):
            pack = (first, min(LANES, query_count - first))

            # D and P
            _pack_rows(terms.query_factors[member], pack, space.inputs)
            _compute_product(
                get_member(terms.candidate_factors, member), space.inputs, space.distances
            )
            _pack_rows(groups, pack, space.inputs)
            _exclude_pairs(groups, load(space.inputs, 0), space.distances)
            bandwidths = _select_bandwidths(space, n, terms.subset_count, terms.k[member, 0])
            _compute_kernel(space, n, bandwidths)

            # The residuals
            _compute_product(get_member(transposed_targets, member), space.kernel, space.outputs)
            inverse_sums = 1 / (load(space.outputs, width * LANES) + MIN_KERNEL_SUM)
            _pack_rows(get_member(terms.targets, member), pack, space.inputs)
            for offset in range(0, width * LANES, LANES):
                predictions = load(space.outputs, offset) * inverse_sums
                store(space.outputs, offset, predictions)
                store(space.inputs, offset, predictions - load(space.inputs, offset))
            _unpack_rows(space.inputs, pack, sums.residuals[member])
            if not with_gradient:
                continue

            # B. The lanes beyond the last query have a sample weight of 0.
            _pack_rows(weighted_targets, pack, space.derivatives)
            scales = load(space.derivatives, width * LANES) * inverse_sums
            constant_terms = splat(0.0)
            for offset in range(0, width * LANES, LANES):
                factors = load(space.inputs, offset) * scales
                store(space.inputs, offset, factors)
                constant_terms -= factors * load(space.outputs, offset)
            store(space.inputs, width * LANES, constant_terms)
            _compute_product(weighted_targets, space.inputs, space.derivatives)

            # M and F
            store(space.outputs, 0, _compute_gradient_factors(space, n))
            _unpack_rows(space.outputs, pack, sums.mean_derivatives[member])
            _compute_product(
                get_member(transposed_factors, member), space.derivatives, space.outputs
            )
            _unpack_rows(space.outputs, pack, sums.query_sums[member])
        for j in range(n):
            sums.candidate_sums[member, 0, j] = lane_sum(load(space.candidate_sums, j * LANES))


@subroutine
def _pack_rows(rows: Array, pack: Any, packed: Array) -> None:
    """`pack` holds the first row and the number of rows. Any other lanes become 0."""
    first, count = pack
    for column in range(rows.shape[1]):
        store(packed, column * LANES, splat(0.0))
        for lane in range(count):
            packed[column * LANES + lane] = rows[first + lane, column]


@subroutine
def _unpack_rows(packed: Array, pack: Any, rows: Array) -> None:
    first, count = pack
    for lane in range(count):
        for column in range(rows.shape[1]):
            rows[first + lane, column] = packed[column * LANES + lane]


@subroutine
def _compute_product(matrix: Array, packed: Array, out: Array) -> None:
    """Store `matrix @ packed` in `out`. Four rows at a time share each load of a vector."""
    row_count, length = matrix.shape
    last = row_count - 1
    for first in range(0, row_count, 4):
        indices = (first, min(first + 1, last), min(first + 2, last), min(first + 3, last))
        row_0 = pointer(matrix, indices[0] * length)
        row_1 = pointer(matrix, indices[1] * length)
        row_2 = pointer(matrix, indices[2] * length)
        row_3 = pointer(matrix, indices[3] * length)
        sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
        for i in range(length):
            vector = load(packed, i * LANES)
            sum_0 = multiply_add(vector, row_0[i], sum_0)
            sum_1 = multiply_add(vector, row_1[i], sum_1)
            sum_2 = multiply_add(vector, row_2[i], sum_2)
            sum_3 = multiply_add(vector, row_3[i], sum_3)
        store(out, indices[0] * LANES, sum_0)
        store(out, indices[1] * LANES, sum_1)
        store(out, indices[2] * LANES, sum_2)
        store(out, indices[3] * LANES, sum_3)


@inline
def _exclude_pairs(groups: Array, query_groups: Any, distances: Array) -> None:
    """A padding lane has distances of 0, which would give it a bandwidth of 0."""
    for j in range(len(groups)):
        values = load(distances, j * LANES)
        is_excluded = (query_groups == groups[j, 0]) | (values == 0)
        store(distances, j * LANES, where(is_excluded, EXCLUDED_DISTANCE, values))


@inline
def _select_bandwidths(space: Workspace, n: int, subset_count: int, k: int) -> Any:
    """Insert each subset's minimum into a sorted list of the k + 1 smallest."""
    smallest = space.kernel
    stride = subset_count * LANES
    stop = n // subset_count * stride
    for offset in range(0, (k + 1) * LANES, LANES):
        store(smallest, offset, splat(math.inf))
    for start in range(0, stride, LANES):
        value = load(space.distances, start)
        offset = start + stride
        while offset < stop:
            value = min(value, load(space.distances, offset))
            offset += stride
        for offset in range(0, (k + 1) * LANES, LANES):
            other = load(smallest, offset)
            store(smallest, offset, min(value, other))
            value = max(value, other)
    return load(smallest, k * LANES)


@inline
def _compute_kernel(space: Workspace, n: int, bandwidths: Any) -> None:
    """Store P, and replace D by S / D. One division serves both."""
    inverse_bandwidths = 1 / bandwidths
    for offset in range(0, n * LANES, LANES):
        distances = load(space.distances, offset)
        powers = distances * inverse_bandwidths
        for _ in range(_SQUARING_COUNT):
            powers *= powers
        ratios = 1 / multiply_add(powers, distances, distances)
        kernel = ratios * distances
        store(space.kernel, offset, kernel)
        store(space.distances, offset, ratios * (1 - kernel))


@inline
def _compute_gradient_factors(space: Workspace, n: int) -> Any:
    """Replace B by F, add that to the candidates' sums, and return M."""
    slope_sums = splat(0.0)
    weighted_sums = splat(0.0)
    for offset in range(0, n * LANES, LANES):
        kernel = load(space.kernel, offset)
        slopes = kernel * (1 - kernel)
        slope_sums += slopes
        weighted_sums = multiply_add(slopes, load(space.derivatives, offset), weighted_sums)
    means = weighted_sums / slope_sums
    for offset in range(0, n * LANES, LANES):
        factors = (load(space.derivatives, offset) - means) * load(space.distances, offset)
        store(space.derivatives, offset, factors)
        accumulate_vector(space.candidate_sums, offset, factors)
    return means
