"""The columns of a result's table, as they are named and drawn."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knn_xp.backend.scalars import grid, one_of
from knn_xp.drawing.style import BLUE, DASHES, GREEN, GREY, INK, ORANGE, PINK, RED, look
from knn_xp.results.estimates import Estimates

BAND_STANDARD_ERRORS = 2
"""Bands and bars extend this many standard errors to either side."""


class Term(NamedTuple):
    label: str
    colour: str
    dash: Any


_SOLID, _DASHED, _MIXED, _DOTTED = DASHES
_TERMS = {
    "epe": Term("Prediction error", INK, _SOLID),
    "mse": Term("Bias² + variance", INK, _SOLID),
    "error": Term("Error", INK, _SOLID),
    "train_error": Term("Training error", BLUE, _DASHED),
    "cv_error": Term("Cross-validation error", PINK, _MIXED),
    "bias2": Term("Bias²", RED, _DASHED),
    "bias": Term("Bias", RED, _DASHED),
    "bias2_plus_noise": Term("Bias² + noise", RED, _DASHED),
    "bias_plus_noise": Term("Bias + noise", RED, _DASHED),
    "variance": Term("Variance", BLUE, _MIXED),
    "net_variance": Term("Net variance", BLUE, _MIXED),
    "noise": Term("Noise", GREY, _DOTTED),
    "bayes_error": Term("Bayes error", GREY, _DOTTED),
}
_ON_REQUEST = {
    "test_error": Term("Test error", GREEN, _DASHED),
    "optimism": Term("Optimism", ORANGE, _DOTTED),
    "weighted_error": Term("Class-weighted error", INK, _SOLID),
    "weighted_train_error": Term("Class-weighted training error", BLUE, _DASHED),
    "chosen": Term("Chosen setting", INK, _SOLID),
}
_WEIGHTED = ("weighted_error", "weighted_train_error")
ERRORS = (*_TERMS, "test_error", "optimism", *_WEIGHTED, "varying noise", "varying bayes_error")
"""The terms in the units of the loss. Any other is a chosen setting or a score."""
TOTALS = ("epe", "mse", "error")
FLOORS = ("noise", "bayes_error")
"""The terms that belong to the problem, whatever the model."""

_SECOND_COLOURS = (
    ("mse", "epe", GREEN),
    ("train_error", "variance", ORANGE),
    ("train_error", "net_variance", ORANGE),
    ("bias", "bias2", PINK),
)
_UNITS = {
    "squared": "Mean squared error",
    "absolute": "Mean absolute error",
    "zero_one": "Error rate",
    "cost": "Mean cost",
}


def select_terms(
    result: Estimates,
    requested_terms: Any,
    excluded: Sequence[str] = (),
    candidates: Iterable[str] | None = None,
) -> dict[str, Term]:
    """Return the `requested_terms`; by default the errors that are not `excluded`, the total first.

    They are among the `candidates`, which default to the columns of the table.
    """
    columns = list(result.get_averages() if candidates is None else candidates)
    available = {name: term for name, term in (_TERMS | _ON_REQUEST).items() if name in columns}
    score_names = [name for name in columns if name not in _TERMS | _ON_REQUEST]
    for number, name in enumerate(score_names):
        available[name] = Term(name, look(number)["color"], look(number)["linestyle"])
    if result.about["kind"] == "cross_validate":
        available["error"] = available["error"]._replace(label="Held-out error")
    if requested_terms is None and result.about["total"] in _WEIGHTED:
        requested_terms = [name for name in _WEIGHTED if name in available]
    elif requested_terms is None:
        requested_terms = [name for name in available if name in _TERMS and name not in excluded]
    names = grid("terms", requested_terms, partial(one_of, choices=available))
    # Terms that share a colour are seldom drawn together, but must then differ.
    for name, other_name, colour in _SECOND_COLOURS:
        if name in names and other_name in names:
            available[name] = available[name]._replace(colour=colour)
    return {name: available[name] for name in names}


def keep_totals(terms: dict[str, Term]) -> dict[str, Term]:
    """Keep the first term and any floor, for a plot with too many curves to show more."""
    return {name: term for i, (name, term) in enumerate(terms.items()) if i == 0 or name in FLOORS}


def get_estimates(result: Estimates, terms: Iterable[str], rows: Any) -> dict[str, np.ndarray]:
    """Each term's values and standard errors at these `rows` of the table, `(2, rows)`."""
    estimates = {}
    for name in terms:
        statistic = result.statistics[name]
        estimates[name] = np.array([statistic.value, statistic.se])[:, rows]
    return estimates


def group_rows_by_model(result: Estimates) -> dict[str, list[int]]:
    models: dict[str, list[int]] = {}
    for row, setting in enumerate(result.settings):
        models.setdefault(setting.model, []).append(row)
    return models


def find_best_rows(result: Estimates) -> list[int]:
    """The row of each model's best setting."""
    errors = result.get_criterion().value
    return [rows[int(np.argmin(errors[rows]))] for rows in group_rows_by_model(result).values()]


def select_settings(result: Estimates, settings: Any) -> list[int]:
    """Return the rows of a user's `settings=`; by default, that of each model's best setting."""
    if settings is None:
        return find_best_rows(result)
    is_sequence = isinstance(settings, list | range | np.ndarray)
    rows = [result._find_row(setting) for setting in (settings if is_sequence else [settings])]
    if not rows:
        raise ValueError("settings is empty; give at least one, such as result.best.")
    return rows


def format_title(result: Estimates) -> str:
    facts = [result.about["title"], f"n = {result.n:,}"]
    if result.replicates:
        facts.append(f"{result.replicates:,} replicates")
    return ", ".join(facts)


def format_axis_label(result: Estimates, terms: Collection[str] = ()) -> str:
    """What these `terms` measure; by default, the study's error."""
    units = _UNITS[result.about["loss"]]
    labels = []
    for name in terms:
        if name in ERRORS:
            labels.append(units)
        else:
            labels.append("Chosen setting" if name == "chosen" else name)
    quantity = ", ".join(dict.fromkeys(labels)) or units
    return f"{quantity} (± {BAND_STANDARD_ERRORS} standard errors)"
