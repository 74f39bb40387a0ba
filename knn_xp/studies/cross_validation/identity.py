"""What a checkpoint stores to recognise its cross-validation. The keys here must never change."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.studies.cross_validation.predictor import Predictor
from knn_xp.studies.cross_validation.stages import Schedule, Stage
from knn_xp.studies.execution.data_digests import digest_arrays
from knn_xp.studies.old_checkpoints import read_identity
from knn_xp.studies.real_data.datasets import Dataset

_VERSION = 2
_VERSION_KEY = "the version of cross-validation"
_PROBE_ROW_COUNT = 256
# Leave-one-out may refit for each row, so it is probed at fewer.
_PROBE_REFIT_COUNT = 4


def read_version(checkpoint: str | os.PathLike[str] | None) -> int:
    """Read the version of cross-validation that began `checkpoint`, or return the current one."""
    identity = read_identity(checkpoint)
    return identity.get(_VERSION_KEY, 1) if identity else _VERSION


def build_identity(
    dataset: Dataset,
    schedule: Schedule,
    *,
    title: str,
    seed: int,
    prediction_keys: list[str],
    version: int,
) -> dict[str, Any]:
    """Build the description of the study that must equal a checkpoint's for it to resume."""
    data = dataset.training
    arrays = [data.X[0, ...], data.y[0, ...]]
    if dataset.test is not None:
        arrays += [dataset.test.X[0, ...], dataset.test.y[0, ...]]
    if data.weights is not None:
        arrays.append(data.weights.T)
    tables = dataset.tables
    groups = dataset.groups
    identity = {
        "the kind of study": "cross_validate",
        "the digest of the data": digest_arrays(arrays),
        "the digest of the rows as given": tables and tables.compute_digest().hex()[:16],
        "the digest of the groups": None if groups is None else digest_arrays([groups[:, None]]),
        "seed": seed,
        "the choice of points": title,
        "the digest of the splits": digest_arrays(_iterate_index_columns(schedule)),
        "loss": repr(data.loss.costs or data.loss.name),
        "models": [model.signature for model in dataset.models],
        "what is kept": [*prediction_keys, data.asks] if data.asks else prediction_keys,
    }
    if version > 1:
        identity[_VERSION_KEY] = version
    return identity


def compute_probes(
    dataset: Dataset, schedule: Schedule, predictor: Predictor, ctx: Context
) -> dict[str, np.ndarray]:
    """Compute each model's estimates at the first rows, which reveal a changed user function."""
    first_stage = schedule.stages[0]
    probed_stages = [(first_stage, _PROBE_ROW_COUNT)]
    if first_stage.kind == "leave_one_out":
        training_stage = Stage("training", first_stage.rows)
        probed_stages = [(first_stage, _PROBE_REFIT_COUNT), (training_stage, _PROBE_ROW_COUNT)]

    # The comparison's tolerance scales with the values, and rounding error scales with max|y|.
    max_abs_y = np.abs(to_host(dataset.training.y)).max(keepdims=True).ravel()
    values_by_model = [[max_abs_y] for _ in dataset.models]
    for stage, max_row_count in probed_stages:
        part = slice(0, min(max_row_count, len(stage.rows)))
        for tile in predictor.predict_stage(stage, part, ctx):
            estimates = tile.held_out or tile.full_fit or []
            for model_values, estimate in zip(values_by_model, estimates, strict=True):
                values = estimate.values[0, ..., -1] + estimate.values[0, ..., 0] / 2
                model_values.append(to_host(values).ravel())

    probes = {}
    for index, model in enumerate(dataset.models):
        kind = "estimator" if model.tags.is_external else "model"
        probes[f"predictions of {kind} {index}"] = np.concatenate(values_by_model[index])
    return probes


def _iterate_index_columns(schedule: Schedule) -> Iterator[np.ndarray]:
    for stage in schedule.held_out_stages:
        yield stage.rows[:, None]
        if stage.train is not None:
            yield stage.train[:, None]
