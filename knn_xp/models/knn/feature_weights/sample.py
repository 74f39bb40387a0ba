"""The rows that weights are learned from: standardised, bounded in number, in a canonical order."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, gather, take_rows
from knn_xp.models.training import Training

# More targets or classes are projected at random to this many, which keeps the squared loss
# in expectation.
_MAX_TARGETS = 32
# Under absolute loss, this fraction of the targets is clipped at each end.
_CLIPPED_FRACTION = 0.05


class Sample(NamedTuple):
    """Rows of a batch of training sets. Any array may have a batch of 1."""

    X: Array
    """`(batch, n, p)`, standardised."""
    targets: Array
    """`(batch, n, width)`, with weighted means of 0 and a total variance of 1, or all 0."""
    weights: Array
    """`(batch, n, 1)`, with a mean of 1."""
    groups: Array
    """`(batch, n, 1)`, or None. Rows with the same value may not predict each other."""

    def take_rows(self, indices: Array) -> "Sample":
        """Return the rows at `indices` `(batch | 1, count)`."""
        return Sample(*(None if array is None else gather(array, indices) for array in self))

    def slice_rows(self, rows: slice) -> "Sample":
        return Sample(*(None if array is None else array[:, rows, :] for array in self))

    def count_effective_rows(self, ctx: Context) -> Array:
        """Return Kish's effective sample size `(batch, 1)`."""
        xp = ctx.xp
        square_sums = xp.sum(self.weights**2, axis=1)
        return xp.maximum(
            _divide_by_scales(xp.sum(self.weights, axis=1) ** 2, square_sums, ctx), 1.0
        )


def create_sample(data: Training, standardised_rows: Array, ctx: Context) -> Sample:
    """Return all rows of `data` in their order, with `standardised_rows` in place of `data.X`."""
    xp = ctx.xp
    n = data.X.shape[1]
    weights = ctx.zeros((1, n, 1)) + 1
    if data.weights is not None:
        weights = float64(data.weights)[..., None]
        weights = _divide_by_scales(weights, xp.max(weights, axis=1, keepdims=True), ctx)
        weights = _divide_by_scales(weights, xp.mean(weights, axis=1, keepdims=True), ctx)
    groups = None if data.groups is None else data.groups[..., None]
    targets = _standardise_targets(_encode_targets(data, ctx), weights, data, ctx)
    return Sample(standardised_rows, targets, weights, groups)


def shuffle_sample(sample: Sample, max_row_count: int, ctx: Context) -> Sample:
    """Return at most `max_row_count` rows, in a pseudo-random order that ignores their indices.

    Rows are sorted by a generic linear combination of their values, so only equal rows tie.
    """
    generator = np.random.default_rng(0)
    keys = 0.0
    for array in (sample.X, sample.targets, sample.weights):
        keys = keys + array @ ctx.asarray(generator.standard_normal(array.shape[2]))
    order = ctx.xp.argsort(keys, axis=1)
    ranks = np.random.default_rng(1).permutation(order.shape[1])[:max_row_count]
    return sample.take_rows(ctx.xp.take(order, ctx.asarray(ranks), axis=1))


def _encode_targets(data: Training, ctx: Context) -> Array:
    """Return values `(batch, n, width)` whose squared error is proportional to the loss.

    For classes, that loss is the Brier score.
    """
    if data.width <= _MAX_TARGETS:
        targets = data.targets(ctx)
        is_binary = data.classes is not None and data.width == 2
        return targets[..., 1:] if is_binary else targets
    codes = ctx.asarray(np.random.default_rng(2).standard_normal((data.width, _MAX_TARGETS)))
    if data.classes is None:
        return (data.y - ctx.xp.min(data.y, axis=1, keepdims=True)) @ codes
    return take_rows(codes, data.y[..., 0])


def _standardise_targets(targets: Array, weights: Array, data: Training, ctx: Context) -> Array:
    """All targets share one scale, as they do in the loss. A constant one becomes exactly 0."""
    xp = ctx.xp
    n = targets.shape[1]
    is_used = weights > 0
    minima = xp.min(xp.where(is_used, targets, math.inf), axis=1, keepdims=True)
    targets = xp.where(is_used, targets / 2 - minima / 2, 0.0)
    if data.loss.name == "absolute":
        ordered = xp.sort(targets, axis=1, stable=False)
        clipped_count = int(_CLIPPED_FRACTION * n)
        lower = ordered[:, clipped_count, None, :]
        upper = ordered[:, n - 1 - clipped_count, None, :]
        targets = xp.minimum(xp.maximum(targets, lower), upper) - lower

    # In units of the range, the squares neither overflow nor underflow.
    targets = _divide_by_scales(targets, xp.max(targets, axis=(1, 2), keepdims=True), ctx)
    targets = targets - xp.mean(weights * targets, axis=1, keepdims=True)
    variances = xp.sum(weights * targets**2, axis=(1, 2), keepdims=True) / n
    return _divide_by_scales(targets, xp.sqrt(variances), ctx)


def _divide_by_scales(values: Array, scales: Array, ctx: Context) -> Array:
    """Return `values / scales`, where a scale of 0 counts as 1."""
    return values / ctx.xp.where(scales > 0, scales, 1.0)
