"""Reducing each finished batch to its estimate of every term, at the batch's own points."""

import math
from functools import partial, reduce
from itertools import groupby

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.threads import run_parallel
from knn_xp.studies.decompositions.main_prediction import get_max_kept_fits
from knn_xp.studies.monte_carlo.batch_points import BatchPoints
from knn_xp.studies.monte_carlo.batches import Batches
from knn_xp.studies.monte_carlo.partial_sums import (
    SLOT_COUNT,
    WEIGHT_KEY,
    BatchFragment,
    BatchSums,
)
from knn_xp.studies.monte_carlo.study import Study


def reduce_sums(
    study: Study, points: BatchPoints, span: range, sums: Array, ctx: Context
) -> BatchSums:
    """Reduce `sums` `(batches, channels, m, settings)`, of each short batch that `span` touches.

    The first and the last batch become fragments if `span` holds only part of them.
    """
    batches = points.batches
    fragments = []
    finished_runs = []
    for run, size in batches.iterate_runs(span):
        if size == len(batches.get_batch_span(run.start)):
            finished_runs.append(run)
            continue
        row = batches.get_batch_index(run.start) - points.first_batch
        fragments.append(BatchFragment(run, to_host(sums[row, ...]).copy()))
    if not finished_runs:
        return BatchSums(fragments=tuple(fragments))

    finished = range(finished_runs[0].start, finished_runs[-1].stop)
    first_row = batches.get_batch_index(finished.start) - points.first_batch
    last_row = batches.get_batch_index(finished[-1]) - points.first_batch
    terms = _sum_batch_terms(study, points, finished, sums[first_row : last_row + 1, ...], ctx)
    return BatchSums(terms.terms, tuple(fragments))


def reduce_predictions(
    study: Study, points: BatchPoints, span: range, predictions: Array, ctx: Context
) -> BatchSums:
    """Reduce the `predictions` `(replicates, m, settings)` of `span`, at long batches' `points`."""
    sums = BatchSums()
    max_fit_count = get_max_kept_fits(math.prod(predictions.shape[1:]))
    for run, size in points.batches.iterate_runs(span):
        values = predictions[run.start - span.start : run.stop - span.start, ...]
        values = ctx.xp.reshape(values, (-1, size, *values.shape[1:]))
        # Only the first `max_fit_count` fits of a batch give its main prediction.
        batch = points.batches.get_batch_span(run.start)
        kept_count = min(size, max(0, batch.start + max_fit_count - run.start))
        values = values[:, :kept_count, ...]
        if size == len(batch):
            run_sums = _sum_batch_terms(study, points, run, values, ctx)
        else:
            run_sums = BatchSums(fragments=(BatchFragment(run, to_host(values)[0].astype(float)),))
        sums = sums.merge(run_sums)
    return sums


def reduce_fragments(
    study: Study, batch_sums: tuple[BatchSums, ...], ctx: Context, *, is_final: bool = False
) -> tuple[BatchSums, ...]:
    """Return `batch_sums` with each batch's fragments joined, and reduced to terms if complete.

    If `is_final`, an incomplete last batch is reduced too, provided that it has two replicates.
    """
    reduced = []
    for batches, sums in zip(study.schedules, batch_sums, strict=True):
        join_batch = partial(_join_fragments, study, batches, ctx=ctx, is_final=is_final)
        parts = run_parallel(join_batch, _group_by_batch(sums.fragments, batches), ctx.threads)
        reduced.append(reduce(BatchSums.merge, parts, BatchSums(sums.terms)))
    return tuple(reduced)


def _group_by_batch(
    fragments: tuple[BatchFragment, ...], batches: Batches
) -> list[list[BatchFragment]]:
    groups = groupby(fragments, lambda fragment: batches.get_batch_index(fragment.span.start))
    return [list(group) for _, group in groups]


def _join_fragments(
    study: Study, batches: Batches, fragments: list[BatchFragment], *, ctx: Context, is_final: bool
) -> BatchSums:
    """Join the consecutive `fragments` of one batch."""
    span = range(fragments[0].span.start, fragments[-1].span.stop)
    arrays = [fragment.values for fragment in fragments]
    values = np.concatenate(arrays) if batches.for_main_prediction else np.add.reduce(arrays)
    is_finished = span == batches.get_batch_span(span.start) or (is_final and len(span) > 1)
    if not is_finished:
        return BatchSums(fragments=(BatchFragment(span, values),))

    def sum_terms(ctx: Context) -> BatchSums:
        points = study.draw_batch_points(batches, span, ctx)
        return _sum_batch_terms(study, points, span, ctx.asarray(values[None]), ctx)

    return ctx.run(sum_terms)


def _sum_batch_terms(
    study: Study, points: BatchPoints, span: range, values: Array, ctx: Context
) -> BatchSums:
    """Return the terms of the batches in `span`, summed over their points and weighted by size.

    `values` has a row for each batch: its sums or, for a main prediction, its predictions.
    """
    xp = ctx.xp
    batch_count = values.shape[0]
    setting_count = values.shape[3]
    batch_starts = points.batches.list_batch_starts(span)
    batch_weights = np.diff(batch_starts, append=span.stop).astype(float)
    points = points.select_replicates(batch_starts, ctx)
    weights = points.weights[:, None, :]
    if points.batches.for_main_prediction:
        terms = points.decomposition.compute_main_terms(values)
        terms = {name: weights @ term for name, term in terms.items()}
        # The first batches are the most biased, so their weight must decay faster than 1 / count.
        batch_weights **= 2
    else:
        fit_counts = ctx.asarray(batch_weights[:, None, None])
        terms = points.decomposition.compute_batch_terms(values, fit_counts, weights)
    # This is a product too, so that a constant term over its weight is exact.
    terms[WEIGHT_KEY] = weights @ xp.ones_like(points.weights[..., None])
    term_shape = (batch_count, 1, setting_count)
    term_sums = xp.concat([xp.broadcast_to(term, term_shape) for term in terms.values()], axis=1)

    # Short batches go to the slot of their long one, since they share its training sets.
    slots = ctx.asarray(study.schedules[-1].get_batch_indices(batch_starts) % SLOT_COUNT)
    is_in_slot = ctx.asarray(np.arange(SLOT_COUNT)[:, None]) == slots
    slot_weights = xp.where(is_in_slot, ctx.asarray(batch_weights), 0.0)
    totals = to_host(slot_weights @ xp.reshape(term_sums, (batch_count, -1)))
    totals = totals.reshape(SLOT_COUNT, len(terms), setting_count)
    return BatchSums(dict(zip(terms, totals.swapaxes(0, 1), strict=True)))
