"""The intrinsic dimension of rows, which decides how many of them a tree skips."""

import math

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.threads import serial_blas

_MIN_ROWS = 256
_SAMPLED_ROWS = 768  # An integer stride gives up to twice as many.
_SAMPLED_QUERIES = 32
_NEAR_RANK = 2
_FAR_RANK = 16


def can_estimate_dimension(n: int, p: int, ctx: Context) -> bool:
    """Whether `n` rows of `p` columns suit this module, and their sample fits in memory."""
    sample_bytes = 2 * _SAMPLED_ROWS * 8 * (p + _SAMPLED_QUERIES)
    return ctx.xp is np and n > _MIN_ROWS and 2 * sample_bytes <= ctx.memory


def has_dominant_columns(X: np.ndarray) -> bool:
    """A quick sign of a low dimension: three columns hold most of a sample's squared ranges."""
    sample = X[:: len(X) // 8].astype(float)
    ranges = np.sort(sample.max(axis=0) - sample.min(axis=0))
    with np.errstate(under="ignore"):
        squares = ranges * ranges
    return bool(squares[-3:].sum() > 10 * squares[:-3].sum())


def estimate_dimension(X: np.ndarray) -> int:
    """Estimate the dimension of `X` `(n, p)` from how neighbourhoods grow in a sample."""
    n, p = X.shape
    rows = X[:: max(1, n // _SAMPLED_ROWS)].astype(float)
    with serial_blas(), np.errstate(all="ignore"):
        rows -= np.sort(rows[::_SAMPLED_QUERIES], axis=0)[len(rows) // _SAMPLED_QUERIES // 2]
        norms = np.vecdot(rows, rows)
        query_slice = slice(None, None, len(rows) // _SAMPLED_QUERIES)
        sums = (-2 * rows[query_slice]) @ rows.T
        sums += norms
        sums.sort(axis=1)
        # Rank 0 is the query itself. Sums below the product's rounding error count as equal.
        query_norms = norms[query_slice, None]
        ranked_sums = sums[:, [_NEAR_RANK, _FAR_RANK]] + query_norms
        log_sums = np.log(np.maximum(ranked_sums, 1e-14 * query_norms) + 1e-300)
        # The distance to neighbour k grows as k^(1/dimension).
        log_growth = float(np.mean(log_sums[:, 1] - log_sums[:, 0])) / 2
    if not log_growth > 1e-3:
        return p
    # Estimates from small samples are a fifth too low.
    return max(1, min(p, math.ceil(1.25 * math.log(_FAR_RANK / _NEAR_RANK) / log_growth)))
