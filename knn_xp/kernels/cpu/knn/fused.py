"""The CPU implementation of `CpuKNNKernel`: it predicts while the neighbours are still in cache."""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import members
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.knn import AggregationRule, KNNRequest
from knn_xp.kernels.contracts.weights import WEIGHT_FUNCTIONS
from knn_xp.kernels.cpu.batched_search.packs import PackedNeighbors, view_as_packs
from knn_xp.kernels.cpu.batched_search.searcher import (
    BatchSearcher,
    split_into_tiles,
    supports_shape,
)
from knn_xp.kernels.cpu.jit import as_readonly_float64
from knn_xp.kernels.cpu.knn.aggregation import EncodedRule
from knn_xp.kernels.cpu.knn.predictions import (
    GROUP_INDEX,
    K_INDEX,
    QUERY_SET_INDEX,
    SEARCH_INDEX,
    MemberTile,
    Outputs,
    Settings,
    Workspace,
    allocate_workspace,
    predict_tile,
    unpack_sums,
)
from knn_xp.kernels.cpu.knn.ties import TieOptions
from knn_xp.kernels.cpu.vectors.simd import LANES

# With more classes, portable code is faster, because it counts only the classes that are present.
_MAX_CLASSES = 64
# With more ranks for each k, portable code's sort for each k beats the kernel's insertion sort.
_MAX_RANKS_PER_MEDIAN = 128
# Placeholders for the fields of `Outputs` that a call does not use.
_EMPTY_OUTPUT = np.empty((0, 0, 0))
_EMPTY_INPUT = as_readonly_float64(np.empty((1, 0, 0, 0)))


def supports_aggregation(ks: tuple[int, ...], rule: AggregationRule) -> bool:
    has_long_sort = rule.statistic == "median" and max(ks) > _MAX_RANKS_PER_MEDIAN * len(ks)
    return rule.class_count <= _MAX_CLASSES and not has_long_sort


def supports_request(request: KNNRequest, ctx: Context) -> bool:
    if not supports_aggregation(request.ks, request.rule):
        return False
    n, p = request.X.shape[-2:]
    neighbor_count = max(request.ks) + 2
    vector_count = (neighbor_count + 2 * len(request.ks)) * (request.rule.class_count + 8)
    workspace_bytes = 8 * LANES * vector_count
    return 4 * workspace_bytes <= ctx.memory and supports_shape(n, p, neighbor_count, ctx)


def compute_sums(request: KNNRequest, ctx: Context) -> Array:
    group_count, replicate_count, n = request.y.shape
    m, p = request.points.shape[-2:]
    setting_count = len(request.ks) if request.k_indices is None else 1
    list_length = max(request.ks)
    if request.centre is None:
        channel_count = replicate_count
    else:
        channel_count = request.rule.class_count or (2 if request.variances is None else 3)
        # A group's running sums are given as much memory as its members' neighbour lists.
        list_length = max(list_length, channel_count * setting_count // 4)
    result = np.empty((group_count, channel_count, m, setting_count))

    batch = group_count * replicate_count
    member_tiles, point_tiles = split_into_tiles(batch, n, p, m, list_length, ctx.memory)
    max_members = max(tile.stop - tile.start for tile in member_tiles)
    predictor = _BatchPredictor(request, max_members=max_members)
    for point_slice in point_tiles:
        if not predictor.fill_result(result, point_slice):
            return None
    return result


def aggregate_neighbors(
    distances: Array, values: Array, ks: tuple[int, ...], rule: AggregationRule
) -> Array:
    # Each channel is a member, whose "rows" are all the entries of its lists.
    channel_count, m, neighbor_count = values.shape
    point_indices = np.minimum(np.arange(m + -m % LANES, dtype=np.int32), m - 1)
    ranks = np.arange(neighbor_count, dtype=np.int32)
    indices = neighbor_count * point_indices.reshape(-1, 1, LANES) + ranks[:, None]
    indices = indices.reshape(1, len(indices), -1)
    packed_distances = distances.take(indices[..., :0] if rule.weights == "uniform" else indices)
    neighbors = PackedNeighbors(sums=packed_distances, indices=indices, has_sums=np.zeros(1, bool))

    y = as_readonly_float64(values).reshape(channel_count, -1)
    index_table = np.zeros((channel_count, 4), np.int64)
    index_table[:, K_INDEX] = -1
    tile = MemberTile(
        index_table=index_table,
        X=_EMPTY_INPUT[0],
        y=y,
        variances=y[:0],
        class_factors=y[:1],
        queries=_EMPTY_INPUT,
        point_indices=point_indices[None],
        first_left_out_row=-1,
    )
    k_order = np.argsort(ks)
    sorted_ks = np.array(ks)[k_order]
    settings = Settings(
        ks=sorted_ks,
        inverse_ks=1 / sorted_ks,
        columns=k_order.astype(np.uint64),
        untied_variances=np.empty(0),
    )
    # With a power of 1, the kernel takes each sum to be the distance itself.
    ties = TieOptions(
        is_shared=False, matters_at_every_rank=False, power=1.0, max_ratio=1 + rule.tie_tolerance
    )
    predictions = np.empty((channel_count, m, len(ks)))
    outputs = Outputs(centres=_EMPTY_INPUT, running_sums=_EMPTY_OUTPUT, predictions=predictions)
    workspace = allocate_workspace(
        channel_count=1, neighbor_count=neighbor_count, setting_count=len(ks)
    )
    predict_tile(neighbors, tile, settings, ties, _encode_rule(rule), outputs, workspace)
    return predictions


def warm_up_means(ctx: Context) -> None:
    compute_sums(_make_warm_up_request(AggregationRule()), ctx)


def warm_up_rules(ctx: Context) -> None:
    compute_sums(_make_warm_up_request(AggregationRule(weights="distance")), ctx)


def _make_warm_up_request(rule: AggregationRule) -> KNNRequest:
    line = np.arange(4.0).reshape(1, 4, 1)
    return KNNRequest(
        X=line[None],
        y=line.mT,
        variances=1.0,
        points=line,
        ks=(1,),
        share_ties=True,
        centre=line,
        layout="line",
        rule=rule,
    )


class _PointTile(NamedTuple):
    """A slice of the points, packed for searching."""

    searcher: BatchSearcher
    point_indices: Array  # (query sets | 1, packs * LANES): the point in each lane
    workspace: Workspace


class _BatchPredictor:
    """The replicates of all groups as one batch, which it takes `max_members` at a time."""

    def __init__(self, request: KNNRequest, *, max_members: int) -> None:
        group_count, self.replicate_count, n = request.y.shape
        rule = request.rule
        self.request = request
        self.max_members = max_members
        self.X = request.X.reshape(-1, *request.X.shape[-2:])
        self.points = request.points.reshape(-1, *request.points.shape[-2:])
        self.query_sets_per_group = max(1, len(self.points) // group_count)
        self.y = as_readonly_float64(request.y).reshape(-1, n)

        if request.variances is None:
            self.variances = self.y[:0]
        else:
            self.variances = as_readonly_float64(request.variances + np.zeros(n)).reshape(-1, n)
        if not rule.class_count:
            self.class_factors = self.y[:1]  # A placeholder, which is never read.
        elif request.class_factors is None:
            self.class_factors = as_readonly_float64(np.ones((1, rule.class_count)))
        else:
            factors = as_readonly_float64(request.class_factors)
            self.class_factors = factors.reshape(-1, rule.class_count)

        self.k_order = np.argsort(request.ks)
        self.settings = self._build_settings()
        self.index_table = self._build_index_table()
        self.encoded_rule = _encode_rule(rule)
        self.ties = TieOptions(
            is_shared=request.share_ties,
            matters_at_every_rank=rule.prefer_nearest_class,
            power=float(rule.power),
            max_ratio=1 + rule.tie_tolerance,
        )

    def fill_result(self, result: Array, point_slice: slice) -> bool:
        """Fill `result` at a slice of the points. Return False if a median meets a shared tie."""
        request = self.request
        searcher = BatchSearcher(
            request.layout,
            self.X[0],
            self.points[:, point_slice],
            request.rule.power,
            sets_per_order=self.query_sets_per_group,
        )
        point_indices = np.ascontiguousarray(point_slice.start + searcher.query_order, np.int32)
        workspace = allocate_workspace(
            channel_count=max(2, request.rule.class_count),
            neighbor_count=int(self.settings.ks[-1]) + 1,
            setting_count=result.shape[3],
        )
        point_tile = _PointTile(searcher, point_indices, workspace)
        if request.centre is None:
            return self._fill_predictions(result, point_tile)
        return self._fill_sums(result, point_tile)

    def _build_settings(self) -> Settings:
        request = self.request
        ks = np.array(request.ks)[self.k_order]
        columns = self.k_order if request.k_indices is None else np.zeros_like(self.k_order)
        if isinstance(request.variances, float) and request.rule.weights == "uniform":
            untied_variances = request.variances / ks
        else:
            untied_variances = np.empty(0)
        return Settings(
            ks=ks,
            inverse_ks=1 / ks,
            columns=columns.astype(np.uint64),
            untied_variances=untied_variances,
        )

    def _build_index_table(self) -> Array:
        """Return the table for the whole batch. Each tile fills in its own SEARCH_INDEX."""
        batch = len(self.y)
        member_indices = np.arange(batch)
        table = np.empty((batch, 4), np.int64)
        table[:, QUERY_SET_INDEX] = member_indices * len(self.points) // batch
        table[:, GROUP_INDEX] = member_indices // self.replicate_count
        if self.request.k_indices is None:
            table[:, K_INDEX] = -1
        else:
            table[:, K_INDEX] = np.argsort(self.k_order)[self.request.k_indices.ravel()]
        return table

    def _fill_predictions(self, result: Array, point_tile: _PointTile) -> bool:
        predictions = result.reshape(-1, *result.shape[2:])
        for member_slice in tiles(len(predictions), self.max_members):
            outputs = Outputs(_EMPTY_INPUT, _EMPTY_OUTPUT, predictions[member_slice])
            if not self._predict_members(member_slice, point_tile, outputs):
                return False
        return True

    def _fill_sums(self, result: Array, point_tile: _PointTile) -> bool:
        total_group_count, channel_count, _, setting_count = result.shape
        group_points = np.ascontiguousarray(point_tile.point_indices[:: self.query_sets_per_group])
        centres = self._pack_centres(group_points)

        # The variances are the last channel.
        untied_variances = self.settings.untied_variances.repeat(LANES)
        initial_sums = np.zeros(channel_count * setting_count * LANES)
        initial_sums[len(initial_sums) - len(untied_variances) :] = untied_variances
        initial_sums *= self.replicate_count

        for groups in tiles(total_group_count, self.max_members // self.replicate_count):
            group_count = groups.stop - groups.start
            running_sums = np.empty((group_count, centres.shape[1], len(initial_sums)))
            running_sums[:] = initial_sums
            outputs = Outputs(members(centres, groups), running_sums, _EMPTY_OUTPUT)
            first_member = groups.start * self.replicate_count
            for tile in tiles(group_count * self.replicate_count, self.max_members):
                member_slice = slice(first_member + tile.start, first_member + tile.stop)
                if not self._predict_members(member_slice, point_tile, outputs):
                    return False
            points = members(group_points, groups)
            unpack_sums(running_sums, points, self.settings.columns, result[groups])
        return True

    def _pack_centres(self, group_points: Array) -> Array:
        """Return `request.centre` in the order of the packs and of the sorted ks."""
        centres = self.request.centre
        if centres.shape[2] > 1:
            centres = centres[..., self.k_order]
        centres = np.take_along_axis(centres, group_points[..., None], axis=1)
        return as_readonly_float64(view_as_packs(centres))

    def _predict_members(
        self, member_slice: slice, point_tile: _PointTile, outputs: Outputs
    ) -> bool:
        table = self.index_table[member_slice].copy()
        table[:, GROUP_INDEX] -= table[0, GROUP_INDEX]
        query_sets = table[:, QUERY_SET_INDEX]
        X = members(self.X, member_slice)
        if len(X) < len(table):  # The rows are shared, so there is one search for each query set.
            table[:, SEARCH_INDEX] = query_sets - query_sets[0]
            query_sets = np.arange(query_sets[0], query_sets[-1] + 1)
            X = np.broadcast_to(X, (len(query_sets), *X.shape[1:]))
        else:
            table[:, SEARCH_INDEX] = np.arange(len(table))
        X = as_readonly_float64(X)

        last_k_index = -1 if self.request.k_indices is None else table[:, K_INDEX].max()
        max_k = self.settings.ks[last_k_index]
        neighbors = self._find_neighbors(point_tile.searcher, X, query_sets, max_k)

        first_left_out_row = self.request.first_left_out_row
        tile = MemberTile(
            index_table=table,
            X=X,
            y=members(self.y, member_slice),
            variances=members(self.variances, member_slice),
            class_factors=members(self.class_factors, member_slice),
            queries=point_tile.searcher.query_packs,
            point_indices=point_tile.point_indices,
            first_left_out_row=-1 if first_left_out_row is None else first_left_out_row,
        )
        workspace = point_tile.workspace
        return predict_tile(
            neighbors, tile, self.settings, self.ties, self.encoded_rule, outputs, workspace
        )

    def _find_neighbors(
        self, searcher: BatchSearcher, X: Array, query_sets: Array, k: int
    ) -> PackedNeighbors | None:
        request = self.request
        is_weighted = request.rule.weights != "uniform"
        if is_weighted:  # Neighbour k + 1 gives the bandwidth, and shows a tie.
            k += 1
        if request.first_left_out_row is not None:
            k += 1
        with_sums = is_weighted or request.share_ties
        # Without weights, sums are needed only where distances tie.
        tolerance = request.rule.tie_tolerance if request.share_ties and not is_weighted else -1.0
        neighbors = searcher.find_neighbors(X, k, with_sums, query_sets, tolerance)
        if neighbors is None:
            # The line layout cannot order these values. That is rare enough to justify waiting for
            # the scan to load or compile.
            neighbors = searcher.copy_as_scan().find_neighbors(
                X, k, with_sums, query_sets, tolerance
            )
        return neighbors


def _encode_rule(rule: AggregationRule) -> EncodedRule | None:
    if rule.is_unweighted_mean:
        return None
    return EncodedRule(
        weight_function=WEIGHT_FUNCTIONS.index(rule.weights),
        bandwidth=float(rule.bandwidth or 0),
        is_median=rule.statistic == "median",
        class_count=rule.class_count,
        costs=np.array(rule.costs or np.empty((0, 0)), float),
        cost_tolerance=float(rule.cost_tolerance),
        prefer_nearest_class=rule.prefer_nearest_class,
    )
