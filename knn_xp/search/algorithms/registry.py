"""Every search algorithm, and the shapes of search that it supports.

To add one, append it to `ALGORITHMS` and run `python -m bench.costs NAME`.
"""

import functools
import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from knn_xp.backend import Array, Context
from knn_xp.kernels import registry as kernel_registry
from knn_xp.search.reductions import Neighbors, Within

_MIN_LEAF_SIZE = 64


class SearchShape(NamedTuple):
    """`m` queries for `k` neighbours in each of `batch` sets of `n` rows and `p` columns."""

    batch: int
    n: int
    p: int
    m: int
    k: int
    power: float
    total_query_count: int = 0
    """The number of queries that one set of rows has had so far. It matters only above `m`."""
    intrinsic_dimension: int = 0
    """The estimated dimension of the rows, which is at most `p`, or 0 if it is unknown."""
    is_radius: bool = False
    """Whether this is a radius search, for which `k` is the estimated length of a list."""
    is_float32: bool = False
    """Whether a scan can prefilter the rows in float32 without copying them."""

    @property
    def leaf_size(self) -> int:
        """Rows in each leaf of a tree. One more level costs as much as a scan for 16 queries."""
        return max(_MIN_LEAF_SIZE, 16 * self.n // max(16, self.m, self.total_query_count))


class Searcher(Protocol):
    """What an algorithm builds for one set of rows. A method returns None to decline.

    Declining depends on the data or the budget, and passes the search to the next algorithm. A tree
    also has the attributes `leaf_size` and `min_leaf_size`.
    """

    def query(self, queries: Array, k: int, ctx: Context, /) -> Neighbors | None:
        """Return the sums and indices `(m, k)` for `queries` `(m, p)`."""

    def within(
        self, queries: Array, reduction: Within, ctx: Context, /
    ) -> tuple[Array, Array, Array] | None:
        """Return the sums, indices and offsets that `reduction` asks for.

        Only algorithms that run on a CPU and support radius searches have this method.
        """


class SearchAlgorithm(NamedTuple):
    """One way to find the nearest rows."""

    name: str
    """Its key in `costs.csv` and for `force_algorithm`."""
    entry_point: str
    """Its `module:attribute` under `knn_xp`, which is imported on first use."""
    builds_index: bool
    """If True, `entry(X, power, leaf_size, ctx)` returns a `Searcher` for rows `(n, p)`.

    If False, `entry(X, queries, k, power, ctx)` searches a whole batch, or returns None to decline.
    """
    supports: Callable[[SearchShape], bool] = lambda shape: True
    family: str | None = None
    """The family of its kernel, "cpu" or "cuda", or None for portable code."""
    kernel_name: str = ""
    """The name of its row in `kernels.registry`."""
    layout: str = ""
    """If it is a kernel that builds no index: its name for the fused kNN kernel."""
    requires_scipy: bool = False
    """Whether it always calls `scipy.spatial`, whose import counts towards its cost."""
    requires_numpy: bool = False
    """Whether it is portable code that takes only NumPy arrays."""


def _is_euclidean(shape: SearchShape) -> bool:
    return shape.power == 2 and shape.p <= 10**8  # beyond that, 32-bit products would overflow


def _supports_integer_products(shape: SearchShape) -> bool:
    return shape.power == 2 and shape.p <= 10**6  # beyond that, their sums would overflow


def _supports_quantized_manhattan(shape: SearchShape) -> bool:
    fits_int32 = shape.p <= 10**5  # the sum of a row's levels
    return shape.power == 1 and not shape.is_radius and fits_int32


def _is_norm(shape: SearchShape) -> bool:
    return shape.power >= 1


def _is_exact_knn(shape: SearchShape) -> bool:
    return shape.power in (1, 2, math.inf) and not shape.is_radius


def _supports_line(shape: SearchShape) -> bool:
    return _is_exact_knn(shape) and shape.p == 1


def _supports_lanes(shape: SearchShape) -> bool:
    # Each thread copies the rows that it scans, which a few queries on one set do not amortise.
    return _is_exact_knn(shape) and (shape.batch > 1 or 64 * shape.m >= shape.n)


def _supports_slabs(shape: SearchShape) -> bool:
    # On one large set a tree is as fast, and it also adapts to clusters and heavy tails.
    is_large_set = shape.batch == 1 and shape.n > 4096
    return _supports_lanes(shape) and shape.n > 256 and not is_large_set


DIRECT = SearchAlgorithm(
    name="direct",
    entry_point="search.algorithms.direct:find_nearest",
    builds_index=False,
)
"""The definition of the result. It never declines."""

ALGORITHMS = (
    DIRECT,
    SearchAlgorithm(
        name="window",
        entry_point="search.algorithms.filtered:build_window_search",
        builds_index=True,
        supports=lambda shape: shape.p == 1,
    ),
    SearchAlgorithm(
        name="scipy pairs",
        entry_point="search.algorithms.filtered:build_scipy_scan_search",
        builds_index=True,
        supports=_is_norm,
        requires_scipy=True,
        requires_numpy=True,
    ),
    SearchAlgorithm(
        name="scipy tree",
        entry_point="search.algorithms.filtered:build_scipy_tree_search",
        builds_index=True,
        supports=_is_norm,
        requires_scipy=True,
        requires_numpy=True,
    ),
    SearchAlgorithm(
        name="levels, then scipy",
        entry_point="search.algorithms.filtered:build_quantized_search",
        builds_index=True,
        supports=_supports_quantized_manhattan,
        requires_numpy=True,
    ),
    SearchAlgorithm(
        name="product",
        entry_point="search.algorithms.filtered:build_in_place_product_search",
        builds_index=True,
        supports=_is_euclidean,
    ),
    SearchAlgorithm(
        name="screen",
        entry_point="search.algorithms.filtered:build_product_search",
        builds_index=True,
        supports=_is_euclidean,
    ),
    SearchAlgorithm(
        name="cpu scan",
        entry_point="kernels.cpu.search.scan:Scan",
        builds_index=True,
        supports=lambda shape: not shape.is_radius,
        family="cpu",
        kernel_name=kernel_registry.SCAN.name,
    ),
    SearchAlgorithm(
        name="cpu tree",
        entry_point="kernels.cpu.search.tree:Tree",
        builds_index=True,
        family="cpu",
        kernel_name=kernel_registry.TREE.name,
    ),
    SearchAlgorithm(
        name="cpu screen",
        entry_point="kernels.cpu.search.tree:ScreenedTree",
        builds_index=True,
        supports=_supports_integer_products,
        family="cpu",
        kernel_name=kernel_registry.SCREEN.name,
    ),
    SearchAlgorithm(
        name="cpu levels",
        entry_point="kernels.cpu.search.level_scan:LevelScan",
        builds_index=True,
        supports=_supports_quantized_manhattan,
        family="cpu",
        kernel_name=kernel_registry.LEVEL_SCAN.name,
    ),
    SearchAlgorithm(
        name="cpu line",
        entry_point="kernels.cpu.batched_search.algorithms:search_by_line",
        builds_index=False,
        supports=_supports_line,
        family="cpu",
        kernel_name=kernel_registry.BATCHED_LINE.name,
        layout="line",
    ),
    SearchAlgorithm(
        name="cpu sorted",
        entry_point="kernels.cpu.search.sorted_line:SortedLine",
        builds_index=True,
        supports=_supports_line,
        family="cpu",
        kernel_name=kernel_registry.SORTED_LINE.name,
    ),
    SearchAlgorithm(
        name="cpu slabs",
        entry_point="kernels.cpu.batched_search.algorithms:search_by_slabs",
        builds_index=False,
        supports=_supports_slabs,
        family="cpu",
        kernel_name=kernel_registry.BATCHED_SCAN.name,
        layout="slabs",
    ),
    SearchAlgorithm(
        name="cpu lanes",
        entry_point="kernels.cpu.batched_search.algorithms:search_by_lanes",
        builds_index=False,
        supports=_supports_lanes,
        family="cpu",
        kernel_name=kernel_registry.BATCHED_SCAN.name,
        layout="lanes",
    ),
    SearchAlgorithm(
        name="cuda scan",
        entry_point="kernels.cuda.search.algorithms:search_by_scan",
        builds_index=False,
        family="cuda",
        kernel_name=kernel_registry.CUDA_SEARCH.name,
        layout="scan",
    ),
    SearchAlgorithm(
        name="cuda tree",
        entry_point="kernels.cuda.search.algorithms:TreeSearch",
        builds_index=True,
        family="cuda",
        kernel_name=kernel_registry.CUDA_SEARCH.name,
    ),
    SearchAlgorithm(
        name="cuda screen",
        entry_point="kernels.cuda.search.algorithms:search_by_screen",
        builds_index=False,
        supports=_is_euclidean,
        family="cuda",
        kernel_name=kernel_registry.CUDA_SEARCH.name,
        layout="screen",
    ),
)


def get_algorithm(name: str) -> SearchAlgorithm:
    """Return the algorithm called `name`."""
    for algorithm in ALGORITHMS:
        if algorithm.name == name:
            return algorithm
    names = [algorithm.name for algorithm in ALGORITHMS]
    raise ValueError(f"No search algorithm is called {name!r}; use one of {names}.")


@functools.cache
def load_entry_point(algorithm: SearchAlgorithm) -> Any:
    """Import and return the function or class that runs `algorithm`."""
    return pkgutil.resolve_name(f"knn_xp.{algorithm.entry_point}")
