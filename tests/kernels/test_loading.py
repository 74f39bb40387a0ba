"""First runs, the compiling child, and a cache in any state. Each case has a cache of its own."""

import os
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from itertools import count

import filelock
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from knn_xp.kernels import cache, loading, registry
from tests.oracles import awkward_rows, naive_neighbors

PRELUDE = """
import sys, threading, time, numpy as np, psutil, knn_xp as kx
from knn_xp import kernels
from knn_xp.backend import Context
from knn_xp.kernels import cache, loading, registry
def request_kernel(seconds):
    return bool(kernels.find_kernel(registry.RANDOM, Context.of(), seconds_saved=seconds))
def draw_value(engine):
    from knn_xp.problems.draws import Draws, Purpose
    return kx.Uniform().draw(Draws.single(0, Context.of(engine=engine), Purpose.TRAINING), 1).item()
def list_children():
    return [child.pid for child in psutil.Process().children()]
"""
EXPECTED_DRAW = str(kx.Uniform().sample(1).item())


def start_process(code, directory, **environment):
    return subprocess.Popen(
        [sys.executable, "-W", "error", "-c", PRELUDE + code],
        env=os.environ | {"NUMBA_CACHE_DIR": str(directory)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_process(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return stdout.split(), stderr


def run_code(code, directory, **environment):
    stdout, stderr = wait_for_process(start_process(code, directory, **environment))
    assert not stderr
    return stdout


@pytest.fixture
def warm_cache(tmp_path):
    """A copy of the full cache."""
    shutil.copytree(cache.get_directory(), tmp_path / cache.get_directory().name)
    return tmp_path


def test_a_first_run_imports_no_compiler_and_its_child_ends_with_it(tmp_path):
    code = """
X = np.random.default_rng(0).normal(size=(60_000, 20))
kx.neighbors(X, X[:9000], 5, threads=1)
study = kx.simulate(kx.problems.cosine_cubic(), kx.KNN(range(1, 31)), 80, 3000)
print(study.engine, "numba" in sys.modules, *list_children())
"""
    engine, imported, child = run_code(code, tmp_path)
    assert (engine, imported) == ("portable", "False")
    assert not psutil.pid_exists(int(child))


@pytest.mark.exhaustive
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_ends_when_its_parent_is_killed_though_a_fork_lives_on(tmp_path):
    code = """
import os, warnings
warnings.simplefilter("ignore", DeprecationWarning)
loading.request_cpu_kernels(list(registry.CPU_KERNELS), 1, 0)
(child,) = list_children()
if fork := os.fork():
    print(child, fork, flush=True)
time.sleep(300)
"""
    with start_process(code, tmp_path) as parent:
        child, fork = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        parent.kill()
        for _ in range(1200):
            if not child.is_running() or child.status() == psutil.STATUS_ZOMBIE:
                break
            psutil.wait_procs([child], 0.1)
        fork.send_signal(signal.SIGKILL)
    assert len(list(tmp_path.glob("*/*.nbi"))) < 3  # it did not end by finishing


@pytest.mark.exhaustive
def test_a_process_gains_the_kernel_that_its_child_compiles(tmp_path):
    code = """
answers = [request_kernel(9)]
while not answers[-1]:
    time.sleep(0.05)
    answers.append(request_kernel(0.001))
print(answers[0], draw_value("auto"), kernels.cpu.random._draw_values.stats.cache_misses.total())
"""
    assert run_code(code, tmp_path) == ["False", EXPECTED_DRAW, "0"]


@pytest.mark.exhaustive
def test_one_run_waits_once_earlier_runs_have_lost_more_than_compiling_costs(tmp_path):
    seconds_per_run = 0.6 * registry.CPU_KERNELS["random"].compile_seconds
    runs = [
        wait_for_process(start_process(f"print(request_kernel({seconds_per_run}))", tmp_path))
        for _ in range(4)
    ]
    assert [stdout for stdout, _ in runs] == [["False"]] * 3 + [["True"]]
    assert ["compiling" in stderr for _, stderr in runs] == [False, False, True, False]


@pytest.mark.parametrize(
    ("stored_names", "scan_seconds", "is_requested"),
    [
        ({"scan", "tree"}, 0.1, True),
        ({"scan", "tree"}, 0.04, False),
        ({"scan"}, 0.1, False),
        ({"tree"}, 0.1, False),
    ],
)
def test_stored_kernels_share_the_cost_of_the_first_load(
    stored_names, scan_seconds, is_requested, monkeypatch
):
    monkeypatch.setattr(loading, "_loaded", set())
    monkeypatch.setattr(loading, "_lost_seconds", defaultdict(float, tree=0.2))
    monkeypatch.setattr(cache, "is_stored", stored_names.__contains__)
    monkeypatch.setattr(loading, "_request_stored_kernels", lambda names, **options: True)
    assert loading.request_cpu_kernels(["scan"], scan_seconds, 0) is is_requested


def test_twenty_runs_of_the_readmes_study_lose_more_than_its_kernels_cost(monkeypatch):
    requests = []
    monkeypatch.setattr(
        loading, "request_cpu_kernels", lambda *arguments: requests.append(arguments)
    )
    models = [kx.KNN(k=range(1, 31)), kx.Polynomial(degree=[0, 1, 2, 6])]
    kx.simulate(kx.problems.cosine_cubic(), models, 80, 1000, threads=8)
    cost = sum(registry.CPU_KERNELS[name].compile_seconds for name in requests[0][0])
    assert 15 * 10 * sum(seconds for _, seconds, _ in requests) > cost


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("call", "kernel_name"),
    [
        ("index.query(X[:1], 5)", "tree"),
        ("index.within(X[:1], 0.01)", "tree"),
        ("kx.Partition(5).predict(X[:80, 0], X[:80, 1], X[:9, 0])", "partition"),
    ],
)
def test_a_repeated_small_call_ends_up_tuned(warm_cache, call, kernel_name):
    code = f"""
X = np.random.default_rng(0).uniform(size=(100_000, 2))
index = kx.Index(X)
for _ in range(20_000):
    {call}
    if {kernel_name!r} in loading._loaded:
        break
print({kernel_name!r} in loading._loaded)
"""
    assert run_code(code, warm_cache) == ["True"]


@pytest.mark.exhaustive
def test_short_calls_leave_loading_to_another_thread(warm_cache):
    code = """
load_kernel = loading._load_kernel
in_main_thread = []
def record_thread(name, **options):
    in_main_thread.append(threading.current_thread() is threading.main_thread())
    load_kernel(name, **options)
loading._load_kernel = record_thread
while not request_kernel(0.01):
    time.sleep(0.001)
print(*in_main_thread, *list_children())
"""
    assert run_code(code, warm_cache) == ["False"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("damage", ["empty", "cut", "changed", "deleted"])
def test_a_damaged_file_costs_only_time(warm_cache, damage):
    for file in [*warm_cache.glob("*/random*.nbc"), *warm_cache.glob("*/knn_means-*.nbi")]:
        code = file.read_bytes()
        half = len(code) // 2
        changed = code[:half] + bytes([code[half] ^ 1]) + code[half + 1 :]
        file.unlink()
        if damage != "deleted":
            file.write_bytes({"empty": b"", "cut": code[:half], "changed": changed}[damage])
    code = """
print(request_kernel(0.9), len(list_children()))
print(draw_value("auto"), draw_value("tuned"), cache.is_stored("random"))
"""
    assert run_code(code, warm_cache) == ["False", "1", EXPECTED_DRAW, EXPECTED_DRAW, "True"]


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_on_a_full_disk_a_long_job_compiles_for_itself(tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
while not request_kernel(9):
    time.sleep(0.05)
print(draw_value("auto"), cache.is_stored("random"))
"""
    assert run_code(code, tmp_path) == [EXPECTED_DRAW, "False"]
    assert not list(tmp_path.glob("*/.*partial"))


@pytest.mark.exhaustive
def test_numba_can_be_turned_off(warm_cache):
    code = """
study = kx.simulate(kx.problems.cosine_cubic(), kx.KNN(3), 20, 10, engine="tuned")
print(draw_value("tuned"), kx.neighbors([0, 3, 1], [5], engine="tuned")[1].item(), study.engine)
print(kx.warm_up())
"""
    assert run_code(code, warm_cache, NUMBA_DISABLE_JIT="1") == [
        EXPECTED_DRAW,
        "1",
        "portable",
        "False",
    ]


@pytest.mark.exhaustive
def test_a_kernel_that_does_not_compile_warns_once(tmp_path):
    code = """
import warnings
from knn_xp.kernels.cpu import random
random._draw_uniforms = None
with warnings.catch_warnings(record=True, action="always") as caught:
    print(draw_value("tuned"), draw_value("tuned"))
print(*(warning.category.__name__ for warning in caught))
"""
    assert run_code(code, tmp_path) == [EXPECTED_DRAW, EXPECTED_DRAW, "KernelWarning"]


@pytest.mark.exhaustive
def test_processes_that_compile_variants_at_once_store_them_all(tmp_path):
    (tmp_path / "twice.py").write_text(
        "from knn_xp.kernels.cpu.jit import kernel\n@kernel\ndef twice(x):\n    return 2 * x[0]\n"
    )
    code = f"sys.path.append({str(tmp_path)!r})\nfrom twice import twice\n"
    kinds = ["f4", "f8", "i8"]
    for process in [
        start_process(f"{code}twice(np.ones(1, {kind!r}))", tmp_path) for kind in kinds
    ]:
        wait_for_process(process)
    code += f"print(*(twice(np.ones(1, x)) for x in {kinds}), twice.stats.cache_misses.total())"
    assert run_code(code, tmp_path) == ["2.0", "2.0", "2", "0"]


# Restricts `warm_up` to two kernels that compile quickly, and prints each as it is loaded.
TWO_KERNELS = """
for name in set(registry.CPU_KERNELS) - {"random", "thin_plate"}:
    del registry.CPU_KERNELS[name]
load_kernel = loading._load_kernel
def report_load(name, **options):
    print(name, "stored" if cache.is_stored(name) else "compiled", flush=True)
    load_kernel(name, **options)
loading._load_kernel = report_load
"""


def remove_marker(cache_parent, name):
    """Make the kernel `name` count as missing. Return the path of its marker."""
    marker = cache_parent / cache.get_directory().name / cache.get_marker_name(name)
    marker.unlink()
    return marker


@pytest.mark.exhaustive
def test_warm_up_leaves_a_locked_kernel_to_its_holder_and_does_the_others_first(warm_cache):
    marker = remove_marker(warm_cache, "random")
    remove_marker(warm_cache, "thin_plate")
    with filelock.FileLock(marker.with_name("random.lock")):
        process = start_process(TWO_KERNELS + "print(kx.warm_up())", warm_cache)
        first_line = process.stdout.readline()
        marker.touch()
    assert first_line.split() == ["thin_plate", "compiled"]
    assert wait_for_process(process) == (["random", "stored", "True"], "")


@pytest.mark.exhaustive
def test_warm_up_compiles_a_kernel_whose_lock_is_held_past_the_timeout(warm_cache):
    marker = remove_marker(warm_cache, "random")
    code = TWO_KERNELS + "loading._compute_timeout = lambda names: 0.1\nprint(kx.warm_up())"
    with filelock.FileLock(marker.with_name("random.lock")):
        assert run_code(code, warm_cache) == ["thin_plate", "stored", "random", "compiled", "True"]


@pytest.mark.exhaustive
def test_warm_up_works_without_a_lock_file(warm_cache):
    lock_path = remove_marker(warm_cache, "random").with_name("random.lock")
    lock_path.unlink(missing_ok=True)
    lock_path.mkdir()  # It cannot be opened, as in a read-only directory.
    expected = ["random", "compiled", "thin_plate", "stored", "True"]
    assert run_code(TWO_KERNELS + "print(kx.warm_up())", warm_cache) == expected


@pytest.mark.exhaustive
def test_the_users_own_numba_code_still_works(warm_cache):
    code = """
kx.neighbors(np.arange(900.0).reshape(-1, 3), engine="tuned")
import numba
from numba.experimental import jitclass
@jitclass([("x", numba.float64)])
class Box:
    def __init__(self, x):
        self.x = abs(min(x, np.linalg.norm(np.ones(9))))
print(Box(5.0).x, kx.neighbors([0, 3, 1], [5], engine="tuned")[1].item())
"""
    assert run_code(code, warm_cache) == ["3.0", "1"]


@pytest.fixture
def ready_after(monkeypatch):
    def patch_requests(refusals):
        requests = count()
        monkeypatch.setattr(loading, "request_cpu_kernels", lambda *_: next(requests) >= refusals)
        return requests

    return patch_requests


@pytest.mark.default_cases(2)
@pytest.mark.parametrize("p", [1, 3, 20])
@pytest.mark.parametrize("kind", ["normal", "discrete"])
def test_a_search_that_changes_engine_gives_the_same_indices(ready_after, kind, p):
    X, queries = np.split(awkward_rows(kind, np.random.default_rng(p), 10_000, p), [1000])
    requests, index = ready_after(5), kx.Index(X, memory_mb=1)
    assert_array_equal(index.query(queries, 7)[1][::9], naive_neighbors(X, queries[::9], 7)[1])
    assert next(requests) > 6
    assert index._storage.ctx.kernels_used == {"cpu"}


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_a_study_that_changes_engine_gives_the_same_numbers(ready_after, monkeypatch, loss):
    study = kx.problems.cosine_cubic(), [kx.KNN([1, 9]), kx.Polynomial([1, 4])], 40, 600
    expected = kx.simulate(*study, loss=loss, engine="portable").table()
    monkeypatch.setattr("knn_xp.studies.monte_carlo.study._KERNEL_POLL_SECONDS", 0.002)
    ready_after(7)
    actual = kx.simulate(*study, loss=loss)
    assert actual.engine == "numba"
    assert_allclose(actual.table().iloc[:, 3:], expected.iloc[:, 3:], rtol=1e-9, atol=1e-13)
