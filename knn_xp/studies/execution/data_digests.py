"""Digests of arrays, by which a checkpoint identifies its data."""

import hashlib
from collections.abc import Iterable

import numpy as np

from knn_xp.backend import Array, to_host
from knn_xp.backend.sparse import is_sparse
from knn_xp.backend.tiles import tiles

_TILE_VALUES = 2**16


def digest_arrays(matrices: Iterable[Array]) -> str:
    """Return a hash of the shapes and values of `matrices`, whatever their dtypes and devices."""
    hasher = hashlib.sha256()
    for matrix in matrices:
        hasher.update(repr(tuple(matrix.shape)).encode())
        if is_sparse(matrix):
            csr = matrix.matrix()
            columns = (array[:, None] for array in (csr.indptr, csr.indices, csr.data))
            hasher.update(digest_arrays(columns).encode())
            continue
        for tile in tiles(matrix.shape[0], _TILE_VALUES // matrix.shape[1]):
            hasher.update(np.ascontiguousarray(to_host(matrix[tile, :]), "<f8").data)
    return hasher.hexdigest()[:16]
