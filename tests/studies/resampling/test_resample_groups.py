"""`resample` with rows that come in groups, and with fits that lack a class."""

import pickle
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVC

import knn_xp as kx
from knn_xp.cli import main
from tests.oracles import DATA
from tests.studies.helpers import Constant, assert_same


def draw_grouped_rows(seed, group_sizes):
    """Rows whose feature and target are mostly their group's. The target has variance 1.01."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(group_sizes)), group_sizes))
    shared = rng.normal(size=(2, len(group_sizes)))[:, groups]
    x, y = shared + 0.1 * rng.normal(size=shared.shape)
    return x[:, None], y, groups


def record_fits(groups, **options):
    """The result, and the row indices of each fit after the pilot's."""
    indices, fits = np.arange(len(groups), dtype=float), []
    model = Constant(lambda X, y: fits.append(y.astype(int)) or 0)
    result = kx.resample(indices, indices, model, 20, groups=groups, threads=1, **options)
    return result, fits


@pytest.mark.parametrize("group_sizes", [[5] * 12, [5] * 11, [1, 2, 3, 9] * 4])
def test_no_group_is_in_two_of_the_halves_and_the_test_rows(group_sizes):
    *_, groups = draw_grouped_rows(0, group_sizes)
    result, fits = record_fits(groups)
    test_groups = set(groups[result.points[:, 0].astype(int)])
    assert len(test_groups) == round(len(group_sizes) / 4)
    assert len(fits) >= 40
    for a, b in zip(fits[0::2], fits[1::2], strict=True):
        assert len(set(a)) == len(set(b)) == result.n
        assert not set(groups[a]) & set(groups[b])
        assert not test_groups & {*groups[a], *groups[b]}


def test_the_bootstrap_draws_whole_groups():
    *_, groups = draw_grouped_rows(0, [4] * 12)
    result, fits = record_fits(groups, scheme="bootstrap")
    assert result.n == 36
    counts = np.array([np.bincount(fit, minlength=48) for fit in fits])
    by_group = counts[:, np.argsort(groups)].reshape(-1, 12, 4)
    assert np.all(by_group == by_group[..., :1])
    assert counts.max() > 1


@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
def test_grouped_fits_equal_refits_on_every_back_end(be, scheme):
    X, y, groups = draw_grouped_rows(1, [2, 3, 7] * 6)
    study = partial(kx.resample, X, y, replicates=9, groups=groups, scheme=scheme)
    expected = study(KNeighborsRegressor(3)).table()
    actual = study(kx.KNN(3), **be.study).table()
    assert_allclose(actual[["error", "error_se"]], expected[["error", "error_se"]])


def test_halves_of_groups_are_unbiased():
    """1-NN on pure noise has variance 1. Halves that shared groups would give nearly 0."""
    X, y, groups = draw_grouped_rows(0, [10] * 400)
    X = np.random.default_rng(0).normal(size=(400, 4))[groups] + 1e-3 * X
    table = kx.resample(X, y, kx.KNN(1), 20, groups=groups).table()
    assert table.variance[0] == pytest.approx(1, abs=0.2)


def test_standard_errors_are_those_of_the_group_means():
    X, y, groups = draw_grouped_rows(0, [20] * 60)
    models = {"zero": Constant(lambda X, y: 0), "one": Constant(lambda X, y: 1)}
    result = kx.resample(X, y, models, 8, test=(X, y, groups.astype(str)), groups=groups)
    means = pd.DataFrame({"zero": y**2, "one": (y - 1) ** 2}).groupby(groups).mean()
    t_ratio = stats.t.ppf(stats.norm.cdf(2), 59) / 2
    assert_allclose(result.table().error_se, t_ratio * means.sem(), rtol=1e-3)
    expected = t_ratio * (means.zero - means.one).sem()
    assert result.difference("zero", "one").se == pytest.approx(expected, rel=1e-3)
    assert "the 60 test groups as independent" in repr(result)


@pytest.mark.exhaustive
def test_error_bars_hold_the_truth():
    hit_count = 0
    for seed in range(100):
        X, y, groups = draw_grouped_rows(seed, [4, 16] * 120)
        result = kx.resample(X, y, kx.Polynomial(0), 8, groups=groups, engine="portable")
        truth = 1.01 + result.table().variance[0] * 2
        hit_count += abs(result.best.error - truth) <= 2 * result.best.error_se
    assert 88 <= hit_count <= 99


def test_grouped_studies_are_saved_resumed_and_swept(tmp_path):
    X, y, groups = draw_grouped_rows(0, [5] * 40)
    study = partial(kx.resample, X, y, kx.KNN([1, 3]), groups=groups)
    study(8, checkpoint=tmp_path / "a.npz")
    expected = study(16)
    assert_same(study(16, checkpoint=tmp_path / "a.npz"), expected)
    assert_same(kx.load(tmp_path / "a.npz"), expected)
    assert_same(pickle.loads(pickle.dumps(expected)), expected)
    with pytest.raises(ValueError, match="belongs to another study"):
        study(16, groups=groups // 2, checkpoint=tmp_path / "a.npz")
    curve = study(16, n=[20, 75])
    assert_same(curve.results[75, 1], expected)
    assert curve.difference((20, 1), (75, 1), 0).se > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0] * 12}, "only 1 group"),
        ({"groups": [0, 1] * 6}, "all in one group"),
        ({"groups": [0, 1]}, "one group for each row"),
        ({"groups": [0, 1, 2, 3] * 3, "n": 4}, "no common group.*use n <= 3"),
    ],
)
def test_unusable_groups_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        kx.resample(range(12), range(12), kx.KNN(1), **options)


def test_few_test_groups_give_a_caution():
    X, y, groups = draw_grouped_rows(0, [5] * 8)
    assert "too few test groups" in repr(kx.resample(X, y, kx.KNN(1), groups=groups))


def run_command(data, output, *options):
    words = f"resample {data} --target y --groups subject --k 1:3 --replicates 16".split()
    assert main([*words, "--engine", "portable", "--out", str(output), *map(str, options)]) == 0
    return pd.read_csv(output)


def test_the_command_counts_groups(tmp_path):
    X, y, groups = draw_grouped_rows(0, [20] * 60)
    data = tmp_path / "data.csv"
    pd.DataFrame({"x": X[:, 0], "subject": groups, "y": y}).to_csv(data, index=False)
    models = [kx.KNN([1, 2, 3], scale=True), kx.Linear()]
    order = np.argsort(X[:, 0])
    X, y, groups = X[order], y[order], groups[order]
    for options, test in [([], None), (["--test", data], (X, y, groups))]:
        actual = run_command(data, tmp_path / "out.csv", *options)
        expected = kx.resample(X, y, models, 16, groups=groups, test=test).table()
        assert_allclose(actual[["error", "error_se"]], expected[["error", "error_se"]])


def test_a_checkpoint_of_ungrouped_rows_resumes_as_it_was_written(tmp_path, capsys):
    directory = DATA / "v2/resample_groups"
    checkpoint = shutil.copy(directory / "checkpoint.npz", tmp_path)
    actual = run_command(directory / "data.csv", tmp_path / "out.csv", "--checkpoint", checkpoint)
    pd.testing.assert_frame_equal(actual, pd.read_csv(directory / "expected.csv"))
    assert "The checkpoint resamples rows" in capsys.readouterr().out


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("scheme", ["halves", "bootstrap"])
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (LogisticRegression(), None),
        (LogisticRegression(), [[0, 1], [5, 0]]),
        (kx.Grid(SVC(), C=[1, 10]), None),
    ],
)
def test_a_fit_to_one_class_predicts_that_class(model, loss, scheme):
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(X[:, 0] > 1.04, "yes", "no")
    lacks_positives = Constant(lambda X, y: "no" if np.all(y == "no") else "yes")
    options = {"scheme": scheme, "loss": loss, "keep_predictions": True}
    curve = kx.resample(X, y, [lacks_positives, model], 10, n=[10, 70], **options)
    predictions = curve.results[10, 2].predictions
    is_one_class = predictions[:, 0, 0] == "no"
    assert is_one_class.any()
    assert np.all(predictions[is_one_class] == "no")
    assert curve.results[70, 2].table().error.iloc[-1] < curve.results[10, 2].table().error.iloc[-1]


def test_integer_labels_and_a_repeated_test_set_are_remarked_on():
    X, y, _ = draw_grouped_rows(0, [1] * 40)
    labels = (y > 0).astype(int)
    report = repr(kx.resample(X, labels, kx.KNN(1), 8, test=(X, labels)))
    assert "is regressed" in report
    assert "also in the training set" in report
