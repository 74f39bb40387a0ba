"""Polynomial fits against exact rational arithmetic, on x for which a fixed basis loses digits."""

import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import knn_xp as kx
from tests.linalg.exact_arithmetic import fit_in_fractions

pytestmark = pytest.mark.filterwarnings("ignore::knn_xp.CollinearityWarning")
N = 40


def round_to_float32(x):
    """Keep 24 bits, so that the oracle's fractions stay small."""
    return np.asarray(x).astype(np.float32).astype(float)


COLUMNS = {
    "skewed": lambda rng: round_to_float32(rng.lognormal(0, 2, N)),
    "outlier": lambda rng: round_to_float32(np.r_[10.0 ** rng.integers(3, 16), rng.random(N - 1)]),
    "missing as 999999": lambda rng: round_to_float32(
        np.where(rng.random(N) < 0.3, 999999, rng.random(N))
    ),
    "clustered": lambda rng: rng.integers(0, 3, N) + rng.integers(0, 999, N) / 2**24,
    "offset": lambda rng: 1e9 + rng.integers(0, 9999, N) / 2**10,
    "repeated": lambda rng: rng.choice(round_to_float32(rng.lognormal(0, 2, 7)), N),
}


@functools.cache
def create_case(kinds, seed):
    rng = np.random.default_rng(seed)
    X, y = (
        np.stack([COLUMNS[kind](rng) for kind in kinds], axis=1),
        round_to_float32(rng.normal(size=N)),
    )
    degree = [15, 11, 8, 5][seed] if len(kinds) == 1 else 4
    intercept, weights = seed != 2, round_to_float32(rng.lognormal(0, 2, N)) if seed % 2 else None
    queries = np.r_[X, (X[1:6] + X[6:11]) / 2]
    expected = fit_in_fractions(X, y, degree, queries, intercept, weights)
    return (X, y, degree, intercept, weights, queries), expected


CASES = [((kind,), seed) for kind in COLUMNS for seed in range(4)]
CASES += [((kind, kind), 0) for kind in COLUMNS]
CASES += [((kind, "skewed"), 1 + i % 2) for i, kind in enumerate(COLUMNS)]


@pytest.mark.default_cases(4)
@pytest.mark.parametrize(("kinds", "seed"), CASES, ids=str)
def test_fits_match_exact_arithmetic(be, kinds, seed):
    (X, y, degree, intercept, w, queries), (expected, rank, coef) = create_case(kinds, seed)
    X, queries, weights = be.array(X), be.array(queries), None if w is None else be.array(w)
    fit = kx.lstsq(X, be.array(y), degree, intercept, weights, engine=be.engine)
    model = kx.Polynomial(range(1, degree + 1), intercept=intercept)
    predictions = be.host(
        model.predict(X, be.array(y), queries, sample_weight=weights, engine=be.engine)
    )
    assert be.host(fit.rank) == rank
    assert_allclose(be.host(fit.fitted), expected[:N], atol=1e-8)
    compared = slice(None if rank == len(coef) else N)  # the oracle's fit is not minimum-norm
    for actual in (be.host(fit.predict(queries)), predictions[-1]):
        assert_allclose(actual[compared], expected[compared], rtol=1e-7, atol=1e-8)
    if rank == len(coef):
        assert_allclose(be.host(fit.coef), coef[intercept:], rtol=1e-6)
    squares = (predictions[:, :N] - y) ** 2 @ (np.ones(N) if w is None else w)
    assert np.diff(squares).max() <= 1e-9 * squares[0]
    cubic = kx.Polynomial(3, intercept=intercept).predict(X, y, X, sample_weight=weights)
    assert_allclose(be.host(cubic)[0], predictions[2, :N], atol=1e-8)


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("kind", list(COLUMNS))
def test_ridge_matches_exact_arithmetic(be, kind, p):
    (X, y, *_, w, _), _ = create_case((kind,) * p, 1 if p == 1 else 0)
    degree, alphas = 8 if p == 1 else 3, [2**-10, 4]
    actual = kx.Ridge(alphas, degree=degree).predict(*map(be.array, (X, y, X)), sample_weight=w)
    expected = [fit_in_fractions(X, y, degree, X, True, w, alpha)[0] for alpha in alphas]
    assert_allclose(be.host(actual), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("outlier", "degree", "squares"),
    [(999999, 6, 0.0015642441), (9999, 4, 0.3725991207), (999999, 4, 0.3725495174)],
)
def test_one_outlier(be, outlier, degree, squares):
    bulk = np.linspace(0, 1, 99)
    x, y = np.r_[bulk, outlier], np.r_[np.sin(6 * bulk), 0]
    fit = kx.lstsq(be.array(x), be.array(y), degree, engine=be.engine)
    assert (be.host(fit.residuals) ** 2).sum() == pytest.approx(squares, abs=1e-10)
    assert be.host(fit.r2) == pytest.approx(1 - squares / (100 * y.var()))
    grid = kx.Polynomial(range(7)).predict(*map(be.array, (x, y, x)), engine=be.engine)
    assert ((be.host(grid)[degree] - y) ** 2).sum() == pytest.approx(squares, abs=1e-10)


@pytest.mark.default_cases(3)
@pytest.mark.parametrize("p", [1, 2])
def test_a_batch_with_one_skewed_member_in_many_tiles(be, p):
    rng = np.random.default_rng(0)
    X, y = rng.random((4, 300, p)), rng.normal(size=(4, 300))
    X[2, 170], w = 1e7, rng.integers(0, 3, (4, 300)) + 1.0 * (np.arange(300) == 170)
    arrays = be.array(X), be.array(y), 4, True, be.array(w)
    fit = kx.lstsq(*arrays, memory_mb=0.06, engine=be.engine)
    expected = be.host(pickle.loads(pickle.dumps(fit)).predict(arrays[0]))
    for member in range(4):
        one = kx.lstsq(X[member], y[member], 4, True, w[member])
        assert_allclose(expected[member], one.fitted, atol=1e-9)
        assert_allclose(be.host(fit.stderr)[member], one.stderr, rtol=1e-7)


@pytest.mark.parametrize("p", [1, 2])
def test_studies_of_skewed_features_agree_on_both_engines(p):
    problem = kx.Problem(lambda X: np.sin(X[:, 0]), lambda rng, n: rng.lognormal(0, 2, (n, p)), 0.5)
    options = {"n": 60, "replicates": 40, "at": np.linspace(0.1, 3, 20 * p).reshape(20, p)}
    tuned, portable = (
        kx.simulate(problem, kx.Polynomial([1, 6]), engine=engine, **options).table()
        for engine in ("tuned", "portable")
    )
    assert_allclose(tuned[["mse", "variance"]], portable[["mse", "variance"]], rtol=1e-8)
