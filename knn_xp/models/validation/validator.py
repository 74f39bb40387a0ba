"""The cross-validated error of every setting, for each training set of a batch."""

import hashlib
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import gather, members
from knn_xp.backend.scalars import whole_number
from knn_xp.backend.tiles import tiles
from knn_xp.models.formatting import strip_addresses
from knn_xp.models.input_tables import InputTables
from knn_xp.models.losses import Loss
from knn_xp.models.plan import choose_tile_size
from knn_xp.models.protocol import Fit, train_on_rows
from knn_xp.models.scoring.standard_errors import (
    compute_jackknife,
    compute_overlap,
    count_effective_units,
)
from knn_xp.models.tags import is_tuned
from knn_xp.models.training import Training
from knn_xp.models.validation.held_out import HeldOutTile, PredictionCollector
from knn_xp.models.validation.splits import (
    Split,
    check_cv,
    get_group_indices,
    is_leave_one_out,
    iterate_batch_splits,
    make_default_folds,
    rank_training_rows,
)

type Model = Any
"""`models.base` imports this module, through the fitted model and its calibration."""


class HeldOutError(NamedTuple):
    """The mean held-out loss and, if it was requested, its precision."""

    error: Array
    """`(batch, settings)`."""
    se: Array = None
    """`(batch, settings)`: the standard error if the losses were independent."""
    overlap: Array = None
    """`(batch | 1, 1)`, from `compute_overlap`."""


def can_skip_refits(model: Model, data: Training) -> bool:
    """Return True if leave-one-out needs no refits. Holding out a group always needs one."""
    return model.tags.has_leave_one_out_shortcut and data.groups is None


@dataclass(frozen=True, eq=False)
class CrossValidator:
    """The `cv` and `seed` of `cross_validate`, applied to every member of a batch."""

    cv: Any = "loo"
    seed: int = 0
    needs_folds: bool = False
    """Whether a score ranks rows, so that the default `cv` cannot be leave-one-out."""

    def __post_init__(self) -> None:
        check_cv(self.cv)
        object.__setattr__(self, "seed", whole_number("seed", self.seed, 0))
        if isinstance(self.cv, numbers.Real):
            object.__setattr__(self, "cv", whole_number("cv", self.cv, 2))
        elif self.cv is not None and not hasattr(self.cv, "split"):
            # An iterator of pairs would be exhausted after the first training set.
            object.__setattr__(self, "cv", tuple(self.cv))

    def __str__(self) -> str:
        """Describe `cv` briefly, in the same text in every process."""
        if not isinstance(self.cv, tuple):
            return " ".join(strip_addresses(repr(self.cv)).split())
        splits = [[np.asarray(rows).tolist() for rows in pair] for pair in self.cv]
        digest = hashlib.sha256(repr(splits).encode()).hexdigest()[:8]
        return f"<{len(splits)} splits {digest}>"

    def check_fold_size(self, model: Model, n: int, p: int, loss: Loss) -> None:
        """Raise `ValueError` if a fold of `n` rows is too small, as far as `cv` alone tells."""
        is_fold_count = isinstance(self.cv, int)
        min_row_count = self.cv if is_fold_count else 2
        try:
            if n < min_row_count:
                raise ValueError(f"that takes at least {min_row_count}.")
            if is_fold_count:
                max_fold_size = -(-n // self.cv)
                model.check(n - max_fold_size, p, loss)
            else:
                model.check(n, p, loss, others=True)
        except ValueError as error:
            raise ValueError(f"With cv={self} on {n} rows: {error}") from None

    def needs_refits(self, models: Sequence[Model], data: Training) -> bool:
        """Return True if `models` are fitted to each split, and need no fit to all rows."""
        if self.cv is None:
            return self.needs_folds or not all(can_skip_refits(model, data) for model in models)
        return data.groups is not None or not is_leave_one_out(self.cv)

    def compute_errors(
        self, model: Model, data: Training, fit: Fit | None, ctx: Context
    ) -> HeldOutError:
        """Return the result of `compare_models` for one model."""
        return self.compare_models([model], data, [fit], ctx)[0]

    def compare_models(
        self,
        models: Sequence[Model],
        data: Training,
        fits: Sequence[Fit | None],
        ctx: Context,
        *,
        with_se: bool = False,
        row_costs: Array = None,
        collectors: Sequence[PredictionCollector] | None = None,
    ) -> list[HeldOutError]:
        """Cross-validate every setting of each model, on the same splits of each member of `data`.

        `fits` are `models` trained on `data`; they may be None if `needs_refits`. `row_costs`
        `(batch | 1, n)` multiplies each row's losses. `collectors`, one for each model, receive
        the held-out predictions.
        """
        accumulators = [
            _BatchLossAccumulator(data, len(model.values), ctx, with_se=with_se) for model in models
        ]
        for index, tile, losses in self._iterate_losses(models, data, fits, collectors, ctx):
            if row_costs is not None:
                costs = gather(members(row_costs, tile.batch_slice), ctx.asarray(tile.rows))
                losses = losses * costs[..., None]
            accumulators[index].add_losses(tile, losses)
        return [accumulator.compute_average() for accumulator in accumulators]

    def iterate_splits(self, model: Model, data: Training) -> Iterator[tuple[slice, Split]]:
        """Yield a slice of the batch and a split of its rows, as `(members | 1, count)` arrays.

        It applies only if `needs_refits`. `model` tells how to read `data.X`.
        """
        if self.cv is not None:
            yield from iterate_batch_splits(self.cv, data, self.seed)
            return
        if data.batch == 1:  # A large training set holds only one fold's indices at a time.
            for train, test in _make_member_folds(model, data, self.seed):
                yield slice(0, 1), (train[None], test[None])
            return
        # Consecutive members whose folds have equal sizes are fitted together.
        host_data = data.on(Context.of(threads=1))
        member_folds = (
            list(_make_member_folds(model, host_data.members(member_slice), self.seed))
            for member_slice in tiles(data.batch, 1)
        )
        start = 0
        for _, group in groupby(member_folds, key=_list_fold_sizes):
            member_group = list(group)
            stop = start + len(member_group)
            for splits in zip(*member_group, strict=True):
                trains, tests = zip(*splits, strict=True)
                yield slice(start, stop), (np.stack(trains), np.stack(tests))
            start = stop

    def _iterate_losses(
        self,
        models: Sequence[Model],
        data: Training,
        fits: Sequence[Fit | None],
        collectors: Sequence[PredictionCollector] | None,
        ctx: Context,
    ) -> Iterator[tuple[int, HeldOutTile, Array]]:
        """Yield a model's index, a tile of rows, and their losses `(members, count, settings)`."""
        tile_sizes = [choose_tile_size(model, data, ctx) for model in models]
        model_collectors: Sequence[PredictionCollector | None] = collectors or [None] * len(models)
        if not self.needs_refits(models, data):
            for index, fit in enumerate(fits):
                assert fit is not None
                for rows in tiles(data.X.shape[1], tile_sizes[index]):
                    yield index, *_leave_out_rows(fit, data, rows, model_collectors[index], ctx)
            return
        for split_index, (batch_slice, (train, test)) in enumerate(
            self.iterate_splits(models[0], data)
        ):
            member_data = data.members(batch_slice)
            test_count = test.shape[1]
            for index, (model, collector) in enumerate(zip(models, model_collectors, strict=True)):
                model.check(train.shape[1], data.X.shape[2], data.loss)
                estimate_at = train_on_rows(model, member_data, ctx.asarray(train), ctx)
                for columns in tiles(test_count, tile_sizes[index]):
                    split_fraction = (columns.stop - columns.start) / test_count
                    tile = HeldOutTile(batch_slice, test[:, columns], split_index, split_fraction)
                    held_out = member_data.rows(ctx.asarray(tile.rows))
                    estimate = estimate_at(held_out.X)
                    if collector is not None:
                        collector.add_estimate(tile, estimate)
                    yield index, tile, estimate.compute_losses(member_data, held_out.y, ctx)


def rank_member_rows(model: Model, member: Training) -> np.ndarray:
    """Rank the rows of one training set of `model` by their values, as the default folds do."""
    is_pairwise = not model.tags.has_feature_columns
    return rank_training_rows(member, _read_feature_table(model, member), is_pairwise=is_pairwise)


def find_input_tables(model: Model) -> InputTables | None:
    """Find the tables into which the rows of `model` are indices; None if the rows are values."""
    if is_tuned(model):
        return find_input_tables(model.models[0])
    return getattr(model, "tables", None)


def _make_member_folds(model: Model, member: Training, seed: int) -> Iterator[Split]:
    return make_default_folds(
        member,
        get_group_indices(member),
        _read_feature_table(model, member),
        seed,
        is_pairwise=not model.tags.has_feature_columns,
    )


def _list_fold_sizes(folds: list[Split]) -> list[int]:
    return [len(test) for _, test in folds]


def _read_feature_table(model: Model, member: Training) -> Any:
    table = member.X[0, ...]
    input_tables = find_input_tables(model)
    return table if input_tables is None else input_tables.take_features(to_host(table)[:, 0])


def _leave_out_rows(
    fit: Fit, data: Training, rows: slice, collector: PredictionCollector | None, ctx: Context
) -> tuple[HeldOutTile, Array]:
    """Return the tile of `rows`, and the loss at each of them of the fit without it."""
    row_indices = np.arange(rows.start, rows.stop)
    tile = HeldOutTile(slice(0, data.batch), row_indices[None], row_indices, len(row_indices))
    if collector is None:
        return tile, fit.compute_leave_one_out_losses(rows, ctx)
    estimate, _ = fit.leave_one_out(rows, ctx)
    collector.add_estimate(tile, estimate)
    return tile, estimate.compute_losses(data, data.y[:, rows, :], ctx)


def compute_training_error(fit: Fit, ctx: Context, row_costs: Array = None) -> Array:
    """Compute the mean loss `(batch, settings)` on the training rows, times any `row_costs`."""
    data = fit.data
    n = data.X.shape[1]
    total = 0.0
    for rows in tiles(n, choose_tile_size(fit.model, data, ctx)):
        losses = fit.estimate(data.X[:, rows, :], ctx).compute_losses(data, data.y[:, rows, :], ctx)
        if row_costs is not None:
            losses = losses * row_costs[:, rows, None]
        total += ctx.xp.sum(losses, axis=1)
    return total / n


class _BatchLossAccumulator:
    """Sums of held-out losses, for each member of a batch, on the device.

    The standard error counts rows as independent units, or groups if `data` has any; the batch
    then has one member. This is the inner loop of every tuned replicate, so it keeps no more than
    selection needs. `cross_validate` also needs covariances, skewness and mergeable sums, for a
    single data set, and has its own accumulators in `studies.real_data.row_losses`.
    """

    def __init__(self, data: Training, setting_count: int, ctx: Context, *, with_se: bool) -> None:
        self._ctx = ctx
        self._with_se = with_se
        self._groups = get_group_indices(data)
        self._sums = ctx.zeros((data.batch, setting_count))
        self._square_sums: Array = ctx.zeros((data.batch, setting_count)) if with_se else None
        self._batch = data.batch
        # These have one row for the whole batch, until some tile treats its members differently.
        self._loss_counts = np.zeros((1, 1))
        self._split_counts = np.zeros((1, 1))
        self._row_counts = np.zeros((1, data.X.shape[1] if with_se else 0))
        group_count = 0 if self._groups is None else int(self._groups.max()) + 1
        self._group_sums = np.zeros((group_count, setting_count))

    def add_losses(self, tile: HeldOutTile, losses: Array) -> None:
        xp = self._ctx.xp
        batch_slice, rows, _, split_count = tile
        self._sums[batch_slice, :] += xp.sum(losses, axis=1)
        self._loss_counts = self._add_counts(self._loss_counts, batch_slice, rows.shape[1])
        if not self._with_se:
            return

        member_count = len(rows)
        n = self._row_counts.shape[1]
        flat_indices = rows + n * np.arange(member_count)[:, None]
        counts = np.bincount(flat_indices.ravel(), minlength=member_count * n)
        self._row_counts = self._add_counts(self._row_counts, batch_slice, counts.reshape(-1, n))
        self._split_counts = self._add_counts(self._split_counts, batch_slice, split_count)
        if self._groups is None:
            self._square_sums[batch_slice, :] += xp.sum(losses * losses, axis=1)
        else:
            np.add.at(self._group_sums, self._groups[rows[0]], to_host(losses)[0])

    def _add_counts(self, totals: np.ndarray, batch_slice: slice, counts: Any) -> np.ndarray:
        """Add `counts` `(members | 1, any)` to the `batch_slice` of `totals` `(batch | 1, any)`."""
        is_shared = batch_slice == slice(0, self._batch) and len(np.atleast_2d(counts)) == 1
        if not is_shared and len(totals) < self._batch:
            totals = np.repeat(totals, self._batch, axis=0)
        totals[batch_slice] += counts
        return totals

    def compute_average(self) -> HeldOutError:
        ctx = self._ctx
        loss_counts = self._loss_counts
        if not loss_counts.all():
            raise ValueError("cv gave no splits.")
        mean = self._sums / ctx.asarray(loss_counts)
        if not self._with_se:
            return HeldOutError(mean)
        overlap = compute_overlap(
            held_out_count=np.count_nonzero(self._row_counts, axis=1, keepdims=True),
            mean_split_size=loss_counts / self._split_counts,
            row_count=self._row_counts.shape[1],
        )
        se = self._compute_standard_error(mean, loss_counts)
        return HeldOutError(mean, se, ctx.asarray(overlap))

    def _compute_standard_error(self, mean: Array, loss_counts: np.ndarray) -> Array:
        ctx = self._ctx
        if self._groups is not None:
            group_counts = np.bincount(self._groups, self._row_counts[0])
            _, deviations = compute_jackknife(self._group_sums, group_counts)
            return ctx.asarray(np.linalg.norm(deviations, axis=0)[None])
        degrees_of_freedom = count_effective_units(self._row_counts)[:, None] - 1
        divisor = np.where(degrees_of_freedom == 0, 1.0, degrees_of_freedom)
        variance = ctx.xp.maximum(self._square_sums / ctx.asarray(loss_counts) - mean * mean, 0.0)
        return ctx.xp.sqrt(variance / ctx.asarray(divisor))
