import multiprocessing
import os
import platform
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import knn_xp as kx
from knn_xp.studies.execution.chunk_sizer import ChunkSizer
from tests.studies.helpers import assert_same, scripted

CURVE = kx.problems.cosine_cubic()
STUDY = {
    "problem": kx.Problem(lambda X: np.sin(4 * X[:, 0]), noise_sd=lambda X: 0.1 + X[:, 0]),
    "models": [kx.KNN([1, 4]), kx.Linear()],
    "n": 20,
    "replicates": 700,
    "at": 5,
    "engine": "portable",
}


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.default_cases(2)
def test_a_thread_pool_gives_the_same_study(be):
    with ThreadPoolExecutor(3) as pool:
        assert_same(kx.simulate(**STUDY | be.study, executor=pool), kx.simulate(**STUDY))


@pytest.mark.exhaustive
def test_a_process_pool_takes_lambdas_and_reports_failures():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_same(kx.simulate(**STUDY, executor=pool), kx.simulate(**STUDY))
        with pytest.raises(kx.ReplicateError, match="Replicate 50") as caught:
            kx.simulate(CURVE, scripted(CURVE, 5, [0] * 50 + [np.nan]), 5, 200, executor=pool)
    assert caught.value.replicate == 50


def test_pending_tasks_are_bounded():
    class Counting(ThreadPoolExecutor):
        def submit(self, *arguments):
            futures.append(super().submit(*arguments))
            waiting.append(sum(not future.done() for future in futures))
            return futures[-1]

    futures, waiting = [], []
    with Counting(2) as pool:
        kx.simulate(**STUDY | {"replicates": 5000}, executor=pool)
    assert len(futures) > 8
    assert max(waiting) <= 4


def test_dask_runs_every_kind_of_study(client, tmp_path):
    study = STUDY | {"replicates": 10**6, "rtol": 0.01, "at": [0.5]}
    assert_same(
        kx.simulate(**study, executor=client, checkpoint=tmp_path / "a"), kx.simulate(**study)
    )
    data = (*CURVE.sample(60), kx.KNN([1, 3]), 100)
    assert_same(
        kx.resample(*data, loss="absolute", executor=client), kx.resample(*data, loss="absolute")
    )
    for cv in ("loo", 5):
        tables = [
            kx.cross_validate(*data[:3], cv=cv, scores="r2", executor=executor).table()
            for executor in (client, None)
        ]
        assert_frame_equal(*tables, rtol=1e-9)


def test_many_workers_get_longer_chunks():
    sizes = []
    for workers in (1, 8, 80):
        sizer = ChunkSizer(0.5)
        sizer.record_duration(range(640), 0.5, workers)
        sizes.append(len(sizer.choose_chunk(range(10**9), workers)))
    assert sizes == [640, 640, 6400]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's allocator")
def test_a_dask_worker_reuses_its_memory(client):
    def page_faults():
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def run():
        kx.simulate(CURVE, kx.KNN(range(1, 31)), 80, 2000, executor=client, engine="portable")
        return sum(client.run(page_faults).values())

    warm = run()
    assert run() - warm < 100_000


@pytest.mark.exhaustive
def test_dask_survives_the_loss_of_a_worker(client, tmp_path):
    def slow_features(rng, n):
        time.sleep(0.004)
        return rng.random(n)

    def kill_one():
        while not path.exists():
            time.sleep(0.01)
        time.sleep(0.3)
        os.kill(victim, signal.SIGKILL)
        killed_at.append(kx.load(path).replicates)

    path, killed_at = tmp_path / "study.npz", []
    victim = next(iter(client.run(os.getpid).values()))
    killer = threading.Thread(target=kill_one, daemon=True)
    killer.start()
    slow = STUDY | {"problem": kx.Problem(CURVE.truth, slow_features, 1)}
    result = kx.simulate(**slow, executor=client, checkpoint=path, checkpoint_seconds=0.1)
    killer.join()
    assert killed_at[0] < result.replicates
    quick = kx.Problem(CURVE.truth, lambda rng, n: rng.random(n), 1)
    assert_same(result, kx.simulate(**STUDY | {"problem": quick}))


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("engine", ["portable", "tuned"])
def test_calls_from_several_threads_at_once(engine):
    def run(seed):
        return kx.simulate(**STUDY | {"engine": engine}, seed=seed, threads=2)

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(list(pool.map(run, range(4)))):
            assert_same(result, run(seed))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_answer():
    def run():
        return kx.simulate(**STUDY | {"engine": "tuned"}, threads=2)

    expected = run()
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same(run(), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.exhaustive
def test_workers_report_their_plans():
    study = (CURVE, kx.KNN([1, 5]), 20, 12)
    expected = kx.simulate(*study, engine="portable").plans
    with ThreadPoolExecutor(2) as executor:
        actual = kx.simulate(*study, engine="portable", executor=executor).plans
    assert list(expected) == ["KNN"]
    assert actual == expected
