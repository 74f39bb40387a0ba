"""Natural cubic splines, stored as four coefficients for each piece between two knots."""

from typing import Protocol

from knn_xp.backend import Array


class SplineKernel(Protocol):
    def fit_splines(
        self,
        data: tuple[Array, ...],
        knots: Array,
        knot_sets: list[Array],
        penalties: Array,
        with_covariances: bool,
    ) -> tuple[Array, Array, float]:
        """Minimise Σ w r² + penalty·∫ f''², for each knot set and each penalty.

        `data` holds x `(batch | 1, n)`, y `(batch | 1, n, targets)`, the weights and the noise
        variances. The last two may be None. Each of `knot_sets` is `(batch | 1, size)` and
        increasing, except that its last knot may be repeated, and all have the same two ends.
        `knots` is their sorted union. `penalties` is `(batch | 1, count)`.

        Returns:
        - The coefficients of the pieces between `knots`, `(batch, pieces, 4, settings * targets)`.
        - Their covariances `(batch, settings, pieces, 4, 4)`, with no settings unless
          `with_covariances`. Without noise variances these assume variances of 1 / weight, and so
          give the leverages.
        - The largest factor by which the covariances magnify rounding errors.
        """

    def evaluate_splines(
        self, x: Array, knots: Array, coef: Array, covariances: Array
    ) -> tuple[Array, Array]:
        """Return values `(batch, m, settings * targets)` and variances `(batch, m, settings | 0)`.

        `x` is `(batch | 1, m)`. `coef` and `covariances` are results of `fit_splines`.
        """
