"""Named code paths: how a model selects one, how it is recorded, and how a test forces it.

Every plan of an operation gives the same answer, to rounding. The default plan calls `Model.train`
and `Fit.estimate`. Any other is named "<model>.<operation>.<variant>".
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.sparse import row_size
from knn_xp.models.training import Training

DEFAULT_PLAN = "default"
TYPICAL_QUERY_COUNT = 128
"""The number of queries in a typical block of a study."""

type Operation = Literal["predict", "study_sums", "resample"]

type SumsFunction = Callable[[Training, int, Array, Array, Context], Array]
"""From data, its number of groups, points and their centre, the sums of a study's decomposition.

The points are `(m, p)`, or `(groups, m, p)` if each group has its own. The result is
`(groups, channels, m, settings)`, or None if the values in the data rule the plan out.
"""


@dataclass(frozen=True)
class Footprint:
    """Working memory in bytes, and seconds of portable code, for one member of a batch."""

    fixed: int
    per_query: int
    fixed_seconds: float = 0.0
    seconds_per_query: float = 0.0
    kernel_share: float = 1.0
    """The fraction of that memory that a CPU kernel uses, unless it falls back."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The shapes and options from which a model selects a plan."""

    operation: Operation
    """"predict" trains and estimates. "study_sums" needs only sums of the predictions over the
    replicates. "resample" predicts from many resamples of the rows of `data`."""
    data: Training
    """The source of the options, such as the loss. It may be an example with a single row."""
    n: int
    """The number of rows in each fit."""
    p: int
    query_count: int
    batch: int
    """The number of training sets."""
    x_batch: int
    """The number of distinct feature matrices: `batch`, or 1 if the training sets share one."""
    has_unequal_noise: bool = False
    """Whether a study will give each row a noise variance of its own."""
    needs_coefficients: bool = False
    """Whether a study also measures the coefficients of the fits."""
    node_variance: float | None = None
    """Set if the last queries are a simplex, whose covariance in the model's features is this
    multiple of the identity. The study then needs only the mean of the fits' variances there."""

    @classmethod
    def from_data(
        cls, operation: Operation, data: Training, query_count: int = TYPICAL_QUERY_COUNT
    ) -> Self:
        """Return the workload of a fit to all of `data`."""
        x_batch, n, _ = data.X.shape
        return cls(
            operation=operation,
            data=data,
            n=n,
            p=row_size(data.X),
            query_count=query_count,
            batch=data.batch,
            x_batch=x_batch,
        )

    @property
    def has_shared_rows(self) -> bool:
        """Whether all fits take their rows from one matrix, as in a fixed design or resampling."""
        return self.x_batch < self.batch

    @property
    def is_regression_study(self) -> bool:
        """Whether it asks for the sums of a squared-loss study with a random design."""
        is_regression = not self.data.loss.classifies
        return self.operation == "study_sums" and is_regression and not self.has_shared_rows


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A way to run a workload. Without any function, it trains and estimates."""

    name: str
    cost: Footprint
    kernel_names: tuple[str, ...] = ()
    """The CPU kernels that would speed the workload up. They do not depend on the engine, so a
    caller can learn what to load by selecting a plan in a portable context."""
    compute_sums: SumsFunction | None = None
    """For "study_sums": gives the sums without storing any prediction."""
    train: Callable[[Training, Context], Any] | None = None
    """For a simulation: replaces `Model.train`, with a fit that has no held-out shortcuts."""
    extra_train_bytes: int = 0
    """What `train` and its fit need for one member, beyond `cost.fixed`."""
    share_search: Callable[[Training, Array, Context], Any] | None = None
    """For "resample": from all rows and the queries, a `ResampleEstimator` that searches them
    once; or None if the data rule that out."""


def create_default_plan(model: Any, workload: Workload, kernel_names: Sequence[str] = ()) -> Plan:
    """Return the plan that trains `model` and estimates, perhaps with these CPU kernels.

    Shared rows are too little work to load a kernel in advance, so they leave it to each call.
    """
    return Plan(
        name=DEFAULT_PLAN,
        cost=model.footprint(workload.n, workload.p, workload.data.width),
        kernel_names=() if workload.has_shared_rows else tuple(kernel_names),
    )


def choose_tile_size(model: Any, data: Training, ctx: Context) -> int:
    """Return how many queries to pass at once to a fit of `model` to `data`."""
    cost: Footprint = model.select_plan(Workload.from_data("predict", data), ctx).cost
    return max(1, ctx.memory // (2 * data.batch * cost.per_query))


def create_placeholder(*shape: int) -> np.ndarray:
    """Return an array that takes no memory, to ask a kernel whether it supports this shape."""
    return np.broadcast_to(0.0, shape)


# Inside `force_plan`, whether each forced plan has run.
_forced_plans: dict[str, bool] | None = None


@contextmanager
def force_plan(*names: str) -> Iterator[None]:
    """Turn on the optional plans in `names`, and turn off all others, in every thread.

    A forced plan ignores its cost estimates, but still runs only where it gives the right answer.
    `RuntimeError` is raised on exit if one has not run. Other processes are not affected.
    """
    global _forced_plans
    previous = _forced_plans
    has_run = dict.fromkeys(names, False)
    _forced_plans = has_run
    try:
        yield
    finally:
        _forced_plans = previous
    unused_names = [name for name in names if not has_run[name]]
    if unused_names:
        raise RuntimeError(
            f"The forced plans {unused_names} did not run; check their names, and that they "
            "support the workload."
        )


def should_use(name: str, is_faster: bool = True) -> bool:
    """Return whether to use the optional plan `name`, on a workload that it supports."""
    return is_faster if _forced_plans is None else name in _forced_plans


def track_plans(ctx: Context, model_index: int) -> Context:
    """Return a context in which the plans that run are recorded for this model of a study."""
    model_ctx = replace(ctx, model_index=model_index)
    record_plan(DEFAULT_PLAN, model_ctx)
    return model_ctx


def record_plan(name: str, ctx: Context) -> None:
    """Record that the plan `name` runs."""
    if ctx.model_index is not None:
        ctx.plans_used.add((ctx.model_index, name))
    if _forced_plans is not None and name in _forced_plans:
        _forced_plans[name] = True


def record_fallback(name: str, ctx: Context) -> None:
    """Record that the plan `name` was selected, and that the values in the data ruled it out."""
    record_plan(f"{name}.declined", ctx)


def summarise_plans(models: Sequence[Any], ctx: Context) -> dict[str, str]:
    """Return, by label, the plans recorded for each of `models`. Several are joined by " + "."""
    names_by_label: dict[str, set[str]] = {}
    for model_index, name in sorted(ctx.plans_used):
        names_by_label.setdefault(models[model_index].label, set()).add(name)
    return {
        label: " + ".join(sorted(names - {DEFAULT_PLAN})) or DEFAULT_PLAN
        for label, names in names_by_label.items()
    }
