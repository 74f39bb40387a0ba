"""The coefficients of a linear model of encoded columns, in the units of the user's columns."""

from typing import Any

import numpy as np

from knn_xp.backend import to_host
from knn_xp.linalg.monomials import list_monomials
from knn_xp.models.fitted_coefficients import NamedCoefficients, shift_origin
from knn_xp.models.fixed_basis import Terms
from knn_xp.models.preprocessing.encoder import Encoder
from knn_xp.models.training import FeatureLayout


def convert_coefficients(
    coefficients: np.ndarray, terms: Terms, encoder: Encoder, origins: tuple[int, ...]
) -> NamedCoefficients:
    """Undo the standardising in `coefficients` `(members, settings, terms, outputs)`.

    The result's features are the encoded columns and, with zeros, the ignored ones. `origins` are
    those of the table's schema.
    """
    layout = encoder.layout
    names, positions = _list_features(layout)
    _, means, deviations = (to_host(array)[:, 0] for array in encoder.statistics)
    number_positions = positions[np.isin(layout.source_indices, encoder.number_columns)]
    number_origins = np.array(origins, float)[encoder.number_columns]
    all_deviations = np.ones((len(means), len(names)))
    all_means = np.zeros_like(all_deviations)
    all_deviations[:, number_positions] = deviations
    all_means[:, number_positions] = means + number_origins

    # A monomial in (x − mean) / deviation is a multiple of the same monomial in x − mean.
    full_terms = Terms(len(names), terms.degree, intercept=True)
    full_monomials = list_monomials(len(names), terms.degree)
    indices = {monomial: index for index, monomial in enumerate(full_monomials)}
    member_count, setting_count, _, output_count = coefficients.shape
    converted = np.zeros((member_count, setting_count, len(full_monomials), output_count))
    for index, encoded_monomial in enumerate(list_monomials(terms.feature_count, terms.degree)):
        monomial = tuple((int(positions[feature]), power) for feature, power in encoded_monomial)
        scaled = coefficients[:, :, index]
        for feature, power in monomial:
            scaled = scaled / all_deviations[:, feature, None, None] ** power
        converted[:, :, indices[monomial]] = scaled
    values = shift_origin(converted, full_terms, all_means[:, None, :])
    return NamedCoefficients(values, full_terms, names)


def _list_features(layout: FeatureLayout) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return the names of the encoded and ignored columns, and the encoded ones' positions."""
    sources = np.array(layout.source_indices)
    ignored_columns = np.setdiff1d(np.arange(len(layout.column_names)), sources)
    names = [*layout.encoded_names, *(layout.column_names[column] for column in ignored_columns)]
    order = np.argsort(np.concatenate([sources, ignored_columns]), kind="stable")
    return tuple(names[index] for index in order), np.argsort(order)[: len(sources)]
