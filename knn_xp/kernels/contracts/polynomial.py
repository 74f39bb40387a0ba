"""The passes over the rows of polynomial least squares. `linalg` has the portable versions."""

from typing import Protocol

import numpy as np

from knn_xp.backend import Array, Context

type BasisArrays = tuple[Array, Array, Array]
"""A polynomial basis: centres and scales `(batch | 1, p)`, and the recipe `(terms, 3)`.

A term is the product of the two earlier terms that its row of the recipe names or, if the third
entry is not negative, twice that product minus that term. The Newton basis of one feature has a
centre and a scale for each degree. A linear basis has no constant term if its recipe starts with
`NO_CONSTANT`.
"""

NO_CONSTANT = -2

type FitData = tuple[Array, ...]
"""X `(batch | 1, n, p)`, y `(batch | 1, n, targets)`, the weights `(batch | 1, n)` or None, and the
offset `(batch | 1, 1, targets)` to subtract from y."""


class PolynomialKernel(Protocol):
    """A *transform* `(batch, terms, terms)` takes the basis to orthonormal functions ψ."""

    def supports_arrays(self, arrays: tuple[Array, ...], column_count: int, ctx: Context) -> bool:
        """Return True for X and y in `arrays`, with `column_count` terms and targets in all."""

    def prepare_arrays(self, *arrays: Array) -> tuple[Array, ...]:
        """Convert `arrays` once, so that several calls of `compute_residuals` do not copy them."""

    def compute_extent(
        self, X: Array, weights: Array | None, mean_factor: Array, ctx: Context
    ) -> Array:
        """Return each column's minimum, maximum and Σ `mean_factor`·w·x, `(3, batch, p)`."""

    def factorise_design(
        self,
        data: FitData,
        basis: BasisArrays,
        tolerance: Array,
        ctx: Context,
        penalty: Array = None,
    ) -> tuple[Array, Array] | None:
        """Return the transform, and the coordinates of y on ψ, `(batch, terms, targets)`.

        Returns None if any member's terms are nearly collinear, given the rounding error
        `tolerance` `(batch | 1, terms)` of each. The columns of `penalty`
        `(batch | 1, terms, any)` are further rows of the design, with targets of zero.
        """

    def compute_residuals(
        self,
        data: FitData,
        basis: BasisArrays,
        solution: tuple[Array, ...],
        rows: slice,
        out: tuple[Array, ...],
        ctx: Context,
    ) -> tuple[Array, Array]:
        """Fill `rows` of `out`, which holds the leverages, the fitted values and the residuals.

        `solution` holds the transform, the coefficients and the scale of y. Returns the correction
        to the coefficients `(batch, targets, terms)`, and Σ w (residual / scale)².
        """

    def compute_sums(
        self,
        points: Array,
        basis: BasisArrays,
        solution: tuple[Array, ...],
        term_counts: np.ndarray,
        centre: Array,
        group_count: int,
        with_variance: bool,
        ctx: Context,
    ) -> Array:
        """Return Σe, Σe² and, if `with_variance`, Σ‖ψ‖², `(groups, 2 | 3, m, settings)`.

        The sums are over each group's members, and e = prediction − `centre`. `points` is
        `(groups | 1, m, p)` and `centre` is `(groups | 1, m, settings)`. `solution` holds the
        transform, the coordinates and the offset. Setting s uses the first `term_counts[s]` of ψ.
        """


class CpuPolynomialKernel(PolynomialKernel, Protocol):
    def evaluate_combinations(
        self, points: Array, basis: BasisArrays, coef: Array, factors: Array = None
    ) -> Array:
        """Return `coef @ terms` at `points` `(batch | 1, m, p)`, or `factors @` its squares."""

    def compute_shrunk_sums(
        self,
        points: Array,
        basis: BasisArrays,
        solution: tuple[Array, ...],
        shrinkage: Array,
        variance_factors: Array,
        centre: Array,
        group_count: int,
    ) -> Array:
        """`compute_sums`, with the coordinates times `shrinkage` `(batch | 1, settings, terms)`.

        The third sum is of `variance_factors @ ψ²`, and is omitted if `variance_factors` is None.
        """


class CudaPolynomialKernel(PolynomialKernel, Protocol):
    def fit_unweighted(
        self, X: Array, y: Array, degree: int, recipe: np.ndarray, ctx: Context
    ) -> tuple[BasisArrays, tuple[Array, ...]] | None:
        """Return the `basis` and `solution` for `compute_sums`, or None as `factorise_design` does.

        `X` is float64 `(batch, n, p)`, and `y` is `(batch, n, 1)`.
        """

    def compute_sums(
        self,
        points: Array,
        basis: BasisArrays,
        solution: tuple[Array, ...],
        term_counts: np.ndarray,
        centre: Array,
        group_count: int,
        with_variance: bool,
        ctx: Context,
        variance: float = 1.0,
    ) -> Array:
        """As on a CPU, but the third sum is multiplied by the noise `variance`."""
