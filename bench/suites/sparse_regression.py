"""The lasso against scikit-learn, and stepwise and best subset against batched NumPy.

Studies run on one thread, and their times are for one replicate. Each peer integrates its error
over the features in closed form. scikit-learn stops at its default tolerance; our paths are exact.
"""

import itertools
import warnings
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV, lasso_path
from sklearn.model_selection import KFold
from threadpoolctl import threadpool_limits

import knn_xp as kx
from bench.harness import Row

NONZERO_COUNT = 5
REPLICATES = 1000
PEER_BATCH_SIZE = 50
FOLDS = KFold(10)
ENGINE_SUFFIXES = {"auto": "", "portable": ", before kernels load"}


def create_problem(p):
    return kx.problems.sparse_linear(p, NONZERO_COUNT, correlation=0)


def list_alphas(n, p):
    """Return 50 alphas over the range that glmnet uses by default."""
    return np.geomspace(1.5, 1.5e-3 if n > p else 1.5e-2, 50)


def fit_lasso_paths(alphas, X, y):
    """Return coefficients `(batch, alphas, p)` for centred `X` `(batch, n, p)` and `y`."""
    paths = []
    for rows, targets in zip(X, y, strict=True):
        options = {"precompute": False}
        if rows.shape[0] > rows.shape[1]:
            options = {"precompute": rows.T @ rows, "Xy": rows.T @ targets}
        else:
            rows = np.asfortranarray(rows)
        paths.append(lasso_path(rows, targets, alphas=alphas, check_input=False, **options)[1].T)
    return np.array(paths)


def fit_stepwise_paths(sizes, X, y):
    """Forward selection by the sweep operator, on a batch of Gram matrices."""
    batch, _, p = X.shape
    members = np.arange(batch)
    columns = np.concatenate([X, y[:, :, None]], axis=2)
    table = columns.mT @ columns
    is_chosen = np.zeros((batch, p), bool)
    paths = np.zeros((batch, max(sizes) + 1, p))
    for size in range(1, max(sizes) + 1):
        pivots = np.where(is_chosen, np.inf, np.diagonal(table, axis1=1, axis2=2)[:, :p])
        best = np.argmax(table[:, :p, p] ** 2 / pivots, axis=1)
        row = table[members, best] / pivots[members, best, None]
        table -= table[members, :, best][:, :, None] * row[:, None, :]
        table[members, best] = row
        is_chosen[members, best] = True
        paths[:, size] = table[:, :p, p] * is_chosen
    return paths[:, sizes]


def fit_best_subsets(sizes, X, y):
    """Enumerate the subsets of each size in one batched solve of the normal equations."""
    batch, _, p = X.shape
    members = np.arange(batch)
    gram = X.mT @ X
    moments = (y[:, None, :] @ X)[:, 0]
    paths = np.zeros((batch, len(sizes), p))
    for index, size in enumerate(sizes):
        subsets = np.array(list(itertools.combinations(range(p), size)), int)
        right_sides = moments[:, subsets]
        matrices = gram[:, subsets[:, :, None], subsets[:, None, :]]
        coef = np.linalg.solve(matrices, right_sides[..., None])[..., 0]
        best = np.argmax(np.vecdot(coef, right_sides), axis=1)
        paths[members[:, None], index, subsets[best]] = coef[members, best]
    return paths


def create_study_row(model, peer_name, fit_paths, n, p, *, peer_replicates, target, engine="auto"):
    problem = create_problem(p)
    replicates = REPLICATES if engine == "auto" else peer_replicates
    true_coef = np.arange(p) < NONZERO_COUNT

    def run_study():
        table = kx.simulate(problem, model, n, replicates, threads=1, engine=engine).table()
        return table["mse"].to_numpy(), table["mse_se"].to_numpy()

    def run_loop():
        rng = np.random.default_rng(0)
        errors = []
        with threadpool_limits(1):
            for _ in range(peer_replicates // PEER_BATCH_SIZE):
                X = rng.standard_normal((PEER_BATCH_SIZE, n, p))
                y = X[:, :, :NONZERO_COUNT].sum(axis=2)
                y += problem.noise_sd * rng.standard_normal(y.shape)
                x_mean = X.mean(axis=1, keepdims=True)
                y_mean = y.mean(axis=1, keepdims=True)
                X -= x_mean
                coef = fit_paths(list(model.values), X, y - y_mean)
                intercept = y_mean - np.vecdot(coef, x_mean)
                errors.extend(np.sum((coef - true_coef) ** 2, axis=2) + intercept**2)
        return np.mean(errors, axis=0), np.std(errors, axis=0) / len(errors) ** 0.5

    return Row(
        f"{model.label} study, {len(model.values)} settings, {n} x {p}{ENGINE_SUFFIXES[engine]}",
        run_study,
        {peer_name: run_loop},
        lambda ours, theirs: all(abs(ours[0] - theirs[0]) <= 4.5 * np.hypot(ours[1], theirs[1])),
        target=target,
        units={"ours": replicates, peer_name: peer_replicates},
    )


def create_fit_row(model, peer_name, fit_paths, n, p, threads):
    X, y = create_problem(p).sample(n)

    def run_peer():
        return fit_paths(list(model.values), (X - X.mean(axis=0))[None], (y - y.mean())[None])[0]

    return Row(
        f"{model.label} fit, {len(model.values)} settings, {n:,} x {p:,}",
        lambda: model.fit(X, y, threads=threads).coef,
        {peer_name: run_peer},
        lambda ours, theirs: np.allclose(ours, theirs, atol=0.05),
        target=2,
    )


def create_validation_row(n, p, threads, engine="auto"):
    X, y = create_problem(p).sample(n)
    alphas = list_alphas(n, p)
    options = {"cv": FOLDS, "threads": threads, "engine": engine}
    return Row(
        f"Lasso cross-validation, 10 folds, {n:,} x {p:,}{ENGINE_SUFFIXES[engine]}",
        lambda: kx.cross_validate(X, y, kx.Lasso(alphas), **options).best.error,
        {"LassoCV": lambda: LassoCV(alphas=alphas, cv=FOLDS).fit(X, y).mse_path_.mean(1).min()},
        lambda ours, theirs: np.isclose(ours, theirs, rtol=1e-3),
        target=2 if engine == "auto" else 1,
    )


def rows(options):
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    lasso_peer = ("lasso_path", fit_lasso_paths)
    stepwise_peer = ("sweep operator", fit_stepwise_paths)
    subset_peer = ("enumeration", fit_best_subsets)
    sizes = range(11)
    lasso = kx.Lasso(list_alphas(100, 10))
    study_row = partial(create_study_row, peer_replicates=100, target=2)
    yield study_row(lasso, *lasso_peer, 100, 10, target=20)
    yield study_row(lasso, *lasso_peer, 500, 100, target=3)
    yield study_row(lasso, *lasso_peer, 500, 100, target=1, engine="portable")
    yield study_row(kx.ForwardStepwise(sizes), *stepwise_peer, 100, 10, peer_replicates=1000)
    yield study_row(kx.ForwardStepwise(range(31)), *stepwise_peer, 500, 100)
    yield study_row(kx.BestSubset(sizes), *subset_peer, 100, 10)

    for n, p in [(100, 10), (500, 100), (2000, 500), (100, 1000), (1_000_000, 20)]:
        yield create_fit_row(kx.Lasso(list_alphas(n, p)), *lasso_peer, n, p, options.threads)
    yield create_fit_row(kx.ForwardStepwise(range(31)), *stepwise_peer, 200, 1000, options.threads)
    yield create_fit_row(kx.BestSubset(range(7)), *subset_peer, 100, 20, options.threads)
    for n, p in [(100, 10), (500, 100), (100, 1000), (20_000, 30)]:
        yield create_validation_row(n, p, options.threads)
    yield create_validation_row(730, 61, options.threads, engine="portable")
