"""A hash of each query's values, for random draws that depend on nothing but the query."""

import numpy as np

from knn_xp.backend import Array, namespace, to_host
from knn_xp.backend.arrays import float64
from knn_xp.backend.copies import hashes, sparse_hashes
from knn_xp.backend.sparse import is_sparse, with_values

# Back ends round a study's random points differently, so only these leading bits are hashed.
_HASHED_BITS = 20


def hash_queries(queries: Array, *, is_pairwise: bool) -> np.ndarray:
    """Return a 64-bit hash `(batch, m)` of each query, which holds distances if `is_pairwise`."""
    if is_pairwise and not is_sparse(queries):
        # Precomputed distances come in the order of the rows, which must not matter.
        queries = namespace(queries).sum(float64(queries), axis=2, keepdims=True)
    if not is_sparse(queries):
        return hashes(np.moveaxis(_round_to_hashed_bits(to_host(queries)), 2, 0))
    rows = queries.matrix()
    rounded_rows = with_values(rows, _round_to_hashed_bits(rows.data))
    return sparse_hashes(rounded_rows).reshape(queries.shape[:2])


def _round_to_hashed_bits(values: np.ndarray) -> np.ndarray:
    """Integers are exact on every back end, so they keep all their bits."""
    values = values.astype(float)
    mantissas, exponents = np.frexp(values)
    rounded = np.ldexp(np.round(mantissas * 2**_HASHED_BITS), exponents - _HASHED_BITS)
    return np.where(values == np.round(values), values, rounded)
