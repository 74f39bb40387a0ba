"""Exact search on a GPU, build included. Every answer of ours is also checked on the CPU.

Named under `--backend numpy`, the GPU suites run small on CPU arrays, as a test of themselves.
"""

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import knn_xp as kx
from bench.harness import Row
from knn_xp.backend import Context, to_host

# data, n, queries, p, k, metric
# The values are the targets on an H100, in seconds.
HEADLINES = {
    ("normal", 1_000_000, 100_000, 3, 10, "euclidean"): 0.010,
    ("normal", 1_000_000, 10_000, 128, 10, "euclidean"): 0.025,
}
SWEEP = [
    *[("normal", 200_000, 20_000, p, 10, "euclidean") for p in (1, 6, 10, 16, 784)],
    *[("normal", 200_000, 20_000, p, 1000, "euclidean") for p in (3, 64)],
    *[("normal", 200_000, 20_000, p, 10, "manhattan") for p in (3, 64)],
    *[
        (kind, 200_000, 20_000, p, 10, "euclidean")
        for kind in ("clustered", "offset", "heavy-tailed", "discrete", "duplicated")
        for p in (3, 64)
    ],
]
# Rivals that hold a tile of distances get this many queries, and their time is scaled.
TILE_QUERIES, SLOW_QUERIES, CPU_QUERIES = 250, 2000, 50
TREE_COLUMNS = 6
SMALLER_ON_CPU = 40

# JAX would otherwise take most of the card's memory from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def waiter(ctx: Context) -> Callable[[Any], None]:
    return lambda answer: ctx.device.synchronize() if ctx.on_gpu else None


def make_rows(kind: str, n: int, p: int, ctx: Context) -> Any:
    """Float64 rows. Normal ones fit float32, so that every rival gets the same data."""
    rng = ctx.xp.random.default_rng(0)
    X = rng.standard_normal((n, p), dtype=np.float32).astype(float)
    match kind:
        case "clustered":
            return 1e-3 * X + 1e3 * X[rng.integers(0, 7, n)]
        case "offset":
            X[:, 0] = 1.7e9 + rng.integers(0, 1000, n)
        case "heavy-tailed":
            return X / rng.standard_normal((n, p))
        case "discrete":
            return rng.integers(0, 3, (n, p)).astype(float)
        case "duplicated":
            return X[rng.integers(0, 5, n)]
    return X


class Workload:
    """Data, made when first needed, and each library's way to the indices of their neighbours."""

    def __init__(self, kind: str, n: int, m: int, p: int, k: int, metric: str, ctx: Context):
        n, m = (size if ctx.on_gpu else size // SMALLER_ON_CPU for size in (n, m))
        self.ctx, self.slow = ctx, min(SLOW_QUERIES, m // TILE_QUERIES * TILE_QUERIES)
        self.kind, self.n, self.m, self.p, self.k, self.metric = kind, n, m, p, k, metric
        self.power = {"euclidean": 2, "manhattan": 1}[metric]

    @functools.cached_property
    def data(self) -> list[Any]:
        rows = make_rows(self.kind, self.n + self.m, self.p, self.ctx)
        return [rows[: self.n], rows[self.n :]]

    @functools.cached_property
    def narrow(self) -> list[Any]:
        return [rows.astype(np.float32) for rows in self.data]

    @functools.cached_property
    def on_cpu(self) -> Any:
        X, queries = to_host(self.data[0]), to_host(self.data[1][:CPU_QUERIES])
        return kx.neighbors(X, queries, self.k, metric=self.metric, engine="portable")[1]

    def ours(self, m: int | None = None, engine: str = "auto") -> Any:
        X, queries = self.data
        return kx.neighbors(X, queries[:m], self.k, metric=self.metric, engine=engine)[1]

    def torch(self, narrow: bool) -> Any:
        import torch

        X, queries = map(torch.from_dlpack, self.narrow if narrow else self.data)
        tiles = queries[: self.slow].split(TILE_QUERIES)
        found = [torch.cdist(tile, X, self.power).topk(self.k, largest=False)[1] for tile in tiles]
        return torch.cat(found)

    def jax(self) -> Any:
        import jax.numpy as jnp

        X, queries = map(jnp.from_dlpack, (self.narrow[0], self.narrow[1][: self.slow].copy()))
        tiles = queries.reshape(-1, TILE_QUERIES, self.p)
        return _jax_search()(X, tiles, self.k).reshape(-1, self.k).block_until_ready()

    def kd_tree(self) -> Any:
        from cupyx.scipy.spatial import KDTree

        return KDTree(self.data[0]).query(self.data[1], self.k, p=self.power)[1]

    def flashlib(self) -> Any:
        import flashlib
        import torch

        X, queries = map(torch.from_dlpack, self.narrow)
        return flashlib.flash_knn(queries, X, self.k)[1]

    def query_jztree(self) -> Any:
        import jax.numpy as jnp
        from jztree.knn import knn

        X, queries = map(jnp.from_dlpack, self.narrow)
        _, indices = knn.jit(X, k=self.k, part_query=queries)
        return indices.block_until_ready()

    def cuvs(self) -> Any:
        from cuvs.neighbors import brute_force

        found = brute_force.search(brute_force.build(self.narrow[0]), self.narrow[1], self.k)
        return self.ctx.xp.asarray(found[1])

    def agree(self, ours: Any, theirs: Any) -> bool:
        xp = self.ctx.xp
        if not np.array_equal(to_host(ours[:CPU_QUERIES]), self.on_cpu):
            raise AssertionError("The GPU's neighbours differ from the CPU's.")
        return bool(xp.array_equal(ours[: len(theirs)], xp.from_dlpack(theirs)))

    def row(self, headline: float | None) -> Row:
        # name: module, job, and how many queries it answers
        peers: dict[str, tuple[str, Callable[[], Any], int]] = {
            "torch float64": ("torch", lambda: self.torch(False), self.slow),
            "portable": ("knn_xp", lambda: self.ours(TILE_QUERIES, "portable"), TILE_QUERIES),
        }
        if self.ctx.on_gpu and self.p <= TREE_COLUMNS and self.kind == "normal" and self.k <= 100:
            peers["CuPy KDTree"] = ("cupy", self.kd_tree, self.m)
        if headline:
            peers["torch float32"] = ("torch", lambda: self.torch(True), self.slow)
            peers["JAX float32"] = ("jax", self.jax, self.slow)
        if headline and self.ctx.on_gpu:
            peers["FlashLib"] = ("flashlib", self.flashlib, self.m)
            peers["cuVS"] = ("cuvs", self.cuvs, self.m)
        if headline and self.ctx.on_gpu and self.p <= TREE_COLUMNS:
            peers["jz-tree"] = ("jztree", self.query_jztree, self.m)
        name = f"{self.kind} n={self.n:,} m={self.m:,} p={self.p} k={self.k}"
        return Row(
            name + ("" if self.power == 2 else f" {self.metric}"),
            self.ours,
            {name: job for name, (module, job, _) in peers.items() if installed(module)},
            self.agree,
            target=2,
            exact_peers_only=True,
            units={name: m / self.m for name, (_, _, m) in peers.items()},
            sync=waiter(self.ctx),
            seconds=headline if self.ctx.on_gpu else None,
        )


@functools.cache
def _jax_search() -> Any:
    import jax

    def search(X: Any, tiles: Any, k: int) -> Any:
        halves = (X * X).sum(axis=1) / 2

        def nearest(tile: Any) -> Any:
            return jax.lax.top_k(jax.numpy.matmul(tile, X.T, precision="highest") - halves, k)[1]

        return jax.lax.map(nearest, tiles)

    return jax.jit(search, static_argnums=2)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    ctx = Context.named(options.backend)
    for shape in [*HEADLINES, *SWEEP]:
        yield Workload(*shape, ctx).row(HEADLINES.get(shape))
