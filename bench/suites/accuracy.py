"""Accuracy for the time spent: how long it takes to bring every row's real error to a target."""

import time
from functools import partial
from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits

import knn_xp as kx
from bench.harness import Check, shown
from bench.suites.studies import SEARCHES

SEEDS, TRIAL_REPLICATES, TARGET = 30, 400, 10
POINTS, USUAL_POINTS = (32, 64, 128, 200, 400), 200
PROBLEMS = kx.problems
BOWL = kx.Problem(lambda X: np.sin(2 * X[:, 0]) + X[:, 0] ** 2 / 2, kx.Normal(), 0.5)
CASES = {
    "cosine_cubic, n 80, k 1..30": (PROBLEMS.cosine_cubic(), 80, np.arange(1, 31)),
    "friedman1, n 200, k 1, 10, 30": (PROBLEMS.friedman1(), 200, np.array([1, 10, 30])),
    "normal features, n 200, k 1, 10, 30": (BOWL, 200, np.array([1, 10, 30])),
}
DEFAULT_STUDIES = {
    "the README's study": (
        PROBLEMS.cosine_cubic(), [kx.KNN(range(1, 31)), kx.Polynomial([0, 1, 2, 6])], 80,
    ),
    "friedman1": (PROBLEMS.friedman1(), kx.KNN([1, 10, 30]), 200),
    "mixture": (PROBLEMS.mixture(), kx.KNN([1, 10, 30]), 200),
}  # fmt: skip


def rows(options):
    for name, study in DEFAULT_STUDIES.items():
        yield Check(f"10,000 replicates: {name}", partial(default_error, study, options.threads))
    for name, case in CASES.items():
        for error in (0.01, 0.002):
            yield Check(f"to {error:.1%}: {name}", partial(time_to, error, *case))


def timed(job, *arguments, **options):
    start = time.perf_counter()
    return job(*arguments, **options), time.perf_counter() - start


def default_error(study, threads):
    """The worst row's median relative error over 20 seeds, and the time beside 200 fixed points."""
    errors, times = [], []
    for seed in range(20):
        run = partial(kx.simulate, *study, 10_000, seed=seed, threads=threads, progress=False)
        (result, renewed), (_, fixed) = timed(run), timed(run, at=200)
        total = result.statistics[result.about["total"]]
        errors.append(total.se / total.value)
        times.append((renewed, fixed))
    worst, (renewed, fixed) = np.median(errors, axis=0).max(), np.min(times, axis=0)
    figures = f"error {worst:.2%} in {shown(renewed)}, {renewed / fixed:.2f}x the time of at=200"
    return worst <= 0.01 and renewed <= 1.5 * fixed, figures


def expert_loop(problem, n, ks, m, search):
    """Each replicate's mse `(replicates, settings)`, at `m` points of its own."""
    rng, law, found = np.random.default_rng(0), problem.features, []
    for _ in range(TRIAL_REPLICATES):
        if isinstance(law, kx.Uniform):
            drawn = rng.uniform(law.low, law.high, (n + m, law.p))
        else:
            drawn = rng.normal(law.mean, law.sd, (n + m, law.p))
        truth = problem.truth(drawn)
        y = truth[:n] + problem.noise_sd * rng.standard_normal(n)
        indices = search(drawn[:n], drawn[n:], int(ks.max()))[1]
        errors = np.cumsum(y[indices], axis=1)[:, ks - 1] / ks - truth[n:, None]
        found.append(np.einsum("ij,ij->j", errors, errors) / m)
    return np.array(found)


def time_to(error, problem, n, ks):
    """On one thread. The loop gets its best search and number of points, and no start-up cost.

    Ours is a whole call with `rtol=error`. If the real spread over seeds is larger than that, the
    time is scaled up to match.
    """
    loops = []
    with threadpool_limits(1):
        for m, (name, search) in product(POINTS, SEARCHES.items()):
            found, seconds = timed(expert_loop, problem, n, ks, m, search)
            needed = np.max(found.std(axis=0) / found.mean(axis=0) / error) ** 2
            loops.append((seconds * needed / TRIAL_REPLICATES, name, m))
    study = partial(kx.simulate, problem, kx.KNN(ks), n, 10**8, rtol=error, threads=1)
    runs = [timed(study, seed=seed, engine="tuned", progress=False) for seed in range(SEEDS)]
    values = np.array([result.statistics["mse"].value for result, _ in runs])
    real = np.max(values.std(axis=0, ddof=1) / values.mean(axis=0))
    ours = np.median([seconds for _, seconds in runs]) * max(1, real / error) ** 2
    theirs, name, m = min(loops)
    usual = min(seconds for seconds, _, points in loops if points == USUAL_POINTS)
    return theirs / ours >= TARGET, (
        f"{shown(ours)} (real error {real:.2%}); loop {shown(theirs)} ({name}, {m} points); "
        f"{theirs / ours:.1f}x (target {TARGET}x); {usual / ours:.1f}x with {USUAL_POINTS} points"
    )
