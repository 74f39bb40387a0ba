"""Each model as an expert would write it in NumPy, for one training set and every setting at once.

Each function makes a `fit(X, y, queries)` that predicts `(m, settings)`. With None for the queries,
it gives the fitted and the leave-one-out predictions of the rows. None of them checks its input,
or guards against ties, empty windows or collinear columns unless that is its subject.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy.interpolate import BSpline
from scipy.linalg.lapack import dgesv, dpbsv, dposv, dpotrf, dtrtri
from scipy.spatial.distance import cdist


def knn(search, k, average, scale=False):
    """`average(distances, y)` gets the k nearest rows."""

    def fit(X, y, queries):
        if scale:
            unit = 1 / X.std(axis=0)
            X, queries = X * unit, None if queries is None else queries * unit
        if queries is not None:
            distances, indices = search(X, queries, k)
            return average(distances, y[indices])
        distances, indices = search(X, X, k + 1)
        distances, near = np.asarray(distances), y[indices]
        return average(distances[:, :-1], near[:, :-1]), average(distances[:, 1:], near[:, 1:])

    return fit


def mean(_, y):
    return np.cumsum(y, axis=1) / np.arange(1, y.shape[1] + 1)


def vote(threshold):
    return lambda _, y: np.cumsum(y, axis=1) > threshold * np.arange(1, y.shape[1] + 1)


def vote_or_nearest(_, y):
    return 2 * np.cumsum(y, axis=1) + y[:, :1] > np.arange(1, y.shape[1] + 1)


def weighted(weigh):
    def average(distances, y):
        weights = weigh(np.asarray(distances))
        return np.cumsum(weights * y, axis=1) / np.cumsum(weights, axis=1)

    return average


def weighted_for_each_k(weigh):
    def average(distances, y):
        distances = np.asarray(distances)
        each = (weigh(distances[:, :k]) for k in range(1, y.shape[1] + 1))
        return np.column_stack([np.vecdot(w, y[:, : w.shape[1]]) / w.sum(axis=1) for w in each])

    return average


def gaussian(distances, y):
    """The bandwidth for each k is the distance of neighbour k + 1."""
    squares = np.ascontiguousarray(np.square(distances).T)
    y, rates, found = np.ascontiguousarray(y.T), -0.5 / squares, []
    for k in range(1, len(y)):
        weights = np.exp(squares[:k] * rates[k])
        found.append(np.einsum("km,km->m", weights, y[:k]) / weights.sum(axis=0))
    return np.array(found).T


def compact(power, coefficients):
    """The kernel 1 + Σ c·u^(j·power), out to neighbour k + 1, takes a running sum for each term."""

    def average(distances, y):
        base, y = np.asarray(distances) ** power, y[:, :-1]
        top, bottom, term = np.cumsum(y, axis=1), np.arange(1.0, y.shape[1] + 1), 1
        for c in coefficients:
            term = term * base
            factor = c / term[:, 1:]
            top += factor * np.cumsum(term[:, :-1] * y, axis=1)
            bottom = bottom + factor * np.cumsum(term[:, :-1], axis=1)
        return top / bottom

    return average


def median(ks):
    def average(_, y):
        parts = ((k, np.sort(y[:, :k])) for k in ks)
        return np.column_stack([(part[:, (k - 1) // 2] + part[:, k // 2]) / 2 for k, part in parts])

    return average


def tied(k, share):
    """Means where rows tie: the tied rows share their weight, or else come in row order."""

    def fit(X, y, queries):
        squares = cdist(queries, X, "sqeuclidean")
        if not share:
            return mean(None, y[np.argsort(squares, kind="stable")[:, :k]])
        order, n, rows = np.argsort(squares), len(X), np.arange(len(queries))[:, None]
        edges = np.ones((len(queries), n + 1), bool)
        edges[:, 1:-1] = np.diff(squares[rows, order]) > 0
        starts = np.maximum.accumulate(edges[:, :k] * np.arange(k), axis=1)
        stops = np.minimum.accumulate(np.where(edges, np.arange(n + 1), n)[:, :0:-1], axis=1)
        sums, stops, ks = np.zeros(edges.shape), stops[:, ::-1][:, :k], np.arange(1, k + 1)
        np.cumsum(y[order], axis=1, out=sums[:, 1:])
        nearer = sums[rows, starts]
        return (nearer + (ks - starts) * (sums[rows, stops] - nearer) / (stops - starts)) / ks

    return fit


def monomials(X, degree):
    """`(terms, n)`, by total degree, for features in about [0, 1]."""
    columns, X = {(): np.ones(len(X))}, 2 * X.T - 1
    for d in range(1, degree + 1):
        for factors in combinations_with_replacement(range(len(X)), d):
            columns[factors] = columns[factors[:-1]] * X[factors[-1]]
    return np.array(list(columns.values()))


def projected(psi, factors, y, psi_at_queries):
    """From an orthonormal basis `(k, n)`, with `(k, settings)` factors for its coordinates."""
    shrunk = factors * (psi @ y)[:, None]
    if psi_at_queries is not None:
        return psi_at_queries.T @ shrunk
    fitted = psi.T @ shrunk
    return fitted, y[:, None] - (y[:, None] - fitted) / (1 - (psi * psi).T @ factors)


def least_squares(degree, sizes):
    """Fits to the first few monomials, from one Cholesky factor."""
    factors = 1.0 * (np.arange(max(sizes))[:, None] < sizes)

    def fit(X, y, queries):
        basis = monomials(X, degree)
        inverse = dtrtri(dpotrf(basis @ basis.T, lower=True)[0], lower=True)[0]
        if queries is None:
            return projected(inverse @ basis, factors, y, None)
        coef = inverse.T @ (factors * (inverse @ (basis @ y))[:, None])
        return monomials(queries, degree).T @ coef

    return fit


def ridge(alphas):
    def fit(X, y, queries):
        centre, level = X.mean(axis=0), y.mean()
        X = X - centre
        values, vectors = np.linalg.eigh(X.T @ X)
        factors = 1 / (values[:, None] + alphas)
        coef = vectors @ (factors * (y @ X @ vectors)[:, None])
        if queries is not None:
            return level + (queries - centre) @ coef
        fitted, slack = level + X @ coef, 1 - 1 / len(X) - (X @ vectors) ** 2 @ factors
        return fitted, y[:, None] - (y[:, None] - fitted) / slack

    return fit


def knots_of(x, count):
    """Evenly spaced quantiles of sorted `x`."""
    return np.interp(np.linspace(0, len(x) - 1, count), np.arange(len(x)), x)


def regression_splines(dfs):
    def basis(x, knots):
        past = np.maximum(x - knots[:, None], 0)
        cubes = past * past * past
        cubes = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
        return np.vstack([np.ones_like(x), x, cubes[:-1] - cubes[-1]])

    def fit(X, y, queries):
        x, ordered, found = np.r_[X[:, 0], queries[:, 0]], np.sort(X[:, 0]), []
        for df in dfs:
            own, asked = np.split(basis(x, knots_of(ordered, df)), [len(y)], axis=1)
            found.append(dposv(own @ own.T, own @ y)[1] @ asked)
        return np.array(found).T

    return fit


def smoothing_splines(penalties):
    """Banded normal equations in B-splines, with at most 200 knots, and straight beyond them."""

    def fit(X, y, queries):
        order = np.argsort(X[:, 0])
        x, y = X[order, 0], y[order]
        knots = x if len(x) <= 200 else knots_of(x, 200)
        t, size = np.r_[[x[0]] * 3, knots, [x[-1]] * 3], len(knots) + 2
        basis = BSpline.design_matrix(x, t, 3)
        first, values = basis.indices[::4], basis.data.reshape(-1, 4).T
        # The second derivative at knot j, from coefficients j to j + 2.
        slope, bend = 3 / (t[4:-1] - t[1:-4]), 2 / (t[4:-2] - t[2:-4])
        curve = np.array([slope[:-1], -slope[:-1] - slope[1:], slope[1:]]) * bend
        a, b = np.zeros((2, 4, len(knots) - 1))
        a[:3], b[1:], h = curve[:, :-1], curve[:, 1:], np.diff(knots)
        middle, change = (a + b) * np.sqrt(h / 4), (a - b) * np.sqrt(h / 12)
        data, rough = np.zeros((2, 4, size))
        for i, j in combinations_with_replacement(range(4), 2):
            data[j - i] += np.bincount(first + i, values[i] * values[j], size)
            rough[j - i, i : i + len(h)] += middle[i] * middle[j] + change[i] * change[j]
        moments = y @ basis
        coef = np.array([dpbsv(data + s * rough, moments, lower=True)[1] for s in penalties]).T
        inside = np.clip(queries[:, 0], x[0], x[-1])
        beyond = (queries[:, 0] - inside)[:, None]
        ends = slope[0] * (coef[1] - coef[0]), slope[-1] * (coef[-1] - coef[-2])
        return BSpline.construct_fast(t, coef, 3)(inside) + beyond * np.where(beyond < 0, *ends)

    return fit


def thin_plate(penalties):
    def terms(queries, X):
        squares = cdist(queries, X, "sqeuclidean")
        return squares * np.log(squares + 1e-300) / 2, np.c_[np.ones(len(queries)), queries]

    def fit(X, y, queries):
        (kernel, plane), n = terms(X, X), len(X)
        system = np.block([[kernel, plane], [plane.T, np.zeros((plane.shape[1],) * 2)]])
        y, coef = np.r_[y, np.zeros(plane.shape[1])], []
        for penalty in penalties:
            np.fill_diagonal(system[:n], penalty)
            coef.append(dgesv(system.T, y)[2])
        (kernel, plane), coef = terms(queries, X), np.array(coef).T
        return kernel @ coef[:n] + plane @ coef[n:]

    return fit


def partition(bins):
    """Features in [0, 1]. All settings count their cells in one array."""

    def fit(X, y, queries):
        sizes = bins ** X.shape[1]

        def cells(X):
            found = (X[:, 0] * bins[:, None]).astype(int)
            for x in X.T[1:]:
                found = found * bins[:, None] + (x * bins[:, None]).astype(int)
            return found + (np.cumsum(sizes) - sizes)[:, None]

        own, total = cells(X), y.sum()
        counts = np.bincount(own.ravel(), minlength=sizes.sum())
        sums = np.bincount(own.ravel(), np.tile(y, len(bins)), len(counts))
        means = np.where(counts, sums / np.maximum(counts, 1), total / len(y))
        if queries is not None:
            return means[cells(queries)].T
        left, others = counts[own] - 1, (total - y) / (len(y) - 1)
        return means[own].T, np.where(left, (sums[own] - y) / np.maximum(left, 1), others).T

    return fit


def local(bandwidths, degree, kernel="gaussian"):
    """One product gives each query's weighted moments, and all systems are solved together."""

    def solved(moments, places, basis):
        """Elimination leaves minus the prediction in the corner of a bordered system."""
        system = np.zeros((len(basis) + 1, len(basis) + 1, *moments.shape[1:]))
        system[:-1], system[-1, :-1] = moments[places], basis[:, None]
        for j in range(len(basis)):
            system[j + 1 :, j + 1 :] -= system[j + 1 :, j, None] / system[j, j] * system[j, j + 1 :]
        return -system[-1, -1].T

    def fit(X, y, queries):
        asked, basis = X if queries is None else queries, monomials(X, degree)
        rows, columns = np.triu_indices(len(basis))
        products = np.vstack([basis[rows] * basis[columns], basis * y])
        places = np.empty((len(basis), len(basis) + 1), int)
        places[rows, columns] = places[columns, rows] = np.arange(len(rows))
        places[:, -1] = len(rows) + np.arange(len(basis))
        moments = np.empty((len(products), len(bandwidths), len(asked)))
        step = max(8, 2**15 // len(X))  # the weights stay in the cache
        for start in range(0, len(asked), step):
            squares = cdist(X, asked[start : start + step], "sqeuclidean")
            for s, h in enumerate(bandwidths):
                if kernel == "gaussian":
                    weights = np.exp(squares * (-0.5 / h**2))
                else:
                    weights = np.maximum(1 - squares / h**2, 0)
                moments[:, s, start : start + step] = products @ weights
        if queries is not None:
            return solved(moments, places, monomials(queries, degree))
        return solved(moments, places, basis), solved(moments - products[:, None], places, basis)

    return fit


def held_out(fit, X, y, splits):
    """Each row's prediction by the fit without it, or without its fold."""
    if splits is None:
        return fit(X, y, None)[1]
    found = np.concat([fit(X[train], y[train], X[test]) for train, test in splits])
    return found[np.argsort(np.concat([test for _, test in splits]))]


def tuned(fit, refit, splits=None):
    """`refit(setting)` is the fit of one setting alone."""

    def choose(X, y, queries):
        errors = held_out(fit, X, y, splits) - y[:, None]
        return refit(int(np.argmin(np.vecdot(errors, errors, axis=0))))(X, y, queries)

    return choose
