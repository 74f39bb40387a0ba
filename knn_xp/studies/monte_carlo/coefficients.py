"""The measure "coef": each fit's coefficients and intervals, against the best linear predictor."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

import numpy as np
from scipy.special import stdtrit

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64
from knn_xp.backend.inputs import column_names
from knn_xp.linalg.monomials import list_term_names
from knn_xp.models import Fit, Model, Polynomial, Training
from knn_xp.models.fitted_coefficients import MODELS_WITH_COEFFICIENTS
from knn_xp.models.fixed_basis import CoefficientFit, Terms, list_basis_terms, merge_terms
from knn_xp.models.linear.standard_errors import compute_standard_errors
from knn_xp.models.losses import Loss
from knn_xp.models.tags import unwrap_model
from knn_xp.problems import Problem
from knn_xp.results.coefficient_sums import (
    CONFIDENCE_LEVEL,
    CoefficientSums,
    IntervalSums,
    Moments,
    export_true_coefficients,
)
from knn_xp.studies.monte_carlo.true_coefficients import TrueCoefficientEstimator

# The estimates, standard errors and deviations of one replicate, and their temporary copies.
_BYTES_PER_COEFFICIENT = 96
# The sums of a coefficient, its row of the table, and the copies that merging makes.
_RESULT_BYTES_PER_COEFFICIENT = 1024


@dataclass(frozen=True)
class _MeasuredModel:
    """A model that has coefficients."""

    first_setting: int
    terms_list: list[Terms]
    states_errors: bool
    cov: str | None

    @property
    def coefficient_count(self) -> int:
        return merge_terms(self.terms_list).coefficient_count


class CoefficientMeasure:
    """The true coefficients of a study's models, and the sums that compare fits with them.

    It holds only host arrays, so it can be sent to workers. Models without coefficients are
    skipped.
    """

    def __init__(
        self,
        problem: Problem,
        models: Sequence[Model],
        *,
        n: int,
        p: int,
        loss: Loss,
        seed: int,
        ctx: Context,
    ) -> None:
        if loss.classifies:
            raise ValueError(
                "The measure 'coef' needs one fitted function, and a classifier has one for each "
                "class; for two classes, pass loss='squared' to regress on the labels 0 and 1."
            )
        self._feature_names = column_names(problem.features)
        self._n = n
        self._models = _find_measured_models(models, p)
        value_count = sum(
            len(model.terms_list) * model.coefficient_count for model in self._models.values()
        )
        ctx.on_host().require_room(
            _RESULT_BYTES_PER_COEFFICIENT * value_count,
            f"The sums of {value_count:,} coefficients",
            "use fewer settings",
        )
        # Models with the same terms, such as those that differ in `cov`, share their estimates.
        distinct_terms = {tuple(model.terms_list) for model in self._models.values()}
        estimators = {
            terms: TrueCoefficientEstimator(problem, list(terms), n, seed, ctx)
            for terms in distinct_terms
        }
        self._estimators = {
            index: estimators[tuple(model.terms_list)] for index, model in self._models.items()
        }

    def __contains__(self, model_index: int) -> bool:
        return model_index in self._models

    def create_metadata(self) -> dict[str, Any]:
        """Return the entry of `Result.about` that names each model's terms."""
        term_names = {}
        for model in self._models.values():
            feature_count, degree, _ = merge_terms(model.terms_list)
            names = list_term_names(self._feature_names, feature_count, degree)
            term_names[str(model.first_setting)] = names
        return {"coefficient_terms": term_names}

    def estimate_replicate_bytes(self, model_index: int) -> int:
        """Return the memory that `compute_sums` needs for each replicate, beside the fit."""
        model = self._models.get(model_index)
        if model is None:
            return 0
        count = model.coefficient_count
        byte_count = _BYTES_PER_COEFFICIENT * len(model.terms_list) * count
        if model.states_errors:  # At worst a second factorisation, with its sandwich.
            count = min(count, self._n)
            byte_count += 32 * (self._n + 4 * count) * (count + 2)
        return byte_count

    def compute_sums(
        self, model_index: int, fit: Fit, data: Training, ctx: Context
    ) -> CoefficientSums:
        """Return the host sums of the model's `fit` to the replicates in `data`."""
        xp = ctx.xp
        model = self._models[model_index]
        estimates = _store_by_coefficient(
            cast(CoefficientFit, fit).compute_coefficients(ctx)[..., 0]
        )
        intervals = None
        if model.states_errors:
            errors, rank = compute_standard_errors(fit, data, model.terms_list, model.cov, ctx)
            errors = _store_by_coefficient(errors)
            max_rank = min(model.coefficient_count, self._n - 1)
            half_widths = _get_t_quantiles(rank, self._n, max_rank, ctx)[:, :, None] * errors
            true_values = ctx.asarray(self._estimators[model_index].reference)
            # A comparison with the NaN of a missing standard error is false.
            intervals = IntervalSums(
                standard_errors=Moments.from_values(errors, is_counted=xp.isfinite(errors)),
                covered_count=_count_replicates(abs(estimates - true_values) <= half_widths, ctx),
                rejected_count=_count_replicates(abs(estimates) > half_widths, ctx),
            )
        selected_count = _count_replicates(estimates != 0, ctx)
        sums = CoefficientSums(Moments.from_values(estimates), selected_count, intervals)
        fields = to_host(sums.to_array())
        if not np.isfinite(fields).all():
            raise FloatingPointError("its coefficients hold NaN or infinity, or overflow")
        return CoefficientSums.from_array(fields)

    def export_true_values(
        self, sums_by_model: dict[int, CoefficientSums], ctx: Context
    ) -> dict[str, np.ndarray]:
        """Return entries for `Result.state`, precise enough for the replicates that are summed."""
        true_coefficients = {}
        for model_index, model in self._models.items():
            estimates = sums_by_model[model.first_setting].estimates
            estimator = self._estimators[model_index]
            true_coefficients[model.first_setting] = estimator.refine_values(estimates, ctx)
        return export_true_coefficients(true_coefficients)


def _find_measured_models(models: Sequence[Model], p: int) -> dict[int, _MeasuredModel]:
    """Return the models that have coefficients, by their index in the study."""
    measured_models = {}
    first_settings = list(accumulate((len(model.values) for model in models), initial=0))
    for model_index, model in enumerate(models):
        terms_list = list_basis_terms(model, p)
        if terms_list is None:
            continue
        # A subclass that trains in another way does not have the errors of least squares.
        # Preprocessing changes no least-squares fit that has an intercept.
        inner_model = unwrap_model(model)
        is_least_squares = type(inner_model).train is Polynomial.train
        is_least_squares &= list_basis_terms(inner_model, p) == terms_list
        measured_models[model_index] = _MeasuredModel(
            first_setting=first_settings[model_index],
            terms_list=terms_list,
            states_errors=is_least_squares,
            cov=cast(Polynomial, inner_model).cov if is_least_squares else None,
        )
    if not measured_models:
        labels = ", ".join(model.label for model in models)
        raise ValueError(
            f"The measure 'coef' needs a model with coefficients, and the study has only {labels}; "
            f"add {MODELS_WITH_COEFFICIENTS}."
        )
    return measured_models


def _get_t_quantiles(rank: Array, n: int, max_rank: int, ctx: Context) -> Array:
    """Look up the quantile for each `rank` in a table, which needs no wait for the device."""
    quantiles = stdtrit(n - np.arange(max_rank + 1), (1 + CONFIDENCE_LEVEL) / 2)
    flat_quantiles = ctx.xp.take(ctx.asarray(quantiles), ctx.xp.reshape(rank, (-1,)))
    return ctx.xp.reshape(flat_quantiles, rank.shape)


def _store_by_coefficient(values: Array) -> Array:
    """NumPy is slow along a short last axis, so its inner loops should run over the replicates."""
    return np.asfortranarray(values) if isinstance(values, np.ndarray) else values


def _count_replicates(mask: Array, ctx: Context) -> Array:
    return ctx.xp.sum(float64(mask), axis=0)
