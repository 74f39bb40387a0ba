"""Leave-one-out errors of rows that are the only ones to determine a direction of the coefficients.

Such a row has leverage 1, so residual / (1 − leverage) is 0 / 0. Let g be the minimum-norm
coefficients that give 1 at that row and 0 at the others. A refit without the row, whether of
minimum norm or penalised, has no component along g. The full fit c is that refit plus e·d, where
e is the row's held-out error and d is the fit to a y of 1 at that row and 0 elsewhere. So
e = ⟨c, g⟩ / ⟨d, g⟩, in the features' raw units.
"""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from knn_xp.backend import Array
from knn_xp.backend.arrays import gather
from knn_xp.linalg.graded import has_raw_cancellation
from knn_xp.linalg.minimum_norm import remove_rounding_entries
from knn_xp.linalg.polynomials import PolynomialBasis, is_wide
from knn_xp.models.linear.projection import Projection

_ROUNDING_ERROR = 1e-15
_MAX_RELATIVE_ERROR = 1e-3
_MAX_UNIT_RATIO = 1e4


class _RankTest:
    """Finds the rows whose removal lowers the rank, by testing many at once and bisecting."""

    def __init__(self, unpenalised: Projection, compute_rank: Callable[[Array], Array]) -> None:
        design = unpenalised.design
        xp = design.ctx.xp
        self.xp = xp
        self.X = design.X
        self.compute_rank = compute_rank
        one_minus_leverage = [
            unpenalised.compute_one_minus_leverage(design.get_columns(rows), rows)[:, :, 0]
            for rows in design.tiles
        ]
        self.is_candidate = xp.isnan(xp.concat(one_minus_leverage, axis=1))
        self.row_indices = design.ctx.arange(design.X.shape[1])
        is_used = xp.any(unpenalised.factors.mT * unpenalised.transform != 0, axis=2)
        self.rank = xp.count_nonzero(is_used, axis=1)
        if design.weights is None:
            self.has_weight = self.row_indices[None, :] >= 0
        else:
            self.has_weight = design.weights > 0

    def test_candidates(self) -> Array:
        row_counts = self.xp.count_nonzero(self.has_weight, axis=1)
        has_full_row_rank = (self.rank == row_counts)[:, None]
        is_confirmed = self._test_rows(self.is_candidate & ~has_full_row_rank)
        return (self.is_candidate & has_full_row_rank) | is_confirmed

    def _test_rows(self, is_tested: Array) -> Array:
        """Return which of the rows in the mask `is_tested` `(batch, n)` lower the rank."""
        xp = self.xp
        if not bool(xp.any(is_tested)):
            return is_tested
        rank_loss = self.rank - self.compute_rank(self._replace_rows(is_tested))
        tested_count = xp.count_nonzero(is_tested, axis=1)
        is_confirmed = is_tested & (rank_loss == tested_count)[:, None]
        is_inconclusive = (rank_loss > 0) & (rank_loss != tested_count) & (tested_count > 1)
        is_undecided = is_tested & is_inconclusive[:, None]
        undecided_numbers = xp.cumulative_sum(xp.astype(is_undecided, xp.int64), axis=1)
        in_first_half = undecided_numbers <= tested_count[:, None] // 2
        return (
            is_confirmed
            | self._test_rows(is_undecided & in_first_half)
            | self._test_rows(is_undecided & ~in_first_half)
        )

    def _replace_rows(self, is_removed: Array) -> Array:
        """Return X with duplicates of a remaining row, which add no rank, at the removed rows."""
        xp = self.xp
        # An ordinary row is preferred, since duplicates of an outlier would look like a fill code.
        priorities = xp.where(self.is_candidate, 1, 2 * xp.ones_like(self.row_indices))
        priorities = xp.where(self.has_weight & ~is_removed, priorities, 0)
        replacement = xp.argmax(priorities, axis=1, keepdims=True)
        return gather(self.X, xp.where(is_removed, replacement, self.row_indices))


def find_unit_leverage_rows(
    unpenalised: Projection, compute_rank: Callable[[Array], Array]
) -> Array:
    """Return a mask `(batch, n)` of the rows whose removal lowers the rank.

    `unpenalised` has one setting, and `compute_rank(X)` gives its rank `(batch,)` on other rows.
    A leverage of nearly 1 is no proof, since a far outlier has one too. But if removing several
    rows together lowers the rank by their number, then each of them lowers it.
    """
    return _RankTest(unpenalised, compute_rank).test_candidates()


def supports_unit_leverage_errors(unpenalised: Projection) -> bool:
    """Return True if `compute_unit_leverage_errors` is accurate on the basis of this fit.

    It takes inner products of raw coefficients, which at a high degree in large or offset units
    span more orders of magnitude than float64 has digits.
    """
    xp = unpenalised.design.ctx.xp
    basis = cast(PolynomialBasis, unpenalised.design.basis)
    if basis.degree == 1 or is_wide(unpenalised.design.X.shape[1], basis.size):
        return True
    log_units = basis.compute_log_units()[:, basis.intercept_count :]
    log_ratio = float(xp.max(xp.max(log_units, axis=1) - xp.min(log_units, axis=1)))
    return log_ratio <= math.log(_MAX_UNIT_RATIO) and not has_raw_cancellation(basis)


def compute_unit_leverage_errors(
    part: Projection, unpenalised: Projection, has_unit_leverage: Array, rows: slice
) -> Array:
    """Return the held-out errors `(batch, rows, settings, outputs)` of `part`.

    They are NaN except at rows in the mask `has_unit_leverage` `(batch, n)` for which rounding
    leaves three digits. `unpenalised` has the same terms as `part`, and may be `part` itself.
    """
    ctx = part.design.ctx
    xp = ctx.xp
    basis = cast(PolynomialBasis, part.design.basis)
    has_unit_leverage = has_unit_leverage[:, rows]
    # The first row is always selected, so that no array is empty.
    is_first = ctx.arange(has_unit_leverage.shape[1]) == 0
    is_selected = xp.any(has_unit_leverage, axis=0) | is_first
    row_indices = rows.start + xp.nonzero(is_selected)[0][None, :]
    with np.errstate(all="ignore"):  # Whatever overflows becomes NaN too.
        indicator_fits = _project_indicators(part, row_indices)
        if part is unpenalised:
            g, g_error = _compute_directions(unpenalised, indicator_fits)
        else:
            g, g_error = _compute_directions(
                unpenalised, _project_indicators(unpenalised, row_indices)
            )
        c = basis.to_raw_slopes(part.coef).mT
        c_dot_g = g @ c
        is_g_accurate = xp.vecdot(g_error, abs(g) + g_error)[:, :, None] <= _MAX_RELATIVE_ERROR
        is_accurate = is_g_accurate & (g_error @ abs(c) <= _MAX_RELATIVE_ERROR * abs(c_dot_g))
        c_dot_g = xp.where(is_accurate, c_dot_g, xp.nan)
        d_dot_g = (g @ basis.to_raw_slopes(part.transform).mT * indicator_fits) @ part.factors.mT
        errors = xp.reshape(c_dot_g, (*d_dot_g.shape, -1)) / d_dot_g[..., None]
    errors = xp.take(errors, xp.cumulative_sum(xp.astype(is_selected, xp.int64)) - 1, axis=1)
    return xp.where(has_unit_leverage[:, :, None, None] & xp.isfinite(errors), errors, xp.nan)


def _compute_directions(unpenalised: Projection, indicator_fits: Array) -> tuple[Array, Array]:
    """Return each row's g, scaled to a largest entry of 1, and the rounding errors in it."""
    design = unpenalised.design
    xp = design.ctx.xp
    basis = cast(PolynomialBasis, design.basis)
    transform = unpenalised.factors.mT * unpenalised.transform
    g = basis.to_raw_slopes(remove_rounding_entries(indicator_fits @ transform, basis))
    # Rounding mixes a little of each orthonormal function into g.
    function_errors = _ROUNDING_ERROR * design.estimate_conditions(transform)
    g_error = function_errors[:, None, :] @ abs(basis.to_raw_slopes(transform))
    max_abs = xp.max(abs(g), axis=2, keepdims=True)
    return g / max_abs, xp.where(g == 0, 0.0, g_error / max_abs)


def _project_indicators(part: Projection, row_indices: Array) -> Array:
    """Return the coordinates `(batch, count, k)` of a y of 1 at each row and 0 elsewhere."""
    design = part.design
    psi = (part.transform @ design.basis(gather(design.X, row_indices))).mT
    if design.weights is None:
        return psi
    return psi * gather(design.weights, row_indices)[:, :, None]
