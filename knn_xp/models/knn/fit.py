"""A kNN fit: find each query's neighbours, then aggregate them.

Predictions, leave-one-out, folds and resamples differ only in the `NeighborLists` that they pass to
`KNNFit.aggregate`. `dispatch` decides when a shortcut runs instead.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.copies import may_have_copies
from knn_xp.backend.sparse import Graph, is_sparse, stored_like
from knn_xp.backend.tiles import tiles
from knn_xp.models.knn import dispatch
from knn_xp.models.knn.aggregation.aggregator import Aggregator
from knn_xp.models.knn.aggregation.votes import LazyVotes
from knn_xp.models.knn.class_weights import apply_class_weights, compute_held_out_gains
from knn_xp.models.knn.folds import FilteredFoldSearch
from knn_xp.models.knn.fused import FusedKNNKernel
from knn_xp.models.knn.held_out.search import HeldOutSearch, count_extra_candidates, scan_batch
from knn_xp.models.knn.interfaces import KNNOptions
from knn_xp.models.knn.neighbor_lists import NeighborLists
from knn_xp.models.knn.random_votes import draw_class_order
from knn_xp.models.knn.recompute import QuerySelector, recompute_masked
from knn_xp.models.knn.ties.entries import DistinctRows
from knn_xp.models.knn.ties.probes import has_discrete_columns, select_probe_queries
from knn_xp.models.knn.trace import compute_trace
from knn_xp.models.losses import Loss
from knn_xp.models.plan import record_fallback, record_plan
from knn_xp.models.protocol import Estimate, Fit, FoldEstimator
from knn_xp.models.training import Training
from knn_xp.search.reductions import Nearest, exclude_self
from knn_xp.search.storage import Storage, select_storage_class
from knn_xp.search.storage.graph import check_neighbor_count

type LeaveOneOutResult = tuple[Estimate, Callable[[], Estimate]]
"""The estimate without each row, and a function that computes the estimate with it."""


class KNNFit(Fit):
    """`model` trained on `data`, which stays as it was given, since refits start from it.

    A `search_source` is a fit with the same rows, metric, scaling and order of ties. Its storage is
    shared.
    """

    model: KNNOptions
    weighted_data: Training
    """`data`, with the class weights multiplied into its row weights."""
    rule: Aggregator
    storage: Storage
    """The training rows, prepared for searching."""
    search_storage: Storage
    """The same rows, in the order that breaks ties."""
    permutation: Array
    """That order, if it is random; otherwise None."""

    def __init__(
        self, model: KNNOptions, data: Training, ctx: Context, search_source: Self | None = None
    ) -> None:
        super().__init__(model, data)
        self.ctx = ctx
        self.weighted_data = apply_class_weights(data, model.class_weight, ctx)
        self.rule = _create_rule(model, data)
        self._has_random_votes = model.vote_ties == "random" and data.classes is not None
        self._distinct_rows: dict[bool, DistinctRows] = {}
        if search_source is None:
            self._prepare_storage()
        else:
            self.storage = search_source.storage
            self.search_storage = search_source.search_storage
            self.permutation = search_source.permutation

    def _prepare_storage(self) -> None:
        model = self.model
        data = self.data
        storage_class = select_storage_class(model.distance, data.X)
        self.storage = storage_class(
            data.X,
            model.distance,
            self.ctx,
            scale=model.scale,
            max_abs=data.size,
            in_range=data.in_range,
        )
        self.search_storage = self.storage
        self.permutation = None
        if model.ties == "random":
            generator = np.random.default_rng(model.seed)
            self.permutation = self.ctx.asarray(generator.permutation(self.storage.row_count))
            self.search_storage = self.storage.select_rows(self.permutation)

    # Search and aggregation, which define every answer

    @property
    def neighbor_count(self) -> int:
        """The neighbours that an estimate needs. One more gives a bandwidth, or reveals a tie."""
        needs_extra = self.rule.has_adaptive_bandwidth or self.model.ties == "share"
        return max(self.model.k) + (1 if needs_extra else 0)

    def find_neighbors(
        self, queries: Array, ctx: Context, neighbor_count: int = 0, max_abs: float | None = None
    ) -> NeighborLists:
        """Return the `neighbor_count` nearest rows; by default, as many as an estimate needs."""
        queries = stored_like(queries, self.data.X)
        count = min(neighbor_count or self.neighbor_count, self.data.X.shape[1])
        distances, indices = self._search(queries, count, ctx, max_abs)
        return NeighborLists(queries, distances, self._restore_indices(indices))

    def find_training_neighbors(
        self, rows: slice, ctx: Context
    ) -> tuple[NeighborLists, NeighborLists]:
        """Return the neighbours of training `rows`: in a fit without each row, and in this one."""
        queries = self.data.X[:, rows, :]
        n = self.data.X.shape[1]
        count = min(n, self.neighbor_count + 1)
        if self._held_out_search is None:
            neighbors = self._search(queries, count, ctx, self.data.size)
            distances, indices = neighbors
        else:
            candidate_count = min(n, count + count_extra_candidates(count))
            neighbors = self._search(queries, candidate_count, ctx, self.data.size)
            distances, indices = self._held_out_search.find_nearest(queries, count, ctx, neighbors)
        held_out_lists = _exclude_own_rows(
            queries, distances, self._restore_indices(indices), rows, ctx
        )
        distances, indices = (array[..., : self.neighbor_count] for array in neighbors)
        return held_out_lists, NeighborLists(queries, distances, self._restore_indices(indices))

    def aggregate(
        self, lists: NeighborLists, ctx: Context, rule: Aggregator | None = None
    ) -> Estimate:
        """Return the estimate from `lists`. Queries with a tie to share are searched again."""
        rule = rule or self.rule
        if isinstance(lists.queries, Graph):
            check_neighbor_count(lists.distances, rule.required_row_count)
        is_tied = lists.find_tied_queries(rule, ctx) if self.model.ties == "share" else None
        if lists.held_out_rows is not None:
            rule = self._adjust_for_held_out_row(rule)
        compute = partial(self._aggregate_by_rule, lists, is_tied, ctx)
        estimate = rule.create_estimate(compute, self.data.loss, ctx)
        return self._break_vote_ties(estimate, lists.queries, ctx)

    def get_distinct_rows(self, pools_targets: bool) -> DistinctRows:
        """Return the training rows with their duplicates merged."""
        if pools_targets not in self._distinct_rows:
            self._distinct_rows[pools_targets] = DistinctRows(
                self.weighted_data, self.storage, pools_targets, self.ctx
            )
        return self._distinct_rows[pools_targets]

    @cached_property
    def has_mostly_tied_rows(self) -> bool:
        """Whether most training rows, as queries, have a tie to share."""
        X = self.data.X
        if may_have_copies(X[0, ...], 3 / 4, self.ctx):
            distinct_count = self.get_distinct_rows(self.rule.pools_targets).first_rows.shape[1]
            if 4 * distinct_count < X.shape[1]:
                return True
        return self.has_frequent_ties(X, self.ctx)

    def has_frequent_ties(self, queries: Array, ctx: Context) -> bool:
        """Return True if a probe finds that most `queries` have a tie to share."""
        if not self.model.tags.has_feature_columns or is_sparse(self.data.X):
            return False
        probe_queries = select_probe_queries(queries, ctx)
        if probe_queries is None or not has_discrete_columns(self.data.X[0]):
            return False
        is_tied = self.find_neighbors(probe_queries, ctx).find_tied_queries(self.rule, ctx)
        return is_tied is not None and bool(is_tied.mean() > 1 / 2)

    def _search(
        self, queries: Array, count: int, ctx: Context, max_abs: float | None
    ) -> tuple[Array, Array]:
        """Return distances, and indices into `search_storage`."""
        reduction = Nearest(count, allows_any_farthest=self.model.ties == "share")
        return self.search_storage.find_nearest(queries, reduction, ctx, max_abs=max_abs)

    def _restore_indices(self, indices: Array) -> Array:
        """Convert indices into `search_storage` to indices into `data`."""
        return indices if self.permutation is None else take_rows(self.permutation, indices)

    def _aggregate_by_rule(
        self, lists: NeighborLists, is_tied: Array, ctx: Context, rule: Aggregator
    ) -> Estimate:
        in_order = partial(lists.estimate_in_order, self.weighted_data, is_tied, rule, ctx)
        return recompute_masked(is_tied, in_order, partial(self._share_ties, lists, rule, ctx), ctx)

    def _share_ties(
        self, lists: NeighborLists, rule: Aggregator, ctx: Context, select_queries: QuerySelector
    ) -> Estimate:
        if lists.get_entries is None:
            entries = self.get_distinct_rows(rule.pools_targets).full_entries
        else:
            entries = lists.get_entries()
        queries = select_queries(lists.queries)
        return entries.estimate(queries, select_queries(lists.held_out_rows), rule, ctx)

    def _break_vote_ties(self, estimate: Estimate, queries: Array, ctx: Context) -> Estimate:
        """Add a random order of the classes to `estimate`, under `vote_ties="random"`."""
        if not self._has_random_votes or estimate.preference is not None:
            return estimate
        preference = draw_class_order(self.model, self.data, queries, ctx)
        return Estimate(estimate.values, estimate.variance, preference)

    # Prediction

    def estimate(self, queries: Array, ctx: Context, statistic: str | None = None) -> Estimate:
        """`statistic` replaces that of the model."""
        if statistic is not None:
            rule = replace(self.rule, statistic=statistic)
            return self.aggregate(self.find_neighbors(queries, ctx), ctx, rule)
        if self._has_random_votes and dispatch.should_predict_binary_means(self):
            return self._estimate_by_binary_means(queries, ctx)
        kernel = dispatch.find_predict_kernel(self, queries, ctx)
        if kernel is None:
            return self._estimate_by_search(queries, ctx)
        fallback = partial(self._estimate_by_search, queries, ctx)
        return self._estimate_by_kernel(kernel, queries, fallback, ctx)

    def estimate_selected(self, queries: Array, setting_indices: Array, ctx: Context) -> Estimate:
        fallback = partial(super().estimate_selected, queries, setting_indices, ctx)
        kernel = dispatch.find_predict_kernel(self, queries, ctx, selects_k=True)
        if kernel is None:
            return fallback()
        k_indices = setting_indices[:, None]
        return self._estimate_by_kernel(kernel, queries, fallback, ctx, k_indices=k_indices)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        return compute_trace(self if self.data.batch == 1 else self._train_member(0, ctx), ctx)

    def _estimate_by_search(self, queries: Array, ctx: Context) -> Estimate:
        if dispatch.should_predict_from_distinct_rows(self, queries, ctx):
            record_plan(dispatch.PREDICT_DISTINCT_ROWS, ctx)
            return self._estimate_from_distinct_rows(stored_like(queries, self.data.X), None, ctx)
        record_plan(dispatch.PREDICT_SEARCH, ctx)
        parts = [
            self.aggregate(self.find_neighbors(queries[:, tile, :], ctx), ctx)
            for tile in self._split_queries(queries.shape[1], ctx)
        ]
        return Estimate.concatenate(parts, ctx)

    def _estimate_by_kernel(
        self,
        kernel: FusedKNNKernel,
        queries: Array,
        fallback: Callable[[], Estimate],
        ctx: Context,
        **fields: Any,
    ) -> Estimate:
        """The kernel gives only the winning classes, so `fallback` supplies any probabilities."""
        xp = ctx.xp
        # Each member is a group of its own.
        predictions = kernel.compute(self, self.data.batch, queries, ctx, **fields)
        if predictions is None:
            record_fallback(kernel.plan_name, ctx)
            return fallback()
        record_plan(kernel.plan_name, ctx)
        predictions = predictions[:, 0, :, :, None]
        if self.data.classes is None:
            return Estimate(predictions)
        if not xp.isdtype(predictions.dtype, "integral"):
            predictions = xp.astype(predictions, xp.int64)
        return LazyVotes(predictions, fallback)

    def _estimate_by_binary_means(self, queries: Array, ctx: Context) -> Estimate:
        """Of two classes, the probability of the second is the mean of y."""
        record_plan(dispatch.PREDICT_BINARY_MEANS, ctx)
        xp = ctx.xp
        numeric_data = replace(
            self.data, y=float64(self.data.y), loss=Loss("squared"), classes=None
        )
        regression = type(self)(self.model, numeric_data, ctx, search_source=self)
        means = regression.estimate(queries, ctx).values[..., 0]
        probabilities = xp.moveaxis(xp.stack([1 - means, means]), 0, -1)
        return self._break_vote_ties(Estimate(probabilities), queries, ctx)

    def _split_queries(self, m: int, ctx: Context) -> list[slice]:
        """A study sizes its tiles for the kernel, so portable code may need smaller ones."""
        if not self.data.in_range:
            return [slice(0, m)]
        _, n, p = self.data.X.shape
        cost = self.model.footprint(n, p, self.data.width)
        return tiles(m, ctx.memory // (2 * self.data.batch * cost.per_query))

    def _train_member(self, index: int, ctx: Context) -> Self:
        return type(self)(self.model, self.data.members(slice(index, index + 1)), ctx)

    # Held-out rows

    def leave_one_out(self, rows: slice, ctx: Context) -> tuple[Estimate, Estimate]:
        estimate, compute_fitted = self._leave_out_rows(rows, ctx)
        return estimate, compute_fitted()

    def compute_leave_one_out_losses(self, rows: slice, ctx: Context) -> Array:
        fallback = partial(self._estimate_held_out_in_tiles, rows, ctx)
        kernel = dispatch.find_leave_one_out_kernel(self, rows.stop - rows.start, ctx)
        if kernel is None:
            estimate = fallback()
        else:
            estimate = self._estimate_by_kernel(
                kernel, self.data.X[:, rows, :], fallback, ctx, first_left_out_row=rows.start
            )
        return estimate.compute_losses(self.data, self.data.y[:, rows, :], ctx)

    def exclude_rows(
        self, rows: np.ndarray, with_full_fit: bool, ctx: Context
    ) -> FoldEstimator | None:
        if not dispatch.should_filter_search(self, rows):
            return None
        record_plan(dispatch.FOLDS_FILTERED_SEARCH, ctx)
        return FilteredFoldSearch(self, rows[0], with_full_fit, ctx)

    def _estimate_held_out_in_tiles(self, rows: slice, ctx: Context) -> Estimate:
        parts = [
            self._leave_out_rows(slice(rows.start + tile.start, rows.start + tile.stop), ctx)[0]
            for tile in self._split_queries(rows.stop - rows.start, ctx)
        ]
        return Estimate.concatenate(parts, ctx)

    def _leave_out_rows(self, rows: slice, ctx: Context) -> LeaveOneOutResult:
        plan_name = dispatch.select_leave_one_out_plan(self)
        if plan_name == dispatch.LEAVE_ONE_OUT_BATCH_SCAN:
            lists = self._scan_batch(rows, ctx)
            if lists is not None:
                record_plan(plan_name, ctx)
                return self.aggregate(lists, ctx), partial(self.estimate, lists.queries, ctx)
            record_fallback(plan_name, ctx)
            plan_name = dispatch.LEAVE_ONE_OUT_BY_MEMBER

        record_plan(plan_name, ctx)
        if plan_name == dispatch.LEAVE_ONE_OUT_BY_MEMBER:
            return self._leave_out_by_member(rows, ctx)
        if plan_name == dispatch.LEAVE_ONE_OUT_DISTINCT_ROWS:
            held_out_rows = ctx.arange(rows.start, rows.stop)[None, :]
            estimate_rows = partial(self._estimate_from_distinct_rows, self.data.X[:, rows, :])
            return estimate_rows(held_out_rows, ctx), partial(estimate_rows, None, ctx)
        held_out_lists, fitted_lists = self.find_training_neighbors(rows, ctx)
        return self.aggregate(held_out_lists, ctx), partial(self.aggregate, fitted_lists, ctx)

    def _leave_out_by_member(self, rows: slice, ctx: Context) -> LeaveOneOutResult:
        results = [
            self._train_member(index, ctx)._leave_out_rows(rows, ctx)
            for index in range(self.data.batch)
        ]

        def compute_fitted() -> Estimate:
            return _stack_members([compute() for _, compute in results], ctx)

        return _stack_members([estimate for estimate, _ in results], ctx), compute_fitted

    def _estimate_from_distinct_rows(
        self, queries: Array, held_out_rows: Array, ctx: Context
    ) -> Estimate:
        """Estimate at `queries`, each without its entry of `held_out_rows` if that is set."""
        entries = self.get_distinct_rows(self.rule.pools_targets).full_entries
        rule = self.rule if held_out_rows is None else self._adjust_for_held_out_row(self.rule)
        compute = partial(entries.estimate, queries, held_out_rows, ctx=ctx)
        return self._break_vote_ties(
            rule.create_estimate(compute, self.data.loss, ctx), queries, ctx
        )

    def _scan_batch(self, rows: slice, ctx: Context) -> NeighborLists | None:
        """Return the held-out neighbours, or None if a column cannot be rescaled or rows tie."""
        X = self.data.X
        neighbors = scan_batch(X, rows, min(X.shape[1], self.neighbor_count + 1), ctx)
        if neighbors is None:
            return None
        lists = _exclude_own_rows(X[:, rows, :], *neighbors, rows, ctx)
        is_tied = lists.find_tied_queries(self.rule, ctx)
        if is_tied is not None and bool(ctx.xp.any(is_tied)):
            return None
        return lists

    def _adjust_for_held_out_row(self, rule: Aggregator) -> Aggregator:
        """A balanced class's weight grows when it loses a row."""
        if self.model.class_weight != "balanced":
            return rule
        return replace(rule, held_out_gains=self._held_out_gains)

    @cached_property
    def _held_out_search(self) -> HeldOutSearch | None:
        """None unless the metric depends on the training rows."""
        return HeldOutSearch.from_storage(self.search_storage, self.permutation)

    @cached_property
    def _held_out_gains(self) -> Array:
        return compute_held_out_gains(self.data, self.ctx)


def _create_rule(model: KNNOptions, data: Training) -> Aggregator:
    class_count = None if data.classes is None else data.width
    return Aggregator(
        ks=model.k,
        weights=model.weights,
        bandwidth=model.bandwidth,
        statistic=model.get_statistic(data.loss),
        class_count=class_count,
        prefer_nearest_class=model.vote_ties == "nearest" and class_count is not None,
        tie_tolerance=model.tie_tolerance,
    )


def _exclude_own_rows(
    queries: Array, distances: Array, indices: Array, rows: slice, ctx: Context
) -> NeighborLists:
    """Return the lists of `queries`, which are the training `rows`, each without its own row."""
    distances, indices = exclude_self(distances, indices, rows, ctx)
    held_out_rows = ctx.arange(rows.start, rows.stop)[None, :]
    return NeighborLists(queries, distances, indices, held_out_rows)


def _stack_members(estimates: list[Estimate], ctx: Context) -> Estimate:
    first, *others = estimates
    return first.combine(lambda *arrays: ctx.xp.concat(arrays), *others)
