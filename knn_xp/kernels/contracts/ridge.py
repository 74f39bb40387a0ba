"""The sums of a squared-loss study of linear fits, from their normal equations."""

from typing import NamedTuple, Protocol

from knn_xp.backend import Array, Context


class RidgeSystems(NamedTuple):
    """A batch of fits. With z = (S A S + penalty·I)⁻¹ q and q = S·(query − shift), a setting has

        prediction = level + (S·target)'z
        variance = variance_constant + product_factor·q'z + square_factor·z'z

    S is the diagonal matrix of `scales`, which bring the diagonal of A near 1.
    """

    matrices: Array
    """`(batch, k, k)`: A, symmetric and positive semidefinite. Only its lower triangle is read."""
    scales: Array
    """`(batch, k)`."""
    targets: Array
    """`(batch, k)`."""
    levels: Array
    """`(batch,)`."""
    queries: Array
    """`(count, k, m)`. Consecutive runs of `batch / count` members share their queries."""
    shifts: Array
    """`(batch, k)`."""
    penalties: Array
    """`(batch, settings)`."""
    square_factors: Array
    """`(batch, settings)`."""
    product_factor: float
    variance_constant: float


class RidgeSolutions(NamedTuple):
    """With B = S A S + penalty·I, for each member and setting of some `RidgeSystems`."""

    sums: Array
    """The result of `compute_sums`."""
    solutions: Array
    """`(batch, settings, k)`: B⁻¹·S·target."""
    traces: Array
    """`(batch, settings)`: trace(B⁻¹·S A S·B⁻¹)."""


class RidgeKernel(Protocol):
    def compute_products(
        self, X: Array, y: Array, is_centred: bool, ctx: Context
    ) -> tuple[Array, Array] | None:
        """Return the means `(batch, p + 1)` and the Gram matrices of the columns of `[X, y]`.

        `X` is `(batch, n, p)` and `y` `(batch, n)`. Unless `is_centred`, the means are zero.
        Only the lower triangle of a Gram matrix is set. The result is None for shapes at which a
        matrix product is faster.
        """

    def compute_sums(
        self,
        systems: RidgeSystems,
        centre: Array,
        group_count: int,
        max_growth: float,
        ctx: Context,
    ) -> Array | None:
        """Return Σe, Σe² and Σ variance over each group of consecutive members, or None.

        e is a prediction less `centre` `(groups | 1, m, settings)`, and the sums are
        `(groups, 3, m, settings)`. The result is None if, for any matrix B that is inverted,
        trace(B)·trace(B⁻¹) / k exceeds `max_growth`.
        """


class CpuRidgeKernel(RidgeKernel, Protocol):
    def solve_systems(
        self, systems: RidgeSystems, centre: Array, group_count: int, max_growth: float
    ) -> RidgeSolutions | None:
        """`compute_sums`, with the solutions and traces too."""

    def invert_factors(self, matrices: Array) -> Array | None:
        """Return the inverses of the lower Cholesky factors of `matrices` `(batch, k, k)`.

        Only their lower triangles are read. The result is None unless all are positive definite.
        """
