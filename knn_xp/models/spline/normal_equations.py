"""All splines of a batch from their normal equations, in a fixed number of launches on a GPU.

Let B be the basis at the rows, and T the inverse Cholesky factor of G = BB' + penalty·Ω. Computed
from the rows, T G T' is I + E, where E measures the digits that G has lost. T'(I − E)T is then the
inverse of G to within E², so one factorisation is as accurate as two passes of CholeskyQR.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.cupy_linalg import invert_cholesky_factors
from knn_xp.backend.tiles import tiles
from knn_xp.linalg.cholesky import compute_cholesky_factors
from knn_xp.models.linear.projection import compute_offset
from knn_xp.models.protocol import Estimate
from knn_xp.models.spline.basis import NaturalSplineBasis
from knn_xp.models.training import Training

# The limit on the entries of E.
_MAX_ORTHOGONALITY_ERROR = 1e-6
# With a larger entry in T, a term may be collinear with the others to within rounding.
_MAX_TRANSFORM_ENTRY = 1e8
# The working memory for each setting, knot and row or query.
_BYTES_PER_VALUE = 48


class SplineSolution(NamedTuple):
    """The splines of some settings. With b the basis at x, a prediction is u'(`transform` b)."""

    basis: NaturalSplineBasis  # Its knots are (batch | 1, settings | 1, k).
    transform: Array  # (batch | 1, settings, k, k): (I − E)T
    coordinates: Array  # (batch, settings, outputs, k): u, which is T B y
    covariance: Array  # (batch | 1, settings, k, k): that of u, or None
    offset: Array  # (batch | 1, 1, outputs): the mean of y

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        """Return the estimate at `queries` `(batch | 1, m, 1)`."""
        batch, setting_count, _, knot_count = self.coordinates.shape
        batch = max(batch, queries.shape[0])
        max_query_count = ctx.tile_bytes // (2 * _BYTES_PER_VALUE * setting_count * knot_count)
        parts = [
            self._estimate_tile(queries[:, None, tile, :], ctx)
            for tile in tiles(queries.shape[1], max_query_count // batch) or [slice(0, 0)]
        ]
        return Estimate.concatenate(parts, ctx)

    def _estimate_tile(self, queries: Array, ctx: Context) -> Estimate:
        xp = ctx.xp
        functions = self.transform @ self.basis(queries)
        values = xp.moveaxis(self.coordinates @ functions, 3, 1) + self.offset[:, :, None, :]
        if self.covariance is None:
            return Estimate(values)
        return Estimate(values, xp.sum(functions * (self.covariance @ functions), axis=2).mT)


def solve_splines(
    data: Training,
    bases: list[NaturalSplineBasis],
    penalties: Sequence[float] | None,
    ctx: Context,
) -> list[SplineSolution] | None:
    """Fit each of `bases`, or each of `penalties` on the only one. `data` has no weights.

    Consecutive settings share a solution, as far as the memory allows. Returns None if one setting
    exceeds the memory, or would lose digits.
    """
    n = data.X.shape[1]
    knot_count = max(basis.size for basis in bases)
    setting_count = len(penalties or bases)
    bytes_per_setting = _BYTES_PER_VALUE * data.batch * knot_count * (n + knot_count)
    stored_bytes = 16 * data.batch * setting_count * knot_count * (knot_count + data.width)
    max_setting_count = (ctx.memory - stored_bytes) // bytes_per_setting
    if max_setting_count < 1:
        return None
    solutions = []
    for tile in tiles(setting_count, max_setting_count):
        basis = NaturalSplineBasis.stack_bases(bases if penalties else bases[tile])
        solution = _solve_settings(data, basis, penalties and penalties[tile], ctx)
        if solution is None:
            return None
        solutions.append(solution)
    return solutions


@np.errstate(all="ignore")  # A result that overflows fails the check.
def _solve_settings(
    data: Training, basis: NaturalSplineBasis, penalties: Sequence[float] | None, ctx: Context
) -> SplineSolution | None:
    xp = ctx.xp
    identity = ctx.asarray(np.eye(basis.size))
    columns = basis(data.X[:, None, :, :])
    gram = columns @ columns.mT
    # A repeated knot has the zero function, which gets a row of the identity.
    addend = identity * float64(xp.linalg.diagonal(gram) == 0)[..., None]
    if penalties:
        root = basis.compute_roughness_root(identity[None, None, :, :])
        addend = addend + ctx.asarray(penalties, xp.float64)[:, None, None] * (root @ root.mT)
    transform = _invert_factors(gram + addend, ctx)
    if transform is None:
        return None

    functions = transform @ columns
    data_gram = functions @ functions.mT
    errors = data_gram + transform @ addend @ transform.mT - identity
    is_accurate = xp.max(abs(errors)) <= _MAX_ORTHOGONALITY_ERROR
    if not bool(is_accurate & (xp.max(abs(transform)) <= _MAX_TRANSFORM_ENTRY)):
        return None

    covariance = None
    if isinstance(data.variances, float):
        covariance = data.variances * data_gram
    elif data.variances is not None:
        covariance = (functions * data.variances[:, None, None, :]) @ functions.mT
    y = data.targets(ctx)
    offset = compute_offset(data, y, ctx)
    coordinates = (y - offset).mT[:, None, :, :] @ functions.mT
    return SplineSolution(basis, transform - errors @ transform, coordinates, covariance, offset)


def _invert_factors(matrices: Array, ctx: Context) -> Array | None:
    """Return the inverse Cholesky factors of `matrices` `(..., k, k)`, or None if one fails."""
    xp = ctx.xp
    if ctx.on_gpu:
        inverses = invert_cholesky_factors(xp.reshape(matrices, (-1, *matrices.shape[-2:])))
        return None if inverses is None else xp.reshape(inverses, matrices.shape)
    factors = compute_cholesky_factors(matrices, ctx)
    return None if factors is None else xp.linalg.inv(factors)
