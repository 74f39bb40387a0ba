"""Work stays on the device that it was given, and shrinks to the memory that there is."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from knn_xp import estimators
from knn_xp.backend import Context, to_host
from knn_xp.backend.context import MB

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(60, 3))
MIXTURE = kx.problems.mixture()
SMOOTHERS = [kx.Linear(), kx.Ridge(1), kx.NadarayaWatson(1), kx.LocalLinear(1), kx.Partition(2)]


def get_errors(result):
    return result.table().filter(regex="^(error|mse)$").to_numpy()


JOBS = {
    "neighbors": lambda X: kx.neighbors(X, k=3, metric="cosine")[1],
    "index": lambda X: kx.Index(X, metric="mahalanobis").query(X[:9], 3)[0],
    "knn": lambda X: kx.KNN([1, 3], scale=True).predict(X, X[:, 0], X[:9]),
    "smoothers": lambda X: [to_host(model.predict(X, X[:, 0], X[:9])) for model in SMOOTHERS],
    "trace": lambda X: kx.KNN(3, weights="gaussian").effective_parameters(X),
    "lstsq": lambda X: kx.lstsq(X[:, 1:], X[:, 0]).predict(X[:, 1:], "prediction").upper,
    "lstsq table": lambda X: kx.lstsq(X[:, 1:], X[:, 0]).table()["stderr"].to_numpy(),
    "estimator": lambda X: estimators.KNeighborsRegressorCV().fit(X, X[:, 0]).predict(X),
    "linear": lambda X: estimators.LinearRegression().fit(X, X[:, 0]).predict(X),
    "groups": lambda X: get_errors(kx.cross_validate(X, X[:, 0], kx.KNN(2), groups=make_groups(X))),
    "resample": lambda X: get_errors(kx.resample(X, X[:, 0], kx.KNN(2), 8)),
    "bayes": lambda X: MIXTURE.bayes_rule(X[:, :2], to_same_device(X, [[0, 1], [3, 0]])),
}


def to_same_device(X, values):
    return Context.of(X).asarray(np.asarray(values))


def make_groups(X):
    return to_same_device(X, np.arange(60) // 20)


@pytest.fixture
def last_device(cupy):
    """The last device, which is not the current one where there are several."""
    return cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1)


@pytest.mark.parametrize("job", JOBS)
def test_work_follows_its_input_to_another_device(cupy, last_device, job):
    with last_device:
        X = cupy.asarray(ROWS)
    actual = JOBS[job](X)
    assert not isinstance(actual, cupy.ndarray) or actual.device == last_device
    assert cupy.cuda.Device().id == 0
    assert_allclose(to_host(actual), JOBS[job](ROWS), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", ["simulate", "resample"])
def test_a_study_runs_on_the_device_that_it_names(cupy, last_device, kind, remote, monkeypatch):
    def run_study(**options):
        if kind == "resample":
            return get_errors(kx.resample(ROWS, ROWS[:, 0], kx.KNN(2), 8, **options))
        return get_errors(
            kx.simulate(kx.problems.cosine_cubic(), kx.KNN(2), 20, 8, at=3, **options)
        )

    expected, draw, devices = run_study(), kx.problems.draws.Draws._fill, set()

    def record_device(draws, *arguments):
        values = draw(draws, *arguments)
        devices.update([values.device.id] if isinstance(values, cupy.ndarray) else [])
        return values

    monkeypatch.setattr(kx.problems.draws.Draws, "_fill", record_device)
    with ThreadPoolExecutor(1) as pool:
        for device in (last_device.id, last_device):
            actual = run_study(backend="cupy", device=device, executor=pool if remote else None)
            assert_allclose(actual, expected, rtol=1e-9)
    assert devices == {last_device.id}


def test_a_device_that_does_not_exist_is_named(cupy, last_device):
    with pytest.raises(ValueError, match=f"device={last_device.id + 1} does not exist"):
        Context.named("cupy", last_device.id + 1)


def test_a_driver_without_cudas_libraries_counts_as_no_gpu(cupy, monkeypatch):
    def raise_import_error(*_):
        raise ImportError("libcublas.so.13: cannot open shared object file")

    kx.backend.context._tried.cache_clear()
    monkeypatch.setattr(cupy, "ones", raise_import_error)
    with pytest.raises(RuntimeError, match=r"libcublas.*pip install"):
        Context.named("cupy")


@pytest.mark.parametrize("p", [3, 9, 100])
def test_cosine_distances_equal_the_cpus_to_the_last_digit(cupy, p):
    X = RNG.normal(size=(50, p))
    actual, expected = (kx.neighbors(x, k=9, metric="cosine") for x in (cupy.asarray(X), X))
    assert_array_equal(actual[0].get(), expected[0])


@pytest.fixture
def limit_memory(cupy):
    pool = cupy.get_default_memory_pool()

    def set_limit(size):
        gc.collect()  # what earlier tests left behind must not make room later
        pool.free_all_blocks()
        pool.set_limit(pool.used_bytes() + size)

    yield set_limit
    pool.set_limit(0)


def test_the_default_budget_is_within_the_pools_limit(cupy, limit_memory):
    limit_memory(100 * MB)
    assert Context.named("cupy").memory == 50 * MB


WIDE = RNG.normal(size=(1200, 30))
MEMORY_INTENSIVE_JOBS = {
    "neighbors": lambda X, **options: kx.neighbors(X, k=2, **options)[1],
    "predict": lambda X, **options: kx.NadarayaWatson(3).predict(X, X[:, 0], X, **options),
    "estimator": lambda X, **options: (
        estimators.KNeighborsRegressor(**options).fit(X, X[:, 0]).predict(X)
    ),
    "lstsq": lambda X, **options: kx.lstsq(X[:, 1:], X[:, 0], 2, **options).sigma,
    "cross_validate": lambda X, **options: get_errors(
        kx.cross_validate(
            X, X[:, 0], kx.KNN(2), cv=iter([(range(600), range(600, 1200))]), **options
        )
    ),
    "resample": lambda X, **options: get_errors(
        kx.resample(X, X[:, 0], kx.KNN(2, scale=True), 4, **options)
    ),
    "simulate": lambda X, **options: get_errors(
        kx.simulate(
            kx.problems.linear(3), kx.KNN(2), 900, 4, at=900, backend=Context.of(X).xp, **options
        )
    ),
}


@pytest.mark.parametrize("job", MEMORY_INTENSIVE_JOBS)
def test_a_job_shrinks_until_it_fits(cupy, limit_memory, job, monkeypatch):
    X, options, failures = cupy.asarray(WIDE), {"memory_mb": 256, "engine": "portable"}, []
    expected, run = MEMORY_INTENSIVE_JOBS[job](WIDE, **options), Context.run

    def record_failures(work, ctx):
        try:
            return work(ctx)
        except MemoryError:
            failures.append(ctx.memory)
            raise

    monkeypatch.setattr(Context, "run", lambda ctx, work: run(ctx, partial(record_failures, work)))
    limit_memory({"lstsq": 12, "resample": 2, "neighbors": 2}.get(job, 4) * MB)
    assert_allclose(
        to_host(MEMORY_INTENSIVE_JOBS[job](X, **options)), expected, rtol=1e-9, atol=1e-9
    )
    assert failures


def test_a_pickle_loads_on_the_current_device(cupy, last_device):
    index = kx.Index(cupy.asarray(ROWS))
    with last_device:
        loaded = pickle.loads(pickle.dumps(index))
    assert_array_equal(loaded.query(ROWS, 2)[1].get(), kx.neighbors(ROWS, ROWS, 2)[1])
