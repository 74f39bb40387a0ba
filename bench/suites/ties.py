"""kNN for 30 values of k on discrete rows, against our own `ties="index"`."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

import knn_xp as kx
from bench.harness import Row

KS = range(1, 31)
QUERY_COUNT = 5000
# Rows, features, and levels of each feature.
SHAPES = [(5000, 3, 5), (5000, 8, 3), (5000, 12, 2), (20_000, 2, 200), (50_000, 6, 7)]
LOSSES = {"medians": "absolute", "means": "squared", "votes": "zero_one"}


def build_row(n: int, p: int, level_count: int, estimate: str, threads: int) -> Row:
    generator = np.random.default_rng(0)
    rows = generator.integers(level_count, size=(n + QUERY_COUNT, p)).astype(float)
    X, queries = rows[:n], rows[n:]
    y = X[:, 0] + generator.normal(size=n)
    if estimate == "votes":
        y = y > y.mean()

    def predict(queries: np.ndarray, ties: str = "share", engine: str = "auto") -> np.ndarray:
        model = kx.KNN(KS, ties=ties)
        return model.predict(X, y, queries, loss=LOSSES[estimate], threads=threads, engine=engine)

    def check_against_portable_code(ours: np.ndarray, _: np.ndarray) -> bool:
        """The peer breaks ties by index, so its predictions differ."""
        return np.allclose(ours[:, :100], predict(queries[:100], engine="portable"))

    return Row(
        f"{estimate}, n={n:,} p={p}, {level_count} levels",
        partial(predict, queries),
        {'ties="index"': partial(predict, queries, ties="index")},
        check_against_portable_code,
        target=0.5,
    )


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for estimate in LOSSES:
        for shape in SHAPES:
            yield build_row(*shape, estimate, options.threads)
