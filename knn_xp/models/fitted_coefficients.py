"""The coefficients of a fit as users read them: checked, and about the features' own origin."""

import math
from functools import partial
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.libraries import returned
from knn_xp.backend.sparse import row_size
from knn_xp.backend.tiles import fill_tiles
from knn_xp.linalg.monomials import list_monomials, list_quotients, list_term_names
from knn_xp.models.fixed_basis import CoefficientFit, Terms, list_basis_terms, merge_terms

MODELS_WITH_COEFFICIENTS = (
    "Linear, Polynomial, Ridge, Lasso, ForwardStepwise, BestSubset, "
    "or Tuned or Preprocessed of these"
)


class NamedCoefficients(NamedTuple):
    """The coefficients of a fit whose features depend on its training rows, as indicators do."""

    values: np.ndarray
    """`(batch, settings, terms, outputs)`, on the host, laid out as `CoefficientFit` does."""
    terms: Terms
    feature_names: tuple[Any, ...]


@runtime_checkable
class NamedCoefficientFit(Protocol):
    def compute_named_coefficients(self, ctx: Context) -> NamedCoefficients | None:
        """Return those of a preprocessed linear fit to one training set, or else None."""


def find_named_coefficients(fit: Any, ctx: Context) -> NamedCoefficients | None:
    """Return the coefficients of `fit` to one training set, if it is preprocessed and linear."""
    return fit.compute_named_coefficients(ctx) if isinstance(fit, NamedCoefficientFit) else None


def get_coefficient_terms(model: Any, p: int) -> Terms:
    """Return the terms of `model`'s coefficients. Raise `AttributeError` if it has none."""
    terms_list = list_basis_terms(model, p)
    if terms_list is None:
        raise AttributeError(
            f"A fit of {model.label} has no coef or intercept; use {MODELS_WITH_COEFFICIENTS}."
        )
    return merge_terms(terms_list)


def list_coefficient_names(fitted: Any, named: NamedCoefficients | None) -> list[str]:
    """Name the terms of a `FittedModel`, whose `named` coefficients take priority if it has any."""
    if named is None:
        terms = get_coefficient_terms(fitted.model, row_size(fitted.data.X))
        return list_term_names(fitted.columns, terms.feature_count, terms.degree)[1:]
    names = [f"x{name}" if isinstance(name, int) else name for name in named.feature_names]
    return list_term_names(names, named.terms.feature_count, named.terms.degree)[1:]


def compute_intercept_and_coef(fitted: Any, named: NamedCoefficients | None) -> tuple[Array, Array]:
    """Compute those attributes of a `FittedModel`, from its `named` coefficients if it has any."""
    ctx = fitted.ctx
    xp = ctx.xp
    data = fitted.data
    terms = get_coefficient_terms(fitted.model, row_size(data.X)) if named is None else named.terms
    shape = (*fitted.batch_shape, len(fitted.model.values), terms.coefficient_count, data.width)
    ctx.require_room(8 * math.prod(shape), f"Coefficients of shape {shape}", "fit fewer at a time")
    with ctx.active():
        if named is None:
            values = ctx.divided(2).run(partial(_compute_coefficients, fitted))
        else:
            values = ctx.asarray(named.values)
        if fitted.origin:
            values = ctx.asarray(shift_origin(to_host(values), terms, fitted.origin))
        dtype = xp.float32 if data.narrow else xp.float64
        values = xp.reshape(xp.astype(values, dtype, copy=False), shape)
        outputs = 0 if data.width == 1 and fitted.classes is None else slice(None)
        intercept = returned(values[..., 0, outputs], fitted.library)
        return intercept, returned(values[..., 1:, outputs], fitted.library)


def _compute_coefficients(fitted: Any, ctx: Context) -> Array:
    """Return `CoefficientFit.compute_coefficients` for the whole batch."""
    data = fitted.data
    cost = fitted.model.footprint(data.X.shape[1], row_size(data.X), data.width)
    max_members = min(ctx.memory // 2, 8 * ctx.tile_bytes) // cost.fixed

    def compute_tile(batch_slice: slice, _: slice) -> tuple[Array]:
        fit = cast(CoefficientFit, fitted.get_fit(data, batch_slice, ctx))
        return (fit.compute_coefficients(ctx)[:, None, ...],)

    tile_size = data.batch if fitted.trained else max_members
    return fill_tiles(compute_tile, data.batch, 1, tile_size, ctx)[0][:, 0, ...]


def shift_origin(coefficients: np.ndarray, terms: Terms, origin: Any) -> np.ndarray:
    """Convert `coefficients` `(..., terms, outputs)` of monomials in x − `origin` to those in x.

    `origin` is `(..., features)`. This is Taylor's series, which ends at the polynomial's degree.
    """
    origin = np.asarray(origin, float)
    monomials = list_monomials(terms.feature_count, terms.degree)
    quotients = list_quotients(terms.feature_count, terms.degree)
    shifted = coefficients.copy()
    series_term = coefficients
    for order in range(1, terms.degree + 1):
        derivative = np.zeros_like(coefficients)
        for index, monomial in enumerate(monomials):
            for feature, power in monomial:
                factor = -origin[..., feature, None] * power / order
                derivative[..., quotients[index][feature], :] += factor * series_term[..., index, :]
        series_term = derivative
        shifted += series_term
    return shifted
