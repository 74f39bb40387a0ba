"""The definition of distance: the sums that order neighbours, from direct differences.

The *sum* of two rows a and b is Σ|a − b|^power over the columns, in float64 and from left to
right. For an infinite power it is the largest |a − b|.
"""

import math

import numpy as np

from knn_xp.backend import Array, namespace
from knn_xp.backend.arrays import float64


def compute_sums(a: Array, b: Array, power: float) -> Array:
    """Return Σ|a − b|^power over the last axis. The other axes broadcast.

    All the differences are in memory at once.
    """
    return sum_powers(float64(a) - float64(b), power)


def sum_powers(differences: Array, power: float) -> Array:
    """Return Σ|differences|^power over the last axis. The float64 input is overwritten."""
    xp = namespace(differences)
    with np.errstate(over="ignore", under="ignore"):
        terms = _compute_terms(differences, power)
        if power == math.inf:
            return xp.max(terms, axis=-1)
        if xp is np and terms.shape[-1] > 8:
            # NumPy reorders the terms of a sum, but never those of a subtraction.
            return 0 - np.subtract.reduce(terms, axis=-1, initial=0)
        total = terms[..., 0]
        for column in range(1, terms.shape[-1]):
            total = total + terms[..., column]
        return total


def compute_pairwise_sums(X: Array, queries: Array, power: float) -> Array:
    """Return the sums `(batch, m, n)` of all queries and rows, accumulated column by column."""
    xp = namespace(X)
    if queries.shape[1] > 4 * X.shape[1] and X.shape[2] > 8:
        # Array loops are fastest with the longer axis innermost.
        return compute_pairwise_sums(queries, X, power).mT
    total = None
    with np.errstate(over="ignore", under="ignore"):
        for column in range(X.shape[-1]):
            row_values = xp.astype(X[:, None, :, column], xp.float64)  # a contiguous copy
            terms = _compute_terms(float64(queries[:, :, None, column]) - row_values, power)
            if total is None:
                total = terms
            elif power == math.inf:
                total = xp.maximum(total, terms)
            else:
                total += terms
    return total


def _compute_terms(differences: Array, power: float) -> Array:
    """Return |differences|^power. The input may be overwritten."""
    if power == 2:
        differences *= differences
        return differences
    if isinstance(differences, np.ndarray):
        magnitudes = np.abs(differences, out=differences)
    else:
        magnitudes = abs(differences)
    return magnitudes if power in (1, math.inf) else magnitudes**power
