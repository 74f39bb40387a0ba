"""The commands and their options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from knn_xp import __version__
from knn_xp.backend.context import ENGINES
from knn_xp.cli.option_values import (
    MODEL_NAMES,
    parse_class_weight,
    parse_cv,
    parse_delimiter,
    parse_encoding,
    parse_fraction,
    parse_grid,
    parse_integer,
    parse_loss,
    parse_matrix,
    parse_model_names,
    parse_names,
    parse_optional_grid,
)
from knn_xp.models.knn.model import VOTE_TIES
from knn_xp.models.weighting import KERNELS
from knn_xp.problems import CATALOGUE
from knn_xp.search.metric_arguments import METRIC_NAMES

_FILE_HELP = "CSV or other text in columns, ARFF, a workbook, Parquet or Stata; may be compressed"
_K_HELP = "such as 5, 1,5,9 or 1:30, ends included (default: 1:30, or as many as the rows allow)"
_TEST_HELP = "measure the error on this file's rows"
_CV_HELP = "loo or this many folds (default: up to 10 folds, or loo where that needs no refits)"
_METRICS = [name for name in METRIC_NAMES if name not in ("precomputed", "nan_euclidean")]
# The options of `predict` that a saved model has already settled.
_TRAINING_OPTIONS = {
    "--features": "features",
    "--exclude": "exclude",
    "--categorical": "categorical",
    "--groups": "groups",
    "--model": "model",
    "--k": "k",
    "--no-scale": "scale",
    "--class-weight": "class_weight",
    "--metric": "metric",
    "--power": "power",
    "--weights": "weights",
    "--loss": "loss",
    "--cv": "cv",
    "--score": "score",
    "--positive-class": "positive_class",
    "--save": "save",
    "--backend": "backend",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, suggest_on_error=True, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"knn-xp: error: {message}. See {self.prog} --help.\n")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line, or exit with status 2."""
    parser = _Parser(prog="knn-xp", description="Exact kNN and bias-variance studies.")
    parser.add_argument("--version", action="version", version=f"knn-xp {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    _define_simulate(
        add_command("simulate", "split the error on a known problem into noise, bias and variance")
    )
    _define_tune(add_command("tune", "compare models on a data file, and choose the best"))
    _define_resample(
        add_command("resample", "split the error on a data file into variance and the rest")
    )
    predict = add_command("predict", "predict a file's rows, from a saved model or a data file")
    _define_predict(predict)
    add_command("warm-up", "compile every kernel now, so that later runs start at full speed")
    add_command("doctor", "check which back ends and kernels work on this machine")

    args = parser.parse_args(argv)
    if args.command == "predict":
        _check_predict_options(predict, args)
    return args


def is_model_file(path: str) -> bool:
    return path.lower().endswith(".npz")


def _check_predict_options(command: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if not is_model_file(args.data):
        if args.target is None:
            command.error(f"--target is required, unless {args.data} is a saved model (.npz)")
        return
    for option, name in _TRAINING_OPTIONS.items():
        if getattr(args, name) != command.get_default(name):
            command.error(f"{option} is for training, and {args.data} is a saved model; omit it")


def _define_simulate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("study").add_argument
    add("--problem", choices=CATALOGUE, default="cosine_cubic", help="default: cosine_cubic")
    add("--p", type=parse_grid, help="features, if the problem takes p; several make a sweep")
    add("--noise-sd", type=float, metavar="SD", help="deviation of the noise (default: its own)")
    add("--n", type=parse_grid, default=[80], help="training rows (default: 80), or several")
    add("--k", type=parse_optional_grid, help=f"neighbours, or none; {_K_HELP}")
    add(
        "--ties",
        choices=["share", "index"],
        default="share",
        help="rows tied at the k-th distance share (default), or go in row order",
    )
    add(
        "--vote-ties",
        choices=VOTE_TIES,
        default="first",
        help="which class wins a tied vote (default: first)",
    )
    add(
        "--degree",
        type=parse_optional_grid,
        help="of polynomials, or none (default: 0,1,2,6, as n and p allow)",
    )
    add("--columns", type=parse_grid, help="also fit least squares to this many leading columns")
    add("--replicates", type=parse_integer, default=10_000, metavar="N", help="default: 10000")
    add(
        "--method",
        choices=["auto", "sample"],
        default="auto",
        help="auto integrates the noise out where that is exact; sample draws it",
    )
    add(
        "--at",
        type=parse_matrix,
        action="extend",
        metavar="X",
        help="points to measure at: 0.1,0.3 for one feature, '0,0;1,0.5' for two",
    )
    add(
        "--points",
        type=parse_integer,
        metavar="M",
        help="or how many to draw once (default: new ones as the study goes on)",
    )
    _add_model_options(command)
    _add_monte_carlo_options(command)
    _add_output_options(command)
    _add_machine_options(command)


def _define_tune(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help=_FILE_HELP)
    group = command.add_argument_group("comparison")
    add_exclusive = group.add_mutually_exclusive_group().add_argument
    add_exclusive("--test", metavar="FILE", help=_TEST_HELP)
    add_exclusive("--cv", type=parse_cv, help=f"or by {_CV_HELP}")
    _add_selection_options(group)
    _add_data_options(command)
    _add_output_options(command)
    _add_machine_options(command)


def _define_resample(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help=_FILE_HELP)
    group = command.add_argument_group("study")
    add_exclusive = group.add_mutually_exclusive_group().add_argument
    add_exclusive("--test", metavar="FILE", help=_TEST_HELP)
    add_exclusive(
        "--hold-out",
        type=parse_fraction,
        metavar="FRACTION",
        help="or on this fraction of DATA (default: 0.25)",
    )
    add = group.add_argument
    add("--scheme", choices=["halves", "bootstrap"], default="halves", help="default: halves")
    add("--replicates", type=parse_integer, default=200, metavar="N", help="default: 200")
    command.set_defaults(score=[], positive_class=None)
    _add_data_options(command)
    _add_monte_carlo_options(command)
    _add_output_options(command)
    _add_machine_options(command)


def _define_predict(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="TRAIN", help=f"a saved model (.npz), or {_FILE_HELP}")
    command.add_argument("new", metavar="NEW", help="the rows to predict; columns match by name")
    add = command.add_argument_group("prediction").add_argument
    add("--out", required=True, metavar="FILE.csv", help="gets NEW's columns and `prediction`")
    add("--probabilities", action="store_true", help="add a column for each class")
    add(
        "--interval",
        type=parse_fraction,
        metavar="LEVEL",
        help="add intervals, or sets of classes, that cover this fraction of rows, such as 0.9",
    )
    group = command.add_argument_group("comparison")
    group.add_argument("--cv", type=parse_cv, help=f"choose by {_CV_HELP}")
    _add_selection_options(group)
    command.set_defaults(test=None)
    _add_data_options(command, requires_target=False)
    _add_machine_options(command)


def _add_selection_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--score",
        type=parse_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="scikit-learn's scores to measure, such as roc_auc,f1; the first one chooses",
    )
    group.add_argument(
        "--positive-class",
        metavar="LABEL",
        help="for scores such as recall (default: 1, or else the second of two classes)",
    )
    group.add_argument("--save", metavar="FILE.npz", help="fit the winner to all rows and save it")


def _add_data_options(command: argparse.ArgumentParser, *, requires_target: bool = True) -> None:
    add = command.add_argument_group("columns").add_argument
    add("--target", required=requires_target, metavar="NAME", help="the column to predict")
    for option, purpose in [
        ("--features", "the columns to predict from (default: the others, but for identifiers)"),
        ("--exclude", "columns to leave out"),
        ("--categorical", "columns that hold categories, though they may look like numbers"),
    ]:
        add(option, type=parse_names, action="extend", default=[], metavar="A,B", help=purpose)
    add("--groups", metavar="NAME", help="rows that agree in this column are held out together")
    add("--drop-missing", action="store_true", help="drop rows that lack a feature; do not fill")
    _add_file_options(command)

    add = _add_model_options(command).add_argument
    add(
        "--model",
        type=parse_model_names,
        action="extend",
        default=[],
        metavar="A,B",
        help=f"from {', '.join(MODEL_NAMES)} (default: those that suit the table)",
    )
    add("--k", type=parse_grid, help=f"neighbours to try, {_K_HELP}")
    add(
        "--class-weight",
        type=parse_class_weight,
        metavar="WEIGHTS",
        help="weights of the classes' votes: balanced, or such as yes=5,no=1",
    )
    add("--no-scale", dest="scale", action="store_false", help="do not standardise the features")


def _add_file_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("files").add_argument
    add("--decimal", choices=["point", "comma"], help="the decimal mark, if a file leaves it open")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, if a file leaves it open")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a row names the columns; without one they are 1, 2, ...",
    )
    add(
        "--delimiter",
        type=parse_delimiter,
        metavar="CHAR",
        help="one character, tab, or space for aligned columns (default: detected)",
    )
    add(
        "--encoding",
        type=parse_encoding,
        metavar="NAME",
        help="of text files that are not in UTF-8, UTF-16 or Windows-1252",
    )
    add("--keep-sums", action="store_true", help="use a row that equals the sum of other rows")
    add("--sheet", metavar="NAME", help="a workbook's sheet (default: the first that fits)")


def _add_model_options(command: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = command.add_argument_group("model")
    add = group.add_argument
    add("--metric", choices=_METRICS, default="euclidean", help="default: euclidean")
    add("--power", type=float, help="the power of the Minkowski metric")
    add(
        "--weights",
        choices=["uniform", "distance", *KERNELS],
        default="uniform",
        help="of the neighbours (default: uniform)",
    )
    add(
        "--loss",
        type=parse_loss,
        help="squared, absolute, zero_one, or costs such as '0,1;5,0' with a row for each true "
        "class (default: squared, or zero_one for classes)",
    )
    add("--seed", type=parse_integer, default=0, help="default: 0")
    return group


def _add_monte_carlo_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("long runs").add_argument
    add("--rtol", type=float, help="stop once each standard error is this fraction of its error")
    add("--checkpoint", metavar="FILE", help="save progress here, and resume from it")
    add("--checkpoint-seconds", type=float, default=60, metavar="S", help="default: 60")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")


def _add_output_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("output").add_argument
    add("--out", metavar="FILE.csv", help="write the table")
    add("--plot", metavar="FILE", help="draw it, as .png, .svg, .pdf and so on")


def _add_machine_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("machine").add_argument
    add("--backend", choices=["numpy", "cupy"], default="numpy", help="default: numpy")
    add("--engine", choices=ENGINES, default="auto", help="default: auto")
    add("--threads", type=parse_integer, metavar="N", help="default: all cores")
    add("--memory-mb", type=float, metavar="MB", help="working memory (default: 1024 on a CPU)")
