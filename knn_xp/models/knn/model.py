"""k-nearest neighbours as a model: its options, and what follows from them alone."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.pickles import State
from knn_xp.backend.scalars import grid, one_of, real_number, whole_number
from knn_xp.models.base import BuiltinModel
from knn_xp.models.formatting import format_option
from knn_xp.models.knn import dispatch
from knn_xp.models.knn.feature_weights.fit import WEIGHTING_COUNT, FeatureWeightedFit
from knn_xp.models.knn.feature_weights.learner import estimate_learning_seconds
from knn_xp.models.knn.fit import KNNFit
from knn_xp.models.knn.random_votes import DRAW_BYTES
from knn_xp.models.knn.resampling.shared_order import SharedOrder, choose_list_length
from knn_xp.models.knn.resampling.tied_orders import MedianOrder, PooledOrder
from knn_xp.models.losses import Loss
from knn_xp.models.plan import TYPICAL_QUERY_COUNT, Footprint, Plan, Workload, record_plan
from knn_xp.models.protocol import Estimate, ResampleEstimator
from knn_xp.models.tags import ModelTags
from knn_xp.models.training import Training
from knn_xp.models.weighting import KERNELS, averaging_seconds
from knn_xp.search.feature_options import LabelledMatrix, align_metric_options, freeze_matrix
from knn_xp.search.metric_arguments import MetricParameters
from knn_xp.search.metrics import Metric
from knn_xp.search.reductions import validate_k
from knn_xp.search.storage import select_storage_class

VOTE_TIES = ("first", "nearest", "random")

# Standardising rounds equal distances apart, by an amount that depends on the order of the rows.
# Metrics that mix the columns round more. A wider tolerance would tie the rows around a far query.
_SCALED_TIE_TOLERANCE = 1e-11
_MIXED_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class KNN(BuiltinModel):
    """k-nearest neighbours: the weighted mean, median or vote of the k nearest training rows.

    Parameters
    ----------
    k : int or sequence of int, default 5
        The number of neighbours. Each value is one setting, and one search serves all of them.
    metric, p, VI, metric_params : optional
        The distance, as in `neighbors`. By default it is Euclidean.
    weights : str or function, default "uniform"
        "uniform"; "distance", which is 1 / distance; a kernel ("gaussian", "epanechnikov",
        "tricube" or "triangular"); or a function from distances `(m, k)` to weights `(m, k)`.
    bandwidth : float, optional
        The width of the kernel. By default it is the distance to neighbour k + 1.
    statistic : "mean" or "median", optional
        By default the median under absolute loss, and otherwise the mean.
    scale : bool, default False
        Standardise each column with the mean and standard deviation of the training rows.
    feature_weights : "learn", optional
        Standardise the columns, and multiply each by a weight from 0 to 1 that is learned from the
        training rows (`fit.feature_weights`). A prediction is the mean of four estimates, each
        with those weights multiplied or divided by √2. It requires dense rows and the Euclidean,
        Manhattan, Chebyshev or Minkowski metric.
    ties : "share", "index" or "random", default "share"
        How to treat rows that tie at the k-th distance. "share" divides the remaining weight among
        them, so the order of the rows does not matter. "index" takes them in row order, and
        "random" in a random order.
    vote_ties : "first", "nearest" or "random", default "first"
        Which class wins a tied vote: the first in sorted order, that of the nearest neighbour, or
        a random one. The random choice depends on `seed`, the query and, in a study, the replicate.
    class_weight : "balanced" or mapping from label to float, optional
        A factor on the votes for each class. "balanced" uses the inverse of the class's frequency.
    seed : int, default 0
        The seed for `ties="random"` and `vote_ties="random"`.

    Examples
    --------
    >>> KNN(k=[1, 2]).predict([0, 1, 3], [0.0, 2.0, 6.0], [0.9, 2.5])
    array([[2., 6.],
           [1., 4.]])
    """

    k: Any = 5
    _: KW_ONLY
    metric: Any = "euclidean"
    p: float | None = None
    VI: Any = None
    metric_params: Mapping[str, Any] | None = field(default=None, hash=False)
    weights: str | Callable[[Array], Array] = "uniform"
    bandwidth: float | None = None
    statistic: str | None = None
    scale: bool = False
    feature_weights: str | None = None
    ties: str = "share"
    vote_ties: str = "first"
    class_weight: str | Mapping[Any, float] | None = field(default=None, hash=False)
    seed: int = 0
    distance: Metric = field(init=False, repr=False, compare=False)

    has_standardised_inputs = False

    parameter: ClassVar[str] = "k"
    takes_weights: ClassVar[bool] = True
    _pickle_kind = "KNN"

    # Checks

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", grid("k", self.k, lambda name, k: whole_number(name, k, 1)))
        one_of("ties", self.ties, ("share", "index", "random"))
        one_of("vote_ties", self.vote_ties, VOTE_TIES)
        whole_number("seed", self.seed, 0)
        if not isinstance(self.scale, bool | np.bool_):
            raise ValueError(f"scale={self.scale!r} must be True or False.")
        self._parse_metric()
        self._check_feature_weights()
        if self.statistic is not None:
            one_of("statistic", self.statistic, ("mean", "median"))
        self._check_weights()

    def _parse_metric(self) -> None:
        """Set `distance`, and freeze the metric's options so that models compare and hash."""
        metric = Metric.from_arguments(self.metric, self.p, self.VI, self.metric_params)
        object.__setattr__(self, "distance", metric)
        if self.VI is not None:
            object.__setattr__(self, "VI", freeze_matrix(self.VI))
        if self.metric_params is not None:
            object.__setattr__(self, "metric_params", MetricParameters(self.metric_params) or None)
        if self.scale and select_storage_class(metric).has_features and not metric.allows_scaling:
            raise ValueError(
                f"metric={metric.name!r} takes the values as they stand, so it cannot standardise "
                "them; use scale=False, and rescale X beforehand if it needs that."
            )

    def _check_feature_weights(self) -> None:
        if self.feature_weights is None:
            return
        if not isinstance(self.feature_weights, str) or self.feature_weights != "learn":
            raise ValueError(
                f"feature_weights={format_option(self.feature_weights)} must be 'learn' or None. "
                "To give fixed weights, pass metric_params={'w': weights}."
            )
        if not self.distance.is_minkowski or self.mixes_columns:
            option = "metric_params" if self.distance.parameters else f"metric={self.metric!r}"
            raise ValueError(
                f"feature_weights='learn' cannot be combined with {option}; use the Euclidean, "
                "Manhattan, Chebyshev or Minkowski metric without weights. Preprocessed(KNN(...)) "
                "handles categories and missing values."
            )

    def _check_weights(self) -> None:
        if not callable(self.weights):
            one_of("weights", self.weights, ("uniform", "distance", *KERNELS))
        if self.bandwidth is not None:
            real_number("bandwidth", self.bandwidth, positive=True)
            if self.weights not in KERNELS:
                raise ValueError("bandwidth is a kernel's width; also pass weights='gaussian'.")
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                real_number(f"class_weight[{label!r}]", weight)
        elif self.class_weight is not None:
            one_of("class_weight", self.class_weight, ("balanced",))

    def check(self, n: int, p: int, loss: Loss, *, others: bool = False) -> None:
        validate_k(max(self.k), n, excludes_self=others)
        if loss.classifies and self.statistic == "median":
            raise ValueError("Classes have no median; leave out statistic= to let neighbours vote.")
        if self.class_weight is not None and not loss.classifies:
            raise ValueError("class_weight needs classes; pass loss='zero_one' or a cost matrix.")

    # Training

    def train(self, data: Training, ctx: Context) -> KNNFit | FeatureWeightedFit:
        if self.learns_feature_weights:
            return FeatureWeightedFit(self, data, ctx)
        return KNNFit(self, data, ctx)

    def std(self, X: Any, y: Any, queries: Any, **options: Any) -> Array:
        """Return the weighted standard deviation of the neighbours' y, shaped like `predict`.

        It is √(Σ w (y − mean)²), with weights w that add up to 1.

        Parameters
        ----------
        X, y : (..., n, p) and (..., n)
            The training data, as in `fit`.
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        **options
            The keywords of `fit`.

        Examples
        --------
        >>> KNN(k=2).std([0, 1, 3], [0.0, 2.0, 6.0], [2.5])
        array([[2.]])
        """

        def compute_deviations(fit: Any, tile: Array, ctx: Context) -> Array:
            return fit.estimate(tile, ctx, statistic="std").values

        fitted = self._fit_once(X, y, queries, options | {"loss": "squared"})
        return fitted.map_queries(queries, compute_deviations)

    def bind_inputs(self, **source: Any) -> Self:
        """Return the model with its per-feature options in the order of the `columns`, if given.

        `Preprocessed` passes `is_standardised` instead.
        """
        if source.get("is_standardised"):
            return self._replace(has_standardised_inputs=True)
        columns = source.get("columns")
        if columns is None or (self.VI is None and self.metric_params is None):
            return self
        VI, metric_params = align_metric_options(self.metric, self.VI, self.metric_params, columns)
        aligned = self._replace(VI=VI, metric_params=metric_params)
        aligned._parse_metric()
        return aligned

    def select_settings(self, indices: list[int]) -> Self:
        return self._replace(k=tuple(self.k[index] for index in indices))

    # What follows from the options

    @property
    def values(self) -> tuple[int, ...]:
        return self.k

    @property
    def signature(self) -> str:
        # Stored checkpoints leave out ties="index", which was the default when they were written.
        return f"{self._format_label(ties='index')} k={list(self.k)}"

    @property
    def takes_sparse(self) -> bool:  # type: ignore[override]
        return not self.learns_feature_weights

    @property
    def takes_nan(self) -> bool:  # type: ignore[override]
        return self.distance.allows_nan

    @property
    def ignores_origin(self) -> bool:  # type: ignore[override]
        return self.distance.is_translation_invariant

    @cached_property
    def tags(self) -> ModelTags:
        return replace(
            super().tags,
            takes_categories=self.distance.allows_categories,
            has_feature_columns=select_storage_class(self.distance).has_features,
            has_leave_one_out_shortcut=not self.learns_feature_weights,
            needs_seeds=self.vote_ties == "random",
        )

    @property
    def learns_feature_weights(self) -> bool:
        return self.feature_weights is not None

    @property
    def has_data_dependent_metric(self) -> bool:
        """Whether the distances depend on the training rows."""
        return bool(self.scale) or self.learns_feature_weights or self.distance.is_data_dependent

    @property
    def has_stable_order(self) -> bool:
        """Whether neighbours keep their order and weights when other rows are removed."""
        depends_on_rows = self.has_data_dependent_metric or self.class_weight == "balanced"
        return not depends_on_rows and "random" not in (self.ties, self.vote_ties)

    @property
    def mixes_columns(self) -> bool:
        return self.distance.name in ("cosine", "mahalanobis")

    @property
    def tie_tolerance(self) -> float:
        """Distances that differ by no more than this fraction are tied."""
        if self.mixes_columns:
            return _MIXED_TIE_TOLERANCE
        is_scaled = self.has_data_dependent_metric or self.has_standardised_inputs
        return _SCALED_TIE_TOLERANCE if is_scaled else 0.0

    def get_statistic(self, loss: Loss) -> str:
        return self.statistic or ("median" if loss.name == "absolute" else "mean")

    def is_linear(self, loss: Loss) -> bool:
        return self.get_statistic(loss) == "mean" and not self.learns_feature_weights

    # Costs and plans

    @property
    def averaging_seconds(self) -> float:
        """The time that portable code takes to aggregate the neighbours of one query."""
        has_adaptive_bandwidth = self.weights in KERNELS and self.bandwidth is None
        return averaging_seconds(self.k, self.weights, has_adaptive_bandwidth)

    def footprint(self, n: int, p: int, width: int) -> Footprint:
        neighbor_count = max(self.k) + 1
        per_query = 24 * p + (40 + 24 * width) * neighbor_count + 24 * width * len(self.k)
        if self.vote_ties == "random":
            per_query += DRAW_BYTES * width
        if self.weights != "uniform":
            per_query *= 2
        search = dispatch.estimate_search_costs(self, n, p, TYPICAL_QUERY_COUNT, None)[0]
        search_seconds = search.query_seconds / dispatch.TYPICAL_BATCH / TYPICAL_QUERY_COUNT
        cost = Footprint(
            fixed=16 * n * (p + 1),
            per_query=per_query,
            fixed_seconds=search.build_seconds / dispatch.TYPICAL_BATCH,
            seconds_per_query=search_seconds + self.averaging_seconds,
        )
        if not self.learns_feature_weights:
            return cost
        return Footprint(
            fixed=(WEIGHTING_COUNT + 1) * cost.fixed,
            per_query=cost.per_query + 16 * (p + width * len(self.k)),
            fixed_seconds=WEIGHTING_COUNT * cost.fixed_seconds + estimate_learning_seconds(n, p),
            seconds_per_query=WEIGHTING_COUNT * cost.seconds_per_query,
        )

    def select_plan(self, workload: Workload, ctx: Context) -> Plan:
        if self.learns_feature_weights:
            return dispatch.select_feature_weights_plan(self, workload)
        match workload.operation:
            case "predict":
                return dispatch.select_predict_plan(self, workload, ctx)
            case "study_sums":
                return dispatch.select_study_plan(self, workload, ctx)
            case "resample":
                share_search = partial(self._share_search, workload.n)
                return dispatch.select_resample_plan(self, workload, ctx, share_search)

    def _share_search(
        self, size: int, data: Training, queries: Array, ctx: Context
    ) -> ResampleEstimator | None:
        """Search `data` once for all resamples of `size` rows, or return None to refit each.

        If `data` has a bound on its absolute values, that must bound the `queries` too.
        """
        if not dispatch.can_store_order(
            queries, choose_list_length(self, size, data.X.shape[1]), ctx
        ):
            return None
        fit = KNNFit(self, data, ctx)
        order = SharedOrder(fit, fit.storage, queries, size, ctx)
        plan_name = dispatch.RESAMPLE_SHARED_ORDER
        if order.lists.has_tie:
            plan_name = dispatch.select_order_plan(fit, queries, order.lists.distances[0, ...])
        if plan_name == dispatch.RESAMPLE_POOLED_TIES:
            order = PooledOrder(order, size, ctx)
        elif plan_name == dispatch.RESAMPLE_MEDIAN_TIES:
            order = MedianOrder(order, size, ctx)

        def estimate_resamples(
            counts: Array, seeds: np.ndarray, ctx: Context
        ) -> Callable[[slice], Estimate]:
            record_plan(plan_name, ctx)
            return order(counts, seeds, ctx)

        return estimate_resamples

    # Pickles

    def _get_state(self) -> State:
        state = super()._get_state()
        if self.VI is not None:
            state["options"]["VI"] = tuple(self.VI)
        if self.metric_params is not None:
            state["options"]["metric_params"] = dict(self.metric_params)
        state["VI_columns"] = getattr(self.VI, "columns", None)
        state["checks_radians"] = self.distance.checks_radians
        state["has_standardised_inputs"] = self.has_standardised_inputs
        return state

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        vars(self)["distance"] = replace(self.distance, checks_radians=state["checks_radians"])
        vars(self)["has_standardised_inputs"] = state.get("has_standardised_inputs", False)
        if state["VI_columns"] is not None:
            VI = LabelledMatrix(self.VI)
            VI.columns = state["VI_columns"]
            vars(self)["VI"] = VI
