"""The error of the best constant prediction, which keeps a model's error in proportion."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.backend import Context
from knn_xp.cli.dataset import Dataset
from knn_xp.cli.files.table import quote_text
from knn_xp.models import Training
from knn_xp.models.losses import Loss
from knn_xp.models.selection.mistake_costs import compute_mistake_costs
from knn_xp.results.report import format_estimate
from knn_xp.results.settings import Choice


class Baseline(NamedTuple):
    description: str
    """The constant and its kind, such as "3.5, the mean"."""
    error_name: str
    error: float


def evaluate_baseline(
    dataset: Dataset, y_train: np.ndarray, y_test: np.ndarray, error_name: str = "error"
) -> Baseline:
    """Evaluate on `y_test` the best constant for `y_train`.

    The constant is not cross-validated. With classes of equal size, leaving out a row would make
    its class the rarest, so that the baseline was always wrong and any model looked good.
    In "weighted_error", a mistake costs its true class's --class-weight.
    """
    loss = Loss.checked(dataset.loss)
    ctx = Context.of()
    is_weighted = error_name == "weighted_error"
    row_costs: np.ndarray | float = 1.0
    if dataset.classes is None:
        kind = "mean" if loss.name == "squared" else "median"
        constant = np.mean(y_train) if kind == "mean" else np.median(y_train)
        description = f"{constant:.7g}, the {kind}"
    else:
        class_count = len(dataset.classes.names)
        frequencies = np.bincount(y_train, minlength=class_count) / len(y_train)
        if is_weighted:
            classes = np.arange(max(class_count, y_test.max() + 1))
            no_features = np.empty((1, len(y_train), 0))
            training = Training(no_features, y_train[None, :, None], loss, classes)
            class_costs = compute_mistake_costs(training, dataset.class_weight, ctx)[0]
            frequencies = frequencies * class_costs[:class_count]
            row_costs = class_costs[y_test]
        constant = loss.decide(frequencies, ctx)
        kind = "commonest" if loss.costs is None and not is_weighted else "cheapest"
        description = f"{quote_text(dataset.classes.names[constant])}, the {kind} class"
    error = float(np.mean(row_costs * loss.incurred(y_test, constant, ctx)))
    return Baseline(description, error_name, error)


def describe_baseline(baseline: Baseline, choice: Choice) -> str:
    line = (
        f"Trivial baseline: always predicting {baseline.description}, gives {baseline.error_name} "
        f"{baseline.error:.7g}."
    )
    error, error_se = _get_corrected_error(choice)
    # A standard error is NaN where there are too few rows for one.
    if baseline.error <= error + np.nan_to_num(error_se):
        line += f" {choice} does not beat it by a standard error."
    return line


def describe_target_units(dataset: Dataset, baseline: Baseline, choice: Choice) -> list[str]:
    """Return a line with both errors in the target's units, or none for classes."""
    if dataset.classes is not None:
        return []
    measure = "mean absolute error"
    error, error_se = _get_corrected_error(choice)
    baseline_error = baseline.error
    if dataset.loss == "squared":
        measure = "root mean squared error"
        error = math.sqrt(error)
        error_se = error_se / (2 * error) if error else 0  # the delta method
        baseline_error = math.sqrt(baseline_error)
    rounded_baseline, _, _ = format_estimate(baseline_error, error_se).partition(" ± ")
    return [
        f"In the units of {quote_text(dataset.schema.target)}: {measure} "
        f"{format_estimate(error, error_se)}, against {rounded_baseline} for the trivial baseline."
    ]


def _get_corrected_error(choice: Choice) -> tuple[float, float]:
    """Return the error and its standard error, corrected for the choice where that is possible."""
    if math.isnan(choice.corrected_error):
        return choice.error, choice.error_se
    return choice.corrected_error, choice.corrected_error_se
