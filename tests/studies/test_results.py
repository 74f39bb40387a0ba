import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.dummy import DummyClassifier

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressor
from tests.oracles import DATA, read

CURVE = kx.problems.cosine_cubic()
X, Y = CURVE.sample(40)
MODELS = [kx.KNN([3, 1]), kx.Polynomial(2)]
STUDIES = {
    "simulate": lambda: kx.simulate(CURVE, MODELS, 20, 10, at=4, keep_predictions=True),
    "classes": lambda: kx.simulate(kx.problems.mixture(), MODELS, 20, 10, at=4),
    "absolute": lambda: kx.simulate(CURVE, MODELS, 20, 10, at=4, loss="absolute"),
    "renewed": lambda: kx.simulate(CURVE, MODELS, 20, 11),
    "renewed classes": lambda: kx.simulate(kx.problems.mixture(), MODELS, 20, 11),
    "cross_validate": lambda: kx.cross_validate(X, Y, MODELS),
    "resample": lambda: kx.resample(X, Y, MODELS, 10),
    "labels": lambda: kx.resample(X, np.where(Y > -1, "a", "é"), MODELS, 9, keep_predictions=True),
}
COLUMNS = {
    "simulate": ["bias2", "variance", "noise", "mse", "epe"],
    "classes": ["error", "bayes_error", "bias", "net_variance"],
    "absolute": ["error", "bayes_error", "bias", "net_variance"],
    "renewed": ["bias2", "variance", "noise", "mse", "epe"],
    "renewed classes": ["error", "bayes_error", "bias", "net_variance"],
    "cross_validate": ["error", "train_error"],
    "resample": ["bias2_plus_noise", "variance", "error"],
    "labels": ["bias_plus_noise", "net_variance", "error"],
}


@pytest.mark.parametrize("kind", STUDIES)
def test_tables_have_a_row_for_each_setting_in_order(kind):
    result = STUDIES[kind]()
    table, names = result.table(), [n + end for n in COLUMNS[kind] for end in ("", "_se")]
    assert list(table) == ["model", "parameter", "value", *names]
    assert table.iloc[:, :3].to_numpy().tolist() == [
        ["KNN", "k", 3], ["KNN", "k", 1], ["Polynomial", "degree", 2],
    ]  # fmt: skip
    assert np.isfinite(table[names]).all(axis=None)
    assert f"{result.engine} engine" in repr(result)


@pytest.mark.parametrize("kind", STUDIES)
def test_saved_results_come_back_whole(kind, tmp_path):
    result = STUDIES[kind]()
    result.save(tmp_path / "result")
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
    for again in (kx.load(tmp_path / "result"), pickle.loads(pickle.dumps(result))):
        assert_frame_equal(again.table(), result.table(), check_exact=True)
        assert (repr(again), again.difference(0, 2)) == (repr(result), result.difference(0, 2))
        if result.about.get("keeps_predictions"):
            assert_array_equal(again.predictions, result.predictions)


BY_INDEX = kx.KNN(3, ties="index")
LAPLACE = kx.Problem(CURVE.truth, noise=lambda rng, X: rng.laplace(size=len(X)))
ROWS = np.arange(24.0)
VERSION_1 = {
    "simulate": partial(kx.simulate, CURVE, [kx.KNN([3, 1], ties="index"), MODELS[1]], 20, at=3),
    "command": partial(kx.simulate, CURVE, kx.KNN(2, ties="index"), 20, at=200),
    "absolute": partial(
        kx.simulate, LAPLACE, [BY_INDEX, kx.KNN(2, ties="share")], 20, at=3, loss="absolute"
    ),
    "classes": partial(kx.simulate, kx.problems.mixture(), BY_INDEX, 20, at=3),
    "estimator": partial(kx.simulate, CURVE, KNeighborsRegressor(3, ties="index"), 20, at=3),
    "resample": partial(kx.resample, ROWS, ROWS**2 % 7, BY_INDEX),
}


def copy_of_version_1(name, folder):
    return Path(shutil.copy(DATA / f"v1/{name}.npz", folder))


@pytest.mark.parametrize("name", [*VERSION_1, "cross_validate"])
def test_version_1_files_still_open(name, tmp_path):
    result = kx.load(DATA / f"v1/{name}.npz")
    assert_frame_equal(result.table().iloc[:, 3:], read(f"v1/{name}.csv").iloc[:, 3:], False)
    assert "Best" in repr(result)
    result.save(tmp_path / "again")
    assert_frame_equal(kx.load(tmp_path / "again").table(), result.table())


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_checkpoints_go_on(name, tmp_path):
    study, path = VERSION_1[name], copy_of_version_1(name, tmp_path)
    assert_frame_equal(study(replicates=30, checkpoint=path).table(), study(replicates=30).table())


@pytest.mark.parametrize("changes", [{"at": None}, {"ties": "share"}])
def test_the_new_defaults_refuse_a_version_1_checkpoint(changes, tmp_path):
    path, options = copy_of_version_1("command", tmp_path), {"at": 200, "ties": "index"} | changes
    before, model = path.read_bytes(), kx.KNN(2, ties=options["ties"])
    with pytest.raises(ValueError, match=r'version 1.*at=200 and ties="index"'):
        kx.simulate(CURVE, model, 20, at=options["at"], checkpoint=path)
    assert path.read_bytes() == before


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    path, result = tmp_path / "result.npz", STUDIES["resample"]()
    result.save(path)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(whole), size=60):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                assert_frame_equal(kx.load(path).table(True), result.table(True), check_exact=True)
            except ValueError as error:
                assert "is damaged" in str(error)
                refused += 1
    assert refused > 100


def test_newer_and_foreign_files_are_refused(tmp_path):
    np.savez(tmp_path / "new", header=json.dumps({"format": "knn_xp result", "version": 3}))
    with pytest.raises(ValueError, match="version 3, newer"):
        kx.load(tmp_path / "new.npz")
    np.savez(tmp_path / "pickled", header=np.array(print, object))
    with pytest.raises(ValueError, match="not a knn_xp result"):
        kx.load(tmp_path / "pickled.npz")


def test_a_paired_difference_is_tighter_than_its_parts():
    result = kx.simulate(CURVE, kx.KNN([8, 9]), 40, 64, at=[0.3], keep_predictions=True)
    losses = (result.predictions[..., 0] - CURVE.truth(result.points)) ** 2
    gaps = (losses[:, 0] - losses[:, 1]).reshape(2, 32).mean(axis=0)
    difference = result.difference(("KNN", 8), ("KNN", 9))
    assert_allclose([difference.estimate, difference.se], [gaps.mean(), gaps.std(ddof=1) / 32**0.5])
    assert difference.se < result.table().mse_se.min()
    with pytest.raises(ValueError, match="matches 2"):
        result.difference("KNN", 0)


def test_the_simplest_of_interpolating_fits_has_the_most_neighbours():
    noise = np.random.default_rng(0).normal(size=40)
    result = kx.cross_validate(X, noise, kx.KNN([20, 21, 19], weights="distance"))
    assert result.best_1se.value == 21


def test_names_stay_text_in_a_notebook():
    model = DummyClassifier(strategy="constant", constant="<b>$x$")
    page = kx.cross_validate(X, np.where(Y > -1, "<b>$x$", "c"), model, cv=2)._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "$" not in page
