"""How a simulation describes itself: to a checkpoint, and to the reader of its result."""

from typing import Any

from knn_xp.studies.moments.averaging import IDENTITY_KEY
from knn_xp.studies.monte_carlo.points import SAMPLING_VERSION_KEY
from knn_xp.studies.monte_carlo.setup import SimulationSetup


def create_identity(setup: SimulationSetup) -> dict[str, Any]:
    """Return what must be equal for a checkpoint to be resumed. Checkpoints store these keys."""
    identity: dict[str, Any] = {
        "the kind of study": "simulate",
        "integrating the noise out": setup.integrates_noise,
    }
    if setup.source and setup.source.reaches_tails:
        identity["reaching the tails"] = True
    if setup.averaging:
        identity[IDENTITY_KEY] = list(setup.averaging.models)
    if setup.sampling_version > 1:
        identity[SAMPLING_VERSION_KEY] = setup.sampling_version
    if setup.measures:
        identity |= setup.measures.identity
    return identity


def create_metadata(setup: SimulationSetup) -> dict[str, Any]:
    """Return entries for `Result.about`."""
    problem = setup.problem
    design = "Fixed" if problem.is_fixed else "Random"
    noise = "; noise integrated out where exact" if any(setup.integrates_noise) else ""
    metadata = {
        "kind": "simulate",
        "title": f"Simulation of {problem.name}" if problem.name else "Simulation",
        "notes": [f"{design} design, {_describe_points(setup)}{noise}."],
        "drawn": setup.points.drawn,
    }
    if setup.measures:
        metadata |= setup.measures.create_metadata(setup.models)
    return metadata


def _describe_points(setup: SimulationSetup) -> str:
    points = setup.points
    if points.law is None:
        m = len(points.shared)
        noun = "points" if m > 1 else "point"
        return f"measured at {m:,} {'drawn ' if points.drawn else ''}{noun}"
    distribution = "the given distribution" if points.is_given else "the distribution of X"
    methods = []
    if setup.needs_test_points:
        methods.append("at random test points")
    if setup.averaging:
        methods.append("through its moments")
    return f"averaged over {distribution} {' or '.join(methods)}"
