"""The interface of every storage."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import gather
from knn_xp.backend.copies import number_copies
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import Nearest, Neighbors, RaggedNeighbors, Within

# The k with which a radius search by kNN starts.
_INITIAL_K = 32


class Storage(ABC):
    """A batch of training sets `X` `(batch, n, p)`, prepared for searches under `metric`.

    Parameters
    ----------
    scale
        Whether to standardise the columns.
    max_abs
        The largest absolute value in `X`, if it is known.
    in_range
        The caller's guarantee that no sum can overflow or underflow. It skips the checks for that,
        which would make a GPU wait.
    """

    has_features: ClassVar[bool] = True
    """Whether the columns are features, which may have names, and not other rows."""
    has_long_ties: ClassVar[bool] = False
    """Whether thousands of distinct rows often tie. If so, the rows are on the host."""
    is_data_dependent = False
    """Whether the distances depend on the set of training rows, as when they are standardised."""

    def __init__(
        self,
        X: Array,
        metric: Metric,
        ctx: Context,
        *,
        scale: bool = False,
        max_abs: float | None = None,
        in_range: bool = False,
    ) -> None:
        self.X = X
        self.metric = metric
        self.ctx = ctx
        self.row_count = X.shape[1]
        self.in_range = in_range and metric.is_exact
        self._prepare_storage(scale, max_abs)

    @abstractmethod
    def _prepare_storage(self, scale: bool, max_abs: float | None) -> None:
        """Check that the metric suits `X`, and build what a search needs."""

    @abstractmethod
    def find_nearest(
        self,
        queries: Array,
        reduction: Nearest,
        ctx: Context,
        *,
        batch_slice: slice = slice(None),
        max_abs: float | None = None,
    ) -> Neighbors:
        """Return float64 distances and indices for a tile of `queries` `(batch | 1, m, p)`.

        They search the training sets `batch_slice`. `max_abs` bounds their absolute values, if it
        is known.
        """

    def find_within(
        self, queries: Array, reduction: Within, ctx: Context, *, max_abs: float | None = None
    ) -> RaggedNeighbors:
        """Return the rows within each radius of `queries` `(1, m, p)`, in a batch of one.

        A list may also hold rows slightly beyond its radius.
        """
        return self._find_within_by_knn(queries, reduction, ctx, max_abs)

    def _find_within_by_knn(
        self, queries: Array, reduction: Within, ctx: Context, max_abs: float | None = None
    ) -> RaggedNeighbors:
        """Search with a growing k, until each query's last neighbour is beyond its radius."""
        xp = ctx.xp

        def search_tile(query_slice: slice, tile_reduction: Within) -> RaggedNeighbors:
            def find_nearest(query_indices: Array, k: int) -> Neighbors:
                selected = xp.take(queries, query_indices + query_slice.start, axis=1)
                distances, indices = self.find_nearest(selected, Nearest(k), ctx, max_abs=max_abs)
                return distances[0, ...], indices[0, ...]

            m = query_slice.stop - query_slice.start
            chunks = tile_reduction.iter_pairs_from_nearest(
                find_nearest,
                ctx,
                m=m,
                n=self.row_count,
                initial_k=_INITIAL_K,
                estimate_query_bytes=self.estimate_query_bytes,
            )
            distances, query_indices, row_indices = map(xp.concat, zip(*chunks, strict=True))
            return RaggedNeighbors.group_pairs(distances, query_indices, row_indices, m, ctx)

        tile_size = ctx.memory // 2 // self.estimate_query_bytes(_INITIAL_K)
        return reduction.search_tiles(search_tile, queries.shape[1], tile_size, ctx)

    @abstractmethod
    def select_rows(self, indices: Array) -> Self:
        """Return a storage of the rows `indices`, renumbered, whose distances are unchanged."""

    @abstractmethod
    def get_duplicate_keys(self) -> np.ndarray:
        """Return host keys `(batch | 1, n, any)`. Rows with equal keys are duplicates."""

    @abstractmethod
    def count_duplicates(self) -> np.ndarray:
        """Return how many rows are at distance 0 from each row of the first set, with itself."""

    @property
    def has_sublinear_search(self) -> bool:
        """Whether a tree skips most rows, so that even a large search may take milliseconds."""
        return False

    def get_rows_as_queries(self, indices: Array) -> Array:
        """Return the training rows `indices` as queries, each at distance 0 from itself."""
        return self.ctx.xp.take(self.X, indices, axis=1)

    def get_max_distance(self, queries: Array) -> float | None:
        """Return a distance at which many rows may lie and none beyond, up to rounding, if any."""
        return None

    def choose_next_k(self, k: int, last_distances: Array) -> int:
        """Return the k to try next, if lists of `k` rows ended in a tie at `last_distances`."""
        return 3 * k

    def estimate_query_bytes(self, k: int) -> int:
        """Return the working memory for each query in a search for `k` neighbours."""
        return 48 * k + 24 * self.X.shape[-1]


def resolve_batch_slice(batch_slice: slice, X: Array, rows: Array) -> slice:
    """Return `batch_slice` with explicit bounds. `X` or its prepared `rows` may be shared."""
    return slice(batch_slice.start or 0, batch_slice.stop or max(X.shape[0], rows.shape[0]))


def count_equal_rows(rows: Array) -> np.ndarray:
    """Return how many rows equal each row in the first set of `rows` `(batch, n, p)`."""
    group_ids = number_copies(to_host(rows[:1, ...]))[1][0]
    return np.bincount(group_ids)[group_ids]


def gather_rows(rows: Array, indices: Array, ctx: Context) -> Array:
    """Return `rows` `(batch | 1, n, p)` at `indices`, which is `(m,)` or `(batch, m)`."""
    return gather(rows, ctx.xp.reshape(indices, (-1, indices.shape[-1])))


def overwrite_queries(
    neighbors: Neighbors, is_replaced: Array, replacements: Neighbors, ctx: Context
) -> None:
    """Write `replacements` into `neighbors` `(batch, m, k)`, where the mask `(m,)` is True."""
    for old, new in zip(neighbors, replacements, strict=True):
        mask = ctx.xp.broadcast_to(is_replaced, old.shape[:2])
        old[mask] = ctx.xp.reshape(new, (-1, old.shape[2]))
