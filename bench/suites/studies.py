"""Studies against an expert's loop: time for one replicate, drawing the data included."""

import functools
from dataclasses import dataclass

import faiss
import numpy as np
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from scipy.special import erf
from sklearn.neighbors import KNeighborsRegressor
from threadpoolctl import threadpool_limits

import knn_xp as kx
from bench.harness import Row

DEGREES = (0, 1, 2, 6)


def by_ckdtree(X, points, k):
    return cKDTree(X, balanced_tree=False, compact_nodes=False).query(points, k)


def by_pykdtree(X, points, k):
    return KDTree(X).query(points, k)


def by_faiss(X, points, k):
    squares, indices = faiss.knn(points.astype(np.float32), X.astype(np.float32), k)
    return Root(squares), indices


def by_cdist(X, points, k):
    return select_nearest(cdist(points, X, "sqeuclidean"), k)


def search_by_product(X, points, k):
    squares = np.einsum("ij,ij->i", X, X) - 2 * points @ X.T
    squares += np.einsum("ij,ij->i", points, points)[:, None]
    return select_nearest(squares, k)


def select_nearest(squares, k):
    rows = np.arange(len(squares))[:, None]
    if squares.shape[1] < 4 * k:
        indices = np.argsort(squares)[:, :k]
    else:
        indices = np.argpartition(squares, k - 1)[:, :k]
        indices = indices[rows, np.argsort(squares[rows, indices])]
    return Root(squares, (rows, indices)), indices


@dataclass
class Root:
    """Distances that are worked out only by a loop that needs them."""

    squares: np.ndarray
    chosen: object = ...

    def __array__(self, dtype=None, copy=None):
        return np.sqrt(self.squares[self.chosen], dtype=float)


SEARCHES = {"cKDTree": by_ckdtree, "pykdtree": by_pykdtree, "faiss": by_faiss, "cdist": by_cdist}


@dataclass
class Case:
    """A study of the settings 1 to `k`, with `ours` replicates for us and `theirs` for a loop."""

    problem: kx.Problem
    n: int
    m: int
    k: int
    ours: int
    theirs: int

    def __post_init__(self):
        self.points = self.problem.features.sample(self.m, seed=1)
        self.ks = np.arange(1, self.k + 1)

    def __str__(self):
        return f"n {self.n:,}, p {self.points.shape[1]}, {self.m} points"

    def simulate(self, model=None, method="sample", threads=1, **options):
        """The mean error of each setting over the points, with its standard error."""
        table = kx.simulate(
            self.problem, model or kx.KNN(k=self.ks), self.n, self.ours,
            at=self.points, method=method, threads=threads, progress=False, **options,
        ).table()  # fmt: skip
        name = "mse" if "mse" in table else "error"
        return table[name].to_numpy(), table[f"{name}_se"].to_numpy(), self.ours

    def draw(self, rng):
        law, p = self.problem.features, self.points.shape[1]
        if self.problem.classifies:
            picked = rng.integers(len(law.centres), size=self.n)
            X = law.centres[picked] + law.sd * rng.standard_normal((self.n, p))
            return X, picked // (len(law.centres) // 2)
        X = rng.uniform(law.low, law.high, (self.n, p))
        return X, self.problem.truth(X) + self.problem.noise_sd * rng.standard_normal(self.n)

    def loop(self, predict, error, replicates):
        """Draw, `predict(X, y)` `(m, settings)`, and sum; `error` turns the sums into an answer."""
        rng, total, squares = np.random.default_rng(0), 0.0, 0.0
        with threadpool_limits(1):
            for _ in range(replicates):
                predictions = predict(*self.draw(rng))
                total += predictions
                if not self.problem.classifies:
                    squares += predictions * predictions
        return error(total / replicates, squares / replicates).mean(axis=0), None, replicates

    def mse(self, mean, square):
        truth = self.problem.truth(self.points)[:, None]
        return square - 2 * truth * mean + truth**2

    def experts(self, predict, error=None):
        """A loop for each search, where `predict` takes the neighbours' distances and y."""

        def fit(search, X, y):
            distances, indices = search(X, self.points, self.k)
            return predict(distances, y[indices])

        return {
            name: functools.partial(
                self.loop, functools.partial(fit, search), error or self.mse, self.theirs
            )
            for name, search in SEARCHES.items()
        }

    def row(self, name, ours, peers, target, **units):
        units = {"ours": self.ours} | dict.fromkeys(peers, self.theirs) | units
        return Row(f"{name}: {self}", ours, peers, agree, target, units=units)


def agree(ours, theirs):
    """Within Monte Carlo error. A loop's is ours, scaled to its fewer replicates."""
    (mine, error, count), (other, other_error, other_count) = ours, theirs
    if other_error is None:
        other_error = error * np.sqrt(count / other_count)
    return bool(np.all(np.abs(mine - other) <= 4.5 * np.hypot(error, other_error)))


def means(case, target):
    def refit(X, y):
        fits = (KNeighborsRegressor(k).fit(X, y) for k in case.ks)
        return np.column_stack([fit.predict(case.points) for fit in fits])

    peers = case.experts(lambda _, y: np.cumsum(y, axis=1) / case.ks)
    peers["scikit-learn"] = lambda: case.loop(refit, case.mse, 2)
    return case.row(f"k 1..{case.k}", case.simulate, peers, target, **{"scikit-learn": 2})


def create_wide_row(case):
    """A default study. The loop draws as many new points as ours measures at, on average."""

    def run_study():
        model = kx.KNN(k=case.ks)
        table = kx.simulate(case.problem, model, case.n, case.ours, threads=1).table()
        return table["mse"].to_numpy(), table["mse_se"].to_numpy(), case.ours

    def run_loop(search):
        rng = np.random.default_rng(0)
        features = case.problem.features
        errors = []
        with threadpool_limits(1):
            for _ in range(case.theirs):
                X, y = case.draw(rng)
                points = rng.uniform(features.low, features.high, case.points.shape)
                predictions = np.cumsum(y[search(X, points, case.k)[1]], axis=1) / case.ks
                deviations = predictions - case.problem.truth(points)[:, None]
                errors.append(np.mean(deviations**2, axis=0))
        return np.mean(errors, axis=0), np.std(errors, axis=0) / case.theirs**0.5, case.theirs

    searches = {"product": search_by_product, "faiss": by_faiss}
    peers = {name: functools.partial(run_loop, search) for name, search in searches.items()}
    return case.row("default points", run_study, peers, 3)


def polynomials(case):
    basis = np.vander(case.points[:, 0], max(DEGREES) + 1, increasing=True)

    def fit(X, y):
        powers = np.vander(X[:, 0], max(DEGREES) + 1, increasing=True)
        coefs = (np.linalg.lstsq(powers[:, : d + 1], y)[0] for d in DEGREES)
        return np.column_stack([basis[:, : len(coef)] @ coef for coef in coefs])

    peers = {"lstsq": lambda: case.loop(fit, case.mse, case.theirs)}
    return case.row("polynomials", lambda: case.simulate(kx.Polynomial(DEGREES)), peers, 15)


def votes(case):
    chance = case.problem.probabilities(case.points)[:, None]
    peers = case.experts(
        lambda _, y: 2 * np.cumsum(y, axis=1) > case.ks,
        lambda ones, _: ones * (1 - chance) + (1 - ones) * chance,
    )
    return case.row("votes", lambda: case.simulate(loss="zero_one"), peers, 2)


def weighted(case):
    def predict(distances, y):
        weights = 1 / np.maximum(distances, 1e-300)
        return np.cumsum(weights * y, axis=1) / np.cumsum(weights, axis=1)

    model = kx.KNN(k=case.ks, weights="distance")
    return case.row("weighted", lambda: case.simulate(model), case.experts(predict), 2)


def medians(case, ks):
    """The expected absolute error of a prediction e from the truth has a closed form."""
    truth, sd = case.problem.truth(case.points)[:, None], case.problem.noise_sd

    def risk(_, y):
        ordered = (np.sort(y[:, :k]) for k in ks)
        middles = [
            (part[:, (k - 1) // 2] + part[:, k // 2]) / 2
            for k, part in zip(ks, ordered, strict=True)
        ]
        z = (np.column_stack(middles) - truth) / (sd * np.sqrt(2))
        return sd * np.sqrt(2) * (z * erf(z) + np.exp(-z * z) / np.sqrt(np.pi))

    peers = case.experts(risk, lambda mean, _: mean)
    return case.row(
        f"{len(ks)} medians", lambda: case.simulate(kx.KNN(k=ks), loss="absolute"), peers, 2
    )


def rows(options):
    problems = kx.problems
    cases = [
        Case(problems.cosine_cubic(), 80, 100, 30, 40_000, 300),
        Case(problems.cubic(20), 80, 100, 50, 10_000, 200),
        Case(problems.friedman1(10), 1000, 200, 100, 1000, 20),
        Case(problems.cubic(3), 20_000, 100, 100, 400, 8),
    ]
    yield from map(means, cases, (10, 4, 4, 3))
    yield means(Case(problems.cubic(2), 15_000, 100, 30, 400, 20), 3)
    yield create_wide_row(Case(problems.linear(100), 1000, 152, 30, 512, 64))
    yield create_wide_row(Case(problems.linear(500), 200, 88, 30, 512, 64))
    yield polynomials(cases[0])
    for case in cases:
        yield case.row(
            "two threads", functools.partial(case.simulate, threads=2),
            {"one": case.simulate}, 1.7, one=case.ours,
        )  # fmt: skip
    for case in cases:
        yield case.row(
            "auto", functools.partial(case.simulate, method="auto"),
            {"sample": case.simulate}, 1, sample=case.ours,
        )  # fmt: skip
    small = Case(problems.cosine_cubic(), 80, 100, 30, 5000, 200)
    large = Case(problems.friedman1(10), 1000, 200, 100, 400, 20)
    yield votes(Case(problems.mixture(), 200, 200, 50, 2000, 100))
    yield from map(weighted, (small, large))
    yield medians(small, range(1, 31))
    yield medians(large, (1, 5, 15, 41, 100))
