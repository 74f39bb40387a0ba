"""The linear systems of thin-plate splines, one for each penalty."""

from typing import Protocol

from knn_xp.backend import Array


class ThinPlateKernel(Protocol):
    def solve_shifted(self, matrices: Array, y: Array, shifts: Array) -> Array:
        """Return (A + s·I)⁻¹ y for each shift s, `(batch, n, shifts * targets)`.

        `matrices` holds A `(batch, n, n)`, `y` is `(batch, n, targets)` and `shifts` is
        `(batch, shifts)`. Each shifted matrix must be symmetric and positive definite.
        """
