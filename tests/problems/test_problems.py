import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import knn_xp as kx
from knn_xp.problems.draws import Draws

LAWS = [
    kx.Uniform([0, 5], [1, 9]),
    kx.Normal(2, 3, p=2),
    kx.Normal([1, 2], cov=[[2, 1], [1, 3]]),
    kx.Ball(2, p=3),
    kx.GaussianMixture([[0, 0], [10, 0]], sd=0.5, weights=[1, 3]),
]


@pytest.mark.parametrize(
    ("law", "mean", "cov"),
    [
        (LAWS[0], [0.5, 7], np.diag([1, 16]) / 12),
        (LAWS[1], [2, 2], 9 * np.eye(2)),
        (LAWS[2], [1, 2], [[2, 1], [1, 3]]),
        (LAWS[3], [0, 0, 0], 0.8 * np.eye(3)),
        (LAWS[4], [7.5, 0], np.diag([19, 0.25])),
    ],
)
def test_laws_have_their_moments(law, mean, cov):
    X = law.sample(50_000)
    assert_allclose(X.mean(axis=0), mean, atol=0.06)
    assert_allclose(np.cov(X.T), cov, atol=0.1, rtol=0.03)


def test_the_ball_is_filled_evenly():
    radii = np.linalg.norm(kx.Ball(p=5).sample(5000), axis=1)
    assert stats.kstest(radii**5, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("features", [*LAWS, lambda rng, n: rng.exponential(size=n)])
def test_a_replicate_depends_on_its_seed_and_number_alone(be, features):
    problem = kx.Problem(lambda X: np.sin(X[:, 0]), features, noise_sd=lambda X: 1 + X[:, 0] ** 2)
    X, _, y = problem.draw(Draws(3, np.array([11, 4, 7]), be.context()), 9)
    alone = problem.sample(9, seed=3, replicate=4)
    assert_allclose(be.host(X)[1], alone[0], atol=1e-12)
    assert_allclose(be.host(y)[1], alone[1], atol=1e-11)
    others = [problem.sample(9, seed=4, replicate=r)[1] for r in range(6)]
    assert not np.isin(alone[1], others).any()


@pytest.mark.parametrize(
    "problem",
    [
        kx.problems.sparse_linear(),
        kx.problems.mixture(),
        kx.Problem(np.ravel, features=np.arange(9.0)),
        kx.Problem(np.ravel, features=np.arange(9.0), noise=lambda rng, X: rng.laplace(size=9)),
        kx.Problem(np.ravel, features=lambda rng, n: rng.exponential(size=n), noise_sd=1),
    ],
)
@pytest.mark.parametrize("indices", [range(2, 9, 3), np.array([7, 0, 7]), [5]])
def test_a_batch_holds_the_single_samples(problem, indices):
    X, y = problem.sample(9, seed=3, replicate=indices)
    samples = [problem.sample(9, seed=3, replicate=index) for index in indices]
    assert_array_equal(X, np.stack([sample[0] for sample in samples]), strict=True)
    assert_array_equal(y, np.stack([sample[1] for sample in samples]), strict=True)


def test_a_batch_of_several_tiles_keeps_its_order():
    problem = kx.problems.linear(30)
    X, y = problem.sample(400, replicate=range(50))
    last_X, last_y = problem.sample(400, replicate=49)
    assert_array_equal(X[49], last_X)
    assert_array_equal(y[49], last_y)


@pytest.mark.parametrize("correlation", [0, 0.35, -0.7])
def test_sparse_linear_has_its_correlations_and_signal_to_noise_ratio(correlation):
    problem = kx.problems.sparse_linear(p=4, nonzero_count=3, correlation=correlation, snr=2.5)
    X, y = pickle.loads(pickle.dumps(problem)).sample(20_000)
    signal = X @ [1, 1, 1, 0]
    lags = np.abs(np.subtract.outer(range(4), range(4)))
    assert_allclose(problem.truth(X), signal, atol=1e-12)
    assert_allclose(np.cov(X.T), float(correlation) ** lags, atol=0.03)
    assert signal.var() / (y - signal).var() == pytest.approx(2.5, rel=0.04)


def test_catalogue_truths():
    x = np.array([[0.3, 0.6, 0.1, 0.2, 0.9]])
    expected = {
        "cosine_cubic": -2.3819924966004455,
        "bump": np.exp(-8 * 1.31),
        "cubic": 1.3**3 / 2,
        "linear": 0.3,
        "step": 0,
        "friedman1": 10 * np.sin(np.pi * 0.18) + 3.2 + 2 + 4.5,
    }
    for name, value in expected.items():
        assert_allclose(kx.problems.CATALOGUE[name]().truth(x), [value])


def test_classes_follow_their_probabilities():
    three = kx.Problem(probabilities=lambda X: np.hstack([X / 2, 1 - X, X / 2]))
    X, y = three.sample(40_000)
    assert_allclose(
        np.bincount(y[X[:, 0] > 0.5]) / (X > 0.5).sum(), [0.375, 0.25, 0.375], atol=0.015
    )
    mixture = kx.problems.mixture(1)
    X, y = mixture.sample(40_000)
    chance = mixture.probabilities(X)
    for part in (chance < 0.3, chance > 0.3):
        assert y[part].mean() == pytest.approx(chance[part].mean(), abs=0.01)
    assert_array_equal(mixture.bayes_rule(X, [[0, 1], [3, 0]]), chance > 0.25)


def test_a_balanced_mixture_has_equal_classes_with_the_same_laws(be):
    balanced, plain = kx.problems.mixture(1, balanced=True), kx.problems.mixture(1)
    X, _, y = balanced.draw(Draws(0, np.arange(100), be.context()), 201)
    X, y = be.host(X), be.host(y)
    assert_array_equal(y, np.tile(np.arange(201) % 2, (100, 1)))
    assert_allclose(X[7, :50], balanced.sample(50, replicate=7)[0], atol=1e-12)
    rows, classes = plain.sample(20_000, seed=1)
    for c in (0, 1):
        assert stats.ks_2samp(X[y == c], rows[classes == c]).pvalue.min() > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kx.Uniform(1, 0), "below high"),
        (lambda: kx.Uniform([0, 0, 0], 1, p=2), "low has 3 values"),
        (lambda: kx.Normal(sd=0), "above 0"),
        (lambda: kx.Normal(cov=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: kx.Problem(np.ravel, noise_sd=-1), "noise_sd=-1"),
        (lambda: kx.Problem(np.ravel, noise_sd=1, noise=print), "only one"),
        (lambda: kx.Problem(np.ravel, features=[0, np.nan]), "NaN at row 1"),
        (lambda: kx.Problem(probabilities=lambda X: 2 * X[:, 0]).sample(50), "from 0 to 1"),
        (lambda: kx.problems.friedman1(4), "at least 5"),
        (lambda: kx.problems.sparse_linear(4, nonzero_count=5), "nonzero_count=5 exceeds p=4"),
        (lambda: kx.problems.sparse_linear(nonzero_count=0), "give noise_sd"),
        (lambda: kx.problems.sparse_linear(correlation=1), "correlation=1 must be"),
        (lambda: kx.problems.sparse_linear(snr=0), "snr=0"),
        (lambda: kx.problems.sparse_linear(snr=2, noise_sd=1), "give only one"),
        (lambda: kx.problems.sparse_linear(10**7), "use a smaller p"),
        (lambda: kx.problems.linear().sample(5, replicate=[]), "is empty"),
        (lambda: kx.problems.linear().sample(5, replicate=range(-1, 3)), "replicate=-1"),
        (lambda: kx.problems.linear().sample(5, replicate=[0, 1.5]), "replicate=1.5"),
        (lambda: kx.problems.linear().sample(80, replicate=range(10**12)), "fewer replicates"),
        (lambda: kx.problems.mixture(balanced="yes"), "True or False"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
