"""Fitted coefficients and their predictions, in the shapes and types that the user gave."""

import math
from typing import Any, Self

import numpy as np

from knn_xp.backend import Array, Context, inputs, to_host
from knn_xp.backend.arrays import as_batch
from knn_xp.backend.column_types import convert_times_to_ticks
from knn_xp.backend.inputs import Columns, as_weights, measured_queries
from knn_xp.backend.libraries import library_of, returned
from knn_xp.backend.origins import Origin
from knn_xp.backend.pickles import State, Storable
from knn_xp.backend.scalars import real_number
from knn_xp.least_squares.predictor import Predictor
from knn_xp.least_squares.predictor_state import get_predictor_state, restore_predictor
from knn_xp.linalg.polynomials import PolynomialBasis


class Coefficients(Storable):
    """`coef`, `intercept` and `predict`, as `LeastSquares` describes them."""

    _pickle_kind = "Coefficients"
    coef: Array
    intercept: Array
    _predictor: Predictor
    _batch_shape: tuple[int, ...]
    """The user's leading axes, which `_predictor` flattens into one."""
    _feature_names: Columns
    _library: str | None
    """The array library in which results are returned, if it is not that of the context."""
    _reads_times_as_ticks = False
    """True if version 0.4 pickled it, which may have taken times for numbers."""

    def __init__(
        self,
        predictor: Predictor,
        *,
        batch_shape: tuple[int, ...],
        feature_names: Columns,
        library: str | None,
    ) -> None:
        self._predictor = predictor
        self._batch_shape = batch_shape
        self._feature_names = feature_names
        self._library = library
        self.intercept, self.coef = self._split_intercept(predictor.compute_coefficients())

    @classmethod
    def from_solution(
        cls,
        basis: PolynomialBasis,
        solution: np.ndarray,
        dtype: Any,
        feature_names: Columns = None,
        origin: Origin = None,
    ) -> Self:
        """Return one fit without standard errors, from its `solution` `(targets, terms)`."""
        ctx = basis.ctx
        target_count, term_count = solution.shape
        predictor = Predictor(
            basis=basis,
            transform=ctx.zeros((1, 0, term_count)),
            solution=ctx.asarray(solution[None]),
            sigma=ctx.zeros((1, target_count)) + math.nan,
            df_residual=ctx.zeros(1, ctx.xp.int64),
            dtype=dtype,
            origin=origin,
        )
        return cls(predictor, batch_shape=(), feature_names=feature_names, library=None)

    def predict(self, queries: Any) -> Any:
        """The fit at `queries` `(..., m, p)`, as `(..., m)`."""
        return self._compute_predictions(queries)[0]

    @property
    def _ctx(self) -> Context:
        return self._predictor.basis.ctx

    def _compute_predictions(
        self, queries: Any, interval: str | None = None, level: float = 0.95, weights: Any = None
    ) -> list[Array]:
        """Check the user's `queries`, and return `Predictor.predict` in the user's shapes."""
        ctx = self._ctx
        if self._reads_times_as_ticks:
            queries = convert_times_to_ticks(queries)
        with ctx.active():
            # Checking for NaN takes as long as a linear prediction, which reveals any NaN too.
            defers_check = interval is None and self._predictor.propagates_nonfinite
            rows = self._convert_queries(queries, check_finite=not defers_check)
            shape = inputs.batch_shape(X=np.empty((*self._batch_shape, 0, 0)), queries=rows)
            count = math.prod(shape) * rows.shape[-2] * self._predictor.solution.shape[1]
            ctx.require_room(8 * count, f"{count:,} predictions", "ask for fewer at a time")

            predictor = self._broadcast_predictor(shape)
            if weights is not None:
                weights = _convert_query_weights(weights, rows.shape[-2], shape, ctx)
            rows = as_batch(rows, shape)
            outputs = ctx.run(
                lambda ctx: predictor.with_context(ctx).predict(rows, interval, level, weights)
            )
            if defers_check and not np.isfinite(outputs[0]).all():
                self._convert_queries(queries, check_finite=True)
            return [self._to_user_array(output, shape, library_of(queries)) for output in outputs]

    def _convert_queries(self, queries: Any, *, check_finite: bool) -> Array:
        rows, _ = measured_queries(
            queries,
            self._predictor.basis.centre,
            self._feature_names,
            self._ctx,
            origin=self._predictor.origin,
            check=check_finite,
        )
        return rows

    def _broadcast_predictor(self, batch_shape: tuple[int, ...]) -> Predictor:
        """Return the predictor with one member, or with one for each index of `batch_shape`."""
        member_count = math.prod(self._batch_shape)
        if member_count in (1, math.prod(batch_shape)):
            return self._predictor
        ctx = self._ctx
        member_grid = np.arange(member_count).reshape(self._batch_shape)
        indices = ctx.asarray(np.broadcast_to(member_grid, batch_shape).ravel())
        return self._predictor.map_arrays(lambda array: ctx.xp.take(array, indices, axis=0))

    def _to_user_array(
        self, values: Array, batch_shape: tuple[int, ...] | None = None, library: str | None = None
    ) -> Array:
        """Give `values` `(batch, ..., targets)` the user's leading axes, float type and library."""
        xp = self._ctx.xp
        if batch_shape is None:
            batch_shape = self._batch_shape
        has_target_axis = values.shape[-1] > 1
        trailing_shape = values.shape[1:] if has_target_axis else values.shape[1:-1]
        values = xp.reshape(values, (*batch_shape, *trailing_shape))
        values = xp.astype(values, self._predictor.dtype, copy=False)
        return returned(values if values.ndim else values[()], library or self._library)

    def _split_intercept(self, values: Array) -> tuple[Array, Array]:
        """Split `values` `(batch, terms, targets)` into user arrays for intercept and monomials."""
        basis = self._predictor.basis
        intercept = values[:, 0, :]
        if not basis.has_intercept:
            intercept = basis.ctx.xp.zeros_like(intercept)
        monomials = values[:, basis.intercept_count :, :]
        return self._to_user_array(intercept), self._to_user_array(monomials)

    def _get_state(self) -> State:
        return {
            "predictor": get_predictor_state(self._predictor),
            "batch_shape": self._batch_shape,
            "columns": self._feature_names,
            "library": self._library,
            "reads_times_as_ticks": self._reads_times_as_ticks,
            "coef": self.coef,
            "intercept": self.intercept,
        }

    def _set_state(self, state: State) -> None:
        self._predictor = restore_predictor(state["predictor"])
        self._batch_shape = state["batch_shape"]
        self._feature_names = state["columns"]
        self._library = state["library"]
        self._reads_times_as_ticks = state["reads_times_as_ticks"]
        self.coef = state["coef"]
        self.intercept = state["intercept"]


def _convert_query_weights(
    weights: Any, m: int, batch_shape: tuple[int, ...], ctx: Context
) -> Array:
    """Convert one weight, or one for each of `m` queries, to `(batch | 1, m, 1)`."""
    if getattr(weights, "ndim", None) == 0 or np.isscalar(weights):
        weight = real_number("weights", np.asarray(to_host(weights)).item(), positive=True)
        return ctx.zeros((1, m, 1)) + weight
    shape = tuple(np.shape(weights))
    expected_shape = (*batch_shape, m)
    is_broadcastable = len(shape) <= len(expected_shape) and all(
        size in (1, expected)
        for size, expected in zip(shape[::-1], expected_shape[::-1], strict=False)
    )
    if shape[-1] != m or not is_broadcastable:
        raise ValueError(
            f"weights has shape {shape}; give one number, or one for each of the {m} queries."
        )
    if m == 0:
        return ctx.zeros((1, 0, 1))
    placeholder_rows = ctx.xp.broadcast_to(ctx.zeros((m, 1)), (*shape, 1))
    return as_batch(as_weights(weights, placeholder_rows, ctx, "weights")[..., None], batch_shape)
