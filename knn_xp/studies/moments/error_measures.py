"""The measures that split a fit's mse into approximation error and estimation error.

Both follow from a replicate's test error and the best member of its basis, once the study has run.
A model that is averaged through moments records a provisional estimation error in place of its test
error, since the moments keep improving after the replicate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.models import Fit, Model, Training
from knn_xp.models.fixed_basis import list_basis_terms
from knn_xp.studies.decompositions.base import Decomposition
from knn_xp.studies.decompositions.squared import Squared
from knn_xp.studies.moments import averaging as limits
from knn_xp.studies.moments.averaging import Averaging
from knn_xp.studies.moments.best_coefficients import fit_best_members
from knn_xp.studies.moments.coordinates import AveragedModel
from knn_xp.studies.moments.estimator import MOMENT_SLOT_COUNT, Moments
from knn_xp.studies.moments.terms import ModelTerms, find_best_members

SPLIT_MEASURES = ("approximation_error", "estimation_error")
# The provisional best member is found from the points of this many replicates.
_PROVISIONAL_REPLICATES = 512


class CompletedRecords(NamedTuple):
    values: np.ndarray
    """`(replicates, recorded measures, settings)`."""
    deviations: dict[str, np.ndarray]
    """By measure, rows `(any, settings)` for the error that all replicates have in common."""


@dataclass(frozen=True)
class ErrorMeasures:
    """What completes the records of a study that has a model with a fixed basis."""

    recorded: tuple[str, ...]
    provisional_best: dict[int, np.ndarray]
    """By the index of an averaged model, the d `(terms, settings)` of its best members."""
    approximation_errors: np.ndarray
    """`(settings,)`, for a study at given points. NaN marks a model without a fixed basis."""
    noise: float = 0.0
    """For a study at given points, the mean variance of the noise."""

    @classmethod
    def from_averaging(
        cls, recorded: tuple[str, ...], averaging: Averaging, setting_count: int, ctx: Context
    ) -> Self:
        moments = []
        for estimator in averaging.estimators:
            set_count = estimator.schedule.count_sets(_PROVISIONAL_REPLICATES)
            sums = estimator.sum_sets(range(set_count), ctx).sum(axis=0, keepdims=True)
            moments.append(Moments.from_sums(sums, estimator.size))
        provisional_best = {
            index: find_best_members(model, moments[model.estimator_index])[0]
            for index, model in averaging.models.items()
        }
        return cls(recorded, provisional_best, np.full(setting_count, np.nan))

    @classmethod
    def from_points(
        cls,
        recorded: tuple[str, ...],
        models: Sequence[Model],
        points: np.ndarray,
        decomposition: Decomposition,
        ctx: Context,
    ) -> Self:
        """Each best member is the least-squares fit to the truth at `points`."""
        assert isinstance(decomposition, Squared)
        host_ctx = ctx.on_host()
        data = Training(points[None], decomposition.truth[None, :, None])
        errors = []
        for model in models:
            terms_list = list_basis_terms(model, points.shape[1])
            if terms_list is None:
                errors.append(np.full(len(model.values), np.nan))
                continue
            estimate = fit_best_members(terms_list, data, host_ctx).estimate(data.X, host_ctx)
            errors.append(estimate.compute_losses(data, data.y, host_ctx)[0].mean(axis=0))
        return cls(recorded, {}, np.concatenate(errors), float(decomposition.noise.mean()))

    def compute_provisional_errors(self, model: AveragedModel, fit: Fit, ctx: Context) -> Array:
        """Return what `fit` records as its test error, `(replicates, settings)`."""
        coordinates, _ = model.compute_coordinates(fit, ctx)
        errors = coordinates - ctx.asarray(self.provisional_best[model.index])
        return ctx.xp.sum(errors * errors, axis=1)

    def complete_records(
        self,
        records: np.ndarray,
        averaged_terms: list[tuple[AveragedModel, ModelTerms]],
        noise_rows: np.ndarray | None,
    ) -> CompletedRecords:
        """Fill in the test errors of the averaged models, and the measures that split them."""
        recorded_errors = records[:, self.recorded.index("test_error")]
        test_errors = recorded_errors.copy()
        approximation = self.approximation_errors.copy()
        estimation = np.maximum(test_errors - self.noise - approximation, 0.0)
        moment_deviations = np.zeros((2, MOMENT_SLOT_COUNT, len(approximation)))
        noise_deviations = np.zeros(
            (0 if noise_rows is None else len(noise_rows), len(approximation))
        )

        for model, terms in averaged_terms:
            assert noise_rows is not None
            settings = model.settings
            provisional = recorded_errors[:, settings]
            approximation_rows = terms.jackknife_moments(terms.approximation_errors)
            ratios = terms.compute_estimation_ratios(self.provisional_best[model.index])
            ratio_rows = terms.jackknife_moments(ratios)
            approximation[settings] = np.maximum(approximation_rows[0], 0.0)
            estimation[:, settings] = np.maximum(ratio_rows[0], 0.0) * provisional
            least_errors = noise_rows[0, settings] + approximation[settings]
            test_errors[:, settings] = least_errors + estimation[:, settings]
            moment_deviations[0, :, settings] = approximation_rows[1:]
            moment_deviations[1, :, settings] = ratio_rows[1:] * provisional.mean(axis=0)
            noise_deviations[1:, settings] = noise_rows[1:, settings]

        completed = records.copy()
        columns = dict(zip(SPLIT_MEASURES, (approximation, estimation), strict=True))
        for name, values in (columns | {"test_error": test_errors}).items():
            if name in self.recorded:
                completed[:, self.recorded.index(name)] = values
        deviations = dict(zip(SPLIT_MEASURES, moment_deviations, strict=True))
        deviations["test_error"] = np.vstack([moment_deviations.sum(axis=0), noise_deviations])
        return CompletedRecords(completed, deviations)


def check_split_measures(name: str, models: Sequence[Model], p: int, loss_name: str) -> None:
    """Raise `ValueError` unless the measure `name` is defined for some of `models`."""
    if loss_name != "squared":
        raise ValueError(
            f"measures={name!r} splits the squared error, and loss is {loss_name!r}; use "
            "loss='squared', or drop that measure."
        )
    if all(list_basis_terms(model, p) is None for model in models):
        raise ValueError(
            f"measures={name!r} needs a model with a fixed basis, such as Linear, Polynomial, "
            f"Ridge or Lasso, and the study has only {', '.join(model.label for model in models)}."
        )


def check_averaged_models(
    name: str, models: Sequence[Model], p: int, averaging: Averaging | None
) -> None:
    """Raise `ValueError` if a fixed basis is too large for the measure `name` over a law."""
    for index, model in enumerate(models):
        is_averaged = averaging is not None and index in averaging.models
        if not is_averaged and list_basis_terms(model, p) is not None:
            raise ValueError(
                f"measures={name!r} needs the moments of the basis of {model.label}, which "
                f"exceeds a limit: {limits.MAX_TERMS:,} terms and {limits.MAX_COORDINATES:,} "
                f"terms times settings, or with estimated moments {limits.MAX_ESTIMATED_TERMS} "
                f"terms and {limits.MAX_PRODUCTS:,} squared terms times settings. Use fewer, or "
                "give the points in at=."
            )
