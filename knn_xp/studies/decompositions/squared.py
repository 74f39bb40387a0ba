"""Squared loss: error = noise + bias² + variance."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from knn_xp.backend import Array, Context, namespace
from knn_xp.backend.arrays import float64
from knn_xp.studies.decompositions.base import Decomposition, Resamples


@dataclass(frozen=True)
class Squared(Decomposition):
    """Against a known truth; or, with `noise` None, against observed y, which includes noise.

    With e = prediction − `centre`, the channels are Σe and Σe². If `integrates_noise`, a third
    sums the variance that the training noise gives each prediction.
    """

    truth: Array
    centre: Array
    """`(m, settings | 1)`, near the mean prediction, to avoid cancellation in the variance."""
    integrates_noise: bool = False
    noise: Array = None
    """The noise's variance at each point."""
    noise_se: Array = None

    @property
    def total(self) -> str:  # type: ignore[override]
        return "error" if self.noise is None else "mse"

    @property
    def channels(self) -> int:
        return 3 if self.integrates_noise else 2

    def get_centre(self, settings: slice) -> Array:
        return self.centre if self.centre.shape[-1] == 1 else self.centre[..., settings]

    def compute_sums(
        self, predictions: Array, variance: Array, points: slice, settings: slice, ctx: Context
    ) -> Array:
        xp = namespace(predictions)
        centred = float64(predictions) - self.get_centre(settings)[..., None, points, :]
        channels = [centred, centred * centred]
        if variance is not None:
            channels.append(variance)
        return xp.stack([xp.sum(channel, axis=1) for channel in channels], axis=1)

    def compute_risk(self, predictions: Array, points: slice) -> Array:
        by_point = (..., None, points, None)
        risk = predictions - self.truth[by_point]
        risk *= risk
        risk += self.noise[by_point]
        return risk

    def restore_state(self, state: dict[str, np.ndarray]) -> Self:
        return replace(self, centre=state["centre"])

    def recentre(self, pilot_sums: np.ndarray) -> Self:
        return replace(self, centre=self.centre + pilot_sums[0])

    def compute_terms(self, resamples: Resamples) -> dict[str, np.ndarray]:
        means = resamples.means
        fit_counts = resamples.fit_counts
        points = resamples.points
        mean = means[:, 0, ...]
        mean_square = means[:, 1, ...]
        bessel_factor = fit_counts / (fit_counts - 1)
        sample_variance = np.maximum(mean_square - mean * mean, 0.0) * bessel_factor
        bias = (self.centre[..., points, :] - self.truth[..., points, None]) + mean
        # The square of an estimated bias is too large by the variance of the estimate.
        bias2 = bias * bias - sample_variance / fit_counts
        variance = sample_variance + means[:, 2, ...] if self.integrates_noise else sample_variance
        mse = bias2 + variance
        if self.noise is None:
            return {"bias2_plus_noise": bias2, "variance": variance, "error": mse}
        noise = self.noise[..., points, None]
        return {
            "bias2": bias2,
            "variance": variance,
            "noise": noise,
            "mse": mse,
            "epe": mse + noise,
            "bias": bias,
        }

    def compute_batch_terms(
        self, sums: Array, fit_counts: Array, weights: Array
    ) -> dict[str, Array]:
        """A batch's `centre` is the truth, so the terms are linear in (Σe)² and the channels."""
        xp = namespace(sums)
        totals = weights[:, None, ...] @ sums[:, 1:, ...]
        square_total = totals[:, 0, ...]
        error_sums = sums[:, 0, ...]
        centred_total = square_total - weights @ (error_sums * error_sums) / fit_counts
        variance = xp.maximum(centred_total, 0.0) / (fit_counts - 1)
        bias2 = square_total / fit_counts - variance
        if self.integrates_noise:
            variance += totals[:, 1, ...] / fit_counts
        mse = bias2 + variance
        noise = weights @ self.noise[..., None]
        return {
            "bias2": bias2,
            "variance": variance,
            "noise": noise,
            "mse": mse,
            "epe": mse + noise,
        }

    def compute_second_order_errors(
        self, sums: np.ndarray, fit_counts: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The jackknife gives an error of 2|b|s in bias², where b ± s is the estimated bias.

        That vanishes with b, though a true bias of 2s would then be plausible. Adding 2s² in
        quadrature keeps the coverage above 91% at any true bias. Over points, s² is tr(C²) / tr(C)
        for the covariance C of their biases, which decays as more of them vary independently.
        """
        if self.noise is None:
            return {}
        group_count = len(fit_counts)
        total_count = fit_counts.sum()
        m = sums.shape[3]
        group_sums = sums[:, 0]
        group_sizes = fit_counts[:, None, None, None]
        deviations = group_sizes / total_count * group_sums.sum(axis=0)
        deviations -= group_sums
        deviations *= group_sizes**-0.5
        denominator = (group_count - 1) * total_count
        if m == 1:  # C is a scalar
            squares = np.einsum("gsk,gsk->sk", deviations[:, :, 0], deviations[:, :, 0])
            return {"bias2": 2 * squares / denominator}
        deviations = np.ascontiguousarray(deviations.transpose(1, 3, 0, 2))
        # Both Gram matrices have the same nonzero eigenvalues, so the smaller one is used.
        gram = deviations @ deviations.mT if m >= group_count else deviations.mT @ deviations
        trace = np.trace(gram, axis1=2, axis2=3)
        normalised = gram / np.where(trace > 0, trace, 1)[..., None, None]
        return {"bias2": 2 * trace * np.sum(normalised**2, axis=(2, 3)) / (denominator * m)}

    def get_noise_errors(self) -> dict[str, Array]:
        return {} if self.noise_se is None else {"noise": self.noise_se, "epe": self.noise_se}


@dataclass(frozen=True)
class Halves(Decomposition):
    """Squared loss from pairs of fits to disjoint halves of the rows, against observed `y`.

    The errors a and b of a pair are independent, so ab is unbiased for bias² + noise, and
    (a − b)² / 2 for the variance.
    """

    y: np.ndarray
    channels: ClassVar[int] = 2

    def compute_sums(
        self, predictions: Array, variance: Array, points: slice, settings: slice, ctx: Context
    ) -> Array:
        xp = ctx.xp
        errors = predictions - self.y[points, None]
        first = errors[:, 0::2, ...]
        second = errors[:, 1::2, ...]
        # Both are doubled, because sums are divided by the number of fits and a pair is two.
        products = 2 * xp.sum(first * second, axis=1)
        squared_differences = xp.sum((first - second) ** 2, axis=1)
        return xp.stack([products, squared_differences], axis=1)

    def compute_terms(self, resamples: Resamples) -> dict[str, np.ndarray]:
        bias2_plus_noise = resamples.means[:, 0]
        variance = resamples.means[:, 1]
        return {
            "bias2_plus_noise": bias2_plus_noise,
            "variance": variance,
            "error": bias2_plus_noise + variance,
        }
