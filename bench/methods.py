"""Each model of the map, beside the loops that do its job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import comb
from typing import Any

import numpy as np
from sklearn.model_selection import KFold

import knn_xp as kx
from bench import loops
from bench.suites.studies import SEARCHES

K = 30
KS, MEDIANS, BINS = range(1, K + 1), (1, 3, 9, 15, 30), np.arange(1, 11)
ALPHAS, PENALTIES = np.geomspace(0.01, 100, 10), np.geomspace(1e-5, 1, 10)
COSTS = [[0, 1], [3, 0]]


@dataclass
class Method:
    """A model, and the ways to write its loop by name."""

    model: Any
    fits: dict[str, Callable]
    loss: Any = None


def knn(average=loops.mean, more=0, loss=None, ks=KS, **options):
    scale = options.get("scale", False)
    fits = {name: loops.knn(one, K + more, average, scale) for name, one in SEARCHES.items()}
    return Method(kx.KNN(ks, **options), fits, loss)


def plain(model, fit):
    return Method(model, {"NumPy": fit})


def local(kind, p, degree, kernel="gaussian", bandwidth_count=10):
    """Windows are wide enough that every fit is well determined."""
    least = (
        0.03 if (p, kernel) == (1, "gaussian") else 0.25 * p ** (0.5 + (kernel != "gaussian") / 4)
    )
    widths = least * np.geomspace(1, 10, bandwidth_count)
    return plain(kind(widths, kernel=kernel), loops.local(widths, degree, kernel))


def polynomial(p):
    degrees = (0, 1, 2, 6) if p == 1 else (0, 1, 2)
    sizes = [comb(p + degree, p) for degree in degrees]
    return plain(kx.Polynomial(degrees), loops.least_squares(max(degrees), sizes))


def partition(p):
    bins = BINS if p == 1 else BINS[: 2 + (p <= 5)]
    return plain(kx.Partition(bins, limits=(0, 1)), loops.partition(bins))


def tuned(name, n, p, folds=None):
    method = METHODS[name](n, p)
    splits = folds and list(KFold(folds).split(np.zeros(n)))

    def refit(search, s):
        if name == "kNN":
            return loops.knn(SEARCHES[search], s + 1, lambda _, y: mean_of_rows(y, s + 1))
        if name == "Ridge":
            return loops.ridge(ALPHAS[s : s + 1])
        return loops.local(method.model.values[s : s + 1], 0)

    fits = {k: loops.tuned(fit, partial(refit, k), splits) for k, fit in method.fits.items()}
    return Method(kx.Tuned(method.model, cv=KFold(folds) if folds else "loo"), fits)


def mean_of_rows(y, k):
    return y.reshape(-1, k).mean(axis=1, keepdims=True)


def falling(distances):
    return 1 / (1 + distances)


# Each method, as a function of the rows and features.
METHODS = {
    "kNN": lambda n, p: knn(),
    "kNN, scaled": lambda n, p: knn(scale=True),
    "kNN, ties by index": lambda n, p: knn(ties="index"),
    "kNN, random ties": lambda n, p: knn(ties="random"),
    "kNN, many ties shared": lambda n, p: plain(kx.KNN(KS), loops.tied(K, True)),
    "kNN, many ties by index": lambda n, p: plain(kx.KNN(KS, ties="index"), loops.tied(K, False)),
    "kNN, distance weights": lambda n, p: knn(
        loops.weighted(lambda d: 1 / np.maximum(d, 1e-300)), weights="distance"
    ),
    "kNN, Gaussian weights": lambda n, p: knn(loops.gaussian, 1, weights="gaussian"),
    "kNN, one bandwidth": lambda n, p: knn(
        loops.weighted(lambda d: np.exp(-2 * d * d)), weights="gaussian", bandwidth=0.5
    ),
    "kNN, Epanechnikov": lambda n, p: knn(loops.compact(2, [-1]), 1, weights="epanechnikov"),
    "kNN, triangular": lambda n, p: knn(loops.compact(1, [-1]), 1, weights="triangular"),
    "kNN, tricube": lambda n, p: knn(loops.compact(3, [-3, 3, -1]), 1, weights="tricube"),
    "kNN, a user's weights": lambda n, p: knn(loops.weighted_for_each_k(falling), weights=falling),
    "kNN, medians": lambda n, p: knn(loops.median(MEDIANS), loss="absolute", ks=MEDIANS),
    "kNN, absolute loss of means": lambda n, p: knn(loss="absolute", statistic="mean"),
    "kNN, classes": lambda n, p: knn(loops.vote(1 / 2), loss="zero_one"),
    "kNN, classes with costs": lambda n, p: knn(loops.vote(1 / 4), loss=COSTS),
    "kNN, weighted classes": lambda n, p: knn(
        loops.vote(1 / 4), loss="zero_one", class_weight={0: 1, 1: 3}
    ),
    "kNN, classes, nearest vote": lambda n, p: knn(
        loops.vote_or_nearest, loss="zero_one", vote_ties="nearest"
    ),
    "Linear": lambda n, p: plain(kx.Linear(), loops.least_squares(1, [p + 1])),
    "Linear, columns": lambda n, p: plain(
        kx.Linear(columns=range(p + 1)), loops.least_squares(1, np.arange(1, p + 2))
    ),
    "Polynomial": lambda n, p: polynomial(p),
    "Ridge": lambda n, p: plain(kx.Ridge(ALPHAS), loops.ridge(ALPHAS)),
    "Spline, df": lambda n, p: plain(kx.Spline(BINS + 2), loops.regression_splines(BINS + 2)),
    "Spline, penalty": lambda n, p: plain(
        kx.Spline(penalty=PENALTIES), loops.smoothing_splines(PENALTIES)
    ),
    "ThinPlate": lambda n, p: plain(kx.ThinPlate(PENALTIES), loops.thin_plate(PENALTIES)),
    "Partition": lambda n, p: partition(p),
    "NadarayaWatson": lambda n, p: local(kx.NadarayaWatson, p, 0),
    "NadarayaWatson, compact": lambda n, p: local(kx.NadarayaWatson, p, 0, "epanechnikov"),
    "LocalLinear": lambda n, p: local(kx.LocalLinear, p, 1),
    "LocalLinear, 8 bandwidths": lambda n, p: local(kx.LocalLinear, p, 1, bandwidth_count=8),
    "LocalPolynomial": lambda n, p: local(kx.LocalPolynomial, p, 2),
    "Tuned kNN": partial(tuned, "kNN"),
    "Tuned kNN, 5 folds": partial(tuned, "kNN", folds=5),
    "Tuned Ridge": partial(tuned, "Ridge"),
    "Tuned Ridge, 5 folds": partial(tuned, "Ridge", folds=5),
    "Tuned NadarayaWatson": partial(tuned, "NadarayaWatson"),
}
