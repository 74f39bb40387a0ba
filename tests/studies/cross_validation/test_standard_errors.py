"""The standard errors of `cross_validate`: groups as units, and the cautions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import (
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    LeaveOneGroupOut,
    ShuffleSplit,
)

import knn_xp as kx
from tests.studies.cross_validation.excess_variance import (
    compute_difference_se,
    compute_group_excess,
)
from tests.studies.cross_validation.helpers import run_cross_validation

MEAN = kx.Polynomial(0)


def sample_subjects(seed, count=40):
    """Groups of 1 to 12 rows. Each has its own level, of variance 1, under noise of variance 1."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 13, count)))
    y = rng.normal(size=count)[groups] + rng.normal(size=len(groups))
    return rng.random(len(groups)), y, groups


def compute_jackknife_se(losses, groups):
    means = np.array([losses[groups != group].mean() for group in np.unique(groups)])
    return np.sqrt((len(means) - 1) * np.mean((means - losses.mean()) ** 2))


def get_cautions(*arguments, **options):
    return kx.cross_validate(*arguments, **options).about["cautions"]


@pytest.mark.parametrize("cv", [LeaveOneGroupOut(), "loo", 4])
def test_duplicates_of_a_row_are_no_new_evidence(be, cv):
    x, y = np.repeat([0, 1, 3, 7], 25), np.repeat([0, 2, 4, 10], 25)
    result = run_cross_validation(be, x, y, kx.KNN(1), cv=cv, groups=x)
    excess = compute_group_excess(error=12, train_error=0, groups=x)
    assert_allclose([result.best.error, result.best.error_se], [12, 8 * np.sqrt(1 + excess)])
    assert result.about["cautions"] == [
        "Only 4 groups were held out, which is too few to support a standard error."
    ]


@pytest.mark.parametrize("cv", [GroupKFold(3), GroupShuffleSplit(6, random_state=0)], ids=repr)
def test_errors_come_from_a_jackknife_of_the_groups(be, cv):
    x, y, groups = sample_subjects(0)
    result = run_cross_validation(
        be, x, y, kx.Polynomial([0, 2]), cv=cv, groups=groups, memory_mb=0.01
    )

    def compute_losses(train, test):
        fits = [np.polyval(np.polyfit(x[train], y[train], degree), x[test]) for degree in (0, 2)]
        return (fits - y[test]) ** 2

    splits = list(cv.split(x, y, groups))
    held_out_losses = np.hstack([compute_losses(*split) for split in splits])
    units = np.concatenate([groups[test] for _, test in splits])
    assert_allclose(result.table().error, held_out_losses.mean(axis=1))
    fitted = compute_losses(slice(None), slice(None))
    split_size = len(units) / len(splits)
    held_out_count = len({row for _, test in splits for row in test})
    overlap = (held_out_count - split_size) / (len(x) - split_size)
    excess = overlap * compute_group_excess(
        held_out_losses.mean(axis=1), fitted.mean(axis=1), groups
    )
    variances = np.array([compute_jackknife_se(losses, units) ** 2 for losses in held_out_losses])
    assert_allclose(result.table().error_se, np.sqrt(variances * (1 + excess)))
    product = (
        variances.sum() - compute_jackknife_se(held_out_losses[0] - held_out_losses[1], units) ** 2
    ) / 2
    covariance = np.array([[variances[0], product], [product, variances[1]]])
    assert_allclose(result.difference(0, 1).se, compute_difference_se(covariance, excess))
    assert_allclose(
        result.table().train_error_se, [compute_jackknife_se(losses, groups) for losses in fitted]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("cv", [5, GroupShuffleSplit(8, test_size=0.3, random_state=0)], ids=repr)
def test_two_standard_errors_cover_the_true_error(cv):
    """The mean's absolute error is |N(0, 2)|, but for the little that its own variance adds."""
    covered = []
    for seed in range(200):
        x, y, groups = sample_subjects(seed, 80)
        best = kx.cross_validate(x, y, MEAN, cv=cv, groups=groups, loss="absolute").best
        covered.append(abs(best.error - np.sqrt(2 * 2.025 / np.pi)) < 2 * best.error_se)
    assert 0.9 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("classes", [False, True])
def test_a_group_for_each_row_changes_nothing(classes):
    x, y, _ = sample_subjects(1, 6)
    study = (x, y > 0 if classes else y, kx.KNN([1, 3]))
    for cv in ("loo", 3):
        grouped = kx.cross_validate(*study, cv=cv, groups=np.arange(len(x)) / 7)
        pd.testing.assert_frame_equal(grouped.table(), kx.cross_validate(*study, cv=cv).table())


def test_groups_may_be_labels_of_any_kind():
    x, y, groups = sample_subjects(2)
    expected = kx.cross_validate(x, y, MEAN, groups=groups).best.error_se
    names = [f"s{group}" for group in groups]
    for labels in (names, pd.Series(names, dtype="category"), groups.astype("datetime64[D]")):
        assert kx.cross_validate(x, y, MEAN, groups=labels).best.error_se == pytest.approx(expected)


def test_a_row_that_is_held_out_often_weighs_more_but_counts_once():
    x, y, _ = sample_subjects(3)
    rows = np.arange(len(x))
    once = kx.cross_validate(x, y, MEAN, cv=[(rows[:100], rows[100:])]).best
    twice = kx.cross_validate(x, y, MEAN, cv=[(rows[:100], rows[100:])] * 2).best
    assert twice.error_se == pytest.approx(once.error_se)
    cv = list(ShuffleSplit(6, test_size=0.3, random_state=0).split(x))
    by_row, by_group = (kx.cross_validate(x, y, MEAN, cv=cv, groups=g).best for g in (None, rows))
    assert by_row.error_se == pytest.approx(by_group.error_se, rel=0.2)


@pytest.mark.parametrize("memory_mb", [None, 0.01])
@pytest.mark.parametrize("row", [0, 150])
def test_a_row_that_dominates_is_named(be, row, memory_mb):
    x, y = kx.problems.cosine_cubic().sample(200)
    models = kx.Polynomial([3, 4, 5])
    assert run_cross_validation(be, x, y, models, memory_mb=memory_mb).about["cautions"] == []
    y[row] += 30
    assert run_cross_validation(be, x, y, models, memory_mb=memory_mb).about["cautions"] == [
        "A few rows dominate the error of Polynomial degree=3 and 2 more settings, so its "
        "standard error may be too small."
    ]


def test_heavy_tails_usually_get_a_caution_and_normal_noise_rarely():
    rng = np.random.default_rng(0)
    normal, heavy = (
        np.mean([bool(get_cautions(rng.random(80), y, MEAN)) for y in samples])
        for samples in (rng.normal(size=(100, 80)), rng.standard_t(2, (100, 80)))
    )
    assert normal < 0.1
    assert heavy > 0.7


@pytest.mark.parametrize(
    ("mistakes", "start"), [(0, "Every held-out row has"), (3, "A few rows"), (10, None)]
)
def test_an_error_rate_needs_some_mistakes(mistakes, start):
    test = np.zeros(500), np.arange(500) < mistakes
    actual = get_cautions([0, 9], [False, True], kx.KNN(1), test=test)
    assert [caution.startswith(start) for caution in actual] == ([True] if start else [])


def test_cautions_about_groups(tmp_path):
    x, y, groups = sample_subjects(4, 200)
    assert get_cautions(x, y, MEAN, cv=5, groups=groups) == []
    (actual,) = get_cautions(x, y + 20 * (groups == 7), MEAN, cv=5, groups=groups)
    assert actual.startswith("A few groups dominate the error of Polynomial degree=0, so")
    (actual,) = get_cautions(x, y, MEAN, cv=5, groups=np.minimum(groups, 30))
    assert actual.startswith("The 31 held-out groups weigh so unequally that they count as 1,")
    result = kx.cross_validate(x, y, MEAN, cv=list(KFold(3).split(x)), groups=groups)
    result.save(tmp_path / "saved.npz")
    (actual,) = kx.load(tmp_path / "saved.npz").about["cautions"]
    assert "does not describe new groups" in actual


@pytest.mark.parametrize("groups", [None, [0, 1, 2]])
def test_one_held_out_unit_has_no_standard_error(groups):
    result = kx.cross_validate([0, 1, 2], [0, 1, 5], MEAN, cv=[([0, 1], [2])], groups=groups)
    assert np.isnan(result.best.error_se)
    assert result.about["cautions"][0].startswith("Only 1 ")


@pytest.mark.parametrize(("loss", "step"), [("zero_one", 1), ([[0, 3], [3, 0]], 3)], ids=str)
def test_classifiers_that_never_disagree_on_the_sample_may_still_differ(be, loss, step):
    x = np.arange(100) + np.random.default_rng(0).random(100) / 2
    y = np.arange(100) % 10 == 0
    scores = ["accuracy", "neg_brier_score"]
    result = run_cross_validation(be, x, y, kx.KNN([9, 11]), loss=loss, scores=scores)
    difference = result.difference(0, 1)
    assert difference.estimate == 0
    assert difference.se == pytest.approx(step * 2**0.5 / 100)
    assert result.difference(0, 1, of="accuracy").se == pytest.approx(2**0.5 / 100)
    assert 0 < result.difference(0, 1, of="neg_brier_score").se < 0.005
    assert result.difference(0, 0).se == 0


@pytest.mark.parametrize(
    ("positive_count", "options", "has_caution"),
    [
        (45, {}, True),
        (45, {"models": DummyClassifier(), "cv": "loo"}, True),
        (25, {"loss": [[0, 1], [3, 0]]}, True),
        (25, {}, False),
        (45, {"cv": 10}, False),
        (45, {"models": kx.Linear()}, False),
    ],
)
def test_a_constant_classifier_near_a_tie_gets_a_caution(positive_count, options, has_caution):
    x = np.random.default_rng(0).random(100)
    cautions = get_cautions(x, np.arange(100) < positive_count, **{"models": MEAN} | options)
    assert any("is nearly constant" in caution for caution in cautions) == has_caution
