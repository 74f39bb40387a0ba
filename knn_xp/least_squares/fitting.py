"""`lstsq`: its signature, its input checks and its warning."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.arrays import as_batch
from knn_xp.backend.inputs import (
    as_rows,
    as_targets,
    as_weights,
    batch_shape,
    column_names,
    training_rows,
)
from knn_xp.backend.libraries import aligned, library_of
from knn_xp.backend.scalars import one_of
from knn_xp.backend.threads import serial_blas
from knn_xp.least_squares.result import LeastSquares
from knn_xp.least_squares.sandwich import LEVERAGE_POWERS
from knn_xp.least_squares.solver import BatchFit, BatchSolver, SolverOptions
from knn_xp.linalg.fill_codes import report_column_names
from knn_xp.linalg.polynomials import check_degree, check_intercept, count_terms, is_wide

_MAX_LISTED_TERMS = 12


class CollinearityWarning(UserWarning):
    """The data do not determine every coefficient, so those of minimum norm are returned.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     fit = lstsq([[1, 2], [2, 4], [3, 6]], [5, 10, 15])
    >>> caught[0].category.__name__, fit.coef.round(4)
    ('CollinearityWarning', array([1., 2.]))
    """


def lstsq(
    X: Any,
    y: Any,
    degree: int = 1,
    intercept: bool = True,
    weights: Any = None,
    *,
    cov: str | None = None,
    memory_mb: float | None = None,
    threads: int | None = None,
    engine: str = "auto",
) -> LeastSquares:
    """Fit a linear or polynomial regression by least squares, with errors and diagnostics.

    It minimises Σ w (y − b₀ − Σ b·monomial(x))² over every monomial up to a total degree. The rank
    and the predictions do not depend on the units or origin of a column. If columns are collinear,
    it returns the coefficients of minimum norm, with a `CollinearityWarning`.

    Parameters
    ----------
    X : (..., n, p)
        The features. A 1-D `X` is one feature, and leading axes are a batch of separate fits.
    y : (..., n) or (..., n, targets)
        The targets.
    degree : int, default 1
        The total degree, at most 100. Above degree 1 there may be at most 10,000 monomials.
    intercept : bool, default True
        Whether to fit b₀.
    weights : (..., n), optional
        The weights w, inversely proportional to each row's variance. A row of weight 0 is ignored.
    cov : "HC0", "HC1", "HC2" or "HC3", optional
        Use a heteroscedasticity-consistent covariance for the standard errors, intervals and F
        test. It is (X'X)⁻¹ X' diag(ω r²) X (X'X)⁻¹ on the weighted rows, where r is the residual
        and ω is, in that order, 1, n / (n − rank), 1 / (1 − leverage) or 1 / (1 − leverage)².
    memory_mb, threads, engine : optional
        Working memory, CPU threads and kernel use. See "Shared options" in the API overview.

    Returns
    -------
    fit : LeastSquares

    Examples
    --------
    >>> fit = lstsq([0, 1, 2, 3], [1, 3, 2, 4])
    >>> fit.coef.round(4), fit.stderr.round(4), fit.predict([10]).round(4)
    (array([0.8]), array([0.4243]), array([9.3]))
    >>> lstsq([0, 1, 2, 3], [1, 3, 2, 4], cov="HC0").stderr.round(4)
    array([0.18])
    """
    library = library_of(X, y, weights)
    X, y, weights = aligned(X=X, y=y, weights=weights)
    ctx = Context.of(X, y, weights, memory_mb=memory_mb, threads=threads, engine=engine)
    with serial_blas() if threads == 1 else nullcontext():
        return fit_dense(
            X, y, weights, ctx, degree=degree, intercept=intercept, cov=cov, library=library
        )


def fit_dense(
    X: Any,
    y: Any,
    weights: Any,
    ctx: Context,
    *,
    degree: int,
    intercept: bool,
    tol: float = 0.0,
    cov: str | None = None,
    library: str | None = None,
) -> LeastSquares:
    """Run `lstsq` in `ctx`, and return its arrays in the user's `library`.

    At degree 1, standardised columns that agree to within `tol` are collinear.
    """
    degree = check_degree("degree", degree)
    check_intercept(intercept, degree)
    if cov is not None:
        cov = one_of("cov", cov, LEVERAGE_POWERS)
    options = SolverOptions(degree=degree, intercept=bool(intercept), tol=tol, cov=cov)

    with ctx.active():
        rows, _, origin = training_rows(X, ctx, movable=options.intercept)
        n, p = rows.shape[-2:]
        if origin and degree > 1 and is_wide(n, count_terms(p, degree)):
            # A wide fit uses plain powers, whose span depends on the origin.
            rows = as_rows(X, "X", ctx)
            origin = None
        inputs = {"X": rows, "y": as_targets(y, rows, ctx)[0]}
        if weights is not None:
            inputs["weights"] = as_weights(weights, rows, ctx, "weights")[..., None]
        shape = batch_shape(**inputs)
        batched = {name: as_batch(array, shape) for name, array in inputs.items()}
        batched_weights = None if weights is None else batched["weights"][..., 0]

        def solve_batch(ctx: Context) -> BatchFit:
            batch = math.prod(shape)
            solver = BatchSolver(batched["X"], batched["y"], batched_weights, batch, options, ctx)
            return solver.solve()

        feature_names = column_names(X)
        target_names = column_names(y)
        with report_column_names(feature_names):
            fit = ctx.run(solve_batch)
        result = LeastSquares(
            replace(fit.predictor, origin=origin),
            fit.statistics,
            batch_shape=shape,
            feature_names=feature_names,
            target_names=target_names,
            library=library,
            cov=cov,
        )
        if fit.collinear_terms or fit.predictor.basis.size > n:
            message = _describe_collinearity(result, fit, n)
            warnings.warn(message, CollinearityWarning, stacklevel=3)
    return result


def _describe_collinearity(result: LeastSquares, fit: BatchFit, n: int) -> str:
    """Return the warning's text, for the first rank-deficient member of a batch with `n` rows."""
    term_count = fit.predictor.basis.size
    member = min(fit.collinear_terms, default=0)
    causes = []
    if term_count > n:
        causes.append(f"There are {term_count:,} terms but only {n:,} rows.")
    if fit.collinear_terms:
        names = [result.terms[j] for j in np.flatnonzero(fit.collinear_terms[member])]
        if len(names) > _MAX_LISTED_TERMS:
            names = [*names[:_MAX_LISTED_TERMS], "..."]
        causes.append(f"These terms are collinear: {', '.join(names)}.")
    batch_index = tuple(map(int, np.unravel_index(member, result.rank.shape)))
    location = f" in batch member {batch_index}" if batch_index else ""
    return (
        f"{' '.join(causes)} The rank is {to_host(result.rank)[batch_index]} of {term_count}"
        f"{location}, so these are the shortest coefficients among many that fit equally well; "
        "drop terms to make them unique."
    )
