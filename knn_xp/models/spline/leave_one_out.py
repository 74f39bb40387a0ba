"""Each row's prediction by the spline that is fitted without it, with the knots placed again.

Knots lie at quantiles of the distinct x, so removing a value moves them all. But the knots below
the value lie where they do without the largest value (the *low* knots), and those above it where
they do without the smallest (the *high* knots), whichever value it is. A sweep from the left
reduces the rows below each low knot to three equations in the spline's value, slope and curvature
there, and a sweep from the right does so for the high knots. Joining the two across one knot gives
the fit for every row that leaves those same knots, and a leverage then removes the row itself.

An equation is a row `[t³, t², t, 1, *targets]` of a least-squares problem for the coefficients of
a cubic, with t measured from some origin. The sweeps are sequences of tiny factorisations, so all
of this runs on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend import Context, to_host
from knn_xp.backend.tiles import tiles
from knn_xp.models.training import Training

# The weight of an equation that acts as a constraint: zero curvature beyond the outer knots.
_CONSTRAINT_WEIGHT = 1e60
# Dividing by a smaller 1 − leverage would cost a prediction more than six digits.
_MIN_ONE_MINUS_LEVERAGE = 1e-6
# The binomial expansions of (t + d)³, (t + d)², t + d and 1: coefficients, and exponents of d.
_BINOMIAL_COEFFICIENTS = np.array([[1, 0, 0, 0], [3, 1, 0, 0], [3, 2, 1, 0], [1, 1, 1, 1]])
_BINOMIAL_EXPONENTS = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, 1, 0, 0], [3, 2, 1, 0]])


class LeaveOneOutPredictor:
    """The leave-one-out predictions of one training set, for each knot count and penalty."""

    def __init__(
        self, data: Training, knot_counts: list[int], penalties: Sequence[float], ctx: Context
    ) -> None:
        self.x = to_host(data.X[0, :, 0]).astype(float)
        y = to_host(data.targets(ctx)[0, ...])
        self.weights = np.ones(len(y)) if data.weights is None else to_host(data.weights[0, :])
        self.offset = y.mean(axis=0)
        self.y = y - self.offset
        self.setting_count = len(knot_counts) * len(penalties)
        distinct = _DistinctValues.from_rows(self.x, self.y, self.weights)
        self.is_x_constant = len(distinct.x) == 1
        # Removing a row moves the knots only if its x goes with it.
        self.moves_knots = distinct.is_unique_row
        self.splines: dict[bool, list[_HeldOutSplines]] = {}
        tile_bytes = ctx.on_host().tile_bytes
        for moves_knots in (False, True):
            remaining_count = len(distinct.x) - 1 if moves_knots else len(distinct.x)
            if moves_knots in self.moves_knots and remaining_count >= 2:
                self.splines[moves_knots] = [
                    _HeldOutSplines(
                        distinct, count, np.array(penalties), tile_bytes, moves_knots=moves_knots
                    )
                    for count in knot_counts
                ]

    def predict_rows(self, tile: slice) -> np.ndarray:
        """Return `(rows, settings, outputs)`, with NaN where a refit is needed."""
        sorted_rows = tile.start + np.argsort(self.x[tile])
        row_moves_knots = self.moves_knots.take(sorted_rows)
        predictions = np.full((len(sorted_rows), self.setting_count, len(self.offset)), np.nan)
        for moves_knots, splines in self.splines.items():
            rows = sorted_rows.compress(row_moves_knots == moves_knots)
            x = self.x.take(rows)
            y = self.y.take(rows, axis=0)
            weights = self.weights.take(rows)
            values = np.concat([spline.predict_rows(x, y, weights) for spline in splines])
            predictions[rows - tile.start] = values.transpose(2, 0, 1)
        if self.is_x_constant:  # A spline is then the mean of y.
            weights = self.weights[tile, None, None]
            other_sums = self.weights @ self.y - weights * self.y[tile, None, :]
            predictions[:] = other_sums / (self.weights.sum() - weights)
        predictions += self.offset
        return predictions


class _DistinctValues(NamedTuple):
    """The sorted distinct `x`, with the total weight and the mean targets of their rows."""

    x: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    is_unique_row: np.ndarray
    """For each row, in the original order, whether it is the only one at its x."""
    unit: float
    """The divisor of `x`, which keeps cubes in range. As a power of two, it adds no rounding."""

    @classmethod
    def from_rows(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """Merge `x` `(n,)`, `y` `(n, outputs)` and `weights` `(n,)`, ignoring weights of zero."""
        order = np.argsort(x)
        is_unique_row = weights > 0
        if not is_unique_row.all():
            order = order[is_unique_row[order]]
        x = x.take(order)
        y = y.take(order, axis=0)
        weights = weights.take(order)
        _, exponent = np.frexp(x[-1] - x[0])
        unit = 2.0**exponent
        x /= unit
        is_increase = x[1:] > x[:-1]
        if is_increase.all():
            return cls(x, weights, y, is_unique_row, unit)
        is_first = np.r_[True, is_increase]
        is_last = np.r_[is_increase, True]
        is_unique_row[order] = is_first & is_last
        starts = np.flatnonzero(is_first)
        total_weights = np.add.reduceat(weights, starts)
        means = np.add.reduceat(y * weights[:, None], starts) / total_weights[:, None]
        return cls(x[starts], total_weights, means, is_unique_row, unit)


@dataclass(frozen=True)
class _Equations:
    """Equations for each of several pieces, with t measured from that piece's origin."""

    rows: np.ndarray  # (pieces, penalties | 1, equations, 4 + outputs)
    origins: np.ndarray  # (pieces,)

    def __getitem__(self, pieces: slice | np.ndarray) -> "_Equations":
        return _Equations(self.rows[pieces], self.origins[pieces])

    def shift_origins(self, origins: np.ndarray) -> np.ndarray:
        """Return `rows` with t measured from other `origins`."""
        return _apply_shift(self.rows, _build_shift_matrices(self.origins - origins)[:, None])


class _HeldOutSplines:
    """Splines with at most `knot_count` knots, one for each of `penalties`, without any one row.

    With `moves_knots`, that row is the only one at its x. At least two distinct x must remain.

    Piece j ends at knot j, and pieces 0 and `knot_count` are the linear ends. The value that
    follows a low knot is a *border*: which piece holds it depends on the value that is removed.
    A piece's other values are its *core*.
    """

    def __init__(
        self,
        data: _DistinctValues,
        knot_count: int,
        penalties: np.ndarray,
        tile_bytes: int,
        *,
        moves_knots: bool,
    ) -> None:
        x = data.x
        self.data = data
        self.output_count = data.means.shape[1]
        root_penalties = np.sqrt(penalties / data.unit) / data.unit
        self.root_penalties = np.minimum(root_penalties, _CONSTRAINT_WEIGHT)

        # Each knot has a fractional rank among the values that remain. In `x`, a value's index
        # exceeds that rank by `shift` if the removed value lies below it.
        shift = 1 if moves_knots else 0
        last_rank = len(x) - 1 - shift
        self.knot_count = knot_count = min(knot_count, last_rank + 1)
        ranks = np.arange(knot_count) * last_rank / (knot_count - 1)
        below = np.floor(ranks).astype(int)
        above = np.ceil(ranks).astype(int)
        fractions = ranks - below
        low_knots = _interpolate_linearly(x[below], x[above], fractions)
        high_knots = _interpolate_linearly(x[below + shift], x[above + shift], fractions)
        # A middle knot is interpolated between the values on either side of the removed one.
        above_removed = np.where(above > below, above + shift, above)
        middle_knots = _interpolate_linearly(x[below], x[above_removed], fractions)

        starts = np.r_[0, below + 1 + shift]
        stops = np.r_[below + 1, len(x)]
        self.cores = self._reduce_ranges(starts, stops, tile_bytes)
        self.borders = self._reduce_ranges(np.r_[0, stops], np.r_[starts, len(x)], tile_bytes)
        # With the outer knots repeated, piece j runs from entry j to entry j + 1.
        self.low_knots = np.r_[low_knots[0], low_knots, low_knots[-1]]
        self.high_knots = np.r_[high_knots[0], high_knots, high_knots[-1]]

        pieces = np.arange(knot_count - 1)
        self.left_sweep = self._sweep_pieces(
            pieces, self.low_knots[pieces], self.low_knots[pieces + 1], self.borders[pieces]
        )
        pieces = np.arange(knot_count, 1, -1)
        self.right_sweep = self._sweep_pieces(
            pieces, self.high_knots[pieces + 1], self.high_knots[pieces], self.borders[pieces + 1]
        )

        # Each knot has two joins. Removing a value of core j leaves high knot j, and removing the
        # border after it leaves middle knot j. A join serves the x up to its upper edge.
        self.join_knots = np.c_[high_knots, middle_knots].ravel()
        self.join_upper_edges = np.c_[low_knots, high_knots].ravel()
        bytes_per_join = 1024 * len(penalties) * (5 + self.output_count)
        joins = [
            self._solve_joins(tile) for tile in tiles(2 * knot_count, tile_bytes // bytes_per_join)
        ]
        self.whitening_matrices = np.concat([whitening for whitening, _ in joins])
        self.coef = np.concat([coef for _, coef in joins])

    def predict_rows(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `(penalties, outputs, m)` for rows sorted by `x`; NaN at a leverage too near 1."""
        x = x / self.data.unit
        predictions = np.empty((len(self.root_penalties), self.output_count, len(x)))
        inner_boundaries = np.searchsorted(x, self.join_upper_edges[:-1], side="right")
        boundaries = np.r_[0, inner_boundaries, len(x)]
        for join in np.flatnonzero(np.diff(boundaries)):
            rows = slice(boundaries[join], boundaries[join + 1])
            terms = _compute_join_terms(x[rows] - self.join_knots[join])
            whitened = self.whitening_matrices[join] @ terms
            one_minus_leverage = 1 - weights[rows] * np.einsum("skm,skm->sm", whitened, whitened)
            one_minus_leverage[one_minus_leverage < _MIN_ONE_MINUS_LEVERAGE] = np.nan
            targets = y[rows].T
            errors = (targets - self.coef[join] @ terms) / one_minus_leverage[:, None, :]
            predictions[:, :, rows] = targets - errors
        return predictions

    def _reduce_ranges(self, starts: np.ndarray, stops: np.ndarray, tile_bytes: int) -> _Equations:
        """Return at most four equations that are equivalent to each range of distinct values."""
        data = self.data
        origins = data.x.take((starts + stops) // 2, mode="clip")
        rows = np.zeros((len(starts), 4, 4 + self.output_count))
        reduced_count = 0
        active = np.flatnonzero(starts < stops)
        while len(active) > 0:
            # Append the next `count` values of each unfinished range, and triangularise again.
            max_count = max(16, tile_bytes // (64 * len(active) * (8 + self.output_count)))
            count = min(max_count, int(np.min(stops[active] - starts[active])) - reduced_count)
            indices = starts[active, None] + np.arange(reduced_count, reduced_count + count)
            root_weights = np.sqrt(data.weights.take(indices))
            t = data.x.take(indices) - origins[active, None]
            powers = np.empty((len(active), 4, 4 + count))
            powers[:, :, :4] = rows[active, :, :4].mT
            powers[:, 3, 4:] = root_weights
            for column in (2, 1, 0):
                np.multiply(powers[:, column + 1, 4:], t, out=powers[:, column, 4:])
            q, r = np.linalg.qr(powers.mT)
            new_targets = data.means.take(indices, axis=0) * root_weights[:, :, None]
            rows[active, :, :4] = r
            rows[active, :, 4:] = q.mT @ np.concat([rows[active, :, 4:], new_targets], axis=1)
            reduced_count += count
            active = np.flatnonzero(starts + reduced_count < stops)
        return _Equations(rows[:, None], origins)

    def _build_penalty_equations(
        self, pieces: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> _Equations:
        """Over a length h about its midpoint, a cubic has ∫ f''² = h (3 h² c₃² + 4 c₂²)."""
        lengths = abs(ends - starts)[:, None]
        is_linear_end = (pieces % self.knot_count == 0)[:, None]
        scales = self.root_penalties * np.sqrt(lengths)
        rows = np.zeros((*scales.shape, 2, 4 + self.output_count))
        rows[..., 0, 0] = np.where(is_linear_end, _CONSTRAINT_WEIGHT, 3**0.5 * lengths * scales)
        rows[..., 1, 1] = np.where(is_linear_end, _CONSTRAINT_WEIGHT, 2 * scales)
        return _Equations(rows, (starts + ends) / 2)

    def _sweep_pieces(
        self, pieces: np.ndarray, starts: np.ndarray, ends: np.ndarray, borders: _Equations
    ) -> _Equations:
        """Return three equations at the start of the first of `pieces`, and at the end of each."""
        sources = (self._build_penalty_equations(pieces, starts, ends), self.cores[pieces], borders)
        states = np.zeros((len(pieces) + 1, len(self.root_penalties), 3, 4 + self.output_count))
        # The first three equations of each piece are reserved for the state at its start.
        systems = _stack_blocks([states[1:], *(source.shift_origins(ends) for source in sources)])
        shift_matrices = _build_shift_matrices(starts - ends)
        for step, system in enumerate(systems):
            system[:, :3] = _apply_shift(states[step], shift_matrices[step])
            # The first equation determines only the third derivative, which ends with the piece.
            states[step + 1] = np.linalg.qr(system, mode="r")[:, 1:4]
        return _Equations(states, np.r_[starts[0], ends])

    def _solve_joins(self, joins: slice) -> tuple[np.ndarray, np.ndarray]:
        """Fit the two pieces that meet at each join's knot, and so differ only in their t³.

        With R'R the Gram matrix of the equations, return R'⁻¹ and the coefficients.
        """
        j = np.arange(joins.start, joins.stop) // 2
        knots = self.join_knots[joins]
        is_border_left = (self.borders.origins[j + 1] < knots)[:, None, None, None]
        # Each group of equations, and whether it applies to the left of the knot.
        groups = [
            (self.left_sweep[j], True),
            (self.right_sweep[self.knot_count - 1 - j], False),
            (self._build_penalty_equations(j, self.low_knots[j], knots), True),
            (self._build_penalty_equations(j + 1, knots, self.high_knots[j + 2]), False),
            (self.cores[j], True),
            (self.cores[j + 1], False),
            (self.borders[j], True),
            (self.borders[j + 1], is_border_left),
            (self.borders[j + 2], False),
        ]
        blocks = []
        for equations, is_left in groups:
            cubic, other_columns = np.split(equations.shift_origins(knots), [1], axis=3)
            left_cubic = cubic * is_left
            right_cubic = cubic * np.logical_not(is_left)
            blocks.append(np.concat([left_cubic, right_cubic, other_columns], axis=3))
        system = _stack_blocks(blocks)
        # Householder's method keeps the digits of light equations if a constraint is the pivot.
        # The first equation from the right may be a constraint, and so must come second.
        system[:, :, [1, 3]] = system[:, :, [3, 1]]
        triangle, targets = np.split(np.linalg.qr(system, mode="r")[:, :, :5], [5], axis=3)
        is_singular = ~np.linalg.diagonal(triangle).all(axis=2)
        triangle[is_singular] = np.nan
        whitening = np.linalg.inv(triangle).mT
        return whitening, targets.mT @ whitening


def _interpolate_linearly(
    starts: np.ndarray, ends: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    return starts + (ends - starts) * fractions


def _compute_join_terms(t: np.ndarray) -> np.ndarray:
    """Return `[t³ where t < 0, t³ where t > 0, t², t, 1]`, as `(5, m)`."""
    terms = np.empty((5, len(t)))
    terms[4] = 1
    terms[3] = t
    terms[2] = t**2
    cubes = terms[2] * t
    terms[0] = np.minimum(cubes, 0)
    terms[1] = np.maximum(cubes, 0)
    return terms


def _build_shift_matrices(shifts: np.ndarray) -> np.ndarray:
    """Return matrices `(shifts, 4, 4)` that take `[t³, t², t, 1]` to the powers of t + shift."""
    return _BINOMIAL_COEFFICIENTS * shifts[:, None, None] ** _BINOMIAL_EXPONENTS


def _apply_shift(rows: np.ndarray, shift_matrices: np.ndarray) -> np.ndarray:
    return np.concat([rows[..., :4] @ shift_matrices, rows[..., 4:]], axis=-1)


def _stack_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    """Concatenate blocks `(..., equations, columns)`, broadcasting their leading axes."""
    leading_shape = np.broadcast_shapes(*(block.shape[:-2] for block in blocks))
    blocks = [np.broadcast_to(block, (*leading_shape, *block.shape[-2:])) for block in blocks]
    return np.concat(blocks, axis=-2)
