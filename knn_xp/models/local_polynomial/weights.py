"""The weight of each row in a polynomial that is fitted around a query, for many queries."""

import math
from itertools import pairwise

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.linalg.orthogonal import orthonormalize_rows

# A window determines no slope if its standard deviation is below this fraction of its distance
# from the query, or so small in absolute terms that its square has lost digits to underflow.
_RELATIVE_TOLERANCE = 1e-7
_ABSOLUTE_TOLERANCE = 1e-150
# If some terms are collinear, and their variances differ by more than this ratio, they are sorted.
_MAX_VARIANCE_RATIO = 1e4
# Rounding errors grow with the magnitude of the terms that cancel. Each of these magnitudes that
# is exceeded calls for one step of iterative refinement.
_REFINEMENT_THRESHOLDS = (1e3, 1e9, 1e11, 1e12, 1e13)


def compute_monomials(differences: Array, degree: int, ctx: Context) -> Array:
    """Return the monomials of degree 1 and above, up to a scale for each query.

    `differences` `(batch, m, p, n)` holds rows minus queries. The result is `(batch, m, terms, n)`.
    """
    if degree < 2:
        return differences
    xp = ctx.xp
    p = differences.shape[2]
    max_abs = xp.max(abs(differences), axis=(2, 3), keepdims=True)
    blocks = [differences / xp.where(max_abs > 0, max_abs, 1.0)]
    last_features = np.arange(p)
    for _ in range(1, degree):
        # Each monomial is one of the previous degree times its last feature, or a later feature.
        previous_terms, last_features = np.nonzero(last_features[:, None] <= np.arange(p))
        block = xp.take(blocks[-1], ctx.asarray(previous_terms), axis=2)
        block *= xp.take(blocks[0], ctx.asarray(last_features), axis=2)
        blocks.append(block)
    return xp.concat(blocks, axis=2)


def compute_smoother_weights(
    window_weights: Array, terms: Array, p: int, degree: int, ctx: Context
) -> Array:
    """Return each row's weight `(batch, m, n)` in the local fit's value at the query.

    `window_weights` w `(batch, m, n)` sum to 1, and `terms` t come from `compute_monomials`. With
    t̄ and S their weighted mean and covariance, the result is w (1 − t̄' S⁻¹ (t − t̄)).
    """
    if degree == 0:
        return window_weights
    xp = ctx.xp
    batch, m, n = window_weights.shape
    term_count = terms.shape[2]
    terms = xp.reshape(xp.broadcast_to(terms, (batch, m, term_count, n)), (-1, term_count, n))
    window_weights = xp.reshape(window_weights, (-1, 1, n))
    root_weights = xp.sqrt(window_weights)
    mean = terms @ window_weights.mT
    deviations = terms - mean
    deviations *= root_weights
    variances = xp.vecdot(deviations, deviations)
    tolerance = _RELATIVE_TOLERANCE * xp.sqrt(variances + mean[:, :, 0] ** 2) + _ABSOLUTE_TOLERANCE

    transform, _, null_vectors = orthonormalize_rows(deviations, tolerance, ctx)
    order = None
    if null_vectors is not None:
        order = _order_by_variance(variances, tolerance, p, degree, ctx)
    if order is not None:
        terms = gather(terms, order)
        mean = gather(mean, order)
        deviations = gather(deviations, order)
        variances = gather(variances, order)
        tolerance = gather(tolerance, order)
        transform, _, null_vectors = orthonormalize_rows(deviations, tolerance, ctx)

    def compute_correction(coef: Array) -> Array:
        """Return w·coef'(t − t̄), for `coef` `(windows, 1, terms)`."""
        # NumPy is slow at matrix products with an inner dimension of 1.
        correction = coef @ deviations if term_count > 1 else coef * deviations
        correction *= root_weights
        # It sums to zero, except for rounding errors that very unequal weights magnify.
        correction -= window_weights * xp.sum(correction, axis=2, keepdims=True)
        return correction

    adjusted_mean = mean
    if null_vectors is not None:
        adjusted_mean = _adjust_for_minimum_norm(mean, null_vectors, p, degree, ctx)
    coef = (transform @ adjusted_mean).mT @ transform
    weights = window_weights - compute_correction(coef)

    # Where only light rows determine a term, the heavy rows' weights lose digits to cancellation.
    # The weights then fail to reproduce the terms, and each refinement restores some digits.
    growth = float(xp.max(abs(coef[:, 0, :]) * xp.sqrt(variances)))
    for threshold in _REFINEMENT_THRESHOLDS:
        if growth > threshold:
            residual = (terms - mean) @ weights.mT + adjusted_mean
            weights = weights - compute_correction((transform @ residual).mT @ transform)
    return xp.reshape(weights, (batch, m, n))


def _split_by_degree(p: int, degree: int) -> list[slice]:
    """Return the slice of the terms of each degree from 1 to `degree`."""
    boundaries = [math.comb(p + power, power) - 1 for power in range(degree + 1)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def _order_by_variance(
    variances: Array, tolerance: Array, p: int, degree: int, ctx: Context
) -> Array | None:
    """Return indices `(windows, terms)` that sort each degree by decreasing variance.

    The result is None if the variances are similar. Otherwise, a term that is expressed through a
    far smaller one would give it a huge coefficient. The null vectors would then be nearly
    parallel, and rounding would decide which fit has the minimum norm.
    """
    xp = ctx.xp
    blocks = _split_by_degree(p, degree)
    nonzero_variances = xp.where(variances > tolerance**2, variances, xp.inf)
    for block in blocks:
        lower_limit = xp.max(variances[:, block], axis=1) / _MAX_VARIANCE_RATIO
        if bool(xp.any(lower_limit > xp.min(nonzero_variances[:, block], axis=1))):
            break
    else:
        return None
    orders = [block.start + xp.argsort(-variances[:, block], axis=1) for block in blocks]
    return xp.concat(orders, axis=1)


def _adjust_for_minimum_norm(
    mean: Array, null_vectors: Array, p: int, degree: int, ctx: Context
) -> Array:
    """Return the vector whose product with any fit's coefficients is `mean` times the preferred's.

    The preferred fit minimises the norm of the coefficients of the highest degree, then of the
    next, and so on. Row i of `null_vectors` is a combination of the terms up to i that vanishes in
    the window, or zeros.
    """
    xp = ctx.xp
    mean = xp.asarray(mean, copy=True)
    for block in _split_by_degree(p, degree):
        leading = null_vectors[:, block, block]
        norms = xp.linalg.vector_norm(leading, axis=2)
        transform = orthonormalize_rows(leading, _RELATIVE_TOLERANCE * norms, ctx).transform
        components = transform @ (null_vectors[:, block, :] @ mean)
        mean[:, block, :] -= (transform @ leading).mT @ components
    return mean
