"""The one rule for when two values of a feature differ only by rounding noise.

Arithmetic splits one recorded level into a cluster of floats: 70.3 − 70.2 and 70.4 − 70.3 differ
by 1e-14, which is a thousand units in the last place (ulps) of 0.1. A tolerance that wide would
also erase real differences, such as those between timestamps, so the rule looks at the whole
column. A cluster of adjacent distinct values is noise if the other values are far from it, and:

- it spans a few ulps; or
- it has few values, spaced by small powers of two, which is what cancellation leaves; or
- it has few values and is extremely narrow, as that noise is after a change of units, unless all
  its values are short decimals.

Whole numbers are always exact. `remove_noise` replaces each such cluster by one value before a fit,
so that no engine needs a tolerance of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_xp.backend.arrays import Array, float64, itemsize, namespace, to_host
from knn_xp.backend.context import Context
from knn_xp.backend.tiles import tiles


class Tolerances(NamedTuple):
    """Those of a float type, relative to the magnitude of the values."""

    representation: float
    """The error of a value that was parsed, or computed in a step or two."""
    few_ulps: float
    """The width of a cluster that is noise however many values it has."""
    cancellation: float
    """The maximum width of a cluster whose spacing shows cancellation, and so of any noise."""
    max_exact_integer: float


_FLOAT64 = Tolerances(2.0**-51, 2.0**-48, 2.0**-18, 2.0**53)
_FLOAT32 = Tolerances(2.0**-23, 2.0**-22, 2.0**-12, 2.0**24)

# The maximum relative width of noise that was rescaled. The second applies if the column has
# repeated values and other levels, and is relative to the distance from those too.
_RESCALED_WIDTH, _RESCALED_LEVEL_WIDTH = 2.0**-41, 2.0**-33
# Other values are at least this many widths from a cluster.
_MIN_ISOLATION = 2.0**10
# Each binade of the operands adds two or three values, and the coarsest one dominates the width.
_MAX_CLUSTER_SIZE, _MAX_WIDTH_IN_STEPS = 32, 4
# Cancellation leaves steps of a few ulps of the operands. Larger binary fractions are real data.
_STEP_BITS, _MAX_CANCELLATION_STEP = 4, 2.0**-14
_DECIMAL_DIGITS = 14
# A representation error below this fraction of a step between integers cannot hide the step.
_NEGLIGIBLE_ERROR = 1e-3


class Denoised(NamedTuple):
    """`X` `(batch, n, p)` without noise, and the width `(batch, p)` of each column's noise."""

    X: Array
    noise_widths: Array


def get_tolerances(X: Array) -> Tolerances:
    return _FLOAT32 if is_single_precision(X) else _FLOAT64


def is_single_precision(X: Array) -> bool:
    return itemsize(X) <= 4 and namespace(X).isdtype(X.dtype, "real floating")


def may_have_noise(X: Array, ctx: Context) -> bool:
    return not ctx.continuous_features and ctx.xp.isdtype(X.dtype, "real floating")


def has_noise(ordered: Array, ctx: Context) -> bool:
    """Whether `remove_noise` would change any of the sorted columns `(count, n)`."""
    return may_have_noise(ordered, ctx) and _merge_sorted(ordered, ctx) is not None


def remove_noise(X: Array, ctx: Context, columns: Sequence[int] | None = None) -> Denoised | None:
    """`X` `(batch, n, p)` with one value for each cluster of noise, or None if it has no cluster.

    Only `columns` are examined, if given. Each is sorted, and this waits for the device.
    """
    if not may_have_noise(X, ctx):
        return None
    xp, (batch, n, p) = ctx.xp, X.shape
    columns = range(p) if columns is None else columns
    result = None
    for tile in tiles(len(columns), ctx.tile_bytes // (32 * batch * n)):
        indices = columns[tile]
        selected = xp.stack([X[:, :, j] for j in indices])
        merged = _merge_columns(xp.reshape(selected, (-1, n)), ctx)
        if merged is None:
            continue
        if result is None:
            result = Denoised(xp.asarray(X, copy=True), ctx.zeros((batch, p)))
        merged = xp.reshape(merged, selected.shape)
        widths = 2 * xp.max(abs(float64(merged) - float64(selected)), axis=2)
        for position, j in enumerate(indices):
            result.X[:, :, j] = merged[position, ...]
            result.noise_widths[:, j] = widths[position, ...]
    return result


def remove_noise_if_narrow(X: Array, low: Array, high: Array, ctx: Context) -> Denoised | None:
    """`remove_noise` for the columns whose range, `low` to `high` `(..., p)`, may be all noise."""
    if not may_have_noise(X, ctx):
        return None
    xp, half_range = ctx.xp, high / 2 - low / 2
    is_narrow = (half_range > 0) & (half_range <= get_tolerances(X).cancellation * abs(high))
    if not bool(xp.any(is_narrow)):
        return None
    is_narrow = xp.any(xp.reshape(is_narrow, (-1, X.shape[2])), axis=0)
    return remove_noise(X, ctx, np.flatnonzero(to_host(is_narrow)).tolist())


def find_varying_columns(X: Array, low: Array, high: Array, ctx: Context) -> Array:
    """Whether each column, with the range `low` to `high` `(batch, 1, p)`, is more than noise."""
    if ctx.legacy_feature_checks and may_have_noise(X, ctx):
        return _span_many_ulps(X, low, high, ctx)
    denoised = remove_noise_if_narrow(X, low, high, ctx)
    if denoised is None:
        return high > low
    return ctx.xp.any(denoised.X[:, :1, :] != denoised.X, axis=1, keepdims=True)


def estimate_representation_error(
    X: Array, weights: Array | None, magnitude: Array, half_range: Array, ctx: Context
) -> Array:
    """How far storing each column of `X` as floats may have moved its values, `(batch, p)`.

    Whole numbers are exact where the type holds them all. Beyond that every float is whole, and
    only a float32 column of few steps, such as dates written as 20240101, is taken as it stands.
    """
    xp, (batch, n, p), tolerances = ctx.xp, X.shape, get_tolerances(X)
    error = magnitude * tolerances.representation
    may_be_exact = magnitude <= tolerances.max_exact_integer
    if tolerances is _FLOAT32:
        may_be_exact = may_be_exact | (error > _NEGLIGIBLE_ERROR * half_range)
    is_exact = may_be_exact & (error > _NEGLIGIBLE_ERROR)
    if not bool(xp.any(is_exact)):
        return error
    for rows in tiles(n, ctx.tile_bytes // (32 * batch * p)):
        has_fraction = X[:, rows, :] != xp.round(X[:, rows, :])
        if weights is not None:
            has_fraction = has_fraction & (weights[:, rows, None] > 0)
        is_exact = is_exact & ~xp.any(has_fraction, axis=1)
    return xp.where(is_exact, 0.0, error)


def _span_many_ulps(X: Array, low: Array, high: Array, ctx: Context) -> Array:
    """`find_varying_columns` under the rule of version 0.4, which judged by the range alone."""
    xp = ctx.xp
    magnitude = xp.maximum(abs(low), abs(high))
    is_whole = (low == xp.round(low)) & (high == xp.round(high))
    is_exact = is_whole & (magnitude <= _FLOAT64.max_exact_integer)
    tolerance = xp.where(is_exact, 0.0, magnitude * get_tolerances(X).few_ulps)
    return high / 2 - low / 2 > tolerance / 2


def _merge_columns(columns: Array, ctx: Context) -> Array | None:
    """`remove_noise` for `(count, n)`."""
    xp = ctx.xp
    merged = _merge_sorted(xp.sort(columns, axis=1, stable=False), ctx)
    if merged is None:
        return None
    restored = np.empty_like(merged)
    np.put_along_axis(restored, np.argsort(to_host(columns), axis=1), merged, axis=1)
    return xp.astype(ctx.asarray(restored), columns.dtype, copy=False)


@np.errstate(all="ignore")  # a step that overflows is infinite, and so is no noise
def _merge_sorted(ordered: Array, ctx: Context) -> np.ndarray | None:
    """Sorted columns `(count, n)` without noise. They go to the host only if values are close."""
    if ctx.legacy_feature_checks:
        return None
    xp, tolerances = ctx.xp, get_tolerances(ordered)
    ordered = float64(ordered)
    steps = ordered[:, 1:] - ordered[:, :-1]
    magnitudes = xp.maximum(-ordered[:, :1], ordered[:, -1:])
    is_close = (steps > 0) & (steps <= tolerances.cancellation * magnitudes)
    if not bool(xp.any(is_close)):
        return None
    return _merge_on_host(to_host(ordered), to_host(steps), to_host(is_close), tolerances)


def _merge_on_host(
    ordered: np.ndarray, steps: np.ndarray, is_close: np.ndarray, tolerances: Tolerances
) -> np.ndarray | None:
    """The sorted columns `(count, n)` without noise, from their `steps` `(count, n − 1)`."""
    magnitudes = np.maximum(-ordered[:, :1], ordered[:, -1:])
    max_step = max(_RESCALED_LEVEL_WIDTH, tolerances.few_ulps) * magnitudes
    is_candidate = is_close & ((steps <= max_step) | _is_cancellation_step(steps))
    if not is_candidate.any():
        return None
    is_distinct = np.ones(ordered.shape, bool)
    is_distinct[:, 1:] = steps > 0
    values = ordered[is_distinct]
    distinct_counts = np.count_nonzero(is_distinct, axis=1)
    column_stops = np.cumsum(distinct_counts)
    # Step i leads to value i. The first value of each column is infinitely far from the previous.
    value_steps = np.diff(values, prepend=-np.inf, append=np.inf)
    value_steps[column_stops] = np.inf
    links = np.flatnonzero(is_candidate[is_distinct[:, 1:]])
    links += 1 + np.searchsorted(column_stops - np.arange(1, len(ordered) + 1), links, "right")
    links = _select_links(values, links, np.searchsorted(column_stops, links, "right"), tolerances)
    if not len(links):
        return None
    clusters = _Clusters.from_links(values, value_steps, links)
    has_repeats = distinct_counts < ordered.shape[1]
    cluster_columns = np.searchsorted(column_stops, clusters.first_indices, "right")
    is_noise = clusters.find_noise(has_repeats[cluster_columns], tolerances)
    if not is_noise.any():
        return None
    levels = np.repeat(clusters.choose_levels(), clusters.sizes - 1)
    is_merged = np.repeat(is_noise, clusters.sizes - 1)
    values[links[is_merged]] = values[links[is_merged] - 1] = levels[is_merged]
    return values[np.cumsum(is_distinct) - 1].reshape(ordered.shape)


def _select_links(
    values: np.ndarray, links: np.ndarray, columns: np.ndarray, tolerances: Tolerances
) -> np.ndarray:
    """Those `links` i, in `columns`, at which values i − 1 and i may be in one cluster."""
    lower, upper = values[links - 1], values[links]
    steps, magnitudes = upper - lower, np.maximum(-lower, upper)
    are_whole = (lower == np.round(lower)) & (upper == np.round(upper))
    are_exact = are_whole & (magnitudes <= _FLOAT64.max_exact_integer)
    max_steps = max(_RESCALED_LEVEL_WIDTH, tolerances.few_ulps) * magnitudes
    is_link = ~are_exact & ((steps <= max_steps) | _is_cancellation_step(steps))
    # Noise around zero has no magnitude of its own, but is as wide as that of the other levels.
    largest_steps = np.zeros(columns[-1] + 1)
    np.maximum.at(largest_steps, columns[is_link], steps[is_link])
    is_near_zero = magnitudes <= _MAX_WIDTH_IN_STEPS * largest_steps[columns]
    return links[is_link | (is_near_zero & ~are_exact)]


class _Clusters(NamedTuple):
    """Runs of linked values. Each field has one entry for each run."""

    first_indices: np.ndarray
    sizes: np.ndarray
    low: np.ndarray
    high: np.ndarray
    largest_steps: np.ndarray
    separations: np.ndarray
    """The distance to the nearest other value of the column; infinite if there is none."""
    show_cancellation: np.ndarray
    are_decimal: np.ndarray

    @classmethod
    def from_links(cls, values: np.ndarray, steps: np.ndarray, links: np.ndarray) -> "_Clusters":
        starts = np.flatnonzero(np.diff(links, prepend=-1) > 1)
        sizes = np.diff(starts, append=len(links)) + 1
        first = links[starts] - 1
        last = first + sizes - 1
        are_decimal = _is_short_decimal(values[links - 1]) & _is_short_decimal(values[links])
        return cls(
            first_indices=first,
            sizes=sizes,
            low=values[first],
            high=values[last],
            largest_steps=np.maximum.reduceat(steps[links], starts),
            separations=np.minimum(steps[first], steps[last + 1]),
            show_cancellation=np.logical_and.reduceat(_is_cancellation_step(steps[links]), starts),
            are_decimal=np.logical_and.reduceat(are_decimal, starts),
        )

    def find_noise(self, has_repeats: np.ndarray, tolerances: Tolerances) -> np.ndarray:
        """Which clusters are noise. `has_repeats` tells whether their columns repeat a value."""
        widths, magnitudes = self.high - self.low, np.maximum(-self.low, self.high)
        has_other_levels = np.isfinite(self.separations)
        is_zero = has_other_levels & (magnitudes <= _MAX_WIDTH_IN_STEPS * widths)
        magnitudes = np.where(is_zero, self.separations, magnitudes)
        level_scales = np.minimum(magnitudes, self.separations)

        spans_few_ulps = ~is_zero & (widths <= tolerances.few_ulps * magnitudes)
        has_few_values = self.sizes <= _MAX_CLUSTER_SIZE
        has_few_values &= widths <= _MAX_WIDTH_IN_STEPS * self.largest_steps
        is_cancelled = self.show_cancellation & (widths <= tolerances.cancellation * level_scales)
        # A column without repeats is continuous, and has close pairs by chance.
        max_rescaled_widths = _RESCALED_WIDTH * np.where(has_repeats, magnitudes, level_scales)
        is_rescaled = has_repeats & has_other_levels
        is_rescaled &= widths <= _RESCALED_LEVEL_WIDTH * level_scales
        is_rescaled |= widths <= max_rescaled_widths
        is_rescaled &= ~self.are_decimal
        is_isolated = _MIN_ISOLATION * widths <= self.separations
        return is_isolated & (spans_few_ulps | (has_few_values & (is_cancelled | is_rescaled)))

    def choose_levels(self) -> np.ndarray:
        """The decimal that each cluster was recorded as, if one is near, or else its minimum."""
        widths = self.high - self.low
        factors = 10.0 ** np.floor(-np.log10(16 * widths))
        decimals = np.round(self.low * factors) / factors
        is_near = (decimals >= self.low - widths) & (decimals <= self.high + widths)
        return np.where(is_near, decimals, self.low)


def _is_cancellation_step(steps: np.ndarray) -> np.ndarray:
    """Whether float64 `steps` are small, and have at most `_STEP_BITS` significant bits."""
    trailing_bits = steps.view(np.int64) & (2 ** (53 - _STEP_BITS) - 1)
    return (trailing_bits == 0) & (steps <= _MAX_CANCELLATION_STEP)


def _is_short_decimal(values: np.ndarray) -> np.ndarray:
    """Whether `values` have at most `_DECIMAL_DIGITS` significant digits, to within an ulp."""
    scaled = values * 10.0 ** (_DECIMAL_DIGITS - 1 - np.floor(np.log10(abs(values))))
    return (values == 0) | (abs(scaled - np.round(scaled)) <= np.spacing(abs(scaled)))
