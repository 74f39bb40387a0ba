"""`KNNImputer`."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import impute
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils.validation import FLOAT_DTYPES, check_is_fitted, validate_data

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import is_device_array, result_float
from knn_xp.backend.inputs import check_not_masked, measured_rows
from knn_xp.backend.libraries import admitted
from knn_xp.estimators.base import Estimator
from knn_xp.models.imputation.cells import impute_cells
from knn_xp.models.imputation.rule import ImputationRule, Weights


@dataclass(repr=False, eq=False, kw_only=True)
class KNNImputer(Estimator, impute.KNNImputer):
    """Fills each missing value with its column's mean over the nearest rows that have a value.

    Rows that tie at the k-th distance share their weight. If a row has no defined distance to any
    training row with a value, it gets the mean of the whole column.

    Parameters
    ----------
    missing_values : float, default nan
        The value that marks a missing cell.
    n_neighbors : int, default 5
        The number of rows to average.
    weights : "uniform", "distance" or function, default "uniform"
        "distance" weights each row by 1 / distance. A function maps distances `(cells, k)`, in any
        order, to weights of that shape.
    metric : "nan_euclidean" or function, default "nan_euclidean"
        A function is called as `metric(a, b, missing_values=...)` on pairs of rows.
    copy : bool, default True
        If False, `transform` fills a writeable float array in place. `fit` always copies.
    add_indicator : bool, default False
        Append a 0/1 column for each feature that had missing values in `fit`.
    keep_empty_features : bool, default False
        Fill the features that had no value in `fit` with 0, instead of dropping them.
    n_jobs, memory_mb, engine : optional
        CPU threads, working memory and kernel use. See "Shared options" in the API overview.

    Examples
    --------
    >>> import numpy as np
    >>> KNNImputer(n_neighbors=2).fit_transform([[0, 2], [1, 4], [2, np.nan], [9, 30]])[2]
    array([2., 3.])
    """

    missing_values: Any = np.nan
    n_neighbors: int = 5
    weights: Weights = "uniform"
    metric: str | Callable[..., float] = "nan_euclidean"
    copy: bool = True
    add_indicator: bool = False
    keep_empty_features: bool = False

    _pickle_kind = "KNNImputer"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store a copy of the training rows, and return the imputer.

        Parameters
        ----------
        X : (n, p)
            The training rows, which may have missing values.
        y : optional
            Ignored; it is accepted for use in pipelines.
        """
        self._validate_params()
        X = admitted(X)
        ctx = Context.of(X, **self._get_resource_options())
        with ctx.active():
            rows = self._convert_rows(X, ctx, is_training=True)
            is_missing = to_host(self._create_rule().find_missing_cells(rows, ctx))
        # scikit-learn's methods for feature names read `_valid_mask` and `indicator_`.
        self._valid_mask = ~is_missing.all(axis=0)
        self._fit_indicator(is_missing)
        self._fit_X = rows
        return self

    def transform(self, X: Any) -> Array:
        """Return `X` with its missing values filled.

        Features that had no value in `fit` are dropped, unless `keep_empty_features` is set.

        Parameters
        ----------
        X : (m, p)
            The rows to complete.
        """
        check_is_fitted(self)
        X = admitted(X)
        ctx = Context.of(self._fit_X, X, **self._get_resource_options())
        xp = ctx.xp
        rule = self._create_rule()
        with ctx.active():
            rows = self._convert_rows(X, ctx, is_training=False)
            is_missing = rule.find_missing_cells(rows, ctx)
            is_imputed = is_missing & ctx.asarray(self._valid_mask)
            if bool(xp.any(is_imputed)):
                training_rows = ctx.asarray(self._fit_X)
                values = ctx.run(partial(impute_cells, training_rows, rows, is_imputed, rule))
                rows[is_imputed] = xp.astype(values, rows.dtype, copy=False)
            return self._select_output_columns(rows, is_missing, ctx)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns, including any empty features that are kept.

        Parameters
        ----------
        input_features : (p,) of str, optional
            The names of the input columns. By default those seen in `fit`, or "x0", "x1" and so on.
        """
        names = super().get_feature_names_out(input_features)
        if not self.keep_empty_features:
            return names
        feature_names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        indicator_names = names[np.count_nonzero(self._valid_mask) :]
        return np.concat([feature_names, indicator_names])

    def _create_rule(self) -> ImputationRule:
        # None and pandas' NA become NaN in an array of floats.
        is_number = isinstance(self.missing_values, numbers.Real)
        return ImputationRule(
            k=int(self.n_neighbors),
            weights=self.weights,
            metric=self.metric,
            missing_value=float(self.missing_values) if is_number else math.nan,
        )

    def _convert_rows(self, X: Any, ctx: Context, *, is_training: bool) -> Array:
        """Return `X` as writeable floats on the device of `ctx`."""
        allows_nan = math.isnan(self._create_rule().missing_value)
        copy = is_training or self.copy
        if is_device_array(X):
            X = self._validate_training_rows(X) if is_training else self._validate_queries(X)
            rows, _ = measured_rows(X, "X", ctx, allow_nan=allows_nan)
            return ctx.xp.astype(rows, result_float(rows), copy=copy)
        check_not_masked(X, "X")
        rows = validate_data(
            self,
            X,
            reset=is_training,
            dtype=FLOAT_DTYPES,
            ensure_all_finite="allow-nan" if allows_nan else True,
            force_writeable=True,
            copy=copy,
        )
        return ctx.asarray(rows)

    def _select_output_columns(self, rows: Array, is_missing: Array, ctx: Context) -> Array:
        """Drop or zero the empty features, and append the indicators."""
        xp = ctx.xp
        if not self._valid_mask.all():
            if self.keep_empty_features:
                rows[xp.broadcast_to(ctx.asarray(~self._valid_mask), rows.shape)] = 0
            else:
                rows = xp.take(rows, ctx.asarray(np.flatnonzero(self._valid_mask)), axis=1)
        if not self.add_indicator:
            return rows
        indicators = xp.take(is_missing, ctx.asarray(self.indicator_.features_), axis=1)
        return xp.concat([rows, xp.astype(indicators, rows.dtype)], axis=1)
