"""Checkpoints, results and pickles from before the defaults of cross-validation changed."""

import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import knn_xp as kx
from tests.oracles import DATA
from tests.studies.cross_validation import old_validations

DIRECTORY = DATA / "v2" / "held_out"


def copy_checkpoint(name, tmp_path):
    return shutil.copy(DIRECTORY / f"{name}.npz", tmp_path)


def load_finished(name):
    return kx.load(DIRECTORY / f"{name}-finished.npz")


@pytest.mark.parametrize("name", old_validations.VALIDATIONS)
def test_a_validation_resumes_under_its_own_splits_and_errors(name, tmp_path):
    checkpoint, expected = copy_checkpoint(name, tmp_path), load_finished(name)
    assert "unfinished" in repr(kx.load(checkpoint))
    for _ in range(2):  # the second run reads what the first one wrote
        resumed = old_validations.run_validation(name, checkpoint=checkpoint)
        assert_frame_equal(resumed.table(), expected.table(), rtol=1e-9)
        assert resumed.about["title"] == expected.about["title"]
    assert any("ranked rows across fits" in x for x in resumed.cautions) == (name == "ranks")
    fresh = old_validations.run_validation(name)
    assert not np.allclose(fresh.table().error_se, expected.table().error_se)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "run_study"),
    [("simulate", old_validations.run_simulation), ("resample", old_validations.run_resampling)],
)
def test_a_study_resumes_with_the_tuning_that_began_it(name, run_study, tmp_path):
    checkpoint, expected = copy_checkpoint(name, tmp_path), load_finished(name).table()
    run_study(3, checkpoint=checkpoint)
    assert_frame_equal(run_study(4, checkpoint=checkpoint).table(), expected, rtol=1e-9)
    assert not np.allclose(run_study(4).table().iloc[:, 3:], expected.iloc[:, 3:])


def test_an_old_result_prints_with_a_corrected_error():
    result = load_finished("class_weight")
    assert result.best.corrected_error >= result.best.error
    assert "corrected_error" in repr(result)


def test_a_pickled_batch_keeps_its_choices():
    stored = pickle.loads((DIRECTORY / "tuned.pickle").read_bytes())
    fit = pickle.loads(pickle.dumps(stored["fit"]))
    assert_array_equal(fit.chosen, stored["chosen"])
    assert_allclose(fit.cv_error, stored["cv_error"])
    assert fit.cv == "loo"
    current = kx.Tuned(old_validations.BALANCED_KNN).fit(stored["X"], stored["y"])
    assert not np.array_equal(current.chosen, stored["chosen"])
    assert str(stored["best"]) == str(load_finished("groups").best)
    assert np.isnan(stored["best"].corrected_error)
