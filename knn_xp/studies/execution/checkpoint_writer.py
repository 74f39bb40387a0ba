"""When a running study writes its checkpoint."""

import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from knn_xp.results import Result

_MIN_INTERVAL_SECONDS = 0.02
# The interval is at least this many times the duration of a write, which bounds the overhead.
_MIN_INTERVAL_RATIO = 8


class CheckpointWriter:
    """Writes to `path` at once, and then every `requested_seconds` if writes are fast enough."""

    def __init__(self, path: Path, requested_seconds: float) -> None:
        self._path = path
        self._requested_seconds = max(requested_seconds, _MIN_INTERVAL_SECONDS)
        self._last_write_time = -math.inf
        self._write_seconds = 0.0
        self._has_written = False

    @property
    def interval_seconds(self) -> float:
        return max(self._requested_seconds, _MIN_INTERVAL_RATIO * self._write_seconds)

    def is_due(self) -> bool:
        return time.perf_counter() - self._last_write_time >= self.interval_seconds

    def write(self, build_result: Callable[[], Result]) -> bool:
        """Save `build_result()`. Return False if another program keeps the file open.

        The first write raises `PermissionError` instead, since little work is then lost.
        """
        start = time.perf_counter()
        try:
            build_result().save(self._path)
        except PermissionError as error:
            if not self._has_written:
                raise
            message = f"The checkpoint {self._path} was not updated, and the study goes on: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False
        finally:
            self._last_write_time = time.perf_counter()
            self._write_seconds = self._last_write_time - start
        self._has_written = True
        return True
