"""Which rows `resample` holds out, and how often each fit contains each of the others."""

from dataclasses import dataclass, replace

import numpy as np

from knn_xp.backend import Array, Context
from knn_xp.backend.arrays import take_rows
from knn_xp.models import Training
from knn_xp.models.validation.splits import shuffle_units
from knn_xp.problems.draws import Draws, Stream

DEFAULT_TEST_FRACTION = 0.25


def select_test_rows(data: Training, fraction: float, seed: int) -> np.ndarray:
    """Return a mask `(n,)` of a random `fraction` of the rows, stratified by class."""
    n = data.X.shape[1]
    test_count = round(fraction * n)
    if not 0 < test_count < n:
        raise ValueError(
            f"Holding out {fraction:.0%} of {n} rows leaves one side empty; give more rows."
        )
    evenly_spaced = (2 * np.arange(test_count) + 1) * n // (2 * test_count)
    is_test = np.zeros(n, bool)
    is_test[shuffle_units(data, seed)[0, evenly_spaced]] = True
    return is_test


def select_test_groups(groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask `(n,)` of the rows of a random `fraction` of the `groups`, indexed from 0."""
    group_count = int(groups.max()) + 1
    if group_count < 2:
        raise ValueError("groups holds only 1 group; holding one out needs at least 2.")
    test_count = min(group_count - 1, max(1, round(fraction * group_count)))
    ranks = np.random.default_rng(seed).permutation(group_count)
    return ranks[groups] < test_count


def get_half_size(groups: np.ndarray) -> int:
    """Return the largest size of two fits that share no group, whatever the order of the groups."""
    _, group_sizes = np.unique(groups, return_counts=True)
    largest = int(group_sizes.max())
    if group_sizes.min() == largest:
        return len(group_sizes) // 2 * largest
    # The fits take opposite ends of the order, and no group spans the rows between them.
    return (len(groups) - largest + 1) // 2


@dataclass(frozen=True)
class RowSampler:
    """Fits of `size` out of `n` rows: two disjoint ones for each replicate, or one bootstrap."""

    n: int
    size: int
    is_halves: bool

    def draw_counts(self, draws: Draws, ctx: Context) -> Array:
        """Draw how often each fit contains each row, as `(replicates * fits, n)`."""
        uniforms = draws.uniform(Stream.FEATURES, (self.n,))
        if ctx.xp is np:
            return self._count_indices(self._select_indices(uniforms))
        return self._count_by_sorting(uniforms, ctx)

    def _select_indices(self, uniforms: np.ndarray) -> np.ndarray:
        """Return the row indices `(replicates * fits, size)` for `uniforms` `(replicates, n)`."""
        if not self.is_halves:
            return (uniforms[:, : self.size] * self.n).astype(np.int64)
        # A fit takes the rows of its half that drew the smallest numbers.
        half = self.n // 2
        pivots = sorted({self.size, half, half + self.size} - {self.n})
        order = np.argpartition(uniforms, pivots, axis=1)
        return order[:, : 2 * half].reshape(-1, half)[:, : self.size]

    def _count_indices(self, indices: np.ndarray) -> np.ndarray:
        fit_count = len(indices)
        flat_indices = indices + self.n * np.arange(fit_count)[:, None]
        counts = np.bincount(flat_indices.ravel(), minlength=fit_count * self.n)
        return counts.astype(np.int16).reshape(fit_count, self.n)

    def _count_by_sorting(self, uniforms: Array, ctx: Context) -> Array:
        """Compute the same counts portably. Partitioning and counting would synchronise a GPU."""
        xp = ctx.xp
        n = self.n
        replicate_count = uniforms.shape[0]
        if self.is_halves:
            ranks = xp.argsort(xp.argsort(uniforms, axis=1, stable=False), axis=1, stable=False)
            rank_in_half = np.arange(n)[:, None] - [0, n // 2]
            is_in_fit = (rank_in_half >= 0) & (rank_in_half < self.size)
            by_row = take_rows(ctx.asarray(is_in_fit.astype(np.int16)), ranks.T)
        else:
            indices = xp.astype(uniforms[:, : self.size] * n, xp.int64)
            edges = ctx.arange(n * replicate_count + 1)
            flat_indices = replicate_count * indices + edges[:replicate_count, None]
            ordered = xp.sort(xp.reshape(flat_indices, (-1,)), stable=False)
            cumulative = xp.searchsorted(ordered, edges)
            by_row = xp.astype(cumulative[1:] - cumulative[:-1], xp.int16)
        return xp.reshape(by_row, (n, -1)).T


@dataclass(frozen=True)
class GroupSampler(RowSampler):
    """Fits that take whole groups in random order. The last group is truncated to reach `size`."""

    groups: np.ndarray
    """`(n,)`: the group index of each row, from 0 with none skipped."""

    def draw_counts(self, draws: Draws, ctx: Context) -> Array:
        # Groups are ragged, so the counts are made on the host and copied to the device.
        host_draws = replace(draws, ctx=Context.of(engine="portable"))
        uniforms = host_draws.uniform(Stream.FEATURES, (2, self.n))
        select = self._select_halves if self.is_halves else self._select_bootstrap
        indices = np.concatenate([select(*replicate) for replicate in uniforms])
        return ctx.asarray(self._count_indices(indices))

    def _select_halves(self, group_keys: np.ndarray, row_keys: np.ndarray) -> np.ndarray:
        order = np.lexsort((row_keys, group_keys[self.groups]))
        return np.stack([order[: self.size], order[-self.size :]])

    def _select_bootstrap(self, group_keys: np.ndarray, row_keys: np.ndarray) -> np.ndarray:
        order = np.lexsort((row_keys, self.groups))
        group_sizes = np.bincount(self.groups)
        group_ends = np.cumsum(group_sizes)
        drawn_groups = (group_keys * len(group_sizes)).astype(np.int64)
        drawn_ends = np.cumsum(group_sizes[drawn_groups])
        positions = np.arange(self.size)
        draw_indices = np.searchsorted(drawn_ends, positions, side="right")
        offsets_from_end = drawn_ends[draw_indices] - positions
        return order[group_ends[drawn_groups[draw_indices]] - offsets_from_end][None]


def create_sampler(
    n: int, fit_size: int | None, groups: np.ndarray | None, *, is_halves: bool
) -> RowSampler:
    """Create a sampler of fits to `fit_size` of the `n` training rows; by default, the maximum."""
    max_size = n
    limit = f"the {n} training rows"
    if is_halves and groups is not None:
        max_size = get_half_size(groups)
        limit = f"what two fits with no common group can have of {limit}"
    elif is_halves:
        max_size = n // 2
        limit = f"half of {limit}"
    if fit_size is None:
        fit_size = max_size
    elif fit_size > max_size:
        alternative = f", or scheme='bootstrap' for up to {n}" if is_halves else ""
        raise ValueError(
            f"n={fit_size} exceeds {limit}, which are those not held out for the test; "
            f"use n <= {max_size}{alternative}."
        )
    if groups is None:
        return RowSampler(n, fit_size, is_halves)
    _, group_indices = np.unique(groups, return_inverse=True)
    if group_indices.max() == 0:
        raise ValueError(
            f"The {n} training rows are all in one group; resampling groups needs at least 2."
        )
    return GroupSampler(n, fit_size, is_halves, group_indices)
