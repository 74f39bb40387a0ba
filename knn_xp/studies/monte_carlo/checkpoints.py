"""What the checkpoint of a Monte Carlo study holds. Every key here is part of the file format."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.archives import select_by_prefix
from knn_xp.results.coefficient_sums import export_sums, restore_sums
from knn_xp.studies.decompositions.squared import Squared
from knn_xp.studies.execution.checkpoints import (
    ESTIMATOR_PROBE_PREFIX,
    Probes,
    digest_estimators,
    load_checkpoint,
)
from knn_xp.studies.monte_carlo.blocks import measure_pilot
from knn_xp.studies.monte_carlo.partial_sums import BatchFragment, BatchSums, PartialSums
from knn_xp.studies.monte_carlo.study import Study

_MODELS_PROBE_NAME = "models' predictions"
# The first measure, test_error, as it was recorded: before `ErrorMeasures` completed it.
_PROVISIONAL_KEY = "provisional errors"


def add_pilot_probe(study: Study, pilot_sums: np.ndarray) -> None:
    """Add the probe of the models that are not external, from the sums of `study.pilot_span`."""
    builtin_sums = [
        pilot_sums[0, :, settings]
        for model, settings in zip(study.models, study.setting_slices, strict=True)
        if not model.tags.is_external
    ]
    # Rounding is in proportion to y, so the size of y joins the values that set the tolerance.
    values = [np.array(study.max_abs_y), *builtin_sums]
    study.probes[_MODELS_PROBE_NAME] = np.concatenate(values, axis=None)


def add_estimator_probes(study: Study, ctx: Context) -> None:
    """Add the probes that identify the study's external estimators."""
    study.probes |= _probe_estimators(study, ctx)
    study.probes |= digest_estimators(study.models)


def export_state(
    study: Study, partial_sums: PartialSums, completed_records: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the arrays that a result keeps so that its study can be resumed."""
    state = {"sums": partial_sums.sums, "kept": partial_sums.concatenate_predictions()}
    if completed_records is not None:
        state["records"] = completed_records
        if study.averaging:
            state[_PROVISIONAL_KEY] = np.concatenate([part[:, 0] for part in partial_sums.records])
    state |= {f"moments.{name}": values for name, values in partial_sums.moments.items()}
    state |= export_sums(partial_sums.coefficients)
    if isinstance(study.decomposition, Squared):
        state["centre"] = study.decomposition.centre
    for index, batch_sums in enumerate(partial_sums.batch_sums):
        for name, values in batch_sums.terms.items():
            state[f"batches.{index}.{name}"] = values
        for fragment in batch_sums.fragments:  # Only the last batch can be unfinished.
            state[f"unfinished.{index}"] = fragment.values
    return state | {f"probe.{name}": values for name, values in study.probes.items()}


def resume_study(path: Path, study: Study, replicates: int, ctx: Context) -> PartialSums | None:
    """Return the sums in the checkpoint at `path`, if any, and restore `study.decomposition`."""
    recompute_probes = partial(_probe_estimators, study, ctx)
    saved = load_checkpoint(path, study.identity, study.probes, recompute_probes)
    if saved is None:
        return None
    completed_count = saved.about["replicates"]
    if completed_count > replicates:
        raise ValueError(
            f"The checkpoint {path} already holds {completed_count} replicates, more than "
            f"replicates={replicates}; ask for at least {completed_count}, or read it with "
            "knn_xp.load."
        )
    state = saved.state
    study.decomposition = study.decomposition.restore_state(state)
    batch_sums = []
    for index, batches in enumerate(study.schedules):
        unfinished = range(batches.get_batch_span(completed_count).start, completed_count)
        fragments: tuple[BatchFragment, ...] = ()
        if unfinished and batches.points > 0:
            fragments = (BatchFragment(unfinished, state[f"unfinished.{index}"]),)
        batch_sums.append(BatchSums(select_by_prefix(f"batches.{index}", state), fragments))
    if _PROVISIONAL_KEY in state:
        state["records"][:, 0] = state[_PROVISIONAL_KEY]
    return PartialSums(
        span=range(completed_count),
        sums=state["sums"],
        predictions=(state["kept"],),
        batch_sums=tuple(batch_sums),
        records=(state["records"],) if study.recorded_measures else (),
        coefficients=restore_sums(state),
        moments=select_by_prefix("moments", state),
    )


def _probe_estimators(study: Study, ctx: Context) -> Probes:
    """Return the predictions of each external estimator in replicate 0."""
    indices = [index for index, model in enumerate(study.models) if model.tags.is_external]
    if not indices:
        return {}
    # Portable code draws the same data, to the last digit, under any engine. The plans that it
    # runs are not those of the study.
    probe_ctx = replace(ctx, engine="portable", plans_used=set())
    sums = measure_pilot(study.create_probe_study(), range(1), probe_ctx)
    probes = {}
    for index in indices:
        predictions = sums[0, :, study.setting_slices[index]]
        probes[f"{ESTIMATOR_PROBE_PREFIX} {index}"] = np.append(predictions, study.max_abs_y)
    return probes
