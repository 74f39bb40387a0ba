"""A smooth surrogate of kNN's leave-one-out squared error, with its gradient.

For squared weights θ, query i is at D_ij = Σ θ (x_i − x_j)² + offset from candidate j, and its
bandwidth h_i is that of neighbour k + 1. Candidate j is a neighbour to the degree

    P_ij = 1 / (1 + (D_ij / h_i)⁸),

and the prediction is the mean of the targets, weighted by P and by the sample weights. Like kNN,
and unlike a softmax of fixed temperature, this adapts to the density around each query.

With S = P (1 − P), dP_ij = −8 S_ij (d log D_ij − d log h_i). The derivative of an order statistic
jumps at ties, so h_i is differentiated as if it held Σ_j P_ij constant: d log h_i is the mean of
d log D_ij under S. If B_ij is the derivative of half the squared error by P_ij, and M_i its mean
under S, the gradient is therefore −8 Σ_ij S_ij (B_ij − M_i) d log D_ij.
"""

from typing import NamedTuple

from knn_xp.backend import Array, Context
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.feature_weights import (
    EXCLUDED_DISTANCE,
    KERNEL_POWER,
    MIN_KERNEL_SUM,
    PairSums,
    PairTerms,
    SurrogateKernel,
)
from knn_xp.models.knn.feature_weights.sample import Sample

BYTES_PER_PAIR = 48
"""The working memory of portable code for one query and one candidate."""
MAX_UNSHUFFLED_ROWS = 256
"""More candidates than this must come from `shuffle_sample`."""

_MIN_SUBSET_COUNT = 128
# Keeps the logarithm of a distance between equal rows finite, and above its rounding error. The
# squared weights have a sum of 1.
_DISTANCE_OFFSET = 1e-3


class Parameters(NamedTuple):
    """The arguments of the surrogate."""

    squared_weights: Array
    """`(batch, p)`."""
    k: Array
    """`(batch, 1)` integers, each less than the number of candidates."""


class Evaluation(NamedTuple):
    """Weighted means over the queries. Each is `(batch, 1)`, except `weight_gradient`."""

    loss: Array
    weight_gradient: Array = 0.0
    """`(batch, p)`: the derivative of half the loss by the logarithm of each squared weight."""
    k_gradient: Array = 0.0
    """The derivative of half the loss by log k."""


class Surrogate:
    """Predicts each of the first `query_count` rows of `candidates` from the others.

    `kernel` replaces the portable sums over pairs, unless it is None.
    """

    def __init__(
        self,
        candidates: Sample,
        query_count: int,
        ctx: Context,
        kernel: SurrogateKernel | None = None,
    ) -> None:
        self._candidates = candidates
        self._query_count = query_count
        self._ctx = ctx
        self._kernel = kernel
        self._squares = candidates.X * candidates.X
        targets = candidates.weights * candidates.targets
        weights = ctx.xp.broadcast_to(candidates.weights, (*targets.shape[:2], 1))
        self._weighted_targets = ctx.xp.concat([targets, weights], axis=2)
        x_batch, n, p = candidates.X.shape
        self._candidate_factors = ctx.empty((max(x_batch, targets.shape[0]), n, p + 2))
        self._candidate_factors[:, :, :p] = candidates.X
        self._candidate_factors[:, :, p + 1] = 1.0

    def compute_loss(self, parameters: Parameters, *, with_gradient: bool) -> Evaluation:
        ctx = self._ctx
        terms = self._create_terms(parameters)
        if self._kernel is not None:
            sums = self._kernel.sum_pairs(terms, with_gradient=with_gradient)
            return self._reduce_sums(sums, slice(0, self._query_count), parameters)
        batch, candidate_count, _ = terms.candidate_factors.shape
        tile_size = ctx.tile_bytes // (BYTES_PER_PAIR * batch * candidate_count)
        parts = [
            self._reduce_sums(_sum_pairs(terms, rows, with_gradient, ctx), rows, parameters)
            for rows in tiles(self._query_count, tile_size)
        ]
        return Evaluation._make(sum(others, first) for first, *others in zip(*parts, strict=True))

    def _create_terms(self, parameters: Parameters) -> PairTerms:
        xp = self._ctx.xp
        candidates = self._candidates
        _, n, p = candidates.X.shape
        queries = slice(0, self._query_count)

        # D_ij = (−2 θ x_i, 1, |x_i|² + offset) · (x_j, |x_j|², 1)
        squared_norms = self._squares @ parameters.squared_weights[:, :, None]
        candidate_factors = self._candidate_factors
        candidate_factors[:, :, p : p + 1] = squared_norms
        query_columns = [
            -2 * parameters.squared_weights[:, None, :] * candidates.X[:, queries, :],
            candidate_factors[:, queries, p + 1 :],
            squared_norms[:, queries, :] + _DISTANCE_OFFSET,
        ]
        # Sorting many candidates would take longer than the rest of a step, so bandwidths come from
        # the minima of subsets. The rows are shuffled, so a subset seldom has two of the k nearest.
        subset_size = n // _MIN_SUBSET_COUNT if n > MAX_UNSHUFFLED_ROWS else 1
        return PairTerms(
            query_factors=xp.concat(query_columns, axis=2),
            candidate_factors=candidate_factors,
            targets=candidates.targets,
            weighted_targets=self._weighted_targets,
            groups=candidates.groups,
            k=parameters.k,
            subset_count=n // subset_size,
        )

    def _reduce_sums(self, sums: PairSums, rows: slice, parameters: Parameters) -> Evaluation:
        """Return the contribution of the queries at `rows` to the means."""
        xp = self._ctx.xp
        queries = self._candidates.slice_rows(rows)
        scale = 1 / self._query_count
        loss = scale * xp.sum(queries.weights * sums.residuals**2, axis=(1, 2))[:, None]
        if sums.query_sums is None:
            return Evaluation(loss)

        # Σ_ij F_ij (x_i − x_j)² for each column, without forming the differences.
        p = queries.X.shape[2]
        query_terms = sums.query_sums[:, :, p + 1 :] * queries.X - 2 * sums.query_sums[:, :, :p]
        gradient = xp.sum(query_terms * queries.X, axis=1)
        gradient += (sums.candidate_sums @ self._squares)[:, 0, :]
        k = xp.astype(parameters.k, xp.float64)
        return Evaluation(
            loss=loss,
            weight_gradient=-KERNEL_POWER * scale * parameters.squared_weights * gradient,
            k_gradient=scale * k * xp.sum(sums.mean_derivatives, axis=1),
        )


def _sum_pairs(terms: PairTerms, rows: slice, with_gradient: bool, ctx: Context) -> PairSums:
    """The portable `SurrogateKernel.sum_pairs`, for the queries at `rows`."""
    xp = ctx.xp
    distances = _compute_distances(terms, rows, ctx)
    kernel = distances * (1 / _compute_bandwidths(distances, terms, ctx))
    for _ in range(KERNEL_POWER.bit_length() - 1):  # far faster than `**`
        kernel *= kernel
    kernel += 1
    kernel = 1 / kernel  # P

    weighted_sums = kernel @ terms.weighted_targets
    kernel_sums = weighted_sums[:, :, -1:] + MIN_KERNEL_SUM
    predictions = weighted_sums[:, :, :-1] / kernel_sums
    residuals = predictions - terms.targets[:, rows, :]
    if not with_gradient:
        return PairSums(residuals)

    # B_ij = factors_i · w_j (y_j − prediction_i), as one matrix product.
    factors = terms.weighted_targets[:, rows, -1:] * residuals / kernel_sums
    offsets = xp.sum(factors * predictions, axis=2, keepdims=True)
    derivatives = xp.concat([factors, -offsets], axis=2) @ terms.weighted_targets.mT

    kernel *= 1 - kernel  # S
    mean_derivatives = (xp.vecdot(kernel, derivatives) / xp.sum(kernel, axis=2))[:, :, None]
    derivatives -= mean_derivatives
    derivatives *= kernel
    derivatives /= distances  # F
    return PairSums(
        residuals=residuals,
        mean_derivatives=mean_derivatives,
        query_sums=derivatives @ terms.candidate_factors,
        candidate_sums=xp.sum(derivatives, axis=1, keepdims=True),
    )


def _compute_distances(terms: PairTerms, rows: slice, ctx: Context) -> Array:
    """Return D `(batch, queries, candidates)`."""
    xp = ctx.xp
    distances = terms.query_factors[:, rows, :] @ terms.candidate_factors.mT
    if terms.groups is not None:
        return xp.where(terms.groups[:, rows, :] == terms.groups.mT, EXCLUDED_DISTANCE, distances)
    identity = xp.eye(rows.stop - rows.start, dtype=xp.float64, device=ctx.device)
    distances[:, :, rows] += EXCLUDED_DISTANCE * identity
    return distances


def _compute_bandwidths(distances: Array, terms: PairTerms, ctx: Context) -> Array:
    """Return h `(batch, queries, 1)`."""
    xp = ctx.xp
    batch, query_count, candidate_count = distances.shape
    subset_size = candidate_count // terms.subset_count
    if subset_size > 1:
        subsets = xp.reshape(
            distances[:, :, : subset_size * terms.subset_count],
            (batch, query_count, subset_size, terms.subset_count),
        )
        distances = xp.min(subsets, axis=2)
    ranks = xp.broadcast_to(terms.k[:, :, None], (batch, query_count, 1))
    return xp.take_along_axis(xp.sort(distances, axis=2, stable=False), ranks, axis=2)
