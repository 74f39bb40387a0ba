"""`LinearRegression`, on `lstsq`, or on SciPy's solvers for sparse rows and positive slopes."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

from scipy.sparse import issparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from knn_xp.backend import Array, Context, namespace, to_host
from knn_xp.backend.scalars import real_number
from knn_xp.backend.threads import serial_blas
from knn_xp.estimators.base import Estimator, Regressor, validate_targets, validate_weights
from knn_xp.least_squares.coefficients import Coefficients
from knn_xp.least_squares.fitting import fit_dense
from knn_xp.least_squares.nonnegative import fit_nonnegative
from knn_xp.least_squares.result import LeastSquares
from knn_xp.least_squares.sparse import fit_sparse


@dataclass(repr=False, eq=False, kw_only=True)
class LinearRegression(Regressor, Estimator, linear_model.LinearRegression):
    """Least squares whose fit and rank do not depend on the units or origin of a column.

    Parameters
    ----------
    fit_intercept : bool, default True
        Whether to fit an intercept.
    copy_X : bool, default True
        Ignored: `X` is never modified.
    tol : float, default 1e-6
        Columns count as collinear if perturbing them by about `tol` standard deviations would make
        them exactly collinear. For large sparse `X`, it is the iterative solver's tolerance.
    positive : bool, default False
        Constrain the coefficients, but not the intercept, to be non-negative. `X` must be dense.
    n_jobs, memory_mb, engine : optional
        CPU threads, working memory and kernel use. See "Shared options" in the API overview.

    Attributes
    ----------
    coef_ : (p,) or (targets, p)
        The coefficients. If they are not unique, these have the minimum norm and `fit` gives a
        `CollinearityWarning`. There is no such warning for sparse `X` or `positive=True`.
    intercept_ : float or (targets,)
        The intercept. `predict` uses any values that you assign to it or to `coef_`.
    rank_ : int
        The rank of `X`, centred if there is an intercept. It is not set for sparse `X` or
        `positive=True`.
    singular_ : (min(n, p),)
        The singular values of that matrix, with zeros after the first `rank_`.

    Examples
    --------
    >>> model = LinearRegression().fit([[0], [1], [2], [3]], [1, 3, 2, 4])
    >>> model.coef_.round(4), model.predict([[10]]).round(4)
    (array([0.8]), array([9.3]))
    """

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    positive: bool = False

    _pickle_kind = "LinearRegression"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the coefficients, and return the estimator.

        Parameters
        ----------
        X : (n, p)
            The training rows, dense or sparse.
        y : (n,) or (n, targets)
            The targets.
        sample_weight : (n,), optional
            The weight of each row's squared residual.
        """
        if issparse(X) and self.positive:
            raise TypeError(
                "Sparse data was passed for X, but dense data is required under positive=True; "
                "pass X.toarray()."
            )
        X = self._validate_sparse_rows(X, y) if issparse(X) else self._validate_training_rows(X, y)
        y = validate_targets(y, X)
        weights = validate_weights(sample_weight, X)
        # Sparse rows are always fitted with NumPy.
        arrays = () if issparse(X) else (X, y, weights)
        ctx = Context.of(*arrays, **self._get_resource_options())
        with serial_blas() if self.n_jobs == 1 else nullcontext():
            fit = self._run_solver(X, y, weights, ctx)

        self.__dict__.pop("rank_", None)
        if isinstance(fit, LeastSquares):
            fit._drop_row_arrays()  # A pickle should not grow with the rows.
            self.rank_ = int(fit.rank) - 1 if self.fit_intercept else int(fit.rank)
        self._fit = fit
        self._target_shape = list(y.shape[1:])

        # These are copies, so that `predict` can detect a user's change to them.
        coef, intercept = self._get_fitted_coefficients()
        self.coef_ = ctx.xp.asarray(coef, copy=True)
        if not self.fit_intercept:
            self.intercept_ = 0.0
        elif self._target_shape:
            self.intercept_ = ctx.xp.asarray(intercept, copy=True)
        else:
            self.intercept_ = intercept
        return self

    @property
    def singular_(self) -> Array:
        fit = getattr(self, "_fit", None)
        if not isinstance(fit, LeastSquares):
            raise AttributeError("singular_ comes from a fit to dense rows, with positive=False.")
        ctx = fit._ctx
        with ctx.active():
            row_count = int(fit.rank) + int(fit.df_residual)
            values = ctx.zeros(min(row_count, self.n_features_in_))
            values[: self.rank_] = fit._predictor.compute_singular_values(self.rank_)
            return ctx.xp.astype(values, fit._predictor.dtype)

    def predict(self, X: Any) -> Array:
        """Return the predictions, `(m,)` or `(m, targets)`.

        Parameters
        ----------
        X : (m, p)
            The queries, dense or sparse.
        """
        if issparse(X):
            check_is_fitted(self)
            X = self._validate_sparse_rows(X, reset=False)
        else:
            X = self._validate_queries(X)
        fit = self._fit
        p = self.n_features_in_
        ctx = fit._ctx
        xp = ctx.xp
        with ctx.active():
            coef = ctx.asarray(self.coef_, xp.float64)
            intercept = ctx.asarray(self.intercept_, xp.float64)
            if coef.ndim not in (1, 2) or coef.shape[-1] != p:
                raise ValueError(f"coef_ has shape {coef.shape}; give ({p},) or (targets, {p}).")
            if issparse(X):
                predictions = X @ to_host(coef).T + to_host(intercept)
                return ctx.asarray(predictions, fit._predictor.dtype)
            # The fit predicts from centred columns, which keeps digits that raw ones would lose.
            # So raw coefficients are used only if the user has changed them.
            if self._has_changed_coefficients(coef, intercept, ctx):
                fit = copy.copy(fit)
                coef_matrix = xp.reshape(coef, (-1, p))
                fit._predictor = fit._predictor.with_coefficients(coef_matrix, intercept)
            return xp.reshape(fit.predict(X), (-1, *coef.shape[:-1]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = not self.positive
        return tags

    def _validate_sparse_rows(self, X: Any, y: Any = "no_validation", *, reset: bool = True) -> Any:
        """Return finite CSR rows. Record their number of features if `reset`, or else check it."""
        min_rows = 1 if reset else 0
        X = check_array(X, accept_sparse="csr", ensure_min_samples=min_rows, input_name="X")
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        return X

    def _run_solver(self, X: Any, y: Any, weights: Any, ctx: Context) -> Coefficients:
        tol = real_number("tol", self.tol)
        if self.positive:
            return fit_nonnegative(X, y, weights, ctx, intercept=self.fit_intercept)
        if not issparse(X):
            return fit_dense(X, y, weights, ctx, degree=1, intercept=self.fit_intercept, tol=tol)
        fit, has_converged = fit_sparse(X, y, weights, ctx, intercept=self.fit_intercept, tol=tol)
        if not has_converged:
            warnings.warn(
                f"The fit to {X.shape[1]:,} sparse columns did not converge to tol={tol}, as some "
                "are nearly collinear. Drop those, raise tol, or raise memory_mb to make room "
                "for a direct solution.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return fit

    def _get_fitted_coefficients(self) -> tuple[Array, Array]:
        """Return the coefficients and intercept that `fit` found, in scikit-learn's shapes."""
        fit = self._fit
        if not self._target_shape:
            return fit.coef, fit.intercept
        xp = namespace(fit.coef)
        return xp.reshape(fit.coef, (self.n_features_in_, -1)).T, xp.reshape(fit.intercept, (-1,))

    def _has_changed_coefficients(self, coef: Array, intercept: Array, ctx: Context) -> bool:
        """Return True if the float64 `coef` or `intercept` differs from what `fit` found."""
        xp = ctx.xp
        fitted_coef, fitted_intercept = self._get_fitted_coefficients()
        if coef.shape != fitted_coef.shape or xp.any(coef != ctx.asarray(fitted_coef, xp.float64)):
            return True
        return bool(xp.any(intercept != ctx.asarray(fitted_intercept, xp.float64)))
