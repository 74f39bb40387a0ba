"""Runs a `ResamplingStudy` at one fit size, or at each size of a learning curve."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.progress import Tick
from knn_xp.models.input_tables import get_table_shape
from knn_xp.results import Result, Sweep
from knn_xp.studies.monte_carlo.runner import MonteCarloRunner
from knn_xp.studies.real_data.datasets import Dataset
from knn_xp.studies.real_data.remarks import (
    describe_ignored_text,
    describe_regressed_labels,
    describe_test_overlap,
)
from knn_xp.studies.resampling.study import ResamplingOptions, ResamplingStudy
from knn_xp.studies.sweep import run_cells


class ResamplingLauncher:
    """What the studies of one call of `resample` share, whatever their fit size."""

    def __init__(
        self,
        dataset: Dataset,
        options: ResamplingOptions,
        create_runner: Callable[..., MonteCarloRunner],
        host_ctx: Context,
        *,
        is_loss_inferred: bool,
    ) -> None:
        """`create_runner` takes the keywords `replicates`, `checkpoint` and `progress`."""
        self._dataset = dataset
        self._create_study = partial(ResamplingStudy, dataset, options, host_ctx)
        self._create_runner = create_runner
        self._notes = describe_regressed_labels(dataset) if is_loss_inferred else []
        self._notes += describe_ignored_text(dataset)
        self._cautions = describe_test_overlap(dataset)

    def run_study(
        self,
        fit_size: int | None,
        *,
        replicates: int,
        checkpoint: str | os.PathLike[str] | None,
        progress: bool | Tick | None,
    ) -> Result:
        """Run the study of fits to `fit_size` rows; by default, as many as the scheme allows."""
        runner = self._create_runner(
            replicates=replicates, checkpoint=checkpoint, progress=progress
        )
        result = runner.run_study(self._create_study(fit_size=fit_size))
        result.about["notes"] = [*result.about["notes"], *self._notes]
        result.about["cautions"] = [*result.about["cautions"], *self._cautions]
        origin = self._dataset.origin
        if origin:  # The result reports the test rows in the user's coordinates.
            result.state["points"] = result.state["points"] + np.array(origin, float)
        return result

    def run_learning_curve(
        self,
        fit_sizes: Sequence[int],
        *,
        replicates: int,
        checkpoint: str | os.PathLike[str] | None,
        progress: bool | None,
    ) -> Sweep:
        # Constructing a study validates its size, so an invalid one fails before any work is done.
        for fit_size in {min(fit_sizes), max(fit_sizes)} - {fit_sizes[0]}:
            self._create_study(fit_size=fit_size)
        p = _count_features(self._dataset)
        studies = {(fit_size, p): partial(self.run_study, fit_size) for fit_size in fit_sizes}
        return run_cells(("n", "p"), studies, replicates, checkpoint, progress)


def _count_features(dataset: Dataset) -> int:
    """Count the columns of `X`. A list of documents or records counts as one feature."""
    table = dataset.training.X[0] if dataset.tables is None else dataset.tables.X
    shape = get_table_shape(table)
    return shape[1] if len(shape) > 1 else 1
