"""A k-d tree whose leaves hold float64 panels or, for wide Euclidean rows, quantised rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.search import ListOrder, PairCounter, RadiusRequest
from knn_xp.kernels.cpu.jit import compile_variant
from knn_xp.kernels.cpu.sample_data import make_sample_rows
from knn_xp.kernels.cpu.search.int16_filter import QuantisedQueries, QuantisedRows
from knn_xp.kernels.cpu.search.leaves import LeafScratch, TreeLayout, fill_leaves, merge_boxes
from knn_xp.kernels.cpu.search.neighbor_lists import NeighborLists, merge_lists
from knn_xp.kernels.cpu.search.panels import (
    PANEL_ROWS,
    StridedRows,
    allocate_uninitialised,
    pad_column_count,
)
from knn_xp.kernels.cpu.search.reservoirs import (
    BLOCK_ROWS,
    ReservoirArrays,
    choose_thread_count,
    compute_reservoir_bytes,
)
from knn_xp.kernels.cpu.search.splitting import find_start_nodes, sort_by_start_node, split_rows
from knn_xp.kernels.cpu.search.traversal import (
    QueryGroup,
    SearchOutput,
    SearchTask,
    Workspace,
    search_groups,
)

# A group has enough queries to amortise reading a leaf, and reservoirs that stay in cache.
_MIN_GROUP_SIZE = 64
_MAX_GROUP_SIZE = 256
_GROUP_RESERVOIR_BYTES = 2**22

# So few queries in so few columns share no leaves, so each traverses the tree alone from the root.
_UNGROUPED_MAX_QUERIES = 32
_UNGROUPED_MAX_COLUMNS = 4
_UNGROUPED_MAX_NEIGHBORS = 1024  # m · k
_UNGROUPED_QUERY_INDICES = np.arange(_UNGROUPED_MAX_QUERIES)
_UNGROUPED_START_NODES = np.zeros(_UNGROUPED_MAX_QUERIES + PANEL_ROWS, np.int64)

_MIN_RADIUS_CAPACITY = 512  # The `k` with which a radius search for short lists starts.
_NO_COUNTS = np.empty(0, np.int64)
_NO_LIMITS = np.full(1, np.inf)

# The machine code of `search_groups` for each value of `Tree.is_quantised`.
_compiled_searches: dict[bool, Any] = {}


class Tree:
    """The rows of `X` `(n, p)`, split into leaves of at most `leaf_size` rows where that helps."""

    is_quantised = False
    min_leaf_size = BLOCK_ROWS

    def __init__(self, X: np.ndarray, power: float, leaf_size: int, ctx: Context) -> None:
        n, p = X.shape
        leaf_size = max(leaf_size, self.min_leaf_size)
        if self.is_quantised:
            bytes_per_row = 3 * p + 64
            max_leaf_size = max(leaf_size, min(256 * p, 2**14))
        else:
            bytes_per_row = 8 * p
            max_leaf_size = leaf_size
        ctx.require_room(n * (bytes_per_row + 16), "A tree", "scan the rows")
        self.X = X  # `self.rows` holds only its address.
        self.rows = StridedRows.from_array(X)
        self.power = float(power)
        self.leaf_size = leaf_size

        threads = choose_thread_count(5 * X.size, k=1, p=p, ctx=ctx) or 1
        nodes, row_order = split_rows(self.rows, n, leaf_size, max_leaf_size, threads)
        node_sizes = nodes["stop"] - nodes["start"]
        panel_counts = np.where(nodes["left_child"] == 0, -(-node_sizes // PANEL_ROWS), 0)
        self.layout = TreeLayout(
            nodes=nodes,
            row_order=row_order,
            boxes=np.empty((len(nodes), 2, p)),
            first_panels=np.cumsum(panel_counts) - panel_counts,
        )
        self.panels: np.ndarray | None = None
        self.quantised: QuantisedRows | None = None
        if self.is_quantised:
            self.quantised = QuantisedRows.allocate(int(panel_counts.sum()), len(nodes), p)
        else:
            self.panels = allocate_uninitialised((int(panel_counts.sum()), p * PANEL_ROWS))

        leaves = np.flatnonzero(panel_counts)
        tile_count = 8 * threads - 7  # One thread needs no load balancing.
        leaf_tiles = [leaves[tile] for tile in tiles(len(leaves), len(leaves) // tile_count)]
        run_parallel(self._fill_leaves, leaf_tiles, threads)
        merge_boxes(nodes, self.layout.boxes)

        self._max_ungrouped_queries = _UNGROUPED_MAX_QUERIES if p <= _UNGROUPED_MAX_COLUMNS else 1
        # The query buffer, its `StridedRows` and the workspace of finished ungrouped searches.
        self._buffer_pool: list[tuple[np.ndarray, StridedRows, Workspace]] = []

    def query(self, queries: np.ndarray, k: int, ctx: Context) -> tuple[Any, Any] | None:
        """Return the sums and indices `(m, k)`, or None if one query exceeds `ctx.memory`."""
        m, p = queries.shape
        if m <= self._max_ungrouped_queries and m * k <= _UNGROUPED_MAX_NEIGHBORS:
            return self._search_ungrouped(queries, k, _NO_LIMITS, _NO_COUNTS, True)
        threads = choose_thread_count(m * (self.X.size // 100 + 50 * k), k, p, ctx)
        if not threads:
            return None
        sums = np.empty((m, k))
        indices = np.empty((m, k), np.int64)
        query_rows = StridedRows.from_array(queries)
        group_size = self.choose_group_size(k, ctx.memory // threads)
        query_order, start_nodes = self.sort_queries(query_rows, m, k, threads)

        def search_tile(tile: slice) -> None:
            task = SearchTask(
                rows=self.rows,
                power=self.power,
                queries=query_rows,
                query_indices=query_order[tile],
                start_nodes=start_nodes[tile],
                limits=_NO_LIMITS,
                workspace=self.allocate_workspace(min(group_size, tile.stop - tile.start), k),
                output=SearchOutput(sums, indices, _NO_COUNTS, is_sorted=True),
            )
            self.run_task(task)

        run_parallel(search_tile, self.split_queries(m, group_size, threads), threads)
        return sums, indices

    def within(
        self, queries: np.ndarray, request: RadiusRequest, ctx: Context
    ) -> tuple[Any, ...] | None:
        """Return the sums, indices and offsets of the rows whose sums may be within the limits.

        The result is None if one query's list does not fit in `ctx.memory`.
        """
        if len(queries) == 1 and request.max_pairs >= _MIN_RADIUS_CAPACITY:
            counts = np.zeros(2, np.int64)  # As offsets, the first is 0 and the second the length.
            is_sorted = request.order == ListOrder.DISTANCE
            sums, indices = self._search_ungrouped(
                queries, _MIN_RADIUS_CAPACITY, np.array(request.limits), counts[1:], is_sorted
            )
            count = counts.item(1)
            if count < _MIN_RADIUS_CAPACITY:
                return sums[0, :count].copy(), indices[0, :count].copy(), counts
        return _RadiusSearch(self, queries, request, ctx).run()

    def run_task(self, task: SearchTask) -> int:
        """Return the number of queries searched; see `search_groups`."""
        return search_groups(self.layout, self.panels, self.quantised, task)

    def choose_group_size(self, k: int, memory: int) -> int:
        reservoir_bytes = compute_reservoir_bytes(k)
        min_size = _MIN_GROUP_SIZE if self.rows.p > 4 else PANEL_ROWS  # Narrow leaves are cheap.
        cached_size = max(min_size, _GROUP_RESERVOIR_BYTES // reservoir_bytes)
        bytes_per_query = 2 * (reservoir_bytes + 18 * pad_column_count(self.rows.p))
        return max(1, min(_MAX_GROUP_SIZE, cached_size, memory // bytes_per_query))

    def allocate_workspace(self, group_size: int, k: int) -> Workspace:
        p = self.rows.p
        return Workspace(
            group=QueryGroup.allocate(group_size, p),
            reservoirs=ReservoirArrays.allocate(group_size, k, is_exact=not self.is_quantised),
            quantised_queries=QuantisedQueries.allocate(group_size, p)
            if self.is_quantised
            else None,
        )

    def split_queries(self, m: int, group_size: int, threads: int) -> list[slice]:
        """Split `m` queries into tiles of a few groups.

        A tile is long enough to amortise Python's overhead, and short enough to balance the threads
        and to respond to an interrupt.
        """
        is_group_slow = self.rows.p > 8 and self.X.size > 2**20
        groups_per_tile = 1 if is_group_slow else min(16, m // (8 * threads * group_size) + 1)
        tiles_per_thread = -(-m // (threads * group_size * groups_per_tile))
        return tiles(m, -(-m // (threads * tiles_per_thread)))

    def sort_queries(
        self, queries: StridedRows, m: int, k: int, threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an order that keeps nearby queries together, and their start nodes in it."""
        nodes = self.layout.nodes
        start_nodes = np.empty(m, np.int64)

        def find_for_tile(tile: slice) -> None:
            find_start_nodes(nodes, queries, k, start_nodes, tile.start, tile.stop)

        run_parallel(find_for_tile, tiles(m, 2**14), threads)
        query_order = np.empty(m, np.int64)
        sorted_nodes = np.empty(m + PANEL_ROWS, np.int64)  # It is read in whole vectors.
        sort_by_start_node(
            start_nodes, np.zeros(len(nodes) + 1, np.int64), query_order, sorted_nodes
        )
        return query_order, sorted_nodes

    def _fill_leaves(self, leaves: np.ndarray) -> None:
        scratch = LeafScratch.allocate(self.rows.p)
        fill_leaves(self.rows, self.layout, self.panels, self.quantised, leaves, scratch)

    def _search_ungrouped(
        self, queries: np.ndarray, k: int, limits: np.ndarray, counts: np.ndarray, is_sorted: bool
    ) -> tuple[Any, Any]:
        """Search a few queries, where Python's overhead exceeds the time of the search.

        So buffers are reused from call to call, Numba's dispatch is bypassed, and the records are
        built from positional arguments.
        """
        try:
            query_buffer, query_rows, workspace = self._buffer_pool.pop()  # Atomic, for threads.
            is_reusable = workspace.reservoirs.k == k
        except IndexError:
            is_reusable = False
        if not is_reusable:
            query_buffer = np.empty((self._max_ungrouped_queries, self.rows.p))
            query_rows = StridedRows.from_array(query_buffer)
            workspace = self.allocate_workspace(1, k)

        m = len(queries)
        query_buffer[:m] = queries
        sums = np.empty((m, k))
        indices = np.empty((m, k), np.int64)
        task = SearchTask(
            self.rows,
            self.power,
            query_rows,
            _UNGROUPED_QUERY_INDICES[:m],
            _UNGROUPED_START_NODES,
            limits,
            workspace,
            SearchOutput(sums, indices, counts, is_sorted),
        )
        search = _compiled_searches.get(self.is_quantised)
        if search is None:
            search = compile_variant(search_groups, self.layout, self.panels, self.quantised, task)
            _compiled_searches[self.is_quantised] = search
        search(self.layout, self.panels, self.quantised, task)
        self._buffer_pool.append((query_buffer, query_rows, workspace))
        return sums, indices


class ScreenedTree(Tree):
    """A Euclidean tree with quantised leaves; see `int16_filter`.

    Integer products rule out most rows, and the rest get exact sums from `X`.
    """

    is_quantised = True
    # Entering a leaf costs a query as much as filtering a few hundred rows.
    min_leaf_size = 6 * BLOCK_ROWS


def warm_up_tree(ctx: Context) -> None:
    X = make_sample_rows()
    Tree(X, 2, 64, ctx).within(X[:2], RadiusRequest(np.ones(1)), ctx)


def warm_up_screen(ctx: Context) -> None:
    X = make_sample_rows()
    ScreenedTree(X, 2, 64, ctx).within(X[:2], RadiusRequest(np.ones(1)), ctx)


class _RadiusSearch:
    """One call of `Tree.within`, whose state the threads share.

    The `k` of a reservoir is the *capacity* of its list. A query that reaches it is searched again
    with eight times the capacity.
    """

    def __init__(
        self, tree: Tree, queries: np.ndarray, request: RadiusRequest, ctx: Context
    ) -> None:
        self.tree = tree
        self.m, self.p = queries.shape
        self.query_rows = StridedRows.from_array(queries)
        self.limits = np.array(request.limits)
        self.order = request.order
        self.max_capacity = len(tree.X) + 1

        ctx = ctx.divided(4)
        capacity = 2 * request.expected_length
        if choose_thread_count(1, capacity, self.p, ctx.per_thread()) == 0:
            capacity = 0
        self.initial_capacity = min(max(_MIN_RADIUS_CAPACITY, capacity), self.max_capacity)
        term_count = self.m * (tree.X.size // 100 + 2000 + 20 * request.expected_length)
        self.threads = choose_thread_count(term_count, self.initial_capacity, self.p, ctx) or 1
        self.thread_ctx = ctx.per_thread()

        self.pair_counter = PairCounter(self.m, request.max_pairs)
        self.results: list[NeighborLists] = []
        self.exceeds_memory = False

    def run(self) -> tuple[Any, ...] | None:
        query_order = self.tree.sort_queries(self.query_rows, self.m, k=1, threads=self.threads)[0]
        group_size = self.tree.choose_group_size(self.initial_capacity, self.thread_ctx.memory)
        query_tiles = self.tree.split_queries(self.m, group_size, self.threads)
        run_parallel(self._search_tile, [query_order[tile] for tile in query_tiles], self.threads)
        self.pair_counter.check_limit()
        if self.exceeds_memory:
            return None
        return merge_lists(self.results, self.m, len(self.tree.X), self.order, self.threads)

    def _search_tile(self, query_indices: np.ndarray) -> None:
        """Add the lists of `query_indices` to `results`, unless any thread exceeds a limit."""
        counter = self.pair_counter
        capacity = self.initial_capacity
        while len(query_indices) and counter.remaining_pairs >= 0 and not self.exceeds_memory:
            if not choose_thread_count(1, capacity, self.p, self.thread_ctx):
                self.exceeds_memory = True
                return
            all_deferred = []
            for lists, deferred in self._generate_lists(query_indices, capacity):
                self.results.append(lists)
                all_deferred.append(deferred)
                counter.add_pairs(len(lists.query_indices), len(lists.sums))
                if counter.remaining_pairs < 0:
                    return
            query_indices = np.concatenate(all_deferred)
            # These queries are taken to have at least `capacity` rows each.
            if len(query_indices) * capacity > counter.remaining_pairs:
                counter.add_pairs(0, math.inf)
            capacity = min(8 * capacity, self.max_capacity)

    def _generate_lists(
        self, query_indices: np.ndarray, capacity: int
    ) -> Iterator[tuple[NeighborLists, np.ndarray]]:
        """Search `query_indices`, one output buffer at a time.

        Yields the lists shorter than `capacity`, and the queries deferred to a larger capacity.
        """
        tree = self.tree
        max_group_size = tree.choose_group_size(capacity, self.thread_ctx.memory)
        group_size = min(len(query_indices), max_group_size)
        workspace = tree.allocate_workspace(group_size, capacity)
        # The limits are tight bounds from the start, so every query starts at the root.
        start_nodes = np.zeros(len(query_indices) + PANEL_ROWS, np.int64)
        sums = np.empty((2 * group_size, capacity))
        indices = np.empty((2 * group_size, capacity), np.int64)
        while len(query_indices):
            counts = np.empty(len(query_indices), np.int64)
            task = SearchTask(
                rows=tree.rows,
                power=tree.power,
                queries=self.query_rows,
                query_indices=query_indices,
                start_nodes=start_nodes,
                limits=self.limits,
                workspace=workspace,
                output=SearchOutput(sums, indices, counts, is_sorted=False),
            )
            searched_count = tree.run_task(task)

            complete = np.flatnonzero(counts[:searched_count] < capacity)
            pair_count = counts[complete].sum()
            lists = NeighborLists(
                query_indices=query_indices[complete],
                counts=counts[complete],
                sums=sums.ravel()[:pair_count].copy(),
                indices=indices.ravel()[:pair_count].copy(),
            )
            # If most queries overflowed, the rest probably would too, so defer them unsearched.
            stop = len(query_indices) if 2 * len(complete) < searched_count else searched_count
            yield lists, np.delete(query_indices[:stop], complete)
            query_indices = query_indices[stop:]
