"""Locally weighted polynomials. The portable implementation is that of the kernel smoothers."""

import math
from typing import NamedTuple, Protocol, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members

# A term whose spread in a window is below this fraction of its size determines no coefficient.
MIN_RELATIVE_SPREAD = 2e-7
# A pivot is accepted if its square root is at least this fraction of the magnitudes that cancelled
# in it. Rounding then costs at most six digits.
MIN_RELATIVE_PIVOT = 1e-3
# Gaussian weights below 2**MIN_WEIGHT_EXPONENT become zero, so that no product is subnormal. They
# are negligible beside a pivot of MIN_PIVOT.
MIN_WEIGHT_EXPONENT = -430.0
MIN_PIVOT = 1e-100
# Monomials stay within float64 if the farthest row is within this factor of the largest bandwidth.
MAX_DISTANCE_RATIO = 1e12


class LocalPolynomialRequest(NamedTuple):
    """Polynomials fitted around `points`, with the weights of `backend.weights`.

    A *cell* is one member of the batch, one point and one bandwidth. Its channels are, in order:

    1. The fit's value for each target, minus `centre` if that is given.
    2. The square of that difference, if `centre` is given.
    3. The weight of the point's own row in the fit, if `with_leverage`.
    4. Σw²σ², if `variances` is given.

    Kernels solve the normal equations in powers of the offset from the nearest row. That row has
    the largest weight and adds nothing to the higher moments, so a line in one feature loses no
    digits however unequal the weights are. If no term varies in a window, the fit is its mean. A
    cell is declined if it is ill-conditioned, has an intermediate rank, or nears the limits of
    float64.
    """

    X: Array  # (batch | 1, n, p)
    y: Array  # (batch | 1, n, targets)
    weights: Array  # (batch | 1, n), at most 1; or None
    variances: Array  # (batch | 1, n), or None
    points: Array  # (groups | 1, m, p)
    # (1, m), or None: the row that each point is. That row is left out, unless `with_leverage`.
    point_rows: Array
    centre: Array  # (groups | 1, m, bandwidths), for one target; or None
    bandwidths: tuple[float, ...]
    weight_function: str  # One of `WINDOW_FUNCTIONS`.
    degree: int
    group_count: int
    replicate_count: int = 1
    with_leverage: bool = False

    @property
    def target_count(self) -> int:
        return self.y.shape[2]

    @property
    def term_count(self) -> int:
        return math.comb(self.X.shape[2] + self.degree, self.degree)

    @property
    def operations_per_point(self) -> int:
        """An estimate of a kernel's operation count for one member at one point."""
        _, n, p = self.X.shape
        product_count = self.term_count * (self.term_count + self.target_count)
        return len(self.bandwidths) * n * (16 + p + product_count)

    @property
    def channel_count(self) -> int:
        optional = (self.centre is not None, self.with_leverage, self.variances is not None)
        return self.target_count + optional.count(True)

    @property
    def distance_unit(self) -> float:
        """A power of two near the largest bandwidth. Dividing by it is exact, so ties remain."""
        _, exponent = np.frexp(max(self.bandwidths))
        return float(np.ldexp(0.5, exponent))

    def select_tile(self, groups: slice, points: slice) -> Self:
        """Return the request for a slice of the groups, at a slice of the points."""
        batch_slice = slice(groups.start * self.replicate_count, groups.stop * self.replicate_count)
        return self._replace(
            X=members(self.X, batch_slice),
            y=members(self.y, batch_slice),
            weights=members(self.weights, batch_slice),
            variances=members(self.variances, batch_slice),
            points=_select_points(self.points, groups, points),
            point_rows=_select_points(self.point_rows, groups, points),
            centre=_select_points(self.centre, groups, points),
            group_count=groups.stop - groups.start,
        )


class LocalPolynomialKernel(Protocol):
    def supports_request(self, request: LocalPolynomialRequest, ctx: Context) -> bool:
        """Return True if `compute_sums` can take `request`."""

    def get_max_operations(self, ctx: Context) -> int:
        """Return the most operations for one call of `compute_sums`, which Ctrl-C cannot stop."""

    def compute_sums(self, request: LocalPolynomialRequest, ctx: Context) -> tuple[Array, Array]:
        """Return the sums over each group's members, and a mask of the cells that they omit.

        The sums are `(groups, m, bandwidths, channels)`, and the mask is `(batch, m, bandwidths)`.
        """


def list_monomial_factors(p: int, degree: int) -> np.ndarray:
    """Return, for each monomial in order of degree, the earlier monomial and feature it multiplies.

    The result is `(terms, 2)`. Its first row stands for the constant.
    """
    factors = [(0, 0)]
    previous_degree_terms = range(1)
    for _ in range(degree):
        for term in previous_degree_terms:
            last_feature = factors[term][1]
            factors.extend((term, feature) for feature in range(last_feature, p))
        previous_degree_terms = range(previous_degree_terms.stop, len(factors))
    return np.array(factors)


def _select_points(array: Array, groups: slice, points: slice) -> Array:
    return None if array is None else members(array, groups)[:, points, ...]
