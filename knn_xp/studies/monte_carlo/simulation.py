"""What `simulate` runs: the training sets, points and trials of each block of replicates."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.kernels import registry
from knn_xp.models import Fit, Footprint, Plan, Training, Workload
from knn_xp.models.plan import (
    TYPICAL_QUERY_COUNT,
    Operation,
    record_fallback,
    record_plan,
    track_plans,
)
from knn_xp.problems.draws import Draws
from knn_xp.studies.decompositions.squared import Squared
from knn_xp.studies.moments.coordinates import AveragedModel
from knn_xp.studies.moments.error_measures import (
    ErrorMeasures,
    check_averaged_models,
)
from knn_xp.studies.monte_carlo.batch_points import BatchPoints, draw_batch_points
from knn_xp.studies.monte_carlo.batches import Batches
from knn_xp.studies.monte_carlo.coefficients import CoefficientMeasure
from knn_xp.studies.monte_carlo.description import create_identity, create_metadata
from knn_xp.studies.monte_carlo.measures import (
    COEFFICIENTS,
    Measures,
    Recorder,
    ScoringPoints,
    estimate_at_points,
)
from knn_xp.studies.monte_carlo.partial_sums import Records
from knn_xp.studies.monte_carlo.points import (
    choose_test_point_count,
)
from knn_xp.studies.monte_carlo.probes import (
    ESTIMATOR_PROBE_ROWS,
    create_example,
    create_probes,
)
from knn_xp.studies.monte_carlo.setup import SimulationSetup
from knn_xp.studies.monte_carlo.study import (
    PILOT_SPAN,
    SECONDS_PER_CELL,
    Study,
    Trial,
)
from knn_xp.studies.monte_carlo.training_sets import TrainingSampler
from knn_xp.studies.monte_carlo.user_measures import create_measure_probes

_SAMPLED_NOISE_BYTES_PER_POINT = 4096
# Measures run through their queries in tiles, which should not be smaller than this.
_MIN_MEASURE_TILE_SIZE = 128


class Simulation(Study):
    """A study of training sets drawn from a `problem`."""

    plans: Sequence[Plan] = ()
    """On a working copy, each model's plan."""
    _query_bytes: Sequence[int] = ()
    """On a working copy, the memory that each model needs to predict at one query."""
    _shared_points: Array
    """On a working copy, `points` without those of the batches."""
    _points_with_nodes: dict[int, tuple[Array, Array]]
    """On a working copy, `AveragedModel.append_nodes` by the index of the model."""

    def __init__(self, setup: SimulationSetup, ctx: Context) -> None:
        problem = setup.problem
        models = setup.models
        points = setup.points.shared
        decomposition = setup.decomposition
        self.problem = problem
        self.probe_rows = setup.probe.X[0, :ESTIMATOR_PROBE_ROWS]
        self.measures = setup.measures
        self.recorded_measures = self.measures.recorded if self.measures else ()
        self.integrates_noise = setup.integrates_noise
        self.continuous_features = problem.law.is_continuous
        self.noise_skewness = setup.noise_skewness
        self.averaging = setup.averaging
        self._source = setup.source
        self._needs_test_points = setup.needs_test_points
        if setup.sampling_version > 1:
            self.pilot_span = PILOT_SPAN
            self.omits_shared_points = not setup.keep_predictions

        is_exact = [
            problem.is_fixed and integrates and not self._is_averaged_at_points(model_index)
            for model_index, integrates in enumerate(self.integrates_noise)
        ]
        self.exact_settings = np.repeat(is_exact, [len(model.values) for model in models])
        self.is_random = bool(self.measures or setup.schedules) or not all(is_exact)
        super().__init__(
            models=models,
            loss=setup.loss,
            points=points,
            seed=setup.seed,
            keep_predictions=setup.keep_predictions,
            decomposition=decomposition,
            example=create_example(setup.first_draw, setup.loss, decomposition, points),
            identity=create_identity(setup),
            metadata=create_metadata(setup),
            probes=create_probes(problem, points, setup.first_draw, setup.probe, decomposition),
            host_ctx=ctx if ctx.xp is np else ctx.on_host(),
            schedules=setup.schedules,
        )
        self._training_sampler = TrainingSampler(
            problem=problem,
            template=self.template,
            n=self.n,
            p=self.p,
            needs_noise=bool(self.measures) or not all(self.integrates_noise),
            needs_variances=any(self.integrates_noise),
            needs_seeds=any(model.tags.needs_seeds for model in models),
        )
        if self.measures:
            self._prepare_measures(self.measures, ctx)

    def _prepare_measures(self, measures: Measures, ctx: Context) -> None:
        if COEFFICIENTS in measures.names:
            self.coefficient_measure = CoefficientMeasure(
                self.problem,
                self.models,
                n=self.n,
                p=self.p,
                loss=self.loss,
                seed=self.seed,
                ctx=ctx,
            )
            self.metadata |= self.coefficient_measure.create_metadata()
            self.metadata["notes"].append("For the coefficients, see table(per_coefficient=True).")

        self.error_measures = self._create_error_measures(measures, ctx)

        # Portable code draws the same data, to the last digit, under any engine.
        ctx = replace(ctx, engine="portable", continuous_features=self.continuous_features)

        def draw_data(replicates: np.ndarray) -> Training:
            return self._training_sampler.draw_sets(Draws(self.seed, replicates, ctx))[0]

        self.probes |= create_measure_probes(measures.user_measures, self.models, draw_data, ctx)

    def _create_error_measures(self, measures: Measures, ctx: Context) -> ErrorMeasures | None:
        recorded = self.recorded_measures
        if measures.split_names and self.schedules:
            check_averaged_models(measures.split_names[0], self.models, self.p, self.averaging)
        if self.averaging and recorded:
            return ErrorMeasures.from_averaging(recorded, self.averaging, self.shape[1], ctx)
        if not measures.split_names:
            return None
        return ErrorMeasures.from_points(
            recorded, self.models, self.points, self.decomposition, ctx
        )

    def _get_averaged_model(self, model_index: int) -> AveragedModel | None:
        return self.averaging.models.get(model_index) if self.averaging else None

    def _is_averaged_at_points(self, model_index: int) -> bool:
        return self._source is not None and self._get_averaged_model(model_index) is None

    def create_probe_study(self) -> "Simulation":
        zeros = np.zeros((len(self.probe_rows), 1))
        study = copy.copy(self)
        study.points = self.probe_rows
        study.shape = (len(self.probe_rows), self.shape[1])
        study.decomposition = Squared(zeros[:, 0], zeros, any(self.integrates_noise))
        study.measures = None
        study.averaging = None
        study.error_measures = None
        study.recorded_measures = ()
        study.coefficient_measure = None
        return study

    # Points

    def draw_batch_points(self, batches: Batches, span: range, ctx: Context) -> BatchPoints:
        assert self._source is not None
        integrates_noise = any(self.integrates_noise)
        return draw_batch_points(self._source, batches, span, self.loss, integrates_noise, ctx)

    @property
    def test_batches(self) -> Batches:
        """The short batches, with enough points for the test error of a single replicate."""
        assert self._source is not None
        point_count = choose_test_point_count(self._source.distribution, self.n, self.p)
        return replace(self.schedules[0], points=point_count)

    def _draw_test_points(self, draws: Draws, group_count: int, ctx: Context) -> ScoringPoints:
        if not (self.schedules and self._needs_test_points):
            return ScoringPoints(self.points, None, self.decomposition)
        replicates = draws.replicates.reshape(group_count, -1)
        span = range(int(replicates[0, 0]), int(replicates[-1, -1]) + 1)
        batch_points = self.draw_batch_points(self.test_batches, span, ctx)
        batch_points = batch_points.select_replicates(replicates[:, 0], ctx)
        return ScoringPoints(batch_points.points, batch_points.weights, batch_points.decomposition)

    def _count_measure_queries(self) -> int:
        """Return the number of queries at which the measures of one replicate predict."""
        if not self.recorded_measures:
            return 0
        if not self._needs_test_points:
            return self.n
        test_point_count = self.test_batches.points if self.schedules else self.shape[0]
        return self.n + test_point_count

    # Plans and costs

    def _select_operation(self, model_index: int) -> Operation:
        """Return "study_sums" if the study needs only sums of the model's predictions."""
        is_constant = self.problem.is_fixed and self.integrates_noise[model_index]
        has_sums = isinstance(self.decomposition, Squared) or self.loss.classifies
        averaged = self._get_averaged_model(model_index)
        if averaged and averaged.estimator.node_weights is None:  # Its coordinates need the fit.
            has_sums = False
        if has_sums and not (self.keep_predictions or is_constant):
            return "study_sums"
        return "predict"

    def _create_workload(self, operation: Operation, query_count: int) -> Workload:
        """Blocks vary in size, so the workload is that of two replicates."""
        return Workload(
            operation=operation,
            data=self.template,
            n=self.n,
            p=self.p,
            query_count=query_count,
            batch=2,
            x_batch=1 if self.problem.is_fixed else 2,
            has_unequal_noise=any(self.integrates_noise) and callable(self.problem.noise_sd),
            needs_coefficients=self.coefficient_measure is not None,
        )

    def _select_plan(self, model_index: int, ctx: Context) -> Plan:
        operation = self._select_operation(model_index)
        workload = self._create_workload(operation, self._count_queries(model_index))
        averaged = self._get_averaged_model(model_index)
        if averaged:
            workload = replace(workload, node_variance=averaged.estimator.node_variance)
        return self.models[model_index].select_plan(workload, ctx)

    def _count_queries(self, model_index: int) -> int:
        """Return the number of points at which one replicate of the model is evaluated."""
        averaged = self._get_averaged_model(model_index)
        return self.shape[0] + averaged.estimator.size if averaged else self.points_per_replicate

    def estimate_kernel_savings(self) -> tuple[set[str], float]:
        portable_ctx = Context(np, "cpu", memory=0, threads=1, engine="portable")
        kernel_names: set[str] = set()
        seconds = 0.0
        for model_index, cost in enumerate(super().estimate_costs()):
            plan = self._select_plan(model_index, portable_ctx)
            if not plan.kernel_names:
                continue
            query_count = self._count_queries(model_index) + self._count_measure_queries()
            if not self.problem.is_fixed:
                seconds += cost.fixed_seconds + query_count * cost.seconds_per_query
            elif self._select_operation(model_index) == "study_sums":
                # One search serves all replicates, which leaves only the sums.
                seconds += query_count * len(self.models[model_index].values) * SECONDS_PER_CELL
            else:
                continue
            kernel_names |= {registry.RANDOM.name, *plan.kernel_names}
        return kernel_names, seconds

    def prepare(self, ctx: Context) -> None:
        self.plans = [self._select_plan(index, ctx) for index in range(len(self.models))]
        workload = self._create_workload("predict", TYPICAL_QUERY_COUNT)
        self._query_bytes = [
            model.select_plan(workload, ctx).cost.per_query for model in self.models
        ]
        self._shared_points = self.points
        if self.averaging:
            assert isinstance(self.decomposition, Squared)
            centre = self.decomposition.centre
            self._points_with_nodes = {
                index: model.append_nodes(self.points, centre, ctx)
                for index, model in self.averaging.models.items()
            }

    def estimate_costs(self) -> list[Footprint]:
        measure_tile_size = min(self._count_measure_queries(), _MIN_MEASURE_TILE_SIZE)
        measure_point_bytes = self._estimate_measure_point_bytes()
        # Drawing labels takes each row's probabilities, and temporaries of that size. The base
        # cost allows for two classes.
        extra_class_count = max(0, self.decomposition.channels - 2) if self.loss.classifies else 0
        probability_bytes = 32 * self.n * extra_class_count
        costs = []
        for model_index, cost in enumerate(super().estimate_costs()):
            per_query = cost.per_query
            if self.plans:  # the plan's memory replaces that of the model's footprint
                per_query -= self._model_costs[model_index].per_query
                per_query += self._query_bytes[model_index]
            fixed = cost.fixed + measure_point_bytes + measure_tile_size * per_query
            fixed += probability_bytes
            if self.plans:
                fixed += self.plans[model_index].extra_train_bytes
            if self.coefficient_measure:
                fixed += self.coefficient_measure.estimate_replicate_bytes(model_index)
            has_sums = bool(self.plans and self.plans[model_index].compute_sums)
            if has_sums and self._main_prediction_point_count == 0:
                per_query = self.plans[model_index].cost.per_query
                cost = replace(cost, kernel_share=self.plans[model_index].cost.kernel_share)
            averaged = self._get_averaged_model(model_index)
            if averaged:
                fixed += averaged.estimator.size * per_query + averaged.estimate_bytes(has_sums)
            costs.append(replace(cost, fixed=fixed, per_query=per_query))
        return costs

    def _estimate_measure_point_bytes(self) -> int:
        """Return a replicate's part of the measures' points, which two or more of them share."""
        if not self.recorded_measures:
            return 0
        bytes_per_point = 24 * (self.p + 4)
        if self.problem.noise is not None:
            bytes_per_point += _SAMPLED_NOISE_BYTES_PER_POINT
        return bytes_per_point * (self._count_measure_queries() if self.schedules else self.n)

    # Trials

    def run_trials(self, draws: Draws, group_count: int, ctx: Context) -> Iterator[Trial]:
        noisy_data, noiseless_data = self._training_sampler.draw_sets(draws)
        recorder = None
        if self.measures and self.recorded_measures:
            test_points = self._draw_test_points(draws, group_count, ctx)
            recorder = Recorder(self.measures, self.problem, noisy_data, draws, test_points, ctx)

        replicate_count = len(draws.replicates)
        for model_index in range(len(self.models)):
            model_ctx = track_plans(ctx, model_index)
            data = noiseless_data if self.integrates_noise[model_index] else noisy_data
            trial, fit = self._run_trial(model_index, data, group_count, replicate_count, model_ctx)
            noisy_fit = fit if data is noisy_data else None
            records = self._create_records(model_index, noisy_data, noisy_fit, recorder, ctx)
            yield trial._replace(records=records)

    def _run_trial(
        self, model_index: int, data: Training, group_count: int, replicate_count: int, ctx: Context
    ) -> tuple[Trial, Fit | None]:
        """Return the trial without its records, and the fit unless the model's plan made none."""
        averaged = self._get_averaged_model(model_index)
        m = self.shape[0]
        sums = self._compute_sums(model_index, data, group_count, ctx)
        if averaged and sums is not None:
            coordinates = averaged.convert_node_sums(sums[:, :, m:, :], ctx)
            return Trial(data, sums=sums[:, :, :m, :], coordinates=coordinates), None
        if sums is not None and self.unsummed_point_count == 0:
            return Trial(data, sums=sums), None

        fit = self._train_model(model_index, data, ctx)
        points = self._shared_points if averaged else self.points
        trial = Trial(data, partial(estimate_at_points, fit, points, replicate_count, ctx), sums)
        if averaged:
            coordinates = averaged.sum_coordinates(fit, group_count, replicate_count, ctx)
            trial = trial._replace(coordinates=coordinates)
        return trial, fit

    def _train_model(self, model_index: int, data: Training, ctx: Context) -> Fit:
        """Recorded measures need the model's own fit to noisy `data`, and not that of its plan."""
        train = self.plans[model_index].train
        if train is None or (self.recorded_measures and data.variances is None):
            return self.models[model_index].train(data, ctx)
        return train(data, ctx)

    def _create_records(
        self,
        model_index: int,
        data: Training,
        fit: Fit | None,
        recorder: Recorder | None,
        ctx: Context,
    ) -> Records | None:
        """Measure the model's fit to `data`, which has noise. `fit` is that fit, if it exists."""
        coefficient_measure = self.coefficient_measure
        if coefficient_measure and model_index not in coefficient_measure:
            coefficient_measure = None
        if not (recorder or coefficient_measure):
            return None
        model = self.models[model_index]
        fit = fit or self._train_model(model_index, data, ctx)
        averaged = self._get_averaged_model(model_index)
        test_error = None
        if averaged and self.error_measures:
            test_error = self.error_measures.compute_provisional_errors(averaged, fit, ctx)
        records = Records(recorder(model, fit, test_error) if recorder else None)
        if coefficient_measure is None:
            return records
        sums = coefficient_measure.compute_sums(model_index, fit, data, ctx)
        return records._replace(coefficients=sums)

    def _compute_sums(
        self, model_index: int, data: Training, group_count: int, ctx: Context
    ) -> Array:
        """Return the sums at the summed points, if the model's plan computes them; or None."""
        plan = self.plans[model_index]
        if plan.compute_sums is None:
            return None
        points = self.points[..., : self.points.shape[-2] - self.unsummed_point_count, :]
        if self._get_averaged_model(model_index):
            points, centre = self._points_with_nodes[model_index]
            omitted_count = self._shared_points.shape[0] - self.shape[0]
            points = points[omitted_count:, :]
            centre = centre[omitted_count:, :]
        elif isinstance(self.decomposition, Squared):
            centre = self.decomposition.get_centre(self.setting_slices[model_index])
        else:
            centre = points[..., :1]  # votes have no centre, so only its shape matters
        sums = plan.compute_sums(data, group_count, points, centre, ctx)
        if sums is None:
            record_fallback(plan.name, ctx)
        else:
            record_plan(plan.name, ctx)
        return sums
