"""Where a standard error cannot be trusted, or `rtol` is not met, the result says so."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.results.report import format_estimate

CURVE = kx.problems.cosine_cubic()


def says(result, words):
    return any(words in sentence for sentence in result.cautions) and words in repr(result)


@pytest.mark.exhaustive
def test_rtol_is_met_under_default_points():
    result = kx.simulate(CURVE, kx.KNN(10), 80, 10**7, rtol=1e-3)
    assert (result.rtol_met, result.cautions) == (True, [])
    assert 0.5e-3 < result.best.error_se / result.best.error <= 1e-3
    assert kx.simulate(CURVE, kx.KNN(10), 80, 100).rtol_met is None


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"replicates": 1000}, "more replicates"), ({"replicates": 10**9, "at": 20}, "more points")],
)
def test_rtol_that_is_not_met_is_reported(options, remedy, tmp_path):
    kx.simulate(CURVE, kx.KNN(10), 80, rtol=2e-3, **options).save(tmp_path / "study")
    result = kx.load(tmp_path / "study")
    assert result.rtol_met is False
    assert says(result, "rtol=0.002 was not met")
    assert says(result, remedy)


def test_rtol_does_not_stop_before_a_rare_event_has_shown():
    """The nearest row is across the step with probability 0.95¹⁰⁰ / 2."""
    study = {"problem": kx.problems.step(1), "models": kx.KNN(1), "n": 100, "rtol": 0.05}
    for seed in range(5):
        result = kx.simulate(**study, replicates=10_000, at=[0.525], seed=seed)
        assert (result.replicates, result.rtol_met) == (10_000, False)
        assert abs(result.best.error - 0.95**100 / 2) < 4 * result.best.error_se
    never = kx.simulate(**study, replicates=10**12, at=[0.95])
    assert never.replicates < 30_000
    assert says(never, "Every replicate gave the same mse")


def test_an_exact_study_meets_any_rtol():
    result = kx.simulate(kx.Problem(CURVE.truth, [0, 0.5, 1], 1), kx.KNN(2), rtol=1e-9)
    assert (result.rtol_met, result.cautions) == (True, [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("bias", [0, 1, 2, 3, 6], ids="{} errors".format)
def test_a_small_squared_bias_is_covered(bias):
    """1-NN on one row predicts the truth there plus noise, so its bias is known exactly."""
    problem, x = kx.Problem(lambda X: X[:, 0], [0.0], 1), bias / 64**0.5
    results = [
        kx.simulate(problem, kx.KNN(1), 1, 64, at=[x], method="sample", seed=s) for s in range(200)
    ]
    for per_point in (False, True):
        each = [result.statistics["bias2"] for result in results]
        errors = np.array([one.points_se[0] if per_point else one.se for one in each]).ravel()
        gaps = np.abs([one.value[0] - x * x for one in each])
        assert np.mean(gaps <= 2 * errors) >= 0.89
        assert np.mean(gaps > 5 * errors) <= 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("at", [None, [0.3]])
def test_noise_of_infinite_variance_is_reported(at):
    def study(freedom, seed):
        problem = kx.Problem(CURVE.truth, noise=lambda rng, X: rng.standard_t(freedom, len(X)))
        return kx.simulate(problem, kx.KNN(5), 20, 64, at=at, seed=seed)

    assert all(says(study(2, seed), "A few draws dominate the noise") for seed in range(4))
    assert not any(says(study(12, seed), "dominate the noise") for seed in range(4))


@pytest.mark.exhaustive
@pytest.mark.parametrize("at", [None, np.linspace(0, 1, 30)], ids=["renewed", "given"])
def test_an_exploding_fit_is_reported_and_a_steady_one_is_not(at):
    models = [kx.Polynomial([1, 6]), kx.KNN(5)]
    results = [kx.simulate(CURVE, models, 30, at=at, seed=seed) for seed in range(30)]
    assert sum(says(r, "dominate the mse of Polynomial degree=6,") for r in results) >= 27


def test_a_few_drawn_points_that_dominate_are_reported():
    problem = kx.Problem(lambda X: np.sin(2 * X[:, 0]), kx.Normal(), 0.5)
    results = [kx.simulate(problem, kx.Polynomial(5), 200, 99, at=200, seed=s) for s in range(10)]
    assert sum(says(result, "A few of the points dominate") for result in results) >= 8


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (0.03400851, 0.00321, "0.0340 ± 0.0032"),
        (0.4073, 0.0561, "0.407 ± 0.056"),
        (1.23456, 0.0996, "1.23 ± 0.10"),
        (123456.7, 2345.6, "123500 ± 2300"),
        (-0.00001, 0.012, "0.000 ± 0.012"),
        (1.23456e-20, 2.5e-23, "1.2346e-20 ± 2.5e-23"),
        (4.321e15, 1.5e15, "4.3e+15 ± 1.5e+15"),
        (0.25, 0.0, "0.25"),
    ],
)
def test_estimates_have_the_digits_that_their_errors_support(value, error, shown):
    assert format_estimate(value, error) == shown
