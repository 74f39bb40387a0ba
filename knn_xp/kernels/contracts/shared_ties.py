"""Means and medians for every k, where the rows at the k-th distance share the remaining ranks.

`SharedTieCutoff` and `compute_shared_tie_medians` in `models.knn` are the portable version.
"""

from typing import NamedTuple, Protocol

import numpy as np


class EntryLists(NamedTuple):
    """One list for each query, nearest entry first. Each array is `(m, length)`."""

    distances: np.ndarray
    counts: np.ndarray  # The number of rows that each entry represents, which may be 0.
    weights: np.ndarray  # The total weight of those rows.


class SharedTieKernel(Protocol):
    def aggregate_entries(
        self,
        lists: EntryLists,
        values: np.ndarray,
        ks: tuple[int, ...],
        *,
        tie_tolerance: float,
        median_offsets: tuple[float, ...],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reduce `values` `(targets, m, length)` to estimates `(targets, m, len(ks))`.

        They are means if `median_offsets` is empty. Otherwise each averages the first values whose
        cumulative weight reaches 1/2 plus each offset. The second result `(m,)` is the total weight
        at the smallest k. Where that is 0, the estimates are undefined.
        """
