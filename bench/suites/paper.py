"""The small paper of examples/14 without its tree, against scikit-learn and joblib.

Both sides tune in every replicate, and measure at the same mean number of points. They draw
different random numbers, so their errors agree only to within the Monte Carlo error.
"""

from itertools import product

import numpy as np
from joblib import Parallel, delayed
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor

import knn_xp as kx
from bench.harness import Row
from knn_xp.studies.monte_carlo.shared_spans import list_shared_spans

SIZES, FACTORS = [25, 50, 100, 200], {"noise": [0.5, 2], "rho": [0, 0.8]}
KS, ALPHAS = np.arange(1, 21), [0.1, 1, 3, 10, 30, 100]
BATCH_POINTS, SHARED_POINTS = 128, 64


def rows(options):
    yield study("loo", 100, 100, by_leave_one_out, options.threads)
    yield study("loo", 1000, 200, by_leave_one_out, options.threads)
    yield study(5, 100, 4, by_grid_search, options.threads)


def truth(X):
    return X[:, 0] + X[:, 1] + abs(2 * X[:, 2])


def covariance(rho):
    return rho ** abs(np.arange(5) - np.arange(5)[:, None])


def study(cv, replicates, peers_replicates, method, threads):
    shared_count = sum(map(len, list_shared_spans(range(replicates))))
    point_count = BATCH_POINTS + SHARED_POINTS * shared_count // replicates

    def problem(noise, rho):
        return kx.Problem(truth, kx.Normal(cov=covariance(rho)), noise)

    def ours():
        models = [kx.Tuned(kx.KNN(KS), cv=cv), kx.Tuned(kx.Ridge(ALPHAS), cv=cv)]
        options = {"factors": FACTORS, "replicates": replicates, "threads": threads}
        table = kx.sweep(problem, models, SIZES, **options).table()
        return table.mse.to_numpy(), table.mse_se.to_numpy()

    def peer():
        cells = product(*FACTORS.values(), SIZES)
        jobs = (delayed(cell)(method, peers_replicates, point_count, *levels) for levels in cells)
        errors = np.hstack(Parallel(n_jobs=threads)(jobs))
        return errors.mean(axis=0), errors.std(axis=0, ddof=1) / np.sqrt(peers_replicates)

    def agree(a, b):
        return np.median(abs(a[0] - b[0]) / np.hypot(a[1], b[1])) < 1.5

    name, units = f"scikit-learn {method.__name__.replace('_', ' ')}", peers_replicates / replicates
    title = f"16 cells of {replicates:,} replicates, cv={cv}"
    return Row(title, ours, {name: peer}, agree, 10, units={name: units})


def cell(method, replicates, point_count, noise, rho, n):
    """The mean squared error `(replicates, 2)` of kNN and ridge, against the truth."""
    rng = np.random.default_rng([n, int(10 * noise), int(10 * rho)])
    root, errors = np.linalg.cholesky(covariance(rho)).T, []
    for _ in range(replicates):
        X, points = (rng.standard_normal((count, 5)) @ root for count in (n, point_count))
        y = truth(X) + noise * rng.standard_normal(n)
        errors.append([np.mean((fit.predict(points) - truth(points)) ** 2) for fit in method(X, y)])
    return np.array(errors)


def by_leave_one_out(X, y):
    """As an expert would write it: one search serves every k, and RidgeCV needs no refits."""
    knn = KNeighborsRegressor(KS[-1], algorithm="brute").fit(X, y)
    held_out = y[knn.kneighbors(return_distance=False)].cumsum(axis=1) / KS
    knn.n_neighbors = KS[np.argmin(np.mean((held_out - y[:, None]) ** 2, axis=0))]
    return knn, RidgeCV(ALPHAS).fit(X, y)


def by_grid_search(X, y):
    """As scikit-learn's guide would have it."""
    grids = [(KNeighborsRegressor(), {"n_neighbors": KS}), (Ridge(), {"alpha": ALPHAS})]
    return [GridSearchCV(*grid, scoring="neg_mean_squared_error").fit(X, y) for grid in grids]
