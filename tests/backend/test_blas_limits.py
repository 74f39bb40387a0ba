"""A call limits BLAS while it runs, and leaves both the limits and their control as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

import knn_xp as kx
from knn_xp.backend import threads
from tests.backend.test_process import blas_threads
from tests.studies.helpers import Constant

PROBLEM = kx.problems.cosine_cubic()
TIMEOUT_SECONDS = 60


def get_counts_under_limit(limit):
    with threadpool_limits(limit):
        return blas_threads()


def simulate_with_callback(callback):
    """Run a study on the calling thread, with `callback()` called in each fit."""

    def fit_zero(X, y):
        callback()
        return 0.0

    kx.simulate(PROBLEM, Constant(fit_zero), 5, 2, threads=1)


@pytest.mark.default_cases(1)
@pytest.mark.parametrize("call", ["simulate", "lstsq"])
def test_another_thread_can_set_limits_after_a_call(call):
    original_counts = blas_threads()
    if call == "simulate":
        kx.simulate(PROBLEM, kx.KNN(3), 20, 10)
    else:
        kx.lstsq(*PROBLEM.sample(20), threads=1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_counts_under_limit, 1).result() == {1}
    assert blas_threads() == original_counts


def test_a_users_limit_block_keeps_control_of_blas():
    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        kx.simulate(PROBLEM, kx.KNN(3), 20, 10)
        assert pool.submit(get_counts_under_limit, 1).result() == {2}


def test_overlapping_calls_restore_the_limit_when_the_last_one_ends():
    second_started, first_finished = threading.Event(), threading.Event()
    futures, counts_in_second = [], set()

    def wait_in_second():
        second_started.set()
        assert first_finished.wait(TIMEOUT_SECONDS)
        counts_in_second.update(blas_threads())

    def start_second():
        if not futures:
            futures.append(pool.submit(simulate_with_callback, wait_in_second))
        assert second_started.wait(TIMEOUT_SECONDS)

    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        simulate_with_callback(start_second)
        first_finished.set()
        futures[0].result()
        assert counts_in_second == {1}
        assert blas_threads() == {2}


def test_a_limit_that_the_user_sets_during_a_call_is_kept():
    with threadpool_limits(2):
        with threads.serial_blas():
            threadpool_limits(3)
        assert blas_threads() == {3}


class ThreadLocalLibrary(threading.local):
    """Simulates MKL, whose thread count belongs to the calling thread."""

    internal_api = "mkl"
    num_threads = 4

    def set_num_threads(self, thread_count):
        self.num_threads = thread_count


@pytest.fixture
def mkl(monkeypatch):
    library = ThreadLocalLibrary()
    monkeypatch.setattr(threads, "_scan_blas_libraries", lambda scipy_loaded: [library])
    threads._find_blas_libraries.cache_clear()
    yield library
    threads._find_blas_libraries.cache_clear()


def test_thread_local_limits_are_restored_on_each_thread(mkl):
    def get_count():
        return mkl.num_threads

    first_call, second_call = threads.serial_blas(), threads.serial_blas()
    with ThreadPoolExecutor(1) as pool:
        first_call.__enter__()
        pool.submit(second_call.__enter__).result()
        assert (get_count(), pool.submit(get_count).result()) == (1, 1)
        first_call.__exit__(None, None, None)
        pool.submit(second_call.__exit__, None, None, None).result()
        assert (get_count(), pool.submit(get_count).result()) == (4, 4)


def test_thread_local_limits_reach_the_helper_threads(mkl):
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def get_count(index):
        barrier.wait()
        return mkl.num_threads

    assert threads.run_parallel(get_count, range(3), 3) == [1, 1, 1]
    assert mkl.num_threads == 4
