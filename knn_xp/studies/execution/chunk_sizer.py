"""Dividing a task into chunks that each take about the same time."""

import math

_INITIAL_SIZE = 4
# Large chunks are a multiple of this, so that they fill a study's groups of replicates evenly.
_SIZE_MULTIPLE = 32
# With more workers than this, chunks lengthen so that results reach the client no faster.
_MAX_UNTHROTTLED_WORKERS = 8
# A chunk lasts at least this many times its fixed cost, so that a study with a short checkpoint
# interval still progresses.
_MIN_DURATION_RATIO = 8
# The limit on that extension, which lets very slow units reach a checkpoint one by one.
_MAX_EXTENDED_SECONDS = 10


class ChunkSizer:
    """Chooses the size of each chunk from the duration of the last."""

    def __init__(self, target_seconds: float) -> None:
        self.target_seconds = target_seconds
        self._size = _INITIAL_SIZE
        # The best time of each size up to _INITIAL_SIZE. Each is an upper bound on the fixed cost.
        self._small_chunk_seconds: dict[int, float] = {}

    def choose_chunk(self, remaining: range, worker_count: int = 1) -> range:
        """Return a prefix of `remaining`. The last chunks shrink, so workers finish together."""
        balanced_size = -(-len(remaining) // (2 * worker_count - 1))
        size = min(self._size, max(_INITIAL_SIZE, self._size // 4, balanced_size))
        if 3 * size > 2 * len(remaining):
            return remaining
        if size >= _SIZE_MULTIPLE:
            size -= size % _SIZE_MULTIPLE
        return remaining[:size]

    def record_duration(self, chunk: range, seconds: float, worker_count: int = 1) -> None:
        """Set the next size. A short chunk is mostly fixed cost, so it gives an underestimate."""
        seconds = max(seconds, 1e-4)
        timings = self._small_chunk_seconds
        if len(chunk) <= _INITIAL_SIZE:
            timings[len(chunk)] = min(seconds, timings.get(len(chunk), math.inf))
        fixed_seconds = min(timings.values(), default=0.0)
        min_seconds = min(_MIN_DURATION_RATIO * fixed_seconds, _MAX_EXTENDED_SECONDS)
        target_seconds = self.target_seconds * max(1, worker_count / _MAX_UNTHROTTLED_WORKERS)
        if min_seconds > target_seconds and 1 not in timings:
            self._size = 1  # One unit gives the tightest bound on the fixed cost.
        else:
            self._size = max(1, int(len(chunk) * max(target_seconds, min_seconds) / seconds))
