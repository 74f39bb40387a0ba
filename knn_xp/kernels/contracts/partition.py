"""Means over the cells of regular grids. The portable implementation is that of `Partition`."""

from typing import NamedTuple, Protocol

import numpy as np

from knn_xp.backend import Array, Context


class PartitionRequest(NamedTuple):
    """A grid for each of `bins`, and the points at which to estimate.

    A value x is in interval ⌊(x − lower bound) / span · bins + `edge_tolerance`⌋, clipped to the
    grid. A point's estimate is the mean of the rows in its cell, or of all rows if that is empty.
    The batch has `group_count * replicate_count` members.
    """

    X: Array  # (batch | 1, n, p)
    y: Array  # (batch | 1, n, targets)
    variances: Array  # (batch | 1, n), or None
    lower_bounds: Array  # (batch | 1, p)
    spans: Array  # (batch | 1, p)
    points: Array  # (groups | 1, m, p)
    centre: Array  # (groups | 1, m, len(bins) | 1), for one target; or None
    bins: tuple[int, ...]
    edge_tolerance: float
    group_count: int
    replicate_count: int = 1
    # Unless this is −1, point i is row `first_left_out_row` + i, and is estimated without that row.
    first_left_out_row: int = -1
    # Whether the estimates that include those rows follow, as `len(bins)` further settings.
    with_fitted_means: bool = False
    tables: Array = None  # The result of `build_tables`, if the rows are one training set.


class PartitionKernel(Protocol):
    def supports_request(self, request: PartitionRequest, ctx: Context) -> bool:
        """Return True if the other functions can take `request` within `ctx.memory`."""

    def compute_means(self, request: PartitionRequest, ctx: Context) -> Array:
        """Return sums over each group's members, `(groups, channels, m, settings)`.

        The channels are those of `LocalPolynomialRequest`, without the leverage.
        """

    def build_tables(self, request: PartitionRequest, ctx: Context) -> Array:
        """Return the cell sums of one training set, so that later requests do not read its rows."""

    def count_occupied_cells(self, request: PartitionRequest, ctx: Context) -> np.ndarray:
        """Return how many cells of each grid contain rows, from `request.tables`."""
