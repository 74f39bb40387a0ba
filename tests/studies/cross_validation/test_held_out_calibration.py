"""Over many data sets, ± 2 standard errors hold the mean of a held-out estimate."""

import numpy as np
import pytest

import knn_xp as kx

SEED_COUNT = 200
MODELS = [kx.KNN([1, 5]), kx.Linear(), kx.NadarayaWatson(0.5)]
PAIRS = [(0, 1), (0, 2), (1, 2)]


def sample_rows(seed, loss, is_grouped):
    """Draw a weak linear signal. Rows of one group have similar features and share an effect."""
    rng = np.random.default_rng(seed)
    X, noise, groups = rng.normal(size=(200, 2)), rng.normal(size=200), None
    if is_grouped:
        groups = np.arange(200) // 4
        X = X[groups] + 0.3 * rng.normal(size=(200, 2))
        noise = (noise + rng.normal(size=50)[groups]) / np.sqrt(2)
    y = 0.7 * X[:, 0] + noise
    return X, y > 0 if loss == "zero_one" else y, groups


def sample_coin_flips(seed, row_count):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(row_count, 2)), rng.random(row_count) < 0.5


def assert_calibrated(estimates, standard_errors, truth):
    is_covered = np.abs(np.array(estimates) - truth) <= 2 * np.array(standard_errors)
    coverage = is_covered.mean(axis=0)
    assert np.all((coverage >= 0.9) & (coverage <= 0.99)), coverage


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("scheme", ["loo", "folds", "groups"])
@pytest.mark.parametrize("loss", ["squared", "zero_one"])
def test_errors_and_differences_are_calibrated(loss, scheme):
    """The truth is the mean over all seeds. Differences, often covered 97%, need twice as many."""
    estimates, standard_errors = [], []
    for seed in range(2 * SEED_COUNT):
        X, y, groups = sample_rows(seed, loss, is_grouped=scheme == "groups")
        cv = 5 if scheme == "folds" else None
        result = kx.cross_validate(X, y, MODELS, cv=cv, groups=groups, loss=loss, threads=1)
        table = result.table()
        differences = [result.difference(*pair) for pair in PAIRS]
        estimates.append([*table.error, *(each.estimate for each in differences)])
        standard_errors.append([*table.error_se, *(each.se for each in differences)])
    estimates, standard_errors = np.array(estimates), np.array(standard_errors)
    truth = estimates.mean(axis=0)
    assert_calibrated(estimates, standard_errors, truth)
    errors = np.s_[:SEED_COUNT, : -len(PAIRS)]
    assert_calibrated(estimates[errors], standard_errors[errors], truth[: -len(PAIRS)])


def test_one_neighbour_on_pure_noise():
    choices = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(200, 2)), rng.normal(size=200)
        choices.append(kx.cross_validate(X, y, kx.KNN(1), threads=1).best)
    assert_calibrated([x.error for x in choices], [x.error_se for x in choices], truth=2)


@pytest.mark.exhaustive
def test_the_auc_of_independent_labels_is_one_half():
    models = [kx.Polynomial([0, 1]), kx.KNN([1, 30])]
    tables = [
        kx.cross_validate(*sample_coin_flips(seed, 60), models, scores="roc_auc", threads=1).table()
        for seed in range(SEED_COUNT)
    ]
    areas = np.array([table.roc_auc for table in tables])
    assert np.all(areas[:, 0] == 0.5)
    assert np.all(np.abs(areas.mean(axis=0) - 0.5) < 0.025)
    assert_calibrated(areas[:, 1:], [table.roc_auc_se[1:] for table in tables], truth=0.5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cv", [None, 5])
def test_the_corrected_error_of_independent_labels_is_one_half(cv):
    choices = [
        kx.cross_validate(*sample_coin_flips(seed, 100), kx.KNN(range(1, 31)), cv=cv).best
        for seed in range(SEED_COUNT)
    ]
    corrected = [choice.corrected_error for choice in choices]
    assert np.mean([choice.error for choice in choices]) < 0.45
    assert abs(np.mean(corrected) - 0.5) < 0.025
    assert_calibrated(corrected, [choice.corrected_error_se for choice in choices], truth=0.5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("score", ["recall", "neg_brier_score"])
def test_the_corrected_error_of_a_choice_by_score_is_one_half(score):
    model = kx.KNN(range(1, 31, 2))
    choices = [
        kx.cross_validate(*sample_coin_flips(seed, 100), model, scores=score).choose_by(score).best
        for seed in range(SEED_COUNT)
    ]
    corrected = [choice.corrected_error for choice in choices]
    assert abs(np.mean(corrected) - 0.5) < 0.02
    assert_calibrated(corrected, [choice.corrected_error_se for choice in choices], truth=0.5)


@pytest.mark.exhaustive
def test_differences_of_classifiers_that_seldom_disagree_are_covered():
    differences = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(100, 2))
        y = X[:, 0] + rng.logistic(size=100) > 1.7
        result = kx.cross_validate(X, y, [kx.Ridge([1, 3]), kx.KNN([15, 17])], threads=1)
        differences.append([result.difference(0, 1), result.difference(2, 3)])
    estimates = np.array([[each.estimate for each in pair] for pair in differences])
    standard_errors = np.array([[each.se for each in pair] for pair in differences])
    assert np.all(np.mean(estimates == 0, axis=0) > 0.3)
    is_covered = np.abs(estimates - estimates.mean(axis=0)) <= 2 * standard_errors
    assert np.all(is_covered.mean(axis=0) >= 0.93)
