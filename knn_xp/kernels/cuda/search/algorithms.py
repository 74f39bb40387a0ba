"""The entry points of the CUDA searches.

Each returns sums and indices, or None if the shape does not suit it or its variant has failed the
first-use check.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.kernels.cuda import first_use
from knn_xp.kernels.cuda.launch import MAX_ROWS
from knn_xp.kernels.cuda.search import neighbor_lists, reference, scan, screen, tree

type _Neighbors = tuple[Array, Array]
type _Search = Callable[[Array, Array, int, float, Context], _Neighbors]
"""A search of one set of rows, which takes X `(n, p)`, the queries `(m, p)`, k, power and ctx."""


def search_by_scan(
    X: Array, queries: Array, k: int, power: float, ctx: Context
) -> _Neighbors | None:
    query_count = X.shape[0] * queries.shape[1]
    if not _supports_search(_run_scan, X[0], query_count, k, power, ctx):
        return None
    return scan.find_nearest(X, queries, k, power, ctx)


class TreeSearch:
    """A tree over the rows `X` `(n, p)`. It is built at the first query, and ignores `leaf`."""

    def __init__(self, X: Array, power: float, leaf: int, ctx: Context) -> None:
        self.X = X
        self.power = power
        self.tree: tree.Tree | None = None

    def query(self, queries: Array, k: int, ctx: Context) -> _Neighbors | None:
        if not _supports_search(_run_tree, self.X, queries.shape[0], k, self.power, ctx):
            return None
        if self.tree is None:
            self.tree = tree.Tree(self.X, ctx)
        return self.tree.query(queries, k, self.power, ctx)


def search_by_screen(
    X: Array, queries: Array, k: int, power: float, ctx: Context
) -> _Neighbors | None:
    query_set_count, m, p = queries.shape
    if not screen.supports_shape(p, k, ctx):
        return None
    if not _supports_search(_run_screen, X[0], m, k, power, ctx):
        return None
    results = [
        _run_screen(X[member], queries[member % query_set_count], k, power, ctx)
        for member in range(X.shape[0])
    ]
    sums, indices = zip(*results, strict=True)
    if len(results) == 1:  # A view saves the copy.
        return sums[0][None], indices[0][None]
    return ctx.xp.stack(sums), ctx.xp.stack(indices)


def _supports_search(search: _Search, X: Array, m: int, k: int, power: float, ctx: Context) -> bool:
    n = X.shape[0]
    # Keeping a list sorted costs k² on one warp. Portable code's sort costs n on the whole GPU.
    beats_sorting = k <= 1024 or k * k <= n * min(m, 4096) // 2
    if n > MAX_ROWS or not beats_sorting:
        return False
    variant = (search, power, neighbor_lists.count_slots(k), X.dtype)
    return first_use.verify_once("search", _check_search, *variant, ctx=ctx)


def _run_scan(X: Array, queries: Array, k: int, power: float, ctx: Context) -> _Neighbors:
    sums, indices = scan.find_nearest(X[None], queries[None], k, power, ctx)
    return sums[0], indices[0]


def _run_tree(X: Array, queries: Array, k: int, power: float, ctx: Context) -> _Neighbors:
    return tree.Tree(X, ctx).query(queries, k, power, ctx)


def _run_screen(X: Array, queries: Array, k: int, power: float, ctx: Context) -> _Neighbors:
    """Screen in float16, then in float64 for the queries abandoned, and then search a tree."""
    coarse_precision, fine_precision = screen.PRECISIONS
    screener = screen.CublasScreen(X, ctx)
    sums, indices, abandoned = screener.query(queries, k, coarse_precision, ctx)
    (remaining,) = ctx.xp.nonzero(abandoned)
    if remaining.size:
        sums[remaining], indices[remaining], abandoned = screener.query(
            queries[remaining], k, fine_precision, ctx
        )
        remaining = remaining[abandoned]
    if remaining.size:  # Many ties, or sorted rows, defeat both screens. Boxes prune those well.
        sums[remaining], indices[remaining] = _run_tree(X, queries[remaining], k, power, ctx)
    return sums, indices


def _check_search(search: _Search, power: float, slots: int, dtype: Any, ctx: Context) -> None:
    """Search rows of few and of many columns, up to the variant's largest k."""
    rng = np.random.default_rng(0)
    tiled_ctx = replace(ctx, memory=2**20)  # So little memory splits the rows into tiles.
    cases = [(12_000, 3, 9 * slots, ctx), (3001, 43, 32 if slots == 1 else 300, tiled_ctx)]
    for n, p, k, case_ctx in cases:
        X, queries = _make_check_data(rng, n, p, np.dtype(dtype))
        sums, indices = search(ctx.asarray(X), ctx.asarray(queries), k, power, case_ctx)
        expected_sums, expected_indices = reference.find_nearest(X, queries, k, power)
        is_exact = power in (1, 2, np.inf)  # Other powers may round, and so break ties, otherwise.
        tolerance = 0 if is_exact else 1e-12
        np.testing.assert_allclose(to_host(sums), expected_sums, rtol=tolerance, atol=1e-300)
        if is_exact:
            np.testing.assert_array_equal(to_host(indices), expected_indices)


def _make_check_data(
    rng: np.random.Generator, n: int, p: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of both signs and many magnitudes, and queries among them.

    A tight cluster and duplicates of one row reach every stage of a screen and of a scan's filter.
    """
    X = rng.uniform(-100, 100, (n, p)) * 10.0 ** rng.integers(-6, 1, (n, 1))
    cluster = slice(n // 12, n // 2)
    X[cluster] = 20 + X[cluster] / 1e6
    X[cluster.stop :] = 80
    X = (abs(X) if dtype.kind == "u" else X).astype(dtype)
    return X, np.vstack([X[[0, 1, cluster.start, -1]], np.full(p, -1e9)])
