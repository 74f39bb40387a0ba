"""One search that serves several outputs, each with its own classes."""

import math
from functools import partial
from typing import Any

from knn_xp.backend import Array, Context
from knn_xp.backend.inputs import Columns, measured_queries
from knn_xp.backend.origins import Origin
from knn_xp.backend.sparse import row_size
from knn_xp.backend.tiles import fill_tiles
from knn_xp.models.knn.fit import KNNFit
from knn_xp.models.knn.model import KNN
from knn_xp.models.knn.neighbor_lists import NeighborLists
from knn_xp.models.knn.random_votes import DRAW_BYTES
from knn_xp.models.training import Training


class MultiOutputFit:
    """`model`, with one k, trained on `outputs` that have the same rows.

    The storage of `search_source` is reused. It may differ only in k and in its weights.
    """

    def __init__(
        self,
        model: KNN,
        outputs: list[Training],
        columns: Columns,
        origin: Origin,
        ctx: Context,
        search_source: KNNFit | None = None,
    ) -> None:
        self.model = model
        self.outputs = outputs
        self.columns = columns
        self.origin = origin
        self.ctx = ctx
        self.first_fit = KNNFit(model, outputs[0], ctx.divided(2), search_source)
        other_fits = [KNNFit(model, data, ctx, self.first_fit) for data in outputs[1:]]
        self._fits = [self.first_fit, *other_fits]

    def compute_estimates(self, queries: Any) -> list[Array]:
        """Return each output's values or class probabilities, `(m, width)`.

        If `queries` is None, each training row is estimated from the others.
        """
        return self.ctx.divided(2).run(partial(self._map_queries, queries, returns_classes=False))

    def predict_classes(self, queries: Any) -> list[Array]:
        """Return the index of each output's winning class, `(m,)`."""
        return self.ctx.divided(2).run(partial(self._map_queries, queries, returns_classes=True))

    def _map_queries(self, queries: Any, ctx: Context, *, returns_classes: bool) -> list[Array]:
        data = self.outputs[0]
        _, n, p = data.X.shape
        self.model.check(n, p, data.loss, others=queries is None)
        query_rows, max_abs = self._convert_queries(queries, ctx)
        m = query_rows.shape[0]
        compute_output = _predict_class if returns_classes else _compute_estimate

        def compute_tile(_: slice, rows: slice) -> tuple[Array, ...]:
            if queries is None:
                lists = self.first_fit.find_training_neighbors(rows, ctx)[0]
            else:
                tile = query_rows[None, rows, :]
                lists = self.first_fit.find_neighbors(tile, ctx, max_abs=max_abs)
            return tuple(compute_output(fit, lists, ctx) for fit in self._fits)

        column_count = self._count_columns(returns_classes)
        shape = (m, column_count)
        result_bytes = 0 if returns_classes else 8 * math.prod(shape)
        ctx.require_room(result_bytes, f"Estimates of shape {shape}", "ask for fewer at a time")

        search_bytes = self.model.footprint(n, row_size(data.X), 1).per_query
        column_bytes = 24 + (DRAW_BYTES if self.model.vote_ties == "random" else 0)
        bytes_per_query = search_bytes + column_bytes * column_count
        results = fill_tiles(compute_tile, 1, m, ctx.memory // bytes_per_query, ctx)
        return [result[0, ...] for result in results]

    def _convert_queries(self, queries: Any, ctx: Context) -> tuple[Array, float | None]:
        """Return validated rows `(m, p)` and their largest absolute value."""
        data = self.outputs[0]
        if queries is None:
            return data.X[0, ...], data.size
        return measured_queries(
            queries,
            data.X,
            self.columns,
            ctx,
            "X",
            self.origin,
            sparse=True,
            allow_nan=self.model.tags.takes_nan,
        )

    def _count_columns(self, returns_classes: bool) -> int:
        """Return the number of targets or classes that are held for each query."""
        widths = [output.width for output in self.outputs]
        if returns_classes and self.model.vote_ties != "random":  # only present classes get a vote
            widths = [min(width, 8 * self.first_fit.neighbor_count) for width in widths]
        return sum(widths)


def _compute_estimate(fit: KNNFit, lists: NeighborLists, ctx: Context) -> Array:
    return fit.aggregate(lists, ctx).values[:, :, 0, :]


def _predict_class(fit: KNNFit, lists: NeighborLists, ctx: Context) -> Array:
    return fit.aggregate(lists, ctx).compute_predictions(fit.data, ctx)[:, :, 0, 0]
