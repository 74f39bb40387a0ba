"""One fit of each smoother, and 200 predictions, against the library a user would reach for."""

import numpy as np
from scipy.interpolate import RBFInterpolator, make_smoothing_spline
from scipy.stats import binned_statistic_dd
from sklearn.linear_model import LinearRegression, Ridge
from statsmodels.nonparametric.kernel_regression import KernelReg
from statsmodels.regression.linear_model import WLS

import knn_xp as kx
from bench.harness import Row

BINS, PENALTY, BANDWIDTH = 5, 0.01, 0.05
PENALTIES = np.geomspace(1e-4, 10, 20)


def binned(X, y, queries):
    means = binned_statistic_dd(X, y, bins=BINS, range=[(0, 1)] * X.shape[1]).statistic
    return np.nan_to_num(means, nan=y.mean())[tuple((queries * BINS).astype(int).T)]


def spline(X, y, queries):
    order = np.argsort(X[:, 0])
    return make_smoothing_spline(X[order, 0], y[order], lam=PENALTY)(queries[:, 0])


def kernel(kind):
    return lambda X, y, queries: KernelReg(y, X, "c", kind, [BANDWIDTH], rng=0).fit(queries)[0]


def local_quadratic(X, y, queries):
    def at(gaps):
        return WLS(y, np.vander(gaps, 3), np.exp(-gaps * gaps / 2)).fit().params[-1]

    return np.array([at((X[:, 0] - query) / BANDWIDTH) for query in queries[:, 0]])


def thin_plate(penalties):
    return lambda X, y, queries: [RBFInterpolator(X, y, smoothing=s)(queries) for s in penalties]


def nested(X, y, queries):
    fits = (LinearRegression().fit(X[:, :j], y) for j in range(1, X.shape[1] + 1))
    return [fit.predict(queries[:, : fit.n_features_in_]) for fit in fits]


def ridge(X, y, queries):
    return Ridge().fit(X, y).predict(queries)


# Model, peer, features, and the large number of rows.
WORKLOADS = [
    (kx.Partition(BINS, limits=(0, 1)), {"SciPy": binned}, 3, 1_000_000),
    (kx.Spline(penalty=PENALTY), {"SciPy": spline}, 1, 5_000),
    (kx.NadarayaWatson(BANDWIDTH), {"statsmodels": kernel("lc")}, 1, 20_000),
    (kx.LocalLinear(BANDWIDTH), {"statsmodels": kernel("ll")}, 1, 20_000),
    (kx.LocalPolynomial(BANDWIDTH), {"statsmodels": local_quadratic}, 1, 20_000),
    (kx.ThinPlate(PENALTY), {"SciPy": thin_plate([PENALTY])}, 2, 2_000),
    (kx.ThinPlate(PENALTIES), {"SciPy": thin_plate(PENALTIES)}, 2, 1_000),
    (kx.Linear(columns=range(1, 21)), {"scikit-learn": nested}, 20, 100_000),
    (kx.Ridge(), {"scikit-learn": ridge}, 20, 1_000_000),
]


def row(model, peers, p, n, threads):
    rng = np.random.default_rng(0)
    X, queries = rng.random((n, p)), rng.uniform(0.1, 0.9, (200, p))
    # SciPy's spline loses its digits where two x nearly meet.
    X[:, 0] = (rng.permutation(n) + X[:, 0] / 2) / n
    y = np.sin(6 * X[:, 0]) + rng.normal(size=n)
    grid = f", {len(model.values)} settings" * (len(model.values) > 1)
    return Row(
        f"{type(model).__name__}{grid}, {n:,} x {p}",
        lambda: model.predict(X, y, queries, threads=threads),
        {name: lambda peer=peer: peer(X, y, queries) for name, peer in peers.items()},
        lambda ours, theirs: np.allclose(ours, theirs, atol=1e-3),
        target=1,
    )


def rows(options):
    for *workload, large in WORKLOADS:
        for n in (200, large):
            yield row(*workload, n, options.threads)
    for n, p in [(100_000, 20), (50_000, 100), (5_000, 500), (500, 2_000)]:
        yield row(kx.Ridge(), {"scikit-learn": ridge}, p, n, options.threads)
