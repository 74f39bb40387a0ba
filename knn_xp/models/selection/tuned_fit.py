"""The fit of a `Tuned` model: the selected setting of each member of a batch."""

from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from knn_xp import kernels
from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import gather, take_rows
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.sparse import row_size
from knn_xp.backend.tiles import tiles
from knn_xp.models.column_summary import ColumnSummary, find_column_summaries
from knn_xp.models.deferred_fit import DeferredFit
from knn_xp.models.fitted_coefficients import NamedCoefficients, find_named_coefficients
from knn_xp.models.fixed_basis import CoefficientFit
from knn_xp.models.learned_weights import FeatureWeights, find_feature_weights
from knn_xp.models.plan import Workload
from knn_xp.models.protocol import Estimate, Fit
from knn_xp.models.selection.selector import SettingSelector
from knn_xp.models.training import Training


class _MemberFit(NamedTuple):
    """An inner model, fitted to some members of the batch."""

    members: Array
    """`(count,)`: their indices in the batch."""
    fit: Fit
    setting_indices: Array
    """`(count,)`: the index of each member's selected setting among those of `fit`."""


class TunedFit(Storable, Fit):
    """The selected setting of each member of a batch, fitted to all of that member's rows."""

    _pickle_kind = "TunedFit"
    model: Any
    """The `Tuned`, which imports this module."""
    data: Training
    chosen: Array
    """`(batch,)`: the index of each member's selected setting, among those of all the models."""
    cv_error: Array
    """`(batch,)`: the held-out error of that setting."""
    cv_score: Array
    """`(batch,)`: its held-out score, or None."""
    _member_fits: list[_MemberFit]
    _member_order: Array
    """The permutation from concatenated `_member_fits` to batch order; None for the identity."""

    def __init__(self, model: Any, data: Training, ctx: Context) -> None:
        super().__init__(model, data)
        ctx = ctx.divided(2)
        selector: SettingSelector = model.selector
        models = selector.models
        self._member_fits = []
        self._member_order = None

        retrains_selected = _should_retrain_selected(models, data.batch, ctx)
        needs_refits = selector.validator.needs_refits(models, data)
        needs_full_fits = selector.rule == "1se" or not (retrains_selected and needs_refits)
        max_members = self._choose_member_count(needs_refits, ctx)

        selections = []
        for batch_slice in tiles(data.batch, max_members if data.groups is None else 1):
            member_data = selector.request_outputs(data.members(batch_slice))
            full_fits = [
                inner_model.train(member_data, ctx) if needs_full_fits else None
                for inner_model in models
            ]
            selection = selector.select_setting(member_data, full_fits, ctx)
            selections.append(selection)
            if full_fits[0] is not None and not retrains_selected:
                members = ctx.arange(batch_slice.start, batch_slice.stop)
                self._member_fits.append(_MemberFit(members, full_fits[0], selection.index))
        indices, errors, scores = zip(*selections, strict=True)
        self.chosen = ctx.xp.concat(indices)
        self.cv_error = ctx.xp.concat(errors)
        self.cv_score = None if selector.score is None else ctx.xp.concat(scores)
        if retrains_selected:
            self._train_selected(max_members, ctx)

    def estimate(self, queries: Array, ctx: Context) -> Estimate:
        ctx = ctx.divided(2)
        has_member_queries = len(self._member_fits) > 1 and queries.shape[0] > 1
        estimates = []
        for members, fit, setting_indices in self._member_fits:
            member_queries = take_rows(queries, members) if has_member_queries else queries
            estimates.append(fit.estimate_selected(member_queries, setting_indices, ctx))
        if len(estimates) == 1:
            return estimates[0]
        if len(self.model.models) > 1:
            estimates = _align_estimates(estimates, ctx)
        first, *others = estimates
        return first.combine(partial(self._concatenate_members, ctx), *others)

    def compute_coefficients(self, ctx: Context) -> Array:
        """Return `(batch, 1, terms, outputs)`. Every inner model must have a fixed basis."""
        (terms,) = self.model.list_terms(self.data.X.shape[2])
        selected = []
        for _, fit, setting_indices in self._member_fits:
            all_settings = cast(CoefficientFit, fit).compute_coefficients(ctx)
            coefficients = gather(all_settings, setting_indices[:, None])
            # A smaller basis is a prefix of the merged one.
            member_count, _, term_count, output_count = coefficients.shape
            zeros = ctx.zeros((member_count, 1, terms.coefficient_count - term_count, output_count))
            selected.append(ctx.xp.concat([coefficients, zeros], axis=2))
        return self._concatenate_members(ctx, *selected)

    def get_feature_weights(self) -> FeatureWeights | None:
        return find_feature_weights(self._member_fits[0].fit)

    def compute_named_coefficients(self, ctx: Context) -> NamedCoefficients | None:
        _, fit, setting_indices = self._member_fits[0]
        named = find_named_coefficients(fit, ctx)
        if named is None:
            return None
        return named._replace(values=named.values[:, to_host(setting_indices)])

    def summarise_columns(self) -> tuple[ColumnSummary, ...] | None:
        return find_column_summaries(self._member_fits[0].fit)

    def get_selected_fit(self, ctx: Context) -> tuple[Fit, int]:
        """Return the inner fit of a batch of one, and the index of its selected setting."""
        ((_, fit, setting_indices),) = self._member_fits
        if isinstance(fit, DeferredFit):
            fit = fit._get_trained_fit(ctx)
        return fit, int(to_host(setting_indices).item())

    def _concatenate_members(self, ctx: Context, *arrays: Array) -> Array:
        """Join an array for each of `_member_fits` into one that is in batch order."""
        concatenated = ctx.xp.concat(arrays)
        if self._member_order is None:
            return concatenated
        return take_rows(concatenated, self._member_order)

    def _choose_member_count(self, needs_refits: bool, ctx: Context) -> int:
        """Choose how many members of the batch to tune at once, within the memory budget."""
        data = self.data
        if data.batch == 1:
            return 1
        n = data.X.shape[1]
        # A fold predicts only a fraction of the rows at a time, and each tile has a fixed cost.
        query_count = -(-n // 4) if needs_refits else n
        member_bytes = 0
        kernel_share = 0.0
        for model in self.model.models:
            cost = model.footprint(n, row_size(data.X), data.width)
            plan = model.select_plan(Workload.from_data("predict", data), ctx)
            member_bytes += cost.fixed + query_count * plan.cost.per_query
            if self.model.score is not None:  # The held-out predictions are kept.
                member_bytes += 32 * n * len(model.values) * (1 + data.width)
            kernel_share = max(kernel_share, cost.kernel_share)
        memory_fraction = kernel_share if kernels.get_family(ctx) == "cpu" else 1
        available_bytes = min(ctx.memory // 2, int(8 * ctx.tile_bytes / memory_fraction))
        return available_bytes // member_bytes

    def _train_selected(self, max_members: int, ctx: Context) -> None:
        """Train only the selected settings, on up to `max_members` members at a time."""
        chosen = to_host(self.chosen)
        member_tiles = []
        start = 0
        for model in self.model.models:
            stop = start + len(model.values)
            model_members = np.flatnonzero((start <= chosen) & (chosen < stop))
            tile_size = 1 if model.tags.is_external else max(max_members, 1)
            if len(model_members) > tile_size:  # Sorting leaves each fit with few settings.
                model_members = model_members[np.argsort(chosen[model_members], kind="stable")]
            for first in range(0, len(model_members), tile_size):
                members = model_members[first : first + tile_size]
                member_tiles.append(members)
                self._train_members(model, members, chosen[members] - start, ctx)
            start = stop
        self._member_order = ctx.asarray(np.argsort(np.concatenate(member_tiles)))

    def _train_members(
        self, model: Any, members: np.ndarray, setting_indices: np.ndarray, ctx: Context
    ) -> None:
        """Add a fit of `model` to `members`, which selected its `setting_indices`."""
        settings = np.flatnonzero(np.bincount(setting_indices))
        reduced_model = model.select_settings(settings.tolist())
        if reduced_model is not None:
            model = reduced_model
            setting_indices = settings.searchsorted(setting_indices)
        data = self.data if len(members) == self.data.batch else self.data.taken(members, ctx)
        fit = model.train(data, ctx)
        self._member_fits.append(
            _MemberFit(ctx.asarray(members), fit, ctx.asarray(setting_indices))
        )

    def _get_state(self) -> State:
        parts = [
            {"members": members, "fit": fit, "setting_indices": setting_indices}
            for members, fit, setting_indices in self._member_fits
        ]
        return {
            "model": self.model,
            "data": self.data,
            "chosen": self.chosen,
            "cv_error": self.cv_error,
            "cv_score": self.cv_score,
            "parts": parts,
            "order": self._member_order,
        }

    def _set_state(self, state: State) -> None:
        self.model = state["model"]
        self.data = state["data"]
        self.chosen = state["chosen"]
        self.cv_error = state["cv_error"]
        self.cv_score = state.get("cv_score")
        self._member_fits = [
            _MemberFit(part["members"], part["fit"], part["setting_indices"])
            for part in state["parts"]
        ]
        self._member_order = state["order"]


def _should_retrain_selected(models: tuple[Any, ...], batch: int, ctx: Context) -> bool:
    """Return whether to train again, with only the selected settings of each model.

    Among several models, each is then trained on only the members that selected it.
    """
    if len(models) > 1:
        return True
    (model,) = models
    # A large batch selects most settings, and a GPU would wait for the host to learn which.
    if ctx.on_gpu and batch > len(model.values) and not model.tags.is_external:
        return False
    return model.select_settings([0]) is not None


def _align_estimates(estimates: list[Estimate], ctx: Context) -> list[Estimate]:
    """Give the estimates of different models the same arrays, so that they can be concatenated."""
    xp = ctx.xp
    has_preference = any(estimate.preference is not None for estimate in estimates)
    has_scores = any(estimate.scores is not None for estimate in estimates)
    aligned = []
    for estimate in estimates:
        values = estimate.values
        preference = None
        if has_preference:
            preference = estimate.preference
            if preference is None:  # Ties go to the first class.
                preference = ctx.arange(values.shape[3])
            preference = xp.broadcast_to(xp.astype(preference, xp.float64), values.shape)
        scores = None
        if has_scores:
            scores = values if estimate.scores is None else estimate.scores
        aligned.append(Estimate(values, preference=preference, scores=scores))
    return aligned
