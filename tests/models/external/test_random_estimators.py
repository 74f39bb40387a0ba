"""Estimators and samplers with randomness of their own: one seed, one study; and checkpoints."""

import random
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import knn_xp as kx
from knn_xp.backend.global_random import GlobalRandomGuard, RandomStream
from knn_xp.models.external.estimator import as_model
from tests.oracles import DATA
from tests.studies.helpers import Constant, assert_same

PROBLEM = kx.problems.cosine_cubic()
POINTS = np.array([[0.2], [0.7]])


def draw_slowly(draw):
    """The sum of two draws, with a chance for another thread to run before each."""
    total = 0.0
    for _ in range(2):
        time.sleep(1e-4)
        total += draw()
    return total


def seed_numpy_generator(X, y):
    np.random.seed(0)
    return y.mean() + draw_slowly(np.random.normal)


def seed_python_generator(X, y):
    random.seed(0)
    return y.mean() + draw_slowly(random.random)


def reseed_and_restore(X, y):
    state = np.random.get_state()
    value = seed_numpy_generator(X, y)
    np.random.set_state(state)
    return value


def reseed_sometimes(X, y):
    return seed_numpy_generator(X, y) if X[0, 0] < 0.5 else y.mean()


def draw_unseeded(X, y):
    return y.mean() + draw_slowly(np.random.normal) + random.random()


class NoisyPredictions:
    """Seeds in `fit`, and draws in `predict`."""

    def fit(self, X, y):
        np.random.seed(int(1e6 * X[0, 0]))

    def predict(self, X):
        return np.array([draw_slowly(np.random.normal) for _ in X])


@pytest.mark.default_cases(3)
@pytest.mark.parametrize(
    "estimator",
    [
        Constant(seed_numpy_generator),
        Constant(seed_python_generator),
        Constant(reseed_and_restore),
        Constant(reseed_sometimes),
        NoisyPredictions(),
    ],
    ids=["numpy", "python", "restoring", "sometimes", "predict"],
)
def test_a_reseeding_estimator_predicts_as_in_a_sequential_loop(estimator):
    expected = []
    for replicate in range(40):
        estimator.fit(*PROBLEM.sample(10, replicate=replicate))
        expected.append(estimator.predict(POINTS))
    models = [estimator, SVR()]  # SVR draws an unused seed from np.random.
    result = kx.simulate(PROBLEM, models, 10, 40, at=POINTS, keep_predictions=True, threads=4)
    assert_allclose(result.predictions[:, 0], expected, rtol=1e-9)


def test_reseeding_is_detected_when_it_ends_in_the_callers_state():
    def reseed(index):
        random.seed(0)
        return random.random()

    reseed(0)
    state = random.getstate()
    guard = GlobalRandomGuard()
    guard.map_calls(reseed, 2, RandomStream)
    assert guard.uses_generators is True
    assert random.getstate() == state


def test_a_call_that_repeats_the_previous_draws_is_not_marked_as_safe():
    def reseed(index):
        random.seed(0)
        return random.random()

    stream = RandomStream(3)
    fit_guard = GlobalRandomGuard()
    predict_guard = GlobalRandomGuard()
    fit_guard.map_calls(reseed, 1, lambda index: stream)
    predict_guard.map_calls(reseed, 1, lambda index: stream)
    assert predict_guard.uses_generators is not False


STUDIES = {
    "estimator": lambda **options: kx.simulate(PROBLEM, Constant(draw_unseeded), 10, 40, **options),
    "resample": lambda **options: kx.resample(
        *PROBLEM.sample(30), Constant(draw_unseeded), 20, **options
    ),
    "features": lambda **options: kx.simulate(
        kx.Problem(PROBLEM.truth, lambda rng, n: np.random.rand(n), 1), kx.KNN(2), 10, 40, **options
    ),
    "noise": lambda **options: kx.simulate(
        kx.Problem(PROBLEM.truth, noise=lambda rng, X: np.random.randn(len(X))),
        kx.KNN(2),
        10,
        40,
        at=POINTS,
        **options,
    ),
}


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("kind", STUDIES)
def test_unseeded_global_draws_follow_the_seed_and_leave_the_callers_state(kind):
    run_study = STUDIES[kind]
    np.random.seed(5)
    random.seed(5)
    expected = run_study(threads=1)
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert random.random() == random.Random(5).random()
    assert_same(run_study(threads=4), expected)
    assert_same(run_study(threads=2, memory_mb=4), expected)
    assert not np.allclose(run_study(seed=1).table().variance, expected.table().variance)


def test_global_draws_differ_between_replicates():
    estimator = Constant(lambda X, y: np.random.normal())
    row = kx.simulate(PROBLEM, estimator, 5, 400, at=POINTS).table().iloc[0]
    assert abs(row.variance - 1) < 3 * row.variance_se


def test_an_estimator_without_global_draws_keeps_its_threads():
    active_fits, has_overlapped = [], threading.Event()

    def fit_and_record(X, y):
        active_fits.append(None)
        time.sleep(0.002)
        if len(active_fits) > 1:
            has_overlapped.set()
        active_fits.pop()
        return 0.0

    kx.simulate(PROBLEM, Constant(fit_and_record), 5, 40, threads=4)
    assert has_overlapped.is_set()


def test_scikit_learn_estimators_are_never_serialised():
    model = as_model(make_pipeline(StandardScaler(), SVR()))
    model.fit(*PROBLEM.sample(10))
    assert model.random_guards["fit"].uses_generators is False


def test_an_estimator_may_run_a_study_of_its_own():
    def run_inner_study(X, y):
        return kx.cross_validate(X, y, Constant(draw_unseeded), cv=2).best.error

    results = [kx.simulate(PROBLEM, Constant(run_inner_study), 6, 4, threads=2) for _ in range(2)]
    assert_same(*results)


ESTIMATOR_SOURCE = """
import numpy as np
SCALE = 1.0
OFFSETS = np.array([0.0])
fit_count = 0

def draw_noise():
    return SCALE * np.random.default_rng().normal()

class Jittered:
    weight = 1.0

    def fit(self, X, y):
        global fit_count
        fit_count += 1
        self.value = self.weight * y.mean() + draw_noise() + OFFSETS[0] + 0.0

    def predict(self, X):
        return np.full(len(X), self.value) if len(X) not in {"a", "b", "c"} else None
"""


def define_estimator(source):
    namespace = {"__name__": "student_module"}
    exec(source, namespace)
    return namespace["Jittered"]()


def run_checkpointed(kind, estimator, replicates, path):
    if kind == "simulate":
        return kx.simulate(PROBLEM, estimator, 10, replicates, checkpoint=path)
    if kind == "resample":
        return kx.resample(*PROBLEM.sample(30), estimator, replicates, checkpoint=path)
    return kx.cross_validate(*PROBLEM.sample(30), estimator, cv=3, checkpoint=path)


@pytest.mark.default_cases(6)
@pytest.mark.parametrize("kind", ["simulate", "resample", "cross_validate"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 0.0", "+ 5.0"),
        ("+ 0.0", "+ 0.01"),
        ("y.mean()", "np.median(y)"),
        (".normal()", ".laplace()"),
        ("SCALE = 1.0", "SCALE = 1.1"),
        ("weight = 1.0", "weight = 0.9"),
        ("np.array([0.0])", "np.array([50.0])"),
    ],
)
def test_a_changed_random_estimator_is_refused(kind, old, new, tmp_path):
    path = tmp_path / "study.npz"
    run_checkpointed(kind, define_estimator(ESTIMATOR_SOURCE), 4, path)
    contents = path.read_bytes()
    with pytest.raises(ValueError, match="predictions of estimator 0 differ"):
        run_checkpointed(kind, define_estimator(ESTIMATOR_SOURCE.replace(old, new)), 6, path)
    assert path.read_bytes() == contents


@pytest.mark.exhaustive
def test_an_unchanged_random_estimator_resumes_in_another_process(tmp_path):
    source = "# A comment.\n" + ESTIMATOR_SOURCE.replace("    weight =", '    "Doc."\n    weight =')
    path = tmp_path / "study.npz"
    study = f"kx.problems.cosine_cubic(), Jittered(), 10, 4, checkpoint={str(path)!r}"
    script = f"{source}\nimport knn_xp as kx\nkx.simulate({study})"
    subprocess.run([sys.executable, "-c", script], check=True)
    estimator = define_estimator(ESTIMATOR_SOURCE)
    for replicates in (6, 8):
        assert run_checkpointed("simulate", estimator, replicates, path).replicates == replicates


class GlobalJitter:
    """The estimator that wrote `global_random_checkpoint.npz`, with `shift` 0."""

    shift = 0.0

    def fit(self, X, y):
        self.value = y.mean() + np.random.normal() + self.shift

    def predict(self, X):
        return np.full(len(X), self.value)


def test_a_stored_checkpoint_without_a_code_digest_resumes_unless_changed(monkeypatch, tmp_path):
    path = shutil.copy(DATA / "v2" / "global_random_checkpoint.npz", tmp_path)
    stored = kx.load(path).predictions
    study = {"n": 10, "replicates": 6, "at": POINTS, "keep_predictions": True, "checkpoint": path}
    np.random.seed(0)
    monkeypatch.setattr(GlobalJitter, "shift", 10.0)
    with pytest.raises(ValueError, match="more than its randomness explains"):
        kx.simulate(PROBLEM, GlobalJitter(), **study)
    monkeypatch.setattr(GlobalJitter, "shift", 0.0)
    assert_array_equal(kx.simulate(PROBLEM, GlobalJitter(), **study).predictions[:4], stored)
