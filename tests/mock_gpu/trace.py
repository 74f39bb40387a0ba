"""A record of what the mock devices were asked to do."""

import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple


class Event(NamedTuple):
    # "launch", "upload" or "wait"; "bytes" for what an array operation reads and writes, and
    # "operands" for the arrays that one of our kernels is given.
    kind: str
    name: str
    size: int  # a launch's thread blocks; otherwise bytes
    device: int
    operation: str  # the CuPy call in which it happened
    values: int  # how many that call's first argument holds
    place: str  # the line of knn_xp that made the call


class Trace(list):
    def of(self, kind):
        return [event for event in self if event.kind == kind]

    def places(self, kind):
        return [event.place for event in self.of(kind)]

    def total(self, kind):
        return sum(event.size for event in self.of(kind))


class _Current(threading.local):
    device, operation, values = 0, "", 0


current, _open = _Current(), []
_PLUMBING = ("arrays.py", "context.py", "launch.py", "cupy_namespace.py")


@contextmanager
def recording():
    _open.append(trace := Trace())
    try:
        yield trace
    finally:
        _open.pop()


def is_recording():
    return bool(_open)


def note(kind, name, size=0):
    if _open:
        event = Event(kind, name, size, current.device, current.operation, current.values, _place())
        for trace in _open:
            trace.append(event)


def _place():
    frame = sys._getframe()
    while frame := frame.f_back:
        _, inside, file = frame.f_code.co_filename.rpartition("/knn_xp/")
        if inside and not file.endswith(_PLUMBING):
            return f"{file}:{frame.f_lineno}"
    return ""
