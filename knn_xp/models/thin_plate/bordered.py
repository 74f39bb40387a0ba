"""Well-conditioned thin-plate splines, from one LU factorisation for each penalty.

With K as in `system` and P the linear functions at the rows, let A = [[K + penalty·I, P], [P', 0]].
A spline's coefficients solve A c = (y, 0). If b is the basis at a query, the weights of the rows in
its prediction solve A w = b, and give its variance. That takes no eigenvectors and few operations,
but it cannot handle a singular A.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, members
from knn_xp.linalg.cholesky import set_diagonal
from knn_xp.models.thin_plate.system import compute_squared_distances, evaluate_radial_basis

# Limits on A⁻¹r for a random r, as A has entries of about 1. Up to the first, the projected system
# loses as many digits. The second is for nearly collinear features, on which it loses fewer.
_MAX_RADIAL_GROWTH = 1e8
_MAX_PLANE_GROWTH = 1e5
# With more features, the distances come from a matrix product, which costs about one digit.
_MAX_SUBTRACTED_FEATURES = 3


class BorderedSystem(NamedTuple):
    """The rows of a batch of training sets, centred and scaled so that A has entries of about 1."""

    rows: Array  # (batch, n, p): (X − centre) / radius
    centre: Array  # (batch, 1, p)
    radius: Array  # (batch, 1, 1): the largest half range of a feature
    plane_scales: Array  # (batch, 1, p): these give each column of P a half range of 1
    strengths: Array  # (batch, settings, 1): the penalties in the units of `rows`

    @classmethod
    def from_rows(cls, X: Array, penalties: Sequence[float], ctx: Context) -> Self:
        """A constant feature gives NaN, which `solve` rejects."""
        xp = ctx.xp
        X = float64(X)
        minima = xp.min(X, axis=1, keepdims=True)
        half_ranges = (xp.max(X, axis=1, keepdims=True) - minima) / 2
        centre = minima + half_ranges
        radius = xp.max(half_ranges, axis=2, keepdims=True)
        strengths = ctx.asarray(penalties, xp.float64)[:, None] / radius / radius
        return cls((X - centre) / radius, centre, radius, radius / half_ranges, strengths)

    @property
    def size(self) -> int:
        """The number of rows of A."""
        _, n, p = self.rows.shape
        return n + 1 + p

    def select_members(self, batch_slice: slice) -> Self:
        return type(self)(*(members(array, batch_slice) for array in self))

    def evaluate_basis(self, queries: Array, ctx: Context) -> Array:
        """Return b `(batch, m, size)` at `queries` `(batch | 1, m, p)`."""
        return self._evaluate_scaled((float64(queries) - self.centre) / self.radius, ctx)

    def solve_coefficients(self, y: Array, ctx: Context) -> Array | None:
        """Return c `(batch, settings, outputs, size)`, for `y` `(batch | 1, n, outputs)`."""
        _, n, output_count = y.shape

        def fill_right_sides(out: Array) -> None:
            out[..., :n] = y.mT[:, None, :, :]
            out[..., n:] = 0.0

        coef = self._solve_checked_system(fill_right_sides, output_count, ctx)
        if coef is not None:
            coef[..., :n] /= 1 + self.strengths[..., None]
        return coef

    def solve_row_weights(self, queries: Array, ctx: Context) -> Array | None:
        """Return w `(batch, settings, m, n)`, for `queries` `(batch | 1, m, p)`."""
        n = self.rows.shape[1]

        def fill_right_sides(out: Array) -> None:
            basis = self.evaluate_basis(queries, ctx)[:, None, :, :]
            out[..., :n] = basis[..., :n] / (1 + self.strengths[..., None])
            out[..., n:] = basis[..., n:]

        weights = self._solve_checked_system(fill_right_sides, queries.shape[1], ctx)
        return None if weights is None else weights[..., :n]

    def _solve_checked_system(
        self, fill_right_sides: Callable[[Array], None], count: int, ctx: Context
    ) -> Array | None:
        """Solve for `count` right sides `(batch, settings, count, size)`; None if ill-conditioned.

        The block K + strength·I is divided by 1 + strength, so that no penalty makes it large.
        """
        xp = ctx.xp
        batch, n, _ = self.rows.shape
        shape = (batch, self.strengths.shape[1])
        basis = self._evaluate_scaled(self.rows, ctx)[:, None, :, :]
        matrix = ctx.empty((*shape, self.size, self.size))
        matrix[..., :n, :n] = basis[..., :n] / (1 + self.strengths[..., None])
        matrix[..., :n, n:] = basis[..., n:]
        matrix[..., n:, :n] = basis[..., n:].mT
        set_diagonal(matrix, self.strengths / (1 + self.strengths), ctx)
        matrix[..., n:, n:] = 0.0
        del basis

        # The solution for one more right side estimates the norm of A⁻¹.
        right_sides = ctx.empty((*shape, count + 1, self.size))
        fill_right_sides(right_sides[..., :count, :])
        row_indices = np.arange(self.size)
        right_sides[..., count, :] = ctx.asarray(np.sin(1.0 + row_indices**2))
        try:  # LAPACK is column-major, so it takes these transposes without reordering.
            solutions = xp.linalg.solve(matrix.mT, right_sides.mT).mT
        except np.linalg.LinAlgError:
            return None
        limits = np.where(row_indices < n, _MAX_RADIAL_GROWTH, _MAX_PLANE_GROWTH)
        is_accurate = xp.all(abs(solutions[..., count, :]) <= ctx.asarray(limits))
        return solutions[..., :count, :] if bool(is_accurate) else None

    def _evaluate_scaled(self, points: Array, ctx: Context) -> Array:
        xp = ctx.xp
        rows = self.rows
        batch, m, p = points.shape
        n = rows.shape[1]
        if p <= _MAX_SUBTRACTED_FEATURES:
            squared_distances = compute_squared_distances(points, rows)
        else:
            squared_distances = points @ (-2 * rows.mT)
            squared_distances += xp.sum(points * points, axis=2)[:, :, None]
            squared_distances += xp.sum(rows * rows, axis=2)[:, None, :]
            squared_distances = abs(squared_distances)
        basis = ctx.empty((batch, m, self.size))
        basis[:, :, :n] = evaluate_radial_basis(squared_distances, ctx)
        basis[:, :, n] = 1.0
        basis[:, :, n + 1 :] = points * self.plane_scales
        return basis
