"""Held-out error on real data, for every setting at once."""

import os
from contextlib import nullcontext
from typing import Any

from knn_xp.backend import Context, Namespace
from knn_xp.backend.libraries import admitted
from knn_xp.backend.threads import serial_blas
from knn_xp.models.external.estimator import as_models
from knn_xp.models.scoring.scorers import parse_scores
from knn_xp.models.validation.splits import is_leave_one_out
from knn_xp.problems.draws import checked_seed
from knn_xp.results import Result
from knn_xp.studies.cross_validation.builder import build_task
from knn_xp.studies.cross_validation.identity import read_version
from knn_xp.studies.execution.runner import Runner
from knn_xp.studies.old_checkpoints import restore_tuned_models
from knn_xp.studies.real_data.datasets import prepare_dataset


def cross_validate(
    X: Any,
    y: Any,
    models: Any,
    *,
    cv: Any = None,
    test: tuple[Any, Any] | None = None,
    groups: Any = None,
    sample_weight: Any = None,
    loss: Any = None,
    scores: Any = None,
    positive_class: Any = None,
    keep_predictions: bool = False,
    seed: int = 0,
    backend: str | Namespace | None = None,
    memory_mb: float | None = None,
    threads: int | None = None,
    engine: str = "auto",
    executor: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool | None = None,
) -> Result:
    """Estimate the error of every setting on held-out rows.

    The result's table has the mean loss on held-out rows (`error`) and on the training rows
    (`train_error`). The standard error `error_se` treats rows, or whole `groups`, as the units,
    and allows for the overlap of their training sets. `best.corrected_error` is the best setting's
    error, corrected for the bias of selecting it.

    Parameters
    ----------
    X : (n, p)
        The rows. `Preprocessed` and other libraries' estimators also accept non-numeric columns.
    y : (n,) or (n, targets)
        The targets or class labels. With several targets, the loss is their average.
    models : model, list of models, or dict of models by name
        A scikit-learn style estimator also counts as a model.
    cv : "loo", int, splitter or list of (train, test) row indices, optional
        By default leave-one-out, if every model has a shortcut for it, there are no groups and no
        score is a ranking score. Otherwise up to 10 folds, which do not depend on the order of the
        rows. Folds are shuffled by `seed`, and stratified for classes.
    test : (X_test, y_test), optional
        A test set, instead of `cv`.
    groups : (n,), optional
        A label for each row, such as its subject. "loo" and a number of folds then hold out whole
        groups. The labels are also passed to a splitter, and to an estimator that needs them.
    sample_weight : (n,), optional
        The weight of each row in the fits. The errors are not weighted.
    loss : "squared", "absolute", "zero_one" or (classes, classes), optional
        A matrix holds costs, with a row for each true class. By default "zero_one" for text,
        Boolean or categorical `y`, or with a classification score; otherwise "squared".
    scores : scikit-learn scorer or its name, a list of them, or a dict by column name, optional
        Each adds a column and its standard error. A ranking score, such as "roc_auc", is averaged
        over the splits; any other is computed once, from all the held-out predictions. `best`
        still minimises `error` (`weighted_error` with a `class_weight`); see `Result.choose_by`.
    positive_class : label, optional
        For scores such as "recall". By default the class 1, or else the second of two classes.
    keep_predictions : bool, default False
        Keep the held-out `result.predictions`, `(settings, m)`, of the rows `result.rows`.
    seed : int, default 0
        The seed of the folds.
    backend : "numpy" or "cupy", optional
        The array library to compute with; by default that of `X`.
    memory_mb, threads, engine, executor, checkpoint, checkpoint_seconds, progress : optional
        Resources and long runs. See "Shared options" in the API overview.

    Returns
    -------
    result : Result

    Examples
    --------
    >>> from knn_xp import KNN
    >>> result = cross_validate([0, 1, 3, 7], [0, 2, 4, 10], KNN(k=[1, 2]), scores="r2")
    >>> result.best.value, result.best.error, result.table().r2.round(3).tolist()
    (1, 12.0, [0.143, -0.196])
    """
    X = admitted(X)
    y = admitted(y)
    groups = admitted(groups)
    device = None
    if backend is None:
        input_ctx = Context.of(X, y, threads=1)
        backend = input_ctx.xp
        device = input_ctx.device
    runner = Runner(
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
    seed = checked_seed(seed)
    scores = parse_scores(scores)
    models = restore_tuned_models(as_models(models), checkpoint)
    if test is not None and not (cv is None or is_leave_one_out(cv)):
        raise ValueError("Give cv= or test=, not both.")
    version = read_version(checkpoint)
    has_class_scores = any(score.target_kind == "classes" for score in scores)
    if loss is None and (has_class_scores or positive_class is not None):
        loss = "zero_one"

    # Workers are sent the data, which must then be on the host.
    ctx = runner.ctx if executor is None else runner.ctx.on_host()
    # BLAS threads spin after each product, and would take a core from the search.
    has_external_models = any(model.tags.is_external for model in models)
    with ctx.active(), nullcontext() if has_external_models else serial_blas():
        dataset = prepare_dataset(
            X, y, models, ctx, test=test, loss=loss, groups=groups, sample_weight=sample_weight
        )
        for score in scores:
            score.check_loss(dataset.training.loss)
        task = build_task(
            dataset,
            cv=cv,
            splitter_arguments=(X, y, groups),
            scores=scores,
            positive_class=positive_class,
            keep_predictions=bool(keep_predictions),
            is_loss_inferred=loss is None,
            seed=seed,
            version=version,
        )
        return task.remove_checkpoint_state(runner.run_task(task))
