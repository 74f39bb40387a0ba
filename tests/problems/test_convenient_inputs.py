"""What a student types first: a number for `truth`, a SciPy distribution, several sizes."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import knn_xp as kx
from tests.studies.helpers import assert_same


def get_first_feature(X):
    return X[:, 0]


def compute_cosine_cubic(x):
    return np.cos(10 * x) + 4 * x**3 - 5 * x


@pytest.mark.parametrize("x", [0.3, 1, np.float32(0.5), np.array(0.3)])
def test_truth_of_a_number_is_a_number(x):
    value = kx.problems.cosine_cubic().truth(x)
    assert isinstance(value, float)
    assert value == pytest.approx(compute_cosine_cubic(float(x)))


@pytest.mark.parametrize(
    "convert", [np.array, list, tuple, pd.Series, pd.DataFrame, lambda x: [[each] for each in x]]
)
@pytest.mark.parametrize("x", [[0.1, 0.3, 0.8], [0.3], [0, 1]])
def test_truth_of_flat_or_nested_values(convert, x):
    values = kx.problems.cosine_cubic().truth(convert(x))
    assert_allclose(values, compute_cosine_cubic(np.array(x, float)), strict=True)


def test_truth_keeps_the_array_library(be):
    values = kx.problems.cosine_cubic().truth(be.array(np.array([0.1, 0.3])))
    assert_allclose(be.host(values), compute_cosine_cubic(np.array([0.1, 0.3])))


def test_a_flat_array_is_one_row_of_several_features():
    truth = kx.problems.bump(3).truth
    assert_allclose(truth([0.1, 0.2, 0.3]), [np.exp(-8 * 0.14)])
    for X in (0.3, [0.1, 0.2]):
        with pytest.raises(ValueError, match=r"has 3 features; pass one row of 3 numbers"):
            truth(X)


@pytest.mark.parametrize("features", [kx.Normal(), [0.0, 1.0], lambda rng, n: rng.random(n)])
def test_a_users_functions_take_flat_values_too(features):
    problem = kx.Problem(np.sin, features, noise_sd=lambda X: 1 + X[:, 0])
    assert problem.truth(0.3) == pytest.approx(np.sin(0.3))
    assert_allclose(problem.truth([0.3, 0.4]), np.sin([0.3, 0.4]), strict=True)
    assert_allclose(problem.noise_sd([0.3, 0.4]), [1.3, 1.4])
    classes = kx.Problem(features=features, probabilities=lambda X: np.hstack([X, 1 - X]))
    assert_allclose(classes.probabilities(0.3), [0.3, 0.7])


def test_a_reused_truth_follows_its_new_features_and_pickles():
    problem = replace(kx.problems.bump(1), features=kx.Uniform(p=2))
    assert_allclose(pickle.loads(pickle.dumps(problem)).truth([0.1, 0.2]), [np.exp(-8 * 0.05)])
    assert kx.Problem(get_first_feature).truth == get_first_feature


@pytest.mark.parametrize("n", [[20, 80], (20, 80), range(20, 80, 20), np.array([20, 80])])
def test_several_sizes_point_to_sweep(n):
    with pytest.raises(ValueError, match=r"use knn_xp\.sweep\(problem, models, n="):
        kx.simulate(kx.problems.cosine_cubic(), kx.KNN(3), n=n)


@pytest.mark.parametrize(
    ("features", "expected_means", "expected_variances"),
    [
        (stats.beta(2, 3), [0.4], [0.04]),
        (stats.norm, [0], [1]),
        (stats.poisson(3), [3], [3]),
        (stats.norm([0, 5], [1, 2]), [0, 5], [1, 4]),
        (stats.multivariate_normal([1, 2], [[1, 0.5], [0.5, 2]]), [1, 2], [1, 2]),
        (stats.dirichlet([1, 1]), [0.5, 0.5], [1 / 12, 1 / 12]),
        (stats.Normal(mu=2, sigma=3), [2], [9]),
        (stats.Uniform(a=[0, 0], b=[1, 2]), [0.5, 1], [1 / 12, 1 / 3]),
        ([stats.expon(), stats.bernoulli(0.5)], [1, 0.5], [1, 0.25]),
    ],
)
def test_a_scipy_distribution_gives_the_features(features, expected_means, expected_variances):
    problem = kx.Problem(get_first_feature, features, noise_sd=1)
    X, _ = problem.sample(20_000)
    assert_allclose(X.mean(axis=0), expected_means, atol=0.07)
    assert_allclose(X.var(axis=0), expected_variances, rtol=0.07)
    assert problem.sample(1)[0].shape == (1, len(expected_means))
    studies = [kx.simulate(problem, kx.KNN(3), 20, 8, threads=count) for count in (1, 3)]
    assert_same(*studies)


def test_a_scipy_distribution_equals_its_sampler_in_sweep_and_at():
    def sample_beta(rng, n):
        return rng.beta(2, 3, n)

    problems = [kx.Problem(np.sin, law, 1) for law in (stats.beta(2, 3), sample_beta)]
    tables = [kx.sweep(each, kx.KNN(3), n=[10, 20], replicates=8).table() for each in problems]
    pd.testing.assert_frame_equal(*tables)
    studies = [kx.simulate(problems[0], kx.KNN(3), 10, 8, at=each.features) for each in problems]
    assert_same(*studies)


def test_a_distribution_without_its_parameters_is_refused():
    with pytest.raises(TypeError, match=r"call it, as in beta\(a, b\)"):
        kx.Problem(get_first_feature, stats.beta)
