"""Bias and variance on real data, from fits to resamples of the training rows."""

import numbers
import os
from functools import partial
from typing import Any

import numpy as np

from knn_xp.backend import Namespace, namespace
from knn_xp.backend.arrays import is_device_array
from knn_xp.backend.libraries import admitted, aligned
from knn_xp.models.external.estimator import as_models
from knn_xp.problems.draws import checked_seed
from knn_xp.studies.monte_carlo.runner import MonteCarloRunner
from knn_xp.studies.real_data.datasets import prepare_dataset
from knn_xp.studies.resampling.launcher import ResamplingLauncher
from knn_xp.studies.resampling.sampling import DEFAULT_TEST_FRACTION
from knn_xp.studies.resampling.study import ResamplingOptions
from knn_xp.studies.sweep import parse_counts


def resample(
    X: Any,
    y: Any,
    models: Any,
    replicates: int = 200,
    *,
    n: Any = None,
    test: tuple[Any, ...] | float | None = None,
    groups: Any = None,
    scheme: str = "halves",
    sample_weight: Any = None,
    loss: Any = None,
    seed: int = 0,
    keep_predictions: bool = False,
    rtol: float | None = None,
    backend: str | Namespace | None = None,
    device: Any = None,
    memory_mb: float | None = None,
    threads: int | None = None,
    engine: str = "auto",
    executor: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool | None = None,
) -> Any:
    """Split the test error on real data into variance and bias² + noise, by refitting.

    Bias² and noise cannot be separated without the truth. Standard errors include the sampling of
    the test rows, and are conditional on the training rows.

    Parameters
    ----------
    X, y : (rows, p) and (rows,)
        The rows, and their targets or class labels.
    models : model, list of models, or dict of models by name
        A scikit-learn style estimator also counts as a model.
    replicates : int, default 200
        The number of resamples.
    n : int or sequence of int, optional
        The number of rows in each fit. The result is then a learning curve, as a `Sweep`. Every
        size has the same test rows, and within a replicate the training sets are nested.
    test : float or (X_test, y_test), optional
        The fraction of rows to hold out (by default 0.25), or a test set. A third element,
        `groups_test`, gives the test rows' groups; without it they count as independent.
    groups : (rows,), optional
        A label for each row, such as its subject. Whole groups are held out and resampled, and
        standard errors treat the test groups as the independent units.
    scheme : "halves" or "bootstrap", default "halves"
        "halves" makes predictions A and B from disjoint halves of the training rows. Then
        variance = mean (A − B)²/2 and bias² + noise = mean (A − y)(B − y) are unbiased for fits
        to `result.n` rows. "bootstrap" draws rows with replacement, as mlxtend does, which counts
        some variance as bias. It rejects an estimator that cross-validates internally, such as
        `GridSearchCV`.
    sample_weight : (rows,), optional
        The weight of each row in the fits. The errors are not weighted.
    loss : "squared", "absolute", "zero_one" or (classes, classes), optional
        As in `cross_validate`.
    seed : int, default 0
        The seed of the test split and of the resamples.
    keep_predictions : bool, default False
        Keep `result.predictions`, `(fits, settings, m)`. "halves" has two fits in each replicate.
    rtol : float, optional
        Stop early, as in `simulate`.
    backend, device : optional
        The array library ("numpy" or "cupy") and the GPU; by default those of `X`.
    memory_mb, threads, engine, executor, checkpoint, checkpoint_seconds, progress : optional
        Resources and long runs. See "Shared options" in the API overview.

    Returns
    -------
    result : Result, or Sweep if `n` is given

    Examples
    --------
    >>> from knn_xp import KNN, problems
    >>> result = resample(*problems.cosine_cubic().sample(200), KNN(k=[1, 5]))
    >>> result.n, result.best.value
    (75, 5)
    >>> curve = resample(*problems.cosine_cubic().sample(200), KNN(k=5), n=[10, 75]).table()
    >>> curve.n.tolist(), bool(curve.error[1] < curve.error[0])
    ([10, 75], True)
    """
    X = admitted(X)
    if backend is None:
        backend = namespace(X)
        if is_device_array(X):
            device = X.device
    create_runner = partial(
        MonteCarloRunner,
        rtol=rtol,
        backend=backend,
        device=device,
        memory_mb=memory_mb,
        threads=threads,
        engine=engine,
        executor=executor,
        checkpoint_seconds=checkpoint_seconds,
    )
    ctx = create_runner(replicates=replicates, checkpoint=checkpoint, progress=progress).ctx
    # A NumPy context is kept as it is, because its kernels speed up a smoother's trace.
    host_ctx = ctx if ctx.xp is np else ctx.on_host()
    models = as_models(models)
    seed = checked_seed(seed)

    test_set = None
    test_groups = None
    test_fraction = DEFAULT_TEST_FRACTION
    if isinstance(test, numbers.Real):
        test_fraction = float(test)
        if not 0 < test_fraction < 1:
            raise ValueError(
                f"test={test_fraction} must be a share between 0 and 1, or (X_test, y_test)."
            )
    elif test is not None:
        test_set, test_groups = _parse_test_set(test)
    dataset = prepare_dataset(
        X, y, models, host_ctx, test=test_set, loss=loss, groups=groups, sample_weight=sample_weight
    )
    options = ResamplingOptions(
        scheme=scheme,
        test_fraction=test_fraction,
        test_groups=test_groups,
        seed=seed,
        keep_predictions=keep_predictions,
    )
    launcher = ResamplingLauncher(
        dataset, options, create_runner, host_ctx, is_loss_inferred=loss is None
    )
    if n is None:
        return launcher.run_study(
            fit_size=None, replicates=replicates, checkpoint=checkpoint, progress=progress
        )
    return launcher.run_learning_curve(
        parse_counts("n", n), replicates=replicates, checkpoint=checkpoint, progress=progress
    )


def _parse_test_set(test: Any) -> tuple[Any, Any]:
    """Return `(X_test, y_test)`, and `groups_test` or None."""
    if isinstance(test, tuple | list) and len(test) == 3:
        X_test, y_test, groups_test = aligned(X_test=test[0], y_test=test[1], groups_test=test[2])
        return (X_test, y_test), groups_test
    return test, None
