"""Whole processes on an empty kernel cache, against scikit-learn and against a warm cache."""

import json
import subprocess
import tempfile
from functools import partial

from bench.harness import Check, Row, shown
from bench.suites.commands import python

# Fit on 80% of the rows, and score the rest.
SCORE = """
import importlib, json, sys, numpy as np
library, (n, p, filled, options) = importlib.import_module(sys.argv[1]), json.loads(sys.argv[2])
rng = np.random.default_rng(0)
X = rng.normal(size=(n, filled))
y = X[:, 0] + rng.normal(size=n)
X, cut = X if filled == p else X @ rng.normal(size=(filled, p)), n * 4 // 5
print(library.KNeighborsRegressor(**options).fit(X[:cut], y[:cut]).score(X[cut:], y[cut:]))
"""
STUDY = """
import knn_xp as kx
models = [kx.KNN(k=range(1, 31)), kx.Polynomial(degree=[0, 1, 2, 6])]
study = kx.simulate(kx.problems.cosine_cubic(), models, n=80, replicates=10_000)
print(study.engine, f"{study.best.error:.9f}")
"""
SERVICE = """
import pickle, sys, time, numpy as np
from knn_xp.estimators import KNeighborsRegressor
X = np.random.default_rng(0).normal(size=(int(sys.argv[1]), int(sys.argv[2])))
model = pickle.loads(pickle.dumps(KNeighborsRegressor().fit(X, X[:, 0])))
times, end = [], time.perf_counter() + float(sys.argv[3])
while (start := time.perf_counter()) < end:
    model.predict(X[len(times) % len(X)][None] + 0.1)
    times.append(time.perf_counter() - start)
print(max(times[1:]), np.median(times[:20]), np.median(times[-20:]))
"""
# Rows, features, the dimensions that they fill, and the estimator's options.
SCRIPTS = [
    (50_000, 30, 30, {}), (200_000, 3, 3, {}), (60_000, 200, 200, {}), (500_000, 1, 1, {}),
    (100_000, 8, 8, {"n_neighbors": 20}), (300_000, 12, 3, {}), (1_000_000, 2, 2, {}),
    (30_000, 20, 20, {"p": 1}), (30_000, 100, 100, {"metric": "cosine"}),
]  # fmt: skip


def cold(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        return python(*arguments, NUMBA_CACHE_DIR=cache)


def runs_until_tuned():
    with tempfile.TemporaryDirectory() as cache:
        for run in range(1, 22):
            if "numba" in python("-c", STUDY, stderr=subprocess.DEVNULL, NUMBA_CACHE_DIR=cache):
                return True, f"run {run} is tuned (target: by run 21)"
    return False, "no run is tuned"


def service(start, *arguments):
    longest, first, last = map(float, start("-c", SERVICE, *arguments).split())
    return longest <= 0.25, f"longest {shown(longest)}; from {shown(first)} to {shown(last)} each"


def rows(options):
    for script in SCRIPTS:
        (n, p, filled, given), shape = script, json.dumps(script)
        name = (
            f"{n:,} x {p}" + f" in {filled} dimensions" * (filled < p) + f" {given}" * bool(given)
        )
        ours = partial(cold, "-c", SCORE, "knn_xp.estimators", shape)
        parallel = json.dumps([*script[:3], given | {"n_jobs": options.threads}])
        peers = {"scikit-learn": partial(python, "-c", SCORE, "sklearn.neighbors", parallel)}
        yield Row(name, ours, peers, lambda a, b: abs(float(a) - float(b)) < 1e-6, 0.8)
    ours, peers = partial(cold, "-c", STUDY), {"warm cache": partial(python, "-c", STUDY)}
    yield Row("the README's study", ours, peers, lambda a, b: a.split()[1] == b.split()[1], 0.4)
    yield Check("the README's study, repeated", runs_until_tuned)
    for n, p in [(100_000, 8), (1_000_000, 64)]:
        yield Check(f"one-row requests, {n:,} x {p}, empty cache", partial(service, cold, n, p, 45))
        yield Check(f"one-row requests, {n:,} x {p}, warm cache", partial(service, python, n, p, 8))
