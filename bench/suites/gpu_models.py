"""A default study of each model on a GPU, beside batched PyTorch and two CPU cores."""

import argparse
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import stdtrit

import knn_xp as kx
from bench.harness import Row
from bench.suites.gpu_search import installed, waiter
from knn_xp.backend import Context
from knn_xp.models import Model
from knn_xp.models.fixed_basis import list_basis_terms
from knn_xp.models.losses import Loss
from knn_xp.studies.monte_carlo.points import SAMPLING_VERSION, choose_schedules

ALPHAS = tuple(np.geomspace(0.01, 100, 10).tolist())
BANDWIDTHS = tuple(np.geomspace(0.05, 0.3, 8).tolist())
BINS = (2, 4, 8, 16)
DEGREES = (0, 1, 2, 3)
LASSO_ALPHAS = tuple(np.geomspace(0.3, 3e-4, 50).tolist())
MEDIAN_KS = (1, 3, 5, 9, 15, 25)
# PyTorch runs `TORCH_BLOCKS` blocks of at most this many values, and its time is scaled.
TORCH_BLOCK_VALUES = 2 * 10**8
TORCH_BLOCKS = 4
# The CPU runs this fraction of the replicates, and its time is scaled.
CPU_FRACTION = 0.02
CHECKED_REPLICATES = 40


@dataclass(frozen=True)
class Workload:
    """One study. Each way to run it returns the expected loss of every setting.

    `torch_function` names a function of `bench.torch_models`, which gets `torch_options`.
    """

    name: str
    problem: kx.Problem
    model: Any
    n: int
    replicates: int
    torch_function: str | None
    torch_options: dict[str, Any] = field(default_factory=dict)
    torch_dtype: str = "float64"
    loss: str | None = None

    def run_study(self, replicates: int, **options: Any) -> np.ndarray:
        study = kx.simulate(
            self.problem, self.model, self.n, replicates, loss=self.loss, progress=False, **options
        )
        is_squared = study.about["loss"] == "squared"
        return study.table()["epe" if is_squared else "error"].to_numpy()

    @functools.cached_property
    def feature_count(self) -> int:
        return self.problem.sample(2)[0].shape[1]

    @functools.cached_property
    def point_count(self) -> int:
        """The new points that knn_xp averages over. Its shared points come on top.

        A fixed basis needs none, so its peer gets the points of the earlier schedule.
        """
        loss = Loss.checked(self.loss, labelled=self.problem.classifies)
        p = self.feature_count
        has_basis = isinstance(self.model, Model) and list_basis_terms(self.model, p) is not None
        version = 1 if has_basis else SAMPLING_VERSION
        return choose_schedules(self.problem.law, self.n, p, loss, version=version)[0].points

    def get_torch_block_size(self, replicates: int) -> int:
        values = (self.n + self.point_count) * max(self.n, self.feature_count)
        return max(1, min(replicates // TORCH_BLOCKS, TORCH_BLOCK_VALUES // values))

    def run_torch(self, block_size: int, device: str) -> np.ndarray:
        import torch

        from bench import torch_models

        predict = getattr(torch_models, self.torch_function)
        shape = (block_size, self.n + self.point_count, self.feature_count)
        dtype = getattr(torch, self.torch_dtype)
        total = 0
        for _ in range(TORCH_BLOCKS):
            X, y = _draw_with_torch(self.problem, shape, dtype, device)
            X_train, queries = X[:, : self.n], X[:, self.n :]
            predictions = predict(X_train, y[:, : self.n], queries, **self.torch_options)
            errors = predictions - y[:, self.n :, None]
            losses = errors.abs() if self.loss == "absolute" else errors.square()
            total += losses.mean(dim=(0, 1))
        return (total / TORCH_BLOCKS).cpu().numpy()

    def build_row(self, ctx: Context) -> Row:
        replicates = self.replicates if ctx.on_gpu else self.replicates // 100
        cpu_replicates = max(2, int(replicates * CPU_FRACTION))
        block_size = self.get_torch_block_size(replicates)
        peers = {"2 CPU cores": functools.partial(self.run_study, cpu_replicates, threads=2)}
        if self.torch_function and installed("torch"):
            device = "cuda" if ctx.on_gpu else "cpu"
            peers["torch"] = functools.partial(self.run_torch, block_size, device)

        @functools.cache
        def check_against_cpu() -> None:
            expected = self.run_study(CHECKED_REPLICATES, engine="portable")
            actual = self.run_study(CHECKED_REPLICATES, backend=ctx.backend)
            np.testing.assert_allclose(actual, expected, rtol=1e-9)

        def is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
            """Peers run other replicates, so they agree only within their Monte Carlo error."""
            check_against_cpu()
            return np.allclose(ours, theirs, rtol=0.05)

        return Row(
            f"{self.name}, n={self.n} p={self.feature_count}, {replicates:,} replicates",
            functools.partial(self.run_study, replicates, backend=ctx.backend),
            peers,
            is_close,
            target=2,
            units={
                "2 CPU cores": cpu_replicates / replicates,
                "torch": TORCH_BLOCKS * block_size / replicates,
            },
            sync=waiter(ctx),
        )


class CoverageWorkload(Workload):
    """A study of coefficients. Each way to run it returns the coverage of every interval."""

    point_count = 0

    def run_study(self, replicates: int, **options: Any) -> np.ndarray:
        study = kx.simulate(
            self.problem,
            self.model,
            self.n,
            replicates,
            measures=["coef"],
            progress=False,
            **options,
        )
        return study.table(per_coefficient=True)["coverage"].to_numpy()

    def run_torch(self, block_size: int, device: str) -> np.ndarray:
        import torch

        from bench import torch_models

        fit = getattr(torch_models, self.torch_function)
        shape = (block_size, self.n, self.feature_count)
        true_coef = (torch.arange(1 + self.feature_count, device=device) == 1).double()
        quantile = float(stdtrit(self.n - self.feature_count - 1, 0.975))
        total = 0
        for _ in range(TORCH_BLOCKS):
            X, y = _draw_with_torch(self.problem, shape, torch.float64, device)
            coef, errors = fit(X, y, **self.torch_options)
            total += ((coef - true_coef).abs() <= quantile * errors).double().mean(dim=0)
        return (total / TORCH_BLOCKS).cpu().numpy()


def _draw_with_torch(
    problem: kx.Problem, shape: tuple[int, ...], dtype: Any, device: str
) -> tuple[Any, Any]:
    import torch

    if problem.name == "mixture":
        centres = torch.tensor(problem.features.centres, dtype=dtype, device=device)
        components = torch.randint(len(centres), shape[:2], device=device)
        noise = torch.randn(shape, dtype=dtype, device=device)
        labels = (components >= len(centres) // 2).to(dtype)
        return centres[components] + problem.features.sd * noise, labels
    X = torch.empty(shape, dtype=dtype, device=device)
    X.uniform_(-1 if problem.name in ("linear", "cubic") else 0, 1)
    x = X[..., 0]
    match problem.name:
        case "cosine_cubic":
            truth = torch.cos(10 * x) + (4 * x * x - 5) * x
        case "linear":
            truth = x
        case "cubic":
            truth = (x + 1) ** 3 / 2
        case "friedman1":
            wave = 10 * torch.sin(math.pi * x * X[..., 1])
            truth = wave + 20 * (X[..., 2] - 0.5) ** 2 + 10 * X[..., 3] + 5 * X[..., 4]
    return X, truth + problem.noise_sd * torch.randn_like(truth)


def list_knn_workloads() -> list[Workload]:
    curve = kx.problems.cosine_cubic()
    friedman = kx.problems.friedman1(10)
    ks = range(1, 31)
    knn = kx.KNN(ks)
    weighted = kx.KNN(ks, weights="distance")
    scaled = kx.KNN(ks, scale=True)
    # PyTorch searches in float32, which is not exact.
    build = functools.partial(Workload, torch_options={"max_k": 30}, torch_dtype="float32")
    return [
        build("kNN", curve, knn, 80, 1_000_000, "predict_knn"),
        build("kNN", friedman, knn, 200, 100_000, "predict_knn"),
        build("kNN, distance weights", curve, weighted, 80, 500_000, "predict_weighted_knn"),
        build("kNN, scale=True", friedman, scaled, 200, 100_000, "predict_scaled_knn"),
        build("kNN, classes", kx.problems.mixture(), knn, 200, 100_000, "predict_knn_classes"),
        build("Tuned kNN", curve, kx.Tuned(knn), 80, 200_000, "predict_tuned_knn"),
        build(
            "kNN, absolute loss",
            curve,
            kx.KNN(MEDIAN_KS),
            80,
            100_000,
            "predict_knn_medians",
            torch_options={"ks": MEDIAN_KS},
            loss="absolute",
        ),
    ]


def list_least_squares_workloads() -> list[Workload]:
    linear = kx.problems.linear
    ridge = kx.Ridge(ALPHAS)
    alphas = {"alphas": ALPHAS}
    curve = kx.problems.cosine_cubic()
    polynomial = kx.Polynomial(DEGREES)
    degrees = {"degrees": DEGREES}
    robust = kx.Linear(cov="HC3")
    hc3 = {"is_robust": True}
    return [
        Workload("Polynomial", curve, polynomial, 80, 1_000_000, "predict_polynomials", degrees),
        Workload("Linear", linear(5), kx.Linear(), 100, 500_000, "predict_linear"),
        Workload("Linear", linear(20), kx.Linear(), 100, 100_000, "predict_linear"),
        Workload("Linear", linear(100), kx.Linear(), 500, 10_000, "predict_linear"),
        Workload("Ridge", linear(20), ridge, 100, 50_000, "predict_ridge", alphas),
        Workload("Ridge", linear(100), ridge, 200, 5000, "predict_ridge", alphas),
        Workload("Ridge", linear(200), ridge, 100, 5000, "predict_ridge", alphas),
        CoverageWorkload("Coverage", linear(5), kx.Linear(), 100, 500_000, "fit_coefficients"),
        CoverageWorkload("HC3 coverage", linear(20), robust, 100, 100_000, "fit_coefficients", hc3),
    ]


def list_smoother_workloads() -> list[Workload]:
    curve = kx.problems.cosine_cubic()
    bandwidths = {"bandwidths": BANDWIDTHS}
    smoothers = [
        (curve, kx.NadarayaWatson(BANDWIDTHS), 100_000, "predict_nadaraya_watson", bandwidths),
        (curve, kx.LocalLinear(BANDWIDTHS), 100_000, "predict_local_linear", bandwidths),
        (curve, kx.Partition(BINS), 200_000, "predict_partition", {"bins": BINS}),
        (curve, kx.Spline(df=5), 100_000, "predict_natural_spline", {"df": 5}),
        (kx.problems.cubic(2), kx.ThinPlate(0.01), 10_000, "predict_thin_plate", {"penalty": 0.01}),
    ]
    return [
        Workload(type(model).__name__, problem, model, 80, *rest)
        for problem, model, *rest in smoothers
    ]


def list_sparse_regression_workloads() -> list[Workload]:
    """Best subsets have no batched rival but enumeration, so their row has only the CPU."""
    linear = kx.problems.linear
    lasso = kx.Lasso(LASSO_ALPHAS)
    alphas = {"alphas": LASSO_ALPHAS}
    stepwise = kx.ForwardStepwise(range(11))
    return [
        Workload("Lasso", linear(10), lasso, 100, 50_000, "predict_lasso", alphas),
        Workload("Lasso", linear(100), lasso, 500, 2000, "predict_lasso", alphas),
        Workload(
            "Stepwise", linear(10), stepwise, 100, 100_000, "predict_stepwise", {"max_size": 10}
        ),
        Workload("BestSubset", linear(10), kx.BestSubset(range(11)), 100, 20_000, None),
    ]


def rows(options: argparse.Namespace) -> Iterator[Row]:
    ctx = Context.named(options.backend)
    kx.warm_up()  # for the CPU's runs
    workloads = list_knn_workloads() + list_least_squares_workloads() + list_smoother_workloads()
    workloads += list_sparse_regression_workloads()
    for workload in workloads:
        yield workload.build_row(ctx)
