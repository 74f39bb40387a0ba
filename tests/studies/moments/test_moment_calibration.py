"""With estimated moments, ± 2 standard errors must hold the true value about 95% of the time."""

import numpy as np
import pytest
from scipy import stats

import knn_xp as kx
from tests.studies import exact_terms as exact

MEASURES = ["approximation_error", "estimation_error", "test_error"]
N = 40
NOISE = 0.25


def compute_curve(x):
    return np.sin(6 * x) + 3 * x * x


def draw_skewed(rng, size):
    return rng.beta(2, 3, size)


def add_measures(terms, approximation_error):
    return terms | {
        "approximation_error": approximation_error,
        "estimation_error": terms["mse"] - approximation_error,
        "test_error": terms["epe"],
    }


def create_sampler_case():
    x, weights = exact.nodes(40)
    weights = weights * stats.beta(2, 3).pdf(x)
    expected = []
    for degree in (0, 2):
        best = np.polyval(np.polyfit(x, compute_curve(x), degree, w=np.sqrt(weights)), x)
        terms = exact.polynomial_on_a_line(
            draw_skewed, (x, weights), compute_curve, N, degree, NOISE, replicates=200_000
        )
        expected.append(add_measures(terms, (best - compute_curve(x)) ** 2 @ weights))
    problem = kx.Problem(lambda X: compute_curve(X[:, 0]), draw_skewed, NOISE**0.5)
    return problem, kx.Polynomial([0, 2]), expected


def create_outside_case():
    """The product is uncorrelated with every linear function of x₀, and so acts as more noise."""
    problem = kx.Problem(lambda X: X[:, 0] + 2 * X[:, 1] * X[:, 4], kx.Normal(p=5), NOISE**0.5)
    line = exact.plane_on_normal_features(N, 1, 4 + NOISE)
    expected = [
        add_measures(exact.constant_fit(N, 5, NOISE), 5),
        add_measures(exact.squared_terms(4, line["variance"], NOISE), 4),
    ]
    return problem, kx.Linear(columns=[0, 1]), expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("create_case", [create_sampler_case, create_outside_case])
def test_two_standard_errors_cover_the_true_value(create_case):
    problem, model, expected = create_case()
    names = ["bias2", "variance", "mse", *MEASURES]
    true_values = np.array([[terms[name] for terms in expected] for name in names])
    scores = []
    for seed in range(100):
        result = kx.simulate(problem, model, N, 100, seed=seed, measures=MEASURES, threads=1)
        statistics = [result.statistics[name] for name in names]
        values = np.array([statistic.value for statistic in statistics])
        scores.append((values - true_values) / [statistic.se for statistic in statistics])
    coverage = np.mean(np.abs(scores) <= 2, axis=0)
    assert coverage.min() >= 0.87
    assert 0.91 <= coverage.mean() <= 0.98


@pytest.mark.default_cases(1)
@pytest.mark.parametrize(
    "features",
    [kx.Normal(p=20), lambda rng, n: rng.normal(size=(n, 2))],
    ids=["lattice", "sampler"],
)
def test_the_error_of_the_moments_falls_as_the_study_runs(features):
    problem = kx.Problem(lambda X: np.abs(X[:, 0] - X[:, -1]), features)
    short, long = (
        kx.simulate(problem, kx.Linear(columns=1), 10, count, measures=MEASURES[0]).table().iloc[0]
        for count in (128, 2048)
    )
    assert 0.15 < long.approximation_error_se / short.approximation_error_se < 0.4
    assert long.approximation_error_se <= 1.1 * long.mse_se < 0.5 * short.mse_se
