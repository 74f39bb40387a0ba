"""Bias and variance on real data, as a Monte Carlo study of fits to resamples of the rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.inputs import private_copy
from knn_xp.backend.scalars import one_of
from knn_xp.backend.sparse import is_sparse, stored_like
from knn_xp.backend.tiles import tiles
from knn_xp.models import Footprint, Model, Plan, Training, Workload
from knn_xp.models.labels import encode_groups
from knn_xp.models.plan import track_plans
from knn_xp.models.protocol import prepare_resamples
from knn_xp.problems.draws import Draws
from knn_xp.search.storage.extremes import is_in_range
from knn_xp.search.storage.outliers import find_clip_limit
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.main_prediction import Absolute, Classes
from knn_xp.studies.decompositions.many_classes import MAX_COUNTED_CLASSES, ManyClasses
from knn_xp.studies.decompositions.squared import Halves, Squared
from knn_xp.studies.execution.data_digests import digest_arrays
from knn_xp.studies.monte_carlo.study import Study, Trial, check_result_memory, count_settings
from knn_xp.studies.real_data.datasets import (
    Dataset,
    find_pairwise_model,
    get_model_view,
)
from knn_xp.studies.resampling.sampling import create_sampler, select_test_groups, select_test_rows

GROUPS_DIGEST_KEY = "the digest of the groups"
# The number of replicates that may share one neighbour search.
_MAX_CPU_BLOCK_SIZE = 128
_MAX_GPU_BLOCK_SIZE = 1024
# With fewer points than this, a tile's time is mostly fixed costs.
_MIN_TILE_SIZE = 8
# Nonzero features between the inverse of this and this cannot overflow or underflow a search.
_MAX_SAFE_MAGNITUDE = 2.0**100


class ResamplingOptions(NamedTuple):
    """The arguments of `resample` that define the study."""

    scheme: str
    test_fraction: float
    """The fraction of rows, or of groups, to hold out if the data set has no test set."""
    test_groups: Any
    """The group labels of the data set's test set, or None."""
    seed: int
    keep_predictions: bool


class _HoldOut(NamedTuple):
    """The rows that are resampled and the rows that are predicted, with their groups."""

    training: Training
    test: Training
    training_groups: np.ndarray | None
    test_groups: Any


class ResamplingStudy(Study):
    """Fits to random subsets of the training rows, measured at fixed test rows."""

    def __init__(
        self,
        dataset: Dataset,
        options: ResamplingOptions,
        host_ctx: Context,
        *,
        fit_size: int | None,
    ) -> None:
        """Each fit gets `fit_size` rows: by default, as many as the scheme allows."""
        models = dataset.models
        is_halves = one_of("scheme", options.scheme, ("halves", "bootstrap")) == "halves"
        if not is_halves:
            _reject_inner_validation(models)
        if dataset.training.y.shape[2] > 1:
            target_count = dataset.training.width
            raise ValueError(f"y has {target_count} targets; resample takes one at a time.")

        hold_out = _create_hold_out(dataset, options, host_ctx)
        data = hold_out.training
        test = hold_out.test
        training_count = data.X.shape[1]
        test_count = test.X.shape[1]
        setting_count = count_settings(models)
        check_result_memory(test_count, setting_count)

        # A result holds no sparse rows, so their indices replace them as its points.
        self._sparse_queries = test.X if is_sparse(test.X) else None
        points = np.arange(test_count)[:, None] if is_sparse(test.X) else test.X[0]
        self._test_row_indices = test.numbers
        is_dense = not (is_sparse(data.X) or is_sparse(test.X))
        self._data = replace(data, size=_find_common_bound(data.X, test.X) if is_dense else None)
        self._is_in_safe_range = (
            dataset.is_numeric and is_dense and _is_in_safe_range(data.X, test.X, host_ctx)
        )
        self._sampler = create_sampler(
            training_count, fit_size, hold_out.training_groups, is_halves=is_halves
        )
        fit_size = self._sampler.size
        if hold_out.test_groups is not None:
            hold_out = hold_out._replace(
                test_groups=encode_groups(hold_out.test_groups, test_count)
            )
        _check_fit_size(models, data, fit_size)

        probes = {}
        if dataset.tables is not None:
            # The identity's digest covers only numbers, and neither their names nor their types.
            probes["rows as given"] = np.array(list(dataset.tables.compute_digest()), float)
        example_X = _select_distance_columns(dataset, data.X[:, :fit_size], slice(fit_size))
        super().__init__(
            models=models,
            loss=data.loss,
            points=points,
            seed=options.seed,
            keep_predictions=options.keep_predictions,
            decomposition=_create_decomposition(hold_out, setting_count, is_halves, host_ctx),
            example=replace(data, X=example_X, y=data.y[:, :fit_size], weights=None, groups=None),
            identity=_build_identity(hold_out, options.scheme),
            metadata=_build_metadata(hold_out, options.scheme, fit_size),
            probes=probes,
            host_ctx=host_ctx,
            fits_per_replicate=2 if is_halves else 1,
            point_groups=hold_out.test_groups,
        )

    def prepare(self, ctx: Context) -> None:
        self._data = self._get_training_data(ctx).on(ctx)
        queries = self._sparse_queries or self.points[None, ...]
        test = Training(queries, None, numbers=self._test_row_indices).on(ctx)
        model_ctx = ctx.divided(len(self.models))
        self._estimators = [
            prepare_resamples(
                model,
                self._select_plan(model, model_ctx),
                get_model_view(model, self._data),
                get_model_view(model, test).X,
                self._sampler.size,
                model_ctx,
            )
            for model in self.models
        ]

    def run_trials(self, draws: Draws, group_count: int, ctx: Context) -> Iterator[Trial]:
        # The two halves need different seeds, or a model's own randomness would count as bias.
        fit_indices = np.arange(self.fits_per_replicate, dtype=np.uint64)
        seeds = (draws.model_seeds()[:, None] ^ fit_indices).ravel()
        counts = self._sampler.draw_counts(draws, ctx)
        for model_index, estimator in enumerate(self._estimators):
            model_ctx = track_plans(ctx, model_index)
            yield Trial(data=self._data, estimate=estimator(counts, seeds, model_ctx))

    def estimate_kernel_savings(self) -> tuple[set[str], float]:
        kernel_names: set[str] = set()
        seconds = 0.0
        cpu_ctx = Context(np, "cpu", 0, 1, "tuned")
        for model, cost in zip(self.models, self.estimate_costs(), strict=True):
            plan = self._select_plan(model, cpu_ctx)
            if plan.kernel_names:
                kernel_names.update(plan.kernel_names)
                seconds += cost.fixed_seconds + self.shape[0] * cost.seconds_per_query
        return kernel_names, seconds

    def choose_block_size(self, ctx: Context) -> int:
        if all(self._select_plan(model, ctx).share_search is None for model in self.models):
            return super().choose_block_size(ctx)
        # The test rows are tiled, so that many replicates can share one pass over them.
        available_bytes = min(ctx.memory // 2, 8 * ctx.tile_bytes)
        replicate_bytes = max(cost.fixed for cost in self.estimate_costs())
        max_block_size = _MAX_GPU_BLOCK_SIZE if ctx.on_gpu else _MAX_CPU_BLOCK_SIZE
        return max(1, min(max_block_size, available_bytes // replicate_bytes))

    def choose_tile_size(self, replicate_count: int, cost: Footprint, ctx: Context) -> int:
        size_in_budget = super().choose_tile_size(replicate_count, cost, ctx)
        size_in_cache = 4 * ctx.tile_bytes // (replicate_count * cost.per_query)
        return min(size_in_budget, max(size_in_cache, _MIN_TILE_SIZE))

    def _estimate_model_costs(self) -> list[Footprint]:
        portable_ctx = Context.of(engine="portable")
        return [self._select_plan(model, portable_ctx).cost for model in self.models]

    def _select_plan(self, model: Model, ctx: Context) -> Plan:
        workload = Workload(
            operation="resample",
            data=self._get_training_data(ctx),
            n=self._sampler.size,
            p=self.p,
            query_count=self.shape[0],
            batch=2,
            x_batch=1,
        )
        return model.select_plan(workload, ctx)

    def _get_training_data(self, ctx: Context) -> Training:
        """Return the training set, with `in_range` set on the back ends whose kernels use it."""
        has_kernels = ctx.xp is np or ctx.on_gpu
        return replace(self._data, in_range=self._is_in_safe_range and has_kernels)


def _reject_inner_validation(models: tuple[Model, ...]) -> None:
    for model in models:
        validator = model.tags.inner_validator
        if validator is not None:
            raise ValueError(
                f"{type(validator).__name__} holds out rows inside its own fit, and "
                "scheme='bootstrap' repeats rows, so copies would fall on both sides and favour "
                "overfitting; use scheme='halves', or an estimator with fixed settings."
            )


def _check_fit_size(models: tuple[Model, ...], data: Training, fit_size: int) -> None:
    _, n, p = data.X.shape
    try:
        if fit_size == 0:
            raise ValueError("there are none.")
        for model in models:
            model.check(fit_size, p, data.loss)
    except ValueError as error:
        raise ValueError(f"Each fit gets {fit_size} of the {n} training rows: {error}") from None


def _create_hold_out(dataset: Dataset, options: ResamplingOptions, host_ctx: Context) -> _HoldOut:
    if dataset.test is None:
        return _split_dataset(dataset, options.test_fraction, options.seed)
    # The result keeps the test rows as its points, so they must not alias the user's array.
    X_test = private_copy(stored_like(dataset.test.X, dataset.training.X), host_ctx)
    return _HoldOut(
        training=dataset.training,
        test=replace(dataset.test, X=X_test),
        training_groups=dataset.groups,
        test_groups=options.test_groups,
    )


def _split_dataset(dataset: Dataset, fraction: float, seed: int) -> _HoldOut:
    """Hold out a random `fraction` of the rows, or of the groups if there are any."""
    data = dataset.training
    training_groups = None
    test_groups = None
    if dataset.groups is None:
        is_test = select_test_rows(data, fraction, seed)
    else:
        is_test = select_test_groups(dataset.groups, fraction, seed)
        training_groups = dataset.groups[~is_test]
        test_groups = dataset.groups[is_test]
    training_rows = np.flatnonzero(~is_test)
    test_rows = np.flatnonzero(is_test)
    data = replace(data, X=_select_distance_columns(dataset, data.X, training_rows))
    return _HoldOut(
        training=data.rows(training_rows[None]),
        test=data.rows(test_rows[None]),
        training_groups=training_groups,
        test_groups=test_groups,
    )


def _select_distance_columns(
    dataset: Dataset, X: np.ndarray, training_rows: np.ndarray | slice
) -> np.ndarray:
    """Keep only the columns of `training_rows` if `X` holds precomputed distances."""
    is_pairwise = dataset.is_numeric and find_pairwise_model(dataset.models) is not None
    return X[:, :, training_rows] if is_pairwise else X


def _create_decomposition(
    hold_out: _HoldOut, setting_count: int, is_halves: bool, host_ctx: Context
) -> Decomposition:
    loss = hold_out.training.loss
    y = hold_out.test.y[0, :, 0]
    if loss.classifies:
        class_count = hold_out.training.width
        class_losses = loss.incurred(y[:, None], np.arange(class_count), host_ctx)
        if class_count <= MAX_COUNTED_CLASSES:
            return Classes(class_losses, is_observed=True)
        return ManyClasses(class_losses, is_observed=True)
    if loss.name == "absolute":
        return Absolute(y)
    if is_halves:
        return Halves(y)
    return Squared(y, np.repeat(y[:, None], setting_count, axis=1))


def _build_identity(hold_out: _HoldOut, scheme: str) -> dict[str, Any]:
    """Build what a checkpoint must share with the study. The keys must never change."""
    data, test, training_groups, test_groups = hold_out
    data_digest = digest_arrays([data.X[0], data.y[0], test.X[0], test.y[0]])
    if data.weights is not None:
        data_digest += f" with weights {digest_arrays([data.weights.T])}"
    identity = {"the kind of study": f"resample by {scheme}", "the digest of the data": data_digest}
    columns = [groups[:, None] for groups in (training_groups, test_groups) if groups is not None]
    if columns:
        identity[GROUPS_DIGEST_KEY] = digest_arrays(columns)
    return identity


def _build_metadata(hold_out: _HoldOut, scheme: str, fit_size: int) -> dict[str, Any]:
    """Build the study's entries of `Result.about`."""
    data, test, training_groups, test_groups = hold_out
    notes = [
        f"It describes fits to {fit_size:,} rows, on {test.X.shape[1]:,} test rows.",
        f"Standard errors are conditional on the {data.X.shape[1]:,} training rows.",
    ]
    if training_groups is not None or test_groups is not None:
        notes.append(_describe_groups(training_groups, test_groups))
    title = "Resampling by disjoint halves" if scheme == "halves" else "Bootstrap resampling"
    return {"kind": "resample", "title": title, "notes": notes, "scheme": scheme, "drawn": 1.0}


def _describe_groups(training_groups: np.ndarray | None, test_groups: np.ndarray | None) -> str:
    units = "the test rows, whose groups were not given,"
    if test_groups is not None:
        units = f"the {test_groups.max() + 1:,} test groups"
    note = f"Standard errors count {units} as independent."
    if training_groups is None:
        return note
    group_count = len(np.unique(training_groups))
    return f"Fits draw whole groups from the {group_count:,} for training. {note}"


def _find_common_bound(*tables: np.ndarray) -> float | None:
    """Return the largest absolute value in `tables`, or None if one needs rescaling to search."""
    bounds = [max(-float(table.min()), float(table.max())) for table in tables]
    return max(bounds) if all(map(is_in_range, bounds)) else None


def _is_in_safe_range(X: np.ndarray, queries: np.ndarray, ctx: Context) -> bool:
    """Return True if a search needs no guard against extreme values, even after standardising."""
    for table in (X, queries):
        _, row_count, column_count = table.shape
        for rows in tiles(row_count, ctx.tile_bytes // (16 * column_count)):
            magnitudes = np.abs(table[:, rows], dtype=float)
            is_tiny = (magnitudes < 1 / _MAX_SAFE_MAGNITUDE) & (magnitudes > 0)
            if np.any((magnitudes > _MAX_SAFE_MAGNITUDE) | is_tiny):
                return False
    return find_clip_limit(X, _find_common_bound(X) or 0) is None
