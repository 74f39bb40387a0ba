"""The fit of `Polynomial`, `Linear` and `Ridge`, and its shortcuts for held-out rows."""

from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import gather
from knn_xp.linalg.graded import GradedBasis
from knn_xp.linalg.polynomials import PolynomialBasis
from knn_xp.models.base import Model
from knn_xp.models.fixed_basis import Terms, merge_terms
from knn_xp.models.linear.downdate import can_downdate, downdate_projection, sum_target_squares
from knn_xp.models.linear.nested import factorise_terms, fit_nested
from knn_xp.models.linear.projection import PartEvaluator, Projection, ProjectionFit
from knn_xp.models.linear.unit_leverage import (
    compute_unit_leverage_errors,
    find_unit_leverage_rows,
    supports_unit_leverage_errors,
)
from knn_xp.models.plan import record_fallback, record_plan, should_use
from knn_xp.models.protocol import Estimate, FoldEstimator, train_on_rows
from knn_xp.models.training import Training

DOWNDATE_PLAN = "linear.folds.downdate"

# The relative difference within which a refit confirms the error of a row of leverage 1.
_REFIT_TOLERANCE = 1e-6


class PolynomialFit(ProjectionFit):
    """Polynomials on each setting's `terms`. Folds and rows of leverage 1 seldom need a refit."""

    def __init__(
        self, model: Model, data: Training, parts: list[Projection], terms: list[Terms]
    ) -> None:
        super().__init__(model, data, parts)
        self.terms = terms
        self._unpenalised_fits: dict[Terms, Projection] = {}
        self._unit_leverage_masks: dict[Terms, Array] = {}

    def compute_coefficients(self, ctx: Context) -> Array:
        """Return `(batch, settings, terms, outputs)`, as `CoefficientFit` defines it."""
        coefficient_count = merge_terms(self.terms).coefficient_count
        arrays_by_part = [[_convert_to_raw(part, coefficient_count)] for part in self.parts]
        (coefficients,) = self._join_parts(arrays_by_part, ctx)
        return ctx.xp.permute_dims(coefficients, (0, 2, 1, 3))

    def compute_combination_variance(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """See `SmootherFit`."""
        arrays_by_part = [
            [part.compute_variance(part.compute_columns(queries) @ weights.T)]
            for part in self.parts
        ]
        return self._join_parts(arrays_by_part, ctx)[0]

    def sum_combination_covariances(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """See `SmootherFit`."""
        sums: dict[int, Array] = {}
        for part in self.parts:
            columns = part.compute_columns(queries) @ weights.T
            sums |= dict(zip(part.settings, part.iterate_covariance_sums(columns), strict=True))
        return ctx.xp.stack([sums[setting] for setting in sorted(sums)])

    def exclude_rows(
        self, rows: np.ndarray, with_full_fit: bool, ctx: Context
    ) -> FoldEstimator | None:
        if not should_use(DOWNDATE_PLAN) or self._target_squares is None:
            return None
        fold_rows = ctx.asarray(rows)
        downdated_parts: dict[int, Projection] = {}
        for part, target_squares in zip(self.parts, self._target_squares, strict=True):
            downdated = downdate_projection(part, self.data, fold_rows, target_squares, ctx)
            if downdated is None:
                record_fallback(DOWNDATE_PLAN, ctx)
                return None
            downdated_parts[part.settings[0]] = downdated
        record_plan(DOWNDATE_PLAN, ctx)
        evaluate = partial(_evaluate_downdated_part, downdated_parts, with_full_fit)
        return partial(self._estimate_folds, evaluate)

    def _estimate_folds(
        self, evaluate: PartEvaluator, queries: Array, ctx: Context
    ) -> tuple[Estimate, Estimate | None]:
        fold_values, *full_values = self._evaluate_in_tiles(evaluate, queries, ctx)
        return Estimate(fold_values), Estimate(full_values[0]) if full_values else None

    @cached_property
    def _target_squares(self) -> list[Array] | None:
        """`sum_target_squares` of each part, or None unless every part can be downdated."""
        if not all(map(can_downdate, self.parts)):
            return None
        return [sum_target_squares(part, self.data) for part in self.parts]

    def _fill_nan_errors(self, part: Projection, errors: Array, rows: slice, y: Array) -> Array:
        """Fill in the errors of rows of leverage 1."""
        ctx = part.design.ctx
        xp = ctx.xp
        part_terms = [self.terms[setting] for setting in part.settings]
        has_nan = to_host(xp.any(xp.isnan(errors), axis=(0, 1, 3)))
        positions = {
            part_terms[position]: position
            for position in np.flatnonzero(has_nan).tolist()
            if part_terms[position].degree > 0
        }
        for terms, position in positions.items():
            if isinstance(part.squared_norms, float):  # The part has no penalty.
                fit = unpenalised = part.select_setting(position)
            else:
                fit = part
                unpenalised = self._get_unpenalised_fit(terms, ctx)
            if not supports_unit_leverage_errors(unpenalised):
                continue
            has_unit_leverage = self._get_unit_leverage_mask(unpenalised, terms)
            new_errors = compute_unit_leverage_errors(fit, unpenalised, has_unit_leverage, rows)
            # Settings with equal terms are adjacent.
            start = part_terms.index(terms)
            settings = slice(start, start + part_terms.count(terms))
            is_nan = xp.isnan(errors[..., settings, :])
            new_errors = xp.where(is_nan, new_errors, xp.nan)
            if terms.degree > 1 and not bool(xp.all(xp.isnan(new_errors))):
                is_verified = self._verify_errors(fit, new_errors, rows, y)
                new_errors = xp.where(is_verified, new_errors, xp.nan)
            errors[..., settings, :] = xp.where(is_nan, new_errors, errors[..., settings, :])
        return errors

    def _verify_errors(self, part: Projection, errors: Array, rows: slice, y: Array) -> Array:
        """Return whether a refit agrees with the largest of `errors`, `(batch, 1, settings, 1)`.

        Raw coefficients of high powers can cancel so much that neither finds the minimum norm.
        """
        ctx = part.design.ctx
        xp = ctx.xp
        row_errors = xp.max(xp.where(xp.isnan(errors), -1.0, abs(errors)), axis=(2, 3))
        worst_position = xp.argmax(row_errors, axis=1)[:, None]
        worst_row = worst_position + rows.start
        positions = ctx.arange(self.data.X.shape[1] - 1)
        other_rows = positions + xp.astype(positions >= worst_row, positions.dtype)
        estimate_refit = train_on_rows(self.model, self.data, other_rows, ctx)
        refit_values = estimate_refit(gather(self.data.X, worst_row)).values
        refit_values = xp.take(refit_values, ctx.asarray(part.settings), axis=2)
        worst_errors = gather(errors, worst_position)
        differences = gather(y, worst_position) - refit_values - worst_errors
        tolerance = _REFIT_TOLERANCE * xp.max(abs(worst_errors), axis=3, keepdims=True)
        return xp.max(abs(differences), axis=3, keepdims=True) <= tolerance

    def _get_unpenalised_fit(self, terms: Terms, ctx: Context) -> Projection:
        if terms not in self._unpenalised_fits:
            (self._unpenalised_fits[terms],) = fit_nested(self.data, {0: terms}, ctx)
        return self._unpenalised_fits[terms]

    def _get_unit_leverage_mask(self, unpenalised: Projection, terms: Terms) -> Array:
        """Return the rows `(batch, n)` on which the rank of `unpenalised` depends."""
        if terms not in self._unit_leverage_masks:
            compute_rank = partial(self._compute_rank, terms, unpenalised.design.ctx)
            self._unit_leverage_masks[terms] = find_unit_leverage_rows(unpenalised, compute_rank)
        return self._unit_leverage_masks[terms]

    def _compute_rank(self, terms: Terms, ctx: Context, X: Array) -> Array:
        """Return the rank `(batch,)` of `terms` at the rows `X`, with the training weights."""
        xp = ctx.xp
        X = X[:, :, : terms.feature_count]
        # A dummy column that has lost its only row adds no rank, and would take most of the time.
        if terms.intercept:
            adds_rank = xp.any(X[:, :1, :] != X, axis=(0, 1))
        else:
            adds_rank = xp.any(xp.astype(X, xp.bool), axis=(0, 1))
        is_first = ctx.arange(X.shape[2]) == 0
        X = xp.take(X, xp.nonzero(adds_rank | is_first)[0], axis=2)
        terms = terms._replace(feature_count=X.shape[2])
        factorised = factorise_terms(replace(self.data, X=X), terms, ctx)
        return xp.count_nonzero(factorised.factorisation.is_kept, axis=1)


def _convert_to_raw(part: Projection, coefficient_count: int) -> Array:
    """Return the raw coefficients `(batch, coefficient_count, settings, outputs)` of `part`."""
    ctx = part.design.ctx
    xp = ctx.xp
    slopes = cast(PolynomialBasis | GradedBasis, part.design.basis).to_raw_slopes(part.coef)
    batch, _, slope_count = slopes.shape
    shape = (len(part.settings), part.coordinates.shape[2])
    coefficients = ctx.zeros((batch, coefficient_count, *shape))
    origin = ctx.zeros((1, 1, part.design.X.shape[2]))
    coefficients[:, :1, ...] = part.compute_values(part.compute_columns(origin))
    coefficients[:, 1 : 1 + slope_count, ...] = xp.reshape(slopes.mT, (batch, slope_count, *shape))
    return coefficients


def _evaluate_downdated_part(
    downdated_parts: dict[int, Projection], with_full_fit: bool, part: Projection, columns: Array
) -> list[Array]:
    """Return the values of `part` without each fold, and perhaps with all rows.

    `downdated_parts` is keyed by each part's first setting.
    """
    fold_values = downdated_parts[part.settings[0]].compute_values(columns)
    return [fold_values, part.compute_values(columns)] if with_full_fit else [fold_values]
