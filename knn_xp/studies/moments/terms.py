"""From the sums of a model's coordinates and of the moments, to estimates with standard errors.

An estimate has two independent errors. That of the training sets shows between the slots of
replicates, at the pooled moments. That of the moments shows in a jackknife over their slots, at the
pooled training sets. In every array of rows, row 0 is the estimate and the squares of the others
add up to its variance.
"""

from functools import cached_property

import numpy as np

from knn_xp.models.fixed_basis import Terms
from knn_xp.results.clustered import compute_t_ratio
from knn_xp.studies.moments.coordinates import AveragedModel
from knn_xp.studies.moments.estimator import MOMENT_SLOT_COUNT, MomentEstimator, Moments

# M is nearly the identity, except in directions along which the features never vary.
_RIDGE = 1e-10
# An approximation error within this fraction of the truth's magnitude is reported as zero.
_ROUNDING_ERROR = 1e-14


def compute_effective_count(weights: np.ndarray) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def average_slots(means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the rows of the weighted mean of independent `means` `(slots, settings)`."""
    # Dividing by the total weight, not its expectation, leaves a constant term exact.
    fractions = weights / weights.sum(axis=0)
    estimate = means[0] + np.sum(fractions * (means - means[0]), axis=0)
    # A slot's own fraction of the estimate hides that much of its deviation.
    deviations = fractions * (means - estimate) / np.sqrt(1 - fractions)
    t_ratio = compute_t_ratio(compute_effective_count(weights[:, 0]))
    return np.vstack([estimate, deviations * t_ratio])


def pad_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return `rows` followed by zeros, `(row_count, settings)`."""
    return np.vstack([rows, np.zeros((row_count - len(rows), rows.shape[1]))])


class ModelTerms:
    """The terms of one `AveragedModel`.

    `counts` `(slots,)` are positive, and are the replicates in each slot of `coordinate_sums`.
    Attributes with a first axis of `estimates` have the pooled moments, and then the jackknife's.
    """

    def __init__(
        self,
        model: AveragedModel,
        counts: np.ndarray,
        coordinate_sums: np.ndarray,
        products: np.ndarray | None,
        moment_sums: np.ndarray,
    ) -> None:
        self._model = model
        self._counts = counts[:, None]
        self._fractions = counts / counts.sum()
        self._products = None if products is None else products / counts.sum()
        means = coordinate_sums[: len(counts)] / counts[:, None, None]
        self._slot_means = means[:, :-2]
        self._mean = np.tensordot(self._fractions, self._slot_means, axes=1)
        self._slot_squares = means[:, -2]
        self._slot_noise = means[:, -1]

        moment_sums = moment_sums[moment_sums[:, 0] > 0]
        self._moment_weights = moment_sums[:, :1]
        total = moment_sums.sum(axis=0)
        self._moments = Moments.from_sums(
            np.vstack([total, total - moment_sums]), model.estimator.size
        )
        self._decompose_error()

    def compute_rows(self, slot_count: int) -> dict[str, np.ndarray]:
        """Return bias2 and variance, with rows for `slot_count` slots and then for the moments."""
        rows = {}
        for name, (slot_values, pooled_values) in self._terms.items():
            training_rows = average_slots(slot_values, self._counts)
            moment_rows = self.jackknife_moments(pooled_values)
            rows[name] = np.vstack([pad_rows(training_rows, 1 + slot_count), moment_rows[1:]])
        return rows

    def jackknife_moments(self, values: np.ndarray) -> np.ndarray:
        """Return the rows for `values` `(estimates, settings)`, without their first-order bias."""
        fractions = self._moment_weights / self._moment_weights.sum()
        pseudo_values = values[0] + (values[0] - values[1:]) * (1 - fractions) / fractions
        return pad_rows(average_slots(pseudo_values, self._moment_weights), 1 + MOMENT_SLOT_COUNT)

    @cached_property
    def approximation_errors(self) -> np.ndarray:
        """`(estimates, settings)`: the mean squared error of each setting's best member."""
        best = find_best_members(self._model, self._moments)
        errors = _compute_errors(best, self._moments)
        reference = self._model.estimator.reference_coordinates
        return np.where(errors[0] > _ROUNDING_ERROR**2 * (reference @ reference), errors, 0.0)

    def compute_estimation_ratios(self, provisional_best: np.ndarray) -> np.ndarray:
        """Return the estimation error over E|d − `provisional_best`|², `(estimates, settings)`."""
        mse = sum(pooled_values for _, pooled_values in self._terms.values())
        mean_square = self._fractions @ (self._slot_squares + self._slot_noise)
        provisional = mean_square + np.sum(
            provisional_best * (provisional_best - 2 * self._mean), axis=0
        )
        return _compute_ratio(mse - self.approximation_errors, provisional)

    def _decompose_error(self) -> None:
        """Set `_terms`: each term by slot at the pooled moments, and pooled at each estimate."""
        moments = self._moments
        fractions = self._fractions
        slot_means = self._slot_means
        squared_means = np.sum(slot_means * slot_means, axis=1)
        scatter = np.maximum(self._slot_squares - squared_means, 0.0)
        # The squared error of a slot's mean exceeds bias² by the variance of that mean. A slot of
        # one replicate takes that variance from the others.
        degrees_of_freedom = self._counts - 1
        pooled_variance = np.sum(self._counts * scatter, axis=0) / degrees_of_freedom.sum()
        excess = np.where(degrees_of_freedom > 0, scatter / degrees_of_freedom, pooled_variance)
        variance = scatter + excess + self._slot_noise

        mean_errors = moments.residual_square[:, None] - 2 * moments.cross @ self._mean
        # Sums of squares take M for the identity, so `ratios` correct them by M's estimate.
        if moments.gram is None:
            mean_errors += fractions @ squared_means
            ratios = np.ones_like(mean_errors)
        else:
            assert self._products is not None
            by_setting = np.ascontiguousarray(slot_means.T)
            between = (by_setting * fractions) @ by_setting.mT
            mean_errors += _compute_traces(moments.gram, between)
            within = _compute_traces(moments.gram, self._products - between)
            ratios = _compute_ratio(within, fractions @ (scatter + self._slot_noise))

        slot_errors = _compute_errors(slot_means, moments.select_first())
        self._terms = {
            "bias2": (
                slot_errors - ratios[0] * excess,
                mean_errors - ratios * (fractions @ excess),
            ),
            "variance": (ratios[0] * variance, ratios * (fractions @ variance)),
        }


def find_best_members(model: AveragedModel, moments: Moments) -> np.ndarray:
    """Return the d `(estimates, terms, settings)` of least error, within each setting's terms."""
    best = {
        terms: _find_best_member(model.estimator, terms, moments) for terms in set(model.terms_list)
    }
    return np.stack([best[terms] for terms in model.terms_list], axis=2)


def _find_best_member(estimator: MomentEstimator, terms: Terms, moments: Moments) -> np.ndarray:
    """Return `(estimates, terms)`. The setting's terms span the first `count` functions ψ."""
    count = terms.coefficient_count
    span = np.eye(estimator.size, count)
    if not terms.intercept:  # Its fits are those that vanish at the origin.
        origin_values = estimator.evaluate_terms(np.zeros_like(estimator.nodes[:1]))[:count]
        span = span @ np.linalg.qr(origin_values, mode="complete").Q[:, 1:]

    # The member that is nearest to g. The step from there is small, and so keeps its digits.
    reference = estimator.reference_coordinates
    start = span @ (reference @ span) - reference
    if moments.gram is None:
        return start + moments.cross @ span @ span.T
    gram = span.T @ moments.gram @ span + _RIDGE * np.eye(span.shape[1])
    gradient = (moments.cross - moments.gram @ start) @ span
    return start + np.linalg.solve(gram, gradient[..., None])[..., 0] @ span.T


def _compute_errors(coordinates: np.ndarray, moments: Moments) -> np.ndarray:
    """Return d'Md − 2d'h + a, for d `(count, terms, settings)` and `count` or 1 estimates."""
    weighted = coordinates if moments.gram is None else moments.gram @ coordinates
    products = coordinates * (weighted - 2 * moments.cross[:, :, None])
    return products.sum(axis=1) + moments.residual_square[:, None]


def _compute_traces(grams: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return the trace of the product of each of `grams` and each of the symmetric `matrices`."""
    return grams.reshape(len(grams), -1) @ matrices.reshape(len(matrices), -1).T


def _compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the ratio of two mean squares, or 1 where rounding has left either at or below 0."""
    is_positive = (numerator > 0) & (denominator > 0)
    return np.divide(numerator, denominator, out=np.ones_like(numerator), where=is_positive)
