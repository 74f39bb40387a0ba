"""The neighbours that a search has found, and the estimate from them if no tie is shared."""

from collections.abc import Callable
from dataclasses import dataclass

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import gather, members
from knn_xp.backend.tiles import fill_tiles
from knn_xp.models.knn.aggregation.aggregator import Aggregator
from knn_xp.models.knn.aggregation.neighborhoods import Neighborhoods
from knn_xp.models.knn.ties.entries import WeightedEntries
from knn_xp.models.protocol import Estimate
from knn_xp.models.training import Training

# On one thread, up to this many tiles are aggregated as one, which saves joining them.
_MAX_MERGED_TILES = 4


@dataclass(frozen=True)
class NeighborLists:
    """The nearest rows to `queries` `(batch | 1, m, p)`, nearest first, `(batch, m, count)`."""

    queries: Array
    distances: Array
    indices: Array
    held_out_rows: Array = None
    """`(1, m)`: the training row that each query leaves out, if it does."""
    get_entries: Callable[[], WeightedEntries] | None = None
    """Returns the training sets that were searched, if they do not hold every row once."""

    def find_tied_queries(self, rule: Aggregator, ctx: Context) -> Array:
        """Return a mask of the queries whose estimate depends on the order of ties, or None."""
        return rule.find_tied_queries(self.distances, ctx)

    def estimate_in_order(
        self, data: Training, ignored_queries: Array, rule: Aggregator, ctx: Context
    ) -> Estimate:
        """Return the estimate that takes tied rows in list order.

        The queries in the mask `ignored_queries` raise no error, since the caller replaces them.
        A search is fastest on large tiles, but aggregation on tiles that stay in cache.
        """
        list_batch, m, neighbor_count = self.indices.shape
        batch = max(data.batch, list_batch)
        field_names: list[str] = []

        def aggregate_tile(batch_slice: slice, rows: slice) -> tuple[Array, ...]:
            neighbors = Neighborhoods.from_indices(
                data.members(batch_slice),
                members(self.distances, batch_slice)[:, rows, :],
                members(self.indices, batch_slice)[:, rows, :],
            )
            if self.held_out_rows is not None:
                neighbors = rule.rebalance_classes(
                    neighbors, gather(data.y, self.held_out_rows[:, rows])
                )
            if ignored_queries is not None and neighbors.weights is not None:
                neighbors = neighbors.mask_queries(members(ignored_queries, batch_slice)[:, rows])
            fields = vars(rule.aggregate(neighbors, ctx))
            arrays = {name: array for name, array in fields.items() if array is not None}
            field_names[:] = list(arrays)  # the same in every tile
            return tuple(arrays.values())

        bytes_per_query = rule.estimate_query_bytes(neighbor_count, data.width, ctx)
        max_cells = ctx.per_thread().tile_bytes // bytes_per_query
        if ctx.threads == 1 and batch * m <= _MAX_MERGED_TILES * max_cells:
            max_cells = batch * m
        arrays = fill_tiles(aggregate_tile, batch, m, max_cells, ctx, threads=ctx.threads)
        return Estimate(**dict(zip(field_names, arrays, strict=True)))
