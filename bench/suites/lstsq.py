"""Least squares: single fits, batches of small ones, and the polynomial study."""

import warnings

import numpy as np
from scipy import sparse
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_limits

import knn_xp as kx
from bench.harness import Row
from knn_xp import estimators

TALL = [(1_000_000, 20), (200_000, 100), (4_000_000, 2)]
OTHER = [(30, 3), (230, 6), (1_000, 10), (20_000, 8), (5_000, 1_000), (200, 5_000)]
ESTIMATOR_FITS = [(200, 5), (2_000, 30), (100_000, 20)]
BATCHES = [(10_000, 80, 6), (50_000, 20, 2), (2_000, 200, 20), (200, 1_000, 50)]
SPARSE = [(200_000, 100, 0.03), (200_000, 5_000, 0.002), (5_000, 50_000, 0.001)]
POSITIVE = [(200_000, 20), (3_000, 300), (200, 2_000)]
DEGREES = [0, 1, 2, 6]


def close(ours, theirs):
    return np.allclose(ours, theirs, rtol=1e-7, atol=1e-9)


def with_ones(X):
    return np.concat([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def one_fit(name, X, y, target, options):
    """The peers find coefficients only; `lstsq` adds standard errors, residuals and leverages."""
    centred = X - X.mean(axis=0)  # spares numpy.linalg.lstsq the intercept

    def ours():
        with warnings.catch_warnings(action="ignore", category=kx.CollinearityWarning):
            return kx.lstsq(X, y, threads=options.threads).coef

    peers = {"scikit-learn": lambda: LinearRegression().fit(X, y).coef_}
    if target:
        peers["numpy"] = lambda: np.linalg.lstsq(centred, y, rcond=1e-10)[0]
    return Row(name, ours, peers, close, target or 1)


def by_estimator(name, X, y, options, **settings):
    ours = estimators.LinearRegression(n_jobs=options.threads, **settings)
    peers = {"scikit-learn": lambda: LinearRegression(**settings).fit(X, y)}

    def agree(*models):
        return np.allclose(*(model.predict(X) for model in models), atol=1e-3)

    return Row(name, lambda: ours.fit(X, y), peers, agree, 1)


def create_batch_row(X, y, options, intercept=True):
    A = with_ones(X) if intercept else X

    def batched_qr():
        Q, R = np.linalg.qr(A)
        return np.linalg.solve(R, Q.mT @ y[..., None])[:, -X.shape[2] :, 0]

    name = "{:,} fits of {:,} x {}".format(*X.shape) + ("" if intercept else ", no intercept")
    return Row(
        name,
        lambda: kx.lstsq(X, y, intercept=intercept, threads=options.threads).coef,
        {"numpy QR": batched_qr},
        close,
        2,
    )


def study_rows():
    problem, points = kx.problems.cosine_cubic(), np.linspace(0.05, 0.95, 100)
    replicates, fewer = 100_000, 2_000

    def ours(method, threads):
        study = kx.simulate(
            problem, kx.Polynomial(DEGREES), n=80, at=points, replicates=replicates,
            method=method, threads=threads, progress=False,
        )  # fmt: skip
        return study.table().mse.to_numpy()

    def truth(x):
        return np.cos(10 * x) + 4 * x * x * x - 5 * x

    def expert_loop():
        rng, asked = np.random.default_rng(0), np.vander(points, 7, increasing=True)
        predictions = np.empty((fewer, len(DEGREES), len(points)))
        for r in range(fewer):
            x = rng.random(80)
            y, A = truth(x) + rng.normal(0, 0.5, 80), np.vander(x, 7, increasing=True)
            for s, d in enumerate(DEGREES):
                predictions[r, s] = asked[:, : d + 1] @ np.linalg.lstsq(A[:, : d + 1], y)[0]
        return ((predictions - truth(points)) ** 2).mean(axis=(0, 2))

    def row(name, job, peers, target):
        units = {"ours": replicates} | dict.fromkeys(peers, replicates) | {"expert loop": fewer}
        agree = lambda a, b: np.allclose(a, b, rtol=0.05)  # noqa: E731
        return Row(f"polynomial study, {name}", job, peers, agree, target, units=units)

    sample = {"one thread, sample": lambda: ours("sample", 1)}
    yield row(
        "a replicate on one thread", lambda: ours("sample", 1), {"expert loop": expert_loop}, 15
    )
    yield row("method='auto'", lambda: ours("auto", 1), sample, 1)
    yield row("two threads", lambda: ours("sample", 2), sample, 1.7)


def rows(options):
    rng = np.random.default_rng(0)

    def data(*shape):
        X = rng.standard_normal(shape)
        return X, X @ rng.standard_normal(shape[-1]) + rng.standard_normal(shape[:-1])

    with threadpool_limits(options.threads):
        for n, p in TALL + OTHER:
            if options.only in (name := f"one fit, {n:,} x {p:,}"):
                yield one_fit(name, *data(n, p), 2 if (n, p) in TALL else None, options)
        if options.only in (name := "one fit, 300,000 x 40, correlated 0.9999"):
            X, y = data(300_000, 40)
            yield one_fit(name, X + 100 * X[:, :1], y, 2, options)
        if options.only in (name := "one fit, 300,000 x 40, collinear indicators"):
            X = np.eye(40)[rng.integers(0, 40, 300_000)]
            yield one_fit(name, X, rng.standard_normal(len(X)), 2, options)
        for n, p, density in SPARSE:
            if options.only in (name := f"sparse, {n:,} x {p:,}, {p * density:.0f} a row"):
                X = sparse.random_array((n, p), density=density, rng=rng, format="csr")
                yield by_estimator(name, X, X @ rng.normal(size=p) + rng.normal(size=n), options)
        for n, p in ESTIMATOR_FITS:
            if options.only in (name := f"LinearRegression, {n:,} x {p:,}"):
                yield by_estimator(name, *data(n, p), options)
        for n, p in POSITIVE:
            if options.only in (name := f"positive, {n:,} x {p:,}"):
                yield by_estimator(name, *data(n, p), options, positive=True)
        for shape in BATCHES:
            yield create_batch_row(*data(*shape), options)
        yield create_batch_row(*data(*BATCHES[0]), options, intercept=False)
        yield from study_rows()
