"""The metrics that SciPy, scikit-learn or a user's function computes. They run on the host."""

__lazy_modules__ = ["scipy.spatial.distance", "sklearn.metrics"]

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.sparse import is_sparse, row_size
from knn_xp.backend.tiles import tiles
from knn_xp.search.metric_arguments import BOOLEAN_METRICS
from knn_xp.search.storage.pairwise import PairwiseStorage


class ExternalMetricStorage(PairwiseStorage):
    may_be_undefined = True

    def prepare_rows(self, rows: Array, ctx: Context) -> Array:
        return rows != 0 if self.metric.name in BOOLEAN_METRICS else rows

    def get_thread_count(self, ctx: Context) -> int:
        return 1 if self.metric.name == "pyfunc" else ctx.threads

    def estimate_query_bytes(self, k: int) -> int:
        return 48 * k + 24 * row_size(self.X)

    def compute_block(self, queries: Array, rows: Array, batch_slice: slice, ctx: Context) -> Array:
        queries = _move_to_host(queries)
        rows = _move_to_host(rows)
        batch = max(queries.shape[0], rows.shape[0])
        matrices = [
            self.compute_matrix(queries[i % queries.shape[0]], rows[i % rows.shape[0]])
            for i in range(batch)
        ]
        return ctx.asarray(matrices[0][None] if batch == 1 else np.stack(matrices))

    def compute_matrix(self, queries: Array, rows: Array) -> np.ndarray:
        """Return the distances `(m, n)` for one set of queries and rows on the host."""
        name = self.metric.name
        if is_sparse(rows):  # only a user's function takes these, as two matrices of one row each
            function = self._bind_function()
            query_list = _split_rows(queries.matrix())
            row_list = _split_rows(rows.matrix())
            return np.array([[function(a, b) for b in row_list] for a in query_list], float)

        # These are copies, since a user's function may modify its arguments.
        dtype = bool if name in BOOLEAN_METRICS else float
        queries = np.array(queries, dtype, order="C")
        rows = np.array(rows, dtype, order="C")
        if name == "pyfunc":
            return cdist(queries, rows, self._bind_function())
        if name == "braycurtis":  # SciPy's formula differs if some values are negative
            return DistanceMetric.get_metric(name).pairwise(queries, rows)
        with np.errstate(all="ignore"):
            distances = cdist(queries, rows, name, **dict(self.metric.parameters or {}))
        if name in BOOLEAN_METRICS:
            # Two empty sets give 0 / 0. They are equal, so their distance is 0, as under Jaccard.
            return np.nan_to_num(distances, copy=False)
        return distances

    def _bind_function(self) -> Callable[[Any, Any], float]:
        """Return the user's function with its keywords bound."""
        keywords = dict(self.metric.parameters or {})
        function = keywords.pop("func")
        return partial(function, **keywords)

    def count_duplicates(self) -> np.ndarray:
        """Rows that differ may be at distance 0, and a row need not be at 0 from itself."""
        rows = _move_to_host(self.rows[0, ...])
        counts = []
        for tile in tiles(self.row_count, self.ctx.on_host().tile_bytes // (16 * self.row_count)):
            distances = self.compute_matrix(rows[tile], rows)
            self_distances = np.diagonal(distances, tile.start)[:, None]
            is_duplicate = distances <= self_distances
            counts.append(np.count_nonzero(is_duplicate, axis=1))
        return np.maximum(np.concat(counts), 1)


def _move_to_host(rows: Array) -> Array:
    return rows if is_sparse(rows) else to_host(rows)


def _split_rows(matrix: Any) -> list[Any]:
    return [matrix[i : i + 1] for i in range(matrix.shape[0])]
