import contextlib
import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import knn_xp as kx
from tests.studies.helpers import Constant, assert_same

CURVE = kx.problems.cosine_cubic()
STUDY = {"problem": CURVE, "models": [kx.KNN([1, 4]), kx.Linear()], "n": 20, "at": [0.2, 0.7]}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.mark.default_cases(2)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"keep_predictions": True},
        {"loss": "absolute"},
        {"problem": kx.problems.mixture(), "at": 5},
    ],
)
def test_a_split_run_equals_a_whole_one_across_back_ends(be, changes, tmp_path):
    study, path = STUDY | changes, tmp_path / "study.npz"
    kx.simulate(**study, replicates=5, checkpoint=path, engine="portable")
    assert kx.load(path).replicates == 5
    resumed = kx.simulate(**study, replicates=42, checkpoint=path, **be.study)
    whole = kx.simulate(**study, replicates=42)
    assert_same(resumed, whole)
    assert_same(kx.load(path), whole)
    assert_same(kx.simulate(**study, replicates=42, checkpoint=path), whole)
    if "keep_predictions" in changes:
        assert_allclose(resumed.predictions, whole.predictions)


def test_resuming_repeats_no_work(tmp_path):
    calls = []
    problem = kx.Problem(CURVE.truth, lambda rng, n: calls.append(n) or rng.random(n))
    kx.simulate(problem, kx.KNN(1), 9, 100, checkpoint=tmp_path / "a")
    first = calls.count(9)
    kx.simulate(problem, kx.KNN(1), 9, 110, checkpoint=tmp_path / "a")
    assert calls.count(9) - first == first - 90


def test_resample_and_rtol_resume(tmp_path):
    X, y = CURVE.sample(50)
    kx.resample(X, y, kx.KNN(3), 7, checkpoint=tmp_path / "a")
    assert_same(
        kx.resample(X, y, kx.KNN(3), 40, checkpoint=tmp_path / "a"),
        kx.resample(X, y, kx.KNN(3), 40),
    )
    with pytest.raises(ValueError, match="digest of the data"):
        kx.resample(X, y + 1e-9, kx.KNN(3), 50, checkpoint=tmp_path / "a")
    study = STUDY | {"method": "sample", "rtol": 0.05}
    kx.simulate(**study, replicates=150, checkpoint=tmp_path / "b")
    for _ in range(2):
        resumed = kx.simulate(**study, replicates=10**6, checkpoint=tmp_path / "b")
        assert_same(resumed, kx.simulate(**study, replicates=10**6))


def away_from_the_points(X):
    return CURVE.truth(X) + 1e-4 * (np.abs(X[:, 0] - 0.45) < 0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"n": 21},
        {"seed": 1},
        {"replicates": 5},
        {"method": "sample"},
        {"loss": "absolute"},
        {"at": [0.2, 0.71]},
        {"at": None},
        {"models": [kx.KNN([1, 5]), kx.Linear()]},
        {"models": [kx.KNN([1, 4], scale=True), kx.Linear()]},
        {"problem": kx.Problem(away_from_the_points, noise_sd=0.5)},
        {"problem": kx.problems.cosine_cubic(noise_sd=0.5001)},
        {"problem": kx.Problem(CURVE.truth, kx.Uniform(0, 1.001), 0.5)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_another_study_is_refused_and_its_checkpoint_untouched(changes, tmp_path):
    study = STUDY | {"replicates": 8, "checkpoint": tmp_path / "study.npz"}
    kx.simulate(**study)
    before = study["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match="checkpoint"):
        kx.simulate(**study | changes)
    assert study["checkpoint"].read_bytes() == before


def test_an_equal_truth_written_anew_is_the_same_study(tmp_path):
    kx.simulate(**STUDY, replicates=8, checkpoint=tmp_path / "a")
    same = kx.Problem(lambda X: np.cos(10 * X[:, 0]) + 4 * X[:, 0] ** 3 - 5 * X[:, 0], noise_sd=0.5)
    assert (
        kx.simulate(**STUDY | {"problem": same}, replicates=9, checkpoint=tmp_path / "a").replicates
        == 9
    )


@pytest.mark.parametrize("kind", ["simulate", "resample"])
def test_an_estimator_is_known_by_its_predictions(kind, tmp_path):
    def study(function, replicates):
        model = make_pipeline(FunctionTransformer(function), KNeighborsRegressor(2))
        if kind == "resample":
            return kx.resample(*CURVE.sample(60), model, replicates, checkpoint=tmp_path / "a")
        return kx.simulate(CURVE, model, 20, replicates, at=[0.1], checkpoint=tmp_path / "a")

    study(lambda X: X + 0, 4)
    with pytest.raises(ValueError, match="predictions of estimator 0 differ"):
        study(lambda X: np.minimum(X, 0.7), 6)
    assert study(lambda X: 1 * X, 6).replicates == 6


def test_an_estimator_with_randomness_of_its_own_goes_on(tmp_path):
    study = STUDY | {"models": Constant(lambda X, y: np.random.default_rng().random())}
    for replicates in (4, 6):
        result = kx.simulate(**study, replicates=replicates, checkpoint=tmp_path / "a")
    assert result.replicates == 6


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(ValueError, match="not a knn_xp result"):
        kx.simulate(**STUDY, checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "my notes"
    with pytest.raises(FileNotFoundError, match="does not exist"):
        kx.simulate(**STUDY, replicates=10**12, checkpoint=tmp_path / "no" / "folder")


def endless(path, seconds, file_limit=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if file_limit:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    try:
        kx.simulate(
            **STUDY,
            replicates=10**12,
            checkpoint=path,
            checkpoint_seconds=seconds,
            engine="portable",
        )
    except (KeyboardInterrupt, OSError) as error:
        sys.exit(3 if isinstance(error, OSError) else 2)


@contextlib.contextmanager
def running(path, *arguments):
    """A real process that has just written to `path`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["knn_xp", "pandas", "pytest"])
    before = path.exists() and path.stat().st_mtime_ns
    process, deadline = context.Process(target=endless, args=(path, *arguments)), time.time() + 60
    process.start()
    try:
        while process.is_alive() and (path.exists() and path.stat().st_mtime_ns) == before:
            assert time.time() < deadline
            time.sleep(0.002)
        yield process
    finally:
        process.kill()
        process.join()


@pytest.mark.exhaustive
@posix
def test_twenty_kills_lose_nothing_but_time(tmp_path):
    path, done = tmp_path / "study.npz", [0]
    for pause in np.random.default_rng(0).uniform(0, 0.06, 20):
        with running(path, 0):
            time.sleep(pause)
        done.append(kx.load(path).replicates)
    assert np.all(np.diff(done) > 0)
    resumed = kx.simulate(**STUDY, replicates=done[-1] + 100, checkpoint=path)
    assert_same(resumed, kx.simulate(**STUDY, replicates=done[-1] + 100))
    assert list(tmp_path.iterdir()) == [path]


@posix
def test_a_second_writer_is_refused(tmp_path):
    path = tmp_path / "study.npz"
    with running(path, 3600):
        for seed in (0, 1):
            with pytest.raises(ValueError, match="Another run is writing"):
                kx.simulate(**STUDY, replicates=10**12, seed=seed, checkpoint=path)
    assert kx.simulate(**STUDY, replicates=99, checkpoint=path).replicates == 99


@posix
def test_ctrl_c_keeps_the_finished_work(tmp_path):
    path = tmp_path / "study.npz"
    with running(path, 3600) as process:
        first = kx.load(path).replicates
        time.sleep(0.7)
        os.kill(process.pid, signal.SIGINT)
        process.join(10)
        assert process.exitcode == 2
    saved = kx.load(path)
    assert saved.replicates > first
    assert_same(saved, kx.simulate(**STUDY, replicates=saved.replicates))


@posix
def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path):
    path = tmp_path / "study.npz"
    kx.simulate(**STUDY, replicates=10, checkpoint=path)
    before = path.read_bytes()
    with running(path, 0, len(before) // 2) as process:
        assert process.exitcode == 3
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_an_ill_conditioned_fit_goes_on_under_another_engine(tmp_path):
    for seed in range(8):
        options = {"seed": seed, "checkpoint": tmp_path / f"{seed}.npz"}
        for replicates, engine in [(2, "portable"), (4, "tuned")]:
            result = kx.simulate(CURVE, kx.Polynomial(20), 30, replicates, engine=engine, **options)
        assert result.replicates == 4
