"""Fit and predict through scikit-learn's interface, with only the import changed."""

from functools import partial

import numpy as np
from scipy.sparse import issparse
from scipy.spatial.distance import cdist
from sklearn import linear_model, neighbors

from bench.harness import Row
from knn_xp import estimators

# Estimator, method, rows, queries, features, classes.
WORKLOADS = [
    ("KNeighborsRegressor", "predict", 100, 1, 4, 3),
    ("KNeighborsClassifier", "predict", 150, 50, 4, 3),
    ("KNeighborsClassifier", "predict_proba", 2_000, 500, 30, 3),
    ("KNeighborsRegressor", "predict", 100_000, 1, 50, 3),
    ("KNeighborsRegressor", "predict", 200_000, 200_000, 3, 3),
    ("KNeighborsClassifier", "predict", 60_000, 5_000, 100, 10),
    ("KNeighborsClassifier", "predict", 20_000, 20_000, 3, 2_000),
    ("KNeighborsClassifier", "predict_proba", 20_000, 20_000, 3, 2_000),
    ("LinearRegression", "predict", 100, 1, 4, 3),
    ("LinearRegression", "predict", 100_000, 10_000, 50, 3),
]
# Estimator or function, method, rows, queries, features, neighbours of a query.
AROUND = [
    ("RadiusNeighborsRegressor", "predict", 150, 50, 4, 10),
    ("RadiusNeighborsRegressor", "predict", 100_000, 20_000, 3, 30),
    ("RadiusNeighborsRegressor", "predict", 20_000, 2_000, 2, 1_000),
    ("RadiusNeighborsClassifier", "predict", 150, 50, 4, 10),
    ("RadiusNeighborsClassifier", "predict", 20_000, 2_000, 50, 30),
    ("RadiusNeighborsClassifier", "predict_proba", 50_000, 10_000, 6, 30),
    ("NearestNeighbors", "radius_neighbors", 100_000, 20_000, 3, 30),
    ("KNeighborsTransformer", "transform", 150, 150, 4, 5),
    ("KNeighborsTransformer", "transform", 10_000, 10_000, 50, 15),
    ("RadiusNeighborsTransformer", "transform", 50_000, 50_000, 2, 20),
    ("kneighbors_graph", "", 50_000, 50_000, 3, 10),
    ("radius_neighbors_graph", "", 10_000, 10_000, 20, 20),
]
ONE_ROW = [
    ("NearestNeighbors", "kneighbors"),
    ("KNeighborsRegressor", "predict"),
    ("KNeighborsClassifier", "predict"),
    ("RadiusNeighborsClassifier", "predict"),
]


def row(name, method, n, m, p, classes, threads):
    rng = np.random.default_rng(0)
    X, y, queries = rng.normal(size=(n, p)), rng.integers(0, classes, n), rng.normal(size=(m, p))
    peer = getattr(linear_model if name == "LinearRegression" else neighbors, name)

    def job(kind, n_jobs):
        return lambda: getattr(kind(n_jobs=n_jobs).fit(X, y), method)(queries)

    label = f"{name.removeprefix('KNeighbors')}.{method} {n:,}×{p} queries={m:,}"
    return Row(
        label + (f" classes={classes:,}" if "Classifier" in name else ""),
        job(getattr(estimators, name), threads),
        {"scikit-learn": job(peer, None), f"with n_jobs={threads}": job(peer, threads)},
        np.allclose,
        target=1,
    )


def prediction(m, p, offset, threads):
    """`predict` alone. Columns far from zero are centred first, which scikit-learn does not do."""
    rng = np.random.default_rng(0)
    X, y = offset + rng.normal(size=(m, p)), rng.normal(size=m)
    ours, peer = (
        partial(module.LinearRegression(n_jobs=threads).fit(X[:5000], y[:5000]).predict, X)
        for module in (estimators, linear_model)
    )
    name = f"LinearRegression.predict alone {m:,}×{p}" + f" near {offset:,}" * bool(offset)
    return Row(name, ours, {"scikit-learn": peer}, np.allclose, target=1)


def radius_for(X, count):
    """A radius that holds about `count` rows, on average."""
    distances = cdist(X[:200], X[-5000:])
    return float(np.quantile(distances, count / len(X)))


def same(ours, theirs):
    if issparse(ours):
        return abs(ours - theirs).max() < 1e-6
    if ours.dtype == object:
        return np.array_equal(np.sort(np.concatenate(ours)), np.sort(np.concatenate(theirs)))
    return np.allclose(ours, theirs, equal_nan=True)


def around(name, method, n, m, p, count, threads):
    """Radius queries and graphs, with about `count` neighbours for each of `m` queries."""
    rng = np.random.default_rng(0)
    X, y = rng.random((n, p)), rng.integers(0, 3, n).astype(float)
    queries = X + 0 if m == n else X[:m] + 1e-3  # none is without a neighbour
    size = {"radius": radius_for(X, count)} if "adius" in name + method else {"n_neighbors": count}
    options = {"weights": "distance"} if method == "predict_proba" else {}
    asked = {"return_distance": False} if method == "radius_neighbors" else {}

    def job(library, n_jobs):
        make = partial(getattr(library, name), **size, **options, n_jobs=n_jobs)
        if not method:
            return partial(make, X, mode="distance")
        return lambda: getattr(make().fit(X, y), method)(queries, **asked)

    return Row(
        f"{name}{'.' * bool(method)}{method} {n:,}×{p} queries={m:,} neighbours={count:,}",
        job(estimators, threads),
        {"scikit-learn": job(neighbors, None), f"with n_jobs={threads}": job(neighbors, threads)},
        same,
        target=2 if n > 1000 else 1,
    )


def one_row(name, method, threads):
    """A call for one query, on a fitted estimator."""
    rng = np.random.default_rng(0)
    X, y = rng.random((100_000, 3)), rng.integers(0, 3, 100_000)
    size = {"radius": radius_for(X, 30)} if "Radius" in name else {}
    ours, peer = (
        partial(
            getattr(getattr(module, name)(**size, n_jobs=n_jobs).fit(X, y), method), X[:1] + 0.01
        )
        for module, n_jobs in ((estimators, threads), (neighbors, None))
    )
    return Row(
        f"{name}.{method} alone, one row", ours, {"scikit-learn": peer}, np.allclose, target=1
    )


def rows(options):
    for workload in WORKLOADS:
        yield row(*workload, options.threads)
    for workload in AROUND:
        yield around(*workload, options.threads)
    for call in ONE_ROW:
        yield one_row(*call, options.threads)
    for shape in [(200_000, 50, 0), (200_000, 50, 1000), (2_000_000, 3, 0)]:
        yield prediction(*shape, options.threads)
