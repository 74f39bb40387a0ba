"""What the search kernels share with portable search code."""

import math
import threading
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from knn_xp.backend import Array, Context


class ListOrder(IntEnum):
    """The order of the rows that a radius search finds for one query."""

    DISTANCE = 0
    """By distance, with ties by row index."""
    ROW = 1
    ANY = 2
    """Whichever order the algorithm produces."""


class RadiusRequest(NamedTuple):
    """What a radius search is to find."""

    limits: Array
    """The largest value to keep: `(m,)`, or `(1,)` for all queries."""
    max_pairs: float = math.inf
    """A search that would find more pairs raises `PairLimitError`."""
    order: ListOrder = ListOrder.DISTANCE
    """A storage may treat `ROW` as `ANY`, since `RadiusSearch` sorts such lists if necessary."""
    expected_length: int = 0
    """An estimate of the mean length of the lists, or 0 if they are short or it is unknown."""


class PairLimitError(Exception):
    """A radius search found more pairs than it may hold, and must take fewer queries at once."""


class PairCounter:
    """Counts the (query, row) pairs that the threads of a radius search find."""

    def __init__(self, query_count: int, max_pairs: float) -> None:
        self._query_count = query_count
        self._max_pairs = max_pairs
        self._finished_query_count = 0
        self._pair_count = 0.0
        self._lock = threading.Lock()

    def add_pairs(self, query_count: int, pair_count: float) -> None:
        """Record that `query_count` more queries have found `pair_count` more pairs."""
        with self._lock:
            self._finished_query_count += query_count
            self._pair_count += pair_count
            # Stop early if a sixteenth of the limit is used, and the count so far extrapolates to
            # four times the limit.
            has_large_sample = 16 * self._pair_count > self._max_pairs
            scaled_limit = 4 * self._max_pairs * self._finished_query_count
            if has_large_sample and self._pair_count * self._query_count > scaled_limit:
                self._pair_count = math.inf

    @property
    def remaining_pairs(self) -> float:
        """How many more pairs may be held. It is negative once the limit is exceeded."""
        return self._max_pairs - self._pair_count

    def check_limit(self) -> None:
        """Raise `PairLimitError` if there are too many pairs.

        Call it after the threads end, because an exception in a thread would keep its arrays alive.
        """
        if self.remaining_pairs < 0:
            raise PairLimitError


class BooleanIndex(Protocol):
    """Boolean rows, prepared for Hamming and Jaccard searches."""

    @classmethod
    def from_rows(cls, X: np.ndarray, ctx: Context) -> "BooleanIndex":
        """Index the rows of `X` `(n, p)`."""

    def find_nearest(
        self, queries: np.ndarray, k: int, is_jaccard: bool, ctx: Context
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices `(m, k)` of the rows nearest to `queries` `(m, p)`."""


class HammingJaccardKernel(Protocol):
    @property
    def BitmapIndex(self) -> type[BooleanIndex]: ...
