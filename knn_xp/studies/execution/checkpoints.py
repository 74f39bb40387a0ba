"""Locking and loading a checkpoint, which is a saved result of the same study.

A study is recognised by its identity, a dictionary of its options, and by its probes: arrays that
the user's functions and models returned. A result stores the probe `name` as `probe.{name}`.
"""

__lazy_modules__ = ["filelock"]

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from knn_xp.backend.files import remove_leftovers
from knn_xp.backend.global_random import disable_guards
from knn_xp.models import Model
from knn_xp.results import Result, Sweep, load
from knn_xp.studies.execution.code_digests import digest_user_code

# Checkpoints store these prefixes of probe names, each followed by the index of a model.
ESTIMATOR_PROBE_PREFIX = "predictions of estimator"
_CODE_PROBE_PREFIX = "code of estimator"
_CODE_VERSION = sys.implementation.cache_tag  # Bytecode is comparable within one version only.

_PREDICTION_TOLERANCE = 1e-6
_DATA_TOLERANCE = 1e-9
# This many new fits show whether an estimator is random, and give the centre of its predictions.
_INITIAL_REPEATS = 3
# Stored predictions are plausible if one of _MAX_REPEATS new fits is at least this fraction as far
# from the centre. That refuses an unchanged estimator less than once in 200 times, whatever its
# distribution, and about once in 10,000 for a normal one.
_MIN_DISTANCE_FRACTION = 2 / 3
_MAX_REPEATS = 200

Probes = dict[str, np.ndarray]


@contextmanager
def lock_checkpoint(path: Path) -> Iterator[None]:
    """Exclude other runs from `path`. The system releases the lock if this process is killed."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} of the checkpoint does not exist.")
    target = path.resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
    try:
        acquired_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing the checkpoint {path}; wait for it to end, or give this run "
            "a path of its own."
        ) from None
    with acquired_lock:
        try:
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()


def digest_estimators(models: Sequence[Model]) -> Probes:
    """Return a probe of the user's code for each external estimator among `models`."""
    return {
        _format_code_probe_name(index): np.frombuffer(digest_user_code(model), np.uint8)
        for index, model in enumerate(models)
        if model.tags.is_external or model.tags.needs_tables
    }


def load_checkpoint(
    path: Path, identity: dict[str, Any], probes: Probes, recompute_probes: Callable[[], Probes]
) -> Result | None:
    """Return the result at `path`, if any. Raise `ValueError` if it belongs to another study.

    The file is not modified. `recompute_probes` probes the external estimators with new fits.
    """
    if not path.exists() or path.stat().st_size == 0:
        return None
    saved = load(path)
    if not isinstance(saved, Result):
        contents = "a whole sweep" if isinstance(saved, Sweep) else "a fitted model"
        raise ValueError(f"The checkpoint {path} holds {contents}; give another path.")
    change = _describe_identity_change(saved, identity)
    if change is None:
        change = _describe_probe_change(saved, probes, recompute_probes)
    if change is not None:
        raise ValueError(
            f"The checkpoint {path} belongs to another study: {change}.{_describe_upgrade(saved)} "
            "It is left as it is; give another path, or delete it to start afresh."
        )
    remove_leftovers(path)
    return saved


def _format_code_probe_name(model_index: int | str) -> str:
    return f"{_CODE_PROBE_PREFIX} {model_index} {_CODE_VERSION}"


def _describe_identity_change(saved: Result, identity: dict[str, Any]) -> str | None:
    """Describe the first entry of `identity` that differs from the saved one, if any."""
    saved_identity = saved.about.get("identity", {})
    if _is_version_1(saved):
        saved_identity = _normalise_for_version_1(saved_identity)
        identity = _normalise_for_version_1(identity)
    for name in identity | saved_identity:
        if saved_identity.get(name) != identity.get(name):
            return f"{name} was {saved_identity.get(name)} and is now {identity.get(name)}"
    return None


def _describe_probe_change(
    saved: Result, probes: Probes, recompute_probes: Callable[[], Probes]
) -> str | None:
    """Describe the first of `probes` that differs from the saved one, if any."""
    for name, values in probes.items():
        if name.startswith(_CODE_PROBE_PREFIX):  # Code matters only if predictions are random.
            continue
        saved_values = saved.state.get(f"probe.{name}", values)  # version 1 has none for estimators
        tolerance = _PREDICTION_TOLERANCE if "predictions" in name else _DATA_TOLERANCE
        if _is_close(saved_values, values, tolerance):
            continue
        if not name.startswith(ESTIMATOR_PROBE_PREFIX) or saved_values.shape != values.shape:
            return f"the {name} differ"
        change = _describe_estimator_change(name, saved, probes, recompute_probes)
        if change is not None:
            return change
    return None


def _describe_estimator_change(
    name: str, saved: Result, probes: Probes, recompute_probes: Callable[[], Probes]
) -> str | None:
    """Describe why the probe `name` differs from the saved one; None if randomness explains it."""
    # Files without code digests come from releases that left the global generators unseeded.
    is_seeded = any(key.startswith(f"probe.{_CODE_PROBE_PREFIX}") for key in saved.state)

    def repeat_probe() -> np.ndarray:
        with nullcontext() if is_seeded else disable_guards():
            return recompute_probes()[name]

    repeats = [repeat_probe() for _ in range(_INITIAL_REPEATS)]
    if all(_is_close(probes[name], repeat, _PREDICTION_TOLERANCE) for repeat in repeats):
        return f"the {name} differ"

    code_name = _format_code_probe_name(name.removeprefix(ESTIMATOR_PROBE_PREFIX).strip())
    saved_digest = saved.state.get(f"probe.{code_name}")
    if saved_digest is not None and not np.array_equal(saved_digest, probes[code_name]):
        return f"the {name} differ, and so does its code or a constant that it reads"

    centre = np.mean(repeats, axis=0)
    min_distance = _MIN_DISTANCE_FRACTION * np.linalg.norm(saved.state[f"probe.{name}"] - centre)
    distances = (np.linalg.norm(repeat_probe() - centre) for _ in range(_MAX_REPEATS))
    if any(distance >= min_distance for distance in distances):
        return None
    return f"the {name} differ by more than its randomness explains"


def _is_version_1(saved: Result) -> bool:
    return "identity" in saved.about and "the choice of points" not in saved.about["identity"]


def _normalise_for_version_1(identity: dict[str, Any]) -> dict[str, Any]:
    """An estimator's repr omits whichever tie rule is the default. Its parameters still show it."""
    models = [
        re.sub(r"\bties='\w+'|[ ,\n]", "", model) if model.endswith("}") else model
        for model in identity["models"]
    ]
    return {"the choice of points": "fixed"} | identity | {"models": models}


def _describe_upgrade(saved: Result) -> str:
    """Return a sentence on how to resume a checkpoint of version 1; empty for a later one."""
    if not _is_version_1(saved):
        return ""
    if saved.about["kind"] == "resample":
        return ' It has format version 1, whose default was ties="index"; pass that to go on.'
    return (
        ' It has format version 1, whose defaults were at=200 and ties="index"; pass those to go '
        "on from it (--points 200 --ties index, from the command)."
    )


def _is_close(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    """Allow for the rounding of another engine, which an ill-conditioned fit magnifies."""
    if expected.shape != actual.shape:
        return False
    scale = np.ptp(expected, axis=0) + 1e-3 * np.abs(expected).max(axis=0)
    return bool(np.all(np.abs(expected - actual) <= tolerance * scale))
