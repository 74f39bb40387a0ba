"""Linear fits with fewer rows than columns, against rational arithmetic."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from tests.models.smoother_helpers import predict


def compute_smoother_matrix(X, queries, alpha):
    """Each row's weight in the ridge fit at each query; of minimum norm if `alpha` is 0."""
    n, (X, queries) = len(X), map(np.vectorize(Fraction, otypes=[object]), (X, queries))
    centre = X.sum(axis=0) / n
    X, queries = X - centre, queries - centre
    # Adding 1 fills the direction that centring emptied, which no query has a part in.
    system = np.c_[X @ X.T + 1 + Fraction(alpha) * np.eye(n, dtype=object), X @ queries.T]
    for i in range(n):
        pivot = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, n:].T.astype(float) + 1 / n


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n", [3, 6])
def test_the_fit_is_the_minimum_norm_in_different_units(be, n, seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** np.r_[-5, -5, rng.choice([-5, 0, 3], 14)]
    X, queries, y = *(rng.normal(size=(2, n, 16)) * units), rng.normal(size=n)
    actual = predict(be, kx.Linear(), X, y, queries)[0]
    assert_allclose(actual, compute_smoother_matrix(X, queries, 0) @ y, atol=1e-7)


def test_ridge_keeps_its_variance_over_a_wide_range_of_alphas(be):
    rng, model = np.random.default_rng(0), kx.Ridge([1e-10, 1e-4, 100])
    X, queries = rng.random((2, 6, 10))
    fit = model.fit(be.array(X), be.array(X[:, 0]), engine=be.engine)
    noisy = model.train(replace(fit.data, variances=1.0), fit.ctx)
    actual = be.host(noisy.estimate(be.array(queries[None]), fit.ctx).variance)[0]
    expected = [
        (compute_smoother_matrix(X, queries, alpha) ** 2).sum(axis=1) for alpha in model.alpha
    ]
    assert_allclose(actual.T, expected, rtol=1e-7)
