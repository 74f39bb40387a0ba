"""Where a simulation measures: at points that are given, drawn once, or renewed from a law."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.inputs import as_queries, column_names
from knn_xp.backend.scalars import whole_number
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws
from knn_xp.problems.laws import FixedDesign, Law, Sampled, as_law, is_law_like
from knn_xp.studies.monte_carlo.batches import Batches

SAMPLING_VERSION = 2
"""Version 1, which a checkpoint may have, has other schedules and never omits the shared points."""
SAMPLING_VERSION_KEY = "the version of the schedule of points"
"""Checkpoints without this key have version 1."""

_SHARED_POINT_COUNT = 64
# Up to this n, evenly spaced points along one feature resolve the error of a fit almost exactly.
_MAX_RESOLVED_ROWS = 128
# Up to this n, a new training set costs less than more test points for an old one.
_MAX_CHEAP_ROWS = 256


class Points(NamedTuple):
    shared: np.ndarray
    """`(m, p)`: where every replicate is measured."""
    drawn: float = 0.0
    """The fraction of a random sample's variance that the average over `shared` has."""
    law: Law | None = None
    """If set, the averages are over each batch's own points, from this distribution."""
    is_given: bool = False
    """Whether `law` is from `at=`, and not that of the features."""


def choose_points(problem: Problem, at: Any, X: np.ndarray, draws: Draws) -> Points:
    """Parse a user's `at=`, for features like `X` `(n, p)`."""
    p = X.shape[1]
    if at is None and isinstance(problem.law, FixedDesign):
        return Points(problem.law.X)

    if at is None or is_law_like(at, "at"):
        law = problem.law if at is None else as_law(at, "at")
        shared = _draw_points(law, draws, _SHARED_POINT_COUNT)
        if shared.shape[1] != p:
            raise ValueError(
                f"at gives points with {shared.shape[1]} columns, but there are {p} features."
            )
        return Points(shared, drawn=1.0, law=law, is_given=at is not None)

    if not isinstance(at, numbers.Integral):
        queries = as_queries(at, X, column_names(problem.features), Context.of(at), "at")
        if queries.ndim != 2 or queries.shape[0] == 0:
            raise ValueError(f"at has shape {queries.shape}; it must be (points, {p}).")
        return Points(np.array(to_host(queries), float, order="C"))

    if int(at) < 2:
        raise ValueError(
            f"at={at} is a count of points, which must be 2 or more; "
            f"to measure at that point, pass [{at}]."
        )
    m = whole_number("at", at, 2)
    draws.ctx.require_room(16 * m * p, f"{m:,} points", "use fewer")
    shared = _draw_points(problem.law, draws, m)
    if problem.is_fixed:  # the finite population correction
        return Points(shared, drawn=1 - len(shared) / problem.size(None))
    return Points(shared, drawn=1.0)


def choose_schedules(
    law: Law, n: int, p: int, loss: Loss, *, version: int = SAMPLING_VERSION
) -> tuple[Batches, ...]:
    """Return how often the points are renewed, and their number. Stored studies depend on this.

    New points cost about as much as a few small replicates, so a batch should be just short
    enough that the error of its points does not outweigh that of its training sets.
    """
    if loss.name != "squared":
        return Batches.for_means(size=16, points=64), Batches.for_main_predictions(points=64)
    if _is_resolved_by_grid(law, n, p):
        if law.has_tails:
            return (Batches.for_means(size=32, points=128),)
        if version == 1:
            return (Batches.for_means(size=32, points=64),)
        return (Batches.for_means(size=16, points=32),)
    if version == 1 or p == 1:
        return (Batches.for_means(size=8, points=128),)
    # In several dimensions a lattice gains little, and its error is common to the whole batch.
    is_bounded_lattice = not (law.has_tails or isinstance(law, Sampled))
    point_count = 64 if is_bounded_lattice and n <= _MAX_CHEAP_ROWS else 128
    return (Batches.for_means(size=4, points=point_count),)


def choose_test_point_count(law: Law, n: int, p: int) -> int:
    """Return enough points that their error is small beside the variation between training sets.

    Stored studies with measures depend on this.
    """
    return 512 if _is_resolved_by_grid(law, n, p) else 1024


def _is_resolved_by_grid(law: Law, n: int, p: int) -> bool:
    return p == 1 and n <= _MAX_RESOLVED_ROWS and not isinstance(law, Sampled)


def _draw_points(law: Law, draws: Draws, count: int) -> np.ndarray:
    return np.array(to_host(law.draw(draws, count))[0], order="C")
