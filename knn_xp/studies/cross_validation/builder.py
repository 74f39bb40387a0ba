"""From a validated data set and `cv` to a `CrossValidationTask`."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend import namespace
from knn_xp.models import Model
from knn_xp.models.complexity import find_complexity_ranks
from knn_xp.models.scoring.positive_class import (
    describe_positive_classes,
    find_positive_index,
)
from knn_xp.models.scoring.scorers import Score, check_leave_one_out, get_required_output
from knn_xp.models.selection.mistake_costs import find_class_weight
from knn_xp.models.validation.splits import is_leave_one_out, iterate_splits, make_default_folds
from knn_xp.models.validation.validator import can_skip_refits
from knn_xp.studies.cross_validation.stages import (
    Schedule,
    Stage,
    create_split_stages,
    has_group_leakage,
)
from knn_xp.studies.cross_validation.task import CrossValidationTask, EvaluationOptions
from knn_xp.studies.real_data.datasets import Dataset, find_pairwise_model, get_feature_table
from knn_xp.studies.real_data.remarks import (
    describe_ignored_text,
    describe_regressed_labels,
    describe_test_overlap,
)

_GROUP_LEAKAGE_CAUTION = (
    "cv trains on groups that it also holds out, so the error does not describe new groups; "
    "a number of folds, or GroupKFold, keeps each group whole."
)
_POOLED_RANKS_CAUTION = (
    "The checkpoint is from a release that ranked rows across fits, which biases ranking scores "
    "downward; delete it to compute them within each fit."
)
_WEIGHTED_ERROR_NOTE = (
    "In weighted_error, by which the best setting is chosen, a mistake costs the class_weight of "
    "its true class."
)


class _Scheme(NamedTuple):
    """The stages that hold out rows, and their descriptions in `Result.about`."""

    stages: list[Stage]
    title: str
    cv: str | int


def build_task(
    dataset: Dataset,
    *,
    cv: Any,
    splitter_arguments: tuple[Any, ...],
    scores: tuple[Score, ...],
    positive_class: Any,
    keep_predictions: bool,
    is_loss_inferred: bool,
    seed: int,
    version: int,
) -> CrossValidationTask:
    """Build the task. `splitter_arguments` are X, y and groups as the user passed them."""
    data = dataset.training.replace_fields(
        seeds=np.array([seed % 2**32]), asks=get_required_output(scores)
    )
    dataset = dataset._replace(training=data)
    setting_count = sum(len(model.values) for model in dataset.models)
    class_weight = None
    if version > 1 and setting_count > 1 and data.loss.name == "zero_one":
        class_weight = find_class_weight(dataset.models)
    options = EvaluationOptions(
        scores=scores,
        positive_index=find_positive_index(data.classes, positive_class),
        class_weight=class_weight,
        keep_predictions=keep_predictions,
        version=version,
    )
    ranking_scores = [score for score in scores if score.is_ranking]
    if version == 1:  # It pooled the ranks, and its default was always leave-one-out.
        ranking_scores = []
        cv = "loo" if cv is None else cv
    scheme = _resolve_scheme(dataset, cv, splitter_arguments, ranking_scores, seed)
    metadata = _build_metadata(dataset, scheme, options, seed)
    if is_loss_inferred:
        metadata["notes"] += describe_regressed_labels(dataset)
    schedule = Schedule(scheme.stages, data.X.shape[1])
    return CrossValidationTask(dataset, schedule, options, metadata)


def _resolve_scheme(
    dataset: Dataset,
    cv: Any,
    splitter_arguments: tuple[Any, ...],
    ranking_scores: list[Score],
    seed: int,
) -> _Scheme:
    """Choose between a test set, leave-one-out and splits, and check that the models allow it."""
    data = dataset.training
    _, n, p = data.X.shape
    have_shortcuts = all(can_skip_refits(model, data) for model in dataset.models)
    if cv is None and have_shortcuts and not ranking_scores:
        cv = "loo"
    # Leaving out one group at a time needs a refit for each, so it counts as splits.
    leaves_out_rows = is_leave_one_out(cv) and dataset.test is None and dataset.groups is None
    if leaves_out_rows:
        _check_leave_one_out(n, ranking_scores)
    for model in dataset.models:
        model.check(n, p, data.loss, others=leaves_out_rows)

    if dataset.test is not None:
        m = dataset.test.X.shape[1]
        return _Scheme([Stage("test", np.arange(m))], f"Error on {m:,} test rows", "test")
    if leaves_out_rows:
        rows = np.arange(n, dtype=np.min_scalar_type(n))
        stage = Stage("leave_one_out", rows, with_full_fit=True)
        return _Scheme([stage], "Leave-one-out cross-validation", "loo")
    return _create_split_scheme(dataset, cv, splitter_arguments, seed)


def _check_leave_one_out(n: int, ranking_scores: list[Score]) -> None:
    if n < 2:
        raise ValueError("Leave-one-out needs at least 2 rows, but X has 1 sample.")
    check_leave_one_out(ranking_scores)


def _create_split_scheme(
    dataset: Dataset, cv: Any, splitter_arguments: tuple[Any, ...], seed: int
) -> _Scheme:
    models = dataset.models
    data = dataset.training
    groups = dataset.groups
    _, n, p = data.X.shape
    if cv is None:
        table = get_feature_table(dataset)
        is_pairwise = find_pairwise_model(models) is not None
        splits = make_default_folds(data, groups, table, seed, is_pairwise=is_pairwise)
    else:
        splits = iterate_splits(cv, data, groups, splitter_arguments, seed)
    # With a full fit in each split, every worker would fit an external estimator to all rows.
    has_external_models = any(model.tags.is_external for model in models)
    stages = create_split_stages(splits, n, with_full_fit=not has_external_models)
    for row_count in sorted({stage.count_training_rows(n) for stage in stages}):
        for model in models:
            model.check(row_count, p, data.loss)

    title = f"Cross-validation on {len(stages)} {'folds' if cv is None else 'splits'}"
    if groups is not None:
        title += f" of {groups.max() + 1:,} groups"
    if is_leave_one_out(cv):
        return _Scheme(stages, title, "loo")
    if cv is None or isinstance(cv, numbers.Real):
        return _Scheme(stages, title, len(stages))
    return _Scheme(stages, title, "splits")


def _build_metadata(
    dataset: Dataset, scheme: _Scheme, options: EvaluationOptions, seed: int
) -> dict[str, Any]:
    """Build the result's `about`."""
    data = dataset.training
    scores = options.scores
    positive_index = options.positive_index
    is_weighted = options.class_weight is not None

    notes = describe_positive_classes(scores, data.classes, positive_index)
    if dataset.test is not None and dataset.groups is not None:
        notes.append("The test rows have no groups, so each counts alone.")
    notes += describe_ignored_text(dataset)
    if is_weighted:
        notes.append(_WEIGHTED_ERROR_NOTE)

    cautions = describe_test_overlap(dataset)
    if has_group_leakage(scheme.stages, dataset.groups):
        cautions.append(_GROUP_LEAKAGE_CAUTION)
    pools_ranks = options.version == 1 and dataset.test is None
    if pools_ranks and any(score.is_ranking for score in scores):
        cautions.append(_POOLED_RANKS_CAUTION)

    metadata: dict[str, Any] = {
        "kind": "cross_validate",
        "title": scheme.title,
        "cv": scheme.cv,
        "notes": notes,
        "cautions": cautions,
        "loss": data.loss.name,
        "n": data.X.shape[1],
        "seed": seed,
        "total": "weighted_error" if is_weighted else "error",
    }
    if data.classes is None:
        metadata["y_size"] = float(namespace(data.y).max(abs(data.y)))
    elif positive_index is not None and any(score.needs_positive_class for score in scores):
        metadata["positive_class"] = data.classes.tolist()[positive_index]
    models = dataset.models
    if options.version > 1 and any(find_complexity_ranks(model) is not None for model in models):
        ranks = [_rank_settings(model) for model in models]
        metadata["complexity_ranks"] = np.concatenate(ranks, axis=1).tolist()
    return metadata


def _rank_settings(model: Model) -> np.ndarray:
    """Return the complexity ranks `(2, settings)` of a model, or zeros if it has none."""
    ranks = find_complexity_ranks(model)
    return np.zeros((2, len(model.values))) if ranks is None else ranks
