"""`KNNImputer` and `LocalOutlierFactor`, with only the import changed."""

import numpy as np
from sklearn import impute, neighbors

from bench.harness import Row
from knn_xp import estimators

# Rows, features, fraction missing, k, target.
IMPUTER_WORKLOADS = [
    (8_000, 12, 0.08, 30, 10),
    (2_000, 12, 0.4, 5, 1),
    (1_000, 100, 0.95, 5, 1),
    (800, 300, 0.08, 5, 1),
    (150, 4, 0.1, 5, 1),
]
# Rows, features, scikit-learn's algorithm, target. At 10 features its default is not its fastest.
OUTLIER_WORKLOADS = [
    (20_000, 10, "auto", 10),
    (20_000, 10, "brute", 1),
    (30_000, 2, "auto", 1),
    (4_000, 100, "auto", 1),
    (150, 4, "auto", 1),
]


def create_imputer_row(n, p, missing_fraction, k, target, threads, engine="auto"):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    X[rng.random((n, p)) < missing_fraction] = np.nan
    options = {"n_jobs": threads, "engine": engine}
    return Row(
        f"KNNImputer {n:,}×{p} missing={missing_fraction:.0%} k={k} engine={engine}",
        lambda: estimators.KNNImputer(n_neighbors=k, **options).fit_transform(X),
        {"scikit-learn": lambda: impute.KNNImputer(n_neighbors=k).fit_transform(X)},
        np.allclose,
        target=target,
    )


def create_outlier_row(n, p, algorithm, target, threads):
    X = np.random.default_rng(0).normal(size=(n, p))

    def create_job(library, **options):
        return lambda: library.LocalOutlierFactor(**options).fit(X).negative_outlier_factor_

    return Row(
        f"LocalOutlierFactor {n:,}×{p} algorithm={algorithm}",
        create_job(estimators, n_jobs=threads),
        {"scikit-learn": create_job(neighbors, algorithm=algorithm)},
        np.allclose,
        target=target,
    )


def rows(options):
    for workload in IMPUTER_WORKLOADS:
        yield create_imputer_row(*workload, options.threads)
    yield create_imputer_row(1_000, 100, 0.95, 5, 1, options.threads, engine="portable")
    for workload in OUTLIER_WORKLOADS:
        yield create_outlier_row(*workload, options.threads)
