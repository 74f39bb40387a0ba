"""Intervals and sets for a `FittedModel`, which imports this module and so is annotated `Any`.

The fits and their predictions stay on the device. The calibration of each member is on the host.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import members
from knn_xp.backend.scalars import real_number
from knn_xp.models.conformal.calibration import Calibration, create_calibration
from knn_xp.models.conformal.features import FeatureReader, Features
from knn_xp.models.conformal.held_out import iterate_samples
from knn_xp.models.protocol import Fit


def calibrate_members(fitted: Any, candidates: list[Any], ctx: Context) -> list[Calibration]:
    """Cross-validate `fitted`, and return a calibration for each member of its batch."""
    model = fitted.model
    data = fitted.data
    reader = FeatureReader.from_model(model)
    calibrations = []
    for sample in iterate_samples(fitted, candidates, ctx):
        index = sample.member_index
        features = reader.read_rows(model, members(data.X, slice(index, index + 1)), ctx)
        calibrations.append(create_calibration(sample, features, reader, data.loss))
    return calibrations


def predict_interval(fitted: Any, queries: Any, level: float) -> tuple[Array, Array]:
    """Implement `FittedModel.predict_interval`."""
    level = _check_level(level)
    if fitted.classes is not None:
        raise ValueError(
            "predict_interval needs a numeric target, but this fit classifies; use predict_set."
        )
    target_count = fitted.data.width
    bounds = fitted.map_queries(
        queries,
        partial(_compute_bounds, level=level),
        width=2 * target_count,
        member_arguments=fitted.calibrate().calibrations,
    )
    if target_count == 1:
        return bounds[..., 0], bounds[..., 1]
    return bounds[..., :target_count], bounds[..., target_count:]


def predict_set(fitted: Any, queries: Any, level: float, allow_empty: bool) -> Array:
    """Implement `FittedModel.predict_set`."""
    level = _check_level(level)
    if fitted.classes is None:
        raise ValueError(
            "predict_set needs classes; fit with loss='zero_one', or use predict_interval."
        )
    indicators = fitted.map_queries(
        queries,
        partial(_compute_indicators, level=level, allow_empty=allow_empty),
        by_class=True,
        member_arguments=fitted.calibrate().calibrations,
    )
    return indicators > 0


def _check_level(level: Any) -> float:
    level = real_number("level", level)
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must be between 0 and 1, exclusive; use 0.9 for 90%.")
    return level


def _compute_bounds(
    fit: Fit, queries: Array, ctx: Context, calibrations: Sequence[Calibration], *, level: float
) -> Array:
    """Return `(batch, m, settings, 2 * targets)`: the lower bounds, and then the upper ones."""
    predictions = fit.estimate(queries, ctx).values
    half_widths = [
        calibration.compute_half_widths(features, values, level)
        for calibration, features, values in _iterate_members(
            fit, queries, predictions, calibrations, ctx
        )
    ]
    offsets = ctx.asarray(np.stack(half_widths))
    return ctx.xp.concat([predictions - offsets, predictions + offsets], axis=3)


def _compute_indicators(
    fit: Fit,
    queries: Array,
    ctx: Context,
    calibrations: Sequence[Calibration],
    *,
    level: float,
    allow_empty: bool,
) -> Array:
    """Return `(batch, m, settings, classes)`: 1.0 for the classes in the sets, else 0.0."""
    estimate = fit.estimate(queries, replace(ctx, optional_scores="ranks"))
    probabilities = estimate.values if estimate.scores is None else estimate.scores
    margins = [
        calibration.compute_margins(features, values, level)
        for calibration, features, values in _iterate_members(
            fit, queries, probabilities, calibrations, ctx
        )
    ]
    is_included = np.stack(margins) >= 0
    if not allow_empty:
        is_predicted = to_host(estimate.compute_predictions(fit.data, ctx)) == np.arange(
            fit.data.width
        )
        is_included |= is_predicted & ~is_included.any(axis=3, keepdims=True)
    return ctx.asarray(is_included.astype(float))


def _iterate_members(
    fit: Fit, queries: Array, estimates: Array, calibrations: Sequence[Calibration], ctx: Context
) -> Iterator[tuple[Calibration, Features, np.ndarray]]:
    """Yield each member's calibration, queries and part of `estimates` `(batch, m, ...)`.

    A single calibration, like a batch of one, is shared by every member.
    """
    for index, values in enumerate(to_host(estimates)):
        calibration = calibrations[index % len(calibrations)]
        member_queries = members(queries, slice(index, index + 1))
        yield calibration, calibration.reader.read_rows(fit.model, member_queries, ctx), values
