"""A basis of natural cubic splines in one feature, and their roughness penalty."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather


class NaturalSplineBasis:
    """One function for each of `knots` `(batch, size)`: cubic between them and linear outside.

    The knots are values of u = (x − `lower_bound`) / `span`, which runs from 0 to 1 over them;
    both of those are `(batch, 1)`. The functions are 1, u and, for each inner knot, the double
    integral of a hat function of area 1 that peaks there. Knots increase, but the last may be
    repeated, and its repeats get the zero function. `stack_bases` adds a second leading axis.
    """

    def __init__(self, knots: Array, lower_bound: Array, span: Array, ctx: Context) -> None:
        self.knots = knots
        self.size = knots.shape[-1]
        self.lower_bound = lower_bound
        self.span = span
        self.ctx = ctx

    @classmethod
    def from_quantiles(cls, sorted_x: Array, sizes: list[int], ctx: Context) -> list[Self]:
        """Return a basis of each size, with knots at evenly spaced quantiles of the distinct x.

        `sorted_x` is `(batch, n)`. Where there are too few distinct values, each is a knot.
        """
        xp = ctx.xp
        distinct_x, last_rank = _move_duplicates_to_end(float64(sorted_x), ctx)
        # The knots of all sizes are concatenated.
        knot_indices = np.concat([np.arange(size) for size in sizes])
        interval_counts = np.repeat(sizes, sizes) - 1
        ranks = knot_indices * np.maximum(last_rank, interval_counts) / interval_counts
        ranks = np.minimum(ranks, last_rank)
        floor_ranks = np.floor(ranks)
        below = gather(distinct_x, ctx.asarray(floor_ranks.astype(np.int64)))
        above = gather(distinct_x, ctx.asarray(np.ceil(ranks).astype(np.int64)))
        knots = below + (above - below) * ctx.asarray(ranks - floor_ranks)
        lower_bound = knots[:, :1]
        upper_bound = knots[:, -1:]
        span = xp.where(upper_bound > lower_bound, upper_bound - lower_bound, 1.0)
        knots = (knots - lower_bound) / span
        return [
            cls(knots[:, start:stop], lower_bound, span, ctx)
            for start, stop in pairwise([0, *accumulate(sizes)])
        ]

    @classmethod
    def merge_bases(cls, bases: list[Self]) -> Self:
        """Return a basis with the knots of all `bases`, which share their outer knots.

        Any knot of the result may be repeated.
        """
        first, *others = bases
        if not others:
            return first
        xp = first.ctx.xp
        knots = xp.concat([first.knots, *(other.knots[:, 1:-1] for other in others)], axis=1)
        return cls(xp.sort(knots, axis=1, stable=False), first.lower_bound, first.span, first.ctx)

    @classmethod
    def stack_bases(cls, bases: list[Self]) -> Self:
        """Return `bases`, which share their outer knots, as one with knots `(batch, bases, size)`.

        Smaller bases repeat their last knot. The result takes rows `(batch | 1, 1, n, 1)`.
        """
        first = bases[0]
        ctx = first.ctx
        knots = first.knots[:, None, :]
        if len(bases) > 1:
            sizes = np.array([[basis.size] for basis in bases])
            indices = sizes.cumsum(axis=0) - np.maximum(sizes - np.arange(sizes.max()), 1)
            all_knots = ctx.xp.concat([basis.knots for basis in bases], axis=1)
            knots = gather(all_knots, ctx.asarray(indices[None]))
        return cls(knots, first.lower_bound[:, None, :], first.span[:, None, :], ctx)

    @cached_property
    def interval_lengths(self) -> Array:
        return self.knots[..., 1:] - self.knots[..., :-1]

    @cached_property
    def hat_heights(self) -> Array:
        xp = self.ctx.xp
        left = self.interval_lengths[..., :-1]
        right = self.interval_lengths[..., 1:]
        return 2 / xp.where(right > 0, left + right, xp.inf)

    @cached_property
    def _cubic_divisors(self) -> Array:
        lengths = self.interval_lengths[..., None]
        return self.ctx.xp.where(lengths > 0, 3 * lengths, 1.0)

    def scale_feature(self, X: Array) -> Array:
        """Return u `(batch, n)` at the rows `X` `(batch | 1, n, 1)`."""
        return (float64(X[..., 0]) - self.lower_bound) / self.span

    def __call__(self, X: Array) -> Array:
        """Return the functions at the rows `X` `(batch | 1, n, 1)`, as `(batch, size, n)`.

        Let u lie d beyond the start of an interval of length h, with e = min(d, h) and c = e² / 3h.
        A ramp that rises from 0 to 1 over the interval has the double integral e (d − e + c) / 2,
        and one that falls has e (d − c) / 2.
        """
        xp = self.ctx.xp
        u = self.scale_feature(X)[..., None, :]
        offsets = xp.maximum(u - self.knots[..., :-1, None], 0.0)
        inner_offsets = xp.minimum(offsets, self.interval_lengths[..., None])
        cubic = inner_offsets * inner_offsets
        cubic /= self._cubic_divisors
        # A hat rises over the interval before its knot, and falls over the one after.
        falling = offsets[..., 1:, :] - cubic[..., 1:, :]
        falling *= inner_offsets[..., 1:, :]
        rising = offsets[..., :-1, :]
        rising -= inner_offsets[..., :-1, :]
        rising += cubic[..., :-1, :]
        rising *= inner_offsets[..., :-1, :]
        falling += rising
        falling *= self.hat_heights[..., None] / 2
        u = xp.broadcast_to(u, (*falling.shape[:-2], *u.shape[-2:]))
        return xp.concat([xp.ones_like(u), u, falling], axis=-2)

    def estimate_rounding_errors(self) -> Array:
        """Return zeros: moving a row and its knot together keeps every linear dependence."""
        return self.ctx.zeros(self.knots.shape)

    def compute_roughness_root(self, coef: Array) -> Array:
        """Return values `(batch, k, any)` whose squares sum to ∫ f''(x)² dx.

        `coef` is `(batch, k, size)`. An interval of length h, over which f'' runs linearly from a
        to b, adds h((a + b)²/4 + (a − b)²/12).
        """
        xp = self.ctx.xp
        inner_curvatures = coef[..., 2:] * self.hat_heights[..., None, :]
        zeros = self.ctx.zeros((*inner_curvatures.shape[:-1], 1))
        a = xp.concat([zeros, inner_curvatures], axis=-1)
        b = xp.concat([inner_curvatures, zeros], axis=-1)
        # On a tiny span this would overflow, and then turn a line's zero curvature into NaN.
        scales = xp.sqrt(self.interval_lengths / self.span) / self.span
        scales = xp.minimum(scales, 1e200)[..., None, :]
        return xp.concat([(a + b) * (scales / 2), (a - b) * (scales / 12**0.5)], axis=-1)


def _move_duplicates_to_end(sorted_x: Array, ctx: Context) -> tuple[Array, np.ndarray]:
    """Return `sorted_x` with its distinct values first, and the last's index `(batch | 1, 1)`."""
    xp = ctx.xp
    batch, n = sorted_x.shape
    is_new = sorted_x[:, 1:] > sorted_x[:, :-1]
    if bool(xp.all(is_new)):
        return sorted_x, np.full((1, 1), n - 1.0)
    is_duplicate = xp.concat([ctx.zeros((batch, 1), xp.bool), ~is_new], axis=1)
    order = xp.argsort(xp.astype(is_duplicate, xp.int8), axis=1, stable=True)
    last_index = float64(xp.count_nonzero(is_new, axis=1, keepdims=True))
    return xp.take_along_axis(sorted_x, order, axis=1), to_host(last_index)
