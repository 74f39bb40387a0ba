"""The selection of one setting among several models' settings, by their loss or by a score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import gather, members
from knn_xp.models.base import Model
from knn_xp.models.complexity import find_complexity_ranks
from knn_xp.models.losses import Loss
from knn_xp.models.protocol import Fit
from knn_xp.models.scoring.evaluator import ScoreEvaluator
from knn_xp.models.scoring.positive_class import find_positive_index
from knn_xp.models.scoring.scorers import Score, check_leave_one_out
from knn_xp.models.selection.dependence import estimate_excess_variance, scale_for_ranking
from knn_xp.models.selection.mistake_costs import compute_mistake_costs, find_class_weight
from knn_xp.models.selection.rules import compute_rounding_error, select_best, select_simplest
from knn_xp.models.training import Training
from knn_xp.models.validation.held_out import MemberPredictions, PredictionCollector
from knn_xp.models.validation.splits import get_group_indices
from knn_xp.models.validation.validator import CrossValidator, HeldOutError, compute_training_error


class Selection(NamedTuple):
    """The selected setting of each member of a batch. Each array is `(batch,)`."""

    index: Array
    """Among the settings of all the models, in order."""
    error: Array
    score: Array
    """None without a score."""


class _Criterion(NamedTuple):
    """What is minimised over one model's settings: the mean loss, or the negated score."""

    value: Array
    """`(batch, settings)`."""
    se: Array
    """Its standard error if the rows were independent; None unless the rule needs it."""


@dataclass(frozen=True, kw_only=True)
class SettingSelector:
    """The options of a `Tuned`, applied to a batch of training sets."""

    models: tuple[Model, ...]
    validator: CrossValidator
    rule: str
    score: Score | None
    positive_class: Any
    version: int

    def check_loss(self, loss: Loss) -> None:
        """Raise `ValueError` if the score judges classes, and `loss` does not predict them."""
        if self.score is not None:
            self.score.check_loss(loss)

    def request_outputs(self, data: Training) -> Training:
        """Return `data`, asking the fits also for the probabilities that the score reads."""
        output = "" if self.score is None else self.score.required_output
        if not output or data.asks == "probabilities":
            return data
        return replace(data, asks=output)

    def select_setting(self, data: Training, fits: Sequence[Fit | None], ctx: Context) -> Selection:
        """Cross-validate all the models on the same splits of `data`, and apply the rule.

        `fits` are the models trained on `data`. They may be None if the rule is "best" and the
        validator `needs_refits`.
        """
        xp = ctx.xp
        with_se = self.rule == "1se"
        mistake_costs = self._compute_mistake_costs(data, ctx)
        row_costs = None if mistake_costs is None else gather(mistake_costs, data.y[..., 0])
        collectors = self._create_collectors(data, ctx)
        errors = self.validator.compare_models(
            self.models,
            data,
            fits,
            ctx,
            with_se=with_se,
            row_costs=row_costs,
            collectors=collectors,
        )
        if collectors is None:
            criteria = [_Criterion(error.error, error.se) for error in errors]
            tolerance = compute_rounding_error(data, ctx)
        else:
            criteria = self._compute_score_criteria(data, collectors, ctx)
            tolerance = 0.0

        values = xp.concat([criterion.value for criterion in criteria], axis=1)
        index = select_best(values, tolerance, ctx)
        if with_se:
            # The simplest setting of the best model, as in `Result.best_1se`.
            best = index
            start = 0
            for model, fit, error, criterion in zip(
                self.models, fits, errors, criteria, strict=True
            ):
                assert fit is not None
                train_error = compute_training_error(fit, ctx, row_costs)
                excess = self._estimate_excess(error, train_error, data, mistake_costs, ctx)
                simplest = select_simplest(
                    model,
                    ctx,
                    error=criterion.value,
                    se=criterion.se * xp.sqrt(1 + excess),
                    train_error=train_error,
                    tolerance=tolerance,
                    grid_ranks=self._get_grid_ranks(model),
                )
                # Each later model overrides the earlier ones for the members that it may have won.
                index = xp.where(best >= start, start + simplest, index)
                start += len(model.values)

        all_errors = xp.concat([error.error for error in errors], axis=1)
        return Selection(
            index=index,
            error=gather(all_errors, index[:, None])[:, 0],
            score=None if collectors is None else -gather(values, index[:, None])[:, 0],
        )

    def _compute_mistake_costs(self, data: Training, ctx: Context) -> Array:
        """A `class_weight` prices the mistakes, unless a score replaces the loss."""
        if self.version == 1 or self.score is not None or data.classes is None:
            return None
        return compute_mistake_costs(data, find_class_weight(self.models), ctx)

    def _get_grid_ranks(self, model: Model) -> np.ndarray | None:
        return find_complexity_ranks(model) if self.version > 1 else None

    def _estimate_excess(
        self,
        held_out: HeldOutError,
        train_error: Array,
        data: Training,
        mistake_costs: Array,
        ctx: Context,
    ) -> Array:
        """Estimate the relative variance added by rows that train each other's predictions."""
        if self.version == 1:
            return ctx.zeros(held_out.error.shape)
        groups = get_group_indices(data)
        group_count = None if groups is None else int(groups.max()) + 1
        excess = estimate_excess_variance(
            held_out.error, train_error, data, mistake_costs, group_count, ctx
        )
        if self.score is not None and self.score.is_ranking:
            excess = ctx.asarray(scale_for_ranking(to_host(excess)))
        return held_out.overlap * excess

    def _create_collectors(self, data: Training, ctx: Context) -> list[PredictionCollector] | None:
        """Check the score, and create a collector for each model. None if there is no score."""
        if self.score is None:
            return None
        self.check_loss(data.loss)
        find_positive_index(data.classes, self.positive_class)
        if not self.validator.needs_refits(self.models, data):
            check_leave_one_out([self.score])
        # Probabilities that only an enclosing study asks for are not collected.
        data = replace(data, asks=self.score.required_output)
        model_ctx = ctx.divided(len(self.models))
        return [PredictionCollector(data, len(model.values), model_ctx) for model in self.models]

    def _compute_score_criteria(
        self, data: Training, collectors: list[PredictionCollector], ctx: Context
    ) -> list[_Criterion]:
        """Score every setting of every model. scikit-learn's scorers run on the host."""
        assert self.score is not None
        with_se = self.rule == "1se"
        y = to_host(data.y)
        groups = get_group_indices(data)
        criteria = []
        is_checked = False
        for model, collector in zip(self.models, collectors, strict=True):
            values, se = np.zeros((2, data.batch, len(model.values)))
            for member in range(data.batch):
                held_out = collector.get_member(member)
                member_y = members(y, slice(member, member + 1))[0]
                if data.classes is not None and np.ptp(member_y) == 0:
                    continue  # Every setting predicts the only class, so they are tied.
                evaluator = self._create_evaluator(model, held_out, member_y, data.classes, groups)
                if not is_checked:
                    evaluator.check_scores()
                    is_checked = True
                values[member], se[member] = evaluator.summarise_settings(
                    self.score, held_out.predictions, held_out.probabilities, with_se=with_se
                )
            criteria.append(_Criterion(-values, se))
        self._check_values(np.hstack([criterion.value for criterion in criteria]))
        return [_Criterion(ctx.asarray(value), ctx.asarray(se)) for value, se in criteria]

    def _create_evaluator(
        self,
        model: Model,
        held_out: MemberPredictions,
        y: np.ndarray,
        classes: np.ndarray | None,
        groups: np.ndarray | None,
    ) -> ScoreEvaluator:
        assert self.score is not None
        rows = held_out.rows
        return ScoreEvaluator(
            scores=(self.score,),
            y=y[rows],
            classes=classes,
            positive_index=find_positive_index(classes, self.positive_class),
            units=rows if groups is None else groups[rows],
            unit_name="row" if groups is None else "group",
            split_indices=held_out.split_indices,
            repeat_count=len(rows) / np.count_nonzero(np.bincount(rows)),
            is_external=[model.tags.is_external] * len(model.values),
            seed=self.validator.seed,
        )

    def _check_values(self, values: np.ndarray) -> None:
        """Raise `ValueError` if some member's `values` `(batch, settings)` are all NaN."""
        assert self.score is not None
        if np.isnan(values).all(axis=1).any():
            raise ValueError(
                f"The score {self.score.column!r} is undefined for every setting, so it cannot "
                "choose; use another score. The cautions of cross_validate give the reason."
            )
