"""Data sets that strain a sparse regression, and naive fits to compare with."""

import itertools

import numpy as np

from knn_xp.backend import to_host
from knn_xp.models import Training
from tests.backends import BACKENDS


def make_data(kind, seed=0, n=30, p=7):
    """Return X and y. In every kind, y depends on the first three columns and on noise."""
    rng = np.random.default_rng(seed)
    if kind == "wide":
        n = p - 1
    X = rng.normal(size=(n, p)) + 0.7 * rng.normal(size=(n, 1))
    if kind == "correlated":
        X = 1e-2 * X + rng.normal(size=(n, 1))
    elif kind == "duplicates":
        X[:, 3] = X[:, 0]
        X[:, 5] = 1 - X[:, 1]
    elif kind == "collinear":
        X[:, 4] = X[:, 0] + X[:, 1]
        X[:, 5] = (X[:, 1] + X[:, 2]) / 2
    elif kind == "constant":
        X[:, 3] = 0.1
        X[:, 5] = 0.0
    elif kind == "indicators":
        X[:, :4] = np.eye(4)[np.arange(n) % 4]
        X[:, 4:6] = np.eye(2)[rng.permutation(n) % 2]
    elif kind == "integers":
        X = rng.integers(0, 2, size=(n, p)).astype(float)
    y = X[:, :3] @ [2.0, -1.0, 0.5] + rng.normal(size=n)
    if kind == "integers":
        y = np.round(y)
    elif kind == "noiseless":
        y = X[:, :3] @ [2.0, -1.0, 0.5]
    elif kind == "units":
        X = X * 10.0 ** rng.permutation(np.linspace(-6, 6, p))
    elif kind == "far":
        X = np.round(X * 1024) / 1024 + 2.0**30
    return X, y


# These models have no CUDA kernel, so one engine covers CuPy.
SOLVER_BACKENDS = [name for name in BACKENDS if name != "cupy-tuned"]

KINDS = [
    "plain",
    "wide",
    "correlated",
    "duplicates",
    "collinear",
    "constant",
    "indicators",
    "integers",
    "noiseless",
    "units",
    "far",
]


def fit_coefficients(model, X, y, ctx, weights=None):
    """Return the slopes `(settings, p)` of a fit to one target."""
    weights = None if weights is None else ctx.asarray(weights[None])
    data = Training(ctx.asarray(X[None]), ctx.asarray(y[None, :, None]), weights=weights)
    with ctx.active():
        return to_host(model.train(data, ctx).compute_coefficients(ctx))[0, :, 1:, 0]


def centre_columns(values):
    values = values - values[0]
    return values - values.mean(axis=0)


def solve_least_squares(X, y, columns):
    """Return the slopes `(p,)` on `columns` and the residual sum of squares; None if collinear."""
    columns = list(columns)
    X = centre_columns(X)
    y = centre_columns(y)
    coef = np.zeros(X.shape[1])
    if columns:
        norms = np.linalg.norm(X[:, columns], axis=0)
        if norms.min() == 0:
            return None
        solution, _, rank, _ = np.linalg.lstsq(X[:, columns] / norms, y, rcond=1e-10)
        if rank < len(columns):
            return None
        coef[columns] = solution / norms
    return coef, np.sum((y - X @ coef) ** 2)


def fit_stepwise_naively(X, y):
    """Return the slopes `(p + 1, p)` of each size, by trying every column at every step."""
    chosen = []
    coef, total = solve_least_squares(X, y, chosen)
    min_rss = total
    path = [coef]
    for _ in range(X.shape[1]):
        best_column = None
        for column in range(X.shape[1]):
            solution = solve_least_squares(X, y, [*chosen, column])
            if solution is not None and solution[1] < min_rss - 1e-12 * total:
                coef, min_rss = solution
                best_column = column
        if best_column is not None:
            chosen.append(best_column)
        path.append(coef)
    return np.array(path)


def enumerate_best_subsets(X, y):
    """Return the slopes `(p + 1, p)` and the residual sums of squares of the best subsets."""
    p = X.shape[1]
    best = solve_least_squares(X, y, [])
    total = best[1]
    path = [best]
    for size in range(1, p + 1):
        for columns in itertools.combinations(range(p), size):
            solution = solve_least_squares(X, y, columns)
            if solution is not None and solution[1] < best[1] - 1e-12 * total:
                best = solution
        path.append(best)
    return tuple(map(np.array, zip(*path, strict=True)))


def measure_kkt_violation(X, y, coef, alphas, *, scale=False):
    """Return the largest violation of the lasso's optimality conditions, as a correlation."""
    X = centre_columns(X)
    y = centre_columns(y)
    deviations = np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
    bounds = np.asarray(alphas)[:, None] * (deviations if scale else 1)
    gradients = (y - coef @ X.T) @ X / len(y)
    excess = np.where(coef == 0, abs(gradients) - bounds, abs(gradients - bounds * np.sign(coef)))
    return np.max(excess / deviations) / y.std()
