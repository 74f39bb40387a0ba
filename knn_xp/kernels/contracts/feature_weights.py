"""The part of a feature-weight gradient that visits every pair of a query and a candidate.

`models.knn.feature_weights.surrogate` defines D, P, S, B and M, and is the portable version.
"""

from typing import NamedTuple, Protocol

from knn_xp.backend import Array

KERNEL_POWER = 8
EXCLUDED_DISTANCE = 1e12
"""The distance of a pair that is left out. Its P is negligible, and does not underflow."""
MIN_KERNEL_SUM = 1e-30
"""Divides in place of 0 if all of a query's candidates have a sample weight of 0."""


class PairTerms(NamedTuple):
    """The queries are the first of the n candidates. A batch axis may have length 1."""

    query_factors: Array  # (batch, queries, p + 2)
    candidate_factors: Array  # (batch, n, p + 2): D is the product of these two.
    targets: Array  # (batch, n, width)
    weighted_targets: Array  # (batch, n, width + 1): the last column is the sample weight.
    groups: Array  # (batch, n, 1), or None if each row is a group. Pairs in a group are left out.
    k: Array  # (batch, 1) integers
    # Candidate j is in subset j % `subset_count`, if each subset can have as many. The bandwidth is
    # the value of rank k, from 0, among the minimum distances of the subsets.
    subset_count: int


class PairSums(NamedTuple):
    """Sums over pairs, with F_ij = S_ij (B_ij − M_i) / D_ij. Only the first needs no gradient."""

    residuals: Array  # (batch, queries, width)
    mean_derivatives: Array = None  # (batch, queries, 1): M
    query_sums: Array = None  # (batch, queries, p + 2): F times `candidate_factors`
    candidate_sums: Array = None  # (batch, 1, n): F summed over the queries


class SurrogateKernel(Protocol):
    def sum_pairs(self, terms: PairTerms, *, with_gradient: bool) -> PairSums:
        """Return the sums for all the queries."""
