"""Radius searches, single queries and one rounded feature, against the CPU peers."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import knn_xp as kx
from bench.harness import Row
from bench.suites.search import TREE_COLUMNS, Workload, normal

# n, queries, p, the rows of a typical query, target
SHAPES = [
    (200_000, 50_000, 3, 36, 2),
    (100_000, 5_000, 2, 1000, 2),
    (100_000, 10_000, 8, 20, 2),
    (50_000, 5_000, 32, 20, 2),
    (50_000, 3_000, 128, 20, 2),
    (20_000, 1_000, 768, 20, 2),
]
# n, queries, p, the rows of a typical query
LONG_LISTS = [
    (20_000, 1_000, 2, 2_000),
    (5_000, 1_000, 3, 4_000),
    (50_000, 200, 8, 3_000),
    (10_000, 500, 30, 5_000),
    (10_000, 300, 200, 2_000),
]
SINGLE_QUERIES = 2000


class Balls:
    """Uniform data, and each library's way to its rows within a radius: it returns their counts.

    Peers that can are asked to sort by distance, as `within` does.
    """

    def __init__(self, n: int, m: int, p: int, count: int, threads: int) -> None:
        self.shape, self.count, self.threads = (n, m, p), count, threads

    @functools.cached_property
    def data(self) -> tuple[Any, Any, float]:
        (n, m, p), rng = self.shape, np.random.default_rng(0)
        X, queries = rng.random((n, p)), rng.random((m, p))
        return X, queries, float(np.median(kx.neighbors(X, queries[:200], self.count)[0][:, -1]))

    @functools.cached_property
    def narrow(self) -> tuple[Any, Any]:
        """The data in float32, which faiss gets free of charge."""
        return self.data[0].astype(np.float32), self.data[1].astype(np.float32)

    def within(self, engine: str = "auto") -> Any:
        return np.diff(kx.within(*self.data, threads=self.threads, engine=engine)[2])

    def peers(self) -> dict[str, Callable[[], Any]]:
        if self.shape[2] > TREE_COLUMNS:
            return {"scikit-learn": self.sklearn, "faiss": self._faiss}
        return {"scikit-learn": self.sklearn, "cKDTree": self._scipy, "napf": self._napf}

    def sklearn(self) -> Any:
        from sklearn.neighbors import NearestNeighbors

        X, queries, radius = self.data
        model = NearestNeighbors(radius=radius, n_jobs=self.threads).fit(X)
        return _lengths(model.radius_neighbors(queries, sort_results=True)[1])

    def count_by_estimator(self, estimator_class: Any) -> Any:
        """`radius_neighbors` with its default arguments, which ask for no sort by distance."""
        X, queries, radius = self.data
        model = estimator_class(radius=radius, n_jobs=self.threads).fit(X)
        return _lengths(model.radius_neighbors(queries)[1])

    def _faiss(self) -> Any:
        import faiss

        faiss.omp_set_num_threads(self.threads)
        index = faiss.IndexFlatL2(self.shape[2])
        index.add(self.narrow[0])
        return np.diff(index.range_search(self.narrow[1], self.data[2] ** 2)[0].astype(int))

    def _scipy(self) -> Any:
        from scipy.spatial import cKDTree

        X, queries, radius = self.data
        tree = cKDTree(X, leafsize=32, balanced_tree=False)
        return _lengths(
            tree.query_ball_point(queries, radius, workers=self.threads, return_sorted=False)
        )

    def _napf(self) -> Any:
        from napf import KDT

        X, queries, radius = self.data
        tree = KDT(X, leaf_size=16, nthread=self.threads)
        return _lengths(tree.radius_search(queries, radius**2, True, nthread=self.threads)[0])


def _lengths(lists: Any) -> Any:
    return np.fromiter(map(len, lists), int, len(lists))


def _same_counts(ours: Any, theirs: Any) -> bool:
    """Inexact peers move a few rows across the boundary."""
    return np.abs(ours - theirs).sum() <= 1e-3 * ours.sum()


def _single_queries(k: int) -> Row:
    @functools.cache
    def built() -> tuple[Any, Any, Any]:
        from scipy.spatial import cKDTree

        X, queries = normal(500_000, SINGLE_QUERIES, 3)
        return kx.Index(X), cKDTree(X), list(queries[:, None, :])

    def ask(which: int) -> Any:
        searcher, queries = built()[which], built()[2]
        return [searcher.query(query, k)[1] for query in queries]

    def agree(ours: Any, theirs: Any) -> bool:
        return np.array_equal(np.ravel(ours), np.ravel(theirs))

    name, units = f"one query, built n=500000 p=3 k={k}", {"ours": SINGLE_QUERIES}
    peers = {"cKDTree": functools.partial(ask, 1)}
    units["cKDTree"] = SINGLE_QUERIES
    return Row(name, functools.partial(ask, 0), peers, agree, 1, units=units)


def _iter_long_list_rows(threads: int) -> Iterator[Row]:
    from sklearn.neighbors import NearestNeighbors

    from knn_xp import estimators

    for n, m, p, count in LONG_LISTS:
        work = Balls(n, m, p, count, threads)
        shape = f"n={n} m={m} p={p} rows={count}"
        yield Row(f"within {shape}", work.within, {"scikit-learn": work.sklearn}, _same_counts, 1)
        ours = functools.partial(work.count_by_estimator, estimators.NearestNeighbors)
        peers = {"scikit-learn": functools.partial(work.count_by_estimator, NearestNeighbors)}
        yield Row(f"radius_neighbors {shape}", ours, peers, _same_counts, 1)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for n, m, p, count, target in SHAPES:
        work, shape = Balls(n, m, p, count, options.threads), f"n={n} m={m} p={p} rows={count}"
        yield Row(f"within {shape}", work.within, work.peers(), _same_counts, target)
        if p in (3, 128):
            portable, peer = (
                functools.partial(work.within, "portable"),
                {"scikit-learn": work.sklearn},
            )
            yield Row(f"within, portable {shape}", portable, peer, _same_counts, 1)
    yield from _iter_long_list_rows(options.threads)
    yield from map(_single_queries, (1, 10))
    line = Workload(
        lambda: tuple(x.round(3) for x in normal(150_000, 150_000, 1)), 10, options.threads
    )
    peers = line.peers(trees=True)
    peers.pop("faiss")  # its scan takes a minute
    yield Row(
        "rounded to 3 decimals n=150000 m=150000 p=1 k=10", line.neighbors, peers, line.agree, 2
    )
