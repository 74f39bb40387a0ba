"""A bias-variance study of a problem whose truth is known."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from knn_xp.backend import Context, Namespace
from knn_xp.problems import Problem
from knn_xp.results import Result
from knn_xp.studies.monte_carlo.runner import MonteCarloRunner
from knn_xp.studies.monte_carlo.setup import create_setup
from knn_xp.studies.monte_carlo.simulation import Simulation
from knn_xp.studies.old_checkpoints import read_identity


def simulate(
    problem: Problem,
    models: Any,
    n: int | None = None,
    replicates: int = 1000,
    *,
    at: Any = None,
    loss: Any = None,
    method: str = "auto",
    seed: int = 0,
    keep_predictions: bool = False,
    measures: Any = None,
    cv: Any = None,
    rtol: float | None = None,
    backend: str | Namespace = "numpy",
    device: Any = None,
    memory_mb: float | None = None,
    threads: int | None = None,
    engine: str = "auto",
    executor: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool | None = None,
) -> Result:
    """Fit every setting to many training sets from a problem, and decompose the error.

    Under squared loss, the expected prediction error at a point is epe = noise + bias² + variance.
    Under other losses, error = bayes_error + bias + net_variance. The result's table averages each
    term over the test points.

    Parameters
    ----------
    problem : Problem
        The process that generates the data.
    models : model, list of models, or dict of models by name
        A scikit-learn style estimator also counts as a model. All get the same training sets.
    n : int, optional
        The number of rows in each training set. Omit it only for a fixed design.
    replicates : int, default 1000
        The number of training sets.
    at : distribution, (m, p) or int, optional
        The test points: a distribution to average over, the points themselves, or a number of
        points to draw once from the features. By default the error is averaged over the features'
        distribution, or over all rows of a fixed design. That average uses new quasi-random points
        for each batch of replicates or, under squared loss for a model with a fixed basis, such as
        `Linear`, the distribution's moments.
    loss : "squared", "absolute", "zero_one" or (classes, classes), optional
        A matrix holds costs, with a row for each true class. By default "zero_one" for a problem
        with classes, and otherwise "squared".
    method : "auto" or "sample", default "auto"
        "auto" computes the effect of the noise in closed form where that is exact, which reduces
        the Monte Carlo error. "sample" always draws the noise.
    seed : int, default 0
        The same seed gives the same training sets.
    keep_predictions : bool, default False
        Keep `result.predictions`, `(replicates, settings, m)`.
    measures : str, dict of functions by name, or a list of these, optional
        Further quantities to record in each replicate. `table()` has their means, and
        `table(per_replicate=True)` has every value. The names are "train_error", "optimism",
        "cv_error", "chosen" and "test_error"; and, for models with a fixed basis,
        "approximation_error" and "estimation_error". A `function(fit, X, y)` receives a batch of
        replicates, and returns `(replicates, settings)`. The name "coef" summarises linear models'
        coefficients and their intervals, for `table(per_coefficient=True)`.
    cv : optional
        The splits for "cv_error", as in `cross_validate`. By default leave-one-out or, for a
        `Tuned` model, its own cross-validation.
    rtol : float, optional
        Stop before `replicates` once each setting's standard error is at most this fraction of its
        error. `result.rtol_met` reports whether that was reached.
    backend : "numpy" or "cupy", default "numpy"
        The array library to compute with. It changes the result only by rounding.
    device : int or CuPy device, optional
        The GPU; by default the current one.
    memory_mb, threads, engine, executor, checkpoint, checkpoint_seconds, progress : optional
        Resources and long runs. See "Shared options" in the API overview.

    Returns
    -------
    result : Result

    Examples
    --------
    >>> from knn_xp import KNN, Problem
    >>> fixed = Problem(lambda X: X[:, 0], features=[0.0, 1.0, 2.0, 3.0], noise_sd=2)
    >>> simulate(fixed, KNN(k=[1, 4])).table()[["value", "bias2", "variance", "noise"]]
       value  bias2  variance  noise
    0      1   0.00       4.0    4.0
    1      4   1.25       1.0    4.0
    """
    _check_single_size(n)
    runner = MonteCarloRunner(
        replicates,
        rtol,
        backend=backend,
        device=device,
        memory_mb=memory_mb,
        threads=threads,
        engine=engine,
        executor=executor,
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
        progress=progress,
    )
    models = list(models) if isinstance(models, Iterator) else models
    saved_identity = read_identity(checkpoint)

    def create_study(ctx: Context) -> Simulation:
        setup = create_setup(
            problem,
            models,
            ctx,
            n=n,
            at=at,
            loss=loss,
            method=method,
            seed=seed,
            keep_predictions=keep_predictions,
            measures=measures,
            cv=cv,
            saved_identity=saved_identity,
        )
        return Simulation(setup, ctx)

    study = runner.ctx.run(create_study)
    # Check the memory for all records now; chunks would exceed it only when they were merged.
    study.allocate_records(runner.replicates)
    return runner.run_study(study)


def _check_single_size(n: Any) -> None:
    if isinstance(n, Iterable) and not isinstance(n, str) and getattr(n, "ndim", 1) > 0:
        raise ValueError(
            f"n={n!r} must be one whole number; to compare sizes, use "
            f"knn_xp.sweep(problem, models, n={n!r})."
        )
