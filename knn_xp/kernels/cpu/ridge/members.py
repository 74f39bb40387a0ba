"""Arrays of vectors whose lanes are consecutive members of a batch, and runs of four vectors."""

from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.vectors.lanes import multiply_add
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, store, to_bitmask

_ALL_LANES = 2**LANES - 1
_LANE_INDICES = np.arange(LANES, dtype=np.int64)


@inline
def list_members(first_member: int, batch: int) -> Any:
    """Return the member of each lane. Lanes beyond the batch repeat its last member."""
    return min(load(_LANE_INDICES, 0) + first_member, batch - 1)


@inline
def is_within(values: Any, limit: float) -> bool:
    """Return whether every lane of `values` is at most `limit`. NaN fails."""
    return to_bitmask(abs(values) <= limit) == _ALL_LANES


@inline
def read_vector(vectors: Any, index: int) -> Any:
    return load(vectors, LANES * index)


@inline
def write_vector(vectors: Any, index: int, value: Any) -> None:
    store(vectors, LANES * index, value)


@inline
def create_four_zeros() -> Any:
    return splat(0.0), splat(0.0), splat(0.0), splat(0.0)


@inline
def read_four(vectors: Any, index: int, stride: int) -> Any:
    return (
        read_vector(vectors, index),
        read_vector(vectors, index + stride),
        read_vector(vectors, index + 2 * stride),
        read_vector(vectors, index + 3 * stride),
    )


@inline
def write_four(vectors: Any, index: int, values: Any) -> None:
    """Write four consecutive vectors."""
    write_vector(vectors, index, values[0])
    write_vector(vectors, index + 1, values[1])
    write_vector(vectors, index + 2, values[2])
    write_vector(vectors, index + 3, values[3])


@inline
def add_multiples(sums: Any, values: Any, factor: Any) -> Any:
    """Return `sums + factor * values`, for four of each and one vector `factor`."""
    return (
        multiply_add(values[0], factor, sums[0]),
        multiply_add(values[1], factor, sums[1]),
        multiply_add(values[2], factor, sums[2]),
        multiply_add(values[3], factor, sums[3]),
    )


@inline
def add_products(sums: Any, left: Any, right: Any) -> Any:
    """Return `sums + left * right`, for four of each."""
    return (
        multiply_add(left[0], right[0], sums[0]),
        multiply_add(left[1], right[1], sums[1]),
        multiply_add(left[2], right[2], sums[2]),
        multiply_add(left[3], right[3], sums[3]),
    )


@inline
def scale_four(values: Any, factor: Any) -> Any:
    return values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor
