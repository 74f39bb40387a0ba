"""The interface between a Monte Carlo study and the decomposition of its loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows


@dataclass(frozen=True)
class Resamples:
    """Means over several subsets of the replicates, at a tile of the points.

    The first subset has all the replicates.
    """

    means: np.ndarray
    """`(subsets, channels, points, settings)`: the sums divided by `fit_counts`."""
    fit_counts: np.ndarray
    """`(subsets, 1, 1)`."""
    points: slice
    group_masks: np.ndarray
    """`(subsets, groups)`: 1 where a subset holds that group of replicates."""
    predictions: Array
    """`(fits, settings, points)`: the kept predictions, from `move_kept_predictions`."""
    fit_groups: np.ndarray
    """`(fits,)`: the group of each fit in `predictions`."""


@dataclass(frozen=True)
class Decomposition(ABC):
    """Turns predictions into sums that add up over replicates, and those sums into terms.

    Its arrays describe the points, `(m, ...)`, or each batch's own points, `(batches, m, ...)`.
    """

    total: ClassVar[str] = "error"
    """The name of the term that a good setting minimises."""
    is_smooth: ClassVar[bool] = True
    """Whether the terms are smooth functions of the sums, as the jackknife needs."""

    @property
    @abstractmethod
    def channels(self) -> int:
        """The number of sums for each point and setting."""

    @abstractmethod
    def compute_sums(
        self, predictions: Array, variance: Array, points: slice, settings: slice, ctx: Context
    ) -> Array:
        """Reduce `(groups, fits, points, settings)` to `(groups, channels, points, settings)`."""

    @abstractmethod
    def compute_terms(self, resamples: Resamples) -> dict[str, np.ndarray]:
        """Return each term, as an array that broadcasts to `(subsets, points, settings)`."""

    def compute_risk(self, predictions: Array, points: slice) -> Array:
        """Return the expected loss of each of `predictions` `(batches, fits, points, settings)`."""
        raise NotImplementedError

    def compute_batch_terms(
        self, sums: Array, fit_counts: Array, weights: Array
    ) -> dict[str, Array]:
        """Return unbiased terms `(batches, 1, settings | 1)`, summed over each batch's points.

        `sums` `(batches, channels, m, settings)` are of `fit_counts` `(batches, 1, 1)` fits, and
        the points have `weights` `(batches, 1, m)`.
        """
        raise NotImplementedError

    def compute_main_terms(self, predictions: Array) -> dict[str, Array]:
        """Return the terms that are not smooth, from `(batches, fits, m, settings)`."""
        raise NotImplementedError

    def complete_terms(self, terms: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Derive every term from the batches' `terms`.

        In each array, row 0 is the estimate and the other rows are its independent deviations.
        """
        return terms

    def compute_second_order_errors(
        self, sums: np.ndarray, fit_counts: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the standard errors `(sets, settings)` that the subsets' deviations do not show.

        They are for the average over each set of points, from `sums` `(groups, channels, sets,
        points, settings)` of `fit_counts` `(groups,)` fits.
        """
        return {}

    def count_kept_fits(self, cell_count: int) -> int:
        """Return how many fits' predictions `compute_terms` needs, given points × settings."""
        return 0

    def move_kept_predictions(self, predictions: np.ndarray, ctx: Context) -> Array:
        """Return `predictions` on the host or the device, wherever `compute_terms` is faster."""
        return predictions

    def get_noise_errors(self) -> dict[str, np.ndarray]:
        """Return the standard errors `(m,)` that come from estimating the noise's distribution."""
        return {}

    def recentre(self, pilot_sums: np.ndarray) -> Self:
        """Return a copy that rounds less, given one replicate's `(channels, m, settings)`."""
        return self

    def restore_state(self, state: dict[str, np.ndarray]) -> "Decomposition":
        """Return the decomposition that continues the sums in a checkpoint's `state`."""
        return self

    def to_device(self, ctx: Context) -> Self:
        """Return a copy with its arrays on the context's device."""
        arrays = {name: ctx.asarray(array) for name, array in self._get_arrays().items()}
        return replace(self, **arrays)

    def select_batches(self, indices: Array) -> Self:
        """Return the decomposition at the points of the batches with these `indices`."""
        arrays = {
            name: take_rows(array, indices)
            for name, array in self._get_arrays().items()
            if array.ndim > 1
        }
        return replace(self, **arrays)

    def append_points(
        self, others: list[Self], batches: slice, ctx: Context, *, keeps_shared: bool
    ) -> Self:
        """Return, for each of `batches`, its own points in `others`, after these shared ones."""
        xp = ctx.xp
        arrays = {}
        for name, shared in self._get_arrays().items():
            parts = [getattr(other, name) for other in others]
            if parts[0].ndim == shared.ndim:  # It is one table for all points.
                continue
            parts = [part[batches, ...] for part in parts]
            if keeps_shared:
                parts.insert(0, xp.broadcast_to(shared, (parts[0].shape[0], *shared.shape)))
            arrays[name] = xp.concat(parts, axis=1) if len(parts) > 1 else parts[0]
        return replace(self, **arrays)

    def _get_arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "ndim")}
