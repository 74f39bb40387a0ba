"""The radial basis function of thin-plate splines, and the linear systems that it gives.

Let K be that function at each pair of rows, and Q an orthonormal basis of the linear functions on
the rows. A spline's coefficients a solve (K + strength·I) a + Q'b = y with Q a = 0. So
a = U diag(1 / (λ + strength)) U'y, where U and λ are the eigenvectors and eigenvalues of K on the
space orthogonal to Q.
"""

from typing import NamedTuple, Self

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels import registry
from knn_xp.linalg.cholesky import set_diagonal, solve_positive_definite
from knn_xp.linalg.orthogonal import orthonormalize_rows

# Rounding cannot make the system singular at a strength above this fraction of K's norm.
_MIN_RELATIVE_STRENGTH = 1e-14
# One Cholesky factorisation for each strength is faster than eigenvectors up to this many.
_MAX_CHOLESKY_STRENGTHS = 6
# It is also faster than the compiled kernel below this many strengths, unless the matrix is small.
_MIN_KERNEL_STRENGTHS = 3
_MAX_SMALL_MATRIX_ROWS = 200
# Above this many rows the compiled kernel is limited by memory bandwidth.
_MAX_KERNEL_ROWS = 2000
# The time of portable code, over n³.
_SECONDS_PER_CUBED_ROW = 3e-10


def compute_squared_distances(queries: Array, rows: Array) -> Array:
    """Return `(batch, m, n)`, from `queries` `(batch | 1, m, p)` and `rows` `(batch | 1, n, p)`."""
    total = None
    for feature in range(rows.shape[2]):
        column = 1 * rows[:, None, :, feature]  # NumPy is faster on a contiguous copy.
        squares = queries[:, :, feature, None] - column
        squares *= squares
        if total is None:
            total = squares
        else:
            total += squares
    return total


def evaluate_radial_basis(squared_distances: Array, ctx: Context) -> Array:
    """Return r² log r, from r²."""
    values = ctx.xp.log(squared_distances + 1e-300)
    values *= squared_distances
    values *= 0.5
    return values


def build_radial_matrix(rows: Array, has_weight: Array, ctx: Context) -> tuple[Array, Array]:
    """Return K `(batch, n, n)`, and the index `(batch, n)` of each row's first duplicate.

    Only rows in the mask `has_weight` count as duplicates, or get a meaningful index.
    """
    xp = ctx.xp
    batch, n, _ = rows.shape
    matrix = ctx.empty((batch, n, n))
    first_duplicates = ctx.empty((max(batch, has_weight.shape[0]), n), xp.int64)

    def fill_tile(tile: slice) -> None:
        """Fill these rows up to the diagonal block, and mirror them."""
        columns = slice(0, tile.stop)
        squared_distances = compute_squared_distances(rows[:, tile, :], rows[:, columns, :])
        is_duplicate = (squared_distances == 0) & has_weight[:, None, columns]
        first_duplicates[:, tile] = xp.argmax(xp.astype(is_duplicate, xp.int8), axis=2)
        values = evaluate_radial_basis(squared_distances, ctx)
        matrix[:, tile, columns] = values
        matrix[:, : tile.start, tile] = values[:, :, : tile.start].mT

    tile_size = n if ctx.on_gpu else min(max(16, n // 4), 64)
    thread_count = ctx.threads if n > _MAX_SMALL_MATRIX_ROWS else 1
    run_parallel(fill_tile, tiles(n, tile_size), thread_count)
    return matrix, first_duplicates


class ProjectedSystem(NamedTuple):
    """K on the space orthogonal to Q. The other directions get the eigenvalue 4·`norm_bound`."""

    matrix: Array  # (batch, n, n)
    plane_basis: Array  # (batch, k, n): Q
    norm_bound: Array  # (batch, 1, 1): bounds the norm of K on that space
    min_strength: Array  # (batch, 1): outweighs the rounding errors of the projection

    @classmethod
    def from_matrix(
        cls, matrix: Array, plane_basis: Array, plane_products: Array, is_used: Array, ctx: Context
    ) -> Self:
        """Project K, which is overwritten, given Q, `plane_products` Q K and a mask of the rows."""
        xp = ctx.xp
        # Ill-conditioned features leave Q only nearly orthonormal, so part of K would survive.
        tolerance = ctx.zeros((1, plane_basis.shape[1])) + 1e-3
        transform = orthonormalize_rows(plane_basis, tolerance, ctx).transform
        plane_basis = transform @ plane_basis
        plane_products = transform @ plane_products
        plane_block = plane_products @ plane_basis.mT

        # The projected matrix has the squared Frobenius norm ‖K‖² − 2‖QK‖² + ‖QKQ'‖². The entries
        # of K are rounded at the scale of ‖K‖² / n, however little of K is left.
        squared_norm = _sum_squares(matrix, ctx)
        projected_squared_norm = (
            squared_norm - 2 * _sum_squares(plane_products, ctx) + _sum_squares(plane_block, ctx)
        )
        norm_bound = xp.sqrt(abs(projected_squared_norm) + squared_norm / matrix.shape[1])
        norm_bound = xp.where(norm_bound > 0, norm_bound, 1.0)

        # Projecting on both sides subtracts the low-rank matrix Q'V + V'Q, where V is `update`.
        update = plane_products - plane_block @ plane_basis / 2 - 2 * norm_bound * plane_basis
        left_factor = xp.concat([plane_basis, update], axis=1).mT
        matrix -= left_factor @ xp.concat([update, plane_basis], axis=1)
        if not bool(xp.all(is_used)):
            diagonal = xp.where(is_used, xp.linalg.diagonal(matrix), 4 * norm_bound[:, 0, :])
            set_diagonal(matrix, diagonal, ctx)
        rounding_scale = xp.maximum(xp.sqrt(squared_norm), norm_bound)[:, 0, :]
        return cls(matrix, plane_basis, norm_bound, _MIN_RELATIVE_STRENGTH * rounding_scale)

    def solve_directly(self, y: Array, strengths: Array, ctx: Context) -> Array | None:
        """Return `Spectrum.solve_system` without eigenvectors, or None if they suit it better.

        Unless the result is None, the diagonal of `matrix` may be overwritten.
        """
        xp = ctx.xp
        batch, n, _ = y.shape
        strength_count = strengths.shape[1]
        if not bool(xp.all(strengths > self.min_strength)):
            return None
        if batch > self.matrix.shape[0]:
            return self._solve_shared_system(y, strengths, ctx)
        y = y - self.plane_basis.mT @ (self.plane_basis @ y)
        strengths = strengths + ctx.zeros((batch, 1))
        is_kernel_faster = strength_count >= _MIN_KERNEL_STRENGTHS or n <= _MAX_SMALL_MATRIX_ROWS
        if is_kernel_faster and n <= _MAX_KERNEL_ROWS:
            seconds = _SECONDS_PER_CUBED_ROW * batch * n**3
            kernel = kernels.find_kernel(registry.THIN_PLATE, ctx, seconds_saved=seconds)
            if kernel is not None:
                return kernel.solve_shifted(self.matrix, y, strengths)
        if strength_count > _MAX_CHOLESKY_STRENGTHS:
            return None
        diagonal = xp.asarray(xp.linalg.diagonal(self.matrix), copy=True)
        solutions = []
        for setting in range(strength_count):
            set_diagonal(self.matrix, diagonal + strengths[:, setting, None], ctx)
            solutions.append(solve_positive_definite(self.matrix, y, ctx))
        return xp.concat(solutions, axis=2)

    def _solve_shared_system(self, y: Array, strengths: Array, ctx: Context) -> Array | None:
        """Solve for members that differ only in `y`, as the targets of one system."""
        xp = ctx.xp
        batch, n, _ = y.shape
        coef = self.solve_directly(xp.reshape(xp.moveaxis(y, 0, 1), (1, n, -1)), strengths, ctx)
        if coef is None:
            return None
        coef = xp.moveaxis(xp.reshape(coef, (n, strengths.shape[1], batch, -1)), 2, 0)
        return xp.reshape(coef, (batch, n, -1))


class Spectrum(NamedTuple):
    """The eigendecomposition of a `ProjectedSystem`.

    Near-duplicate rows give a λ below `min_eigenvalues`, which is lost in rounding. Unless the
    strength makes up for it, the spline leaves that direction unfitted, as between duplicates.
    """

    eigenvectors: Array  # (batch, n, n): U, whose unused columns are zero
    eigenvalues: Array  # (batch, 1, n): λ, which is 1 for those columns
    min_eigenvalues: Array  # (batch, 1, n)

    @classmethod
    def from_system(cls, system: ProjectedSystem, ctx: Context) -> Self:
        xp = ctx.xp
        norm_bound = system.norm_bound
        eigenvalues, eigenvectors = xp.linalg.eigh(system.matrix)
        eigenvalues = eigenvalues[:, None, :]
        is_used = eigenvalues < 2 * norm_bound
        eigenvectors *= xp.astype(is_used, xp.float64)
        # K is positive definite here, but rounding can hide that at near-duplicate rows.
        eigenvalues = xp.where(is_used, xp.maximum(eigenvalues, 1e-16 * norm_bound), 1.0)
        min_eigenvalues = xp.where(is_used, _MIN_RELATIVE_STRENGTH * norm_bound, 0.0)
        return cls(eigenvectors, eigenvalues, min_eigenvalues)

    def invert_eigenvalues(self, strengths: Array) -> Array:
        """Return 1 / (λ + strength), or 0 in an unfitted direction, `(batch, settings, n)`."""
        shifted = self.eigenvalues + strengths[:, :, None]
        return float64(shifted > self.min_eigenvalues) / shifted

    def solve_system(self, y: Array, strengths: Array, ctx: Context) -> Array:
        """Return a, `(batch, n, settings * outputs)`.

        `y` is `(batch, n, outputs)` and `strengths` is `(batch, settings)`.
        """
        inverses = self.invert_eigenvalues(strengths).mT[..., None]
        coordinates = inverses * (self.eigenvectors.mT @ y)[:, :, None, :]
        return self.eigenvectors @ ctx.xp.reshape(coordinates, (*coordinates.shape[:2], -1))


def _sum_squares(matrices: Array, ctx: Context) -> Array:
    """Return the squared Frobenius norms, `(batch, 1, 1)`."""
    entries = ctx.xp.reshape(matrices, (matrices.shape[0], -1))
    return ctx.xp.vecdot(entries, entries)[:, None, None]
