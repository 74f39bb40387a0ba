"""Exact search of normal data and embeddings, build and query together, against every CPU peer."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import knn_xp as kx
from bench import intelex, processor
from bench.harness import Row, Timed

# n, queries, p, k, target
SHAPES = [
    (200_000, 200_000, 1, 10, 2),
    (200_000, 200_000, 3, 10, 2),
    (100_000, 20_000, 8, 10, 3),
    (50_000, 10_000, 16, 10, 2),
    (50_000, 10_000, 32, 100, 2),
    (100_000, 5_000, 128, 10, 2),
    (30_000, 3_000, 784, 10, 2),
]
# Against scikit-learn-intelex, which is quickest on float32. Without queries, it is the graph.
NARROW_SHAPES = [
    (54_000, 6_000, 16, 10, 2),
    (77_000, 3_000, 128, 10, 2),
    (30_000, None, 64, 15, 2.5),
]
# Past this many columns of normal data a k-d tree takes many times longer than a scan.
TREE_COLUMNS = 8


class Workload:
    """Data, made when first needed, and each library's way to the indices of their neighbours.

    `make()` gives rows and queries. Without queries, each row asks for the rows other than itself.
    """

    def __init__(
        self, make: Callable[[], tuple[Any, Any]], k: int, threads: int, metric: str = "euclidean"
    ) -> None:
        self.make, self.k, self.threads, self.metric = make, k, threads, metric

    @functools.cached_property
    def data(self) -> tuple[Any, Any]:
        return self.make()

    @functools.cached_property
    def narrow(self) -> tuple[Any, Any]:
        """The data in float32, which faiss and intelex get free of charge."""
        return tuple(x if x is None else np.ascontiguousarray(x, np.float32) for x in self.data)

    def neighbors(self) -> Any:
        return kx.neighbors(*self.data, self.k, metric=self.metric, threads=self.threads)[1]

    def index(self) -> Any:
        X, queries = self.data
        return kx.Index(X, metric=self.metric, threads=self.threads).query(queries, self.k)[1]

    def estimator(self) -> Any:
        from knn_xp.estimators import NearestNeighbors

        return self._estimate(NearestNeighbors)

    def _estimate(self, kind: Any, **options: Any) -> Any:
        model = kind(n_neighbors=self.k, metric=self.metric, n_jobs=self.threads, **options)
        return model.fit(self.data[0]).kneighbors(self.data[1])[1]

    def peers(self, trees: bool, python: str | None = None) -> dict[str, Callable[[], Any]]:
        """`python` is the interpreter that has scikit-learn-intelex, if there is one."""
        jobs = {"scikit-learn": self._sklearn, "faiss": self._faiss}
        if python:
            jobs["intelex"] = functools.partial(self._intelex, python, "brute")
        if python and trees and self.metric == "euclidean":
            jobs["intelex's tree"] = functools.partial(self._intelex, python, "kd_tree")
        if trees:
            jobs |= {"cKDTree": self._scipy, "napf": self._napf}
            jobs |= {"pykdtree": self._pykdtree} if self.metric != "manhattan" else {}
        return jobs

    def agree(self, ours: Any, theirs: Any) -> bool:
        """Whether their rows are as near as ours, on a sample: peers break ties as they like."""
        X, queries = self.data
        some = np.unique(np.linspace(0, len(ours) - 1, 2000 // self.k + 20).astype(int))
        asked = (X if queries is None else queries)[some, None].astype(float)
        found = []
        for indices in (ours, theirs):
            a, b = X[indices.reshape(ours.shape)[some]].astype(float), asked
            a, b = map(self._on_sphere, (a, b))
            found.append(np.sort(np.sum(abs(a - b) ** self._power, axis=-1)))
        return np.allclose(*found, rtol=1e-5, atol=0)

    @property
    def _power(self) -> int:
        return 1 if self.metric == "manhattan" else 2

    def _on_sphere(self, rows: Any) -> Any:
        cosine = self.metric == "cosine"
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True) if cosine else rows

    def _ask(self, search: Callable[[Any, Any, int], Any], data: tuple[Any, Any]) -> Any:
        X = self._on_sphere(data[0])
        if data[1] is None:
            return search(X, X, self.k + 1)[:, 1:]
        return search(X, self._on_sphere(data[1]), self.k)

    def _sklearn(self) -> Any:
        from sklearn.neighbors import NearestNeighbors

        return self._estimate(NearestNeighbors)

    def _faiss(self) -> Any:
        import faiss

        faiss.omp_set_num_threads(self.threads)
        metric = faiss.METRIC_L1 if self._power == 1 else faiss.METRIC_L2
        return self._ask(lambda X, queries, k: faiss.knn(queries, X, k, metric)[1], self.narrow)

    def _intelex(self, python: str, algorithm: str) -> Timed:
        options = {"algorithm": algorithm, "metric": self.metric, "n_jobs": self.threads}
        return Timed(*intelex.search(python, *self.narrow, n_neighbors=self.k, **options))

    def _scipy(self) -> Any:
        from scipy.spatial import cKDTree

        def search(X: Any, queries: Any, k: int) -> Any:
            tree = cKDTree(X, leafsize=32, balanced_tree=False)
            return tree.query(queries, k, p=self._power, workers=self.threads)[1]

        return self._ask(search, self.data)

    def _napf(self) -> Any:
        from napf import KDT

        def search(X: Any, queries: Any, k: int) -> Any:
            tree = KDT(X, metric=self._power, leaf_size=16, nthread=self.threads)
            return tree.knn_search(queries, k, nthread=self.threads)[1]

        return self._ask(search, self.data)

    def _pykdtree(self) -> Any:
        from pykdtree.kdtree import KDTree
        from threadpoolctl import threadpool_limits

        with threadpool_limits(self.threads, "openmp"):
            return self._ask(lambda X, queries, k: KDTree(X).query(queries, k)[1], self.data)


def normal(n: int, m: int | None, p: int, dtype: Any = np.float64) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((n, p), dtype), m and rng.standard_normal((m, p), dtype)


def make_heavy_tailed_rows() -> tuple[Any, Any]:
    """Student's t with 3 degrees of freedom."""
    X = np.random.default_rng(0).standard_t(3, (43_000, 200))
    return X[:40_000], X[40_000:]


def embeddings(file: str | None) -> tuple[Any, Any]:
    """A table's rows, less 3,000 random queries. By default, one like GPT-2's table of tokens.

    That has a large mean, a variance of 0.19·j^−0.45 along its j-th axis, and uneven lengths.
    """
    rng, p = np.random.default_rng(0), 768
    if file:
        table = rng.permutation(np.load(file))
    else:
        axes = np.linalg.qr(rng.normal(size=(p, p)))[0]
        axes *= np.sqrt(0.19 * np.arange(1, p + 1) ** -0.45)[:, None]
        table = rng.standard_normal((50_000, p), np.float32) @ axes.astype(np.float32)
        table *= rng.lognormal(0, 0.13, (len(table), 1))
        table += 0.074 * rng.normal(size=p)
    return table[3000:], table[:3000]


def rows(options: argparse.Namespace) -> Iterator[Row]:
    def ways(name: str, make: Any, p: int, k: int, target: float) -> Iterator[Row]:
        work = Workload(make, k, options.threads)
        peers = work.peers(p <= TREE_COLUMNS, options.intelex)
        if p <= 3:  # their scans take up to a minute
            peers = {key: job for key, job in peers.items() if key not in ("faiss", "intelex")}
        for ours in (work.neighbors, work.index, work.estimator):
            yield Row(f"{ours.__name__} {name} k={k}", ours, peers, work.agree, target)

    for n, m, p, k, target in SHAPES:
        yield from ways(f"n={n} m={m} p={p}", functools.partial(normal, n, m, p), p, k, target)
    lead = 2 if "avx512vnni" in processor.vector_instructions() else 1
    for n, m, p, k, target in NARROW_SHAPES:
        make = functools.partial(normal, n, m, p, np.float32)
        yield from ways(f"float32 n={n} m={m or 'all'} p={p}", make, p, k, lead * target)
    yield from ways("heavy-tailed n=40000 m=3000 p=200", make_heavy_tailed_rows, 200, 10, lead * 2)
    make = functools.partial(normal, 20_000, None, 40)
    yield from ways("n=20000 m=all p=40", make, 40, 10, lead * 2.5)
    name = "float32 embeddings " + ("from a file" if options.embeddings else "n=47000 p=768")
    yield from ways(name, functools.partial(embeddings, options.embeddings), 768, 20, lead * 2)
