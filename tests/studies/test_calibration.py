"""Under default settings, ± 2 standard errors must hold the true value about 95% of the time."""

import numpy as np
import pytest
from scipy import special, stats

import knn_xp as kx
from tests.studies import exact_terms as exact

SEEDS = range(200)
UNIFORM, NORMAL, SKEWED = (
    (stats.uniform(), (0, 1)),
    (stats.norm(), (-7, 7)),
    (stats.beta(2, 5), (0, 1)),
)
COSTS, ZERO_ONE = [[0, 1], [3, 0]], [[0, 1], [1, 0]]
N = 50


def curve(x):
    return np.cos(10 * x) + 4 * x**3 - 5 * x


def bowl(x):
    return np.sin(2 * x) + x * x / 2


def chance(x):
    return special.expit(2 * np.sin(7 * x) + 0.5)


def variance(x):
    return (0.3 + x) ** 2


def skewed(rng, n):
    return rng.beta(2, 5, n)


def of_rows(function):
    return lambda X: function(X[:, 0])


def on_a_line(law, *ks, **options):
    return [exact.KnnOnALine(*law, N, k, **options) for k in ks]


def uniform_features():
    x, weights = exact.nodes(40)
    spread = curve(x) ** 2 @ weights - (curve(x) @ weights) ** 2
    truths = [knn.squared(curve, lambda x: 0.25 + 0 * x) for knn in on_a_line(UNIFORM, 1, 15)]
    truths += [exact.constant_fit(N, spread, 0.25)]
    truths += [
        exact.polynomial_on_a_line(np.random.Generator.random, (x, weights), curve, N, 2, 0.25)
    ]
    return kx.problems.cosine_cubic(), [kx.KNN([1, 15]), kx.Polynomial([0, 2])], {}, truths


def normal_features():
    x, weights = np.polynomial.hermite_e.hermegauss(60)
    draw, rule = np.random.Generator.standard_normal, (x, weights / weights.sum())
    truths = [knn.squared(bowl, lambda x: 0.25 + 0 * x) for knn in on_a_line(NORMAL, 3, 10)]
    truths += [exact.polynomial_on_a_line(draw, rule, bowl, N, 2, 0.25)]
    problem = kx.Problem(of_rows(bowl), kx.Normal(), 0.5)
    return problem, [kx.KNN([3, 10]), kx.Polynomial(2)], {}, truths


def sampled_features():
    truths = [knn.squared(curve, variance) for knn in on_a_line(SKEWED, 2, 10)]
    problem = kx.Problem(of_rows(curve), skewed, lambda X: 0.3 + X[:, 0])
    return problem, kx.KNN([2, 10]), {"method": "sample"}, truths


def many_normal_features():
    truths = [exact.knn_on_normal_features(N, 6, k, 1) for k in (1, 10)]
    truths += [exact.constant_fit(N, 1, 1), exact.plane_on_normal_features(N, 6, 1)]
    problem = kx.Problem(lambda X: X[:, 0], kx.Normal(p=6), 1)
    return problem, [kx.KNN([1, 10]), kx.Polynomial([0, 1])], {}, truths


def many_uniform_features():
    """A product of one feature and another whose coordinate is shuffled has the variance 1 / 9."""
    problem = kx.Problem(lambda X: X[:, 1] * X[:, 18], kx.Uniform(-1, 1, 20), 0.5)
    return problem, kx.Polynomial(0), {}, [exact.constant_fit(N, 1 / 9, 0.25)]


def sampled_noise():
    truths = [knn.squared(curve, variance) for knn in on_a_line(UNIFORM, 5)]
    noise = lambda rng, X: rng.laplace(size=len(X)) * (0.3 + X[:, 0]) / 2**0.5  # noqa: E731
    return kx.Problem(of_rows(curve), noise=noise), kx.KNN(5), {}, truths


def zero_one_loss():
    truths = [knn.votes(chance, ZERO_ONE) for knn in on_a_line(UNIFORM, 1, 15, points=8000)]
    return kx.Problem(probabilities=of_rows(chance)), kx.KNN([1, 15]), {}, truths


def cost_matrix():
    truths = [knn.votes(chance, COSTS) for knn in on_a_line(SKEWED, 9, points=8000)]
    problem = kx.Problem(features=skewed, probabilities=of_rows(chance))
    return problem, kx.KNN(9), {"loss": COSTS}, truths


def absolute_loss():
    levels, noise = np.linspace(-4, 28, 641), stats.norm(0, 0.5)
    truths = [knn.medians(bowl, noise, levels) for knn in on_a_line(NORMAL, 1, 9, points=400)]
    return kx.Problem(of_rows(bowl), kx.Normal(), 0.5), kx.KNN([1, 9]), {"loss": "absolute"}, truths


def absolute_loss_of_sampled_noise():
    levels, noise = np.linspace(-9, 8, 681), stats.logistic(0, 0.3)
    truths = [knn.medians(curve, noise, levels) for knn in on_a_line(UNIFORM, 5, points=400)]
    problem = kx.Problem(of_rows(curve), noise=lambda rng, X: rng.logistic(0, 0.3, len(X)))
    return problem, kx.KNN(5), {"loss": "absolute"}, truths


SQUARED = [
    uniform_features,
    normal_features,
    sampled_features,
    many_normal_features,
    many_uniform_features,
]
OTHER_LOSSES = [zero_one_loss, cost_matrix, absolute_loss]
SAMPLED_NOISE = [sampled_noise, absolute_loss_of_sampled_noise]


def coverage(case, replicates, seeds=SEEDS):
    """By setting and column: the share of seeds that are covered, and whether the truth is zero."""
    problem, models, options, truths = case()
    results = [kx.simulate(problem, models, N, replicates, seed=s, **options) for s in seeds]
    found = {}
    for row, truth in enumerate(truths):
        assert list(truth) == list(results[0].get_averages())
        for name, value in truth.items():
            each = [result.statistics[name] for result in results]
            gaps, errors = np.array([(one.value[row] - value, one.se[row]) for one in each]).T
            if errors.max() < 1e-12:  # a constant noise
                assert np.abs(gaps).max() < 1e-7
            else:
                found[row, name] = np.mean(np.abs(gaps) <= 2 * errors), value == 0
    return found


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "replicates"),
    [(case, 400) for case in SQUARED]
    + [(case, 1000) for case in OTHER_LOSSES]
    + [pytest.param(case, 1000, marks=pytest.mark.slow) for case in SAMPLED_NOISE]
    + [pytest.param(case, 100_000, marks=pytest.mark.slow) for case in SQUARED + OTHER_LOSSES],
)
def test_two_errors_hold_the_truth(case, replicates):
    found = coverage(case, replicates)
    print(f"{case.__name__}: from {min(found.values())[0]:.1%} to {max(found.values())[0]:.1%}")
    for where, (share, is_zero) in found.items():
        assert 0.9 <= share <= (1 if is_zero else 0.99), (where, share)
