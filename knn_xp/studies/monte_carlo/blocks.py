"""From a range of replicates to its partial sums, in blocks that fit the memory, on threads."""

from dataclasses import replace

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.progress import Tick
from knn_xp.backend.tiles import reuse_memory
from knn_xp.studies.monte_carlo.groups import GroupSums
from knn_xp.studies.monte_carlo.partial_sums import PartialSums
from knn_xp.studies.monte_carlo.renewal import RenewalSums
from knn_xp.studies.monte_carlo.study import Study


class ReplicateError(RuntimeError, ValueError):
    """A replicate of a study failed. The original exception is its `__cause__`.

    Attributes
    ----------
    replicate : int
        The index of the replicate. `problem.sample(n, seed=seed, replicate=index)` returns its
        training set in a simulation.

    Examples
    --------
    This `noise_sd` is negative at a few rows.

    >>> import knn_xp as kx
    >>> problem = kx.Problem(lambda X: X[:, 0], noise_sd=lambda X: 0.9999 - X[:, 0])
    >>> try:
    ...     kx.simulate(problem, kx.KNN(k=1), n=50, replicates=100, at=[0.5])
    ... except kx.ReplicateError as error:
    ...     print(error.replicate)
    88
    """

    replicate: int


def sum_replicates(study: Study, span: range, ctx: Context, tick: Tick) -> PartialSums:
    """Return the sums of the replicates in `span`. Local and remote runs both call this."""
    if not study.is_random:
        tick(len(span))
        group_sizes = study.count_group_replicates(span)[:, None, None, None]
        sums = group_sizes * measure_pilot(study, range(1), ctx)
        return PartialSums(span, sums, predictions=(study.allocate_predictions(span),))
    ctx = replace(ctx, continuous_features=study.continuous_features)
    return ctx.run(lambda ctx: _sum_on_threads(study.to_device(ctx), span, ctx, tick))


def measure_pilot(study: Study, span: range, ctx: Context) -> np.ndarray:
    """Return the sums `(channels, m, settings)` of the first `span`, at the shared points."""

    def compute_sums(ctx: Context) -> np.ndarray:
        accumulator = GroupSums(study.to_device(ctx), span, 1, ctx, group_count=len(span))
        _add_and_check(accumulator, span)
        return to_host(accumulator.sums).sum(axis=0)

    return replace(ctx, continuous_features=study.continuous_features).run(compute_sums)


def _sum_on_threads(study: Study, span: range, ctx: Context, tick: Tick) -> PartialSums:
    fit_bytes = max(cost.fixed for cost in study.estimate_costs())
    min_worker_bytes = 2 * (fit_bytes + study.point_bytes_per_batch)
    worker_count = max(1, min(ctx.threads, ctx.memory // min_worker_bytes, len(span)))
    worker_ctx = replace(ctx.divided(worker_count), threads=ctx.threads // worker_count)
    reuse_memory(worker_ctx)
    accumulator_class = RenewalSums if study.schedules else GroupSums
    accumulator = accumulator_class(study, span, worker_count, worker_ctx)
    for chunk in accumulator.iterate_chunks():
        _add_and_check(accumulator, chunk)
        accumulator.coefficients.merge_pending()
        tick(len(chunk))
    return accumulator.get_partial_sums()


def _add_and_check(accumulator: GroupSums, chunk: range) -> None:
    """Add `chunk`. If that fails, bisect it and raise `ReplicateError` for the first failure."""
    try:
        with np.errstate(all="ignore"):  # The check below reports what matters.
            accumulator.add_chunk(chunk)
            is_finite = accumulator.is_finite()
        if not is_finite:
            raise FloatingPointError("its data or predictions hold NaN or infinity, or overflow")
    except MemoryError:
        raise
    except Exception as error:
        subject = f"Replicate {chunk[0]}"
        if len(chunk) > 1:
            middle = len(chunk) // 2
            for half in (chunk[:middle], chunk[middle:]):
                _add_and_check(accumulator.create_empty(half), half)
            subject = f"One of replicates {chunk[0]} to {chunk[-1]}"  # Neither half fails alone.
        failure = ReplicateError(f"{subject} failed: {type(error).__name__}: {error}")
        failure.replicate = chunk[0]
        raise failure from error
