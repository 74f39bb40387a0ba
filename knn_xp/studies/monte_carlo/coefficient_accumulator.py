"""Merging the coefficient sums of blocks that threads finish in any order."""

import threading
from collections import defaultdict

from knn_xp.results.coefficient_sums import CoefficientSums

# An upper bound on the fields of a block, and on the copies of them that merging makes.
_BYTES_PER_COEFFICIENT = 256


class CoefficientAccumulator:
    """The running `CoefficientSums` of each model.

    Blocks are held until `merge_pending`, which merges them in the order of their replicates, so
    that a run repeats to the last digit. They are merged sooner if they exceed `max_pending_bytes`.
    """

    def __init__(self, max_pending_bytes: int) -> None:
        self._max_pending_bytes = max_pending_bytes
        self._lock = threading.Lock()
        self._totals: dict[int, CoefficientSums] = {}
        self._pending: dict[int, dict[int, CoefficientSums]] = defaultdict(dict)
        self._pending_bytes = 0

    def add_block(self, first_setting: int, first_replicate: int, sums: CoefficientSums) -> None:
        """Add the `sums` of one model, on the block that starts at `first_replicate`."""
        with self._lock:
            self._pending[first_setting][first_replicate] = sums
            self._pending_bytes += _BYTES_PER_COEFFICIENT * sums.selected_count.size
            if self._pending_bytes > self._max_pending_bytes:
                self.merge_pending()

    def merge_pending(self) -> dict[int, CoefficientSums]:
        """Return each model's sums so far, by its first setting. No thread may be adding."""
        for first_setting, blocks in sorted(self._pending.items()):
            parts = [blocks[first_replicate] for first_replicate in sorted(blocks)]
            if first_setting in self._totals:
                parts.insert(0, self._totals[first_setting])
            self._totals[first_setting] = CoefficientSums.merge_parts(parts)
        self._pending.clear()
        self._pending_bytes = 0
        return dict(sorted(self._totals.items()))
