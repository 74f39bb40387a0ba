"""From partial sums to estimates with standard errors.

Points share a training set, so errors come from recomputing every term on subsets of the groups
of replicates. A subset that keeps c of R replicates differs from the whole by a variance of
(R − c) / c times that of the whole, which gives each deviation its weight. Where the points are
renewed, that gives the errors at the shared points, and the batches give those of the averages.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.tiles import tiles
from knn_xp.results.clustered import ClusteredAverage
from knn_xp.results.records import average_replicates, get_numeric_measure
from knn_xp.results.statistics import BatchAverage, PointAverage, RowAverage, compute_skewness
from knn_xp.studies.decompositions.base import Resamples
from knn_xp.studies.decompositions.squared import Halves, Squared
from knn_xp.studies.moments.coordinates import AveragedModel
from knn_xp.studies.moments.error_measures import CompletedRecords
from knn_xp.studies.moments.estimator import MOMENT_SLOT_COUNT
from knn_xp.studies.moments.terms import (
    ModelTerms,
    average_slots,
    compute_effective_count,
    pad_rows,
)
from knn_xp.studies.monte_carlo.partial_sums import SLOT_COUNT, WEIGHT_KEY, PartialSums
from knn_xp.studies.monte_carlo.study import Study

_HALF_SAMPLE_COUNT = 40
_TILE_VALUES = 2**17
# A value of a tile stands for up to 8 kept predictions, and a median makes several copies of them.
_MAX_BYTES_PER_TILE_VALUE = 256
# The host summarises this many sums in a few milliseconds.
_MAX_HOST_SUMS = 2**19
# Subset 0 has all groups, 1 and 2 are disjoint halves, and these give the standard errors.
_ERROR_SUBSETS = slice(3, None)


class Summary(NamedTuple):
    statistics: dict[str, Any]
    deviations: np.ndarray
    """`(parts, settings)`: how far each independent part of the replicates moves the total."""
    effective_count: float
    """The number of parts of equal weight that those are equivalent to."""
    measure_skewness: tuple[tuple[str, np.ndarray], ...] = ()
    """The name of each unbounded measure, with the skewness `(settings,)` of its mean."""
    records: np.ndarray | None = None
    """The measures `(replicates, recorded, settings)` that the result keeps, if it has any."""


@np.errstate(divide="ignore", invalid="ignore")  # too few replicates give NaN
def summarise_sums(
    study: Study, partial_sums: PartialSums, ctx: Context, *, by_point: bool
) -> Summary:
    """Estimate every term. The fragments of `partial_sums` must have been reduced.

    Unless `by_point`, a study with batches estimates only the averages, which is faster.
    """
    averaged_terms = []
    noise_rows = None
    if study.schedules:
        shared = _summarise_shared_points(study, partial_sums, ctx).statistics if by_point else {}
        rows, effective_count = _average_batches(study, partial_sums, only_total=not by_point)
        if study.averaging:
            counts = np.trim_zeros(study.count_group_replicates(partial_sums.span, SLOT_COUNT))
            averaged_terms = study.averaging.list_terms(partial_sums.moments, counts)
            rows = _insert_averaged_terms(rows, study, averaged_terms, len(counts))
            noise_rows = rows["noise"]
            effective_count = effective_count or compute_effective_count(counts)
        summary = _summarise_rows(study, rows, shared, effective_count)
    else:
        summary = _summarise_shared_points(study, partial_sums, ctx)
    if not (study.recorded_measures and by_point):
        return summary
    records = CompletedRecords(np.concatenate(partial_sums.records), deviations={})
    if study.error_measures:
        records = study.error_measures.complete_records(records.values, averaged_terms, noise_rows)
    return _add_measures(summary, study, records)


def _add_measures(summary: Summary, study: Study, completed: CompletedRecords) -> Summary:
    records = completed.values
    statistics = dict(summary.statistics)
    measure_skewness = []
    for name in study.metadata["measures"]:
        # Replicates are independent, but those of a batch are tested at the same points.
        units = np.arange(len(records))
        if name == "test_error" and study.schedules:
            units = study.schedules[0].get_batch_indices(units)
        values = get_numeric_measure(name, study.metadata, records)
        average, deviations = average_replicates(values, units)
        if name in completed.deviations:
            average = _add_deviations(average, completed.deviations[name])
        statistics[name] = average
        if name != "chosen" and not study.loss.classifies:
            is_varying = average.se > 1e-12 * np.abs(average.value)
            skewness = np.where(is_varying, np.abs(compute_skewness(deviations)), 0)
            measure_skewness.append((name, skewness))
    return summary._replace(
        statistics=statistics, measure_skewness=tuple(measure_skewness), records=records
    )


def _add_deviations(average: RowAverage, deviations: np.ndarray) -> RowAverage:
    """Include an independent error, whose variance is the sum of the squared `deviations`."""
    covariance = average.covariance
    if covariance.size:
        covariance = covariance + deviations.T @ deviations
    se = np.hypot(average.se, np.linalg.norm(deviations, axis=0))
    return RowAverage(average.value, se, covariance)


def _summarise_shared_points(study: Study, partial_sums: PartialSums, ctx: Context) -> Summary:
    decomposition = study.decomposition
    m, setting_count = study.shape
    fits_per_replicate = study.fits_per_replicate
    shared_spans = study.list_shared_spans(partial_sums.span)
    replicate_counts = np.sum([study.count_group_replicates(span) for span in shared_spans], axis=0)
    group_sizes = fits_per_replicate * np.trim_zeros(replicate_counts)
    group_count = len(group_sizes)
    sums = partial_sums.sums[:group_count]
    if not group_sizes.all():  # The shared spans have skipped a group.
        sums = sums[group_sizes > 0]
        group_sizes = group_sizes[group_sizes > 0]
        group_count = len(group_sizes)
    subsets, pseudo_inverse = _create_subsets(group_count, decomposition.is_smooth)
    fit_counts = subsets @ group_sizes
    subset_sizes = fit_counts[_ERROR_SUBSETS]
    weights = np.sqrt(subset_sizes / (fit_counts[0] - subset_sizes) / len(subset_sizes))

    predictions = partial_sums.concatenate_predictions().reshape(-1, setting_count, m)
    replicate_groups = study.get_group_indices(np.arange(len(predictions) // fits_per_replicate))
    fit_groups = np.repeat(replicate_groups, fits_per_replicate)
    predictions = decomposition.move_kept_predictions(predictions, ctx)

    averages: dict[str, PointAverage] = {}
    totals = np.zeros((len(subsets), setting_count))
    values_per_cell = len(subsets) * decomposition.channels + len(predictions) // 8
    # The terms of `Halves` are array code, so a GPU can compute those of many test rows.
    is_on_gpu = ctx.on_gpu and isinstance(decomposition, Halves) and sums.size > _MAX_HOST_SUMS
    term_ctx = ctx if is_on_gpu else ctx.on_host()
    host_tile_values = min(_TILE_VALUES, ctx.memory // _MAX_BYTES_PER_TILE_VALUE)
    tile_values = ctx.memory // 64 if is_on_gpu else host_tile_values
    subset_masks = term_ctx.asarray(subsets)
    subset_fit_counts = term_ctx.asarray(fit_counts[:, None])
    for points in tiles(m, tile_values // (setting_count * values_per_cell)):
        by_channel = term_ctx.asarray(sums[:, :, points].reshape(*sums.shape[:2], -1))
        # Counts are summed before they are divided, so that tied classes stay exactly tied.
        means = subset_masks @ by_channel.swapaxes(0, 1)
        means /= subset_fit_counts
        means = means.swapaxes(0, 1).reshape(len(subsets), len(means), -1, setting_count)
        resamples = Resamples(
            means=means,
            fit_counts=fit_counts[:, None, None],
            points=points,
            group_masks=subsets,
            predictions=predictions[..., points],
            fit_groups=fit_groups,
        )
        terms = decomposition.compute_terms(resamples)
        point_weights = term_ctx.zeros(means.shape[2]) + 1 / m  # a product is faster than a sum
        totals += to_host(point_weights @ terms[decomposition.total])
        for name, values in terms.items():
            if name not in averages:
                averages[name] = PointAverage.create_zeros(
                    setting_count, m, len(weights) + 1, study.metadata["drawn"]
                )
            # A term that all settings share, such as the noise, stays one column.
            shape = (len(subsets), means.shape[2], values.shape[-1])
            values = term_ctx.xp.broadcast_to(values, shape)
            _store_tile(averages[name], points, values, weights, point_weights, term_ctx)
        errors = decomposition.compute_second_order_errors(sums[:, :, points, None], group_sizes)
        for name, se in errors.items():
            points_se = averages[name].points_se
            points_se[:, points] = np.hypot(points_se[:, points], se.T)

    for average in averages.values():
        np.nan_to_num(average.half_gap, copy=False)
    if not study.schedules:
        _add_second_order_errors(averages, study, sums, group_sizes)
    _add_noise_errors(averages, study)
    if study.point_groups is not None:
        averages = {
            name: ClusteredAverage(**vars(average), groups=study.point_groups)
            for name, average in averages.items()
        }
    # The total is a plain mean over replicates, so the subsets' totals determine each group's.
    shifts = np.nan_to_num(fit_counts[:, None] / fit_counts[0] * (totals - totals[0]))
    return Summary(averages, pseudo_inverse @ shifts, compute_effective_count(group_sizes))


def _store_tile(
    average: PointAverage,
    points: slice,
    values: Array,
    subset_weights: np.ndarray,
    point_weights: Array,
    ctx: Context,
) -> None:
    """Add to `average` a term's `values` `(subsets, points, settings | 1)` at a tile of points."""
    deviations = values[_ERROR_SUBSETS] - values[0]
    whole, first_half, second_half = to_host(values[:3])
    average.points[:, points] = whole.T
    average.half_gap[:, points] = (first_half - second_half).T / 2
    average.deviations[:-1] += subset_weights[:, None] * to_host(point_weights @ deviations)
    deviations *= deviations
    variances = ctx.asarray(subset_weights**2) @ deviations.reshape(len(subset_weights), -1)
    average.points_se[:, points] = np.sqrt(to_host(variances)).reshape(values.shape[1:]).T


def _add_second_order_errors(
    averages: dict[str, PointAverage], study: Study, sums: np.ndarray, group_sizes: np.ndarray
) -> None:
    """Store the second-order error of each average over all points as its last deviation."""
    m, setting_count = study.shape
    for settings in tiles(setting_count, _TILE_VALUES // (m * len(group_sizes))):
        tile_sums = sums[:, :, None, :, settings]
        errors = study.decomposition.compute_second_order_errors(tile_sums, group_sizes)
        for name, se in errors.items():
            averages[name].deviations[-1, settings] = se[0]


def _add_noise_errors(averages: dict[str, PointAverage], study: Study) -> None:
    """Include the errors that come from estimating a sampled noise's distribution."""
    for name, se in study.decomposition.get_noise_errors().items():
        average = averages[name]
        average.points_se[:] = np.hypot(average.points_se, se)
        # Where the points were drawn, the variance between them already holds this error.
        fixed_fraction = 1 - study.metadata["drawn"]
        average.deviations[-1] = np.sqrt(fixed_fraction * np.sum(se * se)) / study.shape[0]


def _average_batches(
    study: Study, partial_sums: PartialSums, *, only_total: bool
) -> tuple[dict[str, np.ndarray], float]:
    """Return each term's rows at the batches' points, and the effective number of batches.

    Row 0 is a term's estimate, and the squares of the other rows add up to its variance. With
    `only_total`, the terms that the total does not need may be omitted.
    """
    if study.schedules[0].points == 0:
        return {}, 0.0
    rows: dict[str, np.ndarray] = {}
    slot_weights = partial_sums.batch_sums[0].terms[WEIGHT_KEY][:, 0]
    used_slots = np.flatnonzero(slot_weights)
    for sums in partial_sums.batch_sums:
        weights = sums.terms[WEIGHT_KEY][used_slots]
        names = [name for name in sums.terms if name != WEIGHT_KEY]
        if only_total and study.decomposition.is_smooth and not study.averaging:
            names = [study.decomposition.total]
        weights = np.tile(weights, len(names))
        means = np.hstack([sums.terms[name] for name in names])[used_slots] / weights
        rows |= zip(names, np.hsplit(average_slots(means, weights), len(names)), strict=True)
    return study.decomposition.complete_terms(rows), compute_effective_count(slot_weights)


def _insert_averaged_terms(
    rows: dict[str, np.ndarray],
    study: Study,
    averaged_terms: list[tuple[AveragedModel, ModelTerms]],
    slot_count: int,
) -> dict[str, np.ndarray]:
    """Return `rows` with the settings that are averaged through moments filled in.

    Their slots hold the same replicates as the batches', so that differences stay paired.
    """
    if not rows:  # Without points, the noise is constant.
        assert isinstance(study.decomposition, Squared)
        zeros = np.zeros((1, study.shape[1]))
        rows = dict.fromkeys(("bias2", "variance", "mse", "epe"), zeros)
        rows["noise"] = zeros + study.decomposition.noise[0]
    rows = {
        name: pad_rows(values, 1 + slot_count + MOMENT_SLOT_COUNT) for name, values in rows.items()
    }
    for model, terms in averaged_terms:
        model_rows = terms.compute_rows(slot_count)
        model_rows["mse"] = model_rows["bias2"] + model_rows["variance"]
        model_rows["epe"] = model_rows["mse"] + rows["noise"][:, model.settings]
        for name, values in model_rows.items():
            rows[name][:, model.settings] = values
    return rows


def _summarise_rows(
    study: Study,
    rows: dict[str, np.ndarray],
    shared: dict[str, PointAverage],
    effective_count: float,
) -> Summary:
    """Combine each term's `rows` with the `shared` estimates at each shared point."""
    statistics = dict(shared)
    empty_average = PointAverage.create_zeros(study.shape[1], 0, 0, 0.0)
    for name, values in rows.items():
        point_fields = vars(shared.get(name, empty_average))
        batch_fields = {"estimate": values[0], "deviations": values[1:], "drawn": np.array(0.0)}
        statistics[name] = BatchAverage(**(point_fields | batch_fields))
    return Summary(statistics, rows[study.decomposition.total][1:], effective_count)


@functools.cache
def _create_subsets(group_count: int, is_smooth: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return masks `(subsets, groups)` of 0 and 1, and their pseudo-inverse."""
    half = np.arange(group_count) % 2
    if is_smooth:
        error_subsets = 1 - np.eye(group_count)
    else:  # The jackknife overstates the error of a mode or a median; half-samples do not.
        halves = np.tile(half, (_HALF_SAMPLE_COUNT, 1))
        error_subsets = np.random.default_rng(0).permuted(halves, axis=1)
    subsets = np.vstack([np.ones(group_count), half, 1 - half, error_subsets])
    return subsets, np.linalg.pinv(subsets)
