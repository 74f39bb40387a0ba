"""A polynomial basis built from the rows, for data on which a fixed basis is ill-conditioned.

Each term is an earlier term times (feature − shift), where the shift makes it vanish at the row at
which that earlier term peaks. In one feature these are Newton's polynomials on Leja points. In
several, a product that the earlier terms nearly reproduce also has its interpolant on them
subtracted. That is Arnoldi's process, with elimination instead of orthogonalisation.

The exact zeros matter. An orthogonal recurrence multiplies its rounding error at a distant row by
that row's distance with every degree, so it cannot predict its own training rows.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from knn_xp.backend import Array, Context, to_host
from knn_xp.backend.arrays import float64, gather
from knn_xp.backend.tiles import tiles
from knn_xp.kernels.contracts.polynomial import BasisArrays
from knn_xp.linalg.elimination import subtract_combination, subtract_with_magnitudes
from knn_xp.linalg.monomials import build_recurrence_table, list_quotients
from knn_xp.linalg.polynomials import PolynomialBasis, count_terms
from knn_xp.linalg.rows import compute_extent

# A term vanishes if it cancels to this fraction of its operands' magnitude in every row.
_VANISHING_TOLERANCE = 1e-10
# A product is used without elimination if its interpolant misses more than this fraction of it.
_MIN_DISTINCT_FRACTION = 0.1


@dataclass(frozen=True)
class NewtonBasis(PolynomialBasis):
    """A basis in which term k is defined by entry k of each field:

        ((x[feature] − shift) / scale[feature] · terms[parent] − multipliers @ terms) / pivot

    `multipliers` is `(batch, terms, terms)`, and the other new fields are `(batch, terms)`. Their
    `terms` counts the constant even without an intercept.
    """

    feature: Array
    parent: Array
    shift: Array
    multipliers: Array
    pivot: Array
    residue: Array
    """The peak magnitude of a term that vanishes, and 0 for the others."""

    batched_fields: ClassVar[tuple[str, ...]] = (
        *PolynomialBasis.batched_fields,
        "feature",
        "parent",
        "shift",
        "multipliers",
        "pivot",
        "residue",
    )

    @classmethod
    def from_fixed_basis(cls, fixed: PolynomialBasis, X: Array, weights: Array | None) -> Self:
        """Return a basis with the span of `fixed`, built from its rows `X` and their `weights`."""
        ctx = fixed.ctx
        xp = ctx.xp
        batch, p = fixed.scale.shape
        n = X.shape[1]
        size = count_terms(p, fixed.degree)
        mean = compute_extent(X, weights, ctx).mean
        root_weights = ctx.zeros((1, n)) + 1 if weights is None else xp.sqrt(weights)
        root_weights = root_weights / xp.max(root_weights, axis=1, keepdims=True)
        heaviest_row = xp.broadcast_to(xp.argmax(root_weights, axis=1)[:, None], (batch, 1))
        basis = cls(
            **vars(fixed),
            feature=ctx.zeros((batch, size), xp.int64),
            parent=ctx.zeros((batch, size), xp.int64),
            shift=ctx.zeros((batch, size)),
            multipliers=ctx.zeros((batch, size, size)),
            pivot=ctx.zeros((batch, size)) + 1,
            residue=ctx.zeros((batch, size)),
        )
        build_terms = _build_univariate_terms if p == 1 else _build_multivariate_terms
        row_bytes = 8 * batch * (2 * size + 10 * min(p, fixed.degree) + 3 * p)
        tile_size = max(size, min(ctx.memory, 8 * ctx.tile_bytes) // row_bytes)

        # Each tile rebuilds the terms. The nodes chosen so far represent the earlier tiles.
        nodes = heaviest_row
        for tile in tiles(n, tile_size):
            tile_rows = xp.broadcast_to(
                ctx.arange(tile.start, tile.stop), (batch, tile.stop - tile.start)
            )
            rows = xp.concat([nodes, tile_rows], axis=1)
            rows = xp.where(gather(root_weights, rows) > 0, rows, heaviest_row)
            x = _transpose_to_float64(gather(X, rows), ctx)
            tile_root_weights = gather(root_weights, rows)
            # The first node is a typical row, so that differences from it keep their digits.
            distances = xp.sum(abs(x - mean[:, :, None]) / fixed.scale[:, :, None], axis=1)
            first_node = xp.argmax(tile_root_weights / (1 + distances), axis=1)[:, None]
            nodes = gather(rows, build_terms(basis, x, tile_root_weights, first_node))
        return basis

    @property
    def is_diagonal(self) -> bool:
        return False

    @property
    def kernel_arrays(self) -> BasisArrays:
        """The basis of one feature as kernels take it: a shift and a divisor for each degree."""
        recurrence = build_recurrence_table(self.feature_count, self.degree)
        return self.shift[:, 1:], self.scale * self.pivot[:, 1:], recurrence

    def __call__(self, X: Array) -> Array:
        ctx = self.ctx
        batch, size = self.pivot.shape
        _, n, p = X.shape
        x = _transpose_to_float64(X, ctx)
        scales = gather(self.scale, self.feature)[:, :, None]
        table = ctx.empty((max(X.shape[0], batch), size, n))
        table[:, 0, :] = 1.0
        if p > 1:
            needs_elimination = to_host(ctx.xp.any(self.multipliers != 0, axis=(0, 2)))

        for k in range(1, size):
            term = slice(k, k + 1)
            if p == 1:
                feature_values = x
                parent_values = table[:, k - 1 : k, :]
            else:
                feature_values = gather(x, self.feature[:, term])
                parent_values = gather(table, self.parent[:, term])
            shift = self.shift[:, term, None]
            values = (feature_values - shift) / scales[:, term, :] * parent_values
            if p > 1 and needs_elimination[k]:
                multipliers = self.multipliers[:, term, :k]
                values = subtract_combination(values, multipliers, table[:, :k, :], ctx)
            table[:, term, :] = values / self.pivot[:, term, None]
        return table[:, self.first_monomial :, :]

    def shift_origin(self, origin: Array) -> Self:
        shifted = super().shift_origin(origin)
        return replace(shifted, shift=self.shift + gather(origin, self.feature))

    def estimate_rounding_errors(self) -> Array:
        return 2 * self.residue[:, self.first_monomial :]

    def to_monomials(self, coef: Array) -> Array:
        ctx = self.ctx
        batch, p = self.scale.shape
        size = self.pivot.shape[1]
        # Multiplying by feature j moves the coefficient of monomial `sources[0, j, i]` to monomial
        # i. If there is no such monomial the index is `size`, an extra column of zeros.
        quotients = list_quotients(p, self.degree)
        sources = ctx.asarray(
            [[[quotient.get(feature, size) for quotient in quotients] for feature in range(p)]]
        )
        shifts = self.shift / gather(self.scale, self.feature)

        # Apply the recurrence to rows of monomial coefficients.
        expansion = ctx.zeros((batch, size, size + 1))
        expansion[:, 0, 0] = 1.0
        for k in range(1, size):
            term = slice(k, k + 1)
            parent = gather(expansion, self.parent[:, term])
            row = gather(parent[:, 0, :], gather(sources, self.feature[:, term]))
            row -= shifts[:, term, None] * parent[:, :, :size]
            row -= self.multipliers[:, term, :k] @ expansion[:, :k, :size]
            expansion[:, term, :size] = row / self.pivot[:, term, None]
        return coef @ expansion[:, self.first_monomial :, self.first_monomial : size]


def _build_univariate_terms(
    basis: NewtonBasis, x: Array, root_weights: Array, first_node: Array
) -> Array:
    """`_build_multivariate_terms` for one feature, where products vanish at all earlier nodes."""
    xp = basis.ctx.xp
    x = x[:, 0, :]
    nodes = [first_node]
    magnitudes = root_weights
    for k in range(1, basis.degree + 1):
        shift = gather(x, nodes[-1])
        if k == 1 and not basis.has_intercept:
            shift = shift * 0.0  # A shift would add a constant to the span.
        magnitudes = abs(x - shift) * magnitudes
        nodes.append(xp.argmax(magnitudes, axis=1)[:, None])
        peak = gather(magnitudes, nodes[-1])
        peak = xp.where(peak > 0, peak, basis.scale)
        term = slice(k, k + 1)
        basis.parent[:, term] = k - 1
        basis.shift[:, term] = shift
        basis.pivot[:, term] = peak / basis.scale
        magnitudes /= peak
    return xp.concat(nodes, axis=1)


def _build_multivariate_terms(
    basis: NewtonBasis, x: Array, root_weights: Array, first_node: Array
) -> Array:
    """Fill the fields of `basis`, and return the row indices of its nodes, `(batch, terms)`.

    `x` `(batch, p, n)` holds the rows, and `root_weights` `(batch, n)` the square roots of their
    weights. The nodes start with `first_node` `(batch, 1)`.
    """
    builder = _TermBuilder(basis, x, root_weights, first_node)
    quotients = list_quotients(x.shape[1], basis.degree)
    for k in range(1, len(quotients)):
        builder.add_term(k, builder.select_product(k, quotients[k]))
    return builder.nodes


class _Product(NamedTuple):
    """A candidate for a term: (x[`feature`] − `shift`) / scale · term[`parent`]."""

    feature: Array
    parent: Array
    shift: Array
    multipliers: Array
    """`(batch, 1, k)`: the coefficients of its interpolant on the earlier terms."""
    values: Array
    """`(batch, 1, n)`."""
    remainder: Array
    """`(batch, 1, n)`: `values` less the interpolant."""
    surviving_fraction: Array
    """The size of `remainder` relative to its operands, or infinity if the parent vanishes."""


class _TermBuilder:
    """Builds the terms of a `NewtonBasis` in order, from their values at some rows.

    Each term that does not vanish has a *node*: the row at which it differs most from its
    interpolant on the earlier terms and nodes.
    """

    def __init__(
        self, basis: NewtonBasis, x: Array, root_weights: Array, first_node: Array
    ) -> None:
        ctx = basis.ctx
        xp = ctx.xp
        batch, size = basis.pivot.shape
        self.basis = basis
        self.ctx = ctx
        self.x = x
        self.root_weights = root_weights[:, None, :]
        self.term_values = ctx.zeros((batch, size, x.shape[2])) + 1
        self.nodes = ctx.zeros(size, xp.int64) + first_node
        self.peak_rows = ctx.zeros(size, xp.int64) + first_node
        self.is_nonzero = ~ctx.zeros((batch, size), xp.bool)
        self.node_inverse = ctx.zeros((batch, size, size))
        """Maps values at the nodes to the coefficients of the terms that interpolate them."""
        self.node_inverse[:, 0, 0] = 1.0 if basis.has_intercept else 0.0
        max_resolution = xp.max(basis.resolution, axis=1, keepdims=True)
        self.vanishing_tolerance = _VANISHING_TOLERANCE + 10 * max_resolution

    def select_product(self, k: int, quotients: dict[int, int]) -> _Product:
        """Return the product for monomial `k` that cancels least.

        `quotients` maps each candidate feature to the parent term that it would multiply.
        """
        basis = self.basis
        ctx = self.ctx
        xp = ctx.xp
        features = ctx.asarray([list(quotients)])
        parents = ctx.asarray([list(quotients.values())])
        x = gather(self.x, features)
        shifts = xp.take_along_axis(x, gather(self.peak_rows, parents)[:, :, None], axis=2)
        is_linear_term = k <= basis.feature_count
        if is_linear_term and not basis.has_intercept:
            shifts = shifts * 0.0  # A shift would add a constant to the span.
        values = (x - shifts) / gather(basis.scale, features)[:, :, None]
        values *= gather(self.term_values, parents)

        nodes = self.nodes[:, :k]
        node_inverse = self.node_inverse[:, :k, :k]
        node_values = gather(values.mT, nodes).mT
        multipliers = subtract_combination(0.0, -node_values, node_inverse, ctx)
        remainders, magnitudes = subtract_with_magnitudes(
            values, multipliers, self.term_values[:, :k, :], ctx
        )

        # A remainder at an earlier node is rounding error, and so is anything nearly as small.
        node_remainders = gather((abs(remainders) * self.root_weights).mT, nodes)
        is_used_node = xp.any(node_inverse != 0, axis=2)[:, :, None]
        noise = xp.max(xp.where(is_used_node, node_remainders, 0.0), axis=1)
        peak_magnitudes = self._compute_peaks(xp.where(remainders != 0, magnitudes, 0.0))
        bounds = peak_magnitudes + 100 * noise / _VANISHING_TOLERANCE
        fractions = self._compute_peaks(remainders) / xp.where(bounds > 0, bounds, 1.0)
        fractions = xp.where(gather(self.is_nonzero, parents), fractions, xp.inf)

        best = xp.argmax(fractions, axis=1)[:, None]
        return _Product(
            feature=gather(features, best),
            parent=gather(parents, best),
            shift=gather(shifts[:, :, 0], best),
            multipliers=gather(multipliers, best),
            values=gather(values, best),
            remainder=gather(remainders, best),
            surviving_fraction=gather(fractions, best),
        )

    def add_term(self, k: int, product: _Product) -> None:
        """Store `product`, or its remainder, as term `k`."""
        basis = self.basis
        xp = self.ctx.xp
        fraction = product.surviving_fraction
        is_nonzero = (fraction > self.vanishing_tolerance) & xp.isfinite(fraction)
        remainder_peak = self._compute_peaks(product.remainder)
        is_distinct = remainder_peak > _MIN_DISTINCT_FRACTION * self._compute_peaks(product.values)
        skips_elimination = (is_nonzero & is_distinct)[:, :, None]
        values = xp.where(skips_elimination, product.values, product.remainder)
        pivot = xp.where(is_nonzero, self._compute_peaks(values), 1.0)[:, :, None]
        node = xp.argmax(abs(product.remainder) * self.root_weights, axis=2)

        term = slice(k, k + 1)
        self.term_values[:, term, :] = values / pivot
        self.is_nonzero[:, term] = is_nonzero
        self.peak_rows[:, term] = xp.argmax(abs(values) * self.root_weights, axis=2)
        self.nodes[:, term] = node
        basis.feature[:, term] = product.feature
        basis.parent[:, term] = product.parent
        basis.shift[:, term] = product.shift
        basis.multipliers[:, term, :k] = xp.where(skips_elimination, 0.0, product.multipliers)
        basis.pivot[:, term] = pivot[:, :, 0]
        basis.residue[:, term] = xp.where(is_nonzero, 0.0, remainder_peak)

        # The matrix of terms at nodes gains a row and a column: a rank-one update of its inverse.
        corner = xp.where(is_nonzero[:, :, None], gather(product.remainder.mT, node), xp.inf)
        inverse = self.node_inverse[:, : k + 1, : k + 1]
        node_values = gather(self.term_values[:, :k, :].mT, node)
        column = subtract_combination(0.0, inverse[:, :k, :k], node_values.mT, self.ctx)
        column = xp.concat([column, xp.ones_like(corner)], axis=1) / corner
        row = xp.concat([xp.where(skips_elimination, -product.multipliers, 0.0), pivot], axis=2)
        updated = subtract_combination(inverse, -column, row, self.ctx)
        self.node_inverse[:, : k + 1, : k + 1] = updated

    def _compute_peaks(self, values: Array) -> Array:
        """Return the largest weighted magnitude over the rows of `values` `(batch, any, n)`."""
        return self.ctx.xp.max(abs(values) * self.root_weights, axis=2)


def _transpose_to_float64(X: Array, ctx: Context) -> Array:
    """Copy `X` `(batch, n, p)` to a contiguous float64 `(batch, p, n)`."""
    batch, n, p = X.shape
    transposed = ctx.empty((batch, p, n))
    transposed[...] = float64(X).mT
    return transposed
