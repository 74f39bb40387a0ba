"""Time and memory at ten times the rows, points or settings, for every model and kind of study.

Each figure is the time's growth, then the peak of traced memory in MB beyond the outputs and one
copy of the data. Time may grow as the work does, and by half as much again for sorting and caches.
"""

import time
import tracemalloc
from functools import partial

import numpy as np

import knn_xp as kx
from bench.harness import Check
from bench.suites.memory import MB, size_of

BUDGET, SLACK = 32, 1.5
SIZES = {"rows": 300, "points": 200, "settings": 4}
LIMITS = {"memory_mb": BUDGET, "threads": 1, "engine": "tuned", "progress": False}


def knn(count, **options):
    """The largest k is the same for any count, so that only the settings grow."""
    return kx.KNN(np.linspace(40, 1, count).round().astype(int), **options)


def spread(model, low, high, **options):
    return lambda count: model(np.geomspace(low, high, count), **options)


# From the count of settings, and with the number of features and the loss.
MODELS = {
    "kNN": (knn, 3, None),
    "kNN, one feature": (knn, 1, None),
    "kNN, scaled": (partial(knn, scale=True), 3, None),
    "kNN, distance weights": (partial(knn, weights="distance"), 3, None),
    "kNN, Gaussian weights": (partial(knn, weights="gaussian"), 3, None),
    "kNN, medians": (knn, 3, "absolute"),
    "kNN, classes": (knn, 2, "zero_one"),
    "Linear": (lambda count: kx.Linear(columns=range(41 - count, 41)), 40, None),
    "Ridge": (spread(kx.Ridge, 0.01, 100), 10, None),
    "Spline, df": (lambda count: kx.Spline(range(42 - count, 42)), 1, None),
    "Spline, penalty": (lambda count: kx.Spline(penalty=np.geomspace(1e-5, 1, count)), 1, None),
    "Partition": (lambda count: kx.Partition(range(41 - count, 41)), 2, None),
    "NadarayaWatson": (spread(kx.NadarayaWatson, 0.1, 1), 3, None),
    "LocalLinear": (spread(kx.LocalLinear, 0.1, 1), 3, None),
    "LocalPolynomial": (spread(kx.LocalPolynomial, 0.1, 1), 1, None),
    "Tuned kNN": (lambda count: kx.Tuned(knn(count)), 3, None),
    "Tuned Ridge": (lambda count: kx.Tuned(kx.Ridge(np.geomspace(0.01, 100, count))), 10, None),
}
# These weigh every row for every other in a cross-validation.
PAIRWISE = ("NadarayaWatson", "LocalLinear", "LocalPolynomial")


def simulation(problem, model, loss, rows, points, **options):
    return partial(kx.simulate, problem, model, rows, 32, at=points, loss=loss, **options), 0


def resampling(problem, model, loss, rows, points):
    (X, y), test = problem.sample(2 * rows), problem.sample(points, seed=1)
    return partial(kx.resample, X, y, model, 16, test=test, loss=loss), X.nbytes


def validation(problem, model, loss, rows, points, cv):
    X, y = problem.sample(rows)
    return partial(kx.cross_validate, X, y, model, cv=cv, loss=loss), X.nbytes


KINDS = {
    "simulate": simulation,
    "measures": partial(simulation, measures=["optimism", "cv_error"]),
    "resample": resampling,
    "5 folds": partial(validation, cv=5),
    "leave-one-out": partial(validation, cv="loo"),
}


def measured(kind, name, rows, points, settings):
    """The seconds and the megabytes."""
    model, p, loss = MODELS[name]
    problem = kx.problems.mixture() if loss == "zero_one" else kx.problems.cubic(p)
    job, prepared = KINDS[kind](problem, model(settings), loss, rows, points)
    job(**LIMITS)
    start = time.process_time()
    job(**LIMITS)
    seconds = time.process_time() - start
    tracemalloc.start()
    outputs, peak = size_of(job(**LIMITS)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, (peak - outputs - prepared) / MB


def check(kind, name):
    (usual, _), met, figures = measured(kind, name, **SIZES), True, []
    holds_out = kind not in ("simulate", "resample")
    for axis, size in SIZES.items():
        if axis != "points" or kind in ("simulate", "measures", "resample"):
            seconds, peak = measured(kind, name, **SIZES | {axis: 10 * size})
            work = 100 if axis == "rows" and holds_out and name in PAIRWISE else 10
            met &= seconds <= SLACK * work * usual and peak <= BUDGET
            figures.append(f"{axis} {seconds / usual:4.1f}x, {peak:2.0f}")
    return met, "; ".join(figures)


def rows(options):
    for kind in KINDS:
        for name in MODELS:
            # The first would tune again for each row, and the second weigh pairs in each replicate.
            if not (kind == "leave-one-out" and "Tuned" in name) and not (
                kind == "measures" and name in PAIRWISE
            ):
                yield Check(f"{kind}: {name}", partial(check, kind, name))
