"""The lasso's exact path, by homotopy, for a whole batch of problems in step.

With a fixed active set and signs s, the solution is linear in alpha: β = b − alpha·d, where b is
least squares on the active columns and d = (X'X)⁻¹(s·w), for penalty weights w. Every column's
correlation with the residual is linear too: c + alpha·a. The path runs from the largest alpha down.
At a *knot*, an active coefficient reaches 0 or an inactive correlation reaches ±alpha·w, and that
column changes sides. Of several columns at one knot the first goes first, which cannot cycle
(Murty's least-index rule). A column that depends on the active ones never joins them.
"""

from typing import NamedTuple

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import float64, gather
from knn_xp.kernels.contracts.sparse_regression import (
    KNOT_TOLERANCE,
    TIE_TOLERANCE,
    ZERO_TOLERANCE,
    Regressions,
)
from knn_xp.models.sparse_regression.indexing import find_first, take_columns, take_entries

SEGMENTS_PER_BLOCK = 8
"""The steps between two tests of convergence on a GPU, whose segments are stored together."""


class _Segment(NamedTuple):
    """The path between two knots."""

    lines: Array
    """`(batch, 2, p)`: b and d."""
    min_alpha: Array
    """`(batch,)`: the segment holds from this alpha up to that of the previous one."""


def solve_lasso(
    problems: Regressions,
    penalty_weights: Array,
    alphas: Array,
    relaxations: Array,
    max_steps: int,
    ctx: Context,
) -> Array:
    """See `LassoKernel.solve_lasso`."""
    xp = ctx.xp
    batch, setting_count = alphas.shape
    path = _Homotopy(problems, penalty_weights, alphas[:, -1], ctx)
    shape = (batch, setting_count, problems.X.shape[2])
    coef = xp.full(shape, xp.nan, dtype=xp.float64, device=ctx.device)
    is_pending = xp.ones(alphas.shape, dtype=xp.bool, device=ctx.device)
    shrinkage = (alphas * (1 - relaxations))[:, :, None]
    with np.errstate(over="ignore", under="ignore"):
        for _ in range(0, max_steps, SEGMENTS_PER_BLOCK):
            segments = path.advance_block()
            min_alphas = xp.stack([segment.min_alpha for segment in segments], axis=1)
            is_below = alphas[:, None, :] < min_alphas[:, :, None]
            indices = xp.count_nonzero(is_below[:, :-1, :], axis=1)
            lines = gather(xp.stack([segment.lines for segment in segments], axis=1), indices)
            values = lines[:, :, 0, :] - shrinkage * lines[:, :, 1, :]
            is_reached = is_pending & ~is_below[:, -1, :]
            coef = xp.where(is_reached[:, :, None], values, coef)
            is_pending = is_pending & ~is_reached
            if not bool(xp.any(is_pending)):
                break
    return coef


class _Homotopy:
    """The active sets of a batch, with an orthonormal basis of each one's columns."""

    def __init__(
        self, problems: Regressions, penalty_weights: Array, final_alpha: Array, ctx: Context
    ) -> None:
        xp = ctx.xp
        batch, k = problems.y.shape
        p = problems.X.shape[2]
        self._problems = problems
        self._penalty_weights = penalty_weights
        self._final_alpha = final_alpha
        self._ctx = ctx
        self._column_indices = ctx.arange(p)
        self._capacity = min(k, p)
        # Each row holds a unit vector of the basis, and then its coefficients on the columns of X.
        # The rows beyond a member's active count are zeros.
        self._basis = ctx.zeros((batch, self._capacity + 1, k + p))
        self._active_count = ctx.zeros(batch, xp.int64)
        self._max_active_count = 0
        self._signs = ctx.zeros((batch, p))
        # Columns that were found to depend on the active ones, since one of those last left.
        self._is_blocked = ctx.zeros((batch, p), xp.bool)
        self._knot = ctx.zeros((batch, 1)) + xp.inf

    def advance_block(self) -> list[_Segment]:
        """Return the next segments. A member that has passed its final alpha repeats its last."""
        ctx = self._ctx
        segments = []
        for _ in range(SEGMENTS_PER_BLOCK):
            lines, correlations = self._compute_lines()
            column, sign = self._advance_knot(lines, correlations)
            min_alpha = self._knot[:, 0] * (1 - KNOT_TOLERANCE)
            segments.append(_Segment(lines, min_alpha))
            is_running = min_alpha > self._final_alpha
            if not ctx.on_gpu and not bool(ctx.xp.any(is_running)):
                return segments
            self._exchange_column(column, sign, is_running)
        self._max_active_count = int(ctx.xp.max(self._active_count))
        return segments

    def _compute_lines(self) -> tuple[Array, Array]:
        """Return b and d, and then c and a, each pair as `(batch, 2, p)`."""
        xp = self._ctx.xp
        X, y, _, _ = self._problems
        k = y.shape[1]
        basis = self._get_basis()
        coordinates = basis[:, :, :k] @ y[:, :, None]
        rates = basis[:, :, k:] @ (self._signs * self._penalty_weights)[:, :, None]
        combinations = xp.concat([coordinates.mT, rates.mT], axis=1) @ basis
        residuals = combinations[:, :, :k]
        residuals[:, 0, :] = y - residuals[:, 0, :]
        lines = combinations[:, :, k:] * abs(self._signs)[:, None, :]
        return lines, residuals @ X

    def _advance_knot(self, lines: Array, correlations: Array) -> tuple[Array, Array]:
        """Move to the next knot. Return its column and that column's sign, both `(batch,)`."""
        ctx = self._ctx
        xp = ctx.xp
        is_active = self._signs != 0
        correlation_signs = 1 - 2 * float64(correlations[:, 0, :] < 0)  # CuPy's sign synchronises.
        signs = xp.where(is_active, self._signs, correlation_signs)
        # Each column's optimality condition has the form alpha·slope >= violation.
        conditions = xp.where(is_active[:, None, :], -lines, correlations) * signs[:, None, :]
        violations = conditions[:, 0, :]
        slopes = conditions[:, 1, :]
        slopes = xp.where(is_active, slopes, self._penalty_weights - slopes)
        knots = xp.where(slopes > 0, violations / xp.where(slopes > 0, slopes, 1.0), xp.inf)
        is_candidate = (violations > ZERO_TOLERANCE) & ~self._is_blocked
        knots = xp.where(is_candidate, xp.minimum(knots, self._knot), 0.0)
        self._knot = xp.max(knots, axis=1, keepdims=True)
        column = find_first(knots >= self._knot * (1 - TIE_TOLERANCE), ctx)
        return column, take_entries(signs, column, ctx)

    def _exchange_column(self, column: Array, sign: Array, is_running: Array) -> None:
        """Add `column` to each running member's active set, or drop it if it is active."""
        ctx = self._ctx
        xp = ctx.xp
        is_column = self._column_indices == column[:, None]
        is_dropped = is_running & (take_entries(self._signs, column, ctx) != 0)
        vector, is_independent = self._orthogonalise_column(column, is_column)
        has_sign = sign * xp.vecdot(vector[:, : self._problems.y.shape[1]], self._problems.y) > 0
        has_free_row = self._active_count < self._capacity
        is_joining = is_running & ~is_dropped
        is_added = is_joining & is_independent & has_sign & has_free_row

        if ctx.on_gpu or bool(xp.any(is_dropped)):
            self._isolate_column(column, is_dropped)
        self._active_count = self._active_count - xp.astype(is_dropped, xp.int64)
        self._set_next_row(xp.where(is_added[:, None], vector, 0.0))
        self._active_count = self._active_count + xp.astype(is_added, xp.int64)
        self._max_active_count = min(self._max_active_count + 1, self._capacity)

        new_sign = xp.where(is_added, sign, 0.0)[:, None]
        self._signs = xp.where(is_column & is_running[:, None], new_sign, self._signs)
        is_rejected = is_column & (is_joining & ~is_added)[:, None]
        self._is_blocked = (self._is_blocked & ~is_dropped[:, None]) | is_rejected

    def _orthogonalise_column(self, column: Array, is_column: Array) -> tuple[Array, Array]:
        """Return the row of the basis that `column` would add, and whether it is above rounding."""
        ctx = self._ctx
        xp = ctx.xp
        X, y, tolerances, _ = self._problems
        k = y.shape[1]
        basis = self._get_basis()
        vector = xp.concat([take_columns(X, column, ctx), float64(is_column)], axis=1)
        for _ in range(2):  # The second pass restores the orthogonality that cancellation costs.
            vector -= ((basis[:, :, :k] @ vector[:, :k, None]).mT @ basis)[:, 0, :]
        errors = vector[:, k:] * tolerances
        squared_norm = xp.vecdot(vector[:, :k], vector[:, :k])
        is_independent = squared_norm > xp.vecdot(errors, errors)
        norm = xp.sqrt(xp.where(is_independent, squared_norm, 1.0))
        return vector / norm[:, None], is_independent

    def _isolate_column(self, column: Array, is_dropped: Array) -> None:
        """Reflect the basis where `is_dropped`, so that only its last row involves `column`."""
        ctx = self._ctx
        xp = ctx.xp
        k = self._problems.y.shape[1]
        basis = self._get_basis()
        normal = xp.where(is_dropped[:, None], take_columns(basis, k + column, ctx), 0.0)
        norm = xp.sqrt(xp.where(is_dropped, xp.vecdot(normal, normal), 1.0))
        normal = normal / norm[:, None]
        is_last = ctx.arange(basis.shape[1]) == self._active_count[:, None] - 1
        last = xp.sum(xp.where(is_last, normal, 0.0), axis=1, keepdims=True)
        is_shifted = is_last & is_dropped[:, None]
        normal = xp.where(is_shifted, normal + xp.copysign(xp.ones_like(last), last), normal)
        members = np.flatnonzero(is_dropped) if xp is np else slice(None)
        normal = (normal / xp.sqrt(1 + abs(last)))[members, None, :]
        basis[members, ...] -= normal.mT * (normal @ basis[members, ...])

    def _set_next_row(self, rows: Array) -> None:
        """Write `rows` `(batch, k + p)` to the first row of the basis that is not in use."""
        ctx = self._ctx
        if ctx.xp is np or ctx.on_gpu:  # The array API has no assignment by integer arrays.
            self._basis[ctx.arange(rows.shape[0]), self._active_count, :] = rows
            return
        is_next = ctx.arange(self._capacity + 1) == self._active_count[:, None]
        self._basis = ctx.xp.where(is_next[:, :, None], rows[:, None, :], self._basis)

    def _get_basis(self) -> Array:
        """Return a view of the rows that any member may use."""
        return self._basis[:, : max(self._max_active_count, 1), :]
