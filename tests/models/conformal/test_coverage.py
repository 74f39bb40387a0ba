"""Intervals and sets hold their level of new rows: overall, and where the noise differs."""

import numpy as np
import pytest

import knn_xp as kx

MIXTURE = kx.problems.mixture()
TUNED = kx.Tuned(kx.KNN(range(1, 21)))


def find_covered(fit, queries, y):
    """Return `(batch, settings, m)`: whether each interval holds its target."""
    lower, upper = fit.predict_interval(queries)
    return (lower <= y[:, None]) & (y[:, None] <= upper)


def sample_noise(rng, shape):
    return rng.random(shape), rng.normal(size=shape[:2])


@pytest.mark.parametrize(
    ("model", "n", "p", "noise_column"),
    [
        (TUNED, 400, 1, 0),
        (kx.Linear(), 500, 20, 7),
        pytest.param(TUNED, 500, 2, 1, marks=pytest.mark.exhaustive),
        pytest.param(kx.Ridge(10), 800, 100, 60, marks=pytest.mark.exhaustive),
    ],
    ids=["knn", "irrelevant columns", "second feature", "screened columns"],
)
def test_the_coverage_is_near_the_level_in_quiet_and_noisy_regions(model, n, p, noise_column):
    X, noise = sample_noise(np.random.default_rng(0), (5, n + 1000, p))
    y = X[..., 0] + (0.2 + 1.8 * X[..., noise_column]) * noise
    is_covered = find_covered(model.fit(X[:, :n], y[:, :n]), X[:, n:], y[:, n:])[:, 0]
    quartiles = (4 * X[:, n:, noise_column]).astype(int)
    # Intervals of one width would cover 100% of the first quartile, and 75% of the last.
    for quartile in range(4):
        assert 0.85 < is_covered[quartiles == quartile].mean() < 0.96
    assert 0.88 < is_covered.mean() < 0.93


def test_the_width_follows_the_prediction_if_no_one_feature_explains_it():
    X, noise = sample_noise(np.random.default_rng(0), (2, 2000, 30))
    mean = np.sqrt(12 / 30) * (X - 0.5).sum(axis=2)
    y = 10 * mean + np.exp(mean / 2) * noise
    is_covered = find_covered(kx.Linear().fit(X[:, :1000], y[:, :1000]), X[:, 1000:], y[:, 1000:])
    for is_in_region in (mean[:, 1000:] < -0.7, mean[:, 1000:] > 0.7):
        assert 0.85 < is_covered[:, 0][is_in_region].mean() < 0.95


@pytest.mark.parametrize("model", [kx.Polynomial(0), kx.Linear()], ids=["constant", "two means"])
def test_leave_one_out_predictions_do_not_reveal_their_residuals_to_the_scale(model):
    X, noise = sample_noise(np.random.default_rng(0), (8, 600, 1))
    X = X.round()
    y = X[..., 0] + noise
    assert (
        0.88 < find_covered(model.fit(X[:, :300], y[:, :300]), X[:, 300:], y[:, 300:]).mean() < 0.93
    )


def test_tied_probabilities_do_not_raise_the_coverage():
    X, y = MIXTURE.sample(600, replicate=range(12))
    fit = kx.KNN([1, 2, 3, 5]).fit(X[:, :200], y[:, :200], loss="zero_one")
    is_covered = np.take_along_axis(fit.predict_set(X[:, 200:]), y[:, None, 200:, None], axis=3)
    coverage = is_covered.mean(axis=(0, 2, 3))
    assert ((coverage > 0.88) & (coverage < 0.925)).all()


@pytest.mark.exhaustive
def test_the_intervals_allow_for_the_choice_among_many_useless_models():
    X, y = sample_noise(np.random.default_rng(0), (100, 239, 15))
    models = {
        str(column): kx.KNN(3, metric="minkowski", p=2, metric_params={"w": weights})
        for column, weights in enumerate(np.eye(15))
    }
    fit = kx.Tuned(models).fit(X[:, :39], y[:, :39])
    coverage = find_covered(fit, X[:, 39:], y[:, 39:]).mean()

    # The same predictions, calibrated as if the column had been given.
    chosen_X = np.take_along_axis(X, fit.chosen_model.astype(int)[:, None, None], axis=2)
    naive_fit = kx.KNN(3).fit(chosen_X[:, :39], y[:, :39])
    naive_coverage = find_covered(naive_fit, chosen_X[:, 39:], y[:, 39:]).mean()
    assert naive_coverage + 0.02 < coverage
    assert 0.86 < coverage < 0.93


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model",
    [TUNED, kx.Preprocessed(kx.KNN(5, feature_weights="learn")), kx.Linear()],
    ids=["tuned", "learned weights", "linear"],
)
def test_pure_noise_is_covered(model):
    X, y = sample_noise(np.random.default_rng(1), (20, 400, 10))
    assert (
        0.88 < find_covered(model.fit(X[:, :100], y[:, :100]), X[:, 100:], y[:, 100:]).mean() < 0.94
    )


@pytest.mark.exhaustive
def test_new_groups_are_covered():
    rng = np.random.default_rng(2)
    centres, effects = sample_noise(rng, (40, 130, 2))
    groups = np.arange(650) // 5
    X = centres[:, groups] + 0.01 * rng.normal(size=(40, 650, 2))
    y = effects[:, groups] + 0.3 * rng.normal(size=(40, 650))
    fit = kx.Tuned(kx.KNN([1, 5, 20])).fit(X[:, :150], y[:, :150], groups=groups[:150])
    assert 0.88 < find_covered(fit, X[:, 150:], y[:, 150:]).mean() < 0.94
