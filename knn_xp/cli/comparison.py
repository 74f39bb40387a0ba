"""One cross-validation of every candidate model, and the choice among their settings."""

import math
from argparse import Namespace
from collections.abc import Collection

import numpy as np

from knn_xp.cli import options
from knn_xp.cli.candidates import KNN_NAMES, LABELS, create_model
from knn_xp.cli.dataset import Dataset, Rows
from knn_xp.models import Model
from knn_xp.models.scoring.scorers import parse_scores
from knn_xp.models.validation.splits import MAX_DEFAULT_FOLDS
from knn_xp.results.selection import correct_selection_bias
from knn_xp.results.settings import Choice
from knn_xp.results.statistics import RowAverage
from knn_xp.studies import cross_validate

# With many features, a search takes time that grows as the square of the rows.
MAX_DEFAULT_ROW_COUNT = 50_000


class Comparison:
    """The held-out errors and scores of the models `names`, and their `winner`."""

    def __init__(self, args: Namespace, dataset: Dataset, names: list[str]) -> None:
        self.names = names
        self.score = dataset.scores[0] if dataset.scores else None
        self.rows = _select_compared_rows(args, dataset)
        test = dataset.test_rows
        self.result = cross_validate(
            self.rows.X,
            self.rows.y,
            _create_models(args, dataset, names, self.rows),
            cv=args.cv,
            test=None if test is None else (test.X, test.y),
            groups=self.rows.groups,
            loss=dataset.loss,
            scores=dataset.scores,
            positive_class=dataset.positive_class,
            keep_predictions=dataset.classes is not None,
            seed=args.seed,
            backend=args.backend,
            **options.get_limits(args),
        )
        if self.score is not None:
            self.result = self.result.choose_by(self.score)
        # Least squares takes no class weights, so it is then only a baseline.
        self.eligible_names = KNN_NAMES if dataset.class_weight else names
        self.winner = self.find_best(self.eligible_names)
        self.winner_name = next(name for name in names if LABELS[name] == self.winner.model)

    def list_rows(self, names: Collection[str]) -> list[int]:
        """List the rows of the table that belong to the models `names`."""
        labels = {LABELS[name] for name in names}
        return [row for row, setting in enumerate(self.result.settings) if setting.model in labels]

    def find_best(self, names: Collection[str]) -> Choice:
        return self.result.find_best(self.list_rows(names))

    def get_estimate(self, column: str, choice: Choice) -> tuple[float, float]:
        """Return the value of `choice` in a `column` of the table, and its standard error."""
        statistic = self.result.statistics[column]
        return float(statistic.value[choice.row]), float(statistic.se[choice.row])

    def estimate_winner_score(self) -> tuple[float, float]:
        """Estimate the winner's score without the optimism of its choice, and its error bar."""
        negated_score = self.result.get_criterion()
        assert isinstance(negated_score, RowAverage)
        rows = np.array(self.list_rows(self.eligible_names))
        value, se = correct_selection_bias(negated_score, rows, self.winner.row)
        return -value, se


def _select_compared_rows(args: Namespace, dataset: Dataset) -> Rows:
    """Select all training rows or, by default in a large table, a random sample of whole groups."""
    rows = dataset.rows
    row_count = len(rows.y)
    if row_count <= MAX_DEFAULT_ROW_COUNT or args.cv is not None or args.test is not None:
        return rows
    units = np.arange(row_count) if rows.groups is None else rows.groups
    unit_count = int(units.max()) + 1
    sample_size = max(MAX_DEFAULT_FOLDS, unit_count * MAX_DEFAULT_ROW_COUNT // row_count)
    is_sampled = np.random.default_rng(args.seed).permutation(unit_count)[units] < sample_size
    # A class that the sample misses could be neither weighted nor counted by a cost matrix.
    if dataset.classes is not None:
        is_sampled |= np.isin(units, units[~np.isin(rows.y, rows.y[is_sampled])])
    if is_sampled.all():
        return rows
    dataset.notes.append(
        f"Compared the models on a random {is_sampled.sum():,} of the {row_count:,} rows; --cv 10 "
        "uses them all. The winner is fitted to all of them."
    )
    return rows.select_rows(is_sampled)


def _create_models(args: Namespace, dataset: Dataset, names: list[str], rows: Rows) -> list[Model]:
    def create_with_max_k(max_k: int) -> list[Model]:
        return [
            create_model(
                name, args, dataset, max_k=max_k, is_preprocessed=dataset.needs_preprocessing
            )
            for name in names
        ]

    if dataset.test_rows is not None:
        return create_with_max_k(len(rows.y))
    cv = args.cv
    if cv is None:
        # A rare class lowers the default number of folds, to 2 at the least.
        cv = MAX_DEFAULT_FOLDS if dataset.classes is None else 2
        have_shortcuts = all(m.tags.has_leave_one_out_shortcut for m in create_with_max_k(1))
        has_ranking = any(score.is_ranking for score in parse_scores(dataset.scores))
        if have_shortcuts and rows.groups is None and not has_ranking:
            cv = "loo"
    return create_with_max_k(_get_min_training_size(rows, cv))


def _get_min_training_size(rows: Rows, cv: str | int) -> int:
    """Return a lower bound on the number of rows in each fit under `cv`."""
    unit_sizes = np.ones(len(rows.y), int) if rows.groups is None else np.bincount(rows.groups)
    fold_count = len(unit_sizes) if isinstance(cv, str) else max(2, cv)
    held_out_count = math.ceil(len(unit_sizes) / fold_count)
    return int(np.sort(unit_sizes)[:-held_out_count].sum())
