"""Calls to the fused kernel, which searches and aggregates without storing neighbour lists."""

from dataclasses import dataclass
from typing import Any, cast

from knn_xp.backend import Array, Context
from knn_xp.kernels.contracts.knn import KNNKernel, KNNRequest
from knn_xp.models.knn.class_weights import compute_class_factors
from knn_xp.models.knn.held_out.metrics import compute_held_out_deviations
from knn_xp.models.knn.interfaces import NeighborSearcher
from knn_xp.search.storage import DenseStorage
from knn_xp.search.unit_vectors import find_zero_rows


@dataclass(frozen=True)
class FusedKNNKernel:
    """A kernel `module` that supports `template`, a request shaped as a workload's are."""

    plan_name: str
    module: KNNKernel
    template: KNNRequest

    def compute(
        self, fit: NeighborSearcher, group_count: int, points: Array, ctx: Context, **fields: Any
    ) -> Array:
        """Return what `KNNRequest` describes, at `points` `(groups | 1, m, p)`, with its `fields`.

        The result is None if the values in the data rule the kernel out.
        """
        xp = ctx.xp
        data = fit.data
        storage = cast(DenseStorage, fit.search_storage)
        group_shape = (group_count, data.batch // group_count)
        _, m, p = points.shape

        def split_into_groups(array: Array) -> Array:
            array = xp.broadcast_to(array, (data.batch, *array.shape[1:]))
            return xp.reshape(array, group_shape + array.shape[1:])

        def arrange_row_values(values: Array | float | None) -> Array:
            if not hasattr(values, "shape"):
                return values
            if fit.permutation is not None:
                values = xp.take(values, fit.permutation, axis=1)
            return split_into_groups(values)

        # If each replicate has its own metric, it needs its own transformed copy of the points.
        has_replicate_points = storage.is_data_dependent and data.X.shape[0] > 1
        if has_replicate_points and 1 < points.shape[0] < data.batch:
            points = xp.broadcast_to(points[:, None, ...], (*group_shape, m, p))
            points = xp.reshape(points, (-1, m, p))

        if self.template.rule.has_point_scales:
            X = data.X
            first_row = fields["first_left_out_row"]
            deviations = compute_held_out_deviations(X, slice(first_row, first_row + m), ctx)
            if deviations is None:
                return None
            points = xp.concat([points, 1 / deviations], axis=2)
        else:
            X = storage.rows
            points = storage.transform.apply(points, ctx, slice(0, X.shape[0]))

        is_cosine = fit.model.distance.name == "cosine"
        if is_cosine and any(find_zero_rows(rows) is not None for rows in (X, points)):
            return None

        if has_replicate_points and group_shape[1] > 1:
            points = split_into_groups(points)
        factors = compute_class_factors(data, fit.model.class_weight, ctx)
        request = self.template._replace(
            X=split_into_groups(X) if X.shape[0] > 1 else X[None, ...],
            y=arrange_row_values(data.y[..., 0]),
            variances=arrange_row_values(data.variances),
            points=points,
            class_factors=None if factors is None else split_into_groups(factors),
            **fields,
        )
        return self.module.compute_sums(request, ctx)
