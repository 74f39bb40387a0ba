"""A Monte Carlo study as a task for the runner: its pilot, its stopping rule and its result."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.progress import Tick
from knn_xp.backend.scalars import real_number, whole_number
from knn_xp.backend.threads import serial_blas
from knn_xp.models.plan import summarise_plans
from knn_xp.results import Result
from knn_xp.studies.execution.runner import Runner
from knn_xp.studies.execution.task import Task
from knn_xp.studies.monte_carlo.batch_terms import reduce_fragments
from knn_xp.studies.monte_carlo.blocks import measure_pilot, sum_replicates
from knn_xp.studies.monte_carlo.cautions import Diagnosis
from knn_xp.studies.monte_carlo.checkpoints import (
    add_estimator_probes,
    add_pilot_probe,
    export_state,
    resume_study,
)
from knn_xp.studies.monte_carlo.partial_sums import PartialSums
from knn_xp.studies.monte_carlo.standard_errors import summarise_sums
from knn_xp.studies.monte_carlo.study import PILOT_SPAN, Study
from knn_xp.studies.old_checkpoints import restore_tuned_models

MAX_REPLICATES = 2**53
_FIRST_STOP_COUNT = 128


class MonteCarloRunner(Runner):
    """A `Runner` with the options that decide how many replicates to run."""

    def __init__(self, replicates: int, rtol: float | None, **options: Any) -> None:
        """`options` are the fields of `Runner`."""
        self.replicates = whole_number("replicates", replicates, 2)
        if self.replicates > MAX_REPLICATES:
            raise ValueError(f"replicates={self.replicates} exceeds the limit of 2**53.")
        if rtol is not None:
            real_number("rtol", rtol, positive=True)
        self.rtol = rtol
        super().__init__(**options)

    @serial_blas()  # BLAS threads would exceed the study's `threads`.
    def run_study(self, study: Study) -> Result:
        return self.run_task(MonteCarloTask(study, self.replicates, self.rtol))


class MonteCarloTask(Task[PartialSums]):
    """The replicates of `study`, up to `size` of them or until it meets `rtol`."""

    unit = "replicates"

    def __init__(self, study: Study, size: int, rtol: float | None) -> None:
        self.study = study
        self.size = size
        self.rtol = rtol
        self.is_divisible = study.is_random
        self._has_pilot_probe = False

    def start(self, path: Path | None, ctx: Context, is_remote: bool) -> PartialSums | None:
        study = self.study
        study.models = restore_tuned_models(study.models, path)
        study.identity["models"] = [model.signature for model in study.models]
        kept_fit_count = study.fits_per_replicate * study.count_kept_replicates(self.size)
        study.check_memory(study.decomposition.channels, kept_fit_count)
        local_count = 0 if is_remote else next(self.iterate_stop_counts(0))
        pilot_ctx = study.select_engine(0, local_count, ctx)
        if is_remote:  # The result reports the workers' plans, which may differ from the client's.
            pilot_ctx = replace(pilot_ctx, plans_used=set())
        # Otherwise the first block gives the pilot's sums, and shows a fault just as early.
        if path or is_remote or study.pilot_span != PILOT_SPAN:
            self._run_pilot(pilot_ctx)
        add_estimator_probes(study, pilot_ctx)
        return resume_study(path, study, self.size, ctx) if path else None

    def compute_sums(self, span: range, ctx: Context, tick: Tick) -> PartialSums:
        return sum_replicates(self.study, span, ctx, tick)

    def merge_sums(
        self, earlier: PartialSums | None, later: PartialSums, ctx: Context
    ) -> PartialSums:
        if earlier is None:
            return later
        merged = earlier.merge(later)
        return replace(merged, batch_sums=reduce_fragments(self.study, merged.batch_sums, ctx))

    def build_result(self, sums: PartialSums, metadata: dict[str, Any], ctx: Context) -> Result:
        study = self.study
        if not self._has_pilot_probe:
            self._run_pilot(replace(ctx, engine="portable", plans_used=set()), sums.pilot_sums)
        # Both the diagnosis and the state need the predictions in one array.
        sums = replace(sums, predictions=(sums.concatenate_predictions(),))
        diagnosis = self._diagnose_sums(sums, ctx, by_point=True)
        metadata = study.metadata | metadata
        metadata |= {
            "identity": study.identity,
            "replicates": len(sums.span),
            "total": study.decomposition.total,
            "rtol_met": diagnosis.rtol_met,
            "cautions": diagnosis.list_cautions(),
            "plans": summarise_plans(study.models, ctx),
        }
        state = export_state(study, sums, diagnosis.summary.records) | {"points": study.points}
        if study.coefficient_measure:
            state |= ctx.run(
                partial(study.coefficient_measure.export_true_values, sums.coefficients)
            )
        return Result(metadata, study.settings, dict(diagnosis.summary.statistics), state)

    def adjust_chunk(
        self, proposed: range, remaining: range, ctx: Context, is_remote: bool
    ) -> range:
        if is_remote:
            return proposed
        return proposed[: self.study.limit_chunk_size(len(remaining), ctx)]

    def select_engine(self, unit_count: int, future_count: int, ctx: Context) -> Context:
        return self.study.select_engine(unit_count, future_count, ctx)

    def record_portable_run(self, unit_count: int, seconds: float, ctx: Context) -> None:
        self.study.record_lost_seconds(unit_count, seconds, ctx)

    def iterate_stop_counts(self, completed_count: int) -> Iterator[int]:
        """`rtol` is tested at 128, 192, 256, 384, ... replicates, whatever the other options."""
        count = _FIRST_STOP_COUNT
        while self.rtol is not None and count < self.size:
            if count >= completed_count:
                yield count
            is_power_of_two = count.bit_count() == 1
            count += count // 2 if is_power_of_two else count // 3
        yield self.size

    def can_stop(self, sums: PartialSums, ctx: Context) -> bool:
        return self._diagnose_sums(sums, ctx, by_point=False).can_stop

    def _run_pilot(self, ctx: Context, pilot_sums: np.ndarray | None = None) -> None:
        """Probe the models and centre the sums. Unless `pilot_sums` are given, compute them."""
        study = self.study
        if pilot_sums is None:
            pilot_sums = measure_pilot(study, study.pilot_span, ctx)
        add_pilot_probe(study, pilot_sums)
        self._has_pilot_probe = True
        if not study.schedules:  # With renewed points, the sums stay centred on the truth.
            study.decomposition = study.decomposition.recentre(pilot_sums)

    def _diagnose_sums(self, sums: PartialSums, ctx: Context, *, by_point: bool) -> Diagnosis:
        batch_sums = reduce_fragments(self.study, sums.batch_sums, ctx, is_final=True)
        final_sums = replace(sums, batch_sums=batch_sums)
        summary = ctx.run(partial(summarise_sums, self.study, final_sums, by_point=by_point))
        return Diagnosis(self.study, summary, len(sums.span), self.rtol)
