"""The limits that a container sets, and the settings that a call must leave as it found them."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import knn_xp as kx
from knn_xp.backend import Context, machine
from knn_xp.backend.context import MB, TooLargeError
from knn_xp.backend.files import replacing
from knn_xp.studies.execution import executors

VERSION_2 = {
    "cgroup": "0::/pod/box\n",
    "pod/box/cpu.max": "max 100000", "pod/cpu.max": "250000 100000", "pod/box/memory.max": "max",
    "pod/memory.max": 1000 * MB, "pod/memory.current": 700 * MB,
    "pod/memory.stat": f"anon 5\ninactive_file {100 * MB}\n",
}  # fmt: skip
# Inside the container, its own group is the root, whatever the host calls it.
VERSION_1 = {
    "cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "cpu,cpuacct/cpu.cfs_quota_us": 250_000, "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 1000 * MB, "memory/memory.usage_in_bytes": 700 * MB,
    "memory/memory.stat": f"total_inactive_file {100 * MB}\n",
}  # fmt: skip


@pytest.fixture
def container(tmp_path, monkeypatch):
    def forget():
        machine.memory_limit.cache_clear()
        machine._cpu_quota.cache_clear()

    def enter(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        forget()

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    yield enter
    forget()


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_a_containers_limits_replace_the_hosts_figures(container, files):
    container(files)
    ctx = Context.of()
    assert (ctx.threads, ctx.memory, machine.free_memory()) == (3, 250 * MB, 400 * MB)
    with pytest.raises(TooLargeError, match=r"0\.4 GB of memory is free"):
        ctx.require_room(500 * MB, "It", "ask for less")


def test_without_limits_the_host_decides(container):
    container({"cgroup": "0::/\n", "cpu.max": "max 100000", "memory.max": "max"})
    assert (machine.available_threads(), machine.memory_limit()) == (64, math.inf)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.*fork.*JAX:RuntimeWarning")  # if another test has loaded it
def test_workers_that_start_during_a_study_keep_their_blas_threads():
    context = multiprocessing.get_context("fork")
    with threadpool_limits(2), ProcessPoolExecutor(1, context) as pool:
        kx.simulate(kx.problems.cosine_cubic(), kx.KNN(3), 20, 40, executor=pool)
        assert pool.submit(blas_threads).result() == blas_threads() == {2}


def test_the_allocator_is_put_back_after_each_task(monkeypatch):
    calls = []
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setattr(executors.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(executors, "_set_malloc_thresholds", lambda *sizes: calls.append(sizes))
    with executors._retain_freed_memory(), executors._retain_freed_memory():
        assert len(calls) == 1
    assert calls[1:] == [(65536, 128 * 1024)]


def test_a_failed_write_leaves_the_old_file_and_a_good_one_keeps_its_mode(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(0o600)
    mode = path.stat().st_mode
    with pytest.raises(ZeroDivisionError), replacing(path) as file:
        file.write(b"new" * (1 // 0))
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"old"]
    with replacing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode) == (b"new", mode)
