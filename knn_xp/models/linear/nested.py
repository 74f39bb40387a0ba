"""Nested least-squares fits. Each uses the leading functions of the largest's orthonormal basis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.linalg.compiled import create_polynomial_design, find_polynomial_kernel
from knn_xp.linalg.conditioning import factorise_stably
from knn_xp.linalg.design_matrix import DesignMatrix, Factorisation
from knn_xp.linalg.minimum_norm import NormReduction, find_norm_reduction
from knn_xp.linalg.polynomials import PolynomialBasis, is_wide
from knn_xp.models.fixed_basis import Terms
from knn_xp.models.linear.projection import Projection, compute_offset
from knn_xp.models.training import Training


class FactorisedDesign(NamedTuple):
    design: DesignMatrix
    offset: Array  # (batch | 1, 1, outputs): what was subtracted from y
    factorisation: Factorisation


@dataclass(frozen=True, kw_only=True)
class MinimumNormProjection(Projection):
    """Nested fits on collinear terms. Each moves to minimum norm within its own null space."""

    norm_reduction: NormReduction
    direction_counts: list[int]
    """How many of the leading null directions each setting may use, in increasing order."""

    @cached_property
    def coef(self) -> Array:
        ctx = self.design.ctx
        _, steps, directions = self.norm_reduction
        output_count = self.coordinates.shape[2]
        counts = ctx.asarray(np.repeat(self.direction_counts, output_count)[:, None])
        is_allowed = ctx.arange(steps.shape[2]) < counts
        step_sizes = ctx.xp.where(is_allowed, self.shrunk_coordinates @ steps, 0.0)
        return self.shrunk_coordinates @ self.transform - step_sizes @ directions

    def compute_variance(self, columns: Array) -> Array:
        _, steps, directions = self.norm_reduction
        psi = self.transform @ columns
        direction_values = directions @ columns
        variances = []
        start = 0
        applied_count = 0
        for direction_count, settings in groupby(self.direction_counts):
            stop = start + len(list(settings))
            if direction_count > 0:
                added = slice(applied_count, direction_count)
                psi -= steps[:, :, added] @ direction_values[:, added, :]
            variances.append(self._propagate_variance(psi, self.factors[:, start:stop, :]))
            start = stop
            applied_count = direction_count
        return self.design.ctx.xp.concat(variances, axis=2)

    def iterate_covariance_sums(self, columns: Array) -> Iterator[Array]:
        for position in range(len(self.settings)):
            yield from self.select_setting(position).iterate_covariance_sums(columns)

    def select_setting(self, position: int) -> Projection:
        transform = self.norm_reduction.apply(self.transform, self.direction_counts[position])
        return replace(super().select_setting(position), transform=transform)


def fit_nested(
    data: Training, terms_by_setting: dict[int, Terms], ctx: Context
) -> list[Projection]:
    """Fit least squares on each setting's terms, with as few factorisations as possible."""
    n = data.X.shape[1]
    in_term_space = should_factorise_in_term_space(n, list(terms_by_setting.values()))
    remaining = sorted(terms_by_setting, key=terms_by_setting.__getitem__)
    parts = []
    while remaining:
        largest = terms_by_setting[remaining[-1]]
        settings = remaining
        if is_wide(n, largest.size) and not in_term_space:
            # A factorisation in the row space serves only one set of terms.
            settings = [setting for setting in remaining if terms_by_setting[setting] == largest]
        term_counts = {setting: terms_by_setting[setting].size for setting in settings}
        factorised = factorise_terms(data, largest, ctx, in_term_space=in_term_space)
        parts.append(_project_on_leading_terms(data, term_counts, factorised))
        del factorised  # The part keeps only the arrays that it needs.
        remaining = remaining[: -len(settings)]
    return parts


def should_factorise_in_term_space(n: int, terms_list: list[Terms]) -> bool:
    """Return True if so many linear fits are wide that one square factorisation is cheaper."""
    largest = max(terms_list)
    wide_count = sum(1 for terms in set(terms_list) if is_wide(n, terms.size))
    return largest.degree == 1 and wide_count * n > 4 * largest.size


def factorise_terms(
    data: Training, terms: Terms, ctx: Context, *, in_term_space: bool = False
) -> FactorisedDesign:
    """Factorise the design of `terms`: a wide one in the row space, unless `in_term_space`."""
    feature_count, degree, intercept = terms
    X = data.X[:, :, :feature_count]
    y = data.targets(ctx)
    offset = compute_offset(data, y, ctx) if intercept else ctx.zeros((1, 1, data.width))
    kernel = find_polynomial_kernel(X, y, degree, intercept, ctx)
    design = create_polynomial_design(X, data.weights, data.width, degree, intercept, kernel, ctx)
    if in_term_space:
        return FactorisedDesign(design, offset, design.factorise(y, offset))
    design, factorisation = factorise_stably(design, y, offset)
    return FactorisedDesign(design, offset, factorisation)


def _project_on_leading_terms(
    data: Training, term_counts: dict[int, int], factorised: FactorisedDesign
) -> Projection:
    """Return the fits on each setting's number of leading terms. `term_counts` must increase."""
    design, offset, factorisation = factorised
    transform, is_kept, null_vectors, coordinates = factorisation
    ctx = design.ctx
    xp = ctx.xp
    stops = list(term_counts.values())
    term_indices = ctx.arange(transform.shape[1])
    norm_reduction = None
    if null_vectors is not None:
        if stops[0] < stops[-1]:  # Rows of zeros would cost every setting time.
            term_indices = xp.nonzero(xp.any(is_kept, axis=0) | (term_indices == 0))[0]
            transform = xp.take(transform, term_indices, axis=1)
            coordinates = xp.take(coordinates, term_indices, axis=1)
        basis = cast(PolynomialBasis, design.basis)
        norm_reduction = find_norm_reduction(transform, null_vectors, basis)
    fields = {
        "settings": list(term_counts),
        "design": design,
        "variances": data.variances,
        "offset": offset,
        "coordinates": coordinates,
        "factors": xp.astype(term_indices < ctx.asarray(stops)[None, :, None], xp.float64),
    }
    if norm_reduction is None:
        return Projection(**fields, transform=transform)
    counts = np.searchsorted(to_host(norm_reduction.term_indices), stops).tolist()
    if counts[0] == counts[-1]:
        return Projection(**fields, transform=norm_reduction.apply(transform, counts[0]))
    return MinimumNormProjection(
        **fields, transform=transform, norm_reduction=norm_reduction, direction_counts=counts
    )
