"""Every model's estimates at the rows of a stage, tile by tile, on one device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.sparse import row_size, stored_like
from knn_xp.backend.tiles import tiles
from knn_xp.models import Estimate, Fit, Training
from knn_xp.models.plan import choose_tile_size, record_plan, track_plans
from knn_xp.models.protocol import FoldEstimator, train_on_rows
from knn_xp.studies.cross_validation.stages import Stage
from knn_xp.studies.real_data.datasets import Dataset, get_model_view
from knn_xp.studies.real_data.row_losses import Rows

# With more rows than this, a fit's own threads and shortcuts gain more than batching splits does.
_MAX_BATCHED_ROW_COUNT = 1500


class TileEstimates(NamedTuple):
    """An estimate for each model, at a tile of a stage's rows."""

    tile: slice
    """The position of the rows in the stage."""
    data: Training
    rows: Rows
    """Their indices in `data`."""
    held_out: list[Estimate] | None
    """From fits without these rows. None in a "training" stage."""
    full_fit: list[Estimate] | None
    """From the fits to all training rows, if the stage gives the training error."""


class Predictor:
    """A data set on one device, and a cache of each model's fit to all of its training rows."""

    def __init__(self, dataset: Dataset, ctx: Context) -> None:
        self._models = dataset.models
        self._training = dataset.training.on(ctx)
        self._test = None if dataset.test is None else dataset.test.on(ctx)
        self._full_fits: dict[int, Fit] = {}

    def get_full_fit(self, model_index: int, ctx: Context) -> Fit:
        """Train on first use, since a worker that only predicts splits may never need the fit."""
        if model_index not in self._full_fits:
            model = self._models[model_index]
            self._full_fits[model_index] = model.train(get_model_view(model, self._training), ctx)
        return self._full_fits[model_index]

    def predict_stage(self, stage: Stage, part: slice, ctx: Context) -> Iterator[TileEstimates]:
        """Yield the estimates at `stage.rows[part]`."""
        if stage.kind == "leave_one_out":
            return self._predict_leave_one_out(part, ctx)
        if stage.kind == "split":
            return self._predict_split(stage, part, ctx)
        return self._predict_with_full_fits(stage, part, ctx)

    def predict_splits(self, splits: list[Stage], ctx: Context) -> TileEstimates:
        """Fit `splits`, which have one shape, as a batch, and concatenate their estimates."""
        xp = ctx.xp
        rows = np.concatenate([split.rows for split in splits], dtype=np.int64)
        batch_shape = (len(splits), len(splits[0].rows))

        def flatten_splits(values: Array) -> Array:
            if values.shape[0] * values.shape[1] < len(rows):  # The splits share these values.
                values = xp.broadcast_to(values, (*batch_shape, *values.shape[2:]))
            return xp.reshape(values, (1, len(rows), *values.shape[2:]))

        held_out = []
        full_fit = []
        for model_index, queries in enumerate(self._take_queries(self._training, rows, ctx)):
            split_queries = xp.reshape(queries, (*batch_shape, queries.shape[2]))
            model_ctx = track_plans(ctx, model_index)
            estimator = self._create_fold_estimator(model_index, splits, ctx)
            split_estimate, full_estimate = estimator(split_queries, model_ctx)
            del estimator  # Release its fits before the next model's are trained.
            held_out.append(split_estimate.combine(flatten_splits))
            if full_estimate is not None:
                full_fit.append(full_estimate.combine(flatten_splits))
        return TileEstimates(slice(0, len(rows)), self._training, rows, held_out, full_fit or None)

    def choose_batch_size(self, stage: Stage, ctx: Context) -> int:
        """Choose how many splits like `stage` to fit at once, to amortise a fit's fixed cost."""
        data = self._training
        n = data.X.shape[1]
        p = row_size(data.X)
        if n > _MAX_BATCHED_ROW_COUNT or any(model.tags.needs_seeds for model in self._models):
            return 1
        split_bytes = 16 * n * (p + data.width)
        for model in self._models:
            cost = model.footprint(n, p, data.width)
            split_bytes += cost.fixed + 2 * len(stage.rows) * cost.per_query
            if not model.tags.has_feature_columns:  # Each split copies the distance matrix.
                split_bytes += 16 * n * n
        return min(ctx.memory, 16 * ctx.tile_bytes) // split_bytes

    def _predict_leave_one_out(self, part: slice, ctx: Context) -> Iterator[TileEstimates]:
        for tile in self._iterate_tiles(part, ctx):
            held_out = []
            full_fit = []
            for model_index in range(len(self._models)):
                fit = self.get_full_fit(model_index, ctx)
                estimates = fit.leave_one_out(tile, track_plans(ctx, model_index))
                held_out.append(estimates[0])
                full_fit.append(estimates[1])
            yield TileEstimates(tile, self._training, tile, held_out, full_fit)

    def _predict_split(self, split: Stage, part: slice, ctx: Context) -> Iterator[TileEstimates]:
        estimators = [
            self._create_fold_estimator(model_index, [split], ctx)
            for model_index in range(len(self._models))
        ]
        for tile in self._iterate_tiles(part, ctx):
            rows = split.rows[tile].astype(np.int64)
            held_out = []
            full_fit = []
            for model_index, queries in enumerate(self._take_queries(self._training, rows, ctx)):
                model_ctx = track_plans(ctx, model_index)
                split_estimate, full_estimate = estimators[model_index](queries, model_ctx)
                held_out.append(split_estimate)
                if split.with_full_fit and full_estimate is not None:
                    full_fit.append(full_estimate)
            yield TileEstimates(tile, self._training, rows, held_out, full_fit or None)

    def _predict_with_full_fits(
        self, stage: Stage, part: slice, ctx: Context
    ) -> Iterator[TileEstimates]:
        """Predict a "test" or a "training" stage."""
        is_test = stage.kind == "test"
        data = self._test if is_test else self._training
        assert data is not None
        for tile in self._iterate_tiles(part, ctx):
            rows = stage.rows[tile].astype(np.int64)
            estimates = [
                self.get_full_fit(model_index, ctx).estimate(queries, track_plans(ctx, model_index))
                for model_index, queries in enumerate(self._take_queries(data, rows, ctx))
            ]
            if is_test:
                yield TileEstimates(tile, data, rows, held_out=estimates, full_fit=None)
            else:
                yield TileEstimates(tile, data, rows, held_out=None, full_fit=estimates)

    def _create_fold_estimator(
        self, model_index: int, splits: list[Stage], ctx: Context
    ) -> FoldEstimator:
        """Fit a model to the training rows of `splits`, by its shortcut if it has one."""
        model = self._models[model_index]
        model_ctx = track_plans(ctx, model_index)
        n = self._training.X.shape[1]
        with_full_fit = splits[0].with_full_fit
        # The shortcut does not repay a full fit that is otherwise unused. It also needs the rows
        # in their original order, which breaks ties.
        has_full_fit = with_full_fit or model_index in self._full_fits
        if has_full_fit and all(split.is_in_order for split in splits):
            excluded_rows = np.array([split.get_excluded_rows(n) for split in splits], np.int64)
            full_fit = self.get_full_fit(model_index, ctx)
            shortcut = full_fit.exclude_rows(excluded_rows, with_full_fit, model_ctx)
            if shortcut is not None:
                return shortcut

        record_plan("folds.refit", model_ctx)
        training_rows = ctx.asarray(np.array([split.get_training_rows(n) for split in splits]))
        data = get_model_view(model, self._training)
        estimate_splits = train_on_rows(model, data, training_rows, model_ctx)

        def estimate_folds(queries: Array, ctx: Context) -> tuple[Estimate, Estimate | None]:
            split_estimate = estimate_splits(queries)
            if not with_full_fit:
                return split_estimate, None
            all_queries = ctx.xp.reshape(queries, (1, -1, queries.shape[2]))
            return split_estimate, self.get_full_fit(model_index, ctx).estimate(all_queries, ctx)

        return estimate_folds

    def _take_queries(self, data: Training, rows: np.ndarray, ctx: Context) -> list[Array]:
        """Return the features of `rows` of `data`, in the form that each model takes."""
        subset = data.rows(ctx.asarray(rows[None]))
        subset = subset.replace_fields(X=stored_like(subset.X, self._training.X))
        return [get_model_view(model, subset).X for model in self._models]

    def _iterate_tiles(self, part: slice, ctx: Context) -> Iterator[slice]:
        """Yield tiles of `part` for which all models' estimates fit in memory together."""
        model_ctx = ctx.divided(len(self._models))
        tile_size = min(
            choose_tile_size(model, self._training, model_ctx) for model in self._models
        )
        for tile in tiles(part.stop - part.start, tile_size):
            yield slice(part.start + tile.start, part.start + tile.stop)
