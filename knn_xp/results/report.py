"""The report of a study: its heading, its table of estimates and its conclusion."""

import math
import re
from collections.abc import Sequence

import numpy as np

from knn_xp.drawing.reports import Report, Table, align_decimals
from knn_xp.results.estimates import Estimates
from knn_xp.results.settings import Choice, Setting

# A difference of predictions is rounding noise if it is below this fraction of the size of y, or
# below that fraction of the typical deviation of the best setting.
_ROUNDING_OF_Y = 1e-14
_ROUNDING_OF_DEVIATION = 1e-10
_LOSS_POWERS = {"squared": 2, "absolute": 1}
_IN_LOSS_UNITS = re.compile("bias2?|(net_)?variance|mse|epe|optimism|(|train_|test_|cv_)error")


def build_study_report(result: Estimates) -> Report:
    columns = format_estimate_columns([(result, range(len(result.settings)))])
    rows = [
        [*format_setting_cells(setting), *cells]
        for setting, *cells in zip(result.settings, *columns.values(), strict=True)
    ]
    table = Table(
        ["model", "setting", *columns],
        rows,
        text_column_count=2,
        highlighted_rows=[result.best.row] if len(rows) > 1 else [],
    )
    return [list_heading_lines(result), table, list_conclusion_lines(result)]


def list_heading_lines(result: Estimates) -> list[str]:
    metadata = result.about
    facts = [f"{metadata['loss'].replace('_', '-')} loss", f"n = {result.n:,}"]
    if result.replicates is not None:
        facts.append(f"{result.replicates:,} replicates")
    facts += [f"seed {metadata['seed']}", f"{metadata['engine']} engine on {metadata['backend']}"]
    return [f"{metadata['title']}: {', '.join(facts)}", *metadata["notes"]]


def list_conclusion_lines(result: Estimates) -> list[str]:
    best = result.best
    total = result.about["total"]
    floor = _compute_rounding_floor(result, total)
    lines = [f"Best: {_describe_choice(result, best, floor)}"]
    if result.about["kind"] == "cross_validate":
        if len(result.settings) > 1 and not math.isnan(best.corrected_error):
            corrected = format_estimate(best.corrected_error, best.corrected_error_se, floor)
            lines.append(
                f"Corrected for the choice among {len(result.settings):,} settings: "
                f"corrected_error {corrected}"
            )
        simplest = _describe_choice(result, result.best_1se, floor)
        lines.append(f"Simplest within one standard error: {simplest}")
    return lines + [f"Caution: {sentence}" for sentence in result.cautions]


def _describe_choice(result: Estimates, choice: Choice, floor: float) -> str:
    """Name the setting, with the score that chose it, if any, and its error."""
    parts = [str(choice)]
    column = result.about.get("chosen_by")
    if column is not None:
        score = result.statistics[column]
        parts.append(f"{column} {format_estimate(score.value[choice.row], score.se[choice.row])}")
    parts.append(f"{result.about['total']} {format_estimate(choice.error, choice.error_se, floor)}")
    return ", ".join(parts)


def format_estimate(value: float, error: float, floor: float = 0.0) -> str:
    """Format `error` to two digits and `value` to the same decimal. An exact value has no error.

    An estimate and error that are both below `floor` are rounding noise, and print as 0.
    """
    if abs(value) < floor and error < floor:
        return "0"
    if math.isnan(error):
        return f"{value:z.3g} ± nan"
    if not (math.isfinite(value + error) and error > 1e-12 * abs(value)):
        return f"{value:z.6g}"
    # The power of ten of the error's second digit.
    exponent = int(f"{error:.1e}".partition("e")[2]) - 1
    rounded_value = round(value, -exponent)
    if -9 <= exponent <= 6 and abs(value) < 1e9:
        decimals = max(0, -exponent)
        return f"{rounded_value:z.{decimals}f} ± {round(error, -exponent):z.{decimals}f}"
    value_exponent = math.floor(math.log10(max(abs(value), 10.0**exponent)))
    decimals = max(0, value_exponent - exponent)
    return f"{rounded_value:z.{decimals}e} ± {error:.1e}"


def _compute_rounding_floor(result: Estimates, name: str) -> float:
    """Compute the value of column `name` that the rounding of y accounts for; 0 if unknown."""
    power = _LOSS_POWERS.get(result.about["loss"])
    if power is None or not _IN_LOSS_UNITS.fullmatch(name):
        return 0.0
    # A Monte Carlo study stores the size of y as the first value of this probe.
    probe = result.state.get("probe.models' predictions", [0.0])
    y_size = result.about.get("y_size", probe[0])
    with np.errstate(over="ignore"):
        floor = np.power(_ROUNDING_OF_Y * y_size, power)
    min_error = result.statistics[result.about["total"]].value.min()
    return float(max(floor, _ROUNDING_OF_DEVIATION**power * min_error))


def format_setting_cells(setting: Setting) -> list[str]:
    """Return the cells of the columns "model" and "setting"."""
    return [setting.model, f"{setting.parameter}={setting.value_text}" if setting.has_value else ""]


def format_estimate_columns(
    selected_rows: Sequence[tuple[Estimates, Sequence[int]]],
) -> dict[str, list[str]]:
    """Format each estimate at some rows of some results, as one column. A missing one is blank."""
    names = dict.fromkeys(name for result, _ in selected_rows for name in result.get_averages())
    columns = {}
    for name in names:
        cells = []
        for result, rows in selected_rows:
            cells += _format_statistic(result, name, rows)
        columns[name] = _align_estimates(cells)
    return columns


def _format_statistic(result: Estimates, name: str, rows: Sequence[int]) -> list[str]:
    statistic = result.get_averages().get(name)
    if statistic is None:
        return [""] * len(rows)
    floor = _compute_rounding_floor(result, name)
    values = statistic.value[list(rows)].tolist()
    errors = statistic.se[list(rows)].tolist()
    return [
        "" if math.isnan(value) and math.isnan(error) else format_estimate(value, error, floor)
        for value, error in zip(values, errors, strict=True)
    ]


def _align_estimates(cells: Sequence[str]) -> list[str]:
    """Align the decimal points of the estimates, and those of their errors."""
    values, separators, errors = zip(*(cell.partition(" ± ") for cell in cells), strict=True)
    separator_width = max(map(len, separators))
    parts = zip(align_decimals(values), separators, align_decimals(errors), strict=True)
    return [value + separator.ljust(separator_width) + error for value, separator, error in parts]
