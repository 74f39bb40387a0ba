"""A polynomial basis on which a penalty on the raw coefficients keeps its digits.

Far from the origin, every function of a well-conditioned basis has huge raw coefficients, and a
penalty favours the combinations in which these cancel. Gaussian elimination with complete pivoting
does that cancellation once, with multipliers of at most 1, and stores the result.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from knn_xp.backend import Array
from knn_xp.backend.arrays import gather
from knn_xp.linalg.elimination import subtract_combination
from knn_xp.linalg.newton import NewtonBasis
from knn_xp.linalg.polynomials import PolynomialBasis

_MAX_CANCELLATION = 1e6
# Raw coefficients that overflow are clipped to this, at which a penalty still forbids them.
_MAX_RAW_COEFFICIENT = 1e200


def has_raw_cancellation(basis: PolynomialBasis) -> bool:
    """Return True if raw coefficients on `basis` may lose more than six digits to cancellation."""
    relative_offset = float(basis.ctx.xp.max(abs(basis.centre) / basis.scale))
    if isinstance(basis, NewtonBasis):
        return True
    return 1 + relative_offset > _MAX_CANCELLATION ** (1 / basis.degree)


@dataclass(frozen=True)
class GradedBasis:
    """The functions `transform @ basis`, whose raw coefficients are the rows of `raw_slopes`."""

    basis: PolynomialBasis
    transform: Array
    """`(batch, terms, terms)`."""
    raw_slopes: Array
    """`(batch, terms, monomials)`, without the intercept."""

    @classmethod
    def from_basis(cls, basis: PolynomialBasis) -> Self:
        ctx = basis.ctx
        xp = ctx.xp
        size = basis.size
        batch = basis.scale.shape[0]
        transform = ctx.zeros((batch, 1, 1)) + xp.eye(size, dtype=xp.float64, device=ctx.device)
        with np.errstate(all="ignore"):
            raw = basis.to_raw_slopes(transform)
            raw = xp.where(xp.isnan(raw), 0.0, raw)
            raw = xp.clip(raw, -_MAX_RAW_COEFFICIENT, _MAX_RAW_COEFFICIENT)

        is_pending = ~ctx.zeros((batch, size, 1), xp.bool)
        for _ in range(size - 1):
            magnitudes = xp.where(is_pending, abs(raw), -1.0)
            row_index = xp.argmax(xp.max(magnitudes, axis=2), axis=1)[:, None]
            column_index = xp.argmax(gather(magnitudes, row_index), axis=2)
            pivot_column = gather(raw.mT, column_index).mT
            pivot = gather(pivot_column, row_index)
            is_pending = is_pending & (ctx.arange(size) != row_index)[:, :, None]
            multipliers = xp.where(is_pending, pivot_column, 0.0) / xp.where(pivot != 0, pivot, 1.0)
            raw = subtract_combination(raw, multipliers, gather(raw, row_index), ctx)
            transform = transform - multipliers * gather(transform, row_index)
        return cls(basis, transform, raw)

    @property
    def size(self) -> int:
        return self.basis.size

    def __call__(self, X: Array) -> Array:
        return self.transform @ self.basis(X)

    def estimate_rounding_errors(self) -> Array:
        errors = self.basis.estimate_rounding_errors()
        return (abs(self.transform) @ errors[:, :, None])[:, :, 0]

    def to_raw_slopes(self, coef: Array) -> Array:
        """Convert `coef` `(batch, k, terms)` to raw coefficients, without the intercept."""
        return coef @ self.raw_slopes
