"""The report of a sweep: one table for all of its cells."""

from collections.abc import Mapping, Sequence

from knn_xp.drawing.reports import MAX_HTML_ROWS, Report, Table, select_indices
from knn_xp.results.estimates import Estimates
from knn_xp.results.levels import Cell, format_level
from knn_xp.results.plots.terms import group_rows_by_model
from knn_xp.results.report import format_estimate_columns, format_setting_cells

_MAX_NOTES = 5


def build_sweep_report(
    results: Mapping[Cell, Estimates], factors: Sequence[str], cautions: Sequence[str]
) -> Report:
    """Describe the sweep of these `results`. A long one shows only each model's best setting."""
    setting_counts = [len(result.settings) for result in results.values()]
    model_counts = [len(group_rows_by_model(result)) for result in results.values()]
    shows_all_settings = sum(setting_counts) <= MAX_HTML_ROWS or setting_counts == model_counts
    max_cell_count = MAX_HTML_ROWS // max(setting_counts if shows_all_settings else model_counts)
    cells = list(results)
    cell_indices = select_indices(len(cells), max_cell_count)
    if sum(model_counts) <= MAX_HTML_ROWS:
        cell_indices = list(range(len(cells)))

    labels: list[list[str]] = []
    selected_rows: list[tuple[Estimates, Sequence[int]]] = []
    best_indices = []
    gap_index = None
    for cell_index in cell_indices:
        if cell_index is None:
            gap_index = len(labels)
            continue
        cell = cells[cell_index]
        result = results[cell]
        rows = range(len(result.settings)) if shows_all_settings else _find_best_rows(result)
        selected_rows.append((result, rows))
        best_row = result.best.row if len(rows) > 1 else None
        for row in rows:
            if row == best_row:
                best_indices.append(len(labels) + (gap_index is not None))
            setting_cells = format_setting_cells(result.settings[row])
            labels.append([*map(format_level, cell), *setting_cells, "*" * (row == best_row)])

    columns = format_estimate_columns(selected_rows)
    # The factors widen the table, so the error that ranks the settings precedes its terms.
    total = selected_rows[0][0].about["total"]
    columns = {total: columns[total]} | columns
    estimate_names = [f"{name}_term" if name in factors else name for name in columns]
    header = [*factors, "model", "setting", "best", *estimate_names]
    table_rows = [[*first, *rest] for first, *rest in zip(labels, *columns.values(), strict=True)]
    if gap_index is not None:
        table_rows.insert(gap_index, ["..."] * len(header))
    table = Table(header, table_rows, len(factors) + 3, highlighted_rows=best_indices)

    footer = []
    if not shows_all_settings:
        footer.append("Each model is shown at its best setting; table() has every setting.")
    if gap_index is not None:
        footer.append("Only the first and last cells are shown; table() has every cell.")
    footer += _truncate_lines([f"Caution: {sentence}" for sentence in cautions], "cautions")
    return [_list_heading_lines(list(results.values())), table, footer]


def _find_best_rows(result: Estimates) -> list[int]:
    """Find each model's best row, with ties broken as `result.best` breaks them."""
    return [result.find_best(rows).row for rows in group_rows_by_model(result).values()]


def _list_heading_lines(results: Sequence[Estimates]) -> list[str]:
    metadata = results[0].about
    replicate_counts = sorted({result.replicates or 0 for result in results})
    replicates = f"{replicate_counts[0]:,}"
    if len(replicate_counts) > 1:
        replicates += f" to {replicate_counts[-1]:,}"
    losses = dict.fromkeys(result.about["loss"].replace("_", "-") for result in results)
    cells = "1 cell" if len(results) == 1 else f"{len(results):,} cells"
    title = (
        f"Sweep of {cells}: {' or '.join(losses)} loss, {replicates} replicates, "
        f"seed {metadata['seed']}, on {metadata['backend']}"
    )
    notes = dict.fromkeys(note for result in results for note in result.about["notes"])
    return [title, *_truncate_lines(list(notes), "notes")]


def _truncate_lines(lines: list[str], noun: str) -> list[str]:
    if len(lines) <= _MAX_NOTES + 1:
        return lines
    return [
        *lines[:_MAX_NOTES],
        f"The cells in results have {len(lines) - _MAX_NOTES:,} more {noun}.",
    ]
