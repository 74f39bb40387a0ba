"""Forward stepwise agrees with a naive loop, and best subset with enumeration."""

import itertools

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.backend import Context
from knn_xp.models.losses import Loss
from knn_xp.models.sparse_regression import subsets
from tests.models.sparse_regression.reference import (
    KINDS,
    SOLVER_BACKENDS,
    enumerate_best_subsets,
    fit_coefficients,
    fit_stepwise_naively,
    make_data,
)


def assert_same_fits(coef, expected, X):
    np.testing.assert_allclose((coef - expected) * X.std(axis=0), 0, atol=1e-9)
    np.testing.assert_array_equal(coef == 0, abs(expected) * X.std(axis=0) < 1e-12)


@pytest.mark.default_cases(11)
@pytest.mark.parametrize("be", SOLVER_BACKENDS, indirect=True)
@pytest.mark.parametrize("kind", KINDS)
def test_stepwise_agrees_with_a_naive_loop(be, kind):
    X, y = make_data(kind)
    sizes = [3, 0, 7, 1, 2, 4, 5, 6, 3]
    coef = fit_coefficients(kx.ForwardStepwise(sizes), X, y, be.context())
    assert_same_fits(coef, fit_stepwise_naively(X, y)[sizes], X)


@pytest.mark.default_cases(11)
@pytest.mark.parametrize("be", SOLVER_BACKENDS, indirect=True)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_enumerated_subsets", [0, 2**12], ids=["bounds", "all subsets"])
def test_best_subset_agrees_with_enumeration(be, kind, max_enumerated_subsets, monkeypatch):
    monkeypatch.setattr(subsets, "_MAX_ENUMERATED_SUBSETS", max_enumerated_subsets)
    X, y = make_data(kind)
    sizes = [3, 0, 7, 1, 2, 4, 5, 6, 3]
    coef = fit_coefficients(kx.BestSubset(sizes), X, y, be.context())
    assert_same_fits(coef, enumerate_best_subsets(X, y)[0][sizes], X)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_random_problems_with_some_sizes_on_both_engines(kind, monkeypatch):
    for seed in range(1, 4):
        monkeypatch.setattr(subsets, "_MAX_ENUMERATED_SUBSETS", seed % 2 * 2**12)
        rng = np.random.default_rng(seed)
        X, y = make_data(kind, seed, n=rng.integers(8, 30), p=9)
        y = y + seed % 2 * 3 * rng.normal(size=len(y))  # Noise makes greedy choices fail.
        sizes = rng.choice(10, size=2 * seed - 1, replace=False)
        best = enumerate_best_subsets(X, y)[0][sizes]
        greedy = fit_stepwise_naively(X, y)[sizes]
        for engine in ("portable", "tuned"):
            ctx = Context.of(engine=engine)
            assert_same_fits(fit_coefficients(kx.BestSubset(sizes), X, y, ctx), best, X)
            assert_same_fits(fit_coefficients(kx.ForwardStepwise(sizes), X, y, ctx), greedy, X)


@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_best_subset_finds_a_pair_that_stepwise_misses_among_many_columns(engine):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 45))
    X[:, 44] = X[:, 40] + 0.05 * X[:, 44]
    y = 20 * (X[:, 44] - X[:, 40]) + 0.1 * rng.normal(size=40)
    best = kx.BestSubset(2).fit(X, y, engine=engine).coef[0]
    greedy = kx.ForwardStepwise(2).fit(X, y, engine=engine).coef[0]
    assert np.flatnonzero(best).tolist() == [40, 44]
    assert np.flatnonzero(greedy).tolist() != [40, 44]


def test_twenty_columns_agree_across_engines_and_with_enumeration_of_the_extreme_sizes():
    X, _ = make_data("plain", n=40, p=20)
    y = np.random.default_rng(1).normal(size=40)
    model = kx.BestSubset(range(21))
    coef = model.fit(X, y, engine="tuned").coef
    np.testing.assert_allclose(
        model.fit(X, y, engine="portable", memory_mb=2).coef, coef, atol=1e-9
    )
    centred = X - X.mean(axis=0)
    for size in (3, 17):
        subsets = np.array(list(itertools.combinations(range(20), size)))
        bases = np.linalg.qr(centred[:, subsets].transpose(1, 0, 2)).Q
        best = subsets[np.argmax(np.sum((y @ bases) ** 2, axis=1))]
        np.testing.assert_array_equal(np.flatnonzero(coef[size]), best)


@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize("model_class", [kx.ForwardStepwise, kx.BestSubset])
def test_a_difference_of_timestamps_adds_no_rank(model_class, engine):
    rng = np.random.default_rng(0)
    start = 1.7e9 + 1e7 * rng.random(60)
    duration = 100 * rng.random(60)
    X = np.column_stack([start, start + duration, duration, rng.normal(size=60)])
    y = start / 1e6 + duration / 30 + rng.normal(size=60)
    fit = model_class(4).fit(X, y, engine=engine)
    assert fit.effective_parameters().tolist() == [4]
    expected = kx.Linear().predict(X[:, [0, 2, 3]], y, X[:, [0, 2, 3]])
    np.testing.assert_allclose(fit.predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("engine", ["portable", "tuned"])
@pytest.mark.parametrize("model_class", [kx.ForwardStepwise, kx.BestSubset])
def test_ill_conditioned_columns_keep_their_rank_and_accuracy(model_class, engine):
    x = np.linspace(0, 1, 50)
    y = np.sin(9 * x) + np.random.default_rng(0).normal(size=50)
    X = x[:, None] ** np.arange(1, 11)  # The condition number is above 1e7.
    expected = np.polynomial.Chebyshev.fit(x, y, 10)(x)
    np.testing.assert_allclose(
        model_class(10).predict(X, y, X, engine=engine)[0], expected, atol=1e-7
    )


@pytest.mark.parametrize(
    ("n", "p", "size", "message"),
    [
        (100, 5, 6, "size=6 exceeds the 5 columns of X"),
        (100, 61, 2, "X has 61 columns, and BestSubset takes at most"),
        (100, 60, 5, "use size <= 4"),
        (25, 30, 10, "use size <= 7"),
    ],
)
def test_too_large_a_search_is_refused(n, p, size, message):
    with pytest.raises(ValueError, match=message):
        kx.BestSubset(size).fit(np.zeros((n, p)), np.zeros(n))


@pytest.mark.parametrize(("n", "p", "size"), [(20, 22, 22), (31, 30, 30), (25, 30, 7), (50, 60, 4)])
def test_the_documented_limits_are_accepted(n, p, size):
    assert kx.BestSubset(size).check(n, p, Loss("squared")) is None


@pytest.mark.parametrize("size", [-1, 1.5, "two", None])
def test_an_invalid_size_is_refused(size):
    with pytest.raises(ValueError, match="must be a whole number of at least 0"):
        kx.ForwardStepwise(size)
