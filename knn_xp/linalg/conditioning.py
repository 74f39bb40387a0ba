"""Remedies for ill-conditioned polynomials: remove noise, change the basis or lower the rank."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import cast

from knn_xp.backend import Array
from knn_xp.backend.arrays import float64
from knn_xp.backend.rounding import is_single_precision, remove_noise
from knn_xp.kernels.contracts.polynomial import PolynomialKernel
from knn_xp.linalg.compiled import CompiledDesignMatrix, create_design, rebuild_design
from knn_xp.linalg.design_matrix import DesignMatrix, Factorisation
from knn_xp.linalg.fill_codes import (
    FillCodeError,
    check_newton_basis,
    count_outliers,
    has_linear_dependence_on_fill_code,
)
from knn_xp.linalg.minimum_norm import compute_row_space
from knn_xp.linalg.newton import NewtonBasis
from knn_xp.linalg.polynomials import PolynomialBasis, is_wide
from knn_xp.linalg.rows import ArrayTuple, map_reduce

# The fixed basis is kept while it loses at most five digits. A large Newton basis costs tens of
# fits to build, so a large fixed basis may lose eight.
_MAX_CONDITION = 1e5
_MAX_LARGE_BASIS_CONDITION = 1e8
_MAX_SMALL_BASIS_SIZE = 128
# Float32 noise is so coarse that a fit may depend on it from this condition number on.
_FLOAT32_NOISE_CONDITION = 1e2
# The rows that `has_hidden_steps` samples. Linear fits are fast and often rank-deficient, so they
# sample fewer.
_SAMPLE_SIZE = 1000
_LINEAR_SAMPLE_SIZE = 48
# A difference between values that is below this fraction of the feature's scale is hidden.
_MAX_HIDDEN_STEP = 1e-10


def factorise_stably(
    design: DesignMatrix, y: Array, offset: Array, force_newton: bool = False
) -> tuple[DesignMatrix, Factorisation]:
    """Factorise the polynomial `design`, or an equivalent one if it would lose too many digits.

    The candidates are the fixed basis, the fixed basis without the features' rounding noise, and a
    `NewtonBasis`. Noise changes a well-conditioned fit by rounding only, so the rows are searched
    for it only if the fit is ill-conditioned.

    Returns the design that was used, and its factorisation.
    """
    factorisation = _factorise_fixed_basis(design, y, offset, force_newton)
    if factorisation is None or _can_depend_on_noise(design, factorisation):
        denoised = remove_noise(design.X, design.ctx)
        if denoised:
            design = rebuild_design(design, denoised)
            factorisation = _factorise_fixed_basis(design, y, offset, force_newton)
    if factorisation is not None:
        return design, factorisation

    fixed = cast(PolynomialBasis, design.basis)
    basis = NewtonBasis.from_fixed_basis(fixed, design.X, design.weights)
    kernel = _get_univariate_kernel(design)
    newton = create_design(basis, design.X, design.weights, design.extra_column_count, kernel)
    factorisation = newton.factorise(y, offset)
    if force_newton or fixed.degree > 1 or count_outliers(design).max() > 1:
        check_newton_basis(newton, factorisation)
        return newton, factorisation

    # A single outlier is no code, so the fit is never refused. Beside one, a Newton basis cannot
    # tell which other columns are collinear, so it is used only at full rank with an intercept.
    if fixed.has_intercept and factorisation.null_vectors is None:
        with suppress(FillCodeError):
            check_newton_basis(newton, factorisation)
            return newton, factorisation
    return design, design.factorise(y, offset)


def _get_univariate_kernel(design: DesignMatrix) -> PolynomialKernel | None:
    """Return the design's kernel if it has one feature, where the kernel takes either basis."""
    if design.X.shape[2] == 1 and isinstance(design, CompiledDesignMatrix):
        return design.kernel
    return None


def _factorise_fixed_basis(
    design: DesignMatrix, y: Array, offset: Array, force_newton: bool
) -> Factorisation | None:
    """Return the factorisation of `design`, or None if it needs a Newton basis."""
    basis = cast(PolynomialBasis, design.basis)
    _, n, p = design.X.shape
    min_newton_degree = 2 if p == 1 else 1
    if basis.degree < min_newton_degree or is_wide(n, basis.size):
        return design.factorise(y, offset, compute_row_space(design))
    if force_newton:
        return None
    if _get_univariate_kernel(design) is not None:
        # The kernel itself declines a basis that loses five digits.
        return cast(CompiledDesignMatrix, design).factorise_with_kernel(y, offset)
    factorisation = design.factorise(y, offset)
    if not _is_accurate(design, factorisation):
        return None
    if basis.degree == 1 or factorisation.null_vectors is None:
        return factorisation
    return _refine_null_vectors(design, factorisation)


def _refine_null_vectors(design: DesignMatrix, factorisation: Factorisation) -> Factorisation:
    """Project each null vector off the earlier orthonormal functions once more.

    A combination counts as null once it is within the collinearity tolerance, and the step to the
    minimum norm in monomials would amplify that remainder a thousand times or more.
    """
    transform, _, null_vectors, _ = factorisation

    def compute_overlaps(rows: slice) -> ArrayTuple:
        columns = design.apply_weights(design.get_columns(rows), rows)
        return ((null_vectors @ columns) @ (transform @ columns).mT,)

    (overlaps,) = map_reduce(compute_overlaps, design.tiles, design.ctx)
    corrections = design.ctx.xp.tril(overlaps) @ transform
    return factorisation._replace(null_vectors=null_vectors - corrections)


def _can_depend_on_noise(design: DesignMatrix, factorisation: Factorisation) -> bool:
    if is_single_precision(design.X):
        return design.estimate_condition_number(factorisation.transform) > _FLOAT32_NOISE_CONDITION
    return design.is_ill_conditioned


def _is_accurate(design: DesignMatrix, factorisation: Factorisation) -> bool:
    """Return True if the fixed basis of `design` is accurate enough to keep."""
    has_full_rank = factorisation.null_vectors is None
    if cast(PolynomialBasis, design.basis).degree == 1:
        is_suspect = not has_full_rank or design.is_ill_conditioned
        if not (is_suspect and has_hidden_steps(design)):
            return True
        return not has_linear_dependence_on_fill_code(design, factorisation)

    condition = design.estimate_condition_number(factorisation.transform)
    if has_full_rank:
        is_small = design.basis.size <= _MAX_SMALL_BASIS_SIZE
        return condition <= (_MAX_CONDITION if is_small else _MAX_LARGE_BASIS_CONDITION)
    if condition > _MAX_CONDITION or design.X.shape[2] == 1:
        return False
    # Terms may only seem collinear. Beside a row that is 10¹² times as far out, even a square does,
    # and no earlier term is ill-conditioned to show it. The other rows are then nearly equal.
    return not has_hidden_steps(design)


def has_hidden_steps(design: DesignMatrix) -> bool:
    """Return True if a sample of the rows has distinct values that scaling makes nearly equal."""
    if design.ctx.continuous_features:
        return False
    xp = design.ctx.xp
    basis = cast(PolynomialBasis, design.basis)
    if basis.degree == 1 and design.ctx.legacy_feature_checks:
        return False
    sample_size = _LINEAR_SAMPLE_SIZE if basis.degree == 1 else _SAMPLE_SIZE
    stride = math.ceil(design.X.shape[1] / sample_size)
    sorted_values = xp.sort(float64(design.X[:, ::stride, :]), axis=1, stable=False)
    steps = (sorted_values[:, 1:, :] - sorted_values[:, :-1, :]) / basis.scale[:, None, :]
    return bool(xp.any((steps > 0) & (steps < _MAX_HIDDEN_STEP)))


def apply_rank_tolerance(
    design: DesignMatrix, factorisation: Factorisation, y: Array, offset: Array, tol: float
) -> tuple[DesignMatrix, Factorisation]:
    """Refactorise a linear fit if errors of `tol` in standardised columns could lower its rank."""
    ctx = design.ctx
    xp = ctx.xp
    basis = cast(PolynomialBasis, design.basis)
    if isinstance(basis, NewtonBasis):
        return design, factorisation
    if tol * design.estimate_condition_number(factorisation.transform) < 0.25:
        return design, factorisation

    def sum_squares(rows: slice) -> ArrayTuple:
        features = slice(basis.intercept_count, None)
        columns = design.apply_weights(design.get_columns(rows)[:, features, :], rows)
        return (xp.vecdot(columns, columns),)

    (squares,) = map_reduce(sum_squares, design.tiles, ctx)
    standard_deviations = xp.sqrt(squares) / design.compute_ones_norm()
    resolution = xp.maximum(basis.resolution, tol * standard_deviations / 2)
    coarse_basis = replace(basis, resolution=resolution)
    coarse = DesignMatrix(coarse_basis, design.X, design.weights, design.extra_column_count, ctx)
    return coarse, coarse.factorise(y, offset, compute_row_space(coarse))
