"""Sparse rows, build and query together: text, one-hot columns, and a tenth of a full table."""

import argparse
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

import knn_xp as kx
from bench.harness import Row
from knn_xp import estimators

TARGET, TOPN_TARGET = 2, 1.2


@lru_cache(1)
def documents(n: int, m: int, p: int, length: int, stop_words: int) -> tuple[Any, Any]:
    """Rows and queries of length 1. Words follow Zipf's law, and are in no order of frequency."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1 + stop_words, p + 1 + stop_words)
    words = rng.permutation(p)[rng.choice(p, (n + m) * length, p=shares / shares.sum())]
    places = np.repeat(np.arange(n + m), length).astype(np.int32), words.astype(np.int32)
    weights = TfidfTransformer().fit_transform(
        sp.csr_array((np.ones(len(words)), places), (n + m, p))
    )
    return weights[:n], weights[n:]


@lru_cache(1)
def one_hot(n: int, m: int, *levels: int) -> tuple[Any, Any]:
    columns = np.random.default_rng(0).integers(0, levels, (n + m, len(levels)))
    columns += np.cumsum(levels) - levels
    ends = np.arange(0, columns.size + 1, len(levels))
    X = sp.csr_array((np.ones(columns.size), columns.ravel(), ends), (n + m, sum(levels)))
    return X[:n], X[n:]


@lru_cache(1)
def scattered(n: int, m: int, p: int, density: float) -> tuple[Any, Any]:
    X = sp.random_array((n + m, p), density=density, format="csr", rng=0)
    return X[:n], X[n:]


Data = Callable[[], tuple[Any, Any]]
# Common words repeat, so 73 words make about 60 terms.
DATA: dict[str, Data] = {
    "60 terms": partial(documents, 30_000, 2_000, 50_000, 73, 0),
    "60 terms, 200 queries": partial(documents, 30_000, 200, 50_000, 73, 0),
    "20 terms": partial(documents, 30_000, 2_000, 50_000, 20, 100),
    "20 terms, 8,000 rows": partial(documents, 8_000, 0, 50_000, 20, 100),
    "6 terms": partial(documents, 100_000, 2_000, 2_000_000, 6, 100),
    "1,500 words": partial(documents, 2_000, 2_000, 50_000, 1_500, 0),
    "one-hot, 6 features": partial(one_hot, 20_000, 2_000, 3, 5, 10, 50, 200, 1_000),
    "one-hot, 3 features": partial(one_hot, 20_000, 2_000, 20, 200, 1_000),
    "10% full": partial(scattered, 5_000, 2_000, 1_000, 0.1),
    "5 random terms": partial(scattered, 20_000, 2_000, 100_000, 5e-5),
}
# The data, the metric, k, and the target against scikit-learn.
SEARCHES = [
    ("60 terms", "cosine", 10, 2.5), ("60 terms", "euclidean", 10, 2.5),
    ("60 terms", "cosine", 300, TARGET), ("60 terms, 200 queries", "manhattan", 10, TARGET),
    ("20 terms", "cosine", 10, TARGET), ("6 terms", "cosine", 10, TARGET),
    ("1,500 words", "cosine", 10, TARGET), ("10% full", "euclidean", 10, TARGET),
]  # fmt: skip
# The data and k of cosine searches as they run before the kernel is loaded.
PORTABLE_SEARCHES = [("60 terms, 200 queries", 300), ("1,500 words", 10)]
PREDICTIONS = [
    ("6 terms", "cosine"), ("5 random terms", "cosine"), ("20 terms", "euclidean"),
    ("one-hot, 6 features", "euclidean"), ("one-hot, 3 features", "euclidean"),
]  # fmt: skip
RADIUS, GRID = 0.8, [1, 3, 5, 9, 15]


def ours(data: Data, metric: str, k: int, threads: int, engine: Any = "auto") -> Any:
    X, queries = data()
    queries = queries if queries.nnz else None
    return kx.neighbors(X, queries, k, metric=metric, threads=threads, engine=engine)[0]


def scikit_learn(data: Data, metric: str, k: int, threads: int) -> Any:
    X, queries = data()
    model = NearestNeighbors(n_neighbors=k, metric=metric, n_jobs=threads).fit(X)
    return model.kneighbors(queries if queries.nnz else None)[0]


def top_products(data: Data, k: int, threads: int) -> Any:
    """It takes the rows' lengths on trust, and leaves out rows that share no term."""
    from sparse_dot_topn import sp_matmul_topn

    X, queries = map(sp.csr_matrix, data())
    best = sp_matmul_topn(queries, X.T, k, sort=True, n_threads=threads)
    distances = np.ones((queries.shape[0], k))
    distances[np.arange(k) < np.diff(best.indptr)[:, None]] -= best.data
    return distances


def labels(X: Any) -> np.ndarray:
    return np.random.default_rng(1).integers(0, 4, X.shape[0])


def predicted(kind: Any, data: Data, metric: str, threads: int) -> Any:
    X, queries = data()
    return kind(metric=metric, n_jobs=threads).fit(X, labels(X)).predict_proba(queries)


def our_counts(data: Data, threads: int) -> Any:
    return np.diff(kx.within(*data(), RADIUS, metric="cosine", threads=threads)[2])


def their_counts(data: Data, threads: int) -> Any:
    X, queries = data()
    model = NearestNeighbors(radius=RADIUS, metric="cosine", n_jobs=threads).fit(X)
    return [len(rows) for rows in model.radius_neighbors(queries, sort_results=True)[1]]


def our_errors(data: Data, threads: int) -> Any:
    X, model = data()[0], kx.KNN(k=GRID, metric="cosine")
    found = kx.cross_validate(X, labels(X), model, cv=KFold(5), loss="zero_one", threads=threads)
    return found.table().error.to_numpy()


def their_errors(data: Data, threads: int) -> Any:
    X, model = data()[0], KNeighborsClassifier(metric="cosine")
    search = GridSearchCV(model, {"n_neighbors": GRID}, cv=KFold(5), refit=False, n_jobs=threads)
    return 1 - search.fit(X, labels(X)).cv_results_["mean_test_score"]


def close_on_average(own: Any, other: Any) -> bool:
    """scikit-learn picks among tied rows where we share, so single answers differ."""
    return np.allclose(own.mean(axis=0), other.mean(axis=0), atol=0.1)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    agree, threads = partial(np.allclose, atol=1e-7), options.threads
    for name, metric, k, target in SEARCHES:
        own, peer = (partial(job, DATA[name], metric, k, threads) for job in (ours, scikit_learn))
        yield Row(title := f"{name}, {metric}, k={k}", own, {"scikit-learn": peer}, agree, target)
        if metric == "cosine":
            peer = partial(top_products, DATA[name], k, threads)
            yield Row(title, own, {"sparse_dot_topn": peer}, agree, TOPN_TARGET)
    for name, k in PORTABLE_SEARCHES:
        job = partial(ours, DATA[name], "cosine", k, threads, engine="portable")
        peer = partial(scikit_learn, DATA[name], "cosine", k, threads)
        yield Row(f"{name}, cosine, k={k}, portable", job, {"scikit-learn": peer}, agree, 1)
    kinds = estimators.KNeighborsClassifier, KNeighborsClassifier
    for name, metric in PREDICTIONS:
        own, peer = (partial(predicted, kind, DATA[name], metric, threads) for kind in kinds)
        title = f"{name}, {metric}, predict_proba"
        yield Row(title, own, {"scikit-learn": peer}, close_on_average, TARGET)
    few = "20 terms, 8,000 rows"
    graphs = [partial(job, metric="cosine", k=10) for job in (ours, scikit_learn)]
    for name, task, jobs, check in [
        ("20 terms", f"within {RADIUS}", (our_counts, their_counts), np.array_equal),
        (few, "graph", graphs, agree),
        (few, "5 folds", (our_errors, their_errors), partial(np.allclose, atol=2e-3)),
    ]:
        own, peer = (partial(job, DATA[name], threads=threads) for job in jobs)
        yield Row(f"{name}, cosine, {task}", own, {"scikit-learn": peer}, check, TARGET)
