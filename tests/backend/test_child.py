"""The compiling child: a timeout at exit, and the conditions that Windows imposes."""

import subprocess
import time

import psutil
import pytest

from knn_xp.backend.child import Child
from tests.kernels.test_loading import start_process, wait_for_process

STALLED_MODULE = """
import os, pathlib, time
def main(tasks):
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(600)
"""
# On Windows, loading NumPy's libraries blocks while another thread has a read pending on stdin.
DEADLOCKING_SITE_MODULE = """
import os, sys, time
def read_forever(*arguments):
    sys.is_reading_stdin = True
    time.sleep(600)
def block_numpy(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        time.sleep(0.1)
        if getattr(sys, "is_reading_stdin", False):
            time.sleep(600)
real_read = os.read
os.read = lambda descriptor, size: (real_read if descriptor else read_forever)(descriptor, size)
sys.addaudithook(block_numpy)
"""


@pytest.mark.exhaustive
def test_a_stalled_compiler_times_out_at_exit_and_is_killed(tmp_path):
    (tmp_path / "stalled.py").write_text(STALLED_MODULE)
    code = f"""
sys.path.append({str(tmp_path)!r})
loading._child = loading.Child("stalled")
loading._TIMEOUT_BASE_SECONDS = 0
cache.write_file("random.lost", b"1000")
print(request_kernel(0.5))
"""
    printed, messages = wait_for_process(start_process(code, tmp_path))
    assert printed == ["False"]
    assert "timed out after 3 s" in messages
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_the_child_imports_numpy_where_reading_stdin_would_deadlock(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DEADLOCKING_SITE_MODULE)
    (tmp_path / "imports_numpy.py").write_text(
        "import numpy, pathlib\ndef main(tasks):\n    pathlib.Path(tasks[0]).touch()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child = Child("imports_numpy")
    try:
        assert child.start([str(tmp_path / "finished")], {}, urgent=True)
        assert child.wait(timeout=60)
    finally:
        child.stop()
    assert (tmp_path / "finished").exists()


def test_a_stalled_child_ends_with_a_killed_parent_that_is_not_yet_reaped(tmp_path):
    (tmp_path / "stalled.py").write_text(STALLED_MODULE)
    code = f"""
sys.path.append({str(tmp_path)!r})
loading.Child("stalled").start([], {{}}, urgent=True)
print(*list_children(), flush=True)
time.sleep(600)
"""
    with start_process(code, tmp_path) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        deadline = time.monotonic() + 60
        while not (tmp_path / "pid").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        parent.kill()
        with pytest.raises(psutil.NoSuchProcess):
            while time.monotonic() < deadline:
                if child.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.NoSuchProcess(child.pid)
                time.sleep(0.02)


@pytest.mark.parametrize(("urgent", "expected_flags"), [(True, 0x08000000), (False, 0x08000040)])
def test_on_windows_the_child_has_no_console_and_idle_priority(monkeypatch, urgent, expected_flags):
    options = {}
    monkeypatch.setattr(subprocess, "CREATE_NO_WINDOW", 0x08000000, raising=False)
    monkeypatch.setattr(subprocess, "IDLE_PRIORITY_CLASS", 0x40, raising=False)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **keywords: options.update(keywords))
    assert Child("unused").start([], {}, urgent=urgent)
    assert options["creationflags"] == expected_flags
    assert options["stdin"] == subprocess.DEVNULL
