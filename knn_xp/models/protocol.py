"""A trained model, its estimates, and the refits that define every held-out estimate.

Arrays here have been checked, and have exactly one batch axis. `Model` is in `base`, which imports
this module, so a model is annotated here as `Any`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self, SupportsIndex

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather
from knn_xp.backend.pickles import copy_attributes, is_library_class, reduce_to_state
from knn_xp.backend.sparse import Graph, row_size
from knn_xp.backend.tiles import tiles
from knn_xp.models.plan import Plan, choose_tile_size, record_fallback, record_plan
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training


@dataclass(frozen=True)
class Estimate:
    """A model's answer for every setting, before any decision is taken."""

    values: Array
    """Float64 `(batch, m, settings, width)`: estimates of the targets or class probabilities."""
    variance: Array = None
    """`(batch | 1, m, settings)`: the variance due to noise, Σ w²σ², if the data ask for it."""
    preference: Array = None
    """Broadcasts against `values`. Among classes of equal cost, the least value wins."""
    scores: Array = None
    """Shaped as `values`: the scores that `Training` asks for, if `values` only mark the winner."""

    @property
    def cells_per_query(self) -> int:
        """The number of values that `compute_predictions` reads for each query."""
        return self.values.shape[2] * self.values.shape[3]

    def select_queries(self, rows: slice) -> "Estimate":
        """Return the estimate at a slice of the queries."""
        return self.combine(lambda array: array[:, rows, ...])

    def combine(self, function: Callable[..., Array], *others: "Estimate") -> "Estimate":
        """Return the estimate whose every array is `function` of that array in each estimate."""
        combined_arrays = []
        for name in _FIELD_NAMES:
            arrays = [getattr(estimate, name) for estimate in (self, *others)]
            combined_arrays.append(None if arrays[0] is None else function(*arrays))
        return Estimate(*combined_arrays)

    @staticmethod
    def concatenate(parts: list["Estimate"], ctx: Context) -> "Estimate":
        """Join the estimates at consecutive tiles of the queries."""
        first, *others = parts
        if not others:
            return first
        return first.combine(lambda *arrays: ctx.xp.concat(arrays, axis=1), *others)

    def compute_predictions(self, data: Training, ctx: Context) -> Array:
        """Return `(batch, m, settings, targets)`: the values, or the cheapest class's index."""
        if data.classes is None:
            return self.values
        return data.loss.decide(self.values, ctx, self.preference)[..., None]

    def compute_losses(self, data: Training, y: Array, ctx: Context) -> Array:
        """Return `(batch, m, settings)`, against `y` `(batch | 1, m, targets)`, over targets."""
        losses = data.loss.incurred(y[:, :, None, :], self.compute_predictions(data, ctx), ctx)
        return losses[..., 0] if losses.shape[3] == 1 else ctx.xp.mean(losses, axis=3)


_FIELD_NAMES = tuple(field.name for field in fields(Estimate))

type FoldEstimator = Callable[[Array, Context], tuple[Estimate, Estimate | None]]
"""From queries `(splits, m, p)`, the estimates of each split's fit and of the fit to all rows.

The second may be None, unless `with_full_fit` was set.
"""

type ResampleEstimator = Callable[[Array, np.ndarray, Context], Callable[[slice], Estimate]]
"""From `counts` `(batch, n)` of each row and `seeds`, the estimate at a slice of the queries."""


class Fit(ABC):
    """A `model` trained on `data`. Callers tile the queries, and may call from several threads.

    Only `estimate` is required. The other methods are shortcuts, whose defaults give the answer.
    """

    def __init__(self, model: Any, data: Training) -> None:
        self.model = model
        self.data = data

    @abstractmethod
    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        """Return the estimate at `queries` `(batch | 1, m, p)`, of any real dtype."""

    def estimate_selected(self, queries: Array, setting_indices: Array, ctx: Context) -> Estimate:
        """Return `estimate` for one setting of each member, at `setting_indices` `(batch,)`."""
        xp = ctx.xp
        batch = setting_indices.shape[0]
        query_batch, m, _ = queries.shape

        def select_setting(array: Array) -> Array:
            array = xp.broadcast_to(array, (max(batch, array.shape[0]), *array.shape[1:]))
            if array.shape[2] == 1:
                return array
            selected = gather(xp.moveaxis(array, 2, 1), setting_indices[:, None])
            return xp.moveaxis(selected, 1, 2)

        tile_size = 1
        if m > 1:
            tile_size = choose_tile_size(self.model, self.data, ctx)
            tile_size = tile_size * batch // max(batch, query_batch)
        parts = [
            self.estimate(queries[:, tile, :], ctx).combine(select_setting)
            for tile in tiles(m, tile_size)
        ]
        return Estimate.concatenate(parts, ctx)

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        """Return the estimates at training `rows`: each without that row, and with it."""
        record_plan("leave_one_out.refit", ctx)
        held_out = refit_without_each_row(self, np.arange(rows.start, rows.stop), ctx)
        return held_out, self.estimate(self.data.X[:, rows, :], ctx)

    def compute_leave_one_out_losses(self, rows: slice, ctx: Context) -> Array:
        """Return the loss `(batch, rows, settings)` at each of `rows`, of the fit without it."""
        held_out = self.leave_one_out(rows, ctx)[0]
        return held_out.compute_losses(self.data, self.data.y[:, rows, :], ctx)

    def exclude_rows(
        self, rows: np.ndarray, with_full_fit: bool, ctx: Context
    ) -> FoldEstimator | None:
        """Return an estimator for the fits without `rows` `(splits, count)`, or None to refit.

        This fit is to one training set, and each split keeps its other rows in their order. The
        caller does the refits, since a model's `train` may have transformed `data`.
        """
        return None

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        """Return the trace of the first member's smoother matrix for each setting, or NaN."""
        return np.full(len(self.model.values), np.nan)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A built-in fit loads as a `DeferredFit`. A user's fit is pickled with its attributes."""
        if not is_library_class(type(self)):
            return super().__reduce_ex__(protocol)
        return reduce_to_state("Fit", {"model": self.model, "data": self.data})

    def __copy__(self) -> Self:
        return copy_attributes(self)


def select_training_columns(tags: ModelTags, X: Array, rows: Array, ctx: Context) -> Array:
    """Return `X` for a fit to `rows` `(batch, count)`: of precomputed distances, only theirs."""
    if tags.has_feature_columns or tags.takes_row_indices:
        return X
    if isinstance(X, Graph):
        return X.take_columns(rows)
    xp = ctx.xp
    leading_shape = (max(X.shape[0], rows.shape[0]), X.shape[1])
    X = xp.broadcast_to(X, (*leading_shape, X.shape[2]))
    column_indices = xp.broadcast_to(rows[:, None, :], (*leading_shape, rows.shape[1]))
    return xp.take_along_axis(X, column_indices, axis=2)


def train_on_rows(
    model: Any, data: Training, rows: Array, ctx: Context
) -> Callable[[Array], Estimate]:
    """Train on `rows` `(batch, count)`. Return the estimate at queries made for all of `data`."""
    tags = model.tags
    subset = data.rows(rows)
    subset = subset.replace_fields(X=select_training_columns(tags, subset.X, rows, ctx))
    fit = model.train(subset, ctx)
    return lambda queries: fit.estimate(select_training_columns(tags, queries, rows, ctx), ctx)


def refit_without_each_row(fit: Fit, rows: np.ndarray, ctx: Context) -> Estimate:
    """Return the estimate at training `rows`, each from a new fit to all the other rows."""
    xp = ctx.xp
    data = fit.data
    n = data.X.shape[1]
    p = row_size(data.X)
    cost = fit.model.footprint(n, p, data.width)
    bytes_per_fit = cost.fixed + cost.per_query + 16 * n * (p + data.width)
    # The refits of one training set form a batch. Several training sets are a batch already.
    tile_size = ctx.tile_bytes // bytes_per_fit if data.batch == 1 else 1
    positions = ctx.arange(n - 1)
    parts = []
    for tile in tiles(len(rows), tile_size):
        held_out_rows = ctx.asarray(rows[tile, None])
        training_rows = positions + xp.astype(positions >= held_out_rows, held_out_rows.dtype)
        estimate = train_on_rows(fit.model, data, training_rows, ctx)
        parts.append(estimate(gather(data.X, held_out_rows)))

    def concatenate(name: str) -> Array:
        arrays = [getattr(part, name) for part in parts]
        if arrays[0] is None:
            return None
        by_member = [xp.reshape(array, (data.batch, -1, *array.shape[2:])) for array in arrays]
        return xp.concat(by_member, axis=1)

    return Estimate(
        concatenate("values"), preference=concatenate("preference"), scores=concatenate("scores")
    )


def prepare_resamples(
    model: Any, plan: Plan, data: Training, queries: Array, size: int, ctx: Context
) -> ResampleEstimator:
    """Return an estimator at `queries` `(1, m, p)`, for resamples of `size` rows of `data`."""
    refit = partial(_refit_resamples, model, data, queries, size)
    if plan.share_search is None:
        return refit
    estimator: ResampleEstimator | None = plan.share_search(data, queries, ctx)
    if estimator is not None:
        return estimator

    def refit_as_fallback(
        counts: Array, seeds: np.ndarray, ctx: Context
    ) -> Callable[[slice], Estimate]:
        record_fallback(plan.name, ctx)
        return refit(counts, seeds, ctx)

    return refit_as_fallback


def _refit_resamples(
    model: Any,
    data: Training,
    queries: Array,
    size: int,
    counts: Array,
    seeds: np.ndarray,
    ctx: Context,
) -> Callable[[slice], Estimate]:
    record_plan("resample.refit", ctx)
    rows = _expand_counts(counts, size, ctx)
    estimate = train_on_rows(model, replace(data, seeds=seeds), rows, ctx)
    return lambda tile: estimate(queries[:, tile, :])


def _expand_counts(counts: Array, size: int, ctx: Context) -> Array:
    """Return row indices `(batch, size)`, with each row as often as `counts` `(batch, n)` says."""
    xp = ctx.xp
    batch, n = counts.shape
    if xp is np and counts.max() == 1:  # much faster than `repeat`
        rows = np.flatnonzero(counts > 0).reshape(batch, size)
        rows -= n * np.arange(batch)[:, None]
        return rows
    all_rows = xp.reshape(xp.broadcast_to(ctx.arange(n), (batch, n)), (-1,))
    rows = xp.repeat(all_rows, xp.astype(xp.reshape(counts, (-1,)), xp.int64))
    return xp.reshape(rows, (batch, size))
