"""A least-squares fit as users see it: estimates, predictions with intervals, and tables."""

__lazy_modules__ = ["pandas", "scipy.special"]

import math
import numbers
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import members
from knn_xp.backend.inputs import Columns
from knn_xp.backend.libraries import admitted, aligned, returned
from knn_xp.backend.pickles import State, reduce_to_items, register_kind
from knn_xp.backend.scalars import one_of, whole_number
from knn_xp.drawing import reports
from knn_xp.least_squares.coefficients import Coefficients
from knn_xp.least_squares.diagnostic_plots import PlotRows, draw_panels
from knn_xp.least_squares.diagnostics import Diagnostics
from knn_xp.least_squares.predictor import Predictor
from knn_xp.least_squares.solver import FitStatistics
from knn_xp.linalg.monomials import list_term_names


@register_kind("Interval")
class Interval(NamedTuple):
    """What `LeastSquares.predict` returns if an interval is requested.

    Attributes
    ----------
    fit : (..., m)
        The predictions.
    lower, upper : (..., m)
        The limits of the interval.
    stderr : (..., m)
        The standard error of the fitted mean.
    """

    fit: Array
    lower: Array
    upper: Array
    stderr: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to_items("Interval", self)


def _define_diagnostic(method: Callable[[Diagnostics], Array]) -> Any:
    """Return `method` as a cached attribute, so that a fit computes only those that are read."""

    def compute_attribute(fit: "LeastSquares") -> Array:
        return fit._ctx.run(lambda ctx: fit._to_user_array(method(fit._create_diagnostics(ctx))))

    return cached_property(compute_attribute)


class LeastSquares(Coefficients):
    """What `lstsq` returns: the coefficients, their standard errors, and diagnostics.

    Below, r is a residual and w is its row's weight. With several targets, every attribute that
    depends on y has a last axis of targets.

    Attributes
    ----------
    coef, stderr : (..., monomials)
        The coefficients and their standard errors, in the order of `terms`, without the intercept.
    intercept, intercept_stderr : (...)
        The intercept and its standard error; 0 if no intercept was fitted.
    sigma : (...)
        The residual standard error, √(Σ w r² / `df_residual`); NaN if `df_residual` is 0.
    r2 : (...)
        The fraction of Σ w (y − mean)² that is explained. If there is no intercept and the columns
        do not span a constant, it is the fraction of Σ w y².
    rank, df_residual : (...)
        The rank, which counts the intercept, and the residual degrees of freedom.
    leverage, fitted, residuals : (..., n)
        The diagonal of the hat matrix, the fitted values, and y minus the fitted values.
    studentized_internal, studentized_external : (..., n)
        √w r / (s √(1 − leverage)), where s is the `sigma` of this fit (internal) or of the fit
        without the row (external). NaN for a row of leverage 1 or weight 0, and in a perfect fit.
    cooks_distance : (..., n)
        `studentized_internal` squared × leverage / (rank × (1 − leverage)).
    f_statistic, f_pvalue, df_model : (...)
        The F test, under `cov`, that the mean of y is constant. If the terms do not span a
        constant, it tests that the mean is 0.
    log_likelihood, aic, bic : (...)
        For normal noise. AIC is −2 × `log_likelihood` + 2 × rank; BIC has log(n) × rank instead.
    cov : str or None
        The kind of robust covariance, or None for the classical one.

    Examples
    --------
    >>> from knn_xp import lstsq
    >>> fit = lstsq([0, 1, 2, 3], [1, 3, 2, 4])
    >>> fit.table()[["term", "coef", "stderr"]].round(2)
            term  coef  stderr
    0  intercept   1.3    0.79
    1         x0   0.8    0.42
    >>> interval = fit.predict([4], interval="prediction")
    >>> interval.lower.round(2), interval.upper.round(2)
    (array([-1.95]), array([10.95]))
    """

    studentized_internal = _define_diagnostic(Diagnostics.compute_studentized_internal)
    studentized_external = _define_diagnostic(Diagnostics.compute_studentized_external)
    cooks_distance = _define_diagnostic(Diagnostics.compute_cooks_distance)
    f_statistic = _define_diagnostic(Diagnostics.compute_f_statistic)
    f_pvalue = _define_diagnostic(Diagnostics.compute_f_pvalue)
    log_likelihood = _define_diagnostic(Diagnostics.compute_log_likelihood)
    aic = _define_diagnostic(Diagnostics.compute_aic)
    bic = _define_diagnostic(Diagnostics.compute_bic)

    _pickle_kind = "LeastSquares"
    sigma: Array
    r2: Array
    rank: Array
    df_residual: Array
    fitted: Array
    residuals: Array
    leverage: Array
    cov: str | None = None
    _target_names: Columns
    # The rest are fields of `FitStatistics`.
    _weights: Array
    _effects: Array = None
    """None in pickles from before the diagnostics, which also lack the weights."""
    _implicit_intercept: Array = None
    _is_centred: Array = None
    """None in version 1 pickles."""
    _leverage_complements: Array = None
    _y_error: float = 0.0
    """0 in pickles from release 0.4."""

    def __init__(
        self,
        predictor: Predictor,
        statistics: FitStatistics,
        *,
        batch_shape: tuple[int, ...],
        feature_names: Columns,
        target_names: Columns,
        library: str | None,
        cov: str | None,
    ) -> None:
        super().__init__(
            predictor, batch_shape=batch_shape, feature_names=feature_names, library=library
        )
        self.cov = cov
        self.sigma = self._to_user_array(predictor.sigma)
        self.r2 = self._to_user_array(statistics.r2)
        self.rank = self._to_user_counts(statistics.rank)
        self.df_residual = self._to_user_counts(predictor.df_residual)
        self.fitted = self._to_user_array(statistics.rows.fitted)
        self.residuals = self._to_user_array(statistics.rows.residuals)
        leverage = self._ctx.xp.reshape(statistics.rows.leverage, (*batch_shape, -1))
        self.leverage = returned(leverage, library)
        self._target_names = target_names
        self._weights = statistics.weights
        self._effects = statistics.effects
        self._implicit_intercept = statistics.implicit_intercept
        self._is_centred = statistics.is_centred
        self._leverage_complements = statistics.leverage_complements
        self._y_error = statistics.y_error

    @property
    def df_model(self) -> Array:
        return self._ctx.run(
            lambda ctx: self._to_user_counts(self._create_diagnostics(ctx).df_model)
        )

    @property
    def intercept_stderr(self) -> Array:
        return self._standard_errors[0]

    @property
    def stderr(self) -> Array:
        return self._standard_errors[1]

    @cached_property
    def _standard_errors(self) -> tuple[Array, Array]:
        def compute_errors(ctx: Context) -> tuple[Array, Array]:
            errors = self._predictor.with_context(ctx).compute_standard_errors()
            return self._split_intercept(errors)

        return self._ctx.run(compute_errors)

    @cached_property
    def terms(self) -> list[str]:
        """The names of the intercept, if there is one, and of the monomials."""
        basis = self._predictor.basis
        names = list_term_names(self._feature_names, basis.feature_count, basis.degree)
        return names[basis.first_monomial :]

    def predict(
        self, queries: Any, interval: str | None = None, level: float = 0.95, *, weights: Any = None
    ) -> Any:
        """Return the predictions `(..., m)`, or an `Interval` if `interval` is given.

        Parameters
        ----------
        queries : (..., m, p)
            The rows to predict. The columns of a data frame are matched by name.
        interval : "confidence" or "prediction", optional
            An interval for the mean of y, or for a new y. It is unbounded at a query whose
            prediction is not determined, because of collinear columns.
        level : float, default 0.95
            The confidence level of the interval.
        weights : float or (..., m), optional
            For a prediction interval, the weight of each new y, whose variance is then
            sigma² / weight. By default it has the mean variance of the training rows.
        """
        if interval is not None:
            one_of("interval", interval, ("confidence", "prediction"))
        _check_level(level)
        if weights is not None:
            queries, weights = aligned(queries=queries, weights=weights)
        outputs = self._compute_predictions(queries, interval, level, weights)
        return Interval(*outputs) if interval else outputs[0]

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return a data frame with one row for each term.

        The columns are `term`, `coef`, `stderr`, `t`, the two-sided `p`, `lower` and `upper`. A
        batch adds the column `member`, and several targets add `target`.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level of `lower` and `upper`.
        """
        _check_level(level)
        predictor = self._predictor
        _, target_count, term_count = predictor.solution.shape
        coef = to_host(predictor.compute_coefficients()).mT.ravel()
        stderr = to_host(predictor.compute_standard_errors()).mT.ravel()
        df_residual = np.repeat(to_host(predictor.df_residual), target_count * term_count)
        with np.errstate(divide="ignore", invalid="ignore"):
            t = coef / stderr
            half_widths = stdtrit(df_residual, (1 + level) / 2) * stderr

        member_indices, target_indices, term_indices = np.indices(predictor.solution.shape)
        columns: dict[str, Any] = {}
        if self._batch_shape:
            columns["member"] = member_indices.ravel()
        if target_count > 1:
            targets = pd.Index(self._target_names or range(target_count), tupleize_cols=False)
            columns["target"] = targets.take(target_indices.ravel())
        columns.update(
            term=pd.Index(self.terms).take(term_indices.ravel()),
            coef=coef,
            stderr=stderr,
            t=t,
            p=2 * stdtr(df_residual, -np.abs(t)),
            lower=coef - half_widths,
            upper=coef + half_widths,
        )
        return pd.DataFrame(columns)

    def summary(self, level: float = 0.95) -> str:
        """Return `table()` and the statistics of the fit, as text.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level of the limits.
        """
        table = self.table(level).to_string(index=False, float_format="{:.5g}".format, max_rows=60)
        lines = [self._format_title(level), table, *self._list_quality_lines()]
        return _UnquotedText("\n".join(lines))

    def plot(self, ax: Any = None, *, member: int = 0, target: Any = None) -> np.ndarray:
        """Draw the four usual diagnostic panels, and return their axes.

        They show the residuals against the fitted values, a normal Q-Q plot, the residuals' size
        against the fitted values, and the residuals against leverage with Cook's distance. The
        three most extreme rows of each are numbered, from 0.

        Parameters
        ----------
        ax : array of four Matplotlib axes, optional
            The axes to draw on. By default a new figure is created.
        member : int, default 0
            Which fit of a batch to draw, as numbered in `table()`.
        target : name or int, optional
            Which target to draw; by default the first.

        Examples
        --------
        >>> from knn_xp import lstsq
        >>> from matplotlib.figure import Figure
        >>> lstsq([0, 1, 2, 3], [1, 3, 2, 4]).plot(Figure().subplots(2, 2))[0, 1].get_title()
        'Normal Q-Q'
        """
        batch, target_count, _ = self._predictor.solution.shape
        member = whole_number("member", member, 0)
        if member >= batch:
            raise ValueError(f"member={member} must be one of the batch, 0 to {batch - 1}.")
        targets = list(self._target_names or range(target_count))
        if target is None:
            target = targets[0]
        if target not in targets:
            raise ValueError(f"target={target!r} must be one of {targets}.")

        with self._ctx.active():
            rows = self._collect_plot_rows(member, targets.index(target))
        title = f"Least squares on {len(rows.indices):,} rows"
        if batch > 1:
            title += f", member {member}"
        if target_count > 1:
            title += f", target {target}"
        rank = int(to_host(self.rank).ravel()[member])
        return draw_panels(rows, ax, rank=rank, is_weighted=self._weights is not None, title=title)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        level = 0.95
        frame = self.table(level)
        table = reports.Table(
            header=list(frame.columns),
            rows=frame.to_numpy(dtype=object),
            text_column_count=frame.columns.get_loc("coef"),
        )
        return reports.format_html([[self._format_title(level)], table, self._list_quality_lines()])

    def _format_title(self, level: float) -> str:
        n = self.leverage.shape[-1]
        covariance = f"{self.cov} standard errors and " if self.cov else ""
        return f"Least squares on {n:,} rows, with {covariance}{100 * level:g}% limits"

    def _list_quality_lines(self) -> list[str]:
        df_residual = _format_values(self.df_residual)
        lines = [
            f"sigma {_format_values(self.sigma)} on {df_residual} degrees of freedom; "
            f"{self._format_r2_label()} {_format_values(self.r2)}; "
            f"rank {_format_values(self.rank)} of {len(self.terms)}",
        ]
        if self._effects is not None:
            lines.append(
                f"F {_format_values(self.f_statistic)} on {_format_values(self.df_model)} and "
                f"{df_residual} degrees of freedom, p {_format_values(self.f_pvalue)}; "
                f"AIC {_format_values(self.aic)}; BIC {_format_values(self.bic)}"
            )
        return lines

    def _drop_row_arrays(self) -> None:
        """Delete the arrays with an entry for each row. The diagnostics are then unavailable."""
        del self.leverage, self.fitted, self.residuals, self._weights, self._leverage_complements

    def _format_r2_label(self) -> str:
        has_intercept = self._predictor.basis.has_intercept
        is_centred = to_host(has_intercept if self._is_centred is None else self._is_centred)
        if is_centred.all():
            return "R²"
        if is_centred.any():
            return "R² about zero where the columns make no constant"
        return "R² about zero"

    def _collect_plot_rows(self, member: int, target_index: int) -> PlotRows:
        """Copy one member's rows of positive weight to the host, for one target."""

        def copy_column(values: Array, index: int = target_index) -> np.ndarray:
            return to_host(self._to_batched_rows(values)[member, :, index]).astype(float)

        leverage = copy_column(self.leverage, index=0)
        batched_weights = self._create_diagnostics(self._ctx).weights
        if batched_weights is None:
            weights = np.ones_like(leverage)
        else:
            weights = to_host(members(batched_weights, slice(member, member + 1))).ravel()
        rows = PlotRows(
            indices=np.arange(len(weights)),
            fitted=copy_column(self.fitted),
            weighted_residuals=copy_column(self.residuals) * np.sqrt(weights),
            studentized=copy_column(self.studentized_internal),
            leverage=leverage,
            cooks_distance=copy_column(self.cooks_distance),
        )
        return rows.select_rows(weights > 0)

    def _create_diagnostics(self, ctx: Context) -> Diagnostics:
        if self._effects is None:
            raise AttributeError(
                "This fit was stored by a release that kept no diagnostics; call lstsq again."
            )
        xp = ctx.xp
        rank = xp.reshape(ctx.asarray(self.rank), (-1,))
        return Diagnostics(
            ctx=ctx,
            predictor=self._predictor,
            rank=rank,
            df_model=rank - xp.astype(self._is_centred, rank.dtype),
            fitted=self._to_batched_rows(self.fitted),
            residuals=self._to_batched_rows(self.residuals),
            leverage=self._to_batched_rows(self.leverage),
            weights=None if self._weights is None else self._weights[:, :, None],
            effects=self._effects,
            implicit_intercept=self._implicit_intercept,
            leverage_complements=self._leverage_complements,
            y_error=self._y_error,
        )

    def _to_batched_rows(self, values: Array) -> Array:
        """Convert a user array with an entry for each row back to `(batch, n, any)`."""
        shape = (math.prod(self._batch_shape), self.leverage.shape[-1], -1)
        return self._ctx.xp.reshape(admitted(values), shape)

    def _to_user_counts(self, counts: Array) -> Array:
        """Give the integers `counts` `(batch,)` the user's leading axes and library."""
        counts = self._ctx.xp.reshape(counts, self._batch_shape)
        return returned(counts if self._batch_shape else counts[()], self._library)

    def _get_state(self) -> State:
        rows = None
        if hasattr(self, "residuals"):  # `LinearRegression` keeps nothing for each row.
            rows = {
                "fitted": self.fitted,
                "residuals": self.residuals,
                "leverage": self.leverage,
                "weights": self._weights,
                "leverage_complements": self._leverage_complements,
            }
        return super()._get_state() | {
            "sigma": self.sigma,
            "r2": self.r2,
            "rank": self.rank,
            "df_residual": self.df_residual,
            "target_names": self._target_names,
            "cov": self.cov,
            "is_centred": self._is_centred,
            "effects": self._effects,
            "constant": self._implicit_intercept,
            "y_error": self._y_error,
            "rows": rows,
        }

    def _set_state(self, state: State) -> None:
        super()._set_state(state)
        self.sigma = state["sigma"]
        self.r2 = state["r2"]
        self.rank = state["rank"]
        self.df_residual = state["df_residual"]
        self._target_names = state["target_names"]
        self.cov = state["cov"]
        self._is_centred = state["is_centred"]
        self._effects = state["effects"]
        self._implicit_intercept = state["constant"]
        self._y_error = state["y_error"]
        rows = state["rows"]
        if rows is not None:
            self.fitted = rows["fitted"]
            self.residuals = rows["residuals"]
            self.leverage = rows["leverage"]
            self._weights = rows["weights"]
            self._leverage_complements = rows["leverage_complements"]


class _UnquotedText(str):
    """Text that a console or notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _format_values(values: Array) -> str:
    formatter: Any = {"float_kind": "{:.5g}".format}
    return np.array2string(to_host(values), threshold=8, formatter=formatter)


def _check_level(level: Any) -> None:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level={level!r} must lie between 0 and 1; 0.95 gives 95% limits.")
