"""What the parts of kNN read from `KNN` and `KNNFit`, which import them and so cannot be named."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from knn_xp.backend import Array, Context
from knn_xp.models.knn.aggregation.aggregator import Aggregator
from knn_xp.models.knn.neighbor_lists import NeighborLists
from knn_xp.models.knn.ties.entries import DistinctRows
from knn_xp.models.losses import Loss
from knn_xp.models.plan import Footprint
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training
from knn_xp.search.metrics import Metric
from knn_xp.search.storage import Storage


class KNNOptions(Protocol):
    """The model. `KNN` describes each member."""

    @property
    def k(self) -> tuple[int, ...]: ...
    @property
    def distance(self) -> Metric: ...
    @property
    def weights(self) -> str | Callable[[Array], Array]: ...
    @property
    def bandwidth(self) -> float | None: ...
    @property
    def scale(self) -> bool: ...
    @property
    def ties(self) -> str: ...
    @property
    def vote_ties(self) -> str: ...
    @property
    def class_weight(self) -> str | Mapping[Any, float] | None: ...
    @property
    def seed(self) -> int: ...
    @property
    def tags(self) -> ModelTags: ...
    @property
    def has_data_dependent_metric(self) -> bool: ...
    @property
    def has_stable_order(self) -> bool: ...
    @property
    def mixes_columns(self) -> bool: ...
    @property
    def tie_tolerance(self) -> float: ...
    @property
    def averaging_seconds(self) -> float: ...

    def get_statistic(self, loss: Loss) -> str: ...

    def footprint(self, n: int, p: int, width: int) -> Footprint: ...

    def train(self, data: Training, ctx: Context) -> Fit: ...


class NeighborSearcher(Protocol):
    """The fit. `KNNFit` describes each member."""

    model: KNNOptions
    data: Training
    weighted_data: Training
    ctx: Context
    storage: Storage
    search_storage: Storage
    permutation: Array
    rule: Aggregator

    @property
    def neighbor_count(self) -> int: ...

    @property
    def has_mostly_tied_rows(self) -> bool: ...

    def has_frequent_ties(self, queries: Array, ctx: Context) -> bool: ...

    def find_neighbors(
        self, queries: Array, ctx: Context, neighbor_count: int = 0, max_abs: float | None = None
    ) -> NeighborLists: ...

    def aggregate(
        self, lists: NeighborLists, ctx: Context, rule: Aggregator | None = None
    ) -> Estimate: ...

    def get_distinct_rows(self, pools_targets: bool) -> DistinctRows: ...
