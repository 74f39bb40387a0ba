"""Cross-validation in chunks: on executors, and from checkpoints."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import knn_xp as kx
from tests.oracles import DATA
from tests.studies.helpers import Constant

X, Y = kx.problems.friedman1(5).sample(48)
STUDY = {"X": X, "y": Y, "models": [kx.KNN([1, 4]), kx.Linear()], "scores": "r2"}
KINDS = {
    "loo": {},
    "folds": {"cv": 5},
    "groups": {"groups": np.arange(48) // 4},
    "overlapping": {"cv": ShuffleSplit(4, test_size=9, train_size=30, random_state=0)},
    "test": {"test": kx.problems.friedman1(5).sample(30, seed=1)},
    "estimator": {"cv": 4, "models": [kx.KNN(2), LinearRegression()]},
    "classes": {"cv": 4, "y": Y > 14, "scores": "roc_auc"},
}


def assert_same(a, b):
    assert_frame_equal(a.table(), b.table(), rtol=1e-9, atol=1e-11)
    assert a.cautions == b.cautions
    assert_allclose(
        a.difference(0, len(a.settings) - 1).se, b.difference(0, len(b.settings) - 1).se
    )


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("kind", KINDS)
def test_executors_and_checkpoints_change_nothing(be, kind, tmp_path):
    study = STUDY | KINDS[kind] | {"keep_predictions": True}
    expected = kx.cross_validate(**study, engine="portable")
    device_study = study | {"X": be.array(X), "engine": be.engine}
    with ThreadPoolExecutor(3) as pool:
        results = [kx.cross_validate(**device_study, executor=pool)]
    results.append(kx.cross_validate(**device_study, checkpoint=tmp_path / "a"))
    results += [kx.cross_validate(**study, checkpoint=tmp_path / "a"), kx.load(tmp_path / "a")]
    for result in results:
        assert_same(result, expected)
        assert_allclose(result.predictions, expected.predictions, rtol=1e-9)


def make_recording_models(fits, fail_at=None, delay_seconds=0):
    """Return models that record each fit's size. Cloning does not copy a closure."""

    def record_fit(X, y):
        fits.append(len(y))
        time.sleep(delay_seconds)
        if len(fits) == fail_at:
            raise KeyboardInterrupt
        return y.mean()

    return {"models": [kx.KNN(3), Constant(record_fit)]}


def test_workers_share_the_splits_without_repeating_a_fit():
    fits = []
    estimator = make_recording_models(fits)
    with ThreadPoolExecutor(3) as pool, pytest.MonkeyPatch.context() as patch:
        unpickled = SimpleNamespace(dumps=lambda task: task, loads=lambda task: task)
        patch.setattr("knn_xp.studies.execution.executors.cloudpickle", unpickled)
        kx.cross_validate(**STUDY | estimator, cv=6, executor=pool)
    assert sorted(fits) == [40] * 6 + [48]


def test_an_interrupted_run_keeps_its_finished_splits(tmp_path):
    study = STUDY | {"cv": 12, "checkpoint": tmp_path / "a", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        kx.cross_validate(**study | make_recording_models([], fail_at=6, delay_seconds=0.03))
    assert "unfinished: 16 of 96" in repr(kx.load(tmp_path / "a"))
    fits = []
    resumed = kx.cross_validate(**study | make_recording_models(fits))
    assert fits == [44] * (1 + 8) + [48]  # one recognises the estimator
    assert_same(resumed, kx.cross_validate(**STUDY | make_recording_models([]), cv=12))


def run_slow_validation(path):
    options = {"checkpoint": path, "checkpoint_seconds": 0, "engine": "portable"}
    kx.cross_validate(**STUDY | make_recording_models([], delay_seconds=0.05), **options)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
def test_other_processes_can_work_or_be_killed(tmp_path):
    context, path = multiprocessing.get_context("forkserver"), tmp_path / "a"
    process, deadline = context.Process(target=run_slow_validation, args=(path,)), time.time() + 60
    process.start()
    while process.is_alive() and not path.exists() and time.time() < deadline:
        time.sleep(0.002)
    with pytest.raises(ValueError, match="Another run is writing"):
        kx.cross_validate(**STUDY, checkpoint=path)
    process.kill()
    process.join()
    assert "unfinished" in repr(kx.load(path))
    with ProcessPoolExecutor(1, context) as pool:
        options = {"checkpoint": path, "executor": pool, "engine": "portable"}
        resumed = kx.cross_validate(**STUDY | make_recording_models([]), **options)
    assert_same(resumed, kx.cross_validate(**STUDY | make_recording_models([])))


def test_a_stored_checkpoint_resumes(tmp_path):
    (tmp_path / "a").write_bytes((DATA / "v2" / "cross_validate.npz").read_bytes())
    assert "unfinished" in repr(kx.load(tmp_path / "a"))
    resumed = kx.cross_validate(**STUDY, cv=4, checkpoint=tmp_path / "a")
    fresh = kx.cross_validate(**STUDY, cv=4, keep_predictions=True)
    columns = ["error", "train_error", "train_error_se", "r2"]
    assert_frame_equal(resumed.table()[columns], fresh.table()[columns], rtol=1e-9)
    losses = (fresh.predictions - Y) ** 2  # which that release treated as independent
    assert_allclose(resumed.table().error_se, losses.std(axis=1, ddof=1) / np.sqrt(len(Y)))


def make_column_estimator(count):
    """The settings of this estimator do not show `count`."""
    return make_pipeline(FunctionTransformer(lambda X: X[:, :count]), LinearRegression())


@pytest.mark.default_cases(6)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y + 1e-9}, "digest of the data"),
        ({"sample_weight": Y}, "digest of the data"),
        ({"cv": 4}, "on 3 splits and is now"),
        ({"cv": ShuffleSplit(3, random_state=0)}, "digest of the splits"),
        ({"groups": np.arange(48) // 2}, "digest of the"),
        ({"seed": 1}, "seed was 0"),
        ({"loss": "absolute"}, "loss was"),
        ({"scores": None}, "what is kept"),
        ({"models": make_column_estimator(2)}, "predictions of estimator 0 differ"),
    ],
)
def test_another_validation_is_refused_and_its_checkpoint_untouched(changes, message, tmp_path):
    study = STUDY | {"models": make_column_estimator(5), "cv": 3, "checkpoint": tmp_path / "a"}
    kx.cross_validate(**study)
    before = study["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"another study.*{message}"):
        kx.cross_validate(**study | changes)
    assert study["checkpoint"].read_bytes() == before


def test_one_kind_of_study_does_not_take_anothers_checkpoint(tmp_path):
    kx.cross_validate(X, Y, kx.KNN(1), checkpoint=tmp_path / "a")
    kx.resample(X, Y, kx.KNN(1), 2, checkpoint=tmp_path / "b")
    for study, name in [(kx.resample, "a"), (kx.cross_validate, "b")]:
        with pytest.raises(ValueError, match="the kind of study was"):
            study(X, Y, kx.KNN(1), checkpoint=tmp_path / name)
