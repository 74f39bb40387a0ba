"""`knn-xp predict`: predictions for the rows of a file, from a saved model or a training file."""

from argparse import Namespace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knn_xp.backend import to_host
from knn_xp.cli import data_report, options
from knn_xp.cli.arguments import is_model_file
from knn_xp.cli.candidates import calibrate_winner, create_model, fit_model, select_model_names
from knn_xp.cli.comparison import Comparison
from knn_xp.cli.comparison_report import describe_comparison, describe_feature_weights
from knn_xp.cli.dataset import Dataset
from knn_xp.cli.files import outputs
from knn_xp.cli.files.table import normalize_name, quote_text
from knn_xp.cli.model_files import describe_model, load_model, save_model
from knn_xp.cli.parsing import Queries, TableParser
from knn_xp.cli.schema import Schema
from knn_xp.models.fitted import FittedModel
from knn_xp.results.report import list_conclusion_lines, list_heading_lines

_SET_SEPARATOR = "|"


def run(args: Namespace) -> int:
    outputs.check_paths(args)
    ctx = options.create_context(args)  # refuses a missing GPU before any file is read
    lines: list[str] = []
    if is_model_file(args.data):
        fit, schema = load_model(args.data)
        fit.ctx = ctx  # with this command's limits, not those of training
        _check_options(args, schema, has_classes=fit.classes is not None)
        queries = TableParser(schema, args, lines).read_queries(args.new)
    else:
        dataset = Dataset(args)
        schema = dataset.schema
        _check_options(args, schema, has_classes=dataset.classes is not None)
        queries = dataset.parser.read_queries(args.new)
        fit, lines = _fit_best_model(args, dataset)

    if fit.classes is None:
        predictions = _predict_numbers(fit, queries.X, args)
    else:
        names = list(map(str, fit.classes)) if schema.classes is None else schema.classes.names
        predictions = _predict_classes(fit, queries.X, names, args)
    outputs.write_csv(args.out, _join_columns(queries, predictions))
    lines.append(f"Wrote {len(queries.X):,} predictions of {describe_model(fit)} to {args.out}.")
    if args.interval is not None:
        lines.append(_describe_coverage(predictions, args.interval))
    print(*lines, sep="\n", flush=True)
    return 0


def _check_options(args: Namespace, schema: Schema, *, has_classes: bool) -> None:
    if args.probabilities and not has_classes:
        raise ValueError("--probabilities needs classes; train with --loss zero_one, or omit it.")
    if (
        args.target
        and schema.target
        and normalize_name(args.target) != normalize_name(schema.target)
    ):
        raise ValueError(
            f"--target is {quote_text(args.target)}, but {args.data} predicts "
            f"{quote_text(schema.target)}; omit --target, or train another model."
        )


def _fit_best_model(args: Namespace, dataset: Dataset) -> tuple[FittedModel, list[str]]:
    """Choose as `tune` does, unless there is only one setting. Also return the report."""
    names = select_model_names(args, dataset)
    model = create_model(names[0], args, dataset, max_k=len(dataset.rows.y), is_preprocessed=False)
    comparison = None
    if len(names) == len(model.values) == 1:
        fit = fit_model(names[0], model.values[0], args, dataset)
    else:
        comparison = Comparison(args, dataset, names)
        fit = fit_model(comparison.winner_name, comparison.winner.value, args, dataset)
        if args.interval is not None or args.save is not None:
            calibrate_winner(fit, names, args, dataset)
    opening = data_report.describe_data(args, dataset, names)
    fit_lines = describe_feature_weights(fit.feature_weights)
    if args.save is not None:
        fit_lines.append(save_model(args.save, fit, dataset))
    if comparison is None:
        return fit, opening + fit_lines
    result = data_report.prepend_notes(comparison.result, opening, dataset)
    closing = describe_comparison(args, dataset, comparison, fit_lines)
    return fit, [*list_heading_lines(result), "", *list_conclusion_lines(result), *closing]


def _predict_numbers(fit: FittedModel, X: pd.DataFrame, args: Namespace) -> dict[str, Any]:
    columns = {"prediction": to_host(fit.predict(X))[0]}
    if args.interval is not None:
        lower, upper = fit.predict_interval(X, level=args.interval)
        columns |= {"lower": to_host(lower)[0], "upper": to_host(upper)[0]}
    return columns


def _predict_classes(
    fit: FittedModel, X: pd.DataFrame, names: list[str], args: Namespace
) -> dict[str, Any]:
    class_indices = pd.Index(fit.classes).get_indexer(to_host(fit.predict(X))[0])
    columns = {"prediction": pa.array(names).take(class_indices)}
    if args.interval is not None:
        is_in_set = to_host(fit.predict_set(X, level=args.interval))[0]
        sets, set_indices = np.unique(is_in_set, axis=0, return_inverse=True)
        texts = [_SET_SEPARATOR.join(compress(names, members)) for members in sets]
        columns["prediction_set"] = pa.array(texts).take(set_indices)
    if args.probabilities:
        # Least squares on the classes' indicators can leave [0, 1].
        probabilities = to_host(fit.predict_proba(X))[0].clip(0, 1)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        columns |= {f"P({name})": probabilities[:, index] for index, name in enumerate(names)}
    return columns


def _describe_coverage(predictions: dict[str, Any], level: float) -> str:
    promise = f"about {100 * level:g}% of rows like the training rows"
    if "prediction_set" in predictions:
        line = f"The sets hold the class of {promise}."
        empty_count = pc.equal(predictions["prediction_set"], "").true_count
        if empty_count:
            line += f" {empty_count:,} are empty, where no class is likely enough for that level."
        return line
    if np.isinf(predictions["upper"]).any():
        return f"The intervals are infinite: --interval {level:g} needs more training rows."
    median_width = np.median(predictions["upper"] - predictions["lower"])
    return f"The intervals hold the target of {promise}. Their median width is {median_width:.4g}."


def _join_columns(queries: Queries, predictions: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the input's columns as written and then `predictions`, for every row of the input."""
    table = queries.table
    output_rows = np.union1d(table.row_numbers, table.empty_row_numbers)
    # Both are null for a row that is absent, which makes its cells empty.
    cell_indices = pc.index_in(output_rows, pa.array(table.row_numbers))
    prediction_indices = pc.index_in(output_rows, pa.array(queries.X.index))
    columns = [(column.name, column.verbatim.take(cell_indices)) for column in table.columns]
    for name, values in predictions.items():
        while any(name == existing for existing, _ in columns):
            name += "_new"
        columns.append((name, pa.array(values).take(prediction_indices)))
    return columns
