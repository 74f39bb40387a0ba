"""A Monte Carlo study: what one block of replicates adds to the sums."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context
from knn_xp.backend.sparse import row_size
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.loading import add_lost_seconds
from knn_xp.models import Estimate, Footprint, Model, Training
from knn_xp.models.losses import Loss
from knn_xp.problems.draws import SECONDS_PER_DRAW, Draws
from knn_xp.results.settings import list_settings
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.moments.averaging import Averaging
from knn_xp.studies.moments.coordinates import CoordinateSums
from knn_xp.studies.moments.error_measures import ErrorMeasures
from knn_xp.studies.monte_carlo.batch_points import BatchPoints
from knn_xp.studies.monte_carlo.batches import Batches
from knn_xp.studies.monte_carlo.coefficients import CoefficientMeasure
from knn_xp.studies.monte_carlo.partial_sums import Records, count_by_group
from knn_xp.studies.monte_carlo.shared_spans import list_shared_spans

MIN_GROUPS = 8
MAX_GROUPS = 32
SECONDS_PER_CELL = 1e-8
"""The time to add one prediction to the sums. A cell is one setting at one point."""
PILOT_SPAN = range(2)
"""The first batch of every schedule."""

# Between those limits, there are as many groups as keep their sums within this many cells.
_MAX_GROUPED_CELLS = 2**20
_BYTES_PER_CELL = 32
_ESTIMATES_PER_CELL = 18
# While its kernels are not loaded, a study asks for them again after this much portable work.
_KERNEL_POLL_SECONDS = 2
# Kernels save this fraction of a portable run's time. Time beyond this multiple of the estimate is
# taken to be that of users' code, or of models without kernels.
_SAVED_FRACTION = 0.8
_MAX_UNDERESTIMATE = 5


class Trial(NamedTuple):
    """One model on one block of replicates."""

    data: Training
    estimate: Callable[[slice], Estimate] | None = None
    """The estimate at a slice of the points. It may be None if `sums` covers them all."""
    sums: Array = None
    """The finished sums at the first points, if the model's plan computes them."""
    records: Records | None = None
    coordinates: CoordinateSums | None = None
    """Set if the model is averaged through moments. Its only points are the shared ones."""


class Measurement(NamedTuple):
    """One model on one block of replicates `(rows, count)`, at a tile of the points."""

    points: slice
    settings: slice
    sums: Array
    """`(rows, the first channels, the first points, settings)`, or None if no point is summed."""
    predictions: Array = None
    """`(rows, fits, points, settings)`, unless a kernel computed the sums."""
    records: Records | None = None
    """If the study has measures; only with the model's first tile."""
    coordinates: CoordinateSums | None = None
    """If the model is averaged through moments; only with its first tile."""


class Study(ABC):
    """Models measured at shared `points`, over replicates that depend only on the seed and index.

    Sums are kept by group, for standard errors. Replicate r belongs to group r mod `group_count`;
    if the study renews its points, short batch b belongs to group b mod `group_count` instead.
    A study holds only host arrays, so it can be sent to workers. `to_device` gives a working copy.
    """

    is_random = True
    """False if every replicate gives the same sums."""
    exact_settings: np.ndarray | bool = False
    """Marks the settings for which every replicate must give the same sums."""
    noise_skewness = 0.0
    """The skewness of the estimate of a sampled noise's loss."""
    recorded_measures: tuple[str, ...] = ()
    """The measures that are kept for each replicate and setting."""
    coefficient_measure: CoefficientMeasure | None = None
    """Set if the models' coefficients are summed over the replicates."""
    averaging: Averaging | None = None
    """Set if some models are averaged through moments, and not at the points of `schedules`."""
    error_measures: ErrorMeasures | None = None
    """Set if the records of models with a fixed basis are completed after the run."""
    continuous_features = False
    """The value of `Context.continuous_features` for the study's fits."""
    omits_shared_points = False
    """Whether only the replicates of `list_shared_spans` are measured at the shared points."""
    pilot_span = range(1)
    """The replicates by whose sums a checkpoint recognises the models."""
    unsummed_point_count = 0
    """On a copy from `append_batch_points`, how many of the last points are only predicted at."""

    def __init__(
        self,
        *,
        models: tuple[Model, ...],
        loss: Loss,
        points: np.ndarray,
        seed: int,
        keep_predictions: bool,
        decomposition: Decomposition,
        example: Training,
        identity: dict[str, Any],
        metadata: dict[str, Any],
        probes: dict[str, np.ndarray],
        host_ctx: Context,
        fits_per_replicate: int = 1,
        point_groups: np.ndarray | None = None,
        schedules: tuple[Batches, ...] = (),
    ) -> None:
        """
        Parameters
        ----------
        example
            A training set on the host, with the shapes and options of those of the study.
        identity
            What must be equal for a checkpoint to be resumed, beside the options here.
        metadata
            Entries for `Result.about`.
        probes
            Values that the user's functions returned, by which a checkpoint recognises them.
        point_groups
            The group index of each point, if the points were sampled in groups.
        schedules
            The ways in which replicates fall into batches with their own points, shortest first.
        """
        self.models = models
        self.loss = loss
        self.points = points
        self.seed = seed
        self.keep_predictions = keep_predictions
        self.decomposition = decomposition
        self.probes = probes
        self.fits_per_replicate = fits_per_replicate
        self.point_groups = point_groups
        self.schedules = schedules

        bounds = accumulate((len(model.values) for model in models), initial=0)
        self.setting_slices = [slice(start, stop) for start, stop in pairwise(bounds)]
        self.shape = (len(points), count_settings(models))
        kept_fit_count = decomposition.count_kept_fits(math.prod(self.shape))
        self._min_shared_count = kept_fit_count // fits_per_replicate
        self.group_count = _choose_group_count(*self.shape)
        self.n = example.X.shape[1]
        self.p = row_size(example.X)
        self.max_abs_y = float(np.abs(example.y).max())
        self.template = example.rows(np.zeros((1, 1), int))
        traces = [_compute_trace(model, example, host_ctx) for model in models]
        self.settings = list_settings(models, traces)

        # Checkpoints and saved results store these keys.
        self.identity = identity | {
            "n": self.n,
            "seed": seed,
            "loss": repr(loss.costs or loss.name),
            "models": [model.signature for model in models],
            "keep_predictions": bool(keep_predictions),
            "the choice of points": "renewed" if schedules else "fixed",
        }
        self.metadata: dict[str, Any] = metadata | {
            "loss": loss.name,
            "n": self.n,
            "seed": seed,
            "keeps_predictions": bool(keep_predictions),
            "classes": None if example.classes is None else example.classes.tolist(),
        }
        self._working_copies: dict[str, Self] = {}
        self._model_costs = self._estimate_model_costs()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_working_copies": {}}

    # Hooks for subclasses

    @abstractmethod
    def run_trials(self, draws: Draws, group_count: int, ctx: Context) -> Iterator[Trial]:
        """Yield each model's trial on the replicates of `draws`, which come group by group."""

    def prepare(self, ctx: Context) -> None:  # noqa: B027
        """Set up, on a working copy, whatever all blocks share."""

    def draw_batch_points(self, batches: Batches, span: range, ctx: Context) -> BatchPoints:
        """Return the points of the batches that `span` touches. Only `schedules` need this."""
        raise NotImplementedError

    def estimate_kernel_savings(self) -> tuple[set[str], float]:
        """Return the CPU kernels to load in advance, and a replicate's seconds of work for them.

        Any other kernel is requested call by call.
        """
        return set(), 0.0

    def create_probe_study(self) -> Self:
        """Return a study of the same models, with enough points to tell estimators apart."""
        return self

    def _estimate_model_costs(self) -> list[Footprint]:
        """Return the cost of one fit of each model."""
        return [model.footprint(self.n, self.p, self.template.width) for model in self.models]

    # Shapes and groups

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        return self.decomposition.channels, *self.shape

    @property
    def points_per_replicate(self) -> int:
        return self.shape[0] + sum(batches.points for batches in self.schedules)

    @property
    def point_bytes_per_batch(self) -> int:
        """The memory for a batch's own points, and for their copy beside the shared ones."""
        if not self.schedules:
            return 0
        own_point_count = self.points_per_replicate - self.shape[0]
        return 8 * self.p * (own_point_count + self.points_per_replicate)

    @property
    def _main_prediction_point_count(self) -> int:
        """A main prediction is found from the predictions themselves, at the last points."""
        return sum(batches.points for batches in self.schedules if batches.for_main_prediction)

    def get_group_indices(self, replicates: np.ndarray) -> np.ndarray:
        units = self.schedules[0].get_batch_indices(replicates) if self.schedules else replicates
        return units % self.group_count

    def list_shared_spans(self, span: range) -> list[range]:
        """Return the parts of `span` whose replicates add to the sums at the shared points."""
        if not self.omits_shared_points:
            return [span]
        return list_shared_spans(span, self._min_shared_count)

    def count_group_replicates(self, span: range, group_count: int | None = None) -> np.ndarray:
        """Return how many replicates of `span` each group has, of the study's or `group_count`."""
        group_count = group_count or self.group_count
        if not self.schedules:
            return count_by_group(span, group_count)
        short_batches = self.schedules[0]
        counts = np.zeros(group_count)
        for run, batch_size in short_batches.iterate_runs(span):
            first_batch = short_batches.get_batch_index(run.start)
            batch_indices = range(first_batch, first_batch + len(run) // batch_size)
            counts += batch_size * count_by_group(batch_indices, group_count)
        return counts

    # Memory for the results

    def check_memory(self, channel_count: int, kept_fit_count: int) -> None:
        """Refuse a study whose sums, estimates and kept predictions cannot fit in memory."""
        check_result_memory(
            *self.shape,
            channel_count=channel_count,
            kept_fit_count=kept_fit_count,
            keep_predictions=self.keep_predictions,
        )

    def count_kept_replicates(self, stop: int) -> int:
        """Return how many of the first `stop` replicates have their predictions kept."""
        if self.keep_predictions:
            return stop
        required_fit_count = self.decomposition.count_kept_fits(math.prod(self.shape))
        return min(stop, required_fit_count // self.fits_per_replicate)

    def allocate_predictions(self, span: range) -> np.ndarray:
        """Return an empty `(replicates, fits, settings, m)` for what `span` keeps."""
        m, setting_count = self.shape
        replicate_count = max(0, self.count_kept_replicates(span.stop) - span.start)
        return np.empty((replicate_count, self.fits_per_replicate, setting_count, m))

    def allocate_records(self, replicate_count: int) -> np.ndarray:
        """Return an empty `(replicates, recorded measures, settings)`."""
        setting_count = self.shape[1]
        shape = (replicate_count, len(self.recorded_measures), setting_count)
        # Joining and averaging the records takes a few copies.
        Context.of().require_room(
            32 * math.prod(shape),
            f"The measures of {setting_count:,} settings in {replicate_count:,} replicates",
            "use fewer replicates or settings",
        )
        return np.empty(shape)

    # Engine, blocks and tiles

    @cached_property
    def _kernel_savings(self) -> tuple[set[str], float]:
        return self.estimate_kernel_savings()

    def select_engine(self, replicate_count: int, future_count: int, ctx: Context) -> Context:
        """Return the context for the next replicates, which `future_count` more will follow."""
        if kernels.get_family(ctx) == "cuda":
            return ctx
        kernel_names, _ = self._kernel_savings
        seconds = self._estimate_saved_seconds(ctx)
        are_loaded = kernels.request_kernels(
            sorted(kernel_names),
            ctx,
            seconds_saved=seconds * replicate_count,
            future_seconds_saved=seconds * future_count,
        )
        return ctx if are_loaded else replace(ctx, engine="portable")

    def record_lost_seconds(self, replicate_count: int, seconds: float, ctx: Context) -> None:
        """Count what `select_engine` underestimated, if portable replicates took `seconds`."""
        kernel_names, _ = self._kernel_savings
        estimate = replicate_count * self._estimate_saved_seconds(ctx)
        lost_seconds = min(_SAVED_FRACTION * seconds, _MAX_UNDERESTIMATE * estimate)
        add_lost_seconds(kernel_names, max(0.0, lost_seconds - estimate))

    def _estimate_saved_seconds(self, ctx: Context) -> float:
        """Return the wall time that the kernels would save one replicate."""
        _, seconds = self._kernel_savings
        return seconds / min(ctx.threads, 2)  # Portable blocks hold the GIL for half of their time.

    def limit_chunk_size(self, remaining_count: int, ctx: Context) -> int:
        """Return how many of the remaining replicates to run before selecting the engine again."""
        if kernels.get_family(ctx) is None or self.select_engine(0, remaining_count, ctx) is ctx:
            return remaining_count
        _, seconds = self._kernel_savings
        return math.ceil(_KERNEL_POLL_SECONDS / max(seconds, 1e-12))

    def estimate_costs(self) -> list[Footprint]:
        """Return each model's cost for one replicate, with that of its draws and sums."""
        n = self.n
        p = self.p
        fit_count = self.fits_per_replicate
        costs = []
        for model, cost in zip(self.models, self._model_costs, strict=True):
            setting_count = len(model.values)
            query_seconds = cost.seconds_per_query + SECONDS_PER_CELL * setting_count
            replicate_cost = Footprint(
                fixed=fit_count * (cost.fixed + 16 * n * (p + 3)),
                per_query=fit_count * (cost.per_query + _BYTES_PER_CELL * setting_count),
                fixed_seconds=fit_count * (cost.fixed_seconds + SECONDS_PER_DRAW * n * (p + 1)),
                seconds_per_query=fit_count * query_seconds,
                kernel_share=cost.kernel_share,
            )
            costs.append(replicate_cost)
        return costs

    def choose_block_size(self, ctx: Context) -> int:
        """Return how many replicates one thread should run at once."""
        m = self.points_per_replicate
        has_cpu_kernels = kernels.get_family(ctx) == "cpu"
        block_sizes = []
        for cost in self.estimate_costs():
            # A block may exceed the cache: costs are upper bounds, and each block has a fixed
            # overhead that holds the GIL.
            max_bytes = 8 * ctx.tile_bytes / (cost.kernel_share if has_cpu_kernels else 1)
            bytes_per_replicate = cost.fixed + m * cost.per_query
            block_sizes.append(int(min(ctx.memory, max_bytes)) // bytes_per_replicate)
        return max(1, min(block_sizes))

    def choose_tile_size(self, replicate_count: int, cost: Footprint, ctx: Context) -> int:
        """Return at how many points a block of `replicate_count` replicates predicts at once."""
        return ctx.memory // (2 * replicate_count * cost.per_query)

    # Running a block

    def to_device(self, ctx: Context) -> Self:
        """Return a working copy, with its arrays on the context's device."""
        key = f"{ctx.backend} {ctx.device} {ctx.engine}"
        if key not in self._working_copies:
            prepared = copy.copy(self)
            prepared.points = ctx.asarray(self.points)
            prepared.prepare(ctx)
            self._working_copies[key] = prepared
        study = copy.copy(self._working_copies[key])
        study.decomposition = self.decomposition.to_device(ctx)
        return study

    def select_points(self, span: range) -> Self:
        """From a working copy, return one without the shared points if `span` needs none."""
        if self.list_shared_spans(span):
            return self
        study = copy.copy(self)
        study.points = self.points[:0, :]
        study.shape = (0, self.shape[1])
        return study

    def append_batch_points(
        self, batch_points: list[BatchPoints], rows: slice, ctx: Context
    ) -> Self:
        """From a working copy, return one that measures `rows` at their batches' points too."""
        if not batch_points:
            return self
        xp = ctx.xp
        has_shared_points = self.shape[0] > 0
        parts = [entry.points[rows, ...] for entry in batch_points]
        if has_shared_points:
            parts.insert(0, xp.broadcast_to(self.points, (parts[0].shape[0], *self.points.shape)))
        decompositions = [entry.decomposition for entry in batch_points]
        study = copy.copy(self)
        study.points = xp.concat(parts, axis=1) if len(parts) > 1 else parts[0]
        study.unsummed_point_count = self._main_prediction_point_count
        study.decomposition = self.decomposition.append_points(
            decompositions, rows, ctx, keeps_shared=has_shared_points
        )
        return study

    def measure_block(self, replicates: np.ndarray, ctx: Context) -> Iterator[Measurement]:
        """Yield the sums over each row of `replicates` `(rows, count)`, by model and tile."""
        trials = self.run_trials(Draws(self.seed, replicates.ravel(), ctx), len(replicates), ctx)
        costs = self.estimate_costs()
        for trial, settings, cost in zip(trials, self.setting_slices, costs, strict=True):
            m = self.points.shape[-2] if trial.coordinates is None else self.shape[0]
            extras: dict[str, Any] = {"records": trial.records, "coordinates": trial.coordinates}
            if m == 0:
                yield Measurement(slice(0, 0), settings, None, **extras)
                continue
            start = 0
            if trial.sums is not None:
                start = trial.sums.shape[2]
                yield Measurement(slice(0, start), settings, trial.sums, **extras)
                extras = {}
            if start == m:
                continue
            for tile in tiles(m - start, self.choose_tile_size(replicates.size, cost, ctx)):
                points = slice(start + tile.start, start + tile.stop)
                sums, predictions = self._measure_tile(trial, replicates, points, settings, ctx)
                yield Measurement(points, settings, sums, predictions, **extras)
                extras = {}

    def _measure_tile(
        self, trial: Trial, replicates: np.ndarray, points: slice, settings: slice, ctx: Context
    ) -> tuple[Array, Array]:
        """Return `Measurement.sums` and `Measurement.predictions` at a tile of the points."""
        assert trial.estimate is not None
        xp = ctx.xp
        row_count = len(replicates)
        fit_count = replicates.size * self.fits_per_replicate

        def split_by_row(array: Array) -> Array:
            array = xp.broadcast_to(array, (fit_count, *array.shape[1:]))
            return xp.reshape(array, (row_count, fit_count // row_count, *array.shape[1:]))

        estimate = trial.estimate(points)
        predictions = split_by_row(estimate.compute_predictions(trial.data, ctx)[..., 0])
        variance = None if trial.data.variances is None else split_by_row(estimate.variance)
        stop = min(points.stop, self.points.shape[-2] - self.unsummed_point_count)
        if stop <= points.start:
            return None, predictions
        summed_points = slice(points.start, stop)
        summed_predictions = predictions[:, :, : stop - points.start, :]
        sums = self.decomposition.compute_sums(
            summed_predictions, variance, summed_points, settings, ctx
        )
        return sums, predictions


def count_settings(models: Sequence[Model]) -> int:
    return sum(len(model.values) for model in models)


def check_result_memory(
    m: int,
    setting_count: int,
    *,
    channel_count: int = 1,
    kept_fit_count: int = 0,
    keep_predictions: bool = False,
) -> None:
    """Raise `TooLargeError` if the results for these settings at `m` points exceed the memory."""
    group_count = _choose_group_count(m, setting_count)
    values_per_cell = 2 * group_count * channel_count + _ESTIMATES_PER_CELL + kept_fit_count
    subject = f"The results for {setting_count:,} settings at {m:,} points"
    remedy = "use fewer points or settings"
    if keep_predictions and kept_fit_count > 0:
        subject += f", with the predictions of {kept_fit_count:,} fits,"
        remedy += ", or keep no predictions"
    Context.of().require_room(8 * m * setting_count * values_per_cell, subject, remedy)


def _choose_group_count(m: int, setting_count: int) -> int:
    return min(MAX_GROUPS, max(MIN_GROUPS, _MAX_GROUPED_CELLS // (m * setting_count)))


def _compute_trace(model: Model, example: Training, ctx: Context) -> np.ndarray:
    """Return the effective parameters of each setting, or NaN where a fit would be too costly."""
    tags = model.tags
    if tags.is_external or tags.inner_validator is not None:
        return np.full(len(model.values), np.nan)
    return model.train(example, ctx).effective_parameters(ctx)
