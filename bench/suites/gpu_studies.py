"""Studies and batched fits on a GPU, drawing included. Ours are also checked on the CPU."""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import knn_xp as kx
from bench.harness import Row
from bench.suites.gpu_search import SMALLER_ON_CPU, installed, waiter
from knn_xp.backend import Context, to_host

# replicates, n, p, points, largest k, and the target on an H100 in seconds
SHAPES = [(100_000, 1000, 10, 100, 100, 0.1), (1_000_000, 80, 1, 100, 30, 0.05)]
NOISE_SD, DEGREES = 0.5, (0, 1, 2, 6)
# Rivals do `BLOCKS` blocks of this many distances, and their time is scaled.
BLOCK_CELLS, BLOCKS, CPU_REPLICATES = 2 * 10**8, 5, 64


def truth(x: Any, xp: Any) -> Any:
    return xp.cos(10 * x) + (4 * x * x - 5) * x


@dataclass(frozen=True)
class Workload:
    """One study. Each way to run it returns the mean squared error of every setting."""

    replicates: int
    n: int
    p: int
    m: int
    model: Any
    ctx: Context

    @property
    def block(self) -> int:
        return min(self.replicates // BLOCKS, BLOCK_CELLS // (self.n * self.m))

    @functools.cached_property
    def points(self) -> np.ndarray:
        return np.random.default_rng(0).uniform(0.05, 0.95, (self.m, self.p))

    def ours(self, replicates: int | None = None, **options: Any) -> np.ndarray:
        problem = kx.Problem(lambda X: truth(X[:, 0], np), kx.Uniform(0, 1, self.p), NOISE_SD)
        study = kx.simulate(
            problem, self.model, self.n, replicates or self.replicates, at=self.points,
            method="sample", progress=False, **{"backend": self.ctx.backend} | options,
        )  # fmt: skip
        return study.table()["mse"].to_numpy()

    def torch(self) -> np.ndarray:
        import torch

        knn = isinstance(self.model, kx.KNN)
        # Powers up to the sixth lose too much in float32.
        dtype = torch.float32 if knn else torch.float64
        kind = {"device": "cuda" if self.ctx.on_gpu else "cpu", "dtype": dtype}
        points, total = torch.tensor(self.points, **kind), 0
        for _ in range(BLOCKS):
            X = torch.rand(self.block, self.n, self.p, **kind)
            y = truth(X[..., 0], torch) + NOISE_SD * torch.randn(self.block, self.n, **kind)
            fits = (_torch_knn if knn else _torch_polynomials)(X, y, points, self.model.values)
            total += (fits - truth(points[:, :1], torch)).square().mean(dim=(0, 1))
        return (total / BLOCKS).cpu().numpy()

    def jax(self) -> np.ndarray:
        import jax

        keys = jax.random.split(jax.random.key(0), BLOCKS)
        return np.asarray(sum(map(self._jax_block, keys)) / BLOCKS)

    @functools.cached_property
    def _jax_block(self) -> Callable[[Any], Any]:
        import jax
        import jax.numpy as jnp

        points, k = jnp.asarray(self.points), max(self.model.values)

        def replicate(key: Any) -> Any:
            features, noise = jax.random.split(key)
            X = jax.random.uniform(features, (self.n, self.p))
            y = truth(X[:, 0], jnp) + NOISE_SD * jax.random.normal(noise, (self.n,))
            _, nearest = jax.lax.top_k(-((points[:, None] - X) ** 2).sum(axis=2), k)
            fits = y[nearest].cumsum(axis=1) / jnp.arange(1, k + 1)
            return ((fits - truth(points[:, :1], jnp)) ** 2).mean(axis=0)

        return jax.jit(lambda key: jax.vmap(replicate)(jax.random.split(key, self.block)).mean(0))

    @functools.cached_property
    def matches_cpu(self) -> bool:
        on_cpu = self.ours(CPU_REPLICATES, backend="numpy", engine="portable")
        return np.allclose(self.ours(CPU_REPLICATES), on_cpu, rtol=1e-9, atol=0)

    def agree(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        """Rivals draw other numbers, so they agree only within their Monte Carlo error."""
        if not self.matches_cpu:
            raise AssertionError("The GPU's study differs from the CPU's.")
        return np.allclose(ours, theirs, rtol=0.05)

    def row(self, name: str, target: float | None, seconds: float | None = None) -> Row:
        peers = {"portable": lambda: self.ours(self.block, engine="portable")}
        peers |= {"torch": self.torch} if installed("torch") else {}
        peers |= {"JAX": self.jax} if installed("jax") and isinstance(self.model, kx.KNN) else {}
        share = self.block / self.replicates
        return Row(
            f"{self.replicates:,} replicates n={self.n:,} p={self.p} {name}",
            self.ours,
            peers,
            self.agree,
            target,
            units={"portable": share, "torch": BLOCKS * share, "JAX": BLOCKS * share},
            sync=waiter(self.ctx),
            seconds=seconds if self.ctx.on_gpu else None,
        )


def _torch_knn(X: Any, y: Any, points: Any, ks: tuple[int, ...]) -> Any:
    import torch

    # cdist is slow for one feature.
    gaps = (points - X.mT).abs() if X.shape[2] == 1 else torch.cdist(points[None], X)
    nearest = gaps.topk(max(ks), largest=False)[1]
    values = y.gather(1, nearest.flatten(1)).view_as(nearest)
    return values.cumsum(dim=2) / torch.arange(1, max(ks) + 1, device=X.device)


def _torch_polynomials(X: Any, y: Any, points: Any, degrees: tuple[int, ...]) -> Any:
    import torch

    A, B = (torch.linalg.vander(2 * x[..., 0] - 1, N=max(degrees) + 1) for x in (X, points))
    gram, moments = A.mT @ A, A.mT @ y[..., None]
    fits = [
        torch.linalg.solve(gram[:, : d + 1, : d + 1], moments[:, : d + 1])[..., 0] @ B[:, : d + 1].T
        for d in degrees
    ]
    return torch.stack(fits, dim=2)


def _readme(replicates: int, ctx: Context) -> Row:
    def study(count: int, backend: str) -> Any:
        models = [kx.KNN(k=range(1, 31)), kx.Polynomial(DEGREES)]
        result = kx.simulate(kx.problems.cosine_cubic(), models, 80, count, backend=backend)
        return result.table()["mse"].to_numpy()[:30]

    return Row(
        f"{replicates:,} replicates of the README's study",
        functools.partial(study, replicates, ctx.backend),
        {"CPU": functools.partial(study, 2000, "numpy")},
        lambda ours, theirs: np.allclose(ours, theirs, rtol=0.05),
        units={"CPU": 2000 / replicates},
        seconds=0.1 if ctx.on_gpu else None,
    )


def _batched_fits(batch: int, n: int, p: int, ctx: Context) -> Row:
    xp = ctx.xp

    @functools.cache
    def data() -> tuple[Any, Any]:
        rng = xp.random.default_rng(0)
        return rng.standard_normal((batch, n, p)), rng.standard_normal((batch, n))

    def on_cpu() -> Any:
        return kx.lstsq(*(to_host(a[:1000]) for a in data()), intercept=False).coef

    def by_torch() -> Any:
        import torch

        X, y = map(torch.from_dlpack, data())
        return xp.from_dlpack(torch.linalg.lstsq(X, y[..., None]).solution[..., 0])

    return Row(
        f"{batch:,} least-squares fits n={n} p={p}",
        lambda: kx.lstsq(*data(), intercept=False).coef,
        {"CPU": on_cpu} | ({"torch": by_torch} if installed("torch") else {}),
        lambda ours, theirs: bool(xp.allclose(ours[: len(theirs)], xp.asarray(theirs))),
        units={"CPU": 1000 / batch},
        sync=waiter(ctx),
    )


def rows(options: argparse.Namespace) -> Iterator[Row]:
    ctx = Context.named(options.backend)
    smaller = 1 if ctx.on_gpu else SMALLER_ON_CPU
    for replicates, *shape, k, seconds in SHAPES:
        study = Workload(replicates // smaller, *shape, kx.KNN(k=range(1, k + 1)), ctx)
        yield study.row(f"k=1..{k}", 2, seconds)
    study = Workload(1_000_000 // smaller, 80, 1, 100, kx.Polynomial(DEGREES), ctx)
    yield study.row("degrees 0, 1, 2, 6", None)
    yield _readme(1_000_000 // smaller, ctx)
    yield _batched_fits(100_000 // smaller, 80, 5, ctx)
