"""A polynomial fit to features that were standardised with its training rows' statistics."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.linalg.polynomials import PolynomialBasis
from knn_xp.linalg.standardisation import compute_column_moments, subtract_mean
from knn_xp.models.base import Model
from knn_xp.models.fixed_basis import merge_terms
from knn_xp.models.linear.fit import PolynomialFit
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.training import Training


class StandardisedFit(Fit):
    """What `train` gives on standardised `data`. A held-out row needs a whole refit."""

    def __init__(
        self,
        model: Model,
        data: Training,
        train: Callable[[Training, Context], PolynomialFit],
        ctx: Context,
    ) -> None:
        super().__init__(model, data)
        self._moments = compute_column_moments(data.X, data.weights, ctx)
        self._inverse_deviations = self._moments.compute_inverse_deviations(ctx)
        X = self._standardise_rows(data.X, data.weights)
        self._fit = train(replace(data, X=X, size=None, in_range=False), ctx)

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        return self._fit.estimate(self._standardise_rows(queries), ctx)

    def effective_parameters(self, ctx: Context) -> np.ndarray:
        return self._fit.effective_parameters(ctx)

    def compute_coefficients(self, ctx: Context) -> Array:
        """Return `(batch, settings, terms, outputs)`, as `CoefficientFit` defines it."""
        xp = ctx.xp
        deviations = self._moments.standard_deviation
        powers = PolynomialBasis(
            degree=merge_terms(self._fit.terms).degree,
            has_intercept=True,
            is_chebyshev=False,
            centre=self._moments.mean + self._moments.mean_correction,
            scale=xp.where(deviations > 0, deviations, 1.0),
            resolution=xp.zeros_like(deviations),
            ctx=ctx,
        )
        coef = self._fit.compute_coefficients(ctx).mT
        rows = xp.reshape(coef, (coef.shape[0], -1, coef.shape[3]))
        if powers.degree > 1:
            rows = rows @ powers.expand_terms(powers.centre / powers.scale)
        else:
            rows = powers.to_monomials(rows)
        return xp.reshape(powers.to_raw_units(rows), coef.shape).mT

    def compute_combination_variance(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """See `SmootherFit`."""
        return self._fit.compute_combination_variance(self._standardise_rows(queries), weights, ctx)

    def sum_combination_covariances(self, queries: Array, weights: Array, ctx: Context) -> Array:
        """See `SmootherFit`."""
        return self._fit.sum_combination_covariances(self._standardise_rows(queries), weights, ctx)

    def _standardise_rows(self, X: Array, weights: Array = None) -> Array:
        """A column that was constant in training becomes zeros."""
        standardised = subtract_mean(X, self._moments.mean, weights)
        standardised -= self._moments.mean_correction[:, None, :]
        standardised *= self._inverse_deviations[:, None, :]
        return standardised
