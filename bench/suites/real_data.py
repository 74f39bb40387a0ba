"""Choosing k and resampling, against scikit-learn's GridSearchCV and mlxtend."""

from functools import partial

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import knn_xp as kx
from bench.harness import Row

KS = list(range(1, 41))
ROUNDS = 200
ALPHAS = [0.1, 1, 10]


def rows(options):
    for n, p, classify in [(2000, 5, False), (10_000, 10, False), (5000, 30, True)]:
        yield choose_k(*data(n, p, classify), options.threads)
    for score in ("f1", "roc_auc"):
        yield build_score_row(*data(500, 5, classify=True), score, options.threads)
    for n, p in [(230, 6), (20_000, 20)]:
        yield build_tuned_ridge_row(*data(n, p, classify=False), options.threads)
    for n, p, classify in [(500, 5, False), (5000, 10, False), (2000, 30, True)]:
        yield bootstrap(*data(n + n // 3, p, classify), n, options.threads)


def data(n, p, classify):
    X, y = kx.problems.friedman1(p).sample(n)
    return X, (y > np.median(y)).astype(int) if classify else y


def describe(job, n, X, y):
    return f"{job}, n={n}, p={X.shape[1]}" + (", classes" if y.dtype.kind == "i" else "")


def choose_k(X, y, threads):
    classify, cv = y.dtype.kind == "i", KFold(5, shuffle=True, random_state=0)

    def ours():
        loss = "zero_one" if classify else "squared"
        return kx.cross_validate(X, y, kx.KNN(KS), cv=cv, loss=loss, threads=threads).table().error

    def grid_search(algorithm):
        peer = (KNeighborsClassifier if classify else KNeighborsRegressor)(algorithm=algorithm)
        scoring = "accuracy" if classify else "neg_mean_squared_error"
        search = GridSearchCV(
            peer, {"n_neighbors": KS}, cv=cv, scoring=scoring, refit=False, n_jobs=threads
        )
        return classify - search.fit(X, y).cv_results_["mean_test_score"]

    algorithms = ["brute", "kd_tree"] if X.shape[1] < 8 else ["brute"]
    peers = {f"GridSearchCV ({a})": lambda a=a: grid_search(a) for a in algorithms}
    return Row(describe("40 values of k by 5 folds", len(X), X, y), ours, peers, np.allclose, 50)


def build_score_row(X, y, score, threads):
    """Choose k by a score. F1 is pooled here and averaged over folds there, so it is only close."""
    cv = KFold(5, shuffle=True, random_state=0)

    def tune_knn():
        return kx.Tuned(kx.KNN(KS), cv=cv, score=score).fit(X, y, threads=threads).cv_score

    def search_grid():
        grid = {"n_neighbors": KS}
        search = GridSearchCV(KNeighborsClassifier(), grid, cv=cv, scoring=score, n_jobs=threads)
        return search.fit(X, y).best_score_

    return Row(
        describe(f"40 values of k by {score}", len(X), X, y),
        tune_knn,
        {"GridSearchCV": search_grid},
        partial(np.allclose, rtol=0.01),
        50,
    )


def build_tuned_ridge_row(X, y, threads):
    return Row(
        describe("Ridge tuned by leave-one-out", len(X), X, y),
        lambda: kx.Tuned(kx.Ridge(ALPHAS)).fit(X, y, threads=threads).cv_error,
        {"RidgeCV": lambda: -RidgeCV(ALPHAS).fit(X, y).best_score_},
        np.allclose,
        1,
    )


def bootstrap(X, y, n, threads):
    from mlxtend.evaluate import bias_variance_decomp

    classify, train, test = y.dtype.kind == "i", (X[:n], y[:n]), (X[n:], y[n:])

    def ours():
        loss = "zero_one" if classify else "squared"
        result = kx.resample(
            *train, kx.KNN(5), ROUNDS, test=test, scheme="bootstrap", loss=loss, threads=threads
        )
        row = result.table().iloc[0]
        return row.error, row.iloc[3]

    def mlxtend(algorithm):
        peer = (KNeighborsClassifier if classify else KNeighborsRegressor)(algorithm=algorithm)
        loss = "0-1_loss" if classify else "mse"
        return bias_variance_decomp(peer, *train, *test, loss, ROUNDS, random_seed=0)[:2]

    algorithms = ["brute", "kd_tree"] if X.shape[1] < 8 else ["brute"]
    return Row(
        describe(f"bootstrap, k=5, {ROUNDS} rounds", n, X, y),
        ours,
        {f"mlxtend ({a})": lambda a=a: mlxtend(a) for a in algorithms},
        lambda a, b: np.allclose(a, b, rtol=0.08),  # the draws differ
        20,
    )
