"""Classes and functions as a user would write them. Stored pickles name them, so keep the names."""

from dataclasses import dataclass, replace

import numpy as np

import knn_xp as kx
from knn_xp.estimators import KNeighborsRegressor
from knn_xp.models import Estimate, Fit, Model


@dataclass(frozen=True)
class ShrunkMean(Model):
    """The manual's example."""

    factor: tuple = (1.0,)
    parameter = "factor"

    def train(self, data, ctx):
        return ShrunkMeanFit(self, data)


class ShrunkMeanFit(Fit):
    def estimate(self, queries, ctx):
        xp = ctx.xp
        factors = ctx.asarray(self.model.values, xp.float64) + ctx.zeros((*queries.shape[:2], 1))
        mean = xp.mean(self.data.targets(ctx), axis=1)
        return Estimate(factors[..., None] * mean[:, None, None, :])


@dataclass(frozen=True)
class RandomBlend(Model):
    """An unseeded blend of two built-in fits, which training again would not reproduce."""

    k: tuple = (3,)
    parameter = "k"

    def train(self, data, ctx):
        return RandomBlendFit(self, data, ctx)


class RandomBlendFit(Fit):
    def __init__(self, model, data, ctx):
        super().__init__(model, data)
        self.ctx = ctx
        self.fraction = np.random.default_rng().random()
        self.neighbors_fit = kx.KNN(model.k).train(data, ctx)
        self.other_fits = {"linear": [kx.Linear().train(data, ctx)]}

    def estimate(self, queries, ctx):
        neighbors_values = self.neighbors_fit.estimate(queries, ctx).values
        linear_values = self.other_fits["linear"][0].estimate(queries, ctx).values
        return Estimate(self.fraction * neighbors_values + (1 - self.fraction) * linear_values)


@dataclass(frozen=True)
class ShiftedKNN(kx.KNN):
    """A subclass of a built-in model that transforms its data, which must happen only once."""

    shift: float = 0.0

    def train(self, data, ctx):
        return super().train(replace(data, y=data.y + self.shift), ctx)


class OffsetRegressor(KNeighborsRegressor):
    def fit(self, X, y):
        self._offset = float(np.max(y))
        return super().fit(X, y)

    def predict(self, X):
        return super().predict(X) + self._offset


class UnseededRegressor:
    """An external estimator that training again would not reproduce."""

    def fit(self, X, y):
        self.level = np.mean(y) + np.random.default_rng().normal()
        return self

    def predict(self, X):
        return np.full(len(X), self.level)


def compute_truth(X):
    return np.sin(3 * X[:, 0])


def compute_weights(distances):
    return 1 / (1 + distances)


def compute_distance(a, b):
    return float(np.abs(a - b).sum() ** 0.5)


def sample_features(rng, n):
    return rng.exponential(size=(n, 2))


def sample_noise(rng, X):
    return rng.standard_t(5, len(X))
