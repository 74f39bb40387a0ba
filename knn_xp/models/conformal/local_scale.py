"""How the size of a residual varies with the features and with the prediction.

The logarithm of the scale is a sum of piecewise-linear functions, each of one feature or of the
prediction. A forward search adds a function only if it explains more than the best of that many
irrelevant ones would, so that irrelevant columns cost little, and equal noise gives equal widths.

The search fits the square roots of the absolute residuals. They are proportional to the square root
of the scale, nearly as informative as the residuals under normal noise, and far less sensitive to
outliers. It runs once without each fold of the rows, so that every row also gets a scale that did
not see its residual. New rows get the geometric mean of those scales.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.tiles import tiles
from knn_xp.models.conformal.features import Features

FOLD_COUNT = 5
_KNOT_QUANTILES = np.linspace(0.02, 0.98, 7)
# A basis has a hat function for each knot, and an indicator of a missing value.
_KNOT_COUNT = len(_KNOT_QUANTILES)
_BASIS_SIZE = _KNOT_COUNT + 1
# Knots closer than this fraction of their magnitude may differ only by rounding.
_KNOT_ROUNDING = 1e-11
# A leave-one-out prediction moves by a small multiple of its own residual, so among rows with equal
# predictions it reveals that residual. Knots this many mean residuals apart cannot resolve that.
_MIN_PREDICTION_SPACING = 0.5

# The search uses at most this many rows and columns, which bounds its time and memory.
_MAX_ROW_COUNT = 4000
_MAX_COLUMN_COUNT = 48
_MAX_SPARSE_CANDIDATES = 512
_MAX_STEP_COUNT = 16
# A term that is already selected takes another step for this gain, which undoes its shrinkage.
_REFINEMENT_THRESHOLD = 2.0

# Penalties, in units of rows, on the difference of adjacent coefficients and on each coefficient.
_DIFFERENCE_PENALTY = 6.0
_RIDGE_PENALTY = 1.0
# An outlier counts as a residual of at most this ratio, squared, times its scale.
_MAX_ROOT_RATIO = 4.0
_MIN_ROOT_RATIO = 0.2
_MAX_LOG_SCALE = np.log(100.0)
_ROWS_PER_TILE = 4096


@dataclass(frozen=True, eq=False)
class LocalScale(Storable):
    """A relative scale, about 1 on average, for each output: a setting and a target."""

    columns: np.ndarray
    """`(c,)`: the features that it reads."""
    column_knots: np.ndarray
    """`(c, knots)`, padded with NaN."""
    column_coefficients: np.ndarray
    """`(outputs, c, basis)`."""
    prediction_knots: np.ndarray
    """`(outputs, knots)`."""
    prediction_coefficients: np.ndarray
    """`(outputs, basis)`, which include the intercept."""

    _pickle_kind = "LocalScale"

    def compute_scales(
        self, features: Features, rows: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        """Return the scales `(m, outputs)` at m `rows` of `features`, from their `predictions`."""
        scales = np.empty(predictions.shape)
        for tile in tiles(len(rows), _ROWS_PER_TILE):
            column_values = features.take_columns(self.columns, rows[tile])
            scales[tile] = self._compute_tile(column_values, predictions[tile])
        return scales

    def _compute_tile(self, column_values: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        log_scales = np.zeros(predictions.shape)
        for index, knots in enumerate(self.column_knots):
            basis = _expand_basis(column_values[:, index], knots)
            log_scales += basis.T @ self.column_coefficients[:, index].T
        for output, knots in enumerate(self.prediction_knots):
            basis = _expand_basis(predictions[:, output], knots)
            log_scales[:, output] += self.prediction_coefficients[output] @ basis
        return np.exp(np.clip(log_scales, -_MAX_LOG_SCALE, _MAX_LOG_SCALE))

    def drop_unused_columns(self) -> Self:
        is_used = self.column_coefficients.any(axis=(0, 2))
        return replace(
            self,
            columns=self.columns[is_used],
            column_knots=self.column_knots[is_used],
            column_coefficients=self.column_coefficients[:, is_used],
        )

    def _get_state(self) -> State:
        return {
            "columns": self.columns,
            "column_knots": self.column_knots,
            "column_coefficients": self.column_coefficients,
            "prediction_knots": self.prediction_knots,
            "prediction_coefficients": self.prediction_coefficients,
        }

    def _set_state(self, state: State) -> None:
        LocalScale.__init__(self, **state)


class ScaleLearner:
    """Learns a `LocalScale` from the held-out predictions of one training set."""

    def __init__(self, features: Features, rows: np.ndarray, folds: np.ndarray) -> None:
        """`rows` `(m,)` index `features`, in random order. `folds` are below `FOLD_COUNT`."""
        self._features = features
        self._rows = rows
        self._folds = folds
        # A row that was held out again is no new evidence.
        first_positions = np.sort(np.unique(rows, return_index=True)[1])
        self._sample = first_positions[:_MAX_ROW_COUNT]
        self._is_training = folds[self._sample] != np.arange(FOLD_COUNT)[:, None]

    def learn_scale(
        self, predictions: np.ndarray, residuals: np.ndarray
    ) -> tuple[LocalScale, np.ndarray]:
        """Return the scale for new rows, and the held-out scales of these.

        Those, `predictions` and the absolute `residuals` are `(m, outputs)`.
        """
        columns = self._screen_columns(residuals[self._sample])
        column_values = self._features.take_columns(columns, self._rows[self._sample])
        column_knots = np.empty((len(columns), _KNOT_COUNT))
        # The last term is the prediction's, and changes with the output.
        bases = np.empty((len(columns) + 1, _BASIS_SIZE, len(self._sample)))
        for index, values in enumerate(column_values.T):
            column_knots[index] = _choose_knots(values, min_spacing=0.0)
            bases[index] = _expand_basis(values, column_knots[index])
        search = _ForwardSearch(bases, self._is_training, self._features.column_count + 1)

        output_count = predictions.shape[1]
        prediction_knots = np.empty((output_count, _KNOT_COUNT))
        coefficients = np.empty((FOLD_COUNT, output_count, len(columns) + 1, _BASIS_SIZE))
        for output in range(output_count):
            values = predictions[self._sample, output]
            sizes = residuals[self._sample, output]
            min_spacing = _MIN_PREDICTION_SPACING * float(sizes.mean())
            prediction_knots[output] = _choose_knots(values, min_spacing)
            search.replace_last_basis(_expand_basis(values, prediction_knots[output]))
            coefficients[:, output] = 2 * search.fit_log_mean(np.sqrt(sizes))

        def build_scale(terms: np.ndarray) -> LocalScale:
            scale = LocalScale(columns, column_knots, terms[:, :-1], prediction_knots, terms[:, -1])
            return scale.drop_unused_columns()

        held_out_scales = np.empty(predictions.shape)
        for fold, fold_coefficients in enumerate(coefficients):
            is_in_fold = self._folds == fold
            held_out_scales[is_in_fold] = build_scale(fold_coefficients).compute_scales(
                self._features, self._rows[is_in_fold], predictions[is_in_fold]
            )
        return build_scale(coefficients.mean(axis=0)), held_out_scales

    def _screen_columns(self, residuals: np.ndarray) -> np.ndarray:
        """Return the sorted columns to search: all, or those most correlated with `residuals`."""
        candidates = self._features.list_frequent_columns(_MAX_SPARSE_CANDIDATES)
        if len(candidates) <= _MAX_COLUMN_COUNT:
            return candidates
        target = _standardise_columns(np.sqrt(residuals)).mean(axis=1)
        correlations = np.empty(len(candidates))
        for tile in tiles(len(candidates), _MAX_COLUMN_COUNT):
            values = self._features.take_columns(candidates[tile], self._rows[self._sample])
            deviations = _standardise_columns(values)
            # Noise may rise along a feature, or towards both of its ends.
            linear = target @ deviations
            symmetric = target @ _standardise_columns(np.abs(deviations))
            correlations[tile] = np.hypot(linear, symmetric)
        return np.sort(candidates[np.argsort(-correlations, kind="stable")[:_MAX_COLUMN_COUNT]])


class _ForwardSearch:
    """A regression with a logarithmic link on `bases` `(terms, basis, m)`, in each fold at once."""

    def __init__(self, bases: np.ndarray, is_training: np.ndarray, candidate_count: int) -> None:
        """`is_training` is `(folds, m)`. The terms were screened from `candidate_count`."""
        self._bases = bases
        self._weights = is_training.astype(float)
        self._row_counts = np.maximum(self._weights.sum(axis=1, keepdims=True), 1)
        # Under equal noise a gain is about chi-squared, and the largest of p exceeds its degrees of
        # freedom by about 2 log p.
        self._margin = 2 + 2 * np.log(candidate_count)
        self._inverses = np.empty((len(bases), FOLD_COUNT, _BASIS_SIZE, _BASIS_SIZE))
        self._thresholds = np.empty((len(bases), FOLD_COUNT))
        for index in range(len(bases) - 1):
            self._factorise_term(index)

    def replace_last_basis(self, basis: np.ndarray) -> None:
        self._bases[-1] = basis
        self._factorise_term(-1)

    def fit_log_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the coefficients `(folds, terms, basis)` of log(E[`values`] / their mean)."""
        term_count, _, row_count = self._bases.shape
        coefficients = np.zeros((FOLD_COUNT, term_count, _BASIS_SIZE))
        if not values.any():
            return coefficients
        fold_indices = np.arange(FOLD_COUNT)
        ratios = np.tile(values / values.mean(), (FOLD_COUNT, 1))
        for _ in range(_MAX_STEP_COUNT):
            deviations = np.minimum(ratios, _MAX_ROOT_RATIO)
            deviations = self._weights * (deviations - self._average_rows(deviations))
            variances = self._average_rows(deviations**2)[:, 0]
            gradients = self._bases.reshape(-1, row_count) @ deviations.T
            gradients = gradients.reshape(term_count, _BASIS_SIZE, FOLD_COUNT).swapaxes(1, 2)
            steps = np.matvec(self._inverses, gradients)
            is_selected = coefficients.any(axis=2).T
            thresholds = np.where(is_selected, _REFINEMENT_THRESHOLD, self._thresholds)
            excess_gains = np.vecdot(steps, gradients) - thresholds * variances
            terms = np.argmax(excess_gains, axis=0)
            is_significant = excess_gains[terms, fold_indices] > 0
            if not is_significant.any():
                break
            log_steps = np.log(np.maximum(1 + steps[terms, fold_indices], _MIN_ROOT_RATIO))
            log_steps *= is_significant[:, None]
            ratios /= np.exp(np.vecmat(log_steps, self._bases[terms]))
            # A basis sums to 1, so adding to all of its coefficients moves the intercept.
            means = self._average_rows(np.minimum(ratios, _MAX_ROOT_RATIO))
            means = np.where(is_significant[:, None], means, 1.0)
            ratios /= means
            coefficients[fold_indices, terms] += log_steps + np.log(means)
        return coefficients

    def _average_rows(self, values: np.ndarray) -> np.ndarray:
        """Average `values` `(folds, m)` over each fold's training rows, as `(folds, 1)`."""
        return np.vecdot(values, self._weights)[:, None] / self._row_counts

    def _factorise_term(self, index: int) -> None:
        basis = self._bases[index]
        grams = (basis * self._weights[:, None, :]) @ basis.T
        knot_count = np.count_nonzero(basis[:_KNOT_COUNT].any(axis=1))
        differences = np.diff(np.eye(_BASIS_SIZE)[:knot_count], axis=0)
        penalty = _DIFFERENCE_PENALTY * differences.T @ differences
        self._inverses[index] = np.linalg.inv(
            grams + penalty + _RIDGE_PENALTY * np.eye(_BASIS_SIZE)
        )
        # The deviations are centred, which removes one degree of freedom.
        degrees_of_freedom = np.sum(self._inverses[index] * grams, axis=(1, 2)) - 1
        self._thresholds[index] = degrees_of_freedom + self._margin


def _choose_knots(values: np.ndarray, min_spacing: float) -> np.ndarray:
    """Choose increasing quantiles of `values`, more than `min_spacing` apart; pad them with NaN."""
    present_values = values[~np.isnan(values)]
    knots = [0.0]
    if len(present_values) > 0:
        quantiles = np.quantile(present_values, _KNOT_QUANTILES, method="inverted_cdf")
        min_spacing = max(min_spacing, _KNOT_ROUNDING * np.abs(quantiles).max())
        knots = [quantiles[0]]
        for quantile in quantiles[1:]:
            if quantile - knots[-1] > min_spacing:
                knots.append(quantile)
    return np.array(knots + [np.nan] * (_KNOT_COUNT - len(knots)))


def _expand_basis(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Evaluate the basis `(basis, m)`, which is constant beyond the outer knots."""
    knots = knots[~np.isnan(knots)]
    positions = np.interp(values, knots, np.arange(len(knots)))
    positions[np.isnan(values)] = _KNOT_COUNT
    return np.maximum(1 - np.abs(positions - np.arange(_BASIS_SIZE)[:, None]), 0)


def _standardise_columns(values: np.ndarray) -> np.ndarray:
    """Centre and scale the columns of `values`. A missing value or a constant column becomes 0."""
    is_present = ~np.isnan(values)
    values = np.where(is_present, values, 0.0)
    values /= np.maximum(np.abs(values).max(axis=0), np.finfo(float).tiny)
    means = values.sum(axis=0) / np.maximum(is_present.sum(axis=0), 1)
    deviations = np.where(is_present, values - means, 0.0)
    standard_deviations = np.sqrt(np.mean(deviations**2, axis=0))
    return deviations / np.where(standard_deviations > _KNOT_ROUNDING, standard_deviations, np.inf)
