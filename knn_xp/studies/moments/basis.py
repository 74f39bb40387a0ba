"""Polynomials that suit a distribution, and the nodes at which a fit reveals its coordinates.

Raw monomials lose digits at high degrees and far from the origin. Here the features are
standardised, and each term is a product of orthonormal polynomials of one feature.
"""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.linalg.monomials import build_factor_indices, list_monomials
from knn_xp.linalg.polynomials import count_terms
from knn_xp.problems.laws import StandardForm

# A feature that varies by less than this fraction of its magnitude is constant, up to rounding.
_MIN_RELATIVE_RANGE = 1e-13


@dataclass(frozen=True)
class ReferenceBasis:
    """One polynomial for each monomial in the leading features, in the order of `list_monomials`.

    With z the standardised features, the factors follow z·q[k] = b[k]·q[k + 1] + b[k − 1]·q[k − 1].
    """

    degree: int
    centre: np.ndarray
    """`(p,)`, for all features."""
    factor: np.ndarray
    """`StandardForm.factor`, for the leading features that the basis uses."""
    inverse_factor: np.ndarray
    recurrence: np.ndarray
    """`(degree + 1,)`: b."""
    is_orthonormal: bool
    """Whether the terms are exactly orthonormal under the distribution."""

    @classmethod
    def from_standard_form(cls, form: StandardForm, feature_count: int, degree: int) -> Self:
        """Return Legendre polynomials for uniform features, and otherwise Hermite polynomials."""
        k = np.arange(1, degree + 2)
        is_uniform = form.marginal == "uniform"
        recurrence = k * np.sqrt(3 / (4 * k * k - 1)) if is_uniform else np.sqrt(k)
        factor = form.factor[(slice(feature_count),) * form.factor.ndim]
        return cls(
            degree=degree,
            centre=form.mean,
            factor=factor,
            inverse_factor=1 / factor if factor.ndim == 1 else np.tril(np.linalg.inv(factor)),
            recurrence=recurrence,
            is_orthonormal=form.determines_moments(degree),
        )

    @classmethod
    def from_points(cls, points: np.ndarray, feature_count: int, degree: int) -> Self:
        """Return Legendre polynomials on the box that bounds `points` `(m, p)`."""
        low = points.min(axis=0)
        high = points.max(axis=0)
        centre = low / 2 + high / 2
        radius = high / 2 - low / 2
        is_varying = radius > _MIN_RELATIVE_RANGE * np.abs(centre)
        radius = np.where(is_varying, radius, np.maximum(np.abs(centre), 1))
        form = StandardForm(centre, radius / math.sqrt(3), "uniform")
        return replace(cls.from_standard_form(form, feature_count, degree), is_orthonormal=False)

    @property
    def feature_count(self) -> int:
        return len(self.factor)

    @property
    def size(self) -> int:
        return count_terms(self.feature_count, self.degree)

    def evaluate_terms(self, X: Array, ctx: Context) -> Array:
        """Return the terms `(batch, size, m)` at `X` `(batch, m, p)`."""
        xp = ctx.xp
        count = self.feature_count
        centred = X[:, :, :count] - ctx.asarray(self.centre[:count])
        inverse_factor = ctx.asarray(self.inverse_factor)
        if inverse_factor.ndim == 1:
            z = centred.mT * inverse_factor[:, None]
        else:
            z = inverse_factor @ centred.mT
        table = xp.concat(self._list_polynomials(z, xp.ones_like(z[:, :1, :])), axis=1)
        if count == 1 or self.degree <= 1:
            return table
        factor_indices = build_factor_indices(count, self.degree)
        factors = (xp.take(table, ctx.asarray(indices), axis=1) for indices in factor_indices)
        return functools.reduce(operator.mul, factors)

    def create_nodes(self) -> np.ndarray:
        """Return `(size, p)` points, at which the values of a polynomial in the span determine it.

        At degree 1 or in one feature, they are a quadrature rule for the squares of the span.
        """
        count = self.feature_count
        z = _create_simplex(count) if self.degree == 1 else self._create_subgrid()
        nodes = np.tile(self.centre, (len(z), 1))
        nodes[:, :count] += z * self.factor if self.factor.ndim == 1 else z @ self.factor.T
        return nodes

    def _list_polynomials(self, z: Array, constant: Array) -> list[Array]:
        """Return q[0] to q[degree] at `z`."""
        b = self.recurrence.tolist()
        polynomials = [constant, z]
        for k in range(1, self.degree):
            polynomials.append((z * polynomials[k] - b[k - 1] * polynomials[k - 1]) / b[k])
        return polynomials[: self.degree + 1]

    def _create_subgrid(self) -> np.ndarray:
        """Return a node for each monomial, whose powers index the Gauss nodes of one feature."""
        jacobi_matrix = np.diag(self.recurrence[:-1], k=-1)
        gauss_nodes = np.linalg.eigvalsh(jacobi_matrix)
        polynomials = self._list_polynomials(gauss_nodes, np.ones_like(gauss_nodes))
        ordered_nodes = _order_by_leja(gauss_nodes, 1 / np.linalg.norm(polynomials, axis=0))
        powers = np.zeros((self.size, self.feature_count), int)
        for index, monomial in enumerate(list_monomials(self.feature_count, self.degree)):
            for feature, power in monomial:
                powers[index, feature] = power
        return ordered_nodes[powers]


def _create_simplex(p: int) -> np.ndarray:
    """Return p + 1 points with a mean of zero and the identity as their covariance."""
    shift = (1 + 1 / math.sqrt(p + 1)) / p
    return np.vstack([math.sqrt(p + 1) * (np.eye(p) - shift), np.ones(p)])


def _order_by_leja(nodes: np.ndarray, root_weights: np.ndarray) -> np.ndarray:
    """Order `nodes` so that every prefix interpolates well: each is far from the earlier ones."""
    scores = root_weights
    order = []
    for _ in nodes:
        order.append(np.argmax(scores))
        scores = scores / scores.max() * np.abs(nodes - nodes[order[-1]])
    return nodes[order]
