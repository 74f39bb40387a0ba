"""Refusing fits that outliers in a feature, such as 1e20 for "missing", would make inaccurate."""

import decimal
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, cast

import numpy as np

from knn_xp.backend import to_host
from knn_xp.backend.arrays import members, take_rows
from knn_xp.linalg.design_matrix import DesignMatrix, Factorisation
from knn_xp.linalg.polynomials import PolynomialBasis

# An outlier is this many times as far from the centre as every value in the bulk of its column.
MIN_OUTLIER_RATIO = 1e3
# From this ratio of distances on, even one column's outliers can mislead a rank-deficient basis.
_EXTREME_RATIO = 1e6
# Verification takes about 4·terms³ decimal operations, which is seconds at this number of terms.
_MAX_VERIFIED_TERMS = 128
_MAX_BASIS_ERROR = 1e-6
# A column is dependent if it has this coefficient in an orthonormal function.
_MIN_DEPENDENT_CONDITION = 1e8
# It is also dependent if it has this fraction of the largest entry of a null vector.
_MIN_NULL_FRACTION = 1e-6
_GUARD_DIGITS = 30


class FillCodeError(ValueError):
    """The outliers in some columns leave `method` too few digits for the other rows."""

    def __init__(
        self, method: str, outliers: dict[int, float], column_names: Sequence[Any] | None = None
    ) -> None:
        """`outliers` maps the index of each such column to its farthest value."""
        super().__init__(method, outliers, column_names)

    def __str__(self) -> str:
        method, outliers, column_names = self.args
        findings = [
            f"column {column_names[index] if column_names else index!r} holds {value:g}"
            for index, value in outliers.items()
        ]
        return (
            f"In X, {' and '.join(findings)}, so far beyond the other values that {method} would "
            "lose its accuracy in float64. If that is a code for missing values, drop those rows "
            "or impute the values; otherwise transform the feature, with a logarithm for example."
        )


@contextmanager
def report_column_names(column_names: Sequence[Any] | None) -> Iterator[None]:
    """Add `column_names` to any `FillCodeError` that the block raises."""
    try:
        yield
    except FillCodeError as error:
        method, outliers, _ = error.args
        error.args = (method, outliers, column_names)
        raise


class Outliers(NamedTuple):
    """Each column's *bulk*, at least half of its distinct values. All are `(batch, p)`."""

    centres: np.ndarray
    """The median of the distinct values. Radii are distances from it."""
    bulk_radii: np.ndarray
    bulk_sizes: np.ndarray
    """The number of distinct values in the bulk."""
    full_radii: np.ndarray
    farthest_values: np.ndarray

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def from_rows(cls, X: np.ndarray, weights: np.ndarray | None) -> Self:
        """Measure `X` `(batch | 1, n, p)`, except the rows whose `weights` are 0."""
        X = X.astype(float, copy=False)
        if weights is not None:
            X = np.where(weights[:, :, None] > 0, X, np.nan)
        # Replace duplicates by NaN, which sorts last.
        values = np.sort(X, axis=1)
        values[:, 1:][values[:, 1:] == values[:, :-1]] = np.nan
        values.sort(axis=1)
        distinct_counts = np.count_nonzero(~np.isnan(values), axis=1, keepdims=True)
        centres = np.take_along_axis(values, (distinct_counts - 1) // 2, axis=1)
        distances = abs(values - centres)
        farthest_indices = np.nanargmax(distances, axis=1, keepdims=True)
        farthest_values = np.take_along_axis(values, farthest_indices, axis=1)
        distances.sort(axis=1)

        # The bulk ends at the first jump in distance that has half of the values before it.
        sizes = np.arange(1, X.shape[1] + 1)[:, None]
        is_bulk_end = sizes == distinct_counts
        is_bulk_end[:, :-1] |= distances[:, 1:] > MIN_OUTLIER_RATIO * distances[:, :-1]
        is_bulk_end &= 2 * sizes >= distinct_counts
        last_indices = np.argmax(is_bulk_end, axis=1, keepdims=True)
        return cls(
            centres=centres[:, 0, :],
            bulk_radii=np.take_along_axis(distances, last_indices, axis=1)[:, 0, :],
            bulk_sizes=last_indices[:, 0, :] + 1,
            full_radii=abs(farthest_values - centres)[:, 0, :],
            farthest_values=farthest_values[:, 0, :],
        )

    def create_error(self, method: str, member: int, column_mask: np.ndarray) -> FillCodeError:
        """Return the error that names the columns in `column_mask`, for one member of the batch."""
        indices = np.flatnonzero(column_mask).tolist()
        return FillCodeError(method, {j: float(self.farthest_values[member, j]) for j in indices})


def has_linear_dependence_on_fill_code(design: DesignMatrix, factorisation: Factorisation) -> bool:
    """Return True if a column with an outlier is nearly collinear in a linear `design`.

    A column that has the code in the same rows, or that marks those rows, differs from it only in
    the digits that the fixed basis has rounded away.
    """
    xp = design.ctx.xp
    basis = cast(PolynomialBasis, design.basis)
    conditions = xp.max(abs(factorisation.transform), axis=1) * design.compute_ones_norm()
    is_dependent = conditions > _MIN_DEPENDENT_CONDITION
    if factorisation.null_vectors is not None:
        magnitudes = abs(factorisation.null_vectors)
        largest = xp.max(magnitudes, axis=2, keepdims=True)
        is_dependent = is_dependent | xp.any(magnitudes > _MIN_NULL_FRACTION * largest, axis=1)

    is_candidate = to_host(is_dependent)[:, basis.intercept_count :]
    return bool((is_candidate & (count_outliers(design) > 0)).any())


def count_outliers(design: DesignMatrix) -> np.ndarray:
    """Count the rows that are far from the bulk of each column that varies, `(batch, p)`."""
    X, outliers = _find_outliers(design)
    is_outlier = abs(X - outliers.centres[:, None, :]) > outliers.bulk_radii[:, None, :]
    return np.count_nonzero(is_outlier, axis=1) * (outliers.bulk_radii > 0)


def check_newton_basis(design: DesignMatrix, factorisation: Factorisation) -> None:
    """Raise `FillCodeError` if outliers have made the `NewtonBasis` of `design` inaccurate.

    With outliers in several features, or in rows that another feature marks, some polynomials
    differ only in digits that float64 lacks. No float computation shows when that has happened, so
    such a basis is compared with decimal arithmetic, on a sample of the rows.
    """
    basis = cast(PolynomialBasis, design.basis)
    if design.ctx.continuous_features or design.ctx.legacy_feature_checks or design.X.shape[2] < 2:
        return
    X, outliers = _find_outliers(design)
    weights = None if design.weights is None else to_host(design.weights)
    has_outliers = (outliers.bulk_radii > 0) & (outliers.full_radii > outliers.bulk_radii)
    is_extreme = has_outliers & (outliers.full_radii / _EXTREME_RATIO >= outliers.bulk_radii)
    ranks = np.count_nonzero(to_host(factorisation.is_kept), axis=1)
    is_suspect = is_extreme.any(axis=1) & (ranks < basis.size)
    if basis.degree == 1:
        is_suspect = has_outliers.any(axis=1)
    elif basis.degree > 2:
        is_suspect |= np.count_nonzero(has_outliers, axis=1) > 1

    for member in np.flatnonzero(is_suspect).tolist():
        if basis.size > _MAX_VERIFIED_TERMS:
            is_accurate = not is_extreme[member].any()
        else:
            distances = abs(X[member % len(X)] - outliers.centres[member])
            is_outlier = (distances > outliers.bulk_radii[member]) & has_outliers[member]
            is_counted = True if weights is None else weights[member % len(weights)] > 0
            row_indices = _sample_rows(is_outlier, is_counted, basis.size)
            is_accurate = _verify_member(design, factorisation, member, row_indices)
        if not is_accurate:
            method = f"a polynomial of degree={basis.degree}"
            raise outliers.create_error(method, member, has_outliers[member])


def _find_outliers(design: DesignMatrix) -> tuple[np.ndarray, Outliers]:
    """Return the rows of `design` on the host, and their outliers."""
    X = to_host(design.X)
    weights = None if design.weights is None else to_host(design.weights)
    return X, Outliers.from_rows(X, weights)


def _sample_rows(
    is_outlier: np.ndarray, is_counted: np.ndarray | bool, term_count: int
) -> np.ndarray:
    """Return about 5·`term_count` row indices that cover each pattern of `is_outlier` `(n, p)`."""
    indices = np.flatnonzero(np.broadcast_to(is_counted, len(is_outlier)))
    patterns, labels = np.unique(is_outlier[indices], axis=0, return_inverse=True)
    rng = np.random.default_rng(0)
    samples = []
    for label, pattern in enumerate(patterns):
        count = max(1, 3 * term_count // len(patterns)) if pattern.any() else 2 * term_count
        samples.append(rng.permutation(indices[labels == label])[:count])
    return np.concat(samples)


def _verify_member(
    design: DesignMatrix, factorisation: Factorisation, member: int, row_indices: np.ndarray
) -> bool:
    """Return True if, at `row_indices`, the orthonormal functions span exactly the polynomials."""
    batch_slice = slice(member, member + 1)
    basis = cast(PolynomialBasis, design.basis).select_members(batch_slice)
    X = take_rows(members(design.X, batch_slice)[0, ...], design.ctx.asarray(row_indices))
    functions = to_host(members(factorisation.transform, batch_slice) @ basis(X[None, ...]))[0]
    probe = np.random.default_rng(0).normal(size=len(functions)) @ functions
    residuals, exact_rank = _fit_in_decimals(to_host(X).astype(float), probe, basis)
    rank = np.count_nonzero(to_host(members(factorisation.is_kept, batch_slice)))
    relative_error = abs(residuals).max() / abs(probe).max()
    return bool(exact_rank <= rank and relative_error <= _MAX_BASIS_ERROR)


def _fit_in_decimals(
    X: np.ndarray, y: np.ndarray, basis: PolynomialBasis
) -> tuple[np.ndarray, int]:
    """Return the residuals and rank of least squares on the monomials that `basis` spans."""
    steps = np.diff(np.sort(X, axis=0), axis=0)
    smallest_steps = np.min(steps, axis=0, where=steps > 0, initial=np.inf)
    with np.errstate(divide="ignore"):
        digit_counts = np.log10(abs(X).max(axis=0)) - np.log10(smallest_steps)
    # A monomial can cancel by the ratio of its extreme values, and again in each projection.
    cancelled_digits = 2 * basis.degree * math.ceil(max(1, digit_counts.max())) + _GUARD_DIGITS
    to_decimals = np.vectorize(decimal.Decimal, otypes=[object])

    # Modified Gram-Schmidt.
    with decimal.localcontext(decimal.Context(prec=2 * cancelled_digits)):
        features = to_decimals(X)
        residuals = to_decimals(y)
        threshold = decimal.Decimal(10) ** (-2 * cancelled_digits)
        orthonormal: list[np.ndarray] = []
        for degree in range(0 if basis.has_intercept else 1, basis.degree + 1):
            for factors in itertools.combinations_with_replacement(range(X.shape[1]), degree):
                column = features[:, factors].prod(axis=1, initial=decimal.Decimal(1))
                squared_norm = column @ column
                for earlier in orthonormal:
                    column = column - (column @ earlier) * earlier
                if column @ column > threshold * squared_norm:
                    column = column / (column @ column).sqrt()
                    orthonormal.append(column)
                    residuals = residuals - (residuals @ column) * column
    return residuals.astype(float), len(orthonormal)
