"""`knn-xp doctor`: which back ends and kernels work on this machine."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, philox, to_host
from knn_xp.kernels import cache, registry
from knn_xp.kernels.errors import KernelWarning
from knn_xp.least_squares import lstsq
from knn_xp.models import KNN, LocalLinear
from knn_xp.problems import cosine_cubic, friedman1
from knn_xp.search import neighbors
from knn_xp.studies import simulate

_COMPARED_QUERIES = 8


def run(args: Namespace) -> int:
    """Compare small jobs on each engine with portable NumPy code. Returns 1 if any goes wrong."""
    versions = f"NumPy {version('numpy')}, Numba {version('numba')}"
    print(f"{versions}. Kernels are kept in {cache.get_directory()}.")
    works = _report("CPU kernels", Context.named("numpy", engine="tuned"))
    try:
        gpu = Context.named("cupy", engine="tuned")
    except RuntimeError as error:
        print(f"\nGPU: not available. {error}")
        return int(not works)
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(gpu.device.id)["name"].decode()
    works &= _report(f"Portable code on {card}, CuPy {cupy.__version__}", _portable(gpu))
    works &= _report(f"CUDA kernels on {card}", gpu)
    return int(not works)


def _report(title: str, ctx: Context) -> bool:
    print(f"\n{title}")
    verdicts = []
    for name, job in _JOBS.items():
        print(f"  {name:<28}", end="", flush=True)
        verdicts.append(_verdict(job, ctx))
        print(verdicts[-1])
    return set(verdicts) == {"ok"}


def _verdict(job: Callable[[Context], Array], ctx: Context) -> str:
    try:
        # A kernel that fails its first-use check only warns, and leaves the job to portable code.
        with warnings.catch_warnings(action="error", category=KernelWarning):
            found = to_host(job(ctx))
    except Exception as error:
        return f"FAILED ({type(error).__name__}: {error})"
    expected = job(_portable(Context.of()))
    return "ok" if np.allclose(found, expected, rtol=1e-9, atol=1e-12) else "WRONG ANSWER"


def _portable(ctx: Context) -> Context:
    return replace(ctx, engine="portable")


def _draw(ctx: Context) -> Array:
    generator = kernels.find_kernel(registry.RANDOM, ctx) or philox
    return generator.fill(philox.Request(1, 0, ctx.arange(4), 101, True, 0.0, 1.0), ctx)


def _search(shape: tuple[int, ...], m: int, ctx: Context) -> Array:
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=shape), rng.normal(size=(m, shape[-1]))
    # Only a large search takes the fastest CUDA routes.
    asked = queries if ctx.on_gpu and ctx.engine == "tuned" else queries[:_COMPARED_QUERIES]
    _, indices = neighbors(ctx.asarray(X), ctx.asarray(asked), 5, engine=ctx.engine)
    return indices[..., :_COMPARED_QUERIES, :]


def _study(p: int, ctx: Context) -> Array:
    problem, models = cosine_cubic() if p == 1 else friedman1(p), KNN(k=range(1, 21))
    return simulate(problem, models, 50, 64, at=20, backend=ctx.xp, engine=ctx.engine).table()[
        "mse"
    ]


def _fit(ctx: Context) -> Array:
    rows = ctx.asarray(np.random.default_rng(0).normal(size=(4, 30, 3)))
    return lstsq(rows[..., 1:], rows[..., 0]).coef


def _smooth(ctx: Context) -> Array:
    X = ctx.asarray(np.random.default_rng(0).random((100, 2)))
    return LocalLinear([0.2, 1]).predict(X, X[:, 0] ** 2, X[:20, :], engine=ctx.engine)


_JOBS: dict[str, Callable[[Context], Array]] = {
    "random numbers": _draw,
    "search, few dimensions": partial(_search, (50_000, 3), 50_000),
    "search, many dimensions": partial(_search, (20_000, 64), 5_000),
    "search, batched": partial(_search, (4, 200, 5), 50),
    "study, one feature": partial(_study, 1),
    "study, several features": partial(_study, 5),
    "least squares": _fit,
    "kernel smoothers": _smooth,
}
