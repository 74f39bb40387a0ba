"""Models whose every fit is a combination of monomials that are known before the rows are.

Such a model implements `FixedBasisModel`, and its fit implements `CoefficientFit`. A study then
averages its squared error through the moments of the features, and can report its coefficients.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from knn_xp.backend import Array, Context
from knn_xp.backend.pickles import is_library_class
from knn_xp.linalg.polynomials import count_terms


class Terms(NamedTuple):
    """Every monomial in the first `feature_count` columns, up to a total `degree`.

    The terms of one model differ in their degree or, at degree 1, in their feature count. So in
    sorted order each is a prefix of the next.
    """

    feature_count: int
    degree: int
    intercept: bool

    @property
    def size(self) -> int:
        return count_terms(self.feature_count, self.degree, self.intercept)

    @property
    def coefficient_count(self) -> int:
        """The number of monomials including the constant, even if there is no intercept."""
        return count_terms(self.feature_count, self.degree)

    @property
    def coefficient_slice(self) -> slice:
        """The indices of these terms among coefficients that start with the intercept."""
        return slice(0 if self.intercept else 1, self.coefficient_count)


@runtime_checkable
class FixedBasisModel(Protocol):
    def list_terms(self, p: int) -> list[Terms] | None:
        """Return the terms that span each setting's fits to rows of `p` features.

        A model that wraps another returns None if that one has no fixed basis.
        """


@runtime_checkable
class CoefficientFit(Protocol):
    def compute_coefficients(self, ctx: Context) -> Array:
        """Return the coefficients `(batch, settings, terms, outputs)`, in the features' units.

        The terms are those of `merge_terms(model.list_terms(p))`, in the order of `list_monomials`.
        The first is always the intercept. A term that a setting does not use has an exact zero.
        """


class SmootherFit(Protocol):
    """The fit of a model that has a fixed basis and `is_linear`, to data with `variances`.

    Each row of `weights` `(count, m)` combines the predictions at `queries` `(1, m, p)`.
    """

    def compute_combination_variance(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """Return the variance that noise gives each combination, `(batch, count, settings)`."""

    def sum_combination_covariances(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """Return their covariances `(settings, count, count)`, summed over the batch."""


def list_basis_terms(model: Any, p: int) -> list[Terms] | None:
    """Return the terms of each setting of `model`, or None if it has no fixed basis."""
    # A user's subclass that overrides `train` may transform the features or the estimates.
    trainer = next(cls for cls in type(model).__mro__ if "train" in vars(cls))
    has_fixed_basis = isinstance(model, FixedBasisModel) and is_library_class(trainer)
    return model.list_terms(p) if has_fixed_basis else None


def merge_terms(terms_list: Iterable[Terms]) -> Terms:
    """Return the fewest terms that include each of `terms_list`."""
    feature_counts, degrees, intercepts = zip(*terms_list, strict=True)
    return Terms(max(feature_counts), max(degrees), any(intercepts))
