"""A well-conditioned basis of polynomials in the features, and its conversion to monomials.

*Raw* coefficients are those of the monomials in the features' own units, which users see.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, members
from knn_xp.backend.rounding import estimate_representation_error
from knn_xp.backend.scalars import whole_number
from knn_xp.kernels.contracts.polynomial import NO_CONSTANT, BasisArrays, PolynomialKernel
from knn_xp.linalg.monomials import build_factor_indices, build_recurrence_table, list_monomials
from knn_xp.linalg.rows import compute_extent

MAX_DEGREE = 100
MAX_TERMS = 10_000
# Up to this many terms, a fit with fewer rows than terms needs no algorithm of its own.
_MAX_NARROW_TERMS = 128
# The cap on the resolution of a varying feature, above degree 1 and with several features.
_MAX_POLYNOMIAL_RESOLUTION = 1e-8
# From this many rows, one NumPy call for each term costs less than a copy of each factor.
_MIN_ROWS_FOR_TERM_LOOP = 2048


def check_degree(name: str, value: object) -> int:
    """Return `value` as a valid degree. `name` is the parameter to name in an error."""
    degree = whole_number(name, value, 0)
    if degree > MAX_DEGREE:
        raise ValueError(f"{name}={degree} exceeds the limit; use {name} <= {MAX_DEGREE}.")
    return degree


def check_intercept(intercept: object, degree: int) -> None:
    if not isinstance(intercept, bool | np.bool_):
        raise ValueError(f"intercept={intercept!r} must be True or False.")
    if degree == 0 and not intercept:
        raise ValueError("degree=0 with intercept=False leaves nothing to fit; use degree >= 1.")


def count_terms(p: int, degree: int, intercept: bool = True) -> int:
    """Count the monomials in `p` features of total degree at most `degree`."""
    count = math.comb(p + degree, degree)
    if not intercept:
        count -= 1
    if degree > 1 and count > MAX_TERMS:
        raise ValueError(
            f"degree={degree} in {p} features gives {count:,} monomials, and the limit is "
            f"{MAX_TERMS:,}; use a lower degree or fewer features."
        )
    return count


def is_wide(n: int, term_count: int) -> bool:
    """Return True if a fit should work in the space of its `n` rows, not in that of its terms."""
    return term_count > max(n, _MAX_NARROW_TERMS)


@dataclass(frozen=True)
class PolynomialBasis:
    """One polynomial in `(x - centre) / scale` for each monomial, lowest total degree first.

    The terms are products of Chebyshev polynomials, which are nearly orthogonal over the range of
    the data, or else of plain powers. None exceeds 1 on the training rows.
    """

    degree: int
    has_intercept: bool
    is_chebyshev: bool
    centre: Array
    """`(batch, p)`."""
    scale: Array
    """`(batch, p)`."""
    resolution: Array
    """`(batch, p)`: the rounding error of each feature, as a fraction of its scale."""
    ctx: Context

    batched_fields: ClassVar[tuple[str, ...]] = ("centre", "scale", "resolution")
    """The names of the fields that have a batch axis."""

    @classmethod
    def from_rows(
        cls,
        X: Array,
        weights: Array | None,
        degree: int,
        intercept: bool,
        ctx: Context,
        kernel: PolynomialKernel | None = None,
        noise_widths: Array = None,
    ) -> Self:
        """Return the basis for `X` `(batch | 1, n, p)`, with `weights` `(batch | 1, n)`.

        `noise_widths` `(batch | 1, p)` are those of any rounding noise that was removed from `X`.
        """
        xp = ctx.xp
        _, n, p = X.shape
        low, high, mean = compute_extent(X, weights, ctx, kernel)
        is_chebyshev = intercept and degree > 1 and not is_wide(n, count_terms(p, degree))
        if is_chebyshev:
            centre = low / 2 + high / 2
        elif intercept and degree <= 1:
            centre = mean
        else:
            centre = xp.zeros_like(mean)

        max_abs = xp.maximum(-low, high)
        radius = xp.maximum(high - centre, centre - low)
        rounding_error = estimate_representation_error(X, weights, max_abs, radius, ctx)
        if noise_widths is not None:
            rounding_error = xp.maximum(rounding_error, noise_widths)
        is_varying = radius > rounding_error
        scale = xp.where(is_varying, radius, xp.where(max_abs > 0, max_abs, 1.0))

        resolution = rounding_error / scale
        if degree > 1:
            # Rounding can hide a relation among features, but not among the powers of one. The
            # allowance is capped, or coarse features would lose high terms that they determine.
            max_resolution = _MAX_POLYNOMIAL_RESOLUTION if p > 1 else 0.0
            resolution = xp.where(is_varying, xp.minimum(resolution, max_resolution), resolution)
        return cls(
            degree=degree,
            has_intercept=intercept,
            is_chebyshev=is_chebyshev,
            centre=centre,
            scale=scale,
            resolution=resolution,
            ctx=ctx,
        )

    @property
    def size(self) -> int:
        return count_terms(self.feature_count, self.degree, self.has_intercept)

    @property
    def feature_count(self) -> int:
        return self.centre.shape[1]

    @property
    def intercept_count(self) -> int:
        """1 with an intercept, else 0. It is the index of the first term that is not constant."""
        return 1 if self.has_intercept else 0

    @property
    def first_monomial(self) -> int:
        """The index of the first term in a table that always starts with the constant."""
        return 0 if self.has_intercept else 1

    @property
    def is_diagonal(self) -> bool:
        """True if each term but the constant is one feature, shifted and scaled."""
        return self.degree == 1

    @property
    def kernel_arrays(self) -> BasisArrays:
        """The basis in the form that kernels take."""
        recipe = build_recurrence_table(self.feature_count, self.degree)
        if not self.has_intercept:  # Kernels then take only degree 1.
            recipe = np.full_like(recipe[1:], NO_CONSTANT)
        return self.centre, self.scale, recipe

    def select_members(self, batch_slice: slice) -> Self:
        return self.map_arrays(lambda array: members(array, batch_slice))

    def map_arrays(self, function: Callable[[Array], Array]) -> Self:
        """Return a copy with `function` applied to each of `batched_fields`."""
        arrays = {name: function(getattr(self, name)) for name in self.batched_fields}
        return replace(self, **arrays)

    def shift_origin(self, origin: Array) -> Self:
        """Return the basis that gives at x what this centred one gives at x − `origin` `(1, p)`."""
        return replace(self, centre=self.centre + origin)

    def __call__(self, X: Array) -> Array:
        """Evaluate the basis at `X` `(batch | 1, n, p)`, as `(batch, terms, n)`."""
        _, n, p = X.shape
        table = self._build_power_table(X)
        has_products = p > 1 and self.degree > 1
        if self.ctx.xp is np and has_products and table.shape[0] * n >= _MIN_ROWS_FOR_TERM_LOOP:
            factor_indices = build_factor_indices(p, self.degree)[:, self.first_monomial :]
            return _multiply_term_by_term(table, factor_indices)
        return functools.reduce(operator.mul, self._iterate_factors(table))

    def estimate_rounding_errors(self) -> Array:
        """Return how far the rounding of the features may move each term, `(batch, terms)`."""
        return self._sum_over_factors(self.resolution)

    def compute_log_units(self) -> Array:
        """Return the logarithm of each monomial at x = `scale`, `(batch, terms)`."""
        return self._sum_over_factors(self.ctx.xp.log(self.scale))

    def to_raw_units(self, values: Array) -> Array:
        """Divide `values` `(batch, k, terms)` by each monomial at x = `scale`."""
        xp = self.ctx.xp
        powers = [self.scale**power for power in range(1, self.degree + 1)]
        table = xp.concat([xp.ones_like(self.scale[:, :1]), *powers], axis=1)
        for factor in self._iterate_factors(table):
            values = values / factor[:, None, :]
        return values

    def to_monomials(self, coef: Array) -> Array:
        """Convert `coef` `(batch, k, terms)` on this basis to the monomials in x / `scale`."""
        shift = self.centre / self.scale
        if self.is_chebyshev:
            return coef @ self.expand_terms(shift)
        if self.has_intercept and self.degree == 1:
            converted = self.ctx.xp.asarray(coef, copy=True)
            converted[:, :, :1] -= coef[:, :, 1:] @ shift[:, :, None]
            return converted
        return coef

    def to_raw_slopes(self, coef: Array) -> Array:
        """Convert `coef` `(batch, k, terms)` to raw coefficients, without the intercept."""
        if self.is_diagonal:
            return coef[:, :, self.intercept_count :] / self.scale[:, None, :]
        return self.to_raw_units(self.to_monomials(coef))[:, :, self.intercept_count :]

    def _build_power_table(self, X: Array) -> Array:
        """Return the powers, or Chebyshev polynomials, of each feature, `(batch, any, n)`.

        The order is that of `monomials.build_factor_indices`.
        """
        degree = self.degree
        batch, n, p = X.shape
        batch = max(batch, self.centre.shape[0])
        table_size = 1 + degree * p
        if degree == 1 and p > _MAX_NARROW_TERMS:
            # Wide rows keep their layout, since transposing them would cost more than the rest.
            table = self.ctx.empty((batch, n, table_size)).mT
        else:
            table = self.ctx.empty((batch, table_size, n))
        table[:, 0, :] = 1.0
        if degree == 0:
            return table

        powers = [table[:, :1, :]]
        powers += [table[:, start : start + p, :] for start in range(1, table_size, p)]
        x = powers[1]
        x[...] = float64(X).mT
        x -= self.centre[:, :, None]
        x /= self.scale[:, :, None]
        multiplier = 2 * x if self.is_chebyshev else x
        for power in range(2, degree + 1):
            product = multiplier * powers[power - 1]
            if self.is_chebyshev:
                product -= powers[power - 2]
            powers[power][...] = product
        return table

    def expand_terms(self, shift: Array) -> Array:
        """Return each term as a row of coefficients of monomials, `(batch, terms, terms)`."""
        ctx = self.ctx
        xp = ctx.xp
        batch, p = shift.shape
        # For each feature, row k holds T_k(u - shift), or else (u - shift)^k, in powers of u.
        univariate = ctx.zeros((batch, p, self.degree + 1, self.degree + 1))
        univariate[:, :, 0, 0] = 1.0
        for k in range(1, self.degree + 1):
            product = univariate[:, :, k - 1, :] * -shift[:, :, None]
            product[:, :, 1:] += univariate[:, :, k - 1, :-1]
            if self.is_chebyshev and k > 1:
                product = 2 * product - univariate[:, :, k - 2, :]
            univariate[:, :, k, :] = product

        monomials = [dict(monomial) for monomial in list_monomials(p, self.degree)]
        expansion: Array = 1.0
        for feature in range(p):
            powers = ctx.asarray([monomial.get(feature, 0) for monomial in monomials])
            rows = xp.take(univariate[:, feature, :, :], powers, axis=1)
            expansion *= xp.take(rows, powers, axis=2)
        return expansion

    def _sum_over_factors(self, values: Array) -> Array:
        """Return Σ power · `values[feature]` for each monomial, `(batch, terms)`."""
        xp = self.ctx.xp
        multiples = [power * values for power in range(1, self.degree + 1)]
        table = xp.concat([xp.zeros_like(values[:, :1]), *multiples], axis=1)
        return functools.reduce(operator.add, self._iterate_factors(table))

    def _iterate_factors(self, table: Array) -> Iterator[Array]:
        """Yield every term's first factor, then its second, and so on.

        Axis 1 of `table` is a power table, as `monomials.build_factor_indices` defines it.
        """
        p = self.feature_count
        if p == 1 or self.degree <= 1:
            yield table[:, self.first_monomial :, ...]
            return
        for indices in build_factor_indices(p, self.degree):
            yield self.ctx.xp.take(table, self.ctx.asarray(indices[self.first_monomial :]), axis=1)


def _multiply_term_by_term(table: np.ndarray, factor_indices: np.ndarray) -> np.ndarray:
    """For each column of `factor_indices`, multiply those rows of the power `table`."""
    batch, _, n = table.shape
    terms = np.empty((batch, factor_indices.shape[1], n))
    for term, indices in zip(terms.swapaxes(0, 1), factor_indices.T.tolist(), strict=True):
        np.multiply(table[:, indices[0]], table[:, indices[1]], out=term)
        for index in indices[2:]:
            if index != 0:  # Row 0 is all ones.
                term *= table[:, index]
    return terms
