"""Penalised least squares as a `Projection`, with every strength from one factorisation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from knn_xp.backend import Array, namespace
from knn_xp.linalg.design_matrix import DesignMatrix
from knn_xp.models.linear.projection import Projection, compute_offset
from knn_xp.models.training import Training

# Strengths within this ratio share a factorisation, which then loses at most six digits.
_MAX_STRENGTH_RATIO = 1e12
# A smaller 1 − λ has too few digits for a weak strength's variance, so it is measured on the rows.
_MIN_SQUARED_NORM = 1e-8
# Larger entries of a penalty's rows are clipped, so that their products do not overflow.
_MAX_PENALTY_ENTRY = 1e100

type PenaltyRoot = Callable[[Array], Array]
"""A linear map of coefficients `(batch, k, terms)`, row by row, whose squared norm is a penalty."""


@dataclass(frozen=True)
class Penalty:
    """strength·‖root(coef)‖². A call returns the entries whose squares sum to that."""

    root: PenaltyRoot
    strength: float

    def __call__(self, coef: Array) -> Array:
        xp = namespace(coef)
        with np.errstate(over="ignore"):
            entries = xp.maximum(self.strength**0.5 * self.root(coef), -_MAX_PENALTY_ENTRY)
            return xp.minimum(entries, _MAX_PENALTY_ENTRY)


def fit_penalised(
    data: Training,
    design: DesignMatrix,
    root: PenaltyRoot,
    strengths: dict[int, float],
    start: Array = None,
) -> list[Projection]:
    """Minimise Σ w r² + strength·‖root(coef)‖², for each setting's positive strength.

    `start` restricts the fits to a subspace, as in `DesignMatrix.factorise`.
    """
    parts = []
    while strengths:
        limit = min(strengths.values()) * _MAX_STRENGTH_RATIO
        similar = {setting: value for setting, value in strengths.items() if value <= limit}
        parts.append(_fit_similar_strengths(data, design, root, similar, start))
        strengths = {setting: value for setting, value in strengths.items() if value > limit}
    return parts


def _fit_similar_strengths(
    data: Training,
    design: DesignMatrix,
    root: PenaltyRoot,
    strengths: dict[int, float],
    start: Array,
) -> Projection:
    """Fit all `strengths` from one factorisation.

    The basis is made orthonormal under data and penalty together, at a middle strength μ, and
    then rotated until it is orthogonal under each alone. If the penalty gives a fraction λ of a
    function's squared norm, the data give 1 − λ, and strength α has the factor 1 / (1 − λ + λα/μ).
    """
    ctx = design.ctx
    xp = ctx.xp
    y = data.targets(ctx)
    offset = compute_offset(data, y, ctx)
    values = list(strengths.values())
    penalty = Penalty(root, strength=min(values) ** 0.5 * max(values) ** 0.5)
    transform, _, null_vectors, coordinates = design.factorise(y, offset, start, penalty)
    part = Projection(
        settings=list(strengths),
        design=design,
        variances=data.variances,
        offset=offset,
        transform=transform,
        coordinates=coordinates,
        factors=ctx.zeros((1, 1, transform.shape[1])) + 1,
        squared_norms=None,
        is_full_rank=null_vectors is None,
    )
    if len(strengths) == 1:
        return part
    part, penalty_fractions = _diagonalise_penalty(part, penalty(transform))
    squared_norms = 1 - penalty_fractions
    is_imprecise = squared_norms < _MIN_SQUARED_NORM
    if bool(xp.any(is_imprecise)):
        measured_norms = xp.linalg.diagonal(design.compute_gram(part.transform))[:, None, :]
        squared_norms = xp.where(is_imprecise, measured_norms, squared_norms)
    strength_ratios = ctx.asarray(values, xp.float64)[:, None] / penalty.strength
    factors = 1 / (squared_norms + penalty_fractions * strength_ratios)
    return replace(part, factors=factors, squared_norms=squared_norms)


def _diagonalise_penalty(part: Projection, penalty_rows: Array) -> tuple[Projection, Array]:
    """Return `part` on the basis in which `penalty_rows` are orthogonal, and λ `(batch, 1, k)`."""
    xp = namespace(penalty_rows)
    eigenvalues, rotation = xp.linalg.eigh(penalty_rows @ penalty_rows.mT)
    rotated = replace(
        part, transform=rotation.mT @ part.transform, coordinates=rotation.mT @ part.coordinates
    )
    return rotated, xp.minimum(xp.maximum(eigenvalues, 0.0), 1.0)[:, None, :]
