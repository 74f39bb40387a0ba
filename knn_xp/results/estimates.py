"""What a study found: an estimate for each setting, as tables and comparisons."""

__lazy_modules__ = ["pandas"]

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from knn_xp.backend import Context
from knn_xp.backend.scalars import one_of
from knn_xp.models.complexity import mask_simplest
from knn_xp.results.coefficients import build_coefficient_columns, list_coefficient_cautions
from knn_xp.results.grid_edges import describe_grid_edge
from knn_xp.results.records import get_measure
from knn_xp.results.selection import ERROR_COVARIANCE_PREFIX, correct_selection_bias
from knn_xp.results.settings import Choice, Difference, Setting, to_json_value
from knn_xp.results.statistics import PointAverage, RowAverage, Statistic


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """Estimates for every setting, each with its standard error."""

    about: dict[str, Any]
    """How the study was run: `kind`, `loss`, `n`, `seed`, `backend`, `engine` and more."""
    settings: tuple[Setting, ...]
    statistics: dict[str, Statistic]
    state: dict[str, np.ndarray]
    """The points, and the sums that let the study go on."""

    @property
    def n(self) -> int:
        """The number of training rows that the estimates describe."""
        return self.about["n"]

    @property
    def replicates(self) -> int | None:
        """The number of completed replicates; None for cross-validation."""
        return self.about.get("replicates")

    @property
    def engine(self) -> str:
        """Which code ran, as "portable", "numba" or "cuda"."""
        return self.about["engine"]

    @property
    def plans(self) -> dict[str, str]:
        """For each model's label, the name of the code path that ran.

        Where several ran, their names are joined by " + ". Results of older releases have none.
        """
        return dict(self.about.get("plans", {}))

    @property
    def cautions(self) -> list[str]:
        """Messages about estimates that may be unreliable, or about an `rtol` that was not met."""
        cautions = self.about.get("cautions", [])
        if self.about["kind"] != "cross_validate":
            return cautions + list_coefficient_cautions(self.settings, self.state)
        errors = self.get_criterion().value
        return cautions + describe_grid_edge(self.settings, errors, self.best.row, self.n)

    @property
    def rtol_met(self) -> bool | None:
        """Whether every setting's standard error is within `rtol`; None if none was given."""
        return self.about.get("rtol_met")

    @property
    def points(self) -> np.ndarray | None:
        """The test points `(m, p)` that all replicates share; None for cross-validation."""
        return self.state.get("points")

    @property
    def predictions(self) -> np.ndarray:
        """The predictions that `keep_predictions=True` kept, `(fits, settings, m)`.

        Each replicate has one fit, or two with `scheme="halves"`. For cross-validation the shape
        is `(settings, m)`, with a last axis of targets if there are several.
        """
        if not self.about.get("keeps_predictions"):
            raise AttributeError("No predictions were kept; pass keep_predictions=True.")
        kept = self.state["kept"].reshape(-1, *self.state["kept"].shape[2:])
        classes = self.about.get("classes")
        return kept if classes is None else np.array(classes)[kept.astype(int)]

    @property
    def rows(self) -> np.ndarray:
        """The row index `(m,)` of each of a cross-validation's `predictions`."""
        return self._get_kept_array("rows", "cross_validate keep_predictions=True")

    @property
    def probabilities(self) -> np.ndarray:
        """A cross-validation's held-out probabilities `(settings, m, classes)`, classes sorted.

        They are kept with `keep_predictions=True` and a score that uses them, such as "roc_auc".
        """
        remedy = "cross_validate keep_predictions=True and a score that reads them, such as roc_auc"
        return self._get_kept_array("probabilities", remedy)

    @property
    def best(self) -> Choice:
        """The first setting with the least error (`mse`, in a squared-loss simulation).

        After `choose_by`, it is the first with the highest score.
        """
        return self.find_best(range(len(self.settings)))

    def find_best(self, rows: Sequence[int]) -> Choice:
        """Return the best setting among some rows of the table, as a `Choice`.

        Its `corrected_error` allows for a selection among those rows only.

        Parameters
        ----------
        rows : sequence of int
            Row indices of `table()`.
        """
        indices = np.asarray(rows)
        row = _find_first_minimum(self.get_criterion().value, indices)
        if self.about["kind"] != "cross_validate":
            return self._build_choice(row)
        return self._build_choice(row, partial(self._correct_error, indices, row))

    def choose_by(self, score: str) -> Self:
        """Return a copy of this cross-validation that ranks its settings by a score.

        `best`, `best_1se`, `find_best`, the printout and the plots then use the highest score, as
        `Tuned(score=)` does. Nothing is recomputed.

        Parameters
        ----------
        score : str
            The column of a score that was passed to `cross_validate(scores=)`.
        """
        if not self.about.get("scores"):
            raise ValueError(
                f"This result has no scores to choose by; pass scores={score!r} to cross_validate."
            )
        one_of("score", score, self.about["scores"])
        if np.isnan(self.statistics[score].value).all():
            raise ValueError(
                f"The score {score!r} is undefined for every setting, so it cannot choose; use "
                f"another score. {' '.join(self.about['cautions'])}"
            )
        return replace(self, about=self.about | {"chosen_by": score, "total": "error"})

    def get_criterion(self) -> Statistic:
        """Return what `best` minimises: the error or, after `choose_by`, the negated score."""
        if "chosen_by" not in self.about:
            return self.statistics[self.about["total"]]
        score = self.statistics[self.about["chosen_by"]]
        assert isinstance(score, RowAverage)
        return replace(score, value=np.where(np.isnan(score.value), np.inf, -score.value))

    @property
    def best_1se(self) -> Choice:
        """The simplest setting of the best model whose error is within one standard error.

        Where effective parameters are unknown, as in a `Grid`, the simplest setting is the one
        with the most neighbours, or else the largest training error. Parameter names break ties.
        """
        best = self.best
        total = self.about["total"]
        criterion = self.get_criterion()
        errors = criterion.value
        threshold = errors[best.row] + criterion.se[best.row]
        rows = [best.row] + [
            row
            for row, setting in enumerate(self.settings)
            if setting.model == best.model and errors[row] <= threshold
        ]
        train_name = "weighted_train_error" if total == "weighted_error" else "train_error"
        ranks = np.array(self.about.get("complexity_ranks", np.zeros((2, len(errors)))))
        uses_ranks = np.isnan(best.effective_parameters) or ranks[0, rows].any()
        if not (uses_ranks and train_name in self.statistics):
            return self._build_choice(min(rows, key=lambda row: self.settings[row].complexity))
        is_simplest = mask_simplest(
            np.ones((1, len(rows)), bool),
            ranks[:, rows],
            self.statistics[train_name].value[None, rows],
            np.array([[errors[best.row]]]),
            Context.of(),
        )
        return self._build_choice(rows[int(np.argmax(is_simplest))])

    def table(
        self, per_point: bool = False, per_replicate: bool = False, per_coefficient: bool = False
    ) -> pd.DataFrame:
        """Return the estimates as a data frame, by default with one row for each setting.

        The columns are `model`, `parameter` and `value`, and then each estimate with its standard
        error, `_se`. At most one of the parameters may be True.

        Parameters
        ----------
        per_point : bool, default False
            One row for each setting and each of `points`. By default a simulation also averages
            over further points, so these rows do not average to the row of their setting.
        per_replicate : bool, default False
            One row for each replicate and setting. It requires `simulate(measures=)`. The column
            `test_error` is the expected loss of that replicate's fit on new data, noise included.
        per_coefficient : bool, default False
            One row for each setting and `term`. It requires `simulate(measures=["coef"])`. The
            columns are `true`, the coefficient in the best linear predictor; the estimates' `bias`
            and `empirical_sd`; `model_sd`, the root mean square of the reported standard errors;
            the `coverage` of 95% intervals; the `rejection_rate` of the test for 0 at the 5% level;
            and `selection_rate`, the fraction of estimates that are not 0. The three that need
            standard errors are NaN for a model that reports none.
        """
        flags = {
            "per_point": per_point,
            "per_replicate": per_replicate,
            "per_coefficient": per_coefficient,
        }
        names = [name for name, is_set in flags.items() if is_set]
        if len(names) > 1:
            raise ValueError(f"Give {names[0]}=True or {names[1]}=True, not both.")
        if per_coefficient:
            return self._build_coefficient_table()
        if per_replicate:
            return self._build_replicate_table()
        if per_point:
            return self._build_point_table()
        columns = self._build_setting_columns()
        for name, statistic in self.get_averages().items():
            columns[name] = statistic.value
            columns[f"{name}_se"] = statistic.se
        return pd.DataFrame(columns)

    def get_averages(self) -> dict[str, Statistic]:
        """Return the statistics of `table()`, which omits the signed bias: its average cancels."""
        averages = dict(self.statistics)
        if "bias2" in averages:
            averages.pop("bias", None)
        return averages

    def difference(self, a: Any, b: Any, of: str | None = None) -> Difference:
        """Return setting `a` minus setting `b`, as a `Difference` with a paired standard error.

        Parameters
        ----------
        a, b : int, (model, value), str or Choice
            A setting: its row index in `table()`, its model's label and its value, the label of a
            model with one setting, or a choice such as `best`.
        of : str, optional
            The column of `table()` to compare. By default the error.
        """
        name = one_of("of", of or self.about["total"], self.get_averages())
        statistic = self.statistics[name]
        row_a = self._find_row(a)
        row_b = self._find_row(b)
        estimate = statistic.value[row_a] - statistic.value[row_b]
        se = statistic.compute_difference_se(row_a, row_b)
        if row_a != row_b:
            se = max(se, self.about.get("min_difference_se", {}).get(name, 0.0))
        return Difference(float(estimate), se)

    def _build_setting_columns(self) -> dict[str, Any]:
        values: Any = [setting.value if setting.has_value else np.nan for setting in self.settings]
        if any(setting.literal is not None for setting in self.settings):
            values = pd.Series(values, dtype=object)
        return {
            "model": [setting.model for setting in self.settings],
            "parameter": [setting.parameter for setting in self.settings],
            "value": values,
        }

    def _build_point_table(self) -> pd.DataFrame:
        if self.points is None:
            raise ValueError("Cross-validation has no points; call table() without per_point.")
        m = len(self.points)
        columns = {
            name: pd.Series(labels).repeat(m).reset_index(drop=True)
            for name, labels in self._build_setting_columns().items()
        }
        columns["point"] = np.tile(np.arange(m), len(self.settings))
        for name, statistic in self.statistics.items():
            if isinstance(statistic, PointAverage):
                columns[name] = statistic.points.ravel()
                columns[f"{name}_se"] = statistic.points_se.ravel()
        return pd.DataFrame(columns)

    def _build_replicate_table(self) -> pd.DataFrame:
        records = self.state.get("records")
        if records is None:
            raise ValueError(
                "Nothing was recorded for each replicate; that takes simulate(measures=), such as "
                "measures=['test_error']."
            )
        settings = pd.DataFrame(self._build_setting_columns())
        replicates, rows = np.divmod(np.arange(len(records) * len(settings)), len(settings))
        table = settings.iloc[rows].reset_index(drop=True)
        table.insert(0, "replicate", replicates)
        for name in ("test_error", *self.about["measures"]):
            table[name] = get_measure(name, self.about, records).ravel()
        return table

    def _build_coefficient_table(self) -> pd.DataFrame:
        rows, columns = build_coefficient_columns(self.about, self.state)
        settings = pd.DataFrame(self._build_setting_columns()).iloc[rows].reset_index(drop=True)
        return pd.concat([settings, pd.DataFrame(columns)], axis=1)

    def _get_kept_array(self, name: str, remedy: str) -> np.ndarray:
        if not (self.about.get("keeps_predictions") and name in self.state):
            raise AttributeError(f"No {name} were kept; give {remedy}.")
        return self.state[name]

    def _correct_error(self, rows: np.ndarray, best_row: int) -> tuple[float, float]:
        """Estimate the error of `best_row`, without the optimism of choosing it among `rows`."""
        errors = self.statistics[self.about["total"]]
        if not isinstance(errors, RowAverage):
            return np.nan, np.nan
        covariance = self.state.get(ERROR_COVARIANCE_PREFIX + self.about.get("chosen_by", ""))
        criterion = self.get_criterion()
        if covariance is not None and np.isfinite(criterion.se[best_row]):
            assert isinstance(criterion, RowAverage)
            return correct_selection_bias(criterion, rows, best_row, errors, -covariance)
        # Without those covariances, as in a result of release 0.6, a choice by a score is given
        # the optimism of the choice by error, which favours low errors most directly.
        min_row = _find_first_minimum(errors.value, rows)
        corrected, se = correct_selection_bias(errors, rows, min_row)
        if best_row == min_row or np.isnan(corrected):
            return corrected, se
        gap = errors.value[best_row] - errors.value[min_row]
        return corrected + float(gap), float(errors.se[best_row])

    def _build_choice(
        self, row: int, correct: Callable[[], tuple[float, float]] | None = None
    ) -> Choice:
        total = self.statistics[self.about["total"]]
        return Choice(
            **self.settings[row].to_dict(),
            row=row,
            error=float(total.value[row]),
            error_se=float(total.se[row]),
            correct=correct,
        )

    def _find_row(self, query: Any) -> int:
        """Return the row of the one setting that `query` names, in any form of `difference`."""
        if isinstance(query, Choice):
            return query.row
        if isinstance(query, numbers.Integral) and 0 <= int(query) < len(self.settings):
            return int(query)
        is_pair = isinstance(query, tuple) and len(query) == 2
        if is_pair and query[1] is not None:
            query = (query[0], to_json_value(query[1]))
        rows = [
            row
            for row, setting in enumerate(self.settings)
            if query in (setting.model, (setting.model, setting.value))
        ]
        if len(rows) != 1 and is_pair:
            # The literal tells 1 from 1.0, and accepts "None" for None.
            literal_rows = [
                row
                for row, setting in enumerate(self.settings)
                if (setting.model, setting.literal) == (query[0], str(query[1]))
            ]
            rows = literal_rows or rows
        if len(rows) != 1:
            example = self.settings[0]
            raise ValueError(
                f"{query!r} matches {len(rows)} of the {len(self.settings)} settings; give a row "
                f"number from 0, or a pair such as {(example.model, example.value)}."
            )
        return rows[0]


def _find_first_minimum(values: np.ndarray, rows: np.ndarray) -> int:
    """Find the first of `rows` whose value is the least of theirs, up to rounding."""
    minimum = values[rows].min()
    return int(rows[np.argmax(values[rows] <= minimum + 1e-12 * abs(minimum))])
