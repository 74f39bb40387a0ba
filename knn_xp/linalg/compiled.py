"""Polynomial design matrices, whose passes over the rows run in a kernel if one applies."""

from dataclasses import dataclass
from typing import cast

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.rounding import Denoised, may_have_noise, remove_noise_if_narrow
from knn_xp.kernels import registry
from knn_xp.kernels.contracts.polynomial import (
    BasisArrays,
    CpuPolynomialKernel,
    CudaPolynomialKernel,
    PolynomialKernel,
)
from knn_xp.linalg.design_matrix import (
    DesignMatrix,
    Factorisation,
    PenaltyRows,
    RowOutputs,
    Solution,
)
from knn_xp.linalg.monomials import build_recurrence_table
from knn_xp.linalg.polynomials import PolynomialBasis, count_terms
from knn_xp.linalg.rows import ArrayTuple, map_reduce, split_rows_by_thread

_SECONDS_SAVED_PER_VALUE = 2.5e-8
# With more terms and targets than this, BLAS is faster than the kernel.
MAX_KERNEL_COLUMNS = 72
# The limit for a single fit to many rows that needs residuals, or that could use many threads. The
# kernel factorises such a fit on one thread.
_MAX_LONG_FIT_COLUMNS = 12
_MAX_SHORT_FIT_ROWS = 1000


def find_polynomial_kernel(
    X: Array, y: Array, degree: int, intercept: bool, ctx: Context, *, needs_residuals: bool = False
) -> PolynomialKernel | None:
    """Return the kernel for fits of `y` `(batch | 1, n, targets)` to `X`, or None."""
    batch, n, p = X.shape
    column_count = count_terms(p, degree, intercept) + y.shape[2]
    max_columns = MAX_KERNEL_COLUMNS
    is_long_fit = batch == 1 and n > _MAX_SHORT_FIT_ROWS
    if is_long_fit and (needs_residuals or ctx.on_gpu or ctx.threads > 2):
        max_columns = _MAX_LONG_FIT_COLUMNS
    # Without an intercept, kernels know only linear terms, and compute no sums for a study.
    has_basis = intercept or (degree == 1 and needs_residuals)
    if not has_basis or column_count > max_columns or y.shape[0] > batch:
        return None
    kernel = kernels.find_kernel(
        registry.POLYNOMIAL,
        ctx,
        seconds_saved=_SECONDS_SAVED_PER_VALUE * batch * n * column_count,
        also_required=[registry.POLYNOMIAL_RESIDUALS.name] if needs_residuals else [],
    )
    if kernel is None or not kernel.supports_arrays((X, y), column_count, ctx):
        return None
    return kernel


def create_polynomial_design(
    X: Array,
    weights: Array,
    target_count: int,
    degree: int,
    intercept: bool,
    kernel: PolynomialKernel | None,
    ctx: Context,
) -> DesignMatrix:
    """Return the fixed `PolynomialBasis` at the rows `X`."""
    basis = PolynomialBasis.from_rows(X, weights, degree, intercept, ctx, kernel)
    design = create_design(basis, X, weights, target_count, kernel)
    if not may_have_noise(X, ctx):
        return design
    # Scaling would stretch a column that is only rounding noise into a well-conditioned one.
    low = basis.centre - basis.scale
    high = basis.centre + basis.scale
    denoised = remove_noise_if_narrow(X, low, high, ctx)
    return rebuild_design(design, denoised) if denoised else design


def create_penalised_design(
    X: Array, y: Array, weights: Array, degree: int, ctx: Context
) -> DesignMatrix:
    """Return the fixed basis with an intercept. Rounding noise stays: a penalty suppresses it."""
    kernel = find_polynomial_kernel(X, y, degree, intercept=True, ctx=ctx)
    basis = PolynomialBasis.from_rows(X, weights, degree, intercept=True, ctx=ctx, kernel=kernel)
    return create_design(basis, X, weights, y.shape[2], kernel)


def create_design(
    basis: PolynomialBasis,
    X: Array,
    weights: Array,
    target_count: int,
    kernel: PolynomialKernel | None,
) -> DesignMatrix:
    if kernel is None:
        return DesignMatrix(basis, X, weights, target_count, basis.ctx)
    return CompiledDesignMatrix(basis, X, weights, target_count, kernel)


def rebuild_design(design: DesignMatrix, denoised: Denoised) -> DesignMatrix:
    """Return the polynomial `design` at the `denoised` rows, on a new fixed basis."""
    previous = cast(PolynomialBasis, design.basis)
    kernel = design.kernel if isinstance(design, CompiledDesignMatrix) else None
    basis = PolynomialBasis.from_rows(
        denoised.X,
        design.weights,
        degree=previous.degree,
        intercept=previous.has_intercept,
        ctx=design.ctx,
        kernel=kernel,
        noise_widths=denoised.noise_widths,
    )
    return create_design(basis, denoised.X, design.weights, design.extra_column_count, kernel)


def fit_on_gpu(
    X: Array, y: Array, degree: int, kernel: PolynomialKernel, ctx: Context
) -> tuple[BasisArrays, ArrayTuple] | None:
    """Return unweighted fits as `kernel.compute_sums` takes them, made by CUDA kernels alone.

    That saves about fifty launches. The result is None unless the fixed basis is well conditioned
    and no column can be mere rounding noise.
    """
    if kernels.get_family(ctx) != "cuda" or may_have_noise(X, ctx):
        return None
    batch, n, p = X.shape
    if X.dtype != ctx.xp.float64 or y.shape != (batch, n, 1):
        return None
    recurrence = build_recurrence_table(p, degree)
    return cast(CudaPolynomialKernel, kernel).fit_unweighted(X, y, degree, recurrence, ctx)


@dataclass(frozen=True)
class _LazyColumns:
    """`basis` at `queries`. The kernel evaluates each chunk of it while multiplying."""

    kernel: CpuPolynomialKernel
    basis: PolynomialBasis
    queries: Array

    __array_ufunc__ = None  # NumPy then leaves `@` to this class.

    def __rmatmul__(self, coef: Array) -> Array:
        return self.kernel.evaluate_combinations(self.queries, self.basis.kernel_arrays, coef)


class CompiledDesignMatrix(DesignMatrix):
    """A polynomial design matrix that uses `kernel`, and portable code where that declines."""

    basis: PolynomialBasis

    def __init__(
        self,
        basis: PolynomialBasis,
        X: Array,
        weights: Array,
        target_count: int,
        kernel: PolynomialKernel,
    ) -> None:
        super().__init__(basis, X, weights, target_count, basis.ctx)
        self.kernel = kernel

    def evaluate_basis(self, queries: Array) -> Array:
        if kernels.get_family(self.ctx) != "cpu":
            return super().evaluate_basis(queries)
        return _LazyColumns(cast(CpuPolynomialKernel, self.kernel), self.basis, queries)

    def sum_scaled_squares(self, factors: Array, transform: Array, columns: Array) -> Array:
        if not isinstance(columns, _LazyColumns):
            return super().sum_scaled_squares(factors, transform, columns)
        return columns.kernel.evaluate_combinations(
            columns.queries, self.basis.kernel_arrays, transform, factors
        )

    def factorise(
        self, y: Array, offset: Array, start: Array = None, penalty: PenaltyRows | None = None
    ) -> Factorisation:
        factorisation = self.factorise_with_kernel(y, offset, penalty) if start is None else None
        return factorisation or super().factorise(y, offset, start, penalty)

    def factorise_with_kernel(
        self, y: Array, offset: Array, penalty: PenaltyRows | None = None
    ) -> Factorisation | None:
        """Return the factorisation, or None if any member's columns are nearly collinear."""
        data = (self.X, y, self.weights, offset)
        penalty_rows = None if penalty is None else penalty(self.create_identity())
        result = self.kernel.factorise_design(
            data, self.basis.kernel_arrays, self.tolerance, self.ctx, penalty_rows
        )
        if not result:
            return None
        transform, coordinates = result
        is_kept = ~self.ctx.zeros(transform.shape[:2], bool)
        return Factorisation(transform, is_kept, null_vectors=None, coordinates=coordinates)

    def compute_residuals(
        self, y: Array, offset: Array, solution: Solution, out: RowOutputs
    ) -> ArrayTuple:
        data = self.kernel.prepare_arrays(self.X, y, self.weights, offset)

        def write_tile(rows: slice) -> ArrayTuple:
            # Kernels are compiled for plain tuples.
            return self.kernel.compute_residuals(
                data, self.basis.kernel_arrays, tuple(solution), rows, tuple(out), self.ctx
            )

        return map_reduce(write_tile, split_rows_by_thread(self.X, self.ctx), self.ctx)
