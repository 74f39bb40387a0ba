"""A few queries, searched first, show whether most queries tie and how long their lists must be.

Every probe only selects between methods that give the same estimates.
"""

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.sparse import is_sparse

_PROBE_QUERY_COUNT = 24
# With fewer queries, a probe costs a large part of what it can save.
_MIN_QUERY_COUNT = 256
_SAMPLED_ROW_COUNT = 256
_SAMPLED_COLUMN_COUNT = 16
# A column is discrete if at least this fraction of its sampled values repeat another.
_MIN_REPEATED_FRACTION = 0.125


def select_probe_queries(queries: Array, ctx: Context) -> Array:
    """Return evenly spaced `queries` `(batch | 1, m, p)`, or None if a probe would not pay."""
    m = queries.shape[1]
    if ctx.xp is not np or is_sparse(queries) or m < _MIN_QUERY_COUNT:
        return None
    return queries[:, :: m // _PROBE_QUERY_COUNT, :]


def has_discrete_columns(X: np.ndarray) -> bool:
    """Return whether values repeat often in every sampled column of `X` `(n, p)`."""
    step = max(1, len(X) // _SAMPLED_ROW_COUNT)
    ordered = np.sort(X[::step, :_SAMPLED_COLUMN_COUNT].T)
    repeat_counts = np.count_nonzero(ordered[:, 1:] == ordered[:, :-1], axis=1)
    return bool(np.all(repeat_counts >= _MIN_REPEATED_FRACTION * ordered.shape[1]))
