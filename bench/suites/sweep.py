"""Other shapes, types, metrics and kinds of data, against the fastest peer that is right."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bench.harness import Row
from bench.suites.search import TREE_COLUMNS, Workload, normal

# Kinds of data, and up to how many columns a k-d tree is worth timing on each.
KINDS = {
    "clustered": 16, "heavy-tailed": 16, "timestamp": 100, "sorted": 100, "low-rank": 100,
    "discrete": 3, "sparse": 3, "duplicated": 3, "equal": 0,
}  # fmt: skip


def awkward(kind: str, n: int, m: int, p: int) -> tuple[Any, Any]:
    rng, size = np.random.default_rng(0), n + m
    X = rng.normal(size=(size, p))
    match kind:
        case "clustered":
            X += 1e4 * rng.normal(size=(30, p))[rng.integers(0, 30, size)]
        case "heavy-tailed":
            X = rng.standard_cauchy((size, p))
        case "timestamp":
            X[:, 0] = 1.7e9 + rng.integers(0, 100_000, size)
        case "sorted":
            X = np.vstack([np.sort(X[:n], axis=0), np.sort(X[n:], axis=0)])
        case "low-rank":
            X = X[:, :3] @ rng.normal(size=(3, p))
        case "discrete":
            X = rng.integers(0, 4, (size, p)).astype(float)
        case "sparse":
            X = (X > 2).astype(float)
        case "duplicated":
            X = X[rng.integers(0, 100, size)]
        case "equal":
            X = np.ones_like(X)
    return X[:n], X[n:]


def patches(side: int, n: int, m: int) -> tuple[Any, Any]:
    """Squares of a photograph that ships with scikit-learn, in three colours."""
    from sklearn.datasets import load_sample_image
    from sklearn.feature_extraction.image import extract_patches_2d

    image = load_sample_image("china.jpg").astype(float)
    X = extract_patches_2d(image, (side, side), max_patches=n + m, random_state=0)
    return np.split(X.reshape(n + m, -1), [n])


def digits() -> tuple[Any, None]:
    from sklearn.datasets import load_digits

    return load_digits().data, None


def rows(options: argparse.Namespace) -> Iterator[Row]:
    def row(name: str, make: Any, trees: bool, k: int = 10, metric: str = "euclidean") -> Row:
        work = Workload(make, k, options.threads, metric)
        peers = work.peers(trees, options.intelex)
        return Row(name, work.neighbors, peers, work.agree, 1, exact_peers_only=True)

    def plain(
        topic: str, n: int, m: Any, p: int, k: int = 10, dtype: str = "f8", **how: str
    ) -> Row:
        name = f"{topic}: n={n} m={m} p={p} k={k}"
        return row(name, partial(normal, n, m, p, dtype), p <= TREE_COLUMNS, k, **how)

    for p in (1, 2, 4, 6, 7, 12, 24, 64, 256, 1000):
        yield plain("columns", 50_000 if p < 100 else 10_000, 5_000 if p < 100 else 1_000, p)
    for p in (1, 3, 32):
        for k in (1, 100, 1000):
            yield plain("neighbours", 50_000, 2_000, p, k)
    for n, p in ((2_000_000, 3), (500_000, 16), (100_000, 256)):
        for m in (1, 10, 30, 300):
            yield plain("few queries", n, m, p, dtype="f4")
    for p in (1, 3, 32):
        yield plain("many queries", 300, 1_000_000, p, 5)
        yield plain("self", 20_000, None, p)
        yield plain("small", 200, 20, p, 5)
        yield plain("float32", 50_000, 5_000, p, dtype="f4")
    for metric in ("manhattan", "cosine"):
        for p in (3, 8, 32, 256):
            yield plain(metric, 20_000, 1_000, p, metric=metric)
    for kind, columns in KINDS.items():
        for p in (1, 3, 16, 100) if kind != "low-rank" else (16, 100):
            n, m = 30_000, 3_000
            yield row(f"{kind}: n={n} m={m} p={p}", partial(awkward, kind, n, m, p), p <= columns)
    for side in (1, 3, 8):
        name = f"photograph: n=50000 m=5000 p={3 * side**2}"
        yield row(name, partial(patches, side, 50_000, 5_000), side < 8)
    yield row("digits: n=1797 m=None p=64", digits, True)
    for n in (20_000, 200_000, 2_000_000):
        yield plain("rows", n, 100, 3)
    for n in (10_000, 100_000, 1_000_000):
        yield plain("rows", n, 500, 32)
