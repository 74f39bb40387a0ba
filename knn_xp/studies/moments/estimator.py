"""The moments that give the mean squared error of any polynomial in a basis.

Let ψ be the basis, g a fixed polynomial near the truth, and r = truth − g. A fit g + d'ψ has

    E(fit − truth)² = d'Md − 2d'h + a,    M = E[ψψ'], h = E[ψr], a = E[r²].

M is the identity where the distribution has closed-form moments. The rest is estimated from sets
of points, more of which are drawn as the study runs. A pilot sample chooses g and, if M has no
closed form, a ψ for which M is nearly the identity. The formula holds whatever the pilot finds.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.threads import run_parallel
from knn_xp.backend.tiles import tiles
from knn_xp.linalg.polynomials import count_terms
from knn_xp.problems.draws import Purpose
from knn_xp.studies.decompositions.tails import scale_host_tile
from knn_xp.studies.moments.basis import ReferenceBasis
from knn_xp.studies.moments.points import MIN_SET_SIZE, PointSets, PointSource

MOMENT_SLOT_COUNT = 32
"""Set i is added to slot i mod this. The slots are independent, and so give a standard error."""

# Stored studies depend on every constant from here to the end of `_choose_schedule`.
_MIN_SET_COUNT = 16
_MIN_PILOT_SETS = 16
_PILOT_POINTS_PER_TERM = 4
# The ridge on the pilot's Gram matrix, which is singular if the features are discrete or collinear.
_RIDGE = 1e-12
# Below this fraction of the truth's variance, the pilot's squared residual is rounding error.
_MAX_EXACT_RESIDUAL = 1e-12
_MAX_QUADRATURE_ERROR = 1e-10
_TILE_VALUES = 2**17
_BYTES_PER_VALUE = 48
# From this many values, a pilot takes the host longer than its launches take a GPU.
_MIN_DEVICE_PILOT_VALUES = 2**18


class Moments(NamedTuple):
    """Several estimates of the moments, along the first axis."""

    residual_square: np.ndarray
    """`(estimates,)`: a."""
    cross: np.ndarray
    """`(estimates, terms)`: h."""
    gram: np.ndarray | None
    """`(estimates, terms, terms)`: M, or None for the identity."""

    @classmethod
    def from_sums(cls, sums: np.ndarray, term_count: int) -> Self:
        """Convert rows of `MomentEstimator.sum_sets`."""
        means = sums[:, 1:] / sums[:, :1]
        gram = means[:, 1 + term_count :]
        return cls(
            residual_square=means[:, 0],
            cross=means[:, 1 : 1 + term_count],
            gram=gram.reshape(-1, term_count, term_count) if gram.size else None,
        )

    def select_first(self) -> "Moments":
        gram = None if self.gram is None else self.gram[:1]
        return Moments(self.residual_square[:1], self.cross[:1], gram)


class Schedule(NamedTuple):
    set_size: int
    points_per_replicate: int
    min_set_count: int = _MIN_SET_COUNT

    def count_sets(self, replicate_count: int) -> int:
        """Return how many sets of points belong to the first `replicate_count` replicates."""
        if replicate_count == 0:
            return 0
        return max(self.min_set_count, replicate_count * self.points_per_replicate // self.set_size)


@dataclass(frozen=True, kw_only=True)
class MomentEstimator:
    """The basis ψ, the polynomial g, and the points that estimate their moments."""

    source: PointSource
    schedule: Schedule
    basis: ReferenceBasis
    whitening: np.ndarray | None
    """The lower triangle that takes `basis` to ψ, or None if `basis` is orthonormal."""
    basis_coef: np.ndarray
    """`(terms,)`: g on `basis`."""
    nodes: np.ndarray
    """`(terms, p)`."""
    node_values: np.ndarray
    """`(terms,)`: g at the nodes."""
    interpolation: np.ndarray
    """`(terms, nodes)`: takes a polynomial's values at the nodes to its coordinates on ψ."""
    node_weights: np.ndarray | None
    """The weights with which squares at the nodes sum to their exact mean, if there are any."""

    @classmethod
    def from_pilot(
        cls, source: PointSource, feature_count: int, degree: int, n: int, ctx: Context
    ) -> Self:
        """Return the estimator for fits to `n` rows, in a study that runs in `ctx`."""
        host_ctx = ctx.on_host()
        basis, pilot, pilot_ctx = _draw_pilot(source, feature_count, degree, ctx)
        gram, basis_coef, is_exact = _fit_pilot(basis, pilot, pilot_ctx)

        nodes = basis.create_nodes()
        values = basis.evaluate_terms(nodes[None], host_ctx)[0].T
        norms = np.linalg.norm(values, axis=1)
        interpolation = np.linalg.inv(values / norms[:, None]) / norms
        whitening = None
        node_weights = None
        if basis.is_orthonormal:
            node_weights = _find_quadrature_weights(interpolation)
        else:
            cholesky_factor = np.linalg.cholesky(gram)
            whitening = np.tril(np.linalg.inv(cholesky_factor))
            interpolation = np.linalg.solve(whitening.T, interpolation)
        return cls(
            source=source,
            schedule=_choose_schedule(source, basis, is_exact, n),
            basis=basis,
            whitening=whitening,
            basis_coef=basis_coef,
            nodes=nodes,
            node_values=values @ basis_coef,
            interpolation=interpolation,
            node_weights=node_weights,
        )

    @property
    def size(self) -> int:
        return self.basis.size

    @property
    def reference_coordinates(self) -> np.ndarray:
        """`(terms,)`: g on ψ."""
        return self.interpolation @ self.node_values

    @property
    def node_variance(self) -> float | None:
        """The value of `Workload.node_variance`."""
        factor = self.basis.factor
        is_simplex = self.basis.degree == 1 and self.node_weights is not None
        is_isotropic = factor.ndim == 1 and np.ptp(factor) == 0
        return float(factor[0] * factor[0]) if is_simplex and is_isotropic else None

    def evaluate_terms(self, X: np.ndarray) -> np.ndarray:
        """Return ψ `(terms, m)` at `X` `(m, p)`, on the host."""
        terms = self.basis.evaluate_terms(X[None], Context.of(threads=1))[0]
        return terms if self.whitening is None else self.whitening @ terms

    def sum_replicates(self, span: range, ctx: Context) -> np.ndarray | None:
        """Return `sum_sets` of the sets that belong to the replicates in `span`, if any do."""
        indices = range(self.schedule.count_sets(span.start), self.schedule.count_sets(span.stop))
        return self.sum_sets(indices, ctx) if indices else None

    def sum_sets(self, indices: range, ctx: Context) -> np.ndarray:
        """Return the weighted sums of 1, r², ψr and perhaps ψψ', as one row for each slot."""
        set_size = self.schedule.set_size
        # The sets of a short study are little work for the host, and many launches on a GPU.
        is_short = indices.stop <= self.schedule.min_set_count
        point_ctx = ctx.on_host() if is_short else ctx
        sum_count = 2 + self.size + (0 if self.whitening is None else self.size**2)
        set_bytes = _BYTES_PER_VALUE * (set_size * (self.size + self.source.p) + sum_count)
        tile_size = ctx.per_thread().tile_bytes // set_bytes
        if is_short:
            tile_size = min(
                tile_size, _BYTES_PER_VALUE * scale_host_tile(_TILE_VALUES, ctx) // set_bytes
            )
        tile_indices = [indices[tile] for tile in tiles(len(indices), tile_size)]

        def sum_tile(tile: range) -> np.ndarray:
            sets = self.source.draw_sets(tile, set_size, Purpose.MOMENTS, point_ctx, ctx)
            sums = self._sum_points(sets, point_ctx)
            slot_count = min(MOMENT_SLOT_COUNT, len(tile))
            slots = point_ctx.arange(len(tile)) % slot_count
            is_in_slot = point_ctx.arange(slot_count)[:, None] == slots
            return to_host(point_ctx.xp.astype(is_in_slot, sums.dtype) @ sums)

        totals = np.zeros((MOMENT_SLOT_COUNT, sum_count))
        for group in tiles(len(tile_indices), 4 * ctx.threads):
            tile_sums = run_parallel(sum_tile, tile_indices[group], ctx.threads)
            for tile, sums in zip(tile_indices[group], tile_sums, strict=True):
                totals[(tile.start + np.arange(len(sums))) % MOMENT_SLOT_COUNT] += sums
        return totals

    def _sum_points(self, sets: PointSets, ctx: Context) -> Array:
        xp = ctx.xp
        terms = self.basis.evaluate_terms(sets.points, ctx)
        residuals = sets.truth - ctx.asarray(self.basis_coef) @ terms
        weighted_residuals = sets.weights * residuals
        if self.whitening is not None:
            terms = ctx.asarray(self.whitening) @ terms
        sums = [
            xp.sum(sets.weights, axis=1, keepdims=True),
            xp.vecdot(weighted_residuals, residuals)[:, None],
            (terms @ weighted_residuals[:, :, None])[:, :, 0],
        ]
        if self.whitening is not None:
            gram = (terms * sets.weights[:, None, :]) @ terms.mT
            sums.append(xp.reshape(gram, (gram.shape[0], -1)))
        return xp.concat(sums, axis=1)


def has_orthonormal_basis(source: PointSource, degree: int) -> bool:
    """Return True if M has a closed form."""
    form = source.distribution.get_standard_form()
    return form is not None and form.determines_moments(degree)


def _draw_pilot(
    source: PointSource, feature_count: int, degree: int, ctx: Context
) -> tuple[ReferenceBasis, Iterable[PointSets], Context]:
    """Return a basis for the distribution, tiles of the pilot sample, and their context."""
    pilot_ctx = ctx.on_host()

    def iterate_tiles(set_count: int, column_count: int) -> Iterator[PointSets]:
        max_values = scale_host_tile(_TILE_VALUES, ctx)
        for tile in tiles(set_count, max_values // (MIN_SET_SIZE * column_count)):
            indices = range(tile.start, tile.stop)
            yield source.draw_sets(indices, MIN_SET_SIZE, Purpose.BEST_FIT, pilot_ctx, ctx)

    form = source.distribution.get_standard_form()
    if form is None:
        pilot = list(
            iterate_tiles(2 * _MIN_PILOT_SETS, count_terms(feature_count, degree) + source.p)
        )
        extremes = [bound(sets.points, axis=(0, 1)) for sets in pilot for bound in (np.min, np.max)]
        basis = ReferenceBasis.from_points(np.array(extremes), feature_count, degree)
        return basis, pilot, pilot_ctx
    basis = ReferenceBasis.from_standard_form(form, feature_count, degree)
    set_count = max(_MIN_PILOT_SETS, _PILOT_POINTS_PER_TERM * basis.size // MIN_SET_SIZE)
    column_count = basis.size + source.p
    if ctx.on_gpu and set_count * MIN_SET_SIZE * column_count >= _MIN_DEVICE_PILOT_VALUES:
        pilot_ctx = ctx
    return basis, iterate_tiles(set_count, column_count), pilot_ctx


def _fit_pilot(
    basis: ReferenceBasis, pilot: Iterable[PointSets], ctx: Context
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return a definite Gram matrix, the truth's coefficients, and whether they fit it exactly."""
    size = basis.size
    products = np.zeros((size + 1, size + 1))
    offset = None
    for points, weights, truth in pilot:
        if offset is None:
            offset = float(np.median(to_host(truth)))
        terms = basis.evaluate_terms(points.reshape(1, -1, points.shape[2]), ctx)[0]
        columns = ctx.xp.concat([terms, truth.reshape(1, -1) - offset])
        columns *= ctx.xp.sqrt(weights.ravel())
        products += to_host(columns @ columns.T)
    products /= products[0, 0]

    gram = products[:size, :size]
    cross = products[:size, size]
    definite_gram = gram + np.diag(_RIDGE * np.maximum(np.diagonal(gram), 1))
    coef = np.linalg.solve(definite_gram, cross)
    coef += np.linalg.solve(definite_gram, cross - gram @ coef)  # This undoes the ridge's bias.
    square = products[size, size]
    is_exact = bool(square - coef @ cross <= _MAX_EXACT_RESIDUAL * square)
    coef[0] += offset
    return definite_gram, coef, is_exact


def _choose_schedule(
    source: PointSource, basis: ReferenceBasis, is_exact: bool, n: int
) -> Schedule:
    """Return enough points that their error is about that of the training sets, or below it."""
    if basis.is_orthonormal and is_exact:  # They only look for what the pilot may have missed.
        return Schedule(MIN_SET_SIZE, points_per_replicate=1)
    if source.is_sampler:  # Independent draws are no more accurate than the training rows.
        return Schedule(MIN_SET_SIZE, min(max(n, 64), 512), min_set_count=MOMENT_SLOT_COUNT)
    if source.p == 1:  # A lattice is nearly exact.
        return Schedule(512, points_per_replicate=4)
    if source.p <= 16 and not source.distribution.has_tails:
        return Schedule(1024, min(max(n // 8, 16), 256))
    return Schedule(256, min(max(n // 2, 32), 256))


def _find_quadrature_weights(interpolation: np.ndarray) -> np.ndarray | None:
    """Return `node_weights`. They exist if the nodes' Lagrange polynomials are orthogonal."""
    norms = np.linalg.norm(interpolation, axis=0)
    normalised = interpolation / norms
    error = np.abs(normalised.T @ normalised - np.eye(len(norms))).max()
    return norms**2 if error <= _MAX_QUADRATURE_ERROR else None
