"""Other libraries' arrays and tables, beside the same work on NumPy arrays."""

import importlib.util
from functools import partial

import numpy as np

import knn_xp as kx
from bench.harness import Row
from knn_xp.estimators import KNeighborsRegressor

TARGET = round(1 / 1.2, 2)
JOBS = {
    "neighbors": lambda X, y: kx.neighbors(X, k=5)[1],
    "estimator": lambda X, y: KNeighborsRegressor().fit(X, y).predict(X),
    "lstsq": lambda X, y: kx.lstsq(X, y).coef,
}


def converted(library, X, y):
    module, columns = importlib.import_module(library), {f"x{j}": x for j, x in enumerate(X.T)}
    if library == "pyarrow":
        return module.table(columns), module.array(y)
    if library in ("pandas", "polars"):
        return module.DataFrame(columns), module.Series(y)
    return module.asarray(X), module.asarray(y)


def same(ours, theirs):
    return np.allclose(np.asarray(ours), theirs, rtol=1e-4)


def rows(options):
    rng = np.random.default_rng(0)
    for library in ("torch", "jax.numpy", "pandas", "polars", "pyarrow"):
        if not importlib.util.find_spec(library.partition(".")[0]):
            continue
        for (name, job), shape in zip(
            JOBS.items(), [(200_000, 3)] * 2 + [(500_000, 20)], strict=True
        ):
            X, y = (rng.standard_normal(size, np.float32) for size in (shape, shape[0]))
            ours, peers = partial(job, *converted(library, X, y)), {"NumPy": partial(job, X, y)}
            yield Row(f"{name}, {shape[0]:,} x {shape[1]}, {library}", ours, peers, same, TARGET)
