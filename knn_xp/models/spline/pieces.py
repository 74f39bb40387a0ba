"""Splines as the CPU kernel fits them: four coefficients for each piece between two knots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array
from knn_xp.kernels.contracts.spline import SplineKernel
from knn_xp.models.spline.basis import NaturalSplineBasis

# If the covariances magnify rounding errors by more than this, the dense basis is used instead.
_MAX_ERROR_GROWTH = 1e5
_MAX_STRENGTH = 1e200
# Bases that share a pass over the rows each read a triangular factor for every piece of them all,
# so a pass has at most this many knots in total.
_MAX_KNOTS_PER_PASS = 128


class SplineData(NamedTuple):
    X: Array  # (batch | 1, n, 1)
    y: Array  # (batch | 1, n, outputs)
    offset: Array  # (batch | 1, 1, outputs): the mean of y
    weights: Array  # (batch | 1, n), or None
    variances: Array  # (batch | 1, n), or None


class PiecewiseCubics(NamedTuple):
    """The spline for each penalty on each of several bases, whose knots `basis` merges."""

    basis: NaturalSplineBasis
    setting_count: int
    coef: np.ndarray  # (batch, pieces, 4, settings * outputs)
    covariances: np.ndarray  # (batch, settings | 0, pieces, 4, 4)


def group_bases(bases: list[NaturalSplineBasis]) -> list[list[NaturalSplineBasis]]:
    """Split `bases` into consecutive groups, each to be fitted in one pass over the rows."""
    groups: list[list[NaturalSplineBasis]] = []
    knot_count = 0
    for basis in bases:
        if not groups or knot_count + basis.size > _MAX_KNOTS_PER_PASS:
            groups.append([])
            knot_count = 0
        groups[-1].append(basis)
        knot_count += basis.size
    return groups


@np.errstate(all="ignore")
def fit_pieces(
    bases: list[NaturalSplineBasis],
    data: SplineData,
    penalties: Sequence[float],
    kernel: SplineKernel,
    *,
    with_leverages: bool,
) -> PiecewiseCubics | None:
    """Fit each penalty on each of `bases`, or return None if that would lose digits.

    `with_leverages` needs `data.variances` to be None. The variances that `evaluate_pieces` gives
    are then the leverages of rows that have the largest weight.
    """
    merged = NaturalSplineBasis.merge_bases(bases)
    knot_sets = [basis.knots for basis in bases]
    knots = np.concat(knot_sets, axis=1)
    if np.any((knots[:, 1:] == knots[:, :-1]) & (knots[:, 1:] < knots[:, -1:])):
        return None  # Rounding has made two inner knots equal.
    strengths = np.array(penalties) / merged.span / merged.span / merged.span
    weights = data.weights
    if weights is not None:
        max_weights = weights.max(axis=1, keepdims=True)
        weights = weights / max_weights
        strengths = strengths / max_weights
    coef, covariances, error_growth = kernel.fit_splines(
        (merged.scale_feature(data.X), data.y - data.offset, weights, data.variances),
        merged.knots,
        knot_sets,
        penalties=strengths.clip(0, _MAX_STRENGTH),
        with_covariances=with_leverages or data.variances is not None,
    )
    setting_count = len(bases) * len(penalties)
    coef[:, :, 3] += np.tile(data.offset, setting_count)  # The constant term.
    if error_growth <= _MAX_ERROR_GROWTH and np.isfinite(coef.sum() + covariances.sum()):
        return PiecewiseCubics(merged, setting_count, coef, covariances)
    return None


def evaluate_pieces(
    splines: list[PiecewiseCubics], queries: Array, kernel: SplineKernel
) -> tuple[Array, Array]:
    """Return the values `(batch, m, settings, outputs)`, and their variances or None."""
    u = splines[0].basis.scale_feature(queries)
    values_by_group = []
    variances_by_group = []
    for basis, setting_count, coef, covariances in splines:
        values, variances = kernel.evaluate_splines(u, basis.knots, coef, covariances)
        values_by_group.append(values.reshape(*values.shape[:2], setting_count, -1))
        variances_by_group.append(variances)
    variances = _concatenate_settings(variances_by_group)
    return _concatenate_settings(values_by_group), variances if variances.size else None


def _concatenate_settings(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concat(arrays, axis=2)
