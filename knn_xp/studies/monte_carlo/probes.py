"""A simulation's first draws, which try the user's functions and identify them in a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.arrays import float64
from knn_xp.backend.inputs import check_finite
from knn_xp.models import Model, Training
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.problems.draws import Draws, Purpose
from knn_xp.problems.laws import FixedDesign, Sampled
from knn_xp.search.storage.extremes import is_in_range
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.known_truth import evaluate_truth
from knn_xp.studies.decompositions.tails import MAX_PROBE_VALUES

# The rows of the draw on which the problem's functions are tried.
_MIN_PROBE_ROWS = 16
_MAX_PROBE_ROWS = 1024
# The number of those rows at which a checkpoint recognises an external estimator.
ESTIMATOR_PROBE_ROWS = 256
# A probe of more rows is stored as sums of consecutive rows.
_MAX_STORED_PROBE_ROWS = 2048


def choose_probe_row_count(problem: Problem, models: Sequence[Model], n: int) -> int:
    """Return how many rows to try the problem's functions on. Checkpoints depend on this."""
    if isinstance(problem.law, Sampled):  # a sampler may support only one size
        return n
    if problem.is_fixed:
        return min(n, _MAX_PROBE_ROWS)
    has_estimator = any(model.tags.is_external for model in models)
    min_row_count = ESTIMATOR_PROBE_ROWS if has_estimator else _MIN_PROBE_ROWS
    row_count = MAX_PROBE_VALUES // problem.law.get_feature_count()
    return min(_MAX_PROBE_ROWS, max(min_row_count, row_count))


def draw_probe(problem: Problem, n: int, seed: int, ctx: Context) -> tuple[Training, Draws]:
    """Return `n` rows to try the problem's functions on, and the draws for the rest of the set-up.

    Those are on the host unless the functions need device arrays: the set-up is many small
    operations, and each would cost a GPU a launch or a wait.
    """
    draws = Draws.single(seed, ctx, Purpose.PROBE)
    if ctx.on_gpu:
        host_draws = replace(draws, ctx=ctx.on_host(), generator_ctx=ctx)
        with suppress(Exception):  # A fault of any other kind is raised again below.
            return draw_checked(problem, host_draws, n), host_draws
    return draw_checked(problem, draws, n), draws


def create_example(
    draw: Training, loss: Loss, decomposition: Decomposition, points: np.ndarray
) -> Training:
    """Return `draw` with the options that the study's training sets have."""
    return replace(
        draw,
        y=draw.y if loss.classifies else float64(draw.y),
        loss=loss,
        classes=np.arange(decomposition.channels) if loss.classifies else None,
        in_range=is_in_range(draw.size or 0) and is_in_range(float(np.abs(points).max())),
    )


def create_probes(
    problem: Problem,
    points: np.ndarray,
    first_draw: Training,
    probe: Training,
    decomposition: Decomposition,
) -> dict[str, np.ndarray]:
    """Return the values by which a checkpoint recognises the problem. It stores their keys."""
    response_key = "values of the truth or noise"
    # A probe that many features shorten is not comparable with a stored one of full length.
    row_count = probe.X.shape[1]
    if row_count < _MAX_PROBE_ROWS and not isinstance(problem.law, Sampled | FixedDesign):
        response_key += f" at {row_count} rows"
    probes = {
        "points": points,
        "features": _condense_rows(first_draw.X[0]),
        response_key: np.vstack([_condense_rows(first_draw.y[0]), _condense_rows(probe.y[0])]),
    }
    for name in ("truth", "noise", "median", "scale", "risks"):
        values = getattr(decomposition, name, None)
        if values is not None:
            probes[f"values of {name} at the points"] = values
    return probes


def _condense_rows(rows: np.ndarray) -> np.ndarray:
    run_length = 1 + len(rows) // _MAX_STORED_PROBE_ROWS
    return np.add.reduceat(rows, np.arange(0, len(rows), run_length))


def draw_checked(problem: Problem, draws: Draws, n: int) -> Training:
    """Return one training set, on the host. An error names the user's function that is at fault."""
    ctx = draws.ctx
    X, _, y = problem.draw(draws, n)
    max_abs = check_finite(X[0, ...], "features", ctx)
    if not bool(ctx.xp.all(ctx.xp.isfinite(y))):
        evaluate_truth(problem, X, ctx)
        check_finite(y[0, :, None], "The result of noise(rng, X)", ctx)
    return Training(to_host(X), to_host(y)[..., None], size=max_abs)
