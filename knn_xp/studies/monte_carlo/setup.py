"""From the arguments of `simulate` to a checked description of the study."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from knn_xp.backend import Context
from knn_xp.backend.inputs import column_names
from knn_xp.backend.scalars import one_of
from knn_xp.models import Model, Training
from knn_xp.models.external.estimator import as_models
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.problems.draws import Purpose, checked_seed
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.known_truth import create_decomposition
from knn_xp.studies.decompositions.noise import SampledNoise
from knn_xp.studies.decompositions.tails import is_defined_in_the_tails
from knn_xp.studies.moments.averaging import IDENTITY_KEY, Averaging
from knn_xp.studies.moments.error_measures import check_split_measures
from knn_xp.studies.moments.points import PointSource
from knn_xp.studies.monte_carlo.batches import Batches
from knn_xp.studies.monte_carlo.measures import Measures
from knn_xp.studies.monte_carlo.points import (
    SAMPLING_VERSION,
    SAMPLING_VERSION_KEY,
    Points,
    choose_points,
    choose_schedules,
)
from knn_xp.studies.monte_carlo.probes import choose_probe_row_count, draw_checked, draw_probe
from knn_xp.studies.monte_carlo.study import check_result_memory, count_settings


@dataclass(frozen=True, kw_only=True)
class SimulationSetup:
    """What a simulation needs before its first replicate. All arrays are on the host."""

    problem: Problem
    models: tuple[Model, ...]
    loss: Loss
    seed: int
    keep_predictions: bool
    measures: Measures | None
    integrates_noise: list[bool]
    """For each model, whether the noise is integrated out."""
    probe: Training
    """The rows on which the problem's functions were tried."""
    first_draw: Training
    """The training set of replicate 0."""
    points: Points
    decomposition: Decomposition
    """At the shared points."""
    noise_skewness: float
    source: PointSource | None = None
    """Set, with the fields below, if the errors are averaged over a distribution."""
    averaging: Averaging | None = None
    schedules: tuple[Batches, ...] = ()
    sampling_version: int = 1

    @property
    def needs_test_points(self) -> bool:
        """False if every model is averaged through moments."""
        return not self.averaging or len(self.averaging.models) < len(self.models)


def create_setup(
    problem: Problem,
    models: Any,
    ctx: Context,
    *,
    n: int | None,
    at: Any,
    loss: Any,
    method: str,
    seed: int,
    keep_predictions: bool,
    measures: Any,
    cv: Any,
    saved_identity: dict[str, Any],
) -> SimulationSetup:
    """Check the arguments of `simulate`, and try the problem's functions.

    With the `saved_identity` of a checkpoint, the study keeps the methods that wrote it.
    """
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a Problem, such as problems.cosine_cubic(); got {problem!r}."
        )
    n = problem.size(n)
    seed = checked_seed(seed)
    loss = Loss.checked(loss, labelled=problem.classifies)
    models = as_models(models, column_names(problem.features))
    probe, draws = draw_probe(problem, choose_probe_row_count(problem, models, n), seed, ctx)
    probe_ctx = draws.ctx
    p = probe.X.shape[2]
    measures = Measures.from_arguments(measures, cv, seed)
    _check_models(models, measures, n, p, loss)
    ctx.require_room(16 * n * (p + 2), f"A training set of {n:,} rows", "use fewer")
    problem.check_row_by_row(probe_ctx.asarray(probe.X), probe_ctx)

    point_draws = replace(draws, purpose=Purpose.POINTS)
    points = choose_points(problem, at, probe.X[0], point_draws)
    check_result_memory(len(points.shared), count_settings(models))
    integrates_noise = _find_integrating_models(problem, models, loss, method, keep_predictions)
    noise = SampledNoise(problem, point_draws)
    decomposition = create_decomposition(
        problem, loss, probe_ctx.asarray(points.shared), any(integrates_noise), noise, probe_ctx
    )
    setup = SimulationSetup(
        problem=problem,
        models=models,
        loss=loss,
        seed=seed,
        keep_predictions=keep_predictions,
        measures=measures,
        integrates_noise=integrates_noise,
        probe=probe,
        first_draw=draw_checked(problem, replace(draws, purpose=Purpose.TRAINING), n),
        points=points,
        decomposition=decomposition.to_device(ctx.on_host()),
        noise_skewness=noise.skewness,
    )
    if points.law is None:
        return setup

    # Under a bounded loss, the tails cannot hold most of the error.
    reaches_tails = (
        points.law.has_tails
        and not loss.classifies
        and is_defined_in_the_tails(problem, points.law, seed, probe_ctx)
    )
    source = PointSource(problem, points.law, p, reaches_tails, seed)
    return _add_averages(setup, source, n, saved_identity, ctx)


def _add_averages(
    setup: SimulationSetup,
    source: PointSource,
    n: int,
    saved_identity: dict[str, Any],
    ctx: Context,
) -> SimulationSetup:
    """Return `setup` with the moments and the schedules of points that average over `source`."""
    version = SAMPLING_VERSION
    uses_moments = True
    if saved_identity:
        version = min(version, saved_identity.get(SAMPLING_VERSION_KEY, 1))
        has_split_measures = bool(setup.measures and setup.measures.split_names)
        uses_moments = IDENTITY_KEY in saved_identity or has_split_measures
    if uses_moments and setup.loss.name == "squared":
        setup = replace(setup, averaging=Averaging.from_models(setup.models, source, n, ctx))

    # Without test points, the shorter batches of version 2 would gain nothing.
    schedule_version = version if setup.needs_test_points else 1
    schedules = choose_schedules(
        source.distribution, n, source.p, setup.loss, version=schedule_version
    )
    if not setup.needs_test_points and _has_constant_noise(setup.problem):
        schedules = (replace(schedules[0], points=0),)
    return replace(setup, source=source, schedules=schedules, sampling_version=version)


def _check_models(
    models: Sequence[Model], measures: Measures | None, n: int, p: int, loss: Loss
) -> None:
    for model in models:
        model.check(n, p, loss)
        if measures:
            measures.check(model, n, p, loss)
    if measures and measures.split_names:
        check_split_measures(measures.split_names[0], models, p, loss.name)


def _has_constant_noise(problem: Problem) -> bool:
    return not (problem.classifies or problem.noise or callable(problem.noise_sd))


def _find_integrating_models(
    problem: Problem, models: Sequence[Model], loss: Loss, method: str, keep_predictions: bool
) -> list[bool]:
    """Return, for each model, whether the noise can be integrated out exactly."""
    one_of("method", method, ("auto", "sample"))
    needs_samples = method == "sample" or keep_predictions or problem.classifies or problem.noise
    if needs_samples or loss.name != "squared":
        return [False] * len(models)
    return [model.is_linear(loss) for model in models]
