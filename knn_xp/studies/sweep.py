"""A factorial design: one study for each combination of n and the levels of some factors."""

import hashlib
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from operator import length_hint
from typing import Any

import numpy as np

from knn_xp.backend import Context
from knn_xp.backend.context import MB, backend_name
from knn_xp.backend.inputs import column_names
from knn_xp.backend.progress import progress_bar
from knn_xp.backend.scalars import grid, whole_number
from knn_xp.backend.threads import run_parallel
from knn_xp.models import Model
from knn_xp.models.external.estimator import as_models
from knn_xp.models.losses import Loss
from knn_xp.problems import Problem
from knn_xp.problems.draws import SECONDS_PER_DRAW
from knn_xp.problems.laws import Sampled
from knn_xp.problems.scipy_distributions import find_sampler
from knn_xp.results import Result, Sweep
from knn_xp.results.levels import Cell, Level, describe_cell, parse_levels
from knn_xp.studies.simulate import simulate

MAX_CELLS = 100_000
# A cell shorter than this spends much of its time setting up and summarising, on one thread.
_SHORT_SECONDS = 0.25
_DEFAULT_POINT_COUNT = 200  # about as many as a replicate has by default
_RESERVED_NAMES = ("n", "model", "parameter", "value", "point", "replicate")


def sweep(
    problem: Problem | Callable[..., Problem],
    models: Any,
    n: Any = None,
    p: Any = None,
    *,
    factors: Mapping[str, Any] | None = None,
    replicates: int = 1000,
    at: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Run `simulate` for every `n` and every combination of the levels of some factors.

    Each combination is a cell of the design. All cells use one seed, so replicate r has the same
    random numbers in each of them.

    Parameters
    ----------
    problem : Problem, or function that returns one
        A function is called with the factors as keywords, and with `n` if it has that parameter.
    models : models, or function that returns them
        As in `simulate`. A function, such as `lambda n: KNN(k=round(n**0.5))`, is called with `n`
        and with any factors that are among its parameters.
    n : int or sequence of int, optional
        The numbers of training rows. Omit it only for a fixed design.
    p : int or sequence of int, optional
        Short for `factors={"p": p}`. Without `factors`, it is passed as the first argument of
        `problem`, whatever that is named.
    factors : dict, optional
        The levels of each factor, by its name: a list of any values, or a dict of them by label.
    replicates : int, default 1000
        The number of training sets in each cell.
    at : optional
        As in `simulate`, or a function from the number of features to such a value.
    checkpoint : str or path, optional
        The prefix of one checkpoint for each cell, which adds a suffix such as `.n50.noise0.5`.
    progress : bool, optional
        Whether to show a progress bar. By default, long runs in a terminal or notebook do.
    **options
        The other keywords of `simulate`, such as `loss` and `seed`.

    Returns
    -------
    sweep : Sweep

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> design = {"p": [1, 2], "noise_sd": [0.5]}
    >>> swept = sweep(problems.bump, KNN(1), n=50, factors=design, replicates=20)
    >>> swept.table()[["n", "p", "noise_sd", "noise"]]
        n  p  noise_sd  noise
    0  50  1       0.5   0.25
    1  50  2       0.5   0.25
    """
    design = _parse_design(problem, p, factors)
    sizes = (None,) if n is None else parse_counts("n", n)
    cell_count = len(sizes) * math.prod(map(len, design.values()))
    if cell_count > MAX_CELLS:
        raise ValueError(
            f"The design has {cell_count:,} cells, more than the limit of {MAX_CELLS:,}; use fewer "
            "levels or factors."
        )
    if isinstance(models, Iterator):
        models = list(models)
    replicates = whole_number("replicates", replicates, 2)
    takes_n = "n" in _select_arguments(problem, {"n": None})
    passes_by_name = bool(factors) or p is None

    # Every cell is set up before any is run, so that a fault in the last one shows at once.
    studies = {}
    seconds = {}
    for levels in product(*design.values()):
        values = {name: design[name][level] for name, level in zip(design, levels, strict=True)}
        cell_problem = None
        feature_count = 0
        for size in sizes:
            with _annotate_errors(("n", *design), (size, *levels)):
                if cell_problem is None or takes_n:
                    cell_problem = _make_problem(problem, values, size, by_name=passes_by_name)
                    feature_count = 0
                row_count = cell_problem.size(size)
                # A user's sampler may support only some sizes, so each size is tried.
                if not feature_count or isinstance(cell_problem.law, Sampled):
                    feature_count = cell_problem.sample(row_count)[0].shape[1]
                cell_models = _make_models(models, {"n": row_count} | values)
                loss = Loss.checked(options.get("loss"), labelled=cell_problem.classifies)
                checked_models = as_models(cell_models, column_names(cell_problem.features))
                for model in checked_models:
                    model.check(row_count, feature_count, loss)
                is_at_function = callable(at) and find_sampler(at, "at") is None
                points = at(feature_count) if is_at_function else at
            cell = (row_count, *(levels or [feature_count]))
            studies[cell] = partial(
                simulate, cell_problem, cell_models, row_count, at=points, **options
            )
            replicate_seconds = _estimate_seconds(checked_models, row_count, feature_count, points)
            seconds[cell] = replicates * replicate_seconds

    factor_names = ("n", *(design or ["p"]))
    concurrent = _choose_concurrent_cells(seconds, checkpoint, options)
    return run_cells(factor_names, studies, replicates, checkpoint, progress, concurrent)


def _choose_concurrent_cells(
    seconds: dict[Any, float], checkpoint: Any, options: dict[str, Any]
) -> tuple[list[Any], Context] | None:
    """Return the `concurrent` argument of `run_cells`, from each cell's estimated `seconds`."""
    host = Context.of(memory_mb=options.get("memory_mb"), threads=options.get("threads"))
    # Another back end, or a cluster, has its own parallelism.
    is_numpy = backend_name(options.get("backend", np)) == "numpy"
    if not is_numpy or options.get("executor") is not None or checkpoint:
        return None
    # With the longest first, the threads finish together.
    longest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return [cell for cell in longest_first if seconds[cell] < _SHORT_SECONDS], host


def run_cells(
    factors: tuple[str, ...],
    studies: Mapping[Any, Callable[..., Result]],
    replicates: int,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
    concurrent: tuple[list[Any], Context] | None = None,
) -> Sweep:
    """Run each cell's study, with a checkpoint of its own, under one progress bar.

    `concurrent` is the cells that are too short to keep several threads busy, and the context whose
    threads and memory they share. The others run in turn.
    """
    replicates = whole_number("replicates", replicates, 2)
    results: dict[Cell, Result] = {}

    def run_cell(cell: Cell, **limits: Any) -> None:
        path = checkpoint and os.fspath(checkpoint) + _format_checkpoint_suffix(factors, cell)
        with _annotate_errors(factors, cell):
            result = studies[cell](replicates=replicates, checkpoint=path, progress=tick, **limits)
        if not results:
            size = sum(values.nbytes for values in result.to_archive()[1].values())
            Context.of().require_room(
                size * (len(studies) - 1),
                f"The results of {len(studies):,} cells",
                "use fewer, or fewer points",
            )
        results[cell] = result

    with progress_bar(len(studies) * replicates, "replicates", progress) as tick:
        if concurrent and concurrent[0]:
            short_cells, ctx = concurrent
            worker_count = min(ctx.threads, len(short_cells))
            run_short_cell = partial(
                run_cell,
                threads=ctx.threads // worker_count,
                memory_mb=ctx.memory / worker_count / MB,
            )
            run_parallel(run_short_cell, short_cells, worker_count)
        for cell in [cell for cell in studies if cell not in results]:
            run_cell(cell)
    return Sweep({cell: results[cell] for cell in studies}, factors)


def _estimate_seconds(models: tuple[Model, ...], n: int, p: int, at: Any) -> float:
    """Roughly how long a replicate takes in portable code; unknown for others' estimators."""
    if any(model.tags.is_external for model in models):
        return math.inf
    m = max(_DEFAULT_POINT_COUNT, int(at) if isinstance(at, numbers.Integral) else length_hint(at))
    costs = [model.footprint(n, p, 1) for model in models]
    draw_seconds = SECONDS_PER_DRAW * n * (p + 1)
    return draw_seconds + sum(cost.fixed_seconds + m * cost.seconds_per_query for cost in costs)


def parse_counts(name: str, values: Any) -> tuple[int, ...]:
    """The distinct whole numbers that were given for `name`."""
    return tuple(dict.fromkeys(grid(name, values, partial(whole_number, least=1))))


def _parse_design(problem: Any, p: Any, factors: Any) -> dict[str, dict[Level, Any]]:
    """Each factor's values, by level."""
    if not (factors is None or isinstance(factors, Mapping)):
        raise TypeError(f"factors={factors!r} must be a dict, such as {{'noise': [0.5, 1]}}.")
    design = {} if p is None else {"p": parse_levels("p", parse_counts("p", p))}
    for name, levels_argument in (factors or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"The factor {name!r} must be named by text, as an argument is.")
        if name in (*_RESERVED_NAMES, *design):
            remedy = f"give its levels once, as {name}=" if name in ("n", "p") else "rename it"
            raise ValueError(f"The factor {name!r} has the name of another column; {remedy}.")
        design[name] = parse_levels(name, levels_argument)
    if not (isinstance(problem, Problem) or callable(problem)):
        raise TypeError(
            f"problem must be a Problem, or a function that makes one; got {problem!r}."
        )
    if isinstance(problem, Problem) == bool(design) and not _select_arguments(problem, {"n": None}):
        raise ValueError(
            "To sweep over p or other factors, give both p= or factors= and a function of them "
            "that makes the problem, such as problems.bump."
        )
    return design


def _make_problem(problem: Any, values: dict[str, Any], n: int | None, by_name: bool) -> Problem:
    if isinstance(problem, Problem):
        return problem
    size_arguments = {} if n is None else _select_arguments(problem, {"n": n})
    cell_problem = problem(**values, **size_arguments) if by_name else problem(values["p"])
    if not isinstance(cell_problem, Problem):
        raise TypeError(
            f"The function for the problem must return a Problem, not {cell_problem!r}."
        )
    return cell_problem


def _make_models(models: Any, cell: dict[str, Any]) -> Any:
    """One cell's models. A function that names nothing of the cell is a function of n."""
    if callable(models) and not hasattr(models, "fit"):
        arguments = _select_arguments(models, cell)
        models = models(**arguments) if arguments else models(cell["n"])
    return list(models) if isinstance(models, Iterator) else models


def _select_arguments(function: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that `function` has an argument for."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind is not parameter.POSITIONAL_ONLY
    ]
    return {name: value for name, value in values.items() if name in names}


def _format_checkpoint_suffix(factors: tuple[str, ...], cell: Cell) -> str:
    """A cell's part of a file name. It must not change, or checkpoints would be lost."""
    levels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in cell]
    pairs = [("n", levels[0]), *sorted(zip(factors[1:], levels[1:], strict=True))]
    suffix = "".join(f".{name}{level}" for name, level in pairs)
    # Text could run into the next name, hold a slash, or differ by case alone.
    has_text = any(isinstance(level, str) for level in levels)
    if not has_text and re.fullmatch(r"[\w.+-]{1,120}", suffix, re.ASCII):
        return suffix
    digest = hashlib.sha256(ascii(pairs).encode()).hexdigest()[:10]
    return re.sub(r"[^\w.+-]", "_", suffix, flags=re.ASCII)[:100] + f".{digest}"


@contextmanager
def _annotate_errors(factors: tuple[str, ...], cell: Cell) -> Iterator[None]:
    """Let an error say in which cell it arose."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This was in the cell {describe_cell(factors, cell)}.")
        raise
