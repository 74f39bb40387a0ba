"""Small array operations that the kernels of several models share."""

from typing import Any

import numba

from knn_xp.backend import Array
from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.vectors.simd import LANES, load, splat, store


# This is inlined before typing, because without reference counting a function cannot return a view.
@numba.njit(inline="always")
def get_member(array: Array, member: int) -> Array:
    """Return `array[member]`, or `array[0]` if the whole batch shares it."""
    return array[min(member, len(array) - 1)]


@inline
def pad_length(length: int) -> int:
    """Round `length` up to a whole number of vectors."""
    return (length + LANES - 1) // LANES * LANES


@inline
def fill_zeros(array: Array) -> None:
    """Zero a contiguous array of whole vectors."""
    for offset in range(0, array.size, LANES):
        store(array, offset, splat(0.0))


@inline
def accumulate_vector(array: Any, offset: int, values: Any) -> None:
    """Add the vector `values` to `array`, starting at element `offset`."""
    store(array, offset, load(array, offset) + values)
