"""Default calls on a table that is on a GPU: validation, resampling, estimators and an index."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import knn_xp as kx
from bench.harness import Row
from bench.suites.gpu_search import SMALLER_ON_CPU, installed, waiter
from knn_xp.backend import Context, to_host
from knn_xp.estimators import KNeighborsClassifier, KNeighborsRegressor, LinearRegression

ALPHAS = (0.1, 10.0, 1000.0)
MAX_K = 30
RESAMPLES = 1000
# PyTorch holds the distances of this many queries at once.
TILE_QUERIES = 1000


class Table:
    """Rows, targets and queries, on the host and on the device, made when first needed."""

    def __init__(self, n: int, p: int, query_count: int, ctx: Context) -> None:
        divisor = 1 if ctx.on_gpu else SMALLER_ON_CPU
        self.n = n // divisor
        self.p = p
        self.query_count = max(1, query_count // divisor)
        self.ctx = ctx

    @functools.cached_property
    def on_host(self) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(0)
        X = rng.normal(size=(self.n, self.p))
        y = np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=self.n)
        return X, y, rng.normal(size=(self.query_count, self.p))

    @functools.cached_property
    def on_device(self) -> tuple[Any, ...]:
        return tuple(self.ctx.asarray(array) for array in self.on_host)

    def build_row(
        self,
        name: str,
        job: Callable[..., Any],
        torch_job: Callable[..., Any] | None = None,
        torch_fraction: float = 1,
    ) -> Row:
        """`job(X, y, queries)` runs on the device and on the CPU, whose answers must agree.

        `torch_job` may do a `torch_fraction` of the work, in which case its answer is not compared.
        """

        def run_torch() -> Any:
            import torch

            answer = torch_job(*map(torch.from_dlpack, self.on_device))
            return answer.cpu().numpy() if torch_fraction == 1 else None

        def is_close(ours: Any, theirs: Any) -> bool | None:
            if theirs is None:
                return None
            return np.allclose(to_host(ours), theirs, rtol=1e-9, atol=1e-12)

        peers = {"CPU": lambda: job(*self.on_host)}
        if torch_job and installed("torch"):
            peers["torch"] = run_torch
        return Row(
            f"{name}, n={self.n:,} p={self.p}",
            lambda: job(*self.on_device),
            peers,
            is_close,
            target=2,
            units={"torch": torch_fraction},
            sync=waiter(self.ctx),
        )


def _compute_cv_errors(model: Any, X: Any, y: Any, queries: Any) -> np.ndarray:
    return kx.cross_validate(X, y, model, progress=False).table()["error"].to_numpy()


def _compute_variances(X: Any, y: Any, queries: Any) -> np.ndarray:
    result = kx.resample(X, y, kx.KNN(range(1, MAX_K + 1)), RESAMPLES, progress=False)
    return result.table()["variance"].to_numpy()


def _predict_targets(X: Any, y: Any, queries: Any) -> Any:
    return KNeighborsRegressor().fit(X, y).predict(queries)


def _predict_probabilities(X: Any, y: Any, queries: Any) -> Any:
    return KNeighborsClassifier().fit(X, y > 0).predict_proba(queries)


def _fit_linear(X: Any, y: Any, queries: Any) -> Any:
    return LinearRegression().fit(X, y).predict(queries)


def _count_within_radius(X: Any, y: Any, queries: Any) -> Any:
    _, _, offsets = kx.within(X, queries, radius=0.05)
    return offsets[1:] - offsets[:-1]


def _average_with_torch(X: Any, y: Any, queries: Any, k: int = 5) -> Any:
    """One tile of queries."""
    import torch

    indices = torch.cdist(queries[:TILE_QUERIES], X).topk(k, largest=False).indices
    return y[indices].cumsum(dim=1)


def _count_with_torch(X: Any, y: Any, queries: Any) -> Any:
    import torch

    return (torch.cdist(queries[:TILE_QUERIES], X) <= 0.05).nonzero()


def _validate_ridge_with_torch(X: Any, y: Any, queries: Any) -> Any:
    import torch

    X = X - X.mean(dim=0)
    y = y - y.mean()
    eigenvalues, eigenvectors = torch.linalg.eigh(X.T @ X)
    rotated = X @ eigenvectors
    inverses = 1 / (eigenvalues[:, None] + X.new_tensor(ALPHAS))
    residuals = y[:, None] - rotated @ (inverses * (y @ rotated)[:, None])
    leverages = 1 / len(y) + rotated.square() @ inverses
    return (residuals / (1 - leverages)).square().mean(dim=0)


def _fit_linear_with_torch(X: Any, y: Any, queries: Any) -> Any:
    import torch

    X_mean = X.mean(dim=0)
    coef = torch.linalg.lstsq(X - X_mean, y[:, None] - y.mean()).solution[:, 0]
    return y.mean() + (queries - X_mean) @ coef


def _build_single_query_row(table: Table) -> Row:
    get_index = functools.cache(lambda is_host: kx.Index(get_arrays(is_host)[0]))

    def get_arrays(is_host: bool) -> tuple[Any, ...]:
        return table.on_host if is_host else table.on_device

    def query(X: Any, y: Any, queries: Any) -> Any:
        return get_index(X is table.on_host[0]).query(queries, 10)[1]

    def query_with_torch(X: Any, y: Any, queries: Any) -> Any:
        return (X - queries).square().sum(dim=1).topk(10, largest=False).indices[None]

    return table.build_row("One query on a built index", query, query_with_torch)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    ctx = Context.named(options.backend)
    low_dimensional = Table(n=500_000, p=5, query_count=100_000, ctx=ctx)
    wide = Table(n=500_000, p=20, query_count=100_000, ctx=ctx)
    spatial = Table(n=1_000_000, p=3, query_count=100_000, ctx=ctx)
    tile_fraction = TILE_QUERIES / low_dimensional.query_count
    yield low_dimensional.build_row(
        f"cross_validate, k=1..{MAX_K}",
        functools.partial(_compute_cv_errors, kx.KNN(range(1, MAX_K + 1))),
        functools.partial(_average_with_torch, k=MAX_K + 1),
        torch_fraction=TILE_QUERIES / low_dimensional.n,
    )
    yield wide.build_row(
        "cross_validate, Ridge",
        functools.partial(_compute_cv_errors, kx.Ridge(ALPHAS)),
        _validate_ridge_with_torch,
    )
    yield Table(n=5000, p=5, query_count=1, ctx=ctx).build_row("resample, kNN", _compute_variances)
    yield low_dimensional.build_row(
        "KNeighborsRegressor", _predict_targets, _average_with_torch, tile_fraction
    )
    yield low_dimensional.build_row(
        "KNeighborsClassifier", _predict_probabilities, _average_with_torch, tile_fraction
    )
    yield wide.build_row("LinearRegression", _fit_linear, _fit_linear_with_torch)
    yield spatial.build_row(
        "Radius queries", _count_within_radius, _count_with_torch, tile_fraction
    )
    yield _build_single_query_row(Table(n=1_000_000, p=3, query_count=1, ctx=ctx))
