"""The held-out predictions on which a fit is calibrated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.sparse import row_size
from knn_xp.backend.tiles import tiles
from knn_xp.models.tags import is_tuned
from knn_xp.models.training import Training
from knn_xp.models.validation.held_out import MemberPredictions, PredictionCollector
from knn_xp.models.validation.row_order import rank_groups
from knn_xp.models.validation.splits import get_group_indices
from knn_xp.models.validation.validator import CrossValidator, rank_member_rows

BLOCK_COUNT = 10
# This many independent rows fix a coverage of 90% to within a standard error of 0.3%.
_SUFFICIENT_UNIT_COUNT = 10_000


@dataclass(frozen=True)
class HeldOutSample:
    """The m held-out predictions of one training set. Rows of weight 0 are not among them."""

    member_index: int
    chosen: int | None
    """The index of the chosen setting, for a `Tuned` or a fit with `candidates`."""
    rows: np.ndarray
    """`(m,)`: their row indices, in a random order that does not depend on the indices."""
    y: np.ndarray
    """`(m, targets)`, or `(m, 1)` class indices."""
    units: np.ndarray
    """`(m,)`: the group of each prediction or, without groups, its row."""
    blocks: np.ndarray
    """`(m,)`: a random partition of the units into up to `BLOCK_COUNT` blocks."""
    model_predictions: list[MemberPredictions]
    positions: np.ndarray
    """`(m,)`: the index of each of `rows` in `model_predictions`."""

    @cached_property
    def _settings(self) -> list[tuple[MemberPredictions, int]]:
        return [
            (held_out, index)
            for held_out in self.model_predictions
            for index in range(len(held_out.predictions))
        ]

    @property
    def setting_count(self) -> int:
        """The number of settings of all the models that were cross-validated."""
        return len(self._settings)

    def get_predictions(self, setting: int) -> np.ndarray:
        """Return `(m, targets)`, or `(m, 1)` class indices."""
        held_out, index = self._settings[setting]
        return held_out.predictions[index, self.positions]

    def get_probabilities(self, setting: int) -> np.ndarray:
        """Return `(m, classes)`."""
        held_out, index = self._settings[setting]
        assert held_out.probabilities is not None
        return held_out.probabilities[index, self.positions]


def iterate_samples(fitted: Any, candidates: list[Any], ctx: Context) -> Iterator[HeldOutSample]:
    """Cross-validate a `FittedModel`, and yield a sample for each member of its batch.

    For a `Tuned`, the samples hold every setting that it compared, on its own splits. Those
    of the `candidates`, from which the fit was chosen, follow the fit's own.
    """
    model = fitted.model
    data: Training = fitted.data
    models = model.models if is_tuned(model) else (model,)
    models = (*models, *candidates)
    validator = model.validator if is_tuned(model) else CrossValidator(cv=None)
    is_large = validator.cv is None and data.X.shape[1] > 2 * _SUFFICIENT_UNIT_COUNT
    max_members = 1
    if data.groups is None and not is_large:
        max_members = _choose_member_count(models, data, ctx)
    for batch_slice in tiles(data.batch, max_members):
        tile_data = data.members(batch_slice)
        tile_validator = validator
        if is_large:
            tile_validator = _select_sufficient_folds(validator, models[0], tile_data)
        collectors = _collect_predictions(models, tile_validator, tile_data, ctx)
        choices = [0 if candidates else None] * tile_data.batch
        if is_tuned(model):
            choices = to_host(fitted.get_fit(data, batch_slice, ctx).chosen).tolist()
        for index, chosen in enumerate(choices):
            member = tile_data.members(slice(index, index + 1))
            yield _build_sample(
                batch_slice.start + index,
                member,
                [collector.get_member(index) for collector in collectors],
                row_ranks=rank_member_rows(models[0], member),
                chosen=chosen,
                seed=validator.seed,
            )


def _choose_member_count(models: Sequence[Any], data: Training, ctx: Context) -> int:
    """Choose how many members of the batch to cross-validate at once, within the memory budget."""
    n = data.X.shape[1]
    costs = [model.footprint(n, row_size(data.X), data.width) for model in models]
    member_bytes = sum(cost.fixed + n * cost.per_query for cost in costs)
    return min(ctx.memory // 2, 8 * ctx.tile_bytes) // member_bytes


def _select_sufficient_folds(
    validator: CrossValidator, model: Any, member: Training
) -> CrossValidator:
    """Return a validator with only as many of the default folds as calibration needs."""
    groups = get_group_indices(member)
    splits = []
    unit_count = 0
    for _, (train, test) in validator.iterate_splits(model, member):
        splits.append((train[0], test[0]))
        unit_count += test.size if groups is None else len(np.unique(groups[test]))
        if unit_count >= _SUFFICIENT_UNIT_COUNT:
            break
    return replace(validator, cv=splits)


def _collect_predictions(
    models: Sequence[Any], validator: CrossValidator, data: Training, ctx: Context
) -> list[PredictionCollector]:
    ctx = replace(ctx, optional_scores="ranks")
    needs_refits = validator.needs_refits(models, data)
    fits = [None if needs_refits else model.train(data, ctx) for model in models]
    collected_data = replace(data, asks="" if data.classes is None else "ranks")
    collectors = [
        PredictionCollector(collected_data, len(model.values), ctx.divided(len(models)))
        for model in models
    ]
    _, n, p = data.X.shape
    try:
        for model in models:
            validator.check_fold_size(model, n, p, data.loss)
        validator.compare_models(models, data, fits, ctx, collectors=collectors)
    except ValueError as error:
        raise ValueError(
            f"Intervals and sets are calibrated by cross-validation, which failed. {error}"
        ) from None
    return collectors


def _build_sample(
    member_index: int,
    member: Training,
    model_predictions: list[MemberPredictions],
    *,
    row_ranks: np.ndarray,
    chosen: int | None,
    seed: int,
) -> HeldOutSample:
    groups = get_group_indices(member)
    row_keys = _draw_row_keys(row_ranks, groups, seed)
    all_rows = model_predictions[0].rows
    positions = np.argsort(row_keys[all_rows], kind="stable")
    if member.weights is not None:
        positions = positions[to_host(member.weights)[0, all_rows[positions]] > 0]
    rows = all_rows[positions]

    units = rows if groups is None else groups[rows]
    # Units go to the blocks round-robin, in the order of their first rows.
    _, first_positions, unit_indices = np.unique(units, return_index=True, return_inverse=True)
    unit_ranks = np.argsort(np.argsort(first_positions))
    return HeldOutSample(
        member_index=member_index,
        chosen=chosen,
        rows=rows,
        y=to_host(member.y)[0, rows],
        units=unit_indices,
        blocks=unit_ranks[unit_indices] % BLOCK_COUNT,
        model_predictions=model_predictions,
        positions=positions,
    )


def _draw_row_keys(row_ranks: np.ndarray, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """Draw a permutation `(n,)` that follows the rows' values, and not their indices."""
    sort_keys = [row_ranks]
    if groups is not None:  # Equal rows may lie in groups that differ.
        sort_keys = [groups, rank_groups(row_ranks, groups)[groups], row_ranks]
    row_keys = np.empty_like(row_ranks)
    # The default folds use `seed`. Another stream keeps the blocks independent of them, so that a
    # few folds still cover every block.
    row_keys[np.lexsort(sort_keys)] = np.random.default_rng([seed, 1]).permutation(len(row_ranks))
    return row_keys
