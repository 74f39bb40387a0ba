"""kNN predictions for every k, fused with the search. `models.knn` is the portable version."""

from typing import NamedTuple, Protocol

from knn_xp.backend import Array, Context


class AggregationRule(NamedTuple):
    """How the nearest rows make a prediction."""

    weights: str = "uniform"  # One of `WEIGHT_FUNCTIONS`.
    bandwidth: float | None = None  # By default, the distance of neighbour k + 1.
    statistic: str = "mean"  # Or "median".
    power: float = 2.0  # Or 1 or infinity, for which the distance is the sum itself.
    tie_tolerance: float = 0.0  # Distances are tied if they differ by at most this fraction.
    class_count: int = 0  # If positive, y and the predictions are class indices.
    costs: tuple[tuple[float, ...], ...] | None = None  # As in `Loss`; by default 0-1 loss.
    # The prediction is the first class whose expected cost is within this of the minimum.
    cost_tolerance: float = 0.0
    # Whether to predict instead the one of those classes that has the nearest row.
    prefer_nearest_class: bool = False
    # CPU only: whether a point has p further columns, which multiply its differences from the rows.
    has_point_scales: bool = False

    @property
    def is_unweighted_mean(self) -> bool:
        return self.weights == "uniform" and self.statistic == "mean" and not self.class_count


class KNNRequest(NamedTuple):
    """Groups of training sets (the replicates), and the points at which each predicts.

    The k nearest rows have weights w that sum to 1. With `share_ties`, the rows at the k-th
    distance share equally the ranks that nearer rows leave. The result is
    `(groups, channels, m, len(ks))`, and its channels are sums over each group's replicates:

    - For regression, with e = prediction − `centre`: Σe, Σe² and, with `variances`, Σw²σ².
    - For classification: how often each class is predicted. The values in `centre` are unused.

    If `centre` is None, nothing is summed, and the channels are the replicates' predictions. Only
    then may `first_left_out_row` or `k_indices` be given.
    """

    X: Array  # float64 (groups, replicates, n, p), or (1, 1, n, p) if all have the same rows
    y: Array  # (groups, replicates, n)
    variances: Array | float | None  # An array has the shape of y.
    points: Array  # (groups | 1, m, p), or (groups, replicates, m, p)
    ks: tuple[int, ...]  # In any order.
    share_ties: bool
    centre: Array  # (groups | 1, m, len(ks) | 1), or None
    layout: str = "lanes"  # How a CPU finds the neighbours: "line", "slabs" or "lanes".
    rule: AggregationRule = AggregationRule()
    # Point i is row `first_left_out_row` + i, and is predicted without that row.
    first_left_out_row: int | None = None
    k_indices: Array = None  # (groups, replicates): the index in `ks` of each replicate's only k
    class_factors: Array = None  # (groups, replicates, classes): positive factors on the votes

    @property
    def is_sum_of_unweighted_means(self) -> bool:
        """Whether it asks for sums of unweighted means, at points that each group shares."""
        return (
            self.centre is not None
            and self.points.ndim == 3
            and self.rule == AggregationRule()
            and self.X.shape[:2] == self.y.shape[:2]
        )


class KNNKernel(Protocol):
    def supports_request(self, request: KNNRequest, ctx: Context) -> bool:
        """Return True if `compute_sums` can take requests with these shapes and options."""

    def compute_sums(self, request: KNNRequest, ctx: Context) -> Array:
        """Return the result that `KNNRequest` describes, or None if a median meets a shared tie."""


class CpuKNNKernel(KNNKernel, Protocol):
    """The CPU kernel can also aggregate the neighbours that any search has found."""

    def supports_aggregation(self, ks: tuple[int, ...], rule: AggregationRule) -> bool:
        """Return True if the kernel aggregates by `rule` faster than portable code."""

    def aggregate_neighbors(
        self, distances: Array, values: Array, ks: tuple[int, ...], rule: AggregationRule
    ) -> Array:
        """Return predictions `(channels, m, len(ks))` from m neighbour lists, sharing no ties.

        `distances` is `(..., neighbours)` and `values` is `(channels, m, neighbours)`.
        """


class ResampleRanksKernel(Protocol):
    """The neighbours in many resamples, from one ordering of all the rows for each query."""

    def supports_row_count(self, n: int, ctx: Context) -> bool:
        """Return True if `find_ranks` can take resamples of `n` rows."""

    def find_ranks(self, counts: Array, order: Array, k: int, ctx: Context) -> Array:
        """Return the index in `order` `(m, width)` of each resample's k neighbours.

        `counts` `(n, batch)` says how often each resample contains each row. The result is
        `(k, m, batch)`. A neighbour that lies beyond its list has the rank `width`.
        """
