"""A fit's coordinates d on the basis of a `MomentEstimator`, and their sums over replicates."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.models import Fit
from knn_xp.models.fixed_basis import SmootherFit, Terms
from knn_xp.studies.moments.estimator import MomentEstimator


class CoordinateSums(NamedTuple):
    """What one model's fits add to a study. C is the covariance that the noise gives d."""

    model_index: int
    by_row: Array
    """`(rows, terms + 2, settings)`: Σd, Σd'd and Σ trace(C), over each row of replicates."""
    products: Array = None
    """`(settings, terms, terms)`: Σ(dd' + C) over all rows, if the Gram matrix M is estimated."""


@dataclass(frozen=True)
class AveragedModel:
    """A model of a study that is averaged through moments."""

    index: int
    settings: slice
    terms_list: list[Terms]
    estimator_index: int
    estimator: MomentEstimator

    def estimate_bytes(self, has_node_sums: bool) -> int:
        """Return one replicate's memory for its coordinates, beside that for its predictions."""
        size = self.estimator.size
        value_count = 4 * size * len(self.terms_list)
        if not has_node_sums and self.estimator.node_weights is None:
            value_count += 5 * size * size
        return 8 * value_count

    def append_nodes(self, points: Array, centre: np.ndarray, ctx: Context) -> tuple[Array, Array]:
        """Return `points` `(m, p)` followed by the nodes, and their `centre` `(m, 1)` by g."""
        estimator = self.estimator
        all_points = ctx.xp.concat([points, ctx.asarray(estimator.nodes)])
        return all_points, ctx.asarray(np.vstack([centre, estimator.node_values[:, None]]))

    def compute_coordinates(self, fit: Fit, ctx: Context) -> tuple[Array, Array]:
        """Return d `(batch, terms, settings)`, and `Estimate.variance` at the nodes."""
        estimator = self.estimator
        estimate = fit.estimate(ctx.asarray(estimator.nodes[None]), ctx)
        errors = estimate.values[..., 0] - ctx.asarray(estimator.node_values[:, None])
        return ctx.asarray(estimator.interpolation) @ errors, estimate.variance

    def convert_node_sums(self, node_sums: Array, ctx: Context) -> CoordinateSums:
        """Convert the channels of `Squared` at the nodes, which must have `node_weights`."""
        xp = ctx.xp
        coordinates = ctx.asarray(self.estimator.interpolation) @ node_sums[:, 0, ...]
        squares = ctx.asarray(self.estimator.node_weights) @ node_sums[:, 1:, ...]
        parts = [coordinates, squares]
        if squares.shape[1] == 1:  # The noise was sampled.
            parts.append(xp.zeros_like(squares))
        return CoordinateSums(self.index, xp.concat(parts, axis=1))

    def sum_coordinates(
        self, fit: Fit, row_count: int, replicate_count: int, ctx: Context
    ) -> CoordinateSums:
        """Return the sums of `fit`, which may be one fit that all the replicates share."""
        xp = ctx.xp
        estimator = self.estimator
        coordinates, node_variances = self.compute_coordinates(fit, ctx)
        batch, _, setting_count = coordinates.shape
        squares = xp.sum(coordinates * coordinates, axis=1)
        smoother = cast(SmootherFit, fit)
        nodes = ctx.asarray(estimator.nodes[None])
        interpolation = ctx.asarray(estimator.interpolation)

        has_noise = fit.data.variances is not None
        traces = xp.zeros_like(squares)
        if has_noise and estimator.node_weights is not None:
            traces += ctx.asarray(estimator.node_weights) @ node_variances
        elif has_noise:
            variances = smoother.compute_combination_variance(nodes, interpolation, ctx)
            traces += xp.sum(variances, axis=1)

        products = None
        if estimator.whitening is not None:
            by_setting = xp.permute_dims(coordinates, (2, 1, 0))
            by_setting = xp.reshape(xp.reshape(by_setting, (-1,)), by_setting.shape)  # contiguous
            products = by_setting @ by_setting.mT
            if has_noise:
                products += smoother.sum_combination_covariances(nodes, interpolation, ctx)
            products *= replicate_count / batch

        values = xp.concat([coordinates, squares[:, None, :], traces[:, None, :]], axis=1)
        values = xp.broadcast_to(values, (replicate_count, *values.shape[1:]))
        values = xp.reshape(values, (row_count, -1, estimator.size + 2, setting_count))
        return CoordinateSums(self.index, xp.sum(values, axis=1), products)
