"""What the runner needs to know of a study, whether it counts replicates or held-out rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from knn_xp.backend import Context
from knn_xp.backend.progress import Tick
from knn_xp.results import Result


class Sums(Protocol):
    @property
    def span(self) -> range:
        """The indices of the units that were summed."""


class Task[T: Sums](ABC):
    """Numbered units of work, and a pure function from a range of them to sums that can be merged.

    A chunk is the range of units in one call of `compute_sums`. Workers get a pickled copy of the
    task, and call `select_engine` and `compute_sums`. The other methods run in the client.
    """

    unit: str
    """What the progress bar counts."""
    size: int
    """The number of units."""
    is_divisible = True
    """False if all the units together cost no more than one."""

    @abstractmethod
    def start(self, path: Path | None, ctx: Context, is_remote: bool) -> T | None:
        """Set up, and return the sums in the checkpoint at `path`, if it holds any."""

    @abstractmethod
    def compute_sums(self, span: range, ctx: Context, tick: Tick) -> T:
        """Return the sums of the units in `span`, which depend on no other unit."""

    @abstractmethod
    def merge_sums(self, earlier: T | None, later: T, ctx: Context) -> T:
        """Merge the sums of all the units so far with those of the next chunk."""

    @abstractmethod
    def build_result(self, sums: T, metadata: dict[str, Any], ctx: Context) -> Result:
        """Return the result of the units so far. It is also the checkpoint that `start` loads."""

    def adjust_chunk(
        self, proposed: range, remaining: range, ctx: Context, is_remote: bool
    ) -> range:
        """Return the prefix of `remaining` to compute next, given the one the runner `proposed`."""
        return proposed

    def select_engine(self, unit_count: int, future_count: int, ctx: Context) -> Context:
        """Return the context for the next units, which `future_count` more will follow."""
        return ctx

    def record_portable_run(self, unit_count: int, seconds: float, ctx: Context) -> None:  # noqa: B027
        """Note that units took `seconds` in portable code, because `select_engine` chose that."""

    def iterate_stop_counts(self, completed_count: int) -> Iterator[int]:
        """Yield the unit counts at which to call `can_stop`. The last is `size`."""
        yield self.size

    def can_stop(self, sums: T, ctx: Context) -> bool:
        """Return True if the remaining units are not needed."""
        return False
