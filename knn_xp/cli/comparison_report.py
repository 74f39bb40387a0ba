"""The close of a report on a comparison: the winner, and how good it is."""

from argparse import Namespace
from collections import Counter

import numpy as np
import pandas as pd

from knn_xp.cli.baseline import describe_baseline, describe_target_units, evaluate_baseline
from knn_xp.cli.candidates import KNN_NAMES
from knn_xp.cli.comparison import Comparison
from knn_xp.cli.dataset import Dataset
from knn_xp.cli.files.table import join_entries, quote_list, quote_text
from knn_xp.cli.options import MAX_DEFAULT_K
from knn_xp.results.report import format_estimate
from knn_xp.results.settings import Choice

# More classes than this make a confusion table too wide.
_MAX_TABULATED_CLASS_COUNT = 12
_MAX_LISTED_WEIGHT_COUNT = 30


def describe_comparison(
    args: Namespace, dataset: Dataset, comparison: Comparison, fit_lines: list[str]
) -> list[str]:
    """Return the lines below the result's own. `fit_lines` describe fits to all the rows."""
    result = comparison.result
    winner = comparison.winner
    lines = [""]
    if len(comparison.names) > 1:
        choices = [comparison.find_best([name]) for name in comparison.names]
        table = [f"  {_format_choice(comparison, choice)}" for choice in choices]
        lines += ["The best setting of each model:", *table, ""]

    y_test = (dataset.test_rows or comparison.rows).y
    if dataset.classes is not None:
        predicted = result.predictions[winner.row]
        table = _format_confusion(dataset.classes.names, y_test[result.rows], predicted)
        title = f"Held-out rows by true class (down) and prediction of {winner} (across):"
        lines += [title, *table, ""]

    baseline = evaluate_baseline(dataset, comparison.rows.y, y_test, result.about["total"])
    return [
        *lines,
        *_describe_winner(comparison),
        *describe_target_units(dataset, baseline, winner),
        *fit_lines,
        describe_baseline(baseline, winner),
        *_describe_chosen_k(args, comparison),
    ]


def describe_feature_weights(weights: pd.Series | None) -> list[str]:
    """List the learned weights, largest first, and then the features that have none."""
    if weights is None:
        return []
    weights = weights.sort_values(ascending=False, kind="stable")
    entries = [f"{quote_text(str(name))} {x:.2g}" for name, x in weights[weights > 0].items()]
    line = f"Learned feature weights: {join_entries(entries, _MAX_LISTED_WEIGHT_COUNT)}"
    unused_names = [str(name) for name in weights.index[weights == 0]]
    return [f"{line}; 0 for {quote_list(unused_names)}." if unused_names else f"{line}."]


def _format_choice(comparison: Comparison, choice: Choice) -> str:
    parts = [str(choice)]
    for column in filter(None, [comparison.score, comparison.result.about["total"]]):
        parts.append(f"{column} {format_estimate(*comparison.get_estimate(column, choice))}")
    return ", ".join(parts)


def _describe_winner(comparison: Comparison) -> list[str]:
    winner = comparison.winner
    is_knn = comparison.winner_name in KNN_NAMES
    k_option = f" --k {winner.value}" if is_knn else ""
    line = f"Winner: {winner} (--model {comparison.winner_name}{k_option})."
    if winner.row != comparison.result.best.row:
        line += " Linear models take no --class-weight, so they are only baselines."
    if not is_knn and comparison.list_rows(KNN_NAMES):
        line += f' "Chosen" below is the best kNN, {comparison.find_best(KNN_NAMES)}.'
    if comparison.score is None or len(comparison.result.settings) == 1:
        return [line]
    score = format_estimate(*comparison.estimate_winner_score())
    return [line, f"Its {comparison.score}, corrected for the choice: {score}"]


def _describe_chosen_k(args: Namespace, comparison: Comparison) -> list[str]:
    """Describe the best kNN setting, if any. Scripts read this line, so its form must stay."""
    if not comparison.list_rows(KNN_NAMES):
        return []
    best_knn = comparison.find_best(KNN_NAMES)
    line = f"Chosen: k = {best_knn.value}"
    if args.k is None and best_knn.value == MAX_DEFAULT_K:
        line += " (the largest tried; --k can go further)"
    error, _ = comparison.get_estimate("error", best_knn)
    line += f", error {error:.7g}"
    if "linear" in comparison.names:
        linear_error, _ = comparison.get_estimate("error", comparison.find_best(["linear"]))
        line += f"; linear baseline {linear_error:.7g}"
    return [line]


def _format_confusion(names: list[str], actual: np.ndarray, predicted: np.ndarray) -> list[str]:
    """Format a table of counts or, for many classes, the commonest mistakes."""
    class_count = len(names)
    labels = [*map(quote_text, names), "other"]  # Test rows may have classes that training lacked.
    actual = np.minimum(actual, class_count)
    counts = Counter(zip(actual.tolist(), predicted.tolist(), strict=True))
    if class_count > _MAX_TABULATED_CLASS_COUNT:
        mistakes = [(i, j) for (i, j), _ in counts.most_common() if i != j]
        lines = [f"With {class_count:,} classes, only the commonest mistakes are listed."]
        for i, j in mistakes[:_MAX_TABULATED_CLASS_COUNT]:
            lines.append(f"{labels[i]} taken for {labels[j]}: {counts[i, j]:,}")
        return lines
    rows = [["", *labels[:-1]]]
    for i in range(max(class_count, actual.max() + 1)):
        rows.append([labels[i], *(f"{counts[i, j]:,}" for j in range(class_count))])
    label_width, *count_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, count_widths)])
        for label, *cells in rows
    ]
