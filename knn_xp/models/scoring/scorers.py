"""A user's `scores=`: scikit-learn's scorers, by name or as objects, and what each one reads."""

__lazy_modules__ = ["difflib", "sklearn.metrics"]

import difflib
import inspect
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from sklearn.metrics import get_scorer, get_scorer_names

from knn_xp.backend.scalars import grid
from knn_xp.models.losses import Loss

_NUMERIC_SCORES = re.compile("error|deviance|variance|^r2$")
# These read probabilities or decision values, but never compare two rows.
_ROW_WISE_FUNCTIONS = re.compile("brier|log_loss|hinge_loss|top_k")
_POSITIVE_CLASS_SCORES = (
    "average_precision",
    "f1",
    "jaccard",
    "neg_negative_likelihood_ratio",
    "positive_likelihood_ratio",
    "precision",
    "recall",
)
_RESERVED_COLUMNS = re.compile("model|parameter|value|(weighted_)?(train_)?error|.*_se|.*\\..*")


@dataclass(frozen=True)
class Score:
    """A column of the table, and the scorer that fills it."""

    column: str
    scorer: Any
    standard_name: str | None
    """The name for which `get_scorer` gives this scorer, if there is one."""

    @cached_property
    def target_kind(self) -> Literal["numbers", "classes", "unknown"]:
        if self.standard_name is not None:
            return "classes" if select_class_scores([self.standard_name]) else "numbers"
        module = getattr(self.scorer._score_func, "__module__", None) or ""
        if module == "sklearn.metrics._regression":
            return "numbers"
        if self.required_output or module.startswith("sklearn.metrics"):
            return "classes"
        return "unknown"

    @cached_property
    def required_output(self) -> str:
        """What the scorer reads beside the predictions, as `Training.asks` names it."""
        methods = self.scorer._response_method
        methods = [methods] if isinstance(methods, str) else methods
        if methods[0] == "predict":
            return ""
        return "ranks" if "decision_function" in methods else "probabilities"

    @cached_property
    def is_ranking(self) -> bool:
        """Whether it may compare the probabilities of different rows. An unknown function may."""
        if not self.required_output:
            return False
        return not _ROW_WISE_FUNCTIONS.search(_get_function_name(self.scorer))

    @cached_property
    def needs_positive_class(self) -> bool:
        """Whether its value depends on a positive class that the scorer does not name itself."""
        if self.standard_name is not None:
            return self.standard_name in _POSITIVE_CLASS_SCORES
        options = self.scorer._kwargs
        if "pos_label" in options or options.get("average", "binary") != "binary":
            return False
        return "pos_label" in inspect.signature(self.scorer._score_func).parameters

    @cached_property
    def pos_label(self) -> Any:
        """The positive class that the scorer names itself, or None."""
        return self.scorer._kwargs.get("pos_label")

    def check_loss(self, loss: Loss) -> None:
        """Raise `ValueError` if the score judges classes, and `loss` does not predict them."""
        if self.target_kind == "classes" and not loss.classifies:
            raise ValueError(
                f"The score {self.column!r} judges classes, and loss={loss.name!r} predicts "
                "numbers; leave loss out, or give 'zero_one' or a cost matrix."
            )


def parse_scores(scores: Any) -> tuple[Score, ...]:
    """Parse a name or scorer, a list of them, or a dict of them by column name."""
    if scores is None or (isinstance(scores, list | tuple | Mapping) and not scores):
        return ()
    if isinstance(scores, Mapping):
        return tuple(_parse_column(column, score) for column, score in scores.items())
    parsed = grid("scores", scores, lambda _, score: parse_score(score))
    distinct = {score.standard_name or id(score.scorer): score for score in parsed}
    use_counts = Counter[str]()
    numbered = []
    for score in distinct.values():
        use_counts[score.column] += 1
        use_count = use_counts[score.column]
        column = score.column if use_count == 1 else f"{score.column}_{use_count}"
        numbered.append(replace(score, column=column))
    return tuple(numbered)


def validate_score_names(scores: Any) -> tuple[str, ...]:
    """Validate one or several of scikit-learn's scorer names, and return them as a tuple."""
    return tuple(score.column for score in parse_scores(scores))


def select_class_scores(names: Sequence[str]) -> list[str]:
    """Select the scorer names that evaluate a classifier."""
    return [name for name in names if not _NUMERIC_SCORES.search(name)]


def get_required_output(scores: Sequence[Score]) -> str:
    """Get what the scores together read beside the predictions, as `Training.asks` names it."""
    outputs = {score.required_output for score in scores}
    return next((output for output in ("probabilities", "ranks") if output in outputs), "")


def check_leave_one_out(scores: Sequence[Score]) -> None:
    """Raise `ValueError` if one of `scores` cannot be computed from leave-one-out predictions."""
    for score in scores:
        if score.is_ranking:
            raise ValueError(
                f"The score {score.column!r} ranks rows against each other, but under cv='loo' "
                "(leave-one-out) each row is predicted by a different fit, which biases the "
                "ranks; leave cv out, or give a number of folds."
            )


def _parse_column(column: Any, score: Any) -> Score:
    parsed = parse_score(score)
    is_misleading = isinstance(score, str) and column != score and column in get_scorer_names()
    if not isinstance(column, str) or is_misleading or _RESERVED_COLUMNS.fullmatch(column):
        raise ValueError(
            f"scores names a column {column!r}, but a name must be text without a dot, and differ "
            "from the table's columns and from other scorers' names; rename it, or give a list."
        )
    return replace(parsed, column=column)


def parse_score(score: Any, subject: str = "scores holds") -> Score:
    """Parse one name or scorer. An error starts with `subject`, and then the value."""
    names = get_scorer_names()
    if isinstance(score, str) and score in names:
        return Score(str(score), get_scorer(str(score)), str(score))
    if hasattr(score, "_score_func"):
        for name in names:
            if _is_same_scorer(score, get_scorer(name)):
                return Score(name, score, name)
        column = _get_function_name(score).strip("<>_")
        if score._sign < 0:
            column = f"neg_{column}"
        if _RESERVED_COLUMNS.fullmatch(column):
            column = f"{column}_score"
        return Score(column, score, standard_name=None)
    similar_names = difflib.get_close_matches(score, names, 1) if isinstance(score, str) else []
    raise ValueError(
        f"{subject} {score!r}, which is not among sklearn.metrics.get_scorer_names(); give "
        f"a name such as {(similar_names or ['roc_auc'])[0]!r}, or a scorer from make_scorer."
    )


def _is_same_scorer(scorer: Any, other: Any) -> bool:
    return scorer._score_func is other._score_func and repr(scorer) == repr(other)


def _get_function_name(scorer: Any) -> str:
    function = getattr(scorer._score_func, "func", scorer._score_func)  # unwraps a partial
    return getattr(function, "__name__", type(function).__name__)
