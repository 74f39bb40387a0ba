"""Decision theory: what a prediction costs, and which prediction is cheapest."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.backend.inputs import as_rows
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.scalars import one_of

LOSSES = ("squared", "absolute", "zero_one")
# Expected costs this close, relative to the largest cost, are tied, so that rounding cannot decide.
_COST_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Loss(Storable):
    """A named loss, or "cost" with `costs[true class][prediction]`."""

    name: str
    costs: tuple[tuple[float, ...], ...] | None = None
    mistakes: tuple[float, ...] | None = None
    """Instead of `costs`, the cost of an error in each true class. `decide` ignores it."""

    _pickle_kind = "Loss"

    @classmethod
    def checked(cls, loss: Any, *, labelled: bool = False) -> Self:
        """Parse a `loss=` argument. The default is 0-1 for `labelled` data, else squared."""
        if loss is None:
            return cls("zero_one" if labelled else "squared")
        if isinstance(loss, cls):
            return loss
        if isinstance(loss, str):
            return cls(one_of("loss", loss, LOSSES))
        if not all(labels.is_monotonic_increasing for labels in getattr(loss, "axes", ())):
            raise ValueError(
                "The cost matrix is read by position, classes sorted, but this frame's labels are "
                "not in sorted order; sort its rows and columns, or pass its to_numpy()."
            )
        costs = as_rows(loss, "The cost matrix", Context.of()).astype(float)
        if costs.ndim != 2 or costs.shape[0] != costs.shape[1]:
            raise ValueError(
                f"The cost matrix has shape {costs.shape}; it must be square, with a row for "
                "each true class and a column for each prediction."
            )
        return cls("cost", tuple(map(tuple, costs.tolist())))

    @property
    def classifies(self) -> bool:
        return self.name in ("zero_one", "cost")

    @property
    def slack(self) -> float:
        """The absolute tolerance within which expected costs are tied."""
        return _COST_TOLERANCE * (1 if self.costs is None else float(np.abs(self.costs).max()))

    def check_classes(self, class_count: int) -> None:
        """Raise ValueError if the cost matrix does not have `class_count` rows."""
        if self.costs is not None and len(self.costs) != class_count:
            raise ValueError(
                f"The cost matrix is {len(self.costs)} by {len(self.costs)} but there are "
                f"{class_count} classes; give a row and a column for each, in sorted order."
            )

    def risks(self, probabilities: Array, ctx: Context) -> Array:
        """Return the expected cost of each prediction, for `probabilities` on the last axis."""
        if self.costs is None:
            return 1 - probabilities
        return probabilities @ ctx.asarray(self.costs, ctx.xp.float64)

    def decide(self, probabilities: Array, ctx: Context, preference: Array = None) -> Array:
        """Return the class of least risk. Ties go to the least `preference`, then to the first."""
        if probabilities.shape[-1] == 2:
            return self._decide_binary(probabilities, preference, ctx)
        xp = ctx.xp
        risks = self.risks(probabilities, ctx)
        is_optimal = risks <= xp.min(risks, axis=-1, keepdims=True) + self.slack
        if preference is None:
            return xp.argmax(xp.astype(is_optimal, xp.int8), axis=-1)
        return xp.argmin(xp.where(is_optimal, preference, xp.inf), axis=-1)

    def incurred(self, y: Array, predictions: Array, ctx: Context) -> Array:
        """Return the loss of each prediction. Classes are given by index."""
        xp = ctx.xp
        if self.costs is not None:
            indices = y * len(self.costs) + predictions
            flat_costs = xp.reshape(ctx.asarray(self.costs, xp.float64), (-1,))
            return xp.reshape(xp.take(flat_costs, xp.reshape(indices, (-1,))), indices.shape)
        if self.classifies:
            errors = xp.astype(y != predictions, xp.float64)
            return errors * take_rows(ctx.asarray(self.mistakes), y) if self.mistakes else errors
        return (y - predictions) ** 2 if self.name == "squared" else xp.abs(y - predictions)

    def _decide_binary(self, probabilities: Array, preference: Array, ctx: Context) -> Array:
        """Compare the two risks directly, which is much faster than a reduction."""
        tolerance = self.slack
        costs = self.costs or ((0, 1), (1, 0))
        # The cost of predicting class 0 minus that of predicting class 1, in each true class.
        difference_0 = costs[0][0] - costs[0][1]
        difference_1 = costs[1][0] - costs[1][1]
        saving = difference_0 * probabilities[..., 0] + difference_1 * probabilities[..., 1]
        is_second = saving > tolerance
        if preference is not None:
            prefers_second = preference[..., 1] < preference[..., 0]
            is_second = is_second | ((saving >= -tolerance) & prefers_second)
        return ctx.xp.astype(is_second, ctx.xp.int64)

    def _get_state(self) -> State:
        return {"name": self.name, "costs": self.costs, "mistake_costs": self.mistakes}

    def _set_state(self, state: State) -> None:
        Loss.__init__(self, state["name"], state["costs"], state["mistake_costs"])
