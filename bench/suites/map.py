"""Every model, option and kind of study against an expert's loop, on one thread.

A time is for one replicate, drawing the data included, or for a whole cross-validation. Each loop
has the quickest of its searches. A study gets as many replicates as would take it 0.2 s at its
target. A simulation's loop is checked on the study's own training sets, so the two must agree
closely.
"""

import time
from functools import partial

import numpy as np
from scipy.special import erf
from sklearn.model_selection import KFold
from threadpoolctl import threadpool_limits

import knn_xp as kx
from bench import loops
from bench.harness import Row
from bench.methods import COSTS, METHODS, K
from bench.suites.studies import Case

POINTS, CHECKED = 200, 4
STUDY_SECONDS, LOOP_SECONDS = 0.2, 0.04
MEASURES = ["train_error", "optimism", "cv_error", "test_error"]
QUIET = {"threads": 1, "progress": False}

# Rows and features. Every method is simulated at the first and last, unless `SHAPES` has its own.
SMALL, LARGE = (80, 1), (1000, 10)
FOUR = [SMALL, (80, 5), (2000, 1), LARGE]
SHAPES = dict.fromkeys(["kNN", "kNN, classes", "kNN, distance weights", "Tuned kNN"], FOUR)
SHAPES |= dict.fromkeys(["Polynomial", "Ridge", "Partition", "NadarayaWatson", "LocalLinear"], FOUR)
SHAPES |= dict.fromkeys(["Spline, df", "Spline, penalty"], (SMALL, (2000, 1)))
SHAPES |= dict.fromkeys(["ThinPlate", "Tuned NadarayaWatson"], (SMALL, (300, 5)))
SHAPES |= {"LocalPolynomial": [SMALL, (1000, 5)], "LocalLinear, 8 bandwidths": [(110, 1)]}
# These hold for a simulation of the first shape. Every other target is 2.
TARGETS = {"Tuned kNN": 5, "kNN, Gaussian weights": 4, "kNN, classes": 5}
TARGETS |= {"kNN, distance weights": 5, "LocalLinear": 3, "NadarayaWatson": 3, "Partition": 3}
TARGETS |= {"LocalLinear, 8 bandwidths": 3}


def problem_for(name, method, p):
    if method.loss not in (None, "absolute"):
        return kx.problems.mixture(centres=np.random.default_rng(0).normal(0, p**-0.5, (20, p)))
    problem = kx.problems.cosine_cubic() if p == 1 else kx.problems.friedman1(p)
    if "many ties" not in name:
        return problem
    return kx.Problem(lambda X: problem.truth(X / 32), partial(on_a_grid, p=p), problem.noise_sd)


def on_a_grid(rng, n, p):
    return rng.integers(32 if p == 1 else 3, size=(n, p)).astype(float)


def risk_of(problem, loss, points):
    """The expected loss `(m, settings)` of predictions. Under squared loss, it leaves out noise."""
    if problem.classifies:
        chance = problem.probabilities(points)[:, None]
        costs = COSTS if loss == COSTS else [[0, 1], [1, 0]]
        return lambda ones: np.where(ones, (1 - chance) * costs[0][1], chance * costs[1][0])
    truth, scale = problem.truth(points)[:, None], problem.noise_sd * np.sqrt(2)

    def absolute(predictions):
        z = (predictions - truth) / scale
        return scale * (z * erf(z) + np.exp(-z * z) / np.sqrt(np.pi))

    return absolute if loss == "absolute" else lambda predictions: (predictions - truth) ** 2


class Simulation:
    """A study and its loop, which both give the mean of each column for each setting."""

    def __init__(self, name, n, p, measures=None):
        self.method, self.measures = METHODS[name](n, p), measures
        self.problem, self.n = problem_for(name, self.method, p), n
        if callable(law := self.problem.features):
            self.points, self.draw = law(np.random.default_rng(1), POINTS), self.draw_on_a_grid
        else:
            case = Case(self.problem, n, POINTS, K, 0, 0)
            self.points, self.draw = case.points, case.draw
        self.risk = risk_of(self.problem, self.method.loss, self.points)

    def draw_on_a_grid(self, rng):
        X = self.problem.features(rng, self.n)
        return X, self.problem.truth(X) + self.problem.noise_sd * rng.standard_normal(self.n)

    def ours(self, replicates):
        table = kx.simulate(
            self.problem, self.method.model, self.n, replicates, at=self.points,
            loss=self.method.loss, method="sample", measures=self.measures, **QUIET,
        ).table()  # fmt: skip
        return table[["error" if self.method.loss else "mse", *(self.measures or [])]].to_numpy().T

    def loop(self, fit, replicates, samples=None):
        """A split of the error needs the mean prediction too, so that is summed as well."""
        rng, total, risks, measured = np.random.default_rng(0), 0.0, 0.0, []
        for X, y in samples or (self.draw(rng) for _ in range(replicates)):
            predictions = fit(X, y, self.points)
            risk = self.risk(predictions)
            total += predictions
            risks += risk
            if self.measures:
                measured.append(self.measure(fit, X, y, risk))
        return np.vstack([risks.mean(axis=0), *map(sum, zip(*measured, strict=True))]) / replicates

    def measure(self, fit, X, y, risk):
        (fitted, held_out), noise = fit(X, y, None), self.problem.noise_sd**2
        gaps = [fitted - y[:, None], fitted - self.problem.truth(X)[:, None], held_out - y[:, None]]
        train, inside, cv = (np.vecdot(gap, gap, axis=0) / len(y) for gap in gaps)
        return train, inside + noise - train, cv, risk.mean(axis=0) + noise

    def agrees(self, fit):
        samples = [self.problem.sample(self.n, replicate=r) for r in range(CHECKED)]
        return close(self.ours(CHECKED), self.loop(fit, CHECKED, samples))


class Sweep:
    """Four sizes at two levels of noise. The time is for a replicate of all eight cells."""

    def __init__(self, name, n, p):
        self.sizes, self.cells = [n // 2, n, 3 * n // 2, 2 * n], []
        self.make = kx.problems.cosine_cubic if p == 1 else partial(kx.problems.friedman1, p)
        for noise_sd in (0.5, 1):
            for size in self.sizes:
                self.cells.append(cell := Simulation(name, size, p))
                cell.problem = self.make(noise_sd=noise_sd)
                cell.draw = Case(cell.problem, size, POINTS, K, 0, 0).draw
        self.method, self.points = cell.method, cell.points

    def ours(self, replicates):
        return kx.sweep(
            self.make, self.method.model, self.sizes, factors={"noise_sd": [0.5, 1]},
            replicates=replicates, at=self.points, method="sample", **QUIET,
        ).table().mse.to_numpy()  # fmt: skip

    def loop(self, fit, replicates):
        return [cell.loop(fit, replicates) for cell in self.cells]

    def agrees(self, fit):
        def checked(cell):
            samples = [cell.problem.sample(cell.n, replicate=r) for r in range(CHECKED)]
            return cell.loop(fit, CHECKED, samples)

        return close(self.ours(CHECKED), np.ravel([checked(cell) for cell in self.cells]))


class OnData:
    """One data set, of which each fit gets `n` rows."""

    def __init__(self, name, n, p, rows):
        self.method = METHODS[name](n, p)
        self.X, self.y = problem_for(name, self.method, p).sample(rows)

    def losses(self, predictions, y):
        gaps = predictions - y[:, None]
        return gaps * gaps if self.method.loss is None else abs(gaps)


class Resampling(OnData):
    def __init__(self, name, n, p, scheme):
        self.scheme, self.n, self.fits = scheme, n, 2 if scheme == "halves" else 1
        super().__init__(name, n, p, self.fits * n + POINTS)
        self.test = self.X[:POINTS], self.y[:POINTS]
        self.X, self.y = self.X[POINTS:], self.y[POINTS:]

    def ours(self, replicates):
        options = {"test": self.test, "scheme": self.scheme, "loss": self.method.loss} | QUIET
        return kx.resample(self.X, self.y, self.method.model, replicates, **options).table().error

    def loop(self, fit, replicates):
        rng, total, losses, n = np.random.default_rng(0), 0.0, 0.0, self.n
        for _ in range(replicates):
            drawn = rng.permutation(2 * n) if self.fits == 2 else rng.integers(n, size=n)
            for rows in drawn.reshape(-1, n):
                predictions = fit(self.X[rows], self.y[rows], self.test[0])
                total += predictions
                losses += self.losses(predictions, self.test[1])
        return losses.mean(axis=0) / (replicates * self.fits)

    def agrees(self, fit):
        """The draws differ, so this allows for Monte Carlo error."""
        return np.median(abs(self.loop(fit, 16) / self.ours(32) - 1)) < 0.08


class CrossValidation(OnData):
    """The held-out error with its standard error, and the training error."""

    def __init__(self, name, n, p, folds):
        super().__init__(name, n, p, n)
        if n > 5000:  # trees are far quicker there, and all distances would fill the memory
            self.method.fits.pop("cdist", None)
        self.splits = folds and list(KFold(folds, shuffle=True, random_state=0).split(self.X))

    def ours(self, _):
        options = {"cv": self.splits or "loo", "loss": self.method.loss} | QUIET
        return kx.cross_validate(self.X, self.y, self.method.model, **options)

    def loop(self, fit, _):
        X, y = self.X, self.y
        both = (fit(X, y, X), loops.held_out(fit, X, y, self.splits)) if self.splits else None
        train, held_out = (self.losses(one, y) for one in both or fit(X, y, None))
        error = held_out.std(axis=0, ddof=1) / np.sqrt(len(y))
        return [held_out.mean(axis=0), error, train.mean(axis=0)]

    def agrees(self, fit):
        """The loop treats rows as independent, so its standard error is a lower bound on ours."""
        table = self.ours(1).table()
        error, independent_se, train_error = self.loop(fit, 1)
        has_larger_se = np.all(table["error_se"] >= 0.99 * independent_se)
        return has_larger_se and close(table[["error", "train_error"]].T, [error, train_error])


def close(ours, theirs):
    """faiss searches in float32, and so may swap a pair of neighbours."""
    return np.allclose(ours, theirs, rtol=2e-3, atol=1e-9)


def studies():
    """Each row's kind, method, shape and target, and what makes its study."""
    for name in METHODS:
        for index, shape in enumerate(SHAPES.get(name, [SMALL, LARGE])):
            yield "simulate", name, shape, TARGETS.get(name, 2) if index == 0 else 2, Simulation
    for name in ("kNN", "Polynomial", "Ridge", "Partition", "NadarayaWatson"):
        for shape in (SMALL, (300, 5)):
            yield "measures", name, shape, 2, partial(Simulation, measures=MEASURES)
    for name in ("kNN", "Ridge", "Tuned kNN"):
        for shape in (SMALL, (200, 5)):
            yield "sweep", name, shape, 2, Sweep
    weighings = ["kNN", "kNN, scaled", "kNN, distance weights", "kNN, classes", "kNN, medians"]
    smoothers = ["Polynomial", "Ridge", "Partition", "NadarayaWatson", "LocalLinear"]
    for name in [*weighings, *smoothers, "Spline, penalty", "Tuned kNN"]:
        for shape in (SMALL, (2000, 1) if "Spline" in name else LARGE):
            yield "halves", name, shape, 2, partial(Resampling, scheme="halves")
    for name in ("kNN", "Polynomial"):
        for shape in (SMALL, LARGE):
            yield "bootstrap", name, shape, 2, partial(Resampling, scheme="bootstrap")
    for name in [*weighings, *smoothers, "Spline, df", "Spline, penalty"]:
        p = 1 if "Spline" in name else 5
        large = 1500 if name in smoothers[-2:] else 8000 if name in weighings else 50_000
        for shape in ((500, 1), (large, p)):
            yield "5 folds", name, shape, 2, partial(CrossValidation, folds=5)
            # A loop would need a refit for each row, to place the knots or to scale anew.
            if "Spline" not in name and "scaled" not in name:
                yield "leave-one-out", name, shape, 2, partial(CrossValidation, folds=None)


def row(title, study, target):
    def seconds(fit):
        start = time.perf_counter()
        study.loop(fit, 1)
        return time.perf_counter() - start

    fits = study.method.fits
    times = {name: seconds(fit) for name, fit in fits.items()}
    for name in [name for name in times if times[name] < LOOP_SECONDS / 4] * 3:
        times[name] = min(times[name], seconds(fits[name]))
    name = min(times, key=times.get)
    ours, theirs = 1, 1
    if not isinstance(study, CrossValidation):
        ours = max(8, round(STUDY_SECONDS * target / times[name]))
        theirs = max(2, round(LOOP_SECONDS / times[name]))
    return Row(
        title, partial(study.ours, ours), {name: partial(study.loop, fits[name], theirs)},
        lambda *_: study.agrees(fits[name]), target, units={"ours": ours, name: theirs},
    )  # fmt: skip


def rows(options):
    with threadpool_limits(1):
        for kind, name, (n, p), target, make in studies():
            if options.only in (title := f"{kind}: {name}; n {n:,}, p {p}"):
                yield row(title, make(name, n, p), target)
