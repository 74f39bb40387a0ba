"""A fitted model at a user's queries: checks, tiles within the memory budget, and labels.

`fitted` is a `FittedModel`, which imports this module.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import as_batch, members, result_float
from knn_xp.backend.inputs import batch_shape, measured_queries
from knn_xp.backend.libraries import returned
from knn_xp.backend.sparse import row_size, stored_like
from knn_xp.backend.tiles import fill_tiles
from knn_xp.models.labels import decode
from knn_xp.models.protocol import Fit
from knn_xp.models.training import Training

type TileFunction = Callable[..., Array]
"""From a fit, a tile of queries and a context, an array `(batch, m, settings, width)`."""


def predict_tile(fit: Fit, queries: Array, ctx: Context) -> Array:
    return fit.estimate(queries, ctx).compute_predictions(fit.data, ctx)


def estimate_tile(fit: Fit, queries: Array, ctx: Context) -> Array:
    estimate = fit.estimate(queries, replace(ctx, optional_scores="probabilities"))
    return estimate.values if estimate.scores is None else estimate.scores


def evaluate_queries(
    fitted: Any,
    queries: Any,
    function: TileFunction,
    ctx: Context,
    *,
    library: str | None,
    by_class: bool,
    width: int | None,
    member_arguments: Sequence[Any] | None,
) -> Array:
    """Compute `FittedModel.map_queries` for numeric `queries`, as an array of `library`."""
    xp = ctx.xp
    data: Training = fitted.data
    with ctx.active():
        rows, _ = measured_queries(
            queries,
            data.X,
            fitted.columns,
            ctx,
            origin=fitted.origin,
            sparse=True,
            allow_nan=fitted.model.tags.takes_nan,
        )
        leading_shape = batch_shape(X=np.empty((*fitted.batch_shape, 0, 0)), queries=rows)
        dtype = result_float(rows) if data.narrow else xp.float64
        width = width or (data.width if by_class else data.y.shape[-1])
        shape = (*leading_shape, len(fitted.model.values), rows.shape[-2], width)
        ctx.require_room(
            8 * math.prod(shape), f"Predictions of shape {shape}", "ask for fewer at a time"
        )
        if data.batch not in (1, math.prod(leading_shape)):
            member_grid = np.arange(data.batch).reshape(fitted.batch_shape)
            member_indices = np.broadcast_to(member_grid, leading_shape).ravel()
            data = data.taken(member_indices, ctx)
            if member_arguments is not None:
                member_arguments = [member_arguments[index] for index in member_indices.tolist()]

        returns_labels = fitted.classes is not None and not by_class
        if 0 in shape:
            result = ctx.empty(shape, xp.int64 if returns_labels else dtype)
        else:
            rows = as_batch(rows, leading_shape)
            result = ctx.divided(2).run(
                partial(_map_tiles, fitted, data, rows, function, member_arguments, dtype)
            )
            result = xp.reshape(xp.permute_dims(result, (0, 2, 1, 3)), shape)
        if not by_class and width == 1:
            result = result[..., 0]
        if fitted.classes is not None and returns_labels:
            result = decode(fitted.classes, result, ctx)
        return returned(result, library)


def _map_tiles(
    fitted: Any,
    data: Training,
    queries: Array,
    function: TileFunction,
    member_arguments: Sequence[Any] | None,
    dtype: Any,
    ctx: Context,
) -> Array:
    """Return `function` at all `queries`, `(batch, m, settings, width)`, floats as `dtype`."""
    xp = ctx.xp
    query_batch, m, _ = queries.shape
    cost = fitted.model.footprint(data.X.shape[1], row_size(data.X), data.width)
    max_cells = ctx.memory // cost.per_query
    if data.batch > 1 and max_cells >= m:
        max_cells = m * max(1, ctx.memory // (cost.fixed + m * cost.per_query))
    # The latest fit, by the index of its first member. It serves all tiles of its queries.
    latest_fit: dict[int, Fit] = {}

    def compute_tile(batch_slice: slice, rows: slice) -> tuple[Array]:
        start = batch_slice.start
        if start not in latest_fit or latest_fit[start].data.batch > batch_slice.stop - start:
            latest_fit.clear()
            latest_fit[start] = fitted.get_fit(data, batch_slice, ctx)
        tile = stored_like(members(queries, batch_slice)[:, rows, :], data.X)
        arguments = [latest_fit[start], tile, ctx]
        if member_arguments is not None:
            arguments.append(member_arguments[batch_slice if data.batch > 1 else slice(1)])
        result = function(*arguments)
        if xp.isdtype(result.dtype, "real floating"):
            result = xp.astype(result, dtype, copy=False)
        return (result,)

    return fill_tiles(compute_tile, max(data.batch, query_batch), m, max_cells, ctx)[0]
