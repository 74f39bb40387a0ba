"""A helper process that never outlives this one, however this one ends."""

__lazy_modules__ = ["subprocess"]

import os
import subprocess
import sys
import threading
from typing import Any

from knn_xp.backend.threads import at_fork

# The child polls its parent, and so ends even if that is killed. Reading a pipe would need no
# polling, but on Windows a thread that is blocked on stdin deadlocks `import numpy`.
_START = """
import importlib, os, sys, threading, time, psutil
parent_pid, niceness, module, *tasks = sys.argv[1:]

def exit_with(parent):
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    finally:
        os._exit(1)

threading.Thread(target=exit_with, args=(psutil.Process(int(parent_pid)),), daemon=True).start()
if hasattr(os, "nice"):
    os.nice(int(niceness))
importlib.import_module(module).main(tasks)
"""
_IDLE_NICENESS = 19
_KILL_TIMEOUT_SECONDS = 5


class Child:
    """Runs `main(tasks)` of a module, in one process at a time. It is given up if it fails."""

    def __init__(self, module: str) -> None:
        self._module, self._lock, self._urgent = module, threading.Lock(), False
        self._process: Any = None
        # In a frozen application the executable is the application itself.
        self._failed = getattr(sys, "frozen", False) or not sys.executable
        at_fork(self._disown)

    def start(self, tasks: list[str], environment: dict[str, str], *, urgent: bool) -> bool:
        """Start `tasks`, unless the child is busy. Returns whether a child is now running.

        Unless it is `urgent`, it only gets the processor's idle time.
        """
        with self._lock:
            if self._process and self._process.poll() is None and (self._urgent or not urgent):
                return True
            self._failed |= bool(self._process and self._process.returncode)
            self.stop()
            if self._failed:
                return False
            try:
                self._process = self._spawn_process(tasks, environment, urgent=urgent)
                self._urgent = urgent
            except (OSError, RuntimeError):
                self._failed = True
            return not self._failed

    def wait(self, *, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the child to exit. Return True if it did."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        return True

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self.wait(timeout=_KILL_TIMEOUT_SECONDS)  # Blocked I/O can delay even a kill.
            self._process = None

    def _spawn_process(self, tasks: list[str], environment: dict[str, str], *, urgent: bool) -> Any:
        niceness = 0 if urgent else _IDLE_NICENESS
        arguments = [str(os.getpid()), str(niceness), self._module, *tasks]
        import_paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        # Ctrl-C is meant for the parent's call. POSIX isolates the child by a process group, and
        # Windows by a hidden console; these flags exist only there.
        windows_flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
        if not urgent:
            windows_flags |= getattr(subprocess, "IDLE_PRIORITY_CLASS", 0)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *arguments],
            env=os.environ | environment | {"PYTHONPATH": import_paths},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
            creationflags=windows_flags,
        )

    def _disown(self) -> None:
        if self._process:
            self._process.returncode = 0  # it is not this process's to wait for
        self._process, self._lock = None, threading.Lock()
