"""Which models of a study are averaged through moments, and the sums that the study keeps of them.

The sums are a dict of arrays that add up over replicates. Checkpoints store its keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from knn_xp.backend import Context
from knn_xp.models import Model
from knn_xp.models.fixed_basis import Terms, list_basis_terms, merge_terms
from knn_xp.studies.moments.coordinates import AveragedModel
from knn_xp.studies.moments.estimator import MomentEstimator, has_orthonormal_basis
from knn_xp.studies.moments.points import PointSource
from knn_xp.studies.moments.terms import ModelTerms

IDENTITY_KEY = "averaging through moments"
"""Checkpoints without this key averaged every model at sampled points, and resume that way."""

MAX_TERMS = 2048
MAX_ESTIMATED_TERMS = 360
"""The limit where the Gram matrix M is estimated."""
MAX_COORDINATES = 2**16
"""The limit on terms × settings, of which each slot of replicates keeps a sum."""
MAX_PRODUCTS = 2**22
"""The limit on terms² × settings, where M is estimated."""
# A worker holds the sums of several blocks.
_BYTES_PER_HELD_VALUE = 48

type MomentSums = dict[str, np.ndarray]


@dataclass(frozen=True)
class Averaging:
    """The averaged `models` by their index in the study. Those with equal bases share moments."""

    models: dict[int, AveragedModel]
    estimators: list[MomentEstimator]

    @classmethod
    def from_models(
        cls, models: Sequence[Model], source: PointSource, n: int, ctx: Context
    ) -> Self | None:
        """Return None unless a model has a fixed basis within the limits."""
        averaged = {}
        estimators: dict[tuple[int, int], MomentEstimator] = {}
        stop = 0
        for index, model in enumerate(models):
            settings = slice(stop, stop + len(model.values))
            stop = settings.stop
            terms_list = list_basis_terms(model, source.p)
            if terms_list is None or not _is_within_limits(terms_list, source):
                continue
            feature_count, degree, _ = merge_terms(terms_list)
            key = (feature_count, degree)
            if key not in estimators:
                try:
                    estimators[key] = MomentEstimator.from_pilot(source, *key, n, ctx)
                except np.linalg.LinAlgError:  # Float64 has too few values to separate the nodes.
                    continue
            estimator_index = list(estimators).index(key)
            averaged[index] = AveragedModel(
                index, settings, terms_list, estimator_index, estimators[key]
            )
        return cls(averaged, list(estimators.values())) if averaged else None

    def estimate_held_bytes(self, row_size: int, call_size: int) -> int:
        """Return a replicate's part of the `CoordinateSums` that wait to be added to the totals.

        Each row of them has `row_size` replicates, and each set of products has `call_size`.
        """
        value_count = 0.0
        for model in self.models.values():
            coordinate_count = (model.estimator.size + 2) * len(model.terms_list)
            value_count += coordinate_count / row_size
            if model.estimator.whitening is not None:
                value_count += model.estimator.size * coordinate_count / call_size
        return int(_BYTES_PER_HELD_VALUE * value_count)

    def sum_moments(self, span: range, ctx: Context) -> MomentSums:
        """Return the sums at the points that belong to the replicates in `span`."""
        sums = {
            _format_moments_key(index): estimator.sum_replicates(span, ctx)
            for index, estimator in enumerate(self.estimators)
        }
        return {key: values for key, values in sums.items() if values is not None}

    def list_terms(
        self, sums: MomentSums, counts: np.ndarray
    ) -> list[tuple[AveragedModel, ModelTerms]]:
        """Return each model with its terms. `counts` are the replicates in each used slot."""
        entries = []
        for index, model in self.models.items():
            terms = ModelTerms(
                model,
                counts,
                coordinate_sums=sums[format_coordinates_key(index)],
                products=sums.get(format_products_key(index)),
                moment_sums=sums[_format_moments_key(model.estimator_index)],
            )
            entries.append((model, terms))
        return entries


def add_sums[T](first: dict[str, T], second: dict[str, T]) -> dict[str, T]:
    """Return the sums of two ranges of replicates, either of which may lack a key."""
    totals = first | second
    for key in first.keys() & second.keys():
        totals[key] = first[key] + second[key]  # type: ignore[operator]
    return totals


def format_coordinates_key(model_index: int) -> str:
    return f"coordinates of model {model_index}"


def format_products_key(model_index: int) -> str:
    return f"products of model {model_index}"


def _format_moments_key(estimator_index: int) -> str:
    return f"moments of basis {estimator_index}"


def _is_within_limits(terms_list: list[Terms], source: PointSource) -> bool:
    terms = merge_terms(terms_list)
    size = terms.coefficient_count
    coordinate_count = size * len(terms_list)
    if has_orthonormal_basis(source, terms.degree):
        return size <= MAX_TERMS and coordinate_count <= MAX_COORDINATES
    is_small = size <= MAX_ESTIMATED_TERMS and coordinate_count <= MAX_COORDINATES
    return is_small and size * coordinate_count <= MAX_PRODUCTS
