"""Losses that are decomposed around a main prediction: the mode of classes, or the median.

Bias is the main prediction's risk above the Bayes risk, and net variance is the rest of the error.
"""

import math
import operator
import sys
from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.arrays import float64, take_rows
from knn_xp.backend.tiles import tiles
from knn_xp.studies.decompositions.base import Decomposition, Resamples

_MAX_KEPT_VALUES = 2**22
_MIN_KEPT_FITS = 64
# With more classes, one `bincount` is faster than a pass for each class.
_MAX_CLASSES_COUNTED_SEPARATELY = 8
# Comparing with this many classes at once takes as many bytes for each prediction.
_CLASSES_PER_LAUNCH = 16
# Fewer kept predictions are sorted faster on the host than they are sent to a GPU and back.
_MIN_UPLOADED_VALUES = 2**18
_BYTES_PER_UPLOADED_VALUE = 64
_RISK_TEMPORARIES = 16
_ALL_POINTS = slice(None)
# The standard error of a negative correction, as a fraction of it. Two such errors cover the
# residual that exact binomial sums give for a nearly tied vote.
_NEAR_TIE_ERROR_FRACTION = 0.5


def get_max_kept_fits(cell_count: int) -> int:
    """Return how many fits' predictions may be kept, given points × settings."""
    return max(_MIN_KEPT_FITS, _MAX_KEPT_VALUES // cell_count)


class MainPrediction(Decomposition):
    is_smooth: ClassVar[bool] = False

    @abstractmethod
    def _compute_main_risks(self, predictions: Array) -> Array:
        """Return the risks `(batches, 3, m, settings)` of the main predictions over axis 1.

        They are for all the fits, for the first half (rounded down), and for the others.
        """

    @abstractmethod
    def _compute_mean_risk(self, means: Array, points: slice) -> Array:
        """Return the mean risk of the fits, from the `means` of the channels."""

    @abstractmethod
    def _compute_bayes_risk(self, points: slice) -> Array:
        """Return `(..., points, 1)`, or None for observed y."""

    def _has_discontinuous_risk(self) -> bool:
        return False

    def _build_terms(self, resamples: Resamples, main_risk: np.ndarray) -> dict[str, np.ndarray]:
        error = self._compute_mean_risk(resamples.means, resamples.points)
        return _decompose_error(error, main_risk, self._compute_bayes_risk(resamples.points))

    def compute_batch_terms(
        self, sums: Array, fit_counts: Array, weights: Array
    ) -> dict[str, Array]:
        return {
            "error": weights @ self._compute_mean_risk(sums, _ALL_POINTS) / fit_counts,
            "bayes_error": weights @ self._compute_bayes_risk(_ALL_POINTS),
        }

    def compute_main_terms(self, predictions: Array) -> dict[str, Array]:
        """The main prediction of B fits has an extra risk of about c / B, and that of half 2c / B.

        Subtracting the difference leaves a residual of order c / B². In trials on modes and
        medians that was within 4 / B of the difference, so half of that is a further error.
        """
        fit_count = predictions.shape[1]
        half_count = fit_count // 2
        risks = self._compute_main_risks(predictions)
        main_risk, first_risk, second_risk = namespace(risks).unstack(risks, axis=1)
        first_weight = half_count / fit_count
        second_weight = (fit_count - half_count) / fit_count
        extra_risk = first_weight * first_risk + second_weight * second_risk - main_risk
        bias = main_risk - extra_risk - self._compute_bayes_risk(_ALL_POINTS)
        return {"bias": bias, "extra": extra_risk, "residual": 2 / fit_count * extra_risk}

    def complete_terms(self, terms: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        extra_risk = terms["extra"][0]
        # Fewer fits do better only where a wrong main prediction barely wins. That decays far more
        # slowly than 1 / B, so the correction is then as uncertain as it is large.
        bias_se = np.maximum(np.abs(terms["residual"][0]), -extra_risk * _NEAR_TIE_ERROR_FRACTION)
        # Where the risk jumps at the main prediction's boundary, the extra risk decays as 1 / √B,
        # and the correction leaves √2 times as much as it removes.
        if self._has_discontinuous_risk():
            bias_se = np.maximum(bias_se, extra_risk * 2**0.5)
        zero_se = bias_se * 0  # NaN if there are too few replicates
        error = np.vstack([terms["error"], zero_se])
        bayes_risk = np.vstack([terms["bayes_error"], zero_se])
        bias = np.vstack([terms["bias"], bias_se])
        return _decompose_error(error, bayes_risk + bias, bayes_risk)


@dataclass(frozen=True)
class Classes(MainPrediction):
    """Counts how often each class is predicted."""

    risks: Array
    """`(m, classes)`: the expected cost of each prediction, or its cost given the observed y."""
    is_observed: bool = False

    @property
    def channels(self) -> int:
        return self.risks.shape[-1]

    def compute_sums(
        self, predictions: Array, variance: Array, points: slice, settings: slice, ctx: Context
    ) -> Array:
        return float64(self._count_classes(predictions))

    def compute_terms(self, resamples: Resamples) -> dict[str, np.ndarray]:
        risks = self.risks[resamples.points]
        modes = np.argmax(resamples.means, axis=1)
        return self._build_terms(resamples, risks[np.arange(len(risks))[:, None], modes])

    def compute_risk(self, predictions: Array, points: slice) -> Array:
        xp = namespace(predictions)
        shape = self.risks.shape[:-1]
        rows = xp.reshape(xp.arange(math.prod(shape), device=predictions.device), shape)
        flat_indices = predictions + self.risks.shape[-1] * rows[..., None, points, None]
        return take_rows(xp.reshape(self.risks, (-1,)), flat_indices)

    def _has_discontinuous_risk(self) -> bool:
        """Return True if hardly any point is nearly tied, so the best class changes abruptly."""
        if self.channels < 2:
            return False
        lowest, second_lowest = np.sort(self.risks, axis=-1).T[:2]
        margins = second_lowest - lowest
        return bool(np.quantile(margins, 0.05) >= np.max(margins) / 2)

    def _count_classes(self, predictions: Array) -> Array:
        """Reduce `(rows, fits, ...)` to the integer counts `(rows, classes, ...)`."""
        xp = namespace(predictions)
        class_count = self.risks.shape[-1]
        row_count, fit_count, *cell_shape = predictions.shape
        shape = (row_count, class_count, *cell_shape)
        if xp is not np:  # A device counts several classes in each launch.
            labels = xp.arange(class_count, dtype=predictions.dtype, device=predictions.device)
            parts = [
                xp.count_nonzero(predictions[:, :, None, ...] == labels[tile, None, None], axis=1)
                for tile in tiles(class_count, _CLASSES_PER_LAUNCH)
            ]
            return parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
        if class_count > _MAX_CLASSES_COUNTED_SEPARATELY:
            cell_count = math.prod(cell_shape)
            classes = predictions.reshape(row_count, -1, cell_count).astype(np.intp)
            bins = (classes + class_count * np.arange(row_count)[:, None, None]) * cell_count
            counts = np.bincount((bins + np.arange(cell_count)).ravel(), minlength=math.prod(shape))
            return counts.reshape(shape)
        counts = np.empty(shape, np.int32)
        for label in range(1, class_count):
            np.sum(predictions == label, axis=1, dtype=np.int32, out=counts[:, label])
        counts[:, 0] = fit_count - counts[:, 1:].sum(axis=1)
        return counts

    def _compute_mean_risk(self, means: Array, points: slice) -> Array:
        return namespace(means).sum(means * self.risks[..., points, :].mT[..., None], axis=1)

    def _compute_main_risks(self, predictions: Array) -> Array:
        """Where several classes tie for the largest count, their risks are averaged."""
        xp = namespace(predictions)
        batch_count, fit_count, *cell_shape = predictions.shape
        half_count = fit_count // 2
        if fit_count % 2 == 0:
            counts = self._count_classes(xp.reshape(predictions, (-1, half_count, *cell_shape)))
            counts = xp.reshape(counts, (batch_count, 2, *counts.shape[1:]))
        else:
            halves = (predictions[:, :half_count, ...], predictions[:, half_count:, ...])
            counts = xp.stack([self._count_classes(half) for half in halves], axis=1)
        counts = xp.concat([counts[:, :1, ...] + counts[:, 1:, ...], counts], axis=1)
        is_mode = float64(counts == xp.max(counts, axis=2, keepdims=True))
        risks = is_mode * self.risks.mT[..., None, :, :, None]
        return xp.sum(risks, axis=2) / xp.sum(is_mode, axis=2)

    def _compute_bayes_risk(self, points: slice) -> Array:
        if self.is_observed:
            return None
        return namespace(self.risks).min(self.risks[..., points, :], axis=-1, keepdims=True)


@dataclass(frozen=True)
class Absolute(MainPrediction):
    """Sums each prediction's risk. A median is not a sum, so it comes from the first fits, kept.

    With z = (prediction − `median`) / `scale`, the risk is `scale` (|z| + h). `excess` tabulates
    h, which is bounded, evenly in z / (1 + |z|); it has one row, or one for each point. The
    length of a row is odd.
    """

    median: Array
    scale: Array = None
    """None for observed y, whose risk is the absolute error itself."""
    excess: Array = None
    bayes_se: Array = None
    optimism: Array = None
    """How much less risk a sampled `median` has on its own draws than the true one has."""
    channels: ClassVar[int] = 1

    def count_kept_fits(self, cell_count: int) -> int:
        return get_max_kept_fits(cell_count)

    def compute_sums(
        self, predictions: Array, variance: Array, points: slice, settings: slice, ctx: Context
    ) -> Array:
        group_count, fit_count, *cell_shape = predictions.shape
        # The risk takes many passes, so they are made over a few fits that stay in cache.
        available_bytes = ctx.memory if ctx.on_gpu else ctx.tile_bytes // _RISK_TEMPORARIES
        fit_tiles = tiles(fit_count, available_bytes // (8 * group_count * math.prod(cell_shape)))
        risks = (self.compute_risk(predictions[:, fits, ...], points) for fits in fit_tiles)
        return reduce(operator.add, (ctx.xp.sum(risk, axis=1, keepdims=True) for risk in risks))

    def move_kept_predictions(self, predictions: np.ndarray, ctx: Context) -> Array:
        max_size = ctx.memory // _BYTES_PER_UPLOADED_VALUE
        is_faster = ctx.on_gpu and _MIN_UPLOADED_VALUES <= predictions.size <= max_size
        return ctx.asarray(predictions) if is_faster else predictions

    def compute_terms(self, resamples: Resamples) -> dict[str, np.ndarray]:
        main_risk = self.compute_risk(_estimate_medians(resamples), resamples.points)
        return self._build_terms(resamples, main_risk)

    def compute_risk(self, predictions: Array, points: slice) -> Array:
        xp = namespace(predictions)
        by_point = (..., None, points, None)
        residuals = predictions - self.median[by_point]
        distances = xp.abs(residuals)
        if self.scale is None:
            return distances
        scale = self.scale[by_point]
        node_count = self.excess.shape[-1]

        # Map z / (1 + |z|) from [−1, 1] to a position in the table, in place.
        positions = residuals
        positions /= distances + xp.maximum(scale, sys.float_info.min)
        positions += 1
        positions *= (node_count - 1) / 2
        left_nodes = xp.astype(
            xp.where(positions < node_count - 1, positions, node_count - 2.0), xp.int64
        )
        positions -= float64(left_nodes)
        if self.excess.ndim > 1:
            rows = xp.arange(math.prod(self.median.shape), device=left_nodes.device)
            left_nodes = left_nodes + node_count * xp.reshape(rows, self.median.shape)[by_point]

        # Interpolate h linearly, in place.
        table = xp.reshape(self.excess, (-1,))
        left_values = take_rows(table, left_nodes)
        risk = take_rows(table[1:], left_nodes)
        risk -= left_values
        risk *= positions
        risk += left_values
        risk *= scale
        risk += distances
        return risk

    def get_noise_errors(self) -> dict[str, Array]:
        if self.bayes_se is None:
            return {}
        return {"bayes_error": self.bayes_se, "error": self.bayes_se}

    def _compute_main_risks(self, predictions: Array) -> Array:
        return self.compute_risk(_compute_split_medians(predictions), _ALL_POINTS)

    def _compute_mean_risk(self, means: Array, points: slice) -> Array:
        return means[:, 0, ...]

    def _compute_bayes_risk(self, points: slice) -> Array:
        if self.scale is None:
            return None
        middle_excess = self.excess[..., self.excess.shape[-1] // 2]  # The node at z = 0.
        risk = (self.scale * middle_excess)[..., points, None]
        return risk if self.optimism is None else risk + self.optimism[..., points, None]


def _compute_split_medians(values: Array) -> Array:
    """Return the medians over axis 1 of all `values`, of their first half, and of the others.

    Only the halves are sorted. With one ascending and the other descending, the smaller value of
    each pair belongs to the lower half of all the values, and the larger to the upper half.
    """
    xp = namespace(values)
    batch_count, count, *cell_shape = values.shape
    first_count = count // 2
    second_count = count - first_count
    if first_count < second_count:
        values = xp.concat([xp.full_like(values[:, :1, ...], xp.inf), values], axis=1)
    halves = xp.reshape(values, (batch_count, 2, second_count, *cell_shape))
    first, second = xp.unstack(xp.sort(halves, axis=2, stable=False), axis=1)
    descending = xp.flip(second, axis=1)
    lower = upper = xp.max(xp.minimum(first, descending), axis=1)
    if first_count == second_count:
        upper = xp.min(xp.maximum(first, descending), axis=1)
    lower_values = [
        lower,
        first[:, (first_count - 1) // 2, ...],
        second[:, (second_count - 1) // 2, ...],
    ]
    upper_values = [upper, first[:, first_count // 2, ...], second[:, second_count // 2, ...]]
    return xp.stack(lower_values, axis=1) / 2 + xp.stack(upper_values, axis=1) / 2


def _estimate_medians(resamples: Resamples) -> np.ndarray:
    """Return the median `(subsets, points, settings)` of the kept predictions in each subset.

    One sort serves all: a subset with more of its values below the overall median has its own
    median at a correspondingly lower rank (Woodruff's method).
    """
    ctx = Context.of(resamples.predictions)
    xp = ctx.xp
    count, setting_count, point_count = resamples.predictions.shape
    predictions = xp.reshape(resamples.predictions, (count, -1))
    fit_groups = resamples.fit_groups

    ordered = xp.sort(predictions.T, axis=1, stable=False)
    median = ordered[:, (count - 1) // 2] / 2 + ordered[:, count // 2] / 2
    signs = xp.astype(predictions > median, xp.int8) - xp.astype(predictions < median, xp.int8)
    # With the fits in order of group, each group's sum is a difference of cumulative sums.
    signs = take_rows(signs, ctx.asarray(np.argsort(fit_groups)))
    cumulative_sums = xp.cumulative_sum(signs, axis=0, dtype=xp.int32, include_initial=True)
    group_sizes = np.bincount(fit_groups, minlength=resamples.group_masks.shape[1])
    group_bounds = ctx.asarray(np.cumulative_sum(group_sizes, include_initial=True))
    sign_sums = np.diff(to_host(take_rows(cumulative_sums, group_bounds)), axis=0)
    subset_sizes = resamples.group_masks @ group_sizes
    mean_signs = (resamples.group_masks @ sign_sums.astype(float)).T
    mean_signs /= np.maximum(subset_sizes, 1)
    ranks = np.clip((count - 1) / 2 * (1 + mean_signs - mean_signs[:, :1]), 0, count - 1)
    indices = np.hstack([np.floor(ranks), np.ceil(ranks)]).astype(int)
    lower, upper = np.hsplit(to_host(xp.take_along_axis(ordered, ctx.asarray(indices), axis=1)), 2)
    medians = lower + (upper - lower) * (ranks % 1)
    return medians.reshape(setting_count, point_count, -1).T


def _decompose_error(error: Array, main_risk: Array, bayes_risk: Array | None) -> dict[str, Array]:
    if bayes_risk is None:
        return {"bias_plus_noise": main_risk, "net_variance": error - main_risk, "error": error}
    return {
        "error": error,
        "bayes_error": bayes_risk,
        "bias": main_risk - bayes_risk,
        "net_variance": error - main_risk,
    }
