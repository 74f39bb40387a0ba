"""Cross-validation as a task for the runner: a range of rows gives losses that can be merged."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.archives import select_by_prefix
from knn_xp.backend.progress import Tick
from knn_xp.backend.tiles import reuse_memory
from knn_xp.models import Training
from knn_xp.models.losses import Loss
from knn_xp.models.plan import summarise_plans
from knn_xp.models.scoring.evaluator import ScoreEvaluator
from knn_xp.models.scoring.scorers import Score
from knn_xp.models.selection.mistake_costs import ClassWeight, compute_mistake_costs
from knn_xp.results import Result
from knn_xp.results.selection import ERROR_COVARIANCE_PREFIX
from knn_xp.results.settings import list_settings
from knn_xp.results.statistics import RowAverage
from knn_xp.studies.cross_validation.identity import build_identity, compute_probes
from knn_xp.studies.cross_validation.predictions import (
    PREDICTIONS_KEY,
    PROBABILITIES_KEY,
    PredictionArrays,
    PredictionStore,
    allocate_scratch_arrays,
    copy_predictions,
)
from knn_xp.studies.cross_validation.predictor import Predictor, TileEstimates
from knn_xp.studies.cross_validation.scores import compute_score_column
from knn_xp.studies.cross_validation.stages import Schedule
from knn_xp.studies.cross_validation.standard_errors import (
    ErrorColumns,
    compute_min_difference_errors,
    estimate_column_excess,
    widen_standard_errors,
)
from knn_xp.studies.execution import checkpoints
from knn_xp.studies.execution.task import Task
from knn_xp.studies.real_data.cautions import describe_constant_classifiers, describe_error_cautions
from knn_xp.studies.real_data.datasets import Dataset
from knn_xp.studies.real_data.row_losses import (
    GroupLossAccumulator,
    LossAccumulator,
    LossSummary,
    LossSums,
    RowLossAccumulator,
)


class EvaluationOptions(NamedTuple):
    """What is computed from the held-out predictions, beside their mean loss."""

    scores: tuple[Score, ...]
    positive_index: int | None
    class_weight: ClassWeight | None
    """If set, the errors are also reported with each mistake weighted by its true class."""
    keep_predictions: bool
    version: int
    """1 to resume a checkpoint that treats losses as independent and pools ranks; otherwise 2."""


@dataclass(frozen=True)
class ChunkSums:
    """The sums of the units in `span`."""

    span: range
    losses: dict[str, LossSums]
    """By the name of the error column."""
    predictions: PredictionArrays = field(default_factory=dict)
    """Those of the held-out units in `span`. Merging moves them to the task's store."""


class CrossValidationTask(Task[ChunkSums]):
    """Predict every unit of a `Schedule`, and summarise the losses and scores as a `Result`."""

    unit = "rows"

    def __init__(
        self,
        dataset: Dataset,
        schedule: Schedule,
        options: EvaluationOptions,
        metadata: dict[str, Any],
    ) -> None:
        data = dataset.training
        self.size = schedule.unit_count
        self._dataset = dataset
        self._schedule = schedule
        self._options = options
        self._metadata = metadata
        self._setting_count = sum(len(model.values) for model in dataset.models)
        self._error_columns = _list_error_columns(dataset, options.class_weight)
        self._prediction_widths: dict[str, int] = {}
        if options.scores or options.keep_predictions:
            self._prediction_widths[PREDICTIONS_KEY] = data.y.shape[2]
        if data.asks:
            self._prediction_widths[PROBABILITIES_KEY] = data.width
        self._predictors: dict[str, Predictor] = {}
        # `start` sets the rest. The identity and the probes stay empty without a checkpoint.
        self._store: PredictionStore | None = None
        self._settings: tuple[Any, ...] = ()
        self._identity: dict[str, Any] = {}
        self._probes: dict[str, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Workers need neither the client's fits nor its predictions."""
        return vars(self) | {"_predictors": {}, "_store": None}

    # The runner's hooks

    def start(self, path: Path | None, ctx: Context, is_remote: bool) -> ChunkSums | None:
        if self._prediction_widths:
            self._store = self._create_store(ctx)
        traces = ctx.run(self._compute_traces)
        self._settings = list_settings(self._dataset.models, traces)
        return None if path is None else self._load_checkpoint(path, ctx)

    def adjust_chunk(
        self, proposed: range, remaining: range, ctx: Context, is_remote: bool
    ) -> range:
        """Extend a chunk to the end of its last stage, if the next chunk would repeat that fit."""
        stage, stage_stop = self._schedule.find_stage(proposed[-1])
        has_external_models = any(model.tags.is_external for model in self._dataset.models)
        repeats_full_fit = has_external_models and is_remote and stage.kind != "leave_one_out"
        if stage.kind == "split" or repeats_full_fit:
            return range(proposed.start, stage_stop)
        return proposed

    def compute_sums(self, span: range, ctx: Context, tick: Tick) -> ChunkSums:
        return ctx.run(lambda ctx: self._compute_sums(span, ctx.divided(2), tick))

    def merge_sums(self, earlier: ChunkSums | None, later: ChunkSums, ctx: Context) -> ChunkSums:
        if self._store is not None:
            self._store.insert_chunk(later.span, later.predictions)
        if earlier is None:
            return ChunkSums(later.span, later.losses)
        losses = {
            column: accumulator.merge_sums(earlier.losses[column], later.losses[column])
            for column, accumulator in self._create_accumulators().items()
        }
        return ChunkSums(range(later.span.stop), losses)

    def build_result(self, sums: ChunkSums, metadata: dict[str, Any], ctx: Context) -> Result:
        completed_count = len(sums.span)
        is_finished = completed_count == self.size
        summaries = self._summarise_losses(sums)
        statistics = {column: summary.estimate for column, summary in summaries.items()}
        metadata = self._metadata | metadata
        metadata["plans"] = summarise_plans(self._dataset.models, ctx)
        error_cautions = describe_error_cautions(summaries[metadata["total"]], self._settings)
        metadata["cautions"] = error_cautions + metadata["cautions"]

        error_covariances: dict[str, np.ndarray] = {}
        if not is_finished:
            note = f"It is unfinished: {completed_count:,} of {self.size:,} predictions are done."
            metadata["notes"] = [*metadata["notes"], note]
        elif self._options.scores:
            error_covariances = self._add_scores(statistics, metadata, ctx)
        self._correct_standard_errors(statistics, error_covariances, metadata, ctx.on_host())

        state = {
            ERROR_COVARIANCE_PREFIX + column: covariance
            for column, covariance in error_covariances.items()
        }
        if self._store is not None:
            classes = self._dataset.training.classes
            state |= self._store.export_state()
            metadata["keeps_predictions"] = self._options.keep_predictions and is_finished
            metadata["classes"] = None if classes is None else classes.tolist()
        if self._identity:
            metadata["identity"] = self._identity
            metadata["done"] = completed_count
            for prefix, arrays in (sums.losses | {"probe": self._probes}).items():
                state |= {f"{prefix}.{name}": values for name, values in arrays.items()}
        return Result(metadata, self._settings, dict(statistics), state)

    def remove_checkpoint_state(self, result: Result) -> Result:
        """Return the finished `result` without the entries that only a checkpoint needs."""
        metadata = {key: x for key, x in result.about.items() if key not in ("identity", "done")}
        state_keys = [*self._prediction_widths, "rows"] if self._options.keep_predictions else []
        state_keys += [key for key in result.state if key.startswith(ERROR_COVARIANCE_PREFIX)]
        return replace(result, about=metadata, state={key: result.state[key] for key in state_keys})

    # Set-up

    def _create_store(self, ctx: Context) -> PredictionStore:
        """Also check the scores, so that an unsuitable one fails before any model is fitted."""
        store = PredictionStore(self._schedule.get_held_out_rows())
        if self._options.scores:
            self._create_score_evaluator(store).check_scores()
        is_output = self._options.keep_predictions
        store.allocate_arrays(
            self._prediction_widths, self._setting_count, ctx, is_output=is_output
        )
        return store

    def _compute_traces(self, ctx: Context) -> list[np.ndarray]:
        """Compute each model's effective parameters; NaN for external estimators."""
        fit_ctx = ctx.divided(2)
        traces = []
        for model_index, model in enumerate(self._dataset.models):
            if model.tags.is_external:
                traces.append(np.full(len(model.values), np.nan))
            else:
                fit = self._get_predictor(fit_ctx).get_full_fit(model_index, fit_ctx)
                traces.append(fit.effective_parameters(ctx))
        return traces

    def _load_checkpoint(self, path: Path, ctx: Context) -> ChunkSums | None:
        """Describe this study for its checkpoints, and return the sums at `path`, if any."""
        self._identity = build_identity(
            self._dataset,
            self._schedule,
            title=self._metadata["title"],
            seed=self._metadata["seed"],
            prediction_keys=list(self._prediction_widths),
            version=self._options.version,
        )
        self._probes = ctx.run(self._compute_probes)
        self._probes |= checkpoints.digest_estimators(self._dataset.models)
        recompute_probes = partial(self._recompute_probes, ctx)
        saved = checkpoints.load_checkpoint(path, self._identity, self._probes, recompute_probes)
        if saved is None:
            return None
        if self._store is not None:
            self._store.restore_state(saved.state)
        losses = {name: select_by_prefix(name, saved.state) for name in self._create_accumulators()}
        return ChunkSums(range(saved.about["done"]), losses)

    def _compute_probes(self, ctx: Context) -> dict[str, np.ndarray]:
        ctx = ctx.divided(2)
        return compute_probes(self._dataset, self._schedule, self._get_predictor(ctx), ctx)

    def _recompute_probes(self, ctx: Context) -> dict[str, np.ndarray]:
        """Compute the probes from new fits, to show whether the models are deterministic."""
        self._predictors = {}
        return ctx.run(self._compute_probes)

    # One chunk

    def _compute_sums(self, span: range, ctx: Context, tick: Tick) -> ChunkSums:
        reuse_memory(ctx)
        accumulators = self._create_accumulators()
        held_out_count = max(0, min(span.stop, self._schedule.held_out_count) - span.start)
        predictions = allocate_scratch_arrays(
            self._prediction_widths, self._setting_count, held_out_count, ctx
        )
        for first_unit, estimates in self._predict_span(span, ctx):
            tile, data, rows, held_out, full_fit = estimates
            for columns in self._error_columns:
                if held_out:
                    accumulators[columns.held_out_name].add_estimates(
                        held_out, _with_loss(data, columns.held_out_loss), rows, ctx
                    )
                if full_fit:
                    accumulators[columns.training_name].add_estimates(
                        full_fit, _with_loss(data, columns.training_loss), rows, ctx
                    )
            if held_out and predictions:
                copy_predictions(predictions, first_unit - span.start, held_out, data, ctx)
            tick(tile.stop - tile.start)
        losses = {column: accumulator.get_sums() for column, accumulator in accumulators.items()}
        return ChunkSums(span, losses, predictions)

    def _predict_span(self, span: range, ctx: Context) -> Iterator[tuple[int, TileEstimates]]:
        """Yield the estimates at the units in `span`, each tile with the index of its first."""
        predictor = self._get_predictor(ctx)
        choose_batch_size = partial(predictor.choose_batch_size, ctx=ctx)
        for stages, offset in self._schedule.iterate_batches(span, choose_batch_size):
            batch_estimates: Iterable[TileEstimates]
            if len(stages) > 1:
                batch_estimates = [predictor.predict_splits(stages, ctx)]
            else:
                start = max(0, span.start - offset)
                stop = min(len(stages[0].rows), span.stop - offset)
                batch_estimates = predictor.predict_stage(stages[0], slice(start, stop), ctx)
            for estimates in batch_estimates:
                yield offset + estimates.tile.start, estimates

    def _get_predictor(self, ctx: Context) -> Predictor:
        """Return the predictor for `ctx`. Only the latest is cached."""
        key = f"{ctx.backend} {ctx.device} {ctx.engine} {ctx.memory}"
        predictor = self._predictors.get(key)
        if predictor is None:
            predictor = Predictor(self._dataset, ctx)
            self._predictors = {key: predictor}
        return predictor

    def _create_accumulators(self) -> dict[str, LossAccumulator]:
        """Create an empty accumulator for each error column."""
        dataset = self._dataset
        held_out_data, held_out_groups = _get_held_out_set(dataset)
        accumulators = {}
        for columns in self._error_columns:
            accumulators[columns.held_out_name] = self._create_accumulator(
                held_out_data, held_out_groups, is_held_out=True
            )
            accumulators[columns.training_name] = self._create_accumulator(
                dataset.training, dataset.groups, is_held_out=False
            )
        return accumulators

    def _create_accumulator(
        self, data: Training, groups: np.ndarray | None, *, is_held_out: bool
    ) -> LossAccumulator:
        if groups is not None:
            return GroupLossAccumulator(groups, self._setting_count, is_held_out=is_held_out)
        return RowLossAccumulator(
            data.X.shape[1],
            self._setting_count,
            is_held_out=is_held_out,
            has_repeats=is_held_out and self._schedule.may_repeat_rows,
        )

    # The result

    def _summarise_losses(self, sums: ChunkSums) -> dict[str, LossSummary]:
        """Summarise each error column that has at least one loss."""
        summaries = {}
        for column, accumulator in self._create_accumulators().items():
            column_sums = sums.losses[column]
            if not np.count_nonzero(column_sums["counts"]):
                continue
            # Summarising overwrites the sums, and a checkpoint still needs them.
            accumulator.set_sums(copy.deepcopy(column_sums) if self._identity else column_sums)
            summaries[column] = accumulator.compute_summary()
        return summaries

    def _create_score_evaluator(self, store: PredictionStore) -> ScoreEvaluator:
        data, groups = _get_held_out_set(self._dataset)
        rows = store.rows
        split_indices = np.zeros(len(rows), np.int64)
        if self._options.version > 1:
            split_indices[store.unit_positions] = self._schedule.get_split_indices()
        models = self._dataset.models
        return ScoreEvaluator(
            scores=self._options.scores,
            y=to_host(data.y)[0, rows],
            classes=data.classes,
            positive_index=self._options.positive_index,
            units=rows if groups is None else groups[rows],
            unit_name="row" if groups is None else "group",
            split_indices=split_indices,
            repeat_count=len(rows) / self._schedule.count_distinct_rows(),
            is_external=[model.tags.is_external for model in models for _ in model.values],
            seed=self._metadata["seed"],
        )

    def _add_scores(
        self, statistics: dict[str, RowAverage], metadata: dict[str, Any], ctx: Context
    ) -> dict[str, np.ndarray]:
        """Add the scores to `statistics`, and return their covariances with the errors."""
        assert self._store is not None
        evaluator = self._create_score_evaluator(self._store)
        loss = self._error_columns[0].held_out_loss
        error_covariances = {}
        for score in self._options.scores:
            column = compute_score_column(
                evaluator, score, self._store.arrays, self._settings, loss, ctx
            )
            statistics[score.column] = column.estimate
            metadata["cautions"] += column.cautions
            if column.error_covariance is not None:
                error_covariances[score.column] = column.error_covariance
        metadata["scores"] = [score.column for score in self._options.scores]
        return error_covariances

    def _correct_standard_errors(
        self,
        statistics: dict[str, RowAverage],
        error_covariances: dict[str, np.ndarray],
        metadata: dict[str, Any],
        host_ctx: Context,
    ) -> None:
        """Allow for dependent and for discrete losses, or add a caution. It works in place."""
        if self._options.version == 1:
            return
        dataset = self._dataset
        schedule = self._schedule
        data, _ = _get_held_out_set(dataset)
        if data.classes is not None:
            data = replace(data, y=to_host(data.y))
        scores = [score for score in self._options.scores if score.column in statistics]
        if dataset.test is None:
            excess_by_column = estimate_column_excess(
                statistics, self._error_columns, scores, schedule, data, dataset.groups, host_ctx
            )
            widen_standard_errors(statistics, error_covariances, excess_by_column)
        if data.classes is None:
            return
        metadata["min_difference_se"] = compute_min_difference_errors(
            statistics, self._error_columns, scores, data, schedule.count_distinct_rows(), host_ctx
        )
        if schedule.stages[0].kind == "leave_one_out":
            train_error = statistics["train_error"].value
            metadata["cautions"] += describe_constant_classifiers(
                data, train_error, self._settings, host_ctx
            )


def _get_held_out_set(dataset: Dataset) -> tuple[Training, np.ndarray | None]:
    """Return the data whose rows are held out, and their groups. Test rows have no groups."""
    if dataset.test is not None:
        return dataset.test, None
    return dataset.training, dataset.groups


def _list_error_columns(dataset: Dataset, class_weight: ClassWeight | None) -> list[ErrorColumns]:
    data = dataset.training
    held_out_data, _ = _get_held_out_set(dataset)
    columns = [ErrorColumns("error", held_out_data.loss, "train_error", data.loss)]
    if class_weight is not None:
        weighted_columns = ErrorColumns(
            training_name="weighted_train_error",
            training_loss=_make_weighted_loss(data, class_weight),
            held_out_name="weighted_error",
            held_out_loss=_make_weighted_loss(held_out_data, class_weight),
        )
        columns.append(weighted_columns)
    return columns


def _make_weighted_loss(data: Training, class_weight: ClassWeight) -> Loss:
    """Return the 0-1 loss with each mistake weighted by its true class."""
    host_data = replace(data, y=to_host(data.y))
    costs = compute_mistake_costs(host_data, class_weight, Context.of(threads=1))
    return replace(data.loss, mistakes=tuple(costs[0].tolist()))


def _with_loss(data: Training, loss: Loss) -> Training:
    return data if data.loss is loss else replace(data, loss=loss)
