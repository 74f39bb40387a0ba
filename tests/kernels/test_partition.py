"""`Partition` on every engine against a dictionary of cells, in each way that studies use it."""

from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from knn_xp.models import Training


def compute_naive_means(X, y, noise, queries, bins, limits):
    """The means `(m, targets)` and their variances."""
    low, high = limits or (X.min(axis=0), X.max(axis=0))

    def find_cell(x):
        fraction = (x - low) / np.where(high > low, high - low, np.inf)
        return tuple(np.clip(np.floor(fraction * bins + 1e-9), 0, bins - 1))

    rows = defaultdict(list)
    for i, x in enumerate(X):
        rows[find_cell(x)].append(i)
    cell_rows = [rows.get(find_cell(x), range(len(X))) for x in queries]
    return [y[i].mean(axis=0) for i in cell_rows], [noise[i].mean() / len(i) for i in cell_rows]


# These count the cells, hash them, and leave them to array code, in one chunk of rows and in two.
CASES = [(30, 1, (1, 7, 5000)), (270, 3, (2, 40, 3)), (12, 20, (2, 7))]


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("limits", [None, (-1, 1.5)])
@pytest.mark.parametrize(("n", "p", "bins"), CASES)
def test_estimates_and_leave_one_out(be, n, p, bins, limits):
    rng, ctx = np.random.default_rng(n), be.context()
    X, y, noise = rng.normal(size=(2, n, p)).round(1), rng.random((2, n, 2)), rng.random((2, n))
    X[:, 1::3] = X[:, ::3]
    queries, rows = np.concat([X[:1], 2 * X[1:, :5]], axis=1), slice(max(0, n - 30), n)
    data = Training(be.array(X), be.array(y), variances=be.array(noise))
    fit = kx.Partition(bins, limits=limits).train(data, ctx)
    estimate, (held_out, _) = fit.estimate(be.array(queries), ctx), fit.leave_one_out(rows, ctx)
    estimate, held_out = ([be.host(x.values), be.host(x.variance)] for x in (estimate, held_out))
    for member, s in np.ndindex(2, len(bins)):
        member_data = X[member], y[member], noise[member]
        for actual, expected in zip(
            estimate, compute_naive_means(*member_data, queries[0], bins[s], limits), strict=True
        ):
            assert_allclose(actual[member, :, s], expected)
        for i, row in list(enumerate(range(n)[rows]))[:: 1 + n // 50]:
            others = (np.delete(x, row, axis=0) for x in member_data)
            refit = compute_naive_means(*others, X[member, [row]], bins[s], limits)
            for actual, expected in zip(held_out, refit, strict=True):
                assert_allclose(actual[member, i, s], expected[0])
    traces = [sum(compute_naive_means(X[0], y[0], np.ones(n), X[0], b, limits)[1]) for b in bins]
    assert_allclose(fit.effective_parameters(ctx), traces)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("method", ["auto", "sample"])
@pytest.mark.parametrize("at", [None, 300])
def test_a_study_is_the_same_on_every_engine(be, method, at):
    arguments = kx.problems.cubic(2), kx.Partition([1, 3, 50]), 20, 70
    actual = kx.simulate(*arguments, at=at, method=method, **be.study).table()
    expected = kx.simulate(*arguments, at=at, method=method, engine="portable", memory_mb=2).table()
    assert_allclose(actual[["bias2", "variance"]], expected[["bias2", "variance"]], rtol=1e-9)


def test_a_fit_that_is_asked_often_reads_its_rows_once():
    x = np.arange(100.0)
    fit = kx.Partition(10).fit(x, x, engine="tuned")
    fit.predict([0])
    fit.trained.data.y[:] = 0
    assert_allclose([fit.predict([i])[0, 0] for i in range(0, 100, 5)], np.repeat(x[::10] + 4.5, 2))
