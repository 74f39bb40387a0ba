"""scikit-learn's scores of the held-out predictions, each with a standard error.

A score is computed once, from the pooled predictions, unless it ranks rows against each other.
Holding out a positive row lowers the probabilities of the fit that predicts it, so ranks across
fits are biased; a ranking score is computed within each split and averaged.

The standard error is a jackknife's, over rows or groups. The common scores and each row's influence
on them have a closed form, for many settings at once. scikit-learn computes the others, one setting
at a time, and again without each of about 20 blocks.
"""

__lazy_modules__ = ["sklearn", "sklearn.utils"]

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.utils import Tags, TargetTags

from knn_xp.backend.copies import totals
from knn_xp.backend.tiles import tiles
from knn_xp.models.scoring.influences import INFLUENCES, compute_mean_auc
from knn_xp.models.scoring.scorers import Score
from knn_xp.models.scoring.standard_errors import compute_jackknife

_TOTAL_BLOCK_COUNT = 20
# With this many splits, their own variance gives the standard error, with no blocks inside them.
_SUFFICIENT_SPLIT_COUNT = 10
# The 97.5% quantile of Student's t is about (1 + this / degrees of freedom) times the normal one.
_STUDENT_TERM = 1.4
# Rounding to this many decimals ties probabilities that differ only by the order of a sum.
_PROBABILITY_DECIMALS = 12
# The closed forms take as many settings at once as have this many predicted values.
_VALUES_PER_TILE = 2**14
# scikit-learn warns and returns 0 where these divide by zero.
_ZERO_IF_UNDEFINED = ("precision", "recall", "f1")


@dataclass(frozen=True)
class _StubEstimator:
    """Stored predictions, with the interface that a scorer calls. `X` indexes the predictions.

    The arrays have a leading axis of settings, until `select_setting` removes it for a scorer.
    """

    classes_: np.ndarray | None
    predictions: np.ndarray
    probabilities: Any

    def select_setting(self, index: int) -> "_StubEstimator":
        probabilities = None if self.probabilities is None else self.probabilities[index]
        return _StubEstimator(self.classes_, self.predictions[index], probabilities)

    def predict(self, X: Any) -> np.ndarray:
        return self.predictions[X]

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.probabilities[X]

    def decision_function(self, X: Any) -> np.ndarray:
        is_binary = self.probabilities.shape[1] == 2
        return self.probabilities[X, 1] if is_binary else self.probabilities[X]

    def __sklearn_tags__(self) -> Any:
        estimator_type = "regressor" if self.classes_ is None else "classifier"
        return Tags(estimator_type=estimator_type, target_tags=TargetTags(required=True))


class Partition(NamedTuple):
    """Which predictions are scored together, and which are deleted together by the jackknife."""

    subsets: list[np.ndarray]
    """The indices of the predictions of each split, or of all predictions."""
    blocks: list[np.ndarray]
    """For each subset, the block index of each of its predictions."""
    block_count: int
    """Per subset."""


class ScoreTile(NamedTuple):
    """One score of some consecutive settings."""

    settings: slice
    values: np.ndarray
    """`(settings,)`."""
    deviations: np.ndarray
    """`(settings, units or blocks)`, scaled so that the squares sum to the variance; or NaN."""
    warnings: dict[int, str]
    """By the index of the setting among all."""


@dataclass(frozen=True)
class ScoreEvaluator:
    """Computes `scores` from m held-out predictions for each setting."""

    scores: tuple[Score, ...]
    y: np.ndarray
    """`(m, targets)`, or `(m, 1)` indices into `classes`."""
    classes: np.ndarray | None
    positive_index: int | None
    """The index in `classes` of the positive class, if there is one."""
    units: np.ndarray
    """`(m,)`: the independent row or group to which each prediction belongs."""
    unit_name: str
    split_indices: np.ndarray
    """`(m,)`: the index of the split whose fit made each prediction."""
    repeat_count: float
    """The mean number of predictions of a held-out row."""
    is_external: list[bool]
    """For each setting, whether an external estimator made its predictions."""
    seed: int

    def check_scores(self) -> None:
        """Raise `ValueError` for a score that no predictions of these targets could have."""
        for score in self.scores:
            predictions = np.ones(self.y.shape) if self.classes is None else self.y
            probabilities = None
            if self.classes is not None and score.required_output:
                probabilities = (self.y[None] == np.arange(len(self.classes))).astype(float)
            try:
                with warnings.catch_warnings(action="ignore"):
                    y, stub = self._prepare_inputs(
                        score, predictions[None], probabilities, is_external=[True]
                    )
                    score.scorer(stub.select_setting(0), slice(None), y)
            except ValueError as error:
                message = f"The score {score.column!r} does not suit this y: {error}"
                raise ValueError(message) from None
            if not self._select_subsets(score):
                raise ValueError(
                    f"The score {score.column!r} ranks rows against each other, and only rows that "
                    "one fit predicted can be compared, but no split of cv holds out rows of every "
                    "class; leave cv out, or give a number of folds."
                )

    def score_settings(
        self,
        score: Score,
        partition: Partition,
        predictions: np.ndarray,
        probabilities: np.ndarray | None,
        *,
        with_se: bool = True,
        with_warnings: bool = True,
    ) -> Iterator[ScoreTile]:
        """Yield the scores of all settings, from arrays `(settings, m, targets or classes)`."""
        if not score.required_output:
            probabilities = None
        # The error column's caution reports a single unit.
        with_se = with_se and len(self._unit_sizes) > 1
        deviation_count = self.count_deviations(score, partition) if with_se else 1
        for tile in self.split_settings(predictions if probabilities is None else probabilities):
            y, stub = self._prepare_inputs(
                score,
                predictions[tile],
                None if probabilities is None else probabilities[tile],
                is_external=self.is_external[tile],
            )
            values, influence = self._compute_closed_form(score, y, stub, partition, with_se)
            if with_se and influence is not None:
                deviations = self._compute_unit_deviations(influence)
            else:
                deviations = np.full((len(values), deviation_count), np.nan)
            if score.standard_name in _ZERO_IF_UNDEFINED and not with_warnings:
                values[np.isnan(values)] = 0

            messages = {}
            for index in np.flatnonzero(~np.isfinite(values)).tolist():
                setting_stub = stub.select_setting(index)
                values[index], deviations[index], message = self._call_scorer(
                    score, y, setting_stub, partition, with_se=with_se
                )
                if message:
                    messages[tile.start + index] = message
            yield ScoreTile(tile, values, deviations, messages)

    def summarise_settings(
        self,
        score: Score,
        predictions: np.ndarray,
        probabilities: np.ndarray | None,
        *,
        with_se: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores `(settings,)` and their standard errors, which are 0 if unknown."""
        partition = self.partition_predictions(score)
        if not partition.subsets:
            self.check_scores()
        values, se = np.zeros((2, len(self.is_external)))
        for tile in self.score_settings(
            score, partition, predictions, probabilities, with_se=with_se, with_warnings=False
        ):
            values[tile.settings] = tile.values
            if with_se:
                se[tile.settings] = np.nan_to_num(np.linalg.norm(tile.deviations, axis=1))
        return values, se

    def split_settings(self, outputs: np.ndarray) -> list[slice]:
        """Divide the settings of `outputs` `(settings, m, width)` into tiles that fit the cache."""
        return tiles(len(outputs), _VALUES_PER_TILE // outputs[0].size)

    @np.errstate(all="ignore")
    def compute_mean_deviations(
        self, score: Score, partition: Partition, values: np.ndarray
    ) -> np.ndarray:
        """Compute the deviations of the mean of `values` `(settings, m)`, paired with a score's."""
        if _has_influences(score):
            return self._compute_unit_deviations(values)

        def compute_means(rows: np.ndarray) -> np.ndarray:
            return values[:, rows].mean(axis=1)

        subset_means = np.array([compute_means(rows) for rows in partition.subsets])
        return self._compute_block_deviations(compute_means, partition, subset_means).T

    def count_deviations(self, score: Score, partition: Partition) -> int:
        """Count the values in each row of `ScoreTile.deviations`."""
        if _has_influences(score):
            return len(self._unit_sizes)
        return len(partition.subsets) * partition.block_count

    @cached_property
    def _unit_indices(self) -> np.ndarray:
        return np.unique(self.units, return_inverse=True)[1]

    @cached_property
    def _unit_sizes(self) -> np.ndarray:
        return np.bincount(self._unit_indices)

    @cached_property
    def _class_count(self) -> int:
        return len(np.unique(self.y))

    def _is_one_against_rest(self, score: Score) -> bool:
        is_binary = score.needs_positive_class or score.standard_name == "roc_auc"
        return is_binary and self.positive_index is not None

    def _has_every_class(self, score: Score, indices: np.ndarray) -> bool:
        """Return True if the targets at `indices` include every class that the score compares."""
        if self._is_one_against_rest(score):
            return 0 < int(np.count_nonzero(self.y[indices] == self.positive_index)) < len(indices)
        return len(np.unique(self.y[indices])) == self._class_count

    def _select_subsets(self, score: Score) -> list[np.ndarray]:
        """Select the sets of predictions that are scored together."""
        if not score.is_ranking or self.split_indices.max() == 0:
            return [np.arange(len(self.y))]
        order = np.argsort(self.split_indices, kind="stable")
        ends = np.cumsum(np.bincount(self.split_indices)).tolist()
        subsets = (order[start:stop] for start, stop in pairwise([0, *ends]))
        return [indices for indices in subsets if self._has_every_class(score, indices)]

    def partition_predictions(self, score: Score) -> Partition:
        """Divide each subset into random blocks of units, if the standard error needs them."""
        subsets = self._select_subsets(score)
        without_blocks = Partition(subsets, blocks=[], block_count=1)
        if not 0 < len(subsets) < _SUFFICIENT_SPLIT_COUNT or _has_influences(score):
            return without_blocks
        unit_keys = np.random.default_rng(self.seed).permutation(len(self._unit_sizes))
        keys = unit_keys[self._unit_indices]
        unit_ranks = [np.unique(keys[indices], return_inverse=True)[1] for indices in subsets]
        min_unit_count = min(1 + int(ranks.max()) for ranks in unit_ranks)
        block_count = min(math.ceil(_TOTAL_BLOCK_COUNT / len(subsets)), min_unit_count)
        blocks = [ranks % block_count for ranks in unit_ranks]
        if len(subsets) > 1:
            for indices, subset_blocks in zip(subsets, blocks, strict=True):
                for block in range(block_count):
                    if not self._has_every_class(score, indices[subset_blocks != block]):
                        return without_blocks
        return Partition(subsets, blocks, block_count)

    def _prepare_inputs(
        self, score: Score, predictions: np.ndarray, probabilities: Any, *, is_external: list[bool]
    ) -> tuple[np.ndarray, _StubEstimator]:
        """Convert the targets and some settings' predictions to the form that `score` takes."""
        if self.classes is None or score.target_kind == "numbers":
            return self._prepare_regression_inputs(score, predictions)
        y = self.y[:, 0].astype(int)
        predictions = predictions[..., 0].astype(int)
        if score.required_output == "probabilities":
            probabilities = _clip_probabilities(probabilities)
        if score.is_ranking or score.required_output == "ranks":
            rounded = probabilities.round(_PROBABILITY_DECIMALS)
            rounded[is_external] = probabilities[is_external]
            probabilities = rounded

        if self._is_one_against_rest(score):
            y = (y == self.positive_index).astype(int)
            predictions = (predictions == self.positive_index).astype(int)
            if probabilities is not None:
                positive = probabilities[..., self.positive_index]
                probabilities = np.stack([1 - positive, positive], axis=-1)
            return y, _StubEstimator(np.arange(2), predictions, probabilities)
        if score.standard_name is not None:
            return y, _StubEstimator(np.arange(len(self.classes)), predictions, probabilities)
        labels = np.array(self.classes.tolist())  # A scorer object may refer to labels.
        return labels[y], _StubEstimator(labels, labels[predictions], probabilities)

    def _prepare_regression_inputs(
        self, score: Score, predictions: np.ndarray
    ) -> tuple[np.ndarray, _StubEstimator]:
        y = self.y
        if self.classes is not None:
            if self.classes.dtype.kind not in "biuf":
                raise ValueError("it measures numbers, and y holds labels.")
            class_values = self.classes.astype(float)
            y = class_values[y.astype(int)]
            predictions = class_values[predictions.astype(int)]
        if score.standard_name is None and y.shape[1] == 1:
            y = y[:, 0]
            predictions = predictions[..., 0]
        return y, _StubEstimator(classes_=None, predictions=predictions, probabilities=None)

    @np.errstate(all="ignore")
    def _compute_closed_form(
        self, score: Score, y: np.ndarray, stub: _StubEstimator, partition: Partition, with_se: bool
    ) -> tuple[np.ndarray, Any]:
        """Return the scores `(settings,)`, and the rows' influences `(settings, m)` or None.

        A score is not finite if it has no closed form, or divides by zero. The scorer defines it.
        """
        if score.standard_name == "roc_auc":
            positive = stub.probabilities[..., -1]
            return compute_mean_auc(y, positive, partition.subsets, with_influence=with_se)
        if score.standard_name not in INFLUENCES:
            return np.full(len(stub.predictions), np.nan), None
        influence = INFLUENCES[score.standard_name](y, stub.predictions, stub.probabilities)
        return influence.mean(axis=1), influence

    @np.errstate(all="ignore")
    def _call_scorer(
        self,
        score: Score,
        y: np.ndarray,
        stub: _StubEstimator,
        partition: Partition,
        *,
        with_se: bool,
    ) -> tuple[Any, Any, str]:
        """Return one setting's score, its deviations, and scikit-learn's error or warning."""

        def compute_score(rows: np.ndarray) -> float:
            return score.scorer(stub, rows, y[rows])

        value = np.nan
        deviations: Any = np.nan
        config = sklearn.config_context(skip_parameter_validation=True, array_api_dispatch=False)
        with config, warnings.catch_warnings(record=True, action="always") as caught:
            try:
                values = np.array([compute_score(rows) for rows in partition.subsets], float)
                value = values.mean()
                if with_se and not _has_influences(score):
                    deviations = self._compute_block_deviations(compute_score, partition, values)
            except ValueError as error:
                summary = "There is none" if np.isnan(value) else "It has no standard error"
                return value, np.nan, f"{summary}, as scikit-learn says: {error}"
        warning = ""
        if with_se and caught:
            warning = f"scikit-learn warns: {caught[0].message}"
        elif with_se and not np.isfinite(deviations).all():
            warning = "It has no standard error."
        return value, deviations if np.isfinite(value) else np.nan, warning

    @np.errstate(all="ignore")
    def _compute_unit_deviations(self, influence: np.ndarray) -> np.ndarray:
        """Compute the jackknife deviations `(settings, units)` from `influence` `(settings, m)`."""
        unit_totals = totals(self._unit_indices[None], influence, len(self._unit_sizes))
        _, deviations = compute_jackknife(unit_totals.T, self._unit_sizes)
        return deviations.T

    def _compute_block_deviations(
        self, compute: Callable[[np.ndarray], Any], partition: Partition, subset_values: np.ndarray
    ) -> np.ndarray:
        """Compute deviations `(blocks, ...)`, scaled so that the squares sum to the variance.

        `compute` gives a statistic `(...)` of some rows, and `subset_values` that of each subset.
        """
        block_count = partition.block_count
        pseudovalues = np.repeat(subset_values[:, None], block_count, axis=1)
        if block_count > 1:
            for subset_index, indices in enumerate(partition.subsets):
                blocks = partition.blocks[subset_index]
                remainders = (indices[blocks != block] for block in range(block_count))
                values = np.array([compute(rows) for rows in remainders])
                pseudovalues[subset_index] += (block_count - 1) * (values.mean(axis=0) - values)
        pseudovalues = np.concatenate(pseudovalues)
        deviations = pseudovalues - pseudovalues.mean(axis=0)
        degrees_of_freedom = np.float64(len(deviations) - 1)
        deviations /= np.sqrt(len(deviations) * degrees_of_freedom)
        if len(partition.subsets) > 1:
            # Splits that hold out the same rows again are no new evidence.
            deviations *= np.sqrt(self.repeat_count) * (1 + _STUDENT_TERM / degrees_of_freedom)
        return deviations


def _has_influences(score: Score) -> bool:
    return score.standard_name == "roc_auc" or score.standard_name in INFLUENCES


def _clip_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Clip and renormalise each setting with estimates outside [0, 1], as least squares gives."""
    is_outside = (probabilities.min(axis=(1, 2)) < 0) | (probabilities.max(axis=(1, 2)) > 1)
    if not is_outside.any():
        return probabilities
    clipped = np.clip(probabilities, 0, 1)
    clipped[is_outside] /= clipped[is_outside].sum(axis=2, keepdims=True)
    return clipped
