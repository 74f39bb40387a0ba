"""Reproducible calls to users' code that uses the global generators of `np.random` and `random`.

Most code does not, so calls first run concurrently and unseeded. If the generators' state changes
meanwhile, the results are discarded. The calls are then repeated under an exclusive lock, each
with the generators set to a stream of its own, and the caller's state is restored.
"""

__lazy_modules__ = ["pickle", "random"]

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.threads import at_fork

_is_unguarded = ContextVar("is_unguarded", default=False)


@dataclass(frozen=True)
class _Snapshot:
    """The state of both global generators."""

    numpy_state: Any
    python_state: tuple[Any, ...]

    @classmethod
    def read_state(cls) -> Self:
        bit_generator: Any = np.random.get_bit_generator()
        # np.random.seed clears seed_seq, which reveals a call even if the state ends up unchanged.
        if bit_generator.seed_seq is None:
            bit_generator.__setstate__((bit_generator.state, np.random.SeedSequence()))
        return cls(np.random.get_state(legacy=False), random.getstate())

    def restore_state(self) -> None:
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)

    def is_current(self) -> bool:
        """Return True if neither generator was used since the snapshot was taken."""
        numpy_state = np.random.get_state(legacy=False)
        return (
            np.random.get_bit_generator().seed_seq is not None
            and pickle.dumps(numpy_state) == pickle.dumps(self.numpy_state)
            and random.getstate() == self.python_state
        )


@dataclass
class RandomStream(Storable):
    """What the global generators give to a series of calls, such as one fit and its predictions."""

    seed: int | list[int]
    """One 32-bit word, or several."""
    _position: _Snapshot | None = None

    _pickle_kind = "RandomStream"

    def call_function[T](self, function: Callable[[int], T], index: int) -> tuple[T, bool | None]:
        """Return `function(index)`, and whether it used the generators. The lock must be held.

        The answer is None if an earlier call left the state and this one did not change it, since
        this one may have seeded `random` and drawn as the earlier one did.
        """
        is_first_use = self._position is None
        if self._position is None:
            np.random.seed(self.seed)
            random.seed(str(self.seed))
        else:
            self._position.restore_state()
        start = _Snapshot.read_state()
        result = function(index)
        if start.is_current():
            return result, False if is_first_use else None
        self._position = _Snapshot.read_state()
        return result, True

    def _get_state(self) -> State:
        position = None
        if self._position is not None:
            position = (self._position.numpy_state, self._position.python_state)
        return {"seed": self.seed, "position": position}

    def _set_state(self, state: State) -> None:
        self.seed = state["seed"]
        self._position = None if state["position"] is None else _Snapshot(*state["position"])


class _GeneratorLock:
    """A readers-writer lock on the global generators. A waiting writer has priority."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._condition = threading.Condition()
        self._writer_lock = threading.Lock()
        self._reader_count = 0
        self._writer_count = 0
        self._original: _Snapshot | None = None
        self._snapshot: _Snapshot | None = None
        self._is_modified = False

    @contextmanager
    def hold_shared(self) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: self._writer_count == 0)
            self._reader_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._reader_count -= 1
                if self._reader_count == 0:
                    self._finish_readers()

    @contextmanager
    def hold_exclusive(self) -> Iterator[None]:
        with self._condition:
            self._writer_count += 1
        try:
            with self._condition:
                self._condition.wait_for(lambda: self._reader_count == 0)
            with self._writer_lock:
                original = _Snapshot.read_state()
                try:
                    yield
                finally:
                    original.restore_state()
        finally:
            with self._condition:
                self._writer_count -= 1
                self._condition.notify_all()

    def watch_generators(self) -> None:
        """Record their state, unless an overlapping reader has. For a reader to call."""
        with self._condition:
            if self._snapshot is not None:
                return
            self._original = _Snapshot.read_state()
            # Code that seeds `random` and draws ends in the same state every time, which may be the
            # caller's. No such code ends in a state from new entropy.
            random.seed()
            self._snapshot = replace(self._original, python_state=random.getstate())

    def check_modified(self) -> bool:
        """Return True if the generators were used since `watch_generators`."""
        with self._condition:
            assert self._snapshot is not None
            self._is_modified = self._is_modified or not self._snapshot.is_current()
            return self._is_modified

    def _finish_readers(self) -> None:
        if self._original is not None:
            self._original.restore_state()
        self._original = None
        self._snapshot = None
        self._is_modified = False
        self._condition.notify_all()


_lock = _GeneratorLock()
at_fork(_lock.reset_state)


@dataclass
class GlobalRandomGuard:
    """Runs one user function, and remembers whether it uses the global generators."""

    uses_generators: bool | None = None
    """None while that is unknown. Once it is False, calls are not checked."""

    def map_calls[T](
        self, function: Callable[[int], T], count: int, get_stream: Callable[[int], RandomStream]
    ) -> list[T]:
        """`function(index)` for each index below `count`. Any call may be made twice.

        Where it uses the global generators, it draws from `get_stream(index)`.
        """
        if _is_unguarded.get():
            return [function(index) for index in range(count)]
        with disable_guards():  # A nested call runs under the lock that this one holds.
            if not self.uses_generators:
                results = self._try_shared(function, count)
                if results is not None:
                    return results
            return self._run_exclusive(function, count, get_stream)

    def _try_shared[T](self, function: Callable[[int], T], count: int) -> list[T] | None:
        """The results, or None if the generators were used while they were computed."""
        is_checked = self.uses_generators is not False
        with _lock.hold_shared():
            if is_checked:
                _lock.watch_generators()
            results = [function(index) for index in range(count)]
            return None if is_checked and _lock.check_modified() else results

    def _run_exclusive[T](
        self, function: Callable[[int], T], count: int, get_stream: Callable[[int], RandomStream]
    ) -> list[T]:
        with _lock.hold_exclusive():
            outcomes = [get_stream(index).call_function(function, index) for index in range(count)]
            answers = {is_used for _, is_used in outcomes}
            if True in answers:
                self.uses_generators = True
            elif answers == {False} and self.uses_generators is None:
                # The change that `_try_shared` saw came from another thread.
                self.uses_generators = False
        return [result for result, _ in outcomes]


@contextmanager
def disable_guards() -> Iterator[None]:
    """Within the block, guarded functions use the global generators as they find them."""
    token = _is_unguarded.set(True)
    try:
        yield
    finally:
        _is_unguarded.reset(token)
