"""The common metrics beyond plain Minkowski distances, build and query together."""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import knn_xp as kx
from bench.harness import Row

# What the rows are, the metric, n, queries, p, k
SHAPES = [
    ("places", "haversine", 200_000, 20_000, 2, 10),
    ("normal", "minkowski", 100_000, 20_000, 4, 10),
    ("normal", "minkowski", 30_000, 2_000, 32, 10),
    ("normal", "seuclidean", 100_000, 20_000, 4, 10),
    ("normal", "seuclidean", 30_000, 2_000, 64, 10),
    ("bits", "hamming", 200_000, 2_000, 64, 10),
    ("bits", "hamming", 100_000, 2_000, 256, 10),
    ("categories", "hamming", 30_000, 1_000, 40, 10),
    ("bits", "jaccard", 50_000, 1_000, 128, 10),
    ("fingerprints", "jaccard", 30_000, 1_000, 1024, 10),
]
# scikit-learn gets no more queries than take it about this many terms.
_SLOW_TERMS = 10**9


class Workload:
    def __init__(
        self, kind: str, metric: str, n: int, m: int, p: int, k: int, threads: int
    ) -> None:
        self.kind, self.metric, self.shape, self.k, self.threads = (
            kind,
            metric,
            (n, m, p),
            k,
            threads,
        )
        keys = {"minkowski": ["w"], "seuclidean": ["V"]}.get(metric, [])
        self.parameters = {key: np.linspace(0.5, 2, p) for key in keys} or None
        self.few = min(m, _SLOW_TERMS // (n * (p + 10)))

    @functools.cached_property
    def data(self) -> list[Any]:
        (n, m, p), rng = self.shape, np.random.default_rng(0)
        match self.kind:
            case "places":
                rows = rng.uniform(-1, 1, (n + m, 2))
                rows = np.c_[np.arcsin(rows[:, 0]), np.pi * rows[:, 1]]
            case "normal":
                rows = rng.normal(size=(n + m, p))
            case "categories":
                rows = rng.integers(0, 4, (n + m, p))
            case _:
                rows = rng.random((n + m, p), np.float32) < (0.5 if self.kind == "bits" else 0.05)
        return np.split(rows, [n])

    def neighbors(self, engine: Any = "auto") -> Any:
        options = {"metric": self.metric, "metric_params": self.parameters}
        return kx.neighbors(*self.data, self.k, **options, threads=self.threads, engine=engine)[0]

    def peers(self) -> dict[str, Callable[[], Any]]:
        jobs = {"brute": functools.partial(self._sklearn, "brute", self.few)}
        if self.shape[2] <= 8:  # with more columns its tree takes longer than its scan
            jobs["ball tree"] = functools.partial(self._sklearn, "ball_tree", self.shape[1])
        if (self.kind, self.metric) == ("bits", "hamming"):
            jobs["faiss"] = self._faiss
        return jobs

    def _sklearn(self, algorithm: str, m: int) -> Any:
        from sklearn.neighbors import NearestNeighbors

        options = {"metric": self.metric, "metric_params": self.parameters, "n_jobs": self.threads}
        model = NearestNeighbors(n_neighbors=self.k, algorithm=algorithm, **options)
        with warnings.catch_warnings(action="ignore"):
            return model.fit(self.data[0]).kneighbors(self.data[1][:m])[0]

    def _faiss(self) -> Any:
        import faiss

        faiss.omp_set_num_threads(self.threads)
        X, queries = (np.packbits(rows, axis=1) for rows in self.data)
        index = faiss.IndexBinaryFlat(self.shape[2])
        index.add(X)
        return index.search(queries, self.k)[0] / self.shape[2]


def _agree(ours: Any, theirs: Any) -> bool:
    return np.allclose(ours[: len(theirs)], theirs, rtol=1e-9, atol=0)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for kind, metric, n, m, p, k in SHAPES:
        work = Workload(kind, metric, n, m, p, k, options.threads)
        name = f"{metric.replace('minkowski', 'weighted')}, {kind} {n:,} x {p}, {m:,} queries"
        yield Row(name, work.neighbors, work.peers(), _agree, 2, units={"brute": work.few / m})
    # The search as it runs before the kernel is loaded.
    work = Workload("bits", "hamming", 50_000, 1_000, 256, 10, options.threads)
    job = functools.partial(work.neighbors, engine="portable")
    name = "hamming, bits 50,000 x 256, 1,000 queries, portable"
    yield Row(name, job, {"faiss": work.peers()["faiss"]}, _agree, 1)
