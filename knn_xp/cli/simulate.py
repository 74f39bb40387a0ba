"""`knn-xp simulate`: a bias-variance study of a problem from the catalogue."""

import inspect
import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np

from knn_xp.cli import options
from knn_xp.cli.files import outputs
from knn_xp.models import Linear, Model, Polynomial
from knn_xp.problems import CATALOGUE, Problem
from knn_xp.search.reductions import validate_k
from knn_xp.studies import Result, Sweep, simulate, sweep

DEGREES = (0, 1, 2, 6)


def run(args: Namespace) -> int:
    outputs.check_paths(args)
    create_problem = _get_problem_factory(args)
    problems = [create_problem(p) for p in args.p] if args.p else [create_problem()]
    feature_counts = args.p or [problems[0].sample(1)[0].shape[1]]
    models = _create_models(args, min(args.n), max(feature_counts))
    points = {p: _get_points(args, p) for p in feature_counts}
    with options.open_monte_carlo_options(args) as study_options:
        study_options |= {"loss": args.loss, "method": args.method}
        result: Result | Sweep
        if len(problems) == len(args.n) == 1:
            at = points[feature_counts[0]]
            result = simulate(problems[0], models, args.n[0], at=at, **study_options)
        else:
            problem = create_problem if args.p else problems[0]
            result = sweep(problem, models, args.n, args.p, at=points.get, **study_options)
    outputs.write_results(args, result, [repr(result)])
    return 0


def _get_problem_factory(args: Namespace) -> Callable[..., Problem]:
    """Return the problem as a function of p, or of no argument."""
    for option in ("p", "noise_sd"):
        accepting_names = [
            name
            for name, factory in CATALOGUE.items()
            if option in inspect.signature(factory).parameters
        ]
        if getattr(args, option) is not None and args.problem not in accepting_names:
            raise ValueError(
                f"{args.problem} takes no --{option.replace('_', '-')}; leave it out, or choose a "
                f"--problem from {', '.join(accepting_names)}."
            )
    noise = {} if args.noise_sd is None else {"noise_sd": args.noise_sd}
    return partial(CATALOGUE[args.problem], **noise)


def _create_models(args: Namespace, n: int, p: int) -> list[Model]:
    if args.k:  # before a sweep's first study, which may have more rows
        validate_k(max(args.k), n)
    degrees = args.degree
    if degrees is None:  # with few rows for each term, variance is huge and drowns the rest
        degrees = [degree for degree in DEGREES if math.comb(p + degree, p) <= max(1, n / 5)]
    rules = {"ties": args.ties, "vote_ties": args.vote_ties}
    models: list[Model] = [] if args.k == [] else [options.create_knn(args, n, **rules)]
    models += [Polynomial(degrees)] if degrees else []
    models += [Linear(args.columns)] if args.columns else []
    if not models:
        raise ValueError("--k none and --degree none leave no model; give one of them values.")
    return models


def _get_points(args: Namespace, p: int) -> np.ndarray | int | None:
    if args.at is None:
        if args.points is not None and args.points < 2:
            raise ValueError(f"--points {args.points} must be 2 or more; name one point with --at.")
        return args.points
    if args.points is not None:
        raise ValueError("Give --at or --points, not both.")
    if p == 1:
        return np.concatenate(args.at)[:, None]
    invalid_sizes = [len(point) for point in args.at if len(point) not in (1, p)]
    if invalid_sizes:
        raise ValueError(
            f"--at has a point with {invalid_sizes[0]} coordinates; give {p}, or one for all."
        )
    return np.array([np.broadcast_to(point, p) for point in args.at])
